"""Reading measurements from a text table, a workbook or a table in memory."""

import datetime
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from infdim_bayes.core.likelihoods.censored import Readings, split_limits, with_limits
from infdim_bayes.core.sensors import Points, Sensors, Units
from infdim_bayes.errors import InputError
from infdim_bayes.fem.geometry.crs import CRSLike, convert_places
from infdim_bayes.io.files import FilePath, reading
from infdim_bayes.io.observations.cells import Grid, Mask, Table, is_missing
from infdim_bayes.io.observations.entries.dates import DateOptions, dates_or_durations
from infdim_bayes.io.observations.entries.limits import checked_codes
from infdim_bayes.io.observations.in_memory import grid_in_memory
from infdim_bayes.io.observations.places import Places, as_table_of_places, places_in, readings_of
from infdim_bayes.io.observations.readings import NoData, rows_with_readings, selected_rows, units_of_readings
from infdim_bayes.io.observations.text_table import TextTable, read_text
from infdim_bayes.io.observations.wanted import Wanted, WantedByName, WantedPlaces, checked_columns, well_key
from infdim_bayes.io.observations.workbook import WORKBOOKS, find_sheet
from infdim_bayes.runtime.checks import Array, finite_array, real_array

MAX_BYTES = 2**28
"""The largest file that is read. Every rank reads it whole."""

type TableLike = FilePath | pd.DataFrame | Mapping[str, Any] | ArrayLike
"""Users give a table as a file, a DataFrame, a dict of arrays, or an array."""


@dataclass(frozen=True)
class Observations[S: Sensors]:
    """The rows of a table that have a reading, in the file's order.

    Attributes:
        sensors: Where, when and what each row measures. They carry dates and units to tables, plots and reports.
        values: The readings. They are `Censored` if any is a detection limit.
        std: The standard deviation of each reading's noise, or None if none was given.
        dropped: How many rows were left out because their reading is empty, or a mark for a missing value.
    """

    sensors: S
    values: Readings
    std: Array | None
    dropped: int

    @property
    def units(self) -> dict[str, str]:
        """Those that are known, by "x", "y", "z", "t" and "value". The last needs one unit for all readings."""
        of_values = set() if self.sensors.value_units is None else set(self.sensors.value_units)
        return self.sensors.units | ({"value": of_values.pop()} if len(of_values) == 1 else {})

    def __repr__(self) -> str:
        numbers, sides = split_limits("values", self.values)
        words = [
            f"{len(numbers)} values from {numbers.min():.6g} to {numbers.max():.6g} {self.units.get('value', '')}"
        ]
        words += [f"{np.count_nonzero(sides)} of them limits"] if sides.any() else []
        words += ["no std" if self.std is None else f"std from {self.std.min():.6g} to {self.std.max():.6g}"]
        return f"Observations({', '.join(map(str.strip, words))}, {self.dropped} dropped)"


def read_observations(
    path: TableLike,
    *,
    columns: Mapping[str, str | int | Sequence[str] | None] | None = None,
    std: ArrayLike | None = None,
    decimal: str | None = None,
    sheet: str | None = None,
    nodata: ArrayLike | Sequence[float | str] | None = None,
    places: TableLike | Points | None = None,
    where: Mapping[str, Any] | None = None,
    units: Units | None = None,
    qualifiers: Mapping[str, str] | None = None,
    dayfirst: bool | None = None,
    yearfirst: bool = False,
    timezone: str | datetime.tzinfo | None = None,
    crs: CRSLike | None = None,
    to_crs: CRSLike | None = None,
) -> Observations[Points]:
    """Read measurements from a table. Each rank that calls this reads it whole, without communicating.

    Args:
        path: A text file or an .xlsx workbook of up to 256 MiB, a DataFrame, a dict of arrays, or an array. It
            has the columns x and value, and any of y, z, t, component, source, part, std and name. The column t may
            hold dates or durations, and value may hold limits such as "<0.01".
        columns: The table's names for those, such as `{"x": "x_km"}`, or the numbers of an array's columns. A list
            for t joins columns, such as a date and a time. "qualifier", "limit" and "unit" name the columns that
            say so much of each reading. None for a name ignores that column.
        std: Supplies or replaces the column std: one number, or one for each row.
        decimal: The decimal mark, "." or ",", for a file whose numbers do not show it.
        sheet: Which to read, where several of a workbook have the columns.
        nodata: One or more numbers or words that stand for a missing reading. Customary marks such as -9999 do so
            too if they lie far from the other values, unless this is an empty list.
        places: A table of the wells' names and coordinates, or a dict from the ones to the others. The readings
            then have either a column of names, or a row for each time and a column for each well.
        where: Keeps only the rows that have this entry, or one of a list, in each column that it names.
        units: Supplies or replaces the units of "x", "y", "z", "t" and "value". No reading is converted. With
            such as "days since 1899-12-30" for t, as for a spreadsheet's serial numbers, its numbers become dates.
        qualifiers: What the table's own codes say of a reading, such as `{"K": "<", "L": ">", "U": "="}`.
        dayfirst: Whether 01/02/2021 is the first of February, for a column whose dates do not show it.
        yearfirst: Whether 21/02/01 is the first of February 2021.
        timezone: That of the dates which have no offset from UTC, such as "Europe/Berlin" or "-05:00". All dates
            are then shown in it.
        crs: The coordinate system of the places, such as "EPSG:4326", if they are to be converted.
        to_crs: The system that they are converted to, or a domain, mesh or function space that has one.

    Returns:
        The sensors, the readings and their noise, for the rows that have a reading.

    Raises:
        InputError: Naming the file, the row and the column of what cannot be read, or can be read in several ways.
    """
    renamed = checked_columns(columns) | ({} if std is None else {"std": None})
    if decimal not in (None, ".", ","):
        raise InputError(f'decimal must be "." or ",", not {decimal!r}')
    for name, given in (("where", where), ("units", units)):
        if not isinstance(given, Mapping | None):
            raise InputError(f"{name} must be a dict, by the names of columns, not {given!r}")
    gaps, codes = NoData.checked(nodata), checked_codes(qualifiers)
    date_options = DateOptions.checked(dayfirst, yearfirst, timezone)
    where, units = {str(name): entries for name, entries in (where or {}).items()}, dict(units or {})
    wells = None if places is None else _read_places(places, renamed, decimal, gaps)
    wanted = Wanted(renamed, list(where))
    if wells is not None:
        renamed = {key: name for key, name in renamed.items() if key not in ("x", "y", "z")}
        wanted = WantedByName(renamed, list(where), frozenset(map(well_key, wells.names)) - {""}, wells.label)

    with _opened(path, "path", wanted, sheet, decimal) as (grid, origin):
        whole = readings_of(grid, wanted, wells, codes)
        chosen = selected_rows(whole, where)
        kept = rows_with_readings(whole, chosen, gaps, codes, decimal)
        table, mark = kept.table, kept.decimal_mark
        if "std" in table.cells and kept.sides.any():
            _require_std_at_limits(table.select(kept.sides != 0))
        words = {key: table.texts(key, decimal or ".") for key in ("name", "part") if key in table.cells}
        data = {key: gaps.complete(table, key, mark) for key in ("x", "y", "z", "std") if key in table.cells}
        data |= {
            key: table.numbers(key, mark) for key in ("value", "component", "source") if key in table.cells
        }
        if "t" in table.cells:
            times = dates_or_durations(whole, kept.mask, date_options)
            data["t"] = gaps.complete(table, "t", mark) if times is None else times
        if "part" in words:
            table.require("part", words["part"] != "", "")
        name_row = partial(_name_row, table.unit, origin, table.lines)
        if wells is None:
            points = np.column_stack([data[axis] for axis in "xyz" if axis in data])
        else:
            points = wells.points_of(table, words.get("name"))
        stated: dict[str, Any] = {key: table.units[key] for key in "xyzt" if key in table.units}
        stated |= {} if wells is None else wells.units
        if "value" not in units:
            stated["value"] = units_of_readings(table, has_named_column="unit" in renamed)
        if crs is not None or to_crs is not None:
            points = convert_places(points, crs, to_crs, name_row)
            stated |= {"x": "", "y": ""}
        sensors = Points(
            points,
            times=data.get("t"),
            components=data.get("component"),
            sources=data.get("source"),
            names=words.get("name"),
            part=words.get("part"),  # type: ignore[arg-type]
            units=stated | units,
            name_row=name_row,
        )
        noise = data.get("std") if std is None else _given_std(std, kept.mask)
    return Observations(
        sensors, with_limits(data["value"], kept.sides), noise, int(np.sum(chosen & ~kept.mask))
    )


@contextmanager
def _opened(
    source: TableLike, argument: str, wanted: Wanted, sheet: str | None, decimal: str | None
) -> Iterator[tuple[Grid, str]]:
    """Give a table's columns and what messages call it, and say in the errors of the body where it is from."""
    if not isinstance(source, str | os.PathLike):
        with _introduced("" if argument == "path" else f"{argument}, "):
            yield (
                grid_in_memory(source, wanted, argument),
                "the table" if argument == "path" else "the table of places",
            )
        return
    with reading(source, MAX_BYTES) as file:
        if file.suffix.lower() not in WORKBOOKS:
            yield TextTable(read_text(file)).read(wanted), file.name
            return
        name, table = find_sheet(file, sheet, wanted, decimal or ".")
        with _introduced(f"sheet {name!r}, "):
            yield table.read(wanted), f"the sheet {name!r} of {file.name}"


@contextmanager
def _introduced(words: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{words}{error}") from None


def _read_places(
    source: TableLike | Points, renamed: Mapping[str, str | None], decimal: str | None, nodata: NoData
) -> Places:
    wanted = WantedPlaces({key: renamed[key] for key in "xyz" if key in renamed}, label=renamed.get("name"))
    with _opened(as_table_of_places(source, wanted), "places", wanted, None, decimal) as (grid, origin):
        return places_in(grid, origin, decimal, nodata)


def _require_std_at_limits(limits: Table) -> None:
    for row, cell in enumerate(limits.cells["std"]):
        if is_missing(cell):
            raise InputError(
                f"{limits.place('std', row)}: a detection limit needs the std of the noise too, which says how "
                "sharp it is; enter that of a reading near the limit, or pass std="
            )


def _name_row(unit: str, origin: str, lines: NDArray[np.int64], row: int) -> str:
    return f"row {row} ({unit} {lines[row]} of {origin})"


def _given_std(std: ArrayLike, keep: Mask) -> Array:
    """Return `std` for the rows that are kept. It may be given for those, or for all rows of the table."""
    given, rows = real_array("std", std), int(keep.sum())
    noise = finite_array("std", given[keep] if given.shape == (len(keep),) else given)
    if noise.shape not in ((), (rows,)):
        raise InputError(f"std has shape {noise.shape}, but there are {rows} readings")
    if (noise <= 0).any():
        raise InputError(f"std must be positive, not {noise.min():g}")
    return finite_array("std", np.broadcast_to(noise, rows))
