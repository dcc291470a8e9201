"""Readings of which some are only known to lie below or above a limit, such as a laboratory's <0.01."""

import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import ArrayLike, DTypeLike, NDArray
from scipy.special import expit, logit

from infdim_bayes.errors import InputError
from infdim_bayes.runtime.checks import LIMIT_ADVICE, LOST_LIMIT, Array, real_array

type Sides = NDArray[np.int8]
"""For each reading, -1 if it lies below its number, +1 if it lies above, and 0 if it was measured."""

_MARK = re.compile(r"\s*(?:(?P<below><=?|≤)|>=?|≥)")
_INCREASING = {np.positive, np.sqrt, np.cbrt, np.exp, np.exp2, np.expm1, np.log, np.log2, np.log10, np.log1p}
_INCREASING |= {np.sinh, np.arcsinh, np.tanh, np.arctan, np.deg2rad, np.rad2deg, expit, logit}
_COMPARISONS = {np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal}
_REARRANGING: set[Any] = {
    np.concatenate,
    np.stack,
    np.hstack,
    np.vstack,
    np.column_stack,
    np.reshape,
    np.ravel,
}
_REARRANGING |= {np.transpose, np.squeeze, np.atleast_1d, np.broadcast_to, np.copy, np.take, np.delete}
_REARRANGING |= {np.repeat, np.tile, np.flip, np.roll}
_OF_THE_SHAPE: set[Any] = {
    np.shape,
    np.ndim,
    np.size,
    np.iscomplexobj,
    np.zeros_like,
    np.ones_like,
    np.empty_like,
    np.full_like,
}


def _method(function: Any) -> Callable[..., Any]:
    return lambda self, *arguments, **options: function(self, *arguments, **options)


class Censored(NDArrayOperatorsMixin):
    """An array of readings, of which some are detection limits. `GaussianNoise` and `LogNormalNoise` take it.

    Indexing, joining, and monotone functions such as `1000 * values` and `np.log(values)` keep the limits, and give a
    plain array if none is left. Whatever needs the readings themselves, such as their mean, is an `InputError`.
    `np.asarray` has NaN at the limits, so that none passes for a measured value.

    Args:
        values: The readings, with the limit in the place of each that is censored. Text such as "<0.01" states one too.
        below: A mask of the readings that lie below their number.
        above: A mask of those that lie above it.

    Attributes:
        numbers: The measured values and the limits, as plain numbers.
        sides: -1 for a reading below its number, +1 for one above it, and 0 for one that was measured.

    Raises:
        InputError: If a mask has another shape or is not made of booleans, or a reading is both below and above.
    """

    dtype = np.dtype(np.float64)

    def __init__(self, values: ArrayLike, *, below: ArrayLike = False, above: ArrayLike = False) -> None:
        self.numbers, self.sides = split_limits("values", values)
        for name, given, side in (("below", below, -1), ("above", above, 1)):
            mask = np.asarray(given)
            if mask.dtype != bool or mask.shape not in ((), self.shape):
                raise InputError(
                    f"{name} must be True or False for each of the {self.size} values, "
                    f"but has the type {mask.dtype} and the shape {mask.shape}"
                )
            if (mask & (self.sides == -side)).any():
                raise InputError("a reading cannot be both below and above its limit")
            self.sides[np.broadcast_to(mask, self.shape)] = side

    @property
    def below(self) -> NDArray[np.bool_]:
        """Which readings lie below their number."""
        return self.sides < 0

    @property
    def above(self) -> NDArray[np.bool_]:
        """Which readings lie above their number."""
        return self.sides > 0

    @property
    def marks(self) -> np.ndarray:
        """For each reading "<", ">", or no text if it was measured."""
        return np.array(["<", "", ">"], dtype=object)[self.sides + 1]

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the array."""
        return self.numbers.shape

    @property
    def ndim(self) -> int:
        """The number of its axes."""
        return self.numbers.ndim

    @property
    def size(self) -> int:
        """The number of readings."""
        return self.numbers.size

    copy, ravel, repeat = map(_method, (np.copy, np.ravel, np.repeat))
    min, max, sum, mean, std = map(_method, (np.min, np.max, np.sum, np.mean, np.std))  # which name the cause

    def flatten(self) -> "Readings":
        """Return a flat copy of the readings."""
        return self.reshape(-1)

    def astype(self, dtype: DTypeLike) -> "Readings":
        """Return a copy of the readings with the precision of this type."""
        if np.dtype(dtype).kind != "f":
            self._require_no_limit(f"the type {np.dtype(dtype)}")
        return with_limits(self.numbers.astype(dtype), self.sides)

    def reshape(self, *shape: Any) -> "Readings":
        """Return the readings in another shape."""
        return with_limits(self.numbers.reshape(*shape), self.sides.reshape(*shape))

    def tolist(self) -> Any:
        """Return the readings as a list of numbers, with text such as "<0.01" for each limit."""
        entries = self.numbers.astype(object)
        for place in map(tuple, np.argwhere(self.sides)):
            entries[place] = f"{'<' if self.sides[place] < 0 else '>'}{entries[place]!r}"
        return entries.tolist()

    def __len__(self) -> int:
        return len(self.numbers)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, rows: Any) -> Any:
        return with_limits(self.numbers[rows], self.sides[rows])

    def __setitem__(self, rows: Any, values: ArrayLike) -> None:
        self.numbers[rows], self.sides[rows] = split_limits("values", values)

    def __repr__(self) -> str:
        numbers, marks = self.numbers.ravel(), np.ravel(self.marks)
        places = np.arange(self.size).reshape(self.shape)
        words: Any = {"all": lambda place: f"{marks[place]}{numbers[place]:.8g}"}
        return f"Censored({np.array2string(places, separator=', ', prefix='Censored(', formatter=words)})"

    def __format__(self, style: str) -> str:
        return format(repr(self), style) if self.ndim else f"{self.marks}{float(self.numbers):{style}}"

    def __float__(self) -> float:
        self._require_no_limit("float()")
        return float(self.numbers)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(np.where(self.sides, LOST_LIMIT, self.numbers), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        target = options.pop("out", [None])[0]
        parts = [split_limits(f"an argument of {ufunc.__name__}", each) for each in inputs]
        numbers, limited = [each[0] for each in parts], [i for i, each in enumerate(parts) if each[1].any()]
        if not limited or ufunc in (np.isnan, np.isfinite, np.isinf):
            result = getattr(ufunc, method)(*numbers, **options)
        elif method == "__call__" and not options and len(limited) == 1:
            result = _applied(ufunc, numbers, limited[0], parts[limited[0]][1])
        else:
            result = None
        if result is None or (isinstance(result, Censored) and isinstance(target, np.ndarray)):
            raise _refusal(ufunc.__name__, *parts[limited[0]])
        if target is None:
            return result
        target[...] = result
        return target

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        if function is np.array_equal:
            first, second = (split_limits("values", each) for each in arguments[:2])
            return function(first[1], second[1]) and function(first[0], second[0], *arguments[2:], **options)
        if function in _REARRANGING or function in (np.append, np.where):
            return _rearranged(function, arguments, options)
        if function not in _OF_THE_SHAPE:
            for each in (self, *arguments, *options.values()):
                if isinstance(each, Censored):
                    each._require_no_limit(function.__name__)
        plain = np.asarray(self)
        arguments = tuple(plain if each is self else each for each in arguments)
        return plain.__array_function__(function, (np.ndarray,), arguments, options)

    def _require_no_limit(self, operation: str) -> None:
        if self.sides.any():
            raise _refusal(operation, self.numbers, self.sides)


type Readings = Array | Censored
"""Measured data, with or without limits."""


def with_limits(numbers: Array, sides: ArrayLike) -> Readings:
    """Return the readings with these numbers and `Sides`. They are the plain numbers if none is a limit."""
    if not np.any(sides):
        return numbers
    return Censored(numbers, below=np.less(sides, 0), above=np.greater(sides, 0))


def split_limits(name: str, values: Any) -> tuple[Array, Sides]:
    """Return new arrays of the numbers and the sides of any readings, which an error calls `name`."""
    if isinstance(values, Censored):
        return values.numbers.copy(), values.sides.copy()
    if isinstance(values, str) and (mark := _MARK.match(values)):
        limit = real_array(f"the limit {values!r} in {name}", values[mark.end() :])
        return limit, np.array(-1 if mark["below"] else 1, np.int8)
    entries = values
    if getattr(getattr(values, "dtype", None), "kind", "") in ("O", "U", "T"):
        entries = values.tolist() if isinstance(values, np.ndarray) else np.asarray(values).tolist()
    if isinstance(entries, list | tuple) and _has_limit(entries):
        parts = [split_limits(name, np.nan if each is None else each) for each in entries]
        return real_array(name, [each[0] for each in parts]), np.array([each[1] for each in parts])
    numbers = real_array(name, values)
    return numbers, np.zeros(numbers.shape, np.int8)


def _has_limit(entry: Any) -> bool:
    if isinstance(entry, list | tuple):
        return not set(map(type, entry)) <= {float, int} and any(map(_has_limit, entry))
    return isinstance(entry, Censored) or (isinstance(entry, str) and bool(_MARK.match(entry)))


def _refusal(operation: str, numbers: Array, sides: Sides) -> InputError:
    first = np.flatnonzero(sides)[0]
    example = f"{'<' if sides.flat[first] < 0 else '>'}{numbers.flat[first]:g}"
    return InputError(f"{operation} is not defined for a detection limit such as {example}. {LIMIT_ADVICE}")


def _applied(ufunc: np.ufunc, numbers: list[Array], index: int, sides: Sides) -> Any:
    """Return a function of the `numbers`, of which that at `index` has limits; or None if they leave it open."""
    if ufunc in _COMPARISONS:
        far = numbers.copy()
        far[index] = np.where(sides, np.copysign(np.inf, sides), numbers[index])
        numbers[index] = np.where(sides, np.nextafter(numbers[index], far[index]), numbers[index])
        is_decided = np.sign(np.subtract(*numbers)) * np.sign(np.subtract(*far)) > 0
        return ufunc(*numbers) if (is_decided | (sides == 0)).all() else None
    slopes = _slope_signs(ufunc, numbers[index], numbers[index - 1], index)
    if np.isnan(new_sides := np.where(sides, sides * slopes, 0)).any():
        return None
    result = ufunc(*numbers)
    return with_limits(result, np.broadcast_to(new_sides, np.shape(result)))


def _slope_signs(ufunc: np.ufunc, own: Array, other: Array, index: int) -> Any:
    """Return the sign of a function's slope in its `own` argument, which is at `index`, or NaN if it has no one sign.

    For a power or a reciprocal, a reading with a positive limit is taken to be positive.
    """
    if_positive = np.where(own > 0, 1.0, np.nan)
    if ufunc in _INCREASING or ufunc is np.add:
        return 1.0
    if ufunc in (np.subtract, np.negative):
        return 1.0 if ufunc is np.subtract and not index else -1.0
    if ufunc is np.multiply or (ufunc is np.divide and not index):
        return np.sign(other)
    if ufunc in (np.divide, np.reciprocal):
        return -np.sign(other) * if_positive
    if ufunc in (np.power, np.float_power):
        return np.where(other > 0, np.sign(other - 1), np.nan) if index else np.sign(other) * if_positive
    return np.nan


def _rearranged(function: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Readings:
    """Return the result of a NumPy function that only moves entries, by applying it to numbers and sides alike."""
    places = {np.append: (0, 1), np.where: (1, 2)}.get(function, (0,))
    if len(arguments) <= places[-1] or {"out", "dtype"} & options.keys():
        raise InputError(
            f"{function.__name__} takes readings with limits by position, and without out or dtype"
        )
    numbers, sides = list(arguments), list(arguments)
    for place in places:
        if places == (0,) and isinstance(arguments[0], list | tuple):
            numbers[0], sides[0] = zip(*(split_limits("values", each) for each in arguments[0]), strict=True)
        else:
            numbers[place], sides[place] = split_limits("values", arguments[place])
    return with_limits(function(*numbers, **options), function(*sides, **options))
