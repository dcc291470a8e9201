"""Fields from grids, at points, in tables and in pictures."""

import numpy as np
import openpyxl
import pandas as pd
import pytest
import xarray
from dolfinx import fem, mesh
from helpers import nodes, whole
from hypothesis import given
from hypothesis import strategies as st
from linear import on_a_mesh, on_arrays, square
from mpi4py import MPI
from numpy.testing import assert_allclose
from scipy.stats import norm

import infdim_bayes as ib
from infdim_bayes.fem.evaluate import block_of
from infdim_bayes.io.plotting.slicing import patches
from infdim_bayes.io.results.export import write_table

X, Y = np.array([0, 0.1, 0.5, 1]), np.linspace(1, 0, 3)


def bilinear(x, y):
    return 1 + 2 * x + 3 * y + 4 * x * y


def field_of(space, function, name="f"):
    field = fem.Function(space, name=name)
    field.interpolate(function)
    return field


@pytest.mark.split
def test_a_grid_goes_onto_a_mesh(comm):
    space, raster = square(comm), bilinear(X, Y[:, None])
    fields = [
        ib.from_grid(space, raster, x=X, y=Y),
        ib.from_grid(space, raster.T, x=X, y=(1, 0)),
        ib.from_grid(space, bilinear(Y, Y[:, None]), x=(1, 0), y=(1, 0), order="yx"),
        ib.from_grid(space, xarray.DataArray(raster[None], {"band": [1], "y": Y, "x": X})),
    ]
    for field in fields:
        assert_allclose(whole(field), bilinear(*nodes(space).T[:2]))
    vectors = fem.functionspace(space.mesh, ("DG", 0, (2,)))
    layers = ib.from_grid(vectors, [[1, 2], [3, 4]], y=[0.25, 0.75], method="nearest")
    assert_allclose(ib.evaluate(layers, [[0.3, 0.1], [0.3, 0.9]]), [[1, 2], [3, 4]])


def test_gaps_and_ambiguous_grids(comm):
    space, x = square(comm), np.linspace(0, 1, 5)
    assert_allclose(
        ib.evaluate(ib.from_grid(space, [1, -9, 3], x=(0, 1), nodata=-9, outside=7), np.c_[x, x]),
        [1, 1, 7, 3, 3],
    )
    assert_allclose(whole(ib.from_grid(space, [np.nan, 2], x=(0, 0.1), outside="nearest")), 2)
    for values, options, cause in [
        ([1, np.nan, 3], {"x": (0, 1)}, r"x = 0\.5 is in a gap"),
        ([1, 2, 3], {"x": (0, 0.5)}, "beyond the grid, which has x from 0 to 0.5"),
        (np.eye(3), {"x": Y, "y": Y}, "does not show which axis is which"),
        (np.eye(3), {"x": X, "y": Y}, r"values has shape \(3, 3\), but x has shape \(4,\)"),
        ([1, 2, 3], {"x": [0, 1, 0.5]}, "all rise or all fall"),
        ([1, 2, 3], {"z": Y}, "among x, y"),
    ]:
        with pytest.raises(ib.InputError, match=cause):
            ib.from_grid(space, values, **options)


@pytest.mark.split
def test_fields_and_draws_at_points(comm):
    problem, points = on_a_mesh(comm), np.array([[0.25, 0.5], [1, 1]])
    vector = field_of(
        fem.functionspace(problem.prior.space.mesh, ("Lagrange", 2, (2,))), lambda x: x[:2] ** 2
    )
    assert_allclose(ib.evaluate(vector, points), points**2)
    assert_allclose(ib.evaluate({"u": vector.sub(1), "c": points}, [0.3, 0.4])["u"], [0.16])
    draws = problem.prior.sample(3, seed=0)
    assert_allclose(ib.evaluate(draws, problem.model.sensors), [problem.model(draw) for draw in draws])
    with pytest.raises(ib.InputError, match=r"row 1 .* is outside the mesh"):
        ib.evaluate(vector, [[0, 0], [1.1, 0]])


@pytest.mark.split
def test_a_result_as_a_table(comm, folder):
    problem = on_a_mesh(comm)
    (mean, covariance), result = problem.exact(), ib.laplace(problem.posterior(), tolerance=1e-9)
    ib.export(folder / "nodes.csv", result)
    table, std = pd.read_csv(folder / "nodes.csv"), np.sqrt(np.diag(covariance))
    assert list(table) == ["x", "y", "mean", "std", "lower", "upper"]
    expected = [*nodes(result.space.functions).T[:2], mean, std, *norm.interval(0.95, mean, std)]
    assert_allclose(table.to_numpy().T, expected, atol=1e-6)
    assert ib.tabulate(on_arrays().prior)["name"].tolist() == [f"m[{i}]" for i in range(5)]


def test_points_are_taken_by_the_names_of_their_columns(comm):
    field = field_of(square(comm), lambda x: x[0])
    frame = pd.DataFrame({"Y": [0.1], "value": [5.0], "Name": ["A"], "x": [0.9]})
    for points in (frame, frame.set_index("Name"), ib.read_observations(frame)):
        assert_allclose(ib.evaluate(field, points), [0.9])
        assert ib.tabulate(field, points).iloc[0, :3].tolist() == ["A", 0.9, 0.1]
    assert_allclose(ib.evaluate(field, pd.DataFrame([[0.9, 0.1]])), [0.9])
    with pytest.raises(ib.InputError, match=r"the columns \['y'\]"):
        ib.evaluate(field, frame.drop(columns="x"))


@pytest.mark.parametrize("attributes", [{"_FillValue": -9}, {"nodata": "-9"}, {"missing_value": [-8, -9]}])
def test_the_fill_value_of_a_data_array_is_a_gap(comm, attributes):
    space, grid = square(comm), xarray.DataArray([2, -9], {"x": [0, 1]}, attrs=attributes)
    assert_allclose(whole(ib.from_grid(space, grid, outside="nearest")), 2)
    assert_allclose(whole(ib.from_grid(space, grid, nodata=2, outside="nearest")), -9)


def test_names_stay_text_in_tables(comm, folder):
    field = field_of(square(comm), lambda x: -x[0], "=1+1")
    sensors = ib.Points([[0.5, 0.5], [0.25, 0]], names=["=1+1", "B 2"])
    for name in ("a.csv", "a.xlsx"):
        ib.export(folder / name, field, sensors)
    assert (folder / "a.csv").read_text().splitlines()[:2] == ["name,x,y,'=1+1", "'=1+1,0.5,0.5,-0.5"]
    sheet = openpyxl.load_workbook(folder / "a.xlsx").active
    assert [(sheet[place].value, sheet[place].data_type) for place in ("D1", "A2")] == [("=1+1", "s")] * 2
    assert_allclose(ib.read_observations(folder / "a.xlsx", columns={"value": "=1+1"}).values, [-0.5, -0.25])
    with pytest.raises(ib.InputError, match=r"written as \.csv"):
        ib.export(folder / "a.json", field)


def test_a_sheet_keeps_the_offset_of_a_date(tmp_path):
    write_table(
        tmp_path / "a.xlsx", pd.DataFrame({"t": pd.to_datetime(["2021-03-01 12:00+01:00", None]), "v": 1})
    )
    rows = list(openpyxl.load_workbook(tmp_path / "a.xlsx").active.values)
    assert rows[1:] == [("2021-03-01 12:00:00+01:00", 1), (None, 1)]


@given(st.text('=+-@ \t\n",;a1', max_size=8))
def test_no_cell_of_a_table_starts_a_formula(tmp_path_factory, name):
    path = tmp_path_factory.mktemp("table") / "a.csv"
    ib.export(path, ib.JointPrior({name: ib.Gaussian(5, 1)}))
    for delimiter in ",;\t":
        cells = path.read_text().replace("\n", delimiter).split(delimiter)
        assert not [cell for cell in cells if cell.strip(' "').startswith(("=", "+", "@", "-"))]


@pytest.mark.parametrize("cell", [mesh.CellType.tetrahedron, mesh.CellType.hexahedron])
def test_a_slice_covers_the_section_once(cell):
    space = fem.functionspace(mesh.create_unit_cube(MPI.COMM_SELF, 2, 3, 2, cell), ("Lagrange", 1))
    block = block_of(field_of(space, lambda x: x[0] + 2 * x[1] + 4 * x[2]))
    found = patches(block, block.space, [("z", None), ("y", 0.0), ("x", 1.0)])
    for (points, values, *_), slopes, level in zip(found, ([1, 2], [1, 4], [2, 4]), (2, 0, 1), strict=True):
        assert_allclose(np.abs(np.linalg.det(points[:, 1:] - points[:, :1])).sum() / 2, 1.0)
        assert_allclose(values[..., 0, 0], points @ slopes + level, atol=1e-8)


def titles(figure):
    return [title.split(":")[0] for axes in figure.axes if (title := axes.get_title())]


@pytest.mark.split
def test_the_kinds_of_plot(comm, folder):
    result = ib.laplace(on_a_mesh(comm).posterior())
    for kind, expected in [
        (None, ["Mean", "Standard deviation", "Spectrum", "Data fit"]),
        ("convergence", ["Convergence"]),
        ("residuals", ["Data fit", "Misfits by place"]),
    ]:
        figure = ib.plot(result, kind=kind)
        assert titles(figure) == expected if comm.rank == 0 else figure is None
    figure = ib.plot(result.mean, folder / "new" / "mean.pdf")
    assert (folder / "new" / "mean.pdf").read_bytes().startswith(b"%PDF")
    assert comm.rank or figure._repr_png_().startswith(b"\x89PNG")
    for options, cause in [
        ({"kind": "traces"}, "has no traces"),
        ({"path": folder / "a.doc"}, r"ends in \.png"),
    ]:
        with pytest.raises(ib.InputError, match=cause):
            ib.plot(result, **options)


def test_the_band_of_a_positive_field(comm):
    space = fem.functionspace(mesh.create_unit_interval(comm, 4), ("Lagrange", 1))
    if figure := ib.plot(ib.Positive(ib.MaternPrior(space, std=1.0, length=0.5))):
        heights = figure.axes[0].collections[0].get_paths()[0].vertices[:, 1]
        assert_allclose([heights.min(), heights.max()], np.exp(norm.interval(0.95)))


def test_slices_of_a_solid(comm):
    field = field_of(fem.functionspace(mesh.create_unit_cube(comm, 2, 2, 2), ("Lagrange", 1)), lambda x: x[2])
    figure = ib.plot(field, slices={"z": [0.1, 0.9], "x": 0.3})
    assert comm.rank or titles(figure) == ["f (z = 0.1)", "f (z = 0.9)", "f (x = 0.3)"]
    with pytest.raises(ib.InputError, match="misses the mesh"):
        ib.plot(field, slices={"z": 2})
