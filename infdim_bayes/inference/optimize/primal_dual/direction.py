"""The primal-dual Newton method of Chan, Golub and Mulet (1999), with a continuation in its smoothing.

The flux g / sqrt(|g|^2 + e^2) of each slope g is an unknown of its own, the dual p. Newton's method for
p sqrt(|g|^2 + e^2) = g converges from far away even for a tiny e, where that for the cost alone does not. The duals are
eliminated point by point. As in Hintermüller and Stadler (2006), they are projected onto the unit ball and the matrix
is made symmetric, so each step is one of descent for the smoothed cost.
"""

from dataclasses import replace
from typing import ClassVar

import numpy as np

from infdim_bayes.core.posterior import Evaluation
from infdim_bayes.inference.optimize.directions import NewtonCG
from infdim_bayes.inference.optimize.line_search import Proposal
from infdim_bayes.inference.optimize.newton_system import NewtonSystem
from infdim_bayes.inference.optimize.primal_dual.system import PrimalDualSystem
from infdim_bayes.inference.restart.checkpoint import State
from infdim_bayes.linalg.random import Stream

FASTEST_FALL = 0.1
"""One step lowers the smoothing by this factor at most."""
DECREMENTS = 2.5
"""The smoothing follows this multiple of the last step's squared Newton decrement. It was tuned on
benchmarks/total_variation.py: less saves steps on coarse meshes, and leads to shortened ones on fine meshes."""
LEAST_RTOL = 1e-8
"""The smoothing stays above this fraction of the prior's cost, so that a line search can tell it from rounding."""
MAX_STALLS = 5
"""Rounding is taken to hide the rest of the way after so many steps that have not halved the least squared decrement.
It was chosen by judgement."""


class PrimalDualNewton(NewtonCG):
    """Inexact Newton steps for a prior with a total variation. The tempering is that of the misfit alone.

    While the smoothing is above its final value, it is kept so low that the gradient is above its tolerance. So the
    search cannot stop before the end of the continuation.
    """

    name = "primal-dual Newton"
    system: PrimalDualSystem
    system_type: ClassVar[type[PrimalDualSystem]] = PrimalDualSystem

    def __init__(self, system: NewtonSystem, state: State) -> None:
        super().__init__(system, state)
        self.system = self.system_type(self.system, state.get("wasted", 0))
        self._smoothing: float | None = state.get("smoothing")
        self._length: float = state.get("length", 0.0)  # of the step since the last linearisation
        self._decrements: list[float] = state.get("decrements", [])  # their squares, at the final smoothing
        self._stored_path = state.get("path", [])

    def state(self) -> State:
        return super().state() | {
            "wasted": self.system.wasted,
            "smoothing": self._smoothing,
            "length": self._length,
            "decrements": self._decrements,
            "path": self.system.path,
        }

    def restore(self, here: Evaluation) -> None:
        for point in self._stored_path:
            self.system.move_to(here.posterior.prior, *point)
        here.smooth(self._smoothing or here.smoothing)

    def propose(self, here: Evaluation, iteration: int) -> Proposal | None:
        self._lower(here, self._smoothing or _first_smoothing(here))
        self.system.move_to(here.posterior.prior, here.parameter, here.smoothing, self._length)
        self._length, proposal = 0.0, super().propose(here, iteration)
        earlier, recent = self._decrements[:-MAX_STALLS], self._decrements[-MAX_STALLS:]
        if proposal is None or (earlier and min(recent) > min(earlier) / 2):
            return proposal
        # A good step may raise the gradient, as slopes pass their kinks. So that cannot judge one within rounding.
        return replace(proposal, gradient_size=lambda point: float(point is here))

    def learn(self, before: Evaluation, after: Evaluation, proposal: Proposal, length: float) -> None:
        super().learn(before, after, proposal, length)
        self._length = length
        if before.smoothing <= self._final(before):
            self._decrements.append(-proposal.slope)
        fall = np.clip(-DECREMENTS * proposal.slope / after.smoothing, FASTEST_FALL, 1.0)
        self._lower(after, after.smoothing * (fall if self.system.tempering == 1 else 1.0))

    def recover(self, here: Evaluation, proposal: Proposal) -> Proposal | None:
        if super().recover(here, proposal) is None:
            return None
        if here.smoothing <= self._final(here):
            return proposal
        self._lower(here, FASTEST_FALL * here.smoothing)
        return None

    def _final(self, here: Evaluation) -> float:
        """Return the largest smoothing that may be left. At its minimum the exact cost exceeds its own by 0.3 of it."""
        return max(self.system.rule.rtol, LEAST_RTOL) * (1 + here.prior_cost)

    def _lower(self, here: Evaluation, smoothing: float) -> None:
        """Give the evaluation this smoothing, but not much less than the final one, and less if it is stationary."""
        final = self._final(here)
        if self._smoothing is not None and self._smoothing <= final:
            here.smooth(self._smoothing)
        else:
            here.smooth(float(max(smoothing, final / 2)))
        while here.smoothing > final and here.gradient_norm <= self.system.rule.max_gradient:
            here.smooth(max(FASTEST_FALL * here.smoothing, final / 2))
        self._smoothing = here.smoothing


def _first_smoothing(here: Evaluation) -> float:
    """Return the penalty of a draw of the Gaussian, or a tenth of the cost if that leaves less to be gained."""
    prior = here.posterior.prior
    rough = here.posterior.penalty(prior.fluctuations(Stream.SMOOTHING.key(), range(1))).item()
    return min(rough, 0.1 * (here.prior_cost + abs(here.misfit)))
