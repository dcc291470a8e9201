"""Telling a singular matrix from a badly scaled one, by inverse iteration on the equilibrated matrix.

Solvers report success on many singular matrices, and a load in the range leaves no residual to show it. Pivots
do not tell either: with a high contrast, the rounding of the stiff rows is a pivot of ordinary size in the soft ones.
"""

from collections.abc import Callable

import numpy as np
from mpi4py import MPI

from infdim_bayes.linalg.solvers.tolerance import TIGHTEST, solve_tolerance
from infdim_bayes.linalg.sparse import SparseMatrix
from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.collectives import all_ranks, allreduce_sum

SUSPICIOUS_GROWTH = 1e8
"""A singular matrix with n rows magnifies a random load by 1e16 / sqrt(n) or so: at least 1e12, give or take the
load's chance component along the null vector, for which this leaves four digits."""
MAX_NULL_RESIDUAL = 3e-16
"""A vector is a null vector if its product with the matrix is this small a fraction of the product's terms. Singular
Laplace, elasticity, advection and Stokes operators, 120 in all, in 1 to 3 dimensions, left at most 1e-16."""


def sign_of_singularity(
    matrix: SparseMatrix, solve: Callable[[Array], Array], probe: Array, rtol: float
) -> str | None:
    """Return what shows that `matrix` is singular to working precision, or None if it is regular. Collective.

    A well-conditioned matrix costs one solve, and any other three. No test depends on the units of the unknowns
    or of the equations, or on the size of a penalty on the diagonal.

    Args:
        matrix: The matrix to test.
        solve: Applies the solver to a column of bare owned rows.
        probe: A standard normal number for each owned row.
        rtol: The accuracy of the first solve, if that is by multigrid.
    """
    comm, scale = matrix.rows.comm, equilibration(matrix)

    def norms(*duals: Array) -> Array:
        with np.errstate(over="ignore"):
            return np.sqrt(allreduce_sum(comm, [np.sum((dual / scale) ** 2) for dual in duals]))

    trial = scale * (2.0 + np.tanh(probe[:, None]))  # positive, since many null vectors are
    with solve_tolerance(rtol):
        solution = solve(trial)
    size, image, error = norms(trial, scale**2 * solution, matrix.multiply(solution) - trial)
    if image <= SUSPICIOUS_GROWTH * size and error <= 1e-3 * size:
        return None

    absolute = matrix.absolute()
    with solve_tolerance(TIGHTEST):
        solution = solve(trial)
        size, terms, error = norms(
            trial, absolute.multiply(np.abs(solution)), matrix.multiply(solution) - trial
        )
        if error > 0.01 * size + 1e-10 * terms:
            return f"a solve left a relative residual of {error / size:.2g}"
        # A second step leaves the eigenvector alone, and undoes growth that came only from the fields' units.
        direction = scale * solution
        load = scale * direction / (comm.allreduce(np.abs(direction).max(initial=0.0), MPI.MAX) or 1.0)
        solution = solve(load)
    size, terms = norms(load, absolute.multiply(np.abs(solution)))
    return (
        None if size > MAX_NULL_RESIDUAL * terms else "it takes a vector to zero, as far as rounding can tell"
    )


def equilibration(matrix: SparseMatrix) -> Array:
    """Return the column s of Jacobi's scaling A / (s s'). Constraints, whose diagonal is zero, get their row's size."""
    scale = np.sqrt(np.abs(matrix.diagonal()))[:, None]
    if all_ranks(matrix.rows.comm, scale.all()):
        return scale
    constraints, inverses = (
        np.flatnonzero(scale == 0),
        np.divide(1.0, scale, out=np.zeros_like(scale), where=scale > 0),
    )
    sizes = matrix.absolute(constraints).multiply(inverses)
    scale[constraints] = np.where(sizes > 0, sizes, 1.0)
    return scale
