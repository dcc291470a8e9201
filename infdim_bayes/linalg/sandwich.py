"""The diagonal of A^-1 M A^-1, exactly, whichever method solves with A."""

import numpy as np

from ..errors import Array, SolveError
from ..parallel import together
from .multifrontal import Analysis, Factors
from .solver import Solver
from .sparse import SparseMatrix


def sandwich_diagonal(solver: Solver, mass: SparseMatrix) -> Array:
    """This rank's rows, for a symmetric positive definite A that is small enough to factor."""
    matrix, comm = solver.matrix, solver.matrix.rows.comm
    if isinstance(solver.backend, Factors) and solver.backend.symmetric:
        return solver.backend.sandwich_diagonal(mass)
    if (analysis := solver.family.analysed(matrix)).is_usable:
        return _from_scratch(analysis, matrix, mass)
    # The matrix is spread over so many ranks that the rows between them are most of the work.
    stiffness, whole, shares = matrix.on_first_rank(), mass.on_first_rank(), None
    with together(comm):
        if stiffness and whole:
            diagonal = _from_scratch(Analysis(stiffness), stiffness, whole)
            shares = np.split(diagonal, matrix.mat.getOwnershipRanges()[1:-1])
    return comm.scatter(shares)


def _from_scratch(analysis: Analysis, stiffness: SparseMatrix, mass: SparseMatrix) -> Array:
    factors = Factors(analysis, symmetric=True)
    if not factors.factor(stiffness):
        raise SolveError("the prior's operator is not positive definite")
    return factors.sandwich_diagonal(mass)
