"""The Gaussian of all that named materials are made from."""

from collections.abc import Callable, Mapping

import numpy as np
import scipy.linalg
import scipy.optimize

from infdim_bayes.core.distributions.composite_priors import JointPrior
from infdim_bayes.core.distributions.named_materials.shares import level_correlation
from infdim_bayes.core.distributions.prior import Prior, Uncorrelated
from infdim_bayes.linalg.blocks import Block
from infdim_bayes.linalg.random import Key
from infdim_bayes.linalg.spaces import ExtendedSpace
from infdim_bayes.runtime.checks import Array


class LatentPrior(Prior):
    """The Gaussian of named materials' level fields and unknown values. It is zero in the parameter's own rows.

    Args:
        field: The prior of one level field.
        offsets: What is added to each one's mean, in its standard deviations, by the material's name.
        unknown: The priors of the unknown values, likewise.
    """

    space: ExtendedSpace

    def __init__(self, field: Prior, offsets: Mapping[str, float], unknown: Mapping[str, Prior]) -> None:
        levels = {f"level of {name}": offset for name, offset in offsets.items()}
        latent = dict.fromkeys(levels, field) | {
            f"value of {name}": prior.untransformed() for name, prior in unknown.items()
        }
        nothing, std = field.space.zeros(), Block(field.space, np.sqrt(field.variances))
        self._independent = joint = JointPrior({"": Uncorrelated(nothing, nothing.array), **latent})
        self._field, self._count = field, len(levels)
        self._values = [
            (joint.space.rows[name], prior) for name, prior in latent.items() if name not in levels
        ]
        self._root = scipy.linalg.sqrtm(level_correlation(len(levels)))
        self.variance_error, self.earlier_default = joint.variance_error, joint.earlier_default
        center = joint.center + joint.space.join({name: offset * std for name, offset in levels.items()})
        space = ExtendedSpace(field.space, {name: prior.space for name, prior in latent.items()})
        super().__init__(Block(space, center.array))

    def _each(self, method: Callable[[Prior, Block], Block], block: Block, mix: Array | None = None) -> Array:
        """Apply a method to the values, and to all level fields as one block, whose images `mix` combines."""
        size, width, values = (
            self._field.space.local_size,
            block.width,
            block.expect(self.space, dual=block.dual),
        )
        result, levels = np.zeros_like(values), slice(size, (1 + self._count) * size)
        stacked = values[levels].reshape(size, self._count * width, order="F")
        images = method(self._field, Block(self._field.space, stacked, dual=block.dual)).array
        images = images.reshape(size, self._count, width, order="F")
        images = images if mix is None else np.einsum("ij,njc->nic", mix, images)
        result[levels] = images.reshape(size * self._count, width, order="F")
        for rows, prior in self._values:
            if rows.stop - rows.start == prior.space.local_size:  # rank 0 alone has the row of a number
                result[rows] = method(prior, Block(prior.space, values[rows], dual=block.dual)).array
        return result

    def mass(self, whitened: Block) -> Block:
        images, size = (
            self._each(lambda prior, block: prior.mass(block), whitened),
            self._field.space.local_size,
        )
        images[:size] = whitened.array[:size]
        return Block(self.space, images, dual=True)

    def root(self, loads: Block) -> Block:
        return Block(self.space, self._each(lambda prior, block: prior.root(block), loads, self._root))

    def root_transpose(self, gradients: Block) -> Block:
        return Block(
            self.space, self._each(lambda prior, block: prior.root_transpose(block), gradients, self._root)
        )

    def whiten(self, shifts: Block) -> Block:
        inverse = np.linalg.inv(self._root)
        return Block(self.space, self._each(lambda prior, block: prior.whiten(block), shifts, inverse))

    def white_noise(self, key: Key, numbers: range) -> Block:
        return Block(self.space, self._independent.white_noise(key, numbers).array, dual=True)

    def cheap_noise(self, key: Key, numbers: range) -> Block:
        return Block(self.space, self._independent.cheap_noise(key, numbers).array, dual=True)

    @property
    def support_dimension(self) -> int:
        return self._independent.support_dimension

    def compute_variances(self) -> Array:
        return self._independent.variances

    @property
    def exact_variances(self) -> Array:
        return self._independent.exact_variances

    def volumes(self) -> Array:
        return self._independent.volumes()
