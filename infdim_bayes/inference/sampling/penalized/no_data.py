"""A prior as a posterior without data, so that the samplers take it."""

import numpy as np

from infdim_bayes.core.distributions.prior import Prior
from infdim_bayes.core.likelihoods.noise import GaussianNoise
from infdim_bayes.core.models.base import Linearization
from infdim_bayes.core.models.transformed import ModelWithSpace
from infdim_bayes.core.posterior import Posterior
from infdim_bayes.linalg.blocks import Block, Space
from infdim_bayes.runtime.checks import Array


class NoData(ModelWithSpace):
    """A model whose one datum is always zero."""

    has_hessian = True

    def at(self, parameter: Block, near: Linearization | None = None) -> Linearization:
        return _Zero(self.space)


class _Zero(Linearization):
    def __init__(self, space: Space) -> None:
        self._space, self.value = space, np.zeros(1)

    def jacobian(self, directions: Block) -> Array:
        return np.zeros((1, directions.width))

    def transpose(self, weights: Array) -> Block:
        return self._space.zeros(weights.shape[1], dual=True)


def without_data(prior: Prior) -> Posterior:
    """Return the posterior that equals this prior."""
    return Posterior(prior, NoData(prior.space, 1), GaussianNoise([0.0], std=1.0))
