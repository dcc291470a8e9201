"""Gaussians that are equivalent to a prior: they have another mean, and a low-rank change of its precision.

A *position* is the dual vector u = M z, so that x = center + K u. Under the prior it is white noise. Densities
are taken against the prior, so they stay finite as the mesh is refined, and none needs the inverse of M.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from infdim_bayes.core.distributions.combinations import Combinations
from infdim_bayes.core.distributions.gaussian import GaussianMeasure
from infdim_bayes.core.distributions.marginals import marginal_variances
from infdim_bayes.core.distributions.prior import Prior
from infdim_bayes.core.distributions.transforms import Transform
from infdim_bayes.linalg.blocks import Block
from infdim_bayes.linalg.eigen import axes_beyond, shared_eigh
from infdim_bayes.linalg.random import Key
from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.stored_names import stored_as

NEGLIGIBLE = 0.005
"""A change of the precision by this fraction is worth 6e-6 nats, and is dropped."""
CORRELATION_DRAWS = 128
"""So many draws give the correlations between the unknowns that a transform mixes at one place, to within 0.09."""


@stored_as("LowRank", "prior", "mean", "values", "vectors")
@dataclass(frozen=True, eq=False)
class LowRankGaussian:
    """The Gaussian of z with this `mean` and the precision P = I + V diag(`values`) V*, for orthonormal V."""

    prior: Prior
    mean: Block
    values: Array
    vectors: Block

    @staticmethod
    def of_prior(prior: Prior) -> "LowRankGaussian":
        """Return the prior itself, with no change of precision."""
        return LowRankGaussian(prior, prior.space.zeros(), np.empty(0), prior.space.zeros(0))

    @cached_property
    def mean_position(self) -> Block:
        """The position of the mean."""
        return self.prior.mass(self.mean)

    @cached_property
    def _mean_cost(self) -> float:
        return self.mean.pair(self.mean_position).item() / 2

    @property
    def kl(self) -> float:
        """The Kullback-Leibler divergence from the prior."""
        return self._mean_cost + float(np.sum(np.log1p(self.values) - self.values / (1 + self.values))) / 2

    def power(self, block: Block, exponent: float) -> Block:
        """Apply a power of P to primal or to dual vectors."""
        if not len(self.values):
            return block
        mass, gains = self.prior.mass, (1 + self.values[:, None]) ** exponent - 1
        change = self.vectors @ (gains * self.vectors.pair(block if block.dual else mass(block)))
        return block + (mass(change) if block.dual else change)

    def unstandardize(self, noise: Block) -> Block:
        """Return the positions that white noise stands for, which are draws from this Gaussian."""
        return self.mean_position + self.power(noise, -0.5)

    def standardize(self, positions: Block) -> Block:
        """Return the white noise from which this Gaussian would make these draws."""
        return self.power(positions - self.mean_position, 0.5)

    def log_density(self, positions: Block) -> Array:
        """Return the logarithm of the density against the prior, for each column."""
        offsets = positions - self.mean_position
        squares = self.values @ self.vectors.pair(offsets) ** 2
        return self._mean_cost + self.mean.pair(offsets)[0] + (np.log1p(self.values).sum() - squares) / 2

    def log_density_gradient(self, positions: Block) -> Block:
        return self.mean - self.vectors @ (
            self.values[:, None] * self.vectors.pair(positions - self.mean_position)
        )

    def distance(self, whitened: Block) -> float:
        """Return the Mahalanobis distance of a whitened vector from the mean."""
        return self.prior.norm(self.power(whitened - self.mean, 0.5))

    def divergence_from(self, other: "LowRankGaussian") -> float:
        """Return KL(self || other), for a Gaussian with the same prior."""
        reductions = self.values / (1 + self.values)
        overlaps = self.vectors.pair(self.prior.mass(other.vectors))
        beyond = other.vectors - self.vectors @ overlaps
        spreads = beyond.pair_columns(self.prior.mass(beyond)) + 1 / (1 + self.values) @ overlaps**2
        trace = other.values @ spreads - reductions.sum()
        log_det = np.log1p(self.values).sum() - np.log1p(other.values).sum()
        return max(float(trace + log_det + other.distance(self.mean) ** 2) / 2, 0.0)

    def updated(self, shift: Block, axes: Block, precision: Array) -> "LowRankGaussian":
        """Return the Gaussian whose standardized draws have the mean M `shift`, and `precision` on these axes.

        The axes are orthonormal. Beyond them the precision stays as it is.
        """
        mass, mean = self.prior.mass, self.mean + self.power(shift, -0.5)
        if not axes.width:
            return LowRankGaussian(self.prior, mean, self.values, self.vectors)
        fresh = axes_beyond(axes, self.vectors, mass, 1e-10)
        basis = Block.join([self.vectors, fresh])
        roots = np.sqrt(1 + np.concatenate([self.values, np.zeros(fresh.width)]))
        along = basis.pair(mass(axes))
        middle = np.eye(basis.width) + along @ (precision - np.eye(axes.width)) @ along.T
        values, rotation = shared_eigh(basis.space.comm, roots[:, None] * middle * roots)
        values = np.maximum(values, np.linalg.eigvalsh(middle)[0] * roots.min() ** 2) - 1
        kept = np.abs(values) > NEGLIGIBLE
        return LowRankGaussian(self.prior, mean, values[kept], basis @ rotation[:, kept])


class Approximation(GaussianMeasure):
    """A `LowRankGaussian` as users see it. Its `variances` may be given, where they are known."""

    def __init__(self, gaussian: LowRankGaussian, variances: Array | None = None) -> None:
        self.gaussian = gaussian
        if variances is not None:
            self.variances = variances
        prior = gaussian.prior
        self.variance_error = prior.variance_error
        super().__init__(prior.center + prior.root(gaussian.mean_position), prior.transform)

    @property
    def eigenvalues(self) -> Array:
        """The eigenvalues that were kept, descending, of the change of precision against the prior's precision."""
        return self.gaussian.values.copy()

    @property
    def rank(self) -> int:
        """The number of `eigenvalues`."""
        return len(self.gaussian.values)

    def fluctuations(self, key: Key, numbers: range) -> Block:
        prior = self.gaussian.prior
        return prior.root(self.gaussian.power(prior.white_noise(key, numbers), -0.5))

    def _marginal_transform(self) -> Transform:
        return super()._marginal_transform().correlated_like(lambda: self._some_fluctuations().array)

    def _some_fluctuations(self) -> Block:
        return self.fluctuations(Key(0), range(CORRELATION_DRAWS))

    def compute_variances(self) -> Array:
        variances, self.variance_error = self.marginal_variances()
        return variances

    def marginal_variances(self, combinations: Combinations | None = None) -> tuple[Array, float]:
        """Return this rank's variances of x, or of these combinations of it, and their relative error. Collective."""
        return marginal_variances(self.gaussian, combinations)

    def gaussian_for(self, gradients: Callable[[], Block]) -> LowRankGaussian:
        """Return a `gaussian` with this distribution's covariances of the functionals with these whitened gradients."""
        return self.gaussian

    def untransformed(self) -> Self:
        plain = copy.copy(self)
        plain.gaussian = replace(self.gaussian, prior=self.gaussian.prior.untransformed())
        GaussianMeasure.__init__(plain, self.center)
        return plain
