"""What inference asks of a model: a map from parameter to data, and its derivatives at a point.

A `Model` is what users hold. Bound to a prior, it gives a `Forward` map. That map at one parameter is a
`Linearization`, which applies the Jacobian J and its transpose. Given weights on the data, that gives a `Pullback`,
which applies the Hessian. Algorithms never see a state, a time step, a source or a complex number.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from mpi4py import MPI

from infdim_bayes.core.distributions.base import ParameterLike
from infdim_bayes.core.distributions.prior import Prior
from infdim_bayes.core.models.jacobian_rows import JacobianRows
from infdim_bayes.core.sensors import Sensors
from infdim_bayes.errors import SolveError
from infdim_bayes.linalg.blocks import Block, Space
from infdim_bayes.linalg.counts import Counts
from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.groups import SINGLE_GROUP, Groups

type DataOperator = Callable[[Array], Array]
"""A matrix on the data, applied to an array of shape (data, columns)."""
type Solved = Linearization | SolveError
"""A model at one of several parameters, or its failure there."""


class TimedOut(SolveError):
    """A call of a black box that was given up, and so cost far more than most failures."""


def attempt[T, R](step: Callable[[T], R], given: T | SolveError) -> R | SolveError:
    """Return the step's result, or the failure of this step or of the one that should have `given` its input."""
    if isinstance(given, SolveError):
        return given
    try:
        return step(given)
    except SolveError as error:
        return error.with_traceback(None)  # whose frames would keep the solver's arrays alive


@dataclass(frozen=True)
class Costs:
    """What a model's derivatives cost, by which algorithms choose their route. No result depends on it.

    Attributes:
        gauss_newton_product: The cost of J' J times a vector, where one row of J costs 1.
        block_speedup: How much cheaper a row of J is when all rows are made together.
        has_cheap_hessian: False where products with the full Hessian cost far more than those with J' J.
        prefers_lbfgs: True where a product with J' J costs as much as a gradient at a new point.
        solve_speedup: How much cheaper a linear solve is in a wide block than alone, beyond `block_speedup`.
    """

    gauss_newton_product: int = 2
    block_speedup: int = 1
    has_cheap_hessian: bool = True
    prefers_lbfgs: bool = False
    solve_speedup: int = 1

    def __add__(self, other: "Costs") -> "Costs":
        """Return the costs of two models that are solved side by side."""
        return Costs(
            self.gauss_newton_product + other.gauss_newton_product,
            max(self.block_speedup, other.block_speedup),
            self.has_cheap_hessian and other.has_cheap_hessian,
            self.prefers_lbfgs or other.prefers_lbfgs,
            max(self.solve_speedup, other.solve_speedup),
        )


class Model(ABC):
    """A map from the parameter to predicted data, as users give it to `Posterior`.

    A model that knows its parameter space is easier to write as a `ModelWithSpace`.

    Attributes:
        counts: The work that the model has done.
        earlier_default: The argument that gives the map which earlier releases built by default, if this one's differs.
        is_complex: True if the data are complex. `predict` gives their real and imaginary parts by turns.
        data_shape: That of the array which a call gives. By default it is flat.
        stacks_as_real: True if a call of a `Stack` that holds this model gives real numbers, even for complex data.
    """

    counts: Counts
    earlier_default: str | None = None
    is_complex = False
    data_shape: tuple[int, ...] = (-1,)
    stacks_as_real = False

    @property
    def known_parts(self) -> frozenset[str]:
        """The names of the parts that the model reads where a parameter has them. Empty if it does not say."""
        return frozenset()

    def own_spaces(self) -> list[Space]:
        """Return the spaces of the parameter that the model knows without a prior.

        Returns:
            One for each model in this one that states its space.
        """
        return []

    def refuse_mistaken_parts(self, unused: Collection[str]) -> None:  # noqa: B027
        """Raise `InputError` if one of these parts, which no model reads, seems to be meant for this model.

        Args:
            unused: The names of the parts.
        """

    @abstractmethod
    def __call__(self, parameter: Any) -> np.ndarray:
        """Return the predicted data on every rank, in the shape that the model documents.

        Raises:
            SolveError: If the model cannot be solved for this parameter.
        """

    def predict(self, parameter: ParameterLike) -> Array:
        """Return the predicted data as a likelihood takes them: flat, and with a complex number as two real ones."""
        data = np.ascontiguousarray(self(parameter)).ravel()
        return data.astype(complex).view(float) if np.iscomplexobj(data) else data

    @abstractmethod
    def bind(self, prior: Prior) -> "Forward":
        """Return the model as a function of the prior's Gaussian coordinate, as `compose` makes it.

        Raises:
            InputError: If the prior is not on the model's parameter.
        """


class Forward(ABC):
    """A map f from the vectors of a space to predicted data, which every rank gets whole.

    Attributes:
        space: That of the parameter.
        size: The number of data.
        comm: The ranks that evaluate the map together.
        groups: The groups of ranks, of which `comm` is one.
        parts: The names of the parameter's parts on which the map depends.
        sensors: One group of sensors, or several in the order of the data. Reports name the rows by them.
        costs: What the derivatives cost.
        has_hessian: True if the Hessian of `Linearization.pull_back` is exact: because that is overridden, or because
            the map is linear. Otherwise the second derivatives come from differences of the adjoint.
        may_jump: True if f may be discontinuous. `laplace` then compares its derivatives with its values.
        is_rounded: True if f is solved in single precision, at least outside `full_precision`.
        is_complex: True if the data are the real and imaginary parts of complex ones, by turns. `size` counts both.
        workers: How many parameters `at_each` solves at once.
    """

    space: Space
    size: int
    comm: MPI.Comm
    groups: Groups = SINGLE_GROUP
    parts: frozenset[str] = frozenset()
    sensors: Sensors | Sequence[Sensors] = ()
    costs: Costs = Costs()
    has_hessian = False
    may_jump = False
    is_rounded = False
    is_complex = False
    workers = 1

    @property
    def world(self) -> MPI.Comm:
        """The ranks of all groups."""
        return self.groups.world_of(self.comm)

    @abstractmethod
    def at(self, parameter: Block, near: "Linearization | None" = None) -> "Linearization":
        """Solve the model for one parameter. All ranks call this together.

        Args:
            parameter: One primal vector.
            near: This map at a nearby point, closed or not, from which a nonlinear solve may start.

        Returns:
            The data and the derivatives there. They must stay valid when the map is solved at other points.

        Raises:
            SolveError: On every rank, if the solve fails. Searches then shorten their step, and samplers reject it.
        """

    def at_each(self, parameters: Block, *, derivatives: bool = False) -> Iterator[Solved]:
        """Solve the model for several parameters: by default in turn, each when it is asked for.

        Args:
            parameters: Primal vectors.
            derivatives: True says that derivatives will be asked for at each.

        Returns:
            For each column what `at` gives, which the caller closes; or the `SolveError` that it would raise.
        """
        return (attempt(self.at, parameters[column]) for column in range(parameters.width))

    def portion(self, groups: Groups) -> "Forward | None":
        """Return the map that gives this group's data and zero for the rest, or None if the data cannot be divided."""
        return None

    def divided_within(self, divide: Callable[["Forward"], "Forward"]) -> "Forward | None":
        """Return this map around `divide`(its inner one), if that does all the work that groups can share."""
        return None


class WrappedForward(Forward):
    """A map that gives the data of an `inner` one, and so has its sensors and its costs."""

    def __init__(self, inner: Forward) -> None:
        self.inner, self.space, self.comm, self.groups = inner, inner.space, inner.comm, inner.groups
        self.size, self.parts, self.sensors = inner.size, inner.parts, inner.sensors
        self.costs, self.has_hessian, self.may_jump = inner.costs, inner.has_hessian, inner.may_jump
        self.is_complex, self.workers, self.is_rounded = inner.is_complex, inner.workers, inner.is_rounded

    def with_portion_of_inner(self, groups: Groups) -> Self | None:
        """Return the same wrapper around the inner map's `portion`, if that has one."""
        if (inner := self.inner.portion(groups)) is None:
            return None
        mine = copy.copy(self)
        mine.inner = inner
        return mine


class Linearization(ABC):
    """A model at one parameter. It owns its states and factorisations, until all ranks close it.

    Attributes:
        value: The predicted data, as a flat array of real numbers that is the same on every rank.
    """

    value: Array

    @abstractmethod
    def jacobian(self, directions: Block) -> Array:
        """Apply J to primal vectors (the tangent model), and return an array of shape (data, columns) on every rank.

        Args:
            directions: Changes of the parameter.

        Returns:
            The changes of the data.
        """

    @abstractmethod
    def transpose(self, weights: Array) -> Block:
        """Apply J' to an array of shape (data, columns) (the adjoint model), and return dual vectors.

        Args:
            weights: The same numbers on every rank.

        Returns:
            For each column y, the gradient of y . f.
        """

    def pull_back(self, weights: Array) -> "Pullback":
        """Return the derivatives of the scalar `weights` . f.

        By default the second derivative of f is left out. A nonlinear map that overrides this sets `has_hessian`.
        """
        return _LinearPullback(self, weights)

    def prepare_jacobian(self) -> None:  # noqa: B027
        """Take note that every row of J is about to be asked for."""

    def jacobian_rows(self) -> Sequence[JacobianRows]:
        """Offer the rows of J, if together they cost far less than an adjoint solve each. This computes nothing.

        Returns:
            The same offers on every rank, for data that do not overlap. By default there are none.
        """
        return ()

    def close(self) -> None:  # noqa: B027
        """Release what the derivatives need. Only `value` stays valid, and a second call does nothing."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Pullback(ABC):
    """The derivatives of y . f for fixed weights y. It owns the adjoint state.

    Attributes:
        gradient: J' y, as one dual vector.
    """

    gradient: Block

    @abstractmethod
    def hessian(self, directions: Block, outer: DataOperator) -> Block:
        """Apply the Hessian of y . f plus J' `outer` J to primal vectors, and return dual vectors.

        With y the gradient of a function of the data and `outer` its Hessian, this is the chain rule.

        Args:
            directions: Changes of the parameter.
            outer: A matrix on the data. It must be called exactly once, on all columns.

        Returns:
            One dual vector for each direction.
        """


class _LinearPullback(Pullback):
    def __init__(self, point: Linearization, weights: Array) -> None:
        self._point, self.gradient = point, point.transpose(weights[:, None])

    def hessian(self, directions: Block, outer: DataOperator) -> Block:
        return self._point.transpose(outer(self._point.jacobian(directions)))
