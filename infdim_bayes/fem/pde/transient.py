"""Time-dependent PDEs, from the weak form of one step. Adjoints and Hessians are those of the discrete scheme."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product

import numpy as np
import ufl
from dolfinx import fem

from infdim_bayes.core.dates import TimesLike, TimeUnit
from infdim_bayes.core.distributions.base import Draws, ParameterLike
from infdim_bayes.core.models.base import Costs, Linearization
from infdim_bayes.core.sensors import Sensors
from infdim_bayes.fem.forms import ParameterSymbol
from infdim_bayes.fem.pde.adjoint import PDELinearization
from infdim_bayes.fem.pde.forward import MIN_SLOTS, ForwardSolution
from infdim_bayes.fem.pde.greens import TimeInvariantLinearization
from infdim_bayes.fem.pde.model import (
    DEFAULT_MEMORY,
    BoundaryConditions,
    InitialState,
    PDEModel,
    TimeStepping,
)
from infdim_bayes.fem.pde.parameter import ParameterSpaces
from infdim_bayes.fem.pde.sources import SourcesLike
from infdim_bayes.fem.pde.state.modes import NullspaceLike
from infdim_bayes.fem.pde.state.symbols import StateSpaces, StateSymbol, TestSymbol
from infdim_bayes.fem.pde.time_grid import Schedule
from infdim_bayes.linalg.blocks import Block
from infdim_bayes.linalg.solvers.petsc_options import PetscOptions
from infdim_bayes.linalg.solvers.selection import SolverChoice
from infdim_bayes.runtime.checks import whole_number

type StepResidual = Callable[
    [StateSymbol, StateSymbol, ParameterSymbol, TestSymbol, fem.Constant, fem.Constant], ufl.Form
]
"""This function gives the weak form of one time step from u, u_old, m, v, t and dt."""

BLOCK_SPEEDUP = 8
"""A row of the Jacobian is taken to be this much cheaper when all are made together: its sweep starts at its own
time, and a block shares each step's overhead. It is a round number, chosen by judgement."""


class TransientPDE(PDEModel):
    """This model solves step(u, u_old, m, v, t, dt) = 0 for all v in each step, and reads u at the sensors.

    A nonlinear step starts from the state before it. The derivatives are those of the discrete scheme, by the adjoint
    method. States beyond the budget are computed again, by binomial checkpointing (Griewank, 1992).

    Args:
        step: Gives one step's weak form. t is the step's end, and t and dt are UFL constants.
        state: The space of u: scalar, vector or mixed. Or a dict of spaces and `Scalars`, and then u, u_old and v
            are dicts.
        parameter: The space of m, on any mesh; `Scalars` or `Regions`; or a dict of those, and then m is a dict.
        times: The initial time, and then the end of each step: numbers, or with a `time_unit`, dates or durations.
        initial: The first state: a number, a `Function` or a UFL expression; or a function that gives one from m.
            For a state in parts, a dict of those.
        observe: Sensors with times. Between two steps, their readings are interpolated linearly.
        time_unit: The unit of t and dt, and so of the form's coefficients: "second", "minute", "hour", "day", "week",
            "year" (of 365.25 days), or a duration.
        start: The date at which t is 0. By default, the first of the `times`, if they are dates.
        bcs: Dirichlet conditions on u: DOLFINx's, and `Dirichlet` for values that depend on m or t.
        sources: The experiments, if there are several, as for `SteadyPDE`. A `Load` may have a history.
        nullspace: For a step whose operator is singular, as for `SteadyPDE`.
        schedule: For Constants and Functions in the form or the conditions, gives their value from the number t.
            Or a Series of values by their times, which is interpolated linearly.
        quadrature_degree: The degree for integrals that name none. By default, UFL's estimate for the step's form.
        solver: "direct", "iterative", or "auto", which chooses by the size and the kind of the operator.
        petsc_options: Options for KSP, PC and SNES, without a prefix.
        memory: The bytes on each rank for what is kept only to save work. States get half.
        stored_states: The most states to keep, if fewer than `memory` allows. It must be 4 at least.

    Attributes:
        times: The values of t, as an array.
        dates: The same as a `DatetimeIndex`, or None if the model has no dates.

    Raises:
        InputError: If the times do not increase or a sensor reads outside them, if there are dates or durations
            but no `time_unit`, and in the cases of `SteadyPDE`.
    """

    costs = Costs(block_speedup=BLOCK_SPEEDUP)

    def __init__(
        self,
        step: StepResidual,
        *,
        state: StateSpaces,
        parameter: ParameterSpaces,
        times: TimesLike,
        initial: InitialState,
        observe: Sensors | Sequence[Sensors],
        time_unit: TimeUnit | None = None,
        start: TimesLike | None = None,
        bcs: BoundaryConditions = (),
        sources: SourcesLike | None = None,
        nullspace: NullspaceLike | None = None,
        schedule: Schedule | None = None,
        quadrature_degree: int | None = None,
        solver: SolverChoice = "auto",
        petsc_options: PetscOptions | None = None,
        memory: float = DEFAULT_MEMORY,
        stored_states: int | None = None,
    ) -> None:
        if stored_states is not None:
            stored_states = whole_number("stored_states", stored_states, least=MIN_SLOTS)
        super().__init__(
            step,
            state=state,
            parameter=parameter,
            time_stepping=TimeStepping(times, initial, schedule, time_unit, start),
            observe=observe,
            bcs=bcs,
            sources=sources,
            nullspace=nullspace,
            quadrature_degree=quadrature_degree,
            solver=solver,
            petsc_options=petsc_options,
            memory=memory,
        )
        assert self.time_grid is not None
        self.times, self.dates = self.time_grid.times, self.time_grid.dates
        if stored_states is not None:
            self.stored_states = min(self.stored_states, stored_states)
        self._uses_time_invariance = self._is_time_invariant() and self._whole_jacobian_pays()
        if self._uses_time_invariance:
            speedup = BLOCK_SPEEDUP * self.size // self.observation.receiver_count
            self.costs = replace(self.costs, block_speedup=speedup)

    def _is_time_invariant(self) -> bool:
        """Return whether all steps and sources have the same first derivatives, and all sensors are points."""
        assert self.initial_equation is not None
        has_varying_loads = any(source.varying_loads for source in self.sources)
        if self.needs_states or self.observation.functionals or has_varying_loads:
            return False
        if any(map(self.dependencies.on_source, self.initial_equation.input_jacobians)):
            return False
        cases = list(product(range(1, self.steps + 1), range(min(len(self.sources), 2))))
        return all(
            len({self.dependencies.cache_key(form, step, source) for step, source in cases}) == 1
            for form in (self.equation.state_jacobian, *self.equation.input_jacobians)
        )

    def _whole_jacobian_pays(self) -> bool:
        """Return whether the receivers are read more than twice on average, and the Jacobian fits the budget."""
        nbytes = 8 * self.size * self.space.size / self.comm.size
        return 2 * self.observation.receiver_count < self.size and nbytes <= self.memory / 2

    def at(self, parameter: Block, near: Linearization | None = None) -> Linearization:
        """Take all steps, for all sources.

        Args:
            parameter: One primal vector of `space`.
            near: Is not used, since each step starts from the one before it.

        Returns:
            The predicted data, with their derivatives.

        Raises:
            SolveError: If a step's operator is singular, or a solver does not converge.
        """
        linearization = TimeInvariantLinearization if self._uses_time_invariance else PDELinearization
        return linearization(ForwardSolution(self, parameter))

    def solve(
        self, parameter: ParameterLike, *, source: int = 0
    ) -> Sequence[fem.Function | dict[str, fem.Function | np.ndarray]]:
        """Take all steps, and return their states.

        Args:
            parameter: The parameter m.
            source: The number of the source whose states are wanted, counted from 0.

        Returns:
            The states at all `times`, held in one array. Indexing makes a field, so all ranks must do it together.

        Raises:
            InputError: If the parameter does not fit the model, or there is no such source.
            SolveError: If a step's operator is singular, or a solver does not converge.
        """
        states: list[Block] = []
        self._require_source(source)
        block = self.space.unwrap(parameter, "the parameter")
        ForwardSolution(self, block, on_state=lambda new: states.append(new[[source]])).close()
        return Draws(Block(self.layout.shown, Block.join(states).array), "state")
