"""Linear solvers that work on blocks, and never fail in silence."""

import logging
from collections import defaultdict
from collections.abc import Callable
from contextvars import copy_context
from itertools import count

import numpy as np
from mpi4py import MPI
from petsc4py import PETSc

from infdim_bayes.errors import SolveError
from infdim_bayes.linalg.blocks import Block, slices
from infdim_bayes.linalg.solvers.backend import Backend, random_probe
from infdim_bayes.linalg.solvers.selection import MULTIGRID, SolverPolicy
from infdim_bayes.linalg.solvers.singularity import sign_of_singularity
from infdim_bayes.linalg.solvers.tolerance import current_tolerance
from infdim_bayes.linalg.sparse import SparseMatrix, home_comm
from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.collectives import all_ranks, allreduce_sum, require_communicators
from infdim_bayes.runtime.weak_tables import WeakTable

logger = logging.getLogger("infdim_bayes")

MAX_CACHED = 128
"""This many PETSc solvers at most are cached in one process. MUMPS takes five communicators for each factorisation,
and MPICH has about 2000, of which this leaves two thirds to the user's meshes and fields."""
MAX_SET_UP = 160
"""This many PETSc solvers at most are set up at one time on a communicator. It exceeds `MAX_CACHED` by a margin,
chosen by judgement, for the solvers of priors and of idle models."""
TRIAL_RTOL = 1e-6
"""Multigrid solves a trial load to this accuracy. That is half the digits, and so half the work, of a whole solve."""

_cached_solvers: "WeakTable[Solver]" = WeakTable()
_set_up_solvers: "defaultdict[int, WeakTable[Solver]]" = defaultdict(WeakTable)
_use_counters: "defaultdict[int, count[int]]" = defaultdict(count)
"""Both tables are keyed by the communicator's handle. A counter numbers the solves, alike on all ranks."""


class Solver:
    """A solver solves with one matrix and its transpose, by the first method of its policy that works.

    After the matrix's values change, call `factor` again. All methods are collective.

    Attributes:
        matrix: The matrix.
        policy: The user's settings, and what solvers of this pattern have found out.
        backend: The method in use, or None if none is set up.
        method: The name of that method, as the log gives it.
    """

    def __init__(self, matrix: SparseMatrix, policy: SolverPolicy) -> None:
        self.matrix, self.policy = matrix, policy
        self._name, self._comm = policy.name, home_comm(matrix.rows.comm)
        require_communicators(self._comm)
        self._probe = random_probe(matrix.rows)
        self.backend: Backend | None = None
        self.method = ""
        self._transpose_solver: Solver | None = None
        self._symmetric = False
        self._norm = 0.0
        self._probe_product: Array | None = None  # of the factored matrix, to tell whether that has changed
        self._unverified: set[bool] = set()  # the values of `transpose` whose residual is yet to be checked
        self._is_regular = self._has_other_method = False
        self._last_use = -1

    @property
    def nbytes(self) -> float:
        """Return the memory of the matrix and its factors on an average rank."""
        return self.matrix.nbytes + (self.backend.nbytes if self.backend else 0)

    def may_cache(self) -> bool:
        """Return whether this solver may be kept to save work, and count it among the cached ones if so."""
        if self.backend is not None and not self.backend.holds_communicators:
            return True
        if not _cached_solvers.get(id(self)):
            if self._comm.allreduce(len(_cached_solvers.living()), MPI.MAX) >= MAX_CACHED:
                return False
            _cached_solvers.put(id(self), self)
        return True

    def factor(self) -> None:
        """Factor the matrix, or set up its preconditioner, unless it is unchanged. A symbolic analysis is reused."""
        product = self.matrix.multiply(self._probe[:, None])
        is_unchanged = self._probe_product is not None and np.array_equal(product, self._probe_product)
        if all_ranks(self._comm, self._is_factored and is_unchanged):
            return
        self._probe_product = None  # which marks the factors as invalid, if this is interrupted or fails
        self._factor()
        self._probe_product = product

    @property
    def _is_factored(self) -> bool:
        return self._probe_product is not None and self.backend is not None and self.backend.is_set_up

    def _factor(self, *, after: str = "") -> None:
        """Classify the matrix, and try the policy's methods in turn, but not the one that has just failed."""
        self._transpose_solver, self._unverified, self._is_regular = None, {False, True}, False
        self._norm = self.matrix.mat.norm(PETSc.NormType.INFINITY)
        self.policy.counts.factorizations += 1
        diagonal = self.matrix.diagonal()
        if (symmetric := self._is_symmetric(diagonal)) != self._symmetric and not self.is_direct:
            self._discard()  # multigrid has chosen between CG and GMRES
        self._symmetric = symmetric
        is_positive = all_ranks(self._comm, (diagonal > 0).all())
        methods, failed = self.policy.methods(self.matrix, self._symmetric, is_positive), set[str]()
        methods.pop(after, None)
        self._has_other_method = len(methods) > 1
        for method, make in methods.items():
            if method in self.policy.failed_methods and len(methods) > 1:
                continue
            if self._try_method(method, make, is_last=method == list(methods)[-1]):
                if method not in self.policy.working_methods and self._comm.rank == 0:
                    logger.info(
                        "%s, with %d unknowns, is solved by %s", self._name, self.matrix.rows.size, method
                    )
                self.policy.working_methods.add(method)
                self.policy.failed_methods |= failed - self.policy.working_methods
                return
            failed.add(method)
        if failed and failed <= set(MULTIGRID):
            raise SolveError(
                f"multigrid cannot be set up for {self._name}, which is singular, or has an unknown that is missing "
                f"from its own equation, as a multiplier is. {self.policy.hint} Or try solver='direct'."
            )
        raise self._singular_error("its factorisation failed")

    def solve(self, loads: Block, *, transpose: bool = False) -> Block:
        """Return the primal solutions for dual `loads`, or raise `SolveError`."""
        if not self._is_factored:  # the factors were given up for newer ones, or after a failed solve
            self.factor()
        transpose = transpose and not self._symmetric
        if transpose and self.backend is not None and not self.backend.can_transpose:
            return self._transposed().solve(loads)
        values = loads.expect(self.matrix.rows, dual=True)
        if not loads.is_finite():
            raise SolveError(f"a right-hand side for {self._name} is not finite")
        self.policy.counts.solves += loads.width
        solutions = np.empty_like(values)
        for part in slices(loads.width):
            self._solve_into(solutions[:, part], values[:, part], transpose)
        is_accurate = self.is_direct or current_tolerance().rtol < 1e-8
        if (
            is_accurate
            and not current_tolerance().may_round
            and loads.width
            and transpose in self._unverified
        ):
            self._verify(solutions[:, :1], values[:, :1], transpose)
        return Block(self.matrix.columns, solutions)

    @property
    def is_direct(self) -> bool:
        """Return whether solves are exact to rounding, whatever tolerance is in force."""
        return self.backend is None or self.backend.is_direct

    def require_regular(self) -> None:
        """Refuse a singular matrix, which a load in its range would not reveal. Each factorisation is tried once."""
        if self._is_regular:
            return

        def solve(load: Array) -> Array:
            solution = np.empty_like(load)
            self._solve_into(solution, load, False)
            return solution

        # Multigrid's first trial also shows whether it suits the matrix, so that one is a whole solve.
        rtol = TRIAL_RTOL if self.method in self.policy.working_methods else current_tolerance().rtol
        is_direct = self.is_direct
        try:
            # In a context of its own, so that not even Ctrl-C can leave the trial's accuracy in force.
            symptom = copy_context().run(sign_of_singularity, self.matrix, solve, self._probe, rtol)
        except SolveError as error:
            if is_direct:  # its failure is reported as a singular matrix already
                raise
            symptom = str(error)
        if symptom and self._may_fall_back:
            self._fall_back()
        elif symptom:
            raise self._singular_error(symptom)
        self._is_regular = True

    @property
    def _may_fall_back(self) -> bool:
        """Return whether multigrid is in use after it has worked on some matrix, and the factors would fit."""
        return self._has_other_method and self.method in self.policy.working_methods.intersection(MULTIGRID)

    def _fall_back(self) -> None:
        """Factor this one matrix, which is too hard for multigrid."""
        self._discard()
        self._factor(after=self.method)
        self.require_regular()

    def typical_terms(self, solution: Block) -> Block:
        """Return a random estimate of the terms' size in each row of the matrix times `solution`, before they
        cancel.
        """
        return self.matrix @ (solution * self._probe[:, None])

    def _scaled_probe(self, diagonal: Array) -> Array:
        with np.errstate(invalid="ignore"):
            return (self._probe / np.where(diagonal == 0, 1.0, np.sqrt(np.abs(diagonal))))[:, None]

    def _is_symmetric(self, diagonal: Array) -> bool:
        """Compare the matrix with its transpose on a random vector, row by row so that units cancel."""
        root, x = np.sqrt(np.abs(diagonal)), self._scaled_probe(diagonal)
        forward, backward = (self.matrix.multiply(x, transpose=flag)[:, 0] for flag in (False, True))
        if not all_ranks(self._comm, np.isfinite(self._norm) and np.isfinite(forward).all()):
            raise SolveError(f"{self._name} has entries that are not finite")
        agree = np.abs(forward - backward) <= np.where(diagonal == 0, 1e-9, 1e-12) * (np.abs(forward) + root)
        return all_ranks(self._comm, agree.all())

    def _try_method(self, method: str, make: Callable[[], Backend], *, is_last: bool) -> bool:
        """Set up this method, and return whether it suits the matrix."""
        if self.backend is None or method != self.method:
            self._discard()
            self.backend, self.method = make(), method
        backend = self.backend
        if backend.holds_communicators and not backend.is_set_up:
            self._evict_least_recent()
        works = backend.factor(self.matrix)
        if works and backend.needs_trial_solve and method not in self.policy.working_methods:
            try:
                self.require_regular()
            except SolveError as error:
                if is_last:
                    raise SolveError(f"{error} Multigrid may not suit it: try solver='direct'.") from None
                works = False
        if not works:
            self._discard()
        return works

    def _evict_least_recent(self) -> None:
        """Make room for this PETSc solver, by dropping the least recently used ones."""
        others = _set_up_solvers[self._comm.handle]
        self._last_use = next(_use_counters[self._comm.handle])
        others.put(id(self), self)
        uses = sorted((each._last_use for each in others.living()), reverse=True)
        # A rank may still hold a solver that another has collected, so they agree on a time and not on a count.
        cutoff = self._comm.allreduce(uses[MAX_SET_UP] if len(uses) > MAX_SET_UP else -1, MPI.MAX)
        for each in [each for each in others.living() if each._last_use <= cutoff]:
            each.backend = None
            others.discard(id(each))
        home_comm(self._comm)  # which frees what all ranks have dropped

    def _discard(self) -> None:
        if self.backend is not None:
            self.backend.discard()
        self.backend = None

    def _transposed(self) -> "Solver":
        """Return a solver for the transposed matrix, for methods that cannot be trusted to transpose."""
        if self._transpose_solver is None:
            matrix = SparseMatrix(
                self.matrix.mat.transpose(PETSc.Mat()), self.matrix.columns, self.matrix.rows
            )
            solver = Solver(matrix, self.policy)
            solver.factor()
            self._transpose_solver = solver
        return self._transpose_solver

    def _solve_into(self, solutions: Array, loads: Array, transpose: bool) -> None:
        assert self.backend is not None
        self._last_use = next(_use_counters[self._comm.handle])
        try:
            self.backend.solve_into(solutions, loads, transpose)
        except SolveError:
            if not self._may_fall_back:
                self._discard()
                raise
            self._fall_back()
            self._solve_into(solutions, loads, transpose)
        if not Block(self.matrix.columns, solutions).is_finite():
            raise self._singular_error("a solution is not finite")

    def _verify(self, solution: Array, load: Array, transpose: bool) -> None:
        """Check one residual for each factorisation: solvers report success on many singular matrices."""
        residual = self.matrix.multiply(solution, transpose=transpose) - load
        with np.errstate(over="ignore"):
            squares = [np.vdot(vector, vector) for vector in (residual, load, solution)]
        error, size, solution_norm = np.sqrt(allreduce_sum(self._comm, squares))
        # With a high contrast, the rounding of a regular matrix's large terms may outweigh the load.
        rounding = 1e-14 * self._norm * solution_norm if self._is_regular else 0.0
        if not error <= 0.01 * size + rounding:
            raise self._singular_error(f"a solve left a relative residual of {error / size:.2g}")
        if self.is_direct and error > 1e-8 * (self._norm * solution_norm + size):
            self._discard()
            raise SolveError(
                f"the solver for {self._name} is inaccurate: it left a relative residual of {error / size:.2g}"
            )
        if size > 0:
            self._unverified.discard(transpose)

    def _singular_error(self, symptom: str) -> SolveError:
        """Discard the backend, and return the error for a singular matrix."""
        self._discard()
        return SolveError(
            f"{self._name} is singular, or its solver does not solve it: {symptom}. {self.policy.hint}"
        )
