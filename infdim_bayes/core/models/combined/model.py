"""A model whose data are a function of another's, with its derivatives by the chain rule."""

import copy
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, cast

import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike
from scipy.sparse.linalg import LinearOperator

from infdim_bayes.core.distributions.base import ParameterLike
from infdim_bayes.core.distributions.prior import Prior
from infdim_bayes.core.models.base import (
    DataOperator,
    Forward,
    Linearization,
    Model,
    Pullback,
    Solved,
    WrappedForward,
    attempt,
)
from infdim_bayes.core.models.combined.data_maps import AffineMap, DataMap, FunctionMap
from infdim_bayes.core.models.combined.labels import CombinedLabels
from infdim_bayes.core.models.differenced import with_hessian
from infdim_bayes.core.models.grouped import shared_out
from infdim_bayes.core.models.matrices import Matrix, RealForm, as_operator
from infdim_bayes.core.sensors import SensorTable
from infdim_bayes.errors import InputError, ignoring_failures
from infdim_bayes.linalg.blocks import Block, Space
from infdim_bayes.linalg.counts import Counts
from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.groups import Groups

MAX_BYTES = 2**31
"""The most memory on a rank for the inner model's whole Jacobian, if that is far larger than the combined one."""


class _Outer(Model):
    """A model of the same parameter as an inner `model`, which does the solves."""

    def __init__(self, model: Model) -> None:
        if not isinstance(model, Model):
            raise InputError(f"Combined takes a model first, not a {type(model).__name__}")
        self.model = model

    @property
    def counts(self) -> Counts:  # type: ignore[override]
        """Those of the inner model."""
        return self.model.counts

    @property
    def earlier_default(self) -> str | None:  # type: ignore[override]
        """That of the inner model."""
        return self.model.earlier_default

    @property
    def known_parts(self) -> frozenset[str]:
        return self.model.known_parts

    def own_spaces(self) -> list[Space]:
        return self.model.own_spaces()

    def refuse_mistaken_parts(self, unused: Collection[str]) -> None:
        self.model.refuse_mistaken_parts(unused)

    def _inner_map(self, prior: Prior) -> Forward:
        inner = with_hessian(self.model.bind(prior), prior)
        inner.is_complex = self.model.is_complex  # a user's own model may say so in one place only
        return inner


class Combined(_Outer):
    """A model whose data are a matrix times another's, or any function of them: differences, amplitudes or ratios.

    It costs the solves of the inner model. If that gives complex data, the matrix or the function gets complex
    numbers. Either may give complex ones.

    Args:
        model: Any model.
        f: A dense or sparse matrix, or a SciPy `LinearOperator`, with a column for each of the flattened data. Or a
            smooth function of the array that `model(m)` gives, whose result is flattened. A result that is not finite
            counts as a failed solve. The function is called on other numbers too, to count and to differentiate it.
        jacobian: Gives for the data the derivatives of f (rows) in the flattened data (columns), as a matrix of those
            kinds, or as its diagonal. For complex data z, the change of f is J dz, or the real part of that if f is
            real. By default they come from differences, which are cheap if each value depends on few data.
        names: What reports call each combined datum. By default, names are made from those of the sensors.

    Raises:
        InputError: If the matrix is not finite, or does not fit the model's data.
    """

    def __init__(
        self,
        model: Model,
        f: Matrix | Callable[[Any], ArrayLike],
        jacobian: Callable[[Any], Matrix] | None = None,
        *,
        names: ArrayLike | None = None,
    ) -> None:
        super().__init__(model)
        self._is_function = callable(f) and not isinstance(f, LinearOperator)
        if jacobian is not None and not (self._is_function and callable(jacobian)):
            raise InputError("jacobian must be a function of the data, and goes only with a function f")
        self.f: Any = f if self._is_function else _checked(f)
        self.jacobian, self._names = jacobian, names
        self.is_complex = not self._is_function and (model.is_complex or np.iscomplexobj(cast(Any, self.f)))

    def _map_of(self, example: Array, takes_complex: bool) -> DataMap:
        outer: DataMap
        if self._is_function:
            outer = FunctionMap(self.f, self.jacobian, example, self.model.data_shape, takes_complex)
        else:
            outer = AffineMap(self.f, len(example), takes_complex)
        self.is_complex = outer.is_complex
        return outer

    def __call__(self, parameter: ParameterLike) -> np.ndarray:
        """Return the combined data as a flat array, real or complex, on every rank."""
        data = self.model.predict(parameter)
        value = self._map_of(data, self.model.is_complex)(data)
        return value.view(complex) if self.is_complex else value

    def bind(self, prior: Prior) -> Forward:
        inner, outer = self._inner_map(prior), None
        with ignoring_failures():  # numbers that are made up save a solve, but f may refuse them
            outer = self._map_of(1 + np.sqrt(np.arange(inner.size) / inner.size), inner.is_complex)
        if outer is None:
            with shared_out(inner).at(prior.center) as here:
                outer = self._map_of(here.value, inner.is_complex)
        forward, name = _Chain(inner, outer), getattr(self.f, "__name__", "").replace("<lambda>", "") or "f"
        forward.sensors = CombinedLabels(inner, outer, name if self._is_function else None, self._names)
        return forward


def _checked(given: Any) -> Any:
    """Return a copy of the user's matrix. A flat list is one row."""
    matrix = as_operator("Combined's second argument, unless it is a function,", given)
    if isinstance(matrix, LinearOperator):
        return matrix
    matrix = matrix.reshape(1, -1) if matrix.ndim == 1 else matrix
    if matrix.ndim != 2 or not all(matrix.shape):
        raise InputError(f"the matrix must have rows and columns, but has the shape {matrix.shape}")
    if scipy.sparse.issparse(matrix) or 10 * np.count_nonzero(matrix) < matrix.size:
        matrix = scipy.sparse.csr_array(matrix, dtype=np.result_type(matrix.dtype, float), copy=True)
        matrix.sum_duplicates()
        matrix.eliminate_zeros()
    if not np.isfinite(matrix.data if scipy.sparse.issparse(matrix) else matrix).all():
        raise InputError("the matrix must be finite")
    return matrix


class Shifted(_Outer):
    """A model plus a constant `offset`, which has the form that `predict` gives."""

    def __init__(self, model: Model, offset: Array) -> None:
        super().__init__(model)
        self.offset, self.is_complex, self.data_shape = offset, model.is_complex, model.data_shape

    def __call__(self, parameter: ParameterLike) -> np.ndarray:
        data = self.model.predict(parameter) + self.offset
        return (data.view(complex) if self.is_complex else data).reshape(self.data_shape)

    def bind(self, prior: Prior) -> Forward:
        inner = self._inner_map(prior)
        identity = scipy.sparse.eye_array(inner.size // (1 + inner.is_complex), format="csr")
        return _Chain(inner, AffineMap(identity, inner.size, inner.is_complex, self.offset))


class _Chain(WrappedForward):
    """The map `outer` of the data of an `inner` one."""

    def __init__(self, inner: Forward, outer: DataMap) -> None:
        super().__init__(inner)
        self.outer, self.size, self.is_complex = outer, outer.size, outer.is_complex
        is_cheap = inner.costs.has_cheap_hessian and outer.has_cheap_hessian
        self.costs = replace(inner.costs, has_cheap_hessian=is_cheap)

    def _around(self, inner: Forward) -> Forward:
        other = copy.copy(self)
        other.inner = inner
        return other

    def portion(self, groups: Groups) -> Forward | None:
        inner = self.inner.portion(groups) if self.outer.is_additive else None
        return None if inner is None else self._around(inner)

    def divided_within(self, divide: Callable[[Forward], Forward]) -> Forward:
        return self._around(divide(self.inner))

    @cached_property
    def needs_inner_rows(self) -> bool:
        """Whether all rows of this Jacobian are best made from all of the inner one, for a solve at each receiver."""
        inner = self.inner
        if inner.size <= 2 * self.size:
            return True
        fits = 8 * inner.size * self.space.size <= MAX_BYTES * self.space.comm.size
        return fits and len(SensorTable(inner.sensors, inner.size).places()) <= self.size

    def at(self, parameter: Block, near: Linearization | None = None) -> Linearization:
        return self._point(self.inner.at(parameter, near.inner if isinstance(near, _Point) else None))

    def at_each(self, parameters: Block, *, derivatives: bool = False) -> Iterator[Solved]:
        return (
            attempt(self._point, inner) for inner in self.inner.at_each(parameters, derivatives=derivatives)
        )

    def _point(self, inner: Linearization) -> Linearization:
        try:
            return _Point(self, inner)
        except BaseException:
            inner.close()
            raise


class _Point(Linearization):
    def __init__(self, chain: _Chain, inner: Linearization) -> None:
        self.chain, self.inner, self.value = chain, inner, chain.outer(inner.value)

    @cached_property
    def derivative(self) -> RealForm:
        return self.chain.outer.jacobian(self.inner.value, self.value)

    def jacobian(self, directions: Block) -> Array:
        return self.derivative @ self.inner.jacobian(directions)

    def transpose(self, weights: Array) -> Block:
        return self.inner.transpose(self.derivative.T @ weights)

    def pull_back(self, weights: Array) -> Pullback:
        return _Pullback(self, weights[:, None])

    def prepare_jacobian(self) -> None:
        if self.chain.needs_inner_rows:
            self.inner.prepare_jacobian()

    def close(self) -> None:
        self.inner.close()
        vars(self).pop("derivative", None)


class _Pullback(Pullback):
    def __init__(self, point: _Point, weights: Array) -> None:
        self._point, self._weights = point, weights
        self._inner = point.inner.pull_back((point.derivative.T @ weights)[:, 0])
        self.gradient = self._inner.gradient

    def hessian(self, directions: Block, outer: DataOperator) -> Block:
        point, derivative = self._point, self._point.derivative

        def of_inner_data(changes: Array) -> Array:
            first = derivative.T @ outer(derivative @ changes)
            return first + point.chain.outer.hessian(point.inner.value, derivative, self._weights, changes)

        return self._inner.hessian(directions, of_inner_data)
