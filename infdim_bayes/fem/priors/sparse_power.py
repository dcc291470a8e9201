"""A sparse matrix near a power of an elliptic operator, for preconditioners."""

import numpy as np
import scipy.sparse
from mpi4py import MPI
from petsc4py import PETSc

from infdim_bayes.linalg.sparse import SparseMatrix, mat_of_rows, scale_mat
from infdim_bayes.runtime.collectives import all_ranks, allreduce_sum


def sparse_power(stiffness: SparseMatrix, mass: SparseMatrix, power: float) -> PETSc.Mat:
    """Return a matrix near M (M^-1 A)^power, in which M is lumped. Collective.

    A fractional power is a sum of the whole ones on either side, for eigenvalues from 1 up. Its condition against the
    true one is at most the fourth root of the largest eigenvalue, times that which the lumping leaves.
    """
    space, diagonal = mass.rows, mass.diagonal()
    lumped = mass.multiply(np.ones((space.local_size, 1)))[:, 0]
    if not all_ranks(space.comm, (lumped >= diagonal).all()):  # as at the vertices of quadratic elements
        lumped = diagonal * np.divide(*allreduce_sum(space.comm, [lumped.sum(), diagonal.sum()]))
    numbers = mass.mat.getOwnershipRange()[0] + np.arange(space.local_size)
    rows = scipy.sparse.csr_array(
        (lumped, numbers, np.arange(len(lumped) + 1)), shape=(len(lumped), space.size)
    )
    whole = int(power + 1e-9)
    lower, operator = mat_of_rows(rows, space, space), scale_mat(stiffness.mat.copy(), 1 / lumped, 1.0)
    for _ in range(whole):
        lower = lower.matMult(operator)
    if (fraction := power - whole) < 1e-9:
        return lower
    largest = space.comm.allreduce((2 * stiffness.diagonal() / lumped).max(initial=1.0), MPI.MAX)
    crossing = largest ** (1 - fraction)  # the eigenvalue at which the two terms are equal
    upper = lower.matMult(operator)
    upper.axpy(crossing, lower, PETSc.Mat.Structure.SUBSET)
    upper.scale(crossing ** (fraction / 2 - 1))
    return upper
