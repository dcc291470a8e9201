"""The highest frequency that reaches a band's data, which is above the band since a window has edges.

A simulation need not resolve what lies beyond. The estimate is for traces that are as loud at the window's edges as
within it, and whose spectrum rises by one more power of the frequency than that of the recorded quantity.
"""

from collections.abc import Callable, Iterable

import numpy as np
from scipy import fft

from infdim_bayes.extend import Array
from infdim_bayes.linalg.blocks import slices
from infdim_bayes.physics.seismic.records.processing import Batch, Processing
from infdim_bayes.physics.seismic.records.wavelet import ZERO_FROM

LEAKAGE = 3e-3
"""The share of the data's norm that may come from beyond. It is a third of what the mesh may add, by judgement."""


def reach(
    processing: Processing, wavelets: Iterable[Callable[[Array], Array]], derivative: int, onset: float
) -> float:
    """Return the frequency above which this `derivative` of waves gives under `LEAKAGE` of any trace's data.

    It is infinite without a band. The ground is at rest until the `onset`.
    """
    if processing.band is None:
        return np.inf
    times, interval = processing.times, processing.interval("a band")
    start, step = min(times[0], 0.0), interval / np.ceil(2 * ZERO_FROM * processing.frequency * interval)
    length = 2 * fft.next_fast_len(int((times[-1] - start) / interval) + 2, real=True)
    fine, count = np.arange(start, times[-1] + step, step), round(length * interval / step)
    frequencies = fft.rfftfreq(count, step)
    frequencies = frequencies[frequencies <= ZERO_FROM * processing.frequency]
    rates = np.diff(np.unique([each(fine) for each in wavelets], axis=0))
    powers = np.abs(fft.rfft(rates, count)[:, : len(frequencies)]) ** 2 * frequencies ** (2 * derivative)
    highest = 0
    for batch in _sharpest(processing.batches):
        is_at_rest = not batch.firsts.any() and times[0] <= onset
        gains = _gains(batch, length, is_at_rest)[np.arange(len(frequencies)) % length]
        tails = (powers * gains)[:, ::-1].cumsum(axis=1)
        highest = max(highest, np.sum(tails > LEAKAGE**2 * tails[:, -1:], axis=1).max())
    return max(float(highest / (length * interval)), processing.highest)


def _sharpest(batches: list[Batch]) -> list[Batch]:
    """Return the batches that leak the most: those with the shortest window, or the shortest taper at either end."""
    cut = [batch for batch in batches if batch.firsts.any()] or batches
    found = (
        min(batches, key=lambda batch: batch.gate.count),
        min(batches, key=lambda batch: batch.gate.right),
        min(batches, key=lambda batch: batch.gate.left),
        min(cut, key=lambda batch: batch.gate.left),
    )
    return list({id(batch): batch for batch in found}.values())


def _gains(batch: Batch, length: int, is_at_rest: bool) -> Array:
    """Return the data's energy for a wave of each frequency of a Fourier transform of this length.

    A trace that starts from rest has no edge there, just as if the cosines went on before it.
    """
    gate, gains = batch.gate, np.zeros(length)
    for part in slices(gate.width, 128):
        spectra = fft.fft(gate.transpose(np.eye(part.stop - part.start, gate.width, part.start)), length)
        shifted = spectra * np.exp(-1j * np.pi * np.arange(length) / length)
        gains += np.sum(2 * shifted.real**2 if is_at_rest else np.abs(spectra) ** 2, axis=0)
    return gains
