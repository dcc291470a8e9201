"""Keeping the ranks of a job together when something goes wrong on one of them."""

import gc
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import threadpoolctl
from mpi4py import MPI

from infdim_bayes.errors import InputError, SolveError
from infdim_bayes.runtime.checks import Array

SPARE_COMMUNICATORS = 48
"""Enough for the next mesh, model and solver: on two ranks those were counted to take 6, 12 and 5."""


@contextmanager
def collective_errors(comm: MPI.Comm) -> Iterator[None]:
    """Raise on every rank if the body, which must not communicate, raises on any."""
    failure = None
    try:
        yield
    except Exception as error:
        failure = error
    if not comm.allreduce(failure is not None, MPI.LOR):
        return
    reports = comm.allgather(None if failure is None else _report(failure))
    kind, message = next(filter(None, reports))
    raise kind(message) from failure


def _report(error: Exception) -> tuple[type[Exception], str]:
    """Return the class and the message with which all ranks raise this error."""
    for kind in (SolveError, InputError, MemoryError):
        if isinstance(error, kind):
            return kind, str(error)
    return InputError, f"{type(error).__name__}: {error}"


def on_root[T](comm: MPI.Comm, task: Callable[[], T]) -> T:
    """Run `task` on rank 0, and give every rank its result or its error."""
    with collective_errors(comm):
        result = task() if comm.rank == 0 else None
    return comm.bcast(result)


def arrays_from_root(comm: MPI.Comm, task: Callable[[], tuple[Array, ...]]) -> list[Array]:
    """Do as `on_root` for large arrays of doubles. They are sent without a copy, and come in Fortran order."""
    with collective_errors(comm):
        arrays = [np.asfortranarray(each, float) for each in task()] if comm.rank == 0 else []
    shapes = comm.bcast([each.shape for each in arrays])
    arrays = arrays or [np.empty(shape, order="F") for shape in shapes]
    for each in arrays:
        comm.Bcast(each.T)
    return arrays


def allreduce_sum(comm: MPI.Comm, local: Any) -> Array:
    """Return the sum of an array over the ranks."""
    result = np.array(local, dtype=np.float64, order="C")
    if comm.size > 1:
        comm.Allreduce(MPI.IN_PLACE, result)
    return result


def all_ranks(comm: MPI.Comm, holds: Any) -> bool:
    """Return whether something holds on all ranks."""
    return bool(holds) if comm.size == 1 else not allreduce_sum(comm, not holds)


def own_share(comm: MPI.Comm, size: int) -> slice:
    """Return this rank's slice of so many items."""
    return slice(size * comm.rank // comm.size, size * (comm.rank + 1) // comm.size)


def global_numbers(comm: MPI.Comm, count: int) -> np.ndarray:
    """Return the places of this rank's `count` items, when those of all ranks are listed in rank order."""
    return sum(comm.allgather(count)[: comm.rank]) + np.arange(count)


def same_ranks(first: MPI.Comm, second: MPI.Comm) -> bool:
    """Return whether two communicators have the same processes in the same order. This does not communicate."""
    return first.Compare(second) in (MPI.IDENT, MPI.CONGRUENT)


def require_same(comm: MPI.Comm, name: str, array: np.ndarray) -> None:
    """Refuse an array that differs between ranks: they would take different branches, and hang."""
    if comm.size > 1:
        first = comm.bcast(array)
        if not all_ranks(comm, np.array_equal(first, array, equal_nan=array.dtype.kind in "fc")):
            raise InputError(f"{name} must be the same on every rank; seed any random numbers in them")


def require_communicators(comm: MPI.Comm) -> None:
    """Raise an error if MPI is about to run out of communicators, at which DOLFINx and MUMPS abort. Collective."""
    if all_ranks(comm, _has_spare_communicators()):
        return
    gc.collect()
    if not all_ranks(comm, _has_spare_communicators()):
        raise InputError(
            "MPI is running out of communicators. Every mesh, function space and seismic model holds some, and so "
            "does every fem.Function on several ranks. Let the results that you keep share their mesh and spaces, "
            "or save them and let them go"
        )


def _has_spare_communicators() -> bool:
    spare = []
    try:
        for _ in range(SPARE_COMMUNICATORS):
            spare.append(MPI.COMM_SELF.Dup())
    except MPI.Exception:
        return False
    finally:
        for each in spare:
            each.Free()
    return True


def prepare_job() -> None:
    """Make an uncaught exception end all ranks of a parallel job, and keep BLAS to one thread a rank."""
    if MPI.COMM_WORLD.size == 1:
        return
    report = sys.excepthook

    def abort(*exception: Any) -> None:
        report(*exception)
        sys.stdout.flush()
        sys.stderr.flush()
        time.sleep(0.2)  # mpirun drops the output that it has not yet passed on
        MPI.COMM_WORLD.Abort(1)

    sys.excepthook = abort
    if not any(f"{library}_NUM_THREADS" in os.environ for library in ("OMP", "OPENBLAS", "MKL")):
        threadpoolctl.threadpool_limits(1)
