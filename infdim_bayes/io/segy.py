"""Seismic traces, and SEG-Y files of them."""

import warnings
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from ..errors import Array, InputError, finite_array
from ..fem.sensors import Points
from .files import FilePath, parsing, reading, writing

MAX_BYTES = 2**32
CODES = {"x": 14, "y": 13, "z": 12}
"""The trace identification codes of the in-line, the cross-line and the vertical component."""
UNUSED = [*range(2, 11), *range(18, 23)]
"""Those of dead, dummy and auxiliary traces."""


@dataclass(frozen=True, eq=False)
class Traces:
    """`values` has a row for each of the `receivers`, whose `sources` count the places in `sources`."""

    values: Array
    times: Array
    sources: Array
    receivers: Points
    dropped: int = 0


def read_segy(
    path: FilePath,
    *,
    component: Literal["x", "y", "z"] | None = None,
    endian: Literal["big", "little"] = "big",
) -> Traces:
    """Read shot records, in metres and seconds, with z as the elevation. It does not communicate.

    If all y are the same, the survey is in the plane of x and z.

    Args:
        component: That of the traces whose headers name none.
    """
    import segyio

    if component not in (None, *CODES) or endian not in ("big", "little"):
        raise InputError("component must be 'x', 'y' or 'z', and endian 'big' or 'little'")
    kind = f"{endian}-endian SEG-Y with traces of one length"
    with reading(path, MAX_BYTES) as file, parsing(kind), warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)  # segyio would guess an unknown sample format
        with segyio.open(file, ignore_geometry=True, endian=endian) as segy:
            return _traces(segy, component)


def _traces(segy: Any, component: str | None) -> Traces:
    from segyio import BinField, TraceField

    codes = segy.attributes(TraceField.TraceIdentificationCode)[:]
    live = np.flatnonzero(~np.isin(codes, UNUSED))
    if not len(live):
        raise InputError("it has no live trace")

    def header(field: int, scalar: int | None = None) -> Array:
        """A positive scalar multiplies, and a negative one divides."""
        values = segy.attributes(field)[:][live].astype(float)
        factors = np.ones(1) if scalar is None else header(scalar)
        return values * np.maximum(factors, 1) / np.maximum(-factors, 1)

    def refuse(is_bad: np.ndarray, reason: str) -> None:
        if is_bad.any():
            raise InputError(f"trace {live[is_bad.argmax()] + 1} {reason}")

    refuse(
        header(TraceField.CoordinateUnits) > 1, "has its place in degrees or seconds of arc; project it first"
    )
    across, up = TraceField.SourceGroupScalar, TraceField.ElevationScalar
    height = header(TraceField.SourceSurfaceElevation, up) - header(TraceField.SourceDepth, up)
    shots = [header(TraceField.SourceX, across), header(TraceField.SourceY, across), height]
    groups = [header(each, across) for each in (TraceField.GroupX, TraceField.GroupY)]
    places = np.array([shots, [*groups, header(TraceField.ReceiverGroupElevation, up)]]).mT
    places *= 0.3048 if segy.bin[BinField.MeasurementSystem] == 2 else 1.0
    if not places.any():
        raise InputError("its trace headers have no coordinates of sources and receivers")

    intervals = header(TraceField.TRACE_SAMPLE_INTERVAL) % 2**16
    interval = segy.bin[BinField.Interval] % 2**16 or intervals.max()
    delays = header(TraceField.DelayRecordingTime, TraceField.ScalarTraceHeader)
    if not interval:
        raise InputError("its headers give no sample interval")
    refuse(
        (intervals != interval) & (intervals != 0),
        f"has another sample interval than {interval:g} microseconds",
    )
    refuse(delays != delays[0], "starts at another time than the first")
    values = segy.trace.raw[:][live].astype(float)
    if segy.dtype.kind != "f":
        values *= 0.5 ** header(TraceField.TraceWeightingFactor)[:, None]
    refuse(~np.isfinite(values).all(axis=1), "has samples that are not finite")

    codes = np.where(np.isin(codes[live], (0, 1)), CODES.get(component or "", 0), codes[live])
    refuse(codes == 0, "does not name its component; pass component='x', 'y' or 'z'")
    refuse(~np.isin(codes, list(CODES.values())), "is not an in-line, cross-line or vertical component")
    axes = [0, 1, 2] if np.ptp(places[..., 1]) else [0, 2]
    components = codes[:, None] == np.array(list(CODES.values()))[axes]
    if not (kept := components.any(axis=1)).any():
        raise InputError("all y are the same, but it has only cross-line traces")
    keys = np.column_stack([header(TraceField.FieldRecord), places[0]])[kept]
    _, firsts, which = np.unique(keys, axis=0, return_index=True, return_inverse=True)
    sources, receivers = places[:, kept][..., axes]
    points = Points(
        receivers,
        sources=firsts.argsort().argsort()[which.ravel()],
        components=components[kept].argmax(axis=1),
        name_row=lambda row: f"trace {live[kept][row] + 1}",
    )
    times = 1e-3 * delays[0] + 1e-6 * interval * np.arange(values.shape[1])
    return Traces(values[kept], times, sources[np.sort(firsts)], points, segy.tracecount - int(kept.sum()))


def write_segy(path: FilePath, traces: Traces) -> None:
    """With samples in single precision, and places to the millimetre where they fit. Call it on one rank."""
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
    names = "xyz" if places.shape[2] == 3 else "xz"
    places = places if places.shape[2] == 3 else np.insert(places, 1, 0.0, axis=2)
    scale = next((each for each in (1000, 100, 10) if each * np.abs(places).max() < 2**31), 1)
    fields = [TraceField.SourceX, TraceField.SourceY, TraceField.SourceSurfaceElevation]
    fields += [TraceField.GroupX, TraceField.GroupY, TraceField.ReceiverGroupElevation]
    common = dict.fromkeys([TraceField.SourceGroupScalar, TraceField.ElevationScalar], -scale)
    common |= {TraceField.TRACE_SAMPLE_INTERVAL: interval, TraceField.TRACE_SAMPLE_COUNT: len(times)}
    common |= {TraceField.DelayRecordingTime: delay, TraceField.CoordinateUnits: 1}
    spec = segyio.spec()
    spec.format, spec.samples, spec.tracecount = 5, 1e3 * times, len(values)
    with writing(path) as draft, segyio.create(draft, spec) as segy:
        segy.bin.update({BinField.Interval: interval, BinField.MeasurementSystem: 1})
        for row, whole in enumerate(np.rint(scale * np.hstack(list(places))).astype(int).tolist()):
            own = {
                TraceField.TRACE_SEQUENCE_LINE: row + 1,
                TraceField.FieldRecord: int(points.sources[row]) + 1,
            }
            own[TraceField.TraceIdentificationCode] = CODES[names[points.components[row]]]
            segy.header[row] = common | own | dict(zip(fields, whole, strict=True))
            segy.trace[row] = values[row].astype(np.float32)
