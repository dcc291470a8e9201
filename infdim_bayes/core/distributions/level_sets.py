"""Priors for a few materials with sharp interfaces between them."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from infdim_bayes.core.distributions.composite_priors import JointPrior, TransformedPrior, require_plain
from infdim_bayes.core.distributions.named_materials.latent_prior import LatentPrior
from infdim_bayes.core.distributions.named_materials.mixing import Mixing, Value
from infdim_bayes.core.distributions.named_materials.shares import checked_shares, level_offsets
from infdim_bayes.core.distributions.prior import Prior
from infdim_bayes.core.distributions.transforms import Steps
from infdim_bayes.errors import InputError
from infdim_bayes.linalg.blocks import Block
from infdim_bayes.linalg.cg import Preconditioner, conjugate_gradients
from infdim_bayes.linalg.spaces import ArraySpace
from infdim_bayes.runtime.checks import Array, finite_array, positive_number
from infdim_bayes.runtime.collectives import allreduce_sum

SEPARATION = 100.0
"""The default of that name. It is empirical."""
WIDTH_IN_CELLS = 1.5
"""The default width is so many standard deviations, over the number of cells across a correlated patch."""
START_PRECISION = 1000.0
"""A start's level fields follow its image as if that were so many readings of unit noise for each correlated patch."""


class LevelSet(TransformedPrior):
    """A prior for materials with sharp interfaces, which lie on level sets of Gaussian fields.

    This is the Bayesian level-set method of Iglesias, Lu and Stuart (2016), with smoothed steps. A search starts with
    wide steps, and narrows them to the `width` by itself.

    Named materials each have a field, and the largest wins, so each may touch any other. With `thresholds`, or with a
    list of values, the materials are layers of one field instead, and each touches only its neighbours in that order.

    Args:
        prior: That of a level field, with no transform of its own. Without layers it is that of each material's
            excess over the background, so its mean says where they are more or less likely than their `shares`.
        values: A dict from the materials' names to their values, with the background first. A value is a number,
            or the prior of one number or of a field. Those of layers are rising numbers, in a dict or a list.
        shares: The prior probabilities of materials that are not layers. Those that are left out divide the rest
            equally. By default the background has 0.75.
        thresholds: Where the layers meet: one fewer than the values, rising. For a list the default is 0.
        width: The change of a level field over which an interface is smoothed, so that the misfit has a gradient. For
            a dict the default follows the mesh, and for a list it is 0.1.
        separation: How hard a search keeps the materials from mixing, in nats for each correlated patch of the level
            fields. It is no part of the prior, so it changes MAP points and not what samplers draw. For a dict the
            default is 100, and for a list it is 0.

    Attributes:
        names: Those of the materials. Those of a list are called "0", "1" and so on.
        unknown: The names of those whose value has a prior.
        width: The one that was given, or the default.

    Raises:
        InputError: If there are fewer than two materials, a list's values or thresholds do not rise, or the shares
            are not those of these materials.
    """

    transform: Steps | Mixing
    names: tuple[str, ...]
    unknown: tuple[str, ...]

    def __init__(
        self,
        prior: Prior,
        values: Mapping[str, float | Prior] | ArrayLike,
        *,
        shares: Mapping[str, float] | None = None,
        thresholds: ArrayLike | None = None,
        width: float | None = None,
        separation: float | None = None,
    ) -> None:
        is_named = isinstance(values, Mapping)
        cost = finite_array("separation", SEPARATION * is_named if separation is None else separation)
        if cost.ndim or cost < 0:
            raise InputError(f"separation must be a number from 0, not {separation!r}")
        self.separation = float(cost)
        self.field_prior, self.field_space = require_plain(prior), prior.space
        for each in (prior, *(values.values() if isinstance(values, Mapping) else ())):
            if isinstance(each, Prior):
                each.require_gaussian(
                    "it cannot be inside a LevelSet", "Give that a Gaussian, or make this another part"
                )
        self._std = _typical_std(prior)
        if width is None:
            width = self.default_width() if is_named else 0.1
        self.width = positive_number("width", width)
        if isinstance(values, Mapping) and thresholds is None:
            self._set_up_named(_checked_values(values, prior), shares)
        elif shares is not None:
            raise InputError(
                "shares go with a dict of materials and no thresholds, which say the same of layers"
            )
        elif isinstance(values, Mapping):
            self._set_up_layers(list(_checked_values(values, prior).values()), thresholds)
            self.names = tuple(values)
            self.arguments = {**self.arguments, "names": self.names}
        else:
            self._set_up_layers(values, 0.0 if thresholds is None else thresholds)
        if self.separation or is_named:
            self.arguments = {**self.arguments, "separation": self.separation}

    def _set_up_layers(self, values: Any, thresholds: Any) -> None:
        hint = "For values in any order, or unknown ones, give a dict of named materials and no thresholds"
        if isinstance(values, list | tuple) and any(isinstance(value, Prior) for value in values):
            raise InputError(f"the values of layers must be numbers. {hint}")
        levels, cuts = finite_array("values", values), np.atleast_1d(finite_array("thresholds", thresholds))
        if (
            levels.ndim != 1
            or cuts.shape != (len(levels) - 1,)
            or any((np.diff(each) <= 0).any() for each in (levels, cuts))
        ):
            raise InputError(
                f"values and thresholds must both rise, and there must be one more value than thresholds. {hint}"
            )
        self.names = tuple(map(str, range(len(levels))))
        self.unknown = ()
        super().__init__(self.field_prior, Steps(levels, cuts, self.width, self._std))
        self.arguments = {
            "prior": self.field_prior,
            "values": levels,
            "thresholds": cuts,
            "width": self.width,
        }

    def _set_up_named(self, values: dict[str, Value], shares: Mapping[str, float] | None) -> None:
        unknown = {name: value for name, value in values.items() if isinstance(value, Prior)}
        self.names, self.unknown = tuple(values), tuple(unknown)
        probabilities = checked_shares(shares, self.names)
        offsets = dict(zip(self.names[1:], level_offsets(probabilities), strict=True))
        base = LatentPrior(self.field_prior, offsets, unknown)
        super().__init__(base, Mixing(base.space, list(values.values()), self.width, self._std))
        stated = dict(zip(self.names, probabilities, strict=True))
        self.arguments = {"prior": self.field_prior, "values": values, "shares": stated, "width": self.width}

    @cached_property
    def patches(self) -> Array:
        """The volume of each owned place, in units of the mean integral of the correlation function. Collective."""
        volumes, variances = self.field_prior.volumes(), self.field_prior.variances
        weights = np.divide(volumes, np.sqrt(variances), out=np.zeros_like(volumes), where=variances > 0)
        spread = self.field_prior.norm(
            self.field_prior.root_transpose(Block(self.field_space, weights, dual=True))
        )
        total = allreduce_sum(self.field_space.comm, volumes.sum())
        return volumes / max(spread**2 / total, total / self.field_space.size)

    def default_width(self) -> float:
        """Return a width at which the interfaces are about a cell wide."""
        space = self.field_space
        across = (space.size / allreduce_sum(space.comm, self.patches.sum())) ** (
            1 / (space.nodal_dimension or 2)
        )
        return float(f"{self._std * np.clip(WIDTH_IN_CELLS / across, 0.01, 0.2):.2g}")

    def has_coordinate_of(self, other: Prior) -> bool:
        return (
            isinstance(other, LevelSet)
            and self.space == other.space
            and self.field_prior.has_coordinate_of(other.field_prior)
            and all(self.arguments.get(key) == other.arguments.get(key) for key in ["shares"])
            and all(
                self.arguments["values"][name] == other.arguments["values"][name] for name in self.unknown
            )
        )

    def untransformed(self) -> Prior:
        if isinstance(self.transform, Mixing):
            raise InputError(
                "a LevelSet of named materials is made of several Gaussian fields, and not of one"
            )
        return self.base

    def material_shares(self, parameters: Block) -> Array:
        """Return each material's share in the smoothed steps, by material, owned place and column. Collective.

        Args:
            parameters: Values of the parameter in this prior's space, such as draws.
        """
        if isinstance(steps := self.transform, Steps):
            return steps.shares(parameters.array)
        return steps.shares(steps.inputs(parameters.array)).values

    def material_scores(self, parameters: Block) -> Array:
        """Return numbers of which the largest is the material's, in the form of `material_shares`. Collective.

        They are linear in the level fields, so they can be interpolated.
        """
        if isinstance(steps := self.transform, Mixing):
            return steps.scores(steps.inputs(parameters.array))
        excesses = steps.inverse(parameters.array) - self.arguments["thresholds"][:, None, None]
        return np.cumsum([np.zeros_like(parameters.array), *excesses], axis=0)

    def material_indices(self, parameters: Block) -> np.ndarray:
        """Return the material's place in `names`, by owned place and column, for sharp interfaces. Collective."""
        if isinstance(steps := self.transform, Steps):
            return np.searchsorted(steps(self.arguments["thresholds"]), parameters.array)
        return self.material_scores(parameters).argmax(axis=0)

    def material_values(self, parameters: Block) -> list[Array]:
        """Return each material's value in each column: as one row, or by owned place if it is a field. Collective."""
        if isinstance(steps := self.transform, Steps):
            values = list(self.arguments["values"][:, None, None])
        else:
            values = steps.all_values(steps.inputs(parameters.array)[steps.fields :])
        return [np.broadcast_to(each, (len(each), parameters.width)) for each in values]

    def first_guess(self) -> Block:
        """Return the whitened start of a search by default, at which materials with equal priors differ."""
        if not isinstance(steps := self.transform, Mixing) or not steps.unknown:
            return self.space.zeros()
        inputs = [*steps.inputs(self.center.array)[: steps.fields], *steps.typical_inputs()[steps.fields :]]
        return self.whiten(self.center.like(steps.joined(None, inputs)) - self.center)

    def whitened_start(self, parameter: Block) -> Block:
        """Return smooth level fields that put the material with the nearest value at each place of an image.

        A parameter that level fields of ordinary size give exactly gets those.
        """
        steps, image = self.transform, parameter.by_part()[""].array
        if isinstance(steps, Mixing):
            if steps.has_inputs(parameter.array):
                return super().whitened_start(parameter)
            shares = steps.shares_in(image)[0]
            inputs = [*(self._std * (shares[1:] - shares[0])), *steps.typical_inputs()[steps.fields :]]
            return self._smoothed(parameter.like(steps.joined(None, inputs)))
        values, cuts = self.arguments["values"], self.arguments["thresholds"]
        if (exact := parameter.like(steps.inverse(image))).is_finite():
            whitened = self.whiten(exact - self.center)
            if self.norm(whitened) ** 2 < self.space.size:  # which a draw has
                return whitened
        middles = np.array([cuts[0] - self._std, *(cuts[1:] + cuts[:-1]) / 2, cuts[-1] + self._std])
        shares = steps.shares(image.clip(values[0], values[-1]))
        return self._smoothed(parameter.like(np.tensordot(middles, shares, 1)))

    def _smoothed(self, coordinates: Block) -> Block:
        """Return the whitened point whose x is near these level fields, and leaves out their finest details."""
        weights = np.zeros((self.space.local_size, 1))
        for rows in self.transform.field_rows:
            weights[rows, 0] = START_PRECISION / self._std**2 * self.patches

        def pull(shifts: Block) -> Block:
            return self.root_transpose(Block(self.space, weights * shifts.array, dual=True))

        load = pull(coordinates - self.center)
        plain = Preconditioner.of(self.space.zeros(0), self.mass)
        return conjugate_gradients(
            lambda z: z + pull(self.shift(z)), load, plain, goal=0.0, floor=1e-4 * self.norm(load), limit=100
        ).solution


def level_sets_in(prior: Prior | None) -> dict[str, LevelSet]:
    """Return the level sets among a prior's parts, by their names. That of a prior without parts is empty."""
    parts = prior.parts if isinstance(prior, JointPrior) else {"": prior}
    return {name: part for name, part in parts.items() if isinstance(part, LevelSet)}


def _checked_values(values: Mapping[str, Any], field: Prior) -> dict[str, Value]:
    """Return the materials' values as numbers and priors."""
    if len(values) < 2 or not all(isinstance(name, str) and name for name in values):
        raise InputError(f"a LevelSet needs two materials or more, each with a name, not {list(values)}")
    if field.space.has_parts:
        raise InputError("a level field cannot have parts")
    checked: dict[str, Value] = {}
    for name, value in values.items():
        if not isinstance(value, Prior):
            if (number := finite_array(f"the value of {name!r}", value)).size != 1:
                raise InputError(f"the value of {name!r} must be one number, or a prior")
            checked[name] = number.item()
        elif value.space in (ArraySpace(()), field.space):
            checked[name] = value
        else:
            raise InputError(
                f"the prior of the value of {name!r} must be on one number or on {field.space}, not on {value.space}"
            )
    return checked


def _typical_std(prior: Prior) -> float:
    """Return the root of the mean variance of a prior's unknowns, to digits that do not depend on the ranks."""
    variance = allreduce_sum(prior.space.comm, prior.variances.sum()) / prior.space.size
    return float(f"{np.sqrt(variance):.3g}") or 1.0
