"""Sensors: what is measured, with one row for each datum."""

import copy
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from infdim_bayes.core.dates import Clock, Times, TimesLike, as_times
from infdim_bayes.errors import InputError
from infdim_bayes.runtime.checks import Array, finite_array, row_name

type Units = Mapping[str, str | Sequence[str]]
"""These are the units of some of "x", "y", "z", "t" and "value". That of "value" may differ from row to row."""

UNIT_COLUMNS = ("length_unit", "time_unit", "unit")
"""These columns of a table of sensors have the units of the coordinates, of the times and of the readings."""


class Sensors:
    """Rows of readings. Every array has one entry for each row, and is the same on every rank.

    Attributes:
        times: When each row reads: numbers, dates or durations. A PDE model's own copy has them as its numbers.
        shown_times: The times as tables and reports show them.
        units: Those of the coordinates and of the `shown_times` that are known, by "x", "y", "z" and "t".
        value_units: The unit of each row's reading, if any is known.
    """

    def __init__(
        self,
        count: int,
        times: TimesLike | None,
        sources: ArrayLike | None,
        names: ArrayLike | None,
        name_row: Callable[[int], str],
        part: ArrayLike | None = None,
        units: Units | None = None,
    ) -> None:
        self._count = count
        self.name_row = name_row
        self.times = self.shown_times = None if times is None else self._times(times)
        self.units, self.value_units = self._units(units or {})
        if "t" in self.units and (clock := Clock.of_unit(self.units["t"])):
            self.times = self.shown_times = clock.dates(np.asarray(self.times))
            del self.units["t"]
        self.sources = self._indices("sources", sources)
        self.names = None
        if names is not None:
            if np.shape(names) not in ((), (count,)):
                raise InputError(f"names has shape {np.shape(names)}, but there are {count} sensors")
            self.names = np.broadcast_to(np.frompyfunc(str, 1, 1)(np.asarray(names, dtype=object)), count)
        self.parts = None if part is None else self._part_names(part)
        self.halves: np.ndarray | None = None

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, rows: Any) -> Self:
        """Return the sensors of the rows that a slice, a mask or a list of indices selects."""
        chosen = np.atleast_1d(np.arange(len(self))[rows])
        if not len(chosen):
            raise InputError("no sensors are left")
        subset = copy.copy(self)
        columns = {name: each for name, each in vars(self).items() if isinstance(each, np.ndarray | pd.Index)}
        vars(subset).update({name: column[chosen] for name, column in columns.items()})
        subset._count, subset.name_row = len(chosen), lambda row: self.name_row(chosen[row])
        return subset

    def in_part(self, part: str | Sequence[str]) -> Self:
        """Give the sensors a part of the state to read, as those from a table need for a state in named parts.

        Args:
            part: The part's name, or one for each row.

        Returns:
            A copy of the sensors, with that part.

        Raises:
            InputError: If there is neither one name nor one for each row.
        """
        named = self[:]
        named.parts = self._part_names(part)
        return named

    def _part_names(self, part: ArrayLike) -> np.ndarray:
        parts = np.asarray(part, dtype=object)
        if parts.shape not in ((), (len(self),)) or not all(isinstance(name, str) for name in parts.flat):
            raise InputError(f"part must name a part of the state, or one for each of the {len(self)} rows")
        return np.broadcast_to(parts, len(self))

    def in_pairs(self) -> Self:
        """Return the rows of complex readings as inference has them: a real and an imaginary part for each."""
        pairs = self[np.arange(len(self)).repeat(2)]
        pairs.halves = np.tile(np.array(["real", "imaginary"], dtype=object), len(self))
        return pairs

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self)} rows)"

    def columns(self) -> dict[str, Any]:
        """Return what describes each row, by the names of the columns that `read_observations` takes."""
        rows = {"name": self.names, "t": self.shown_times, "source": self.sources}
        return _given(rows | self._words() | self._unit_columns())

    def _unit_columns(self) -> dict[str, Any]:
        lengths = {self.units[axis] for axis in "xyz" if axis in self.units}
        units = [lengths.pop() if len(lengths) == 1 else None, self.units.get("t"), self.value_units]
        return {
            key: np.broadcast_to(np.asarray(unit, dtype=object), len(self))
            for key, unit in _given(dict(zip(UNIT_COLUMNS, units, strict=True))).items()
        }

    def _words(self) -> dict[str, Any]:
        return {"part": self.parts, "half": self.halves}

    def table(self) -> pd.DataFrame:
        """Return the `columns` as a table."""
        return pd.DataFrame(self.columns(), index=range(len(self)))

    def numbers(self) -> Array:
        """Return the places, times, components and sources in one list, by which stored work knows its sensors."""
        table = self.table().drop(columns=["name", *UNIT_COLUMNS], errors="ignore")
        if isinstance(self.shown_times, pd.Index):  # as days, and small enough not to hide the other numbers
            table["t"] = self.shown_times.as_unit("us").asi8 / 86400e6 % 1021
        for key in _given(self._words()):
            table[key] = table[key].map(lambda word: zlib.crc32(word.encode()) % 1021)
        return table.to_numpy(float).ravel()

    def places(self) -> Array:
        """Return the points that maps should mark, with three coordinates."""
        return np.empty((0, 3))

    def _times(self, given: TimesLike) -> Times:
        times = as_times("times", given)
        if not isinstance(times, pd.Index):
            return self._column("times", times)
        if len(times) not in (1, len(self)):
            raise InputError(f"times has shape {times.shape}, but there are {len(self)} sensors")
        return times.repeat(len(self) // len(times))

    def _units(self, given: Units) -> tuple[dict[str, str], np.ndarray | None]:
        if not isinstance(given, Mapping) or not set(given) <= {*"xyzt", "value"}:
            raise InputError(
                f'units must be a dict such as {{"x": "m", "t": "h", "value": "Pa"}}, not {given!r}'
            )
        for key, unit in given.items():
            shapes = [(), (len(self),)] if key == "value" else [()]
            entries = np.asarray(unit, dtype=object)
            if entries.shape not in shapes or not all(isinstance(each, str) for each in entries.flat):
                raise InputError(f"units[{key!r}] must be the name of a unit, not {unit!r:.80}")
        keys = "xyz" if isinstance(self.times, pd.Index | None) else "xyzt"
        of_values = np.broadcast_to(np.asarray(given.get("value", ""), dtype=object), len(self))
        known = {key: str(given[key]) for key in keys if given.get(key)}
        return known, of_values if "value" in given and any(of_values) else None

    def _column(self, name: str, values: ArrayLike) -> Array:
        column = finite_array(name, values)
        if column.shape not in ((), (len(self),)):
            raise InputError(f"{name} has shape {column.shape}, but there are {len(self)} sensors")
        return np.broadcast_to(column, len(self))

    def _indices(self, name: str, values: ArrayLike | None) -> NDArray[np.int64] | None:
        if values is None:
            return None
        column = self._column(name, values)
        bad = np.flatnonzero((column < 0) | (column >= 2**31) | (column != np.round(column)))
        if len(bad):
            raise InputError(
                f"{name} must be whole numbers from 0, but {self.name_row(bad[0])} has {column[bad[0]]:g}"
            )
        return column.astype(np.int64)


class Points(Sensors):
    """Point sensors. Except for `points`, one entry serves for all rows.

    Args:
        points: The coordinates, of shape (rows, dimension). On a line, a flat list will do.
        times: When each reading was taken: numbers, dates or durations.
        components: Which component of a vector or mixed state each row reads, counting from 0 through
            the flattened value.
        sources: Which source each reading belongs to, counting from 0.
        names: What reports and tables call each row, such as its well.
        directions: Vectors. Each row then reads the gradient times its vector, and not the value.
        part: For a state in named parts, the one that each row reads. `components` then count within it.
        units: For reports and plots, such as `{"x": "m", "y": "m", "value": "mg/L"}`. A model with a `time_unit`
            converts times from the unit of "t".
        snap: Sensors up to this far outside the mesh read at the nearest point of it.
        name_row: Gives the words by which messages name a row, such as its line in a file.

    Raises:
        InputError: If an array has the wrong shape, or an entry that is not finite.
    """

    def __init__(
        self,
        points: ArrayLike,
        *,
        times: TimesLike | None = None,
        components: ArrayLike | None = None,
        sources: ArrayLike | None = None,
        names: ArrayLike | None = None,
        directions: ArrayLike | None = None,
        part: str | Sequence[str] | None = None,
        units: Units | None = None,
        snap: float = 0.0,
        name_row: Callable[[int], str] = row_name,
    ) -> None:
        coordinates = finite_array("points", points)
        self.points = coordinates[:, None] if coordinates.ndim == 1 else coordinates
        if self.points.ndim != 2 or not len(self.points) or not 1 <= self.points.shape[1] <= 3:
            raise InputError(
                "points must have at least one row, of 1, 2 or 3 coordinates, "
                f"but has shape {coordinates.shape}. Each row is one point: np.column_stack([x, y])"
            )
        super().__init__(len(self.points), times, sources, names, name_row, part, units)
        self.components = self._indices("components", components)
        self.snap = float(finite_array("snap", snap))
        self.directions = None
        if directions is not None:
            vectors = finite_array("directions", directions)
            if vectors.shape not in (self.points.shape, self.points.shape[1:]):
                raise InputError(f"directions has shape {vectors.shape}, but points has {self.points.shape}")
            self.directions = np.broadcast_to(vectors, self.points.shape)

    def columns(self) -> dict[str, Any]:
        place = dict(zip("xyz", self.points.T, strict=False))
        return _given(
            {
                "name": self.names,
                **place,
                "t": self.shown_times,
                "component": self.components,
                "source": self.sources,
                **self._words(),
                **self._unit_columns(),
            }
        )

    def places(self) -> Array:
        return np.pad(self.points, [(0, 0), (0, 3 - self.points.shape[1])])


type Functional = Callable[..., object]
"""A function of the state u and the parameter m, as UFL expressions, that gives a UFL form with no test function."""


class Functionals(Sensors):
    """Sensors that read integrals, such as a flux or an average.

    Args:
        functionals: For each row, a function of (u, m) that gives a UFL form with no test function. One
            function serves for all `times` and `sources`. Rows with the same function share its work.
        times: When each reading was taken: numbers, dates or durations.
        sources: Which source each reading belongs to, counting from 0.
        names: What reports and tables call each row.
        part: For a state in named parts, the one that the functions get as u. By default, they get the dict.
        units: As for `Points`.
    """

    def __init__(
        self,
        functionals: Functional | Sequence[Functional],
        *,
        times: TimesLike | None = None,
        sources: ArrayLike | None = None,
        names: ArrayLike | None = None,
        part: str | Sequence[str] | None = None,
        units: Units | None = None,
    ) -> None:
        if callable(functionals):
            functionals = [functionals] * max(np.size(times), np.size(sources))  # type: ignore[arg-type]
        if not isinstance(functionals, Sequence) or not functionals or not all(map(callable, functionals)):
            raise InputError(
                "Functionals takes a list of functions of (u, m), each of which gives a UFL form"
            )
        super().__init__(len(functionals), times, sources, names, row_name, part, units)
        self.functionals = np.fromiter(functionals, dtype=object)


class DataLabels(Sensors):
    """Labels for the data of a model that does its own reading. They appear in reports, and change no result.

    The labels are broadcast, and are spelt out for each datum only when a table is made. So millions cost nothing.

    Args:
        count: The number of data, or the shape of the array that they are flattened from.
        names: What reports call each datum. Without names, reports give its entries in the `columns`.
        **columns: Further columns of the table of the fit, such as `receiver`. Each broadcasts to the data's shape.

    Raises:
        InputError: If the names or a column do not broadcast to that shape.
    """

    def __init__(
        self, count: int | tuple[int, ...], names: ArrayLike | None = None, **columns: ArrayLike
    ) -> None:
        super().__init__(int(np.prod(count)), None, None, None, self._describe)
        self._columns: dict[str, np.ndarray] = {}
        for key, labels in _given({"name": names, **columns}).items():
            column = np.asarray(labels)
            if key == "name" or column.dtype.kind == "U":  # so that all rows refer to one copy of each string
                column = column.astype(str).astype(object)
            try:
                self._columns[key] = np.broadcast_to(column, count)
            except ValueError:
                raise InputError(f"{key} has shape {column.shape}, but the data have {count}") from None

    def __getitem__(self, rows: Any) -> Self:
        subset = super().__getitem__(rows)
        subset._columns = {key: np.atleast_1d(column[rows]) for key, column in self.columns().items()}
        return subset

    def _describe(self, row: int) -> str:
        labels = {key: column.flat[row] for key, column in self._columns.items()}
        if "name" in labels:
            return labels["name"]
        words = [
            f"{key} {label:g}" if isinstance(label, float) else f"{key} {label}"
            for key, label in labels.items()
        ]
        return ", ".join(words) or row_name(row)

    def columns(self) -> dict[str, Any]:
        return {key: column.ravel() for key, column in self._columns.items()}

    def numbers(self) -> Array:
        return np.empty(0)


class SensorTable:
    """The sensors of all of a model's data, as one list of rows.

    Args:
        sensors: One group, or several in the order of the data. Without any, the rows have no labels.
        size: The number of data.
    """

    def __init__(self, sensors: Sensors | Sequence[Sensors], size: int) -> None:
        self.groups = [sensors] if isinstance(sensors, Sensors) else list(sensors) or [DataLabels(size)]
        self._starts = np.cumsum([0, *map(len, self.groups)])
        if self._starts[-1] != size:
            raise InputError(f"the model has {self._starts[-1]} rows of sensors, but predicts {size} data")

    def name(self, row: int) -> str:
        """Return the name of a row's sensor, or else words that tell where the row is."""
        index = int(np.searchsorted(self._starts, row, side="right")) - 1
        group, own_row = self.groups[index], row - self._starts[index]
        if group.names is not None:
            return str(group.names[own_row])
        words = group.name_row(own_row)
        return row_name(row) if words == row_name(own_row) else words

    def table(self) -> pd.DataFrame:
        """Return a table with one row for each datum. A column that a group lacks is NaN in its rows."""
        return pd.concat([group.table() for group in self.groups], ignore_index=True)

    def numbers(self) -> Array:
        """Return the `numbers` of all groups."""
        return np.concatenate([group.numbers() for group in self.groups])

    def length_units(self) -> dict[str, str]:
        """Return the unit of each coordinate for which the groups state one and the same."""
        stated = {axis: {group.units[axis] for group in self.groups if axis in group.units} for axis in "xyz"}
        return {axis: units.pop() for axis, units in stated.items() if len(units) == 1}

    def places(self) -> Array:
        """Return the `places` of all groups, each once."""
        return np.unique(np.vstack([group.places() for group in self.groups]), axis=0)


def _given(columns: dict[str, Any]) -> dict[str, Any]:
    return {name: column for name, column in columns.items() if column is not None}
