"""The factors rounded to single precision, for solves that need only a few digits.

A solve with one right-hand side is bound by reading the factors, so half the bytes take half the time. Its sums stay
in double precision, so it is linear, and symmetric for Cholesky. A block is bound by its arithmetic, which is in single
precision too. The elimination was not, and each panel is a partitioned inverse. So the solution has a relative error
of about 1e-7, which the condition number does not magnify.

A rounded panel is stored in tiles of `LANES` rows, each by columns, and is padded with zeros. Where its pivot block is
triangular, a tile ends at the diagonal.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from infdim_bayes.linalg.solvers.multifrontal.dense import prefetch, view
from infdim_bayes.linalg.solvers.multifrontal.fronts import (
    BOUNDARY_START,
    FIRST_STEP,
    AssemblyTree,
    Integers,
    front_at,
)
from infdim_bayes.linalg.solvers.multifrontal.substitution import is_zero
from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.compilation import kernel, subroutine
from infdim_bayes.runtime.simd import LANES, in_lanes, lane_sum, load, local_like, store, zero_of, zero_vector

LOOKAHEAD = 1024
"""The tiles are asked for this many numbers ahead, as the panels are in `substitution.py`."""
SINGLES = 2 * LANES
"""So many numbers in single precision fill a register. The rows of a block are padded to a multiple of that."""

type Singles = NDArray[np.float32]


class RoundedPanels(NamedTuple):
    """These are the tiles of all panels, with the start of each front's."""

    tiles: Singles
    starts: Integers
    is_triangular: bool

    @staticmethod
    def empty(tree: AssemblyTree, is_triangular: bool) -> "RoundedPanels":
        """Return the room for the panels of this tree."""
        p, r = (np.diff(tree.fronts[:, column]) for column in (FIRST_STEP, BOUNDARY_START))
        short = p // LANES * is_triangular
        columns = LANES * short * (short + 1) // 2 + (-((p + r) // -LANES) - short) * p
        starts = LANES * np.append(0, columns.cumsum())
        return RoundedPanels(np.empty(starts[-1], np.float32), starts, is_triangular)


@subroutine(forceinline=True)
def _tile_width(rounded: RoundedPanels, row: int, pivots: int) -> int:
    """Return the number of columns in the tile that starts at this row."""
    return min(row + LANES, pivots) if rounded.is_triangular else pivots


@kernel
def round_panels(tree: AssemblyTree, panels: Array, rounded: RoundedPanels) -> None:
    """Fill the tiles from the panels."""
    tiles, place = rounded.tiles, 0
    for number in range(len(tree.fronts) - 2):
        panel = view(panels, front_at(tree, number).panel)
        height, p = panel.shape
        for row in range(0, height, LANES):
            for j in range(_tile_width(rounded, row, p)):
                if row + LANES <= height:
                    store(tiles, place, load(panel, j * height + row))
                else:
                    store(tiles, place, zero_vector())
                    for i in range(height - row):
                        tiles[place + i] = panel[row + i, j]
                place += LANES


@kernel
def forward_rounded(tree: AssemblyTree, rounded: RoundedPanels, work: Array, scratch: Array) -> None:
    """Substitute forward, as `substitution.forward_vector` does."""
    tiles = rounded.tiles
    for number in range(len(tree.fronts) - 2):
        front = front_at(tree, number)
        p, place, loads = front.pivots, rounded.starts[number], work[front.first :]
        if is_zero(loads[:p]):
            continue
        for row in range(0, p + len(front.boundary), LANES):
            width, even, odd = _tile_width(rounded, row, p), zero_vector(), zero_vector()
            for j in range(width // 2):
                prefetch(tiles, place + LOOKAHEAD)
                even += load(tiles, place) * loads[np.uint64(2 * j)]
                odd += load(tiles, place + LANES) * loads[np.uint64(2 * j + 1)]
                place += 2 * LANES
            if width % 2:
                even += load(tiles, place) * loads[np.uint64(width - 1)]
                place += LANES
            store(scratch, row, even + odd)
        for i in range(p):
            loads[i] = scratch[i]
        gains = scratch[p:]
        for i in range(len(front.boundary)):
            work[front.boundary[i]] += gains[i]


@kernel
def back_rounded(tree: AssemblyTree, rounded: RoundedPanels, work: Array, scratch: Array) -> None:
    """Substitute back, with the tiles from last to first. `scratch` has a vector for each pivot, and a front's rows."""
    tiles = rounded.tiles
    for number in range(len(tree.fronts) - 3, -1, -1):
        front = front_at(tree, number)
        p, place, solution = front.pivots, rounded.starts[number + 1], work[front.first :]
        height, known = p + len(front.boundary), scratch[LANES * p :]
        store(known, height, zero_vector())
        for j in range(p):
            store(scratch, LANES * j, zero_vector())
            known[j] = solution[j]
        beyond = known[p:]
        for i in range(len(front.boundary)):
            beyond[i] = work[front.boundary[i]]
        for row in range((height - 1) // LANES * LANES, -1, -LANES):
            values = load(known, row)
            for j in range(_tile_width(rounded, row, p) - 1, -1, -1):
                place -= LANES
                prefetch(tiles, place - LOOKAHEAD)
                store(scratch, LANES * j, load(scratch, LANES * j) + load(tiles, place) * values)
        for j in range(p):
            solution[j] = lane_sum(load(scratch, LANES * j))


@kernel
def forward_rounded_block(
    tree: AssemblyTree, rounded: RoundedPanels, work: Singles, scratch: Singles
) -> None:
    """Substitute forward, as `substitution.forward_block` does. `scratch` has `LANES` more rows."""
    tiles, count = rounded.tiles, work.shape[1] // SINGLES
    rows, gains = in_lanes(work, SINGLES), in_lanes(scratch, SINGLES)
    sums = local_like(rows, LANES)
    for number in range(len(tree.fronts) - 2):
        front = front_at(tree, number)
        first, p, place = front.first, front.pivots, rounded.starts[number]
        if is_zero(work[first : first + p]):
            continue
        for row in range(0, p + len(front.boundary), LANES):
            width = _tile_width(rounded, row, p)
            for k in range(count):
                for i in range(LANES):
                    sums[i] = zero_of(rows)
                for j in range(width):
                    prefetch(tiles, place + LANES * j + LOOKAHEAD)
                    term = rows[np.uint64((first + j) * count + k)]
                    for i in range(LANES):
                        sums[i] += tiles[np.uint64(place + LANES * j + i)] * term
                for i in range(LANES):
                    gains[np.uint64((row + i) * count + k)] = sums[i]
            place += LANES * width
        for k in range(p * count):
            rows[np.uint64(first * count + k)] = gains[k]
        for i, step in enumerate(front.boundary):
            for k in range(count):
                rows[np.uint64(step * count + k)] += gains[np.uint64((p + i) * count + k)]


@kernel
def back_rounded_block(tree: AssemblyTree, rounded: RoundedPanels, work: Singles, scratch: Singles) -> None:
    """Substitute back for a block. The last row of a front stands in for those that its last tile lacks."""
    tiles, count = rounded.tiles, work.shape[1] // SINGLES
    rows, sums = in_lanes(work, SINGLES), in_lanes(scratch, SINGLES)
    known = local_like(rows, LANES)
    for number in range(len(tree.fronts) - 3, -1, -1):
        front = front_at(tree, number)
        first, p, place = front.first, front.pivots, rounded.starts[number + 1]
        last = p + len(front.boundary) - 1
        for k in range(p * count):
            sums[k] = zero_of(rows)
            prefetch(work, (first - 2 * p) * work.shape[1] + SINGLES * k)
        for row in range(last // LANES * LANES, -1, -LANES):
            width = _tile_width(rounded, row, p)
            place -= LANES * width
            for k in range(count):
                for i in range(LANES):
                    own = min(row + i, last)
                    step = first + own if own < p else front.boundary[np.uint64(own - p)]
                    known[i] = rows[np.uint64(step * count + k)]
                for j in range(width - 1, -1, -1):
                    prefetch(tiles, place + LANES * j - LOOKAHEAD)
                    total = sums[np.uint64(j * count + k)]
                    for i in range(LANES):
                        total += tiles[np.uint64(place + LANES * j + i)] * known[i]
                    sums[np.uint64(j * count + k)] = total
        for k in range(p * count):
            rows[np.uint64(first * count + k)] = sums[k]
