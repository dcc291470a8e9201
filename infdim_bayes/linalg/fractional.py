"""A negative power of L = M^-1 A, by rational approximation, for symmetric A and M with L >= 1."""

from functools import cached_property

import numpy as np
from mpi4py import MPI
from scipy.optimize import brentq, nnls

from ..errors import Array
from .blocks import Block
from .sandwich import sandwich_diagonal
from .solver import Solver
from .sparse import SparseMatrix

SPACING = 2.0
"""Of the logarithms of the shifts. It makes the power good to 0.03 %, over the whole spectrum."""


class FractionalInverse:
    """`solve` applies L^-`power` M^-1: a sum of c (A + s M)^-1 for the fraction, and then whole powers of A^-1 M.

    Args:
        solver: For A.
        dim: That of the mesh, by which the eigenvalues crowd.
    """

    def __init__(self, solver: Solver, mass: SparseMatrix, power: float, dim: int) -> None:
        self._solver, self._mass, self._dim = solver, mass, dim
        self._whole = int(np.ceil(power - 1e-9)) - 1
        ratios = solver.matrix.diagonal() / mass.diagonal()
        self._top = (
            np.ceil(np.log(10 * mass.rows.comm.allreduce(ratios.max(initial=1.0), MPI.MAX)) / SPACING)
            * SPACING
        )
        self._spectrum = np.exp(np.linspace(0, self._top, 400))
        # The last shift gives a term that is nearly constant, as a small fraction's power is.
        shifts = np.exp([-np.inf, *np.arange(-1, self._top + 2, SPACING), self._top + 8])
        terms = self._spectrum[:, None] ** (power - self._whole) / (self._spectrum[:, None] + shifts)
        sizes = np.linalg.norm(terms, axis=0)
        weights = nnls(terms / sizes, np.ones(len(terms)))[0]
        self._shifts, self._weights = shifts[weights > 1e-6], (weights / sizes)[weights > 1e-6]

    def _matrix(self, shift: float) -> SparseMatrix:
        mat = self._solver.matrix.mat.copy()
        mat.axpy(shift, self._mass.mat, mat.Structure.SUBSET)
        return SparseMatrix(mat, self._mass.rows, self._mass.columns)

    def _shifted(self, shift: float) -> Solver:
        if not shift:
            return self._solver
        (solver := Solver(self._matrix(shift), self._solver.family)).factor()
        return solver

    @cached_property
    def _solvers(self) -> list[Solver]:
        return list(map(self._shifted, self._shifts))

    def _fraction(self, eigenvalues: Array | float) -> Array:
        return 1 / np.add.outer(eigenvalues, self._shifts) @ self._weights

    def solve(self, loads: Block) -> Block:
        result = loads.space.zeros(loads.width)
        for weight, solver in zip(self._weights, self._solvers, strict=True):
            result.array += weight * solver.solve(loads).array
        for _ in range(self._whole):
            result = self._solver.solve(self._mass @ result)
        return result

    def undo(self, values: Block, mass_solver: Solver) -> Block:
        """The z for which `solve`(M z) gives these values. The fraction's zeros lie between its poles."""
        for low, high in zip(self._shifts, self._shifts[1:], strict=False):
            ends = np.nextafter(low + 1e-100, high), np.nextafter(high, low)
            zero = brentq(lambda shift: self._fraction(-shift), *ends, xtol=1e-300, rtol=1e-15)
            values = self._shifted(zero).solve(self._matrix(high) @ values)
        for shift in [self._shifts[0]] + [0.0] * self._whole:
            values = mass_solver.solve(self._matrix(shift) @ values)
        return values * (1 / self._weights.sum())

    def variances(self) -> Array:
        """The diagonal of `solve` M `solve`. It is fitted by terms (L + s)^-2, whose diagonals are exact."""
        spectrum, near = self._spectrum[:, None], np.arange(-1.6, 2, 0.4 if self._whole else 0.8)
        shifts = np.exp(np.append(near, np.arange(2.4, self._top + 2.5, 1.2))) - 1
        target = (self._fraction(self._spectrum) / self._spectrum**self._whole) ** 2
        density = spectrum ** (self._dim / 2)
        terms = density / (spectrum + shifts) ** 2
        sizes = np.linalg.norm(terms, axis=0)
        weights = np.linalg.lstsq(terms / sizes, density[:, 0] * target, 1e-8)[0] / sizes
        return sum(
            c * sandwich_diagonal(self._shifted(s), self._mass) for c, s in zip(weights, shifts, strict=True)
        )
