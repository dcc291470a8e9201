"""Copies of PETSc's matrices, in the precision and the layout in which they are applied to panels."""

import numpy as np
from mpi4py import MPI
from numpy.typing import DTypeLike
from petsc4py import PETSc

from infdim_bayes.linalg.solvers.multigrid.kernels import Kernels, Rows, kernels_for
from infdim_bayes.linalg.solvers.multigrid.panels import Panel
from infdim_bayes.linalg.solvers.multigrid.tiling import parts_of
from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.simd import aligned_zeros


class Coupling:
    """This is a matrix between two spaces: an interpolation, or a block of a saddle-point system."""

    def __init__(self, comm: MPI.Comm, mat: PETSc.Mat, dtype: DTypeLike, node_size: int = 1) -> None:
        self.local_columns, self._node_size = mat.getLocalSize()[1], node_size
        self.local, _, self.remote, _, self.halo = parts_of(comm, mat, dtype, node_size, triangles=False)

    def add_product(self, panel: Panel, out: Panel, factor: float = 1.0) -> None:
        """Add `factor` times the matrix times the panel to `out`."""
        ghosts = self.halo.ghosts_of(panel)
        kernels_for(panel.shape[1], self._node_size).add_product(
            self.local, self.remote, factor, panel, ghosts, out
        )


class SquareMatrix:
    """This is a square matrix, with Gauss-Seidel sweeps over each rank's rows.

    Between the ranks the sweeps are Jacobi's. They converge all the same, for a positive definite matrix, because
    half of the size of those couplings is added to the diagonal where it is large (Baker, Falgout, Kolev and Yang,
    2011). The backward sweep is the transpose of the forward one.
    """

    def __init__(self, comm: MPI.Comm, mat: PETSc.Mat, dtype: DTypeLike, node_size: int) -> None:
        self._lower, self._upper, self._remote, tiles, self._halo = parts_of(
            comm, mat, dtype, node_size, triangles=True
        )
        self._node_size, diagonal = node_size, np.einsum("nii->ni", tiles)
        excess = _row_sizes(self._remote, node_size) / 2
        excess = np.where(excess > np.abs(diagonal) / 3, np.copysign(excess, diagonal), 0.0)
        pivots = _inverses(tiles + excess[:, None] * np.eye(node_size), diagonal != 0)
        with np.errstate(over="ignore"):
            self._diagonal, self._excess, self._pivots = (
                each.astype(dtype).ravel() for each in (tiles, excess, pivots)
            )

    def _kernels(self, panel: Panel) -> Kernels:
        return kernels_for(panel.shape[1], self._node_size)

    def multiply(self, panel: Panel, out: Panel) -> None:
        """Put the matrix times the panel in `out`."""
        triangles, ghosts = (self._lower, self._upper, self._remote), self._halo.ghosts_of(panel)
        self._kernels(panel).product(*triangles, self._diagonal, panel, ghosts, out)

    def sweep_forwards(self, loads: Panel, out: Panel) -> None:
        """Put in `out` what one sweep makes of a guess of zero."""
        self._kernels(loads).sweep_forwards(self._lower, self._pivots, loads, out)

    def restricted_residual(self, swept: Panel, interpolation: Coupling) -> Panel:
        """Return the interpolation's transpose times the residual that `sweep_forwards` has left."""
        width, halo = swept.shape[1], interpolation.halo
        coarse = aligned_zeros(interpolation.local_columns + halo.size, width, dtype=swept.dtype)
        own, ghosts = coarse[: interpolation.local_columns], coarse[interpolation.local_columns :]
        self._kernels(swept).restrict_residual(
            *(self._upper, self._remote, self._excess, swept, self._halo.ghosts_of(swept)),
            *(interpolation.local, interpolation.remote, own, ghosts),
        )
        halo.add_to_owners(ghosts, own)
        return own

    def sweep_backwards(self, loads: Panel, panel: Panel) -> None:
        """Improve the panel by one sweep."""
        triangles, ghosts = (self._lower, self._upper, self._remote), self._halo.ghosts_of(panel)
        self._kernels(panel).sweep_backwards(*triangles, self._pivots, self._excess, loads, panel, ghosts)


def _row_sizes(rows: Rows, node_size: int) -> Array:
    """Return the sum of the entries' sizes in each row of each node."""
    starts, _, tiles = rows
    sums = np.zeros((len(starts) - 1, node_size))
    sizes = np.abs(tiles.reshape(-1, node_size, node_size)[starts[0] : starts[-1]]).sum(axis=2)
    np.add.at(sums, np.arange(len(sums)).repeat(np.diff(starts)), sizes)
    return sums


def _inverses(tiles: Array, is_used: np.ndarray) -> Array:
    """Overwrite the tiles with their inverses, by Gauss-Jordan elimination. Unknowns that are not used get zeros.

    A zero pivot leaves numbers that are not finite. The solve then fails, and on all ranks alike.
    """
    for k in range(tiles.shape[1]):
        with np.errstate(all="ignore"):
            inverse = np.where(is_used[:, k], 1 / tiles[:, k, k], 0.0)
            column, tiles[:, :, k] = tiles[:, :, k].copy(), np.arange(tiles.shape[1]) == k
            column[:, k] = 0.0
            tiles[:, k] *= inverse[:, None]
            tiles -= column[:, :, None] * tiles[:, k, None]
    return tiles
