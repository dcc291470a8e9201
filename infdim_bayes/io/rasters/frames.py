"""Where the cells of a grid lie. A frame places one or two of its axes, and a grid is a product of frames.

Indices are fractional, and are whole at the cells' centres. Points have a column for each of a frame's `names`.
"""

from abc import ABC, abstractmethod
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from infdim_bayes.errors import InputError
from infdim_bayes.runtime.checks import Array

type Indices = NDArray[np.int64]

NEWTON_STEPS = 12
"""The inverse of a bilinear map takes about 4 from the nearest centre. The rest lets it cross into other cells."""


def near_longitude(longitudes: Array, centre: Array | float) -> Array:
    """Return the same meridians, within 180 degrees of `centre`."""
    return longitudes - 360 * np.round((longitudes - centre) / 360)


class Frame(ABC):
    """A frame maps between indices and coordinates.

    Attributes:
        names: The coordinates that it gives, such as "xy".
        shape: The number of cells along each of its axes.
        steps: The usual distance between centres along each. It is negative if the axis's own coordinate falls.
    """

    names: str
    shape: tuple[int, ...]
    steps: Array

    @abstractmethod
    def indices(self, points: Array) -> Array:
        """Return the indices of points, which go on beyond the grid."""

    @abstractmethod
    def centres(self, cells: Indices) -> Array:
        """Return the coordinates of cells."""

    @cached_property
    def span(self) -> Array:
        """Return the least and the greatest coordinates of the centres."""
        corners = np.indices([2] * len(self.shape)).reshape(len(self.shape), -1).T
        centres = self.centres(corners * (np.array(self.shape) - 1))
        return np.array([centres.min(axis=0), centres.max(axis=0)])


class Axis(Frame):
    """One axis, whose coordinates rise or fall in any steps."""

    def __init__(self, name: str, coordinates: Array) -> None:
        count = len(coordinates)
        if count < 2 or abs(np.sign(np.diff(coordinates)).sum()) < count - 1:
            raise InputError(f"{name} must have two or more coordinates, which all rise or all fall")
        self.names, self.shape, self.coordinates = name, (count,), coordinates
        self.steps = (coordinates[-1:] - coordinates[:1]) / (count - 1)

    def indices(self, points: Array) -> Array:
        rising, along = np.sign(self.steps) * self.coordinates, np.sign(self.steps) * points
        before = np.searchsorted(rising, along).clip(1, len(rising) - 1) - 1
        return before + (along - rising[before]) / (rising[before + 1] - rising[before])

    def centres(self, cells: Indices) -> Array:
        return self.coordinates[cells]


class Lattice(Frame):
    """The columns and rows of a raster, which may be rotated or sheared.

    Args:
        shape: The numbers of columns and of rows.
        first: The centre of the first cell.
        vectors: The step to the next column, and that to the next row.
    """

    names = "xy"

    def __init__(self, shape: tuple[int, ...], first: Array, vectors: Array) -> None:
        if not np.isfinite([first, *vectors]).all() or not np.linalg.det(vectors):
            raise InputError("the raster's cells have no size, or no finite place")
        self.shape, self.first, self.vectors = shape, first, vectors
        self.steps = np.copysign(np.linalg.norm(vectors, axis=1), vectors.diagonal())
        self.is_rotated = bool(vectors[0, 1] or vectors[1, 0])

    @classmethod
    def of_geotransform(cls, shape: tuple[int, ...], numbers: tuple[float, ...]) -> "Lattice":
        """Return the lattice of GDAL's six numbers, which place the corner of the first cell."""
        corner, *vectors = np.reshape(numbers, (2, 3)).T
        return cls(shape, corner + np.sum(vectors, axis=0) / 2, np.array(vectors))

    def geotransform(self) -> list[float]:
        """Return GDAL's six numbers."""
        return np.array([self.first - self.vectors.sum(axis=0) / 2, *self.vectors]).T.ravel().tolist()

    def indices(self, points: Array) -> Array:
        return (points - self.first) @ np.linalg.inv(self.vectors)

    def centres(self, cells: Indices) -> Array:
        return self.first + cells @ self.vectors


class Curvilinear(Frame):
    """Two axes with an x and a y for every cell, and bilinear maps between those.

    Args:
        x: The coordinate of each cell, or NaN.
        y: Likewise.
        in_degrees: Whether x is a longitude, which may jump by 360.
    """

    names = "xy"

    def __init__(self, x: Array, y: Array, in_degrees: bool) -> None:
        self.shape, self._places, self._in_degrees = x.shape, np.stack([x, y], axis=-1), in_degrees
        self._known = np.argwhere(np.isfinite(self._places).all(axis=-1))
        if min(self.shape) < 2 or len(self._known) < 4:
            raise InputError("coordinates with two axes must place two or more cells along each")
        self.steps = np.array(
            [np.nanmedian(np.linalg.norm(np.diff(self._places, axis=axis), axis=-1)) for axis in (0, 1)]
        )
        self.span = np.array([np.nanmin(self._places, axis=(0, 1)), np.nanmax(self._places, axis=(0, 1))])

    def centres(self, cells: Indices) -> Array:
        return self._places[*cells.T]

    def _embedded(self, points: Array) -> Array:
        """Return coordinates in which neighbours are near, also across the date line."""
        if not self._in_degrees:
            return points
        longitude, latitude = np.radians(points).T
        return np.c_[
            np.cos(latitude) * np.cos(longitude), np.cos(latitude) * np.sin(longitude), np.sin(latitude)
        ]

    @cached_property
    def _tree(self) -> KDTree:
        return KDTree(self._embedded(self.centres(self._known)), balanced_tree=False)

    def indices(self, points: Array) -> Array:
        """Invert the maps by Newton's method. A point where that fails is put one cell beyond the nearest edge."""
        nearest, last = self._known[self._tree.query(self._embedded(points))[1]], np.array(self.shape) - 1
        indices, active = nearest.astype(float), np.arange(len(points))
        for _ in range(NEWTON_STEPS):
            step = self._newton_step(indices[active], points[active])
            indices[active] -= np.nan_to_num(step, posinf=0.0, neginf=0.0)
            active = active[~(np.abs(step).max(axis=1, initial=0.0) < 1e-7)]
        indices[active] = nearest[active]
        gaps = np.c_[nearest[active], last - nearest[active]]
        edge = gaps.argmin(axis=1)
        indices[active, edge % 2] = np.where(edge < 2, -1, last[edge % 2] + 1)
        return indices

    def _newton_step(self, indices: Array, points: Array) -> Array:
        cells = np.floor(indices).clip(0, np.array(self.shape) - 2).astype(np.int64)
        corners = np.array([self.centres(cells + step) - points for step in np.ndindex(2, 2)])
        if self._in_degrees:
            corners[..., 0] = near_longitude(corners[..., 0], near_longitude(corners[0, :, 0], 0.0))
        (s, t), (a, b, c, d) = (indices - cells).T[..., None], corners
        twist = a - b - c + d
        along_s, along_t = c - a + t * twist, b - a + s * twist
        miss = a + s * along_s + t * (b - a)

        def cross(u: Array, v: Array) -> Array:
            return u[:, :1] * v[:, 1:] - u[:, 1:] * v[:, :1]

        with np.errstate(all="ignore"):
            return np.hstack([cross(miss, along_t), cross(along_s, miss)]) / cross(along_s, along_t)
