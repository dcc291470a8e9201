"""The objective J = KL(nu || prior) + w E[Phi] of a Gaussian nu, and how far that is above its minimum, -log Z."""

from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from infdim_bayes.core.distributions.gaussian import GaussianMeasure
from infdim_bayes.core.distributions.low_rank import Approximation, LowRankGaussian
from infdim_bayes.core.posterior import Posterior, require_posterior
from infdim_bayes.inference.gaussian.divergence import relative_to
from infdim_bayes.inference.gaussian.laplace import LaplaceApproximation
from infdim_bayes.inference.gaussian_results import BareApproximation, GaussianResult, as_result
from infdim_bayes.inference.records import Record, Witness
from infdim_bayes.inference.results import RESULT_TYPES, Result, WarmStart
from infdim_bayes.inference.sampling.kernels.methods import MethodName, method_named
from infdim_bayes.inference.sampling.modes import SEARCHES, Mode, Modes, find_modes
from infdim_bayes.inference.sampling.penalized.tempering import PriorNormalizer
from infdim_bayes.inference.validation.minimum import by_annealing, by_transport
from infdim_bayes.inference.validation.objective_estimate import ObjectiveEstimate
from infdim_bayes.inference.validation.verdict import Grade, Offsets, grade_of, verdict_of
from infdim_bayes.linalg.random import Key
from infdim_bayes.runtime.checks import whole_number
from infdim_bayes.runtime.collectives import require_same
from infdim_bayes.runtime.progress import Progress
from infdim_bayes.runtime.stored_names import stored_as

NO_SEARCH = "no other mode was looked for"

_OBJECTIVE_FIELDS = (
    "objective",
    "objective_error",
    "kl",
    "kl_error",
    "expected_misfit",
    "expected_misfit_error",
    "weight",
    "draws",
    "failures",
    "settings",
    "approximation",
    "posterior",
    "witness",
)


@stored_as("Objective", *_OBJECTIVE_FIELDS)
@dataclass(frozen=True, repr=False)
class Objective(Result):
    """The value of J = `kl` + `weight` `expected_misfit` that `objective` gives. It is minus the evidence lower bound.

    Attributes:
        objective: J, in nats. It is infinite if the model fails at any draw.
        objective_error: Its standard error.
        kl: The Kullback-Leibler divergence of the approximation from the prior.
        kl_error: Its standard error, which is zero unless the prior has a `TotalVariation`.
        expected_misfit: The approximation's mean of Phi, without the weight.
        expected_misfit_error: Its standard error.
        weight: The posterior's weight w.
        draws: The number of draws.
        failures: The number of those at which the model failed.
        approximation: The Gaussian that was judged.
    """

    objective: float
    objective_error: float
    kl: float
    kl_error: float
    expected_misfit: float
    expected_misfit_error: float
    weight: float
    draws: int
    failures: int  # with any, J is infinite
    settings: dict[str, Any] = field(kw_only=True)
    approximation: GaussianMeasure | None = field(default=None, kw_only=True, compare=False)
    posterior: Posterior | None = field(default=None, kw_only=True, compare=False)
    witness: Witness | None = field(default=None, kw_only=True, compare=False)

    title = "J = KL + w E[misfit]"
    kind = "objective"

    def summary(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self) if not each.kw_only}

    def _rows(self, *names: str) -> dict[str, Any]:
        return {name: f"{getattr(self, name):.6g} +- {getattr(self, name + '_error'):.2g}" for name in names}

    def _shown(self) -> tuple[str, dict[str, Any], str]:
        return self.title, self._rows("objective", "kl", "expected_misfit"), ""

    @cached_property
    def subject(self) -> Result:
        """The approximation that was judged. That of another posterior is expressed against this one's prior."""
        if self.approximation is None or self.posterior is None:
            return self
        judged = as_result(self.approximation, "objective")
        if self.approximation is self.posterior.prior or judged.posterior is self.posterior:
            return judged
        gaussian = relative_to(self.posterior.prior, self.approximation, "the approximation")
        return BareApproximation(Approximation(gaussian))

    def as_start(self) -> WarmStart:
        if self.approximation is None:
            return super().as_start()
        return as_result(self.approximation, "start").as_start()

    def to_record(self) -> Record:
        own = Record.of_fields(self.kind, self, "approximation")
        return own if self.approximation is None else self.subject.to_record() | own

    @classmethod
    def from_record(cls, record: Record, posterior: Posterior) -> Self:
        kinds = [kind for kind in ("laplace", "variational", "gaussian") if kind in record.numbers]
        judged = RESULT_TYPES[kinds[0]].from_record(record, posterior).distribution if kinds else None
        return record.instance_of(
            cls, cls.kind, approximation=judged, posterior=posterior, witness=record.witness
        )


@stored_as(
    "Assessment",
    *_OBJECTIVE_FIELDS,
    "minimum",
    "minimum_error",
    "gap",
    "gap_error",
    "modes",
    "evaluations",
    "verdict",
    "grade",
    "faults",
    "mean_offset",
    "std_offset",
    "posterior_misfit",
)
@dataclass(frozen=True, repr=False)
class Assessment(Objective):
    """The error of an approximation, as `assess` gives it. It has the attributes of an `Objective` too.

    Attributes:
        minimum: The least J of all distributions, -log Z.
        minimum_error: Its standard error.
        gap: `objective` - `minimum`: the Kullback-Leibler divergence KL(approximation || posterior), in nats.
        gap_error: Its standard error.
        modes: The number of significant modes that were found.
        evaluations: The number of solves of the model for J and for the minimum.
        verdict: What the gap means, and what to do about it, in words.
        grade: "good", "doubtful" or "bad".
        faults: The reasons for which the gap may be larger than stated.
        mean_offset: The typical error of the approximation's pointwise mean, in the posterior's standard deviations.
        std_offset: The typical relative error of its pointwise standard deviation, as the logarithm of a ratio.
        posterior_misfit: The posterior's mean of Phi, beside the approximation's `expected_misfit`. This and the two
            offsets are None in an assessment from a file that does not have them.
    """

    minimum: float
    minimum_error: float
    gap: float
    gap_error: float
    modes: int
    evaluations: int
    verdict: str
    grade: Grade  # see `grade_of`
    faults: list[str]  # the reasons for which the gap may be larger than stated
    mean_offset: float | None = None
    std_offset: float | None = None
    posterior_misfit: float | None = None

    title = "Assessment"
    kind = "assessment"

    def _shown(self) -> tuple[str, dict[str, Any], str]:
        return self.title, self._rows("objective", "kl", "expected_misfit", "minimum", "gap"), self.verdict


def _checked_gaussian(approximation: GaussianMeasure, posterior: Posterior, *sizes: int) -> LowRankGaussian:
    """Check the common arguments, and return the approximation in the coordinates of the posterior's prior."""
    require_posterior(posterior)
    require_same(posterior.comm, "the seed and the sizes", np.array(sizes, dtype=object))
    return relative_to(posterior.prior, approximation, "the approximation")


def objective(
    approximation: GaussianMeasure,
    posterior: Posterior,
    *,
    seed: int,
    draws: int = 1000,
    progress: bool = True,
) -> Objective:
    """Estimate J = KL(nu || prior) + w E[Phi] of a Gaussian nu by Monte Carlo. The lower J is the better.

    Args:
        approximation: The Gaussian nu: an approximation or a prior.
        posterior: The problem whose J it is.
        seed: The seed of all random numbers. The result does not depend on the number of ranks.
        draws: The number of draws, each of which costs one solve.
        progress: Whether to show the progress.

    Returns:
        J and its two terms, with their standard errors.

    Raises:
        InputError: If an argument is invalid, or nu has no density against the posterior's prior.
    """
    key = Key(seed)
    gaussian = _checked_gaussian(approximation, posterior, seed, whole_number("draws", draws, 2))
    estimate = ObjectiveEstimate(posterior, gaussian, key.at(0), PriorNormalizer.of(posterior.prior))
    with Progress(posterior.comm, "J", progress) as report:
        estimate.draw_until(draws, report)
    return Objective(
        **estimate.terms(),
        settings={"seed": int(seed), "draws": int(draws)},
        approximation=approximation,
        posterior=posterior,
        witness=estimate.evaluator.witness(),
    )


def assess(
    approximation: GaussianMeasure,
    posterior: Posterior,
    *,
    seed: int,
    particles: int = 128,
    draws: int | None = None,
    method: MethodName = "hmc",
    searches: int = SEARCHES,
    progress: bool = True,
) -> Assessment:
    """Estimate how far a Gaussian nu is from the posterior: KL(nu || posterior) = J(nu) + log Z.

    J comes from draws of nu, and log Z from those of `transport`. Where they cannot be trusted or would cost more,
    it comes from sequential Monte Carlo that starts at nu. An approximation of this posterior keeps the result
    as its `assessment`, which `save` puts in the report.

    Args:
        approximation: The Gaussian nu: an approximation or a prior.
        posterior: The problem that it should approximate.
        seed: The seed of all random numbers. The result does not depend on the number of ranks.
        particles: The number of particles for log Z. Transport makes twice as many draws.
        draws: The number of draws for J. By default, enough for an error of 3 % of the gap, or of 0.02.
        method: The MCMC method that moves the particles, as for `sample`. "pcn" uses no derivatives, and so no
            transport.
        searches: Other modes are looked for as in `sample`.
        progress: Whether to show the progress.

    Returns:
        The gap with its standard error, and a verdict.

    Raises:
        InputError: If an argument is invalid, or nu has no density against the posterior's prior.
        SolveError: If the model fails at nearly all particles.
    """
    sampler = method_named(method)
    key = Key(seed)
    sizes = [whole_number("particles", particles, 8), 0 if draws is None else whole_number("draws", draws, 2)]
    gaussian = _checked_gaussian(approximation, posterior, seed, *sizes)
    estimate = ObjectiveEstimate(posterior, gaussian, key.at(0), PriorNormalizer.of(posterior.prior))
    modes, least = Modes([Mode(gaussian)]), None
    is_own = isinstance(approximation, GaussianResult) and approximation.posterior is posterior
    if sampler.needs_gradient:
        modes = find_modes(posterior, approximation, key.at(1), searches, progress)
        least = by_transport(posterior, modes, 2 * particles, key.at(4), progress, may_search=searches > 0)
        if not (least or (is_own and isinstance(approximation, LaplaceApproximation))):
            closest = _closest(posterior, [gaussian, modes.found[0].gaussian], key.at(2))
            modes = modes.with_first_gaussian(closest)
    least = least or by_annealing(posterior, modes, particles, sampler, key.at(3), progress)
    minimum, minimum_error = least.value, least.error

    with Progress(posterior.comm, "J", progress) as report:
        if draws is None:
            estimate.draw_until_accurate(minimum, report)
        else:
            estimate.draw_until(draws, report)
    terms = estimate.terms()
    value, error = estimate.where_solved()
    gap, gap_error = terms["objective"] - minimum, float(np.hypot(error, minimum_error))
    faults = least.faults + ([] if modes.is_complete else ["there are more modes than were found"])
    has_same_units = approximation.transform is posterior.prior.transform
    judged = approximation if has_same_units else Approximation(replace(gaussian, prior=posterior.prior))
    offsets = Offsets.of(judged, posterior.prior.physical(least.parameters), least.weights)
    misfits = terms["expected_misfit"], least.expected_misfit
    verdict = verdict_of(
        value - minimum, gap_error, modes.count, faults, estimate.evaluator, offsets, misfits
    )
    if not (sampler.needs_gradient and searches):
        verdict += "\nThat holds only if the posterior has no other mode, and none was looked for."
        faults.append(NO_SEARCH)
    result = Assessment(
        **terms,
        minimum=minimum,
        minimum_error=minimum_error,
        gap=gap,
        gap_error=gap_error,
        modes=modes.count,
        evaluations=least.evaluations + estimate.draws,
        verdict=verdict,
        grade=grade_of(gap, gap_error, modes.count, faults),
        faults=faults,
        mean_offset=offsets.mean,
        std_offset=offsets.std,
        posterior_misfit=least.expected_misfit,
        settings={
            "seed": int(seed),
            "particles": sizes[0],
            "draws": draws,
            "method": method,
            "searches": searches,
        },
    )
    if is_own and isinstance(approximation, GaussianResult):
        approximation.assessment = result  # without the way back: a cycle could be freed on one rank alone
    return replace(
        result,
        approximation=approximation,
        posterior=posterior,
        witness=least.witness or estimate.evaluator.witness(),
    )


def _closest(posterior: Posterior, candidates: list[LowRankGaussian], key: Key) -> LowRankGaussian:
    """Return the Gaussian with the least J, from which the tempering is the shortest."""
    values = []
    with Progress(posterior.comm, "", False) as quiet:
        for candidate in candidates:
            estimate = ObjectiveEstimate(posterior, candidate, key, PriorNormalizer())
            estimate.draw_until(64, quiet)
            values.append(estimate.where_solved()[0])
    return candidates[int(np.argmin(values))]
