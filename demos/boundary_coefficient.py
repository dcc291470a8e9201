"""Find how well the hidden base of a slab is cooled, from the temperature on its heated top.

Inside, -lap u = 0. A unit flux enters through the top, and h u leaves through the base. The unknown h is a
positive field on the base alone.
"""

import argparse
from typing import Any

import numpy as np
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI

import infdim_bayes as ib

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--output", default="results", help="the folder for the results")
parser.add_argument("--cells", type=int, default=30, help="cells along each long side")
args = parser.parse_args()

THICKNESS, NOISE = 0.1, 0.002
BASE, TOP = 1, 2
grid = np.linspace(0.05, 0.95, 12)
sensors = ib.Points([[x, y, THICKNESS] for x in grid for y in grid])


def make_model(n: int) -> tuple[ib.SteadyPDE, fem.FunctionSpace]:
    corners = [[0, 0, 0], [1, 1, THICKNESS]]
    slab = mesh.create_box(MPI.COMM_WORLD, corners, [n, n, max(n // 8, 2)], mesh.CellType.hexahedron)
    faces = mesh.locate_entities_boundary(
        slab, 2, lambda x: np.isclose(x[2], 0) | np.isclose(x[2], THICKNESS)
    )
    is_low = mesh.compute_midpoints(slab, 2, faces)[:, 2] < THICKNESS / 2
    tags = mesh.meshtags(slab, 2, faces, np.where(is_low, BASE, TOP))
    ds = ufl.Measure("ds", slab, subdomain_data=tags)

    def heat(u: Any, h: Any, v: Any) -> ufl.Form:
        return ufl.inner(ufl.grad(u), ufl.grad(v)) * ufl.dx + h * u * v * ds(BASE) - v * ds(TOP)

    V = fem.functionspace(slab, ("Lagrange", 1))
    Q = fem.functionspace(mesh.create_submesh(slab, 2, tags.find(BASE))[0], ("Lagrange", 1))
    return ib.SteadyPDE(heat, state=V, parameter=Q, observe=sensors), Q


def truth(x: Any) -> Any:
    """A cooling channel, and a patch that has come loose."""
    channel = np.exp(-(((x[1] - 0.3 - 0.15 * np.sin(5 * x[0])) / 0.1) ** 2))
    patch = np.exp(-((x[0] - 0.65) ** 2 + (x[1] - 0.72) ** 2) / 0.02)
    return 5 * np.exp(channel - 1.5 * patch)


fine_model, _ = make_model(2 * args.cells)
values = fine_model(truth) + NOISE * np.random.default_rng(0).standard_normal(len(sensors))

model, Q = make_model(args.cells)
prior = ib.Positive(ib.MaternPrior(Q, std=0.7, length=0.4, mean=np.log(5)))
approximation = ib.laplace(ib.Posterior(prior, model, ib.GaussianNoise(values, std=NOISE)))
ib.save(args.output, approximation)
if MPI.COMM_WORLD.rank == 0:
    print(approximation)
