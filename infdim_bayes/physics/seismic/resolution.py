"""The longest cells with which spectral elements give the traces to a tolerance.

The error has two parts. That of the waves' speed comes from the dispersion relation of a line of elements, and grows
with the time of travel. That of sources and receivers comes from interpolating a plane wave within a cell. Both are
summed over the wavelet's spectrum. benchmarks/wave_accuracy.py measures the true error on the coarsest meshes.
"""

from functools import cache

import numpy as np
from numpy.polynomial import legendre
from numpy.typing import ArrayLike

from infdim_bayes.extend import Array

RATIOS = np.array([0, 1.15, 1.3, 1.5, 1.8, 2, 2.5, 3, 4, 5, 6, 8, 12, 20, 50, 200])
"""The values of vp / vs at which the longest cell is tabulated. The first stands for water."""
SURFACE_SPEEDS = ((0, 1.15, 1.3, 1.5, 1.8, 3, 6), (0.9, 0.68, 0.829, 0.893, 0.924, 0.947, 0.953))
"""Values of vp / vs, and the speeds of Rayleigh waves over vs. In water, a typical Scholte wave's over vp."""
SCHOLTE_SLOWING, SOFT_FLOOR = 0.85, 1.5
"""A Scholte wave has about this fraction of a Rayleigh wave's speed, where vs is under so many times that of sound."""
RESERVE = 0.2
"""The fraction of the tolerance that is left for the absorbing layer and the fit of Q."""


def binned(frequencies: Array, energy: Array, duration: float, per_octave: int) -> tuple[Array, Array]:
    """Return a spectrum in few bins: their mean angular frequencies, and their shares of the energy.

    A record cannot tell apart the frequencies of which it holds under a quarter of a period, so those share a bin.
    """
    lowest = 0.25 / duration
    raised = np.maximum(frequencies, lowest)
    bins = (per_octave * np.log2(raised / lowest)).astype(int)
    sums, moments = np.bincount(bins, energy), np.bincount(bins, energy * raised)
    if not sums.any():
        return np.array([2 * np.pi * lowest]), np.ones(1)
    is_kept = sums > 1e-14 * sums.sum()
    return 2 * np.pi * moments[is_kept] / sums[is_kept], sums[is_kept] / sums.sum()


@cache
def _plane_waves(degree: int) -> tuple[Array, ...]:
    """Return phases across a cell of a uniform line, and the relative errors of a wave's speed, value and slope."""
    basis = legendre.Legendre.basis(degree)
    nodes = np.concatenate([[-1], basis.deriv().roots().real, [1]])
    masses = 1 / (degree * (degree + 1) * basis(nodes) ** 2)
    to_series = np.linalg.inv(legendre.legvander(nodes, degree))
    slopes = 2 * legendre.legval(nodes, legendre.legder(to_series)).T
    branches = (np.arange(16 * degree) + 0.5) / 16
    phases = np.pi * branches
    periodic = np.tile(np.eye(degree + 1, degree, dtype=complex), (len(phases), 1, 1))
    periodic[:, -1, 0] = np.exp(1j * phases)
    periodic /= np.sqrt(np.append(2 * masses[0], masses[1:-1]))
    singular = np.linalg.svd(np.sqrt(masses)[:, None] * slopes @ periodic, compute_uv=False)[:, ::-1]
    speed = np.abs(singular[np.arange(len(phases)), branches.astype(int)] / phases - 1)
    places = np.linspace(-1, 1, 101)
    series, wave = to_series @ np.exp(0.5j * np.outer(nodes, phases)), np.exp(0.5j * np.outer(phases, places))
    value = np.abs(legendre.legval(places, series) - wave).max(axis=1)
    slope = np.abs(legendre.legval(places, legendre.legder(series)) / (0.5j * phases[:, None]) - wave).max(
        axis=1
    )
    return phases, *np.maximum.accumulate([speed + np.finfo(float).eps, value, slope], axis=1)


def travel_time(duration: float, offsets: Array, slowest: float) -> float:
    """Return the time over which errors of speed add up, as a root mean square over the traces.

    That is the time of the slowest direct wave, for these distances from sources to receivers. It is at least half
    the record, which stands for echoes that arrive throughout it, from all directions.
    """
    return max(duration / 2, float(np.sqrt(np.mean(np.minimum(offsets / slowest, duration) ** 2))))


class Resolution:
    """This predicts the relative L2 error that a mesh leaves in the traces, and so the cells that they need.

    Args:
        frequencies: Those of the spectrum, in cycles per unit of time.
        energy: The energy of the traces' wavelet at each.
        duration: The time for which the recorded waves travel, from `travel_time`.
        dim: The number of dimensions.
        has_surface: Whether a free surface or a sea floor guides waves.
    """

    def __init__(
        self, frequencies: Array, energy: Array, duration: float, dim: int = 3, has_surface: bool = True
    ) -> None:
        self._omega, shares = binned(frequencies, energy, duration, 16)
        # Spreading favours low frequencies in a plane, and high ones along a surface.
        shares = shares * self._omega ** (dim - 3 + has_surface)
        self._shares, self._duration = shares / shares.sum(), duration
        self._dim, self._has_surface = dim, has_surface
        self._tables: dict[tuple[int, float, bool], Array] = {}

    def error(self, degree: int, crossing: ArrayLike, ratio: ArrayLike, has_dipole: bool = False) -> Array:
        """Return the predicted error, for the time that an S wave takes to cross a cell, and as in `longest_cell`."""
        ratio = np.asarray(ratio)[..., None]
        phases, *errors = _plane_waves(degree)
        slowing = np.interp(ratio, *SURFACE_SPEEDS) if self._has_surface else 1
        asked = np.log(np.asarray(crossing)[..., None] * self._omega / (slowing * phases[0]))
        speed, value, slope = (
            np.exp(np.interp(asked, np.log(phases / phases[0]), np.log(each)) + order * np.minimum(asked, 0))
            for each, order in zip(errors, (2 * degree, degree + 1, degree), strict=True)
        )
        # These factors over the line's error are fitted to the waves of a square grid: to Rayleigh waves, and to the
        # oblique S waves that a nearly incompressible cell stiffens.
        scale = 1.5 * (4.5 / degree) ** 0.7
        if self._has_surface:
            stiffening = scale * np.maximum(1.3, ratio - 0.7) / slowing**3
        else:
            stiffening = np.maximum(1, scale * (ratio - 1.1))
        at_points = value * (2 if self._has_surface else 1) * np.maximum(1, np.sqrt(ratio / 3))
        squares = (stiffening * speed * self._omega * self._duration) ** 2 + at_points**2
        if has_dipole:
            # An explosion's error radiates as S waves, which are stronger than its P waves by a power of vp / vs.
            squares += (np.maximum(0.85, 0.38 * ratio ** (0.75 * self._dim + 0.5)) * slope) ** 2
        return np.sqrt(np.minimum(squares, 2) @ self._shares)

    def longest_cell(
        self,
        degree: int,
        speed: ArrayLike,
        ratio: ArrayLike,
        tolerance: float = 0.01,
        has_dipole: ArrayLike = False,
        skew: ArrayLike = 0.0,
    ) -> Array:
        """Return the longest cells for which the traces' error stays under the tolerance.

        Args:
            degree: That of the elements.
            speed: Each cell's slowest vs, or vp in water.
            ratio: Its largest vp / vs, or 0 in water.
            tolerance: The relative L2 error of the traces.
            has_dipole: Whether it holds a source or a receiver that acts on the gradient of the unknown: a moment
                tensor, or a force or a geophone in water.
            skew: The largest cosine of an angle between its axes, at its centre.
        """
        plain, dipole = (
            np.interp(np.asarray(ratio), RATIOS, self._crossings(degree, tolerance, each))
            for each in (False, True)
        )
        # Whatever the degree, the error of a sheared grid's waves grows as the cube of its axes' condition number.
        shearing = ((1 - np.asarray(skew)) / (1 + np.asarray(skew))) ** (0.85 / degree)
        return np.asarray(speed) * np.where(has_dipole, dipole, plain) * shearing

    def _crossings(self, degree: int, tolerance: float, has_dipole: bool) -> Array:
        """Return the longest time for crossing a cell at each of the `RATIOS`, by bisection."""
        if (key := (degree, tolerance, has_dipole)) not in self._tables:
            short = np.full(len(RATIOS), 1e-4 / self._omega[-1])
            long = np.full(len(RATIOS), np.pi * degree / self._omega[0])
            for _ in range(16):
                middle = np.sqrt(short * long)
                passes = self.error(degree, middle, RATIOS, has_dipole) <= (1 - RESERVE) * tolerance
                short, long = np.where(passes, middle, short), np.where(passes, long, middle)
            self._tables[key] = short
        return self._tables[key]
