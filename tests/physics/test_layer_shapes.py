"""The matched layer beyond sides that are curved, rough or dented, and the refusal of those that it cannot match."""

from dataclasses import replace

import numpy as np
import pytest
from exact_waves import Solid, seismograms, unbounded
from mpi4py import MPI
from wave_layer import COARSE, RICKER, echoes, energies
from wave_shapes import BOX, SHAPES, Shape, ball, cube, mesh_of, where

import infdim_bayes as ib
from infdim_bayes.physics.seismic.solver import absorption
from infdim_bayes.physics.seismic.solver.layer import cells


def error_of(name):
    return SHAPES[name].errors(SHAPES[name].model(MPI.COMM_SELF))[0]


@pytest.mark.parametrize(
    "name",
    [
        *("polygon", "rough box", "step"),
        *(
            pytest.param(name, marks=pytest.mark.thorough)
            for name in ("ellipse", "rough disc", "disc of squares", "3D, ball", "3D, cylinder")
        ),
    ],
)
def test_the_waves_are_those_of_an_unbounded_solid(name):
    assert error_of(name) < 0.01


def test_a_disc_needs_its_curvature(monkeypatch):
    assert error_of("small disc") < 0.01
    monkeypatch.setattr(cells, "curvatures", lambda _, edges: np.zeros(edges.shape[:-1]))
    assert error_of("small disc") > 0.05


def test_paths_across_a_dent_need_a_deeper_layer(monkeypatch):
    assert error_of("long waves") < 0.005
    monkeypatch.setattr(absorption, "DENT", 0.0)
    assert error_of("long waves") > 0.01


def test_a_dent_that_no_path_crosses_costs_nothing():
    source, receivers, times = np.array([-2, 1.0]), np.array([[2, 1.0], [4, 0.5]]), np.arange(0, 20, 0.2)
    model = ib.ElasticWaves(
        mesh_of(MPI.COMM_SELF, SHAPES["long waves"].cells),
        ib.Medium(vp=1.8, vs=1, density=2),
        ib.PointForce(source, [0.5, 0.8], RICKER),
        receivers,
        times,
        absorbing="all",
        degree=5,
    )
    solid, force = Solid(1.8, 1, 2), np.array([0.5, 0.8])
    exact = seismograms(lambda s: unbounded(solid, receivers - source, force, s), RICKER, times, 2.0)
    assert echoes(model()[0], exact)[1] < 0.01
    assert model.discretization.elements.layer <= 3


@pytest.mark.parametrize("cut", [0.0, 0.6])
def test_a_bowl_is_a_half_space(cut):
    """The second bowl is less than half of a disc, so its side leaves the surface at a slant."""
    half = where(ball(12, 4), lambda _, z: z < 0)
    angles = np.arctan2(half[..., :1], -half[..., 1:]) * (1 - 2 * np.arcsin(cut) / np.pi)
    arcs = np.concatenate([np.sin(angles), cut - np.cos(angles)], axis=-1) / np.sqrt(1 - cut**2)
    bowl, box = 3 * np.linalg.norm(half, axis=-1, keepdims=True) * arcs, (cube(16, 8) - [0, 1]) * [4, 2]
    survey = (
        ib.PointForce([-1, -0.4], [0.5, 0.8], RICKER),
        [[-2.7, 0], [0.5, -1], [2.7, 0]],
        np.arange(0, 16, 0.2),
    )
    found, exact = (
        ib.ElasticWaves(
            mesh_of(MPI.COMM_SELF, each), ib.Medium(vp=1.8, vs=1, density=2), *survey, degree=5
        )()[0]
        for each in (bowl, box)
    )
    assert echoes(found, exact)[1] < 0.01


@pytest.mark.parametrize("name", ["ellipse", "step"])
def test_the_energy_leaves_and_does_not_return(name):
    assert energies(SHAPES[name].model(MPI.COMM_SELF, **COARSE), 20_000)[-500:].max() < 1e-6


@pytest.mark.split
@pytest.mark.parametrize(
    "shape",
    [
        SHAPES["small disc"],
        SHAPES["rough disc"],
        SHAPES["step"],
        pytest.param(Shape(ball(6, 1, slices=(2,)), (1, 0, 1)), marks=pytest.mark.thorough),
    ],
    ids=["disc", "rough", "step", "cylinder"],
)
def test_the_layer_does_not_depend_on_the_ranks(comm, shape):
    shared, alone = (shape.model(each, 4, **COARSE) for each in (comm, MPI.COMM_SELF))
    assert echoes(shared()[0], alone()[0])[0] < 1e-4


@pytest.mark.split
def test_what_cannot_be_matched_is_refused_with_its_place(comm):
    notched = replace(SHAPES["step"], cells=where(BOX, lambda x, y: (abs(x) > 0.6) | (y < 2.4)))
    with pytest.raises(ib.InputError, match=r"notched, .* near \(-?0\.6, .*layer=0"):
        notched.model(comm, **COARSE)
    assert notched.model(comm, layer=0, **COARSE).discretization.elements.layer == 0
    with pytest.raises(ib.InputError, match=r"across a dent .* near \(.*\), deeper than a layer of 2 cells"):
        SHAPES["L"].model(comm, layer=2)
    with pytest.raises(ib.InputError, match=r"has a deep dent, .* near \(.*layer=0"):
        Shape(where(cube(60, 60) * 18, lambda x, y: (x < 0) | (y < 0)), (0, 18)).model(comm, 4, degree=4)
