"""Second derivatives for a model that has only a tangent and an adjoint, by central differences of the adjoint."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from mpi4py import MPI

from infdim_bayes.core.distributions.prior import Prior
from infdim_bayes.core.models.base import (
    DataOperator,
    Forward,
    Linearization,
    Pullback,
    Solved,
    WrappedForward,
)
from infdim_bayes.core.models.jacobian_rows import JacobianRows
from infdim_bayes.errors import SolveError
from infdim_bayes.linalg.blocks import Block
from infdim_bayes.linalg.solvers.tolerance import full_precision
from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.groups import Groups

STEP = 1e-3
"""The largest change of any unknown, in prior standard deviations. It balances the truncation error, about 1e-7,
against that of an iterative solver which stops at 1e-10."""


def with_hessian(forward: Forward, prior: Prior) -> Forward:
    """Return this map of the prior's Gaussian coordinate, with second derivatives if it lacks them."""
    return forward if forward.has_hessian else _Differenced(forward, prior)


class _Differenced(WrappedForward):
    def __init__(self, inner: Forward, prior: Prior) -> None:
        super().__init__(inner)
        self.has_hessian, self.costs = True, replace(inner.costs, has_cheap_hessian=False)
        std = np.sqrt(prior.variances)
        self._inverse_std = np.divide(1.0, std, out=np.zeros_like(std), where=std > 0)

    def portion(self, groups: Groups) -> Forward | None:
        return self.with_portion_of_inner(groups)

    def at(self, parameter: Block, near: Linearization | None = None) -> Linearization:
        return _Point(
            self, parameter, self.inner.at(parameter, near.inner if isinstance(near, _Point) else None)
        )

    def at_each(self, parameters: Block, *, derivatives: bool = False) -> Iterator[Solved]:
        for column, inner in enumerate(self.inner.at_each(parameters, derivatives=derivatives)):
            yield inner if isinstance(inner, SolveError) else _Point(self, parameters[column], inner)

    def size_of(self, direction: Block) -> float:
        """Return the largest entry of one primal vector, in prior standard deviations."""
        largest = np.abs(direction.array[:, 0] * self._inverse_std).max(initial=0.0)
        return float(self.space.comm.allreduce(largest, MPI.MAX))


class _Point(Linearization):
    def __init__(self, forward: _Differenced, parameter: Block, inner: Linearization) -> None:
        self.forward, self.parameter, self.inner, self.value = forward, parameter, inner, inner.value

    def jacobian(self, directions: Block) -> Array:
        return self.inner.jacobian(directions)

    def transpose(self, weights: Array) -> Block:
        return self.inner.transpose(weights)

    def pull_back(self, weights: Array) -> Pullback:
        return _Pullback(self, weights[:, None])

    def prepare_jacobian(self) -> None:
        self.inner.prepare_jacobian()

    def jacobian_rows(self) -> Sequence[JacobianRows]:
        return self.inner.jacobian_rows()

    def close(self) -> None:
        self.inner.close()


class _Pullback(Pullback):
    def __init__(self, point: _Point, weights: Array) -> None:
        self._point, self._weights, self.gradient = point, weights, point.transpose(weights)

    def _gradient_at(self, shift: Block) -> Block:
        point = self._point
        with full_precision(), point.forward.inner.at(point.parameter + shift, point.inner) as there:
            return there.transpose(self._weights)

    def hessian(self, directions: Block, outer: DataOperator) -> Block:
        images = self._point.transpose(outer(self._point.jacobian(directions)))
        second = images.space.zeros(images.width, dual=True)
        for column in range(directions.width):
            if size := self._point.forward.size_of(directions[column]):
                shift = directions[column] * (STEP / size)
                change = self._gradient_at(shift) - self._gradient_at(-shift)
                second.array[:, column] = change.array[:, 0] * (size / (2 * STEP))
        return images + second
