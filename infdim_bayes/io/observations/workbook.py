"""The sheets of an Excel workbook as rows of cells, read with openpyxl."""

import warnings
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from infdim_bayes.errors import InputError
from infdim_bayes.io.files import parsing
from infdim_bayes.io.observations.cells import Cell, Positions, as_cell, spelling
from infdim_bayes.io.observations.layout import (
    COMMENT,
    HEADER_LINES,
    Candidate,
    Header,
    NumberedRow,
    RawTable,
    count_numerals,
    may_have_labels,
)
from infdim_bayes.io.observations.text_table import TextTable
from infdim_bayes.io.observations.wanted import Wanted

WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".xlsb", ".ods")
"""The endings of workbooks. Only the first two are read; the others get advice."""
MAX_UNPACKED = 2**30
"""The most bytes that a workbook may unpack to. Like `MAX_CELLS`, it keeps a damaged file from filling the memory."""
MAX_CELLS = 50_000_000


class Sheet(RawTable):
    """The rows of one sheet, from its first. Those that are not empty have one length."""

    unit = "row"

    def __init__(self, rows: list[list[Cell]], decimal_mark: str) -> None:
        self.rows, self.decimal_mark = rows, decimal_mark

    def candidates(self, wanted: Wanted) -> Iterator[Candidate]:
        for number, row in enumerate(self.rows[:HEADER_LINES], 1):
            names = [spelling(cell, self.decimal_mark) for cell in row]
            names[:1] = [name.lstrip("#").strip() for name in names[:1]]
            yield Candidate(Header(number, None, names, "#" * _is_comment(row)), count_numerals(row))

    def fills(self, line: int, header: Header) -> bool:
        return True

    def rows_below(self, header: Header, positions: Positions) -> Iterator[NumberedRow]:
        last = header.width - 1
        for number, row in enumerate(self.rows[header.line :], header.line + 1):
            if _is_comment(row):
                if may_have_labels(positions):
                    self.refuse_label(number, row, header, positions)
            elif row and isinstance(cell := row[last], str) and positions.get("name") != last:
                yield number, [*row[:last], cell.partition(" # ")[0], *row[last + 1 :]]  # as at a line's end
            else:
                yield number, row

    def as_pasted_text(self) -> TextTable:
        """Return the first column as lines of text. Excel puts a file there if it does not know its delimiter."""
        return TextTable("".join(f"{spelling(row[0]) if row else ''}\n" for row in self.rows), self.unit)


def _is_comment(row: list[Cell]) -> bool:
    return bool(row and isinstance(row[0], str) and COMMENT.match(row[0]))


def find_sheet(file: Path, sheet: str | None, wanted: Wanted, decimal_mark: str) -> tuple[str, RawTable]:
    """Return the name and the table of the sheet that has the columns, or else of the largest, for its error.

    Raises:
        InputError: If the workbook cannot be read, or several sheets have the columns.
    """
    sheets = {name: Sheet(rows, decimal_mark) for name, rows in _read_sheets(file, sheet).items()}
    fitting: dict[str, RawTable] = {}
    for name, each in sheets.items():
        if _has_columns(each, wanted):
            fitting[name] = each
        elif _has_columns(text := each.as_pasted_text(), wanted):
            fitting[name] = text
    if len(fitting) > 1:
        raise InputError(f"the sheets {list(fitting)} all have the columns; choose one with sheet=")
    if fitting:
        return fitting.popitem()
    return max(sheets.items(), key=lambda item: sum(map(len, item[1].rows)))


def _has_columns(table: RawTable, wanted: Wanted) -> bool:
    try:
        table.find_columns(wanted)
    except InputError:
        return False
    return True


def _read_sheets(file: Path, sheet: str | None) -> dict[str, list[list[Cell]]]:
    """Return the rows of the sheet that is named, or of all that are not hidden."""
    if file.suffix.lower() not in (".xlsx", ".xlsm"):
        raise InputError("this kind of workbook is not supported; save it as .xlsx or as CSV")
    import openpyxl

    with parsing("an .xlsx workbook without a password"), ExitStack() as stack, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # about styles and extensions
        archive = stack.enter_context(zipfile.ZipFile(file))
        if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED:
            raise InputError(
                f"the file is too large: it unpacks to more than the limit of {MAX_UNPACKED >> 20} MiB"
            )
        values, formulas = (
            openpyxl.load_workbook(stack.enter_context(file.open("rb")), read_only=True, data_only=flag)
            for flag in (True, False)
        )
        names = [each.title for each in values.worksheets]
        if sheet is not None and sheet not in names:
            raise InputError(f"there is no sheet {sheet!r} among {names}")
        names = (
            [name for name in names if values[name].sheet_state == "visible"] if sheet is None else [sheet]
        )
        return {name: _cells(values[name], formulas[name]) for name in names}


def _cells(values: Any, formulas: Any) -> list[list[Cell]]:
    """Return the rows of a worksheet, which is opened once for its values and once for its formulas."""
    rows, count = [], 0
    for entries in _entries(values, formulas):
        row = list(map(as_cell, entries))
        while row and row[-1] == "":
            row.pop()
        rows.append(row)
        count += len(entries) + 1
        if count > MAX_CELLS:
            break
    width = max(map(len, rows), default=0)
    if max(count, width * len(rows)) > MAX_CELLS:
        raise InputError(f"the sheet {values.title!r} is too large: it has over {MAX_CELLS:,} cells")
    for row in filter(None, rows):
        row += [""] * (width - len(row))
    return rows


def _entries(values: Any, formulas: Any) -> Iterator[list[Any]]:
    """Yield the entries of each row. A formula that was never computed stands as its text, and is not empty."""
    for each in (values, formulas):
        each.reset_dimensions()  # the stated size may be wrong
    computed, position = values.iter_rows(), 0
    for number, row in enumerate(formulas.iter_rows()):
        cells = [cell.value for cell in row]
        if any(cell.data_type == "f" for cell in row):
            while position <= number:
                results, position = next(computed), position + 1
            cells = [
                old if new.value is None and new.data_type == "n" else new.value
                for old, new in zip(cells, results, strict=True)
            ]
        yield cells
