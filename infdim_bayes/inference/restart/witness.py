"""Tests of whether a model is the one that gave a stored prediction, datum by datum and in units of the noise.

Another solver, rank count or machine changes the last digits of a prediction, and a black box may round its
output or be noisy. So a difference counts only beyond the model's own scatter, which is measured when it matters.
"""

from collections.abc import Callable
from contextlib import suppress

import numpy as np

from infdim_bayes.core.likelihoods.base import Likelihood
from infdim_bayes.core.posterior import Posterior
from infdim_bayes.errors import SolveError
from infdim_bayes.inference.records import Witness
from infdim_bayes.linalg.blocks import Block
from infdim_bayes.linalg.random import Stream
from infdim_bayes.linalg.solvers.tolerance import TIGHTEST, solve_tolerance
from infdim_bayes.runtime.checks import Array

VISIBLE = 1e-3
"""A datum shows another model only if it moves by over this fraction of its noise.

The value is by judgement: far below what changes a posterior, and far above a direct solver's error.
"""
GROSS = 1e-4
"""It must also move by over this fraction of its size, which is ten times PETSc's default relative tolerance."""
MATERIAL = 0.1
"""All data together show another model if their changes, in units of the noise, have a norm over this.

In a linear problem that norm bounds the shift of the posterior's mean, in standard deviations.
"""
SOLVE_ERROR = 1e-9
"""The relative error of a prediction that the search for the MAP point allows its solves."""
SIXTH_DIGIT = 1.1e-5
"""One unit in the sixth significant digit is at most 1e-5 of a number."""
MAX_ROUNDING = 0.5
"""The most that rounding may explain, as a fraction of the noise. `laplace` refuses a model with coarser steps."""
ARITHMETIC = 1e-14
"""The relative error that double precision leaves in any prediction."""
SINGLE_PRECISION = 3e-5
"""The error that thousands of steps in single precision may leave in any datum, as a share of the strongest signal."""
NUDGE = 1e-6
"""The step, in prior standard deviations, at which scatter is measured. A smooth model is linear over it."""
NOISE_PROBES = 8
"""The random sign vectors that estimate correlated noise. By judgement: only its rough size matters."""


def probe_shift(posterior: Posterior) -> Block:
    """Return one draw of the prior less its mean, which is the same on any number of ranks."""
    with solve_tolerance(TIGHTEST):
        return posterior.prior.fluctuations(Stream.PRIOR_FINGERPRINT.key(), range(1))


def probe(posterior: Posterior) -> Witness | None:
    """Solve the model at a random point near the prior mean. Return None if it fails there."""
    shift = probe_shift(posterior)
    for scale in (0.3, 0.003):  # in prior standard deviations; the second is for a model with a narrow domain
        with suppress(SolveError):
            point = posterior.prior.center + scale * shift
            return Witness(point, _predict(posterior, point))
    return None


def noise_scale(likelihood: Likelihood, prediction: Array) -> Array:
    """Return each datum's noise, as the inverse root of the diagonal of the Fisher information.

    The diagonal is Hutchinson's estimate, which is exact for independent data. The information is taken at the
    measured values if there are any, with half a count added to Poisson's zeros. A custom misfit may be flat, or
    have no curvature to give; its stated scale serves then.
    """
    values, size = likelihood.numbers, len(prediction)
    normals = Stream.DATA_FINGERPRINT.key().at(4).normal(np.arange(NOISE_PROBES * size, dtype=np.uint64))
    signs = np.sign(normals).reshape(size, NOISE_PROBES)
    scale = np.full(size, np.inf)
    for place in [prediction] if values is None else [values, values + 0.5, prediction]:
        with suppress(SolveError), np.errstate(all="ignore"):
            scale = np.mean(likelihood.at(place).fisher.root(signs) ** 2, axis=1) ** -0.5
            break
    stated = np.broadcast_to(likelihood.scale, size)
    return np.where((scale > 0) & (scale < np.inf), scale, stated)


def data_slack(values: Array, noise: Array) -> Array:
    """Return by how much the same data may differ: synthetic ones do between machines and solvers."""
    return np.minimum(1e-8 * (np.abs(values) + noise), VISIBLE * noise) + 1e-15 * np.abs(values)


def has_same_misfit(posterior: Posterior, witness: Witness) -> bool:
    """Return whether the likelihood gives the witness's misfit for its prediction. It needs no solve."""
    if witness.prediction is None or witness.misfit is None:
        return True
    return _misfit_agrees(posterior.likelihood, witness.prediction, witness.misfit, None)


def reproduces(posterior: Posterior, witness: Witness) -> bool | None:
    """Return whether the model gives the witness's prediction, or else its misfit; None if it fails there.

    Where it does give it, this costs one solve.
    """

    def agrees(prediction: Array, scatter: Array) -> bool:
        if witness.prediction is not None:
            return predictions_agree(posterior, witness.prediction, prediction, scatter)
        assert witness.misfit is not None
        scatter = scatter + single_precision_error(posterior, prediction)
        return _misfit_agrees(posterior.likelihood, prediction, witness.misfit, scatter)

    return holds_within_scatter(posterior, witness.point, agrees)


def predictions_agree(posterior: Posterior, stored: Array, ours: Array, scatter: Array | float = 0.0) -> bool:
    """Return whether two predictions differ by no more than `scatter`, rounding, and what the noise hides."""
    if stored.shape != ours.shape:
        return False
    sizes = np.maximum(np.abs(stored), np.abs(ours))
    changes = np.abs(ours - stored) - scatter - single_precision_error(posterior, ours)
    if (changes <= ARITHMETIC * sizes).all():
        return True
    noise = noise_scale(posterior.likelihood, stored) / np.sqrt(max(posterior.weight, 1.0))
    excess = np.maximum(changes - np.maximum(rounding(stored, noise), rounding(ours, noise)), 0)
    signal_level = np.clip(np.max(sizes / noise), 1e-4, 1.0)  # a signal below the noise sets the scale itself
    is_changed = (excess > VISIBLE * signal_level * noise) & (excess > GROSS * sizes)
    return not is_changed.any() and bool(np.linalg.norm(excess / noise) <= MATERIAL)


def single_precision_error(posterior: Posterior, prediction: Array) -> Array | float:
    """Return the error of each datum if the model rounds. A trace's small samples have that of its large ones."""
    if not posterior.forward.is_rounded:
        return 0.0
    noise = noise_scale(posterior.likelihood, prediction)
    return SINGLE_PRECISION * np.max(np.abs(prediction) / noise) * noise


def rounding(prediction: Array, noise: Array) -> Array:
    """Return the error of each datum: a unit in the sixth digit if it was printed or is a float32.

    It is well below the `noise`. Otherwise a large offset, as in a pressure, would hide the whole signal.
    """
    sizes = np.abs(prediction)
    with np.errstate(all="ignore"):
        digits = sizes / 10.0 ** (np.floor(np.log10(sizes)) - 7)
        is_rounded = (np.abs(digits - np.rint(digits)) < 1e-6) | (sizes.astype(np.float32) == sizes)
    errors = np.minimum(sizes * np.where(is_rounded, SIXTH_DIGIT, SOLVE_ERROR), MAX_ROUNDING * noise)
    return np.maximum(errors, ARITHMETIC * sizes)


def _misfit_agrees(likelihood: Likelihood, prediction: Array, stored: float, scatter: Array | None) -> bool:
    """Compare Phi, allowing for its change with the data's last digits and, for a new solve, with `scatter`."""
    try:
        excess = abs(likelihood.misfit(prediction) - stored) - 1e-6 * abs(stored)
        if excess <= 0:
            return True
        gradient, noise = likelihood.at(prediction).gradient, noise_scale(likelihood, prediction)
    except SolveError:
        return False
    allowed_changes = data_slack(prediction, noise)
    if scatter is not None:
        allowed_changes += scatter + rounding(prediction, noise)
        excess -= 10 * VISIBLE * float(np.linalg.norm(gradient * noise))
    return bool(excess <= np.abs(gradient) @ allowed_changes + np.sum((allowed_changes / noise) ** 2))


def holds_within_scatter(
    posterior: Posterior, point: Block, agrees: Callable[[Array, Array], bool]
) -> bool | None:
    """Return whether `agrees(prediction, scatter)` at the point, with the scatter measured only if need be.

    The answer is None if the model cannot be solved there.

    Scatter has two sources. A nonlinear solve depends on where it starts, so the point is also reached by
    continuation from the prior mean. And a black box may be noisy, which shows in the residuals of a straight
    line through predictions at nearby points, much as in Moré and Wild's difference table.
    """
    no_scatter, found = np.zeros(posterior.forward.size), []
    for steps in (1, 4, 16):
        with suppress(SolveError):
            found.append(_predict(posterior, point, steps))
            if agrees(found[-1], no_scatter):
                return True
            if steps > 1:
                break
    if not found:
        return None
    shift = NUDGE * probe_shift(posterior)
    table: list[Array] = []
    # Of two estimates of the noise, the first has two degrees of freedom and can only refuse. The second has ten.
    # With these factors, each refuses a datum of the same model with a chance of under 1e-7.
    for count, factor in ((4, 1e4), (12, 20.0)):
        try:
            table += [_predict(posterior, point + np.sqrt(k) * shift) for k in range(len(table), count)]
        except SolveError:
            return False
        (slopes, _), squares, *_ = np.polyfit(np.sqrt(range(count)), np.array(table) - table[0], 1, full=True)
        scatter = factor * np.sqrt(squares / (count - 2)) + SOLVE_ERROR * np.abs(slopes) / NUDGE
        if not agrees(found[0], scatter + 2 * np.abs(found[-1] - found[0])):
            return False
    return True


def _predict(posterior: Posterior, point: Block, steps: int = 1) -> Array:
    """Solve at the point, after `steps` - 1 solves on the straight way to it from the prior mean."""
    offset, here = point - posterior.prior.center, None
    with solve_tolerance(TIGHTEST, may_reuse=True):
        for left in reversed(range(steps)):
            here = posterior.forward.at(point - (left / steps) * offset, here)
            here.close()
    assert here is not None
    return here.value
