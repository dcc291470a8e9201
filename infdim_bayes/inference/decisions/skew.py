"""The second-order terms by which a posterior differs from its Laplace approximation, as one quantity sees them.

The posterior's draws follow the curved sheet on which the data fit, and the Gaussian's follow its tangent plane. So
along the posterior, a quantity has the Hessian of a Lagrangian: its own, less that of the data times the multipliers
by which they pull on it. A quantity that was itself measured precisely thus has no curvature left.
"""

from typing import NamedTuple

import numpy as np

from infdim_bayes.core.posterior import Evaluation
from infdim_bayes.inference.decisions.taylor_model import TRACE_PROBES, Quantity
from infdim_bayes.linalg.blocks import Block, Operator, slices
from infdim_bayes.linalg.random import Key
from infdim_bayes.linalg.solvers.tolerance import full_precision

SKEW_STEP = 0.02
"""The step of a central difference of the Hessian, in standard deviations. It was chosen by judgement, to be far
above the errors of the solves and far below the scale of the nonlinearity."""


class Skew(NamedTuple):
    """What the posterior's skew does to one output.

    Attributes:
        data_hessian: The standardized Hessian of the data times the multipliers, as an operator on dual vectors.
        shift: What the skew adds to the mean.
        half_trace: Half the trace of `data_hessian`, from the same probes as the `shift`.
        error: The standard error of the sum of those two, in which most of their own errors cancel.
    """

    data_hessian: Operator
    shift: float
    half_trace: float
    error: float


def skew_of(
    quantity: Quantity, mode: Evaluation, gradient: Block, hessian: str, key: Key, *, with_shift: bool
) -> Skew:
    """Return the effect of the skew on an output with this standardized gradient.

    The shift is that of the second-order Laplace expansion of a posterior mean (Lindley 1980): minus half the trace
    of C times the change of the cost's Hessian along C times the gradient. The traces are exact on the Gaussian's
    eigenvectors, and are estimated beyond them.

    Args:
        mode: The open evaluation of the posterior at the Gaussian's mean.
        hessian: The kind of Hessian that the Gaussian has.
        with_shift: False leaves the shift at zero, which saves two thirds of the work.
    """
    posterior, gaussian = mode.posterior, quantity.gaussian
    prior, vectors = posterior.prior, gaussian.vectors
    if not (length := prior.norm(gradient)):
        return Skew(lambda duals: duals.space.zeros(duals.width), 0.0, 0.0, 0.0)
    direction, phi = gaussian.power(gradient, -0.5), posterior.likelihood.at(mode.prediction)
    changes = mode.linearization.jacobian(prior.shift(direction))
    multipliers = posterior.weight * (phi.hessian if hessian == "full" else phi.fisher)(changes)
    pullback = mode.linearization.pull_back(multipliers[:, 0])

    def data_hessian(duals: Block) -> Block:
        parts = (quantity.shifts(duals[part]) for part in slices(duals.width))
        return Block.join(
            [quantity.shifts_transpose(pullback.hessian(part, np.zeros_like)) for part in parts]
        )

    noise = prior.white_noise(key, range(TRACE_PROBES))
    standardized = Block.join([prior.mass(vectors), noise - prior.mass(vectors @ vectors.pair(noise))])
    terms = np.zeros((2, standardized.width))
    terms[1] = data_hessian(standardized).pair_columns(standardized) / 2
    for step in (SKEW_STEP / length, -SKEW_STEP / length) if with_shift else ():
        with full_precision(), posterior.at(gaussian.mean + direction * step) as here:
            for part in slices(standardized.width):
                duals = gaussian.power(standardized[part], -0.5)
                terms[0, part] -= here.curvature(duals, "full").pair_columns(duals) / (4 * step)
    known, rest = np.split(terms, [vectors.width], axis=1)
    shift, half_trace = known.sum(axis=1) + rest.mean(axis=1)
    return Skew(data_hessian, shift, half_trace, float(rest.sum(axis=0).std(ddof=1) / np.sqrt(TRACE_PROBES)))
