"""Writing a map as GeoTIFF, by rasterio, or as NetCDF by the CF conventions, by netCDF4."""

import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from infdim_bayes.errors import InputError
from infdim_bayes.io.maps.layout import Level
from infdim_bayes.io.rasters.frames import Axis, Curvilinear, Frame, Indices, Lattice
from infdim_bayes.io.rasters.grid import Grid
from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.extras import import_extra

if TYPE_CHECKING:
    from pyproj import CRS

UNEVEN = 0.01
"""Coordinates count as evenly spaced within this share of a step, as those in single precision are."""


@dataclass(frozen=True)
class Map:
    """A map is named images on a window of a grid.

    Attributes:
        grid: The whole grid.
        crs: Its coordinate system, if it has one.
        window: The first cell of the images, and the one past their last.
        images: Each has the axes (component, *window).
    """

    grid: Grid
    crs: "CRS | None"
    window: Indices
    images: Mapping[str, Array]


def as_lattice(grid: Grid) -> list[Frame]:
    """Return the grid's frames with x and y as the lattice that a GeoTIFF needs, north up if they were two axes."""
    if not grid.names.startswith("xy"):
        raise InputError("a GeoTIFF needs a mesh with x and y; write a .nc or a .csv")
    if isinstance(grid.frames[0], Lattice):
        return list(grid.frames)
    shape = grid.shape[:2]
    plane = Grid([frame for frame in grid.frames if frame.names != "z"])
    first, *ends = plane.centres(np.array([[0, 0], [shape[0] - 1, 0], [0, shape[1] - 1]]))[:, :2]
    lattice = Lattice(shape, first, (ends - first) / (np.array(shape)[:, None] - 1))
    is_curved = isinstance(grid.frames[0], Curvilinear)
    cells = np.indices(shape).reshape(2, -1).T if is_curved else np.arange(max(shape))[:, None] % shape
    if not np.abs(lattice.indices(plane.centres(cells)[:, :2]) - cells).max() <= UNEVEN:
        raise InputError("a GeoTIFF has evenly spaced cells, and those of like are not; write a .nc")
    if is_curved:  # a variable's last dimension is its columns
        lattice = Lattice(shape[::-1], first, lattice.vectors[::-1])
    else:
        lattice = Lattice(shape, plane.span[[0, 1], [0, 1]], np.abs(lattice.vectors) * [[1], [-1]] + 0.0)
    return [lattice, *grid.frames[len(plane.frames) :]]


def write_geotiff(file: Path, content: Map) -> None:
    """Write a band for each image, component and height. It is made in memory, since GDAL may pass over a full disk."""
    rasterio, (lattice, *levels) = import_extra("rasterio", "a GeoTIFF"), content.grid.frames
    assert isinstance(lattice, Lattice)
    bands = []
    for name, image in content.images.items():
        for component, values in enumerate(image):
            label = f"{name}[{component}]" if len(image) > 1 else name
            for level, band in enumerate(np.atleast_3d(values).T):
                z = levels[0].centres(content.window[0, 2] + level) if levels else None
                bands.append((f"{label} at z = {z:g}" if content.grid.shape[2:] > (1,) else label, band))
    corner, (width, height) = lattice.geotransform(), lattice.shape
    if content.grid.metres and content.crs and not content.crs.is_geographic:
        corner = np.multiply(
            corner, content.grid.metres / content.crs.axis_info[0].unit_conversion_factor
        ).tolist()
    profile = {"width": width, "height": height, "count": len(bands), "dtype": "float64", "nodata": np.nan}
    options = {
        "tiled": True,
        "compress": "deflate",
        "predictor": 3,
        "interleave": "band",
        "bigtiff": "if_safer",
    }
    window = rasterio.windows.Window.from_slices(*content.window.T[1::-1].tolist())
    crs = content.crs and rasterio.CRS.from_wkt(content.crs.to_wkt())
    with rasterio.Env(GDAL_PAM_ENABLED=False), rasterio.MemoryFile() as memory, warnings.catch_warnings():
        warnings.simplefilter(
            "ignore", rasterio.errors.NotGeoreferencedWarning
        )  # of unit pixels at the origin
        transform = rasterio.Affine.from_gdal(*corner)
        with memory.open(
            driver="GTiff", crs=crs, transform=transform, sparse_ok=True, **profile, **options
        ) as out:
            for number, (label, band) in enumerate(bands, 1):
                out.write(band, number, window=window)
                out.set_band_description(number, re.sub(r"[\x00-\x1f]", " ", label))
        with memory.open() as written:
            if content.crs and not written.crs:
                raise InputError(f"a GeoTIFF cannot state the system {content.crs.name!r}; write a .nc")
        file.write_bytes(memory.getbuffer())


def write_netcdf(file: Path, content: Map) -> None:
    """Write a variable for each image, with the dimensions (component, z, y, x)."""
    import netCDF4

    try:
        with netCDF4.Dataset(file, "w") as dataset:
            dataset.Conventions = "CF-1.8"
            dims, attrs = _write_coordinates(dataset, content)
            for name, image in content.images.items():
                _write_image(dataset, name, image, dims, content.window).setncatts(
                    attrs | {"long_name": name}
                )
    except RuntimeError as error:
        raise InputError(f"cannot write {file.name}: {error}") from None


def _write_coordinates(dataset: Any, content: Map) -> tuple[list[str], dict[str, str]]:
    """Write the grid's coordinates and system. Return its axes' dimensions, and the attributes that refer to those."""
    grid, crs, attrs = content.grid, content.crs, {}
    dims = ["y", "x", *grid.names[2:]] if isinstance(grid.frames[0], Curvilinear) else list(grid.names)
    for dim, length in zip(dims, grid.shape, strict=True):
        dataset.createDimension(dim, length)
    for frame in grid.frames:
        if isinstance(frame, Axis | Level):
            coordinates = {frame.names: frame.coordinates}
        elif isinstance(frame, Lattice) and not frame.is_rotated:
            x, y = (frame.first[i] + frame.steps[i] * np.arange(frame.shape[i]) for i in (0, 1))
            coordinates = {"x": x, "y": y}
        else:
            places = frame.centres(np.indices(frame.shape).reshape(2, -1).T).T.reshape(2, *frame.shape)
            x, y = places if dims[0] == "y" else places.mT
            coordinates, attrs["coordinates"] = {"xc": x, "yc": y}, "xc yc"
        for name, values in coordinates.items():
            variable = dataset.createVariable(name, "f8", ("y", "x") if values.ndim == 2 else name)
            variable[:] = values
            variable.setncatts(_attributes_of_axis(name[0], content))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of parameters that CF lacks, which the text in crs_wkt has
        mapping = crs.to_cf() | {"spatial_ref": crs.to_wkt()} if crs else {}
    if isinstance(plane := grid.frames[0], Lattice) and plane.is_rotated:  # by which GDAL places it
        mapping["GeoTransform"] = " ".join(map(repr, plane.geotransform()))
    if mapping:
        dataset.createVariable("crs", "i4").setncatts(mapping)
        attrs["grid_mapping"] = "crs"
    return dims, attrs


def _attributes_of_axis(axis: str, content: Map) -> dict[str, str]:
    grid, crs = content.grid, content.crs
    if axis == "z":
        return {"axis": "Z", "positive": "up"}
    if crs and crs.is_geographic and crs.is_derived:
        name, units = {"x": "grid_longitude", "y": "grid_latitude"}[axis], "degrees"
    elif grid.in_degrees:
        name, units = {"x": ("longitude", "degrees_east"), "y": ("latitude", "degrees_north")}[axis]
    else:
        metres = grid.metres or (crs.axis_info[0].unit_conversion_factor if crs else 0.0)
        name, units = f"projection_{axis}_coordinate", {1.0: "m", 1000.0: "km"}.get(metres, f"{metres!r} m")
        if not metres:
            return {"axis": axis.upper(), "standard_name": name}
    return {"axis": axis.upper(), "standard_name": name, "units": units}


def _write_image(dataset: Any, name: str, image: Array, dims: list[str], window: Indices) -> Any:
    """Write a variable under the nearest name that CF allows and that is free."""
    label = re.sub(r"\W", "_", name, flags=re.ASCII)[:200]
    label = label if label[:1].isalpha() else f"field_{label}"
    stored = sorted(dims, reverse=True)
    order = [dims.index(dim) for dim in stored]
    key = tuple(slice(*window[:, axis]) for axis in order)
    if len(image) > 1:
        stored.insert(0, components := f"component{len(image)}")
        if components not in dataset.dimensions:
            dataset.createDimension(components, len(image))
    while label in {*dataset.variables, *dataset.dimensions}:
        label += "_"
    chunks = [min(len(dataset.dimensions[dim]), 256 if dim in "xy" else 1) for dim in stored]
    variable = dataset.createVariable(
        label, "f8", stored, compression="zlib", chunksizes=chunks, fill_value=np.nan
    )
    variable[..., *key] = image.transpose(0, *np.add(order, 1))[slice(None) if len(image) > 1 else 0]
    return variable
