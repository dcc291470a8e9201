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


@pytest.mark.parametrize(("polarity", "sign"), [(0, 1), (1, -1), (2, 1)])
def test_hydrophones_are_the_component_after_the_axes(written, polarity, sign):
    data = ib.read_segy(written(packed(last={29: 11}, binary={3257: polarity}), "nodes.sgy"))
    assert list(data.receivers.components) == [1, 0, 2]
    assert_array_equal(data.values, VALUES[[0, 2, 3]] * [[sign], [1], [sign]])
    streamer = ib.read_segy(written(packed({29: 1}, {85: 70}), "streamer.sgy"), component="pressure")
    assert set(streamer.receivers.components) == {3}


def test_a_hydrophone_is_written_with_the_code_11(tmp_path):
    def write(component):
        points = ib.Points([[10, -5]], sources=0, components=component)
        ib.write_segy(tmp_path / "a.sgy", ib.Traces(VALUES[:1], np.arange(3) / 100, np.zeros((1, 2)), points))

    write(2)
    assert struct.unpack_from(">h", (tmp_path / "a.sgy").read_bytes(), 3600 + 28) == (11,)
    with pytest.raises(ib.InputError, match="component 3, but the last is 2"):
        write(3)


def test_a_component_may_be_given_and_y_makes_it_3d(written):
    data = ib.read_segy(written(packed({29: 1}, {85: 70}), "shots.sgy"), component="z")
    assert_allclose(data.receivers.points[-1], [300, 7, 28])
    assert set(data.receivers.components) == {2}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b"x,y,value\n1,2,3\n", "is not SEG-Y"),
        (packed()[:-5], "truncated"),
        (packed()[:3600], "truncated|no live"),
        (packed(binary={3225: 77}), "damaged"),
        (packed(binary={3217: 0}), "no sample interval"),
        (packed({117: 2000}), "another sample interval"),
        (packed(last={109: 0}), "trace 4 starts at another time"),
        (packed({29: 1}), "pass component="),
        (packed({29: 15}), "not an in-line"),
        (packed({89: 2}), "arc"),
        (packed(dict.fromkeys([41, 45, 49, 73, 81], 0)), "no coordinates"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_is_wrong_or_ambiguous_is_refused(written, content, message):
    with pytest.raises(ib.InputError, match=message):
        ib.read_segy(written(content, "shots.sgy"))


def filled(size, first, fields, order):
    """Return a header, whose `fields` go by their first byte and their code in `struct`."""
    header = bytearray(size)
    for (byte, code), value in fields.items():
        struct.pack_into(order + code, header, byte - first, value)
    return bytes(header)


def survey(binary=(), trace=lambda i: {}, *, order=">", samples=None, text=b"", extension=None, trailer=b""):
    """Return three vertical traces from a source at x = 10, at x = 20, 30 and 40. Their samples are 1 and -2."""
    common = {(3217, "H"): 500, (3221, "H"): 2, (3225, "h"): 5}
    content = b"\x40" * 3200 + filled(400, 3201, common | dict(binary), order) + text
    for i in range(3):
        content += filled(240, 1, {(29, "h"): 12, (73, "i"): 10, (81, "i"): 20 + 10 * i} | trace(i), order)
        if extension:
            content += filled(240, 1, {(233, "8s"): b"SEG00001"} | extension(i), order)
        content += samples or struct.pack(order + "2f", 1, -2)
    return content + trailer


REV1, REV2 = {(3501, "B"): 1}, {(3501, "B"): 2}
END_TEXT = "((SEG: EndText))".ljust(3200)
INTEGERS = {2: 4, 3: 2, 7: 3, 8: 1, 9: 8, 10: 4, 11: 2, 12: 8, 15: 3, 16: 1}  # the bytes, by the code


@given(st.sampled_from(["big", "little"]), st.randoms())
def test_every_integer_format_in_both_byte_orders(tmp_path_factory, endian, random):
    path = tmp_path_factory.mktemp("segy") / "a.sgy"
    for code, size in INTEGERS.items():
        raw = [random.randbytes(size), b"\xff" * size]
        order = ">" if endian == "big" else "<"
        path.write_bytes(survey(REV2 | {(3225, "h"): code}, order=order, samples=b"".join(raw)))
        expected = [float(int.from_bytes(each, endian, signed=code < 10)) for each in raw]
        assert ib.read_segy(path).values.tolist() == [expected] * 3


@pytest.mark.parametrize(
    ("content", "changes"),
    [
        (
            survey({(3225, "h"): 1}, order="<", samples=struct.pack("<2I", 0xC276A000, 0x46000003)),
            {"values": [-118.625, 3]},
        ),
        (survey(REV2 | {(3225, "h"): 6}, samples=struct.pack(">2d", 1e-300, 0.1)), {"values": [1e-300, 0.1]}),
        (survey(REV1, lambda i: {(205, "i"): 25, (209, "h"): -1}), {"values": [2.5, -5]}),
        (survey({(3257, "h"): 1}), {"values": [-1, 2]}),
        (survey({(3257, "h"): 1}, lambda i: {(29, "h"): 14}), {}),
        (survey(REV1, lambda i: {(109, "h"): -25, (215, "h"): -10}), {"times": [-0.0025, -0.002]}),
        # Revision 0 leaves these bytes to the writer.
        (
            survey(
                {(3269, "I"): 9, (3273, "d"): 7, (3505, "h"): 8}, lambda i: {(205, "i"): 3, (215, "h"): 9}
            ),
            {},
        ),
        (survey(REV1 | {(3505, "h"): 2}, text=bytes(6400)), {}),
        (survey(REV1 | {(3505, "h"): -1}, text=bytes(3200) + END_TEXT.encode("cp037")), {}),
        (survey(REV2 | {(3521, "Q"): 3700, (3529, "i"): 1}, text=bytes(100), trailer=END_TEXT.encode()), {}),
        (
            survey(REV2 | {(3221, "H"): 0, (3269, "I"): 2, (3273, "d"): 0.25}, order="<"),
            {"times": [0, 0.25e-6]},
        ),
        (survey({(3221, "H"): 7}, lambda i: {(115, "H"): 2}), {}),
        (survey({}, lambda i: {(115, "H"): 7}), {}),
        (
            survey(REV2 | {(3507, "I"): 1}, extension=lambda i: {(113, "d"): 20.125 + i}),
            {"x": [20.125, 21.125, 22.125]},
        ),
        (survey({}, lambda i: {(81, "i"): 0, (37, "i"): 5 * i - 7}), {"x": [3, 8, 13]}),
        (survey({}, lambda i: {(73, "i"): 0, (37, "i"): 10 + 10 * i}), {}),
        (survey({}, lambda i: {(73, "i"): 0, (37, "i"): 20 + 10 * i}), {"sources": [[0, 0]]}),
    ],
    ids=lambda each: "" if isinstance(each, bytes) else "-".join(each),
)
def test_revisions_0_to_2(written, content, changes):
    data = ib.read_segy(written(content, "shots.sgy"))
    found = {
        "values": data.values[2],
        "times": data.times,
        "x": data.receivers.points[:, 0],
        "sources": data.sources,
    }
    usual = {"values": [1, -2], "times": [0, 0.0005], "x": [20, 30, 40], "sources": [[10, 0]]}
    for name, expected in (usual | changes).items():
        assert_allclose(found[name], expected, rtol=1e-12, err_msg=name)


def test_a_stated_byte_order_must_be_that_of_the_file(written):
    with pytest.raises(ib.InputError, match="it is little-endian"):
        ib.read_segy(written(survey(order="<"), "shots.sgy"), endian="big")


def test_written_headers_are_those_of_revision_1(tmp_path):
    (path := tmp_path / "a.sgy").write_bytes(survey({(3257, "h"): 1}))
    ib.write_segy(path, ib.read_segy(path))
    content = path.read_bytes()
    binary = {3213: 3, 3215: 0, 3217: 500, 3221: 2, 3225: 5, 3255: 1, 3257: 2, 3501: 0x0100, 3503: 1, 3505: 0}
    assert {byte: struct.unpack_from(">h", content, byte - 1)[0] for byte in binary} == binary
    assert struct.unpack_from(">i", content, 3600 + 36) == (10,)
    assert struct.unpack_from(">2f", content, 3840) == (-1, 2)


@given(st.sampled_from([2, 3]), st.sampled_from([0, 5.4e6]), st.integers(1, 30000), st.integers(-100, 100))
def test_what_is_written_is_read(tmp_path_factory, dim, origin, interval, delay):
    places = origin + np.random.default_rng(0).uniform(0, 99, (6, dim))
    path = tmp_path_factory.mktemp("segy") / "a.sgy"
    points = ib.Points(places[2:], sources=[0, 0, 1, 1], components=[0, dim - 1, 1, dim])
    ib.write_segy(
        path, ib.Traces(VALUES, times := 1e-3 * delay + 1e-6 * interval * np.arange(3), places[:2], points)
    )
    data = ib.read_segy(path)
    assert_array_equal(data.values, VALUES)
    assert_allclose(data.times, times)
    assert_allclose(np.vstack([data.sources, data.receivers.points]), places, 0, 0.0051)
    assert_array_equal(data.receivers.components, points.components)
