"""Dates and durations as tables write them.

pandas guesses the order of day and month from a column's first entry, and knows neither the names of time zones nor
those of months in other languages. So the fields of the entries are found here, and pandas makes dates of them.
"""

import datetime
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from infdim_bayes.core.dates import length_of
from infdim_bayes.errors import InputError
from infdim_bayes.io.observations.cells import BATCH, Mask, Table, is_number, spelling

MAX_LENGTH = 64
"""No date is longer, even with the names of its day and its month."""
OPTIONS = {"dmy": "dayfirst=True", "mdy": "dayfirst=False", "ymd": "yearfirst=True"}
"""Each order of day, month and year is chosen by this argument."""

_MONTH_NAMES = [  # in English, German, French, Spanish, Dutch, Italian and Portuguese
    "january januar jänner janvier enero januari gennaio janeiro",
    "february februar février fevrier febrero februari febbraio fevereiro",
    "march märz maerz mrz mars marzo maart mrt março",
    "april avril abril aprile",
    "may mai mayo mei maggio maio",
    "june juni juin junio giugno junho",
    "july juli juillet julio luglio julho",
    "august août aout agosto augustus",
    "september septembre septiembre settembre setembro",
    "october oktober octobre octubre ottobre outubro",
    "november novembre noviembre novembro",
    "december dezember décembre decembre diciembre dicembre dezembro",
]
ZONES = {
    name: hours
    for hours, names in {
        0: "z ut utc gmt wet", 1: "cet mez west bst", 2: "cest mesz eet sast", 3: "eest msk", 8: "awst", 9: "jst",
        9.5: "acst", 10: "aest", 10.5: "acdt", 11: "aedt", 12: "nzst", 13: "nzdt", -2.5: "ndt", -3: "adt", -3.5: "nst",
        -4: "edt ast", -5: "est cdt", -6: "cst mdt", -7: "mst pdt", -8: "pst akdt", -9: "akst", -10: "hst",
    }.items()
    for name in names.split()
}  # fmt: skip
"""These are the offsets from UTC, in hours, for which the usual abbreviations stand."""

# The patterns are for the shape of an entry: its lower case, with 0 for every digit.
_MONTH = r"(?P<name>[^\W\d_]{3,10})\.?"
_DAY = r"(?P<day>00?)(?:st|nd|rd|th|er)?"
_DATES = [
    r"(?P<year>0000)(?P<mark>[-/. ])(?P<month>00?)(?P=mark)(?P<day>00?)",
    r"(?P<day>00?)(?P<open>[-/. ]|\. )(?P<month>00?)(?P=open)(?P<year>0000|00)",
    rf"{_DAY}(?:\. |[-/. ])?{_MONTH}(?:, |[-/ ])?(?P<year>0000|00)",
    rf"{_MONTH}[-/ ]?{_DAY}(?:, ?|[-/ ])(?P<year>0000|00)",
    rf"(?P<year>0000)[-/ ]?{_MONTH}[-/ ]?(?P<day>00?)",
    r"(?P<year>0000)(?P<month>00)(?P<day>00)(?P<compact>)",
]
_CLOCK = (
    r"(?P<hour>00?)(?:(?P<colon>[:.h]|(?<=00))(?P<minute>00)"
    r"(?:(?P=colon)(?P<second>00)(?:[.,](?P<fraction>0{1,6})0*)?)?)?(?: ?(?P<half>[ap])\.?m\.?| uhr)?"
)
_ZONE = r"(?: ?\(?(?P<zone>[a-z]{1,4})\)?)?(?: ?(?P<sign>[+-])(?P<zone_hour>00?)(?::?(?P<zone_minute>00))?)?"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )?"
_BEFORE_CLOCK = r"(?:[t_:]|,? | - )"
_PATTERNS = [
    re.compile(rf"{_WEEKDAY}{date}(?:{_BEFORE_CLOCK}{'?' * ('compact' in date)}{_CLOCK}|(?![+-])){_ZONE}")
    for date in _DATES
] + [
    re.compile(month)
    for month in (
        r"(?P<year>0000)[-/](?P<month>00)",
        r"(?P<month>00?)[-/](?P<year>0000)",
        rf"{_MONTH}[-/ ](?P<year>0000)",
    )
]
_NUMBERS = ("year", "month", "day", "hour", "minute", "second", "fraction", "zone_hour", "zone_minute")
_ZEROS = str.maketrans("123456789", "0" * 9)
_COMPACT = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])([0-2]\d([0-5]\d){0,2})?")
_ELAPSED = re.compile(r"(-?\d{1,5} days?,? \+?)?\d{1,6}:[0-5]\d:[0-5]\d(\.\d+)?")
_COUNTED = re.compile(r"(-?\d{1,9}(?:\.\d+)?) ?([a-zµ]+)", re.IGNORECASE)
_ZONED = re.compile(r":\d\d(\.\d+)? ?([+-][\d:]+|(?![ap]m)[a-z]+)$", re.IGNORECASE)
_TIME_OF_DAY = re.compile(r"\d\d?:\d\d.*")


@dataclass(frozen=True)
class DateOptions:
    """This is what the user says of a table's dates.

    Attributes:
        order: One of the `OPTIONS`, or None.
        zone: The time zone of the dates that have no offset from UTC, or None.
    """

    order: str | None
    zone: datetime.tzinfo | None

    @staticmethod
    def checked(dayfirst: Any, yearfirst: Any, timezone: Any) -> "DateOptions":
        """Return the options that these arguments of `read_observations` give."""
        if dayfirst not in (None, True, False) or yearfirst not in (True, False) or (dayfirst and yearfirst):
            raise InputError("dayfirst and yearfirst must be True or False, and only one can be True")
        try:
            if not isinstance(timezone, str | datetime.tzinfo | None):
                raise TypeError
            zone = pd.Timestamp("2000-01-01", tz=timezone).tz
        except (KeyError, OSError, TypeError, ValueError):
            raise InputError(
                f'timezone must be such as "UTC", "Europe/Berlin" or "-05:00", not {timezone!r}'
            ) from None
        order = "ymd" if yearfirst else None if dayfirst is None else "dmy" if dayfirst else "mdy"
        return DateOptions(order, zone)


def dates_or_durations(table: Table, keep: Mask, options: DateOptions) -> pd.Index | None:
    """Return the column t in the rows to `keep`, or None if it has numbers. All rows help to settle the order.

    Raises:
        InputError: If one of those rows has no valid date, or the column leaves the order of day and month open.
    """
    if isinstance(times := table.cells["t"], pd.Index):
        table.require("t", ~(keep & times.isna()), "")
        return (
            _in_zone(table, times, keep, options.zone) if isinstance(times, pd.DatetimeIndex) else times[keep]
        )
    first = int(keep.argmax())
    is_numeric = is_number(times[first]) and not all(
        _COMPACT.fullmatch(spelling(each)) for each in times[keep]
    )
    if is_numeric and "t+1" not in table.cells:
        return None
    table = table.replacing(t=_joined(table, first))
    text = table.cells["t"][first]
    if _ELAPSED.fullmatch(text) or ((count := _COUNTED.fullmatch(text)) and length_of(count[2])):
        return _durations(table.select(keep))
    if re.fullmatch(r"\d{1,4}:\d\d(\.\d+)?", text):
        raise table.error("t", first, "may be hours and minutes, or minutes and seconds; write it as h:mm:ss")
    return _dates(table, keep, options)


def _joined(table: Table, first: int) -> np.ndarray:
    """Return the texts of the column t, joined with the columns that have the rest of each date."""

    def texts(key: str) -> list[str]:
        return [cell if isinstance(cell, str) else spelling(cell) for cell in table.cells[key]]

    pieces = [texts("t"), *(texts(key) for key in table.cells if key.startswith("t+"))]
    if len(pieces) >= 3 and len(pieces[0][first]) == 4 and all(each[first].isdigit() for each in pieces):
        form = "{}-{}-{} {:0>2}:{:0>2}:{:0>2}"  # year, month, day and so on
        rows = zip(*pieces, strict=True)
        return np.array([form.format(*row, "", "", "") for row in rows], dtype=object)
    if "date" in table.cells and _TIME_OF_DAY.fullmatch(pieces[0][first]):
        pieces.insert(0, texts("date"))
    elif "clock" in table.cells and not any(":" in each.removesuffix(" 00:00:00") for each in pieces[0]):
        clocks = texts("clock")
        if any(re.fullmatch(r"\d\d?[:.]\d\d.*|\d{4}", each) for each in clocks):
            pieces.append(clocks)
    if len(pieces) > 1:
        # A workbook's dates have a midnight.
        pieces[0] = [each.removesuffix(" 00:00:00") for each in pieces[0]]
        if any(each.isdigit() and int(each) > 24 for each in pieces[1]):  # 930 is 09:30
            pieces[1] = [each.zfill(4) if each.isdigit() else each for each in pieces[1]]
    if "zone" in table.cells and not (_ELAPSED.fullmatch(start := pieces[0][first]) or _ZONED.search(start)):
        pieces.append(texts("zone"))
    joined = (
        pieces[0] if len(pieces) == 1 else [" ".join(filter(None, row)) for row in zip(*pieces, strict=True)]
    )
    return np.array(joined, dtype=object)


def _durations(table: Table) -> pd.TimedeltaIndex:
    def spelled(text: str) -> str | None:
        if (count := _COUNTED.fullmatch(text)) and (unit := length_of(count[2])):
            return f"{float(count[1]) * unit.value / 1000:.3f} us"
        return text if _ELAPSED.fullmatch(text) else None

    durations = pd.to_timedelta(list(map(spelled, table.cells["t"])), errors="coerce")
    table.require("t", durations.notna(), "is not a duration, as the column's first entry is")
    return durations


def _dates(table: Table, keep: Mask, options: DateOptions) -> pd.DatetimeIndex:
    batches = np.array_split(table.cells["t"], 1 + len(keep) // BATCH)
    parts = [(_fields(texts), codes) for codes, texts in map(pd.factorize, batches)]
    fields = {key: np.concatenate([part[key][codes] for part, codes in parts]) for key in parts[0][0]}
    advice = "is not a number, a duration, or a date such as 2021-03-01 12:00, 1.3.2021 or 1 Mar 2021"
    table.require("t", fields["is_date"] | ~keep, advice)
    stated = table.units.get("t", "").lower()
    order = options.order or _order_in(stated) or _only_order(table, fields)
    days = _days(fields, order)
    hint = f" with {OPTIONS[order]}" if options.order else "; if its year comes first, pass yearfirst=True"
    is_valid = ~np.isnat(days) | ~keep
    table.require(
        "t", is_valid, "is no date of the calendar" + hint * bool(fields["is_open"][~is_valid].any())
    )
    if table.unit != "line":
        _refuse_half_converted(table, fields)
    local = pd.DatetimeIndex(days + fields["microseconds"].astype("m8[us]"))
    offsets = fields["offset"]
    if zone := re.search(rf"\b(utc|gmt)\b.*|^({'|'.join(ZONES)})$", stated):
        in_header = _fields(np.array([f"2000-01-01 {zone[0]}"], dtype=object))["offset"]
        offsets = np.where(np.isnan(offsets), in_header, offsets)
    has_offset = keep & ~np.isnan(offsets)
    if not has_offset.any():
        return _in_zone(table, local, keep, options.zone)
    if options.zone is None:
        cause = "has no offset from UTC, as other dates have; pass timezone= for such dates"
        table.require("t", has_offset | ~keep, cause)
    universal = local.to_numpy() - (60e6 * np.nan_to_num(offsets)).astype("m8[us]")
    if (lacks_offset := keep & ~has_offset).any():
        universal[lacks_offset] = _in_zone(table, local, lacks_offset, options.zone).tz_convert(None)
    minutes = offsets[keep][0] if np.ptp(offsets[keep]) == 0 else 0
    shown_in = options.zone or datetime.timezone(datetime.timedelta(minutes=minutes))
    return pd.DatetimeIndex(universal[keep], tz="UTC").tz_convert(shown_in)


def _in_zone(
    table: Table, dates: pd.DatetimeIndex, keep: Mask, zone: datetime.tzinfo | None
) -> pd.DatetimeIndex:
    """Return the dates to `keep` in a time zone, of whose clocks they are the readings unless they have their own."""
    if zone is None or dates.tz is not None:
        return dates[keep] if zone is None else dates[keep].tz_convert(zone)
    try:
        return dates[keep].tz_localize(zone, ambiguous="infer")
    except ValueError:
        local = dates[keep].tz_localize(zone, ambiguous="NaT", nonexistent="NaT")
    cause = (
        f"is skipped or repeated when the clocks change in {zone}. Add its offset from UTC; or, for a clock "
        'that ignores summer time, pass an offset such as timezone="+01:00"'
    )
    table.select(keep).require("t", local.notna(), cause)
    return local


type Fields = dict[str, np.ndarray]
"""These arrays have an entry for each date. Where its order `is_open`, the day is the first number."""


def _fields(texts: np.ndarray) -> Fields:
    """Return the fields of these texts. Those of one shape have them in the same places, and are read together."""
    fields: Fields = {key: np.zeros(len(texts), np.int64) for key in ("year", "month", "day", "microseconds")}
    fields |= {key: np.zeros(len(texts), bool) for key in ("is_date", "is_open", "is_short")}
    fields["offset"] = np.full(len(texts), np.nan)
    for match, numbers, rows in _by_shape(texts):
        words = {key: word for key, word in match.groupdict().items() if word}
        month = _month(words["name"]) if "name" in words else numbers["month"]
        hour, minute, second = (numbers[key] for key in ("hour", "minute", "second"))
        is_date = (minute < 60) & (second <= 60) & (3600 * hour + 60 * minute + second <= 86400)
        if "half" in words:
            is_date &= hour <= 12
            hour = hour % 12 + 12 * (words["half"] == "p")
        if month is None or words.get("zone", "z") not in ZONES:
            continue
        if "sign" in words:
            minutes = 60 * numbers["zone_hour"] + numbers["zone_minute"]
            is_date &= minutes <= 14 * 60
            fields["offset"][rows] = minutes if words["sign"] == "+" else -minutes
        elif "zone" in words:
            fields["offset"][rows] = 60 * ZONES[words["zone"]]
        fraction = numbers["fraction"] * 10 ** (6 - len(words.get("fraction", "")))
        fields["microseconds"][rows] = 10**6 * (3600 * hour + 60 * minute + second) + fraction
        fields["year"][rows], fields["month"][rows] = numbers["year"], month
        fields["day"][rows] = numbers["day"] if "day" in words else 1
        fields["is_date"][rows], fields["is_open"][rows] = is_date, "open" in words
        fields["is_short"][rows] = len(words["year"]) == 2
    return fields


def _by_shape(texts: np.ndarray) -> Iterator[tuple[re.Match[str], Fields, NDArray[np.intp]]]:
    """Yield for each shape that is a date's its match, the `_NUMBERS` of its texts, and where those are."""
    plain = np.array([" ".join(text.lower().split()) for text in texts], dtype=object)
    codes, shapes = pd.factorize(np.array([text.translate(_ZEROS) for text in plain], dtype=object))
    groups = np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])
    for shape, rows in zip(shapes, groups, strict=True):
        matches = (pattern.fullmatch(shape) for pattern in _PATTERNS if len(shape) <= MAX_LENGTH)
        if match := next(filter(None, matches), None):
            characters = plain[rows].astype(f"U{len(shape)}").view(np.int32).reshape(len(rows), -1)
            spans = {key: match.span(key) if key in match.re.groupindex else (0, 0) for key in _NUMBERS}
            numbers = {
                key: (characters[:, start:stop] - ord("0")) @ 10 ** np.arange(stop - start)[::-1]
                for key, (start, stop) in spans.items()
            }
            yield match, numbers, rows


def _month(word: str) -> int | None:
    """Return the number of the only month whose name starts with this word."""
    months = [i for i, names in enumerate(_MONTH_NAMES, 1) if any(n.startswith(word) for n in names.split())]
    return months[0] if len(months) == 1 else None


def _days(fields: Fields, order: str) -> np.ndarray:
    """Return the midnights of the dates in this order of their numbers, with NaT where there is no such day."""
    year, month, day = fields["year"], fields["month"], fields["day"]
    if order == "mdy":
        day, month = np.where(fields["is_open"], [month, day], [day, month])
    if order == "ymd":
        day, year = np.where(fields["is_short"], [year, day], [day, year])
        month = np.where(fields["is_open"] & ~fields["is_short"], 0, month)
    latest = datetime.date.today().year + 1  # nothing was measured in the future
    year = np.where(fields["is_short"], latest - (latest - year) % 100, year)
    codes, keys = pd.factorize(10_000 * year + 100 * month + day)
    texts = [f"{key // 10_000:04}-{key // 100 % 100:02}-{key % 100:02}" for key in keys.tolist()]
    return pd.to_datetime(texts, format="%Y-%m-%d", errors="coerce").as_unit("us").to_numpy()[codes]


def _order_in(pattern: str) -> str | None:
    """Return the order that a header's pattern such as "dd/mm/yyyy" states."""
    starts = {"dd mm": "dmy", "tt mm": "dmy", "jj mm aa": "dmy", "mm dd": "mdy", "yy mm dd": "ymd"}
    return next(
        (order for start, order in starts.items() if re.sub("[-/.]", " ", pattern).startswith(start)), None
    )


def _only_order(table: Table, fields: Fields) -> str:
    """Return the order of day and month in which the whole column has dates, or raise if that leaves a choice."""
    rows = np.flatnonzero(fields["is_date"] & fields["is_open"])
    if not len(rows):
        return "dmy"
    fields = {key: column[rows] for key, column in fields.items()}
    days = {order: _days(fields, order) for order in OPTIONS}
    only = {a: np.isnat(days[b]) & ~np.isnat(days[a]) for a, b in (("dmy", "mdy"), ("mdy", "dmy"))}
    if only["dmy"].any() and only["mdy"].any():
        other = rows[only["dmy"].argmax()]
        raise table.error(
            "t",
            rows[only["mdy"].argmax()],
            f"has its month first, but {table.cells['t'][other]!r} in {table.unit} {table.lines[other]} has its day "
            "first; if the years come first, pass yearfirst=True",
        )
    orders = [order for order in only if only[order].any()] or list(only)
    if np.isnat(days[orders[0]]).any():
        return orders[0]
    # Two digits in front are seldom the year. They may be, if the record is shorter when it is read so.
    if not np.isnat(days["ymd"]).any() and np.ptp(days["ymd"]) < min(np.ptp(days[each]) for each in orders):
        orders.append("ymd")
    differs = np.any([days[order] != days[orders[0]] for order in orders], axis=0)
    if differs.any():
        row = int(differs.argmax())
        choices = [f"{OPTIONS[order]} for {pd.Timestamp(days[order][row]):%d %B %Y}" for order in orders]
        raise table.error(
            "t", rows[row], f"is ambiguous, as the whole column is: pass {', or '.join(choices)}"
        )
    return orders[0]


def _refuse_half_converted(table: Table, fields: Fields) -> None:
    """Raise `InputError` if a spreadsheet seems to have made dates of just those texts that fitted its own order."""
    is_text, is_own = (fields["is_date"] & (fields["is_open"] == flag) for flag in (True, False))
    is_late = np.maximum(fields["day"], fields["month"]) > 12
    is_doubtful = is_own & (fields["day"] != fields["month"])
    if is_text.any() and is_late[is_text].all() and not is_late[is_own].any():
        cause = (
            "stands among dates that stayed text, so a spreadsheet may have swapped its day and month. "
            "Read the file from which it was made, or write all dates in one way"
        )
        table.require("t", ~is_doubtful, cause)
