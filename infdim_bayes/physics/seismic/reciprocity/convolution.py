"""The convolution in time of two taped fields, as a product of their spectra.

The sensitivity of a trace is its source's field convolved with its receiver's Green's function. The receiver is loaded
with a short pulse that is flat over the band. Fields are cut off at the record's end, so they are damped exponentially
before the Fourier transform, and the result is undamped, as in the discrete wavenumber method. That needs half of the
frequencies that padding with zeros would.
"""

import numpy as np
from scipy.special import i0

from infdim_bayes.extend import Array

PULSE_REACH = 6
"""The pulse, a sinc in Kaiser's window, reaches this many snapshots to either side of its peak."""
PULSE_SHAPE = 6.3
"""The window's parameter. The pulse's gain is then within 1e-3 of 1 up to a third of the snapshots' rate, and of 0
from two thirds on."""
WRAP_AROUND = 1e-3
"""The damping over one period of the transform, by which late arrivals wrap around to early times.

Undamping magnifies the rounding of single precision by its inverse, to 1e-4.
"""
FREQUENCY_MULTIPLE = 16
"""The number of frequencies is a multiple of this, which fills the widest vector."""


class Convolution:
    """This gives so many `samples` of the convolution of two fields, which are taped at every `stride`-th step.

    Attributes:
        snapshots: The number that a receiver's field needs, since its pulse is delayed.
        terms: The real numbers in a spectrum: all real parts, and then all imaginary ones.
    """

    def __init__(self, samples: int, stride: int) -> None:
        self.samples, self.stride, self.snapshots = samples, stride, samples + PULSE_REACH
        self.terms = 2 * FREQUENCY_MULTIPLE * -(-self.snapshots // (2 * FREQUENCY_MULTIPLE))

    def pulse(self, steps: int) -> Array:
        """Return the load of a receiver at so many steps. Its gain is the stride, which a sum over snapshots lacks."""
        x = np.arange(steps) / self.stride - PULSE_REACH
        window = i0(PULSE_SHAPE * np.sqrt(np.maximum(1 - (x / PULSE_REACH) ** 2, 0))) / i0(PULSE_SHAPE)
        return np.where(np.abs(x) < PULSE_REACH, np.sinc(x) * window, 0.0)

    def _waves(self, sign: int) -> Array:
        """Return damped or growing cosines and sines, by snapshot and term.

        The frequencies lie halfway between the usual ones, so that none has a real coefficient only.
        """
        times = np.arange(self.snapshots)[:, None] / self.terms
        phases = np.pi * times * np.arange(1, self.terms, 2)
        return WRAP_AROUND ** (sign * times) * np.hstack([np.cos(phases), np.sin(phases)])

    def analysis(self) -> Array:
        """Return the matrix, by snapshot and term, that takes a field to its spectrum."""
        return self._waves(1)

    def synthesis(self) -> Array:
        """Return the matrix, by sample and term, that takes a product of two spectra to the convolution."""
        return 2 / self.terms * self._waves(-1)[PULSE_REACH:]
