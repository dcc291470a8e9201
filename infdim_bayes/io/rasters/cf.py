"""Finding the coordinates of a variable, by the CF conventions (sections 4 and 5) and by customary names."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import permutations, product
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np

from infdim_bayes.errors import InputError
from infdim_bayes.fem.geometry.crs import PURPOSE, as_crs
from infdim_bayes.io.rasters.frames import Axis, Curvilinear, Frame
from infdim_bayes.io.rasters.grid import Grid, Layer, Request, Window, listed
from infdim_bayes.io.rasters.variables import Labelled, Variables, plain_variable, variable_of
from infdim_bayes.runtime.checks import Array, finite_array, real_array, whole_number
from infdim_bayes.runtime.extras import import_extra

if TYPE_CHECKING:
    from pyproj import CRS

DEGREES = {
    "x": re.compile(r"(nav_|x)?lon(g|gitude)?s?(_(\d+|rho|psi|\w))?|degrees?_?e(ast)?"),
    "y": re.compile(r"(nav_|x)?lat(itude)?s?(_(\d+|rho|psi|\w))?|degrees?_?n(orth)?"),
}
"""The names, standard names and units of longitudes and latitudes."""
LENGTHS = {
    "x": re.compile(r"xc?|x_?coord\w*|east(ing)?s?|rlon|projection_x_coordinate|grid_longitude"),
    "y": re.compile(r"yc?|y_?coord\w*|north(ing)?s?|rlat|projection_y_coordinate|grid_latitude"),
    "z": re.compile(r"zc?|depth|height|altitude|elevation|up|down"),
}
"""Those of other coordinates, with the values of the attributes `axis` and `positive`."""
METRES = {"km": 1000.0, "kilometer": 1000.0, "kilometre": 1000.0, "m": 1.0, "meter": 1.0, "metre": 1.0}
CRS_TEXTS = ("crs_wkt", "spatial_ref", "esri_pe_string", "epsg_code", "proj4", "proj4_params", "crs")
"""The attributes in which programs write a whole coordinate system."""

type Coordinates = dict[str, Labelled]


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
    if not coordinates:
        raise InputError(
            f"give the grid's coordinates among x, y, z: none are known for {first.name!r}, which has the "
            f"dimensions {listed(list(first.sizes))}"
        )
    in_degrees = all(name in coordinates and _is_in_degrees(coordinates[name], name) for name in "xy")
    frames, dims = _frames(coordinates, request, in_degrees)
    layers = [_layer(each, dims, picks) for each in chosen for picks in _picks(each, dims, request)]
    request.require_components(len(layers), f"{len(layers)} are chosen", "choose as many, or one")
    # Without chunks, the last dimension is the one that is contiguous.
    block = tuple(first.chunks.get(dim, first.sizes[dim] if dim == first.dims[-1] else 1) for dim in dims)
    grid = Grid(frames, layers, block)
    if "x" not in coordinates or coordinates["x"].attrs is None:
        return grid
    in_degrees = in_degrees and np.abs(grid.span[:, grid.names.index("y")]).max() <= 90.001
    metres = METRES.get(coordinates["x"].text("units").lower().removesuffix("s"))
    read_crs = partial(_crs, first, variables, in_degrees, metres)
    return replace(grid, read_crs=read_crs, in_degrees=bool(in_degrees), metres=metres)


def given_frames(given: Mapping[str, Any], order: str, shape: tuple[int, ...]) -> list[Frame]:
    """Return the frames that the user's coordinates give to an array of this shape."""
    values = plain_variable(np.broadcast_to(0.0, shape))
    return list(grid_of_variables({}, values, Request(None, given, order)).frames)


def _named(variables: Variables, name: str) -> Labelled:
    """Return the variable of this name, or of this long name: a map keeps a field called "x" as that of "x_"."""
    found = [each for key, each in variables.items() if name in (key, each.text("long_name"))]
    if not found:
        raise InputError(f"there is no variable {name!r}; there are {listed(list(variables))}")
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
        if each.dims and name not in {*helpers, *each.dims} and _axis_of(each) not in ("x", "y")
    ]
    counts = [min(len(_own_coordinates(each, variables, False)) or len(each.dims) / 9, 2) for each in data]
    data = [each for each, count in zip(data, counts, strict=True) if count == max(counts)]
    if len(data) == 1 or (data and request.components is None):
        return data[:1]
    names = [each.name for each in data] or list(variables)
    raise InputError(f"choose with variable= among {listed(names)}" if names else "there are no variables")


def _words(variable: Labelled) -> list[str]:
    """Return what may tell a coordinate's axis, the surest first."""
    name = variable.name.rpartition("/")[2]
    stated = [variable.text(key) for key in ("axis", "standard_name", "units", "positive")]
    words = [name] if name in ("x", "y", "z") else []
    return [word.lower() for word in (*words, *stated, name, variable.text("long_name"))]


def _axis_of(variable: Labelled) -> str | None:
    patterns = [*DEGREES.items(), *LENGTHS.items()]
    return next((axis for word in _words(variable) for axis, each in patterns if each.fullmatch(word)), None)


def _is_in_degrees(variable: Labelled, axis: str) -> bool:
    """Return whether this is a true longitude or latitude, and not one about a rotated pole."""
    words, units = _words(variable), variable.text("units").lower().removesuffix("s")
    return any(map(DEGREES[axis].fullmatch, words)) and units not in METRES and not _is_rotated(variable)


def _is_rotated(variable: Labelled) -> bool:
    return not {"rlon", "rlat", "grid_longitude", "grid_latitude"}.isdisjoint(_words(variable))


def _own_coordinates(variable: Labelled, variables: Variables, converts: bool) -> Coordinates:
    """Return the variable's coordinates. Those with two axes serve where those with one do not place it."""
    lines: Coordinates = {}
    sheets: Coordinates = {}
    stated = variable.text("coordinates").split()
    for each in sorted(
        variables.values(), key=lambda each: (each.name not in each.dims, each.name not in stated)
    ):
        is_on_it = all(variable.sizes.get(dim) == each.sizes[dim] for dim in each.dims)
        if each.name != variable.name and is_on_it and (axis := _axis_of(each)):
            if len(each.dims) == 1:
                lines.setdefault(axis, each)
            elif len(each.dims) == 2 and axis != "z":
                sheets.setdefault(axis, each)
    if "z" in lines and any(lines["z"].dims == lines[axis].dims for axis in "xy" if axis in lines):
        del lines["z"]  # another variable along a line, such as its elevation
    if len(sheets) < 2:
        return lines
    if "x" in lines and "y" in lines and not _is_rotated(lines["x"]):
        is_counted = all(_is_a_count(lines[axis]) for axis in "xy")
        is_placed = _is_in_degrees(lines["x"], "x") or _mapping(variable, variables) is not None
        if not is_counted and (is_placed or not converts):
            return lines
    return lines | sheets


def _is_a_count(coordinate: Labelled) -> bool:
    numbers = np.sort(real_array(coordinate.name, coordinate.source).ravel())
    return numbers[0] in (0, 1) and (np.diff(numbers) == 1).all() and not coordinate.text("standard_name")


def _coordinates(variable: Labelled, variables: Variables, request: Request) -> Coordinates:
    """Return the coordinates that the user gave, and the variable's own along its other dimensions."""
    own = _own_coordinates(variable, variables, request.converts)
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
        given = _by_shape(dict(sorted(sources.items())), request.order, variable, own)
    taken = {dim for each in given.values() for dim in each.dims}
    kept = {
        axis: each for axis, each in sorted(own.items()) if axis not in given and taken.isdisjoint(each.dims)
    }
    return given | kept


def _by_shape(given: dict[str, Any], order: str | None, variable: Labelled, own: Coordinates) -> Coordinates:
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


def _frames(coordinates: Coordinates, request: Request, in_degrees: bool) -> tuple[list[Frame], list[str]]:
    """Return the frames, and the dimension of each of their axes."""
    frames: list[Frame] = []
    dims: list[str] = []
    for axis, each in coordinates.items():
        if len(each.dims) == 1:
            numbers = finite_array(each.name, each.source).ravel()
            if axis == "x" and in_degrees and (np.abs(np.diff(numbers)) > 180).sum() == 1 < len(numbers) - 1:
                numbers = np.unwrap(numbers, period=360)
            is_depth = not {"down", "depth"}.isdisjoint(_words(each)) and each.text("positive") != "up"
            is_turned = axis == "z" and is_depth and each.name != "z" and axis not in request.coordinates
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


def _mapping(variable: Labelled, variables: Variables) -> Labelled | None:
    """Return the variable whose attributes give the coordinate system: the named one, or else the only one."""
    if name := variable.text("grid_mapping").partition(":")[0]:
        return variables.get(name)
    if any(map(variable.text, CRS_TEXTS)):
        return variable
    found = [each for each in variables.values() if any(map(each.text, ("grid_mapping_name", *CRS_TEXTS)))]
    return found[0] if len(found) == 1 else None


def _crs(variable: Labelled, variables: Variables, in_degrees: bool, metres: float | None) -> "CRS | None":
    if (mapping := _mapping(variable, variables)) is None:
        if (name := variable.text("grid_mapping")) and not in_degrees:
            raise InputError(
                f"the grid_mapping {name!r} is not with {variable.name!r}, as it is in a whole Dataset"
            )
        return None
    if text := next(filter(None, map(mapping.text, CRS_TEXTS)), None):
        crs = as_crs(text, f"the system in {mapping.name!r}")
    else:
        pyproj, attrs = import_extra("pyproj", PURPOSE), dict(mapping.attrs or {})
        for key in attrs.keys() & {"false_easting", "false_northing"}:  # they are in the coordinates' unit
            attrs[key] = attrs[key] * (metres or 1.0)
        try:
            crs = pyproj.CRS.from_cf(attrs)
        except (pyproj.exceptions.CRSError, KeyError) as error:
            raise InputError(f"the grid_mapping {mapping.name!r} is not understood: {error}") from None
    if in_degrees and (crs.is_projected or crs.is_derived):  # the system is that of other coordinates
        return crs.source_crs or crs.geodetic_crs
    return crs
