"""Matching the coordinates that a user gives as plain numbers to the axes of the values."""

from collections.abc import Mapping
from itertools import permutations
from typing import Any

import numpy as np

from infdim_bayes.errors import InputError
from infdim_bayes.io.rasters.variables import (
    Coordinates,
    Labelled,
)
from infdim_bayes.runtime.checks import finite_array


def by_shape(given: dict[str, Any], order: str | None, variable: Labelled, own: Coordinates) -> Coordinates:
    """Match coordinates without dimensions to those of a variable: by their names, by `order`, or by their lengths."""
    sizes, shape = variable.sizes, tuple(variable.sizes.values())
    dims = list(sizes) if variable.attrs is None else list(variable.dims)
    ends = {axis for axis, each in given.items() if isinstance(each, tuple) and len(each) == 2}
    axes = {axis: finite_array(axis, each) for axis, each in given.items()}

    def fits(places: Mapping[str, tuple[str, ...]]) -> bool:
        return len(places) == len(axes) and all(
            (axis in ends and len(along) == 1) or axes[axis].shape == tuple(map(sizes.get, along))
            for axis, along in places.items()
        )

    named = {
        axis: own[axis].dims if axis in own else (axis,) for axis in axes if axis in own or axis in sizes
    }
    fitting = {"": named} if order is None and fits(named) else {}
    for names in () if fitting else map("".join, permutations(axes)):
        places: dict[str, tuple[str, ...]] = {axis: (dim,) for axis, dim in zip(names, dims, strict=False)}
        if {"x", "y"} <= places.keys() and axes["x"].ndim == 2:
            if order is None and "yx" in names:
                continue  # each cell has its own x and y, so their order is of no account
            places |= dict.fromkeys("xy", tuple(places[axis][0] for axis in names if axis != "z"))
        if order in (None, names) and fits(places):
            fitting[names] = places
    if not fitting:
        shapes = ", ".join(f"{axis} has shape {each.shape}" for axis, each in axes.items())
        raise InputError(
            f"values has shape {shape}, but {shapes}{f', and order is {order!r}' if order else ''}"
        )
    if len(fitting) > 1:
        raise InputError(
            f"the shape {shape} does not show which axis is which; pass order= as one of {list(fitting)}"
        )
    coordinates = {}
    for axis, along in next(iter(fitting.values())).items():
        numbers = np.linspace(axes[axis][0], axes[axis][1], sizes[along[0]]) if axis in ends else axes[axis]
        if min(numbers.shape) < 2:
            raise InputError(f"{axis} must have two or more coordinates, which all rise or all fall")
        coordinates[axis] = Labelled(axis, {dim: sizes[dim] for dim in along}, numbers, numbers.__getitem__)
    return coordinates
