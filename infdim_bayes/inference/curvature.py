"""The spectrum of the misfit's Hessian against the prior, by the route that costs fewer solves."""

import numpy as np

from ..core.posterior import Curvature, Evaluation, Posterior
from ..linalg.blocks import Block, slices
from ..linalg.random import Key
from ..linalg.spectrum import Spectrum, factored_spectrum, krylov_spectrum
from ..progress import Progress, decades

TYPICAL_PRODUCTS = 256
"""What a matrix-free run takes for a typical rank. If the Jacobian costs no more, it is made at once."""
MOST_DATA = 4096
MOST_BYTES = 2**31
"""Limits of the data-space route: the order of its dense eigenproblem, and its Jacobian's size on a rank."""


def data_space_fits(posterior: Posterior) -> bool:
    data, space = posterior.forward.size, posterior.prior.space
    return data <= MOST_DATA and 8 * data * space.size <= MOST_BYTES * space.comm.size


def gauss_newton_factor(here: Evaluation, kind: Curvature, progress: Progress | None = None) -> Block:
    """F, with one column for each datum, where F F* is the whitened Gauss-Newton Hessian of the misfit."""
    data = here.posterior.forward.size
    factor = here.whitened.space.zeros(data)
    here.linearization.prepare_jacobian()
    for rows in slices(data):
        factor.array[:, rows] = here.sensitivities(rows, kind).array
        if progress and (rows.stop == data or rows.stop % 128 == 0 or progress.is_bar):
            progress.update(rows.stop / data, f"Jacobian: {rows.stop} of {data} rows")
    return factor


def misfit_spectrum(
    here: Evaluation, kind: Curvature, *, tolerance: float, max_rank: int | None, progress: Progress
) -> Spectrum:
    """The data-space route costs one solve for each datum, and the matrix-free one two a source for each product.

    The number of products depends on the rank, which is not known beforehand. So with many data the
    matrix-free route goes first, and gives way once it has spent what the other would cost.
    """
    prior, data = here.posterior.prior, here.posterior.forward.size
    budget = (
        data / here.posterior.forward.product_cost
        if kind != "full" and data_space_fits(here.posterior)
        else np.inf
    )
    largest = 0.0

    def proceed(products: int, unresolved: float) -> bool:
        nonlocal largest
        largest = max(largest, unresolved)
        done = decades(largest, unresolved, tolerance / 6)
        progress.update(done, f"{products} Hessian products, unresolved {unresolved:.1e}")
        return products < budget

    if budget > min(TYPICAL_PRODUCTS, prior.space.size):
        spectrum = krylov_spectrum(
            lambda loads: here.curvature(loads, kind),
            prior.mass,
            lambda numbers: prior.white_noise(Key(0, (1,)), numbers),
            tolerance,
            max_rank,
            proceed,
        )
        if spectrum is not None:
            return spectrum
    return factored_spectrum(gauss_newton_factor(here, kind, progress), prior.mass, tolerance, max_rank)
