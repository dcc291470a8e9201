"""What VTU and XDMF have in common: lists of cells of several types, and grids that come in pieces."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from mpi4py import MPI
from numpy.lib.stride_tricks import sliding_window_view
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from infdim_bayes.errors import InputError
from infdim_bayes.io.meshes.mesh_file import EntityBlock, Indices, MeshFile
from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.collectives import all_ranks

_CHAINS = {"polyvertex": ("point", 1), "polyline": ("interval", 2), "strip": ("triangle", 3)}
"""Cells of any length, in which each run of so many consecutive nodes is an entity of this shape."""


class CellType(NamedTuple):
    """A type of cell in a file."""

    shape: str  # one of `SHAPES` or `_CHAINS`, or "polygon"
    widths: tuple[int, ...] = ()  # the counts of nodes that it may have; by default, any
    order: tuple[int, ...] = ()  # of its nodes in a `EntityBlock`, if that is not the file's


def as_block(kind: CellType, nodes: Indices) -> tuple[EntityBlock, Indices]:
    """Return cells of one type as a block, and for each of its rows the row of `nodes` that it comes from."""
    shape, (count, width) = kind.shape, nodes.shape
    if (kind.widths and width not in kind.widths) or (shape == "polygon" and width not in (3, 4)):
        raise InputError(f"a {shape} with {width} nodes is not supported, or the file is damaged")
    if shape in _CHAINS:
        shape, corners = _CHAINS[shape]
        links = sliding_window_view(nodes, corners, axis=1)
        return EntityBlock(shape, links.reshape(-1, corners)), np.arange(count).repeat(links.shape[1])
    if shape == "polygon":
        shape = "triangle" if width == 3 else "quadrilateral"
    return EntityBlock(shape, nodes[:, kind.order] if kind.order else nodes), np.arange(count)


def sorted_into_blocks(
    known: Mapping[int, CellType],
    types: Indices,
    starts: Indices,
    widths: Indices,
    nodes: Indices,
    comm: MPI.Comm = MPI.COMM_SELF,
) -> tuple[list[EntityBlock], Indices]:
    """Sort a list of cells into blocks, and return those with the place in the list of each of their rows.

    Cell i has the type `known[types[i]]`, and the `widths[i]` entries of `nodes` from `starts[i]` on. Where
    several ranks each have a part of the list, all get the same blocks, of which some may be empty.
    """
    if not all_ranks(comm, ((starts >= 0) & (widths >= 0) & (starts + widths <= len(nodes))).all()):
        raise InputError("the file is damaged or truncated: its cells do not fit their list of nodes")

    def distinct(values: Indices) -> list[int]:
        return np.unique(np.concatenate(comm.allgather(np.unique(values)))).tolist()

    blocks, places = [], [np.empty(0, np.int64)]
    for number in distinct(types):
        if number not in known:
            raise InputError(
                f"cells of the type {number} are not supported; convert them, as with ParaView's Tetrahedralize"
            )
        for width in distinct(widths[types == number]):
            chosen = np.flatnonzero((types == number) & (widths == width))
            block, rows = as_block(known[number], nodes[starts[chosen, None] + np.arange(width)])
            blocks.append(block)
            places.append(chosen[rows])
    return blocks, np.concatenate(places)


def first_at_each_place(points: Array, pieces: Indices) -> Indices:
    """Return for each point the first that coincides with it, up to rounding, by way of points of other pieces."""
    reach = np.ptp(points, axis=0).max() / 2**31 + 4 * np.spacing(np.abs(points).max())
    pairs = KDTree(points).query_pairs(reach, output_type="ndarray")
    pairs = pairs[pieces[pairs[:, 0]] != pieces[pairs[:, 1]]]
    graph = coo_array((np.ones(len(pairs), bool), tuple(pairs.T)), shape=(len(points),) * 2)
    places = connected_components(graph, directed=False)[1]
    return np.unique(places, return_index=True)[1][places]


def joined_at_points(content: MeshFile, counts: Sequence[int]) -> MeshFile:
    """Join pieces, which have `counts` consecutive points each, where their points coincide."""
    if len(counts) == 1:
        return content
    joined = first_at_each_place(content.points, np.arange(len(counts)).repeat(counts)).take
    return replace(
        content, elements=_renumbered(content.elements, joined), tag_arrays=_renumbered_tags(content, joined)
    )


def as_one_mesh(pieces: Sequence[MeshFile]) -> MeshFile:
    """Make one mesh of several, which all have the same points or, on a single rank, may have their own."""
    if len(pieces) == 1:
        return pieces[0]
    comm = pieces[0].comm
    is_shared = all_ranks(comm, all(np.array_equal(piece.points, pieces[0].points) for piece in pieces))
    points = [piece.points for piece in (pieces[:1] if is_shared else pieces)]
    whole, start = MeshFile(np.concatenate(points), [], comm=comm), 0
    for piece in pieces:
        moved = partial(np.add, start)
        whole.elements += _renumbered(piece.elements, moved)
        for name, blocks in _renumbered_tags(piece, moved).items():
            whole.tag_arrays.setdefault(name, []).extend(blocks)
        whole.names |= piece.names
        start += 0 if is_shared else len(piece.points)
    return joined_at_points(whole, [len(each) for each in points])


def _renumbered(blocks: list[EntityBlock], renumber: Callable[[Indices], Indices]) -> list[EntityBlock]:
    return [block._replace(nodes=renumber(block.nodes)) for block in blocks]


def _renumbered_tags(
    content: MeshFile, renumber: Callable[[Indices], Indices]
) -> dict[str, list[EntityBlock]]:
    return {name: _renumbered(blocks, renumber) for name, blocks in content.tag_arrays.items()}
