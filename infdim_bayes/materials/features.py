"""The *features* of a parameter with level sets, in which its model is nearly linear.

They are the logarithm of a level set's parameter if that is positive, or else that parameter; and the Gaussian
coordinate of any other part.
"""

from collections.abc import Callable

import numpy as np

from infdim_bayes.core.distributions.composite_priors import JointPrior, Positive
from infdim_bayes.core.distributions.level_sets import LevelSet, level_sets_in
from infdim_bayes.core.distributions.named_materials.mixing import Mixing
from infdim_bayes.core.models.transformed import bound
from infdim_bayes.core.posterior import Posterior
from infdim_bayes.linalg.blocks import Block, Operator
from infdim_bayes.materials.areas import winners
from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.collectives import allreduce_sum

SOFTNESS, LEAST_SCALE, MOST_SCALE = 1.5, 0.015, 0.2
"""The scale of the softmax, in standard deviations of a level field, is the first over the number of nodes across a
correlated patch, within these limits. It was tuned on benchmarks/materials.py: sharper steps slow the chains."""
SCALE_OF_CELLS = 0.05
"""The scale for cells and for entries of an array, in which no interface lies. It was chosen by judgement."""


class Features:
    """The map from the Gaussian coordinate x to the features, and the model as a function of those.

    Its steps are a softmax of the materials' scores, about a cell wide. The prior's own have long tails, which help a
    search, but put a little of every material everywhere.
    """

    def __init__(self, posterior: Posterior) -> None:
        prior = posterior.prior
        self._space, self._level_sets = prior.space, level_sets_in(prior)
        self._scales = {name: _scale_of(each) for name, each in self._level_sets.items()}
        plain = {
            name: Positive(each.field_prior) if each.transform.is_log else each.field_prior
            for name, each in self._level_sets.items()
        }
        stand_in = JointPrior(prior.parts | plain) if isinstance(prior, JointPrior) else plain[""]
        self.space, self.forward = stand_in.space, bound(posterior.model, stand_in)
        ones = {name: Block(each.space, np.ones(each.space.local_size)) for name, each in plain.items()}
        self.is_level_set = self.space.join(ones).array > 0

    def __call__(self, coordinates: Block) -> tuple[Block, Operator]:
        """Return the features of each column, and the transposed derivatives, each for its own column."""
        parts, pulls = coordinates.by_factor(), {}
        for name, level_set in self._level_sets.items():
            mixed, pulls[name] = _mixed(level_set, parts[name].array, self._scales[name])
            parts[name] = Block(level_set.field_space, mixed)

        def pull(duals: Block) -> Block:
            own = duals.by_factor()
            for name, level_set in self._level_sets.items():
                own[name] = Block(level_set.space, pulls[name](own[name].array), dual=True)
            return self._space.join(own)

        return self.space.join(parts), pull

    def sharp(self, coordinates: Block) -> Block:
        """Return the features that have the value of one material at each node."""
        parts = coordinates.by_factor()
        for name, level_set in self._level_sets.items():
            scores, levels = _scores_and_levels(level_set, parts[name].array)
            indices = winners(scores)
            parts[name] = Block(
                level_set.field_space, np.select([indices == k for k in range(len(levels))], levels)
            )
        return self.space.join(parts)


def _scale_of(level_set: LevelSet) -> float:
    """Return the change of a score that changes a material's odds by a factor of e."""
    space, std = level_set.field_space, level_set.width / level_set.transform.relative_width
    if not space.nodal_dimension:
        return SCALE_OF_CELLS * std
    across = (space.size / allreduce_sum(space.comm, level_set.patches.sum())) ** (1 / space.nodal_dimension)
    return std * float(np.clip(SOFTNESS / across, LEAST_SCALE, MOST_SCALE))


def _scores_and_levels(level_set: LevelSet, x: Array) -> tuple[Array, list[Array]]:
    """Return the materials' scores, and their values or the logarithms of those."""
    if isinstance(steps := level_set.transform, Mixing):
        inputs = steps.inputs(x)
        return steps.scores(inputs), steps.levels(steps.physical_values(inputs))
    values, excesses = level_set.arguments["values"], x - level_set.arguments["thresholds"][:, None, None]
    return np.cumsum([np.zeros_like(x), *excesses], axis=0), list(np.log(values) if steps.is_log else values)


def _mixed(level_set: LevelSet, x: Array, scale: float) -> tuple[Array, Callable[[Array], Array]]:
    """Return the levels, mixed by the softmax of the scores over this scale; and the transposed derivatives."""
    scores, levels = _scores_and_levels(level_set, x)
    shares = np.exp((scores - scores.max(axis=0)) / scale)
    shares /= shares.sum(axis=0)
    mixed = sum(share * level for share, level in zip(shares, levels, strict=True))
    slopes = [share * (level - mixed) / scale for share, level in zip(shares[1:], levels[1:], strict=True)]
    if not isinstance(steps := level_set.transform, Mixing):
        slope = sum(index * each for index, each in enumerate(slopes, 1))
        return mixed, lambda duals: slope * duals
    slopes += [shares[index] * first for index, (first, _) in steps.slopes(x).value_derivatives.items()]
    return mixed, lambda duals: steps.gathered([each * duals for each in slopes])
