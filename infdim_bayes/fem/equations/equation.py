"""A weak form with Dirichlet conditions: solving it for its state, and solving its linearisation."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import ufl
from dolfinx import fem
from mpi4py import MPI
from petsc4py import PETSc

from infdim_bayes.errors import InputError, SolveError
from infdim_bayes.fem.equations.nonlinear import NewtonSolver
from infdim_bayes.fem.equations.term_sizes import TermSizes
from infdim_bayes.fem.forms import Variable, is_affine
from infdim_bayes.fem.systems.block_forms import AnyMatrixForm, Rows, vector_form
from infdim_bayes.fem.systems.derivatives import hessians, jacobians
from infdim_bayes.linalg.blocks import Block
from infdim_bayes.linalg.counts import Counts
from infdim_bayes.linalg.solvers.backend import random_probe
from infdim_bayes.linalg.solvers.nullspace import Nullspace, NullspaceSolver
from infdim_bayes.linalg.solvers.petsc_options import Options
from infdim_bayes.linalg.solvers.selection import SolverChoice, SolverPolicy
from infdim_bayes.linalg.solvers.solver import Solver
from infdim_bayes.linalg.sparse import SparseMatrix, scale_mat
from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.collectives import all_ranks, allreduce_sum

SOLVES_PER_POINT = 10
"""About so many single solves take as long as those of one Newton step of the search. A matrix that never changes
serves ten such steps."""

_NONLINEAR_ADVICE = (
    ". In a nonlinear equation, a field may be free at the start only. A body under finite strain must turn until the "
    "torques balance, so give it nullspace='constant' in place of 'rigid'"
)


class FixedValues(NamedTuple):
    """This is a condition of DOLFINx's, with where the owned rows of its space are among the state's.

    `rows` has a row of them for the real part, and one for any imaginary part.
    """

    bc: fem.DirichletBC
    rows: np.ndarray

    def owned(self) -> tuple[np.ndarray, Array]:
        """Return the owned rows of the state that the condition sets, and their present values."""
        dofs, count = self.bc.dof_indices()
        values = np.zeros(dofs.max(initial=-1) + 1, complex if is_complex_bc(self.bc) else float)
        self.bc.set(values)
        parts = [values.real, values.imag][: len(self.rows)]
        return self.rows[:, dofs[:count]].ravel(), np.concatenate([part[dofs[:count]] for part in parts])


def is_complex_bc(bc: fem.DirichletBC) -> bool:
    """Return whether the values of DOLFINx's condition are complex."""
    return np.issubdtype(bc.g.dtype if hasattr(bc.g, "dtype") else bc.g.x.dtype, np.complexfloating)


type Condition = FixedValues | Rows
"""A Dirichlet condition is DOLFINx's, or a form with a diagonal Jacobian that replaces the rows on which it acts."""


class ResidualBlock:
    """This is one block of an equation's rows: `weights` times a form, with the weights zero on all other rows.

    Attributes:
        weights: A column with a factor for each owned row.
        form: The form.
        jacobians: Its derivatives in the equation's inputs, where they do not vanish.
        term_sizes: Estimates the size of its terms before they cancel.
    """

    def __init__(self, form: Rows, weights: Array, state: Variable, inputs: Sequence[Variable]) -> None:
        self.weights = weights[:, None]
        self.form = vector_form(form, state.space)
        self.jacobians = jacobians(form, state.space, inputs)
        self.term_sizes = TermSizes(form, state.space)
        self._rows, self._variables = form, [state, *inputs]

    @cached_property
    def multiplier(self) -> Variable:
        """Return the field that stands for the adjoint state in `hessians`."""
        return Variable(self._variables[0].space, "p")

    @cached_property
    def hessians(self) -> dict[tuple[Variable, Variable], AnyMatrixForm]:
        """Return the second derivatives of the Lagrangian: the form with `multiplier` as its test function."""
        terms = [ufl.action(form, self.multiplier.fields[index]) for index, form in self._rows.items()]
        return hessians(sum(terms[1:], terms[0]), self._variables) if terms else {}


@dataclass
class StateSolver:
    """This holds an equation's Jacobian in its state, factored.

    Attributes:
        constrained: The solver of the matrix whose Dirichlet rows and columns are those of the identity.
        unconstrained: The matrix without that change. It is kept only where Dirichlet values depend on an input.
    """

    constrained: Solver
    unconstrained: SparseMatrix | None

    @property
    def nbytes(self) -> float:
        return self.constrained.nbytes + (self.unconstrained.nbytes if self.unconstrained else 0)


class Equation:
    """This is the equation form = 0 for `state`, at the present values of all the form's other coefficients.

    Solvers are lent out and taken back, so that a matrix's pattern and symbolic analysis are made once.

    Args:
        form: The weak form.
        state: The unknown.
        inputs: The other variables in which derivatives are wanted: the state before the step, and the parameter's.
        conditions: The Dirichlet conditions. Later ones prevail.
        options: The user's PETSc options, for the linear and the nonlinear solver.
        counts: The tally to which solves and factorisations are added.
        choice: The user's `solver` argument.
        nullspace: For a singular equation, makes its nullspace from the mask of the owned rows without a condition.
        steps: The number of time steps that solve it.

    Attributes:
        policy: The choice of its linear solvers.
        state_jacobian: The form's derivative in the state.
        free_block: The rows that have no Dirichlet condition.
        residual_blocks: That block, and then one for each condition that is a form.
        input_jacobians: The derivatives of all blocks in all inputs.
    """

    def __init__(
        self,
        form: Rows,
        state: Variable,
        inputs: Sequence[Variable],
        conditions: Sequence[Condition],
        options: Options,
        counts: Counts,
        choice: SolverChoice = "auto",
        nullspace: Callable[[np.ndarray], Nullspace] | None = None,
        steps: int = 1,
    ) -> None:
        self._state, self._space = state, state.space
        # Set so that a negative definite operator gets Cholesky.
        self._sign = fem.Constant(state.space.mesh, 1.0)
        form = {index: self._sign * row for index, row in form.items()}
        if not (derivatives := jacobians(form, state.space, [state])):
            raise InputError("the weak form does not depend on the state u")
        self.state_jacobian = derivatives[state]
        self._has_constant_matrix = self.state_jacobian.inputs.isdisjoint(
            field for variable in (state, *inputs) for field in variable.fields
        )

        self._bcs = [bc for bc in conditions if isinstance(bc, FixedValues)]
        diagonals = [self._diagonal(condition) for condition in conditions]
        prevailing = np.full(self._space.local_size, -1)  # for each row, the number of its condition
        for index, diagonal in enumerate(diagonals):
            prevailing[diagonal != 0] = index
        self._free, self._fixed = prevailing < 0, np.flatnonzero(prevailing >= 0)
        self.free_block = ResidualBlock(form, self._free.astype(float), state, inputs)
        self.is_linear = is_affine(self.free_block.form, self.state_jacobian, state)
        self._nullspace = nullspace(self._free) if nullspace else None
        self._dirichlet_blocks: list[ResidualBlock] = []
        for index, (condition, diagonal) in enumerate(zip(conditions, diagonals, strict=True)):
            if not isinstance(condition, FixedValues):
                weights = np.divide(1.0, diagonal, out=np.zeros_like(diagonal), where=prevailing == index)
                self._dirichlet_blocks.append(ResidualBlock(condition, weights, state, inputs))
        self.residual_blocks = [self.free_block, *self._dirichlet_blocks]
        self.input_jacobians = [
            each for residual in self.residual_blocks for each in residual.jacobians.values()
        ]
        self.has_parameter_dependent_bcs = any(residual.jacobians for residual in self._dirichlet_blocks)

        self._snes_options = {
            name: value for name, value in options.items() if name.startswith(("snes", "npc"))
        }
        linear = {name: value for name, value in options.items() if name not in self._snes_options}
        hint = "Is a boundary condition missing" + ("?" if self.is_linear else ", or an initial_guess?")
        hint += (
            " Or does nullspace lack a field?"
            if nullspace
            else " If the solution is not unique, as for an insulated or a free body, pass nullspace='constant', "
            "'rigid' or a list of fields."
        )
        solves = SOLVES_PER_POINT * (10 if self._has_constant_matrix else steps if self.is_linear else 1)
        self.policy = SolverPolicy("the PDE's operator", linear, choice, hint, solves, counts)
        self._idle: dict[Hashable, StateSolver] = {}
        self._is_sign_settled = False

    def _diagonal(self, condition: Condition) -> Array:
        """Return a vector that is not zero on just those owned rows which the condition replaces."""
        if not isinstance(condition, FixedValues):
            diagonal = jacobians(condition, self._space, [self._state])[self._state].assemble().diagonal()
            largest = self._space.comm.allreduce(diagonal.max(initial=0.0), MPI.MAX)
            return np.where(diagonal > 1e-20 * largest, diagonal, 0.0)
        return np.bincount(condition.owned()[0], minlength=self._space.local_size).astype(float)

    def borrow(self, key: Hashable) -> StateSolver:
        """Lend out a solver: if possible, the one that was last used under `key`, whose factors may still hold."""
        if key in self._idle:
            return self._idle.pop(key)
        if self._idle and not self._has_constant_matrix:
            return self._idle.popitem()[1]
        matrix, nullspace = self.state_jacobian.allocate(), self._nullspace
        solver = NullspaceSolver(matrix, self.policy, nullspace) if nullspace else Solver(matrix, self.policy)
        return StateSolver(solver, None)

    def give_back(self, key: Hashable, solver: StateSolver) -> None:
        """Take back a solver that was last used under `key`."""
        self._idle[key] = solver

    @contextmanager
    def kept_on_failure(self, key: Hashable, solver: StateSolver) -> Iterator[None]:
        """Take `solver` back if a solve in the body fails.

        After any other exception, such as Ctrl-C, its matrix may be half assembled, and it is dropped.
        """
        try:
            yield
        except SolveError:
            self.give_back(key, solver)
            raise

    def factor(self, solver: StateSolver) -> StateSolver:
        """Assemble the Jacobian at the state's present value into `solver`, factor it, and return `solver`."""
        matrix = self.state_jacobian.assemble(solver.constrained.matrix)
        if self.is_linear and not self._is_sign_settled:
            is_negative = bool((matrix.diagonal()[self._free] < 0).all())
            if all_ranks(self._space.comm, is_negative):
                self._sign.value = -self._sign.value
                self.state_jacobian.assemble(matrix)
        if self.has_parameter_dependent_bcs:
            solver.unconstrained = self.state_jacobian.assemble(solver.unconstrained)
        mask = scale_mat(matrix.mat, self._free, self._free).createVecLeft()
        mask.array_w[:] = ~self._free
        matrix.mat.setDiagonal(mask, PETSc.InsertMode.ADD_VALUES)
        mask.destroy()
        if isinstance(solver.constrained, NullspaceSolver):
            solver.constrained.pin()
        else:
            solver.constrained.factor()
            solver.constrained.require_regular()
        self._is_sign_settled = True
        return solver

    def solve_linearized(self, solver: StateSolver, loads: Block, *, transpose: bool = False) -> Block:
        """Solve the linearised equation. Its Dirichlet rows are those of the identity. `loads` is overwritten."""
        fixed, matrix, nullspace = self._fixed, solver.unconstrained, self._nullspace
        if matrix is None:
            loads.array[fixed] = 0.0
            return solver.constrained.solve(loads, transpose=transpose)
        if transpose:
            solutions = solver.constrained.solve(loads * self.free_block.weights, transpose=True)
            remainder = loads - matrix.transpose(solutions)
            remainder = nullspace.orthogonal_transpose(remainder) if nullspace else remainder
            solutions.array[fixed] = remainder.array[fixed]
            return solutions
        lifting = self._space.zeros(loads.width)
        lifting.array[fixed] = loads.array[fixed]
        lifting = nullspace.orthogonal(lifting) if nullspace else lifting
        solutions = solver.constrained.solve((loads - matrix @ lifting) * self.free_block.weights)
        solutions.array[fixed] = 0.0
        return solutions + lifting

    def solve_for_residuals(
        self, solver: StateSolver, residuals: Block, names: list[str], term_sizes: Callable[[], Block]
    ) -> Block:
        """Return the Newton steps of a linear equation, for residuals at states that meet the Dirichlet conditions.

        `term_sizes` gives the size of the residuals' terms before they cancel.

        Raises:
            InputError: If the equation is singular, and one of the loads, which have these `names`, does not balance.
        """
        if not isinstance(bordered := solver.constrained, NullspaceSolver):
            return self.solve_linearized(solver, residuals)
        steps, multipliers = bordered.solve_with_multipliers(residuals)
        bordered.require_balance(residuals, steps, multipliers, names, term_sizes)
        return steps

    def residual(self, state: Block) -> Block:
        """Return the residual at a state that meets the Dirichlet conditions. It is zero on their rows."""
        self._state.assign(state)
        residual = self.free_block.form.assemble()
        residual.array[~self._free] = 0.0
        return residual

    def term_sizes(self, state: Block, of_load: Callable[[], Block] | None = None) -> Block:
        """Return the size of the residual's terms before they cancel, with those of a load."""
        self._state.assign(state)
        sizes = self.free_block.term_sizes()
        return (sizes + of_load() if of_load else sizes) * self.free_block.weights

    @property
    def load_weights(self) -> Array:
        """Return the column that, times a load, is added to the residual."""
        return -self._sign.value * self.free_block.weights

    def subtract_load(self, residual: Block, load: Block | None) -> Block:
        """Return `residual - load` on the rows without a Dirichlet condition.

        If a singular equation is nonlinear, the result is balanced, so that Newton's method can bring it to zero.
        """
        residual = self._loaded(residual, load)
        return self._nullspace.balanced(residual) if self._nullspace and not self.is_linear else residual

    def _loaded(self, residual: Block, load: Block | None) -> Block:
        return residual if load is None else residual + load * self.load_weights

    def with_boundary_data(self, state: Block | None) -> Block:
        """Return `state`, or zero, changed to meet the Dirichlet conditions and to be orthogonal to the nullspace."""
        result = self._space.zeros() if state is None else 1.0 * state
        for rows, values in map(FixedValues.owned, self._bcs):
            result.array[rows, 0] = values
        for residual in self._dirichlet_blocks:
            mine = residual.weights[:, 0] != 0
            self._state.assign(self._space.zeros())
            result.array[mine] = -(residual.weights * residual.form.assemble().array)[mine]
        if not result.is_finite():
            raise SolveError("a Dirichlet condition has values that are not finite")
        return (
            self._nullspace.orthogonal(result) if self._nullspace and self._nullspace.is_settled else result
        )

    def solve_nonlinear(
        self, guess: Block | None, load: Block | None, load_sizes: Callable[[], Block]
    ) -> Block:
        """Return the state by Newton's method, from `guess` or else from the boundary data extended inwards.

        `load_sizes` gives the size of the load's terms before they cancel.
        """
        solver = self.borrow(None)

        def factor(state: Block) -> None:
            self._state.assign(state)
            self.factor(solver)

        with self.kept_on_failure(None, solver):
            start = self.with_boundary_data(guess)
            start = self._extended(solver, start) if guess is None else start
            if self._nullspace and not self._nullspace.is_settled:
                self._settle_nullspace(solver, start)
            start = self._nullspace.orthogonal(start) if self._nullspace else start
            newton = NewtonSolver(
                lambda state: self.subtract_load(self.residual(state), load),
                factor,
                solver.constrained,
                self._space,
                self.term_sizes,
            )
            state = newton.solve(start, self._snes_options)
        self.give_back(None, solver)
        if self._nullspace and isinstance(bordered := solver.constrained, NullspaceSolver):
            multipliers = self._nullspace.modes.pair(self._loaded(self.residual(state), load))
            loads = bordered.unpinned_product(state) * self.free_block.weights
            bordered.require_balance(
                loads,
                state,
                multipliers,
                ["the load"],
                lambda: self.term_sizes(state, load_sizes),
                _NONLINEAR_ADVICE,
            )
        return state

    def _settle_nullspace(self, solver: StateSolver, start: Block) -> None:
        """Let the nullspace choose its modes, by the Jacobian at the start or, if that is degenerate, next to it."""
        try:
            self._state.assign(start)
            self.factor(solver)
        except SolveError:
            noise = 1e-6 * np.tanh(random_probe(self._space)) * self._free
            self._state.assign(start + start.like(noise * (1 + np.abs(start.array[:, 0]))))
            self.factor(solver)

    def _extended(self, solver: StateSolver, boundary_data: Block) -> Block:
        """Extend the boundary data inwards by the equation linearised at zero, or else by their average.

        The jump at the boundary would cost Newton's method more steps on each finer mesh.
        """
        if not self._space.comm.allreduce(bool(boundary_data.array.any()), MPI.LOR):
            return boundary_data
        self._state.assign(self._space.zeros())
        try:
            loads = (self.state_jacobian.assemble() @ boundary_data) * self.free_block.weights
            return boundary_data - self.factor(solver).constrained.solve(loads)
        except SolveError:
            fixed, labels = ~self._free, self._space.components
            sums, counts = (
                allreduce_sum(self._space.comm, np.bincount(labels, weights, self._space.component_count))
                for weights in (boundary_data.array[:, 0], fixed)
            )
            return boundary_data + boundary_data.like(self._free * (sums / np.maximum(counts, 1))[labels])
