"""The spectrum of the misfit's Hessian against the prior, by the route that costs fewer solves."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from infdim_bayes.core.distributions.prior import Prior
from infdim_bayes.core.posterior import Curvature, Evaluation, Posterior
from infdim_bayes.inference.optimize.whole_hessian.route import WholeHessian, memory_of_a_rank
from infdim_bayes.inference.restart.checkpoint import Checkpointer
from infdim_bayes.linalg.blocks import SLICE_WIDTH, Block, Space, slices
from infdim_bayes.linalg.eigen import (
    BLOCK_WIDTH,
    STIFF,
    Krylov,
    Spectrum,
    axes_beyond,
    factored_spectrum,
    krylov_spectrum,
    nystrom_factor,
    spectrum_below,
)
from infdim_bayes.linalg.random import Stream
from infdim_bayes.linalg.solvers.tolerance import solve_tolerance
from infdim_bayes.runtime.collectives import all_ranks
from infdim_bayes.runtime.progress import Progress, decades

TYPICAL_PRODUCTS = 256
"""What a matrix-free run takes for a typical rank. If the Jacobian costs no more, it is made at once."""
MAX_DATA = 4096
MAX_BYTES = 2**31
"""Limits of the data-space route: the order of its dense eigenproblem, and its Jacobian's size on a rank."""
FEW_PRODUCTS = 64
"""A Jacobian that costs no more than so many products is made however many the data are, as with many sources that
each have few. Lanczos would take more at nearly any rank."""
DENSE_DATA = 1024
"""Up to so many data, the dense eigenproblem costs no more than the Jacobian's solves do. It is by judgement."""


def _vectors_fit(space: Space, count: int) -> bool:
    return 8 * count * space.size <= MAX_BYTES * space.comm.size


def spectrum_fits(space: Space, rank: int) -> bool:
    """Return whether so many vectors, and a dense eigenproblem of that size, fit in memory."""
    return rank <= MAX_DATA and _vectors_fit(space, rank)


def data_space_fits(posterior: Posterior) -> bool:
    """Return whether the whole Jacobian fits in memory, and its spectrum is worth finding from it."""
    space, forward = posterior.prior.space, posterior.forward
    is_cheap = forward.size <= FEW_PRODUCTS * forward.costs.gauss_newton_product
    return spectrum_fits(space, forward.size) or (is_cheap and _vectors_fit(space, forward.size))


def _products_for_adjoint_rows(posterior: Posterior) -> float:
    """Return the products that cost as much as an adjoint solve for each datum, or infinity if those would not fit."""
    forward = posterior.forward
    return forward.size / forward.costs.gauss_newton_product if data_space_fits(posterior) else np.inf


def _whole_hessian(here: Evaluation, kind: Curvature, tolerance: float) -> WholeHessian | None:
    """Return the way to the whole Hessian by the model's own rows, if that serves and is cheaper than by adjoints."""
    whole = WholeHessian.at(here, kind)
    is_best = (
        whole
        and whole.spectrum_cost < _products_for_adjoint_rows(here.posterior)
        and whole.resolves(tolerance)
    )
    return whole if is_best else None


def _most_lanczos_vectors(posterior: Posterior) -> float:
    """Return the w at which three times w vectors and five matrices of that order fill a rank's memory."""
    rows = 3 * posterior.prior.space.size / posterior.prior.space.comm.size
    return (np.sqrt(rows**2 + 20 * memory_of_a_rank(posterior) / 8) - rows) / 10


def products_for_the_spectrum(here: Evaluation, tolerance: float) -> float:
    """Return the most Gauss-Newton products that the complete spectrum may cost, or infinity if it may not fit."""
    posterior, whole = here.posterior, _whole_hessian(here, "gauss_newton", tolerance)
    by_lanczos = min(posterior.prior.space.size, posterior.forward.size) + 2 * BLOCK_WIDTH
    return min(
        whole.spectrum_cost if whole else _products_for_adjoint_rows(posterior),
        by_lanczos if by_lanczos <= _most_lanczos_vectors(posterior) else np.inf,
    )


@dataclass
class _Solves:
    """A choice of the tolerance of iterative solves, which is tightened until it suits the largest eigenvalue.

    Solves with a relative error of e change variances by about e times the root of that eigenvalue.
    """

    posterior: Posterior
    tolerance: float
    largest: float = 1e6  # a guess, until a result shows a larger one

    def __call__(self, compute: Callable[[], Block], eigenvalue: Callable[[float], float]) -> Block:
        """Return the result of `compute`. `eigenvalue` estimates the largest from the result's longest column."""
        while True:
            rtol = self.tolerance / 5 / np.sqrt(self.largest)
            with solve_tolerance(rtol, may_reuse=True, may_round=True) as demand:
                result = compute()
            if all_ranks(self.posterior.comm, not demand.was_used):
                return result
            found = eigenvalue(np.sqrt(result.pair_columns(self.posterior.prior.mass(result)).max()))
            is_enough, self.largest = not found > 4 * self.largest, max(self.largest, found)
            if is_enough:
                return result


def gauss_newton_factor(here: Evaluation, kind: Curvature, tolerance: float) -> Block:
    """Return F such that F F* is the whitened Gauss-Newton Hessian of the misfit, from the whole Jacobian.

    It has a column for each datum if those are few, and otherwise for each eigenvalue that the `tolerance` needs.
    """
    whole = WholeHessian.at(here, kind)
    if whole and whole.preconditioner_cost < _products_for_adjoint_rows(here.posterior):
        return whole.preconditioner_factor()
    factor = _jacobian_factor(here, kind, tolerance)
    if factor.width <= min(DENSE_DATA, 2 * factor.space.size):
        return factor
    spectrum = _spectrum_of(factor, here.posterior.prior, tolerance, None)
    spectrum.vectors.array *= np.sqrt(spectrum.values)
    return spectrum.vectors


def _spectrum_of(factor: Block, prior: Prior, tolerance: float, max_rank: int | None) -> Spectrum:
    """Return the spectrum of F F*, and overwrite F.

    The dense eigenproblem is cubic in the data. With many, Lanczos on the stored F goes first, which is linear in
    them, and gives way once it has spent as many operations as the dense one would.
    """
    data, spectrum = factor.width, None
    if data > DENSE_DATA:
        budget = data / 6 + data**2 / factor.space.size if data <= MAX_DATA else np.inf
        spectrum = krylov_spectrum(
            lambda loads: factor @ factor.pair(loads),
            prior.mass,
            partial(prior.white_noise, Stream.SPECTRUM.key()),
            tolerance,
            max_rank,
            lambda krylov, _: krylov.products < budget,
        )
    if spectrum is None:
        return factored_spectrum(factor, prior.mass, tolerance, max_rank, overwrite=True)
    trace = sum(factor[part].pair_columns(prior.mass(factor[part])).sum() for part in slices(data))
    return _with_trace(spectrum, trace, tolerance) if trace < STIFF else spectrum


def _with_trace(spectrum: Spectrum, trace: float, tolerance: float) -> Spectrum:
    """Return the spectrum with sums that have the exact trace of its tail, so that only its squares are estimated."""
    values = spectrum.values
    log_det, dimension = np.log1p(values).sum(), np.sum(values / (1 + values))
    half_squares = (spectrum.log_det - log_det) - (spectrum.effective_dimension - dimension)
    tail = max(float(trace - values.sum()), 0.0)
    return replace(
        spectrum,
        log_det=float(log_det + tail - half_squares),
        effective_dimension=float(dimension + tail - 2 * half_squares),
        log_det_error=spectrum.log_det_error * tolerance + tail * tolerance**2,
    )


def _jacobian_factor(
    here: Evaluation,
    kind: Curvature,
    tolerance: float,
    *,
    earlier: Block | None = None,
    report: Callable[[Block], None] = lambda _: None,
) -> Block:
    """Return F, with one column for each datum, where F F* is the whitened Gauss-Newton Hessian of the misfit.

    `report` is shown the columns so far, which a later call takes as `earlier`.
    """
    forward, solves = here.posterior.forward, _Solves(here.posterior, tolerance)
    order, factor = np.arange(forward.size), here.whitened.space.zeros(forward.size)
    if forward.groups.count > 1:  # so that each slice has rows of every group's sources
        order = np.argsort(order % -(-forward.size // forward.groups.count) // SLICE_WIDTH, kind="stable")
    done = 0 if earlier is None else earlier.width
    if earlier is not None:
        factor.array[:, :done] = earlier.array
    here.linearization.prepare_jacobian()
    for part in slices(forward.size - done, SLICE_WIDTH * forward.groups.count):
        columns = solves(
            partial(here.sensitivities, order[done:][part], kind), lambda norm: forward.size * norm**2
        )
        factor.array[:, done:][:, part] = columns.array
        report(factor[: done + part.stop])
    return factor


def misfit_spectrum(
    here: Evaluation,
    kind: Curvature,
    tolerance: float,
    max_rank: int | None = None,
    progress: Progress | None = None,
    checkpointer: Checkpointer | None = None,
    *,
    may_stop: bool = False,
) -> Spectrum:
    """Return the spectrum of the misfit's whitened Hessian, from the whole Jacobian or by block Lanczos.

    The first route costs one solve for each datum, or what the model states for its own rows, and the second two a
    source for each product. The number of products depends on the rank, which is not known beforehand. So with many
    data Lanczos goes first, and gives way once it has spent what the Jacobian would cost.

    Args:
        may_stop: Whether to give a part of the spectrum, with the trace that is `left_out`, once the memory is full.
    """
    posterior, prior, data = here.posterior, here.posterior.prior, here.posterior.forward.size
    report, log = (
        progress or Progress(posterior.comm, "", False),
        checkpointer or Checkpointer(None, "", posterior),
    )
    state, largest = log.resume() or {}, 0.0
    if state and prior.norm(state["whitened"] - here.whitened) > 0:
        state = {}  # the search has gone on since
    groups = posterior.forward.groups.count
    last: Krylov | None = None

    def keep(**now: Any) -> None:
        now |= {"whitened": here.whitened, "groups": groups}
        log.save_if_due(lambda: now, is_last="spectrum" in now)

    def proceed(krylov: Krylov, unresolved: float) -> bool:
        nonlocal largest, last
        largest, last = max(largest, unresolved), krylov
        text = f"{krylov.products} Hessian products, unresolved {unresolved:.1e}"
        report.update(decades(largest, unresolved, tolerance / 6), text)
        keep(krylov=krylov)
        return krylov.products < budget and krylov.basis.width < room

    def show(factor: Block) -> None:
        report.count(factor.width, data, "rows of the Jacobian")
        keep(factor=factor)

    if "spectrum" in state:
        return state["spectrum"]
    spectrum, whole = None, _whole_hessian(here, kind, tolerance)
    budget = (
        whole.spectrum_cost if whole else np.inf if kind == "full" else _products_for_adjoint_rows(posterior)
    )
    room = max(_most_lanczos_vectors(posterior), 2 * BLOCK_WIDTH) if may_stop else np.inf
    if "factor" not in state and budget > min(TYPICAL_PRODUCTS, prior.space.size):
        solves = _Solves(posterior, tolerance / 10)
        spectrum = krylov_spectrum(
            lambda loads: solves(partial(here.curvature, loads, kind), lambda norm: norm),
            prior.mass,
            partial(prior.white_noise, Stream.SPECTRUM.key()),
            tolerance,
            max_rank,
            proceed,
            state.get("krylov"),
        )
    if spectrum is None and last is not None and budget == np.inf:
        spectrum = spectrum_below(last, prior.mass, tolerance)
        spectrum = replace(
            spectrum, left_out=_trace_beyond(here, spectrum, last.basis[: last.done], tolerance)
        )
    elif spectrum is None and whole:
        spectrum = whole.spectrum(tolerance, max_rank, report)
    elif spectrum is None:
        earlier = state.get("factor") if state.get("groups") == groups else None
        factor = _jacobian_factor(here, kind, tolerance, earlier=earlier, report=show)
        spectrum = _spectrum_of(factor, prior, tolerance, max_rank)
    keep(spectrum=spectrum)
    return spectrum


def _probes_beyond(prior: Prior, basis: Block, numbers: range) -> Block:
    """Return white noise without its part along an orthonormal basis, on which an approximation misses nothing.

    The large eigenvalues there would swamp the estimate of what it does miss with rounding.
    """
    noise = prior.white_noise(Stream.SPECTRUM.key(), numbers)
    for _ in range(2):
        noise = noise - prior.mass(basis @ basis.pair(noise))
    return noise


def _trace_beyond(here: Evaluation, spectrum: Spectrum, basis: Block, tolerance: float) -> float:
    """Estimate the trace of the Gauss-Newton Hessian less the `spectrum`, which agree on the `basis`."""
    noise = _probes_beyond(here.posterior.prior, basis, range(2**20, 2**20 + 8))  # none that Lanczos has met
    known = spectrum.values @ spectrum.vectors.pair(noise) ** 2
    return max(float(np.mean(here.curvature(noise, "gauss_newton").pair_columns(noise) - known)), tolerance)


def spectrum_within(
    here: Evaluation, budget: int, tolerance: float, report: Progress, checkpointer: Checkpointer
) -> Spectrum:
    """Return the spectrum of a Gauss-Newton Hessian no larger than the true one, from so many products at most.

    It is Nystrom's approximation on a block Krylov space. The last products are with fresh noise, and first serve
    to estimate the trace of what the others missed.
    """
    posterior, prior = here.posterior, here.posterior.prior
    state, solves = checkpointer.resume() or {}, _Solves(posterior, tolerance / 10)
    if not state or prior.norm(state["whitened"] - here.whitened) > 0:
        empty = prior.space.zeros(0)
        state = {"whitened": here.whitened, "tests": prior.mass(empty), "images": empty, "basis": empty}
    probes, width = min(budget // 4, 8), min(budget // 4, 16)

    def extend(tests: Block) -> None:
        images = solves(partial(here.curvature, tests, "gauss_newton"), lambda norm: norm)
        state.update(tests=Block.join([state["tests"], tests]), images=Block.join([state["images"], images]))
        report.count(state["tests"].width, budget, "Hessian products")
        checkpointer.save_if_due(lambda: state, is_last=state["tests"].width > budget - probes)

    if not state["tests"].width:
        extend(prior.white_noise(Stream.SPECTRUM.key(), range(width)))
    while (left := budget - probes - state["tests"].width) > 0 and "first_probe" not in state:
        fresh = axes_beyond(state["images"][-width:], state["basis"], prior.mass, (tolerance / 6) ** 2, left)
        if not fresh.width:
            break
        state["basis"] = Block.join([state["basis"], fresh])
        extend(prior.mass(fresh))
    if "first_probe" not in state:
        state["first_probe"] = state["tests"].width
        extend(_probes_beyond(prior, state["basis"], range(width, width + probes)))
    tests, images, first = state["tests"], state["images"], state["first_probe"]
    if first > width and tests.pair_columns(images).max() > STIFF:
        # The first noise mixes all eigenvalues, so its images have lost the small ones to rounding.
        tests, images, first = tests[width:], images[width:], first - width
    known = nystrom_factor(tests[:first], images[:first], tolerance / 1000).pair(tests[first:])
    missed = float(np.mean(tests[first:].pair_columns(images[first:]) - np.sum(known**2, axis=0)))
    factor = nystrom_factor(tests, images, tolerance / 1000)
    spectrum = factored_spectrum(factor if factor.width else images, prior.mass, tolerance, None)
    return replace(spectrum, left_out=missed if missed > tolerance / 2 else 0.0)
