"""Copies of PETSc's matrices, in the precision and the layout in which they are applied to panels."""

import numpy as np
from mpi4py import MPI
from numpy.typing import DTypeLike
from petsc4py import PETSc

from infdim_bayes.linalg.solvers.multigrid.kernels import (
    LOCAL,
    LOWER,
    REMOTE,
    UPPER,
    Rows,
    extract,
    kernels_for,
)
from infdim_bayes.linalg.solvers.multigrid.panels import Panel
from infdim_bayes.linalg.sparse import diagonal_of
from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.exchange.halo import Halo
from infdim_bayes.runtime.simd import aligned_zeros

NEGLIGIBLE = 1e-12
"""An entry below this fraction of the diagonal is the rounding of a zero, as half of those of a regular grid are."""


def _split(
    comm: MPI.Comm, mat: PETSc.Mat, dtype: DTypeLike, least: Array, *parts: int
) -> tuple[list[Rows], Rows, Halo]:
    """Return these parts of this rank's columns, then the entries in other ranks' columns, and their halo."""
    rows, ranges = mat.getValuesCSR(), mat.getOwnershipRangesColumn()
    first = int(ranges[comm.rank])

    def copy(part: int) -> Rows:
        out = np.empty(len(rows[0]), np.uint32), np.empty_like(rows[1]), np.empty(len(rows[2]), dtype)
        extract(rows, first, least, part, out)
        return out[0], out[1][: out[0][-1]], out[2][: out[0][-1]].copy()

    local = [(starts, columns.astype(np.uint32), values) for starts, columns, values in map(copy, parts)]
    starts, columns, values = copy(REMOTE)
    ghosts, columns = np.unique(columns + first, return_inverse=True)
    return local, (starts, columns.astype(np.uint32), values), Halo(comm, ranges, ghosts)


class Coupling:
    """This is a matrix between two spaces: an interpolation, or a block of a saddle-point system."""

    def __init__(self, comm: MPI.Comm, mat: PETSc.Mat, dtype: DTypeLike) -> None:
        self.local_columns = mat.getLocalSize()[1]
        (self.local,), self.remote, self.halo = _split(comm, mat, dtype, np.zeros(self.local_columns), LOCAL)

    def add_product(self, panel: Panel, out: Panel, factor: float = 1.0) -> None:
        """Add `factor` times the matrix times the panel to `out`."""
        ghosts = self.halo.ghosts_of(panel)
        kernels_for(panel.shape[1]).add_product(self.local, self.remote, factor, panel, ghosts, out)


class SquareMatrix:
    """This is a square matrix, with Gauss-Seidel sweeps over each rank's rows.

    Between the ranks the sweeps are Jacobi's. They converge all the same, for a positive definite matrix, because
    half of the size of those couplings is added to the diagonal where it is large (Baker, Falgout, Kolev and Yang,
    2011). The backward sweep is the transpose of the forward one.

    Attributes:
        diagonal: This rank's rows of the diagonal.
    """

    def __init__(self, comm: MPI.Comm, mat: PETSc.Mat, dtype: DTypeLike) -> None:
        diagonal = diagonal_of(mat)
        least = NEGLIGIBLE * np.abs(diagonal)
        (self._lower, self._upper), self._remote, self._halo = _split(comm, mat, dtype, least, LOWER, UPPER)
        counts = np.diff(self._remote[0])
        rows = np.repeat(np.arange(len(counts)), counts)
        excess = np.bincount(rows, np.abs(self._remote[2]), len(counts)) / 2
        excess = np.where(excess > np.abs(diagonal) / 3, np.copysign(excess, diagonal), 0.0)
        pivots = np.divide(1.0, diagonal + excess, out=np.zeros(len(counts)), where=diagonal != 0)
        with np.errstate(over="ignore"):
            self.diagonal, self._excess, self._pivots = (v.astype(dtype) for v in (diagonal, excess, pivots))

    def multiply(self, panel: Panel, out: Panel) -> None:
        """Put the matrix times the panel in `out`."""
        triangles, ghosts = (self._lower, self._upper, self._remote), self._halo.ghosts_of(panel)
        kernels_for(panel.shape[1]).product(*triangles, self.diagonal, panel, ghosts, out)

    def sweep_forwards(self, loads: Panel, out: Panel) -> None:
        """Put in `out` what one sweep makes of a guess of zero."""
        kernels_for(loads.shape[1]).sweep_forwards(self._lower, self._pivots, loads, out)

    def restricted_residual(self, swept: Panel, interpolation: Coupling) -> Panel:
        """Return the interpolation's transpose times the residual that `sweep_forwards` has left."""
        width, halo = swept.shape[1], interpolation.halo
        coarse = aligned_zeros(interpolation.local_columns + halo.size, width, dtype=swept.dtype)
        own, ghosts = coarse[: interpolation.local_columns], coarse[interpolation.local_columns :]
        kernels_for(width).restrict_residual(
            *(self._upper, self._remote, self._excess, swept, self._halo.ghosts_of(swept)),
            *(interpolation.local, interpolation.remote, own, ghosts),
        )
        halo.add_to_owners(ghosts, own)
        return own

    def sweep_backwards(self, loads: Panel, panel: Panel) -> None:
        """Improve the panel by one sweep."""
        triangles, ghosts = (self._lower, self._upper, self._remote), self._halo.ghosts_of(panel)
        kernels_for(panel.shape[1]).sweep_backwards(
            *triangles, self._pivots, self._excess, loads, panel, ghosts
        )
