"""The slopes whose lengths add up to a total variation: gradients at quadrature points, and jumps across facets."""

from typing import NamedTuple

import basix
import numpy as np
import scipy.sparse
from dolfinx import la
from dolfinx.mesh import Mesh
from petsc4py import PETSc

from infdim_bayes.errors import InputError
from infdim_bayes.fem.field_space import FieldSpace
from infdim_bayes.fem.geometry.cell_maps import Cells, Indices
from infdim_bayes.fem.geometry.interpolation import cell_dofs, global_dofs
from infdim_bayes.fem.geometry.ownership import entities_of_cells, global_indices
from infdim_bayes.linalg.blocks import Space
from infdim_bayes.linalg.spaces import ArraySpace, RowSpace
from infdim_bayes.linalg.sparse import SparseMatrix, mat_of_rows
from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.collectives import all_ranks
from infdim_bayes.runtime.exchange.slabs import Slabs


class _Terms(NamedTuple):
    """These are the contributions of this rank's cells to the slopes of a scalar field.

    Attributes:
        points: The global number of each contribution's point.
        cells: Its cell.
        table: Its weights, by direction and basis function.
    """

    points: Indices
    cells: Indices
    table: Array


def differences_of(space: Space) -> tuple[SparseMatrix, Array]:
    """Return the matrix that gives the slopes, and the volume that each of this rank's points stands for. Collective.

    Raises:
        InputError: If the space is not one of arrays or of Lagrange fields.
    """
    if isinstance(space, ArraySpace):
        return _of_array(space)
    if not isinstance(space, FieldSpace) or not _is_lagrange(space):
        raise InputError(
            f"TotalVariation takes a prior on an array or on a Lagrange or DG space, not on {space}"
        )
    return _of_field(space)


def _is_lagrange(space: FieldSpace) -> bool:
    element = space.functions.ufl_element()
    return (
        not (element.is_mixed or element.is_symmetric or element.is_quadrature or element.is_real)
        and element.element_family in (basix.ElementFamily.P, basix.ElementFamily.DPC)
        and not space.functions.element.needs_dof_transformations
    )


def _of_array(space: ArraySpace) -> tuple[SparseMatrix, Array]:
    """Take the forward difference along each axis, which is zero at the far end."""
    shape = space.shape or (1,)
    entries = np.arange(space.size).reshape(shape)
    ahead = [entries.take(range(1, size + 1), axis, mode="clip").ravel() for axis, size in enumerate(shape)]
    identity = scipy.sparse.eye_array(space.size, format="csr")
    rows = identity[np.ravel(ahead, order="F")] - identity[entries.repeat(len(shape))]
    points = RowSpace(space.comm, rows.shape[0])
    return SparseMatrix(mat_of_rows(rows, points, space), points, space), np.ones(space.size)


def _of_field(space: FieldSpace) -> tuple[SparseMatrix, Array]:
    functions, cells = space.functions, Cells(space.mesh)
    element, size = functions.ufl_element().basix_element, functions.dofmap.bs
    tables, volumes, terms = np.empty((0, 1, element.dim)), np.empty(0), []
    if element.degree:
        tables, volumes = _gradients(cells, element)
    facets = None if space.nodal_dimension else _Facets(space.mesh, cells, element)
    slabs = Slabs(space.comm, len(volumes) + (facets.point_count if facets else 0))
    owners = np.arange(cells.count).repeat(len(volumes) // max(cells.count, 1))
    terms.append(_Terms(slabs.numbers[: len(volumes)], owners, tables))
    if facets:
        jumps, areas = facets.jumps(slabs.own.start + len(volumes))
        terms.append(jumps)
        volumes = np.append(volumes, areas)

    directions, dofs = tables.shape[1], global_dofs(functions, cell_dofs(functions, slice(cells.count)))
    triplets = []
    for (
        points,
        among,
        table,
    ) in terms:  # the axes are the point, the direction, the basis function and the component
        rows = (points[:, None] * directions + np.arange(table.shape[1]))[..., None, None] * size + np.arange(
            size
        )
        columns = dofs[among].reshape(len(among), 1, element.dim, size)
        triplets.append([each.ravel() for each in np.broadcast_arrays(rows, columns, table[..., None])])
    rows, columns, values = map(np.concatenate, zip(*triplets, strict=True))
    slopes = RowSpace(space.comm, len(volumes) * directions * size)
    mat = PETSc.Mat().create(space.comm)
    mat.setSizes([(slopes.local_size, None), (space.local_size, None)])
    mat.setType("aij")
    mat.setPreallocationCOO(rows.astype(PETSc.IntType), columns.astype(PETSc.IntType))
    mat.setValuesCOO(values)
    return SparseMatrix(mat, slopes, space), volumes


def _rule(cell: basix.CellType, degree: int) -> tuple[Array, Array]:
    """Return a quadrature rule with positive weights."""
    if cell == basix.CellType.point:
        return np.empty((1, 0)), np.ones(1)
    is_simplex = cell in (basix.CellType.triangle, basix.CellType.tetrahedron)
    kind = basix.QuadratureType.xiao_gimbutas if is_simplex else basix.QuadratureType.gauss_jacobi
    return basix.make_quadrature(cell, max(degree, 1), kind)


def _gradients(cells: Cells, element: basix.finite_element.FiniteElement) -> tuple[Array, Array]:
    """Return the gradients of the basis at each point, in orthonormal axes along its cell, and the points' volumes."""
    is_constant = cells.is_affine and element.degree == 1
    points, weights = _rule(cells.type, 0 if is_constant else 2 * element.degree)
    jacobians = cells.jacobians(np.arange(cells.count).repeat(len(points)), np.tile(points, (cells.count, 1)))
    roots = np.linalg.cholesky(jacobians.mT @ jacobians).reshape(
        cells.count, len(points), cells.dim, cells.dim
    )
    tables = np.linalg.solve(roots, element.tabulate(1, points)[1:, :, :, 0].swapaxes(0, 1))
    volumes = np.prod(roots.diagonal(axis1=2, axis2=3), axis=2) * weights
    return tables.reshape(-1, cells.dim, element.dim), volumes.ravel()


class _Facets:
    """These are the facets between two cells, with quadrature points on which both cells agree without ghosts."""

    def __init__(self, mesh: Mesh, cells: Cells, element: basix.finite_element.FiniteElement) -> None:
        self._mesh, self._cells, self._element = mesh, cells, element
        self._facets = entities_of_cells(mesh, cells.dim - 1)
        self._numbering = mesh.topology.index_map(cells.dim - 1)
        neighbours = self._summed(np.ones((*self._facets.shape, 1)))[:, 0]
        if not all_ranks(mesh.comm, (neighbours <= 2).all()):
            raise InputError(
                "this mesh has a facet with more than two cells, so a discontinuous field has no single jump there; "
                "give TotalVariation a prior on a continuous space"
            )
        self._is_inner = neighbours == 2
        self._owned = np.flatnonzero(self._is_inner[: self._numbering.size_local])
        self._type = basix.cell.sub_entity_type(cells.type, cells.dim - 1, 0)
        self._points, self._weights = _rule(self._type, 2 * element.degree + 2 * (cells.element.degree - 1))
        self.point_count = len(self._owned) * len(self._weights)

    def _summed(self, values: Array) -> Array:
        """Return for each local facet the sums over its cells, on all ranks, of values by cell, facet and column."""
        sums = la.vector(self._numbering, values.shape[2])
        table = sums.array.reshape(-1, values.shape[2])
        np.add.at(table, self._facets, values)
        sums.scatter_reverse(la.InsertMode.add)
        sums.scatter_forward()
        return table.copy()

    def _corners(self) -> Array:
        """Return the reference coordinates of each cell's facets' corners, in an order that their numbers decide."""
        cells = self._cells
        local = np.array(basix.topology(cells.type)[cells.dim - 1])
        numbers = global_indices(self._mesh.topology.index_map(0))[entities_of_cells(self._mesh, 0)[:, local]]
        order = np.argsort(numbers, axis=2)
        if self._type == basix.CellType.quadrilateral:  # the corner opposite the first must come last
            opposite = 3 - order[..., :1]
            order = np.take_along_axis(order, np.argsort(order == opposite, axis=2, kind="stable"), axis=2)
        return cells.corners[local[np.arange(len(local))[:, None], order]]

    def jumps(self, first: int) -> tuple[_Terms, Array]:
        """Return the jumps over the cells' mean thickness, and the volumes of this rank's points, from `first` on."""
        cells, facets, count, corners = self._cells, self._facets, len(self._weights), self._corners()
        blend = np.ones((1, 1))
        if cells.dim > 1:
            blend = basix.create_element(basix.ElementFamily.P, self._type, 1).tabulate(0, self._points)[
                0, :, :, 0
            ]
        reference = (blend @ corners).reshape(-1, cells.dim)
        owners = np.arange(cells.count).repeat(facets.shape[1] * count)
        jacobians = cells.jacobians(owners, reference).reshape(*facets.shape, count, 3, cells.dim)
        tangents = jacobians @ (corners[:, :, None, 1 : cells.dim] - corners[:, :, None, :1]).mT
        areas, volumes = (np.sqrt(np.linalg.det(each.mT @ each)) for each in (tangents, jacobians))
        thickness = self._summed(volumes / areas) / 2
        weights = (self._summed(areas) / 2 * thickness * self._weights)[self._owned]

        numbers = self._mesh.topology.index_map(cells.dim).local_range[0] + np.arange(cells.count)[:, None]
        signs = np.sign(
            2 * numbers - self._summed(np.broadcast_to(numbers, facets.shape)[..., None])[facets, 0]
        )
        starts = la.vector(self._numbering)
        starts.array[self._owned] = first + count * np.arange(len(self._owned))
        starts.scatter_forward()
        points = starts.array[facets, None].astype(np.int64) + np.arange(count)
        table = self._element.tabulate(0, reference)[0, :, :, 0] * (
            signs[..., None] / thickness[facets]
        ).reshape(-1, 1)
        is_inner = self._is_inner[facets].repeat(count)
        return _Terms(points.ravel()[is_inner], owners[is_inner], table[is_inner, None]), weights.ravel()
