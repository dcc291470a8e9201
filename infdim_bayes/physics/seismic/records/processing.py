"""What a user has chosen to fit of the traces: windows, weights, a band and its envelope."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike

from infdim_bayes.errors import InputError
from infdim_bayes.extend import Array
from infdim_bayes.linalg.blocks import slices
from infdim_bayes.physics.seismic.records.envelope import Envelope, EnvelopePoint
from infdim_bayes.physics.seismic.records.gates import CosineGate, Gate
from infdim_bayes.runtime.checks import finite_array, positive_number, real_array

type ByTrace = ArrayLike | Callable[[Array], ArrayLike]
"""A number, an array with one for each trace, or a function of the array of offsets."""

TAPER_PERIODS = 2.0
"""The default taper lasts so many periods of the highest frequency that is fitted.

It balances the data that a taper discards against the higher frequencies that a short one lets into a band.
"""
BIN_PERIODS = 2.0
"""By default an envelope's bins are so many times 1 / bandwidth apart, which leaves a quarter of the band's data."""
BATCH_SAMPLES = 2**17
"""Traces are processed in batches of about so many samples, which stay in the cache."""


class Batch(NamedTuple):
    """Traces whose windows have the same length and tapers, so that they are processed as one array.

    Attributes:
        traces: The indices of the traces in the survey.
        firsts: The index of the first sample in each trace's window.
        gate: The linear map from the samples in a window to the data.
        envelope: The bins of the envelope that is then taken, if any.
    """

    traces: np.ndarray
    firsts: np.ndarray
    gate: Gate
    envelope: Envelope | None

    @property
    def width(self) -> int:
        """The number of data of each trace."""
        return (self.envelope or self.gate).width

    def subset(self, rows: np.ndarray | slice) -> "Batch":
        return self._replace(traces=self.traces[rows], firsts=self.firsts[rows])

    def gated(self, samples: Array) -> Array:
        """Apply the gate to whole traces. There is a row for each of the batch, or any number for a batch of one."""
        windows = sliding_window_view(samples, self.gate.count, axis=1)
        return self.gate.apply(windows[np.arange(len(samples)), self.firsts])

    def ungated(self, data: Array, length: int) -> Array:
        """Apply the transpose of `gated`, for traces of this length."""
        return self.placed(self.gate.transpose(data), length)

    def placed(self, windows: Array, length: int) -> Array:
        """Return traces of this length that have these samples in their windows, and zeros elsewhere."""
        samples = np.zeros((len(windows), length))
        view = sliding_window_view(samples, self.gate.count, axis=1, writeable=True)
        view[np.arange(len(windows)), self.firsts] = windows
        return samples


@dataclass(frozen=True, eq=False)
class Processing:
    """The choices that turn traces into data. The data of one trace follow those of the one before.

    Attributes:
        times: The times of the record's samples.
        offsets: The offset of each trace, in the shape in which users get the traces.
        frequency: The highest frequency in the traces.
        windows: The earliest and the latest time of each trace, as two rows.
        taper: The duration of the windows' tapers, unless it is the default.
        weights: The weight of each trace.
        band: The lowest and the highest frequency.
        floors: For envelopes, the standard deviation of the noise whose energy is added to each trace's bins.
        spacing: The time between an envelope's bins, unless it is the default.
    """

    times: Array
    offsets: Array
    frequency: float
    windows: Array | None = None
    taper: float | None = None
    weights: Array | None = None
    band: tuple[float, float] | None = None
    floors: Array | None = None
    spacing: float | None = None

    @property
    def is_plain(self) -> bool:
        """Whether the data are all samples of all traces."""
        return (
            self.windows is None and self.band is None and (self.weights is None or bool(self.weights.all()))
        )

    @property
    def highest(self) -> float:
        """The highest frequency that is fitted."""
        return self.frequency if self.band is None else min(self.band[1], self.frequency)

    def interval(self, purpose: str) -> float:
        """Return the time between samples, or raise `InputError` that the `purpose` needs one."""
        gaps = np.diff(self.times)
        if not len(gaps) or np.ptp(gaps) > 1e-6 * gaps.mean():
            raise InputError(f"{purpose} needs equally spaced times")
        return float(gaps.mean())

    def _by_trace(self, name: str, given: ByTrace) -> Array:
        values = real_array(name, given(self.offsets) if callable(given) else given)
        if values.shape[self.offsets.ndim :] == (1,):
            values = values[..., 0]
        if np.isnan(values).any():
            raise InputError(f"{name} has NaN or a missing value; to leave a trace out, give it the weight 0")
        try:
            return np.broadcast_to(values, self.offsets.shape).ravel()
        except ValueError:
            raise InputError(
                f"{name} must broadcast to the shape of the offsets, {self.offsets.shape}, but has {values.shape}"
            ) from None

    def with_window(self, start: ByTrace | None, end: ByTrace | None, taper: float | None) -> Self:
        """Return a copy whose windows are the overlap of the present ones and these."""
        starts, ends = (-np.inf, np.inf) if self.windows is None else self.windows
        starts = np.maximum(starts, self._by_trace("start", -np.inf if start is None else start))
        ends = np.minimum(ends, self._by_trace("end", np.inf if end is None else end))
        if taper is not None and (finite_array("taper", taper).ndim or taper < 0):
            raise InputError(f"taper must be one duration of at least 0, not {taper!r}")
        return replace(self, windows=np.array([starts, ends]), taper=self.taper if taper is None else taper)

    def with_weights(self, given: ByTrace) -> Self:
        """Return a copy whose weights are multiplied by these, which are scaled down if any exceeds 1."""
        weights = finite_array("weights", self._by_trace("weights", given))
        if weights.min() < 0:
            raise InputError(f"weights must not be negative, but one is {weights.min():g}")
        earlier = 1.0 if self.weights is None else self.weights
        return replace(self, weights=earlier * weights / max(weights.max(), 1.0))

    def with_band(self, highest: float, lowest: float) -> Self:
        """Return a copy with this band in the place of any other."""
        self.interval("a band")
        return replace(
            self, band=(float(finite_array("lowest", lowest)), positive_number("highest", highest))
        )

    def with_envelope(self, floor: ArrayLike, spacing: float | None) -> Self:
        """Return a copy that takes envelopes. Without a band or a window, it gets the widest of each."""
        self.interval("an envelope")
        return replace(
            self.with_window(None, None, None),
            band=self.band or (0.0, self.frequency),
            floors=self.deviations("floor", floor),
            spacing=None if spacing is None else positive_number("spacing", spacing),
        )

    def without_band(self) -> Self:
        """Return a copy with the windows and weights, but with no band and no envelope."""
        return replace(self, band=None, floors=None)

    def deviations(self, name: str, given: ArrayLike) -> Array:
        """Return a standard deviation for each trace. That of a trace which is left out is ignored, and becomes 1."""
        sizes, shape = real_array(name, given), (*self.offsets.shape, 1)
        try:
            sizes = np.broadcast_to(sizes, shape).ravel()
        except ValueError:
            raise InputError(f"{name} must broadcast to the shape {shape}, but has {sizes.shape}") from None
        sizes = np.where(self._is_live(self._window_shapes()[1]), sizes, 1.0)
        if len(bad := np.flatnonzero(~np.isfinite(sizes) | (sizes <= 0))):
            raise InputError(
                f"{name} must be positive and finite, but is {sizes[bad[0]]:g} for the trace {self._index(bad[0])}; "
                "to leave a dead trace out, first give it the weight 0"
            )
        return sizes

    def _is_live(self, shapes: np.ndarray) -> np.ndarray:
        """Return whether each trace has a weight and samples in its window, from the `_window_shapes`."""
        return (shapes[:, 0] > 0) & (True if self.weights is None else self.weights > 0)

    def _index(self, trace: int) -> list[int]:
        return [int(each) for each in np.unravel_index(trace, self.offsets.shape)]

    def _window_shapes(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each trace's first sample, and a row with its gate's `count`, `left` and `right`."""
        times, size = self.times, self.offsets.size
        if self.windows is None:
            return np.zeros(size, int), np.tile([len(times), 0, 0], (size, 1))
        slack = 1e-9 * np.abs(times).max()
        taper = (TAPER_PERIODS / self.highest if self.taper is None else self.taper) - slack
        firsts = np.searchsorted(times, self.windows[0] - slack)
        stops = np.searchsorted(times, self.windows[1] + slack)
        counts = np.maximum(stops - firsts, 0)
        lefts = (np.searchsorted(times, times.take(firsts, mode="clip") + taper) - firsts) * (firsts > 0)
        rights = stops - np.searchsorted(times, times[stops - 1] - taper)
        halves = np.clip([lefts, rights], 0, np.where(firsts > 0, counts // 2, counts)) // 2
        return firsts, np.column_stack([counts, *halves])

    @cached_property
    def batches(self) -> list[Batch]:
        """The traces that have data, in batches. Asking for them raises `InputError` if there are none."""
        firsts, shapes = self._window_shapes()
        live = np.flatnonzero(self._is_live(shapes))
        if not len(live):
            raise InputError(
                f"the windows and weights leave no sample of the record, which lasts from {self.times[0]:g} to "
                f"{self.times[-1]:g}"
            )
        distinct, which, counts = np.unique(shapes[live], axis=0, return_inverse=True, return_counts=True)
        groups = np.split(live[np.argsort(which.ravel(), kind="stable")], counts.cumsum()[:-1])
        batches, most = [], max(1, BATCH_SAMPLES // len(self.times))
        band = None if self.band is None else (self.interval("a band"), *self.band)
        for (count, left, right), traces in zip(distinct.tolist(), groups, strict=True):
            gate = Gate(count, left, right) if band is None else CosineGate(count, left, right, *band)
            if gate.width:
                whole = Batch(traces, firsts[traces], gate, self._envelope(gate))
                batches += [whole.subset(part) for part in slices(len(traces), most)]
        if not batches and self.band is not None:
            raise InputError(f"no frequency of the record lies between {self.band[0]:g} and {self.band[1]:g}")
        return batches

    def _envelope(self, gate: Gate) -> Envelope | None:
        if self.floors is None or not isinstance(gate, CosineGate):
            return None
        return Envelope(gate, self.spacing or BIN_PERIODS * 2 * gate.length * gate.interval / gate.width)

    @cached_property
    def counts(self) -> np.ndarray:
        """The number of data of each trace."""
        counts = np.zeros(self.offsets.size, int)
        for batch in self.batches:
            counts[batch.traces] = batch.width
        return counts

    @cached_property
    def starts(self) -> np.ndarray:
        """Where the data of each trace begin, and lastly their number."""
        return np.concatenate([[0], self.counts.cumsum()])

    def take(self, data: Array, batch: Batch) -> Array:
        """Return a batch's part of the flat `data`, with a row for each of its traces."""
        return sliding_window_view(data, batch.width)[self.starts[batch.traces]]

    def put(self, data: Array, batch: Batch, rows: Array) -> None:
        """Write a row for each of a batch's traces into the flat `data`."""
        sliding_window_view(data, batch.width, writeable=True)[self.starts[batch.traces]] = rows

    def _joined(self, rows_of: Callable[[Batch], Array]) -> Array:
        data = np.empty(self.starts[-1])
        for batch in self.batches:
            self.put(data, batch, rows_of(batch))
        return data

    def axis(self) -> dict[str, Array]:
        """Return the time or the frequency of each datum, under the name of its column in the table of the fit."""

        def entries(batch: Batch) -> Array:
            if batch.envelope is not None:
                return self.times[batch.firsts, None] + batch.envelope.middles
            if isinstance(batch.gate, CosineGate):
                return batch.gate.frequencies
            return sliding_window_view(self.times, batch.width)[batch.firsts]

        name = "t" if self.band is None or self.floors is not None else "frequency"
        is_alike = self.windows is None and self.counts.all()
        return {
            name: entries(self.batches[0].subset(slice(1))).reshape(1, -1)
            if is_alike
            else self._joined(entries)
        }

    def tapers(self) -> Array:
        """Return the window times the weight, by trace and sample."""
        tapers = np.zeros((self.offsets.size, len(self.times)))
        for batch in self.batches:
            weights = np.ones(len(batch.traces)) if self.weights is None else self.weights[batch.traces]
            tapers[batch.traces] = batch.placed(np.outer(weights, batch.gate.taper()), len(self.times))
        return tapers

    def samples(self, traces: ArrayLike) -> Array:
        """Return measured traces with a row for each, and with zeros in the place of muted samples that are missing."""
        values, shape = real_array("traces", traces), (*self.offsets.shape, len(self.times))
        if values.shape != shape:
            raise InputError(f"the traces must have the shape {shape}, not {values.shape}")
        values = values.reshape(-1, len(self.times))
        if (is_missing := ~np.isfinite(values)).any() and len(
            bad := np.argwhere(is_missing & (self.tapers() > 0))
        ):
            raise InputError(
                f"the traces must be finite, but {self._index(bad[0, 0])} is not at the time "
                f"{self.times[bad[0, 1]]:g}; leave it out by a window or by the weight 0"
            )
        return np.where(is_missing, 0.0, values)

    def measured(self, samples: Array, deviations: Array | None = None) -> Array:
        """Return the data of measured samples. Envelopes lose the energy of noise with these standard `deviations`."""

        def rows(batch: Batch) -> Array:
            gated = batch.gated(samples[batch.traces])
            if batch.envelope is None or self.floors is None:
                return gated
            noise = 0.0 if deviations is None else deviations[batch.traces, None]
            return EnvelopePoint(batch.envelope, gated, self.floors[batch.traces, None], noise).value

        return self._joined(rows)

    def noise(self, deviations: Array) -> Array:
        """Return the standard deviation that the likelihood gives each datum, from that of each trace's samples."""

        def rows(batch: Batch) -> Array:
            weights = 1.0 if self.weights is None else self.weights[batch.traces, None]
            return (
                deviations[batch.traces, None] / weights / (batch.gate.taper() if self.band is None else 1.0)
            )

        return self._joined(rows)
