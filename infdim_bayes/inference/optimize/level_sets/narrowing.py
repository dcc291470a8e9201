"""Continuation in the width of a level set's steps. Under any other prior a search has one stage.

Narrow steps leave the misfit nearly flat away from the interfaces, so a search could neither move those far nor open
new ones. The numbers here are empirical. After a change, compare the counts that benchmarks/level_sets.py prints.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from infdim_bayes.core.distributions.level_sets import level_sets_in
from infdim_bayes.core.posterior import Posterior
from infdim_bayes.errors import InputError
from infdim_bayes.inference.optimize.level_sets.cost import signal_of, with_steps_of
from infdim_bayes.inference.optimize.level_sets.well import squared_contrast
from infdim_bayes.inference.optimize.map_result import Iterate
from infdim_bayes.inference.restart.checkpoint import State
from infdim_bayes.linalg.blocks import Block

COLD_WIDTH, WARM_WIDTH = 0.6, 0.3
"""The first widths, in standard deviations of the level fields: from the prior, and from a user's start."""
RATIO = 0.5
"""Each stage has this fraction of the last one's width."""
SETTLED = 0.1
"""A stage ends with a step that lowers the cost by less than this fraction."""
LBFGS_STEPS = 15
"""So many steps of L-BFGS count as one of Newton's method in that test."""


@dataclass(frozen=True)
class Stage:
    """One stage of the search for the MAP point of a `target`.

    Attributes:
        signal: The misfit that there is to explain, which limits the mixing cost.
        width: No step is narrower, in standard deviations of the level fields.
        squares: The squared contrasts that the level sets had when the stage began.
    """

    target: Posterior
    signal: float
    width: float = COLD_WIDTH
    squares: Mapping[str, float] = field(default_factory=dict)

    @staticmethod
    def first(target: Posterior) -> "Stage":
        """Return the stage with which a search from the prior begins."""
        return Stage(target, signal_of(target))

    @property
    def is_last(self) -> bool:
        """Whether the steps are the target's own. A stage that would differ little from those is left out."""
        return self.width < 1.3 * relative_width(self.target)

    @cached_property
    def posterior(self) -> Posterior:
        """The problem whose cost this stage lowers."""
        if not level_sets_in(self.target.prior):
            return self.target
        return with_steps_of(self.target, 0.0 if self.is_last else self.width, self.signal, self.squares)

    def at_width(self, width: float) -> "Stage":
        return replace(self, width=width)

    def beginning_at(self, whitened: Block) -> "Stage":
        """Return this stage with the contrasts of that point."""
        prior = self.target.prior
        if not (level_sets := level_sets_in(prior)):
            return self
        x = (prior.center + prior.shift(whitened)).by_factor()
        return replace(
            self, squares={name: squared_contrast(each, x[name]) for name, each in level_sets.items()}
        )

    def state(self) -> State:
        """Return what a checkpoint must keep. The keys are part of the stored format."""
        level_sets = level_sets_in(self.target.prior)
        return {
            "width": self.width,
            "separations": [each.separation for each in level_sets.values()],
            "squares": [self.squares.get(name, float("inf")) for name in level_sets],
        }

    @staticmethod
    def resume(target: Posterior, state: State) -> "Stage":
        """Return the stage whose `state` a checkpoint kept.

        Raises:
            InputError: If that search had another mixing cost.
        """
        squares = dict(zip(level_sets_in(target.prior), state.get("squares", ()), strict=False))
        stage = Stage(target, signal_of(target), state.get("width", 0.0), squares)
        if "separations" in state and list(state["separations"]) != stage.state()["separations"]:
            raise InputError(
                "the checkpoint is from a run with another separation of a LevelSet. "
                "Give each problem its own folder, or delete this one to start afresh"
            )
        return stage


def first_guess(posterior: Posterior) -> Block:
    """Return the whitened point from which a search starts by default. Without a level set it is zero."""
    space, guesses = posterior.prior.space, level_sets_in(posterior.prior)
    return (
        space.join({name: each.first_guess() for name, each in guesses.items()}) if guesses else space.zeros()
    )


def relative_width(posterior: Posterior) -> float:
    """Return that of the narrowest step of the prior's level sets, or infinity if it has none."""
    widths = (each.transform.relative_width for each in level_sets_in(posterior.prior).values())
    return min(widths, default=float("inf"))


def is_settled(history: Sequence[Iterate]) -> bool:
    """Return whether the last steps have gained so little that their stage is over."""
    count = LBFGS_STEPS if history[-1].hessian == "lbfgs" else 1
    if len(history) <= count or any(each.hessian == "narrowing" for each in history[-count:]):
        return False
    return history[-count - 1].cost - history[-1].cost < SETTLED * abs(history[-1].cost)
