"""Users' matrices and complex data, as the real arrays and real operators that inference sees."""

import subprocess
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike
from scipy.sparse.linalg import LinearOperator

from infdim_bayes.core.models.base import TimedOut
from infdim_bayes.errors import InputError, SolveError
from infdim_bayes.runtime.checks import Array, complex_array, real_array

type Matrix = ArrayLike | scipy.sparse.sparray | scipy.sparse.spmatrix | LinearOperator


def interleaved(numbers: np.ndarray) -> Array:
    """Return twice the rows, which are the real and the imaginary parts by turns."""
    return np.stack([numbers.real, numbers.imag], axis=1).reshape(2 * len(numbers), *numbers.shape[1:])


def paired(parts: Array) -> np.ndarray:
    """Undo `interleaved`."""
    numbers = parts[::2].astype(complex)
    numbers.imag = parts[1::2]
    return numbers


def result_of(name: str, function: Callable[[Any], Any], argument: Any) -> np.ndarray:
    """Return what a user's function gives as a flat array: real or complex, and finite or not."""
    try:
        with np.errstate(all="ignore"):
            result = function(argument)
    except (ArithmeticError, np.linalg.LinAlgError) as error:
        raise SolveError(f"{name} failed with {type(error).__name__}: {error}") from error
    except (subprocess.CalledProcessError, subprocess.TimeoutExpired) as error:
        printed = error.stderr or error.stdout or ""
        log = printed.decode(errors="replace") if isinstance(printed, bytes) else printed
        failure = TimedOut if isinstance(error, subprocess.TimeoutExpired) else SolveError
        raise failure(f"{name} failed: {error}\n{log[-2000:]}".rstrip()) from error
    if type(result) is np.ndarray and result.dtype in (np.float64, np.complex128):
        return result.flatten()
    if (kind := np.asarray(result).dtype.kind) not in "fiuc":
        raise InputError(f"{name} must return an array of real numbers or complex ones, not {result!r:.80}")
    decode = complex_array if kind == "c" else real_array  # a masked entry becomes NaN
    return decode(f"{name}'s result", result).ravel()


def as_rows(name: str, result: np.ndarray, size: int, *, is_complex: bool) -> Array:
    """Return a result as real numbers, if it has the `size` and the kind that its function gave at first."""
    if np.iscomplexobj(result) and not is_complex:
        raise InputError(f"{name} returned real numbers at one point and complex ones at another")
    if len(result) != (expected := size // 2 if is_complex else size):
        raise InputError(f"{name} returned {expected} data at one point and {len(result)} at another")
    return result.astype(complex).view(float) if is_complex else result


def as_operator(name: str, matrix: Any) -> Any:
    """Return a dense or sparse matrix, or a `LinearOperator`, whose `@` and `.T` take blocks."""
    if scipy.sparse.issparse(matrix):
        return matrix
    if not isinstance(matrix, LinearOperator):
        try:
            return np.array(matrix, dtype=complex if np.iscomplexobj(matrix) else float)
        except (TypeError, ValueError):
            raise InputError(f"{name} must be a matrix of numbers, not {matrix!r:.80}") from None

    def by_column(action: Callable[[Array], Array]) -> Callable[[Array], Array]:
        """Users' actions expect flat vectors."""

        def apply(block: Array) -> Array:
            try:
                return np.column_stack([action(column) for column in block.T])
            except NotImplementedError:
                raise InputError(
                    f"the LinearOperator for {name} needs rmatvec, the action of its transpose"
                ) from None

        return apply

    forward, backward = by_column(matrix.matvec), by_column(matrix.rmatvec)
    dtype = np.result_type(matrix.dtype, float)
    return LinearOperator(matrix.shape, matrix.matvec, matrix.rmatvec, forward, dtype, backward)


@dataclass(frozen=True)
class RealForm:
    """A matrix between real or complex vectors, as a real one: complex vectors are `interleaved`.

    Where the images are real, they are the real parts of the products.
    """

    matrix: Any
    takes_complex: bool = False
    gives_complex: bool = False
    is_transposed: bool = False

    @property
    def T(self) -> "RealForm":
        return RealForm(self.matrix, self.gives_complex, self.takes_complex, not self.is_transposed)

    def __matmul__(self, block: Array) -> Array:
        vectors = paired(block) if self.takes_complex else block
        images = (self.matrix.T @ vectors.conj()).conj() if self.is_transposed else self.matrix @ vectors
        return interleaved(images) if self.gives_complex else np.ascontiguousarray(images.real, float)


class Derivatives(ABC):
    """The Jacobian at a point in all unknowns, part after part, of a model that applies it to whole blocks."""

    has_hessian = False

    @abstractmethod
    def __matmul__(self, block: Array) -> Array:
        """Apply the Jacobian."""

    @property
    @abstractmethod
    def T(self) -> Any:
        """Its transpose, as something with `@`."""

    @abstractmethod
    def hessian(self, weights: Array, direction: Array) -> Array:
        """Apply the Hessian of `weights` . f to one vector, if the model `has_hessian`."""
