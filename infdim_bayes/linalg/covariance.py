"""The ways to state a Gaussian's spread, and the square root of its covariance."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.linalg
import scipy.sparse
from numpy.typing import ArrayLike
from scipy.sparse.csgraph import connected_components
from scipy.sparse.linalg import splu, spsolve_triangular

from infdim_bayes.errors import InputError
from infdim_bayes.runtime.checks import Array, finite_array, row_name

type MatrixLike = ArrayLike | scipy.sparse.sparray | scipy.sparse.spmatrix
"""A dense or a SciPy sparse matrix; or its diagonal, as one number for all rows or as one for each."""

MAX_MADE_DENSE = 500
"""A sparse matrix with no more rows is treated as a dense one, whose eigenvalues then take under 0.1 s."""
LEAST_PIVOT = 1e-7
"""A matrix with a unit diagonal counts as singular if its Cholesky factor has a smaller diagonal entry."""


@dataclass(frozen=True, eq=False)
class Spread:
    """The covariance S R S, or S R^-1 S if a precision was given, for a diagonal S and an R with a unit diagonal.

    Attributes:
        name: The argument that stated it: "std", "covariance" or "precision".
        given: That argument, as an array or a sparse array.
        scales: The diagonal of S.
        matrix: R, which is sparse if a large sparse matrix was given, and None if it is the identity.
    """

    name: str
    given: Any
    scales: Array
    matrix: Any = None

    @staticmethod
    def of(owner: str, shape: tuple[int, ...], arguments: Mapping[str, Any], hint: str = "") -> "Spread":
        """Check the one of the `arguments` that is not None, for an array of this shape."""
        names, size = [name for name, each in arguments.items() if each is not None], int(np.prod(shape))
        if not names:
            raise InputError(f"{owner} needs a std, a covariance or a precision{hint}")
        if len(names) > 1:
            raise InputError(f"{owner} takes a {names[0]} or a {names[1]}, and not both")
        name, given = names[0], _numbers(names[0], arguments[names[0]])
        is_matrix = name != "std" and given.shape == (size, size)
        if not is_matrix and (scipy.sparse.issparse(given) or given.shape not in ((), shape)):
            forms = "one number, or one for each" + f", or a matrix of shape {(size, size)}" * (name != "std")
            raise InputError(
                f"{name} has shape {given.shape}, but {owner} has {size} value{'s' * (size != 1)}; give {forms}"
            )
        diagonal = given.diagonal() if is_matrix else np.broadcast_to(given.ravel(), size)
        if len(bad := np.flatnonzero(diagonal <= 0)):
            noun = "variances" if name == "covariance" else name
            raise InputError(f"{noun} must be positive, but is {diagonal[bad[0]]:g} in {row_name(bad[0])}")
        roots = diagonal if name == "std" else np.sqrt(diagonal)
        matrix = _with_unit_diagonal(name, given, roots) if is_matrix else None
        return Spread(name, given, 1 / roots if name == "precision" else roots, matrix)

    @property
    def is_coupled(self) -> np.ndarray:
        """Which rows are correlated with another."""
        if self.matrix is None:
            return np.zeros(len(self.scales), bool)
        return (self.matrix != 0).sum(axis=1) > 1


def _numbers(name: str, given: Any) -> Any:
    if not scipy.sparse.issparse(given):
        return finite_array(name, given)
    matrix = scipy.sparse.csr_array(given, copy=True)
    matrix.data = finite_array(f"the entries of {name}", matrix.data).copy()
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    return matrix


def _with_unit_diagonal(name: str, matrix: Any, roots: Array) -> Any:
    if (matrix != 0).sum() == len(roots):
        return None
    if scipy.sparse.issparse(matrix) and len(roots) <= MAX_MADE_DENSE:
        matrix = matrix.toarray()
    scaled = matrix * (1 / roots) * (1 / roots)[:, None]
    if abs(scaled - scaled.T).max() > 1e-8:
        raise InputError(f"{name} must be symmetric")
    return scaled.tocsr() if scipy.sparse.issparse(scaled) else scaled


def dense_cholesky(name: str, matrix: Array, rows: np.ndarray) -> Array:
    """Return the lower Cholesky factor of these `rows` of the argument `name`, with a unit diagonal."""
    factor, failure = scipy.linalg.lapack.dpotrf(matrix, lower=True)
    weak = [failure - 1] if failure else np.flatnonzero(factor.diagonal() < LEAST_PIVOT)
    if len(weak):
        raise _indefinite(name, rows[weak[0]])
    return factor


def _indefinite(name: str, row: int | None) -> InputError:
    place = "" if row is None else f" at {row_name(row)}"
    remedy = "a little independent noise" if name == "covariance" else "a small positive number"
    return InputError(
        f"{name} must be positive definite, but is singular or indefinite{place}; add {remedy} to its diagonal"
    )


class GroupCholesky:
    """The lower Cholesky factor G of a spread's matrix R = G G'. Independent groups of rows are factored apart."""

    def __init__(self, spread: Spread) -> None:
        self._groups: list[tuple[np.ndarray, Array]] = []
        if spread.matrix is not None:
            matrix = scipy.sparse.csr_array(spread.matrix)
            labels = connected_components(matrix, directed=False)[1]
            for rows in np.split(np.argsort(labels, kind="stable"), np.cumsum(np.bincount(labels))[:-1]):
                if len(rows) > 1:
                    self._groups.append(
                        (rows, dense_cholesky(spread.name, matrix[rows][:, rows].toarray(), rows))
                    )
        self.log_determinant = float(sum(np.log(factor.diagonal()).sum() for _, factor in self._groups))

    def multiply(self, block: Array, transpose: bool = False) -> Array:
        result = block.copy()
        for rows, factor in self._groups:
            result[rows] = (factor.T if transpose else factor) @ block[rows]
        return result

    def solve(self, block: Array, transpose: bool = False) -> Array:
        result = block.copy()
        for rows, factor in self._groups:
            result[rows] = scipy.linalg.solve_triangular(
                factor, block[rows], int(transpose), True, check_finite=False
            )
        return result


class SparseCholesky:
    """A factor G of a spread's sparse matrix R = G G', which is lower triangular in an order that keeps it sparse.

    It is SuperLU's, without pivoting, so that G itself is at hand and not only solves with R. Small independent groups
    of rows keep their order, and so have the factors of `GroupCholesky`.
    """

    def __init__(self, spread: Spread) -> None:
        largest_group = np.bincount(connected_components(spread.matrix, directed=False)[1]).max()
        order = "NATURAL" if largest_group <= MAX_MADE_DENSE else "MMD_AT_PLUS_A"
        try:
            factors = splu(spread.matrix.tocsc(), order, 0.0, options={"SymmetricMode": True})
        except RuntimeError:
            raise _indefinite(spread.name, None) from None
        self._places, self._order, pivots = (
            factors.perm_c.copy(),
            np.argsort(factors.perm_c),
            factors.U.diagonal(),
        )
        if len(
            weak := np.flatnonzero((pivots < LEAST_PIVOT**2) | (factors.perm_r != self._places)[self._order])
        ):
            raise _indefinite(spread.name, self._order[weak[0]])
        self._lower, self._roots = scipy.sparse.csc_array(factors.L), np.sqrt(pivots)[:, None]
        self._lower.sort_indices()
        self.log_determinant = float(np.log(self._roots).sum())

    def multiply(self, block: Array, transpose: bool = False) -> Array:
        block = block[self._order]
        return (self._roots * (self._lower.T @ block) if transpose else self._lower @ (self._roots * block))[
            self._places
        ]

    def solve(self, block: Array, transpose: bool = False) -> Array:
        block = block[self._order]
        if transpose:
            return spsolve_triangular(self._lower.T, block / self._roots, lower=False, unit_diagonal=True)[
                self._places
            ]
        return (spsolve_triangular(self._lower, block, unit_diagonal=True) / self._roots)[self._places]


class CovarianceRoot:
    """The square root K = S G of a spread's covariance K K', or K = S G'^-1 if a precision was given."""

    def __init__(self, spread: Spread) -> None:
        self._scales, self._is_precision = spread.scales[:, None], spread.name == "precision"
        self._factor = (
            SparseCholesky(spread) if scipy.sparse.issparse(spread.matrix) else GroupCholesky(spread)
        )
        sign = -1 if self._is_precision else 1
        self.log_determinant = float(np.log(spread.scales).sum()) + sign * self._factor.log_determinant

    def multiply(self, block: Array, transpose: bool = False) -> Array:
        """Apply K or its transpose."""
        apply = self._factor.solve if self._is_precision else self._factor.multiply
        if transpose:
            return apply(self._scales * block, not self._is_precision)
        return self._scales * apply(block, self._is_precision)

    def solve(self, block: Array, transpose: bool = False) -> Array:
        """Apply the inverse of K or of its transpose."""
        apply = self._factor.multiply if self._is_precision else self._factor.solve
        if transpose:
            return apply(block, not self._is_precision) / self._scales
        return apply(block / self._scales, self._is_precision)
