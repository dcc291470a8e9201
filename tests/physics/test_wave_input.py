"""The wave model refuses bad input with a clear message, on every rank."""

from dataclasses import replace

import numpy as np
import pytest
from dolfinx import fem, mesh
from surveys import PLACES, ROCK, SEA, WAVELET, ground, land, sea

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


def test_bad_options(comm):
    domain = ground(comm)
    cases = [
        ("degree", [0, 11, 2.5, "auto"]),
        ("nodes_per_wavelength", [0, np.nan, "four"]),
        ("layer", [-1, 1.5, 10**4, "pml"]),
        ("headroom", [0.9, np.inf]),
        ("precision", ["half", np.float32, None]),
        ("lowpass", ["no", 2.5, None]),
        ("quantity", ["strain"]),
        ("memory", [0, "2 GB"]),
        ("sponge", [-1, "wide"]),
        ("highest_frequency", [0, np.nan]),
    ]
    for name, values in cases:
        for value in values:
            with pytest.raises(ib.InputError, match=name):
                land(domain, **{name: value})
    assert_refused([(lambda: next(land(domain).wavefield(field="stress")), "field must be")])
    assert_refused([(lambda: next(land(domain).wavefield(field="pressure")), "no water")])


def test_bad_attenuation(comm):
    """The functions are wrong in one corner, which only one rank has."""
    domain = ground(comm)
    for changes, message in [
        ({"qs": 0.02}, "damping ratio"),
        ({"qp": -40}, "at least 3"),
        ({"qs": lambda x: np.where(x[0] + x[1] < 0.2, 1.0, 30.0)}, "at least 3"),
        ({"qs": lambda x: np.where(x[0] + x[1] < 0.2, np.nan, 30.0)}, "qs"),
        ({"qs": np.inf}, "qs"),
        ({"qs": [20, 30]}, "qs must be a number"),
        ({"qp": "high"}, "qp"),
        ({"qp": 200, "qs": 20}, "qp must be at most"),
        ({"qs": 20, "reference_frequency": 0}, "reference_frequency"),
    ]:
        with pytest.raises(ib.InputError, match=message):
            land(domain, replace(ROCK, **changes))


def test_bad_water(comm):
    domain, water = ground(comm), {"vp": 1.2, "density": 1}
    for medium, message in [
        (ROCK.under_water(1.3, **water), "partly fluid.*follow the sea floor"),
        (ROCK.under_water(lambda x: 1.5 - 0.2 * (x[0] > 2.7), **water), "partly fluid"),
        (replace(ROCK, vs=lambda x: 1.0 * (x[1] < 1.3)), "partly fluid.*under_water"),
        (ROCK.under_water(-1.5, **water), "fluid everywhere"),
        (replace(ROCK, vs=0), "fluid everywhere"),
        (ROCK.under_water(2.5, **water), "no cell lies above the sea floor"),
        (ROCK.under_water([1.5, 1.5], **water), "floor must be a number"),
        (ROCK.under_water(np.nan, **water), "floor"),
        (ROCK.under_water(1.5, vp=0, density=1), "positive in the water"),
        (ROCK.under_water(1.5, vp=1.2, density=lambda x: x[0] - 0.1), "positive in the water"),
        (ROCK.under_water(1.5, vp=0.1, density=1), "too few nodes"),
    ]:
        with pytest.raises(ib.InputError, match=message):
            sea(domain, medium)
    with pytest.raises(ib.InputError, match="water in other cells"):
        sea(domain)(ROCK.under_water(1.0, **water))
    with pytest.raises(ib.SolveError, match="too few nodes"):
        sea(domain)(ROCK.under_water(1.5, vp=0.1, density=1))


def test_sources_and_receivers_in_the_wrong_phase(comm):
    domain, wet, dry = ground(comm), [2.6, 1.8], [0.4, 0.3]
    gun, force = ib.PressureSource(wet, 1, WAVELET), ib.PointForce(dry, [0, 1], WAVELET)

    def model(source=gun, receivers=dry, medium=SEA, **options):
        return land(domain, medium, source, receivers, **options)

    assert_refused(
        [
            (lambda: model([gun, ib.PressureSource(dry, 1, WAVELET)]), "source 1.*is in the solid"),
            (lambda: model(ib.PointForce(wet, [0, 1], WAVELET)), "source 0.*is in water"),
            (lambda: model(ib.MomentTensor(wet, 1, WAVELET)), "source 0.*is in water"),
            (lambda: model(receivers=[dry, wet]), "row 1.*is in water"),
            (lambda: model(receivers=[wet, dry], quantity="pressure"), "row 1.*is in the solid"),
            (lambda: model(receivers=ib.Points([dry], components=2)), "row 0.*is in the solid"),
            (lambda: model(receivers=ib.Points([wet], components=3)), "has the component 3"),
            (lambda: model(receivers=ib.Points([wet], components=0), quantity="pressure"), "no components"),
            (lambda: model(medium=ROCK), "source 0.*is in the solid"),
            (lambda: model(force, medium=ROCK, quantity="pressure"), "is in the solid"),
            (lambda: model(ib.PressureSource([1, 2], 1, WAVELET)), "source 0.*on the water's free surface"),
            (
                lambda: model(receivers=[wet, [1, 2]], quantity="pressure"),
                "row 1.*on the water's free surface",
            ),
            (lambda: ib.PressureSource(wet, [0, 1], WAVELET), "strength must have the shape"),
            (lambda: ib.PressureSource(wet, np.nan, WAVELET), "strength"),
            (lambda: ib.PressureSource(wet, 1, [1, 2, 3]), "a wavelet must be"),
        ]
    )
