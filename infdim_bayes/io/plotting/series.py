"""Panels of readings and predictions against time, which may be dates."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter

from infdim_bayes.core.dates import length_of
from infdim_bayes.io.plotting.figure import MAX_DOTS, Panel, short, thinned
from infdim_bayes.io.presentation import common_unit, with_unit

MAX_SERIES = 8
"""The most sensors in one panel. More colours could not be told apart."""
MAX_UNITS = 3
"""Readings get a panel for each of so many units."""
LIMIT_MARKERS = {"<": ("v", "below a limit"), ">": ("^", "above a limit")}
"""A censored reading is drawn as an open triangle that points to where its value lies."""

_OF_A_SENSOR = ["name", "x", "y", "z", "component", "source", "part", "half"]


def draw_residuals(axes: Axes, places: Any, residuals: Any, rows: pd.DataFrame) -> None:
    """Draw a dot for each of a table's rows, or a triangle if its column `censored` has a limit's mark."""
    marks = rows["censored"].to_numpy(object) if "censored" in rows else np.full(len(rows), "")
    is_measured = ~np.isin(marks, list(LIMIT_MARKERS))
    axes.plot(places[is_measured], residuals[is_measured], ".", color="C0")
    for (mark, (marker, label)), colour in zip(LIMIT_MARKERS.items(), ("C1", "C2"), strict=True):
        if (chosen := marks == mark).any():
            axes.plot(places[chosen], residuals[chosen], marker, color=colour, fillstyle="none", label=label)
            axes.legend(fontsize="small")


def has_dates(table: pd.DataFrame) -> bool:
    """Return whether all rows of a table have dates, and not all the same."""
    return has_times(table) and table["t"].dtype.kind == "M" and bool(table["t"].notna().all())


def has_times(table: pd.DataFrame) -> bool:
    """Return whether a table has sensors that read at several times, of one kind."""
    return "t" in table and table["t"].dtype.kind in "fmM" and table["t"].nunique() > 1


def time_axis(axes: Axes, table: pd.DataFrame) -> Any:
    """Label the x axis for a table's times, and return where its rows lie on it."""
    times = table["t"]
    if times.dtype.kind == "M":
        zone = times.dt.tz
        locator = AutoDateLocator(zone, minticks=3, maxticks=8)
        axes.xaxis.set(major_locator=locator, major_formatter=ConciseDateFormatter(locator, zone))
        axes.set_xlabel(with_unit("date", str(zone or "")))
        return (times.dt.tz_convert(None) if zone else times).to_numpy()
    unit = common_unit(table, "time_unit")
    if times.dtype.kind == "m":
        unit = next((each for each in ("d", "h", "min") if times.abs().max() >= 3 * length_of(each)), "s")  # type: ignore[operator]
        times = times / length_of(unit)
    axes.set_xlabel(with_unit("time", unit), parse_math=False)
    return times.to_numpy()


def series_in(
    axes: Axes, table: pd.DataFrame, badness: pd.Series | None = None
) -> Iterator[tuple[pd.DataFrame, str]]:
    """Yield the rows and the colour of each sensor, in the order of time, and then draw a legend.

    The rows have their place on the time axis as "t". Of too many sensors, the first or the worst are taken.
    """
    table = table.assign(t=time_axis(axes, table), badness=0.0 if badness is None else badness)
    keys = [key for key in _OF_A_SENSOR if key in table]
    groups = table.groupby(keys or (lambda row: 0), dropna=False, sort=False)
    numbers, worst = groups.ngroup(), groups["badness"].mean().reset_index(drop=True).nlargest(MAX_SERIES)
    named = [key for key in keys if table[key].nunique() > 1 and not (key in "xyz" and "name" in keys)]
    for index, number in enumerate(worst.index.sort_values()):
        rows = table[numbers == number].sort_values("t")
        yield rows.iloc[thinned(len(rows), MAX_DOTS // MAX_SERIES)], f"C{index}"
        words = [_in_words(key, rows[key].iloc[0]) for key in named or set(keys) & {"name"}]
        if any(words):
            axes.plot([], [], color=f"C{index}", label=" " + short(", ".join(filter(None, words))))
    if axes.get_legend_handles_labels()[0]:
        title = f"{len(worst)} of {groups.ngroups}" if groups.ngroups > len(worst) else None
        legend = axes.legend(
            fontsize="small", title=title, loc="upper left", bbox_to_anchor=(1, 1), handlelength=1
        )
        for text in legend.get_texts():
            text.set_parse_math(False)


def _in_words(key: str, label: Any) -> str:
    return "" if pd.isna(label) else label if isinstance(label, str) else f"{key} {label:.7g}"


def fit_in_time(fit: pd.DataFrame) -> Iterator[Panel]:
    """Yield the readings and the predictions of point sensors or named ones against time, for each unit."""
    if "measured" not in fit or not has_times(fit) or not {"name", "x"} & set(fit):
        return
    timed = fit[fit["t"].notna()]
    caption = (
        "Dots are readings, and lines join what the model predicts for them. Of many sensors, those that fit worst "
        "are shown."
        + " A triangle is a detection limit, and points to where the reading lies."
        * ("limit" in fit)
    )
    groups = timed.groupby(timed["unit"].fillna("") if "unit" in fit else lambda row: "", sort=False)
    for _, rows in list(groups)[:MAX_UNITS]:
        draw = partial(_draw_fit_in_time, fit=rows)
        yield Panel("residuals", "Readings and predictions", caption, draw, is_overview=has_dates(rows))


def _draw_fit_in_time(axes: Axes, fit: pd.DataFrame) -> None:
    for rows, colour in series_in(axes, fit, fit["residual"] ** 2):
        axes.plot(rows["t"], rows["predicted"], "-" if len(rows) > 1 else "_", color=colour, linewidth=1)
        axes.plot(rows["t"], rows["measured"], ".", color=colour)
        for mark, (marker, _) in LIMIT_MARKERS.items() if "limit" in fit else ():
            limits = rows[rows["censored"] == mark]
            axes.plot(limits["t"], limits["limit"], marker, color=colour, fillstyle="none")
    axes.set_ylabel(with_unit("reading", common_unit(fit)), parse_math=False)
