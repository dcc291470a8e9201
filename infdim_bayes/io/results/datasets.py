"""The datasets of a result's file that grow with the mesh, of which each rank writes and reads its own slab.

HDF5 only sets their space aside, in one piece, and the ranks fill it with plain writes. Its own checksums would need
all rows on one rank, and its parallel driver does not recover from a full disk. So a dataset has a `checksum` that
the ranks can add up.
"""

import os
from pathlib import Path
from typing import Any

import numpy as np

from infdim_bayes.linalg.blocks import slices
from infdim_bayes.linalg.random import scramble

CHECKSUM = "checksum"
"""The attribute of a dataset that holds the sum of its `checksum`s, modulo 2^64."""
STRIDE = np.uint64(0xD1342543DE82EF95)
"""An odd number, by which the place of an entry is multiplied. Stored checksums rest on it."""
HASHED, MOVED = 2**15, 2**20
"""So many numbers are hashed at once, which fit in the cache; and so many, 8 MB, are written or read at once."""


def _batches(count: int, width: int, numbers: int) -> list[slice]:
    return slices(count, max(numbers // max(width, 1), 1))


def checksum(rows: np.ndarray, first: int) -> int:
    """Return the sum of the hashes of the 64-bit entries and their places, in rows that start at the row `first`."""
    total, (count, width) = 0, rows.shape
    for part in _batches(count, width, HASHED):
        places = np.arange((first + part.start) * width, (first + part.stop) * width, dtype=np.uint64)
        total += int(scramble(rows[part].view(np.uint64).ravel() + STRIDE * places).sum())
    return total


def reserve(file: Any, name: str, shape: tuple[int, ...], dtype: np.dtype, total: int) -> int:
    """Make a dataset without writing its entries, with the `total` of its checksums. Return its place in bytes."""
    import h5py

    settings = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    settings.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    dataset = file.create_dataset(name, shape, dtype, dcpl=settings)
    dataset.attrs[CHECKSUM] = np.uint64(total % 2**64)
    return dataset.id.get_offset() or 0


def write_slab(path: Path, offset: int, first: int, rows: np.ndarray) -> None:
    """Write rows, from the row `first` on, into the dataset that is reserved at `offset`, and put them on the disk."""
    # Without O_DSYNC, NFS may write back whole pages, and so undo what a rank on another node wrote in them.
    with open(os.open(path, os.O_WRONLY | os.O_DSYNC), "wb") as stream:
        stream.seek(offset + first * rows.shape[1] * rows.itemsize)
        for part in _batches(len(rows), rows.shape[1], MOVED):
            stream.write(rows[part].tobytes())


def read_slab(dataset: Any, own: slice) -> np.ndarray:
    """Return some rows of a dataset with one axis or two, as a table in Fortran order."""
    width = dataset.shape[1] if dataset.ndim > 1 else 1
    rows = np.empty((own.stop - own.start, width), dataset.dtype.newbyteorder("="), order="F")
    # Earlier releases wrote chunks, each of which HDF5 reads whole.
    for part in _batches(len(rows), width, max(MOVED, dataset.chunks[0] * width if dataset.chunks else 0)):
        stored = dataset[own.start + part.start : own.start + part.stop]
        rows[part] = stored.reshape(part.stop - part.start, width)
    return rows
