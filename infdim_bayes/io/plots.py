"""One call that draws any result."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import InputError
from ..inference.mcmc import Chains
from ..inference.weight import WeightChoice, WeightPath
from ..parallel import together
from .files import FilePath
from .views import communicator, parts_of, shown

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def plot(result: Any, path: FilePath | None = None) -> "Figure | None":
    """Draw a weight path, a choice of weight, the traces of chains, or else the overview that `save` writes.

    All ranks call this together. Rank 0 gets the figure, and writes it to `path` if there is one.
    """
    is_curve = isinstance(result, Chains | WeightPath | WeightChoice)
    parts = {} if is_curve else shown(parts_of(result, "plot"))
    comm, picture = communicator(result), None
    with together(comm):
        if comm.rank == 0:
            from . import curves, figure  # Matplotlib takes as long to import as all the rest

            picture = curves.draw(result) if is_curve else figure.overview(parts, result)
            try:
                if path is not None:
                    Path(path).expanduser().parent.mkdir(parents=True, exist_ok=True)
                    picture.savefig(Path(path).expanduser(), dpi=110)
            except (OSError, TypeError, ValueError) as error:
                raise InputError(f"cannot write the picture {path}: {error}") from None
    return picture
