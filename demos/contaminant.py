"""Find where a plume among buildings started, from the concentrations that sensors downwind read later.

The concentration solves u_t + wind . grad u - kappa lap u = 0, from the unknown initial state m. The model is
linear in m, so the Laplace approximation is the posterior itself.
"""

import argparse
from typing import Any

import numpy as np
import ufl
from dolfinx import fem, mesh

import infdim_bayes as ib

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--output", default="results", help="the folder for the results")
parser.add_argument("--steps", type=int, default=60, help="time steps")
args = parser.parse_args()

END, KAPPA, NOISE = 1.5, 0.01, 0.005
places = np.array([[x, y] for x in (0.65, 1.2, 1.75) for y in np.linspace(0.08, 0.92, 7)])
moments = np.linspace(0.1, END, 15)
sensors = ib.Points(np.tile(places, (len(moments), 1)), times=np.repeat(moments, len(places)))


def make_model(domain: mesh.Mesh, steps: int) -> tuple[ib.TransientPDE, fem.FunctionSpace]:
    V, x = fem.functionspace(domain, ("Lagrange", 1)), ufl.SpatialCoordinate(domain)
    inlet, outlet = (
        mesh.locate_entities_boundary(domain, 1, lambda x, at=at: np.isclose(x[0], at)) for at in (0, 2)
    )

    # The wind is the potential flow around the buildings, with a speed of about 1.
    potential = ib.SteadyPDE(
        lambda phi, speed, v: ufl.inner(ufl.grad(phi), ufl.grad(v)) * ufl.dx,
        state=V,
        parameter=ib.Scalars(),
        bcs=[ib.Dirichlet(lambda speed: speed * x[0], np.concatenate([inlet, outlet]))],
        observe=sensors[0],
    ).solve(1.0)

    def crank_nicolson(u: Any, u_old: Any, m: Any, v: Any, t: Any, dt: Any) -> ufl.Form:
        slope = ufl.grad(u + u_old) / 2
        return ((u - u_old) * v / dt + ufl.dot(slope, ufl.grad(potential) * v + KAPPA * ufl.grad(v))) * ufl.dx

    clean_air = fem.dirichletbc(0.0, fem.locate_dofs_topological(V, 1, inlet), V)
    times = np.linspace(0, END, steps + 1)
    model = ib.TransientPDE(
        crank_nicolson,
        state=V,
        parameter=V,
        times=times,
        initial=lambda m: m,
        bcs=[clean_air],
        observe=sensors,
    )
    return model, V


def release(x: Any) -> Any:
    return np.exp(-((x[0] - 0.4) ** 2 + (x[1] - 0.42) ** 2) / 0.015)


town = ib.read_mesh(ib.EXAMPLES / "buildings.msh").mesh
fine_model, _ = make_model(mesh.refine(town)[0], 2 * args.steps)
values = fine_model(release) + NOISE * np.random.default_rng(0).standard_normal(len(sensors))

model, V = make_model(town, args.steps)
posterior = ib.Posterior(ib.MaternPrior(V, std=0.3, length=0.4), model, ib.GaussianNoise(values, std=NOISE))
approximation = ib.laplace(posterior)
ib.save(args.output, approximation)
if town.comm.rank == 0:
    print(approximation, model.counts, sep="\n")
