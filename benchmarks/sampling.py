"""What an effective sample costs at the five probes of darcy2d: in gradients, and in time beside hIPPYlib's gpCN.

Our times and counts include the Laplace approximation, the search for modes and the warm-up.
"""

import argparse
import shlex
import time

import numpy as np
import problems
from arviz_stats.base import array_stats
from clock import run_job
from mpi4py import MPI

import infdim_bayes as ib

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--meshes", type=int, nargs="+", default=[16, 64])
parser.add_argument("--draws", type=int, default=1000, help="in each of our 4 chains")
parser.add_argument("--peer", help="starts hIPPYlib's Python, to run it on the first mesh")
parser.add_argument("--peer-draws", type=int, default=12_000, help="at each step size")
parser.add_argument("--steps", nargs="+", default=["0.3", "0.5", "0.7", "0.9"])
args = parser.parse_args()


def report(name: str, acceptance: float, ess: np.ndarray, solves: int, seconds: float) -> float:
    costs = f"{solves / ess.mean():.1f} | {solves / ess.min():.1f}"
    print(
        f"| {name} | {acceptance:.2f} | {ess.mean():.0f} | {costs} | {seconds:.0f} | {ess.mean() / seconds:.2f} |",
        flush=True,
    )
    return ess.mean() / seconds


print("| sampler | acceptance | ESS, mean | evaluations for each, mean | worst | seconds | ESS a second |")
print("|---|---:|---:|---:|---:|---:|---:|")
rates = []
ib.laplace(problems.darcy2d(MPI.COMM_SELF, 4), progress=False)  # compiles the forms
for n in args.meshes:
    posterior, points = problems.darcy2d(MPI.COMM_SELF, n), ib.Points(problems.expected("darcy2d")["probes"])
    record = {"probes": ib.DirectModel(parameter=posterior.model.space.functions, observe=points)}
    began = time.perf_counter()
    chains = ib.sample(posterior, args.draws, seed=0, record=record, progress=False)
    seconds, evaluations = time.perf_counter() - began, posterior.model.counts.evaluations
    rates.append(report(f"HMC, n = {n}", chains.acceptance, chains.ess["probes"], evaluations, seconds))

if args.peer:
    peers, python = [], shlex.split(args.peer)
    for run in run_job(python, "hippylib_gpcn.py", args.meshes[0], args.peer_draws, *args.steps)["runs"]:
        ess = array_stats.ess(np.transpose(run["trace"])[:, None])
        name = f"hIPPYlib's gpCN, n = {args.meshes[0]}, s = {run['step']}"
        peers.append(report(name, run["acceptance"], ess, args.peer_draws, run["seconds"]))
    print(f"\n{rates[0] / max(peers):.1f} times the effective samples a second of gpCN at its best step")
