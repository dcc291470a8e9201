"""Where a table's header, columns and data are, by rules that hold for text files and for sheets alike."""

import re
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import batched, chain, islice, zip_longest
from typing import NamedTuple

import numpy as np
import pandas as pd

from infdim_bayes.errors import InputError
from infdim_bayes.io.observations.cells import (
    NUMERIC,
    Cell,
    Grid,
    Positions,
    has_numbers,
    is_missing,
    spelling,
)
from infdim_bayes.io.observations.entries.limits import may_qualify
from infdim_bayes.io.observations.entries.units import describes_time, starts_with_unit, without_brackets
from infdim_bayes.io.observations.summaries import is_summary, statistic_named
from infdim_bayes.io.observations.wanted import Wanted, folded, spellings

type NumberedRow = tuple[int, Sequence[Cell]]

HEADER_LINES = 1000
"""The header is sought among this many first lines. It is a generous bound on a preamble, chosen by judgement."""
SUMMARY_ROWS = 10
"""A row such as "Total" is sought among this many last rows. It was chosen by judgement."""
HEADER_ROWS = 3
"""So many rows below the header may still describe the columns: a logger's file has two, and a rule may follow."""
MAX_CODES = 200
"""A column with more different entries holds no qualifiers, unless its name says so. It was chosen by judgement."""
FIRST_ENTRIES = 12
"""So many different entries of each batch show whether a column has numbers. They outlast its words for gaps."""
ROWS_AT_ONCE = 512
"""So many rows are split into columns at once. Larger batches keep Python's garbage collector busy."""
COMMENT = re.compile(r'^[ \t]*"?#(?!N/A|NAME\?|[A-Z/0]+!).*', re.MULTILINE)
"""A line that starts with #, unless that begins a spreadsheet's error such as #N/A or #DIV/0!."""

_NUMERAL = re.compile(r"[+-]?\.?\d[\d.eEdD+-]*")
_ANY_NUMBER = re.compile(r"[+\N{MINUS SIGN}-]?[.,]?\d[\d.,'\seEdD+-]*")
_DESCRIPTION = re.compile(r"\d+[sdn]|[sdn]|[-=_]*")  # the formats of an RDB file, or a rule
# A logger says below the units what it did with its samples.
_PROCESSING = {"", "avg", "smp", "min", "max", "tot", "std", "med", "wvc", "tmn", "tmx", "smm"}
_STARTS_AS_NUMBER = re.compile(r"[<>=≤≥+\N{MINUS SIGN}.,\s-]*\d")


class Header(NamedTuple):
    """A line, read as the names of the columns. The delimiter " " is any run of blanks, and a sheet has none.

    A line that starts with a `comment_mark` is the header only if no other line is.
    """

    line: int
    delimiter: str | None
    names: list[str]
    comment_mark: str = ""

    @property
    def width(self) -> int:
        """The count of columns up to the last that has a name."""
        return max(i for i, name in enumerate(self.names, 1) if name)


class Candidate(NamedTuple):
    """One of the first lines, of which any may be the header."""

    header: Header
    numerals: int  # how many numbers it has


class RawTable(ABC):
    """A table as people type or save it, perhaps with a title, comments and remarks around the data."""

    unit: str
    """What messages call a row: "line" or "row"."""
    decimal_mark = "."
    """That with which the user sees the numbers that are not text."""

    @abstractmethod
    def candidates(self, wanted: Wanted) -> Iterator[Candidate]:
        """Yield the first `HEADER_LINES` lines. The names that are sought may help to split them into cells."""

    @abstractmethod
    def fills(self, line: int, header: Header) -> bool:
        """Return whether one of those lines has a cell for each column of the header."""

    @abstractmethod
    def rows_below(self, header: Header, positions: Positions) -> Iterator[NumberedRow]:
        """Yield the rows below the header, without comments, which `refuse_label` checks if `may_have_labels`."""

    def find_header(self, wanted: Wanted) -> Header:
        """Return the last line above the data that names the columns that are required, in any letter case.

        A comment serves if no other line does. Failing that, the result is the likeliest header, for a message.
        """
        known = wanted.numeric_names
        plain: list[Header] = []
        comments: list[Header] = []
        incomplete: list[Header] = []
        is_below_data = False
        for header, numerals in self.candidates(wanted):
            if wanted.score(header.names):
                (comments if header.comment_mark else plain).append(header)
            elif not header.comment_mark and numerals > 1:
                if any(self.fills(header.line, above) for above in plain or comments):
                    break
                is_below_data = True
            elif spellings(header.names) & known or (len(folded(header.names)) > 1 and not is_below_data):
                incomplete.append(header)
        if plain:
            return plain[-1]
        if not comments and not incomplete:
            raise InputError(f"there is no header that names {wanted.describe()}")
        return max(comments or incomplete, key=lambda each: (len(spellings(each.names) & known), each.line))

    def find_columns(self, wanted: Wanted) -> tuple[Header, Positions]:
        """Return the header and where the columns are, or raise `InputError` if one is missing."""
        header = self.find_header(wanted)
        return header, wanted.positions(header.names, f"{self.unit} {header.line}")

    def read(self, wanted: Wanted) -> Grid:
        """Return the table's columns.

        Raises:
            InputError: If a column is missing, a row does not fit the header, or the table ends in a summary.
        """
        header, positions = self.find_columns(wanted)
        names = header.names[: header.width]
        columns = _Columns(names, set(positions.values()))
        lines = [np.empty(0, np.int64)]
        first_line_of_length: dict[int, int] = {}
        last_rows: deque[NumberedRow] = deque(maxlen=SUMMARY_ROWS)
        for batch in batched(self._full_rows(header, positions, first_line_of_length), ROWS_AT_ONCE):
            numbers, rows = zip(*batch, strict=True)
            lines.append(np.array(numbers))
            last_rows += batch
            columns.extend(rows)
        cells = {position: np.concatenate(batches) for position, batches in columns.cells.items()}
        grid = Grid(
            names,
            {},
            positions,
            cells,
            columns.numeric,
            np.concatenate(lines),
            self.unit,
            header.delimiter,
        )
        grid = without_descriptions(grid)
        if len(grid.lines):
            self._refuse_split_cells(header, first_line_of_length)
            self._refuse_summary(header, grid, [each for each in last_rows if each[0] >= grid.lines[0]])
        return grid

    def _full_rows(
        self, header: Header, positions: Positions, first_line_of_length: dict[int, int]
    ) -> Iterator[NumberedRow]:
        """Yield the rows that are not blank, and note the first line of each length."""
        width, first_name = header.width, header.names[0]
        for line, row in self.rows_below(header, positions):
            if not any(row) and _is_blank(row):
                continue
            if row[0] == first_name != "" and width > 1 and row[1:2] == header.names[1:2]:
                raise InputError(
                    f"{self.unit} {line}: another header starts here; save each table as a file of its own"
                )
            if len(row) != width and line <= header.line + HEADER_ROWS and _is_short_of_units(row, width):
                if header.delimiter != " ":  # between blanks, it is unknown which columns lack one
                    yield line, [*row, *[""] * (width - len(row))]
                continue
            if len(row) < width or (
                len(row) > width and not _ends_in_remarks(row, header, self.decimal_mark)
            ):
                raise InputError(
                    f"{self.unit} {line}: the count of columns is {len(row)}, but {width} in the header"
                )
            first_line_of_length.setdefault(len(row), line)
            yield line, row

    def refuse_label(self, line: int, comment: Sequence[Cell], header: Header, positions: Positions) -> None:
        """Raise `InputError` if a line that starts with # may be data: it starts like "#2", or is a full row."""
        is_full_row = len(comment) >= header.width and all(
            _ANY_NUMBER.fullmatch(spelling(comment[positions[key]]))
            for key in positions.keys() & {"x", "value"}
        )
        label = spelling(comment[0])
        if label and (is_full_row or re.match(r"#\d", label)):
            raise InputError(
                f"{self.unit} {line}, column {header.names[0]!r}: {label[:40]!r} may be a label or a comment; "
                f"remove the {label[0]} from a label, or else the whole {self.unit}"
            )

    def _refuse_split_cells(self, header: Header, first_line_of_length: dict[int, int]) -> None:
        most, fewest = max(first_line_of_length), min(first_line_of_length)
        if most > max(len(header.names), fewest):
            raise InputError(
                f"{self.unit} {first_line_of_length[most]}: the count of columns is {most}, but "
                f"{len(header.names)} in the header and {fewest} in {self.unit} {first_line_of_length[fewest]}; "
                "a delimiter may have split a cell"
            )

    def _refuse_summary(self, header: Header, grid: Grid, last_rows: Sequence[NumberedRow]) -> None:
        """Raise `InputError` if one of the last rows has a word such as "Total" that is not data."""
        positions, first_line = grid.positions, int(grid.lines[0])
        is_labelled = np.isin(grid.lines, [line for line, row in last_rows if any(map(statistic_named, row))])
        for line, row in last_rows:
            for position, (cell, name) in enumerate(zip_longest(row, header.names, fillvalue="")):
                if not statistic_named(cell) or cell == name:
                    continue
                # Such a word is data if its column starts with one. Among notes, it is also if rows above have one.
                is_label = position in (0, positions.get("name"))
                end = first_line if is_label else max(first_line, last_rows[0][0] - 1)
                rows = self.rows_below(header, positions)
                above = (
                    each[position : position + 1] for number, each in rows if first_line <= number <= end
                )
                if not any(map(statistic_named, chain.from_iterable(above))) and is_summary(
                    grid, row, position, ~is_labelled & (grid.lines < line)
                ):
                    raise InputError(
                        f"{self.unit} {line}: {cell!r} is a summary, not a reading; "
                        "remove the row, or else change the word"
                    )


class _Columns:
    """This gathers the cells of the columns that are `used`, and of others for as long as they may hold qualifiers.

    Attributes:
        cells: The batches of those columns, by position. Python's garbage collector would go through lists of cells
            again and again, so they are arrays.
        numeric: The positions of the columns that are not used, and have numbers.
    """

    def __init__(self, names: list[str], used: set[int]) -> None:
        self.cells = {position: [np.empty(0, object)] for position in range(len(names))}
        self.numeric: set[int] = set()
        self._names, self._used = names, used
        self._codes: dict[int, dict[Cell, Cell]] = {position: {} for position in self.cells.keys() - used}

    def extend(self, rows: Sequence[Sequence[Cell]]) -> None:
        for position, cells in zip(range(len(self._names)), zip(*rows, strict=False), strict=False):
            if position in self._used:
                self.cells[position].append(np.fromiter(cells, object, len(cells)))
                continue
            if position not in self.numeric and has_numbers(islice(dict.fromkeys(cells), FIRST_ENTRIES)):
                self.numeric.add(position)
            if (codes := self._codes.get(position)) is not None:
                shared = map(codes.setdefault, cells, cells)  # equal texts share one object
                self.cells[position].append(np.fromiter(shared, object, len(cells)))
                if len(codes) > MAX_CODES and not may_qualify(self._names[position]):
                    del self.cells[position], self._codes[position]


def without_descriptions(grid: Grid) -> Grid:
    """Return a table without those of its first rows that describe its columns, and with the units that they state."""
    keys = [key for key in grid.positions if key in NUMERIC or key.startswith("well ")]
    columns = {key: grid.cells[grid.positions[key]] for key in keys}
    units: dict[int, str] = {}
    count = 0
    while count < min(len(grid.lines), HEADER_ROWS) and not isinstance(columns.get("t"), pd.Index):
        texts = {key: spelling(column[count]) for key, column in columns.items()}
        is_rule = any(texts.values()) and all(map(_DESCRIPTION.fullmatch, texts.values()))
        if (
            not units
            and not (is_rule and any(map(_STARTS_AS_NUMBER.match, texts.values())))
            and _are_units(texts)
        ):
            units = {i: without_brackets(spelling(grid.cells[i][count])) for i in grid.positions.values()}
        elif not is_rule and not (units and folded(texts.values()) <= _PROCESSING):
            break
        count += 1
    cells = {position: column[count:] for position, column in grid.cells.items()}
    return replace(grid, units=units, cells=cells, lines=grid.lines[count:])


def _are_units(texts: dict[str, str]) -> bool:
    """Return whether a row's entries in the columns of numbers are units. That of a reading may be "1" or "1/s"."""
    first = texts.get("x", texts.get("t", ""))
    if any(map(_STARTS_AS_NUMBER.match, texts.values())):
        return _is_unit(first)
    is_word = len(texts) > 1 and re.fullmatch(r"[^\d#]+", first) and not is_missing(first)
    return bool(is_word) or any(map(_is_unit, texts.values()))


def _is_unit(text: str) -> bool:
    bare = without_brackets(text)
    is_bracketed = bare not in ("", text) and not _STARTS_AS_NUMBER.match(bare)
    return is_bracketed or starts_with_unit(bare) or describes_time(bare)


def is_row_of_units(row: Sequence[Cell]) -> bool:
    """Return whether a row has nothing but units, and dashes or nothing where there is none."""
    texts = [text for text in map(spelling, row) if without_brackets(text)]
    return bool(texts) and all(map(_is_unit, texts))


def _is_short_of_units(row: Sequence[Cell], width: int) -> bool:
    return len(row) < width and is_row_of_units(row)


def may_have_labels(positions: Positions) -> bool:
    """Return whether the first column may hold labels such as "#2", since it is not one of those of numbers."""
    return all(position != 0 for key, position in positions.items() if key in NUMERIC)


def count_numerals(cells: Iterable[Cell]) -> int:
    """Return how many numbers these cells hold, with those among the words of a text."""
    return sum(
        sum(map(_is_numeral, re.split(r'[\s,;"]+', cell))) if isinstance(cell, str) else 1 for cell in cells
    )


def _is_blank(cells: Sequence[Cell]) -> bool:
    return cells.count("") == len(cells)


def _is_numeral(word: str) -> bool:
    return bool(_NUMERAL.fullmatch(word))


def _ends_in_remarks(row: Sequence[Cell], header: Header, decimal_mark: str) -> bool:
    """Return whether all that follows the named columns is text under empty names, and no piece of a split number."""
    remarks = (spelling(cell, decimal_mark) for cell in row[header.width :])
    return _is_blank(row[len(header.names) :]) and not any(map(_is_numeral, remarks))
