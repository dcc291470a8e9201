"""Splitting a text table, as people save or type it, into rows of cells."""

import codecs
import csv
import io
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from infdim_bayes.errors import InputError
from infdim_bayes.io.observations.cells import UNDECODED, Positions
from infdim_bayes.io.observations.layout import (
    COMMENT,
    HEADER_LINES,
    Candidate,
    Header,
    NumberedRow,
    RawTable,
    count_numerals,
    is_row_of_units,
    may_have_labels,
)
from infdim_bayes.io.observations.wanted import Wanted, folded

MAX_LINES = 5_000_000
"""The most lines of a table. Every rank holds all its cells as Python objects, so this bounds the memory."""

_BINARY = (
    "this is binary, or UTF-16 without its byte order mark, and not a text table; save it as CSV in UTF-8"
)
_SIGN_OF_UNIT = re.compile(r"[\udcb0\udcb5]|(?<=m)[\udcb2\udcb3](?![^\W\d])")
_STRAY_BYTES = re.compile(rf"^[\0-\x08\x0b-\x1f\x7f\ufeff{UNDECODED}]+")
_COMMENT_MARK = re.compile(r'^( *"?)(#+|/+|%+|!+|\*+|;+(?!.*;))')
_SURVEY_LINE = re.compile(
    r"^[ \t]*(line|tie|trend|base|test|random)[ \t]+[\w.:]*\d[\w.:]*[ \t]*$", re.I | re.M
)
_FOOTER = "END OF DATA FILE OF DATALOGGER FOR WINDOWS"  # of van Essen's Divers
_CLOCK = re.compile(r"\d\d?:\d\d\S*|[AP]M", re.IGNORECASE)


def read_text(file: Path) -> str:
    """Return the text of a file in UTF-8 or UTF-16, with every kind of line end as a newline.

    Other bytes become `UNDECODED`, except for the signs in °C, µg and m³, on which Windows' code pages agree.
    """
    with file.open("rb") as stream:
        is_wide = stream.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    text = file.read_text("utf-16", "replace") if is_wide else file.read_text("utf-8-sig", "surrogateescape")
    text = text.rstrip("\0\x1a")  # loggers pad with those
    if text.count("\n") > MAX_LINES:
        raise InputError(f"the file is too large: it has more than the limit of {MAX_LINES:,} lines")
    if not text.isascii():
        text = _SIGN_OF_UNIT.sub(lambda sign: chr(ord(sign[0]) & 0xFF), text)
        text = re.sub(r"[\udc80-\udcff]", UNDECODED, text)
    return text


class TextTable(RawTable):
    """Lines whose cells are separated by commas, semicolons, tabs or blanks. The header shows which."""

    def __init__(self, text: str, unit: str = "line") -> None:
        self._text, self.unit = text, unit
        self._first_lines = text[: 2**20].split("\n", HEADER_LINES)[:HEADER_LINES]

    def candidates(self, wanted: Wanted) -> Iterator[Candidate]:
        for number, line in enumerate(self._first_lines, 1):
            yield Candidate(_as_header(number, _STRAY_BYTES.sub("", line), wanted), count_numerals([line]))

    def fills(self, line: int, header: Header) -> bool:
        return len(_cells(self._first_lines[line - 1], str(header.delimiter), line)) >= header.width

    def find_columns(self, wanted: Wanted) -> tuple[Header, Positions]:
        try:
            header, positions = super().find_columns(wanted)
        except InputError:
            if sum("\0" in line for line in self._first_lines) > len(self._first_lines) / 4:
                raise InputError(_BINARY) from None
            raise
        return header._replace(delimiter=self._delimiter_of_rows(header)), positions

    def _delimiter_of_rows(self, header: Header) -> str | None:
        """Return the header's delimiter, unless no row has it and another gives the header's count of cells."""
        rows = [
            (number, line)
            for number, line in enumerate(self._first_lines[header.line :], header.line + 1)
            if not _COMMENT_MARK.match(line) and count_numerals([line]) > 1
        ]
        if not rows or any(len(_cells(line, str(header.delimiter), number)) > 1 for number, line in rows):
            return header.delimiter
        number, line = rows[0]
        others = ";\t ," if header.comment_mark else ";\t "  # a comma may be a decimal mark
        fitting = (each for each in others if len(_cells(line, each, number, header.width)) == header.width)
        return next(fitting, header.delimiter)

    def rows_below(self, header: Header, positions: Positions) -> Iterator[NumberedRow]:
        body = "".join(self._text.split("\n", header.line)[header.line :]).replace(_FOOTER, "")
        if (nul := body.find("\0")) >= 0:
            raise InputError(f"line {header.line + 1 + body.count('\n', 0, nul)}: {_BINARY}")
        if "#" in body or header.comment_mark:
            body = self._without_comments(self._with_units_uncommented(body, header), header, positions)
        if header.comment_mark == "/" or (header.delimiter == " " and header.width > 2):
            body = _SURVEY_LINE.sub("", body)  # as in Geosoft's XYZ files
        return _records(body, str(header.delimiter), header.line + 1, header.width)

    def _with_units_uncommented(self, body: str, header: Header) -> str:
        first, end, rest = body.partition("\n")
        bare = _COMMENT_MARK.sub(r"\1", first)
        cells = _cells(bare, str(header.delimiter), header.line + 1)
        is_comment = first.lstrip(' "').startswith(("#", header.comment_mark or "#"))
        return (
            bare + end + rest
            if is_comment and len(cells) == header.width and is_row_of_units(cells)
            else body
        )

    def _without_comments(self, body: str, header: Header, positions: Positions) -> str:
        """Return the text below the header with its comments blanked, so that the lines keep their numbers."""
        delimiter, line, offset = str(header.delimiter), header.line + 1, 0
        comments = COMMENT
        if header.comment_mark not in ("", "#", delimiter):
            comments = re.compile(rf"{COMMENT.pattern}|^ *{re.escape(header.comment_mark)}.*", re.MULTILINE)
        for comment in comments.finditer(body) if may_have_labels(positions) else ():
            line, offset = line + body.count("\n", offset, comment.start()), comment.start()
            self.refuse_label(line, _cells(comment[0], delimiter, line), header, positions)
        body = comments.sub("", body)
        if delimiter != " " and positions.get("name") == header.width - 1:
            return body  # a name such as "well # 2" may end the line
        separator = "" if delimiter == " " else delimiter
        return re.sub(rf' # [^{separator}"#\n]*$', "", body, flags=re.MULTILINE)


def _cells(line: str, delimiter: str, number: int, width: int = 0) -> list[str]:
    """Return the cells of the one line that has this number."""
    return next(_records(line, delimiter, number, width), (number, []))[1]


def _as_header(number: int, line: str, wanted: Wanted) -> Header:
    """Split a line at the delimiter that shows the required names, or else the most names."""
    mark = _COMMENT_MARK.match(line)
    bare, sign = (
        (_COMMENT_MARK.sub(r"\1", line), mark[2][0]) if mark else (line, "#" * bool(COMMENT.match(line)))
    )
    splits = {each: Header(number, each, _cells(bare, each, number), sign) for each in ",;\t "}
    splits[" "] = splits[" "]._replace(names=_with_units_attached(splits[" "].names))
    # Tabs that align columns by eye, doubled or mixed with spaces, are blanks and not delimiters.
    known = wanted.numeric_names
    unknown = [name.split() for name in folded(splits["\t"].names) - known]
    if re.search(r"\S\t\t+\S", bare) or any(len(words) > 1 and set(words) <= known for words in unknown):
        del splits["\t"]
    scores = [
        wanted.score(header.names) * (len(header.names) > 1 or each == " ") for each, header in splits.items()
    ]
    if max(scores):
        return list(splits.values())[scores.index(max(scores))]
    return max(
        splits.values(), key=lambda each: (len(each.names) > 1, each.delimiter != " ", len(each.names))
    )


def _with_units_attached(words: list[str]) -> list[str]:
    """Join what stands in brackets to the name before it."""
    names: list[str] = []
    for word in words:
        is_open = bool(names) and sum(map(names[-1].count, "([")) > sum(map(names[-1].count, ")]"))
        if is_open or (names and word.startswith(("(", "[")) and not names[-1].startswith(("(", "["))):
            names[-1] += f" {word}"
        else:
            names.append(word)
    return names


def _rejoined(cells: list[str], width: int) -> list[str]:
    """Join a limit to its sign and a time to its date, if the row then has the `width` that blanks have spoilt."""
    joined = cells[:1]
    for cell in cells[1:]:
        follows_date = re.search(r"\d[-/.]\w+[-/.]\d+( [\d:]+)?$", joined[-1]) and _CLOCK.fullmatch(cell)
        if joined[-1] in ("<", ">", "<=", ">=", "≤", "≥") or (
            follows_date and (" " in joined[-1]) != (":" in cell)
        ):
            joined[-1] += f" {cell}"
        else:
            joined.append(cell)
    return joined if len(joined) == width else cells


def _records(text: str, delimiter: str, first_line: int, width: int = 0) -> Iterator[tuple[int, list[str]]]:
    """Yield the line and the stripped cells of each row, where the table is `width` columns wide."""
    lines: Iterable[str] = io.StringIO(text)
    if delimiter == " ":
        lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    line = first_line
    try:
        for cells in reader:
            following = first_line + reader.line_num
            if following > line + 1 and any(_holds_row(cell, delimiter, width) for cell in cells):
                raise InputError(f"line {line}: a quote is not closed, and takes in the rows below it")
            row = list(map(str.strip, cells))
            yield line, _rejoined(row, width) if delimiter == " " and len(row) > width > 0 else row
            line = following
    except csv.Error as error:
        raise InputError(f"line {line}: a quote is not closed, or this is not a table ({error})") from None


def _holds_row(cell: str, delimiter: str, width: int) -> bool:
    """Return whether a quoted cell of several lines has one that looks like a row of the table."""
    rows = (line.split(delimiter) for line in cell.split("\n")[1:])
    return any(len(row) >= width and any(word.strip()[-1:].isdigit() for word in row) for row in rows)
