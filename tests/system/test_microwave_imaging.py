"""The demo of microwave imaging finds known targets, and says so when its model does not fit a file."""

import numpy as np
import pytest
from cylinders import Cylinder, write_fresnel
from launch import patched, python, summary

DEMO, COARSE = "demos/microwave_imaging.py", ["--cell", 0.004, "--reach", 0.06, "--draws", 64]


def assert_materials(folder, permittivities, areas):
    materials = summary(folder)["materials"]
    assert [each["permittivity"] for each in materials] == pytest.approx(permittivities, rel=0.1)
    assert [each["area"] for each in materials] == pytest.approx(areas, rel=0.25)
    for each in materials:
        for name in ("permittivity", "area"):
            low, high = each[f"{name}_interval"]
            assert 0.7 * each[name] < low < each[name] < high < 1.3 * each[name]


@pytest.mark.thorough
def test_two_cylinders_of_one_plastic_are_one_material_even_if_a_second_is_let_in(tmp_path):
    target = [Cylinder(0.02 + 0.01j, 0.012, 2.5), Cylinder(-0.02 + 0j, 0.015, 2.5)]
    path = write_fresnel(tmp_path / "twoTM.exp", target, [3, 6], series=2, sources=8, noise=0.03)
    eager = """
choose = ib.choose_materials
ib.choose_materials = lambda fit, start: choose(lambda n, at: (fit(n, at)[0], 0.5**n), start, most=2)
"""
    patched(eager, DEMO, "--data", path, "--output", tmp_path / "results", *COARSE)
    assert_materials(tmp_path / "results", [2.5], [np.pi * (0.012**2 + 0.015**2)])


@pytest.mark.parametrize(
    ("demo", "name", "permittivity", "polarization", "message"),
    [
        (DEMO, "metal.exp", 1 + 1e3j, "TM", "is it metal"),
        pytest.param(DEMO, "dielTE.exp", 3, "TE", "file is TE", marks=pytest.mark.thorough),
        pytest.param(
            "demos/scattering.py", "dielTM.exp", 3, "TM", "second series", marks=pytest.mark.thorough
        ),
    ],
)
def test_a_file_that_cannot_be_modelled_is_refused(tmp_path, demo, name, permittivity, polarization, message):
    target = [Cylinder(0.01j, 0.015, permittivity)]
    path = write_fresnel(tmp_path / name, target, [2], series=2, sources=8, polarization=polarization)
    job = python(demo, "--data", path, "--output", tmp_path / "results", check=False)
    assert job.returncode
    assert message in job.stderr
    assert not (tmp_path / "results").exists()


@pytest.mark.slow
def test_the_demo_finds_its_own_target(tmp_path):
    python(DEMO, "--output", tmp_path, ranks=2, timeout=400)
    assert_materials(tmp_path, [1.4, 2.6], [np.pi * 0.04 * 0.03 - 0.024**2, 0.024**2])
