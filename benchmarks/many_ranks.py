"""darcy3d by multigrid on 1 to 16 ranks: its results, its communication and its memory, and a model of 1024 ranks.

All figures but the one-rank times are counts, so the ranks may share few cores. Each rank count takes two meshes, and
transports draws on the smaller. The exit status is 1 if the results differ, or a rank holds over twice its share.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from clock import print_table, run_job

SAME = 0.01
"""The results may differ by this fraction, which is the tolerance of `laplace`. The partition changes the multigrid."""
PARAMETERS, RANKS = 1e8, 1024
LATENCY, BANDWIDTH, DISK = 5e-6, 2e8, 1e10
"""The assumed seconds for a message, bytes a second for each rank, and bytes a second of the whole file system."""
NEIGHBOURS, MORE_ITERATIONS = 26, 2.0
"""The assumed neighbours of an inner rank, and growth of multigrid's iterations."""

type Run = dict[str, Any]


def finished_job(folder: Path, ranks: int, n: int, data: int, *options: str) -> Run:
    """Return the report of a job, which is run unless the folder has it."""
    if not (path := folder / f"{n}-{ranks}-{data}.json").exists():
        shutil.rmtree(folder / f"{n}-{ranks}", ignore_errors=True)  # or the job would resume
        launch = ["mpirun", "-n", str(ranks), sys.executable]
        path.write_text(json.dumps(run_job(launch, "many_ranks_job.py", folder, n, data, *options)))
    return json.loads(path.read_text())


def most(job: Run, name: str, stage: str | None = None) -> float:
    """Return the count of the busiest rank, in one stage or in all."""
    return max(
        sum(counts.get(name, 0) for each, counts in rank["stages"].items() if stage in (None, each))
        for rank in job["ranks"]
    )


def growth(run: Run) -> np.ndarray:
    """Return by how many megabytes each rank's peak is higher on the large mesh than on the small one."""
    small, large = (
        np.array([rank["stages"]["load"]["megabytes"] for rank in run[size]["ranks"]])
        for size in ("small", "large")
    )
    return large - small


def differences(run: Run, first: Run) -> dict[str, float]:
    """Return the largest relative difference of each result from that of one rank, on either mesh."""
    found: dict[str, float] = {}
    for size, job in run.items():
        pairs = {name: (np.array(ours), first[size]["values"][name]) for name, ours in job["values"].items()}
        own = {
            name: np.abs(ours - theirs).max() / np.abs(theirs).max() for name, (ours, theirs) in pairs.items()
        }
        found |= {
            name: max(value, found.get(name, 0.0)) for name, value in (job["differences"] | own).items()
        }
    return found


def traffic(job: Run, stage: str | None = None) -> dict[str, str]:
    return {
        "collectives": f"{most(job, 'collectives', stage):,}",
        "MB in them": f"{most(job, 'collective bytes', stage) / 1e6:.2f}",
        "messages": f"{most(job, 'messages', stage):,}",
        "MB in those": f"{most(job, 'bytes', stage) / 1e6:.1f}",
    }


def estimate(one: Run, many: Run) -> None:
    """Print the model of a large run, from the times of one rank and the counts of the most ranks."""
    size, ranks = (
        (sum(rank["owned"] for rank in many[each]["ranks"]) for each in ("small", "large")),
        len(many["large"]["ranks"]),
    )
    (small, large), job, share = size, many["large"], PARAMETERS / RANKS
    levels = np.log(PARAMETERS) / np.log(large)
    sides = NEIGHBOURS / max(rank["neighbours"] for rank in job["ranks"])
    rows = {}
    for stage, alone in one["large"]["ranks"][0]["stages"].items():
        collectives = most(job, "collectives", stage) * MORE_ITERATIONS * levels
        messages = most(job, "messages", stage) * MORE_ITERATIONS * levels * sides
        is_moved = stage in (
            "read_mesh",
            "load",
        )  # these move a rank's whole share, and the others its surface
        ratio = share * ranks / large
        sent = most(job, "bytes", stage) * (ratio if is_moved else MORE_ITERATIONS * sides * ratio ** (2 / 3))
        work = alone["seconds"] * MORE_ITERATIONS * share / large
        waiting = LATENCY * (2 * np.log2(RANKS) * collectives + messages) + sent / BANDWIDTH
        rows[stage] = np.array([collectives, messages, sent / 1e6, work, waiting])
    rows["all"] = sum(rows.values())
    names = {
        "collectives": ",.0f",
        "messages": ",.0f",
        "MB sent": ",.0f",
        "computing, s": ".1f",
        "communicating, s": ".1f",
    }
    columns = {
        name: {stage: f"{row[i]:{form}}" for stage, row in rows.items()}
        for i, (name, form) in enumerate(names.items())
    }
    print_table(f"AN ESTIMATE for each of {RANKS} ranks, with {PARAMETERS:.0e} parameters", columns)
    peak = max(each["megabytes"] for rank in many["small"]["ranks"] for each in rank["stages"].values())
    memory = peak + growth(many).max() * share * ranks / (large - small)
    stored = one["large"]["stored"] * PARAMETERS / large
    print(
        f"\nEach rank needs about {memory / 1000:.1f} GB. The checkpoints and the result take {stored / 1e9:.0f} GB, "
        f"or {stored / DISK:.0f} s at {DISK / 1e9:.0f} GB/s.\n"
        "It assumes: as many solves as here; a core for each rank, as fast as this one; "
        f"{MORE_ITERATIONS:g} times the iterations, and levels that grow with the logarithm of the size; "
        f"{NEIGHBOURS} neighbours; halos that grow with a rank's surface; "
        f"{LATENCY * 1e6:g} microseconds for a message, "
        f"and 2 log2(ranks) times that for a collective; {BANDWIDTH / 1e9:g} GB/s for each rank. "
        "It leaves out the partitioner's messages, rank 0's pictures, and waiting for ranks that have more work."
    )


def report(runs: dict[int, Run]) -> bool:
    """Print the tables, and return whether the results and the memory are as they should be."""
    one, many, several = runs[1], runs[max(runs)], {ranks: run for ranks, run in runs.items() if ranks > 1}
    errors = {ranks: differences(run, one) for ranks, run in several.items()}
    print_table(
        "Relative difference from one rank",
        {
            f"{ranks} ranks": {name: f"{value:.0e}" for name, value in each.items()}
            for ranks, each in errors.items()
        },
    )
    print_table(
        "The busiest rank, on the large mesh",
        {f"{ranks} ranks": traffic(run["large"]) for ranks, run in several.items()},
    )
    for size, job in many.items():
        print_table(
            f"The busiest of {max(runs)} ranks, on the {size} mesh",
            {stage: traffic(job, stage) for stage in job["ranks"][0]["stages"]},
        )
    shares = {ranks: growth(run) * ranks / growth(one)[0] for ranks, run in runs.items()}
    print_table(
        "Growth of the peak memory with the mesh",
        {
            f"{ranks} ranks": {
                "rank 0, MB": f"{growth(run)[0]:.0f}",
                "the most of any rank, MB": f"{growth(run).max():.0f}",
                "that, over the mean of the ranks": f"{growth(run).max() / growth(run).mean():.2f}",
                "that, over its share of one rank's": f"{shares[ranks].max():.2f}",
            }
            for ranks, run in runs.items()
        },
    )
    estimate(one, many)
    return all(max(each.values()) <= SAME for each in errors.values()) and all(
        each.max() <= 2 for each in shares.values()
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4, 8, 16], help="beside one")
    parser.add_argument("--sizes", type=int, nargs=2, default=[2, 40], help="the cubes along an edge")
    parser.add_argument("--data", type=int, default=4)
    parser.add_argument("--folder", type=Path, help="keeps the runs, which a later call does not repeat")
    args = parser.parse_args()
    # With these, a rank of MPICH that waits gives up its core.
    os.environ |= {
        "MPIR_CVAR_CH4_PROGRESS_THROTTLE": "1",
        "MPIR_CVAR_ENABLE_HEAVY_YIELD": "1",
    }
    with tempfile.TemporaryDirectory() as scratch:
        folder, (small, large) = args.folder or Path(scratch), args.sizes
        folder.mkdir(parents=True, exist_ok=True)
        for n in args.sizes:
            finished_job(folder, 1, n, 0, "--mesh")
        runs = {
            ranks: {
                "large": finished_job(folder, ranks, large, args.data),
                "small": finished_job(folder, ranks, small, args.data, "--transport"),
            }
            for ranks in sorted({1, *args.ranks})
        }
    sys.exit(0 if len(runs) == 1 or report(runs) else 1)
