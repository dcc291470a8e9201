"""Gathering the calls that independent, adaptive computations make of one function into batches."""

import hashlib
from collections.abc import Callable, Iterable
from itertools import batched

from infdim_bayes.errors import SolveError
from infdim_bayes.runtime.checks import Array

type Outcome = Array | SolveError

TASKS_PER_WORKER = 32
"""How many tasks advance together. More keep the workers busier, and hold more points in memory."""


class _Unknown(BaseException):
    """A task needs a value that the next batch will give."""


class Lockstep:
    """A function, which `evaluate` gives for a list of points, and a `map` for tasks that call it.

    A task that needs a new value is abandoned. When all have been, their points are evaluated as one batch, and they
    start again with those values known. So tasks must be cheap and repeatable. They need no threads, and all ranks
    make their collective calls in the same order.

    Args:
        width: How many points are evaluated at once. With one, the tasks just run in turn.
    """

    def __init__(self, evaluate: Callable[[list[Array]], list[Outcome]], width: int) -> None:
        self._evaluate, self._width = evaluate, width
        self._known: dict[bytes, Outcome] | None = None
        self._wanted: dict[bytes, Array] = {}

    def __call__(self, x: Array) -> Array:
        if self._known is None:
            (outcome,) = self._evaluate([x])
        elif (key := digest([x])) in self._known:
            outcome = self._known[key]
        else:
            self._wanted[key] = x
            raise _Unknown
        if isinstance(outcome, SolveError):
            raise outcome
        return outcome

    def map[T, R](self, task: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """Return the task's result for each item. A task may use `map` itself."""
        if self._width == 1:
            return [task(item) for item in items]
        if self._known is not None:
            return self._advance(task, items)
        chunks = batched(items, TASKS_PER_WORKER * self._width)
        return [result for chunk in chunks for result in self._complete(task, chunk)]

    def _advance[T, R](self, task: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """Take every task as far as the known values allow."""
        results, is_waiting = [], False
        for item in items:
            try:
                results.append(task(item))
            except _Unknown:
                is_waiting = True
        if is_waiting:
            raise _Unknown
        return results

    def _complete[T, R](self, task: Callable[[T], R], items: tuple[T, ...]) -> list[R]:
        self._known = {}
        try:
            while True:
                try:
                    return self._advance(task, items)
                except _Unknown:
                    wanted, self._wanted = self._wanted, {}
                self._known.update(zip(wanted, self._evaluate(list(wanted.values())), strict=True))
        finally:
            self._known, self._wanted = None, {}


def digest(points: Iterable[Array]) -> bytes:
    """Return a hash of all bits of these points."""
    total = hashlib.sha256()
    for x in points:
        total.update(x.tobytes())
    return total.digest()
