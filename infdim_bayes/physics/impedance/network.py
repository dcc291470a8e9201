"""The complete electrode model, written as a network of conductances.

With the potential u in the body and U on the electrodes, the dissipated power is

    int sigma |grad u|^2 dx + sum_l int_(e_l) (u - U_l)^2 / z_l ds.

Quadrature makes that a sum of c (G x)^2 over *branches*, for x = (u, U). A branch is one component of the gradient at a
point in a cell, or the drop u - U_l at a point on an electrode, and c is its conductance. So the matrix is
G' diag(c) G, and the derivatives in the conductivity and in the contact impedances are one formula.
"""

from collections.abc import Sequence
from typing import NamedTuple

import basix
import numpy as np
import scipy.sparse
from dolfinx import fem
from dolfinx.mesh import Mesh
from petsc4py import PETSc

from infdim_bayes.errors import SolveError
from infdim_bayes.extend import Array, Block, Counts, FieldSpace, Space
from infdim_bayes.fem.geometry.cell_maps import Cells
from infdim_bayes.fem.geometry.interpolation import global_dofs
from infdim_bayes.linalg.solvers.selection import SolverPolicy
from infdim_bayes.linalg.solvers.solver import Solver
from infdim_bayes.linalg.spaces import RowSpace
from infdim_bayes.linalg.sparse import SparseMatrix, home_comm
from infdim_bayes.runtime.collectives import all_ranks


class Branches(NamedTuple):
    """Some of this rank's branches. Each array has a row for each.

    Attributes:
        unknowns: The global columns of its row of G.
        factors: The entries of that row.
        weights: Its quadrature weight, which is its conductance where sigma or z is 1.
        places: Its point, with three coordinates.
    """

    unknowns: np.ndarray
    factors: Array
    weights: Array
    places: Array


class Network:
    """The branches of a mesh with electrodes, and the solver of their equations. All methods are collective.

    Args:
        mesh: The body.
        electrodes: For each electrode, this rank's facets.
        degree: That of the potential's Lagrange elements.
        counts: The tally of the work.

    Attributes:
        branches: Their space. On each rank, those in the cells come first.
        in_cells: The rows of those.
        on_electrodes: The rows of the others.
        electrode_of: The electrode of each of the others.
        weights: The quadrature weight of each branch.
        places: The point of each branch.
    """

    def __init__(self, mesh: Mesh, electrodes: Sequence[np.ndarray], degree: int, counts: Counts) -> None:
        self.comm, self.count, self._cells = home_comm(mesh.comm), len(electrodes), Cells(mesh)
        self.counts = counts
        space = fem.functionspace(mesh, ("Lagrange", degree))
        numbering, is_last = space.dofmap.index_map, self.comm.rank == self.comm.size - 1
        self._first_electrode = numbering.size_local
        self._unknowns = RowSpace(self.comm, numbering.size_local + self.count * is_last)
        self._points, weights = basix.make_quadrature(self._cells.type, 2 * (degree - self._cells.is_affine))
        inner = _in_cells(space, self._cells, self._points, weights)
        contacts, self.electrode_of = _on_electrodes(space, self._cells, electrodes, degree)

        self.in_cells, self.on_electrodes = slice(len(inner.weights)), slice(len(inner.weights), None)
        self.weights = np.concatenate([inner.weights, contacts.weights])
        self.places = np.concatenate([inner.places, contacts.places])[:, : mesh.geometry.dim]
        self.branches = RowSpace(self.comm, len(self.weights))
        rows = [_sparse_rows(*each[:2], self._unknowns.size) for each in (inner, contacts)]
        self._drops = _distributed(scipy.sparse.vstack(rows, "csr"), self.branches, self._unknowns)
        self._prepare_assembly(inner, contacts)

    def _prepare_assembly(self, inner: Branches, contacts: Branches) -> None:
        """Make the matrix's pattern, and the sparse map from the conductances to its entries.

        The last electrode's diagonal entry is doubled. That earths it, and no current takes this way, since the
        currents sum to zero.
        """
        size, both = self._unknowns.size, (inner, contacts)
        pairs = [each.unknowns[:, :, None] * size + each.unknowns[:, None] for each in both]
        terms = [each.factors[:, :, None] * each.factors[:, None] for each in both]
        terms[1][self.electrode_of == self.count - 1, -1, -1] *= 2
        pattern = np.union1d(*pairs)
        self._entries = scipy.sparse.vstack(
            [
                _sparse_rows(np.searchsorted(pattern, pair), term, len(pattern))
                for pair, term in zip(pairs, terms, strict=True)
            ]
        ).T.tocsr()
        mat = PETSc.Mat().create(self.comm)
        mat.setSizes([(self._unknowns.local_size, size)] * 2)
        mat.setType("aij")
        mat.setPreallocationCOO(*(each.astype(PETSc.IntType) for each in np.divmod(pattern, size)))
        hint = "Each piece of the mesh must be joined to the others."
        policy = SolverPolicy("the electrode model's matrix", {}, "direct", hint, counts=self.counts)
        self._solver = Solver(SparseMatrix(mat, self._unknowns, self._unknowns), policy)
        self._factored: Array | None = None

    def interpolation(self, space: FieldSpace) -> SparseMatrix:
        """Return the matrix that gives a scalar field's value at each branch in a cell, and zero at the others."""
        cells, functions = self._cells, space.functions
        basis = functions.element.basix_element.tabulate(0, self._points)[0, :, :, 0]
        dofs = global_dofs(functions, functions.dofmap.list[: cells.count])
        values = np.tile(basis.repeat(functions.mesh.geometry.dim, axis=0), (cells.count, 1))
        matrix = _sparse_rows(dofs.repeat(len(basis) * functions.mesh.geometry.dim, 0), values, space.size)
        matrix.resize((self.branches.local_size, space.size))
        return _distributed(matrix, self.branches, space)

    def conductances(self, conductivity: float, contact: Array) -> Array:
        """Return those of the branches, for a uniform body and each electrode's contact impedance."""
        conductances = self.weights * conductivity
        conductances[self.on_electrodes] = self.weights[self.on_electrodes] / contact[self.electrode_of]
        return conductances

    def drops(self, conductances: Array, currents: Array) -> Array:
        """Return the drops along the branches, for each column of currents into the electrodes."""
        loads = np.zeros((self._unknowns.local_size, currents.shape[1]), order="F")
        on_electrodes = loads[self._first_electrode :]
        on_electrodes[:] = currents[: len(on_electrodes)]
        return self._solve(conductances, loads)

    def responses(self, conductances: Array, sources: Array) -> Array:
        """Return G A^-1 G' times the columns: the drops that current sources across the branches cause."""
        return self._solve(conductances, self._drops.multiply(sources, transpose=True))

    def _solve(self, conductances: Array, loads: Array) -> Array:
        """Return the drops. The one factorisation is that of the array of conductances which was last given."""
        if conductances is not self._factored:
            self._factored = None
            if not all_ranks(self.comm, ((conductances > 0) & (conductances < np.inf)).all()):
                raise SolveError(
                    "a conductivity or a contact impedance is zero or infinite, or a contrast is not within (-1, 1)"
                )
            self._solver.matrix.mat.setValuesCOO(self._entries @ conductances)
            self._solver.factor()
            self._factored = conductances
        return self._drops.multiply(self._solver.solve(Block(self._unknowns, loads, dual=True)).array)


def _in_cells(space: fem.FunctionSpace, cells: Cells, points: Array, weights: Array) -> Branches:
    """Return a branch for each cell, quadrature point and axis."""
    owners, reference = np.arange(cells.count).repeat(len(points)), np.tile(points, (cells.count, 1))
    axes = space.mesh.geometry.dim
    jacobians = cells.jacobians(owners, reference)[:, :axes]
    metrics = jacobians.mT @ jacobians
    slopes = space.element.basix_element.tabulate(1, points)[1:, :, :, 0].transpose(1, 0, 2)
    gradients = jacobians @ np.linalg.solve(metrics, np.tile(slopes, (cells.count, 1, 1)))
    return Branches(
        global_dofs(space, space.dofmap.list[owners]).repeat(axes, axis=0),
        gradients.reshape(-1, slopes.shape[-1]),
        (np.tile(weights, cells.count) * np.sqrt(np.linalg.det(metrics))).repeat(axes),
        _places(cells, owners, reference).repeat(axes, axis=0),
    )


def _on_electrodes(
    space: fem.FunctionSpace, cells: Cells, electrodes: Sequence[np.ndarray], degree: int
) -> tuple[Branches, np.ndarray]:
    """Return a branch for each quadrature point on an electrode, and the electrode of each."""
    topology, dim = space.mesh.topology, cells.dim
    topology.create_connectivity(dim, dim - 1)
    facets_of = topology.connectivity(dim, dim - 1).array.reshape(-1, len(basix.topology(cells.type)[-2]))
    found = [np.argwhere(np.isin(facets_of[: cells.count], facets)) for facets in electrodes]
    points, weights = basix.make_quadrature(basix.cell.subentity_types(cells.type)[-2][0], 2 * degree)
    numbers = np.arange(len(found)).repeat([len(each) * len(points) for each in found])
    owners, sides = np.concatenate(found).repeat(len(points), axis=0).T

    corners = cells.corners[np.array(basix.topology(cells.type)[-2])[sides]]
    tangents = (corners[:, 1:dim] - corners[:, :1]).mT
    on_facet = np.tile(points, (len(owners) // len(points), 1))
    reference = corners[:, 0] + np.einsum("nij,nj->ni", tangents, on_facet)
    edges = cells.jacobians(owners, reference) @ tangents
    basis = space.element.basix_element.tabulate(0, reference)[0, :, :, 0]
    unknowns = global_dofs(space, space.dofmap.list[owners]), space.dofmap.index_map.size_global + numbers
    branches = Branches(
        np.column_stack(unknowns),
        np.column_stack([basis, np.full(len(owners), -1.0)]),
        np.resize(weights, len(owners)) * np.sqrt(np.linalg.det(edges.mT @ edges)),
        _places(cells, owners, reference),
    )
    return branches, numbers


def _places(cells: Cells, owners: np.ndarray, reference: Array) -> Array:
    return np.einsum("nv,nvi->ni", cells.element.tabulate(0, reference)[0, :, :, 0], cells.nodes(owners))


def _sparse_rows(columns: np.ndarray, values: Array, width: int) -> scipy.sparse.csr_array:
    """Return the matrix that has these entries in each row."""
    starts = np.arange(len(values) + 1) * np.prod(values.shape[1:])
    return scipy.sparse.csr_array((values.ravel(), columns.ravel(), starts), (len(values), width), copy=True)


def _distributed(own_rows: scipy.sparse.csr_array, rows: Space, columns: Space) -> SparseMatrix:
    """Return the matrix of which each rank has these rows."""
    own_rows.sum_duplicates()
    csr = own_rows.indptr.astype(PETSc.IntType), own_rows.indices.astype(PETSc.IntType), own_rows.data
    if rows.comm.size == 1:
        return SparseMatrix.around(*csr, rows, columns, (1, 1))
    sizes = [(each.local_size, each.size) for each in (rows, columns)]
    return SparseMatrix(PETSc.Mat().createAIJ(sizes, csr=csr, comm=rows.comm), rows, columns)
