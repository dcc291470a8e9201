"""Markov chain Monte Carlo on function space, whose mixing does not slow down as the mesh is refined."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from infdim_bayes.core.distributions.base import Moments
from infdim_bayes.core.distributions.low_rank import Approximation, LowRankGaussian
from infdim_bayes.core.distributions.prior import Prior
from infdim_bayes.core.posterior import Posterior, require_posterior
from infdim_bayes.errors import InputError
from infdim_bayes.inference.monte_carlo import BatchMeans, MonteCarloResult
from infdim_bayes.inference.optimize.warm_start import warm_start
from infdim_bayes.inference.records import Record, Witness
from infdim_bayes.inference.restart.checkpoint import Checkpointer, Destination
from infdim_bayes.inference.restart.packing import record_of_state, state_in
from infdim_bayes.inference.restart.witness import reproduces
from infdim_bayes.inference.results import Start, diagnosis_of, sizes_of
from infdim_bayes.inference.sampling.chains import Run, initial_states
from infdim_bayes.inference.sampling.ensemble import Evaluator
from infdim_bayes.inference.sampling.kernels.adaptation import Kernel
from infdim_bayes.inference.sampling.kernels.methods import MethodName, SamplerMethod, method_named
from infdim_bayes.inference.sampling.kernels.transitions import QUARTER_TURN
from infdim_bayes.inference.sampling.kernels.warmup import Warmup
from infdim_bayes.inference.sampling.modes import SEARCHES, Mode, Modes, given_gaussian, modes_around
from infdim_bayes.inference.sampling.penalized.gaussian import with_penalty
from infdim_bayes.inference.sampling.penalized.no_data import without_data
from infdim_bayes.inference.sampling.traces import PROJECTIONS, Diagnostics, Recorded, Tracer, require_record
from infdim_bayes.linalg.blocks import Block
from infdim_bayes.linalg.random import Key
from infdim_bayes.runtime.checks import whole_number
from infdim_bayes.runtime.collectives import require_same
from infdim_bayes.runtime.progress import Progress

if TYPE_CHECKING:
    from xarray import DataTree

KEPT_BYTES = 2**28
"""The memory on each rank for the draws that are kept by default: 256 MB, which is small beside a solver's."""
MAX_DIVERGENT = 0.05
"""In converged chains no larger a fraction of the trajectories diverged. It was chosen by judgement."""


def sample(
    posterior: Posterior | Prior,
    draws: int,
    *,
    seed: int,
    start: Start = None,
    method: MethodName = "hmc",
    chains: int = 4,
    warmup: int | None = None,
    keep_every: int | None = None,
    record: Recorded | None = None,
    searches: int = SEARCHES,
    checkpoint: Destination = None,
    progress: bool = True,
) -> "Chains":
    """Draw from the posterior by Markov chain Monte Carlo on function space.

    The proposals leave a reference Gaussian invariant, so the acceptance rate does not fall as the mesh is refined.

    Args:
        posterior: The problem to sample; or a prior with `TotalVariation`, which has no direct draws.
        draws: The number of draws in each chain, after the warm-up.
        seed: The seed of all random numbers. The result does not depend on the number of ranks.
        start: The reference Gaussian, or any earlier result or field to find one from. By default it is the Laplace
            approximation. The reference of "pcn" is the prior, unless this is an approximation. With
            `TotalVariation`, both defaults gain its mean curvature.
        method: "hmc" for Hamiltonian Monte Carlo (Beskos, Pinski, Sanz-Serna and Stuart 2011), "mala" for the
            Metropolis-adjusted Langevin algorithm, or "pcn" for preconditioned Crank-Nicolson (Cotter, Roberts,
            Stuart and White 2013), which needs no derivatives.
        chains: The number of chains.
        warmup: The transitions that tune each chain, and are dropped. By default, as many as the tuning needs.
        keep_every: Keep every so many whole draws, or none for 0. By default, as many as fit in 256 MB a rank.
            The mean and the variance are always those of all draws.
        record: Named functions of the parameter, such as models, whose values are traced at every draw.
        searches: Other modes are looked for until so many searches in a row find none. "pcn" makes none.
        checkpoint: A folder, or a `Checkpoint`, in which the chains are kept and from which they resume.
        progress: Whether to show the progress.

    Returns:
        The chains, with their diagnostics. Look at `converged`: chains that are too short raise no error.

    Raises:
        InputError: If an argument is invalid, or the checkpoint is from another problem.
        SolveError: If the model fails at every point that is tried as a start.
    """
    if isinstance(posterior, Prior) and posterior.penalties:
        posterior, searches = without_data(posterior), 0
    require_posterior(posterior)
    assert isinstance(posterior, Posterior)
    sampler = method_named(method)
    key, names = Key(seed), sorted(require_record(record))
    settings: dict[str, Any] = {
        "seed": int(seed),
        "method": method,
        "chains": whole_number("chains", chains, 1),
    }
    for name, number in (("warmup", warmup), ("keep_every", keep_every)):
        settings[name] = None if number is None else whole_number(name, number)
    sizes = [whole_number("draws", draws, 1), *settings.values()]
    require_same(posterior.comm, "the seed and the sizes", np.array(sizes, dtype=object))
    checkpointer = Checkpointer(checkpoint, "chains", posterior, settings | {"record": names})
    if state := checkpointer.resume():
        run = state["run"]
        checkpointer.confirm_best(run.ensemble.witnesses(posterior))
    else:
        if keep_every is None:
            keep_every = min(int(np.ceil(draws * chains * posterior.prior.center.nbytes / KEPT_BYTES)), draws)
        modes, position = _reference_and_start(posterior, start, sampler, key.at(0), searches, progress)
        evaluator, kernel = Evaluator(posterior), Kernel.untuned(sampler, modes.mixture(), chains)
        run = Run(
            evaluator,
            key,
            Warmup.begin(kernel, settings["warmup"]),
            initial_states(evaluator, kernel, key, position),
            informed=kernel.reference.components[0].vectors[:PROJECTIONS],
            modes=modes.count,
            has_all_modes=modes.is_complete,
            keep_every=keep_every,
            moments=Moments.none(posterior.prior.space),
        )
    return _advanced(run, draws, record, settings | {"searches": searches}, checkpointer, progress)


def _advanced(
    run: Run,
    draws: int,
    record: Recorded | None,
    settings: dict[str, Any],
    checkpointer: Checkpointer,
    progress: bool,
) -> "Chains":
    """Advance the run until each chain has so many draws, and return it as a result."""
    posterior = run.evaluator.posterior
    with checkpointer:
        run.advance(draws, Tracer(posterior, run.informed, record), checkpointer, progress)
    settings = settings | {"draws": run.done, "record": sorted(record or ())}
    chains = Chains(run, settings, record, run.evaluator.witness() or checkpointer.witness)
    with Progress(posterior.comm, "Chains", progress) as report:
        report.update(1.0, chains.diagnosis)
    return chains


def _reference_and_start(
    posterior: Posterior, start: Start, method: SamplerMethod, key: Key, searches: int, progress: bool
) -> tuple[Modes, Block | None]:
    """Return the modes whose Gaussians are the reference, and where the chains begin if not at draws from that."""
    if method.needs_gradient or isinstance(start, Approximation):
        return modes_around(posterior, start, key, searches if method.needs_gradient else 0, progress), None
    given = given_gaussian(posterior, start)
    position = None
    if start is not None and given is None:
        position = posterior.prior.mass(warm_start(posterior, start)[0])
    return Modes([Mode(given or with_penalty(LowRankGaussian.of_prior(posterior.prior)))]), position


class Chains(MonteCarloResult):
    """The Markov chains that `sample` gives.

    Attributes:
        mean: The mean of all draws, kept or not, as are `variance()` and `std()`.
        draws: The draws that were kept, in the order of time, with the chains side by side.
        traces: Arrays of the shape (chains, draws, ...): the `misfit`, each small array part of the parameter,
            a few projections of the fields, and what `record` asked for.
        rhat: For each trace, the rank-normalised split R-hat.
        ess: For each trace, the bulk effective sample size.
        converged: Whether every R-hat is below 1.01, every effective sample size is 100 for each chain, at most
            5 % of the trajectories diverged, and the search found all modes.
        diagnosis: The reasons if they have not converged.
        acceptance: The mean acceptance probability.
        failures: The number of proposals at which the model failed.
        divergences: The number of trajectories whose energy changed by more than 1000.
        evaluations: The number of solves of the model, with those of the warm-up.
    """

    title = "Markov chains"
    kind = "chains"
    default_plot = "traces"

    def __init__(
        self,
        run: Run,
        settings: dict[str, Any],
        record: Recorded | None = None,
        witness: Witness | None = None,
    ) -> None:
        self.run, self.settings, self._record, self.witness = run, settings, record, witness
        self.posterior = run.evaluator.posterior
        (kept,) = run.kept or [self.posterior.prior.space.zeros(0)]
        super().__init__(run.moments, kept, np.ones(kept.width))
        (self.traces,), (self.statistics,) = run.traces, run.statistics
        self._diagnostics = Diagnostics(self.traces)
        self.rhat, self.ess = self._diagnostics.rhat, self._diagnostics.ess
        self.acceptance = float(self.statistics["acceptance_rate"].mean())
        self.failures = int(self.statistics["failed"].sum())
        self.divergences = int(self.statistics["diverging"].sum())
        self.evaluations = run.evaluator.evaluations
        faults = self._faults()
        self.converged = not faults
        self.diagnosis = diagnosis_of(faults)

    @property
    def batches(self) -> BatchMeans:
        return BatchMeans.of_chains(self.settings["chains"], len(self.draws))

    def _faults(self) -> list[str]:
        chains, draws = self.traces["misfit"].shape
        faults = self._diagnostics.faults()
        if not self._diagnostics.can_judge:
            return faults
        if self.divergences > MAX_DIVERGENT * chains * draws:
            faults.append(f"{self.divergences} of {chains * draws} trajectories diverged")
        if not self.run.has_all_modes:
            faults.append(f"there are more modes than the {self.run.modes} that the chains visit")
        return faults

    def extend(self, draws: int, *, record: Recorded | None = None, progress: bool = True) -> "Chains":
        """Continue the chains. The result is exactly what one longer run would have given.

        Args:
            draws: The number of further draws in each chain.
            record: The functions that the chains traced. Chains that were loaded need them again, since functions
                are not stored.
            progress: Whether to show the progress.

        Returns:
            The longer chains. These ones stay as they are.

        Raises:
            InputError: If the model or the recorded functions are not those that the chains were drawn with.
        """
        total = self.run.done + whole_number("draws", draws, 1)
        record = require_record(self._record if record is None else record)
        if sorted(record) != self.settings["record"]:
            raise InputError(
                f"these chains recorded {self.settings['record']}; pass those functions as record="
            )
        if not all(reproduces(self.posterior, each) for each in self.run.ensemble.witnesses(self.posterior)):
            raise InputError("these chains were drawn with another model: their misfits are not this one's")
        return _advanced(
            self.run.fork(), total, record, self.settings, Checkpointer(None, "", self.posterior), progress
        )

    def to_arviz(self) -> "DataTree":
        """Convert the traces for ArviZ.

        Returns:
            An `xarray.DataTree` with the traces in its group `posterior`, and with `sample_stats`.
        """
        from arviz_base import from_dict

        names = {name.replace("/", "_"): trace for name, trace in self.traces.items()}
        return from_dict({"posterior": names, "sample_stats": self.statistics}, check_conventions=False)

    def summary(self) -> dict[str, Any]:
        run, (chains, draws) = self.run, self.traces["misfit"].shape
        return sizes_of(self.posterior) | {
            "method": run.warmup.kernel.method_name,
            "seed": int(run.key.seed),
            "chains": chains,
            "draws": draws,
            "warmup": run.warmup.length,
            "modes": run.modes,
            "step_size": float(np.minimum(run.warmup.kernel.angles, QUARTER_TURN).mean()),
            "acceptance": self.acceptance,
            "failures": self.failures,
            "divergences": self.divergences,
            "evaluations": self.evaluations,
            "warmup_evaluations": run.warmup_evaluations,
            "max_rhat": self._diagnostics.max_rhat,
            "min_ess": self._diagnostics.min_ess,
            "converged": self.converged,
            "diagnosis": self.diagnosis,
        }

    def implied_witnesses(self) -> list[Witness]:
        return self.run.ensemble.witnesses(self.posterior)[:1]

    def to_record(self) -> Record:
        bare_run = replace(self.run, kept=[], traces=[], statistics=[])
        record = super().to_record() | record_of_state(self.kind, bare_run, self.posterior)
        record.numbers[self.kind] |= {"settings": self.settings, "traces": list(self.traces)}
        record.arrays |= {f"traces/{index}": trace for index, trace in enumerate(self.traces.values())}
        record.arrays |= {f"statistics/{name}": values for name, values in self.statistics.items()}
        return record

    @classmethod
    def from_record(cls, record: Record, posterior: Posterior) -> Self:
        own, draws = record.numbers[cls.kind], record.vectors["draws"]
        run = replace(
            state_in(record, cls.kind, posterior),
            kept=[draws] if draws.width else [],
            traces=[{name: record.arrays[f"traces/{index}"] for index, name in enumerate(own["traces"])}],
            statistics=[record.arrays_in("statistics")],
        )
        return cls(run, own["settings"], witness=record.witness)
