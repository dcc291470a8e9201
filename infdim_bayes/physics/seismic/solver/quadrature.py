"""The Gauss-Lobatto-Legendre points of a mesh's cells, which are both the nodes and the quadrature of the elements.

A *point* belongs to one cell, and a *node* is shared by all cells that meet there. The medium is given at the points,
so it may jump between cells. Arrays at the points have the axes cell and point, with the first coordinate fastest.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import basix.ufl
import numpy as np
from dolfinx import fem, la
from dolfinx import mesh as meshes
from mpi4py import MPI

from infdim_bayes.errors import InputError
from infdim_bayes.extend import Array
from infdim_bayes.fem.communicators import shared_space
from infdim_bayes.fem.geometry.cell_maps import Cells, Indices
from infdim_bayes.linalg.blocks import slices
from infdim_bayes.runtime.collectives import all_ranks

UPWARD = 0.2
"""A boundary faces up if its unit normal has at least this vertical component."""


class Face(NamedTuple):
    """A face of the reference cell: the `axis` across it, its `side` of 0 or 1, and its `points`."""

    axis: int
    side: int
    points: Indices


class Geometry(NamedTuple):
    """These are the inverse Jacobians and the quadrature weights of some cells.

    The `inverses` go by cell, point, reference axis and coordinate. If all cells are affine, they have one point.
    """

    inverses: Array
    volumes: Array

    def inverses_on(self, cells: Indices, face: Face) -> Array:
        """Return the inverse Jacobians at the points of one face of these cells."""
        return self.inverses[cells[:, None], face.points * (self.inverses.shape[1] > 1)]

    def areas(self, cells: Indices, face: Face, end_weight: float) -> Array:
        """Return the outward normal times the quadrature weight, at the points of one face of these cells."""
        weights = self.volumes[cells[:, None], face.points] / end_weight * (2 * face.side - 1)
        return self.inverses_on(cells, face)[:, :, face.axis] * weights[..., None]


class Quadrature:
    """These are the points of one degree in one rank's cells.

    Attributes:
        differentiation: The matrix that differentiates along a line of points of the unit interval.
        weights: The quadrature weights of the reference cell.
        end_weight: That of an end of the unit interval.
        sizes: The longest side of each cell.
    """

    def __init__(self, mesh: Any, degree: int) -> None:
        self.mesh, self.comm, self.degree = mesh, mesh.comm, degree
        self.cells, self.dim = Cells(mesh), mesh.topology.dim
        self._ufl_element = basix.ufl.element("P", mesh.basix_cell(), degree)
        self._order = np.lexsort(self._ufl_element.basix_element.points.round(12).T)
        self._reference = self._ufl_element.basix_element.points[self._order]
        line = basix.create_element(
            basix.ElementFamily.P, basix.CellType.interval, degree, basix.LagrangeVariant.gll_warped
        )
        order = np.argsort(line.points[:, 0])
        self.differentiation = line.tabulate(1, line.points[order])[1, :, :, 0][:, order].round(13) + 0.0
        legendre = np.polynomial.Legendre.basis(degree, [0, 1])(line.points[order, 0])
        weights = 1 / (degree * (degree + 1) * legendre**2)
        self.line = line.points[order, 0]
        self.indices = np.indices((degree + 1,) * self.dim).reshape(self.dim, -1)[::-1]
        self.weights, self.end_weight = weights[self.indices].prod(axis=0), weights[0]
        self.faces = [
            Face(axis, side, np.flatnonzero(self.indices[axis] == side * degree))
            for axis in range(self.dim)
            for side in (0, 1)
        ]
        self.sizes, self._is_affine = np.empty(self.cells.count), True
        for part, own in self._jacobians():
            self.sizes[part] = np.linalg.norm(own, axis=2).max(axis=(1, 2))
            self._is_affine &= bool(
                (np.abs(own - own[:, :1]).max(axis=(1, 2, 3)) < 1e-12 * self.sizes[part]).all()
            )

    def line_through(self, count: int) -> Array:
        """Return the places of the nodes along so many cells of the length 1."""
        return np.append(0, np.add.outer(np.arange(count), self.line[1:]))

    def _jacobians(self, points: slice = slice(None)) -> Iterator[tuple[slice, Array]]:
        """Yield some cells at a time, with their Jacobians by cell, point, coordinate and reference axis."""
        table = self.cells.element.tabulate(1, self._reference[points])[1:, :, :, 0]
        for part in slices(self.cells.count, 2000):
            nodes = self.cells.nodes(part)[..., : self.dim]
            yield part, np.einsum("apn,cnj->cpja", table, nodes - nodes[:, :1], optimize=True)

    def geometry(self) -> Geometry:
        """Return that of all cells. The call is collective."""
        count = 1 if self._is_affine else len(self.weights)
        jacobians = np.empty((self.cells.count, count, self.dim, self.dim))
        for part, own in self._jacobians(slice(count)):
            jacobians[part] = own
        determinants = np.linalg.det(jacobians)
        if not all_ranks(self.comm, (determinants * determinants[:, :1] > 0).all()):
            raise InputError("the mesh has a cell that is flat, folded or not convex")
        return Geometry(np.linalg.inv(jacobians), np.abs(determinants) * self.weights)

    def coordinates(self, cells: Indices | slice = slice(None), inset: float = 0.0) -> Array:
        """Return the coordinates of the cells' points, drawn towards their centres by this fraction."""
        table = self.cells.element.tabulate(0, 0.5 + (self._reference - 0.5) * (1 - inset))[0, :, :, 0]
        return table @ self.cells.nodes(cells)[..., : self.dim]

    def basis(self, reference: Array) -> Array:
        """Return the basis and its derivatives at reference points, by derivative, place and point of the cell."""
        return self._ufl_element.basix_element.tabulate(1, reference)[..., 0][..., self._order]

    @cached_property
    def space(self) -> fem.FunctionSpace:
        """The scalar space whose unknowns are the nodes."""
        return shared_space(self.mesh, self._ufl_element)

    def nodes_in(self, space: fem.FunctionSpace) -> Indices:
        """Return the node of each point, in a space of this degree."""
        return space.dofmap.list[: self.cells.count, self._order]

    def summed(self, nodes: Indices, values: Array) -> Array:
        """Sum the rows of `values` at these nodes of the `space`, over all ranks."""
        sums = la.vector(self.space.dofmap.index_map, values.shape[1])
        rows = sums.array.reshape(-1, values.shape[1])
        np.add.at(rows, nodes, values)
        sums.scatter_reverse(la.InsertMode.add)
        sums.scatter_forward()
        return rows

    def largest(self, values: Any) -> float:
        """Return the largest of the values on all ranks."""
        return float(self.comm.allreduce(np.asarray(values, float).max(initial=-np.inf), MPI.MAX))

    def gathered(self, values: np.ndarray) -> np.ndarray:
        """Return the rows of `values` from all ranks, in the order of the ranks."""
        return np.concatenate(self.comm.allgather(values))

    def faces_where(self, is_chosen: np.ndarray) -> list[tuple[Indices, Face]]:
        """Return each of the `faces` with the cells in which it is chosen, given that by cell and face."""
        return [(np.flatnonzero(each), face) for each, face in zip(is_chosen.T, self.faces, strict=True)]

    def boundary(self, geometry: Geometry, absorbing: Any) -> tuple[np.ndarray, np.ndarray]:
        """Return which `faces` of each cell absorb, and which are free. The call is collective."""
        topology, dim = self.mesh.topology, self.dim
        for pair in ((dim - 1, dim), (dim, dim - 1)):
            topology.create_connectivity(*pair)
        corners = [self.cells.corners[each] for each in basix.topology(self.cells.type)[dim - 1]]
        numbers = [
            next(k for k, each in enumerate(corners) if (each[:, face.axis] == face.side).all())
            for face in self.faces
        ]
        facets = topology.connectivity(dim, dim - 1).array.reshape(-1, 2 * dim)[: self.cells.count, numbers]
        outer = meshes.exterior_facet_indices(topology)
        absorbs = np.isin(facets, _chosen_facets(self.comm, outer, absorbing))
        if isinstance(absorbing, str) and absorbing == "sides":
            for face, is_chosen in zip(self.faces, absorbs.T, strict=True):
                areas = geometry.areas(cells := np.flatnonzero(is_chosen), face, self.end_weight)
                is_chosen[cells] = (areas[..., -1] / np.linalg.norm(areas, axis=-1)).mean(axis=1) < UPWARD
        return absorbs, np.isin(facets, outer) & ~absorbs


def _chosen_facets(comm: MPI.Comm, outer: Indices, absorbing: Any) -> Indices:
    """Return those of this rank's `outer` facets that may absorb. For "sides", the caller drops those that face up."""
    if isinstance(absorbing, str) and absorbing in ("sides", "all", "none"):
        return outer[:0] if absorbing == "none" else outer
    facets = np.asarray(absorbing)
    is_valid = all_ranks(comm, facets.ndim == 1 and (facets.dtype.kind in "iu" or not facets.size))
    if not is_valid or not comm.allreduce(len(chosen := np.intersect1d(outer, facets))):
        raise InputError(
            "absorbing must be 'sides', 'all', 'none' or facets on the boundary, as domain.facets gives"
        )
    return chosen
