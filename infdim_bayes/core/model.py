"""What inference asks of a model: a map from parameter to data, and its derivatives at a point."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Self

from ..errors import Array
from ..linalg.blocks import Block, Space
from ..linalg.solver import Counts

type DataOperator = Callable[[Array], Array]
"""A symmetric matrix on the data, applied to an array of shape (data, columns)."""


class Model(ABC):
    """A map f from a parameter in `space` to `size` predicted data, which every rank gets whole."""

    space: Space
    size: int
    counts: Counts

    @abstractmethod
    def at(self, parameter: Block, near: "Linearization | None" = None) -> "Linearization":
        """Evaluate at one primal vector, or raise `SolveError`.

        `near` is an evaluation at a nearby point, closed or not, from which a nonlinear solve may start.
        """

    def __call__(self, parameter: Any) -> Array:
        """The predicted data, in row order."""
        with self.at(self.space.unwrap(parameter, "the parameter")) as here:
            return here.value


class Linearization(ABC):
    """A model at one point. It owns its state and factorisation, until all ranks close it."""

    value: Array

    @abstractmethod
    def jacobian(self, directions: Block) -> Array:
        """J applied to primal vectors, with shape (data, columns)."""

    @abstractmethod
    def transpose(self, weights: Array) -> Block:
        """The dual vectors J' applied to an array of shape (data, columns)."""

    @abstractmethod
    def pull_back(self, weights: Array) -> "Pullback":
        """The derivatives of the scalar `weights` . f."""

    def close(self) -> None:  # noqa: B027
        """Hand back what the next evaluation can reuse. Only `value` stays valid."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self.close()


class Pullback(ABC):
    """The derivatives of y . f for fixed weights y. It owns the adjoint state."""

    gradient: Block

    @abstractmethod
    def hessian(self, directions: Block, outer: DataOperator) -> Block:
        """The Hessian of y . f plus J' `outer` J, applied to primal vectors.

        With y the gradient of a function of the data and `outer` its Hessian, this is the chain rule.
        """
