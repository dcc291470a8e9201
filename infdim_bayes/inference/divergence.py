"""The Kullback-Leibler divergence and the entropy, of Gaussians and of discrete distributions."""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import entr, rel_entr

from ..core.gaussian import GaussianMeasure, Prior
from ..core.low_rank import Approximation, LowRank
from ..core.transforms import NODES, WEIGHTS
from ..errors import InputError
from ..linalg.blocks import Block
from ..linalg.random import Key
from ..linalg.spaces import ArraySpace, ProductSpace
from ..linalg.spectrum import factored_spectrum, shared_eigh
from ..parallel import global_numbers
from .discrete import probabilities

MOST_UNKNOWNS = 4096
"""For two Gaussians whose covariances differ in all directions."""


def kl_divergence(first: Any, second: Any) -> float:
    """KL(first || second) in nats, for two Gaussians (priors and approximations) or two lists of probabilities.

    It is infinite where `first` has mass that `second` rules out.
    """
    if not any(isinstance(each, GaussianMeasure) for each in (first, second)):
        p, q = probabilities("first", first), probabilities("second", second)
        if p.shape != q.shape:
            raise InputError(f"the two distributions have the shapes {p.shape} and {q.shape}")
        return float(rel_entr(p, q).sum())
    other = _own_form(second, "second")
    try:
        return relative_to(other.prior, first, "first").divergence_from(other)
    except _Singular:
        return np.inf


def entropy(distribution: Any) -> float:
    """In nats: Shannon's for a list of probabilities, and the differential one for a Gaussian on arrays."""
    if not isinstance(distribution, GaussianMeasure):
        return float(entr(probabilities("distribution", distribution)).sum())
    gaussian, space = _own_form(distribution, "distribution"), distribution.space
    parts = space.parts.values() if isinstance(space, ProductSpace) else [space]
    if not all(isinstance(part, ArraySpace) for part in parts):
        raise InputError(
            "a field has no entropy: a function space has no uniform measure, and the value on a mesh grows "
            "without bound as that is refined. kl_divergence(distribution, prior) takes its place"
        )
    root, std = _dense_root(gaussian.prior).array, np.sqrt(gaussian.prior.variances)
    singular = np.linalg.svd(root / std[:, None], compute_uv=False)
    if singular[-1] < 1e-7 * singular[0]:
        return -np.inf
    value = np.sum(np.log(singular * std * np.sqrt(2 * np.pi * np.e))) - np.log1p(gaussian.values).sum() / 2
    if distribution.transform:
        nodes = distribution.center.array + np.sqrt(distribution.variances)[:, None] * NODES
        slopes = np.maximum(distribution.transform.derivatives(nodes)[0], np.finfo(float).tiny)
        value += np.sum(np.log(slopes) @ WEIGHTS) / WEIGHTS.sum()
    return float(value)


class _Singular(InputError):
    """One Gaussian has no density against the other."""


def _own_form(given: Any, name: str) -> LowRank:
    if isinstance(given, Approximation):
        return given.gaussian
    if not isinstance(given, Prior):
        raise InputError(f"{name} must be a Gaussian approximation or a prior, not a {type(given).__name__}")
    return LowRank.of_prior(given)


def relative_to(prior: Prior, given: Any, name: str) -> LowRank:
    """A Gaussian in the whitened coordinates of `prior`. Errors call it `name`."""
    own = _own_form(given, name)
    if own.prior == prior:
        return own
    if own.prior.space != prior.space:
        raise InputError(
            f"{name} is on {own.prior.space}, and cannot be compared with a Gaussian on {prior.space}"
        )
    comm, probes = prior.space.comm, prior.white_noise(Key(0, (3,)), range(4))
    shifts = prior.root(probes)

    def agree(first: Block, second: Block, scale: Any) -> bool:
        return comm.allreduce(bool(np.all(np.abs(first.array - second.array) <= 1e-9 * scale))) == comm.size

    size = np.abs(shifts.array).max(axis=1, keepdims=True)
    values = [each.physical(prior.center + shifts) for each in (prior, own.prior)]
    if not agree(values[0], values[1], np.abs(values[0].array)):
        raise InputError(f"{name} has another transform, so the two are not Gaussian in the same coordinate")
    mean = prior.whiten(given.center)
    if not agree(prior.center + prior.shift(mean), given.center, 1e3 * (size + np.abs(given.center.array))):
        raise _Singular(f"{name} has its mean where the prior has no mass")
    if agree(
        own.prior.shift(shifts), prior.shift(shifts), np.abs(prior.shift(shifts).array).max(initial=0)
    ) and agree(own.prior.root(probes), shifts, size):
        return replace(own, prior=prior, mean=mean)
    return _dense_form(prior, own, mean, name)


def _dense_form(prior: Prior, own: LowRank, mean: Block, name: str) -> LowRank:
    if prior.space.size > MOST_UNKNOWNS:
        raise InputError(
            f"{name} rests on a prior with another covariance. That takes dense matrices, for at most "
            f"{MOST_UNKNOWNS} unknowns and not {prior.space.size}; the divergence of such fields mostly grows "
            "without bound as the mesh is refined"
        )
    root = _dense_root(own.prior, own)
    factor = prior.whiten(prior.center + root)
    missed = np.abs(prior.shift(factor).array - root.array).max(axis=1, initial=0.0)
    if prior.space.comm.allreduce(int(np.sum(missed > 1e-5 * np.sqrt(own.prior.variances)))):
        raise _Singular(f"{name} varies in a direction in which the prior does not")
    whole = prior.whiten(prior.center + _dense_root(prior))
    spectrum = factored_spectrum(factor, prior.mass, 1e-28, None)
    kept = np.arange(round(whole.pair_columns(prior.mass(whole)).sum()))  # the prior's rank
    if len(spectrum.values) < len(kept) or spectrum.values[kept[-1]] < 1e-14 * spectrum.values[0]:
        raise _Singular(f"{name} does not vary in a direction in which the prior does")
    return LowRank(prior, mean, 1 / spectrum.values[kept[::-1]] - 1, spectrum.vectors[kept[::-1]])


def _dense_root(prior: Prior, gaussian: LowRank | None = None) -> Block:
    """R, where R R' is the covariance of x under `gaussian`, or else under the prior."""
    space = prior.space
    units = space.zeros(space.size)
    units.array[np.arange(space.local_size), global_numbers(space.comm, space.local_size)] = 1.0
    loads = prior.mass(units)
    masses, axes = shared_eigh(space.comm, units.pair(loads))
    noise = loads @ (axes / np.sqrt(masses) @ axes.T)
    return prior.root(gaussian.power(noise, -0.5) if gaussian else noise)
