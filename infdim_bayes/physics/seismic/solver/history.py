"""The snapshots of a wave at every few steps, kept or made again within a budget of memory."""

import weakref
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from infdim_bayes.core.models.revolve import Trajectory
from infdim_bayes.physics.seismic.solver.leapfrog import Snapshot, Wave
from infdim_bayes.physics.seismic.solver.scheme import Matrices

MIN_CHECKPOINTS = 4
"""A plan has room for at least so many checkpoints if it needs any."""


class TapePlan(NamedTuple):
    """This says how many snapshots the tape holds, and how many checkpoints are kept to fill it again from."""

    length: int
    slots: int

    @staticmethod
    def within(memory: float, snapshots: int, state: float, row: float) -> "TapePlan":
        """Return the plan that fits the `memory`, given the bytes of one `state` and of one snapshot.

        The tape is as long as leaves room for a checkpoint before each span. If none does, the tape and the
        checkpoints each get half of the memory.
        """
        lengths = np.arange(snapshots, 0, -1)
        spans = -(-snapshots // lengths)
        if (fits := lengths * row + (spans - 1) * state <= memory).any():
            return TapePlan(int(lengths[fits][0]), int(spans[fits][0]) + 1)
        return TapePlan(max(int(memory / 2 / row), 1), max(int(memory / 2 / state), MIN_CHECKPOINTS))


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
        self._tapes = [Snapshot.tape(each.scheme, has_mass, plan.length) for each in waves]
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
        """Return the states after the span with this number, which counts from 1. Those after the last are not needed."""
        is_last = number == len(self._spans)
        self._run(number, before, tapes=is_last or self._change is not None)
        return [] if is_last else [each.state.copy() for each in self._waves]

    def _run(self, number: int, before: list[np.ndarray], *, tapes: bool) -> None:
        span, (wave, *tangents) = self._spans[number - 1], self._waves
        for k, each in enumerate(self._waves):
            if before or each.step:
                each.state[:], each.step = before[k] if before else 0.0, span.start
        for row, step in enumerate(span if tapes else []):
            wave.visit(step, record=(snapshot := self._tapes[0].row(row)))
            for each in tangents:
                assert self._change is not None
                each.visit(step, record=self._tapes[1].row(row), scatter=(snapshot, self._change))
        self._taped = number if tapes else self._taped
        for each in self._waves if number < len(self._spans) else []:
            each.advance(self._spans[number].start)

    def forwards(self) -> Iterator[tuple[int, Snapshot]]:
        """Yield each step with the wave's snapshot, if the tape `is_whole`."""
        return ((step, self._tapes[0].row(row)) for row, step in enumerate(self._spans[0]))

    def backwards(self) -> Iterator[tuple[int, list[Snapshot]]]:
        """Yield each step with a snapshot of each wave, which lasts until the next is asked for."""
        for number, before, _ in self._checkpoints.backwards(len(self._spans)):
            if number != self._taped:
                self._run(number, before, tapes=True)
            for row, step in reversed(list(enumerate(self._spans[number - 1]))):
                yield step, [each.row(row) for each in self._tapes]
