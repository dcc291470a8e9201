"""What every Gaussian measure offers, be it a prior or an approximation."""

from abc import abstractmethod
from collections.abc import Mapping
from functools import cached_property
from types import MappingProxyType

import numpy as np
from scipy.special import ndtri

from infdim_bayes.core.distributions.base import Distribution, Draws, Parameter
from infdim_bayes.core.distributions.transforms import Transform
from infdim_bayes.core.distributions.variation.functional import Variation
from infdim_bayes.errors import InputError
from infdim_bayes.linalg.blocks import Block, Space, slices
from infdim_bayes.linalg.random import Key
from infdim_bayes.runtime.checks import Array, whole_number


class GaussianMeasure(Distribution):
    """The distribution of the parameter m = `transform`(x) for a Gaussian x. With no transform, m is x.

    Users see m. Inference sees x, through `center`, `variances` and `fluctuations`.
    """

    variance_error = 0.0
    """The relative standard error of the variances. It is zero where they are exact."""
    penalties: Mapping[str, Variation] = MappingProxyType({})
    """The total variations of parts of x, by their names. With any, the measure has the density exp(-their sum)
    against the Gaussian that `center`, `variances` and `fluctuations` describe."""

    def __init__(self, center: Block, transform: Transform | None = None) -> None:
        if not isinstance(transform, Transform | None):
            raise InputError(
                f"transform must be a Transform, with its derivatives and its inverse, not {transform!r}"
            )
        self.space: Space = center.space
        self.center = center
        self.transform = transform
        vars(self).pop("_moments", None)  # a copy that is set up anew has another transform
        if not self.penalties:
            self.mean = self.space.wrap(self.local_mean(), "mean")

    @cached_property
    def mean(self) -> Parameter:  # type: ignore[override]
        """The mean, in the form of the parameter."""
        return self.space.wrap(self.local_mean(), "mean")

    def require_gaussian(self, lacking: str, remedy: str = "") -> None:
        """Raise `InputError` if there are `penalties`, with the words for what is then `lacking`."""
        if self.penalties:
            remedy = remedy or (
                "sample(prior, draws, seed=...) draws from it by Markov chains, and gives its mean and std()"
            )
            raise InputError(f"a prior with TotalVariation is not Gaussian, so {lacking}. {remedy}")

    def local_mean(self) -> Array:
        if self.transform or not all(each.is_symmetric for each in self.penalties.values()):
            self.require_gaussian("its mean has no closed form")
        return self._moments[0] if self.transform else self.center.array[:, 0]

    @cached_property
    def _moments(self) -> tuple[Array, Array]:
        return self._marginal_transform().moments(self.center.array[:, 0], self.variances)

    def _marginal_transform(self) -> Transform:
        """Return the transform, having told it how the rows that it couples are correlated."""
        assert self.transform is not None
        return self.transform

    @abstractmethod
    def fluctuations(self, key: Key, numbers: range) -> Block:
        """Return the draws of x with these numbers, less their mean."""

    @abstractmethod
    def compute_variances(self) -> Array:
        """Return this rank's rows of the diagonal of the covariance of x."""

    @cached_property
    def variances(self) -> Array:
        """This rank's rows of the diagonal of the covariance of x."""
        return self.compute_variances()

    def physical(self, coordinates: Block) -> Block:
        """Return the parameter m for these values of the Gaussian coordinate x."""
        return coordinates.like(self.transform(coordinates.array)) if self.transform else coordinates

    def coordinate(self, parameter: Block, name: str) -> Block:
        """Return the Gaussian coordinate x for this parameter m, which an error calls `name`."""
        result = parameter.like(self.transform.inverse(parameter.array)) if self.transform else parameter
        if not result.is_finite():
            raise InputError(f"{name} has values outside the range that the prior allows")
        return result

    def local_variance(self) -> Array:
        self.require_gaussian("its spread has no closed form")
        return self._moments[1] if self.transform else self.variances

    def local_quantile(self, probability: float) -> Array:
        self.require_gaussian("its quantiles have no closed form")
        if self.transform:
            return self._marginal_transform().quantile(self.center.array[:, 0], self.variances, probability)
        return self.center.array[:, 0] + ndtri(probability) * np.sqrt(self.variances)

    def sample(self, count: int, *, seed: int) -> Draws:
        """Draw from the distribution.

        Args:
            count: The number of independent draws.
            seed: Each draw depends on this and on its place in the sequence, and not on the ranks.

        Returns:
            The draws, in physical units.
        """
        self.require_gaussian("it has no direct draws")
        key = Key(seed)
        draws = self.space.zeros(whole_number("count", count))
        for part in slices(count):
            draws.array[:, part] = self.physical(
                self.center + self.fluctuations(key, range(count)[part])
            ).array
        return Draws(draws)

    def example_draws(self, count: int) -> Block:
        return self.sample(count, seed=0).block

    @abstractmethod
    def untransformed(self) -> "GaussianMeasure":
        """Return the Gaussian of x itself, such as the logarithm of a positive parameter.

        Its parameter is x in every use: a model that is given with it, as to `predict`, receives x.
        """
