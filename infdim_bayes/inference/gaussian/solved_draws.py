"""Draws from a Laplace approximation whose spectrum is only partly known, and the variances that they give.

With H = B* B, the solution z of (I + H) z = xi + B* eta has the covariance (I + H)^-1, for white noises xi and eta
(Papandreou and Yuille 2010). The known part of H is no larger than H. So it is the preconditioner of that solve, and
gives a bound on its error.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace

import numpy as np
from mpi4py import MPI

from infdim_bayes.core.distributions.combinations import Combinations
from infdim_bayes.core.distributions.low_rank import LowRankGaussian
from infdim_bayes.core.distributions.marginals import marginal_variances
from infdim_bayes.core.posterior import Evaluation, Posterior
from infdim_bayes.errors import SolveError
from infdim_bayes.inference.optimize.whole_hessian.route import memory_of_a_rank
from infdim_bayes.linalg.blocks import Block, slices
from infdim_bayes.linalg.cg import block_conjugate_gradients
from infdim_bayes.linalg.eigen import factored_spectrum, nystrom_factor
from infdim_bayes.linalg.random import Key, Stream
from infdim_bayes.linalg.solvers.tolerance import full_precision
from infdim_bayes.runtime.checks import Array

SOLVE_ERROR = 0.02
"""A solve ends this near its solution, in posterior standard deviations along the worst direction. That leaves a bias
of at most twice as much in any variance."""
MAX_ITERATIONS = 5000
"""For one block of solves. It is a guard on time."""
MAX_BYTES = 2**28
"""The size of one block of solves on a rank, of which the iteration holds six. Wider blocks take fewer products."""
SINGLE_LIMIT = 1e3
"""Up to this sum of the eigenvalues that are not known, errors of 1e-6 in the products stay below `SOLVE_ERROR`."""
KEY = Stream.VARIANCES.key().at(1)
"""That of the draws from which variances are estimated."""
DATA_STREAM = 2**31
"""The child of a key that gives eta. Priors take xi from those with low numbers."""

type Watcher = Callable[[Block, float], None]
"""It is shown a block of solutions and the bound on their error, before each product with that block."""


def point_for_solves(posterior: Posterior, whitened: Block, left_out: float) -> Evaluation:
    """Return the open evaluation, in a precision whose errors the eigenvalues that are `left_out` do not magnify."""
    with full_precision() if left_out > SINGLE_LIMIT else nullcontext():
        return posterior.at(whitened)


def width_of_solves(here: Evaluation) -> int:
    """Return how many draws are solved for together."""
    return int(np.clip(MAX_BYTES // max(here.whitened.nbytes, 8 * len(here.prediction)), 8, 64))


def solve(
    here: Evaluation, known: LowRankGaussian, loads: Block, data: Array, start: Block, watch: Watcher
) -> Block:
    """Return the solutions z of (I + H) z = `loads` + B* `data`, each within `SOLVE_ERROR` in the mean square.

    The iteration's own residuals drift from the true ones, so it starts again until those are small too.

    Raises:
        SolveError: If `MAX_ITERATIONS` do not suffice.
    """
    prior, solutions, iterations = here.posterior.prior, start, 0
    limit = SOLVE_ERROR * np.sqrt(loads.width)
    room = max(memory_of_a_rank(here.posterior) / here.whitened.nbytes - known.vectors.width, 0) / 4

    def count(change: Block, error: float) -> None:
        nonlocal iterations
        if (iterations := iterations + 1) > MAX_ITERATIONS:
            raise SolveError(
                f"the variances were not found: after {MAX_ITERATIONS} iterations, a draw may still be "
                f"{error / np.sqrt(loads.width):.2g} standard deviations off. Give a larger budget, or a coarser mesh "
                "for the parameter, on which the whole Hessian fits"
            )
        watch(solutions + change, error / np.sqrt(loads.width))

    while True:
        misfits = data - here.in_noise_units(here.linearization.jacobian(prior.shift(solutions)))
        residuals = loads - solutions + here.factor_times(misfits)
        before = iterations
        solutions += block_conjugate_gradients(
            lambda block: block + here.curvature(prior.mass(block), "gauss_newton"),
            residuals,
            lambda block: known.power(block, -1.0),
            prior.mass,
            limit,
            room,
            count,
        )
        if iterations == before:
            return solutions


def solved_draws(
    here: Evaluation,
    known: LowRankGaussian,
    key: Key,
    numbers: range,
    start: Block | None = None,
    watch: Watcher = lambda *_: None,
) -> Block:
    """Return the whitened draws with these numbers, less their mean."""
    prior, labels = known.prior, np.arange(len(here.prediction), dtype=np.uint64)
    noise = prior.whiten(prior.fluctuations(key, numbers))
    data = np.column_stack([key.at(DATA_STREAM).at(number).normal(labels) for number in numbers])
    return solve(here, known, noise, data, start or prior.space.zeros(len(numbers)), watch)


def sharpened(here: Evaluation, known: LowRankGaussian, gradients: Block) -> LowRankGaussian:
    """Return a Gaussian that has the true covariance of these whitened functionals with everything.

    Its Hessian is the known one plus Nystrom's approximation of the rest, on the solutions for those functionals.
    """
    mass, width = known.prior.mass, width_of_solves(here)
    for part in slices(gradients.width, width):
        loads = gradients[part]
        # The solves' error is absolute, so it is measured against a bound from below on each standard deviation.
        squares = loads.pair_columns(mass(loads))
        curvatures = squares + here.curvature(mass(loads), "gauss_newton").pair_columns(mass(loads))
        loads *= np.sqrt(curvatures) / np.where(squares > 0, squares, 1.0)
        nothing = np.zeros((len(here.prediction), loads.width))
        solutions = solve(here, known, loads, nothing, known.prior.space.zeros(loads.width), lambda *_: None)
        rest = here.curvature(mass(solutions), "gauss_newton") + solutions - known.power(solutions, 1.0)
        factor = Block.join(
            [known.vectors * np.sqrt(known.values), nystrom_factor(mass(solutions), rest, 1e-8)]
        )
        spectrum = factored_spectrum(factor, mass, 1e-3, None)
        known = replace(known, values=spectrum.values, vectors=spectrum.vectors)
    return known


@dataclass(frozen=True)
class SolvedDraws:
    """The `whitened` draws of `KEY`, less their mean, for the approximation of which a part is `known`."""

    known: LowRankGaussian
    whitened: Block

    def marginal_variances(self, combinations: Combinations | None = None) -> tuple[Array, float]:
        """Return this rank's variances, and the largest relative error that is expected of any. Collective.

        They are mean squares of the draws, with a control variate: the same noise xi, damped by the known part alone.
        Its coefficient for each draw comes from the others, so it adds no bias. The error is the standard error,
        combined with the bound on what the solves leave.
        """
        known, count = self.known, self.whitened.width
        prior, read = known.prior, combinations or (lambda block: block.array)
        draws = read(prior.shift(self.whitened))
        variances, correlations = np.mean(draws**2, axis=1), np.zeros(len(draws))
        if not prior.variance_error:
            squared = replace(known, values=(1 + known.values) ** 2 - 1)
            exact = marginal_variances(squared, combinations)[0][:, None]
            controls = read(prior.root(known.power(prior.white_noise(KEY, range(count)), -1.0)))
            products, squares = draws * controls, controls**2
            slopes = _ratio(*(each.sum(axis=1, keepdims=True) - each for each in (products, squares)))
            controlled = variances - np.mean(slopes**2 * (squares - exact), axis=1)
            variances = np.where(controlled > 0, controlled, variances)
            correlations = _ratio(products.sum(axis=1) ** 2, squares.sum(axis=1) * np.sum(draws**2, axis=1))
        comm = combinations.comm if combinations else prior.space.comm
        least = comm.allreduce(correlations[variances > 0].min(initial=1.0), MPI.MIN)
        return variances, float(np.hypot(np.sqrt(max(2 * (1 - least**2), 0.0) / count), 2 * SOLVE_ERROR))


def _ratio(numerators: Array, denominators: Array) -> Array:
    return np.divide(numerators, denominators, out=np.zeros_like(numerators), where=denominators > 0)
