"""The exchange of a panel's rows between neighbouring ranks."""

import numpy as np
from mpi4py import MPI

from infdim_bayes.linalg.solvers.multigrid.panels import Panel

_TAG = 1


class Halo:
    """This fetches the ghosts, which are the rows of other ranks that this rank's rows of a matrix refer to.

    Making one is collective. After that only neighbours communicate, with one message for a whole panel.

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

    def ghosts_of(self, panel: Panel) -> Panel:
        """Return the ghost rows of a panel."""
        ghosts = np.empty((self.size, panel.shape[1]), panel.dtype)
        self._exchange(
            {rank: panel.take(rows, axis=0) for rank, rows in self._shared.items()},
            {rank: ghosts[span] for rank, span in self._owners.items()},
        )
        return ghosts

    def add_to_owners(self, ghosts: Panel, panel: Panel) -> None:
        """Add each rank's ghost rows to their owners' rows of the panel, which is the transpose of `ghosts_of`."""
        terms = {
            rank: np.empty_like(panel, shape=(len(rows), panel.shape[1]))
            for rank, rows in self._shared.items()
        }
        self._exchange({rank: ghosts[span] for rank, span in self._owners.items()}, terms)
        for rank, rows in self._shared.items():
            panel[rows] += terms[rank]
