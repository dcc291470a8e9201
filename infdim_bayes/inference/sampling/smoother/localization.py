"""Adaptive localisation: finding, for each datum, the few unknowns on which it significantly depends.

Ridge regression on fewer runs than unknowns spreads a local sensitivity over all unknowns that happen to be correlated
with it in those runs. So such unknowns are first sought by forward selection (orthogonal matching pursuit), in the
metric of the ridge's own covariance. They get their sensitivity without a penalty. No distances are needed.
"""

from dataclasses import dataclass, field

import numpy as np
import scipy.sparse
from mpi4py import MPI
from scipy.special import stdtrit

from infdim_bayes.inference.sampling.smoother.ridge import Ridge
from infdim_bayes.linalg.blocks import Block, slices
from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.collectives import global_numbers

SIGNIFICANCE = 0.01
"""The chance that a datum gets any unknown by accident, with Bonferroni's correction."""
CANDIDATES, PASSES = 8, 8
"""Each pass over all unknowns offers each datum so many. The product bounds the unknowns of one datum."""


@dataclass
class _Selection:
    """One datum's chosen unknowns, with their whitened runs as rows, and what they leave of its own."""

    remainder: Array
    beyond: float
    freedom: int
    numbers: list[int] = field(default_factory=list)
    rows: list[Array] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._data, self._basis = self.remainder, np.empty((0, len(self.remainder)))
        self._rounding = 1e-16 * self.remainder @ self.remainder

    def least_gain(self, unknowns: int) -> float:
        """Return the fall of the sum of squares at which Student's test accepts one more unknown."""
        left = self.freedom - len(self.numbers) - 1
        if left < max(0.75 * self.freedom, 2):
            return np.inf
        ratio = stdtrit(left, SIGNIFICANCE / (2 * unknowns)) ** 2 / left
        return max((self.remainder @ self.remainder + self.beyond) * ratio / (1 + ratio), self._rounding)

    def add_from(self, numbers: np.ndarray, rows: Array, unknowns: int) -> bool:
        """Add the best of these candidates, whose rows have length 1, while they are significant. Say if any was."""
        count, fresh = len(self.numbers), rows - rows @ self._basis.T @ self._basis
        for _ in numbers:
            squares = np.sum(fresh**2, axis=1)
            gains = (fresh @ self.remainder) ** 2 / np.where(squares > 1e-6, squares, np.inf)
            if not gains[best := int(gains.argmax())] > self.least_gain(unknowns):
                break
            axis = fresh[best] / np.sqrt(squares[best])
            self.remainder = self.remainder - axis * (axis @ self.remainder)
            self._basis, fresh = np.vstack([self._basis, axis]), fresh - np.outer(fresh @ axis, axis)
            self.numbers.append(int(numbers[best]))
            self.rows.append(rows[best].copy())
        return len(self.numbers) > count

    def coefficients(self) -> Array:
        """Return the least-squares coefficients of the chosen rows."""
        return np.linalg.solve(
            self._basis @ np.reshape(self.rows, self._basis.shape).T, self._basis @ self._data
        )


def local_sensitivities(runs: Block, weights: Array, ridge: Ridge) -> scipy.sparse.csr_array:
    """Return the significant sensitivities, with this rank's unknowns as rows and the data as columns. Collective.

    Args:
        runs: The centred runs.
        weights: The factor by which the regression multiplied each.
        ridge: That regression.
    """
    space, design = runs.space, ridge.design
    roots = np.sqrt(design.values + ridge.penalty)
    rows = runs.array @ (weights[:, None] * design.vectors / roots)
    lengths = np.maximum(np.sqrt(np.einsum("ij,ij->i", rows, rows)), 1e-150)
    rows /= lengths[:, None]
    numbers = global_numbers(space.comm, space.local_size)
    found: list[tuple[int, int, float]] = []
    for part in slices(len(ridge.along), 64):
        selections = [
            _Selection(along / roots, beyond / ridge.penalty, design.freedom)
            for along, beyond in zip(ridge.along[part], ridge.beyond[part], strict=True)
        ]
        active = selections
        for _ in range(PASSES):
            offers = zip(active, _candidates(space.comm, rows, numbers, active, space.size), strict=True)
            if not (active := [each for each, offer in offers if each.add_from(*offer, space.size)]):
                break
        for datum, each in enumerate(selections, part.start):
            found += zip(each.numbers, [datum] * len(each.numbers), each.coefficients(), strict=True)
    chosen, data, values = np.reshape(found, (-1, 3)).T
    mine = np.isin(chosen, numbers)
    places, shape = np.searchsorted(numbers, chosen[mine]), (space.local_size, len(ridge.along))
    return scipy.sparse.csr_array((values[mine] / lengths[places], (places, data[mine].astype(int))), shape)


def _candidates(
    comm: MPI.Comm, rows: Array, numbers: np.ndarray, selections: list[_Selection], unknowns: int
) -> list[tuple[np.ndarray, Array]]:
    """Return, for each datum, the numbers and the rows of the unknowns on all ranks that explain most of its rest."""
    all_gains, mine = (np.array([each.remainder for each in selections]) @ rows.T) ** 2, []
    for each, gains in zip(selections, all_gains, strict=True):
        # Once the chosen unknowns are projected out, a neighbour of theirs gains more than it shows here.
        places = np.flatnonzero(gains > each.least_gain(unknowns) * (0.01 if each.numbers else 1.0))
        if len(places) > CANDIDATES:
            places = places[np.argpartition(-gains[places], CANDIDATES)[:CANDIDATES]]
        mine.append((gains[places], numbers[places], rows[places]))
    offers = []
    for pieces in zip(*(comm.allgather(mine) if comm.size > 1 else [mine]), strict=True):
        gains, all_numbers, all_rows = map(np.concatenate, zip(*pieces, strict=True))
        best = np.argsort(-gains, kind="stable")[:CANDIDATES]
        offers.append((all_numbers[best], all_rows[best]))
    return offers
