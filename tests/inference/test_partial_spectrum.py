"""Variances where a budget or the memory cuts the spectrum short, against those of the complete spectrum."""

from dataclasses import replace

import arrivals
import numpy as np
import pytest
from helpers import whole
from mpi4py import MPI
from numpy.testing import assert_allclose

import infdim_bayes as ib
from infdim_bayes.core.distributions.low_rank import Approximation
from infdim_bayes.extend import Key
from infdim_bayes.inference.gaussian import partial_spectrum, solved_draws
from infdim_bayes.inference.gaussian.laplace import LaplaceApproximation
from infdim_bayes.inference.optimize import hessian_spectrum
from infdim_bayes.inference.optimize.whole_hessian import route


def at_the_mean(posterior, **options):
    return ib.laplace(posterior, stop_after=0, progress=False, **options)


@pytest.fixture(scope="module")
def exact():
    return at_the_mean(arrivals.problem(MPI.COMM_SELF, n=10, std=1e-3, weight=0.5), tolerance=1e-6)


@pytest.fixture
def problem(monkeypatch):
    """Neither the Jacobian, nor the whole Hessian, nor more than two blocks of Lanczos vectors fit."""
    monkeypatch.setattr(route, "MATRICES", 1e9)
    monkeypatch.setattr(hessian_spectrum, "memory_of_a_rank", lambda _: 1e4)
    monkeypatch.setattr(hessian_spectrum, "MAX_BYTES", 0)
    return lambda comm: arrivals.problem(comm, n=10, std=1e-3, weight=0.5, rounds=True)


def assert_estimates(variances, exact, error):
    ratios = variances / exact
    assert np.abs(ratios - 1).max() < 4.5 * error
    assert 0.1 * error < ratios.std() < 1.3 * error
    assert abs(ratios.mean() - 1) < error / 2


@pytest.mark.parametrize(
    "budget", [pytest.param(8, marks=pytest.mark.split), pytest.param(None, marks=pytest.mark.thorough)]
)
def test_variances_are_estimated_with_their_error(comm, folder, problem, exact, budget):
    result = at_the_mean(problem(comm), budget=budget)
    summary, bounds = result.summary(), Approximation(result.gaussian)
    assert np.median(whole(bounds.variance()) / whole(exact.variance())) > 3
    assert result.left_out > 0.3 * (exact.eigenvalues.sum() - result.eigenvalues.sum())
    assert 0.15 < summary["variance_error"] < 0.2
    assert "variances_are_upper_bounds" not in summary
    assert_estimates(whole(result.variance()), whole(exact.variance()), result.variance_error)
    with pytest.raises(ib.InputError, match="budget"):
        ib.compare({"cut": result, "again": result})
    ib.save(folder, result)
    assert "estimated from 64 draws" in (folder / "report.html").read_text()
    loaded = ib.load(folder, problem(ib.groups(comm.size, comm)))
    assert loaded.variance_error == pytest.approx(result.variance_error)
    assert_allclose(whole(loaded.variance()), whole(result.variance()))


@pytest.mark.thorough
def test_the_estimate_has_no_bias(monkeypatch, problem, exact):
    """A control variate's coefficient that is fitted to the same few draws would take a tenth off."""
    monkeypatch.setattr(partial_spectrum, "DRAWS", 6)
    posterior, ratios = problem(MPI.COMM_SELF), []
    known = at_the_mean(posterior, budget=4).gaussian
    with solved_draws.point_for_solves(posterior, known.mean, np.inf) as here:
        for seed in range(40):
            monkeypatch.setattr(solved_draws, "KEY", key := Key(seed))
            draws = solved_draws.solved_draws(here, known, key, range(32))[:6]
            variances = solved_draws.SolvedDraws(known, draws).marginal_variances()[0]
            ratios.append(np.mean(variances / exact.variances))
    assert abs(np.mean(ratios) - 1) < 3 * np.std(ratios) / np.sqrt(40) < 0.1


def test_draws_points_and_predictions_take_in_what_was_left_out(comm, problem, exact):
    result = at_the_mean(problem(ib.groups(comm.size, comm)), budget=8)
    squares = np.mean([(whole(each) - whole(result.mean)) ** 2 for each in result.sample(50, seed=1)], axis=0)
    assert_estimates(squares, whole(exact.variance()), 0.2)
    places = np.random.default_rng(0).uniform(size=(20, 2))
    ours, theirs = (ib.tabulate(each, places)["std"].to_numpy() ** 2 for each in (result, exact))
    assert_estimates(ours, theirs, result.variance_error)
    ours, theirs = (
        ib.predict(
            each, ib.DirectModel(parameter=each.space.functions, observe=ib.Points(places[:3])), order=1
        ).std
        for each in (result, exact)
    )
    assert_allclose(ours, theirs, rtol=0.01)


@pytest.mark.thorough
def test_the_draws_resume_and_a_solve_that_does_not_end_is_an_error(
    comm, folder, monkeypatch, problem, exact
):
    checkpoint = ib.Checkpoint(folder, every=0)
    with monkeypatch.context() as patch:
        patch.setattr(solved_draws, "MAX_ITERATIONS", 1)
        with pytest.raises(ib.SolveError, match="variances were not found"):
            at_the_mean(problem(comm), budget=8, checkpoint=checkpoint)
    result = at_the_mean(problem(comm), budget=8, checkpoint=checkpoint)
    assert_estimates(whole(result.variance()), whole(exact.variance()), result.variance_error)
    again = at_the_mean(posterior := problem(ib.groups(comm.size, comm)), budget=8, checkpoint=checkpoint)
    assert posterior.model.counts.solves < 10
    assert_allclose(whole(again.variance()), whole(result.variance()), rtol=1e-5)


def test_the_solves_end_with_no_room_for_their_directions(monkeypatch, problem):
    monkeypatch.setattr(solved_draws, "memory_of_a_rank", lambda _: 0)
    posterior = arrivals.problem(MPI.COMM_SELF, n=10, std=0.02)
    known = at_the_mean(posterior, budget=8).gaussian
    with posterior.at(known.mean) as here:
        found = solved_draws.solved_draws(here, known, Key(0), range(4))
        monkeypatch.setattr(solved_draws, "SOLVE_ERROR", 1e-5)
        errors = solved_draws.solved_draws(here, known, Key(0), range(4), found) - found
        duals = posterior.prior.mass(errors)
        energies = (errors + here.curvature(duals, "gauss_newton")).pair_columns(duals)
    assert 0 < energies.mean() < 0.02**2


@pytest.mark.thorough
def test_draws_give_way_to_the_complete_spectrum_once_they_have_cost_as_much(monkeypatch, exact):
    monkeypatch.setattr(partial_spectrum, "products_for_the_spectrum", lambda *_: 257)
    monkeypatch.setattr(solved_draws, "SOLVE_ERROR", 0.0)
    posterior = arrivals.problem(MPI.COMM_SELF, n=10, std=1.0)
    assert not at_the_mean(posterior, budget=32).left_out
    assert posterior.model.counts.solves > 2 * 257


@pytest.mark.thorough
def test_stored_bounds_open_and_are_still_called_bounds(comm, folder):
    complete = at_the_mean(arrivals.problem(comm))
    ib.save(
        folder,
        LaplaceApproximation(complete.map, replace(complete.spectrum, left_out=3.0), "gauss_newton", 0.01),
    )
    assert ib.load(folder, complete.posterior).summary()["variances_are_upper_bounds"]
