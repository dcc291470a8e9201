"""Seismic sources and their wavelets, and which traces are recorded."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.interpolate import make_interp_spline

from infdim_bayes.core.sensors import Points
from infdim_bayes.errors import InputError
from infdim_bayes.extend import Array, DataLabels
from infdim_bayes.physics.seismic.solver.dispersion import Wavelet
from infdim_bayes.runtime.checks import finite_array, positive_number


def ricker(frequency: float, delay: float | None = None) -> Wavelet:
    """Make the Ricker wavelet, which is minus the second derivative of a Gaussian, scaled to a peak of 1.

    Args:
        frequency: Where its spectrum peaks.
        delay: The time of its peak. By default 1.2 periods, so that it starts from nearly zero.

    Returns:
        A function of an array of times.

    Raises:
        InputError: If the frequency is not positive.
    """
    rate = np.pi * positive_number("frequency", frequency)
    peak = 1.2 / frequency if delay is None else float(finite_array("delay", delay))
    return lambda t: (1 - 2 * (rate * (t - peak)) ** 2) * np.exp(-((rate * (t - peak)) ** 2))


class Emitter:
    """A point source at a `place`.

    It acts on a displacement u and a pressure p by the wavelet times `force` . u + `tensor` : grad u + `strength` p.
    """

    strength = 0.0

    def __init__(self, place: ArrayLike, wavelet: Wavelet | ArrayLike) -> None:
        self.place = finite_array("place", place)
        self.signal = wavelet if callable(wavelet) else _spline(wavelet)
        if self.place.shape not in ((2,), (3,)):
            raise InputError(
                f"a source's place must be 2 or 3 coordinates, but has the shape {self.place.shape}"
            )
        self.force, self.tensor = np.zeros(len(self.place)), np.zeros((len(self.place),) * 2)

    def wavelet(self, times: Array) -> Array:
        """Return the source time function at these times."""
        return _shaped("the wavelet's result", self.signal(times), times.shape)

    def __repr__(self) -> str:
        return f"{type(self).__name__} at {self.place.tolist()}"


class PointForce(Emitter):
    """A force at a point, times a wavelet. In 2D it is a force for each length.

    Args:
        place: Its 2 or 3 coordinates.
        force: The vector.
        wavelet: A function of an array of times; or a pair of times and values, which a spline interpolates.

    Raises:
        InputError: If a shape is wrong, or the wavelet is neither of those.
    """

    def __init__(self, place: ArrayLike, force: ArrayLike, wavelet: Wavelet | ArrayLike) -> None:
        super().__init__(place, wavelet)
        self.force = _shaped("force", force, self.force.shape)


class MomentTensor(Emitter):
    """A seismic moment at a point, times a wavelet.

    Args:
        place: Its 2 or 3 coordinates.
        tensor: The symmetric moment tensor. A number gives an explosion.
        wavelet: The moment's function of time, and not its rate's; given as for `PointForce`.

    Raises:
        InputError: If a shape is wrong, or the tensor is not symmetric.
    """

    def __init__(self, place: ArrayLike, tensor: ArrayLike, wavelet: Wavelet | ArrayLike) -> None:
        super().__init__(place, wavelet)
        given = finite_array("tensor", tensor)
        self.tensor = (
            _shaped("tensor", given, self.tensor.shape) if given.ndim else given * np.eye(len(self.place))
        )
        if np.abs(self.tensor - self.tensor.T).max() > 1e-9 * np.abs(self.tensor).max():
            raise InputError("a moment tensor must be symmetric")


class PressureSource(Emitter):
    """A source in water, such as an air gun, times a wavelet.

    It injects a volume whose second derivative in time is the strength times the wavelet. In open water in 3D, the
    pressure at the distance r is then density * strength * wavelet(t - r / vp) / (4 pi r). In 2D it is a line source.

    Args:
        place: Its 2 or 3 coordinates.
        strength: One number.
        wavelet: As for `PointForce`.

    Raises:
        InputError: If a shape is wrong.
    """

    def __init__(self, place: ArrayLike, strength: float, wavelet: Wavelet | ArrayLike) -> None:
        super().__init__(place, wavelet)
        self.strength = float(_shaped("strength", strength, ()))


def _shaped(name: str, given: Any, shape: tuple[int, ...]) -> Array:
    if (array := finite_array(name, given)).shape != shape:
        raise InputError(f"{name} must have the shape {shape}, not {array.shape}")
    return array


def _spline(pair: ArrayLike) -> Wavelet:
    """Return the quintic spline through times and values. It is zero before them, and keeps the last value."""
    table = finite_array("the wavelet", pair)
    if table.ndim != 2 or len(table) != 2 or table.shape[1] < 6 or (np.diff(table[0]) <= 0).any():
        raise InputError(
            "a wavelet must be a function of time, or a pair of at least 6 rising times and their values"
        )
    spline = make_interp_spline(*table, k=5)
    return lambda t: np.where(t < table[0, 0], 0.0, spline(np.minimum(t, table[0, -1])))


@dataclass(frozen=True)
class Survey:
    """The sources, and the traces that are recorded of them.

    Attributes:
        emitters: All point sources. Several may fire together, as one source.
        emitter_sources: The source of each emitter.
        receivers: The distinct pairs of a place and a component that are read. The last component is the pressure.
        trace_sources: The source of each trace.
        trace_receivers: The row of `receivers` that each trace reads.
        shape: That in which users get the traces, without the axis of time.
        trace_rows: The row of each trace among the receivers as the user gave them.
        trace_names: The name of that row, if they have names.
    """

    emitters: list[Emitter]
    emitter_sources: np.ndarray
    receivers: Points
    trace_sources: np.ndarray
    trace_receivers: np.ndarray
    shape: tuple[int, ...]
    trace_rows: np.ndarray
    trace_names: np.ndarray | None

    @property
    def count(self) -> int:
        """The number of sources."""
        return int(self.emitter_sources[-1]) + 1

    @staticmethod
    def of(sources: Any, receivers: Any, dim: int, reads_pressure: bool = False) -> "Survey":
        """Check the arguments of `ElasticWaves`, and list the traces. `dim` is the mesh's dimension.

        The component `dim` is the pressure. With `reads_pressure`, all receivers have it.
        """
        given = list(sources) if isinstance(sources, Iterable) else [sources]
        shots = [list(each) if isinstance(each, list | tuple) else [each] for each in given]
        emitters = [each for shot in shots for each in shot]
        if not (shots and all(shots) and all(isinstance(each, Emitter) for each in emitters)):
            raise InputError(
                "sources must be a list of PointForce, MomentTensor and PressureSource, or of lists that fire together"
            )
        points = receivers if isinstance(receivers, Points) else Points(np.atleast_2d(receivers))
        if any(len(each.place) != dim for each in emitters) or points.points.shape[1] != dim:
            raise InputError(f"the sources and the receivers must have {dim} coordinates, as the mesh has")
        if points.times is not None or points.directions is not None:
            raise InputError("receivers take no times or directions; each records a whole trace")
        for name, numbers, count in (
            ("source", points.sources, len(shots)),
            ("component", points.components, dim + 1),
        ):
            if numbers is not None and numbers.max() >= count:
                row = points.name_row(int(numbers.argmax()))
                raise InputError(
                    f"the receiver in {row} has the {name} {numbers.max()}, but there are {count}, from 0"
                )
        if reads_pressure and points.components is not None and (points.components != dim).any():
            raise InputError(
                f"with quantity='pressure' the receivers have no components. To mix hydrophones with geophones, give "
                f"the geophones' quantity, and give the hydrophones the component {dim}"
            )
        shape = (
            *([len(shots)] if points.sources is None else []),
            len(points),
            *([dim] if points.components is None and not reads_pressure else []),
        )
        indices = np.indices(shape).reshape(len(shape), -1)
        rows = indices[1 if points.sources is None else 0]
        trace_sources = indices[0] if points.sources is None else points.sources[rows]
        components = indices[-1] if points.components is None else points.components[rows]
        components = np.full(len(rows), dim) if reads_pressure else components
        distinct, firsts, trace_receivers = np.unique(
            np.column_stack([points.points[rows], components]), axis=0, return_index=True, return_inverse=True
        )
        read = Points(
            distinct[:, :dim],
            components=components[firsts],
            snap=points.snap,
            name_row=lambda row: f"{points.name_row(int(rows[firsts[row]]))} of the receivers",
        )
        emitter_sources = np.arange(len(shots)).repeat(list(map(len, shots)))
        names = None if points.names is None else points.names[rows]
        return Survey(
            emitters, emitter_sources, read, trace_sources, trace_receivers.ravel(), shape, rows, names
        )

    @property
    def wavelets(self) -> list[Wavelet]:
        """The distinct ones of the emitters."""
        return list({id(each.signal): each.wavelet for each in self.emitters}.values())

    def firing(self, wavelets: Sequence[Wavelet]) -> "Survey":
        """Return the same survey with other wavelets: one for all sources, or one for each."""
        emitters = list(map(copy.copy, self.emitters))
        for each, source in zip(emitters, self.emitter_sources, strict=True):
            each.signal = wavelets[source % len(wavelets)]
        return replace(self, emitters=emitters)

    def offsets(self) -> Array:
        """Return the horizontal distance from each trace's receiver to its source's nearest emitter, in the `shape`."""
        places, offsets = (
            self.receivers.points[self.trace_receivers, :-1],
            np.full(len(self.trace_sources), np.inf),
        )
        for emitter, source in zip(self.emitters, self.emitter_sources, strict=True):
            own = np.flatnonzero(self.trace_sources == source)
            offsets[own] = np.minimum(offsets[own], np.linalg.norm(places[own] - emitter.place[:-1], axis=1))
        offsets.flags.writeable = False
        return offsets.reshape(self.shape)

    def labels(self, counts: np.ndarray, **axis: Array) -> DataLabels:
        """Return the labels of the data, of which each trace has its `counts`.

        The one `axis`, such as `t=`, has an entry for each datum; or it is one row that all traces share.
        """
        (entries,) = axis.values()
        assert self.receivers.components is not None
        traces = np.arange(len(counts))
        traces = traces[:, None] if entries.ndim == 2 else traces.repeat(counts)
        return DataLabels(
            np.broadcast_shapes(traces.shape, entries.shape),
            None if self.trace_names is None else self.trace_names[traces],
            source=self.trace_sources[traces],
            receiver=self.trace_rows[traces],
            component=self.receivers.components[self.trace_receivers][traces],
            **axis,
        )
