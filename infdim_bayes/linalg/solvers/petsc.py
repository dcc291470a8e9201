"""PETSc's factorisations and Krylov methods, as backends of `Solver`."""

from functools import cached_property

from mpi4py import MPI
from petsc4py import PETSc

from infdim_bayes.errors import InputError, SolveError
from infdim_bayes.linalg.solvers.petsc_options import (
    Options,
    installed,
    lack_of_memory,
    petsc_message,
    reason_name,
    require_memory,
)
from infdim_bayes.linalg.sparse import SparseMatrix
from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.collectives import all_ranks

PREFIX = "infdim_bayes_linear_"
FACTORIZATIONS = ("lu", "cholesky")
TRANSPOSING_PACKAGES = ("mumps", "umfpack", "klu", "superlu", "petsc")
"""These packages solve rightly with the transpose. SuperLU_DIST solves with the matrix itself, and reports success."""
RELATIVE_THRESHOLDS = {
    "ksp_rtol": 1e-12,
    "ksp_atol": 0.0,
    "pc_factor_zeropivot": 0.0,
    "sub_pc_factor_zeropivot": 0.0,
}
"""No threshold is absolute, since a permeability may be 1e-15."""

MUMPS_WORKSPACE_TOO_SMALL = (-8, -9, -11, -12, -14, -15, -17, -20)
"""For these values of INFOG(1), MUMPS's manual says to raise ICNTL(14): pivoting outgrew its estimate."""
MUMPS_OUT_OF_MEMORY = (-5, -7, -13, -19)
"""These values of INFOG(1) report an allocation that failed, or that ICNTL(23) forbade."""
WORKSPACE_OPTION = "mat_mumps_icntl_14"
FIRST_WORKSPACE, MAX_WORKSPACE = 50, 10_000
"""MUMPS gets this workspace beyond its estimate, in per cent. It is raised fourfold each time that it is too small,
so the values, which were chosen by judgement, affect only the number of attempts."""


class PetscSolver:
    """This backend is a KSP with the library's `defaults`, and over those the options `given` by the user."""

    holds_communicators = True
    needs_trial_solve = False
    cholesky = None

    def __init__(self, name: str, defaults: Options, given: Options) -> None:
        self._name, self._given = name, given
        self.options = RELATIVE_THRESHOLDS | defaults | given
        self.is_direct = self.options["ksp_type"] == "preonly"
        self.can_transpose = self.options.get("pc_factor_mat_solver_type") in TRANSPOSING_PACKAGES
        self._is_mumps = (
            self.options.get("pc_factor_mat_solver_type") == "mumps"
            and self.options.get("pc_type") in FACTORIZATIONS
        )
        if self._is_mumps:
            self.options.setdefault(WORKSPACE_OPTION, FIRST_WORKSPACE)
        self._ksp: PETSc.KSP = None

    def __str__(self) -> str:
        names = ("ksp_type", "pc_type", "pc_factor_mat_solver_type")
        return " with ".join(str(self.options[name]) for name in names if name in self.options)

    @property
    def is_set_up(self) -> bool:
        return self._ksp is not None

    @cached_property
    def nbytes(self) -> float:
        """Return the memory on an average rank, of the first factorisation or of a typical preconditioner."""
        if self.options.get("pc_type") not in FACTORIZATIONS:
            return 3 * self._matrix.nbytes
        entries = self._ksp.getPC().getFactorMatrix().getInfo(PETSc.Mat.InfoType.LOCAL)["nz_used"]
        comm = self._matrix.rows.comm
        return self._matrix.nbytes + 12 * comm.allreduce(entries, MPI.MAX) / comm.size

    def factor(self, matrix: SparseMatrix) -> bool:
        """Factor, or set up the preconditioner, and return whether the matrix allowed it.

        Raises:
            MemoryError: If the memory did not allow it.
        """
        self._matrix = matrix
        self._set_up()
        reason, comm = self._ksp.getPC().getFailedReason(), matrix.rows.comm
        if all_ranks(comm, reason == 0):
            return True
        if self._enlarge_workspace():
            return self.factor(matrix)
        self.discard()  # MUMPS keeps failing once it has failed
        if not all_ranks(comm, reason != PETSc.PC.FailedReason.FACTOR_OUTMEMORY):
            raise lack_of_memory(self._name, f"in {self}")
        return False

    def _set_up(self) -> None:
        ksp, self._ksp = self._ksp, None  # one that is only half set up is not kept
        with installed(self.options, PREFIX):
            try:
                if is_fresh := ksp is None:
                    ksp = PETSc.KSP().create(self._matrix.mat.comm)
                ksp.setOperators(self._matrix.mat)
                if is_fresh:
                    ksp.setOptionsPrefix(PREFIX)
                    ksp.setFromOptions()
                ksp.getPC().setReusePreconditioner(False)
                ksp.setUp()
                ksp.getPC().setUpOnBlocks()
                ksp.getPC().setReusePreconditioner(True)  # or assembling the same values would undo it
            except PETSc.Error as error:
                require_memory(error, self._name)
                ksp.destroy()
                raise InputError(f"PETSc cannot set up a solver for {self._name} with {self.options}: "
                                 f"{petsc_message(error)}") from None  # fmt: skip
        self._ksp = ksp

    def _enlarge_workspace(self) -> bool:
        """After a failure, give MUMPS more workspace if it lacked that, and return whether to factor again.

        Raises:
            MemoryError: If MUMPS lacked memory, and cannot be given more.
        """
        code = self._ksp.getPC().getFactorMatrix().getMumpsInfog(1) if self._is_mumps else 0
        if code not in MUMPS_WORKSPACE_TOO_SMALL + MUMPS_OUT_OF_MEMORY:
            return False
        self.discard()
        workspace, limit = int(self.options[WORKSPACE_OPTION]), self.options.get("mat_mumps_icntl_23")
        if code in MUMPS_OUT_OF_MEMORY or workspace >= MAX_WORKSPACE:
            capped = f", and mat_mumps_icntl_23 allows it {limit} MB" if limit else ""
            raise lack_of_memory(self._name, f"MUMPS ended with INFOG(1) = {code}{capped}")
        self.options[WORKSPACE_OPTION] = max(4 * workspace, FIRST_WORKSPACE)
        return True

    def discard(self) -> None:
        ksp, self._ksp = self._ksp, None
        if ksp is not None:
            ksp.destroy()

    def solve_into(self, solutions: Array, loads: Array, transpose: bool) -> None:
        try:
            self._solve_block(solutions, loads, transpose)
        except PETSc.Error as error:
            require_memory(error, self._name)
            if not self._enlarge_workspace():
                raise
            if not self.factor(self._matrix):
                raise SolveError(f"{self._name} could not be factored again") from None
            self.solve_into(solutions, loads, transpose)

    def _solve_block(self, solutions: Array, loads: Array, transpose: bool) -> None:
        """Solve for all columns at once with a factorisation, and for one at a time with an iteration."""
        ksp = self._ksp
        if loads.shape[1] > 1 and self.is_direct:
            shape = ((len(loads), self._matrix.rows.size), (PETSc.DECIDE, loads.shape[1]))
            pair = [PETSc.Mat().createDense(shape, array=a, comm=ksp.comm) for a in (loads, solutions)]
            (ksp.matSolveTranspose if transpose else ksp.matSolve)(*pair)
            for dense in pair:
                dense.destroy()
        else:
            self._matrix.by_column(lambda x, y: self._solve(x, y, transpose), loads, transpose, solutions)
        self._require_converged()

    def _solve(self, load: PETSc.Vec, solution: PETSc.Vec, transpose: bool) -> None:
        solution.zeroEntries()
        (self._ksp.solveTranspose if transpose else self._ksp.solve)(load, solution)
        self._require_converged()

    def _require_converged(self) -> None:
        if (reason := self._ksp.getConvergedReason()) < 0:
            raise SolveError(
                f"the linear solver ({self}) for {self._name} ended with "
                f"{reason_name(PETSc.KSP.ConvergedReason, reason)} after {self._ksp.getIterationNumber()} iterations"
            )
