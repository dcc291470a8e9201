"""Bayesian optimal experimental design: where to measure next."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from infdim_bayes.core.distributions.gaussian import GaussianMeasure
from infdim_bayes.core.distributions.level_sets import level_sets_in
from infdim_bayes.core.distributions.prior import Prior
from infdim_bayes.core.models.base import Model
from infdim_bayes.core.posterior import Posterior
from infdim_bayes.errors import InputError
from infdim_bayes.inference.decisions.design_criterion import Criterion
from infdim_bayes.inference.decisions.taylor_model import Quantity
from infdim_bayes.inference.records import Record
from infdim_bayes.inference.restart.packing import record_of_state, state_in
from infdim_bayes.inference.results import Result
from infdim_bayes.linalg.blocks import Block
from infdim_bayes.linalg.eigen import gram
from infdim_bayes.linalg.random import Key, Stream
from infdim_bayes.linalg.spaces import ArraySpace, ExtendedSpace
from infdim_bayes.runtime.checks import Array, finite_array, whole_number
from infdim_bayes.runtime.collectives import allreduce_sum, on_root
from infdim_bayes.runtime.progress import Progress
from infdim_bayes.runtime.stored_names import stored_as

MAX_NUMBERS = 2**28
"""The most entries of the candidates' covariances, over all linearisations. They take 2 GB on each rank."""


@stored_as("Design", "criterion", "chosen", "values", "sensors", _labels="labels", _scores="scores")
@dataclass(frozen=True, eq=False, repr=False)
class Design(Result):
    """The sensors that `design_sensors` chose.

    Attributes:
        criterion: "information", "variance" or "prediction".
        chosen: The rows or the labels of the chosen candidates, the most useful first.
        values: Entry k is the criterion with the first k of them.
        sensors: What describes the first datum of each, such as its name and place.
    """

    title = "Sensor design"
    kind = "design"
    criterion: str
    chosen: np.ndarray
    values: Array
    sensors: pd.DataFrame = field(kw_only=True)  # what describes the first datum of each chosen candidate
    _labels: np.ndarray = field(kw_only=True)
    _scores: Criterion = field(kw_only=True)

    @property
    def value(self) -> float:
        """The expected information gain in nats, or the variance that is left."""
        return float(self.values[-1])

    def score(self, layout: ArrayLike) -> float:
        """Return the `value` that other candidates would have. It costs no solve.

        Args:
            layout: Their rows, or their labels.

        Returns:
            The expected information gain in nats, or the variance that is left.

        Raises:
            InputError: If these are not different candidates.
        """
        return self._scores.value(_candidate_numbers(self._labels, layout, "the layout"))

    def summary(self) -> dict[str, Any]:
        chosen = self.chosen.tolist()
        if self.criterion == "information":
            return {"information_gain": self.value, "chosen": chosen}
        return {"variance": self.value, "variance_before": float(self.values[0]), "chosen": chosen}

    def table(self) -> pd.DataFrame:
        """Return a table with a row for each chosen candidate, the most useful first.

        Returns:
            The `candidate`, the sensor of its first datum, and the criterion's `value` with it and those above it.
        """
        candidates = pd.DataFrame({"candidate": self.chosen})
        return pd.concat([candidates, self.sensors], axis=1).assign(value=self.values[1:])

    def to_record(self) -> Record:
        return record_of_state(self.kind, self)

    @classmethod
    def from_record(cls, record: Record, posterior: Posterior) -> Self:
        return state_in(record, cls.kind)


def design_sensors(
    distribution: GaussianMeasure,
    candidates: Model,
    count: int,
    *,
    std: ArrayLike,
    criterion: str | Model = "information",
    part: str | None = None,
    labels: ArrayLike | None = None,
    existing: ArrayLike = (),
    draws: int = 0,
    seed: int = 0,
    progress: bool = True,
) -> Design:
    """Choose the most useful of a model's data, by Bayesian optimal design for the linearised model.

    The search is greedy selection followed by exchanges. It costs one adjoint solve for each datum and draw.

    Args:
        distribution: A prior; or an approximation, which knows the data so far.
        candidates: The model whose data could be measured.
        count: The number of candidates to choose.
        std: The standard deviation of the candidates' noise, which is Gaussian and independent.
        criterion: "information" for the expected information gain (D-optimality); "variance" for the mean of the
            variance over the mesh (A-optimality); or a model, for the sum of its outputs' variances.
        part: For "variance", the part of the parameter, if that has several.
        labels: One for each datum. Those with the same label, such as one well's, are one candidate.
        existing: Candidates that are in place already, but whose data the distribution does not have.
        draws: The criterion is averaged over the linearisations at so many draws. With 0, the mean serves.
        seed: The seed of those draws and of the search.
        progress: Whether to show the progress.

    Returns:
        The chosen candidates, with the criterion after each.

    Raises:
        InputError: If an argument is invalid, there are too few or too many candidates, or none depends on the
            parameter.
        SolveError: If a model fails at the mean or at a draw.
    """
    readings = Quantity.under(distribution, candidates)
    size, comm = readings.forward.size, readings.forward.world
    noise = finite_array("std", std)
    if noise.shape not in ((), (size,)) or noise.min() <= 0:
        raise InputError(f"std must be a positive number, or one for each of the {size} data")
    names, rows = _candidates(labels, size)
    placed = _candidate_numbers(names, existing, "existing")
    linearisations = max(whole_number("draws", draws), 1)
    if whole_number("count", count, 1) > (free := len(names) - len(placed)):
        raise InputError(f"there are only {free} free candidates, so {count} cannot be chosen")
    if linearisations * size**2 > MAX_NUMBERS:
        raise InputError(
            f"{size} data and {linearisations} draws are too many: draws times data squared may be {MAX_NUMBERS:,}"
        )
    name, target = _target_of(criterion, distribution, readings, candidates, part)

    covariances = np.zeros((linearisations, size + 1, size + 1))
    products = None if target is None else np.zeros_like(covariances)
    variance_before = 0.0
    with Progress(comm, "Design", progress) as report:
        for index in range(linearisations):
            parameter = readings.centre
            if draws:
                draw = readings.prior.white_noise(Stream.DESIGN.key(seed), range(index, index + 1))
                parameter = parameter + readings.shifts(draw)
            with readings.forward.at(parameter) as here:
                gradients = readings.gradients(here)
            gradients.array /= noise
            gram(gradients, readings.prior.mass, out=covariances[index, :size, :size])
            if target is not None and products is not None:
                products[index, :size, :size], variance = target(parameter, gradients)
                variance_before += variance / linearisations
            report.count(index + 1, linearisations, "linearisations")
    if not covariances.any():
        raise InputError(
            "no candidate changes with the parameter at its centre; pass draws=, to average over others"
        )

    scores = Criterion(covariances, products, variance_before, rows, placed)
    chosen = on_root(comm, lambda: scores.best(count, Key(seed).generator()))
    values = np.array([scores.value(chosen[:first]) for first in range(count + 1)])
    sensors = readings.sensor_table().iloc[rows[chosen, 0]].reset_index(drop=True)
    return Design(name, names[chosen], values, sensors=sensors, _labels=names, _scores=scores)


type _Target = Callable[[Block, Block], tuple[Array, float]]
"""A variance to be lowered. For a point x and the readings' standardized gradients there, it gives W and itself."""


def _target_of(
    criterion: str | Model,
    distribution: GaussianMeasure,
    readings: Quantity,
    candidates: Model,
    part: str | None,
) -> tuple[str, _Target | None]:
    """Return the criterion's name, and its target unless it is the information gain."""
    if isinstance(criterion, Model):
        return "prediction", _variance_of_outputs(Quantity(readings.gaussian, criterion))
    if criterion not in ("information", "variance"):
        raise InputError(f"criterion must be 'information', 'variance' or a model, not {criterion!r}")
    if criterion == "information":
        return criterion, None
    weights = _volume_weights(readings.prior, candidates, part)
    return criterion, _mean_variance(distribution, readings, weights)


def _mean_variance(distribution: GaussianMeasure, readings: Quantity, weights: Array) -> _Target:
    """Return the target of A-optimal design: the mean of the pointwise variance, with these weights."""
    prior, comm = readings.prior, readings.prior.space.comm
    is_exact = distribution is prior and not prior.variance_error
    variances = prior.exact_variances if is_exact else distribution.variances
    variance = float(allreduce_sum(comm, weights @ variances))

    def target(parameter: Block, gradients: Block) -> tuple[Array, float]:
        covariances = readings.shifts(prior.mass(gradients)).array
        return allreduce_sum(comm, covariances.T @ (weights[:, None] * covariances)), variance

    return target


def _variance_of_outputs(outputs: Quantity) -> _Target:
    """Return the target of goal-oriented design: the sum of the variances of a linearised model's outputs."""

    def target(parameter: Block, gradients: Block) -> tuple[Array, float]:
        with outputs.forward.at(parameter) as here:
            own_gradients = outputs.gradients(here)
        duals = outputs.prior.mass(own_gradients)
        covariances = gradients.pair(duals)
        return covariances @ covariances.T, own_gradients.pair_columns(duals).sum()

    return target


def _candidates(labels: ArrayLike | None, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the candidates' sorted labels, and the data of each as a row that is padded with `size`."""
    if labels is not None and np.shape(labels) != (size,):
        raise InputError(f"labels must have an entry for each of the {size} data")
    names, owners, counts = np.unique(
        np.arange(size) if labels is None else labels, return_inverse=True, return_counts=True
    )
    order, firsts = np.argsort(owners, kind="stable"), np.cumsum(counts) - counts
    rows = np.full((len(names), counts.max()), size)
    rows[owners[order], np.arange(size) - firsts[owners[order]]] = order
    return names, rows


def _candidate_numbers(labels: np.ndarray, given: ArrayLike, name: str) -> list[int]:
    """Return the numbers of the candidates with the `given` labels. Errors call those `name`."""
    index = {label: number for number, label in enumerate(labels.tolist())}
    wanted = np.ravel(given).tolist()
    if len(set(wanted)) < len(wanted) or not index.keys() >= set(wanted) or np.asarray(given).dtype == bool:
        raise InputError(f"{name} must list different candidates, by their rows or their labels")
    return [index[each] for each in wanted]


def _volume_weights(prior: Prior, candidates: Model, part: str | None) -> Array:
    """Return the weights of this rank's unknowns in the mean over one part."""
    space, names = prior.space, list(prior.space.parts)
    if (name := names[0] if part is None and len(names) == 1 else part) is None or name not in names:
        raise InputError(f"the mean variance is that of one part; pass part=, as one of {names}")
    if (level_set := level_sets_in(prior).get(name)) and isinstance(own := level_set.space, ExtendedSpace):
        volumes = own.zeros()  # the Gaussian coordinate is the level fields
        for rows in level_set.transform.field_rows:
            volumes.array[rows, 0] = level_set.field_prior.volumes()
    else:
        volumes = Block(space, prior.volumes()).by_part()[name]
    if (regions := _region_volumes(candidates, name)) and volumes.space == space.parts[name]:
        volumes = volumes.like(regions[0])
    weights = space.join({name: volumes}).array[:, 0]
    return weights / allreduce_sum(space.comm, weights.sum())


def _region_volumes(model: Model, part: str) -> list[Array]:
    """Return the sizes of the regions, for each model that takes this part as `Regions`. Its prior has no mesh."""
    spaces = [space.parts.get(part) for space in model.own_spaces()]
    return [each.volumes for each in spaces if isinstance(each, ArraySpace) and each.volumes is not None]
