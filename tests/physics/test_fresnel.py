"""Files of the Institut Fresnel: invented ones whose content is known, and the measured ones."""

import json

import cylinders
import mie
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from launch import python
from numpy.testing import assert_allclose
from scipy.special import hankel2

import infdim_bayes as ib

HEADER = "Institut Fresnel\n\nTarget: 1 cylinder, 15 mm\nFrequencies 1 2 3 4 5 6 7 8\n36 49 8\n"
K = 2 * np.pi * 2e9 / 299792458


def invented():
    """Two sources, in the institute's time convention and with arbitrary gains; and the scattered field."""
    sources, receivers = 0.72 * np.exp(1j * np.radians([0, 10])), np.arange(36, 40)
    places = 0.76 * np.exp(1j * np.radians(5 * receivers))
    field = mie.scattered(K, 0.015, 0.03j, 3, "TM", sources, places)
    incident = -0.25j * hankel2(0, K * np.abs(places - sources[:, None]))
    whole, incident = np.array([[3 + 1j], [-2j]]) * [incident + field.conj(), incident]
    lines = [
        f"{s + 1:3} {receivers[r] + 1:3} 2 "
        + " ".join(f"{v: .6E}" for z in (whole, incident) for v in (z[s, r].real, z[s, r].imag))
        for s, r in np.ndindex(2, 4)
    ]
    return "\n".join(lines) + "\n", field


@given(
    st.sampled_from(["", HEADER, "\ufeff"]), st.sampled_from(["\n", "\r\n", "\n\n"]), st.sampled_from(".,")
)
def test_the_field_is_calibrated_however_the_file_is_saved(tmp_path_factory, header, end, point):
    (text, field), path = invented(), tmp_path_factory.mktemp("fresnel") / "dielTM.exp"
    path.write_bytes((header + text.replace(".", point)).replace("\n", end).encode())
    data = ib.read_fresnel(path)
    assert (data.polarization, list(data.frequencies), np.isfinite(data.values).sum()) == ("TM", [2e9], 8)
    assert_allclose(data.values[0, :2, 36:40], field, rtol=1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: "", "empty|no line"),
        (lambda text: text[:-20], "line 8 is damaged"),
        (lambda text: text[:-3], "line 8 is (damaged or )?truncated"),
        (lambda text: text + text, "line 9 repeats"),
        (lambda text: text.replace(" 37 ", " 99 "), "from 1 to 72"),
        (lambda text: text.replace(" 2 ", " 2000 ").replace("  2000  ", "  2  "), "GHz"),
        (lambda text: text.split("\n", 1)[1], "cannot be calibrated"),
    ],
)
def test_damaged_files_are_refused(comm, written, change, message):
    with pytest.raises(ib.InputError, match=message):
        ib.read_fresnel(written(change(invented()[0]), "dielTM.exp"))


@pytest.mark.parametrize(("series", "sources"), [(1, 36), (1, 18), (1, 8), (2, 36), (2, 18), (2, 8)])
def test_the_series_and_the_sources_follow_from_the_file(tmp_path, series, sources):
    target, path = [cylinders.Cylinder(0.03j, 0.015, 3)], tmp_path / "targetTM.exp"
    lines = (
        cylinders.write_fresnel(path, target, [2], series=series, sources=sources).read_text().splitlines()
    )
    *radii, receivers = cylinders.SERIES[series]
    places = [
        r * np.exp(2j * np.pi * np.arange(n) / n) for r, n in zip(radii, (sources, receivers), strict=True)
    ]
    exact = mie.scattered(K, 0.015, 0.03j, 3, "TM", *places)
    for kept in (sources, 8, 2):  # a file of the first 8 of 18 sources is not one of 8
        path.write_text(HEADER + "\n".join(lines[: len(lines) * kept // sources]))
        data = ib.read_fresnel(path)
        assert (data.series, data.values.shape) == (series, (1, sources, receivers))
        is_measured = np.isfinite(data.values[0])
        assert is_measured.sum() == kept * (49, 241)[series - 1]
        assert_allclose(data.values[0, is_measured], exact[is_measured], rtol=1e-4)


def test_the_measured_foam_and_plastic_have_the_known_residuals(public_data):
    data = ib.read_fresnel(public_data / "fresnel" / "FoamDielExtTM.txt")
    target = [
        cylinders.Cylinder(0.0022 + 0.0016j, 0.04, 1.42),
        cylinders.Cylinder(-0.0539 + 0.0013j, 0.0156, 3.18),
    ]
    assert_allclose(data.frequencies, 1e9 * np.arange(2, 11))
    for frequency, values in zip(data.frequencies[::4], data.values[::4], strict=True):
        exact = cylinders.scattered(K * frequency / 2e9, target, data.sources.places, data.receivers.places)
        assert 0.06**2 < np.nansum(np.abs(values - exact) ** 2) / np.nansum(np.abs(values) ** 2) < 0.18**2


def test_the_polarization_must_be_known(written):
    with pytest.raises(ib.InputError, match="polarization"):
        ib.read_fresnel(written(invented()[0], "data.exp"))


@pytest.mark.parametrize(
    ("name", "header", "stated"),
    [
        (name, HEADER, None)
        for name in ("target", "TEST_1", "measureMENT", "PLATE", "site_3", "tête", "TM_or_TE")
    ]
    + [(name, "", "TE") for name in ("rectTE_8f", "FoamDielExtTE", "foamdielintte", "DIELTE_8F", "case3-te")]
    + [
        ("TEST_uTM_shaped", "", "TM"),
        ("data", "DATE: 2001\nPolarization: TE\n", "TE"),
        ("data", "# From twodielTM_8f.exp\n", "TM"),
        ("data", "INSTITUTE\nPolarization (TM or TE)\n", None),
    ],
)
def test_the_polarization_is_in_the_name_or_the_header_or_is_assumed(written, name, header, stated):
    data = ib.read_fresnel(written(header + invented()[0], f"{name}.exp"), default="TM")
    assert (data.polarization, data.is_polarization_assumed) == (stated or "TM", not stated)


def test_the_measured_cylinder_has_the_known_residuals(public_data):
    data = ib.read_fresnel(public_data / "fresnel" / "dielTM_dec8f.txt")
    places, residuals = (data.sources.places, data.receivers.places), []
    for frequency, values in zip(data.frequencies, data.values, strict=True):
        exact = mie.scattered(K * frequency / 2e9, 0.015, 0.03j, 3, "TM", *places)
        residuals.append(np.sqrt(np.nansum(np.abs(values - exact) ** 2) / np.nansum(np.abs(values) ** 2)))
    assert_allclose(residuals, [0.48, 0.24, 0.25, 0.29, 0.32, 0.35, 0.39, 0.43], atol=0.006)


@pytest.mark.thorough
def test_the_demo_finds_the_measured_cylinder(public_data, tmp_path):
    """From 1 and 2 GHz alone, which show its place better than its size. Each std is under a fifth of its value."""
    small = ["--highest", 2, "--modes", 2, "--draws", 0, "--output", tmp_path]
    python("demos/scattering.py", "--data", public_data / "fresnel" / "dielTM_dec8f.txt", *small)
    numbers = json.loads((tmp_path / "summary.json").read_text())
    assert_allclose(numbers["centre"], [0.0014, 0.0262], atol=0.002)
    assert abs(numbers["mean_radius"] - 0.015) < 3 * numbers["mean_radius_std"] < 0.6 * 0.015
    assert abs(numbers["permittivity"] - 3) < 3 * numbers["permittivity_std"] < 0.6 * 3


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dielTM_dec8f", "rectTM_cent", "kite"])
def test_the_whole_demo(public_data, tmp_path, name):
    data = [] if name == "kite" else ["--data", public_data / "fresnel" / f"{name}.txt"]
    python("demos/scattering.py", *data, "--draws", 0, "--output", tmp_path, ranks=2)
    numbers = json.loads((tmp_path / "summary.json").read_text())
    targets = {
        "dielTM_dec8f": {
            "mean_radius": (0.015, 0.0015),
            "permittivity": (3, 0.3),
            "centre": ([0.0014, 0.0262], 0.0014),
        },
        "rectTM_cent": {"width": (0.0254, 0.003), "height": (0.0127, 0.003)},
        "kite": {"coverage": (0.95, 0.05)},
    }
    for key, (value, slack) in targets[name].items():
        assert_allclose(numbers[key], value, 0, slack)
