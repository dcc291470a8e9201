"""A Gaussian prior's precision, as a sparse matrix and as factors.

The curvature of a total variation is sparse and is not of low rank. So Newton's systems are preconditioned in x, with
the sum of that curvature and this matrix. It is the one place in which the library needs a precision.
"""

from functools import singledispatch
from typing import NamedTuple

import numpy as np
import scipy.sparse
from petsc4py import PETSc

from infdim_bayes.core.distributions.prior import Prior
from infdim_bayes.errors import InputError
from infdim_bayes.linalg.blocks import Block, Operator
from infdim_bayes.linalg.solvers.backend import random_probe
from infdim_bayes.linalg.sparse import mat_of_rows
from infdim_bayes.runtime.collectives import all_ranks, global_numbers

MAX_DENSE = 2048
"""The most unknowns of a prior whose precision is made as a dense matrix. Each Newton step factors one of that size."""


class Precision(NamedTuple):
    """The inverse of the covariance K M K'.

    Attributes:
        matrix: A sparse matrix that equals it up to a modest factor in any direction.
        whiten: The inverse of K M, as `Prior.whiten` is, but set up for many calls.
        load: The inverse of K', which takes primal whitened vectors to dual vectors of x.
    """

    matrix: PETSc.Mat
    whiten: Operator
    load: Operator


@singledispatch
def precision_of(prior: Prior) -> Precision:
    """Return the precision of a Gaussian prior. Those from elliptic equations register their own. Collective.

    Raises:
        InputError: If the covariance is singular, or is large and not diagonal.
    """
    space = prior.space
    numbers, probe = global_numbers(space.comm, space.local_size), Block(space, random_probe(space))
    stds = prior.shift(Block(space, np.ones(space.local_size))).array
    if prior.support_dimension < space.size:
        raise InputError(
            "the search for the MAP point with TotalVariation needs a covariance that is not singular; "
            "add a little to its diagonal"
        )
    is_diagonal = np.allclose(prior.shift(probe).array, stds * probe.array, rtol=1e-12, atol=0)
    if all_ranks(space.comm, np.array_equal(prior.mass(probe).array, probe.array) and is_diagonal):
        rows = scipy.sparse.diags_array(
            stds[:, 0] ** -2, offsets=numbers[0] if len(numbers) else 0, shape=(len(stds), space.size)
        )
        return Precision(
            mat_of_rows(rows, space, space), prior.whiten, lambda whitened: prior.mass(whitened) * (1 / stds)
        )
    if space.size > MAX_DENSE:
        raise InputError(
            f"the search for the MAP point with TotalVariation takes a {type(prior).__name__} with correlations for "
            f"at most {MAX_DENSE} unknowns, not {space.size}. MaternPrior and EllipticPrior have no such limit"
        )
    inverse = prior.whiten(Block(space, np.eye(space.size)[numbers]))
    return Precision(
        mat_of_rows(inverse.pair(prior.mass(inverse))[numbers], space, space),
        lambda shifts: inverse @ np.concatenate(space.comm.allgather(shifts.array)),
        lambda whitened: Block(space, inverse.pair(prior.mass(whitened))[numbers], dual=True),
    )
