"""Newton's system with the curvature T of a total variation, and a preconditioner that holds it.

In whitened coordinates the matrix is I + K'TK + H. The misfit's part H has few large eigenvalues, but T has as many as
there are unknowns. So the sum of T and the prior's sparse precision is factored, and Woodbury's identity adds what is
known of H. The number of iterations, and so of the model's solves, then depends on the data and not on the mesh.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import scipy.sparse
from petsc4py import PETSc

from infdim_bayes.core.distributions.composite_priors import JointPrior, TransformedPrior
from infdim_bayes.core.distributions.prior import Prior
from infdim_bayes.core.distributions.variation.functional import Variation
from infdim_bayes.core.distributions.variation.precision import precision_of
from infdim_bayes.core.posterior import Curvature, Evaluation
from infdim_bayes.inference.optimize.newton_system import MAX_CG_ITERATIONS, NewtonSystem
from infdim_bayes.linalg.blocks import SLICE_WIDTH, Block, Operator, slices
from infdim_bayes.linalg.cg import CGResult, Preconditioner
from infdim_bayes.linalg.eigen import shared_eigh
from infdim_bayes.linalg.solvers.selection import SolverPolicy
from infdim_bayes.linalg.solvers.solver import Solver
from infdim_bayes.linalg.solvers.tolerance import TIGHTEST, solve_tolerance
from infdim_bayes.linalg.sparse import SparseMatrix, mat_of_rows
from infdim_bayes.runtime.checks import Array

DIAGONAL_SHIFT = 1e-13
"""The diagonal is raised by this fraction, so that rounding cannot make a pivot negative where T is huge."""
USUAL_ITERATIONS = 8
"""A solve may take so many even if all of H is known, because the sparse precision is not exact."""


class _Part:
    """One part with a variation: its dual variable, its curvature T, and the factors of T plus its precision."""

    def __init__(self, variation: Variation, gaussian: Prior) -> None:
        self.variation, self.precision = variation, precision_of(gaussian)
        self._last: tuple[Array, Array, Array] | None = None  # the slopes, their lengths and the duals
        self._solver: Solver | None = None
        self._is_factored = False

    def move_to(self, field: Block, smoothing: float, length: float) -> None:
        """Linearise at this field, which this fraction of Newton's step has led to.

        The duals take the whole step even so, and are projected onto the unit ball. That shows the next matrix the
        kinks which shortened this step.
        """
        slopes = self.variation.slopes(field)
        lengths = self.variation.lengths(slopes, smoothing)
        if self._last is None:
            duals = slopes / lengths
        elif not length:
            duals = self._last[2]
        else:
            old_slopes, old_lengths, duals = self._last
            change = (slopes - old_slopes) / length
            growth = np.sum(old_slopes * change, axis=1, keepdims=True) / old_lengths
            duals = (old_slopes + change - duals * growth) / old_lengths
            duals /= np.maximum(self.variation.lengths(duals, 0.0), 1.0)
        self._last, self._is_factored = (slopes, lengths, duals), False
        self.tensors = self.variation.tensors(*self._last)

    def solve(self, loads: Block) -> Block:
        """Solve with the sum of T and the sparse precision."""
        if self._solver is None or not self._is_factored:
            self._solver, self._is_factored = self._factored(), True
        with solve_tolerance(1e-6, may_round=True):
            return self._solver.solve(loads)

    def _factored(self) -> Solver:
        differences, space = self.variation.differences, self.variation.space
        slopes, (points, width, _) = differences.rows, self.tensors.shape
        numbers = differences.mat.getOwnershipRange()[0] // width + np.arange(points)
        blocks = scipy.sparse.bsr_array(
            (self.tensors, numbers, np.arange(points + 1)), shape=(slopes.local_size, slopes.size)
        )
        middle = mat_of_rows(blocks, slopes, slopes)
        mat = middle.ptap(differences.mat)
        middle.destroy()
        mat.axpy(1.0, self.precision.matrix, PETSc.Mat.Structure.DIFFERENT)
        diagonal = mat.getDiagonal()
        diagonal.scale(1 + DIAGONAL_SHIFT)
        mat.setDiagonal(diagonal)
        diagonal.destroy()
        if self._solver is None:
            policy = SolverPolicy("the curvature of the total variation", {}, "direct")
            solver = Solver(SparseMatrix(mat, space, space), policy)
        else:
            solver = self._solver
            mat.copy(solver.matrix.mat, PETSc.Mat.Structure.SAME)
            mat.destroy()
        solver.factor()
        return solver


@dataclass(frozen=True)
class _Inverse(Preconditioner):
    """The inverse of I + K'TK + F F*. It learns nothing from a solve, since T changes with each step.

    It works in mixed coordinates: x for the `parts` that have a variation, and z for the others.
    """

    parts: Mapping[str, _Part] = field(kw_only=True)
    others: Mapping[str, Operator] = field(kw_only=True)  # their inner products

    def _loads_and_solutions(self, whitened: Block) -> tuple[Block, Block]:
        space = whitened.space
        solutions = whitened.by_factor()
        loads = {name: mass(solutions[name]) for name, mass in self.others.items()}
        for name, part in self.parts.items():
            loads[name] = part.precision.load(solutions[name])
            solutions[name] = part.solve(loads[name])
        return space.join(loads), space.join(solutions)

    @cached_property
    def _correction(self) -> tuple[Block, Array]:
        """The solutions Y for the columns of F, and the matrix C for which Woodbury's identity subtracts Y C Y'."""
        width = self.factor.width
        solutions, products = self.factor.space.zeros(width), np.zeros((width, width))
        for part in slices(width, 4 * SLICE_WIDTH):
            loads, solved = self._loads_and_solutions(self.factor[part])
            solutions.array[:, part] = solved.array
            products[part, : part.stop] = loads.pair(solutions[: part.stop])  # the lower triangle
        values, axes = shared_eigh(solutions.space.comm, products)
        return solutions, axes / (1 + np.maximum(values, 0.0)) @ axes.T

    def __call__(self, residual: Block) -> Block:
        with solve_tolerance(TIGHTEST):
            load, solution = self._loads_and_solutions(residual)
            if self.factor.width:
                solutions, core = self._correction
                solution = solution - solutions @ (core @ solutions.pair(load))
            blocks = solution.by_factor()
            whitened = {name: part.precision.whiten(blocks[name]) for name, part in self.parts.items()}
        return residual.space.join(blocks | whitened)

    def updated(self, directions: Block, images: Block) -> Preconditioner:
        return self


class PrimalDualSystem(NewtonSystem):
    """The system (I + K'TK + `tempering` H) step = -gradient. Its `preconditioner` holds only what is known of H.

    Attributes:
        path: Each value of x at which T was taken, with its smoothing and the length of the step to it. The duals
            follow from these, so a checkpoint needs no numbers at quadrature points.
        wasted: The iterations since the last Jacobian that a new one would have saved.
    """

    def __init__(self, plain: NewtonSystem, wasted: int) -> None:
        vars(self).update(vars(plain))  # with whatever a level set's system has added
        self.wasted = wasted
        self.path: list[tuple[Block, float, float]] = []
        self._parts: dict[str, _Part] = {}
        self._inverse: _Inverse | None = None

    def move_to(self, prior: Prior, parameter: Block, smoothing: float, length: float) -> None:
        """Take T at this value of x, which this fraction of the last Newton step has led to."""
        priors = _priors_of_parts(prior)
        self._others = {name: each.mass for name, each in priors.items() if not each.penalties}
        self._parts = self._parts or {
            name: _Part(variation, _gaussian_in(priors[name])) for name, variation in prior.penalties.items()
        }
        blocks = parameter.by_factor()
        for name, part in self._parts.items():
            part.move_to(blocks[name], smoothing, length)
        self.path.append((parameter, smoothing, length))
        self._inverse = None

    def inverse_at(self, here: Evaluation, known: Preconditioner) -> Preconditioner:
        if not self.path:
            self.move_to(here.posterior.prior, here.parameter, here.smoothing, 1.0)
        if self._inverse is None or self._inverse.factor is not known.factor:
            self._inverse = _Inverse(
                known.mass, known.factor, known.core, parts=self._parts, others=self._others
            )
        return self._inverse

    def patience(self, here: Evaluation) -> float:
        """Count the iterations of earlier solves too, since nothing was learned from those."""
        limit = super().patience(here)
        return limit if limit > MAX_CG_ITERATIONS else max(limit - self.wasted, 0) + USUAL_ITERATIONS

    def solve(self, here: Evaluation, gradient: Block, kind: Curvature, forcing: float) -> CGResult:
        factor, result = self.preconditioner.factor, super().solve(here, gradient, kind, forcing)
        excess = max(result.iterations - USUAL_ITERATIONS, 0)
        self.wasted = self.wasted + excess if self.preconditioner.factor is factor else 0
        return result

    def keep(self, preconditioner: Preconditioner) -> None:
        self.preconditioner = Preconditioner(preconditioner.mass, preconditioner.factor, preconditioner.core)

    def product(self, here: Evaluation, block: Block, kind: Curvature) -> Block:
        prior, tensors = here.posterior.prior, {name: part.tensors for name, part in self._parts.items()}
        with solve_tolerance(TIGHTEST):  # T magnifies the errors of the prior's solves
            directions = prior.shift(block)
        images = self.tempering * here.misfit_hessian(directions, kind)
        with solve_tolerance(TIGHTEST):
            return block + prior.root_transpose(
                images + here.posterior.penalty.curvature(tensors, directions)
            )


def _priors_of_parts(prior: Prior) -> Mapping[str, Prior]:
    plain = _gaussian_in(prior)
    return plain.parts if isinstance(plain, JointPrior) else {"": plain}


def _gaussian_in(prior: Prior) -> Prior:
    return _gaussian_in(prior.base) if isinstance(prior, TransformedPrior) else prior
