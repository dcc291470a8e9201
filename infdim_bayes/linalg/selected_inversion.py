"""The diagonal of A^-1 M A^-1, exactly, at the cost of a few factorisations of A.

It is -d/dt diag((A + t M)^-1) at t = 0. A multifrontal elimination followed by Takahashi's recurrence gives
the diagonal of an inverse, and an imaginary t gives the derivative with no cancellation.
"""

from dataclasses import dataclass, field

import numpy as np
import scipy.sparse
from numpy.typing import NDArray
from petsc4py import PETSc

from ..errors import Array
from ..parallel import together
from .sparse import SparseMatrix

type Indices = NDArray[np.intp]
type Dense = NDArray[np.complex128]

LEAF = 40
"""Subtrees up to this size are one front: below it, calls from Python cost more than the arithmetic."""
WIDEST = 192
"""The most pivots in one front."""


def sandwich_diagonal(stiffness: SparseMatrix, mass: SparseMatrix) -> Array:
    """This rank's rows of diag(A^-1 M A^-1), for symmetric positive definite A. Rank 0 does the work."""
    comm = stiffness.rows.comm
    pieces = comm.gather((stiffness.owned_rows(), mass.owned_rows()))
    shares = None
    with together(comm):
        if pieces is not None:
            a, m = (scipy.sparse.vstack(rows, format="csr") for rows in zip(*pieces, strict=True))
            step = 1e-30 * np.min(a.diagonal() / m.diagonal())
            diagonal = -inverse_diagonal(a + 1j * step * m).imag / step
            shares = np.split(diagonal, np.cumsum([rows.shape[0] for rows, _ in pieces[:-1]], dtype=int))
    return comm.scatter(shares)


@dataclass
class Front:
    """The pivots `first` to `last` - 1, eliminated together, and the later rows that they touch."""

    first: int
    last: int
    children: list["Front"] = field(default_factory=list)
    rest: Indices = field(init=False)
    place: Indices = field(init=False)  # of `rest` among the parent's rows
    inverse: Dense = field(init=False)  # of the pivot block
    multipliers: Dense = field(init=False)
    square: Dense = field(init=False)  # on `rest`: the Schur complement going up, the inverse going down


def inverse_diagonal(matrix: scipy.sparse.csr_array) -> Dense:
    """The diagonal of the inverse of a complex symmetric matrix that needs no pivoting."""
    order, fronts = _analyse(matrix)
    upper = matrix[order][:, order].tocsr()
    for front in fronts:
        _eliminate(front, upper)
    diagonal = np.empty(len(order), dtype=np.complex128)
    while fronts:
        front = fronts.pop()
        diagonal[order[front.first : front.last]] = _invert(front)
    return diagonal


def _eliminate(front: Front, matrix: scipy.sparse.csr_array) -> None:
    first, last = front.first, front.last
    pivots = last - first
    entries = slice(matrix.indptr[first], matrix.indptr[last])
    columns = matrix.indices[entries]
    indices = np.unique(np.concatenate([np.arange(first, last), columns, *(c.rest for c in front.children)]))
    indices = indices[np.searchsorted(indices, first) :]
    front.rest = indices[pivots:]

    dense = np.zeros((len(indices), len(indices)), dtype=np.complex128)
    rows = np.repeat(np.arange(pivots), np.diff(matrix.indptr[first : last + 1]))
    later = columns >= first
    dense[rows[later], np.searchsorted(indices, columns[later])] = matrix.data[entries][later]
    for child in front.children:
        child.place = np.searchsorted(indices, child.rest)
        np.add.at(dense.ravel(), _flat(child.place, len(indices)), child.square.ravel())
        del child.square

    coupling = dense[:pivots, pivots:]
    front.inverse = np.linalg.inv(dense[:pivots, :pivots])
    front.multipliers = front.inverse @ coupling
    front.square = dense[pivots:, pivots:] - coupling.T @ front.multipliers


def _invert(front: Front) -> Dense:
    """From the inverse on the front's later rows, get it on the whole front. Returns its pivots' diagonal."""
    side = -(front.multipliers @ front.square)
    if not front.children:
        return front.inverse.diagonal() - np.einsum("ij,ij->i", side, front.multipliers)
    corner = front.inverse - side @ front.multipliers.T
    pivots, size = len(corner), len(corner) + len(front.rest)
    whole = np.empty((size, size), dtype=np.complex128)
    whole[:pivots, :pivots], whole[:pivots, pivots:] = corner, side
    whole[pivots:, :pivots], whole[pivots:, pivots:] = side.T, front.square
    for child in front.children:
        child.square = whole.take(_flat(child.place, size)).reshape(len(child.place), len(child.place))
    return corner.diagonal()


def _flat(place: Indices, size: int) -> Indices:
    """Where the submatrix on the rows and columns `place` lies in a flattened square."""
    return (place[:, None] * size + place).ravel()


def _analyse(matrix: scipy.sparse.csr_array) -> tuple[Indices, list[Front]]:
    """An order of elimination, and its fronts with children before parents."""
    order = _nested_dissection(matrix)
    parents = _elimination_tree(scipy.sparse.tril(matrix[order][:, order], -1, format="csr"))
    tops = _front_tops(parents)
    heads, widths = np.unique(tops, return_counts=True)
    ends = np.cumsum(widths)
    fronts = {
        head: Front(end - width, end)
        for head, width, end in zip(heads, widths.tolist(), ends.tolist(), strict=True)
    }
    for head, front in fronts.items():
        if parents[head] >= 0:
            fronts[tops[parents[head]]].children.append(front)
    return order[np.argsort(tops, kind="stable")], list(fronts.values())


def _nested_dissection(matrix: scipy.sparse.csr_array) -> Indices:
    csr = (matrix.indptr.astype(PETSc.IntType), matrix.indices.astype(PETSc.IntType), np.ones(matrix.nnz))
    graph = PETSc.Mat().createAIJ(matrix.shape, csr=csr, comm=PETSc.COMM_SELF)
    rows, _ = graph.getOrdering("metisnd" if PETSc.Sys.hasExternalPackage("metis") else "nd")
    return rows.getIndices().astype(np.intp)


def _elimination_tree(lower: scipy.sparse.csr_array) -> list[int]:
    """The parent of each pivot, or -1, by Liu's algorithm with path compression."""
    starts, columns = lower.indptr.tolist(), lower.indices.tolist()
    parents = [-1] * lower.shape[0]
    ancestors = parents.copy()
    for row in range(len(parents)):
        for node in columns[starts[row] : starts[row + 1]]:
            while node != row:
                above, ancestors[node] = ancestors[node], row
                if above < 0:
                    parents[node] = above = row
                node = above
    return parents


def _front_tops(parents: list[int]) -> list[int]:
    """For each pivot, the last pivot of its front. A front is a small subtree, or a chain of the tree."""
    sizes = [1] * len(parents)
    branches = [0] * len(parents)
    for node, parent in enumerate(parents):
        if parent >= 0:
            sizes[parent] += sizes[node]
            branches[parent] += sizes[node] > LEAF
    tops = list(range(len(parents)))
    widths = [1] * len(parents)
    for node in reversed(range(len(parents))):
        parent = parents[node]
        if parent < 0:
            continue
        top = tops[parent]
        in_chain = sizes[node] > LEAF and branches[parent] == 1
        is_twig = sizes[node] <= LEAF // 4
        if sizes[parent] <= LEAF or ((in_chain or is_twig) and widths[top] < WIDEST):
            tops[node] = top
            widths[top] += 1
    return tops
