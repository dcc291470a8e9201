"""The smoother's iterations: first fresh members that teach the linear fit, then the correction of the last ones.

Learning is iterated posterior linearisation (Garcia-Fernandez, Svensson, Morelande and Sarkka 2015). Correcting is
ensemble randomised maximum likelihood (Chen and Oliver 2013), with the last fit as all members' Jacobian.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from infdim_bayes.core.models.batches import predictions
from infdim_bayes.core.posterior import Posterior
from infdim_bayes.errors import SolveError
from infdim_bayes.inference.records import Witness
from infdim_bayes.inference.sampling.smoother.failures import Failures
from infdim_bayes.inference.sampling.smoother.readings import Readings, readings_of
from infdim_bayes.inference.sampling.smoother.regression import Runs, feature_scales
from infdim_bayes.inference.sampling.smoother.update import Update
from infdim_bayes.linalg.blocks import Block
from infdim_bayes.linalg.random import Key
from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.progress import Progress
from infdim_bayes.runtime.stored_names import stored_as

LEAST_SOLVED = 3
"""A batch with fewer runs that worked teaches nothing."""
CORRECTING_SHARE = 0.2
"""The share of the runs that is kept for the corrections. It is one batch at least."""
SETTLED = 0.01
"""Learning ends when an iteration changes the Gaussian by so many nats."""
ARRIVED, LEAST_STEP, MAX_CORRECTIONS = 0.1, 0.1, 12
"""A member is corrected until its step is so many standard deviations, or has been cut to that share, or so often."""
WORSE, FAR_WORSE = 2.0, 1e4
"""A batch whose centre costs so many times as much as a typical member of the last is set aside, and the next goes
half as far; or a quarter, beyond the second factor. They were chosen by judgement."""
PIECE = 16
"""The runs that a group of ranks without workers makes between two chances of a checkpoint."""
HUGE = 1e50
"""A prediction that is further from its reading, in units of the noise, is a failure: its square would be summed."""


@stored_as("SmootherMembers", "noise", "perturbations", "shifts", "parameters", "predictions")
@dataclass(frozen=True)
class Members:
    """Members by column, as `Update` describes them.

    Attributes:
        parameters: Their Gaussian coordinates x.
        predictions: The model's data for those that have been run, with NaN where it failed.
    """

    noise: Block
    perturbations: Array
    shifts: Block
    parameters: Block
    predictions: Array

    @property
    def solved(self) -> np.ndarray:
        return ~np.isnan(self.predictions[0])

    def replaced(self, columns: np.ndarray, new: "Members", chosen: np.ndarray) -> "Members":
        """Return a copy that has the `chosen` ones of the `new` members in these columns."""

        def merged(old: Array, other: Array) -> Array:
            result = old.copy(order="F")
            result[:, columns] = other[:, chosen]
            return result

        return Members(
            self.noise.like(merged(self.noise.array, new.noise.array)),
            merged(self.perturbations, new.perturbations),
            self.shifts.like(merged(self.shifts.array, new.shifts.array)),
            self.parameters.like(merged(self.parameters.array, new.parameters.array)),
            merged(self.predictions, new.predictions),
        )


@stored_as(
    "Smoothing",
    *(
        "posterior",
        "key",
        "size",
        "max_runs",
        "localize",
        "failures",
        "evaluations",
        "history",
        "runs",
        "update",
    ),
    *("members", "origin", "anchor", "cost", "reach", "dampings", "trial", "columns", "is_done"),
)
@dataclass
class Smoothing:
    """The state of the smoother, which a checkpoint keeps.

    Attributes:
        size: The number of members.
        history: The numbers of each iteration.
        runs: What the fit remembers, while it learns.
        members: The last batch that was learned from, and later its corrections.
        origin: The number of that batch's iteration.
        anchor: Its whitened mean.
        cost: Its median w Phi, plus the prior's cost of its mean.
        reach: The share of the way from there to the Gaussian's mean at which the next batch is centred.
        dampings: The share of its step that each member takes. It is None until the learning has ended.
        trial: The members that are being run.
        columns: The members whose corrections those are.
    """

    posterior: Posterior
    key: Key
    size: int
    max_runs: int
    localize: bool
    failures: Failures
    evaluations: int = 0
    history: list[dict[str, float]] = field(default_factory=list)
    runs: Runs | None = None
    update: Update | None = None
    members: Members | None = None
    origin: int = 0
    anchor: Block | None = None
    cost: float = 0.0
    reach: float = 1.0
    dampings: Array | None = None
    trial: Members | None = None
    columns: np.ndarray | None = None
    is_done: bool = False

    @cached_property
    def readings(self) -> Readings:
        return readings_of(self.posterior.likelihood)

    @cached_property
    def _scales(self) -> Array:
        return feature_scales(self.posterior.prior)

    def finish(self, report: Progress, after_step: Callable[[], None]) -> None:
        """Iterate to the end. The state can resume from each call of `after_step`."""
        while not self.is_done:
            is_learning = self.dampings is None
            if self.trial is None:
                self.trial = self._fresh_batch() if is_learning else self._corrections()
            if self.trial is not None:
                trial = self._run_trial(report, after_step)
                numbers = self._learn(trial) if is_learning else self._correct(trial)
                self.history.append({"evaluations": self.evaluations, **numbers})
                text = (
                    f"iteration {len(self.history)}, {self.evaluations} runs, misfit {numbers['misfit']:.4g}"
                )
                report.update(self.evaluations / self.max_runs, f"{text}, {self.failures.count} failed")
            self.is_done, self.trial = self.trial is None, None
            after_step()

    def random_numbers(self, iteration: int, count: int) -> tuple[Block, Array]:
        """Return the white noise and the perturbations of an iteration. Those of a whole batch have the mean zero."""
        key = self.key.at(iteration)
        noise = self.posterior.prior.white_noise(key.at(0), range(count))
        perturbations = key.at(1).generator().standard_normal((self.posterior.forward.size, count))
        if count < self.size:
            return noise, perturbations
        gain = np.sqrt(count / (count - 1))
        noise = noise.like(gain * (noise.array - noise.array.mean(axis=1, keepdims=True)))
        return noise, gain * (perturbations - perturbations.mean(axis=1, keepdims=True))

    def placed(self, noise: Block, perturbations: Array, shifts: Block) -> Members:
        """Return members that have not been run."""
        prior = self.posterior.prior
        parameters = prior.center + prior.root(noise + prior.mass(shifts))
        return Members(noise, perturbations, shifts, parameters, np.empty((len(perturbations), 0)))

    def _fresh_batch(self) -> Members:
        noise, perturbations = self.random_numbers(len(self.history), self.size)
        if self.update is None or self.anchor is None:
            return self.placed(noise, perturbations, noise.space.zeros(self.size))
        shortfall = (self.update.gaussian.mean - self.anchor) * (1 - self.reach)
        return self.placed(noise, perturbations, self.update.shifts(noise, perturbations) - shortfall)

    def _run_trial(self, report: Progress, after_step: Callable[[], None]) -> Members:
        """Run those of the trial's members that have not been run yet, and return all."""
        forward, trial = self.posterior.forward, self.trial
        assert trial is not None
        width = trial.parameters.width
        piece = width if forward.workers > 1 else PIECE * forward.groups.count
        while (done := trial.predictions.shape[1]) < width:
            found = predictions(forward, trial.parameters[done : done + piece])
            with np.errstate(all="ignore"):
                is_sound = (np.abs(self.readings.standardized(found.values)) < HUGE).all(axis=0)
            for column in np.flatnonzero(~is_sound).tolist():
                self.failures.count += 1
                self.failures.last = found.failures.get(column, "the model's prediction is far too large")
            values = np.asfortranarray(
                np.hstack([trial.predictions, np.where(is_sound, found.values, np.nan)])
            )
            self.evaluations += len(is_sound)
            self.trial = trial = replace(trial, predictions=values)
            if values.shape[1] < width:
                report.count(self.evaluations, self.max_runs, "runs")
                after_step()
        if self.update is not None:  # the prior's tails may fail without harm
            self.failures.compare(trial.parameters, trial.solved)
        return trial

    def _learn(self, batch: Members) -> dict[str, float]:
        """Fit the model again with a new batch, unless that has gone astray. Return the iteration's numbers."""
        posterior, prior, solved, before = self.posterior, self.posterior.prior, batch.solved, self.update
        if before is None and solved.sum() < LEAST_SOLVED:
            raise SolveError(
                f"the model failed at {np.sum(~solved)} of {self.size} draws of the prior, so there are too few to "
                f"go on with. Its last failure: {self.failures.last}"
            )
        data = self.readings.standardized(batch.predictions[:, solved])
        misfit = float(np.median(self.readings.misfits(data))) if solved.any() else np.inf
        centre = batch.shifts @ np.full((self.size, 1), 1 / self.size)
        prior_cost, numbers = prior.norm(centre) ** 2 / 2, {"misfit": misfit}
        cost = posterior.weight * misfit + prior_cost
        if before is not None and (
            solved.sum() < LEAST_SOLVED
            or self._central_misfit(data, misfit) + prior_cost > WORSE * (self.cost + 1)
        ):
            self.reach /= 4 if FAR_WORSE * (self.cost + 1) < cost < np.inf else 2
        else:
            features = (batch.parameters[solved] - prior.center) * self._scales[:, None]
            runs = Runs.after(self.runs, features, data)
            self.runs = None  # the earlier copy is freed before the fit
            self.runs, fit = runs.fitted(prior, self._scales, localize=self.localize)
            self.update = update = Update.of(posterior, self.readings, fit)
            self.members, self.origin, self.anchor, self.cost = batch, len(self.history), centre, cost
            self.reach = min(2 * self.reach, 1.0)
            errors = update.precisions[:, None] * self.readings.decorrelated(fit.errors) ** 2
            numbers |= {
                "linear_error": float(np.sqrt(errors.mean())),
                "localized": fit.localized,
                "move": float(update.lengths(update.gaussian.mean - centre)[0]),
                "change": np.inf if before is None else update.gaussian.divergence_from(before.gaussian),
            }
        reserve = max(self.size, int(CORRECTING_SHARE * self.max_runs))
        if numbers.get("change", np.inf) < SETTLED or self.evaluations + self.size + reserve > self.max_runs:
            self._end_learning()
        return numbers

    def _end_learning(self) -> None:
        members, update = self.members, self.update
        assert members is not None and update is not None
        perturbations = update.within_limits(
            members.noise, members.perturbations, self.key.at(self.origin).at(2)
        )
        self.members = self._without_impossible(replace(members, perturbations=perturbations))
        self.runs, self.dampings = None, np.ones(self.size)

    def _central_misfit(self, data: Array, typical: float) -> float:
        """Return w Phi at the median of these data, less what the sampling error of that median may add."""
        central = self.readings.misfits(np.median(data, axis=1, keepdims=True))[0]
        return self.posterior.weight * float(central - min(4 / data.shape[1], 0.5) * typical)

    def misfits(self, members: Members) -> Array:
        """Return each member's Phi, which is infinite if its run failed or the likelihood refuses its prediction."""
        misfits = np.full(members.parameters.width, np.inf)
        for column in np.flatnonzero(members.solved):
            with suppress(SolveError):
                misfits[column] = self.posterior.likelihood.misfit(members.predictions[:, column])
        return misfits

    def _without_impossible(self, members: Members) -> Members:
        return replace(
            members, predictions=np.where(np.isfinite(self.misfits(members)), members.predictions, np.nan)
        )

    def steps(self, members: Members) -> tuple[Block, Array]:
        """Return each member's next step and its length, which is infinite if the member has no prediction."""
        assert self.update is not None
        data = np.where(members.solved, self.readings.standardized(members.predictions), 0.0)
        steps = self.update.steps(
            members.noise, members.perturbations, members.shifts, self.readings.decorrelated(data)
        )
        return steps, np.where(members.solved, self.update.lengths(steps), np.inf)

    def _corrections(self) -> Members | None:
        """Return the next places of the members that have not arrived, the furthest first. Failed ones start anew."""
        members, update, dampings = self.members, self.update, self.dampings
        assert members is not None and update is not None and dampings is not None
        steps, lengths = self.steps(members)
        order = np.argsort(-lengths, kind="stable")
        order = order[(lengths[order] > ARRIVED) & (dampings[order] > LEAST_STEP)]
        self.columns = columns = np.sort(order[: self.max_runs - self.evaluations])
        if not len(columns) or sum("corrected" in each for each in self.history) == MAX_CORRECTIONS:
            return None
        noise, perturbations = members.noise[columns], members.perturbations[:, columns]
        shifts, is_lost = (members.shifts + steps * dampings)[columns], ~members.solved[columns]
        if is_lost.any():
            fresh, normals = self.random_numbers(len(self.history), int(is_lost.sum()))
            normals = update.within_limits(fresh, normals, self.key.at(len(self.history)).at(2))
            noise.array[:, is_lost], perturbations[:, is_lost] = fresh.array, normals
            shifts.array[:, is_lost] = update.shifts(fresh, normals).array
        return self.placed(noise, perturbations, shifts)

    def _correct(self, trial: Members) -> dict[str, float]:
        """Move the members whose next step has become shorter, and halve the steps of the others."""
        members, columns = self.members, self.columns
        assert members is not None and columns is not None and self.dampings is not None
        trial = self._without_impossible(trial)
        is_better = self.steps(trial)[1] < self.steps(members)[1][columns]
        # A crash says little of the step, so a slightly different one is tried.
        self.dampings[columns] *= np.where(
            is_better | ~members.solved[columns], 1.0, np.where(trial.solved, 0.5, 0.9)
        )
        self.members = members.replaced(columns[is_better], trial, is_better)
        return {"misfit": float(np.median(self.misfits(self.members))), "corrected": int(is_better.sum())}

    def witness(self) -> Witness | None:
        """Return the best member's run, by which stored work knows its model."""
        if self.members is None or not np.isfinite(misfits := self.misfits(self.members)).any():
            return None
        best = int(misfits.argmin())
        return Witness(
            self.members.parameters[[best]], self.members.predictions[:, best].copy(), float(misfits[best])
        )
