"""Sequential Monte Carlo: weighted draws from the posterior, and log Z with its error."""

from typing import Any, Self

import numpy as np

from infdim_bayes.core.distributions.base import Moments
from infdim_bayes.core.posterior import Posterior, require_posterior
from infdim_bayes.inference.monte_carlo import BatchMeans, MonteCarloResult
from infdim_bayes.inference.records import Record, Witness
from infdim_bayes.inference.restart.checkpoint import Checkpointer, Destination
from infdim_bayes.inference.results import Start, diagnosis_of, sizes_of
from infdim_bayes.inference.sampling.annealing import Annealing, Level
from infdim_bayes.inference.sampling.ensemble import Evaluator
from infdim_bayes.inference.sampling.kernels.methods import MethodName, method_named
from infdim_bayes.inference.sampling.mixture import Mixture
from infdim_bayes.inference.sampling.modes import SEARCHES, modes_around
from infdim_bayes.inference.sampling.penalized.tempering import begin_annealing
from infdim_bayes.linalg.blocks import Block
from infdim_bayes.linalg.random import Key
from infdim_bayes.runtime.checks import Array, whole_number
from infdim_bayes.runtime.collectives import require_same
from infdim_bayes.runtime.progress import Progress
from infdim_bayes.runtime.stored_names import from_stored, to_stored


def smc(
    posterior: Posterior,
    *,
    seed: int,
    start: Start = None,
    particles: int = 256,
    sweeps: int = 8,
    method: MethodName = "hmc",
    searches: int = SEARCHES,
    checkpoint: Destination = None,
    progress: bool = True,
) -> "Particles":
    """Draw from the posterior and estimate log Z by sequential Monte Carlo with adaptive tempering.

    This is the SMC sampler of Del Moral, Doucet and Jasra (2006), with MCMC moves on function space.

    Args:
        posterior: The problem to sample.
        seed: The seed of all random numbers. The result does not depend on the number of ranks.
        start: A Gaussian to temper from, or any earlier result or field to find one from. By default it is the
            prior, joined by a Gaussian for each mode if there are several.
        particles: The number of particles.
        sweeps: How often the particles are moved and kept, once they are at the posterior.
        method: The MCMC method that moves them, as for `sample`.
        searches: Other modes are looked for until so many searches in a row find none. "pcn" makes none.
        checkpoint: A folder, or a `Checkpoint`, in which the particles are kept and from which they resume.
        progress: Whether to show the progress.

    Returns:
        The weighted draws, with log Z and its standard error.

    Raises:
        InputError: If an argument is invalid, or the checkpoint is from another problem.
        SolveError: If the model fails at nearly all particles, or the tempering does not reach the posterior.
    """
    require_posterior(posterior)
    sampler = method_named(method)
    key = Key(seed)
    settings = {"method": method, "seed": int(seed), "particles": whole_number("particles", particles, 8)}
    settings["sweeps"] = whole_number("sweeps", sweeps, 1)
    require_same(posterior.comm, "the seed and the sizes", np.array([*settings.values()], dtype=object))
    checkpointer = Checkpointer(checkpoint, "particles", posterior, settings)
    if state := checkpointer.resume():
        checkpointer.confirm_best(state["annealing"].ensemble.witnesses(posterior))
    else:
        initial, has_all_modes = _initial_distribution(
            posterior, start, key.at(0), searches if sampler.needs_gradient else 0, progress
        )
        annealing = begin_annealing(Evaluator(posterior), initial, particles, sampler, key.at(1))
        state = {"annealing": annealing, "has_all_modes": has_all_modes, "draws": [], "misfits": []}
    annealing = state["annealing"]

    def save_if_due() -> None:
        checkpointer.save_if_due(lambda: state, is_last=len(state["draws"]) == sweeps)

    with checkpointer, Progress(posterior.comm, "SMC", progress) as report:
        annealing.run(report, save_if_due)
        state.setdefault("error", annealing.error)
        while len(state["draws"]) < sweeps:
            annealing.move()
            state["draws"].append(posterior.prior.physical(annealing.ensemble.parameters))
            state["misfits"].append(annealing.ensemble.data_misfits(posterior))
            save_if_due()
        witness = annealing.evaluator.witness() or checkpointer.witness
        result = _particles(settings | {"searches": searches}, witness, **state)
        report.update(1.0, f"log Z = {result.log_normalizer:.6g} +- {state['error']:.2g}, {result.diagnosis}")
    return result


def _initial_distribution(
    posterior: Posterior, start: Start, key: Key, searches: int, progress: bool
) -> tuple[Mixture | None, bool]:
    """Return the distribution to temper from, which is None for the prior, and whether it covers all modes."""
    if start is posterior.prior and posterior.penalty:
        start, searches = None, 0
    if start is None and not whole_number("searches", searches):
        return None, True
    modes = modes_around(posterior, start, key, searches, progress)
    if start is not None:
        return modes.mixture(), modes.is_complete
    return (None, True) if len(modes.found) == 1 else (modes.mixture().with_prior(), modes.is_complete)


def _particles(
    settings: dict[str, Any],
    witness: Witness | None,
    annealing: Annealing,
    error: float,
    draws: list[Block],
    misfits: list[Array],
    has_all_modes: bool,
) -> "Particles":
    """Return the result of a finished run. The arguments after `witness` are the entries of its checkpoint."""
    evaluator, weights = annealing.evaluator, np.tile(annealing.weights, len(draws))
    faults = annealing.faults() + ([] if has_all_modes else ["there are more modes than were found"])
    mean_misfit = float(np.average(np.concatenate(misfits), weights=weights))
    numbers = {
        "log_normalizer": annealing.log_normalizer,
        "log_normalizer_error": error,
        "expected_misfit": mean_misfit / evaluator.posterior.weight,
        "evaluations": evaluator.evaluations,
        "failures": evaluator.failures,
        "divergences": annealing.divergences,
        "converged": not faults,
        "diagnosis": diagnosis_of(faults),
    }
    return Particles(
        evaluator.posterior, Block.join(draws), weights, annealing.levels, settings, numbers, witness
    )


class Particles(MonteCarloResult):
    """The weighted draws that `smc` gives: all particles after each of the last sweeps.

    Attributes:
        draws: The draws, from which `mean`, `variance()`, `std()` and `quantile(probability)` come.
        weights: Their weights, which sum to 1.
        log_normalizer: The estimate of log Z, where Z is the prior's expectation of exp(-weight Phi).
        log_normalizer_error: Its standard error.
        log_evidence: log Z with the likelihood's own constant, so that models and noises can be compared.
        kl: The Kullback-Leibler divergence of the posterior from the prior, in nats.
        expected_misfit: The posterior mean of Phi, without the weight.
        levels: For each level of the tempering: the exponent `share`, `log_normalizer`, `moves`, `acceptance`, and
            `memory`, the rank correlation of the incremental log weights before and after the moves.
        converged: False if the particles hardly mixed, log Z has an error above 0.7, or modes may be missing.
        diagnosis: The reasons if it has not converged.
        evaluations: The number of solves of the model.
        failures: The number of those that failed.
        divergences: The number of trajectories whose energy changed by more than 1000.
    """

    title = "Particles"
    kind = "particles"

    def __init__(
        self,
        posterior: Posterior,
        draws: Block,
        weights: Array,
        levels: list[Level],
        settings: dict[str, Any],
        numbers: dict[str, Any],
        witness: Witness | None = None,
    ) -> None:
        self.witness = witness
        super().__init__(Moments.none(draws.space).added(draws, weights), draws, weights)
        self.posterior, self.levels, self.settings = posterior, tuple(levels), settings
        self.log_normalizer = numbers["log_normalizer"]
        self.log_normalizer_error = numbers["log_normalizer_error"]
        self.log_evidence = self.log_normalizer + posterior.weight * posterior.likelihood.log_constant
        self.expected_misfit = numbers["expected_misfit"]
        self.kl = -self.log_normalizer - posterior.weight * self.expected_misfit
        self.evaluations, self.failures = numbers["evaluations"], numbers["failures"]
        self.divergences = numbers["divergences"]
        self.converged, self.diagnosis = numbers["converged"], numbers["diagnosis"]

    @property
    def batches(self) -> BatchMeans:
        return BatchMeans(self.settings["particles"])

    def summary(self) -> dict[str, Any]:
        names = "log_normalizer log_normalizer_error log_evidence kl expected_misfit"
        names += " evaluations failures divergences converged diagnosis"
        settings = {name: self.settings[name] for name in ("method", "seed", "particles", "sweeps")}
        numbers = {name: getattr(self, name) for name in names.split()}
        return sizes_of(self.posterior) | settings | {"levels": len(self.levels)} | numbers

    def to_record(self) -> Record:
        levels = [to_stored(level) for level in self.levels]
        own = self.summary() | {"settings": self.settings, "levels": levels}
        return super().to_record() | Record({self.kind: own})

    @classmethod
    def from_record(cls, record: Record, posterior: Posterior) -> Self:
        own, draws, weights = record.numbers[cls.kind], record.vectors["draws"], record.arrays["weights"]
        levels = [from_stored(Level, level) for level in own["levels"]]
        return cls(posterior, draws, weights, levels, own["settings"], own, record.witness)
