"""Which rows of a table have a reading, and the numbers, limits and units of those."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from infdim_bayes.errors import InputError
from infdim_bayes.io.observations.cells import (
    Mask,
    Table,
    is_missing,
    is_number,
    parse_numbers,
    rows_with_words,
    spelling,
)
from infdim_bayes.io.observations.entries.limits import Codes, split_off_marks
from infdim_bayes.io.observations.entries.units import starts_with_unit
from infdim_bayes.io.observations.wanted import well_key
from infdim_bayes.runtime.checks import Array, real_array
from infdim_bayes.runtime.missing_values import is_conventional, stated_marks, unstated_marks


@dataclass(frozen=True)
class NoData:
    """These entries stand for a missing reading, by the user's word.

    Attributes:
        numbers: The marks. None leaves it to the customary ones, and none at all makes every number a reading.
        words: The texts, in lower case.
    """

    numbers: Array | None
    words: frozenset[str] = frozenset()

    @staticmethod
    def checked(nodata: Any) -> "NoData":
        """Return what the argument of that name says."""
        entries = list(nodata) if isinstance(nodata, list | tuple | set) else [nodata]
        is_word = [isinstance(each, str) and not is_number(each) for each in entries]
        words = frozenset(
            each.strip().casefold() for each, flag in zip(entries, is_word, strict=True) if flag
        )
        numbers = [each for each, flag in zip(entries, is_word, strict=True) if not flag]
        if nodata is None or (words and not numbers):
            return NoData(None, words)
        return NoData(real_array("nodata", numbers).ravel(), words)

    def among(self, table: Table, key: str, values: Array) -> Mask:
        """Return which of a column's values are marks. The user's own are looked for among the readings only."""
        stated = self.numbers
        is_stated = stated_marks(values, stated if stated is not None and key == "value" else np.empty(0))
        if stated is not None and not stated.size:
            return is_stated
        is_mark, is_doubtful = unstated_marks(np.where(is_stated, np.nan, values))
        if stated is None and is_doubtful.any():
            row = int(is_doubtful.argmax())
            remedy = f"pass nodata={values[row]:.10g}" if key == "value" else "remove the row"
            raise table.error(
                key, row, f"may be a mark for a missing value. If it is, {remedy}; if not, pass nodata=[]"
            )
        return is_stated | is_mark

    def is_no_limit(self, number: float) -> bool:
        """Return whether a number beside a qualifier is a mark, such as -9999, and not the limit itself."""
        if self.numbers is not None and (number in self.numbers or not self.numbers.size):
            return bool(self.numbers.size)
        return number < 0 and bool(is_conventional(np.array([number]))[0])

    def complete(self, table: Table, key: str, decimal_mark: str) -> Array:
        """Return the numbers of a column in which none may be missing, such as a coordinate."""
        values = table.numbers(key, decimal_mark)
        cause = (
            "is a mark for a missing value, in a row that is needed. If it is a true value, pass nodata=[]"
        )
        table.require(key, ~self.among(table, key, values), cause)
        return values


def selected_rows(table: Table, where: Mapping[str, Any]) -> Mask:
    """Return which rows have one of the entries that the user asks for, in each column that is named."""
    is_selected = np.ones(len(table.lines), bool)
    for name, given in where.items():
        column = table.cells.get(f"where {name}", table.cells.get(name))
        if column is None or isinstance(column, pd.Index):
            raise InputError(f"where names {name!r}, which is not a column of words or numbers")
        rows, cells = pd.factorize(column)
        found = [well_key(spelling(cell)) for cell in cells]
        entries = list(given) if np.ndim(given) or isinstance(given, set) else [given]
        keys = [well_key(spelling(each) if type(each) is float else str(each)) for each in entries]
        for entry, key in zip(entries, keys, strict=True):
            if key not in found:
                raise InputError(
                    f"no row has {entry!r} in the column {name!r}, which has {str(cells.tolist())[:300]}"
                )
        is_selected &= np.isin(found, keys)[rows]
    return is_selected


@dataclass(frozen=True)
class Kept:
    """These are the rows of a table that have a reading.

    Attributes:
        mask: Which rows of the whole table they are.
        table: Those rows. The column "value" has the bare number of each limit.
        sides: For each, -1 if the reading lies below that number, 1 if it lies above, and otherwise 0.
        decimal_mark: That of the table's numbers.
    """

    mask: Mask
    table: Table
    sides: NDArray[np.int8]
    decimal_mark: str


def rows_with_readings(table: Table, chosen: Mask, nodata: NoData, codes: Codes, decimal: str | None) -> Kept:
    """Return those of the `chosen` rows that have a reading or a limit, or raise `InputError` if there is none."""
    if nodata.words:
        chosen = chosen & np.array(
            [spelling(cell).casefold() not in nodata.words for cell in table.cells["value"]], bool
        )
    rows = np.flatnonzero(chosen)
    bare, sides = split_off_marks(table.select(chosen), codes, cache(nodata.is_no_limit))
    is_filled, worded = np.ones(len(rows), bool), rows_with_words(bare.cells["value"])
    is_filled[worded] = [not is_missing(cell) for cell in bare.cells["value"][worded]]
    bare, sides, rows = bare.select(is_filled), sides[is_filled], rows[is_filled]
    mark = decimal or bare.decimal_mark()
    numbers = parse_numbers(bare.cells["value"], mark)
    is_kept = ~nodata.among(bare, "value", np.where(sides, np.nan, numbers))
    if not is_kept.any():
        raise InputError(
            "there are no readings"
            + (f" in the column {name!r}" if (name := table.names.get("value")) else "")
        )
    mask = np.zeros(len(chosen), bool)
    mask[rows[is_kept]] = True
    return Kept(mask, bare.select(is_kept), sides[is_kept], mark)


def units_of_readings(table: Table, has_named_column: bool) -> str | np.ndarray:
    """Return the unit of all readings, or that of each. A column "unit" that has no unit, but rocks, is ignored.

    Raises:
        InputError: If readings of one component and part have several units, or their `std` has another.
    """
    whole = table.units.get("value", "")
    is_wide = "value" not in table.names
    if "unit" not in table.cells or not (
        has_named_column
        or is_wide
        or any(starts_with_unit(spelling(each)) for each in set(table.cells["unit"]))
    ):
        return _require_std_in(table, whole)
    units = pd.Series(table.texts("unit"), dtype=object).replace("", whole or None)
    kinds = [pd.factorize(table.cells[key])[0] for key in ("component", "part") if key in table.cells]
    firsts = units.groupby(kinds or np.zeros(len(units))).transform("first").fillna("")
    keys = {unit: _unit_key(unit) for unit in units.dropna().unique()}
    is_alike = units.isna() | (units.map(keys) == firsts.map(keys))
    if not is_alike.all():
        row = int(is_alike.argmin())
        raise InputError(
            f"{table.place('unit', row)}: this reading is in {units[row]!r}, but others are in {firsts[row]!r}, and "
            'none is converted. Choose rows with where={...}; or, to take all as they are, pass units={"value": ""}'
        )
    return _require_std_in(table, firsts[0]) if firsts.nunique() == 1 else firsts.to_numpy(object)


def _unit_key(unit: str) -> str:
    return re.sub("[µμ]", "u", re.sub(r"\s+as\s.*|\s", "", unit.lower()))


def _require_std_in(table: Table, unit: str) -> str:
    """Return the unit of the readings, unless the column std states another."""
    own = table.units.get("std", "")
    if starts_with_unit(own) and (starts_with_unit(unit) or own == "%") and _unit_key(own) != _unit_key(unit):
        raise InputError(
            f"the column {table.names['std']!r} is in {own!r}, but the readings are "
            f"{f'in {unit!r}' if unit else 'not'}; pass std= in the unit of the readings"
        )
    return unit
