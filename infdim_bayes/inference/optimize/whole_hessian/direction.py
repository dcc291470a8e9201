"""L-BFGS that starts from the inverse of the whole Gauss-Newton Hessian, where the model offers that.

The Hessian takes care of the eigenvalues' spread, and the remembered steps of what it lacks: the rows that were left
out, the model's second derivatives, and the way gone since it was formed.
"""

from dataclasses import replace

import numpy as np

from infdim_bayes.core.posterior import Evaluation
from infdim_bayes.inference.optimize.directions import LBFGS
from infdim_bayes.inference.optimize.line_search import Proposal
from infdim_bayes.inference.optimize.newton_system import NewtonSystem
from infdim_bayes.inference.optimize.whole_hessian.factors import DampedInverses
from infdim_bayes.inference.optimize.whole_hessian.route import WholeHessian
from infdim_bayes.inference.restart.checkpoint import State
from infdim_bayes.linalg.blocks import Block
from infdim_bayes.linalg.lbfgs import LBFGSMemory

FIRST_GAIN = 0.7
"""The first step is damped until it promises only this share of the undamped step's gain (Hanke 1997)."""
DAMPING_RATIO = 4.0
"""The factor by which the damping changes after a step that went well or badly."""
GOOD, POOR = 0.4, 0.1
"""A step went well or badly if the curvature that was assumed is above or below this share of the one that it met."""
LEAST_AGE = 5
"""The fewest steps that one Hessian serves."""
STEPS_FOR_A_PRODUCT = 1.5
"""A product takes three solves for each source, and a step takes two."""
AFFORDABLE = 60
"""A Hessian that costs no more products than this is formed at the start. Plain L-BFGS hardly ever needs fewer."""


class WholeHessianLBFGS(LBFGS):
    """L-BFGS whose initial inverse Hessian is (mu I + H)^-1, with Levenberg and Marquardt's damping mu >= 1.

    Far from the minimum, an undamped step would fit its own linearisation error with a rough field, and may end in
    another valley. So mu starts high. It falls to 1 while H explains the curvature that the steps meet, and rises
    again as H goes stale, which shows first in the directions that it takes to be soft.

    The numbers here are empirical. After a change, compare the counts of gradients on the seismic problems.
    """

    def __init__(self, system: NewtonSystem, state: State) -> None:
        super().__init__(system, state)
        self._damping: float | None = state.get("damping")  # None as long as there is no Hessian
        self._is_own: bool = state.get("is_own", False)  # whether it is that of this problem's data
        self._age: int = state.get("age", 0)  # the steps since it was formed
        self._gain: float = state.get("gain", 0.0)  # what they have taken off the cost
        self._price: float | None = None  # that of a Hessian, in products
        self._inverses: DampedInverses | None = None

    def state(self) -> State:
        own = {"damping": self._damping, "is_own": self._is_own, "age": self._age, "gain": self._gain}
        return super().state() | (own if self._damping else {})

    @property
    def hessian_factor(self) -> Block | None:
        return self.system.preconditioner.factor if self._damping else None

    def inherit(self, here: Evaluation, *, is_same_problem: bool) -> None:
        if here.linearization.jacobian_rows():
            self._damping, self._is_own = (
                self._first_damping(here) if is_same_problem else 1.0,
                is_same_problem,
            )

    def propose(self, here: Evaluation, iteration: int) -> Proposal:
        if self._is_due(here, iteration) and (whole := WholeHessian.at(here, "search")):
            self._adopt(here, whole.preconditioner_factor())
        if self._damping is None:
            return super().propose(here, iteration)
        return replace(super().propose(here, iteration), kind="whole")

    def _is_due(self, here: Evaluation, iteration: int) -> bool:
        """Return whether a new Hessian is likely to save more steps than it costs.

        Each serves at least as long as all before it together. Near the minimum it changes little, and a renewal
        forgets what the steps have learnt of the model's second derivatives.
        """
        if self._price is None:
            whole = WholeHessian.at(here, "search")
            self._price = whole.preconditioner_cost if whole else np.inf
        if not self._is_own:
            return self._price <= min(2 * self.steps_left, AFFORDABLE + 4 * iteration)
        steps = STEPS_FOR_A_PRODUCT * self._price
        is_stale = self._age >= max(steps, LEAST_AGE, iteration - self._age) and self._gain > 1
        return is_stale and steps <= self.steps_left

    def _adopt(self, here: Evaluation, factor: Block) -> None:
        """Go on with the Hessian F F*."""
        self._inverses = DampedInverses(factor, here.posterior)
        self.system.preconditioner = self._inverses.times_damping(1.0)
        self._damping = self._first_damping(here)
        self._memory, self._is_own, self._age, self._gain = None, True, 0, 0.0

    def _first_damping(self, here: Evaluation) -> float:
        """Return the greatest damping at which a step promises `FIRST_GAIN`, or 1 near the minimum."""
        prior, gradient = here.posterior.prior, here.gradient
        undamped = self.system.preconditioner(gradient)
        if prior.norm(undamped) < 1:
            return 1.0
        damping, most = 1.0, undamped.pair(prior.mass(gradient)).item()
        while True:
            trial = DAMPING_RATIO**2 * damping
            step = self._damped(here, trial, gradient)
            gain = step.pair(prior.mass(gradient + (trial - 1) * step)).item()
            if not gain > FIRST_GAIN * most:
                return damping
            damping = trial

    def _damped(self, here: Evaluation, damping: float, block: Block) -> Block:
        """Apply (`damping` I + H)^-1."""
        if damping == 1:
            return self.system.preconditioner(block)
        self._inverses = self._inverses or DampedInverses(self.system.preconditioner.factor, here.posterior)
        return self._inverses.times_damping(damping)(block) * (1 / damping)

    def _guess(self, here: Evaluation, block: Block) -> Block:
        return self._damped(here, self._damping, block) if self._damping else super()._guess(here, block)

    def _empty_memory(self, here: Evaluation) -> LBFGSMemory:
        memory = super()._empty_memory(here)
        return memory if self._damping is None else replace(memory, scale=min(memory.scale, 1.0))

    def learn(self, before: Evaluation, after: Evaluation, proposal: Proposal, length: float) -> None:
        super().learn(before, after, proposal, length)
        if self._damping is None or self._memory is None:
            return
        self._age, self._gain = self._age + 1, self._gain + before.cost - after.cost
        self._memory = replace(self._memory, scale=min(self._memory.scale, 1.0))
        if length < 1 or self._memory.scale < POOR:
            self._damping *= DAMPING_RATIO
        elif self._memory.scale > GOOD:
            self._damping = max(self._damping / DAMPING_RATIO, 1.0)
