"""A multifrontal direct solver for matrices that need no pivoting, made for blocks of right-hand sides.

The ranks share the work by substructuring. Each eliminates its own interior. What is left is the Schur complement
on the separator, the rows that lie between the ranks: a dense matrix, which all of them factor. So this suits few
ranks or flat meshes, where the separator is small.
"""

from functools import cached_property
from typing import Any

import numpy as np
import scipy.linalg
import scipy.sparse
from mpi4py import MPI
from petsc4py import PETSc
from scipy.linalg import lapack

from infdim_bayes.linalg.interleaving import deinterleave, interleave
from infdim_bayes.linalg.solvers.multifrontal import elimination, rounded, substitution, takahashi
from infdim_bayes.linalg.solvers.multifrontal.symbolic import symbolic_factor
from infdim_bayes.linalg.solvers.tolerance import current_tolerance
from infdim_bayes.linalg.sparse import SparseMatrix
from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.collectives import all_ranks, allreduce_sum
from infdim_bayes.runtime.simd import LANES, aligned_zeros

MAX_SEPARATOR = 8192
"""The Schur complement on so many rows takes half a gigabyte on each rank."""
MIN_ROUNDED = 500_000
"""Factors with fewer entries stay in the processor's cache, and gain too little from rounding."""
VECTOR_ERROR, BLOCK_ERROR = 2.0**-24, 2.0**-22
"""The relative errors of solves with the rounded factors: that of single precision, and more for its sums."""
MAX_GROWTH = 1e7
"""If the equilibrated matrix magnifies a uniform load by more, the factors are not rounded. A nearly null vector, as of
a body that is barely held, would then swamp the rest of a solution. By judgement; diffusion gives about 1 / h^2."""


class Analysis:
    """This is the analysis phase of the solver, which all matrices with one pattern share. Making it is collective.

    Attributes:
        is_usable: Whether the pattern is symmetric and the separator is small enough. Nothing below is set otherwise.
        symbolic: The symbolic factor of the local matrix: this rank's rows, and those of the separator that they touch.
        owned_steps: The step of each of this rank's rows.
        separator_rows: For each local row that is not eliminated, its row in the Schur complement.
        transposition: For each entry of the local matrix, the index of its mirror image.
    """

    def __init__(self, matrix: SparseMatrix) -> None:
        self.comm = comm = matrix.rows.comm
        first, last = matrix.mat.getOwnershipRange()
        own = matrix.owned_rows()
        separator = self._separator(own, first, last) if comm.size > 1 else np.empty(0, dtype=int)
        self.separator_size = 0 if separator is None else len(separator)
        self.is_usable = separator is not None
        self.is_efficient, self._work = False, np.empty(0)
        if separator is None:
            return
        touched = np.intersect1d(own.indices[(own.indices < first) | (own.indices >= last)], separator)
        self._rows = np.concatenate(
            [touched[touched < first], np.arange(first, last), touched[touched >= last]]
        )
        local = own if comm.size == 1 else self._local(matrix)
        numbers = scipy.sparse.csr_array((np.arange(local.nnz), local.indices, local.indptr), local.shape)
        mirrored = numbers.T.tocsr()
        self.is_usable = all_ranks(
            comm,
            np.array_equal(mirrored.indptr, local.indptr) and np.array_equal(mirrored.indices, local.indices),
        )
        if not self.is_usable:
            return
        self.transposition = mirrored.data.astype(np.int32)
        is_shared, is_owned = np.isin(self._rows, separator), (first <= self._rows) & (self._rows < last)
        self.symbolic = symbolic_factor(local, ~is_shared)
        self.owned_steps = self.symbolic.steps[is_owned]
        self.separator_rows = np.searchsorted(separator, self._rows[is_shared])
        corner = numbers[is_shared & is_owned][:, is_shared].tocoo()
        self._separator_entries = (
            corner.data,
            self.separator_rows[is_owned[is_shared]][corner.row],
            self.separator_rows[corner.col],
        )
        local_work = comm.allreduce(self.symbolic.operations, MPI.MAX)
        self.is_efficient = self.separator_size**3 / 3 < 2e9 + 3 * local_work  # or else MUMPS is faster

    def _separator(self, own: scipy.sparse.csr_array, first: int, last: int) -> np.ndarray | None:
        """Return a vertex separator of the ranks, or None if it is too large.

        Of each entry that joins two ranks, it takes the end that has more such entries.
        """
        entries = own.tocoo()
        is_cut = (entries.col < first) | (entries.col >= last)
        rows, columns = entries.row[is_cut] + first, entries.col[is_cut]
        ends, degrees = np.unique(rows, return_counts=True)
        if self.comm.allreduce(len(ends)) > 16 * MAX_SEPARATOR:
            return None
        ends, degrees = (np.concatenate(self.comm.allgather(each)) for each in (ends, degrees))
        if not all_ranks(self.comm, np.isin(columns, ends).all()):
            return None  # the pattern is not symmetric
        mine, theirs = (degrees[np.searchsorted(ends, each)] for each in (rows, columns))
        chosen = np.where((mine > theirs) | ((mine == theirs) & (rows < columns)), rows, columns)
        separator = np.unique(np.concatenate(self.comm.allgather(np.unique(chosen))))
        return separator if len(separator) <= MAX_SEPARATOR else None

    def _local(self, matrix: SparseMatrix) -> scipy.sparse.csr_array:
        """Return the submatrix on this rank's rows and on the separating rows that they touch."""
        rows = PETSc.IS().createGeneral(self._rows.astype(PETSc.IntType), comm=PETSc.COMM_SELF)
        (square,) = matrix.mat.createSubMatrices([rows])
        starts, columns, values = square.getValuesCSR()
        square.destroy()
        return scipy.sparse.csr_array((values, columns, starts), shape=(len(self._rows),) * 2)

    def values(self, matrix: SparseMatrix) -> Array:
        """Return the entries of the local matrix. Collective."""
        if matrix.entries is not None:
            values = matrix.entries.values
        else:
            values = matrix.mat.getValuesCSR()[2] if self.comm.size == 1 else self._local(matrix).data
        assert len(values) == len(self.transposition), "the pattern has changed"
        return values

    def root_update(self, stack: Array) -> Array:
        """Return the root's update matrix, which is on the local rows of the separator, as a view of the stack."""
        return stack[: len(self.separator_rows) ** 2].reshape((len(self.separator_rows),) * 2, order="F")

    def schur_complement(self, values: Array, stack: Array, symmetric: bool) -> Array:
        """Return the matrix on the separator, with what each rank's elimination added to it. Collective."""
        (entries, rows, columns), added = self._separator_entries, self.root_update(stack)
        whole = np.zeros((self.separator_size,) * 2)
        whole[np.ix_(self.separator_rows, self.separator_rows)] = (
            np.tril(added) + np.tril(added, -1).T if symmetric else added
        )
        whole[rows, columns] += values[entries]
        return allreduce_sum(self.comm, whole)

    def work(self, size: int) -> Array:
        """Return workspace, which is kept, since fresh memory costs a good part of a solve or a factorisation."""
        if len(self._work) < size:
            self._work = aligned_zeros(size)
        return self._work[:size]


class Factors:
    """These are the Cholesky factors of a symmetric matrix, or else its LU factors. All methods are collective.

    LU pivots within the fronts alone, so the caller must check its accuracy.
    """

    def __init__(self, analysis: Analysis, symmetric: bool) -> None:
        self.analysis, self.symmetric = analysis, symmetric
        self._lower = self._upper = np.empty(0)
        self._schur_factors: tuple[Array, ...] = ()
        self._rounded: list[rounded.RoundedPanels] = []  # the lower panels, and for LU the upper ones
        self._may_round: bool | None = False  # None until it is known
        self._scale = np.empty((0, 1))  # the root of the diagonal

    @cached_property
    def nbytes(self) -> float:
        """This is the memory that the factors take on an average rank."""
        each = 8 if self._entries < MIN_ROUNDED else 12
        return each * self._entries * (2 - self.symmetric) + 8 * self.analysis.separator_size**2

    @cached_property
    def _entries(self) -> float:
        """This is the size of one set of panels on an average rank."""
        return (
            float(allreduce_sum(self.analysis.comm, self.analysis.symbolic.entries)) / self.analysis.comm.size
        )

    def factor(self, matrix: SparseMatrix) -> bool:
        """Factor the matrix, and return whether all pivots allowed it."""
        analysis, symbolic = self.analysis, self.analysis.symbolic
        values, stack = analysis.values(matrix), analysis.work(symbolic.stack_size)
        if self._entries >= MIN_ROUNDED:
            self._may_round, self._scale = None, np.sqrt(np.abs(matrix.diagonal()))[:, None]
        if len(self._lower) < symbolic.entries:
            self._upper = np.empty(symbolic.entries)
            self._lower = self._upper if self.symmetric else np.empty(symbolic.entries)
        structure, local_rows = (symbolic.pattern, symbolic.tree), np.empty(symbolic.size, np.uint32)
        if self.symmetric:
            columns = aligned_zeros(3 * elimination.NARROW * symbolic.tallest)
            works = elimination.factor_cholesky(*structure, values, self._lower, stack, local_rows, columns)
        else:
            scratch = local_rows, np.empty(symbolic.tallest, np.int32), np.empty(symbolic.largest_panel)
            transposed = values[analysis.transposition]
            works = elimination.factor_lu(
                *structure, values, transposed, self._lower, self._upper, stack, *scratch
            )
        if not all_ranks(analysis.comm, works):
            return False
        if not analysis.separator_size:
            return True
        schur = analysis.schur_complement(values, stack, self.symmetric)
        *dense, status = lapack.dpotrf(schur.T, overwrite_a=True) if self.symmetric else lapack.dgetrf(schur)
        self._schur_factors = tuple(dense)
        return all_ranks(analysis.comm, status == 0)

    def _solve_schur(self, loads: Array, transpose: bool = False) -> Array:
        """Solve with the Schur complement, or with its transpose."""
        if self.symmetric:
            return scipy.linalg.cho_solve((self._schur_factors[0], False), loads, check_finite=False)
        return scipy.linalg.lu_solve(self._schur_factors, loads, int(transpose), check_finite=False)

    def _round(self) -> bool:
        """Round the panels, and return whether the matrix's range and condition allow their use."""
        tree, comm, scale = self.analysis.symbolic.tree, self.analysis.comm, self._scale
        if not all_ranks(comm, ((scale > 1e-10) & (scale < 1e10)).all()):
            return False
        shapes = [True] if self.symmetric else [False, True]
        self._rounded = self._rounded or [rounded.RoundedPanels.empty(tree, each) for each in shapes]
        for panels, target in zip((self._lower, self._upper), self._rounded, strict=False):
            rounded.round_panels(tree, panels, target)
        solution = np.empty_like(scale)
        self._solve_vector(solution, scale, False, True)
        return all_ranks(comm, (np.abs(solution) * scale <= MAX_GROWTH).all())

    def solve_into(self, solutions: Array, loads: Array, transpose: bool) -> None:
        """Solve with the matrix or its transpose. Both arrays have this rank's rows, in Fortran order.

        The factors are read in single precision where the `solve_tolerance` in force allows that.
        """
        demand, is_vector = current_tolerance(), loads.shape[1] == 1
        is_rounded = demand.may_round and demand.rtol >= (VECTOR_ERROR if is_vector else BLOCK_ERROR)
        if is_rounded and self._may_round is None:
            self._may_round = self._round()
        is_rounded = is_rounded and bool(self._may_round)
        demand.was_used |= is_rounded
        (self._solve_vector if is_vector else self._solve_block)(solutions, loads, transpose, is_rounded)

    def _panels(self, transpose: bool, is_rounded: bool) -> list[Any]:
        """Return the panels for the way up the tree, and those for the way down."""
        panels = [self._rounded[0], self._rounded[-1]] if is_rounded else [self._lower, self._upper]
        return panels[::-1] if transpose else panels

    def _solve_vector(self, solution: Array, load: Array, transpose: bool, is_rounded: bool) -> None:
        symbolic, steps = self.analysis.symbolic, self.analysis.owned_steps
        (up, down), spare = self._panels(transpose, is_rounded), (symbolic.tallest + 1) * (LANES + 1)
        room = self.analysis.work(spare + symbolic.size)
        scratch, work = room[:spare], room[spare:]
        work[symbolic.pivots :] = 0.0
        substitution.permute(steps, load.ravel(), work, True)
        (rounded.forward_rounded if is_rounded else substitution.forward_vector)(
            symbolic.tree, up, work, scratch
        )
        self._solve_on_separator(work[:, None], transpose)
        (rounded.back_rounded if is_rounded else substitution.back_vector)(symbolic.tree, down, work, scratch)
        substitution.permute(steps, solution[:, 0], work, False)

    def _solve_block(self, solutions: Array, loads: Array, transpose: bool, is_rounded: bool) -> None:
        analysis, tree, size = self.analysis, self.analysis.symbolic.tree, self.analysis.symbolic.size
        (up, down), columns = self._panels(transpose, is_rounded), np.ascontiguousarray(loads.T)
        width, kind = len(columns), np.dtype(np.float32 if is_rounded else np.float64)
        lines, scales = -(width * kind.itemsize // -64), np.ones(width)
        if is_rounded:  # loads of unit length keep the solutions within the range of single precision
            lengths = np.sqrt(allreduce_sum(analysis.comm, np.vecdot(columns, columns)))
            scales = np.ldexp(1.0, np.frexp(lengths)[1])
        height = size + analysis.symbolic.tallest + LANES
        rows = analysis.work(height * lines * substitution.CACHE_LINE).view(kind).reshape(height, -1)
        work, scratch = rows[:size], rows[size:]
        work[analysis.symbolic.pivots :] = 0.0
        interleave(analysis.owned_steps, columns, 1 / scales, work)
        if is_rounded:
            rounded.forward_rounded_block(tree, up, work, scratch)
            self._solve_on_separator(work[:, :width], transpose)
            rounded.back_rounded_block(tree, down, work, scratch)
        else:
            substitution.forward_block(tree, up, work, scratch, self.symmetric or transpose)
            self._solve_on_separator(work[:, :width], transpose)
            substitution.back_block(tree, down, work, scratch, self.symmetric or not transpose)
        deinterleave(analysis.owned_steps, solutions.T, scales, work)

    def _solve_on_separator(self, work: Array, transpose: bool) -> None:
        """Replace the loads on the steps that are not eliminated, of which each rank has a share, by the solutions."""
        analysis = self.analysis
        if analysis.separator_size:
            shared, own = np.zeros((analysis.separator_size, work.shape[1])), work[analysis.symbolic.pivots :]
            shared[analysis.separator_rows] = own
            own[:] = self._solve_schur(allreduce_sum(analysis.comm, shared), transpose)[
                analysis.separator_rows
            ]

    def covariance_diagonal(self, mass: SparseMatrix) -> Array:
        """Return this rank's rows of diag(A^-1 M A^-1), exactly, by selected inversion.

        A is the symmetric matrix that was factored, and M has its pattern. The cost is about six factorisations.
        """
        analysis, symbolic, shared = self.analysis, self.analysis.symbolic, self.analysis.separator_rows
        values, derivatives = analysis.values(mass), np.empty(symbolic.entries)
        inverses, covariances = np.empty(symbolic.stack_size), analysis.work(symbolic.stack_size)
        tree, local_rows = symbolic.tree, np.empty(symbolic.size, np.uint32)
        takahashi.differentiate_elimination(
            symbolic.pattern, tree, self._lower, values, derivatives, covariances, local_rows
        )
        if analysis.separator_size:
            units = np.zeros((analysis.separator_size, len(shared)))
            units[shared, np.arange(len(shared))] = 1.0
            columns, derivative = (
                self._solve_schur(units),
                analysis.schur_complement(values, covariances, True),
            )
            analysis.root_update(inverses)[:] = columns[shared]
            analysis.root_update(covariances)[:] = columns.T @ derivative @ columns
        diagonal = np.concatenate([np.empty(symbolic.pivots), analysis.root_update(covariances).diagonal()])
        scratch = np.empty(2 * symbolic.largest_panel)
        takahashi.differentiate_takahashi(
            tree, self._lower, derivatives, inverses, covariances, scratch, diagonal
        )
        return diagonal[analysis.owned_steps]
