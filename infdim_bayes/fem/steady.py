"""Steady PDEs. The adjoint, the gradient and the Hessian all come from the user's one weak form."""

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import ufl
from dolfinx import fem

from ..core.model import DataOperator, Linearization, Model, Pullback
from ..errors import Array, InputError, whole_number
from ..linalg.blocks import Block
from ..linalg.solver import Counts, Solver
from ..linalg.sparse import SparseMatrix
from .equation import Equation
from .fields import FieldSpace
from .forms import MatrixForm, VectorForm, derivative, fix_quadrature
from .readings import PointReadings
from .sensors import Points


class SteadyPDE(Model):
    """The model that solves residual(u, m, v) = 0 for all v, and reads the state u at the sensors.

    Args:
        residual: Gives the weak form from the state, the parameter and the test function.
        state: The space of u: scalar, vector or mixed.
        parameter: The space of m, on the same mesh.
        observe: The sensors.
        bcs: Dirichlet conditions on u.
        quadrature_degree: For integrals that name none. By default, UFL's estimate for the residual.
        initial_guess: Where a nonlinear solve starts. By default, the boundary data extended inwards.
        petsc_options: For KSP, PC and SNES, without a prefix.
    """

    space: FieldSpace

    def __init__(
        self,
        residual: Callable[[Any, Any, Any], ufl.Form],
        *,
        state: fem.FunctionSpace,
        parameter: fem.FunctionSpace,
        observe: Points,
        bcs: Iterable[fem.DirichletBC] = (),
        quadrature_degree: int | None = None,
        initial_guess: Any = None,
        petsc_options: Mapping[str, Any] | None = None,
    ) -> None:
        self.states, self.space = FieldSpace(state, "state"), FieldSpace(parameter, "parameter")
        if state.mesh.ufl_domain() != parameter.mesh.ufl_domain():
            raise InputError("the state and the parameter must be on the same mesh")
        self.sensors = _steady_sensors(observe)
        self.readings = PointReadings(observe, self.states)
        self.size = len(observe)
        self.counts = Counts()
        self.guess = None if initial_guess is None else self.states.unwrap(initial_guess, "initial_guess")

        u, m, v = fem.Function(state, name="u"), fem.Function(parameter, name="m"), ufl.TestFunction(state)
        form = residual(u, m, v) if callable(residual) else None
        if not isinstance(form, ufl.Form) or form.arguments() != (v,):
            raise InputError(
                "residual must be a function of (u, m, v) that returns one UFL form, such as (...) * ufl.dx, "
                "with v in every term and no other test or trial function"
            )
        if quadrature_degree is not None:
            whole_number("quadrature_degree", quadrature_degree)
        form = fix_quadrature(form, quadrature_degree)
        self.equation = Equation(form, u, self.states, bcs, petsc_options, self.counts)
        self.derivatives = _Derivatives(self.equation.form, u, m, self.states, self.space)

    @property
    def is_linear(self) -> bool:
        """Whether the form is linear in the state, so that one linear solve gives it."""
        return self.equation.is_linear

    def at(self, parameter: Block, near: Linearization | None = None) -> "_SteadyPoint":
        self.counts.evaluations += 1
        is_warm = isinstance(near, _SteadyPoint) and not self.is_linear
        return _SteadyPoint(self, parameter, near.state if is_warm else self.guess)  # type: ignore[union-attr]

    def solve(self, parameter: Any) -> fem.Function:
        """The state u for a parameter m."""
        with self.at(self.space.unwrap(parameter, "the parameter")) as here:
            return self.states.wrap(here.state.array[:, 0], "state")


def _steady_sensors(observe: Points) -> Points:
    if not isinstance(observe, Points):
        raise InputError(f"observe must be Points, such as data.sensors, not a {type(observe).__name__}")
    for name in ("times", "sources"):
        if (column := getattr(observe, name)) is not None and np.ptp(column) > 0:
            raise InputError(f"the sensors have several {name}, which a steady model cannot tell apart")
    return observe


class _Derivatives:
    """The residual F's derivative in m, and those of the scalar p . F. Each is compiled at its first use."""

    def __init__(
        self, form: ufl.Form, u: fem.Function, m: fem.Function, states: FieldSpace, parameters: FieldSpace
    ) -> None:
        self._u, self._m, self._p = u, m, fem.Function(states.functions, name="p")
        self._states, self._parameters = states, parameters
        self._coupling = derivative(form, m, ufl.TrialFunction(parameters.functions))
        if self._coupling.empty():
            raise InputError("the weak form does not depend on the parameter m")
        self._scalar = ufl.action(form, self._p)
        self._by_m = derivative(self._scalar, m, ufl.TestFunction(parameters.functions))

    def load(self, parameter: Block, state: Block | None = None, adjoint: Block | None = None) -> None:
        """Set the fields in the forms. Points share them, so each loads its own before it assembles."""
        self._parameters.assign(self._m, parameter.expect(self._parameters, dual=False)[:, 0])
        for field, block in ((self._u, state), (self._p, adjoint)):
            if block is not None:
                self._states.assign(field, block.array[:, 0])

    @cached_property
    def coupling(self) -> MatrixForm:
        return MatrixForm(self._coupling, self._states, self._parameters)

    @cached_property
    def gradient(self) -> VectorForm:
        return VectorForm(self._by_m, self._parameters)

    @cached_property
    def second(self) -> list[MatrixForm | None]:
        """The blocks (u, u), (u, m) and (m, m), with None for those that vanish."""
        by_u = derivative(self._scalar, self._u, ufl.TestFunction(self._states.functions))
        blocks: list[MatrixForm | None] = []
        for first, rows, field, columns in (
            (by_u, self._states, self._u, self._states),
            (by_u, self._states, self._m, self._parameters),
            (self._by_m, self._parameters, self._m, self._parameters),
        ):
            form = derivative(first, field, ufl.TrialFunction(columns.functions))
            blocks.append(None if form.empty() else MatrixForm(form, rows, columns))
        return blocks


class _SteadyPoint(Linearization):
    def __init__(self, model: SteadyPDE, parameter: Block, guess: Block | None) -> None:
        self.model, self.parameter = model, parameter
        solver = model.equation.borrow()
        self._solver: Solver | None = solver
        self._is_factored = model.is_linear
        try:
            model.derivatives.load(parameter)
            self.state = model.equation.solve(solver, guess)
        except BaseException:
            self.close()
            raise
        self.value = model.readings(self.state)[:, 0]

    def close(self) -> None:
        if self._solver is not None:
            self.model.equation.give_back(self._solver)
            self._solver = None
            self.__dict__.pop("coupling", None)

    def invert(self, loads: Block, *, transpose: bool = False) -> Block:
        """Solve with the residual's derivative in u."""
        if self._solver is None:
            raise RuntimeError("this linearisation is closed")
        if not self._is_factored:
            self.model.derivatives.load(self.parameter)
            self.model.equation.factor(self._solver, self.state)
            self._is_factored = True
        return self.model.equation.invert(self._solver, loads, transpose=transpose)

    @cached_property
    def coupling(self) -> SparseMatrix:
        """The residual's derivative in m."""
        self.model.derivatives.load(self.parameter, self.state)
        return self.model.derivatives.coupling.assemble()

    def jacobian(self, directions: Block) -> Array:
        return -self.model.readings(self.invert(self.coupling @ directions))

    def adjoints(self, weights: Array) -> Block:
        return self.invert(self.model.readings.transpose(-weights), transpose=True)

    def transpose(self, weights: Array) -> Block:
        return self.coupling.transpose(self.adjoints(weights))

    def pull_back(self, weights: Array) -> Pullback:
        return _SteadyPullback(self, self.adjoints(weights[:, None]))


class _SteadyPullback(Pullback):
    def __init__(self, point: _SteadyPoint, adjoint: Block) -> None:
        self._point, self._adjoint = point, adjoint
        self.gradient = self._loaded().gradient.assemble()

    def _loaded(self) -> _Derivatives:
        derivatives = self._point.model.derivatives
        derivatives.load(self._point.parameter, self._point.state, self._adjoint)
        return derivatives

    @cached_property
    def _second(self) -> list[SparseMatrix | None]:
        return [form.assemble() if form else None for form in self._loaded().second]

    def hessian(self, directions: Block, outer: DataOperator) -> Block:
        point, readings = self._point, self._point.model.readings
        uu, um, mm = self._second
        changes = -point.invert(point.coupling @ directions)
        loads = readings.transpose(outer(readings(changes)))
        if uu:
            loads = loads + uu @ changes
        if um:
            loads = loads + um @ directions
        images = -point.coupling.transpose(point.invert(loads, transpose=True))
        if um:
            images = images + um.transpose(changes)
        return images + mm @ directions if mm else images
