"""The whole job on a reference problem, through a sequence of meshes: our_job.py darcy2d 16 64 256"""

import argparse
import time

import problems
from clock import Clock
from mpi4py import MPI

import infdim_bayes as ib

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("name")
parser.add_argument("sizes", type=int, nargs="+")
parser.add_argument("--solver", default="auto", help="on the last mesh")
parser.add_argument("--tolerance", type=float, default=0.01)
args, comm = parser.parse_args(), MPI.COMM_WORLD
make, is_long = getattr(problems, args.name), args.solver == "iterative"

clock, result = Clock(), None
for n in args.sizes:
    with clock.stage("setup"):
        posterior = make(comm, n, solver=args.solver if n == args.sizes[-1] else "auto")
    with clock.stage("map"):
        result = ib.find_map(posterior, start=result, progress=is_long)
counts = posterior.model.counts
numbers = {"cost": result.cost, "map_factorizations": counts.factorizations, "map_solves": counts.solves}
with clock.stage("laplace"):
    approximation = ib.laplace(posterior, start=result, tolerance=args.tolerance, progress=is_long)
with clock.stage("variance"):
    variance = approximation.variance()
with clock.stage("draws"):
    draws = list(approximation.sample(10, seed=0))
numbers |= {
    "solves": counts.solves,
    "rank": approximation.rank,
    "variance_error": approximation.variance_error,
}
numbers["megabytes"] = comm.allreduce(clock.megabytes())

probes = ib.Points(problems.expected(args.name)["probes"])
numbers["variance"] = ib.DirectModel(parameter=variance.function_space, observe=probes)(variance).tolist()
if not is_long:
    model, began = make(comm, args.sizes[-1]).model, time.perf_counter()
    model(0.0)
    numbers["cold_solve"] = time.perf_counter() - began
if comm.rank == 0:
    clock.report(hessian="gauss_newton", **numbers)
