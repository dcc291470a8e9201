"""Opening whatever users give for a grid. A file is known by its first bytes, and only a local one is opened."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from infdim_bayes.errors import InputError
from infdim_bayes.io.files import FilePath, parsing, reading
from infdim_bayes.io.rasters import gdal
from infdim_bayes.io.rasters.esri_ascii import open_ascii
from infdim_bayes.io.rasters.grid import Grid, Request
from infdim_bayes.io.rasters.labelled import grid_of_variables
from infdim_bayes.io.rasters.variables import plain_variable, variables_of
from infdim_bayes.runtime.checks import measured_array


class OpenDataset(Protocol):
    """This is a dataset of xarray, netCDF4 or rasterio."""

    def close(self) -> None: ...


type GridSource = FilePath | OpenDataset | ArrayLike
"""Users give a grid as a path, an open dataset or an array."""

NETCDF_STARTS = (b"CDF\x01", b"CDF\x02", b"CDF\x05", b"\x89HDF")
_REMOTE = re.compile(r"\s*(\[.*\])*([a-z][\w+.-]+://|/vsi(?!mem/)\w+[/?])", re.IGNORECASE)
"""A URL, which netCDF lets follow options in brackets, or a path in one of GDAL's virtual file systems."""


@contextmanager
def open_grid(source: GridSource, request: Request, nodata: ArrayLike | None = None) -> Iterator[Grid]:
    """Give the grid of a source. Errors of the body get a file's name, and what the user opened stays open."""
    if isinstance(source, str | os.PathLike):
        require_local(source)
        with reading(source, sys.maxsize) as file, _open_file(file.absolute(), request) as grid:
            yield grid
    elif hasattr(source, "read_masks"):
        require_local(getattr(source, "name", ""))
        with gdal.grid_of_dataset(source, request) as grid:
            yield grid
    elif labelled := variables_of(source):
        yield grid_of_variables(*labelled, request)
    else:
        array = measured_array("values", source, nodata)
        if not np.isfinite(array).any():
            raise InputError("the grid has no finite values")
        yield grid_of_variables({}, plain_variable(array), request)


def require_local(path: FilePath) -> None:
    """Refuse a path that has the form of a URL."""
    if _REMOTE.match(text := os.fspath(path)):
        raise InputError(f"{text:.200} is a URL or a virtual path, and only local files are opened")


def _open_file(file: Path, request: Request) -> AbstractContextManager[Grid]:
    with file.open("rb") as stream:
        start = stream.read(1024)
    if start.startswith(NETCDF_STARTS):
        return _open_netcdf(file, request)
    if start.startswith(gdal.TIFF_STARTS):
        return gdal.open_geotiff(file, request)
    if b"<VRTDataset" in start:
        raise InputError(
            "this is a VRT, which names other sources; convert it to a GeoTIFF with gdal_translate"
        )
    if re.search(rb"(?i)\bncols\b", start.replace(b"\0", b"")):
        return open_ascii(file, request)
    raise InputError("this is not a GeoTIFF, an ESRI ASCII grid or a NetCDF file")


@contextmanager
def _open_netcdf(file: Path, request: Request) -> Iterator[Grid]:
    import netCDF4

    with parsing("NetCDF"):
        dataset = netCDF4.Dataset(file)
    with dataset:
        with parsing("NetCDF"):
            if dataset.data_model.startswith("NETCDF3") and file.stat().st_size < _least_size(dataset):
                raise InputError("the file is damaged or truncated: it is shorter than its header states")
            variables, _ = variables_of(dataset) or ({}, None)
        yield grid_of_variables(variables, None, request)


def _least_size(dataset: Any) -> int:
    """Return the bytes of a classic file, by the format's specification. Its library reads zeros past the end."""

    def entry(name: str, words: int) -> int:
        return 4 + -(-len(name) // 4) * 4 + 4 * words

    def attributes(owner: Any) -> int:
        values = {name: owner.getncattr(name) for name in owner.ncattrs()}
        sizes = (len(each) if isinstance(each, str) else np.asarray(each).nbytes for each in values.values())
        return 8 + sum(entry(name, 2 + -(-size // 4)) for name, size in zip(values, sizes, strict=True))

    variables = (
        entry(name, 4 + each.ndim) + attributes(each) + int(each.size) * each.dtype.itemsize
        for name, each in dataset.variables.items()
    )
    return 24 + sum(entry(name, 1) for name in dataset.dimensions) + attributes(dataset) + sum(variables)
