"""Warm starts: a first guess and a preconditioner from an earlier result."""

from typing import Any

import numpy as np
from mpi4py import MPI

from ..core.gaussian import GaussianMeasure
from ..core.posterior import Posterior
from ..errors import SolveError
from ..linalg.blocks import Block
from ..linalg.spectrum import Spectrum
from ..progress import Progress
from .curvature import misfit_spectrum
from .results import MapResult

SMALLEST = 0.1
"""Smaller eigenvalues do not slow CG down, so they are not carried over."""


def earlier_map(start: Any) -> MapResult | None:
    """The MAP result that `start` is or holds."""
    result = getattr(start, "map", start)
    return result if isinstance(result, MapResult) else None


def warm_start(posterior: Posterior, start: Any) -> tuple[Block, Block]:
    """The whitened first guess, and F such that F F* is near the misfit's whitened Hessian.

    Between meshes the whitened coordinate is carried. An interpolated m would have kinks, which cost far
    more under the finer mesh's prior than the field that they approximate.
    """
    prior, space = posterior.prior, posterior.prior.space
    earlier = earlier_map(start)
    if earlier is None:
        field = start.mean if isinstance(start, GaussianMeasure) else start
        return prior.whiten(prior.coordinate(space.unwrap(field, "start"), "start")), space.zeros(0)

    old_prior = earlier.posterior.prior
    carry = space.transfer_from(old_prior.space)
    if old_prior.space == space and old_prior != prior:
        point = carry(old_prior.physical(old_prior.center + old_prior.shift(earlier.whitened)))
        return prior.whiten(prior.coordinate(point, "start")), space.zeros(0)
    spectrum = getattr(start, "spectrum", None)
    if spectrum is None and 3 * old_prior.space.size <= space.size:
        spectrum = _coarse_spectrum(earlier)
    if spectrum is None:
        return carry(earlier.whitened), space.zeros(0)
    values = spectrum.values * posterior.weight / earlier.posterior.weight
    count = int(np.sum(values > SMALLEST))
    return carry(earlier.whitened), carry(spectrum.vectors[:count] * np.sqrt(values[:count]))


def _coarse_spectrum(earlier: MapResult) -> Spectrum | None:
    """On a much coarser mesh, the spectrum costs less than the CG iterations that it saves on the fine one."""
    try:
        with earlier.posterior.at(earlier.whitened) as here, Progress(MPI.COMM_SELF, "", False) as quiet:
            return misfit_spectrum(
                here, "gauss_newton", tolerance=2 * SMALLEST, max_rank=None, progress=quiet
            )
    except SolveError:
        return None
