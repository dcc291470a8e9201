"""Nonlinear solves by PETSc's SNES, with the library's own linear solver inside."""

from collections.abc import Callable

from petsc4py import PETSc

from ..errors import InputError, SolveError
from ..linalg.blocks import Block
from ..linalg.options import Options, installed, petsc_message, reason_name
from ..linalg.solver import Solver

PREFIX = "infdim_bayes_nonlinear_"

# A start may be very bad or nearly exact, so a drop of the residual says little. A small Newton step does,
# and the error after it is about its square.
DEFAULTS = {"snes_stol": 1e-8, "snes_rtol": 1e-15, "snes_atol": 0.0, "snes_max_it": 100}


class _Inverse:
    """A solver as a PETSc preconditioner."""

    def __init__(self, solver: Solver) -> None:
        self._solver = solver

    def apply(self, _: PETSc.PC, load: PETSc.Vec, solution: PETSc.Vec) -> None:
        loads = Block(self._solver.matrix.rows, load.array_r.copy(), dual=True)
        solution.array_w[:] = self._solver.solve(loads).array[:, 0]


def solve_nonlinear(
    residual: Callable[[Block], Block],
    factor: Callable[[Block], None],
    solver: Solver,
    guess: Block,
    options: Options,
) -> Block:
    """Find a root of `residual`. `factor(state)` makes `solver` invert the Jacobian there."""

    def compute_residual(_: PETSc.SNES, state: PETSc.Vec, out: PETSc.Vec) -> None:
        out.array_w[:] = residual(guess.like(state.array_r)).array[:, 0]

    mat = solver.matrix.mat
    state, scratch = mat.createVecs()
    state.array_w[:] = guess.array[:, 0]
    snes = PETSc.SNES().create(mat.comm)
    try:
        snes.setOptionsPrefix(PREFIX)
        snes.setFunction(compute_residual, scratch)
        snes.setJacobian(lambda _, state, *matrices: factor(guess.like(state.array_r)), mat)
        snes.getKSP().setType("preonly")
        snes.getKSP().getPC().setType("python")
        snes.getKSP().getPC().setPythonContext(_Inverse(solver))
        with installed(DEFAULTS | options, PREFIX):
            snes.setFromOptions()
            snes.solve(None, state)
        if (reason := snes.getConvergedReason()) < 0:
            raise SolveError(
                f"the PDE's nonlinear solver ended with {reason_name(PETSc.SNES.ConvergedReason, reason)} after "
                f"{snes.getIterationNumber()} iterations. Pass an initial_guess nearer the solution, or watch "
                "it with petsc_options={'snes_monitor': None}"
            )
        return guess.like(state.array_r.copy())
    except PETSc.Error as error:
        if isinstance(error.__cause__, SolveError | InputError):
            raise error.__cause__ from None
        raise InputError(f"PETSc cannot run SNES with {options}: {petsc_message(error)}") from error
    finally:
        snes.destroy()
