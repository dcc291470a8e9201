"""A model behind a prior's transform and its choice of parts."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
from mpi4py import MPI

from infdim_bayes.core.distributions.base import ParameterLike
from infdim_bayes.core.distributions.composite_priors import JointPrior
from infdim_bayes.core.distributions.prior import Prior, Uncorrelated
from infdim_bayes.core.distributions.transforms import RowOperator
from infdim_bayes.core.models.base import (
    DataOperator,
    Forward,
    Linearization,
    Model,
    Pullback,
    Solved,
    WrappedForward,
)
from infdim_bayes.core.models.differenced import with_hessian
from infdim_bayes.core.models.grouped import shared_out
from infdim_bayes.core.models.jacobian_rows import JacobianRows, WrappedRows
from infdim_bayes.core.sensors import Sensors
from infdim_bayes.errors import InputError, SolveError
from infdim_bayes.linalg.blocks import Block, Space
from infdim_bayes.linalg.counts import Counts
from infdim_bayes.linalg.spaces import widest
from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.groups import Groups, common, groups_of


class ModelWithSpace(Model, Forward):
    """A model that knows the space of its parameter. A subclass needs only the method `at`.

    Args:
        space: That of the parameter: a `FieldSpace`, an `ArraySpace`, or a `ProductSpace` of named parts.
        size: The number of data.
        sensors: What reports say of each datum, such as `Points` or `DataLabels`.
        comm: The ranks that solve together, if they are not those of the space. The parameter of a parallel solver
            may be an array that every rank holds.
    """

    def __init__(
        self,
        space: Space,
        size: int,
        *,
        sensors: Sensors | Sequence[Sensors] = (),
        comm: MPI.Comm | None = None,
    ) -> None:
        if not isinstance(space, Space):
            raise InputError(f"space must be a Space, such as FieldSpace(Q), not a {type(space).__name__}")
        self.space, self.size, self.sensors, self.counts = space, size, sensors, Counts()
        self.parts = frozenset(space.parts if space.has_parts else ())
        self.comm = space.comm if comm is None else widest([comm, space.comm])
        self.groups = space.groups if comm is None else common([groups_of(comm), space.groups])

    @property
    def known_parts(self) -> frozenset[str]:
        return self.parts

    def own_spaces(self) -> list[Space]:
        return [self.space]

    def __call__(self, parameter: ParameterLike) -> np.ndarray:
        """Return the predicted data in the order of their rows, on every rank. They are complex if `is_complex`."""
        with shared_out(self).at(self.space.unwrap(parameter, "the parameter")) as here:
            return here.value.astype(float).view(complex) if self.is_complex else here.value

    def bind(self, prior: Prior) -> Forward:
        return compose(self, prior)


def compose(inner: Forward, prior: Prior) -> Forward:
    """Put the prior's transform, and the choice of the parts that a map takes, in front of that map.

    Args:
        inner: A map of the parameter, or of some of its named parts.
        prior: That of the whole parameter.

    Returns:
        The same data, as a function of the prior's Gaussian coordinate.

    Raises:
        InputError: If the prior is not on the map's space.
    """
    _require_match(inner.space, prior.space)
    is_plain = inner.space == prior.space and prior.transform is None and inner.groups is prior.space.groups
    return with_hessian(inner if is_plain else _Composed(inner, prior), prior)


def bound(model: Model, prior: Prior) -> Forward:
    """Return the map that algorithms use: with second derivatives, and with its work divided among groups of ranks."""
    return shared_out(with_hessian(model.bind(prior), prior))


def stand_in(prior: Prior) -> Prior:
    """Return a prior of the parameter itself, with no transform and no latent rows, that has this one's scales.

    A model that is bound to it is a function of the parameter, which `compose` can put behind the prior.
    """
    means, variances = (
        Block(prior.space, each).by_part() for each in (prior.local_mean(), prior.local_variance())
    )
    parts = {name: Uncorrelated(means[name], np.sqrt(variances[name].array)) for name in means}
    return JointPrior(parts) if prior.space.has_parts else parts[""]


def _require_match(needed: Space, given: Space, name: str = "parameter") -> None:
    if needed.has_parts:
        if not (given.has_parts and needed.parts.keys() <= given.parts.keys()):
            raise InputError(
                f"the model needs a dict of priors for {list(needed.parts)}, but the prior is on {given}"
            )
        for part, space in needed.parts.items():
            _require_match(space, given.parts[part], f"part {part!r}")
    elif given.has_parts or needed != given.parts[""]:
        raise InputError(
            f"the model's {name} is on {needed} and its prior is on {given}; "
            "they must be alike, and fields must have the same mesh and the same element"
        )


class _Composed(WrappedForward):
    def __init__(self, inner: Forward, prior: Prior) -> None:
        super().__init__(inner)
        self.transform, self.space = prior.transform, prior.space
        self.comm = widest([inner.comm, self.space.comm])
        self.groups = common([inner.groups, self.space.groups])

    def portion(self, groups: Groups) -> Forward | None:
        return self.with_portion_of_inner(groups)

    def at(self, parameter: Block, near: Linearization | None = None) -> Linearization:
        physical = self._physical(parameter)
        if not physical.is_finite():
            raise SolveError("the transformed parameter is not finite")
        inner = self.inner.at(self.select(physical), near.inner if isinstance(near, _ComposedPoint) else None)
        return _ComposedPoint(self, inner, parameter)

    def at_each(self, parameters: Block, *, derivatives: bool = False) -> Iterator[Solved]:
        if self.workers == 1 or not (physical := self._physical(parameters)).is_finite():
            yield from super().at_each(parameters)
            return
        for column, inner in enumerate(self.inner.at_each(self.select(physical), derivatives=derivatives)):
            yield inner if isinstance(inner, SolveError) else _ComposedPoint(self, inner, parameters[column])

    def _physical(self, coordinates: Block) -> Block:
        return coordinates.like(self.transform(coordinates.array)) if self.transform else coordinates

    def select(self, block: Block) -> Block:
        """Return the parts that the inner map takes."""
        return _move(block, self.inner.space)

    def embed(self, block: Block) -> Block:
        """Apply the transpose of `select`."""
        return _move(block, self.space)


def _move(block: Block, space: Space) -> Block:
    if block.space == space:
        return block
    return space.join({name: part for name, part in block.by_part().items() if name in space.parts})


class _ComposedPoint(Linearization):
    def __init__(self, outer: _Composed, inner: Linearization, parameter: Block) -> None:
        self.outer, self.inner, self.value = outer, inner, inner.value
        self.slopes = outer.transform.slopes(parameter.array) if outer.transform else None

    def push(self, directions: Block) -> Block:
        return self.outer.select(
            directions.like(self.slopes.push(directions.array)) if self.slopes else directions
        )

    def pull(self, duals: Block) -> Block:
        whole = self.outer.embed(duals)
        return whole.like(self.slopes.pull(whole.array)) if self.slopes else whole

    def jacobian(self, directions: Block) -> Array:
        return self.inner.jacobian(self.push(directions))

    def transpose(self, weights: Array) -> Block:
        return self.pull(self.inner.transpose(weights))

    def pull_back(self, weights: Array) -> Pullback:
        return _ComposedPullback(self, self.inner.pull_back(weights))

    def prepare_jacobian(self) -> None:
        self.inner.prepare_jacobian()

    def jacobian_rows(self) -> Sequence[JacobianRows]:
        return [WrappedRows(each, pull=self.pull) for each in self.inner.jacobian_rows()]

    def close(self) -> None:
        self.inner.close()


class _ComposedPullback(Pullback):
    def __init__(self, point: _ComposedPoint, inner: Pullback) -> None:
        self._point, self._inner = point, inner
        self.gradient = point.pull(inner.gradient)

    @cached_property
    def _transform_hessian(self) -> RowOperator:
        point = self._point
        return (
            point.slopes.hessian(point.outer.embed(self._inner.gradient).array)
            if point.slopes
            else np.zeros_like
        )

    def hessian(self, directions: Block, outer: DataOperator) -> Block:
        images = self._point.pull(self._inner.hessian(self._point.push(directions), outer))
        return images + images.like(self._transform_hessian(directions.array))
