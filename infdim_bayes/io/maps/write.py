"""A result or fields as a map in a file."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from infdim_bayes.core.distributions.base import Distribution
from infdim_bayes.core.distributions.gaussian import GaussianMeasure
from infdim_bayes.errors import InputError
from infdim_bayes.fem.field_space import FieldSpace
from infdim_bayes.fem.geometry.boxes import bounding_boxes
from infdim_bayes.fem.geometry.crs import CRSLike, as_crs, crs_of, is_same_crs
from infdim_bayes.fem.geometry.interpolation import value_size
from infdim_bayes.inference.monte_carlo import MIN_DRAWS
from infdim_bayes.inference.results import Result
from infdim_bayes.io.files import writing
from infdim_bayes.io.maps.layout import is_level, layout_like, layout_over, window_over
from infdim_bayes.io.maps.rasterize import Rasterizer
from infdim_bayes.io.maps.writers import Map, as_lattice, write_geotiff, write_netcdf
from infdim_bayes.io.presentation import Parts, evaluator_of, parts_of
from infdim_bayes.io.rasters.alignment import Alignment
from infdim_bayes.io.rasters.frames import Lattice
from infdim_bayes.io.rasters.sources import GridSource
from infdim_bayes.materials.result import Materials
from infdim_bayes.runtime.collectives import on_root
from infdim_bayes.runtime.extras import import_extra

WRITERS = {".tif": write_geotiff, ".tiff": write_geotiff, ".nc": write_netcdf, ".nc4": write_netcdf}
MAX_VALUES = 2**27
"""Rank 0 holds the values of all bands around the mesh: at most 1 GiB."""
DERIVED = (".aux.xml", ".ovr", ".msk")
"""A GIS keeps a raster's statistics, overviews and mask in files beside it, and would show them for the new one."""


def write_map(
    path: Path,
    result: Result,
    resolution: ArrayLike | None,
    rotation: float,
    like: GridSource | None,
    crs: CRSLike | None,
    z: ArrayLike | None,
) -> None:
    """Write the result's fields in the format of the path's suffix. `export` describes the arguments. Collective."""
    writer, given = WRITERS[path.suffix.lower()], None if crs is None else as_crs(crs)
    if like is not None and (resolution is not None or rotation):
        raise InputError("like gives the whole grid, so leave out resolution and rotation")
    parts, spaces = _fields(result)
    meshes = [space.mesh for space in spaces]
    systems = [system for mesh in meshes if (system := crs_of(mesh))]
    if not all(is_same_crs(systems[0], each) for each in systems):
        raise InputError("these fields have different coordinate systems; export one at a time")
    mesh_crs, comm = next(iter(systems), None), meshes[0].comm
    if like is None:
        alignment = layout_over(meshes, mesh_crs, given, z, resolution, rotation)
    else:
        alignment = layout_like(like, meshes, mesh_crs, given, z)
    if writer is write_geotiff:
        import_extra("rasterio", "a GeoTIFF")  # before the solves
        alignment.grid = replace(alignment.grid, frames=as_lattice(alignment.grid))
    window = window_over(alignment, np.vstack([mesh.geometry.x for mesh in meshes]), comm)
    bands = sum(
        len(part) * value_size(space.functions) for part, space in zip(parts.values(), spaces, strict=True)
    )
    _require_size(alignment, window, bands, writer is write_netcdf)

    distribution, images = result.distribution, {}
    is_exact = isinstance(result, Materials) or (distribution is not None and _has_correlations(distribution))
    for name, part in parts.items():
        values = Rasterizer(alignment, part, evaluator_of(result, name, part) if is_exact else None)(window)
        for key, image in zip(part, () if values is None else values, strict=False):
            is_rough = key not in ("", "mean", "map") and not is_exact
            images[" ".join(filter(None, [name, "interpolated" * is_rough, key])) or "f"] = image

    def write() -> None:
        if all(np.isnan(image).all() for image in images.values()):
            raise InputError("no cell of the map lies on the mesh; check z, and the grid's place")
        with writing(path) as draft:
            writer(draft, Map(alignment.grid, alignment.grid_crs, window, images))
        for suffix in DERIVED:
            with suppress(OSError):
                Path(f"{path}{suffix}").unlink()

    on_root(result.comm, write)


def _fields(result: Result) -> tuple[Parts, list[FieldSpace]]:
    """Return the parts that fill a map, and their spaces. Arrays, and fields on the others' boundary, are left out."""
    parts = parts_of(result)
    spaces = {
        name: space
        for name, part in parts.items()
        if isinstance(space := next(iter(part.values())).space, FieldSpace)
    }
    if not spaces:
        raise InputError(
            f"this {type(result).__name__} has no field to map; export it as a table, such as .csv"
        )
    dims = {name: (space.mesh.topology.dim, space.mesh.geometry.dim) for name, space in spaces.items()}
    names = [name for name in spaces if dims[name] == max(dims.values())]
    for name in names:
        low, high = bounding_boxes(spaces[name].mesh)[1]
        if dims[name][0] < dims[name][1] and not (dims[name] == (2, 3) and is_level(low, high)):
            raise InputError(
                "a curve or a sloping surface covers no cell of a map; export it as a table, such as .csv"
            )
    return {name: parts[name] for name in names}, [spaces[name] for name in names]


def _has_correlations(distribution: Distribution) -> bool:
    """Return whether `statistics_at` can give the spread between the nodes."""
    return isinstance(distribution, GaussianMeasure) or len(getattr(distribution, "draws", ())) >= MIN_DRAWS


def _require_size(alignment: Alignment, window: np.ndarray, bands: int, is_netcdf: bool) -> None:
    plane, shape = alignment.grid.frames[0], (window[1] - window[0]).tolist()
    if np.prod(shape, dtype=float) * bands > MAX_VALUES:
        raise InputError(
            f"the mesh covers {' by '.join(map(str, shape))} cells, in {bands} band(s), which is over the limit of "
            f"{MAX_VALUES:,} values; take a coarser resolution"
        )
    if (
        is_netcdf
        and isinstance(plane, Lattice)
        and plane.is_rotated
        and 8 * np.prod(plane.shape) > MAX_VALUES
    ):
        raise InputError(
            "NetCDF lists the place of each cell of a rotated grid, and this has too many; write a .tif"
        )
