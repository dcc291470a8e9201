"""Taylor models of a quantity around the mean of a Gaussian, as polynomials in standard normal numbers."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from infdim_bayes.core.distributions.low_rank import Approximation, LowRankGaussian
from infdim_bayes.core.models.base import Linearization, Model
from infdim_bayes.core.models.transformed import bound
from infdim_bayes.core.sensors import SensorTable
from infdim_bayes.errors import InputError, SolveError
from infdim_bayes.inference.gaussian.divergence import gaussian_of
from infdim_bayes.linalg.blocks import Block, slices
from infdim_bayes.linalg.eigen import axes_beyond, shared_eigh
from infdim_bayes.linalg.random import Key
from infdim_bayes.runtime.checks import Array

TRACE_PROBES = 16
"""The probes of Hutchinson's estimate of a trace. It was chosen by judgement, and the estimate's error is reported."""


class Quantity:
    """A model's outputs, or their logarithms, as functions of a Gaussian's standardized coordinates.

    Attributes:
        centre: The Gaussian's mean, in the coordinate x.
    """

    def __init__(self, gaussian: LowRankGaussian, model: Model, is_log: bool = False) -> None:
        if not isinstance(model, Model):
            raise InputError(
                f"expected a model of the parameter, such as a SteadyPDE, not a {type(model).__name__}"
            )
        self.gaussian, self.prior, self._is_log = gaussian, gaussian.prior, is_log
        self.forward = bound(model, gaussian.prior)
        self.centre = self.prior.center + self.prior.root(gaussian.mean_position)

    @staticmethod
    def under(distribution: object, model: Model, is_log: bool = False) -> "Quantity":
        """Return the quantity for a user's Gaussian, with the right covariances of its outputs to first order."""
        quantity = Quantity(gaussian_of(distribution, "the distribution"), model, is_log)

        def gradients() -> Block:
            with quantity.forward.at(quantity.centre) as here:
                return quantity.gaussian.power(quantity.gradients(here), 0.5)

        if isinstance(distribution, Approximation):
            quantity.gaussian = distribution.gaussian_for(gradients)
        return quantity

    def sensor_table(self) -> pd.DataFrame:
        """Return what describes each output, such as its sensor's name and place."""
        return SensorTable(self.forward.sensors, self.forward.size).table()

    def shifts(self, noise: Block) -> Block:
        """Return the shifts of x from the centre that standardized dual vectors stand for."""
        return self.prior.root(self.gaussian.power(noise, -0.5))

    def shifts_transpose(self, gradients: Block) -> Block:
        """Apply the transpose of `shifts`, which takes gradients in x to standardized ones."""
        return self.gaussian.power(self.prior.root_transpose(gradients), -0.5)

    def outputs(self, values: Array) -> Array:
        """Return the quantity for these data of the model."""
        if self._is_log and not (values > 0).all():
            raise SolveError(
                f"log=True needs a positive quantity, but it is {values.min():g} for some parameter"
            )
        return np.log(values) if self._is_log else values

    def values(self, parameters: Block) -> Array:
        """Return the outputs, with a column for each parameter x. Groups of ranks divide the solves among them."""

        def solve_each(mine: Block) -> Array:
            columns = np.empty((self.forward.size, mine.width))
            for index, there in enumerate(self.forward.at_each(mine)):
                if isinstance(there, SolveError):
                    raise there
                with there:
                    columns[:, index] = self.outputs(there.value)
            return columns

        try:
            return self.forward.groups.share(solve_each, parameters)
        except SolveError as error:
            raise SolveError(f"the quantity has no value at one of the draws: {error}") from error

    def _weights(self, here: Linearization, rows: np.ndarray) -> Array:
        """Return, by column, the derivatives of these outputs in the model's data."""
        weights = np.zeros((self.forward.size, len(rows)))
        weights[rows, np.arange(len(rows))] = 1 / here.value[rows] if self._is_log else 1.0
        return weights

    def gradients(self, here: Linearization) -> Block:
        """Return the standardized gradient of every output, for one adjoint solve each."""
        here.prepare_jacobian()
        rows, gradients = np.arange(self.forward.size), self.prior.space.zeros(self.forward.size)
        for part in slices(len(rows)):
            gradients.array[:, part] = self.shifts_transpose(
                here.transpose(self._weights(here, rows[part]))
            ).array
        return gradients

    def hessian(self, here: Linearization, row: int) -> Callable[[Block], Block]:
        """Return the standardized Hessian of one output, as an operator on dual vectors."""
        weights = self._weights(here, np.array([row]))
        pullback = here.pull_back(weights[:, 0])
        log_curvature = -(weights**2) if self._is_log else np.zeros_like(weights)
        return lambda duals: Block.join(
            [
                self.shifts_transpose(
                    pullback.hessian(self.shifts(duals[part]), lambda data: log_curvature * data)
                )
                for part in slices(duals.width)
            ]
        )


@dataclass(frozen=True)
class Polynomial:
    """The polynomial `constant` + sum of (`gradients` x + `eigenvalues` (x^2 - 1) / 2), in standard normal x.

    Its mean is `constant`. The x are independent: they are the pairings of the orthonormal `axes` with white noise.
    """

    constant: float
    gradients: Array
    eigenvalues: Array
    axes: Block
    constant_error: float = 0.0  # the standard error of the constant
    tail_variance: float = 0.0  # the variance of the quadratic terms that are left out

    @staticmethod
    def linear(value: float, gradient: Block, length: float) -> "Polynomial":
        """Return the first-order model, for a standardized gradient of this `length`."""
        return Polynomial(value, np.array([length]), np.zeros(1), gradient * (1 / (length or 1.0)))

    @staticmethod
    def quadratic(
        quantity: Quantity,
        value: float,
        gradient: Block,
        hessian: Callable[[Block], Block],
        rank: int,
        key: Key,
    ) -> "Polynomial":
        """Return the second-order model.

        A randomized range finder (Halko, Martinsson and Tropp 2011) gives the Hessian's leading eigenpairs, and
        Hutchinson's estimator the trace of the rest, as in Hutch++ (Meyer, Musco, Musco and Woodruff 2021).
        """
        prior, mass = quantity.prior, quantity.prior.mass
        sketch = hessian(prior.white_noise(key, range(min(rank, prior.space.size + 4))))
        axes = axes_beyond(sketch, prior.space.zeros(0), mass, 0.0)
        eigenvalues, constant_error, tail_variance, images = np.empty(0), 0.0, 0.0, axes
        if axes.width:
            images = hessian(duals := mass(axes))
            projected = images.pair(duals)
            eigenvalues, rotation = shared_eigh(axes.space.comm, (projected + projected.T) / 2)
            axes, value = axes @ rotation, value + eigenvalues.sum() / 2
        if axes.width >= min(rank, prior.space.size + 1):
            noise = prior.white_noise(key, range(rank, rank + TRACE_PROBES))
            noise = noise - mass(axes @ axes.pair(noise))
            rest = hessian(noise)
            traces = rest.pair_columns(noise) / 2
            off_diagonal = images.pair_columns(mass(images)).sum() - eigenvalues @ eigenvalues
            value, constant_error = value + traces.mean(), float(traces.std(ddof=1) / np.sqrt(TRACE_PROBES))
            tail_variance = float(rest.pair_columns(mass(rest)).mean() + off_diagonal) / 2
        along = axes.pair(mass(gradient))
        beyond = gradient - axes @ along
        last = Polynomial.linear(value, beyond, prior.norm(beyond))
        gradients = np.append(along, last.gradients)
        return Polynomial(
            value,
            gradients,
            np.append(eigenvalues, 0),
            Block.join([axes, last.axes]),
            constant_error,
            tail_variance,
        )

    @property
    def variance(self) -> float:
        """The variance, without `tail_variance`."""
        return float(self.gradients @ self.gradients + self.eigenvalues @ self.eigenvalues / 2)

    def __call__(self, x: Array) -> Array:
        """Return the values at x, which has a row for each axis and a column for each draw."""
        return self.constant + self.gradients @ x + self.eigenvalues @ (x**2 - 1) / 2
