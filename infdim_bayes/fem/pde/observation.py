"""The observation operator, from states to data.

A receiver is one distinct thing that is read: a component at a point, or a functional. A sensor is a receiver at
one time and for one source, and gives one datum. Sparse matrices take the receivers' values at each step to the
data. A complex reading is two receivers, and two data.

Reading one state costs what its own sensors cost, however many the other sources and steps have. Values are this
rank's contributions, which are summed at the very end, so that reading takes no communication.
"""

import copy
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import ufl
from dolfinx import fem

from infdim_bayes.core.sensors import Functionals, Points, Sensors
from infdim_bayes.errors import InputError
from infdim_bayes.fem.equations.dirichlet import call_on_symbols
from infdim_bayes.fem.forms import Assemblable, CompiledForm, ParameterSymbol, Variable, fix_quadrature
from infdim_bayes.fem.geometry.locate import Locator
from infdim_bayes.fem.pde.state.layout import StateLayout
from infdim_bayes.fem.pde.state.points import state_at
from infdim_bayes.fem.systems.derivatives import gradients, hessians
from infdim_bayes.linalg.blocks import Block
from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.collectives import require_same

type BlocksByVariable = Mapping[Variable, Block]
type DualTerms = Iterator[tuple[Variable, Block]]
"""These are dual vectors, each to be added to the sum for its variable."""
type Assembler = Callable[[Any], Any]
"""This function gives the vector or the matrix of a form, at one step of one source."""

DENSE_ENTRIES = 256
"""A product with so small a matrix takes less than the call of a sparse one does. It was chosen by judgement."""


def hessian_terms(
    blocks: Mapping[tuple[Variable, Variable], Assemblable],
    assembled: Assembler,
    perturbations: BlocksByVariable,
) -> DualTerms:
    """Apply a symmetric Hessian, given by the blocks of one triangle, to perturbations of the variables."""
    for (row, column), form in blocks.items():
        matrix = assembled(form)
        yield row, matrix @ perturbations[column]
        if row is not column:
            yield column, matrix.transpose(perturbations[row])


class Functional:
    """This is a receiver that is an integral.

    Attributes:
        gradients: The forms of its first derivatives, by their variable.
        derivatives: The same in a list.
    """

    def __init__(self, form: ufl.Form, variables: Sequence[Variable]) -> None:
        self._value, self._variables = CompiledForm(form), variables
        self.gradients = gradients(form, variables)
        self.derivatives: Sequence[Assemblable] = list(self.gradients.values())

    @cached_property
    def hessians(self) -> Mapping[tuple[Variable, Variable], Assemblable]:
        return hessians(self._value.ufl_form, self._variables)

    def read(self) -> float:
        """Return the value for the state that is assigned to the forms."""
        return 0.0 if self._value.ufl_form.empty() else float(fem.assemble_scalar(self._value.compiled).real)


class Readings(NamedTuple):
    """Each reading adds its weight times a receiver's value, at one step of one source, to the datum in its row."""

    rows: np.ndarray
    receivers: np.ndarray
    steps: np.ndarray
    sources: np.ndarray
    weights: Array

    def chosen(self, which: np.ndarray) -> "Readings":
        return Readings(*(column[which] for column in self))


class _Stencil:
    """This is a sparse matrix on the state, which is held on just the `unknowns` that it reads."""

    def __init__(self, matrix: scipy.sparse.csr_array, weights: Array) -> None:
        self.unknowns, columns = np.unique(matrix.indices, return_inverse=True)
        values = matrix.data * weights.repeat(np.diff(matrix.indptr))
        self.matrix = scipy.sparse.csr_array(
            (values, columns, matrix.indptr), (len(weights), len(self.unknowns))
        )
        if len(weights) * len(self.unknowns) <= DENSE_ENTRIES:
            self.matrix = self.matrix.toarray()
        self.transposed = self.matrix.T


class Selection:
    """This is the map from the state of one step and source to its part of the data in `rows`.

    Attributes:
        rows: The numbers of those data.
        receivers: The receiver of each.
        weights: The factor on that receiver's value.
        functionals: Each receiver that is a `Functional`, with the places in `rows` at which it is read.
    """

    def __init__(self, readings: Readings, points: _Stencil, functionals: Mapping[int, Functional]) -> None:
        self.rows, self.receivers, self.weights = readings.rows, readings.receivers, readings.weights
        self._points = points
        places: dict[int, list[int]] = {}
        for place, number in enumerate(self.receivers.tolist() if functionals else ()):
            if number in functionals:
                places.setdefault(number, []).append(place)
        self.functionals = [(functionals[number], np.array(each)) for number, each in places.items()]

    def _at_points(self, states: Block) -> Array:
        return self._points.matrix @ states.array[self._points.unknowns]

    def read(self, state: Block) -> Array:
        """Return a column with the data for one state. If there are `functionals`, it must be assigned too."""
        values = self._at_points(state)
        for functional, places in self.functionals:
            values[places, 0] = self.weights[places] * functional.read()
        return values

    def tangent(
        self, assembled: Assembler, du: Block | None, perturbations: BlocksByVariable, width: int
    ) -> Array:
        """Return the Jacobian times the `perturbations`, among which `du` is that of the state."""
        values = np.zeros((len(self.rows), width)) if du is None else self._at_points(du)
        for functional, places in self.functionals:
            for variable, form in functional.gradients.items():
                if variable in perturbations:
                    changes = assembled(form).array.T @ perturbations[variable].array
                    values[places] += self.weights[places, None] * changes
        return values

    def add_point_loads(self, weights: Array, loads: Array) -> None:
        """Add what these weights of the data put on the state through the receivers that are points."""
        loads[self._points.unknowns] += self._points.transposed @ weights

    def weighted_functionals(self, weights: Array) -> Iterator[tuple[Functional, Array]]:
        """Yield each functional on which these weights of the data act, with a row of its own weights."""
        for functional, places in self.functionals:
            if (own := self.weights[None, places] @ weights[places]).any():
                yield functional, own


class ObservationOperator:
    """This holds all sensors of a model. A reading between two steps is interpolated linearly in time.

    Args:
        observe: The user's sensors.
        layout: The state.
        variables: The parameter's fields.
        parameter: What functionals get as m.
        locator: The point search in the state's mesh.
        times: The times of a transient model, or None.
        sources: The number of sources.
        degree: The quadrature degree for functionals that name none.

    Attributes:
        is_complex: Whether the readings are complex, because the state or a functional is.
        sensors: The groups of sensors, with a row for each real datum.
        size: The number of those data.
        receiver_count: The number of receivers.
        receivers: Those that are functionals, each after its number.
        functionals: Their forms.
        state_gradients: Their derivatives in the state.
        readings: All that is read, in the order of the steps.
        selections: For each step and source that is read, in the order of the steps, the map to the data.
    """

    def __init__(
        self,
        observe: Sensors | Sequence[Sensors],
        layout: StateLayout,
        variables: Sequence[Variable],
        parameter: ParameterSymbol,
        locator: Locator,
        *,
        times: Array | None,
        sources: int,
        degree: int | None,
    ) -> None:
        groups: list[Any] = list(observe) if isinstance(observe, list | tuple) else [observe]
        if not groups or not all(isinstance(group, Points | Functionals) for group in groups):
            raise InputError(f"observe must be Points, Functionals or a list of those, not {observe!r:.80}")
        state = layout.new
        integrals = _integrals(groups, layout, parameter, degree)
        self.is_complex = layout.is_complex or any(
            not imaginary.empty() for _, imaginary in integrals.values()
        )
        width = 1 + self.is_complex
        self.functionals: list[ufl.Form] = []
        self.receivers: list[tuple[int, Functional]] = []
        self.receiver_count, self._state = 0, state
        at_points = []
        numbers: dict[Hashable, int] = {}  # of the readings, which groups share
        chosen = []
        for group in groups:
            keys = _receiver_keys(group)
            chosen.append(np.array([numbers.setdefault(key, len(numbers)) for key in keys]))
            distinct, firsts = np.unique(chosen[-1], return_index=True)
            fresh = firsts[width * distinct >= self.receiver_count]
            if isinstance(group, Points) and len(fresh):
                at_points.append(
                    state_at(group[fresh], layout, locator, in_pairs=self.is_complex).owned_columns()
                )
            elif isinstance(group, Functionals):
                forms = [form for row in fresh for form in integrals[keys[row]][:width]]
                for number, form in enumerate(forms, self.receiver_count):
                    self.receivers.append((number, Functional(form, [state, *variables])))
                self.functionals += forms
                at_points.append(scipy.sparse.csr_array((len(forms), state.space.local_size)))
            self.receiver_count += width * len(fresh)
        self.state_gradients: list[Assemblable] = [
            each.gradients[state] for _, each in self.receivers if state in each.gradients
        ]
        self._at_points = scipy.sparse.vstack(at_points, format="csr")
        receivers = (width * np.concatenate(chosen)[:, None] + np.arange(width)).ravel()
        self.size = len(receivers)
        self.sensors = [group.in_pairs() for group in groups] if self.is_complex else observe
        source_numbers = np.concatenate([_source_numbers(group, sources) for group in groups]).repeat(width)
        fractional_steps = np.concatenate([_fractional_steps(group, times) for group in groups]).repeat(width)
        require_same(state.space.comm, "the sensors", np.array([receivers, source_numbers, fractional_steps]))
        self.readings = _readings(receivers, source_numbers, fractional_steps)
        self.selections = self._selections()
        self._sources, self._last_steps = source_numbers, np.ceil(fractional_steps).astype(int)

    def _selections(self) -> dict[tuple[int, int], Selection]:
        """Return the selection of each step and source. Those that read the same share their matrix."""
        readings, functionals, selections = self.readings, dict(self.receivers), {}
        stencils: dict[tuple[bytes, bytes], _Stencil] = {}
        ends = 1 + np.flatnonzero(np.diff(readings.steps) | np.diff(readings.sources))
        for own in map(readings.chosen, np.split(np.arange(len(readings.rows)), ends)):
            if (key := (own.receivers.tobytes(), own.weights.tobytes())) not in stencils:
                stencils[key] = _Stencil(self._at_points[own.receivers], own.weights)
            selections[int(own.steps[0]), int(own.sources[0])] = Selection(own, stencils[key], functionals)
        return selections

    def of_sources(self, chosen: range) -> "ObservationOperator":
        """Return the operator for these sources alone, which it counts from 0."""
        restricted = copy.copy(self)
        restricted.selections = {
            (step, source - chosen.start): selection
            for (step, source), selection in self.selections.items()
            if source in chosen
        }
        readings = self.readings.chosen(np.isin(self.readings.sources, chosen))
        restricted.readings = readings._replace(sources=readings.sources - chosen.start)
        restricted._sources = np.where(np.isin(self._sources, chosen), self._sources - chosen.start, -1)
        return restricted

    def at(self, step: int, source: int) -> Selection | None:
        """Return the map to the data from this step and source, or None if no sensor reads that state."""
        return self.selections.get((step, source))

    def reach(self, weights: Array) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the pairs of a source and a column in which some data have weights, and the last step of each.

        They come as three arrays, in the order of the sources.
        """
        rows = np.flatnonzero(weights.any(axis=1) & (self._sources >= 0))
        rows = rows[np.argsort(self._sources[rows], kind="stable")]
        sources, firsts = np.unique(self._sources[rows], return_index=True)
        steps = np.maximum.reduceat(np.where(weights[rows], self._last_steps[rows, None], -1), firsts)
        places, columns = np.nonzero(steps >= 0)
        return sources[places], columns, steps[places, columns]

    def loads_of(self, numbers: slice, assembled: Assembler) -> Block:
        """Return the derivatives in the state of the receivers with these numbers."""
        loads = Block(self._state.space, self._at_points[numbers].toarray().T, dual=True)
        for number, functional in self.receivers:
            if numbers.start <= number < numbers.stop and self._state in functional.gradients:
                loads.array[:, [number - numbers.start]] = assembled(functional.gradients[self._state]).array
        return loads


def _integrals(
    groups: Sequence[Sensors], layout: StateLayout, parameter: ParameterSymbol, degree: int | None
) -> dict[Hashable, tuple[ufl.Form, ufl.Form]]:
    """Return the real and the imaginary part of each distinct functional, by its key."""
    symbols, integrals = layout.symbols, {}
    for group in (group for group in groups if isinstance(group, Functionals)):
        for key, function, part in zip(_receiver_keys(group), group.functionals, _parts(group), strict=True):
            if key not in integrals:
                u = symbols.as_given(symbols.fields, part, "a functional")
                form = call_on_symbols(function, "a functional", u, parameter)
                if not isinstance(form, ufl.Form) or form.arguments():
                    raise InputError(
                        "a functional must give a UFL form with no test function, such as u * ufl.dx"
                    )
                integrals[key] = layout.splitter.form(fix_quadrature(form, degree))
    return integrals


def _parts(group: Sensors) -> list[str | None]:
    return [None] * len(group) if group.parts is None else group.parts.tolist()


def _receiver_keys(group: Points | Functionals) -> list[Hashable]:
    """Return a key for each sensor, which is equal for those that have the same receiver."""
    if isinstance(group, Functionals):
        return list(zip(map(id, group.functionals), _parts(group), strict=True))
    columns = [group.points, group.components, group.directions]
    layout = tuple(np.shape(column)[1:] if column is not None else None for column in columns)
    table = np.ascontiguousarray(np.column_stack([column for column in columns if column is not None]) + 0.0)
    rows = table.view(f"V{8 * table.shape[1]}")[:, 0].tolist()
    return [(layout, row, part) for row, part in zip(rows, _parts(group), strict=True)]


def _source_numbers(group: Sensors, count: int) -> np.ndarray:
    if group.sources is None and count > 1:
        raise InputError(
            f"the model has {count} sources, so each sensor must say which it belongs to, by sources="
        )
    source_numbers = np.zeros(len(group), dtype=int) if group.sources is None else group.sources
    if len(bad := np.flatnonzero(source_numbers >= count)):
        raise InputError(
            f"the sensor in {group.name_row(bad[0])} belongs to source {source_numbers[bad[0]]}, "
            f"but the model has {count}, counted from 0"
        )
    return source_numbers


def _fractional_steps(group: Sensors, times: Array | None) -> Array:
    """Return when each sensor reads, as a fractional number of steps. A steady model has the one step 1."""
    if times is None:
        if group.times is not None and np.ptp(group.times) > 0:
            raise InputError("the sensors have several times, which a steady model cannot tell apart")
        return np.ones(len(group))
    if group.times is None:
        raise InputError(
            "the sensors of a transient model need times: pass times=, or give the table a t column"
        )
    slack = 1e-6 * np.diff(times)
    is_outside = (group.times < times[0] - slack[0]) | (group.times > times[-1] + slack[-1])
    if len(bad := np.flatnonzero(is_outside)):
        raise InputError(
            f"the sensor in {group.name_row(bad[0])} reads at the time {group.times[bad[0]]:.10g}, "
            f"but the model runs from {times[0]:.10g} to {times[-1]:.10g}"
        )
    steps = np.interp(group.times, times, np.arange(len(times)))
    return np.where(np.abs(steps - np.rint(steps)) < 1e-9, np.rint(steps), steps)


def _readings(receivers: np.ndarray, source_numbers: np.ndarray, fractional_steps: Array) -> Readings:
    """Return the readings by step and source, with the weights of linear interpolation between steps."""
    before, fraction = np.divmod(fractional_steps, 1)
    rows = np.concatenate([np.arange(len(fractional_steps)), np.flatnonzero(fraction)])
    steps = np.concatenate([before, before[fraction > 0] + 1]).astype(int)
    weights = np.concatenate([1 - fraction, fraction[fraction > 0]])
    readings = Readings(rows, receivers[rows], steps, source_numbers[rows], weights)
    return readings.chosen(np.lexsort((readings.sources, steps)))
