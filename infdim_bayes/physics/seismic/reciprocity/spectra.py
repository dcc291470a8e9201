"""The spectra of the fields that a rank holds at one time, and their exchange among the groups."""

from collections.abc import Callable

import numpy as np

from infdim_bayes.extend import Groups
from infdim_bayes.runtime.simd import aligned_zeros

type Simulation = Callable[[int, np.ndarray], float]
"""It writes the spectra of the field with this number into the array, and returns the factor that they lack."""


class Spectra:
    """This is room for `count` fields of one kind, each of this `shape`, which is by taped value and term.

    Attributes:
        array: The spectra.
        scales: The factors that they lack, so that they are of the order of 1.
    """

    def __init__(self, simulation: Simulation, count: int, shape: tuple[int, int], groups: Groups) -> None:
        self.array, self.scales = aligned_zeros(count, *shape, dtype=np.float32), np.zeros(count)
        self._simulation, self._groups, self._numbers = simulation, groups, np.zeros(0, int)

    def hold(self, numbers: np.ndarray) -> None:
        """Simulate the fields with these ascending numbers, unless they are here. Each group does its portion."""
        if np.array_equal(numbers, self._numbers):
            return
        groups, self._numbers = self._groups, numbers
        portions = [range(len(numbers))[groups.portion(len(numbers), k)] for k in range(groups.count)]
        with groups.independently():
            for place in portions[groups.index]:
                self.scales[place] = self._simulation(int(numbers[place]), self.array[place])
        for group, places in enumerate(portions):
            for place in places:
                groups.across.Bcast(self.array[place], group)
                groups.across.Bcast(self.scales[place : place + 1], group)

    def places(self, numbers: np.ndarray) -> np.ndarray:
        """Return where the fields with these numbers are in the `array`, or -1."""
        return np.where(np.isin(numbers, self._numbers), np.searchsorted(self._numbers, numbers), -1)
