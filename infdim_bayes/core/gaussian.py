"""Gaussian measures: what all of them offer, and the form in which inference sees a prior."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ..errors import Array, whole_number
from ..linalg.blocks import Block, Space, slices
from ..linalg.random import Key


class Draws(Sequence[Any]):
    """Draws held in one array. Indexing makes a field, so all ranks must do it together."""

    def __init__(self, block: Block) -> None:
        self._block = block

    @property
    def array(self) -> Array:
        """This rank's owned values, with one row for each draw."""
        return self._block.array.T

    def __len__(self) -> int:
        return self._block.width

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return Draws(self._block[index])
        return self._block.space.wrap(self.array[index], "draw")

    def __repr__(self) -> str:
        return f"Draws({len(self)} in {self._block.space})"


class GaussianMeasure(ABC):
    """A Gaussian on a space. All ranks call its methods together."""

    def __init__(self, center: Block) -> None:
        self.space: Space = center.space
        self.center = center
        self.mean = self.space.wrap(center.array[:, 0], "mean")

    @abstractmethod
    def fluctuations(self, key: Key, numbers: range) -> Block:
        """The draws with these numbers, less the mean."""

    @abstractmethod
    def _compute_variances(self) -> Array: ...

    @cached_property
    def variances(self) -> Array:
        """This rank's rows of the covariance's diagonal."""
        return self._compute_variances()

    def variance(self) -> Any:
        """The pointwise variance."""
        return self.space.wrap(self.variances, "variance")

    def std(self) -> Any:
        """The pointwise standard deviation."""
        return self.space.wrap(np.sqrt(self.variances), "std")

    def sample(self, count: int, *, seed: int) -> Draws:
        """Independent draws. Each depends on the seed and its place in the sequence, not on the ranks."""
        key = Key(seed)
        draws = self.space.zeros(whole_number("count", count))
        for part in slices(count):
            draws.array[:, part] = (self.center + self.fluctuations(key, range(count)[part])).array
        return Draws(draws)


class Prior(GaussianMeasure):
    """A Gaussian with covariance K M K'.

    Inference works in the whitened coordinate z, with m = mean + K M z. There the prior's cost is z'Mz / 2,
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
        """The z of a given m. Only a start given as a field needs it."""

    @abstractmethod
    def white_noise(self, key: Key, numbers: range) -> Block:
        """The dual vectors with these numbers, from a Gaussian with covariance M."""

    def shift(self, whitened: Block) -> Block:
        """m - mean, for given z."""
        return self.root(self.mass(whitened))

    def norm(self, whitened: Block) -> float:
        """The length of one whitened vector, in prior standard deviations."""
        return float(np.sqrt(whitened.pair(self.mass(whitened)).item()))

    def fluctuations(self, key: Key, numbers: range) -> Block:
        return self.root(self.white_noise(key, numbers))
