"""Warm starts: a first guess and a preconditioner from an earlier result."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from infdim_bayes.core.distributions.base import Distribution
from infdim_bayes.core.distributions.level_sets import level_sets_in
from infdim_bayes.core.distributions.prior import Prior
from infdim_bayes.core.posterior import Posterior
from infdim_bayes.errors import InputError, SolveError
from infdim_bayes.inference.optimize.hessian_spectrum import misfit_spectrum
from infdim_bayes.inference.optimize.map_result import MapResult
from infdim_bayes.inference.results import Result, Start, WarmStart
from infdim_bayes.linalg.blocks import Block, Operator
from infdim_bayes.linalg.spaces import ExtendedSpace, transfer_between
from infdim_bayes.runtime.collectives import allreduce_sum

MIN_EIGENVALUE = 0.1
"""Smaller eigenvalues are not carried over: they leave CG a condition number of 1.1, which does not slow it down."""
MIN_REFINEMENT = 3
"""With this many times the unknowns of an earlier MAP point, the spectrum is computed on the earlier mesh.

It then costs less than the CG iterations that it saves. The value is by judgement, and lies below the factor of
nearly 4 that one uniform refinement gives in two dimensions.
"""
MAX_SQUARED_MISMATCH = 0.1
"""Stored whitened vectors are used if they give the stored field to this squared relative error.

The value is by judgement: it passes the error of a change of mesh, and refuses a prior of quite another scale.
"""


def warm_start(posterior: Posterior, start: Start | Block) -> tuple[Block, Block]:
    """Return the whitened first guess, and a factor F such that F F* is near the misfit's whitened Hessian.

    Between meshes the whitened coordinate is carried. An interpolated m would have kinks, which cost far
    more under the finer mesh's prior than the field that they approximate.

    Args:
        posterior: The new problem.
        start: What a user gave, or a whitened vector of the new prior.
    """
    prior, no_factor = posterior.prior, posterior.prior.space.zeros(0)
    if isinstance(start, Block):
        return start, no_factor
    if not isinstance(start, Result):
        value = start.mean if isinstance(start, Distribution) else start
        return prior.whitened_start(prior.space.unwrap(value, "start")), no_factor
    earlier = start.as_start()
    if earlier.posterior is None:
        return _without_earlier_prior(prior, earlier)
    known = start.hessian_factor if isinstance(start, MapResult) else None
    return _from_earlier_posterior(posterior, earlier.posterior, earlier, known)


def _from_earlier_posterior(
    new: Posterior, old: Posterior, earlier: WarmStart, factor: Block | None
) -> tuple[Block, Block]:
    prior, space = new.prior, new.prior.space
    whitened, carry = earlier.whitened, transfer_between(old.prior.space, space)
    has_same_materials = materials_of(prior) == materials_of(old.prior)
    if whitened is None:
        whitened = old.prior.whitened_start(earlier.parameter)
    elif (
        earlier.eigenvalues is None
        and factor is None
        and MIN_REFINEMENT * old.prior.space.size <= space.size
        and has_same_materials
    ):
        earlier = _with_spectrum(old, whitened, earlier)
    if not has_same_materials or (old.prior.space == space and not prior.has_coordinate_of(old.prior)):
        # The two differ for an untransformed() start.
        own = old.prior if prior.transform else earlier.prior or old.prior
        return prior.whitened_start(carry(own.physical(own.center + own.shift(whitened)))), space.zeros(0)
    if factor is not None:
        return carry(whitened), carry(factor) * np.sqrt(new.weight / old.weight)
    if earlier.eigenvalues is not None:
        earlier = replace(earlier, eigenvalues=earlier.eigenvalues * new.weight / old.weight)
    return carry(whitened), _hessian_factor(prior, earlier, carry)


def _without_earlier_prior(prior: Prior, earlier: WarmStart) -> tuple[Block, Block]:
    """Use the earlier whitened vectors only if they stand for about the same field under this prior."""
    carry = transfer_between(earlier.parameter.space, prior.space)
    parameter = carry(earlier.parameter)
    if earlier.whitened is not None:
        with suppress(InputError):  # a level set may start from values that it cannot take
            whitened, shift = carry(earlier.whitened), prior.coordinate(parameter, "start") - prior.center
            errors = (prior.shift(whitened) - shift).array
            error, size = allreduce_sum(prior.space.comm, [np.sum(errors**2), np.sum(shift.array**2)])
            if error <= MAX_SQUARED_MISMATCH * size:
                return whitened, _hessian_factor(prior, earlier, carry)
    return prior.whitened_start(parameter), prior.space.zeros(0)


def materials_of(prior: Prior) -> dict[str, list[tuple[str, bool]]]:
    """Return what must agree in two priors, if the level fields of one are to mean the same in the other."""
    return {
        part: each.space.layout if isinstance(each.space, ExtendedSpace) else []
        for part, each in level_sets_in(prior).items()
    }


def _hessian_factor(prior: Prior, earlier: WarmStart, carry: Operator) -> Block:
    """Return the leading eigenvectors on the new mesh, each scaled by the root of its eigenvalue."""
    values, vectors = earlier.eigenvalues, earlier.eigenvectors
    if values is None or vectors is None or not (count := int(np.sum(values > MIN_EIGENVALUE))):
        return prior.space.zeros(0)
    return carry(vectors[:count] * np.sqrt(values[:count]))


def _with_spectrum(posterior: Posterior, whitened: Block, earlier: WarmStart) -> WarmStart:
    """Add the Gauss-Newton spectrum at an earlier MAP point, unless the model fails there."""
    try:
        with posterior.at(whitened) as here:
            spectrum = misfit_spectrum(here, "gauss_newton", 2 * MIN_EIGENVALUE)
    except SolveError:
        return earlier
    return replace(earlier, eigenvalues=spectrum.values, eigenvectors=spectrum.vectors)
