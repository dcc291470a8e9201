"""Panels, and figures of them. They need no display, and leave Matplotlib's global state alone."""

import io
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.image import imsave
from matplotlib.ticker import MaxNLocator

WIDTH, HEIGHT, DPI = 5.6, 4.2, 110
"""The size of a panel in inches, and its resolution. Two panels fit side by side in the report."""
MAX_DOTS = 20_000
"""The most dots in one panel. More would show nothing new at this resolution."""
MAX_NAME_LENGTH = 24
"""Longer names are cut short in a panel, so that they leave room for the data."""


class Panel(NamedTuple):
    """One pair of axes in a figure or a report.

    Attributes:
        kind: The name by which `plot` selects it, and by which the report places it.
        title: What stands above it.
        caption: What the report says of it, to someone who has not seen the script.
        draw: The function that draws it on Matplotlib's axes.
        is_overview: Whether the overview has it.
        is_3d: Whether it needs axes in three dimensions.
    """

    kind: str
    title: str
    caption: str
    draw: Callable[[Any], None]
    is_overview: bool = True
    is_3d: bool = False


class Picture(Figure):
    """A figure that a notebook shows, whether or not pyplot is in use."""

    def _repr_png_(self) -> bytes:
        return png(pixels(self))


def _columns(count: int) -> int:
    """Return the number of columns for so many panels: three at most, or two where that leaves no gap."""
    return 2 if count in (4, 8) else min(count, 3)


def compose(panels: Sequence[Panel]) -> Picture:
    """Return a figure with the panels in rows."""
    columns = _columns(len(panels))
    rows = math.ceil(len(panels) / columns)
    figure = Picture(figsize=(WIDTH * columns, HEIGHT * rows), dpi=DPI, layout="constrained")
    for index, panel in enumerate(panels, 1):
        axes = figure.add_subplot(rows, columns, index, projection="3d" if panel.is_3d else None)
        panel.draw(axes)
        axes.set_title(panel.title if len(panel.title) < 70 else f"...{panel.title[-66:]}", parse_math=False)
    return figure


def pixels(figure: Figure) -> np.ndarray:
    """Return a figure as an array of RGBA values."""
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.array(canvas.buffer_rgba())


def tiled(images: Sequence[np.ndarray]) -> np.ndarray:
    """Join images of one size, in the places that `compose` would give their panels."""
    columns = _columns(len(images))
    filled = [*images, *[np.full_like(images[0], 255)] * (-len(images) % columns)]
    return np.vstack([np.hstack(filled[first : first + columns]) for first in range(0, len(filled), columns)])


def png(image: np.ndarray) -> bytes:
    """Return an image as the bytes of a PNG file."""
    stream = io.BytesIO()
    imsave(stream, image, format="png", pil_kwargs={"compress_level": 3})
    return stream.getvalue()


def thinned(count: int, most: int) -> slice:
    """Return the slice that keeps no more than `most` of so many items, evenly spaced."""
    return slice(None, None, math.ceil(count / most))


def count_along_x(axes: Axes) -> None:
    """Put the ticks of the x axis at whole numbers."""
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))


def mark_noise_band(axes: Axes) -> None:
    """Shade the band from -2 to 2, in which about 19 in 20 standard normal residuals lie."""
    axes.axhspan(-2, 2, color="0.92")
    axes.axhline(0, color="grey", linewidth=0.8)


def short(name: str) -> str:
    """Return a name, cut to `MAX_NAME_LENGTH`."""
    return name if len(name) <= MAX_NAME_LENGTH else f"{name[: MAX_NAME_LENGTH - 3]}..."
