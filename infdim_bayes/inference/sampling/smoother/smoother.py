"""The ensemble smoother: draws near the posterior from forward runs alone."""

import numpy as np

from infdim_bayes.core.posterior import Posterior, require_posterior
from infdim_bayes.errors import InputError
from infdim_bayes.inference.restart.checkpoint import Checkpointer, Destination
from infdim_bayes.inference.sampling.smoother.conclusion import concluded
from infdim_bayes.inference.sampling.smoother.failures import Failures
from infdim_bayes.inference.sampling.smoother.iteration import Smoothing
from infdim_bayes.inference.sampling.smoother.readings import readings_of
from infdim_bayes.inference.sampling.smoother.result import EnsembleDraws
from infdim_bayes.linalg.random import Key
from infdim_bayes.runtime.checks import whole_number
from infdim_bayes.runtime.collectives import require_same
from infdim_bayes.runtime.progress import Progress

RUNS_PER_MEMBER = 10
"""The default limit of the runs, for each member."""


def ensemble_smoother(
    posterior: Posterior,
    members: int = 100,
    *,
    seed: int,
    max_runs: int | None = None,
    localize: bool = True,
    checkpoint: Destination = None,
    progress: bool = True,
) -> EnsembleDraws:
    """Draw approximately from the posterior by an iterative ensemble smoother, which needs no derivatives.

    Each iteration runs fresh members, fits a linear model to all runs so far, and conditions the prior on that fit,
    with its error added to the noise. The last members are then corrected by ensemble randomised maximum likelihood
    (Chen and Oliver 2013). For a linear model with Gaussian noise, the draws become exact as members are added.

    Args:
        posterior: The problem. Its noise is Gaussian, log-normal, Student's or Poisson's. It may have limits.
        members: The number of draws, and of the runs in one iteration.
        seed: The seed of all random numbers. Ranks, groups and workers change the result only through rounding.
        max_runs: The most runs of the model, failed ones included. By default it is 10 for each member.
        localize: Whether to seek, for each datum, the few unknowns on which it significantly depends.
        checkpoint: A folder, or a `Checkpoint`, in which the state is kept and from which it resumes.
        progress: Whether to show the progress.

    Returns:
        The members, with a diagnosis of how they may be wrong.

    Raises:
        InputError: If an argument is invalid, the likelihood or the prior is of another kind, or the checkpoint is
            from another problem.
        SolveError: If the model fails at nearly all members.
    """
    require_posterior(posterior)
    posterior.prior.require_gaussian(
        "the smoother's linear update would ignore the total variation",
        "Use sample or smc with method='pcn', which need no derivatives either",
    )
    readings_of(posterior.likelihood)
    key, members = Key(seed), whole_number("members", members, 4)
    max_runs = RUNS_PER_MEMBER * members if max_runs is None else whole_number("max_runs", max_runs, 1)
    if max_runs < 2 * members:
        raise InputError(
            f"max_runs={max_runs} is too few for {members} members, which each run twice at least; "
            "about 10 runs for each member serve best"
        )
    settings = {"members": members, "seed": int(seed), "max_runs": max_runs, "localize": bool(localize)}
    require_same(posterior.comm, "the seed and the sizes", np.array([*settings.values()], dtype=object))
    checkpointer = Checkpointer(checkpoint, "ensemble", posterior, settings)
    if state := checkpointer.resume():
        smoothing = state["smoothing"]
        checkpointer.confirm_best(list(filter(None, [smoothing.witness()])))
    else:
        failures = Failures(posterior.prior.space.zeros(2))
        smoothing = Smoothing(posterior, key, members, max_runs, bool(localize), failures)

    def save_if_due() -> None:
        checkpointer.save_if_due(lambda: {"smoothing": smoothing}, is_last=smoothing.is_done)

    with checkpointer, Progress(posterior.comm, "Smoother", progress) as report:
        smoothing.finish(report, save_if_due)
        result = concluded(smoothing, settings)
        report.update(1.0, result.diagnosis)
    return result
