"""Search directions in the prior's metric: inexact Newton-CG, and limited-memory BFGS.

Both are as in Nocedal and Wright, Numerical Optimization (2006), chapter 7. The line search is not theirs to choose.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import ClassVar

import numpy as np

from infdim_bayes.core.posterior import Evaluation
from infdim_bayes.inference.optimize.line_search import Proposal, tempered_cost
from infdim_bayes.inference.optimize.newton_system import NewtonSystem
from infdim_bayes.inference.restart.checkpoint import State
from infdim_bayes.linalg.blocks import Block
from infdim_bayes.linalg.lbfgs import LBFGSMemory


class Direction(ABC):
    """A rule for the next step, which learns from the steps that were taken.

    Args:
        state: What `state` gave in an earlier run. It is empty for a new search.

    Attributes:
        steps_left: The most steps that the search will still take, if it was told when to stop.
    """

    name: ClassVar[str]
    max_iterations: ClassVar[int]
    """The default for the option of that name."""

    def __init__(self, system: NewtonSystem, state: State) -> None:
        self.system, self.steps_left = system, np.inf

    @abstractmethod
    def state(self) -> State:
        """Return what a checkpoint must keep. The keys are part of the stored format."""

    def restore(self, here: Evaluation) -> None:  # noqa: B027
        """Take note of the point at which a search resumes from its `state`."""

    def inherit(self, here: Evaluation, *, is_same_problem: bool) -> None:  # noqa: B027
        """Take note that the system's preconditioner is the Hessian of an earlier result."""

    @property
    def hessian_factor(self) -> Block | None:
        """F with F F* near the misfit's whitened Hessian, if that is worth handing on to a later search."""
        return None

    def first_tempering(self, here: Evaluation) -> float:
        """Return the factor on the misfit with which a search from this point begins, if it has no warm start."""
        return 1.0

    def decrement(self, point: Evaluation) -> float:
        """Estimate the Newton decrement without a solve."""
        return self.system.decrement(point)

    @abstractmethod
    def propose(self, here: Evaluation, iteration: int) -> Proposal | None:
        """Return the next step, or None if computing it has shown that this point is stationary."""

    @abstractmethod
    def learn(self, before: Evaluation, after: Evaluation, proposal: Proposal, length: float) -> None:
        """Take note that the line search has accepted the step with this length."""

    @abstractmethod
    def recover(self, here: Evaluation, proposal: Proposal) -> Proposal | None:
        """After a failed line search, return None if another attempt may succeed, and otherwise the Newton step."""

    def forget_curvature(self) -> None:  # noqa: B027
        """Take note that the search has left a saddle, so that it is no longer near a minimum."""


class NewtonCG(Direction):
    """Inexact Newton steps, with continuation in the misfit.

    From the prior mean, the cost is beta w Phi + |z|^2 / 2, with beta rising to 1. Precise data make the cost a narrow
    curved valley. Undamped steps would reach it far from the minimum, having fitted their own linearisation error with
    a rough field, and would then creep along it.

    The numbers in this class are empirical. After a change, compare the counts of solves on the reference problems.
    """

    name, max_iterations = "Newton", 200
    chance_length: ClassVar[float] = 0.02
    """A shorter step may have been accepted by chance, so the cost's noise is then measured."""

    def __init__(self, system: NewtonSystem, state: State) -> None:
        super().__init__(system, state)
        # Gauss-Newton is the safer model while the cost falls fast, and Newton the faster one near the minimum.
        self._is_near: bool = state.get("is_near", system.preconditioner.factor.width > 0)
        self._is_quadratic: bool = state.get("is_quadratic", False)
        self._needs_corrections: bool = state.get("is_curved", False)

    def state(self) -> State:
        return {
            "is_near": self._is_near,
            "is_quadratic": self._is_quadratic,
            "is_curved": self._needs_corrections,
        }

    def first_tempering(self, here: Evaluation) -> float:
        return _balanced_tempering(here)

    def propose(self, here: Evaluation, iteration: int) -> Proposal | None:
        system, rule = self.system, self.system.rule
        step, slope, cg_iterations, is_full = self._newton_step(here, iteration)
        if (
            system.tempering == 1
            and here.gradient_norm <= rule.max_gradient
            and -slope <= rule.max_distance**2
        ):
            return None
        correction = partial(system.second_order_correction, here) if self._needs_corrections else None
        kind = "full" if is_full else "gauss_newton"
        return Proposal(step, slope, system.decrement, correction, cg_iterations, kind)

    def _newton_step(self, here: Evaluation, iteration: int) -> tuple[Block, float, int, bool]:
        """Return a step, the tempered cost's slope along it, the CG iterations, and whether the Hessian was full."""
        system, prior = self.system, here.posterior.prior
        is_full = self._is_near and (here.posterior.forward.costs.has_cheap_hessian or iteration >= 20)
        forcing = 1e-8 if self._is_quadratic else 0.1 * min(1.0, np.sqrt(system.rule.relative_gradient(here)))
        cg_iterations, negative_curvature = 0, None
        while True:
            gradient = here.prior_gradient + system.tempering * (here.gradient - here.prior_gradient)
            is_tempered = system.tempering < 1
            result = system.solve(
                here, gradient if is_tempered else here.gradient, "full" if is_full else "search", forcing
            )
            cg_iterations += result.iterations
            step, dual = result.solution, prior.mass(result.solution)
            slope, true_slope = gradient.pair(dual).item(), here.gradient.pair(dual).item()
            if is_full and result.negative_curvature:
                is_full, negative_curvature = False, result.negative_curvature
            elif is_tempered and (true_slope >= 0 or -slope < 0.01 * tempered_cost(here, system.tempering)):
                system.raise_tempering(10 * system.tempering)  # the tempered cost has nothing more to give
            else:
                break
        if negative_curvature and here.gradient_norm < 3:
            # Near a saddle Gauss-Newton crawls, so go one prior standard deviation down its side as well.
            tilt = gradient.pair(prior.mass(negative_curvature)).item()
            scale = -np.copysign(1 / prior.norm(negative_curvature), tilt)
            step, slope = step + scale * negative_curvature, slope + scale * tilt
        return step, slope, cg_iterations, is_full

    def learn(self, before: Evaluation, after: Evaluation, proposal: Proposal, length: float) -> None:
        system, slope = self.system, proposal.slope
        if length < self.chance_length and system.tempering == 1 and system.rule.noise is None:
            system.rule.update_noise(after, proposal.step, slope)
        cost = tempered_cost(before, system.tempering)
        drop = cost - tempered_cost(after, system.tempering)
        self._needs_corrections |= length < 1
        self._is_quadratic = length == 1 and abs(2 * drop + slope) < -1e-8 * slope
        self._is_near = system.tempering == 1 and length == 1 and drop < 0.1 * abs(cost)
        if self._is_quadratic:
            system.raise_tempering(1.0)
        elif length == 1 and drop < 0.2 * abs(cost):
            system.raise_tempering(max(_balanced_tempering(after), 10 * system.tempering))
        else:
            system.raise_tempering(_balanced_tempering(after))

    def recover(self, here: Evaluation, proposal: Proposal) -> Proposal | None:
        if self.system.tempering == 1:
            return proposal
        self.system.raise_tempering(1.0)
        return None

    def forget_curvature(self) -> None:
        self._is_near = self._is_quadratic = False


def _balanced_tempering(here: Evaluation) -> float:
    """Return the factor at which the misfit pulls about as hard as the prior."""
    pull = 30 + 0.3 * here.prior_cost
    return pull / max(here.misfit, pull)


class LBFGS(Direction):
    """Limited-memory BFGS. Its initial inverse Hessian is the prior's covariance, or that of a warm start."""

    name, max_iterations = "L-BFGS", 2000

    def __init__(self, system: NewtonSystem, state: State) -> None:
        super().__init__(system, state)
        self._memory: LBFGSMemory | None = state.get("secants")

    def state(self) -> State:
        return {"secants": self._memory}

    def decrement(self, point: Evaluation) -> float:
        """Estimate the Newton decrement. The initial inverse Hessian is not scaled, which errs on the safe side."""
        if self._memory is None:
            return super().decrement(point)
        guess, gradient = self.system.preconditioner, point.gradient
        step = replace(self._memory, scale=1.0).solve(gradient, guess, guess.mass)
        return float(np.sqrt(abs(step.pair(guess.mass(gradient)).item())))

    def propose(self, here: Evaluation, iteration: int) -> Proposal:
        mass = here.posterior.prior.mass
        self._memory = self._memory or self._empty_memory(here)
        step = self._memory.solve(-here.gradient, partial(self._guess, here), mass)
        dual = mass(step)
        return Proposal(step, here.gradient.pair(dual).item(), _slope_size(dual), kind="lbfgs")

    def _guess(self, here: Evaluation, block: Block) -> Block:
        """Apply the initial inverse Hessian, without its scale."""
        guess = self.system.preconditioner
        return guess(block) if guess.factor.width or guess.updates else here.posterior.prior.balanced(block)

    def _empty_memory(self, here: Evaluation) -> LBFGSMemory:
        """Return a memory whose scale gives the Gauss-Newton step along the first direction."""
        direction, nothing = self._guess(here, here.gradient), here.whitened.space.zeros(0)
        dual = here.posterior.prior.mass(direction)
        curvature = (direction + here.curvature(dual, "search")).pair(dual).item()
        return LBFGSMemory(nothing, nothing, here.gradient.pair(dual).item() / curvature)

    def learn(self, before: Evaluation, after: Evaluation, proposal: Proposal, length: float) -> None:
        assert self._memory is not None
        guess, change = partial(self._guess, after), after.gradient - before.gradient
        self._memory = self._memory.updated(length * proposal.step, change, guess, after.posterior.prior.mass)

    def recover(self, here: Evaluation, proposal: Proposal) -> Proposal | None:
        memory, self._memory = self._memory, None
        if memory is not None and memory.steps.width:
            return None
        # Along the gradient alone, a precise datum would hide how far off the other directions are.
        step = self.system.solve(here, here.gradient, "search", 0.1).solution
        return replace(proposal, step=step, slope=here.gradient.pair(here.posterior.prior.mass(step)).item())


def _slope_size(dual: Block) -> Callable[[Evaluation], float]:
    return lambda point: abs(point.gradient.pair(dual).item())
