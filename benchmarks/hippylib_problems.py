"""The reference problems in hIPPYlib 3.2, on legacy FEniCS and one core.

They are tuned: direct solvers for the PDE and the prior make it about twice as fast as with its defaults.
"""

import json
import logging
import warnings
from pathlib import Path
from typing import Any

import dolfin as dl
import hippylib as hp
import numpy as np

SETTINGS = {  # the state's degree, delta, the anisotropy, and the fastest package for the prior
    "darcy2d": (2, 0.5, [[1.25, 0.75], [0.75, 1.25]], "petsc"),
    "darcy3d": (1, 1.0, None, "cholmod"),
    "heat2d": (1, 2.0, None, "petsc"),
}
RANK, OVERSAMPLING = 100, 20
DX = dl.dx(metadata={"quadrature_degree": 4})

dl.set_log_active(False)
for noisy in ("FFC", "UFL"):
    logging.getLogger(noisy).setLevel(logging.WARNING)
warnings.simplefilter("ignore")


def direct(package: str, matrix: Any = None, *, symmetric: bool = True) -> Any:
    solver = hp.PETScLUSolver(dl.MPI.comm_world, "default" if package == "cholmod" else package)
    if symmetric:
        pc = solver.ksp().getPC()
        pc.setType("cholesky")
        pc.setFactorSolverType(package)
        if package == "petsc":
            pc.setFactorOrdering("nd")
    if matrix is not None:
        solver.set_operator(dl.as_backend_type(matrix))
    return solver


def data_vector(observe: Any, values: np.ndarray) -> Any:
    vector = dl.Vector()
    observe.init_vector(vector, 0)
    dl.as_backend_type(vector).vec().array[:] = values
    return vector


class Problem:
    """The mesh, the data and the prior."""

    def __init__(self, name: str, n: int) -> None:
        self.degree, delta, theta, package = SETTINGS[name]
        folder = Path(__file__).parent / "reference" / name
        self.rows = np.loadtxt(folder / "observations.csv", delimiter=",", skiprows=1)
        self.probes = json.loads((folder / "expected.json").read_text())["probes"]
        mesh = dl.UnitCubeMesh(n, n, n) if name == "darcy3d" else dl.UnitSquareMesh(n, n, "right")
        self.Q = dl.FunctionSpace(mesh, "Lagrange", 1)
        self.prior = prior = hp.BiLaplacianPrior(
            self.Q, 0.1, delta, theta and dl.Constant(theta), robin_bc=True, solver_type="lu"
        )
        prior.Asolver = prior.Rsolver.Asolver = direct(package, prior.A)
        prior.Msolver = prior.R.Msolver = direct(package, prior.M)

    def eigenpairs(self, hessian: Any, rank: int) -> Any:
        omega = hp.MultiVector(self.prior.mean, rank + OVERSAMPLING)
        hp.parRandom.normal(1.0, omega)
        pairs = hp.doublePassG(hessian, self.prior.R, self.prior.Rsolver, omega, rank)
        return hp.GaussianLRPosterior(self.prior, *pairs)


class Darcy(Problem):
    stages = ("map", "laplace")

    def __init__(self, name: str, n: int) -> None:
        super().__init__(name, n)
        V = dl.FunctionSpace(self.Q.mesh(), "Lagrange", self.degree)
        ends = "on_boundary && (near(x[1], 0) || near(x[1], 1))"
        bc, bc0 = (dl.DirichletBC(V, g, ends) for g in (dl.Expression("x[1]", degree=1), dl.Constant(0.0)))

        def form(u: Any, m: Any, p: Any) -> Any:
            return (dl.exp(m) * dl.dot(dl.grad(u), dl.grad(p)) - dl.Constant(0.0) * p) * DX

        self.pde = pde = hp.PDEVariationalProblem([V, self.Q, V], form, bc, bc0, is_fwd_linear=True)
        pde.solver, pde.solver_fwd_inc, pde.solver_adj_inc = (direct("cholmod") for _ in range(3))
        B = hp.assemblePointwiseObservation(V, self.rows[:, :-2].copy())
        data = data_vector(B, self.rows[:, -2])
        # A sensor in a cell on the Dirichlet boundary spoils its adjoint, so that part moves into the data.
        lift, keep = pde.generate_state(), pde.generate_state()
        bc.apply(lift)
        data.axpy(-1.0, B * lift)
        keep[:] = 1.0
        bc0.apply(keep)
        dl.as_backend_type(B).mat().diagonalScale(R=dl.as_backend_type(keep).vec())
        self.model = hp.Model(pde, self.prior, hp.DiscreteStateObservation(B, data, self.rows[0, -1] ** 2))

    @property
    def solves(self) -> int:
        return sum(self.pde.n_calls.values())

    def map(self) -> None:
        options = hp.ReducedSpaceNewtonCG_ParameterList()
        for key, value in {"rel_tolerance": 1e-6, "max_iter": 60, "GN_iter": 5, "print_level": -1}.items():
            options[key] = value
        self.x = hp.ReducedSpaceNewtonCG(self.model, options).solve([None, self.prior.mean.copy(), None])
        self.cost = self.model.cost(self.x)[0]

    def laplace(self, rank: int = RANK, *, gauss_newton: bool = False) -> None:
        self.model.setPointForHessianEvaluations(self.x, gauss_newton_approx=gauss_newton)
        self.posterior = self.eigenpairs(hp.ReducedHessian(self.model, misfit_only=True), rank)
        self.posterior.mean = self.x[hp.PARAMETER]


class Heat(Problem):
    """hIPPYlib has no class for an unknown initial state, so the sweeps are written out.

    The problem is linear, so the eigenpairs come first and precondition CG, as in its tutorial.
    """

    stages = ("laplace", "map")

    def __init__(self, name: str, n: int) -> None:
        super().__init__(name, n)
        u, v, (x, y) = (
            dl.TrialFunction(self.Q),
            dl.TestFunction(self.Q),
            np.pi * dl.SpatialCoordinate(self.Q.mesh()),
        )
        wind = dl.as_vector([0.5 * dl.sin(2 * x) * dl.cos(y), -dl.cos(2 * x) * dl.sin(y)])
        a = (u * v + 0.025 * (0.025 * dl.dot(dl.grad(u), dl.grad(v)) + dl.dot(wind, dl.grad(u)) * v)) * DX
        self.step, self.step_back = (
            direct("petsc", dl.assemble(f), symmetric=False) for f in (a, dl.adjoint(a))
        )
        steps = np.rint(self.rows[:, 2] / 0.025).astype(int)
        self.B = hp.assemblePointwiseObservation(self.Q, self.rows[steps == steps[0], :2].copy())
        self.data = {k: data_vector(self.B, self.rows[steps == k, -2]) for k in np.unique(steps)}
        self.precision, self.init_vector = self.rows[0, -1] ** -2, self.prior.init_vector
        self.with_prior, self.solves = False, 0

    def forward(self, m: Any) -> dict[int, Any]:
        self.solves += 40
        u, load, seen = m.copy(), m.copy(), {}
        for k in range(1, 41):
            self.prior.M.mult(u, load)
            self.step.solve(u, load)
            if k in self.data:
                seen[k] = self.B * u
        return seen

    def adjoint(self, seen: dict[int, Any], out: Any) -> None:
        self.solves += 40
        out.zero()
        p = out.copy()
        for k in range(40, 0, -1):
            if k in seen:
                self.B.transpmult(seen[k], p)
                out.axpy(self.precision, p)
            self.step_back.solve(p, out)
            self.prior.M.mult(p, out)

    def mult(self, x: Any, y: Any) -> None:
        self.adjoint(self.forward(x), y)
        if self.with_prior:
            z = y.copy()
            self.prior.R.mult(x, z)
            y.axpy(1.0, z)

    def laplace(self) -> None:
        self.posterior = self.eigenpairs(self, RANK)

    def map(self) -> None:
        m, load = self.prior.mean.copy(), self.prior.mean.copy()
        self.adjoint(self.data, load)
        self.with_prior = True
        cg = hp.algorithms.cgsolverSteihaug.CGSolverSteihaug(comm=dl.MPI.comm_world)
        cg.set_operator(self)
        cg.set_preconditioner(self.posterior.Hlr)
        cg.parameters["rel_tolerance"], cg.parameters["print_level"] = 1e-6, -1
        cg.solve(m, load)
        self.posterior.mean = m
        squares = sum((y - self.data[k]).norm("l2") ** 2 for k, y in self.forward(m).items())
        self.cost = self.precision * squares / 2 + self.prior.cost(m)
