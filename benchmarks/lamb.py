"""Lamb's problem: a line force just under the surface of a half-plane, against its analytic seismograms.

The folder has Ux_file_ascii and Uz_file_ascii, from the example LambsProblem of SEM2DPACK (J.-P. Ampuero).
"""

import argparse
import json
from pathlib import Path

import numpy as np
from dolfinx import mesh
from matplotlib.figure import Figure
from mpi4py import MPI

import infdim_bayes as ib

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", type=Path, required=True, help="the folder of the analytic traces")
parser.add_argument("--output", type=Path, default="results")
parser.add_argument("--size", type=float, default=50, help="of the cells, in metres")
args, comm = parser.parse_args(), MPI.COMM_WORLD

exact = np.stack([np.loadtxt(args.data / f"U{axis}_file_ascii").reshape(2, -1) for axis in "xz"], axis=1)
times = 0.0005 * np.arange(1, exact.shape[-1] + 1)
cells = [round(length / args.size) for length in (1600, 400)]
ground = mesh.create_rectangle(comm, [[1300, -400], [2900, 0]], cells, mesh.CellType.quadrilateral)
force = ib.PointForce([1500, -50], [0, -1], ib.ricker(10, delay=0.15))
model = ib.ElasticWaves(
    ground, ib.Medium(vp=3200, vs=1847.5, density=2000), force, [[2200, 0], [2700, 0]], times
)
traces = model()[0]
errors = np.linalg.norm(traces - exact, axis=-1) / np.linalg.norm(exact, axis=-1)

if comm.rank == 0:
    numbers = {
        "relative_error": errors.max(),
        "errors": errors.tolist(),
        "degree": model.degree,
        "time_step": model.time_step,
    }
    args.output.mkdir(parents=True, exist_ok=True)
    (args.output / "summary.json").write_text(json.dumps(numbers, indent=2))
    figure = Figure(figsize=(11, 6), layout="constrained")
    for (receiver, axis), axes in np.ndenumerate(figure.subplots(2, 2, sharex=True)):
        axes.plot(times, exact[receiver, axis], "k", label="analytic")
        axes.plot(times, traces[receiver, axis], "r--", label="computed")
        axes.plot(times, 100 * (traces - exact)[receiver, axis], linewidth=0.5, label="100 times the error")
        axes.set(title=f"U{'xz'[axis]} at x = {(2200, 2700)[receiver]} m", xlabel="time, s", ylabel="m")
    axes.legend()
    figure.savefig(args.output / "traces.png")
    print(numbers)
