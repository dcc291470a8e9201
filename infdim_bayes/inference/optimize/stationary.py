"""Ways down from a point where the gradient vanishes: along negative curvature, and off a plateau.

A search that starts on a plane of symmetry never leaves it, so it meets no curvature across that plane. An unknown
that enters through a threshold, or as a cube at zero, has no derivative to follow at all.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial, reduce
from itertools import count
from operator import add

import numpy as np

from infdim_bayes.core.posterior import Evaluation
from infdim_bayes.errors import SolveError
from infdim_bayes.inference.optimize.line_search import Proposal
from infdim_bayes.inference.optimize.newton_system import NewtonSystem
from infdim_bayes.linalg.blocks import Block
from infdim_bayes.linalg.cg import conjugate_gradients
from infdim_bayes.linalg.random import Key, Stream
from infdim_bayes.runtime.collectives import all_ranks

UNSEEN = 0.05
"""The probe has a standard normal component along a direction of negative curvature, and each product multiplies that
by the size of its eigenvalue. After three products, one of -2 hides in so short a probe with a probability of 0.005."""
MAX_PRODUCTS = 60
"""Negative curvature is an outlying eigenvalue, which conjugate gradients meet among the first."""
FEW_PRODUCTS = 5
"""With the whole Gauss-Newton Hessian as the preconditioner, the other eigenvalues are near 1, and so many serve."""
FARTHEST = 5.0
"""How far a plateau is probed, in units of the prior's spread. Its estimate from 8 draws may be half the true one."""
MAX_BISECTIONS = 30
"""They reach down to 1e-8 of the prior's spread, for a prior that is very vague."""
MAX_SINGLE_ENTRIES = 16
"""The most entries of an array that are tried one by one. More are moved together."""


def step_off_saddle(
    here: Evaluation, system: NewtonSystem, *, has_whole_hessian: bool = False
) -> Proposal | None:
    """Return a step of one prior standard deviation along negative curvature, if there is any.

    With B the part of the Hessian that Gauss-Newton lacks, and P the inverse of the rest, a saddle needs an
    eigenvalue of B P below -1. The power method usually rules that out in three products. If it does not contract
    fast, conjugate gradients on the whole Hessian decide.
    """
    system.raise_tempering(1.0)
    prior, preconditioner = here.posterior.prior, system.inverse_at(here, system.preconditioner)

    def hessian(block: Block) -> Block:
        return system.product(here, block, "full")

    dual, before = prior.white_noise(Stream.SADDLE.key(), range(1)), np.inf
    for products in count(1):
        with system.rough_products():
            probe = here.residual_curvature(dual)
        dual = prior.mass(preconditioner(probe))
        length = np.sqrt(abs(probe.pair(dual).item()))
        if not length < before / 3:
            break
        if length < UNSEEN ** max(1, 4 - products):
            return None
        before = length
    outcome = conjugate_gradients(
        hessian,
        probe,
        preconditioner,
        goal=0.0,
        floor=UNSEEN / 10,
        limit=FEW_PRODUCTS if has_whole_hessian else MAX_PRODUCTS,
    )
    if outcome.negative_curvature is None:
        return None
    step = outcome.negative_curvature * (1 / prior.norm(outcome.negative_curvature))
    dual = prior.mass(step)
    slope = here.gradient.pair(dual).item()
    change = hessian(step).pair(dual).item() / 2 - abs(slope)
    # No step of a saddle's own size lowers the gradient, so only the cost can accept one.
    return Proposal(
        -np.copysign(1.0, slope) * step, change, lambda _: 0.0, partial(system.second_order_correction, here)
    )


@dataclass(frozen=True)
class Unseen:
    """Unknowns on which the data exert no pull, and a typical change of those alone."""

    name: str
    shift: Block


def unseen_unknowns(here: Evaluation, fluctuations: Callable[[Key, range], Block]) -> list[Unseen]:
    """Return each field and each entry of an array that the derivatives do not see, and then all of them together.

    Args:
        here: The point at which the derivatives are taken.
        fluctuations: Those of the Gaussian that says how far the unknowns may move.
    """
    sides = here.posterior.likelihood.sides

    def is_unseen(unknowns: Unseen) -> bool:
        changes = here.linearization.jacobian(unknowns.shift)
        if sides is not None and changes[sides != 0].any():  # a detection limit that holds safely has no pull
            return False
        return bool(np.linalg.norm(here.in_noise_units(changes)) <= 1e-3)

    found = list(filter(is_unseen, _without_gradient(here, fluctuations)))
    if len(found) < 2:
        return found
    # A product of such unknowns changes only if all move, and its sign changes if one of them turns back.
    name, total = " and ".join(each.name for each in found[:4]), reduce(add, (each.shift for each in found))
    return [*found, Unseen(name, total), Unseen(name, total - 2 * found[0].shift)]


def _without_gradient(here: Evaluation, fluctuations: Callable[[Key, range], Block]) -> Iterator[Unseen]:
    """Yield each field, and each entry of an array, in which the misfit's gradient vanishes."""
    space = here.parameter.space
    draws = cache(lambda: fluctuations(Stream.UNSEEN_UNKNOWNS.key(), range(8)).by_factor())
    for name, gradient in here.misfit_gradient.by_factor().items():
        title = f"the part {name!r}" if name else "the parameter"
        if gradient.space.is_field:
            if all_ranks(space.comm, not gradient.array.any()):
                yield Unseen(title, space.join({name: draws()[name][0]}))
            continue
        sizes = np.sqrt(np.mean(draws()[name].array ** 2, axis=1))
        pulls = np.where(sizes > 0, np.abs(gradient.array[:, 0]) * sizes, np.inf)
        # Finite differences leave a small pull where there is none. Among many entries, some have one by chance.
        entries = np.flatnonzero(pulls < 1e-2)
        if len(entries) > MAX_SINGLE_ENTRIES:
            entries = np.flatnonzero(pulls < 1e-6)
        if len(entries) > MAX_SINGLE_ENTRIES:
            shift = gradient.space.zeros()
            shift.array[entries] = draws()[name].array[entries, :1]
            yield Unseen(f"some entries of {title}", space.join({name: shift}))
            continue
        for entry in entries:
            shift = Block(gradient.space, sizes * (np.arange(len(sizes)) == entry))
            yield Unseen(f"entry {entry} of {title}" if len(sizes) > 1 else title, space.join({name: shift}))


def leave_plateau(here: Evaluation, margin: float) -> Block | None:
    """Return a whitened point with a cost that is lower by `margin`, along unknowns that have no derivative here.

    Raises:
        SolveError: If they have none at that point either, so that no search could go on from it.
    """
    posterior, prior = here.posterior, here.posterior.prior
    for unseen in unseen_unknowns(here, prior.fluctuations):
        step = prior.whiten(unseen.shift)
        trials = [trial for side in (step, -step) for trial in _towards_the_edge(here, side, margin)]
        cost, best = min(trials, key=lambda trial: trial[0], default=(np.inf, step))
        if cost < here.cost - margin:
            with posterior.at(best, here) as there:
                if not there.linearization.jacobian(unseen.shift).any():
                    raise SolveError(blindness(unseen.name))
            return best
    return None


def _towards_the_edge(here: Evaluation, step: Block, margin: float) -> Iterator[tuple[float, Block]]:
    """Yield costs and points along a step, by bisection from far away to the edge of the plateau.

    If the misfit falls anywhere, it does so just beyond that edge.
    """
    flat, changed, length = 0.0, FARTHEST, FARTHEST
    for _ in range(MAX_BISECTIONS):
        point, is_flat = here.whitened + length * step, False
        with suppress(SolveError), here.posterior.at(point, here) as trial:
            is_flat = abs(trial.misfit - here.misfit) <= margin
            yield trial.cost, point
        flat, changed = (length, changed) if is_flat else (flat, length)
        if flat > 0.99 * changed:
            return
        length = (flat + changed) / 2


def blindness(name: str) -> str:
    """Say that the derivatives miss how the data depend on the unknowns with this name."""
    return (
        f"the data depend on {name}, but their derivative in it is zero, as with a conditional, a threshold or "
        "a rounded input. Make the model smooth in it, for example with a steep tanh in place of a step, or use "
        "sample or smc with method='pcn', which need no derivatives"
    )
