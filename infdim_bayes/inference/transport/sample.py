"""From a run of transported draws to a weighted sample of the posterior, by the cheapest means that can be trusted.

1. The maps' own draws serve, unless they show a fold or their weights are too uneven.
2. After a fold, the other roots of their equations are sampled too.
3. Weights that are still too uneven are annealed.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from infdim_bayes.errors import SolveError
from infdim_bayes.inference.monte_carlo import BatchMeans, at_least_rounding
from infdim_bayes.inference.results import diagnosis_of
from infdim_bayes.inference.sampling.annealing import Level
from infdim_bayes.inference.sampling.penalized.tempering import PriorNormalizer
from infdim_bayes.inference.transport.draws import Run
from infdim_bayes.inference.transport.maps import Outcome
from infdim_bayes.inference.transport.mixture import Transports
from infdim_bayes.inference.transport.remedies import Remedy
from infdim_bayes.inference.transport.weights import Weights
from infdim_bayes.linalg.blocks import Block
from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.collectives import allreduce_sum
from infdim_bayes.runtime.progress import Progress
from infdim_bayes.runtime.stored_names import stored_as

FAMILIES = 20
"""Annealed particles are cut into so many runs of relatives, whose means give the errors. It is by judgement: fewer
would make the errors noisy, and more would part the descendants of one ancestor."""


@dataclass(frozen=True)
class Sample:
    """Weighted draws of the Gaussian coordinate x, with the `numbers` that `TransportedDraws` shows.

    Attributes:
        is_plain: Whether they are the maps' own draws, without other roots or annealing.
    """

    parameters: Block
    weights: Array
    levels: list[Level]
    numbers: dict[str, Any]
    is_plain: bool

    @property
    def batches(self) -> BatchMeans:
        return batches_of(len(self.weights), is_annealed=bool(self.levels))


def batches_of(count: int, *, is_annealed: bool) -> BatchMeans:
    """Return the groups of draws that are nearly independent of one another."""
    return BatchMeans(1, min(FAMILIES, count)) if is_annealed else BatchMeans(count)


@stored_as("TransportWork", "run", "over_folds", "remedies")
@dataclass
class Work:
    """All that has been done for a sample so far, which a checkpoint keeps.

    Attributes:
        over_folds: The run that samples all roots, if there is one.
        remedies: The annealings, of which only the last may be unfinished.
    """

    run: Run
    over_folds: Run | None = None
    remedies: list[Remedy] = field(default_factory=list)

    def sample(
        self, count: int, *, anneal: bool, progress: bool, after_step: Callable[[], None] = lambda: None
    ) -> Sample:
        """Return a sample from `count` draws. The work can resume from each call of `after_step`.

        Raises:
            SolveError: If nearly all draws fail.
        """
        run, transports = self.run, self.run.transports
        parameters, tally = run.draw_until(count, progress, after_step)
        if (solved := np.isfinite(tally.log_weights).sum()) < 2:
            raise SolveError(
                f"{count - solved} of {count} draws failed, so there are too few to go on with. "
                f"The model's last failure: {transports.last_failure or 'none, but the equations have no root'}"
            )
        weights = Weights(tally, noise_squares=run.noise_squares(count), has_far_mass=transports.has_far_mass)
        solves = transports.pilot_solves + int(tally.solves.sum())
        if weights.signs_of_folds() and not transports.has_far_mass:
            self.over_folds = self.over_folds or Run(transports, run.key, samples_all_roots=True)
            parameters, tally = self.over_folds.draw_until(count, progress, after_step)
            weights, solves = Weights(tally, has_all_roots=True), solves + int(tally.solves.sum())
        if anneal and (faults := weights.faults()):
            with Progress(transports.posterior.comm, "Annealing", progress) as report:
                report.update(0.0, "; ".join(faults))
                self._anneal(parameters, weights, report, after_step)
            solves += sum(each.annealing.evaluator.evaluations for each in self.remedies)
            return _annealed(transports, weights, self.remedies[-1], solves)
        has_root = np.isfinite(weights.logarithms)
        kept = weights.relative[has_root] / count
        parameters = parameters if has_root.all() else parameters[has_root]
        misfit = float(kept @ (tally.misfits[has_root] - transports.posterior.penalty(parameters)))
        constant = PriorNormalizer.of(transports.posterior.prior)
        numbers = _numbers(transports, weights, constant, weights.faults() + constant.faults, misfit, solves)
        return Sample(parameters, kept, [], numbers, is_plain=not weights.has_all_roots)

    def _anneal(
        self, parameters: Block, weights: Weights, report: Progress, after_step: Callable[[], None]
    ) -> None:
        run = self.run
        self.remedies = [each for each in self.remedies if each.count == weights.count]
        suits_noise = len(run.transports.maps) == 1 and not (weights.has_all_roots or weights.is_too_narrow)
        if suits_noise and not self.remedies:
            self.remedies.append(
                Remedy.from_mode(run, weights.count)
                if run.transports.posterior.penalty
                else Remedy.in_noise(run, parameters, weights.tally)
            )
        if self.remedies:
            self.remedies[-1].finish(run, report, after_step)
        if not self.remedies or self.remedies[-1].is_given_up:
            self.remedies.append(Remedy.in_parameter(run, weights.count))
            self.remedies[-1].finish(run, report, after_step)


def _numbers(
    transports: Transports,
    weights: Weights,
    constant: PriorNormalizer,
    faults: list[str],
    mean_misfit: float,
    solves: int,
) -> dict[str, Any]:
    """Return the numbers of draws that were not annealed."""
    log_normalizer = weights.log_normalizer
    faults = faults + ([] if transports.has_all_modes else ["there are more modes than were found"])
    return {
        "effective_size": weights.effective_size,
        "log_normalizer": log_normalizer - constant.value,
        "log_normalizer_error": at_least_rounding(
            float(np.hypot(weights.log_normalizer_error, constant.error)), log_normalizer
        ),
        "gap": max(weights.objective + log_normalizer, 0.0),
        "gap_error": at_least_rounding(weights.gap_error(), log_normalizer),
        "expected_misfit": mean_misfit / transports.posterior.weight,
        "pareto_k": weights.pareto_k,
        "modes": len(transports.maps),
        "bent_directions": max(each.rank for each in transports.maps),
        "evaluations": solves,
        "failures": weights.number_of(Outcome.NO_ROOT, Outcome.MODEL_FAILED),
        "negative_determinants": weights.number_of(Outcome.NEGATIVE_DETERMINANT),
        "divergences": 0,
        "converged": not faults,
        "diagnosis": diagnosis_of(faults),
    }


def _annealed(transports: Transports, weights: Weights, remedy: Remedy, solves: int) -> Sample:
    annealing, error = remedy.annealing, remedy.error or 0.0
    parameters, kept, misfits = remedy.kept()
    misfit = float(kept @ (misfits - transports.posterior.penalty(parameters)))
    constant = PriorNormalizer.of(transports.posterior.prior)
    # The constant cancels in the gap if the annealing began with it. Otherwise the gap has its error too.
    variance = error**2 + (-1 if annealing.prior_error else 1) * constant.error**2
    numbers = _numbers(transports, weights, constant, annealing.faults(), misfit, solves)
    numbers |= {
        "effective_size": _effective_size(parameters, kept),
        "log_normalizer": annealing.log_normalizer,
        "log_normalizer_error": error,
        "gap": max(weights.objective + constant.value + annealing.log_normalizer, 0.0),
        "gap_error": weights.gap_error(float(np.sqrt(max(variance, 0.0)))),
        "divergences": annealing.divergences,
    }
    return Sample(parameters, kept, annealing.levels, numbers, is_plain=False)


def _effective_size(parameters: Block, weights: Array) -> float:
    """Return the number of independent draws whose mean would be as accurate as these particles', on average."""
    deviations = parameters.array - (parameters.array @ weights)[:, None]
    families = np.array_split(np.arange(len(weights)), min(FAMILIES, len(weights)))
    squared_errors = np.sum([(deviations[:, each] @ weights[each]) ** 2 for each in families], axis=0)
    variances = deviations**2 @ weights * (1 - 1 / len(families))
    ratios = squared_errors[variances > 0] / variances[variances > 0]
    total, rows = allreduce_sum(parameters.space.comm, np.array([ratios.sum(), len(ratios)]))
    return float(min(rows / total if total else 1.0, 1 / (weights @ weights)))
