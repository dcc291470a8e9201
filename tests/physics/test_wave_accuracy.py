"""The check of the mesh, the fit of a constant Q, and the closed forms that the waves are held against."""

from dataclasses import replace

import elasticity
import numpy as np
import pytest
from exact_waves import Sea, Solid, seismograms, unbounded
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.special import kv
from wave_accuracy import CASES

import infdim_bayes as ib
from infdim_bayes.physics.seismic.attenuation import relaxation
from infdim_bayes.physics.seismic.resolution import Resolution

RICKER, TIMES = ib.ricker(0.4), np.arange(0, 14, 0.2)
FREQUENCIES = np.arange(400) / 200
ENERGY = FREQUENCIES**4 * np.exp(-2 * (FREQUENCIES / 0.4) ** 2)
S = 0.3 + 1j * np.array([0, 1, 4])


def error(traces, exact):
    return np.linalg.norm(traces - exact) / np.linalg.norm(exact)


def test_the_unbounded_solution_is_stokess():
    solid, offsets, force = Solid(1.8, 1, 1.3), np.array([[3.0, 2, 1]]), np.array([1.0, 2, -1])
    traces = seismograms(lambda s: unbounded(solid, offsets, force, s), RICKER, TIMES, 2)
    assert error(traces[0], elasticity.stokes(offsets[0], force, RICKER, TIMES, solid)) < 1e-5


def test_a_line_force_is_a_row_of_point_forces():
    solid, along = Solid(1.8, 1, 1.3, qp=30, qs=10), np.arange(-100, 100, 0.1)
    row = unbounded(solid, np.column_stack([2 + 0 * along, along, 1 + 0 * along]), [1, 0, 2], S)
    assert_allclose(
        0.1 * row.sum(axis=0)[::2], unbounded(solid, np.array([[2.0, 1]]), [1, 2], S)[0], rtol=1e-6
    )


def test_the_law_has_the_quality_factor_and_the_phase_speed():
    speed = Solid(2, 1, 1, qp=7, reference_frequency=3).speeds(2j * np.pi * np.array([3, 50]))[0]
    assert_allclose((speed**2).real / (speed**2).imag, 7)
    assert_allclose(1 / (1 / speed[0]).real, 2)


def test_the_sea_without_water_is_lambs_problem(public_data):
    exact = [np.loadtxt(public_data / "lamb" / f"U{axis}_file_ascii").reshape(2, -1) for axis in "xz"]
    ground, times = Sea(Solid(3200, 1847.5, 2000)), 0.0005 * np.arange(1, exact[0].shape[1] + 1)
    traces = seismograms(
        lambda s: ground.waves([1500, -50], [[2200, 0], [2700, 0]], s, [0, -1]),
        ib.ricker(10, 0.15),
        times,
        45,
    )
    assert error(traces[:, :2], np.stack(exact, axis=1)) < 1e-3


@pytest.mark.parametrize("dim", [2, 3])
@pytest.mark.parametrize("density", [0.2, 3, 1e9])
def test_a_fluid_floor_of_the_same_speed_gives_images(dim, density):
    """Such a floor reflects the same share at all angles."""
    source, place = np.array([0, 0, -0.4])[-dim:], np.array([0.5, 2, -1.1])[-dim:]
    found = Sea(Solid(1.0, 1e-7, density), depth=1.5, slowest=1).waves(source, [place], S)[0, dim]
    share, exact = (density - 1) / (density + 1), 0
    for bounces in range(-40, 41):
        for sign in (1, -1):
            image = np.append(source[:-1], sign * source[-1] + 3 * bounces)
            distance = np.linalg.norm(place - image)
            wave = kv(0, S * distance) / 2 if dim == 2 else np.exp(-S * distance) / (4 * distance)
            exact += sign * (-share) ** abs(bounces) * wave / np.pi
    assert_allclose(found, exact, rtol=1e-4)


@pytest.mark.parametrize("dim", [2, 3])
def test_the_sea_is_reciprocal(dim):
    """A source of p_tt / vp^2 - laplacian p injects the volume 1 / (density s^2)."""
    sea = Sea(Solid(2.5, 1.2, 2, qp=40, qs=20), depth=1.5, density=1.1)
    wet, dry = np.array([0, 0, -0.4])[-dim:], np.array([0.5, 2, -1.9])[-dim:]
    moved = sea.waves(wet, [dry], S)[0, dim - 1]
    assert_allclose(sea.waves(dry, [wet], S, np.eye(dim)[-1])[0, dim], -1.1 * S**2 * moved, rtol=1e-6)


@settings(max_examples=6, derandomize=True, deadline=None)
@given(st.floats(0.7, 3), st.floats(1, 30), st.floats(10, 300), st.sampled_from([0, 0.15]))
def test_the_mechanisms_carry_a_plane_wave_as_a_constant_q_does(digits, factor, duration, step):
    lowest = 10**digits
    q = np.array([[lowest], [factor * lowest], [np.inf]])
    rates, unrelaxed, weights = relaxation(q, FREQUENCIES, ENERGY, 0.3, duration, lowest, step=step)
    assert weights.shape == (3, 1, len(rates)) and len(rates) <= 4
    assert (weights >= 0).all() and (weights.sum(axis=-1) < unrelaxed).all()
    assert unrelaxed[2] == 1 and not weights[2].any()
    omega, sizes = 2 * np.pi * FREQUENCIES[1:], np.sqrt(ENERGY[1:])
    seen = 2 / step * np.tan(np.arcsin(omega * step / 2)) if step else omega
    moduli = unrelaxed - weights[:, 0] @ (rates[:, None] / (rates[:, None] + 1j * seen))
    for each, modulus in zip(q[:2, 0], moduli[:2], strict=True):
        speed = Solid(1, 1, 1, qp=each, reference_frequency=0.3).speeds(1j * omega)[0]
        distance = min(duration, 2 * each)
        waves = [sizes * np.exp(-1j * omega * distance / c) for c in (np.sqrt(modulus), speed)]
        assert error(*waves) < 0.0033


def test_the_mechanisms_are_few_and_do_not_depend_on_a_ranks_own_cells():
    def rates(q, lowest):
        return relaxation(np.array(q), FREQUENCIES, ENERGY, 0.4, 20, lowest)[0]

    assert [len(rates([each], each)) for each in (np.inf, 2000, 200, 30)] == [0, 1, 2, 3]
    assert_allclose(rates([], 30), rates([30, 100], 30), rtol=0)


def test_harder_problems_need_shorter_cells_in_any_units():
    def longest(degree=5, ratio=1.8, duration=20, unit=1, has_surface=False, **options):
        resolution = Resolution(FREQUENCIES / unit, ENERGY, duration * unit, 2, has_surface)
        return resolution.longest_cell(degree, 1 / unit, ratio, **options)

    assert_allclose(longest(unit=1e-6), longest(), rtol=1e-3)
    assert (np.diff([longest(degree) for degree in range(1, 11)]) > 0).all()
    harder = {"ratio": 6, "duration": 200, "has_surface": True, "has_dipole": True, "tolerance": 0.002}
    for name, value in (harder | {"skew": 0.5}).items():
        assert 0.6 < longest(**{name: value}) / longest() < 0.95


def assert_within_one_percent(comm, case, degree):
    """The coarsest mesh keeps the promise, and is not much finer than it must be."""
    errors = case.errors(case.coarsest(comm, degree)[1])
    assert 0.0005 < np.sqrt(np.mean(errors**2)) < 0.01


@pytest.mark.parametrize("name", ["half-space", "Q 20", "sea, hydrophones", "sea, Q 20"])
def test_the_coarsest_mesh_agrees_with_a_closed_form(comm, name):
    assert_within_one_percent(comm, replace(CASES[name], reach=10), 4)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "name",
    ["unbounded, table", "unbounded, sheared", "explosion", "half-space, vp/vs 6", "Q 5", "sea, force below"],
)
def test_the_coarsest_mesh_of_a_harder_case(comm, name):
    assert_within_one_percent(comm, CASES[name], 5)


def test_the_layer_of_quadratic_cells_takes_a_soft_solid(comm):
    assert_within_one_percent(comm, replace(CASES["half-space, vp/vs 6"], reach=4), 2)


def test_the_samples_do_not_alias_the_ringing_of_a_fine_grid(comm):
    """The wavelet's tiny onset rings the grid. An explosion and the acceleration both magnify that."""
    case = replace(CASES["explosion"], reach=4, quantity="acceleration")
    filtered, raw = (case.errors(case.model(comm, 0.25, degree=5, lowpass=each)) for each in (True, False))
    assert filtered.max() < 0.005
    assert raw.max() > 0.05


@pytest.mark.slow
@pytest.mark.parametrize("name", ["3D, Q 20", "3D, sea"])
def test_the_coarsest_mesh_in_3d(comm, name):
    assert_within_one_percent(comm, CASES[name], 4)
