"""A weak form with Dirichlet conditions: solving it for its state, and solving its linearisation."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import ufl
from dolfinx import fem
from mpi4py import MPI

from ..errors import InputError, SolveError
from ..linalg.blocks import Block
from ..linalg.options import collect_options
from ..linalg.solver import Counts, Solver
from .fields import FieldSpace
from .forms import MatrixForm, VectorForm, derivative, is_affine
from .newton import solve_nonlinear


class Equation:
    """form = 0 for the field `unknown`, at the present values of the form's other coefficients.

    Solvers are lent out and taken back, so that a matrix's pattern and symbolic analysis are made once.
    """

    def __init__(
        self,
        form: ufl.Form,
        unknown: fem.Function,
        space: FieldSpace,
        bcs: Iterable[fem.DirichletBC],
        petsc_options: Mapping[str, Any] | None,
        counts: Counts,
    ) -> None:
        self._unknown, self._space, self._counts = unknown, space, counts
        self._bcs = _checked_conditions(bcs, space)
        self._fixed = np.zeros(space.local_size, dtype=bool)
        for bc in self._bcs:
            dofs, owned = bc.dof_indices()
            self._fixed[dofs[:owned]] = True

        self._sign = fem.Constant(space.mesh, 1.0)  # set so that a negative definite operator gets Cholesky
        self.form = self._sign * form
        self.slope = derivative(self.form, unknown, ufl.TrialFunction(space.functions))
        if self.slope.empty():
            raise InputError("the weak form does not depend on the state u")
        self.is_linear = is_affine(self.form, self.slope, unknown)
        self._residual = VectorForm(self.form, space)
        self._operator = MatrixForm(self.slope, space, space, self._bcs)

        options = collect_options(petsc_options, "pde_")
        self._snes_options = {
            name: value for name, value in options.items() if name.startswith(("snes", "npc"))
        }
        self._ksp_options = {name: value for name, value in options.items() if name not in self._snes_options}
        self._idle: list[Solver] = []
        self._is_regular = False

    def borrow(self) -> Solver:
        if self._idle:
            return self._idle.pop()
        hint = "Is a boundary condition missing" + ("?" if self.is_linear else ", or an initial_guess?")
        return Solver(self._operator.allocate(), "the PDE's operator", self._ksp_options, self._counts, hint)

    def give_back(self, solver: Solver) -> None:
        self._idle = [solver]

    def solve(self, solver: Solver, guess: Block | None) -> Block:
        """The state. For a linear equation, `solver` is left with the operator's factorisation."""
        start = self._with_boundary_data(guess or self._space.zeros())
        if self.is_linear:
            self.factor(solver, start)
            return start - self.invert(solver, self._residual_at(start))
        if guess is None:
            start = self._extended(solver, start)
        return solve_nonlinear(
            self._residual_at, lambda state: self.factor(solver, state), solver, start, self._snes_options
        )

    def factor(self, solver: Solver, state: Block) -> None:
        """Make `solver` invert the form's derivative at `state`."""
        self._space.assign(self._unknown, state.array[:, 0])
        matrix = self._operator.assemble(solver.matrix)
        if self.is_linear and not self._is_regular:
            free = matrix.diagonal()[~self._fixed]
            if self._space.comm.allreduce(bool((free < 0).all()), MPI.LAND):
                self._sign.value = -self._sign.value
                self._operator.assemble(matrix)
        solver.factor(if_changed=not self.slope.coefficients())
        if not self._is_regular:
            solver.require_regular()
            self._is_regular = True

    def invert(self, solver: Solver, loads: Block, *, transpose: bool = False) -> Block:
        """Solve the linearised equation, with zero Dirichlet data. The loads' fixed rows are overwritten."""
        loads.array[self._fixed] = 0.0
        return solver.solve(loads, transpose=transpose)

    def _residual_at(self, state: Block) -> Block:
        self._space.assign(self._unknown, state.array[:, 0])
        residual = self._residual.assemble()
        residual.array[self._fixed] = 0.0
        return residual

    def _with_boundary_data(self, state: Block) -> Block:
        values = self._unknown.x.array
        values[: self._space.local_size] = state.array[:, 0]
        for bc in self._bcs:
            bc.set(values)
        state = state.like(values[: self._space.local_size].copy())
        if not state.is_finite():
            raise InputError("a Dirichlet condition has values that are not finite")
        return state

    def _extended(self, solver: Solver, boundary_data: Block) -> Block:
        """Extend the boundary data inwards by the equation linearised at zero, where that can be solved.

        The jump at the boundary would cost Newton's method more steps on each finer mesh.
        """
        if not self._space.comm.allreduce(bool(boundary_data.array.any()), MPI.LOR):
            return boundary_data
        try:
            self.factor(solver, self._space.zeros())
            loads = self._unconstrained.assemble() @ boundary_data
            return boundary_data - self.invert(solver, loads)
        except SolveError:
            return boundary_data

    @cached_property
    def _unconstrained(self) -> MatrixForm:
        return MatrixForm(self.slope, self._space, self._space)


def _checked_conditions(bcs: Iterable[fem.DirichletBC], space: FieldSpace) -> list[fem.DirichletBC]:
    conditions = [bcs] if isinstance(bcs, fem.DirichletBC) else list(bcs or ())
    for index, bc in enumerate(conditions):
        if not isinstance(bc, fem.DirichletBC):
            raise InputError(f"bcs[{index}] must come from fem.dirichletbc, but is a {type(bc).__name__}")
        if not space.functions._cpp_object.contains(bc.function_space):
            raise InputError(f"bcs[{index}] is not on the state's space object, or on a part of it")
    return conditions
