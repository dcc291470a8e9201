"""The predictive density of held-out data, for the model linearised at the MAP point of all data.

With N the noise's precision, times w, and C the posterior covariance of the predictions, the data's marginal
precision is Q = N - N C N. Given all other data, a fold T then has the precision Q_TT, and is off its mean by
Q_TT^-1 s_T, where s is the gradient of w Phi. So no fold needs an inversion of its own.
"""

from numbers import Integral
from typing import Any

import numpy as np

from ..core.likelihood import Misfit, Square
from ..errors import Array, InputError, SolveError, whole_number
from ..linalg.blocks import slices
from ..linalg.random import Key
from .laplace import LaplaceApproximation

type Folds = list[np.ndarray]
"""For each size of fold, the data's rows, with the shape (folds, size)."""


def fold_rows(folds: Any, size: int, seed: int) -> Folds:
    if folds is None:
        labels = np.arange(size)
    elif isinstance(folds, Integral):
        labels = Key(seed).generator().permutation(size) % whole_number("folds", folds, 2)
    elif np.shape(folds) != (size,):
        raise InputError(f"folds must be a number, or one label for each of the {size} data")
    else:
        labels = np.unique(np.asarray(folds).astype(str), return_inverse=True)[1]
    counts = np.bincount(labels)
    if len(counts) < 2:
        raise InputError("cross-validation needs two folds at least")
    order, firsts = np.argsort(labels, kind="stable"), np.cumsum(counts) - counts
    return [order[firsts[counts == count][:, None] + np.arange(count)] for count in np.unique(counts)]


def linearised(approximation: LaplaceApproximation) -> tuple[Array, Misfit, Array]:
    """The prediction at the MAP point, the misfit there, and a root of the predictions' posterior covariance."""
    posterior, gaussian = approximation.posterior, approximation.gaussian
    with posterior.at(gaussian.mean) as here:
        changes = np.empty((len(here.prediction), approximation.rank))
        for part in slices(approximation.rank):
            changes[:, part] = here.linearization.jacobian(posterior.prior.shift(gaussian.vectors[part]))
    return here.prediction, posterior.likelihood.at(here.prediction), changes / np.sqrt(1 + gaussian.values)


def held_out_log_density(approximation: LaplaceApproximation, folds: Folds, is_scaled: bool = True) -> float:
    """The sum over the folds. The noise in a prediction is the likelihood, to the power w if it `is_scaled`."""
    weight, likelihood = approximation.posterior.weight, approximation.posterior.likelihood
    prediction, phi, spread = linearised(approximation)
    slopes = weight * phi.gradient
    factor = weight * phi.fisher(spread)
    fitted = cost = 0.0
    noise = 1.0 if is_scaled else weight  # its variance, in units of the weighted likelihood's
    for rows in folds:
        roots = inverse_roots(phi.fisher, rows, len(slopes)) / np.sqrt(weight)
        if roots.ndim == 2:
            residuals, leverage = (roots * slopes[rows])[:, :, None], spread[rows] / roots[:, :, None]
        else:
            residuals, leverage = roots @ slopes[rows][:, :, None], roots @ factor[rows]
        log_root = np.log(roots if roots.ndim == 2 else roots.diagonal(0, 1, 2)).sum()
        fitted -= log_root + np.sum(residuals**2) / (2 * noise) + rows.size * np.log(2 * np.pi * noise) / 2
        if leverage.size:
            axes, singular, _ = np.linalg.svd(leverage, full_matrices=False)
            left = np.maximum(1 - singular**2, 1e-15)
            wider = 1 + singular**2 / (left * noise)
            squares = (axes.mT @ residuals)[:, :, 0] ** 2 / noise
            cost += np.sum(squares * (1 / (left**2 * wider) - 1) + np.log(wider)) / 2
    exact = likelihood.tempered_log_density(prediction, weight / noise)
    return float((fitted if exact is None else exact) - cost)


def inverse_roots(precision: Square, rows: np.ndarray, size: int) -> Array:
    """The inverse Cholesky factor of each fold's own block, or just its diagonal where the data are independent."""
    probes = np.column_stack([np.ones(size), Key(0).generator().uniform(1, 2, size)])
    diagonal, image = precision(probes).T
    try:
        if np.allclose(image, diagonal * probes[:, 1], rtol=1e-10, atol=0):
            if not diagonal.any():
                raise np.linalg.LinAlgError
            return np.maximum(diagonal[rows], 1e-30 * diagonal.max()) ** -0.5
        blocks = np.empty((rows.size, rows.shape[1]))
        for part in slices(rows.size, 256):
            numbers = np.arange(part.start, part.stop)
            units = np.zeros((size, len(numbers)))
            units[rows.ravel()[part], numbers - part.start] = 1.0
            blocks[part] = np.take_along_axis(precision(units).T, rows[numbers // rows.shape[1]], axis=1)
        return np.linalg.inv(np.linalg.cholesky(blocks.reshape(*rows.shape, -1)))
    except np.linalg.LinAlgError:
        raise SolveError(
            "the likelihood is flat in some datum, so that datum has no predictive density"
        ) from None
