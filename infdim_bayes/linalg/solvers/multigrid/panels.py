"""Panels: a few vectors that lie side by side in memory, with the vector operations of Krylov methods.

A sparse product with one vector waits for the matrix to come from memory. In a panel, each entry of the matrix meets
a whole row of the vectors in one instruction, so sixteen vectors take little longer than one. A panel is an array of
owned rows by columns, in C order, in single or double precision.
"""

from typing import Any

import numpy as np
from mpi4py import MPI
from numpy.typing import DTypeLike, NDArray

from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.collectives import allreduce_sum
from infdim_bayes.runtime.compilation import kernel, subroutine
from infdim_bayes.runtime.simd import aligned_zeros, in_lanes, zero_of

type Panel = NDArray[np.floating[Any]]

WIDTHS = (1, 4, 16)
"""A panel has one of these numbers of columns. The last fills a cache line in single precision, and wider panels
gain little. Each width has kernels of its own, which take seconds to compile."""
WIDEST = WIDTHS[-1]

_RUN = 256
"""So many vectors of a panel stay in the fastest cache while they meet a whole basis. Sums over more than these
are taken in double precision."""
_FLOOR = 1e-25
"""In single precision, this is added to loads of size 1. A sweep from a point load would otherwise decay into
subnormal numbers, on which some processors are a hundred times slower."""


@subroutine(forceinline=True)
def _run(first: int, size: int) -> range:
    """Return the run of indices from `first` on. They are unsigned, which spares the test for negative ones."""
    return range(np.uint64(first), np.uint64(min(first + _RUN, size)))


def panels_like(panel: Panel, count: int) -> Panel:
    """Return a stack of so many panels of zeros."""
    return aligned_zeros(count, *panel.shape, dtype=panel.dtype)


def to_panel(
    comm: MPI.Comm, columns: Array, order: np.ndarray, scale: Array, dtype: DTypeLike, *, spare: int
) -> tuple[Panel, Array]:
    """Return a stack with the `columns` as its first panel and so many `spare` ones, and the size of each column.

    The rows are in this `order`, times `scale`, and each column is divided by its size. Rows of zeros pad the panel,
    so that it divides into runs of `WIDEST` numbers.
    """
    width = next(each for each in WIDTHS if each >= columns.shape[1])
    stack = aligned_zeros(1 + spare, -(-len(order) // WIDEST) * WIDEST, width, dtype=dtype)
    sizes, floor = np.zeros(width), _FLOOR if stack.dtype == np.float32 else 0.0
    _find_largest(columns.T, order, scale, sizes)
    comm.Allreduce(MPI.IN_PLACE, sizes, MPI.MAX)
    sizes = np.where(sizes > 0, sizes.clip(min=1e-300), 0.0)
    _pack(columns.T, order, scale, np.where(sizes > 0, 1 / sizes, 0.0), floor, stack[0])
    return stack, sizes


@kernel
def _find_largest(vectors: Array, order: np.ndarray, scale: Array, sizes: Array) -> None:
    for column in range(len(vectors)):
        largest = 0.0
        for row in range(np.uint64(len(order))):
            largest = max(largest, abs(scale[row] * vectors[column, order[row]]))
        sizes[column] = largest


@kernel
def _pack(
    vectors: Array, order: np.ndarray, scale: Array, factors: Array, floor: float, panel: Panel
) -> None:
    for first in range(0, len(order), _RUN):
        for column in range(len(vectors)):
            for row in _run(first, len(order)):
                panel[row, column] = scale[row] * vectors[column, order[row]] * factors[column] + floor


@kernel
def add_panel(panel: Panel, order: np.ndarray, scale: Array, sizes: Array, vectors: Array) -> None:
    """Add the panel, times `scale` by row and `sizes` by column, to these places of the rows of `vectors`."""
    for first in range(0, len(order), _RUN):
        for column in range(len(vectors)):
            for row in _run(first, len(order)):
                vectors[column, order[row]] += scale[row] * sizes[column] * panel[row, column]


def inner_products(comm: MPI.Comm, basis: Panel, panel: Panel) -> Array:
    """Return the inner products of the panel's columns with the same columns of each panel of a stack. Collective."""
    sums = np.zeros((len(basis), WIDEST))
    _add_inner_products(basis, panel, sums, np.empty(WIDEST, panel.dtype))
    return allreduce_sum(comm, sums.reshape(len(basis), -1, panel.shape[1]).sum(axis=1))


def norms(comm: MPI.Comm, panel: Panel) -> Array:
    """Return the length of each column. Collective."""
    return np.sqrt(inner_products(comm, panel[None], panel)[0])


@kernel
def _add_inner_products(basis: Panel, panel: Panel, sums: Array, scratch: Panel) -> None:
    others, own, partial = in_lanes(basis, WIDEST), in_lanes(panel, WIDEST), in_lanes(scratch, WIDEST)
    for first in range(0, len(own), _RUN):
        for k in range(len(basis)):
            total = zero_of(own)
            for i in _run(first, len(own)):
                total += others[np.uint64(k * len(own)) + i] * own[i]
            partial[0] = total
            for lane in range(WIDEST):
                sums[k, lane] += scratch[lane]


def combine(panel: Panel, factors: Array | float, basis: Panel, coefficients: Array) -> None:
    """Multiply the panel's columns by the `factors`, and add each panel of a stack times its row of `coefficients`."""
    width = panel.shape[1]
    weights = np.empty((len(basis) + 1, WIDEST // width, width), panel.dtype)
    weights[:-1], weights[-1] = coefficients[:, None], factors
    _combine(panel, basis, weights)


@kernel
def _combine(panel: Panel, basis: Panel, weights: Panel) -> None:
    others, own, factors = in_lanes(basis, WIDEST), in_lanes(panel, WIDEST), in_lanes(weights, WIDEST)
    for first in range(0, len(own), _RUN):
        for i in _run(first, len(own)):
            own[i] *= factors[len(basis)]
        for k in range(len(basis)):
            factor = factors[k]
            for i in _run(first, len(own)):
                own[i] += factor * others[np.uint64(k * len(own)) + i]
