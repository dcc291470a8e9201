"""find_map and laplace on PDE problems: starts, failures, hard cases."""

import dataclasses

import numpy as np
import pytest
import ufl
from dolfinx import fem, mesh
from helpers import gather, whole
from mpi4py import MPI
from numpy.testing import assert_allclose
from problems import THETA, darcy2d, darcy_form, darcy_model, expected, table

import infdim_bayes as ib
import meshes

BASE = expected("darcy2d")["meshes"]["16"]


def solves(posterior, **options):
    before = posterior.model.counts.solves
    return ib.find_map(posterior, **options), posterior.model.counts.solves - before


def synthetic(make_model, noise):
    """Data of a smooth field from a mesh three times finer."""
    model, truth = make_model(1), make_model(3)(lambda x: np.sin(5 * x[0]) * np.cos(3 * x[1]))
    values = truth + noise * np.random.default_rng(1).standard_normal(len(truth))
    prior = ib.MaternPrior(model.space.functions, std=1.0, length=0.5)
    return ib.Posterior(prior, model, ib.GaussianNoise(values, std=noise))


@pytest.mark.parametrize("coarse", ["nested", "not nested", "serial", "finer"])
def test_start_from_another_mesh(comm, coarse):
    domain = {
        "nested": lambda: mesh.create_unit_square(comm, 16, 16),
        "not nested": lambda: meshes.quadrilaterals(comm, 15),
        "serial": lambda: mesh.create_unit_square(MPI.COMM_SELF, 17, 17),
        "finer": lambda: mesh.create_unit_square(comm, 41, 41),
    }[coarse]()
    earlier = (ib.find_map if coarse == "nested" else ib.laplace)(darcy2d(comm, domain=domain))
    result, count = solves(darcy2d(comm, 32), start=earlier)
    assert_allclose(result.cost, expected("darcy2d")["meshes"]["32"]["w=1"]["cost"], rtol=1e-6)
    assert count < 90  # about 190 from the prior mean


def test_start_from_another_weight_or_prior_or_a_field(comm):
    posterior = darcy2d(comm)
    first = ib.laplace(posterior)
    tempered = dataclasses.replace(posterior, weight=0.25)
    (warm, count), (cold, cold_count) = solves(tempered, start=first), solves(tempered)
    assert_allclose([warm.cost, cold.cost], BASE["w=0.25"]["cost"], rtol=1e-6)
    assert count < cold_count / 2
    assert_allclose(warm.reference_gradient, cold.history[0].gradient_norm)

    assert ib.find_map(posterior, start=first).iterations == 0
    assert_allclose(ib.find_map(posterior, start=first.mean).history[0].cost, first.map.cost, rtol=1e-8)
    other = dataclasses.replace(
        posterior, prior=ib.MaternPrior(posterior.model.space.functions, std=1, length=1)
    )
    assert_allclose(ib.find_map(other, start=first).history[0].misfit, first.map.misfit, rtol=1e-6)
    with pytest.raises(ib.InputError, match="start"):
        ib.find_map(posterior, start="results")


def test_not_converging_carries_the_last_iterate(comm):
    posterior = darcy2d(comm)
    with pytest.raises(ib.ConvergenceError, match="max_iterations=3") as caught:
        ib.laplace(posterior, max_iterations=3)
    last = caught.value.result
    assert (last.iterations, last.converged) == (3, False)
    assert_allclose(posterior.likelihood.at(posterior.model(last.point)).value, last.misfit)
    assert_allclose(ib.find_map(posterior, start=last).cost, BASE["w=1"]["cost"], rtol=1e-6)

    with pytest.raises(ib.ConvergenceError, match="rounding") as caught:
        ib.find_map(posterior, rtol=1e-25)
    assert_allclose(caught.value.result.cost, BASE["w=1"]["cost"], rtol=1e-11)
    assert (np.diff([iterate.cost for iterate in caught.value.result.history]) < 1e-6).all()


def test_data_that_the_prior_mean_explains(comm):
    posterior = darcy2d(comm)
    heights = table("darcy2d").sensors.points[:, 1]
    result = ib.find_map(dataclasses.replace(posterior, likelihood=ib.GaussianNoise(heights, std=0.005)))
    assert np.abs(whole(result.point)).max() < 1e-9


@pytest.mark.split
def test_the_line_search_backs_off_from_failed_solves(comm):
    """The first step makes 1 + m negative, where its square root is not a number."""
    points = ib.Points(np.random.default_rng(0).random((5, 2)))

    def form(u, m, v):
        return (ufl.sqrt(1 + m) * ufl.inner(ufl.grad(u), ufl.grad(v)) - 4 * v) * ufl.dx

    model = darcy_model(mesh.create_unit_square(comm, 4, 4), points, form=form)
    prior = ib.MaternPrior(model.space.functions, std=2.0, length=10.0)
    posterior = ib.Posterior(prior, model, ib.GaussianNoise(model(-0.8), std=0.03))
    failures, solve = [], model.at

    def watched(*arguments):
        try:
            return solve(*arguments)
        except ib.SolveError as error:
            failures.append(error)
            raise

    model.at = watched
    result = ib.find_map(posterior)
    assert failures
    assert_allclose(whole(result.point), -0.8, atol=0.1)


def test_a_rank_cap_states_what_is_left_out(comm):
    posterior = darcy2d(comm)
    with pytest.raises(ib.SolveError, match=r"max_rank=5 leaves out at least 153 .* about 940\.1"):
        ib.laplace(posterior, max_rank=5)
    with pytest.raises(ib.SolveError, match="max_rank=5 leaves out"):
        ib.laplace(posterior, max_rank=5, hessian="full")


def test_a_saddle_at_the_prior_mean_is_left(comm):
    model = darcy_model(
        mesh.create_unit_square(comm, 4, 4),
        ib.Points([[0.5, 0.5]]),
        form=lambda u, m, v: (u - m**2) * v * ufl.dx,
        bcs=[],
    )
    posterior = ib.Posterior(
        ib.MaternPrior(model.space.functions, std=1, length=1), model, ib.GaussianNoise([1], std=0.1)
    )
    for start in (None, 0.0):
        assert ib.laplace(posterior, hessian="full", start=start).map.misfit < 0.01


@pytest.mark.split
@pytest.mark.three_ranks
@pytest.mark.parametrize("n", [1, 4])
def test_sensors_in_one_corner_and_ranks_without_cells(comm, n):
    sensors = ib.Points(0.1 * np.random.default_rng(0).random((3, 2)))

    def run(group):
        model = darcy_model(mesh.create_unit_square(group, n, n), sensors)
        prior = ib.MaternPrior(model.space.functions, std=1.0, length=0.5)
        result = ib.laplace(
            ib.Posterior(prior, model, ib.GaussianNoise([0.02, 0.01, 0.05], std=0.05)), rtol=1e-9
        )
        fields = (result.mean, result.variance(), result.sample(2, seed=3)[1])
        return np.concatenate([[result.kl, result.log_normalizer], *map(whole, fields)])

    assert_allclose(run(comm), run(MPI.COMM_SELF), atol=1e-8)


def test_a_graded_mesh_refined_three_times():
    work = []
    for n in (12, 24, 48, 96):
        domain = mesh.create_unit_square(MPI.COMM_SELF, n, n)
        domain.geometry.x[:, 0] = (100 ** domain.geometry.x[:, 0] - 1) / 99
        posterior = darcy2d(MPI.COMM_SELF, domain=domain)
        result, count = solves(posterior)
        work.append((result.iterations, count))
    assert (np.max(work, axis=0) <= 1.3 * np.min(work, axis=0)).all()


def test_very_precise_data(comm):
    """The gradient at the prior mean is so large that a millionth of it is far from the minimum."""
    sensors = table("darcy2d").sensors[:25]
    posterior = synthetic(lambda k: darcy_model(mesh.create_unit_square(comm, 12 * k, 12 * k), sensors), 1e-6)
    result = ib.find_map(posterior)
    assert result.iterations < 40
    assert result.history[-1].gradient_norm < 0.1 < 1e-6 * result.history[0].gradient_norm


def test_a_narrow_curved_valley():
    """The state is all but constant, so 30 precise data fix one nonlinear function of the two fields."""
    domain = mesh.create_unit_square(MPI.COMM_SELF, 6, 6)
    state, space = (
        fem.functionspace(domain, ("Lagrange", 2)),
        fem.functionspace(domain, ("Lagrange", 1, (2,))),
    )

    def form(u, m, v):
        return darcy_form(u, m[0], v) + (ufl.exp(m[1]) * u - ufl.SpatialCoordinate(domain)[0]) * v * ufl.dx

    sensors = ib.Points(np.random.default_rng(0).uniform(0.05, 0.95, (30, 2)))
    model = ib.SteadyPDE(form, state=state, parameter=space, observe=sensors, quadrature_degree=4)
    prior = ib.MaternPrior(space, std=1, length=0.4)
    values = model(prior.sample(1, seed=3)[0])
    noise = ib.GaussianNoise(
        values + values.std() / 100 * np.random.default_rng(1).normal(size=30), std=values.std() / 100
    )
    assert ib.find_map(ib.Posterior(prior, model, noise)).iterations < 70  # over 200 along straight lines


def test_many_data_take_fewer_solves_than_there_are_data(comm):
    sensors = ib.Points(np.random.default_rng(0).random((3000, 2)))
    posterior = synthetic(lambda k: darcy_model(mesh.create_unit_square(comm, 20 * k, 20 * k), sensors), 0.05)
    result = ib.laplace(posterior)
    assert posterior.model.counts.solves < 900

    with posterior.at(result.map.whitened) as here:
        factor = here.sensitivities(np.arange(3000))
    rows = gather(posterior.model.space.functions, posterior.prior.shift(factor).array)[1]
    gram = np.eye(3000) + factor.pair(posterior.prior.mass(factor))
    exact = 1 - np.sum(rows * np.linalg.solve(gram, rows.T).T, axis=1)
    assert_allclose(whole(result.variance()), exact, rtol=0.01)
    log_normalizer = -result.map.cost - np.linalg.slogdet(gram)[1] / 2
    assert abs(result.log_normalizer - log_normalizer) < 4 * result.log_normalizer_error + 1e-4


def test_posterior_draws_have_the_posterior_variance(comm):
    result, count = ib.laplace(darcy2d(comm, 8), hessian="full"), 3000
    draws = gather(result.mean.function_space, result.sample(count, seed=1).array.T)[1]
    scaled = (draws - whole(result.mean)[:, None]) / whole(result.std())[:, None]
    assert np.abs(scaled.mean(axis=1)).max() < 4.5 / np.sqrt(count)
    assert np.abs(np.mean(scaled**2, axis=1) - 1).max() < 4.5 * np.sqrt(2 / count)


@pytest.mark.parametrize("noise", [0.1, 1e-7])
def test_direct_measurements_against_kriging(comm, noise):
    """With tiny noise the variance at a sensor is 1e-14 of the prior's, where subtraction has no digits left."""
    space = fem.functionspace(mesh.create_unit_square(comm, 4, 4), ("Lagrange", 1))
    sensors = ib.Points([[0.25, 0.5], [1.0, 1.0]])
    model = ib.SteadyPDE(lambda u, m, v: (u - m) * v * ufl.dx, state=space, parameter=space, observe=sensors)
    prior = ib.MaternPrior(space, std=1.0, length=0.05, mean=2.0)  # the two sensors are all but independent
    result = ib.laplace(ib.Posterior(prior, model, ib.GaussianNoise([3.0, 1.0], std=noise), weight=2.0))
    variance = 1 / (1 + 2 / noise**2)
    assert_allclose(np.sort(whole(result.variance()))[:2], variance, rtol=1e-3)
    assert_allclose(model(result.mean), [3 - variance, 1 + variance], atol=1e-3 * noise)


def test_real_units_give_the_reference_values(comm):
    """darcy2d on a square of 10 km in map coordinates, with a permeability of 1e-12 and heads of 1e7."""
    data, shift = table("darcy2d"), np.array([5e5, 5.4e6])
    domain = mesh.create_rectangle(comm, [shift, shift + 1e4], [16, 16])
    state, space = (fem.functionspace(domain, ("Lagrange", degree)) for degree in (2, 1))
    bcs = [
        fem.dirichletbc(head, fem.locate_dofs_geometrical(state, lambda x, y=y: np.abs(x[1] - y) < 1), state)
        for head, y in ((0.0, shift[1]), (1e7, shift[1] + 1e4))
    ]
    sensors = ib.Points(1e4 * data.sensors.points + shift)
    model = ib.SteadyPDE(
        darcy_form, state=state, parameter=space, bcs=bcs, observe=sensors, quadrature_degree=4
    )
    prior = ib.EllipticPrior(space, gamma=0.1 * 1e4, delta=0.5 / 1e4, anisotropy=THETA, mean=np.log(1e-12))
    result = ib.laplace(ib.Posterior(prior, model, ib.GaussianNoise(1e7 * data.values, std=1e7 * data.std)))
    assert_allclose(result.map.cost, BASE["w=1"]["cost"], rtol=1e-7)
    assert_allclose(result.kl, BASE["w=1"]["gauss_newton"]["kl"], rtol=1e-4)


@pytest.mark.parametrize(
    ("values", "std", "message"),
    [
        ([1, np.nan, 2], 1, "values must be finite, but is nan in row 1"),
        (np.ma.array([1, 2], mask=[0, 1]), 1, "row 1"),
        ([1, 2], [1, 0], "std must be positive, but is 0 in row 1"),
        ([1, 2], [1, 1, 1], "2 values"),
        ([1, 2], None, "needs a std, a covariance or a precision"),
        ([[1], [2]], 1, "flat"),
        ([1j], 1, "complex"),
    ],
)
def test_bad_noise(values, std, message):
    with pytest.raises(ib.InputError, match=message):
        ib.GaussianNoise(values, std=std)


def test_bad_arguments(comm):
    posterior = darcy2d(comm, 2)
    for change, message in (
        ({"weight": 0}, "weight"),
        ({"weight": np.inf}, "weight"),
        ({"likelihood": ib.GaussianNoise([1], std=1)}, "predicts 300 data"),
        ({"prior": posterior.model}, "in that order"),
    ):
        with pytest.raises(ib.InputError, match=message):
            dataclasses.replace(posterior, **change)
    for options in (
        {"hessian": "exact"},
        {"tolerance": 0},
        {"tolerance": 5},
        {"rtol": -1},
        {"max_rank": 1.5},
    ):
        with pytest.raises(ib.InputError, match=next(iter(options))):
            ib.laplace(posterior, **options)
    with pytest.raises(ib.InputError, match="seed"):
        posterior.prior.sample(1, seed=None)


def test_progress(comm, capsys, monkeypatch):
    posterior = darcy2d(comm, 4)
    reports = {}
    for style, show in (("", True), ("bar", True), ("off", True), ("", False)):
        monkeypatch.setenv("INFDIM_BAYES_PROGRESS", style)
        ib.laplace(posterior, progress=show)
        out, reports[style, show] = capsys.readouterr()
        assert not out
    assert not reports["off", True] + reports["", False]
    if comm.rank == 0:
        assert "step 1: cost" in reports["", True]
        assert "\r" not in reports["", True]
        assert "\rMAP" in reports["bar", True]
    else:
        assert not any(reports.values())
