"""A Gaussian near a measure with a total variation, as the reference of a sampler.

The total variation has no Hessian at the MAP point. But its mean Hessian under a Gaussian is about that of
sqrt(|g|^2 + e^2), where e is the spread of each slope g. That spread depends on the Gaussian in turn, so the two are
found by a fixed-point iteration. The constants were chosen by judgement. They bear on how fast a sampler mixes, and not
on the distribution that it leaves invariant.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from infdim_bayes.core.distributions.low_rank import LowRankGaussian
from infdim_bayes.core.distributions.prior import Prior
from infdim_bayes.core.distributions.variation.functional import Penalty
from infdim_bayes.inference.sampling.kernels.adaptation import max_fit_states
from infdim_bayes.linalg.blocks import Block, slices
from infdim_bayes.linalg.eigen import factored_spectrum, gram, nystrom_factor, principal_axes, shared_eigh
from infdim_bayes.linalg.random import Key, Stream
from infdim_bayes.runtime.checks import Array

ROUNDS = 5
"""Each round of the iteration about halves the error in the logarithm of a spread."""
DRAWS = 32
"""The draws that give the spread of the slopes."""
PENALTY_DRAWS = 1024
"""The draws that give the mean of the penalty."""
SPREAD_FACTOR = 1.4
"""With e^2 at so many times the variance, the two Hessians agree for a flat mean: it is 1.57 in 1D, and 1.27 in 2D."""
FIRST_RANK, NEGLIGIBLE_EIGENVALUE = 32, 0.5
"""The rank is doubled from the first number until it reaches eigenvalues below the second, or fills the memory."""


def with_penalty(gaussian: LowRankGaussian) -> LowRankGaussian:
    """Return the Gaussian with the curvature of its prior's total variation added. It needs no solve of a model."""
    prior, key = gaussian.prior, Stream.PENALIZED_GAUSSIAN.key()
    if not prior.penalties:
        return gaussian
    known, result = gaussian.vectors * np.sqrt(gaussian.values), gaussian
    centre, most = (
        prior.center + prior.shift(gaussian.mean),
        min(prior.space.size, max_fit_states(prior.center)),
    )
    draws = prior.white_noise(key.at(0), range(DRAWS))
    noise = prior.white_noise(key.at(1), range(min(FIRST_RANK, most)))
    for index in range(ROUNDS):
        tensors = _mean_tensors(prior, centre, result.power(draws, -0.5))
        factor = _factor(prior, tensors, noise)
        while (
            index
            and factor.width == noise.width < most
            and _least_eigenvalue(prior, factor) > NEGLIGIBLE_EIGENVALUE
        ):
            more = range(noise.width, min(2 * noise.width, most))
            noise = Block.join([noise, prior.white_noise(key.at(1), more)])
            factor = _factor(prior, tensors, noise)
        spectrum = factored_spectrum(Block.join([known, factor]), prior.mass, NEGLIGIBLE_EIGENVALUE / 5, None)
        result = replace(gaussian, values=spectrum.values, vectors=spectrum.vectors)
    return result


def mean_penalty(gaussian: LowRankGaussian, key: Key) -> tuple[float, float]:
    """Return the mean under a Gaussian of its prior's penalty, with its standard error. No model is solved."""
    prior, values = gaussian.prior, []
    if not prior.penalties:
        return 0.0, 0.0
    for part in slices(PENALTY_DRAWS):
        positions = gaussian.unstandardize(prior.white_noise(key, range(PENALTY_DRAWS)[part]))
        values += list(Penalty(prior.penalties)(prior.center + prior.root(positions)))
    return float(np.mean(values)), float(np.std(values, ddof=1) / np.sqrt(PENALTY_DRAWS))


def _mean_tensors(prior: Prior, centre: Block, offsets: Block) -> dict[str, Array]:
    """Return about the mean Hessian of each variation, over the centre plus these changes of the position."""
    penalty, tensors = Penalty(prior.penalties), {}
    centres, shifts = penalty.parts_of(centre), penalty.parts_of(prior.root(offsets))
    for name, variation in prior.penalties.items():
        slopes = variation.slopes(centres[name])
        variances = np.mean(
            variation.lengths(variation.slopes(shifts[name]), 1e-9) ** 2, axis=2, keepdims=True
        )
        lengths = np.sqrt(variation.lengths(slopes, 0.0) ** 2 + SPREAD_FACTOR * variances)
        tensors[name] = variation.tensors(slopes, lengths, slopes / lengths)
    return tensors


def _factor(prior: Prior, tensors: Mapping[str, Array], noise: Block) -> Block:
    """Return Nystrom's factor of the whitened curvature, after one step of the power method from this noise."""

    def curvature(loads: Block) -> Block:
        return prior.root_transpose(Penalty(prior.penalties).curvature(tensors, prior.root(loads)))

    tests = prior.mass(principal_axes(curvature(noise), prior.mass, 0.0)[0])
    return nystrom_factor(tests, curvature(tests), 1e-4)


def _least_eigenvalue(prior: Prior, factor: Block) -> float:
    return float(shared_eigh(prior.space.comm, gram(factor, prior.mass))[0][-1])
