"""The Monte Carlo estimate of J for a Gaussian nu.

J is the mean under nu of the potential w Phi + log(d nu / d prior). Unlike w Phi alone, that is constant where nu is
the posterior, so a good approximation needs few draws.
"""

from typing import TypedDict

import numpy as np

from infdim_bayes.core.distributions.low_rank import LowRankGaussian
from infdim_bayes.core.posterior import Posterior
from infdim_bayes.inference.monte_carlo import at_least_rounding
from infdim_bayes.inference.sampling.ensemble import Evaluator
from infdim_bayes.inference.sampling.penalized.gaussian import mean_penalty
from infdim_bayes.inference.sampling.penalized.tempering import PriorNormalizer
from infdim_bayes.linalg.blocks import slices
from infdim_bayes.linalg.random import Key
from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.progress import Progress

MIN_DRAWS, USUAL_DRAWS, MAX_DRAWS = 256, 1024, 20_000
"""The draws of an estimate whose number the user did not give. The first suffice only for a nearly constant potential.
They were chosen by judgement: a heavy tail hides in fewer, and more would cost as much as sampling the posterior."""


class ObjectiveTerms(TypedDict):
    """The numbers of an `Objective`, by the names of its fields."""

    objective: float
    objective_error: float
    kl: float
    kl_error: float
    expected_misfit: float
    expected_misfit_error: float
    weight: float
    draws: int
    failures: int


class ObjectiveEstimate:
    """The potentials at independent draws of a Gaussian, to which more can be added.

    They include the `constant`, the logarithm of the prior's own normaliser, whose error only the `terms` have.
    """

    def __init__(
        self, posterior: Posterior, gaussian: LowRankGaussian, key: Key, constant: PriorNormalizer
    ) -> None:
        self._constant = constant
        self.evaluator, self._gaussian, self._key = Evaluator(posterior), gaussian, key
        self._potentials: Array = np.empty(0)

    @property
    def draws(self) -> int:
        return len(self._potentials)

    def draw_until(self, count: int, report: Progress) -> None:
        """Draw from the Gaussian until the potentials of `count` draws are held."""
        gaussian, numbers = self._gaussian, range(self.draws, count)
        for part in slices(len(numbers)):
            positions = gaussian.unstandardize(gaussian.prior.white_noise(self._key, numbers[part]))
            fresh = self.evaluator(positions, gradients=False).misfits + gaussian.log_density(positions)
            self._potentials = np.append(self._potentials, fresh + self._constant.value)
            report.count(self.draws, count, "draws")

    def draw_until_accurate(self, minimum: float, report: Progress) -> None:
        """Draw until the standard error is 3 % of the gap between J and its `minimum`, or is 0.02."""
        self.draw_until(MIN_DRAWS, report)
        while self.draws < MAX_DRAWS:
            value, error = self.where_solved()
            tolerance = 0.01 if self.draws < USUAL_DRAWS else max(0.02, 0.03 * (value - minimum))
            if error <= tolerance:
                break
            self.draw_until(min(max(self.draws * 3 // 2, USUAL_DRAWS), MAX_DRAWS), report)

    def where_solved(self) -> tuple[float, float]:
        """Return J and its standard error, for the Gaussian truncated to where the model works."""
        potentials = self._potentials[np.isfinite(self._potentials)]
        if len(potentials) < 2:
            return np.inf, 0.0
        solved_fraction, mean = len(potentials) / self.draws, float(potentials.mean())
        variance = (potentials.var(ddof=1) + 1 - solved_fraction) / len(potentials)
        return mean - float(np.log(solved_fraction)), at_least_rounding(float(np.sqrt(variance)), mean)

    def terms(self) -> ObjectiveTerms:
        """Return J and its two terms. J is infinite if the model failed at any draw."""
        weight, kl, failures = self.evaluator.posterior.weight, self._gaussian.kl, self.evaluator.failures
        value, error = (np.inf, 0.0) if failures else self.where_solved()
        penalty, penalty_error = mean_penalty(self._gaussian, self._key)
        kl += penalty + self._constant.value
        return ObjectiveTerms(
            objective=value,
            objective_error=float(np.hypot(error, self._constant.error)),
            kl=kl,
            kl_error=float(np.hypot(penalty_error, self._constant.error)),
            expected_misfit=(value - kl) / weight,
            expected_misfit_error=float(np.hypot(error, penalty_error)) / weight,
            weight=weight,
            draws=self.draws,
            failures=failures,
        )
