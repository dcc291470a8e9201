"""`TotalVariation`: the counts of its search as the mesh is refined, and its error beside the best Matern prior's.

As a program: total_variation.py [steps] [errors]
"""

import sys
import time
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import ufl
from clock import print_table
from dolfinx import fem, mesh
from mpi4py import MPI
from scipy.optimize import minimize

import infdim_bayes as ib

WORLD = MPI.COMM_WORLD
DATA_CELLS = 400
"""The data come from a mesh with so many cells along a side."""


def truth(x: np.ndarray) -> np.ndarray:
    """A disc of height 1 and a rectangle of height -1, whose edges follow no mesh."""
    disc = np.hypot(x[0] - 0.33, x[1] - 0.62) < 0.2
    return 1.0 * disc - 1.0 * ((np.abs(x[0] - 0.68) < 0.17) & (np.abs(x[1] - 0.3) < 0.14))


def space_on(cells: int) -> fem.FunctionSpace:
    return fem.functionspace(mesh.create_unit_square(WORLD, cells, cells), ("Lagrange", 1))


def blurring(cells: int) -> ib.SteadyPDE:
    """A source m, seen through diffusion over a tenth of the side, at 24 by 24 points."""

    def form(u: Any, m: Any, v: Any) -> ufl.Form:
        return (0.01 * ufl.inner(ufl.grad(u), ufl.grad(v)) + (u - m) * v) * ufl.dx

    space, line = space_on(cells), (np.arange(24) + 0.5) / 24
    points = np.reshape(np.meshgrid(line, line), (2, -1)).T
    return ib.SteadyPDE(form, state=space, parameter=space, observe=ib.Points(points))


def darcy(cells: int) -> ib.SteadyPDE:
    """A log conductivity m, seen through 200 heads."""

    def form(u: Any, m: Any, v: Any) -> ufl.Form:
        return (ufl.exp(m) * ufl.inner(ufl.grad(u), ufl.grad(v)) - 10 * v) * ufl.dx

    space, points = space_on(cells), np.random.default_rng(0).uniform(0.05, 0.95, (200, 2))
    edge = fem.locate_dofs_geometrical(space, lambda x: np.abs(x[:2] - 0.5).max(axis=0) > 0.4999)
    bcs = [fem.dirichletbc(0.0, edge, space)]
    return ib.SteadyPDE(form, state=space, parameter=space, bcs=bcs, observe=ib.Points(points))


type Problem = Callable[[int], ib.SteadyPDE]
NOISE: dict[Problem, float] = {blurring: 0.005, darcy: 0.003}


@cache
def noise_of(problem: Problem) -> ib.GaussianNoise:
    clean = problem(DATA_CELLS)(truth)
    return ib.GaussianNoise(np.random.default_rng(1).normal(clean, NOISE[problem]), std=NOISE[problem])


def edges(problem: Problem, model: ib.SteadyPDE, strength: float, **options: Any) -> ib.MapResult:
    prior = ib.TotalVariation(ib.MaternPrior(model.space.functions, std=10.0, length=0.1), strength=strength)
    return ib.find_map(ib.Posterior(prior, model, noise_of(problem)), progress=False, **options)


def counts(problem: Problem, cells: int, strength: float) -> dict[str, Any]:
    """Of a search from the prior mean, with the default tolerance."""
    model, _ = problem(cells), noise_of(problem)
    began, result = time.process_time(), edges(problem, model, strength)
    return {
        "Newton steps": result.iterations,
        "CG iterations": sum(step.cg_iterations for step in result.history),
        "linear solves of the PDE": model.counts.solves,
        "CPU seconds": f"{time.process_time() - began:.1f}",
    }


def errors(problem: Problem, cells: int) -> dict[str, Any]:
    """Relative L2 errors of MAP points. The strength is chosen without the truth, and the Matern prior with it."""
    model, points = problem(cells), np.random.default_rng(2).uniform(0, 1, (20_000, 2))
    latest = None

    def error_of(result: ib.MapResult) -> float:
        true = truth(points.T)
        return float(np.linalg.norm(ib.evaluate(result.point, points) - true) / np.linalg.norm(true))

    def matern_error(logs: np.ndarray, smoothness: float) -> float:
        nonlocal latest
        std, length = np.exp(logs)
        prior = ib.MaternPrior(model.space.functions, std=std, length=length, smoothness=smoothness)
        posterior = ib.Posterior(prior, model, noise_of(problem))
        return error_of(latest := ib.find_map(posterior, start=latest, rtol=1e-4, progress=False))

    strength = 3200.0
    while (sharp := edges(problem, model, strength, rtol=1e-4)).summary()["rms_residual"] > 1:
        strength /= 2
    options = {"initial_tr_radius": 0.5, "final_tr_radius": 0.1, "maxfev": 14}
    smooth = {
        nu: minimize(matern_error, np.log([0.4, 0.25]), (nu,), method="COBYQA", options=options).fun
        for nu in (0.5, 1.0, 3.0)
    }
    return {
        **{f"best Matern of smoothness {nu:g}": f"{error:.3f}" for nu, error in smooth.items()},
        "total variation": f"{error_of(sharp):.3f}",
        "its strength, by the discrepancy principle": f"{strength:g}",
        "ratio to the best Matern": f"{error_of(sharp) / min(smooth.values()):.2f}",
    }


if __name__ == "__main__":
    wanted, tables = sys.argv[1:] or ["steps", "errors"], {}
    if "steps" in wanted:
        tables["darcy"] = {f"n = {n}": counts(darcy, n, 200.0) for n in (32, 64, 128, 256)}
    if "errors" in wanted:
        tables["error, n = 64"] = {each.__name__: errors(each, 64) for each in NOISE}
    for title, table in tables.items() if WORLD.rank == 0 else ():
        print_table(title, table)
