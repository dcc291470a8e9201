"""Times the whole job (set-up, MAP, Laplace, variance, 10 draws) here and in hIPPYlib, one after the other.

Each runs in its own process on one core, after a run on a small mesh that compiles its forms.
"""

import argparse
import shlex
import sys
from typing import Any

import numpy as np
from clock import print_table, run_job
from problems import expected

SEQUENCES = {"darcy2d": [16, 64, 256], "darcy3d": [8, 16, 32], "heat2d": [128]}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--peer", required=True, help="starts hIPPYlib's Python: 'micromamba run -p ENV python'")
parser.add_argument("--problems", nargs="+", choices=SEQUENCES, default=list(SEQUENCES))
parser.add_argument("--meshes", type=int, nargs="+", help="our sequence; hIPPYlib runs on the last")
args = parser.parse_args()


def measure(python: list[str], script: str, name: str, sizes: list[int]) -> dict[str, Any]:
    run_job(python, script, name, 4)
    return run_job(python, script, name, *sizes)


def column(job: dict[str, Any], reference: dict[str, Any], peer: dict[str, Any]) -> dict[str, Any]:
    stages = job["seconds"] | {"total": sum(job["seconds"].values())}
    unit = job.get("cold_solve")
    errors = np.divide(job["variance"], reference[job["hessian"]]["variance"]) - 1
    times = {
        f"{stage}, s": f"{s:.1f}" + (f" ({s / unit:.1f})" if unit else "") for stage, s in stages.items()
    }
    return times | {
        "one cold forward solve, s": f"{unit:.2f}" if unit else "",
        "peak memory, MB": round(job["megabytes"]),
        "MAP factorisations, finest mesh": job.get("map_factorizations", ""),
        "MAP solves, finest mesh": job["map_solves"],
        "all solves, finest mesh": job["solves"],
        "relative error of the cost": f"{abs(job['cost'] / reference['cost'] - 1):.0e}",
        "worst error of a variance": f"{np.abs(errors).max():.2%}",
        "times faster": f"{sum(peer['seconds'].values()) / stages['total']:.1f}",
    }


for name in args.problems:
    sizes = args.meshes or SEQUENCES[name]
    jobs = {}
    if len(sizes) > 1:
        jobs[f"meshes {', '.join(map(str, sizes))}"] = measure([sys.executable], "our_job.py", name, sizes)
    jobs[f"mesh {sizes[-1]} alone"] = measure([sys.executable], "our_job.py", name, sizes[-1:])
    peer = jobs["hIPPYlib"] = measure(shlex.split(args.peer), "hippylib_job.py", name, sizes[-1:])
    reference = expected(name)["meshes"].get(str(sizes[-1]), {}).get("w=1")
    if (
        reference is None and name == "heat2d"
    ):  # it is linear, so its complete spectrum gives the exact values
        exact = run_job([sys.executable], "our_job.py", name, sizes[-1], "--tolerance", "1e-8")
        reference = {"cost": exact["cost"], "full": exact, "gauss_newton": exact}
    print_table(name, {title: column(job, reference, peer) for title, job in jobs.items()})
