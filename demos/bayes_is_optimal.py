"""Every distribution of the aquifer's transmissivity has a J = KL + w E[misfit], and the posterior has the least.

What a distribution has above that minimum is its Kullback-Leibler divergence from the posterior.
"""

import argparse
from pathlib import Path

import numpy as np
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI

import infdim_bayes as ib

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--output", type=Path, default="results", help="the folder for the results")
parser.add_argument("--cells", type=int, default=16, help="cells along each side")
parser.add_argument("--draws", type=int, default=2500, help="for each Monte Carlo estimate")
args = parser.parse_args()

NOISE = 0.002
sensors = ib.Points(np.random.default_rng(0).uniform(0.05, 0.95, (40, 2)))


def make_model(n: int) -> tuple[ib.SteadyPDE, fem.FunctionSpace]:
    V = fem.functionspace(mesh.create_unit_square(MPI.COMM_WORLD, n, n), ("Lagrange", 1))
    river = fem.dirichletbc(0.0, fem.locate_dofs_geometrical(V, lambda x: np.isclose(x[0], 0)), V)

    def darcy(u: ufl.Coefficient, m: ufl.Coefficient, v: ufl.Argument) -> ufl.Form:
        return (ufl.exp(m) * ufl.inner(ufl.grad(u), ufl.grad(v)) - v) * ufl.dx

    return ib.SteadyPDE(darcy, state=V, parameter=V, bcs=[river], observe=sensors), V


fine_model, _ = make_model(4 * args.cells)
values = fine_model(lambda x: np.sin(5 * x[0]) * np.cos(4 * x[1]))
values += NOISE * np.random.default_rng(1).standard_normal(len(values))

model, Q = make_model(args.cells)
prior = ib.MaternPrior(Q, std=0.6, length=0.6)
posterior = ib.Posterior(prior, model, ib.GaussianNoise(values, std=NOISE))

laplace = ib.laplace(posterior)
variational = ib.variational(posterior, seed=0, start=laplace, draws=args.draws)
assessment = ib.assess(laplace, posterior, seed=1, particles=max(args.draws // 20, 16), draws=args.draws)
of_prior, of_variational = (
    ib.objective(nu, posterior, seed=2, draws=args.draws) for nu in (prior, variational)
)
ladder = {
    "prior": (of_prior.objective, of_prior.objective_error),
    "Laplace": (assessment.objective, assessment.objective_error),
    "variational": (of_variational.objective, of_variational.objective_error),
    "posterior": (assessment.minimum, assessment.minimum_error),
}
path = ib.weight_path(posterior)

ib.save(args.output, variational, numbers={"J": ladder, "path": path.summary()})
if figure := ib.plot(path):  # on rank 0
    terms, trade = figure.axes
    figure.set_figwidth(16)
    grid = figure.add_gridspec(1, 3)
    terms.set_subplotspec(grid[1])
    trade.set_subplotspec(grid[2])
    axes = figure.add_subplot(grid[0])
    J, errors = np.transpose(list(ladder.values()))
    bars = axes.bar(list(ladder), J - J[-1], yerr=2 * errors, color="C0")
    axes.bar_label(bars, [f"J = {value:.1f}" for value in J])
    axes.set(
        yscale="symlog", ylabel="J - min J = KL to the posterior, nats", title="The posterior has the least J"
    )
    axes.set_ylim(0, 4 * J[0])
    figure.savefig(args.output / "objective.png", dpi=110)
    print(assessment, path, sep="\n")
