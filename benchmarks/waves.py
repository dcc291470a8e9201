"""Measure the speed and the size of the elastic wave model. Nothing else should run on the machine.

kernel: a step beside PETSc's product, and a gradient beside a forward sweep, on one rank.
inversion: a small one in 3D. large: a gradient with ten million unknowns in 3D. Those two run on any ranks.
"""

import argparse
import time
from typing import Any

import numpy as np
from clock import Clock, best_time, print_table
from dolfinx import fem, mesh
from elasticity import matrices
from mpi4py import MPI

import infdim_bayes as ib
from infdim_bayes.physics.seismic.solver.leapfrog import Wave

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("studies", nargs="+", choices=["kernel", "inversion", "large"])
args, world = parser.parse_args(), MPI.COMM_WORLD
ROCK, WAVELET = ib.Medium(vp=1.8, vs=1.0, density=1.0), ib.ricker(0.24)


def box(dim: int, length: float, cells: int, comm: MPI.Comm = world) -> mesh.Mesh:
    if dim == 2:
        return mesh.create_rectangle(comm, [[0, 0], [length] * 2], [cells] * 2, mesh.CellType.quadrilateral)
    return mesh.create_box(comm, [[0] * 3, [length] * 3], [cells] * 3, mesh.CellType.hexahedron)


def survey(
    domain: mesh.Mesh, length: int, sources: int, duration: float, medium: ib.Medium = ROCK, **options: Any
) -> Any:
    """Return a model with sources and 36 receivers scattered over the top. Cells of length 1 need degree 4."""
    dim = domain.topology.dim
    places = length * np.insert(
        np.random.default_rng(0).uniform(0.1, 0.9, (36 + sources, dim - 1)), dim - 1, 1, axis=1
    )
    forces = [ib.PointForce(each, np.eye(dim)[-1], WAVELET) for each in places[36:]]
    return ib.ElasticWaves(
        domain, medium, forces, places[:36], np.arange(0.25, duration, 0.25), degree=4, **options
    )


def gradient_times(model: Any, space: fem.FunctionSpace, repeats: int) -> list[float]:
    """Return the seconds of the prediction alone, and of the prediction with a gradient."""
    prior = ib.JointPrior(ROCK.prior(space, length=5))
    posterior = ib.Posterior(prior, model, model.noise(0 * model(), std=1))

    def gradient() -> float:
        with posterior.at(prior.space.zeros()) as here:
            return here.gradient_norm

    return [best_time(task, repeats) for task in (model, gradient)]


def step_time(model: Any) -> float:
    """Return the seconds of one step, from a random displacement."""
    own, steps = model.discretization, 100
    wave = Wave(own.scheme(own.reference))
    wave.state[: own.elements.size] = np.random.default_rng(0).standard_normal(own.elements.size)
    return best_time(lambda: wave.advance(wave.step + steps)) / steps


def step_study(dim: int, cells: int) -> dict[str, str]:
    """Time a step with free sides beside PETSc's product, and a gradient with the layer beside a forward sweep."""
    arguments = (domain := box(dim, cells, cells)), cells, 2, 24
    model, closed = survey(*arguments), survey(*arguments, absorbing="none")
    step, in_double = step_time(closed), step_time(survey(*arguments, absorbing="none", precision="double"))
    points, all_points = (each.discretization.elements.solid.nodes.size for each in (closed, model))
    space = fem.functionspace(domain, ("Lagrange", 4, (dim,)))
    stiffness = matrices(space, ROCK.vp, ROCK.vs, ROCK.density)[0]
    pruned = stiffness.copy()
    pruned.chop(1e-13)
    starts, columns, values = pruned.getValuesCSR()
    kept = np.append(0, np.cumsum(values != 0))[starts].astype(starts.dtype)
    pruned = type(stiffness)().createAIJ(
        stiffness.size, csr=(kept, columns[values != 0], values[values != 0])
    )
    x, y = stiffness.createVecs()
    x.setRandom()
    products = [
        best_time(lambda each=each: each.mult(x, y))
        for each in (stiffness, stiffness.convert("baij", type(stiffness)()), pruned)
    ]
    forward, gradient = gradient_times(
        model, fem.functionspace(box(dim, cells, cells // 2), ("Lagrange", 1)), 2
    )
    return {
        "unknowns": f"{model.unknowns:,}",
        "million unknowns a second, in a step": f"{model.unknowns / step / 1e6:.0f}",
        "the same in double precision": f"{model.unknowns / in_double / 1e6:.0f}",
        "that, in times faster than PETSc's product": f"{products[0] / in_double:.0f}",
        "than its best: in blocks, or with the zeros removed": f"{min(products) / in_double:.0f}",
        "a cell of the layer, in plain cells": f"{(step_time(model) / step - 1) / (all_points / points - 1):.1f}",
        "a gradient, in forward sweeps": f"{gradient / forward:.1f}",
    }


def inversion() -> dict[str, str]:
    """Find a fast inclusion in 3D, from data that were made on a finer mesh."""

    def vs(x: np.ndarray) -> np.ndarray:
        return 1 + 0.15 * np.exp(-((x[0] - 3) ** 2 + (x[1] - 3) ** 2 + (x[2] - 4.5) ** 2))

    began, comm = time.perf_counter(), ib.groups(world.size)
    clean = survey(box(3, 6, 9, comm), 6, 8, 16, ib.Medium(vp=lambda x: 1.8 * vs(x), vs=vs, density=1))()
    std = 0.03 * clean.std(axis=(2, 3), keepdims=True)
    space = fem.functionspace(box(3, 6, 10, comm), ("Lagrange", 1))
    traces = clean + std * np.random.default_rng(1).standard_normal(clean.shape)
    # Traces within two cells of their source depend on the mesh, so they are left out.
    model = survey(box(3, 6, 6, comm), 6, 8, 16).weighted(lambda offset: offset > 2)
    prior = ib.JointPrior(ROCK.prior(space, length=3, std=0.08))
    result = None
    for band in (model.band(0.25), model.band(0.55)):
        posterior = ib.Posterior(prior, band, band.noise(traces, std=std))
        result = ib.find_map(posterior, start=result, stop_after=10)
    result = ib.laplace(posterior, start=result, stop_after=0)
    points = np.random.default_rng(2).uniform([1, 1, 3], [5, 5, 6], (2000, 3))
    error = np.linalg.norm(ib.evaluate(result.map.point["vs"], points) - vs(points.T)) / np.linalg.norm(
        1 - vs(points.T)
    )
    return {
        "wave unknowns; parameters": f"{model.unknowns:,}; {prior.space.size:,}",
        "seconds": f"{time.perf_counter() - began:.0f}",
        "error of vs under the receivers, over the start's": f"{error:.2f}",
        "misfit, in units of the noise": f"{result.summary()['rms_residual']:.2f}",
    }


def large() -> dict[str, str]:
    """Time one gradient with ten million unknowns, and measure its memory."""
    began = time.perf_counter()
    model = survey(box(3, 38, 38), 38, 1, 30)
    setup = time.perf_counter() - began
    forward, gradient = gradient_times(model, fem.functionspace(box(3, 38, 19), ("Lagrange", 1)), 1)
    nanoseconds = 1e9 * gradient * world.size / model.unknowns / model.steps
    megabytes = world.allreduce(Clock.megabytes())
    return {
        "unknowns; steps": f"{model.unknowns:,}; {model.steps}",
        "set-up, forward and gradient, s": f"{setup:.0f}, {forward:.0f}, {gradient:.0f}",
        "core-nanoseconds for each unknown and step of a gradient": f"{nanoseconds:.1f}",
        "peak memory of all ranks, MB": f"{megabytes:.0f}",
        "bytes for each unknown": f"{2**20 * megabytes / model.unknowns:.0f}",
        "unknowns in a rank's halo": f"{3 * len(model.discretization.elements.nodes.shared):,}",
    }


if "kernel" in args.studies:
    print_table("degree 4", {f"{dim}D": step_study(dim, cells) for dim, cells in ((2, 48), (3, 8))})
for study in (inversion, large):
    if study.__name__ in args.studies and (rows := study()) and world.rank == 0:
        print_table(study.__name__, {f"{world.size} ranks": rows})
