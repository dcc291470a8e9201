"""A limit on the time of work that the user has not asked for."""

import time

from mpi4py import MPI

from infdim_bayes.errors import SolveError


class Deadline:
    """The moment, so many seconds from now, by which some ranks must have finished."""

    def __init__(self, comm: MPI.Comm, seconds: float) -> None:
        self._comm, self._seconds, self._end = comm, seconds, time.monotonic() + seconds

    def check(self, ahead: float = 0.0) -> None:
        """Raise a `SolveError` if work of so many more seconds would end too late. Collective."""
        if self._comm.allreduce(time.monotonic() + ahead > self._end, MPI.LOR):
            raise SolveError(f"it would take over {self._seconds:.0f} seconds; call materials() first")


NEVER = Deadline(MPI.COMM_SELF, float("inf"))
"""The deadline of work that was asked for."""
