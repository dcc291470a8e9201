"""L-BFGS, and searches and spectra within a budget."""

import linear
import numpy as np
import pytest
import resumable
from helpers import whole
from mpi4py import MPI
from numpy.testing import assert_allclose
from problems import darcy2d

import infdim_bayes as ib


@pytest.mark.split
def test_lbfgs_finds_newtons_point(comm):
    posterior = resumable.problem(comm)
    newton, result = (ib.find_map(posterior, method=method) for method in ("newton", "lbfgs"))
    assert result.converged
    assert result.history[-1].hessian == "lbfgs"
    assert_allclose(whole(result.point), whole(newton.point), atol=1e-3)
    assert (
        ib.find_map(posterior, start=ib.laplace(resumable.problem(comm, std=0.06)), method="lbfgs").iterations
        < result.iterations / 2
    )


def test_its_steps_do_not_grow_with_the_mesh():
    coarse, fine = (
        ib.find_map(darcy2d(MPI.COMM_SELF, n, weight=0.01), method="lbfgs", rtol=1e-4) for n in (8, 32)
    )
    assert fine.iterations < 1.3 * coarse.iterations


@pytest.mark.parametrize("method", ["newton", "lbfgs"])
def test_a_search_stops_when_asked_and_resumes(comm, folder, method):
    posterior, options = resumable.problem(comm), {"method": method, "checkpoint": folder}
    early = ib.find_map(posterior, stop_after=2, **options)
    assert (early.iterations, early.converged) == (2, False)
    resumed = ib.find_map(posterior, stop_after=4, **options)
    whole_run = ib.find_map(posterior, method=method, stop_after=4)
    assert resumed.cost == pytest.approx(whole_run.cost, rel=1e-8)
    assert resumed.history[:3] == early.history
    assert "NOT converged" in repr(ib.laplace(posterior, start=early, stop_after=0))


def test_too_small_a_budget_is_exceeded_where_the_whole_spectrum_is_cheap(comm):
    posterior = resumable.problem(comm, n=8, std=0.002)
    exact = ib.laplace(posterior, tolerance=1e-8)
    result = ib.laplace(posterior, start=exact, budget=8)
    assert result.left_out == result.variance_error == 0
    assert_allclose(whole(result.variance()), whole(exact.variance()), rtol=0.01)


def test_a_budget_that_suffices_gives_the_exact_result():
    rng = np.random.default_rng(0)
    matrix = rng.normal(size=(500, 5)) @ rng.normal(size=(5, 40))
    model = ib.CallableModel(lambda m: matrix @ m, jacobian=lambda m: matrix)
    posterior = ib.Posterior(ib.Gaussian(np.zeros(40), 1.0), model, ib.GaussianNoise(np.ones(500), std=1))
    result = ib.laplace(posterior, budget=32)
    assert result.left_out == 0
    assert_allclose(result.variance(), np.linalg.inv(np.eye(40) + matrix.T @ matrix).diagonal(), rtol=1e-6)


def test_bad_arguments():
    posterior = linear.on_arrays().posterior()
    for options, message in [
        ({"method": "bfgs"}, "method must be"),
        ({"budget": 8, "hessian": "full"}, "Gauss-Newton"),
        ({"budget": 2}, "at least 4"),
        ({"stop_after": -1}, "stop_after"),
    ]:
        with pytest.raises(ib.InputError, match=message):
            ib.laplace(posterior, **options)
