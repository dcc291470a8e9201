"""The materials of each kind of result, and how those are stored."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np

from infdim_bayes.core.distributions.base import Empirical, materials_of
from infdim_bayes.core.distributions.combinations import Combinations
from infdim_bayes.core.distributions.gaussian import GaussianMeasure
from infdim_bayes.core.distributions.level_sets import LevelSet, level_sets_in
from infdim_bayes.core.distributions.low_rank import Approximation
from infdim_bayes.core.distributions.prior import Prior, volumes_of
from infdim_bayes.errors import InputError
from infdim_bayes.inference.gaussian.divergence import variances_of
from infdim_bayes.inference.gaussian_results import GaussianResult, as_result
from infdim_bayes.inference.monte_carlo import MIN_DRAWS
from infdim_bayes.inference.optimize.map_result import MapResult
from infdim_bayes.inference.records import Record
from infdim_bayes.inference.results import NOT_CONVERGED, Result
from infdim_bayes.inference.sampling.smoother.result import EnsembleDraws
from infdim_bayes.inference.stored_fields import StoredFields
from infdim_bayes.linalg.blocks import Block
from infdim_bayes.linalg.random import Key
from infdim_bayes.materials.areas import Areas, winners
from infdim_bayes.materials.probabilities import (
    Basis,
    DrawnMaterials,
    Probabilities,
    between_thresholds,
    of_largest,
    reader,
)
from infdim_bayes.materials.refinement import DRAWS, judged, kept_draws, refine_unasked
from infdim_bayes.materials.result import Description, Materials
from infdim_bayes.runtime.checks import Array, whole_number
from infdim_bayes.runtime.collectives import allreduce_sum, require_same

STORED = "materials"
"""The name under which a result's file has its materials."""
UNCALIBRATED = "the Gaussian's own probabilities of a level set are not calibrated"


@materials_of.register(Result)
@materials_of.register(GaussianMeasure)
def _materials(
    given: object, part: str | None, draws: int | None, seed: int | None, refine: bool, progress: bool
) -> Materials:
    result = as_result(given, "materials").subject
    options = [
        None if draws is None else whole_number("draws", draws, MIN_DRAWS),
        None if seed is None else Key(seed).seed,
    ]
    require_same(result.comm, "the seed and the sizes", np.array([*options, refine], dtype=object))
    part = _chosen(part, _parts_with_materials(result), result)
    if isinstance(result, StoredFields):
        return _of_stored(result, part)
    level_set, distribution = level_sets_in(_prior_of(result))[part], result.distribution
    if isinstance(result, MapResult):
        point = result.statistics_of_parameter()["map"]
        drawn = DrawnMaterials(level_set, part, np.ones(1), point.__getitem__)
        return _of_draws(drawn, "map", _faults_of(result))
    if isinstance(result, GaussianResult) and refine:
        return _refined(result, level_set, part, draws, seed, progress)
    if isinstance(distribution, GaussianMeasure):
        return _of_gaussian(distribution, level_set, part, draws or DRAWS, seed or 0)
    if not isinstance(distribution, Empirical) or len(distribution.draws) < MIN_DRAWS:
        raise InputError(
            f"the materials' probabilities take {MIN_DRAWS} kept draws at least (see keep_every), "
            f"which this {type(result).__name__} does not hold"
        )
    drawn = DrawnMaterials(level_set, part, distribution.weights, distribution.draws.block.__getitem__)
    return _of_draws(drawn, "draws", _faults_of(result))


def _prior_of(result: Result) -> Prior | None:
    """Return the prior whose transform gives the result's parameter."""
    return result.gaussian.prior if isinstance(result, Approximation) else result.prior


def _parts_with_materials(result: Result) -> list[str]:
    if isinstance(result, StoredFields):
        return list(result.about.get(STORED, ()))
    has_parameter = isinstance(result, MapResult) or result.distribution is not None
    return list(level_sets_in(_prior_of(result))) if has_parameter else []


def _chosen(part: str | None, parts: list[str], result: Result) -> str:
    if not parts:
        hint = "; if its prior is one, load it with its posterior" * isinstance(result, StoredFields)
        raise InputError(
            f"materials belong to a parameter with a LevelSet prior, and this result has none{hint}"
        )
    if part is None and len(parts) == 1:
        return parts[0]
    if part not in parts:
        wanted = (
            "leave part out, since there are no parts" if parts == [""] else f"name one of the parts {parts}"
        )
        raise InputError(
            f"to say whose materials are meant, {wanted}" + f", not {part!r}" * (part is not None)
        )
    return part


def _faults_of(result: Result) -> list[str]:
    """Return the reasons why the result's own draws, or its MAP point, cannot be relied on."""
    faults = []
    if not result.converged:
        diagnosis = getattr(result, "diagnosis", "the search stopped early")
        faults.append(diagnosis.removeprefix(f"{NOT_CONVERGED}: "))
    if isinstance(result, EnsembleDraws):
        faults.append(
            "the smoother's members rest on a linear fit, so their probabilities need not be calibrated"
        )
    return faults


def _of_draws(
    drawn: DrawnMaterials,
    method: str,
    faults: list[str],
    numbers: dict[str, Any] | None = None,
    closed_form: Probabilities | None = None,
) -> Materials:
    """Return the materials whose areas and values are those of these draws."""
    level_set = drawn.level_set
    space, areas, rows = level_set.field_space, Areas(level_set.field_space), []
    for numbers_of_draws, own in drawn.batches():
        scores = level_set.material_scores(own)
        values = _mean_values(level_set, own, scores)
        rows.append(np.column_stack([drawn.weights[numbers_of_draws], areas(scores), *values]))
    description = Description(list(level_set.names), method, faults, numbers or {})
    return Materials(space, description, closed_form or drawn, np.vstack(rows), drawn)


def _mean_values(level_set: LevelSet, draws: Block, scores: Array) -> Iterator[Array]:
    """Yield each material's value in each draw: of a field, its mean over the material, or else over the mesh."""
    space = level_set.field_space
    for index, (name, values) in enumerate(
        zip(level_set.names, level_set.material_values(draws), strict=True)
    ):
        if name not in level_set.unknown or level_set.arguments["values"][name].space.size == 1:
            yield values[0]
            continue
        weights = volumes_of(space)[:, None] * np.where(winners(scores) == index, 1.0, 1e-100)
        sums = allreduce_sum(space.comm, np.array([(weights * values).sum(axis=0), weights.sum(axis=0)]))
        yield sums[0] / sums[1]


def _of_gaussian(
    measure: GaussianMeasure, level_set: LevelSet, part: str, count: int, seed: int
) -> Materials:
    """Return the materials of a Gaussian itself. Its draws are made again when they are needed, and never kept."""

    def draws(numbers: slice) -> Block:
        return source.physical(source.center + source.fluctuations(Key(seed), range(count)[numbers]))

    source = level_set if (is_prior := isinstance(measure, Prior)) else measure
    own = "" if is_prior else part
    closed_form: Probabilities | None = None
    if "thresholds" in level_set.arguments:
        closed_form = partial(_of_layers, source, own, level_set.arguments["thresholds"])
    elif is_prior:
        closed_form = partial(_of_named_prior, level_set)
    drawn = DrawnMaterials(level_set, own, np.full(count, 1 / count), draws)
    method, faults = ("prior", []) if is_prior else ("gaussian", [UNCALIBRATED])
    return _of_draws(drawn, method, faults, {"seed": seed}, closed_form)


def _stds(measure: GaussianMeasure, part: str, basis: Basis) -> Array:
    """Return the standard deviations of a part's Gaussian coordinate at the places."""
    if basis is None:
        return np.sqrt(Block(measure.space, measure.variances).by_part()[part].array[:, 0])
    return np.sqrt(variances_of(measure, Combinations(measure.space, part, basis)))


def _of_layers(measure: GaussianMeasure, part: str, thresholds: Array, basis: Basis) -> Array:
    means = measure.center.by_part()[part]
    return between_thresholds(
        reader(means.space, basis)(means.array)[:, 0], _stds(measure, part, basis), thresholds
    )


def _of_named_prior(prior: LevelSet, basis: Basis) -> Array:
    """Return the probabilities under the prior, whose level fields are differences of independent scores."""
    means = reader(prior.field_space, basis)(prior.material_scores(prior.physical(prior.center))[..., 0].T)
    return of_largest(means, _stds(prior.field_prior, "", basis) / np.sqrt(2))


def _refined(
    result: GaussianResult,
    level_set: LevelSet,
    part: str,
    count: int | None,
    seed: int | None,
    progress: bool,
) -> Materials:
    """Return the materials of the chains that refine an approximation."""
    draws, numbers = kept_draws(result, count, seed, progress)
    drawn = DrawnMaterials(level_set, part, np.full(draws.width, 1 / draws.width), draws.__getitem__)
    found = _of_draws(drawn, "linearized", [])
    faults, diagnostics = judged(found, numbers)
    return found.described(
        replace(found.description, faults=_faults_of(result) + faults, numbers=numbers | diagnostics)
    )


def awaits_refinement(result: Result) -> bool:
    """Return whether `materials_to_show` would run chains."""
    subject = result.subject
    is_unrefined = isinstance(subject, GaussianResult) and subject.material_draws is None
    return is_unrefined and bool(_parts_with_materials(subject))


def materials_to_show(result: Result) -> dict[str, Materials]:
    """Return the materials of each part that has any, as far as the result can give them. Collective.

    An approximation whose refinement fails, or would take too long, gives its own and says why.
    """
    if isinstance(result, Materials):
        return {"": result}
    subject, shown = result.subject, {}
    faults = refine_unasked(cast(GaussianResult, subject)) if awaits_refinement(subject) else []
    for part in _parts_with_materials(subject):
        with suppress(InputError):  # too few draws were kept
            found = _materials(subject, part, None, None, not faults, False)
            shown[part] = found.described(
                replace(found.description, faults=found.description.faults + faults)
            )
    return shown


def record_of_materials(materials: dict[str, Materials], vectors: dict[str, Block]) -> Record:
    """Return what `StoredFields` need of the materials, beside these vectors of the whole parameter."""
    if not (materials and vectors):
        return Record()
    width = max(len(found.names) for found in materials.values())
    padded = {
        part: Block(found.space, np.pad(found.nodal, [(0, 0), (0, width - len(found.names))]))
        for part, found in materials.items()
    }
    arrays = {f"{STORED}/{index}": found.statistics for index, found in enumerate(materials.values())}
    return Record({}, arrays, {STORED: next(iter(vectors.values())).space.join(padded)})


def _of_stored(result: StoredFields, part: str) -> Materials:
    """Return the stored materials, whose probabilities are interpolated between the nodes."""
    description = Description(**result.about[STORED][part])
    nodal = result.vectors[STORED].by_part()[part][: len(description.names)]

    def interpolated(basis: Basis) -> Array:
        chances = reader(nodal.space, basis)(nodal.array).clip(0.0)
        return chances / chances.sum(axis=1, keepdims=True)

    statistics = result.arrays[f"{STORED}/{list(result.about[STORED]).index(part)}"]
    return Materials(nodal.space, description, interpolated, statistics)
