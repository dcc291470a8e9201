"""The result of the ensemble smoother."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from infdim_bayes.core.distributions.array_priors import Gaussian
from infdim_bayes.core.distributions.base import Moments
from infdim_bayes.core.models.base import Linearization
from infdim_bayes.core.models.transformed import ModelWithSpace
from infdim_bayes.core.posterior import Posterior
from infdim_bayes.inference.gaussian.laplace import LaplaceApproximation, laplace
from infdim_bayes.inference.monte_carlo import BatchMeans, MonteCarloResult
from infdim_bayes.inference.records import Record, Witness
from infdim_bayes.inference.restart.packing import record_of_state, state_in
from infdim_bayes.inference.results import sizes_of
from infdim_bayes.inference.sampling.smoother.readings import readings_of
from infdim_bayes.linalg.blocks import Block
from infdim_bayes.linalg.spaces import ArraySpace
from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.stored_names import stored_as


@stored_as(
    "SmootherOutcome",
    *(
        "draws",
        "variance",
        "predictions",
        "eigenvalues",
        "offset",
        "factor",
        "history",
        "settings",
        "numbers",
    ),
)
@dataclass(frozen=True)
class Outcome:
    """All that `EnsembleDraws` holds. `offset` and `factor` are those of the last `Update`."""

    draws: Block
    variance: Block
    predictions: Array
    eigenvalues: Array
    offset: Array
    factor: Array
    history: list[dict[str, float]]
    settings: dict[str, Any]
    numbers: dict[str, Any]


class EnsembleDraws(MonteCarloResult):
    """The members that `ensemble_smoother` gives: draws of equal weight, at each of which the model has been run.

    Attributes:
        draws: The members, from which `mean` and `quantile(probability)` come. `variance()` and `std()` are theirs too,
            less most of the sampling error, which a control variate takes out.
        predictions: The model's data for each member, with the shape (draws, data).
        converged: False if any check has failed.
        diagnosis: The reasons if it has not converged.
        caveats: Sentences on how the result may be wrong even if it has.
        expected_misfit: The members' mean of Phi, without the weight.
        evaluations: The number of runs of the model.
        failures: The number of those that failed.
        history: For each iteration, the `evaluations` so far and the members' median `misfit`, with further numbers.
    """

    title = "Ensemble smoother"
    kind = "ensemble"

    def __init__(self, posterior: Posterior, outcome: Outcome, witness: Witness | None) -> None:
        draws, numbers = outcome.draws, outcome.numbers
        weights = np.full(draws.width, 1 / draws.width)
        super().__init__(Moments(1.0, draws @ weights[:, None], outcome.variance), draws, weights)
        self.posterior, self.witness, self._outcome = posterior, witness, outcome
        self.predictions, self.history, self.settings = (
            outcome.predictions.T,
            outcome.history,
            outcome.settings,
        )
        self.converged, self.diagnosis, self.caveats = (
            numbers["converged"],
            numbers["diagnosis"],
            numbers["caveats"],
        )
        self.evaluations, self.failures = numbers["evaluations"], numbers["failures"]
        self.expected_misfit = numbers["expected_misfit"]

    @property
    def batches(self) -> BatchMeans:
        return BatchMeans(len(self.draws))

    def summary(self) -> dict[str, Any]:
        numbers = dict(self._outcome.numbers)
        settings = {"seed": self.settings["seed"], "members": self.settings["members"]}
        return sizes_of(self.posterior) | settings | {"members_kept": numbers.pop("draws")} | numbers

    def _shown(self) -> tuple[str, dict[str, Any], str]:
        heading, rows, _ = super()._shown()
        return heading, rows, "\n".join(rows.pop("caveats"))

    def hessian_eigenvalues(self) -> Array:
        return self._outcome.eigenvalues.copy()

    def predicted_data(self) -> Array:
        """Return the mean of the members' predictions, which needs no further run."""
        return self.predictions.mean(axis=0)

    def linearized(self) -> LaplaceApproximation:
        """Return the Laplace approximation for the last linear fit, through which `check_fit` judges the data.

        Returns:
            That of a problem with the same data and sensors. Its unknowns are the fit's own coordinates.
        """
        likelihood, weight = self.posterior.likelihood, self.posterior.weight
        fit = _Fit(self.posterior, self._outcome.offset, self._outcome.factor)
        problem = Posterior(Gaussian(np.zeros(fit.space.size), 1.0), fit, likelihood, weight=weight)
        return laplace(problem, start=fit.coordinates_of(self.predictions.T), progress=False)

    def to_record(self) -> Record:
        return record_of_state(self.kind, self._outcome, self.posterior)

    @classmethod
    def from_record(cls, record: Record, posterior: Posterior) -> Self:
        return cls(posterior, state_in(record, cls.kind, posterior), record.witness)


class _Fit(ModelWithSpace):
    """The model whose standardized data are `offset` + `factor` times its parameter."""

    def __init__(self, posterior: Posterior, offset: Array, factor: Array) -> None:
        super().__init__(ArraySpace(factor.shape[1:]), len(offset), sensors=posterior.forward.sensors)
        self.readings, self.offset, self.factor = readings_of(posterior.likelihood), offset[:, None], factor

    def coordinates_of(self, predictions: Array) -> Array:
        """Return a small parameter whose data are near these predictions' mean."""
        aim = self.readings.standardized(predictions).mean(axis=1) - self.offset[:, 0]
        left, values, right = np.linalg.svd(self.factor, full_matrices=False)
        return (aim @ left * values / (1e-2 + values**2)) @ right

    def at(self, parameter: Block, near: Linearization | None = None) -> Linearization:
        return _FitPoint(self, self.offset + self.factor @ parameter.array)


class _FitPoint(Linearization):
    def __init__(self, fit: _Fit, standardized: Array) -> None:
        self._fit, self._slopes = fit, fit.readings.slopes(standardized)
        self.value = fit.readings.predictions(standardized)[:, 0]

    def jacobian(self, directions: Block) -> Array:
        return self._slopes * (self._fit.factor @ directions.array)

    def transpose(self, weights: Array) -> Block:
        return Block(self._fit.space, self._fit.factor.T @ (self._slopes * weights), dual=True)
