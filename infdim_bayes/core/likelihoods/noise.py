"""The likelihoods of common kinds of noise."""

import copy
from typing import Protocol, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import betaln, exprel, gammainc, gammaincc, gammaln, kl_div, ndtr, ndtri, stdtr, xlogy

from infdim_bayes.core.distributions.spreads import standard_deviations
from infdim_bayes.core.likelihoods.base import FactoredPSD, Misfit, diagonal
from infdim_bayes.core.likelihoods.measured import LEAST_CURVATURE, Limits, Measured, NormalNoise
from infdim_bayes.core.likelihoods.probit import CERTAIN
from infdim_bayes.errors import InputError
from infdim_bayes.linalg.covariance import CovarianceRoot, MatrixLike, Spread
from infdim_bayes.runtime.checks import Array, complex_array, finite_array, row_name


class NoiseRoot(Protocol):
    """A square root K of the noise's covariance. A limit's row of K^-1 is its error given the measured rows' errors."""

    log_determinant: float

    def solve(self, block: Array, transpose: bool = False) -> Array: ...


class GaussianNoise(NormalNoise):
    """Gaussian errors. Phi is half the squared norm of the whitened residual, less the log chance of any limits.

    Give one of `std`, `covariance` and `precision`.

    Args:
        values: The measured data, in the model's row order. Some may be detection limits, as in a `Censored`.
        std: For independent errors, their standard deviation: one number, or one for each datum.
        covariance: For correlated errors, a dense or a SciPy sparse matrix; or else the variances.
        precision: The inverse of the covariance, in any of its forms.

    Raises:
        InputError: If not just one of the three is given, if it is not positive definite, or if the error of a
            detection limit is correlated with another.
    """

    def __init__(
        self,
        values: ArrayLike,
        *,
        std: ArrayLike | None = None,
        covariance: MatrixLike | None = None,
        precision: MatrixLike | None = None,
    ) -> None:
        super().__init__(values)
        spread = Spread.of(
            "GaussianNoise",
            self.values.shape,
            {"std": std, "covariance": covariance, "precision": precision},
            "; a table gives std only if it has that column",
        )
        self._root: NoiseRoot = CovarianceRoot(spread)
        self.std = self.additive_gaussian_std = self._own_std = standard_deviations(spread)
        self._is_coupled = spread.is_coupled
        self._require_independent_limits()
        self._normalise()

    def _require_independent_limits(self) -> None:
        rows, _ = self._limit_rows()
        if len(bad := rows[self._is_coupled[rows]]):
            raise InputError(
                f"the noise of the detection limit in {row_name(bad[0])} is correlated with other rows, and the chance "
                "of correlated limits has no closed form. Set its correlations to zero, or make the shared error a "
                "parameter of the model, such as an offset for each instrument"
            )

    def _normalise(self) -> None:
        """Set the constant. A limit has a probability and no density, so it adds nothing."""
        rows, _ = self._limit_rows()
        logs = self._root.log_determinant - np.log(self._own_std[rows]).sum()
        self.log_constant = -float(logs + (len(self.values) - len(rows)) * np.log(2 * np.pi) / 2)

    def _with_values(self, values: ArrayLike) -> Self:
        """Return the same noise for as many other values."""
        other = copy.copy(self)
        other._keep(values)
        other._require_independent_limits()
        other._normalise()
        return other

    def __repr__(self) -> str:
        return super().__repr__()[:-1] + ", correlated" * bool(self._is_coupled.any()) + ")"

    def whitened(self, prediction: Array) -> Array:
        differences = prediction.reshape(len(prediction), -1) - self.numbers[:, None]
        return self._root.solve(differences).reshape(prediction.shape)

    def limits_at(self, prediction: Array) -> Limits:
        rows, sides = self._limit_rows()
        margins, scales = sides * self.whitened(prediction)[rows], self._own_std[rows]
        return Limits(
            rows, sides, margins, scales, lambda block: scales[:, None] * self._root.solve(block)[rows]
        )

    def residuals(self, prediction: Array) -> Array:
        """Return the measured less the predicted data over `std`. For a limit, it is the expectation of that."""
        residuals = (self.numbers - prediction) / self.std
        return residuals if self.sides is None else -self._terms(-residuals)[1]

    def stabilized(self, prediction: Array) -> Array | None:
        if self.sides is None or self._is_coupled.any():
            return None
        slopes = self._root.solve(np.ones((len(prediction), 1)))[:, 0]
        return self._deviances(self.whitened(prediction), slopes, np.zeros(len(slopes)))

    def at(self, prediction: Array) -> Misfit:
        terms, slopes, curvatures = self._terms(self.whitened(prediction))
        solve, roots = self._root.solve, np.sqrt(np.maximum(curvatures, LEAST_CURVATURE))[:, None]
        form = FactoredPSD(lambda block: solve(block, True), solve)
        if self.sides is not None:
            form = FactoredPSD(lambda block: solve(roots * block, True), lambda block: roots * solve(block))
        return Misfit(float(terms.sum()), solve(slopes[:, None], True)[:, 0], form, form)


class ComplexNoise(GaussianNoise):
    """Independent circular Gaussian errors in complex data. `values` holds real and imaginary parts by turns.

    Args:
        values: The measured data, of any shape, in the order of the model's.
        std: The root mean square of an error's modulus: one number, or an array that broadcasts to the values.
    """

    def __init__(self, values: ArrayLike, *, std: ArrayLike) -> None:
        try:
            data = complex_array("values", values)
            sizes = np.broadcast_to(finite_array("std", std), data.shape)
        except (TypeError, ValueError) as error:
            raise InputError(
                f"ComplexNoise takes complex values, and a std that fits their shape: {error}"
            ) from None
        if len(bad := np.argwhere(~np.isfinite(np.atleast_1d(data)))):
            raise InputError(
                f"values must be finite, but is not at {bad[0].tolist()}; leave out what was not measured"
            )
        super().__init__(data.ravel().view(float), std=sizes.ravel().repeat(2) / np.sqrt(2))


class StudentTNoise(Measured):
    """Independent errors with heavy tails, under which a gross outlier counts for little.

    Phi is the sum of (dof + 1) / 2 log(1 + r^2 / dof), with r the residual over `scale`. The Gauss-Newton form is
    Fisher's information, except that an outlier, which hardly moves the posterior, does not narrow it either.

    Args:
        values: The measured data, in the model's row order.
        scale: The scale of the errors: one number, or one for each datum.
        dof: The degrees of freedom. The fewer they are, the heavier the tails.
    """

    OUTLIER = 5.0
    """The size of r beyond which a datum's information fades. With dof = 4, 0.75 % of errors are larger."""

    def __init__(self, values: ArrayLike, *, scale: ArrayLike, dof: ArrayLike = 4.0) -> None:
        super().__init__(values)
        self.scale, self.dof = self._positive("scale", scale), self._positive("dof", dof)
        self.log_constant = -float(np.sum(betaln(self.dof / 2, 0.5) + np.log(self.scale * np.sqrt(self.dof))))

    def _shown_settings(self) -> dict[str, Array]:
        return {"scale": self.scale, "dof": self.dof}

    def residuals(self, prediction: Array) -> Array:
        return (self.numbers - prediction) / self.scale

    def tails(self, predictions: Array) -> Array:
        return stdtr(self.dof, np.multiply.outer([1, -1], self.residuals(predictions)))

    def stabilized(self, prediction: Array) -> Array:
        """Return the normal scores: the standard normal numbers with the same tail probabilities as the errors."""
        errors, dof = -self.residuals(prediction), self.dof
        scores = -np.sign(errors) * ndtri(np.maximum(stdtr(dof, -np.abs(errors)), 1e-300))
        log_density = -(dof + 1) / 2 * np.log1p(errors**2 / dof) - betaln(dof / 2, 0.5) - np.log(dof) / 2
        slopes = np.sqrt(2 * np.pi) * np.exp(log_density + scores**2 / 2)
        curvatures = slopes * (scores * slopes - (dof + 1) * errors / (dof + errors**2))
        return np.array([scores, slopes / self.scale, curvatures / self.scale**2])

    def tempered_log_density(self, prediction: Array, weight: float) -> float:
        tails = weight * (self.dof + 1) - 1
        if tails.min() <= 0:
            return -np.inf
        logs = betaln(tails / 2, 0.5) + np.log(self.scale * np.sqrt(self.dof))
        return -weight * self.misfit(prediction) - float(logs.sum())

    def at(self, prediction: Array) -> Misfit:
        squares, dof = self.residuals(prediction) ** 2, self.dof
        weights = (dof + 1) / (dof + squares) / self.scale**2  # of the parabola that touches Phi from above
        fading = np.minimum(1.0, (dof + self.OUTLIER**2) / (dof + squares))
        return Misfit(
            float(np.sum((dof + 1) / 2 * np.log1p(squares / dof))),
            weights * (prediction - self.numbers),
            diagonal(weights * (dof - squares) / (dof + squares)),
            FactoredPSD.diagonal(fading * (dof + 1) / (dof + 3) / self.scale**2),
            FactoredPSD.diagonal(weights),
        )


class PoissonNoise(Measured):
    """Counts whose expectations are the predictions f. Phi is the sum of f - y + y log(y / f).

    The predictions must be positive. Elsewhere a step is rejected.

    Args:
        values: The counts, which are whole numbers from 0.
    """

    def __init__(self, values: ArrayLike) -> None:
        super().__init__(values)
        counts = self.numbers
        if len(bad := np.flatnonzero((counts < 0) | (counts % 1 != 0))):
            raise InputError(
                f"counts must be whole numbers from 0, but {row_name(bad[0])} has {counts[bad[0]]:g}"
            )
        self.log_constant = float(np.sum(xlogy(counts, counts) - counts - gammaln(counts + 1)))

    def residuals(self, prediction: Array) -> Array:
        return (self.numbers - prediction) / np.sqrt(prediction)

    def stabilized(self, prediction: Array) -> Array:
        roots = np.sqrt(prediction)
        return np.array([2 * roots, 1 / roots, -0.5 / roots**3])

    def tails(self, predictions: Array) -> Array:
        rates, counts = np.maximum(predictions, 1e-300), (self.numbers, self.numbers + 1)
        return np.array([sum(tail(each, rates) for each in counts) / 2 for tail in (gammaincc, gammainc)])

    def at(self, prediction: Array) -> Misfit:
        self._require_positive(prediction)
        ratios = self.numbers / prediction
        value = float(np.sum(kl_div(self.numbers, prediction)))
        fisher, majorizer = (
            FactoredPSD.diagonal(1 / prediction),
            FactoredPSD.diagonal(np.maximum(ratios, 1) / prediction),
        )
        return Misfit(value, 1 - ratios, diagonal(ratios / prediction), fisher, majorizer)


class LogNormalNoise(NormalNoise):
    """Multiplicative errors: log(value / prediction) is Gaussian with this `std`, so 0.1 means about 10 %.

    The predictions must be positive, and elsewhere a step is rejected. But a reading that is below a detection limit
    is certain under a prediction of zero or less, so there any will do.

    Args:
        values: The measured data, which are positive. Some may be detection limits, as in a `Censored`.
        std: The standard deviation of their logarithms: one number, or one for each datum.
    """

    TINY = 1e-100
    """A prediction below this share of an upper limit counts as zero. The square of its inverse is still finite."""

    def __init__(self, values: ArrayLike, *, std: ArrayLike) -> None:
        super().__init__(values)
        self.std = self._positive("std", std)
        logs = np.log(np.sqrt(2 * np.pi) * self.std * self._positive("values", self.numbers))
        self.log_constant = -float(np.delete(logs, self._limit_rows()[0]).sum())
        self._floors = np.full(len(logs), -np.inf)
        if self.sides is not None:
            self._floors[self.sides < 0] = self.TINY * self.numbers[self.sides < 0]

    def whitened(self, prediction: Array) -> Array:
        white = np.log(np.maximum(prediction.T, self._floors) / self.numbers) / self.std
        return np.where(self._floors >= prediction.T, np.minimum(white, -CERTAIN), white).T

    def _slopes(self, prediction: Array) -> Array:
        """Return the derivatives of `whitened`."""
        return (prediction > self._floors) / (self.std * np.maximum(prediction, self._floors))

    def limits_at(self, prediction: Array) -> Limits:
        """Return the limits, with the logarithm replaced by its secant between each limit and its prediction."""
        rows, sides = self._limit_rows()
        limits, std = self.numbers[rows], self.std[rows]
        scales = std * limits * exprel(std * self.whitened(prediction)[rows])
        return Limits(
            rows, sides, sides * (prediction[rows] - limits) / scales, scales, lambda block: block[rows]
        )

    def residuals(self, prediction: Array) -> Array:
        """Return log(value / prediction) over `std`. For a limit, it is the expectation of that."""
        return -self._terms(self.whitened(prediction))[1]

    def stabilized(self, prediction: Array) -> Array:
        slopes = self._slopes(prediction)
        return self._deviances(self.whitened(prediction), slopes, -self.std * slopes**2)

    def tails(self, predictions: Array) -> Array:
        white = self.whitened(np.maximum(predictions, 1e-30 * self.numbers).T).T
        below, above = ndtr(np.multiply.outer([-1, 1], white))
        if self.sides is not None:  # a reading on the limit's side is an equal one
            shift = np.where(self.sides < 0, -below, self.sides * above) / 2
            below, above = below + shift, above - shift
        return np.array([below, above])

    def at(self, prediction: Array) -> Misfit:
        self._require_positive(np.maximum(prediction, self._floors))
        (terms, slopes, curvatures), derivatives = (
            self._terms(self.whitened(prediction)),
            self._slopes(prediction),
        )
        fisher = curvatures * derivatives**2
        hessian = diagonal(fisher - self.std * slopes * derivatives**2)
        rows, _ = self._limit_rows()
        fisher[rows] += LEAST_CURVATURE / (self.std[rows] * self.numbers[rows]) ** 2
        return Misfit(float(terms.sum()), slopes * derivatives, hessian, FactoredPSD.diagonal(fisher))
