"""The errors of the ensemble smoother for 1000 runs, beside those of pCN and of iterative_ensemble_smoother.

The reference is `transport`'s posterior. An error is a root mean square over the nodes, in units of the reference's
standard deviation there. The rivals run with several settings, of which the best counts, and the smoother with its
defaults.
The package is not a dependency: install it with pip. Without it, its rows are left out.
"""

import argparse
import importlib.util
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import problems
from mpi4py import MPI

import infdim_bayes as ib

RUNS = 1000
PROBLEMS = {
    "darcy2d": problems.darcy2d,
    "aquifer": problems.aquifer,
    "heat2d": partial(problems.heat2d, n=16),
}
ESMDA_SETTINGS = [
    (2, 30, "none"),
    (4, 1, "none"),
    (6, 1.5, "none"),
    (4, 1, 2.0),
    (6, 1.5, 2.0),
    (8, 1.3, 3.0),
]
ESMDA_SETTINGS += [(4, 5, 1.0), (8, 2, 1.0), (4, 5, "hard"), (4, 5, "soft")]
"""The steps, the ratio of their inflations, and the localisation. They are those around the best of a wider search."""

type Method = Callable[[int], tuple[np.ndarray, np.ndarray]]
"""Gives the mean and the standard deviation at the nodes, for a seed."""

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("problem", choices=PROBLEMS)
parser.add_argument("--seeds", type=int, default=3)
parser.add_argument("--draws", type=int, default=2000, help="of the reference")
parser.add_argument("--alone", action="store_true", help="leave the rivals out")
options = parser.parse_args()
posterior = PROBLEMS[options.problem](MPI.COMM_SELF)
prior, noise = posterior.prior, posterior.likelihood


def moments(result: ib.Result) -> tuple[np.ndarray, np.ndarray]:
    return result.mean.x.array, result.std().x.array


def ours(seed: int) -> tuple[np.ndarray, np.ndarray]:
    result = ib.ensemble_smoother(posterior, seed=seed, max_runs=RUNS, progress=False)
    print(f"    {result.evaluations} runs, misfit {result.expected_misfit:.0f}, {result.diagnosis}")
    return moments(result)


def pcn(warmup: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    return moments(
        ib.sample(posterior, RUNS - warmup, seed=seed, method="pcn", chains=1, warmup=warmup, progress=False)
    )


def esmda(steps: int, ratio: float, localisation: str | float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Run the package's ES-MDA, with inflations that fall by this ratio. A number is the radius of a taper."""
    from iterative_ensemble_smoother import ESMDA, LocalizedESMDA
    from iterative_ensemble_smoother.esmda_adaptive import AdaptiveESMDA, TaperedAdaptiveESMDA

    kind, arguments = ESMDA, {}
    if localisation in ("hard", "soft"):
        kind, arguments = AdaptiveESMDA if localisation == "hard" else TaperedAdaptiveESMDA, {"n_jobs": 1}
    elif localisation != "none":
        nodes = prior.space.functions.tabulate_dof_coordinates()[:, None, :2]
        distances = np.linalg.norm(nodes - posterior.sensors.table()[["x", "y"]].to_numpy(), axis=2)
        taper = np.exp(-((distances / localisation) ** 2) / 2)
        kind, arguments = LocalizedESMDA, {"localization_callback": lambda gain: gain * taper}
    smoother = kind(noise.std**2, np.array(noise.values), alpha=ratio ** -np.arange(float(steps)), seed=seed)
    members = prior.sample(RUNS // steps, seed=seed).array.T
    for _ in range(steps):
        data = [posterior.model(prior.space.wrap(each, "member")) for each in members.T]
        smoother.prepare_assimilation(Y=np.transpose(data), truncation=1.0)
        members = smoother.assimilate_batch(X=members, **arguments)
    return members.mean(axis=1), members.std(axis=1, ddof=1)


def errors(method: Method, seed: int) -> np.ndarray:
    try:
        found = method(seed)
    except ib.SolveError:
        return np.full(2, np.inf)
    return np.sqrt(np.mean(((np.array(found) - reference) / reference[1]) ** 2, axis=1))


def compare(name: str, variants: dict[str, Method]) -> None:
    """Print the errors of each variant, averaged over the seeds and for each."""
    for label, method in variants.items():
        began, found = time.process_time(), np.array([errors(method, seed) for seed in range(options.seeds)])
        seconds, (mean, std) = (time.process_time() - began) / options.seeds, found.mean(axis=0)
        print(f"{name}, {label}: mean {mean:.3f}, std {std:.3f}, {seconds:.1f} s")
        print(f"    by seed: {found.round(3).tolist()}", flush=True)


if options.problem == "heat2d":  # it is linear
    reference = np.array(moments(ib.laplace(posterior, tolerance=1e-4, progress=False)))
else:
    exact = ib.transport(posterior, options.draws, seed=100, searches=0, anneal=False, progress=False)
    reference = np.array(moments(exact))
    print(f"reference: {exact.effective_size:.0f} effective draws, misfit {exact.expected_misfit:.0f}")
compare("ensemble_smoother", {"defaults": ours})
if not options.alone:
    compare("pCN", {f"warm-up {warmup}": partial(pcn, warmup) for warmup in (300, 700)})
    if importlib.util.find_spec("iterative_ensemble_smoother"):
        label = "{} steps, ratio {}, localisation {}".format
        compare("ES-MDA", {label(*each): partial(esmda, *each) for each in ESMDA_SETTINGS})
