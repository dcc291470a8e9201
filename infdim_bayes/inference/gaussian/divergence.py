"""The Kullback-Leibler divergence and the entropy, of Gaussians and of discrete distributions."""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import entr, rel_entr

from infdim_bayes.core.distributions.combinations import Combinations
from infdim_bayes.core.distributions.gaussian import GaussianMeasure
from infdim_bayes.core.distributions.low_rank import Approximation, LowRankGaussian
from infdim_bayes.core.distributions.marginals import marginal_variances
from infdim_bayes.core.distributions.prior import Prior
from infdim_bayes.core.distributions.transforms import NODES, WEIGHTS
from infdim_bayes.errors import InputError
from infdim_bayes.inference.gaussian.discrete import probabilities
from infdim_bayes.linalg.blocks import Block
from infdim_bayes.linalg.eigen import factored_spectrum, shared_eigh
from infdim_bayes.linalg.random import Stream
from infdim_bayes.linalg.spaces import ArraySpace
from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.collectives import all_ranks, global_numbers

MAX_UNKNOWNS = 4096
"""The limit for two Gaussians whose covariances differ in all directions. A dense matrix then takes 128 MB."""


def kl_divergence(first: GaussianMeasure | ArrayLike, second: GaussianMeasure | ArrayLike) -> float:
    """Return the Kullback-Leibler divergence KL(first || second), of two Gaussians or two discrete distributions.

    Args:
        first: A prior or an approximation; or a list of probabilities, up to a factor.
        second: Another of the same kind.

    Returns:
        The divergence in nats. It is infinite where `first` has mass that `second` rules out.

    Raises:
        InputError: If the two are not distributions of the same parameter, or have different priors and more than
            4096 unknowns.
    """
    if not any(isinstance(each, GaussianMeasure) for each in (first, second)):
        p, q = probabilities("first", first), probabilities("second", second)
        if p.shape != q.shape:
            raise InputError(f"the two distributions have the shapes {p.shape} and {q.shape}")
        return float(rel_entr(p, q).sum())
    other = gaussian_of(second, "second")
    try:
        own, mean, has_same_covariance = _compare(other.prior, first, "first")
        if has_same_covariance:
            return replace(own, prior=other.prior, mean=mean).divergence_from(other)
        factor = _dense_factor(other.prior, own, "first")
    except _Singular:
        return np.inf
    mass, rank = other.prior.mass, other.prior.support_dimension
    if rank == factor.width:
        identity = _identity(other.prior)
        log_det_mass = np.linalg.slogdet(identity.pair(mass(identity)))[1]
        log_det = np.linalg.slogdet(identity.pair(mass(factor)))[1] * 2 - log_det_mass
    else:
        log_det = np.log(np.linalg.eigvalsh(factor.pair(mass(factor)))[-rank:]).sum()
    standardized = other.power(factor, 0.5)
    squares = standardized.pair_columns(mass(standardized)).sum() + other.distance(mean) ** 2
    return max(float(squares - rank - log_det - np.log1p(other.values).sum()) / 2, 0.0)


def entropy(distribution: GaussianMeasure | ArrayLike) -> float:
    """Return Shannon's entropy of a discrete distribution, or the differential entropy of a Gaussian on arrays.

    Args:
        distribution: A list of probabilities, up to a factor; or a prior or an approximation of arrays.

    Returns:
        The entropy in nats. It is minus infinity for a singular covariance.

    Raises:
        InputError: If the parameter has a field, whose entropy grows without bound as the mesh is refined.
    """
    if not isinstance(distribution, GaussianMeasure):
        return float(entr(probabilities("distribution", distribution)).sum())
    gaussian, space = gaussian_of(distribution, "distribution"), distribution.space
    parts = space.parts.values()
    if not all(isinstance(part, ArraySpace) for part in parts):
        raise InputError(
            "a field has no entropy: a function space has no uniform measure, and the value on a mesh grows "
            "without bound as that is refined. kl_divergence(distribution, prior) takes its place"
        )
    root, std = _dense_root(LowRankGaussian.of_prior(gaussian.prior)).array, np.sqrt(gaussian.prior.variances)
    singular = np.linalg.svd(root / std[:, None], compute_uv=False)
    if gaussian.prior.support_dimension < space.size:
        return -np.inf
    value = np.sum(np.log(singular * std * np.sqrt(2 * np.pi * np.e))) - np.log1p(gaussian.values).sum() / 2
    if distribution.transform:
        nodes = distribution.center.array + np.sqrt(distribution.variances)[:, None] * NODES
        derivatives = np.maximum(distribution.transform.derivatives(nodes)[0], np.finfo(float).tiny)
        value += np.sum(np.log(derivatives) @ WEIGHTS) / WEIGHTS.sum()
    return float(value)


class _Singular(InputError):
    """One Gaussian has no density against the other."""


def gaussian_of(given: object, name: str) -> LowRankGaussian:
    """Return a prior or an approximation in the whitened coordinates of its own prior. Errors call it `name`."""
    if isinstance(given, Approximation):
        return given.gaussian
    if not isinstance(given, Prior):
        raise InputError(f"{name} must be a Gaussian approximation or a prior, not a {type(given).__name__}")
    given.require_gaussian(
        f"it cannot be passed as {name} here",
        "Pass a Gaussian, such as its base or the result of variational. predict also takes sample(prior, ...)",
    )
    return LowRankGaussian.of_prior(given)


def variances_of(given: object, combinations: Combinations) -> Array:
    """Return this rank's variances of combinations of a prior's or an approximation's Gaussian coordinate."""
    if isinstance(given, Approximation):
        return given.marginal_variances(combinations)[0]
    return marginal_variances(gaussian_of(given, "the result"), combinations)[0]


def relative_to(prior: Prior, given: object, name: str) -> LowRankGaussian:
    """Return a prior or an approximation in the whitened coordinates of `prior`. Errors call it `name`."""
    own, mean, has_same_covariance = _compare(prior, given, name)
    if has_same_covariance:
        return replace(own, prior=prior, mean=mean)
    spectrum = factored_spectrum(_dense_factor(prior, own, name), prior.mass, 1e-28, None)
    rank = prior.support_dimension
    if len(spectrum.values) < rank or spectrum.values[0] > 1e12:
        raise InputError(f"{name} is over a million times wider than the prior, or 1e14 times narrower")
    kept = np.arange(rank)[::-1]
    return LowRankGaussian(prior, mean, 1 / spectrum.values[kept] - 1, spectrum.vectors[kept])


def _compare(prior: Prior, given: object, name: str) -> tuple[LowRankGaussian, Block, bool]:
    """Compare a Gaussian's own prior with `prior`.

    Returns:
        The Gaussian in its own prior's coordinates, its mean in those of `prior`, and whether the two priors have the
        same covariance.
    """
    own = gaussian_of(given, name)
    if own.prior == prior:
        return own, own.mean, True
    if own.prior.space != prior.space:
        raise InputError(
            f"{name} is on {own.prior.space}, and cannot be compared with a Gaussian on {prior.space}"
        )
    probes = prior.white_noise(Stream.DIVERGENCE.key(), range(4))
    shifts = prior.root(probes)
    values = [each.physical(prior.center + shifts) for each in (prior, own.prior)]
    if not _agree(values[0], values[1]):
        raise InputError(
            f"{name} has another transform, so the two are not distributions of the same parameter. "
            "If it is an untransformed() one, pass the result that it came from"
        )
    offset = (own.prior.center - prior.center) + own.prior.shift(own.mean)
    mean = prior.whiten(offset)
    _require_within(prior, offset, mean, f"{name} has its mean where the prior has no mass")
    is_alike = _agree(own.prior.root(probes), shifts) and _agree(own.prior.shift(shifts), prior.shift(shifts))
    return own, mean, is_alike


def _agree(first: Block, second: Block, rtol: float = 1e-9, scale: Array | float = 0.0) -> bool:
    """Return whether two blocks agree in every row, relative to that row's largest entry or to `scale`."""
    sizes = np.maximum(np.abs(second.array).max(axis=1, keepdims=True), scale)
    return all_ranks(first.space.comm, np.all(np.abs(first.array - second.array) <= rtol * sizes))


def _require_within(prior: Prior, shifts: Block, whitened: Block, message: str) -> None:
    """Raise `_Singular` if the shifts, of which `whitened` are the least-squares fits, leave the prior's support."""
    if prior.support_dimension < prior.space.size and not _agree(
        prior.shift(whitened), shifts, 1e-5, np.sqrt(prior.variances)[:, None]
    ):
        raise _Singular(message)


def _dense_factor(prior: Prior, own: LowRankGaussian, name: str) -> Block:
    """Return F, where F F* is the covariance of `own` in the whitened coordinates of `prior`."""
    if prior.space.size > MAX_UNKNOWNS:
        raise InputError(
            f"{name} rests on a prior with another covariance. That takes dense matrices, for at most "
            f"{MAX_UNKNOWNS} unknowns and not {prior.space.size}; the divergence of such fields mostly grows "
            "without bound as the mesh is refined"
        )
    if own.prior.support_dimension < prior.support_dimension:
        raise _Singular(f"{name} does not vary in a direction in which the prior does")
    root = _dense_root(own)
    factor = prior.whiten(root)
    _require_within(prior, root, factor, f"{name} varies in a direction in which the prior does not")
    return factor


def _identity(prior: Prior) -> Block:
    """Return the identity matrix of the prior's space, as a block."""
    space = prior.space
    identity = space.zeros(space.size)
    identity.array[np.arange(space.local_size), global_numbers(space.comm, space.local_size)] = 1.0
    return identity


def _dense_root(gaussian: LowRankGaussian) -> Block:
    """Return R, where R R' is the covariance of x."""
    prior = gaussian.prior
    identity = _identity(prior)
    loads = prior.mass(identity)
    masses, axes = shared_eigh(prior.space.comm, identity.pair(loads))
    return prior.root(gaussian.power(loads @ (axes / np.sqrt(masses) @ axes.T), -0.5))
