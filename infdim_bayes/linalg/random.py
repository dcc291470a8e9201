"""Counter-based random numbers: each is a function of a key and a label, whichever rank asks for it."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

from ..errors import Array, whole_number
from .blocks import Block, Space

type Labels = NDArray[np.uint64]


def scramble(values: Labels) -> Labels:
    """One step of SplitMix64: a bijection in which every input bit affects every output bit."""
    bits = values + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits ^= bits >> np.uint64(shift)
        bits *= np.uint64(factor)
    return bits ^ (bits >> np.uint64(31))


@dataclass(frozen=True)
class Key:
    """A node in a tree of independent random streams."""

    seed: int
    path: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        whole_number("seed", self.seed)

    def at(self, index: int) -> "Key":
        """The child stream with this index."""
        return Key(self.seed, (*self.path, index))

    def normal(self, labels: Labels) -> Array:
        """One standard normal number for each label. Different labels give independent numbers."""
        first, second = np.random.SeedSequence(self.seed, spawn_key=self.path).generate_state(2, np.uint64)
        bits = scramble(scramble(labels ^ first) ^ second) >> np.uint64(12)
        return ndtri((bits + 0.5) * 2.0**-52)

    def normal_block(self, space: Space, labels: Labels, numbers: range) -> Block:
        """Dual vectors with independent standard normal rows, one from each numbered child stream."""
        block = space.zeros(len(numbers), dual=True)
        for column, number in enumerate(numbers):
            block.array[:, column] = self.at(number).normal(labels)
        return block
