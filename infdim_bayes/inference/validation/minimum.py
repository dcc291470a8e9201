"""The least J, which is -log Z, with draws of the posterior: by transport where that serves, and else by SMC."""

from contextlib import suppress
from typing import NamedTuple

from infdim_bayes.core.posterior import Posterior
from infdim_bayes.errors import SolveError
from infdim_bayes.inference.monte_carlo import at_least_rounding
from infdim_bayes.inference.records import Witness
from infdim_bayes.inference.sampling.ensemble import Evaluator
from infdim_bayes.inference.sampling.kernels.methods import SamplerMethod
from infdim_bayes.inference.sampling.modes import Modes
from infdim_bayes.inference.sampling.penalized.tempering import begin_annealing
from infdim_bayes.inference.transport.draws import Run
from infdim_bayes.inference.transport.sample import Work
from infdim_bayes.linalg.blocks import Block
from infdim_bayes.linalg.random import Key
from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.progress import Progress

MAX_DEAR_TANGENTS = 150
"""Where a tangent costs as much as a forward solve, transport is the cheaper up to so many bent directions. SMC takes
about 100 gradients for each particle, which cost 300 solves, and transport makes two draws in its place."""


class Minimum(NamedTuple):
    """The estimate of -log Z, the weighted draws of x that come with it, and the reasons to distrust them."""

    value: float
    error: float
    parameters: Block
    weights: Array
    expected_misfit: float
    evaluations: int
    faults: list[str]
    witness: Witness | None


def by_transport(
    posterior: Posterior, modes: Modes, draws: int, key: Key, progress: bool, *, may_search: bool
) -> Minimum | None:
    """Return the minimum from transported draws, or None if SMC from the modes' Gaussians is the better way.

    That SMC would miss mass far out in the tails as well, so for such mass the draws' own annealing serves.
    """
    run = Run.begin(posterior, modes, key, progress, may_search=may_search)
    run.transports.has_all_modes = True  # the caller reports that
    if (
        posterior.forward.costs.prefers_lbfgs
        and max(each.rank for each in run.transports.maps) > MAX_DEAR_TANGENTS
    ):
        return None
    with suppress(SolveError):
        sample = Work(run).sample(draws, anneal=run.transports.has_far_mass, progress=progress)
        if (numbers := sample.numbers)["converged"]:
            return Minimum(
                -numbers["log_normalizer"],
                numbers["log_normalizer_error"],
                sample.parameters,
                sample.weights,
                numbers["expected_misfit"],
                numbers["evaluations"],
                [],
                run.transports.witness,
            )
    return None


def by_annealing(
    posterior: Posterior, modes: Modes, particles: int, method: SamplerMethod, key: Key, progress: bool
) -> Minimum:
    """Return the minimum from SMC that starts at the modes' Gaussians."""
    evaluator = Evaluator(posterior)
    with Progress(posterior.comm, "Bridge", progress) as report:
        annealing = begin_annealing(evaluator, modes.mixture(), particles, method, key)
        annealing.run(report)
    value, is_alive = -annealing.log_normalizer, annealing.weights > 0
    ensemble, weights = annealing.ensemble[is_alive], annealing.weights[is_alive]
    return Minimum(
        value,
        at_least_rounding(annealing.error, value),
        ensemble.parameters,
        weights,
        float(weights @ ensemble.data_misfits(posterior)) / posterior.weight,
        evaluator.evaluations,
        annealing.faults(),
        evaluator.witness(),
    )
