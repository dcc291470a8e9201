"""The derivatives of a PDE model, by the discrete adjoint method: tangent and adjoint sweeps on blocks.

Step k solves R(u_k, u_k-1, m) = 0. With A, B and C the derivatives of R in those three:

    tangent    du_k = -A^-1 (B du_k-1 + C dm)
    adjoint    p_k = A^-T (what the sensors put on u_k - B' p_k+1),  and the gradient gains -C' p_k

A Hessian product is a tangent sweep, then a second-order adjoint sweep, whose loads also have the second
derivatives of -p_k . R. A load that depends on m is one more term of R.
"""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain

import numpy as np

from infdim_bayes.core.models.base import DataOperator, Linearization, Pullback
from infdim_bayes.core.models.revolve import Trajectory
from infdim_bayes.fem.forms import Assemblable, Variable
from infdim_bayes.fem.pde.forward import MIN_SLOTS, ForwardSolution, StepStates, SweepColumns
from infdim_bayes.fem.pde.observation import BlocksByVariable, DualTerms, Selection, hessian_terms
from infdim_bayes.fem.pde.sources import Term
from infdim_bayes.fem.pde.step_cache import StepCache
from infdim_bayes.linalg.blocks import SLICE_WIDTH, Block, slices
from infdim_bayes.linalg.sparse import SparseMatrix
from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.collectives import allreduce_sum

type StatesAndTangents = tuple[Block | None, Block | None]
"""These are a step's u, with a column for each source, and its du, with one for each column of the sweep."""
type WeightedReadings = list[tuple[slice, Selection, Array]]
"""This has each span of a sweep's columns whose state is read, with the selection and the weights of its data."""


class PDELinearization(Linearization):
    """This applies the derivatives of a PDE model at one forward `solution`, which it owns.

    Throughout, `dm` holds the directions as perturbations of the parameter's fields.
    """

    def __init__(self, solution: ForwardSolution) -> None:
        self.solution, self.model, self.value = solution, solution.model, solution.data

    def close(self) -> None:
        self.solution.close()

    def jacobian(self, directions: Block) -> Array:
        return self.tangent_sweeps(directions)[0]

    def transpose(self, weights: Array) -> Block:
        """Return J' times the weights. Only the sources and the steps that a column concerns are solved for."""
        model = self.model
        sources, targets, last_steps = model.observation.reach(weights)
        gradients = model.parameter.zero_duals(weights.shape[1])
        for batch in slices(len(sources)):
            columns = SweepColumns(sources[batch], targets[batch])
            sweep = AdjointSweep(self, columns, weights, gradients)
            for current in self.solution.steps_backwards(int(last_steps[batch].max()), columns.sources):
                sweep.step(current)
        return model.parameter.lift_transpose(gradients)

    def pull_back(self, weights: Array) -> Pullback:
        return _PDEPullback(self, weights[:, None])

    def gradient_and_adjoints(self, weights: Array) -> tuple[Block, dict[int, Block]]:
        """Return J' times one column of weights, and the adjoint states of every step, for all sources."""
        gradients = self.model.parameter.zero_duals(1)
        sweep = AdjointSweep(self, self.solution.all_sources, weights, gradients)
        steps = self.solution.steps_backwards(self.model.steps, self.solution.all_sources.sources)
        adjoints = {each.step: sweep.step(each) for each in steps}
        return self.model.parameter.lift_transpose(gradients), adjoints

    def solve_adjoint(
        self, current: StepStates, columns: SweepColumns, loads: Block, readings: WeightedReadings | None
    ) -> Block:
        """Return A^-T `loads`. If only the `readings` made the loads, they are given too."""
        return self.solution.solve_linearized(current, columns, loads, transpose=True)

    def tangent_sweeps(
        self, directions: Block, *, keep: bool = False
    ) -> tuple[Array, list[Trajectory[StatesAndTangents]]]:
        """Return J times the directions, and with `keep` the tangents of each batch of columns."""
        model, kept = self.model, []
        dm, data = model.parameter.lift(directions), np.zeros((model.size, directions.width))
        for columns in SweepColumns.all_pairs(len(model.sources), directions.width):
            tangents = self.tangents(columns, dm, model.steps + 1 if keep else 0)
            for step, (states, du) in tangents.fill():
                self.observe_tangents(StepStates(step, None, states), columns, dm, du, data)
            if keep:
                kept.append(tangents)
        return allreduce_sum(model.comm, data), kept

    def tangents(
        self, columns: SweepColumns, dm: BlocksByVariable, slots: int
    ) -> Trajectory[StatesAndTangents]:
        """Return the tangent sweep of these columns, as an unfilled trajectory that keeps so many steps."""

        def advance(step: int, before: StatesAndTangents) -> StatesAndTangents:
            old, du_old = before
            current = StepStates(step, old, self.solution.states(step, old, columns.sources))
            if step == 0 and not self.model.initial_equation:
                return current.new, None
            loads = self.tangent_loads(current, columns, dm, du_old)
            return current.new, self.solution.solve_linearized(current, columns, loads)

        return Trajectory(advance(0, (None, None)), self.model.steps, advance, slots)

    def tangent_loads(
        self, current: StepStates, columns: SweepColumns, dm: BlocksByVariable, du_old: Block | None
    ) -> Block:
        """Return -(B du_k-1 + C dm)."""
        spans = []
        for source, span in columns.by_source:
            perturbations, total = self.perturbations(columns, span, dm, du_old, None), None
            for residual, factors in self.solution.terms(current.step, source):
                for variable, form in residual.jacobians.items():
                    term = self.solution.assembled(current, source, form) @ perturbations[variable]
                    if factors is not None:
                        term.array *= factors
                    if total is None:
                        total = term
                    else:
                        total.array += term.array
            spans.append(total or self.model.state_space.zeros(span.stop - span.start, dual=True))
        loads = np.concatenate([each.array.T for each in spans]).T if len(spans) > 1 else spans[0].array
        return Block(self.model.state_space, np.negative(loads, out=loads), dual=True)

    def observe_tangents(
        self, current: StepStates, columns: SweepColumns, dm: BlocksByVariable, du: Block | None, data: Array
    ) -> None:
        """Add this rank's contribution to the perturbations of the `data`, from this step."""
        for source, span in columns.by_source:
            if selection := self.model.observation.at(current.step, source):
                perturbations = (
                    self.perturbations(columns, span, dm, None, du) if selection.functionals else {}
                )
                data[columns.entries_of(selection.rows, span)] += selection.tangent(
                    self.solution.assembler(current, source),
                    None if du is None else du[span],
                    perturbations,
                    span.stop - span.start,
                )

    def perturbations(
        self, columns: SweepColumns, span: slice, dm: BlocksByVariable, du_old: Block | None, du: Block | None
    ) -> BlocksByVariable:
        """Return the perturbations of all variables, for one source's `span` of the columns."""
        perturbations = {variable: block[columns.targets_of(span)] for variable, block in dm.items()}
        for variable, block in ((self.model.old_state, du_old), (self.model.state, du)):
            if variable and block is not None:
                perturbations[variable] = block[span]
        return perturbations


class AdjointSweep:
    """This solves for the adjoint states of one batch of columns. It must be given the steps from last to first.

    Args:
        linearization: The derivatives to use.
        columns: The batch.
        weights: The weights of the data, with the caller's columns; None if all are zero.
        gradients: The dual vectors of the parameter's fields, to which each step adds; None if they are not wanted.
        next_loads: What later steps have put on the state of the step that comes next. By default, zero.
    """

    def __init__(
        self,
        linearization: PDELinearization,
        columns: SweepColumns,
        weights: Array | None,
        gradients: BlocksByVariable | None,
        next_loads: Block | None = None,
    ) -> None:
        self._linearization, self._columns = linearization, columns
        self._weights, self._gradients = weights, gradients
        self.next_loads = next_loads

    def step(self, current: StepStates, extra: Callable[[int, slice], DualTerms] | None = None) -> Block:
        """Return the adjoint states of this step. `extra(source, span)` gives further terms of the loads."""
        solution, model, columns = self._linearization.solution, self._linearization.model, self._columns
        loads = self.next_loads or model.state_space.zeros(columns.width, dual=True)
        self.next_loads = model.state_space.zeros(columns.width, dual=True) if model.old_state else None

        def add(terms: Iterable[tuple[Variable, Block]], span: slice, operation: np.ufunc = np.add) -> None:
            for variable, block in terms:
                if variable is model.state:
                    _update(loads, span, operation, block)
                elif variable is model.old_state and self.next_loads:
                    _update(self.next_loads, span, operation, block)
                elif self._gradients:
                    _update(self._gradients[variable], columns.targets_of(span), operation, block)

        readings: WeightedReadings = []
        for source, span in columns.by_source:
            if self._weights is not None and (selection := model.observation.at(current.step, source)):
                weights = self._weights[columns.entries_of(selection.rows, span)]
                readings.append((span, selection, weights))
                selection.add_point_loads(weights, loads.array[:, span])
                for functional, own in selection.weighted_functionals(weights):
                    for variable, gradient in functional.gradients.items():
                        add([(variable, solution.assembled(current, source, gradient) @ own)], span)
            if extra:
                add(extra(source, span), span)
        adjoints = self._linearization.solve_adjoint(current, columns, loads, None if extra else readings)

        for source, span in columns.by_source:
            for residual, factors in solution.terms(current.step, source):
                for variable, form in residual.jacobians.items():
                    if self._gradients or variable is model.old_state:
                        multipliers = adjoints[span] if factors is None else adjoints[span] * factors
                        term = solution.assembled(current, source, form).transpose(multipliers)
                        add([(variable, term)], span, np.subtract)
        return adjoints


def _update(sums: Block, columns: slice | np.ndarray, operation: np.ufunc, term: Block) -> None:
    """Add the term to these columns or subtract it, in place."""
    part = sums.array[:, columns]
    operation(part, term.array, out=part)
    if not isinstance(columns, slice):
        sums.array[:, columns] = part


class _PDEPullback(Pullback):
    """This keeps the adjoint states if the budget allows, and otherwise solves for them again in each product."""

    def __init__(self, linearization: PDELinearization, weights: Array) -> None:
        self._linearization, self._solution, self._weights = linearization, linearization.solution, weights
        model = linearization.model
        self._states_per_sweep = (model.steps + 1) * len(model.sources)
        self._cache = StepCache(model.memory / 4)
        self._adjoints: dict[int, Block] | None = None
        if self._states_per_sweep <= self._solution.spare_states:
            self.gradient, self._adjoints = linearization.gradient_and_adjoints(weights)
        else:
            self.gradient = linearization.transpose(weights)

    def hessian(self, directions: Block, outer: DataOperator) -> Block:
        linearization, model = self._linearization, self._linearization.model
        if not self._has_second_derivatives():
            return linearization.transpose(outer(linearization.jacobian(directions)))

        spare = self._solution.spare_states - (0 if self._adjoints is None else self._states_per_sweep)
        keep = self._states_per_sweep * directions.width <= spare
        data, kept = linearization.tangent_sweeps(directions, keep=keep)
        weights, dm = outer(data), model.parameter.lift(directions)
        products = model.parameter.zero_duals(directions.width)
        # A batch whose tangents are computed again is narrow enough to have about 16 checkpoints, by judgement.
        width = SLICE_WIDTH if kept else int(np.clip(spare // 16, 1, SLICE_WIDTH))
        for index, columns in enumerate(SweepColumns.all_pairs(len(model.sources), directions.width, width)):
            if kept:
                tangents = kept[index]
            else:
                tangents = linearization.tangents(
                    columns, dm, max(spare // (width + len(model.sources)), MIN_SLOTS)
                )
                for _ in tangents.fill():
                    pass
            self._second_order_sweep(
                tangents, columns, dm, AdjointSweep(linearization, columns, weights, products)
            )
        return model.parameter.lift_transpose(products)

    def _has_second_derivatives(self) -> bool:
        model = self._linearization.model
        residuals: list[Term] = [*self._solution.equation(0).residual_blocks, *model.equation.residual_blocks]
        residuals += [load for source in model.sources for load, _ in source.varying_loads]
        if any(residual.hessians for residual in residuals):
            return True
        return any(functional.hessians for _, functional in model.observation.receivers)

    def _second_order_sweep(
        self,
        tangents: Trajectory[StatesAndTangents],
        columns: SweepColumns,
        dm: BlocksByVariable,
        sweep: AdjointSweep,
    ) -> None:
        """Take `sweep` through all steps, with the second derivatives applied to the tangents as extra loads."""
        linearization, model = self._linearization, self._linearization.model
        first_order = AdjointSweep(
            linearization, SweepColumns.of_sources(columns.sources), self._weights, None
        )
        first = (
            columns.sources.start if self._adjoints is None else 0
        )  # the source of the first adjoint state

        def extra(
            current: StepStates,
            du_old: Block | None,
            du: Block | None,
            adjoints: Block,
            source: int,
            span: slice,
        ) -> DualTerms:
            perturbations = linearization.perturbations(columns, span, dm, du_old, du)
            return self._hessian_terms(current, source, adjoints[source - first], perturbations)

        initial = [(0, (None, None), tangents.state(0, (None, None)))] if model.initial_equation else []
        for step, (old, du_old), (new, du) in chain(tangents.backwards(model.steps), initial):
            current = StepStates(step, old, new)
            adjoints = first_order.step(current) if self._adjoints is None else self._adjoints[step]
            sweep.step(current, partial(extra, current, du_old, du, adjoints))

    def _hessian_terms(
        self,
        current: StepStates,
        source: int,
        adjoint: Block,
        perturbations: BlocksByVariable,
    ) -> DualTerms:
        """Yield the second derivatives of -p . R and of the weighted readings, applied to the perturbations."""
        solution = self._solution

        def assembled(residual: Term, factors: Array | None, form: Assemblable) -> SparseMatrix:
            def build(recycled: SparseMatrix | None) -> SparseMatrix:
                residual.multiplier.assign(-adjoint if factors is None else adjoint * -factors)
                with solution.assigned(current, source):
                    return form.assemble(recycled)

            return self._cache.get(form, (current.step, source), build)

        for residual, factors in solution.terms(current.step, source):
            yield from hessian_terms(residual.hessians, partial(assembled, residual, factors), perturbations)
        if (selection := solution.model.observation.at(current.step, source)) and selection.functionals:
            for functional, weight in selection.weighted_functionals(self._weights[selection.rows]):
                terms = hessian_terms(functional.hessians, solution.assembler(current, source), perturbations)
                for variable, term in terms:
                    yield variable, weight.item() * term
