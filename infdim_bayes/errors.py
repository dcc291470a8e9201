"""The library's exceptions, and the checks of arguments that raise them. They are raised on every rank."""

from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[np.float64]


class InputError(ValueError):
    """An argument or a file is wrong. The message names the cause."""


class SolveError(RuntimeError):
    """A solver failed, so there is no result."""


class ConvergenceError(SolveError):
    """A minimisation ended early. `result` is its last iterate, which `start=` takes."""

    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(message)
        self.result = result


def positive_number(name: str, value: Any) -> float:
    """`value` as a float, if it is one finite number above zero."""
    number = finite_array(name, value)
    if number.ndim or number <= 0:
        raise InputError(f"{name} must be a positive number, not {value!r}")
    return float(number)


def require_probability(probability: Any) -> None:
    if positive_number("probability", probability) >= 1:
        raise InputError(f"probability must be below 1, not {probability!r}")


def whole_number(name: str, value: Any, least: int = 0) -> int:
    """`value` as an int, if it is an integer of at least `least`."""
    if not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return int(value)


def finite_array(name: str, values: Any) -> Array:
    """A read-only copy of `values`, if they are all finite real numbers."""
    try:
        if _is_symbolic(values):
            raise TypeError("got a field or a UFL expression; for a matrix of those, use ufl.as_matrix")
        if values is None or np.iscomplexobj(values):
            raise TypeError(f"got {'None' if values is None else 'complex numbers'}")
        array = np.ma.filled(np.ma.array(values, dtype=np.float64, copy=True), np.nan)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be made of real numbers: {error}") from None
    bad = np.argwhere(~np.isfinite(np.atleast_1d(array)))
    if len(bad):
        place = f" in {row_name(bad[0, 0])}" if array.ndim else ""
        raise InputError(f"{name} must be finite, but is {np.atleast_1d(array)[tuple(bad[0])]}{place}")
    array.flags.writeable = False
    return array


def _is_symbolic(values: Any) -> bool:
    """NumPy takes a UFL expression for a sequence without end."""
    return (
        any(map(_is_symbolic, values)) if isinstance(values, list | tuple) else hasattr(values, "ufl_shape")
    )


def require_spelling(given: Iterable[Any], known: Sequence[str], aliases: Mapping[str, str]) -> None:
    """Other models' parts may be among the `given` names, but one that is nearly an optional part's is a mistake."""
    for name in (str(each) for each in given if each not in known):
        if meant := aliases.get(name.lower()) or next(
            iter(get_close_matches(name.lower(), known, 1, 0.85)), None
        ):
            raise InputError(f"there is no part {name!r}; do you mean {meant!r}?")


def row_name(index: int) -> str:
    """How messages name the row of an array."""
    return f"row {index} (counting from 0)"
