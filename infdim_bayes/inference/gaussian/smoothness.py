"""Checks that the derivatives at the MAP point describe the model and the likelihood around it.

The Laplace approximation sees nothing but derivatives at one point. Smooth nonlinearity makes it inexact, which
`assess` measures. A kink, a jump or an unknown without a derivative makes it arbitrary, and is an error.
"""

from collections.abc import Callable
from contextlib import suppress

import numpy as np

from infdim_bayes.core.distributions.low_rank import Approximation
from infdim_bayes.core.posterior import Evaluation
from infdim_bayes.errors import SolveError
from infdim_bayes.inference.optimize.stationary import blindness, unseen_unknowns
from infdim_bayes.linalg.blocks import Block
from infdim_bayes.linalg.random import Stream
from infdim_bayes.linalg.roughness import SHRINKAGE, LineFit
from infdim_bayes.linalg.solvers.tolerance import full_precision
from infdim_bayes.runtime.checks import Array

PROBE_SPAN = 2.0
"""How far the model is probed, in posterior standard deviations: over the central 95 % of the Gaussian."""
HARMLESS = 0.2
"""Roughness of this fraction of the data's noise adds 4 % to its variance, and is accepted."""
BISECTIONS = 12
"""The halvings by which a jump is told from a steep slope. This and the thresholds below were chosen by judgement,
to let smooth nonlinearity pass."""


@full_precision()
def require_smoothness(here: Evaluation, approximation: Approximation) -> None:
    """Raise `SolveError` if the `approximation` around this point rests on derivatives that mislead."""
    posterior = here.posterior
    if posterior.likelihood.may_have_kinks:
        _require_smooth_likelihood(here, approximation)
    for unseen in unseen_unknowns(here, approximation.fluctuations):
        for side in (1.0, -1.0):
            change = 0.0
            with suppress(SolveError):
                change = (
                    posterior.likelihood.misfit(_along(here, unseen.shift)(side)) * posterior.weight
                    - here.misfit
                )
            if abs(change) > 1:
                raise SolveError(f"there is no Laplace approximation here: {blindness(unseen.name)}")
    if posterior.forward.may_jump:
        draws = approximation.fluctuations(Stream.SMOOTHNESS.key(), range(2))
        for index in range(draws.width):
            _require_smooth_model(here, draws[index])


def _along(here: Evaluation, shift: Block) -> Callable[[float], Array]:
    """Return the function that gives the model's prediction at a multiple of the shift from here."""

    def prediction(length: float) -> Array:
        with here.posterior.forward.at(here.parameter + length * shift, here.linearization) as there:
            return there.value

    return prediction


def _length(here: Evaluation, change: Array) -> float:
    """Return the size of a change of the prediction, in units of the noise."""
    return float(np.linalg.norm(here.in_noise_units(change[:, None])))


def _require_smooth_model(here: Evaluation, shift: Block) -> None:
    """Compare the Jacobian with the slope of the values along a posterior draw, and look for a jump between them.

    The line is shortened until a polynomial fits, which takes out smooth nonlinearity and distant kinks.
    """
    size = len(here.prediction)

    def change(length: float) -> Array:
        return here.in_noise_units((_along(here, shift)(length) - here.prediction)[:, None])[:, 0]

    derivative = here.in_noise_units(here.linearization.jacobian(shift))[:, 0]
    tolerable = 1 + 0.2 * np.sqrt(size)  # for a jump: one datum by its noise, or all by a fifth of it
    allowed = 0.3 + 0.05 * np.linalg.norm(derivative)

    def slope_error(fit: LineFit) -> tuple[float, float]:
        """Return how far the fit's slope is from the derivative, and how much of that its noise explains."""
        noise = (1 + 4 / np.sqrt(size)) * np.linalg.norm(fit.slope_error)
        return float(np.linalg.norm(fit.slope - derivative)), float(noise)

    for level in range(4):
        try:
            fit = LineFit.of(change, PROBE_SPAN / SHRINKAGE**level)
            roughness = np.linalg.norm(fit.noise)
            jump = 0.0 if roughness < 0.1 * tolerable else _largest_jump(change, fit)
        except SolveError:
            continue
        if jump > tolerable:
            raise SolveError(
                f"there is no Laplace approximation here: within the posterior's spread, the model's data jump by "
                f"{jump:.2g} times their noise. If the model rounds its input or output, give it more digits. If "
                "it has a threshold, smooth that, or use sample or smc with method='pcn', which need no derivatives"
            )
        is_fitted = roughness < max(0.1 * tolerable, HARMLESS * np.sqrt(size))
        error, noise = slope_error(fit)
        if error <= np.hypot(allowed, noise) and is_fitted:
            return
        if is_fitted and (level or error > 5 * noise + allowed):
            # With many data, the posterior's spread may move each by less than a harmless step of rounding.
            with suppress(SolveError):
                longer = LineFit.of(change, PROBE_SPAN * SHRINKAGE)
                long_error, long_noise = slope_error(longer)
                is_harmless = np.linalg.norm(longer.noise) < HARMLESS * np.sqrt(size)
                if is_harmless and long_error <= np.hypot(allowed, long_noise):
                    return
            raise SolveError(
                "there is no Laplace approximation here: over one posterior standard deviation, the change of the "
                f"model's data differs by {error:.2g} times their noise from what its derivatives say. The model "
                "has small steps or too few digits, or its jacobian is wrong; check_derivatives tests that. "
                "sample and smc with method='pcn' need no derivatives"
            )


def _largest_jump(change: Callable[[float], Array], fit: LineFit) -> float:
    """Bisect the interval with the most unusual slope, and return the change that is left once it is tiny.

    The change of a continuous function halves at each step, and then the result is zero.
    """
    abscissae = fit.span * fit.nodes
    slopes = np.diff(fit.values, axis=0) / np.diff(abscissae)[:, None]
    trend = np.median(slopes, axis=0)
    first = int(np.argmax(np.linalg.norm(slopes - trend, axis=1) * np.diff(abscissae)))
    ends = [(abscissae[index], fit.values[index] - abscissae[index] * trend) for index in (first, first + 1)]
    sizes = []
    for _ in range(BISECTIONS):
        middle = (ends[0][0] + ends[1][0]) / 2
        value = change(middle) - middle * trend
        left, right = (float(np.linalg.norm(value - end[1])) for end in ends)
        ends[int(left > right)] = middle, value
        sizes.append(max(left, right))
    return sizes[-1] if sizes[-1] > 0.5 * sizes[-4] else 0.0


def _require_smooth_likelihood(here: Evaluation, approximation: Approximation) -> None:
    """Compare the curvature that was used with the misfit's rise over one posterior standard deviation.

    The model is linearised, so that only the likelihood is judged. The directions are the leading axes and draws.
    """
    posterior, gaussian = here.posterior, approximation.gaussian
    axes = posterior.prior.shift(gaussian.vectors[:12] * (1 + gaussian.values[:12]) ** -0.5)
    shifts = Block.join([axes, approximation.fluctuations(Stream.SMOOTHNESS.key(), range(4))])
    for change in here.linearization.jacobian(shifts).T:

        def misfit(length: float, change: Array = change) -> float:
            with suppress(SolveError):
                return posterior.weight * posterior.likelihood.misfit(here.prediction + length * change)
            return np.inf

        predicted_rise = _length(here, change) ** 2
        rise = misfit(1.0) + misfit(-1.0) - 2 * here.misfit
        # Along an axis, the prior's part of the curvature makes up the difference to 1.
        ratio = 1 + (rise - predicted_rise) / max(predicted_rise, 1.0)
        if not 0.8 < ratio < 1.25 and (_has_kink(misfit) or (predicted_rise > 0.5 and 0 < ratio < 0.3)):
            raise SolveError(
                "there is no Laplace approximation here: the custom likelihood has a kink, an edge or a sharp corner "
                "within the posterior's spread, so its second derivative at one point says nothing about that "
                "spread. Give it fisher=, its expected curvature, or use sample or smc"
            )


def _has_kink(function: Callable[[float], float]) -> bool:
    """Return whether a function has a kink or an edge in [-1, 1], by zooming in on its largest fourth difference.

    At a kink that falls like the step, and no faster.
    """
    center, span, jumps = 0.0, 1.0, []
    for _ in range(3):
        abscissae = center + span * np.linspace(-1, 1, 65) + span / 100
        values = np.array([function(abscissa) for abscissa in abscissae])
        if not (is_finite := np.isfinite(values)).all():
            # A barrier that rises without bound is smooth. An edge cuts the density off where it is still large.
            edges = np.flatnonzero(np.diff(is_finite))
            return bool(len(edges) and np.minimum(values[edges], values[edges + 1]).min() < function(0.0) + 1)
        fourth = np.abs(np.diff(values, 4))
        jumps.append(max(fourth.max() - 1e-13 * np.abs(values).max(), 0.0) / span)
        center, span = abscissae[fourth.argmax() + 2], span / 12
    return jumps[-1] > 0.1 * jumps[-2] > 0
