"""Priors on arrays, which need no mesh."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike

from infdim_bayes.core.distributions.composite_priors import (
    TransformedPrior,
)
from infdim_bayes.core.distributions.prior import Prior
from infdim_bayes.core.distributions.spreads import SymmetricRoot, standard_deviations
from infdim_bayes.core.distributions.transforms import (
    Piecewise,
    Quantiles,
)
from infdim_bayes.errors import InputError
from infdim_bayes.linalg.blocks import Block
from infdim_bayes.linalg.covariance import CovarianceRoot, MatrixLike, Spread
from infdim_bayes.linalg.spaces import ArraySpace
from infdim_bayes.runtime.checks import Array, finite_array


class Gaussian(Prior):
    """A Gaussian prior on a number or a NumPy array. Give one of `covariance`, `std` and `precision`.

    A large sparse matrix stays sparse, and must be positive definite.

    Args:
        mean: A number or an array, whose shape the parameter has.
        covariance: A symmetric positive semidefinite matrix, dense or SciPy sparse; or variances, one for all or one
            for each entry.
        std: The standard deviations of independent entries: one for all, or one for each.
        precision: The inverse of the covariance, in any of its forms.

    Raises:
        InputError: If not just one of the three is given, or if it has another size, or is not symmetric and positive.
    """

    def __init__(
        self,
        mean: ArrayLike,
        covariance: MatrixLike | None = None,
        *,
        std: ArrayLike | None = None,
        precision: MatrixLike | None = None,
    ) -> None:
        center = finite_array("mean", mean)
        if not center.size:
            raise InputError("mean is empty")
        self._spread = spread = Spread.of(
            "Gaussian", center.shape, {"covariance": covariance, "std": std, "precision": precision}
        )
        shown = f"sparse, {spread.given.nnz} entries" if scipy.sparse.issparse(spread.given) else spread.given
        self.arguments = {"mean": center, spread.name: shown}
        self._root = (
            SymmetricRoot(spread) if isinstance(spread.matrix, np.ndarray) else CovarianceRoot(spread)
        )
        super().__init__(ArraySpace(center.shape).unwrap(center, "mean"))

    def root(self, loads: Block) -> Block:
        return Block(self.space, self._root.multiply(loads.expect(self.space, dual=True)))

    def root_transpose(self, gradients: Block) -> Block:
        return Block(self.space, self._root.multiply(gradients.expect(self.space, dual=True), True))

    def whiten(self, shifts: Block) -> Block:
        return shifts.like(self._root.solve(shifts.array))

    @property
    def support_dimension(self) -> int:
        return self._root.rank if isinstance(self._root, SymmetricRoot) else self.space.size

    def compute_variances(self) -> Array:
        return standard_deviations(self._spread) ** 2


class ScipyDistribution(Protocol):
    """A continuous distribution of `scipy.stats`, in the frozen style or in the newer one."""

    def logpdf(self, x: ArrayLike, /) -> Array: ...


class Independent(TransformedPrior):
    """Independent numbers with continuous distributions from `scipy.stats`.

    Args:
        distributions: One frozen distribution, whose parameters may be arrays, or a list of them.

    Raises:
        InputError: If a distribution is discrete, or its parameters are not valid.
    """

    def __init__(self, distributions: ScipyDistribution | Sequence[ScipyDistribution]) -> None:
        is_list = isinstance(distributions, Sequence)
        listed = distributions if isinstance(distributions, Sequence) else [distributions]
        transforms = list(map(Quantiles, listed))
        ends = np.cumsum([0, *(np.prod(transform.shape, dtype=int) for transform in transforms)]).tolist()
        pieces = list(zip(map(slice, ends, ends[1:]), transforms, strict=True))
        names = [getattr(getattr(each, "dist", None), "name", type(each).__name__) for each in listed]
        self.arguments = {"distributions": names if is_list else names[0]}
        super().__init__(
            Gaussian(np.zeros(ends[-1] if is_list else transforms[0].shape), 1.0), Piecewise(pieces)
        )
