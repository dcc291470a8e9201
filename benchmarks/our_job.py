"""The whole job on a reference problem, through a sequence of meshes: our_job.py darcy2d 16 64 256"""

import sys

import problems
from clock import Clock, at_probes
from mpi4py import MPI

import infdim_bayes as ib

name, sizes = sys.argv[1], [int(n) for n in sys.argv[2:]]
clock, result = Clock(), None
for n in sizes:
    with clock.stage("setup"):
        posterior = getattr(problems, name)(MPI.COMM_SELF, n)
    with clock.stage("map"):
        result = ib.find_map(posterior, start=result, progress=False)
counts = posterior.model.counts
factorizations, map_solves = counts.factorizations, counts.solves
with clock.stage("laplace"):
    approximation = ib.laplace(posterior, start=result, progress=False)
with clock.stage("variance"):
    variance = approximation.variance()
with clock.stage("draws"):
    draws = list(approximation.sample(10, seed=0))

coordinates = variance.function_space.tabulate_dof_coordinates()
clock.report(
    cost=result.cost,
    variance=at_probes(coordinates, variance.x.array, problems.expected(name)["probes"]),
    hessian="gauss_newton",
    map_factorizations=factorizations,
    map_solves=map_solves,
    solves=counts.solves,
)
