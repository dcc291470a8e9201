"""Sequential Monte Carlo: weighted draws from the posterior, and log Z with its error."""

from typing import Any

import numpy as np

from ..core.distribution import Empirical, Moments
from ..core.low_rank import LowRank
from ..core.posterior import Posterior, require_posterior
from ..errors import Array, whole_number
from ..linalg.blocks import Block
from ..linalg.random import Key
from ..parallel import require_same
from ..progress import Progress
from .checkpoint import Destination, Journal
from .modes import SEARCHES, modes_around
from .results import describe
from .sampling.annealing import Annealing, Level
from .sampling.cloud import Cloud, Evaluator
from .sampling.kernels import Method, require_method
from .sampling.mixture import Mixture
from .sampling.tuning import Kernel


def smc(
    posterior: Posterior,
    *,
    seed: int,
    start: Any = None,
    particles: int = 256,
    sweeps: int = 8,
    method: Method = "hmc",
    searches: int = SEARCHES,
    checkpoint: Destination = None,
    progress: bool = True,
) -> "Particles":
    """Temper adaptively from the prior to the posterior.

    Args:
        start: A Gaussian to temper from instead, or any earlier result or field to find one from.
        sweeps: How often the particles are moved and kept, once they are at the posterior.
        method: What moves them, as for `sample`.
        searches: As for `sample`, as is `checkpoint`.
    """
    require_posterior(posterior)
    require_method(method)
    key, settings = (
        Key(seed),
        {"method": method, "seed": int(seed), "particles": whole_number("particles", particles, 8)},
    )
    settings["sweeps"] = whole_number("sweeps", sweeps, 1)
    require_same(posterior.comm, "the seed and the sizes", np.array([*settings.values()], dtype=object))
    journal = Journal(checkpoint, "particles", posterior, settings)
    if not (state := journal.resume(Annealing, Evaluator, Key, Kernel, Mixture, LowRank, Cloud, Level)):
        origin, has_all_modes = _origin(
            posterior, start, key.at(0), 0 if method == "pcn" else searches, progress
        )
        annealing = Annealing.begin(Evaluator(posterior), origin, particles, method, key.at(1))
        state = {"annealing": annealing, "has_all_modes": has_all_modes, "draws": [], "misfits": []}
    annealing = state["annealing"]

    def pause() -> None:
        journal.offer(lambda: state, is_last=len(state["draws"]) == sweeps)

    with journal, Progress(posterior.comm, "SMC", progress) as report:
        annealing.run(report, pause)
        state.setdefault("error", annealing.error)
        while len(state["draws"]) < sweeps:
            annealing.mix()
            state["draws"].append(posterior.prior.physical(annealing.cloud.parameters))
            state["misfits"].append(annealing.cloud.misfits)
            pause()
        result = Particles(settings, **state)
        report.update(1.0, f"log Z = {result.log_normalizer:.6g} +- {state['error']:.2g}, {result.diagnosis}")
    return result


def _origin(
    posterior: Posterior, start: Any, key: Key, searches: int, progress: bool
) -> tuple[Mixture, bool]:
    """What is tempered from, and whether it is known to hold all modes.

    Tempering passes over a narrow mode in which no particle happens to lie. So where the cost has several
    minima, their Gaussians join the prior.
    """
    prior = Mixture.of(LowRank.of_prior(posterior.prior))
    if start is None and not whole_number("searches", searches):
        return prior, True
    modes = modes_around(posterior, start, key, searches, progress)
    mixture = modes.mixture()
    if start is not None:
        return mixture, modes.is_complete
    if len(modes.found) == 1:
        return prior, True
    return Mixture(
        [*prior.components, *mixture.components], np.append(1, mixture.shares) / 2
    ), modes.is_complete


class Particles(Empirical):
    """`draws` of the posterior with their `weights`: all particles after each of the last sweeps."""

    def __init__(
        self,
        settings: dict[str, Any],
        annealing: Annealing,
        error: float,
        draws: list[Block],
        misfits: list[Array],
        has_all_modes: bool,
    ) -> None:
        evaluate = annealing.evaluate
        self.posterior = posterior = evaluate.posterior
        kept, weights = Block.join(draws), np.tile(annealing.weights, len(draws))
        super().__init__(Moments.none(kept.space).added(kept, weights), kept, weights)
        self.levels = tuple(annealing.levels)
        self.log_normalizer, self.log_normalizer_error = annealing.log_normalizer, error
        self.log_evidence = self.log_normalizer + posterior.weight * posterior.likelihood.log_constant
        misfit = float(self.weights @ np.concatenate(misfits))
        self.expected_misfit, self.kl = misfit / posterior.weight, -self.log_normalizer - misfit
        self.evaluations, self.failures = evaluate.evaluations, evaluate.failures
        self.divergences = annealing.divergences
        faults = annealing.faults() + ([] if has_all_modes else ["there are more modes than were found"])
        self.converged = not faults
        self.diagnosis = f"NOT converged: {'; '.join(faults)}" if faults else "converged"
        self._settings = settings

    def summary(self) -> dict[str, Any]:
        """The numbers that describe this result."""
        names = "log_normalizer log_normalizer_error log_evidence kl expected_misfit"
        names += " evaluations failures divergences converged diagnosis"
        return {
            "parameters": self.space.size,
            "observations": self.posterior.forward.size,
            "weight": self.posterior.weight,
            **self._settings,
            "levels": len(self.levels),
        } | {name: getattr(self, name) for name in names.split()}

    def __str__(self) -> str:
        return describe("Particles" if self.converged else "Particles (NOT converged)", self.summary())
