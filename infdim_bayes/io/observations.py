"""Reading measurements from a text table."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..errors import Array, InputError, finite_array
from ..fem.sensors import Points
from .files import FilePath, reading
from .tables import Header, find_header, read_columns, read_text

MAX_BYTES = 2**28
COLUMNS = ("x", "y", "z", "t", "component", "source", "value", "std")

_NO_READING = {"", "na", "n/a", "#n/a", "nan", "-nan", "null", "none"}
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([,.'\s])\d{3}(\1\d{3})*(?!\1)[.,]\d+")
_MARK = re.compile(r"([.,])\d+([eEdD][+-]?\d+)?$")
_THOUSANDS = re.compile(r"[+\N{MINUS SIGN}-]?[1-9]\d{0,2}([.,]\d{3})+")
_SPELLINGS = str.maketrans("\N{MINUS SIGN}dD", "-ee")


@dataclass(frozen=True)
class Observations:
    """The rows of a table that have a reading, in the file's order.

    Attributes:
        sensors: Where, when and what each row measures.
        values: The readings.
        std: The standard deviation of each reading's noise, or None if none was given.
        dropped: How many rows were left out because their reading is empty.
    """

    sensors: Any  # Points, unless they were given
    values: Array
    std: Array | None
    dropped: int


@dataclass(frozen=True)
class _Table:
    """The cells and the name in the file of each of `COLUMNS` that is in use, and each row's line."""

    cells: dict[str, list[str]]
    names: dict[str, str]
    lines: NDArray[np.int64]

    def select(self, keep: list[bool]) -> "_Table":
        cells = {key: list(compress(column, keep)) for key, column in self.cells.items()}
        return _Table(cells, self.names, self.lines[keep])

    def error(self, key: str, row: int, cause: str) -> InputError:
        cell = self.cells[key][row]
        what = f"{cell[:40]!r} {cause}" if cell else "the entry is missing"
        return InputError(f"line {self.lines[row]}, column {self.names[key]!r}: {what}")


def read_observations(
    path: FilePath,
    *,
    columns: Mapping[str, str | None] | None = None,
    std: ArrayLike | None = None,
    decimal: str | None = None,
) -> Observations:
    """Read a text table of up to 256 MiB. Each rank that calls this reads the file, without communicating.

    Args:
        path: A table with the columns x and value, and any of y, z, t, component, source and std.
        columns: The file's names for those, such as `{"x": "x_km"}`. None for a name ignores that column.
        std: Supplies or replaces the column std: one number, or one for each row.
        decimal: The decimal mark, "." or ",", for a file whose numbers do not show it.

    Raises:
        InputError: Naming the file, the line and the column of what cannot be read.
    """
    renamed = _checked_columns(columns) | ({} if std is None else {"std": None})
    if decimal not in (None, ".", ","):
        raise InputError(f'decimal must be "." or ",", not {decimal!r}')
    with reading(path, MAX_BYTES) as file:
        table, header = _read_table(read_text(file), renamed)
        keep = [cell.lower() not in _NO_READING for cell in table.cells["value"]]
        if not any(keep):
            raise InputError(f"there are no readings below the header in line {header.line}")
        table = table.select(keep)
        mark = decimal or _decimal_mark(table, header.delimiter)
        data = {key: _numbers(table, key, mark) for key in table.cells}
        noise = data.get("std") if std is None else _given_std(std, keep)
    sensors = Points(
        np.column_stack([data[key] for key in "xyz" if key in data]),
        times=data.get("t"),
        components=data.get("component"),
        sources=data.get("source"),
        name_row=partial(_name_row, file.name, table.lines),
    )
    return Observations(sensors, data["value"], noise, keep.count(False))


def _name_row(name: str, lines: NDArray[np.int64], row: int) -> str:
    return f"row {row} (line {lines[row]} of {name})"


def _checked_columns(columns: Mapping[str, str | None] | None) -> dict[str, str | None]:
    if not isinstance(columns, Mapping | None):
        raise InputError(f'columns must be a dict such as {{"x": "x_km"}}, not {columns!r}')
    for key, name in (columns or {}).items():
        if key not in COLUMNS:
            raise InputError(f"columns has the key {key!r}, but its keys must be among {', '.join(COLUMNS)}")
        if not isinstance(name, str) and (name is not None or key in ("x", "value")):
            raise InputError(f"columns[{key!r}] must be the name of a column, not {name!r}")
    return dict(columns or {})


def _given_std(std: ArrayLike, keep: list[bool]) -> Array:
    given, rows = np.asarray(std, dtype=object), keep.count(True)
    noise = finite_array("std", given[keep].tolist() if given.shape == (len(keep),) else std)
    if noise.shape not in ((), (rows,)):
        raise InputError(f"std has shape {noise.shape}, but there are {rows} readings")
    if (noise <= 0).any():
        raise InputError(f"std must be positive, not {noise.min():g}")
    return finite_array("std", np.broadcast_to(noise, rows))


def _read_table(text: str, renamed: dict[str, str | None]) -> tuple[_Table, Header]:
    wanted = {key: name for key in COLUMNS if (name := renamed.get(key, key)) is not None}
    header = find_header(text, required=[wanted["x"], wanted["value"]], known=wanted.values())
    positions = _positions(header, renamed)
    cells, lines = read_columns(text, header, positions)
    names = {key: header.names[position] for key, position in positions.items()}
    return _Table(cells, names, np.array(lines, np.int64)), header


def _positions(header: Header, renamed: dict[str, str | None]) -> dict[str, int]:
    """Where each column is. Those that the caller names are taken first, by exact spelling if possible."""
    positions: dict[str, int] = {}
    for key in sorted(COLUMNS, key=lambda key: key not in renamed):
        if (name := renamed.get(key, key)) is None:
            continue
        free = [(i, found) for i, found in enumerate(header.names) if i not in positions.values()]
        exact = [i for i, found in free if key in renamed and found == name]
        matches = exact or [i for i, found in free if found.casefold() == name.strip().casefold()]
        if len(matches) > 1:
            raise InputError(f"line {header.line}: the column {name!r} appears {len(matches)} times")
        if matches:
            positions[key] = matches[0]
    required = [
        "x",
        "value",
        *(key for key in renamed if renamed[key] is not None),
        *["y"] * ("z" in positions),
    ]
    if missing := [key for key in required if key not in positions]:
        raise InputError(
            f"line {header.line}: there is no column {renamed.get(missing[0]) or missing[0]!r} among "
            f'{str(header.names)[:300]}; name yours with columns={{"{missing[0]}": "..."}}'
        )
    return positions


def _decimal_mark(table: _Table, delimiter: str) -> str:
    """The mark of the first number that has one which cannot be a thousands separator."""
    doubt = None
    for row, cells in enumerate(zip(*table.cells.values(), strict=True)):
        for key, cell in zip(table.cells, cells, strict=True):
            if cell.isdigit() or not (mark := _MARK.search(cell)):
                continue
            if not _THOUSANDS.fullmatch(cell) or (mark[1] == "." and delimiter != ";"):
                return mark[1]
            doubt = doubt or (key, row)
    if doubt:
        raise table.error(*doubt, 'is ambiguous: if its mark is the decimal mark, pass decimal="," or "."')
    return "."


def _number(cell: str, mark: str) -> float:
    """The number that `cell` spells with the decimal mark `mark`, or NaN."""
    other = "," if mark == "." else "."
    if other not in cell and "_" not in cell:
        try:
            return float(cell.replace(",", "."))
        except ValueError:
            pass
    plain = cell.translate(_SPELLINGS)
    if grouped := _GROUPED.fullmatch(plain):
        plain = plain.replace(grouped[1], "")
    return _number(plain, mark) if plain != cell else math.nan


def _numbers(table: _Table, key: str, mark: str) -> Array:
    values = np.array([_number(cell, mark) for cell in table.cells[key]])
    if not np.isfinite(values).all():
        row = int(np.isfinite(values).argmin())
        if math.isfinite(_number(table.cells[key][row], "," if mark == "." else ".")):
            raise table.error(key, row, f"is ambiguous: the decimal mark here is {mark!r}; use no other mark")
        raise table.error(key, row, "is not a finite number")
    if key == "std" and (values <= 0).any():
        raise table.error(key, int((values <= 0).argmax()), "is not positive")
    if key in ("component", "source") and (bad := (values < 0) | (values >= 2**31) | (values % 1 != 0)).any():
        raise table.error(key, int(bad.argmax()), "is not a whole number from 0")
    values.flags.writeable = False
    return values
