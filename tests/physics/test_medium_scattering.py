"""The scattering by a medium against series of Bessel functions, its own differences and the general weak form."""

import cylinders
import mie
import numpy as np
import pytest
from dolfinx import fem, mesh
from helpers import assert_taylor_orders
from mpi4py import MPI
from numpy.testing import assert_allclose
from scipy.constants import epsilon_0, speed_of_light

import infdim_bayes as ib

ANGLES = np.array([0.3, 2.0, 4.0])
SOURCES, RECEIVERS = 0.7 * np.exp(1j * ANGLES[:2]), 0.8 * np.exp(1j * (ANGLES + 0.5))
CENTRE, RADIUS = 0.01 + 0.03j, 0.015


def pairs(points):
    return np.column_stack([points.real, points.imag])


def disc(comm, element=("DG", 0), cell=mesh.CellType.triangle, centre=CENTRE):
    """A space on a mesh of the cylinder itself, whose polygon has the circle's area."""
    domain = mesh.create_rectangle(comm, [[-1, -1], [1, 1]], [12, 12], cell)
    x, y = domain.geometry.x[:, :2].T
    places = np.maximum(abs(x), abs(y)) * np.exp(1j * np.angle(x + 1j * y))
    sides = np.arctan(np.linspace(-1, 1, 13))
    domain.geometry.x[:, :2] = pairs(
        centre + RADIUS * places * np.sqrt(np.pi / 2 / np.sin(np.diff(sides)).sum())
    )
    return fem.functionspace(domain, element)


def error(found, exact):
    return np.linalg.norm(found - exact) / np.linalg.norm(exact)


def small(comm):
    """Three frequencies, of which the second is not measured, and all the parts."""
    space = fem.functionspace(
        mesh.create_rectangle(comm, [[-0.04, 0], [0.04, 0.01]], [4, 2]), ("Lagrange", 1)
    )
    model = ib.MediumScattering(space, [2e9, 3e9, 4e9], pairs(SOURCES), pairs(RECEIVERS), degree=2)
    prior = {
        "permittivity": ib.Positive(ib.MaternPrior(space, std=0.2, length=0.05, mean=0.5)),
        "conductivity": ib.MaternPrior(space, std=0.01, length=0.05, mean=0.03),
        "loss": ib.Gaussian(0.1, std=0.1),
        "gain": ib.Gaussian(np.zeros((3, 2)), std=0.2),
        "axis": ib.Gaussian(np.zeros(2), std=0.003),
    }
    rows = np.ones((3, 2, 3), bool)
    rows[1] = rows[0, 0, 1] = False
    return ib.Posterior(
        prior, model.only(rows), ib.ComplexNoise(np.linspace(0, 0.002j, rows.sum()), std=0.002)
    )


def test_the_series_of_several_cylinders_is_that_of_mie_for_one():
    one = cylinders.Cylinder(CENTRE, RADIUS, 3)
    hidden = [one, one._replace(centre=CENTRE + 0.004, radius=0.005), cylinders.Cylinder(-0.03j, 0.01, 1)]
    for polarization in ("TM", "TE"):
        exact = mie.scattered(150, RADIUS, CENTRE, 3, polarization, SOURCES, RECEIVERS)
        assert_allclose(cylinders.scattered(150, hidden, SOURCES, RECEIVERS, polarization), exact, rtol=1e-8)


@pytest.mark.split
def test_a_cylinder_agrees_with_the_mie_series(comm):
    frequencies = np.array([1e9, 8e9, 16e9])
    found = ib.MediumScattering(disc(comm), frequencies, pairs(SOURCES), pairs(RECEIVERS))(3.0)
    for k, each in zip(2 * np.pi * frequencies / speed_of_light, found, strict=True):
        assert error(each, mie.scattered(k, RADIUS, CENTRE, 3, "TM", SOURCES, RECEIVERS)) < 0.01


def test_loss_plane_waves_and_the_far_field_on_quadrilaterals(comm):
    space = disc(comm, ("Lagrange", 2), mesh.CellType.quadrilateral)
    model = ib.MediumScattering(space, 5e9, ib.PlaneWaves(ANGLES), ib.FarField(ANGLES + 1))
    omega = 2 * np.pi * 5e9
    exact = mie.scattered(omega / speed_of_light, RADIUS, CENTRE, 2 + 0.5j, "TM", ANGLES, ANGLES + 1)
    assert error(model({"permittivity": 2, "conductivity": 0.5 * omega * epsilon_0})[0], exact) < 0.002
    assert error(model({"permittivity": 2, "loss": 0.5})[0], exact) < 0.002


def test_the_axis_moves_the_medium_in_the_frame_of_each_source():
    sources, receivers, k = 50 * SOURCES, 50 * RECEIVERS, 2 * np.pi * 5e9 / speed_of_light
    model = ib.MediumScattering(disc(MPI.COMM_SELF), 5e9, pairs(sources), pairs(receivers))
    (found,) = model({"permittivity": 3, "axis": [0.002, -0.003], "gain": [np.log(2), np.pi / 2]})
    for source, each in zip(sources, found, strict=True):
        moved = CENTRE - source / abs(source) * (0.002 - 0.003j)
        assert (
            error(each, 2j * mie.scattered(k, RADIUS, moved, 3, "TM", np.array([source]), receivers)[0])
            < 0.003
        )


@pytest.mark.split
def test_derivatives_in_all_parts(comm):
    assert_taylor_orders(small(comm))


def test_the_jacobian_takes_one_factorisation_and_a_solve_for_each_independent_field():
    ring = ib.LineAntennas.on_a_circle(1.67, np.radians(np.arange(360)))
    model = ib.MediumScattering(space := disc(MPI.COMM_SELF, centre=0), 4e9, pairs(SOURCES), ring)
    with model.bind(prior := ib.CellPrior(space, std=1, mean=2)).at(prior.center) as here:
        here.transpose(np.eye(2 * 2 * 360)[:, ::100])
        here.jacobian(prior.center)
    assert model.counts.factorizations == 1
    assert model.counts.solves < 2 + 20


@pytest.mark.thorough
def test_ranks_and_groups_give_the_serial_result_which_is_saved(comm, folder):
    exact = ib.find_map(small(MPI.COMM_SELF))
    for each in (comm, ib.groups(comm.size, comm)):
        posterior = small(each)
        posterior.at(posterior.prior.space.zeros()).close()
        assert posterior.model.counts.factorizations == 2 // comm.size
        result = ib.laplace(posterior, checkpoint=folder / f"checkpoint {each is comm}")
        assert result.map.cost == pytest.approx(exact.cost, rel=1e-8)
    ib.save(folder / "results", result)
    assert_allclose(ib.load(folder / "results", posterior).mean["axis"], exact.point["axis"], rtol=1e-3)


def test_bad_arguments(comm):
    space, waves, far = disc(comm), ib.PlaneWaves(0), ib.FarField(0)
    model = ib.MediumScattering(space, 1e10, waves, far)
    line = fem.functionspace(mesh.create_unit_interval(comm, 4), ("Lagrange", 1))
    for call, message in [
        (lambda: ib.MediumScattering(space, 1e9, far, waves), "in that order"),
        (lambda: ib.MediumScattering(line, 1e9, waves, far), "in the plane"),
        (lambda: ib.MediumScattering(disc(comm, ("Lagrange", 1, (2,))), 1e9, waves, far), "scalar Lagrange"),
        (lambda: ib.MediumScattering(space, 1e13, waves, far), "metres"),
        (lambda: ib.MediumScattering(space, 1e9, waves, [[1, 0], [0.01, 0.03]]), "receiver 1 is within"),
        (lambda: model({"permitivity": 2}), "do you mean"),
        (lambda: model({"conductivity": 2}), "needs the part"),
        (lambda: model({"permittivity": 2, "axis": [0, 0]}), "LineAntennas"),
    ]:
        with pytest.raises(ib.InputError, match=message):
            call()
    with pytest.raises(ib.SolveError, match="densest"):
        model(800.0)
