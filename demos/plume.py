"""Calibrate a separate simulator of a nitrate plume, from dated samples with detection limits, and write a map.

The unknown is the log conductivity m. Its prior mean is read from a raster, and the simulator has no derivatives.
Kill this script and start it again: it repeats no finished run.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from dolfinx import fem, mesh
from mpi4py import MPI

import infdim_bayes as ib

SITE, CORNER, LEAK_BEGAN = (
    Path(__file__).parent / "plume",
    np.array([500e3, 5370e3]),
    pd.Timestamp("2021-03-01"),
)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--output", type=Path, default="results", help="the folder for the results")
parser.add_argument("--runs", default="runs", help="the folder for the simulator's runs")
parser.add_argument("--members", type=int, default=100)
parser.add_argument("--max-runs", type=int, help="by default 10 for each member")
parser.add_argument("--workers", type=int, default=4, help="runs at once")
parser.add_argument("--timeout", type=float, default=10.0, help="seconds for each run")
parser.add_argument("--crash", type=float, default=0.0, help="make this share of the runs crash, such as 0.1")
parser.add_argument("--hang", type=float, default=0.0, help="make this share hang, such as 0.02")
args = parser.parse_args()

data = ib.read_observations(SITE / "samples.csv", columns={"name": "well", "t": "date", "value": "nitrate"})
samples = np.c_[data.sensors.points - CORNER, (data.sensors.times - LEAK_BEGAN).days]

domain = mesh.create_rectangle(MPI.COMM_WORLD, [CORNER, CORNER + np.array([1000, 600])], [20, 12])
Q = fem.functionspace(ib.set_crs(domain, "EPSG:32632"), ("Lagrange", 1))
mapped = ib.from_grid(Q, SITE / "conductivity.asc")
mapped.x.array[:] = np.log(mapped.x.array)


def write(m: np.ndarray, folder: Path) -> None:
    np.savetxt(folder / "log_conductivity.txt", m.reshape(21, 13), "%.6f")
    np.savetxt(folder / "samples.txt", samples)


prior = ib.MaternPrior(Q, mean=mapped, std=0.5, length=400.0)
model = ib.ExternalModel(
    [sys.executable, "transport.py", "--crash", args.crash, "--hang", args.hang],
    template=SITE / "template",
    write=write,
    output="nitrate.txt",
    sensors=data.sensors,
    timeout=args.timeout,
    workers=args.workers,
    folder=args.runs,
)
posterior = ib.Posterior(prior, model, ib.LogNormalNoise(data.values, std=0.15))
result = ib.ensemble_smoother(posterior, args.members, seed=0, max_runs=args.max_runs)

runs = {"calls": model.counts.evaluations, "reused": model.reused, "failed": model.failures}
ib.save(args.output, result, numbers={"simulator": runs})
ib.export(args.output / "log_conductivity.tif", result, resolution=10.0)
if domain.comm.rank == 0:
    print(
        result,
        "Of {calls} calls, {reused} were answered by earlier runs, and {failed} failed.".format(**runs),
        sep="\n",
    )
