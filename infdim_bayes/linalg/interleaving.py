"""Copying between a block's columns and rows in which they lie side by side, as kernels on many vectors need them.

`columns` has a row for each vector of the block, as the transpose of its array does. `rows` has a multiple of `LANES`
columns. Both are contiguous. The unknown number i is in the row `places[i]`. The rows may be in single precision,
so each vector is multiplied by its entry of `scales` on the way.
"""

import numpy as np
from numpy.typing import NDArray

from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.compilation import kernel
from infdim_bayes.runtime.simd import LANES, load, local_vectors, prefetch, store, transpose, zero_vector

AHEAD = 32
"""Both sides are asked for so many unknowns ahead, since the processor cannot follow so many streams by itself."""


@kernel
def interleave(places: NDArray[np.uint32], columns: Array, scales: Array, rows: np.ndarray) -> None:
    """Copy the columns into the rows, and pad those with zeros."""
    (width, size), padded, tile = columns.shape, rows.shape[1], local_vectors(LANES)
    whole = size - size % LANES
    for start in range(0, whole, LANES):
        for first in range(0, padded, LANES):
            for k in range(LANES):
                prefetch(columns, (first + k) * size + start + AHEAD)
                tile[k] = zero_vector()
                if first + k < width:
                    tile[k] = scales[first + k] * load(columns, (first + k) * size + start)
            transpose(tile)
            for k in range(LANES):
                prefetch(rows, places[min(start + k + AHEAD, size - 1)] * padded + first)
                store(rows, places[start + k] * padded + first, tile[k])
    for i in range(whole, size):
        for j in range(padded):
            rows[places[i], j] = scales[j] * columns[j, i] if j < width else 0.0


@kernel
def deinterleave(places: NDArray[np.uint32], columns: Array, scales: Array, rows: np.ndarray) -> None:
    """Copy the rows back into the columns."""
    (width, size), padded, tile = columns.shape, rows.shape[1], local_vectors(LANES)
    whole = size - size % LANES
    for start in range(0, whole, LANES):
        for first in range(0, width, LANES):
            for k in range(LANES):
                prefetch(rows, places[min(start + k + AHEAD, size - 1)] * padded + first)
                tile[k] = load(rows, places[start + k] * padded + first)
            transpose(tile)
            for k in range(LANES):
                if first + k < width:
                    prefetch(columns, (first + k) * size + start + AHEAD)
                    store(columns, (first + k) * size + start, scales[first + k] * tile[k])
    for i in range(whole, size):
        for j in range(width):
            columns[j, i] = scales[j] * rows[places[i], j]
