"""Finite element spaces as spaces of blocks, and the ways in which users give a field."""

import hashlib
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import ufl
from dolfinx import fem, la
from mpi4py import MPI
from petsc4py import PETSc

from ..errors import Array, InputError, finite_array
from ..linalg.blocks import Block, Space
from ..linalg.sparse import SparseMatrix, home_comm
from ..parallel import together
from .evaluation import evaluation_matrix, value_size
from .jit import JIT_OPTIONS
from .locate import PLACE, Locator


class FieldSpace(Space):
    """The owned unknowns of a DOLFINx function space. Spaces with the same cells and unknowns are equal."""

    def __init__(self, functions: Any, name: str = "space") -> None:
        if not isinstance(functions, fem.FunctionSpace):
            raise InputError(f"{name} must be a DOLFINx function space, not a {type(functions).__name__}")
        if len(functions.component()):
            raise InputError(f"{name} is a view into a mixed or vector space; collapse() it first")
        self.functions = functions
        self.mesh = functions.mesh
        if np.dtype(PETSc.ScalarType) != np.float64 or self.mesh.geometry.x.dtype != np.float64:
            raise InputError("the mesh and PETSc must both use real numbers in double precision")
        unknowns, size = functions.dofmap.index_map, functions.dofmap.index_map_bs
        super().__init__(home_comm(self.mesh.comm), unknowns.size_local * size, unknowns.size_global * size)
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

    def assign(self, field: fem.Function, column: Array) -> None:
        """Set the owned values of `field`, and update its ghosts."""
        field.x.array[: self.local_size] = column
        field.x.scatter_forward()

    @cached_property
    def scratch(self) -> la.Vector:
        """A vector with ghosts, to assemble into."""
        return la.vector(self.functions.dofmap.index_map, self.functions.dofmap.index_map_bs)

    def owned_sums(self, vector: la.Vector) -> Array:
        """Add the ghosts of an assembled vector to their owners, and copy the owned rows."""
        vector.scatter_reverse(la.InsertMode.add)
        return vector.array[: self.local_size].copy()

    def wrap(self, column: Array, name: str) -> fem.Function:
        field = fem.Function(self.functions, name=name)
        self.assign(field, column)
        return field

    def unwrap(self, value: Any, name: str) -> Block:
        """Takes a number, a value's components, a function of x, a UFL expression or a field on this mesh."""
        if isinstance(value, fem.Function) and self._holds(value):
            values = value.x.array[: self.local_size]
        elif isinstance(value, ufl.core.expr.Expr) and not isinstance(value, fem.Constant):
            values = self._interpolate(self._expression(value, name), name)
        elif callable(value) and not isinstance(value, fem.Constant):
            values = self._interpolate(value, name)
        else:
            values = self._spread(value.value if isinstance(value, fem.Constant) else value, name)
        block = Block(self, np.array(values))
        if not block.is_finite():
            raise InputError(f"{name} has values that are not finite")
        return block

    def _holds(self, field: fem.Function) -> bool:
        space = field.function_space
        return space is self.functions or (not len(space.component()) and FieldSpace(space) == self)

    def _expression(self, value: Any, name: str) -> fem.Expression:
        require_on_mesh(value, self.mesh, name)
        if value.ufl_shape != tuple(self.functions.value_shape):
            raise InputError(f"{name} has shape {value.ufl_shape}, not {tuple(self.functions.value_shape)}")
        if self.functions.ufl_element().is_mixed:
            raise InputError(f"{name} must be a Function in the mixed space itself")
        points = self.functions.element.interpolation_points
        return fem.Expression(value, points, comm=self.mesh.comm, jit_options=JIT_OPTIONS)

    def _interpolate(self, source: Any, name: str) -> Array:
        field = fem.Function(self.functions)
        if self.functions.element.needs_dof_transformations:
            self.mesh.topology.create_entity_permutations()
        with together(self.comm):
            try:
                field.interpolate(source)
            except Exception as error:
                raise InputError(f"{name} could not be interpolated: {error}") from error
        return field.x.array[: self.local_size]

    def _spread(self, value: Any, name: str) -> Array:
        """A constant field, or else this rank's owned values."""
        with together(self.comm):
            array = finite_array(name, value)
        shape = tuple(self.functions.value_shape)
        if self.comm.allreduce(array.shape in ((), shape), MPI.LAND):
            if not array.any():
                return np.zeros(self.local_size)
            constant = np.broadcast_to(array, shape).reshape(-1, 1)
            return self._interpolate(lambda x: np.repeat(constant, x.shape[1], axis=1), name)
        if not self.comm.allreduce(array.shape == (self.local_size,), MPI.LAND):
            raise InputError(f"{name} must be a number, a function of x, or a Function in {self}")
        return array

    def transfer_from(self, other: Space) -> Callable[[Block], Block]:
        """Interpolation. A node outside the other mesh takes the value at the nearest point of it."""
        if other == self or not isinstance(other, FieldSpace):
            return super().transfer_from(other)
        matrix = self.interpolation_from(other)
        return lambda block: Block(self, matrix.multiply(block.expect(other, dual=False)))

    def interpolation_from(self, other: "FieldSpace", chosen: np.ndarray | None = None) -> SparseMatrix:
        """Its matrix, for bare products. If local nodes are `chosen`, the others get zero."""
        size = value_size(self.functions)
        if self.mesh.geometry.dim != other.mesh.geometry.dim or size != value_size(other.functions):
            raise InputError(f"a field in {other} cannot be carried to {self}: their dimensions differ")
        if not self.functions.element.interpolation_ident or size != self.functions.dofmap.index_map_bs:
            raise InputError(f"fields can be carried to Lagrange spaces only, not to {self}")
        if other.comm.size > 1 and other.comm.Compare(self.comm) == MPI.UNEQUAL:
            raise InputError("a field can be carried only from a mesh on the same ranks, or on COMM_SELF")
        nodes = self.functions.tabulate_dof_coordinates()[: self.local_size // size]
        chosen = np.arange(len(nodes)) if chosen is None else chosen[chosen < len(nodes)]
        places = np.zeros(len(nodes), PLACE)
        places["rank"] = -1
        places[chosen] = Locator(other.mesh).locate(nodes[chosen])
        mat = evaluation_matrix(other.functions, places.repeat(size), np.tile(np.arange(size), len(nodes)))
        return SparseMatrix(mat, self, other)


def require_on_mesh(expression: Any, mesh: Any, name: str) -> None:
    """Refuse a UFL expression that involves another mesh."""
    if any(domain != mesh.ufl_domain() for domain in ufl.domain.extract_domains(expression)):
        raise InputError(f"{name} belongs to another mesh; transfer(field, space) carries a field over")


def transfer(field: fem.Function, space: fem.FunctionSpace) -> fem.Function:
    """Interpolate `field` into a Lagrange `space` on any mesh, nested or not.

    A node outside the field's mesh takes the value at the nearest point of it.
    """
    if not isinstance(field, fem.Function):
        raise InputError(f"transfer takes a DOLFINx Function, not a {type(field).__name__}")
    source, target = FieldSpace(field.function_space, "the field's space"), FieldSpace(space)
    return target.wrap(
        target.transfer_from(source)(source.unwrap(field, "the field")).array[:, 0], field.name
    )
