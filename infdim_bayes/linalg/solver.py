"""Linear solvers that choose a method from the matrix, work on blocks, and never fail in silence."""

import logging
import warnings
from dataclasses import dataclass
from functools import cached_property
from weakref import WeakSet

import numpy as np
from mpi4py import MPI
from petsc4py import PETSc

from ..errors import Array, InputError, SolveError
from ..parallel import total
from .blocks import Block, slices
from .options import Options, installed, petsc_message, reason_name
from .random import Key
from .sparse import SparseMatrix

logger = logging.getLogger("infdim_bayes")

PREFIX = "infdim_bayes_linear_"
FACTORIZATIONS = ("lu", "cholesky")
TRANSPOSING_PACKAGES = ("mumps", "umfpack", "klu", "superlu", "petsc")
"""Their transposed solves are right. SuperLU_DIST's solves with the matrix itself, and reports success."""

RELATIVE = {"ksp_rtol": 1e-12, "ksp_atol": 0.0, "pc_factor_zeropivot": 0.0, "sub_pc_factor_zeropivot": 0.0}
"""No threshold is absolute, since a permeability may be 1e-15."""
CHOLMOD = {
    "pc_type": "cholesky",
    "pc_factor_mat_solver_type": "cholmod",
    "mat_cholmod_factor": "supernodal",  # the simplicial one takes indefinite matrices, without pivoting
    "mat_cholmod_print": 0,
}

MOST_STAYING = 128
"""In one process. MUMPS takes five communicators for each factorisation, and MPICH has about 2000."""
_staying: "WeakSet[Solver]" = WeakSet()


@dataclass
class Counts:
    """The work that a model has done. `solves` counts one for each right-hand side."""

    evaluations: int = 0
    factorizations: int = 0
    solves: int = 0


class Solver:
    """Solves with one matrix and its transpose. After the matrix's values change, call `factor` again.

    Args:
        name: What messages call the matrix.
        options: The user's PETSc options, without a prefix.
        hint: Advice for the message about a singular matrix.
    """

    def __init__(
        self, matrix: SparseMatrix, name: str, options: Options, counts: Counts | None = None, hint: str = ""
    ) -> None:
        self.matrix = matrix
        self.counts = counts or Counts()
        self._name = name
        self._options = options
        self._hint = hint
        self._comm = matrix.rows.comm
        self._probe = Key(self._comm.rank).normal(np.arange(matrix.rows.local_size, dtype=np.uint64))
        self._ksp: PETSc.KSP | None = None
        self._method: Options = {}
        self._proven: list[Options] = []  # one extreme matrix must not leave us with a slower method
        self._twin: Solver | None = None
        self._symmetric = False
        self._norm = 0.0
        self._image = np.empty(0)
        self._unverified: set[bool] = set()

    @cached_property
    def nbytes(self) -> float:
        """The memory on an average rank, with the first factorisation or a typical preconditioner."""
        if self._ksp is None or self._method.get("pc_type") not in FACTORIZATIONS:
            return 4 * self.matrix.nbytes
        entries = self._ksp.getPC().getFactorMatrix().getInfo(PETSc.Mat.InfoType.LOCAL)["nz_used"]
        return 2 * self.matrix.nbytes + 12 * self._comm.allreduce(entries, MPI.MAX) / self._comm.size

    def may_stay(self) -> bool:
        """Whether this solver may be kept to save work. Collective."""
        if self._method.get("pc_factor_mat_solver_type") == "cholmod":
            return True
        if self not in _staying and self._comm.allreduce(len(_staying), MPI.MAX) < MOST_STAYING:
            _staying.add(self)
        return self in _staying

    def factor(self, *, if_changed: bool = False) -> None:
        """Factor the matrix, or set up its preconditioner. A symbolic analysis is reused."""
        if if_changed:
            before, self._image = self._image, self.matrix.multiply(self._probe[:, None])
            if self._comm.allreduce(self._ksp is not None and np.array_equal(before, self._image), MPI.LAND):
                return
        self._twin = None
        self._unverified = {False, True}
        self._norm = self.matrix.mat.norm(PETSc.NormType.INFINITY)
        if not (np.isfinite(self._norm) and np.isfinite(self.matrix.mat.norm(PETSc.NormType.FROBENIUS))):
            raise SolveError(f"{self._name} has entries that are not finite")
        methods = self._methods()
        if self._ksp is not None and self._method in methods and methods[0] not in self._proven:
            methods = methods[methods.index(self._method) :]
        self.counts.factorizations += 1
        if not any(self._set_up(method) for method in methods):
            raise self._singular("its factorisation failed")
        if self._method not in self._proven:
            self._proven.append(self._method)

    def solve(self, loads: Block, *, transpose: bool = False) -> Block:
        """The primal solutions for dual `loads`."""
        transpose = transpose and not self._symmetric
        if transpose and self._method.get("pc_factor_mat_solver_type") not in TRANSPOSING_PACKAGES:
            return self._transposed().solve(loads)
        values = loads.expect(self.matrix.rows, dual=True)
        if not loads.is_finite():
            raise SolveError(f"a right-hand side for {self._name} is not finite")
        self.counts.solves += loads.width
        solutions = np.empty_like(values)
        for part in slices(loads.width):
            self._solve_into(solutions[:, part], values[:, part], transpose)
        if transpose in self._unverified and loads.width:
            self._verify(solutions[:, :1], values[:, :1], transpose)
        return Block(self.matrix.columns, solutions)

    def require_regular(self) -> None:
        """Refuse a singular matrix, which a right-hand side in its range would not reveal."""
        scale = np.sqrt(np.abs(self.matrix.diagonal()))
        load = (scale * (2.0 + np.tanh(self._probe)))[:, None]
        solution = np.empty_like(load)
        self._solve_into(solution, load, False)
        self._verify(solution, load, False)

    def typical_terms(self, solution: Block) -> Block:
        """About the size of the terms in each row of a product, before they cancel."""
        return self.matrix @ (solution * self._probe[:, None])

    def _methods(self) -> list[Options]:
        """The PETSc options to try, in order."""
        diagonal = self.matrix.diagonal()
        self._symmetric = self._is_symmetric(diagonal)
        given = self._options
        kind = given.get("pc_type")
        if kind == "cholesky" and not self._symmetric:
            raise InputError(f"petsc_options ask for Cholesky, but {self._name} is not symmetric; use lu")
        if kind not in FACTORIZATIONS and (kind or given.get("ksp_type", "preonly") != "preonly"):
            return [RELATIVE | {"ksp_type": "gmres"} | given]
        package = given.get("pc_factor_mat_solver_type", "mumps")
        symmetric = self._symmetric and package in ("mumps", "cholmod")
        methods: list[Options] = [
            {"pc_type": "cholesky" if symmetric else "lu", "pc_factor_mat_solver_type": package}
            | ({"mat_mumps_icntl_14": extra} if package == "mumps" else {})
            for extra in (50, 1000)  # per cent of working memory for pivoting
        ]
        chosen = kind or "pc_factor_mat_solver_type" in given
        if not chosen and self._comm.size == 1 and self._symmetric and (diagonal > 0).all():
            methods.insert(0, CHOLMOD)
        return [RELATIVE | {"ksp_type": "preonly"} | method | given for method in methods]

    def _is_symmetric(self, diagonal: Array) -> bool:
        """Compare the matrix with its transpose on a random vector, row by row so that units cancel."""
        root = np.sqrt(np.abs(diagonal))
        root[root == 0] = 1.0
        x = (self._probe / root)[:, None]
        forward, backward = (self.matrix.multiply(x, transpose=flag)[:, 0] for flag in (False, True))
        scale = np.abs(forward) + np.sqrt(np.abs(diagonal))
        agree = np.abs(forward - backward) <= np.where(diagonal == 0, 1e-9, 1e-12) * scale
        return self._comm.allreduce(bool(agree.all()), MPI.LAND)

    def _set_up(self, method: Options) -> bool:
        if method != self._method:
            self._discard()
        self._method = method
        with installed(method, PREFIX):
            fresh = self._ksp is None
            ksp = self._ksp = self._ksp or PETSc.KSP().create(self.matrix.mat.comm)
            try:
                ksp.setOperators(self.matrix.mat)
                if fresh:
                    ksp.setOptionsPrefix(PREFIX)
                    ksp.setFromOptions()
                ksp.getPC().setReusePreconditioner(False)
                ksp.setUp()
                ksp.getPC().setUpOnBlocks()
                ksp.getPC().setReusePreconditioner(True)  # or assembling the same values would undo it
            except PETSc.Error as error:
                self._discard()
                if method.get("pc_factor_mat_solver_type") == "cholmod" and not self._options:
                    return False  # this PETSc was built without it
                raise InputError(f"PETSc cannot set up a solver for {self._name} with {method}: "
                                 f"{petsc_message(error)}") from None  # fmt: skip
            if fresh:
                self._report()
        if self._comm.allreduce(ksp.getPC().getFailedReason() != 0, MPI.LOR):
            self._discard()  # MUMPS keeps failing once it has failed
        return self._ksp is not None

    def _report(self) -> None:
        used = PETSc.Options().used
        unused = [name for name in self._options if not (used(PREFIX + name) or name.startswith("mat_"))]
        if self._comm.rank == 0:
            logger.debug("solver for %s: %s", self._name, self._method)
            if unused:
                warnings.warn(f"PETSc did not use these options for {self._name}: {unused}", stacklevel=2)

    def _discard(self) -> None:
        if self._ksp is not None:
            self._ksp.destroy()
            self._ksp = None

    def _transposed(self) -> "Solver":
        """A second solver, for methods that cannot be trusted to solve with the transpose."""
        if self._twin is None:
            matrix = SparseMatrix(
                self.matrix.mat.transpose(PETSc.Mat()), self.matrix.columns, self.matrix.rows
            )
            twin = Solver(matrix, f"the transpose of {self._name}", self._options, self.counts, self._hint)
            twin.factor()
            self._twin = twin
        return self._twin

    def _solve_into(self, solutions: Array, loads: Array, transpose: bool) -> None:
        ksp = self._ksp
        if ksp is None:
            raise SolveError(f"{self._name} has no valid factorisation")
        if loads.shape[1] > 1 and self._method["ksp_type"] == "preonly":
            shape = ((len(loads), self.matrix.rows.size), (PETSc.DECIDE, loads.shape[1]))
            pair = [PETSc.Mat().createDense(shape, array=a, comm=ksp.comm) for a in (loads, solutions)]
            (ksp.matSolveTranspose if transpose else ksp.matSolve)(*pair)
            for dense in pair:
                dense.destroy()
            self._require_converged(ksp)
        else:

            def solve(load: PETSc.Vec, solution: PETSc.Vec) -> None:
                solution.zeroEntries()
                (ksp.solveTranspose if transpose else ksp.solve)(load, solution)
                self._require_converged(ksp)

            solutions[:] = self.matrix.by_column(solve, loads, transpose)
        if not Block(self.matrix.columns, solutions).is_finite():
            raise self._singular("a solution is not finite")

    def _require_converged(self, ksp: PETSc.KSP) -> None:
        if (reason := ksp.getConvergedReason()) < 0:
            message = (
                f"the linear solver ({ksp.getType()} with {ksp.getPC().getType()}) for {self._name} ended with "
                f"{reason_name(PETSc.KSP.ConvergedReason, reason)} after {ksp.getIterationNumber()} iterations"
            )
            self._discard()
            raise SolveError(message)

    def _verify(self, solution: Array, load: Array, transpose: bool) -> None:
        """Check one residual for each factorisation: PETSc reports success on many singular matrices."""
        residual = self.matrix.multiply(solution, transpose=transpose) - load
        with np.errstate(over="ignore"):
            squares = [np.sum(vector**2) for vector in (residual, load, solution)]
        error, size, reach = np.sqrt(total(self._comm, squares))
        if not error <= 0.01 * size:
            raise self._singular(f"a solve left a relative residual of {error / size:.2g}")
        if self._method["ksp_type"] == "preonly" and error > 1e-8 * (self._norm * reach + size):
            self._discard()
            raise SolveError(
                f"the solver for {self._name} is inaccurate: it left a relative residual of {error / size:.2g}"
            )
        if size > 0:
            self._unverified.discard(transpose)

    def _singular(self, symptom: str) -> SolveError:
        self._discard()
        return SolveError(
            f"{self._name} is singular, or its solver does not solve it: {symptom}. {self._hint}"
        )
