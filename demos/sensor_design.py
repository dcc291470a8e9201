"""Choose where to measure the head in an aquifer, so as to learn the most about its log transmissivity m.

Water flows from left to right: -div(exp(m) grad u) = 0, with u = 1 and u = 0 at the two ends. There are no data yet.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
import ufl
from dolfinx import fem, mesh
from matplotlib.figure import Figure
from mpi4py import MPI

import infdim_bayes as ib

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--output", type=Path, default="results", help="the folder for the results")
parser.add_argument("--cells", type=int, default=32, help="across the aquifer")
parser.add_argument("--draws", type=int, default=8, help="of the prior, over which the gain is averaged")
args, comm = parser.parse_args(), MPI.COMM_WORLD

aquifer = mesh.create_rectangle(comm, [[0, 0], [1.6, 1]], [round(1.6 * args.cells), args.cells])
V = fem.functionspace(aquifer, ("Lagrange", 1))
ends = [
    fem.dirichletbc(u, fem.locate_dofs_geometrical(V, lambda x, at=at: np.isclose(x[0], at)), V)
    for u, at in ((1.0, 0), (0.0, 1.6))
]
places = 0.04 * (np.indices((40, 25)).reshape(2, -1).T + 0.5)


def darcy(u: Any, m: Any, v: Any) -> ufl.Form:
    return ufl.exp(m) * ufl.inner(ufl.grad(u), ufl.grad(v)) * ufl.dx


candidates = ib.SteadyPDE(darcy, state=V, parameter=V, bcs=ends, observe=ib.Points(places))
prior = ib.MaternPrior(V, std=1.0, length=0.5)
design = ib.design_sensors(prior, candidates, 20, std=0.01, draws=args.draws)

rng, grid = np.random.default_rng(0), np.arange(1000).reshape(40, 25)[4::8, [3, 9, 15, 21]].ravel()
random = [design.score(rng.choice(1000, 20, replace=False)) for _ in range(100)]
numbers = design.summary() | {
    "best_random_information_gain": max(random),
    "grid_information_gain": design.score(grid),
}

if comm.rank == 0:
    args.output.mkdir(parents=True, exist_ok=True)
    (args.output / "summary.json").write_text(
        json.dumps(numbers | {"places": places[design.chosen].tolist()}, indent=2)
    )
    figure = Figure(figsize=(12, 4.6), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.plot(*places.T, ".", color="0.8", markersize=3)
    left.plot(*places[design.chosen].T, "o")
    for number, place in enumerate(places[design.chosen], 1):
        left.annotate(str(number), place, (4, 4), textcoords="offset points")
    left.set(aspect="equal", title="The chosen sensors, the most useful first", xlabel="x", ylabel="y")
    left.margins(0.08)
    right.plot(design.values, "o-", label="chosen")
    right.plot(np.full(100, 20), random, "_", color="0.5", label="100 random layouts")
    right.plot(20, numbers["grid_information_gain"], "rs", label="a regular grid")
    right.set(xlabel="sensors", ylabel="expected information gain, nats", xticks=range(0, 21, 5))
    right.legend()
    figure.savefig(args.output / "design.png")
    print(*(f"{name:32}{value}" for name, value in numbers.items()), sep="\n")
