"""Explain 85 measured heads of the Wolfcamp aquifer (Texas) by an unknown log transmissivity m.

The head h solves -div(exp(m) grad h) = 0, and follows the least-squares plane on a distant boundary. With
m = 0 it is that plane everywhere. Distances are in km and heads in m. The prior's std and length are learned
from the heads, and so is their noise, which includes what the model omits.
"""

import argparse
from typing import Any

import numpy as np
import scipy.stats
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI

import infdim_bayes as ib

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", required=True, help="a table with the columns x_km, y_km and head_m")
parser.add_argument("--output", default="results", help="the folder for the results")
parser.add_argument("--cells", type=int, default=48, help="cells along each side")
parser.add_argument("--folds", type=int, default=10, help="for cross-validation")
args = parser.parse_args()

data = ib.read_observations(args.data, columns={"x": "x_km", "y": "y_km", "value": "head_m"})
wells, heads = data.sensors.points, data.values
basis = np.column_stack([np.ones(len(wells)), wells])

corners = [wells.min(axis=0) - 60, wells.max(axis=0) + 60]
domain = mesh.create_rectangle(MPI.COMM_WORLD, corners, [args.cells, args.cells])
V = fem.functionspace(domain, ("Lagrange", 1))
edge = fem.locate_dofs_topological(V, 1, mesh.locate_entities_boundary(domain, 1, lambda x: x[0] == x[0]))


def darcy(h: Any, m: Any, v: Any) -> ufl.Form:
    return ufl.exp(m) * ufl.inner(ufl.grad(h), ufl.grad(v)) * ufl.dx


def fit(rows: np.ndarray) -> tuple[ib.Learned, np.ndarray]:
    """From these wells alone: the settings; and at all wells the error, the plane's, and the error's expected size."""
    a = np.linalg.lstsq(basis[rows], heads[rows])[0]
    plane = fem.Function(V)
    plane.interpolate(lambda x: a[0] + a[1] * x[0] + a[2] * x[1])
    model, everywhere = (
        ib.SteadyPDE(darcy, state=V, parameter=V, bcs=[fem.dirichletbc(plane, edge)], observe=sensors)
        for sensors in (data.sensors[rows], data.sensors)
    )

    def build(std: float, length: float, noise: float) -> ib.Posterior:
        prior = ib.MaternPrior(V, std=std, length=length)
        return ib.Posterior(prior, model, ib.GaussianNoise(heads[rows], std=noise))

    guess = {"std": 1.0, "length": 100.0, "noise": 30.0}
    weak = {name: scipy.stats.lognorm(1.0, scale=value) for name, value in guess.items()}
    learned = ib.learn(build, guess, priors=weak, progress=bool(rows.all()))
    predicted = ib.predict(learned.approximation, everywhere)
    return learned, np.array(
        [predicted.mean - heads, basis @ a - heads, np.hypot(predicted.std, learned.values["noise"])]
    )


learned, errors = fit(np.ones(len(heads), dtype=bool))
folds = np.random.default_rng(0).permutation(len(heads)) % args.folds
held_out = np.hstack([fit(folds != fold)[1][:, folds == fold] for fold in range(args.folds)])

(fitted, plane_fitted, _), (validated, plane_validated, _) = np.sqrt(
    np.mean(np.square([errors, held_out]), axis=2)
)
numbers = {
    "rms_error": fitted,
    "plane_rms_error": plane_fitted,
    "cross_validated_error": validated,
    "plane_cross_validated_error": plane_validated,
    "held_out_coverage": np.mean(np.abs(held_out[0]) < 1.96 * held_out[2]),
    "learned": learned.summary(),
}
check = ib.check_fit(learned.approximation)
ib.save(args.output, learned.approximation, numbers=numbers | {"check": check.summary()})
if domain.comm.rank == 0:
    print(learned, check, "Root-mean-square error of the heads   posterior    plane", sep="\n")
    print(f"  fitted                              {fitted:7.1f} m {plane_fitted:6.1f} m")
    print(f"  cross-validated                     {validated:7.1f} m {plane_validated:6.1f} m")
    print(f"{numbers['held_out_coverage']:.0%} of the held-out heads lie within their 95 % intervals")
