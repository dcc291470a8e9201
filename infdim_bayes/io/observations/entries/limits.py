"""Detection limits as agencies and laboratories write them: in the reading's cell, or in a column of qualifiers."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from infdim_bayes.errors import InputError
from infdim_bayes.io.observations.cells import (
    Grid,
    Table,
    is_missing,
    is_number,
    parse_either,
    rows_with_words,
    spelling,
)
from infdim_bayes.io.observations.entries.units import split_unit

type Codes = Mapping[str, str]
"""The user's own qualifiers, in lower case, each with its mark: "<", ">" or "="."""

UNDETECTED = "ND"
"""This mark, unlike "<", may stand beside a substitute for the limit, such as zero or half of it."""

_SIGNS = dict.fromkeys(["<", "<=", "=<", "≤", "⩽", "\N{FULLWIDTH LESS-THAN SIGN}"], "<")
_SIGNS |= dict.fromkeys([">", ">=", "=>", "≥", "⩾", "\N{FULLWIDTH GREATER-THAN SIGN}"], ">")
_LETTERS = dict.fromkeys(["u", "uj", "ju", "ub", "uh", "nd", "nn"], UNDETECTED)
_LETTERS |= dict.fromkeys(["bdl", "bmdl", "bql", "brl", "bloq", "blod"], UNDETECTED)
_LETTERS |= {"lt": "<", "gt": ">", "less than": "<", "greater than": ">", "below": "<", "above": ">"}
_MEASURED = dict.fromkeys(["=", "e", "j"], "=")  # the letters stand for an estimate
_LIMIT = (
    r" ?(the )?((method|lower|upper|daily|system|instrument|sample-specific) )?"
    r"(limit of \w+|(detect(ion)?|quanti\w+|reporting|operating|calibration)( limit| level| range)?"
    r"|range|lo[dqr]|[mr]?dl|m?rl|p?ql|l[dq]|bg|nw?g)"
)
_BELOW = re.compile(
    rf"(not|non|un)[ -]?detect(ed|s)?( at .*)?|detected,? not quantified|(present )?(below|under|less than|<){_LIMIT}"
)
_ABOVE = re.compile(rf"(present )?(above|over|greater than|>){_LIMIT}")
# Some agencies mean a limit by these, and others do not. K and L are those of the US EPA's STORET.
_DOUBTFUL_CODE = re.compile(r"k|l|u[a-z\d]|u\d\d|bd|[amr]?dl|m?rl|p?ql|lo[dqr]|nb|nq|tr|trace|tntc|ltl|gtl")
_DOUBTFUL_PHRASE = re.compile(
    r"^[<>] ?[a-z]|([<>]|\b(below|above|under|over|between|less|greater|unter|über|inférieur|supérieur))"
    r".{0,40}(detect|quanti|limit|seuil|grenze|\blo[dqr]\b|\b[mr]?dl\b)|^(kleiner|größer|groter|nicht nachw)"
)
_QUALIFIED = re.compile(
    r"(\D*?) ?\(?([+\N{MINUS SIGN}-]?[.,]?\d[\d.,'\s]*?(?:[eEdD][+-]?\d+)?)\)? ?([a-zA-Z]*)"
)

# These are for the names of columns, `squeezed`.
_QUALIFIER = re.compile(
    "qualifier|qual$|^q$|flag|remar[kq]|rmk|censor|detect|comment|note|bemerk|vorzeichen|^sign$|symbo+l"
    "|prefix|belowlo|^nd$|^bdl$"
)
_AFFIXES = re.compile(
    r"(qual(ifier)?s?|q|flags?|f|remarks?|rmk|cd|code|sign|op|lt|mod|prefix|cen(sored)?|nd|lab|text)*"
)
_OF_STATUS = re.compile("quality|^q[ac]|status|^code$|condition")  # there U may be "unchecked"
_OF_PROSE = re.compile(
    "comment|note|bemerk|type"
)  # there other limits are mentioned too, such as of recoveries
_TRUE_IF_BELOW = re.compile(
    "cen(sored)?(flag)?$|nondetect|below(lo[dq]|detection|limit)|^(is)?(nd|bdl)(flag)?$"
)
_TRUE_IF_MEASURED = re.compile("^(is)?detect(ed)?(flag)?$")
_TRUTHS = dict.fromkeys(["true", "t", "yes", "y", "1"], True) | dict.fromkeys(
    ["false", "f", "no", "n", "0"], False
)


def checked_codes(qualifiers: Any) -> Codes:
    """Return the argument of that name, as `Codes`."""
    given = {} if qualifiers is None else qualifiers
    if not isinstance(given, Mapping) or not all(mark in ("<", ">", "=") for mark in given.values()):
        raise InputError(f'qualifiers must be a dict such as {{"K": "<", "L": ">", "U": "="}}, not {given!r}')
    return {str(code).strip().casefold(): mark for code, mark in given.items()}


def squeezed(name: str) -> str:
    """Return the letters and digits of a name, in lower case."""
    return re.sub(r"[\W_]", "", name).casefold()


def stems(name: str) -> set[str]:
    """Return the `squeezed` forms in which a column's name appears in the names of those that go with it."""
    whole, bare = squeezed(name), squeezed(split_unit(name)[0])
    return {whole, bare, re.sub("(measure)?(value|va|a|num(eric)?)$", "", bare)} - {""}


def may_qualify(name: str) -> bool:
    """Return whether a column has such a name as one of qualifiers has."""
    return bool(_QUALIFIER.search(squeezed(name)))


def _mark(text: str, codes: Codes) -> str | None:
    """Return the mark that a qualifier stands for, or None. It may be one among several codes, as in "P,<"."""
    text = text.casefold()
    known, plain = _SIGNS | _LETTERS | _MEASURED | dict(codes), text.replace(".", "").strip("* ")
    if mark := known.get(text) or known.get(plain):
        return mark
    if mark := _mark_of_phrase(plain):
        return mark
    words = re.findall(r"[<>]=?|[^\s,;:<>]+", plain)
    if len(words) > 1 and all(len(word) <= 3 and not word.isdigit() for word in words):
        return next((known[word] for word in words if known.get(word, "=") != "="), None)
    return None


def _mark_of_phrase(text: str) -> str | None:
    """Return the mark of a text in lower case of which a clause is such as "not detected", or None."""
    clauses = [each.strip("*. ") for each in text.split(";")]
    if any(map(_BELOW.fullmatch, clauses)):
        return UNDETECTED
    return ">" if any(map(_ABOVE.fullmatch, clauses)) else None


def _refuse_doubtful(name: str, unknown: list[str], has_codes: bool) -> None:
    """Raise `InputError` if some of the `unknown` entries of a column may stand for a limit."""

    def is_doubtful(text: str) -> bool:
        words = re.findall(r"[^\s,;:*]+", text.replace(".", ""))
        are_codes = has_codes and (len(words) == 1 or all(len(word) <= 3 for word in words))
        return bool(_DOUBTFUL_PHRASE.search(text)) or (
            are_codes and any(map(_DOUBTFUL_CODE.fullmatch, words))
        )

    if doubtful := [text for text in unknown if is_doubtful(text.casefold())]:
        raise InputError(
            f"the column {name!r} has {str(doubtful)[1:-1]:.400}, which may stand for a detection limit. Say for each "
            f'whether it means "<", ">" or "=" for a measured value, as in qualifiers={{{doubtful[0]!r:.100}: "<"}}'
        )


def _marks_in(grid: Grid, position: int, codes: Codes, is_of_limits: bool) -> np.ndarray | None:
    """Return for each row the mark of its limit or else "", if any row has one.

    Unless the column `is_of_limits`, only what can mean nothing else counts: signs, and phrases such as "not detected".
    """
    name = squeezed(grid.names[position])
    below_if = True if _TRUE_IF_BELOW.search(name) else False if _TRUE_IF_MEASURED.search(name) else None
    rows, cells = pd.factorize(grid.cells[position])
    texts = [spelling(cell).casefold() for cell in cells]

    def mark(text: str) -> str | None:
        if not is_of_limits:
            if text in codes and may_qualify(name):
                return codes[text]
            if text in ("nd", "bdl") and _OF_STATUS.search(name):
                return UNDETECTED
            return _SIGNS.get(text) or (None if position in grid.numeric else _mark_of_phrase(text))
        if below_if is not None and text not in codes:
            if text in _TRUTHS:
                return UNDETECTED if _TRUTHS[text] == below_if else "="
            if is_number(text):
                raise InputError(
                    f"the column {grid.names[position]!r} has {text}, which is neither true nor false; "
                    'say what its codes mean, as with qualifiers={-1: "<", 1: ">"}'
                )
            text = {"left": "<", "right": ">"}.get(text, text)
        return _mark(text, codes)

    found = list(map(mark, texts))
    if (is_of_limits or may_qualify(name)) and not _OF_PROSE.search(name):
        unknown = [spelling(cell) for cell, each in zip(cells, found, strict=True) if each is None]
        _refuse_doubtful(grid.names[position], unknown, has_codes=is_of_limits)
    marks = np.array([(each or "").strip("=") for each in found], dtype=object)
    # A column of nothing but "<LOD" has the readings of another substance, which was never detected.
    is_of_readings = (
        not is_of_limits and all(marks) and not _OF_STATUS.search(name) and not set(texts) & set(_SIGNS)
    )
    return marks[rows] if any(marks) and not is_of_readings else None


def _is_of_limits(name: str) -> bool:
    """Return whether a column's name says that its codes are about limits, and not about a reading's status."""
    bare = squeezed(name)
    return may_qualify(name) and bool(_TRUE_IF_BELOW.search(bare) or not _OF_STATUS.search(bare))


def owner_of(grid: Grid, position: int, readings: list[int]) -> int | None:
    """Return the column of numbers after which this one is named, as "NO3 flag" is, or "r00618" after "p00618"."""
    name = squeezed(grid.names[position])
    for other in (*readings, *sorted(grid.numeric - {position})):
        for stem in stems(grid.names[other]):
            rests = {name.removeprefix(stem), name.removesuffix(stem)} - {name}
            if any(map(_AFFIXES.fullmatch, rests)) or (name[:1], "p" + name[1:]) == ("r", stem):
                return other
    return None


def qualifier_marks(grid: Grid, readings: list[int], codes: Codes, is_sought: bool) -> dict[int, np.ndarray]:
    """Return the marks that other columns give to the columns of `readings`, by the positions of those.

    Args:
        grid: The table.
        readings: The positions of the one column of readings, or of one for each well.
        codes: The user's own qualifiers.
        is_sought: Whether columns that the user has not named may qualify the readings.

    Raises:
        InputError: If a column has such marks, and it is unclear which readings they belong to.
    """
    found: dict[int, np.ndarray] = {}
    named = grid.positions.get("qualifier")
    spare = sorted(grid.cells.keys() - grid.positions.values()) if is_sought else []
    for position in spare if named is None else [named]:
        name, owner = grid.names[position], owner_of(grid, position, readings) if named is None else None
        if owner is not None and owner not in readings:
            continue
        is_of_limits = owner is not None or _is_of_limits(name)
        marks = _marks_in(grid, position, codes, is_of_limits or named is not None)
        if marks is None and is_of_limits and (owner is not None or len(readings) == 1):
            marks = _marks_of_copies(grid, position, readings[0] if owner is None else owner)
        if marks is None:
            continue
        if owner is None and (
            len(readings) > 1 or not (named is not None or _is_beside(grid, position, readings[0]))
        ):
            row = int((marks != "").argmax())
            raise InputError(
                f"{grid.unit} {grid.lines[row]}, column {name!r}: {spelling(grid.cells[position][row])!r} marks a "
                "detection limit, but it is unclear of which column. Name this column after that one, as in "
                f"{split_unit(grid.names[readings[0]])[0] + ' flag'!r}, or say which has the qualifiers of the "
                'readings with columns={"qualifier": "..."}, or None'
            )
        owner = readings[0] if owner is None else owner
        found[owner] = np.where(marks == "", found.get(owner, ""), marks)
    return found


def _marks_of_copies(grid: Grid, position: int, reading: int) -> np.ndarray | None:
    """Return the marks of a column that repeats readings as they were reported, such as "<0.01" beside 0.01.

    Raises:
        InputError: If the reading beside such a limit is zero or half of it, and so is a substitute.
    """
    marks = np.full(len(grid.lines), "", object)
    for row, cell in enumerate(grid.cells[position]):
        if isinstance(cell, str) and cell[:1] in _SIGNS:
            text, mark = _split(cell, {})
            value, limit = grid.cells[reading][row], parse_either(text)
            if mark == "<" and limit != 0 and parse_either(value) in (0, limit / 2):
                raise InputError(
                    f"{grid.unit} {grid.lines[row]}: the reading {spelling(value)} stands in for {cell!r}; read "
                    f'the limit itself, with columns={{"value": "{grid.names[position]}"}} or in the reading\'s cell'
                )
            marks[row] = mark if is_missing(value) or parse_either(value) == limit else ""
    return marks if any(marks) else None


def _is_beside(grid: Grid, position: int, reading: int) -> bool:
    """Return whether a column of marks that is not named after any other can only be meant for the readings."""
    bare = [re.sub(r"\d", "", squeezed(name)) for name in grid.names]
    others = grid.numeric - set(grid.positions.values()) - {position}
    if bare[position] and bare.count(bare[position]) > 1:
        return False
    if not may_qualify(grid.names[position]) and not _OF_STATUS.search(bare[position]):
        is_before = position == reading - 1  # as a sign stands before its number
        return is_before or (position + 1 not in others and position == reading + 1) or not others
    # Such names as "ResultValue" and "ResultFlag" belong together.
    is_akin = len(bare[reading]) >= 6 and bare[position].startswith(bare[reading][:6])
    return is_akin or abs(position - reading) == 1 or not others & {position - 1, position + 1}


def split_off_marks(
    table: Table, codes: Codes, is_nodata: Callable[[float], bool]
) -> tuple[Table, NDArray[np.int8]]:
    """Return the table with the bare number of each limit as its value, and -1 for "<", 1 for ">" or else 0.

    A number that `is_nodata` is no limit, and gives way to the entry in the column of limits.

    Raises:
        InputError: If a reading is said to lie beyond a limit, and the table does not say which.
    """
    values = table.cells["value"].copy()
    marks = (
        table.cells["qualifier"].copy() if "qualifier" in table.cells else np.full(len(values), "", object)
    )
    worded = [row for row in rows_with_words(values).tolist() if values[row]]
    known = {text: _split(text, codes) for text in set(values[worded])}
    for row in worded:
        values[row], mark = known[values[row]]
        if mark and marks[row] and (mark == ">") != (marks[row] == ">"):
            raise table.error("value", row, "has a qualifier that says the opposite")
        marks[row] = mark or marks[row]
    limits, units = table.cells.get("limit"), table.cells["unit"].copy() if "unit" in table.cells else None
    limited = np.flatnonzero(marks)
    for row in limited.tolist():
        limit, number = "" if limits is None else limits[row], parse_either(values[row])
        is_substitute = marks[row] == UNDETECTED and (number == 0 or number < parse_either(limit))
        if not (is_missing(values[row]) or is_substitute or is_nodata(number)):
            continue
        if not is_number(limit):
            raise InputError(
                f"{table.place('value', row)}: the reading is {'above' if marks[row] == '>' else 'below'} a limit "
                f"that is not given{f' in {text[:40]!r}' if (text := spelling(table.cells['value'][row])) else ''}. "
                'Write it as in "<0.01", or name the column of the limits with columns={"limit": "..."}'
            )
        values[row] = limit
        if units is not None and "limit unit" in table.cells:
            units[row] = table.cells["limit unit"][row] or units[row]
    sides = np.zeros(len(values), np.int8)
    sides[limited] = np.where(marks[limited] == ">", 1, -1)
    return table.replacing(value=values, **({} if units is None else {"unit": units})), sides


def _split(text: str, codes: Codes) -> tuple[str, str]:
    """Return the number and the mark of a cell such as "< 0,01", "0.01 U" or "ND". Other text stays, unmarked."""
    if len(text) > 80:
        return text, ""
    if match := _QUALIFIED.fullmatch(text):
        marks = [_mark(word.strip(), codes) for word in (match[1], match[3]) if word.strip()]
        if marks and None not in marks:
            return match[2].strip(), "<" if "<" in marks else str(marks[0]).strip("=")
    mark = _mark(text, codes)
    return (text, "") if mark in (None, "=") else ("", str(mark))
