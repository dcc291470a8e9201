"""What every distribution of the parameter offers, and those that are known through their draws."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import singledispatch
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from infdim_bayes.errors import InputError
from infdim_bayes.linalg.blocks import Block, Space
from infdim_bayes.linalg.random import Key
from infdim_bayes.linalg.spaces import has_latent_rows, shown_rows
from infdim_bayes.runtime.checks import Array, require_probability, whole_number
from infdim_bayes.runtime.stored_names import stored_as


class Field(Protocol):
    """A `dolfinx.fem.Function`, as far as the layers without finite elements know it."""

    @property
    def function_space(self) -> Any: ...

    @property
    def x(self) -> Any: ...


class Expression(Protocol):
    """A UFL expression or a `dolfinx.fem.Constant`."""

    @property
    def ufl_shape(self) -> tuple[int, ...]: ...


type Parameter = Field | Array | dict[str, Field | Array]
"""A value of the parameter as users get it: a field, an array, or a dict of those for named parts."""

type FieldLike = Field | Expression | ArrayLike | Callable[[Array], ArrayLike]
"""A field or an array as users may give it: also as a number, a UFL expression or a function of the coordinates."""

type ParameterLike = FieldLike | Mapping[str, FieldLike]
"""A value of the parameter as users may give it."""


class Draws(Sequence[Any]):
    """A sequence of draws, or of other values of the parameter, that are held in one array.

    Indexing makes a field, so all ranks must do it together. A slice gives `Draws` again.

    Attributes:
        weights: Those of the draws, up to a factor, or None if all count alike.
    """

    def __init__(self, block: Block, name: str = "draw", weights: Array | None = None) -> None:
        self.block, self._name = block, name
        self.weights = weights if weights is not None and len(weights) and np.ptp(weights) else None

    @property
    def array(self) -> Array:
        """This rank's owned values, with one row for each draw."""
        space = self.block.space
        if not has_latent_rows(space):
            return self.block.array.T
        return self.block.array[shown_rows(space)].T

    def __len__(self) -> int:
        return self.block.width

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return Draws(self.block[index], self._name, None if self.weights is None else self.weights[index])
        return self.block.space.wrap(self.block.array[:, index], self._name)

    def __repr__(self) -> str:
        return f"Draws({len(self)} in {self.block.space})"


@singledispatch
def materials_of(given: object, *options: Any) -> Any:
    """Return what `materials` gives. The layer that has the meshes and the results registers that."""
    raise InputError(f"materials belong to a prior or a result, not to a {type(given).__name__}")


class HasMaterials:
    """The base of priors and results, any of which may have a `LevelSet`."""

    def materials(
        self,
        part: str | None = None,
        *,
        draws: int | None = None,
        seed: int | None = None,
        refine: bool = True,
        progress: bool = True,
    ) -> Any:
        """Return the probabilities, the areas and the values of the materials of a `LevelSet`. Collective.

        A sampler's come from its own draws. A Gaussian approximation's own are not calibrated, so it is refined by
        Markov chains with the exact level sets and a linearised model. It keeps the last such draws for later calls.

        Args:
            part: The name of the part whose prior is the level set, if there are several.
            draws: The number of draws to make, for a prior or an approximation: 400 at first. The cost goes with it.
            seed: The seed of those draws: 0 at first.
            refine: False gives an approximation's own probabilities, which take no solve of the model.
            progress: Whether to show the progress of the chains.

        Returns:
            The `Materials`.

        Raises:
            InputError: If there is no such level set, a sampler has kept too few draws, or an approximation's model
                has changed.
            SolveError: If the model fails at most of the draws that refine an approximation.
        """
        return materials_of(self, part, draws, seed, refine, progress)


class Distribution(HasMaterials, ABC):
    """A distribution of the parameter: a prior, an approximation, or a set of draws.

    All ranks call the methods together.

    Attributes:
        space: That of the parameter.
        mean: The mean, as a field, an array or a dict of those.
        is_interpolated: Whether its nodal spreads were interpolated from another mesh, and are not the field's own.
    """

    space: Space
    mean: Parameter
    is_interpolated = False

    @abstractmethod
    def local_mean(self) -> Array:
        """Return this rank's rows of the mean."""

    @abstractmethod
    def local_variance(self) -> Array:
        """Return this rank's rows of the pointwise variance."""

    @abstractmethod
    def local_quantile(self, probability: float) -> Array:
        """Return this rank's rows of a pointwise quantile."""

    @property
    def has_quantiles(self) -> bool:
        """Whether any quantile can be given. That takes a closed form, or draws that were kept."""
        return True

    def example_draws(self, count: int) -> Block | None:
        """Return up to `count` draws to show in a picture, or None if there are none. They are always the same."""
        return None

    def variance(self) -> Parameter:
        """Return the pointwise variance, in the form of the parameter."""
        return self.space.wrap(self.local_variance(), "variance")

    def std(self) -> Parameter:
        """Return the pointwise standard deviation, in the form of the parameter."""
        return self.space.wrap(np.sqrt(self.local_variance()), "std")

    def quantile(self, probability: float) -> Parameter:
        """Return the pointwise value that the parameter is below with this probability.

        Args:
            probability: A number between 0 and 1.

        Returns:
            A field, an array or a dict, as the parameter is.

        Raises:
            InputError: If the distribution is known by its draws, and none were kept.
        """
        require_probability(probability)
        return self.space.wrap(self.local_quantile(probability), "quantile")


@stored_as("Moments", "weight", "mean", "squares")
@dataclass(frozen=True)
class Moments:
    """The running mean of each row and the sum of the squares about it, by the updates of Chan, Golub and LeVeque."""

    weight: float
    mean: Block
    squares: Block

    @staticmethod
    def none(space: Space) -> "Moments":
        return Moments(0.0, space.zeros(), space.zeros())

    def added(self, columns: Block, weights: Array) -> "Moments":
        total = float(self.weight + weights.sum())
        change = (columns - self.mean) @ (weights[:, None] / total)
        mean = self.mean + change
        gain = self.weight * change.array**2 + (columns - mean).array ** 2 @ weights[:, None]
        return Moments(total, mean, self.squares + mean.like(gain))


class Empirical(Distribution):
    """A distribution that is known through weighted draws.

    Its mean and variance are those of all draws, and its quantiles those of the draws that were kept.

    Attributes:
        draws: The draws that were kept.
        weights: Their weights, which sum to 1.
    """

    def __init__(self, moments: Moments, kept: Block, weights: Array) -> None:
        self.space, self.moments = kept.space, moments
        self.mean = self.space.wrap(self.local_mean(), "mean")
        self.weights = weights / weights.sum()
        self.draws = Draws(kept, weights=self.weights)

    def local_mean(self) -> Array:
        return self.moments.mean.array[:, 0]

    def local_variance(self) -> Array:
        return self.moments.squares.array[:, 0] / self.moments.weight

    def local_quantile(self, probability: float) -> Array:
        return quantile_of(self.draws, self.weights, probability)

    @property
    def has_quantiles(self) -> bool:
        return len(self.draws) > 0

    def resample(self, count: int, *, seed: int) -> Draws:
        """Choose draws of equal weight from those that were kept, by systematic resampling. Some may come twice.

        Args:
            count: The number of draws.
            seed: The seed of the choice, and of the order.

        Returns:
            The draws, in physical units.

        Raises:
            InputError: If no draws were kept.
        """
        if not len(self.draws):
            raise InputError("no draws were kept, so there are none to choose from")
        generator = Key(seed).generator()
        chosen = resampled(self.weights, whole_number("count", count), generator.random())
        return Draws(self.draws.block[generator.permutation(chosen)])

    def example_draws(self, count: int) -> Block | None:
        if not (kept := len(self.draws)):
            return None
        return self.draws.block[resampled(self.weights, min(kept, count), 0.5)]


def resampled(weights: Array, count: int, uniform: float) -> np.ndarray:
    """Return the ascending indices that systematic resampling (Kitagawa 1996) chooses, for a number from 0 below 1."""
    sums = np.cumsum(weights)
    return np.searchsorted(sums / sums[-1], (np.arange(1, count + 1) - uniform) / count)


def quantile_of(draws: Draws, weights: Array, probability: float) -> Array:
    """Return this rank's rows of the weighted pointwise quantile of the draws."""
    if not len(draws):
        raise InputError("a quantile needs draws, and none were kept")
    if not draws.block.array.size:
        return np.empty(0)
    return np.quantile(draws.block.array.T, probability, axis=0, weights=weights, method="inverted_cdf")
