"""Whether the whole Hessian can be formed at a point, what that costs, and forming it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from infdim_bayes.core.models.jacobian_rows import JacobianRows
from infdim_bayes.core.posterior import Curvature, Evaluation, Posterior
from infdim_bayes.errors import SolveError
from infdim_bayes.inference.optimize.whole_hessian.factors import (
    low_rank_factor,
    spectrum_of_factor,
    working_groups,
)
from infdim_bayes.inference.optimize.whole_hessian.noise_weights import NoiseWeights
from infdim_bayes.inference.optimize.whole_hessian.sums import (
    ROWS_AT_ONCE,
    add_squares,
    complete_sum,
    congruence,
    whole_columns,
    whole_rows,
)
from infdim_bayes.linalg.blocks import Block, slices
from infdim_bayes.linalg.eigen import Spectrum
from infdim_bayes.linalg.random import Stream
from infdim_bayes.linalg.solvers.tolerance import TIGHTEST, solve_tolerance
from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.collectives import all_ranks, collective_errors
from infdim_bayes.runtime.memory.limits import memory_of
from infdim_bayes.runtime.progress import Progress

FLOPS = 1e11
"""The operations in a second of `RowCosts`, in single precision. In double precision they are half as many."""
WAITING_RANKS = 2
"""A serial step counts as if so many ranks waited for it. A problem then takes the same route on any number."""
MEMORY_SHARE = 0.75
"""The share of a rank's memory that the dense matrices and the model's rows may take together."""
MATRICES = 4
"""The most matrices of the Hessian's size that a rank holds at once, which is while the eigenvectors are made."""
MAX_OTHER_DATA = 4096
"""The most data whose rows are not offered, as those of a second model in a stack. Each takes an adjoint solve."""
SINGLE_ERROR, DOUBLE_ERROR = 1e-11, 1e-15
"""The relative error that products in each precision leave in a variance, over the whitened Hessian's trace."""
SEARCH_ERROR = 3.0
"""The Frobenius norm of what a preconditioner leaves out. That is spread over hundreds of eigenvalues."""
MAX_STRIDE, ROWS_FOR_AN_UNKNOWN = 8, 3
"""A preconditioner takes at least one series in so many, and so many rows for each unknown."""


@dataclass(frozen=True)
class WholeHessian:
    """The way to one kind of Gauss-Newton Hessian at an open evaluation, from the rows that its model offers.

    Attributes:
        others: The data whose rows are not offered.
        memory: The bytes that a rank may take.
    """

    here: Evaluation
    kind: Curvature
    offers: Sequence[JacobianRows]
    weights: NoiseWeights
    others: np.ndarray
    memory: float

    @staticmethod
    def at(here: Evaluation, kind: Curvature) -> "WholeHessian | None":
        """Return the way, or None if there are no rows, if they do not fit, or if the noise couples their series."""
        if kind == "full" or not (offers := here.linearization.jacobian_rows()):
            return None
        forward = here.posterior.forward
        is_other = np.ones(forward.size, bool)
        for offer in offers:
            is_other[offer.data.start : offer.data.stop] = False
        memory, size = memory_of_a_rank(here.posterior), here.whitened.space.size
        needed = max(
            8 * MATRICES * size**2, _bytes_of_sums(size, offers) + max(each.costs.memory for each in offers)
        )
        if needed > memory or is_other.sum() > MAX_OTHER_DATA:
            return None
        weights = NoiseWeights.of(here.gauss_newton_form(kind), forward.size, offers)
        return (
            WholeHessian(here, kind, offers, weights, np.flatnonzero(is_other), memory) if weights else None
        )

    @property
    def _fixed_time(self) -> float:
        """The time that no stride shortens. All ranks wait for Cholesky's factorisation."""
        size = self.here.whitened.space.size
        return sum(each.costs.setup for each in self.offers) + WAITING_RANKS * size**3 / FLOPS

    @property
    def _time_of_rows(self) -> float:
        return sum(each.costs.rows + each.costs.terms * each.space.size**2 / FLOPS for each in self.offers)

    def _products(self, seconds: float) -> float:
        """Return so much time in Gauss-Newton products, with that of the other data's rows."""
        others = len(self.others) / self.here.posterior.forward.costs.gauss_newton_product
        return seconds / sum(each.costs.product for each in self.offers) + others

    @property
    def stride(self) -> int:
        """That of a preconditioner, at which the rows take about as long as the rest."""
        rows = min(each.costs.terms / each.space.size for each in self.offers) / ROWS_FOR_AN_UNKNOWN
        return int(np.clip(min(rows, round(self._time_of_rows / self._fixed_time)), 1, MAX_STRIDE))

    @property
    def preconditioner_cost(self) -> float:
        """The Gauss-Newton products that take as long as `preconditioner_factor`."""
        return self._products(self._fixed_time + self._time_of_rows / self.stride)

    @property
    def spectrum_cost(self) -> float:
        """The Gauss-Newton products that take as long as `spectrum`, if half of the eigenvalues count."""
        size = self.here.whitened.space.size
        return self._products(self._fixed_time + self._time_of_rows + 3 * WAITING_RANKS * size**3 / FLOPS)

    @cached_property
    def _trace(self) -> float:
        """An estimate of the whitened Hessian's trace, from one tangent solve."""
        here = self.here
        changes = here.linearization.jacobian(
            here.posterior.prior.fluctuations(Stream.SPECTRUM.key(), range(1))
        )
        return here.posterior.weight * float(
            np.sum(here.gauss_newton_form(self.kind).root_transpose(changes) ** 2)
        )

    def resolves(self, tolerance: float) -> bool:
        """Return whether a dense matrix in double precision holds the small eigenvalues beside the large ones."""
        return DOUBLE_ERROR * self._trace <= tolerance

    def preconditioner_factor(self) -> Block:
        """Return primal whitened vectors F for which F F* is roughly the Hessian, from some of the rows."""
        return self._factor(self.stride, 1.0, SEARCH_ERROR, lambda *_: None)[0]

    def spectrum(self, tolerance: float, max_rank: int | None, report: Progress) -> Spectrum:
        """Return the Hessian's spectrum, from all rows."""

        def show(done: int, total: int) -> None:
            report.count(min(done, total), total, "rows of the Jacobian")

        factor, remainder = self._factor(1, tolerance, tolerance / 2, show)
        report.update(1.0, f"the eigenproblem of order {factor.width}")
        mass = self.here.posterior.prior.mass
        return spectrum_of_factor(
            factor, remainder, mass, tolerance, max_rank, working_groups(self.here.posterior)
        )

    def _factor(
        self, stride: int, tolerance: float, error: float, show: Callable[[int, int], None]
    ) -> tuple[Block, float]:
        """Return what `low_rank_factor` gives for the Hessian, whose sums are accurate enough for the `tolerance`."""
        posterior, in_double = self.here.posterior, SINGLE_ERROR * self._trace > tolerance
        with solve_tolerance(TIGHTEST):
            matrix = self._whitened_sum(self.offers[0], stride, in_double, show)
            for offer in self.offers[1:]:
                matrix += self._whitened_sum(offer, stride, in_double, show)
            self._add_other_data(matrix)
        matrix *= posterior.weight
        world = working_groups(self.here.posterior).world_of(posterior.forward.comm)
        if not all_ranks(world, np.isfinite(matrix.diagonal()).all()):
            raise SolveError("the rows of the model's Jacobian are not finite")
        return low_rank_factor(matrix, posterior.prior, error, world)

    def _whitened_sum(
        self, offer: JacobianRows, stride: int, in_double: bool, show: Callable[[int, int], None]
    ) -> Array:
        """Return K' J' W J K for the rows of one offer."""
        prior, comm, groups = (
            self.here.posterior.prior,
            self.here.posterior.forward.comm,
            working_groups(self.here.posterior),
        )
        total, world, done = np.zeros((offer.space.size,) * 2, order="F"), groups.world_of(comm), 0

        def report(rows: int) -> None:
            nonlocal done
            done += rows * world.size
            show(done, offer.costs.terms)

        with collective_errors(groups.across):
            blocks = offer.blocks(groups, stride, self.memory - _bytes_of_sums(prior.space.size, self.offers))
            rows = map(self.weights.whiten, whole_rows(blocks, offer.space, comm))
            add_squares(total, rows, in_double=in_double, report=report)
        complete_sum(total, world)
        total *= stride
        return congruence(
            total, lambda duals: prior.root_transpose(offer.pull(duals)), offer.space, prior.space, groups
        )

    def _add_other_data(self, matrix: Array) -> None:
        """Add the part of the Hessian that is due to the `others`, from an adjoint solve for each."""
        here, others = self.here, self.others
        rows, weights = np.empty((len(matrix), len(others)), order="F"), np.empty((len(others),) * 2)
        for part in slices(len(others)):
            units = 1.0 * (np.arange(here.posterior.forward.size)[:, None] == others[part])
            rows[:, part] = whole_columns(
                here.posterior.prior.root_transpose(here.linearization.transpose(units))
            )
            weights[:, part] = here.gauss_newton_form(self.kind)(units)[others]
        weighted = weights @ rows.T
        for part in slices(len(matrix) if len(others) else 0, ROWS_AT_ONCE):
            matrix[:, part] += rows @ weighted[:, part]


def memory_of_a_rank(posterior: Posterior) -> float:
    """Return the bytes that a rank may take for the Hessian. Collective."""
    world = working_groups(posterior).world_of(posterior.forward.comm)
    return MEMORY_SHARE * memory_of(world) / world.size


def _bytes_of_sums(size: int, offers: Sequence[JacobianRows]) -> float:
    """Return the memory that the library holds while rows arrive: the sums, and copies of the rows that wait."""
    return 8 * size * (size * min(len(offers), 2) + 3 * ROWS_AT_ONCE)
