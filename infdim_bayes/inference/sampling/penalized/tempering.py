"""SMC for a prior with a total variation, whose own normaliser is not one.

Evaluators leave that constant out. Every log Z and every J that users see has it, so that Z is still the prior's mean
of exp(-w Phi). It comes from an annealing without data, which needs no solve of the model.
"""

from dataclasses import dataclass, field, replace
from math import fsum
from weakref import WeakKeyDictionary

from infdim_bayes.core.distributions.composite_priors import JointPrior
from infdim_bayes.core.distributions.low_rank import LowRankGaussian
from infdim_bayes.core.distributions.prior import Prior
from infdim_bayes.inference.sampling.annealing import Annealing
from infdim_bayes.inference.sampling.ensemble import Evaluator
from infdim_bayes.inference.sampling.kernels.adaptation import Kernel
from infdim_bayes.inference.sampling.kernels.methods import HMC, SamplerMethod
from infdim_bayes.inference.sampling.mixture import Mixture
from infdim_bayes.inference.sampling.penalized.gaussian import with_penalty
from infdim_bayes.inference.sampling.penalized.no_data import without_data
from infdim_bayes.linalg.random import Key, Stream
from infdim_bayes.runtime.progress import Progress

PARTICLES = 256
"""The particles that give the normaliser. It is the default of `smc`."""
SETTLING_ROUNDS = 3
"""The rounds of moves after which the particles count as independent draws of the prior. It is by judgement."""


@dataclass(frozen=True)
class PriorNormalizer:
    """The logarithm of the Gaussian's mean of exp(-penalty), with its standard error and the reasons to doubt that."""

    value: float = 0.0
    error: float = 0.0
    faults: list[str] = field(default_factory=list)

    @staticmethod
    def of(prior: Prior) -> "PriorNormalizer":
        """Return that of a prior, which is the sum over its parts. Collective.

        The parts' estimates share their random numbers, so their errors are added.
        """
        terms = [_normalizer_of_part(part) for part in _penalized_parts(prior)]
        return PriorNormalizer(
            fsum(each.value for each in terms),
            fsum(each.error for each in terms),
            [fault for each in terms for fault in each.faults],
        )


def _penalized_parts(prior: Prior) -> list[Prior]:
    """Return each `TotalVariation` in a prior, without the transforms around it."""
    if not prior.penalties:
        return []
    if isinstance(prior, JointPrior):
        return [each for part in prior.parts.values() for each in _penalized_parts(part)]
    return _penalized_parts(prior.untransformed()) if prior.transform else [prior]


_KNOWN: WeakKeyDictionary[Prior, PriorNormalizer] = WeakKeyDictionary()


def _normalizer_of_part(prior: Prior) -> PriorNormalizer:
    """Estimate it once for each `TotalVariation`, from fixed random numbers, so that it cancels between results."""
    if prior not in _KNOWN:
        annealing = _annealed(prior, PARTICLES, Stream.PRIOR_NORMALIZER.key())
        _KNOWN[prior] = PriorNormalizer(
            annealing.log_normalizer, annealing.error, _of_prior(annealing.faults())
        )
    return _KNOWN[prior]


def _annealed(prior: Prior, count: int, key: Key) -> Annealing:
    """Return weighted particles of the prior."""
    posterior, near = without_data(prior), Mixture.of(with_penalty(LowRankGaussian.of_prior(prior)))
    annealing = Annealing.begin(Evaluator(posterior), near, count, HMC, key)
    annealing.run(Progress(posterior.comm, "", False))
    return annealing


def _of_prior(faults: list[str]) -> list[str]:
    return [f"for the prior alone, {fault}" for fault in faults]


def begin_annealing(
    evaluator: Evaluator, initial: Mixture | None, count: int, method: SamplerMethod, key: Key
) -> Annealing:
    """Return the annealing to the posterior from a mixture; or for None from the prior, which is not tempered."""
    prior = evaluator.posterior.prior
    if initial is not None or not prior.penalties:
        annealing = Annealing.begin(
            evaluator, initial or Mixture.of(LowRankGaussian.of_prior(prior)), count, method, key
        )
        constant = PriorNormalizer.of(prior)
        return replace(
            annealing,
            log_normalizer=0.0 - constant.value,
            prior_error=constant.error,
            prior_faults=constant.faults,
        )
    first = _annealed(prior, count, key.at(4))
    first.resample(key.at(5))
    for _ in range(SETTLING_ROUNDS):
        first.move()
    ensemble = evaluator(first.ensemble.positions, gradients=False)
    annealing = Annealing.from_draws(
        evaluator, Mixture.of(LowRankGaussian.of_prior(prior)), ensemble, method, key
    )
    kernels = [Kernel.untuned(method, each.reference, 1) for each in first.kernels]
    return replace(
        annealing, kernels=kernels, keeps_penalty=True, prior_faults=_of_prior(first.mixing_faults())
    )
