"""Distributed sparse matrices, applied to blocks."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from mpi4py import MPI
from petsc4py import PETSc

from infdim_bayes.linalg.blocks import Block, Space, slices
from infdim_bayes.linalg.interleaving import deinterleave, interleave
from infdim_bayes.linalg.spaces import ArraySpace
from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.collectives import same_ranks
from infdim_bayes.runtime.compilation import kernel
from infdim_bayes.runtime.exchange.halo import Halo
from infdim_bayes.runtime.simd import LANES, aligned_zeros, load, store, zero_vector

MIN_BATCH = 4
"""From so many columns on, a product reads the matrix once for several of them, which repays interleaving them."""

_homes: list[tuple[MPI.Comm, PETSc.Vec]] = []
"""Each lasting communicator, with the object that keeps PETSc's duplicate of it alive."""


def home_comm(comm: MPI.Comm) -> MPI.Comm:
    """Return the communicator on which to make PETSc objects for the ranks of `comm`. Collective.

    In parallel, PETSc frees a dropped object only when all ranks ask, through the object's communicator.
    With one lasting communicator for each group of ranks, every call here can free all that was dropped,
    also what belonged to a mesh that is gone.

    PETSc frees its own duplicate of a communicator with the last object on it, and makes another with the next.
    Ranks collect garbage at different times, so one could do that alone, and would then hang. So one object stays.
    """
    home = next((known for known, _ in _homes if same_ranks(comm, known)), None)
    if home is None:
        home = comm.Dup()
        _homes.append((home, PETSc.Vec().create(home)))
    PETSc.garbage_cleanup(home)
    return home


def moved_to(mat: PETSc.Mat, comm: PETSc.Comm) -> PETSc.Mat:
    """Return the matrix on the communicator of another, and destroy the given one. Collective.

    What hypre makes lives on a communicator of its own, and on several ranks would never be freed once dropped.
    """
    if comm.size == 1:
        return mat
    moved = mat_from_csr(csr_of(mat), mat.getSizes(), comm)
    mat.destroy()
    return moved


def csr_of(mat: PETSc.Mat) -> scipy.sparse.csr_array:
    """Return a copy of this rank's rows, whose columns have their global numbers."""
    return scipy.sparse.csr_array(mat.getValuesCSR()[::-1], (mat.getLocalSize()[0], mat.getSize()[1]))


def mat_from_csr(
    rows: scipy.sparse.csr_array,
    sizes: Any,
    comm: MPI.Comm | PETSc.Comm,
    block_sizes: tuple[int, int] = (1, 1),
) -> PETSc.Mat:
    """Undo `csr_of`. The `sizes` are the local and the global number of the rows, and of the columns. Collective."""
    rows.sort_indices()
    csr = *(np.asarray(each, PETSc.IntType) for each in (rows.indptr, rows.indices)), rows.data
    return PETSc.Mat().createAIJ(sizes, block_sizes, csr=csr, comm=comm)


def mat_of_rows(owned: "Array | scipy.sparse.sparray", rows: Space, columns: Space) -> PETSc.Mat:
    """Return the matrix between two spaces that has these rows on this rank. Collective."""
    sizes = [(each.local_size, each.size) for each in (rows, columns)]
    return mat_from_csr(scipy.sparse.csr_array(owned, copy=True), sizes, home_comm(rows.comm))


def diagonal_of(mat: PETSc.Mat) -> Array:
    """Return this rank's rows of the diagonal."""
    vector = mat.getDiagonal()
    values = vector.array_r.copy()
    vector.destroy()
    return values


def scale_mat(mat: PETSc.Mat, rows: np.ndarray | float, columns: np.ndarray | float) -> PETSc.Mat:
    """Multiply the rows and the columns of a matrix by these owned factors, and return it."""
    right, left = mat.createVecs()
    left.array_w[:], right.array_w[:] = rows, columns
    mat.diagonalScale(left, right)
    left.destroy()
    right.destroy()
    return mat


def submatrix(mat: PETSc.Mat, rows: np.ndarray, columns: np.ndarray) -> PETSc.Mat:
    """Return the block that has these of each rank's owned rows and columns. Collective."""
    numbers = mat.getOwnershipRange()[0] + rows, mat.getOwnershipRangeColumn()[0] + columns
    sets = [PETSc.IS().createGeneral(each.astype(PETSc.IntType), mat.comm) for each in numbers]
    block = mat.createSubMatrix(*sets)
    for each in sets:
        each.destroy()
    return block


class Entries(NamedTuple):
    """These are the arrays of a matrix in compressed rows. The indices have no sign, for the sake of Numba."""

    starts: np.ndarray
    columns: np.ndarray
    values: Array


class _LocalRows(NamedTuple):
    """This is a copy of a rank's rows, with the ghost columns numbered after the owned ones, and the way to those."""

    entries: Entries
    halo: Halo
    state: int
    """PETSc's count of the changes to the matrix, when it was copied."""

    @staticmethod
    def of(mat: PETSc.Mat, earlier: "_LocalRows | None") -> "_LocalRows":
        """Copy the rows. That is collective, unless there is an `earlier` copy, which has the same pattern."""
        starts, columns, values = mat.getValuesCSR()
        if earlier is not None:
            assert len(values) == len(earlier.entries.values), "the pattern has changed"
            return earlier._replace(entries=earlier.entries._replace(values=values), state=mat.stateGet())
        first, last = mat.getOwnershipRangeColumn()
        is_ghost, local = (columns < first) | (columns >= last), columns - first
        numbers, places = np.unique(columns[is_ghost], return_inverse=True)
        local[is_ghost] = last - first + places
        halo = Halo(home_comm(mat.comm.tompi4py()), mat.getOwnershipRangesColumn(), numbers)
        entries = Entries(starts.astype(np.uint32), local.astype(np.uint32), values)
        return _LocalRows(entries, halo, mat.stateGet())


class SparseMatrix:
    """The matrix of a bilinear form: it takes primal vectors of `columns` to dual vectors of `rows`.

    Attributes:
        entries: The memory in which PETSc keeps the matrix, if `around` made it.
    """

    entries: Entries | None = None
    _local_rows: _LocalRows | None = None

    def __init__(self, mat: PETSc.Mat, rows: Space, columns: Space) -> None:
        self.mat = mat
        self.rows = rows
        self.columns = columns
        self._idle_vectors = [mat.createVecs()]

    @staticmethod
    def around(
        starts: np.ndarray,
        indices: np.ndarray,
        values: Array,
        rows: Space,
        columns: Space,
        block_sizes: tuple[int, int],
    ) -> "SparseMatrix":
        """Return a matrix on one rank that lives in these arrays, of PETSc's types. Its pattern must not change."""
        csr = (starts, indices, values)
        mat = PETSc.Mat().createAIJWithArrays((rows.size, columns.size), csr, comm=rows.comm)
        mat.setBlockSizes(*block_sizes)
        matrix, unsigned = SparseMatrix(mat, rows, columns), f"u{indices.itemsize}"
        matrix.entries = Entries(starts.view(unsigned), indices.view(unsigned), values)
        return matrix

    def __matmul__(self, block: Block) -> Block:
        return Block(self.rows, self.multiply(block.expect(self.columns, dual=False)), dual=True)

    def transpose(self, block: Block) -> Block:
        """Apply the transpose."""
        values = self.multiply(block.expect(self.rows, dual=False), transpose=True)
        return Block(self.columns, values, dual=True)

    def multiply(self, values: Array, *, transpose: bool = False) -> Array:
        """Return the product with an array of owned rows, in Fortran order."""
        is_block = values.shape[1] >= MIN_BATCH and len(values) == self.mat.getLocalSize()[not transpose]
        if not is_block or (self.entries is None and self.mat.comm.size == 1):
            return self.by_column(self.mat.multTranspose if transpose else self.mat.mult, values, transpose)
        height, width = self.mat.getLocalSize()[transpose], values.shape[1]
        if self.entries is not None:
            return _block_product(self.entries, values, np.empty((0, width)), height, transpose)
        if self._local_rows is None or self._local_rows.state != self.mat.stateGet():
            self._local_rows = _LocalRows.of(self.mat, self._local_rows)
        entries, halo, _ = self._local_rows  # the ghost rows of all columns travel together
        ghosts = np.empty((halo.size, width)) if transpose else halo.ghosts_of(values)
        result = _block_product(entries, values, ghosts, height, transpose)
        if transpose:
            halo.add_to_owners(ghosts, result)
        return result

    def by_column(
        self,
        action: Callable[[PETSc.Vec, PETSc.Vec], None],
        values: Array,
        transpose: bool,
        out: Array | None = None,
    ) -> Array:
        """Call `action(x, y)` on each column, with y the column of the result. PETSc works in their memory."""
        # The vectors are given back only at the end: after an exception they may still point into these arrays.
        vectors = self._idle_vectors.pop() if self._idle_vectors else self.mat.createVecs()
        source, target = vectors[::-1] if transpose else vectors
        values = np.require(values, np.float64, ["F", "W"])
        result = np.empty((target.getLocalSize(), values.shape[1]), order="F") if out is None else out
        for column in range(values.shape[1]):
            source.placeArray(values[:, column])
            target.placeArray(result[:, column])
            action(source, target)
            source.resetArray()
            target.resetArray()
        self._idle_vectors.append(vectors)
        return result

    @cached_property
    def nbytes(self) -> float:
        """The memory on an average rank."""
        entries = self.mat.getInfo(PETSc.Mat.InfoType.GLOBAL_SUM)["nz_allocated"]
        return (12 * entries + 24 * sum(self.mat.getSize())) / self.mat.comm.size + 8000

    def diagonal(self) -> Array:
        return diagonal_of(self.mat)

    def absolute(self, chosen: np.ndarray | None = None) -> "SparseMatrix":
        """Return the matrix of the absolute values of the entries, in all owned rows or the `chosen` ones.

        In that case, use only its `multiply`.
        """
        source = (
            self.mat if chosen is None else submatrix(self.mat, chosen, np.arange(self.columns.local_size))
        )
        mat = mat_from_csr(abs(csr_of(source)), source.getSizes(), home_comm(self.rows.comm))
        return SparseMatrix(mat, self.rows, self.columns)

    def on_first_rank(self) -> "SparseMatrix | None":
        """Return a whole copy of a square matrix, which the other ranks do not get."""
        size = self.rows.size if self.rows.comm.rank == 0 else 0
        (mat,) = self.mat.createSubMatrices([PETSc.IS().createStride(size, 0, 1, comm=PETSc.COMM_SELF)])
        return SparseMatrix(mat, ArraySpace((size,)), ArraySpace((size,))) if size else None

    def owned_rows(self) -> scipy.sparse.csr_array:
        """Return a copy of this rank's rows, with global column indices."""
        if self.entries is None:
            return csr_of(self.mat)
        starts, columns = (each.astype(PETSc.IntType) for each in self.entries[:2])
        shape = len(starts) - 1, self.columns.size
        return scipy.sparse.csr_array((self.entries.values.copy(), columns, starts), shape)


def _block_product(matrix: Entries, values: Array, ghosts: Array, height: int, transpose: bool) -> Array:
    """Return so many owned rows of the product with the matrix or its transpose, `LANES` columns at a time.

    The `ghosts` are the rows that go with the matrix's last columns. It reads them, and its transpose writes them.
    """
    values = np.require(values, np.float64, ["F", "W"])
    result, owned = np.empty((height, values.shape[1]), order="F"), height if transpose else len(values)
    given = aligned_zeros(len(values) + (not transpose) * len(ghosts), LANES)
    products = aligned_zeros(height + transpose * len(ghosts), LANES)
    places, ones = np.arange(max(len(values), height), dtype=np.uint32), np.ones(LANES)
    for part in slices(values.shape[1], LANES):
        lanes = slice(part.stop - part.start)
        interleave(places, values.T[part], ones, given)
        if transpose:
            _multiply_transposed(matrix, given, products)
            ghosts[:, part] = products[owned:, lanes]
        else:
            given[owned:, lanes] = ghosts[:, part]
            _multiply(matrix, given, products)
        deinterleave(places, result.T[part], ones, products)
    return result


@kernel
def _multiply(matrix: Entries, given: Array, products: Array) -> None:
    """Multiply interleaved vectors by the matrix."""
    for row in range(len(products)):
        total = zero_vector()
        for entry in range(np.uint64(matrix.starts[row]), np.uint64(matrix.starts[row + 1])):
            total += matrix.values[entry] * load(given, LANES * np.int64(matrix.columns[entry]))
        store(products, LANES * row, total)


@kernel
def _multiply_transposed(matrix: Entries, given: Array, products: Array) -> None:
    """Multiply interleaved vectors by the matrix's transpose."""
    for row in range(len(products)):
        store(products, LANES * row, zero_vector())
    for row in range(len(given)):
        factors = load(given, LANES * row)
        for entry in range(np.uint64(matrix.starts[row]), np.uint64(matrix.starts[row + 1])):
            place = LANES * np.int64(matrix.columns[entry])
            store(products, place, load(products, place) + matrix.values[entry] * factors)
