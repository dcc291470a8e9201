"""Taylor tests of the misfit's gradient and Hessian."""

from dataclasses import dataclass, field

import numpy as np

from infdim_bayes.core.distributions.base import ParameterLike
from infdim_bayes.core.distributions.prior import Prior
from infdim_bayes.core.models.base import Linearization
from infdim_bayes.core.models.differences import NOISE_SPAN
from infdim_bayes.core.posterior import Posterior
from infdim_bayes.errors import SolveError
from infdim_bayes.linalg.blocks import Block
from infdim_bayes.linalg.random import Key
from infdim_bayes.linalg.roughness import measure_noise
from infdim_bayes.linalg.solvers.tolerance import full_precision
from infdim_bayes.runtime.checks import Array

STEPS = np.logspace(-1, -24, 24, base=2)
ROUNDING_STEPS = (1e-12, 3e-12, 1e-11)
"""These steps are so short that the remainder is all rounding, which they thus measure."""
MAX_ROUGHNESS = 3e-5
"""The largest noise of a black box's misfit, over its slope, at which a gradient that is 10 % off still shows."""


@dataclass(frozen=True, eq=False)
class DerivativeCheck:
    """The orders at which Taylor's remainders fall: 2 after the gradient's term, and 3 after the Hessian's.

    An order is infinite where the remainder is all rounding, as the Hessian's is for a linear model.

    Attributes:
        gradient_order: The order after the gradient's term.
        hessian_order: The order after the Hessian's term.
        asymmetry: The relative asymmetry of the Hessian, or between the Jacobian and its transpose if that is larger.
        steps: The lengths along the draw.
        remainders: One row for each step, with the remainder after the gradient and after the Hessian.
    """

    gradient_order: float
    hessian_order: float
    asymmetry: float
    steps: Array = field(repr=False)
    remainders: Array = field(repr=False)


def point_to_test(prior: Prior, at: ParameterLike | None, draw: Block) -> Block:
    """Return the Gaussian coordinate of `at`, or else the prior's centre moved by a quarter of the `draw`."""
    return prior.center + 0.25 * draw if at is None else prior.coordinate(prior.space.unwrap(at, "at"), "at")


@full_precision()
def check_derivatives(
    posterior: Posterior, *, at: ParameterLike | None = None, seed: int = 0
) -> DerivativeCheck:
    """Make a Taylor test: compare the misfit's derivatives with its values along a prior draw.

    Args:
        posterior: The problem whose model and likelihood are tested.
        at: The parameter at which to test. By default a rough one, since a constant field hides errors.
        seed: That of the direction.

    Returns:
        The orders that were found, with the remainders.

    Raises:
        SolveError: If a derivative is wrong.
    """
    prior, likelihood = posterior.prior, posterior.likelihood
    draws = prior.fluctuations(Key(seed), range(3))
    point, pair = point_to_test(prior, at, draws[2]), draws[:2]
    with posterior.forward.at(point) as here:
        phi = likelihood.at(here.value)
        pullback = here.pull_back(phi.gradient)
        slope = pullback.gradient.pair(pair[0]).item()
        hessian = pullback.hessian(pair, phi.hessian).pair(pair)
        changes = here.jacobian(pair)
        weights = phi.fisher(changes)
        forward, backward = weights.T @ changes, here.transpose(weights).pair(pair)
    asymmetry = max(_difference(hessian, hessian.T), _difference(forward, backward))

    def remainders(step: float) -> tuple[float, float]:
        first = _misfit(posterior, point + step * pair[0], here) - phi.value - step * slope
        return abs(first), abs(first - step**2 / 2 * hessian[0, 0])

    rounding = np.nanmax([1e-15 * abs(phi.value), *(remainders(step)[1] for step in ROUNDING_STEPS)])
    if posterior.forward.may_jump:  # those steps may all lie within one tread of a rounded number
        fit = measure_noise(
            lambda step: np.array([_solved_misfit(posterior, point + step * pair[0], here)]), NOISE_SPAN
        )
        rounding = max(rounding, float(fit.noise[0]) if fit else 0.0)
    roughness = rounding / ((abs(slope) + abs(hessian[0, 0])) or 1.0)
    rows = []
    for step in STEPS:
        rows.append(remainders(step))
        if len(rows) >= 5 and all(row[1] <= 300 * rounding for row in rows[-2:]):
            break
    table = np.array(rows)
    if np.isfinite(table[:, 0]).sum() < 3:
        raise SolveError("the derivatives cannot be checked: the model fails at every point near this one")
    if roughness > (MAX_ROUGHNESS if posterior.forward.may_jump else 1e-6):
        raise SolveError(
            f"the derivatives cannot be checked: the misfit jumps by {rounding:.1e} between points that all but "
            f"coincide, where its slope is {slope:.1e}. Are the solvers accurate, and "
            "does the model keep enough digits?"
        )
    gradient_order, hessian_order = (_order(column, 300 * rounding) for column in table.T)
    check = DerivativeCheck(gradient_order, hessian_order, asymmetry, STEPS[: len(table)], table)
    allowed = 1e-6 if posterior.forward.costs.has_cheap_hessian else 1e-3
    for name, is_right in (
        ("the gradient", gradient_order > 1.7 and hessian_order > 1.5),
        ("the Hessian", hessian_order > 2.6),
        ("a transpose", asymmetry < max(allowed, 30 * np.sqrt(roughness) * posterior.forward.may_jump)),
    ):
        if not is_right:
            raise SolveError(
                f"{name} is wrong: the Taylor orders are {gradient_order:.2f} and {hessian_order:.2f}, not 2 "
                f"and 3, and the asymmetry is {asymmetry:.1e}. Is the form smooth, and are the solvers accurate?"
            )
    return check


def _solved_misfit(posterior: Posterior, parameter: Block, near: Linearization) -> float:
    with posterior.forward.at(parameter, near) as there:
        return posterior.likelihood.misfit(there.value)


def _misfit(posterior: Posterior, parameter: Block, near: Linearization) -> float:
    """Return Phi, or NaN where the model fails."""
    try:
        return _solved_misfit(posterior, parameter, near)
    except SolveError:
        return np.nan


def _difference(first: Array, second: Array) -> float:
    return float(np.abs(first - second).max() / (np.abs(first).max() or 1.0))


def _order(remainders: Array, floor: float) -> float:
    """Return the rate at the smallest steps that stand clear of rounding. A median ignores a change of sign."""
    clear = remainders > floor
    both = clear[:-1] & clear[1:]
    rates = np.log2(remainders[:-1][both] / remainders[1:][both])
    return float(np.median(rates[-3:])) if len(rates) else np.inf
