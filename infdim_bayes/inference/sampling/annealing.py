"""An SMC sampler (Del Moral, Doucet and Jasra 2006) on the geometric path from a Gaussian mixture to the posterior.

The tempering exponent beta rises from 0 to 1 in adaptive steps, which are called levels. The constants were chosen
by judgement. They weigh the number of solves against the variance of log Z.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import scipy
from scipy.special import logsumexp, ndtr, stdtrit

from infdim_bayes.core.distributions.base import resampled
from infdim_bayes.errors import SolveError
from infdim_bayes.inference.sampling.ensemble import Ensemble, Evaluator
from infdim_bayes.inference.sampling.kernels.adaptation import Kernel, max_fit_states
from infdim_bayes.inference.sampling.kernels.methods import MethodName, SamplerMethod, method_named
from infdim_bayes.inference.sampling.kernels.transitions import Target, Transition
from infdim_bayes.inference.sampling.mixture import Mixture
from infdim_bayes.inference.sampling.widening import widened
from infdim_bayes.linalg.random import Key
from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.progress import Progress
from infdim_bayes.runtime.stored_names import stored_as

TARGET_ESS_FRACTION = 0.85
"""The fraction of the effective sample size that one level's reweighting keeps."""
MAX_FINAL_LOG_WEIGHT = 0.3
"""The last level is taken once no log weight would rise by more than this above the average."""
TARGET_CORRELATION = 0.4
"""The target rank correlation of the incremental log weights before and after a level's MCMC moves."""
MAX_LEVELS = 2000
"""A run that needs more levels is given up."""
MAX_STEPS = 24
"""The most steps in one trajectory of a particle. It was chosen by judgement, to bound the cost of a level."""


@stored_as("Level", "share", "log_normalizer", "moves", "acceptance", "memory")
@dataclass(frozen=True)
class Level:
    """One level of SMC: a reweighting, and the MCMC moves that follow it.

    Attributes:
        share: The tempering exponent beta, which is 1 at the posterior.
        log_normalizer: The estimate of log Z for the tempered measure.
        moves: The number of transitions of each particle.
        acceptance: Their mean acceptance probability.
        memory: The rank correlation of the incremental log weights before and after the moves.
    """

    share: float
    log_normalizer: float
    moves: int
    acceptance: float
    memory: float


@stored_as(
    "Annealing",
    "key",
    "log_weights",
    "ancestors",
    "kernels",
    "log_normalizer",
    "moves",
    "divergences",
    "levels",
    "recent",
    "keeps_penalty",
    "prior_error",
    "prior_faults",
    evaluator="evaluate",
    initial="origin",
    method_name="method",
    ensemble="cloud",
    planned_moves="planned",
    resampled_deviations="settled",
    tempering="share",
)
@dataclass
class Annealing:
    """Weighted particles of posterior^beta `initial`^(1 - beta), and the logarithm of that measure's normaliser.

    Each half of the particles is moved by a kernel that is fitted to the other half. A kernel that is fitted to
    the very particles that it moves does not leave their distribution invariant.

    Attributes:
        ancestors: For each particle, the initial particle from which it descends.
        planned_moves: The number of transitions at the next level.
        resampled_deviations: The sum of `_deviations` of the weights at every resampling so far.
        tempering: The exponent beta.
        moves: The number of transitions so far.
        recent: The last few ensembles for refitting, each with its log weights at beta = 0 and its `_potentials`.
        keeps_penalty: Whether the initial distribution has the prior's total variation too, so that is not tempered.
        prior_error: The standard error of the prior's own normaliser, if `log_normalizer` began with that.
        prior_faults: The reasons to distrust that, or the first particles.
    """

    evaluator: Evaluator
    initial: Mixture
    method_name: MethodName
    key: Key
    ensemble: Ensemble
    log_weights: Array
    ancestors: np.ndarray
    kernels: list[Kernel]
    planned_moves: int
    resampled_deviations: Array
    tempering: float = 0.0
    log_normalizer: float = 0.0
    moves: int = 0
    divergences: int = 0
    levels: list[Level] = field(default_factory=list)
    recent: list[tuple[Ensemble, Array, Array]] = field(default_factory=list)
    keeps_penalty: bool = False
    prior_error: float = 0.0
    prior_faults: list[str] = field(default_factory=list)

    @staticmethod
    def begin(
        evaluator: Evaluator, initial: Mixture, count: int, method: SamplerMethod, key: Key
    ) -> "Annealing":
        """Widen the initial distribution, and draw `count` particles from it."""
        initial = widened(evaluator, initial, key.at(3), gradients=method.needs_gradient)
        ensemble = evaluator(initial.draw(key.at(0), count), gradients=False)
        return Annealing.from_draws(evaluator, initial, ensemble, method, key)

    @staticmethod
    def from_draws(
        evaluator: Evaluator, initial: Mixture, ensemble: Ensemble, method: SamplerMethod, key: Key
    ) -> "Annealing":
        """Start from independent draws of the initial distribution."""
        count = ensemble.width
        return Annealing(
            evaluator,
            initial,
            method.name,
            key,
            ensemble=ensemble,
            log_weights=np.full(count, -np.log(count)),
            ancestors=np.arange(count),
            kernels=[Kernel.untuned(method, initial, 1)] * 2,
            planned_moves=method.first_level_moves,
            resampled_deviations=np.zeros(2),
        )

    @property
    def method(self) -> SamplerMethod:
        return method_named(self.method_name)

    @property
    def _halves(self) -> list[slice]:
        return [slice(self.ensemble.width // 2), slice(self.ensemble.width // 2, None)]

    @property
    def weights(self) -> Array:
        return np.exp(self.log_weights)

    @property
    def error(self) -> float:
        """The standard error of `log_normalizer`, which is the larger of two estimates.

        The genealogy estimate (Chan and Lai 2013) is the variance of the weights summed by initial ancestor. It is too
        low once few ancestors are left. The sum of the weights' variances at each resampling is too low if the moves
        mix badly. A Student-t factor allows for the estimate's own noise.
        """
        count = len(self.ancestors)
        by_ancestor = _deviations(np.bincount(self.ancestors, self.weights, count))
        by_resampling = self.resampled_deviations + _deviations(self.weights)
        variance, fourth = max(by_ancestor, by_resampling, key=lambda sums: sums[0])
        degrees_of_freedom = min(3 * variance**2 / fourth, count - 1) if fourth else count - 1
        return float(
            np.hypot(np.sqrt(variance) * stdtrit(degrees_of_freedom, ndtr(2.0)) / 2, self.prior_error)
        )

    def mixing_faults(self) -> list[str]:
        """Return the reason to distrust the particles themselves, if there is one."""
        stuck, count = sum(level.memory > 0.9 for level in self.levels), len(self.levels)
        return [f"the particles hardly mixed at {stuck} of {count} levels"] if stuck > count / 4 else []

    def faults(self) -> list[str]:
        """Return the reasons to distrust the result and its error."""
        faults = self.prior_faults + self.mixing_faults()
        if self.error > 0.7:
            faults.append(f"log Z has an error of {self.error:.2g} at least")
        return faults

    def _potentials(self) -> Array:
        """Return w Phi + log(d initial / d prior). A step of beta lowers the log weights by that step times these."""
        ensemble = self.ensemble
        misfits = ensemble.data_misfits(self.evaluator.posterior) if self.keeps_penalty else ensemble.misfits
        return misfits + self.initial.log_density(ensemble.positions)

    def _target(self, kernel: Kernel) -> Target:
        return Target(kernel.reference, self.initial, self.tempering, self.keeps_penalty)

    def run(self, report: Progress, after_level: Callable[[], None] = lambda: None) -> None:
        """Temper until the weights are those of the posterior. The run can resume from each call of `after_level`."""
        if not self.levels and self._increment() < 1:
            self._add_gradients()
        while self.tempering < 1:
            if len(self.levels) >= MAX_LEVELS:
                raise SolveError(
                    f"{MAX_LEVELS} levels of annealing went only {self.tempering:.2g} of the way"
                )
            self._reweight(self._increment())
            moves, acceptance, correlation = self.move() if self.tempering < 1 else (0, 1.0, 0.0)
            self.levels.append(Level(self.tempering, self.log_normalizer, moves, acceptance, correlation))
            report.update(self._fraction_done(), f"level {len(self.levels)}: {self.tempering:.3g} of the way")
            after_level()

    def _reweight(self, increment: float) -> None:
        log_weights = self.log_weights - increment * self._potentials()
        log_ratio = float(logsumexp(log_weights))
        self.log_normalizer += log_ratio
        self.log_weights = log_weights - log_ratio
        self.tempering = 1.0 if increment == 1 - self.tempering else self.tempering + increment

    def _fraction_done(self) -> float:
        """Return a guess for the progress bar. For most of a run, beta grows geometrically."""
        first = min(self.levels[0].share, 0.5)
        return float(np.log(self.tempering / first) / -np.log(first)) * 0.7 + 0.3 * self.tempering

    def _add_gradients(self) -> None:
        if self.method.needs_gradient and self.ensemble.gradients is None:
            self.ensemble = self.evaluator(self.ensemble.positions, gradients=True)

    def _increment(self) -> float:
        """Return the next step of beta, by the conditional effective sample size (Zhou, Johansen and Aston 2016).

        Where the initial distribution is narrower than the posterior, the weights of a step over half of what is left
        have infinite variance, which no sample shows. So the end is approached geometrically.
        """
        potentials, left = self._potentials(), 1 - self.tempering
        is_alive = np.isfinite(potentials) & np.isfinite(self.log_weights)
        if is_alive.sum() < min(8, (count := len(potentials)) // 2):
            raise SolveError(
                f"the model fails at {count - is_alive.sum()} of {count} particles, so there are too "
                f"few to go on with; use more, or another start. The last failure: {self.evaluator.last_failure}"
            )
        potentials = potentials[is_alive] - potentials[is_alive].min()
        weights = self.weights[is_alive] / self.weights[is_alive].sum()
        mean = weights @ potentials
        if left * max(mean, np.sqrt(weights @ (potentials - mean) ** 2)) < MAX_FINAL_LOG_WEIGHT:
            return left
        is_prior = not any(len(each.values) for each in self.initial.components)
        step = left if is_prior and self.evaluator.has_bounded_weights else 0.3 * left
        while step > 1e-200:
            factors = np.exp(-step * potentials)
            if (weights @ factors) ** 2 >= TARGET_ESS_FRACTION * (weights @ factors**2) > 0:
                break
            step *= 0.9
        return step

    def move(self) -> tuple[int, float, float]:
        """Resample if the effective sample size is below half, refit the kernels, and move the particles by MCMC.

        The number of moves comes from the level before. To move on until these very particles have forgotten their
        potentials would be to wait until the rare heavy ones are light, and would bias Z.

        Returns:
            The `moves`, `acceptance` and `memory` of a `Level`.
        """
        self._add_gradients()
        self.log_weights = np.where(np.isfinite(self.ensemble.misfits), self.log_weights, -np.inf)
        key = self.key.at(1).at(self.moves)
        if np.sum(self.weights**2) > 2 / self.ensemble.width or not np.isfinite(self.log_weights).all():
            self.resample(key.at(0))
        if self.method.needs_gradient:
            self._refit(key.at(1))
        before, moves = self._potentials(), self.planned_moves
        solves, rates = 0.0, []
        for _ in range(moves):
            transitions = self._move_once()
            solves += float(np.mean([each.steps.mean() for each in transitions]))
            rates += [each.acceptance.mean() for each in transitions]
        correlation = _rank_correlation(before, self._potentials()) if np.ptp(before) > 1e-3 else 0.0
        needed = moves * np.log(TARGET_CORRELATION) / np.log(np.clip(correlation, 0.01, 0.99))
        affordable = moves * self.method.evaluations_per_level / solves
        self.planned_moves = max(round(min(needed, 4 * moves, affordable)), 1)
        return moves, float(np.mean(rates)), correlation

    def _move_once(self) -> list[Transition]:
        """Make one transition of each half, and tune its step size."""
        key, transitions = self.key.at(2).at(self.moves), []
        for index, (half, kernel) in enumerate(zip(self._halves, self.kernels, strict=True)):
            target = self._target(kernel)
            transitions.append(
                kernel.step(self.evaluator, target, self.ensemble[half], key.at(index), MAX_STEPS)
            )
        self.kernels = [
            kernel.tuned(each, 1.5) for kernel, each in zip(self.kernels, transitions, strict=True)
        ]
        self.ensemble = Ensemble.join([each.ensemble for each in transitions])
        self.moves += 1
        self.divergences += sum(int(each.diverged.sum()) for each in transitions)
        return transitions

    def resample(self, key: Key) -> None:
        """Resample systematically. That keeps the order, so few ancestors have descendants in both halves."""
        count = self.ensemble.width
        self.resampled_deviations = self.resampled_deviations + _deviations(self.weights / self.weights.sum())
        chosen = resampled(self.weights, count, key.generator().random())
        self.ensemble, self.ancestors = self.ensemble[chosen], self.ancestors[chosen]
        self.log_weights = np.full(count, -np.log(count))

    def _refit(self, key: Key) -> None:
        """Fit each kernel to the other halves of the last few ensembles, thinned by their weights at this beta."""
        limit, potentials = max_fit_states(self.ensemble.positions), self._potentials()
        latest = (self.ensemble, self.log_weights + self.tempering * potentials, potentials)
        self.recent = [latest, *self.recent][: np.clip(2 * limit // self.ensemble.width, 1, 4)]
        for index, other_half in enumerate(reversed(self._halves)):
            generator, thinned = key.at(index).at(0).generator(), []
            for ensemble, untempered, potentials in self.recent:
                log_weights = (untempered - self.tempering * potentials)[other_half]
                chances = 2 * len(log_weights) * np.exp(log_weights - logsumexp(log_weights))
                thinned.append(ensemble[other_half][generator.random(len(chances)) < chances])
            kernel = self.kernels[index]
            target = self._target(kernel)
            self.kernels[index], _ = kernel.refitted(
                target, Ensemble.join(thinned)[:limit], key.at(index).at(1)
            )


def _deviations(weights: Array) -> Array:
    """Return the sums of the second and of the fourth powers of the weights' deviations from equal ones."""
    return np.sum((weights - 1 / len(weights)) ** np.array([[2], [4]]), axis=1)


def _rank_correlation(first: Array, second: Array) -> float:
    """Return Spearman's correlation, with ties ranked in their order.

    Resampling makes ties. Averaged ranks would leave the correlation undefined where all particles are copies of one.
    """
    return float(np.corrcoef(scipy.stats.rankdata([first, second], method="ordinal", axis=1))[0, 1])
