"""A saved result, back from its folder."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from mpi4py import MPI

from infdim_bayes.core.distributions.prior import Prior
from infdim_bayes.core.posterior import Posterior
from infdim_bayes.errors import InputError
from infdim_bayes.fem.field_space import FieldSpace
from infdim_bayes.fem.geometry.boxes import require_overlap
from infdim_bayes.inference.gaussian_results import BareGaussian, PriorResult
from infdim_bayes.inference.records import Record
from infdim_bayes.inference.restart.fingerprint import first_difference
from infdim_bayes.inference.restart.problem_marks import upgrade_hint
from infdim_bayes.inference.results import RESULT_TYPES, Result
from infdim_bayes.inference.stored_fields import STATISTICS, StoredFields
from infdim_bayes.inference.validation.evidence import Learned
from infdim_bayes.inference.validation.weight import WeightChoice, WeightPath
from infdim_bayes.io.files import FilePath, expanded
from infdim_bayes.io.results.hdf5 import RESULT, Reader, outline
from infdim_bayes.io.results.identity import (
    difference_by_marks,
    difference_in_result,
    fingerprint_of,
    marks_in,
)
from infdim_bayes.linalg.blocks import Block, Space
from infdim_bayes.linalg.spaces import ProductSpace, transfer_between
from infdim_bayes.materials.sources import STORED
from infdim_bayes.runtime.collectives import collective_errors

CARRIED = (*STATISTICS, "draws", "whitened", "eigenvectors", STORED)
"""The stored vectors that `StoredFields` keep."""


def load(
    folder: FilePath,
    posterior: Posterior | Prior | None = None,
    *,
    transfer: bool = False,
    comm: MPI.Comm = MPI.COMM_WORLD,
) -> Result | Prior:
    """Open the result that `save` wrote, on any number of ranks. All ranks call this together.

    With a posterior, the model is solved twice, to check that it is the result's own.

    Args:
        folder: The folder that `save` wrote, or its `result.h5`.
        posterior: The result's own, built again, or the prior that was saved. For learned settings it is the
            posterior with the learned values. A prediction, a check of the fit and a design need none.
        transfer: If the mesh, prior, sensors, model, data, noise or weight differ, give `StoredFields` that are
            interpolated on this posterior's mesh, and not an error.
        comm: The ranks that open the result, if there is no posterior to say so.

    Returns:
        The result or the prior that was saved. A result with fields that gets no posterior comes back as
        `StoredFields` on the stored mesh.

    Raises:
        InputError: If the folder holds no result that can be read, or one for another problem.
    """
    if not isinstance(posterior, Posterior | Prior | None):
        raise InputError(f"load takes a folder and a Posterior, not a {type(posterior).__name__}")
    if posterior is not None:
        comm = posterior.comm if isinstance(posterior, Posterior) else PriorResult(posterior).comm
    with collective_errors(comm):
        path = _result_file(folder)
    with closing(Reader(path, comm)) as reader:
        if not reader.has_fields and (posterior is None or not reader.about["problem"]):
            return _restored(reader, Record(reader.numbers, reader.arrays()), None)
        if posterior is None:
            parts = {name: reader.space(name, comm) for name in reader.outlines}
            return _stored_fields(reader, parts[""] if list(parts) == [""] else ProductSpace(parts), parts)
        result = _load_for(reader, _with_stored_weight(reader, posterior), transfer)
    return cast(Result | Prior, result.distribution) if isinstance(result, BareGaussian) else result


def _result_file(folder: FilePath) -> Path:
    path = expanded(folder)
    if path.is_dir() and not (path := path / RESULT).exists():
        raise InputError(f"there is no {RESULT} in {path.parent}, so it is not a folder that save wrote")
    if not path.is_file():
        raise InputError(f"there is no folder {path}")
    return path


def _with_stored_weight(reader: Reader, given: Posterior | Prior) -> Posterior | Prior:
    """Return the posterior with the stored weight, for the results that vary the weight themselves."""
    if isinstance(given, Posterior) and reader.about["kind"] in (WeightChoice.kind, WeightPath.kind):
        weight = reader.about["problem"]["weight"]
        return given if weight == given.weight else replace(given, weight=weight)
    return given


def _prior_of(given: Posterior | Prior) -> Prior:
    return given.prior if isinstance(given, Posterior) else given


def _load_for(reader: Reader, given: Posterior | Prior, transfer: bool) -> Result:
    """Return the whole result if this is its own problem, and otherwise its fields, if those are allowed."""
    space = _prior_of(given).space
    _require_same_parts(reader, space)
    mismatched_parts = [
        name
        for name, stored in reader.outlines.items()
        if not _is_same_space(stored, outline(space.parts[name]))
    ]
    sources = {
        name: reader.with_latent_rows(name, space.parts[name])
        for name in reader.outlines
        if name not in mismatched_parts
    }
    cause = None
    if mismatched_parts:
        cause = _mesh_difference(reader, space, mismatched_parts[0])
    elif any(source != space.factors[name] for name, source in sources.items()):
        cause = "another prior, with other materials"
    elif "data" in reader.about["problem"] and not isinstance(given, Posterior):
        cause = "a posterior, and this is a prior"
    elif reader.about["kind"] != StoredFields.kind or reader.about["problem"]:
        vectors = _joined(
            space, {name: reader.vectors(name, space.factors[name]) for name in reader.outlines}
        )
        record = Record(reader.numbers, reader.arrays(), vectors)
        cause = _problem_difference(reader, record, given)
        if not cause and (reader.about["kind"] != StoredFields.kind or not reader.has_fields):
            return _restored(reader, record, given)
    if cause and not (transfer and reader.has_fields):
        raise InputError(
            f"the result in {reader.path} is for {cause}. {upgrade_hint(cause, given)}{_learned_hint(reader)}"
            "Pass the posterior that it was computed with; or transfer=True, to interpolate its fields; or no "
            "posterior, to have them on their own mesh"
        )
    stored_spaces = {name: reader.space(name, space.parts[name].comm) for name in mismatched_parts}
    return _stored_fields(reader, space, sources | stored_spaces)


def _learned_hint(reader: Reader) -> str:
    if reader.about["kind"] != Learned.kind:
        return ""
    return f"The settings that were learned are {reader.numbers[Learned.kind]['values']}. "


def _restored(reader: Reader, record: Record, given: Posterior | Prior | None) -> Result:
    """Return the result of the class that the file names."""
    kind = reader.about["kind"]
    if kind == StoredFields.kind:
        raise InputError(
            f"{reader.path} holds only the summary of a result, which summary.json has too: its class states no "
            "kind, to_record and from_record"
        )
    if kind not in RESULT_TYPES:
        raise InputError(
            f"{reader.path} holds a result of the kind {kind!r}; import the class that has that kind"
        )
    if kind == BareGaussian.kind and given is not None:
        return BareGaussian.with_prior(record, _prior_of(given))
    if marks := marks_in(record):
        record.witness = next(iter(marks.witnesses), None)
    return RESULT_TYPES[kind].from_record(record, cast(Posterior, given))


def _require_same_parts(reader: Reader, space: Space) -> None:
    if reader.outlines and space.parts.keys() != reader.outlines.keys():
        stored, ours = (
            "no parts" if "" in each else f"the parts {list(each)}" for each in (reader.outlines, space.parts)
        )
        raise InputError(f"the parameter in {reader.path} has {stored}, but this one has {ours}")


def _is_same_space(stored: dict[str, Any], ours: dict[str, Any]) -> bool:
    return all(stored.get(key) == ours.get(key) for key in ("size", "checksum", "degree"))


def _mesh_difference(reader: Reader, space: Space, part: str) -> str:
    stored, place = reader.outlines[part], f" of the part {part!r}" if part else ""
    what = "mesh or element" if "cell" in stored else "size"
    return f"another {what}{place}: it has {stored['size']} unknowns, and this is {space.parts[part]}"


def _problem_difference(reader: Reader, record: Record, given: Posterior | Prior) -> str | None:
    """Return words for what differs from the stored problem, such as "another noise", or None. Collective."""
    stored, prior = reader.about["problem"], _prior_of(given)
    posterior = given if isinstance(given, Posterior) and "data" in stored else None
    if not stored:
        return None
    if marks := marks_in(record):
        name = difference_by_marks(stored, marks, posterior, prior)
    else:
        name = first_difference(stored, fingerprint_of(posterior, prior))
        if posterior and not name:
            name = difference_in_result(_restored(reader, record, posterior), posterior)
    if posterior and name == "weight":
        return f"another weight ({stored['weight']!r}, not {posterior.weight!r})"
    if name == "data":
        return "other data"
    return f"another {name}" if name else None


def _joined(space: Space, parts: dict[str, dict[str, Block]]) -> dict[str, Block]:
    """Return the named vectors of the whole parameter, from those of each part."""
    keys = next(iter(parts.values()), {})
    return {key: space.join({name: vectors[key] for name, vectors in parts.items()}) for key in keys}


def _stored_fields(reader: Reader, space: Space, sources: dict[str, Space]) -> StoredFields:
    """Return the stored vectors, read in the `sources` and carried to the parts of `space`."""
    parts, about = {}, reader.about
    for name, target in space.factors.items():
        source = sources[name]
        if (old := source.parts[""]) is not (new := target.parts[""]):
            if isinstance(old, FieldSpace) and isinstance(new, FieldSpace):
                require_overlap(old.mesh, new.mesh, ("the stored mesh", "this one"), min_overlap=0.01)
            about = about | {"summary": about["summary"] | {"transferred": True}}
        carry, vectors = transfer_between(source, target), reader.vectors(name, source)
        parts[name] = {key: carry(vectors[key]) for key in CARRIED if key in vectors}
    whole = _joined(space, parts)
    # The "weights" of a choice of weight are those that were tried, and belong to no draws.
    kept = ("weights", "eigenvalues") if "draws" in whole else ("eigenvalues",)
    arrays = {name: each for name, each in reader.arrays().items() if name.split("/")[0] in (*kept, STORED)}
    return StoredFields(whole, arrays, about)
