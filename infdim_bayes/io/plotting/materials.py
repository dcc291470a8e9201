"""Panels of a level set's materials: their probabilities, the most probable one, their areas and their values."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap

from infdim_bayes.io.plotting.fields import draw_map, label_axes, sensors_on, titled
from infdim_bayes.io.plotting.figure import Panel, count_along_x, short
from infdim_bayes.io.plotting.scene import Drawn, Scene
from infdim_bayes.io.plotting.slicing import Patches
from infdim_bayes.io.presentation import length_units
from infdim_bayes.materials.result import Materials, printable
from infdim_bayes.runtime.checks import Array

MAX_PIECES = 60_000
"""Patches are halved while they stay fewer than this, so that the interfaces within them show."""
DOMINANT = 4
"""A material that fills so many times as much as any other is left out of the areas' panel, to show their intervals."""


def material_panels(scene: Scene) -> Iterator[Panel]:
    """Yield the panels of each part that has materials."""
    units = length_units(scene.result)
    for part, found in scene.materials.items():
        names = [short("material " * name.isdigit() + printable(name)) for name in found.names]
        doubt = "" if found.converged else "not reliable"
        for field in (field for field in scene.material_maps if field.name == part):
            yield from _place_panels(field, found, names, doubt, scene.sensors, units)
        if not found.space.is_field:
            draw = partial(_draw_entries, chances=found.nodal, names=names)
            caption = "The probability of each material at each entry."
            yield Panel("materials", titled(part, "Probabilities", doubt), caption, draw)
        table, size = found.table(), size_word(found)
        text = "" if found.method == "map" else ": median and 95 % interval"
        areas, label = table["area"].sort_values(), size
        if areas.iloc[-1] > DOMINANT * areas.iloc[-2] > 0:
            areas, label = areas.iloc[:-1], f"{size}; the rest is {names[areas.index[-1]]}"
        draw = partial(
            _draw_estimates,
            table=table[table.index.isin(areas.index)],
            column="area",
            names=names,
            label=label,
        )
        caption = f"The {size} that each material fills."
        yield Panel("materials", titled(part, size.capitalize() + text, doubt), caption, draw)
        if (unknown := table["value_lower"] < table["value_upper"]).any():
            draw = partial(_draw_estimates, table=table[unknown], column="value", names=names, label="value")
            caption = "The value in each material for which it was unknown."
            yield Panel("materials", titled(part, "Value" + text, doubt), caption, draw, is_overview=False)


def size_word(found: Materials) -> str:
    """Return what the materials' `areas` measure."""
    space: Any = found.space
    return ("length", "area", "volume")[space.mesh.topology.dim - 1] if space.is_field else "size"


def _place_panels(
    field: Drawn, found: Materials, names: list[str], doubt: str, sensors: Array, units: dict[str, str]
) -> Iterator[Panel]:
    """Yield one panel of curves for a field on a line, and otherwise maps."""
    patches = field.patches
    chances, title = patches.values[..., 0].clip(0, 1), partial(titled, field.name)
    if len(patches.axes) == 1:
        draw = partial(_draw_curves, field=patches, chances=chances, names=names, units=units)
        caption = (
            "The probability of each material at each place. The highest curve is the most probable material."
        )
        yield Panel("materials", title("Probabilities", doubt), caption, draw)
        return
    sensors, is_3d = sensors_on(patches, sensors), len(patches.axes) == 3
    draw = partial(
        _draw_most_probable, field=patches, chances=chances, names=names, sensors=sensors, units=units
    )
    text = "Materials at the MAP point" if found.method == "map" else "Most probable material"
    caption = "The best guess of the material at each place."
    yield Panel("materials", title(text, patches.remark, doubt), caption, draw, field.is_first, is_3d)
    for index, name in enumerate(names if found.method != "map" else ()):
        draw = partial(
            _draw_probability, field=patches, chances=chances[..., index], sensors=sensors, units=units
        )
        caption = "The probability that this material is at each place. Yellow is surely it, and dark is surely not."
        is_overview = field.is_first and index > 0
        yield Panel(
            "materials",
            title(f"Probability of {name}", patches.remark, doubt),
            caption,
            draw,
            is_overview,
            is_3d,
        )


def _colours(count: int) -> list[Any]:
    """Return a colour for each material. The first, which is mostly the background, is pale."""
    return [
        "0.85",
        *colormaps["tab10" if count <= 11 else "turbo"].resampled(max(count - 1, 10))(range(count - 1)),
    ]


def _draw_probability(
    axes: Axes, field: Patches, chances: Array, sensors: Array, units: dict[str, str]
) -> None:
    draw_map(axes, field, chances, sensors, units, cmap="cividis", clim=(0, 1))


def _draw_most_probable(
    axes: Axes, field: Patches, chances: Array, names: list[str], sensors: Array, units: dict[str, str]
) -> None:
    table, count = np.concatenate([field.points, chances], axis=2), len(names)
    for _ in range(4):
        if 4 * len(table) <= MAX_PIECES:
            table = _halved(table)
    points, chances = np.split(table, [len(field.axes)], axis=2)
    indices = chances.mean(axis=1, keepdims=True).argmax(axis=2).repeat(table.shape[1], axis=1).astype(float)
    colours = {"cmap": ListedColormap(_colours(count)), "clim": (-0.5, count - 0.5)}
    bar = draw_map(axes, field._replace(points=points), indices, sensors, units, **colours)
    bar.set_ticks(range(count), labels=names, parse_math=False)


def _halved(patches: Array) -> Array:
    """Return the two halves of each segment, or the four quarters of each triangle, with interpolated columns."""
    middles = (patches + np.roll(patches, -1, axis=1)) / 2
    pieces = [[0, 2], [2, 1]] if patches.shape[1] == 2 else [[0, 3, 5], [3, 1, 4], [5, 4, 2], [3, 4, 5]]
    return np.concatenate([patches, middles], axis=1)[:, pieces].reshape(-1, *patches.shape[1:])


def _draw_curves(axes: Axes, field: Patches, chances: Array, names: list[str], units: dict[str, str]) -> None:
    def broken(values: Array) -> Array:
        return np.column_stack([values, np.full(len(values), np.nan)]).ravel()

    colours = ["0.5", *_colours(len(names))[1:]]
    x = broken(field.points[..., 0])
    curves = [
        axes.plot(x, broken(chances[..., index]), color=colour)[0] for index, colour in enumerate(colours)
    ]
    axes.set(ylabel="probability", ylim=(-0.03, 1.03))
    label_axes(axes, field.axes, units)
    _legend(axes, curves, names)


def _draw_entries(axes: Axes, chances: Array, names: list[str]) -> None:
    edges, tops = np.arange(len(chances) + 1) - 0.5, chances.cumsum(axis=1)
    bands = [
        axes.stairs(top, edges, baseline=top - own, fill=True, color=colour)
        for top, own, colour in zip(tops.T, chances.T, _colours(len(names)), strict=True)
    ]
    axes.set(xlabel="entry", ylabel="probability", ylim=(0, 1))
    count_along_x(axes)
    _legend(axes, bands, names)


def _legend(axes: Axes, artists: list[Any], names: list[str]) -> None:
    for text, name in zip(
        axes.legend(artists, ["x"] * len(names), fontsize="small").get_texts(), names, strict=True
    ):
        text.set(text=name, parse_math=False)  # a label that starts with an underscore would be left out


def _draw_estimates(axes: Axes, table: pd.DataFrame, column: str, names: list[str], label: str) -> None:
    """Draw each material's estimate on its interval, with the numbers, since the sizes may differ widely."""
    colours, places = _colours(len(names)), range(len(table))
    for place, (index, row) in zip(places, table.iterrows(), strict=True):
        middle, lower, upper = (row[column + side] for side in ("", "_lower", "_upper"))
        axes.plot([lower, upper], [place, place], "k|-", markersize=10)
        axes.plot(middle, place, "o", color=colours[index], markeredgecolor="k", markersize=9)
        text = f"{middle:.4g}" + (f" ({lower:.4g} to {upper:.4g})" if lower < upper else "")
        axes.text(0.02, place - 0.22, text, transform=axes.get_yaxis_transform(), fontsize="small")
    axes.set_yticks(places, [names[index] for index in table.index], parse_math=False)
    axes.set_xlabel(label, parse_math=False)
    axes.set(ylim=(len(table) - 0.5, -0.6))
    axes.locator_params(axis="x", nbins=6)
