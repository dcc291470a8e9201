"""Distributed vectors as whole arrays, which every rank holds."""

from collections.abc import Callable

import numpy as np

from infdim_bayes.linalg.blocks import Block, Space
from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.collectives import global_numbers


def gathered(block: Block) -> Array:
    """Return the rows of all ranks."""
    comm = block.space.comm
    return np.concatenate(comm.allgather(block.array)) if comm.size > 1 else block.array


class WholeVectors:
    """The vectors of a space with all their rows, part after part.

    Args:
        order: Gives for the space of a part the global numbers of its rows, in the order that they are to have.

    Attributes:
        places: Where each part's rows are.
    """

    def __init__(self, space: Space, order: Callable[[Space], np.ndarray]) -> None:
        owned = global_numbers(space.comm, space.local_size)
        numbers = Block(space, owned.astype(float)).by_part()
        rows = {name: gathered(part)[order(part.space), 0].astype(int) for name, part in numbers.items()}
        self._space, self._rows = space, np.concatenate(list(rows.values()))
        positions = np.argsort(self._rows)
        self._owned, self.places = positions[owned], {name: positions[part] for name, part in rows.items()}

    def whole(self, block: Block) -> Array:
        """Return all rows of a block. Collective."""
        return gathered(block)[self._rows]

    def block(self, whole: Array, *, dual: bool = False) -> Block:
        """Undo `whole`."""
        return Block(self._space, whole[self._owned], dual=dual)
