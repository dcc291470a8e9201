"""The results folder: fields for ParaView, the numbers, and a picture."""

import json
import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import dolfinx.io
import numpy as np
from dolfinx import fem
from mpi4py import MPI

from ..core.gaussian import GaussianMeasure
from ..errors import InputError
from ..inference.results import MapResult
from ..inference.start import earlier_map
from ..parallel import on_root, together
from ..version import __version__
from .files import FilePath
from .surfaces import patches

SUMMARY = "summary.json"
OWNER = "infdim_bayes"


def save(folder: FilePath, result: Any, *, numbers: Mapping[str, Any] | None = None) -> None:
    """Write `fields.pvd`, `summary.json` and `overview.png` for a MAP result, an approximation or a prior.

    `numbers` of your own, such as a cross-validated error, join those in the summary.

    An earlier result in the folder is replaced, once the new one is complete. No other file is touched.
    All ranks call this together, and must see the same folder.
    """
    if not isinstance(folder, str | os.PathLike):
        raise InputError(f"save takes a folder and then a result, but got a {type(folder).__name__} first")
    if isinstance(result, MapResult):
        fields, comm = {"map": result.point}, result.whitened.space.comm
    elif isinstance(result, GaussianMeasure):
        fields = {"mean": result.mean, "std": result.std(), "variance": result.variance()}
        comm = result.space.comm
    else:
        raise InputError(
            f"save takes a MAP result, an approximation or a prior, not a {type(result).__name__}"
        )
    target = Path(folder).expanduser().absolute()
    draft = on_root(comm, lambda: _new_draft(target))
    try:
        _write_fields(comm, draft, list(fields.values()))
        shown = {name: patches(field) for name, field in fields.items() if name != "variance"}
        on_root(comm, lambda: _finish(draft, target, result, shown, numbers or {}))
    finally:
        on_root(comm, lambda: shutil.rmtree(draft, ignore_errors=True))


def _new_draft(target: Path) -> Path:
    try:
        target.mkdir(parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix=".saving-", dir=target))
    except OSError as error:
        raise InputError(f"cannot save in the folder {target}: {error.strerror}") from None


def _write_fields(comm: MPI.Comm, draft: Path, fields: list[fem.Function]) -> None:
    with together(comm):
        if not draft.is_dir():
            raise InputError(f"not all ranks see the folder {draft.parent}; save on a shared file system")
    with dolfinx.io.VTKFile(comm, draft / "fields.pvd", "w") as file:
        file.write_function(fields)
    comm.Barrier()


def _finish(
    draft: Path, target: Path, result: Any, shown: dict[str, Any], numbers: Mapping[str, Any]
) -> None:
    """Add the picture and the summary to the draft, and move it all into place."""
    from .figure import overview  # Matplotlib takes as long to import as all the rest

    for piece in draft.glob("fields*"):
        _require_complete(piece)
    overview(shown, earlier_map(result), getattr(result, "eigenvalues", None)).savefig(
        draft / "overview.png", dpi=110
    )
    files = sorted(path.name for path in draft.iterdir())
    summary = {**_numbers(result), **numbers, OWNER: __version__, "files": files}
    (draft / SUMMARY).write_text(json.dumps(summary, indent=2, allow_nan=False, default=_plain) + "\n")

    earlier = _earlier_files(target)
    if foreign := [
        name for name in [*files, SUMMARY] if os.path.lexists(target / name) and name not in earlier
    ]:
        raise InputError(
            f"{target / foreign[0]} is not from an earlier save, so it is kept; use another folder"
        )
    for name in [
        SUMMARY,
        *files,
    ]:  # the summary first: it shows whose the others are, should this be cut short
        (draft / name).replace(target / name)
    for path in target.iterdir():
        if path.name in earlier - {SUMMARY, *files}:
            path.unlink()


def _require_complete(piece: Path) -> None:
    """DOLFINx does not report a write that failed, as on a full disk."""
    with piece.open("rb") as stream:
        stream.seek(max(piece.stat().st_size - 32, 0))
        if b"</VTKFile>" not in stream.read():
            raise InputError(
                f"{piece.name} could not be written whole in {piece.parents[1]}; is the disk full?"
            )


def _numbers(result: Any) -> dict[str, Any]:
    if not hasattr(result, "summary"):
        return {"parameters": result.space.size}
    return result.summary() | ({"eigenvalues": result.eigenvalues} if hasattr(result, "eigenvalues") else {})


def _plain(value: Any) -> Any:
    if not isinstance(value, np.ndarray | np.generic):
        raise InputError(f"numbers must hold numbers, text, lists or dicts, not a {type(value).__name__}")
    return value.tolist()


def _earlier_files(target: Path) -> set[str]:
    try:
        summary = json.loads((target / SUMMARY).read_bytes())
        return {SUMMARY, *summary["files"]} if OWNER in summary else set()
    except (OSError, ValueError, TypeError, KeyError):
        return set()
