"""Counts Newton steps and solves on darcy2d from the prior mean, and draws docs/mesh-independence.png."""

from pathlib import Path

from matplotlib.figure import Figure
from mpi4py import MPI
from problems import darcy2d

import infdim_bayes as ib

figure = Figure(figsize=(10, 3.8), layout="constrained")
convergence, work = figure.subplots(1, 2)
for n, marker in zip((16, 32, 64, 128), "osD^", strict=True):
    posterior = darcy2d(MPI.COMM_SELF, n)
    result = ib.find_map(posterior, progress=False)
    counts, size = posterior.model.counts, posterior.prior.space.size
    print(f"n = {n}: {size} parameters, {result.iterations} Newton steps, {counts}")
    norms = [iterate.gradient_norm / result.history[0].gradient_norm for iterate in result.history]
    convergence.semilogy(norms, marker=marker, fillstyle="none", label=f"n = {n}")
    work.bar_label(
        work.bar(f"n = {n}\n{size}", counts.solves), [f"{counts.solves} solves\n{result.iterations} steps"]
    )
convergence.set(xlabel="Newton step", ylabel="relative gradient")
convergence.legend()
work.set(xlabel="mesh and its parameters", ylabel="PDE solves", ymargin=0.18)
figure.savefig(Path(__file__).parents[1] / "docs" / "mesh-independence.png", dpi=110)
