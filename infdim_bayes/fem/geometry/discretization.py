"""Describing finite element spaces to the solvers: their fields, their subspace of degree 1, and their factors."""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import combinations
from typing import NamedTuple

import basix
import numpy as np
import scipy.sparse
from dolfinx.fem import FunctionSpace

from infdim_bayes.fem.geometry.interpolation import cell_dofs, leaves, value_size
from infdim_bayes.fem.geometry.ownership import global_indices, has_one_cell
from infdim_bayes.linalg.discretization import FactorSize, Field, VertexSpace
from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.collectives import allreduce_sum


class _Leaf(NamedTuple):
    """This is a field's function space, whose member owns so many rows, from `first` on."""

    functions: FunctionSpace
    first: int
    owned: int


class FiniteElements:
    """This is the `Discretization` of function spaces on one mesh, whose owned rows follow each other.

    Args:
        members: The function spaces.
        components: Gives the number of each owned unknown's component.
    """

    def __init__(self, members: Sequence[FunctionSpace], components: Callable[[], np.ndarray]) -> None:
        self._mesh, self._components = members[0].mesh, components
        self._leaves: dict[Field, _Leaf] = {}
        row = component = 0
        for member in members:
            owned = member.dofmap.index_map.size_local * member.dofmap.index_map_bs
            for leaf in leaves(member):
                field = _field(leaf, component)
                self._leaves[field], component = _Leaf(leaf, row, owned), field.components.stop
            row += owned
        self.fields, self._local_size = list(self._leaves), row
        self._is_one_element = len(members) == 1 and not members[0].ufl_element().is_mixed

    @property
    def components(self) -> np.ndarray:
        return self._components()

    @cached_property
    def factor_size(self) -> FactorSize:
        """Return George's counts (1973) for a grid with as many cells and boundary facets.

        The ratio of those two is the domain's thickness in cells, so a thin domain has the smaller factor that it
        should. The constants were fitted to the factors of squares, cubes and slabs.
        """
        topology, dim = self._mesh.topology, self._mesh.topology.dim
        is_simplex = self._mesh.ufl_cell().is_simplex
        boxes = topology.index_map(dim).size_global / ([1, 1, 2, 6][dim] if is_simplex else 1)
        # One face of a box has so many vertices, edges and faces, beside those that it leaves to its neighbours.
        shares = {1: [1], 2: [1, 1], 3: [1, 3, 2] if is_simplex else [1, 2, 1]}[dim]
        per_face = 0.0
        for field, leaf in self._leaves.items():
            if field.kind != "uniform":
                counts = [each[0] for each in leaf.functions.ufl_element().num_entity_dofs]
                per_face += max(
                    np.dot(shares, counts[:dim]), counts[dim] * (field.kind == "discontinuous") / 2
                )
        if dim < 3:
            nodes = per_face**2 * boxes
            return FactorSize(3.5 * nodes * np.log2(boxes + 1), 20 * nodes ** ((dim + 1) / 2))
        outer = has_one_cell(self._mesh)[: topology.index_map(2).size_local].sum()
        faces = allreduce_sum(self._mesh.comm, outer) / (2 if is_simplex else 1)
        entries = 60 * (per_face * boxes) ** 2 / max(faces, 3 * boxes ** (2 / 3))  # a torus has no boundary
        return FactorSize(entries, 0.7 * entries**1.5)

    def vertex_space(self, fields: Sequence[Field]) -> VertexSpace:
        chosen, topology = [self._leaves[field] for field in fields], self._mesh.topology
        width, count = sum(len(field.components) for field in fields), topology.index_map(0).size_local
        corners = self._mesh.ufl_cell().num_vertices
        if self._is_one_element and chosen[0].functions.dofmap.list.shape[1] == corners:
            vertices = chosen[0].functions.dofmap.list
            modes = self._smooth_modes(fields, vertices, self._local_size // width)
            return VertexSpace(np.arange(self._local_size).reshape(-1, width), None, modes, topology.dim)

        vertices = topology.connectivity(topology.dim, 0).array.reshape(-1, corners)
        numbers, rows = global_indices(topology.index_map(0)), list[np.ndarray]()
        columns, weights = np.zeros((self._local_size, corners), int), np.zeros((self._local_size, corners))
        for functions, first, owned in chosen:
            element, size = functions.ufl_element().basix_element, functions.ufl_element().block_size
            hats = basix.create_element(basix.ElementFamily.P, element.cell_type, 1)
            table = element.interpolation_matrix @ hats.tabulate(0, element.points)[0, :, :, 0]
            table[np.abs(table) < 1e-12] = 0.0
            for component in range(size):
                dofs = cell_dofs(functions, slice(None))[:, component::size]
                places = np.full(max(dofs.max(initial=0) + 1, owned), -1)
                places[dofs.ravel()] = np.arange(dofs.size)  # any cell of an unknown gives the same weights
                mine = np.flatnonzero(places[:owned] >= 0)
                cells, nodes = np.divmod(places[mine], dofs.shape[1])
                columns[first + mine] = numbers[vertices[cells]] * width + len(rows)
                weights[first + mine] = table[nodes]
                at_vertex = np.empty(len(numbers), int)
                at_vertex[vertices] = first + dofs[:, np.ravel(element.entity_dofs[0])]
                rows.append(at_vertex[:count])
        starts = np.arange(self._local_size + 1) * corners
        shape = self._local_size, topology.index_map(0).size_global * width
        interpolation = scipy.sparse.csr_array((weights.ravel(), columns.ravel(), starts), shape=shape)
        interpolation.eliminate_zeros()
        modes = self._smooth_modes(fields, vertices, count)
        return VertexSpace(np.column_stack(rows), interpolation, modes, topology.dim)

    def _smooth_modes(self, fields: Sequence[Field], vertices: np.ndarray, count: int) -> Array:
        """Return the modes on the first `count` of the vertices, which each cell lists."""
        geometry, width = self._mesh.geometry, sum(len(field.components) for field in fields)
        modes, first = list(np.eye(width)[:, None].repeat(count, axis=1)), 0
        for field in fields:
            if field.is_vector:
                x = np.zeros((vertices.max(initial=-1) + 1, 3))
                x[vertices] = geometry.x[geometry.dofmaps[0][:, : vertices.shape[1]]]
                x = x[:count]
                *sums, total = allreduce_sum(self._mesh.comm, [*x.sum(axis=0), count])
                x = x - np.divide(sums, total)
                for start in range(first, first + len(field.components), geometry.dim):
                    for i, j in combinations(range(geometry.dim), 2):
                        modes.append(np.zeros((count, width)))
                        modes[-1][:, start + i], modes[-1][:, start + j] = -x[:, j], x[:, i]
            first += len(field.components)
        return np.column_stack([mode.ravel() for mode in modes])


def _field(functions: FunctionSpace, first: int) -> Field:
    """Return the description of a space that is not mixed. A complex vector counts as two real ones."""
    element, dim = functions.ufl_element(), functions.mesh.geometry.dim
    components = range(first, first + element.block_size)
    if element.is_real:
        return Field("uniform", components, False)
    if element.is_quadrature:
        return Field("other", components, False)
    scalar = element.basix_element
    if scalar.sobolev_space == basix.SobolevSpace.HDiv:
        return Field("flux", components, True)
    if scalar.sobolev_space == basix.SobolevSpace.L2:
        return Field("discontinuous" if scalar.discontinuous else "other", components, False)
    if (
        scalar.value_size > 1
        or scalar.num_entity_dofs[0][0] != 1
        or functions.element.needs_dof_transformations
    ):
        return Field("other", components, False)
    is_vector = dim > 1 and len(functions.value_shape) == 1 and value_size(functions) in (dim, 2 * dim)
    return Field("continuous", components, is_vector)
