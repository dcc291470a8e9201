"""Cutting a rank's rows of a PETSc matrix into the tiles and the triangles that the kernels take."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
from mpi4py import MPI
from numpy.typing import DTypeLike
from petsc4py import PETSc

from infdim_bayes.linalg.solvers.multigrid.kernels import Rows, Tiles
from infdim_bayes.linalg.sparse import diagonal_of
from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.collectives import all_ranks, allreduce_sum
from infdim_bayes.runtime.compilation import kernel
from infdim_bayes.runtime.exchange.halo import Halo
from infdim_bayes.runtime.simd import local_numbers

SOLID_NODE = 3
"""A displacement or a velocity in a solid has so many components, and its coarse levels have twice as many. A plane's
two and three have no common factor, and such matrices are mostly factored."""
MIN_FILL = 0.5
"""Tiles are faster than single entries if at least this share of them is not zero. It is by judgement."""
SAMPLED_NODES = 200
NEGLIGIBLE = 1e-12
"""An entry below this fraction of the diagonal is the rounding of a zero, as half of those of a regular grid are."""
_LOWER, _UPPER, _REMOTE = range(3)
_NONE = 2**62


class Parts(NamedTuple):
    """These are a rank's rows of a matrix: the triangles in its own columns, and the tiles in those of the `halo`.

    A matrix that is not cut into triangles has all tiles of its own columns in `lower`.
    """

    lower: Rows
    upper: Rows
    remote: Rows
    diagonal: Array
    halo: Halo


def node_size_of(comm: MPI.Comm, operators: list[PETSc.Mat]) -> int:
    """Return how many consecutive unknowns make a node on all these levels, by a sample of the first. Collective."""
    if not all_ranks(comm, all(mat.getLocalSize()[0] % SOLID_NODE == 0 for mat in operators)):
        return 1
    mat, counts = operators[0], np.zeros(2)
    first, end = mat.getOwnershipRange()
    for node in range(first, end, SOLID_NODE * ((end - first) // (SOLID_NODE * SAMPLED_NODES) + 1)):
        rows = [mat.getRow(row) for row in range(node, node + SOLID_NODE)]
        columns = np.concatenate([numbers[values != 0] for numbers, values in rows])
        counts += len(columns), SOLID_NODE**2 * len(np.unique(columns // SOLID_NODE))
    entries, places = allreduce_sum(comm, counts)
    return SOLID_NODE if entries >= MIN_FILL * places else 1


def parts_of(comm: MPI.Comm, mat: PETSc.Mat, dtype: DTypeLike, node_size: int, *, triangles: bool) -> Parts:
    """Return this rank's rows in tiles of this size, without the tiles of zeros. Collective."""
    rows, ranges = mat.getValuesCSR(), mat.getOwnershipRangesColumn()
    first, end = (int(each) // node_size for each in ranges[comm.rank : comm.rank + 2])
    least = (
        NEGLIGIBLE * np.abs(diagonal_of(mat)).reshape(-1, node_size).min(axis=1) if triangles else np.empty(0)
    )
    starts = np.zeros((3, mat.getLocalSize()[0] // node_size + 1), np.uint32)
    diagonal, cut = np.zeros((len(least), node_size, node_size)), _cutter(node_size)

    def cut_into(count: int) -> tuple[np.ndarray, Tiles]:
        columns, tiles = np.empty(count, rows[1].dtype), np.empty(count * node_size**2, dtype)
        cut(
            rows, first, end, least, (starts, columns, tiles), diagonal.ravel(), np.empty(node_size, np.int64)
        )
        return columns, tiles

    cut_into(0)
    ends = np.cumsum(starts[:, -1])
    starts[1:, 0] = ends[:-1]
    columns, tiles = cut_into(int(ends[-1]))
    remote = slice(ends[_UPPER], None)
    ghosts, columns[remote] = np.unique(columns[remote] + first, return_inverse=True)
    halo = Halo(comm, ranges, (node_size * ghosts[:, None] + np.arange(node_size)).ravel())
    columns = columns.astype(np.uint32)
    lower, upper, remote_rows = ((each, columns, tiles) for each in starts)
    return Parts(lower, upper, remote_rows, diagonal, halo)


@cache
def _cutter(size: int) -> Callable[..., None]:
    """Return the kernel that cuts rows into tiles of this size."""
    area = size**2

    @kernel
    def cut(
        rows: Rows, first: int, end: int, least: Array, out: Rows, diagonal: Array, places: np.ndarray
    ) -> None:
        """Merge each node's rows into tiles, and append each to its part. If `out` has no room, only count them.

        This rank's columns are the nodes from `first` to `end`, and are counted from zero. `places` is workspace.
        """
        (row_starts, indices, values), (starts, columns, tiles), tile = rows, out, local_numbers(area)
        for node in range(starts.shape[1] - 1):
            for part in range(len(starts)):
                starts[part, node + 1] = starts[part, node]
            for i in range(size):
                places[i] = row_starts[size * node + i]
            while True:
                column = _NONE
                for i in range(size):
                    if places[i] < row_starts[size * node + i + 1]:
                        column = min(column, int(np.uint32(indices[places[i]])) // size)
                if column == _NONE:
                    break
                largest = 0.0
                for k in range(area):
                    tile[k] = 0.0
                for i in range(size):
                    at = places[i]
                    for j in range(size):
                        if at < row_starts[size * node + i + 1] and indices[at] == size * column + j:
                            tile[size * i + j], largest = values[at], max(largest, abs(values[at]))
                            at += 1
                    places[i] = at
                column, limit = column - first, 0.0
                part = _LOWER if 0 <= column < end - first else _REMOTE
                if part == _LOWER and len(least):
                    if column == node:
                        for k in range(area):
                            diagonal[area * node + k] = tile[k]
                        continue
                    part, limit = _LOWER if column < node else _UPPER, min(least[node], least[column])
                if largest > limit:
                    at = np.int64(starts[part, node + 1])
                    starts[part, node + 1] += 1
                    if len(columns):
                        columns[at] = column
                        for k in range(area):
                            tiles[area * at + k] = tile[k]

    return cut
