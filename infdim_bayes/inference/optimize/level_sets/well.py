"""The double well of the mixing cost: the sum of c p (1 - p) over the materials' shares p at each place.

The factor c is 1 for a known value. For an unknown one it is the squared *contrast*, the difference of its level from
the background's median, over a usual size of that. Otherwise a value far too large, at a small share, would cost no
more than a right one.
"""

import numpy as np

from infdim_bayes.core.distributions.level_sets import LevelSet
from infdim_bayes.core.distributions.named_materials.mixing import Mixing
from infdim_bayes.core.distributions.transforms import Steps
from infdim_bayes.linalg.blocks import Block
from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.collectives import allreduce_sum

MAX_SQUARE, MAX_VARIANCE = 9.0, 1.0
"""A value's prior says nothing of its size if its mean squared contrast, or its variance, is over so many times the
squared contrast of the image found so far. Half of that is then the usual one, as the strongest material sets it."""
MIN_SHARE = 0.2
"""An image has no contrast to go by until the other materials have this share somewhere."""


def impurity(steps: Steps | Mixing, x: Array, image_square: float) -> tuple[Array, Array, Array]:
    """Return the well at each place, with its first and second derivatives in the inputs there. Collective.

    Args:
        steps: Those that give the shares.
        x: One column of the level set's Gaussian coordinate.
        image_square: What `squared_contrast` gave for an earlier iterate, or infinity.
    """
    if isinstance(steps, Steps):
        t = (x - steps.thresholds) / steps.width
        bell = 1 / (1 + t**2)
        first, second = -t * bell**2 / steps.width, (3 * t**2 - 1) * bell**3 / steps.width**2
        return bell.sum(axis=1) / 2, first.sum(axis=1)[None], second.sum(axis=1)[:, None, None]
    slopes, count, background = steps.slopes(x), steps.fields, _background(steps)
    shares, size = slopes.shares, len(steps.space.latent)
    p, changes = shares.values, shares.rates[:, None] * shares.projection
    factors, first = np.ones_like(p), np.zeros((size, *p.shape[1:]))
    second = np.zeros((size, *first.shape))
    for row, (index, (slope, bend)) in enumerate(slopes.value_derivatives.items(), count):
        if index:
            contrast, usual = (
                slopes.levels[index] - background,
                _usual_square(steps, index, background, image_square),
            )
            factors[index], rise = contrast**2 / usual, 2 * contrast * slope / usual
            first[row] = rise * p[index] * (1 - p[index])
            second[row, row] = 2 * (slope**2 + contrast * bend) / usual * p[index] * (1 - p[index])
            second[row, :count] = second[:count, row] = rise * (1 - 2 * p[index]) * changes[index]
    first[:count] = shares.gradient(factors * (1 - 2 * p))
    second[:count, :count] = shares.hessian(factors * (1 - 2 * p))
    second[:count, :count] -= 2 * np.einsum("knc,kinc,kjnc->ijnc", factors, changes, changes)
    return np.sum(factors * p * (1 - p), axis=0)[:, 0], first[..., 0], second[..., 0].transpose(2, 0, 1)


def squared_contrast(prior: LevelSet, x: Block) -> float:
    """Return that of the parameter at x, where it differs from the background; or infinity if that is of no use.

    It is rounded to a power of 2, so that a search which starts from its own result mostly finds the same cost.
    """
    if not isinstance(steps := prior.transform, Mixing) or not steps.unknown:
        return np.inf
    slopes = steps.slopes(x.array)
    squares = np.sum((slopes.levels[1:] - slopes.levels[0]) * slopes.shares.values[1:], axis=0)[:, 0] ** 2
    places = np.sum(1 - slopes.shares.values[0] > MIN_SHARE)
    second, fourth, places = allreduce_sum(
        x.space.comm, [prior.patches @ squares, prior.patches @ squares**2, places]
    )
    return float(2 ** np.round(np.log2(fourth / second))) if places and fourth > 0 else np.inf


def _background(steps: Mixing) -> Array:
    """Return the median of the background's level."""
    centres = [prior.center.array for prior in steps.unknown.values()]
    return steps.levels(steps.physical_values([np.zeros((1, 1))] * steps.fields + centres))[0]


def _usual_square(steps: Mixing, index: int, background: Array, image_square: float) -> Array:
    """Return the prior's mean of a material's squared contrast, or one from the image if that prior is vague."""
    prior, weights = steps.unknown[index], np.array([[1.0], [4.0], [1.0]]) / 6  # Gauss-Hermite's
    x = prior.center.array + np.sqrt(3 * prior.variances)[:, None] * [-1.0, 0.0, 1.0]
    value = prior.transform(x) if prior.transform else x
    contrasts = (np.log(value) if steps.is_log else value) - background
    squares = contrasts**2 @ weights
    variances = squares - (contrasts @ weights) ** 2
    is_vague = (squares > MAX_SQUARE * image_square) | (variances > MAX_VARIANCE * image_square)
    return np.where(is_vague, image_square / 2, np.where(squares > 0, squares, 1.0))
