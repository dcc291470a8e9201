"""Tables that are in memory: DataFrames, xarray's datasets, dicts of arrays, and arrays."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from infdim_bayes.core.likelihoods.censored import Censored
from infdim_bayes.errors import InputError
from infdim_bayes.io.observations.cells import NUMERIC, Column, Grid, as_cell, has_numbers
from infdim_bayes.io.observations.entries.limits import may_qualify
from infdim_bayes.io.observations.layout import HEADER_LINES, without_descriptions
from infdim_bayes.io.observations.text_table import MAX_LINES
from infdim_bayes.io.observations.wanted import Wanted, WantedByName, spellings
from infdim_bayes.runtime.checks import real_array, without_limits
from infdim_bayes.runtime.decoding import DATES_ADVICE, is_date


def grid_in_memory(given: Any, wanted: Wanted, argument: str) -> Grid:
    """Return the columns of what the user gave as this `argument`. Rows are known by their position, from 0."""
    try:
        frame = _as_frame(given, wanted.numeric_names)
    except InputError:
        raise
    except (TypeError, ValueError) as error:
        raise InputError(
            f"{argument} must be a file, a DataFrame, a dict of arrays of one length, or an array: {error}"
        ) from None
    if len(frame) > MAX_LINES:
        raise InputError(f"the table is too large: it has more than the limit of {MAX_LINES:,} rows")
    if frame.index.names == [None] and frame.index.dtype.kind in "mMO":  # dates or names, which a join needs
        frame = frame.rename_axis("" if isinstance(wanted, WantedByName) or argument == "places" else None)
    frame = frame.reset_index([name for name in frame.index.names if name is not None and name not in frame])
    names = [str(name).strip() for name in frame.columns]
    positions = wanted.positions(names, "the table")
    rows = np.flatnonzero(frame.notna().any(axis=1))
    columns = {position: frame.iloc[rows, position] for position in range(len(names))}
    cells: dict[int, Column] = {}
    for key, position in positions.items():
        column = columns[position]
        if column.dtype == np.float64:
            without_limits(f"column {names[position]!r}", column.to_numpy())
        is_whole = getattr(column.dtype, "tz", None) or not positions.keys() & {"t+1", "clock", "zone"}
        if key == "t" and column.dtype.kind in "mM" and is_whole:
            cells[position] = pd.Index(column).rename(None)
        elif (
            key in NUMERIC
            and key != "t"
            and column.dtype.kind not in "fiu"
            and any(map(is_date, column.dropna()))
        ):
            raise InputError(f"column {names[position]!r}: {DATES_ADVICE}")
        else:
            cells.setdefault(position, _cells(column))
    spare = {i: columns[i] for i in columns.keys() - cells.keys() if columns[i].dtype.kind not in "mMc"}
    numeric = {i for i, column in spare.items() if has_numbers(_cells(column.dropna()[:HEADER_LINES]))}
    cells |= {
        i: _cells(each) for i, each in spare.items() if each.dtype.kind not in "fiu" or may_qualify(names[i])
    }
    grid = without_descriptions(Grid(names, {}, positions, cells, numeric, rows, "position"))
    return replace(grid, units=grid.units or _stated_units(given, frame))


def _stated_units(given: Any, frame: pd.DataFrame) -> dict[int, str]:
    """Return the attribute `units` of the variables of xarray or netCDF4 that the frame was made of, by position."""
    variables = given if isinstance(given, Mapping) else {}
    units: dict[int, str] = {}
    for position, name in enumerate(frame.columns):
        variable: Any = variables.get(name) if name in variables else None
        unit = variable.attrs.get("units") if hasattr(variable, "attrs") else getattr(variable, "units", None)
        units |= {position: unit} if isinstance(unit, str) else {}
    return units


def _cells(column: pd.Series) -> np.ndarray:
    entries = column.astype(object).where(column.notna(), None)
    return np.fromiter((as_cell(_as_text(entry)) for entry in entries), object, len(entries))


def _as_text(entry: Any) -> Any:
    """Return readings with limits as a file has them, and anything else as it is."""
    return entry.tolist() if isinstance(entry, Censored) else entry


def _as_frame(given: Any, wanted: set[str]) -> pd.DataFrame:
    """Make a DataFrame. pandas ignores the attributes of xarray's and netCDF4's variables, so those are decoded.

    Only the `wanted` ones are: the other columns are ignored, and so must not be a cause of errors.
    """

    def decoded(name: Any, column: Any) -> Any:
        return _decoded(f"column {name!r}", _as_text(column), bool(spellings([str(name)]) & wanted))

    if hasattr(given, "data_vars"):  # an xarray.Dataset
        columns = {name: (each.dims, decoded(name, each)) for name, each in given.variables.items()}
        return given.assign(columns).to_dataframe()
    if isinstance(given, Mapping):
        return pd.DataFrame({name: decoded(name, column) for name, column in given.items()})
    return pd.DataFrame(_decoded("the table", given, True))


def _decoded(name: str, column: Any, is_wanted: bool) -> Any:
    """Decode a variable of numbers. Names, dates and plain arrays stay as they are."""
    # netCDF4 and xarray are slow to import, so their variables are known by an attribute of each.
    if not hasattr(column, "ncattrs") and not hasattr(column, "dims"):
        return column
    is_numeric = np.dtype(column.dtype).kind in "fiu"
    return real_array(name, column) if is_wanted and is_numeric else np.asarray(column[...])
