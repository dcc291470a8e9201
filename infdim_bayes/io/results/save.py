"""The results folder: the result itself, a report, fields for ParaView, the numbers, and pictures."""

import json
import os
import platform
import re
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import asdict
from datetime import UTC, datetime
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import pandas as pd
from mpi4py import MPI

from infdim_bayes.core.distributions.base import Distribution
from infdim_bayes.errors import InputError
from infdim_bayes.inference.gaussian_results import BareGaussian, as_result
from infdim_bayes.inference.optimize.map_result import map_of
from infdim_bayes.inference.records import Record
from infdim_bayes.inference.results import Result
from infdim_bayes.inference.stored_fields import StoredFields
from infdim_bayes.inference.validation.assessment import Objective
from infdim_bayes.io.drafts import clear_abandoned, drafting, exchange, flush_files
from infdim_bayes.io.files import FilePath, expanded
from infdim_bayes.io.plotting.scene import Scene, scene_of
from infdim_bayes.io.presentation import by_part, length_units
from infdim_bayes.io.results import hdf5
from infdim_bayes.io.results.export import write_table
from infdim_bayes.io.results.hdf5 import RESULT
from infdim_bayes.io.results.identity import fingerprint_of, marks_of
from infdim_bayes.io.results.paraview import write_fields
from infdim_bayes.linalg.blocks import Block
from infdim_bayes.materials.result import Materials, printable
from infdim_bayes.materials.sources import awaits_refinement, materials_to_show, record_of_materials
from infdim_bayes.runtime.collectives import on_root
from infdim_bayes.runtime.files import flush_folder, locked, replacing
from infdim_bayes.version import __version__

SUMMARY = "summary.json"
OWNER = "infdim_bayes"
"""The key of summary.json that shows it to be the library's. Its value is the version."""


def save(
    folder: FilePath,
    result: Result | Distribution,
    *,
    title: str | None = None,
    numbers: Mapping[str, Any] | None = None,
) -> None:
    """Write a result or a prior: `result.h5` for `load`, `report.html`, `summary.json`, fields, tables and pictures.

    An earlier result in the folder is replaced in one step, once the new one is complete. No other file is
    touched. All ranks call this together, and must see the same folder.

    A Gaussian approximation with a `LevelSet` whose `materials` are not yet known is saved twice: at once without
    them, and again with them.

    Args:
        folder: Where to write. It is made if need be.
        result: Any result, or a prior.
        title: The report's heading, such as what the parameter is.
        numbers: Your own, such as a cross-validated error, for the summary and the report. Any that
            are called `materials` take the place of the library's in the summary.

    Raises:
        InputError: If the folder cannot be written, if a file that no `save` wrote is in the way, or if
            `StoredFields` would replace a full result. The earlier result is then kept.
    """
    if not isinstance(folder, str | os.PathLike):
        raise InputError(f"save takes a folder and then a result, but got a {type(folder).__name__} first")
    result, target = as_result(result, "save"), expanded(folder).absolute()
    comm = result.comm
    if isinstance(result, StoredFields):
        on_root(comm, lambda: _keep_full_result(target))
    marks, is_current = (Record(), True) if result.prior is None else marks_of(result, result.prior)
    marked = Record({}, marks.arrays, marks.vectors)
    write = partial(_write, target, result, marked, is_current, title, dict(numbers or {}))
    saved = "nothing was saved"
    if awaits_refinement(result):  # a job that is ended in those chains must not lose its result
        write({}, saved)
        saved = "the result was saved without its materials"
    write(materials_to_show(result), saved)


def _write(
    target: Path,
    result: Result,
    marks: Record,
    is_current: bool,
    title: str | None,
    numbers: dict[str, Any],
    materials: dict[str, Materials],
    on_failure: str,
) -> None:
    """Write all files, and put them in the place of the earlier ones. An error's message starts with `on_failure`."""
    comm = result.comm
    record, statistics = result.to_record(), result.subject.statistics_of_parameter()
    record |= Record(vectors=statistics) | marks | record_of_materials(materials, statistics)
    parts, about = by_part(statistics), _about(result)
    about["materials"] = {part: asdict(found.description) for part, found in materials.items()}
    # A MAP point keeps its own prediction, which stays right even if the model has changed since.
    scene = scene_of(result, parts, materials, has_fit=is_current or map_of(result.subject) is not None)
    summary = on_root(comm, lambda: _summary(about, scene, numbers))
    about |= {
        "heading": title and str(title),
        "own_numbers": {name: summary[name] for name in map(str, numbers)},
    }
    # Ctrl-C may reach one rank alone, so leaving this block must not wait for the others.
    with ExitStack() as stack:
        draft = on_root(comm, lambda: _new_draft(target, stack))
        try:
            hdf5.write(draft / RESULT, comm, record, about)
            for name, stem in zip(names := list(parts or materials), _file_stems(names), strict=True):
                own = materials[name].fields() if name in materials else {}
                write_fields(comm, draft, stem, _with_variance(parts.get(name, {})) | own)
            on_root(comm, lambda: _complete(draft, scene, about, summary))
        except InputError as error:
            on_root(comm, stack.close)
            raise InputError(f"{on_failure} in {target}: {error}") from None
        on_root(comm, lambda: _publish(draft, target, stack))


def _keep_full_result(target: Path) -> None:
    """Refuse to replace an earlier result by fields, unless it is fields too, or a prior with no user's numbers."""
    try:
        with closing(hdf5.Reader(target / RESULT, MPI.COMM_SELF)) as earlier:
            kind = earlier.about["kind"]
            is_prior = kind == BareGaussian.kind and "eigenvalues" not in earlier.arrays()
            is_bare_prior = is_prior and not earlier.about.get("own_numbers")
            is_full = not is_bare_prior and kind != StoredFields.kind
    except InputError:  # there is none, or none that could be loaded
        return
    if is_full:
        raise InputError(
            f"{target} holds a full result, of which StoredFields are only a part, so it is kept; "
            "load it with its posterior, or save in another folder"
        )


def _about(result: Result) -> dict[str, Any]:
    """Return the attributes of the file: what the result is, and what made it."""
    packages = ("dolfinx", "petsc4py", "mpi4py", "numpy", "scipy", "h5py")
    versions = {name: import_module(name).__version__ for name in packages}
    return _description(result) | {
        "kind": result.kind,
        "problem": fingerprint_of(result.posterior, result.prior),
        "versions": {OWNER: __version__, "python": platform.python_version()} | versions,
        "ranks": result.comm.size,
        "saved": datetime.now(UTC).isoformat(timespec="seconds"),
    }


def _description(result: Result) -> dict[str, Any]:
    """Return what the report says of a result. Stored fields keep what was said of the result that they are from."""
    subject = result.subject
    summary, settings, assessment = subject.summary(), dict(subject.settings), subject.assessment
    if isinstance(result, Objective):  # its numbers are shown apart from the approximation's
        assessment = result
    else:
        summary, settings = summary | result.summary(), settings | dict(result.settings)
    description: dict[str, Any] = {
        "title": subject.title,
        "subject": subject.kind,
        "summary": summary,
        "settings": settings,
        "assessment": assessment and assessment.summary() | {"settings": assessment.settings},
        "described": {} if result.prior is None else {"prior": repr(result.prior)},
        "units": length_units(result),
    }
    if (posterior := result.posterior) is not None:
        names = {"model": type(posterior.model).__name__, "likelihood": type(posterior.likelihood).__name__}
        description["described"] |= names
    if isinstance(result, StoredFields):
        description |= {name: result.about[name] for name in ("subject", "assessment", "described")}
    return description


def _summary(about: dict[str, Any], scene: Scene, numbers: dict[str, Any]) -> dict[str, Any]:
    """Return the content of summary.json, with the user's `numbers` and with its list of files still empty."""
    summary = dict(about["summary"])
    if (eigenvalues := scene.result.subject.hessian_eigenvalues()) is not None:
        summary["eigenvalues"] = eigenvalues
    arrays = {
        name: {key: block.space.wrap(block.array[:, 0], key) for key, block in _with_variance(part).items()}
        for name, part in scene.arrays.items()
    }
    if arrays:
        summary["values"] = arrays.get("", arrays)
    if about["assessment"]:
        summary["assessment"] = about["assessment"]
    summary |= {OWNER: __version__, "files": []}
    if scene.materials:
        summary |= {
            name: value for name, value in _summary_of_materials(scene).items() if name not in numbers
        }
    if taken := sorted(summary.keys() & numbers.keys()):
        raise InputError(f"the summary has its own {taken}; give your numbers other names")
    text = hdf5.to_json({str(name): value for name, value in numbers.items()} | summary)
    return json.loads(text, parse_constant=lambda _: None)  # JSON has no NaN or infinity


def _summary_of_materials(scene: Scene) -> dict[str, Any]:
    """Return the rows of all parts' materials, and how they were found. With several parts, a row names its own."""
    summaries = {part: found.summary() for part, found in scene.materials.items()}
    rows = [
        ({"part": part} if len(summaries) > 1 else {}) | row
        for part, summary in summaries.items()
        for row in summary.pop("materials")
    ]
    return {"materials": rows, "materials_found": min(summaries.values(), key=lambda each: each["converged"])}


def _with_variance(part: dict[str, Block]) -> dict[str, Block]:
    """Return the statistics of a part, with the variance added where there is a standard deviation."""
    return part | ({"variance": part["std"] * part["std"].array} if "std" in part else {})


def _new_draft(target: Path, stack: ExitStack) -> Path:
    try:
        return stack.enter_context(drafting(target))
    except OSError as error:
        raise InputError(f"cannot save in the folder {target}: {error.strerror}") from None


def _file_stems(parts: list[str]) -> list[str]:
    """Name each part's files. A name may be any text, so a number stands for one that is not plain.

    A number also stands for names that differ only in case, which some file systems do not tell apart.
    """
    lowered, stems = [part.lower() for part in parts], []
    for index, part in enumerate(parts):
        is_plain = re.fullmatch("[A-Za-z][A-Za-z0-9_]{0,40}", part) and lowered.count(part.lower()) == 1
        stems.append(f"fields-{part if is_plain else index}" if part else "fields")
    return stems


def _complete(draft: Path, scene: Scene, about: dict[str, Any], summary: dict[str, Any]) -> None:
    """Write the files that rank 0 makes alone, and put all of the draft's on the disk."""
    from infdim_bayes.io.results.report import write_report  # it imports Matplotlib, which is slow

    if scene.table is not None:
        write_table(draft / "table.csv", scene.table)
    if scene.materials:
        rows = [row | {"name": printable(row["name"])} for row in _summary_of_materials(scene)["materials"]]
        write_table(draft / "materials.csv", pd.DataFrame(rows))
    if scene.fit is not None:
        write_table(draft / "fit.csv", scene.fit)
    write_report(draft, scene, about)
    files = sorted(path.name for path in draft.iterdir())
    (draft / SUMMARY).write_text(json.dumps(summary | {"files": files}, indent=2) + "\n")
    flush_files(draft)


def _publish(draft: Path, target: Path, stack: ExitStack) -> None:
    """Put the draft's files in the place of the earlier result's, and end the draft by closing `stack`."""
    names = set(os.listdir(draft))
    with locked(target), stack:  # a problem without a mesh is solved, and saved, by each rank on its own
        clear_abandoned(target)
        earlier = _earlier_files(target)
        for name in sorted(names - earlier):
            if os.path.lexists(target / name):
                raise InputError(
                    f"{target / name} is not from an earlier save, so it is kept; use another folder"
                )
        if not exchange(draft, earlier):
            _move_singly(draft, target, names, earlier)


def _move_singly(draft: Path, target: Path, names: set[str], earlier: set[str]) -> None:
    """Replace a result without links. Files may be missing meanwhile, but those that are there belong together.

    Until the end, the summary says only which files are the library's.
    """
    notice = {OWNER: __version__, "incomplete": True, "files": sorted(names | earlier)}
    with replacing(target / SUMMARY, draft / "notice") as file:
        file.write_text(json.dumps(notice))
    for name in earlier - {SUMMARY, RESULT}:
        (target / name).unlink()
    for name in (RESULT, *sorted(names - {SUMMARY, RESULT}), SUMMARY):
        (draft / name).replace(target / name)
    flush_folder(target)


def _earlier_files(target: Path) -> set[str]:
    """Return the names of the files in the folder that an earlier save wrote."""
    try:
        summary = json.loads((target / SUMMARY).read_bytes())
        listed = {SUMMARY, *summary["files"]} if OWNER in summary else set()
    except (FileNotFoundError, IsADirectoryError, ValueError, TypeError, KeyError):
        return set()
    return {path.name for path in target.iterdir() if path.name in listed and not path.is_dir()}
