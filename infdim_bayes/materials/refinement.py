"""The draws that refine a Gaussian approximation: when they are made, and whether they can be trusted."""

from typing import Any

import numpy as np

from infdim_bayes.errors import InputError
from infdim_bayes.inference.gaussian_results import GaussianResult
from infdim_bayes.inference.records import Record
from infdim_bayes.inference.restart.witness import has_same_misfit, reproduces
from infdim_bayes.inference.sampling.traces import MIN_DRAWS, Diagnostics
from infdim_bayes.linalg.blocks import Block
from infdim_bayes.materials.chains import refined_draws
from infdim_bayes.materials.deadline import NEVER, Deadline
from infdim_bayes.materials.result import PRESENT, Materials

DRAWS = 400
"""The default number of draws for a Gaussian. A probability from so many independent ones is within 0.025."""
MAX_RHAT = 1.5
"""The limit of R-hat for the areas and the values. It is lenient, because the chains are many and short, so that their
own errors average out. It was tuned on benchmarks/materials.py."""
MAX_RATIO = 2.0
"""The most by which the last residuals, or the linear model's errors, may exceed what was allowed for. By judgement."""
MAX_LIKELIHOOD_ERROR = 0.3
"""The most by which the likelihood's Gauss-Newton form may err among the draws, in nats for each combination of the
data. An error of 0.3 in the logarithm of the odds turns 80 % into 75 or 84 %."""
UNASKED_SECONDS = 120.0
"""The seconds that a refinement may always take when `save` or `plot` starts it. By judgement."""


def kept_draws(
    result: GaussianResult, count: int | None, seed: int | None, progress: bool, deadline: Deadline = NEVER
) -> tuple[Block, dict[str, Any]]:
    """Return the approximation's draws and their numbers. They are made unless it has some with these settings."""
    kept, posterior, witness = result.material_draws, result.posterior, result.witness
    settings = {"draws": DRAWS, "seed": 0} if kept is None else kept.numbers["material_settings"]
    wanted = settings | {
        name: int(each) for name, each in (("draws", count), ("seed", seed)) if each is not None
    }
    if kept is None or wanted != settings:
        if witness and not (has_same_misfit(posterior, witness) and reproduces(posterior, witness)):
            raise InputError(
                "the model or the misfit has changed since this approximation was made; make it again"
            )
        draws, numbers = refined_draws(result, wanted["draws"], wanted["seed"], progress, deadline)
        sections = {"material_settings": wanted, "material_chains": numbers}
        kept = result.material_draws = Record(sections, {}, {"material_draws": draws})
    return kept.vectors["material_draws"], kept.numbers["material_chains"]


def refine_unasked(result: GaussianResult) -> list[str]:
    """Make the approximation's draws if that takes no longer than the job so far. Otherwise return the reason."""
    posterior = result.posterior
    seconds = posterior.comm.bcast(max(UNASKED_SECONDS, posterior.age))
    try:
        kept_draws(result, None, None, True, Deadline(posterior.comm, seconds))
    except MemoryError:  # it may reach one rank alone
        raise
    except Exception as error:  # a black box that can no longer be run must not cost the result
        return [f"its refinement was given up: {str(error) or type(error).__name__}"]
    return []


def judged(found: Materials, numbers: dict[str, Any]) -> tuple[list[str], dict[str, float]]:
    """Return the reasons not to rely on the materials of chains that have these numbers, and their diagnostics."""
    chains, least = numbers["chains"], PRESENT * found.areas[0].sum()
    traces = np.hstack([np.round(found.areas / least), found.values])  # specks of a material do not count
    diagnostics, faults = Diagnostics({"": traces.reshape(-1, chains, traces.shape[1]).swapaxes(0, 1)}), []
    if len(traces) < MIN_DRAWS * chains:
        faults.append(f"the chains are too short to judge; take {MIN_DRAWS * chains} draws at least")
    if diagnostics.max_rhat > MAX_RHAT:
        faults.append(f"the chains disagree, with an R-hat of {diagnostics.max_rhat:.2f}; raise draws")
    if numbers["error_ratio"] > MAX_RATIO:
        faults.append(
            f"the linearised model errs by {numbers['error_ratio']:.2g} times what was allowed for; "
            "raise draws, or use sample"
        )
    elif numbers["rms_residual"] > MAX_RATIO:
        faults.append(
            f"the draws miss the data by {numbers['rms_residual']:.2g} times the noise, so they are in a false "
            "minimum, or the model, the prior or the noise is wrong"
        )
    if numbers["likelihood_error"] > MAX_LIKELIHOOD_ERROR:
        faults.append("the likelihood is far from the Gaussian that the chains take for it; use sample")
    if numbers["failures"]:
        faults.append(f"the model fails at {numbers['failures']} of the last {chains} draws; use sample")
    return faults, {
        "max_rhat": diagnostics.max_rhat,
        "min_ess": diagnostics.min_ess,
    } if diagnostics.can_judge else {}
