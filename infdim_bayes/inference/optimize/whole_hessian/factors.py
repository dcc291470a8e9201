"""A factor of low rank for a dense positive semidefinite matrix, and the eigenpairs that follow from it.

Cholesky's factorisation with pivots stops at the numerical rank, and runs at the speed of matrix products. The
eigenproblem, which does not, then has only that order.
"""

import numpy as np
import scipy.linalg
from mpi4py import MPI

from infdim_bayes.core.distributions.prior import Prior
from infdim_bayes.core.posterior import Posterior
from infdim_bayes.inference.optimize.whole_hessian.sums import PANEL, owned_block, whole_columns
from infdim_bayes.linalg.blocks import Block, Operator, slices
from infdim_bayes.linalg.cg import Preconditioner, inverse_root
from infdim_bayes.linalg.eigen import STIFF, Spectrum, kept_eigenvalues
from infdim_bayes.linalg.random import Stream
from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.collectives import arrays_from_root
from infdim_bayes.runtime.groups import SINGLE_GROUP, Groups

PROBES = 32
"""So many random vectors estimate a Frobenius norm to 12 % at worst, and each diagonal entry of M to 25 %."""


def low_rank_factor(matrix: Array, prior: Prior, error: float, world: MPI.Comm) -> tuple[Block, float]:
    """Return primal whitened vectors F for which F F' is nearly the `matrix`, which is overwritten.

    Args:
        error: The Frobenius norm that the difference may have, as an operator in the prior's metric.

    Returns:
        F, and about the trace of that difference.
    """
    noise = whole_columns(prior.white_noise(Stream.SPECTRUM.key(), range(PROBES)))
    scales = np.sqrt(np.mean(noise**2, axis=1))[:, None]

    def factored() -> tuple[Array, Array]:
        np.multiply(np.multiply(matrix, scales, out=matrix), scales.T, out=matrix)
        columns, remainder = _pivoted_cholesky(matrix, noise / scales, error)
        return np.divide(columns, scales, out=columns), np.array([remainder])

    columns, remainder = arrays_from_root(world, factored)
    return owned_block(prior.space, columns), remainder.item()


def _pivoted_cholesky(matrix: Array, probes: Array, error: float) -> tuple[Array, float]:
    """Return the fewest columns that leave this `error`, in the matrix's memory, and the trace that they leave.

    Rounding makes the matrix slightly indefinite, and pivots of that size magnify its errors. So the columns end where
    the remainder is least, if it never gets small enough.
    """
    residuals, diagonal = matrix @ probes, matrix.diagonal().copy()
    factor, order, rank, _ = scipy.linalg.lapack.dpstrf(
        matrix, tol=error / len(matrix), lower=True, overwrite_a=True
    )
    places = np.argsort(order)
    steps = [(np.linalg.norm(residuals), 0, np.abs(diagonal).sum())]
    for part in slices(rank, max(1, min(64, rank // 64))):
        if steps[-1][0] <= error * np.sqrt(PROBES):
            break
        factor[:, part] = columns = np.tril(factor[:, part], -part.start)[places]
        residuals -= columns @ (columns.T @ probes)
        diagonal -= np.einsum("ij,ij->i", columns, columns)
        steps.append((np.linalg.norm(residuals), part.stop, np.abs(diagonal).sum()))
    _, rank, trace = min(steps)
    return factor[:, :rank], float(trace)


def working_groups(posterior: Posterior) -> Groups:
    """Return the groups that now work on this posterior together."""
    groups = posterior.forward.groups
    return groups if groups.are_synchronised else SINGLE_GROUP


def shared_gram(factor: Block, mass: Operator, groups: Groups) -> Array:
    """Return the lower triangle of the columns' Gram matrix, of which each group computes some panels."""
    matrix = np.zeros((factor.width, factor.width), order="F")
    for part in slices(factor.width, PANEL // 2)[groups.index :: groups.count]:
        matrix[part.start :, part] = factor[part.start :].pair(mass(factor[part]))
    return groups.summed(matrix) if groups.count > 1 else matrix


def spectrum_of_factor(
    factor: Block, remainder: float, mass: Operator, tolerance: float, max_rank: int | None, groups: Groups
) -> Spectrum:
    """Return the spectrum of F F* plus a small matrix with the trace `remainder`, which only its sums include.

    That matrix adds between nothing and its trace to either sum.
    """
    world, matrix = groups.world_of(factor.space.comm), shared_gram(factor, mass, groups)

    def eigenpairs() -> tuple[Array, Array]:
        values, vectors = scipy.linalg.eigh(matrix, overwrite_a=True, check_finite=False, driver="evd")
        values = np.maximum(values[::-1], 0.0)
        rank = np.sum(kept_eigenvalues(values, tolerance, max_rank))
        return values, vectors[:, ::-1][:, :rank] / np.sqrt(values[:rank])

    values, rotation = arrays_from_root(world, eigenpairs)
    return Spectrum(
        values[: rotation.shape[1]],
        groups.share(lambda columns: factor @ columns, rotation),
        float(np.log1p(values).sum() + remainder / 2),
        float(np.sum(values / (1 + values)) + remainder / 2),
        remainder / 2,
    )


class DampedInverses:
    """The inverses of mu I + F F* for any mu. Each takes one factorisation of the order of F's width."""

    def __init__(self, factor: Block, posterior: Posterior) -> None:
        groups = working_groups(posterior)
        self._factor, self._mass, self._world = (
            factor,
            posterior.prior.mass,
            groups.world_of(factor.space.comm),
        )
        self._gram = shared_gram(factor, self._mass, groups)
        self._recent: dict[float, Preconditioner] = {}

    def times_damping(self, damping: float) -> Preconditioner:
        """Return mu times that inverse, which is that of I + F F* / mu. The last three are remembered."""
        inverse = self._recent.pop(damping, None) or self._inverse(damping)
        self._recent = dict([*self._recent.items(), (damping, inverse)][-3:])
        return inverse

    def _inverse(self, damping: float) -> Preconditioner:
        if np.trace(self._gram) < 1e3 * STIFF:
            return Preconditioner(self._mass, self._factor, inverse_root(self._world, self._gram, damping))
        return Preconditioner.of(self._factor * damping**-0.5, self._mass)
