"""Cross-validation in closed form: the density of held-out data, for the model linearised at the MAP point of all data.

With N the noise's precision, times w, and C the posterior covariance of the predictions, the data's marginal
precision is Q = N - N C N. Given all other data, a fold T then has the precision Q_TT, and is off its mean by
Q_TT^-1 s_T, where s is the gradient of w Phi. So no fold needs an inversion of its own.

For a precise datum that subtraction leaves no digits. With N = R R', the eigenvalues L of the Hessian, and the
orthonormal images U of its eigenvectors in the whitened data, Q = R S S R' for S = I - U (I - (I + L)^-1/2) U'.
This square root needs only half of the digits.

A detection limit enters the other data's predictions by its Gaussian in the Laplace approximation. Held out, it has the
probability that a Gaussian reading lies on its side.
"""

from collections.abc import Iterator
from numbers import Integral
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from infdim_bayes.core.likelihoods.base import FactoredPSD
from infdim_bayes.core.likelihoods.measured import Limits, NormalNoise
from infdim_bayes.errors import InputError, SolveError
from infdim_bayes.inference.gaussian.laplace import LaplaceApproximation
from infdim_bayes.inference.validation.limit_chances import log_chance_of_positive, unseen_root
from infdim_bayes.linalg.blocks import slices
from infdim_bayes.linalg.random import Key
from infdim_bayes.runtime.checks import Array, whole_number

type Folds = list[np.ndarray]
"""For each size of fold, the data's rows, with the shape (folds, size)."""


def fold_rows(folds: int | ArrayLike | None, size: int, seed: int) -> Folds:
    """Return the data of each fold: one for each datum, or so many random folds, or one for each label."""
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


CANCELLATION = 1e-6
"""Where a subtraction leaves less than this fraction of the noise's precision, the square root is used.
Ten of the sixteen digits are then still left."""


class LinearisedData:
    """The data's joint distribution, for the model linearised at the MAP point. It costs a solve for each eigenpair.

    Attributes:
        covariance_root: A root of the predictions' posterior covariance C.
        factor: N times `covariance_root`, so that Q = N - `factor` `factor`'.
        misfit_gradient: The gradient of w Phi at the exact minimum of the linearised problem.
        limits: The detection limits, or None. Each costs one more solve.
        clearances: How far the mean of each limit's reading is on its side, in the data's units.
        clearance_root: A root of their posterior covariance. Its first columns go with those of `covariance_root`.
    """

    def __init__(self, approximation: LaplaceApproximation) -> None:
        posterior, gaussian = approximation.posterior, approximation.gaussian
        with posterior.at(gaussian.mean) as here:
            changes = np.empty((len(here.prediction), approximation.rank))
            for part in slices(approximation.rank):
                changes[:, part] = here.linearization.jacobian(posterior.prior.shift(gaussian.vectors[part]))
            self.limits: Limits | None = None
            if isinstance(noise := posterior.likelihood, NormalNoise) and noise.sides is not None:
                self.limits = noise.limits_at(here.prediction)
                unseen = unseen_root(here, gaussian.vectors, self.limits.rows)
        self.prediction, self.weight = here.prediction, posterior.weight
        self.phi = posterior.likelihood.at(self.prediction)
        self.covariance_root = changes / np.sqrt(1 + gaussian.values)
        self.misfit_gradient = self.weight * self.phi.gradient
        # Orthogonality to the stiff axes is what fixes the tiny entries of the others.
        self._axes, triangle = np.linalg.qr(here.in_noise_units(changes))
        self._axes *= np.sign(triangle.diagonal())
        self._values = gaussian.values
        images = np.sqrt(self.weight) * self.phi.fisher.root(self._axes)
        self.factor = images * np.sqrt(self._values / (1 + self._values))
        # The residual of a precise datum is below rounding. One Newton step recovers it from the prior's gradient.
        gradient = changes.T @ self.misfit_gradient + gaussian.vectors.pair(gaussian.mean_position)[:, 0]
        self.misfit_gradient = self.misfit_gradient - self.factor @ (gradient / np.sqrt(1 + self._values))
        if (limits := self.limits) is not None:
            seen = limits.sides[:, None] * limits.read(self.covariance_root)
            self.clearances = limits.margins * limits.scales - seen @ (gradient / np.sqrt(1 + self._values))
            self.clearance_root = np.hstack([seen, limits.sides[:, None] * unseen])

    def precision_root(self, rows: np.ndarray) -> Array:
        """Return a matrix whose Gram matrix is the block of Q on these rows."""
        units = np.zeros((len(self.prediction), len(rows)))
        units[rows, np.arange(len(rows))] = 1.0
        return self._shrink(np.sqrt(self.weight) * self.phi.fisher.root_transpose(units))

    def precision_column(self, row: int) -> Array:
        """Return one column of Q."""
        return (
            np.sqrt(self.weight)
            * self.phi.fisher.root(self._shrink(self.precision_root(np.array([row]))))[:, 0]
        )

    def _shrink(self, white: Array) -> Array:
        """Apply S."""
        return white - self._axes @ ((1 - (1 + self._values[:, None]) ** -0.5) * (self._axes.T @ white))


class _HeldOut(NamedTuple):
    """Folds of one size, each whitened by its own block of N. The first axis runs over the folds.

    Attributes:
        log_roots: For each row, the logarithm of the standard deviation by which it was whitened.
        residuals: The prediction less the data, as a column.
        leverage: A root of the posterior covariance of that.
        axes: Its left singular vectors.
        unexplained: One less the squares of its singular values.
    """

    log_roots: Array
    residuals: Array
    leverage: Array
    axes: Array
    unexplained: Array

    @staticmethod
    def of(model: LinearisedData, rows: np.ndarray) -> "_HeldOut":
        gradient = model.misfit_gradient[rows][:, :, None]
        roots = inverse_roots(model.phi.fisher, rows, len(model.prediction)) / np.sqrt(model.weight)
        if roots.ndim == 2:
            residuals, leverage = roots[:, :, None] * gradient, roots[:, :, None] * model.factor[rows]
        else:
            residuals, leverage = roots @ gradient, roots @ model.factor[rows]
        axes, singular, _ = np.linalg.svd(leverage, full_matrices=False)
        unexplained = 1 - singular**2
        for fold in np.flatnonzero((unexplained < CANCELLATION).any(axis=1)):
            root = model.precision_root(rows[fold])
            root = root * roots[fold] if roots.ndim == 2 else root @ roots[fold].T
            _, smallest, rotation = np.linalg.svd(root @ axes[fold], full_matrices=False)
            unexplained[fold], axes[fold] = smallest**2, axes[fold] @ rotation.T
        log_roots = np.log(roots if roots.ndim == 2 else roots.diagonal(0, 1, 2))
        return _HeldOut(log_roots, residuals, leverage, axes, unexplained)


def held_out_log_density(approximation: LaplaceApproximation, folds: Folds, is_scaled: bool = True) -> float:
    """Return the log predictive density of each fold given the other data, summed over the folds.

    The noise in a prediction is the likelihood, to the power w if it `is_scaled`.
    """
    weight, likelihood = approximation.posterior.weight, approximation.posterior.likelihood
    model = LinearisedData(approximation)
    in_sample = penalty = with_limits = 0.0
    noise = 1.0 if is_scaled else weight  # its variance, in units of the weighted likelihood's
    for rows, count in _by_limits(folds, model.limits):
        if count:
            with_limits += _log_density_with_limits(model, rows, count, noise)
            continue
        log_roots, residuals, _, axes, unexplained = _HeldOut.of(model, rows)
        in_sample -= (
            log_roots.sum() + np.sum(residuals**2) / (2 * noise) + rows.size * np.log(2 * np.pi * noise) / 2
        )
        # Holding a fold out widens its prediction, and moves that away from its data.
        inflation = 1 + (1 - unexplained) / (unexplained * noise)
        squares = (axes.mT @ residuals)[:, :, 0] ** 2 / noise
        penalty += np.sum(squares * (1 / (unexplained**2 * inflation) - 1) + np.log(inflation)) / 2
    exact = likelihood.tempered_log_density(model.prediction, weight / noise)
    return float((in_sample + with_limits if exact is None else exact) - penalty)


def _by_limits(folds: Folds, limits: Limits | None) -> Iterator[tuple[np.ndarray, int]]:
    """Yield folds of one size and with one number of limits, which come first in each, and that number."""
    for rows in folds:
        is_limit = np.isin(rows, () if limits is None else limits.rows)
        rows, counts = np.take_along_axis(rows, np.argsort(~is_limit, stable=True), 1), is_limit.sum(axis=1)
        for count in np.unique(counts):
            yield rows[counts == count], int(count)


def held_out_readings(
    model: LinearisedData, rows: np.ndarray, count: int, noise: float
) -> tuple[Array, Array, Array]:
    """Return the Gaussian of new readings in each fold given the other data. The first `count` rows are limits.

    Returns:
        Its mean, the lower Cholesky factor of its covariance, and the `log_roots` of the measured rows. Their whitened
        residuals come first in the Gaussian, and the clearances of the limits last.
    """
    assert model.limits is not None
    fold, places = _HeldOut.of(model, rows), np.searchsorted(model.limits.rows, rows[:, :count])
    measured, rank = rows.shape[1] - count, fold.leverage.shape[2]
    own = model.clearance_root[places]
    root = np.concatenate(
        [np.pad(fold.leverage[:, count:], [(0, 0), (0, 0), (0, own.shape[2] - rank)]), own], 1
    )
    gains = root[:, :, :rank] @ (fold.leverage.mT @ fold.axes) / np.sqrt(fold.unexplained)[:, None]
    shifts = gains @ (fold.axes.mT @ fold.residuals / np.sqrt(fold.unexplained)[:, :, None])
    means = np.hstack([fold.residuals[:, count:, 0], model.clearances[places]]) + shifts[:, :, 0]
    scales = np.hstack([np.ones((len(rows), measured)), model.limits.scales[places] / np.sqrt(model.weight)])
    of_noise = np.sqrt(noise) * scales[:, :, None] * np.eye(rows.shape[1])
    factors = np.linalg.qr(np.concatenate([root, gains, of_noise], 2).mT, "r").mT
    return means, factors * np.sign(factors.diagonal(0, 1, 2))[:, None], fold.log_roots[:, count:]


def _log_density_with_limits(model: LinearisedData, rows: np.ndarray, count: int, noise: float) -> float:
    """Return the log density of these folds' measured rows, plus the log chance of their limits given those."""
    means, factors, log_roots = held_out_readings(model, rows, count, noise)
    first = rows.shape[1] - count
    errors = np.linalg.solve(factors[:, :first, :first], means[:, :first, None])
    logs = log_roots + np.log(np.sqrt(2 * np.pi) * factors.diagonal(0, 1, 2)[:, :first])
    clearances = means[:, first:] - (factors[:, first:, :first] @ errors)[:, :, 0]
    chance = sum(map(log_chance_of_positive, clearances, factors[:, first:, first:]))
    return float(chance - logs.sum() - np.sum(errors**2) / 2)


def inverse_roots(precision: FactoredPSD, rows: np.ndarray, size: int) -> Array:
    """Return the inverse Cholesky factor of each fold's own block of the noise's precision.

    For independent data only the diagonals are returned. Two probes show whether they are independent.
    """
    probes = np.column_stack([np.ones(size), Key(0).generator().uniform(1, 2, size)])
    diagonal, image = precision(probes).T
    try:
        if np.allclose(image, diagonal * probes[:, 1], rtol=1e-10, atol=0):
            if not (diagonal > 0).any():
                raise np.linalg.LinAlgError
            return np.where(diagonal > 0, diagonal, 1e-30 * diagonal[diagonal > 0].min())[rows] ** -0.5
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
