"""The time-dispersion transforms, which take leapfrog's error out: of wavelets to loads, and of steps to samples.

At the frequency omega, leapfrog solves the equations exactly for W = (2 / dt) sin(omega dt / 2). So a load with the
wavelet's spectrum at W, times dW / d omega, gives steps u_n of which the sum of 2 u_n J_2n(2 t / dt) is the solution at
the time t. Only the damping is left with an error of second order.
"""

from collections.abc import Callable, Sequence

import numpy as np
from scipy import fft
from scipy.special import erfc

from infdim_bayes.errors import InputError
from infdim_bayes.extend import Array
from infdim_bayes.linalg.blocks import slices

FADE_STEPS = 5
"""After the last sample, wavelets fade out with this standard deviation, in steps.

For a ramp, the fading changes the traces by 2e-6 at 1 step, and by under 1e-10 from 3 steps on.
"""
NEGLECTED_ENERGY = (1e-4, 1e-3)
"""These fractions of the energy lie above the highest frequency, for a wavelet itself and for its derivatives.

The first gives the usual rule for a Ricker wavelet, of 2.5 times its peak frequency.
"""
MAX_SAMPLER_BYTES = 2**30
"""The matrix from the steps to the samples may take this much memory."""

type Wavelet = Callable[[Array], Array]


def bandwidth(wavelet: Wavelet, times: Array, derivative: int) -> float:
    """Return the highest frequency in this derivative of the wavelet: for Ricker's, about 2.5 times the peak's."""
    start, count = min(times[0], 0.0), 2**15
    step = (times[-1] - start) / count
    fractions = np.arange(int(1.5 * count)) / count
    # The wavelet is tapered after the record, so that cutting it off adds no high frequencies.
    values = wavelet(start + step * np.arange(len(fractions))) * erfc((fractions - 1.2) / 0.07)
    frequencies = fft.rfftfreq(4 * count, step)
    energy = np.abs(fft.rfft(values, 4 * count)) ** 2

    def highest(energy: Array, neglected: float) -> float:
        return float(frequencies[np.searchsorted(energy.cumsum(), (1 - neglected) * energy.sum())])

    own = highest(energy, NEGLECTED_ENERGY[0])
    # Beyond, a derivative would magnify the noise of a table or a tiny onset.
    is_near = frequencies <= 4 * own
    return (
        highest(energy * is_near * frequencies ** (2 * derivative), NEGLECTED_ENERGY[1])
        if derivative
        else own
    )


class TimeSteps:
    """These are the time steps of a record, with the forward and the inverse time-dispersion transform.

    The steps start at 0, or at the first of the `times` if that is earlier. They go a little past the last, until
    the Bessel functions of the inverse transform have decayed.
    """

    def __init__(self, times: Array, step: float) -> None:
        self.step, self.start, self._times = step, min(times[0], 0.0), times
        self._last = (times[-1] - self.start) / step
        self.steps = int(self._last + 4.5 * self._last ** (1 / 3)) + 5
        if 8 * self.steps * len(times) > MAX_SAMPLER_BYTES:
            raise InputError(
                f"{len(times):,} samples times {self.steps:,} steps pass the limit of {MAX_SAMPLER_BYTES // 8:,}; "
                "take fewer samples. Four for the shortest period are enough"
            )
        self._length = 2 * fft.next_fast_len(self.steps + 12 * FADE_STEPS, real=True)
        self._angles = np.pi * np.arange(self._length // 2 + 1) / self._length

    def loads(self, wavelets: Sequence[Wavelet]) -> Array:
        """Return the wavelets' forward transforms, which are the loads, by step and wavelet."""
        steps = np.arange(int(self._last) + 12 * FADE_STEPS)
        fading = erfc((steps - self._last - 6 * FADE_STEPS) / (FADE_STEPS * np.sqrt(2))) / 2
        values = np.column_stack([each(self.start + self.step * steps) * fading for each in wavelets])
        used = np.flatnonzero((np.abs(values) > 1e-17 * np.abs(values).max(axis=0)).any(axis=1))
        spectra = [
            np.exp(-2j * np.outer(np.sin(self._angles[part]), used)) @ values[used]
            for part in slices(len(self._angles), 256)
        ]
        return fft.irfft(np.cos(self._angles)[:, None] * np.vstack(spectra), axis=0)[: self.steps]

    def sampler(self, derivative: int) -> Array:
        """Return the inverse transform, as a matrix from the steps to the samples of this derivative in time."""
        rates, matrix = 2 * np.sin(self._angles) / self.step, np.empty((len(self._times), self.steps))
        for part in slices(len(self._times), 256):
            phases = np.outer(self._times[part] - self.start, rates) + derivative * np.pi / 2
            matrix[part] = 2 * fft.irfft(rates**derivative * np.cos(phases))[:, : self.steps]
        return matrix
