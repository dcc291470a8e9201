"""Panels of the parameter: fields, bands along a line, and arrays."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colorbar import Colorbar
from mpl_toolkits.mplot3d.art3d import Line3DCollection, Poly3DCollection

from infdim_bayes.io.plotting.figure import Panel, count_along_x
from infdim_bayes.io.plotting.scene import Drawn, Scene
from infdim_bayes.io.plotting.slicing import Patches
from infdim_bayes.io.presentation import length_units, with_unit
from infdim_bayes.linalg.blocks import Block
from infdim_bayes.runtime.checks import Array

TITLES = {"mean": "Mean", "std": "Standard deviation", "map": "MAP point", "": ""}
CAPTIONS = {
    "mean": "The estimate: the average over all fields, each weighed by its probability.",
    "std": "How uncertain the estimate is at each place, in the same units. Dark is well known.",
    "map": "The estimate: the most probable field. It is smoother than the true one is likely to be.",
    "": "",
}
MAX_COMPONENTS = 9
"""The most components of a field that are drawn: those of a 3 by 3 tensor."""
MAX_SENSORS = 2000
"""More sensors than this would hide the field, so none are marked then."""


def titled(name: str, text: str, *remarks: str) -> str:
    """Return "name: text (remarks)", without the pieces that are empty."""
    title, within = ": ".join(filter(None, [name, text])), ", ".join(filter(None, remarks))
    return f"{title} ({within})" if within else title


def parameter_panels(scene: Scene) -> Iterator[Panel]:
    """Yield the panels of each component of each field, and then those of the parts that are arrays."""
    units = length_units(scene.result)
    for field in scene.fields:
        count = field.patches.values.shape[3]
        for component in range(min(count, MAX_COMPONENTS)):
            remarks = f"component {component}" if count > 1 else "", field.patches.remark
            yield from _field_panels(
                field, field.patches.values[..., component], remarks, scene.sensors, units
            )
    for name, part in scene.arrays.items():
        text, caption = TITLES["map"], "The estimate of each number."
        if "std" in part:
            text = "Mean and 95 % interval"
            caption += " With a probability of 95 % it lies on its bar."
        yield Panel("fields", titled(name, text), caption, partial(_draw_array, part=part))


def _field_panels(
    field: Drawn, values: Array, remarks: tuple[str, str], sensors: Array, units: dict[str, str]
) -> Iterator[Panel]:
    """Yield one panel with a band for a field on a line, and otherwise a map of each statistic."""
    patches, columns = field.patches, dict(zip(field.keys, np.moveaxis(values, 2, 0), strict=False))
    sensors, is_3d = sensors_on(patches, sensors), len(patches.axes) == 3
    if len(patches.axes) == 1:
        draws = values[..., len(columns) :]
        draw = partial(_draw_band, field=patches, columns=columns, draws=draws, sensors=sensors, units=units)
        text, caption = TITLES[field.keys[0]], "The estimate."
        if "std" in columns:
            text = "Mean and 95 % band"
            caption += " At each place the true value is in the band with a probability of 95 %."
        yield Panel("fields", titled(field.name, text, *remarks), caption, draw)
        return
    legend = ""
    if len(sensors):
        legend = " Circles mark the sensors" + (", projected on the slice." if patches.remark else ".")
    for key in (key for key in columns if key in TITLES):
        draw = partial(_draw_field, field=patches, values=columns[key], key=key, sensors=sensors, units=units)
        title = titled(field.name, TITLES[key], *remarks)
        yield Panel("fields", title, CAPTIONS[key] + legend, draw, is_overview=field.is_first, is_3d=is_3d)


def sensors_on(patches: Patches, sensors: Array) -> Array:
    """Return the sensors that are marked on these patches, in their coordinates."""
    sensors = sensors[:, ["xyz".index(axis) for axis in patches.axes]]
    return sensors[:0] if len(patches.axes) == 3 or len(sensors) > MAX_SENSORS else np.unique(sensors, axis=0)


def _interval(columns: dict[str, Array]) -> tuple[Array, Array]:
    """Return the ends of the 95 % interval. Without stored quantiles, they are those of a Gaussian."""
    if "lower" in columns:
        return columns["lower"], columns["upper"]
    return columns["mean"] - 1.96 * columns["std"], columns["mean"] + 1.96 * columns["std"]


def _draw_array(axes: Axes, part: dict[str, Block]) -> None:
    columns = {key: block.array[:, 0] for key, block in part.items()}
    draw_intervals(axes, next(iter(columns.values())), _interval(columns) if "std" in columns else None)
    axes.set(xlabel="entry")


def draw_intervals(axes: Axes, centres: Array, ends: tuple[Array, Array] | None) -> None:
    """Draw a dot for each number, on a bar between the `ends` of its interval if there are any."""
    are_few = len(centres) < 100
    if ends is not None:
        axes.vlines(np.arange(len(centres)), *ends, linewidth=1.5 if are_few else 0.5)
    axes.plot(centres, "o", markersize=5 if are_few else 2)
    axes.set_xlim(-0.5, len(centres) - 0.5)
    count_along_x(axes)


def _draw_band(
    axes: Axes, field: Patches, columns: dict[str, Array], draws: Array, sensors: Array, units: dict[str, str]
) -> None:
    """Draw a field on a line, with its band and some draws. The curves break where the mesh has a gap."""
    x = field.points[..., 0]
    segments = np.argsort(x.mean(axis=1))[:, None]
    ends = np.argsort(x, axis=1)[segments[:, 0]]
    ordered = x[segments, ends]
    gaps = np.flatnonzero(np.abs(ordered[1:, 0] - ordered[:-1, 1]) > 1e-6 * np.ptp(x))

    def along(values: Array) -> Array:
        return np.insert(values[segments, ends].ravel(), 2 * gaps + 2, np.nan)

    if "std" in columns:
        lower, upper = _interval(columns)
        axes.fill_between(along(x), along(lower), along(upper), alpha=0.25, linewidth=0, label="95 % band")
    for index in range(draws.shape[2]):
        label = None if index else "draws"
        axes.plot(along(x), along(draws[..., index]), color="grey", linewidth=0.5, label=label)
    axes.plot(along(x), along(next(iter(columns.values()))), color="C0", label="estimate")
    if len(sensors):
        heights = np.full_like(sensors, 0.02)
        axes.plot(sensors, heights, "k^", transform=axes.get_xaxis_transform(), label="sensors")
    label_axes(axes, field.axes, units)
    if "std" in columns or len(sensors):
        axes.legend(fontsize="small")


def _draw_field(
    axes: Any, field: Patches, values: Array, key: str, sensors: Array, units: dict[str, str]
) -> None:
    """Draw a statistic of a field, in colours that suit it."""
    colours: dict[str, Any] = {"cmap": "magma" if key == "std" else "viridis"}
    finite = values[np.isfinite(values)]
    if not finite.size:
        return
    if np.ptp(finite) <= 1e-7 * np.abs(finite).max():  # do not magnify rounding
        colours["clim"] = finite.mean() + np.array([-0.1, 0.1]) * (abs(finite.mean()) or 1.0)
    draw_map(axes, field, values, sensors, units, **colours)


def draw_map(
    axes: Any, field: Patches, values: Array, sensors: Array, units: dict[str, str], **colours: Any
) -> Colorbar:
    """Draw values in colours, on segments or triangles in two or three dimensions."""
    points = field.points
    if points.shape[2] == 3:
        kind: Any = Line3DCollection if points.shape[1] == 2 else Poly3DCollection
        image = axes.add_collection3d(kind(points, array=values.mean(axis=1), antialiased=False, **colours))
    elif points.shape[1] == 2:
        image = axes.add_collection(LineCollection(points, array=values.mean(axis=1), linewidth=4, **colours))  # type: ignore[arg-type]
        axes.autoscale()
    else:
        triangles = np.arange(values.size).reshape(-1, 3)
        image = axes.tripcolor(
            *points.reshape(-1, 2).T, triangles, values.ravel(), shading="gouraud", **colours
        )
    if len(sensors):
        axes.scatter(*sensors.T, s=min(14, 2000 / len(sensors)), c="w", edgecolors="k", lw=0.5)
    set_view(axes, field.axes, points.reshape(-1, len(field.axes)), sensors, units)
    return axes.figure.colorbar(image, ax=axes, shrink=0.85, pad=0.12 if points.shape[2] == 3 else 0.03)


def set_view(axes: Axes, names: str, points: Array, sensors: Array, units: dict[str, str]) -> None:
    """Label a map, and give it equal scales unless it is a thin strip. Sensors in a tiny part are shown close up."""
    label_axes(axes, names, units)
    extent = np.ptp(points, axis=0)
    if len(sensors) > 1 and 0 < (half_width := 1.5 * np.ptp(sensors, axis=0).max()) < extent.min() / 10:
        xlim, ylim = sensors.mean(axis=0)[:, None] + [-half_width, half_width]
        axes.set(xlim=xlim, ylim=ylim, xlabel=f"{axes.get_xlabel()} (near the sensors)")
    if extent.min() > extent.max() / 8:
        axes.set_aspect("equal")


def label_axes(axes: Any, names: str, units: dict[str, str]) -> None:
    """Label the axes with these coordinates, whose values are written out in full as on a map."""
    for axis, name in zip("xyz", names, strict=False):
        getattr(axes, f"set_{axis}label")(with_unit(name, units.get(name)), parse_math=False)
        axes.ticklabel_format(axis=axis, useOffset=False, scilimits=(-4, 8))
    axes.locator_params(axis="x", nbins=4 if np.abs(axes.get_xlim()).max() > 1e4 else 6)
