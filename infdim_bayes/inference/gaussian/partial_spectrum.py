"""The spectrum for `laplace`, and what follows where a budget or the memory cuts it short.

Its variances would then be bounds, which may be far too high. So the spectrum is completed after all, or else draws are
solved for, whichever takes fewer products.
"""

from collections.abc import Callable

import numpy as np

from infdim_bayes.core.distributions.low_rank import LowRankGaussian
from infdim_bayes.core.posterior import Curvature, Evaluation
from infdim_bayes.inference.gaussian.solved_draws import (
    KEY,
    SOLVE_ERROR,
    point_for_solves,
    solved_draws,
    width_of_solves,
)
from infdim_bayes.inference.optimize.hessian_spectrum import (
    TYPICAL_PRODUCTS,
    misfit_spectrum,
    products_for_the_spectrum,
    spectrum_within,
)
from infdim_bayes.inference.restart.checkpoint import Checkpointer
from infdim_bayes.linalg.blocks import Block
from infdim_bayes.linalg.eigen import Spectrum
from infdim_bayes.runtime.progress import Progress

DRAWS, MAX_DRAWS = 64, 512
"""The fewest and the most draws for the variances. The first give each standard deviation to 9 %."""


class _TooDear(Exception):
    """The draws have cost as much as the complete spectrum would."""


def spectrum_and_draws(
    here: Evaluation,
    kind: Curvature,
    tolerance: float,
    max_rank: int | None,
    budget: int | None,
    report: Progress,
    checkpointer: Callable[[str], Checkpointer],
) -> tuple[Spectrum, Block | None]:
    """Return the spectrum; and if that has `left_out` anything, whitened draws for the variances, less their mean.

    Args:
        checkpointer: Gives that of the stage with this name.
    """
    count = int(np.clip(budget or 0, DRAWS, MAX_DRAWS))
    if budget is not None:
        complete = products_for_the_spectrum(here, tolerance)
        # A model offers its rows because it has very many data, of which so few products would not see the end.
        if complete > max(budget, TYPICAL_PRODUCTS * bool(here.linearization.jacobian_rows())):
            with checkpointer("spectrum-budget") as log:
                spectrum = spectrum_within(here, budget, tolerance, report, log)
            if not spectrum.left_out:
                return spectrum, None
            with checkpointer("draws") as log:
                if draws := _draws(here, spectrum, count, complete, report, log):
                    return spectrum, draws
    with checkpointer(f"spectrum-{kind}") as log:
        may_stop = kind == "gauss_newton" and max_rank is None
        spectrum = misfit_spectrum(here, kind, tolerance, max_rank, report, log, may_stop=may_stop)
    if not spectrum.left_out:
        return spectrum, None
    with checkpointer("draws") as log:
        return spectrum, _draws(here, spectrum, count, np.inf, report, log)


def _draws(
    here: Evaluation,
    spectrum: Spectrum,
    count: int,
    most: float,
    report: Progress,
    checkpointer: Checkpointer,
) -> Block | None:
    """Return `count` whitened draws less their mean, or None if they take over `most` products or are expected to.

    The iterations of a solve go with the root of the largest eigenvalue that the `spectrum` lacks.
    """
    prior = here.posterior.prior
    lacking = min(spectrum.left_out, spectrum.values.min(initial=np.inf))
    if most <= max(TYPICAL_PRODUCTS, count * (2 + np.sqrt(lacking))):
        return None
    known, state = (
        LowRankGaussian(prior, here.whitened, spectrum.values, spectrum.vectors),
        checkpointer.resume(),
    )
    if not state or prior.norm(state["whitened"] - here.whitened) > 0:
        state = {"whitened": here.whitened, "draws": prior.space.zeros(0), "unfinished": None, "products": 0}

    def watch(solutions: Block, error: float) -> None:
        state.update(unfinished=solutions, products=state["products"] + solutions.width)
        if state["products"] > most:
            raise _TooDear
        text = f"draws; the next {solutions.width} are within {error:.1e}, against {SOLVE_ERROR}"
        report.count(state["draws"].width, count, text)
        checkpointer.save_if_due(lambda: state)

    if most == np.inf:
        here.close()  # its memory is needed, and nothing can come after the draws
    try:
        with point_for_solves(here.posterior, here.whitened, spectrum.left_out) as point:
            while (done := state["draws"].width) < count:
                start = state["unfinished"]
                numbers = range(done, min(done + (start.width if start else width_of_solves(here)), count))
                fresh = solved_draws(point, known, KEY, numbers, start, watch)
                state.update(draws=Block.join([state["draws"], fresh]), unfinished=None)
                checkpointer.save_if_due(lambda: state, is_last=numbers.stop == count)
    except _TooDear:
        return None
    return state["draws"]
