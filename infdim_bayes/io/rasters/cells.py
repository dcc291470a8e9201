"""Reading chosen cells of a grid, one tile at a time, so that the memory does not grow with the grid."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
from mpi4py import MPI
from numpy.typing import ArrayLike
from scipy.ndimage import binary_erosion
from scipy.spatial import KDTree

from infdim_bayes.errors import InputError
from infdim_bayes.io.rasters.frames import Indices
from infdim_bayes.io.rasters.grid import Grid, Layer, Window
from infdim_bayes.runtime.checks import Array, measured_array, real_array
from infdim_bayes.runtime.collectives import collective_errors
from infdim_bayes.runtime.missing_values import is_conventional

TILE_CELLS, MAX_TILE_CELLS = 2**18, 2**22
"""A tile is made of whole stored blocks, up to the first size; a block is cut only if it exceeds the second. They
balance the number of reads against the memory, and were chosen by judgement."""
EXTREMES = 8
"""The ranks show each other so many of their least and greatest numbers, which is more than a grid has marks."""
TIES = 12
"""So many cells at an equal distance are compared. It takes a gap of 18 cells' radius to have more in a plane."""


@dataclass
class _Stored:
    """Stored numbers with their attributes, in the form of a variable of xarray."""

    numbers: np.ndarray
    attrs: Mapping[str, Any]
    encoding: Mapping[str, Any]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.numbers, dtype)


class CellReader:
    """This reads the values of cells, with NaN in the gaps.

    Whether -9999 marks a gap depends on the other numbers. So that all ranks judge alike, each adds to its own
    numbers the extremes and the customary marks among those of all.
    """

    def __init__(self, grid: Grid, nodata: ArrayLike | None, comm: MPI.Comm) -> None:
        self._grid, self._nodata, self._comm = grid, nodata, comm
        self._tile = _tile_shape(grid)
        self._tile_counts = -(-np.array(grid.shape) // self._tile)
        self._shared: list[np.ndarray] = []

    def values(self, cells: Indices) -> Array:
        """Return a row of components for each of this rank's cells, which differ. Collective."""
        with collective_errors(self._comm):
            stored = [self._gather(layer, cells) for layer in self._grid.layers]
        by_rank = self._comm.allgather([_telling(each.compressed()) for each in stored])
        self._shared = [
            _telling(np.concatenate([each for each in ranks if each.size] or ranks))
            for ranks in zip(*by_rank, strict=True)
        ]
        with collective_errors(self._comm):
            return self._decoded(stored)

    def _tile_numbers(self, cells: Indices) -> Indices:
        """Number the cells' tiles with the first axis running fastest, as x does in a file."""
        return np.ravel_multi_index(tuple((cells // self._tile).T), self._tile_counts, order="F")

    def _gather(self, layer: Layer, cells: Indices) -> np.ma.MaskedArray:
        """Read, in each tile, the box around the cells that lie in it."""
        if not len(cells):
            return np.ma.zeros(0)
        tiles, pieces = self._tile_numbers(cells), []
        order = np.argsort(tiles)
        for own in np.split(cells[order], np.flatnonzero(np.diff(tiles[order])) + 1):
            low = own.min(axis=0)
            pieces.append(_read(layer, _window(low, own.max(axis=0) + 1))[*(own - low).T])
        return np.ma.concatenate(pieces)[np.argsort(order)]

    def _decoded(self, stored: list[np.ma.MaskedArray]) -> Array:
        values = np.full((len(stored[0]), len(stored)), np.nan)
        for column, layer, numbers, shared in zip(
            values.T, self._grid.layers, stored, self._shared, strict=True
        ):
            own = numbers.compressed()
            if layer.attrs is not None and own.size:
                together = np.append(own, shared[~np.isin(shared, own)].astype(own.dtype))
                variable = _Stored(together, layer.attrs, layer.encoding)
                own = measured_array("values", variable, self._nodata)[: own.size]
            column[~np.ma.getmaskarray(numbers)] = own
        values[~np.isfinite(values).all(axis=1)] = np.nan
        return values

    def nearest_values(self, gaps: Indices) -> Array:
        """Return, for cells in gaps, the values of the nearest cells that have any. This does not communicate.

        A tile is read only if it may hold a nearer cell than those found so far. Among cells at an equal distance
        the first in Fortran order is taken, as by SciPy's distance transform, whatever the tiles and the ranks are.
        """
        steps = np.abs(self._grid.steps)
        values = np.empty((len(gaps), len(self._grid.layers)))
        distances, numbers = np.full(len(gaps), np.inf), np.zeros(len(gaps), np.int64)
        for low, high, least in self._tiles_around(gaps, steps):
            if least > (1 + 1e-9) * distances.max():
                break
            reach = np.linalg.norm((gaps - gaps.clip(low, high - 1)) * steps, axis=1)
            if not len(asked := np.flatnonzero(reach <= (1 + 1e-9) * distances)):
                continue
            shore, on_shore = self._shore(low, high)
            if not len(shore):
                continue
            found, rows = KDTree(shore * steps).query(
                gaps[asked] * steps, np.arange(min(TIES, len(shore))) + 1
            )
            order = np.ravel_multi_index(tuple(shore.T), self._grid.shape, order="F")
            row = np.where(found <= (1 + 1e-9) * found[:, :1], rows, len(shore)).min(axis=1)
            is_tie = np.isclose(found[:, 0], distances[asked], rtol=1e-9, atol=0)
            wins = np.where(is_tie, order[row] < numbers[asked], found[:, 0] < distances[asked])
            asked, row = asked[wins], row[wins]
            distances[asked], numbers[asked], values[asked] = found[wins, 0], order[row], on_shore[row]
        if np.isinf(distances).any():
            raise InputError("the grid has no finite values")
        return values

    def _tiles_around(self, cells: Indices, steps: Array) -> Iterator[tuple[Indices, Indices, float]]:
        """Yield the corners of each tile and its distance from the cells' box: their own tiles, then the nearest."""
        numbers = np.arange(prod(self._tile_counts))
        lows = np.column_stack(np.unravel_index(numbers, self._tile_counts, order="F")) * self._tile
        highs = np.minimum(lows + self._tile, self._grid.shape)
        apart = np.maximum(lows - cells.max(axis=0), cells.min(axis=0) - highs + 1).clip(0)
        distances = np.linalg.norm(apart * steps, axis=1)
        for tile in np.lexsort((~np.isin(numbers, self._tile_numbers(cells)), distances)):
            yield lows[tile], highs[tile], distances[tile]

    def _shore(self, low: Indices, high: Indices) -> tuple[Indices, Array]:
        """Return the cells of a tile that have values and border on a gap or its edge, in Fortran order, and those."""
        values = self._decoded([_read(layer, _window(low, high)).ravel() for layer in self._grid.layers])
        values = values.reshape(*(high - low), -1)
        has_value = np.isfinite(values[..., 0])
        cells = np.argwhere((has_value & ~binary_erosion(has_value)).T)[:, ::-1]
        return cells + low, values[*cells.T]


def _tile_shape(grid: Grid) -> Indices:
    shape = np.array(grid.shape)
    tile = np.minimum(grid.block or 1, shape)
    while tile.prod() > MAX_TILE_CELLS:
        tile[tile.argmax()] //= 2
    while 2 * tile.prod() <= TILE_CELLS and (tile < shape).any():
        tile[np.where(tile < shape, tile, np.inf).argmin()] *= 2
    return tile


def _window(low: Indices, high: Indices) -> Window:
    return tuple(map(slice, low.tolist(), high.tolist()))


def _read(layer: Layer, window: Window) -> np.ma.MaskedArray:
    numbers = layer.read(window)
    return np.ma.asarray(numbers if numbers.dtype.kind in "iuf" else real_array("values", numbers))


def _telling(numbers: np.ndarray) -> np.ndarray:
    """Return the few distinct numbers by which a mark for a missing value is judged."""
    distinct = np.unique(numbers[np.isfinite(numbers)])
    is_telling = is_conventional(distinct.astype(float))
    is_telling[:EXTREMES] = is_telling[-EXTREMES:] = True
    return distinct[is_telling]
