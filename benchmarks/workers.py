"""Time one worker against several, on a separate program that waits and then copies its input."""

import argparse
import tempfile
import time
from collections.abc import Callable

import numpy as np

import infdim_bayes as ib

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--wait", type=float, default=1.0, help="the seconds that a run takes")
parser.add_argument("--workers", type=int, default=8)
args = parser.parse_args()

UNKNOWNS = 24
JOBS: dict[str, Callable[[ib.Posterior], object]] = {
    "ensemble_smoother": lambda posterior: ib.ensemble_smoother(
        posterior, 32, seed=0, max_runs=96, progress=False
    ),
    "one Jacobian": lambda posterior: posterior.at(posterior.prior.space.zeros()).gradient,
    "8 chains": lambda posterior: ib.sample(
        posterior, 4, seed=0, method="pcn", chains=8, warmup=0, progress=False
    ),
}


def seconds_and_runs(job: Callable[[ib.Posterior], object], workers: int) -> tuple[float, int]:
    with tempfile.TemporaryDirectory() as folder:
        command = ["sh", "-c", f"sleep {args.wait}; cp in.txt out.txt"]
        model = ib.ExternalModel(
            command,
            write="in.txt",
            output="out.txt",
            timeout=600,
            size=UNKNOWNS,
            folder=folder,
            workers=workers,
        )
        noise = ib.GaussianNoise(np.ones(UNKNOWNS), std=3.0)
        posterior, start = (
            ib.Posterior(ib.Gaussian(np.zeros(UNKNOWNS), 1.0), model, noise),
            time.perf_counter(),
        )
        job(posterior)
        return time.perf_counter() - start, model.counts.evaluations - model.reused - 1


print(f"{'':20}{'runs':>6}{'1 worker':>12}{args.workers:>4} workers{'speed-up':>10}")
for name, job in JOBS.items():
    (alone, runs), (together, _) = (seconds_and_runs(job, workers) for workers in (1, args.workers))
    print(f"{name:20}{runs:6}{alone:10.1f} s{together:10.1f} s{alone / together:10.1f}", flush=True)
