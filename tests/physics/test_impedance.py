"""The complete electrode model against closed forms, and difference imaging on a faulty instrument."""

import copy
from dataclasses import replace

import numpy as np
import pytest
from dolfinx import fem, mesh
from helpers import assert_taylor_orders, posterior_at_prior
from numpy.testing import assert_allclose

import infdim_bayes as ib
from infdim_bayes import extend
from infdim_bayes.physics.impedance.difference import _sufficient
from infdim_bayes.physics.impedance.forward import Survey
from infdim_bayes.physics.impedance.noise import Errors, whiteners

ONES = np.eye(8)
CURRENTS = np.hstack([ONES - np.roll(ONES, step, 0) for step in (1, 2, 3)])
PATTERNS = CURRENTS[:, :7]


def tank_model(comm, edges=2, element=("Lagrange", 1), **options):
    tank = ib.circular_tank(comm, radius=1, electrodes=8, edges=edges)
    space = fem.functionspace(tank.mesh, element)
    return ib.ElectrodeModel(tank, space, CURRENTS, PATTERNS, **options), space


def bar(comm, cell):
    """A bar of length 2 and cross-section 1/2, with the groups 1 and 2 on its ends, and 3 across its middle."""
    if cell in ("triangle", "quadrilateral"):
        body = mesh.create_rectangle(comm, [[0, 0], [2, 0.5]], [4, 2], mesh.CellType[cell])
    else:
        body = mesh.create_box(comm, [[0, 0, 0], [2, 0.5, 1]], [4, 1, 2], mesh.CellType[cell])
    dim = body.topology.dim
    body.topology.create_connectivity(dim - 1, dim)
    facets = mesh.locate_entities(body, dim - 1, lambda x: np.isclose(x[0], np.round(x[0])))
    tags = np.array([1, 3, 2], np.int32)[
        mesh.compute_midpoints(body, dim - 1, facets)[:, 0].round().astype(int)
    ]
    nothing = np.empty(0, np.int32)
    domain = ib.Domain(
        body, mesh.meshtags(body, dim, nothing, nothing), mesh.meshtags(body, dim - 1, facets, tags), {}
    )
    return domain, fem.functionspace(body, ("DG", 0))


@pytest.mark.split
@pytest.mark.parametrize(
    ("cell", "degree"), [("triangle", 3), ("quadrilateral", 1), ("tetrahedron", 1), ("hexahedron", 2)]
)
def test_a_bar_of_two_layers_is_resistors_in_series(comm, cell, degree):
    options = {"conductivity": 2, "contact": [0.1, 0.3], "electrodes": [1, 2], "degree": degree}
    model = ib.ElectrodeModel(*bar(comm, cell), [3, -3], quantity="contrast", **options)
    parameter = {
        "conductivity": lambda x: 0.5 * (x[0] > 1),
        "background": np.log(5),
        "contact": [np.log(2), 0],
    }
    voltage = 3 * (1 / 10 + 1 / 30 + 0.2 + 0.3) / 0.5
    assert_allclose(model(parameter), [[voltage / 2, -voltage / 2]], rtol=1e-11)


def disc_by_fourier_series(contact, radius, conductivity, order=200):
    """The voltages for a concentric inclusion, by Galerkin's method in the exact solutions of each angular order."""
    n = np.arange(1, order + 1)
    reflection = (conductivity - 1) / (conductivity + 1) * radius ** (2 * n)
    matrix = np.diag([0, *np.tile(np.pi * n * (1 + reflection) / (1 - reflection), 2), *np.zeros(8)])
    nodes, weights = np.polynomial.legendre.leggauss(order)
    for electrode in range(8):
        angles = np.outer(n, electrode * np.pi / 4 + nodes * np.pi / 16)
        drops = np.vstack([np.ones(order), np.cos(angles), np.sin(angles), -ONES[:, [electrode] * order]])
        matrix += drops * weights * np.pi / 16 / contact[electrode] @ drops.T
    return CURRENTS.T @ np.linalg.inv(matrix[1:, 1:])[-8:, -8:] @ PATTERNS


def test_a_disc_with_an_inclusion_converges_to_its_fourier_series(comm):
    contact, errors = np.linspace(0.1, 0.3, 8), []
    exact = disc_by_fourier_series(contact, 0.5, 20.0)
    for edges in (4, 8):  # a ring of nodes lies at the radius 1/2
        model, _ = tank_model(comm, edges, ("DG", 0), contact=contact, degree=2)
        found = model(lambda x: np.log(20) * (np.hypot(x[0], x[1]) < 0.5))
        errors.append(np.abs(found - exact).max() / np.abs(exact).max())
    assert errors[1] < min(5e-4, errors[0] / 3)
    inclusion = np.abs(disc_by_fourier_series(contact, 0.5, 1.0) - exact).max() / np.abs(exact).max()
    assert inclusion > 100 * errors[1]


@pytest.mark.parametrize("quantity", ["log", "contrast"])
def test_the_derivatives_in_all_parts_are_exact(comm, quantity):
    model, space = tank_model(comm, 1, quantity=quantity, contact=0.1)
    prior = {
        "contact": ib.Gaussian(np.zeros(8), 0.3),
        "conductivity": ib.MaternPrior(space, std=0.1, length=1, mean=0.2),
        "background": ib.Gaussian(0, 0.1),
    }
    some = model.only(np.random.default_rng(0).random((24, 7)) < 0.3)
    extend.check_model(some, prior)
    assert_taylor_orders(posterior_at_prior(prior, some))


def test_one_factorisation_gives_the_whole_jacobian(comm):
    model, space = tank_model(comm, quantity="contrast")
    prior = ib.MaternPrior(space, std=0.1, length=1)
    draws, weights = prior.sample(3, seed=0).block, np.eye(24 * 7)
    with model.bind(prior).at(draws[[0]]) as here:
        changes, rows = here.jacobian(draws), here.transpose(weights)
        here.prepare_jacobian()
        assert_allclose(here.jacobian(draws), changes, atol=1e-12)
        assert_allclose(here.transpose(weights).array, rows.array, atol=1e-12)
    assert (model.counts.factorizations, model.counts.solves) == (1, 7)


def test_bad_electrodes_and_currents_are_refused(comm):
    domain, space = bar(comm, "triangle")
    for changes, message in [
        ({"electrodes": None}, "3 overlaps another, or is not on the boundary"),
        ({"electrodes": [1, 1]}, "overlaps"),
        ({"electrodes": [1]}, "two electrodes"),
        ({"currents": [1, -0.9]}, "sum to 0.1"),
        ({"currents": [1, -1, 0]}, "a row for each of the 2"),
        ({"patterns": [1, 1]}, "differences"),
        ({"contact": 0}, "positive"),
        ({"quantity": "linear"}, "'log' or 'contrast'"),
    ]:
        with pytest.raises(ib.InputError, match=message):
            ib.ElectrodeModel(domain, space, **{"currents": [1, -1], "electrodes": [1, 2]} | changes)
    model = ib.ElectrodeModel(domain, space, [1, -1], electrodes=[1, 2], quantity="contrast")
    with pytest.raises(ib.InputError, match="contact"):
        model({"contacts": 0.0})
    with pytest.raises(ib.SolveError, match="contrast"):
        model(lambda x: 1.5 * (x[0] > 1.8))
    assert np.isfinite(model(0.0)).all()


def test_the_reduced_data_have_the_likelihood_of_all():
    rng = np.random.default_rng(0)
    design, errors, values = rng.normal(size=(30, 5)), rng.normal(size=(30, 4)), rng.normal(size=30)
    matrix, reduced = _sufficient(design, errors, values, 0.3)
    precision = np.linalg.inv(np.eye(30) + errors @ errors.T + 0.09 * design @ design.T)
    assert_allclose(matrix.T @ matrix, design.T @ precision @ design, atol=1e-12)
    assert_allclose(matrix.T @ reduced, design.T @ precision @ values, atol=1e-12)


def test_the_redundancy_reveals_a_noisy_channel_and_a_noisy_injection():
    rng = np.random.default_rng(0)
    currents, mask = rng.normal(size=(8, 200)), rng.random((200, 7)) < 0.9
    currents -= currents.mean(axis=0)
    stds = 0.02 * np.outer(1 + 19 * (np.arange(200) == 3), 1 + 4 * (np.arange(7) == 5))
    values = mask * rng.normal(currents.T @ rng.normal(size=(8, 8)) @ PATTERNS, stds)
    guess = Errors(np.tile(0.01 * np.eye(7), (200, 1, 1)), by_row=True, by_injection=True)
    weights = whiteners(values, Survey.of(currents, PATTERNS, mask), 10.0, [guess]).diagonal(0, 1, 2)
    assert not weights[~mask].any()
    ratios = np.ma.array(weights * stds, mask=~mask)
    assert_allclose(np.ma.median(ratios, axis=0), 1, atol=4 / np.sqrt(2 * 180))  # four standard errors
    assert_allclose(ratios[3].mean(), 1, atol=2.5 / np.sqrt(2 * 7))


def lump(x):
    return np.exp(-8 * ((x[0] - 0.3) ** 2 + x[1] ** 2))


def measurements(comm):
    """Data and a reference from a finer mesh, with a faulty instrument. The water and the contacts drift."""
    rng = np.random.default_rng(0)
    tank, gains = ib.circular_tank(comm, radius=1, electrodes=8, edges=6), rng.normal(1, 0.01, 8)
    currents = CURRENTS * rng.normal(1, 0.03, 24)
    fine = ib.ElectrodeModel(tank, fem.functionspace(tank.mesh, ("Lagrange", 1)), currents, conductivity=40.0)
    drifted = {"conductivity": lump, "background": 0.05, "contact": 0.2 * rng.standard_normal(8)}
    return [rng.normal(fine(m) + 0.04, 2e-6) * gains @ PATTERNS for m in (drifted, 0.0)]


@pytest.fixture
def imaging(comm):
    model, space = tank_model(comm, 3)
    prior = {"conductivity": ib.MaternPrior(space, std=0.5, length=0.8), "background": ib.Gaussian(0, 0.01)}
    return prior, model, *measurements(comm)


def misfit(posterior, parameter):
    return posterior.likelihood.misfit(posterior.model.predict(parameter))


@pytest.mark.split
def test_the_truth_explains_the_differences_despite_the_instrument_and_the_drift(imaging):
    prior, model, data, reference = imaging
    data[(CURRENTS[0] != 0)[:, None] | (PATTERNS[0] != 0)] = np.nan
    posterior = ib.difference_imaging(prior, model, data, reference)
    assert posterior.forward.size < np.isfinite(data).sum() / 3
    assert misfit(posterior, {"conductivity": lump, "background": 0.05}) < posterior.forward.size
    assert misfit(posterior, {"conductivity": 0.0, "background": 0.05}) > 100 * posterior.forward.size
    alone = ib.difference_imaging(
        prior["conductivity"], model, data, reference
    )  # which marginalises the water
    assert misfit(alone, lump) < 2 * alone.forward.size < misfit(alone, 0.0) / 30


def test_units_and_amplitudes_change_nothing(imaging):
    prior, model, data, reference = imaging
    factors, state = np.linspace(-2, 3, 24), {"conductivity": lump, "background": 0.0}
    scaled = ib.ElectrodeData(CURRENTS * factors, PATTERNS, 1000 * data * factors[:, None])
    expected = misfit(ib.difference_imaging(prior, model, data, reference), state)
    assert misfit(ib.difference_imaging(prior, model, scaled, 1000 * reference), state) == pytest.approx(
        expected, 1e-4
    )
    unchanged = ib.difference_imaging(prior, model, reference, reference)
    assert misfit(unchanged, {"conductivity": 0.0, "background": 0.0}) < 1e-8


def test_an_injection_that_the_reference_lacks_is_left_out(comm, imaging):
    prior, model, data, reference = imaging
    reference[0], state = np.nan, {"conductivity": lump, "background": 0.05}
    lacking = copy.copy(model)
    lacking.currents = CURRENTS * (np.arange(24) > 0)
    found = ib.difference_imaging(prior, lacking, ib.ElectrodeData(CURRENTS, PATTERNS, data), reference)
    expected = misfit(ib.difference_imaging(prior, model, data, reference), state)
    assert misfit(found, state) == pytest.approx(expected, 1e-4)


def test_measurements_that_are_not_the_models_are_refused(imaging):
    prior, model, data, reference = imaging
    is_first = np.arange(24)[:, None] == 0
    for given, message in [
        ((data[1:], reference), "keep a NaN"),
        ((data * np.nan, reference), "not all zero or NaN"),
        ((np.where(is_first, data, np.nan), np.where(is_first, np.nan, reference)), "no reading in common"),
        ((ib.ElectrodeData(np.roll(CURRENTS, 1, 0), PATTERNS, data), reference), "injection 0 of the data"),
        ((data, -reference), "wrong sign"),
        ((reference, data), "a uniform body misses the reference"),
    ]:
        with pytest.raises(ib.InputError, match=message):
            ib.difference_imaging(prior, model, *given)


@pytest.mark.thorough
def test_the_image_is_found_stored_and_sampled(comm, imaging, folder):
    posterior = ib.difference_imaging(*imaging, weight=0.5)
    best = ib.find_map(posterior, checkpoint=folder / "search", progress=False)
    result = ib.laplace(posterior, start=best, progress=False)
    places = np.array([[0.3, 0], [-0.5, 0], [0, 0.6]])
    assert_allclose(ib.evaluate(result.mean["conductivity"], places), lump(places.T), atol=0.35)
    ib.save(folder / "saved", result)
    again = ib.difference_imaging(*imaging, weight=0.5)
    assert ib.load(folder / "saved", again).log_evidence == pytest.approx(result.log_evidence)
    assert ib.find_map(again, checkpoint=folder / "search", progress=False).cost == pytest.approx(best.cost)
    draws = ib.transport(replace(posterior, weight=0.01), 16, seed=0, searches=0, progress=False)
    assert draws.effective_size > 4
