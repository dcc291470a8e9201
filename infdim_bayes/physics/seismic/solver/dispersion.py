"""The time-dispersion transforms, which take leapfrog's error out: of wavelets to loads, and of steps to samples.

At the frequency omega, leapfrog solves the equations exactly for W = (2 / dt) sin(omega dt / 2). So a load with the
wavelet's spectrum at W, times dW / d omega, gives steps u_n of which the sum of 2 u_n J_2n(2 t / dt) is the solution at
the time t. Only the absorption is left with an error of second order.
"""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
from scipy import fft
from scipy.special import erfc

from infdim_bayes.errors import InputError
from infdim_bayes.extend import Array
from infdim_bayes.linalg.blocks import slices

FADE_STEPS = 5
"""After the last sample, wavelets fade out with at least this standard deviation, in steps.

It is longer if the snapshots or the low-pass filter would otherwise feel the fading.
For a ramp, the fading changes the traces by 2e-6 at 1 step, and by under 1e-10 from 3 steps on.
"""
NEGLECTED_ENERGY = (1e-4, 1e-3)
"""These fractions of the energy lie above the highest frequency, for a wavelet itself and for its derivatives.

The first gives the usual rule for a Ricker wavelet, of 2.5 times its peak frequency.
"""
LOWPASS = 2.0, 0.27
"""The samples' low-pass filter is erfc((f - a) / b) / 2, with these a and b in units of the highest frequency passed.

It keeps the band to 1e-7. Above the band the grid rings, and the samples would alias that. The onset of Ricker's
wavelet, at 2e-5 of its peak, is enough: without the filter it left errors of 9 % in the traces of an explosion in 3D.
With a filter at twice this frequency, it still left 7 % in the accelerations.
"""
LOWPASS_REACH = 3.6
"""The filter looks so many periods of the highest frequency passed ahead. Its envelope has then fallen to 1e-4."""
TAPE_MARGIN = 8
"""A wave between its snapshots is interpolated from so many on each side, by a sinc under a Gaussian."""
MAX_SAMPLER_BYTES = 2**30
"""The matrix from the steps to the samples may take this much memory."""

type Wavelet = Callable[[Array], Array]


def spectrum(wavelet: Wavelet, times: Array, derivative: int) -> tuple[Array, Array, float]:
    """Return frequencies, the share of each in this derivative of the wavelet, and the highest that matters.

    For Ricker's wavelet, that is about 2.5 times the peak's.
    """
    start, count = min(times[0], 0.0), 2**15
    step = (times[-1] - start) / count
    fractions = np.arange(int(1.5 * count)) / count
    # The wavelet is tapered after the record, so that cutting it off adds no high frequencies.
    values = wavelet(start + step * np.arange(len(fractions))) * erfc((fractions - 1.2) / 0.07)
    frequencies = fft.rfftfreq(4 * count, step)
    energy = np.abs(fft.rfft(values / (np.abs(values).max() or 1.0), 4 * count)) ** 2
    own = edge_of(frequencies, energy, NEGLECTED_ENERGY[0])
    # Beyond, a derivative would magnify the noise of a table or a tiny onset.
    energy *= (frequencies <= 4 * own) * frequencies ** (2 * derivative)
    highest = edge_of(frequencies, energy, NEGLECTED_ENERGY[1]) if derivative else own
    return frequencies, energy / (energy.sum() or 1.0), highest


def edge_of(frequencies: Array, energy: Array, neglected: float) -> float:
    """Return the frequency above which this fraction of the energy lies."""
    sums = energy.cumsum()
    return float(frequencies[np.searchsorted(sums, (1 - neglected) * sums[-1])])


class TimeSteps:
    """These are the time steps of a record, with the forward and the inverse time-dispersion transform.

    Args:
        times: Those of the samples.
        wavelets: Those of the sources.
        passed: The highest frequency that the samples must keep unchanged, which may be infinite.
        step: The length of a step.
        stride: The number of steps from one snapshot to the next.

    Attributes:
        start: The time of step 0, which is 0 or the first sample's if that is earlier.
        recorded: The number of steps that the samples need. They go on until the Bessel functions and the filter have
            decayed.
        steps: The number that derivatives need, for which they go on for some more snapshots.
        visits: The steps of the snapshots.
    """

    def __init__(
        self, times: Array, wavelets: Sequence[Wavelet], passed: float, step: float, stride: int = 1
    ) -> None:
        self.step, self.stride, self.start = step, stride, min(times[0], 0.0)
        self._times, self._wavelets, self._last = times, wavelets, (times[-1] - self.start) / step
        self._passed, reach = passed, LOWPASS_REACH / (passed * step)
        self.recorded = int(self._last + max(4.5 * self._last ** (1 / 3), reach)) + 5
        self.steps = max(self.recorded, int(self._last) + TAPE_MARGIN * stride * (stride > 1)) + 1
        self.visits = range(0, self.steps, stride)
        if 8 * self.steps * len(times) > MAX_SAMPLER_BYTES:
            raise InputError(
                f"{len(times):,} samples times {self.steps:,} steps pass the limit of {MAX_SAMPLER_BYTES // 8:,}; "
                "take fewer samples. Four for the shortest period are enough"
            )
        self._fade = max(FADE_STEPS, stride, int(reach / 4))
        self._length = 2 * fft.next_fast_len(self.steps + 12 * self._fade, real=True)
        self._angles = np.pi * np.arange(self._length // 2 + 1) / self._length
        self._samplers: dict[tuple[int, bool], Array] = {}

    @cached_property
    def loads(self) -> Array:
        """The wavelets' forward transforms, by step and wavelet."""
        steps = np.arange(int(self._last) + 12 * self._fade)
        fading = erfc((steps - self._last - 6 * self._fade) / (self._fade * np.sqrt(2))) / 2
        values = np.column_stack([each(self.start + self.step * steps) * fading for each in self._wavelets])
        used = np.flatnonzero((np.abs(values) > 1e-17 * np.abs(values).max(axis=0)).any(axis=1))
        spectra = [
            np.exp(-2j * np.outer(np.sin(self._angles[part]), used)) @ values[used]
            for part in slices(len(self._angles), 256)
        ]
        return fft.irfft(np.cos(self._angles)[:, None] * np.vstack(spectra), axis=0)[: self.steps]

    def sampler(self, derivative: int, is_smooth: bool = False) -> Array:
        """Return the inverse transform, as a matrix from the steps to the samples of this derivative in time.

        Its last column is zero. If it `is_smooth`, it leaves out the frequencies that the snapshots cannot hold.
        """
        is_smooth &= self.stride > 1
        if (derivative, is_smooth) not in self._samplers:
            rates, matrix = 2 * np.sin(self._angles) / self.step, np.zeros((len(self._times), self.steps))
            gains = (
                rates**derivative * erfc((rates / (2 * np.pi * self._passed) - LOWPASS[0]) / LOWPASS[1]) / 2
            )
            count = self.steps - 1 if is_smooth else self.recorded
            if is_smooth:
                gains *= erfc((2 * self._angles * self.stride - np.pi) * TAPE_MARGIN / 5) / 2
            for part in slices(len(self._times), 256):
                phases = np.outer(self._times[part] - self.start, rates) + derivative * np.pi / 2
                matrix[part, :count] = 2 * fft.irfft(gains * np.cos(phases))[:, :count]
            self._samplers[derivative, is_smooth] = matrix
        return self._samplers[derivative, is_smooth]
