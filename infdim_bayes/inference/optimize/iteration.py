"""The iteration of a search for the MAP point: its start, its steps and stages, and its result."""

from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, Self

import numpy as np

from infdim_bayes.core.posterior import Evaluation, Posterior
from infdim_bayes.errors import SolveError
from infdim_bayes.inference.optimize.directions import Direction
from infdim_bayes.inference.optimize.level_sets.cost import mixing_cost
from infdim_bayes.inference.optimize.level_sets.narrowing import (
    RATIO,
    WARM_WIDTH,
    Stage,
    first_guess,
    is_settled,
    relative_width,
)
from infdim_bayes.inference.optimize.line_search import line_search
from infdim_bayes.inference.optimize.map_result import Iterate, MapResult, map_of
from infdim_bayes.inference.optimize.newton_system import NewtonSystem
from infdim_bayes.inference.optimize.stationary import leave_plateau, step_off_saddle
from infdim_bayes.inference.optimize.stopping import StoppingRule
from infdim_bayes.inference.optimize.warm_start import materials_of, warm_start
from infdim_bayes.inference.restart.checkpoint import Checkpointer, State
from infdim_bayes.inference.results import Start
from infdim_bayes.linalg.blocks import Block
from infdim_bayes.linalg.cg import Preconditioner
from infdim_bayes.linalg.random import Stream
from infdim_bayes.linalg.solvers.tolerance import full_precision, is_precision_full
from infdim_bayes.runtime.progress import Progress, decades

REFINEMENT_CHANGE = 0.05
"""If a finer mesh changes the cost of a minimum by less than this fraction, it is taken to be a minimum still, and the
search for a saddle is left out. The figure was chosen by judgement."""
NEARLY_THERE = 1e-3
"""From a start with a relative gradient below this, a level set's steps are not widened first."""
SINGLE_NOISE = 5e-6
"""A change of the cost means nothing in single precision, if relative errors of this size in the data explain it."""
STALLED = 0.01
"""Steps that promise less than this share of that noise are taken in full precision. Above it, slopes judge them."""


class Search:
    """One search. Until a step has had to be shortened, only one evaluation and its factorisation are open.

    A model that rounds to single precision does so until that hides the way. The search then goes on in full precision,
    in which alone it can converge.
    """

    def __init__(self, here: Evaluation, direction: Direction, history: list[Iterate], stage: Stage) -> None:
        self.here, self.direction, self.history, self.stage = here, direction, history, stage
        self.system, self.rule = direction.system, direction.system.rule
        self.rtol_met: float | None = None  # that of a search which has converged at this very point
        self.is_rounded = here.posterior.forward.is_rounded and not is_precision_full()
        self.coarse_cost: float | None = (
            None  # that of the minimum on a coarser mesh, from which this search started
        )

    @classmethod
    def begin(cls, posterior: Posterior, start: Start | Block, rtol: float, kind: type[Direction]) -> Self:
        """Return a new search, which keeps all that an earlier result knows."""
        space, earlier = posterior.prior.space, map_of(start)
        guess, factor = (
            (first_guess(posterior), space.zeros(0)) if start is None else warm_start(posterior, start)
        )
        is_cold = start is None or isinstance(start, Block)
        stage = Stage.first(posterior)
        reference = None if start is None else _gradient_at_mean(stage, earlier)
        if not is_cold:
            stage = stage.beginning_at(guess)
            stage = stage.at_width(_warm_width(stage, guess, earlier, reference))
        may_be_there = posterior.forward.is_rounded and _is_same_problem(posterior, earlier, converged=True)
        with _precision(is_full=may_be_there):
            here = _evaluate_near(stage.posterior, guess)
        rule = StoppingRule(rtol, here.gradient_norm if reference is None else reference)
        direction = kind(NewtonSystem(rule, Preconditioner.of(factor, posterior.prior.mass)), {})
        if is_cold:
            direction.system.tempering = direction.first_tempering(here)
        elif factor.width:
            direction.inherit(here, is_same_problem=_is_same_problem(posterior, earlier))
        run = cls(here, direction, [], stage)
        run._record()
        if earlier is not None and earlier.converged:
            run.rtol_met = earlier.settings["rtol"] if run._is_at(earlier) else None
            run.is_rounded &= run.rtol_met is None
            run.coarse_cost = earlier.history[-1].cost if _is_refinement(posterior, earlier) else None
        return run

    @classmethod
    def resume(cls, posterior: Posterior, state: State, rtol: float, kind: type[Direction]) -> Self:
        """Return the search whose `state` a checkpoint kept."""
        rule = StoppingRule(rtol, state["reference"], state.get("noise"))
        direction = kind(NewtonSystem(rule, state["preconditioner"], state["share"]), state)
        stage = Stage.resume(posterior, state)
        with _precision(is_full=state.get("is_precision_full", False)):
            run = cls(_evaluate(stage.posterior, state["whitened"]), direction, state["history"], stage)
        direction.restore(run.here)
        run.rtol_met, run.coarse_cost = state.get("rtol_met"), state.get("minimum")
        return run

    def state(self) -> State:
        """Return what a checkpoint must keep. The keys are part of the stored format."""
        return (
            self.direction.state()
            | self.stage.state()
            | {
                "whitened": self.here.whitened,
                "history": self.history,
                "reference": self.rule.reference_gradient,
                "noise": self.rule.noise,
                "preconditioner": self.system.preconditioner,
                "share": self.system.tempering,
                "minimum": self.coarse_cost,
                "rtol_met": self.rtol_met,
                "is_precision_full": not self.is_rounded,
            }
        )

    def _is_at(self, earlier: MapResult) -> bool:
        """Return whether the earlier result is that of this very problem and point."""
        here = self.here
        return (
            earlier.posterior.prior.space == here.posterior.prior.space
            and abs(earlier.history[-1].cost - here.cost) <= 1e-9 * (1 + abs(earlier.cost))
            and here.gradient_norm <= max(self.rule.max_gradient, 2 * earlier.history[-1].gradient_norm)
        )

    def iterate(
        self, max_iterations: int, stop_after: int | None, report: Progress, checkpointer: Checkpointer
    ) -> bool:
        """Take steps until the search ends, and return whether it converged."""
        self._show(report)
        converged = self.rtol_met is not None and self.rtol_met <= self.rule.rtol
        while not self.stage.is_last:
            if stop_after is not None and len(self.history) > stop_after:
                break
            if len(self.history) > max_iterations:
                raise SolveError(f"max_iterations={max_iterations} was reached")
            with _precision(is_full=not self.is_rounded):
                self._narrowing_step()
            self._show(report)
            checkpointer.save_if_due(self.state)
        while self.stage.is_last and not converged:
            self.rtol_met, is_stationary = None, self._is_stationary()
            if is_stationary and self.is_rounded:
                self._raise_precision()
                continue
            self.direction.steps_left = np.inf if stop_after is None else stop_after + 1 - len(self.history)
            with _precision(is_full=not self.is_rounded):
                if self.direction.steps_left <= 0:
                    converged = is_stationary and self._lower_point() is None
                    break
                if not is_stationary and len(self.history) > max_iterations:
                    raise SolveError(f"max_iterations={max_iterations} was reached")
                converged = not ((not is_stationary and self._step()) or self._escape())
            if not converged:
                self._show(report)
                checkpointer.save_if_due(self.state)
        if converged:
            self.rtol_met = self.rtol_met or self.rule.rtol
        checkpointer.save_if_due(self.state, is_last=True)
        return converged

    def _narrowing_step(self) -> None:
        """Take one step with a level set's interfaces wider than its own, and narrow them once that gains little."""
        is_tempered = self.system.tempering < 1
        with suppress(SolveError):
            if self._step() and (is_tempered or not is_settled(self.history)):
                return
        self.stage = self.stage.at_width(RATIO * self.stage.width).beginning_at(self.here.whitened)
        with self.here:
            self.here = _evaluate(self.stage.posterior, self.here.whitened, self.here)
        self.direction.forget_curvature()
        self._record(1.0, 0, "narrowing")

    def _is_stationary(self) -> bool:
        """Return whether the Newton decrement is small, as far as can be told without a solve.

        The gradient's norm bounds it. The direction estimates it, and is trusted after a short step.
        """
        here, history, rule = self.here, self.history, self.rule
        if here.gradient_norm > rule.max_gradient:
            return False
        if here.gradient_norm <= rule.max_distance:
            return True
        was_short = len(history) > 1 and history[-2].cost - history[-1].cost < 0.5
        return was_short and self.direction.decrement(here) <= rule.max_distance

    def _step(self) -> bool:
        """Take one step. False means that the point is stationary, or as nearly so as rounding can tell."""
        before = self.here
        proposal = self.direction.propose(before, len(self.history) - 1)
        noise = SINGLE_NOISE * before.sensitivity_to_rounding if self.is_rounded else 0.0
        if self.is_rounded and (proposal is None or -proposal.slope < STALLED * noise):
            self._raise_precision()
            return True
        if proposal is None:
            return False
        if proposal.correction is None:
            before.close()
        try:
            with before:
                self.here, length = line_search(
                    before, proposal, self.system.tempering, max(self.rule.cost_resolution, noise)
                )
        except SolveError as failure:
            if self.is_rounded:
                self._raise_precision()
                return True
            self.here = _evaluate(before.posterior, before.whitened, before)
            newton = self.direction.recover(self.here, proposal)
            return newton is None or not self.rule.is_rough_minimum(
                self.here, newton.step, newton.slope, failure
            )
        self.direction.learn(before, self.here, proposal, length)
        self._record(length, proposal.cg_iterations, proposal.kind)
        return True

    def _raise_precision(self) -> None:
        """Evaluate this point again in full precision, and keep to that from here on."""
        self.here.close()
        with full_precision():
            self.here = _evaluate(self.here.posterior, self.here.whitened, self.here)
        self.is_rounded, self.rule.noise, last = False, None, self.history.pop()
        self._record(last.step_length, last.cg_iterations, last.hessian)

    def _lower_point(self) -> Block | None:
        """Return a whitened point whose cost is lower than this stationary one's, if one is found."""
        here, coarse = self.here, self.coarse_cost
        margin = max(self.rule.cost_resolution, self.rule.rtol)
        if coarse is None or abs(here.cost - coarse) > REFINEMENT_CHANGE * (1 + abs(coarse)):
            with suppress(SolveError):
                is_whole = self.direction.hessian_factor is not None
                if (proposal := step_off_saddle(here, self.system, has_whole_hessian=is_whole)) is not None:
                    with line_search(here, proposal, 1.0, margin)[0] as trial:
                        return trial.whitened
        return leave_plateau(here, margin)

    def _escape(self) -> bool:
        """Leave a stationary point that is no minimum, and return whether there was one to leave."""
        if (lower := self._lower_point()) is None:
            return False
        with self.here:
            self.here = _evaluate(self.here.posterior, lower, self.here)
        self.rule.reference_gradient = max(self.rule.reference_gradient, self.here.gradient_norm)
        self.system.raise_tempering(1.0)
        self.direction.forget_curvature()
        self._record(1.0, 0, "escape")
        return True

    def _record(self, length: float = 0.0, cg_iterations: int = 0, kind: str = "") -> None:
        here, mixing = self.here, mixing_cost(self.here)
        costs = here.cost, here.misfit - mixing, here.prior_cost + mixing
        self.history.append(Iterate(*costs, here.gradient_norm, length, cg_iterations, kind))

    def _show(self, report: Progress) -> None:
        here, relative = self.here, self.rule.relative_gradient(self.here)
        report.update(
            decades(self.history[0].gradient_norm, here.gradient_norm, self.rule.max_gradient),
            f"step {len(self.history) - 1}: cost {here.cost:.6g}, relative gradient {relative:.1e}",
        )

    def conclude(self, settings: dict[str, Any], *, converged: bool) -> tuple[MapResult, Evaluation]:
        """Return the present iterate as a result, and the evaluation of the user's own posterior there."""
        here = self.here
        if here.posterior is not self.stage.target:
            with here:
                here = self.stage.target.at(here.whitened, here)
        result = MapResult(
            point=here.parameter.space.wrap(here.posterior.prior.physical(here.parameter).array[:, 0], "map"),
            cost=here.cost,
            misfit=here.misfit,
            prior_cost=here.prior_cost,
            relative_gradient=self.rule.relative_gradient(self.here),
            converged=converged,
            history=tuple(self.history),
            prediction=here.prediction,
            posterior=here.posterior,
            whitened=here.whitened,
            reference_gradient=self.rule.reference_gradient,
            settings=settings,
        )
        return result.handing_on(self.direction.hessian_factor), here


def _precision(*, is_full: bool) -> AbstractContextManager[None]:
    return full_precision() if is_full else nullcontext()


def _evaluate(posterior: Posterior, whitened: Block, near: Evaluation | None = None) -> Evaluation:
    """Return the evaluation with its gradient, which is thus still at hand once it is closed."""
    here = posterior.at(whitened, near)
    _ = here.gradient_norm
    return here


def _evaluate_near(posterior: Posterior, whitened: Block) -> Evaluation:
    """Return the evaluation at a start; or close to it, if a black box fails there, as one may at random."""
    try:
        return _evaluate(posterior, whitened)
    except SolveError:
        prior, key = posterior.prior, Stream.BLACK_BOX_NOISE.key().at(1)
        for number in range(5 if posterior.forward.may_jump else 0):
            with suppress(SolveError):
                shift = prior.whiten(prior.fluctuations(key, range(number, number + 1)))
                return _evaluate(posterior, whitened + 0.01 * shift)
        raise


def _gradient_at_mean(first: Stage, earlier: MapResult | None) -> float | None:
    """Return the gradient's norm at the prior mean, or None if the model fails there."""
    posterior = first.target
    if earlier is not None and (earlier.posterior is posterior or _is_refinement(posterior, earlier)):
        return earlier.reference_gradient
    try:
        with first.posterior.at(first_guess(posterior)) as mean:
            return mean.gradient_norm
    except SolveError:
        return None  # a start may be what makes the model solvable


def _warm_width(first: Stage, guess: Block, earlier: MapResult | None, reference: float | None) -> float:
    """Return the relative width of a level set's steps with which a search from a user's start begins."""
    if first.at_width(WARM_WIDTH).is_last:
        return 0.0
    if earlier is not None and earlier.converged and _has_same_data(first.target, earlier):
        return min(relative_width(earlier.posterior), WARM_WIDTH)
    with suppress(SolveError), first.at_width(0.0).posterior.at(guess) as here:
        if here.gradient_norm < NEARLY_THERE * (reference or 0.0):
            return 0.0
    return WARM_WIDTH


def _is_refinement(posterior: Posterior, earlier: MapResult) -> bool:
    """Return whether the posterior has the earlier result's data, noise and weight, on a finer mesh."""
    old = earlier.posterior.prior
    is_finer = old.space.size < posterior.prior.space.size and materials_of(old) == materials_of(
        posterior.prior
    )
    return is_finer and _has_same_data(posterior, earlier)


def _is_same_problem(posterior: Posterior, earlier: MapResult | None, *, converged: bool = False) -> bool:
    """Return whether the posterior has the space, data, noise and weight of an earlier result, or a `converged` one."""
    if earlier is None or (converged and not earlier.converged):
        return False
    return earlier.posterior.prior.space == posterior.prior.space and _has_same_data(posterior, earlier)


def _has_same_data(posterior: Posterior, earlier: MapResult) -> bool:
    """Return whether the posterior has the earlier result's data, noise and weight."""
    if earlier.posterior.forward.size != posterior.forward.size:
        return False
    with suppress(SolveError):
        misfit = posterior.weight * posterior.likelihood.misfit(earlier.prediction)
        return bool(np.isclose(misfit, earlier.misfit, rtol=1e-12, atol=0))
    return False
