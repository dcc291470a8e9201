"""Making members respect sharp detection limits, which the Gaussian sites of those would let them break.

Where the linear fit is accurate at the limits, slice sampling on that fit takes draws of the Gaussian to the censored
posterior itself. It needs no run of the model.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import log_ndtr

from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.stored_names import stored_as

REACH = 6.0
"""A limit that the mean respects by more standard deviations plays no part."""
ACCURATE = 0.1
"""The fit's error at each limit must be below this share of the spread of the reading there."""
EVEN = 0.3
"""The draws stay as they are if the logarithms of their importance weights have a smaller standard deviation."""
SWEEPS, MAX_WORK = 10, 10**5
"""The moves for each limit, and the most moves times limits. The draws start near their goal."""


@stored_as("SmootherWalls", "images", "margins", "values", "precisions", "weight")
@dataclass(frozen=True)
class Walls:
    """The limits that matter. A standard normal vector s respects them by `margins` + `images` s, in units of noise.

    Attributes:
        values: The margin at which each limit's site is centred.
        precisions: Those of the sites.
        weight: The posterior's.
    """

    images: Array
    margins: Array
    values: Array
    precisions: Array
    weight: float

    def near(self, errors: Array) -> "Walls | None":
        """Return the limits that draws can reach; or None if there are none, or these `errors` of the fit blur them."""
        lengths = np.linalg.norm(self.images, axis=1)
        spreads = np.hypot(lengths, 1.0)
        rows = (self.margins < REACH * spreads) & (lengths > 1e-3)
        if not rows.any() or (errors > ACCURATE * spreads)[rows].any():
            return None
        return Walls(
            self.images[rows], self.margins[rows], self.values[rows], self.precisions[rows], self.weight
        )

    def _log_ratios(self, margins: Array) -> Array:
        """Return the logarithm of the limits' likelihood over their sites, for each column."""
        sites = self.precisions @ (margins - self.values[:, None]) ** 2 / 2
        return self.weight * log_ndtr(margins).sum(axis=0) + sites

    def moves(self, draws: Array, generator: np.random.Generator) -> Array:
        """Return the changes of these vectors s, by elliptical slice sampling along the normal of one limit at a time.

        The method is that of Murray, Adams and MacKay (2010).
        """
        margins, moved, size = self.margins[:, None] + self.images @ draws, draws.copy(), len(self.margins)
        logs, count = self._log_ratios(margins), draws.shape[1]
        if count > 1 and logs.std() < EVEN:
            return moved - draws
        for row in np.resize(generator.permutation(size), max(min(SWEEPS * size, MAX_WORK // size), 20)):
            normal = self.images[row] / np.linalg.norm(self.images[row])
            slopes, here, other = self.images @ normal, normal @ moved, generator.standard_normal(count)
            levels = logs - generator.exponential(size=count)
            angles = generator.uniform(0, 2 * np.pi, len(logs))
            low, high = angles - 2 * np.pi, angles
            steps, searching = np.zeros(count), np.ones(count, dtype=bool)
            for _ in range(60):
                steps[searching] = (here * (np.cos(angles) - 1) + other * np.sin(angles))[searching]
                logs[searching] = self._log_ratios(margins[:, searching] + np.outer(slopes, steps[searching]))
                if not (searching := logs < levels).any():
                    break
                low, high = np.where(angles < 0, angles, low), np.where(angles < 0, high, angles)
                angles = generator.uniform(low, high, len(logs))
            moved += np.outer(normal, steps)
            margins += np.outer(slopes, steps)
        return moved - draws
