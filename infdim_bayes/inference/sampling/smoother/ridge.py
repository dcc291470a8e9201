"""Ridge regression of many data on the same runs, with the penalty that makes the data most probable."""

from dataclasses import dataclass

import numpy as np

from infdim_bayes.runtime.checks import Array

PENALTIES = np.logspace(-13, 2, 61)
"""The penalties that are tried, as shares of the kernel's largest eigenvalue."""


@dataclass(frozen=True)
class Design:
    """The eigenpairs of the kernel X'X, where X has a weighted and centred run in each column.

    Attributes:
        values: The eigenvalues that are not zero.
        vectors: Their eigenvectors, with a row for each run.
        freedom: The number of runs, less that of the means which were taken from them.
    """

    values: Array
    vectors: Array
    freedom: int

    @staticmethod
    def of(kernel: Array, freedom: int, factor: Array | None = None) -> "Design":
        """Return the design of X'X; or, with the `factor` X, that of the smaller `kernel` X X'."""
        values, vectors = np.linalg.eigh(kernel)
        kept = np.flatnonzero(values > 1e-13 * values[-1])[-freedom:]
        values, vectors = values[kept], vectors[:, kept]
        return Design(values, vectors if factor is None else factor.T @ (vectors / np.sqrt(values)), freedom)


class Ridge:
    """The regression of data, which have a row for each datum and a column for each run.

    The model is that each datum's sensitivities are white noise, and that its errors are independent from run to run.
    The ratio of those two variances is the penalty, which maximises the marginal likelihood (MacKay 1992).

    Attributes:
        penalty: That ratio.
        along: The data's components along the design's eigenvectors.
        beyond: Each datum's sum of squares beyond them.
    """

    def __init__(self, design: Design, data: Array) -> None:
        self.design, self.along = design, data @ design.vectors
        self._has_rest = design.freedom > len(design.values)
        self._rest = (data - self.along @ design.vectors.T) * self._has_rest
        self.beyond = np.sum(self._rest**2, axis=1)
        self.penalty = self._most_probable_penalty()

    def held_out_errors(self, shares: Array) -> Array:
        """Return each run's data less their fit to the other runs, given its share in the mean that was taken from it.

        That is its residual over 1 less its leverage. With more unknowns than runs both are as small as the penalty,
        so they are summed from what the fit leaves of each eigenvector, and not found as differences.
        """
        vectors, left = self.design.vectors, self.penalty / (self.design.values + self.penalty)
        outside = np.maximum(1 - shares - np.sum(vectors**2, axis=1), 0.0) * self._has_rest
        return ((self.along * left) @ vectors.T + self._rest) / np.maximum(vectors**2 @ left + outside, 1e-15)

    def _most_probable_penalty(self) -> float:
        values, freedom = self.design.values, self.design.freedom
        penalties = PENALTIES * values[-1]
        squares = self.along**2 @ (1 / (values[:, None] + penalties)) + self.beyond[:, None] / penalties
        squares = squares[squares[:, 0] > 0]
        log_det = np.log(values[:, None] + penalties).sum(axis=0) + (freedom - len(values)) * np.log(
            penalties
        )
        costs = freedom * np.log(squares).sum(axis=0) + len(squares) * log_det
        return float(penalties[np.argmax(costs <= costs.min() + 1e-3 * len(squares))])

    @property
    def coefficients(self) -> Array:
        """The combination of the runs X that is each datum's sensitivity, with a column for each datum."""
        return self.design.vectors @ (self.along / (self.design.values + self.penalty)).T
