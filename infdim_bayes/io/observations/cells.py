"""The cells of a table, and the numbers that they hold or spell."""

import math
import re
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from infdim_bayes.errors import InputError
from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.decoding import DATES_ADVICE

type Cell = str | float
"""Text, which is "" in an empty cell; or a number that a workbook or a DataFrame holds as one."""

type Column = np.ndarray | pd.Index
"""A column is an array of cells. The dates or durations of a DataFrame stay as they are."""

type Positions = dict[str, int]
"""This has the index in a row of each column that is in use, by the library's key for it, such as "x"."""

type Mask = NDArray[np.bool_]

BATCH = 2**14
"""So many cells are converted at once. They then fit the processor's cache, and the time grows linearly."""
UNDECODED = "\N{REPLACEMENT CHARACTER}"
NUMERIC = ("x", "y", "z", "t", "component", "source", "value", "std")
"""These are the keys of the columns of numbers."""

_NO_READING = {"", "na", "n/a", "#n/a", "nan", "-nan", "null", "none", "-", "--", "---", "*", "***"}
_NO_READING |= {
    "ice",
    "eqp",
    "ssn",
    "dis",
    "mnt",
    "rat",
    "bkw",
    "fld",
    "tst",
}  # the US Geological Survey's reasons for a gap
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([,.'\s])\d{3}(\1\d{3})*(?!\1)[.,]\d+")  # such as 1,234.5
_DECIMALS = re.compile(r"([.,])\d+([eEdD][+-]?\d+)?$")
_THOUSANDS = re.compile(r"[+\N{MINUS SIGN}-]?[1-9]\d{0,2}([.,]\d{3})+")  # such as 1,234, which is ambiguous
_DATE = re.compile(r"\d:\d\d|\d[-/.]\w+[-/.]\d|^\d{4}-\d\d$|\d ?(days?|hours?|min|minutes?|seconds?|[dhs])$")
_SPELLINGS = str.maketrans("\N{MINUS SIGN}dD", "-ee")  # the typographic minus, and Fortran's exponents


def as_cell(entry: Any) -> Cell:
    """Return an entry of a workbook or a DataFrame as a cell. All but numbers become text with single blanks."""
    if isinstance(entry, float | np.floating):
        return "" if math.isnan(entry) else float(entry)
    if isinstance(entry, int | np.integer) and not isinstance(entry, bool | np.timedelta64):
        return int(entry)
    return "" if entry is None else " ".join(str(entry).split())


def spelling(cell: Cell, decimal_mark: str = ".") -> str:
    """Return a cell as text, for a name or a message. A number keeps all its digits."""
    return cell if isinstance(cell, str) else repr(cell).removesuffix(".0").replace(".", decimal_mark)


def parse_number(cell: Cell, decimal_mark: str) -> float:
    """Return the number that a cell holds or spells with this decimal mark, or else NaN."""
    if not isinstance(cell, str):
        return float(cell)
    if _other_mark(decimal_mark) not in cell and "_" not in cell:  # Python would read 1_000
        try:
            return float(cell.replace(",", "."))
        except ValueError:
            pass
    plain = cell.translate(_SPELLINGS)
    if grouped := _GROUPED.fullmatch(plain):
        plain = plain.replace(grouped[1], "")
    return parse_number(plain, decimal_mark) if plain != cell else math.nan


def parse_numbers(cells: np.ndarray, decimal_mark: str) -> Array:
    """Return `parse_number` of each cell. A column of plain numerals is converted at once, which is faster."""
    if len(cells) > BATCH:
        batches = np.array_split(cells, math.ceil(len(cells) / BATCH))
        return np.concatenate([parse_numbers(batch, decimal_mark) for batch in batches])
    with suppress(TypeError, ValueError):
        text = "\0".join(cells)
        if len(cells) and _other_mark(decimal_mark) not in text and "_" not in text:
            return np.fromiter(map(float, text.replace(",", ".").split("\0")), float).reshape(len(cells))
    return np.array([parse_number(cell, decimal_mark) for cell in cells], float)


def _other_mark(decimal_mark: str) -> str:
    return "," if decimal_mark == "." else "."


def parse_either(cell: Cell) -> float:
    """Return the number that a cell spells with a decimal point or else with a comma, or NaN."""
    number = parse_number(cell, ".")
    return parse_number(cell, ",") if math.isnan(number) else number


def is_number(cell: Cell) -> bool:
    """Return whether a cell holds or spells a finite number, with either decimal mark."""
    return math.isfinite(parse_either(cell))


def has_numbers(cells: Iterable[Cell]) -> bool:
    """Return whether any of these cells is a number, or a limit such as "<0.01"."""
    return any(is_number(cell.lstrip("<>=≤≥ ") if isinstance(cell, str) else cell) for cell in cells)


def is_missing(cell: Cell) -> bool:
    """Return whether a cell is empty, or has a word such as "n/a"."""
    return isinstance(cell, str) and cell.lower() in _NO_READING


def rows_with_words(cells: np.ndarray) -> NDArray[np.intp]:
    """Return where the cells are that are texts and do not look like numerals, such as "", "n/a" and "<0.01"."""
    rows: list[int] = []
    for start in range(0, len(cells), BATCH):
        batch = cells[start : start + BATCH]
        with suppress(ValueError):
            if np.isfinite(batch.astype(float)).all():
                continue
        rows += (
            row
            for row, cell in enumerate(batch, start)
            if isinstance(cell, str) and not (cell[-1:].isdigit() and cell[0] in "0123456789+-.")
        )
    return np.array(rows, np.intp)


@dataclass(frozen=True)
class Grid:
    """This is a table as its source has it, with the columns by their positions.

    Attributes:
        names: The name of each column.
        units: The entries of a row of units, by position.
        positions: Where the columns are that are in use.
        cells: Those columns, and any others that may hold qualifiers.
        numeric: The positions of the columns that are not in use, and have numbers.
        lines: Where each row is in the user's table.
        unit: What `lines` count: "line", "row" or "position".
        delimiter: What separated the cells in a text.
    """

    names: list[str]
    units: dict[int, str]
    positions: Positions
    cells: dict[int, Column]
    numeric: set[int]
    lines: NDArray[np.int64]
    unit: str
    delimiter: str | None = None


@dataclass(frozen=True)
class Table:
    """This has the columns that are in use, by the library's keys for them, such as "x" and "value".

    Attributes:
        cells: The cells of each column.
        names: The name of each column in the user's table. The readings of a wide table have none: each is in the
            column of its well.
        units: The units that the table states for whole columns.
        lines: Where each row is in the user's table.
        unit: What `lines` count: "line", "row" or "position".
        delimiter: What separated the cells in a text. A semicolon suggests decimal commas.
    """

    cells: dict[str, Column]
    names: dict[str, str]
    units: dict[str, str]
    lines: NDArray[np.int64]
    unit: str
    delimiter: str | None = None

    def select(self, rows: Mask) -> "Table":
        """Return the table of the rows that a mask selects."""
        if rows.all():
            return self
        cells = {key: column[rows] for key, column in self.cells.items()}
        return replace(self, cells=cells, lines=self.lines[rows])

    def replacing(self, **columns: Column) -> "Table":
        """Return the table with these columns in the place of its own."""
        return replace(self, cells=self.cells | columns)

    def place(self, key: str, row: int) -> str:
        """Return the words that tell where a cell is."""
        name = self.names[key] if key in self.names else self.cells["name"][row]
        return f"{self.unit} {self.lines[row]}, column {name!r}"

    def error(self, key: str, row: int, cause: str) -> InputError:
        """Return the error that names a cell's place and content, followed by the `cause`."""
        cell = self.cells[key][row]
        text = spelling(as_cell(None if cell is pd.NaT else cell))
        return InputError(
            f"{self.place(key, row)}: {f'{text[:40]!r} {cause}' if text else 'the entry is missing'}"
        )

    def require(self, key: str, is_valid: ArrayLike, cause: str) -> None:
        """Raise the `error` of the first row that is not valid, if there is one."""
        if not np.all(is_valid):
            raise self.error(key, int(np.argmin(is_valid)), cause)

    def texts(self, key: str, decimal_mark: str = ".") -> np.ndarray:
        """Return a column of words, such as names.

        Raises:
            InputError: If one has a byte that could not be decoded.
        """
        rows, cells = pd.factorize(self.cells[key])
        texts = np.array(
            [unicodedata.normalize("NFC", spelling(each, decimal_mark)) for each in cells], dtype=object
        )
        is_decoded = np.array([self.unit != "line" or UNDECODED not in text for text in texts], bool)
        self.require(key, is_decoded[rows], "has a character that is not UTF-8; save the file as UTF-8")
        return texts[rows]

    def decimal_mark(self, if_ambiguous: str | None = None) -> str:
        """Return the mark of the first number that has one which cannot be a thousands separator.

        Raises:
            InputError: If there are marks, each might be a thousands separator, and `if_ambiguous` is None.
        """
        numeric = {key: cells for key, cells in self.cells.items() if key in NUMERIC}
        if "t" in numeric and (isinstance(times := numeric["t"], pd.Index) or not has_numbers(times[:1])):
            del numeric["t"]
        first_ambiguous = None
        for row, cells in enumerate(zip(*numeric.values(), strict=True)):
            for key, cell in zip(numeric, cells, strict=True):
                if isinstance(cell, float) and not cell.is_integer():
                    return "."  # Among true fractions, a text such as "0,5" is one that was not taken for a number.
                if not isinstance(cell, str) or cell.isdigit() or not (mark := _DECIMALS.search(cell)):
                    continue
                if not _THOUSANDS.fullmatch(cell) or (mark[1] == "." and self.delimiter != ";"):
                    return mark[1]
                first_ambiguous = first_ambiguous or (key, row)
        if first_ambiguous and not if_ambiguous:
            advice = 'is ambiguous: if its mark is the decimal mark, pass decimal="," or "."'
            raise self.error(*first_ambiguous, advice)
        return if_ambiguous or "."

    def numbers(self, key: str, decimal_mark: str) -> Array:
        """Return a column as a read-only array.

        Raises:
            InputError: For the first cell that is not a finite number, or not one that this column can have.
        """
        values = parse_numbers(self.cells[key], decimal_mark)
        if not np.isfinite(values).all():
            row = int(np.isfinite(values).argmin())
            cell = self.cells[key][row]
            if math.isfinite(parse_number(cell, _other_mark(decimal_mark))):
                cause = f"is ambiguous: the decimal mark here is {decimal_mark!r}; use no other mark"
                raise self.error(key, row, cause)
            raise self.error(key, row, f"is not a finite number{_advice(key, spelling(cell))}")
        if key == "std":
            self.require(key, values > 0, "is not positive")
        if key in ("component", "source"):
            is_whole = (values >= 0) & (values < 2**31) & (values % 1 == 0)
            self.require(key, is_whole, "is not a whole number from 0")
        values.flags.writeable = False
        return values


def _advice(key: str, text: str) -> str:
    """Return what helps with a text that stands in a column of numbers."""
    if _DATE.search(text):
        return ", as the column's first entry is" if key == "t" else f": {DATES_ADVICE}"
    if key == "value" and not re.search(r"\d|^[<>=]|^-?inf", text):
        return f". If it stands for no reading, pass nodata={text[:40]!r}"
    return ""
