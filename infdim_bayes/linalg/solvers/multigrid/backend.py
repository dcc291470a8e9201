"""Multigrid as a backend of `Solver`: its set-up, and what it tries when a solve fails."""

from math import log10

import numpy as np
from numpy.typing import DTypeLike
from petsc4py import PETSc

from infdim_bayes.errors import InputError, SolveError
from infdim_bayes.linalg.blocks import slices
from infdim_bayes.linalg.solvers.multigrid.krylov import KrylovMethod, conjugate_gradients, gmres
from infdim_bayes.linalg.solvers.multigrid.panels import WIDEST
from infdim_bayes.linalg.solvers.multigrid.refinement import Refinement
from infdim_bayes.linalg.solvers.multigrid.systems import Split, SystemBuilder
from infdim_bayes.linalg.solvers.petsc_options import Options, petsc_message, require_memory
from infdim_bayes.linalg.solvers.tolerance import current_tolerance
from infdim_bayes.linalg.sparse import SparseMatrix, home_comm
from infdim_bayes.runtime.checks import Array

MAX_SLOWDOWN = 1.4
"""The interpolations of an earlier matrix are made anew once solves take this many times the iterations that they
took at first. The factor balances the set-ups against the extra iterations, and was chosen by judgement."""
MIN_DIGITS = 5
"""A solve for fewer digits is too short to show the rate of convergence."""


class Multigrid:
    """This backend solves for up to 16 right-hand sides at once, to the tolerance in force.

    If a method fails, the solve starts again with the next of these: fresh interpolations, double precision, and
    GMRES in the place of CG. The transpose takes the same interpolations, and so the transposed cycle.

    Args:
        name: What messages call the matrix.
        split: That of the matrix's fields.
        given: The user's options: `ksp_rtol`, and those of GAMG.
        symmetric: Whether the matrices are symmetric.
        max_rate: It gives up on a solve that takes more iterations for each digit, since factors would be faster.

    Attributes:
        setups: How many times the interpolations have been made.
        iterations: Those of the last panel's solve.
        refinements: What solves with the matrix, under False, and with its transpose, once that has been needed.
    """

    can_transpose = needs_trial_solve = True
    is_direct = holds_communicators = False
    cholesky = None

    def __init__(self, name: str, split: Split, given: Options, symmetric: bool, max_rate: float) -> None:
        self._name, self._split, self._symmetric, self._max_rate = name, split, symmetric, max_rate
        self._options = dict(given)
        self._rtol = self._options.pop("ksp_rtol", None)
        self.setups = self.iterations = 0
        self.refinements: dict[bool, Refinement] = {}
        self._builder: SystemBuilder | None = None
        self._methods: list[tuple[KrylovMethod, DTypeLike]] = []
        self._is_lagged = False
        self._rate = self._fresh_rate = 0.0  # iterations for each digit

    @property
    def is_set_up(self) -> bool:
        return bool(self.refinements)

    @property
    def nbytes(self) -> float:
        return (2 if self._symmetric else 5) * self._matrix.nbytes

    def discard(self) -> None:
        self._builder, self.refinements = None, {}

    def factor(self, matrix: SparseMatrix) -> bool:
        """Set up the levels, with the last interpolations if that is allowed and they are still effective."""
        self._matrix = matrix
        is_effective = self._rate <= MAX_SLOWDOWN * self._fresh_rate
        self._is_lagged = self.is_set_up and current_tolerance().may_reuse and is_effective
        self.refinements = {}
        return (self._is_lagged and self._build(False)) or self._refresh()

    def _refresh(self) -> bool:
        """Set up with new interpolations, for the first of the methods."""
        elements = self._matrix.rows.discretization
        assert elements is not None
        self.setups += 1
        self._is_lagged, self._rate, self._fresh_rate, self.refinements = False, 0.0, 0.0, {}
        self._builder = SystemBuilder(elements, self._split, self._options)
        first = conjugate_gradients if self._symmetric and not self._split.second else gmres
        self._methods = list(dict.fromkeys([(first, np.float32), (first, np.float64), (gmres, np.float64)]))
        return self._build(False)

    def _build(self, transpose: bool) -> bool:
        """Set up the present method for the matrix or its transpose, and return whether the matrix allowed it."""
        assert self._builder is not None
        matrix, builder, (method, dtype) = self._matrix, self._builder, self._methods[0]
        home_comm(matrix.rows.comm)  # which frees the matrices that earlier set-ups have dropped
        try:
            if transpose:
                matrix = SparseMatrix(matrix.mat.transpose(PETSc.Mat()), matrix.columns, matrix.rows)
                builder = builder.with_same_interpolations()
            scaled = builder.build(matrix, dtype)
        except np.linalg.LinAlgError:
            return False
        except PETSc.Error as error:
            require_memory(error, self._name)
            if not self._options:
                return False
            raise InputError(
                f"PETSc cannot set up multigrid for {self._name} with {self._options}: {petsc_message(error)}"
            ) from None
        if scaled.dtype != dtype:
            del self._methods[0]
        self.refinements[transpose] = Refinement(matrix, scaled, method)
        return True

    def solve_into(self, solutions: Array, loads: Array, transpose: bool) -> None:
        current_tolerance().was_used = True
        rtol = float(self._rtol or current_tolerance().rtol)
        limit = self._max_rate * max(-log10(rtol), MIN_DIGITS)
        for part in slices(loads.shape[1], WIDEST):
            while not self._solve(solutions[:, part], loads[:, part], transpose, rtol, limit):
                if not self._try_another_method(limit):
                    raise SolveError(
                        f"multigrid did not converge for {self._name}, in {self.iterations} iterations"
                    )

    def _solve(self, solutions: Array, loads: Array, transpose: bool, rtol: float, limit: float) -> bool:
        """Solve for the columns of one panel, and return whether the present method could."""
        if transpose not in self.refinements and not self._build(transpose):
            return False
        with np.errstate(all="ignore"):
            has_converged = self.refinements[transpose].solve(solutions, loads, rtol, limit)
        self.iterations = self.refinements[transpose].iterations
        if rtol < 10.0**-MIN_DIGITS and self.iterations and has_converged:
            self._rate = self.iterations / -log10(rtol)
            self._fresh_rate = self._fresh_rate or self._rate
        return has_converged

    def _try_another_method(self, limit: float) -> bool:
        if self._is_lagged:
            return self._refresh()
        if self.iterations > limit:
            return False
        self._methods, self.refinements = self._methods[1:], {}
        return bool(self._methods) and self._build(False)
