"""The Gaussian prior of an unknown wavelet, whose scale comes from the traces and a simulation in the first medium.

Its spectrum is a multiple of the ratio of the traces' amplitude spectrum to that of the pulse's traces. That ratio
needs no phase, so a poor medium does not spoil it.

Its mean is a least-squares estimate (Pratt, 1999), since at a wavelet of zero the data say nothing of the medium.
"""

import numpy as np
import scipy.linalg
import scipy.sparse
from scipy import fft
from scipy.ndimage import gaussian_filter1d

from infdim_bayes.core.distributions.array_priors import Gaussian
from infdim_bayes.errors import InputError
from infdim_bayes.extend import Array, Block
from infdim_bayes.linalg.blocks import slices
from infdim_bayes.physics.seismic.records.wavelet import FLAT_TO, MARGIN_PERIODS, Convolution

WIDENING = 2.0
"""The prior's amplitude is so many times the estimated one, which allows for a first medium that is off."""
LEAST_SHARE = 0.03
"""Within the band, no frequency and no source has less than this fraction of the greatest amplitude."""
STRONG_SHARE = 0.02
"""The greatest amplitude is sought where the traces have this fraction of their greatest power, and not in noise."""
NUGGET = 1e-3
"""White noise of this relative size keeps the covariance definite."""
RIDGE = 25.0
"""The mean is the estimate under a prior with a variance so many times smaller.

So it has only what the data determine far better than the prior does. A coordinate of the mean that is z prior
standard deviations moves the posterior by under z / 10 of its own, however much the data say, and narrows nothing.
"""
STIFFNESS_RATIO = 30.0
"""L-BFGS sees the wavelet's eigenvalues cut off at the greatest over this, which is about where the medium's lie.

On a small survey in three bands, 30 left half the error in vs that no cut did, and 200 a little more than 30.
"""


class WaveletPrior(Gaussian):
    """The Gaussian of independent wavelets, whose covariances are multiples of one matrix.

    Args:
        times: The times of a wavelet's samples.
        mean: The samples of one wavelet, or a row for each.
        covariance: That matrix.
        levels: The multiple for each wavelet.
        normals: For each wavelet, the misfit's Hessian in its samples. It only guides a search.
    """

    def __init__(self, times: Array, mean: Array, covariance: Array, levels: Array, normals: Array) -> None:
        self.times = times
        if mean.ndim == 1:
            super().__init__(mean, levels[0] * covariance)
        else:
            super().__init__(mean, scipy.sparse.kron(scipy.sparse.diags_array(levels), covariance, "csr"))
        whitened = levels[:, None, None] * normals @ covariance
        cut = 1 + np.abs(np.linalg.eigvals(whitened)).max(axis=1).sum() / STIFFNESS_RATIO
        self._gains = np.linalg.solve(cut * np.eye(len(covariance)) + whitened, normals)

    def balanced(self, whitened: Block) -> Block:
        """Apply (I + H / cut)^-1 for the misfit's whitened Hessian H, by the Woodbury identity."""
        shifts = self.shift(whitened).array
        loads = self._gains @ shifts.reshape(len(self._gains), -1, whitened.width)
        return whitened - self.root_transpose(Block(self.space, loads.reshape(shifts.shape), dual=True))


def wavelet_prior(
    convolution: Convolution,
    responses: Array,
    samples: Array,
    tapers: Array,
    deviations: Array,
    sources: np.ndarray,
    count: int | None,
) -> WaveletPrior:
    """Return the prior of the wavelet's samples.

    Args:
        responses: The pulse's traces in the first medium.
        samples: The measured traces.
        tapers: The window times the weight of each sample.
        deviations: The standard deviation of each trace's noise.
        sources: The source of each trace.
        count: The number of sources if each has its own wavelet, or None if they share one.
    """
    live = tapers.any(axis=1)
    groups = [live] if count is None else [live & (sources == source) for source in range(count)]
    fits = [
        _Fit(convolution, *(each[own] for each in (responses, samples, tapers, deviations))) for own in groups
    ]
    spectra = np.array([fit.spectra for fit in fits])
    in_band = _frequencies(convolution) <= convolution.frequency
    power = _power(spectra.sum(axis=0), in_band)
    signal, doubt, expected = (
        (spectra[..., in_band] * [*np.ones((2, in_band.sum())), power[in_band]]).sum(axis=2).T
    )
    levels = np.divide(signal + doubt, expected, out=np.ones(len(fits)), where=expected > 0)
    levels = np.maximum(levels, LEAST_SHARE**2 * np.median(levels))
    covariance = _covariance(convolution, power)
    root = np.linalg.cholesky(covariance)
    means = np.array([fit.estimate(np.sqrt(level) * root) for fit, level in zip(fits, levels, strict=True)])
    normals = np.array([fit.normal for fit in fits])
    return WaveletPrior(convolution.times, means[0] if count is None else means, covariance, levels, normals)


def _frequencies(convolution: Convolution) -> Array:
    """Return the frequencies at which the wavelet's power spectrum is estimated."""
    return fft.rfftfreq(4 * len(convolution.times), convolution.step)


def _power(spectra: Array, in_band: np.ndarray) -> Array:
    """Return the wavelet's power spectrum, from the `_Fit.spectra`. Where noise hides it, it errs on the high side."""
    signal, doubt, gain = spectra
    if not gain[in_band].all():
        raise InputError("no wave of the sources reaches a receiver within the record and its windows")
    power, clear = (signal + doubt) / np.where(gain, gain, np.inf), (signal - doubt)[in_band]
    greatest = power[in_band][clear >= min(STRONG_SHARE * clear.max(), clear.max())].max()
    return np.clip(np.where(in_band, power, power[in_band][-1]), LEAST_SHARE**2 * greatest, greatest)


def _covariance(convolution: Convolution, power: Array) -> Array:
    """Return the covariance of a stationary process with this power spectrum, cut to the pulse's flat band.

    The process fades out in the margins of the wavelet's span.
    """
    times, frequency = convolution.times, convolution.frequency
    beyond = (_frequencies(convolution) / frequency - 1) / (FLAT_TO - 1)
    correlation = fft.irfft(power * np.cos(np.pi / 2 * beyond.clip(0, 1)) ** 4)[: len(times)]
    inside = np.minimum(times - times[0], times[-1] - times) * frequency / MARGIN_PERIODS
    fading = np.sin(np.pi / 2 * inside.clip(0, 1)) ** 2
    covariance = np.outer(fading, fading) * scipy.linalg.toeplitz(correlation)
    return WIDENING**2 / np.sum(fading**2) * (covariance + NUGGET**2 * correlation[0] * np.eye(len(times)))


class _Fit:
    """The sums over some traces from which their wavelet is estimated, in units of their noise.

    Attributes:
        normal: The matrix of the normal equations for the wavelet's samples.
        spectra: Three rows of powers at the `_frequencies`. The signal is the traces' power less their noise's. The
            doubt is two standard errors of the signal. The gain is the traces' power for a wavelet of one unit sample.
    """

    def __init__(
        self, convolution: Convolution, responses: Array, samples: Array, tapers: Array, deviations: Array
    ) -> None:
        size, length = len(convolution.times), samples.shape[1]
        scales, padded = tapers / deviations[:, None], 2 * fft.next_fast_len(length, real=True)
        scaled, self._count = scales * samples, max(np.count_nonzero(tapers), 1)
        self.normal, self._load, self._energy = np.zeros((size, size)), np.zeros(size), np.sum(scaled**2)
        powers = np.zeros((2, padded // 2 + 1))
        for part in slices(len(samples), max(1, 2**21 // (size * length))):
            copies = np.multiply(convolution.copies(responses[part]).swapaxes(0, 1), scales[part], order="C")
            columns = copies.reshape(size, -1)
            self.normal += columns @ columns.T
            self._load += columns @ scaled[part].ravel()
            powers += np.sum(np.abs(fft.rfft([scaled[part], copies[size // 4]], padded)) ** 2, axis=1)
        span, own = size * convolution.step, fft.rfftfreq(padded, convolution.interval)
        smoothed = gaussian_filter1d(powers, 0.5 / span / own[1], mode="mirror")
        total, gain = (np.interp(_frequencies(convolution), own, each) for each in smoothed)
        noise = np.sum(tapers**2)
        doubt = 2 * np.sqrt(noise * span / convolution.interval)
        self.spectra = np.array([np.maximum(total - noise, 0), np.full(len(gain), doubt), gain])

    def estimate(self, root: Array) -> Array:
        """Return the damped least-squares wavelet, for this root of the prior's covariance.

        What the first medium cannot fit counts as noise, if that damps more than `RIDGE`.
        """
        values, vectors = scipy.linalg.eigh(root.T @ self.normal @ root)
        values, loads = np.abs(values), vectors.T @ (root.T @ self._load)
        left_over = (self._energy - np.sum(loads**2 / (values + RIDGE))) / self._count
        return root @ (vectors @ (loads / (values + max(RIDGE, left_over))))
