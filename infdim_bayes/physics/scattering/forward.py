"""The scattering data of all frequencies as one real map, with the antennas' gains.

A complex datum is two rows, its real and its imaginary part. The *full* vector is that of the `Obstacle`, and then the
log amplitude and the phase of each frequency's gain. The parameter is those of its parts that are inferred.
"""

import copy
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from infdim_bayes.extend import (
    Array,
    ArraySpace,
    Block,
    Costs,
    DataOperator,
    Forward,
    Groups,
    Linearization,
    ProductSpace,
    Pullback,
    groups_of,
)
from infdim_bayes.physics.scattering.antennas import Complex
from infdim_bayes.physics.scattering.derivatives import ShapeDerivatives
from infdim_bayes.physics.scattering.frequency import Frequency, Obstacle
from infdim_bayes.physics.scattering.solution import Solution

GAIN_DERIVATIVES = np.array([1, 1j])
"""Those of a datum in its gain's log amplitude and phase, over the datum."""


def spans_of(mask: NDArray[np.bool_]) -> dict[int, slice]:
    """Return where the complex data of each frequency are, by its index, if it has any."""
    ends = np.cumsum([0, *mask.sum(axis=(1, 2))])
    return {index: slice(ends[index], ends[index + 1]) for index in np.flatnonzero(np.diff(ends)).tolist()}


def dealt(spans: dict[int, slice], sizes: Sequence[int], hands: int, hand: int) -> dict[int, slice]:
    """Return one hand's frequencies. From the largest down, each goes to the least loaded hand (the LPT rule)."""
    loads, mine = np.zeros(hands), {}
    for index in sorted(spans, key=lambda index: -sizes[index]):
        if loads.argmin() == hand:
            mine[index] = spans[index]
        loads[loads.argmin()] += sizes[index]
    return mine


class ScatteringMap(Forward):
    """The map from these `parts` of the parameter to the data at which `mask` is true.

    Attributes:
        spans: For the index of each frequency that this group solves, where its complex data are.
        is_inferred: For each entry of the full vector, whether it belongs to the parameter.
    """

    costs, has_hessian = Costs(has_cheap_hessian=False), True

    def __init__(
        self, frequencies: Sequence[Frequency], mask: NDArray[np.bool_], parts: Collection[str]
    ) -> None:
        self.frequencies, self.mask, self.setting = frequencies, mask, frequencies[0].setting
        shape = self.setting.shape
        defaults = {
            "shape": np.zeros(len(shape.harmonics)),
            "centre": shape.centre,
            "permittivity": np.array(complex(self.setting.permittivity or 1).real),
            "gain": np.zeros((len(frequencies), 2)),
        }
        self.parts, self.size = frozenset(parts), 2 * int(mask.sum())
        self.space = ProductSpace(
            {name: ArraySpace(each.shape) for name, each in defaults.items() if name in parts}
        )
        self.comm, self.groups = self.setting.comm, groups_of(self.setting.comm)
        self._defaults = np.concatenate([each.ravel() for each in defaults.values()])
        self._first_gain = len(self._defaults) - defaults["gain"].size
        self.is_inferred = np.concatenate(
            [np.full(each.size, name in parts) for name, each in defaults.items()]
        )
        self.spans = spans_of(mask)

    def unpack(self, parameter: Block) -> tuple[Obstacle, Complex]:
        """Return the obstacle, and the complex gain of each frequency."""
        full = self._defaults.copy()
        full[self.is_inferred] = parameter.expect(self.space, dual=False)[:, 0]
        with np.errstate(over="ignore", invalid="ignore"):
            gains = np.exp(full[self._first_gain :].view(complex))
        return Obstacle.from_vector(full[: self._first_gain]), gains

    def columns(self, frequency: int) -> np.ndarray:
        """Return the entries of the full vector that one frequency depends on: the obstacle's, and two of its gain."""
        return np.append(np.arange(self._first_gain), self._first_gain + 2 * frequency + np.arange(2))

    def to_full(self, directions: Block) -> Array:
        """Return directions as full vectors, which are zero in the parts that are not inferred."""
        full = np.zeros((len(self.is_inferred), directions.width))
        full[self.is_inferred] = directions.expect(self.space, dual=False)
        return full

    def from_full(self, gradients: Array) -> Block:
        """Apply the transpose of `to_full`."""
        return Block(self.space, gradients[self.is_inferred], dual=True)

    def portion(self, groups: Groups) -> Self | None:
        if len(self.spans) < groups.count:
            return None
        mine = copy.copy(self)
        mine.spans = dealt(
            self.spans, [each.mesh.size for each in self.frequencies], groups.count, groups.index
        )
        return mine

    def at(self, parameter: Block, near: Linearization | None = None) -> Linearization:
        self.setting.counts.evaluations += 1
        return _Linearization(self, *self.unpack(parameter))


class _JacobianBlock(NamedTuple):
    """The part of the Jacobian that belongs to one frequency."""

    rows: slice
    columns: np.ndarray  # of the full vector
    transposed: Array


class _Linearization(Linearization):
    """The solutions at all frequencies. Products with the Jacobian use its matrix, which is made at the first."""

    def __init__(self, forward: ScatteringMap, obstacle: Obstacle, gains: Complex) -> None:
        self.forward, self.gains = forward, gains
        self.solutions: dict[int, Solution] = {}
        self.data = np.zeros(forward.size // 2, complex)
        with ExitStack() as opened:
            for index, span in forward.spans.items():
                solution = self.solutions[index] = Solution(forward.frequencies[index], obstacle)
                opened.callback(solution.close)
                self.data[span] = gains[index] * solution.data[forward.mask[index]]
            opened.pop_all()
        self.derivatives = {index: ShapeDerivatives(each) for index, each in self.solutions.items()}
        self.value = self.data.view(float)

    @cached_property
    def _blocks(self) -> list[_JacobianBlock]:
        forward, blocks = self.forward, []
        for index, derivatives in self.derivatives.items():
            span = forward.spans[index]
            by_obstacle = self.gains[index] * derivatives.jacobian()[:, forward.mask[index]]
            by_gain = np.outer(GAIN_DERIVATIVES, self.data[span])
            transposed = np.ascontiguousarray(np.vstack([by_obstacle, by_gain])).view(float)
            blocks.append(
                _JacobianBlock(slice(2 * span.start, 2 * span.stop), forward.columns(index), transposed)
            )
        return blocks

    def jacobian(self, directions: Block) -> Array:
        full, changes = self.forward.to_full(directions), np.zeros((self.forward.size, directions.width))
        for rows, columns, transposed in self._blocks:
            changes[rows] = transposed.T @ full[columns]
        return changes

    def transpose(self, weights: Array) -> Block:
        full = np.zeros((len(self.forward.is_inferred), weights.shape[1]))
        for rows, columns, transposed in self._blocks:
            full[columns] += transposed @ weights[rows]
        return self.forward.from_full(full)

    def pull_back(self, weights: Array) -> Pullback:
        return _Pullback(self, weights[::2] - 1j * weights[1::2])

    def close(self) -> None:
        for solution in self.solutions.values():
            solution.close()
        self.solutions, self.derivatives = {}, {}
        vars(self).pop("_blocks", None)


class _Pullback(Pullback):
    """The derivatives of the real part of the sum of complex weights times the data."""

    def __init__(self, linearization: _Linearization, weights: Complex) -> None:
        self._linearization, forward = linearization, linearization.forward
        self._terms = []
        gradient = np.zeros(len(forward.is_inferred))
        for index, solution in linearization.solutions.items():
            by_pair = np.zeros_like(solution.data)
            by_pair[forward.mask[index]] = linearization.gains[index] * weights[forward.spans[index]]
            derivatives = linearization.derivatives[index]
            adjoint = derivatives.adjoint(by_pair)
            own_gradient = np.append(adjoint.gradient, np.sum(by_pair * solution.data) * GAIN_DERIVATIVES)
            gradient[forward.columns(index)] += own_gradient.real
            self._terms.append((forward.columns(index), derivatives, adjoint, own_gradient))
        self.gradient = forward.from_full(gradient)

    def hessian(self, directions: Block, outer: DataOperator) -> Block:
        linearization, forward = self._linearization, self._linearization.forward
        full = forward.to_full(directions)
        images = np.zeros_like(full)
        for columns, derivatives, adjoint, own_gradient in self._terms:
            for number, direction in enumerate(full[columns].T):
                of_obstacle, of_log_gain = direction[:-2], complex(*direction[-2:])
                by_obstacle = derivatives.hessian(adjoint, of_obstacle) + of_log_gain * adjoint.gradient
                by_gain = own_gradient @ direction * GAIN_DERIVATIVES
                images[columns, number] += np.append(by_obstacle, by_gain).real
        return forward.from_full(images) + linearization.transpose(outer(linearization.jacobian(directions)))
