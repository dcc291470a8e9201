"""Coordinate reference systems: that of a mesh, and the conversion of places between two, by pyproj."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Protocol

import numpy as np
from dolfinx.mesh import Mesh

from infdim_bayes.errors import InputError
from infdim_bayes.runtime.checks import Array, row_name
from infdim_bayes.runtime.extras import import_extra

if TYPE_CHECKING:
    from pyproj import CRS

PURPOSE = "a coordinate system"
_ATTRIBUTE = "_infdim_bayes_crs"
"""A mesh holds its system under this name, as well-known text (WKT), which can be stored without pyproj."""


class HasWKT(Protocol):
    """This is a coordinate system of pyproj or of rasterio."""

    def to_wkt(self) -> str: ...


class HasMesh(Protocol):
    """This is a `Domain` or a function space."""

    @property
    def mesh(self) -> Mesh: ...


type CRSLike = str | int | HasWKT | Mesh | HasMesh
"""Users give a system as "EPSG:32632", as that number, as WKT, as a PROJ string, or by a mesh that has it."""


def set_crs[T: Mesh | HasMesh](mesh_or_domain: T, crs: CRSLike) -> T:
    """State the coordinate reference system that a mesh is in. Its nodes do not move.

    Grids in another system are then converted as they are read, and exported maps have this one. x is the easting
    or the longitude, and y the northing or the latitude, whatever order the system's definition has.

    Args:
        mesh_or_domain: A DOLFINx mesh or a `Domain`, with two or three coordinates.
        crs: A code such as "EPSG:32632", well-known text, a PROJ string, a CRS of pyproj or rasterio, or another
            mesh that has a system.

    Returns:
        The same mesh or domain.

    Raises:
        InputError: If the system is not known or is not one of a map, or pyproj is not installed.
    """
    mesh = getattr(mesh_or_domain, "mesh", mesh_or_domain)
    if not isinstance(mesh, Mesh) or mesh.geometry.dim < 2:
        raise InputError(
            "set_crs takes a DOLFINx mesh or a Domain with the coordinates x and y, then a system"
        )
    restore_crs(mesh, as_crs(crs).to_wkt())
    return mesh_or_domain


def stored_crs(mesh: Mesh) -> str | None:
    """Return the mesh's system as text, if it has one."""
    return getattr(mesh, _ATTRIBUTE, None)


def restore_crs(mesh: Mesh, text: str | None) -> None:
    """Give a mesh the system that `stored_crs` returned."""
    setattr(mesh, _ATTRIBUTE, text)


def crs_of(mesh: Mesh) -> "CRS | None":
    """Return the mesh's system, if it has one."""
    return as_crs(text) if (text := stored_crs(mesh)) else None


def as_crs(given: CRSLike, name: str = "crs") -> "CRS":
    """Return the system that a user or a file gave under this `name`."""
    pyproj = import_extra("pyproj", PURPOSE)
    if isinstance(mesh := getattr(given, "mesh", given), Mesh):
        if (own := crs_of(mesh)) is None:
            raise InputError(f"{name} is a mesh that has no coordinate system; give it one with set_crs")
        return own
    try:
        crs = pyproj.CRS.from_user_input(given)
    except pyproj.exceptions.CRSError:
        raise InputError(
            f"{name} is not a known coordinate system, such as 'EPSG:32632': {given!r:.200}"
        ) from None
    if crs.is_geocentric or len(crs.axis_info) < 2:
        raise InputError(f"{name} must be the system of a map, but {crs.name!r} is a {crs.type_name}")
    return crs


def is_same_crs(first: "CRS", second: "CRS") -> bool:
    """Return whether two systems give every place the same x and y."""
    return first.to_2d().equals(second.to_2d(), ignore_axis_order=True)


@contextmanager
def _offline() -> Iterator[None]:
    """Keep PROJ from downloading datum grids, which conda's settings let it do. It uses those that are installed."""
    network = import_extra("pyproj.network", PURPOSE)
    was_enabled = network.is_network_enabled()
    network.set_network_enabled(False)
    try:
        yield
    finally:
        network.set_network_enabled(was_enabled)


def converted(points: Array, source: "CRS", target: "CRS") -> Array:
    """Return a copy of the rows with x and y in the `target` system, or infinite where it has no such place."""
    result = np.array(points, dtype=float)
    if is_same_crs(source, target):
        return result
    pyproj = import_extra("pyproj", PURPOSE)
    with _offline():
        try:
            transformer = pyproj.Transformer.from_crs(source.to_2d(), target.to_2d(), always_xy=True)
        except pyproj.exceptions.ProjError:
            raise InputError(f"no conversion from {source.name!r} to {target.name!r} is known") from None
        result[:, 0], result[:, 1] = transformer.transform(result[:, 0], result[:, 1])
    return result


def convert_places(
    points: Array, crs: CRSLike | None, to_crs: CRSLike | None, name_row: Callable[[int], str] = row_name
) -> Array:
    """Return a table's places, which are in the system `crs`, in the system `to_crs`. Heights are kept.

    Raises:
        InputError: If only one system is given, or a place does not exist in both.
    """
    if crs is None and to_crs is None:
        return points
    if crs is None or to_crs is None:
        raise InputError(
            "to convert places, give both systems: the table's as crs=, and the mesh's, or the mesh, as to_crs="
        )
    if points.shape[1] < 2:
        raise InputError("to convert places between coordinate systems, they need both x and y")
    source, target = as_crs(crs), as_crs(to_crs, "to_crs")
    result = converted(points, source, target)
    if len(lost := np.flatnonzero(~np.isfinite(result[:, :2]).all(axis=1))):
        x, y = points[lost[0], :2]
        raise InputError(
            f"the place x = {x:.10g}, y = {y:.10g} in {name_row(lost[0])} cannot be converted from "
            f"{source.name!r} to {target.name!r}; x must be the easting or the longitude, and y the northing or "
            "the latitude"
        )
    return result
