"""The MAP point, by inexact Newton-CG in the prior's metric with a line search."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ..core.posterior import Evaluation, Posterior
from ..errors import ConvergenceError, InputError, SolveError, positive_number, whole_number
from ..linalg.blocks import Block
from ..linalg.cg import Outcome, Preconditioner, conjugate_gradients
from ..progress import Progress, decades
from .curvature import data_space_fits, gauss_newton_factor
from .results import Iterate, MapResult
from .start import earlier_map, warm_start

MOST_CG_ITERATIONS = 200
MOST_TRIALS = 25
ROUNDING = 1e-9
"""Changes of the cost below this share of it may be rounding. The gradient then judges a step."""


def find_map(
    posterior: Posterior,
    *,
    start: Any = None,
    rtol: float = 1e-6,
    max_iterations: int = 200,
    progress: bool = True,
) -> MapResult:
    """Minimise weight Phi + the prior's cost.

    Args:
        start: An earlier result, from any mesh, weight or data, or else a field. By default, the prior mean.
        rtol: The gradient's norm must fall to this share of its value at the prior mean. It must also fall
            to 100 sqrt(rtol), which bounds the distance to the MAP point in posterior standard deviations.
        progress: False silences the report.

    Raises:
        ConvergenceError: With the last iterate as its `result`.
    """
    result, here = search(posterior, start, rtol, max_iterations, progress)
    here.close()
    return result


def search(
    posterior: Posterior, start: Any, rtol: float, max_iterations: int, progress: bool
) -> tuple[MapResult, Evaluation]:
    """The result, and the open evaluation at its point."""
    if not isinstance(posterior, Posterior):
        raise InputError(f"the first argument must be a Posterior, not a {type(posterior).__name__}")
    rtol = positive_number("rtol", rtol)
    whole_number("max_iterations", max_iterations)
    with Progress(posterior.prior.space.comm, "MAP", progress) as report:
        newton = _Newton(posterior, start, rtol)
        try:
            newton.run(max_iterations, report)
        except SolveError as error:
            newton.here.close()
            result = newton.result(converged=False)
            raise ConvergenceError(
                f"the MAP point was not found: {error}. After {result.iterations} Newton steps the cost is "
                f"{result.cost:.6g} and the relative gradient is {result.relative_gradient:.2g}, against "
                f"rtol={rtol:g}. This error's .result is the last iterate, which start= takes",
                result,
            ) from error
    return newton.result(converged=True), newton.here


class _Newton:
    """One search. Only one evaluation is open at a time, so that one factorisation's memory is enough."""

    def __init__(self, posterior: Posterior, start: Any, rtol: float) -> None:
        self.posterior = posterior
        space = posterior.prior.space
        guess, factor = (space.zeros(), space.zeros(0)) if start is None else warm_start(posterior, start)
        reference = None if start is None else self._gradient_at_mean(start)
        self.here = self._evaluate(guess)
        self.reference = self.here.gradient_norm if reference is None else reference
        self.rtol, self.distance = rtol, 100 * np.sqrt(rtol)
        self.target = min(rtol * self.reference, self.distance)
        self.preconditioner = Preconditioner.of(factor, posterior.prior.mass)
        self.is_near = factor.width > 0
        self.history: list[Iterate] = []
        self._record()

    def _evaluate(self, whitened: Block, near: Evaluation | None = None) -> Evaluation:
        here = self.posterior.at(whitened, near)
        _ = here.gradient_norm  # while it is open
        return here

    def _gradient_at_mean(self, start: Any) -> float | None:
        earlier = earlier_map(start)
        if earlier is not None and earlier.posterior is self.posterior:
            return earlier.reference_gradient
        try:
            with self.posterior.at(self.posterior.prior.space.zeros()) as mean:
                return mean.gradient_norm
        except SolveError:
            return None  # a start may be what makes the model solvable

    def run(self, max_iterations: int, report: Progress) -> None:
        while True:
            self._show(report)
            if self.here.gradient_norm <= self.target:
                return
            if len(self.history) > max_iterations:
                raise SolveError(f"max_iterations={max_iterations} was reached")
            if not self._step():
                return

    def _step(self) -> bool:
        """Take one step. False means that the point is the minimiser as far as rounding can tell."""
        here, full = self.here, self.is_near
        outcome = self._solve(full)
        iterations = outcome.iterations
        if full and not outcome.is_definite:
            full = False
            outcome = self._solve(full)
            iterations += outcome.iterations
        self.preconditioner = outcome.preconditioner
        slope = here.gradient.pair(self.posterior.prior.mass(outcome.solution)).item()
        here.close()
        try:
            self.here, length = self._line_search(outcome.solution, slope)
        except SolveError:
            is_flat = here.gradient_norm <= self.rtol * max(self.reference, 1.0)
            if not (is_flat and -slope <= self.distance**2):
                raise
            self.here = self._evaluate(here.whitened, here)
            return False
        # Gauss-Newton is the safer model while the cost falls fast, and Newton the faster one after that.
        self.is_near = length == 1 and here.cost - self.here.cost < 0.1 * abs(here.cost)
        self._record(length, iterations, "full" if full else "gauss_newton")
        return True

    def _solve(self, full: bool) -> Outcome:
        """The Newton step. Where CG costs as much as the whole Jacobian, that becomes the preconditioner."""
        here, data = self.here, self.posterior.model.size
        solve = partial(
            conjugate_gradients,
            partial(here.hessian, full=full),
            -here.gradient,
            goal=0.1 * min(1.0, np.sqrt(self._relative())) * here.gradient_norm,
            floor=self.target / 2,
        )
        limit = max(data // 2, 10) if data_space_fits(self.posterior) else np.inf
        outcome = solve(self.preconditioner, limit=int(min(limit, MOST_CG_ITERATIONS)))
        if outcome.iterations < limit:
            return outcome
        exact = Preconditioner.of(gauss_newton_factor(here), self.posterior.prior.mass)
        again = solve(exact, limit=MOST_CG_ITERATIONS)
        return replace(again, iterations=outcome.iterations + again.iterations)

    def _line_search(self, step: Block, slope: float) -> tuple[Evaluation, float]:
        here, length = self.here, 1.0
        noise = ROUNDING * (1 + abs(here.cost))
        reason = "rounding errors allow no smaller gradient"
        for attempt in range(MOST_TRIALS):
            is_tiny = -length * slope <= noise
            if is_tiny and attempt > 1:
                break
            trial = None
            try:
                trial = self.posterior.at(here.whitened + length * step, here)
                rise = trial.cost - here.cost
                if rise <= (noise if is_tiny else 1e-4 * length * slope):
                    if trial.gradient_norm < (0.9 * here.gradient_norm if is_tiny else np.inf):
                        return trial, length
                elif not is_tiny:
                    reason = "no step lowers the cost; check_derivatives tells whether the gradient is right"
                # The minimum of the parabola through the two costs, within safe bounds.
                length *= np.clip(-length * slope / max(2 * (rise - length * slope), 1e-300), 0.2, 0.5)
            except SolveError as error:
                reason = f"the model failed on the trial steps ({error})"
                length *= 0.25
            if trial is not None:
                trial.close()
        raise SolveError(reason)

    def _record(self, *step: Any) -> None:
        here = self.here
        self.history.append(Iterate(here.cost, here.misfit, here.prior_cost, here.gradient_norm, *step))

    def _show(self, report: Progress) -> None:
        report.update(
            decades(self.history[0].gradient_norm, self.here.gradient_norm, self.target),
            f"step {len(self.history) - 1}: cost {self.here.cost:.6g}, relative gradient {self._relative():.1e}",
        )

    def _relative(self) -> float:
        return self.here.gradient_norm / (self.reference or 1.0)

    def result(self, *, converged: bool) -> MapResult:
        here = self.here
        return MapResult(
            point=here.parameter.space.wrap(here.parameter.array[:, 0], "map"),
            cost=here.cost,
            misfit=here.misfit,
            prior_cost=here.prior_cost,
            relative_gradient=self._relative(),
            converged=converged,
            history=tuple(self.history),
            prediction=here.prediction,
            posterior=self.posterior,
            whitened=here.whitened,
            reference_gradient=self.reference,
        )
