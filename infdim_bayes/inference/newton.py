"""The MAP point, by inexact Newton-CG or L-BFGS in the prior's metric with a line search.

From the prior mean, the first steps see only a share of the misfit, which grows to 1. Precise data make the
cost a narrow curved valley. Undamped steps reach it far from the minimum, having fitted their own
linearisation error with a rough field, and must then creep along it.
"""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import numpy as np

from ..core.posterior import Curvature, Evaluation, Posterior, require_posterior
from ..errors import ConvergenceError, InputError, SolveError, positive_number, whole_number
from ..linalg.accuracy import TIGHTEST, accuracy
from ..linalg.blocks import Block
from ..linalg.cg import Outcome, Preconditioner, conjugate_gradients
from ..linalg.random import Key
from ..linalg.secants import Secants
from ..progress import Progress, decades
from .checkpoint import Destination, Journal, State
from .curvature import data_space_fits, gauss_newton_factor
from .line_search import line_search, tempered_cost
from .results import Iterate, MapResult
from .start import earlier_map, warm_start

MOST_CG_ITERATIONS = 200

type Method = Literal["auto", "newton", "lbfgs"]


def find_map(
    posterior: Posterior,
    *,
    start: Any = None,
    rtol: float = 1e-6,
    method: Method = "auto",
    max_iterations: int | None = None,
    stop_after: int | None = None,
    checkpoint: Destination = None,
    progress: bool = True,
) -> MapResult:
    """Minimise weight Phi + the prior's cost.

    Args:
        start: An earlier result, from any mesh, weight or data, or else a field. By default, the prior mean.
        rtol: The gradient's norm must fall to this share of its value at the prior mean. It must also fall
            to 100 sqrt(rtol), which bounds the distance to the MAP point in posterior standard deviations.
        method: "newton" or "lbfgs". By default the first, unless the model's Hessian products are as dear as gradients.
        max_iterations: More steps are an error. By default, 200 for Newton and 2000 for L-BFGS.
        stop_after: After so many steps, give the last iterate, whose `converged` may be False.
        checkpoint: A folder, or a `Checkpoint`, in which the search is kept and from which it resumes.
        progress: False silences the report.

    Raises:
        ConvergenceError: With the last iterate as its `result`.
    """
    require_posterior(posterior)
    journal = Journal(checkpoint, "map", posterior)
    result, here = search(posterior, start, rtol, max_iterations, progress, journal, method, stop_after)
    here.close()
    return result


def search(
    posterior: Posterior,
    start: Any,
    rtol: float,
    max_iterations: int | None,
    progress: bool,
    journal: Journal | None = None,
    method: Method = "auto",
    stop_after: int | None = None,
) -> tuple[MapResult, Evaluation]:
    """The result, and the open evaluation at its point. A `Block` as the start is a cold, whitened one."""
    rtol = positive_number("rtol", rtol)
    if method == "auto":
        method = "lbfgs" if posterior.forward.has_dear_products else "newton"
    if method not in ("newton", "lbfgs"):
        raise InputError(f"method must be 'auto', 'newton' or 'lbfgs', not {method!r}")
    kind, most = (_Newton, 200) if method == "newton" else (_QuasiNewton, 2000)
    settings: dict[str, Any] = {"rtol": rtol, "method": method}
    if stop_after is not None:
        most = settings["stop_after"] = whole_number("stop_after", stop_after)
    most = settings["max_iterations"] = whole_number(
        "max_iterations", most if max_iterations is None else max_iterations
    )
    journal = journal or Journal(None, "map", posterior)
    with journal, Progress(posterior.comm, "MAP", progress) as report:
        with accuracy(min(1e-5 * rtol, 1e-9), may_reuse=True):
            newton = kind(posterior, start, rtol, journal.resume(Iterate, Preconditioner, Secants))
        try:
            with accuracy(min(1e-5 * newton.target / (newton.reference or 1.0), 1e-9), may_reuse=True):
                converged = newton.run(most, stop_after, report, journal)
        except SolveError as error:
            newton.here.close()
            journal.offer(newton.snapshot, is_last=True)
            result = newton.result(settings, converged=False)
            raise ConvergenceError(
                f"the MAP point was not found: {error}. After {result.iterations} {kind.NAME} steps the cost is "
                f"{result.cost:.6g} and the relative gradient is {result.relative_gradient:.2g}, against "
                f"rtol={rtol:g}. This error's .result is the last iterate, which start= takes",
                result,
            ) from error
    return newton.result(settings, converged=converged), newton.here


class _Newton:
    """One search. Until a step has had to be shortened, only one evaluation and its factorisation are open."""

    NAME = "Newton"
    STORED: tuple[str, ...] = (
        "reference",
        "preconditioner",
        "share",
        "is_near",
        "is_quadratic",
        "is_curved",
        "history",
    )

    def __init__(self, posterior: Posterior, start: Any, rtol: float, earlier: State | None) -> None:
        self.posterior, self.prior = posterior, posterior.prior
        if earlier is None:
            self._begin(start)
        else:
            self.here = self._evaluate(earlier.pop("whitened"))
            vars(self).update(earlier)
        self.rtol, self.distance = rtol, 100 * np.sqrt(rtol)
        self.target = min(rtol * self.reference, self.distance)

    def snapshot(self) -> State:
        return {name: getattr(self, name) for name in self.STORED} | {"whitened": self.here.whitened}

    def _begin(self, start: Any) -> None:
        space = self.prior.space
        guess, factor = (
            (space.zeros(), space.zeros(0)) if start is None else warm_start(self.posterior, start)
        )
        reference = None if start is None else self._gradient_at_mean(start)
        self.here = self._evaluate(guess)
        self.reference = self.here.gradient_norm if reference is None else reference
        if start is None and self.here.misfit > 1e-10 > self.here.gradient_norm:
            # As when the model sees m squared. The point may be a saddle; if it is the minimum, we come back.
            self.here.close()
            nudge = self.prior.root_transpose(self.prior.white_noise(Key(0, (2,)), range(1)))
            self.here, self.reference = self._evaluate(nudge * (0.1 / self.prior.norm(nudge))), 1.0
        self.preconditioner = Preconditioner.of(factor, self.prior.mass)
        self.share = self._balanced_share() if start is None or isinstance(start, Block) else 1.0
        self.is_near = factor.width > 0
        self.is_quadratic = self.is_curved = False
        self.history: list[Iterate] = []
        self._record()

    def _evaluate(self, whitened: Block, near: Evaluation | None = None) -> Evaluation:
        here = self.posterior.at(whitened, near)
        _ = here.gradient_norm  # while it is open
        return here

    def _gradient_at_mean(self, start: Any) -> float | None:
        earlier = earlier_map(start)
        if earlier is not None and (earlier.posterior is self.posterior or self._is_refinement_of(earlier)):
            return earlier.reference_gradient
        try:
            with self.posterior.at(self.prior.space.zeros()) as mean:
                return mean.gradient_norm
        except SolveError:
            return None  # a start may be what makes the model solvable

    def _is_refinement_of(self, earlier: MapResult) -> bool:
        """The same data, noise and weight on a finer mesh. The gradient at the prior mean then hardly changes."""
        old, new = earlier.posterior, self.posterior
        if old.prior.space.size >= new.prior.space.size or old.forward.size != new.forward.size:
            return False
        with suppress(SolveError):
            return bool(
                np.isclose(new.weight * new.likelihood.misfit(earlier.prediction), earlier.misfit, 1e-12, 0)
            )
        return False

    def _balanced_share(self) -> float:
        """The share at which the misfit pulls about as hard as the prior. The numbers are empirical."""
        pull = 30 + 0.3 * self.here.prior_cost
        return pull / max(self.here.misfit, pull)

    def _set_share(self, share: float) -> None:
        share = min(share, 1.0)
        if share > self.share:
            self.preconditioner = self.preconditioner.scaled(share / self.share)
            self.share = share

    def run(self, max_iterations: int, stop_after: int | None, report: Progress, journal: Journal) -> bool:
        """Whether it converged."""
        self._show(report)
        while (is_far := self.here.gradient_norm > self.target) and (
            stop_after is None or len(self.history) <= stop_after
        ):
            if len(self.history) > max_iterations:
                raise SolveError(f"max_iterations={max_iterations} was reached")
            if not (is_far := self._step()):
                break
            self._show(report)
            journal.offer(self.snapshot)
        journal.offer(self.snapshot, is_last=True)
        return not is_far

    def _is_within_rounding(self, here: Evaluation, slope: float) -> bool:
        return here.gradient_norm <= self.rtol * max(self.reference, 1.0) and -slope <= self.distance**2

    def _step(self) -> bool:
        """Take one step. False means that the point is the minimiser as far as rounding can tell."""
        here = self.here
        step, slope, iterations, full = self._direction()
        if not self.is_curved:
            here.close()
        try:
            with here:
                self.here, length = line_search(
                    here, step, slope, self.share, self._bend if self.is_curved else None
                )
        except SolveError:
            if self.share == 1 and not self._is_within_rounding(here, slope):
                raise
            self.here = self._evaluate(here.whitened, here)
            was_tempered = self.share < 1
            self._set_share(1.0)
            return was_tempered
        self._record(length, iterations, "full" if full else "gauss_newton")

        self.is_curved |= length < 1
        before = tempered_cost(here, self.share)
        drop = before - tempered_cost(self.here, self.share)
        self.is_quadratic = length == 1 and abs(2 * drop + slope) < -1e-8 * slope
        # Gauss-Newton is the safer model while the cost falls fast, and Newton the faster one after that.
        self.is_near = self.share == 1 and length == 1 and drop < 0.1 * abs(before)
        is_settled = length == 1 and drop < 0.2 * abs(before)
        self._set_share(
            1.0 if self.is_quadratic else max(self._balanced_share(), 10 * is_settled * self.share)
        )
        return True

    def _bend(self, trial: Evaluation) -> Block:
        """The second-order correction, which lets a step follow a curved valley."""
        outcome = self._solve(self.share * self.here.overshoot(trial), full=False, forcing=1e-4)
        self.preconditioner = outcome.preconditioner
        return outcome.solution

    def _direction(self) -> tuple[Block, float, int, bool]:
        """A step, the tempered cost's slope along it, the CG iterations, and whether the Hessian was full."""
        here, iterations = self.here, 0
        full = self.is_near and (self.posterior.forward.has_cheap_hessian or len(self.history) > 20)
        forcing = 1e-8 if self.is_quadratic else 0.1 * min(1.0, np.sqrt(self._relative()))
        downhill = None
        while True:
            gradient = here.whitened + self.share * (here.gradient - here.whitened)
            outcome = self._solve(gradient if self.share < 1 else here.gradient, full, forcing)
            iterations += outcome.iterations
            self.preconditioner = outcome.preconditioner
            dual = self.prior.mass(outcome.solution)
            slope, true_slope = gradient.pair(dual).item(), here.gradient.pair(dual).item()
            if full and outcome.downhill:
                full, downhill = False, outcome.downhill
            elif self.share < 1 and (true_slope >= 0 or -slope < 0.01 * tempered_cost(here, self.share)):
                self._set_share(10 * self.share)  # this share has nothing more to give
            elif downhill and here.gradient_norm < 3:
                # Near a saddle, where Gauss-Newton crawls: go one prior standard deviation down its side as well.
                tilt = gradient.pair(self.prior.mass(downhill)).item()
                scale = -np.copysign(1 / self.prior.norm(downhill), tilt)
                return outcome.solution + scale * downhill, slope + scale * tilt, iterations, full
            else:
                return outcome.solution, slope, iterations, full

    def _solve(self, gradient: Block, full: bool, forcing: float) -> Outcome:
        """The Newton step. Where CG costs as much as the whole Jacobian, that becomes the preconditioner."""
        here, forward = self.here, self.posterior.forward
        kind: Curvature = "full" if full else "search"

        def hessian(rtol: float, block: Block) -> Block:
            with accuracy(rtol):
                return block + self.share * here.curvature(self.prior.mass(block), kind)

        def solve(preconditioner: Preconditioner, rtol: float, limit: int) -> Outcome:
            goal, floor = forcing * self.prior.norm(gradient), self.target / 4
            return conjugate_gradients(
                partial(hessian, rtol), -gradient, preconditioner, goal=goal, floor=floor, limit=limit
            )

        # The gradient at the prior mean stands in for the largest eigenvalue, which magnifies errors.
        rough = 0.3 * forcing / np.sqrt(max(self.reference, 1e4))
        jacobian_cost = forward.size // (forward.product_cost * forward.block_gain)
        limit = max(jacobian_cost, 10 // forward.block_gain, 1) if data_space_fits(self.posterior) else np.inf
        outcome = solve(self.preconditioner, rough, int(min(limit, MOST_CG_ITERATIONS)))
        if outcome.iterations < limit:
            return outcome
        exact = Preconditioner.of(
            np.sqrt(self.share) * gauss_newton_factor(here, "search", 0.1), self.prior.mass
        )
        again = solve(exact, TIGHTEST, MOST_CG_ITERATIONS)
        return replace(again, iterations=outcome.iterations + again.iterations)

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

    def result(self, settings: dict[str, Any], *, converged: bool) -> MapResult:
        here = self.here
        return MapResult(
            point=here.parameter.space.wrap(self.prior.physical(here.parameter).array[:, 0], "map"),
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
            settings=settings,
        )


class _QuasiNewton(_Newton):
    """L-BFGS, whose first guess of the inverse Hessian is the prior's covariance, or the start's."""

    NAME = "L-BFGS"
    STORED = (*_Newton.STORED, "secants")
    secants: Secants | None = None

    def _balanced_share(self) -> float:
        return 1.0

    def _first_secants(self) -> Secants:
        """Its scale gives the Gauss-Newton step along the first direction."""
        direction, empty = self.preconditioner(self.here.gradient), self.prior.space.zeros(0)
        dual = self.prior.mass(direction)
        curvature = (direction + self.here.curvature(dual, "search")).pair(dual).item()
        return Secants(empty, empty, self.here.gradient.pair(dual).item() / curvature)

    def _step(self) -> bool:
        here, mass, secants = self.here, self.prior.mass, self.secants or self._first_secants()
        step = secants.solve(-here.gradient, self.preconditioner, mass)
        slope = here.gradient.pair(mass(step)).item()
        here.close()
        try:
            self.here, length = line_search(here, step, slope, 1.0, None, may_grow=True)
        except SolveError:
            is_done = self._is_within_rounding(here, slope)
            if not (is_done or secants.steps.width):
                raise
            self.here, self.secants = self._evaluate(here.whitened, here), None
            return not is_done
        self._record(length, 0, "lbfgs")
        self.secants = secants.updated(
            length * step, self.here.gradient - here.gradient, self.preconditioner, mass
        )
        return True
