"""The whole job with hIPPYlib: hippylib_job.py darcy2d 256"""

import sys

import dolfin as dl
import hippylib as hp
from clock import Clock, at_probes
from hippylib_problems import Darcy, Heat

VARIANCE_RANK = 200

name, n = sys.argv[1], int(sys.argv[2])
clock, solves = Clock(), {}
with clock.stage("setup"):
    problem = (Heat if name == "heat2d" else Darcy)(name, n)
for stage in problem.stages:
    with clock.stage(stage):
        before = problem.solves
        getattr(problem, stage)()
        solves[stage] = problem.solves - before
with clock.stage("variance"):
    variance, _, _ = problem.posterior.pointwise_variance(method="Randomized", r=VARIANCE_RANK)
with clock.stage("draws"):
    noise, from_prior, from_posterior = dl.Vector(), problem.prior.mean.copy(), problem.prior.mean.copy()
    problem.prior.init_vector(noise, "noise")
    for _ in range(10):
        hp.parRandom.normal(1.0, noise)
        problem.posterior.sample(noise, from_prior, from_posterior)

clock.report(
    cost=problem.cost,
    variance=at_probes(problem.Q.tabulate_dof_coordinates(), variance.get_local(), problem.probes),
    hessian="full",
    map_solves=solves["map"],
    solves=problem.solves,
)
