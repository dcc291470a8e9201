"""What likelihoods of measured values share, and the part of detection limits in normal noise (Tobin 1958).

The whitened difference x between prediction and datum has independent standard normal noise. A measured row adds
x^2 / 2 to Phi. A limit adds -log ndtr(side x), for the chance that its reading lies on that side.
"""

from abc import abstractmethod
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from infdim_bayes.core.likelihoods.base import Likelihood
from infdim_bayes.core.likelihoods.censored import Censored, Readings, split_limits, with_limits
from infdim_bayes.core.likelihoods.probit import probit
from infdim_bayes.core.models.base import DataOperator
from infdim_bayes.errors import InputError, SolveError
from infdim_bayes.runtime.checks import Array, finite_array, row_name

LEAST_CURVATURE = 1e-60
"""A limit that is far on the safe side keeps so much of a measurement's information, which can then be inverted."""


class Measured(Likelihood):
    """A likelihood that knows the measured values."""

    values: Readings

    def __init__(self, values: ArrayLike) -> None:
        self._keep(values)
        if self.sides is not None and not isinstance(self, NormalNoise):
            raise InputError(
                f"{type(self).__name__} cannot take the detection limit in {row_name(np.flatnonzero(self.sides)[0])}, "
                "which is no measured value. GaussianNoise and LogNormalNoise can"
            )

    def _keep(self, values: ArrayLike) -> None:
        numbers, sides = split_limits("values", values)
        try:
            self.values = with_limits(finite_array("values", numbers), sides)
        except InputError as error:
            raise InputError(
                f"{error}. Leave out missing readings, and keep any detection limits as a Censored"
            ) from None
        if isinstance(self.values, Censored):
            self.values.numbers.flags.writeable = self.values.sides.flags.writeable = False
        if numbers.ndim != 1 or not len(numbers):
            raise InputError(f"values must be a flat list of data, but has shape {numbers.shape}")

    @property
    def numbers(self) -> Array:
        """The `values` as plain numbers, with each detection limit in the place of its reading."""
        return self.values.numbers if isinstance(self.values, Censored) else self.values

    def _positive(self, name: str, given: ArrayLike) -> Array:
        """Return one positive number for each datum."""
        array = finite_array(name, given)
        if array.shape not in ((), self.values.shape):
            raise InputError(f"{name} has shape {array.shape}, but there are {len(self.values)} values")
        array = np.broadcast_to(array, self.values.shape)
        if len(bad := np.flatnonzero(array <= 0)):
            raise InputError(f"{name} must be positive, but is {array[bad[0]]:g} in {row_name(bad[0])}")
        return array

    def _require_positive(self, prediction: Array) -> None:
        if len(bad := np.flatnonzero(~(prediction > 0))):
            raise SolveError(
                f"{type(self).__name__} needs positive predictions, "
                f"but the model gives {prediction[bad[0]]:g} in {row_name(bad[0])}"
            )


@dataclass(frozen=True)
class Limits:
    """The detection limits near one prediction, as bounds on readings with independent Gaussian noise.

    Attributes:
        rows: Those of the limits among the data, in ascending order.
        sides: -1 where the reading is below its limit, and +1 where it is above.
        margins: How far the prediction is on that side, in units of the `scales`.
        scales: The standard deviations of the readings, given the prediction and the measured values.
        read: Gives the changes of the readings' means for a block of changes of the prediction.
    """

    rows: np.ndarray
    sides: np.ndarray
    margins: Array
    scales: Array
    read: DataOperator


class NormalNoise(Measured):
    """Noise that is Gaussian in some function of the readings, of which some may be detection limits."""

    std: Array

    @property
    def has_chi_squared_misfit(self) -> bool:  # type: ignore[override]
        return self.sides is None

    @abstractmethod
    def whitened(self, prediction: Array) -> Array:
        """Return the prediction less the `numbers`, in units of independent standard normal noise.

        Args:
            prediction: One number for each datum, or a column of them for each of several predictions.
        """

    @abstractmethod
    def limits_at(self, prediction: Array) -> Limits:
        """Return the detection limits, which there must be, as bounds on Gaussian readings near this prediction."""

    def _shown_settings(self) -> dict[str, Array]:
        return {"std": self.std}

    def _limit_rows(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows of the limits, and their sides."""
        sides = np.zeros(0, np.int8) if self.sides is None else self.sides
        rows = np.flatnonzero(sides)
        return rows, sides[rows]

    def _terms(self, white: Array) -> tuple[Array, Array, Array]:
        """Return each row's term of Phi, and its two derivatives in the whitened difference."""
        terms, slopes, curvatures = white**2 / 2, white.copy(), np.ones(len(white))
        if self.sides is not None:
            rows, sides = self._limit_rows()
            terms[rows], ratios, curvatures[rows] = probit(sides * white[rows])
            slopes[rows] = -sides * ratios
        return terms, slopes, curvatures

    def _deviances(self, white: Array, slopes: Array, curvatures: Array) -> Array:
        """Return what `stabilized` does, from the whitened difference and its two derivatives in the prediction.

        For a limit it is the signed root of twice its term, which levels off on the safe side as the posterior does.
        """
        if self.sides is None:
            return np.array([white, slopes, curvatures])
        rows, sides = self._limit_rows()
        terms, ratios, bends = probit(sides * white[rows])
        roots = np.sqrt(2 * terms)
        inverses = np.divide(1, roots, out=np.zeros(len(rows)), where=roots > 0)
        first, result = ratios * inverses, np.array([white, slopes, curvatures])
        second = -sides * (bends - first**2) * inverses
        result[:, rows] = (
            -sides * roots,
            first * slopes[rows],
            second * slopes[rows] ** 2 + first * curvatures[rows],
        )
        return result
