"""The search under a level-set prior, with its defaults, on random shapes in three kinds of problem."""

from collections.abc import Callable
from typing import Any

import numpy as np
import ufl
from clock import print_table
from dolfinx import fem, mesh
from mpi4py import MPI

import infdim_bayes as ib

VALUES = {"host": 0.0, "low": -1.5, "high": 1.5}
UNKNOWN = {"host": 0.0, "low": ib.Gaussian(-1.0, std=1.0), "high": ib.Gaussian(1.0, std=1.0)}
PLACES = np.random.default_rng(0).uniform(0.05, 0.95, (200, 2))


def shapes(seed: int) -> Callable[[np.ndarray], np.ndarray]:
    """An ellipse and a rectangle of random sizes, places and directions. The second may cover part of the first."""
    rng = np.random.default_rng(seed)
    centre, direction = rng.uniform(0.4, 0.6, 2), rng.uniform(0, 2 * np.pi)
    offset = rng.uniform(0.12, 0.22) * np.array([np.cos(direction), np.sin(direction)])
    sizes, angles = rng.uniform(0.12, 0.22, (2, 2)), rng.uniform(0, np.pi, 2)

    def truth(x: np.ndarray) -> np.ndarray:
        values = np.zeros(x.shape[1])
        for sign, norm, size, angle in zip((-1, 1), (2, np.inf), sizes, angles, strict=True):
            turn = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
            local = turn @ (x[:2] - (centre + sign * offset)[:, None]) / size[:, None]
            values[np.linalg.norm(local, norm, axis=0) < 1] = 1.5 * sign
        return values

    return truth


def image(space: fem.FunctionSpace) -> Any:
    return ib.DirectModel(parameter=space, observe=ib.Points(PLACES))


def heads(space: fem.FunctionSpace) -> Any:
    def darcy(u: Any, m: Any, v: Any) -> ufl.Form:
        return (ufl.exp(m) * ufl.inner(ufl.grad(u), ufl.grad(v)) - 10 * v) * ufl.dx

    edge = fem.locate_dofs_geometrical(space, lambda x: np.abs(x[:2] - 0.5).max(axis=0) > 0.4999)
    bcs = [fem.dirichletbc(0.0, edge, space)]
    return ib.SteadyPDE(darcy, state=space, parameter=space, bcs=bcs, observe=ib.Points(PLACES))


def boundary(space: fem.FunctionSpace) -> Any:
    """Currents and voltages between 16 electrodes on the walls."""

    def conduction(u: Any, m: Any, v: Any) -> ufl.Form:
        return ufl.exp(m) * ufl.inner(ufl.grad(u), ufl.grad(v)) * ufl.dx + 0.3 * u * v * ufl.ds

    along = (np.arange(4) + 0.5) / 4
    walls = [np.column_stack([along, np.full(4, side)])[:, ::way] for side in (0, 1) for way in (1, -1)]
    electrodes, (source, receiver) = np.vstack(walls), np.triu_indices(16, 1)
    sensors = ib.Points(electrodes[receiver], sources=source)
    return ib.SteadyPDE(
        conduction, state=space, parameter=space, sources=ib.Points(electrodes[:15]), observe=sensors
    )


def measure(
    comm: MPI.Comm, build: Any, std: float, cells: int, seeds: range, **options: Any
) -> dict[str, str]:
    """Search for each truth. The data are a mesh's that is twice as fine, less that mesh's difference for the host."""
    fine, model = (
        build(fem.functionspace(mesh.create_unit_square(comm, n, n), ("Lagrange", 1)))
        for n in (2 * cells, cells)
    )
    prior = ib.LevelSet(
        ib.MaternPrior(model.space.functions, std=1, length=0.5), **{"values": VALUES} | options
    )
    rows = []
    for seed in seeds:
        data = fine(truth := shapes(seed)) - fine(0.0) + model(0.0)
        noise = ib.GaussianNoise(data + np.random.default_rng(seed).normal(0, std, len(data)), std=std)
        before = model.counts.evaluations
        result = ib.find_map(ib.Posterior(prior, model, noise), progress=False)
        point, true = result.statistics_of_parameter()["map"], np.sign(truth(model.space.owned_nodes().T))
        is_right = np.array([0, -1, 1])[prior.material_indices(point)[:, 0]] == true
        is_mixed = prior.material_shares(point).max(axis=0) < 0.8
        shares = [comm.allreduce(each.sum()) / model.space.size for each in (is_right, is_mixed)]
        error = np.abs(np.ravel(prior.material_values(point)) - list(VALUES.values())).max()
        rows.append([result.iterations, model.counts.evaluations - before, *shares, error])
    styles = {
        "steps": ".0f",
        "solves": ".0f",
        "nodes right": ".0%",
        "nodes mixed": ".0%",
        "values off by": ".2f",
    }
    return {
        name: f"{min(column):{style}} to {max(column):{style}}"
        for (name, style), column in zip(styles.items(), np.transpose(rows), strict=True)
    }


if __name__ == "__main__":
    world = MPI.COMM_WORLD
    table = {
        "image": measure(world, image, 0.3, 32, range(4)),
        "image, unknown values": measure(world, image, 0.3, 32, range(4), values=UNKNOWN),
        "heads": measure(world, heads, 0.01, 32, range(4)),
        "heads, unknown values": measure(world, heads, 0.01, 32, range(4), values=UNKNOWN),
        "heads, n = 64": measure(world, heads, 0.01, 64, range(2)),
        "boundary": measure(world, boundary, 0.002, 32, range(4)),
    }
    if world.rank == 0:
        print_table("search", table)
