"""What a mesh file holds, in one form for all formats."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from mpi4py import MPI
from numpy.typing import NDArray

from infdim_bayes.errors import InputError
from infdim_bayes.io.meshes.matching import same_points
from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.collectives import all_ranks, collective_errors
from infdim_bayes.runtime.exchange.slabs import Slabs

type Indices = NDArray[np.int64]

MAX_BYTES = 2**31
"""The most that one rank reads: a file, what a compressed one unpacks to, or its slab of an array."""
MAX_CELLS = 100_000_000
"""A file that states more cells or nodes is refused before memory is taken for them."""
NO_TAG = -1
SHAPES = {
    "point": (0, 1),
    "interval": (1, 2),
    "triangle": (2, 3),
    "quadrilateral": (2, 4),
    "tetrahedron": (3, 4),
    "pyramid": (3, 5),
    "prism": (3, 6),
    "hexahedron": (3, 8),
}
"""The dimension and the count of corners of each shape."""
_PREFIXES = {
    "point": ("sphere", "circle"),
    "interval": ("line", "edge", "bar", "beam", "truss"),
    "triangle": ("tri",),
    "quadrilateral": ("quad", "shell"),
    "tetrahedron": ("tet",),
    "pyramid": ("pyr",),
    "prism": ("wedge",),
    "hexahedron": ("hex",),
}


class EntityBlock(NamedTuple):
    """Entities of one shape, as rows of the points.

    The corners come first: around a quadrilateral, and around a hexahedron's bottom and then its top. Other
    nodes follow in any fixed order.
    """

    shape: str
    nodes: Indices
    tags: Any = None  # one for each; a negative one is none

    @property
    def dim(self) -> int:
        return SHAPES[self.shape][0]

    @property
    def corners(self) -> Indices:
        return self.nodes[:, : SHAPES[self.shape][1]]


class NodeSet(NamedTuple):
    """A named set of nodes, as rows of the points. One that covers facets becomes a group of them."""

    tag: int
    name: str
    nodes: Indices


@dataclass
class MeshFile:
    """The content of a mesh file, which is checked as it is made.

    Several ranks may each have a slab of the rows of every table. They all have the same blocks and names, and
    know the points by their global rows. Making it, and its methods, are then collective.

    Attributes:
        points: The nodes' places, padded to three coordinates.
        elements: The entities of all dimensions. Those of the highest are the cells.
        tag_arrays: For the name of each array that may hold tags, the entities with its values.
        names: The name of the group of each dimension and tag.
        node_sets: The sets of nodes of Exodus and Abaqus.
        warnings: What `read_mesh` should tell the user on every rank.
        comm: The ranks that share it.
        nodes: How they share the points.
    """

    points: Array
    elements: list[EntityBlock]
    tag_arrays: dict[str, list[EntityBlock]] = field(default_factory=dict)
    names: dict[tuple[int, int], str] = field(default_factory=dict)
    node_sets: list[NodeSet] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    comm: MPI.Comm = field(default_factory=lambda: MPI.COMM_SELF)
    nodes: Slabs = field(init=False)

    def __post_init__(self) -> None:
        points = np.asarray(self.points, np.float64)
        if points.ndim != 2 or not 1 <= points.shape[1] <= 3:
            raise InputError(f"the file is damaged: its points have the shape {points.shape}")
        with collective_errors(self.comm):
            if not np.isfinite(points).all():
                raise InputError("a node has a coordinate that is not finite")
        self.points, self.nodes = (
            np.pad(points, ((0, 0), (0, 3 - points.shape[1]))),
            Slabs(self.comm, len(points)),
        )
        self.elements = [block for block in self.elements if not all_ranks(self.comm, not len(block.nodes))]
        blocks = [*self.elements, *(each for tagged in self.tag_arrays.values() for each in tagged)]
        for block in blocks:
            if block.nodes.shape[1] < SHAPES[block.shape][1]:
                raise InputError(f"the file is damaged: a {block.shape} has {block.nodes.shape[1]} nodes")
        with collective_errors(self.comm):
            for nodes in (each.nodes for each in chain[EntityBlock | NodeSet](blocks, self.node_sets)):
                if len(bad := nodes[(nodes < 0) | (nodes >= self.nodes.total)]):
                    raise _undefined(bad[0])

    @property
    def dim(self) -> int:
        return max((block.dim for block in self.elements), default=0)

    def rows_at(self, points: Array) -> Indices:
        """Return the row of the node at each of `points`, or -1 where there is none."""
        if all_ranks(self.comm, np.array_equal(self.points, points)):
            return self.nodes.numbers
        return same_points(self.nodes, self.points, points)

    def tag_arrays_from(self, other: "MeshFile") -> dict[str, list[EntityBlock]]:
        """Return the tag arrays of another file on these points. A node that is not among them becomes -1."""
        rows = self.rows_at(other.points)
        return {
            name: [block._replace(nodes=other.nodes.fetch(rows, block.nodes)) for block in blocks]
            for name, blocks in other.tag_arrays.items()
        }


def shape_named(name: str) -> str:
    """Return the shape of a type of element in XDMF or Exodus."""
    plain = name.lower()
    shape = next((shape for shape, prefixes in _PREFIXES.items() if plain.startswith(prefixes)), None)
    if shape is None:
        raise InputError(f"elements of the type {name[:40]!r} are not supported")
    return shape


def require_within_limit(count: int, what: str) -> None:
    """Raise `InputError` if a file states more than `MAX_CELLS` of something."""
    if count > MAX_CELLS:
        raise InputError(f"the mesh is too large: {count:,} {what}, over the limit of {MAX_CELLS:,}")


class Numbering:
    """The map from the numbers by which a file knows its nodes or elements to their rows. It refuses repeats."""

    def __init__(self, numbers: Indices, what: str = "node") -> None:
        self._index, self._what = pd.Index(numbers), what
        if not self._index.is_unique:
            raise InputError(
                f"the file is damaged: {what} {numbers[self._index.duplicated()][0]} is defined twice"
            )

    def rows(self, numbers: Indices) -> Indices:
        """Return the row of each number, or raise `InputError` for one that is not defined."""
        rows = self._index.get_indexer(numbers.ravel()).reshape(numbers.shape)
        if (rows < 0).any():
            raise _undefined(numbers[rows < 0][0], self._what)
        return rows


def _undefined(number: int, what: str = "node") -> InputError:
    return InputError(f"the file is damaged: it uses {what} {number}, which is not defined")


def tag_arrays_among(
    elements: Sequence[EntityBlock], arrays: Mapping[str, NDArray[Any]], comm: MPI.Comm = MPI.COMM_SELF
) -> dict[str, list[EntityBlock]]:
    """Return those arrays of one value for each element that may be tags: integers, and whole floats as floats."""
    ends = np.cumsum([len(block.nodes) for block in elements])
    scalars = {
        name: values.ravel()
        for name, values in arrays.items()
        if len(ends) and values.size == ends[-1] and values.dtype.kind in "iuf" and not name.startswith("vtk")
    }
    whole = {
        name: values if values.dtype.kind == "f" else values.astype(np.int64)
        for name, values in scalars.items()
        if values.dtype.kind != "f"
        or all_ranks(comm, (np.abs(values) < 2**31).all() and not (values % 1).any())
    }
    return {
        name: [
            block._replace(tags=tags)
            for block, tags in zip(elements, np.split(values, ends[:-1]), strict=True)
        ]
        for name, values in whole.items()
    }


def sides(
    block: EntityBlock, rows: Indices, table: Sequence[Sequence[int]], numbers: Indices, tag: int
) -> EntityBlock:
    """Return one side of each of `rows`: that with its number in `table`, where sides and corners count from 1."""
    if len(bad := numbers[(numbers < 1) | (numbers > len(table))]):
        raise InputError(f"the file is damaged: a {block.shape} has no side {bad[0]}")
    corners = np.take_along_axis(block.nodes[rows], np.array(table)[numbers - 1] - 1, axis=1)
    shape = ["point", "interval", "triangle", "quadrilateral"][corners.shape[1] - 1]
    return EntityBlock(shape, corners, np.full(len(rows), tag))


EDGES = {
    "interval": [[1], [2]],
    "triangle": [[1, 2], [2, 3], [3, 1]],
    "quadrilateral": [[1, 2], [2, 3], [3, 4], [4, 1]],
}
"""The sides that Exodus and Abaqus number alike."""
