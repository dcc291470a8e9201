"""Annealing, for a posterior on which the transported draws alone cannot be trusted.

Uneven weights are tempered in the map's own noise, where the posterior is white noise times the weight. That costs
the same however precise the data are, but it never leaves the part of the space that the map reaches. So where the
map folds or is too narrow, or there are several, the particles are tempered in the parameter itself, as in `smc`.
So they are under a total variation, whose many stiff directions need moves with gradients.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from infdim_bayes.core.distributions.low_rank import LowRankGaussian
from infdim_bayes.inference.sampling.annealing import Annealing
from infdim_bayes.inference.sampling.ensemble import Ensemble, Evaluator
from infdim_bayes.inference.sampling.kernels.methods import HMC, PCN
from infdim_bayes.inference.sampling.mixture import Mixture
from infdim_bayes.inference.sampling.penalized.gaussian import with_penalty
from infdim_bayes.inference.sampling.penalized.tempering import begin_annealing
from infdim_bayes.inference.transport.draws import Run
from infdim_bayes.inference.transport.mixture import OtherRoots, Tally, Transports
from infdim_bayes.inference.transport.weights import Weights
from infdim_bayes.linalg.blocks import Block
from infdim_bayes.linalg.random import Key
from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.progress import Progress
from infdim_bayes.runtime.stored_names import stored_as

FIRST_MOVES = 2
"""The pCN moves at the first level in the noise. They are nearly independent proposals, so few are needed."""
PROBE_ANGLE = 0.3
"""The angle of the pCN steps that feel for a fold. It was chosen by judgement."""
MAX_VARIANCE = 1.8
"""Particles in the noise with a larger variance along an eigenvector may not have spread fully. It is by judgement."""
MIN_PARTICLES = 128
"""Tempering in the parameter takes a quarter as many particles as there are draws, and at least these. Both figures
were chosen by judgement. With fewer, the error of log Z is itself unreliable."""


@stored_as("NoiseEvaluator", "posterior", "evaluations", "failures", "last_failure", "transports")
@dataclass
class NoiseEvaluator(Evaluator):
    """An evaluator whose positions are the map's white noise, and whose misfits are minus the log weights."""

    transports: Transports = field(kw_only=True)
    has_bounded_weights = False

    def __call__(self, positions: Block, *, gradients: bool) -> Ensemble:
        parameters, tally = self.transports.weigh(
            positions, Key(0), 0, OtherRoots.IGNORED
        )  # there is one map
        self.evaluations += int(tally.solves.sum())
        self.failures += int(np.isinf(tally.misfits).sum())
        self.last_failure = self.transports.last_failure
        return Ensemble(positions, parameters, -tally.log_weights, None)


@stored_as("Remedy", "annealing", "count", "is_in_noise", "is_given_up", "error", "parameters", "misfits")
@dataclass
class Remedy:
    """The annealing for `count` draws, and the particles that it has kept at the posterior.

    Attributes:
        is_given_up: Whether an annealing in the noise came upon a fold, or had to spread far, which tempering does
            not do reliably.
        error: The standard error of log Z, once the particles are at the posterior.
    """

    annealing: Annealing
    count: int
    is_in_noise: bool
    is_given_up: bool = False
    error: float | None = None
    parameters: list[Block] = field(default_factory=list)
    misfits: list[Array] = field(default_factory=list)

    @staticmethod
    def in_noise(run: Run, parameters: Block, tally: Tally) -> "Remedy":
        """Return the annealing in the noise of a single map, which starts from these draws of the run."""
        posterior, count = run.transports.posterior, parameters.width
        evaluator = NoiseEvaluator(posterior, transports=run.transports)
        white = Mixture.of(LowRankGaussian.of_prior(posterior.prior))
        ensemble = Ensemble(run.white_noise(range(count)), parameters, -tally.log_weights, None)
        annealing = Annealing.from_draws(evaluator, white, ensemble, PCN, run.key.at(2))
        annealing.planned_moves = FIRST_MOVES
        return Remedy(annealing, count, is_in_noise=True)

    @staticmethod
    def in_parameter(run: Run, count: int) -> "Remedy":
        """Return the annealing from the prior, which is joined by the modes' Gaussians if there are several."""
        maps, initial = run.transports.maps, None
        if len(maps) > 1:
            initial = Mixture([each.gaussian for each in maps], run.transports.shares).with_prior()
        return Remedy._from(initial, run, count)

    @staticmethod
    def from_mode(run: Run, count: int) -> "Remedy":
        """Return the annealing from a single map's Gaussian, with the total variation's curvature added."""
        (only,) = run.transports.maps
        return Remedy._from(Mixture.of(with_penalty(only.gaussian)), run, count)

    @staticmethod
    def _from(initial: Mixture | None, run: Run, count: int) -> "Remedy":
        evaluator, particles = Evaluator(run.transports.posterior), max(count // 4, MIN_PARTICLES)
        annealing = begin_annealing(evaluator, initial, particles, HMC, run.key.at(3))
        return Remedy(annealing, count, is_in_noise=False)

    def finish(self, run: Run, report: Progress, after_step: Callable[[], None]) -> None:
        """Temper to the posterior, and keep `count` particles there. It can resume from each call of `after_step`."""
        annealing = self.annealing
        annealing.run(report, after_step)
        self.error = annealing.error if self.error is None else self.error
        while len(self.misfits) * annealing.ensemble.width < self.count:
            annealing.move()
            self.parameters.append(annealing.ensemble.parameters)
            self.misfits.append(self._probed_misfits(run) if self.is_in_noise else annealing.ensemble.misfits)
            after_step()

    def _probed_misfits(self, run: Run) -> Array:
        """Return the misfits of the particles in the noise, and find out whether they can be trusted.

        They are probed for other roots, and small steps from them show how near they lie to a fold.
        """
        transports, positions, key = run.transports, self.annealing.ensemble.positions, run.key.at(4)
        steps = transports.posterior.prior.white_noise(key.at(0), range(positions.width))
        stepped = np.cos(PROBE_ANGLE) * positions + np.sin(PROBE_ANGLE) * steps
        _, own = transports.weigh(positions, key.at(1), 0, OtherRoots.PROBED)
        _, near = transports.weigh(stepped, key.at(1), 0, OtherRoots.IGNORED)
        self.annealing.evaluator.evaluations += int(own.solves.sum() + near.solves.sum())
        of_equal_weight = own._replace(
            log_weights=np.zeros(positions.width),
            outcomes=np.where(own.outcomes > 0, own.outcomes, near.outcomes),
            missed_log_weights=own.missed_log_weights - own.log_weights,
        )
        axes, weights = transports.maps[0].gaussian.vectors.pair(positions), self.annealing.weights
        variances = (axes - (axes @ weights)[:, None]) ** 2 @ weights
        self.is_given_up = bool(Weights(of_equal_weight).signs_of_folds() or (variances > MAX_VARIANCE).any())
        return own.misfits

    def kept(self) -> tuple[Block, Array, Array]:
        """Return `count` draws of x with their weights and misfits. Relatives stand next to each other."""
        width, sweeps = self.annealing.ensemble.width, len(self.misfits)
        order = np.arange(sweeps * width).reshape(sweeps, width).T.ravel()
        order = order[np.linspace(0, len(order) - 1, self.count).round().astype(int)]
        weights = np.tile(self.annealing.weights, sweeps)[order]
        return (
            Block.join(self.parameters)[order],
            weights / weights.sum(),
            np.concatenate(self.misfits)[order],
        )
