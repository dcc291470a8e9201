"""The count of failed runs, and a test of whether they fail at random."""

from dataclasses import dataclass

import numpy as np
from mpi4py import MPI
from scipy.special import erf

from infdim_bayes.linalg.blocks import Block
from infdim_bayes.runtime.stored_names import stored_as


@stored_as("SmootherFailures", "scores", "variance", "count", "last")
@dataclass
class Failures:
    """The failed runs, with the scores of a test that they are unrelated to each unknown's value and to its size.

    Attributes:
        scores: For each unknown, the covariances of failure with those two, summed over the batches.
        variance: That of a score, if the failures are at random.
        count: The number of failed runs.
        last: The message of the last.
    """

    scores: Block
    variance: float = 0.0
    count: int = 0
    last: str = ""

    def compare(self, parameters: Block, solved: np.ndarray) -> None:
        """Add a batch to the test. Each unknown is mapped to about a uniform number, whose sums have light tails."""
        if solved.all() or not solved.any():
            return
        deviations = parameters.array - parameters.array.mean(axis=1, keepdims=True)
        uniform = erf(deviations / np.maximum(np.sqrt(2) * deviations.std(axis=1, keepdims=True), 1e-300))
        contrast = solved.mean() - solved
        for column, feature in enumerate((uniform, np.abs(uniform))):
            spreads = feature.std(axis=1, ddof=1)
            self.scores.array[:, column] += feature @ contrast / np.where(spreads > 1e-6, spreads, np.inf)
        self.variance += float(contrast @ contrast)

    def p_value(self) -> float:
        """Return a bound on the chance of scores as large if runs failed at random, by Bonferroni. Collective."""
        space = self.scores.space
        largest = space.comm.allreduce(np.abs(self.scores.array).max(initial=0.0), MPI.MAX)
        return (
            min(4 * space.size * float(np.exp(-(largest**2) / (2 * self.variance))), 1.0) if largest else 1.0
        )
