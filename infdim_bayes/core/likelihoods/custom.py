"""A likelihood from the user's own function of the predicted data."""

from collections.abc import Callable
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import logsumexp

from infdim_bayes.core.likelihoods.base import FactoredPSD, Likelihood, Misfit
from infdim_bayes.errors import InputError, SolveError
from infdim_bayes.runtime.checks import Array, finite_array, without_limits

type Function = Callable[[Array], ArrayLike]

STEP = 3e-3
"""The step of differences, in units of `scale`. They are of fourth order, so good to about 1e-10."""


class CustomLikelihood(Likelihood):
    """A likelihood from a function: Phi = `misfit`(prediction), the negative log likelihood less `log_constant`.

    Args:
        misfit: Gives a number; or, if the data are independent, the array of their terms, which is faster.
        scale: The rough size of the noise, for all data or for each. Derivatives that are not given come
            from differences, whose steps this sets.
        gradient: Gives the derivative in each datum.
        hessian: Gives the second derivatives, as a matrix or as its diagonal.
        fisher: Gives the positive semidefinite form for Gauss-Newton, as a matrix or as its diagonal.
            By default it is the Hessian with the signs of its negative eigenvalues changed.
        log_constant: The logarithm of the density's normalising factor, for `log_evidence`.

    Raises:
        InputError: If there is no `scale`, and a derivative is missing.
    """

    def __init__(
        self,
        misfit: Function,
        *,
        scale: ArrayLike | None = None,
        gradient: Function | None = None,
        hessian: Function | None = None,
        fisher: Function | None = None,
        log_constant: float = 0.0,
    ) -> None:
        optional = {"gradient": gradient, "hessian": hessian, "fisher": fisher}
        self.functions = {"misfit": misfit} | {
            name: given for name, given in optional.items() if given is not None
        }
        for name, function in self.functions.items():
            if not callable(function):
                raise InputError(f"{name} must be a function of the predicted data, not {function!r}")
        if scale is None and not (gradient and hessian):
            raise InputError(
                "CustomLikelihood needs scale, the rough size of the noise, or gradient and hessian"
            )
        self.scale = finite_array("scale", 1.0 if scale is None else scale)
        if (self.scale <= 0).any():
            raise InputError("scale must be positive")
        self.may_have_kinks = fisher is None
        self.log_constant = float(finite_array("log_constant", log_constant))

    def __repr__(self) -> str:
        names = (f"{key}={getattr(each, '__name__', '...')}" for key, each in self.functions.items())
        return f"{type(self).__name__}({', '.join(names)})"

    def residuals(self, prediction: Array) -> Array:
        """Return the whitened residuals of the Gaussian that has the same gradient and Gauss-Newton form."""
        point = _Point(self, prediction)
        return -point.power(-0.5, point.gradient[:, None])[:, 0]

    def misfit(self, prediction: Array) -> float:
        return float(_Point(self, prediction).terms.sum())

    def tempered_log_density(self, prediction: Array, weight: float) -> float | None:
        """Return the log density with each term normalised over its prediction, or None with `fisher`.

        That is exact for additive noise.
        """
        if "fisher" in self.functions:
            return None
        terms = _Point(self, prediction).terms
        if not terms.ndim:
            raise InputError(
                "to choose a weight, a custom misfit must give the array of its terms, or have fisher="
            )
        offsets, centre = 1e-6 * np.sinh(np.linspace(-32, 32, 641))[:, None] * self.scale, prediction
        for _ in range(3):  # the grid is finest at its centre, which moves to each term's minimum
            with np.errstate(all="ignore"):
                logs = -weight * np.array(
                    [self.functions["misfit"](centre + offset) for offset in offsets], float
                )
            logs[np.isnan(logs)] = -np.inf
            centre = centre + np.broadcast_to(offsets, logs.shape)[logs.argmax(axis=0), np.arange(len(terms))]
        logs += np.log(np.gradient(offsets, axis=0))
        normalisers = logsumexp(logs, axis=0)
        is_proper = (np.maximum(logs[0], logs[-1]) < normalisers - 7).all()
        return float(-weight * terms.sum() - normalisers.sum()) if is_proper else -np.inf

    def at(self, prediction: Array) -> Misfit:
        point = _Point(self, prediction)

        def root(block: Array) -> Array:
            return point.power(0.5, block)

        def hessian(block: Array) -> Array:
            return point.hessian[:, None] * block if point.hessian.ndim == 1 else point.hessian @ block

        return Misfit(float(point.terms.sum()), point.gradient, hessian, FactoredPSD(root, root))


class _Point:
    """The functions at one prediction. Second derivatives are computed when they are first used."""

    def __init__(self, likelihood: CustomLikelihood, prediction: Array) -> None:
        self._functions, self._prediction = likelihood.functions, prediction
        if likelihood.scale.shape not in ((), prediction.shape):
            raise InputError(
                f"scale has shape {likelihood.scale.shape}, but there are {len(prediction)} data"
            )
        self._steps = (prediction + STEP * likelihood.scale) - prediction
        self.terms = self._call("misfit")

    def _call(self, name: str, shift: Array | float = 0.0) -> Array:
        size = len(self._prediction)
        shapes: Any = {"misfit": [(), (size,)], "gradient": [(size,)]}.get(name, [(size,), (size, size)])
        with np.errstate(all="ignore"):
            result = np.asarray(self._functions[name](self._prediction + shift), dtype=np.float64)
        if result.shape not in shapes:
            raise InputError(f"{name} gave the shape {result.shape}, not one of {shapes}")
        if not np.isfinite(without_limits(f"the custom likelihood's {name}", result)).all():
            raise SolveError(
                f"the custom likelihood's {name} is not finite at or beside the model's prediction"
            )
        return result

    def _rise(self, rows: Any, count: int) -> Array:
        """Return the change of the misfit when these data move by `count` steps."""
        shift = np.zeros(len(self._steps))
        shift[rows] = count * self._steps[rows]
        return self._call("misfit", shift) - self.terms

    @cached_property
    def _rises(self) -> dict[int, Array]:
        """The changes of the misfit when each datum alone moves, for each count of steps."""
        moves = slice(None) if self.terms.ndim else None
        return {
            count: self._rise(moves, count)
            if moves
            else np.array([self._rise(i, count) for i in range(len(self._steps))])
            for count in (-2, -1, 1, 2)
        }

    @cached_property
    def gradient(self) -> Array:
        if "gradient" in self._functions:
            return self._call("gradient")
        rises = self._rises
        return (8 * (rises[1] - rises[-1]) - (rises[2] - rises[-2])) / (12 * self._steps)

    @cached_property
    def hessian(self) -> Array:
        if "hessian" in self._functions:
            return self._call("hessian")
        rises, steps = self._rises, self._steps
        bends = rises[1] + rises[-1]
        diagonal = (16 * bends - (rises[2] + rises[-2])) / (12 * steps**2)

        def coupling(rows: Any) -> float:
            return float(self._rise(rows, 1) + self._rise(rows, -1) - bends[rows].sum())

        halves = np.random.default_rng(0).random((4, len(steps))) < 0.5
        groups = [slice(None), *halves]
        if self.terms.ndim or all(abs(coupling(rows)) <= 1e-7 * np.abs(bends).sum() for rows in groups):
            return diagonal
        matrix = np.diag(diagonal)
        for i, j in combinations(range(len(steps)), 2):
            matrix[i, j] = matrix[j, i] = coupling([i, j]) / (2 * steps[i] * steps[j])
        return matrix

    @cached_property
    def _fisher(self) -> tuple[Array, Array | None]:
        """The eigenvalues of the Gauss-Newton form, and its eigenvectors unless it is diagonal."""
        is_given = "fisher" in self._functions
        form = self._call("fisher") if is_given else self.hessian
        values, vectors = (form, None) if form.ndim == 1 else np.linalg.eigh(form)
        if is_given and values.min() < -1e-10 * values.max():
            raise InputError("fisher must be positive semidefinite")
        return np.abs(values), vectors

    def power(self, exponent: float, block: Array) -> Array:
        """Apply a power of the Gauss-Newton form, on its range, to a block."""
        values, vectors = self._fisher
        scale = np.power(values, exponent, out=np.zeros(len(values)), where=values > 0)[:, None]
        return scale * block if vectors is None else vectors @ (scale * (vectors.T @ block))
