"""Seismic traces, and SEG-Y files of them."""

from collections import Counter
from dataclasses import dataclass
from typing import Literal

import numpy as np

from infdim_bayes.core.sensors import Points
from infdim_bayes.errors import InputError
from infdim_bayes.extend import Array
from infdim_bayes.io.files import FilePath, parsing, reading, writing
from infdim_bayes.physics.seismic.segy_format import Indices, SegyFile
from infdim_bayes.runtime.checks import finite_array

MAX_BYTES = 2**32
COMPONENT_CODES = {"x": 14, "y": 13, "z": 12, "pressure": 11}
"""The trace identification codes of the in-line, the cross-line and the vertical component, and of a hydrophone."""
UNUSED_CODES = [*range(2, 11), *range(18, 23)]
"""The trace identification codes of dead, dummy and auxiliary traces."""
METRES_PER_UNIT = {0: 1.0, 1: 1.0, 2: 0.3048}
"""The metres in the unit of length, by the code of the measurement system."""
TEXTUAL_HEADER = {
    1: "SHOT RECORDS WRITTEN BY INFDIM_BAYES",
    2: "LENGTHS IN METRES. IN-LINE IS X, CROSS-LINE IS Y, VERTICAL IS POSITIVE UP",
    39: "SEG Y REV1",
    40: "END TEXTUAL HEADER",
}
"""The lines of the textual header that is written."""


@dataclass(frozen=True, eq=False)
class Traces:
    """Seismic traces, with the places of their sources and receivers.

    Attributes:
        values: The samples, with a row for each of the `receivers`.
        times: The times of the samples, in seconds.
        sources: The place of each source, in metres.
        receivers: The place, the component and the index in `sources` of each trace. The component after the last
            axis is the pressure.
        dropped: How many traces of the file were left out: dead and auxiliary ones, and cross-line ones in a plane.
    """

    values: Array
    times: Array
    sources: Array
    receivers: Points
    dropped: int = 0


def read_segy(
    path: FilePath,
    *,
    component: Literal["x", "y", "z", "pressure"] | None = None,
    endian: Literal["big", "little"] | None = None,
) -> Traces:
    """Read shot records from SEG-Y of revision 0, 1 or 2, in metres and seconds, with z up. It does not communicate.

    If all y are the same, the survey is in the plane of x and z.

    Args:
        path: The file, of up to 4 GiB.
        component: That of the traces whose headers name none. It is "pressure" for hydrophones.
        endian: The byte order that the file must have. By default, the one that it has.

    Returns:
        The live traces, in the file's order.

    Raises:
        InputError: If the file is damaged, or its headers leave the places, times or components open.
    """
    if component not in (None, *COMPONENT_CODES) or endian not in (None, "big", "little"):
        raise InputError("component must be 'x', 'y', 'z' or 'pressure', and endian 'big' or 'little'")
    with reading(path, MAX_BYTES) as file, parsing("SEG-Y"):
        return _traces(SegyFile(file, endian), component)


def _refuse(traces: Indices, is_bad: np.ndarray, reason: str) -> None:
    """Raise `InputError` for the first of these traces that is bad, which the message counts from 1."""
    if is_bad.any():
        raise InputError(f"trace {traces[is_bad.argmax()] + 1} {reason}")


def _scaled(values: Array, scalars: Array) -> Array:
    """Apply SEG-Y's scalars: a positive one multiplies, and a negative one divides."""
    return values * np.maximum(scalars, 1) / np.maximum(-scalars, 1)


def _header(segy: SegyFile, live: Indices, byte: int, extended: Array, scalar: int | None = None) -> Array:
    """Return a field of 4 bytes, with the scalar at the byte `scalar`. An `extended` value but 0 overrides it."""
    values = segy.field(live, byte, "i4")
    values = _scaled(values, segy.field(live, scalar, "i2")) if scalar else values
    return np.where(extended, extended, values)


def _places(segy: SegyFile, live: Indices, records: Array) -> Array:
    """Return the place of each trace's source and receiver in metres, with the shape (2, traces, 3)."""
    _refuse(
        live, segy.field(live, 89, "i2") > 1, "has its place in degrees or seconds of arc; project it first"
    )
    if (system := int(segy.binary(3255, "h"))) not in METRES_PER_UNIT:
        raise InputError(f"its measurement system is {system}, which is neither 1 for metres nor 2 for feet")
    source_x, source_y, group_x, group_y = (
        _header(segy, live, byte, segy.extended(live, extended), 71)
        for byte, extended in ((73, 97), (77, 105), (81, 113), (85, 121))
    )
    elevation, surface, depth = (
        _header(segy, live, byte, segy.extended(live, extended), 69)
        for byte, extended in ((41, 33), (45, 49), (49, 57))
    )
    elevation = np.where(elevation, elevation, 0 - segy.extended(live, 41))  # the receiver's depth
    places = np.array([[source_x, source_y, surface - depth], [group_x, group_y, elevation]]).mT
    _fill_from_offsets(places, _header(segy, live, 37, segy.extended(live, 129)), records)
    _refuse(live, ~np.isfinite(places).all(axis=(0, 2)), "has a coordinate that is not finite")
    if not places.any():
        raise InputError("its trace headers have no coordinates of sources and receivers")
    return places * METRES_PER_UNIT[system]


def _fill_from_offsets(places: Array, offsets: Array, records: Array) -> None:
    """Fill in x and y from the offsets, where those of all receivers or all sources are blank.

    Zeros are coordinates, and not blanks, if the offsets agree with them. Offsets are rounded to whole units.
    """
    sources, receivers = places[..., :2]
    gaps = places[1] - places[0]
    distances = np.linalg.norm(gaps[:, :2], axis=1), np.linalg.norm(gaps, axis=1)
    agree = any((np.abs(each - np.abs(offsets)) < 1).all() for each in distances)
    if (sources.any() and receivers.any()) or not offsets.any() or (agree and places[..., :2].any()):
        return
    if receivers.any():
        sources[:] = _sources_from(receivers, offsets, records)
    elif sources.any() or not np.ptp(records):
        receivers[:] = sources + offsets[:, None] * _shooting_direction(sources, records)
    else:
        raise InputError("it has offsets, but no coordinates that place its field records along the line")


def _shooting_direction(sources: Array, records: Array) -> Array:
    """Return the direction in which the line is shot, which is that of positive offsets. For one shot, it is x."""
    moves = sources - sources[0]
    longest = moves[np.linalg.norm(moves, axis=1).argmax()]
    if not longest.any():
        return np.array([1.0, 0.0])
    direction = longest / np.linalg.norm(longest)
    along, across = moves @ direction, moves @ [direction[1], -direction[0]]
    in_turn = along[np.argsort(records, kind="stable")]
    if np.abs(across).max() > 1 or (np.diff(along) < 0).any() or (np.diff(in_turn) < 0).any():
        raise InputError(
            "it has offsets but no coordinates of receivers, and its sources do not advance along one line"
        )
    return direction


def _sources_from(receivers: Array, offsets: Array, records: Array) -> Array:
    """Return the sources of a line along x, for the one sign of the offsets that gives each record one source."""
    _, which, counts = np.unique(records, return_inverse=True, return_counts=True)
    found = []
    for sign in (1, -1):
        x = receivers[:, 0] - sign * offsets
        means = (np.bincount(which, x) / counts)[which]
        if (np.abs(x - means) < 1).all():
            found.append(np.column_stack([means, receivers[:, 1]]))
    if len(found) != 1 or np.ptp(receivers[:, 1]):
        raise InputError("it has no coordinates of sources, and its offsets do not determine them")
    return found[0]


def _times(segy: SegyFile, live: Indices) -> Array:
    """Return the times of the samples in seconds, which must be the same for all traces."""
    whole, own, exact = segy.binary(3217, "H"), segy.field(live, 117, "u2"), segy.extended(live, 145)
    interval = exact[0] or segy.binary(3273, "d", since=2) or whole or own.max()
    if not 0 < interval < np.inf:
        raise InputError("its headers give no sample interval")
    is_overridden = (own == 0) | (own == whole) | (np.abs(own - interval) < 1)
    differs = np.where(exact, exact != interval, ~is_overridden)
    _refuse(live, differs, f"has another sample interval than {interval:g} microseconds")
    delays = _scaled(segy.field(live, 109, "i2"), segy.field(live, 215, "i2", since=1))
    _refuse(live, delays != delays[0], "starts at another time than the first")
    lengths = segy.lengths[live]
    _refuse(live, lengths == 0, "has no samples")
    _refuse(live, lengths != lengths[0], "has another count of samples than the first")
    return 1e-3 * delays[0] + 1e-6 * interval * np.arange(lengths[0])


def _values(segy: SegyFile, live: Indices, codes: Array) -> Array:
    """Return the samples times their transduction constants, with upward motion and rising pressure positive."""
    values = segy.samples(live)
    mantissas, exponents = segy.field(live, 205, "i4", since=1), segy.field(live, 209, "i2", since=1)
    with np.errstate(over="ignore", invalid="ignore"):
        values *= np.where(mantissas, mantissas * 10**exponents, 1)[:, None]
    if segy.binary(3257, "h") == 1:  # the impulse signal polarity
        values[np.isin(codes, [COMPONENT_CODES["z"], COMPONENT_CODES["pressure"]])] *= -1
    _refuse(live, ~np.isfinite(values).all(axis=1), "has samples that are not finite")
    return values


def _traces(segy: SegyFile, component: str | None) -> Traces:
    codes = segy.field(np.arange(len(segy.starts)), 29, "i2")
    live = np.flatnonzero(~np.isin(codes, UNUSED_CODES))
    if not len(live):
        raise InputError("it has no live trace")
    records = _header(segy, live, 9, segy.extended(live, 17, "i8"))
    places, times = _places(segy, live, records), _times(segy, live)
    codes = np.where(np.isin(codes[live], (0, 1)), COMPONENT_CODES.get(component or "", 0), codes[live])
    _refuse(live, codes == 0, "does not name its component; pass component='x', 'y', 'z' or 'pressure'")
    _refuse(
        live,
        ~np.isin(codes, list(COMPONENT_CODES.values())),
        "is not an in-line, cross-line or vertical component, nor a pressure",
    )
    axes = [0, 1, 2] if np.ptp(places[..., 1]) else [0, 2]
    components = codes[:, None] == np.array(list(COMPONENT_CODES.values()))[[*axes, 3]]
    if not (kept := components.any(axis=1)).any():
        raise InputError("all y are the same, but it has only cross-line traces")
    keys = np.column_stack([records, places[0]])[kept]
    _, firsts, which = np.unique(keys, axis=0, return_index=True, return_inverse=True)
    sources, receivers = places[:, kept][..., axes]
    points = Points(
        receivers,
        sources=firsts.argsort().argsort()[which.ravel()],
        components=components[kept].argmax(axis=1),
        name_row=lambda row: f"trace {live[kept][row] + 1}",
    )
    values = _values(segy, live[kept], codes[kept])
    return Traces(values, times, sources[np.sort(firsts)], points, len(segy.starts) - len(values))


def write_segy(path: FilePath, traces: Traces) -> None:
    """Write traces as SEG-Y of revision 1. Call it on one rank.

    Samples have single precision, and places are rounded to the millimetre where that fits in their fields.

    Args:
        path: The file, which is replaced once the new one is complete.
        traces: Their receivers must have `sources` and `components`.

    Raises:
        InputError: If the shapes do not fit, or the format cannot hold the times, the places or the values.
    """
    import segyio
    from segyio import BinField, TraceField

    values = finite_array("values", traces.values)
    times = finite_array("times", traces.times)
    points = traces.receivers
    if points.sources is None or points.components is None or values.shape != (len(points), len(times)):
        raise InputError(
            "values must have a row for each receiver, and the receivers need sources and components"
        )
    interval, delay = round(1e6 * np.ptp(times) / max(len(times) - 1, 1)), round(1e3 * times[0])
    is_regular = np.allclose(
        times, 1e-3 * delay + 1e-6 * interval * np.arange(len(times)), 0, 1e-9 * interval
    )
    if not (is_regular and 0 < interval < 2**15 and abs(delay) < 2**15 and len(times) < 2**15):
        raise InputError(
            "SEG-Y takes times that start at whole milliseconds and go by whole microseconds, to 32767"
        )
    places = np.array([finite_array("sources", traces.sources)[points.sources], points.points])
    names = [*("xyz" if places.shape[2] == 3 else "xz"), "pressure"]
    if (last := points.components.max()) >= len(names):
        raise InputError(
            f"a receiver has the component {last}, but the last is {len(names) - 1}, for the pressure"
        )
    places = places if places.shape[2] == 3 else np.insert(places, 1, 0.0, axis=2)
    scale = next((each for each in (1000, 100, 10) if each * np.abs(places).max() < 2**31), 1)
    if np.abs(places).max() >= 2**30 or np.abs(values).max() > np.finfo(np.float32).max:
        raise InputError("a place or a value is too large for SEG-Y")
    gaps = places[1] - places[0]
    offsets = np.rint(np.copysign(np.hypot(gaps[:, 0], gaps[:, 1]), gaps[:, 0])).astype(int).tolist()
    fields = [TraceField.SourceX, TraceField.SourceY, TraceField.SourceSurfaceElevation]
    fields += [TraceField.GroupX, TraceField.GroupY, TraceField.ReceiverGroupElevation]
    common = dict.fromkeys([TraceField.SourceGroupScalar, TraceField.ElevationScalar], -scale)
    common |= {TraceField.TRACE_SAMPLE_INTERVAL: interval, TraceField.TRACE_SAMPLE_COUNT: len(times)}
    common |= {TraceField.DelayRecordingTime: delay, TraceField.CoordinateUnits: 1}
    spec = segyio.spec()
    spec.format, spec.samples, spec.tracecount = 5, 1e3 * times, len(values)
    with writing(path) as draft, segyio.create(draft, spec) as segy:
        segy.text[0] = segyio.tools.create_text_header(TEXTUAL_HEADER)
        segy.bin.update(
            {
                BinField.Traces: min(int(np.bincount(points.sources).max()), 2**15 - 1),
                BinField.AuxTraces: 0,
                BinField.Interval: interval,
                BinField.IntervalOriginal: interval,
                BinField.SortingCode: 1,  # as recorded
                BinField.MeasurementSystem: 1,  # metres
                BinField.ImpulseSignalPolarity: 2,  # upward motion and rising pressure are positive
                BinField.SEGYRevision: 1,
                BinField.TraceFlag: 1,  # all traces have one length
            }
        )
        channels: Counter[int] = Counter()
        for row, whole in enumerate(np.rint(scale * np.hstack(list(places))).astype(int).tolist()):
            record = int(points.sources[row]) + 1
            channels[record] += 1
            own = {
                TraceField.TRACE_SEQUENCE_LINE: row + 1,
                TraceField.TRACE_SEQUENCE_FILE: row + 1,
                TraceField.FieldRecord: record,
                TraceField.TraceNumber: channels[record],
                TraceField.offset: offsets[row],
            }
            own[TraceField.TraceIdentificationCode] = COMPONENT_CODES[names[points.components[row]]]
            segy.header[row] = common | own | dict(zip(fields, whole, strict=True))
            segy.trace[row] = values[row].astype(np.float32)
