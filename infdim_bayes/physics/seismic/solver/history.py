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
from infdim_bayes.runtime.simd import lanes_of

MIN_CHECKPOINTS = 4
"""A plan has room for at least so many checkpoints if it needs any."""
_LANES = lanes_of(np.float32)


class TapePlan(NamedTuple):
    """This says how a history fits in its memory.

    Attributes:
        length: The number of snapshots that the tape holds.
        slots: The number of checkpoints from which it is filled again.
        is_packed: Whether the strains take 16 bits, which leaves an error of 2e-5 of the largest in each cell.
    """

    length: int
    slots: int
    is_packed: bool = False


class Footprint(NamedTuple):
    """These are the largest sizes on any rank, in bytes, of a wave's state and of its snapshot, plain and packed."""

    state: float
    plain: float
    packed: float

    @staticmethod
    def of(scheme: Scheme, has_mass: bool) -> "Footprint":
        """Measure them. Double precision is never packed. The call is collective."""
        strains, *others = map(math.prod, Snapshot.shapes(scheme, has_mass))
        size = np.dtype(scheme.dtype).itemsize
        counts = scheme.size, strains + sum(others), strains / (2 if size == 4 else 1) + sum(others)
        return Footprint(*(scheme.elements.points.largest(size * each) for each in counts))

    def whole(self, memory: float, snapshots: int) -> TapePlan | None:
        """Return the plan of a tape with all snapshots, if one fits."""
        if snapshots * self.packed > memory:
            return None
        return TapePlan(snapshots, 2, snapshots * self.plain > memory)

    def plan(self, memory: float, snapshots: int) -> TapePlan:
        """Return the plan that fits the `memory`.

        The tape is as long as leaves room for a checkpoint before each span. If none does, the tape and the
        checkpoints each get half of the memory.
        """
        if plan := self.whole(memory, snapshots):
            return plan
        lengths, is_packed = np.arange(snapshots, 0, -1), self.packed < self.plain
        spans = -(-snapshots // lengths)
        if (fits := lengths * self.packed + (spans - 1) * self.state <= memory).any():
            return TapePlan(int(lengths[fits][0]), int(spans[fits][0]) + 1, is_packed)
        slots = max(int(memory / 2 / self.state), MIN_CHECKPOINTS)
        return TapePlan(max(int(memory / 2 / self.packed), 1), slots, is_packed)


@kernel(fastmath=True)
def _pack(values: np.ndarray, digits: np.ndarray, units: np.ndarray, factors: np.ndarray) -> None:
    """Round each cell's values to 16-bit multiples of its unit. They go by group, and then flat with the lane last."""
    for g in range(len(values)):
        own, rounded, largest = values[g], digits[g], units[g]
        for lane in range(_LANES):
            largest[lane] = 1e-30
        for k in range(len(own) // _LANES):
            for lane in range(_LANES):
                largest[lane] = max(largest[lane], abs(own[k * _LANES + lane]))
        for lane in range(_LANES):
            factors[lane], largest[lane] = 32000 / largest[lane], largest[lane] / 32000
        for k in range(len(own) // _LANES):
            for lane in range(_LANES):
                rounded[k * _LANES + lane] = np.rint(own[k * _LANES + lane] * factors[lane])


@kernel(fastmath=True)
def _unpack(digits: np.ndarray, units: np.ndarray, values: np.ndarray) -> None:
    for g in range(len(values)):
        own, rounded, unit = values[g], digits[g], units[g]
        for k in range(len(own) // _LANES):
            for lane in range(_LANES):
                own[k * _LANES + lane] = np.float32(rounded[k * _LANES + lane]) * unit[lane]


class _Tape:
    """This holds snapshots. If they are packed, all share one array for their strains, which is filled on demand."""

    def __init__(self, scheme: Scheme, has_mass: bool, plan: TapePlan) -> None:
        self._is_packed, self._rows = (
            plan.is_packed,
            Snapshot.tape(scheme, has_mass, 1 if plan.is_packed else plan.length),
        )
        if plan.is_packed:
            strains, inertia, drag = self._rows
            self._rows = Snapshot(
                strains, *(np.zeros((plan.length, *each.shape[1:]), each.dtype) for each in (inertia, drag))
            )
            self._values = strains.reshape(strains.shape[1], math.prod(strains.shape[2:]))
            self._digits = np.empty((plan.length, *self._values.shape), np.int16)
            self._units = np.empty((plan.length, len(self._values), _LANES), np.float32)

    def room(self, row: int) -> Snapshot:
        """Return where to record a snapshot, before `keep` is called."""
        strains, inertia, drag = self._rows
        return Snapshot(strains[0 if self._is_packed else row], inertia[row], drag[row])

    def keep(self, row: int) -> None:
        if self._is_packed:
            _pack(self._values, self._digits[row], self._units[row], np.empty(_LANES, np.float32))

    def __getitem__(self, row: int) -> Snapshot:
        if self._is_packed:
            _unpack(self._digits[row], self._units[row], self._values)
        return self.room(row)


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
        self._tapes = [_Tape(each.scheme, has_mass, plan) for each in waves]
        # The first span is the short one, since the last need not be run again.
        self._spans = [
            visits[max(end - plan.length, 0) : end] for end in range(len(visits), 0, -plan.length)
        ][::-1]
        self.is_whole, self._taped = len(self._spans) == 1, 0
        advance = partial(
            History._advance, weakref.proxy(self)
        )  # a cycle would keep the tapes until a collection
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
