"""The wave model refuses bad input with a clear message, on every rank."""

import numpy as np
import pytest
from dolfinx import fem, mesh
from surveys import PLACES, WAVELET, ground, land

import infdim_bayes as ib


def assert_refused(cases):
    for call, message in cases:
        with pytest.raises(ib.InputError, match=message):
            call()


def test_bad_surveys_and_parameters(comm):
    domain = ground(comm, is_bent=False)

    def model(**options):
        return land(domain, **options)

    beside = fem.Function(fem.functionspace(mesh.create_unit_square(comm, 3, 3), ("P", 1)))
    assert_refused(
        [
            (
                lambda: model(sources=ib.PointForce([1, 1], [0, 1], ib.ricker(2))),
                r"at most 0\.\d+ long and not 0\.5,",
            ),
            (lambda: land(mesh.create_unit_square(comm, 2, 2)), "not a triangle"),
            (lambda: model(medium=ib.Medium(vp=1, vs=1, density=1)), "vp must exceed"),
            (lambda: model(receivers=[[1, 1], [1, 2.5]]), "row 1.*outside the mesh"),
            (lambda: model(receivers=ib.Points(PLACES, sources=1)), "has the source 1"),
            (lambda: model(sources=ib.PointForce([1, 3], [0, 1], WAVELET)), "source 0.*outside"),
            (lambda: model(sources=ib.PointForce([1, 1], [0, 1], np.ones_like)), "jumps from rest"),
            (lambda: model(absorbing=["left"]), "absorbing must be"),
            (lambda: model(absorbing="top"), "absorbing must be"),
            (lambda: model(absorbing="none", sponge=1), "there are none"),
            (lambda: model()({"vs": 1, "rho": 1}), "do you mean 'density'"),
            (lambda: model()({"vs": beside}), "beyond"),
            (lambda: model()({"vp": 2}), "keys"),
            (lambda: model().noise(np.zeros(3), std=1), "must have the shape"),
            (lambda: ib.MomentTensor([0, 0], [[0, 1], [0, 0]], WAVELET), "symmetric"),
        ]
    )
    with pytest.raises(ib.SolveError, match="nodes for the shortest"):
        model()({"vs": 0.2})
