"""The forward solution of a PDE model for one parameter: its states, and each step's matrices and factors."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from infdim_bayes.core.models.revolve import Trajectory
from infdim_bayes.errors import InputError, SolveError
from infdim_bayes.fem.equations.equation import Equation, StateSolver
from infdim_bayes.fem.equations.rescue import solve_or_rescue
from infdim_bayes.fem.forms import Assemblable
from infdim_bayes.fem.pde.model import PDEModel
from infdim_bayes.fem.pde.observation import Assembler
from infdim_bayes.fem.pde.overrides import overridden, restore_interrupted
from infdim_bayes.fem.pde.sources import Term
from infdim_bayes.fem.pde.step_cache import StepCache
from infdim_bayes.linalg.blocks import SLICE_WIDTH, Block, slices
from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.collectives import allreduce_sum

MIN_SLOTS = 4
"""Binomial checkpointing needs room for so many states, whatever the budget."""


class StepStates(NamedTuple):
    """This is a step, with the states before and after it: one column for each source, or None if not needed."""

    step: int
    old: Block | None
    new: Block | None


class SweepColumns:
    """These are the columns of one block in a sweep. Each belongs to a source, and to a column of the caller's.

    Attributes:
        targets: For each column, the number of the caller's column, such as that of a direction.
        by_source: Each source that occurs, with the span of its columns, which are consecutive.
        sources: The sources from the first of those to the last.
    """

    def __init__(self, sources: np.ndarray, targets: np.ndarray) -> None:
        self.targets, self.width = targets, len(targets)
        firsts = [0, *(1 + np.flatnonzero(sources[1:] != sources[:-1])).tolist()]
        spans = map(slice, firsts, [*firsts[1:], self.width])
        self.by_source = list(zip(sources[firsts].tolist(), spans, strict=True))
        self.sources = range(self.by_source[0][0], self.by_source[-1][0] + 1)

    def targets_of(self, span: slice) -> slice | np.ndarray:
        """Return the caller's columns for one source's span: as a slice, which copies nothing, if consecutive."""
        first, last = self.targets.item(span.start), self.targets.item(span.stop - 1)
        return slice(first, last + 1) if last - first == span.stop - span.start - 1 else self.targets[span]

    def entries_of(self, rows: np.ndarray, span: slice) -> tuple[np.ndarray, slice | np.ndarray]:
        """Return the index of these rows of the caller's data, in its columns for one source's span."""
        targets = self.targets_of(span)
        return rows if isinstance(targets, slice) else rows[:, None], targets

    @staticmethod
    def all_pairs(sources: int, columns: int, width: int = SLICE_WIDTH) -> list["SweepColumns"]:
        """Return batches of at most `width` that cover every pair of a source and a column."""
        return [
            SweepColumns(*np.divmod(np.arange(batch.start, batch.stop), columns))
            for batch in slices(sources * columns, width)
        ]

    @staticmethod
    def of_sources(sources: range) -> "SweepColumns":
        """Return one batch with a column for each of these sources, all for the caller's first."""
        return SweepColumns(np.array(sources), np.zeros(len(sources), dtype=int))

    @staticmethod
    def of_first_source(width: int) -> "SweepColumns":
        """Return one batch whose columns all belong to source 0."""
        return SweepColumns(np.zeros(width, dtype=int), np.arange(width))


class ForwardSolution:
    """This solves a model for one parameter, and keeps the states and matrices as far as the budget allows.

    Args:
        model: The model to solve.
        parameter: One primal vector.
        guess: Where the first step's nonlinear solves start, with one column for each source.
        on_state: Is called with the states of each step in turn.

    Attributes:
        data: The predicted data, on every rank.
        last: The states of the last step, with one column for each source. They outlast `close`.
        all_sources: The columns of such a block.
    """

    def __init__(
        self,
        model: PDEModel,
        parameter: Block,
        guess: Block | None = None,
        on_state: Callable[[Block], None] = lambda _: None,
    ) -> None:
        restore_interrupted()
        model.counts.evaluations += 1
        self.model = model
        self._fields, self._token = model.parameter.lift(parameter), object()
        self._cache: StepCache | None = StepCache(model.memory / 4)
        sources = range(len(model.sources))
        self.all_sources = SweepColumns.of_sources(sources)
        self._wanted = sources  # those whose states a step computes
        data = np.zeros((model.size, 1))
        try:
            first = self._advance(0, None) if model.initial_equation else guess
            slots = model.stored_states // len(sources) if model.needs_states else 0
            trajectory: Trajectory[Any] = Trajectory(first, model.steps, self._advance, max(slots, MIN_SLOTS))
            for step, states in trajectory.fill():
                if step or model.initial_equation:
                    self._observe(StepStates(step, None, states), data)
                    on_state(states)
        except BaseException:
            restore_interrupted()
            self.close()
            raise
        self.last: Block = states
        if not model.needs_states:  # sweeps then walk a trajectory that has None for each state
            trajectory = Trajectory(None, model.steps, lambda *_: None, model.steps + 1)
            list(trajectory.fill())
        self._trajectory: Trajectory[Any] | None = trajectory
        self.data = allreduce_sum(model.comm, data[:, 0])

    def close(self) -> None:
        """Hand the solvers back to their equations, and drop the states and the matrices."""
        if self._cache is not None:
            for owner, key, item in self._cache.drain():
                if isinstance(owner, Equation):
                    owner.give_back(key, item)
        self._cache = self._trajectory = None  # which also ends a cycle of references

    @property
    def cache(self) -> StepCache:
        return _unless_closed(self._cache)

    @property
    def trajectory(self) -> Trajectory[Any]:
        return _unless_closed(self._trajectory)

    @property
    def spare_states(self) -> int:
        """Return how many more states the budget allows."""
        held = len(self.trajectory) * len(self.model.sources) if self.model.needs_states else 0
        return max(self.model.stored_states - held, 0)

    def equation(self, step: int) -> Equation:
        """Return the equation that gives the state of this step."""
        initial = self.model.initial_equation
        return initial if initial and step == 0 else self.model.equation

    def terms(self, step: int, source: int) -> list[tuple[Term, Array | None]]:
        """Return the terms of this step's residual that have derivatives, each with the column that multiplies it.

        None stands for the column that only clears the Dirichlet rows, where the linearised solves do that too.
        """
        equation = self.equation(step)
        terms: list[tuple[Term, Array | None]] = [
            (block, block.weights) for block in equation.residual_blocks
        ]
        if not equation.has_parameter_dependent_bcs:
            terms[0] = equation.free_block, None
        loads = self.model.sources[source].varying_in(step)
        return terms + [(load, factor * equation.load_weights) for load, factor in loads]

    def states(self, step: int, old: Block | None, sources: range) -> Block | None:
        """Return the states of a step. If they were not kept, they are computed again for these `sources` alone."""
        self._wanted = sources
        return self.trajectory.state(step, old)

    def steps_backwards(self, last: int, sources: range) -> Iterator[StepStates]:
        """Yield the steps from `last` down to the first, with their `states` for these `sources` at least."""
        self._wanted = sources
        yield from map(StepStates._make, self.trajectory.backwards(last))
        if self.model.initial_equation:
            yield StepStates(0, None, self.trajectory.state(0, None))

    @contextmanager
    def assigned(self, current: StepStates, source: int) -> Iterator[None]:
        """Give the fields and constants in the model's forms their values for this step and source."""
        model = self.model
        if model.parameter.assigned_by is not self._token:
            model.parameter.assigned_by = None  # if this is interrupted, the fields are those of no solution
            for variable, block in self._fields.items():
                variable.assign(block)
            model.parameter.assigned_by = self._token
        if model.old_state and current.old is not None:
            model.old_state.assign(current.old[source])
        if current.new is not None:
            model.state.assign(current.new[source])
        by_time = model.time_grid.overrides(current.step) if model.time_grid else {}
        with overridden(by_time | model.sources[source].overrides):
            yield

    def assembled(self, current: StepStates, source: int, form: Assemblable) -> Any:
        """Return the form's matrix or vector at this step and source. Use it at once: it may be overwritten."""

        def build(recycled: Any) -> Any:
            with self.assigned(current, source):
                return form.assemble(recycled)

        return self.cache.get(form, self.model.dependencies.cache_key(form, current.step, source), build)

    def assembler(self, current: StepStates, source: int) -> Assembler:
        """Return `assembled` as a function of the form alone."""
        return partial(self.assembled, current, source)

    def solve_linearized(
        self, current: StepStates, columns: SweepColumns, loads: Block, *, transpose: bool = False
    ) -> Block:
        """Solve with the step's Jacobian in its state. Sources that share it are solved for in one block."""
        solve = partial(self.equation(current.step).solve_linearized, transpose=transpose)
        return Block.join([solve(solver, loads[span]) for solver, span in self._solvers(current, columns)])

    def _solvers(self, current: StepStates, columns: SweepColumns) -> Iterator[tuple[StateSolver, slice]]:
        """Yield each distinct factored Jacobian, with the span of its columns. It must be used at once."""
        jacobian = self.equation(current.step).state_jacobian
        key_of = partial(self.model.dependencies.cache_key, jacobian, current.step)
        for _, run in groupby(columns.by_source, lambda entry: key_of(entry[0])):
            sources, spans = zip(*run, strict=True)
            yield self._solver(current, sources[0]), slice(spans[0].start, spans[-1].stop)

    def _solver(self, current: StepStates, source: int) -> StateSolver:
        """Return the factored Jacobian of this step and source."""
        equation = self.equation(current.step)
        key = self.model.dependencies.cache_key(equation.state_jacobian, current.step, source)

        def build(recycled: StateSolver | None) -> StateSolver:
            solver = recycled or equation.borrow(key)
            with equation.kept_on_failure(key, solver), self.assigned(current, source):
                return equation.factor(solver)

        return self.cache.get(equation, key, build, lambda solver: solver.constrained.may_cache())

    def _advance(self, step: int, old: Block | None) -> Block:
        """Return the states of this step. Only the wanted sources' columns are set. A failure names its times."""
        current, wanted = StepStates(step, old, None), self._wanted
        try:
            if self.equation(step).is_linear:
                new = self._solve_linear_step(current, wanted)
            else:
                new = Block.join([self._solve_nonlinear_step(current, source) for source in wanted])
        except (SolveError, InputError) as error:
            if self.model.time_grid is None:
                raise
            kind = SolveError if isinstance(error, SolveError) else InputError
            raise kind(f"{self.model.time_grid.describe(step)}, {error}") from error
        if new.width == self.all_sources.width:
            return new
        states = np.empty((len(new.array), self.all_sources.width), order="F")
        states[:, wanted.start : wanted.stop] = new.array
        return new.like(states)

    def _solve_nonlinear_step(self, current: StepStates, source: int) -> Block:
        """Return one source's state."""
        model, equation = self.model, self.equation(current.step)
        grid, old_state = model.time_grid, model.old_state
        old = None if current.old is None else current.old[source]

        @contextmanager
        def shorter(share: float, before: Block) -> Iterator[None]:
            assert grid is not None and old_state is not None and old is not None
            old_state.assign(before)
            with overridden({grid.dt: share * grid.length(current.step)}):
                yield
            old_state.assign(old)

        has_length = grid is not None and grid.dt in equation.free_block.form.inputs
        with self.assigned(current, source):
            load = model.sources[source].load(current.step)
            sizes = partial(model.sources[source].term_sizes, current.step)
            return solve_or_rescue(
                equation, model.state_space, old, load, shorter if has_length else None, sizes
            )

    def _solve_linear_step(self, current: StepStates, wanted: range) -> Block:
        """Return the `wanted` sources' states of a linear step, by one Newton step from the boundary data."""
        model, equation, starts, residuals = self.model, self.equation(current.step), [], []
        sources = model.sources[wanted.start : wanted.stop]
        self._solver(current, wanted.start)  # the first factorisation settles the form's sign
        is_shared = current.old is None or not model.old_state or model.has_affine_steps
        is_shared = is_shared and not any(source.overrides for source in sources)
        for span in slices(
            len(wanted), len(wanted) if is_shared else 1
        ):  # each needs the weak form only once
            with self.assigned(current, wanted[span.start]):
                start = equation.with_boundary_data(None)
                residual = self._linear_residual(current, wanted[span], start)
                for column, source in enumerate(sources[span]):
                    own = residual if residual.width == 1 else residual[column]
                    starts.append(start)
                    residuals.append(equation.subtract_load(own, source.load(current.step)))

        def term_sizes(span: slice) -> Block:
            sizes = []
            for index, source, start in zip(wanted[span], sources[span], starts[span], strict=True):
                with self.assigned(current, index):
                    sizes.append(equation.term_sizes(start, partial(source.term_sizes, current.step)))
            return Block.join(sizes)

        steps = [
            equation.solve_for_residuals(
                solver,
                Block.join(residuals[span]),
                [source.name for source in sources[span]],
                partial(term_sizes, span),
            )
            for solver, span in self._solvers(current, SweepColumns.of_sources(wanted))
        ]
        return Block.join(starts) - Block.join(steps)

    def _linear_residual(self, current: StepStates, sources: range, start: Block) -> Block:
        """Return a linear step's residual at its boundary data: one for all these `sources`, or one for each.

        For affine steps, a product replaces the assembly.
        """
        model, equation, old, first = self.model, self.equation(current.step), current.old, sources.start
        if old is None or not (model.has_affine_steps and model.old_state and model.time_grid):
            return equation.residual(start)

        def from_zero_state(_: Block | None) -> Block:
            with self.assigned(StepStates(current.step, model.state_space.zeros(old.width), None), first):
                return equation.residual(start)

        constant = self.cache.get("residual", (model.time_grid.length(current.step), first), from_zero_state)
        jacobian = self.assembled(current, first, equation.free_block.jacobians[model.old_state])
        return constant + (jacobian @ old[first : sources.stop]) * equation.free_block.weights

    def _observe(self, current: StepStates, data: Array) -> None:
        """Add this rank's contribution to the data, from the states of this step."""
        for source, span in self.all_sources.by_source:
            if (selection := self.model.observation.at(current.step, source)) and current.new is not None:
                with self.assigned(current, source) if selection.functionals else nullcontext():
                    data[selection.rows] += selection.read(current.new[span])


def _unless_closed[T](held: T | None) -> T:
    if held is None:
        raise RuntimeError("this linearisation is closed")
    return held
