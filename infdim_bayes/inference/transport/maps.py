"""The map of randomize-then-optimize (Bardsley, Cui, Marzouk and Wang 2020), and the density of its draws.

Precise data confine the posterior to a thin, curved sheet. A Gaussian's draw lies in the tangent plane, and the map
bends it back along the Gaussian's leading eigenvectors V. With S = (I + Lambda)^(1/2), the draw's coordinates v on
those solve

    F(v) = S^-1 (v + W' psi(f(x)) - offset) = V' xi.

Here xi is the Gaussian's standardized noise, psi is `Likelihood.stabilized`, and W' psi is the gradient along V of a
Gaussian misfit whose Jacobian is frozen at the centre. For a linear model F(v) = S v, and nothing is bent.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property, partial
from itertools import repeat
from typing import NamedTuple

import numpy as np
import scipy.linalg

from infdim_bayes.core.distributions.low_rank import LowRankGaussian
from infdim_bayes.core.likelihoods.base import Likelihood, diagonal
from infdim_bayes.core.models.base import Linearization
from infdim_bayes.core.posterior import Posterior
from infdim_bayes.errors import SolveError
from infdim_bayes.inference.sampling.ensemble import MAX_MISFIT
from infdim_bayes.inference.transport.roots import RootSearch
from infdim_bayes.linalg.blocks import Block, Operator, slices
from infdim_bayes.linalg.solvers.tolerance import solve_tolerance
from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.stored_names import stored_as

SAME_ROOT = 0.5
"""Roots that are closer than so many of the Gaussian's standard deviations count as one. It was chosen by judgement, to
lie far above the tolerance. Two true roots that are closer lie across a fold, which their determinants show."""
NEGLIGIBLE_LOG_DENSITY = 40.0
"""A density that is smaller than another by this logarithm, apart from its determinant, is taken as zero."""
RESTART_WIDTH, RESTART_RANK = 1.5, 4
"""A search for another root starts at a draw of the prior that is so many times too wide. Beyond this rank it starts
only part of the way there, or it would seldom converge. Both were chosen by judgement."""
SHORTEST_STEP = 1 / 32
"""A path from the centre ends where the model fails even after so short a step. It was chosen by judgement."""
JACOBIAN_WIDTH = 128
"""The tangents that are asked for at once. Wider blocks take more memory, and gain no speed."""


class Outcome(IntEnum):
    """What became of one draw. The numbers are stored."""

    REGULAR = 0
    NEGATIVE_DETERMINANT = 1
    NO_ROOT = 2
    MODEL_FAILED = 3


class Images(NamedTuple):
    """The images of white noise under a map, one in each column. Those without a root have an infinite misfit."""

    positions: Block
    parameters: Block  # the Gaussian coordinates x
    predictions: Array
    misfits: Array  # w Phi, and the penalty of any total variation
    log_densities: Array  # of the map's draws, against the prior
    outcomes: np.ndarray
    solves: np.ndarray
    failure: str  # the message of the model's last failure


def stabilized(likelihood: Likelihood, prediction: Array) -> Array:
    """Return psi and its two derivatives. It is the identity for a likelihood that offers none."""
    if (rows := likelihood.stabilized(prediction)) is not None:
        return rows
    return np.array([prediction, np.ones_like(prediction), np.zeros_like(prediction)])


def stabilized_hessian(likelihood: Likelihood, linearization: Linearization, weights: Array) -> Operator:
    """Return the Hessian in x of `weights` . psi."""
    _, slopes, curvatures = stabilized(likelihood, linearization.value)
    pullback = linearization.pull_back(weights * slopes)
    return lambda directions: pullback.hessian(directions, diagonal(weights * curvatures))


@stored_as("TransportMap", "posterior", "gaussian", "noise", "tests", "offset", "accuracy", "foreseen")
@dataclass(frozen=True, eq=False)
class TransportMap:
    """A one-to-one map from white noise to draws near one mode. It may not reach all of the space.

    Attributes:
        gaussian: The Gauss-Newton Laplace approximation at the mode.
        noise: The distribution of xi, which is white but for a correction that evens out the weights.
        tests: The matrix W, with a column for each direction that is bent.
        offset: The value of W' psi at the Gaussian's mean.
        accuracy: The relative tolerance of the model's iterative solves.
        foreseen: For so many leading columns of the Jacobian of F, a search starts from their change to first order.
    """

    posterior: Posterior
    gaussian: LowRankGaussian
    noise: LowRankGaussian
    tests: Array
    offset: Array
    accuracy: float = 0.0
    foreseen: int = 0

    @staticmethod
    def unbent(posterior: Posterior, gaussian: LowRankGaussian) -> "TransportMap":
        """Return the map whose draws are those of the Gaussian."""
        white = LowRankGaussian.of_prior(posterior.prior)
        return TransportMap(posterior, gaussian, white, np.zeros((posterior.forward.size, 0)), np.zeros(0))

    @property
    def rank(self) -> int:
        """The number of directions that are bent."""
        return len(self.offset)

    @property
    def tolerance(self) -> float:
        """The norm of a residual of F that is small enough.

        The weight belongs to the point that is reached, so only the distribution of xi is changed by so much. Against
        a hundredth of it, log Z moved by under 0.0004 on the aquifer and on darcy2d.
        """
        return min(2e-3 * self.rank, 1e-2 * np.sqrt(self.rank))

    @cached_property
    def scales(self) -> Array:
        """The diagonal of S."""
        return np.sqrt(1 + self.gaussian.values[: self.rank])

    @cached_property
    def axes(self) -> Block:
        """The eigenvectors V."""
        return self.gaussian.vectors[: self.rank]

    @cached_property
    def directions(self) -> Block:
        """The changes of x along the `axes`."""
        return self.posterior.prior.shift(self.axes) if self.rank else self.axes

    @cached_property
    def _rest(self) -> LowRankGaussian:
        """The Gaussian with the prior's variance along the `axes`."""
        gaussian = self.gaussian
        return replace(gaussian, values=gaussian.values[self.rank :], vectors=gaussian.vectors[self.rank :])

    @cached_property
    def _column_gradients(self) -> tuple[Block, Block]:
        """The centre in x, and there the gradients of the entries in the `foreseen` columns, row after row."""
        posterior, scales, columns = self.posterior, self.scales, self.directions[: self.foreseen]
        with posterior.at(self.gaussian.mean) as here:
            rows = [
                stabilized_hessian(posterior.likelihood, here.linearization, weights)(
                    columns * (1 / scales[: self.foreseen])
                )
                for weights in (self.tests / scales).T
            ]
        return here.parameter, Block.join(rows)

    def prepare(self) -> None:
        """Compute what all draws need, while all groups of ranks can still share the solves."""
        _ = self.directions, self.foreseen and self._column_gradients

    def _preconditioners(self, origins: Block, starts: Array) -> Iterator[Array | None]:
        """Yield for each start a guess of the inverse Jacobian, or None where the Jacobian changes too much for one."""
        if not self.foreseen:
            yield from repeat(None)
        centre, gradients = self._column_gradients
        parameters = origins + self.directions @ (starts / self.scales[:, None])
        for entries in (parameters - centre).pair(gradients):
            change = np.zeros((self.rank, self.rank))
            change[:, : self.foreseen] = entries.reshape(self.rank, -1)
            yield scipy.linalg.expm(-change) if np.abs(change.diagonal()).max() < 1 else None

    def _along_axes(self, coordinates: Array) -> Block:
        return self.posterior.prior.mass(self.axes @ coordinates)

    def equations(self, coordinates: Array, features: Array) -> Array:
        """Return F, for values of v and of psi by column."""
        return (coordinates + self.tests.T @ features - self.offset[:, None]) / self.scales[:, None]

    def push(self, white: Block, restarts: Block | None = None, known: Array | None = None) -> Images:
        """Return the images of white noise.

        Args:
            white: The noise, as dual vectors.
            restarts: Other white noise. With it, the searches start towards those draws of the prior, and may end at
                other roots than the map's own.
            known: The `roots_of` the map's own images, from which those searches are to keep away.
        """
        prior, width = self.posterior.prior, white.width
        xi = self.noise.unstandardize(white)
        targets = self.axes.pair(xi)
        positions = self._rest.unstandardize(xi) - self._along_axes(targets)
        parameters = prior.center + prior.root(positions)
        starts = targets
        if restarts is not None:
            of_prior = self.scales[:, None] * self.axes.pair(
                RESTART_WIDTH * restarts - self.gaussian.mean_position
            )
            starts = targets + min(np.sqrt(RESTART_RANK / self.rank), 1.0) * (of_prior - targets)
        coordinates, residuals = np.zeros((2, self.rank, width))
        predictions = np.full((self.posterior.forward.size, width), np.nan)
        misfits, log_dets = np.full(width, np.inf), np.zeros(width)
        outcomes, solves, failure = np.zeros(width, dtype=int), np.zeros(width, dtype=int), ""
        preconditioners = self._preconditioners(parameters, starts)
        for column in range(width):
            search = self._search(parameters[column], targets[:, column])
            search.preconditioner = next(preconditioners)
            if known is not None and np.isfinite(known[:, column]).all():
                search.known_root = known[:, column]
            with np.errstate(all="ignore"), solve_tolerance(self.accuracy):
                root = search.root(starts[:, column], persist=restarts is None)
                if root is None and search.failure and self.rank and restarts is None:
                    root = self._by_continuation(search, parameters[column], targets[:, column])
                sign, log_dets[column] = root.final_determinant() if root else (0.0, 0.0)
            solves[column] = search.solves
            if root is None or not sign:
                outcomes[column] = Outcome.MODEL_FAILED if search.failure else Outcome.NO_ROOT
                failure = search.failure or failure
                continue
            outcomes[column] = Outcome.REGULAR if sign > 0 else Outcome.NEGATIVE_DETERMINANT
            coordinates[:, column], residuals[:, column] = root.point / self.scales, root.residual
            predictions[:, column], misfits[column] = root.prediction, root.misfit
        positions, xi = positions + self._along_axes(coordinates), xi + self._along_axes(residuals)
        log_densities = self._log_density(positions, xi, coordinates, targets + residuals) + log_dets
        parameters = parameters + self.directions @ coordinates
        misfits += self.posterior.penalty(parameters)
        return Images(positions, parameters, predictions, misfits, log_densities, outcomes, solves, failure)

    def _search(self, origin: Block, target: Array) -> "RootSearch[_Trial]":
        evaluate = partial(_Trial, self, origin, target)
        return RootSearch(evaluate, self.tolerance, self.scales, longest_step=2 + np.sqrt(self.rank))

    def _by_continuation(self, failed: "RootSearch[_Trial]", origin: Block, target: Array) -> "_Trial | None":
        """Return the root at the end of a path from the centre, or None if there is none on the way.

        The model may fail at a Gaussian draw, which is far from the data, and work at its root. Along the path the
        noise grows from zero, and the bend about as its square. The `failed` search gets the solves and the failure.
        """
        prior = self.posterior.prior
        centre = prior.center + prior.root(self.gaussian.mean_position)
        done, step, bend = 0.0, 0.5, np.zeros(self.rank)
        while step >= SHORTEST_STEP:
            share = min(done + step, 1.0)
            search = self._search(centre + (origin - centre) * share, share * target)
            root = search.root(share * target + share**2 * bend, persist=False)
            failed.solves += search.solves
            if root is None:
                step, failed.failure = step / 2, search.failure
            elif share == 1:
                return root
            else:
                root.close()
                done, bend = share, (root.point - share * target) / share**2
        return None

    def _log_density(self, positions: Block, xi: Block, coordinates: Array, equations: Array) -> Array:
        """Return the log density against the prior, without the determinant of the Jacobian of F in S v."""
        squares = np.sum(coordinates**2 - equations**2, axis=0) / 2
        gaussians = self._rest.log_density(positions) + self.noise.log_density(xi)
        return gaussians + squares + np.log(self.scales).sum()

    def roots_of(self, images: Images) -> Array:
        """Return S v by column, which is NaN where there is no root."""
        roots = self.scales[:, None] * self.axes.pair(images.positions - self.gaussian.mean_position)
        return np.where(np.isfinite(images.misfits), roots, np.nan)

    def differ(self, first: Block, second: Block) -> np.ndarray:
        """Return by column whether two positions that solve the same equations are different roots."""
        return np.linalg.norm(self.scales[:, None] * self.axes.pair(first - second), axis=0) > SAME_ROOT

    def log_densities_at(self, images: Images) -> tuple[Array, np.ndarray]:
        """Return this map's log density at another map's images, and the solves that each took.

        The equations tell which noise could lead there. Only a search from that noise tells whether it does.
        """
        log_densities, solves = np.full(len(images.misfits), -np.inf), np.zeros_like(images.solves)
        if not len(solved := np.flatnonzero(np.isfinite(images.misfits))):
            return log_densities, solves
        positions, likelihood = images.positions[solved], self.posterior.likelihood
        features = np.array([stabilized(likelihood, each)[0] for each in images.predictions[:, solved].T]).T
        coordinates = self.axes.pair(positions - self.gaussian.mean_position)
        equations = self.equations(coordinates, features)
        xi = self._rest.standardize(positions) + self._along_axes(equations - coordinates)
        rough = self._log_density(positions, xi, coordinates, equations)
        if not self.rank:
            log_densities[solved] = rough
        elif (may_lead := rough > images.log_densities[solved] - NEGLIGIBLE_LOG_DENSITY).any():
            own = self.push(self.noise.standardize(xi[may_lead]))
            is_reached = np.isfinite(own.misfits) & ~self.differ(own.positions, positions[may_lead])
            log_densities[solved[may_lead]] = np.where(is_reached, own.log_densities, -np.inf)
            solves[solved[may_lead]] = own.solves
        return log_densities, solves


class _Trial:
    """The equations of one draw at one point S v, with the model solved there."""

    def __init__(
        self, owner: TransportMap, origin: Block, target: Array, point: Array, near: "_Trial | None"
    ) -> None:
        self._owner, self.point = owner, point
        coordinates, posterior = (point / owner.scales)[:, None], owner.posterior
        solve = posterior.misfit_at(
            origin + owner.directions @ coordinates,
            near._linearization if near else None,
            derivatives=False,
            limit=MAX_MISFIT,
        )
        self._linearization: Linearization = solve.linearization
        self.misfit = solve.value
        self.prediction = self._linearization.value
        features, self._slopes, _ = stabilized(posterior.likelihood, self.prediction)
        self.residual = owner.equations(coordinates, features[:, None])[:, 0] - target
        if not np.isfinite(self.residual @ self.residual):
            self.close()
            raise SolveError("the model's prediction is too far from the data")

    def jacobian(self) -> Array:
        """Return the Jacobian of F in S v, by one tangent solve for each direction."""
        owner = self._owner
        matrix = np.eye(owner.rank)
        for part in slices(owner.rank, JACOBIAN_WIDTH):
            changes = self._linearization.jacobian(owner.directions[part])
            matrix[:, part] += owner.tests.T @ (self._slopes[:, None] * changes)
        return matrix / owner.scales / owner.scales[:, None]

    def final_determinant(self) -> tuple[float, float]:
        """Close this trial, and return its Jacobian's sign and log determinant. The sign is 0 if there is none."""
        try:
            sign, log_det = np.linalg.slogdet(self.jacobian())
        except SolveError:
            return 0.0, 0.0
        finally:
            self.close()
        return (float(sign), float(log_det)) if np.isfinite(log_det) else (0.0, 0.0)

    def close(self) -> None:
        self._linearization.close()
