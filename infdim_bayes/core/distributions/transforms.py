"""Maps from a Gaussian coordinate x to the parameter m. Those here are increasing, and act on each unknown alone."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy.special import expit, logit, ndtr, ndtri

from infdim_bayes.errors import InputError
from infdim_bayes.runtime.checks import Array

NODES, WEIGHTS = np.polynomial.hermite_e.hermegauss(64)
WEIGHTS /= WEIGHTS.sum()


type RowOperator = Callable[[Array], Array]
"""A linear map of arrays of owned rows by columns."""


class Slopes(ABC):
    """The derivatives of a transform at one point, or at one for each column of what they are applied to."""

    @abstractmethod
    def push(self, directions: Array) -> Array:
        """Return the changes of m for these changes of x."""

    @abstractmethod
    def pull(self, duals: Array) -> Array:
        """Apply the transpose of `push`."""

    @abstractmethod
    def hessian(self, weights: Array) -> RowOperator:
        """Return the second derivative of `weights` . m in x."""


class _EntrywiseSlopes(Slopes):
    def __init__(self, first: Array, second: Array) -> None:
        self._first, self._second = first, second

    def push(self, directions: Array) -> Array:
        return directions * self._first

    def pull(self, duals: Array) -> Array:
        return duals * self._first

    def hessian(self, weights: Array) -> RowOperator:
        diagonal = weights * self._second
        return lambda directions: diagonal * directions


class Transform(ABC):
    """An increasing map from x to m. Its methods take arrays of owned rows by columns.

    Attributes:
        is_entrywise: False for a map that couples rows. It has `slopes` in the place of `derivatives`.
        is_collective: Whether all ranks must call its methods, even those that own no rows.
        relative_width: That of its narrowest step, in standard deviations of x. It is infinite if there are no steps.
    """

    is_entrywise = True
    is_collective = False
    relative_width = np.inf

    @abstractmethod
    def __call__(self, x: Array) -> Array: ...

    @abstractmethod
    def derivatives(self, x: Array) -> tuple[Array, Array]:
        """Return the first and the second derivative of m in x."""

    @abstractmethod
    def inverse(self, m: Array) -> Array:
        """Return x for given m. It is not finite where m is out of range."""

    def slopes(self, x: Array) -> Slopes:
        """Return the derivatives at x, as operators."""
        return _EntrywiseSlopes(*self.derivatives(x))

    def widened(self, relative_width: float) -> "Transform":
        """Return this map with no step narrower than so many standard deviations of x."""
        return self

    def correlated_like(self, draws: Callable[[], Array]) -> "Transform":
        """Return this map, for `moments` and `quantile` of an x whose rows are correlated as in these centred draws."""
        return self

    def quantile(self, means: Array, variances: Array, probability: float) -> Array:
        """Return a quantile of each row of m, for Gaussian x."""
        return self((means + ndtri(probability) * np.sqrt(variances))[:, None])[:, 0]

    def on_rows(self, pick: Callable[[Array], Array]) -> "Transform":
        """Return a field's transform for other rows, which `pick` takes from any array of this one's rows."""
        return self

    def moments(self, means: Array, variances: Array) -> tuple[Array, Array]:
        """Return the mean and the variance of m for Gaussian x, by Gauss-Hermite quadrature."""
        values = self(means[:, None] + np.sqrt(variances)[:, None] * NODES)
        average = values @ WEIGHTS
        return average, (values - average[:, None]) ** 2 @ WEIGHTS


class Exponential(Transform):
    """The map m = lower + exp(x)."""

    def __init__(self, lower: float) -> None:
        self._lower = lower

    def __call__(self, x: Array) -> Array:
        return self._lower + self.derivatives(x)[0]

    def derivatives(self, x: Array) -> tuple[Array, Array]:
        with np.errstate(over="ignore"):
            return (slope := np.exp(x)), slope

    def inverse(self, m: Array) -> Array:
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.log(m - self._lower)


class Logistic(Transform):
    """The map m = lower + (upper - lower) / (1 + exp(-x))."""

    def __init__(self, lower: Array, upper: Array) -> None:
        self._lower, self._width = lower, upper - lower

    def __call__(self, x: Array) -> Array:
        return self._lower + self._width * expit(x)

    def derivatives(self, x: Array) -> tuple[Array, Array]:
        slope = self._width * expit(x) * expit(-x)
        return slope, -slope * np.tanh(x / 2)

    def inverse(self, m: Array) -> Array:
        return logit((m - self._lower) / self._width)

    def on_rows(self, pick: Callable[[Array], Array]) -> "Logistic":
        return Logistic(pick(self._lower), pick(self._lower + self._width))


class Steps(Transform):
    """A staircase between rising values, whose steps lie at thresholds of x and are about a `width` wide.

    A step is (1 + t / sqrt(1 + t^2)) / 2. Its tails fall slowly, so a misfit pulls on x far from an interface too.
    Positive values may differ by orders of magnitude, so the steps are then in their logarithms.

    Args:
        std: The typical standard deviation of x.
    """

    def __init__(self, values: Array, thresholds: Array, width: float, std: float) -> None:
        self._std, self.relative_width, self.field_rows = std, width / std, [slice(None)]
        self.scales = np.array([std])
        self._values, self.thresholds, self.width, self.is_log = values, thresholds, width, values[0] > 0
        self._levels = np.log(values) if self.is_log else values

    def _sum(self, x: Array, term: Callable[[Array], Array]) -> Array:
        pairs = zip(np.diff(self._levels), self.thresholds, strict=True)
        return sum(rise / 2 * term((x - threshold) / self.width) for rise, threshold in pairs)

    def __call__(self, x: Array) -> Array:
        levels = self._levels[0] + self._sum(x, lambda t: 1 + t / np.hypot(1, t))
        return (np.exp(levels) if self.is_log else levels).clip(*self._values[[0, -1]])

    def _level_derivatives(self, x: Array) -> tuple[Array, Array]:
        first = self._sum(x, lambda t: np.hypot(1, t) ** -3) / self.width
        return first, self._sum(x, lambda t: -3 * t * np.hypot(1, t) ** -5) / self.width**2

    def derivatives(self, x: Array) -> tuple[Array, Array]:
        first, second = self._level_derivatives(x)
        if not self.is_log:
            return first, second
        m = self(x)
        return m * first, m * (second + first**2)

    def widened(self, relative_width: float) -> "Steps":
        width = max(self.width, relative_width * self._std)
        return Steps(self._values, self.thresholds, width, self._std)

    def gathered(self, terms: Sequence[Array]) -> Array:
        """Return the rows that have these terms for the one input of each place, as `Mixing.gathered` does."""
        return terms[0]

    def apply(self, matrices: Array, directions: Array) -> Array:
        """Apply a matrix of one entry at each place, as `Mixing.apply` does."""
        return matrices[:, 0] * directions

    def bends(self, x: Array, gradient: Array) -> Array:
        """Return the part of a function's Hessian in x that is due to the steps, from its gradient in x.

        It is diagonal, and has the form that `Mixing.bends` gives.
        """
        first, second = self._level_derivatives(x)
        return (gradient * np.divide(second, first, out=np.zeros_like(first), where=first > 0))[:, :, None]

    def shares(self, m: Array) -> Array:
        """Return each material's share in these values, along a new first axis."""
        return shares_between(np.log(m) if self.is_log else m, self._levels)

    def inverse(self, m: Array) -> Array:
        """Return x, by Newton's method from a table. A material's own value gives a place well within that material."""
        reach = self.width * np.sinh(np.linspace(-10, 10, 2001))
        nodes = np.unique(self.thresholds[:, None] + reach)
        table = self(nodes)
        x, above = np.interp(m, table, nodes), np.searchsorted(table, m).clip(1, len(nodes) - 1)
        for _ in range(2):
            x = (x - (self(x) - m) / self.derivatives(x)[0]).clip(nodes[above - 1], nodes[above])
        for end, sign in ((0, -1), (-1, 1)):
            x[m == self._values[end]] = self.thresholds[end] + sign * 10 * self.width
        return np.where((self._values[0] <= m) & (m <= self._values[-1]), x, np.nan)

    def moments(self, means: Array, variances: Array) -> tuple[Array, Array]:
        """Return the moments from 1000 equally likely nodes, since Gauss-Hermite nodes would miss a sharp step."""
        sums, stds, middle = np.zeros((2, len(means))), np.sqrt(variances), self(means)
        for nodes in ndtri((np.arange(1000) + 0.5) / 1000).reshape(50, 20):
            offsets = self(means[:, None] + stds[:, None] * nodes) - middle[:, None]
            sums += [offsets.sum(axis=1) / 1000, (offsets**2).sum(axis=1) / 1000]
        return middle + sums[0], np.maximum(sums[1] - sums[0] ** 2, 0.0)


def shares_between(mixed: Array, levels: Array) -> Array:
    """Return the shares, along a new first axis, with which the two nearest of some `levels` mix to given numbers.

    A number beyond all levels is taken for the nearest. The levels may come in any order, and one of equal ones counts.
    """
    distinct, places = np.unique(levels, return_index=True)
    shares = np.zeros((len(levels), *mixed.shape))
    shares[places] = [np.interp(mixed, distinct, unit) for unit in np.eye(len(distinct))]
    return shares


class Quantiles(Transform):
    """The probability integral transform, from standard normal numbers to a continuous distribution of SciPy's."""

    def __init__(self, distribution: Any) -> None:
        is_old = hasattr(distribution, "ppf")
        names = (
            ("ppf", "isf", "cdf", "sf", "logpdf") if is_old else ("icdf", "iccdf", "cdf", "ccdf", "logpdf")
        )
        try:
            methods = [getattr(distribution, name) for name in names]
            median = methods[0](0.5)
            is_valid = np.isfinite(median).all() and (methods[4](median) < np.inf).all()
        except (AttributeError, TypeError):
            is_valid = False
        if not is_valid:
            raise InputError(
                f"expected a continuous distribution with valid parameters, such as scipy.stats.gamma(2), "
                f"not {distribution!r}"
            )
        self.shape = np.shape(median)
        self._lower, self._upper, self._below, self._above, self._log_density = map(self._by_row, methods)

    def _by_row(self, method: Callable[[Array], Array]) -> Callable[[Array], Array]:
        return lambda values: method(values.T.reshape(-1, *self.shape)).reshape(values.T.shape).T

    def __call__(self, x: Array) -> Array:
        tail = ndtr(-np.abs(x))  # the smaller probability keeps its digits
        return np.where(x < 0, self._lower(tail), self._upper(tail))

    def derivatives(self, x: Array) -> tuple[Array, Array]:
        def log_slope(shift: float) -> Array:
            return -((x + shift) ** 2) / 2 - np.log(2 * np.pi) / 2 - self._log_density(self(x + shift))

        step = 1e-3  # SciPy gives no derivative of a density; this difference is good to about 1e-12
        with np.errstate(invalid="ignore", over="ignore"):
            bend = (
                8 * (log_slope(step) - log_slope(-step)) - log_slope(2 * step) + log_slope(-2 * step)
            ) / 12
            slope = np.exp(log_slope(0.0))
            return slope, np.where(slope > 0, slope * bend / step, 0.0)

    def inverse(self, m: Array) -> Array:
        below, above = self._below(m), self._above(m)
        return np.where(below < above, ndtri(below), -ndtri(above))

    def moments(self, means: Array, variances: Array) -> tuple[Array, Array]:
        """Return the moments, which are infinite where their integrand still grows far out in a tail.

        With two such tails, the mean is NaN.
        """
        mean, variance = super().moments(means, variances)
        far = np.array([[-14.0, 14.0], [-12.0, 12.0]])
        with np.errstate(divide="ignore", invalid="ignore"):
            ends = [self(means[:, None] + np.sqrt(variances)[:, None] * nodes) for nodes in far]
            outer, inner = (np.log(np.abs(end - self(means[:, None]))) for end in ends)
            growth = np.where(np.isfinite(inner), outer - inner, 0.0) / ((far[0] ** 2 - far[1] ** 2) / 2)
            mean = mean + np.where(growth >= 1, [-np.inf, np.inf], 0.0).sum(axis=1)
        return mean, np.where((growth >= 1 / 2).any(axis=1), np.inf, variance)


class Piecewise(Transform):
    """A transform for each of some ranges of rows, and the identity elsewhere."""

    def __init__(self, pieces: Sequence[tuple[slice, Transform]]) -> None:
        self._all = list(pieces)
        self._pieces = [(rows, each) for rows, each in pieces if rows.stop > rows.start or each.is_collective]
        self.is_entrywise = all(each.is_entrywise for _, each in pieces)
        self.is_collective = any(each.is_collective for _, each in pieces)
        self.relative_width = min((each.relative_width for _, each in pieces), default=np.inf)

    def __call__(self, x: Array) -> Array:
        return _by_rows([(rows, each.__call__) for rows, each in self._pieces], x.copy(), x)

    def derivatives(self, x: Array) -> tuple[Array, Array]:
        first, second = np.ones_like(x), np.zeros_like(x)
        for rows, transform in self._pieces:
            first[rows], second[rows] = transform.derivatives(x[rows])
        return first, second

    def slopes(self, x: Array) -> Slopes:
        if self.is_entrywise:
            return super().slopes(x)
        return _PiecewiseSlopes([(rows, each.slopes(x[rows])) for rows, each in self._pieces])

    def inverse(self, m: Array) -> Array:
        return _by_rows([(rows, each.inverse) for rows, each in self._pieces], m.copy(), m)

    def widened(self, relative_width: float) -> "Piecewise":
        return Piecewise([(rows, each.widened(relative_width)) for rows, each in self._all])

    def correlated_like(self, draws: Callable[[], Array]) -> Transform:
        if self.is_entrywise:
            return self
        whole = draws()
        return Piecewise([(rows, each.correlated_like(whole[rows].copy)) for rows, each in self._pieces])

    def moments(self, means: Array, variances: Array) -> tuple[Array, Array]:
        means, variances = means.copy(), variances.copy()
        for rows, transform in self._pieces:
            means[rows], variances[rows] = transform.moments(means[rows], variances[rows])
        return means, variances

    def quantile(self, means: Array, variances: Array, probability: float) -> Array:
        quantiles = means + ndtri(probability) * np.sqrt(variances)
        for rows, transform in self._pieces:
            quantiles[rows] = transform.quantile(means[rows], variances[rows], probability)
        return quantiles


class _PiecewiseSlopes(Slopes):
    def __init__(self, pieces: list[tuple[slice, Slopes]]) -> None:
        self._pieces = pieces

    def push(self, directions: Array) -> Array:
        return _by_rows([(rows, each.push) for rows, each in self._pieces], directions.copy(), directions)

    def pull(self, duals: Array) -> Array:
        return _by_rows([(rows, each.pull) for rows, each in self._pieces], duals.copy(), duals)

    def hessian(self, weights: Array) -> RowOperator:
        maps = [(rows, each.hessian(weights[rows])) for rows, each in self._pieces]
        return lambda directions: _by_rows(maps, np.zeros_like(directions), directions)


def _by_rows(maps: Sequence[tuple[slice, RowOperator]], result: Array, values: Array) -> Array:
    """Return the `result`, after putting in each range of its rows the image of those rows of the `values`."""
    for rows, apply in maps:
        result[rows] = apply(values[rows])
    return result
