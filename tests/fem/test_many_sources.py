"""Many sources that each have a few receivers of their own: the derivatives, and counts that grow in proportion."""

import numpy as np
import pytest
import ufl
from dolfinx import fem, mesh
from helpers import assert_taylor_orders, gather, posterior_at_prior, whole
from numpy.testing import assert_allclose
from problems import darcy_form

import infdim_bayes as ib
from infdim_bayes.inference.optimize import hessian_spectrum
from infdim_bayes.linalg.random import Key

RANDOM = np.random.default_rng(0)
WELLS, RECEIVERS = RANDOM.uniform(0.1, 0.9, (70, 2)), RANDOM.uniform(0.1, 0.9, (210, 2))
OWNERS = RANDOM.permutation(210) // 3


@pytest.fixture(scope="module")
def space(comm):
    return fem.functionspace(mesh.create_unit_square(comm, 4, 4), ("Lagrange", 1))


@pytest.fixture(scope="module")
def prior(space):
    return ib.MaternPrior(space, std=0.5, length=0.5)


def leaky(u, m, v):
    return darcy_form(u, m, v) + u * v * ufl.ds


def survey(space, **options):
    sensors = ib.Points(RECEIVERS, sources=OWNERS)
    return ib.SteadyPDE(
        leaky, state=space, parameter=space, sources=ib.Points(WELLS), observe=sensors, **options
    )


def heating(space, sources, **options):
    """Each source is read twice, at times of its own."""
    rows = np.concatenate([[2 * each, 2 * each + 1] for each in sources])
    return ib.TransientPDE(
        lambda u, old, m, v, t, dt: (u - old) / dt * v * ufl.dx + darcy_form(u, m, v),
        state=space,
        parameter=space,
        times=np.linspace(0, 0.5, 6),
        initial=0.0,
        sources=ib.Points(WELLS[sources]),
        observe=ib.Points(RECEIVERS[rows], sources=np.arange(len(rows)) // 2, times=0.5 - 0.07 * (rows % 5)),
        **options,
    )


@pytest.mark.split
def test_scattered_receivers_give_the_same_derivatives_with_and_without_greens_functions(comm, space, prior):
    points = prior.fluctuations(Key(0), range(3))
    shared, separate = survey(space), survey(space, memory=1)
    with shared.at(points[0]) as here, separate.at(points[0]) as there:
        here.prepare_jacobian()
        rows = here.transpose(np.eye(210))
        assert_allclose(there.transpose(np.eye(210)).array, rows.array, atol=1e-13)
        assert shared.counts.solves == separate.counts.solves == 70 + 210
        assert_allclose(here.jacobian(points), rows.pair(points), atol=1e-13)
        assert not here.transpose(np.zeros((210, 2))).array.any()
    with shared.at(points[0] + 1e-5 * points[1]) as up, shared.at(points[0] - 1e-5 * points[1]) as down:
        assert_allclose((up.value - down.value) / 2e-5, rows.pair(points[1])[:, 0], atol=1e-8)


def test_more_data_than_a_dense_eigenproblem_may_have_still_take_one_solve_each(
    comm, space, prior, monkeypatch
):
    monkeypatch.setattr(hessian_spectrum, "DENSE_DATA", 100)
    monkeypatch.setattr(hessian_spectrum, "MAX_DATA", 100)
    model = survey(space, memory=1e6)
    posterior = ib.Posterior(prior, model, ib.GaussianNoise(model(lambda x: x[0] - x[1]), std=0.02))
    with posterior.at(prior.space.zeros()) as here:
        before = model.counts.solves
        spectrum = hessian_spectrum.misfit_spectrum(here, "gauss_newton", 1e-3)
        assert model.counts.solves - before == 210
        columns, compact = (
            here.sensitivities(np.arange(210)),
            hessian_spectrum.gauss_newton_factor(here, "search", 1e-3),
        )
    exact = np.linalg.eigvalsh(columns.pair(prior.mass(columns)))[::-1]
    assert_allclose(spectrum.values, exact[exact > 5e-4], rtol=1e-6)
    assert compact.width <= 25
    columns, compact = (gather(space, prior.shift(each).array)[1] for each in (columns, compact))
    assert_allclose(compact @ compact.T, columns @ columns.T, atol=1e-3 * whole(prior.variance()).max())


def test_lanczos_on_a_stored_jacobian_has_the_exact_trace_of_the_tail(monkeypatch):
    monkeypatch.setattr(hessian_spectrum, "DENSE_DATA", 100)
    rng, values = np.random.default_rng(0), 1e3 * np.arange(1.0, 201) ** -3.5
    matrix = np.linalg.qr(rng.standard_normal((400, 200))).Q * np.sqrt(values)
    model = ib.CallableModel(lambda m: matrix @ m, jacobian=lambda m: matrix)
    posterior = ib.Posterior(ib.Gaussian(np.zeros(200), 1.0), model, ib.GaussianNoise(np.zeros(400), std=1.0))
    spectrum = ib.laplace(posterior).spectrum
    assert_allclose(spectrum.values, values[values > 0.005], atol=1e-5)
    assert abs(spectrum.log_det - np.log1p(values).sum()) < 4 * spectrum.log_det_error < 2e-4
    assert spectrum.effective_dimension == pytest.approx(np.sum(values / (1 + values)), abs=1e-4)


@pytest.mark.thorough
def test_states_that_are_not_kept_are_computed_again_only_for_the_sources_at_hand(comm, space, prior):
    points, solves = prior.fluctuations(Key(0), range(2)), []
    for count in (32, 64):
        model = heating(space, np.arange(count), stored_states=4)
        with model.at(points[0]) as here:
            rows = here.transpose(np.eye(2 * count))
            assert_allclose(here.jacobian(points[1]), rows.pair(points[1]), atol=1e-13)
            product = here.pull_back(np.ones(2 * count)).hessian(points[1], lambda data: data)
        solves.append(model.counts.solves)
    assert 1.9 < solves[1] / solves[0] < 2.1
    with heating(space, np.arange(64)).at(points[0]) as kept, heating(space, [50]).at(points[0]) as alone:
        assert_allclose(alone.transpose(np.eye(2)).array, rows.array[:, 100:102], atol=1e-13)
        assert_allclose(
            kept.pull_back(np.ones(128)).hessian(points[1], lambda data: data).array, product.array
        )
    assert_taylor_orders(posterior_at_prior(prior, heating(space, np.arange(3), stored_states=4)))
