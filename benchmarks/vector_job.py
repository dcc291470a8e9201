"""The whole job on a vector problem in a cube, through a sequence of meshes: vector_job.py stokes 8 16 34

The unknown is the logarithm of a stiffness or of a viscosity, whose prior mean varies a hundredfold. There are 60
readings, from a mesh that is a tenth finer than the last. On each mesh that takes multigrid, the iterations are those
of a solve to 1e-8 at the MAP point, with a random load.
"""

import argparse
from typing import Any

import basix.ufl
import numpy as np
import ufl
from clock import Clock
from dolfinx import fem, mesh
from mpi4py import MPI

import infdim_bayes as ib
from infdim_bayes.linalg.blocks import Block
from infdim_bayes.linalg.solvers.tolerance import solve_tolerance

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("name", choices=["elastic", "stokes"])
parser.add_argument("sizes", type=int, nargs="+")
args, comm, rng = parser.parse_args(), MPI.COMM_WORLD, np.random.default_rng(0)
sensors = ib.Points(rng.uniform(0.05, 0.95, (20, 3)).repeat(3, axis=0), components=np.tile([0, 1, 2], 20))


def background(x: np.ndarray) -> np.ndarray:
    return np.log(10) * np.cos(np.pi * x[0]) * np.cos(np.pi * x[2])


def truth(x: np.ndarray) -> np.ndarray:
    return background(x) + 0.6 * np.sin(5 * x[0]) * np.cos(4 * x[1] + 2 * x[2])


def shear(u: Any, m: Any, v: Any) -> Any:
    return 2 * ufl.exp(m) * ufl.inner(ufl.sym(ufl.grad(u)), ufl.sym(ufl.grad(v))) - v[0]


def elastic(u: Any, m: Any, v: Any) -> ufl.Form:
    return (shear(u, m, v) + 2 * ufl.exp(m) * ufl.div(u) * ufl.div(v)) * ufl.dx(degree=2)


def stokes(w: Any, m: Any, z: Any) -> ufl.Form:
    (u, p), (v, q) = ufl.split(w), ufl.split(z)
    return (shear(u, m, v) - p * ufl.div(v) - q * ufl.div(u)) * ufl.dx(degree=4)


def model_on(n: int) -> ib.SteadyPDE:
    """Return the model of a cube that is held at its base, and pushed sideways."""
    cube, is_stokes = mesh.create_unit_cube(comm, n, n, n), args.name == "stokes"
    linear = basix.ufl.element("P", "tetrahedron", 1)
    vector = basix.ufl.element("P", "tetrahedron", 1 + is_stokes, shape=(3,))
    state = fem.functionspace(cube, basix.ufl.mixed_element([vector, linear]) if is_stokes else vector)
    base = mesh.locate_entities_boundary(cube, 2, lambda x: np.isclose(x[2], 0))
    held = fem.locate_dofs_topological(state.sub(0) if is_stokes else state, 2, base)
    return ib.SteadyPDE(
        stokes if is_stokes else elastic,
        state=state,
        parameter=fem.functionspace(cube, linear),
        bcs=[fem.dirichletbc(fem.Function(state), held)],
        observe=sensors,
    )


def iterations(model: ib.SteadyPDE) -> int | None:
    solver = model.equation.borrow(None)
    model.equation.give_back(None, solver)
    if (linear := solver.constrained).is_direct:
        return None
    load = np.random.default_rng(comm.rank).standard_normal(model.state_space.local_size)
    with solve_tolerance(1e-8):
        model.equation.solve_linearized(solver, Block(model.state_space, load, dual=True))
    return linear.backend.iterations


values = model_on(round(1.1 * args.sizes[-1]))(truth)
std = 0.01 * np.abs(values).mean()
noise = ib.GaussianNoise(values + std * rng.standard_normal(len(values)), std=std)

clock, result, counts = Clock(), None, {}
for n in args.sizes:
    with clock.stage("setup"):
        model = model_on(n)
        prior = ib.MaternPrior(model.space.functions, std=0.5, length=0.4, mean=background)
        posterior = ib.Posterior(prior, model, noise)
    with clock.stage("map"):
        result = ib.find_map(posterior, start=result)
    counts[model.state_space.size] = iterations(model)
with clock.stage("laplace"):
    approximation = ib.laplace(posterior, start=result)
with clock.stage("variance"):
    approximation.variance()
with clock.stage("draws"):
    list(approximation.sample(10, seed=0))
field = result.point.x.array
numbers = {
    "iterations": counts,
    "contrast": np.exp(comm.allreduce(field.max(), MPI.MAX) - comm.allreduce(field.min(), MPI.MIN)),
    "cost": result.cost,
    "rank": approximation.rank,
    "solves": model.counts.solves,
    "megabytes": comm.allreduce(clock.megabytes()),
}
if comm.rank == 0:
    clock.report(**numbers)
