"""The longest cells with which spectral elements give the traces to a tolerance."""

from functools import cache

import numpy as np
from numpy.polynomial import legendre
from numpy.typing import ArrayLike

from infdim_bayes.extend import Array

RATIOS = np.array([0.0, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, 10.0, 20.0, 50.0, 200.0])
"""The values of vp / vs at which the longest cell is tabulated."""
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
def _plane_waves(degree: int) -> tuple[Array, Array, Array]:
    """Return phases across a cell of a uniform line, and the relative errors of a wave's speed and of its shape."""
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
    values = np.exp(0.5j * np.outer(phases, nodes)) @ (legendre.legvander(places, degree) @ to_series).T
    shape = np.abs(values - np.exp(0.5j * np.outer(phases, places))).max(axis=1)
    return phases, np.maximum.accumulate(speed), np.maximum.accumulate(shape)


class Resolution:
    """This predicts the relative L2 error that a mesh leaves in the traces, and so the cells that they need.

    Args:
        frequencies: Those of the spectrum, in cycles per unit of time.
        energy: The energy of the traces' wavelet at each.
        duration: The longest time for which a recorded wave travels.
    """

    def __init__(self, frequencies: Array, energy: Array, duration: float) -> None:
        self._omega, self._shares = binned(frequencies, energy, duration, 16)
        self._duration = duration
        self._tables: dict[tuple[int, float], Array] = {}

    def error(self, degree: int, crossing: ArrayLike, ratio: ArrayLike) -> Array:
        """Return the predicted error, for the time in which the slowest wave crosses a cell, and for vp / vs."""
        phases, *errors = _plane_waves(degree)
        asked = np.log(np.asarray(crossing)[..., None] * self._omega)
        below = np.minimum(asked - np.log(phases[0]), 0)
        speed, shape = (
            np.exp(np.interp(asked, np.log(phases), np.log(each + 1e-300)) + order * below)
            for each, order in zip(errors, (2 * degree, degree + 1), strict=True)
        )
        stiffening = np.maximum(1, np.asarray(ratio)[..., None] ** 2 / 8)
        squares = (0.5 * stiffening * speed * self._omega * self._duration) ** 2 + shape**2
        return np.sqrt(np.minimum(squares, 2) @ self._shares)

    def longest_cell(self, degree: int, speed: ArrayLike, ratio: ArrayLike, tolerance: float = 0.01) -> Array:
        """Return the longest cells for which the traces' error stays under the tolerance.

        Args:
            degree: That of the elements.
            speed: Each cell's slowest vs, or vp in water.
            ratio: Its largest vp / vs, or 0 in water.
            tolerance: The relative L2 error of the traces.
        """
        if (degree, tolerance) not in self._tables:
            short = np.full(len(RATIOS), 1e-4 / self._omega[-1])
            long = np.full(len(RATIOS), np.pi * degree / self._omega[0])
            for _ in range(16):
                middle = np.sqrt(short * long)
                passes = self.error(degree, middle, RATIOS) <= (1 - RESERVE) * tolerance
                short, long = np.where(passes, middle, short), np.where(passes, long, middle)
            self._tables[degree, tolerance] = short
        return np.asarray(speed) * np.interp(np.asarray(ratio), RATIOS, self._tables[degree, tolerance])
