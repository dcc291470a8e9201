"""Newton's linear system in whitened coordinates, solved inexactly by preconditioned conjugate gradients."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from infdim_bayes.core.posterior import Curvature, Evaluation
from infdim_bayes.inference.optimize.hessian_spectrum import data_space_fits, gauss_newton_factor
from infdim_bayes.inference.optimize.stopping import StoppingRule
from infdim_bayes.inference.optimize.whole_hessian.route import WholeHessian
from infdim_bayes.linalg.blocks import Block
from infdim_bayes.linalg.cg import CGResult, Preconditioner, conjugate_gradients
from infdim_bayes.linalg.solvers.tolerance import SolveTolerance, solve_tolerance

MAX_CG_ITERATIONS = 200
"""For one Newton step. It is a guard on time, and on the memory of two vectors for each iteration."""


@dataclass
class NewtonSystem:
    """The system (I + `tempering` H) step = -gradient, where H is the whitened Hessian of the misfit.

    Attributes:
        rule: No solve is more accurate than this stopping rule needs.
        preconditioner: It learns from each solve, and carries over from point to point.
        tempering: The factor on the misfit, which a search from the prior mean raises to 1.
    """

    rule: StoppingRule
    preconditioner: Preconditioner
    tempering: float = 1.0

    def raise_tempering(self, tempering: float) -> None:
        """Raise the factor on the misfit to this value, but not beyond 1."""
        tempering = min(tempering, 1.0)
        if tempering > self.tempering:
            self.preconditioner = self.preconditioner.scaled(tempering / self.tempering)
            self.tempering = tempering

    def product(self, here: Evaluation, block: Block, kind: Curvature) -> Block:
        """Apply the system's matrix, with that kind of Hessian at this point."""
        return block + self.tempering * here.curvature(here.posterior.prior.mass(block), kind)

    def inverse_at(self, here: Evaluation, known: Preconditioner) -> Preconditioner:
        """Return a preconditioner for the system's matrix, given one for I + `tempering` H."""
        return known

    def keep(self, preconditioner: Preconditioner) -> None:
        """Keep for later points what the preconditioner of a solve knows."""
        self.preconditioner = preconditioner

    def patience(self, here: Evaluation) -> float:
        """Return the iterations after which a solve gives up, and starts again with the whole Jacobian."""
        return _products_for_a_jacobian(here)

    def decrement(self, point: Evaluation) -> float:
        """Estimate the Newton decrement, with the preconditioner in the place of the inverse Hessian."""
        gradient, inverse = point.gradient, self.inverse_at(point, self.preconditioner)
        return float(np.sqrt(abs(inverse(gradient).pair(inverse.mass(gradient)).item())))

    def _solve_error(self, accuracy: float, largest: float = 0.0) -> float:
        """Return the relative error that the solves in a Hessian product may have, for that relative accuracy.

        The root of the `largest` eigenvalue magnifies their errors. The gradient at the prior mean stands in for it.
        """
        return 0.3 * accuracy / float(np.sqrt(max(self.rule.reference_gradient, largest, 1e4)))

    def rough_products(self) -> AbstractContextManager[SolveTolerance]:
        """Return the context in which Hessian products have three digits."""
        return solve_tolerance(self._solve_error(1e-3), may_round=True)

    def second_order_correction(self, here: Evaluation, trial: Evaluation) -> Block:
        """Return the offset that cancels the model's nonlinearity between two points, to follow a curved valley."""
        return self.solve(here, self.tempering * here.nonlinearity_gradient(trial), "search", 1e-4).solution

    def solve(self, here: Evaluation, gradient: Block, kind: Curvature, forcing: float) -> CGResult:
        """Solve to the relative residual `forcing`, with that `kind` of Hessian at this point.

        Once CG has cost as much as the whole Jacobian would, the exact Gauss-Newton Hessian becomes the preconditioner.
        """
        prior, floor, energy_floor = (
            here.posterior.prior,
            self.rule.max_gradient / 4,
            self.rule.max_distance / 2,
        )
        size = prior.norm(gradient)

        def hessian(rtol: float, block: Block) -> Block:
            with solve_tolerance(rtol, may_round=True):
                return self.product(here, block, kind)

        def iterate(preconditioner: Preconditioner, rtol: float, limit: int) -> CGResult:
            return conjugate_gradients(
                partial(hessian, rtol),
                -gradient,
                self.inverse_at(here, preconditioner),
                goal=forcing * size,
                floor=floor,
                limit=limit,
                energy_floor=energy_floor,
            )

        # Near the end, the stopping rule asks for less than the forcing term does.
        needed = max(forcing, min(0.1, min(floor, energy_floor) / (size or 1.0)))
        limit = np.floor(self.patience(here))
        result = iterate(self.preconditioner, self._solve_error(needed), int(min(limit, MAX_CG_ITERATIONS)))
        if result.iterations >= limit and result.residual_norm > min(floor, energy_floor):
            factor = np.sqrt(self.tempering) * gauss_newton_factor(here, "search", 0.1)
            exact = Preconditioner.of(factor, prior.mass)
            again = iterate(exact, self._solve_error(needed, exact.largest), MAX_CG_ITERATIONS)
            result = replace(again, iterations=result.iterations + again.iterations)
        self.keep(result.preconditioner)
        return result


def _products_for_a_jacobian(here: Evaluation) -> float:
    """Return how many Hessian products cost as much as the whole Jacobian, or infinity if that would not fit."""
    whole = WholeHessian.at(here, "search")
    by_rows = max(whole.preconditioner_cost, 10) if whole else np.inf
    if not data_space_fits(here.posterior):
        return by_rows
    forward = here.posterior.forward
    speedup = forward.costs.block_speedup * forward.costs.solve_speedup
    return min(by_rows, max(forward.size // (forward.costs.gauss_newton_product * speedup), 10 // speedup, 1))
