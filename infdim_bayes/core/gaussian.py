"""Gaussian measures: what all of them offer, and the form in which inference sees a prior."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy.special import ndtri

from ..errors import Array, InputError, positive_number, whole_number
from ..linalg.blocks import Block, Space, slices
from ..linalg.random import Key
from .transforms import Transform


class Draws(Sequence[Any]):
    """Draws, or other fields, held in one array. Indexing makes a field, so all ranks must do it together."""

    def __init__(self, block: Block, name: str = "draw") -> None:
        self._block, self._name = block, name

    @property
    def array(self) -> Array:
        """This rank's owned values, with one row for each draw."""
        return self._block.array.T

    def __len__(self) -> int:
        return self._block.width

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return Draws(self._block[index], self._name)
        return self._block.space.wrap(self.array[index], self._name)

    def __repr__(self) -> str:
        return f"Draws({len(self)} in {self._block.space})"


class GaussianMeasure(ABC):
    """The distribution of the parameter m = `transform`(x) for a Gaussian x. With no transform, m is x.

    Users see m. Inference sees x, through `center`, `variances` and `fluctuations`. All ranks call the
    methods together.
    """

    def __init__(self, center: Block, transform: Transform | None = None) -> None:
        self.space: Space = center.space
        self.center = center
        self.transform = transform
        self.mean = self._wrap_mean()

    def _wrap_mean(self) -> Any:
        return self.space.wrap(self._moments()[0] if self.transform else self.center.array[:, 0], "mean")

    def _moments(self) -> tuple[Array, Array]:
        moments = self.center.array[:, 0], self.variances
        return self.transform.moments(*moments) if self.transform else moments

    @abstractmethod
    def fluctuations(self, key: Key, numbers: range) -> Block:
        """The draws of x with these numbers, less their mean."""

    @abstractmethod
    def _compute_variances(self) -> Array: ...

    @cached_property
    def variances(self) -> Array:
        """This rank's rows of the diagonal of the covariance of x."""
        return self._compute_variances()

    def physical(self, coordinates: Block) -> Block:
        """m for given x."""
        return coordinates.like(self.transform(coordinates.array)) if self.transform else coordinates

    def coordinate(self, parameter: Block, name: str) -> Block:
        """x for given m. Errors call it `name`."""
        result = parameter.like(self.transform.inverse(parameter.array)) if self.transform else parameter
        if not result.is_finite():
            raise InputError(f"{name} has values outside the range that the prior allows")
        return result

    def variance(self) -> Any:
        """The pointwise variance."""
        return self.space.wrap(self._moments()[1], "variance")

    def std(self) -> Any:
        """The pointwise standard deviation."""
        return self.space.wrap(np.sqrt(self._moments()[1]), "std")

    def quantile(self, probability: float) -> Any:
        """The pointwise value that the parameter is below with this probability."""
        if positive_number("probability", probability) >= 1:
            raise InputError(f"probability must be below 1, not {probability!r}")
        shifted = self.center + Block(self.space, ndtri(probability) * np.sqrt(self.variances))
        return self.space.wrap(self.physical(shifted).array[:, 0], "quantile")

    def sample(self, count: int, *, seed: int) -> Draws:
        """Independent draws. Each depends on the seed and its place in the sequence, not on the ranks."""
        key = Key(seed)
        draws = self.space.zeros(whole_number("count", count))
        for part in slices(count):
            draws.array[:, part] = self.physical(
                self.center + self.fluctuations(key, range(count)[part])
            ).array
        return Draws(draws)

    def untransformed(self) -> Self:
        """The Gaussian of x itself, such as the logarithm of a positive parameter."""
        plain = copy.copy(self)
        plain.transform = None
        plain.mean = plain._wrap_mean()
        return plain


class Prior(GaussianMeasure):
    """A Gaussian with covariance K M K'.

    Inference works in the whitened coordinate z, with x = center + K M z. There the prior's cost is z'Mz / 2,
    and neither the precision nor the inverse of M is needed.
    """

    @abstractmethod
    def mass(self, whitened: Block) -> Block:
        """M: the inner product of whitened vectors. Primal to dual."""

    @abstractmethod
    def root(self, loads: Block) -> Block:
        """K: from dual whitened vectors to shifts of the parameter."""

    @abstractmethod
    def root_transpose(self, gradients: Block) -> Block:
        """K': from dual vectors of the parameter to whitened vectors."""

    @abstractmethod
    def whiten(self, parameter: Block) -> Block:
        """The z of a given x. Only a start given as a field needs it."""

    @abstractmethod
    def white_noise(self, key: Key, numbers: range) -> Block:
        """The dual vectors with these numbers, from a Gaussian with covariance M."""

    def shift(self, whitened: Block) -> Block:
        """x - center, for given z."""
        return self.root(self.mass(whitened))

    def norm(self, whitened: Block) -> float:
        """The length of one whitened vector, in prior standard deviations."""
        return float(np.sqrt(whitened.pair(self.mass(whitened)).item()))

    def fluctuations(self, key: Key, numbers: range) -> Block:
        return self.root(self.white_noise(key, numbers))
