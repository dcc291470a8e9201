"""Times the whole job (set-up, MAP, Laplace, variance, 10 draws) here and in hIPPYlib, one after the other.

Each runs in its own process on one core, after a run on a small mesh that compiles its forms.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np

HERE = Path(__file__).parent
SEQUENCES = {"darcy2d": [16, 64, 256], "darcy3d": [8, 16, 32]}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--peer", required=True, help="starts hIPPYlib's Python: 'micromamba run -p ENV python'")
parser.add_argument("--problem", choices=SEQUENCES, default="darcy2d")
parser.add_argument("--meshes", type=int, nargs="+", help="our sequence; hIPPYlib runs on the last")
args = parser.parse_args()
sizes = args.meshes or SEQUENCES[args.problem]
reference = json.loads((HERE / "reference" / args.problem / "expected.json").read_text())
reference = reference["meshes"][str(sizes[-1])]["w=1"]


def measure(python: list[str], script: str, meshes: list[int]) -> dict[str, Any]:
    for run in ([8], meshes):
        command = [*python, str(HERE / script), args.problem, *map(str, run)]
        output = subprocess.check_output(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, text=True)
    job = json.loads(output.splitlines()[-1])
    errors = np.divide(job["variance"], reference[job["hessian"]]["variance"]) - 1
    return {f"{stage}, s": f"{seconds:.1f}" for stage, seconds in job["seconds"].items()} | {
        "total, s": round(sum(job["seconds"].values()), 1),
        "peak memory, MB": round(job["megabytes"]),
        "MAP factorisations, finest mesh": job.get("map_factorizations", ""),
        "MAP solves, finest mesh": job["map_solves"],
        "all solves, finest mesh": job["solves"],
        "relative error of the cost": f"{abs(job['cost'] / reference['cost'] - 1):.0e}",
        "worst error of a variance": f"{np.abs(errors).max():.2%}",
    }


columns = {f"meshes {', '.join(map(str, sizes))}": measure([sys.executable], "our_job.py", sizes)}
if len(sizes) > 1:
    columns[f"mesh {sizes[-1]} alone"] = measure([sys.executable], "our_job.py", sizes[-1:])
peer = columns["hIPPYlib"] = measure(shlex.split(args.peer), "hippylib_job.py", sizes[-1:])
for column in columns.values():
    column["times faster"] = f"{peer['total, s'] / column['total, s']:.1f}"

print(f"| {args.problem} | {' | '.join(columns)} |\n|---|{'---:|' * len(columns)}")
for row in peer:
    print(f"| {row} | {' | '.join(str(column[row]) for column in columns.values())} |")
