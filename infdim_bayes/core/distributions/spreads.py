"""What a stated spread implies: the standard deviations, and the symmetric square root of a small covariance."""

import numpy as np
import scipy.linalg
import scipy.sparse
from petsc4py import PETSc

from infdim_bayes.errors import InputError
from infdim_bayes.linalg.covariance import LEAST_PIVOT, Spread, dense_cholesky
from infdim_bayes.linalg.solvers.multifrontal.numeric import Analysis, Factors
from infdim_bayes.linalg.spaces import ArraySpace
from infdim_bayes.linalg.sparse import SparseMatrix
from infdim_bayes.runtime.checks import Array


def standard_deviations(spread: Spread) -> Array:
    """Return those of a Gaussian with this spread. A large sparse precision gives them by selected inversion."""
    if spread.name != "precision" or spread.matrix is None:
        return spread.scales
    if not scipy.sparse.issparse(spread.matrix):
        return spread.scales * np.linalg.norm(_inverse_factor(spread), axis=0)
    csr, space = (
        ((spread.matrix + spread.matrix.T) / 2).tocsr().sorted_indices(),
        ArraySpace(spread.scales.shape),
    )
    arrays = csr.indptr.astype(PETSc.IntType), csr.indices.astype(PETSc.IntType), csr.data
    matrix = SparseMatrix(PETSc.Mat().createAIJ(csr.shape, csr=arrays, comm=PETSc.COMM_SELF), space, space)
    factors = Factors(Analysis(matrix), symmetric=True)
    if not factors.factor(matrix):
        raise InputError("precision must be positive definite")
    return spread.scales * np.sqrt(factors.covariance_diagonal(matrix))


class SymmetricRoot:
    """The root S C^(1/2) of a dense spread, for its standard deviations S and its correlation C, which may be singular.

    It does not depend on how the spread was stated, so neither do the draws of a seed.
    """

    def __init__(self, spread: Spread) -> None:
        self._std, self._rtol = standard_deviations(spread)[:, None], LEAST_PIVOT
        if spread.name == "precision":
            inverse, self._rtol = _inverse_factor(spread), 0.0
            _, lengths, axes = np.linalg.svd(inverse / np.linalg.norm(inverse, axis=0))
            vectors = axes.T
        else:
            values, vectors = np.linalg.eigh(spread.matrix)
            if values[0] < -1e-10 * values[-1]:
                raise InputError("covariance must be positive semidefinite, but has a negative eigenvalue")
            lengths = np.sqrt(values.clip(0.0))
        self._root = vectors * lengths @ vectors.T
        self.rank = int(np.sum(lengths > self._rtol * lengths.max()))

    def multiply(self, block: Array, transpose: bool = False) -> Array:
        """Apply the root or its transpose."""
        return self._root @ (self._std * block) if transpose else self._std * (self._root @ block)

    def solve(self, block: Array) -> Array:
        """Apply its inverse, in the least-squares sense."""
        return np.linalg.lstsq(self._root, block / self._std, self._rtol)[0]


def _inverse_factor(spread: Spread) -> Array:
    factor = dense_cholesky(spread.name, spread.matrix, np.arange(len(spread.scales)))
    return scipy.linalg.lapack.dtrtri(factor, lower=True)[0]
