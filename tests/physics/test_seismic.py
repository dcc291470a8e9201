"""Elastic waves against closed forms and DOLFINx's matrices; and their derivatives."""

import gc
import json

import elasticity
import numpy as np
import pytest
import ufl
from dolfinx import fem, mesh
from helpers import assert_taylor_orders, whole
from infdim_bayes.physics.seismic.leapfrog import ForwardHistory, Stiffness
from launch import python
from mpi4py import MPI
from numpy.testing import assert_allclose

import infdim_bayes as ib
from meshes import from_arrays

ROCK = ib.Medium(vp=2.0, vs=1.0, density=1.5)
WAVELET, TIMES = ib.ricker(0.6), np.linspace(0.1, 5, 25)
PLACES = [[0.4, 2.0], [1.7, 1.9], [2.5, 0.3]]


def ground(comm, cells=(5, 4), is_bent=True):
    kind = mesh.CellType.quadrilateral
    domain = mesh.create_rectangle(comm, [[0, 0], [3, 2]], cells, kind)
    x = domain.geometry.x
    x[:, 0] += is_bent * 0.05 * np.sin(2 * x[:, 1] + x[:, 0])
    return domain


def shots(count):
    """Every kind by turns."""
    kinds = [
        lambda x: ib.PointForce([x, 1.5], [0.3, 1], WAVELET),
        lambda x: ib.MomentTensor([x, 1.1], [[1, 0.5], [0.5, 0]], WAVELET),
        lambda x: [ib.MomentTensor([x, 0.7], 1, WAVELET), ib.PointForce([1, 1], [1, 0], ib.ricker(0.5))],
    ]
    return [kinds[index % 3](x) for index, x in enumerate(np.linspace(0.5, 2.5, count))]


def problem(comm, count, **options):
    model = ib.ElasticWaves(ground(comm), ROCK, shots(count), PLACES, TIMES, **options)
    space = fem.functionspace(mesh.create_rectangle(comm, [[0, 0], [3, 2]], [3, 2]), ("Lagrange", 1))
    prior, band = ROCK.prior(space, length=2, std=0.05, density_std=0.05), model.band(1.2, 0.1)
    values = np.sin(np.arange(count * 6 * len(TIMES))).reshape(count, 3, 2, -1)
    return ib.Posterior(prior, band, band.noise(0.02 * values, std=0.05))


def test_lambs_problem(public_data, tmp_path):
    python("benchmarks/lamb.py", "--data", public_data / "lamb", "--output", tmp_path)
    assert json.loads((tmp_path / "summary.json").read_text())["relative_error"] < 0.01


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
    found = ib.ElasticWaves(box, ROCK, sources, receiver, times, absorbing="all", headroom=1)()[:, 0]

    def exact(force, shift=0):
        return elasticity.stokes(receiver - place - shift, force, wavelet, times, ROCK)

    couples = sum(exact(a, 1e-4 * b) - exact(a, -1e-4 * b) for a, b in [(force, arm), (arm, force)]) / 2e-4
    for traces, known, error in zip(found, [exact(force), couples], [0.01, 0.025], strict=True):
        assert np.linalg.norm(traces - known) < error * np.linalg.norm(known)


@pytest.mark.split
def test_the_stiffness_is_dolfinxs_and_the_energy_is_conserved(comm):
    medium, times = ib.Medium(vp=2.0, vs=lambda x: 1 + 0.1 * x[0], density=lambda x: 1 + x[1]), [12.0]
    model = ib.ElasticWaves(domain := ground(comm), medium, shots(1), PLACES, times, absorbing="none")
    x, elements = ufl.SpatialCoordinate(domain), model.elements
    stiffness, mass = elasticity.matrices(elements.space, 2.0, 1 + 0.1 * x[0], 1 + x[1])
    energies, before, image = [], *stiffness.createVecs()
    for time, field in model.wavefield():
        now = field.x.petsc_vec
        mass.mult(move := (now - before) / model.time_step, image)
        kinetic = move.dot(image)
        stiffness.mult(now, image)
        energies += [kinetic + before.dot(image)] * bool(time > 5.5)
        now.copy(before)
    assert np.ptp(energies) < 1e-6 * energies[0]  # the cells read the medium 1e-7 inside themselves
    ours, owned = Stiffness(model.operator(model.reference)), elements.dofs < image.getLocalSize() // 2
    forces = ours(field.x.array.reshape(-1, 2)[elements.dofs])[owned]
    assert_allclose(forces, image.array.reshape(-1, 2)[elements.dofs[owned]], atol=1e-6 * image.norm())


def test_the_step_is_just_within_the_limit():
    model = ib.ElasticWaves(ground(MPI.COMM_SELF), ROCK, shots(1), PLACES, TIMES, headroom=1.2)
    stiffness, mass = (
        each.convert("dense").getDenseArray().copy()
        for each in elasticity.matrices(model.elements.space, 2.0, 1.0, 1.5)
    )
    roots = np.sqrt(mass.diagonal())
    limit = 2 / np.sqrt(np.linalg.eigvalsh(stiffness / roots / roots[:, None])[-1])
    assert 0.93 < 1.2 * model.time_step / limit < 0.99
    assert np.abs(model({"vs": 1.19})).max() < 1
    with pytest.raises(ib.SolveError, match="unstable"):
        model({"vs": limit / model.time_step * 1.001})


def test_traces_do_not_depend_on_the_step_and_velocities_are_their_rates():
    def traces(times, **options):
        return ib.ElasticWaves(
            ground(MPI.COMM_SELF), ROCK, shots(1), PLACES, times, absorbing="none", **options
        )()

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
        return ib.ElasticWaves(domain, ROCK, force, origin + np.array(PLACES), TIMES)()

    exact = traces(cells, np.zeros(2))
    turned = traces(np.take_along_axis(cells, np.tile(orders, (5, 1)), 1), np.array([5e5, 5.4e6]))
    assert_allclose(turned, exact, atol=1e-6 * np.abs(exact).max())


def test_the_sides_absorb_and_a_sponge_does_better():
    def traces(half, **options):
        box = mesh.create_rectangle(
            MPI.COMM_SELF, [[-half, -half], [half, 0]], [4 * half, 2 * half], mesh.CellType.quadrilateral
        )
        force, times = ib.PointForce([0.2, -0.6], [0, 1], ib.ricker(0.75)), np.linspace(0.1, 12, 100)
        return ib.ElasticWaves(box, ROCK, force, [[1, 0], [-0.7, -1]], times, **options)()

    far = traces(13)
    errors = [
        np.linalg.norm(traces(5, **each) - far) for each in ({"absorbing": "none"}, {}, {"sponge": 2.5})
    ]
    assert errors[0] / 4 > errors[1] > 1.5 * errors[2]
    assert errors[1] < 0.1 * np.linalg.norm(far)


@pytest.mark.split
@pytest.mark.parametrize(
    ("count", "options"), [(1, {"memory": 1.2e5, "sponge": 0.5}), (2, {})], ids=["checkpoints", "tapes"]
)
def test_the_adjoint_and_taylor_orders(comm, count, options):
    posterior = problem(comm, count, **options)
    acquisition = posterior.model.acquisition
    assert (acquisition.plan(acquisition.memory).length < posterior.model.steps / 4) == bool(options)
    assert_taylor_orders(posterior, asymmetry=1e-10)


@pytest.mark.three_ranks
def test_ranks_groups_and_memory_change_nothing(comm):
    def results(posterior):
        with posterior.at(posterior.prior.space.zeros()) as here:
            gradient = here.whitened.space.wrap(here.gradient.array[:, 0], "gradient")
        return np.concatenate([here.prediction, posterior.model(), *map(whole, gradient.values())])

    exact = results(problem(MPI.COMM_SELF, 3))
    assert_allclose(results(problem(comm, 3, memory=2e5)), exact, atol=1e-9 * np.abs(exact).max())
    if comm.size > 1:
        grouped = problem(ib.groups(comm.size, comm), 3, memory=2e5)
        assert_allclose(results(grouped), exact, atol=1e-9 * np.abs(exact).max())
        assert grouped.model.counts.solves <= 2 * 4


def test_derivatives_in_3d(comm):
    box = mesh.create_box(comm, [[0] * 3, [1] * 3], [2] * 3, mesh.CellType.hexahedron)
    box.geometry.x[:, 0] *= 1 + 0.1 * box.geometry.x[:, 2]
    sources = [ib.MomentTensor([0.3, 0.4, 0.6], 1, WAVELET), ib.PointForce([0.7, 0.5, 1], [0, 0, 1], WAVELET)]
    model = ib.ElasticWaves(box, ROCK, sources, [0.8, 0.3, 1], TIMES[::2])
    prior = ROCK.prior(fem.functionspace(box, ("Lagrange", 1)), length=1, std=0.05)
    prior["density"] = ib.Gaussian(1.5, 0.01)
    assert_taylor_orders(ib.Posterior(prior, model, model.noise(np.zeros((2, 1, 3, 13)), std=0.1)), 1e-10)


def test_traces_are_chosen_by_points_and_wavelets_may_be_sampled(comm):
    domain, fine = ground(comm), np.linspace(0, 6, 200)
    every = ib.ElasticWaves(domain, ROCK, shots(2), PLACES, TIMES)()
    sources = [ib.PointForce([0.5, 1.5], [0.3, 1], (fine, WAVELET(fine))), shots(2)[1]]
    chosen = ib.Points(np.take(PLACES, [2, 0, 2], axis=0), sources=[1, 0, 0], components=[0, 1, 0])
    found = ib.ElasticWaves(domain, ROCK, sources, chosen, TIMES)()
    assert_allclose(found, every[[1, 0, 0], [2, 0, 2], [0, 1, 0]], atol=1e-6)


def test_a_band_keeps_the_misfit_of_its_frequencies():
    model = ib.ElasticWaves(ground(MPI.COMM_SELF), ROCK, shots(1), PLACES, TIMES)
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
    model = ib.ElasticWaves(domain, ROCK, shots(1), PLACES, TIMES)
    (vs := fem.Function(fem.functionspace(domain, ("DG", 0)))).interpolate(lambda x: 1 + 0.2 * (x[1] < 1))
    assert_allclose(model({"vs": vs}), model({"vs": lambda x: 1 + 0.2 * (x[1] < 1)}), atol=1e-12)


def test_closed_points_free_their_tapes():
    gc.collect()
    gc.disable()
    try:
        ib.find_map(problem(MPI.COMM_SELF, 1), stop_after=2)
        assert not [each for each in gc.get_objects() if type(each) is ForwardHistory]
    finally:
        gc.enable()


def test_ramps_and_noisy_wavelets_are_taken():
    fine = np.linspace(0, 8, 2000)
    noisy = fine, WAVELET(fine) + 1e-3 * np.random.default_rng(0).standard_normal(2000)
    for wavelet in (lambda t: np.clip(t / 3, 0, 1), noisy):
        coarse, finer = (
            ib.ElasticWaves(
                ground(MPI.COMM_SELF, cells), ROCK, ib.PointForce([1, 0.8], [0, 1], wavelet), PLACES, TIMES
            )()
            for cells in ((5, 4), (10, 8))
        )
        assert np.linalg.norm(coarse - finer) < 0.02 * np.linalg.norm(finer)


def test_every_draw_is_a_valid_medium(comm):
    prior = ROCK.prior(fem.functionspace(ground(comm), ("Lagrange", 1)), length=1, ratio_std=1.0)
    assert_allclose(whole(prior["vp_over_vs"].quantile(0.5)), 2)
    assert prior["vp_over_vs"].sample(100, seed=0).array.min() > np.sqrt(4 / 3)


def test_bad_input(comm):
    def model(domain=None, medium=ROCK, sources=None, receivers=PLACES, **options):
        return ib.ElasticWaves(
            domain or ground(comm, is_bent=False), medium, sources or shots(1), receivers, TIMES, **options
        )

    for call, message in [
        (
            lambda: model(sources=ib.PointForce([1, 1], [0, 1], ib.ricker(1))),
            r"cells must be at most 0\.39\d* long and not 0\.6,",
        ),
        (lambda: model(mesh.create_unit_square(comm, 2, 2)), "not a triangle"),
        (lambda: model(medium=ib.Medium(vp=2, vs=lambda x: 1.0 * (x[1] < 1.5), density=1)), "fluid"),
        (lambda: model(medium=ib.Medium(vp=1, vs=1, density=1)), "vp must exceed"),
        (lambda: model(receivers=[[1, 1], [1, 2.5]]), "row 1.*outside the mesh"),
        (lambda: model(receivers=ib.Points(PLACES, sources=1)), "has the source 1"),
        (lambda: model(sources=ib.PointForce([1, 3], [0, 1], WAVELET)), "source 0.*outside"),
        (lambda: model(sources=ib.PointForce([1, 1], [0, 1], np.ones_like)), "jumps from rest"),
        (lambda: model(absorbing=["left"]), "absorbing must be"),
        (lambda: model(absorbing="none", sponge=1), "there are none"),
        (lambda: model()({"vs": 1, "rho": 1}), "do you mean 'density'"),
        (
            lambda: model()(
                {"vs": fem.Function(fem.functionspace(mesh.create_unit_square(comm, 3, 3), ("P", 1)))}
            ),
            "beyond",
        ),
        (lambda: model(memory=1e4), "memory must be at least"),
        (lambda: model(absorbing="top"), "absorbing must be"),
        (lambda: model()({"vp": 2}), "keys"),
        (lambda: model().noise(np.zeros(3), std=1), "must have the shape"),
        (lambda: ib.MomentTensor([0, 0], [[0, 1], [0, 0]], WAVELET), "symmetric"),
    ]:
        with pytest.raises(ib.InputError, match=message):
            call()
    with pytest.raises(ib.SolveError, match="nodes for the shortest"):
        model()({"vs": 0.3})
