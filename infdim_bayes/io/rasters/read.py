"""Values on a grid, such as a raster or a velocity model, as a field on a mesh."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Literal

import numpy as np
from dolfinx import fem
from mpi4py import MPI
from numpy.typing import ArrayLike

from infdim_bayes.errors import InputError
from infdim_bayes.fem.field_space import FieldSpace
from infdim_bayes.fem.geometry.crs import CRSLike, as_crs, crs_of, stored_crs
from infdim_bayes.fem.geometry.interpolation import value_size
from infdim_bayes.fem.geometry.locate import padded
from infdim_bayes.io.rasters.alignment import Alignment, span_text
from infdim_bayes.io.rasters.cells import CellReader
from infdim_bayes.io.rasters.grid import Request
from infdim_bayes.io.rasters.sources import GridSource, open_grid
from infdim_bayes.runtime.checks import Array, finite_array
from infdim_bayes.runtime.collectives import collective_errors


def from_grid(
    space: fem.FunctionSpace,
    values: GridSource,
    *,
    x: ArrayLike | str | None = None,
    y: ArrayLike | str | None = None,
    z: ArrayLike | str | None = None,
    order: str | None = None,
    variable: str | Sequence[str] | None = None,
    band: int | str | Sequence[int | str] | None = None,
    crs: CRSLike | None = None,
    method: Literal["linear", "nearest"] = "linear",
    nodata: ArrayLike | None = None,
    outside: Literal["error", "nearest"] | float = "error",
) -> fem.Function:
    """Interpolate a raster or another grid into `space`. All ranks call this together, with the same grid.

    Of a file, each rank reads only the cells around its own nodes. If the grid and the mesh have different
    coordinate systems, the nodes are converted, and the grid is not resampled.

    Args:
        space: The function space of the result.
        values: The path of a local GeoTIFF, ESRI ASCII or NetCDF file; a DataArray or Dataset of xarray; a Variable
            or Dataset of netCDF4; or an open dataset of rasterio. Or an array, with one axis for each coordinate
            that is given, and then the components of a vector.
        x: The rising or falling coordinates of the cells' centres along that axis, a tuple of the first and the
            last, or the name of a variable. They replace a file's own. With y, it may have two axes. The field is
            constant along an axis that has no coordinates.
        y: Likewise, along y.
        z: Likewise, along z.
        order: The axes of an array, such as "yx" for a raster. It is needed unless their lengths show it.
        variable: Which variable to read, where there are several. A list gives the components of a vector.
        band: Which band to read, by its name or its number from 1, or a list of them. A number also picks from a
            variable's one further dimension, such as time.
        crs: The coordinate system of the grid if it states none, and otherwise that of a mesh that has none.
        method: "linear" for multilinear interpolation, or "nearest" for the nearest value.
        nodata: One or more stored values that stand for a gap, as NaN and masked entries do. By default, those
            that the file or the attributes state. Customary marks such as -9999 are gaps too if they lie far from
            the other values, unless this is an empty list.
        outside: For nodes in a gap, or more than half a step beyond the grid: an error, the nearest value, or
            this number.

    Returns:
        The field, with the grid's value at each node.

    Raises:
        InputError: On every rank, if the grid cannot be read or placed; if it does not overlap the mesh, whatever
            `outside` is; or if a node has no value and `outside` is "error".
    """
    fields = FieldSpace(space)
    comm, dim = fields.comm, fields.mesh.geometry.dim
    with ExitStack() as stack:
        with collective_errors(comm):
            if method not in ("linear", "nearest"):
                raise InputError(f"method must be 'linear' or 'nearest', not {method!r}")
            if not (isinstance(outside, str) and outside in ("error", "nearest")):
                outside = float(finite_array("outside, unless it is 'error' or 'nearest',", outside))
            given = {name: axis for name, axis in zip("xyz", (x, y, z), strict=True) if axis is not None}
            _require_axes_of_mesh("".join(given), dim)
            choice = [
                one for each in (variable, band) if each is not None for one in np.array(each, object).flat
            ]
            converts = crs is not None or stored_crs(fields.mesh) is not None
            request = Request(value_size(space), given, order, choice, converts)
            grid = stack.enter_context(open_grid(values, request, nodata))
            _require_axes_of_mesh(grid.names, dim)
            alignment = Alignment(grid, crs_of(fields.mesh), None if crs is None else as_crs(crs))
        reader = CellReader(grid, nodata, comm)
        column = _unknowns(fields, lambda nodes: _values_at(nodes, alignment, reader, method, outside, comm))
    return fields.wrap(column, "f")


def _require_axes_of_mesh(names: str, dim: int) -> None:
    if max(names, default="x") > "xyz"[dim - 1]:
        raise InputError(
            f"give the grid's coordinates among {', '.join('xyz'[:dim])}, as the mesh has {dim}, not along "
            f"{max(names)}. Select one level of it, or name a section's axis, as in y='depth'"
        )


def _unknowns(fields: FieldSpace, values_at: Callable[[Array], Array]) -> Array:
    """Return the owned unknowns that interpolate a function, which all ranks call once and together."""
    if fields.is_nodal:
        nodes = padded(fields.owned_nodes())
        return np.broadcast_to(values_at(nodes), (len(nodes), value_size(fields.functions))).ravel()
    # DOLFINx shows the points of other elements only to a function that it calls, and that must not communicate.
    asked = [np.empty((0, 3))]

    def note(x: Array) -> Array:
        asked.append(x.T.copy())
        return np.zeros(x.shape[1])

    fields.unwrap(note, "the grid")
    answers = iter(np.split(values_at(np.vstack(asked)), np.cumsum([len(each) for each in asked]))[1:])
    return fields.unwrap(lambda x: next(answers).T, "the grid").array[:, 0]


def _values_at(
    nodes: Array, alignment: Alignment, reader: CellReader, method: str, outside: str | float, comm: MPI.Comm
) -> Array:
    """Return a row of components for each node. Beside a gap, the weights are shared among the values that exist."""
    grid, indices = alignment.grid, alignment.overlapping(nodes, comm)
    is_inside = grid.holds(indices)
    is_read = np.isfinite(indices).all(axis=1) if outside == "nearest" else is_inside
    stencils, weights = grid.stencils(indices[is_read], method)
    numbers, rows = np.unique(stencils, return_inverse=True)
    cells = grid.unravel(numbers)
    values = reader.values(cells)
    with collective_errors(comm):
        if outside == "nearest" and (is_gap := np.isnan(values[:, 0])).any():
            values[is_gap] = reader.nearest_values(cells[is_gap])
        weights *= np.isfinite(values[rows, 0])
        sums, totals = np.zeros((len(nodes), values.shape[1])), np.zeros(len(nodes))
        sums[is_read] = np.einsum("nk,nkc->nc", weights, np.nan_to_num(values)[rows])
        totals[is_read] = weights.sum(axis=1)
        is_missing = totals < 1e-9
        sums /= np.where(is_missing, 1.0, totals)[:, None]
        if not isinstance(outside, str):
            sums[is_missing] = outside
        elif is_missing.any():
            node = np.argmax(is_missing)
            place = ", ".join(f"{'xyz'[axis]} = {nodes[node, axis]:.10g}" for axis in sorted(grid.columns))
            beyond = f"beyond the grid, which has {span_text(grid.names, grid.span)}"
            raise InputError(
                f"the node at {place} is {'in a gap' if is_inside[node] else beyond}. "
                "Pass outside='nearest', or a number"
            )
    return sums
