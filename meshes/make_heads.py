"""Writes aquifer_heads.csv: synthetic heads, from a mesh four times finer than aquifer.msh, plus noise."""

import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import ufl
from dolfinx import fem
from mpi4py import MPI

import infdim_bayes as ib

HERE = Path(__file__).parent
WELLS, SPACING, NOISE = 90, 0.075, 0.002


def log_transmissivity(x: Any) -> Any:
    """A buried channel that runs down to the river, and a lens of clay."""
    channel = np.exp(-(((x[0] - 0.55 - 0.12 * np.sin(6 * x[1])) / 0.13) ** 2))
    clay = np.exp(-((x[0] - 1.25) ** 2 / 0.06 + (x[1] - 0.28) ** 2 / 0.015))
    return 1.6 * channel - 1.5 * clay - 0.2


def darcy(u: Any, m: Any, v: Any) -> ufl.Form:
    return (ufl.exp(m) * ufl.inner(ufl.grad(u), ufl.grad(v)) - v) * ufl.dx


with tempfile.TemporaryDirectory() as folder:
    fine = Path(folder) / "fine.msh"
    subprocess.run(
        ["gmsh", "-2", "-v", "1", "-clscale", "0.25", HERE / "aquifer.geo", "-o", fine], check=True
    )
    domain = ib.read_mesh(fine, MPI.COMM_SELF)

# Wells at random nodes, away from each other and from the boundary.
random = np.random.default_rng(1)
V = fem.functionspace(domain.mesh, ("Lagrange", 2))
x = V.tabulate_dof_coordinates()[:, :2]
boundary = x[fem.locate_dofs_topological(V, 1, domain.facet_tags.indices)]
wells = np.empty((0, 2))
for point in random.permutation(x).round(3):
    gaps = [np.linalg.norm(others - point, axis=1).min(initial=1.0) for others in (wells, boundary)]
    if len(wells) < WELLS and gaps[0] > SPACING and gaps[1] > 0.025:
        wells = np.vstack([wells, point])

river = fem.dirichletbc(0.0, fem.locate_dofs_topological(V, 1, domain.facet_tags.find(1)), V)
model = ib.SteadyPDE(darcy, state=V, parameter=V, bcs=[river], observe=ib.Points(wells))
heads = model(log_transmissivity) + NOISE * random.standard_normal(len(wells))
rows = np.column_stack([wells, heads, np.full(len(wells), NOISE)])
np.savetxt(HERE / "aquifer_heads.csv", rows, "%.3f,%.3f,%.4f,%g", header="x,y,value,std", comments="")
