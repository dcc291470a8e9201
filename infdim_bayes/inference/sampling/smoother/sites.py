"""Gaussian stand-ins for readings whose noise is not Gaussian, by expectation propagation (Minka 2001).

Each such reading gets the Gaussian factor, its *site*, that gives its prediction the same posterior mean and variance
as its own likelihood does. That is done on the linear fit, and needs no run of the model.
"""

import numpy as np
import scipy.linalg
from scipy.special import softmax

from infdim_bayes.core.likelihoods.model_error import Covariance
from infdim_bayes.inference.sampling.smoother.readings import Readings
from infdim_bayes.runtime.checks import Array

MAX_SWEEPS, DAMPING, TOLERANCE = 60, 0.5, 1e-3
"""All sites change at once, by this share, until no mean or spread moves by the tolerance, in standard deviations."""
LEAST_PRECISION = 1e-6
"""A site has this share of its cavity's precision at least. An outlier's would be negative."""
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(5)
_STEPS = np.array([-9.0, -6, -4, -2, 0, 2, 4, 6, 9])
_NEAR_READING = np.sinh(np.linspace(-12, 12, 25))


def gaussian_sites(readings: Readings, weight: float, mean: Array, prior: Covariance) -> tuple[Array, Array]:
    """Return a value and a precision for each datum, for decorrelated predictions with this Gaussian prior."""
    rows, root, own = readings.others, prior.root, prior.diagonal
    precisions, pulls = (
        np.full(len(mean), weight),
        np.zeros(len(mean)),
    )  # a pull is a value times its precision
    if not len(rows):
        return pulls, precisions
    precisions[rows] = np.minimum(weight, 1 / (1 + np.sum(root[rows] ** 2, axis=1) + own[rows]))
    pulls[rows] = precisions[rows] * mean[rows]
    if root.shape[1] > len(root):
        root = np.linalg.qr(root.T, mode="r").T
    for _ in range(MAX_SWEEPS):
        centres, variances = _cavities(rows, mean, Covariance(own, root), precisions, pulls)
        means, narrowed = _tilted_moments(readings, weight, centres, variances)
        new = np.maximum(1 / narrowed - 1 / variances, LEAST_PRECISION / variances)
        rises, moves = new - precisions[rows], new * means + (means - centres) / variances - pulls[rows]
        precisions[rows] += DAMPING * rises
        pulls[rows] += DAMPING * moves
        if np.hypot(rises * narrowed, (moves - rises * means) * np.sqrt(narrowed)).max() < TOLERANCE:
            break
    return pulls / precisions, precisions


def _cavities(
    rows: np.ndarray, mean: Array, prior: Covariance, precisions: Array, pulls: Array
) -> tuple[Array, Array]:
    """Return the mean and the variance of these rows' predictions, each given all sites but its own."""
    root, damping = prior.root, 1 + precisions * prior.diagonal
    precisions, pulls = precisions / damping, (pulls - precisions * mean) / damping
    stacked = np.vstack([np.sqrt(precisions)[:, None] * root, np.eye(root.shape[1])])
    images = scipy.linalg.solve_triangular(np.linalg.qr(stacked, mode="r"), root.T, trans="T")
    shifts, variances = images[:, rows].T @ (images @ pulls), np.sum(images[:, rows] ** 2, axis=0)
    shares = np.maximum(1 - precisions[rows] * variances, 1e-14)
    centres = mean[rows] + (shifts - variances * pulls[rows]) / shares
    return centres, np.maximum(variances / shares + prior.diagonal[rows], 1e-10)


def _tilted_moments(
    readings: Readings, weight: float, centres: Array, variances: Array
) -> tuple[Array, Array]:
    """Return the mean and the variance of each Gaussian times its reading's likelihood, by Gauss-Legendre rules.

    The panels resolve the Gaussian, the likelihood, and the Gaussian's product with standard normal noise.
    """
    centres, variances = centres[:, None], variances[:, None]
    gains = 1 + weight * variances
    near_reading = np.broadcast_to(_NEAR_READING / np.sqrt(weight), (len(centres), len(_NEAR_READING)))
    ends = [centres + np.sqrt(variances) * _STEPS, centres / gains + np.sqrt(variances / gains) * _STEPS]
    edges = np.sort(np.hstack([*ends, near_reading]), axis=1)
    halves = np.diff(edges)[..., None] / 2
    points = (edges[:, :-1, None] + halves * (1 + _NODES)).reshape(len(centres), -1)
    logs = np.log(np.maximum(halves * _WEIGHTS, 1e-300)).reshape(points.shape)
    masses = softmax(
        logs - (points - centres) ** 2 / (2 * variances) - weight * readings.terms(points), axis=1
    )
    means = np.sum(masses * points, axis=1)
    narrowed = np.sum(masses * (points - means[:, None]) ** 2, axis=1)
    return means, np.maximum(narrowed, 1e-6 * (variances / gains)[:, 0])
