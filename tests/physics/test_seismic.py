"""Elastic waves against closed forms and DOLFINx's matrices, and the ways to state a survey."""

import gc
import json

import elasticity
import numpy as np
import pytest
import ufl
from dolfinx import fem, mesh
from helpers import whole
from launch import python
from mpi4py import MPI
from numpy.testing import assert_allclose
from surveys import PLACES, ROCK, TIMES, WAVELET, ground, land, on_land, shots

import infdim_bayes as ib
from infdim_bayes.physics.seismic.solver.history import History
from meshes import from_arrays


def test_lambs_problem(public_data, tmp_path):
    python("benchmarks/lamb.py", "--data", public_data / "lamb", "--output", tmp_path)
    assert json.loads((tmp_path / "summary.json").read_text())["relative_error"] < 0.01


@pytest.mark.thorough
def test_a_point_force_and_a_moment_in_3d(comm):
    """The record ends before echoes come. A moment is the derivative of a force in its place."""
    box = mesh.create_box(comm, [[-4.2] * 3, [4.2] * 3], [14] * 3, mesh.CellType.hexahedron)
    force, arm, place, receiver = np.array(
        [[1, 0.5, -1], [0.2, 1, 0.4], [-0.45, 0.15, 0.1], [0.9, -0.5, 0.7]]
    )
    tensor = np.outer(force, arm) + np.outer(arm, force)
    wavelet = ib.ricker(0.5, 2.0)
    times = np.linspace(0.1, 4.6, 40)
    sources = [ib.PointForce(place, force, wavelet), ib.MomentTensor(place, tensor, wavelet)]
    options = {"degree": 4, "nodes_per_wavelength": 4, "absorbing": "all", "layer": 0}
    found = ib.ElasticWaves(box, ROCK, sources, receiver, times, **options)()[:, 0]

    def exact(force, shift=0):
        return elasticity.stokes(receiver - place - shift, force, wavelet, times, ROCK)

    couples = sum(exact(a, 1e-4 * b) - exact(a, -1e-4 * b) for a, b in [(force, arm), (arm, force)]) / 2e-4
    for traces, known, error in zip(found, [exact(force), couples], [0.01, 0.025], strict=True):
        assert np.linalg.norm(traces - known) < error * np.linalg.norm(known)


@pytest.mark.split
def test_the_energy_of_dolfinxs_matrices_is_conserved(comm):
    medium = ib.Medium(vp=2.0, vs=lambda x: 1 + 0.1 * x[0], density=lambda x: 1 + x[1])
    model = land(domain := ground(comm), medium, times=[12.0], absorbing="none", precision="double")
    x, space = ufl.SpatialCoordinate(domain), next(model.wavefield())[1].function_space
    stiffness, mass = elasticity.matrices(space, 2.0, 1 + 0.1 * x[0], 1 + x[1])
    energies, before, image = [], *stiffness.createVecs()
    for time, field in model.wavefield():
        now = field.x.petsc_vec
        mass.mult(move := (now - before) / model.time_step, image)
        kinetic = move.dot(image)
        stiffness.mult(now, image)
        energies += [kinetic + before.dot(image)] * bool(time > 6.5)
        now.copy(before)
    assert np.ptp(energies) < 1e-6 * energies[0]  # the cells read the medium 1e-7 inside themselves


def test_the_step_is_just_within_the_limit_and_shortens_beyond_it():
    model = land(ground(MPI.COMM_SELF), headroom=1.2, layer=0)
    stiffness, mass = (
        each.convert("dense").getDenseArray().copy()
        for each in elasticity.matrices(next(model.wavefield())[1].function_space, 2.0, 1.0, 1.5)
    )
    roots = np.sqrt(mass.diagonal())
    limit = 2 / np.sqrt(np.linalg.eigvalsh(stiffness / roots / roots[:, None])[-1])
    assert 0.93 < 1.2 * model.time_step / limit < 0.99
    assert next(model.wavefield({"vs": 1.19}))[0] == model.time_step
    for vs in (limit / model.time_step * 1.001, 3.0):
        assert 0.92 < next(model.wavefield({"vs": vs}))[0] * vs / limit < 0.99
        assert np.abs(model({"vs": vs})).max() < 1
    with pytest.raises(ib.SolveError, match="unstable"):
        model({"vs": 25.0})


def test_traces_do_not_depend_on_the_step_and_velocities_are_their_rates():
    def traces(times, **options):
        return land(ground(MPI.COMM_SELF), times=times, absorbing="none", precision="double", **options)()

    assert_allclose(traces(TIMES, headroom=1), traces(TIMES, headroom=4), atol=1e-6)
    rates = (traces(TIMES + 1e-3) - traces(TIMES - 1e-3)) / 2e-3
    assert_allclose(traces(TIMES, quantity="velocity"), rates, atol=1e-4)


def test_traces_depend_on_neither_the_order_of_corners_nor_the_origin(comm):
    points = np.indices((6, 5)).reshape(2, -1).T * [0.6, 0.5]
    cells = np.arange(30).reshape(6, 5)[:-1, :-1].reshape(-1, 1) + np.array([0, 5, 1, 6])
    orders = np.array([[0, 1, 2, 3], [1, 3, 0, 2], [3, 2, 1, 0], [1, 0, 3, 2]])

    def traces(cells, origin):
        domain = from_arrays(comm, "quadrilateral", points + origin, cells)
        force = ib.PointForce(origin + np.array([0.5, 1.4]), [0.3, 1], WAVELET)
        return ib.ElasticWaves(
            domain, ROCK, force, origin + np.array(PLACES), TIMES, degree=5, precision="double"
        )()

    exact = traces(cells, np.zeros(2))
    turned = traces(np.take_along_axis(cells, np.tile(orders, (5, 1)), 1), np.array([5e5, 5.4e6]))
    assert_allclose(turned, exact, atol=1e-6 * np.abs(exact).max())


def test_dashpots_absorb_and_a_sponge_does_better_and_the_layer_best():
    def traces(half, **options):
        box = mesh.create_rectangle(
            MPI.COMM_SELF, [[-half, -half], [half, 0]], [4 * half, 2 * half], mesh.CellType.quadrilateral
        )
        force, times = ib.PointForce([0.2, -0.6], [0, 1], ib.ricker(0.75)), np.linspace(0.1, 12, 100)
        return ib.ElasticWaves(box, ROCK, force, [[1, 0], [-0.7, -1]], times, degree=5, **options)()

    far = traces(13, layer=0)
    errors = [
        np.linalg.norm(traces(5, **each) - far)
        for each in ({"absorbing": "none"}, {"layer": 0}, {"layer": 0, "sponge": 2.5}, {})
    ]
    assert errors[0] / 4 > errors[1] > 1.5 * errors[2] > 15 * errors[3]
    assert errors[1] < 0.1 * np.linalg.norm(far)


def test_traces_are_chosen_by_points_and_wavelets_may_be_sampled(comm):
    domain, fine = ground(comm), np.linspace(0, 6, 200)
    every = land(domain, sources=shots(2), precision="double")()
    sources = [ib.PointForce([0.5, 1.5], [0.3, 1], (fine, WAVELET(fine))), shots(2)[1]]
    chosen = ib.Points(np.take(PLACES, [2, 0, 2], axis=0), sources=[1, 0, 0], components=[0, 1, 0])
    found = land(domain, ROCK, sources, chosen, precision="double")()
    assert_allclose(found, every[[1, 0, 0], [2, 0, 2], [0, 1, 0]], atol=1e-6)


def test_a_band_keeps_the_misfit_of_its_frequencies():
    model = land(ground(MPI.COMM_SELF))
    ripple = np.cos(np.pi * 8 * (np.arange(25) + 0.5) / 25)  # 0.78 cycles in a unit of time
    for band, misfit in [
        (model, 6 * 25 / 4),
        (model.band(1), 6 * 25 / 4),
        (model.band(0.7), 0),
        (model.band(9, 0.8), 0),
    ]:
        assert band.noise(model() + ripple, std=1).misfit(band().ravel()) == pytest.approx(misfit, abs=1e-9)


def test_a_jump_between_cells_stays_sharp(comm):
    domain = ground(comm, is_bent=False)
    model = land(domain, precision="double")
    (vs := fem.Function(fem.functionspace(domain, ("DG", 0)))).interpolate(lambda x: 1 + 0.2 * (x[1] < 1))
    assert_allclose(model({"vs": vs}), model({"vs": lambda x: 1 + 0.2 * (x[1] < 1)}), atol=1e-12)


def test_closed_points_free_their_tapes():
    gc.collect()
    gc.disable()
    try:
        posterior = on_land(MPI.COMM_SELF, 1)
        with posterior.at(posterior.prior.space.zeros()):
            assert [each for each in gc.get_objects() if type(each) is History]
        ib.find_map(posterior, stop_after=2)
        assert not [each for each in gc.get_objects() if type(each) is History]
    finally:
        gc.enable()


def test_ramps_and_noisy_wavelets_are_taken():
    fine = np.linspace(0, 8, 2000)
    noisy = fine, WAVELET(fine) + 1e-3 * np.random.default_rng(0).standard_normal(2000)
    for wavelet in (lambda t: np.clip(t / 3, 0, 1), noisy):
        coarse, finer = (
            land(ground(MPI.COMM_SELF, cells), sources=ib.PointForce([1, 0.8], [0, 1], wavelet))()
            for cells in ((6, 4), (12, 8))
        )
        assert np.linalg.norm(coarse - finer) < 0.02 * np.linalg.norm(finer)


def test_every_draw_is_a_valid_medium(comm):
    prior = ROCK.prior(fem.functionspace(ground(comm), ("Lagrange", 1)), length=1, ratio_std=1.0)
    assert_allclose(whole(prior["vp_over_vs"].quantile(0.5)), 2)
    assert prior["vp_over_vs"].sample(100, seed=0).array.min() > np.sqrt(4 / 3)
