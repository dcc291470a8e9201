"""Finite element spaces as spaces of blocks, and the ways in which users give a field."""

import hashlib
from collections.abc import Callable
from functools import cached_property, partial

import basix
import numpy as np
import ufl
from dolfinx import fem, la
from dolfinx.mesh import Mesh
from mpi4py import MPI
from numpy.typing import ArrayLike
from petsc4py import PETSc

from infdim_bayes.core.distributions.base import FieldLike
from infdim_bayes.errors import InputError
from infdim_bayes.fem.communicators import new_function, new_vector
from infdim_bayes.fem.form_cache import compiled
from infdim_bayes.fem.functions_of_x import values_of_function
from infdim_bayes.fem.geometry.cell_maps import Cells, require_supported_cells
from infdim_bayes.fem.geometry.discretization import FiniteElements
from infdim_bayes.fem.geometry.interpolation import cell_dofs, evaluation_matrix, leaves, value_size
from infdim_bayes.fem.geometry.locate import PLACE
from infdim_bayes.fem.geometry.node_order import order_by_x_first
from infdim_bayes.fem.geometry.seams import first_images, has_images, is_periodic, locate_in_any_period
from infdim_bayes.linalg.blocks import Block, Space
from infdim_bayes.linalg.random import Labels, scramble
from infdim_bayes.linalg.spaces import space_of
from infdim_bayes.linalg.sparse import SparseMatrix, home_comm
from infdim_bayes.runtime.checks import Array, finite_array
from infdim_bayes.runtime.collectives import all_ranks, collective_errors, require_communicators, same_ranks
from infdim_bayes.runtime.groups import groups_of


class FieldSpace(Space):
    """This space holds the unknowns of a DOLFINx function space. Each rank has the rows that it owns.

    Making one is collective. Two are equal if they have the same cells, element and numbering.

    Args:
        functions: The function space. It must not be a view such as `V.sub(0)`.
        name: What error messages call it.

    Attributes:
        functions: The function space.
        mesh: Its mesh.

    Raises:
        InputError: If it is a view, its mesh has prisms or pyramids, or its numbers are not real and of double
            precision.
    """

    is_field = True

    def __init__(self, functions: fem.FunctionSpace, name: str = "space") -> None:
        if not isinstance(functions, fem.FunctionSpace):
            raise InputError(f"{name} must be a DOLFINx function space, not a {type(functions).__name__}")
        if len(functions.component()):
            raise InputError(f"{name} is a view into a mixed or vector space; collapse() it first")
        self.functions = functions
        self.mesh = functions.mesh
        require_supported_cells(self.mesh)
        require_communicators(self.mesh.comm)
        self.groups = groups_of(self.mesh.comm)
        if np.dtype(PETSc.ScalarType) != np.float64 or self.mesh.geometry.x.dtype != np.float64:
            raise InputError("the mesh and PETSc must both use real numbers in double precision")
        unknowns, size = functions.dofmap.index_map, functions.dofmap.index_map_bs
        super().__init__(home_comm(self.mesh.comm), unknowns.size_local * size, unknowns.size_global * size)
        element = functions.ufl_element()
        if (
            not element.is_mixed
            and element.element_family == basix.ElementFamily.P
            and not element.discontinuous
        ):
            self.nodal_dimension = self.mesh.topology.dim
        digest = hashlib.sha256(functions.element.signature.encode())
        for array in (self.mesh.geometry.x, self.mesh.geometry.dofmaps[0], functions.dofmap.list):
            digest.update(np.ascontiguousarray(array))
        self._identity = (self.size, *self.comm.allgather(digest.digest()))

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, FieldSpace) and self._identity == other._identity)

    def __hash__(self) -> int:
        return hash(self._identity)

    def __repr__(self) -> str:
        element = self.functions.ufl_element()
        family = "mixed" if element.is_mixed else f"{element.family_name}{element.embedded_superdegree}"
        return f"a {family} space with {self.size} unknowns"

    def require_alike(self) -> None:
        """Check that all groups of ranks own the same rows, since they exchange those. Collective.

        Raises:
            InputError: If the groups made different meshes, or partitioned them differently.
        """
        if self.groups.are_synchronised and not all_ranks(
            self.groups.world, self.groups.across.bcast(self._identity) == self._identity
        ):
            raise InputError("all groups of ranks must make the same mesh, in the same way")

    @cached_property
    def labels(self) -> Labels:  # type: ignore[override]
        """Return a hash of each owned unknown's position, which is the same on any number of ranks.

        It is the sum of the node's labels in all its cells. That is added up in halves, which floats hold exactly.
        On a periodic mesh it is hashed again, so that the sum of all labels tells which sides are joined.
        """
        cells, functions = Cells(self.mesh), self.functions
        labels = cells.node_labels(functions.ufl_element().basix_element, functions.dofmap.bs).ravel()
        dofs, halves = cell_dofs(functions, slice(cells.count)).ravel(), []
        for half in np.divmod(labels, np.uint64(2**32)):
            self.scratch.array[:] = np.bincount(dofs, half, len(self.scratch.array))
            halves.append(self.owned_sums(self.scratch).astype(np.uint64))
        sums = (halves[0] << np.uint64(32)) + halves[1]
        return scramble(sums) if is_periodic(self.mesh) else sums

    def owned_nodes(self) -> Array:
        """Return the coordinates of the nodes that this rank owns. Collective.

        Returns:
            A row for each node, in the order of the unknowns, and a column for each axis of the mesh. A node on a
            periodic seam is on the same side on any number of ranks: in a box, the lower.
        """
        functions = self.functions
        nodes = first_images(functions) if has_images(functions) else functions.tabulate_dof_coordinates()
        return nodes[: functions.dofmap.index_map.size_local, : self.mesh.geometry.dim]

    @cached_property
    def sorted_nodes(self) -> tuple[np.ndarray, Array]:
        """Return the global numbers of all nodes, sorted by x, then y, then z, and their coordinates."""
        if not self.is_nodal:
            raise InputError(
                f"the unknowns of {self} are not values at nodes, so they have no coordinates; take a Lagrange space"
            )
        nodes = np.concatenate(self.comm.allgather(self.owned_nodes()))
        ties = np.concatenate(self.comm.allgather(self.labels[:: self.functions.dofmap.index_map_bs]))
        order = order_by_x_first(nodes, ties)
        return order, nodes[order]

    @property
    def sorted_rows(self) -> np.ndarray:
        components = self.functions.dofmap.index_map_bs
        return (components * self.sorted_nodes[0][:, None] + np.arange(components)).ravel()

    def assign(self, field: fem.Function, column: Array) -> None:
        """Set the owned values of a field, and update its ghosts. Collective.

        Args:
            field: A function in this space.
            column: The owned values.
        """
        field.x.array[: self.local_size] = column
        field.x.scatter_forward()

    @cached_property
    def scratch(self) -> la.Vector:
        """Return a vector with ghosts, to assemble into. All callers share it."""
        return new_vector(self.functions)

    def owned_sums(self, vector: la.Vector) -> Array:
        """Add the ghost entries of an assembled vector to their owners. Collective.

        Args:
            vector: A vector with ghosts, such as `scratch`. It is changed.

        Returns:
            A copy of the owned rows.
        """
        vector.scatter_reverse(la.InsertMode.add)
        return vector.array[: self.local_size].copy()

    def wrap(self, column: Array, name: str) -> fem.Function:
        """Make a field from its owned values. Collective.

        Args:
            column: The owned values, which are copied.
            name: The field's name.

        Returns:
            A `Function`, with its ghosts up to date.
        """
        field = new_function(self.functions, name)
        self.assign(field, column)
        return field

    @cached_property
    def _component_dofs(self) -> list[np.ndarray]:
        """Return the local unknowns of each scalar component, or of each vector that is one element."""
        groups = []
        for leaf in leaves(self.functions):
            dofs, size = cell_dofs(leaf, slice(None)), leaf.ufl_element().block_size
            groups += [dofs[:, component::size] for component in range(size)]
        return groups

    @cached_property
    def components(self) -> np.ndarray:
        """Return the number of each owned unknown's component."""
        numbers = np.zeros(len(self.scratch.array), dtype=int)
        for number, dofs in enumerate(self._component_dofs):
            numbers[dofs] = number
        return numbers[: self.local_size]

    @property
    def discretization(self) -> FiniteElements:
        """Return the description of this space that solvers use."""
        return FiniteElements([self.functions], lambda: self.components)

    @property
    def component_count(self) -> int:
        """Return the number of components. A vector element such as Raviart-Thomas counts as one."""
        return len(self._component_dofs)

    def maxima(self, column: Block) -> Array:
        """Find the largest unknown of each component. Collective.

        Args:
            column: One vector of this space.

        Returns:
            A number for each component, on every rank.
        """
        values = column.array[:, 0]
        maxima = np.array(
            [values[self.components == c].max(initial=-np.inf) for c in range(self.component_count)]
        )
        self.comm.Allreduce(MPI.IN_PLACE, maxima, MPI.MAX)
        return maxima

    def unwrap(self, value: FieldLike, name: str) -> Block:
        """Interpolate what a user gives for a field. Collective.

        Args:
            value: A number, a value's components, a function of x, a UFL expression or a field on this mesh. A
                scalar serves for every component.
            name: What error messages call it.

        Returns:
            One primal vector.

        Raises:
            InputError: If the value has another shape or another mesh, or is not finite.
        """
        if isinstance(value, fem.Function) and np.iscomplexobj(value.x.array):
            raise InputError(f"{name} must be real, but is a complex Function")
        if isinstance(value, fem.Function) and self._holds(value):
            values = value.x.array[: self.local_size]
        elif isinstance(value, ufl.core.expr.Expr) and not isinstance(value, fem.Constant):
            values = self._from_expression(value, name)
        elif callable(value) and not isinstance(value, fem.Constant):
            values = self._from_function(value, name)
        else:
            values = self._from_array(value.value if isinstance(value, fem.Constant) else value, name)
        block = Block(self, np.array(values))
        if not block.is_finite():
            raise InputError(f"{name} has values that are not finite")
        return block

    def _holds(self, field: fem.Function) -> bool:
        space = field.function_space
        return space is self.functions or (not len(space.component()) and FieldSpace(space) == self)

    def _from_expression(self, value: ufl.core.expr.Expr, name: str) -> Array:
        """Interpolate a UFL expression. Where it jumps, a node gets the average over its cells, on whichever ranks."""
        require_on_mesh(value, self.mesh, name)
        functions, shape = self.functions, tuple(self.functions.value_shape)
        if shape and not value.ufl_shape:
            value = value * ufl.as_tensor(np.ones(shape).tolist())
        if value.ufl_shape != shape:
            raise InputError(f"{name} has shape {value.ufl_shape}, not {shape}")
        if functions.ufl_element().is_mixed:
            raise InputError(
                f"{name} must be a number, a function of x, or a Function in the mixed space itself"
            )
        points = functions.element.interpolation_points
        expression = compiled(self.comm, fem.Expression, value, points, self.mesh.comm)
        if not self.is_nodal:
            field = fem.Function(functions)
            field.interpolate(expression)
            return field.x.array[: self.local_size]
        cells = np.arange(self.mesh.topology.index_map(self.mesh.topology.dim).size_local, dtype=np.int32)
        dofs, sums = cell_dofs(functions, cells).ravel(), []
        for weights in (expression.eval(self.mesh, cells).ravel(), None):
            self.scratch.array[:] = np.bincount(dofs, weights, len(self.scratch.array))
            sums.append(self.owned_sums(self.scratch))
        return sums[0] / sums[1]

    @cached_property
    def _periodic_points(self) -> list[Array | None]:
        """Return each leaf's interpolation points, if DOLFINx would let the partition choose a seam node's side."""
        points: list[Array | None] = []
        for leaf in leaves(self.functions):
            if has_images(leaf):
                whole = leaf.collapse()[0] if len(leaf.component()) else leaf
                points.append(first_images(whole)[whole.dofmap.list.ravel()].T)
            else:
                points.append(None)
        return points

    def _from_function(self, function: Callable[[Array], ArrayLike], name: str) -> Array:
        field, shape, first = fem.Function(self.functions), tuple(self.functions.value_shape), 0
        self.mesh.topology.create_entity_permutations()
        periodic_points = self._periodic_points

        def rows(x: Array, chosen: slice, points: Array | None) -> Array:
            x = x if points is None else points.copy()
            return np.ascontiguousarray(values_of_function(function, x, shape)[chosen])

        with collective_errors(self.comm):
            try:
                for leaf, points in zip(leaves(self.functions), periodic_points, strict=True):
                    chosen = slice(first, first + value_size(leaf))
                    first = chosen.stop
                    fem.Function(leaf, field.x).interpolate(partial(rows, chosen=chosen, points=points))
            except Exception as error:
                raise InputError(f"{name} could not be interpolated: {error}") from error
        return field.x.array[: self.local_size]

    def _from_array(self, value: object, name: str) -> Array:
        """Return the owned values of a constant field, or of this rank's array with or without its ghosts."""
        with collective_errors(self.comm):
            array = finite_array(name, value)
        if all_ranks(self.comm, array.shape in ((), tuple(self.functions.value_shape))):
            if not self.comm.allreduce(bool(array.any()), MPI.LOR):
                return np.zeros(self.local_size)
            return self._from_function(lambda x: array.reshape(-1, 1).repeat(x.shape[1], axis=1), name)
        if not all_ranks(self.comm, array.shape in ((self.local_size,), self.scratch.array.shape)):
            raise InputError(f"{name} must be a number, a function of x, or a Function in {self}")
        return array[: self.local_size]

    @property
    def is_nodal(self) -> bool:
        """Return whether each unknown is one component's value at a point."""
        functions = self.functions
        return (
            not functions.ufl_element().is_mixed  # on which DOLFINx's own test crashes
            and functions.element.interpolation_ident
            and value_size(functions) == functions.dofmap.index_map_bs
        )

    def transfer_from(self, other: Space) -> Callable[[Block], Block]:
        """Build the interpolation from another space. Collective.

        Args:
            other: A space of fields on any mesh. A node outside that mesh takes the value at the nearest point of
                it, or of its periodic continuation.

        Returns:
            The map from primal vectors of `other` to those of this space.

        Raises:
            InputError: If this space is not nodal, or the other differs in its dimensions or its ranks.
        """
        if other == self or not isinstance(other, FieldSpace):
            return super().transfer_from(other)
        matrix = self.interpolation_from(other)
        return lambda block: Block(self, matrix.multiply(block.expect(other, dual=False)))

    def interpolation_from(self, other: "FieldSpace", chosen: np.ndarray | None = None) -> SparseMatrix:
        """Build the matrix of `transfer_from`. Collective.

        Args:
            other: The space to interpolate from.
            chosen: The local nodes that get a value, if not all. The others get zero.

        Returns:
            The matrix. Use its `multiply`, since it gives primal vectors and not dual ones.

        Raises:
            InputError: As for `transfer_from`.
        """
        size = value_size(self.functions)
        if self.mesh.geometry.dim != other.mesh.geometry.dim or size != value_size(other.functions):
            raise InputError(f"a field in {other} cannot be carried to {self}: their dimensions differ")
        if not self.is_nodal:
            raise InputError(f"fields can be carried to Lagrange spaces only, not to {self}")
        if other.comm.size > 1 and not same_ranks(other.comm, self.comm):
            raise InputError("a field can be carried only from a mesh on the same ranks, or on COMM_SELF")
        nodes = self.owned_nodes()
        chosen = np.arange(len(nodes)) if chosen is None else chosen[chosen < len(nodes)]
        places = np.zeros(len(nodes), PLACE)
        places["rank"] = -1
        places[chosen] = locate_in_any_period(other.mesh, nodes[chosen])
        mat = evaluation_matrix(other.functions, places.repeat(size), np.tile(np.arange(size), len(nodes)))
        return SparseMatrix(mat, self, other)


@space_of.register
def _space_of_field(field: fem.Function, name: str) -> FieldSpace:
    return FieldSpace(field.function_space, f"the space of {name}")


def require_on_mesh(expression: ufl.core.expr.Expr | ufl.Form, mesh: Mesh, name: str) -> None:
    """Refuse a UFL expression that involves another mesh."""
    if any(domain != mesh.ufl_domain() for domain in ufl.domain.extract_domains(expression)):
        raise InputError(f"{name} belongs to another mesh; transfer(field, space) carries a field over")
