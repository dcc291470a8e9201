"""Panels of how a result came about and how it fits the data, and the traces of chains."""

import math
from collections.abc import Iterator
from functools import partial, singledispatch
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from infdim_bayes.inference.monte_carlo import MonteCarloResult
from infdim_bayes.inference.optimize.map_result import CentredOnMap
from infdim_bayes.inference.results import Result
from infdim_bayes.inference.sampling.smc import Particles
from infdim_bayes.inference.sampling.smoother.result import EnsembleDraws
from infdim_bayes.inference.sampling.variational import VariationalApproximation
from infdim_bayes.inference.transport.transport import TransportedDraws
from infdim_bayes.io.plotting.fields import parameter_panels, set_view
from infdim_bayes.io.plotting.figure import (
    DPI,
    MAX_DOTS,
    Panel,
    Picture,
    count_along_x,
    mark_noise_band,
    thinned,
)
from infdim_bayes.io.plotting.materials import material_panels
from infdim_bayes.io.plotting.result_panels import own_panels
from infdim_bayes.io.plotting.scene import Scene
from infdim_bayes.io.plotting.series import draw_residuals, fit_in_time
from infdim_bayes.io.presentation import common_unit, length_units, with_unit
from infdim_bayes.runtime.checks import Array

MAX_TRACES = 12
"""The most traces in one figure: four rows of three, which fill a page."""


def all_panels(scene: Scene) -> Iterator[Panel]:
    """Yield the panels of the parameter, its materials, the spectrum, the convergence, the fit and the result."""
    yield from parameter_panels(scene)
    yield from material_panels(scene)
    eigenvalues, has_spectrum = scene.result.subject.hessian_eigenvalues(), False
    if eigenvalues is not None and (has_spectrum := len(eigenvalues) > 0):
        yield Panel(
            "spectrum",
            f"Spectrum: the data dominate {np.sum(eigenvalues > 1)} directions",
            "Each dot is an independent pattern in the unknown. Above the dashed line, the data say more about it "
            "than the prior does. Patterns below it stay almost as uncertain as they were.",
            partial(_draw_spectrum, eigenvalues=eigenvalues),
        )
    if course := _course_of(scene.result.subject):
        yield Panel("convergence", course.title, course.caption, course.draw, is_overview=not has_spectrum)
    if scene.fit is not None:
        yield from _fit_panels(scene.fit, length_units(scene.result))
        yield from fit_in_time(scene.fit)
    yield from own_panels(scene.result)


class _Course(NamedTuple):
    """A number at each step of an algorithm, with the labels and the scale of the axes."""

    values: list[float]
    style: dict[str, Any]
    caption: str
    title: str = "Convergence"

    def draw(self, axes: Axes) -> None:
        axes.plot(self.values, "o-", markersize=4)
        axes.set(**self.style)
        count_along_x(axes)


@singledispatch
def _course_of(result: Result) -> _Course | None:
    """Return how this kind of result converged, or None if it keeps no history."""
    return None


@_course_of.register
def _course_of_search(result: CentredOnMap) -> _Course:
    norms = [iterate.gradient_norm or np.nan for iterate in result.map.history]
    scale = "log" if np.isfinite(norms).any() else "linear"
    caption = "The search for the most probable value. It has arrived when the gradient has all but vanished."
    return _Course(norms, {"xlabel": "step", "ylabel": "norm of the gradient", "yscale": scale}, caption)


@_course_of.register
def _course_of_variational(result: VariationalApproximation) -> _Course:
    caption = (
        "The objective J at each step of the search for the best Gaussian. It should fall and level off."
    )
    return _Course(list(result.history), {"xlabel": "step", "ylabel": "J"}, caption)


@_course_of.register
def _course_of_tempering(result: Particles) -> _Course:
    style = {"xlabel": "level", "ylabel": "tempering exponent", "yscale": "log"}
    caption = "The data are brought in by stages, until the particles follow the whole posterior, at 1."
    return _Course([level.share for level in result.levels], style, caption)


@_course_of.register
def _course_of_transport(result: TransportedDraws) -> _Course:
    if result.levels:
        return _course_of_tempering(result)
    weights = np.sort(result.weights)[::-1] * len(result.weights)
    style = {
        "xlabel": "draws, by their weight",
        "ylabel": "weight, over the mean weight",
        "ylim": (0, 1.1 * weights[0]),
    }
    caption = (
        f"The weights make the draws follow the posterior exactly. The more even they are, the more the draws are "
        f"worth: here {result.effective_size:.0f} of equal weight."
    )
    return _Course(weights.tolist(), style, caption, title="Weights of the draws")


@_course_of.register
def _course_of_smoother(result: EnsembleDraws) -> _Course:
    misfits = [each["misfit"] for each in result.history]
    scale = "log" if min(misfits, default=0) > 0 else "linear"
    style = {"xlabel": "iteration", "ylabel": "median misfit of the members", "yscale": scale}
    return _Course(misfits, style, "The members' misfit at each iteration. It should fall and level off.")


def _draw_spectrum(axes: Axes, eigenvalues: Array) -> None:
    for sign, label in ((1, "positive"), (-1, "negative")):
        sizes = np.sort(sign * eigenvalues[sign * eigenvalues > 0])[::-1]
        if len(sizes):
            axes.plot(
                np.arange(1, len(sizes) + 1), sizes, ".", label=None if eigenvalues.min() > 0 else label
            )
    axes.axhline(1, color="grey", linestyle="--", label="data and prior weigh equally")
    axes.set(yscale="log", xlabel="number", ylabel="size of eigenvalue")
    count_along_x(axes)
    axes.legend()


def _fit_panels(fit: pd.DataFrame, units: dict[str, str]) -> Iterator[Panel]:
    """Yield the residuals against the prediction and, if the sensors span a plane, on a map."""
    shown = fit.iloc[thinned(len(fit), MAX_DOTS)]
    yield Panel(
        "residuals",
        f"Data fit: root mean square {np.sqrt(np.mean(fit['residual'] ** 2)):.2f}",
        "Each dot is a measurement: how far it is from the model's prediction, in units of its noise. About 19 in "
        "20 should lie in the grey band, with no pattern."
        + " A triangle is a detection limit: it is near 0 if the prediction respects that."
        * ("limit" in fit),
        partial(_draw_fit, fit=shown),
    )
    coordinates = [axis for axis in "xyz" if axis in fit and fit[axis].nunique() > 1][:2]
    if len(coordinates) == 2 and not fit[coordinates].isna().any(axis=None):
        caption = (
            "The largest misfit at each sensor. A patch of one colour hints that the model is wrong there."
        )
        draw = partial(_draw_residual_map, fit=shown, coordinates=coordinates, units=units)
        yield Panel("residuals", "Misfits by place", caption, draw, is_overview=False)


def _draw_fit(axes: Axes, fit: pd.DataFrame) -> None:
    mark_noise_band(axes)
    draw_residuals(axes, fit["predicted"], fit["residual"], fit)
    axes.set_xlabel(with_unit("predicted value", common_unit(fit)), parse_math=False)
    axes.set(ylabel="(measured - predicted) / std of the noise")


def _draw_residual_map(axes: Axes, fit: pd.DataFrame, coordinates: list[str], units: dict[str, str]) -> None:
    worst = fit.sort_values("residual", key=np.abs).drop_duplicates(coordinates, keep="last")
    points, limit = worst[coordinates].to_numpy(), max(worst["residual"].abs().max(), 2)
    image = axes.scatter(
        points[:, 0],
        points[:, 1],
        c=worst["residual"],
        cmap="RdBu_r",
        clim=(-limit, limit),
        s=np.clip(8000 / len(points), 2, 60),
        edgecolors="0.3",
        linewidths=0.3 if len(points) < 2000 else 0.0,
    )
    set_view(axes, "".join(coordinates), points, points[:0], units)
    axes.figure.colorbar(image, ax=axes, shrink=0.85, label="in units of the noise")


@singledispatch
def trace_plot(result: Result) -> Figure | None:
    """Return ArviZ's trace plot of the misfit and the numbers with the highest R-hat, or None without chains."""
    return None


@trace_plot.register
def _trace_plot_of_chains(chains: MonteCarloResult) -> Figure | None:
    if not chains.traces:
        return None
    import arviz_plots
    from arviz_base import from_dict
    from matplotlib import pyplot

    lines = _worst_traces(chains)
    columns = min(len(lines), 3)
    grid = arviz_plots.plot_trace(
        from_dict({"posterior": lines, "sample_stats": chains.statistics}, check_conventions=False),
        backend="matplotlib",
        col_wrap=columns,
        visuals={"trace": {"width": 0.5, "alpha": 0.7}},
        figure_kwargs={
            "figsize": (4.4 * columns, 0.6 + 2.2 * math.ceil(len(lines) / columns)),
            "layout": "constrained",
            "dpi": DPI,
            "FigureClass": Picture,
        },
    )
    figure = grid.get_viz("figure")
    pyplot.close(figure)
    figure.suptitle(f"Chains: {chains.diagnosis}", wrap=True)
    return figure


def _worst_traces(chains: MonteCarloResult) -> dict[str, Array]:
    """Return the traces to draw, by labels that neither xarray nor Matplotlib misreads."""
    entries = [(name, index) for name, rhat in chains.rhat.items() for index in np.ndindex(rhat.shape)]
    ranks = [-np.inf if name == "misfit" else -float(chains.rhat[name][index]) for name, index in entries]
    lines = {}
    for number in np.sort(np.argsort(ranks)[:MAX_TRACES]):
        name, index = entries[number]
        label = f"{name}{list(index) or ''}: R-hat {chains.rhat[name][index]:.3f}"
        lines[label.replace("/", "_").replace("$", r"\$")] = chains.traces[name][:, :, *index]
    return lines
