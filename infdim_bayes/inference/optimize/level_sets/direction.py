"""Newton's method for the cost of a level set, whose steps bend it both ways."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from infdim_bayes.core.posterior import Curvature, Evaluation
from infdim_bayes.inference.optimize.directions import NewtonCG
from infdim_bayes.inference.optimize.level_sets.cost import InterfaceEvaluation
from infdim_bayes.inference.optimize.line_search import Proposal, tempered_cost
from infdim_bayes.inference.optimize.newton_system import NewtonSystem
from infdim_bayes.inference.optimize.primal_dual.direction import PrimalDualNewton
from infdim_bayes.inference.optimize.primal_dual.system import PrimalDualSystem
from infdim_bayes.inference.restart.checkpoint import State
from infdim_bayes.linalg.blocks import Block
from infdim_bayes.linalg.cg import CGResult

LEAST_RAISED_DAMPING = 0.03
"""Damping that must rise goes to this at least."""
SMALL_GAIN, TINY_GAIN = 0.1, 1e-3
"""After a step that gains fewer nats than the first, the search is in its end game, and uses the model's own second
derivatives too. Costly ones wait for the second."""
SIDE_STEP = 3.0
"""In the end game, a step goes so many times its own length along negative curvature, to leave a saddle fast."""


@dataclass
class _DampedSystem(NewtonSystem):
    """A system that raises its `damping` until its matrix is positive along the way that CG takes.

    Attributes:
        gain: What the last step took off the cost.
    """

    damping: float = 1.0
    gain: float = np.inf

    def raise_damping(self) -> None:
        self.damping = float(np.clip(2.5 * self.damping, LEAST_RAISED_DAMPING, 1.0))

    def solve(self, here: Evaluation, gradient: Block, kind: Curvature, forcing: float) -> CGResult:
        assert isinstance(here, InterfaceEvaluation)
        count, downhill, prior = 0, None, here.posterior.prior
        while True:
            here.damping, here.is_damped_in_full = self.damping, True
            result = super().solve(here, gradient, kind, forcing)
            here.is_damped_in_full, count = False, count + result.iterations
            if result.negative_curvature is None or self.damping == 1:
                break
            downhill = result.negative_curvature
            self.raise_damping()
        step = result.solution
        if downhill is not None and self.gain < SMALL_GAIN:
            tilt = gradient.pair(prior.mass(downhill)).item()
            step = step - np.copysign(SIDE_STEP * prior.norm(step) / prior.norm(downhill), tilt) * downhill
        return replace(result, solution=step, iterations=count)

    def second_order_correction(self, here: Evaluation, trial: Evaluation) -> Block:
        return (
            super().solve(here, self.tempering * here.nonlinearity_gradient(trial), "search", 0.03).solution
        )


class InterfaceNewton(NewtonCG):
    """Newton steps for a level set, damped in the manner of Levenberg and Marquardt.

    With precise data, the residual after a step is mostly that step's own nonlinearity, and would weight the bends
    wrongly. So the weights are the residual that the step aimed at, as in sequential quadratic programming.
    """

    system: _DampedSystem
    max_iterations = 500
    chance_length = 1e-4  # short steps are usual here, and narrow interfaces would pass for noise

    def __init__(self, system: NewtonSystem, state: State) -> None:
        own = state.get("damping", 1.0), state.get("gain", np.inf)
        super().__init__(_DampedSystem(system.rule, system.preconditioner, system.tempering, *own), state)
        self._multipliers: Any = state.get("multipliers")

    def state(self) -> State:
        return super().state() | {
            "damping": self.system.damping,
            "gain": self.system.gain,
            "multipliers": self._multipliers,
        }

    def propose(self, here: Evaluation, iteration: int) -> Proposal | None:
        assert isinstance(here, InterfaceEvaluation)
        here.multipliers, known = self._multipliers, self.system.preconditioner
        # The bends move with the interfaces, so what earlier solves have learned of them is soon wrong.
        self.system.preconditioner = replace(known, updates=known.updates[-1:])
        self._is_near = self.system.tempering == 1 and self.system.gain < SMALL_GAIN
        if proposal := super().propose(here, iteration if self.system.gain < TINY_GAIN else 0):
            self._aim = here.multipliers_after(proposal.step)
        return proposal

    def learn(self, before: Evaluation, after: Evaluation, proposal: Proposal, length: float) -> None:
        system, old = self.system, self._multipliers
        system.gain = tempered_cost(before, system.tempering) - tempered_cost(after, system.tempering)
        if length < 1:
            system.raise_damping()
        elif system.gain > -proposal.slope / 4:
            system.damping /= 4 if system.gain < SMALL_GAIN else 2
        self._multipliers = self._aim if old is None else old + length * (self._aim - old)
        super().learn(before, after, proposal, length)

    def forget_curvature(self) -> None:
        super().forget_curvature()
        self.system.gain = np.inf


class _DampedPrimalDualSystem(PrimalDualSystem, _DampedSystem):
    pass


class PrimalDualInterfaceNewton(PrimalDualNewton, InterfaceNewton):
    """Newton steps for a parameter that has a level set in one part, and a total variation in another."""

    system: _DampedPrimalDualSystem
    system_type = _DampedPrimalDualSystem
