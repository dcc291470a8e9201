"""Level sets of named materials: their prior, their derivatives, and the search that narrows them."""

import shutil
from pathlib import Path

import level_sets as benchmark
import linear
import numpy as np
import pytest
import scipy.stats
from helpers import assert_taylor_orders, nodes, posterior_at_prior, whole
from mpi4py import MPI
from numpy.testing import assert_allclose

import infdim_bayes as ib
from infdim_bayes.extend import check_prior
from infdim_bayes.inference.optimize.level_sets.narrowing import Stage
from infdim_bayes.inference.sampling.modes import has_same_materials
from infdim_bayes.linalg.random import Key

PLACES = np.random.default_rng(0).uniform(0, 1, (150, 2))
QUIET = {"progress": False}


def truth(x):
    """A disc whose halves are of two materials, so that all three touch."""
    return (np.hypot(x[0] - 0.5, x[1] - 0.5) < 0.35) * np.where(x[0] < 0.5, 2.0, -1.0)


def image(comm, n=10, *, values=None, weight=1.0, **options):
    space = linear.square(comm, n)
    values = values or {"host": 0.0, "low": -1.0, "high": ib.Gaussian(1.5, std=1)}
    prior = ib.LevelSet(ib.MaternPrior(space, std=1, length=0.6), values, **options)
    noise = ib.GaussianNoise(truth(PLACES.T) + np.random.default_rng(1).normal(0, 0.3, 150), std=0.3)
    return ib.Posterior(
        prior, ib.DirectModel(parameter=space, observe=ib.Points(PLACES)), noise, weight=weight
    )


def at_map(result):
    return result.statistics_of_parameter()["map"]


def test_the_materials_have_their_shares_and_moments():
    shares, means = np.array([0.5, 0.1, 0.4]), np.array([1.0, -2.0, 4.0])
    values = {"a": 1.0, "b": -2.0, "c": ib.Gaussian(4.0, std=0.5)}
    prior = ib.LevelSet(ib.Gaussian(np.zeros(50), std=3), values, shares={"b": 0.1, "c": 0.4}, width=1e-5)
    draws = prior.sample(400, seed=1)
    found = np.bincount(prior.material_indices(draws.block).ravel()) / 20_000
    assert (np.abs(found - shares) < 4 * np.sqrt(shares * (1 - shares) / 20_000)).all()
    assert draws.array.shape == (400, 50)
    assert_allclose(prior.mean, shares @ means, atol=0.08)
    assert_allclose(prior.variance(), shares @ means**2 + 0.4 * 0.25 - (shares @ means) ** 2, rtol=0.06)
    assert_allclose([prior.quantile(0.05), prior.quantile(0.3)], [[-2] * 50, [1] * 50], atol=1e-3)


@pytest.mark.split
@pytest.mark.parametrize("is_positive", [False, True])
def test_derivatives_with_unknown_values(comm, is_positive):
    problem = linear.on_a_mesh(comm)
    values = {
        "a": ib.Positive(problem.prior),
        "b": 0.2 if is_positive else -0.2,
        "c": ib.Independent(scipy.stats.gamma(3)),
        "d": ib.Bounded(ib.Gaussian(0, 1), 4, 6),
    }
    prior = ib.LevelSet(problem.prior, values, width=0.5)
    check_prior(prior)
    assert_taylor_orders(posterior_at_prior(prior, problem.model))
    draws = prior.sample(2, seed=0).block
    assert_allclose(prior.physical(prior.coordinate(draws, "draws")).array, draws.array, 1e-8)


def test_the_search_finds_three_materials_that_touch(comm, folder):
    posterior = image(comm)
    result = ib.find_map(posterior, **QUIET)
    assert result.iterations < 35
    true = truth(nodes(result.point.function_space).T)
    assert np.mean(np.abs(whole(result.point) - true) < 0.4) > 0.8
    assert ib.find_map(posterior, start=result, **QUIET).iterations == 0

    ib.save(folder, result)
    assert_allclose(at_map(ib.load(folder, image(comm))).array, at_map(result).array, atol=1e-8)
    assert_allclose(whole(ib.load(folder, comm=comm).point), whole(result.point), atol=1e-8)
    with pytest.raises(ib.InputError, match="other materials"):
        ib.load(folder, image(comm, values={"host": 0.0, "low": -1.0}))


def test_named_layers_are_the_list_with_names(comm):
    named = image(comm, values={"low": -1, "host": 0, "high": 2}, thresholds=[-1, 1], width=0.2, separation=0)
    listed = image(comm, values=[-1, 0, 2], thresholds=[-1, 1], width=0.2)
    assert named.prior.names == ("low", "host", "high")
    assert ib.find_map(named, **QUIET).cost == pytest.approx(ib.find_map(listed, **QUIET).cost)


@pytest.mark.parametrize(
    ("means", "std"), [((-0.5, 1.0), 1.5), ((0.0, 0.0), 1.5), ((0.0, 0.0), 10), ((-4.0, 6.0), 3)]
)
def test_unknown_values_are_found_and_the_materials_do_not_mix(means, std):
    low, high = (ib.Gaussian(mean, std=std) for mean in means)
    posterior = image(MPI.COMM_SELF, 14, values={"host": 0.0, "low": low, "high": high})
    result, prior = ib.find_map(posterior, **QUIET), posterior.prior
    assert_allclose(np.ravel(prior.material_values(at_map(result))), [0, -1, 2], atol=0.35)
    assert np.mean(prior.material_shares(at_map(result)).max(axis=0) < 0.8) < (0.1 if std < 2 else 0.15)


@pytest.mark.thorough
def test_without_the_mixing_cost_the_point_is_the_minimum_of_the_posteriors_own_cost():
    posterior = image(MPI.COMM_SELF, 6, separation=0)
    result = ib.find_map(posterior, **QUIET)
    with posterior.at(result.whitened) as here:
        assert here.gradient_norm < 1e-2
    assert result.cost < ib.find_map(image(MPI.COMM_SELF, 6), **QUIET).cost - 1


@pytest.mark.parametrize("is_layered", [False, True])
def test_the_cost_of_the_search_has_exact_derivatives(comm, is_layered):
    field = linear.on_a_mesh(comm).prior
    values = {
        "a": ib.Positive(ib.Gaussian(0, 0.1)),
        "b": ib.Positive(field),
        "c": ib.Positive(ib.Gaussian(1, 1)),
    }
    options = (
        {"values": {"a": -1, "b": 0, "c": 2}, "thresholds": [0, 1]} if is_layered else {"values": values}
    )
    posterior = Stage.first(image(comm, 4, **options)).posterior
    prior = posterior.prior
    point, step = (0.3 * prior.whiten(prior.fluctuations(Key(seed), range(1))) for seed in (0, 1))
    dual = prior.mass(step)
    with posterior.at(point) as here:
        assert here.cost - here.prior_cost - posterior.misfit_at(here.parameter).value > 1
        slope, bend = here.gradient.pair(dual).item(), (step + here.curvature(dual, "full")).pair(dual).item()
        errors = [
            posterior.at(point + t * step).cost - here.cost - t * slope - t**2 * bend / 2
            for t in (2e-3, 1e-3)
        ]
    assert np.log2(errors[0] / errors[1]) == pytest.approx(3, abs=0.2)


def test_a_checkpoint_resumes_while_the_steps_are_still_wide(comm, folder):
    straight = ib.find_map(image(comm, 6, width=0.1), **QUIET)
    kinds = [each.hessian for each in straight.history]
    assert kinds.count("narrowing") == 3
    early = ib.find_map(
        image(comm, 6, width=0.1), stop_after=kinds.index("narrowing") + 1, checkpoint=folder, **QUIET
    )
    assert not early.converged
    assert early.cost == pytest.approx(image(comm, 6, width=0.1).at(early.whitened).cost)
    resumed = ib.find_map(image(comm, 6, width=0.1), checkpoint=folder, **QUIET)
    assert [each.hessian for each in resumed.history] == kinds
    assert resumed.cost == pytest.approx(straight.cost)
    with pytest.raises(ib.InputError, match="another prior"):
        ib.find_map(image(comm, 6, width=0.12), checkpoint=folder, **QUIET)
    with pytest.raises(ib.InputError, match="another separation"):
        ib.find_map(image(comm, 6, width=0.1, separation=0), checkpoint=folder, **QUIET)


def test_a_short_step_is_not_taken_for_noise_in_the_model():
    """One step here has a length of 0.008. A line through narrow interfaces is rough, and that ended the search."""
    data = benchmark.image(linear.square(MPI.COMM_SELF, 32))(benchmark.shapes(1))
    noise = ib.GaussianNoise(data + np.random.default_rng(1).normal(0, 0.3, len(data)), std=0.3)
    space = linear.square(MPI.COMM_SELF, 16)
    prior = ib.LevelSet(ib.MaternPrior(space, std=1, length=0.5), benchmark.VALUES, separation=0)
    result = ib.find_map(ib.Posterior(prior, benchmark.image(space), noise), **QUIET)
    assert min(each.step_length for each in result.history[1:]) < 0.02
    assert result.history[-1].gradient_norm < 0.01


@pytest.mark.thorough
@pytest.mark.parametrize("kind", ["coarse", "smooth", "image", "stored", "layers"])
def test_starts(comm, folder, kind):
    posterior, coarse = image(comm, 14), image(comm, 8)
    if kind == "image":
        start = truth
    elif kind == "smooth":
        start = ib.laplace(ib.Posterior(coarse.prior.field_prior, coarse.model, coarse.likelihood), **QUIET)
    elif kind == "layers":
        start = ib.find_map(image(comm, 8, values=[-1, 0, 2], thresholds=[-1, 1]), **QUIET)
    else:
        start = ib.find_map(coarse, **QUIET)
    if kind == "stored":
        ib.save(folder, start)
        start = ib.load(folder, comm=comm)
    result = ib.find_map(posterior, start=start, **QUIET)
    assert result.history[0].misfit < posterior.at(posterior.prior.space.zeros()).misfit / 2
    true = truth(nodes(result.point.function_space).T)
    assert np.mean(np.abs(whole(result.point) - true) < 0.5) > 0.85
    assert ib.find_map(
        ib.Posterior(coarse.prior.field_prior, coarse.model, coarse.likelihood), start=result, **QUIET
    )


@pytest.mark.thorough
def test_in_a_dict_of_priors_with_a_stack_and_a_black_box(comm, folder):
    alone = image(comm, 4, width=0.4)
    prior = {"gain": ib.Positive(ib.Gaussian(0, std=0.1)), "m": alone.prior}
    direct = ib.DirectModel(parameter={"m": alone.prior.field_space.functions}, observe=ib.Points(PLACES))
    box = ib.CallableModel(lambda parts: parts["gain"] * parts["m"].mean())
    noise = ib.GaussianNoise(np.append(alone.likelihood.values, 0.2), std=0.3)
    posterior = ib.Posterior(prior, ib.Stack([direct, box]), noise, weight=0.5)
    assert_taylor_orders(posterior, asymmetry=1e-3)
    approximation = ib.laplace(posterior, **QUIET)
    draws = approximation.sample(400, seed=1)
    sampled = np.array([whole(draw["m"]) for draw in draws])
    assert np.abs(sampled.mean(axis=0) - whole(approximation.mean["m"])).max() < 0.15
    assert np.abs(sampled.std(axis=0) - whole(approximation.std()["m"])).max() < 0.15
    ib.save(folder, approximation.map)
    assert ib.load(folder, posterior).cost == approximation.map.cost
    assert list(ib.load(folder, comm=comm).mean) == ["gain", "m"]


@pytest.mark.thorough
@pytest.mark.parametrize(
    "method", ["transport", *(pytest.param(each, marks=pytest.mark.slow) for each in ("sample", "smc"))]
)
def test_samplers_agree_with_weighted_draws_of_the_prior(method, tmp_path):
    values = {"a": 0.0, "b": ib.Gaussian(1.0, std=0.3), "c": -1.0}
    prior = ib.LevelSet(ib.Gaussian([0.0, 0.0], [[1, 0.5], [0.5, 1]]), values, width=0.4)
    model = ib.CallableModel(lambda m: m, jacobian=lambda m: np.eye(2))
    posterior = ib.Posterior(prior, model, ib.GaussianNoise([0.9, -0.2], std=0.4))
    draws = prior.sample(20_000, seed=0).array
    weights = np.exp(-np.sum((draws - [0.9, -0.2]) ** 2, axis=1) / 0.32)
    size = {"particles": 300} if method == "smc" else {"draws": 300}
    result = getattr(ib, method)(posterior, seed=1, searches=0, **size, **QUIET)
    assert_allclose(result.mean, weights @ draws / weights.sum(), atol=4 * 0.35 / np.sqrt(150))
    assert_allclose(ib.predict(result, model, **QUIET).mean, result.weights @ result.draws.array, atol=1e-9)
    ib.save(tmp_path, result)
    assert_allclose(ib.load(tmp_path, posterior).draws.block.array, result.draws.block.array)


def test_lbfgs_narrows_too_and_the_full_hessian_is_refused():
    posterior = image(MPI.COMM_SELF, 5)
    result = ib.find_map(posterior, method="lbfgs", rtol=1e-3, **QUIET)
    assert set(posterior.prior.material_indices(at_map(result)).ravel()) == {0, 1, 2}
    with pytest.raises(ib.InputError, match="separation=0"):
        ib.laplace(posterior, hessian="full")


def test_sensors_go_where_the_level_fields_are_most_uncertain():
    field = ib.Gaussian(np.zeros(3), std=[0.1, 1.0, 0.1])
    model = ib.CallableModel(lambda m: m, jacobian=lambda m: np.eye(3))
    prior = ib.LevelSet(field, {"a": 0, "b": 1}, shares={"a": 0.5}, width=0.5)
    assert list(ib.design_sensors(prior, model, 1, std=0.01, criterion="variance", **QUIET).chosen) == [1]


def test_minima_that_differ_in_details_are_one_mode():
    posterior = image(MPI.COMM_SELF, 8)
    prior = posterior.prior
    images = truth, lambda x: truth(x + 0.02), lambda x: truth(1 - x)
    own, moved, mirrored = (prior.whitened_start(prior.space.unwrap(each, "image")) for each in images)
    assert has_same_materials(prior, own, moved)
    assert not has_same_materials(prior, own, mirrored)


def test_stored_level_sets_open_and_go_on(tmp_path):
    """They were written by tests/stored/make_level_sets.py."""
    archive = Path(__file__).parents[1] / "stored" / "level-sets-1.tar.xz"
    shutil.unpack_archive(archive, tmp_path, filter="data")
    posterior = image(MPI.COMM_SELF, 4)
    stored = ib.load(tmp_path / "result", posterior)
    assert posterior.at(stored.whitened).cost == pytest.approx(stored.cost)
    resumed = ib.find_map(posterior, checkpoint=tmp_path / "checkpoint", **QUIET)
    assert resumed.history[:3] == stored.history[:3]
    assert resumed.cost == pytest.approx(stored.cost, abs=0.01)


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        ({"a": 1}, {}, "two materials or more"),
        ({"a": 1, "b": [1, 2]}, {}, "must be one number"),
        ({"a": 1, "b": ib.Gaussian([0, 0], 1)}, {}, "must be on one number or"),
        ({"a": 1, "b": 2}, {"shares": {"c": 0.5}}, "some of the materials"),
        ({"a": 1, "b": 2}, {"shares": {"a": 0.5, "b": 0.7}}, "sum to 1"),
        ({"a": 1, "b": 2}, {"shares": {"b": 1}}, "leave something"),
        ({"a": 2, "b": 1}, {"thresholds": 0}, "no thresholds"),
        ([1, 2], {"shares": {"0": 0.5}}, "shares go with a dict"),
        ([1, ib.Gaussian(0, 1)], {}, "must be numbers"),
        ({"a": 1, "b": 2}, {"separation": -1}, "from 0"),
    ],
)
def test_bad_arguments(values, options, message):
    with pytest.raises(ib.InputError, match=message):
        ib.LevelSet(ib.Gaussian(np.zeros(3), 1), values, **options)
