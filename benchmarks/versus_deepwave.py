"""Times a wave gradient at 1 % error here and in Deepwave, one after the other. Nothing else should run on the machine.

A gradient is that of half the traces' sum of squares in vs, vp / vs and the density, and includes the prediction. Each
job has its own process on one core. Ours run once before they are measured, which compiles their kernels.
"""

import argparse
import json
import shlex
import sys
from typing import Any

import numpy as np
from clock import print_table, run_job
from wave_cases import CASES, error

TOLERANCE = 0.01
UNCHECKED = {"nodes_per_wavelength": 1}
"""This turns off the check of the mesh, whose reserve the measured error does not need."""
OURS = {
    "unbounded": {
        "defaults": {"cells": [40, 20]},
        "tuned": {"cells": [39, 13], "degree": 5} | UNCHECKED,
    },
    "surface": {
        "defaults": {"cells": [20, 6], "field_degree": 3},
        "tuned": {"cells": [20, 5], "field_degree": 3, "degree": 5} | UNCHECKED,
    },
    "3D": {
        "defaults": {"cells": [12, 8, 8]},
        "tuned": {"cells": [9, 6, 5], "degree": 6, "layer": 1} | UNCHECKED,
    },
}
"""The default meshes have cells of one shortest wavelength."""
DEEPWAVE = {
    "unbounded": {
        "Deepwave, one spacing": {"order": 8, "points": [4.5, 4.5], "layer": 4},
        "Deepwave, a spacing for each axis": {"order": 8, "points": [4.5, 2.25], "layer": 5},
    },
    "surface": {
        "Deepwave, one spacing": {"order": 2, "points": [30, 30], "layer": 6},
        "Deepwave, a spacing for each axis": {"order": 2, "points": [11.5, 8], "layer": 5},
    },
    "3D": {
        "Deepwave, one spacing": {"order": 8, "points": [3.75, 3.75, 3.75], "layer": 5},
        "Deepwave, a spacing for each axis": {"order": 8, "points": [4, 2.75, 2.75], "layer": 5},
    },
}
"""The fastest that a search over the order, the grid and the layer found within the tolerance."""
CONVERGED = {"cells": [40, 12], "field_degree": 4, "degree": 6, "layer": 6}
"""Our run that gives the traces of the case with a surface. Degree 8 on 30 by 9 cells differs from it by 0.04 %."""
CONVERGED_DEEPWAVE = {"order": 2, "points": [32, 24], "layer": 12}


def ours(name: str, settings: dict[str, Any], seconds: float = 0) -> dict[str, Any]:
    return run_job([sys.executable], "our_wave_job.py", name, seconds, json.dumps(settings))


def deepwave(python: str, name: str, settings: dict[str, Any], seconds: float = 0) -> dict[str, Any]:
    return run_job(shlex.split(python), "deepwave_job.py", name, seconds, json.dumps(settings))


def reference_traces(name: str, python: str | None) -> np.ndarray:
    """Return the closed form; or else our converged run, after printing how far Deepwave's is from that."""
    if not CASES[name].has_surface:
        return CASES[name].exact()
    converged = ours(name, CONVERGED)
    if python:
        other = deepwave(python, name, CONVERGED_DEEPWAVE)
        traces, slopes = (error(other[each], converged[each]) for each in ("traces", "slopes"))
        print(f"\nOn fine grids, the codes' traces differ by {traces:.2%}, and their slopes by {slopes:.2%}.")
    return np.array(converged["traces"])


def column(job: dict[str, Any], reference: np.ndarray, peers: dict[str, dict[str, Any]]) -> dict[str, Any]:
    wrong, updates = error(job["traces"], reference), job["unknowns"] * job["steps"] / 1e6
    return {
        "error of the traces": f"{wrong:.2%}" + ("" if wrong <= TOLERANCE else " (too large)"),
        "degree or order": job["order"],
        "unknowns, without the layer": f"{job['unknowns']:,}",
        "steps": job["steps"],
        "prediction, s": f"{job['predict']:.3f}",
        "gradient, s": f"{job['gradient']:.3f}",
        "million unknowns a second in a step of the prediction": f"{updates / job['predict']:.0f}",
        "peak memory, MB": round(job["megabytes"]),
        "of that, after the imports": round(job["megabytes"] - job["imported"]),
    } | {
        f"times faster than {title}": f"{peer['gradient'] / job['gradient']:.2f}"
        for title, peer in peers.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", help="starts Deepwave's Python: 'micromamba run -p ENV python'")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seconds", type=float, default=2, help="for how long each task is repeated")
    args = parser.parse_args()
    if not args.seconds > 0:
        parser.error("--seconds must be positive")
    for name in args.cases:
        reference, jobs, peers = reference_traces(name, args.peer), {}, {}
        for title, settings in OURS[name].items():
            ours(name, settings)
            jobs[title] = ours(name, settings, args.seconds)
        for title, settings in DEEPWAVE[name].items() if args.peer else ():
            peers[title] = deepwave(args.peer, name, settings, args.seconds)
        print_table(name, {title: column(job, reference, peers) for title, job in (jobs | peers).items()})


if __name__ == "__main__":
    main()
