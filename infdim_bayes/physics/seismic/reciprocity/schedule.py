"""The order in which sources and receivers are simulated, so that their fields meet within a budget of memory."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from infdim_bayes.linalg.blocks import slices

STREAMED = 4
"""So many fields come and go together. Each field that stays is then read from memory once for four traces."""


@dataclass(frozen=True)
class Schedule:
    """A schedule brings batches of sources and of receivers together, until each trace has had both of its fields.

    Each group simulates its own sources. A batch of receivers is divided among the groups, and sent to all.

    Attributes:
        sources: For each group, the batches of its sources. All groups have equally many, of which some may be empty.
        receivers: The batches of receivers.
        visits: The pairs of a batch of sources and one of receivers, in order. A batch stays until another is due.
    """

    sources: list[list[np.ndarray]]
    receivers: list[np.ndarray]
    visits: np.ndarray

    @staticmethod
    def within(slots: int, owned: Sequence[np.ndarray], traces: np.ndarray) -> "Schedule":
        """Return the schedule with the fewest simulations among those that hold at most `slots` fields, or two.

        If all sources of a group fit, or all receivers, each is simulated once.

        Args:
            slots: The number of fields that fit on a rank.
            owned: The sources of each group, ascending.
            traces: A row with the source and the receiver of each trace.
        """
        slots, count = max(slots, 2), len(owned)
        few = range(min(STREAMED, slots - 1), 0, -1)
        shared = sorted({min(count * -(-size // count), slots - 1) for size in few} | {*few}, reverse=True)
        candidates = [
            *(Schedule._of(owned, traces, slots - size, size, holds_sources=True) for size in shared),
            *(Schedule._of(owned, traces, size, slots - size, holds_sources=False) for size in few),
        ]
        return min(candidates, key=lambda each: (each.simulations, max(each.slots)))

    @staticmethod
    def _of(
        owned: Sequence[np.ndarray], traces: np.ndarray, sources: int, receivers: int, *, holds_sources: bool
    ) -> "Schedule":
        """Return the schedule with batches of these sizes, in which one kind stays while all of the other pass."""
        owned = [np.intersect1d(each, traces[:, 0]) for each in owned]
        numbers, places = np.unique(traces[:, 1], return_inverse=True)
        batch_of = np.zeros(traces[:, 0].max(initial=0) + 1, int)
        for each in owned:
            batch_of[each] = np.arange(len(each)) // sources
        parts = list(slices(max(map(len, owned)), sources))
        is_visited = np.zeros((len(parts), -(-len(numbers) // receivers)), bool)
        is_visited[batch_of[traces[:, 0]], places // receivers] = True
        return Schedule(
            [[each[part] for part in parts] for each in owned],
            [numbers[part] for part in slices(len(numbers), receivers)],
            np.argwhere(is_visited) if holds_sources else np.argwhere(is_visited.T)[:, ::-1],
        )

    def _sizes(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the largest size of each batch of sources in any group, and the size of each batch of receivers."""
        sources = np.array([[len(batch) for batch in each] for each in self.sources], int).max(axis=0)
        return sources, np.array([len(batch) for batch in self.receivers], int)

    @property
    def slots(self) -> tuple[int, int]:
        """The most sources, and the most receivers, whose fields a rank holds."""
        sources, receivers = self._sizes()
        return int(sources.max(initial=0)), int(receivers.max(initial=0))

    @property
    def simulations(self) -> int:
        """The simulations that a group runs or waits for."""
        (sources, receivers), is_new = self._sizes(), np.diff(self.visits, axis=0, prepend=-1) != 0
        turns = -(-receivers // len(self.sources))
        return int(sources[self.visits[is_new[:, 0], 0]].sum() + turns[self.visits[is_new[:, 1], 1]].sum())
