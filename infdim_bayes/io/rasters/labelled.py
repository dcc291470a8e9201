"""The grid of a variable of NetCDF or xarray, or of a plain array."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import product
from math import prod
from typing import Any

import numpy as np

from infdim_bayes.errors import InputError
from infdim_bayes.io.rasters.cf import (
    axis_of,
    crs_of_variable,
    is_depth,
    is_in_degrees,
    metres_of,
    own_coordinates,
    require_unrotated,
)
from infdim_bayes.io.rasters.frames import Axis, Curvilinear, Frame
from infdim_bayes.io.rasters.grid import Grid, Layer, Request, Window, listed
from infdim_bayes.io.rasters.matching import by_shape
from infdim_bayes.io.rasters.variables import (
    WHOLE,
    Coordinates,
    Labelled,
    Variables,
    plain_variable,
    variable_of,
)
from infdim_bayes.runtime.checks import Array, finite_array, real_array, whole_number


def grid_of_variables(variables: Variables, variable: Labelled | None, request: Request) -> Grid:
    """Return the grid of a variable, or of those among a dataset's `variables` that the request chooses."""
    names = [each for each in request.choice if isinstance(each, str)]
    chosen = (
        [variable] if variable else [_named(variables, name) for name in names] or _data(variables, request)
    )
    first = chosen[0]
    if variable and set(names) - {first.name}:
        raise InputError(f"there is no variable {names[0]!r} to choose: this is the one array {first.name!r}")
    if any(each.sizes != first.sizes for each in chosen):
        raise InputError(f"the variables {listed(names)} have different dimensions")
    coordinates = _coordinates(first, variables, request)
    if "x" not in request.coordinates and all(len(each.dims) == 1 for each in coordinates.values()):
        require_unrotated(first, variables)
    if not coordinates:
        raise InputError(
            f"give the grid's coordinates among x, y, z: none are known for {first.name!r}"
            + ("" if first.attrs is None else f", which has the dimensions {listed(list(first.sizes))}")
        )
    in_degrees = all(name in coordinates and is_in_degrees(coordinates[name], name) for name in "xy")
    frames, dims = _frames(coordinates, request, in_degrees)
    layers = [_layer(each, dims, picks) for each in chosen for picks in _picks(each, dims, request)]
    request.require_components(len(layers), f"{len(layers)} are chosen", "choose as many, or one")
    # Without chunks, the last dimension is the one that is contiguous.
    block = tuple(first.chunks.get(dim, first.sizes[dim] if dim == first.dims[-1] else 1) for dim in dims)
    grid = Grid(frames, layers, block)
    if "x" not in coordinates or coordinates["x"].attrs is None:
        return grid
    # An idealised model may call lengths lon and lat.
    in_degrees = in_degrees and bool(
        (np.abs(grid.span[:, [*map(grid.names.index, "xy")]]) <= [720, 90.001]).all()
    )
    metres = metres_of(coordinates["x"])
    read_crs = partial(crs_of_variable, first, variables, in_degrees, metres)
    return replace(grid, read_crs=read_crs, in_degrees=in_degrees, metres=metres)


def given_frames(given: Mapping[str, Any], order: str, shape: tuple[int, ...]) -> list[Frame]:
    """Return the frames that the user's coordinates give to an array of this shape."""
    values = plain_variable(np.broadcast_to(0.0, shape))
    return list(grid_of_variables({}, values, Request(None, given, order)).frames)


def _named(variables: Variables, name: str) -> Labelled:
    """Return the variable of this name, or of this long name: a map keeps a field called "x" as that of "x_"."""
    found = [each for key, each in variables.items() if name in (key, each.text("long_name"))]
    if not found:
        raise InputError(
            f"there is no variable {name!r}; there are {listed([key for key in variables if key != WHOLE])}"
        )
    if name in variables and name not in variables[name].sizes and variables[name].dims:
        return variables[name]
    if len(found) > 1 and name not in variables:
        raise InputError(f"{listed([each.name for each in found])} all have the long name {name!r}")
    return max(found, key=lambda each: len(each.dims))


def _data(variables: Variables, request: Request) -> list[Labelled]:
    """Return the one variable that is neither a coordinate nor about one, and lies on a map if any does."""
    helpers = {name for each in variables.values() for name in each.text("bounds").split()}
    helpers |= {each for each in request.coordinates.values() if isinstance(each, str)}
    data = [
        each
        for name, each in variables.items()
        if each.dims and name not in {*helpers, *each.dims} and axis_of(each) not in ("x", "y")
    ]
    counts = [min(len(own_coordinates(each, variables, False)) or len(each.dims) / 9, 2) for each in data]
    data = [each for each, count in zip(data, counts, strict=True) if count == max(counts)]
    if len(data) == 1 or (data and request.components is None):
        return data[:1]
    names = [each.name for each in data] or [name for name in variables if name != WHOLE]
    raise InputError(f"choose with variable= among {listed(names)}" if names else "there are no variables")


def _coordinates(variable: Labelled, variables: Variables, request: Request) -> Coordinates:
    """Return the coordinates that the user gave, and the variable's own along its other dimensions."""
    own = own_coordinates(variable, variables, request.converts)
    has_level = "z" in own and len(variable.dims) == len(own) > 2
    if has_level and not all(isinstance(each, str) for each in request.choice):
        del own["z"]  # a band's number picks a level
    given: Coordinates = {}
    plain = {}
    for axis, each in request.coordinates.items():
        named = _named(variables, each) if isinstance(each, str) else variable_of(each)
        if named and named.dims and all(variable.sizes.get(dim) == named.sizes[dim] for dim in named.dims):
            given[axis] = named
        elif isinstance(each, str):
            raise InputError(f"{each!r} does not lie along the dimensions of {variable.name!r}")
        else:
            plain[axis] = each
    if plain or (given and request.order):
        sources = {axis: each.source for axis, each in given.items()} | plain
        given = by_shape(dict(sorted(sources.items())), request.order, variable, own)
    taken = {dim for each in given.values() for dim in each.dims}
    kept = {
        axis: each for axis, each in sorted(own.items()) if axis not in given and taken.isdisjoint(each.dims)
    }
    return given | kept


def _frames(coordinates: Coordinates, request: Request, in_degrees: bool) -> tuple[list[Frame], list[str]]:
    """Return the frames, and the dimension of each of their axes."""
    frames: list[Frame] = []
    dims: list[str] = []
    for axis, each in coordinates.items():
        if len(each.dims) == 1:
            numbers = finite_array(each.name, each.source).ravel()
            if axis == "x" and in_degrees and (np.abs(np.diff(numbers)) > 180).sum() == 1 < len(numbers) - 1:
                numbers = np.unwrap(numbers, period=360)
            is_turned = axis == "z" and is_depth(each) and axis not in request.coordinates
            frames.append(Axis(axis, -numbers if is_turned else numbers))
            dims += each.dims
            continue
        pair = [coordinates.get(name) for name in "xy"]
        if (
            axis == "z"
            or len(each.dims) > 2
            or not all(one and set(one.dims) == set(each.dims) for one in pair)
        ):
            raise InputError(
                f"{each.name!r} has several axes, which only x and y may have, and then the same two"
            )
        if axis == "x":
            x, y = (_sheet(coordinates[name], each.dims) for name in "xy")
            frames.append(Curvilinear(x, y, in_degrees))
            dims += each.dims
    if len(set(dims)) < len(dims):
        raise InputError(
            f"the coordinates {listed([each.name for each in coordinates.values()])} share a dimension, so these "
            "are scattered points and not a grid; read_observations reads those"
        )
    return frames, dims


def _sheet(coordinate: Labelled, dims: tuple[str, ...]) -> Array:
    numbers = real_array(coordinate.name, coordinate.source).squeeze()
    return numbers if coordinate.dims == dims else numbers.T


def _picks(variable: Labelled, dims: list[str], request: Request) -> list[dict[str, int]]:
    """Return, for each component, its index along the dimensions that are not those of the grid."""
    others = {dim: variable.sizes[dim] for dim in variable.dims if dim not in dims}
    holding = f"{variable.name!r} has the further dimensions {others}"
    bands = [whole_number("band", each, 1) for each in request.choice if not isinstance(each, str)]
    if bands:
        if len(others) > 1 or max(bands) > prod(others.values()):
            raise InputError(f"there is no band {max(bands)}: {holding}")
        return [dict.fromkeys(others, band - 1) for band in bands]
    if request.components is None:
        return []
    remedy = "pick one entry with band= or xarray's sel, or name the coordinate with x=, y= or z="
    request.require_components(prod(others.values()), holding, remedy)
    return [dict(zip(others, picks, strict=True)) for picks in product(*map(range, others.values()))]


def _layer(variable: Labelled, dims: list[str], picks: dict[str, int]) -> Layer:
    stored_order = [dim for dim in variable.sizes if dim in dims]

    def read(window: Window) -> np.ndarray:
        key: dict[str, slice | int] = {**picks, **dict(zip(dims, window, strict=True))}
        numbers = variable.read(tuple(key.get(dim, 0) for dim in variable.sizes))
        return numbers.transpose([stored_order.index(dim) for dim in dims])

    return Layer(read, variable.attrs, variable.encoding)
