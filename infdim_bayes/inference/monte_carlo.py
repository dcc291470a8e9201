"""The base of results that consist of draws, and the Monte Carlo error of a mean over those."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType

import numpy as np
import scipy

from infdim_bayes.core.distributions.base import Empirical
from infdim_bayes.core.posterior import Posterior
from infdim_bayes.inference.results import Result
from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.stored_names import stored_as

MIN_DRAWS = 8
"""Fewer draws give no usable standard error."""
ROUNDING = 1e-10
"""The least relative error that is claimed, where the draws all agree. It allows for the errors of the solves."""


def at_least_rounding(error: float, value: float) -> float:
    """Return a standard error, or the rounding error of the value if that is larger."""
    return max(error, ROUNDING * (1 + abs(value)))


def independent_error(terms: Array) -> float:
    """Return the standard error of the mean of independent terms.

    Where a few terms dominate, their spread is uncertain and mostly too low, so it is raised by the kurtosis.
    """
    if not (spread := terms.std(ddof=2)) > 1e-13 * np.abs(terms).max():
        return 0.0
    kurtosis = max(scipy.stats.kurtosis(terms / spread), 0)
    return float(spread / np.sqrt(len(terms)) * (1 + np.sqrt(kurtosis / len(terms))))


@stored_as("BatchMeans", "lines", "stretches")
@dataclass(frozen=True)
class BatchMeans:
    """The method of batch means, for draws from `lines` chains or particles that stand side by side.

    Each line is cut into so many `stretches`, which are taken as independent.
    """

    lines: int
    stretches: int = 1

    @staticmethod
    def of_chains(chains: int, draws: int) -> "BatchMeans":
        """Return the batches for so many draws in all. A batch is about twice the root of a chain's length."""
        return BatchMeans(chains, max(int(np.sqrt(draws // chains) / 2), 1))

    def error(self, terms: Array, weights: Array) -> float:
        """Return the standard error of the weighted mean of the terms."""
        deviations = ((terms - weights @ terms) * weights).reshape(-1, self.lines)
        sums = np.ravel([each.sum(axis=0) for each in np.array_split(deviations, self.stretches)])
        return float(np.sqrt(sums @ sums * len(sums) / max(len(sums) - 1, 1)))


class MonteCarloResult(Result, Empirical):
    """A result that stands for its posterior by weighted draws.

    Attributes:
        traces: If the draws come from Markov chains, named arrays of the shape (chains, draws, ...).
        rhat: For each trace, the rank-normalised split R-hat.
        statistics: Where it is known, what happened in each transition, under ArviZ's names.
        diagnosis: Whether it has converged, and the reasons if not.
    """

    posterior: Posterior
    traces: Mapping[str, Array] = MappingProxyType({})
    rhat: Mapping[str, Array] = MappingProxyType({})
    statistics: Mapping[str, np.ndarray] = MappingProxyType({})
    diagnosis: str

    @property
    @abstractmethod
    def batches(self) -> BatchMeans:
        """The groups of kept draws that are nearly independent of one another."""
