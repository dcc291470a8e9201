"""The whole Hessian from a model's own rows, against one adjoint solve for each datum, and the search that uses it."""

import arrivals
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
from helpers import whole
from mpi4py import MPI
from numpy.testing import assert_allclose

import infdim_bayes as ib
from infdim_bayes import extend
from infdim_bayes.inference.optimize import hessian_spectrum
from infdim_bayes.inference.optimize.whole_hessian import route, sums


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """So that these small matrices have several panels, and their rows come in several lots."""
    monkeypatch.setattr(sums, "PANEL", 16)
    monkeypatch.setattr(sums, "ROWS_AT_ONCE", 50)


def at_the_mean(posterior, **options):
    return ib.laplace(posterior, stop_after=0, progress=False, **options)


def variances(result):
    each = result.untransformed().variance()
    parts = each.values() if isinstance(each, dict) else [each]
    return np.concatenate([part if isinstance(part, np.ndarray) else whole(part) for part in parts])


@pytest.mark.parametrize("form", [pytest.param("mixed", marks=pytest.mark.split), "plain"])
@pytest.mark.parametrize("grouped", [False, True])
def test_the_rows_give_what_adjoint_solves_give(comm, monkeypatch, form, grouped):
    exact = at_the_mean(arrivals.problem(MPI.COMM_SELF, weight=0.5, form=None), tolerance=1e-7)
    monkeypatch.setattr(hessian_spectrum, "MAX_DATA", 10)
    posterior = arrivals.problem(ib.groups(comm.size, comm) if grouped else comm, weight=0.5, form=form)
    result = at_the_mean(posterior, tolerance=1e-6)
    assert posterior.model.strides == [1]
    assert posterior.model.counts.solves < 5
    assert_allclose(variances(result), variances(exact), rtol=1e-6)
    assert_allclose(result.eigenvalues[:30], exact.eigenvalues[:30], rtol=1e-6)
    assert result.log_evidence == pytest.approx(exact.log_evidence, abs=1e-5)


def test_a_tolerance_cuts_the_rank_and_bounds_the_error():
    prior = ib.Gaussian(np.zeros(80), 1.0)
    model = arrivals.Arrivals(extend.ArraySpace((80,)), rounds=True)
    posterior = ib.Posterior(prior, model, ib.GaussianNoise(np.zeros(model.size), std=0.01))
    with posterior.forward.at(prior.center) as here:
        jacobian = here.jacobian(extend.Block(prior.space, np.eye(80))) / 0.01
    precision, result = np.eye(80) + jacobian.T @ jacobian, at_the_mean(posterior, tolerance=0.05)
    vectors = result.gaussian.vectors.array
    ratios = scipy.linalg.eigvalsh(precision, np.eye(80) + vectors * result.eigenvalues @ vectors.T)
    assert result.rank < 40
    assert 1e-3 < np.abs(ratios - 1).max() < 0.05
    log_det = np.linalg.slogdet(precision)[1]
    assert abs(result.spectrum.log_det - log_det) < 2 * result.spectrum.log_det_error + 1e-3
    with pytest.raises(ib.SolveError, match="max_rank=5"):
        at_the_mean(posterior, max_rank=5)


@pytest.mark.parametrize("grouped", [False, True])
def test_a_stack_of_parts_with_transforms_and_correlated_logs(comm, grouped):
    def posterior(comm, form):
        space = arrivals.square(comm, 4)
        field, numbers = extend.FieldSpace(space), extend.ArraySpace((3,))

        class InPart(arrivals.Arrivals):
            def __init__(self, name, part):
                super().__init__(part, 20, form=form)
                self.space, self.parts = extend.ProductSpace({name: part}), frozenset([name])

        logs = ib.DirectModel(parameter={"speed": space}, observe=ib.Points([[0.3, 0.1], [0.3, 0.2]]))
        model = ib.Stack([logs, InPart("speed", field), InPart("delay", numbers)])
        prior = {
            "delay": ib.Gaussian(np.zeros(3), 0.1),
            "speed": ib.Positive(ib.EllipticPrior(space, gamma=0.1, delta=3.0, mean=0.5)),
        }
        covariance = scipy.sparse.block_diag([[[1, 0.9], [0.9, 1]], scipy.sparse.eye(480)]) * 1e-3
        return ib.Posterior(prior, model, ib.GaussianNoise(np.zeros(482), covariance=covariance))

    ours = posterior(ib.groups(comm.size, comm) if grouped else comm, "mixed")
    result, exact = (
        at_the_mean(ours, tolerance=1e-6),
        at_the_mean(posterior(MPI.COMM_SELF, None), tolerance=1e-7),
    )
    assert [each.strides for each in ours.model.models[1:]] == [[1], [1]]
    assert_allclose(variances(result), variances(exact), rtol=1e-5)


@pytest.mark.parametrize("noise", ["in traces", "across traces", "Student"])
@pytest.mark.parametrize("form", ["mixed", "plain"])
def test_noise_is_taken_within_a_trace_and_gives_way_beyond(comm, noise, form):
    def approximation(form):
        base = arrivals.problem(comm, n=3, traces=10, form=form)
        values, length = base.likelihood.values, 12 if noise == "in traces" else 24
        block = scipy.sparse.coo_array(scipy.linalg.toeplitz(0.6 ** np.arange(length)))
        covariance = scipy.sparse.block_diag([block * (1 + k) / 1000 for k in range(120 // length)])
        likelihood = (
            ib.StudentTNoise(values, scale=0.02)
            if noise == "Student"
            else ib.GaussianNoise(values, covariance=covariance)
        )
        return at_the_mean(ib.Posterior(base.prior, base.model, likelihood), tolerance=1e-6)

    result = approximation(form)
    assert result.posterior.model.strides == ([] if noise == "across traces" else [1])
    assert_allclose(variances(result), variances(approximation(None)), rtol=1e-5)


def test_the_route_follows_the_costs_and_the_memory(monkeypatch):
    dear = arrivals.problem(MPI.COMM_SELF, product=1e-3)
    at_the_mean(dear)
    assert not dear.model.strides
    cheap = arrivals.problem(MPI.COMM_SELF)
    assert not at_the_mean(cheap, budget=8).left_out
    monkeypatch.setattr(route, "memory_of", lambda comm: 8 * 49**2)
    at_the_mean(cheap)
    assert cheap.model.strides == [1]


@pytest.mark.parametrize("std", [1e-2, 1e-5, 1e-7])
def test_precise_data_lose_no_small_eigenvalue_to_single_precision(std):
    def approximation(**options):
        model = arrivals.Arrivals(extend.ArraySpace((60,)), 5, **options)
        noise = ib.GaussianNoise(np.zeros(model.size), std=std)
        return at_the_mean(ib.Posterior(ib.Gaussian(np.zeros(60), 1.0), model, noise))

    assert_allclose(variances(approximation(rounds=True)), variances(approximation(form=None)), rtol=0.01)


@pytest.mark.split
def test_the_search_converges_in_few_steps_and_in_full_precision(comm, folder):
    plain = ib.find_map(arrivals.problem(MPI.COMM_SELF, form=None), method="newton", rtol=1e-9)
    posterior = arrivals.problem(comm, rounds=True)
    result = ib.laplace(posterior)
    assert result.converged
    assert result.map.iterations < 25
    errors = (whole(result.map.point) - whole(plain.point)) / whole(result.std())
    assert np.abs(errors).max() < 2 * np.sqrt(2e-6)
    assert posterior.model.precisions[0] is np.float32
    assert posterior.model.precisions[-1] is float
    assert ib.find_map(posterior, start=result, stop_after=0).converged
    ib.save(folder, result)
    loaded = ib.load(folder, arrivals.problem(ib.groups(comm.size, comm), rounds=True))
    assert_allclose(variances(loaded), variances(result))


def test_the_hessian_is_handed_on_and_resumes(comm, folder):
    posterior = arrivals.problem(comm, rounds=True)
    early = ib.find_map(posterior, stop_after=2, checkpoint=folder)
    ib.find_map(posterior, start=early, stop_after=2)
    resumed = ib.find_map(posterior, stop_after=4, checkpoint=folder)
    assert len(posterior.model.strides) == 1
    assert resumed.cost == pytest.approx(ib.find_map(posterior, stop_after=4).cost, rel=1e-5)
    assert ib.find_map(posterior, checkpoint=folder).converged
    assert ib.find_map(arrivals.problem(ib.groups(comm.size, comm), rounds=True), checkpoint=folder).converged


def test_newton_takes_the_rows_as_its_preconditioner():
    posterior = arrivals.problem(MPI.COMM_SELF, std=0.002)
    assert ib.find_map(posterior, method="newton").converged
    assert posterior.model.strides


@pytest.mark.thorough
def test_precise_data_in_single_precision_are_recognised_and_checked(folder):
    posterior = arrivals.problem(MPI.COMM_SELF, std=1e-5, rounds=True)
    result, folder = ib.find_map(posterior), folder / str(MPI.COMM_WORLD.rank)
    ib.save(folder, result)
    assert ib.load(folder, posterior).converged
    extend.check_model(posterior.model, posterior.prior)
    posterior.model.rays *= 1.01
    with pytest.raises(ib.InputError, match="model"):
        ib.load(folder, posterior)


def test_check_model_tests_the_rows(comm, monkeypatch):
    posterior = arrivals.problem(ib.groups(comm.size, comm), n=3, traces=8)
    extend.check_model(posterior.model, ib.Positive(posterior.prior))
    blocks = arrivals.Point.blocks
    monkeypatch.setattr(arrivals.Point, "blocks", lambda self, *given: list(blocks(self, *given))[1:])
    with pytest.raises(ib.SolveError, match="JacobianRows"):
        extend.check_model(posterior.model, posterior.prior)
