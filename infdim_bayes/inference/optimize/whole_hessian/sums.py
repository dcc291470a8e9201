"""The sum J' W J over a stream of rows, and its whitening by the prior. Every rank holds these matrices whole."""

from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise

import numpy as np
from mpi4py import MPI

from infdim_bayes.core.models.jacobian_rows import RowBlock
from infdim_bayes.linalg.blocks import Block, Operator, Space, slices
from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.groups import Groups

ROWS_AT_ONCE = 2048
"""So many rows are multiplied in their own precision, and the product is then added in double precision.
With fewer, that addition would take a noticeable share of the time."""
PANEL = 512
"""The columns of a triangle that one product makes. The work above the diagonal is wasted in proportion."""


def whole_rows(blocks: Iterable[RowBlock], space: Space, comm: MPI.Comm) -> Iterator[RowBlock]:
    """Deal out the series among the ranks of `comm`, each with the columns of all ranks in their order."""
    for turn, block in enumerate(blocks):
        ends = len(block.rows) * np.arange(comm.size + 1) // comm.size
        shares = [slice(*pair) for pair in np.roll(list(pairwise(ends)), turn, axis=0)]
        mine, mixing = shares[comm.rank], block.mixing
        entries = block.entries[mine]
        if space.comm.size > 1:
            entries = np.concatenate(space.comm.alltoall([block.entries[each] for each in shares]), axis=2)
        if len(entries):
            yield RowBlock(
                block.rows[mine], entries, mixing if mixing is None or mixing.ndim == 2 else mixing[mine]
            )


def add_squares(
    total: Array, rows: Iterable[np.ndarray], *, in_double: bool, report: Callable[[int], None]
) -> None:
    """Add B' B for each matrix B of `rows` to the lower triangle of `total`, and `report` how many rows that were."""
    waiting: list[np.ndarray] = []

    def add() -> None:
        block = np.concatenate(waiting, dtype=float if in_double else None)
        waiting.clear()
        # Squares of numbers in a user's units may be out of single precision's range, or subnormal and slow.
        sizes = np.maximum(block.max(axis=0, initial=0), -block.min(axis=0, initial=0)).astype(float)
        scales = np.where(sizes > np.finfo(block.dtype).tiny, sizes, 1.0)
        block /= scales.astype(block.dtype)
        block[np.abs(block) < np.finfo(block.dtype).eps ** 2] = 0
        for part in slices(len(total), PANEL):
            product = (block[:, part].T @ block[:, part.start :]) * scales[part.start :]
            product *= scales[part, None]
            total[part.start :, part] += product.T
        report(len(block))

    for each in rows:
        waiting.append(each)
        if sum(map(len, waiting)) >= ROWS_AT_ONCE:
            add()
    if waiting:
        add()


def complete_sum(total: Array, world: MPI.Comm) -> None:
    """Sum the ranks' lower triangles, and fill in the upper one."""
    for part in slices(len(total), PANEL):
        panel = np.array(total[part.start :, part], order="F")
        world.Allreduce(MPI.IN_PLACE, panel.T)
        total[part.start :, part] = panel
        total[part, part.stop :] = panel[part.stop - part.start :].T


def owned_block(space: Space, columns: Array, *, dual: bool = False) -> Block:
    """Return the vectors of which every rank holds these `columns` whole, with the rows in the order of the ranks."""
    first = sum(space.comm.allgather(space.local_size)[: space.comm.rank])
    return Block(space, columns[first : first + space.local_size], dual=dual)


def whole_columns(block: Block) -> Array:
    """Undo `owned_block`."""
    return block.array if block.space.comm.size == 1 else np.vstack(block.space.comm.allgather(block.array))


def congruence(matrix: Array, operator: Operator, source: Space, target: Space, groups: Groups) -> Array:
    """Return T `matrix` T', where the `operator` T takes dual vectors of `source`. It may overwrite the matrix."""

    def applied(block: Block) -> Block:
        return Block.join([operator(block[part]) for part in slices(block.width)])

    for _ in range(2):
        width = matrix.shape[1]
        result = matrix if len(matrix) == target.size else np.empty((target.size, width), order="F")
        for part in slices(width, PANEL):
            result[:, part] = whole_columns(
                groups.share(applied, owned_block(source, matrix[:, part], dual=True))
            )
        matrix = result.T
    return matrix if matrix.flags.f_contiguous else matrix.T
