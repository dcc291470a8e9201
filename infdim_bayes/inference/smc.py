"""Sequential Monte Carlo: weighted draws from the posterior, and log Z with its error."""

from typing import Any

import numpy as np

from ..core.distribution import Empirical, Moments
from ..core.low_rank import LowRank
from ..core.posterior import Posterior, require_posterior
from ..errors import whole_number
from ..linalg.blocks import Block
from ..linalg.random import Key
from ..parallel import require_same
from ..progress import Progress
from .modes import SEARCHES, modes_around
from .results import describe
from .sampling.annealing import Annealing
from .sampling.cloud import Evaluator
from .sampling.kernels import Method, require_method
from .sampling.mixture import Mixture


def smc(
    posterior: Posterior,
    *,
    seed: int,
    start: Any = None,
    particles: int = 256,
    sweeps: int = 8,
    method: Method = "hmc",
    searches: int = SEARCHES,
    progress: bool = True,
) -> "Particles":
    """Temper adaptively from the prior to the posterior.

    Args:
        start: A Gaussian to temper from instead, or any earlier result or field to find one from.
        sweeps: How often the particles are moved and kept, once they are at the posterior.
        method: What moves them, as for `sample`.
        searches: With a start, other modes are looked for as in `sample`.
    """
    require_posterior(posterior)
    require_method(method)
    key, evaluate = Key(seed), Evaluator(posterior)
    sizes = [whole_number("particles", particles, 8), whole_number("sweeps", sweeps, 1), seed]
    require_same(posterior.comm, "the seed and the sizes", np.array(sizes, dtype=object))
    origin, has_all_modes = Mixture.of(LowRank.of_prior(posterior.prior)), True
    if start is not None:
        modes = modes_around(posterior, start, key.at(0), 0 if method == "pcn" else searches, progress)
        origin, has_all_modes = modes.mixture(), modes.is_complete
    with Progress(posterior.comm, "SMC", progress) as report:
        annealing = Annealing(evaluate, origin, particles, method, key.at(1))
        annealing.run(report)
        error, clouds = annealing.error, []
        for _ in range(sweeps):
            annealing.mix()
            clouds.append((posterior.prior.physical(annealing.cloud.parameters), annealing.cloud.misfits))
        result = Particles(
            evaluate, annealing, error, clouds, has_all_modes, {"method": method, "seed": int(seed)}
        )
        report.update(1.0, f"log Z = {result.log_normalizer:.6g} +- {error:.2g}, {result.diagnosis}")
    return result


class Particles(Empirical):
    """`draws` of the posterior with their `weights`: all particles after each of the last sweeps."""

    def __init__(
        self,
        evaluate: Evaluator,
        annealing: Annealing,
        error: float,
        sweeps: list[tuple[Block, Any]],
        has_all_modes: bool,
        settings: dict[str, Any],
    ) -> None:
        self.posterior = posterior = evaluate.posterior
        draws, weights = Block.join([block for block, _ in sweeps]), np.tile(annealing.weights, len(sweeps))
        super().__init__(Moments.none(draws.space.local_size).added(draws.array, weights), draws, weights)
        self.levels = tuple(annealing.levels)
        self.log_normalizer, self.log_normalizer_error = annealing.log_normalizer, error
        self.log_evidence = self.log_normalizer + posterior.weight * posterior.likelihood.log_constant
        misfit = float(self.weights @ np.concatenate([misfits for _, misfits in sweeps]))
        self.expected_misfit, self.kl = misfit / posterior.weight, -self.log_normalizer - misfit
        self.evaluations, self.failures = evaluate.evaluations, evaluate.failures
        self.divergences = annealing.divergences
        faults = annealing.faults() + ([] if has_all_modes else ["there are more modes than were found"])
        self.converged = not faults
        self.diagnosis = f"NOT converged: {'; '.join(faults)}" if faults else "converged"
        self._settings = settings | {"particles": annealing.cloud.width}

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
