"""The results folder: fields for ParaView, the numbers, and a picture."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import dolfinx.io
import numpy as np
from dolfinx import fem
from mpi4py import MPI

from ..errors import InputError
from ..inference.mcmc import Chains
from ..locks import locked
from ..parallel import on_root, together
from ..version import __version__
from .files import FilePath
from .views import Parts, communicator, parts_of, shown

SUMMARY = "summary.json"
OWNER = "infdim_bayes"


def save(folder: FilePath, result: Any, *, numbers: Mapping[str, Any] | None = None) -> None:
    """Write `fields.pvd`, `summary.json` and `overview.png` for a result or a prior.

    `numbers` of your own, such as a cross-validated error, join those in the summary.

    An earlier result in the folder is replaced, once the new one is complete. No other file is touched.
    All ranks call this together, and must see the same folder.
    """
    if not isinstance(folder, str | os.PathLike):
        raise InputError(f"save takes a folder and then a result, but got a {type(folder).__name__} first")
    parts, comm = parts_of(result, "save"), communicator(result)
    fields = {
        name: part for name, part in parts.items() if isinstance(next(iter(part.values())), fem.Function)
    }
    arrays = {name: part for name, part in parts.items() if name not in fields}
    summary = on_root(comm, lambda: _summary(result, arrays, numbers or {}))
    target = Path(folder).expanduser().absolute()
    draft = on_root(comm, lambda: _new_draft(target))
    try:
        for index, (name, part) in enumerate(fields.items()):
            _write_fields(comm, draft / _file_name(name, index), list(part.values()))
        drawn = shown(parts)
        on_root(comm, lambda: _finish(draft, target, result, drawn, summary))
    finally:
        on_root(comm, lambda: shutil.rmtree(draft, ignore_errors=True))


def _summary(result: Any, arrays: Parts, numbers: Mapping[str, Any]) -> dict[str, Any]:
    summary = result.summary() if hasattr(result, "summary") else {"parameters": result.space.size}
    if hasattr(result, "eigenvalues"):
        summary["eigenvalues"] = result.eigenvalues
    if arrays:
        summary["values"] = arrays.get("", arrays)
    summary |= {OWNER: __version__, "files": []}
    if taken := sorted(summary.keys() & numbers.keys()):
        raise InputError(f"the summary has its own {taken}; give your numbers other names")
    text = json.dumps({**numbers, **summary}, default=_plain)
    return json.loads(text, parse_constant=lambda _: None)  # JSON has no NaN or infinity


def _plain(value: Any) -> Any:
    if not isinstance(value, np.ndarray | np.generic):
        raise InputError(f"numbers must hold numbers, text, lists or dicts, not a {type(value).__name__}")
    return value.tolist()


def _new_draft(target: Path) -> Path:
    try:
        target.mkdir(parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix=".saving-", dir=target))
    except OSError as error:
        raise InputError(f"cannot save in the folder {target}: {error.strerror}") from None


def _file_name(part: str, index: int) -> str:
    """A part's name may be any text, so only a plain one goes into a file's name."""
    return (
        f"fields-{part if re.fullmatch('[A-Za-z][A-Za-z0-9_]{0,40}', part) else index}.pvd"
        if part
        else "fields.pvd"
    )


def _write_fields(comm: MPI.Comm, path: Path, fields: list[fem.Function]) -> None:
    with together(comm):
        if not path.parent.is_dir():
            raise InputError(f"not all ranks see the folder {path.parents[1]}; save on a shared file system")
    owners = fields[0].function_space.mesh.comm
    if comm.rank < owners.size:  # one copy of the mesh, where there are several
        with dolfinx.io.VTKFile(owners, path, "w") as file:
            file.write_function(fields)
    comm.Barrier()


def _finish(draft: Path, target: Path, result: Any, drawn: Parts, summary: dict[str, Any]) -> None:
    """Add the picture and the summary to the draft, and move it all into place."""
    from . import curves, figure  # Matplotlib takes as long to import as all the rest

    for piece in draft.iterdir():
        _require_complete(piece)
    figure.overview(drawn, result).savefig(draft / "overview.png", dpi=110)
    if isinstance(result, Chains):
        curves.traces(result).savefig(draft / "traces.png", dpi=110)
    files = sorted(path.name for path in draft.iterdir())
    (draft / SUMMARY).write_text(json.dumps(summary | {"files": files}, indent=2) + "\n")

    names = [SUMMARY, *files]  # the summary first: it shows whose the others are, should this be cut short
    with locked(target):  # a problem without a mesh is solved, and saved, by each rank on its own
        earlier = _earlier_files(target)
        if foreign := [name for name in names if os.path.lexists(target / name) and name not in earlier]:
            raise InputError(
                f"{target / foreign[0]} is not from an earlier save, so it is kept; use another folder"
            )
        for name in names:
            (draft / name).replace(target / name)
        for path in target.iterdir():
            if path.name in earlier - set(names):
                path.unlink()


def _require_complete(piece: Path) -> None:
    """DOLFINx does not report a write that failed, as on a full disk."""
    with piece.open("rb") as stream:
        stream.seek(max(piece.stat().st_size - 32, 0))
        if b"</VTKFile>" not in stream.read():
            raise InputError(
                f"{piece.name} could not be written whole in {piece.parents[1]}; is the disk full?"
            )


def _earlier_files(target: Path) -> set[str]:
    try:
        summary = json.loads((target / SUMMARY).read_bytes())
        return {SUMMARY, *summary["files"]} if OWNER in summary else set()
    except (OSError, ValueError, TypeError, KeyError):
        return set()
