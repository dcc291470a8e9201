"""Infer transmissivity T and storage S from four pumping tests at the Lauswiesen site (Germany).

The drawdown solves S u_t - div(T grad u) = rate delta(well). Each test is a source, read in the other four wells.
All units are SI.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI

import infdim_bayes as ib

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "--data", type=Path, required=True, help="the folder of lauswiesen_wells.csv and the others"
)
parser.add_argument("--output", default="results", help="the folder for the results")
parser.add_argument(
    "--grading", type=float, default=0.6, help="a cell's size over its distance from the wells"
)
parser.add_argument("--steps", type=int, default=3, help="time steps for each doubling of the time")
parser.add_argument("--samples", type=int, default=15, help="readings taken from each series")
args = parser.parse_args()

wells = pd.read_csv(args.data / "lauswiesen_wells.csv")
tests = pd.read_csv(args.data / "lauswiesen_tests.csv")
table = pd.read_csv(args.data / "lauswiesen_drawdown.csv").dropna()
table = table[table.pumped_well != table.observed_well]  # the losses in a pumped well are not modelled
place = wells.set_index("well")[["x_m", "y_m"]]
test = pd.Index(tests.pumped_well).get_indexer(table.pumped_well)
time, drawdown = table.time_s.to_numpy(), table.drawdown_m.to_numpy()
sensors = ib.Points(place.loc[table.observed_well], times=time, sources=test)

# A square that the drawdown never leaves, refined towards the wells.
domain = mesh.create_rectangle(MPI.COMM_WORLD, place.mean().values + np.array([[-400], [400]]), [8, 8])
for _ in range(16):
    domain.topology.create_connectivity(1, 2)
    edges = np.arange(domain.topology.index_map(1).size_local, dtype=np.int32)
    midpoints = mesh.compute_midpoints(domain, 1, edges)[:, None, :2]
    distance = np.linalg.norm(midpoints - place.values, axis=2).min(axis=1)
    domain = mesh.refine(domain, edges[domain.h(1, edges) > args.grading * (distance + 2)])[0]
V, Q = fem.functionspace(domain, ("Lagrange", 2)), fem.functionspace(domain, ("Lagrange", 1))
doublings = time.max() * np.append(0, 2.0 ** np.arange(-9, 1))
times = np.interp(np.linspace(0, 10, 10 * args.steps + 1), np.arange(11), doublings)


def step(u: Any, u_old: Any, m: Any, v: Any, t: Any, dt: Any) -> ufl.Form:
    slope = ufl.grad(0.6 * u + 0.4 * u_old)  # Crank-Nicolson, damped
    flow = ufl.exp(m["log_T"]) * ufl.inner(slope, ufl.grad(v))
    return (ufl.exp(m["log_S"]) * (u - u_old) * v / dt + flow) * ufl.dx(degree=4)


def make_model(observe: ib.Points) -> ib.TransientPDE:
    pumps = [ib.Load(ib.Points(place.loc[[row.pumped_well]]), row.rate_m3_s) for row in tests.itertuples()]
    fields = {"log_T": Q, "log_S": Q}
    return ib.TransientPDE(
        step, state=V, parameter=fields, times=times, initial=0.0, sources=pumps, observe=observe
    )


prior = {
    "log_T": ib.MaternPrior(Q, std=1.0, length=10.0, mean=np.log(0.02)),
    "log_S": ib.MaternPrior(Q, std=1.5, length=10.0, mean=np.log(0.05)),
}


def make_posterior(is_used: np.ndarray) -> ib.Posterior:
    """The model errs by 5 mm, which changes as the drawdown spreads, with sqrt(t). The gauges add 1 mm."""
    rows = is_used & np.isin(
        time, np.round(time.max() * (np.arange(1, args.samples + 1) / args.samples) ** 2)
    )
    series = pd.factorize(table.pumped_well[rows] + table.observed_well[rows])[0]
    reach = np.sqrt(time[rows] / 1600)
    memory = (series == series[:, None]) * np.exp(-np.abs(reach - reach[:, None]))
    noise = ib.GaussianNoise(drawdown[rows], covariance=0.005**2 * memory + 0.001**2 * np.eye(rows.sum()))
    return ib.Posterior(prior, make_model(sensors[rows]), noise)


def relative_residual(m: Any, rows: Any) -> float:
    return np.linalg.norm(make_model(sensors[rows])(m) - drawdown[rows]) / np.linalg.norm(drawdown[rows])


approximation = ib.laplace(make_posterior(test >= 0))
numbers = {"relative_residual": relative_residual(approximation.mean, test >= 0), "held_out_residual": {}}
for index, name in enumerate(tests.pumped_well):
    others = ib.find_map(make_posterior(test != index), rtol=1e-3, progress=False)
    numbers["held_out_residual"][name] = relative_residual(others.point, test == index)
ib.save(args.output, approximation, numbers=numbers)
if domain.comm.rank == 0:
    print(
        f"{approximation}\nRelative residual of all {len(time)} readings: {numbers['relative_residual']:.3f}"
    )
    for name, residual in numbers["held_out_residual"].items():
        print(f"  of the test in {name}, predicted from the others: {residual:.3f}")
