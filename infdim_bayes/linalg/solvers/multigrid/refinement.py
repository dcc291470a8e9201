"""The multigrid backend: Krylov iterations in single precision, refined by residuals in double precision."""

from contextlib import suppress
from math import log10

import numpy as np
from numpy.typing import DTypeLike
from petsc4py import PETSc

from infdim_bayes.errors import InputError, SolveError
from infdim_bayes.linalg.blocks import slices
from infdim_bayes.linalg.solvers.multigrid.krylov import KrylovMethod, conjugate_gradients, gmres
from infdim_bayes.linalg.solvers.multigrid.panels import WIDEST, Panel, add_panel, norms, to_panel
from infdim_bayes.linalg.solvers.multigrid.systems import ScaledSystem, SystemBuilder, split_of
from infdim_bayes.linalg.solvers.petsc_options import Options, petsc_message, require_memory
from infdim_bayes.linalg.solvers.tolerance import current_tolerance
from infdim_bayes.linalg.sparse import SparseMatrix
from infdim_bayes.runtime.checks import Array

MAX_SLOWDOWN = 1.4
"""The interpolations of an earlier matrix are made anew once solves take this many times the iterations that they
took at first. The factor balances the set-ups against the extra iterations, and was chosen by judgement."""
REDUCTION = {4: 1e-4, 8: 1e-8}
"""One round of iterations reduces the error by this at most, by the bytes of a number. Rounding allows little more."""
MAX_DRIFT = 30
"""A precision is too low if a round leaves so many times the error that its own recurrence showed."""
SPARE_ITERATIONS, ITERATIONS_PER_DIGIT = 80, 40
"""A solve is given up once it has taken the first number of iterations, and the second for each digit gained.
Diffusion takes about 3 for each digit, and Stokes flow about 10."""


class Multigrid:
    """This backend solves for up to 16 right-hand sides at once, to the tolerance in force.

    The error is measured by the preconditioned residual. Each round of iterations gains a few digits, and the next
    starts from the true residual (Wilkinson, 1963). If a method fails, the solve starts again with the next of these:
    fresh interpolations, double precision, and GMRES in the place of CG.

    Args:
        name: What messages call the matrix.
        given: The user's options: `ksp_rtol`, and those of GAMG.
        symmetric: Whether the matrices are symmetric.

    Attributes:
        setups: How many times the interpolations have been made.
        iterations: Those of the last panel's solve.
    """

    is_direct = can_transpose = holds_communicators = False
    needs_trial_solve = True
    cholesky = None

    def __init__(self, name: str, given: Options, symmetric: bool) -> None:
        self._name, self._given, self._symmetric = name, given, symmetric
        self.setups = self.iterations = 0
        self._builder: SystemBuilder | None = None
        self._scaled: ScaledSystem | None = None
        self._methods: list[tuple[KrylovMethod, DTypeLike]] = []
        self._is_lagged = False
        self._rate = self._fresh_rate = 0.0  # iterations for each digit
        self._attained: float | None = None  # the true reduction by one round, in the matrix's first solve

    @property
    def is_set_up(self) -> bool:
        return self._scaled is not None

    @property
    def nbytes(self) -> float:
        return 2 * self._matrix.nbytes

    def discard(self) -> None:
        self._builder = self._scaled = None

    def factor(self, matrix: SparseMatrix) -> bool:
        """Set up the levels, with the last interpolations if that is allowed and they are still effective."""
        self._matrix = matrix
        is_effective = self._rate <= MAX_SLOWDOWN * self._fresh_rate
        self._is_lagged = self.is_set_up and current_tolerance().may_reuse and is_effective
        return self._build() if self._is_lagged else self._refresh()

    def _refresh(self) -> bool:
        elements = self._matrix.rows.discretization
        split = split_of(elements)
        assert elements is not None and split is not None
        self.setups += 1
        self._is_lagged, self._rate, self._fresh_rate = False, 0.0, 0.0
        self._builder = SystemBuilder(
            elements, split, {k: v for k, v in self._given.items() if k != "ksp_rtol"}
        )
        self._methods = [(gmres, np.float32), (gmres, np.float64)]
        if self._symmetric and not split.second:
            self._methods[:1] = [(conjugate_gradients, np.float32), (conjugate_gradients, np.float64)]
        return self._build()

    def _build(self) -> bool:
        assert self._builder is not None
        self._scaled = self._attained = None
        try:
            with suppress(np.linalg.LinAlgError):
                self._scaled = self._builder.build(self._matrix, self._methods[0][1])
        except PETSc.Error as error:
            require_memory(error, self._name)
            if self._given:
                raise InputError(
                    f"PETSc cannot set up multigrid for {self._name} with {self._given}: {petsc_message(error)}"
                ) from None
        if self._scaled is not None and self._scaled.dtype != self._methods[0][1]:
            del self._methods[0]
        return self.is_set_up

    def _try_another_method(self) -> bool:
        if self._is_lagged:
            return self._refresh()
        dtype = self._methods.pop(0)[1]
        self._attained = None
        return bool(self._methods) and (self._methods[0][1] == dtype or self._build())

    def solve_into(self, solutions: Array, loads: Array, transpose: bool) -> None:
        current_tolerance().was_used = True
        rtol = float(self._given.get("ksp_rtol", current_tolerance().rtol))
        for part in slices(loads.shape[1], WIDEST):
            with np.errstate(all="ignore"):
                while not self._solve(solutions[:, part], loads[:, part], rtol):
                    if not self._try_another_method():
                        raise SolveError(
                            f"multigrid did not converge for {self._name}, in {self.iterations} iterations"
                        )

    def _solve(self, solutions: Array, loads: Array, rtol: float) -> bool:
        """Solve for one panel's columns, and return whether the present method could.

        The last round's residual is not computed if an earlier round has shown that rounding allows its reduction.
        """
        assert self._scaled is not None
        system, order, _, column_scale, _ = self._scaled
        solutions[:], self.iterations = 0.0, 0
        residuals, attained, is_first_solve = loads, self._attained or 1.0, self._attained is None
        while True:
            start, sizes, errors = self._preconditioned(residuals)
            if not (np.isfinite(errors) & ((errors > 0) | (sizes == 0))).all():
                return False
            if residuals is loads:
                first, goals, before, expected = errors, rtol * errors, errors, errors
            elif (was_active := before > goals).any():
                attained = min(attained, float((errors / before)[was_active].max()))
                if is_first_solve:
                    self._attained = attained
            if not (is_active := errors > goals).any():
                break
            digits = -log10((errors / first)[is_active].max())
            is_slow = self.iterations > SPARE_ITERATIONS + ITERATIONS_PER_DIGIT * digits
            if is_slow or (errors > np.minimum(MAX_DRIFT * expected, before))[is_active].any():
                return bool((errors <= np.maximum(goals, self._rounding(solutions, loads))).all())
            aims = np.where(is_active, np.maximum(goals, REDUCTION[start.itemsize] * errors), np.inf)
            if (iterate := self._methods[0][0](system, start, aims / sizes)) is None:
                return False
            add_panel(iterate.solutions, order, column_scale, sizes, solutions.T)
            self.iterations += iterate.iterations
            before, expected = errors, np.maximum(sizes * iterate.errors, aims)
            if ((expected <= goals) & (goals >= 3 * attained * errors))[is_active].all():
                break
            residuals = self._matrix.multiply(solutions)
            np.subtract(loads, residuals, out=residuals)
        if rtol < 1e-5 and self.iterations:  # a rough solve is too short to show the rate
            self._rate = self.iterations / -log10(rtol)
            self._fresh_rate = self._fresh_rate or self._rate
        return True

    def _preconditioned(self, residuals: Array) -> tuple[Panel, Array, Array]:
        """Return a stack of the scaled residuals and their images, their scales, and the errors that they show."""
        assert self._scaled is not None
        system, order, row_scale, _, dtype = self._scaled
        stack, sizes = to_panel(system.comm, residuals, order, row_scale, dtype, spare=1)
        system.precondition(*stack)
        return stack, sizes, sizes * norms(system.comm, stack[1])

    def _rounding(self, solutions: Array, loads: Array) -> Array:
        """Return the errors that the rounding of the residuals' terms may cause (Skeel, 1979)."""
        terms = self._matrix.absolute().multiply(np.abs(solutions)) + np.abs(loads)
        return np.nan_to_num(1e-15 * self._preconditioned(terms)[2], posinf=0.0)
