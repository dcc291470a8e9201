"""The benchmark of Aristoff and Bangerth (SIAM Review 65, 2023): 64 coefficients of a Poisson equation.

FOLDER holds testing/, measurements.csv and posterior_means.csv: see docs/validation.md.
"""

import argparse
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI

import infdim_bayes as ib

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", type=Path, required=True, metavar="FOLDER")
parser.add_argument("--output", default="results", help="the folder for the results")
parser.add_argument("--draws", type=int, default=1000, help="in each of 4 chains")
parser.add_argument("--warmup", type=int, help="by default, what the tuning needs")
parser.add_argument("--searches", type=int, default=8, help="for other modes")
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()

square = mesh.create_unit_square(MPI.COMM_WORLD, 32, 32, mesh.CellType.quadrilateral)
V = fem.functionspace(square, ("Lagrange", 1))
cell_map = square.topology.index_map(2)
cells = np.arange(cell_map.size_local + cell_map.num_ghosts, dtype=np.int32)
column, row, _ = np.floor(8 * mesh.compute_midpoints(square, 2, cells)).astype(np.int32).T
wall = fem.locate_dofs_geometrical(V, lambda x: np.isclose(np.abs(x[:2] - 0.5).max(axis=0), 0.5))
data = ib.read_observations(args.data / "measurements.csv", columns={"value": "z"}, std=0.05)


def poisson(u: Any, theta: Any, v: Any) -> ufl.Form:
    return (theta * ufl.inner(ufl.grad(u), ufl.grad(v)) - 10 * v) * ufl.dx


model = ib.SteadyPDE(
    poisson,
    state=V,
    parameter=ib.Regions(mesh.meshtags(square, 2, cells, column + 8 * row)),
    bcs=[fem.dirichletbc(0.0, wall, V)],
    observe=data.sensors,
)
noise = ib.GaussianNoise(data.values, std=data.std)
# The published density, exp(-log(theta)^2 / 8), is one in theta. For log(theta) that is N(4, 2^2).
prior = ib.Positive(ib.Gaussian(np.full(64, 4.0), 2.0**2))

errors = []
for case in range(10):
    theta, z, likelihood, log_prior = (
        np.loadtxt(args.data / "testing" / name.format(case)).ravel()
        for name in (
            "input.{}.txt",
            *(f"output.{{}}.{kind}.txt" for kind in ("z", "loglikelihood", "logprior")),
        )
    )
    prediction, x = model(theta), np.log(theta)
    ours = -np.sum((x - prior.base.mean) ** 2 / (2 * prior.base.variance()) + x - 2)  # 0 at theta = 1
    errors.append(
        [
            np.abs(prediction - z).max() / np.abs(z).max(),
            abs(-noise.misfit(prediction) / likelihood[0] - 1),
            abs(ours - log_prior[0]) / max(abs(log_prior[0]), 1),
        ]
    )

began = time.perf_counter()
posterior = ib.Posterior(prior, model, noise)
options = {"seed": args.seed, "warmup": args.warmup, "searches": args.searches}
chains = ib.sample(posterior, args.draws, start=ib.find_map(posterior), **options)
seconds = time.perf_counter() - began

published = pd.read_csv(args.data / "posterior_means.csv")
is_sharp = (published.two_sigma / published.posterior_mean < 5e-4).to_numpy()
misses = np.abs(chains.mean / published.posterior_mean.to_numpy() - 1)
numbers = dict(
    zip(["output_error", "likelihood_error", "prior_error"], np.max(errors, axis=0), strict=True)
) | {
    "well_determined": is_sharp.sum(),
    "median_error": np.median(misses[is_sharp]),
    "worst_error": misses[is_sharp].max(),
    "median_error_of_the_rest": np.median(misses[~is_sharp]),
    "well_determined_rhat": chains.rhat["m"][is_sharp].max(),
    "seconds": seconds,
}
ib.save(args.output, chains, numbers=numbers)
if MPI.COMM_WORLD.rank == 0:
    print(chains, *(f"{name}: {value:.4g}" for name, value in numbers.items()), sep="\n")
