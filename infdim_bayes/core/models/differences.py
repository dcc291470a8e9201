"""Derivatives of a black box by finite differences, with steps that suit its measured noise."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from infdim_bayes.core.models.base import attempt
from infdim_bayes.errors import SolveError
from infdim_bayes.linalg.random import Stream
from infdim_bayes.linalg.roughness import EXACT, LineFit, Mapper, measure_noise, retreating
from infdim_bayes.runtime.checks import Array

NOISE_SPAN = 0.02
"""Half the length of the line on which noise is measured, in prior standard deviations. A function that changes
on the scale of the prior is a polynomial there to double precision, so one line shows that it has no noise."""
WIDEST_STEP = 0.5
"""In prior standard deviations. The stencil for noisy functions reaches twice as far."""


class Differences:
    """The derivatives of `function`, whose unknowns have this prior `center` and `std`.

    The Jacobian depends on the point alone, and not on earlier calls, as Markov chains and restarts need.

    Args:
        precision: A lower bound on the function's relative error.
        each: Runs the independent parts of the work, whose calls of the function it may make at once.
    """

    def __init__(
        self,
        function: Callable[[Array], Array],
        center: Array,
        std: Array,
        precision: float,
        each: Mapper = map,
    ) -> None:
        self._function, self._center, self._std, self._precision = function, center, std, precision
        random = Stream.BLACK_BOX_NOISE.key().generator()
        self._diagonal = std * random.choice([-1.0, 1.0], len(std)) * random.uniform(0.6, 1.0, len(std))
        self._has_staircase, self._each = False, each

    @cached_property
    def _at_center(self) -> LineFit | None:
        return self._noise(self._center, self._diagonal, NOISE_SPAN)

    def _noise(self, x: Array, direction: Array, span: float) -> LineFit | None:
        return measure_noise(lambda t: self._function(x + t * direction), span, each=self._each)

    def _is_smooth(self, fit: LineFit | None) -> bool:
        """Return whether short central differences will do. Large values that change little need longer steps too."""
        if fit is None or self._precision > EXACT or not (moves := fit.variation > 0).any():
            return False
        return bool(fit.is_exact.all() and np.median(fit.noise[moves] / fit.variation[moves]) < 1e-11)

    def noise_at(self, x: Array) -> LineFit | None:
        """Measure the noise near x. The result is None if the function is smooth, or fails all around."""
        if self._is_smooth(center := self._at_center):
            return None
        fit = self._noise(x, self._diagonal, min(NOISE_SPAN, 64 * center.span) if center else NOISE_SPAN)
        return None if self._is_smooth(fit) else fit

    def jacobian(self, x: Array, value: Array, noise: LineFit | None) -> Array:
        """Return the Jacobian at x, where the function has this `value` and the `noise` that `noise_at` gives."""
        lines = [_Line(self._function, x, value, index, std) for index, std in enumerate(self._std)]
        steps = self._short_steps(x, self._precision) / self._std
        slopes = self._each(
            lambda index: self._slope(lines[index], float(steps[index]), noise), range(len(lines))
        )
        matrix = np.column_stack(list(slopes))
        for index in self._coarsely_read(x, value, ~matrix.any(axis=0)):
            line = lines[index]
            if line.is_staircase() and (own := measure_noise(line.value_at, WIDEST_STEP, each=self._each)):
                matrix[:, index] = self._wide_difference(line, own)
                self._has_staircase = True
        return matrix / self._std

    def along(self, x: Array, value: Array, noise: LineFit | None, directions: Array) -> Array | None:
        """Return the `jacobian` times the directions, for the calls of one column each.

        The result is None where unknowns need steps of their own: if one is so large that a step which suits another
        would be lost in its rounding, or if the function has been seen to read one coarsely.
        """
        steps = self._short_steps(x, self._precision)
        rounding = np.finfo(float).eps * np.abs(x / self._std).max()
        if self._has_staircase or rounding > 1e-8 * (steps / self._std).min():
            return None

        def change_along(direction: Array) -> Array:
            length = np.abs(direction / self._std).max()
            line = _Line(self._function, x, value, slice(None), direction / length)
            return length * self._slope(line, 1 / np.abs(line.unit / steps).max(), noise)

        changes, columns = np.zeros((len(value), directions.shape[1])), np.flatnonzero(directions.any(axis=0))
        for column, change in zip(columns, self._each(change_along, directions.T[columns]), strict=True):
            if not change.any():  # it may lie within one tread of a staircase
                return None
            changes[:, column] = change
        return changes

    def _slope(self, line: "_Line", short_step: float, noise: LineFit | None) -> Array:
        if noise is not None:
            return self._wide_difference(line, noise)
        rounding = self._precision * np.abs(line.value).max()
        return central_difference(line.change, short_step, self._precision, rounding, self._each)

    def _coarsely_read(self, x: Array, value: Array, is_flat: np.ndarray) -> np.ndarray:
        """Return the unknowns without a slope, unless moving them all far shows that the function ignores them."""
        with suppress(SolveError):
            if not is_flat.any() or np.array_equal(self._function(x + self._diagonal * is_flat), value):
                return np.empty(0, int)
        return np.flatnonzero(is_flat)

    def _short_steps(self, x: Array, precision: float) -> Array:
        """Return the steps that balance rounding against the error of a central difference."""
        reach = np.clip(np.abs(x), self._std / 30, self._std)  # under a vague prior, x is the better scale
        return np.cbrt(precision * np.maximum(np.abs(x), reach) * reach**2)

    def _wide_difference(self, line: "_Line", fit: LineFit) -> Array:
        """Return differences of fourth order. Each datum takes the step with its least estimated error.

        The steps shrink from the widest, so they never start within one tread of a staircase.
        """
        is_flat = fit.variation == 0
        noise = np.maximum(fit.noise, self._precision * np.abs(line.value) + np.finfo(float).tiny)
        step = WIDEST_STEP * min(1.0, fit.span / NOISE_SPAN)
        slopes, errors = np.zeros(len(noise)), np.full(len(noise), np.inf)
        pending = np.ones(len(noise), bool)

        def stencil(step: float) -> list[Array]:
            return list(self._each(line.change, step * np.array([-2, -1, 1, 2])))

        for _ in range(10):
            try:
                step, changes = retreating(stencil, step)
            except SolveError:
                if step < fit.span / 8:
                    break
                step /= 4
                continue
            first, truncation = _five_point(changes, noise)
            # A datum that the noise's line did not move has an unknown tread. It has a slope if it is monotonic.
            first[is_flat & (np.sign(changes[1]) * np.sign(changes[2]) >= 0)] = truncation[is_flat] = 0.0
            is_better = pending & ((truncation + noise) / step < errors)
            slopes[is_better], errors[is_better] = (
                (first / step)[is_better],
                ((truncation + noise) / step)[is_better],
            )
            pending &= truncation > 3 * noise
            if not pending.any():
                break
            step *= float(np.clip(np.median(noise[pending] / truncation[pending]) ** 0.2 / 1.5, 0.03, 0.5))
        return slopes if np.isfinite(errors).all() else _one_step(line.change, fit.span, self._each)[0]

    def of_gradient(
        self, gradient: Callable[[Array], Array], x: Array, value: Array, precision: float, size: float
    ) -> Callable[[Array], Array]:
        """Return the directional derivative of a `gradient`, whose error is `precision` times `size`."""
        steps = self._short_steps(x, precision)

        def along(direction: Array) -> Array:
            step = 1 / np.abs(direction / steps).max()
            return central_difference(
                lambda t: gradient(x + t * direction) - value, step, precision, precision * size
            )

        return along


def relative_noise(fit: LineFit | None, least: float) -> float:
    """Return a typical entry's noise, as a share of its change over the distance on which it is smooth."""
    if fit is None:
        return least
    if not (moves := fit.variation > 0).any():
        return 0.01
    return float(np.clip(2 * NOISE_SPAN * np.median(fit.noise[moves] / fit.variation[moves]), least, 0.01))


@dataclass(frozen=True)
class _Line:
    """The function along some unknowns, of which the fastest moves in units of its prior standard deviation."""

    function: Callable[[Array], Array]
    x: Array
    value: Array
    index: int | slice
    unit: float | Array

    def value_at(self, t: float) -> Array:
        moved = self.x.copy()
        moved[self.index] += t * self.unit
        return self.function(moved)

    def change(self, t: float) -> Array:
        return self.value_at(t) - self.value

    def is_staircase(self) -> bool:
        """Return whether the function, which is flat here, rises on one side and falls on the other."""
        for step in WIDEST_STEP / 4.0 ** np.arange(6):
            with suppress(SolveError):
                return bool((np.sign(self.change(step)) * np.sign(self.change(-step)) < 0).any())
        return False


def _five_point(changes: list[Array], noise: Array) -> tuple[Array, Array]:
    """Return the first difference of fourth order, and an estimate of its truncation error.

    That error is a thirtieth of the fifth difference, which is extrapolated from the first and the third, with a
    margin of three. The higher differences count only beyond three times their own noise.
    """
    far_left, left, right, far_right = changes
    first = (8 * (right - left) - (far_right - far_left)) / 12
    third = np.abs((far_right - far_left) / 2 - (right - left)) - 5 * noise
    fourth = np.abs(far_right + far_left - 4 * (right + left)) - 25 * noise
    higher = np.maximum(np.maximum(third, fourth), np.finfo(float).tiny)
    return first, higher * (higher / np.maximum(np.abs(first), higher)) / 10


def central_difference(
    change: Callable[[float], Array], step: float, precision: float, rounding: float, each: Mapper = map
) -> Array:
    """Return the slope of `change` at zero, where it vanishes.

    The step shrinks while the function bends over it, as under a prior that is far too vague.
    """
    for _ in range(8):
        step, (slope, bend) = retreating(lambda t: _one_step(change, t, each), step)
        if np.abs(bend).max() <= 100 * (np.cbrt(precision) * np.abs(slope * step).max() + rounding):
            break
        step /= 30
    return slope


def _one_step(change: Callable[[float], Array], step: float, each: Mapper) -> tuple[Array, Array]:
    """Return the slope and the second difference: central, or from one side if the function fails on the other."""
    sides = zip((1, -1), each(lambda t: attempt(change, t), (step, -step)), strict=True)
    changes = {side: found for side, found in sides if not isinstance(found, SolveError)}
    if len(changes) == 2:
        return (changes[1] - changes[-1]) / (2 * step), changes[1] + changes[-1]
    if not changes:
        raise SolveError("the model fails on both sides of this point, so it has no differences here")
    ((side, near),) = changes.items()
    far = change(2 * side * step)
    return (4 * near - far) / (2 * side * step), far - 2 * near
