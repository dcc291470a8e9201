"""The echoes of the perfectly matched layer, its stability, and the refusal of waves that grow in it."""

from dataclasses import replace

import numpy as np
import pytest
from exact_waves import Solid, seismograms, unbounded
from mpi4py import MPI
from wave_layer import COARSE, ECHOES, LONG_RUNS, RICKER, SMALL, Case, echoes, energies, slope

import infdim_bayes as ib
from infdim_bayes.physics.seismic.solver import absorption
from infdim_bayes.physics.seismic.solver.layer import directions


@pytest.mark.parametrize(
    "case", [replace(ECHOES["grazing"], size=0.5), ECHOES["receivers on a side"]], ids=["far", "near"]
)
def test_waves_that_graze_a_side_are_those_of_an_unbounded_solid(case):
    model, offsets = case.model(MPI.COMM_SELF, degree=4), case.places()[1:] - case.source
    exact = seismograms(
        lambda s: unbounded(Solid(1.8, 1, 2), offsets, np.array([0.5, 0.8]), s), RICKER, model.times, 2.0, 1
    )
    assert echoes(model()[0], exact)[0] < 0.006
    assert model.discretization.elements.layer > 2


def test_a_blunt_corner_absorbs_as_a_right_angle_does():
    case = Case((4, 4), 0.25, (1.1, -2.1), (3.5, -1), warp=slope(1.0), duration=14)
    model, places = case.model(MPI.COMM_SELF), case.warp(case.places().T).T
    offsets = places[1:] - places[0]
    exact = seismograms(
        lambda s: unbounded(Solid(1.8, 1, 2), offsets, np.array([0.5, 0.8]), s), RICKER, model.times, 2.0, 1
    )
    assert echoes(model()[0], exact)[0] < 0.01


@pytest.mark.parametrize("size", [0.5, pytest.param(0.2, marks=pytest.mark.thorough)])
def test_two_cells_absorb_rayleigh_waves_however_fine_the_mesh(size):
    case = replace(SMALL, size=size)
    model, reference = case.model(MPI.COMM_SELF, degree=4), case.reference(MPI.COMM_SELF, 4)
    assert model.discretization.elements.layer == 2
    assert echoes(model()[0], reference)[1] < 0.005
    assert echoes(case.model(MPI.COMM_SELF, degree=4, layer=0)()[0], reference)[0] > 0.03


@pytest.mark.parametrize("name", ["sides that lean by 6 degrees", "a slope of 10 degrees"])
def test_the_layer_continues_a_surface_that_meets_a_side_at_a_slant(monkeypatch, name):
    case = ECHOES[name]
    reference = case.reference(MPI.COMM_SELF, 4)
    assert echoes(case.model(MPI.COMM_SELF, degree=4)()[0], reference)[0] < 0.002
    monkeypatch.setattr(directions, "MAX_LEAN", 1e-6)
    assert echoes(case.model(MPI.COMM_SELF, degree=4)()[0], reference)[0] > 0.015


@pytest.mark.thorough
def test_a_steep_slope_gets_a_deeper_layer():
    case = replace(SMALL, size=0.3, warp=slope(1.0))
    reference = case.reference(MPI.COMM_SELF, 4)
    assert echoes(case.model(MPI.COMM_SELF, degree=4)()[0], reference)[0] < 0.005
    assert echoes(case.model(MPI.COMM_SELF, degree=4, layer=2)()[0], reference)[0] > 0.015


@pytest.mark.parametrize("name", ["open", "free surface", "soft layer, 1 : 5", "a slope of 35 degrees"])
def test_the_energy_leaves_and_does_not_return(name):
    assert energies(LONG_RUNS[name].model(MPI.COMM_SELF, **COARSE), 20_000)[-500:].max() < 1e-6


@pytest.mark.thorough
@pytest.mark.parametrize(
    "name",
    [
        "open",
        "free surface",
        "Scholte waves",
        "rough, 15 %",
        "a slope over a level bottom",
        "a steep hill in the bottom",
    ],
)
def test_the_energy_stays_away_for_100_000_steps(name):
    assert energies(LONG_RUNS[name].model(MPI.COMM_SELF, **COARSE), 100_000)[1000:].max() < 1e-6


@pytest.mark.parametrize(
    ("name", "damping", "duration"),
    [
        ("open", "GRID_DAMPING", 400),
        ("plate", "GUIDE_SPONGE", 200),
        ("a slope of 54 degrees", "STEEP_SPONGE", 200),
    ],
    ids=["waves of the grid", "guided waves", "a steep slope"],
)
def test_waves_that_grow_without_their_damping_are_refused(monkeypatch, name, damping, duration):
    case = replace(LONG_RUNS[name], duration=duration)
    assert np.isfinite(case.model(MPI.COMM_SELF, **COARSE)()).all()
    monkeypatch.setattr(absorption, damping, 0.0)
    with pytest.raises(ib.SolveError, match=r"waves grow in the absorbing layer.*layer=0"):
        case.model(MPI.COMM_SELF, **COARSE)()


@pytest.mark.split
@pytest.mark.parametrize(
    "case",
    [
        Case((14, 2 / 3), source=(0.5, -0.3), last=(13.5, -0.3)),
        LONG_RUNS["soft layer, 1 : 8"],
        replace(SMALL, warp=slope(0.4)),
    ],
    ids=["grazing", "guide", "slope"],
)
def test_the_layer_does_not_depend_on_the_ranks(comm, case):
    shared, alone = (replace(case, duration=5).model(each, **COARSE) for each in (comm, MPI.COMM_SELF))
    assert shared.discretization.elements.layer == alone.discretization.elements.layer
    for first, second in zip(
        *(each.discretization.elements.profiles for each in (shared, alone)), strict=True
    ):
        np.testing.assert_allclose(first, second, rtol=1e-10)
    assert echoes(shared()[0], alone()[0])[0] < 1e-4
