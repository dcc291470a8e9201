"""Gaussian noise that includes a model's own error, whose covariance is estimated from a sample."""

import copy
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import isotonic_regression

from infdim_bayes.core.likelihoods.censored import split_limits
from infdim_bayes.core.likelihoods.noise import GaussianNoise, NoiseRoot
from infdim_bayes.errors import InputError
from infdim_bayes.runtime.checks import Array, complex_array

FOLDS = 10
"""The parts of the sample that are held out in turn. Each estimate then rests on nine tenths of it."""
LEAST_SCALE = 0.1
"""Each datum's errors are scaled by their own spread, but by this share of its noise at least. So the rounding errors
of a datum that the model gets right do not count as a pattern. It was chosen by judgement."""


@dataclass(frozen=True)
class Covariance:
    """The matrix diag(`diagonal`) + `root` `root`'."""

    diagonal: Array
    root: Array


def held_out_covariance(errors: Array) -> Covariance:
    """Estimate the covariance of a further error about the mean of these, which are columns in units of the noise.

    The sample covariance has too little variance along its last eigenvectors, and none beyond them, so it would trust
    the data most where it knows least. Its eigenvalues are replaced by the variances of held-out errors along the
    eigenvectors of the others (Abadir, Distaso and Zikes 2014; Bartz 2016). What held-out errors have beyond those
    eigenvectors has some covariance R. Every direction gets tr(R^2) / tr(R) at least, which is the variance along a
    typical one of those remainders.
    """
    count = errors.shape[1]
    scales = np.maximum(errors.std(axis=1, ddof=1), LEAST_SCALE)
    centred = (errors - errors.mean(axis=1, keepdims=True)) / scales[:, None]
    axes, lengths, rotation = np.linalg.svd(centred, full_matrices=False)
    negligible = max(1e-5 * np.sqrt(count) / scales.max(), 1e-12 * lengths[0])
    if not (rank := int(np.sum(lengths > negligible))):
        return Covariance(np.zeros(len(errors)), np.zeros((len(errors), 0)))
    coordinates, folds = lengths[:rank, None] * rotation[:rank], np.arange(count) % FOLDS
    known = min(rank, count - np.bincount(folds).max() - 1)
    variances, trace, products = np.zeros(known), 0.0, []
    for fold in range(FOLDS):
        others = coordinates[:, folds != fold]
        mean = others.mean(axis=1, keepdims=True)
        vectors = np.linalg.svd(others - mean, full_matrices=False)[0][:, :known]
        held_out = coordinates[:, folds == fold] - mean
        along = vectors.T @ held_out
        remainders = held_out - vectors @ along
        gram = remainders.T @ remainders
        variances += np.sum(along**2, axis=1) / count
        trace += np.trace(gram) / count
        products.append(gram[np.triu_indices_from(gram, 1)])
    least = np.mean(np.concatenate(products) ** 2) / trace if known < rank else 0.0
    excess = np.maximum(isotonic_regression(variances, increasing=False).x - least, 0.0)
    root = scales[:, None] * axes[:, :known] * np.sqrt(excess)
    return Covariance(least * scales**2, root[:, excess > 0])


class _WidenedRoot:
    """The `NoiseRoot` for noise with the root `first`, plus an error whose whitened covariance is `added`.

    The errors at the `limits` are conditioned on those of the measured rows. What then is left of them may still be
    correlated, and the chance of correlated limits has no closed form. So its variances are multiplied by the largest
    eigenvalue of its correlation, and taken as independent. That covariance is nowhere smaller, and for one limit it
    is the same.

    Attributes:
        widening: For each limit, the factor on the conditional standard deviation that it has under `first`.
    """

    def __init__(self, first: NoiseRoot, added: Covariance, limits: np.ndarray) -> None:
        self._first, self._limits, self._scales = first, limits, np.sqrt(1 + added.diagonal)[:, None]
        root, measured = added.root / self._scales, np.delete(np.arange(len(added.root)), limits)
        axes, lengths, rotation = np.linalg.svd(root[measured], full_matrices=False)
        self._axes = np.zeros((len(root), len(lengths)))
        self._axes[measured] = axes
        self._losses = 1 - (1 + lengths[:, None] ** 2) ** -0.5
        along = root[limits] @ rotation.T
        self._regression = along * lengths / (1 + lengths**2)
        rest = root[limits] - along @ (self._losses * rotation)
        sizes = np.linalg.norm(rest, axis=1, keepdims=True)
        inflation = np.linalg.svd(rest / np.where(sizes > 0, sizes, 1.0), compute_uv=False).max(initial=1.0)
        self._spreads = np.hypot(1, inflation * sizes)
        self.widening = (self._scales[limits] * self._spreads)[:, 0]
        gain = np.log(self._scales).sum() + np.log1p(lengths**2).sum() / 2 + np.log(self._spreads).sum()
        self.log_determinant = first.log_determinant + float(gain)

    def solve(self, block: Array, transpose: bool = False) -> Array:
        limits = self._limits
        if transpose:
            block = block.copy()
            block[limits] /= self._spreads
            along = self._losses * (self._axes.T @ block) + self._regression.T @ block[limits]
            return self._first.solve((block - self._axes @ along) / self._scales, True)
        block = self._first.solve(block) / self._scales
        along = self._axes.T @ block
        block[limits] = (block[limits] - self._regression @ along) / self._spreads
        return block - self._axes @ (self._losses * along)


class NoiseWithModelError(GaussianNoise):
    """Gaussian noise plus a model's error about its mean, as `approximation_error` makes it.

    No matrix of data by data is formed.

    Args:
        noise: That of the measurements.
        errors: A sample of the model's error, by column.
        weight: The posterior's. It multiplies the error's covariance, so that it tempers the `noise` alone.
        failures: The number of draws that gave no error.

    Attributes:
        error_mean: The mean of each datum's error.
        error_std: Its standard deviation.
        draws: The size of the sample.
    """

    def __init__(self, noise: GaussianNoise, errors: Array, weight: float, failures: int) -> None:
        self.error_mean, self.error_std = errors.mean(axis=1), errors.std(axis=1, ddof=1)
        self.values, self.draws, self.failures = noise.values, errors.shape[1], failures
        self.std = self.additive_gaussian_std = np.sqrt(noise.std**2 + weight * self.error_std**2)
        self._noise, self._errors, self._weight = noise, errors, weight
        added, (rows, _) = (
            held_out_covariance(np.sqrt(weight) * noise._root.solve(errors)),
            self._limit_rows(),
        )
        self._root = root = _WidenedRoot(noise._root, added, rows)
        self._own_std, self._is_coupled = noise._own_std.copy(), noise._is_coupled | added.root.any(axis=1)
        self._own_std[rows] *= root.widening
        self._normalise()

    def _with_values(self, values: ArrayLike) -> Self:
        other = copy.copy(self)
        other._keep(values)
        if np.array_equal(other._limit_rows()[0], self._limit_rows()[0]):
            return other
        return type(self)(self._noise._with_values(values), self._errors, self._weight, self.failures)

    def with_values(self, values: ArrayLike) -> Self:
        """Return the likelihood of other measurements by the same sensors. It needs no solve.

        Args:
            values: The measured data: real, with or without detection limits, or complex.

        Raises:
            InputError: If their number differs.
        """
        if not isinstance(values, list | tuple) or any(map(np.iscomplexobj, values)):
            values = (
                complex_array("values", values).ravel().view(float) if np.iscomplexobj(values) else values
            )
        if (shape := split_limits("values", values)[0].shape) != self.values.shape:
            raise InputError(f"values has shape {shape}, but there are {len(self.values)} data")
        return self._with_values(values)
