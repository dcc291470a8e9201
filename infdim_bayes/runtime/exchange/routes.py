"""The way of each row of a table to another rank, and back."""

import math

import numpy as np
from mpi4py import MPI


class Route:
    """A route takes each row of a table to a rank of its own. Making and using one are collective.

    A table is an array of any type and width, which must be the same on all ranks. It travels in one exchange. On a
    single rank it is returned itself.

    Args:
        comm: The ranks.
        ranks: The destination of each of this rank's rows.
    """

    def __init__(self, comm: MPI.Comm, ranks: np.ndarray) -> None:
        self._comm = comm
        if comm.size > 1:
            self._order = np.argsort(ranks.astype(np.min_scalar_type(comm.size)), kind="stable")
            self._sent = np.bincount(ranks.astype(np.intp), minlength=comm.size)
            self._received = np.empty_like(self._sent)
            comm.Alltoall(self._sent, self._received)

    def send(self, table: np.ndarray) -> np.ndarray:
        """Return the rows that come to this rank: those of rank 0 in their order, then those of rank 1, and so on."""
        if self._comm.size == 1:
            return table
        return self._exchange(table[self._order], self._sent, self._received)

    def reply(self, answers: np.ndarray) -> np.ndarray:
        """Take an answer to each row that came to this rank, and return the answer to each row that it sent."""
        if self._comm.size == 1:
            return answers
        arrived = self._exchange(answers, self._received, self._sent)
        ordered = np.empty_like(arrived)
        ordered[self._order] = arrived
        return ordered

    def _exchange(self, rows: np.ndarray, sent: np.ndarray, received: np.ndarray) -> np.ndarray:
        arrived = np.empty((received.sum(), *rows.shape[1:]), rows.dtype)
        if size := rows.itemsize * math.prod(rows.shape[1:]):
            row = MPI.BYTE.Create_contiguous(size).Commit()  # MPI's counts have 32 bits, so they count rows
            source, target = (
                each.reshape(-1).view(np.uint8) for each in (np.ascontiguousarray(rows), arrived)
            )
            self._comm.Alltoallv([source, sent, row], [target, received, row])
            row.Free()
        return arrived
