"""The mean, the standard deviation and the interval of a field between its nodes.

A field's value at a point is a combination of the nodal values in its cell. Its mean is the same combination of
theirs. Its spread is not: that depends on their correlations, and at a precise datum it is far below theirs.
"""

from collections.abc import Mapping

import numpy as np
import scipy.sparse
from scipy.special import ndtri

from infdim_bayes.core.distributions.base import Distribution, Empirical
from infdim_bayes.core.distributions.combinations import Combinations, selection
from infdim_bayes.core.distributions.composite_priors import JointPrior
from infdim_bayes.core.distributions.gaussian import GaussianMeasure
from infdim_bayes.core.distributions.prior import Prior
from infdim_bayes.core.distributions.transforms import Transform
from infdim_bayes.errors import InputError
from infdim_bayes.inference.gaussian.divergence import gaussian_of, variances_of
from infdim_bayes.inference.monte_carlo import MIN_DRAWS
from infdim_bayes.inference.results import INTERVAL
from infdim_bayes.inference.stored_fields import StoredFields
from infdim_bayes.linalg.blocks import Block, slices
from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.collectives import all_ranks

ROUNDING = 1e-10
"""A basis function that is smaller than this at a point is taken to vanish there."""

MAX_VALUES = 2**21
"""The most numbers that are held at once, over points, nodes and draws: 16 MB."""

SOBOL_POINTS, MIN_SOBOL_POINTS = 2**14, 2**10
"""The usual and the least number of Sobol points that integrate over a cell's nodal values under a transform."""
MAX_SOBOL_WORK = 2**27
"""Fewer are used where points times Sobol points would exceed this. All three were chosen by judgement."""
COUPLED_DRAWS = 400
"""So many draws stand for a Gaussian whose transform couples several fields. It is as many as `transport` makes."""


def statistics_at(
    distribution: Distribution, part: str, weights: scipy.sparse.csr_array, nodal: Mapping[str, Block]
) -> dict[str, Array]:
    """Return the statistics of a field at this rank's points. Collective.

    Args:
        weights: For each point, the value there of each of the part's basis functions, on all ranks.
        nodal: The part's "mean", "std" and so on at its nodes. The result has the same keys.

    Raises:
        InputError: If the distribution does not have the correlations of the nodal values.
    """
    points = Combinations(distribution.space, part, weights)
    columns = {name: points.of_rows(block.array)[:, 0] for name, block in nodal.items()}
    weights = weights.copy()
    weights.data[np.abs(weights.data) < ROUNDING] = 0.0
    weights.eliminate_zeros()
    rows = np.flatnonzero(np.diff(weights.indptr) > (0 if distribution.is_interpolated else 1))
    if "std" not in nodal or all_ranks(points.comm, not len(rows)):
        return columns
    between = Combinations(distribution.space, part, weights[rows])
    if isinstance(distribution, GaussianMeasure):
        gaussian = gaussian_of(distribution, "the result")
        if (transform := _transform_of(gaussian.prior, part)) and not transform.is_entrywise:
            draws = distribution.sample(COUPLED_DRAWS, seed=0).block
            statistics = _of_draws(draws, np.ones(COUPLED_DRAWS), nodal["std"], between)
        elif transform:
            statistics = _transformed(distribution, transform, between)
        else:
            std, mean = np.sqrt(variances_of(distribution, between)), columns["mean"][rows]
            statistics = np.array([std, *(mean + ndtri(level) * std for level in INTERVAL.values())])
    elif isinstance(distribution, Empirical | StoredFields) and len(distribution.draws) >= MIN_DRAWS:
        statistics = _of_draws(distribution.draws.block, distribution.weights, nodal["std"], between)
    else:
        remedy = (
            "load the result with its own posterior, without transfer"
            if isinstance(distribution, StoredFields) and "whitened" in distribution.vectors
            else f"it takes a prior or an approximation that is loaded with its own problem, or {MIN_DRAWS} "
            "kept draws of a sampler (see keep_every)"
        )
        raise InputError(
            "the standard deviation between the nodes depends on the correlations of the nodal values, which "
            f"this {type(distribution).__name__} does not hold: {remedy}. Without points you get the values that "
            "it holds, and with result.mean the mean anywhere"
        )
    for name, values in zip(["std", *INTERVAL], statistics, strict=True):
        columns[name][rows] = values
    return columns


def _transform_of(prior: Prior, part: str) -> Transform | None:
    """Return the transform of the part's rows. A prior may have one for all of its parts together."""
    if isinstance(prior, JointPrior):
        return prior.parts[part].transform
    if prior.transform is None or not prior.transform.is_entrywise:
        return prior.transform
    return prior.transform.on_rows(lambda values: Block(prior.space, values).by_part()[part].array)


def _of_draws(draws: Block, draw_weights: Array, std: Block, points: Combinations) -> Array:
    """Return the std and the interval's ends, by row, of weighted draws.

    The draws give the nodes' correlations. Their `std` is the result's, which may rest on more than these draws.
    """
    nodes = np.unique(points.weights.indices)
    at_nodes = Combinations(points.space, points.part, selection(nodes, points.weights.shape[1]))
    weights, statistics = points.weights[:, nodes], np.empty((3, points.count))
    nodal, draw_weights = np.ascontiguousarray(at_nodes(draws)), draw_weights / draw_weights.sum()
    deviations = nodal - (nodal @ draw_weights)[:, None]
    sampled = np.sqrt(deviations**2 @ draw_weights)[:, None]
    deviations *= at_nodes.of_rows(std.array) / np.where(sampled > 0, sampled, np.inf)
    for part in slices(points.count, max(MAX_VALUES // draws.width, 1)):
        values = weights[part] @ nodal
        statistics[0, part] = np.sqrt((weights[part] @ deviations) ** 2 @ draw_weights)
        statistics[1:, part] = np.quantile(
            values,
            list(INTERVAL.values()),
            axis=1,
            weights=draw_weights if np.ptp(draw_weights) else None,  # which is much faster
            method="inverted_cdf",
        )
    return statistics


def _transformed(gaussian: GaussianMeasure, transform: Transform, points: Combinations) -> Array:
    """Return the std and the interval's ends, by row, of combinations of transformed nodal values.

    The joint Gaussian of each cell's nodes is integrated by quasi-Monte Carlo. That gives the interval and the
    nodes' correlations. Their own standard deviations, to which the tails matter more, are the transform's.
    """
    space, size = points.space, points.weights.shape[1]
    nodes = np.unique(points.weights.indices)
    at_nodes = Combinations(space, points.part, selection(nodes, size))
    # The order of a cell's nodes must not depend on the ranks.
    labels = at_nodes.of_rows(space.parts[points.part].labels.astype(float)[:, None])
    nodes = nodes[np.argsort(labels[:, 0])]
    at_nodes = Combinations(space, points.part, selection(nodes, size))
    weights = points.weights[:, nodes].sorted_indices()
    means, transform = at_nodes(gaussian.center)[:, 0], transform.on_rows(at_nodes.of_rows)
    covariance = _cell_covariances(gaussian, at_nodes, weights)
    stds = np.sqrt(transform.moments(means, covariance.diagonal())[1])

    wanted = MAX_SOBOL_WORK // points.comm.allreduce(points.count)
    count = 2 ** int(np.log2(np.clip(wanted, MIN_SOBOL_POINTS, SOBOL_POINTS)))
    quantile_ranks = [round(level * count) + np.array([-1, 0]) for level in INTERVAL.values()]
    statistics, lengths = np.empty((3, points.count)), np.diff(weights.indptr)
    for length in np.unique(lengths):
        rows, normals = np.flatnonzero(lengths == length), _normal_points(length, count)
        entries = weights.indptr[rows, None] + np.arange(length)
        order = np.lexsort(weights.indices[entries].T)
        for part in slices(len(rows), max(MAX_VALUES // (length * count), 1)):
            chosen = entries[order[part]]
            cells, cell_of_point = np.unique(weights.indices[chosen], axis=0, return_inverse=True)
            blocks = covariance[cells.repeat(length, axis=1).ravel(), np.tile(cells, length).ravel()]
            x = means[cells][:, :, None] + _cholesky_factors(blocks.reshape(-1, length, length)) @ normals
            m = transform.on_rows(lambda values: values[cells.ravel()])(x.reshape(-1, count))  # noqa: B023
            factors = weights.data[chosen]
            starts = np.arange(len(chosen) + 1) * length
            columns = (cell_of_point[:, None] * length + np.arange(length)).ravel()
            values = scipy.sparse.csr_array((factors.ravel(), columns, starts), (len(chosen), len(m))) @ m
            values.sort(axis=1)
            statistics[1:, rows[order[part]]] = [values[:, each].mean(axis=1) for each in quantile_ranks]
            m = (m - m.mean(axis=1, keepdims=True)).reshape(x.shape)
            m *= (stds[cells] / np.linalg.norm(m, axis=2).clip(1e-300))[:, :, None]
            variances = np.einsum("pi,pij,pj->p", factors, (m @ m.mT)[cell_of_point], factors)
            statistics[0, rows[order[part]]] = np.sqrt(variances.clip(0.0))
    return statistics


def _cell_covariances(
    gaussian: GaussianMeasure, nodes: Combinations, weights: scipy.sparse.csr_array
) -> scipy.sparse.csr_array:
    """Return the covariances of the `nodes` that share a row of `weights`, from the variances of their differences."""
    pairs = scipy.sparse.triu(abs(weights).T @ abs(weights), 1, format="coo")
    rows = scipy.sparse.vstack([nodes.weights, nodes.weights[pairs.row] - nodes.weights[pairs.col]], "csr")
    variances = variances_of(gaussian, Combinations(nodes.space, nodes.part, rows))
    own, of_differences = np.split(variances, [nodes.count])
    pairs.data = (own[pairs.row] + own[pairs.col] - of_differences) / 2
    return (pairs + pairs.T + scipy.sparse.diags_array(own)).tocsr()


def _cholesky_factors(covariances: Array) -> Array:
    """Return Cholesky factors of matrices that rounding may have left indefinite."""
    values, vectors = np.linalg.eigh(covariances)
    values = np.maximum(values, 1e-14 * values[:, -1:])
    return np.linalg.cholesky(vectors * values[:, None] @ vectors.mT)


def _normal_points(dimension: int, count: int) -> Array:
    """Return Sobol points of the standard normal distribution, by column, with exactly its mean and covariance."""
    points = ndtri(scipy.stats.qmc.Sobol(dimension, rng=0).random(count).T + 2.0**-31)
    points -= points.mean(axis=1, keepdims=True)
    return np.linalg.solve(np.linalg.cholesky(points @ points.T / count), points)
