"""The shares of named materials: at a place, for given level fields, and under the prior.

A material's share is p = (a / (b - s))^POWER for its score s, where b makes the shares sum to 1, and a goes with the
width. This is the arg max, smoothed by the Tsallis entropy (Blondel, Martins and Niculae 2020). Unlike the softmax's,
its tails fall by a power, so that a misfit pulls on the fields far from an interface too.
"""

from collections.abc import Mapping
from functools import cached_property

import numpy as np
import scipy.linalg
import scipy.optimize
from scipy.special import log_ndtr, logsumexp, ndtri

from infdim_bayes.core.distributions.transforms import NODES, WEIGHTS
from infdim_bayes.errors import InputError, RangeError
from infdim_bayes.runtime.checks import Array, positive_number

POWER = 2
"""The tails of the shares fall by this power, as those of `Steps` do."""
REACH = POWER * 0.5 ** (1 + 1 / POWER)
"""The factor a for a width of 1. It gives two materials' interface the slope of a step of that width."""
NEWTON_STEPS = 6
"""They solve for b to rounding. Their number is fixed, so that no place's shares depend on those of another."""
BACKGROUND_SHARE = 0.75
"""The default prior probability of the first named material."""


def level_correlation(count: int) -> Array:
    """Return that of so many level fields, which are the excesses of independent fields over the background's."""
    return (np.eye(count) + 1) / 2


class Shares:
    """The smoothed arg max of scores, with its derivatives. Arrays go by material, place and column.

    Attributes:
        values: The shares.
    """

    def __init__(self, scores: Array, width: float) -> None:
        self._reach = REACH * width
        gaps = 1 + (scores.max(axis=0) - scores) / self._reach
        for _ in range(NEWTON_STEPS):  # for the secular equation, which is nearly linear
            shares = 1 / gaps**POWER
            total = shares.sum(axis=0)
            gaps += total * (total ** (1 / POWER) - 1) / (shares / gaps).sum(axis=0)
        self._gaps, self.values = gaps, 1 / gaps**POWER

    @cached_property
    def rates(self) -> Array:
        """The derivative of each share in its score, for a fixed b."""
        return POWER / self._reach * self.values / self._gaps

    @cached_property
    def projection(self) -> Array:
        """The derivative of s - b, by material and by score. The first score, which is zero, is left out."""
        return (np.eye(len(self.rates))[:, :, None, None] - self.rates / self.rates.sum(axis=0))[:, 1:]

    def _contrasts(self, levels: Array) -> Array:
        """Return each level less the mean of all by their rates. Subtracting first keeps the digits in the tails."""
        return np.sum((levels[:, None] - levels) * self.rates, axis=1) / self.rates.sum(axis=0)

    def gradient(self, levels: Array) -> Array:
        """Return the derivatives of the sum of shares times levels, in all scores but the first."""
        return (self.rates * self._contrasts(levels))[1:]

    def hessian(self, levels: Array) -> Array:
        """Return the second derivatives of that sum."""
        bends = (POWER + 1) / self._reach * self.rates / self._gaps * self._contrasts(levels)
        return np.einsum("knc,kinc,kjnc->ijnc", bends, self.projection, self.projection)


def checked_shares(shares: Mapping[str, float] | None, names: tuple[str, ...]) -> Array:
    """Return a share for each material."""
    if not isinstance(shares, Mapping | None) or not set(shares or ()) <= set(names):
        raise InputError(f"shares must be a dict for some of the materials {list(names)}, not {shares!r}")
    given = {
        name: positive_number(f"the share of {name!r}", share)
        for name, share in (shares or {names[0]: BACKGROUND_SHARE}).items()
    }
    rest, others = 1 - sum(given.values()), len(names) - len(given)
    if rest < 1e-9 if others else abs(rest) > 0.011:
        wanted = "leave something for the other materials" if others else "sum to 1"
        raise RangeError(f"shares must {wanted}, but sum to {1 - rest:g}")
    result = np.array([given[name] if name in given else rest / others for name in names])
    return result / result.sum()


def level_offsets(shares: Array) -> Array:
    """Return the means of level fields of unit variance with which each material wins with its share."""

    def errors(offsets: Array) -> Array:
        scores = np.sqrt(2) * np.append(0.0, offsets)
        wins = log_ndtr(NODES + (scores[:, None] - scores)[:, :, None]).sum(axis=1) - log_ndtr(NODES)
        log_ratios = logsumexp(wins, b=WEIGHTS, axis=1) - np.log(shares)
        return log_ratios[1:] - log_ratios[0]

    return scipy.optimize.least_squares(errors, ndtri(shares[1:] / (shares[1:] + shares[0])), xtol=1e-14).x
