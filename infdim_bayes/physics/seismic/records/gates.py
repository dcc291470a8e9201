"""The linear map from the samples in a window to data: the samples themselves, or a band of a local cosine basis.

That basis (Coifman and Meyer, 1991) has cosines that fade in and out with the window's tapers, and is orthonormal.
Its coefficients come from folding each taper about its middle, and then the cosine transform (DCT-II).
"""

from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
from scipy import fft

from infdim_bayes.extend import Array

TAPER_SHAPE = 13.0
"""The parameter of the Kaiser-Bessel-derived taper.

Of the values from 4 to 13, it lets the least of a Ricker wavelet leak into low bands.
"""


@cache
def ramp(half: int) -> Array:
    """Return a rising taper of twice so many samples. Its square and that of its mirror image add up to 1."""
    sums = np.kaiser(2 * half + 1, TAPER_SHAPE).cumsum()
    return np.sqrt(sums[:-1] / sums[-1])


@dataclass(frozen=True)
class Gate:
    """A window of `count` samples whose data are those samples. The maps act on the last axis of an array.

    Attributes:
        left: Half the number of samples in the taper at its start.
        right: Half the number in the taper at its end.
    """

    count: int
    left: int
    right: int

    @property
    def width(self) -> int:
        """The number of data."""
        return self.count

    def taper(self) -> Array:
        """Return the window's value at each of its samples."""
        flat = np.ones(self.count - 2 * (self.left + self.right))
        return np.concatenate([ramp(self.left), flat, ramp(self.right)[::-1]])

    def apply(self, samples: Array) -> Array:
        return samples

    def transpose(self, data: Array) -> Array:
        return data


@dataclass(frozen=True)
class CosineGate(Gate):
    """A window whose data are its coefficients from the `lowest` to the `highest` frequency, at this `interval`."""

    interval: float
    lowest: float
    highest: float

    @property
    def length(self) -> int:
        """The number of samples between the middles of the tapers."""
        return self.count - self.left - self.right

    @cached_property
    def _all_frequencies(self) -> Array:
        return np.arange(self.length) / (2 * self.length * self.interval)

    @cached_property
    def _kept(self) -> slice:
        first = int(np.searchsorted(self._all_frequencies, self.lowest))
        return slice(first, max(first, int(np.searchsorted(self._all_frequencies, self.highest, "right"))))

    @property
    def frequencies(self) -> Array:
        """The frequencies of the coefficients that are kept as data."""
        return self._all_frequencies[self._kept]

    @property
    def width(self) -> int:
        return len(self.frequencies)

    def apply(self, samples: Array) -> Array:
        tapered, end = samples * self.taper(), self.left + self.length
        folded = tapered[..., self.left : end]
        folded[..., : self.left] += tapered[..., : self.left][..., ::-1]
        folded[..., self.length - self.right :] += tapered[..., end:][..., ::-1]
        return fft.dct(folded, norm="ortho")[..., self._kept]

    def transpose(self, data: Array) -> Array:
        coefficients = np.zeros((*data.shape[:-1], self.length))
        coefficients[..., self._kept] = data
        folded = fft.idct(coefficients, norm="ortho")
        before, after = folded[..., : self.left], folded[..., self.length - self.right :]
        return np.concatenate([before[..., ::-1], folded, after[..., ::-1]], axis=-1) * self.taper()
