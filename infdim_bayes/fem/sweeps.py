"""A PDE model at one point: its forward sweep, and the tangent and adjoint sweeps on blocks.

Step k solves R(u_k, u_k-1, m) = 0. With A, B and C the derivatives of R in those three:

    tangent    du_k = -A^-1 (B du_k-1 + C dm)
    adjoint    p_k = -A^-T (what the sensors put on u_k + B' p_k+1),  and the gradient gains C' p_k

A Hessian product is a tangent sweep, then an adjoint sweep with the second derivatives of p_k . R added.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain, groupby
from typing import Any, NamedTuple

import numpy as np

from ..core.model import DataOperator, Linearization, Pullback
from ..core.trajectory import Trajectory
from ..errors import Array
from ..linalg.blocks import SLICE_WIDTH, Block, slices
from ..parallel import total
from .equation import Equation, Inverse
from .forms import Variable
from .pde import PDEModel
from .readings import Changes, Terms, second_terms
from .store import Store


class Frame(NamedTuple):
    """A step, with the states before and after it: one column for each source, or None if not needed."""

    step: int
    old: Block | None
    new: Block | None


class Columns:
    """The columns of a block in a sweep. Each belongs to a source, and to a column of the caller's."""

    def __init__(self, sources: np.ndarray, targets: np.ndarray) -> None:
        self.targets, self.width = targets, len(targets)
        values, firsts, counts = (
            each.tolist() for each in np.unique(sources, return_index=True, return_counts=True)
        )
        self.parts = [
            (value, slice(first, first + count))
            for value, first, count in zip(values, firsts, counts, strict=True)
        ]

    @staticmethod
    def where(is_needed: np.ndarray, width: int = SLICE_WIDTH) -> list["Columns"]:
        """Groups that cover the true entries of a table of sources by columns."""
        sources, targets = np.nonzero(is_needed)
        return [Columns(sources[part], targets[part]) for part in slices(len(sources), width)]


class PDEPoint(Linearization):
    """Args:
    guess: Where the first step's nonlinear solves start, with one column for each source.
    watch: Is shown each state.
    """

    def __init__(
        self,
        model: PDEModel,
        parameter: Block,
        guess: Block | None = None,
        watch: Callable[[Block], None] = lambda _: None,
    ) -> None:
        model.counts.evaluations += 1
        self.model, self._fields, self._token = model, model.parameter.lift(parameter), object()
        self._store: Store | None = Store(model.memory / 4)
        sources = np.arange(len(model.sources))
        self.everyone = Columns(sources, 0 * sources)
        data = np.zeros((model.size, 1))
        try:
            first = self._advance(0, None) if model.start else guess
            slots = model.stored_states // len(sources) if model.needs_states else 0
            self._states: Trajectory[Any] = Trajectory(first, model.steps, self._advance, max(slots, 4))
            for step, states in self._states.fill():
                if step or model.start:
                    self._read(Frame(step, None, states), data)
                    watch(states)
        except BaseException:
            self.close()
            raise
        self.last = states
        if not model.needs_states:
            self._states = Trajectory(None, model.steps, lambda *_: None, model.steps + 1)
            list(self._states.fill())
        self.value = total(model.comm, data[:, 0])

    def close(self) -> None:
        if self._store is not None:
            for kind, key, item in self._store.drain():
                if isinstance(kind, Equation):
                    kind.give_back(key, item)
        self._store = None
        vars(self).pop("_states", None)  # which also ends a cycle of references

    @property
    def store(self) -> Store:
        if self._store is None:
            raise RuntimeError("this linearisation is closed")
        return self._store

    @property
    def spare_states(self) -> int:
        """How many more states the budget allows."""
        held = len(self._states) * len(self.model.sources) if self.model.needs_states else 0
        return max(self.model.stored_states - held, 0)

    # One step.

    def equation(self, step: int) -> Equation:
        return self.model.equation if step or not self.model.start else self.model.start

    def load(self, frame: Frame, source: int) -> None:
        """Put this step of this source into the forms."""
        model = self.model
        if model.loaded is not self._token:
            for variable, block in self._fields.items():
                variable.assign(block)
            model.loaded = self._token
        if model.clock:
            model.clock.t.value = model.clock.times[frame.step]
            model.clock.dt.value = model.clock.lengths[max(frame.step - 1, 0)]
        model.sources[source].apply()
        for variable, states in ((model.old, frame.old), (model.state, frame.new)):
            if variable and states is not None:
                variable.assign(states[source])

    def assembled(self, frame: Frame, source: int, form: Any) -> Any:
        def build(old: Any) -> Any:
            self.load(frame, source)
            return form.assemble(old)

        return self.store.get(form, self.model.key(form, frame.step, source), build)

    def _inverse(self, frame: Frame, source: int) -> Inverse:
        equation = self.equation(frame.step)
        key = self.model.key(equation.operator, frame.step, source)

        def build(old: Inverse | None) -> Inverse:
            self.load(frame, source)
            inverse = old or equation.borrow(key)
            try:
                return equation.factor(inverse)
            except BaseException:
                equation.give_back(key, inverse)
                raise

        return self.store.get(equation, key, build, is_factorization=True)

    def invert(self, frame: Frame, columns: Columns, loads: Block, *, transpose: bool = False) -> Block:
        """Solve with A. Sources that share it are solved for in one block."""
        equation, solutions = self.equation(frame.step), []
        for _, run in groupby(
            columns.parts, lambda part: self.model.key(equation.operator, frame.step, part[0])
        ):
            parts = list(run)
            share = loads[parts[0][1].start : parts[-1][1].stop]
            solutions.append(equation.invert(self._inverse(frame, parts[0][0]), share, transpose=transpose))
        return Block.join(solutions)

    def _advance(self, step: int, old: Block | None) -> Block:
        equation, frame, starts, residuals = self.equation(step), Frame(step, old, None), [], []
        if equation.is_linear:
            self._inverse(frame, 0)  # the first factorisation settles the form's sign
        for index, source in enumerate(self.model.sources):
            self.load(frame, index)
            if equation.is_linear:
                starts.append(equation.with_boundary_data(None))
                residuals.append(equation.residual(starts[-1], source.load(step)))
            else:
                starts.append(
                    equation.solve_nonlinear(None if old is None else old[index], source.load(step))
                )
        states = Block.join(starts)
        return states - self.invert(frame, self.everyone, Block.join(residuals)) if residuals else states

    def _read(self, frame: Frame, data: Array) -> None:
        readings = self.model.readings
        for source, part in self.everyone.parts:
            if (selection := readings.at(frame.step, source)) and frame.new is not None:
                if readings.forms:
                    self.load(frame, source)
                values = np.zeros((readings.count, 1))
                for rows, receivers in readings.active(selection):
                    values[rows] = receivers.read(frame.new[part])
                data[selection.rows] += selection.matrix @ values

    # Tangents.

    def changes(
        self, fields: Changes, columns: Columns, part: slice, old: Block | None, new: Block | None
    ) -> Changes:
        """The changes of all variables, for one source's `part` of the columns."""
        changes = {variable: block[columns.targets[part]] for variable, block in fields.items()}
        for variable, block in ((self.model.old, old), (self.model.state, new)):
            if variable and block is not None:
                changes[variable] = block[part]
        return changes

    def tangent_loads(self, frame: Frame, columns: Columns, fields: Changes, old: Block | None) -> Block:
        """-(B du_k-1 + C dm)."""
        loads = self.model.states.zeros(columns.width, dual=True)
        for source, part in columns.parts:
            for rows in self.equation(frame.step).rows:
                for variable, form in rows.slopes.items():
                    change = fields[variable][columns.targets[part]] if variable in fields else old[part]  # type: ignore[index]
                    loads.array[:, part] -= (
                        rows.weights * (self.assembled(frame, source, form) @ change).array
                    )
        return loads

    def tangents(self, columns: Columns, fields: Changes, slots: int) -> Trajectory[Any]:
        """Pairs of the states and their changes."""

        def advance(
            step: int, before: tuple[Block | None, Block | None]
        ) -> tuple[Block | None, Block | None]:
            frame = Frame(step, before[0], self._states.state(step, before[0]))
            if not (step or self.model.start):
                return frame.new, None
            return frame.new, self.invert(
                frame, columns, self.tangent_loads(frame, columns, fields, before[1])
            )

        return Trajectory(advance(0, (None, None)), self.model.steps, advance, slots)

    def read_changes(
        self, frame: Frame, columns: Columns, fields: Changes, new: Block | None, data: Array
    ) -> None:
        readings = self.model.readings
        for source, part in columns.parts:
            if selection := readings.at(frame.step, source):
                values = np.zeros((readings.count, part.stop - part.start))
                changes = self.changes(fields, columns, part, None, new)
                for rows, receivers in readings.active(selection):
                    receivers.forward(partial(self.assembled, frame, source), changes, values[rows])
                data[np.ix_(selection.rows, columns.targets[part])] += selection.matrix @ values

    def push(self, directions: Block, *, keep: bool = False) -> tuple[Array, list[Trajectory[Any]]]:
        """J times the directions, and the tangents of each group of columns if they are to be kept."""
        fields, data, kept = (
            self.model.parameter.lift(directions),
            np.zeros((self.model.size, directions.width)),
            [],
        )
        for columns in Columns.where(np.ones((len(self.model.sources), directions.width))):
            tangents = self.tangents(columns, fields, self.model.steps + 1 if keep else 0)
            for step, (states, changes) in tangents.fill():
                self.read_changes(Frame(step, None, states), columns, fields, changes, data)
            kept += [tangents] * keep
        return total(self.model.comm, data), kept

    def jacobian(self, directions: Block) -> Array:
        return self.push(directions)[0]

    # Adjoints.

    def frames_backwards(self, last: int) -> Iterator[Frame]:
        yield from map(Frame._make, self._states.backwards(last))
        if self.model.start:
            yield Frame(0, None, self._states.state(0, None))

    def adjoint(self, frame: Frame, columns: Columns, loads: Block, weights: Array | None) -> Block:
        """-A^-T `loads`. If those are the receivers' alone, `weights` are what made them."""
        return -self.invert(frame, columns, loads, transpose=True)

    def transpose(self, weights: Array, keep: dict[int, Block] | None = None) -> Block:
        """Only the sources and the steps that a column's weights concern are solved for."""
        model = self.model
        lasts = np.full((len(model.sources), weights.shape[1]), -1)
        for (step, source), selection in model.readings.weights.items():  # in the order of the steps
            lasts[source, weights[selection.rows].any(axis=0)] = step
        sums = Sums(model.parameter.variables, weights.shape[1])
        if keep is not None:
            lasts[:] = model.steps
        for columns in [self.everyone] if keep is not None else Columns.where(lasts >= 0):
            sweep = AdjointSweep(self, columns, weights, sums)
            last = max(lasts[source, columns.targets[part]].max() for source, part in columns.parts)
            for frame in self.frames_backwards(int(last)):
                adjoints = sweep.step(frame)
                if keep is not None:
                    keep[frame.step] = adjoints
        return model.parameter.lift_transpose(sums.blocks)

    def pull_back(self, weights: Array) -> Pullback:
        return _PDEPullback(self, weights[:, None])


class Sums:
    """Dual vectors of some variables, which terms are added to."""

    def __init__(self, variables: Sequence[Variable], width: int) -> None:
        self.blocks = {variable: variable.space.zeros(width, dual=True) for variable in variables}


class AdjointSweep:
    """Takes frames from the last to the first, and adds what each gives the parameter to `sums`."""

    def __init__(self, point: PDEPoint, columns: Columns, weights: Array, sums: Sums | None) -> None:
        self._point, self._columns, self._weights, self._sums = point, columns, weights, sums
        self._carried = point.model.states.zeros(columns.width, dual=True)

    def receiver_weights(self, frame: Frame, source: int, part: slice) -> Array | None:
        selection = self._point.model.readings.at(frame.step, source)
        return (
            selection
            and selection.matrix.T @ self._weights[np.ix_(selection.rows, self._columns.targets[part])]
        )

    def step(self, frame: Frame, extra: Callable[[int, slice], Terms] | None = None) -> Block:
        """The adjoint states. `extra(source, part)` gives further terms of the right-hand sides."""
        point, model, columns = self._point, self._point.model, self._columns
        loads, self._carried = self._carried, model.states.zeros(columns.width, dual=True)

        def add(terms: Terms, part: slice) -> None:
            for variable, block in terms:
                if variable in (model.state, model.old):
                    (loads if variable is model.state else self._carried).array[:, part] += block.array
                elif self._sums:
                    self._sums.blocks[variable].array[:, columns.targets[part]] += block.array

        on_receivers = np.zeros((model.readings.count, columns.width))
        for source, part in columns.parts:
            if (weights := self.receiver_weights(frame, source, part)) is not None:
                on_receivers[:, part] = weights
                for rows, receivers in model.readings.receivers:
                    if weights[rows].any():
                        add(receivers.backward(partial(point.assembled, frame, source), weights[rows]), part)
            if extra:
                add(extra(source, part), part)
        adjoints = point.adjoint(frame, columns, loads, None if extra else on_receivers)
        for source, part in columns.parts:
            for rows in point.equation(frame.step).rows:
                for variable, form in rows.slopes.items():
                    if self._sums or variable is model.old:
                        term = point.assembled(frame, source, form).transpose(adjoints[part] * rows.weights)
                        add(iter([(variable, term)]), part)
        return adjoints


class _PDEPullback(Pullback):
    def __init__(self, point: PDEPoint, weights: Array) -> None:
        self._point, self._weights = point, weights
        model = point.model
        self._size = (model.steps + 1) * len(model.sources)  # the states in one sweep
        self._adjoints: dict[int, Block] | None = {} if self._size <= point.spare_states else None
        self._store = Store(model.memory / 4)
        self.gradient = point.transpose(weights, self._adjoints)

    def hessian(self, directions: Block, outer: DataOperator) -> Block:
        point, model = self._point, self._point.model
        equations = {point.equation(0), model.equation}
        terms = [each for equation in equations for each in equation.rows] + [
            r for _, r in model.readings.receivers
        ]
        if not any(term.hessians for term in terms):
            return point.transpose(outer(point.jacobian(directions)))

        spare = point.spare_states - (0 if self._adjoints is None else self._size)
        changes, kept = point.push(directions, keep=self._size * directions.width <= spare)
        weights, fields = outer(changes), model.parameter.lift(directions)
        sums = Sums(model.parameter.variables, directions.width)
        width = SLICE_WIDTH if kept else int(np.clip(spare // 16, 1, SLICE_WIDTH))
        for index, columns in enumerate(
            Columns.where(np.ones((len(model.sources), directions.width)), width)
        ):
            if kept:
                tangents = kept[index]
            else:
                tangents = point.tangents(columns, fields, max(spare // (width + len(model.sources)), 4))
                for _ in tangents.fill():
                    pass
            self._sweep(tangents, columns, fields, AdjointSweep(point, columns, weights, sums))
        return model.parameter.lift_transpose(sums.blocks)

    def _sweep(
        self, tangents: Trajectory[Any], columns: Columns, fields: Changes, sweep: AdjointSweep
    ) -> None:
        point, model = self._point, self._point.model
        first = AdjointSweep(point, point.everyone, self._weights, None)
        steps = tangents.backwards(model.steps)
        for step, before, after in chain(
            steps, [(0, (None, None), tangents.state(0, None))] if model.start else []
        ):
            frame = Frame(step, before[0], after[0])
            adjoints = first.step(frame) if self._adjoints is None else self._adjoints[step]

            def extra(source: int, part: slice) -> Terms:
                changes = point.changes(fields, columns, part, before[1], after[1])  # noqa: B023
                on_receivers = first.receiver_weights(frame, source, slice(source, source + 1))  # noqa: B023
                return self._second_terms(frame, source, adjoints[source], on_receivers, changes)  # noqa: B023

            sweep.step(frame, extra)

    def _second_terms(
        self, frame: Frame, source: int, adjoint: Block, weights: Array | None, changes: Changes
    ) -> Terms:
        """The second derivatives of p . R and of the weighted readings, applied to the changes."""
        point = self._point
        for rows in point.equation(frame.step).rows:

            def build(form: Any, old: Any, rows: Any = rows) -> Any:
                point.load(frame, source)
                rows.multiplier.assign(adjoint * rows.weights)
                return form.assemble(old)

            def assembled(form: Any, build: Any = build) -> Any:
                return self._store.get(form, (frame.step, source), partial(build, form))

            yield from second_terms(rows.hessians, assembled, changes)
        for rows, receivers in point.model.readings.receivers if weights is not None else ():
            if receivers.hessians and (weight := weights[rows].item()):
                for variable, term in second_terms(
                    receivers.hessians, partial(point.assembled, frame, source), changes
                ):
                    yield variable, weight * term
