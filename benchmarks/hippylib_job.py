"""The whole job with hIPPYlib 3.2 on legacy FEniCS, on one core: hippylib_job.py darcy2d 256

It is tuned: Cholesky solvers for the PDE and the prior make it about twice as fast as with its defaults.
"""

import json
import logging
import sys
import warnings
from pathlib import Path
from typing import Any

import dolfin as dl
import hippylib as hp
import numpy as np
from clock import Clock, at_probes

SETTINGS = {  # the state's degree, delta, the anisotropy, and the fastest package for the prior
    "darcy2d": (2, 0.5, [[1.25, 0.75], [0.75, 1.25]], "petsc"),
    "darcy3d": (1, 1.0, None, "cholmod"),
}
RANK, OVERSAMPLING, VARIANCE_RANK = 100, 20, 200

name, n = sys.argv[1], int(sys.argv[2])
degree, delta, theta, prior_package = SETTINGS[name]
folder = Path(__file__).parent / "reference" / name
rows = np.loadtxt(folder / "observations.csv", delimiter=",", skiprows=1)
points, values, std = rows[:, :-2].copy(), rows[:, -2], rows[0, -1]

dl.set_log_active(False)
for noisy in ("FFC", "UFL"):
    logging.getLogger(noisy).setLevel(logging.WARNING)
warnings.simplefilter("ignore")


def cholesky(package: str, matrix: Any = None) -> Any:
    solver = hp.PETScLUSolver(dl.MPI.comm_world, "default" if package == "cholmod" else package)
    pc = solver.ksp().getPC()
    pc.setType("cholesky")
    pc.setFactorSolverType(package)
    if package == "petsc":
        pc.setFactorOrdering("nd")
    if matrix is not None:
        solver.set_operator(dl.as_backend_type(matrix))
    return solver


def darcy(u: Any, m: Any, p: Any) -> Any:
    dx = dl.dx(metadata={"quadrature_degree": 4})
    return (dl.exp(m) * dl.dot(dl.grad(u), dl.grad(p)) - dl.Constant(0.0) * p) * dx


clock = Clock()
with clock.stage("setup"):
    mesh = dl.UnitSquareMesh(n, n, "right") if name == "darcy2d" else dl.UnitCubeMesh(n, n, n)
    V, Q = dl.FunctionSpace(mesh, "Lagrange", degree), dl.FunctionSpace(mesh, "Lagrange", 1)
    ends = "on_boundary && (near(x[1], 0) || near(x[1], 1))"
    bc, bc0 = (
        dl.DirichletBC(V, value, ends) for value in (dl.Expression("x[1]", degree=1), dl.Constant(0.0))
    )
    pde = hp.PDEVariationalProblem([V, Q, V], darcy, bc, bc0, is_fwd_linear=True)
    pde.solver, pde.solver_fwd_inc, pde.solver_adj_inc = (cholesky("cholmod") for _ in range(3))

    B, data = hp.assemblePointwiseObservation(V, points), dl.Vector()
    B.init_vector(data, 0)
    dl.as_backend_type(data).vec().array[:] = values
    # A sensor in a cell on the Dirichlet boundary spoils its adjoint, so that part moves into the data.
    lift, keep = pde.generate_state(), pde.generate_state()
    bc.apply(lift)
    data.axpy(-1.0, B * lift)
    keep[:] = 1.0
    bc0.apply(keep)
    dl.as_backend_type(B).mat().diagonalScale(R=dl.as_backend_type(keep).vec())

    prior = hp.BiLaplacianPrior(Q, 0.1, delta, theta and dl.Constant(theta), robin_bc=True, solver_type="lu")
    prior.Asolver = prior.Rsolver.Asolver = cholesky(prior_package, prior.A)
    prior.Msolver = prior.R.Msolver = cholesky(prior_package, prior.M)
    model = hp.Model(pde, prior, hp.DiscreteStateObservation(B, data, std**2))

with clock.stage("map"):
    options = hp.ReducedSpaceNewtonCG_ParameterList()
    for key, value in {"rel_tolerance": 1e-6, "max_iter": 60, "GN_iter": 5, "print_level": -1}.items():
        options[key] = value
    x = hp.ReducedSpaceNewtonCG(model, options).solve([None, prior.mean.copy(), None])
map_solves = sum(pde.n_calls.values())

with clock.stage("laplace"):
    model.setPointForHessianEvaluations(x, gauss_newton_approx=False)
    omega = hp.MultiVector(prior.mean, RANK + OVERSAMPLING)
    hp.parRandom.normal(1.0, omega)
    pairs = hp.doublePassG(hp.ReducedHessian(model, misfit_only=True), prior.R, prior.Rsolver, omega, RANK)
    posterior = hp.GaussianLRPosterior(prior, *pairs)
    posterior.mean = x[hp.PARAMETER]

with clock.stage("variance"):
    variance, _, _ = posterior.pointwise_variance(method="Randomized", r=VARIANCE_RANK)

with clock.stage("draws"):
    noise, from_prior, from_posterior = dl.Vector(), prior.mean.copy(), prior.mean.copy()
    prior.init_vector(noise, "noise")
    for _ in range(10):
        hp.parRandom.normal(1.0, noise)
        posterior.sample(noise, from_prior, from_posterior)

probes = json.loads((folder / "expected.json").read_text())["probes"]
clock.report(
    cost=model.cost(x)[0],
    variance=at_probes(Q.tabulate_dof_coordinates(), variance.get_local(), probes),
    hessian="full",
    map_solves=map_solves,
    solves=sum(pde.n_calls.values()),
)
