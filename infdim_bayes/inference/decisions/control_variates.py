"""The distribution of one number: from a Taylor model, or from draws with such a model as a control variate."""

from dataclasses import dataclass

import numpy as np
import scipy
from scipy.special import ndtr, ndtri

from infdim_bayes.inference.decisions.taylor_model import Polynomial
from infdim_bayes.inference.monte_carlo import BatchMeans, independent_error
from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.stored_names import stored_as

TABLE_SIZE = 2**16
"""The Sobol points at which a quadratic's distribution is tabulated. They cost no solve, and resolve a tail of 1e-4."""


@stored_as("ScalarDistribution", "mean", "std", "table", "mean_error")
@dataclass(frozen=True)
class ScalarDistribution:
    """The distribution of one number. It is Gaussian, unless it has a sorted `table` of equally likely values."""

    mean: float
    std: float
    table: Array | None = None
    mean_error: float = 0.0
    std_error = 0.0
    variance_reduction = 1.0

    @staticmethod
    def of(model: Polynomial, *, with_tail: bool) -> "ScalarDistribution":
        """Return the distribution of a Taylor model.

        The quadratic terms that it leaves out are many and small, so `with_tail` adds them as one Gaussian.
        """
        table = None
        tail = max(model.tail_variance, 0.0) if with_tail else 0.0
        if model.eigenvalues.any():
            points, table = scipy.stats.qmc.Sobol(len(model.eigenvalues) + 1, seed=0), np.empty(TABLE_SIZE)
            for part in np.split(table, 32):
                x = ndtri(points.random(len(part)).T + 2.0**-32)
                part[:] = model(x[1:]) + np.sqrt(tail) * x[0]
            table.sort()
        return ScalarDistribution(
            model.constant, float(np.sqrt(model.variance + tail)), table, model.constant_error
        )

    def above(self, threshold: float) -> float:
        """Return P(X > threshold)."""
        if self.table is not None:
            return float(1 - np.searchsorted(self.table, threshold, "right") / TABLE_SIZE)
        return float(ndtr((self.mean - threshold) / self.std) if self.std else self.mean > threshold)

    def probability(self, threshold: float) -> tuple[float, float]:
        """Return P(X > threshold) and its standard error."""
        error = (self.above(threshold - self.mean_error) - self.above(threshold + self.mean_error)) / 2
        return self.above(threshold), error

    def quantile(self, probability: float) -> float:
        if self.table is not None:
            return float(np.quantile(self.table, probability))
        return float(self.mean + ndtri(probability) * self.std)


@stored_as("SampledScalar", "values", "controls", "weights", "batches", "control_distribution")
@dataclass
class SampledScalar:
    """The distribution of one number from weighted draws, by the method of control variates.

    Attributes:
        values: The number at each draw.
        controls: The Taylor model at the noise of the same draws.
        control_distribution: The known distribution of that model, which the controls follow without the weights.
    """

    values: Array
    controls: Array
    control_distribution: ScalarDistribution
    weights: Array
    batches: BatchMeans | None = None  # None for independent draws

    def _influences(self, terms: Array) -> Array:
        """Return terms of equal weight that have the same mean as these weighted ones, and the same error of it."""
        mean = self.weights @ terms
        return mean + len(terms) * self.weights * (terms - mean)

    def _error(self, influences: Array) -> float:
        if self.batches is None:
            return independent_error(influences)
        return self.batches.error(influences, np.full(len(influences), 1 / len(influences)))

    def __post_init__(self) -> None:
        values, controls, known = self.values, self.controls, self.control_distribution
        self.mean, self.mean_error, corrected = self._estimate(values, controls, known.mean)
        before = self._influences(values).var()
        self.variance_reduction = float(before / corrected.var()) if corrected.var() else np.inf
        variance, variance_error, _ = self._estimate(
            (values - self.mean) ** 2, (controls - known.mean) ** 2, known.std**2
        )
        self.std = float(np.sqrt(max(variance, 0.0)))
        self.std_error = variance_error / (2 * self.std) if self.std else 0.0
        # Few draws pass a far threshold, so all of them decide whether the control serves for probabilities.
        self._tail_coefficient = float(np.var(self._influences(values) - controls) < before / 4)

    def _estimate(self, terms: Array, controls: Array, known: float) -> tuple[float, float, Array]:
        """Return the mean of the terms, its standard error, and the terms less the control, whose mean is `known`.

        The coefficient of the control is fitted by regression. That hides the errors of the draws that decide it, so
        the standard error comes from leave-one-out residuals.
        """
        terms = self._influences(terms)
        offsets, coefficient, leverage = controls - controls.mean(), 0.0, np.zeros(1)
        if np.ptp(controls):
            coefficient = float(np.clip(offsets @ (terms - terms.mean()) / (offsets @ offsets), 0, 2))
            leverage = offsets**2 / (offsets @ offsets)
        corrected = terms - coefficient * (controls - known)
        estimate = float(corrected.mean())
        return estimate, self._error((corrected - estimate) / (1 - leverage)), corrected

    def probability(self, threshold: float) -> tuple[float, float]:
        """Return P(X > threshold) and its standard error, which allows for an event that no draw shows."""
        control_errors = (self.controls > threshold) - self.control_distribution.above(threshold)
        terms = (
            self._influences((self.values > threshold).astype(float))
            - self._tail_coefficient * control_errors
        )
        return float(np.clip(terms.mean(), 0, 1)), float(
            np.hypot(self._error(terms), self.weights @ self.weights)
        )

    def quantile(self, probability: float) -> float:
        """Return the quantile of the draws, less the sampling error of the control's own quantile."""
        own = np.quantile(self.values, probability, weights=self.weights, method="inverted_cdf")
        control = np.quantile(self.controls, probability, method="inverted_cdf")
        return float(
            own + self._tail_coefficient * (self.control_distribution.quantile(probability) - control)
        )
