"""Gaussian variational inference: the Gaussian nu that minimises J, by stochastic natural gradients.

With the potential U = w Phi + log(d nu / d prior), and in nu's standardized coordinates xi, the natural gradient is
E[grad U] for the mean and E[Hessian U] for the precision. Stein's identity, E[Hessian U] = E[grad U xi'], gives the
second from gradients alone. Both vanish draw by draw where the posterior is Gaussian.

The constants were chosen by judgement. They weigh the noise of a step against its cost.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from infdim_bayes.core.distributions.low_rank import LowRankGaussian
from infdim_bayes.core.posterior import Posterior, require_posterior
from infdim_bayes.errors import ConvergenceError, SolveError
from infdim_bayes.inference.gaussian_results import GaussianResult, recorded_gaussian
from infdim_bayes.inference.records import Record, Witness
from infdim_bayes.inference.results import Start, sizes_of
from infdim_bayes.inference.sampling.ensemble import Evaluator
from infdim_bayes.inference.sampling.kernels.adaptation import max_fit_states
from infdim_bayes.inference.sampling.kernels.transitions import Target
from infdim_bayes.inference.sampling.mixture import Mixture
from infdim_bayes.inference.sampling.modes import SEARCHES, modes_around
from infdim_bayes.inference.sampling.penalized.gaussian import mean_penalty
from infdim_bayes.inference.sampling.penalized.tempering import PriorNormalizer
from infdim_bayes.linalg.blocks import Block
from infdim_bayes.linalg.eigen import principal_axes, shared_eigh
from infdim_bayes.linalg.random import Key
from infdim_bayes.runtime.checks import Array, whole_number
from infdim_bayes.runtime.collectives import require_same
from infdim_bayes.runtime.progress import Progress

PAIRS = 32
"""The antithetic pairs of draws in one step. The difference of a pair's gradients is free of the cubic part of U."""
MAX_SHIFT = 3.0
"""The largest shift of the mean in one step, in standard deviations."""
NEGLIGIBLE_GAIN = 1e-4
"""No more steps are taken once they could lower J by less, in nats."""


def variational(
    posterior: Posterior,
    *,
    seed: int,
    start: Start = None,
    draws: int = 2500,
    max_iterations: int = 300,
    searches: int = SEARCHES,
    progress: bool = True,
) -> "VariationalApproximation":
    """Find the Gaussian nu, equivalent to the prior, with the least KL(nu || posterior).

    This is Gaussian variational inference on function space (Pinski, Simpson, Stuart and Weber 2015), by stochastic
    natural gradients.

    Args:
        posterior: The problem to approximate.
        seed: The seed of all random numbers. The result does not depend on the number of ranks.
        start: The first Gaussian, or any earlier result or field to find one from. By default it is the Laplace
            approximation at the mode with the most mass.
        draws: The gradients that are averaged once J has stopped falling. J's excess is inverse to this.
        max_iterations: The most steps, of 64 gradients each, before that averaging.
        searches: Without a start, modes are looked for as in `sample`.
        progress: Whether to show the progress.

    Returns:
        The Gaussian, with its J.

    Raises:
        ConvergenceError: If J is still falling after `max_iterations`. Its `result` is the last iterate.
        SolveError: If the model fails at many of the Gaussian's draws.
    """
    require_posterior(posterior)
    key, evaluator = Key(seed), Evaluator(posterior)
    sizes = [whole_number("draws", draws, 1), whole_number("max_iterations", max_iterations), seed]
    require_same(posterior.comm, "the seed and the sizes", np.array(sizes, dtype=object))
    modes = modes_around(posterior, start, key.at(0), searches if start is None else 0, progress)
    gaussian, constant = modes.best.gaussian, PriorNormalizer.of(posterior.prior)
    needed_steps, averaged_steps, noise = -(-draws // (2 * PAIRS)), 0, 0.0
    recent = posterior.prior.space.zeros(0)
    history: list[Array] = []
    settings = {"seed": int(seed), "draws": sizes[0], "max_iterations": sizes[1], "searches": searches}

    def result(last: int) -> VariationalApproximation:
        """Return the present Gaussian, with J from the draws of the `last` steps."""
        values = np.concatenate(history[-last:])
        numbers = {
            "objective": float(values.mean()) + constant.value,
            "objective_error": float(np.hypot(values.std(ddof=1) / np.sqrt(len(values)), constant.error)),
            "kl": gaussian.kl + mean_penalty(gaussian, key.at(2))[0] + constant.value,
            "evaluations": evaluator.evaluations,
            "failures": evaluator.failures,
        }
        means = np.array([step.mean() for step in history]) + constant.value
        return VariationalApproximation(
            gaussian, posterior, means, settings, numbers, witness=evaluator.witness()
        )

    with Progress(posterior.comm, "VI", progress) as report:
        while averaged_steps < needed_steps:
            gradient = _NaturalGradient.at(evaluator, gaussian, key.at(1).at(len(history)), recent)
            recent = gradient.recent
            noise = gradient.noise if not averaged_steps else noise + (gradient.noise - noise) / 4
            history.append(gradient.potentials)
            if gradient.gain + gradient.noise < NEGLIGIBLE_GAIN:
                break
            # The rate must not depend on this step's own draws, or rare large gradients would count too little.
            gaussian = gradient.step(gaussian, 1 / (2 + averaged_steps / 1.5))
            is_noise = gradient.gain < (8 if averaged_steps else 2.5) * max(noise, gradient.noise)
            averaged_steps = averaged_steps + 1 if is_noise else averaged_steps // 2
            report.count(
                averaged_steps, needed_steps, f"step {len(history)}: J = {gradient.potentials.mean():.6g}"
            )
            if len(history) - averaged_steps > max_iterations:
                raise ConvergenceError(
                    f"J was still falling after max_iterations={max_iterations} steps, at about "
                    f"{gradient.potentials.mean():.6g}. This error's .result is the last iterate, which start= takes",
                    result(1),
                )
    return result(max(averaged_steps // 2, 1))


@dataclass(frozen=True)
class _NaturalGradient:
    """A Monte Carlo estimate of the natural gradient of J, in standardized coordinates."""

    mean: Block  # the gradient for the mean
    axes: Block
    precision: Array  # the gradient for the precision, on the axes
    gain: float  # what a full step would gain, in nats, if the estimate had no noise
    noise: float  # the part of that which is due to its noise
    potentials: Array  # U, averaged over each pair
    recent: Block  # the odd parts of recent gradients, whose principal axes the next step takes

    @staticmethod
    def at(evaluator: Evaluator, gaussian: LowRankGaussian, key: Key, recent: Block) -> "_NaturalGradient":
        """Estimate the natural gradient from antithetic pairs of draws.

        Entry (i, j) of the Hessian has two estimates, from grad_i xi_j and from grad_j xi_i. On the principal axes of
        the `recent` gradients, each is weighted by the other's variance. The many directions in which U is flat then
        add no noise, so the mesh does not matter.
        """
        mass, target = gaussian.prior.mass, Target(Mixture.of(gaussian))
        noise = gaussian.prior.white_noise(key, range(PAIRS))
        ensemble = evaluator(gaussian.unstandardize(Block.join([noise, -noise])), gradients=True)
        potentials = target.potential(ensemble).reshape(2, PAIRS).mean(axis=0)
        solved = np.flatnonzero(np.isfinite(potentials))
        if (count := len(solved)) < PAIRS * 3 // 4:
            raise SolveError(
                f"the model fails at {np.sum(~np.isfinite(ensemble.misfits))} of {ensemble.width} draws "
                f"({evaluator.last_failure}), so every Gaussian near the posterior has an infinite J. Use sample() "
                "or smc(), or a prior such as Positive or Bounded that keeps to where the model works"
            )
        gradients = target.gradients(ensemble)
        even, odd = (0.5 * (gradients[solved] + sign * gradients[PAIRS + solved]) for sign in (1, -1))
        mean = even @ np.full((count, 1), 1 / count)
        guide = recent if recent.width else odd
        axes, squares = principal_axes(guide, mass, 1e-5 * guide.width)
        odd_coordinates, noise_coordinates = axes.pair(mass(odd)), axes.pair(noise[solved])
        weights = squares / (squares + squares[:, None])
        half = weights * (odd_coordinates @ noise_coordinates.T) / count
        precision = half + half.T
        products = odd_coordinates * noise_coordinates
        second_moment = 2 * np.sum(
            weights**2 * (odd_coordinates**2 @ noise_coordinates.T**2)
            + weights * weights.T * (products @ products.T)
        )
        variance = (even - mean).pair_columns(mass(even - mean)).mean() / 2
        variance += (second_moment / count - np.sum(precision**2)) / 4
        gain = gaussian.prior.norm(mean) ** 2 / 2 + np.sum(precision**2) / 4
        recent = Block.join([odd, recent])[: min(max_fit_states(odd), 8 * PAIRS)]
        return _NaturalGradient(
            mean, axes, precision, gain, variance / (count - 1), potentials[solved], recent
        )

    def step(self, gaussian: LowRankGaussian, rate: float) -> LowRankGaussian:
        """Return the Gaussian after a step. No variance more than doubles, so the precision stays positive."""
        prior, axes = gaussian.prior, self.axes
        changes, rotation = shared_eigh(prior.space.comm, rate * self.precision)
        factors, axes = np.maximum(1 + changes, 0.5), axes @ rotation
        shift = self.mean + axes @ ((1 / factors[:, None] - 1) * axes.pair(prior.mass(self.mean)))
        length = min(rate, MAX_SHIFT / max(prior.norm(shift), 1e-300))
        return gaussian.updated(-length * shift, axes, np.diag(factors))


class VariationalApproximation(GaussianResult):
    """The Gaussian that `variational` gives. It has a prior's methods, such as `std()` and `sample()`.

    Attributes:
        mean: The mean of the parameter.
        objective: Its J, estimated from the draws of the last steps.
        objective_error: The standard error of that.
        history: An estimate of J from each step.
        kl: The Kullback-Leibler divergence from the prior, in nats.
        evaluations: The number of gradients of the misfit.
        failures: The number of draws at which the model failed.
    """

    title = "Variational approximation"
    kind = "variational"

    def __init__(
        self,
        gaussian: LowRankGaussian,
        posterior: Posterior,
        history: Array,
        settings: dict[str, Any],
        numbers: dict[str, Any],
        variances: Array | None = None,
        witness: Witness | None = None,
    ) -> None:
        super().__init__(gaussian, variances)
        self.witness = witness
        self.posterior, self.history, self.settings = posterior, history, settings
        self.kl, self.seed = numbers.get("kl", gaussian.kl), settings["seed"]
        self.objective, self.objective_error = numbers["objective"], numbers["objective_error"]
        self.evaluations, self.failures = numbers["evaluations"], numbers["failures"]

    def summary(self) -> dict[str, Any]:
        names = "seed rank kl objective objective_error evaluations failures"
        numbers = {name: getattr(self, name) for name in names.split()}
        return sizes_of(self.posterior) | {"steps": len(self.history)} | numbers

    def to_record(self) -> Record:
        own = Record({self.kind: self.summary() | {"settings": self.settings}}, {"objectives": self.history})
        return super().to_record() | own

    @classmethod
    def from_record(cls, record: Record, posterior: Posterior) -> Self:
        gaussian, variances = recorded_gaussian(record, posterior.prior)
        own, history = record.numbers[cls.kind], record.arrays["objectives"]
        result = cls(gaussian, posterior, history, own["settings"], own, variances, record.witness)
        return result._as_recorded(record)
