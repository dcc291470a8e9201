"""What the chance of detection limits needs beyond the Laplace approximation: all of their variance, and an orthant."""

from functools import lru_cache

import numpy as np
import scipy
from scipy.special import log_ndtr, logsumexp

from infdim_bayes.core.likelihoods.probit import normal_above
from infdim_bayes.core.posterior import Evaluation
from infdim_bayes.linalg.blocks import Block, slices
from infdim_bayes.linalg.random import Key
from infdim_bayes.runtime.checks import Array

MAX_SOLVES = 256
"""With more limits, so many draws estimate their unseen variances. The error is 9 %, and under 5 % in a residual."""
POINTS = 1024
"""The quasi-random points for the joint chance of several limits. They are fixed, so that chance is smooth."""


def unseen_root(here: Evaluation, vectors: Block, rows: np.ndarray) -> Array:
    """Return a root of the covariance that these predictions have from the prior, beyond the Hessian's `vectors`.

    The gradient of a measured datum lies in their span. That of a limit which hardly binds does not.
    """
    prior, size = here.posterior.prior, len(here.prediction)

    if len(rows) > MAX_SOLVES:
        noises = (prior.white_noise(Key(0), range(MAX_SOLVES)[part]) for part in slices(MAX_SOLVES))
        shifts = (prior.root(each - prior.mass(vectors @ vectors.pair(each))) for each in noises)
        return np.hstack([here.linearization.jacobian(each)[rows] for each in shifts]) / np.sqrt(MAX_SOLVES)
    units = (np.equal.outer(np.arange(size), rows[part]).astype(float) for part in slices(len(rows)))
    gradients = Block.join([prior.root_transpose(here.linearization.transpose(each)) for each in units])
    gradients = gradients - vectors @ vectors.pair(prior.mass(gradients))
    gram = gradients.pair(prior.mass(gradients))
    lengths = np.sqrt(np.where(gram.diagonal() > 0, gram.diagonal(), 1.0))[:, None]
    values, axes = np.linalg.eigh(gram / lengths / lengths.T)
    return lengths * axes * np.sqrt(values.clip(0.0))


def log_chance_of_positive(mean: Array, factor: Array) -> float:
    """Return the log chance that all entries of a Gaussian are positive, given a lower Cholesky factor.

    It is exact for one entry. For more, it is the estimate of Geweke, Hajivassiliou and Keane, with the least likely
    entries first (Genz 1992). SciPy's has an absolute tolerance, which says nothing in the tail.
    """
    if len(mean) == 1:
        return float(log_ndtr(mean[0] / factor[0, 0]))
    order = np.argsort(mean / np.linalg.norm(factor, axis=1))
    mean, factor = mean[order], np.linalg.qr(factor[order].T, "r").T
    factor = factor * np.sign(factor.diagonal())
    normals, logs = np.zeros((len(mean), POINTS)), np.zeros(POINTS)
    for row, uniforms in enumerate(_uniforms(len(mean))):
        margins = (mean[row] + factor[row, :row] @ normals[:row]) / factor[row, row]
        logs += log_ndtr(margins)
        normals[row] = normal_above(-margins, uniforms)
    return float(logsumexp(logs) - np.log(POINTS))


@lru_cache(maxsize=8)
def _uniforms(count: int) -> Array:
    return (scipy.stats.qmc.Sobol(count, rng=0).random(POINTS).T + 2.0**-31).copy()
