"""Windows, bands, envelopes and the convolution with a wavelet, against dense algebra. No wave is simulated."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import signal

import infdim_bayes as ib
from infdim_bayes.physics.seismic.records.chain import Chain
from infdim_bayes.physics.seismic.records.processing import Processing
from infdim_bayes.physics.seismic.records.wavelet import Convolution

TIMES, SOURCES = 0.05 * np.arange(80), np.array([0, 1, 0, 1, 1])
PLAIN = Processing(TIMES, np.arange(5.0), 4.0)
MUTED = PLAIN.with_window(lambda offset: offset * (offset < 4) + 9 * (offset == 4), 3.6, 0.4)


def chain_of(processing, convolution=None, own=range(2)):
    return Chain(processing, SOURCES, convolution, 4.0, own)


@settings(max_examples=25)
@given(st.floats(-1, 2), st.floats(2.3, 5), st.floats(0, 3), st.floats(3, 12))
def test_a_band_of_a_window_is_orthonormal_and_blind_outside(start, end, taper, highest):
    processing = PLAIN.with_window(start, end, taper).with_band(highest, 0)
    rows = chain_of(processing).at(np.zeros((5, 80))).matrix(0)
    assert_allclose(rows @ rows.T, np.eye(len(rows)), atol=1e-12)
    assert not rows[:, (start - 1e-6 > TIMES) | (end + 1e-6 < TIMES)].any()
    assert (np.sum(rows**2, axis=0) <= 1 + 1e-12).all()


def test_the_basis_is_of_tapered_cosines():
    processing = PLAIN.with_window(1, 2.95, 0.5).with_band(
        3, 1
    )  # 40 samples, of which 30 between the middles
    frequencies = np.arange(3, 10) / 3
    cosines = np.sqrt(2 / 30) * np.cos(2 * np.pi * np.outer(frequencies, TIMES - 1.225))
    assert_allclose(processing.axis()["frequency"][:7], frequencies)
    assert_allclose(
        chain_of(processing).at(np.zeros((5, 80))).matrix(2), cosines * processing.tapers()[2], atol=1e-12
    )


def test_tapers_and_weights_only_add_noise():
    processing = MUTED.with_weights(lambda offset: 4 * offset)
    samples = np.random.default_rng(0).standard_normal((5, 80))
    whitened = processing.measured(samples) / processing.noise(np.full(5, 0.5))
    tapers = processing.tapers()
    assert_allclose(whitened, 2 * (tapers * samples)[tapers > 0])
    assert_allclose(tapers.max(axis=1), [0, 0.25, 0.5, 0.75, 0], atol=1e-6)
    assert_allclose(processing.axis()["t"], np.broadcast_to(TIMES, (5, 80))[tapers > 0])


def test_an_envelope_is_that_of_the_analytic_signal():
    times = 0.01 * np.arange(1000)
    trace = np.exp(-(((times - 4) / 1.2) ** 2)) * np.sin(2 * np.pi * 5 * times + 1)
    processing = Processing(times, np.zeros(1), 10.0).with_envelope(1e-9, None)
    middles = processing.axis()["t"]
    exact = np.interp(middles, times, np.abs(signal.hilbert(trace))) * np.sqrt(np.diff(middles).mean() / 0.02)
    assert len(middles) < 60
    assert_allclose(processing.measured(trace[None]), exact, atol=0.01 * exact.max())


def test_the_noise_of_an_envelope_is_no_more_than_stated():
    rng, loud = np.random.default_rng(1), 30 * ib.ricker(1.5, 2.0)(TIMES)
    processing = Processing(TIMES, np.zeros(400), 4.0).with_envelope(1.0, None)
    clean = processing.measured(np.tile(loud, (400, 1))).reshape(400, -1)
    errors = processing.measured(loud + rng.standard_normal((400, 80)), np.ones(400)).reshape(400, -1) - clean
    sizes = np.sqrt(np.mean(errors**2, axis=0))
    assert sizes.max() == pytest.approx(np.sqrt(3 / 4), abs=4 / np.sqrt(800))  # where it is loud
    assert sizes.min() > 0.25
    assert np.abs(errors.mean(axis=0)).max() < 0.4


@pytest.mark.parametrize(("interval", "first"), [(0.01, 0.0), (0.05, -0.4), (0.11, 1.3)])
def test_the_convolution_gives_delayed_wavelets_to_both_ends(interval, first):
    """The medium is two echoes, of which one comes at once and one is cut by the record's end."""
    times, wavelet = np.arange(first, 4, interval), ib.ricker(1.5, 0.9)
    convolution = Convolution(times, interval, (0, 1.8), 4.0)
    responses = convolution.pulse(convolution.lags) - 2 * convolution.pulse(convolution.lags - 3.03)
    found = convolution.apply(responses, convolution.spectrum(wavelet(convolution.times)))
    assert_allclose(found, wavelet(times) - 2 * wavelet(times - 3.03), atol=2e-3)
    assert_allclose(wavelet(convolution.times) @ convolution.copies(responses), found, atol=1e-12)


@pytest.mark.parametrize("wavelets", [0, 1, 2])
@pytest.mark.parametrize(
    "processing",
    [PLAIN, MUTED, MUTED.with_band(3, 0.5), MUTED.with_band(4, 0).with_envelope(0.1, None)],
    ids=["plain", "window", "band", "envelope"],
)
def test_derivatives_agree_with_differences_and_each_other(processing, wavelets):
    convolution = Convolution(TIMES, 0.05, (0, 0.5), 4.0) if wavelets else None
    rng, chain = np.random.default_rng(0), chain_of(processing, convolution)
    g, dg = rng.standard_normal((2, 5, len(convolution.lags) if wavelets else 80))
    w, dw = rng.standard_normal((2, wavelets, len(convolution.times))) if wavelets else (None, None)
    weights, changes = rng.standard_normal((2, chain.size))

    def flat(pair):
        return np.concatenate([each.ravel() for each in pair if each is not None])

    here, step = chain.at(g, w), 1e-5
    after, before = (chain.at(g + h * dg, w + h * dw if wavelets else None) for h in (step, -step))
    tangent, gradients = here.second_order(weights, dg, dw)
    assert_allclose(tangent, (after.value - before.value) / (2 * step), atol=1e-6)
    assert weights @ here.tangent(dg, dw) == pytest.approx(flat(here.adjoint(weights)) @ flat([dg, dw]))
    exact = flat(after.adjoint(weights + step * changes)) - flat(before.adjoint(weights - step * changes))
    assert_allclose(flat(gradients(changes)), exact / (2 * step), atol=1e-6)
    for trace in range(5):
        own = here.wavelet_rows(trace) @ dw.ravel()[here.wavelet_columns(trace)] if wavelets else 0
        assert_allclose(
            here.matrix(trace) @ dg[trace] + own, tangent[slice(*chain.starts[trace : trace + 2])]
        )
        assert_allclose(here.matrix(trace), here.matrix(np.argmax(here.kinds == here.kinds[trace])))
    portions = [chain_of(processing, convolution, range(each, each + 1)).at(g, w).value for each in (0, 1)]
    assert_allclose(sum(portions), here.value)
