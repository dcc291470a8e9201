"""The cost that a search lowers under a level-set prior.

The posterior's own cost is degenerate (Dunbar, Dunlop, Elliott, Hoang and Stuart 2020). For a few nats the level
fields can tie over a whole region, where the smoothed steps then give any values and fit the noise. Hardly any draw
is like that, since such fields fill almost no volume, but a density does not see volume. So the
search adds a *mixing cost*, the double well of a phase-field model: the integral of 1 less the squared shares.
"""

import copy
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from infdim_bayes.core.distributions.level_sets import LevelSet, level_sets_in
from infdim_bayes.core.distributions.named_materials.mixing import Mixing
from infdim_bayes.core.distributions.transforms import Steps
from infdim_bayes.core.posterior import Curvature, Evaluation, Posterior
from infdim_bayes.errors import SolveError
from infdim_bayes.inference.optimize.level_sets.well import impurity
from infdim_bayes.linalg.blocks import Block
from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.collectives import allreduce_sum

WELL_WIDTH = 0.3
"""The least width of the shares in the mixing cost, in standard deviations of the level fields.

A narrower well would pin the interfaces between the nodes.
"""
MAX_WELL = 2.0
"""The factor on the mixing cost, summed over all patches, is at most so many times the misfit that is to be explained.

So a faint inclusion is not erased for the cost of its interface.
"""
FULL_WELL = 0.25
"""With wider steps than this the mixing cost is less, so that a material can still appear where it has no foothold."""

type Matrices = dict[str, Array]
"""For each level set, a matrix between its level fields and unknown values at each owned place."""


@dataclass(frozen=True)
class _Part:
    """One level set, in one stage: its steps, the factor on its well at each owned place, and its squared contrast."""

    steps: Steps | Mixing
    weights: Array
    square: float

    @staticmethod
    def of(prior: LevelSet, width: float, signal: float, square: float) -> "_Part":
        total = float(allreduce_sum(prior.space.comm, prior.patches.sum()))
        strength = min(prior.separation, MAX_WELL * signal / total) * (FULL_WELL / max(width, FULL_WELL)) ** 2
        return _Part(prior.transform.widened(width), strength * prior.patches, square)


class _SearchPosterior(Posterior):
    parts: dict[str, _Part]

    def at(self, whitened: Block, near: Evaluation | None = None) -> Evaluation:
        return InterfaceEvaluation(self, whitened, near)


def with_steps_of(
    posterior: Posterior, width: float, signal: float, squares: Mapping[str, float]
) -> Posterior:
    """Return the posterior with the mixing cost, and with no step narrower than so many standard deviations.

    Args:
        posterior: The user's problem.
        width: The least width of the steps. Zero leaves them as they are.
        signal: What `signal_of` gives.
        squares: The `squared_contrast` of each level set, as far as it is known.
    """
    prior = posterior.prior
    parts = {
        name: _Part.of(each, width, signal, squares.get(name, np.inf))
        for name, each in level_sets_in(prior).items()
    }
    if width and prior.transform:
        wide = copy.copy(prior)
        wide.transform = prior.transform.widened(width)
        posterior = replace(posterior, prior=wide)
    result = object.__new__(_SearchPosterior)  # which keeps the model bound as it is
    vars(result).update(vars(posterior), parts=parts)
    return result


def signal_of(posterior: Posterior) -> float:
    """Return the misfit of the prior's centre beyond that of the noise. It costs a solve, if there is a mixing cost."""
    if any(each.separation for each in level_sets_in(posterior.prior).values()):
        with suppress(SolveError), posterior.forward.at(posterior.prior.center) as centre:
            squares = posterior.likelihood.residuals(centre.value) ** 2
            return posterior.weight * max(float(np.sum(squares - 1)), 0.0) / 2
    return np.inf


def mixing_cost(here: Evaluation) -> float:
    """Return the part of an evaluation's `misfit` that is the mixing cost."""
    return here.mixing_cost if isinstance(here, InterfaceEvaluation) else 0.0


class InterfaceEvaluation(Evaluation):
    """An evaluation whose `misfit` includes the mixing cost, so that tempering brings in both together.

    The search's form of its Hessian is Gauss-Newton's for the model, and Newton's for the steps. Their bends are
    sharp, and cost no solve.

    Attributes:
        multipliers: An estimate of the gradient of w Phi in the data at the minimum, by which the bends are weighted.
            By default it is the gradient here.
        damping: The fraction of the negative curvature of the steps and the well that the search's form leaves out.
        is_damped_in_full: Whether the full Hessian leaves it out too.
    """

    def __init__(self, posterior: _SearchPosterior, whitened: Block, near: Evaluation | None) -> None:
        super().__init__(posterior, whitened, near)
        self.multipliers: Array | None = None
        self.damping, self.is_damped_in_full, self.mixing_cost = 1.0, False, 0.0
        self._parts, self._x = posterior.parts, self.parameter.by_factor()
        self._wells: Matrices = {}
        gradients = {}
        for name, part in self._parts.items():
            value, first, second = impurity(part.steps.widened(WELL_WIDTH), self._x[name].array, part.square)
            self.mixing_cost += float(allreduce_sum(self._x[name].space.comm, part.weights @ value))
            self._wells[name] = part.weights[:, None, None] * second
            terms = list((part.weights * first)[:, :, None])
            gradients[name] = Block(self._x[name].space, part.steps.gathered(terms), dual=True)
        self._well_gradient = posterior.prior.space.join(gradients)
        self.misfit += self.mixing_cost
        self.cost += self.mixing_cost

    @cached_property
    def gradient(self) -> Block:
        return super().gradient + self.posterior.prior.root_transpose(self._well_gradient)

    @cached_property
    def _bends(self) -> dict[str, tuple[Array, Array]]:
        """The curvature of the steps and the well, and what must be added to make it semidefinite."""
        weights, result = self.multipliers, {}
        gradient = self.misfit_gradient if weights is None else self.linearization.transpose(weights[:, None])
        gradients = gradient.by_factor()
        for name, part in self._parts.items():
            matrices = self._wells[name] + part.steps.bends(self._x[name].array, gradients[name].array)
            scales = np.outer(part.steps.scales, part.steps.scales)
            values, axes = np.linalg.eigh(matrices * scales)
            result[name] = matrices, axes * np.maximum(-values, 0.0)[:, None] @ axes.mT / scales
        return result

    def _damped_bends(self) -> Matrices:
        return {name: exact + self.damping * lack for name, (exact, lack) in self._bends.items()}

    def _apply(self, matrices: Matrices, directions: Block) -> Block:
        pieces, images = directions.by_factor(), {}
        for name, part in self._parts.items():
            own = pieces[name]
            image = part.steps.apply(matrices[name], own.array)
            images[name] = Block(own.space, image, dual=True)
        return directions.space.join(images)

    def misfit_hessian(self, directions: Block, kind: Curvature) -> Block:
        images = super().misfit_hessian(directions, kind)
        if kind == "gauss_newton":
            return images
        if kind == "search":
            return images + self._apply(self._damped_bends(), directions)
        matrices = self._wells
        if self.is_damped_in_full:
            matrices = {name: matrices[name] + self.damping * lack for name, (_, lack) in self._bends.items()}
        return images + self._apply(matrices, directions)

    def residual_curvature(self, loads: Block) -> Block:
        prior = self.posterior.prior
        rest = {name: self._wells[name] - bends for name, bends in self._damped_bends().items()}
        return super().residual_curvature(loads) + prior.root_transpose(self._apply(rest, prior.root(loads)))

    def multipliers_after(self, step: Block) -> Array:
        """Return the gradient of w Phi in the data after a whitened step, if the data were linear in that."""
        change = self.linearization.jacobian(self.posterior.prior.shift(step))
        return self.posterior.weight * (self._phi.gradient + self.gauss_newton_form("search")(change)[:, 0])
