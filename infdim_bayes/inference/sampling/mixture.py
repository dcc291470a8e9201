"""Mixtures of Gaussians that share a prior: one for each mode that is known."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ...core.low_rank import LowRank
from ...errors import Array
from ...linalg.blocks import Block
from ...linalg.random import Key


@dataclass(frozen=True, eq=False)
class Mixture:
    """`labels` say which component each column belongs to."""

    components: Sequence[LowRank]
    shares: Array

    @staticmethod
    def of(gaussian: LowRank) -> "Mixture":
        return Mixture([gaussian], np.ones(1))

    def _split(self, points: Block) -> tuple[Array, Array]:
        """The log density against the prior, and each component's share of it."""
        terms = np.log(self.shares)[:, None] + [each.log_density(points) for each in self.components]
        log_density = np.logaddexp.reduce(terms)
        return log_density, np.exp(terms - log_density)

    def log_density(self, points: Block) -> Array:
        return self._split(points)[0] if len(self.shares) > 1 else self.components[0].log_density(points)

    def log_density_slopes(self, points: Block) -> Block:
        if len(self.shares) == 1:
            return self.components[0].log_density_slopes(points)
        pairs = zip(self.components, self._split(points)[1], strict=True)
        return sum((each.log_density_slopes(points) * share for each, share in pairs), points.space.zeros())

    def labels(self, uniform: Array, points: Block | None = None) -> np.ndarray:
        """Random labels: by the shares, or given the points."""
        if len(self.shares) == 1:
            return np.zeros(len(uniform), dtype=int)
        shares = self.shares[:, None] if points is None else self._split(points)[1]
        return np.sum(np.cumsum(shares, axis=0)[:-1] < uniform, axis=0)

    def each(self, method: Callable[[LowRank, Block], Block], labels: np.ndarray, block: Block) -> Block:
        """Apply to each column its own component's `method`."""
        if len(self.shares) == 1:
            return method(self.components[0], block)
        result = block.space.zeros(block.width, dual=block.dual)
        for label in np.unique(labels):
            result.array[:, labels == label] = method(self.components[label], block[labels == label]).array
        return result

    def draw(self, key: Key, count: int) -> Block:
        noise = self.components[0].prior.white_noise(key.at(0), range(count))
        return self.each(LowRank.place, self.labels(key.at(1).generator().random(count)), noise)
