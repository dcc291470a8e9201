"""Forward propagation of uncertainty: what a distribution of the parameter says of other quantities."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from infdim_bayes.core.distributions.gaussian import GaussianMeasure
from infdim_bayes.core.distributions.low_rank import LowRankGaussian
from infdim_bayes.core.models.base import Model
from infdim_bayes.core.posterior import Posterior
from infdim_bayes.errors import InputError
from infdim_bayes.inference.decisions.control_variates import SampledScalar, ScalarDistribution
from infdim_bayes.inference.decisions.skew import skew_of
from infdim_bayes.inference.decisions.taylor_model import Polynomial, Quantity
from infdim_bayes.inference.gaussian.laplace import LaplaceApproximation
from infdim_bayes.inference.monte_carlo import MIN_DRAWS, BatchMeans, MonteCarloResult
from infdim_bayes.inference.records import Record
from infdim_bayes.inference.restart.packing import record_of_state, state_in
from infdim_bayes.inference.results import INTERVAL, Result
from infdim_bayes.inference.sampling.modes import Mode, Modes
from infdim_bayes.inference.transport.draws import Run
from infdim_bayes.inference.transport.sample import Work
from infdim_bayes.linalg.blocks import Block, Operator, slices
from infdim_bayes.linalg.random import Key, Stream
from infdim_bayes.runtime.checks import Array, finite_array, require_probability, whole_number
from infdim_bayes.runtime.progress import Progress

ORDERS = ("constant", "linear", "quadratic")
DEFAULT_DRAWS = 200
"""The default under a transform, which a Taylor model alone would not follow. It was chosen by judgement: with no
control variate, so many draws give the standard deviation to about 5 %."""


def predict(
    distribution: GaussianMeasure | MonteCarloResult,
    quantity: Model,
    *,
    order: int = 1,
    draws: int | None = None,
    seed: int = 0,
    log: bool = False,
    rank: int = 48,
    skew: bool = True,
    progress: bool = True,
) -> "Prediction":
    """Return the distribution of each output of a model, under a distribution of the parameter.

    For a Gaussian this is a Taylor expansion around the mean, which with `draws` serves as a control variate for
    Monte Carlo. For a Laplace approximation, the quadratic model and the draws follow the posterior, and not the
    Gaussian. The draws are those of `transport`, with no search for modes. A sampler's result takes one solve for each
    kept draw, and no options but `log`.

    Args:
        distribution: A prior, an approximation, or the result of a sampler.
        quantity: The model whose outputs are predicted.
        order: The order of the Taylor model: 0, 1 or 2. For each output, 1 takes an adjoint solve, and 2 takes
            about 2 `rank` Hessian products.
        draws: With so many draws, the Taylor model's error is corrected, and there are standard errors. By default
            there are none, unless the parameter has a transform.
        seed: The seed of all random numbers. The result does not depend on the number of ranks.
        log: Whether to predict the outputs' logarithms.
        rank: At order 2, the number of the Hessian's eigenpairs that are computed.
        skew: For a Laplace approximation, whether to follow the posterior. False takes the Gaussian as it is.
        progress: Whether to show the progress.

    Returns:
        The mean, the standard deviation and the quantiles of each output.

    Raises:
        InputError: If an argument is invalid, or a sampler kept fewer than 8 draws.
        SolveError: If the model fails at the mean or at a draw, or if `log` meets an output that is not positive.
    """
    if draws is None:
        is_transformed = isinstance(distribution, GaussianMeasure) and distribution.transform is not None
        draws = DEFAULT_DRAWS if is_transformed or not order else 0
    if (
        whole_number("order", order) > 2
        or 0 < whole_number("draws", draws) < MIN_DRAWS
        or not (order or draws)
    ):
        raise InputError(
            f"the order must be 0, 1 or 2, and draws 0 or at least {MIN_DRAWS}; order 0 needs draws"
        )
    if isinstance(distribution, MonteCarloResult):
        return _from_kept_draws(distribution, quantity, log)
    given = Quantity.under(distribution, quantity, log)
    key = Stream.PREDICTION.key(seed)
    converged = distribution.converged if isinstance(distribution, Result) else True
    laplace = distribution if isinstance(distribution, LaplaceApproximation) else None
    laplace = laplace if laplace and laplace.is_complete and skew else None
    with Progress(given.forward.world, "Prediction", progress and bool(draws or order > 1)) as report:
        models, shifts = _taylor_models(given, laplace, order, rank, key, report, with_shifts=not draws)
        outputs: Sequence[ScalarDistribution | SampledScalar]
        if not draws:
            outputs = [ScalarDistribution.of(each, with_tail=True) for each in models]
            method = f"the {ORDERS[order]} model" + (
                ", with the posterior's skew" if laplace and order > 1 else ""
            )
            return Prediction(outputs, method, converged, shifts, given.sensor_table())
        if laplace:
            outputs, converged = _by_transport(given, laplace, models, draws, key.at(1), progress)
        else:
            outputs = _corrected_by_draws(given, models, draws, key.at(1), report)
    method = f"{draws} draws of the posterior" if laplace else f"{draws} draws"
    method += f", and the {ORDERS[order]} model" if order else ""
    return Prediction(outputs, method, converged, np.zeros_like(shifts), given.sensor_table())


def _taylor_models(
    quantity: Quantity,
    laplace: LaplaceApproximation | None,
    order: int,
    rank: int,
    key: Key,
    report: Progress,
    *,
    with_shifts: bool,
) -> tuple[list[Polynomial], Array]:
    """Return the Taylor model of each output around the mean, and its shift by the skew with the error of that.

    With `laplace`, the quadratic models are those along its posterior. Draws of that need no shifts.
    """
    prior, size, models = quantity.prior, quantity.forward.size, []
    shifts = np.zeros((size, 2))
    with quantity.forward.at(quantity.centre) as here:
        values = quantity.outputs(here.value)
        gradients = quantity.gradients(here) if order else prior.space.zeros(size)
        if order < 2:
            lengths = [prior.norm(gradients[row]) for row in range(size)]
            return [
                Polynomial.linear(values[row], gradients[row], lengths[row]) for row in range(size)
            ], shifts
        rank = whole_number("rank", rank, 1)
        with laplace.posterior.at(laplace.gaussian.mean) if laplace else nullcontext() as mode:
            for row, value in enumerate(values):
                hessian = quantity.hessian(here, row)
                if laplace and mode:
                    skew = skew_of(
                        quantity, mode, gradients[row], laplace.hessian, key.at(2), with_shift=with_shifts
                    )
                    hessian, value = _difference(hessian, skew.data_hessian), value + skew.half_trace
                    shifts[row] = skew.shift, skew.error
                models.append(Polynomial.quadratic(quantity, value, gradients[row], hessian, rank, key.at(0)))
                report.count(row + 1, size, "Hessians")
    return models, shifts


def _difference(first: Operator, second: Operator) -> Operator:
    return lambda duals: first(duals) - second(duals)


def _by_transport(
    quantity: Quantity,
    laplace: LaplaceApproximation,
    models: list[Polynomial],
    draws: int,
    key: Key,
    progress: bool,
) -> tuple[list[SampledScalar], bool]:
    """Return the distribution of each output from transported draws, and whether those can be trusted.

    The Taylor models are control variates at the noise of the draws, if those are all the map's own.
    """
    gaussian = replace(laplace.gaussian, prior=laplace.posterior.prior)
    run = Run.begin(laplace.posterior, Modes([Mode(gaussian)]), key, progress, may_search=False)
    sample = Work(run).sample(draws, anneal=True, progress=progress)
    values, converged = quantity.values(sample.parameters), sample.numbers["converged"]
    if not sample.is_plain or sample.numbers["failures"]:
        return _uncontrolled(values, sample.weights, sample.batches), converged
    noises = (run.white_noise(range(draws)[part]) for part in slices(draws))
    controls = np.hstack([_controls(models, noise) for noise in noises])
    return _controlled(values, controls, models, sample.weights), converged


def _controls(models: list[Polynomial], noise: Block) -> Array:
    return np.array([model(model.axes.pair(noise)) for model in models])


def _controlled(
    values: Array, controls: Array, models: list[Polynomial], weights: Array
) -> list[SampledScalar]:
    return [
        SampledScalar(values[row], controls[row], ScalarDistribution.of(model, with_tail=False), weights)
        for row, model in enumerate(models)
    ]


def _uncontrolled(values: Array, weights: Array, batches: BatchMeans) -> list[SampledScalar]:
    return [
        SampledScalar(row, np.zeros_like(row), ScalarDistribution(0.0, 0.0), weights, batches)
        for row in values
    ]


def _corrected_by_draws(
    quantity: Quantity, models: list[Polynomial], draws: int, key: Key, report: Progress
) -> list[SampledScalar]:
    """Return the distribution of each output from independent draws, with its Taylor model as the control variate."""
    values, controls = np.empty((2, len(models), draws))
    for part in slices(draws):
        noise = quantity.prior.white_noise(key, range(draws)[part])
        values[:, part] = quantity.values(quantity.centre + quantity.shifts(noise))
        controls[:, part] = _controls(models, noise)
        report.count(part.stop, draws, "draws")
    return _controlled(values, controls, models, np.ones(draws) / draws)


def _from_kept_draws(result: MonteCarloResult, quantity: Model, log: bool) -> "Prediction":
    """Return the prediction from a sampler's draws, with no control variate."""
    if len(result.draws) < MIN_DRAWS:
        raise InputError(f"a prediction needs at least {MIN_DRAWS} kept draws")
    prior, weights = result.posterior.prior, result.weights
    given = Quantity(LowRankGaussian.of_prior(prior), quantity, log)
    values = given.values(prior.coordinate(result.draws.block, "a draw"))
    outputs = _uncontrolled(values, weights, result.batches)
    method, shifts = f"{len(weights)} draws of the posterior", np.zeros((len(values), 2))
    return Prediction(outputs, method, result.converged, shifts, given.sensor_table())


class Prediction(Result):
    """The distributions that `predict` gives. Each array has an entry for each output.

    The errors are those of sampling. They leave out a Taylor model's own.

    Attributes:
        mean: The mean.
        std: The standard deviation.
        mean_error: The standard error of the mean.
        std_error: The standard error of the standard deviation.
        variance_reduction: The factor by which the control variate lowered the variance of the draws.
        skew_shift: The part of the mean that is due to the posterior's skew.
        method: How it was computed, in words.
        converged: Whether the result that it was computed from had converged.
    """

    title = "Prediction"
    kind = "prediction"

    def __init__(
        self,
        outputs: Sequence[ScalarDistribution | SampledScalar],
        method: str,
        converged: bool,
        shifts: Array,
        sensors: pd.DataFrame,
    ) -> None:
        self._shifts, self.sensors = shifts, sensors
        self._outputs, self.method, self.converged = outputs, method, converged
        self.mean, self.std, self.mean_error, self.std_error, self.variance_reduction = (
            np.array([getattr(each, name) for each in outputs])
            for name in ("mean", "std", "mean_error", "std_error", "variance_reduction")
        )
        self.skew_shift, shift_errors = shifts.T
        self.mean = self.mean + self.skew_shift
        self.mean_error = np.hypot(self.mean_error, shift_errors)

    def quantile(self, probability: float) -> Array:
        """Return the value that each output is below with a given probability.

        Args:
            probability: A number between 0 and 1.

        Returns:
            One value for each output.

        Raises:
            InputError: If that is not a probability.
        """
        require_probability(probability)
        return np.array([each.quantile(probability) for each in self._outputs]) + self.skew_shift

    def _probabilities(self, above: ArrayLike) -> Array:
        if (levels := finite_array("above", above)).shape not in ((), self.mean.shape):
            raise InputError(f"above must be a number, or one for each of the {len(self.mean)} outputs")
        pairs = zip(self._outputs, levels - self.skew_shift, strict=True)
        return np.array([each.probability(level) for each, level in pairs])

    def probability(self, *, above: ArrayLike) -> Array:
        """Return the probability that each output exceeds a threshold.

        Args:
            above: The threshold: one number, or one for each output.

        Returns:
            One probability for each output.

        Raises:
            InputError: If the thresholds do not fit the outputs.
        """
        return self._probabilities(above)[:, 0]

    def probability_error(self, *, above: ArrayLike) -> Array:
        """Return the standard error of `probability`.

        Args:
            above: The threshold: one number, or one for each output.

        Returns:
            One standard error for each output.

        Raises:
            InputError: If the thresholds do not fit the outputs.
        """
        return self._probabilities(above)[:, 1]

    def summary(self) -> dict[str, Any]:
        numbers = {"mean": self.mean} | ({"mean_error": self.mean_error} if self.mean_error.any() else {})
        numbers |= {"std": self.std, "lower": self.quantile(0.025), "upper": self.quantile(0.975)}
        return {"method": self.method} | {
            name: v.item() if len(v) == 1 else v.tolist() for name, v in numbers.items()
        }

    def table(self) -> pd.DataFrame:
        """Return a table with a row for each output.

        Returns:
            Its sensor, `mean`, `mean_error`, `std`, and the ends `lower` and `upper` of the 95 % interval.
        """
        interval = {name: self.quantile(level) for name, level in INTERVAL.items()}
        return self.sensors.assign(mean=self.mean, mean_error=self.mean_error, std=self.std, **interval)

    def to_record(self) -> Record:
        state = {
            "outputs": list(self._outputs),
            "method": self.method,
            "converged": self.converged,
            "shifts": self._shifts,
            "sensors": self.sensors,
        }
        return record_of_state(self.kind, state)

    @classmethod
    def from_record(cls, record: Record, posterior: Posterior) -> Self:
        state = state_in(record, cls.kind)
        return cls(state["outputs"], state["method"], state["converged"], state["shifts"], state["sensors"])
