"""Whether the data are such as the posterior expects, and which of them are not."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import chdtrc, ndtr, ndtri

from ..core.likelihood import GaussianNoise, LogNormalNoise
from ..errors import Array, InputError, row_name
from ..linalg.random import Key
from .cross_validation import inverse_roots, linearised
from .laplace import LaplaceApproximation
from .results import Numbers

LEVEL = 0.05
"""The chance that a right model has any suspect."""
REPLICATES = 1000


@dataclass(frozen=True, eq=False, repr=False)
class FitCheck(Numbers):
    """Arrays have an entry for each datum. A p-value near 0 or 1 is a surprise."""

    title = "Check of the fit"
    held_out_mean: Array  # of a new reading there, given all other data
    held_out_std: Array
    residuals: Array  # the reading less that mean, in those standard deviations
    p_values: Array  # that a replicate from the posterior exceeds the reading
    p_value: float | None  # that a replicate's whole misfit exceeds the data's
    suspects: list[int]  # the worst first
    suspect_names: list[str]

    def summary(self) -> dict[str, Any]:
        return {
            "p_value": self.p_value,
            "rms_held_out_residual": float(np.sqrt(np.mean(self.residuals**2))),
            "held_out_coverage": float(np.mean(np.abs(self.residuals) < ndtri(0.975))),
            "suspects": self.suspect_names,
        }


def check_fit(approximation: LaplaceApproximation, *, seed: int = 0) -> FitCheck:
    """Leave-one-out residuals and posterior predictive checks, for the model linearised at the MAP point.

    It costs one linear solve for each eigenpair. Noise that is not Gaussian counts by its Fisher information.
    """
    if not isinstance(approximation, LaplaceApproximation):
        raise InputError(f"check_fit takes a Laplace approximation, not a {type(approximation).__name__}")
    posterior, (prediction, phi, spread) = approximation.posterior, linearised(approximation)
    likelihood, weight, size = posterior.likelihood, posterior.weight, len(prediction)
    slopes, factor = weight * phi.gradient, weight * phi.fisher(spread)
    own = weight / inverse_roots(phi.fisher, np.arange(size)[:, None], size).ravel() ** 2
    precisions = np.maximum(own - np.sum(factor**2, axis=1), 1e-12 * own)
    values = prediction - slopes / own if likelihood.values is None else likelihood.values
    noise = getattr(likelihood, "std", 0) ** 2 / weight if isinstance(likelihood, GaussianNoise) else 1 / own
    p_values, p_value = ndtr((prediction - values) / np.sqrt(noise + np.sum(spread**2, axis=1))), None
    if isinstance(likelihood, GaussianNoise | LogNormalNoise):
        draws = Key(seed).generator().standard_normal((spread.shape[1], REPLICATES))
        rises = 2 * slopes @ spread @ draws + np.sum(draws * (spread.T @ factor @ draws), axis=0)
        p_value = float(chdtrc(size, np.maximum(2 * weight * phi.value + rises, 0)).mean())

    # A gross error spoils its neighbours' residuals too, so each suspect is taken out before the next is sought.
    suspects: list[int] = []
    left, diagonal, columns = slopes, precisions, np.empty((size, 0))
    while len(suspects) < min(size // 2, 200):
        scores = np.abs(left) / np.sqrt(np.maximum(diagonal, 1e-12 * own))
        scores[suspects] = 0.0
        if scores[row := int(scores.argmax())] < -ndtri(LEVEL / (2 * size)):
            break
        column = (
            weight * phi.fisher(np.eye(size, 1, -row))[:, 0] - factor @ factor[row] - columns @ columns[row]
        )
        column /= np.sqrt(pivot := max(diagonal[row], 1e-12 * own[row]))
        left, diagonal = left - column * left[row] / np.sqrt(pivot), diagonal - column**2
        columns = np.column_stack([columns, column])
        suspects.append(row)
    sensors = getattr(posterior.model, "sensors", None)
    names = [_name(sensors, row) for row in suspects]
    stds = precisions**-0.5
    return FitCheck(values + slopes / precisions, stds, -slopes * stds, p_values, p_value, suspects, names)


def _name(sensors: Any, row: int) -> str:
    if getattr(sensors, "names", None) is not None:
        return str(sensors.names[row])
    return getattr(sensors, "name_row", row_name)(row)
