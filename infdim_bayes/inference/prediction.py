"""What a distribution of the parameter says of other quantities."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtr, ndtri
from scipy.stats import qmc

from ..core.distribution import Empirical
from ..core.low_rank import LowRank
from ..core.model import Model
from ..errors import Array, InputError, finite_array, positive_number, whole_number
from ..linalg.blocks import slices
from ..linalg.random import Key
from ..progress import Progress
from .divergence import gaussian_of
from .mcmc import Chains
from .results import Numbers
from .taylor import Polynomial, Quantity

TABLE = 2**16
"""The quasi-random points at which a quadratic's distribution is tabulated. They cost no solve."""


def predict(
    distribution: Any,
    quantity: Model,
    *,
    order: int = 1,
    draws: int = 0,
    seed: int = 0,
    log: bool = False,
    rank: int = 48,
    progress: bool = True,
) -> "Prediction":
    """The distribution of each output of a model, under a prior, an approximation, chains or particles.

    Chains and particles take one solve for each kept draw, and no options but `log`.

    Args:
        order: Of the Taylor model. For each output, 1 takes an adjoint solve, and 2 about twice `rank` Hessian products.
        draws: With so many solves, the Taylor model's error is corrected, and there are standard errors.
        log: Predict the outputs' logarithms.
    """
    if (
        whole_number("order", order) > 2
        or whole_number("draws", draws) in range(1, 8)
        or not (order or draws)
    ):
        raise InputError("the order must be 0, 1 or 2, and draws 0 or at least 8; order 0 needs draws")
    if isinstance(distribution, Empirical):
        return _from_kept_draws(distribution, quantity, log)
    given, key = Quantity(gaussian_of(distribution, "the distribution"), quantity, log), Key(seed, (8,))
    prior, size, forward = given.prior, given.forward.size, given.forward
    with Progress(
        forward.groups.world_of(forward.comm), "Prediction", progress and bool(draws or order > 1)
    ) as report:
        with forward.at(given.centre) as here:
            values = given.finished(here.value)
            slopes = given.slopes(here) if order else prior.space.zeros(size)
            models = []
            for row, value in enumerate(values):
                if order < 2:
                    models.append(Polynomial.linear(value, slopes[row], prior.norm(slopes[row])))
                    continue
                hessian, rank = given.hessian(here, row), whole_number("rank", rank, 1)
                models.append(Polynomial.quadratic(given, value, slopes[row], hessian, rank, key.at(0)))
                report.count(row + 1, size, "Hessians")
        found, controls = np.empty((2, size, draws))
        for part in slices(draws):
            noise = prior.white_noise(key.at(1), range(draws)[part])
            found[:, part] = given.values(given.centre + given.push(noise))
            controls[:, part] = [each(each.axes.pair(noise)) for each in models]
            report.count(part.stop, draws, "draws")
    laws = [_Law.of(each) for each in models]
    if draws:
        return Prediction(
            [
                _Sampled(*each, np.ones(draws) / draws, _independent)
                for each in zip(found, controls, laws, strict=True)
            ]
        )
    return Prediction(laws)


def _from_kept_draws(result: Any, quantity: Model, log: bool) -> "Prediction":
    if len(result.draws) < 8:
        raise InputError("a prediction needs at least 8 kept draws")
    prior, weights = result.posterior.prior, result.weights
    found = Quantity(LowRank.of_prior(prior), quantity, log).values(
        prior.coordinate(result.draws.block, "a draw")
    )

    def error(terms: Array) -> float:
        """From the means of batches: each line of descent of particles, and stretches of each chain."""
        lines = result.settings["chains"] if isinstance(result, Chains) else result.summary()["particles"]
        shares = ((terms - weights @ terms) * weights).reshape(-1, lines)
        pieces = np.array_split(
            shares, max(int(np.sqrt(len(shares)) / 2), 1) if isinstance(result, Chains) else 1
        )
        sums = np.ravel([each.sum(axis=0) for each in pieces])
        return float(np.sqrt(sums @ sums * len(sums) / max(len(sums) - 1, 1)))

    return Prediction([_Sampled(each, 0 * each, _Law(0.0, 0.0), weights, error) for each in found])


def _independent(terms: Array) -> float:
    return float(terms.std(ddof=2) / np.sqrt(len(terms)))


@dataclass(frozen=True)
class _Law:
    """That of a Taylor model: Gaussian, unless it has a sorted `table`. `variance` leaves out the `tail`."""

    mean: float
    variance: float
    table: Array | None = None
    mean_error: float = 0.0
    tail: float = 0.0
    std_error, reduction = 0.0, 1.0

    @staticmethod
    def of(model: Polynomial) -> "_Law":
        table = None
        if model.bends.any():
            uniform = qmc.Sobol(len(model.bends), seed=0).random(TABLE)
            table = np.sort(model(ndtri(uniform.T + 2.0**-32)))
        return _Law(model.constant, model.variance, table, model.error, model.tail)

    @property
    def std(self) -> float:
        return float(np.sqrt(self.variance + max(self.tail, 0.0)))

    def above(self, threshold: Any) -> Any:
        if self.table is not None:
            return 1 - np.searchsorted(self.table, threshold, "right") / TABLE
        return (
            ndtr((self.mean - threshold) / self.variance**0.5)
            if self.variance
            else 1.0 * (self.mean > threshold)
        )

    def probability(self, threshold: float) -> tuple[float, float]:
        return float(self.above(threshold)), 0.0

    def quantile(self, probability: float) -> float:
        if self.table is not None:
            return float(np.quantile(self.table, probability))
        return float(self.mean + ndtri(probability) * self.variance**0.5)


class _Sampled:
    """Draws of a quantity, and of a control whose law is known. Each estimate takes as much of the control as helps."""

    def __init__(
        self, values: Array, controls: Array, law: _Law, weights: Array, error: Callable[[Array], float]
    ) -> None:
        self._values, self._controls, self._law, self._weights, self._error = (
            values,
            controls,
            law,
            weights,
            error,
        )
        self.mean, self.mean_error = self._estimate(values, controls, law.mean)
        self.reduction = (error(values) / self.mean_error) ** 2 if self.mean_error else 1.0
        variance, slack = self._estimate((values - self.mean) ** 2, (controls - law.mean) ** 2, law.variance)
        self.std = float(np.sqrt(max(variance, 0.0)))
        self.std_error = slack / (2 * self.std) if self.std else 0.0

    def _estimate(
        self, terms: Array, controls: Array, known: float, share: float | None = None
    ) -> tuple[float, float]:
        """A share that is fitted hides the errors of the draws that decide it, so those are taken as if left out."""
        offsets, leverage = controls - controls.mean(), np.zeros(1)
        if share is None and np.ptp(controls):
            share = float(np.clip(offsets @ terms / (offsets @ offsets), 0, 2))
            leverage = offsets**2 / (offsets @ offsets)
        estimate = float(self._weights @ (rest := terms - (share or 0.0) * (controls - known)))
        return estimate, self._error((rest - estimate) / (1 - leverage))

    @property
    def _tail_share(self) -> float:
        """Few draws pass a far threshold, so all of them decide whether the control serves for probabilities."""
        return float(np.var(self._values - self._controls) < np.var(self._values) / 4)

    def probability(self, threshold: float) -> tuple[float, float]:
        passes = (1.0 * (each > threshold) for each in (self._values, self._controls))
        estimate, error = self._estimate(
            next(passes), next(passes), self._law.above(threshold), self._tail_share
        )
        return float(np.clip(estimate, 0, 1)), float(
            np.hypot(error, 1.5 / len(self._values))
        )  # for what no draw shows

    def quantile(self, probability: float) -> float:
        """The draws' own, less the error that the control's has."""
        own, control = (
            np.quantile(each, probability, weights=self._weights, method="inverted_cdf")
            for each in (self._values, self._controls)
        )
        return float(own + self._tail_share * (self._law.quantile(probability) - control))


@dataclass(frozen=True, eq=False, repr=False)
class Prediction(Numbers):
    """Arrays, with an entry for each output. Errors are those of sampling; they leave out a Taylor model's own."""

    title = "Prediction"
    _outputs: Any
    mean: Array = field(init=False)
    std: Array = field(init=False)
    mean_error: Array = field(init=False)
    std_error: Array = field(init=False)
    variance_reduction: Array = field(init=False)  # of the mean's estimate, by the control variate

    def __post_init__(self) -> None:
        for name in ("mean", "std", "mean_error", "std_error", "variance_reduction"):
            values = [getattr(each, name.removeprefix("variance_")) for each in self._outputs]
            object.__setattr__(self, name, np.array(values))

    def quantile(self, probability: float) -> Array:
        if positive_number("probability", probability) >= 1:
            raise InputError(f"probability must be below 1, not {probability!r}")
        return np.array([each.quantile(probability) for each in self._outputs])

    def _probabilities(self, above: ArrayLike) -> Array:
        if (levels := finite_array("above", above)).shape not in ((), self.mean.shape):
            raise InputError(f"above must be a number, or one for each of the {len(self.mean)} outputs")
        pairs = zip(self._outputs, np.broadcast_to(levels, self.mean.shape), strict=True)
        return np.array([each.probability(level) for each, level in pairs])

    def probability(self, *, above: ArrayLike) -> Array:
        """That each output exceeds a threshold."""
        return self._probabilities(above)[:, 0]

    def probability_error(self, *, above: ArrayLike) -> Array:
        return self._probabilities(above)[:, 1]

    def summary(self) -> dict[str, Any]:
        numbers = {"mean": self.mean, "mean_error": self.mean_error, "std": self.std}
        numbers |= {"lower": self.quantile(0.025), "upper": self.quantile(0.975)}
        return {name: each.item() if len(each) == 1 else each.tolist() for name, each in numbers.items()}
