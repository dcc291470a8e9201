"""A cheap stand-in for a posterior with level sets: their maps are exact, and the model behind them is linearised.

The model is linearised in its `Features`, and the data are reduced to the combinations that those can move. True solves
with sharp materials measure the error of the linearisation and of the smoothed steps. Its mean is taken out, and its
variance is added to the noise. That is the approximation error approach of Kaipio and Somersalo (2007), taken over the
posterior as by Cui, Fox and O'Sullivan (2011).
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from infdim_bayes.core.distributions.low_rank import Approximation
from infdim_bayes.core.posterior import Posterior
from infdim_bayes.errors import SolveError
from infdim_bayes.linalg.blocks import Block, slices
from infdim_bayes.linalg.eigen import shared_eigh
from infdim_bayes.linalg.random import Key
from infdim_bayes.materials.deadline import Deadline
from infdim_bayes.materials.features import Features
from infdim_bayes.runtime.checks import Array

FIRST_PROBES, MAX_PROBES, MAX_PROBE_VALUES = 32, 512, 2**25
"""The least and the most draws whose tangents find the combinations of the data, and the most numbers in those. A
combination that is missed only widens the result."""
NEGLIGIBLE, MISSED = 0.02, 2.0
"""In units of the noise's variance: a combination that varies less than the first is dropped, and draws are added
until new ones vary less than the second in all that is missed. They were chosen by judgement."""
SATURATIONS = (np.inf, 4.0, 2.0, 1.0)
"""The response to a change d of a level set's feature is taken as s tanh(d / s), for whichever of these s errs least.
For a small round inclusion in a plane conductor, 2 is exact."""


@dataclass(frozen=True)
class Reduction:
    """Combinations of the residuals, with independent noise of unit variance: `offset` + `tests`' times the data.

    A likelihood that is not Gaussian is replaced by its Gauss-Newton form, as in Laplace's approximation.

    Attributes:
        remainder: Gives a prediction's weighted misfit less that form, up to a constant.
    """

    tests: Array
    offset: Array
    remainder: Callable[[Array], float]

    @staticmethod
    def of(
        features: Features, posterior: Posterior, gaussian: Approximation, key: Key, deadline: Deadline
    ) -> "Reduction":
        """Return the combinations that draws of the Gaussian move, by a randomised range finder."""
        centre, weight, size = features(gaussian.center)[0], posterior.weight, features.forward.size
        most = max(min(MAX_PROBES, MAX_PROBE_VALUES // size), FIRST_PROBES)
        changes, factors = np.empty((size, 0)), np.empty((0, 0))
        with features.forward.at(centre) as here:
            phi, prediction = posterior.likelihood.at(here.value), here.value
            while (done := changes.shape[1]) < most:
                numbers = range(done, min(max(2 * done, FIRST_PROBES), most))
                for part in slices(len(numbers)):
                    draws = features(gaussian.center + gaussian.fluctuations(key, numbers[part]))[0]
                    changes = np.hstack([changes, here.jacobian(draws - centre)])
                    deadline.check()
                whitened = np.sqrt(weight) * phi.fisher.root_transpose(changes)
                gram = whitened.T @ whitened
                missed = np.trace(gram[done:, done:]) - np.sum((factors.T @ gram[:done, done:]) ** 2)
                squares, rotation = shared_eigh(posterior.comm, gram)
                kept = squares > max(NEGLIGIBLE * len(gram), 1e-13 * squares[0])
                factors = rotation[:, kept] / np.sqrt(squares[kept])
                if posterior.comm.bcast(missed < MISSED * len(numbers) or kept.sum() < len(gram) / 2):
                    break
        basis = weight * changes @ factors
        tests = phi.fisher(basis) if basis.size else basis

        def remainder(other: Array) -> float:
            change = other - prediction
            form = change @ (phi.gradient + phi.fisher(change[:, None])[:, 0] / 2)
            return weight * float(posterior.likelihood.misfit(other) - form)

        return Reduction(tests, basis.T @ phi.gradient - tests.T @ prediction, remainder)

    def __call__(self, prediction: Array) -> Array:
        return self.offset + self.tests.T @ prediction


@dataclass(frozen=True)
class LinearModel:
    """The reduced residuals as `offset` + `rows` paired with the features' change from `centre`.

    Attributes:
        variances: Those of its error, where the noise has 1.
        saturation: One of `SATURATIONS`.
    """

    features: Features
    reduction: Reduction
    centre: Block
    rows: Block
    offset: Array
    variances: Array
    saturation: float = np.inf

    @staticmethod
    def at(features: Features, reduction: Reduction, centre: Block, deadline: Deadline) -> "LinearModel":
        """Return the tangent of the model at these features. Each reduced residual costs an adjoint solve."""
        rows = features.space.zeros(count := len(reduction.offset), dual=True)
        with features.forward.at(centre) as here:
            here.prepare_jacobian()
            for part in slices(count):
                rows.array[:, part] = here.transpose(reduction.tests[:, part]).array
                deadline.check()
            return LinearModel(features, reduction, centre, rows, reduction(here.value), np.zeros(count))

    def _changes(self, features: Block) -> tuple[Block, Array | float]:
        """Return the saturated changes from the centre, and their derivatives."""
        changes, rows = features - self.centre, self.features.is_level_set
        if self.saturation == np.inf:
            return changes, 1.0
        bounded = np.tanh(changes.array / self.saturation) * rows
        return changes.like(np.where(rows, self.saturation * bounded, changes.array)), 1 - bounded**2

    def residuals(self, coordinates: Block) -> tuple[Array, Callable[[Array], Block]]:
        """Return the residuals over their standard deviations, and the transposed derivatives, column by column."""
        features, pull = self.features(coordinates)
        (changes, slopes), scales = self._changes(features), (1 + self.variances[:, None]) ** -0.5
        residuals = scales * (self.offset[:, None] + self.rows.pair(changes))
        return residuals, lambda weights: pull(self.rows @ (scales * weights) * slopes)

    def true_residuals(self, features: Block, deadline: Deadline) -> tuple[Array, Array]:
        """Return the reduced residuals of the model itself, which are NaN where it fails, and the remainders."""
        residuals, remainders = np.full((len(self.offset), features.width), np.nan), np.zeros(features.width)
        for column, point in enumerate(self.features.forward.at_each(features)):
            if not isinstance(point, SolveError):
                with point, suppress(SolveError):  # the likelihood may exclude the prediction
                    remainders[column] = self.reduction.remainder(point.value)
                    residuals[:, column] = self.reduction(point.value)
            deadline.check()
        return residuals, remainders

    def errors(self, features: Block, true_residuals: Array) -> Array:
        """Return the true residuals less this model's."""
        return true_residuals - self.offset[:, None] - self.rows.pair(self._changes(features)[0])

    def corrected(self, features: Block, true_residuals: Array) -> Self:
        """Return the model with the saturation, the mean error and the error's variances of these true solves."""
        candidates = []
        for saturation in SATURATIONS:
            errors = (model := replace(self, saturation=saturation)).errors(features, true_residuals)
            variances = errors.var(axis=1, ddof=1) * (1 + 1 / features.width)
            candidates.append(replace(model, offset=self.offset + errors.mean(axis=1), variances=variances))
        return min(candidates, key=lambda model: round(np.log1p(model.variances).sum(), 6))
