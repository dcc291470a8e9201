"""The materials' probabilities at nodes or at points: from draws, in closed form, or from stored nodal values."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import scipy.sparse
from scipy.special import ndtr

from infdim_bayes.core.distributions.combinations import Combinations
from infdim_bayes.core.distributions.level_sets import LevelSet
from infdim_bayes.core.distributions.transforms import NODES, WEIGHTS
from infdim_bayes.linalg.blocks import Block, Space, slices
from infdim_bayes.materials.areas import tally, winners
from infdim_bayes.runtime.checks import Array

type Basis = scipy.sparse.csr_array | None
"""The value of each basis function at this rank's points, or None for its own nodes."""

MAX_VALUES = 2**21
"""About so many values of one material's score are held at once: 16 MB."""


class Probabilities(Protocol):
    def __call__(self, basis: Basis) -> Array:
        """Return the probabilities by place and material. Collective."""


def reader(space: Space, basis: Basis) -> Callable[[Array], Array]:
    """Return the map from columns of owned nodal values to the values at the places."""
    return (lambda values: values) if basis is None else Combinations(space, "", basis).of_rows


@dataclass(frozen=True)
class DrawnMaterials:
    """The materials in weighted draws, of which only a few are worked on at once.

    Attributes:
        part: The name of the part of the parameter whose prior is the `level_set`.
        weights: Those of the draws, which sum to 1.
        draws: Gives the draws of the whole parameter in a range of numbers, in physical units.
    """

    level_set: LevelSet
    part: str
    weights: Array
    draws: Callable[[slice], Block]

    def batches(self, places: int = 0) -> Iterator[tuple[slice, Block]]:
        """Yield the numbers of some draws and their part, for work at the nodes and so many places. Collective."""
        space = self.level_set.field_space
        rows = max(space.size, space.comm.allreduce(places)) / space.comm.size
        for numbers in slices(len(self.weights), int(np.clip(MAX_VALUES / rows, 1, 64))):
            yield numbers, self.draws(numbers).by_factor()[self.part]

    def indices(self, basis: Basis) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield the numbers of some draws, and the material by place and draw. Collective."""
        read = reader(self.level_set.field_space, basis)
        for numbers, own in self.batches(0 if basis is None else basis.shape[0]):
            yield numbers, winners(np.array([read(each) for each in self.level_set.material_scores(own)]))

    def __call__(self, basis: Basis) -> Array:
        count = len(self.level_set.names)
        shares = sum(tally(indices, self.weights[numbers], count) for numbers, indices in self.indices(basis))
        return np.minimum(shares, 1.0)


def between_thresholds(means: Array, stds: Array, thresholds: Array) -> Array:
    """Return the chance of each interval between the thresholds, for Gaussian numbers."""
    below = ndtr((thresholds - means[:, None]) / np.maximum(stds, 1e-150)[:, None])
    return np.diff(below, prepend=0.0, append=1.0, axis=1)


def of_largest(means: Array, stds: Array) -> Array:
    """Return the chance that each of some independent Gaussian numbers is the largest, by Gauss-Hermite quadrature.

    Args:
        means: Theirs, by place and number.
        stds: The one that all have at each place.
    """
    scores, chances = means / np.maximum(stds, 1e-150)[:, None], np.zeros_like(means)
    for index in range(means.shape[1]):
        leads = scores[:, [index]] - np.delete(scores, index, axis=1)
        chances[:, index] = sum(
            weight * ndtr(leads + node).prod(axis=1) for node, weight in zip(NODES, WEIGHTS, strict=True)
        )
    return chances / chances.sum(axis=1, keepdims=True)
