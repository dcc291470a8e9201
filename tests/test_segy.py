"""SEG-Y files that the test packs byte by byte, as the standard lays them out."""

import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import infdim_bayes as ib

VALUES = np.arange(12.0).reshape(4, 3) - 5
TRACES = [
    {9: 7, 73: 1000, 81: 2500, 29: 12},
    {9: 7, 73: 1000, 81: 2500, 29: 2},
    {9: 7, 73: 1000, 81: 3000, 29: 14},
    {9: 3, 73: 500, 81: 3000, 29: 12},
]


def packed(changes=None, last=None, *, order=">", kind="f", binary=None):
    """Fields go by their first byte, counted from 1."""
    content = bytearray(b"\x40" * 3200 + bytes(400))
    for byte, value in ({3217: 4000, 3221: 3, 3225: {"f": 5, "h": 3}[kind]} | (binary or {})).items():
        struct.pack_into(order + "H", content, byte - 1, value)
    for own, values in zip(TRACES, VALUES, strict=True):
        header, common = bytearray(240), {71: -10, 69: 0, 45: 30, 49: 5, 41: 28, 109: 100, 115: 3}
        for byte, value in (common | own | (changes or {}) | ((own is TRACES[-1] and last) or {})).items():
            struct.pack_into(
                order + ("i" if byte in (9, 41, 45, 49, 73, 77, 81, 85) else "h"), header, byte - 1, value
            )
        content += header + values.astype(order + kind).tobytes()
    return bytes(content)


@pytest.mark.parametrize(("order", "kind", "unit"), [(">", "f", 1), ("<", "f", 1), (">", "h", 0.3048)])
def test_headers_give_the_survey(comm, written, order, kind, unit):
    content = packed(order=order, kind=kind, binary={3255: 1 if unit == 1 else 2})
    data = ib.read_segy(written(content, "shots.sgy"), endian="big" if order == ">" else "little")
    assert_array_equal(data.values, VALUES[[0, 2, 3]])
    assert_allclose(data.times, [0.1, 0.104, 0.108])
    assert_allclose(data.sources / unit, [[100, 25], [50, 25]])
    assert_allclose(data.receivers.points / unit, [[250, 28], [300, 28], [300, 28]])
    assert (list(data.receivers.sources), list(data.receivers.components), data.dropped) == (
        [0, 0, 1],
        [1, 0, 1],
        1,
    )


def test_a_component_may_be_given_and_y_makes_it_3d(written):
    data = ib.read_segy(written(packed({29: 1}, {85: 70}), "shots.sgy"), component="z")
    assert_allclose(data.receivers.points[-1], [300, 7, 28])
    assert set(data.receivers.components) == {2}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b"x,y,value\n1,2,3\n", "not big-endian SEG-Y"),
        (packed()[:-5], "truncated"),
        (packed()[:3600], "truncated|no live"),
        (packed(order="<"), "not big-endian"),
        (packed(binary={3225: 77}), "damaged"),
        (packed(binary={3217: 0}), "no sample interval"),
        (packed({117: 2000}), "another sample interval"),
        (packed(last={109: 0}), "trace 4 starts at another time"),
        (packed({29: 1}), "pass component="),
        (packed({29: 11}), "not an in-line"),
        (packed({89: 2}), "arc"),
        (packed(dict.fromkeys([41, 45, 49, 73, 81], 0)), "no coordinates"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_is_wrong_or_ambiguous_is_refused(written, content, message):
    with pytest.raises(ib.InputError, match=message):
        ib.read_segy(written(content, "shots.sgy"))


@given(st.sampled_from([2, 3]), st.sampled_from([0, 5.4e6]), st.integers(1, 30000), st.integers(-100, 100))
def test_what_is_written_is_read(tmp_path_factory, dim, origin, interval, delay):
    places = origin + np.random.default_rng(0).uniform(0, 99, (6, dim))
    path = tmp_path_factory.mktemp("segy") / "a.sgy"
    points = ib.Points(places[2:], sources=[0, 0, 1, 1], components=[0, dim - 1, 1, 0])
    ib.write_segy(
        path, ib.Traces(VALUES, times := 1e-3 * delay + 1e-6 * interval * np.arange(3), places[:2], points)
    )
    data = ib.read_segy(path)
    assert_array_equal(data.values, VALUES)
    assert_allclose(data.times, times)
    assert_allclose(np.vstack([data.sources, data.receivers.points]), places, 0, 0.0051)
    assert_array_equal(data.receivers.components, points.components)
