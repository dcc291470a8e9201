"""Backtracking by Armijo's rule, which goes on past failed solves and down to the rounding of the cost."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from infdim_bayes.core.posterior import Evaluation
from infdim_bayes.errors import SolveError
from infdim_bayes.linalg.blocks import Block

MAX_TRIALS = 25
"""Each trial at least halves the step, so the last is below 1e-7 of the first."""
MAX_CORRECTIONS = 4
"""The most second-order corrections of one trial. Each costs a forward solve and a few CG iterations."""
SUFFICIENT_DECREASE = 1e-4
"""Armijo's constant, at its textbook value."""
ROUNDING = 1e-9
"""Relative changes of the cost below this may be the rounding of PDE solves. The gradient then judges a step."""


@dataclass(frozen=True)
class Proposal:
    """A step from a point, with all that the line search needs to judge it.

    Attributes:
        step: The change of the whitened coordinate at the length 1.
        slope: The derivative of the tempered cost along the step.
        gradient_size: A measure of the gradient. Where the cost's change is within its noise, this must fall instead.
        correction: For a rejected trial, gives the offset from the straight line that cancels the model's nonlinearity.
        cg_iterations: Those that the step took, for the history.
        kind: The Hessian on which the step rests, for the history.
    """

    step: Block
    slope: float
    gradient_size: Callable[[Evaluation], float]
    correction: Callable[[Evaluation], Block] | None = None
    cg_iterations: int = 0
    kind: str = ""


def tempered_cost(point: Evaluation, tempering: float) -> float:
    """Return the cost with this factor on the misfit, and with the point's smoothing of any total variation."""
    return point.prior_cost + point.smoothing_cost + tempering * point.misfit


def line_search(
    here: Evaluation, proposal: Proposal, tempering: float, noise: float
) -> tuple[Evaluation, float]:
    """Return an open evaluation that meets Armijo's rule for the tempered cost, and the length that reached it.

    The cost without the tempering does not rise either.

    Args:
        here: The point from which the step starts. It may be closed, unless the proposal has a correction.
        proposal: The step.
        tempering: The factor on the misfit.
        noise: Changes of the cost up to this size are known to mean nothing.

    Raises:
        SolveError: If no length will do.
    """
    length, slope, noise = 1.0, proposal.slope, max(noise, ROUNDING * (1 + abs(here.cost)))
    reason = "rounding errors allow no smaller gradient"
    for attempt in range(MAX_TRIALS):
        is_tiny = -length * slope <= tempering * noise
        if is_tiny and attempt > 1:
            break
        trial = None
        try:
            trial = here.posterior.at(here.whitened + length * proposal.step, here)
            if not is_tiny:
                trial = _corrected(here, trial, proposal, length, tempering)
            rise = tempered_cost(trial, tempering) - tempered_cost(here, tempering)
            is_no_worse = tempered_cost(trial, 1.0) <= tempered_cost(here, 1.0) + noise
            if is_no_worse and (is_tiny or rise <= SUFFICIENT_DECREASE * length * slope):
                _ = trial.gradient_norm  # a gradient that is not finite rejects the step
                if not is_tiny or proposal.gradient_size(trial) < 0.9 * proposal.gradient_size(here):
                    return trial, length
            elif not is_tiny:
                reason = (
                    "no step lowers the cost, so the model or the likelihood has a jump, a kink or coarse rounding "
                    "here, or its gradient is wrong, which check_derivatives tells"
                )
            # The next length is the minimum of the parabola through the two costs, within safe bounds.
            curvature = 2 * (rise - length * slope)
            length *= float(np.clip(-length * slope / curvature, 0.2, 0.5)) if curvature > 0 else 0.5
        except SolveError as error:
            reason = f"the model failed on the trial steps ({error})"
            length *= 0.25
        if trial is not None:
            trial.close()
    raise SolveError(reason)


def _corrected(
    here: Evaluation, trial: Evaluation, proposal: Proposal, length: float, tempering: float
) -> Evaluation:
    """Apply second-order corrections to a trial, until it meets Armijo's rule or they stop helping."""
    bound = tempered_cost(here, tempering) + SUFFICIENT_DECREASE * length * proposal.slope
    for _ in range(MAX_CORRECTIONS):
        excess = tempered_cost(trial, tempering) - bound
        if proposal.correction is None or excess <= 0:
            break
        with trial:
            offset = proposal.correction(trial)
        trial = here.posterior.at(here.whitened + length * proposal.step + offset, trial)
        if tempered_cost(trial, tempering) - bound > 0.9 * excess:
            break
    return trial
