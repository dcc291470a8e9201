"""Several finite element spaces on one mesh, as one space of blocks."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from infdim_bayes.fem.field_space import FieldSpace
from infdim_bayes.fem.geometry.discretization import FiniteElements
from infdim_bayes.linalg.blocks import Block, Space
from infdim_bayes.runtime.checks import Array


class StackedSpace(Space):
    """This space holds the unknowns of several fields. On each rank, their owned rows follow each other.

    Attributes:
        members: The space of each field. One space may occur several times.
        rows: Where each member's owned rows are.
        mesh: Their mesh.
    """

    def __init__(self, members: Sequence[FieldSpace]) -> None:
        self.members, self.mesh, self.groups = list(members), members[0].mesh, members[0].groups
        ends = list(accumulate((member.local_size for member in members), initial=0))
        self.rows = [slice(*pair) for pair in pairwise(ends)]
        super().__init__(members[0].comm, ends[-1], sum(member.size for member in members))

    def __repr__(self) -> str:
        return f"the fields {self.members}"

    def wrap(self, column: Array, name: str) -> Any:
        return [member.wrap(column[rows], name) for member, rows in zip(self.members, self.rows, strict=True)]

    def unwrap(self, value: Any, name: str) -> Block:
        blocks = [member.unwrap(each, name) for member, each in zip(self.members, value, strict=True)]
        return stacked(self, dict(enumerate(blocks)), dual=False)

    @cached_property
    def _first_numbers(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the global number of each rank's first row of each member: in that member, and in this space."""
        sizes = np.array(self.comm.allgather([member.local_size for member in self.members]))
        return sizes.cumsum(axis=0) - sizes, sizes.cumsum().reshape(sizes.shape) - sizes

    def global_numbers(self, index: int, numbers: np.ndarray) -> np.ndarray:
        """Return the global numbers here of rows that have these global `numbers` in a member. Collective."""
        theirs, mine = (firsts[:, index] for firsts in self._first_numbers)
        ranks = np.searchsorted(theirs, numbers, side="right") - 1
        return numbers + (mine - theirs)[ranks]

    @cached_property
    def components(self) -> np.ndarray:
        """Return the number of each owned unknown's component, counting through all members."""
        firsts = accumulate((member.component_count for member in self.members), initial=0)
        return np.concatenate(
            [each.components + first for each, first in zip(self.members, firsts, strict=False)]
        )

    @property
    def discretization(self) -> FiniteElements:
        """Return the description of this space that solvers use."""
        return FiniteElements([member.functions for member in self.members], lambda: self.components)

    @property
    def component_count(self) -> int:
        """Return the number of components of all members."""
        return sum(member.component_count for member in self.members)

    def maxima(self, column: Block) -> Array:
        """Return the largest unknown of each component. A single number counts from zero, so that it has a range."""
        maxima = [member.maxima(member_of(column, index)) for index, member in enumerate(self.members)]
        return np.concatenate(
            [
                each.clip(0) if is_uniform(space) else each
                for each, space in zip(maxima, self.members, strict=True)
            ]
        )


type SystemSpace = FieldSpace | StackedSpace
"""The unknowns of an equation are one field, or several."""


def is_uniform(space: FieldSpace) -> bool:
    """Return whether the space's functions are the same everywhere, as those of `Scalars` are."""
    return space.functions.ufl_element().is_real


def members(space: SystemSpace) -> list[FieldSpace]:
    """Return the space of each field."""
    return space.members if isinstance(space, StackedSpace) else [space]


def rows_of(space: SystemSpace, index: int) -> slice:
    """Return where a member's owned rows are."""
    return space.rows[index] if isinstance(space, StackedSpace) else slice(0, space.local_size)


def member_of(block: Block, index: int) -> Block:
    """Return the rows of one member."""
    space = block.space
    if not isinstance(space, StackedSpace):
        return block
    return Block(space.members[index], block.array[space.rows[index]], dual=block.dual)


def stacked(space: SystemSpace, blocks: Mapping[int, Block], *, dual: bool) -> Block:
    """Return the vectors that have these rows, by the number of their member. Other members' rows are zero."""
    if not isinstance(space, StackedSpace) and blocks:
        return blocks[0]
    whole = space.zeros(max((block.width for block in blocks.values()), default=1), dual=dual)
    for index, block in blocks.items():
        whole.array[rows_of(space, index)] = block.expect(members(space)[index], dual=dual)
    return whole
