"""ESRI ASCII grids. GDAL reads them, once they are known to have a form that it reads correctly.

It takes a word for zero, shifts all rows after one that is short, and takes a header with a blank line or an indent
for values, all without an error.
"""

import codecs
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from infdim_bayes.errors import InputError
from infdim_bayes.fem.geometry.crs import as_crs
from infdim_bayes.io.rasters.gdal import grid_of_dataset, open_dataset
from infdim_bayes.io.rasters.grid import Grid, Request

PIECE = 2**20
"""So many characters are checked at once."""
_NUMBER = r"[-+]?+(?:(?:[0-9]++[.,]?+[0-9]*+|[.,][0-9]++)(?:e[-+]?[0-9]++)?+|nan|inf)"
_KEY = r"(?:ncols|nrows|[xy]ll(?:corner|center)|cellsize|d[xy]|nodata_value)"
_NUMBERS = re.compile(rf"(?:\s*+{_NUMBER}(?!\S))*+\s*+")
_ENTRY = re.compile(rf"\s*+({_KEY})[^\S\n]+({_NUMBER})(?!\S)")
_PLAIN_START = re.compile(rf"(?:{_KEY}[ \t]+{_NUMBER}[ \t]*\r?\n)++[ \t]*[-+.0-9]".encode(), re.IGNORECASE)


@contextmanager
def open_ascii(file: Path, request: Request) -> Iterator[Grid]:
    """Give the grid of a file, in double precision, with the system of the .prj beside it."""
    projection = next(filter(Path.is_file, map(file.with_suffix, (".prj", ".PRJ"))), None)
    header, lengths, is_plain = _scan(file)
    with ExitStack() as stack:
        if not is_plain:
            copy = Path(stack.enter_context(tempfile.TemporaryDirectory()), "grid.asc")
            _write_plain(file, header, copy)
            if projection:
                shutil.copy(projection, copy.with_suffix(".prj"))
            file = copy
        dataset = stack.enter_context(open_dataset(file, "AAIGrid", "an ESRI ASCII grid", DATATYPE="Float64"))
        _require_shape(lengths, *dataset.shape)
        grid = stack.enter_context(grid_of_dataset(dataset, request))
        if projection and not dataset.crs:
            text = projection.read_text("utf-8-sig", errors="replace").strip()
            grid = replace(grid, read_crs=partial(as_crs, text, projection.name))
        yield grid


def _require_shape(lengths: Counter[int], rows: int, columns: int) -> None:
    """Refuse values that do not fill the grid. Rows may be wrapped, but not so that they look like its columns."""
    stated = f"the header states {rows} rows of {columns} values"
    if (count := sum(length * lines for length, lines in lengths.items())) != rows * columns:
        raise InputError(f"{stated}, but {count} values follow")
    if lengths == {rows: columns} and rows != columns and min(rows, columns) > 1:
        raise InputError(f"{stated}, but {columns} rows of {rows} follow; are ncols and nrows swapped?")


def _start(file: Path) -> bytes:
    with file.open("rb") as stream:
        return stream.read(1000)  # GDAL looks no further for the header


def _pieces(file: Path) -> Iterator[str]:
    """Yield the text in lower case, in pieces of whole lines."""
    is_wide = _start(file).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    with file.open(encoding="utf-16" if is_wide else "utf-8-sig", errors="replace") as stream:
        while text := stream.read(PIECE) + stream.readline():
            yield text.lower().rstrip("\x1a")  # with which DOS ended a file


def _split_header(text: str) -> tuple[dict[str, str], int]:
    """Return the header's entries, and where they end."""
    header, end = {}, 0
    while (entry := _ENTRY.match(text, end)) and entry[1] not in header:
        header[entry[1]], end = entry[2], entry.end()
    return header, end


def _scan(file: Path) -> tuple[dict[str, str], Counter[int], bool]:
    """Return the header, how many lines have each number of values, and whether GDAL can read the file as it is."""
    header: dict[str, str] = {}
    lengths: Counter[int] = Counter()
    line, marks, is_plain = 1, set(), bool(_PLAIN_START.match(_start(file)))
    for text in _pieces(file):
        header, start = (header, 0) if header else _split_header(text)
        values, numbers = text[start:], _NUMBERS.match(text, start)
        if numbers and numbers.end() < len(text):
            found = text[numbers.end() :].partition("\n")[0].strip()
            raise InputError(
                f"line {line + text.count('\n', 0, numbers.end())} has {found!r:.40}, which is neither a number "
                "nor a new entry of the header with its number"
            )
        lengths.update(length for row in values.split("\n") if (length := len(row.split())))
        line += text.count("\n")
        marks |= {mark for mark in ".," if mark in values}
        is_plain &= "n" not in values and values.isascii()
    if len(marks) > 1:
        raise InputError("the values have both points and commas; keep one as the decimal mark")
    for entries in (
        "ncols",
        "nrows",
        "xllcorner xllcenter",
        "yllcorner yllcenter",
        "cellsize dx",
        "cellsize dy",
    ):
        if sum(key in header for key in entries.split()) != 1:
            raise InputError(f"the header must have one entry {' or '.join(entries.split())}")
    if ("xllcorner" in header) != ("yllcorner" in header):
        raise InputError("the header must give the corner, or the centre, for both x and y")
    return header, lengths, is_plain


def _write_plain(file: Path, header: dict[str, str], copy: Path) -> None:
    with copy.open("w", encoding="ascii") as stream:
        stream.writelines(f"{key} {value}\n" for key, value in header.items())
        for number, text in enumerate(_pieces(file)):
            values = " ".join(text[0 if number else _split_header(text)[1] :].split())
            stream.write(f" {re.sub(r'[-+]?(nan|inf)', 'nan', values)}\n")
