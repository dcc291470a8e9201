"""Spaces that need no mesh: arrays, products of named parts, and spaces with latent rows."""

from collections.abc import Iterable, Mapping
from functools import cached_property, singledispatch
from typing import Any

import numpy as np
from mpi4py import MPI

from infdim_bayes.errors import InputError
from infdim_bayes.linalg.blocks import Block, Operator, Space
from infdim_bayes.linalg.random import Labels, scramble
from infdim_bayes.runtime.checks import Array, finite_array
from infdim_bayes.runtime.collectives import same_ranks
from infdim_bayes.runtime.groups import common


class ArraySpace(Space):
    """Arrays of one shape. Every rank holds them whole, and does the same arithmetic on them.

    Args:
        volumes: If the entries are a model's values on regions of a mesh, the sizes of those.
    """

    def __init__(self, shape: tuple[int, ...], volumes: Array | None = None) -> None:
        self.volumes = volumes
        size = int(np.prod(shape, dtype=int))
        super().__init__(MPI.COMM_SELF, size, size)
        self.shape = shape

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ArraySpace) and self.size == other.size

    def __hash__(self) -> int:
        return self.size

    def __repr__(self) -> str:
        return f"an array of {self.size} number{'s' * (self.size != 1)}"

    def wrap(self, column: Array, name: str) -> Array:
        return np.array(column).reshape(self.shape)

    def unwrap(self, value: Any, name: str) -> Block:
        array = finite_array(name, value)
        if array.ndim and array.size != self.size:
            raise InputError(f"{name} has {array.size} numbers, but must be {self}")
        return Block(self, np.broadcast_to(array.ravel(), self.size).copy())


class RowSpace(Space):
    """Numbers that the ranks share out, and that users never see."""

    def __init__(self, comm: MPI.Comm, local_size: int) -> None:
        super().__init__(comm, local_size, comm.allreduce(local_size))

    def wrap(self, column: Array, name: str) -> Array:
        return np.array(column)

    def unwrap(self, value: Any, name: str) -> Block:
        return Block(self, np.array(value))


@singledispatch
def space_of(value: Any, name: str) -> Space:
    """Return the space of a user's array. The layer of finite elements registers its fields here."""
    return ArraySpace(finite_array(name, value).shape)


def widest(comms: Iterable[MPI.Comm]) -> MPI.Comm:
    """Return the communicator that the others equal, or whose every rank has its own copy of them."""
    *others, comm = sorted(comms, key=lambda comm: comm.size)
    if any(other.size > 1 and not same_ranks(other, comm) for other in others):
        raise InputError("all meshes of one problem must be on the same ranks")
    return comm


class ProductSpace(Space):
    """The product of named spaces, whose owned rows follow each other.

    Rank 0 owns the rows of a part that all ranks hold.

    Args:
        parts: The space of each part, by its name.
    """

    has_parts = True

    def __init__(self, parts: Mapping[str, Space]) -> None:
        if not parts or not all(isinstance(name, str) for name in parts):
            raise InputError(
                f"the parts need names that are strings, and there must be one at least: {list(parts)}"
            )
        if any(part.has_parts for part in parts.values()):
            raise InputError("a part cannot have parts of its own")
        self._factors = dict(parts)
        self._parts = {name: part.parts[""] for name, part in parts.items()}
        comm = widest(part.comm for part in parts.values())
        self.groups = common(part.groups for part in parts.values())
        self.rows: dict[str, slice] = {}
        first = 0
        for name, part in parts.items():
            owned = part.local_size if part.comm.size == comm.size or comm.rank == 0 else 0
            self.rows[name] = slice(first, first + owned)
            first += owned
        super().__init__(comm, first, sum(part.size for part in parts.values()))

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, ProductSpace) and list(self.factors.items()) == list(other.factors.items())
        )

    def __hash__(self) -> int:
        return hash(tuple(self.factors.items()))

    def __repr__(self) -> str:
        return f"the parts {self.factors}"

    @property
    def parts(self) -> Mapping[str, Space]:
        return self._parts

    @property
    def factors(self) -> Mapping[str, Space]:
        return self._factors

    @cached_property
    def labels(self) -> Labels:  # type: ignore[override]
        return np.concatenate(
            [
                scramble(scramble(part.labels) + np.uint64(index))[: rows.stop - rows.start]
                for index, (part, rows) in enumerate(
                    zip(self.factors.values(), self.rows.values(), strict=True)
                )
            ]
        )

    def split(self, block: Block) -> dict[str, Block]:
        return {name: factor.by_part()[""] for name, factor in self.split_factors(block).items()}

    def split_factors(self, block: Block) -> dict[str, Block]:
        values = block.expect(self, dual=block.dual)
        blocks = {}
        for name, part in self.factors.items():
            rows = values[self.rows[name]]
            is_copied = part.comm.size < self.comm.size
            blocks[name] = Block(part, self.comm.bcast(rows) if is_copied else rows, dual=block.dual)
        return blocks

    def join(self, blocks: Mapping[str, Block]) -> Block:
        first = next(iter(blocks.values()))
        whole = self.zeros(first.width, dual=first.dual)
        for name, block in blocks.items():
            if (rows := self.rows[name]).stop > rows.start:
                factor = self.factors[name]
                whole.array[rows] = factor.join({"": block}).expect(factor, dual=first.dual)
        return whole

    def wrap(self, column: Array, name: str) -> dict[str, Any]:
        blocks = self.split(Block(self, column))
        return {part: block.space.wrap(block.array[:, 0], name) for part, block in blocks.items()}

    def unwrap(self, value: Any, name: str) -> Block:
        """Return the vector for a dict, which may have further parts that belong to other models."""
        if not isinstance(value, Mapping) or not self.parts.keys() <= value.keys():
            raise InputError(f"{name} must be a dict with the keys {list(self.parts)}")
        return self.join(
            {key: part.unwrap(value[key], f"{name}[{key!r}]") for key, part in self.parts.items()}
        )

    def transfer_from(self, other: Space) -> Operator:
        if not other.has_parts or other.parts.keys() != self.parts.keys():
            return super().transfer_from(other)
        maps = {name: transfer_between(other.factors[name], part) for name, part in self.factors.items()}
        return lambda block: self.join({name: maps[name](part) for name, part in block.by_factor().items()})


class ExtendedSpace(Space):
    """The space of a parameter that is a function of other unknowns, whose *latent* rows follow its own.

    Users and models see only the parameter's own rows, which are its one part. Algorithms and files keep all rows,
    so a draw still knows the unknowns that made it. A value that a user gives has zeros in the latent rows.

    Args:
        shown: The space of the parameter.
        latent: Those of the other unknowns, by their names.

    Attributes:
        product: The same rows as a product of parts, in which the parameter's name is empty.
    """

    def __init__(self, shown: Space, latent: Mapping[str, Space]) -> None:
        self.shown, self.latent = shown, dict(latent)
        self.product = product = ProductSpace({"": shown, **latent})
        super().__init__(product.comm, product.local_size, product.size)
        self.groups, self.is_field = product.groups, shown.is_field

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ExtendedSpace) and self.product == other.product

    def __hash__(self) -> int:
        return hash(self.product)

    def __repr__(self) -> str:
        return f"{self.shown}, made from the {' and the '.join(self.latent)}"

    @property
    def labels(self) -> Labels:
        return self.product.labels

    @property
    def parts(self) -> Mapping[str, Space]:
        return {"": self.shown}

    @property
    def factors(self) -> Mapping[str, Space]:
        return {"": self}

    def split(self, block: Block) -> dict[str, Block]:
        rows = block.expect(self, dual=block.dual)[self.product.rows[""]]
        return {"": Block(self.shown, rows, dual=block.dual)}

    def split_factors(self, block: Block) -> dict[str, Block]:
        return {"": block}

    def latent_blocks(self, block: Block) -> dict[str, Block]:
        """Return the latent rows of a block, by their names. Collective."""
        blocks = Block(self.product, block.expect(self, dual=block.dual), dual=block.dual).by_part()
        return {name: blocks[name] for name in self.latent}

    def join(self, blocks: Mapping[str, Block]) -> Block:
        """Undo `split` and `latent_blocks`. Rows that are left out are zero."""
        if "" in blocks and blocks[""].space == self:
            return blocks[""]
        whole = self.product.join(blocks)
        return Block(self, whole.array, dual=whole.dual)

    def wrap(self, column: Array, name: str) -> Any:
        return self.shown.wrap(column[self.product.rows[""]], name)

    def unwrap(self, value: Any, name: str) -> Block:
        return self.join({"": self.shown.unwrap(value, name)})

    def transfer_from(self, other: Space) -> Operator:
        """Return the map that carries the parameter, and the latent rows too if `other` has the same ones."""
        if other.has_parts:
            return super().transfer_from(other)
        carry = self.shown.transfer_from(other.parts[""])
        if not (isinstance(other, ExtendedSpace) and other.layout == self.layout):
            return lambda block: self.join({"": carry(block.by_part()[""])})
        maps = {
            name: carry if space == self.shown else space.transfer_from(other.latent[name])
            for name, space in self.latent.items()
        }
        return lambda block: self.join(
            {"": carry(block.by_part()[""])}
            | {name: maps[name](rows) for name, rows in other.latent_blocks(block).items()}
        )

    @property
    def layout(self) -> list[tuple[str, bool]]:
        """The name of each latent piece, and whether it is in the parameter's own space."""
        return sorted((name, space == self.shown) for name, space in self.latent.items())


def transfer_between(source: Space, target: Space) -> Operator:
    """Return the map of `transfer_from`, which here drops latent rows that the target has no place for."""
    if isinstance(source, ExtendedSpace) and not isinstance(target, ExtendedSpace):
        carry = target.transfer_from(source.shown)
        return lambda block: carry(block.by_part()[""])
    return target.transfer_from(source)


def has_latent_rows(space: Space) -> bool:
    """Return whether any part of the space is an `ExtendedSpace`."""
    return any(isinstance(factor, ExtendedSpace) for factor in space.factors.values())


def shown_rows(space: Space) -> np.ndarray:
    """Return whether each owned row is one of the parameter's own, and not a latent one."""
    ones = {name: Block(part, np.ones(part.local_size)) for name, part in space.parts.items()}
    return space.join(ones).array[:, 0] > 0
