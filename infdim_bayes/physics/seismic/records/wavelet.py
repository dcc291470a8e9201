"""An unknown wavelet as its samples, and the convolution that gives its traces from those of a short pulse.

The wavelet is a sum of copies of the pulse, one at each of its samples. The waves do not depend on when a source fires,
so the traces are the same sum of copies of the pulse's traces. That is exact at both ends of the record.
"""

from collections.abc import Callable, Iterable

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft
from scipy.special import i0

from infdim_bayes.errors import InputError
from infdim_bayes.extend import Array

WAVELET = "wavelet"
"""The name of the wavelet's part of the parameter."""
SAMPLES_PER_PERIOD = 4
"""A wavelet has at least so many samples in its shortest period, so that a plot or a spline can follow it."""
FLAT_TO, ZERO_FROM = 1.2, 2.0
"""The pulse's spectrum is flat to the first of these multiples of the highest frequency, and zero from the second."""
PULSE_PERIODS, PULSE_SHAPE = 2.6, 6.5
"""Half the pulse's length in shortest periods, and the parameter of its Kaiser window. They leave a ripple of 7e-4."""
MARGIN_PERIODS = 1.5
"""The samples reach so many shortest periods past both ends of the span, since a band-limited wavelet has no edge."""
SILENCE = 1e-3
"""A guess of the wavelet is over where it stays below this fraction of its peak."""
MAX_SAMPLES = 2000
"""A wavelet with more samples is refused, since its prior is dense."""


def active_span(wavelets: Iterable[Callable[[Array], Array]], times: Array) -> tuple[float, float]:
    """Return the first and the last time at which any of the wavelets sounds, until the record's end."""
    fine = np.linspace(min(times[0], 0.0), times[-1], 4096)
    sizes = np.abs([each(fine) for each in wavelets])
    heard = fine[(sizes >= SILENCE * sizes.max(axis=1, keepdims=True)).any(axis=0)]
    return float(heard[0]), float(heard[-1])


class Convolution:
    """The bilinear map from a wavelet's samples and a pulse's traces to the wavelet's traces, along the last axis.

    Wavelets are passed as their `spectrum`.

    Args:
        record: The times of the record, which are `interval` apart.
        span: The times between which the wavelet sounds.
        frequency: The highest frequency in the wavelet.

    Attributes:
        times: The times of the wavelet's samples.
        step: The time between them.
        lags: The times at which the traces of the `pulse` are needed.
    """

    def __init__(self, record: Array, interval: float, span: tuple[float, float], frequency: float) -> None:
        longest, margin = 1 / (SAMPLES_PER_PERIOD * frequency), MARGIN_PERIODS / frequency
        # Both kinds of samples lie on one grid, at these strides.
        self._record_stride = int(np.ceil(interval / longest))
        grid = interval / self._record_stride
        self._stride = max(1, int(longest / grid))
        self.step, self.interval, self.frequency = self._stride * grid, interval, frequency
        first, last = np.floor((span[0] - margin) / self.step), np.ceil((span[1] + margin) / self.step)
        if last - first >= MAX_SAMPLES:
            raise InputError(
                f"the wavelet would have over {MAX_SAMPLES} samples; give a shorter wavelet_span than "
                f"({span[0]:g}, {span[1]:g})"
            )
        self.times = self.step * np.arange(first, last + 1)
        self._delay, self._reach = PULSE_PERIODS / frequency, (len(self.times) - 1) * self._stride
        self._count = (len(record) - 1) * self._record_stride + self._reach + 1
        lags = record[0] - self.times[-1] + self._delay + grid * np.arange(self._count)
        self.lags = lags[lags > 1e-6 * grid]
        self._length = fft.next_fast_len(self._count, real=True)
        self._simulated = slice(self._count - len(self.lags), self._count)
        self._recorded = slice(self._reach, self._count, self._record_stride)

    def pulse(self, times: Array) -> Array:
        """Return the pulse, which is a windowed sinc function that starts from rest at the time 0."""
        rate, inside = (
            (FLAT_TO + ZERO_FROM) * self.frequency,
            np.maximum(1 - (times / self._delay - 1) ** 2, 0),
        )
        window = (i0(PULSE_SHAPE * np.sqrt(inside)) - 1) / (i0(PULSE_SHAPE) - 1)
        return self.step * rate * np.sinc(rate * (times - self._delay)) * window

    def signal(self, samples: Array) -> Callable[[Array], Array]:
        """Return the function of time that one wavelet's samples stand for."""
        return lambda times: self.pulse(np.subtract.outer(times, self.times) + self._delay) @ samples

    def _transform(self, values: Array, places: slice) -> np.ndarray:
        padded = np.zeros((*values.shape[:-1], self._length))
        padded[..., places] = values
        return fft.rfft(padded)

    def spectrum(self, wavelets: Array) -> np.ndarray:
        """Return the Fourier transform of the padded wavelets, which the other methods take as `spectra`."""
        return self._transform(wavelets, slice(0, self._reach + 1, self._stride))

    def apply(self, responses: Array, spectra: np.ndarray) -> Array:
        """Return the traces of wavelets, from the `responses` to the pulse."""
        return fft.irfft(self._transform(responses, self._simulated) * spectra, self._length)[
            ..., self._recorded
        ]

    def to_responses(self, weights: Array, spectra: np.ndarray) -> Array:
        """Apply the transpose of `apply` in the responses."""
        product = self._transform(weights, self._recorded) * spectra.conj()
        return fft.irfft(product, self._length)[..., self._simulated]

    def to_wavelets(self, weights: Array, responses: Array) -> Array:
        """Apply the transpose of `apply` in the wavelet's samples, for each trace by itself."""
        product = (
            self._transform(weights, self._recorded) * self._transform(responses, self._simulated).conj()
        )
        return fft.irfft(product, self._length)[..., : self._reach + 1 : self._stride]

    def copies(self, responses: Array) -> Array:
        """Return the responses delayed to each of the wavelet's samples, as a view by sample and time."""
        padded = np.zeros((*responses.shape[:-1], self._count))
        padded[..., self._simulated] = responses
        shifted = sliding_window_view(padded, self._count - self._reach, axis=-1)
        return shifted[..., :: -self._stride, :: self._record_stride]
