"""Markov chains whose mixing does not slow down as the mesh is refined."""

import copy
from typing import Any

import numpy as np

from ..core.distribution import Empirical, Moments
from ..core.low_rank import Approximation, LowRank
from ..core.posterior import Posterior, require_posterior
from ..errors import Array, SolveError, whole_number
from ..linalg.blocks import Block
from ..linalg.random import Key
from ..parallel import require_same
from ..progress import Progress
from .modes import SEARCHES, Mode, Modes, given_gaussian, modes_around
from .results import describe
from .sampling.cloud import Cloud, Evaluator
from .sampling.kernels import Method, Move, Target, require_method
from .sampling.traces import Record, Tracer, diagnose
from .sampling.tuning import Kernel
from .sampling.warmup import Warmup
from .start import warm_start

KEPT_BYTES = 2**28
"""For the draws that are kept by default, on each rank."""
MOST_STEPS = 256
LARGEST_RHAT, LEAST_ESS, MOST_DIVERGENT = 1.01, 100, 0.05
"""What converged chains meet. The effective sample size is for each chain."""


def sample(
    posterior: Posterior,
    draws: int,
    *,
    seed: int,
    start: Any = None,
    method: Method = "hmc",
    chains: int = 4,
    warmup: int | None = None,
    keep_every: int | None = None,
    record: Record | None = None,
    searches: int = SEARCHES,
    progress: bool = True,
) -> "Chains":
    """Draw from the posterior itself, `draws` times in each chain.

    Args:
        start: The Gaussian to move around, or any earlier result or field to find one from. By default it is
            the Laplace approximation. "pcn" moves around the prior, unless this is an approximation.
        method: "hmc", "mala", or "pcn", which needs no derivatives.
        warmup: The transitions that tune each chain, and are dropped. By default, as many as the tuning needs.
        keep_every: Keep every so many whole draws, or none for 0. By default, as many as fit in 256 MB a rank.
            The mean and the variance are always those of all draws.
        record: Named functions of the parameter, such as models, whose values are noted at every draw.
        searches: Other modes are looked for until so many searches in a row find none. "pcn" makes none.
    """
    require_posterior(posterior)
    require_method(method)
    key, space = Key(seed), posterior.prior.space
    sizes = [whole_number("draws", draws, 1), whole_number("chains", chains, 1)]
    if keep_every is None:
        keep_every = min(int(np.ceil(draws * chains * space.zeros().nbytes / KEPT_BYTES)), draws)
    sizes += [
        whole_number("keep_every", keep_every),
        -1 if warmup is None else whole_number("warmup", warmup),
    ]
    require_same(posterior.comm, "the seed and the sizes", np.array([*sizes, seed], dtype=object))

    first = None
    if method != "pcn" or isinstance(start, Approximation):
        modes = modes_around(posterior, start, key.at(0), 0 if method == "pcn" else searches, progress)
    else:
        given = given_gaussian(posterior, start)
        modes = Modes([Mode(given or LowRank.of_prior(posterior.prior), 0.0)], True)
        if start is not None and not given:
            first = posterior.prior.mass(warm_start(posterior, start)[0])
    run = _Run(posterior, modes, method, key, chains, warmup, keep_every, record, first)
    return run.advance(draws, progress)


class _Run:
    """All that the chains need to go on. Each transition's randomness depends on its number alone."""

    def __init__(
        self,
        posterior: Posterior,
        modes: Modes,
        method: Method,
        key: Key,
        chains: int,
        warmup: int | None,
        keep_every: int,
        record: Record | None,
        first: Block | None,
    ) -> None:
        self.posterior, self.key, self.keep_every = posterior, key, keep_every
        self.modes, self.has_all_modes = modes.count, modes.is_complete
        self.evaluate = Evaluator(posterior)
        reference = modes.mixture()
        self.tracer = Tracer(reference.components[0], record)
        self.warmup = Warmup(Kernel.untuned(method, reference, chains), warmup)
        self.cloud = self._first_cloud(chains, first)
        self.tracer(self.cloud, posterior.prior.physical(self.cloud.parameters))  # a fault shows at once
        self.done = self.warmup_evaluations = 0
        self.moments = Moments.none(posterior.prior.space.local_size)
        self.kept: list[Block] = []
        self.notes: list[dict[str, Array]] = []
        self.statistics: list[dict[str, np.ndarray]] = []

    def _first_cloud(self, chains: int, first: Block | None) -> Cloud:
        """Draws from the reference. Where the model fails, others: by turns as wide, and nearer to its mean."""
        kernel = self.warmup.kernel
        reference, slopes = kernel.reference, kernel.method != "pcn"
        points = reference.draw(self.key.at(1), chains) if first is None else first[[0] * chains]
        cloud = self.evaluate(points, slopes=slopes)
        for attempt in range(60):
            if not len(failed := np.flatnonzero(~np.isfinite(cloud.misfits))):
                return cloud
            centre = reference.components[0].point
            offsets = reference.draw(self.key.at(2).at(attempt), len(failed)) - centre
            points = centre + offsets * (0.8**attempt if attempt % 2 else 1.0)
            cloud = cloud.replaced(failed, self.evaluate(points, slopes=slopes))
        if not len(sound := np.flatnonzero(np.isfinite(cloud.misfits))):
            raise SolveError(
                f"the model fails at all {self.evaluate.evaluations} points that were tried as the chains' first; "
                f"pass a start at which it works. The last failure: {self.evaluate.last_failure}"
            )
        return cloud[np.resize(sound, chains)]

    def _transition(self, key: Key) -> Move:
        kernel, most = self.warmup.kernel, 8 if self.warmup.is_early else MOST_STEPS
        result = kernel.step(self.evaluate, Target(kernel.reference), self.cloud, key, most)
        self.cloud = result.cloud
        return result

    def advance(self, draws: int, progress: bool) -> "Chains":
        comm, warmup = self.posterior.comm, self.warmup
        with Progress(comm, "Warm-up", progress and warmup.done < warmup.length) as report:
            while warmup.done < warmup.length:
                key = self.key.at(3).at(warmup.done)
                warmup.learn(self._transition(key.at(0)), key.at(1))
                self.warmup_evaluations = self.evaluate.evaluations
                report.count(warmup.done, warmup.length, f"step size {warmup.kernel.angles.mean():.2g}")
        with Progress(comm, "Sampling", progress) as report:
            for index in range(draws):
                self._note(self._transition(self.key.at(4).at(self.done)))
                report.count(index + 1, draws, "draws in each chain")
            result = Chains(self)
            report.update(1.0, result.diagnosis)
        return result

    def _note(self, result: Move) -> None:
        physical = self.posterior.prior.physical(self.cloud.parameters)
        self.notes.append(self.tracer(self.cloud, physical))
        self.moments = self.moments.added(physical.array, np.ones(physical.width))
        self.done += 1
        if self.keep_every and self.done % self.keep_every == 0:
            self.kept.append(physical)
        self.statistics.append(
            {
                "acceptance_rate": result.acceptance,
                "diverging": result.diverged,
                "failed": result.failed,
                "n_steps": result.steps,
            }
        )

    def fork(self) -> "_Run":
        """A copy that goes on without changing this one."""
        run = copy.copy(self)
        run.evaluate, run.kept = copy.copy(self.evaluate), list(self.kept)
        run.notes, run.statistics = list(self.notes), list(self.statistics)
        return run


def _by_chain(rows: list[dict[str, Any]]) -> dict[str, Array]:
    return {name: np.stack([row[name] for row in rows], axis=1) for name in rows[0]}


class Chains(Empirical):
    """Draws from the posterior. The kept `draws` are in the order of time, with the chains side by side.

    `traces`, `rhat` and `ess` are dicts with the same names. A trace has the shape (chains, draws, ...).
    """

    def __init__(self, run: _Run) -> None:
        self._run, self.posterior = run, run.posterior
        kept = Block.join([run.posterior.prior.space.zeros(0), *run.kept])
        run.kept = [kept]
        super().__init__(run.moments, kept, np.ones(kept.width))
        self.traces, self.statistics = _by_chain(run.notes), _by_chain(run.statistics)
        diagnostics = {name: diagnose(trace) for name, trace in self.traces.items()}
        self.rhat = {name: pair[0] for name, pair in diagnostics.items()}
        self.ess = {name: pair[1] for name, pair in diagnostics.items()}
        self.acceptance = float(self.statistics["acceptance_rate"].mean())
        self.failures = int(self.statistics["failed"].sum())
        self.divergences = int(self.statistics["diverging"].sum())
        self.evaluations = run.evaluate.evaluations
        self._max_rhat, self._min_ess = _extreme(np.nanmax, self.rhat), _extreme(np.nanmin, self.ess)
        faults = self._faults()
        self.converged = not faults
        self.diagnosis = f"NOT converged: {'; '.join(faults)}" if faults else "converged"

    def _faults(self) -> list[str]:
        chains, draws = self.traces["misfit"].shape
        if np.isnan(self._max_rhat):
            return ["the chains are too short to judge" if draws < 8 else "the chains never moved"]
        faults = []
        if not self._max_rhat < LARGEST_RHAT:
            faults.append(f"R-hat reaches {self._max_rhat:.3f}, and should be below {LARGEST_RHAT}")
        if not self._min_ess >= LEAST_ESS * chains:
            faults.append(f"the effective sample size is {self._min_ess:.0f}, short of {LEAST_ESS * chains}")
        if self.divergences > MOST_DIVERGENT * chains * draws:
            faults.append(f"{self.divergences} of {chains * draws} trajectories diverged")
        if not self._run.has_all_modes:
            faults.append(f"there are more modes than the {self._run.modes} that the chains visit")
        return faults

    def extend(self, draws: int, *, progress: bool = True) -> "Chains":
        """The same chains with `draws` more in each: exactly what one longer run would have given."""
        return self._run.fork().advance(whole_number("draws", draws, 1), progress)

    def to_arviz(self) -> Any:
        """An `xarray.DataTree`, with the traces in its group `posterior`, and with `sample_stats`."""
        from arviz_base import from_dict

        names = {name.replace("/", "_"): trace for name, trace in self.traces.items()}
        return from_dict({"posterior": names, "sample_stats": self.statistics}, check_conventions=False)

    def summary(self) -> dict[str, Any]:
        """The numbers that describe this result."""
        run, (chains, draws) = self._run, self.traces["misfit"].shape
        return {
            "parameters": self.space.size,
            "observations": self.posterior.forward.size,
            "weight": self.posterior.weight,
            "method": run.warmup.kernel.method,
            "seed": int(run.key.seed),
            "chains": chains,
            "draws": draws,
            "warmup": run.warmup.length,
            "modes": run.modes,
            "step_size": float(np.minimum(run.warmup.kernel.angles, np.pi / 2).mean()),
            "acceptance": self.acceptance,
            "failures": self.failures,
            "divergences": self.divergences,
            "evaluations": self.evaluations,
            "warmup_evaluations": run.warmup_evaluations,
            "max_rhat": self._max_rhat,
            "min_ess": self._min_ess,
            "converged": self.converged,
            "diagnosis": self.diagnosis,
        }

    def __str__(self) -> str:
        return describe(
            "Markov chains" if self.converged else "Markov chains (NOT converged)", self.summary()
        )


def _extreme(choose: Any, diagnostics: dict[str, Array]) -> float:
    values = np.concatenate([np.ravel(each) for each in diagnostics.values()])
    return np.nan if np.isnan(values).all() else float(choose(values))
