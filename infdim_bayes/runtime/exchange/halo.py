"""The exchange of ghost rows between neighbouring ranks, as a sparse product needs it again and again."""

import numpy as np
from mpi4py import MPI

_TAG = 1


class Halo:
    """This fetches the ghosts, which are the rows of other ranks that this rank's rows of a matrix refer to.

    Making one is collective. After that only neighbours communicate, with one message for a whole table.

    Args:
        comm: The library's own communicator for these ranks.
        ranges: The first global row of each rank, and then the number of rows.
        ghosts: The global numbers of the ghosts, ascending.
    """

    def __init__(self, comm: MPI.Comm, ranges: np.ndarray, ghosts: np.ndarray) -> None:
        self._comm, self.size = comm, len(ghosts)
        ends = np.searchsorted(ghosts, ranges)
        wanted, asked = np.diff(ends), np.empty(comm.size, dtype=ends.dtype)
        comm.Alltoall(wanted, asked)
        self._owners = {rank: slice(*ends[rank : rank + 2]) for rank in np.flatnonzero(wanted).tolist()}
        rows = {rank: np.empty(asked[rank], ghosts.dtype) for rank in np.flatnonzero(asked).tolist()}
        self._exchange({rank: ghosts[span] for rank, span in self._owners.items()}, rows)
        self._shared = {rank: numbers - ranges[comm.rank] for rank, numbers in rows.items()}

    def _exchange(self, outgoing: dict[int, np.ndarray], incoming: dict[int, np.ndarray]) -> None:
        requests = [self._comm.Irecv(array, rank, _TAG) for rank, array in incoming.items()]
        requests += [self._comm.Isend(array, rank, _TAG) for rank, array in outgoing.items()]
        MPI.Request.Waitall(requests)

    def ghosts_of(self, table: np.ndarray) -> np.ndarray:
        """Return the ghost rows of a table."""
        ghosts = np.empty((self.size, table.shape[1]), table.dtype)
        self._exchange(
            {rank: _rows_of(table, rows) for rank, rows in self._shared.items()},
            {rank: ghosts[span] for rank, span in self._owners.items()},
        )
        return ghosts

    def add_to_owners(self, ghosts: np.ndarray, table: np.ndarray) -> None:
        """Add each rank's ghost rows to their owners' rows of the table, which is the transpose of `ghosts_of`."""
        ghosts = np.ascontiguousarray(ghosts)
        terms = {
            rank: np.empty((len(rows), table.shape[1]), table.dtype) for rank, rows in self._shared.items()
        }
        self._exchange({rank: ghosts[span] for rank, span in self._owners.items()}, terms)
        for rank, rows in self._shared.items():
            table[rows] = _rows_of(table, rows) + terms[rank]


def _rows_of(table: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return these rows, in C order. `take` is the faster way, but copies all of a table in another order."""
    return table.take(rows, axis=0) if table.flags.c_contiguous else np.ascontiguousarray(table[rows])
