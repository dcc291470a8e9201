"""The panels that belong to one kind of result alone, chosen by the result's class."""

from collections.abc import Iterator, Sequence
from functools import partial, singledispatch

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from infdim_bayes.inference.decisions.prediction import Prediction
from infdim_bayes.inference.decisions.sensor_design import Design
from infdim_bayes.inference.gaussian.discrete import DiscretePosterior
from infdim_bayes.inference.results import Result
from infdim_bayes.inference.validation.evidence import Learned
from infdim_bayes.inference.validation.fit_check import FitCheck
from infdim_bayes.inference.validation.weight import WeightChoice, WeightPath
from infdim_bayes.io.plotting.fields import draw_intervals
from infdim_bayes.io.plotting.figure import MAX_DOTS, Panel, count_along_x, mark_noise_band, short, thinned
from infdim_bayes.io.plotting.series import draw_residuals, has_dates, series_in, time_axis
from infdim_bayes.io.presentation import common_unit, with_unit
from infdim_bayes.runtime.checks import Array

MAX_NAMES = 20
"""The most rows that are named in one panel. More names would overlap."""
MAX_SCORE = 3.0
"""A profile of the evidence is drawn out to so many standard errors."""


@singledispatch
def own_panels(result: Result) -> Iterator[Panel]:
    """Yield the panels of this kind of result. Most kinds have none beside the fields and the diagnostics."""
    yield from ()


@own_panels.register
def _weight_path(path: WeightPath) -> Iterator[Panel]:
    caption = (
        "J is the information gained from the data plus the weighted misfit, and the posterior minimises it."
    )
    yield Panel("weight", f"The terms of J ({path.method})", caption, partial(_draw_terms, path=path))
    caption = "A greater weight improves the fit, and moves the result further from the prior."
    yield Panel("weight", "Fit against information gained", caption, partial(_draw_l_curve, path=path))


def _draw_terms(axes: Axes, path: WeightPath) -> None:
    axes.errorbar(path.weights, path.minimum, 2 * path.minimum_error, fmt="ko-", label="min J")
    axes.plot(path.weights, path.kl, "s-", label="KL from the prior")
    axes.plot(path.weights, path.weights * path.expected_misfit, "^-", label="w E[misfit]")
    axes.set(xscale="log", xlabel="weight w", ylabel="nats")
    axes.legend()


def _draw_l_curve(axes: Axes, path: WeightPath) -> None:
    axes.plot(path.kl, path.expected_misfit, "o-")
    for index in np.arange(len(path.weights))[thinned(len(path.weights), 7)]:
        place = path.kl[index], path.expected_misfit[index]
        axes.annotate(f"w = {path.weights[index]:.2g}", place, (4, 5), textcoords="offset points")
    axes.set(xlabel="KL from the prior, nats", ylabel="E[misfit]", xmargin=0.15, ymargin=0.1)
    axes.set_yscale("log" if path.expected_misfit.min() > 0 else "linear")


@own_panels.register
def _weight_choice(choice: WeightChoice) -> Iterator[Panel]:
    title = f"Cross-validation in {choice.folds} folds chooses w = {choice.weight:.3g}"
    caption = "How well each weight predicts data that were held out. The dashed line is the best."
    yield Panel("weight", title, caption, partial(_draw_choice, choice=choice))


def _draw_choice(axes: Axes, choice: WeightChoice) -> None:
    axes.plot(choice.weights, choice.log_densities - choice.log_densities.max(), "o-")
    axes.axvline(choice.weight, color="grey", linestyle="--")
    axes.set(xscale="log", xlabel="weight w", ylabel="held-out log density, less the best")
    axes.set_yscale("symlog" if np.ptp(choice.log_densities) > 30 else "linear")


@own_panels.register
def _discrete(result: DiscretePosterior) -> Iterator[Panel]:
    draw = partial(_draw_bars, heights=result.probabilities.ravel())
    yield Panel("fields", "Probabilities", "The probability of each outcome, given the data.", draw)


def _draw_bars(axes: Axes, heights: Array) -> None:
    axes.stairs(heights, np.arange(len(heights) + 1) - 0.5, fill=True)
    axes.set(xlabel="outcome", ylabel="probability")
    count_along_x(axes)


@own_panels.register
def _prediction(prediction: Prediction) -> Iterator[Panel]:
    caption = "The mean of each predicted quantity. With a probability of 95 % the quantity lies on its bar."
    draw = partial(_draw_prediction, table=prediction.table())
    yield Panel("outputs", "Prediction: mean and 95 % interval", caption, draw)


def _draw_prediction(axes: Axes, table: pd.DataFrame) -> None:
    axes.set_ylabel(with_unit("predicted value", common_unit(table)), parse_math=False)
    if has_dates(table):
        for rows, colour in series_in(axes, table):
            are_few = len(rows) < 100
            axes.vlines(
                rows["t"], rows["lower"], rows["upper"], color=colour, linewidth=1.5 if are_few else 0.5
            )
            axes.plot(
                rows["t"], rows["mean"], "o-", color=colour, linewidth=0.5, markersize=4 if are_few else 1
            )
        return
    draw_intervals(axes, table["mean"].to_numpy(), (table["lower"].to_numpy(), table["upper"].to_numpy()))
    axes.set(xlabel="output")
    if "name" in table and len(table) <= MAX_NAMES:
        _name_ticks(axes, range(len(table)), _names(table, range(len(table))))


@own_panels.register
def _fit_check(check: FitCheck) -> Iterator[Panel]:
    caption = (
        "Each dot is a measurement: how far it is from what all the others predict, in standard deviations. About 19 "
        "in 20 should lie in the grey band. Suspects are ringed."
        + " A triangle is a detection limit: it is near 0 if the others respect that."
        * ("censored" in check.sensors)
    )
    yield Panel("residuals", "Leave-one-out residuals", caption, partial(_draw_fit_check, check=check))


def _draw_fit_check(axes: Axes, check: FitCheck) -> None:
    residuals = check.residuals
    rows = np.union1d(np.arange(len(residuals))[thinned(len(residuals), MAX_DOTS)], check.suspects).astype(
        int
    )
    mark_noise_band(axes)
    places = np.arange(len(residuals))
    if has_dates(check.sensors):
        places = time_axis(axes, check.sensors)
    else:
        axes.set(xlabel="row (from 0)")
        count_along_x(axes)
    suspects = check.suspects
    draw_residuals(axes, places[rows], residuals[rows], check.sensors.iloc[rows])
    axes.plot(places[suspects], residuals[suspects], "o", color="C3", fillstyle="none", markersize=9)
    for row, name in zip(suspects[:MAX_NAMES], check.suspect_names, strict=False):
        place = places[row], residuals[row]
        axes.annotate(short(name), place, (7, 3), textcoords="offset points", parse_math=False)
    axes.set(ylabel="held-out residual, in standard deviations", ymargin=0.1)


@own_panels.register
def _design(design: Design) -> Iterator[Panel]:
    caption = "The criterion as the chosen sensors are added one by one, the most useful first."
    yield Panel("outputs", "What each chosen sensor adds", caption, partial(_draw_design, design=design))


def _draw_design(axes: Axes, design: Design) -> None:
    axes.plot(design.values, "o-")
    label = "information gained, nats" if design.criterion == "information" else "variance that is left"
    axes.set(xlabel="sensors added", ylabel=label)
    count_along_x(axes)
    if len(design.chosen) <= MAX_NAMES:
        _name_ticks(
            axes, range(len(design.values)), ["none", *_names(design.table(), design.chosen.tolist())]
        )


@own_panels.register
def _learned(learned: Learned) -> Iterator[Panel]:
    caption = (
        "How the evidence falls as this setting leaves its best value and the others follow. The 95 % interval is "
        "where the curve lies above the dashed line."
    )
    for (name, value), profile in zip(learned.values.items(), learned.profiles, strict=True):
        title = f"{name}: best at {value:.3g}" + (
            ", but undetermined" if name in learned.undetermined else ""
        )
        yield Panel(
            "settings", title, caption, partial(_draw_profile, name=name, best=value, profile=profile)
        )


def _draw_profile(axes: Axes, name: str, best: float, profile: list[Array]) -> None:
    """Draw the profile log evidence, from the scores between which `Learned.intervals` interpolates."""
    for sign, (distances, scores) in zip((-1, 1), profile, strict=True):
        steps = np.linspace(0, np.interp(MAX_SCORE, scores, distances), 100)
        axes.plot(best * np.exp(sign * steps), -(np.interp(steps, distances, scores) ** 2) / 2, color="C0")
    axes.plot(best, 0, "o", color="C0")
    axes.axhline(-(1.96**2) / 2, color="grey", linestyle="--")
    axes.set_xlabel(name, parse_math=False)
    lower, upper = axes.dataLim.intervalx
    axes.set(xscale="log" if upper > 10 * lower else "linear", ylabel="log evidence, less the best")


def _names(table: pd.DataFrame, others: Sequence[object]) -> list[str]:
    """Return the name of each row's sensor, or else its entry in `others`."""
    names = table["name"] if "name" in table else [None] * len(table)
    return [str(other if pd.isna(name) else name) for name, other in zip(names, others, strict=True)]


def _name_ticks(axes: Axes, places: range, names: list[str]) -> None:
    axes.set_xticks(places, [short(name) for name in names], rotation=45, ha="right", parse_math=False)
