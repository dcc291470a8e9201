"""Rasters as other programs write them, read onto a mesh."""

import re

import netCDF4
import numpy as np
import pyproj
import pytest
import rasterio
import xarray as xr
from basix.ufl import element, mixed_element
from dolfinx import fem, mesh
from helpers import nodes, whole
from hypothesis import given
from hypothesis import strategies as st
from mpi4py import MPI
from numpy.testing import assert_allclose
from rasterio import Affine
from rasters import NORTH_UP, ROTATED, SOUTH, UTM, WEST, assert_is_plane, centres, geotiff, plane, site
from scipy.interpolate import RegularGridInterpolator
from scipy.ndimage import distance_transform_edt

import infdim_bayes as ib
from infdim_bayes.io.rasters import cells
from infdim_bayes.runtime.collectives import on_root

X, Y = centres(NORTH_UP)
PLANE = plane(X, Y)
TO_UTM = pyproj.Transformer.from_crs(4326, UTM, always_xy=True).transform
DEGREES = Affine(0.001, 0, 8.995, 0, -0.001, 48.763)
VRT = '<VRTDataset rasterXSize="2" rasterYSize="2"><VRTRasterBand dataType="Byte" band="1"/></VRTDataset>'


@pytest.fixture(scope="module")
def space(comm):
    return site(comm)


@pytest.fixture(scope="module")
def placed(comm):
    return ib.set_crs(site(comm), UTM)


def netcdf(comm, path, data, **options):
    on_root(comm, lambda: data.to_netcdf(path, **options))
    return path


def refused(cause, *arguments, **options):
    with pytest.raises(ib.InputError, match=cause):
        ib.from_grid(*arguments, **options)


@pytest.mark.split
@pytest.mark.parametrize("transform", [NORTH_UP, ROTATED, NORTH_UP @ Affine(1, 0, 0, 0, -1, 16)])
def test_a_geotiff_is_read_at_its_place(comm, folder, space, transform):
    path = geotiff(comm, folder / "top.tif", transform=transform, crs=UTM)
    assert_is_plane(ib.from_grid(space, path))
    with rasterio.open(path) as dataset:
        assert_is_plane(ib.from_grid(space, dataset))
        assert not dataset.closed
    refused("is closed", space, dataset)


def test_a_tie_point_may_be_a_centre(comm, folder, space):
    path = geotiff(comm, folder / "a.tif", then=lambda file: file.update_tags(AREA_OR_POINT="Point"), crs=UTM)
    assert np.array([X[0, 0], Y[0, 0]]).tobytes() in path.read_bytes()
    assert_is_plane(ib.from_grid(space, path))


def test_packed_integers_and_every_kind_of_gap(comm, folder, space):
    is_gap, stored = X > WEST + 700, np.rint((PLANE - 10) / 0.25).astype("u1")

    def packed(dataset):
        dataset.scales, dataset.offsets = [0.25] * dataset.count, [10] * dataset.count

    def masked(dataset):
        packed(dataset)
        dataset.write_mask(~is_gap)

    x, y, _ = nodes(space).T
    for path in [
        geotiff(comm, folder / "a.tif", np.where(is_gap, 7, stored), then=packed, nodata=7),
        geotiff(comm, folder / "b.tif", stored, then=masked),
        geotiff(comm, folder / "c.tif", [stored, np.uint8(255) * ~is_gap], then=packed, alpha="yes"),
        geotiff(comm, folder / "d.tif", np.where(is_gap, -9999, PLANE).astype("f4")),
        geotiff(comm, folder / "e.tif", np.where(is_gap, np.nan, PLANE), nodata=np.nan),
    ]:
        assert_allclose(
            whole(ib.from_grid(space, path, outside=-1)), np.where(x > WEST + 700, -1, plane(x, y))
        )
        assert_allclose(whole(ib.from_grid(space, path, outside="nearest")), plane(x.clip(max=WEST + 675), y))
        refused(rf"{path.name}: the node at .* is in a gap", space, path)


def test_bands_are_chosen_or_are_components(comm, folder, space):
    def named(dataset):
        dataset.descriptions = ["base", "top"]

    path = geotiff(comm, folder / "a.tif", [-PLANE, PLANE], then=named)
    for band in (2, "top"):
        assert_is_plane(ib.from_grid(space, path, band=band))
    refused("has the bands 'base', 'top'; choose with band=", space, path)
    refused("there is no band 0", space, path, band=0)
    cell, point = space.mesh.basix_cell(), [WEST + 310, SOUTH + 170]
    for kind in [("P", 2, (2,)), ("N2curl", 1), mixed_element([element("P", cell, k) for k in (1, 2)])]:
        field = ib.from_grid(fem.functionspace(space.mesh, kind), path, band=[2, 1])
        assert_allclose(ib.evaluate(field, point), [[plane(*point), -plane(*point)]])


@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
def test_an_image_needs_its_coordinates(comm, folder, space):
    path = geotiff(comm, folder / "a.tif", PLANE, transform=None)
    refused("has no georeference", space, path)
    assert_is_plane(ib.from_grid(space, path, x=X[0], y=(Y[0, 0], Y[-1, 0])))


def ascii_grid(values, corner, size, place="corner"):
    header = [*zip(["nrows", "ncols"], values.shape, strict=True)][::-1]
    header += [
        (f"xll{place}", corner[0]),
        (f"yll{place}", corner[1]),
        ("cellsize", size),
        ("NODATA_value", -1),
    ]
    return "".join(" ".join(map(str, row)) + "\n" for row in [*header, *values.tolist()])


ASCII = ascii_grid(PLANE + 1e-7, (WEST - 100, SOUTH - 100), 50)
SPELLINGS = {
    "corner": ASCII,
    "centre": ascii_grid(PLANE + 1e-7, (WEST - 75, SOUTH - 75), 50, "center"),
    "windows": "\ufeff" + ASCII.upper().replace("\n", "\r\n"),
    "commas": ASCII.replace(".", ",").replace(" ", "\t"),
    "wrapped": "\n" + re.sub(r"(\d) ", "\\1\n", ASCII).rstrip(),
    "indented": "  " + ASCII.replace("\n", "\n  "),
    "blank lines": ASCII.replace("\n", "\n \n"),
    "not a number": ASCII.replace(ASCII.split()[12], "-NAN", 1),
    "wide": ASCII.encode("utf-16"),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_an_ascii_grid_keeps_its_digits(space, written, name):
    field = ib.from_grid(space, written(SPELLINGS[name], "top.txt"))
    assert_allclose(whole(field) - plane(*nodes(space).T[:2]), 1e-7, rtol=1e-3)


def test_every_spelling_of_nan_is_a_gap(comm, written):
    space = fem.functionspace(mesh.create_rectangle(comm, [[0.5, 0.5], [3.5, 1.5]], [3, 1]), ("P", 1))
    text = "ncols 4\nnrows 2\nxllcorner 0\nyllcorner 0\ncellsize 1\nNAN -nan Inf 4\n1 nan 2 3\n"
    assert_allclose(whole(ib.from_grid(space, written(text, "a.asc"), outside=7)), [1, 7, 2, 3, 7, 7, 7, 4])


def test_a_damaged_file_is_refused(comm, folder, space, written):
    first = ASCII.splitlines()[6].split()[0]
    data = xr.DataArray(PLANE, {"y": Y[:, 0], "x": X[0]})
    classic = netcdf(comm, folder / "a.nc", data, format="NETCDF3_CLASSIC")
    assert_is_plane(ib.from_grid(space, classic))
    for content, cause in [
        (ASCII.replace(first, "n/a", 1), "line 7 has 'n/a "),
        (ASCII.replace(first, "1,051.5", 1), "line 7 has '1,051.5"),
        (ASCII.replace(first, "1,051", 1), "both points and commas"),
        (ASCII.replace("ncols 24\nnrows 16", "ncols 16\nnrows 24"), "ncols and nrows swapped"),
        (ASCII.replace("yllcorner", "yllcenter"), "for both x and y"),
        (re.sub("xllcorner.*\n", "", ASCII), "one entry xllcorner or xllcenter"),
        (ASCII.replace(first, "", 1), "16 rows of 24 values, but 383 values follow"),
        (classic.read_bytes()[:-4], "damaged or truncated"),
        (netcdf(comm, folder / "b.nc", data).read_bytes()[:-100], "damaged or truncated"),
        (geotiff(comm, folder / "a.tif").read_bytes()[:-900], "damaged or truncated"),
        ("x,y,value\n1,2,3\n", "not a GeoTIFF, an ESRI ASCII grid or a NetCDF file"),
    ]:
        refused(cause, space, written(content, "bad"))
        comm.barrier()


@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
def test_only_local_files_of_these_formats_are_opened(comm, folder, space, written, monkeypatch):
    path = geotiff(comm, folder / "a.tif")
    with rasterio.open(written(VRT, "a.vrt")) as dataset:
        refused("has the driver VRT", space, dataset)
    for package, name in [(rasterio, "open"), (netCDF4, "Dataset")]:
        monkeypatch.setattr(package, name, lambda *_, **__: pytest.fail("it was opened"))
    for form in (f"file://{path}", f"[log]file://{path}", f"/vsigzip/{path}"):
        refused("is a URL or a virtual path", space, form)
    refused("this is a VRT", space, written(VRT, "b.tif"))
    written(VRT, "a.tif.msk")
    refused(r"a\.tif\.msk beside it is not a TIFF", space, path)


def test_a_netcdf_file_in_every_form(comm, folder, space):
    east = ("i", X[0], {"standard_name": "projection_x_coordinate", "bounds": "edges"})
    time = ("time", [3.0], {"units": "days since 2020-01-01"})
    data = xr.Dataset(
        {"top": (("i", "time", "j"), PLANE.T[:, None]), "edges": (("i", "two"), X[:2].T)},
        {"i": east, "j": ("j", Y[:, 0], {"axis": "Y"}), "time": time},
    )
    packing = {"dtype": "i2", "scale_factor": 0.25, "add_offset": 10.0, "_FillValue": -1}
    path = netcdf(comm, folder / "a.nc", data, encoding={"top": packing})
    with netCDF4.Dataset(path) as file:
        for source in (path, str(path), file, file["top"]):
            assert_is_plane(ib.from_grid(space, source))
        assert_is_plane(ib.from_grid(space, file["top"], x=file["i"], y=Y[:, 0]))
    for decodes in (True, False):
        with xr.open_dataset(path, decode_cf=decodes) as opened:
            for source in (opened, opened["top"]):
                assert_is_plane(ib.from_grid(space, source))


def test_variables_and_times_are_chosen(comm, folder, space):
    axes = {"a": Y[:, 0], "b": X[0]}
    data = xr.Dataset({"top": (("a", "b"), PLANE), "head": (("time", "a", "b"), [0 * X, PLANE, X])}, axes)
    path = netcdf(comm, folder / "a.nc", data.rename(a="northing", b="easting"), group="site")
    refused("choose with variable= among 'site/top', 'site/head'", space, path)
    refused(r"further dimensions \{'time': 3\}; pick one", space, path, variable="site/head")
    refused("there is no variable 'base'", space, path, variable="base")
    assert_is_plane(ib.from_grid(space, path, variable="site/head", band=2))
    refused("none are known for 'top'", space, data["top"])
    assert_is_plane(ib.from_grid(space, data, variable="top", x="b", y="a"))
    wells = xr.DataArray([1, 2], {"x": ("well", X[0, :2]), "y": ("well", Y[:2, 0])}, "well")
    refused("scattered points", space, wells)


def test_coordinates_with_two_axes(space):
    x, y = X + 30 * np.sin((Y - SOUTH) / 150), Y + 40 * np.cos((X - WEST) / 200)
    data = xr.DataArray(plane(x, y), {"xc": (("j", "i"), x), "yc": (("i", "j"), y.T)}, ("j", "i"))
    assert_is_plane(ib.from_grid(space, data))
    assert_is_plane(ib.from_grid(space, plane(x, y), x=x, y=y))
    refused("is beyond the grid", space, data[:, :12])
    mapping = ((), 0, {"GeoTransform": " ".join(map(str, ROTATED.to_gdal()))})
    turned = xr.DataArray(
        PLANE, {"y": Y[:, 0], "x": X[0], "crs": mapping}, ("y", "x"), attrs={"grid_mapping": "crs"}
    )
    refused("is rotated by its GeoTransform", space, turned)


def test_depths_go_down_in_a_solid(comm):
    solid = fem.functionspace(mesh.create_box(comm, [[0, 0, -2], [1, 1, 0]], [2, 2, 2]), ("P", 1))
    axes = {"lev": ("lev", [0, 0.5, 3], {"positive": "down"}), "y": [1, 0], "x": [0, 0.3, 1]}
    grid = xr.Dataset(coords=axes)
    data, (x, y, z) = grid.lev + 10 * grid.y + 100 * grid.x, nodes(solid).T
    assert_allclose(whole(ib.from_grid(solid, data)), 100 * x + 10 * y - z, atol=1e-12)
    assert_allclose(whole(ib.from_grid(solid, data, band=2)), 100 * x + 10 * y + 0.5)
    assert_allclose(whole(ib.from_grid(solid, data, z=data.lev - 2)), 100 * x + 10 * y + z + 2, atol=1e-12)


def test_longitudes_go_round(comm):
    space = fem.functionspace(mesh.create_rectangle(comm, [[-10, 40], [10, 50]], [8, 2]), ("P", 1))
    for longitudes in (np.arange(0.0, 360, 4), np.arange(344.0, 380, 4) % 360):
        data = xr.DataArray([(longitudes + 180) % 360] * 2, {"lat": [60, 30], "lon": longitudes})
        assert_allclose(whole(ib.from_grid(space, data)), nodes(space)[:, 0] + 180)
    x, y = np.meshgrid(longitudes, [60, 30])
    sheet = xr.DataArray(data.values, {"lon": (("j", "i"), x), "lat": (("j", "i"), y)}, ("j", "i"))
    assert_allclose(whole(ib.from_grid(space, sheet)), nodes(space)[:, 0] + 180)


@pytest.mark.thorough
def test_a_grid_in_another_system_is_converted(comm, folder, space, placed, written):
    longitude, latitude = centres(DEGREES)
    values, path = plane(*TO_UTM(longitude, latitude)), folder / "a.tif"
    written(pyproj.CRS(4326).to_wkt("WKT1_ESRI"), "a.prj")
    data = xr.DataArray(values, {"latitude": latitude[:, 0], "longitude": longitude[0]})
    text = written(ascii_grid(values, DEGREES @ (0, 16), 0.001), "a.asc")
    stated = data.rename(latitude="y", longitude="x").to_dataset(name="top").assign_attrs(crs="EPSG:4326")
    for source in (geotiff(comm, path, values, DEGREES, crs="EPSG:4326"), text, data, stated):
        refused("does not overlap.* set_crs", space, source, outside="nearest")
        assert_is_plane(ib.from_grid(placed, source), 1e-5)
        assert_is_plane(ib.from_grid(space, source, crs=UTM), 1e-5)
    assert_is_plane(ib.from_grid(placed, values, x=longitude[0], y=latitude[:, 0], crs=4326), 1e-5)
    refused("crs= is for one that states none", placed, path, crs=3857)
    written("a site grid", "a.prj")
    refused(r"a\.prj is not a known coordinate system", placed, text)
    assert_is_plane(ib.from_grid(placed, text, crs=4326), 1e-5)


def test_a_grid_mapping_in_kilometres(placed):
    mapping = {
        "grid_mapping_name": "transverse_mercator",
        "longitude_of_central_meridian": 9.0,
        "latitude_of_projection_origin": 0.0,
        "scale_factor_at_central_meridian": 0.9996,
        "false_easting": 300.0,
        "false_northing": 0.0,
    }
    axes = {"x": ("x", X[0] / 1000 - 200, {"units": "km"}), "y": ("y", Y[:, 0] / 1000, {"units": "km"})}
    data = xr.Dataset({"top": (("y", "x"), PLANE, {"grid_mapping": "tm"}), "tm": ((), 0, mapping)}, axes)
    assert_is_plane(ib.from_grid(placed, data), 1e-6)
    refused("the grid_mapping 'tm' is not with 'top'", placed, data["top"])


@pytest.mark.parametrize("outside", ["error", "nearest", 0.0])
def test_a_grid_that_misses_the_mesh_is_an_error(comm, space, outside):
    refused("Is the grid in km", space, PLANE, x=X[0] / 1000, y=Y[:, 0] / 1000, outside=outside)
    refused("does not overlap", space, PLANE, x=X[0] + 1100, y=Y[:, 0], outside=outside)  # it shares an edge
    local = fem.functionspace(mesh.create_rectangle(comm, [[0, 0], [5000, 3000]], [2, 2]), ("P", 1))
    refused("Is the grid in km", local, PLANE, x=(0, 5), y=(3, 0), order="yx", outside=outside)


def test_a_small_grid_near_the_origin(comm):
    local = fem.functionspace(mesh.create_rectangle(comm, [[0, 0], [5000, 3000]], [2, 2]), ("P", 1))
    refused("Is the grid in km", local, PLANE, x=(0, 2), y=(1, 0), order="yx", outside="nearest")
    refused("none of the nodes", local, PLANE, x=(900, 1200), y=(900, 1200), order="yx", outside=0)
    degrees = xr.DataArray(np.ones((2, 2)), {"lat": [0, 60], "lon": [0, 40]})
    plot = fem.functionspace(mesh.create_rectangle(comm, [[0, 0], [500, 300]], [2, 2]), ("P", 1))
    refused("set_crs", plot, degrees, outside="nearest")
    patch = xr.DataArray(np.ones((2, 2)), {axis: (axis, [0, 30], {"units": "m"}) for axis in "yx"})
    values = ib.evaluate(ib.from_grid(local, patch, outside=0), [[0, 0], [2500, 0]])
    np.testing.assert_allclose(values, [1, 0], atol=1e-12)


def test_a_rank_reads_only_around_its_nodes(comm, folder, space, monkeypatch):
    transform = NORTH_UP @ Affine.translation(-300, -200)
    values = plane(*centres(transform, (512, 512)))
    values[:, 320:] = np.nan
    path, windows = geotiff(comm, folder / "a.tif", values, transform, tiled=True), []

    class Watched(rasterio.io.DatasetReader):
        def read(self, band, window, masked):
            windows.append(window.width * window.height)
            return super().read(band, window=window, masked=masked)

    with Watched(rasterio.open(path).name) as dataset:
        ib.from_grid(space, dataset, outside=0)
    own = space.tabulate_dof_coordinates()[: space.dofmap.index_map.size_local]
    assert sum(windows) == np.prod(np.ptp(own[:, :2], axis=0) / 50 + 2).round()


@pytest.fixture(scope="module")
def alone():
    return fem.functionspace(mesh.create_unit_square(MPI.COMM_SELF, 7, 5), ("P", 1))


@pytest.mark.thorough
@given(st.integers(0, 2**32), st.integers(2, 12), st.integers(2, 12), st.sampled_from(["linear", "nearest"]))
def test_small_tiles_give_what_scipy_makes_of_the_whole(alone, seed, columns, rows, method):
    random = np.random.default_rng(seed)
    values = np.where(
        random.random((columns, rows)) < random.random(), np.nan, random.random((columns, rows))
    )
    values[tuple(random.integers(values.shape))] = 2
    axes = np.linspace(0, 1, columns), np.linspace(1, 0, rows)
    nearest = distance_transform_edt(np.isnan(values), [1 / (columns - 1), 1 / (rows - 1)], False, True)
    expected = RegularGridInterpolator(axes, values[*nearest], method)(nodes(alone)[:, :2].clip(0, 1))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cells, "TILE_CELLS", 8)
        field = ib.from_grid(
            alone, values, x=axes[0], y=axes[1], order="xy", method=method, outside="nearest"
        )
    assert_allclose(whole(field), expected)
