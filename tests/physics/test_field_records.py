"""Inferred wavelets, windows, weights and envelopes, in simulated waves."""

import numpy as np
import pandas as pd
import pytest
from dolfinx import fem, mesh
from helpers import assert_taylor_orders, whole
from mpi4py import MPI
from numpy.testing import assert_allclose

import infdim_bayes as ib
from infdim_bayes.extend import Key

ROCK = ib.Medium(vp=2.0, vs=1.0, density=1.5)
GUESS, TIMES = ib.ricker(0.6), np.arange(0, 8, 0.15)
PLACES = [[0.2, 2.0], [1.4, 2.0], [2.8, 2.0]]


def wavelet(t):
    """It has another sign, size, phase and delay than the guess."""
    return -3e4 * (ib.ricker(0.5, 2.9)(t) - 0.8 * ib.ricker(0.55, 3.3)(t))


def ground(comm, cells=(6, 4), corner=(3, 2)):
    return mesh.create_rectangle(comm, [[0, 0], corner], cells, mesh.CellType.quadrilateral)


def waves(comm, wavelets=(GUESS, GUESS), cells=(6, 4), times=TIMES, **options):
    sources = [ib.PointForce([x, 0.6], [0.3, 1], each) for x, each in zip([0.6, 2.3], wavelets, strict=True)]
    return ib.ElasticWaves(ground(comm, cells), ROCK, sources, PLACES, times, **{"degree": 5} | options)


def noisy(traces, share=0.05):
    std = share * traces.std()
    return traces + std * np.random.default_rng(0).standard_normal(traces.shape), std


def error(found, exact):
    return np.linalg.norm(found - exact) / np.linalg.norm(exact)


def marine(comm, each, **options):
    """Return a posterior with water, attenuation, the layer, a wavelet, windows, weights, a band and envelopes."""
    medium = ib.Medium(vp=2.0, vs=1.0, density=1.5, qp=40, qs=25, reference_frequency=0.5)
    sources = [ib.PressureSource([0.7, 1.8], 1, GUESS), ib.PointForce([2.3, 0.6], [0.3, 1], GUESS)]
    receivers = ib.Points([[0.2, 1.7], [1.4, 1.2], [2.8, 1.3], [2.6, 1.8]], components=[2, 0, 1, 2])
    model = ib.ElasticWaves(
        ground(comm),
        medium.under_water(1.5, vp=1.2, density=1),
        sources,
        receivers,
        TIMES,
        degree=5,
        **options,
    )
    traces = np.sin(np.arange(8 * len(TIMES)) ** 1.2).reshape(2, 4, -1) * np.abs(model()).max(
        axis=2, keepdims=True
    )
    std = np.abs(traces).max(axis=2, keepdims=True)
    model = model.window(lambda offset: offset / 2, 7.5, taper=1).weighted(
        lambda offset: offset * (offset > 0.4)
    )
    space = fem.functionspace(mesh.create_rectangle(comm, [[0, 0], [3, 2]], [3, 2]), ("Lagrange", 1))
    prior = medium.prior(space, length=2, std=0.05, density_std=0.05)
    prior["wavelet"] = model.wavelet_prior(model.tapers * traces, std=0.1 * std, each=each)
    band = model.band(1.2, 0.1).envelope(0.1 * std)
    return ib.Posterior(prior, band, band.noise(traces, std=std))


@pytest.mark.split
@pytest.mark.parametrize("each", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_the_adjoint_and_taylor_orders_with_everything_on(comm, each):
    posterior = marine(comm, each, precision="double")
    assert_taylor_orders(posterior, asymmetry=1e-10)
    direction = posterior.prior.fluctuations(Key(1), range(1))
    weights = np.cos(np.arange(posterior.forward.size))[:, None]
    with posterior.forward.at(posterior.prior.center + 0.5 * direction) as here:
        product = (weights * here.jacobian(direction)).sum()
        assert here.transpose(weights).pair(direction).item() == pytest.approx(product, rel=1e-10)


@pytest.mark.thorough
@pytest.mark.three_ranks
def test_ranks_and_groups_change_nothing(comm):
    def results(posterior):
        with posterior.at(posterior.prior.space.zeros()) as here:
            parts = here.whitened.space.wrap(here.gradient.array[:, 0], "gradient")
            image = here.curvature(posterior.prior.mass(here.gradient), "full")
            bend = image.pair(posterior.prior.mass(here.gradient)).item()
        return [here.prediction, parts["wavelet"], whole(parts["vs"]), bend]

    exact = results(marine(MPI.COMM_SELF, True, precision="double"))
    for ranks in (comm, ib.groups(comm.size, comm)):
        for found, known in zip(results(marine(ranks, True, precision="double")), exact, strict=True):
            assert_allclose(found, known, atol=1e-7 * np.abs(known).max())


@pytest.mark.parametrize("times", [TIMES, np.arange(4, 6, 0.25)], ids=["whole", "cut"])
def test_the_samples_of_a_wavelet_give_its_simulation(comm, times):
    model, late = waves(comm, times=times, wavelet_span=(0, 6)), ib.ricker(0.6, 4.0)
    samples = np.array([each(model.wavelet_times) for each in (wavelet, late)])
    for found, exact in zip(
        model({"wavelet": samples}), waves(comm, (wavelet, late), times=times)(), strict=True
    ):
        assert error(found, exact) < 0.002
    assert_allclose(model({"wavelet": samples[0]})[0], model({"wavelet": samples})[0])


def test_the_wavelets_posterior_is_that_of_a_linear_model(comm):
    traces, std = noisy(waves(comm, (wavelet, wavelet), (9, 6))())
    model = waves(comm).window(0.5, taper=0.5)
    prior = model.wavelet_prior(traces, std=std)
    result = ib.laplace(ib.Posterior({"wavelet": prior}, model, model.noise(traces, std=std)))
    mean, spread, exact = result.mean["wavelet"], result.std()["wavelet"], wavelet(model.wavelet_times)
    assert 20 * np.median(spread) < np.median(prior.std()) > 0.3 * np.abs(exact).max()
    assert 0.4 < np.sqrt(np.mean(((mean - exact) / spread) ** 2)) < 1.6
    draws = prior.sample(4000, seed=0).array
    centred = ib.Gaussian(0 * exact, np.cov(draws.T))  # the mean came from the data, but must not count
    other = ib.find_map(ib.Posterior({"wavelet": centred}, model, model.noise(traces, std=std)))
    assert np.abs((other.point["wavelet"] - mean) / spread).max() < 0.3


@pytest.mark.thorough
@pytest.mark.parametrize("each", [False, True])
def test_bands_find_the_medium_and_the_wavelet_whose_uncertainty_counts(comm, folder, each):
    second = (lambda t: -0.3 * wavelet(t + 0.4)) if each else wavelet
    traces, std = noisy(waves(comm, (wavelet, second), (9, 6))({"vs": 1.1}))
    model, result = waves(comm).window().weighted(lambda offset: offset), None
    speed = {"vs": ib.Positive(ib.Gaussian(0.0, std=0.15))}
    prior = speed | {"wavelet": model.wavelet_prior(traces, std=std, each=each)}
    for highest in (0.5, 1.4):
        band = model.band(highest)
        posterior = ib.Posterior(prior, band, band.noise(traces, std=std), weight=0.9)
        result = ib.find_map(posterior, start=result, stop_after=40, checkpoint=folder / str(highest))
    result = ib.laplace(posterior, start=result, stop_after=0)
    exact = np.array([one(model.wavelet_times) for one in (wavelet, second)])
    assert error(result.mean["wavelet"] * np.ones((2, 1)), exact) < 0.15
    assert abs(result.map.point["vs"] - 1.1) < 4 * result.std()["vs"] < 0.03
    known = waves(comm, (wavelet, second)).window().weighted(lambda offset: offset).band(1.4)
    sure = ib.laplace(ib.Posterior(speed, known, posterior.likelihood, weight=0.9), start={"vs": 1.1})
    assert result.std()["vs"] > 1.5 * sure.std()["vs"]
    ib.save(folder / "result", result)
    assert_allclose(ib.load(folder / "result", posterior).mean["wavelet"], result.mean["wavelet"])
    fit = pd.read_csv(folder / "result" / "fit.csv")
    assert_allclose(fit["measured"], band.process(traces), rtol=1e-5)
    assert fit["frequency"].max() <= 1.4


@pytest.mark.thorough
def test_the_envelope_converges_where_the_waveform_skips_a_cycle():
    def line(cells, vs):
        force, receivers = ib.PointForce([1, 1], [0, 1], GUESS), ib.Points([[8, 1], [9, 1]], components=1)
        medium, domain = ib.Medium(vp=2 * vs, vs=vs, density=1.5), ground(MPI.COMM_SELF, cells, (10, 2))
        return ib.ElasticWaves(
            domain, medium, force, receivers, np.arange(0, 14, 0.15), absorbing="all", degree=5
        )

    traces, std = noisy(line((30, 6), 1.0)())
    band, prior = line((20, 4), 1.25).band(1.5), {"vs": ib.Positive(ib.Gaussian(np.log(1.25), std=0.2))}

    def search(model, start=None):
        return ib.find_map(
            ib.Posterior(prior, model, model.noise(traces, std=std)), start=start, stop_after=12
        )

    assert abs(search(band).point["vs"] - 1) > 0.1
    assert abs((rough := search(band.envelope(std))).point["vs"] - 1) < 0.01
    assert abs(search(band, rough).point["vs"] - 1) < 0.002


def test_a_tapered_low_band_is_cheaper_and_no_less_exact(comm):
    fine = waves(comm, [ib.ricker(0.9)] * 2, (8, 5), degree=None, times=np.arange(0, 10, 0.1))
    band = fine.window().band(0.4)
    assert band.discretization.degree < fine.degree == fine.band(0.4).discretization.degree
    assert error(band(), band.process(fine())) < 0.01


def test_a_band_above_the_stated_highest_frequency_is_checked(comm):
    model = waves(comm, [ib.ricker(2)] * 2, highest_frequency=1)
    assert model.band(1).discretization.degree == 5
    with pytest.raises(ib.InputError, match=r"too few nodes.* for the frequency 3$"):
        model.band(3)()


def test_muted_samples_do_not_count():
    model = waves(MPI.COMM_SELF).window(lambda offset: 2 * offset, np.full((2, 3, 1), 7)).weighted([0, 1])
    assert_allclose(model.offsets[..., 0], [[0.4, 0.8, 2.2], [2.1, 0.9, 0.5]])
    is_live = (2 * model.offsets[..., None] - 1e-9 <= TIMES) & (TIMES <= 7) & np.array([[False], [True]])
    assert ((model.tapers > 0) == is_live).all()
    traces = np.where(is_live, waves(MPI.COMM_SELF)(), np.nan)
    for each in (model, model.band(1), model.envelope(1e-9)):
        assert each.noise(traces, std=1e-5).misfit(each()) < 1e-3 * len(each())
    assert_allclose(model.labels.table()["t"], np.broadcast_to(TIMES, is_live.shape)[is_live])


def test_the_noise_of_a_dead_trace_may_be_unknown():
    model = waves(MPI.COMM_SELF).weighted([0, 1])
    traces = np.where(model.tapers > 0, waves(MPI.COMM_SELF)(), np.nan)
    std = traces.std(axis=-1, keepdims=True)
    assert_allclose(model.noise(traces, std=std).std, np.repeat(std[:, :, 1], len(TIMES)))
    assert np.isfinite(model.envelope(std).noise(traces, std=std).values).all()
    assert np.isfinite(model.wavelet_prior(traces, std=std).std()).all()
    with pytest.raises(ib.InputError, match=r"is nan for the trace \[0, 0, 1\]"):
        model.noise(traces, std=std[:, :, ::-1])


def test_the_prior_of_a_wavelet_at_other_times_is_refused():
    early, late = (waves(MPI.COMM_SELF, wavelet_span=(first, first + 4)) for first in (0, 0.6))
    assert len(early.wavelet_times) == len(late.wavelet_times)
    traces, std = noisy(early())
    prior = {"wavelet": early.wavelet_prior(traces, std=std)}
    with pytest.raises(ib.InputError, match="Models that share a wavelet"):
        ib.Posterior(prior, late, late.noise(traces, std=std))


def test_bad_input(comm):
    model, zeros = waves(comm), np.zeros((2, 3, 2, len(TIMES)))
    pair = [ib.PointForce([1, 1], [0, 1], GUESS), ib.PointForce([2, 1], [0, 1], ib.ricker(0.5))]
    likelihood = model.noise(zeros, std=1)
    for call, message in [
        (lambda: model.window(start=9), "leave no sample"),
        (
            lambda: model.window(start=[1, 2, 3]),
            r"start must broadcast to the shape of the offsets, \(2, 3, 2\)",
        ),
        (lambda: model.window(end=np.nan), "end has NaN"),
        (lambda: model.window(taper=-1), "taper must be"),
        (lambda: model.weighted(lambda offset: 1 - offset), "must not be negative"),
        (lambda: model.weighted(0), "leave no sample"),
        (lambda: model.band(0.02, 0.01), "no frequency"),
        (lambda: model.envelope(0), "floor must be positive"),
        (lambda: model.noise(zeros + np.nan, std=1), r"\[0, 0, 0\] is not at the time 0"),
        (lambda: model.noise(zeros, std=[[0], [1]]), "give it the weight 0"),
        (lambda: model({"wavelet": np.ones(7)}), "wavelet_times"),
        (lambda: model({"vs": 1, "wavlet": 1}), "do you mean 'wavelet'"),
        (lambda: ib.Posterior({"wavelet": ib.Gaussian(np.ones(7), 1)}, model, likelihood), "wavelet_times"),
        (lambda: waves(comm, wavelet_span=(2, 1)), "wavelet_span must be"),
        (lambda: waves(comm, times=[1, 2, 4]).wavelet_times, "equally spaced"),
        (
            lambda: ib.ElasticWaves(ground(comm), ROCK, [pair], PLACES, TIMES, degree=5)({"wavelet": 0}),
            "fire together with different wavelets",
        ),
    ]:
        with pytest.raises(ib.InputError, match=message):
            call()
