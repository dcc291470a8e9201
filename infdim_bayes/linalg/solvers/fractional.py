"""A negative power of L = M^-1 A, by rational approximation, for symmetric A and M with L >= 1."""

from collections.abc import Iterable, Iterator
from functools import cached_property

import numpy as np
from mpi4py import MPI
from scipy.optimize import brentq, nnls

from infdim_bayes.linalg.blocks import Block
from infdim_bayes.linalg.solvers.multifrontal.selected_inverse import Terms, covariance_diagonal
from infdim_bayes.linalg.solvers.selection import SolverPolicy
from infdim_bayes.linalg.solvers.solver import Solver
from infdim_bayes.linalg.sparse import SparseMatrix
from infdim_bayes.runtime.checks import Array

LOG_SHIFT_SPACING = 2.0
"""The logarithms of the shifts are this far apart. That makes the power good to 0.03 %, over the whole spectrum."""

NEAR_ONE = 3.0
"""Up to this lowest eigenvalue, the rough fit of the variances needs no check. It is passed only by correlation
lengths that exceed the domain."""

MASS_LIKE = 0.1
"""From this fraction of the largest ratio of the diagonals of A and M on, a shift leaves a matrix that is as well
conditioned as a mass matrix, and Jacobi's preconditioner serves. Multigrid finds no coarse level from about 0.8 on."""


class FractionalInverse:
    """This applies L^-`power` M^-1, by a rational approximation in partial fractions.

    The fractional part is a sum of c (A + s M)^-1, whose weights come from non-negative least squares. The rest is
    whole powers of A^-1 M.

    Args:
        solver: The solver for A.
        mass: The matrix M.
        power: The positive exponent.
        dim: The mesh's dimension, on which the density of the eigenvalues depends.
    """

    def __init__(self, solver: Solver, mass: SparseMatrix, power: float, dim: int) -> None:
        self._solver, self._mass, self._dim = solver, mass, dim
        self._whole_power = int(np.ceil(power - 1e-9)) - 1
        ratios = solver.matrix.diagonal() / mass.diagonal()
        self._largest_ratio = mass.rows.comm.allreduce(ratios.max(initial=1.0), MPI.MAX)
        self._log_top = np.ceil(np.log(10 * self._largest_ratio) / LOG_SHIFT_SPACING) * LOG_SHIFT_SPACING
        self._spectrum = np.exp(np.linspace(0, self._log_top, 400))
        # The last shift gives a term that is nearly constant, as a small fraction's power is.
        shifts = np.exp([-np.inf, *np.arange(-1, self._log_top + 2, LOG_SHIFT_SPACING), self._log_top + 8])
        terms = self._spectrum[:, None] ** (power - self._whole_power) / (self._spectrum[:, None] + shifts)
        sizes = np.linalg.norm(terms, axis=0)
        weights = nnls(terms / sizes, np.ones(len(terms)))[0]
        self._shifts, self._weights = shifts[weights > 1e-6], (weights / sizes)[weights > 1e-6]

    def _matrix(self, shift: float) -> SparseMatrix:
        """Return A + `shift` M."""
        mat = self._solver.matrix.mat.copy()
        mat.axpy(shift, self._mass.mat, mat.Structure.SUBSET)
        return SparseMatrix(mat, self._mass.rows, self._mass.columns)

    def _shifted(self, shift: float) -> Solver:
        """Return a solver for A + `shift` M, which is set up."""
        if not shift:
            return self._solver
        policy = self._solver.policy
        if shift >= MASS_LIKE * self._largest_ratio and policy.is_large(self._mass.rows):
            policy = SolverPolicy("the prior's shifted operator", {"ksp_type": "cg", "pc_type": "jacobi"})
        (solver := Solver(self._matrix(shift), policy)).factor()
        return solver

    @cached_property
    def _solvers(self) -> list[Solver]:
        return list(map(self._shifted, self._shifts))

    def _fraction(self, eigenvalues: Array | float) -> Array:
        """Return the rational approximation's values at these eigenvalues."""
        return 1 / np.add.outer(eigenvalues, self._shifts) @ self._weights

    def solve(self, loads: Block) -> Block:
        """Return L^-`power` M^-1 times dual vectors."""
        result = loads.space.zeros(loads.width)
        for weight, solver in zip(self._weights, self._solvers, strict=True):
            result.array += weight * solver.solve(loads).array
        for _ in range(self._whole_power):
            result = self._solver.solve(self._mass @ result)
        return result

    def undo(self, values: Block, steps: Iterable[tuple[Solver, SparseMatrix]]) -> Block:
        """Return the z for which `solve`(M z) gives these values, by the `undo_steps`."""
        for solver, matrix in steps:
            values = solver.solve(matrix @ values)
        return values * (1 / self._weights.sum())

    def undo_steps(self, mass_solver: Solver) -> Iterator[tuple[Solver, SparseMatrix]]:
        """Yield a solver and a matrix for each factor of the inverse. The fraction's zeros lie between its poles."""
        for low, high in zip(self._shifts, self._shifts[1:], strict=False):
            ends = np.nextafter(low + 1e-100, high), np.nextafter(high, low)
            zero = brentq(lambda shift: self._fraction(-shift), *ends, xtol=1e-300, rtol=1e-15)
            yield self._shifted(zero), self._matrix(high)
        for shift in [self._shifts[0]] + [0.0] * self._whole_power:
            yield mass_solver, self._matrix(shift)

    @cached_property
    def lowest(self) -> float:
        """Return a lower bound on the eigenvalues, by inverse iteration. It is a power of 1.25, whatever the ranks."""
        vector = Block(self._mass.columns, np.ones(self._mass.columns.local_size))
        for _ in range(8):
            loads = self._mass @ vector
            image = self._solver.solve(loads)
            quotient = image.pair(loads).item() / image.pair(self._mass @ image).item()
            vector = image * quotient
        return 1.25 ** np.floor(np.log(max(0.85 * quotient, 1.0)) / np.log(1.25))

    @cached_property
    def rough_terms(self) -> Terms:
        """Return the fit of `solve` M `solve` by terms (L + s)^-2, whose diagonals are exact.

        Where `lowest` is at most `NEAR_ONE`, the variances are good to 0.1 %.
        """
        near = np.arange(-1.6, 2, 0.4 if self._whole_power else 0.8)
        return self._fit(1.0, self._spectrum, np.append(near, np.arange(2.4, self._log_top + 2.5, 1.2)), 1e-8)

    @cached_property
    def terms(self) -> Terms:
        """Return a fit with twice the terms, from the lowest eigenvalue on.

        Its spacing was tuned against dense algebra in 1 to 3 dimensions, for smoothnesses from 0.25 to 4 and lengths
        from 0.1 to 1000 times the domain's. The variances were good to 2e-7, and mostly to 1e-8.
        """
        top = self._log_top - np.log(self.lowest)
        logs = np.append(np.arange(-1.6, 2.5, 0.3), np.arange(2.9, top + 3, 0.6))
        return self._fit(self.lowest, np.exp(np.linspace(0, top, 600)), logs, 1e-13)

    def _fit(self, unit: float, spectrum: Array, logs: Array, rcond: float) -> Terms:
        """Fit by least squares, weighted by the density of eigenvalues. The shifts are exp(`logs`) - 1 units."""
        shifts, density = np.exp(logs) - 1, spectrum[:, None] ** (self._dim / 2)
        target = (self._fraction(unit * spectrum) / (unit * spectrum) ** self._whole_power) ** 2
        terms = density / (spectrum[:, None] + shifts) ** 2
        sizes = np.linalg.norm(terms, axis=0)
        weights = np.linalg.lstsq(terms / sizes, density[:, 0] * target, rcond)[0] / sizes
        return list(zip(unit**2 * weights, unit * shifts, strict=True))

    def variances(self, terms: Terms) -> Array:
        """Return the diagonal of `solve` M `solve`, by one of its fits."""
        diagonals = (c * covariance_diagonal(self._shifted(s), self._mass) for c, s in terms)
        return sum(diagonals, np.zeros(self._mass.rows.local_size))
