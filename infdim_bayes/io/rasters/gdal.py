"""Rasters that GDAL reads, through rasterio."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from infdim_bayes.errors import InputError
from infdim_bayes.fem.geometry.crs import as_crs
from infdim_bayes.io.files import parsing
from infdim_bayes.io.rasters.frames import Frame, Lattice
from infdim_bayes.io.rasters.grid import Grid, Layer, Request, Window, listed
from infdim_bayes.io.rasters.labelled import given_frames
from infdim_bayes.runtime.extras import import_extra

if TYPE_CHECKING:
    from pyproj import CRS

PURPOSE = "a GeoTIFF or an ESRI ASCII grid"
TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
DRIVERS = ("GTiff", "AAIGrid", "netCDF", "MEM")
"""An open dataset must have one of these. Others, such as VRT, may name sources anywhere."""
CACHE_BYTES = 2**25
"""GDAL would keep blocks up to a twentieth of the machine's memory, though each is needed once."""


@contextmanager
def open_dataset(file: Path, driver: str, kind: str, **options: str) -> Iterator[Any]:
    """Open a file with one driver. GDAL would open a mask or overviews beside it with any, so those are checked."""
    rasterio = import_extra("rasterio", PURPOSE)
    for beside in file.parent.iterdir():
        if beside.name.lower() in (f"{file.name}.msk".lower(), f"{file.name}.ovr".lower()):
            with beside.open("rb") as stream:
                if stream.read(4) not in TIFF_STARTS:
                    raise InputError(f"{beside.name} beside it is not a TIFF, and may name other sources")
    with parsing(kind), warnings.catch_warnings():
        warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
        dataset = rasterio.open(file, driver=driver, **options)
    with dataset:
        yield dataset


@contextmanager
def open_geotiff(file: Path, request: Request) -> Iterator[Grid]:
    with open_dataset(file, "GTiff", "a GeoTIFF") as dataset, grid_of_dataset(dataset, request) as grid:
        yield grid


@contextmanager
def grid_of_dataset(dataset: Any, request: Request) -> Iterator[Grid]:
    """Give the grid of an open dataset. Its axes are the columns and then the rows."""
    if dataset.closed:
        raise InputError("the rasterio dataset is closed; pass its path, or call this while it is open")
    if dataset.driver not in DRIVERS:
        raise InputError(
            f"the dataset has the driver {dataset.driver}, and only GeoTIFF, ESRI ASCII and NetCDF are read; "
            "convert it, or pass its values with x= and y="
        )
    if "OVERVIEW_FILE" in map(str.upper, dataset.tags(ns="OVERVIEWS")):
        raise InputError("the raster names another source for its overviews; copy it with gdal_translate")

    def read_crs() -> "CRS | None":
        return as_crs(dataset.crs, "the raster's system") if dataset.crs else None

    with import_extra("rasterio", PURPOSE).Env(GDAL_CACHEMAX=CACHE_BYTES):
        layers = [_layer(dataset, band) for band in _bands(dataset, request)]
        grid = Grid(_frames(dataset, request), layers, dataset.block_shapes[0][::-1])
        if not request.coordinates:
            grid = replace(
                grid, read_crs=read_crs, in_degrees=bool(dataset.crs and dataset.crs.is_geographic)
            )
        yield grid


def _frames(dataset: Any, request: Request) -> list[Frame]:
    if request.coordinates:
        if sorted(request.coordinates) != ["x", "y"]:
            raise InputError("to replace a raster's coordinates, give both x= and y=")
        given = {
            name: np.transpose(each) if np.ndim(each) == 2 else each
            for name, each in request.coordinates.items()
        }
        return given_frames(given, "xy", dataset.shape[::-1])
    if dataset.transform.is_identity:
        raise InputError(
            "the raster has no georeference, or only control points; warp it, or give the centres of its first "
            "and last columns as x=(west, east), and those of its rows as y=(north, south)"
        )
    return [Lattice.of_geotransform(dataset.shape[::-1], dataset.transform.to_gdal())]


def _bands(dataset: Any, request: Request) -> list[int]:
    """Return the numbers of the chosen bands. The name "u" also chooses "u[0]" and "u[1]"."""
    names = {band: name or "" for band, name in zip(dataset.indexes, dataset.descriptions, strict=True)}
    holding = f"the raster has the bands {listed([name or band for band, name in names.items()])}"
    bands = []
    for chosen in request.choice:
        pattern = re.escape(str(chosen)) + r"(\[\d+\])?"
        is_name = isinstance(chosen, str)
        found = [
            band
            for band, name in names.items()
            if (re.fullmatch(pattern, name) if is_name else band == chosen)
        ]
        if not found:
            raise InputError(f"there is no band {chosen!r}: {holding}, which count from 1")
        bands += found
    bands = bands or [band for band in names if dataset.colorinterp[band - 1].name != "alpha"]
    if not bands:
        raise InputError("the raster has no band of values")
    request.require_components(len(bands), holding, "choose with band=")
    return bands


def _layer(dataset: Any, band: int) -> Layer:
    nodata, flags = dataset.nodatavals[band - 1], {flag.name for flag in dataset.mask_flag_enums[band - 1]}
    attrs = {"scale_factor": dataset.scales[band - 1], "add_offset": dataset.offsets[band - 1]}

    def read(window: Window) -> np.ndarray:
        cells = import_extra("rasterio.windows", PURPOSE).Window.from_slices(*window[::-1])
        with parsing("a raster"):
            has_mask = flags.isdisjoint({"all_valid", "nodata"})  # that of nodata is left to `nodata=`
            return dataset.read(band, window=cells, masked=has_mask).T

    return Layer(
        read, attrs if nodata is None else attrs | {"nodata": nodata}, {"dtype": dataset.dtypes[band - 1]}
    )
