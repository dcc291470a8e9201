"""The compiled loops over a sparse matrix's rows: products and Gauss-Seidel sweeps on panels."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from infdim_bayes.linalg.solvers.multigrid.panels import Panel
from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.compilation import kernel, subroutine
from infdim_bayes.runtime.simd import in_lanes, zero_of

type Rows = tuple[np.ndarray, np.ndarray, np.ndarray]
"""These are compressed sparse rows: their starts, columns and values. The indices are unsigned, which spares
compiled code the test for negative ones."""


@subroutine(forceinline=True)
def _row_times(rows: Rows, row: Any, vectors: Any) -> Any:
    """Return one row times the vectors. With two sums, an addition need not wait for the one before it."""
    starts, columns, values = rows
    one, two = np.uint64(1), np.uint64(2)
    at, end = np.uint64(starts[row]), np.uint64(starts[row + one])
    even = odd = zero_of(vectors)
    while at + one < end:
        even += values[at] * vectors[columns[at]]
        odd += values[at + one] * vectors[columns[at + one]]
        at += two
    if at < end:
        even += values[at] * vectors[columns[at]]
    return even + odd


@subroutine(forceinline=True)
def _reversed_row_times(rows: Rows, row: Any, vectors: Any) -> Any:
    """Return `_row_times`, summed from the right.

    A backward sweep then reads memory in one direction, and waits only at a row's end for the result before it.
    """
    starts, columns, values = rows
    one, two = np.uint64(1), np.uint64(2)
    first, at = np.uint64(starts[row]), np.uint64(starts[row + one])
    even = odd = zero_of(vectors)
    while at > first + one:
        at -= two
        odd += values[at + one] * vectors[columns[at + one]]
        even += values[at] * vectors[columns[at]]
    if at > first:
        even += values[first] * vectors[columns[first]]
    return even + odd


@subroutine(forceinline=True)
def _spread(rows: Rows, row: Any, vector: Any, vectors: Any) -> None:
    """Add the transpose of one row, times a vector, to the vectors."""
    starts, columns, values = rows
    for at in range(np.uint64(starts[row]), np.uint64(starts[row + np.uint64(1)])):
        vectors[columns[at]] += values[at] * vector


class Kernels(NamedTuple):
    """These are the loops for panels of one width.

    A square matrix is given as its `lower` and `upper` triangles in this rank's columns, and the `remote` entries
    in the ghosts' columns. The sweeps divide by a diagonal that is raised by `excess`, and `pivots` is its inverse.
    """

    add_product: Callable[..., None]
    product: Callable[..., None]
    sweep_forwards: Callable[..., None]
    restrict_residual: Callable[..., None]
    sweep_backwards: Callable[..., None]


@cache
def kernels_for(width: int) -> Kernels:
    """Return the kernels for panels with so many columns. Each is compiled at its first use."""

    @kernel
    def add_product(
        local: Rows, remote: Rows, factor: float, panel: Panel, ghosts: Panel, out: Panel
    ) -> None:
        x, far, y = in_lanes(panel, width), in_lanes(ghosts, width), in_lanes(out, width)
        for i in range(np.uint64(len(local[0]) - 1)):
            y[i] += factor * (_row_times(local, i, x) + _row_times(remote, i, far))

    @kernel
    def product(
        lower: Rows, upper: Rows, remote: Rows, diagonal: Panel, panel: Panel, ghosts: Panel, out: Panel
    ) -> None:
        x, far, y = in_lanes(panel, width), in_lanes(ghosts, width), in_lanes(out, width)
        for i in range(np.uint64(len(diagonal))):
            others = _row_times(lower, i, x) + _row_times(upper, i, x) + _row_times(remote, i, far)
            y[i] = diagonal[i] * x[i] + others

    @kernel
    def sweep_forwards(lower: Rows, pivots: Panel, loads: Panel, out: Panel) -> None:
        """Sweep from a guess of zero, which the upper triangle does not meet."""
        b, x = in_lanes(loads, width), in_lanes(out, width)
        for i in range(np.uint64(len(pivots))):
            x[i] = pivots[i] * (b[i] - _row_times(lower, i, x))

    @kernel
    def restrict_residual(
        upper: Rows,
        remote: Rows,
        excess: Panel,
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
        for i in range(np.uint64(len(excess))):
            residual = excess[i] * x[i] - _row_times(upper, i, x) - _row_times(remote, i, far)
            _spread(local_interpolation, i, residual, own)
            _spread(remote_interpolation, i, residual, others)

    @kernel
    def sweep_backwards(
        lower: Rows,
        upper: Rows,
        remote: Rows,
        pivots: Panel,
        excess: Panel,
        loads: Panel,
        panel: Panel,
        ghosts: Panel,
    ) -> None:
        b, x, far = in_lanes(loads, width), in_lanes(panel, width), in_lanes(ghosts, width)
        for step in range(len(pivots)):
            i = np.uint64(len(pivots) - 1 - step)
            known = (
                b[i]
                + excess[i] * x[i]
                - _reversed_row_times(remote, i, far)
                - _reversed_row_times(lower, i, x)
            )
            x[i] = pivots[i] * (known - _reversed_row_times(upper, i, x))

    return Kernels(add_product, product, sweep_forwards, restrict_residual, sweep_backwards)


LOWER, UPPER, LOCAL, REMOTE = 1, 2, 3, 4
"""These name parts of a rank's rows: the strict triangles in its own columns, all of those, and the other columns."""


@kernel
def extract(rows: Rows, first: int, least: Array, wanted: int, out: Rows) -> None:
    """Copy the `wanted` part of the rows. This rank's columns start at `first`, and are counted from zero.

    Zeros are left out, and so is an entry below the `least` of both its row and its column, if those are in a triangle.
    """
    (starts, columns, values), count = rows, 0
    out[0][0] = 0
    for i in range(len(starts) - 1):
        for at in range(np.uint64(starts[i]), np.uint64(starts[i + 1])):
            column, limit = columns[at] - first, 0.0
            if not 0 <= column < len(least):
                part = REMOTE
            elif wanted == LOCAL:
                part = LOCAL
            else:
                part, limit = LOWER * (column < i) + UPPER * (column > i), min(least[i], least[column])
            out[1][count], out[2][count] = column, values[at]
            count += (part == wanted) & (abs(values[at]) > limit)
        out[0][i + 1] = count
