"""Times that are dates or durations, and the clock by which a model counts them as numbers."""

import datetime
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from infdim_bayes.errors import InputError
from infdim_bayes.runtime.checks import Array, finite_array, row_name
from infdim_bayes.runtime.decoding import is_date

type Times = Array | pd.DatetimeIndex | pd.TimedeltaIndex
"""Times are numbers, dates or durations."""

type TimesLike = Any
"""Users give times as numbers; as dates or durations of NumPy, pandas, xarray or Python; or as ISO 8601 text."""

type TimeUnit = str | datetime.timedelta | np.timedelta64
"""A unit of time is a name, such as "day", or a duration."""

MAX_YEARS = 7000
"""Numbers become dates only within so many years of their start, since Python's calendar ends in 9999."""

_SECONDS = {
    "ns nanosecond": 1e-9,
    "us µs microsecond": 1e-6,
    "ms millisecond": 1e-3,
    "s sec second": 1,
    "min minute": 60,
    "h hr hour": 3600,
    "d day": 86400,
    "w wk week": 7 * 86400,
    "a y yr year": 365.25 * 86400,
}
_LENGTHS = {
    name: pd.Timedelta(round(1e9 * seconds), "ns")
    for names, seconds in _SECONDS.items()
    for name in names.split()
}


def length_of(unit: str) -> pd.Timedelta | None:
    """Return the duration that a name such as "h" or "days" stands for, or None. A year has 365.25 days."""
    name = unit.strip().lower()
    return _LENGTHS.get(name.removesuffix("s") if len(name) > 2 else name)


def as_times(name: str, values: TimesLike) -> Times:
    """Return dates or durations as an index of pandas, even a single one, and anything else as finite numbers.

    Raises:
        InputError: If an entry is missing, or the entries are not all of one kind.
    """
    try:
        times = _as_index(values)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} cannot be taken as dates or durations: {error}") from None
    if times is None:
        return finite_array(name, values)
    if times.hasnans:
        raise InputError(f"{name} has no date or duration in {row_name(times.isna().argmax())}")
    return times.rename(None)


def _as_index(values: TimesLike) -> pd.DatetimeIndex | pd.TimedeltaIndex | None:
    """Return the dates or the durations, or None if the values are neither."""
    if getattr(getattr(values, "dtype", None), "kind", "") in ("m", "M"):
        if np.ma.is_masked(values):
            raise ValueError("some are masked")
        if values.dtype in ("m8[M]", "m8[Y]"):
            raise ValueError("months and years differ in length")
        return pd.Index(values if isinstance(values, pd.Series | pd.Index) else np.atleast_1d(values))
    if isinstance(values, list | tuple):  # NumPy would make a duration of a number that stands beside one
        entries = list(values)
    elif np.asarray(values).dtype.kind in "OUmM":
        entries = list(np.atleast_1d(values))
    else:
        return None
    if not entries or not any(is_date(each) or isinstance(each, str) for each in entries):
        return None
    with suppress(TypeError, ValueError):
        if not any(map(is_date, entries)) and [float(each) for each in entries]:
            return None
    given = [each for each in entries if not pd.isna(each)]
    if given and all(isinstance(each, datetime.timedelta | np.timedelta64) for each in given):
        return pd.to_timedelta(entries)
    stamps = [pd.NaT if pd.isna(each) else _as_date(each) for each in entries]
    zones = {each.tzinfo for each in stamps if each is not pd.NaT}
    if None in zones and len(zones) > 1:
        raise ValueError("some have an offset from UTC, and some have none")
    return pd.to_datetime(stamps, utc=len(zones) > 1)


def _as_date(entry: Any) -> pd.Timestamp:
    if getattr(entry, "calendar", None) in ("standard", "gregorian", "proleptic_gregorian"):  # of cftime
        entry = entry.isoformat()
    if isinstance(entry, str):
        with suppress(ValueError):
            return pd.to_datetime(str(entry), format="ISO8601")
        raise ValueError(f"{str(entry)[:40]!r} is not a date like 2021-03-01 or 2021-03-01T12:00+01:00")
    if isinstance(entry, pd.Period):
        raise TypeError("a period is no instant; choose one with .to_timestamp()")
    if not isinstance(entry, datetime.date | np.datetime64):
        raise TypeError(f"{entry!r:.60} is not a date of the usual calendar, or stands among another kind")
    return pd.Timestamp(entry)


def written(time: Any) -> str:
    """Return a time as messages and reports show it. Midnight is left out, unless it has an offset from UTC."""
    if isinstance(time, pd.Timestamp):
        return time.isoformat(" ").removesuffix(" 00:00:00")
    return str(time) if isinstance(time, pd.Timedelta) else f"{time:.10g}"


@dataclass(frozen=True)
class Clock:
    """This relates the numbers that a model has for its time to dates and durations.

    Attributes:
        unit: The duration for which the number 1 stands, if that is known.
        label: What tables call that unit.
        start: The date for which the number 0 stands, if that is known.
    """

    unit: pd.Timedelta | None = None
    label: str = ""
    start: pd.Timestamp | None = None

    @classmethod
    def of_model(cls, times: Times, time_unit: TimeUnit | None, start: TimesLike | None) -> Self:
        """Return the clock that a model's arguments of these names describe."""
        if start is not None:
            if not isinstance(dates := as_times("start", start), pd.DatetimeIndex) or len(dates) != 1:
                raise InputError(f'start must be one date, such as "2021-03-01", not {start!r}')
            start = dates[0]
        elif isinstance(times, pd.DatetimeIndex) and len(times):
            start = times[0]
        if time_unit is None:
            return cls(start=start)
        unit = length_of(time_unit) if isinstance(time_unit, str) else None
        if isinstance(time_unit, datetime.timedelta | np.timedelta64):
            unit = as_times("time_unit", time_unit)[0]
        if unit is None or unit <= pd.Timedelta(0):
            raise InputError(
                'time_unit must be "second", "minute", "hour", "day", "week", "year" or a positive duration, '
                f"not {time_unit!r}"
            )
        return cls(unit, str(time_unit) if isinstance(time_unit, str) else str(unit), start)

    @classmethod
    def of_unit(cls, unit: str) -> Self | None:
        """Return the clock that a unit such as "days since 2021-03-01" describes, or None for another unit."""
        label, since, start = unit.partition(" since ")
        if not since:
            return None
        if length_of(label) is None:
            raise InputError(f"the times are in {unit!r}, but {label!r} is no fixed length of time")
        return cls.of_model(np.empty(0), label, start)

    def count(self, name: str, times: Times, unit: str | None = None) -> Array:
        """Return times as the model's numbers. Those that are numbers already may have a `unit` of their own.

        Raises:
            InputError: If the clock lacks the unit or the start that this takes. The message has the `name`.
        """
        if self.unit is None:
            if isinstance(times, pd.Index) or self.start is not None:
                raise InputError(
                    f"{name} stand for dates or durations, so the model needs the unit of time of its "
                    'coefficients: pass time_unit="day", "hour" or "second" to it'
                )
            return times
        if not isinstance(times, pd.Index):
            if (length := length_of(unit) if unit and unit != self.label else self.unit) is None:
                raise InputError(
                    f"{name} are in {unit!r}, which cannot be converted to the model's {self.label!r}; "
                    'state their unit with units={"t": ...}'
                )
            return times * (length / self.unit)
        if isinstance(times, pd.DatetimeIndex):
            times = times - self._start_for(name, times)
        return times.total_seconds().to_numpy() / (self.unit.value / 1e9)

    def _start_for(self, name: str, dates: pd.DatetimeIndex) -> pd.Timestamp:
        if self.start is None:
            raise InputError(
                f"{name} are dates, but the model's times are not. Give it dates as times, or the date of "
                'its time 0 as start="2021-03-01"'
            )
        if (dates.tz is None) != (self.start.tz is None):
            raise InputError(
                f"{name} have {'no' if dates.tz is None else 'an'} offset from UTC, unlike the model's start, "
                f"{written(self.start)}. Give both a time zone, as with pd.date_range(..., tz='UTC') and "
                "read_observations(..., timezone='UTC')"
            )
        return self.start

    def dates(self, numbers: Array) -> pd.DatetimeIndex | None:
        """Return the dates of the model's numbers, to a microsecond, or None if the clock has no start."""
        if self.start is None or self.unit is None:
            return None
        microseconds = np.rint(numbers * (self.unit.value / 1000))
        if np.abs(microseconds).max(initial=0) > MAX_YEARS * _LENGTHS["year"].value / 1000:
            raise InputError(
                f"the times reach over {MAX_YEARS} years from {written(self.start)}, too far for dates"
            )
        return self.start.as_unit("us") + pd.Index(microseconds.astype("m8[us]"))
