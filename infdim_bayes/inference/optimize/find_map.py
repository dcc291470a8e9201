"""The MAP point, by a line-search method in the prior's metric that stops at minima only."""

from typing import Any, Literal

from infdim_bayes.core.distributions.level_sets import level_sets_in
from infdim_bayes.core.posterior import Evaluation, Posterior, require_posterior
from infdim_bayes.errors import ConvergenceError, InputError, SolveError
from infdim_bayes.inference.optimize.directions import Direction, NewtonCG
from infdim_bayes.inference.optimize.iteration import Search
from infdim_bayes.inference.optimize.level_sets.cost import mixing_cost
from infdim_bayes.inference.optimize.level_sets.direction import InterfaceNewton, PrimalDualInterfaceNewton
from infdim_bayes.inference.optimize.map_result import MapResult
from infdim_bayes.inference.optimize.primal_dual.direction import PrimalDualNewton
from infdim_bayes.inference.optimize.whole_hessian.direction import WholeHessianLBFGS
from infdim_bayes.inference.restart.checkpoint import Checkpointer, Destination
from infdim_bayes.inference.results import Start
from infdim_bayes.linalg.blocks import Block
from infdim_bayes.linalg.solvers.tolerance import solve_tolerance
from infdim_bayes.runtime.checks import positive_number, whole_number
from infdim_bayes.runtime.progress import Progress

type Method = Literal["auto", "newton", "lbfgs"]
DIRECTIONS: dict[str, type[Direction]] = {"newton": NewtonCG, "lbfgs": WholeHessianLBFGS}


def find_map(
    posterior: Posterior,
    *,
    start: Start = None,
    rtol: float = 1e-6,
    method: Method = "auto",
    max_iterations: int | None = None,
    stop_after: int | None = None,
    checkpoint: Destination = None,
    progress: bool = True,
) -> MapResult:
    """Find the maximum a posteriori (MAP) point, which minimises w Phi plus the prior's cost.

    Like any local search, it finds one minimum of a cost that may have several. Under a `LevelSet` it starts with wide
    interfaces and narrows them, and keeps named materials from mixing.

    Args:
        posterior: The problem.
        start: An earlier result, from any mesh, weight or data, or else a field. By default, the prior mean.
        rtol: The gradient's norm must fall to this fraction of its value at the prior mean, and the Newton step
            to sqrt(2 rtol) posterior standard deviations, so that the cost is within rtol of its minimum.
        method: "newton" for inexact Newton-CG, or "lbfgs" for limited-memory BFGS. By default the first, unless one
            of the model's Hessian-vector products costs as much as a gradient at a new point.
        max_iterations: More steps are an error. By default, 200 for Newton, or 500 under a `LevelSet`, and
            2000 for L-BFGS.
        stop_after: After so many steps, give the last iterate, whose `converged` may be False.
        checkpoint: A folder, or a `Checkpoint`, in which the search is kept and from which it resumes.
        progress: False silences the report.

    Returns:
        The point, with its cost and the history of the search.

    Raises:
        ConvergenceError: If the search fails. The error's `result` is the last iterate.
        SolveError: If the model cannot be solved at the start.
    """
    require_posterior(posterior)
    checkpointer = Checkpointer(checkpoint, "map", posterior)
    result, here = search(posterior, start, rtol, max_iterations, progress, checkpointer, method, stop_after)
    here.close()
    return result


def search(
    posterior: Posterior,
    start: Start | Block,
    rtol: float,
    max_iterations: int | None,
    progress: bool,
    checkpointer: Checkpointer | None = None,
    method: Method = "auto",
    stop_after: int | None = None,
) -> tuple[MapResult, Evaluation]:
    """Return the result of `find_map`, and the open evaluation at its point.

    A `Block` as the start is a whitened point that knows nothing of the data, such as a prior draw.
    """
    rtol = positive_number("rtol", rtol)
    method, kind = _direction_for(posterior, method)
    settings: dict[str, Any] = {"rtol": rtol, "method": method}
    if stop_after is not None:
        settings["stop_after"] = whole_number("stop_after", stop_after)
    if max_iterations is None:
        max_iterations = settings.get("stop_after", kind.max_iterations)
    limit = settings["max_iterations"] = whole_number("max_iterations", max_iterations)
    checkpointer = checkpointer or Checkpointer(None, "map", posterior)
    recycling = posterior.prior.space.recycling_memory()
    with checkpointer, recycling, Progress(posterior.comm, "MAP", progress) as report:
        with solve_tolerance(min(1e-5 * rtol, 1e-9), may_reuse=True):
            state = checkpointer.resume()
            run = (
                Search.begin(posterior, start, rtol, kind)
                if state is None
                else Search.resume(posterior, state, rtol, kind)
            )
        if state is not None:
            checkpointer.confirm_iterate(run.here, state["history"][-1].misfit + mixing_cost(run.here))
        reduction = run.rule.max_gradient / (run.rule.reference_gradient or 1.0)
        try:
            with solve_tolerance(min(1e-5 * reduction, 1e-9), may_reuse=True):
                converged = run.iterate(limit, stop_after, report, checkpointer)
        except SolveError as error:
            run.here.close()
            checkpointer.save_if_due(run.state, is_last=True)
            result, last = run.conclude(settings, converged=False)
            last.close()
            raise ConvergenceError(
                f"the MAP point was not found: {error}. After {result.iterations} {kind.name} steps the cost is "
                f"{result.cost:.6g} and the relative gradient is {result.relative_gradient:.2g}, against "
                f"rtol={rtol:g}. This error's .result is the last iterate, which start= takes",
                result,
            ) from error
        with solve_tolerance(min(1e-5 * reduction, 1e-9), may_reuse=True):
            return run.conclude(settings, converged=converged)


def _direction_for(posterior: Posterior, method: Method) -> tuple[Method, type[Direction]]:
    """Return the method that a user's choice comes to, and its kind of step."""
    if method == "auto":
        method = "lbfgs" if posterior.forward.costs.prefers_lbfgs and not posterior.penalty else "newton"
    if method not in list(DIRECTIONS):
        raise InputError(f"method must be 'auto', 'newton' or 'lbfgs', not {method!r}")
    if method == "lbfgs":
        posterior.prior.require_gaussian("L-BFGS would stall at the kinks of its cost", "Use method='newton'")
    elif level_sets_in(posterior.prior):
        return method, PrimalDualInterfaceNewton if posterior.penalty else InterfaceNewton
    return method, PrimalDualNewton if posterior.penalty else DIRECTIONS[method]
