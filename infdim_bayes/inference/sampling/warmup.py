"""The warm-up of Markov chains: windows of doubling length, after each of which the reference is refitted."""

from dataclasses import replace

import numpy as np

from ...linalg.random import Key
from .cloud import Cloud
from .kernels import Move, Target
from .tuning import Kernel, affordable_points

SLOWNESS = {"hmc": 1, "mala": 3, "pcn": 1}
HEAD, FIRST_WINDOW, TAIL, LONGEST = 15, 30, 25, 1000
"""In transitions of HMC. The head and the tail tune the step alone."""
SETTLED = 2.0
"""A fit that changes no standard deviation by more than this factor is the last."""


class Warmup:
    """Without a given `length`, it ends early once the fits have settled."""

    def __init__(self, kernel: Kernel, length: int | None) -> None:
        self.kernel, self.done = kernel, 0
        chains, unit = len(kernel.angles), SLOWNESS[kernel.method]
        self._may_end_early = length is None
        self.length = unit * LONGEST if length is None else length
        self._head, self._tail = (min(unit * part, self.length // 5) for part in (HEAD, TAIL))
        self._first_window = unit * FIRST_WINDOW * max(4 // chains, 1)
        self._window = self._window_from(self._head, self._first_window)
        self._points: list[Cloud] = []
        self._turns, self._signs = np.zeros((2, chains))

    @property
    def is_early(self) -> bool:
        """Whether the chains may still be far out, where long trajectories are wasted."""
        return self.done < self._head

    def _window_from(self, start: int, size: int) -> range:
        """It takes the rest if another would not fit."""
        end = self.length - self._tail
        if self.kernel.method == "pcn" or start >= end:
            return range(0)
        return range(start, start + size if start + 3 * size <= end else end)

    def learn(self, result: Move, key: Key) -> None:
        """The gain falls only when the error changes its sign (Kesten's rule), so a far step size is soon reached."""
        signs = np.sign(self.kernel.errors(result))
        self._turns, self._signs = self._turns + (signs != self._signs), signs
        self.kernel = self.kernel.tuned(result, (1 + self._turns) ** -0.7)
        cloud, window = result.cloud, self._window
        stride = -(-len(window) * cloud.width // affordable_points(cloud.points))
        if self.done in window and (window.stop - 1 - self.done) % stride == 0:
            self._points.append(cloud)
        self.done += 1
        if window and self.done == window.stop:
            self._refit(key)
        if self.done == self.length:
            self._pool()

    def _refit(self, key: Key) -> None:
        self.kernel, change = self.kernel.refitted(
            Target(self.kernel.reference), Cloud.join(self._points), key
        )
        self._points, self._turns = [], np.minimum(self._turns, 2)
        self._pool()
        is_first = len(self._window) == self._first_window
        if self._may_end_early and change < (1.2 if is_first else SETTLED):
            self.length = self.done + self._tail
        self._window = self._window_from(self.done, 2 * len(self._window))

    def _pool(self) -> None:
        """Give the chains one step, except for one that needs a far smaller step where it is."""
        angles = self.kernel.angles
        self.kernel = replace(self.kernel, angles=np.minimum(np.exp(np.log(angles).mean()), 2 * angles))
