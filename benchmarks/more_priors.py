"""Matern priors of any smoothness against their formula, and a level set beside a smooth prior."""

from typing import Any

import numpy as np
import ufl
from clock import print_table
from dolfinx import fem, mesh
from mpi4py import MPI
from scipy.special import gamma, kv

import infdim_bayes as ib


def covariance_error(comm: MPI.Comm, smoothness: float, cells: int) -> float:
    """The largest, over the variance, from the middle of a square of 4 lengths to nodes up to 1.4 lengths away."""
    space = fem.functionspace(mesh.create_unit_square(comm, cells, cells), ("Lagrange", 1))
    offsets = (
        np.vstack([np.outer(np.arange(1, cells // 4 + 1), way) for way in ([1, 0], [1, 1], [1, -1])]) / cells
    )
    prior = ib.MaternPrior(space, std=1, length=0.25, smoothness=smoothness)
    model = ib.DirectModel(parameter=space, observe=ib.Points([[0.5, 0.5]]))
    column = ib.find_map(ib.Posterior(prior, model, ib.GaussianNoise([2.0], std=1)), progress=False).point
    r = np.sqrt(8 * smoothness) / 0.25 * np.linalg.norm(offsets, axis=1)
    exact = 2 ** (1 - smoothness) / gamma(smoothness) * r**smoothness * kv(smoothness, r)
    return float(np.abs(ib.evaluate(column, 0.5 + offsets) - exact).max())


def inclusion_errors(comm: MPI.Comm, cells: int) -> dict[str, float]:
    """Relative L2 errors of the log conductivity of a tilted ellipse, from 200 heads with a finer mesh's values."""

    def truth(x: np.ndarray) -> np.ndarray:
        return 2.0 * (np.hypot((x[0] + x[1] - 1.05) / 0.42, (x[0] - x[1] + 0.1) / 0.25) < 1)

    def darcy(u: Any, m: Any, v: Any) -> ufl.Form:
        return (ufl.exp(m) * ufl.inner(ufl.grad(u), ufl.grad(v)) - 10 * v) * ufl.dx

    def model_on(cells: int) -> ib.SteadyPDE:
        space = fem.functionspace(mesh.create_unit_square(comm, cells, cells), ("Lagrange", 1))
        edge = fem.locate_dofs_geometrical(space, lambda x: np.abs(x[:2] - 0.5).max(axis=0) > 0.4999)
        return ib.SteadyPDE(
            darcy, state=space, parameter=space, bcs=[fem.dirichletbc(0.0, edge, space)], observe=sensors
        )

    rng = np.random.default_rng(0)
    sensors, points = ib.Points(rng.uniform(0.05, 0.95, (200, 2))), rng.uniform(0, 1, (4000, 2))
    noise = ib.GaussianNoise(model_on(3 * cells)(truth) + rng.normal(0, 0.01, 200), std=0.01)
    model = model_on(cells)
    space = model.space.functions
    smooth = ib.learn(
        lambda std, length: ib.Posterior(ib.MaternPrior(space, std=std, length=length), model, noise),
        {"std": 1, "length": 0.5},
    )
    level = ib.MaternPrior(space, std=1, length=0.5, mean=-0.5)
    sharp = ib.find_map(ib.Posterior(ib.LevelSet(level, [0, 2]), model, noise))
    fields = {"smooth, with learned settings": smooth.approximation.mean, "level set": sharp.point}
    size = np.linalg.norm(true := truth(points.T))
    return {
        name: float(np.linalg.norm(ib.evaluate(field, points) - true) / size)
        for name, field in fields.items()
    }


if __name__ == "__main__":
    world = MPI.COMM_WORLD
    errors = {
        f"{cells // 4} cells in a length": {
            nu: f"{covariance_error(world, nu, cells):.1%}" for nu in (0.5, 1.0, 1.3, 2.0, 4.0)
        }
        for cells in (32, 64, 128, 256)
    }
    inclusion = {name: f"{error:.2f}" for name, error in inclusion_errors(world, 40).items()}
    if world.rank == 0:
        print_table("smoothness", errors)
        print_table("prior", {"error": inclusion})
