"""The snapshots of a wave at every few steps, kept or made again within a budget of memory."""

import math
import weakref
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from infdim_bayes.core.models.revolve import Trajectory
from infdim_bayes.physics.seismic.solver.leapfrog import Snapshot, Wave
from infdim_bayes.physics.seismic.solver.scheme import Matrices, Scheme
from infdim_bayes.runtime.compilation import kernel
from infdim_bayes.runtime.simd import aligned_zeros

MIN_CHECKPOINTS = 4
"""A plan has room for at least so many checkpoints if it needs any."""
BLOCK = 256
"""In single precision, so many values in a row are taped as 16-bit multiples of one unit.

That leaves an error of 2e-5 of the largest among them, which is less than that of a sum at a stride.
"""


class TapePlan(NamedTuple):
    """This says how a history fits in its memory.

    Attributes:
        length: The number of snapshots that the tape holds.
        slots: The number of checkpoints from which it is filled again.
    """

    length: int
    slots: int


class Footprint(NamedTuple):
    """These are the largest sizes on any rank, in bytes, of a wave's state and of a snapshot on a tape."""

    state: float
    snapshot: float

    @staticmethod
    def of(scheme: Scheme, has_mass: bool) -> "Footprint":
        """Measure them. The call is collective."""
        size, values = np.dtype(scheme.dtype).itemsize, sum(map(math.prod, Snapshot.shapes(scheme, has_mass)))
        sizes = size * scheme.size, values * (2 + 4 / BLOCK if size == 4 else size)
        return Footprint(*map(scheme.elements.points.largest, sizes))

    def plan(self, memory: float, snapshots: int) -> TapePlan:
        """Return the plan that fits the `memory`.

        The tape is as long as leaves room for a checkpoint before each span. If none does, the tape and the
        checkpoints each get half of the memory.
        """
        lengths = np.arange(snapshots, 0, -1)
        spans = -(-snapshots // lengths)
        if (fits := lengths * self.snapshot + (spans - 1) * self.state <= memory).any():
            return TapePlan(int(lengths[fits][0]), int(spans[fits][0]) + 1)
        slots = max(int(memory / 2 / self.state), MIN_CHECKPOINTS)
        return TapePlan(max(int(memory / 2 / self.snapshot), 1), slots)


@kernel(fastmath=True)
def _pack(values: np.ndarray, magnitudes: np.ndarray, digits: np.ndarray, units: np.ndarray) -> None:
    """Round each block of values to multiples of its unit.

    The `magnitudes` are a view of the values as integers, whose largest the compiler finds by vectors.
    """
    for block in range(len(units)):
        largest = np.int32(0)
        for k in range(BLOCK):
            largest = max(largest, np.int32(magnitudes[block, k] & 0x7FFFFFFF))
        units[block] = max(np.int32(largest).view(np.float32), np.float32(1e-30)) / np.float32(32000)
        factor = np.float32(1) / units[block]
        for k in range(BLOCK):
            digits[block, k] = np.int32(np.rint(values[block, k] * factor))


@kernel(fastmath=True)
def _unpack(digits: np.ndarray, units: np.ndarray, values: np.ndarray) -> None:
    for block in range(len(units)):
        unit = units[block]
        for k in range(BLOCK):
            values[block, k] = np.float32(digits[block, k]) * unit


class _PlainTape:
    """This holds snapshots as they are."""

    def __init__(self, scheme: Scheme, has_mass: bool, length: int) -> None:
        self._rows = Snapshot.tape(scheme, has_mass, length)

    def room(self, row: int) -> Snapshot:
        """Return where to record a snapshot, before `keep` is called."""
        return self._rows.row(row)

    def keep(self, row: int) -> None:
        """Take the snapshot that has just been recorded."""

    def __getitem__(self, row: int) -> Snapshot:
        return self.room(row)


class _PackedTape:
    """This holds snapshots in 16 bits. All go in and out through one room, in which each array starts a block."""

    def __init__(self, scheme: Scheme, has_mass: bool, length: int) -> None:
        shapes = Snapshot.shapes(scheme, has_mass)
        *starts, blocks = np.cumsum([0, *(-(-math.prod(each) // BLOCK) for each in shapes)]).tolist()
        self._values = aligned_zeros(blocks, BLOCK, dtype=np.float32)
        rests = (self._values[start:].ravel() for start in starts)
        self._room = Snapshot(*(a[: math.prod(b)].reshape(b) for a, b in zip(rests, shapes, strict=True)))
        self._digits = np.empty((length, blocks, BLOCK), np.int16)
        self._units = np.empty((length, blocks), np.float32)

    def room(self, row: int) -> Snapshot:
        return self._room

    def keep(self, row: int) -> None:
        _pack(self._values, self._values.view(np.int32), self._digits[row], self._units[row])

    def __getitem__(self, row: int) -> Snapshot:
        _unpack(self._digits[row], self._units[row], self._values)
        return self._room


class History:
    """This runs a wave once, and can then give its snapshots from the last to the first any number of times.

    Args:
        waves: The wave at rest, and perhaps its tangent, into which the `change` of the medium scatters it.
        visits: The steps of the snapshots.
        stop: The step up to which the first run goes.

    Attributes:
        is_whole: Whether the tape holds all snapshots.
    """

    def __init__(
        self,
        waves: list[Wave],
        change: Matrices | None,
        visits: range,
        stop: int,
        has_mass: bool,
        plan: TapePlan,
    ) -> None:
        self._waves, self._change, self.scale = waves, change, waves[0].scale
        tape = _PackedTape if waves[0].scheme.dtype == np.float32 else _PlainTape
        self._tapes = [tape(each.scheme, has_mass, plan.length) for each in waves]
        # The first span is the short one, since the last need not be run again.
        self._spans = [
            visits[max(end - plan.length, 0) : end] for end in range(len(visits), 0, -plan.length)
        ][::-1]
        self.is_whole, self._taped = len(self._spans) == 1, 0
        # A cycle of references would keep the tapes until a collection.
        advance = partial(History._advance, weakref.proxy(self))
        self._checkpoints: Trajectory[list[np.ndarray]] = Trajectory(
            [], len(self._spans), advance, plan.slots
        )
        for _ in self._checkpoints.fill():
            pass
        for each in waves:
            each.advance(stop)
        if self.is_whole:
            self._waves = []

    def _advance(self, number: int, before: list[np.ndarray]) -> list[np.ndarray]:
        """Return the states after the span with this number, counted from 1. Those after the last are not needed."""
        is_last = number == len(self._spans)
        self._run(number, before, tapes=is_last or self._change is not None)
        return [] if is_last else [each.state.copy() for each in self._waves]

    def _run(self, number: int, before: list[np.ndarray], *, tapes: bool) -> None:
        span, (wave, *tangents) = self._spans[number - 1], self._waves
        for k, each in enumerate(self._waves):
            if before or each.step:
                each.state[:], each.step = before[k] if before else 0.0, span.start
        for row, step in enumerate(span if tapes else []):
            wave.visit(step, record=(snapshot := self._tapes[0].room(row)))
            for each in tangents:
                assert self._change is not None
                each.visit(step, record=self._tapes[1].room(row), scatter=(snapshot, self._change))
            for tape in self._tapes:
                tape.keep(row)
        self._taped = number if tapes else self._taped
        for each in self._waves if number < len(self._spans) else []:
            each.advance(self._spans[number].start)

    def forwards(self) -> Iterator[tuple[int, Snapshot]]:
        """Yield each step with the wave's snapshot, if the tape `is_whole`."""
        return ((step, self._tapes[0][row]) for row, step in enumerate(self._spans[0]))

    def backwards(self) -> Iterator[tuple[int, list[Snapshot]]]:
        """Yield each step with a snapshot of each wave, which lasts until the next is asked for."""
        for number, before, _ in self._checkpoints.backwards(len(self._spans)):
            if number != self._taped:
                self._run(number, before, tapes=True)
            for row, step in reversed(list(enumerate(self._spans[number - 1]))):
                yield step, [each[row] for each in self._tapes]
