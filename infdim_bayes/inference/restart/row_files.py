"""Stored rows of distributed vectors, which any number of ranks can read back, and a checkpoint's files of them.

A row is known by its label in the `Space`, which does not depend on the ranks. In a checkpoint, each rank that
owns rows writes `rows-R.npy` with its rows of all blocks side by side, and `labels-R.npy` with their labels.
Each rank reads a slab of as many stored rows as it owns, and the ranks then exchange them.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import BinaryIO

import numpy as np

from infdim_bayes.errors import InputError
from infdim_bayes.linalg.blocks import Block, Space, slices
from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.collectives import all_ranks, own_share
from infdim_bayes.runtime.exchange.routes import Route
from infdim_bayes.runtime.exchange.slabs import Lookup, Slabs
from infdim_bayes.runtime.files import write_durably

MAX_NUMBERS_MOVED = 2**21
"""An average rank exchanges so many numbers at once, or one column: 16 MB, which is little beside a mesh."""


class OwnRows:
    """The places of this rank's rows among stored ones, which are in any order. Making and using it are collective.

    A stored label and a wanted one meet on the rank that their value chooses, so no rank sees them all.

    Args:
        space: The space whose rows are wanted.
        stored: The labels of this rank's slab of the stored rows, which are as many as it owns.

    Attributes:
        missing: The number of rows, on all ranks, that are not stored.
    """

    def __init__(self, space: Space, stored: np.ndarray) -> None:
        comm, self.missing, self._lookup = space.comm, 0, None
        self._width = max(MAX_NUMBERS_MOVED * comm.size // max(space.size, 1), 1)
        if all_ranks(comm, np.array_equal(stored, space.labels)):
            return
        slabs, (homes, questions) = (
            Slabs(comm, len(stored)),
            (Route(comm, each % comm.size) for each in (stored, space.labels)),
        )
        labels, numbers, asked = homes.send(stored), homes.send(slabs.numbers), questions.send(space.labels)
        self.missing = comm.allreduce(int(np.isin(asked, labels, invert=True).sum()))
        if not self.missing:
            order = np.argsort(labels)
            self._lookup = Lookup(
                slabs, questions.reply(numbers[order[np.searchsorted(labels[order], asked)]])
            )

    def arranged(self, slab: Array) -> Array:
        """Return this rank's own rows, in the memory of its `slab` of the stored ones."""
        if self._lookup is not None:
            for columns in slices(slab.shape[1], self._width):
                slab[:, columns] = self._lookup(slab[:, columns])
        return slab


def write_rows(folder: Path, rank: int, labels: np.ndarray, blocks: Sequence[Block]) -> None:
    """Write one rank's two files. The blocks go one after the other, so that no joined copy of them is made."""

    def write(stream: BinaryIO) -> None:
        shape = (len(labels), sum(block.width for block in blocks))
        descriptor = np.lib.format.dtype_to_descr(np.dtype(np.float64))
        np.lib.format.write_array_header_2_0(
            stream, {"descr": descriptor, "fortran_order": True, "shape": shape}
        )
        for block in blocks:
            stream.write(block.array.ravel("F").data)

    write_durably(folder / f"rows-{rank}.npy", write)
    write_durably(folder / f"labels-{rank}.npy", lambda stream: np.save(stream, labels, allow_pickle=False))


class RowFiles:
    """A reader of this rank's rows from the files that `write_rows` wrote. Making and using it are collective.

    Args:
        folder: Where the files are.
        ranks: The number of ranks that wrote them.
        space: That of the rows.
        reading: Gives the context in which files are read, which raises one rank's error on all.

    Raises:
        InputError: If some rows are in none of the files.
    """

    def __init__(
        self, folder: Path, ranks: int, space: Space, reading: Callable[[], AbstractContextManager[None]]
    ) -> None:
        self._folder, self._reading, comm = folder, reading, space.comm
        with reading():
            lengths = [len(self._mapped("labels", rank)) for rank in range(ranks)[own_share(comm, ranks)]]
        self._starts = np.cumsum([0, *(length for each in comm.allgather(lengths) for length in each)])
        self._own, labels = Slabs(comm, space.local_size).own, np.empty(space.local_size, np.uint64)
        with reading():
            if self._starts[-1] != space.size:
                raise InputError(f"it has {self._starts[-1]} unknowns, not {space.size}")
            for rank, stored, rows in self._pieces():
                labels[rows] = self._mapped("labels", rank)[stored]
        self._rows = OwnRows(space, labels)
        with reading():
            if self._rows.missing:
                raise InputError(f"{self._rows.missing} of the unknowns are not in it")

    def read(self, first: int, width: int) -> Array:
        """Return this rank's rows of `width` columns, from the column `first` on."""
        with self._reading():
            slab = np.empty((self._own.stop - self._own.start, width), order="F")
            for rank, stored, rows in self._pieces():
                slab[rows] = self._mapped("rows", rank)[stored, first : first + width].reshape(
                    slab[rows].shape
                )
        return self._rows.arranged(slab)

    def _mapped(self, name: str, rank: int) -> np.ndarray:
        return np.load(self._folder / f"{name}-{rank}.npy", mmap_mode="r", allow_pickle=False)

    def _pieces(self) -> Iterator[tuple[int, slice, slice]]:
        """Yield each rank whose files have a part of this rank's slab, with its rows there and in the slab."""
        own, ends = self._own, self._starts.clip(self._own.start, self._own.stop)
        for rank in np.flatnonzero(np.diff(ends)).tolist():
            part = ends[rank : rank + 2]
            yield rank, slice(*(part - self._starts[rank])), slice(*(part - own.start))
