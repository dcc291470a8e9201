"""The compiled loops over a sparse matrix's rows: products and Gauss-Seidel sweeps on panels.

The unknowns go in nodes of one or several, and a matrix has a square tile for each pair of coupled nodes. With the
three components of a displacement as a node, one index and three rows of a panel serve nine entries.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from infdim_bayes.linalg.solvers.multigrid.panels import Panel
from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.compilation import kernel, subroutine
from infdim_bayes.runtime.simd import in_lanes, local_like, opaque, prefetch, zero_of

type Tiles = np.ndarray
"""This has the entries of consecutive tiles, each row by row, in one list."""
type Rows = tuple[np.ndarray, np.ndarray, Tiles]
"""These are compressed sparse rows of tiles: their starts, their columns and the tiles. The indices are unsigned, which
spares compiled code the test for negative ones."""

_ZERO, _ONE, _TWO = np.arange(3, dtype=np.uint64)
_AHEAD = np.uint64(48)
"""Tiles are asked for so many ahead of their use."""


class _TileArithmetic(NamedTuple):
    """These subroutines work on `sums`, which are the vectors of one node. The processor holds them in registers."""

    clear: Callable[..., None]
    add_tile: Callable[..., None]
    add_row: Callable[..., None]
    add_reversed_row: Callable[..., None]
    spread: Callable[..., None]


def _tile_arithmetic(node_size: int) -> _TileArithmetic:
    size = np.uint64(node_size)

    @subroutine(forceinline=True)
    def clear(sums: Any) -> None:
        for i in range(size):
            sums[i] = zero_of(sums)

    @subroutine(forceinline=True)
    def add_tile(sums: Any, tiles: Tiles, at: Any, vectors: Any, node: Any) -> None:
        """Add one tile times one node's vectors."""
        for i in range(size):
            for j in range(size):
                sums[i] += tiles[size * (size * at + i) + j] * vectors[size * node + j]

    @subroutine(forceinline=True)
    def add_tiles(sums: Any, rows: Rows, at: Any, step: Any, count: Any, vectors: Any) -> None:
        """Add so many tiles times their vectors. With two sums, an addition need not wait for the one before it."""
        _, columns, tiles = rows
        even, odd = local_like(sums, node_size), local_like(sums, node_size)
        clear(even)
        clear(odd)
        while count > _ONE:
            if node_size > 1:
                prefetch(tiles, np.int64(size * size * (at + _AHEAD * step)))
            add_tile(even, tiles, at, vectors, columns[at])
            add_tile(odd, tiles, at + step, vectors, columns[at + step])
            at, count = at + _TWO * step, opaque(count - _TWO)
        if count:
            add_tile(even, tiles, at, vectors, columns[at])
        for i in range(size):
            sums[i] += even[i] + odd[i]

    @subroutine(forceinline=True)
    def add_row(sums: Any, rows: Rows, node: Any, vectors: Any) -> None:
        """Add one node's rows times the vectors."""
        first, end = np.uint64(rows[0][node]), np.uint64(rows[0][node + _ONE])
        add_tiles(sums, rows, first, _ONE, end - first, vectors)

    @subroutine(forceinline=True)
    def add_reversed_row(sums: Any, rows: Rows, node: Any, vectors: Any) -> None:
        """Do as `add_row`, from the right.

        A backward sweep then reads memory in one direction, and waits only at a row's end for the result before it.
        """
        first, end = np.uint64(rows[0][node]), np.uint64(rows[0][node + _ONE])
        add_tiles(sums, rows, end - _ONE, _ZERO - _ONE, end - first, vectors)

    @subroutine(forceinline=True)
    def spread(sums: Any, rows: Rows, node: Any, vectors: Any) -> None:
        """Subtract the transpose of one node's rows, times the sums, from the vectors."""
        starts, columns, tiles = rows
        at, end = np.uint64(starts[node]), np.uint64(starts[node + _ONE])
        while at < end:
            for j in range(size):
                place = size * columns[at] + j
                total = vectors[place]
                for i in range(size):
                    total -= tiles[size * (size * at + i) + j] * sums[i]
                vectors[place] = total
            at = opaque(at + _ONE)

    return _TileArithmetic(clear, add_tile, add_row, add_reversed_row, spread)


class Kernels(NamedTuple):
    """These are the loops for panels of one width, and nodes of one size.

    A square matrix is given as its `lower` and `upper` triangles in this rank's columns, the tiles of its `diagonal`,
    and the `remote` tiles in the ghosts' columns. The sweeps multiply by `pivots`, which are the inverses of the
    diagonal's tiles once those are raised by `excess`.
    """

    add_product: Callable[..., None]
    product: Callable[..., None]
    sweep_forwards: Callable[..., None]
    restrict_residual: Callable[..., None]
    sweep_backwards: Callable[..., None]


@cache
def kernels_for(width: int, node_size: int) -> Kernels:
    """Return the kernels for panels with so many columns. Each is compiled at its first use."""
    size = np.uint64(node_size)
    clear, add_tile, add_row, add_reversed_row, spread = _tile_arithmetic(node_size)

    @subroutine(forceinline=True)
    def relax(sums: Any, pivots: Tiles, node: Any, b: Any, x: Any) -> None:
        """Solve one node's equations, whose other terms are the sums."""
        solution = local_like(x, node_size)
        clear(solution)
        for i in range(size):
            sums[i] = b[size * node + i] - sums[i]
        add_tile(solution, pivots, node, sums, _ZERO)
        for i in range(size):
            x[size * node + i] = solution[i]

    @kernel
    def add_product(
        local: Rows, remote: Rows, factor: float, panel: Panel, ghosts: Panel, out: Panel
    ) -> None:
        x, far, y = in_lanes(panel, width), in_lanes(ghosts, width), in_lanes(out, width)
        sums = local_like(x, node_size)
        for node in range(np.uint64(len(local[0]) - 1)):
            clear(sums)
            add_row(sums, local, node, x)
            add_row(sums, remote, node, far)
            for i in range(size):
                y[size * node + i] += factor * sums[i]

    @kernel
    def product(
        lower: Rows, upper: Rows, remote: Rows, diagonal: Tiles, panel: Panel, ghosts: Panel, out: Panel
    ) -> None:
        x, far, y = in_lanes(panel, width), in_lanes(ghosts, width), in_lanes(out, width)
        sums = local_like(x, node_size)
        for node in range(np.uint64(len(lower[0]) - 1)):
            clear(sums)
            add_row(sums, lower, node, x)
            add_tile(sums, diagonal, node, x, node)
            add_row(sums, upper, node, x)
            add_row(sums, remote, node, far)
            for i in range(size):
                y[size * node + i] = sums[i]

    @kernel
    def sweep_forwards(lower: Rows, pivots: Tiles, loads: Panel, out: Panel) -> None:
        """Sweep from a guess of zero, which the upper triangle does not meet."""
        b, x = in_lanes(loads, width), in_lanes(out, width)
        sums = local_like(x, node_size)
        for node in range(np.uint64(len(lower[0]) - 1)):
            clear(sums)
            add_row(sums, lower, node, x)
            relax(sums, pivots, node, b, x)

    @kernel
    def restrict_residual(
        upper: Rows,
        remote: Rows,
        excess: Array,
        panel: Panel,
        ghosts: Panel,
        local_interpolation: Rows,
        remote_interpolation: Rows,
        coarse: Panel,
        coarse_ghosts: Panel,
    ) -> None:
        """Add the residual of `sweep_forwards`, which is the terms that it left out, to the coarse loads."""
        x, far = in_lanes(panel, width), in_lanes(ghosts, width)
        own, others = in_lanes(coarse, width), in_lanes(coarse_ghosts, width)
        sums = local_like(x, node_size)
        for node in range(np.uint64(len(upper[0]) - 1)):
            for i in range(size):
                sums[i] = -excess[size * node + i] * x[size * node + i]
            add_row(sums, upper, node, x)
            add_row(sums, remote, node, far)
            spread(sums, local_interpolation, node, own)
            spread(sums, remote_interpolation, node, others)

    @kernel
    def sweep_backwards(
        lower: Rows,
        upper: Rows,
        remote: Rows,
        pivots: Tiles,
        excess: Array,
        loads: Panel,
        panel: Panel,
        ghosts: Panel,
    ) -> None:
        b, x, far = in_lanes(loads, width), in_lanes(panel, width), in_lanes(ghosts, width)
        sums, count = local_like(x, node_size), len(lower[0]) - 1
        for step in range(count):
            node = np.uint64(count - 1 - step)
            for i in range(size):
                sums[i] = -excess[size * node + i] * x[size * node + i]
            add_reversed_row(sums, remote, node, far)
            add_reversed_row(sums, lower, node, x)
            add_reversed_row(sums, upper, node, x)
            relax(sums, pivots, node, b, x)

    return Kernels(add_product, product, sweep_forwards, restrict_residual, sweep_backwards)
