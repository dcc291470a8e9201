"""Tables of which each rank holds a slab of consecutive rows, and looking up rows in them."""

import numpy as np
from mpi4py import MPI

from infdim_bayes.runtime.exchange.routes import Route


class Slabs:
    """The division of a table's rows among the ranks, in rank order. Making one is collective.

    Args:
        comm: The ranks.
        count: The number of this rank's rows.

    Attributes:
        comm: The ranks.
        own: This rank's rows.
        total: The number of rows on all ranks.
    """

    def __init__(self, comm: MPI.Comm, count: int) -> None:
        self.comm, self._ends = comm, np.cumsum(comm.allgather(int(count)))
        stop = int(self._ends[comm.rank])
        self.own, self.total = slice(stop - int(count), stop), int(self._ends[-1])

    @property
    def numbers(self) -> np.ndarray:
        """The global numbers of this rank's rows."""
        return np.arange(self.own.start, self.own.stop)

    def owners(self, numbers: np.ndarray) -> np.ndarray:
        """Return the rank that holds each of these rows."""
        return np.searchsorted(self._ends, numbers, side="right")

    def marks(self, numbers: np.ndarray) -> np.ndarray:
        """Return whether each of this rank's rows is among the global `numbers` that any rank gives. Collective."""
        is_named = np.zeros(self.own.stop - self.own.start, bool)
        numbers = np.unique(numbers) if self.comm.size > 1 else numbers.ravel()
        is_named[Route(self.comm, self.owners(numbers)).send(numbers) - self.own.start] = True
        return is_named

    def distinct_rows(self, table: np.ndarray, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return a local table that has the rows with these global numbers, and their numbers in it. Collective."""
        if self.comm.size == 1:
            return table, numbers
        distinct, places = np.unique(numbers, return_inverse=True)
        return Lookup(self, distinct)(table), places.reshape(numbers.shape)

    def fetch(self, table: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        """Return `whole[numbers]`, where `table` is this rank's slab of `whole`. Collective."""
        rows, places = self.distinct_rows(table, numbers)
        return rows[places]


class Lookup:
    """A choice of rows on any ranks, which serves for all tables in the same slabs. Its use is collective.

    Args:
        slabs: The division of the tables.
        numbers: The global numbers of the rows that this rank wants.
    """

    def __init__(self, slabs: Slabs, numbers: np.ndarray) -> None:
        self._route = Route(slabs.comm, slabs.owners(numbers))
        self._asked = self._route.send(numbers.astype(np.int64)) - slabs.own.start

    def __call__(self, table: np.ndarray) -> np.ndarray:
        """Return the chosen rows, given this rank's slab."""
        return self._route.reply(table[self._asked])

    def add(self, rows: np.ndarray, table: np.ndarray) -> None:
        """Add `rows` to the chosen ones, of which `table` is this rank's slab. That is the transpose of a look-up."""
        np.add.at(table, self._asked, self._route.send(rows))
