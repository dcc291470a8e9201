"""The job of many_ranks.py, on the ranks of one mpirun: many_ranks_job.py FOLDER N DATA, with --transport or --mesh"""

import json
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import problems
import traffic
from clock import Clock
from dolfinx import fem, io, mesh
from mpi4py import MPI

import infdim_bayes as ib
from infdim_bayes.io.results import report as pictures

comm = MPI.COMM_WORLD


def write_cube(path: Path, n: int) -> None:
    """Write the unit cube, with the tag 1 on y = 0 and 2 on y = 1."""
    cube = mesh.create_unit_cube(comm, n, n, n)
    facets = mesh.locate_entities_boundary(cube, 2, lambda x: np.isclose(x[1] * (1 - x[1]), 0))
    tags = 1 + np.rint(mesh.compute_midpoints(cube, 2, facets)[:, 1]).astype(np.int32)
    with io.XDMFFile(comm, path, "w") as file:
        file.write_mesh(cube)
        file.write_meshtags(mesh.meshtags(cube, 2, facets, tags), cube.geometry)


def darcy3d(domain: ib.Domain, count: int) -> ib.Posterior:
    """Return darcy3d by multigrid, with so many of its data, and with variances from 128 draws."""
    data, space = problems.table("darcy3d"), fem.functionspace(domain.mesh, ("Lagrange", 1))
    rows = np.linspace(0, len(data.values) - 1, count).astype(int)
    model = ib.SteadyPDE(
        problems.darcy_form,
        state=space,
        parameter=space,
        bcs=[domain.dirichlet(space, 0.0, on=1), domain.dirichlet(space, 1.0, on=2)],
        observe=data.sensors[rows],
        quadrature_degree=2,
        solver="iterative",
    )
    prior = ib.EllipticPrior(space, gamma=0.1, delta=1.0, solver="iterative", variance_error=0.125)
    return ib.Posterior(prior, model, ib.GaussianNoise(data.values[rows], std=0.2))


def difference(ours: np.ndarray, theirs: np.ndarray) -> float:
    """Return the largest difference on any rank, over the largest value."""
    error, size = (comm.allreduce(np.abs(each).max(initial=0), MPI.MAX) for each in (ours - theirs, theirs))
    return float(error / size)


def job(folder: Path, n: int, count: int, *, transports: bool) -> dict[str, Any]:
    """Run the stages, and compare the results with those that one rank has saved."""
    stages, own, first = {}, folder / f"{n}-{comm.size}", folder / f"{n}-1"

    @contextmanager
    def stage(name: str) -> Iterator[None]:
        began = time.process_time()
        with traffic.counted() as counts:
            yield
        stages[name] = {**counts, "seconds": time.process_time() - began, "megabytes": Clock.megabytes()}
        if comm.rank == 0:
            print(f"{time.strftime('%X')} n = {n} on {comm.size}: {name}", file=sys.stderr, flush=True)

    def timed_report(*arguments: Any) -> None:
        began = time.process_time()
        write_report(*arguments)
        drawing.append(time.process_time() - began)

    drawing, write_report = [], pictures.write_report
    with stage("read_mesh"):
        domain = ib.read_mesh(folder / f"{n}.xdmf", comm)
    with stage("model and prior"):
        posterior = darcy3d(domain, count)
    with stage("find_map"):
        best = ib.find_map(posterior, rtol=1e-4, progress=False)
    with stage("laplace"):
        result = ib.laplace(posterior, start=best, rtol=1e-4, checkpoint=own / "state", progress=False)
    with stage("variance"):
        variance = result.variance()
    with stage("10 draws"):
        draws = result.sample(10, seed=0)
    with stage("save"), mock.patch.object(pictures, "write_report", timed_report):
        ib.save(own / "laplace", result)
    stages["save"]["seconds"] -= sum(drawing)
    with stage("load"):
        other = ib.load(first / "laplace", posterior)
    differences = {
        "MAP point": difference(result.mean.x.array, other.mean.x.array),
        "eigenvalues": difference(result.eigenvalues, other.eigenvalues),
        "variances": difference(variance.x.array, other.variance().x.array),
    }
    # Draws of the loaded result would share any fault of these ranks with ours, so they are compared at points.
    points = np.random.default_rng(0).random((50, 3))
    values = {"draws": [ib.evaluate(draw, points).tolist() for draw in draws]}
    if transports:
        with stage("transport"):
            bent = ib.transport(posterior, 8, seed=0, start=result, searches=0, anneal=False, progress=False)
        values["transported draws"] = [ib.evaluate(draw, points).tolist() for draw in bent.draws]
        values["their weights"] = bent.weights.tolist()
    nodes = variance.function_space.dofmap.index_map
    mine = {"stages": stages, "neighbours": len(np.unique(nodes.owners)), "owned": nodes.size_local}
    stored = sum(path.stat().st_size for path in own.rglob("*") if path.is_file())
    return {"ranks": comm.gather(mine), "differences": differences, "values": values, "stored": stored}


if __name__ == "__main__":
    place, n, data = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
    if "--mesh" in sys.argv:  # a process of its own writes it, so that this is in no job's memory
        write_cube(place / f"{n}.xdmf", n)
    report = {} if "--mesh" in sys.argv else job(place, n, data, transports="--transport" in sys.argv)
    if comm.rank == 0:
        print(json.dumps(report))
