"""The trials of `learn`: Laplace's evidence at each setting, the best so far, and their checkpoint."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, Protocol, runtime_checkable

import numpy as np

from infdim_bayes.core.likelihoods.base import Likelihood
from infdim_bayes.core.likelihoods.measured import NormalNoise
from infdim_bayes.core.posterior import Posterior, require_posterior
from infdim_bayes.errors import InputError, RangeError, SolveError
from infdim_bayes.inference.gaussian.laplace import LaplaceApproximation, laplace, require_laplace
from infdim_bayes.inference.restart.checkpoint import Checkpointer, Destination, State
from infdim_bayes.inference.results import Result, Start
from infdim_bayes.linalg.blocks import Block
from infdim_bayes.runtime.checks import Array


@runtime_checkable
class Hyperprior(Protocol):
    """The prior of one setting: a frozen distribution of `scipy.stats`, as far as `learn` uses it."""

    def logpdf(self, x: float, /) -> float: ...

    def support(self) -> tuple[float, float]: ...


class Trials:
    """The loss of `learn`: minus the log evidence, and minus the log density of the settings' logarithms.

    The search is deterministic, so a run resumes by repeating it with the stored evidences, which costs no solve.
    The first trial, which starts cold and so takes the longest, also keeps `laplace`'s own checkpoints.

    Args:
        bounds: For each setting, those of its logarithm. A trial beyond them is never the best.
        stack: Holds the checkpoint open.

    Attributes:
        best_logs: The logarithms of the best settings so far, whose loss is `least_loss`.
        first: The posterior of the first guess.
        losses: The loss of each trial, by the bytes of its logarithms.
        failed: The trials at which a solve failed.
    """

    def __init__(
        self,
        build: Callable[..., Posterior],
        guess: Mapping[str, float],
        priors: Mapping[str, Hyperprior],
        bounds: Array,
        start: Start,
        options: Mapping[str, Any],
        checkpoint: Destination,
        stack: ExitStack,
    ) -> None:
        self._build, self._names, self._priors, self._bounds = build, list(guess), priors, bounds
        self._start, self._options, self._checkpoint = start, options, checkpoint
        self.best_logs = np.log(list(guess.values()))
        self.least_loss: float = np.inf
        self.least_gain = 0.0  # by which a trial must beat the best, to take its place
        self.log_evidence = -np.inf
        self.losses: dict[bytes, float] = {}
        self.failed: set[bytes] = set()
        self._best: LaplaceApproximation | None = None
        self._evidences: dict[bytes, float] = {}  # NaN for a failed solve, and -inf beyond a setting's range
        if not np.isfinite(self._prior_loss(self.best_logs)):
            raise InputError("a first guess lies where its prior is zero")
        self.first = self._posterior(self.best_logs)
        settings = {"list of settings": self._names, "set of options": repr(sorted(options.items()))}
        self._checkpointer = stack.enter_context(Checkpointer(checkpoint, "learn", self.first, settings))
        self._centre: Block | None = None  # the parameter at the MAP point of the checkpoint's best trial
        if earlier := self._checkpointer.resume():
            self._evidences = dict(
                zip(map(np.ndarray.tobytes, earlier["logs"]), earlier["evidences"], strict=True)
            )
            self._centre = earlier["centre"]

    def named(self, logs: Array) -> dict[str, float]:
        """Return the settings that have these logarithms, by their names."""
        return dict(zip(self._names, np.exp(logs).tolist(), strict=True))

    def loss(self, logs: Array) -> float:
        """Return the loss, which is infinite where a solve fails or the settings are not allowed."""
        if (key := logs.tobytes()) in self.losses:
            return self.losses[key]
        loss, fit = self._prior_loss(logs), None
        if is_new := np.isfinite(loss) and key not in self._evidences:
            self._evidences[key], fit = self._tried(logs)
        evidence = self._evidences.get(key, -np.inf)
        if np.isnan(evidence):
            self.failed.add(key)
        self.losses[key] = loss = float(loss - evidence) if np.isfinite(loss - evidence) else np.inf
        is_inside = np.allclose(logs, logs.clip(*self._bounds.T), rtol=0, atol=1e-8)
        if is_inside and loss < self.least_loss - self.least_gain:
            self.least_loss, self.best_logs, self.log_evidence, self._best = loss, logs.copy(), evidence, fit
        if is_new:
            # Every trial is saved, since the state is small beside its cost.
            self._checkpointer.save_if_due(self._snapshot, is_last=True)
        return loss

    def conclude(self) -> LaplaceApproximation:
        """Return the best approximation, with whatever `build` sets in a shared model put back to the best values."""
        best = self._best_fit()
        self._posterior(self.best_logs)
        return best

    def _prior_loss(self, logs: Array) -> float:
        values = self.named(logs)
        return -sum(
            float(prior.logpdf(values[name]) + np.log(values[name])) for name, prior in self._priors.items()
        )

    def _posterior(self, logs: Array) -> Posterior:
        require_posterior(posterior := self._build(**self.named(logs)))
        require_laplace(
            posterior,
            "learn rests on that. Compare a few settings by the log_evidence of smc, or choose the strength at which "
            "the rms_residual of find_map is 1",
        )
        return posterior

    def _tried(self, logs: Array) -> tuple[float, LaplaceApproximation | None]:
        """Return the log evidence and the approximation. Only a failed solve or a setting's limit is passed over."""
        if not self.losses:
            fit = self._fit(self.first, self._start, {**self._options, "checkpoint": self._checkpoint})
            return fit.log_evidence, fit
        best = self._best_fit()  # before `build`, since that may change a shared model
        try:
            posterior = self._posterior(logs)
            if posterior.weight != 1 and not _is_same_noise(posterior.likelihood, self.first.likelihood):
                raise InputError(
                    "the noise can be learned only with a weight of 1, since a weight changes the noise too"
                )
            start = best if _can_start(posterior, best) else None
            fit = self._fit(posterior, start, self._options or {"max_iterations": 60})
        except RangeError:
            return -np.inf, None
        except SolveError:
            return np.nan, None
        except Exception as error:
            error.add_note(f"learn was trying {self.named(logs)}. A prior with limits keeps it within them.")
            raise
        return fit.log_evidence, fit

    def _fit(self, posterior: Posterior, start: Start, options: Mapping[str, Any]) -> LaplaceApproximation:
        fit = laplace(posterior, start=start, progress=False, **options)
        require_known_evidence(fit, "the approximation")
        return fit

    def _best_fit(self) -> LaplaceApproximation:
        """Return the best trial's approximation. That of a trial from a checkpoint is computed again."""
        if self._best is None:
            posterior, start = self._posterior(self.best_logs), self._start
            if self._centre is not None:
                start = self._centre.space.wrap(self._centre.array[:, 0], "start")
            self._best = self._fit(posterior, start, self._options)
            # Truncating the spectrum moves the evidence by hundredths of a nat, or by its stated error.
            if abs(self._best.log_evidence - self.log_evidence) > 0.1 + 6 * self._best.log_normalizer_error:
                raise InputError(
                    f"the checkpoint is from a run with another build: at {self.named(self.best_logs)} the log "
                    f"evidence was {self.log_evidence:.6g}, and is {self._best.log_evidence:.6g}. "
                    "Give each problem its own folder"
                )
        return self._best

    def _snapshot(self) -> State:
        logs, centre = np.array([np.frombuffer(key) for key in self._evidences]), self._centre
        if self._best is not None:
            centre = (
                _map_point(self._best) if self._best.posterior.prior.space == self.first.prior.space else None
            )
        return {"logs": logs, "evidences": np.array(list(self._evidences.values())), "centre": centre}


def _is_same_noise(ours: Likelihood, other: Likelihood) -> bool:
    """Compare the constants, and the noise of detection limits, which adds nothing to those."""
    if (
        isinstance(ours, NormalNoise)
        and isinstance(other, NormalNoise)
        and not np.array_equal(ours.std, other.std)
    ):
        return False
    return ours.log_constant == other.log_constant


def _can_start(posterior: Posterior, best: LaplaceApproximation) -> bool:
    """Return whether the best MAP point lies within this prior's bounds, which may be among the settings."""
    prior = posterior.prior
    if not prior.transform or prior.space != best.posterior.prior.space:
        return True
    point = _map_point(best)
    return point.like(prior.transform.inverse(point.array)).is_finite()


def _map_point(fit: LaplaceApproximation) -> Block:
    """Return the parameter m at the MAP point."""
    prior = fit.posterior.prior
    return prior.physical(prior.center + prior.shift(fit.map.whitened))


def require_known_evidence(result: Result, name: str) -> None:
    """Refuse a result whose evidence is not known."""
    if not (result.is_complete if isinstance(result, LaplaceApproximation) else result.converged):
        raise InputError(
            f"{name} has not converged, or a budget cut its spectrum, so its evidence is not known"
        )
