"""The computational noise of a function, from its values along a line.

As in the difference tables of Moré and Wild ("Estimating computational noise", 2011), a polynomial takes up the
smooth part, and what is left is noise if it stays the same on a shorter line.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from infdim_bayes.errors import SolveError
from infdim_bayes.runtime.checks import Array

NODES = np.array([-0.97, -0.79, -0.52, -0.31, 0.07, 0.28, 0.59, 0.83, 1.0])
"""They are uneven, because rounding errors on an even grid can be a polynomial themselves. None is at zero,
where a function often has a kink or an exact value."""
DEGREE = 5
SHRINKAGE = 8.0
"""From one line to the next. The residual of a smooth function falls by its sixth power, and that of a kink by it."""
EXACT = 1e-12
"""Noise below this share of the values is that of arithmetic in double precision."""
RETREATS = (1.0, 0.95, 0.9)
"""A point at which the function fails is tried again at these shares of its distance: it may fail at random."""

type Mapper = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]
"""Python's `map`, or one that makes the calls of its independent tasks at once."""

_COEFFICIENTS = np.linalg.pinv(np.vander(NODES, DEGREE + 1, increasing=True))


def retreating[T](function: Callable[[float], T], distance: float) -> tuple[float, T]:
    """Return the first of the `RETREATS` from this distance at which the function works, and its value there."""
    for share in RETREATS[:-1]:
        with suppress(SolveError):
            return share * distance, function(share * distance)
    return RETREATS[-1] * distance, function(RETREATS[-1] * distance)


@dataclass(frozen=True)
class LineFit:
    """A least-squares polynomial through a function's `values` at `span` times the `nodes`, entry by entry."""

    span: float
    values: Array  # one row for each node
    slope: Array  # at zero
    noise: Array  # the standard deviation of the residuals
    nodes: Array  # the `NODES`, some of which may have retreated

    @staticmethod
    def of(function: Callable[[float], Array], span: float, each: Mapper = map) -> "LineFit":
        found = list(each(lambda node: retreating(lambda t: function(span * t), node), NODES))
        nodes, values = np.array([node for node, _ in found]), np.array([value for _, value in found])
        powers = np.vander(nodes, DEGREE + 1, increasing=True)
        changes = values - values[len(NODES) // 2]
        coefficients = (_COEFFICIENTS if np.array_equal(nodes, NODES) else np.linalg.pinv(powers)) @ changes
        residuals = changes - powers @ coefficients
        noise = np.hypot.reduce(residuals, axis=0) / np.sqrt(len(NODES) - DEGREE - 1)
        return LineFit(span, values, coefficients[1] / span, noise, nodes)

    @property
    def variation(self) -> Array:
        """The range of each entry. It is zero where the line lies within one step of a staircase."""
        return np.ptp(self.values, axis=0)

    @property
    def is_staircase(self) -> bool:
        """Whether the typical entry that moves does so in only a few steps, between which it is constant."""
        ties = np.sum(np.diff(self.values, axis=0) == 0, axis=0)[self.variation > 0]
        return bool(len(ties) and np.median(ties) >= 2)

    def with_rounding_noise(self) -> "LineFit":
        """Return the fit of a staircase, with the noise that rounding to its smallest step makes."""
        steps = np.abs(np.diff(self.values, axis=0))
        smallest = np.where(steps > 0, steps, self.variation).min(axis=0)
        return replace(self, noise=np.maximum(self.noise, smallest / np.sqrt(12)))

    @property
    def slope_error(self) -> Array:
        """The standard error that the noise leaves in the slope."""
        return self.noise * np.linalg.norm(_COEFFICIENTS[1]) / self.span

    @property
    def is_exact(self) -> np.ndarray:
        """Whether each entry has no noise beyond double precision."""
        return self.noise <= EXACT * np.abs(self.values).max(axis=0)


def measure_noise(
    function: Callable[[float], Array], span: float, lines: int = 12, each: Mapper = map
) -> LineFit | None:
    """Return the fit on the longest line, of half-length `span` or less, whose residuals are noise.

    A line on which the function raises `SolveError` is shortened. If it fails on all `lines`, the result is None.
    """
    fits: list[LineFit] = []
    for level in range(lines):
        try:
            fit = LineFit.of(function, span / SHRINKAGE**level, each)
        except SolveError:
            continue
        if fits and not fit.variation.any():
            return fits[-1]
        if fit.is_staircase and not fits:
            return fit.with_rounding_noise()  # a shorter line would see even less
        if fit.is_exact.all():
            return fit
        if fits and _is_plateau(fits[-1], fit):
            both = np.hypot(fits[-1].noise, fit.noise) / np.sqrt(2)
            return replace(fits[-1], noise=np.maximum(fits[-1].noise, both))
        fits.append(fit)
    return fits[0] if fits else None


def _is_plateau(longer: LineFit, shorter: LineFit) -> bool:
    """Return whether the residuals have stopped falling, and are small beside the change of some entry.

    The second condition tells noise from a smooth function whose features are far shorter than both lines.
    """
    rough = ~longer.is_exact
    if not rough.any():
        return True
    falls = shorter.noise[rough] / longer.noise[rough]
    falls[shorter.variation[rough] == 0] = 1.0
    is_resolved = (longer.noise[rough] < 0.03 * longer.variation[rough]).any()
    return bool(is_resolved and np.median(falls) > 2 / SHRINKAGE and falls.min() > 1e-4)
