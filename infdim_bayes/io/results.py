"""The results folder: the result itself, a report, fields for ParaView, the numbers, and pictures."""

import json
import os
import platform
import re
import shutil
import tempfile
from collections.abc import Mapping
from contextlib import closing
from datetime import UTC, datetime
from importlib import import_module
from pathlib import Path
from typing import Any

import dolfinx.io
from mpi4py import MPI

from ..core.gaussian import Prior
from ..core.low_rank import Approximation
from ..errors import InputError
from ..fem.fields import FieldSpace
from ..inference.assessment import Objective
from ..inference.stored import StoredFields
from ..linalg.blocks import Block
from ..linalg.storage import flush_folder
from ..locks import locked
from ..parallel import on_root, together
from ..version import __version__
from . import store
from .export import write_table
from .files import FilePath, expanded
from .loading import RESULT, problem_of
from .records import record_of
from .scene import Scene, scene_of
from .views import by_part, communicator, subject_of, vectors_of

SUMMARY = "summary.json"
OWNER = "infdim_bayes"


def save(
    folder: FilePath, result: Any, *, title: str | None = None, numbers: Mapping[str, Any] | None = None
) -> None:
    """Write a result or a prior: `result.h5` for `load`, `report.html`, `summary.json`, fields and pictures.

    An earlier result in the folder is replaced, once the new one is complete. No other file is touched.
    `StoredFields` do not replace a full result.
    All ranks call this together, and must see the same folder.

    Args:
        title: The report's heading, such as what the parameter is.
        numbers: Your own, such as a cross-validated error, for the summary and the report.
    """
    if not isinstance(folder, str | os.PathLike):
        raise InputError(f"save takes a folder and then a result, but got a {type(folder).__name__} first")
    subject, comm, target = subject_of(result, "save"), communicator(result), expanded(folder).absolute()
    if isinstance(result, StoredFields):
        on_root(comm, lambda: _keep_full_result(target))
    record, shown = record_of(result, subject), vectors_of(subject)
    record.vectors |= shown
    parts, about = by_part(shown), _about(result, subject, comm)
    scene = scene_of(result, subject, parts)
    summary = on_root(comm, lambda: _summary(about, scene, dict(numbers or {})))
    about |= {
        "heading": title and str(title),
        "own_numbers": {name: summary[name] for name in map(str, numbers or ())},
    }
    draft = on_root(comm, lambda: _new_draft(target))
    try:
        try:
            store.write(draft / RESULT, comm, record, about)
            for index, (name, part) in enumerate(parts.items()):
                _write_fields(comm, draft / _file_name(name, index), part)
            on_root(comm, lambda: _complete(draft, scene, about, summary))
        except InputError as error:
            raise InputError(f"nothing was saved in {target}: {error}") from None
        on_root(comm, lambda: _move(draft, target))
    finally:
        on_root(comm, lambda: shutil.rmtree(draft, ignore_errors=True))


def _keep_full_result(target: Path) -> None:
    """Fields may replace fields, or a prior that came with no numbers of the user's."""
    try:
        with closing(store.Reader(target / RESULT, MPI.COMM_SELF)) as earlier:
            is_bare_prior = earlier.about["title"] == "Prior" and not earlier.about.get("own_numbers")
            is_full = not (is_bare_prior or "fields" in earlier.numbers)
    except InputError:  # there is none, or none that could be loaded
        return
    if is_full:
        raise InputError(
            f"{target} holds a full result, of which StoredFields are only a part, so it is kept; "
            "load it with its posterior, or save in another folder"
        )


def _about(result: Any, subject: Any, comm: MPI.Comm) -> dict[str, Any]:
    """What the result is, and what made it."""
    posterior = getattr(result, "posterior", None)
    prior = (
        posterior.prior
        if posterior
        else subject.gaussian.prior
        if isinstance(subject, Approximation)
        else subject
    )
    summary: dict[str, Any] = {}
    settings: dict[str, Any] = {}
    for each in (subject, result):
        if not (isinstance(each, Objective) and each is not subject):
            summary |= each.summary() if hasattr(each, "summary") else {"parameters": each.space.size}
            settings |= getattr(each, "settings", {})
    verdict = result if isinstance(result, Objective) else getattr(subject, "assessment", None)
    packages = ("dolfinx", "petsc4py", "mpi4py", "numpy", "scipy", "h5py")
    versions = {name: import_module(name).__version__ for name in packages}
    described = {"prior": repr(prior)} if isinstance(prior, Prior) else {}
    if posterior:
        described |= {
            "model": type(posterior.model).__name__,
            "likelihood": type(posterior.likelihood).__name__,
        }
    earlier = getattr(result, "about", {})
    return {
        "title": getattr(subject, "title", "Prior" if isinstance(subject, Prior) else "Gaussian"),
        "summary": summary,
        "settings": settings,
        "assessment": (verdict and verdict.summary() | {"settings": verdict.settings})
        or earlier.get("assessment"),
        "described": described or earlier.get("described", {}),
        "problem": problem_of(posterior, prior if isinstance(prior, Prior) else None),
        "versions": {OWNER: __version__, "python": platform.python_version()} | versions,
        "ranks": comm.size,
        "saved": datetime.now(UTC).isoformat(timespec="seconds"),
    }


def _summary(about: dict[str, Any], scene: Scene, numbers: dict[str, Any]) -> dict[str, Any]:
    summary = dict(about["summary"])
    if hasattr(scene.subject, "eigenvalues"):
        summary["eigenvalues"] = scene.subject.eigenvalues
    arrays = {
        name: {key: block.space.wrap(block.array[:, 0], key) for key, block in _with_variance(part).items()}
        for name, part in scene.arrays.items()
    }
    if arrays:
        summary["values"] = arrays.get("", arrays)
    if about["assessment"]:
        summary["assessment"] = about["assessment"]
    summary |= {OWNER: __version__, "files": []}
    if taken := sorted(summary.keys() & numbers.keys()):
        raise InputError(f"the summary has its own {taken}; give your numbers other names")
    text = store.to_json({str(name): value for name, value in numbers.items()} | summary)
    return json.loads(text, parse_constant=lambda _: None)  # JSON has no NaN or infinity


def _with_variance(part: dict[str, Block]) -> dict[str, Block]:
    return part | ({"variance": part["std"] * part["std"].array} if "std" in part else {})


def _new_draft(target: Path) -> Path:
    try:
        target.mkdir(parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix=".saving-", dir=target))
    except OSError as error:
        raise InputError(f"cannot save in the folder {target}: {error.strerror}") from None


def _file_name(part: str, index: int) -> str:
    """A part's name may be any text, so only a plain one goes into a file's name."""
    plain = part if re.fullmatch("[A-Za-z][A-Za-z0-9_]{0,40}", part) else index
    return f"fields-{plain}.pvd" if part else "fields.pvd"


def _write_fields(comm: MPI.Comm, path: Path, part: dict[str, Block]) -> None:
    if not isinstance(space := next(iter(part.values())).space, FieldSpace):
        return
    with together(comm):
        if not path.parent.is_dir():
            raise InputError("not all ranks see the folder; save on a shared file system")
    fields = [space.wrap(block.array[:, 0], key) for key, block in _with_variance(part).items()]
    if comm.rank < space.comm.size:  # one copy of the mesh, where there are several
        with dolfinx.io.VTKFile(space.mesh.comm, path, "w") as file:
            file.write_function(fields)
    comm.Barrier()


def _complete(draft: Path, scene: Scene, about: dict[str, Any], summary: dict[str, Any]) -> None:
    from .report import write_report  # Matplotlib takes as long to import as all the rest

    for piece in draft.glob("fields*"):
        _require_complete(piece)
    if scene.fit is not None:
        write_table(draft / "fit.csv", scene.fit)
    write_report(draft, scene, about)
    files = sorted(path.name for path in draft.iterdir())
    (draft / SUMMARY).write_text(json.dumps(summary | {"files": files}, indent=2) + "\n")


def _require_complete(piece: Path) -> None:
    """DOLFINx does not report a write that failed, as on a full disk."""
    with piece.open("rb") as stream:
        stream.seek(max(piece.stat().st_size - 32, 0))
        if b"</VTKFile>" not in stream.read():
            raise InputError(f"{piece.name} could not be written whole; is the disk full?")


def _move(draft: Path, target: Path) -> None:
    """The summary goes first: it shows whose the others are, should this be cut short."""
    names = sorted(
        (path.name for path in draft.iterdir()), key=lambda name: (name != SUMMARY, name != RESULT)
    )
    with locked(target):  # a problem without a mesh is solved, and saved, by each rank on its own
        earlier = _earlier_files(target)
        for name in names:
            if (target / name).is_dir() or (os.path.lexists(target / name) and name not in earlier):
                raise InputError(
                    f"{target / name} is not from an earlier save, so it is kept; use another folder"
                )
        for name in names:
            (draft / name).replace(target / name)
        for path in target.iterdir():
            if path.name in earlier - set(names) and not path.is_dir():
                path.unlink()
        flush_folder(target)


def _earlier_files(target: Path) -> set[str]:
    try:
        summary = json.loads((target / SUMMARY).read_bytes())
        return {SUMMARY, *summary["files"]} if OWNER in summary else set()
    except (OSError, ValueError, TypeError, KeyError):
        return set()
