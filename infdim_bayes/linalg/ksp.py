"""PETSc's solvers behind the interface of `multifrontal.Factors`."""

import warnings
from functools import cached_property
from math import log10

from mpi4py import MPI
from petsc4py import PETSc

from ..errors import Array, InputError, SolveError
from ..parallel import everywhere
from .accuracy import demand
from .options import Options, installed, petsc_message, reason_name
from .sparse import SparseMatrix

PREFIX = "infdim_bayes_linear_"
FACTORIZATIONS = ("lu", "cholesky")
TRANSPOSING_PACKAGES = ("mumps", "umfpack", "klu", "superlu", "petsc")
"""Their transposed solves are right. SuperLU_DIST's solves with the matrix itself, and reports success."""
RELATIVE = {"ksp_rtol": 1e-12, "ksp_atol": 0.0, "pc_factor_zeropivot": 0.0, "sub_pc_factor_zeropivot": 0.0}
"""No threshold is absolute, since a permeability may be 1e-15."""


class Ksp:
    """A KSP with the library's `defaults`, and over those the options `given` by the user."""

    def __init__(self, name: str, defaults: Options, given: Options) -> None:
        self._name, self._given = name, given
        self.options = RELATIVE | defaults | given
        self.is_direct = self.options["ksp_type"] == "preonly"
        self.can_transpose = self.options.get("pc_factor_mat_solver_type") in TRANSPOSING_PACKAGES
        self._ksp: PETSc.KSP = None

    def __str__(self) -> str:
        names = ("ksp_type", "pc_type", "pc_factor_mat_solver_type")
        return " with ".join(str(self.options[name]) for name in names if name in self.options)

    @cached_property
    def nbytes(self) -> float:
        """The memory on an average rank, of the first factorisation or a typical preconditioner."""
        if self.options.get("pc_type") not in FACTORIZATIONS:
            return 3 * self._matrix.nbytes
        entries = self._ksp.getPC().getFactorMatrix().getInfo(PETSc.Mat.InfoType.LOCAL)["nz_used"]
        comm = self._matrix.rows.comm
        return self._matrix.nbytes + 12 * comm.allreduce(entries, MPI.MAX) / comm.size

    def factor(self, matrix: SparseMatrix) -> bool:
        """Factor, or set up the preconditioner. False if that fails."""
        self._matrix, is_fresh = matrix, self._ksp is None
        with installed(self.options, PREFIX):
            ksp = self._ksp = self._ksp or PETSc.KSP().create(matrix.mat.comm)
            try:
                ksp.setOperators(matrix.mat)
                if is_fresh:
                    ksp.setOptionsPrefix(PREFIX)
                    ksp.setFromOptions()
                ksp.getPC().setReusePreconditioner(False)
                ksp.setUp()
                ksp.getPC().setUpOnBlocks()
                ksp.getPC().setReusePreconditioner(True)  # or assembling the same values would undo it
            except PETSc.Error as error:
                self.discard()
                raise InputError(f"PETSc cannot set up a solver for {self._name} with {self.options}: "
                                 f"{petsc_message(error)}") from None  # fmt: skip
            if is_fresh and matrix.rows.comm.rank == 0:
                used = PETSc.Options().used
                if unused := [
                    name for name in self._given if not (used(PREFIX + name) or name.startswith("mat_"))
                ]:
                    warnings.warn(f"PETSc did not use these options for {self._name}: {unused}", stacklevel=2)
        if not everywhere(matrix.rows.comm, ksp.getPC().getFailedReason() == 0):
            self.discard()  # MUMPS keeps failing once it has failed
        return self._ksp is not None

    def discard(self) -> None:
        if self._ksp is not None:
            self._ksp.destroy()
            self._ksp = None

    def solve_into(self, solutions: Array, loads: Array, transpose: bool) -> None:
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


class Multigrid(Ksp):
    """Krylov with algebraic multigrid, to the accuracy that is demanded at the time.

    CG is for matrices that are known to be positive definite. No cheap test shows that of any other.
    """

    def __init__(self, name: str, given: Options, *, is_definite: bool, dimension: int) -> None:
        defaults: Options = {
            "ksp_type": "cg" if is_definite else "gmres",
            "ksp_max_it": 150,
            "pc_type": "gamg",
        }
        if PETSc.Sys.hasExternalPackage("hypre"):
            tuning = {"coarsen_type": "HMIS", "interp_type": "ext+i", "P_max": 4, "no_CF": True}
            tuning |= {"relax_type_down": "l1-Gauss-Seidel", "relax_type_up": "backward-l1-Gauss-Seidel"}
            tuning |= {"strong_threshold": 0.25, "agg_nl": int(dimension == 3), "agg_num_paths": 2}
            defaults |= {"pc_type": "hypre"} | {
                f"pc_hypre_boomeramg_{key}": value for key, value in tuning.items()
            }
        super().__init__(name, defaults, given)
        self.setups = 0
        self._is_stale = False
        self._pace = self._first_pace = 0.0  # iterations for each digit

    def factor(self, matrix: SparseMatrix) -> bool:
        if self._ksp is not None and demand().may_reuse and self._pace <= 1.4 * self._first_pace:
            self._is_stale = True
            return True
        return self._refresh(matrix)

    def _refresh(self, matrix: SparseMatrix) -> bool:
        self.setups += 1
        self._is_stale, self._pace, self._first_pace = False, 0.0, 0.0
        return super().factor(matrix)

    def _solve(self, load: PETSc.Vec, solution: PETSc.Vec, transpose: bool) -> None:
        ksp, rtol = self._ksp, float(self._given.get("ksp_rtol", demand().rtol))
        digits, demand().was_used = -log10(rtol), True
        limit = int(2 * self._first_pace * digits) + 5 if self._is_stale else int(self.options["ksp_max_it"])
        ksp.setTolerances(rtol=rtol, max_it=limit)
        ksp.solve(load, solution)
        if ksp.getConvergedReason() < 0 and self._is_stale:
            if not self._refresh(self._matrix):
                raise SolveError(f"multigrid could not be set up for {self._name}")
            return self._solve(load, solution, transpose)
        if digits > 7 and ksp.getIterationNumber():
            self._pace = ksp.getIterationNumber() / digits
            self._first_pace = self._first_pace or self._pace
        return self._require_converged()
