"""Priors that are made of others: by a transform, or as independent parts."""

from collections.abc import Callable, Mapping

import scipy.sparse

from infdim_bayes.core.distributions.base import ParameterLike
from infdim_bayes.core.distributions.prior import Prior
from infdim_bayes.core.distributions.transforms import (
    Exponential,
    Logistic,
    Piecewise,
    Transform,
)
from infdim_bayes.errors import InputError, RangeError
from infdim_bayes.linalg.blocks import Block
from infdim_bayes.linalg.random import Key
from infdim_bayes.linalg.spaces import ProductSpace
from infdim_bayes.runtime.checks import Array, finite_array
from infdim_bayes.runtime.collectives import all_ranks


class TransformedPrior(Prior):
    """The distribution of a transform of a Gaussian prior."""

    def __init__(self, base: Prior, transform: Transform | None) -> None:
        self.base, self.variance_error = base, base.variance_error
        self.earlier_default, self.penalties = base.earlier_default, base.penalties
        super().__init__(base.center, transform)

    def mass(self, whitened: Block) -> Block:
        return self.base.mass(whitened)

    def root(self, loads: Block) -> Block:
        return self.base.root(loads)

    def root_transpose(self, gradients: Block) -> Block:
        return self.base.root_transpose(gradients)

    def whiten(self, shifts: Block) -> Block:
        return self.base.whiten(shifts)

    def white_noise(self, key: Key, numbers: range) -> Block:
        return self.base.white_noise(key, numbers)

    @property
    def support_dimension(self) -> int:
        return self.base.support_dimension

    def cheap_noise(self, key: Key, numbers: range) -> Block:
        return self.base.cheap_noise(key, numbers)

    def compute_variances(self) -> Array:
        return self.base.variances

    @property
    def exact_variances(self) -> Array:
        return self.base.exact_variances

    def variances_of(self, part: str, weights: scipy.sparse.csr_array) -> Array:
        return self.base.variances_of(part, weights)

    def volumes(self) -> Array:
        return self.base.volumes()

    def untransformed(self) -> Prior:
        return self.base


def require_plain(prior: object) -> Prior:
    """Return the prior, after checking that it is a Gaussian without a transform."""
    if not isinstance(prior, Prior) or prior.transform is not None:
        raise InputError(
            f"expected a Gaussian prior with no transform of its own, not a {type(prior).__name__}"
        )
    return prior


class Positive(TransformedPrior):
    """The log-normal prior of m = `lower` + exp(x), where x has the Gaussian `prior`.

    Args:
        prior: The prior of x, which has no transform of its own.
        lower: The bound, one number.
    """

    def __init__(self, prior: Prior, lower: float = 0.0) -> None:
        if (least := finite_array("lower", lower)).ndim:
            raise InputError("lower must be one number")
        super().__init__(require_plain(prior), Exponential(float(least)))
        self.arguments = {"prior": prior} | ({"lower": lower} if lower else {})


class Bounded(TransformedPrior):
    """The prior of m = lower + (upper - lower) / (1 + exp(-x)), where x has the Gaussian `prior`.

    Args:
        prior: The prior of x, which has no transform of its own.
        lower: The lower bound: a number, or a field or array like the parameter.
        upper: The upper bound, in the same way.

    Raises:
        InputError: If the bounds cross anywhere.
    """

    def __init__(self, prior: Prior, lower: ParameterLike, upper: ParameterLike) -> None:
        space = require_plain(prior).space
        low, high = space.unwrap(lower, "lower").array, space.unwrap(upper, "upper").array
        if not all_ranks(space.comm, (low < high).all()):
            raise RangeError("lower must be below upper everywhere")
        super().__init__(prior, Logistic(low, high))
        self.arguments = {"prior": prior, "lower": lower, "upper": upper}


class JointPrior(Prior):
    """Independent priors for the named parts of a parameter. `Posterior` makes one from a dict.

    Args:
        parts: The prior of each part, by its name.

    Raises:
        InputError: If a part has parts of its own, or its mesh is on other ranks.
    """

    space: ProductSpace

    def __init__(self, parts: Mapping[str, Prior]) -> None:
        for name, part in parts.items():
            if not isinstance(part, Prior):
                raise InputError(f"the part {name!r} needs a prior, not a {type(part).__name__}")
        self.parts = self.arguments = dict(parts)
        self.variance_error = min(
            (part.variance_error for part in parts.values() if part.variance_error), default=0.0
        )
        self.earlier_default = next(filter(None, (part.earlier_default for part in parts.values())), None)
        self.penalties = {name: each for name, part in parts.items() for each in part.penalties.values()}
        space = ProductSpace({name: part.space for name, part in parts.items()})
        pieces = [(space.rows[name], part.transform) for name, part in parts.items() if part.transform]
        center = space.join({name: part.center for name, part in parts.items()})
        super().__init__(center, Piecewise(pieces) if pieces else None)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, JointPrior) and list(self.parts.items()) == list(other.parts.items())

    def has_coordinate_of(self, other: Prior) -> bool:
        return (
            isinstance(other, JointPrior)
            and list(self.parts) == list(other.parts)
            and all(part.has_coordinate_of(other.parts[name]) for name, part in self.parts.items())
        )

    def __hash__(self) -> int:
        return hash(tuple(self.parts.items()))

    def _each(self, method: Callable[[Prior, Block], Block], block: Block) -> Block:
        blocks = self.space.split_factors(block)
        return self.space.join({name: method(part, blocks[name]) for name, part in self.parts.items()})

    def balanced(self, whitened: Block) -> Block:
        return self._each(lambda part, block: part.balanced(block), whitened)

    def mass(self, whitened: Block) -> Block:
        return self._each(lambda part, block: part.mass(block), whitened)

    def root(self, loads: Block) -> Block:
        return self._each(lambda part, block: part.root(block), loads)

    def root_transpose(self, gradients: Block) -> Block:
        return self._each(lambda part, block: part.root_transpose(block), gradients)

    def whiten(self, shifts: Block) -> Block:
        return self._each(lambda part, block: part.whiten(block), shifts)

    def whitened_start(self, parameter: Block) -> Block:
        return self._each(lambda part, block: part.whitened_start(block), parameter)

    @property
    def support_dimension(self) -> int:
        return sum(part.support_dimension for part in self.parts.values())

    def _keys(self, key: Key) -> list[tuple[str, Prior, Key]]:
        return [(name, self.parts[name], key.at(index)) for index, name in enumerate(sorted(self.parts))]

    def white_noise(self, key: Key, numbers: range) -> Block:
        return self.space.join({name: part.white_noise(own, numbers) for name, part, own in self._keys(key)})

    def cheap_noise(self, key: Key, numbers: range) -> Block:
        return self.space.join({name: part.cheap_noise(own, numbers) for name, part, own in self._keys(key)})

    def _joined(self, rows_of: Callable[[Prior], Array]) -> Array:
        blocks = {name: Block(part.space, rows_of(part)) for name, part in self.parts.items()}
        return self.space.join(blocks).array[:, 0]

    def local_mean(self) -> Array:
        return self._joined(lambda part: part.local_mean())

    def compute_variances(self) -> Array:
        return self._joined(lambda part: part.variances)

    @property
    def exact_variances(self) -> Array:
        return self._joined(lambda part: part.exact_variances)

    def variances_of(self, part: str, weights: scipy.sparse.csr_array) -> Array:
        return self.parts[part].variances_of("", weights)

    def volumes(self) -> Array:
        return self._joined(lambda part: part.volumes())

    def untransformed(self) -> "JointPrior":
        return JointPrior({name: part.untransformed() for name, part in self.parts.items()})
