"""Tests of a user's own model or prior against the protocol on which the algorithms rely."""

from collections.abc import Mapping

import numpy as np
from mpi4py import MPI

from infdim_bayes.core.distributions.base import ParameterLike
from infdim_bayes.core.distributions.composite_priors import JointPrior
from infdim_bayes.core.distributions.prior import Prior
from infdim_bayes.core.likelihoods.noise import GaussianNoise
from infdim_bayes.core.models.base import Forward, Linearization, Model
from infdim_bayes.core.models.transformed import bound
from infdim_bayes.core.posterior import Posterior
from infdim_bayes.core.sensors import SensorTable
from infdim_bayes.errors import InputError, SolveError
from infdim_bayes.inference.optimize.taylor_test import DerivativeCheck, check_derivatives, point_to_test
from infdim_bayes.linalg.blocks import Block, Space, slices
from infdim_bayes.linalg.random import Key
from infdim_bayes.linalg.solvers.tolerance import full_precision
from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.collectives import all_ranks, collective_errors

AGREEMENT = 1e-6
"""The relative difference allowed between two routes to one number. It leaves room for iterative solvers."""
ROW_AGREEMENT, ROW_MEMORY = 0.02, 2**30
"""The relative error that offered rows may have, and the bytes that they may take."""
NOISE_DRAWS = 512
"""So many draws estimate a variance to 6 %. Five such errors are allowed."""


@full_precision()
def check_model(
    model: Model, prior: Prior | Mapping[str, Prior], *, at: ParameterLike | None = None, seed: int = 0
) -> DerivativeCheck:
    """Test a model against all that the algorithms assume of it. All ranks call this together.

    It tests the shapes and kinds of all results; that the ranks agree; that a block is treated as its columns are;
    that a linearisation stays valid while another is made; the adjoint identity (the dot-product test); any
    `jacobian_rows`; and the first and second derivatives, by Taylor's remainders. Run it on a coarse mesh, on one rank
    and on several.

    Args:
        model: The model to test.
        prior: A prior on its parameter, whose draws give the directions of the tests.
        at: The parameter at which to test. By default a rough one, since a constant field hides errors.
        seed: That of the directions.

    Returns:
        The orders of the Taylor test.

    Raises:
        SolveError: If a test fails. The message names the method at fault.
        InputError: If the prior does not suit the model.
    """
    prior = JointPrior(prior) if isinstance(prior, Mapping) else prior
    if not (isinstance(model, Model) and isinstance(prior, Prior)):
        raise InputError("check_model takes a model, and a prior on its parameter")
    forward, key = bound(model, prior), Key(seed)
    SensorTable(forward.sensors, forward.size)
    draws = prior.fluctuations(key, range(3))
    point, directions = point_to_test(prior, at, draws[2]), draws[:2]
    with forward.at(point) as here:
        value = _require_data(forward, "Linearization.value", here.value, (forward.size,)).copy()
        if forward.may_jump:  # a noisy black box's tangent and adjoint agree only if they share one matrix
            here.prepare_jacobian()
        changes = _require_data(
            forward, "Linearization.jacobian", here.jacobian(directions), (forward.size, 2)
        )
        # Each datum is measured by its own change, so that none hides another that has smaller units.
        scales = np.linalg.norm(changes, axis=1) + 1e-6 * np.abs(value)
        scales[scales == 0] = scales.max() or 1.0
        weights = (changes / scales[:, None] + key.generator().standard_normal(changes.shape)) / scales[
            :, None
        ]
        _check_first_derivatives(forward, here, directions, weights)
        _check_rows(forward, here, directions)
        with forward.at(point + 0.1 * directions[0], here):
            again = here.jacobian(directions)
        fault = "Forward.at changes an earlier Linearization; each must own its state and its matrices"
        _require_equal(forward.comm, again / scales[:, None], changes / scales[:, None], fault)
    here.close()
    _require(
        forward.comm,
        np.array_equal(here.value, value),
        "Linearization.value must stay as it is, even after close",
    )
    parameter = prior.space.wrap(prior.physical(point).array[:, 0], "m")
    _require_equal(
        forward.comm, model.predict(parameter), value, "calling the model and Forward.at give different data"
    )
    data = value + scales * key.generator().standard_normal(forward.size)
    return check_derivatives(Posterior(prior, model, GaussianNoise(data, std=scales)), at=at, seed=seed)


def _check_first_derivatives(
    forward: Forward, here: Linearization, directions: Block, weights: Array
) -> None:
    comm, given = forward.comm, (directions.array.copy(), weights.copy())
    changes = here.jacobian(directions)
    gradients = _require_block(
        comm, "Linearization.transpose", here.transpose(weights), forward.space, 2, dual=True
    )
    is_kept = np.array_equal(directions.array, given[0]) and np.array_equal(weights, given[1])
    _require(comm, is_kept, "Linearization.jacobian and transpose must not change their arguments")
    pairs = weights.T @ changes
    fault = "Linearization.transpose is not the adjoint of Linearization.jacobian"
    _require_equal(comm, gradients.pair(directions), pairs, fault)
    fault = "Linearization.{} treats a block otherwise than its columns"
    _require_equal(comm, weights.T @ here.jacobian(directions[1]), pairs[:, 1:], fault.format("jacobian"))
    _require_equal(
        comm, here.transpose(weights[:, 1:]).pair(directions), pairs[1:], fault.format("transpose")
    )
    gradient = _require_block(
        comm, "Pullback.gradient", here.pull_back(weights[:, 0]).gradient, forward.space, 1, dual=True
    )
    _require_equal(
        comm, gradient.pair(directions), pairs[:1], "Pullback.gradient is not the transpose of its weights"
    )


def _check_rows(forward: Forward, here: Linearization, directions: Block) -> None:
    """Compare the rows that a model offers with its tangent. They may be less accurate than that."""
    for offer in here.jacobian_rows():
        found = np.zeros((forward.size, directions.width))
        for block in offer.blocks(forward.groups, 1, max(offer.costs.memory, ROW_MEMORY)):
            entries = block.entries.reshape(
                block.entries.shape[0] * block.entries.shape[1], offer.space.local_size
            )
            terms = offer.pull(Block(offer.space, entries.T, dual=True)).pair(directions)
            terms = terms.reshape(*block.entries.shape[:2], directions.width)
            changes = terms if block.mixing is None else block.mixing @ terms
            found[block.rows[block.rows >= 0]] += changes[block.rows >= 0]
        exact = here.jacobian(directions)[offer.data]
        error = np.linalg.norm(forward.groups.summed(found)[offer.data] - exact) / (
            np.linalg.norm(exact) or 1.0
        )
        fault = f"JacobianRows.blocks differ from Linearization.jacobian by {error:.1e}, relatively"
        _require(forward.comm, bool(error <= ROW_AGREEMENT), fault)


def check_prior(prior: Prior | Mapping[str, Prior], *, seed: int = 0) -> None:
    """Test that a prior's methods describe one Gaussian. All ranks call this together.

    It tests the kinds of all results; that M is symmetric and positive; that `root_transpose` is the adjoint of `root`
    and `whiten` its inverse; that a singular prior says so; that `white_noise` is reproducible and has the
    covariance M; and some of the variances.

    Args:
        prior: The prior to test.
        seed: That of the vectors of the tests.

    Raises:
        SolveError: If a test fails. The message names the method at fault.
    """
    prior = JointPrior(prior) if isinstance(prior, Mapping) else prior
    if not isinstance(prior, Prior):
        raise InputError(f"check_prior takes a prior, not a {type(prior).__name__}")
    space, comm, key = prior.space, prior.space.comm, Key(seed)
    labels = np.concatenate(comm.allgather(space.labels[:1000]))
    _require(comm, len(set(labels)) == len(labels), "Space.labels must differ between all rows of all ranks")
    loads = _require_block(comm, "Prior.white_noise", prior.white_noise(key, range(3)), space, 3, dual=True)
    shifts = _require_block(comm, "Prior.root", prior.root(loads), space, 3, dual=False)
    # These gradients have the inverse units of the shifts, so that every unknown counts.
    squares = np.mean(shifts.array**2, axis=1, keepdims=True)
    gradients = Block(
        space, np.divide(shifts.array, squares, out=np.zeros_like(shifts.array), where=squares > 0), dual=True
    )
    whitened = _require_block(
        comm, "Prior.root_transpose", prior.root_transpose(gradients), space, 3, dual=False
    )
    fault = "Prior.root_transpose is not the adjoint of Prior.root"
    _require_equal(comm, whitened.pair(loads), gradients.pair(shifts), fault)
    fault = "Prior.root treats a block otherwise than its columns"
    _require_equal(comm, gradients.pair(prior.root(loads[1])), gradients.pair(shifts[1]), fault)

    gram = whitened.pair(_require_block(comm, "Prior.mass", prior.mass(whitened), space, 3, dual=True))
    _require_equal(comm, gram, gram.T, "Prior.mass is not symmetric")
    _require(comm, (gram.diagonal() > 0).all(), "Prior.mass is not positive")
    images = prior.shift(whitened)
    recovered = _require_block(comm, "Prior.whiten", prior.whiten(images), space, 3, dual=False)
    fault = "Prior.whiten is not the inverse of root and mass"
    _require_equal(comm, gradients.pair(prior.shift(recovered)), gradients.pair(images), fault)

    if prior.support_dimension == space.size:
        rough = Block(space, loads.array[:, 0])
        is_recovered = prior.norm(prior.whiten(prior.shift(rough)) - rough) < 1e-3 * prior.norm(rough)
        _require(comm, is_recovered, "Prior.root is singular, so Prior.support_dimension must give its rank")

    _check_white_noise(prior, key, loads, whitened)
    _check_variances(prior, key)


def _check_white_noise(prior: Prior, key: Key, loads: Block, tests: Block) -> None:
    comm = prior.space.comm
    fault = "Prior.white_noise must depend on the key and on each vector's number alone"
    _require_equal(comm, tests.pair(prior.white_noise(key, range(1, 3))), tests.pair(loads[1:]), fault)
    numbers = range(NOISE_DRAWS)
    draws = np.hstack(
        [tests.pair(prior.white_noise(key.at(0), numbers[part])) for part in slices(NOISE_DRAWS)]
    )
    ratios = np.mean(draws**2, axis=1) / tests.pair_columns(prior.mass(tests))
    fault = f"Prior.white_noise has {ratios[0]:.2g} times the covariance that Prior.mass gives"
    _require(comm, (np.abs(ratios - 1) < 5 * np.sqrt(2 / NOISE_DRAWS)).all(), fault)


def _check_variances(prior: Prior, key: Key) -> None:
    """Compare the stated variances of up to 32 unknowns of each rank with exact ones."""
    size, comm = prior.space.local_size, prior.space.comm
    _require(
        comm,
        np.shape(prior.variances) == (size,),
        "Prior.compute_variances must give one number for each owned row",
    )
    rows = np.sort(key.generator().permutation(size)[:32])
    exact = prior.variances_by_solves(None, rows)
    is_right = np.allclose(prior.variances[rows], exact, rtol=0.01 + 5 * prior.variance_error, atol=0)
    _require(comm, is_right, "Prior.compute_variances does not give the diagonal of the covariance")


def _require(comm: MPI.Comm, holds: object, fault: str) -> None:
    if not all_ranks(comm, holds):
        raise SolveError(fault)


def _require_equal(comm: MPI.Comm, first: Array, second: Array, fault: str) -> None:
    _require(comm, first.shape == second.shape, fault)
    difference = np.abs(first - second).max() / (np.abs(second).max() or 1.0)
    with collective_errors(comm):
        if not difference <= AGREEMENT:
            raise SolveError(f"{fault}: the relative difference is {difference:.1e}")


def _require_data(forward: Forward, name: str, data: Array, shape: tuple[int, ...]) -> Array:
    comm = forward.comm
    is_real = isinstance(data, np.ndarray) and data.shape == shape and data.dtype == np.float64
    _require(
        comm,
        is_real and np.isfinite(data).all(),
        f"{name} must give finite float64 numbers, in the shape {shape}",
    )
    _require(comm, np.array_equal(comm.bcast(data), data), f"{name} must give the same numbers on every rank")
    return data


def _require_block(comm: MPI.Comm, name: str, block: Block, space: Space, width: int, *, dual: bool) -> Block:
    is_right = isinstance(block, Block) and block.space == space and block.dual == dual
    _require(
        comm,
        is_right and block.array.shape == (space.local_size, width) and np.isfinite(block.array).all(),
        f"{name} must give a Block with dual={dual}, of {space}, with finite numbers in the rank's owned rows",
    )
    if space.comm.size < comm.size:
        _require(
            comm,
            np.array_equal(comm.bcast(block.array), block.array),
            f"{name} must give the same numbers on every rank",
        )
    return block
