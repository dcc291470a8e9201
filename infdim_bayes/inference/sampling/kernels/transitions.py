"""Metropolis transitions that are exact for a Gaussian, and so keep their acceptance rate as the mesh is refined.

The target is written as exp(-U) times a reference, which is a mixture of Gaussians. U is called the potential.
A transition first draws a component for each state, with the probability that the state came from it. In that
component's standardized coordinates the target is exp(-U) times white noise, which a rotation with other white noise
leaves invariant. The step size is the angle of that rotation.
"""

from dataclasses import dataclass

import numpy as np

from infdim_bayes.core.distributions.low_rank import LowRankGaussian
from infdim_bayes.core.distributions.prior import Prior
from infdim_bayes.core.distributions.variation.functional import Penalty
from infdim_bayes.inference.sampling.ensemble import Ensemble, Evaluator
from infdim_bayes.inference.sampling.mixture import Mixture
from infdim_bayes.linalg.blocks import Block
from infdim_bayes.linalg.random import Key
from infdim_bayes.runtime.checks import Array

MAX_ENERGY_ERROR = 1000.0
"""A trajectory along which the energy varies by more has diverged, and is given up. Stan uses the same limit."""
QUARTER_TURN = np.pi / 2
"""The largest useful angle. It gives an independent draw of the reference."""


@dataclass(frozen=True, eq=False)
class Target:
    """The measure posterior^beta `initial`^(1 - beta), for beta = `tempering`, written against a `reference`.

    Without an initial distribution it is the posterior. With `keeps_penalty`, the initial distribution is multiplied
    by exp(-penalty) for the prior's total variation, which thus has its whole strength at any beta.
    """

    reference: Mixture
    initial: Mixture | None = None
    tempering: float = 1.0
    keeps_penalty: bool = False

    @property
    def _prior(self) -> Prior:
        return self.reference.components[0].prior

    def potential(self, ensemble: Ensemble) -> Array:
        """Return U at each state. It is infinite where the model failed."""
        potential = self.tempering * ensemble.misfits + self.reference.log_density(ensemble.positions)
        if self.keeps_penalty:
            potential += (1 - self.tempering) * Penalty(self._prior.penalties)(ensemble.parameters)
        if self.initial is None:
            return potential
        return potential - (1 - self.tempering) * self.initial.log_density(ensemble.positions)

    def gradients(self, ensemble: Ensemble, labels: np.ndarray | None = None) -> Block:
        """Return the gradient of U at each state, in the standardized coordinates of the component with its label.

        By default that is the first component.
        """
        assert ensemble.gradients is not None
        positions = ensemble.positions
        if labels is None:
            labels = np.zeros(ensemble.width, dtype=int)
        gradients = self.tempering * ensemble.gradients + self.reference.log_density_gradients(positions)
        if self.keeps_penalty:
            in_x = Penalty(self._prior.penalties).gradients(ensemble.parameters)
            gradients = gradients + (1 - self.tempering) * self._prior.root_transpose(in_x)
        if self.initial is not None:
            gradients = gradients - (1 - self.tempering) * self.initial.log_density_gradients(positions)
        return self.reference.apply(lambda gaussian, block: gaussian.power(block, -0.5), labels, gradients)


@dataclass(frozen=True)
class Transition:
    """The new states after one transition, and what happened to the proposal of each.

    Attributes:
        acceptance: The probability with which it was accepted.
        failed: Whether the model failed on the way.
        diverged: Whether the energy error exceeded `MAX_ENERGY_ERROR`.
        steps: The solves that it took.
    """

    ensemble: Ensemble
    acceptance: Array
    failed: np.ndarray
    diverged: np.ndarray
    steps: np.ndarray


def metropolis_step(
    evaluator: Evaluator, target: Target, ensemble: Ensemble, key: Key, angles: Array, step_counts: np.ndarray
) -> Transition:
    """Propose for each state `step_counts` rotations by its angle, and accept or reject the result.

    If the ensemble has gradients, a kick before and after each rotation makes this HMC, or MALA for one rotation.
    Without them it is pCN. The length of a kick, tan(angle / 2), makes the step exact where U is linear.
    """
    reference, prior, width = target.reference, evaluator.posterior.prior, ensemble.width
    has_gradients = ensemble.gradients is not None
    label_uniforms, accept_uniforms = key.at(0).generator().random((2, width))
    labels = reference.draw_labels(label_uniforms, ensemble.positions)
    position = reference.apply(LowRankGaussian.standardize, labels, ensemble.positions)
    velocity = prior.white_noise(key.at(1), range(width))
    gradients = target.gradients(ensemble, labels) if has_gradients else None
    energy = -target.potential(ensemble)  # the change since the start, without the present U

    acceptance, steps = np.zeros(width), np.zeros(width, dtype=int)
    failed, diverged = np.zeros((2, width), dtype=bool)
    lowest_error, highest_error = np.zeros((2, width))
    active = np.arange(width)  # the states whose trajectories go on

    def kick(velocity: Block, gradients: Block | None) -> Block:
        if gradients is None:
            return velocity
        impulse = gradients * np.tan(angles[active] / 2)
        change = prior.mass(impulse)
        energy[active] += impulse.pair_columns(0.5 * change - velocity)
        return velocity - change

    while len(active):
        velocity = kick(velocity, gradients)
        cos, sin = np.cos(angles[active]), np.sin(angles[active])
        position, velocity = position * cos + velocity * sin, velocity * cos - position * sin
        proposed = reference.apply(LowRankGaussian.unstandardize, labels[active], position)
        trial = evaluator(proposed, gradients=has_gradients)
        gradients = target.gradients(trial, labels[active]) if has_gradients else None
        with np.errstate(over="ignore", invalid="ignore"):
            velocity = kick(velocity, gradients)
            error = energy[active] + target.potential(trial)
        steps[active] += 1

        lowest_error[active] = np.minimum(lowest_error[active], error)
        highest_error[active] = np.maximum(highest_error[active], error)
        is_stable = highest_error[active] - lowest_error[active] < MAX_ENERGY_ERROR
        is_unstable = (~is_stable & (step_counts[active] > 1)) | np.isnan(error)
        failed[active] = ~np.isfinite(trial.misfits)
        diverged[active] = (is_unstable | (has_gradients & (error > MAX_ENERGY_ERROR))) & ~failed[active]

        is_valid = ~(failed[active] | diverged[active])
        is_last = steps[active] >= step_counts[active]
        acceptance[active] = np.where(is_last & is_valid, np.exp(-np.maximum(error, 0.0)), 0.0)
        if (accepted := accept_uniforms[active] < acceptance[active]).any():
            ensemble = ensemble.replaced(active[accepted], trial[accepted])
        if not (goes_on := is_valid & ~is_last).all():
            active, position, velocity = active[goes_on], position[goes_on], velocity[goes_on]
            gradients = None if gradients is None else gradients[goes_on]
    return Transition(ensemble, acceptance, failed, diverged, steps)


def jump_between_modes(evaluator: Evaluator, target: Target, ensemble: Ensemble, key: Key) -> Ensemble:
    """Propose for each state the same standardized coordinates in another component, and accept or reject that."""
    reference = target.reference
    if len(reference.weights) == 1:
        return ensemble
    old_uniforms, new_uniforms, accept_uniforms = key.generator().random((3, ensemble.width))
    old, new = reference.draw_labels(old_uniforms, ensemble.positions), reference.draw_labels(new_uniforms)
    if not len(active := np.flatnonzero(old != new)):
        return ensemble
    standardized = reference.apply(LowRankGaussian.standardize, old[active], ensemble.positions[active])
    proposed = reference.apply(LowRankGaussian.unstandardize, new[active], standardized)
    trial = evaluator(proposed, gradients=ensemble.gradients is not None)
    log_ratios = target.potential(ensemble[active]) - target.potential(trial)
    accepted = accept_uniforms[active] < np.exp(np.minimum(log_ratios, 0.0))
    return ensemble.replaced(active[accepted], trial[accepted])
