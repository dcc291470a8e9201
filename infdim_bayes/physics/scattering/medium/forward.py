"""The data of a medium at all frequencies as one real map, with the antennas' calibration.

Beside its fields, the parameter has a vector of *numbers*: the log amplitude and the phase of each frequency, the two
coordinates of the axis, and the loss. The logarithm of the factor on a datum is linear in all but the last.

Each frequency is solved by one rank, which therefore gets the medium's fields whole. They are no larger than that
frequency's own unknowns, if the medium's mesh is about as fine as the waves need.
"""

import copy
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy.constants import epsilon_0

from infdim_bayes.errors import SolveError
from infdim_bayes.extend import (
    Array,
    ArraySpace,
    Block,
    Costs,
    Counts,
    DataOperator,
    FieldSpace,
    Forward,
    Groups,
    Linearization,
    ProductSpace,
    Pullback,
    Space,
    collective_errors,
)
from infdim_bayes.physics.scattering.antennas import Complex
from infdim_bayes.physics.scattering.forward import dealt, spans_of
from infdim_bayes.physics.scattering.medium.grid import Grid
from infdim_bayes.physics.scattering.medium.solution import MediumSolution, Waves
from infdim_bayes.runtime.collectives import allreduce_sum

FIELDS = ("permittivity", "conductivity")
NUMBERS = {"gain": slice(None, -3), "axis": slice(-3, -1), "loss": slice(-1, None)}
"""Where these parts are among the numbers."""


class MediumSetting(NamedTuple):
    """What all maps of one model share.

    Attributes:
        space: That of the medium's fields.
        frequencies: In hertz.
        deflections: The angle from the incident wave to the receiver, by source and receiver.
        grids: The elements of each frequency.
        waves: Gives the matrices and the incident fields of a frequency, by its index. It does not communicate.
        fewest_nodes: A medium that leaves fewer nodes for each wavelength is rejected.
        counts: This rank's work.
    """

    space: FieldSpace
    frequencies: Array
    deflections: Array
    grids: Sequence[Grid]
    waves: Callable[[int], Waves]
    fewest_nodes: float
    counts: Counts


class MediumMap(Forward):
    """The map from these `parts` to the data at which `mask` is true. With no parts, the parameter is the permittivity.

    Attributes:
        spans: For the index of each frequency that this group solves, where its complex data are.
    """

    costs, has_hessian, is_complex = Costs(has_cheap_hessian=False), True, True

    def __init__(self, setting: MediumSetting, mask: NDArray[np.bool_], parts: Collection[str]) -> None:
        self.setting, self.mask, self.spans = setting, mask, spans_of(mask)
        self.parts, self.size = frozenset(parts), 2 * int(mask.sum())
        self.comm, self.groups = setting.space.comm, setting.space.groups
        spaces: dict[str, Space] = dict.fromkeys(FIELDS, setting.space)
        spaces |= {"gain": ArraySpace((len(mask), 2)), "axis": ArraySpace((2,)), "loss": ArraySpace(())}
        self.space = (
            ProductSpace({name: spaces[name] for name in spaces if name in parts}) if parts else setting.space
        )
        self._numbers = {name: rows for name, rows in NUMBERS.items() if name in parts}
        self._fields = [name for name in FIELDS if name in parts] or [""]
        first = setting.space.functions.dofmap.index_map.local_range[0]
        self._owned = slice(first, first + setting.space.local_size)

    def share(self, hands: int, hand: int) -> dict[int, slice]:
        """Return the `spans` that one of several groups or ranks solves."""
        return dealt(self.spans, [each.size for each in self.setting.grids], hands, hand)

    def portion(self, groups: Groups) -> Self | None:
        if len(self.spans) < groups.count:
            return None
        mine = copy.copy(self)
        mine.spans = self.share(groups.count, groups.index)
        return mine

    def whole(self, block: Block) -> tuple[Array, Array]:
        """Return the fields, of shape (columns, unknowns, fields), and each column's numbers. Collective."""
        block.expect(self.space, dual=False)
        parts, (fields, numbers) = block.by_part(), self.zeros(block.width)
        for number, name in enumerate(self._fields):
            fields[:, self._owned, number] = parts[name].array.T
        for name, entries in self._numbers.items():
            numbers[:, entries] = parts[name].array.T
        return allreduce_sum(self.comm, fields), numbers

    def zeros(self, width: int) -> tuple[Array, Array]:
        """Return zeros in the shapes that `whole` gives."""
        shape = width, self.setting.space.size, len(self._fields)
        return np.zeros(shape), np.zeros((width, 2 * len(self.mask) + 3))

    def duals(self, fields: Array, numbers: Array) -> Block:
        """Return dual vectors from each rank's derivatives, which have the shapes that `whole` gives. Collective."""
        owned, summed = (
            allreduce_sum(self.comm, fields)[:, self._owned],
            allreduce_sum(self.comm, numbers),
        )
        parts = {name: owned[..., number] for number, name in enumerate(self._fields)}
        parts |= {name: summed[:, entries] for name, entries in self._numbers.items()}
        return self.space.join(
            {name: Block(self.space.parts[name], parts[name].T, dual=True) for name in parts}
        )

    def factors(self, frequency: int) -> Complex:
        """Return the derivative of the contrast in each field."""
        omega = 2 * np.pi * self.setting.frequencies[frequency]
        return np.array([1, 1j / (omega * epsilon_0)])[: len(self._fields)]

    def at(self, parameter: Block, near: Linearization | None = None) -> Linearization:
        self.setting.counts.evaluations += 1
        (fields,), (numbers,) = self.whole(parameter)
        for index in self.spans:
            self._require_resolved(index, fields)
        fields[:, 0] -= 1
        return _Linearization(self, fields, numbers)

    def _require_resolved(self, frequency: int, fields: Array) -> None:
        grid, largest = self.setting.grids[frequency], np.abs(fields @ self.factors(frequency)).max()
        if not grid.wavenumber * grid.spacing * np.sqrt(largest) <= 2 * np.pi / self.setting.fewest_nodes:
            raise SolveError(
                f"the waves of {self.setting.frequencies[frequency]:g} Hz are not resolved where the permittivity "
                f"has the size {largest:.3g}; give the model a larger one as `densest`"
            )


class _Band:
    """The calibrated data of one frequency.

    Attributes:
        entries: Those of the numbers that set the factors on its data.
        log_factors: The derivatives of the logarithm of each datum's factor in those.
    """

    def __init__(self, forward: MediumMap, index: int, contrast: Array, numbers: Array) -> None:
        setting, self.span, self._mask = forward.setting, forward.spans[index], forward.mask[index]
        waves, self._factors = setting.waves(index), forward.factors(index)
        self._moments, self.entries = waves.moments, [2 * index, 2 * index + 1, -3, -2]
        angles, k = setting.deflections[self._mask], setting.grids[index].wavenumber
        ones = np.ones(len(angles))
        self.log_factors = np.array(
            [ones, 1j * ones, 1j * k * (1 - np.cos(angles)), -1j * k * np.sin(angles)]
        )
        self._factors[0] += 1j * numbers[-1]
        self._by_loss = 1j * (self._moments @ contrast[:, 0])
        self.solution = MediumSolution(waves, self._moments @ contrast @ self._factors, setting.counts)
        with np.errstate(over="ignore", invalid="ignore"):
            self._gains = np.exp(numbers[self.entries] @ self.log_factors)
            self.data = self._gains * self.solution.data[self._mask]

    def change(self, fields: Array, numbers: Array) -> Complex:
        """Return the change of the matrix's diagonal, for one of the fields and the numbers."""
        return self._moments @ fields @ self._factors + numbers[-1] * self._by_loss

    def add_transposed(self, by_diagonal: Complex, fields: Array, numbers: Array) -> None:
        """Add the real part of the transpose of `change` to these fields and numbers."""
        fields += self._moments.T @ np.outer(by_diagonal, self._factors).real
        numbers[-1] += (by_diagonal @ self._by_loss).real

    def mixed_derivative(self, by_diagonal: Complex) -> Array:
        """Return that of the real part of `by_diagonal` times the diagonal, in the permittivity and the loss."""
        return -(self._moments.T @ by_diagonal.imag)

    def tangent(self, fields: Array, numbers: Array) -> Complex:
        by_medium = self._gains * self.solution.tangent(self.change(fields, numbers))[self._mask]
        return by_medium + numbers[self.entries] @ self.log_factors * self.data

    def adjoints(self, weights: Complex) -> Complex:
        by_pair = np.zeros(self._mask.shape, complex)
        by_pair[self._mask] = self._gains * weights
        return self.solution.adjoints(by_pair)


def _complex_rows(columns: Array) -> Complex:
    """Return each column of real and imaginary parts as a complex row. Weights act by their conjugates."""
    return np.ascontiguousarray(columns.T, float).view(complex)


class _Linearization(Linearization):
    """The solutions at this rank's frequencies."""

    def __init__(self, forward: MediumMap, contrast: Array, numbers: Array) -> None:
        self.forward, data = forward, np.zeros(forward.size // 2, complex)
        with collective_errors(forward.comm):
            mine = forward.share(forward.comm.size, forward.comm.rank)
            self.bands = [_Band(forward, index, contrast, numbers) for index in mine]
        for band in self.bands:
            data[band.span] = band.data
        self.value = allreduce_sum(forward.comm, data.view(float))

    def jacobian(self, directions: Block) -> Array:
        fields, numbers = self.forward.whole(directions)
        changes = np.zeros((directions.width, self.forward.size // 2), complex)
        for band in self.bands:
            for column, change in enumerate(changes):
                change[band.span] = band.tangent(fields[column], numbers[column])
        return allreduce_sum(self.forward.comm, changes.view(float)).T

    def transpose(self, weights: Array) -> Block:
        (fields, numbers), rows = self.forward.zeros(weights.shape[1]), _complex_rows(weights).conj()
        for band in self.bands:
            own = rows[:, band.span]
            numbers[:, band.entries] += (own @ (band.log_factors * band.data).T).real
            for column in np.flatnonzero(own.any(axis=1)):
                gradient = band.solution.gradient(band.adjoints(own[column]))
                band.add_transposed(gradient, fields[column], numbers[column])
        return self.forward.duals(fields, numbers)

    def pull_back(self, weights: Array) -> Pullback:
        return _Pullback(self, weights)

    def close(self) -> None:
        self.bands = []


class _Pullback(Pullback):
    """The derivatives of the sum of the weights times the data."""

    def __init__(self, linearization: _Linearization, weights: Array) -> None:
        self._linearization, (self._weights,) = linearization, _complex_rows(weights[:, None]).conj()
        self.gradient = linearization.transpose(weights[:, None])

    def hessian(self, directions: Block, outer: DataOperator) -> Block:
        linearization, forward = self._linearization, self._linearization.forward
        (changes, shifts), (fields, numbers) = forward.whole(directions), forward.zeros(directions.width)
        tangents = linearization.jacobian(directions)
        for band in linearization.bands:
            weights, solution = self._weights[band.span], band.solution
            adjoints, own_tangents = band.adjoints(weights), _complex_rows(tangents)[:, band.span]
            numbers[:, band.entries] += (own_tangents @ (band.log_factors * weights).T).real
            mixed = band.mixed_derivative(solution.gradient(adjoints))
            fields[..., 0] += np.outer(shifts[:, -1], mixed)
            numbers[:, -1] += changes[..., 0] @ mixed
            for column, logs in enumerate(shifts[:, band.entries] @ band.log_factors):
                by_medium = solution.hessian(adjoints, band.change(changes[column], shifts[column]))
                by_factors = solution.gradient(band.adjoints(weights * logs))
                band.add_transposed(by_medium + by_factors, fields[column], numbers[column])
        return forward.duals(fields, numbers) + linearization.transpose(outer(tangents))
