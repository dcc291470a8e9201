"""Checks of the users' arguments, which raise `InputError` with the argument's name."""

from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from infdim_bayes.errors import InputError
from infdim_bayes.runtime.decoding import Variable, as_floats

type Array = NDArray[np.float64]

LOST_LIMIT = np.array(0x7FFC_E502_2000_0000, np.uint64).view(np.float64)[()]
"""The NaN that stands for a detection limit in a plain array. Arithmetic keeps its bits, so errors can name it."""
LIMIT_ADVICE = (
    "Only GaussianNoise and LogNormalNoise take limits, as their values, and np.asarray and pandas lose them. "
    "For relative errors use LogNormalNoise. Where the limits themselves are meant, as in a std, use values.numbers"
)


def positive_number(name: str, value: Any) -> float:
    """Return `value` as a float, if it is one finite number above zero."""
    number = finite_array(name, value)
    if number.ndim or number <= 0:
        raise InputError(f"{name} must be a positive number, not {value!r}")
    return float(number)


def require_probability(probability: Any) -> None:
    if positive_number("probability", probability) >= 1:
        raise InputError(f"probability must be below 1, not {probability!r}")


def whole_number(name: str, value: Any, least: int = 0) -> int:
    """Return `value` as an int, if it is an integer of at least `least`."""
    if not isinstance(value, Integral) or isinstance(value, np.timedelta64) or int(value) < least:
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return int(value)


def real_array(name: str, values: Any) -> Array:
    """Return a copy of `values` as floats: unpacked, and with NaN where a mask or an attribute says "missing".

    Raises:
        InputError: For dates, durations, complex numbers, detection limits and whatever else is not a real number.
    """
    try:
        if values is None:
            raise TypeError("got None")
        array = as_floats(values)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be made of real numbers: {error}") from None
    return without_limits(name, array)


def without_limits(name: str, array: Array) -> Array:
    """Return the array, unless a detection limit has left its NaN there."""
    if np.isnan(array).any():
        bits = np.atleast_1d(np.abs(array)).view(np.uint64)
        if len(bad := np.argwhere(bits == LOST_LIMIT.view(np.uint64))):
            place = f" in {row_name(bad[0, 0])}" if array.ndim else ""
            raise InputError(
                f"{name} rests on a detection limit{place}, which is no measured value. {LIMIT_ADVICE}"
            )
    return array


def measured_array(name: str, values: Any, nodata: Any = None) -> Array:
    """Return `real_array` of measurements, with NaN also for `nodata` and for customary marks such as -9999."""
    marks = None if nodata is None else real_array("nodata", nodata).ravel()
    try:
        array = Variable(values).measured(marks)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} cannot be taken as real numbers: {error}") from None
    return without_limits(name, array)


def finite_array(name: str, values: Any) -> Array:
    """Return a read-only copy of `values`, if they are all finite real numbers and none is missing."""
    array = real_array(name, values)
    bad = np.argwhere(~np.isfinite(np.atleast_1d(array)))
    if len(bad):
        place = f" in {row_name(bad[0, 0])}" if array.ndim else ""
        raise InputError(f"{name} must be finite, but is {np.atleast_1d(array)[tuple(bad[0])]}{place}")
    array.flags.writeable = False
    return array


def require_spelling(given: Iterable[Any], known: Sequence[str], aliases: Mapping[str, str]) -> None:
    """Refuse a name that is nearly that of an optional part. Other models' parts may be among those `given`."""
    for name in (str(each) for each in given if each not in known):
        if meant := aliases.get(name.lower()) or next(
            iter(get_close_matches(name.lower(), known, 1, 0.85)), None
        ):
            raise InputError(f"there is no part {name!r}; do you mean {meant!r}?")


def row_name(index: int) -> str:
    """Return the words by which messages name the row of an array."""
    return f"row {index} (counting from 0)"


def complex_array(name: str, values: Any) -> NDArray[np.complex128]:
    """Return a copy of `values` as complex numbers, whose parts are decoded as by `real_array`."""
    if isinstance(values, list | tuple) or (np.asarray(values).dtype == object and np.ndim(values)):
        return np.array([complex_array(name, each) for each in values], dtype=complex)
    if not np.iscomplexobj(values):
        return real_array(name, values).astype(complex)
    parts = [real_array(name, part) for part in (np.real(values), np.imag(values))]
    return np.stack(parts, axis=-1).view(complex)[..., 0]
