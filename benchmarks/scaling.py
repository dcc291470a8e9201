"""How the job scales: with the unknowns, the ranks and the groups. Nothing else should run on the machine.

size: darcy3d by multigrid on 2 ranks, with 0.1 and 1.03 million parameters. It takes five minutes.
ranks: one rank against two, on that problem's smaller size and on darcy2d.
groups: chains on one rank, against two groups of one rank.
"""

import argparse
import sys
from typing import Any

from clock import print_table, run_job

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("studies", nargs="+", choices=["size", "ranks", "groups"])
args = parser.parse_args()

SMALL, LARGE = (["darcy3d", *sizes, "--solver", "iterative"] for sizes in ([12, 46], [12, 25, 100]))
done: dict[tuple[Any, ...], dict[str, Any]] = {}


def job(ranks: int, script: str, *arguments: Any) -> dict[str, Any]:
    if (ranks, *arguments) not in done:
        done[ranks, *arguments] = run_job(["mpirun", "-n", str(ranks), sys.executable], script, *arguments)
    return done[ranks, *arguments]


def seconds(result: dict[str, Any]) -> float:
    return sum(result["seconds"].values())


def compare(title: str, script: str, *arguments: Any) -> None:
    one, two = (seconds(job(ranks, script, *arguments)) for ranks in (1, 2))
    print(f"| {title} | {one:.1f} | {two:.1f} | {one / two:.2f} |", flush=True)


for name in ("darcy2d", "darcy3d"):
    job(1, "our_job.py", name, 8)  # compiles the forms
if {"ranks", "groups"} & set(args.studies):
    print("| job | 1 rank, s | 2 ranks, s | times faster |\n|---|---:|---:|---:|")
if "ranks" in args.studies:
    compare("darcy3d, n = 46, multigrid", "our_job.py", *SMALL)
    for sizes in ([128], [16, 64, 256]):
        compare(f"darcy2d, n = {', '.join(map(str, sizes))}", "our_job.py", "darcy2d", *sizes)
if "groups" in args.studies:
    compare("4 chains of HMC on darcy2d, n = 32, in groups of one rank", "chains_job.py", 32)
if "size" in args.studies:
    columns = {}
    for n, arguments in ((46, SMALL), (100, LARGE)):
        result, first = job(2, "our_job.py", *arguments), job(2, "our_job.py", *SMALL)
        growth = result["megabytes"] / first["megabytes"]
        columns[f"n = {n}"] = {f"{stage}, s": round(value) for stage, value in result["seconds"].items()} | {
            "total, s": f"{seconds(result):.0f} ({seconds(result) / seconds(first):.1f} times)",
            "peak memory of both ranks, MB": f"{result['megabytes']:.0f} ({growth:.1f} times)",
            "PDE solves": result["solves"],
            "rank": result["rank"],
            "cost": f"{result['cost']:.3f}",
            "standard error of a variance": f"{result['variance_error']:.0%}",
            "variances at the probes": ", ".join(f"{value:.2f}" for value in result["variance"]),
        }
    print_table("darcy3d", columns)
