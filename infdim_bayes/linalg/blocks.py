"""Distributed spaces, and blocks of vectors in them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from infdim_bayes.errors import InputError
from infdim_bayes.linalg.discretization import Discretization
from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.collectives import all_ranks, allreduce_sum
from infdim_bayes.runtime.groups import SINGLE_GROUP, Groups
from infdim_bayes.runtime.memory.recycling import recycling_memory

SLICE_WIDTH = 32
"""The number of columns that are worked on at once.
Wider slices take more memory, and triangular solves gain no more speed."""


def slices(width: int, step: int = SLICE_WIDTH) -> list[slice]:
    """Return consecutive slices that cover `width` columns."""
    return [slice(first, min(first + step, width)) for first in range(0, width, step)]


class Space(ABC):
    """A vector space whose rows are shared out over ranks, and the form in which users see its elements.

    Attributes:
        comm: The ranks that share the rows.
        local_size: The number of rows that this rank owns.
        size: The number of rows on all ranks.
        shape: That of an element as one array, as a black box gets it.
        groups: The groups of ranks, of which `comm` is one.
        has_parts: Whether users see its elements as dicts of named parts.
        is_field: Whether its elements are functions on a mesh.
        nodal_dimension: The mesh's dimension for continuous Lagrange elements, and otherwise 0.
    """

    groups: Groups = SINGLE_GROUP
    has_parts = False
    is_field = False
    nodal_dimension = 0

    def __init__(self, comm: MPI.Comm, local_size: int, size: int) -> None:
        self.comm = comm
        self.local_size = local_size
        self.size = size
        self.shape: tuple[int, ...] = (size,)

    @abstractmethod
    def wrap(self, column: Array, name: str) -> Any:
        """Return what users see for these owned rows, in memory of its own. Collective."""

    @abstractmethod
    def unwrap(self, value: Any, name: str) -> "Block":
        """Return the primal vector that a user's `value` stands for. Errors call it `name`."""

    @property
    def labels(self) -> NDArray[np.uint64]:
        """A number for each owned row, which is the same on any number of ranks."""
        return np.arange(self.local_size, dtype=np.uint64)

    @property
    def discretization(self) -> Discretization | None:
        """The finite elements behind the unknowns, by which a solver chooses its method. None if there are none."""
        return None

    @property
    def sorted_rows(self) -> np.ndarray:
        """The global numbers of all rows, in an order that is the same on any number of ranks."""
        return np.arange(self.size)

    def transfer_from(self, other: "Space") -> Callable[["Block"], "Block"]:
        """Return the linear map that takes primal vectors of `other` to the same fields here."""
        if other != self:
            raise InputError(f"a parameter in {other} cannot be carried to {self}")
        return lambda block: Block(self, block.array)

    @property
    def parts(self) -> Mapping[str, "Space"]:
        """The spaces of the named parts. A space without them is its own one part, whose name is empty."""
        return {"": self}

    def split(self, block: "Block") -> dict[str, "Block"]:
        """Return the rows of the `block` in each of the `parts`."""
        return {"": block}

    def join(self, blocks: Mapping[str, "Block"]) -> "Block":
        """Undo `split`. A part that is left out is zero."""
        return blocks[""]

    @property
    def factors(self) -> Mapping[str, "Space"]:
        """The `parts`, each with the latent rows that an `ExtendedSpace` keeps beside it."""
        return self.parts

    def split_factors(self, block: "Block") -> dict[str, "Block"]:
        """Return the rows of the `block` in each of the `factors`. `join` undoes this too."""
        return self.split(block)

    def recycling_memory(self) -> AbstractContextManager[None]:
        """Return the context for a loop over slices of this space's vectors."""
        return recycling_memory(8 * SLICE_WIDTH * self.local_size)

    def zeros(self, width: int = 1, *, dual: bool = False) -> "Block":
        """Return so many zero vectors."""
        return Block(self, np.zeros((self.local_size, width), order="F"), dual=dual)


class Block:
    """Several vectors of one space, or of its dual.

    Blocks of one kind can be added and subtracted, and multiplied by numbers or by an array of their own shape.
    `block[columns]` selects vectors, and `block @ matrix` combines them. In a sum, one vector serves for all columns.

    Args:
        space: The space of the vectors.
        array: This rank's owned rows, with one column for each vector. It is kept in Fortran order, for PETSc.
        dual: True for linear functionals on the space, such as gradients and loads.
    """

    __array_ufunc__ = None  # NumPy scalars defer to __rmul__

    def __init__(self, space: Space, array: Array, *, dual: bool = False) -> None:
        self.space = space
        self.dual = dual
        self.array = np.asfortranarray(array[:, None] if array.ndim == 1 else array, dtype=np.float64)

    @staticmethod
    def join(blocks: Sequence["Block"]) -> "Block":
        """Return the columns of all `blocks`, side by side. A single block is not copied."""
        if len(blocks) == 1:
            return blocks[0]
        return blocks[0].like(np.concatenate([blocks[0]._peer(block).T for block in blocks]).T)

    @property
    def width(self) -> int:
        """The number of vectors."""
        return self.array.shape[1]

    @property
    def nbytes(self) -> float:
        """The memory on an average rank."""
        return 8 * self.width * self.space.size / self.space.comm.size

    def like(self, array: Array) -> "Block":
        """Return a block of the same kind with other values."""
        return Block(self.space, array, dual=self.dual)

    def by_part(self) -> dict[str, "Block"]:
        """Return the rows in each of the parts of the space."""
        return self.space.split(self)

    def by_factor(self) -> dict[str, "Block"]:
        """Return the rows in each of the parts of the space, with the latent rows that belong to it."""
        return self.space.split_factors(self)

    def expect(self, space: Space, *, dual: bool) -> Array:
        """Return the values, after checking the kind of vector."""
        if self.dual != dual or self.space != space:
            kinds = ["primal", "dual"]
            raise TypeError(
                f"expected {kinds[dual]} vectors of {space}, not {kinds[self.dual]} of {self.space}"
            )
        return self.array

    def pair(self, other: "Block") -> Array:
        """Return the pairing of each column with each of `other`. One block is primal and one is dual. Collective."""
        return allreduce_sum(self.space.comm, self.array.T @ other.expect(self.space, dual=not self.dual))

    def pair_columns(self, other: "Block") -> Array:
        """Return the diagonal of `pair`. Collective."""
        products = np.einsum("ij,ij->j", self.array, other.expect(self.space, dual=not self.dual))
        return allreduce_sum(self.space.comm, products)

    def is_finite(self) -> bool:
        """Return whether all entries on all ranks are finite. Collective."""
        return all_ranks(self.space.comm, np.isfinite(self.array).all())

    def __getitem__(self, columns: Any) -> "Block":
        return self.like(self.array[:, columns])

    def __add__(self, other: "Block") -> "Block":
        return self.like(self.array + self._peer(other))

    def __sub__(self, other: "Block") -> "Block":
        return self.like(self.array - self._peer(other))

    def __neg__(self) -> "Block":
        return self.like(-self.array)

    def __mul__(self, factor: float | Array) -> "Block":
        """Scale by one number, or by an array that broadcasts: one for each column, or a column of them."""
        return self.like(self.array * factor)

    __rmul__ = __mul__

    def __matmul__(self, coefficients: Array) -> "Block":
        """Return the linear combinations of the columns that these coefficients give."""
        return self.like((coefficients.T @ self.array.T).T)

    def _peer(self, other: "Block") -> Array:
        return other.expect(self.space, dual=self.dual)


type Operator = Callable[[Block], Block]
