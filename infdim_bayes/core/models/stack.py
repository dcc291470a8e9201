"""Several models of one parameter as one, with their data one after the other."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import astuple
from functools import reduce
from operator import add

import numpy as np

from infdim_bayes.core.distributions.base import ParameterLike
from infdim_bayes.core.distributions.prior import Prior
from infdim_bayes.core.models.base import DataOperator, Forward, Linearization, Model, Pullback, Solved
from infdim_bayes.core.models.jacobian_rows import JacobianRows, WrappedRows
from infdim_bayes.core.sensors import SensorTable
from infdim_bayes.errors import InputError, SolveError
from infdim_bayes.linalg.blocks import Block, Space
from infdim_bayes.linalg.counts import Counts
from infdim_bayes.linalg.spaces import widest
from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.groups import Groups, common


class Stack(Model):
    """Several models of one parameter as one, with their data one after the other.

    Each takes the whole parameter, or those of its named parts that it declares.

    Args:
        models: Any models, ready-made ones too. The data of each are flattened as by `Model.predict`.
    """

    def __init__(self, models: Iterable[Model]) -> None:
        self.models = tuple(models) if isinstance(models, Iterable) else ()
        if not self.models or not all(isinstance(model, Model) for model in self.models):
            raise InputError("Stack takes a list of models")

    @property
    def counts(self) -> Counts:  # type: ignore[override]
        """The sums of the models' counts. Those that share their counts, as two bands of one survey do, count once."""
        distinct = {id(counts): counts for counts in [model.counts for model in self._members()]}
        return Counts(*map(sum, zip(*map(astuple, distinct.values()), strict=True)))

    def _members(self) -> list[Model]:
        """Return the models, with those of inner stacks in the place of the stacks."""
        return [
            each
            for model in self.models
            for each in (model._members() if isinstance(model, Stack) else [model])
        ]

    @property
    def earlier_default(self) -> str | None:  # type: ignore[override]
        """The earlier default of the first model that has one."""
        return next(filter(None, (model.earlier_default for model in self.models)), None)

    @property
    def is_complex(self) -> bool:  # type: ignore[override]
        """Whether the data of all models are complex."""
        return all(model.is_complex for model in self.models)

    @property
    def stacks_as_real(self) -> bool:  # type: ignore[override]
        """Whether a call gives real numbers, because one of the models asks for that."""
        return any(model.stacks_as_real for model in self.models)

    @property
    def known_parts(self) -> frozenset[str]:
        parts = [model.known_parts for model in self.models]
        return frozenset().union(*parts) if all(parts) else frozenset()

    def own_spaces(self) -> list[Space]:
        return [space for model in self.models for space in model.own_spaces()]

    def refuse_mistaken_parts(self, unused: Collection[str]) -> None:
        for model in self.models:
            model.refuse_mistaken_parts(unused)

    def __call__(self, parameter: ParameterLike) -> np.ndarray:
        """Return the data of all models as one flat array, on every rank.

        It is complex if the data of all models are, and none is a `Scattering`. Otherwise it is that of `predict`.
        """
        data = np.concatenate([model.predict(self._meant_for(model, parameter)) for model in self.models])
        return data.view(complex) if self.is_complex and not self.stacks_as_real else data

    def _meant_for(self, model: Model, parameter: ParameterLike) -> ParameterLike:
        """Return the parameter without the other models' parts, which `model` might take for misspelt ones."""
        if not (isinstance(parameter, Mapping) and model.known_parts):
            return parameter
        foreign = frozenset().union(*(each.known_parts for each in self.models)) - model.known_parts
        return {name: value for name, value in parameter.items() if name not in foreign}

    def bind(self, prior: Prior) -> Forward:
        return _Stacked([model.bind(prior) for model in self.models])


class _Stacked(Forward):
    """The maps in turn. Those whose places are among the `dealt` are solved by one group alone."""

    def __init__(self, maps: list[Forward], dealt: Collection[int] = ()) -> None:
        self._maps, self.dealt, self.space = maps, dealt, maps[0].space
        self.size, self.comm = sum(each.size for each in maps), widest(each.comm for each in maps)
        self.parts = frozenset().union(*(each.parts for each in maps))
        self.sensors = [group for each in maps for group in SensorTable(each.sensors, each.size).groups]
        self.costs = reduce(add, (each.costs for each in maps))
        self.has_hessian = all(each.has_hessian for each in maps)
        self.may_jump = any(each.may_jump for each in maps)
        self.is_rounded = any(each.is_rounded for each in maps)
        self.is_complex = all(each.is_complex for each in maps)
        self.groups = common(each.groups for each in maps)
        self.workers = max(each.workers for each in maps)

    def portion(self, groups: Groups) -> Forward | None:
        """Divide the sources of the models that have enough, if those do most of the work. Deal out the others."""
        portions = [each.portion(groups) for each in self._maps]
        costs = np.array([each.costs.gauss_newton_product for each in self._maps])
        dealt = [index for index, mine in enumerate(portions) if mine is None]
        if dealt and 2 * costs[dealt].sum() >= costs.sum():
            if len(self._maps) < groups.count:
                return None
            dealt = list(range(len(self._maps)))
        maps = [mine or each for mine, each in zip(portions, self._maps, strict=True)]
        for turn, index in enumerate(dealt):
            whole = self._maps[index]
            maps[index] = whole if turn % groups.count == groups.index else _ZeroPlaceholder(whole)
        return _Stacked(maps, dealt)

    def at(self, parameter: Block, near: Linearization | None = None) -> Linearization:
        with ExitStack() as opened:
            points = [
                opened.enter_context(
                    each.at(parameter, near.points[index] if isinstance(near, _StackedPoint) else None)
                )
                for index, each in enumerate(self._maps)
            ]
            opened.pop_all()
        return _StackedPoint(points, self)

    def at_each(self, parameters: Block, *, derivatives: bool = False) -> Iterator[Solved]:
        if self.workers == 1:
            yield from super().at_each(parameters)
            return
        members = [each.at_each(parameters, derivatives=derivatives) for each in self._maps]
        for solved in zip(*members, strict=True):
            points = [each for each in solved if not isinstance(each, SolveError)]
            if len(points) == len(solved):
                yield _StackedPoint(points, self)
                continue
            for point in points:
                point.close()
            yield next(each for each in solved if isinstance(each, SolveError))


class _ZeroPlaceholder(Forward, Linearization, Pullback):
    """The zero map, in the place of a model that another group solves."""

    def __init__(self, other: Forward) -> None:
        self.space, self.size, self.comm = other.space, other.size, other.comm
        self.is_complex = other.is_complex
        self.value, self.gradient = np.zeros(self.size), self.space.zeros(dual=True)

    def at(self, parameter: Block, near: Linearization | None = None) -> Linearization:
        return self

    def jacobian(self, directions: Block) -> Array:
        return np.zeros((self.size, directions.width))

    def transpose(self, weights: Array) -> Block:
        return self.space.zeros(weights.shape[1], dual=True)

    def pull_back(self, weights: Array) -> Pullback:
        return self

    def hessian(self, directions: Block, outer: DataOperator) -> Block:
        """Apply `outer` to the data of all models together, since the noise may couple them."""
        return self.transpose(outer(self.jacobian(directions)))


class _StackedPoint(Linearization):
    def __init__(self, points: list[Linearization], stacked: _Stacked) -> None:
        self.points, self._space, self._dealt = points, stacked.space, stacked.dealt
        self.value = np.concatenate([point.value for point in points])

    def split(self, data: Array) -> list[Array]:
        return np.split(data, np.cumsum([len(point.value) for point in self.points[:-1]], dtype=int))

    def jacobian(self, directions: Block) -> Array:
        return np.vstack([point.jacobian(directions) for point in self.points])

    def transpose(self, weights: Array) -> Block:
        result = self._space.zeros(weights.shape[1], dual=True)
        for point, rows in zip(self.points, self.split(weights), strict=True):
            if (used := rows.any(axis=0)).any():  # a row of the Jacobian concerns one model
                result.array[:, used] += point.transpose(rows[:, used]).array
        return result

    def pull_back(self, weights: Array) -> Pullback:
        pairs = zip(self.points, self.split(weights), strict=True)
        return _StackedPullback(self, [point.pull_back(rows) for point, rows in pairs])

    def prepare_jacobian(self) -> None:
        for point in self.points:
            point.prepare_jacobian()

    def jacobian_rows(self) -> Sequence[JacobianRows]:
        offsets = np.cumsum([0, *(len(point.value) for point in self.points)])
        return [
            WrappedRows(each, int(offsets[index]))
            for index, point in enumerate(self.points)
            if index not in self._dealt
            for each in point.jacobian_rows()
        ]

    def close(self) -> None:
        for point in self.points:
            point.close()


class _StackedPullback(Pullback):
    def __init__(self, point: _StackedPoint, pullbacks: list[Pullback]) -> None:
        self._point, self._pullbacks = point, pullbacks
        self.gradient = reduce(add, (each.gradient for each in pullbacks))

    def hessian(self, directions: Block, outer: DataOperator) -> Block:
        """Apply `outer` to the data of all models together, since the noise may couple them."""
        weighted = self._point.split(outer(self._point.jacobian(directions)))
        images = (
            each.hessian(directions, lambda _, rows=rows: rows)  # type: ignore[misc]
            for each, rows in zip(self._pullbacks, weighted, strict=True)
        )
        return reduce(add, images)
