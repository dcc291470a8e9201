"""Settings of the prior and the noise that make the data most probable, and models compared in the same way."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
from scipy.optimize import minimize
from scipy.special import ndtri, softmax

from ..core.posterior import Posterior, require_posterior
from ..errors import Array, InputError, SolveError, positive_number, require_probability
from ..progress import Progress
from .laplace import LaplaceApproximation, laplace
from .results import Numbers

RANGE = 1000.0
"""Each setting is sought within this factor of its first guess."""


@dataclass(frozen=True, eq=False, repr=False)
class Learned(Numbers):
    """The best `values`. Their logarithms have about a Gaussian distribution, with this `covariance`."""

    title = "Settings learned from the data"
    values: dict[str, float]
    covariance: Array
    approximation: LaplaceApproximation
    undetermined: list[str]  # their best value is at a limit, or the data do not bound them on both sides
    profiles: list[list[Array]]  # for each setting, down and up: distances in its logarithm, and their scores
    evaluations: int

    @property
    def posterior(self) -> Posterior:
        return self.approximation.posterior

    @property
    def log_evidence(self) -> float:
        return self.approximation.log_evidence

    @property
    def errors(self) -> dict[str, float]:
        """The standard errors of the logarithms, which are about the relative ones."""
        stds = zip(self.values, np.sqrt(self.covariance.diagonal()), strict=True)
        return {name: np.inf if name in self.undetermined else float(std) for name, std in stds}

    def intervals(self, probability: float = 0.95) -> dict[str, tuple[float, float]]:
        require_probability(probability)
        score = ndtri(0.5 + probability / 2)
        reaches = [
            [np.interp(score, scores, distances, right=np.inf) for distances, scores in each]
            for each in self.profiles
        ]
        pairs = zip(self.values.items(), np.exp(reaches).tolist(), strict=True)
        return {name: (value / down, value * up) for (name, value), (down, up) in pairs}

    def summary(self) -> dict[str, Any]:
        numbers: dict[str, Any] = {}
        for name, interval in self.intervals().items():
            numbers |= {name: self.values[name], f"{name}_interval": list(interval)}
        return numbers | {"log_evidence": self.log_evidence, "undetermined": self.undetermined}


def learn(
    build: Callable[..., Posterior],
    guess: Mapping[str, float] | Learned,
    *,
    priors: Mapping[str, Any] | None = None,
    start: Any = None,
    progress: bool = True,
    **options: Any,
) -> Learned:
    """Maximise Laplace's `log_evidence` over positive settings, such as the prior's std and length and the noise.

    It takes some 25 Laplace approximations for each setting, and starts each from the best so far.

    Args:
        build: Takes the settings by name, and gives the `Posterior`.
        guess: Their first values; or an earlier result, from another mesh too.
        priors: For some of the settings, a frozen distribution of `scipy.stats`.
        start: For the first Laplace approximation.
        options: For all of them.
    """
    is_warm, priors = isinstance(guess, Learned), dict(priors or {})
    if isinstance(guess, Learned):
        start, guess = guess.approximation if start is None else start, guess.values
    if not (callable(build) and isinstance(guess, Mapping) and guess and priors.keys() <= guess.keys()):
        raise InputError(
            "learn takes a function that gives a Posterior, and a dict of its settings, which priors may name"
        )
    if not all(hasattr(each, "logpdf") for each in priors.values()):
        raise InputError("priors must be frozen distributions, such as scipy.stats.lognorm(1, scale=0.3)")
    first = np.log([positive_number(name, value) for name, value in guess.items()])
    search = _Search(build, list(guess), priors, start, options)
    if not np.isfinite(worst := search.loss(first)):
        raise InputError("a first guess lies where its prior is zero")
    bounds = first[:, None] + np.log(RANGE) * np.array([-1, 1])
    for index, name in enumerate(guess):
        if name in priors:
            bounds[index] = bounds[index].clip(
                *np.log(np.maximum(priors[name].support(), 1e-300)) + np.array([1e-9, -1e-9])
            )
    with Progress(search.best.posterior.comm, "Evidence", progress) as report:

        def loss(logs: Array) -> float:
            value = min(search.loss(logs), worst + 100 + abs(worst - search.least))
            if report.is_bar or not len(search.losses) % 10:
                report.update(0.0, f"{len(search.losses)} tried, log evidence {search.best.log_evidence:.6g}")
            return float(np.arcsinh((value - search.floor) / 30))  # far from the top, it falls exponentially

        for radius in (0.2,) if is_warm else (0.7, 0.2):
            search.floor = search.least
            radii = {"initial_tr_radius": radius, "final_tr_radius": 0.1 if radius > 0.2 else 0.004}
            minimize(loss, search.point, method="COBYQA", bounds=bounds, options=radii)
        point, best = search.point, search.best
        hessian, is_open = _curvature(search.loss, point)
        values, axes = np.linalg.eigh(hessian)
        covariance = axes / np.maximum(values, 1e-4) @ axes.T
        is_vague = (covariance.diagonal() > np.log(RANGE) ** 2 / 4) & ~is_open  # with others, not alone
        is_open |= np.abs(point - first) > np.log(RANGE) - 0.1
        stds, profiles = np.sqrt(covariance.diagonal()), []
        for index, unit in enumerate(np.eye(len(point))):
            ridge = unit if is_open[index] else np.where(is_open, 0, covariance[index]) / stds[index] ** 2
            first_step = 0.05 if is_open[index] else min(1.7 * stds[index], 1.0)
            profiles.append([_profile(search, point, sign * ridge, first_step) for sign in (-1, 1)])
    undetermined = [name for name, each in zip(guess, is_open | is_vague, strict=True) if each]
    return Learned(search.named(point), covariance, best, undetermined, profiles, len(search.losses))


def _profile(search: "_Search", point: Array, direction: Array, step: float) -> Array:
    """Distances, and at each the root of twice the loss's rise. Beyond a score of 2, it is taken to go on straight."""
    table = [(0.0, 0.0)]
    while table[-1][1] < 2 and step < 2 * np.log(RANGE):
        rise = np.clip(search.loss(there := point + step * direction) - search.loss(point), 0, 1e8)
        if there.tobytes() in search.failed:  # that is no evidence against those settings
            return np.transpose(table)
        table.append((step, max(np.sqrt(2 * rise), table[-1][1] + 1e-9)))
        step *= 1.6
    before, last = np.array(table[-2:])
    return np.transpose(table + [last + 1e3 * (last - before)] * bool(last[1] >= 2))


class _Search:
    """Minus the log evidence, and minus the log density of the settings' logarithms."""

    def __init__(
        self,
        build: Callable[..., Posterior],
        names: list[str],
        priors: dict[str, Any],
        start: Any,
        options: Any,
    ) -> None:
        self._build, self._names, self._priors, self._options = build, names, priors, options
        self.best, self.point = start, np.empty(0)
        self.least: float = np.inf
        self.floor = 0.0
        self.losses: dict[bytes, float] = {}
        self.failed: set[bytes] = set()

    def named(self, logs: Array) -> dict[str, float]:
        return dict(zip(self._names, np.exp(logs).tolist(), strict=True))

    def loss(self, logs: Array) -> float:
        if (key := logs.tobytes()) not in self.losses:
            self.losses[key] = self._computed(logs)
        return self.losses[key]

    def _computed(self, logs: Array) -> float:
        values = self.named(logs)
        loss: float = -sum(
            float(prior.logpdf(values[name]) + np.log(values[name])) for name, prior in self._priors.items()
        )
        if not np.isfinite(loss):
            return np.inf
        try:
            require_posterior(posterior := self._build(**values))
            options = {"max_iterations": 60} if self.losses and not self._options else self._options
            fit = laplace(posterior, start=self.best, progress=False, **options)
        except (SolveError, InputError) as error:  # the second, for a value that a prior does not take
            if not self.losses:
                raise
            if isinstance(error, SolveError):
                self.failed.add(logs.tobytes())
            return np.inf
        _require_whole(fit, "the approximation")
        if (
            self.losses
            and posterior.weight != 1
            and posterior.likelihood.log_constant != self.best.posterior.likelihood.log_constant
        ):
            raise InputError(
                "the noise can be learned only with a weight of 1, since a weight changes the noise too"
            )
        if (loss := float(loss - fit.log_evidence)) < self.least:
            self.best, self.least, self.point = fit, loss, logs.copy()
        return loss


def _curvature(loss: Callable[[Array], float], point: Array) -> tuple[Array, np.ndarray]:
    """Second differences over about a standard error; and the settings along which the loss does not rise both ways."""
    size, least = len(point), loss(point)
    steps, rises, is_open = np.diag(np.full(size, 0.15)), np.empty(size), np.zeros(size, bool)
    for index, step in enumerate(steps):
        for attempt in range(4):
            sides = np.array([loss(point + step), loss(point - step)]) - least
            if 0.2 < (rise := float(sides.sum())) < 4 or attempt == 3 or (rise <= 0.2 and step[index] > 1):
                break
            step[index] = min(step[index] / np.sqrt(np.clip(rise, 0.02, 25)), 1.5)
        rises[index] = min(rise, 1e3)
        is_open[index] = not (np.isfinite(rise) and sides.min() > 0.01 * min(sides.max(), 1.0))
    hessian = np.diag(rises)
    for i, j in combinations(range(size), 2):
        if not (is_open[i] or is_open[j]):
            both = steps[i] + steps[j]
            rise = min(loss(point + both) + loss(point - both) - 2 * least, 4e3)
            hessian[i, j] = hessian[j, i] = (rise - rises[i] - rises[j]) / 2
    return hessian / np.outer(steps.diagonal(), steps.diagonal()), is_open


def _require_whole(result: Any, name: str) -> None:
    if getattr(result, "left_out", 0) or not getattr(result, "converged", True):
        raise InputError(
            f"{name} has not converged, or a budget cut its spectrum, so its evidence is not known"
        )


def compare(results: Mapping[str, Any]) -> pd.DataFrame:
    """Models of the same data, the best first: their `log_evidence`, and `probability` if they were equally likely.

    Each result is a Laplace approximation, particles, or `Learned`.
    """
    if (
        not isinstance(results, Mapping)
        or not results
        or not all(hasattr(r, "log_evidence") for r in results.values())
    ):
        raise InputError("compare takes a dict of results of laplace, smc or learn")
    for name, result in results.items():
        _require_whole(result, repr(name))
    first, *others = (each.posterior for each in results.values())
    for name, other in zip(list(results)[1:], others, strict=True):
        values = first.likelihood.values, other.likelihood.values
        is_same = first.forward.size == other.forward.size and (
            any(v is None for v in values) or np.array_equal(*values)
        )
        if not is_same or first.weight != other.weight:
            raise InputError(
                f"{name!r} has other data or another weight than the first, so their evidences do not compare"
            )
    logs = np.array([each.log_evidence for each in results.values()])
    table = pd.DataFrame(
        {"log_evidence": logs, "difference": logs - logs.max(), "probability": softmax(logs)}, list(results)
    )
    return table.sort_values("log_evidence", ascending=False)
