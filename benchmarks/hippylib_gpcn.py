"""hIPPYlib's gpCN on darcy2d, at each of some step sizes: hippylib_gpcn.py 16 10000 0.1 0.2

It moves around the Gauss-Newton Laplace approximation. One line of JSON has each step's trace at the probes.
"""

import json
import sys
import time
from typing import Any

import hippylib as hp
import numpy as np
from clock import at_probes
from hippylib_problems import Darcy

n, draws = map(int, sys.argv[1:3])
problem = Darcy("darcy2d", n)
problem.map()
problem.laplace(150, gauss_newton=True)
rows = np.array(
    at_probes(problem.Q.tabulate_dof_coordinates(), np.arange(problem.Q.dim()), problem.probes), int
)


class Probes(list):
    def append(self, current: Any, _: Any) -> None:
        super().append(current.m.get_local()[rows].tolist())


runs = []
for step in map(float, sys.argv[3:]):
    kernel, trace = hp.gpCNKernel(problem.model, problem.posterior), Probes()
    kernel.parameters["s"] = step
    chain = hp.MCMC(kernel)
    for key, value in {"number_of_samples": draws, "burn_in": 500, "print_level": 0}.items():
        chain.parameters[key] = value
    began = time.perf_counter()
    accepted = chain.run(problem.posterior.mean, tracer=trace)
    runs.append(
        {"step": step, "seconds": time.perf_counter() - began, "acceptance": accepted / draws, "trace": trace}
    )
print(json.dumps({"runs": runs}))
