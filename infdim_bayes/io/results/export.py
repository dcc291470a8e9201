"""Fields and results as tables, and `export`, which writes those and maps."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from infdim_bayes.core.sensors import Points
from infdim_bayes.errors import InputError
from infdim_bayes.fem.evaluate import as_points, basis_values, values_at
from infdim_bayes.fem.field_space import FieldSpace
from infdim_bayes.fem.geometry.crs import CRSLike
from infdim_bayes.fem.geometry.interpolation import value_size
from infdim_bayes.fem.geometry.node_order import order_by_x_last
from infdim_bayes.fem.geometry.seams import has_images, owned_images
from infdim_bayes.inference.results import INTERVAL
from infdim_bayes.io.files import FilePath, expanded, writing
from infdim_bayes.io.maps.write import WRITERS, write_map
from infdim_bayes.io.presentation import AtPoints, Parts, Showable, evaluator_of, parts_of, showable
from infdim_bayes.io.rasters.sources import GridSource, require_local
from infdim_bayes.linalg.blocks import Block
from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.collectives import on_root

SEPARATORS = {".csv": ",", ".tsv": "\t", ".txt": "\t"}
MAX_SHEET_ROWS = 2**20 - 1
"""The rows of an Excel sheet, less the heading."""
_FORMULA = re.compile(r'(^|[,;\t])(?=[\s"]*[=+@-])')


def tabulate(result: Showable, points: Points | pd.DataFrame | ArrayLike | None = None) -> pd.DataFrame:
    """Return a result or fields as a table, on every rank. All ranks call this together.

    Args:
        result: Any result, a prior, a field, or a dict of fields.
        points: As for `evaluate`; their names are kept. By default, the nodes, with those of a periodic seam on
            both its sides. The std and the interval at a point are those of the field's value there.

    Returns:
        The coordinates, and then a field's values, or a result's `mean`, `std`, and `lower` and `upper` of the
        95 % interval; or, for `Materials`, each one's probability and the index of the most probable. A
        parameter without a field has a row for each of its numbers. A prediction, a check of the
        fit and a design give their own `table()`.

    Raises:
        InputError: If there is nothing to tabulate; or, for points between the nodes, if the result has only the
            nodes' own standard deviations.
    """
    shown = showable(result, "tabulate")
    parts = parts_of(shown)
    if not parts:
        if (own := shown.table()) is None:
            raise InputError(f"this {type(result).__name__} has no field and no parameter to tabulate")
        if points is not None:
            raise InputError(
                f"this {type(result).__name__} has rows of its own, and no field to take at points"
            )
        return own
    fields = {name: part for name, part in parts.items() if isinstance(_space(part), FieldSpace)}
    if not fields:
        return numbers_table(parts)
    first, *others = map(_space, fields.values())
    if points is not None:
        table = (sensors := as_points(points, first)).table().filter(["name", *"xyz"])
        values = [_at_points(evaluator_of(shown, name, part), part, sensors) for name, part in fields.items()]
    elif first.is_nodal and all(other == first for other in others):
        table, values = _at_nodes(first, [Block.join(list(part.values())) for part in fields.values()])
    else:
        raise InputError("these fields have no nodes in common; pass points, or one field at a time")
    is_interpolated = points is None and shown.distribution is not None and shown.distribution.is_interpolated
    columns = []
    for (name, part), statistics in zip(fields.items(), values, strict=True):
        for key, components in zip(part, statistics, strict=True):
            is_spread = key in ("std", *INTERVAL)
            label = f"interpolated {key}" if is_spread and is_interpolated else key
            columns += _columns(f"{name} {label}".strip(), components)
    return pd.concat([table, *columns], axis=1)


def _columns(name: str, components: Array) -> list[pd.Series]:
    """Return a column for each component. Those of a vector have their index after the name."""
    if components.shape[1] == 1:
        return [pd.Series(components[:, 0], name=name)]
    return [pd.Series(column, name=f"{name}[{index}]") for index, column in enumerate(components.T)]


def _space(part: dict[str, Block]) -> Any:
    return next(iter(part.values())).space


def _at_points(evaluate: AtPoints | None, part: dict[str, Block], sensors: Points) -> Array:
    """Return the part's columns with the shape (column, point, component), on every rank."""
    if evaluate is not None:
        space = _space(part)
        mine = evaluate(basis_values(space, sensors))
        values = np.hstack(space.comm.allgather(np.array(list(mine.values()))))
    else:
        values = values_at(Block.join(list(part.values())), sensors)
    return values.reshape(len(part), len(sensors), -1)


def _at_nodes(space: FieldSpace, blocks: list[Block]) -> tuple[pd.DataFrame, list[Array]]:
    """Return the nodes and the blocks' values there, sorted by place so that the ranks do not affect the order."""
    size, gather = value_size(space.functions), space.comm.allgather
    if has_images(space.functions):
        owned, places = owned_images(space.functions)
    else:
        owned, places = np.arange(space.local_size // size), space.owned_nodes()
    rows = (size * owned[:, None] + np.arange(size)).ravel()
    nodes = np.concatenate(gather(places[:, : space.mesh.geometry.dim]))
    nodes = nodes.round(13 - int(np.log10(np.abs(nodes).max(initial=1e-200)))) + 0.0  # 5e-18 is 0
    order = order_by_x_last(nodes, ties=np.concatenate(gather(space.labels[size * owned])))
    values = [
        np.concatenate(gather(block.array[rows])).T.reshape(block.width, -1, size)[:, order]
        for block in blocks
    ]
    return pd.DataFrame(dict(zip("xyz", nodes[order].T, strict=False))), values


def numbers_table(parts: Parts) -> pd.DataFrame:
    """Return a table with one row for each entry of the parts, which must be arrays."""
    tables = []
    for name, part in parts.items():
        labels = [f"{name or 'm'}{list(index) or ''}" for index in np.ndindex(_space(part).shape)]
        tables.append(
            pd.DataFrame({"name": labels} | {key: block.array[:, 0] for key, block in part.items()})
        )
    return pd.concat(tables, ignore_index=True)


def export(
    path: FilePath,
    result: Showable,
    points: Points | pd.DataFrame | ArrayLike | None = None,
    *,
    resolution: ArrayLike | None = None,
    rotation: float = 0.0,
    like: GridSource | None = None,
    crs: CRSLike | None = None,
    z: ArrayLike | None = None,
) -> None:
    """Write a result or fields as the table that `tabulate` gives, or as a map. All ranks call this together.

    A map has a band or a variable for each of the table's values, such as `mean` and `std`. They are those at the
    centres of its cells, and NaN outside the mesh.

    Args:
        path: A name that ends in .csv, .tsv or .xlsx for a table, in .tif for a GeoTIFF, or in .nc for NetCDF. An
            earlier file is replaced once the new one is complete.
        result: As for `tabulate`.
        points: For a table, as for `tabulate`.
        resolution: The size of a map's cells in the units of its system, or one size for each axis. By default, half
            that of the mesh's cells.
        rotation: The angle from east to the map's rows, in degrees and anticlockwise.
        like: A raster whose grid and coordinate system the map takes, in any form that `from_grid` reads.
        crs: The map's coordinate system, if not the mesh's. A mesh that has none is taken to be in it. With `like`,
            it is that of whichever of the two states none.
        z: The height at which a solid is cut, or several. By default, heights at the resolution.

    Raises:
        InputError: If `tabulate` does; if a map has no field, misses the mesh, or has over 2**27 values around it;
            or if the file cannot be written.
    """
    file = expanded(path)
    require_local(path)
    if file.suffix.lower() in WRITERS:
        if points is not None:
            raise InputError("points are for a table; give a map's grid by resolution= or like=")
        return write_map(file, showable(result, "export"), resolution, rotation, like, crs, z)
    if rotation or any(each is not None for each in (resolution, like, crs, z)):
        raise InputError(
            f"resolution, rotation, like, crs and z are for a .tif or a .nc, not for {file.name}"
        )
    table = tabulate(result, points)

    def write() -> None:
        with writing(path) as draft:
            write_table(draft, table)

    return on_root(showable(result, "export").comm, write)


def write_table(file: Path, table: pd.DataFrame) -> None:
    """Write a table in the format of the file's suffix, such that no spreadsheet takes a name for a formula."""
    suffix = file.suffix.lower()
    if suffix == ".xlsx":
        return _write_sheet(file, table)
    if suffix not in SEPARATORS:
        raise InputError(
            f"a table is written as .csv, .tsv or .xlsx, and a map as .tif or .nc, not as {file.name}"
        )
    safe = pd.concat(
        [
            column if column.dtype.kind in "iufb" else column.map(_without_formulas)
            for _, column in table.items()
        ],
        axis=1,
    )
    header = list(map(_without_formulas, table.columns))
    return safe.to_csv(file, sep=SEPARATORS[suffix], header=header, index=False)


def _without_formulas(cell: Any) -> Any:
    """Put an apostrophe before what starts a formula in a text, also after another locale's separator."""
    return _FORMULA.sub(r"\1'", " ".join(cell.splitlines())) if isinstance(cell, str) else cell


def _write_sheet(file: Path, table: pd.DataFrame) -> None:
    """Write a table as an Excel workbook, in which every text is a text cell."""
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE

    if len(table) > MAX_SHEET_ROWS:
        raise InputError(
            f"a sheet holds {MAX_SHEET_ROWS:,} rows, and the table has {len(table):,}; write a .csv"
        )
    book = Workbook(write_only=True)
    sheet = book.create_sheet()

    def text(value: str) -> Any:
        cell = WriteOnlyCell(sheet, ILLEGAL_CHARACTERS_RE.sub(" ", value))
        cell.data_type = "s"
        return cell

    def entry(value: Any) -> Any:
        if isinstance(value, pd.Timestamp) and value.tz:  # a workbook's own dates have no time zone
            return text(value.isoformat(" "))
        return text(value) if isinstance(value, str) else None if value is pd.NaT else value

    for row in [table.columns, *table.itertuples(index=False)]:
        sheet.append(list(map(entry, row)))
    book.save(file)
