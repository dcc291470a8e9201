"""Every public call on everyday problems, at two sizes ten times apart, against the growth that its job needs.

    every_call.py                            all of it
    every_call.py --problems stokes --calls laplace transport
    every_call.py --scale 4                  with four times the sizes

Times are CPU seconds on one rank, and in brackets cold forward solves: a new model's first. Memory is the most that
the call adds to the process, which Linux reports. The exit status is 1 if anything grows more than 1.3 times faster
than its job needs. A job needs a fixed number of each of these, as CALLS lists them:

solves    One pass through the model reads all unknowns of all sources and steps, and all data. It grows as their
          number, or as the measured forward solve if that grows faster, as a sparse factorisation does.
vectors   The r eigenvectors hold r times the parameter's unknowns, and each takes a solve with the prior.
tangents  A determinant or a trace along the eigenvectors takes r passes through the model.
products  Making the eigenvectors orthogonal takes r times as many operations as they have entries.
pairs     A design holds the covariance of every pair of candidates, so that any layout can be scored.

Files and pictures also have an entry for each of the `parameters` or the `data`, and `load` checks a solve.

A sum grows no faster than its fastest term, which is thus the need. Where the data or the sources grow, the noise
grows as the root of the data, so that the posterior stays about the same, and so should the counts of iterations.
"""

import argparse
import ctypes
import gc
import re
import sys
import tempfile
import time
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import ufl
from clock import print_table
from everyday_problems import PROBLEMS, Problem

import infdim_bayes as ib

LIMIT = 1.3
LEAST_SECONDS, LEAST_MEGABYTES = 0.02, 4.0
"""Smaller figures are mostly noise, and count as these in a ratio."""
QUIET: dict[str, Any] = {"progress": False}


class Cost(NamedTuple):
    seconds: float
    megabytes: float


def megabytes(name: str) -> float:
    return int(re.findall(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def cost_of(task: Callable[[], object]) -> Cost:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or the task would reuse freed memory unseen
    Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
    held, began = megabytes("VmRSS"), time.process_time()
    task()
    return Cost(time.process_time() - began, megabytes("VmHWM") - held)


class Job:
    """One problem at one size, with what later calls start from."""

    def __init__(self, problem: Problem, size: float, folder: Path) -> None:
        self.folder, self.setup = folder, problem.make(size)
        self.model, self.field = self.setup.model(), self.setup.field
        self.cold = cost_of(lambda: self.model(0.0)).seconds
        self.warm = min(cost_of(lambda m=m: self.model(m)).seconds for m in (0.1, 0.2))
        values = self.setup.data()
        self.std = problem.noise * np.sqrt(np.sum(values**2) / 100)
        self.values = values + self.std * np.random.default_rng(1).standard_normal(len(values))
        self.prior = ib.MaternPrior(self.field, std=0.5, length=0.4)
        self.posterior = self.with_noise(self.std)

    def with_noise(self, std: float) -> ib.Posterior:
        return ib.Posterior(self.prior, self.model, ib.GaussianNoise(self.values, std=std))

    @cached_property
    def map(self) -> ib.MapResult:
        return ib.find_map(self.posterior, method="newton", **QUIET)

    @cached_property
    def laplace(self) -> ib.LaplaceApproximation:
        return ib.laplace(self.posterior, start=self.map, **QUIET)

    @cached_property
    def variance(self) -> Any:
        return self.laplace.variance()

    @cached_property
    def quantity(self) -> Any:
        """A model of the mean square of the state, for one source."""
        model = self.setup.model(lambda u, m: ufl.inner(u, u) * ufl.dx)
        model(0.0)
        return model

    @cached_property
    def saved(self) -> Path:
        ib.save(self.folder / "result", self.laplace)
        return self.folder / "result"

    @property
    def amounts(self) -> dict[str, float]:
        unknowns, data = self.prior.space.size, self.model.size
        solves = self.model.state_space.size * self.model.steps * len(self.model.sources) + data
        vectors = self.laplace.rank * unknowns
        return {
            "solves": solves,
            "vectors": vectors,
            "products": self.laplace.rank * vectors,
            "pairs": data**2,
        }


class Call(NamedTuple):
    """What is timed, the attributes of the job that are made before, and the terms of its need."""

    task: Callable[[Job], object]
    after: tuple[str, ...]
    needs: tuple[str, ...]


SPECTRUM = ("solves", "vectors", "products")
CALLS = {
    "newton": Call(lambda job: job.map, (), ("solves",)),
    "lbfgs": Call(lambda job: ib.find_map(job.posterior, method="lbfgs", **QUIET), (), ("solves",)),
    "laplace": Call(lambda job: job.laplace, ("map",), SPECTRUM),
    "variance": Call(lambda job: job.variance, ("laplace",), ("vectors",)),
    "transport": Call(
        lambda job: ib.transport(
            job.posterior, 16, seed=0, start=job.laplace, searches=0, anneal=False, **QUIET
        ),
        ("laplace",),
        (*SPECTRUM, "tangents"),
    ),
    "sample": Call(
        lambda job: ib.sample(
            job.posterior, 10, seed=0, start=job.laplace, chains=2, warmup=10, searches=0, **QUIET
        ),
        ("laplace",),
        ("solves", "vectors"),
    ),
    "predict": Call(
        lambda job: ib.predict(job.laplace, job.quantity, order=2, **QUIET),
        ("laplace", "quantity"),
        (*SPECTRUM, "tangents"),
    ),
    "learn": Call(
        lambda job: ib.learn(job.with_noise, {"std": 1.5 * job.std}, start=job.laplace, **QUIET),
        ("laplace",),
        SPECTRUM,
    ),
    "design_sensors": Call(
        lambda job: ib.design_sensors(job.laplace, job.model, 5, std=job.std, **QUIET),
        ("laplace",),
        ("solves", "vectors", "pairs"),
    ),
    "save": Call(lambda job: job.saved, ("variance",), ("vectors", "data")),
    "load": Call(lambda job: ib.load(job.saved, job.posterior), ("saved",), ("solves", "vectors")),
    "plot": Call(
        lambda job: ib.plot(job.laplace, job.folder / "plot.png"), ("variance",), ("parameters", "data")
    ),
}


def measured(problem: Problem, size: float, calls: list[str]) -> tuple[dict[str, float], dict[str, Cost]]:
    """The figures of the problem, and the cost of each call."""
    with tempfile.TemporaryDirectory() as folder:
        job, costs = Job(problem, size, Path(folder)), {}
        for name, call in CALLS.items():
            if name in calls:
                for attribute in call.after:
                    getattr(job, attribute)
                costs[name] = cost_of(lambda call=call: call.task(job))
        sizes = {
            "parameters": job.prior.space.size,
            "data": job.model.size,
            "sources": len(job.model.sources),
        }
        return job.amounts | sizes | {"rank": job.laplace.rank, "cold": job.cold, "warm": job.warm}, costs


def compare(name: str, scale: float, calls: list[str]) -> float:
    """Print one problem's table, and return its worst ratio."""
    problem = PROBLEMS[name]
    (small, before), (large, after) = (measured(problem, k * scale * problem.size, calls) for k in (1, 10))
    growth = {key: large[key] / small[key] for key in small}
    growth["solves"] = max(growth["solves"], growth["warm"])
    growth["tangents"] = growth["rank"] * growth["solves"]
    rows, worst = {}, 0.0
    for call, first in before.items():
        second, term = after[call], max(CALLS[call].needs, key=growth.__getitem__)
        ratios = [
            max(new, least) / max(old, least) / growth[term]
            for old, new, least in zip(first, second, (LEAST_SECONDS, LEAST_MEGABYTES), strict=True)
        ]
        worst = max(worst, *ratios)
        rows[call] = {
            "small, s": f"{first.seconds:.2f} ({first.seconds / small['cold']:.0f})",
            "large, s": f"{second.seconds:.2f} ({second.seconds / large['cold']:.0f})",
            "MB": f"{first.megabytes:.0f}, {second.megabytes:.0f}",
            "need": f"{growth[term]:.1f}, {term}",
            "time over need": f"{ratios[0]:.2f}" + " !" * (ratios[0] > LIMIT),
            "memory over need": f"{ratios[1]:.2f}" + " !" * (ratios[1] > LIMIT),
        }
    sizes = (f"{key} {small[key]} to {large[key]}" for key in ("parameters", "data", "sources", "rank"))
    print(
        f"\n{problem.make.__doc__}\n{', '.join(sizes)}; a cold solve {small['cold']:.3f} to {large['cold']:.3f} s"
    )
    print_table(name, {title: {call: row[title] for call, row in rows.items()} for title in rows[calls[0]]})
    return worst


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--problems", nargs="+", choices=list(PROBLEMS), default=list(PROBLEMS))
    parser.add_argument("--calls", nargs="+", choices=list(CALLS), default=list(CALLS))
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies both sizes")
    args, worst = parser.parse_args(), 0.0
    for index, name in enumerate(args.problems):
        # This compiles the forms, and the first time also loads the kernels and the libraries.
        warm_up = [call for call in args.calls if not index or call in ("newton", "predict")]
        measured(PROBLEMS[name], PROBLEMS[name].size / 4, warm_up)
        worst = max(worst, compare(name, args.scale, args.calls))
    print(
        f"\nThe worst ratio is {worst:.2f}, against {LIMIT}. All took {time.process_time():.0f} CPU seconds."
    )
    return int(worst > LIMIT)


if __name__ == "__main__":
    sys.exit(main())
