"""Times the whole job with the multifrontal solver, with CHOLMOD and with MUMPS, in turns, on one core.

The solver under test factors both the PDE's operator and the prior's. The prior's exact variance needs selected
inversion, so in every column it comes from multifrontal factors. Nothing else should run on the machine.
"""

import argparse
import sys
from typing import Any

import numpy as np
from clock import print_table, run_job

SEQUENCES = {"darcy2d": [16, 64, 256], "darcy3d": [8, 16, 32]}
SOLVERS = {"multifrontal": None, "CHOLMOD": "cholmod", "MUMPS": "mumps"}

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--problems", nargs="+", choices=SEQUENCES, default=list(SEQUENCES))
parser.add_argument("--meshes", type=int, nargs="+", help="the sequence of meshes, for each problem")
parser.add_argument("--repeats", type=int, default=3, help="each solver's fastest run counts")
args = parser.parse_args()


def job(package: str | None, name: str, sizes: list[int]) -> dict[str, Any]:
    """Run the job with this package of PETSc's, or with the library's own factors."""
    options = [f"-{part}_pc_factor_mat_solver_type {package}" for part in ("pde", "prior") if package]
    python = ["env", f"PETSC_OPTIONS={' '.join(options)}", sys.executable]
    return run_job(python, "our_job.py", name, *sizes, "--solver", "direct")


def seconds(result: dict[str, Any]) -> float:
    return sum(result["seconds"].values())


def column(result: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """Return one solver's figures, beside those of the multifrontal solver."""
    variances = np.divide(result["variance"], own["variance"]) - 1
    return {f"{stage}, s": f"{time:.2f}" for stage, time in result["seconds"].items()} | {
        "total, s": f"{seconds(result):.2f}",
        "total, over the multifrontal's": f"{seconds(result) / seconds(own):.2f}",
        "peak memory, MB": round(result["megabytes"]),
        "solves, finest mesh": result["solves"],
        "relative difference of the cost": f"{abs(result['cost'] / own['cost'] - 1):.0e}",
        "relative difference of a variance": f"{np.abs(variances).max():.0e}",
    }


for name in args.problems:
    sizes = args.meshes or SEQUENCES[name]
    job(None, name, [4])  # compiles the forms and the kernels
    rounds = [
        {title: job(package, name, sizes) for title, package in SOLVERS.items()} for _ in range(args.repeats)
    ]
    best = {title: min((results[title] for results in rounds), key=seconds) for title in SOLVERS}
    columns = {title: column(result, best["multifrontal"]) for title, result in best.items()}
    print_table(f"{name}, meshes {', '.join(map(str, sizes))}", columns)
