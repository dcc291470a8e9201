"""Sensors: what is measured of the state, one row for each datum."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..errors import InputError, finite_array, row_name


class Points:
    """Point sensors. Every array has one row for each datum, and is the same on every rank.

    Args:
        points: The coordinates, of shape (rows, dimension). On a line, a flat list will do.
        times: When each reading was taken.
        components: Which component of a vector or mixed state each row reads, counting from 0 through
            the flattened value. One number serves for all rows.
        sources: Which source each reading belongs to, counting from 0.
        snap: Sensors up to this far outside the mesh read at a nearby point of its boundary.
        name_row: Gives the words by which messages name a row, such as its line in a file.
    """

    def __init__(
        self,
        points: ArrayLike,
        *,
        times: ArrayLike | None = None,
        components: ArrayLike | None = None,
        sources: ArrayLike | None = None,
        snap: float = 0.0,
        name_row: Callable[[int], str] = row_name,
    ) -> None:
        coordinates = finite_array("points", points)
        self.points = coordinates[:, None] if coordinates.ndim == 1 else coordinates
        if self.points.ndim != 2 or not len(self.points) or not 1 <= self.points.shape[1] <= 3:
            raise InputError(
                "points must have at least one row, of 1, 2 or 3 coordinates, "
                f"but has shape {coordinates.shape}"
            )
        self.name_row = name_row
        self.times = self._column("times", times)
        self.components = self._indices("components", components)
        self.sources = self._indices("sources", sources)
        self.snap = float(finite_array("snap", snap))

    def __len__(self) -> int:
        return len(self.points)

    def __getitem__(self, rows: Any) -> "Points":
        """The sensors of the rows that a slice, a mask or a list of indices selects."""
        chosen = np.atleast_1d(np.arange(len(self))[rows])
        columns = {"times": self.times, "components": self.components, "sources": self.sources}
        subset: dict[str, Any] = {name: v[chosen] for name, v in columns.items() if v is not None}
        return Points(
            self.points[chosen], snap=self.snap, name_row=lambda row: self.name_row(chosen[row]), **subset
        )

    def __repr__(self) -> str:
        return f"Points({len(self)} rows in {self.points.shape[1]}D)"

    def _column(self, name: str, values: ArrayLike | None) -> NDArray[np.float64] | None:
        if values is None:
            return None
        column = finite_array(name, values)
        if column.shape not in ((), (len(self),)):
            raise InputError(f"{name} has shape {column.shape}, but there are {len(self)} points")
        return np.broadcast_to(column, len(self))

    def _indices(self, name: str, values: ArrayLike | None) -> NDArray[np.int64] | None:
        column = self._column(name, values)
        if column is None:
            return None
        bad = np.flatnonzero((column < 0) | (column >= 2**31) | (column != np.round(column)))
        if len(bad):
            raise InputError(
                f"{name} must be whole numbers from 0, but {self.name_row(bad[0])} has {column[bad[0]]:g}"
            )
        return column.astype(np.int64)
