"""Finding the entities and the points that are the same, among those that several ranks hold.

Rows that may be the same are sent to one rank, which a hash chooses, and are compared there.
"""

from functools import cached_property
from itertools import product

import numpy as np
import pandas as pd
from mpi4py import MPI
from numpy.typing import NDArray
from scipy.spatial import KDTree

from infdim_bayes.linalg.random import scramble
from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.exchange.routes import Route
from infdim_bayes.runtime.exchange.slabs import Slabs

type Indices = NDArray[np.int64]

SAME_POINT = 1e-6
"""Points of two files are the same within this fraction of the mesh's extent, which allows for single precision."""
BIN = 97.0
"""The side of the bins in which points meet, in units of that distance. By judgement, few points are then near
the wall of a bin, and few share one."""


def entity_numbers(vertices: Indices) -> Indices:
    """Number the rows in order of appearance. Rows with the same vertices, in any order, get one number."""
    numbers = np.zeros(len(vertices), np.int64)
    for column in np.sort(vertices).T:
        numbers = pd.factorize((numbers << 32) + column)[0]
    return numbers


def first_rows(numbers: Indices) -> Indices:
    """Return the row in which each of the `entity_numbers` first appears."""
    return np.flatnonzero(np.diff(np.maximum.accumulate(numbers), prepend=-1))


def hashed_ranks(comm: MPI.Comm, rows: np.ndarray) -> Indices:
    """Return a rank for each row of 64-bit numbers, which does not depend on the order within the row."""
    sums = np.zeros(len(rows), np.uint64)
    for column in rows.T if comm.size > 1 else ():
        sums += scramble(column.view(np.uint64))
    return (sums % np.uint64(comm.size)).astype(np.int64)


def meeting_of(comm: MPI.Comm, vertices: Indices) -> Route:
    """Return the route on which rows with the same vertices come to one rank. Collective."""
    return Route(comm, hashed_ranks(comm, vertices.astype(np.int64, copy=False)))


class Entities:
    """Entities as rows of vertices, of which each rank has some. All methods are collective.

    An entity may appear in many rows. Those of lower ranks count as earlier.
    """

    def __init__(self, comm: MPI.Comm, vertices: Indices) -> None:
        self._route = meeting_of(comm, vertices)
        self._numbers = entity_numbers(self._route.send(vertices))

    @cached_property
    def is_first(self) -> NDArray[np.bool_]:
        """Whether each row is the first of its entity."""
        marks = np.zeros(len(self._numbers), bool)
        marks[first_rows(self._numbers)] = True
        return self._route.reply(marks)

    def of_first(self, table: np.ndarray) -> np.ndarray:
        """Return for each row what the table has in the first row of its entity."""
        return self._route.reply(self._route.send(table)[first_rows(self._numbers)[self._numbers]])

    def appearances(self) -> Indices:
        """Return for each row the number of rows that its entity has."""
        return self._route.reply(np.bincount(self._numbers)[self._numbers])


def bounds(comm: MPI.Comm, points: Array) -> tuple[Array, Array]:
    """Return the least and the greatest value of each coordinate, over all ranks."""
    ends = np.array([-points.min(axis=0, initial=np.inf), points.max(axis=0, initial=-np.inf)])
    comm.Allreduce(MPI.IN_PLACE, ends, MPI.MAX)
    return -ends[0], ends[1]


def same_points(nodes: Slabs, known: Array, asked: Array) -> Indices:
    """Return the global row of the `known` point at each point that is `asked`, or -1 where there is none."""
    comm = nodes.comm
    lower, upper = bounds(comm, known)
    reach = SAME_POINT * (upper - lower).max()

    def ranks_at(points: Array) -> Indices:
        return hashed_ranks(comm, np.rint((points - lower) / (BIN * reach or 1.0)) + 0.0)

    homes = Route(comm, ranks_at(known))
    tree, numbers = KDTree(homes.send(known)), np.append(homes.send(nodes.numbers), -1)
    # A point near the wall of its bin is asked about on the other side too.
    places = comm.size * np.arange(len(asked))
    pairs = [places + ranks_at(asked + np.array(corner)) for corner in product((-reach, reach), repeat=3)]
    rows, ranks = np.divmod(np.unique(pairs), comm.size)
    route = Route(comm, ranks)
    distances, nearest = tree.query(route.send(asked[rows]))
    distances, found = route.reply(distances), route.reply(numbers[nearest])
    order = np.lexsort((found, distances, rows))
    best = order[first_rows(rows[order])]
    return np.where(distances[best] <= reach, found[best], -1)
