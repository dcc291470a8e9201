"""The standard normal distribution beyond a bound, to full precision at any depth in either tail."""

import numpy as np
from scipy.special import erfcx, log_ndtr, ndtri_exp

from infdim_bayes.runtime.checks import Array

CERTAIN = 40.0
"""At this margin the chance of the other side, 4e-350, underflows."""
DEEP, DEPTH = 20.0, 12
"""Below minus the first margin, so many terms of Laplace's continued fraction have all digits. Above it, the
subtraction that they replace loses three at most."""


def probit(margins: Array) -> tuple[Array, Array, Array]:
    """Return -log ndtr(margins); minus its derivative, the inverse Mills ratio; and its second derivative."""
    margins = np.minimum(margins, CERTAIN)
    depths, excess = np.maximum(-margins, DEEP), np.zeros(np.shape(margins))
    for term in range(DEPTH, 0, -1):
        excess = term / (depths + excess)
    with np.errstate(divide="ignore", invalid="ignore"):
        ratios = np.sqrt(2 / np.pi) / erfcx(-margins / np.sqrt(2))
        return -log_ndtr(margins), ratios, ratios * np.where(margins < -DEEP, excess, ratios + margins)


def normal_above(bounds: Array, uniforms: Array) -> Array:
    """Return standard normal draws that are conditioned to exceed the `bounds`, from uniform ones in (0, 1]."""
    return -ndtri_exp(np.log(uniforms) + log_ndtr(-bounds))
