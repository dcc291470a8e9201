"""The smoothed envelope of a band, with its first and second derivative.

The envelope's misfit (Bozdag, Trampert and Tromp, 2011; Wu, Luo and Wu, 2014) has no phase, and so no cycles to skip.
Here a datum is the root of the energy that the band's analytic signal has in a bin of time. The bins overlap, and
their weights add up to 1, so two traces' envelopes are never further apart than the traces themselves.
"""

import numpy as np
from scipy import fft
from scipy.sparse import csr_array

from infdim_bayes.extend import Array
from infdim_bayes.physics.seismic.records.gates import CosineGate

POINTS_PER_BIN = 4
"""The analytic signal has at least so many samples from the middle of one bin to that of the next."""


class Envelope:
    """The bins of one gate, whose middles are about `spacing` apart in time. Arrays have a row for each trace.

    Attributes:
        width: The number of bins.
        middles: The times of the bins' middles, from the gate's first sample.
        shares: The energy that noise of variance 1 puts in each bin.
    """

    def __init__(self, gate: CosineGate, spacing: float) -> None:
        self.width = max(1, min(round(gate.length * gate.interval / spacing), gate.width // 2))
        self._points = points = fft.next_fast_len(max(gate.width, POINTS_PER_BIN * self.width))
        self._phases = np.exp(0.5j * np.pi * np.arange(gate.width) / points) / np.sqrt(points)
        places = (np.arange(points) + 0.5) * self.width / points - 0.5
        later = np.sin(np.pi / 2 * (places % 1)) ** 2
        bins = np.clip(np.floor([places, places + 1]).astype(int), 0, self.width - 1)
        self._bins = csr_array(
            (np.concatenate([1 - later, later]), (np.tile(range(points), 2), bins.ravel()))
        )
        self.middles = (
            gate.left - 0.5 + (np.arange(self.width) + 0.5) * gate.length / self.width
        ) * gate.interval
        self.shares = self._bins.sum(axis=0) * gate.width / points

    def analytic(self, coefficients: Array) -> Array:
        """Return the analytic signal of cosine coefficients, shifted to the frequency 0. It has their energy."""
        return fft.ifft(coefficients * self._phases, 2 * self._points, norm="forward")[:, : self._points]

    def analytic_transpose(self, signal: Array) -> Array:
        return (fft.fft(signal, 2 * self._points)[:, : len(self._phases)] * self._phases.conj()).real

    def binned(self, first: Array, second: Array) -> Array:
        """Return the inner product of two analytic signals in each bin."""
        return (first.conj() * second).real @ self._bins

    def spread(self, weights: Array) -> Array:
        """Return at each point of the signal the weights of the bins there."""
        return weights @ self._bins.T


class EnvelopePoint:
    """The envelopes of some traces' coefficients, with their derivatives.

    Args:
        floor: A column with a standard deviation for each trace. The energy of such noise is added to each bin.
        noise: The standard deviation of the noise that the traces hold already, whose energy is taken out first.
    """

    def __init__(
        self, envelope: Envelope, coefficients: Array, floor: Array, noise: Array | float = 0.0
    ) -> None:
        self._envelope, self._signal = envelope, envelope.analytic(coefficients)
        energy = np.maximum(envelope.binned(self._signal, self._signal) - envelope.shares * noise**2, 0)
        self.value = np.sqrt(energy + envelope.shares * floor**2)

    def tangent(self, changes: Array) -> Array:
        """Return the change of the envelopes for these changes of the coefficients."""
        return self._envelope.binned(self._signal, self._envelope.analytic(changes)) / self.value

    def adjoint(self, weights: Array) -> Array:
        """Apply the transpose of `tangent`."""
        return self._envelope.analytic_transpose(self._signal * self._envelope.spread(weights / self.value))

    def curvature(self, weights: Array, changes: Array) -> Array:
        """Return the derivative of `adjoint`(weights) along these changes of the coefficients."""
        envelope, rates = self._envelope, weights / self.value
        own = envelope.analytic(changes) * envelope.spread(rates)
        return envelope.analytic_transpose(own) - self.adjoint(rates * self.tangent(changes))
