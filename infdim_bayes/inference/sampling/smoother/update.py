"""The Kalman update for a linear fit, with the prior's exact covariance, and the fit's error added to the noise."""

from dataclasses import dataclass

import numpy as np

from infdim_bayes.core.distributions.low_rank import LowRankGaussian
from infdim_bayes.core.likelihoods.model_error import FOLDS, Covariance, held_out_covariance
from infdim_bayes.core.posterior import Posterior
from infdim_bayes.inference.sampling.smoother.readings import Readings
from infdim_bayes.inference.sampling.smoother.regression import LinearFit
from infdim_bayes.inference.sampling.smoother.sites import gaussian_sites
from infdim_bayes.inference.sampling.smoother.walls import Walls
from infdim_bayes.linalg.blocks import Block
from infdim_bayes.linalg.random import Key
from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.collectives import on_root
from infdim_bayes.runtime.stored_names import stored_as

MAX_ERRORS = 200
"""The covariance of the fit's error is estimated from so many runs at most. Its time grows with the cube."""
NEGLIGIBLE = 1e-3
"""A direction is dropped if the data change its mean and its spread by less than this, in standard deviations."""


@stored_as(
    "SmootherUpdate",
    "gaussian",
    "gain",
    "aims",
    "widened",
    "plain",
    "precisions",
    "offset",
    "factor",
    "walls",
)
@dataclass(frozen=True)
class Update:
    """The posterior of a linear fit, and the moves that bring members to it.

    A member is a position of white noise, plus M times a whitened *shift*. It has standard normal *perturbations* of
    the data too. The matrices have a row for each datum, and a column for each eigenpair of the Gaussian.

    Attributes:
        gaussian: That posterior.
        gain: Projects decorrelated predictions, in units of the noise plus the fit's error.
        aims: That projection of the readings.
        widened: Projects perturbations that stand for the noise plus the fit's error.
        plain: Projects those that stand for the noise alone.
        precisions: That of each decorrelated datum, or of its site.
        offset: The standardized data that the fit gives at the prior's centre.
        factor: A root of their covariance under the prior, the fit's error included.
        walls: The detection limits that members can be made to respect, if there are any.
    """

    gaussian: LowRankGaussian
    gain: Array
    aims: Array
    widened: Array
    plain: Array
    precisions: Array
    offset: Array
    factor: Array
    walls: Walls | None

    @staticmethod
    def of(posterior: Posterior, readings: Readings, fit: LinearFit) -> "Update":
        """Return the update for a fit. Collective."""
        prior, errors = posterior.prior, fit.errors[:, :MAX_ERRORS]
        offset, factor = readings.decorrelated(fit.offset[:, None])[:, 0], readings.decorrelated(fit.factor)

        def dense_part() -> tuple[Array, ...]:
            error = _covariance_of(readings.decorrelated(errors), posterior.weight)
            marginal = Covariance(error.diagonal, np.hstack([factor, error.root]))
            values, precisions = gaussian_sites(readings, posterior.weight, offset, marginal)
            return (precisions, *_projections(factor, values - offset, precisions, error), values)

        precisions, roots, rotation, gain, widened, plain, values = on_root(prior.space.comm, dense_part)
        vectors = fit.axes @ rotation
        along = roots / (1 + roots**2) * ((values - offset) @ gain)
        gaussian, walls = LowRankGaussian(prior, vectors @ along[:, None], roots**2, vectors), None
        if (sides := readings.sides) is not None:
            rows = readings.others
            images = sides[:, None] * factor[rows] @ rotation
            margins, sites = sides * offset[rows] + images @ along, (sides * values[rows], precisions[rows])
            walls = Walls(images / np.hypot(1, roots), margins, *sites, posterior.weight)
            walls = walls.near(readings.decorrelated(errors)[rows].std(axis=1))
        whole = np.hstack([fit.factor, errors / np.sqrt(errors.shape[1])])
        gain, widened, plain, whole = map(np.ascontiguousarray, (gain, widened, plain, whole))
        return Update(gaussian, gain, values @ gain, widened, plain, precisions, fit.offset, whole, walls)

    @property
    def effective_dimension(self) -> float:
        """The number of directions that the data determine."""
        return float(np.sum(self.gaussian.values / (1 + self.gaussian.values)))

    def shifts(self, noise: Block, perturbations: Array, *, widened: bool = False) -> Block:
        """Return the shifts of new members, for which the model's own departure from the fit stands for its error.

        If they are `widened`, the perturbations stand for that too, and the members are draws of the Gaussian.
        """
        values, vectors = self.gaussian.values[:, None], self.gaussian.vectors
        projected = (self.widened if widened else self.plain).T @ perturbations
        pulls = np.sqrt(values) * projected - values * vectors.pair(noise)
        return self.gaussian.mean + vectors @ (pulls / (1 + values))

    def within_limits(self, noise: Block, perturbations: Array, key: Key) -> Array:
        """Return the perturbations with which these members follow the `walls` themselves, and not their sites."""
        if (walls := self.walls) is None:
            return perturbations
        roots = np.sqrt(self.gaussian.values)[:, None]
        draws = (self.gaussian.vectors.pair(noise) + roots * (self.plain.T @ perturbations)) / np.hypot(
            1, roots
        )
        moves = on_root(noise.space.comm, lambda: walls.moves(draws, key.generator()))
        return perturbations + np.linalg.lstsq(self.plain.T, moves * np.hypot(1, roots) / roots)[0]

    def steps(self, noise: Block, perturbations: Array, shifts: Block, decorrelated: Array) -> Block:
        """Return each member's Gauss-Newton step of randomised maximum likelihood, from its own predictions."""
        values, vectors = self.gaussian.values[:, None], self.gaussian.vectors
        misfits = self.aims[:, None] - self.gain.T @ decorrelated + self.plain.T @ perturbations
        along = vectors.pair(self.gaussian.prior.mass(shifts))
        return vectors @ ((np.sqrt(values) * misfits + values * along) / (1 + values)) - shifts

    def lengths(self, steps: Block) -> Array:
        """Return the length of each step, in the Gaussian's standard deviations."""
        duals = self.gaussian.prior.mass(steps)
        along = self.gaussian.vectors.pair(duals)
        return np.sqrt(steps.pair_columns(duals) + self.gaussian.values @ along**2)


def _covariance_of(errors: Array, weight: float) -> Covariance:
    """Return the covariance of the fit's error, from a sample. A very small one counts along its span and beside it."""
    count = errors.shape[1]
    if count < 2 * FOLDS:
        return Covariance(np.mean(errors**2, axis=1), errors / np.sqrt(count))
    found = held_out_covariance(np.sqrt(weight) * errors)
    return Covariance(found.diagonal / weight, found.root / np.sqrt(weight))


def _projections(factor: Array, misfits: Array, precisions: Array, error: Covariance) -> tuple[Array, ...]:
    """Return the whitened factor's singular values and right vectors, and the `gain`, `widened` and `plain`."""
    roots, scales = np.sqrt(precisions)[:, None], np.sqrt(1 + precisions * error.diagonal)[:, None]
    axes, lengths, _ = np.linalg.svd(roots * error.root / scales, full_matrices=False)
    losses = 1 - (1 + lengths[:, None] ** 2) ** -0.5

    def shrunk(block: Array) -> Array:
        return block - axes @ (losses * (axes.T @ block))

    left, singular, right = np.linalg.svd(shrunk(roots * factor / scales), full_matrices=False)
    plain = shrunk(left) / scales
    kept = singular * np.hypot(1, misfits @ (roots * plain)) > NEGLIGIBLE
    return singular[kept], right[kept].T, roots * plain[:, kept], left[:, kept], plain[:, kept]
