"""Iterative refinement (Wilkinson, 1963): rounds of Krylov iterations, each from the residual in double precision."""

from dataclasses import dataclass

import numpy as np
from mpi4py import MPI

from infdim_bayes.linalg.solvers.multigrid.krylov import KrylovMethod
from infdim_bayes.linalg.solvers.multigrid.panels import Panel, add_panel, norms, to_panel
from infdim_bayes.linalg.solvers.multigrid.systems import ScaledSystem
from infdim_bayes.linalg.solvers.singularity import equilibration
from infdim_bayes.linalg.sparse import SparseMatrix
from infdim_bayes.runtime.checks import Array

REDUCTION = {4: 1e-4, 8: 1e-8}
"""One round reduces the error by this at most, by the bytes of a number. Rounding allows little more."""
MAX_DRIFT = 30
"""A round has stalled if it leaves so many times the error that its own recurrence showed."""
STALLED_RESIDUAL = 1e-11
"""A solve that rounding has stalled must leave a residual below this share of its terms. Sweeps that diverge, as they
do on waves, magnify rounding until it would explain any error."""
SPARE_ITERATIONS, ITERATIONS_PER_DIGIT = 80, 40
"""A solve is given up once it has taken the first number of iterations, and the second for each digit gained.
Diffusion takes about 1.5 for each digit, and Stokes flow about 5."""


@dataclass
class Refinement:
    """This solves with one `matrix`, by one Krylov `method` on its `scaled` system.

    The error of a column is measured by its preconditioned residual.

    Attributes:
        iterations: Those of the last solve.
    """

    matrix: SparseMatrix
    scaled: ScaledSystem
    method: KrylovMethod
    iterations: int = 0
    _attained: float | None = None
    """The true reduction by one round, in the first solve. Later solves leave it, so that their order is immaterial."""

    def solve(self, solutions: Array, loads: Array, rtol: float, limit: float) -> bool:
        """Solve for the columns of one panel, and return whether the method could within `limit` iterations.

        The last round's residual is not computed if an earlier round has shown that rounding allows its reduction.
        """
        system, order, _, column_scale, *_ = self.scaled
        solutions[:], self.iterations, has_stalled = 0.0, 0, False
        attained, is_first_solve = self._attained or 1.0, self._attained is None
        start, sizes, errors = self._preconditioned(loads)
        if not (np.isfinite(errors) & ((errors > 0) | (sizes == 0))).all():
            return False
        first, goals = errors, rtol * errors
        while (is_active := errors > goals).any():
            aims = np.where(is_active, np.maximum(goals, REDUCTION[start.itemsize] * errors), np.inf)
            if (iterate := self.method(system, start, aims / sizes)) is None:
                return False
            add_panel(iterate.solutions, order, column_scale, sizes, solutions.T)
            if errors is first:  # a poor preconditioner may overstate the solution's size
                goals = np.minimum(goals, 3 * rtol * sizes * norms(system.comm, iterate.solutions))
            self.iterations += max(iterate.iterations, 1)
            if self.iterations > limit:
                return False
            expected = np.maximum(sizes * iterate.errors, aims)
            if ((expected <= goals) & (goals >= 3 * attained * errors))[is_active].all():
                break

            residuals, before = self.matrix.multiply(solutions), errors
            start, sizes, errors = self._preconditioned(np.subtract(loads, residuals, out=residuals))
            if not np.isfinite(errors).all():
                return False
            attained = min(attained, float((errors / before)[is_active].max()))
            self._attained = attained if is_first_solve else self._attained
            if not (is_active := errors > goals).any():
                break
            digits = -np.log10((errors / first)[is_active].max())
            is_slow = self.iterations > SPARE_ITERATIONS + ITERATIONS_PER_DIGIT * digits
            if is_slow or (errors > np.minimum(MAX_DRIFT * expected, before))[is_active].any():
                share = self._share_of_terms(solutions, loads, residuals, errors)[is_active].max()
                if share <= (STALLED_RESIDUAL if has_stalled else 1e-14):
                    break
                if is_slow or has_stalled or start.dtype == np.float32 or share == np.inf:
                    return False
                # The rounding along a nearly null vector hides the other errors, which one more round removes.
                has_stalled = True
        solutions[self.scaled.fixed] = loads[self.scaled.fixed]
        return True

    def _preconditioned(self, residuals: Array) -> tuple[Panel, Array, Array]:
        """Return a stack of the scaled residuals and their images, their scales, and the errors that they show."""
        system, order, row_scale, _, dtype, _ = self.scaled
        stack, sizes = to_panel(system.comm, residuals, order, row_scale, dtype, spare=1)
        system.precondition(*stack)
        return stack, sizes, sizes * norms(system.comm, stack[1])

    def _share_of_terms(self, solutions: Array, loads: Array, residuals: Array, errors: Array) -> Array:
        """Return each residual over its terms, or infinity unless rounding explains the error (Skeel, 1979)."""
        terms = self.matrix.absolute().multiply(np.abs(solutions)) + np.abs(loads)
        scale, largest = equilibration(self.matrix), np.zeros((2, len(errors)))
        largest[:, : loads.shape[1]] = [
            np.abs(each / scale).max(axis=0, initial=0.0) for each in (residuals, terms)
        ]
        self.matrix.rows.comm.Allreduce(MPI.IN_PLACE, largest, MPI.MAX)
        is_rounding = errors <= np.nan_to_num(1e-15 * self._preconditioned(terms)[2], posinf=0.0)
        return np.where(is_rounding, largest[0] / largest[1], np.inf)
