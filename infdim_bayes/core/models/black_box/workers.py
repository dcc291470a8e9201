"""Calls that spend their time waiting, made several at once; and ranks that wait without taking a core."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from mpi4py import MPI

from infdim_bayes.runtime.collectives import on_root

LONGEST_SLEEP = 0.005
"""In seconds. It balances the delay of a waiting rank against the processor time that it takes."""


def concurrently[T, R](
    function: Callable[[T], R], items: Sequence[T], workers: int, stop: Callable[[], None] | None = None
) -> list[R]:
    """Return the function's results for the items, in their order, from so many threads.

    After an error or Ctrl-C no further call begins. Those under way are waited for, once `stop` has told them to end.
    """
    if not items or (stop is None and min(workers, len(items)) == 1):
        return [function(item) for item in items]
    pool = ThreadPoolExecutor(min(workers, len(items)))
    try:
        return list(pool.map(function, items))
    finally:
        if stop is not None:
            stop()
        pool.shutdown(cancel_futures=True)


def wait_for(comm: MPI.Comm) -> None:
    """Sleep until all ranks are here. MPI's own waits spin, and would take the cores from a simulator."""
    if comm.size > 1:
        request, start = comm.Ibarrier(), time.monotonic()
        while not request.Test():
            time.sleep(min((time.monotonic() - start) / 10, LONGEST_SLEEP))


def while_others_sleep[T](comm: MPI.Comm, task: Callable[[], T]) -> T:
    """Run a long `task` on rank 0, and give every rank its result or its error."""
    if comm.size == 1:
        return task()

    def and_wake() -> T:
        try:
            return task()
        finally:
            wait_for(comm)

    if comm.rank:
        wait_for(comm)
    return on_root(comm, and_wake)
