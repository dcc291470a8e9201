"""Counter-based random numbers: each is a function of a key and a label, whichever rank asks for it."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

from infdim_bayes.linalg.blocks import Block, Space, slices
from infdim_bayes.runtime.checks import Array, whole_number
from infdim_bayes.runtime.compilation import subroutine
from infdim_bayes.runtime.stored_names import stored_as

type Labels = NDArray[np.uint64]


@subroutine(forceinline=True)
def scramble(values: Any) -> Any:
    """Apply one step of SplitMix64, a bijection in which every input bit affects every output bit.

    It is that of Steele, Lea and Flood (OOPSLA 2014). It takes an array of labels, or one label in a kernel.
    """
    bits = values + np.uint64(0x9E3779B97F4A7C15)
    bits ^= bits >> np.uint64(30)
    bits *= np.uint64(0xBF58476D1CE4E5B9)
    bits ^= bits >> np.uint64(27)
    bits *= np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@stored_as("Key", "seed", "path")
@dataclass(frozen=True)
class Key:
    """A node in a tree of independent random streams.

    A key holds no state, so the same call always gives the same numbers. Take a new child, by `at`, for each use.

    Attributes:
        seed: The user's seed.
        path: The indices that lead from the seed's own stream to this one.
    """

    seed: int
    path: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        whole_number("seed", self.seed)

    def at(self, index: int) -> "Key":
        """Return the child stream with this index."""
        return Key(self.seed, (*self.path, index))

    def generator(self) -> np.random.Generator:
        """Return a NumPy generator, for numbers that are the same on every rank."""
        return np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=self.path))

    def normal(self, labels: Labels) -> Array:
        """Return one standard normal number for each label. Different labels give independent numbers."""
        return _normal(self.words()[None], labels.reshape(-1)).reshape(labels.shape)

    def normal_block(self, space: Space, labels: Labels, numbers: range) -> Block:
        """Return dual vectors with independent standard normal rows, one from each numbered child stream."""
        words = np.array([self.at(number).words() for number in numbers], dtype=np.uint64).reshape(-1, 2)
        return Block(space, _normal(words, labels).T, dual=True)

    def words(self) -> Labels:
        """Return the two 64-bit words that seed this stream."""
        words: Any = np.random.SeedSequence(self.seed, spawn_key=self.path).generate_state(2, np.uint64)
        return words


class Stream(IntEnum):
    """The library's own random streams. Stored fingerprints and results rest on these numbers, so they never change."""

    SPECTRUM = 1
    SADDLE = 2
    DIVERGENCE = 3
    TRACES = 4
    VARIANCES = 5
    PRIOR_FINGERPRINT = 6
    DATA_FINGERPRINT = 7
    PREDICTION = 8
    DESIGN = 9
    BLACK_BOX_NOISE = 20
    UNSEEN_UNKNOWNS = 21
    SMOOTHNESS = 22
    SMOOTHING = 23
    PENALIZED_GAUSSIAN = 24
    PRIOR_NORMALIZER = 25
    MODEL_ERROR = 30

    def key(self, seed: int = 0) -> Key:
        """Return the key of this stream. Algorithms that take no seed use 0."""
        return Key(seed, (int(self),))


def _normal(words: Labels, labels: Labels) -> Array:
    """Return standard normal numbers, with one row for each pair of words and one column for each label."""
    numbers = np.empty((len(words), len(labels)))
    for part in slices(len(labels), max(2**15 // max(len(words), 1), 64)):  # what fits in the cache
        bits = scramble(scramble(labels[part] ^ words[:, :1]) ^ words[:, 1:]) >> np.uint64(12)
        ndtri((bits + 0.5) * 2.0**-52, out=numbers[:, part])
    return numbers
