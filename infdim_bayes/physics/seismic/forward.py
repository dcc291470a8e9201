"""The seismograms as a map of the inferred parts of the medium, with its derivatives."""

import copy
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Self

import numpy as np

from infdim_bayes.extend import (
    Array,
    Block,
    Costs,
    DataOperator,
    Forward,
    Groups,
    Linearization,
    ProductSpace,
    Pullback,
    Space,
)
from infdim_bayes.physics.seismic.medium import PARTS
from infdim_bayes.physics.seismic.solver.shots import Seismograms

if TYPE_CHECKING:
    from infdim_bayes.physics.seismic.model import ElasticWaves


class SeismicMap(Forward):
    """The map from these `parts` of the medium to the model's data. The other parts keep the reference's values."""

    space: ProductSpace
    has_hessian = True

    def __init__(self, model: "ElasticWaves", parts: Mapping[str, Space]) -> None:
        self.discretization = model.discretization
        for name, space in parts.items():
            self.discretization.interpolation.require(space, name)
        self.model, self.space, self.parts = model, ProductSpace(parts), frozenset(parts)
        self.comm, self.groups = self.discretization.elements.comm, model.groups
        self.size, self.sensors = len(model.labels), model.labels
        self.shots = self.discretization.acquisition.shots(slice(None))
        self.costs = Costs(2 * len(self.shots), has_cheap_hessian=False, prefers_lbfgs=True)

    def portion(self, groups: Groups) -> Self | None:
        """Give each group an equal number of the sources."""
        acquisition = self.discretization.acquisition
        if acquisition.survey.count < groups.count:
            return None
        mine = copy.copy(self)
        mine.shots = acquisition.shots(groups.portion(acquisition.survey.count))
        return mine

    def to_nodes(self, vector: Block, defaults: Sequence[Array]) -> list[Array]:
        """Return all `PARTS` at the elements' nodes. Those that the vector lacks are the `defaults`."""
        blocks, apply = self.space.split(vector), self.discretization.interpolation.apply
        return [
            apply(blocks[name]) if name in blocks else default
            for name, default in zip(PARTS, defaults, strict=True)
        ]

    def from_nodes(self, gradients: Sequence[Array]) -> Block:
        """Apply the transpose of `to_nodes` to a gradient in each of the `PARTS`."""
        transpose, named = (
            self.discretization.interpolation.transpose,
            dict(zip(PARTS, gradients, strict=True)),
        )
        return self.space.join(
            {name: transpose(space, named[name]) for name, space in self.space.parts.items()}
        )

    def at(self, parameter: Block, near: Linearization | None = None) -> Linearization:
        own = self.discretization
        medium = self.to_nodes(parameter, own.reference)
        return _Linearization(
            self, own.simulate(medium, self.shots, keeps=True, has_mass="density" in self.parts)
        )


class _Linearization(Linearization):
    """The Born approximation about one medium, and its adjoint. Each column of a block takes its own simulations."""

    def __init__(self, forward: SeismicMap, seismograms: Seismograms) -> None:
        data = forward.model.to_data(seismograms.data)
        self.forward, self.seismograms, self.value, self.shape = (
            forward,
            seismograms,
            data.ravel(),
            data.shape,
        )

    def change(self, direction: Block) -> list[Array]:
        """Return the change of all `PARTS` at the nodes, along one direction."""
        zero = np.zeros(self.seismograms.medium[0].shape)
        return self.forward.to_nodes(direction, [zero] * len(PARTS))

    def jacobian(self, directions: Block) -> Array:
        changes = np.empty((self.forward.size, directions.width), order="F")
        for column in range(directions.width):
            samples = self.seismograms.jacobian(self.change(directions[column]))
            changes[:, column] = self.forward.model.to_data(samples).ravel()
        return changes

    def transpose(self, weights: Array) -> Block:
        gradients = [self.pull_back(each).gradient for each in weights.T]
        return Block.join(gradients) if gradients else self.forward.space.zeros(0, dual=True)

    def pull_back(self, weights: Array) -> Pullback:
        return _Pullback(self, self.forward.model.from_data(weights.reshape(self.shape)))

    def close(self) -> None:
        vars(self).pop("seismograms", None)


class _Pullback(Pullback):
    def __init__(self, linearization: _Linearization, weights: Array) -> None:
        self._linearization, self._weights, seismograms = linearization, weights, linearization.seismograms
        self._in_material = seismograms.pull_back(weights)
        self.gradient = linearization.forward.from_nodes(seismograms.chained(self._in_material))

    def hessian(self, directions: Block, outer: DataOperator) -> Block:
        here, forward = self._linearization, self._linearization.forward
        images = forward.space.zeros(directions.width, dual=True)
        for column, weight_changes in enumerate(outer(here.jacobian(directions)).T):
            weights, change = (
                [self._weights, forward.model.from_data(weight_changes.reshape(here.shape))],
                here.change(directions[column]),
            )
            gradients = here.seismograms.hessian(weights, self._in_material, change)
            images.array[:, column] = forward.from_nodes(gradients).array[:, 0]
        return images
