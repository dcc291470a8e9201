"""Whether the data are such as the posterior expects, and which of them are not."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.special import chdtrc, log_ndtr, ndtr, ndtri, ndtri_exp, softmax

from infdim_bayes.core.likelihoods.base import Likelihood
from infdim_bayes.core.likelihoods.censored import Censored
from infdim_bayes.core.likelihoods.probit import normal_above, probit
from infdim_bayes.core.posterior import Posterior
from infdim_bayes.errors import InputError
from infdim_bayes.inference.gaussian.laplace import LaplaceApproximation
from infdim_bayes.inference.records import Record
from infdim_bayes.inference.restart.packing import record_of_state, state_in
from infdim_bayes.inference.results import Result
from infdim_bayes.inference.sampling.smoother.result import EnsembleDraws
from infdim_bayes.inference.validation.cross_validation import (
    CANCELLATION,
    LinearisedData,
    held_out_readings,
    inverse_roots,
)
from infdim_bayes.linalg.blocks import slices
from infdim_bayes.linalg.random import Key
from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.stored_names import stored_as

SIGNIFICANCE = 0.05
"""The chance that a right model has any suspect. It is the customary level, with Bonferroni's correction."""
REPLICATES = 1000
"""The posterior draws over which the p-value is averaged. They cost no solve, and leave it an error below 0.02."""
MAX_SUSPECTS = 200
"""No more outliers are listed: with so many, it is the model or the noise that is wrong."""


@stored_as(
    "FitCheck",
    "held_out_mean",
    "held_out_std",
    "residuals",
    "p_values",
    "p_value",
    "suspects",
    "suspect_names",
    "sensors",
)
@dataclass(frozen=True, eq=False, repr=False)
class FitCheck(Result):
    """The residuals and p-values that `check_fit` gives. Each array has an entry for each datum.

    For a detection limit, a replicate on the limit's side counts as an equal reading, and so as half below and half
    above. A limit that is sure to hold then has a residual of 0, and a p-value of 0.5.

    Attributes:
        held_out_mean: The mean of a new reading there, given all other data.
        held_out_std: Its standard deviation.
        residuals: The leave-one-out residual: the standard normal number that is as unusual as the reading.
        p_values: The probability that a replicate from the posterior exceeds the reading.
            One near 0 or 1 is a surprise.
        p_value: The probability that a replicate's whole misfit exceeds the data's, or None unless the noise is
            Gaussian or log-normal.
        suspects: The rows of the outliers, the worst first.
        suspect_names: The names of their sensors.
        sensors: What describes each datum, such as its name and place. With limits, `censored` has their "<" or ">".
    """

    title = "Check of the fit"
    kind = "fit_check"
    held_out_mean: Array
    held_out_std: Array
    residuals: Array
    p_values: Array
    p_value: float | None
    suspects: list[int]
    suspect_names: list[str]
    sensors: pd.DataFrame

    def summary(self) -> dict[str, Any]:
        return {
            "p_value": self.p_value,
            "rms_held_out_residual": float(np.sqrt(np.mean(self.residuals**2))),
            "held_out_coverage": float(np.mean(np.abs(self.residuals) < ndtri(0.975))),
            "suspects": self.suspect_names,
        }

    def table(self) -> pd.DataFrame:
        """Return a table with a row for each datum.

        Returns:
            Its sensor, `held_out_mean`, `held_out_std`, `held_out_residual`, `p_value`, and `suspect`.
        """
        return self.sensors.assign(
            held_out_mean=self.held_out_mean,
            held_out_std=self.held_out_std,
            held_out_residual=self.residuals,
            p_value=self.p_values,
            suspect=np.isin(np.arange(len(self.residuals)), self.suspects),
        )

    def to_record(self) -> Record:
        return record_of_state(self.kind, self)

    @classmethod
    def from_record(cls, record: Record, posterior: Posterior) -> Self:
        return state_in(record, cls.kind)


def check_fit(approximation: LaplaceApproximation | EnsembleDraws, *, seed: int = 0) -> FitCheck:
    """Check the data against the posterior, by leave-one-out residuals and posterior predictive p-values.

    The p-values are those of Gelman, Meng and Stern (1996). The model is linearised at the MAP point, which costs one
    linear solve for each eigenpair, and one for each of up to 256 detection limits.

    Args:
        approximation: A Gauss-Newton Laplace approximation that no `budget` has cut short; or the result of
            `ensemble_smoother`, whose last linear fit then stands for the model.
        seed: The seed of the draws for the p-value of the whole misfit.

    Returns:
        The residuals, the p-values and the suspected outliers.

    Raises:
        InputError: If the approximation is of another kind, or the noise is correlated and not Gaussian.
    """
    if isinstance(approximation, EnsembleDraws):
        approximation = approximation.linearized()
    if (
        not isinstance(approximation, LaplaceApproximation)
        or approximation.hessian == "full"
        or approximation.left_out
    ):
        raise InputError(
            "check_fit takes a Gauss-Newton Laplace approximation, with its whole spectrum, "
            "or the result of ensemble_smoother"
        )
    posterior, model = approximation.posterior, LinearisedData(approximation)
    likelihood, prediction, gradient = posterior.likelihood, model.prediction, model.misfit_gradient
    variances = np.sum(model.covariance_root**2, axis=1)  # of the predictions, under the posterior
    noise_precisions, precisions = _precisions(model)
    residuals = -gradient / np.sqrt(precisions)
    if (noise := likelihood.additive_gaussian_std) is not None and (
        numbers := likelihood.numbers
    ) is not None:
        means = numbers + gradient / precisions
        scores = (numbers - prediction) / np.sqrt(noise**2 / posterior.weight + variances)
    else:
        _require_independence(model, noise_precisions)
        held_out_variances = variances * noise_precisions / precisions
        means = prediction + held_out_variances * gradient
        if likelihood.tails(prediction) is None:
            scores = -gradient / noise_precisions / np.sqrt(1 / noise_precisions + variances)
        else:
            scores = _normal_scores(likelihood, prediction, variances)
            residuals = _normal_scores(likelihood, means, held_out_variances)
    stds, p_value = precisions**-0.5, None
    if (limits := model.limits) is not None:
        rows, sides, noise_std = limits.rows, limits.sides, limits.scales / np.sqrt(posterior.weight)
        clearances, spreads = (each.ravel() for each in held_out_readings(model, rows[:, None], 1, 1.0)[:2])
        means[rows], stds[rows] = np.asarray(likelihood.numbers)[rows] + sides * clearances, spreads
        residuals[rows] = sides * _surprise(clearances / spreads)
        in_sample = np.hypot(noise_std, np.linalg.norm(model.clearance_root, axis=1))
        scores[rows] = sides * _surprise(model.clearances / in_sample)
        completed = _completed_squares(clearances / spreads, noise_std / spreads, Key(seed).at(1))
        p_value = _p_value_of_misfit(model, noise_precisions, Key(seed), completed)
    elif likelihood.has_chi_squared_misfit:
        p_value = _p_value_of_misfit(model, noise_precisions, Key(seed))
    suspects = _suspects(residuals, gradient, precisions, model.precision_column, likelihood.sides)
    sensors = posterior.sensors.table()
    if isinstance(likelihood.values, Censored):
        sensors["censored"] = likelihood.values.marks
    return FitCheck(
        held_out_mean=means,
        held_out_std=stds,
        residuals=residuals,
        p_values=ndtr(-scores),
        p_value=p_value,
        suspects=suspects,
        suspect_names=list(map(posterior.sensors.name, suspects)),
        sensors=sensors,
    )


def _precisions(model: LinearisedData) -> tuple[Array, Array]:
    """Return the precision of each datum's noise, and that of the datum given all others."""
    size = len(model.prediction)
    of_noise = model.weight / inverse_roots(model.phi.fisher, np.arange(size)[:, None], size).ravel() ** 2
    held_out = of_noise - np.sum(model.factor**2, axis=1)
    cancelled = np.flatnonzero(held_out < CANCELLATION * of_noise)
    for part in slices(len(cancelled)):
        held_out[cancelled[part]] = np.sum(model.precision_root(cancelled[part]) ** 2, axis=0)
    return of_noise, held_out


def _require_independence(model: LinearisedData, noise_precisions: Array) -> None:
    """Refuse noise whose Fisher information, scaled to a unit diagonal, is not the identity."""
    roots, probe = np.sqrt(noise_precisions / model.weight), np.cos(np.arange(len(noise_precisions)) ** 2)
    is_informed = roots > 0
    image = model.phi.fisher(np.divide(probe, roots, out=np.zeros_like(probe), where=is_informed)[:, None])[
        :, 0
    ]
    if not np.allclose(image[is_informed] / roots[is_informed], probe[is_informed], atol=1e-6):
        raise InputError(
            "check_fit takes correlated data only if they are the prediction plus Gaussian noise; "
            "such a likelihood says so by its `values` and `additive_gaussian_std`"
        )


def _surprise(margins: Array) -> Array:
    """Return the standard normal number that is exceeded with half the chance that a limit holds."""
    return -ndtri_exp(log_ndtr(margins) - np.log(2))


def _completed_squares(margins: Array, shares: Array, key: Key) -> Array:
    """Return draws of the sum of the limits' squared errors in units of the noise (Gelman et al. 2005).

    Args:
        margins: The held-out means of the readings' clearances, over their standard deviations.
        shares: The noise's standard deviations over those.
    """
    generator, squares = key.generator(), np.zeros(REPLICATES)
    for part in slices(len(margins)):
        shape, share = (part.stop - part.start, REPLICATES), np.minimum(shares[part, None], 1.0)
        readings = normal_above(-margins[part, None], 1 - generator.random(shape))
        errors = share * readings + np.sqrt(1 - share**2) * generator.standard_normal(shape)
        squares += np.sum(errors**2, axis=0)
    return squares


def _p_value_of_misfit(
    model: LinearisedData, noise_precisions: Array, key: Key, completed: Array | float = 0.0
) -> float:
    """Return the posterior predictive p-value of the chi-squared discrepancy 2 w Phi.

    The terms of any detection limits give way to the `completed` squares of their unknown errors.
    """
    root = model.covariance_root
    draws = key.generator().standard_normal((root.shape[1], REPLICATES))
    linear = 2 * model.misfit_gradient @ root @ draws
    quadratic = np.sum(draws * (root.T @ model.factor @ draws), axis=0)
    discrepancies = 2 * model.weight * model.phi.value + (linear + quadratic) + completed
    if (limits := model.limits) is not None:
        own = limits.read(root)
        discrepancies -= 2 * model.weight * probit(limits.margins)[0].sum()
        discrepancies -= 2 * model.misfit_gradient[limits.rows] @ own @ draws
        discrepancies -= np.sum(draws * (own.T * noise_precisions[limits.rows] @ own @ draws), axis=0)
    return float(chdtrc(len(model.prediction), np.maximum(discrepancies, 0)).mean())


def _normal_scores(likelihood: Likelihood, means: Array, variances: Array) -> Array:
    """Return the standard normal numbers that are as unusual as the readings, for Gaussian predictions."""
    nodes, tails = np.linspace(-8, 8, 401), np.zeros((2, len(means)))
    for node, weight in zip(nodes, softmax(-(nodes**2) / 2), strict=True):
        tails += weight * np.asarray(likelihood.tails(means + node * np.sqrt(variances)))
    below, above = ndtri(np.clip(tails, 1e-300, 1 - 1e-16))
    return np.where(below < above, below, -above)


def _suspects(
    residuals: Array,
    gradient: Array,
    precisions: Array,
    column: Callable[[int], Array],
    sides: np.ndarray | None,
) -> list[int]:
    """Return the outliers, by sequential deletion with a Bonferroni threshold.

    A gross error spoils its neighbours' residuals too, so each suspect is taken out before the next is sought.
    `column` gives the columns of the data's marginal precision, whose diagonal is `precisions`. A detection
    limit is a surprise on one side only.
    """
    suspects: list[int] = []
    size, floor = len(gradient), 1e-12 * precisions
    non_gaussian_part = residuals + gradient / np.sqrt(precisions)
    columns = np.empty((size, 0))
    while len(suspects) < min(size // 2, MAX_SUSPECTS):
        roots = np.sqrt(np.maximum(precisions, floor))
        scores = non_gaussian_part - gradient / roots
        scores = np.abs(scores) if sides is None else np.where(sides, sides * scores, np.abs(scores))
        scores[suspects] = 0.0
        row = int(scores.argmax())
        if scores[row] < -ndtri(SIGNIFICANCE / (2 * size)):
            break
        new = (column(row) - columns @ columns[row]) / roots[row]
        gradient, precisions = gradient - new * gradient[row] / roots[row], precisions - new**2
        columns = np.column_stack([columns, new])
        suspects.append(row)
    return suspects
