"""The one call that draws any result."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from mpi4py import MPI
from numpy.typing import ArrayLike

from infdim_bayes.errors import InputError
from infdim_bayes.io.files import FilePath, writing
from infdim_bayes.io.plotting.scene import HALFWAY, Scene, scene_of
from infdim_bayes.io.plotting.slicing import Cut
from infdim_bayes.io.presentation import Showable, parts_of, showable
from infdim_bayes.materials.result import Materials
from infdim_bayes.materials.sources import materials_to_show
from infdim_bayes.runtime.checks import finite_array
from infdim_bayes.runtime.collectives import collective_errors

if TYPE_CHECKING:
    from matplotlib.figure import Figure

KINDS = (
    "overview",
    "fields",
    "materials",
    "spectrum",
    "convergence",
    "residuals",
    "traces",
    "weight",
    "settings",
)


def plot(
    result: Showable,
    path: FilePath | None = None,
    *,
    kind: str | None = None,
    slices: Mapping[str, ArrayLike] | None = None,
) -> "Figure | None":
    """Draw a result, a prior, a field or a dict of fields. All ranks call this together.

    Args:
        result: What to draw.
        path: A file for the picture, whose name ends in .png, .pdf or .svg.
        kind: "fields", "materials", "spectrum", "convergence", "residuals", "traces", "weight", "settings" or
            "overview". By default, the traces of chains, the curves of a weight path or choice, the profiles of
            learned settings, the materials of `Materials`, and otherwise the overview.
        slices: Where to cut a solid, such as `{"z": [-10, -50], "x": 0}`. By default, halfway along each axis.

    Returns:
        The Matplotlib figure on the first of the ranks that hold the result, and None on the others.

    Raises:
        InputError: If the result has nothing of this `kind` to draw, or the file cannot be written.
    """
    shown = showable(result, "plot")
    kind = kind or ("fields" if slices and not isinstance(shown, Materials) else shown.default_plot)
    if kind not in KINDS:
        raise InputError(f"kind must be one of {KINDS}, not {kind!r}")
    cuts = _cuts(slices)
    parts = parts_of(shown) if kind in ("overview", "fields") and not isinstance(shown, Materials) else {}
    materials = materials_to_show(shown) if kind in ("overview", "materials") else {}
    scene = scene_of(shown, parts, materials, cuts, has_fit=kind in ("overview", "residuals"))
    return drawn(shown.comm, lambda: _draw(scene, kind, type(result).__name__), path)


def drawn(comm: MPI.Comm, draw: Callable[[], "Figure"], path: FilePath | None) -> "Figure | None":
    """Call `draw` on rank 0, and write its figure to `path` if there is one. The other ranks return None."""
    picture = None
    with collective_errors(comm):
        if comm.rank == 0:
            picture = draw()
            if path is not None:
                _write(picture, path)
    return picture


def _write(picture: "Figure", path: FilePath) -> None:
    with writing(path) as draft:
        suffix = draft.suffix[1:].lower() or "png"
        if suffix not in picture.canvas.get_supported_filetypes():
            raise InputError(f"cannot write the picture {path}: use a name that ends in .png, .pdf or .svg")
        picture.savefig(draft, format=suffix)


def _cuts(slices: Mapping[str, ArrayLike] | None) -> list[Cut]:
    if not isinstance(slices, Mapping | None) or not set(slices or ()) <= set("xyz"):
        raise InputError(f'slices must be a dict such as {{"z": 0.5}}, not {slices!r}')
    cuts: list[Cut] = []
    for axis, heights in (slices or {}).items():
        cuts += [(axis, float(height)) for height in finite_array("slices", heights).ravel()]
    return cuts or HALFWAY


def _draw(scene: Scene, kind: str, name: str) -> "Figure":
    from infdim_bayes.io.plotting import diagnostics, figure  # they import Matplotlib, which is slow

    if kind == "traces" and (traces := diagnostics.trace_plot(scene.result)) is not None:
        return traces
    panels = diagnostics.all_panels(scene)
    chosen = [panel for panel in panels if panel.kind == kind or (kind == "overview" and panel.is_overview)]
    if not chosen:
        raise InputError(f"this {name} has no {kind} to draw")
    return figure.compose(chosen)
