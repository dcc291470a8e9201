"""The values at points of a state in parts, or of a complex one, and the loads that are their transpose."""

from typing import Protocol

import numpy as np
import scipy.sparse

from infdim_bayes.core.sensors import Points
from infdim_bayes.errors import InputError
from infdim_bayes.fem.field_space import FieldSpace
from infdim_bayes.fem.geometry.locate import Locator
from infdim_bayes.fem.pde.state.layout import StateLayout
from infdim_bayes.fem.point_operator import PointOperator
from infdim_bayes.fem.systems.stacked_space import is_uniform
from infdim_bayes.linalg.blocks import Block
from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.collectives import require_same


class PointValues(Protocol):
    """This is a matrix with `size` rows, from primal vectors to values at points. Its methods are collective."""

    size: int

    def local_values(self, states: Block) -> Array:
        """Return this rank's contributions to the values, with a column for each state."""

    def transpose(self, weights: Array) -> Block:
        """Return the dual vectors of point loads with these weights."""

    def owned_columns(self) -> scipy.sparse.csr_array:
        """Return all rows of the matrix, with a column for each unknown that this rank owns."""


def field_at(points: Points, space: FieldSpace, locator: Locator) -> PointValues:
    """Return the matrix that reads one field at the points."""
    return _UniformValues(points, space) if is_uniform(space) else PointOperator(points, space, locator)


def state_at(points: Points, layout: StateLayout, locator: Locator, *, in_pairs: bool) -> PointValues:
    """Return the matrix that reads the state at the points. `in_pairs`, it has real and imaginary parts by turns."""
    if layout.is_plain and points.parts is None and not in_pairs:
        return field_at(points, layout.symbols.spaces[""], locator)
    return _StateValues(points, layout, locator, 1 + in_pairs)


class _UniformValues:
    """This reads `Scalars`. They are the same everywhere, so the points' places do not matter."""

    def __init__(self, points: Points, space: FieldSpace) -> None:
        self._space, self.size = space, len(points)
        components = np.zeros(self.size, dtype=int) if points.components is None else points.components
        if (points.components is None and space.size > 1) or components.max() >= space.size:
            raise InputError(
                f"the part has {space.size} numbers, so each of its points needs components= from 0 to {space.size - 1}"
            )
        if points.directions is not None:
            raise InputError("a part that is Scalars has no gradient, so its points take no directions")
        require_same(space.comm, "the sensors' components", components)
        self._matrix = scipy.sparse.eye_array(space.size, format="csr")[components][:, : space.local_size]

    def local_values(self, states: Block) -> Array:
        return self._matrix @ states.expect(self._space, dual=False)

    def transpose(self, weights: Array) -> Block:
        return Block(self._space, self._matrix.T @ weights, dual=True)

    def owned_columns(self) -> scipy.sparse.csr_array:
        return self._matrix


class _StateValues:
    def __init__(self, points: Points, layout: StateLayout, locator: Locator, width: int) -> None:
        symbols = layout.symbols
        self._space, self.size = layout.space, width * len(points)
        given = [None] * len(points) if points.parts is None else points.parts.tolist()
        parts = {name: symbols.part(name, "Points") for name in dict.fromkeys(given)}
        names = np.array([parts[name] for name in given])
        self._pieces: list[tuple[np.ndarray, np.ndarray, FieldSpace, PointValues]] = []
        for part, space in symbols.spaces.items():
            if len(chosen := np.flatnonzero(names == part)):
                values = field_at(points[chosen], space, locator)
                for half, columns in enumerate(layout.part_rows[part]):
                    self._pieces.append((width * chosen + half, columns, space, values))

    def local_values(self, states: Block) -> Array:
        data, array = np.zeros((self.size, states.width)), states.expect(self._space, dual=False)
        for rows, columns, space, values in self._pieces:
            data[rows] = values.local_values(Block(space, array.T.take(columns, axis=1).T))
        return data

    def transpose(self, weights: Array) -> Block:
        loads = self._space.zeros(weights.shape[1], dual=True)
        for rows, columns, _, values in self._pieces:
            loads.array[columns] = values.transpose(weights[rows]).array
        return loads

    def owned_columns(self) -> scipy.sparse.csr_array:
        entries = []
        for rows, columns, _, values in self._pieces:
            piece = values.owned_columns().tocoo()
            entries.append((piece.data, rows[piece.row], columns[piece.col]))
        data, rows, columns = map(np.concatenate, zip(*entries, strict=True))
        return scipy.sparse.csr_array((data, (rows, columns)), (self.size, self._space.local_size))
