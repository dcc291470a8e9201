"""A model whose work is shared out over groups of ranks."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any

from infdim_bayes.core.models.base import (
    DataOperator,
    Forward,
    Linearization,
    Pullback,
    Solved,
    WrappedForward,
)
from infdim_bayes.core.models.jacobian_rows import JacobianRows
from infdim_bayes.linalg.blocks import Block
from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.collectives import collective_errors
from infdim_bayes.runtime.groups import Groups


def shared_out(forward: Forward) -> Forward:
    """Return the map that divides its work among groups of ranks, and gives all the same values to the last bit."""
    if forward.groups.count == 1:
        return forward
    return forward.divided_within(shared_out) or _Grouped(forward)


class _Grouped(WrappedForward):
    """A map of which each group takes some sources or stacked models; or, with too few of those, some columns."""

    def __init__(self, inner: Forward) -> None:
        super().__init__(inner)
        self._portion = inner.portion(inner.groups)

    def at(self, parameter: Block, near: Linearization | None = None) -> Linearization:
        if not self.groups.are_synchronised:
            return self.inner.at(parameter)
        point = None
        try:
            with self.groups.independently():
                point = (self._portion or self.inner).at(
                    parameter, near.inner if isinstance(near, _Point) else None
                )
        except BaseException:
            if point is not None:
                point.close()
            raise
        return _Point(point, self.groups, is_portion=self._portion is not None)

    def at_each(self, parameters: Block, *, derivatives: bool = False) -> Iterator[Solved]:
        if self.groups.are_synchronised:
            return super().at_each(parameters)
        return self.inner.at_each(parameters, derivatives=derivatives)


class _Point(Linearization):
    def __init__(self, inner: Linearization, groups: Groups, *, is_portion: bool) -> None:
        self.inner, self.groups, self.is_portion = inner, groups, is_portion
        self.value = self.combined(inner.value[:, None])[:, 0]

    def combined(self, result: Any) -> Any:
        """Return the sum of the groups' portions, or else the first group's column."""
        return self.groups.summed(result) if self.is_portion else self.groups.joined(result, 1)

    def apply(self, function: Callable[[Any], Any], columns: Block | Array) -> Any:
        if not self.is_portion:
            return self.groups.share(function, columns)
        with self.groups.independently():
            result = function(columns)
        return self.combined(result)

    def jacobian(self, directions: Block) -> Array:
        return self.apply(self.inner.jacobian, directions)

    def transpose(self, weights: Array) -> Block:
        return self.apply(self.inner.transpose, weights)

    def pull_back(self, weights: Array) -> Pullback:
        with self.groups.independently():
            inner = self.inner.pull_back(weights)
        return _Pullback(self, inner)

    def prepare_jacobian(self) -> None:
        with self.groups.independently():
            self.inner.prepare_jacobian()

    def jacobian_rows(self) -> Sequence[JacobianRows]:
        return self.inner.jacobian_rows()

    def close(self) -> None:
        self.inner.close()


class _Pullback(Pullback):
    def __init__(self, point: _Point, inner: Pullback) -> None:
        self._point, self._inner = point, inner
        self.gradient = point.combined(inner.gradient)

    def hessian(self, directions: Block, outer: DataOperator) -> Block:
        point, groups, has_met = self._point, self._point.groups, False
        if not point.is_portion:
            return groups.share(lambda block: self._inner.hessian(block, outer), directions)

        def meet(changes: Array) -> Array:
            """Apply `outer` to the changes of all portions' data together, since the noise may couple them."""
            nonlocal has_met
            has_met = True
            with collective_errors(groups.across):
                pass
            return outer(groups.summed(changes))

        def hessian(block: Block) -> Block:
            try:
                return self._inner.hessian(block, meet)
            except Exception:
                with (
                    nullcontext() if has_met else collective_errors(groups.across)
                ):  # the others wait in `meet`
                    raise

        return point.apply(hessian, directions)
