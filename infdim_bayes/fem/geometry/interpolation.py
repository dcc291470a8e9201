"""The sparse matrix that evaluates a finite element function at located points, for any element."""

from collections.abc import Iterator

import basix
import numpy as np
from dolfinx.fem import FunctionSpace
from petsc4py import PETSc

from infdim_bayes.errors import InputError
from infdim_bayes.fem.geometry.cell_maps import Cells, Indices
from infdim_bayes.fem.geometry.locate import Places
from infdim_bayes.fem.geometry.ownership import send_rows
from infdim_bayes.linalg.sparse import csr_of, home_comm, mat_from_csr
from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.collectives import collective_errors, global_numbers


def value_size(space: FunctionSpace) -> int:
    """Return the number of components of a function's flattened value."""
    return int(np.prod(space.value_shape, dtype=int))


def cell_dofs(space: FunctionSpace, cells: Indices | slice) -> Indices:
    """Return the local index of every scalar unknown of each cell."""
    nodes, size = space.dofmap.list[cells], space.dofmap.bs
    return (nodes[:, :, None] * size + np.arange(size)).reshape(len(nodes), nodes.shape[1] * size)


def global_dofs(space: FunctionSpace, dofs: Indices) -> Indices:
    """Return the global indices of local scalar unknowns."""
    nodes, offsets = np.divmod(dofs.ravel(), space.dofmap.index_map_bs)
    nodes = space.dofmap.index_map.local_to_global(nodes.astype(np.int32))
    return (nodes * space.dofmap.index_map_bs + offsets).reshape(dofs.shape)


def evaluation_matrix(
    space: FunctionSpace, places: Places, components: Indices, directions: Array | None = None
) -> PETSc.Mat:
    """Return the matrix that evaluates a function, with a row for each of this rank's `places`. Collective.

    A row reads one of the `components` there, or that component's derivative along one of the `directions`.
    """
    mesh, comm = space.mesh, space.mesh.comm
    numbers = global_numbers(comm, len(places))
    vectors = np.empty((len(places), 0)) if directions is None else directions
    is_placed = places["rank"] >= 0
    tables = (table[is_placed] for table in (numbers, places, components.astype(np.int64), vectors))
    numbers, found, wanted, vectors = send_rows(comm, places["rank"][is_placed], *tables)

    rows, columns, values = [], [], []
    first = 0
    for leaf in leaves(space):
        if leaf.element.needs_dof_transformations:
            mesh.topology.create_entity_permutations()
        mine = (first <= wanted) & (wanted < first + value_size(leaf))
        with collective_errors(comm):
            dofs, weights = _basis(leaf, found[mine], wanted[mine] - first, vectors[mine])
        rows.append(np.repeat(numbers[mine], dofs.shape[1]))
        columns.append(global_dofs(space, dofs).ravel())
        values.append(weights.ravel())
        first += value_size(leaf)

    owned = space.dofmap.index_map.size_local * space.dofmap.index_map_bs
    mat = PETSc.Mat().create(home_comm(comm))
    mat.setSizes([(len(places), None), (owned, None)])
    mat.setType("aij")
    mat.setPreallocationCOO(*(np.concatenate(each).astype(PETSc.IntType) for each in (rows, columns)))
    mat.setValuesCOO(np.concatenate(values))
    del rows, columns, values
    # PETSc keeps the maps from the coordinates with the matrix, and they are larger than it is.
    entries, sizes = csr_of(mat), mat.getSizes()
    mat.destroy()
    return mat_from_csr(entries, sizes, home_comm(comm))


def leaves(space: FunctionSpace) -> Iterator[FunctionSpace]:
    """Yield the subspaces that are not mixed, in the order of the flattened value."""
    if space.ufl_element().is_mixed:
        for index in range(space.num_sub_spaces):
            yield from leaves(space.sub(index))
    else:
        yield space


def _basis(
    space: FunctionSpace, places: Places, components: Indices, directions: Array
) -> tuple[Indices, Array]:
    """Return, for each place, the unknowns on which the component there depends, and their weights."""
    if not len(places):
        return np.empty((0, 1), dtype=int), np.empty((0, 1))
    mesh, element = space.mesh, space.ufl_element()
    cells = places["cell"]
    reference = np.ascontiguousarray(places["reference"][:, : mesh.topology.dim])
    is_mapped = element.basix_element.map_type != basix.MapType.identity
    # The axes are the derivative, the place, the basis function and the component.
    tables = element.basix_element.tabulate(int(directions.size > 0), reference)
    table = tables[0]
    if directions.size:
        if is_mapped:
            raise InputError(
                f"directions cannot be read of the element {element.family_name}; use a functional"
            )
        along = np.linalg.pinv(Cells(mesh).jacobians(cells, reference)) @ directions[..., None]
        table = np.einsum("dpfc,pd->pfc", tables[1:], along[..., 0], order="C")
    dofs = cell_dofs(space, cells).reshape(len(cells), table.shape[1], -1)
    is_blocked = dofs.shape[2] > 1
    if space.element.needs_dof_transformations:
        scalar = space.sub(0) if is_blocked else space
        permutations = mesh.topology.get_cell_permutation_info()[cells]
        scalar.element.T_apply(table.reshape(-1), permutations, table.shape[2])
    if is_mapped:
        jacobians = np.ascontiguousarray(Cells(mesh).jacobians(cells, reference)[:, : mesh.geometry.dim])
        is_square = mesh.geometry.dim == mesh.topology.dim
        volumes = np.linalg.det(jacobians) if is_square else np.sqrt(np.linalg.det(jacobians.mT @ jacobians))
        table = element.basix_element.push_forward(table, jacobians, volumes, np.linalg.pinv(jacobians))
    each = np.arange(len(cells))
    if not is_blocked:
        return dofs[:, :, 0], table[each, :, components]
    if element.is_symmetric:  # it stores the lower triangle, row by row
        low, high = np.sort(np.divmod(components, space.value_shape[0]), axis=0)
        components = high * (high + 1) // 2 + low
    return dofs[each, :, components], table[:, :, 0]
