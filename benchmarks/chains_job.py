"""Four short chains of HMC on darcy2d, with each rank as a group of its own: chains_job.py 32"""

import sys

import problems
from clock import Clock
from mpi4py import MPI

import infdim_bayes as ib

posterior = problems.darcy2d(ib.groups(MPI.COMM_WORLD.size), int(sys.argv[1]))
options = {"seed": 0, "start": ib.laplace(posterior, progress=False), "searches": 0, "progress": False}
chains, clock = ib.sample(posterior, 8, warmup=20, **options), Clock()
with clock.stage("draws"):
    longer = chains.extend(40, progress=False)
if MPI.COMM_WORLD.rank == 0:
    clock.report(evaluations=longer.evaluations - chains.evaluations)
