"""Fitting a transport map to one mode: which directions to bend, and which noise gives the most even weights.

Nothing here bears on whether the weights are exact. It bears on their spread, and on the cost of a draw.
"""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from infdim_bayes.core.distributions.low_rank import LowRankGaussian
from infdim_bayes.core.posterior import Evaluation, Posterior, WeightedMisfit
from infdim_bayes.errors import SolveError
from infdim_bayes.inference.optimize.hessian_spectrum import misfit_spectrum, spectrum_fits
from infdim_bayes.inference.records import Witness
from infdim_bayes.inference.sampling.ensemble import MAX_MISFIT
from infdim_bayes.inference.transport.maps import TransportMap, stabilized, stabilized_hessian
from infdim_bayes.linalg.blocks import Block, Operator, slices
from infdim_bayes.linalg.eigen import axes_beyond, shared_eigh
from infdim_bayes.linalg.random import Key
from infdim_bayes.runtime.checks import Array

TOLERANCE = 0.01
"""That of the spectrum from which a map is made. It is the default of `laplace`, whose eigenpairs can then serve."""
PILOT_DRAWS = 16
"""The draws that measure the nonlinearity, and those that test the noise. Their number was chosen by judgement."""
LINEAR = 1e-4
"""A model counts as linear if the mean squares of the residuals of F at Gaussian draws sum to less."""
TANGENTS_IN_A_DRAW = 300
"""A draw's forward solves take as long as so many tangents: 360 on the aquifer, and 250 on darcy2d."""
MAX_LEFT_OUT = 0.3
"""The most nats that straight directions may add to the gap, however dear the determinant. On an image with 2500
readings this leaves half of the draws effective. With 0.7 they cost a third, but only a fifth were effective."""
CURVATURE_PRODUCTS = 256
"""The most Hessian products for the precision of the noise, or an eighth of them where they are dear."""
NEGLIGIBLE_CURVATURE = 0.005
"""A smaller eigenvalue of the log weight's Hessian adds under 2e-5 to its variance, and is dropped."""
MAX_FORESEEN, MAX_FORESEEN_NUMBERS = 2048, 2**26
"""The most gradients of the Jacobian's entries that are held, and the most numbers in them: 512 MB."""
LEAST_PRECISION = 0.25
"""The noise is at most twice as wide as white noise, since a flat minimum has no quadratic model."""


class Fit(NamedTuple):
    """A map, with the number of the pilot draws' solves.

    Attributes:
        whole: The map at the same mode that bends all eigenvectors.
        witness: The solve at its centre, if there is one.
    """

    map: TransportMap
    whole: TransportMap
    solves: int
    witness: Witness | None


def fitted_map(posterior: Posterior, rough: LowRankGaussian, key: Key) -> Fit:
    """Return the map around the mean of a mode's Gaussian. Without derivatives there, that Gaussian serves unbent."""
    with suppress(SolveError), posterior.at(rough.mean) as here:
        bent = whole = _map_at(here, TOLERANCE, rough)
        squares = _residual_squares(bent, key.at(0))
        if squares.sum() < LINEAR:  # with all eigenpairs, the weights are then equal
            space = posterior.prior.space
            all_fit = spectrum_fits(space, min(posterior.forward.size, space.size))
            bent = _leading(_map_at(here, 1e-10) if all_fit else bent, 0)
        else:
            bent = _leading(bent, _best_rank(bent.gaussian.values, squares))
        bent, solves = _with_even_weights(bent, here, key.at(1))
        bent = replace(bent, foreseen=_foreseen_columns(bent))
        bent.prepare()
        witness = Witness(here.parameter, here.prediction, here.misfit / posterior.weight)
        return Fit(bent, whole, 1 + PILOT_DRAWS + solves, witness)
    unbent = TransportMap.unbent(posterior, rough)
    return Fit(unbent, unbent, 1, None)


def _changes(here: Evaluation, vectors: Block) -> Array:
    """Return the changes of the data along whitened vectors."""
    changes = np.empty((len(here.prediction), vectors.width))
    for part in slices(vectors.width):
        changes[:, part] = here.linearization.jacobian(here.posterior.prior.shift(vectors[part]))
    return changes


def _eigenpairs(
    here: Evaluation, tolerance: float, known: LowRankGaussian | None
) -> tuple[Array, Block, Array]:
    """Return the Gauss-Newton eigenpairs, and the changes of the data along their vectors.

    Those that are `known` serve if they reach down to the tolerance, and if those changes bear them out.
    """
    most = min(here.posterior.forward.size, here.whitened.space.size)
    if known and len(known.values) and known.values[-1] > 0:
        count = int(np.sum(known.values > tolerance / 2))
        if count and (len(known.values) == most or known.values[-1] < tolerance):
            values, vectors = known.values[:count], known.vectors[:count]
            changes, scales = _changes(here, vectors), np.sqrt(1 + values)
            columns = here.in_noise_units(changes) / scales
            if np.abs(columns.T @ columns - np.diag(values / scales**2)).max() < tolerance / 10:
                return values, vectors, changes
    spectrum = misfit_spectrum(here, "gauss_newton", tolerance)
    return spectrum.values, spectrum.vectors, _changes(here, spectrum.vectors)


def _map_at(here: Evaluation, tolerance: float, known: LowRankGaussian | None = None) -> TransportMap:
    """Return the map that bends all eigenvectors. One more Gauss-Newton step makes a linear model's mean exact."""
    posterior, prior = here.posterior, here.posterior.prior
    values, vectors, changes = _eigenpairs(here, tolerance, known)
    gaussian = LowRankGaussian(prior, here.whitened, values, vectors)
    is_near_minimum = not posterior.penalty and prior.norm(gaussian.power(here.gradient, -0.5)) < 1
    step = gaussian.power(here.gradient, -1.0) * -float(is_near_minimum)
    gaussian = replace(gaussian, mean=here.whitened + step)
    if not len(values):
        return TransportMap.unbent(posterior, gaussian)
    fisher = posterior.likelihood.at(here.prediction).fisher
    is_stabilized = posterior.likelihood.stabilized(here.prediction) is not None
    tests = posterior.weight * (fisher.root_transpose(changes) if is_stabilized else fisher(changes))
    features, slopes, _ = stabilized(posterior.likelihood, here.prediction)
    offset = tests.T @ (features + slopes * here.linearization.jacobian(prior.shift(step))[:, 0])
    scales = np.sqrt(1 + values)
    accuracy = 1e-5 / (scales[0] + np.linalg.norm(tests.T @ (slopes * here.prediction) / scales))
    return TransportMap(posterior, gaussian, LowRankGaussian.of_prior(prior), tests, offset, float(accuracy))


def _leading(bent: TransportMap, rank: int) -> TransportMap:
    """Return the map that bends only so many directions."""
    if not rank:
        return TransportMap.unbent(bent.posterior, bent.gaussian)
    return replace(bent, tests=bent.tests[:, :rank].copy(), offset=bent.offset[:rank])


def _residual_squares(bent: TransportMap, key: Key) -> Array:
    """Return for each direction the mean square of the residual of F at draws of the Gaussian.

    That is about what the gap gains if the direction is not bent.
    """
    posterior, prior = bent.posterior, bent.posterior.prior
    if not bent.rank:
        return np.zeros(0)

    def features_of(parameters: Block) -> Array:
        features = np.full((posterior.forward.size, parameters.width), np.nan)
        for column, point in enumerate(posterior.forward.at_each(parameters)):
            if not isinstance(point, SolveError):
                with suppress(SolveError), WeightedMisfit(posterior, point, False, MAX_MISFIT):
                    features[:, column] = stabilized(posterior.likelihood, point.value)[0]
        return features

    white = prior.white_noise(key, range(PILOT_DRAWS))
    parameters = prior.center + prior.root(bent.gaussian.unstandardize(white))
    features, targets = posterior.forward.groups.share(features_of, parameters), bent.axes.pair(white)
    residuals = bent.equations(targets / bent.scales[:, None], features) - targets
    residuals = residuals[:, np.isfinite(residuals).all(axis=0)]
    return np.mean(residuals**2, axis=1) if residuals.size else np.ones(bent.rank)


def _are_gaps(eigenvalues: Array) -> np.ndarray:
    """Return after which eigenvalues the spectrum may be cut. Equal ones have arbitrary eigenvectors."""
    return np.append(eigenvalues[1:] < (1 - 1e-4) * eigenvalues[:-1], True)


def _best_rank(eigenvalues: Array, squares: Array) -> int:
    """Return the number of leading directions to bend that gives the most effective draws in a given time."""
    ranks = np.arange(1, len(squares) + 1)
    left_out = np.append(np.cumsum(squares[::-1])[::-1][1:], 0.0)
    is_allowed = _are_gaps(eigenvalues) & (left_out <= MAX_LEFT_OUT)
    return int(ranks[is_allowed][np.argmin((left_out + np.log(TANGENTS_IN_A_DRAW + ranks))[is_allowed])])


def _foreseen_columns(bent: TransportMap) -> int:
    """Return for how many columns of the Jacobian a first-order guess repays its Hessian products.

    It saves one forward solve in three on darcy2d. That counts only where tangents are far cheaper than those, which
    they are not if a model's sweeps gain from blocks, or if its Hessian is dear.
    """
    costs, size = bent.posterior.forward.costs, bent.posterior.prior.space.size
    if not (bent.rank and costs.has_cheap_hessian and costs.block_speedup == 1):
        return 0
    most = min(MAX_FORESEEN, MAX_FORESEEN_NUMBERS // size) // bent.rank
    return int(max(np.flatnonzero(_are_gaps(bent.gaussian.values)[: min(bent.rank, most)]) + 1, default=0))


def _with_even_weights(bent: TransportMap, here: Evaluation, key: Key) -> tuple[TransportMap, int]:
    """Return the map with noise that takes up the log weight's Taylor terms, and the solves that tested those.

    The linear term is that of the log determinant, and the quadratic one is the part of the misfit's Hessian that
    Gauss-Newton leaves out. The noise stays white unless they explain some of the spread of a pilot's weights.
    """
    prior, groups = here.posterior.prior, here.posterior.forward.groups
    try:
        noise = _taylor_noise(bent, here, key.at(0))
    except SolveError:
        return bent, 0
    # So little could not help, and a linear model's weights are to stay equal.
    if not 1e-3 < noise.kl < np.inf:
        return bent, 0

    def log_weights_and_solves(white: Block) -> Array:
        images = bent.push(white)
        return np.array([-images.misfits - images.log_densities, images.solves])

    white = prior.white_noise(key.at(1), range(PILOT_DRAWS))
    log_weights, solves = groups.share(log_weights_and_solves, white)
    both = np.array([log_weights, log_weights - noise.log_density(white)])[:, np.isfinite(log_weights)]
    if both.size:
        # Far below the median all weights are as good as zero, so the deviations are those of bounded functions.
        before, after = np.abs(np.tanh((both - np.median(both, axis=1, keepdims=True)) / 2)).sum(axis=1)
        bent = replace(bent, noise=noise) if after < 1.1 * before else bent
    return bent, int(solves.sum())


def _taylor_noise(bent: TransportMap, here: Evaluation, key: Key) -> LowRankGaussian:
    """Return the Gaussian of xi whose log density against white noise has those two Taylor terms."""
    posterior, prior, gaussian = here.posterior, here.posterior.prior, bent.gaussian
    slopes = stabilized(posterior.likelihood, here.prediction)[1]
    second_derivative = partial(stabilized_hessian, posterior.likelihood, here.linearization)
    gradient = prior.space.zeros(dual=True)
    for index, weights in enumerate((bent.tests / bent.scales**2).T):
        gradient = gradient + second_derivative(weights)(bent.directions[index])
    linear = -gaussian.power(prior.root_transpose(gradient), -0.5)

    in_data = posterior.weight * posterior.likelihood.at(here.prediction).gradient
    left_out = second_derivative(np.divide(in_data, slopes, out=np.zeros_like(slopes), where=slopes > 0))

    def quadratic(duals: Block) -> Block:
        return gaussian.power(prior.root_transpose(left_out(prior.root(gaussian.power(duals, -0.5)))), -0.5)

    products = CURVATURE_PRODUCTS if posterior.forward.costs.has_cheap_hessian else CURVATURE_PRODUCTS // 8
    values, vectors = _ritz_pairs(quadratic, prior.mass, prior.white_noise(key, range(16)), products)
    # A precision that holds at the mode only would cut off the tails, so one above 2 counts by half.
    values = np.clip(values, LEAST_PRECISION - 1, np.maximum((values + 1) / 2, 1.0))
    noise = LowRankGaussian(prior, linear, values, vectors)
    return replace(noise, mean=noise.power(linear, -1.0))


def _ritz_pairs(apply: Operator, mass: Operator, start: Block, products: int) -> tuple[Array, Block]:
    """Return the Ritz pairs that matter of a symmetric operator, on a block Krylov space of so many vectors at most."""
    basis = images = start.space.zeros(0)
    latest = apply(start)
    while basis.width < products and latest.is_finite():
        fresh = axes_beyond(latest, basis, mass, NEGLIGIBLE_CURVATURE**2)
        if not fresh.width:
            break
        latest = apply(mass(fresh))
        basis, images = Block.join([basis, fresh]), Block.join([images, latest])
    if not (basis.width and images.is_finite()):
        return np.empty(0), basis[:0]
    projected = images.pair(mass(basis))
    values, rotation = shared_eigh(start.space.comm, (projected + projected.T) / 2)
    kept = np.abs(values) > NEGLIGIBLE_CURVATURE
    return values[kept], basis @ rotation[:, kept]
