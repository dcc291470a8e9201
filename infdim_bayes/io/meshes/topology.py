"""Cells as rows of nodes: which are the same, the order of their nodes, and whether they fit together.

Each rank has a slab of the cells and a slab of the points, and cells know points by their global rows.
"""

from typing import Any

import basix
import basix.ufl
import numpy as np
from mpi4py import MPI
from scipy.optimize import linear_sum_assignment

from infdim_bayes.errors import InputError
from infdim_bayes.io.meshes.matching import Entities
from infdim_bayes.io.meshes.mesh_file import SHAPES, Indices
from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.collectives import all_ranks, collective_errors, own_share
from infdim_bayes.runtime.exchange.routes import Route
from infdim_bayes.runtime.exchange.slabs import Slabs

SERENDIPITY = {("quadrilateral", 8), ("hexahedron", 20)}


def geometry_element(shape: str, degree: int) -> Any:
    """Return the Lagrange element with equally spaced nodes, which is that of every format's cells."""
    return basix.ufl.element("Lagrange", shape, degree, basix.LagrangeVariant.equispaced)


def entities(shape: str, cells: Indices, dim: int) -> Indices:
    """Return the corners of each cell's entities of one dimension, cell by cell."""
    return _nodes_at(cells, basix.topology(basix.CellType[shape])[dim])


def _nodes_at(cells: Indices, local: list[list[int]]) -> Indices:
    return cells[:, local].reshape(-1, len(local[0]))


def in_dolfinx_order(comm: MPI.Comm, shape: str, cells: Indices, points: Array) -> tuple[int, Indices, Array]:
    """Return the degree, the cells and the points, with the nodes added that serendipity cells lack.

    Every format has its own order of the higher nodes, and some have had several. So the order is found from where
    they lie, as a linear assignment problem: each goes to the nearest place in the straight cell, summed over a
    sample of the cells.
    """
    corners, width = SHAPES[shape][1], cells.shape[1]
    degree = next((k for k in (1, 2, 3) if geometry_element(shape, k).dim == width), 0)
    if not degree and (shape, width) not in SERENDIPITY:
        raise InputError(
            f"a {shape} with {width} nodes is not supported; use complete elements of order 1 to 3"
        )
    order = _corner_order(shape)
    if width > corners:
        places = geometry_element(shape, degree or 2).basix_element.points[corners:width]
        weights = geometry_element(shape, 1).basix_element.tabulate(0, places)[0, :, :, 0]
        rows = Slabs(comm, len(cells))
        sample = Slabs(comm, len(points)).fetch(points, cells[rows.numbers % max(rows.total // 200, 1) == 0])
        sample = np.concatenate(comm.allgather(sample))
        sample = sample - sample[:, :1]
        sample /= np.maximum(np.abs(sample).max(axis=(1, 2), keepdims=True), np.finfo(float).tiny)
        gaps = (weights @ sample[:, order])[:, :, None] - sample[:, None, corners:]
        order += (corners + linear_sum_assignment(np.sum(gaps**2, axis=(0, 3)))[1]).tolist()
    cells = cells[:, order]
    return (degree, cells, points) if degree else (2, *_completed(comm, shape, cells, points))


def _corner_order(shape: str) -> list[int]:
    """Return the permutation of the corners from a file's order to DOLFINx's, which is its own inverse."""
    is_tensor, corners = shape in ("quadrilateral", "hexahedron"), SHAPES[shape][1]
    return [0, 1, 3, 2, 4, 5, 7, 6][:corners] if is_tensor else list(range(corners))


def _completed(comm: MPI.Comm, shape: str, cells: Indices, points: Array) -> tuple[Indices, Array]:
    """Add the middle of each face and of the cell, where the serendipity map has them."""
    topology, corners = basix.topology(basix.CellType[shape]), SHAPES[shape][1]
    for dim in range(2, len(topology)):
        edges = [
            [corners + index for index, edge in enumerate(topology[1]) if set(edge) <= set(each)]
            for each in topology[dim]
        ]
        vertices, middles = entities(shape, cells, dim), _nodes_at(cells, edges)
        found, old = Entities(comm, vertices), Slabs(comm, len(points))
        means = [old.fetch(points, nodes[found.is_first]).mean(axis=1) for nodes in (middles, vertices)]
        new, numbers = Slabs(comm, len(means[0])), np.zeros(len(vertices), np.int64)
        numbers[found.is_first] = old.total + new.numbers
        cells = np.hstack([cells, found.of_first(numbers).reshape(-1, len(edges))])
        points = _appended(old, points, new, dim * means[0] - (dim - 1) * means[1])
    return cells, points


def _appended(old: Slabs, points: Array, new: Slabs, more: Array) -> Array:
    """Return this rank's slab of the table that has all the `points`, and then all the `more`."""
    own = own_share(old.comm, old.total + new.total)
    owners = Slabs(old.comm, own.stop - own.start).owners
    routes = Route(old.comm, owners(old.numbers)), Route(old.comm, owners(old.total + new.numbers))
    return np.vstack([routes[0].send(points), routes[1].send(more)])


def require_conforming(comm: MPI.Comm, shape: str, degree: int, cells: Indices, points: Array) -> None:
    """Refuse cells unless each node lies on one vertex, edge, face or cell: DOLFINx would corrupt memory."""
    if not all_ranks(comm, np.diff(np.sort(cells)).all()):
        raise InputError("a cell is degenerate: it has the same node twice")
    slabs = Slabs(comm, len(points))
    if degree > 1:
        expected, agree = 0, True
        for dim, inner in enumerate(geometry_element(shape, degree).basix_element.entity_dofs):
            if inner[0]:
                found, nodes = Entities(comm, entities(shape, cells, dim)), np.sort(_nodes_at(cells, inner))
                agree &= np.array_equal(nodes, found.of_first(nodes))
                expected += nodes[found.is_first].size
        if not all_ranks(comm, agree) or comm.allreduce(expected) != slabs.total:
            raise InputError(
                "the mesh is not conforming: neighbouring cells disagree on their higher-order nodes"
            )
    points, cells = slabs.distinct_rows(points, cells)
    with collective_errors(comm):
        _require_regular(shape, degree, cells, points)


def _require_regular(shape: str, degree: int, cells: Indices, points: Array) -> None:
    """Refuse degenerate cells. A curved one is refused only if the straight one between its corners would be too."""
    corners = SHAPES[shape][1]
    for start in range(0, len(cells), 2**16):
        bad = cells[start : start + 2**16]
        bad = bad[_is_singular(shape, 1, points[bad[:, :corners]])]
        if len(bad) and len(bad := bad[_is_singular(shape, degree, points[bad])]):
            places = (", ".join(f"{x:.10g}" for x in point) for point in points[bad[0, _corner_order(shape)]])
            raise InputError(
                f"the {shape} with the corners ({'), ('.join(places)}) is degenerate: "
                "it is flat, or is folded or not convex"
            )


def _is_singular(shape: str, degree: int, nodes: Array) -> Any:
    """Return for each cell whether its Jacobian vanishes at all corners, or differs in orientation between them."""
    dim, corners = SHAPES[shape]
    element = geometry_element(shape, degree).basix_element
    places = element.points[: 1 if (degree, corners) == (1, dim + 1) else corners]
    shifted = np.pad(nodes - nodes[:, :1], ((0, 0), (0, 0), (0, 3 - nodes.shape[2])))
    tangents = element.tabulate(1, places)[1:, None, :, :, 0] @ shifted  # direction, cell, corner, coordinate
    measures = tangents[0] if dim == 1 else np.cross(tangents[0], tangents[1])
    if dim == 3:
        measures = np.sum(measures * tangents[2], axis=-1, keepdims=True)
    lengths = np.sort(np.linalg.norm(tangents, axis=-1).max(axis=-1), axis=0)
    rounding = (1e-12 * lengths[0] + 1e-15 * np.abs(nodes).max(axis=(1, 2))) * lengths[1:].prod(axis=0)
    mean = measures.mean(axis=1, keepdims=True)
    size, least = np.linalg.norm(mean[:, 0], axis=-1), np.sum(measures * mean, axis=-1).min(axis=1)
    return (size <= rounding) | (least < -(rounding + 1e-4 * size) * size)  # a straight angle may be rounded


def cells_at_a_facet(comm: MPI.Comm, shape: str, cells: Indices) -> int:
    """Return the greatest number of cells that share a facet of one of this rank's, which is 0 if it has none."""
    return int(Entities(comm, entities(shape, cells, SHAPES[shape][0] - 1)).appearances().max(initial=0))
