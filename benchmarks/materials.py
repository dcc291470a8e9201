"""Whether the materials' probabilities and intervals mean what they say, over truths that are drawn from the prior.

The log conductivity of a square has two or three materials. They are named, and then the third has an unknown value;
or they are layers between thresholds of one field. Four patterns of recharge are each read in 49 wells. The data come
from sharp interfaces, on a mesh that is three times as fine.
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import ufl
from clock import print_table
from dolfinx import fem, mesh
from mpi4py import MPI

import infdim_bayes as ib

PRIORS: dict[str, Callable[[Any], ib.LevelSet]] = {
    "2-named": lambda level: ib.LevelSet(level, {"sand": 0.0, "gravel": 2.0}, shares={"gravel": 0.3}),
    "3-named": lambda level: ib.LevelSet(
        level,
        {"sand": 0.0, "gravel": 1.5, "silt": ib.Gaussian(-1.0, std=0.2)},
        shares={"gravel": 0.25, "silt": 0.25},
    ),
    "2-layers": lambda level: ib.LevelSet(level, [0, 2]),
    "3-layers": lambda level: ib.LevelSet(level, [-1, 0, 1.5], thresholds=[-0.5, 0.5]),
}
ROUTES: dict[str, Callable[[ib.Posterior, Any, int], ib.Materials]] = {
    "laplace": lambda posterior, fit, seed: fit.materials(seed=seed, progress=False),
    "unrefined": lambda posterior, fit, seed: fit.materials(seed=seed, refine=False),
    "transport": lambda posterior, fit, seed: ib.transport(posterior, seed=seed, start=fit).materials(),
    "sample": lambda posterior, fit, seed: ib.sample(posterior, 250, seed=seed, start=fit).materials(),
}
EDGES = np.array([0.0, 0.01, 0.05, 0.15, 0.25, 0.35, 0.45, 0.55, 0.65, 0.75, 0.85, 0.95, 0.99, 1.0])


def darcy(u: Any, m: Any, v: Any) -> ufl.Form:
    return ufl.exp(m) * ufl.inner(ufl.grad(u), ufl.grad(v)) * ufl.dx


def model_on(cells: int, element: tuple[str, int]) -> ib.SteadyPDE:
    square = mesh.create_unit_square(MPI.COMM_SELF, cells, cells)
    states, (x, y) = fem.functionspace(square, ("Lagrange", 2)), ufl.SpatialCoordinate(square)
    edge = fem.locate_dofs_geometrical(states, lambda x: np.abs(x[:2] - 0.5).max(axis=0) > 0.4999)
    patterns = [20 + 0 * x, 200 * (x - 0.5), 200 * (y - 0.5), 1200 * (x - 0.5) * (y - 0.5)]
    wells = np.stack(np.meshgrid(*[np.arange(1, 8) / 8] * 2), axis=-1).reshape(-1, 2)
    return ib.SteadyPDE(
        darcy,
        state=states,
        parameter=fem.functionspace(square, element),
        bcs=[fem.dirichletbc(0.0, edge, states)],
        sources=[lambda v, pattern=pattern: pattern * v * ufl.dx for pattern in patterns],
        observe=ib.Points(np.tile(wells, (4, 1)), sources=np.arange(4).repeat(len(wells))),
    )


class Record:
    """What one route said of each truth."""

    def __init__(self) -> None:
        self.counts: list[np.ndarray] = []
        self.held: dict[str, list[bool]] = {"area": [], "value": []}
        self.widths: list[float] = []
        self.right: list[float] = []
        self.trusted, self.seconds = 0, 0.0

    def add(self, found: ib.Materials, places: np.ndarray, classes: np.ndarray, values: np.ndarray) -> None:
        """Take the true `classes` at `places` that each stand for the same area."""
        given, table = found.probabilities(places), found.table()
        is_right = classes[:, None] == np.arange(len(values))
        self.counts.append(
            np.array([np.histogram(given, EDGES, weights=w)[0] for w in (given**0, 1.0 * is_right, given)])
        )
        self.right.append(np.mean(given.argmax(axis=1) == classes))
        for name, truth in (("area", is_right.mean(axis=0)), ("value", values)):
            lower, upper = (table[f"{name}_{side}"].to_numpy() for side in ("lower", "upper"))
            is_open = lower < upper if name == "value" else np.arange(len(values)) >= (len(values) == 2)
            self.held[name] += list(((lower <= truth) & (truth <= upper))[is_open])
        self.widths.append((table["area_upper"] - table["area_lower"]).mean())
        self.trusted += found.converged

    def column(self) -> dict[str, str]:
        """Return the share of places that are right in each bin, with its standard error over the truths."""
        places, right, _ = np.moveaxis(self.counts, 1, 0)
        shares = right.sum(axis=0) / places.sum(axis=0).clip(1)
        errors = np.linalg.norm(right - shares * places, axis=0) / places.sum(axis=0).clip(1)
        bins = zip(100 * EDGES, 100 * EDGES[1:], 100 * shares, 100 * errors, strict=False)
        return {
            f"given {low:.0f} to {high:.0f} %": f"{share:.1f} ± {error:.1f}"
            for low, high, share, error in bins
        } | {
            "the most probable is right": f"{np.mean(self.right):.1%}",
            **{
                f"95 % intervals hold the {name}": f"{sum(held)} of {len(held)}" if held else ""
                for name, held in self.held.items()
            },
            "width of the areas' intervals": f"{np.mean(self.widths):.3f}",
            "converged": f"{self.trusted} of {len(self.right)}",
            "CPU seconds a truth": f"{self.seconds / len(self.right):.1f}",
        }


def calibration(name: str, args: argparse.Namespace) -> dict[str, dict[str, str]]:
    model, fine = model_on(args.cells, ("Lagrange", 1)), model_on(3 * args.cells, ("DG", 0))
    prior = PRIORS[name](ib.MaternPrior(model.space.functions, std=1, length=0.5))
    places = fine.space.owned_nodes()
    truths = prior.materials(draws=max(args.truths, 8), seed=args.seed)
    records, rng = {route: Record() for route in args.routes}, np.random.default_rng(args.seed)
    for index, (classes, values) in enumerate(
        zip(truths.classes(places)[: args.truths], truths.values, strict=False)
    ):
        data = fine(values[classes])
        noise = ib.GaussianNoise(data + rng.normal(0, args.noise, len(data)), std=args.noise)
        posterior = ib.Posterior(prior, model, noise)
        fit = ib.laplace(posterior, progress=False)
        for route, record in records.items():
            began = time.process_time()
            found = ROUTES[route](posterior, fit, index)
            record.seconds += time.process_time() - began
            record.add(found, places, classes, values)
            print(f"{name}, truth {index}, {route}: {found.diagnosis}", flush=True)
    return {f"{name}, {route}": record.column() for route, record in records.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--priors", nargs="+", choices=list(PRIORS), default=list(PRIORS))
    parser.add_argument("--routes", nargs="+", choices=list(ROUTES), default=["laplace", "unrefined"])
    parser.add_argument("--truths", type=int, default=20)
    parser.add_argument("--cells", type=int, default=16)
    parser.add_argument("--noise", type=float, default=0.05, help="the data are about 0.7")
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    for name in args.priors:
        print_table("Right, in %", calibration(name, args))
