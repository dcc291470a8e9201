"""From a finished smoother to its result: the members that are kept, their variance, and how they may be wrong."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from infdim_bayes.core.distributions.low_rank import Approximation
from infdim_bayes.errors import SolveError
from infdim_bayes.inference.results import diagnosis_of
from infdim_bayes.inference.sampling.smoother.iteration import Smoothing
from infdim_bayes.inference.sampling.smoother.result import EnsembleDraws, Outcome
from infdim_bayes.inference.sampling.smoother.update import Update
from infdim_bayes.linalg.blocks import Block
from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.collectives import allreduce_sum

STRAGGLER = 5.0
"""A member is dropped if its next step is longer than so many standard deviations, and so many times the median."""
FEW_MEMBERS = 30
"""With fewer, the mean's sampling error is near a fifth of a standard deviation."""
RUNS_PER_DIRECTION = 4
"""The fit needs so many runs for each direction that the data determine."""
MAX_SCATTER, MAX_MOVE, LEAST_SPREAD, MAX_LOST = 2.0, 1.0, 0.7, 0.2
"""The limits of `scatter`, `last_move`, `spread_ratio` and the share of dropped members. They are by judgement."""
NOT_AT_RANDOM = 1e-3
"""The p-value below which the failures are taken to depend on the parameter."""


def concluded(smoothing: Smoothing, settings: dict[str, Any]) -> EnsembleDraws:
    """Return the result of a finished smoother. Collective."""
    posterior, members, update = smoothing.posterior, smoothing.members, smoothing.update
    assert members is not None and update is not None
    if members.solved.sum() < 2:
        raise SolveError(
            "fewer than 2 members have a prediction that the likelihood allows. "
            f"The model's last failure: {smoothing.failures.last or 'none'}"
        )
    lengths = smoothing.steps(members)[1]
    kept = lengths <= STRAGGLER * max(np.median(lengths[members.solved]), 1.0)
    draws, predictions = posterior.prior.physical(members.parameters[kept]), members.predictions[:, kept]
    variance, spread_ratio = _variance(smoothing, update, draws, kept)
    errors = smoothing.readings.decorrelated(smoothing.readings.standardized(predictions))
    if update.walls is not None:  # the members follow the limits themselves, and not their sites
        errors[smoothing.readings.others] = 0.0
    fits = [each for each in smoothing.history if "move" in each]
    dimension = max(update.effective_dimension, 1.0)
    numbers: dict[str, Any] = {
        "draws": draws.width,
        "iterations": len(smoothing.history),
        "evaluations": smoothing.evaluations,
        "failures": smoothing.failures.count,
        "failures_p_value": smoothing.failures.p_value(),
        "expected_misfit": float(smoothing.misfits(members)[kept].mean()),
        "effective_dimension": update.effective_dimension,
        "localized": fits[-1]["localized"],
        "linear_error": fits[-1]["linear_error"],
        "scatter": float(np.sqrt(update.precisions @ errors.var(axis=1) / dimension)),
        "last_move": float(np.sqrt(fits[-1]["move"] ** 2 / dimension)),
        "spread_ratio": spread_ratio,
    }
    faults = list(_faults(numbers, smoothing))
    numbers |= {"converged": not faults, "diagnosis": diagnosis_of(faults)}
    numbers["caveats"] = list(_caveats(numbers, smoothing, predictions.mean(axis=1)))
    arrays = predictions, update.gaussian.values, update.offset, update.factor
    outcome = Outcome(draws, Block(draws.space, variance), *arrays, smoothing.history, settings, numbers)
    return EnsembleDraws(posterior, outcome, smoothing.witness())


def _variance(smoothing: Smoothing, update: Update, draws: Block, kept: np.ndarray) -> tuple[Array, float]:
    """Return the members' variance with a control variate, and their typical spread over the Gaussian's.

    The control is the draws of the last Gaussian from the same random numbers, whose exact variance is known. Its
    best coefficient, for the logarithms of variances, is the squared correlation of the two sets of draws.
    """
    prior = smoothing.posterior.prior
    noise, perturbations = smoothing.random_numbers(smoothing.origin, smoothing.size)
    shifts = update.shifts(noise, perturbations, widened=True)
    twins = prior.physical(smoothing.placed(noise, perturbations, shifts).parameters).array
    own, sampled, exact = (
        draws.array.var(axis=1),
        twins.var(axis=1),
        Approximation(update.gaussian).local_variance(),
    )
    rows = (
        (sampled > exact / 3) & (sampled < 3 * exact) & (own > 0)
    )  # else rare values decide, as under a level set
    members, twins = (
        each - each.mean(axis=1, keepdims=True) for each in (draws.array[rows], twins[rows][:, kept])
    )
    squares = np.mean(members * twins, axis=1) ** 2 / np.maximum(own[rows] * twins.var(axis=1), 1e-300)
    total, count = allreduce_sum(prior.space.comm, [np.sum(own[rows] / sampled[rows]), rows.sum()])
    own[rows] *= (exact[rows] / sampled[rows]) ** squares
    return own, float(np.sqrt(total / count)) if count else 1.0


def _faults(numbers: dict[str, Any], smoothing: Smoothing) -> Iterator[str]:
    """Yield the reasons not to rely on the result."""
    draws, runs, size = numbers["draws"], numbers["evaluations"] - numbers["failures"], smoothing.size
    unknowns = smoothing.posterior.prior.space.size
    if draws < FEW_MEMBERS:
        yield f"{draws} members are too few; take {FEW_MEMBERS} at least"
    if draws < (1 - MAX_LOST) * size:
        yield f"{size - draws} of the {size} members failed or stayed far from the data, and were dropped"
    if numbers["last_move"] > MAX_MOVE and numbers["linear_error"] > 0.01:
        yield (
            f"the last iteration still moved the members by {numbers['last_move']:.2g} standard deviations; "
            "raise max_runs"
        )
    elif smoothing.reach < 0.5:
        yield "the last iterations fitted the data worse or failed, and were set aside"
    if numbers["scatter"] > MAX_SCATTER:
        cause = "the model is too nonlinear or noisy" + (", or the runs are too few" * (runs < 2 * unknowns))
        yield (
            f"{cause}: the members' predictions scatter {numbers['scatter']:.2g} times as widely as the data allow, "
            "so the spread is too wide, and there may be several modes"
        )
    elif (
        runs < min(unknowns, RUNS_PER_DIRECTION * numbers["effective_dimension"]) and not numbers["localized"]
    ):
        yield (
            f"{runs} runs are too few for the {numbers['effective_dimension']:.0f} directions that the data "
            "determine; take more members"
        )
    if numbers["spread_ratio"] < LEAST_SPREAD:
        yield f"the ensemble has collapsed to {numbers['spread_ratio']:.2g} times the spread that its fit implies"
    if numbers["failures_p_value"] < NOT_AT_RANDOM:
        yield (
            "the failures are not at random, but depend on the parameter, so the draws lack the values at which the "
            "model fails"
        )


def _caveats(numbers: dict[str, Any], smoothing: Smoothing, prediction: Array) -> Iterator[str]:
    """Yield the ways in which even a converged result may be wrong."""
    draws = numbers["draws"]
    yield f"With {draws} members, the mean has a sampling error of up to {draws**-0.5:.2g} standard deviations."
    if numbers["linear_error"] > 0.1:
        yield (
            f"A linear fit misses new runs by {numbers['linear_error']:.2g} times the noise, because the model is "
            "nonlinear or the runs are too few to learn it. So the draws are approximate: they have no weights that "
            "correct them, and their spread tends to be too wide."
        )
    yield "The smoother follows one mode of the posterior, and does not look for others."
    if len(smoothing.readings.others) and smoothing.update and smoothing.update.walls is None:
        yield "Limits, and noise that is not Gaussian, are matched in mean and variance, but not in the draws' tails."
    if numbers["failures"]:
        yield f"{numbers['failures']} of {numbers['evaluations']} runs failed. The last: {smoothing.failures.last}"
    residuals = smoothing.posterior.likelihood.residuals(prediction)
    if (rms := np.sqrt(smoothing.posterior.weight * np.mean(residuals**2))) > 1.2 + 3 / np.sqrt(
        2 * len(residuals)
    ):
        yield (
            f"The members miss the data by {rms:.2g} times the noise. They may be in a false minimum, or the model, "
            "the prior or the noise may be wrong."
        )
