"""Which columns are sought in a table, and which of its names stand for them."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Integral
from typing import Any

from infdim_bayes.errors import InputError
from infdim_bayes.io.observations.cells import NUMERIC, UNDECODED, Positions
from infdim_bayes.io.observations.entries.limits import squeezed, stems
from infdim_bayes.io.observations.entries.units import describes_time, split_unit

type ColumnNames = Mapping[str, str | None]
"""These are the user's names for some of the columns, by their keys. None leaves a column out."""

COLUMNS = (*NUMERIC, "name", "part")
"""These columns are taken by their own names."""
COMPANIONS = ("qualifier", "limit", "unit")
"""These columns say more about the readings. Unless the user names them, they are known by customary names."""

# These are for the names of columns, `squeezed`.
_WELL = re.compile(
    r"(well|site|station|location|monitoringlocation|borehole|piezometer|sensor)(id|no|name|code|identifier)?|id"
)
_DATE = re.compile(r"date|datum|fecha|^data$|^day$|dt$")
_CLOCK = re.compile(r"time$|tm$|zeit$|^(heure|hora|tijd|ora)$")
_ZONE = re.compile(r"^tz$|tzcd$|timezone(code)?$|utcoffset|timedatumcd$")
_UNIT = re.compile(
    r"(result|measure|determinand)*(units?|uom)(code|cd|label|name)?[ab]?|einheit|eenheid|unité|unidad"
)
_LIMIT = re.compile(
    r"(method)?(detection|reporting|quantitation|quantification)*limit(measure)*(value|a)?|lo[dqr]|[mr]?dl|m?rl|rptlevva"
    r"|(nachweis|bestimmungs)grenze|procedureloqvalue"
)


def checked_columns(columns: Any) -> dict[str, str | None]:
    """Return the argument of that name. The further columns of a list for t get the keys "t+1", "t+2" and so on."""
    if not isinstance(columns, Mapping | None):
        raise InputError(f'columns must be a dict such as {{"x": "x_km"}}, not {columns!r}')
    given = dict(columns or {})
    for key in given:
        if key not in (*COLUMNS, *COMPANIONS):
            keys = ", ".join((*COLUMNS, *COMPANIONS))
            raise InputError(f"columns has the key {key!r}, but its keys must be among {keys}")
    if isinstance(pieces := given.get("t"), list | tuple) and pieces:
        given |= {f"t+{index}" if index else "t": name for index, name in enumerate(pieces)}
        given |= dict.fromkeys(["date", "clock", "zone"])
    for key, name in given.items():
        if not isinstance(name, str | Integral) and (name is not None or key in ("x", "value")):
            raise InputError(f"columns[{key!r}] must be the name of a column, not {name!r}")
    return {key: None if name is None else str(name) for key, name in given.items()}


def folded(names: Iterable[str]) -> set[str]:
    """Return the names in the form in which they are compared: without letter case and outer blanks."""
    return {name.strip().casefold() for name in names}


def spellings(names: Iterable[str]) -> set[str]:
    """Return the `folded` names, with and without their units."""
    return folded(each for name in names for each in (name, split_unit(name)[0]))


@dataclass(frozen=True)
class Wanted:
    """This describes a table with a row for each reading, which has that reading's place.

    Attributes:
        renamed: The user's names for the columns.
        selecting: The names of the columns by which the user selects rows. Their keys are "where " and the name.
    """

    renamed: ColumnNames
    selecting: Sequence[str] = ()

    required = ("x", "value")

    def name_of(self, key: str) -> str | None:
        """Return the name under which a column is sought."""
        return self.renamed.get(key, key if key in COLUMNS else None)

    @cached_property
    def numeric_names(self) -> set[str]:
        """These are the `folded` names of the columns of numbers that the table may have."""
        return folded(name for name in map(self.name_of, NUMERIC) if name is not None)

    def score(self, names: list[str]) -> int:
        """Return 0 if a line with these cells cannot be the header. Of its ways to be split, the highest is best."""
        return int(folded(str(self.name_of(key)) for key in self.required) <= spellings(names))

    def describe(self) -> str:
        """Return the words by which a message says what a header must name."""
        names = [repr(self.name_of(key)) for key in self.required]
        return f"the column{'s' * (len(names) > 1)} {' and '.join(names)}"

    def positions(self, names: list[str], place: str) -> Positions:
        """Return where each column is.

        Raises:
            InputError: Starting with `place`, if a column is missing or appears twice.
        """
        positions = self._by_name(names, place)
        self._complete(positions, names, place)
        required = [
            *self._required(positions),
            *(key for key, name in self.renamed.items() if name is not None),
        ]
        for key in [*required, *["y"] * ("z" in positions)]:
            if key not in positions:
                raise self._lacking(key, names, place)
        positions = self._companions(names, positions) | positions
        for name in self.selecting:
            matches = [i for i, found in enumerate(names) if found == name] or _alike(name, enumerate(names))
            if len(matches) != 1 and name not in COLUMNS:
                raise InputError(
                    f"{place}: where names {name!r}, which is not one column among {str(names)[:300]}"
                )
            positions |= {f"where {name}": matches[0]} if len(matches) == 1 else {}
        return positions

    def _required(self, positions: Positions) -> Sequence[str]:
        return self.required

    def _complete(self, positions: Positions, names: list[str], place: str) -> None:
        """Add the columns that this kind of table has under other names."""

    def _lacking(self, key: str, names: list[str], place: str) -> InputError:
        advice = ". The header is not UTF-8; save the file as UTF-8" if UNDECODED in "".join(names) else ""
        if key == "x" and "value" in self.required:
            advice = f", or give a table of the sensors' names and coordinates as places={advice}"
        return InputError(
            f"{place}: there is no column {self.name_of(key) or key!r} among {str(names)[:300]}; "
            f'name yours with columns={{"{key.partition("+")[0]}": "..."}}{advice}'
        )

    def _by_name(self, names: list[str], place: str) -> Positions:
        """Take the columns that the user names first, by exact spelling if possible, and last those with units."""
        positions: Positions = {}
        keys = dict.fromkeys([*self.renamed, *self.required, *COLUMNS])
        with_units: set[str] = set()
        for has_unit in (False, True):
            for key in keys:
                if (name := self.name_of(key)) is None or key in positions:
                    continue
                free = [(i, found) for i, found in enumerate(names) if i not in positions.values()]
                if has_unit:
                    free = [(i, self._without_unit(key, found, with_units)) for i, found in free]
                matches = [i for i, found in free if key in self.renamed and found == name] or _alike(
                    name, free
                )
                if len(matches) > 1 and (key not in ("name", "part") or key in self.renamed):
                    raise InputError(f"{place}: the column {name!r} appears {len(matches)} times")
                if matches:
                    positions[key] = matches[0]
                    with_units |= {key} if has_unit else set()
        return positions

    def _without_unit(self, key: str, name: str, with_units: set[str]) -> str:
        """Return a name without its unit, if it may then be this column. So far, those `with_units` were found so."""
        stem, unit = split_unit(name, is_time=key == "t")
        if key in self.renamed or key in self.required:
            return stem
        if key == "t" and not (describes_time(unit) or _DATE.search(unit.lower())):  # "T (°C)" is no time
            return name
        if key == "z":  # beside a plain x and y, "z (m)" is an elevation among other facts
            return stem if "x" in with_units else name
        return stem if key in ("y", "t", "std") and (with_units or name.endswith((")", "]"))) else name

    def _companions(self, names: list[str], positions: Positions) -> Positions:
        """Return the columns whose names suggest that they go with the times or with the readings."""
        found: Positions = {}
        free = {i: name for i, name in enumerate(names) if i not in positions.values()}
        bare = {i: squeezed(split_unit(name, is_time=True)[0]) for i, name in free.items()}
        if (t := positions.get("t")) is not None:
            beside, after = [t + 1, t - 1], range(t + 1, t + 5)
            for key, pattern, near in (
                ("date", _DATE, beside[::-1]),
                ("clock", _CLOCK, beside),
                ("zone", _ZONE, after),
            ):
                found |= _first(key, [i for i in near if pattern.search(bare.get(i, ""))])
        if "value" in positions:
            own = stems(names[positions["value"]])
            limits = _named_after(own, _LIMIT, bare) or _named_after({""}, _LIMIT, bare)
            found |= {"limit": limits[0]} if len(limits) == 1 else {}
            if (limit := positions.get("limit", found.get("limit"))) is not None:
                found |= _first("limit unit", _named_after(stems(names[limit]), _UNIT, bare))
            units = _named_after(own, _UNIT, bare) or _named_after({""}, _UNIT, bare)
            found |= {"unit": units[0]} if len(units) == 1 else {}
        return {key: position for key, position in found.items() if key not in self.renamed}


@dataclass(frozen=True)
class WantedPlaces(Wanted):
    """This describes a table with a row for each well, which has its name and its coordinates.

    Attributes:
        label: What the column of the names is called in the table of the readings, if the user says so.
    """

    label: str | None = None

    required = ("x",)  # type: ignore[assignment]

    def name_of(self, key: str) -> str | None:
        return super().name_of(key) if key in ("x", "y", "z") else None

    def _complete(self, positions: Positions, names: list[str], place: str) -> None:
        free = [(i, name) for i, name in enumerate(names) if i not in positions.values()]
        positions |= _first("name", [*_labels(free, self.label), *(i for i, _ in free)])


@dataclass(frozen=True)
class WantedByName(Wanted):
    """This describes a table whose readings have their places in another: a long one, or a wide one.

    A long one has a column of names. A wide one has a row for each time, and a column for each well, whose key is
    "well " and its position.

    Attributes:
        wells: The `well_key` of each name that has a place.
        label: What the column of the names is called in the table of the places.
    """

    wells: frozenset[str] = field(default_factory=frozenset)
    label: str | None = None

    required = ("value",)  # type: ignore[assignment]

    def name_of(self, key: str) -> str | None:
        return None if key in ("x", "y", "z") else super().name_of(key)

    @cached_property
    def numeric_names(self) -> set[str]:
        return Wanted(self.renamed).numeric_names | self.wells

    def score(self, names: list[str]) -> int:
        if super().score(names):
            return 1
        wells = self._well_columns(names)
        return len(wells) if wells and self._time_column(names, wells) is not None else 0

    def describe(self) -> str:
        return f"{super().describe()}, or a column of times and one for each of the places"

    def _well_columns(self, names: list[str]) -> list[int]:
        if "value" in self.renamed:
            return []
        return [
            i for i, name in enumerate(names) if {well_key(name), well_key(split_unit(name)[0])} & self.wells
        ]

    def _time_column(self, names: list[str], wells: list[int]) -> int | None:
        """Return the column of the times in a wide table: one that is named so, or else the first."""
        free = {i: split_unit(name, is_time=True)[0] for i, name in enumerate(names) if i not in wells}
        wanted = self.name_of("t") or "t"
        named = _alike(wanted, enumerate(names)) or _alike(wanted, free.items())
        if "t" not in self.renamed:
            for pattern in (_DATE, _CLOCK, re.compile("^timestamp")):
                named += [i for i, name in free.items() if pattern.search(squeezed(name))]
            named += [0] if 0 in free and not re.search(r"\d", free[0]) else []
        return named[0] if named else None

    def _required(self, positions: Positions) -> Sequence[str]:
        return ["t"] if any(key.startswith("well ") for key in positions) else self.required

    def _complete(self, positions: Positions, names: list[str], place: str) -> None:
        if "value" in positions:
            free = [(i, name) for i, name in enumerate(names) if i not in positions.values()]
            if "name" not in positions and "name" not in self.renamed:
                positions |= _first("name", _labels(free, self.label))
        elif wells := self._well_columns(names):
            for key in [key for key, position in positions.items() if position in wells or key == "name"]:
                del positions[key]
            positions |= {f"well {i}": i for i in wells}
            if (time := self._time_column(names, wells)) is not None:
                positions["t"] = time

    def positions(self, names: list[str], place: str) -> Positions:
        if "name" in self.renamed and not super().score(names):  # in a wide table, it is the places' column
            renamed = {key: name for key, name in self.renamed.items() if key != "name"}
            return WantedByName(renamed, self.selecting, self.wells).positions(names, place)
        return super().positions(names, place)

    def _lacking(self, key: str, names: list[str], place: str) -> InputError:
        error = super()._lacking(key, names, place)
        if key != "value" or key in self.renamed:
            return error
        return InputError(
            f"{error}. Nor is any column named as one of the places, {str(sorted(self.wells))[:200]}"
        )


def well_key(name: str) -> str:
    """Return the form in which wells' names are compared. Spreadsheets drop the zeros in front of a number."""
    key = " ".join(unicodedata.normalize("NFKC", name).casefold().split())
    return key.lstrip("0") or "0" if key.isdigit() else key


def _first(key: str, candidates: list[int]) -> Positions:
    return {key: candidates[0]} if candidates else {}


def _alike(name: str, columns: Iterable[tuple[int, str]]) -> list[int]:
    return [i for i, found in columns if found.casefold() == name.strip().casefold()]


def _labels(columns: list[tuple[int, str]], likeliest: str | None) -> list[int]:
    """Return the columns that may have the wells' names, the likeliest first."""
    customary = [i for i, name in columns if _WELL.fullmatch(squeezed(name))]
    return [*(_alike(likeliest, columns) if likeliest else []), *_alike("name", columns), *customary]


def _named_after(starts: set[str], rest: re.Pattern[str], names: Mapping[int, str]) -> list[int]:
    """Return the columns whose names are one of the `starts` and then the `rest`."""
    return [
        i
        for i, name in names.items()
        if any(name.startswith(start) and rest.fullmatch(name[len(start) :]) for start in starts)
    ]
