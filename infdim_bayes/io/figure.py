"""The overview picture of a result. It needs no display, and leaves Matplotlib's global state alone."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from mpl_toolkits.mplot3d.art3d import Poly3DCollection

from ..errors import Array
from ..fem.locate import padded
from ..fem.sensors import Points
from ..inference.results import MapResult
from ..inference.start import earlier_map
from .surfaces import Patches
from .views import Parts

COLOURS = {"std": "magma"}
TITLES = {"mean": "Mean", "std": "Standard deviation", "map": "MAP point"}


def overview(parts: Parts, result: Any) -> Figure:
    """Each part's `Patches` or arrays. With a MAP point, also the spectrum or else the convergence, and the fit."""
    fit, eigenvalues = earlier_map(result), getattr(result, "eigenvalues", None)
    is_field = {name: isinstance(next(iter(part.values())), Patches) for name, part in parts.items()}
    count = sum(len(part) if is_field[name] else 1 for name, part in parts.items()) + (2 if fit else 0)
    columns = count if count <= 3 else 2
    rows = -(-count // columns)
    figure = Figure(figsize=(5.6 * columns, 4.2 * rows), layout="constrained")
    slots = ((rows, columns, index) for index in range(1, count + 1))
    sensors = _sensor_points(result.posterior.model) if hasattr(result, "posterior") else None
    for name in sorted(parts, key=lambda name: not is_field[name]):
        label = f"{name}: " if name else ""
        if not is_field[name]:
            _draw_array(figure.add_subplot(*next(slots)), label, parts[name])
            continue
        for key, field in parts[name].items():
            axes = figure.add_subplot(*next(slots), projection="3d" if field.points.shape[2] == 3 else None)
            _draw_field(axes, field, COLOURS.get(key, "viridis"), sensors)
            axes.set_title(
                label + TITLES[key] + (f" ({field.remark})" if field.remark else ""), parse_math=False
            )
    if fit:
        axes = figure.add_subplot(*next(slots))
        if eigenvalues is None:
            _draw_convergence(axes, fit)
        else:
            _draw_spectrum(axes, eigenvalues)
        _draw_fit(figure.add_subplot(*next(slots)), fit)
    return figure


def _sensor_points(model: Any) -> Array:
    """The distinct places of a model's point sensors."""
    sensors = getattr(model, "sensors", [])
    groups = sensors if isinstance(sensors, list | tuple) else [sensors]
    places = [padded(group.points) for group in groups if isinstance(group, Points)]
    return np.unique(
        np.vstack([np.empty((0, 3)), *places, *map(_sensor_points, getattr(model, "models", []))]), axis=0
    )


def _draw_array(axes: Any, label: str, values: dict[str, Array]) -> None:
    centre = np.ravel(values["mean" if "mean" in values else "map"])
    spread = 2 * np.ravel(values["std"]) if "std" in values else None
    axes.errorbar(
        np.arange(len(centre)), centre, spread, fmt="o", markersize=4, capsize=3 * (len(centre) < 50)
    )
    axes.set(xlabel="entry", xlim=(-0.5, len(centre) - 0.5))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set_title(
        label + (TITLES["map"] if spread is None else "Mean and two standard deviations"), parse_math=False
    )


def _draw_field(axes: Any, field: Patches, colours: str, sensors: Array | None) -> None:
    points, values, _ = field
    axes.set_xlabel("x")
    if points.shape[2] == 1:
        order = np.lexsort((points.mean(axis=1).repeat(2), points.ravel()))
        axes.plot(points.ravel()[order], values.ravel()[order])
        if sensors is not None:
            axes.plot(sensors[:, 0], 0 * sensors[:, 0], "k^", transform=axes.get_xaxis_transform())
        return
    axes.set_ylabel("y")
    if points.shape[1] == 2:
        image = axes.scatter(*points.mean(axis=1).T, c=values.mean(axis=1), cmap=colours)
    elif points.shape[2] == 3:
        image = axes.add_collection3d(
            Poly3DCollection(points, array=values.mean(axis=1), cmap=colours, aa=False)
        )
    else:
        x, y = points.reshape(-1, 2).T
        triangles = np.arange(len(x)).reshape(-1, 3)
        image = axes.tripcolor(x, y, triangles, values.ravel(), shading="gouraud", cmap=colours)
        if sensors is not None and 0 < len(sensors) <= 2000:
            axes.scatter(*sensors[:, :2].T, s=min(14, 2000 / len(sensors)), c="w", edgecolors="k", lw=0.5)
    if points.shape[2] == 2 and sensors is not None and len(sensors) > 1:
        reach, centre = 1.5 * np.ptp(sensors[:, :2], axis=0).max(), sensors[:, :2].mean(axis=0)
        if 0 < reach < np.ptp(points, axis=(0, 1)).min() / 10:
            axes.set(
                xlim=(centre[0] - reach, centre[0] + reach),
                ylim=(centre[1] - reach, centre[1] + reach),
                xlabel="x (near the sensors)",
            )
    if np.ptp(points, axis=(0, 1)).min() > np.ptp(points, axis=(0, 1)).max() / 8:
        axes.set_aspect("equal")
    axes.figure.colorbar(image, ax=axes, shrink=0.85)


def _draw_spectrum(axes: Any, eigenvalues: Array) -> None:
    for sign, label in ((1, "positive"), (-1, "negative")):
        if len(sizes := np.sort(sign * eigenvalues[sign * eigenvalues > 0])[::-1]):
            axes.plot(np.arange(1, len(sizes) + 1), sizes, ".", label=label)
    axes.axhline(1, color="grey", linestyle="--", label="data and prior weigh equally")
    axes.set(yscale="log", xlabel="number", ylabel="size of eigenvalue")
    axes.set_title(f"Spectrum: the data dominate {np.sum(eigenvalues > 1)} directions")
    axes.legend()


def _draw_convergence(axes: Any, fit: MapResult) -> None:
    axes.plot([iterate.gradient_norm or np.nan for iterate in fit.history], "o-")
    axes.set(yscale="log", xlabel="Newton step", ylabel="norm of the gradient", title="Convergence")


def _draw_fit(axes: Any, fit: MapResult) -> None:
    residuals = fit.posterior.likelihood.residuals(fit.prediction)
    axes.axhspan(-2, 2, color="0.92")
    axes.axhline(0, color="grey", linewidth=0.8)
    axes.plot(fit.prediction, residuals, ".")
    axes.set(xlabel="predicted value", ylabel="(measured - predicted) / std of the noise")
    axes.set_title(f"Data fit: root mean square {np.sqrt(np.mean(residuals**2)):.2f}")
