"""The errors of each injection's readings, with their sizes estimated from the data's own redundancy.

Whatever the body, its voltages are linear in the currents. So what no transfer matrix explains is error, and restricted
maximum likelihood (Patterson and Thompson, 1971) gives the variances, by MacKay's fixed-point iteration.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.linalg

from infdim_bayes.extend import Array
from infdim_bayes.physics.impedance.forward import Survey

STEPS = 8
"""Further steps change the variances by less than their sampling error."""
LEAST_VARIANCE = 1e-3
"""No variance is less than this fraction of its first guess, so that data without noise have a regular covariance."""
PRIOR_FREEDOM = 3.0
"""Each variance's first guess counts as so many degrees of freedom. It rules where the data have no redundancy."""


class Errors(NamedTuple):
    """A kind of error that is independent from injection to injection.

    Attributes:
        factors: For each injection, rows F of readings such that F' F is the first guess of the covariance.
        by_row: True if each of those rows has a variance of its own, as the channels have.
        by_injection: True if it grows with the factor that each injection has of its own.
    """

    factors: Array
    by_row: bool = False
    by_injection: bool = False


def whiteners(values: Array, survey: Survey, spread: float, kinds: Sequence[Errors]) -> Array:
    """Estimate the errors, and return for each injection the matrix that makes its readings' errors white.

    Args:
        values: The readings, of the shape (injections, patterns), with zeros where there is none.
        survey: How they follow from the unknown transfer matrix. Those that it lacks get zeros in the matrices.
        spread: The prior standard deviation of that matrix's entries.
        kinds: The errors, which together must have a regular covariance.
    """
    mask, counts = survey.mask, [kind.factors.shape[1] for kind in kinds]
    factors = np.concatenate([kind.factors for kind in kinds], axis=1) * mask[:, None]
    by_row = np.repeat([kind.by_row for kind in kinds], counts)
    by_injection = np.repeat([kind.by_injection for kind in kinds], counts)
    # A variance is a product of three factors. In each table, equal numbers share one, and 0 stands for none.
    tables = np.broadcast_arrays(
        np.arange(1, len(kinds) + 1).repeat(counts),
        np.arange(1, len(by_row) + 1) * by_row,
        np.arange(1, len(mask) + 1)[:, None] * by_injection,
    )
    variances = np.ones((3, *factors.shape[:2]))

    def whitened() -> tuple[Array, Array]:
        scaled = np.sqrt(np.maximum(variances.prod(axis=0), LEAST_VARIANCE))[..., None] * factors
        covariances = scaled.mT @ scaled + np.eye(mask.shape[1]) * ~mask[:, None]
        whitening = np.linalg.inv(np.linalg.cholesky(covariances)) * mask[:, None]
        return whitening, scaled @ whitening.mT

    for _ in range(STEPS):
        whitening, errors = whitened()
        residuals, leverages = _fit(
            _each_times(whitening, values), survey.currents, spread * whitening @ survey.patterns.T
        )
        squares = _each_times(errors, residuals) ** 2
        freedom = np.vecdot(errors - errors @ leverages, errors)
        for table, variance in zip(tables, variances, strict=True):
            found, expected = (np.bincount(table.ravel(), each.ravel())[table] for each in (squares, freedom))
            ratios = np.where(table, (found + PRIOR_FREEDOM / variance) / (expected + PRIOR_FREEDOM), 1.0)
            variance *= ratios
            squares /= ratios
    return whitened()[0]


def _fit(values: Array, currents: Array, patterns: Array) -> tuple[Array, Array]:
    """Return the residuals of the least-squares transfer matrix, and each injection's block of the hat matrix.

    The values and each injection's patterns are whitened, and the matrix has a standard normal prior.
    """
    count, width = len(currents), patterns.shape[2]
    pairs, size = currents[:, None] * currents, count * width
    normal = np.tensordot(pairs, patterns.mT @ patterns, 1).transpose(0, 2, 1, 3).reshape(size, size)
    covariance = scipy.linalg.cho_solve(scipy.linalg.cho_factor(normal + np.eye(size)), np.eye(size))
    transfer = (covariance @ (currents @ _each_times(patterns.mT, values)).ravel()).reshape(count, width)
    blocks = np.tensordot(pairs, covariance.reshape(count, width, count, width), ((0, 1), (0, 2)))
    return values - _each_times(patterns, currents.T @ transfer), patterns @ blocks @ patterns.mT


def _each_times(matrices: Array, vectors: Array) -> Array:
    return np.einsum("kij,kj->ki", matrices, vectors)
