"""The voltages of the electrode model and their derivatives, all by reciprocity.

Let E hold the drops along the branches, for a basis of the currents and the patterns. The *transfer matrix*
E' diag(c) E gives every reading, and a change t of log c changes it by -E' diag(c t) E. So the first derivatives need
no solve.
"""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from infdim_bayes.errors import SolveError
from infdim_bayes.extend import (
    Array,
    ArraySpace,
    Block,
    Costs,
    DataLabels,
    DataOperator,
    Forward,
    Linearization,
    ProductSpace,
    Pullback,
)
from infdim_bayes.linalg.sparse import SparseMatrix
from infdim_bayes.physics.impedance.network import Network
from infdim_bayes.runtime.collectives import allreduce_sum

RANK_TOLERANCE = 1e-9
"""A current or a pattern is a combination of others if it differs from one by less than this fraction."""


class Survey(NamedTuple):
    """The readings that are made, in an orthonormal basis whose first columns span the currents.

    Attributes:
        basis: Currents into the electrodes, one set in each column.
        currents: The coordinates of each injection, in a column. They have a row for each of those first columns.
        patterns: The coordinates of each pattern, in a column.
        mask: For each injection and pattern, whether that is read.
    """

    basis: Array
    currents: Array
    patterns: Array
    mask: NDArray[np.bool_]

    @staticmethod
    def of(currents: Array, patterns: Array, mask: NDArray[np.bool_]) -> "Survey":
        """Return the survey with the smallest basis. Potentials are measured from their mean."""
        uniform = np.full((len(currents), 1), len(currents) ** -0.5)
        first = _extended(uniform, currents[:, mask.any(axis=1)])
        basis = _extended(first, patterns[:, mask.any(axis=0)])[:, 1:]
        return Survey(basis, first[:, 1:].T @ currents, basis.T @ patterns, mask)

    @property
    def shape(self) -> tuple[int, int]:
        """That of the rows of the transfer matrix which the readings need."""
        return len(self.currents), len(self.patterns)

    def readings(self, transfers: Array) -> Array:
        """Return a column of readings for each of a stack of transfer matrices."""
        return (self.currents.T @ transfers @ self.patterns)[:, self.mask].T

    def transpose(self, weights: Array) -> Array:
        """Apply the transpose of `readings`."""
        tables = np.zeros((weights.shape[1], *self.mask.shape))
        tables[:, self.mask] = weights.T
        return self.currents @ tables @ self.patterns.T


def _extended(basis: Array, columns: Array) -> Array:
    """Extend an orthonormal basis by Gram-Schmidt. Unlike singular vectors, the result is continuous in the columns."""
    for column in columns.T:
        rest = column - basis @ (column @ basis)
        if np.linalg.norm(rest) > RANK_TOLERANCE * np.linalg.norm(column):
            rest -= basis @ (rest @ basis)
            basis = np.column_stack([basis, rest / np.linalg.norm(rest)])
    return basis


class Body(NamedTuple):
    """A body with electrodes, and how a field changes its conductances.

    Attributes:
        network: Its branches.
        conductances: Theirs, where the parameter is zero.
        interpolation: From the field to the branches.
        is_contrast: Whether the field is the contrast, and not the logarithm of the conductivity's factor.
    """

    network: Network
    conductances: Array
    interpolation: SparseMatrix
    is_contrast: bool


class ElectrodeMap(Forward):
    """The map to the readings from the field alone, or from those of the model's parts that are among `parts`."""

    costs, has_hessian = Costs(block_speedup=8, has_cheap_hessian=False), True

    def __init__(self, body: Body, survey: Survey, parts: Collection[str] | None) -> None:
        self.body, self.survey, self.space = body, survey, body.interpolation.columns
        self.comm, self.groups, self.size = body.network.comm, self.space.groups, int(survey.mask.sum())
        if parts is not None:
            spaces = {
                "conductivity": self.space,
                "background": ArraySpace(()),
                "contact": ArraySpace((body.network.count,)),
            }
            self.space = ProductSpace({name: space for name, space in spaces.items() if name in parts})
            self.parts = frozenset(self.space.parts)
        injections, patterns = np.nonzero(survey.mask)
        self.sensors = DataLabels(self.size, injection=injections, pattern=patterns)

    def to_branches(self, parameters: Block) -> tuple[Array, Array]:
        """Return the field's values at the branches, and the changes of log c that the other parts make."""
        network = self.body.network
        field, others = (np.zeros((len(network.weights), parameters.width), order="F") for _ in range(2))
        for name, part in self.space.split(parameters).items():
            if name == "contact":
                others[network.on_electrodes] = -part.array[network.electrode_of]
            elif name == "background":
                others[network.in_cells] = part.array
            else:
                field = self.body.interpolation.multiply(part.array)
        return field, others

    def from_branches(self, field: Array, others: Array) -> Block:
        """Apply the transpose of `to_branches`."""
        network, parts = self.body.network, {}
        for name, space in self.space.parts.items():
            if name == "contact":
                sums = np.zeros((space.size, others.shape[1]))
                np.subtract.at(sums, network.electrode_of, others[network.on_electrodes])
                rows = allreduce_sum(self.comm, sums)
            elif name == "background":
                rows = allreduce_sum(self.comm, others[network.in_cells].sum(axis=0, keepdims=True))
            else:
                rows = self.body.interpolation.multiply(field, transpose=True)
            parts[name] = Block(space, rows, dual=True)
        return self.space.join(parts)

    def at(self, parameter: Block, near: Linearization | None = None) -> Linearization:
        self.body.network.counts.evaluations += 1
        return _Potentials(self, parameter)


class _Potentials(Linearization):
    """The model at one parameter.

    Attributes:
        conductances: Those of the branches.
        slopes: The derivative of each one's logarithm in the field there, as a column.
        bends: The second derivative.
        drops: E, with a column for each of the basis.
        flows: The currents through the branches, for the columns that span the injections.
    """

    def __init__(self, forward: ElectrodeMap, parameter: Block) -> None:
        self.forward, body, survey = forward, forward.body, forward.survey
        field, others = forward.to_branches(parameter)
        self.slopes, self.bends = np.ones_like(field), np.zeros_like(field)
        with np.errstate(all="ignore"):
            if body.is_contrast:
                self.slopes = 2 / (1 - field**2)
                field, self.bends = 2 * np.arctanh(field), field * self.slopes**2
            self.conductances = body.conductances * np.exp(field + others)[:, 0]
        self.drops = body.network.drops(self.conductances, survey.basis)
        self.flows = self.drops[:, : survey.shape[0]] * self.conductances[:, None]
        self.value = survey.readings(allreduce_sum(forward.comm, self.flows.T @ self.drops)[None])[:, 0]
        if not np.isfinite(self.value).all():
            raise SolveError("the electrodes' potentials are not finite")
        self._rows: Block | None = None

    def _pulled(self, gradients: Array) -> Block:
        """Return the gradients in the parameter, from those in log c."""
        return self.forward.from_branches(self.slopes * gradients, gradients)

    def prepare_jacobian(self) -> None:
        """Make the gradient of each entry of the transfer matrix, after which a product is one with that block."""
        if self._rows is None:
            self._rows = Block.join([self._pulled(self.drops * -flow[:, None]) for flow in self.flows.T])

    def jacobian(self, directions: Block) -> Array:
        forward = self.forward
        if self._rows is not None:
            transfers = directions.pair(self._rows)
        else:
            field, others = forward.to_branches(directions)
            changes = -(self.slopes * field + others).T
            transfers = allreduce_sum(forward.comm, [(self.flows.T * each) @ self.drops for each in changes])
        return forward.survey.readings(transfers.reshape(directions.width, *forward.survey.shape))

    def transpose(self, weights: Array) -> Block:
        tables = self.forward.survey.transpose(weights)
        if self._rows is not None:
            return self._rows @ tables.reshape(len(tables), self._rows.width).T
        gradients = np.empty((len(self.drops), len(tables)), order="F")
        for column, table in enumerate(tables):
            gradients[:, column] = np.einsum("ij,ij->j", self.flows.T, -table @ self.drops.T)
        return self._pulled(gradients)

    def pull_back(self, weights: Array) -> Pullback:
        return _Pullback(self, self.forward.survey.transpose(weights[:, None])[0])

    def close(self) -> None:
        self.drops = self.flows = np.empty((0, 0))
        self._rows = None


class _Pullback(Pullback):
    """The derivatives of the sum of a `table` times the transfer matrix."""

    def __init__(self, point: _Potentials, table: Array) -> None:
        self._point, self._adjoints = point, (table @ point.drops.T).T
        self._gradient = -np.einsum("ij,ij->i", point.flows, self._adjoints)[:, None]
        self.gradient = point.forward.from_branches(point.slopes * self._gradient, self._gradient)

    def hessian(self, directions: Block, outer: DataOperator) -> Block:
        """Apply the Hessian, with two solves for each direction and independent injection."""
        point, forward = self._point, self._point.forward
        field, others = forward.to_branches(directions)
        changes, count = point.slopes * field + others, point.flows.shape[1]
        flows = np.hstack([point.flows, self._adjoints * point.conductances[:, None]])
        images = changes * self._gradient
        for change, image in zip(changes.T, images.T, strict=True):
            responses = forward.body.network.responses(point.conductances, flows * change[:, None])
            image += np.einsum("ij,ij->i", responses[:, :count], flows[:, count:])
            image += np.einsum("ij,ij->i", responses[:, count:], point.flows)
        second = forward.from_branches(point.slopes * images + point.bends * self._gradient * field, images)
        return second + point.transpose(outer(point.jacobian(directions)))
