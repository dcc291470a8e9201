"""A `CallableModel` as a map of the Gaussian coordinate, with differences for the derivatives that it lacks."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from infdim_bayes.core.distributions.prior import Prior
from infdim_bayes.core.models.base import (
    Costs,
    DataOperator,
    Forward,
    Linearization,
    Pullback,
    Solved,
    TimedOut,
    attempt,
)
from infdim_bayes.core.models.black_box.layout import WholeVectors
from infdim_bayes.core.models.black_box.lockstep import Lockstep, Outcome
from infdim_bayes.core.models.black_box.sharing import SharedCalls
from infdim_bayes.core.models.differences import Differences, relative_noise
from infdim_bayes.core.models.matrices import Derivatives, RealForm, as_operator, as_rows
from infdim_bayes.errors import InputError, SolveError
from infdim_bayes.linalg.blocks import Block
from infdim_bayes.linalg.random import Stream
from infdim_bayes.linalg.roughness import LineFit
from infdim_bayes.linalg.spaces import widest
from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.groups import SINGLE_GROUP, common, groups_of

if TYPE_CHECKING:
    from infdim_bayes.core.models.callable import CallableModel

MAX_DIFFERENCES = 10_000
"""The most unknowns for which a Jacobian is made by differences."""
TRIAL_DISTANCES = (0.3, 0.003, 0.3, 0.03, 1.0, 0.3, 1.0)
"""Where a model is tried after the prior's median, as multiples of draws of the prior. One that fails at random in a
third of its runs passes with a chance of 99.98 %."""
MAX_TIME_OUTS = 3
"""The trials end after so many, since each takes long."""


def finite(data: Array) -> Array:
    """Return the data, or raise `SolveError` if some are not finite."""
    if not np.isfinite(data).all():
        raise SolveError("the model returned values that are not finite")
    return data


class BlackBox(Forward):
    """A `CallableModel` as a map of the Gaussian coordinate.

    Differences are taken in that coordinate, where the prior gives a scale and no step leaves a bound.
    """

    costs, has_hessian, may_jump = Costs(has_cheap_hessian=False), True, True

    def __init__(self, model: "CallableModel", prior: Prior) -> None:
        self.model, self.prior, self.space = model, prior, prior.space
        self.comm = widest([model.comm, self.space.comm])
        self.groups = common([groups_of(model.comm), self.space.groups])
        self._named = self.space.has_parts
        self._spaces = self.space.parts
        self.parts = frozenset(self._spaces if self._named else ())
        self.workers = model.workers
        # Given derivatives are divided among groups by their columns, as those of any other model are.
        sharing = self.groups if model.jacobian is None else SINGLE_GROUP
        self.calls = SharedCalls(self._evaluate, sharing)
        self.predict = Lockstep(self.calls, self.workers * sharing.count)
        vectors = WholeVectors(self.space, model.rows_of)
        self.whole, self.block, self.places = vectors.whole, vectors.block, vectors.places
        if self.groups.count > 1 and (model.jacobian is not None or self.space.size <= MAX_DIFFERENCES):
            _ = self._std  # now, while all groups are here
        self._center = self.whole(prior.center)[:, 0]
        self._trials = SharedCalls(self._run, sharing)
        count = self._count_data()
        self.is_complex, self.size = model.is_complex, count * (1 + model.is_complex)
        if model.sensors is not None:
            if len(model.sensors) != count:
                raise InputError(f"the model gives {count} data, but there are {len(model.sensors)} sensors")
            self.sensors = model.sensors.in_pairs() if self.is_complex else model.sensors

    def _count_data(self) -> int:
        """Return the length of the model's result: at the prior's median, or near it if it fails there."""
        points, outcomes = [self._center], self._try([self._center])
        while (count := self._agreed_length(outcomes)) is None and len(outcomes) <= len(TRIAL_DISTANCES):
            if sum(isinstance(each, TimedOut) for each in outcomes) >= MAX_TIME_OUTS:
                break
            step = self.workers * self.groups.count if isinstance(outcomes[-1], SolveError) else 1
            numbers = range(len(TRIAL_DISTANCES))[len(outcomes) - 1 :][:step]
            shifts = self.whole(self.prior.fluctuations(Stream.BLACK_BOX_NOISE.key().at(0), numbers))
            points += [
                self._center + TRIAL_DISTANCES[i] * shift for i, shift in zip(numbers, shifts.T, strict=True)
            ]
            outcomes += self._try(points[len(outcomes) :])
        lengths = Counter(len(each) for each in outcomes if not isinstance(each, SolveError))
        if not lengths:
            raise SolveError(
                f"the model failed at the prior's median and at all {len(outcomes) - 1} points that were tried "
                f"around it. At the median, {outcomes[0]}"
            )
        count = max(lengths, key=lambda length: (lengths[length], length)) if count is None else count
        self.model.expect(count)
        if len(lengths) > 1:  # Now the model can tell that these runs failed.
            pairs = zip(points, outcomes, strict=True)
            self._try([x for x, each in pairs if not isinstance(each, SolveError) and len(each) != count])
        return count

    def _try(self, points: list[Array]) -> list[Outcome]:
        outcomes = self._trials.together(lambda: self._trials(points))
        # Another group may have made the call.
        self.model.is_complex |= any(
            isinstance(each, np.ndarray) and each.dtype.kind == "c" for each in outcomes
        )
        return outcomes

    def _agreed_length(self, outcomes: list[Outcome]) -> int | None:
        """Return the length of the longest finite result, if as many calls gave it as the model asks for."""
        lengths = [
            len(each) for each in outcomes if not isinstance(each, SolveError) and np.isfinite(each).all()
        ]
        return max(lengths) if lengths and lengths.count(max(lengths)) >= self.model.trial_runs else None

    def divided_within(self, divide: Callable[[Forward], Forward]) -> Forward | None:
        return self if self.model.jacobian is None else None

    def at(self, parameter: Block, near: Linearization | None = None) -> Linearization:
        x = self.whole(parameter)[:, 0]
        return _BlackBoxPoint(self, x, self.calls.together(lambda: self.predict(x)))

    def at_each(self, parameters: Block, *, derivatives: bool = False) -> Iterator[Solved]:
        if self.workers == 1:
            return super().at_each(parameters)
        columns = list(self.whole(parameters).T)
        points: list[Solved] = [
            value if isinstance(value, SolveError) else _BlackBoxPoint(self, x, value)
            for x, value in zip(columns, self.calls.together(lambda: self.calls(columns)), strict=True)
        ]
        leaves_workers_idle = self.model.jacobian is None and self.space.size < 4 * self.workers
        if derivatives and leaves_workers_idle and not self.groups.are_synchronised:
            points = self.predict.map(lambda point: attempt(_with_jacobian, point), points)
        return iter(points)

    def argument(self, x: Array) -> Any:
        """Return what f takes, for the whole Gaussian coordinate."""
        m = self.whole(self.prior.physical(self.block(x)))[:, 0] if self.prior.transform else x
        parts = {name: m[rows].reshape(self._spaces[name].shape) for name, rows in self.places.items()}
        return parts if self._named else parts[""]

    def _run(self, points: list[Array]) -> list[Outcome]:
        return self.model.run_all([self.argument(x) for x in points], self.comm)

    def _evaluate(self, points: list[Array]) -> list[Outcome]:
        return [attempt(self._data_of, outcome) for outcome in self._run(points)]

    def _data_of(self, result: np.ndarray) -> Array:
        return as_rows("the model", finite(result), self.size, is_complex=self.is_complex)

    @cached_property
    def _std(self) -> Array:
        return np.sqrt(self.whole(Block(self.space, self.prior.variances))[:, 0])

    @cached_property
    def differences(self) -> Differences:
        if self.model.jacobian is None and self.space.size > MAX_DIFFERENCES:
            raise InputError(
                f"with over {MAX_DIFFERENCES} unknowns, a black box needs a jacobian for this algorithm. "
                "ensemble_smoother needs none, and nor do sample and smc with method='pcn'"
            )
        return Differences(self.predict, self._center, self._std, self.model.precision, self.predict.map)

    @cached_property
    def jacobian_precision(self) -> float:
        """The relative noise of the user's Jacobian, which may be rounded too."""
        weights = np.cos(np.arange(self.size))[:, None]
        differences = Differences(
            lambda x: finite(self.given_jacobian(x).T @ weights)[:, 0], self._center, self._std, 1e-15
        )
        return relative_noise(differences.noise_at(self._center), self.model.precision)

    def given_jacobian(self, x: Array) -> "_Chained":
        """Return the user's Jacobian, in the Gaussian coordinate."""
        given = self.model.jacobian_at(self.argument(x), self.comm)
        scales = self.transform_derivative(x, 1)[:, None]
        if isinstance(given, Derivatives):
            return _Chained([(given, np.arange(len(x)))], scales, self.size)
        if self._named != isinstance(given, Mapping) or (self._named and not given.keys() <= self.parts):
            raise InputError(
                f"jacobian must give a dict just when the parameter has parts: {sorted(self.parts)}"
            )
        terms = []
        for name, matrix in (given if self._named else {"": given}).items():
            rows = self.places[name]
            terms.append((self._real_form(matrix, len(rows)), rows))
        return _Chained(terms, scales, self.size)

    def transform_derivative(self, x: Array, order: int) -> Array:
        """Return the first or second derivative of each entry of the parameter in its Gaussian coordinate."""
        if not self.prior.transform:
            return np.full(len(x), float(order == 1))
        return self.whole(
            Block(self.space, self.prior.transform.derivatives(self.block(x).array)[order - 1])
        )[:, 0]

    def _real_form(self, given: Any, unknowns: int) -> RealForm:
        matrix, shape = as_operator("jacobian", given), (self.size // (1 + self.is_complex), unknowns)
        if isinstance(matrix, np.ndarray) and matrix.ndim < 2 and 1 in shape and matrix.size == max(shape):
            matrix = matrix.reshape(shape)
        if matrix.shape != shape:
            raise InputError(
                f"jacobian gave the shape {matrix.shape}, but must have {shape}: data by unknowns"
            )
        if matrix.dtype.kind == "c" and not self.is_complex:
            raise InputError("jacobian is complex, but the model returned real numbers at the prior's median")
        return RealForm(matrix, gives_complex=self.is_complex)


@dataclass(frozen=True)
class _Chained:
    """The sum of matrices that each act on some rows, after a scaling of all rows; or the transpose of that."""

    terms: list[tuple[Any, np.ndarray]]
    scales: Array
    size: int
    is_transposed: bool = False

    @property
    def T(self) -> "_Chained":
        return _Chained(self.terms, self.scales, self.size, not self.is_transposed)

    @property
    def with_hessian(self) -> Derivatives | None:
        """The model's own derivatives in the physical parameter, if they include the second."""
        return next(
            (each for each, _ in self.terms if isinstance(each, Derivatives) and each.has_hessian), None
        )

    def __matmul__(self, block: Array) -> Array:
        if not self.is_transposed:
            images = (matrix @ (self.scales * block)[rows] for matrix, rows in self.terms)
            return sum(images, np.zeros((self.size, block.shape[1])))
        result = np.zeros((len(self.scales), block.shape[1]))
        for matrix, rows in self.terms:
            result[rows] = matrix.T @ block
        return self.scales * result


def _with_jacobian(point: Linearization) -> Linearization:
    point.prepare_jacobian()
    return point


class _BlackBoxPoint(Linearization):
    def __init__(self, box: BlackBox, x: Array, value: Array) -> None:
        self.box, self.x, self.value = box, x, value
        self._lines = 0

    @cached_property
    def noise(self) -> LineFit | None:
        return self.box.differences.noise_at(self.x)

    @cached_property
    def operator(self) -> "Array | _Chained":
        """The Jacobian, as something with `@` and `.T`."""
        return self.operator_at(self.x, self.value)

    def operator_at(self, x: Array, value: Array | None = None) -> "Array | _Chained":
        """Return the Jacobian here or nearby, where the noise is the same."""
        box = self.box
        if box.model.jacobian is not None:
            return box.given_jacobian(x)
        return box.differences.jacobian(x, box.predict(x) if value is None else value, self.noise)

    def jacobian(self, directions: Block) -> Array:
        whole = self.box.whole(directions)

        def apply() -> Array:
            changes = self._along_lines(whole)
            return finite(self.operator @ whole if changes is None else changes)

        return self.box.calls.together(apply)

    def _along_lines(self, directions: Array) -> Array | None:
        """Return differences along the directions themselves, or None if the whole Jacobian serves better.

        It does if it is given or made, as in a search, where the gradient comes first; or if it costs little more.
        """
        unknowns, width = directions.shape
        if self.box.model.jacobian is not None or "operator" in vars(self):
            return None
        self._lines += width
        if 2 * width > unknowns or self._lines > unknowns:
            return None
        return self.box.differences.along(self.x, self.value, self.noise, directions)

    def transpose(self, weights: Array) -> Block:
        return self.box.block(self.box.calls.together(lambda: finite(self.operator.T @ weights)), dual=True)

    def prepare_jacobian(self) -> None:
        def make() -> None:
            _ = self.operator

        self.box.calls.together(make)

    def pull_back(self, weights: Array) -> Pullback:
        return _BlackBoxPullback(self, weights[:, None])


class _BlackBoxPullback(Pullback):
    def __init__(self, point: _BlackBoxPoint, weights: Array) -> None:
        self._point, self._weights = point, weights
        self.gradient = point.transpose(weights)
        self._gradient = point.box.whole(self.gradient)[:, 0]

    @cached_property
    def _second_derivative(self) -> Callable[[Array], Array]:
        point, box, gradient = self._point, self._point.box, self._gradient
        if isinstance(point.operator, _Chained) and (given := point.operator.with_hessian) is not None:
            first, weights = point.operator.scales[:, 0], self._weights
            diagonal = box.transform_derivative(point.x, 2) * (given.T @ weights)[:, 0]
            return lambda v: finite(first * given.hessian(weights[:, 0], first * v) + diagonal * v)
        if isinstance(point.operator, np.ndarray):
            precision = relative_noise(point.noise, box.model.precision) ** (
                2 / 3 if point.noise is None else 4 / 5
            )
            size = (np.abs(point.operator.T) @ np.abs(self._weights)).max()
        else:
            precision, size = box.jacobian_precision, np.abs(gradient).max()
        return box.differences.of_gradient(
            lambda x: finite(point.operator_at(x).T @ self._weights)[:, 0],
            point.x,
            gradient,
            precision,
            size,
        )

    def hessian(self, directions: Block, outer: DataOperator) -> Block:
        point, whole = self._point, self._point.box.whole(directions)

        def second_derivatives() -> Array:
            images = np.zeros_like(whole)
            for column in np.flatnonzero(whole.any(axis=0)):
                images[:, column] = self._second_derivative(whole[:, column])
            return images

        images = point.box.calls.together(second_derivatives)
        return point.transpose(outer(point.jacobian(directions))) + point.box.block(images, dual=True)
