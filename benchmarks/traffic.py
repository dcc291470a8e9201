"""Counting what this rank communicates: through mpi4py, in DOLFINx's updates of ghosts, and in PETSc.

What DOLFINx sends from C++ while it builds meshes, spaces and sparsity patterns is not seen. Nor is hypre's or MUMPS's.
"""

import ctypes
import gc
import pickle
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from dolfinx import la
from mpi4py import MPI
from petsc4py import PETSc

COLLECTIVES = ["Allreduce", "Reduce", "Bcast", "Barrier", "Allgather", "Gather", "Scatter", "Alltoall"]
COLLECTIVES += [*map(str.lower, COLLECTIVES), "Allgatherv", "Gatherv", "Scatterv"]
PETSC_COLLECTIVES = [
    "VecDot",
    "VecTDot",
    "VecMDot",
    "VecMTDot",
    "VecNorm",
    "VecMax",
    "VecMin",
    "VecReduceComm",
]
PETSC_COLLECTIVES += ["MatAssemblyBegin", "MatAssemblyEnd", "BuildTwoSided", "BuildTwoSidedF"]
"""Each of these events counts as one collective. PETSc's own count of reductions misses those of MPI 4."""


def _size(value: Any) -> int:
    if isinstance(value, np.ndarray):
        return value.nbytes
    if isinstance(value, list | tuple):
        return sum(map(_size, value))
    return (
        0 if value is MPI.IN_PLACE or isinstance(value, MPI.Op | MPI.Datatype) else len(pickle.dumps(value))
    )


def _collective(comm: MPI.Comm, arguments: tuple[Any, ...], result: Any) -> dict[str, int]:
    return {"collectives": 1, "collective bytes": max(map(_size, (*arguments[:2], result)))}


def _message(comm: MPI.Comm, arguments: tuple[Any, ...], result: Any) -> dict[str, int]:
    return {"messages": 1, "bytes": _size(arguments[0])}


def _exchange(comm: MPI.Comm, arguments: tuple[Any, ...], result: Any) -> dict[str, int]:
    """An Alltoallv counts as a collective, and as a message to each rank that gets rows."""
    _, counts, row = arguments[0]
    counts = np.delete(counts, comm.rank)
    return {
        "collectives": 1,
        "messages": int(np.count_nonzero(counts)),
        "bytes": int(counts.sum()) * row.size,
    }


def _ghosts(vector: la.Vector, arguments: tuple[Any, ...], result: Any) -> dict[str, int]:
    ghosts = vector.index_map
    size = ghosts.num_ghosts * vector.block_size * vector.array.itemsize
    return {"ghost updates": 1, "messages": len(np.unique(ghosts.owners)), "bytes": size}


def _set(owner: type, name: str, method: Any) -> None:
    """Replace a method, also of a compiled class. Subclasses would miss the communicators that DOLFINx returns."""
    gc.get_referents(owner.__dict__)[0][name] = method
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(owner))


@contextmanager
def counted() -> Iterator[Counter[str]]:
    """Give the counts of this rank in the body. A call on a communicator of one rank counts for nothing."""
    counts: Counter[str] = Counter()

    def watched(method: Callable[..., Any], measure: Callable[..., dict[str, int]]) -> Callable[..., Any]:
        def call(self: Any, *arguments: Any, **options: Any) -> Any:
            result = method(self, *arguments, **options)
            if not isinstance(self, MPI.Comm) or self.size > 1:
                counts.update(measure(self, arguments, result))
            return result

        return call

    measures = {(MPI.Comm, name): _collective for name in COLLECTIVES} | {(MPI.Comm, "Alltoallv"): _exchange}
    measures |= {(MPI.Comm, name): _message for name in ("Send", "Isend", "send", "isend")}
    measures |= {(la.Vector, name): _ghosts for name in ("scatter_forward", "scatter_reverse")}
    originals = {(owner, name): vars(owner)[name] for owner, name in measures}
    for key, method in originals.items():
        _set(*key, watched(method, measures[key]))
    try:
        with _petsc_log(counts):
            yield counts
    finally:
        for key, method in originals.items():
            _set(*key, method)


@contextmanager
def _petsc_log(counts: Counter[str]) -> Iterator[None]:
    PETSc.Log.begin()
    for kind in (PETSc.Vec, PETSc.Mat):  # which registers their events
        kind().create(MPI.COMM_SELF).destroy()
    whole = PETSc.Log.Event("counted")

    def totals() -> Counter[str]:
        log = whole.getPerfInfo()
        calls = sum(PETSc.Log.Event(name).getPerfInfo()["count"] for name in PETSC_COLLECTIVES)
        return Counter(
            collectives=calls, messages=round(log["numMessages"]), bytes=round(log["messageLength"])
        )

    before = totals()
    with whole:
        yield
    counts.update(totals() - before)
