"""Maps of fields and results, as rasterio and xarray find them, and read again."""

import errno
import sys
from pathlib import Path

import numpy as np
import pyproj
import pytest
import rasterio
import xarray as xr
from dolfinx import fem, mesh
from helpers import whole
from linear import on_a_mesh
from numpy.testing import assert_allclose
from rasterio import Affine
from rasters import NORTH_UP, ROTATED, SOUTH, UTM, WEST, assert_is_plane, centres, geotiff, plane, site

import infdim_bayes as ib


def field_of(space, function, name="top"):
    field = fem.Function(space, name=name)
    field.interpolate(function)
    return field


@pytest.fixture(scope="module")
def top(comm):
    return field_of(ib.set_crs(site(comm), UTM), lambda x: plane(*x[:2]))


def opened(path, name="top"):
    """The x, y and value of each cell, and the system, by another package."""
    if path.suffix == ".tif":
        with rasterio.open(path) as file:
            values = file.read(file.descriptions.index(name) + 1, masked=True).filled(np.nan)
            return *centres(file.transform, file.shape), values, file.crs and pyproj.CRS(file.crs)
    with xr.open_dataset(path, decode_coords="all") as file:
        x, y = (file.get(f"{axis}c", file[axis]).broadcast_like(file[name]).values for axis in "xy")
        return x, y, file[name].values, pyproj.CRS.from_cf(file["crs"].attrs) if "crs" in file else None


@pytest.mark.split
@pytest.mark.parametrize("suffix", [".tif", ".nc"])
@pytest.mark.parametrize("rotation", [0, 30])
def test_any_field_comes_back_if_its_nodes_are_centres(comm, folder, suffix, rotation):
    domain = ib.set_crs(mesh.create_rectangle(comm, [[0, 0], [1000, 600]], [5, 3]), UTM)
    x = domain.geometry.x
    x[:, 0], x[:, 1] = Affine.translation(WEST, SOUTH) @ Affine.rotation(rotation) @ (x[:, 0], x[:, 1])
    space, path = fem.functionspace(domain, ("P", 2, (2,))), folder / f"a{suffix}"
    field = field_of(space, lambda x: np.sin(x[:2] / 70))
    ib.export(path, field, rotation=rotation)
    assert_allclose(whole(ib.from_grid(space, path, variable="top")), whole(field), atol=1e-9)


@pytest.mark.parametrize("suffix", [".tif", ".nc"])
@pytest.mark.parametrize(
    "grid",
    [
        "resolution",
        ROTATED,
        *(pytest.param(each, marks=pytest.mark.thorough) for each in ("rotation", NORTH_UP)),
    ],
)
def test_others_find_a_map_at_its_place(comm, folder, top, suffix, grid):
    options = {"resolution": {"resolution": 70}, "rotation": {"resolution": (70, 45), "rotation": -20}}.get(
        grid
    )
    like = None if options else geotiff(comm, folder / "like.tif", transform=grid)
    ib.export(path := folder / f"a{suffix}", top, **(options or {"like": like}))
    x, y, values, crs = opened(path)
    assert crs.to_epsg() == 32632
    if like:
        assert_allclose([x, y], centres(grid), rtol=1e-14)
    beyond = np.maximum(np.abs(x - WEST - 500) - 500, np.abs(y - SOUTH - 300) - 300)
    assert np.isfinite(values[beyond <= 0]).all() and np.isnan(values[beyond > 115]).all()
    assert_allclose(values[np.isfinite(values)], plane(x, y)[np.isfinite(values)])
    if suffix == ".nc" and grid == ROTATED:
        with xr.open_dataset(path) as file:
            assert_allclose(np.array(file["crs"].GeoTransform.split(), float), grid.to_gdal())
    assert_is_plane(ib.from_grid(top.function_space, path))
    ib.export(again := folder / "again.tif", top, like=path)
    assert_allclose(opened(again)[:3], [x, y, values])


@pytest.mark.parametrize("suffix", [".tif", ".nc"])
def test_a_map_in_another_system(folder, top, suffix):
    ib.export(path := folder / f"a{suffix}", top, crs=4326, resolution=0.001)
    x, y, values, crs = opened(path)
    assert crs.to_epsg() == 4326 and np.isfinite(values).sum() > 60
    expected = plane(*pyproj.Transformer.from_crs(4326, UTM, always_xy=True).transform(x, y))
    assert_allclose(values[np.isfinite(values)], expected[np.isfinite(values)])
    assert_is_plane(ib.from_grid(top.function_space, path), 1e-5)


def test_a_mesh_without_a_system_takes_that_of_the_map(comm, folder):
    field = field_of(site(comm), lambda x: plane(*x[:2]))
    like = geotiff(comm, folder / "like.tif", crs=UTM)
    rising = xr.DataArray(np.zeros((3, 4)), {"y": SOUTH + 300 * np.arange(3), "x": WEST + 300 * np.arange(4)})
    for options in ({"crs": UTM}, {"like": like}, {"like": rising, "crs": UTM}):
        ib.export(folder / "a.tif", field, **options)
        x, y, values, crs = opened(folder / "a.tif")
        assert crs.to_epsg() == 32632 and y[0, 0] > y[1, 0]
        assert_allclose(values[2, 2], plane(x, y)[2, 2])


def test_holes_are_empty_and_a_positive_field_stays_so(comm, folder):
    square = mesh.create_unit_square(comm, 4, 4)
    kept = mesh.locate_entities(square, 2, lambda x: (x[0] < 0.51) | (x[1] < 0.51))
    space = fem.functionspace(mesh.create_submesh(square, 2, kept)[0], ("P", 1))
    ib.export(folder / "a.tif", field_of(space, lambda x: np.exp(20 * x[1])), resolution=0.07)
    x, y, values, crs = opened(folder / "a.tif")
    assert crs is None and np.nanmin(values) == pytest.approx(1)
    assert np.isnan(values[(x > 0.57) & (y > 0.57)]).all() and np.isfinite(values[(x < 0.5) & (y > 0)]).all()


@pytest.mark.split
def test_a_result_has_the_spread_of_the_value_at_each_centre(comm, folder):
    problem = on_a_mesh(comm)
    (mean, covariance), result = problem.exact(), ib.laplace(problem.posterior(), tolerance=1e-9)
    for path in (folder / "a.tif", folder / "a.nc"):
        ib.export(path, result)
        middle = {name: opened(path, name)[2][8, 1] for name in ("mean", "std", "upper")}  # between two nodes
        std = np.sqrt(covariance[:2, :2].sum()) / 2
        assert_allclose(
            list(middle.values()),
            mean[:2].mean() * np.array([1, 0, 1]) + std * np.array([0, 1, 1.959964]),
            atol=1e-6,
        )
        assert_allclose(whole(ib.from_grid(result.space.functions, path, band="std")), whole(result.std()))


@pytest.mark.thorough
def test_every_kind_of_result(comm, folder):
    posterior = on_a_mesh(comm).posterior()
    approximation, space = ib.laplace(posterior), posterior.prior.space.functions
    ib.set_crs(space, UTM)
    ib.save(folder / "saved", approximation)
    spread = ("mean", "std", "lower", "upper")
    rough = ("map", "mean", *(f"interpolated {name}" for name in spread[1:]))
    positive = ib.Positive(ib.MaternPrior(space, std=1.0, length=0.5))
    for result, names in [
        (ib.find_map(posterior), ("map",)),
        (ib.smc(posterior, particles=16, seed=0), spread),
        (ib.transport(posterior, 16, seed=0), spread),
        (ib.JointPrior({"k": positive, "c": ib.Gaussian(0.0, 1.0)}), tuple(f"k {name}" for name in spread)),
        (ib.load(folder / "saved", comm=comm), rough),
    ]:
        ib.export(folder / "a.tif", result)
        with rasterio.open(folder / "a.tif") as file:
            assert file.descriptions == names and file.crs == UTM
            assert_allclose(file.read(1)[::-2, ::2].ravel(), ib.tabulate(result)[names[0]])


def test_cuts_through_a_solid(comm, folder):
    space = fem.functionspace(mesh.create_box(comm, [[0, 0, -2], [1, 1, 0]], [2, 2, 2]), ("P", 1))
    field = field_of(space, lambda x: x[0] + 10 * x[1] + 100 * x[2])
    ib.export(folder / "a.nc", field)
    assert_allclose(whole(ib.from_grid(space, folder / "a.nc")), whole(field), atol=1e-12)
    for heights, name in [(-0.3, "top"), ([-0.3, -1, -9], "top at z = -0.3")]:
        ib.export(folder / "a.tif", field, z=heights)
        x, y, values, _ = opened(folder / "a.tif", name)
        assert_allclose(values, x + 10 * y - 30)
    assert np.isnan(opened(folder / "a.tif", "top at z = -9")[2]).all()


@pytest.mark.three_ranks
def test_a_rank_may_have_no_cells(comm, folder):
    square = mesh.create_unit_square(comm, 4, 4)
    kept = mesh.locate_entities(square, 2, lambda x: x[:2].sum(axis=0) < 0.6)
    space = fem.functionspace(mesh.create_submesh(square, 2, kept)[0], ("P", 1))
    field = field_of(space, lambda x: x[0] - x[1])
    ib.export(folder / "a.nc", field, resolution=0.07, rotation=10)
    assert_allclose(whole(ib.from_grid(space, folder / "a.nc", outside="nearest")), whole(field), atol=1e-12)


@pytest.mark.thorough
def test_names_stay_text(folder, top):
    fields = dict.fromkeys(["x", "a/b <c> & ü", "a_b__c_____", "1"], top)
    for path in (folder / "a.tif", folder / "a.nc"):
        ib.export(path, fields)
        for name in fields:
            assert_is_plane(ib.from_grid(top.function_space, path, variable=name))


def test_a_failure_leaves_the_earlier_map(comm, folder, top, monkeypatch):
    path = geotiff(comm, folder / "a.tif")
    far = geotiff(comm, folder / "far.tif", transform=Affine.scale(0.001) @ NORTH_UP)
    before, write = path.read_bytes(), Path.write_bytes

    def fill_the_disk(file, content):
        write(file, content[:100])
        raise OSError(errno.ENOSPC, "No space left")

    monkeypatch.setattr(Path, "write_bytes", fill_the_disk)
    uneven = xr.DataArray(np.zeros((2, 3)), {"y": [SOUTH, SOUTH + 600], "x": WEST + np.array([0, 100, 900])})
    for options, cause in [
        ({}, "No space left"),
        ({"like": far}, "Is the grid in km"),
        ({"like": uneven}, "evenly spaced"),
        ({"like": far, "resolution": 1}, "leave out resolution"),
        ({"resolution": 0.01}, "over the limit"),
        ({"resolution": -1}, "must be a positive number"),
        ({"z": 1}, "has no z"),
    ]:
        with pytest.raises(ib.InputError, match=cause):
            ib.export(path, top, **options)
    monkeypatch.setitem(sys.modules, "rasterio", None)
    with pytest.raises(ib.InputError, match="pip install rasterio"):
        ib.export(path, top)
    assert path.read_bytes() == before and sorted(folder.iterdir()) == [path, far]
