"""Draws for the materials of a Gaussian approximation, by Hamiltonian Monte Carlo on a `LinearModel`.

A Gaussian knows the data only through their slope at its own interfaces. So its draws grow islands that the data
exclude, and its probabilities are not calibrated. These chains start from it, and see the whole level-set map.

The constants were tuned on benchmarks/materials.py, for the least work that leaves the probabilities calibrated.
"""

import itertools
import time
from dataclasses import replace
from typing import Any

import numpy as np

from infdim_bayes.core.distributions.low_rank import LowRankGaussian
from infdim_bayes.core.distributions.prior import Prior
from infdim_bayes.errors import SolveError
from infdim_bayes.inference.gaussian_results import GaussianResult
from infdim_bayes.inference.sampling.kernels.transitions import MAX_ENERGY_ERROR
from infdim_bayes.inference.sampling.mcmc import KEPT_BYTES
from infdim_bayes.inference.sampling.traces import MIN_DRAWS
from infdim_bayes.linalg.blocks import Block
from infdim_bayes.linalg.eigen import principal_axes
from infdim_bayes.linalg.random import Key
from infdim_bayes.materials.deadline import Deadline
from infdim_bayes.materials.features import Features
from infdim_bayes.materials.linearized import LinearModel, Reduction
from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.progress import Progress

CHAINS = 16
"""The chains that run side by side, in one block."""
TEMPERINGS = (0.01, 0.03, 0.1, 0.3, 1.0, 1.0, 1.0)
"""The factor on the misfit in each stage of the warm-up. After the first few, the chains have forgotten their start."""
CORRECTED_AFTER = (2, 4, 5)
"""After these stages the model is linearised at the chains' mean, and its error is measured."""
LENGTH, MAX_STEPS = 7.0, 24
"""The angle of a trajectory, and the most steps in which it is taken."""
FIRST_ANGLE, ACCEPTANCE = 0.1, 0.7
"""The first step size, and the acceptance rate to which it is tuned."""
STRAGGLER = 6.0
"""In the warm-up, a chain is stuck if its misfit exceeds the median by so many standard deviations of a chi-square."""
SKETCHES, MAX_RANK, LEAST_EIGENVALUE = 16, 256, 0.3
"""Each chain gives so many random rows of its Jacobian for the reference, which keeps these of their eigenpairs."""


class _Chains:
    """The chains under way, with the step size of each. A position is the dual vector u with x = center + K u."""

    def __init__(self, prior: Prior, model: LinearModel, start: Block, key: Key, deadline: Deadline) -> None:
        self.prior, self.model, self.positions = prior, model, start[[0] * CHAINS]
        self.angles, self._keys = np.full(CHAINS, FIRST_ANGLE), map(key.at, itertools.count())
        self._solved: list[tuple[Block, Array]] = []
        self._deadline = deadline

    @property
    def coordinates(self) -> Block:
        return self.prior.center + self.prior.root(self.positions)

    def regroup(self) -> None:
        """Move the chains that are stuck far from the data to where the others are."""
        residuals = self.model.residuals(self.coordinates)[0]
        misfits = self.tempering * np.sum(residuals**2, axis=0) / 2
        is_near = misfits <= np.median(misfits) + STRAGGLER * np.sqrt(1 + len(residuals) / 2)
        chosen = np.arange(CHAINS)
        chosen[~is_near] = chosen[is_near][: np.sum(~is_near)]
        self.positions, self.angles = self.positions[chosen], self.angles[chosen]

    def refit(self, tempering: float) -> None:
        """Take the Gaussian with the chains' mean and their mean Gauss-Newton Hessian as the reference."""
        prior, coordinates, self.tempering = self.prior, self.coordinates, tempering
        noises = next(self._keys).generator().standard_normal((SKETCHES, len(self.model.offset), CHAINS))
        pull = self.model.residuals(coordinates)[1]
        sketch = Block.join([prior.root_transpose(pull(noise)) for noise in noises])
        vectors, values = principal_axes(
            sketch * np.sqrt(tempering / sketch.width), prior.mass, LEAST_EIGENVALUE
        )
        mean = prior.whiten(_mean_of(coordinates) - prior.center)
        self.reference = LowRankGaussian(prior, mean, values[:MAX_RANK], vectors[:MAX_RANK])

    def _potential(self, offsets: Block, along: Array) -> tuple[Array, Block, Block, Array]:
        """Return the potential U against the reference, at these offsets from its mean.

        Args:
            along: The offsets' coordinates on the reference's eigenvectors V, whose eigenvalues are Lambda.

        Returns:
            U; its gradient plus V Lambda `along`; the reference's covariance times the gradient, as dual vectors; and
            the coordinates of those on V.
        """
        prior, reference, values = self.prior, self.reference, self.reference.values[:, None]
        residuals, pull = self.model.residuals(prior.center + prior.root(reference.mean_position + offsets))
        duals = pull(self.tempering * residuals)
        gradients = (
            prior.root_transpose(duals.like(np.nan_to_num(duals.array, posinf=0, neginf=0))) + reference.mean
        )
        loads = prior.mass(gradients)
        own = reference.vectors.pair(loads)
        forces = loads - prior.mass(reference.vectors @ (values / (1 + values) * (own + along)))
        squares = self.tempering * np.sum(residuals**2, axis=0) - np.sum(values * along**2, axis=0)
        return (
            squares / 2 + reference.mean.pair(offsets)[0],
            gradients,
            forces,
            (own - values * along) / (1 + values),
        )

    @np.errstate(all="ignore")
    def step(self, gain: float) -> Array:
        """Make one transition, tune the step sizes with this gain, and return the acceptance probabilities.

        It is that of `metropolis_step`. But it carries the coordinates on the reference's eigenvectors along, which
        saves five of the seven products with those, and they would cost more than the model.
        """
        key, reference = next(self._keys), self.reference
        jitters, uniforms = key.at(0).generator().random((2, CHAINS))
        angles = np.minimum(self.angles * (0.5 + 0.7 * jitters), 1.0)
        cos, sin, values = np.cos(angles), np.sin(angles), reference.values[:, None]
        count = int(np.clip(round(LENGTH / np.median(self.angles)), 2, MAX_STEPS))
        offsets = self.positions - reference.mean_position
        velocities = reference.power(self.prior.white_noise(key.at(1), range(CHAINS)), -0.5)
        along, speeds = reference.vectors.pair(offsets), reference.vectors.pair(velocities)
        errors, is_stable = np.zeros(CHAINS), np.ones(CHAINS, bool)
        for done in range(count + 1):
            potential, gradients, forces, pushes = self._potential(offsets, along)
            errors -= potential * (not done)
            is_stable &= errors + potential < MAX_ENERGY_ERROR
            kick = np.tan(angles / 2) * (2 if 0 < done < count else 1) * is_stable
            middle, middle_speeds = velocities - forces * (kick / 2), speeds - pushes * (kick / 2)
            errors -= kick * (gradients.pair_columns(middle) - np.sum(values * along * middle_speeds, axis=0))
            velocities, speeds = velocities - forces * kick, speeds - pushes * kick
            if done < count:
                offsets, velocities = offsets * cos + velocities * sin, velocities * cos - offsets * sin
                along, speeds = along * cos + speeds * sin, speeds * cos - along * sin
        acceptance = np.where(is_stable, np.exp(-np.maximum(errors + potential, 0.0)), 0.0)
        accepted = uniforms < acceptance
        self.positions.array[:, accepted] = (reference.mean_position + offsets[accepted]).array
        excess = acceptance - ACCEPTANCE
        self.angles = np.minimum(self.angles * np.exp(gain * (excess + excess.mean()) / 2), 1.5)
        return acceptance

    def solve(self) -> tuple[Block, Array, Array]:
        """Return the features of the states at whose sharp materials the model can be solved, and `true_residuals`."""
        model, coordinates = self.model, self.coordinates
        residuals, remainders = model.true_residuals(model.features.sharp(coordinates), self._deadline)
        if (is_solved := np.isfinite(residuals).all(axis=0)).sum() < CHAINS / 2:
            raise SolveError(f"the model fails at {np.sum(~is_solved)} of {CHAINS} draws of the materials")
        return model.features(coordinates)[0][is_solved], residuals[:, is_solved], remainders[is_solved]

    def correct(self) -> None:
        """Linearise the model at the chains' mean, and measure its error at them and at their last such states."""
        solved = [*self._solved, self.solve()[:2]]
        model = LinearModel.at(
            self.model.features, self.model.reduction, _mean_of(solved[-1][0]), self._deadline
        )
        self.model = model.corrected(
            Block.join([each for each, _ in solved]), np.hstack([each for _, each in solved])
        )
        self._solved = solved[-1:] if self.tempering == 1 else []


def _mean_of(block: Block) -> Block:
    return block @ np.full((block.width, 1), 1 / block.width)


def refined_draws(
    approximation: GaussianResult, count: int, seed: int, progress: bool, deadline: Deadline
) -> tuple[Block, dict[str, Any]]:
    """Make so many draws, and return those that are kept and the numbers that describe the work.

    The chains stand side by side. Draws are thinned where they would take more memory than those of `sample` do.

    Raises:
        SolveError: If the model fails at the approximation's centre, or at most of the draws; or if the work would
            not end by the `deadline`.
    """
    posterior, key, length = approximation.posterior, Key(seed), max(-(-count // CHAINS), 4)
    posterior.prior.require_gaussian(
        "this Gaussian cannot be refined", "Take the materials from sample or smc"
    )
    prior, features, stage_length = posterior.prior, Features(posterior), int(np.clip(length // 5, 2, 50))
    total = stage_length * len(TEMPERINGS) + length
    durations: list[float] = []

    def step(gain: float) -> Array:
        began, acceptance = time.monotonic(), chains.step(gain)
        durations.append(time.monotonic() - began)
        # The first may include compiling, so it predicts nothing.
        deadline.check(min(durations[1:], default=0.0) * (total - len(durations)))
        return acceptance

    with Progress(posterior.comm, "Materials", progress) as report:
        reduction = Reduction.of(features, posterior, approximation, key.at(0), deadline)
        model = LinearModel.at(features, reduction, features(approximation.center)[0], deadline)
        # The smoothed steps may fit far worse than the prior's own, and chains cannot start far from their target.
        model = replace(model, variances=TEMPERINGS[0] * model.offset**2)
        chains = _Chains(prior, model, approximation.gaussian.mean_position, key.at(1), deadline)
        for stage, tempering in enumerate(TEMPERINGS):
            chains.refit(tempering)
            for _ in range(stage_length):
                step(1.0)
            chains.regroup()
            if stage in CORRECTED_AFTER:
                chains.correct()
            report.count((stage + 1) * stage_length, total, "warm-up")
        stride = min(
            int(np.ceil(length * CHAINS * prior.center.nbytes / KEPT_BYTES)), max(length // MIN_DRAWS, 1)
        )
        kept, acceptances = [], []
        for done in range(1, length + 1):
            acceptances.append(step(0.2))
            if done % stride == 0:
                kept.append(prior.physical(chains.coordinates))
            report.count(total - length + done, total, "transitions")
        numbers = {"seed": seed, "chains": CHAINS, "acceptance": float(np.mean(acceptances))} | _fit_of(
            chains
        )
    return Block.join(kept), numbers


def _fit_of(chains: _Chains) -> dict[str, Any]:
    """Return how well the chains' last states fit the data, and how well their model does there, by true solves."""
    model, (features, residuals, remainders) = chains.model, chains.solve()
    errors, variances = model.errors(features, residuals), 1 + model.variances[:, None]

    def root_mean(squares: Array) -> float:
        return float(np.sqrt(squares.mean())) if squares.size else 0.0

    return {
        "combinations": len(errors),
        "failures": CHAINS - features.width,
        "rms_residual": root_mean(residuals**2 / variances),
        "linear_error": root_mean(errors**2),
        "likelihood_error": float(remainders.std() / np.sqrt(max(len(errors), 1))),
        "error_ratio": root_mean((1 + errors**2) / variances),
    }
