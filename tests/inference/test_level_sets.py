"""Level sets of named materials: their prior, their derivatives, and the search that narrows them."""

import linear
import numpy as np
import pytest
import scipy.stats
from helpers import assert_taylor_orders, nodes, posterior_at_prior, whole
from numpy.testing import assert_allclose

import infdim_bayes as ib
from infdim_bayes.extend import check_prior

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
    approximation = ib.laplace(posterior, **QUIET)
    result = approximation.map
    assert result.converged and result.iterations < 50
    true = truth(nodes(result.point.function_space).T)
    assert np.mean(np.abs(whole(result.point) - true) < 0.4) > 0.8
    assert ib.find_map(posterior, start=result, **QUIET).iterations == 0

    ib.save(folder, approximation)
    again = ib.load(folder, image(comm))
    assert_allclose(whole(again.std()), whole(approximation.std()), 1e-6)
    bare = ib.load(folder, comm=comm)
    assert_allclose(whole(bare.mean), whole(approximation.mean))
    with pytest.raises(ib.InputError, match="other materials"):
        ib.load(folder, image(comm, values={"host": 0.0, "low": -1.0}))


def test_named_layers_are_the_list_with_names(comm):
    named = image(comm, values={"low": -1, "host": 0, "high": 2}, thresholds=[-1, 1], width=0.2, separation=0)
    listed = image(comm, values=[-1, 0, 2], thresholds=[-1, 1], width=0.2)
    assert named.prior.names == ("low", "host", "high")
    assert ib.find_map(named, **QUIET).cost == pytest.approx(ib.find_map(listed, **QUIET).cost)
