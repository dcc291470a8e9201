"""The weight w: what it trades, and a choice of it from the data."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import minimize_scalar

from infdim_bayes.core.posterior import Posterior, require_posterior
from infdim_bayes.errors import InputError, SolveError
from infdim_bayes.inference.gaussian.laplace import LaplaceApproximation, laplace, require_laplace
from infdim_bayes.inference.records import Record
from infdim_bayes.inference.results import Result, Start
from infdim_bayes.inference.sampling.smc import smc
from infdim_bayes.inference.validation.cross_validation import fold_rows, held_out_log_density
from infdim_bayes.runtime.checks import Array, finite_array
from infdim_bayes.runtime.collectives import require_same
from infdim_bayes.runtime.progress import Progress
from infdim_bayes.runtime.stored_names import stored_as

MIN_WEIGHT, MAX_WEIGHT = 1e-8, 1e3
"""The range in which a weight is chosen, by judgement: the noise may be 10,000 times larger, or 30 times smaller."""
INFINITE_LOSS = 1e100
"""The loss of a weight at which there is no predictive density. SciPy's search needs a finite number."""
BRACKET_STEP = np.log(4.0)
"""The step in log w of the walk that brackets the best weight. It halves or doubles the noise."""


@stored_as(
    "WeightPath",
    "weights",
    "kl",
    "expected_misfit",
    "minimum",
    "minimum_error",
    "method",
    "posterior",
    "settings",
)
@dataclass(frozen=True, eq=False, repr=False)
class WeightPath(Result):
    """The trade between information and fit that `weight_path` gives. Each array has an entry for each weight.

    Attributes:
        weights: The weights, in ascending order.
        kl: The Kullback-Leibler divergence of the posterior from the prior, in nats.
        expected_misfit: The posterior mean of Phi, without the weight.
        minimum: The least J, -log Z = `kl` + weight `expected_misfit`.
        minimum_error: Its standard error from sampling. It is NaN for Laplace's values, whose error is not known.
        method: "laplace" or "smc".
    """

    weights: Array
    kl: Array
    expected_misfit: Array
    minimum: Array
    minimum_error: Array
    method: str
    posterior: Posterior
    settings: dict[str, Any]

    title = "Weight path"
    kind = "weight_path"
    default_plot = "weight"

    def summary(self) -> dict[str, Any]:
        names = ["weights", "kl", "expected_misfit", "minimum", "minimum_error"]
        return {"method": self.method} | {name: getattr(self, name).tolist() for name in names}

    def __repr__(self) -> str:
        rows = zip(self.weights, self.kl, self.expected_misfit, self.minimum, strict=True)
        head = "".join(f"{name:>14}" for name in ("weight", "KL", "E[misfit]", "min J"))
        lines = ("".join(f"{value:14.6g}" for value in row) for row in rows)
        return "\n".join([f"{self.title}, by {self.method}", head, *lines])

    def to_record(self) -> Record:
        return Record.of_fields(self.kind, self)

    @classmethod
    def from_record(cls, record: Record, posterior: Posterior) -> Self:
        return record.instance_of(cls, cls.kind, posterior=posterior)


def weight_path(
    posterior: Posterior,
    weights: ArrayLike | None = None,
    *,
    start: Start = None,
    method: Literal["laplace", "smc"] = "laplace",
    seed: int | None = None,
    progress: bool = True,
) -> WeightPath:
    """Follow the information gained, the expected misfit and min J as the weight grows.

    These are the power posteriors of the problem. Each computation starts from the one before.

    Args:
        posterior: The problem.
        weights: The weights. By default there are 13, from 1/1000 to 4 times the posterior's.
        start: The start at the smallest weight.
        method: "laplace", which is exact for a linear model; or "smc".
        seed: The seed that "smc" needs.
        progress: Whether to show the progress.

    Returns:
        The three numbers at each weight.

    Raises:
        InputError: If an argument is invalid.
        SolveError: If the method fails, or does not converge, at one of the weights.
    """
    require_posterior(posterior)
    if method not in ("laplace", "smc"):
        raise InputError(f"method must be 'laplace' or 'smc', not {method!r}")
    if method == "smc" and seed is None:
        raise InputError("method='smc' needs a seed")
    given = posterior.weight * 2.0 ** np.arange(-10, 3) if weights is None else weights
    ascending = np.unique(finite_array("weights", given))
    if not len(ascending) or ascending[0] <= 0:
        raise InputError(f"weights must be a list of positive numbers, not {weights!r}")
    require_same(posterior.comm, "the weights", ascending)
    if method == "laplace":
        require_laplace(posterior, "Use method='smc'")
    rows = []
    with Progress(posterior.comm, "Weights", progress) as report:
        for index, weight in enumerate(ascending):
            trial = replace(posterior, weight=weight)
            fit = None if posterior.penalty else laplace(trial, start=start, progress=False)
            start = fit or start
            if method == "smc" and seed is not None:
                found = smc(trial, seed=seed + index, start=start, sweeps=4, progress=False)
                if not found.converged:
                    raise SolveError(f"at the weight {weight:g}, smc has {found.diagnosis}")
                rows.append((found.kl, -found.log_normalizer, found.log_normalizer_error))
            elif fit:
                rows.append((fit.kl, -fit.log_normalizer, np.nan))
            report.update((index + 1) / len(ascending), f"w = {weight:.3g}: min J = {rows[-1][1]:.6g}")
    kl, minimum, error = np.transpose(rows)
    settings = {"method": method, "seed": seed}
    return WeightPath(ascending, kl, (minimum - kl) / ascending, minimum, error, method, posterior, settings)


@stored_as(
    "WeightChoice",
    "weight",
    "posterior",
    "approximation",
    "weights",
    "log_densities",
    "folds",
    "is_at_limit",
    "settings",
)
@dataclass(frozen=True, eq=False, repr=False)
class WeightChoice(Result):
    """The weight that `choose_weight` found.

    Attributes:
        weight: The best weight.
        posterior: The posterior with that weight.
        approximation: Its Laplace approximation.
        weights: All weights that were tried, in ascending order.
        log_densities: For each of those, the log density of the held-out data, summed over the folds.
        folds: The number of folds.
        is_at_limit: Whether a weight beyond those that could be tried may be better.
    """

    weight: float
    posterior: Posterior
    approximation: LaplaceApproximation
    weights: Array
    log_densities: Array
    folds: int
    is_at_limit: bool
    settings: dict[str, Any]

    title = "Weight chosen by cross-validation"
    kind = "weight_choice"
    default_plot = "weight"

    def summary(self) -> dict[str, Any]:
        return {
            "weight": self.weight,
            "noise_factor": self.weight**-0.5,
            "folds": self.folds,
            "log_density": float(self.log_densities.max()),
            "weights_tried": len(self.weights),
            "is_at_limit": self.is_at_limit,
        }

    @property
    def subject(self) -> Result:
        return self.approximation

    def to_record(self) -> Record:
        return self.approximation.to_record() | Record.of_fields(self.kind, self, "approximation")

    @classmethod
    def from_record(cls, record: Record, posterior: Posterior) -> Self:
        approximation = LaplaceApproximation.from_record(record, posterior)
        return record.instance_of(cls, cls.kind, approximation=approximation, posterior=posterior)


def choose_weight(
    posterior: Posterior,
    *,
    folds: int | ArrayLike | None = None,
    noise: Literal["scaled", "stated"] = "scaled",
    seed: int = 0,
    start: Start = None,
    progress: bool = True,
) -> WeightChoice:
    """Choose the weight by cross-validation, as that under which held-out data are the most probable.

    The model is linearised at the MAP point of all data, so a weight costs one Laplace approximation for all folds.

    Args:
        posterior: The problem, from whose weight the search starts.
        folds: By default each datum is held out alone. A number gives so many random folds. A label for each datum,
            such as its source, holds out groups.
        noise: The noise of the held-out data. "scaled" by the weight, it makes up for a noise level that is wrong.
            As "stated", the weight makes up for errors that the data in a fold share.
        seed: The seed of random folds.
        start: The start of the first Laplace approximation.
        progress: Whether to show the progress.

    Returns:
        The best weight, with its posterior and that one's Laplace approximation.

    Raises:
        InputError: If an argument is invalid.
        SolveError: If the first Laplace approximation fails, or held-out data have no density at any weight.
    """
    require_posterior(posterior)
    require_laplace(
        posterior, "choose_weight rests on that. Choose the weight with the prior's Gaussian base"
    )
    if noise not in ("scaled", "stated"):
        raise InputError(f"noise must be 'scaled' or 'stated', not {noise!r}")
    rows = fold_rows(folds, posterior.forward.size, seed)
    require_same(posterior.comm, "the folds", np.concatenate([each.ravel() for each in rows]))
    scores: dict[float, float] = {}
    best: list[LaplaceApproximation] = []

    def loss(log_weight: float) -> float:
        if (weight := float(np.exp(log_weight))) not in scores:
            try:
                tolerance = 0.01 if noise == "scaled" else 0.01 * min(weight, 1.0)
                trial = replace(posterior, weight=weight)
                fit = laplace(trial, start=best[0] if best else start, tolerance=tolerance, progress=False)
                score = held_out_log_density(fit, rows, noise == "scaled")
            except SolveError:
                if not best:
                    raise
                score = -np.inf
            if score > max(scores.values(), default=-np.inf) or not best:
                best[:] = [fit]
            scores[weight] = score
            report.update(len(scores) / 12, f"w = {weight:.3g}: held-out log density {score:.6g}")
        return min(-scores[weight], INFINITE_LOSS)

    with Progress(posterior.comm, "Weight", progress) as report:
        is_inside = _minimize_near(loss, np.log(posterior.weight))
    weights, values = np.transpose(sorted(scores.items()))
    if not np.isfinite(values).any():
        raise SolveError("held-out data have no density at any weight; a custom likelihood may need fisher=")
    peak, (fit,) = int(np.argmax(values)), best
    is_at_limit = not (is_inside and 0 < peak < len(values) - 1 and np.isfinite(values[peak + 1]))
    count = sum(len(each) for each in rows)
    settings = {"folds": count, "noise": noise, "seed": int(seed)}
    return WeightChoice(
        fit.posterior.weight, fit.posterior, fit, weights, values, count, is_at_limit, settings
    )


def _minimize_near(loss: Callable[[float], float], here: float) -> bool:
    """Walk downhill in log w to bracket a minimum, refine it by Brent's method, and return whether there was one."""
    lowest = min(np.log(MIN_WEIGHT), here - BRACKET_STEP)
    highest = max(np.log(MAX_WEIGHT), here + BRACKET_STEP)
    step = -BRACKET_STEP if loss(here) > loss(here - BRACKET_STEP) else BRACKET_STEP
    while lowest <= here + step <= highest:
        if not (loss(here + step) < loss(here) or loss(here) == INFINITE_LOSS):
            minimize_scalar(loss, bounds=(here - BRACKET_STEP, here + BRACKET_STEP), options={"xatol": 0.1})
            return True
        here += step
    return False
