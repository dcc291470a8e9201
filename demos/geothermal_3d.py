"""Find the thermal conductivity under a geothermal prospect, 4 by 4 km and 2 km deep, from its boreholes.

Heat enters through the base, and the surface is at 10 degrees Celsius. The unknown is the logarithm of the
conductivity in W / (m K). With --cells 126 it has a million values.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI

import infdim_bayes as ib

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--output", type=Path, default="results", help="the folder for the results")
parser.add_argument("--cells", type=int, default=24, help="cells along each long side")
parser.add_argument("--groups", type=int, default=1, help="groups of ranks, which share out the solves")
parser.add_argument("--checkpoint", type=Path, help="a folder from which a job that was cut short resumes")
args = parser.parse_args()

WIDTH, DEPTH, HEAT_FLOW, NOISE = 4000.0, 2000.0, 0.08, 0.1  # m, m, W / m^2, K
comm, rng = ib.groups(args.groups), np.random.default_rng(0)
wells = rng.uniform(0.1 * WIDTH, 0.9 * WIDTH, (16, 2))
sensors = ib.Points([[x, y, -depth] for x, y in wells for depth in np.linspace(200, 1600, 8)])


def make_model(n: int) -> tuple[ib.SteadyPDE, fem.FunctionSpace]:
    crust = mesh.create_box(comm, [[0, 0, -DEPTH], [WIDTH, WIDTH, 0]], [n, n, max(n // 2, 2)])
    V = fem.functionspace(crust, ("Lagrange", 1))
    surface = fem.dirichletbc(10.0, fem.locate_dofs_geometrical(V, lambda x: x[2] > -1e-6), V)
    base = mesh.locate_entities_boundary(crust, 2, lambda x: np.isclose(x[2], -DEPTH))
    ds = ufl.Measure("ds", crust, subdomain_data=mesh.meshtags(crust, 2, base, 1))

    def conduction(T: Any, m: Any, v: Any) -> ufl.Form:
        return ufl.exp(m) * ufl.inner(ufl.grad(T), ufl.grad(v)) * ufl.dx - HEAT_FLOW * v * ds(1)

    return ib.SteadyPDE(
        conduction, state=V, parameter=V, bcs=[surface], observe=sensors, quadrature_degree=2
    ), V


def truth(x: Any) -> Any:
    """A salt dome, which conducts well, under a dipping layer of clay, which does not."""
    dome = np.exp(-((x[0] - 2400) ** 2 + (x[1] - 1800) ** 2 + (x[2] + 1200) ** 2) / 700**2)
    clay = np.exp(-(((x[2] + 300 + 0.1 * x[0]) / 250) ** 2))
    return np.log(2.5) + 0.8 * dome - 0.4 * clay


values = make_model(args.cells * 4 // 3 + 1)[0](truth) + NOISE * rng.standard_normal(len(sensors))

result = None
for n in [n for n in (args.cells // 16, args.cells // 4) if n >= 6] + [args.cells]:
    model, Q = make_model(n)
    # About a standard deviation of 0.3 and a length of 1500 m. MaternPrior is dear on the largest meshes.
    prior = ib.EllipticPrior(Q, gamma=18.0, delta=3.2e-5, mean=np.log(2.5))
    posterior = ib.Posterior(prior, model, ib.GaussianNoise(values, std=NOISE))
    result = ib.laplace(
        posterior, start=result, checkpoint=args.checkpoint and args.checkpoint / f"cells-{n}"
    )

ib.save(args.output, result)
if MPI.COMM_WORLD.rank == 0:
    print(result)
