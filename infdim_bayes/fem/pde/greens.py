"""Derivatives of PDE models in which one adjoint solution for each receiver serves all sources and all times."""

from collections.abc import Iterator

import numpy as np

from infdim_bayes.fem.pde.adjoint import AdjointSweep, PDELinearization, WeightedReadings
from infdim_bayes.fem.pde.forward import ForwardSolution, StepStates, SweepColumns
from infdim_bayes.linalg.blocks import Block, slices
from infdim_bayes.linalg.solvers.tolerance import current_tolerance, solve_tolerance
from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.collectives import allreduce_sum

GREENS_RTOL = 1e-9
"""Green's functions are as accurate as the search's gradients, since they outlast the product that asks for them."""


class ReciprocalLinearization(PDELinearization):
    """This uses reciprocity, for sources that share the operator: one Green's function of each receiver serves all.

    The Green's functions are computed once the solves that they would have saved are as many as they cost.
    """

    def __init__(self, solution: ForwardSolution) -> None:
        super().__init__(solution)
        self._greens: Block | None = None
        self._avoidable_solves = 0
        self._only_step = StepStates(1, None, solution.last)

    def close(self) -> None:
        super().close()
        self._greens = None

    def prepare_jacobian(self) -> None:
        self._greens_for(self.model.size)

    def _greens_for(self, solves: int) -> Block | None:
        """Return A^-T times the receivers, or None if it is still cheaper to do so many `solves`."""
        model, step, count = self.model, self._only_step, self.model.observation.receiver_count
        self._avoidable_solves += solves
        if self._greens is None and self._avoidable_solves >= count:
            greens = model.state_space.zeros(count)
            for numbers in slices(count):
                loads = model.observation.loads_of(numbers, self.solution.assembler(step, 0))
                columns = SweepColumns.of_first_source(loads.width)
                with solve_tolerance(min(current_tolerance().rtol, GREENS_RTOL)):
                    greens.array[:, numbers] = super().solve_adjoint(step, columns, loads, None).array
            self._greens = greens
        return self._greens

    def solve_adjoint(
        self, current: StepStates, columns: SweepColumns, loads: Block, readings: WeightedReadings | None
    ) -> Block:
        if not readings or (greens := self._greens_for(columns.width)) is None:
            return super().solve_adjoint(current, columns, loads, readings)
        greens, places = _columns_for(greens, [selection.receivers for _, selection, _ in readings])
        coefficients = np.zeros((greens.width, columns.width))
        for own, (span, selection, weights) in zip(places, readings, strict=True):
            np.add.at(coefficients[:, span], own, selection.weights[:, None] * weights)
        return greens @ coefficients

    def jacobian(self, directions: Block) -> Array:
        model, step, sources = self.model, self._only_step, len(self.model.sources)
        greens = self._greens_for(sources * directions.width)
        if greens is None:
            return super().jacobian(directions)
        dm, data = model.parameter.lift(directions), np.zeros((model.size, directions.width))
        for columns in SweepColumns.all_pairs(sources, directions.width):
            if model.observation.functionals:  # which may have m itself
                self.observe_tangents(step, columns, dm, None, data)
            read = [
                (span, each)
                for source, span in columns.by_source
                if (each := model.observation.at(1, source))
            ]
            if not read:
                continue
            own_greens, places = _columns_for(greens, [selection.receivers for _, selection in read])
            values = own_greens.array.T @ self.tangent_loads(step, columns, dm, None).array
            for own, (span, selection) in zip(places, read, strict=True):
                data[columns.entries_of(selection.rows, span)] += (
                    selection.weights[:, None] * values[own, span]
                )
        return allreduce_sum(model.comm, data)


def _columns_for(greens: Block, receivers: list[np.ndarray]) -> tuple[Block, list[np.ndarray]]:
    """Return the Green's functions that these lists of receivers need, and the places of each list among them.

    If they lie close together, those between them come too, which saves a copy.
    """
    distinct = np.unique(np.concatenate(receivers))
    first, last = distinct[0], distinct[-1]
    if last - first < 2 * len(distinct):
        return greens[first : last + 1], [each - first for each in receivers]
    return greens[distinct], [np.searchsorted(distinct, each) for each in receivers]


class TimeInvariantLinearization(PDELinearization):
    """This uses time invariance: a receiver's adjoint impulse response gives its rows of the Jacobian at all times."""

    def __init__(self, solution: ForwardSolution) -> None:
        super().__init__(solution)
        self._jacobian_rows: Block | None = None

    def close(self) -> None:
        super().close()
        self._jacobian_rows = None

    def jacobian(self, directions: Block) -> Array:
        rows = self._jacobian_rows
        return super().jacobian(directions) if rows is None else rows.pair(directions)

    def transpose(self, weights: Array) -> Block:
        rows = self._jacobian_rows
        if rows is None:
            return super().transpose(weights)
        used = np.flatnonzero(weights.any(axis=1))
        return rows[used] @ weights[used] if 2 * len(used) < len(weights) else rows @ weights

    def prepare_jacobian(self) -> None:
        if self._jacobian_rows is not None:
            return
        observation, rows = self.model.observation, self.model.space.zeros(self.model.size, dual=True)
        receivers = observation.readings.receivers
        for numbers in slices(observation.receiver_count):
            readings = observation.readings.chosen((numbers.start <= receivers) & (receivers < numbers.stop))
            loads = observation.loads_of(numbers, lambda form: form)  # points assemble nothing
            for step, gradients in self._impulse_responses(loads, set(readings.steps.tolist())):
                now = readings.chosen(readings.steps == step)
                rows.array[:, now.rows] += gradients.array[:, now.receivers - numbers.start] * now.weights
        self._jacobian_rows = rows

    def _impulse_responses(self, loads: Block, steps: set[int]) -> Iterator[tuple[int, Block]]:
        """Yield each of the `steps`, with the gradients at that step of the receivers that have these loads."""
        model, columns = self.model, SweepColumns.of_first_source(loads.width)
        gradients = model.parameter.zero_duals(loads.width)
        sweep = AdjointSweep(self, columns, None, gradients, loads)
        for step in range(max(steps, default=0) + 1):
            if step:
                sweep.step(StepStates(1, None, None))  # which stands for any step
            if step in steps:  # a copy of the sweep ends here, with the initial equation
                finished = {variable: 1.0 * block for variable, block in gradients.items()}
                ending = AdjointSweep(
                    self, columns, None, finished, sweep.next_loads and 1.0 * sweep.next_loads
                )
                ending.step(StepStates(0, None, None))
                yield step, model.parameter.lift_transpose(finished)
