"""The data as a map of the inferred parts of the medium and of the wavelet, with its derivatives."""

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
    JacobianRows,
    Linearization,
    ProductSpace,
    Pullback,
    Space,
)
from infdim_bayes.physics.seismic.medium import PARTS
from infdim_bayes.physics.seismic.reciprocity.rows import SeismicRows
from infdim_bayes.physics.seismic.records.wavelet import WAVELET
from infdim_bayes.physics.seismic.solver.shots import Seismograms

if TYPE_CHECKING:
    from infdim_bayes.physics.seismic.model import ElasticWaves


class SeismicMap(Forward):
    """The map from these `parts` to the model's data. The medium's other parts keep the reference's values.

    Attributes:
        acquisition: What is simulated. With an inferred wavelet, its sources fire a pulse.
        chain: The map from the simulated samples to the data.
        has_medium: False if only the wavelet is inferred, so that one simulation serves every point.
    """

    space: ProductSpace
    has_hessian = True

    def __init__(self, model: "ElasticWaves", parts: Mapping[str, Space]) -> None:
        self.model, self.space, self.parts = model, ProductSpace(parts), frozenset(parts)
        self.discretization, self.acquisition = model.simulation(WAVELET in parts)
        for name, space in parts.items():
            if name == WAVELET:
                model.require_wavelets(space)
            else:
                self.discretization.interpolation.require(space, name)
        self.comm, self.groups = self.discretization.elements.comm, model.groups
        self.sensors, self.has_medium = model.labels, self.parts != {WAVELET}
        self.is_rounded = model.experiment.precision != "double"
        self._take(slice(None))
        self.size = self.chain.size
        if self.has_medium:
            self.costs = Costs(2 * len(self.shots), has_cheap_hessian=False, prefers_lbfgs=True)

    def _take(self, sources: slice) -> None:
        self.shots, self.chain = (
            self.acquisition.shots(sources),
            self.model.chain(WAVELET in self.parts, sources),
        )
        self._fixed: dict[bool, Seismograms] = {}

    def portion(self, groups: Groups) -> Self | None:
        """Give each group an equal number of the sources."""
        if self.model.survey.count < groups.count:
            return None
        mine = copy.copy(self)
        mine._take(groups.portion(self.model.survey.count))
        return mine

    def to_nodes(self, vector: Block, defaults: Sequence[Array]) -> list[Array]:
        """Return all `PARTS` at the elements' nodes. Those that the vector lacks are the `defaults`."""
        blocks, apply = self.space.split(vector), self.discretization.interpolation.apply
        return [
            apply(blocks[name]) if name in blocks else default
            for name, default in zip(PARTS, defaults, strict=True)
        ]

    def wavelets(self, vector: Block) -> Array | None:
        """Return a row for each wavelet of one vector, or None if they are not inferred."""
        if (convolution := self.chain.convolution) is None:
            return None
        return self.space.split(vector)[WAVELET].array.reshape(-1, len(convolution.times))

    def dual(self, at_nodes: Sequence[Array], in_wavelets: Array | None) -> Block:
        """Apply the transposes of `to_nodes` and `wavelets` to gradients."""
        transpose, spaces = self.discretization.interpolation.transpose, self.space.parts
        pairs = zip(PARTS, at_nodes, strict=self.has_medium)
        blocks = {name: transpose(spaces[name], each) for name, each in pairs if name in spaces}
        if in_wavelets is not None:
            blocks[WAVELET] = Block(spaces[WAVELET], in_wavelets.ravel(), dual=True)
        return self.space.join(blocks)

    def _seismograms(self, parameter: Block) -> Seismograms:
        own = self.discretization
        if self.has_medium:
            medium, has_mass = self.to_nodes(parameter, own.reference), "density" in self.parts
            return own.simulate(
                medium, self.shots, keeps=True, has_mass=has_mass, acquisition=self.acquisition
            )
        if own.is_exact not in self._fixed:
            self._fixed[own.is_exact] = own.simulate(
                own.reference, self.shots, keeps=False, acquisition=self.acquisition
            )
        return self._fixed[own.is_exact]

    def at(self, parameter: Block, near: Linearization | None = None) -> Linearization:
        return _Linearization(self, self._seismograms(parameter), self.wavelets(parameter))


class _Linearization(Linearization):
    """The Born approximation about one medium, and its adjoint. Each column of a block takes its own simulations."""

    def __init__(self, forward: SeismicMap, seismograms: Seismograms, wavelets: Array | None) -> None:
        self.forward, self.seismograms = forward, seismograms
        self.processed = forward.chain.at(seismograms.data, wavelets)
        self.value = self.processed.value

    def change(self, direction: Block) -> list[Array]:
        """Return the change of all `PARTS` at the nodes, along one direction."""
        zero = np.zeros(self.seismograms.medium[0].shape)
        return self.forward.to_nodes(direction, [zero] * len(PARTS))

    def inputs(self, direction: Block) -> tuple[Array, Array | None]:
        """Return the changes of the simulated samples and of the wavelets, along one direction."""
        forward, seismograms = self.forward, self.seismograms
        samples = seismograms.jacobian(self.change(direction)) if forward.has_medium else 0 * seismograms.data
        return samples, forward.wavelets(direction)

    def jacobian(self, directions: Block) -> Array:
        changes = np.empty((self.forward.size, directions.width), order="F")
        for column in range(directions.width):
            changes[:, column] = self.processed.tangent(*self.inputs(directions[column]))
        return changes

    def transpose(self, weights: Array) -> Block:
        gradients = [self.pull_back(each).gradient for each in weights.T]
        return Block.join(gradients) if gradients else self.forward.space.zeros(0, dual=True)

    def jacobian_rows(self) -> Sequence[JacobianRows]:
        """Offer the rows by reciprocity, if a source's field fits in memory beside a receiver's."""
        forward = self.forward
        if not forward.has_medium:
            return ()
        rows = SeismicRows(
            forward.space,
            self.seismograms,
            forward.discretization.interpolation,
            forward.chain,
            self.processed,
            forward.groups,
        )
        return [rows] if rows.costs.memory <= forward.acquisition.memory else ()

    def pull_back(self, weights: Array) -> Pullback:
        return _Pullback(self, weights)

    def close(self) -> None:
        for name in ("seismograms", "processed"):
            vars(self).pop(name, None)


class _Pullback(Pullback):
    def __init__(self, here: _Linearization, weights: Array) -> None:
        self._here, self._weights, at_nodes = here, weights, []
        self._on_samples, in_wavelets = here.processed.adjoint(weights)
        if here.forward.has_medium:
            self._in_material = here.seismograms.pull_back(self._on_samples)
            at_nodes = here.seismograms.chained(self._in_material)
        self.gradient = here.forward.dual(at_nodes, in_wavelets)

    def hessian(self, directions: Block, outer: DataOperator) -> Block:
        here, forward, finishes = self._here, self._here.forward, []
        changes = np.empty((forward.size, directions.width), order="F")
        for column in range(directions.width):
            changes[:, column], finish = here.processed.second_order(
                self._weights, *here.inputs(directions[column])
            )
            finishes.append(finish)
        images = forward.space.zeros(directions.width, dual=True)
        for column, weight_changes in enumerate(outer(changes).T):
            (on_samples, in_wavelets), at_nodes = finishes[column](weight_changes), []
            if forward.has_medium:
                weights, change = [self._on_samples, on_samples], here.change(directions[column])
                at_nodes = here.seismograms.hessian(weights, self._in_material, change)
            images.array[:, column] = forward.dual(at_nodes, in_wavelets).array[:, 0]
        return images
