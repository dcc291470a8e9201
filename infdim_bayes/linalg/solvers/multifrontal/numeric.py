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
        self._is_rounded = False

    @cached_property
    def nbytes(self) -> float:
        """This is the memory that the factors take on an average rank."""
        analysis = self.analysis
        entries = float(allreduce_sum(analysis.comm, analysis.symbolic.entries)) / analysis.comm.size
        each = 8 if entries < MIN_ROUNDED else 12
        return each * entries * (2 - self.symmetric) + 8 * analysis.separator_size**2

    def factor(self, matrix: SparseMatrix) -> bool:
        """Factor the matrix, and return whether all pivots allowed it."""
        analysis, symbolic = self.analysis, self.analysis.symbolic
        values, stack = analysis.values(matrix), analysis.work(symbolic.stack_size)
        self._is_rounded = False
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

    def _rounded_panels(self) -> list[rounded.RoundedPanels]:
        """Return the lower and the upper panels in single precision. They are made at their first use."""
        tree = self.analysis.symbolic.tree
        if not self._is_rounded:
            shapes = [True] if self.symmetric else [False, True]
            self._rounded = self._rounded or [rounded.RoundedPanels.empty(tree, each) for each in shapes]
            for panels, target in zip((self._lower, self._upper), self._rounded, strict=False):
                rounded.round_panels(tree, panels, target)
            self._is_rounded = True
        return [self._rounded[0], self._rounded[-1]]

    def solve_into(self, solutions: Array, loads: Array, transpose: bool) -> None:
        """Solve with the matrix or its transpose. Both arrays have this rank's rows, in Fortran order."""
        (self._solve_vector if loads.shape[1] == 1 else self._solve_block)(solutions, loads, transpose)

    def _solve_vector(self, solution: Array, load: Array, transpose: bool) -> None:
        symbolic, steps = self.analysis.symbolic, self.analysis.owned_steps
        panels: list[Any] = [self._lower, self._upper]
        forward, back = substitution.forward_vector, substitution.back_vector
        if current_tolerance().may_round and symbolic.entries >= MIN_ROUNDED:
            forward, back, panels = rounded.forward_rounded, rounded.back_rounded, self._rounded_panels()
        spare = (symbolic.tallest + 1) * (LANES + 1)
        room = self.analysis.work(spare + symbolic.size)
        scratch, work = room[:spare], room[spare:]
        work[symbolic.pivots :] = 0.0
        substitution.permute(steps, load.ravel(), work, True)
        forward(symbolic.tree, panels[transpose], work, scratch)
        self._solve_on_separator(work[:, None], transpose)
        back(symbolic.tree, panels[not transpose], work, scratch)
        substitution.permute(steps, solution[:, 0], work, False)

    def _solve_block(self, solutions: Array, loads: Array, transpose: bool) -> None:
        symbolic, steps, width = self.analysis.symbolic, self.analysis.owned_steps, loads.shape[1]
        panels, padded = [self._lower, self._upper], width + -width % substitution.CACHE_LINE
        rows = self.analysis.work((symbolic.size + symbolic.tallest) * padded).reshape(-1, padded)
        work, scratch = rows[: symbolic.size], rows[symbolic.size :]
        work[symbolic.pivots :] = 0.0
        interleave(steps, np.ascontiguousarray(loads.T), work)
        substitution.forward_block(
            symbolic.tree, panels[transpose], work, scratch, self.symmetric or transpose
        )
        self._solve_on_separator(work[:, :width], transpose)
        substitution.back_block(
            symbolic.tree, panels[not transpose], work, scratch, self.symmetric or not transpose
        )
        deinterleave(steps, solutions.T, work)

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
