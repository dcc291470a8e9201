"""The steps of a transient model, and what forms see of them."""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
import pandas as pd
from dolfinx import fem, mesh

from infdim_bayes.core.dates import Clock, Times, TimesLike, TimeUnit, as_times, written
from infdim_bayes.core.distributions.base import FieldLike
from infdim_bayes.core.sensors import Sensors
from infdim_bayes.errors import InputError
from infdim_bayes.fem.forms import FormInput
from infdim_bayes.fem.pde.overrides import ValueConverter
from infdim_bayes.runtime.checks import Array, finite_array
from infdim_bayes.runtime.collectives import require_same

type Schedule = Mapping[FormInput, Callable[[float], FieldLike] | pd.Series]
"""For each of some Constants and Functions, this has a function that gives its value from the time, or a
series of values by their times."""

SLACK = 1e-6
"""A time may lie outside the model's by this share of a step, which allows for rounding."""


class _Symbol(fem.Constant):
    """This constant refuses to become a Python number, which would be wrong in a form that serves all steps."""

    def __float__(self) -> float:
        raise InputError(
            "t and dt are UFL symbols, not numbers: use ufl.sin and the like on them, "
            "or give a Python function of the time in schedule="
        )


class TimeGrid:
    """This holds the times, the symbols t and dt, and the `schedule` of the user's Constants and Functions.

    Attributes:
        times: The initial time and the end of each step, as the numbers that the forms see.
        dates: The same as dates, or None if the model has none.
    """

    def __init__(
        self,
        domain: mesh.Mesh,
        times: TimesLike,
        schedule: Schedule | None,
        time_unit: TimeUnit | None,
        start: TimesLike | None,
    ) -> None:
        given = as_times("times", times)
        self._clock = Clock.of_model(given, time_unit, start)
        self.times = finite_array("times", self._clock.count("times", given))
        require_same(domain.comm, "times", self.times)
        self._was_given_dates = isinstance(given, pd.DatetimeIndex)
        self.dates = given if self._was_given_dates else None
        if self.dates is None and self.times.ndim == 1:
            self.dates = self._clock.dates(self.times)
        self._shown = given if self.dates is None else self.dates
        self._lengths = _step_lengths(self.times, self._shown)
        self.t, self.dt = _Symbol(domain, np.nan), _Symbol(domain, np.nan)
        if not isinstance(schedule, Mapping | None) or not all(
            callable(each) or isinstance(each, pd.Series) for each in (schedule or {}).values()
        ):
            raise InputError(
                "schedule must be a dict from Constants or Functions to functions of the time, or to Series"
            )
        self.schedule = {
            target: (ValueConverter(target), each if callable(each) else self._interpolant(each))
            for target, each in (schedule or {}).items()
        }

    def _interpolant(self, series: pd.Series) -> Callable[[float], FieldLike]:
        """Return the piecewise linear function of a series, which must cover the ends of all steps."""
        name, series = "the times of a Series in the schedule", series.sort_index()
        given, values = as_times(name, series.index), finite_array("a Series in the schedule", series)
        times, slack = self._clock.count(name, given), SLACK * self._lengths.min()
        if not len(times) or times[0] > self.times[1] + slack or times[-1] < self.times[-1] - slack:
            raise InputError(
                f"a Series in the schedule must reach from {written(self._shown[1])}, where the first step ends, "
                f"to {written(self._shown[-1])}"
            )
        if len(repeated := np.flatnonzero(np.diff(times) == 0)):
            raise InputError(f"a Series in the schedule has two values for {written(given[repeated[0]])}")
        return partial(np.interp, xp=times, fp=values)

    def counted(self, sensors: Sensors) -> Sensors:
        """Return a copy of the sensors whose `times` are the model's numbers, and which shows dates if it has any.

        Raises:
            InputError: If their times cannot be converted, or one that was converted lies outside the model's.
        """
        if (given := sensors.shown_times) is None:
            return sensors
        if self._clock.unit is None and not isinstance(given, pd.Index):
            return _with_times(sensors, given)
        if self._was_given_dates and not isinstance(given, pd.Index) and "t" not in sensors.units:
            raise InputError(
                "the model's times are dates, but the sensors' are plain numbers. Say what those count: "
                'units={"t": "hours"} from the model\'s start, or units={"t": "days since 1899-12-30"} for a '
                "spreadsheet's serial numbers"
            )
        times = self._clock.count("the sensors' times", given, sensors.units.get("t"))
        first, last = self.times[[0, -1]] + SLACK * self._lengths[[0, -1]] * [-1, 1]
        if len(bad := np.flatnonzero((times < first) | (times > last))):
            raise InputError(
                f"the sensor in {sensors.name_row(bad[0])} reads at the time {written(given[bad[0]])}, "
                f"but the model runs from {written(self._shown[0])} to {written(self._shown[-1])}"
            )
        counted = _with_times(sensors, times)
        if self.dates is not None and not isinstance(given, pd.DatetimeIndex):
            counted.shown_times = self._clock.dates(times)
            counted.units = {key: unit for key, unit in sensors.units.items() if key != "t"}
        elif not isinstance(given, pd.Index):
            counted.units = {"t": self._clock.label} | sensors.units
        return counted

    def length(self, step: int) -> float:
        """Return the length of a step, counted from 1. Step 0, which is the initial state's, gets the first's."""
        return self._lengths[max(step - 1, 0)]

    def describe(self, step: int) -> str:
        """Return the words with which an error names a step."""
        if step == 0:
            return f"at the initial time, t = {written(self._shown[0])}"
        begin, end = map(written, self._shown[step - 1 : step + 1])
        return f"in step {step} of {len(self._lengths)}, from t = {begin} to t = {end}"

    def overrides(self, step: int) -> dict[FormInput, Array | float]:
        """Return the values of t, dt and all that is scheduled, at the end of a step."""
        time = float(self.times[step])
        scheduled = {
            target: converter.values(function(time))
            for target, (converter, function) in self.schedule.items()
        }
        return {self.t: time, self.dt: self.length(step)} | scheduled


def with_counted_times(
    observe: Sensors | Sequence[Sensors], grid: TimeGrid | None
) -> Sensors | Sequence[Sensors]:
    """Return a model's sensors with numbers as their `times`. A steady model, with no `grid`, only compares them."""

    def counted(group: Sensors) -> Sensors:
        if not isinstance(group, Sensors):  # the observation operator refuses it
            return group
        if grid is not None:
            return grid.counted(group)
        times = group.times
        return _with_times(group, (times != times[0]).astype(float)) if isinstance(times, pd.Index) else group

    return list(map(counted, observe)) if isinstance(observe, Sequence) else counted(observe)


def _with_times(sensors: Sensors, times: Array) -> Sensors:
    counted = copy.copy(sensors)
    counted.times = times
    return counted


def _step_lengths(times: Array, shown: Times) -> Array:
    """Return the differences, with those that agree to rounding made equal, so that their steps share a matrix."""
    if times.ndim != 1 or len(times) < 2:
        raise InputError("times must be a list of the initial time and the end of each step")
    lengths = np.diff(times)
    if len(bad := np.flatnonzero(lengths <= 0)):
        raise InputError(
            f"times must increase, but {written(shown[bad[0] + 1])} follows {written(shown[bad[0]])}"
        )
    order = np.argsort(lengths)
    ordered = lengths[order]
    rounding = np.minimum(8 * np.spacing(np.abs(times).max()) + 1e-12 * ordered[1:], 1e-4 * ordered[1:])
    for group in np.split(order, 1 + np.flatnonzero(np.diff(ordered) > rounding)):
        lengths[group] = lengths[group].mean()
    return lengths
