"""Readings whose places are in a table of their own: wide tables, and long ones that only name their wells."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from infdim_bayes.core.sensors import Points
from infdim_bayes.errors import InputError
from infdim_bayes.io.observations.cells import Column, Grid, Table, is_missing
from infdim_bayes.io.observations.entries.limits import Codes, may_qualify, owner_of, qualifier_marks
from infdim_bayes.io.observations.entries.units import split_unit
from infdim_bayes.io.observations.readings import NoData
from infdim_bayes.io.observations.wanted import Wanted, spellings, well_key
from infdim_bayes.runtime.checks import Array


@dataclass(frozen=True)
class Places:
    """These are the rows of a table of wells that have coordinates.

    Attributes:
        names: The wells' names, which are empty if the table has none.
        points: Their coordinates.
        units: Those of the coordinates, where the table states them.
        label: What the table calls its column of names.
        origin: What messages call the table.
    """

    names: np.ndarray
    points: Array
    units: dict[str, str]
    label: str | None
    origin: str

    def points_of(self, table: Table, names: np.ndarray | None) -> Array:
        """Return the place of each row of a table of readings, which has these names.

        Raises:
            InputError: If a name has no place or several, or there are no names to choose among several places.
        """
        if names is None or (len(self.points) == 1 and not self.names[0]):
            if len(self.points) > 1:
                raise InputError(
                    f"{self.origin} has several places, so the readings need a column of names; "
                    'name yours with columns={"name": "..."}'
                )
            return self.points.repeat(len(table.lines), axis=0)
        exact: dict[str, list[int]] = {}
        alike: dict[str, list[int]] = {}
        for index, name in enumerate(self.names):
            exact.setdefault(name, []).append(index)
            alike.setdefault(well_key(name), []).append(index)
        rows, distinct = pd.factorize(names)
        found = [exact.get(name) or alike.get(well_key(name), []) for name in distinct]
        counts = np.array([len({tuple(self.points[index]) for index in each}) for each in found])[rows]
        table.require("name", counts > 0, f"has no place in {self.origin}")
        table.require("name", counts == 1, f"has several places in {self.origin}")
        return self.points[[each[0] for each in found]][rows]


def as_table_of_places(given: Any, wanted: Wanted) -> Any:
    """Return `Points`, or a dict from names to coordinates, as a table, and anything else as it is."""
    if isinstance(given, Points):
        return given.table()
    if not isinstance(given, Mapping) or "x" in wanted.renamed or "x" in spellings(map(str, given)):
        return given
    shapes = {np.shape(each) for each in given.values()}
    if len(shapes) != 1 or shapes.pop() not in ((), (1,), (2,), (3,)):
        raise InputError(
            "places must have a column x, or else give 1, 2 or 3 coordinates for each name alike"
        )
    coordinates = zip(*map(np.atleast_1d, given.values()), strict=True)
    return {"name": list(given)} | dict(zip("xyz", coordinates, strict=False))


def table_of(grid: Grid) -> Table:
    """Return the columns that are in use, each with the unit that its name or a row of units states."""
    positions = grid.positions
    units = {
        key: grid.units.get(i) or split_unit(grid.names[i], key == "t")[1] for key, i in positions.items()
    }
    return Table(
        {key: grid.cells[position] for key, position in positions.items()},
        {key: grid.names[position] for key, position in positions.items()},
        {key: unit for key, unit in units.items() if unit},
        grid.lines,
        grid.unit,
        grid.delimiter,
    )


def readings_of(grid: Grid, wanted: Wanted, places: Places | None, codes: Codes) -> Table:
    """Return a table with a row for each reading, whose column "qualifier" has the marks of limits, if there are any.

    A wide table gives its readings row by row, with a column "name".
    """
    table, is_sought = table_of(grid), "qualifier" not in wanted.renamed
    wells = {key: position for key, position in grid.positions.items() if key.startswith("well ")}
    readings = list(wells.values()) or [grid.positions["value"]]
    marks = qualifier_marks(grid, readings, codes, is_sought)
    cells = {key: column for key, column in table.cells.items() if key != "qualifier" and key not in wells}
    if not wells or places is None:
        return replace(table, cells=cells | ({"qualifier": marks[readings[0]]} if marks else {}))
    if "name" not in wanted.selecting:
        _require_places(grid, readings, places)
    known = set(map(well_key, places.names))
    headings = [grid.names[position] for position in readings]
    names = [each if well_key(each) in known else split_unit(each)[0] for each in headings]
    units = [
        grid.units.get(position) or split_unit(heading)[1] * (name != heading)
        for position, heading, name in zip(readings, headings, names, strict=True)
    ]
    count, unmarked = len(grid.lines), np.full(len(grid.lines), "", object)
    columns: dict[str, Column] = {key: column.repeat(len(wells)) for key, column in cells.items()}
    columns["value"] = np.column_stack([grid.cells[position] for position in readings]).ravel()
    columns["name"] = np.tile(np.array(names, dtype=object), count)
    if any(units):
        columns["unit"] = np.tile(np.array(units, dtype=object), count)
    if marks:
        columns["qualifier"] = np.column_stack([marks.get(each, unmarked) for each in readings]).ravel()
    return replace(table, cells=columns, lines=grid.lines.repeat(len(wells)))


def _require_places(grid: Grid, readings: list[int], places: Places) -> None:
    """Refuse a wide table with a column of numbers that has no place, since its readings would be lost."""
    for position in sorted(grid.numeric):
        name = grid.names[position]
        is_counter = not name or name.startswith("Unnamed: ")
        if not is_counter and not may_qualify(name) and owner_of(grid, position, readings) not in readings:
            raise InputError(
                f"the column {name!r} has numbers, but no place in {places.origin}. If it has no readings, "
                'choose the columns that have with where={"name": [...]}'
            )


def places_in(grid: Grid, origin: str, decimal: str | None, nodata: NoData) -> Places:
    """Return the places in a table. Rows without coordinates are left out."""
    table = table_of(grid)
    axes = [axis for axis in "xyz" if axis in table.cells]
    table = table.select(
        ~np.any([list(map(is_missing, table.cells[axis])) for axis in axes[:2]], axis=0).astype(bool)
    )
    if not len(table.lines):
        raise InputError("there are no places with coordinates")
    mark = table.decimal_mark(if_ambiguous=decimal)
    columns = [nodata.complete(table, axis, mark) for axis in axes]
    names = (
        table.texts("name", decimal or ".")
        if "name" in table.cells
        else np.full(len(table.lines), "", object)
    )
    units = {axis: table.units[axis] for axis in axes if axis in table.units}
    return Places(names, np.column_stack(columns), units, table.names.get("name"), origin)
