"""The coordinates and the system of a variable, by the CF conventions (sections 4 and 5) and by customary names."""

import re
from typing import TYPE_CHECKING

import numpy as np

from infdim_bayes.errors import InputError
from infdim_bayes.fem.geometry.crs import PURPOSE, as_crs
from infdim_bayes.io.rasters.variables import (
    WHOLE,
    Coordinates,
    Labelled,
    Variables,
)
from infdim_bayes.runtime.checks import real_array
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


def _words(variable: Labelled) -> list[str]:
    """Return what may tell a coordinate's axis, the surest first."""
    name = variable.name.rpartition("/")[2]
    stated = [variable.text(key) for key in ("axis", "standard_name", "units", "positive")]
    words = [name] if name in ("x", "y", "z") else []
    return [word.lower() for word in (*words, *stated, name, variable.text("long_name"))]


def axis_of(variable: Labelled) -> str | None:
    patterns = [*DEGREES.items(), *LENGTHS.items()]
    components = ("east", "north") if len(variable.dims) > 1 else ()  # of a velocity or a displacement
    words = [word for word in _words(variable) if word not in components]
    return next((axis for word in words for axis, each in patterns if each.fullmatch(word)), None)


def is_in_degrees(variable: Labelled, axis: str) -> bool:
    """Return whether this is a true longitude or latitude, and not one about a rotated pole."""
    is_named = any(map(DEGREES[axis].fullmatch, _words(variable)))
    return is_named and not metres_of(variable) and not _is_rotated(variable)


def is_depth(variable: Labelled) -> bool:
    """Return whether a vertical coordinate grows downwards. One that is called z is the mesh's, whatever it says."""
    is_down = not {"down", "depth"}.isdisjoint(_words(variable))
    return is_down and variable.text("positive").lower() != "up" and variable.name != "z"


def metres_of(variable: Labelled) -> float | None:
    """Return the length of a coordinate's unit, if that is km or m."""
    return METRES.get(variable.text("units").lower().removesuffix("s"))


def _is_rotated(variable: Labelled) -> bool:
    return not {"rlon", "rlat", "grid_longitude", "grid_latitude"}.isdisjoint(_words(variable))


def own_coordinates(variable: Labelled, variables: Variables, converts: bool) -> Coordinates:
    """Return the variable's coordinates. Those with two axes serve where those with one do not place it."""
    lines: Coordinates = {}
    sheets: Coordinates = {}
    stated = variable.text("coordinates").split()
    for each in sorted(
        variables.values(), key=lambda each: (each.name not in each.dims, each.name not in stated)
    ):
        is_on_it = all(variable.sizes.get(dim) == each.sizes[dim] for dim in each.dims)
        if each.name != variable.name and is_on_it and (axis := axis_of(each)):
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
        is_placed = is_in_degrees(lines["x"], "x") or _mapping(variable, variables) is not None
        if not is_counted and (is_placed or not converts or not is_in_degrees(sheets["x"], "x")):
            return lines
    return lines | sheets


def _is_a_count(coordinate: Labelled) -> bool:
    numbers = np.sort(real_array(coordinate.name, coordinate.source).ravel())
    return numbers[0] in (0, 1) and (np.diff(numbers) == 1).all() and not coordinate.text("standard_name")


def _mapping(variable: Labelled, variables: Variables) -> Labelled | None:
    """Return the variable whose attributes give the coordinate system: the named one, or else the only one."""
    if name := variable.text("grid_mapping").partition(":")[0]:
        return variables.get(name)
    if any(map(variable.text, CRS_TEXTS)):
        return variable
    found = [each for each in variables.values() if any(map(each.text, ("grid_mapping_name", *CRS_TEXTS)))]
    found = [each for each in found if each.name != WHOLE] or found
    return found[0] if len(found) == 1 else None


def require_unrotated(variable: Labelled, variables: Variables) -> None:
    """Refuse a raster that only GDAL's attribute rotates. Its x and y are wrong, and its rows may be flipped."""
    mapping = _mapping(variable, variables)
    if mapping and any(map(float, mapping.text("GeoTransform").split()[2::2])):
        raise InputError(
            f"{variable.name!r} is rotated by its GeoTransform, and has no x and y for each cell; read it as a GeoTIFF"
        )


def crs_of_variable(
    variable: Labelled, variables: Variables, in_degrees: bool, metres: float | None
) -> "CRS | None":
    """Return the system of the variable's x and y, which are `in_degrees` or have a unit of so many `metres`."""
    if (mapping := _mapping(variable, variables)) is None:
        if (name := variable.text("grid_mapping")) and not in_degrees:
            raise InputError(
                f"the grid_mapping {name!r} is not with {variable.name!r}, as it is in a whole Dataset"
            )
        return None
    if text := next(filter(None, map(mapping.text, CRS_TEXTS)), None):
        crs = as_crs(text, f"the system in {mapping.name!r}")
    elif not mapping.text("grid_mapping_name"):
        return None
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
