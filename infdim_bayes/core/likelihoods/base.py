"""What inference asks of a likelihood. It is a function of the predicted data, which every rank holds whole."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from infdim_bayes.core.likelihoods.censored import Censored, Sides
from infdim_bayes.core.models.base import DataOperator
from infdim_bayes.errors import SolveError
from infdim_bayes.runtime.checks import Array, without_limits


@dataclass(frozen=True)
class FactoredPSD:
    """A positive semidefinite matrix R R' on the data, which is known by its factor.

    Attributes:
        root: Applies R to an array of shape (data, columns).
        root_transpose: Applies R'.
    """

    root: DataOperator
    root_transpose: DataOperator

    @staticmethod
    def diagonal(entries: Array) -> "FactoredPSD":
        """Return the diagonal matrix with these entries, none of which may be negative."""
        scale = diagonal(np.sqrt(entries))
        return FactoredPSD(scale, scale)

    def __call__(self, block: Array) -> Array:
        return self.root(self.root_transpose(block))


def diagonal(entries: Array) -> DataOperator:
    """Return the operator of the diagonal matrix with these entries."""
    return lambda block: entries[:, None] * block


@dataclass(frozen=True)
class Misfit:
    """Phi, the negative log likelihood without its constant, and its derivatives at one prediction.

    Attributes:
        value: Phi.
        gradient: Its derivative in each predicted datum.
        hessian: Applies its second derivative.
        fisher: What Gauss-Newton takes for that second derivative, usually Fisher's information.
        majorizer: The curvature of a quadratic that touches Phi from above, if that guides a search better.
    """

    value: float
    gradient: Array
    hessian: DataOperator
    fisher: FactoredPSD
    majorizer: FactoredPSD | None = None

    def __post_init__(self) -> None:
        if self.value != self.value:
            without_limits("the misfit", np.array(self.value, float))

    @staticmethod
    def independent(terms: Array, *, gradient: Array, hessian: Array, fisher: Array) -> "Misfit":
        """Return the misfit of independent data, from arrays with one entry for each datum.

        Args:
            terms: Phi is their sum.
            gradient: The first derivative of each term in its own prediction.
            hessian: The second derivative.
            fisher: The expectation of that over the data, or another substitute that is never negative.
        """
        hessian, fisher = (np.broadcast_to(each, np.shape(gradient)) for each in (hessian, fisher))
        return Misfit(float(np.sum(terms)), gradient, diagonal(hessian), FactoredPSD.diagonal(fisher))


class Likelihood(ABC):
    """The density exp(`log_constant` - Phi) of the measured data, given the predicted ones.

    A subclass gives `at`, and should set `values` and `log_constant`. It must give the same numbers on every rank.

    Attributes:
        values: The measured data, for reports and for checking their number. They are `Censored` if some are limits.
        log_constant: The logarithm of the density's normalising factor, which only `log_evidence` needs.
        scale: The rough size of the noise, which serves wherever the Fisher information gives none.
        may_have_kinks: True if `Misfit.fisher` is a second derivative that may not exist. `laplace` then tests it.
        additive_gaussian_std: The standard deviation of each datum, if it is its prediction plus Gaussian noise.
        has_chi_squared_misfit: True if 2 Phi at the true prediction is chi-squared, with a degree for each datum.
    """

    values: Any = None  # an array, a Censored or None: compute with `numbers`
    log_constant: float = 0.0
    scale: Array = np.ones(())
    may_have_kinks = False
    additive_gaussian_std: Array | None = None
    has_chi_squared_misfit = False

    @property
    def numbers(self) -> Array | None:
        """The `values` as plain numbers, with each detection limit in the place of its reading."""
        return self.values.numbers if isinstance(self.values, Censored) else self.values

    @property
    def sides(self) -> Sides | None:
        """For each datum -1 if it lies below its number, +1 if above, or else 0. It is None without limits."""
        return self.values.sides if isinstance(self.values, Censored) else None

    def __repr__(self) -> str:
        words = [] if self.values is None else [f"{len(self.values)} values"]
        if (sides := self.sides) is not None:
            counts = {"below": np.sum(sides < 0), "above": np.sum(sides > 0)}
            words += [f"{count} {side} a limit" for side, count in counts.items() if count]
        for name, sizes in self._shown_settings().items():
            low, high = (f"{end:.6g}" for end in (np.min(sizes), np.max(sizes)))
            words.append(f"{name}={low}" if low == high else f"{name} from {low} to {high}")
        return f"{type(self).__name__}({', '.join(words)})"

    def _shown_settings(self) -> dict[str, Array]:
        return {}

    @abstractmethod
    def at(self, prediction: Array) -> Misfit:
        """Return Phi and its derivatives for these predicted data.

        Args:
            prediction: One number for each datum.

        Returns:
            Phi, without the weight.

        Raises:
            SolveError: If the measured data are impossible under this prediction.
        """

    def misfit(self, prediction: Array) -> float:
        """Return Phi alone."""
        return self.at(prediction).value

    def residuals(self, prediction: Array) -> Array:
        """Return the measured less the predicted data, in units of the noise.

        By default they are Pearson's residuals: each datum's score over the root of its Fisher information. A
        likelihood whose data are correlated should override this.
        """
        try:
            misfit = self.at(prediction)
        except SolveError:
            return np.full(len(prediction), np.nan)
        roots = misfit.fisher.root(np.ones((len(prediction), 1)))[:, 0]
        return np.divide(-misfit.gradient, roots, out=np.zeros(len(roots)), where=roots != 0)

    def stabilized(self, prediction: Array) -> Array | None:
        """Return a function of each predicted datum in which the noise is nearly Gaussian, with a variance of 1.

        It helps `transport` to make even weights, and no answer depends on it. The three rows are the function, and
        its first and second derivative. None says that the prediction itself serves, with Fisher's information.
        """
        return None

    def tempered_log_density(self, prediction: Array, weight: float) -> float | None:
        """Return the data's log density under exp(-weight Phi) normalised, or None if Gaussian noise may stand in."""
        return None

    def tails(self, predictions: Array) -> Array | None:
        """Return the chances of a reading below and above the measured one, or None if Gaussian noise may stand in.

        The `predictions` have the data along their last axis, and the two chances lie along a new first axis. An equal
        reading counts half in each.
        """
        return None
