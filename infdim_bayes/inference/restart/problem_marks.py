"""Marks: samples of a prior, a likelihood and a model, by which a result or a checkpoint recognises its problem.

Each entry is compared on its own scale, so that neither mixed units nor thousands of other entries hide a change.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from infdim_bayes.core.distributions.prior import Prior
from infdim_bayes.core.likelihoods.base import Likelihood
from infdim_bayes.core.posterior import Posterior
from infdim_bayes.errors import ignoring_failures
from infdim_bayes.inference.records import Witness
from infdim_bayes.inference.restart.fingerprint import strengths_of
from infdim_bayes.inference.restart.witness import (
    data_slack,
    has_same_misfit,
    noise_scale,
    reproduces,
)
from infdim_bayes.linalg.blocks import Block
from infdim_bayes.linalg.random import Stream
from infdim_bayes.linalg.solvers.tolerance import TIGHTEST, solve_tolerance
from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.collectives import all_ranks
from infdim_bayes.runtime.stored_names import stored_as

PRIOR_SLACK = 1e-6
"""The same prior may differ by so many standard deviations. Multigrid leaves about 1e-8 between rank counts."""
OFFSETS = (0.7, -2.0, 12.0)
"""The residuals, in units of the noise, at which likelihoods are compared: in the core, and in the tail.

They were chosen by judgement. Stored marks rest on them, so they never change.
"""


@stored_as("Marks", "vectors", "arrays")
@dataclass(frozen=True, eq=False)
class Marks:
    """The marks of one problem, in the form in which they are stored. docs/formats.md lists their names."""

    vectors: dict[str, Block]
    arrays: dict[str, np.ndarray]

    @staticmethod
    def of(prior: Prior, likelihood: Likelihood | None = None, witnesses: Sequence[Witness] = ()) -> "Marks":
        """Take the marks of a prior, a likelihood, and a model that gave the witnesses. Nothing is solved."""
        vectors, arrays = {"prior_marks": _prior_marks(prior)[0]}, {}
        if prior.penalties:
            arrays["marks/strengths"] = strengths_of(prior)
        if witnesses:
            vectors["witnesses"] = Block.join([each.point for each in witnesses])
            arrays["marks/predictions"] = np.array([each.prediction for each in witnesses])
            arrays["marks/misfits"] = np.array([each.misfit for each in witnesses], dtype=float)
        if likelihood is not None:
            arrays |= _likelihood_marks(likelihood, witnesses[0].prediction if witnesses else None)
        return Marks(vectors, arrays)

    @property
    def witnesses(self) -> list[Witness]:
        """The points at which the model was solved, with what it gave."""
        predictions, misfits = self.arrays.get("marks/predictions", ()), self.arrays.get("marks/misfits", ())
        return [
            Witness(self.vectors["witnesses"][[index]], prediction, None if np.isnan(misfit) else misfit)
            for index, (prediction, misfit) in enumerate(zip(predictions, misfits, strict=True))
        ]

    def prior_difference(self, prior: Prior) -> str | None:
        """Name what differs in this prior, if anything does. Collective."""
        ours, slack = _prior_marks(prior)
        with np.errstate(invalid="ignore"):
            stored = self.vectors["prior_marks"].array
            is_off = (stored != ours.array) & ~(np.abs(stored - ours.array) <= slack)
        for name, part in ours.like(is_off.astype(float)).by_factor().items():
            for kind, columns in (("covariance", [1]), ("mean", [0]), ("transform", [2, 3])):
                if not all_ranks(prior.space.comm, not part.array[:, columns].any()):
                    return f"prior {kind}" + (f" of the part {name!r}" if name else "")
        if not np.allclose(self.arrays.get("marks/strengths", 0.0), strengths_of(prior), rtol=1e-9, atol=0):
            return "strength of the total variation"
        return None

    def likelihood_difference(self, posterior: Posterior) -> str | None:
        """Return "data" or "noise" if that differs in this posterior. It needs no solve."""
        if "marks/centre" not in self.arrays:
            return None
        likelihood, values = posterior.likelihood, posterior.likelihood.numbers
        centre, noise = self.arrays["marks/centre"], self.arrays["marks/noise"]
        if len(centre) != posterior.forward.size:
            return "data"
        if self.arrays["marks/is_measured"] != (values is not None):
            return "noise"
        if values is not None and (np.abs(values - centre) > data_slack(centre, noise)).any():
            return "data"
        if np.any(self.arrays.get("marks/sides", 0) != (0 if likelihood.sides is None else likelihood.sides)):
            return "data"
        stored, ours = self.arrays["marks/responses"], _responses(likelihood, centre, noise)
        slack = _response_slack(stored, data_slack(centre, noise) / noise, is_measured=values is not None)
        is_same = (np.abs(ours - stored) <= slack) | (np.isnan(ours) & np.isnan(stored))
        constant = self.arrays["marks/log_constant"]
        is_normalised_alike = abs(likelihood.log_constant - constant) <= 1e-6 * (len(centre) + abs(constant))
        return None if is_same.all() and is_normalised_alike else "noise"


def _response_slack(responses: Array, data_changes: Array, *, is_measured: bool) -> Array:
    """Return by how much each of the `_responses` may differ, if the data may differ so much in units of the noise."""
    misfits, gradients = np.abs(responses[:, :1]), np.abs(responses[:, 1:])
    # Correlations lose digits with their condition number. A custom misfit may be far from its data here,
    # so it is held to more digits, less those that differences of a large misfit lose.
    rtol = 1e-5 if is_measured else 1e-7
    gradient_changes = 4 * (1 + gradients) * data_changes
    misfit_changes = (gradients * data_changes + 1e-3 * gradient_changes).sum(axis=1, keepdims=True)
    typical_gradient = np.median(gradients, axis=1, keepdims=True) if is_measured else 0.0
    misfit_slack = rtol * misfits + misfit_changes
    gradient_slack = rtol * (gradients + typical_gradient) + gradient_changes + 1e-12 * misfits
    return np.hstack([misfit_slack, gradient_slack])


def model_difference(posterior: Posterior, witnesses: Sequence[Witness]) -> str | None:
    """Name what keeps this posterior from giving what the witnesses hold. Each costs one solve if nothing does.

    The first must be reproduced. The others are far from the posterior, where another solver may fail.
    """
    for witness in witnesses:
        if not has_same_misfit(posterior, witness):
            return "noise"
        is_same = reproduces(posterior, witness)
        if is_same is None and witness is witnesses[0]:
            return "model: this one cannot be solved where that one was"
        if is_same is False:
            return "model or noise" if witness.prediction is None else "model"
    return None


def upgrade_hint(difference: str, given: Posterior | Prior) -> str:
    """Return the sentence that says how to open work that was stored under an earlier default, if that may help."""
    prior, model = (given.prior, given.model) if isinstance(given, Posterior) else (given, None)
    difference = difference.removeprefix("another ")
    if difference == "prior" or difference.startswith("prior covariance"):
        name, argument = "prior", prior.earlier_default
    elif model is not None and difference.startswith("model"):
        name, argument = "model", model.earlier_default
    else:
        return ""
    if argument is None:
        return ""
    return f"If an earlier release stored it, give the {name} {argument}, which was the default. "


def _prior_marks(prior: Prior) -> tuple[Block, Array]:
    """Return four columns and their slack: the mean, a draw less the mean, and the transform on either side."""
    (draw, spread), centre = _draw_and_spread(prior), prior.center.array
    images, image_slack = _transformed(prior, centre + spread * [-2.0, 2.0], spread)
    marks = Block(prior.space, np.hstack([centre, draw, images]))
    return marks, np.hstack(
        [PRIOR_SLACK * spread + 1e-12 * np.abs(centre), PRIOR_SLACK * spread, image_slack]
    )


def is_image(prior: Prior, point: Block, parameter: Block) -> bool:
    """Return whether the prior's transform takes this Gaussian coordinate to this parameter. Collective."""
    spread = _draw_and_spread(prior)[1] + np.abs(point.array - prior.center.array)
    image, slack = _transformed(prior, point.array, spread)
    return all_ranks(prior.space.comm, (np.abs(parameter.array - image) <= slack).all())


def _draw_and_spread(prior: Prior) -> tuple[Array, Array]:
    """Return a draw less the mean, and a rough standard deviation from four. The exact one may be costly."""
    with solve_tolerance(TIGHTEST):
        draws = prior.fluctuations(Stream.PRIOR_FINGERPRINT.key(), range(4)).array
    return draws[:, :1], np.sqrt(np.mean(draws**2, axis=1, keepdims=True))


def _transformed(prior: Prior, points: Array, spread: Array) -> tuple[Array, Array]:
    """Return the parameters at these Gaussian coordinates, and how far errors in those may move them."""
    moved = points + 10 * PRIOR_SLACK * spread + 1e-12 * np.abs(points)
    with np.errstate(all="ignore"):
        images, others = (prior.physical(Block(prior.space, each)).array for each in (points, moved))
        return images, np.abs(others - images) + 1e-12 * np.abs(images)


def _likelihood_marks(likelihood: Likelihood, prediction: Array | None) -> Mapping[str, np.ndarray]:
    """Take the marks around the measured values. A custom misfit shows none, so a prediction stands for them."""
    if (centre := prediction if likelihood.values is None else likelihood.numbers) is None:
        return {}
    noise = noise_scale(likelihood, centre)
    return {
        "marks/centre": centre,
        "marks/noise": noise,
        "marks/responses": _responses(likelihood, centre, noise),
        "marks/is_measured": np.array(likelihood.values is not None),
        "marks/log_constant": np.array(likelihood.log_constant),
    } | ({} if likelihood.sides is None else {"marks/sides": likelihood.sides})


def _responses(likelihood: Likelihood, centre: Array, noise: Array) -> Array:
    """Return a row for each of the `OFFSETS`: Phi, then its gradient in units of the noise. NaN where it has none."""
    labels, rows = np.arange(len(centre), dtype=np.uint64), np.full((len(OFFSETS), 1 + len(centre)), np.nan)
    for index, offset in enumerate(OFFSETS):
        normals = Stream.DATA_FINGERPRINT.key().at(5).at(index).normal(labels)
        place = centre + offset * noise * (1 + np.tanh(normals) / 2)
        # A user's function may raise anything outside its domain.
        with ignoring_failures(), np.errstate(all="ignore"):
            phi = likelihood.at(place)
            rows[index] = np.append(phi.value, noise * phi.gradient)
    return rows
