"""The linear fit of the model to all runs so far, and the errors with which it predicts runs that it has not seen."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import scipy.sparse

from infdim_bayes.core.distributions.prior import Prior
from infdim_bayes.inference.sampling.smoother.localization import local_sensitivities
from infdim_bayes.inference.sampling.smoother.ridge import Design, Ridge
from infdim_bayes.linalg.blocks import Block, slices
from infdim_bayes.linalg.eigen import gram, shared_eigh
from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.collectives import allreduce_sum, on_root
from infdim_bayes.runtime.stored_names import stored_as

MAX_RUNS = 1500
"""Beyond so many runs, the oldest batches are forgotten, but two stay. The fit's time grows with the cube."""
MAX_RANK, MAX_ENTRIES = 2000, 2**25
"""The most combinations of the data that are fitted, and the most entries of their sensitivities, which is 270 MB.
The rank may always be as large as a batch."""
FAR = 3.0
"""A run whose data are over so many times as far from its batch's median as is usual there gets less weight."""
DISCOUNTS = (0.5, 0.2, 0.05, 5e-3, 1e-4)
"""The factors on the earlier runs that a fit tries, until one is no better than the one before."""
MARGIN = 0.98
"""A fit is better than a simpler one if it loses less than this share of what that loses."""
ROUNDING = 1e-6
"""A fit that loses fewer nats is exact."""


def feature_scales(prior: Prior) -> Array:
    """Return the factors on x - center after which each part has an expected square of 1 in L2, under the prior.

    Sensitivities that are white noise in these units favour the prior's leading modes, on any mesh.
    """
    space, variances = prior.space, prior.variances
    volumes = Block(space, np.maximum(prior.volumes(), 0.0)).by_factor()
    shares = space.join(
        {
            name: part * (1 / allreduce_sum(part.space.comm, part.array.sum()))
            for name, part in volumes.items()
        }
    )
    return np.sqrt(shares.array[:, 0] / np.where(variances > 0, variances, np.inf))


@dataclass(frozen=True)
class LinearFit:
    """The standardized data as `offset` + `factor` a, where a are a position's coordinates along orthonormal `axes`.

    Attributes:
        errors: The leave-one-out errors of the newest runs, by column.
        localized: The number of sensitivities that localisation found and that were used.
    """

    offset: Array
    factor: Array
    axes: Block
    errors: Array
    localized: int


@dataclass(frozen=True)
class _Regression:
    """One way to fit the runs.

    Attributes:
        weights: The factor on each run.
        errors: The leave-one-out errors of the newest runs.
        local: The sensitivities that were taken out before the ridge regression, if any.
    """

    weights: Array
    ridge: Ridge
    errors: Array
    local: scipy.sparse.csr_array | None = None

    @cached_property
    def loss(self) -> float:
        """The log determinant by which the errors' covariance widens standard noise."""
        return float(np.log1p(np.linalg.svdvals(self.errors) ** 2 / self.errors.shape[1]).sum())


@stored_as(
    "SmootherRuns",
    "features",
    "data",
    "sizes",
    "shares",
    "weights",
    "mean_features",
    "mean_data",
    "was_localized",
)
@dataclass(frozen=True)
class Runs:
    """The runs that are remembered, by column. Each is less its batch's mean, and shortened if its data are far out.

    Attributes:
        features: The values of x - center, times the `feature_scales`.
        data: The standardized predictions.
        sizes: The number of runs in each batch.
        shares: The weight of each run in its batch's mean.
        weights: The factor on each run in the last fit. It is 1 for the newest, and less for those far from them.
        mean_features: The mean of the newest batch.
        mean_data: That of its data.
        was_localized: Whether the last fit had local sensitivities.
    """

    features: Block
    data: Array
    sizes: list[int]
    shares: Array
    weights: Array
    mean_features: Block
    mean_data: Array
    was_localized: bool = False

    @staticmethod
    def after(earlier: "Runs | None", features: Block, data: Array) -> "Runs":
        """Return the `earlier` runs with a new batch."""
        squares = np.sum((data - np.median(data, axis=1, keepdims=True)) ** 2, axis=0)
        usual = FAR**2 * max(np.median(squares), 1e-6 * np.quantile(squares, 0.75), 1e-12)
        factors = usual / np.maximum(squares, usual)
        shares, ones = factors**2 / np.sum(factors**2), np.ones(len(factors))
        means = features @ shares[:, None], data @ shares[:, None]
        features, data = (features - means[0]) * factors, (data - means[1]) * factors
        if earlier is None:
            return Runs(features, data, [len(ones)], shares, ones, *means)
        sizes = [*earlier.sizes, len(ones)]
        while len(sizes) > 2 and sum(sizes) > MAX_RUNS:
            sizes.pop(0)
        kept = slice(-sum(sizes[:-1]), None)
        return Runs(
            Block.join([earlier.features[kept], features]),
            np.hstack([earlier.data[:, kept], data]),
            sizes,
            np.append(earlier.shares[kept], shares),
            np.append(earlier.weights[kept], ones),
            *means,
            earlier.was_localized,
        )

    def fitted(self, prior: Prior, scales: Array, *, localize: bool) -> tuple["Runs", LinearFit]:
        """Return these runs with new weights, and the fit that best predicts the newest. Collective."""
        comm = prior.space.comm
        most = max(min(MAX_RANK, MAX_ENTRIES // prior.space.size), self.sizes[-1])
        patterns = on_root(comm, lambda: _leading_patterns(self.data * self.weights, most))
        data = self.data if patterns is None else patterns.T @ self.data
        design_for = self._designer()
        undiscounted, best = on_root(comm, lambda: self._discounted(design_for, data))
        # Beside new runs that all fit the data, a ridge takes the earlier runs' local signals for noise.
        starts = [best, undiscounted] if self.was_localized and best is not undiscounted else [best]
        for start in starts if localize else []:
            if comm.bcast(best.loss > ROUNDING):
                other = self._localized(start, data)
                best = other if comm.bcast(other.loss < MARGIN * best.loss) else best
        offsets, axes, factor = self._whitened(best, prior, scales)
        errors, count = best.errors, 0 if best.local is None else comm.allreduce(best.local.nnz)
        if patterns is not None:
            errors = patterns @ (errors - data[:, self._newest]) + self.data[:, self._newest]
            offsets, factor = patterns @ offsets, patterns @ factor
        fit = LinearFit(self.mean_data[:, 0] + offsets, factor, axes, errors, count)
        return replace(self, weights=best.weights, was_localized=count > 0), fit

    @property
    def _newest(self) -> slice:
        return slice(-self.sizes[-1], None)

    def _designer(self) -> Callable[[Array], Design]:
        """Return the function that gives the design for the runs' weights, by the smaller of two kernels."""
        space, features = self.features.space, self.features.array
        freedom = self.features.width - len(self.sizes)
        if space.size >= self.features.width:
            kernel = allreduce_sum(space.comm, features.T @ features)
            return lambda weights: Design.of(weights[:, None] * kernel * weights, freedom)
        whole = np.concatenate(space.comm.allgather(features))

        def design(weights: Array) -> Design:
            factor = whole * weights
            return Design.of(factor @ factor.T, freedom, factor)

        return design

    def _regression(self, design: Design, weights: Array, data: Array) -> _Regression:
        ridge = Ridge(design, data * weights)
        return _Regression(weights, ridge, ridge.held_out_errors(self.shares)[:, self._newest].copy())

    def _discounted(
        self, design_for: Callable[[Array], Design], data: Array
    ) -> tuple[_Regression, _Regression]:
        """Return the regression with the weights as they are, and that with the best discount on the earlier runs."""
        first = best = self._regression(design_for(self.weights), self.weights, data)
        for discount in DISCOUNTS if len(self.sizes) > 1 and first.loss > ROUNDING else ():
            weights = discount * self.weights
            weights[self._newest] = 1.0
            other = self._regression(design_for(weights), weights, data)
            if not other.loss < MARGIN * best.loss:
                break
            best = other
        return first, best

    def _localized(self, plain: _Regression, data: Array) -> _Regression:
        """Return the regression with the significant local sensitivities, or the `plain` one if there are none."""
        local, comm = local_sensitivities(self.features, plain.weights, plain.ridge), self.features.space.comm
        if not comm.allreduce(local.nnz):
            return plain
        explained = np.hstack(
            [local.T @ self.features.array[:, part] for part in slices(self.features.width)]
        )
        rest = data - allreduce_sum(comm, explained)
        return replace(self._regression(plain.ridge.design, plain.weights, rest), local=local)

    def _whitened(self, regression: _Regression, prior: Prior, scales: Array) -> tuple[Array, Block, Array]:
        """Return the change of the fit from the newest mean to the prior's centre, and its axes and factor."""
        coefficients = regression.weights[:, None] * regression.ridge.coefficients
        images, offsets = prior.space.zeros(coefficients.shape[1]), np.empty(coefficients.shape[1])
        for part in slices(len(offsets), 64):
            duals = Block(prior.space, (self.features @ coefficients[:, part]).array, dual=True)
            if regression.local is not None:
                duals.array += regression.local[:, part].toarray()
            offsets[part] = -duals.pair(self.mean_features)[:, 0]
            images.array[:, part] = prior.root_transpose(duals * scales[:, None]).array
        return offsets, *_orthonormalized(images, prior)


def _leading_patterns(data: Array, most: int) -> Array | None:
    """Return the data's leading principal axes, or None if there are so few data that all can be fitted."""
    if len(data) <= most:
        return None
    values, vectors = np.linalg.eigh(data.T @ data)
    kept = np.flatnonzero(values >= 1e-13 * values[-1])[-most:]
    return np.linalg.qr(data @ vectors[:, kept])[0]


def _orthonormalized(images: Block, prior: Prior) -> tuple[Block, Array]:
    """Return orthonormal axes for these whitened vectors, and the coordinates of each vector as a row."""
    matrix = gram(images, prior.mass)
    lengths = np.sqrt(np.maximum(matrix.diagonal(), 1e-200))[:, None]
    values, vectors = shared_eigh(prior.space.comm, matrix / lengths / lengths.T)
    kept = values > 1e-12 * max(values[0], 1.0)
    roots, vectors = np.sqrt(values[kept]), vectors[:, kept]
    return images @ (vectors / roots / lengths), lengths * vectors * roots
