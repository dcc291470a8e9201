"""Time-dependent PDEs, from the weak form of one step. Adjoints and Hessians are those of the discrete scheme."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import ufl
from dolfinx import fem
from numpy.typing import ArrayLike

from ..core.distribution import Draws
from ..core.model import Linearization
from ..errors import whole_number
from ..linalg.blocks import Block
from ..linalg.solver import Counts, Kind
from .clock import Clock
from .equation import Equation
from .forms import Variable
from .nodal import Dirichlet, assignment, call
from .pde import MEMORY, PDEModel
from .sensors import Sensors
from .sweeps import PDEPoint


class TransientPDE(PDEModel):
    """The model that solves step(u, u_old, m, v, t, dt) = 0 for all v in each step, and reads u at the sensors.

    Args:
        step: Gives one step's weak form. t is the step's end, and t and dt are UFL constants.
        times: The initial time, and then the end of each step.
        initial: The first state: a number, a `Function` or a UFL expression; or a function that gives one from m.
        observe: Sensors with times. Between two steps the state is interpolated linearly.
        schedule: For Constants and Functions in the form or the conditions, gives their value from the time.
        memory: The bytes on each rank for what is kept only to save work. States get half.
        stored_states: The most states to keep, if fewer than that. The others are computed again when needed.

    The other arguments are as for `SteadyPDE`. A nonlinear step starts from the state before it.
    """

    block_gain = 8  # a row's sweep starts at its own time, and a block shares each step's overhead

    def __init__(
        self,
        step: Callable[..., ufl.Form],
        *,
        state: fem.FunctionSpace,
        parameter: Any,
        times: ArrayLike,
        initial: Any,
        observe: Sensors | Sequence[Sensors],
        bcs: Iterable[fem.DirichletBC | Dirichlet] = (),
        sources: Any = None,
        schedule: Mapping[Any, Callable[[float], Any]] | None = None,
        quadrature_degree: int | None = None,
        solver: Kind = "auto",
        petsc_options: Mapping[str, Any] | None = None,
        memory: float = MEMORY,
        stored_states: int | None = None,
    ) -> None:
        super().__init__(state, parameter, memory)
        if stored_states is not None:
            self.stored_states = min(
                self.stored_states, whole_number("stored_states", stored_states, least=4)
            )
        self.clock = clock = Clock(state.mesh, times, schedule)
        self.times = clock.times
        self.old = old = Variable(self.states, "u_old")

        m = self.parameter.argument
        if callable(initial) and not isinstance(initial, ufl.core.expr.Expr):
            initial = call(initial, "initial (for a function of x, pass a Function or a UFL expression)", m)
        form = assignment(self.state, initial, "initial", ufl.dx(state.mesh))
        projection = {"ksp_type": "cg", "pc_type": "jacobi", "ksp_rtol": 1e-14}
        self.start = Equation(form, self.state, self.parameter.variables, [], projection, Counts())
        self._define(
            "step",
            step,
            lambda v: (self.state.field, old.field, m, v, clock.t, clock.dt),
            observe=observe,
            bcs=bcs,
            sources=sources,
            quadrature_degree=quadrature_degree,
            solver=solver,
            petsc_options=petsc_options,
        )

    def at(self, parameter: Block, near: Linearization | None = None) -> PDEPoint:
        return PDEPoint(self, parameter)

    def solve(self, parameter: Any, *, source: int = 0) -> Sequence[fem.Function]:
        """The states at all `times`, held in one array. Indexing makes a field."""
        states: list[Block] = []
        self._require_source(source)
        block = self.space.unwrap(parameter, "the parameter")
        with PDEPoint(self, block, watch=lambda new: states.append(new[[source]])):
            return Draws(Block.join(states), "state")
