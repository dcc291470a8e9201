"""Materials that each have a level field, of which the largest wins: the map from those fields to the parameter."""

import copy
from collections.abc import Callable, Sequence
from functools import cached_property, partial

import numpy as np
import scipy
from scipy.special import ndtri

from infdim_bayes.core.distributions.named_materials.shares import POWER, REACH, Shares, level_correlation
from infdim_bayes.core.distributions.prior import Prior
from infdim_bayes.core.distributions.transforms import RowOperator, Slopes, Transform, shares_between
from infdim_bayes.errors import InputError
from infdim_bayes.linalg.blocks import slices
from infdim_bayes.linalg.spaces import ExtendedSpace
from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.collectives import all_ranks, allreduce_sum

MAX_POINTS, MIN_POINTS, MAX_WORK = 256, 32, 10_000_000
"""The numbers of Sobol points for pointwise statistics. Fewer are used where points times places exceed the last."""

type Value = float | Prior
"""A material's value: a number, or the prior of one number or of a field."""


class Mixing(Transform):
    """The map that fills the parameter's rows from the latent ones. Its methods are collective.

    The latent rows are the *inputs*: a level field for each material but the first, whose score is zero, and then the
    Gaussian coordinate of each unknown value. The image keeps the level fields, and has the values themselves.

    Args:
        space: That of x and of its image.
        values: Those of the materials.
        width: The difference of two scores over which their interface is smoothed.
        std: The typical standard deviation of a level field.
    """

    is_entrywise = False

    def __init__(self, space: ExtendedSpace, values: Sequence[Value], width: float, std: float) -> None:
        self.space, self.values, self.width, self._std = space, values, width, std
        self.relative_width, self.is_collective = width / std, space.comm.size > 1
        self.fields = len(values) - 1
        parts = space.product.parts
        self._pieces = [
            (rows, parts[name].comm.size < space.comm.size) for name, rows in space.product.rows.items()
        ]
        self.field_rows = [rows for rows, _ in self._pieces[1 : len(values)]]
        self.unknown = {index: value for index, value in enumerate(values) if isinstance(value, Prior)}
        self.is_log = all_ranks(space.comm, all([_is_positive(value) for value in values]))
        stds = [
            np.sqrt(allreduce_sum(each.space.comm, each.variances.sum()) / each.space.size)
            for each in self.unknown.values()
        ]
        self.scales = np.array([std] * self.fields + [each or 1.0 for each in stds])
        self._correlation = np.eye(len(space.latent))
        self._correlation[: self.fields, : self.fields] = level_correlation(self.fields)

    def inputs(self, rows: Array) -> list[Array]:
        """Return the latent pieces of these rows. That of one number has one row, on every rank."""
        comm, table = self.space.comm, rows[:, None] if rows.ndim == 1 else rows
        return [comm.bcast(table[own]) if is_shared else table[own] for own, is_shared in self._pieces[1:]]

    def joined(self, parameter: Array | None, inputs: Sequence[Array]) -> Array:
        """Undo `inputs`, with these rows for the parameter, or else with zeros."""
        pieces = [
            each[:, None] if each is not None and each.ndim == 1 else each for each in (parameter, *inputs)
        ]
        rows = np.zeros((self.space.local_size, inputs[0].shape[1] if inputs[0].ndim > 1 else 1), order="F")
        for (own, _), piece in zip(self._pieces, pieces, strict=True):
            if piece is not None and own.stop > own.start:
                rows[own] = piece
        return rows

    def scores(self, inputs: Sequence[Array]) -> Array:
        """Return the materials' scores, along a new first axis."""
        return np.array([np.zeros_like(inputs[0]), *inputs[: self.fields]])

    def shares(self, inputs: Sequence[Array]) -> Shares:
        return Shares(self.scores(inputs), self.width)

    def all_values(self, unknown: Sequence[Array]) -> list[Array]:
        """Return a value for each material, from those of the unknown ones."""
        given = dict(zip(self.unknown, unknown, strict=True))
        return [
            given[index] if index in given else np.full((1, 1), value)
            for index, value in enumerate(self.values)
        ]

    def physical_values(self, inputs: Sequence[Array]) -> list[Array]:
        """Return the unknown values. A number may be given at each place."""
        return [
            prior.transform(x.reshape(prior.space.local_size, -1) if x.size else x).reshape(x.shape)
            if prior.transform and x.size
            else x
            for prior, x in zip(self.unknown.values(), inputs[self.fields :], strict=True)
        ]

    def levels(self, unknown: Sequence[Array]) -> list[Array]:
        """Return what is mixed of each material: its value, or the logarithm of that."""
        with np.errstate(divide="ignore"):
            return [np.log(value) if self.is_log else value for value in self.all_values(unknown)]

    def _mixed(self, inputs: Sequence[Array], unknown: Sequence[Array]) -> Array:
        with np.errstate(over="ignore", invalid="ignore"):
            pairs = zip(self.levels(unknown), self.shares(inputs).values, strict=True)
            level = sum(level * share for level, share in pairs)
            return np.exp(level) if self.is_log else level

    def __call__(self, x: Array) -> Array:
        unknown = self.physical_values(inputs := self.inputs(x))
        return self.joined(self._mixed(inputs, unknown), [*inputs[: self.fields], *unknown])

    def derivatives(self, x: Array) -> tuple[Array, Array]:
        raise InputError(
            "a LevelSet of named materials is not a function of one Gaussian number at each place"
        )

    def slopes(self, x: Array) -> "MixingSlopes":
        return MixingSlopes(self, x)

    def widened(self, relative_width: float) -> "Mixing":
        wide = copy.copy(self)
        wide.relative_width = max(self.relative_width, relative_width)
        wide.width = max(self.width, relative_width * self._std)
        return wide

    def summed(self, terms: Sequence[Array]) -> list[Array]:
        """Apply the transpose of spreading each input over all places."""
        pairs = zip(self.space.latent.values(), terms, strict=True)
        return [
            term
            if own == self.space.shown
            else allreduce_sum(self.space.comm, term.sum(axis=0, keepdims=True))
            for own, term in pairs
        ]

    def gathered(self, terms: Sequence[Array]) -> Array:
        """Return the rows that have the `summed` terms for the inputs."""
        return self.joined(None, self.summed(terms))

    def apply(self, matrices: Array, directions: Array) -> Array:
        """Apply the sum of a matrix between the inputs at each place."""
        inputs = np.stack(np.broadcast_arrays(*self.inputs(directions)), axis=1)
        return self.gathered(list((matrices @ inputs).transpose(1, 0, 2)))

    def bends(self, x: Array, gradient: Array) -> Array:
        """Return the part of a function's Hessian in x that is due to this map, from its gradient in x.

        It is a matrix at each place, between the inputs there.
        """
        slopes = self.slopes(x)
        first, pulls = slopes.first[: self.fields], np.array([gradient[rows] for rows in self.field_rows])
        squares = np.sum(first**2, axis=0)
        weights = np.divide(
            np.sum(first * pulls, axis=0), squares, out=np.zeros_like(squares), where=squares > 0
        )
        return (weights * slopes.second)[..., 0].transpose(2, 0, 1)

    def has_inputs(self, m: Array) -> bool:
        """Return whether these rows are an image of this map, and not a user's value of the parameter alone."""
        return not all_ranks(self.space.comm, not any(each.any() for each in self.inputs(m)))

    def typical_inputs(self) -> list[Array]:
        """Return the inputs with zero level fields, and with the unknown values at their medians.

        Numbers with the same median are spread over their priors' quantiles, so that each material is another.
        """
        priors = list(self.unknown.values())
        medians = [
            None if each.space.size > 1 else each.physical(each.center).array.item() for each in priors
        ]
        inputs = [np.zeros((self.space.shown.local_size, 1))] * self.fields
        for index, (prior, median) in enumerate(zip(priors, medians, strict=True)):
            level = 0.5 if median is None else (medians[:index].count(median) + 0.5) / medians.count(median)
            inputs.append(prior.center.array + ndtri(level) * np.sqrt(prior.variances)[:, None])
        return inputs

    def shares_in(self, parameter: Array) -> tuple[Array, Array]:
        """Return the shares of the two materials whose typical values are nearest, and whether they give this one."""
        comm, levels = self.space.comm, self.levels(self.physical_values(self.typical_inputs()))
        sums = allreduce_sum(comm, [[each.sum(), each.size] for each in levels])
        typical = sums[:, 0] / sums[:, 1]
        mixed = np.log(np.maximum(parameter, np.finfo(float).tiny)) if self.is_log else parameter
        slack = 1e-12 * np.abs(typical).max()
        return shares_between(mixed, typical), (typical.min() - slack <= mixed) & (
            mixed <= typical.max() + slack
        )

    def inverse(self, m: Array) -> Array:
        """Return x from the latent rows. If there are none, each place mixes the two nearest typical values."""
        if self.has_inputs(m):
            inputs = self.inputs(m)
            pairs = zip(self.unknown.values(), inputs[self.fields :], strict=True)
            unknown = [prior.transform.inverse(each) if prior.transform else each for prior, each in pairs]
            return self.joined(None, [*inputs[: self.fields], *unknown])
        shares, is_possible = self.shares_in(m[self._pieces[0][0]])
        scores = np.where(is_possible, -REACH * self.width * np.maximum(shares, 1e-9) ** (-1 / POWER), np.nan)
        unknown = [each.repeat(m.shape[1], axis=1) for each in self.typical_inputs()[self.fields :]]
        return self.joined(None, [*(scores[1:] - scores[0]), *unknown])

    def correlated_like(self, draws: Callable[[], Array]) -> "Mixing":
        inputs = np.stack(np.broadcast_arrays(*self.inputs(draws())), axis=1)
        inputs = inputs / np.linalg.norm(inputs, axis=2, keepdims=True).clip(np.finfo(float).tiny)
        other = copy.copy(self)
        other._correlation = inputs @ inputs.mT
        return other

    def _pointwise_draws(self, means: Array, variances: Array) -> Array:
        """Return the parameter at Sobol points of the joint Gaussian of each place's inputs, by place and point."""
        count = 2 ** int(np.log2(np.clip(MAX_WORK / self.space.shown.size, MIN_POINTS, MAX_POINTS)))
        normals = ndtri(
            scipy.stats.qmc.Sobol(len(self.space.latent), scramble=False).random(count).T + 0.5 / count
        )
        values, axes = np.linalg.eigh(self._correlation)
        root = axes * np.sqrt(values.clip(0.0))[..., None, :] @ axes.mT
        moments = list(zip(self.inputs(means), self.inputs(np.sqrt(variances)), strict=True))
        draws = np.empty((self.space.shown.local_size, count))
        for part in slices(count, 16):
            inputs = [
                mean + std * (root[..., i, :] @ normals[:, part]) for i, (mean, std) in enumerate(moments)
            ]
            draws[:, part] = self._mixed(inputs, self.physical_values(inputs))
        return draws

    def _latent_transforms(self) -> list[Transform | None]:
        return [None] * self.fields + [prior.transform for prior in self.unknown.values()]

    def moments(self, means: Array, variances: Array) -> tuple[Array, Array]:
        draws = self._pointwise_draws(means, variances)
        triples = zip(self._latent_transforms(), self.inputs(means), self.inputs(variances), strict=True)
        latent = [each.moments(m[:, 0], v[:, 0]) if each else (m, v) for each, m, v in triples]
        return (
            self.joined(draws.mean(axis=1), [mean for mean, _ in latent])[:, 0],
            self.joined(draws.var(axis=1), [variance for _, variance in latent])[:, 0],
        )

    def quantile(self, means: Array, variances: Array, probability: float) -> Array:
        inputs = self.inputs(means + ndtri(probability) * np.sqrt(variances))
        own = np.quantile(self._pointwise_draws(means, variances), probability, axis=1, method="inverted_cdf")
        return self.joined(own, [*inputs[: self.fields], *self.physical_values(inputs)])[:, 0]


def _is_positive(value: Value) -> bool:
    """Return whether a number is positive, or a prior has a transform that keeps this rank's rows so."""
    if not isinstance(value, Prior):
        return value > 0
    if value.transform is None:
        return False
    return bool((value.transform(value.center.array - 8 * np.sqrt(value.variances)[:, None]) > 0).all())


class MixingSlopes(Slopes):
    """The derivatives of the parameter's own rows. No model sees the latent rows of the image, so theirs are left out.

    The arrays `first` and `second` are those of the mixed level in the inputs, by input, place and column.
    """

    def __init__(self, mixing: Mixing, x: Array) -> None:
        self._mixing, self._inputs = mixing, mixing.inputs(x)

    @cached_property
    def shares(self) -> Shares:
        return self._mixing.shares(self._inputs)

    @cached_property
    def levels(self) -> Array:
        mixing = self._mixing
        levels = mixing.levels(mixing.physical_values(self._inputs))
        return np.array([np.broadcast_to(each, self._inputs[0].shape) for each in levels])

    @cached_property
    def value_derivatives(self) -> dict[int, tuple[Array, Array]]:
        """The first two derivatives of each unknown level in its input, by the material's index."""
        mixing, result = self._mixing, {}
        for (index, prior), x in zip(mixing.unknown.items(), self._inputs[mixing.fields :], strict=True):
            first, second = prior.transform.derivatives(x) if prior.transform else (np.ones_like(x), 0 * x)
            if mixing.is_log and prior.transform:
                first, second = first / (value := prior.transform(x)), second / value
                second = second - first**2
            result[index] = first, second
        return result

    @cached_property
    def _outer(self) -> Array | float:
        """The derivative of the parameter in the mixed level."""
        return np.exp(np.sum(self.levels * self.shares.values, axis=0)) if self._mixing.is_log else 1.0

    @cached_property
    def first(self) -> Array:
        by_value = [first * self.shares.values[index] for index, (first, _) in self.value_derivatives.items()]
        return np.array([*self.shares.gradient(self.levels), *by_value])

    @cached_property
    def second(self) -> Array:
        count, shares = self._mixing.fields, self.shares
        second = np.zeros((len(self.first), *self.first.shape))
        second[:count, :count] = shares.hessian(self.levels)
        for row, (index, (first, bend)) in enumerate(self.value_derivatives.items(), count):
            second[row, :count] = second[:count, row] = first * shares.rates[index] * shares.projection[index]
            second[row, row] = bend * shares.values[index]
        return second

    def _parameter_rows(self, rows: Array) -> Array:
        return rows[self._mixing.space.product.rows[""]]

    def push(self, directions: Array) -> Array:
        pairs = zip(self.first, self._mixing.inputs(directions), strict=True)
        changes = np.zeros_like(directions)
        self._parameter_rows(changes)[:] = self._outer * sum(first * change for first, change in pairs)
        return changes

    def pull(self, duals: Array) -> Array:
        weights = self._outer * self._parameter_rows(duals)
        return self._mixing.gathered([first * weights for first in self.first])

    def hessian(self, weights: Array) -> RowOperator:
        mixing, second = self._mixing, self.second
        if mixing.is_log:
            second = second + self.first[:, None] * self.first
        matrices = (self._outer * self._parameter_rows(weights) * second)[..., 0].transpose(2, 0, 1)
        return partial(mixing.apply, matrices)
