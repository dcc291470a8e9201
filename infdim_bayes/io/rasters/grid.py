"""A grid as all sources give it: where its cells lie, and how to read a window of its stored numbers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from infdim_bayes.errors import InputError
from infdim_bayes.io.rasters.frames import Curvilinear, Frame, Indices, near_longitude
from infdim_bayes.runtime.checks import Array

if TYPE_CHECKING:
    from pyproj import CRS

type Window = tuple[slice, ...]

EDGE = 0.5001
"""A grid reaches so many steps beyond its last centre: half a cell, and the rounding of typed coordinates."""
ROUNDING = 1e-7
"""A point this close to a cell's centre or edge, in steps, is on it. Map coordinates have 7 digits before the point."""


@dataclass(frozen=True)
class Request:
    """What the user says of a source.

    Attributes:
        components: How many values a cell may have. None asks for the cells' places alone.
        coordinates: Those that replace the source's own, by the name of their axis.
        order: The axes of the values that those belong to.
        choice: The names of variables or bands, or the numbers of bands.
        converts: Whether the mesh's coordinate system is known.
    """

    components: int | None = None
    coordinates: Mapping[str, Any] = field(default_factory=dict)
    order: str | None = None
    choice: Sequence[str | int] = ()
    converts: bool = False

    def require_components(self, count: int, holding: str, remedy: str) -> None:
        """Refuse `count` values for each cell, unless they are one value of the field or a scalar."""
        if self.components is not None and count not in (1, self.components):
            raise InputError(f"the field has {self.components} component(s), but {holding}; {remedy}")


@dataclass(frozen=True)
class Layer:
    """One component of a grid.

    Attributes:
        read: Gives the stored numbers of a window, which may be masked.
        attrs: The CF attributes that say what they stand for, or None if they are values already.
        encoding: The attributes that xarray has applied.
    """

    read: Callable[[Window], np.ndarray]
    attrs: Mapping[str, Any] | None = None
    encoding: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Grid:
    """A grid of cells. Points have three coordinates, and indices a column for each axis.

    Attributes:
        frames: They place its axes, in order.
        layers: Its components.
        block: The shape of the pieces in which it is stored, if there are any.
        read_crs: Gives its coordinate system, if it states one. That needs pyproj, and so is put off.
        in_degrees: Whether x and y are longitude and latitude.
        metres: The length of the unit of x and y, if it is stated apart from the system.
    """

    frames: Sequence[Frame]
    layers: Sequence[Layer] = ()
    block: tuple[int, ...] | None = None
    read_crs: "Callable[[], CRS | None]" = lambda: None
    in_degrees: bool = False
    metres: float | None = None

    @cached_property
    def names(self) -> str:
        return "".join(frame.names for frame in self.frames)

    @cached_property
    def columns(self) -> list[int]:
        """Return which of a point's coordinates the `names` are."""
        return ["xyz".index(name) for name in self.names]

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(length for frame in self.frames for length in frame.shape)

    @cached_property
    def steps(self) -> Array:
        return np.concatenate([frame.steps for frame in self.frames])

    @cached_property
    def span(self) -> Array:
        """Return the least and the greatest of each coordinate in `names`, over the centres."""
        return np.hstack([frame.span for frame in self.frames])

    @cached_property
    def is_cyclic(self) -> NDArray[np.bool_]:
        """Return which axes go round the Earth, so that the first cell follows the last."""
        is_straight = not any(isinstance(frame, Curvilinear) for frame in self.frames)
        is_round = np.abs(360 / np.abs(self.steps) - self.shape) < 0.01
        return is_round & np.equal(self.columns, 0) & (self.in_degrees and is_straight)

    def _by_frame(self, array: np.ndarray) -> list[tuple[Frame, np.ndarray]]:
        ends = np.cumsum([len(frame.shape) for frame in self.frames])
        return list(zip(self.frames, np.split(array, ends[:-1], axis=1), strict=True))

    def indices(self, points: Array) -> Array:
        """Return the fractional indices of points. Those of a point that is not finite are infinite."""
        points = points[:, self.columns]
        is_lost = ~np.isfinite(points).all(axis=1)
        points[is_lost] = self.span[0]
        if self.in_degrees and "x" in self.names:
            x = points[:, (axis := self.names.index("x"))]
            x[:] = np.where(np.abs(x) <= 360, near_longitude(x, self.span[:, axis].mean()), x)
        indices = np.hstack([frame.indices(own) for frame, own in self._by_frame(points)])
        halves = np.round(2 * indices) / 2
        return np.where(
            is_lost[:, None], np.inf, np.where(np.abs(indices - halves) < ROUNDING, halves, indices)
        )

    def centres(self, cells: Indices) -> Array:
        """Return the points at the centres of cells. A coordinate that the grid lacks is zero."""
        points = np.zeros((len(cells), 3))
        points[:, self.columns] = np.hstack([frame.centres(own) for frame, own in self._by_frame(cells)])
        return points

    def holds(self, indices: Array) -> NDArray[np.bool_]:
        """Return which points lie on the grid."""
        return ((indices >= -EDGE) & (indices <= np.array(self.shape) - 1 + EDGE)).all(axis=1)

    def stencils(self, indices: Array, method: str) -> tuple[Indices, Array]:
        """Return the flat numbers of the cells that interpolate at each point, and their weights.

        A point beyond the last centre is moved onto it. A cell of no weight is replaced by one that has some.
        """
        reach = np.where(self.is_cyclic, 1, 0)
        indices = indices.clip(-reach, np.array(self.shape) - 1 + reach)
        if method == "nearest":  # halfway between two centres, that with the lower coordinate
            indices = np.where(self.steps > 0, np.ceil(indices - 0.5), np.floor(indices + 0.5))
        cells, weights = np.zeros((len(indices), 1), np.int64), np.ones((len(indices), 1))
        for along, length in zip(indices.T[..., None], self.shape, strict=True):
            below, above = (end(along).astype(np.int64) % length for end in (np.floor, np.ceil))
            share = along - np.floor(along)
            cells = np.hstack([cells * length + below, cells * length + above])
            weights = np.hstack([weights * (1 - share), weights * share])
        return cells, weights

    def unravel(self, numbers: Indices) -> Indices:
        """Return the indices of cells from their flat numbers."""
        return np.column_stack(np.unravel_index(numbers, self.shape))

    @property
    def size(self) -> int:
        return prod(self.shape)


def listed(names: Sequence[object]) -> str:
    """Return the first few names, for a message."""
    return ", ".join([f"{name!r:.60}" for name in names[:12]] + ["..."] * (len(names) > 12))
