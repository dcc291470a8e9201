"""The V-cycle, on panels."""

from typing import Self

import numpy as np
from mpi4py import MPI
from numpy.typing import DTypeLike
from petsc4py import PETSc

from infdim_bayes.linalg.solvers.multigrid.coarsening import MAX_COARSEST, Levels
from infdim_bayes.linalg.solvers.multigrid.matrices import Coupling, SquareMatrix
from infdim_bayes.linalg.solvers.multigrid.panels import Panel, panels_like
from infdim_bayes.linalg.solvers.multigrid.tiling import node_size_of


class Cycle:
    """This is a matrix with its V-cycle, which has one Gauss-Seidel sweep on the way down and one on the way up.

    It is symmetric if the matrix is. A last level that is too large to invert is only swept, which suits a matrix
    that is like a mass matrix.

    Raises:
        LinAlgError: If the coarsest matrix is singular.
    """

    def __init__(self, comm: MPI.Comm, levels: Levels, dtype: DTypeLike) -> None:
        self.comm, self._node_size = comm, node_size_of(comm, levels.operators)
        self._matrices = [SquareMatrix(comm, mat, dtype, self._node_size) for mat in levels.operators]
        self._interpolations = [Coupling(comm, mat, dtype, self._node_size) for mat in levels.interpolations]
        last = levels.operators[-1]
        self._inverse = _DenseInverse(comm, last) if last.getSize()[0] <= MAX_COARSEST else None

    def with_finest(self, mat: PETSc.Mat, dtype: DTypeLike) -> Self:
        """Take another matrix, for which the same coarse levels are to serve, and return this cycle."""
        del self._matrices[0]
        self._matrices.insert(0, SquareMatrix(self.comm, mat, dtype, self._node_size))
        return self

    def multiply(self, panel: Panel, out: Panel) -> None:
        self._matrices[0].multiply(panel, out)

    def precondition(self, loads: Panel, out: Panel, level: int = 0) -> None:
        matrix, is_last = self._matrices[level], level == len(self._interpolations)
        if is_last and self._inverse:
            self._inverse.solve(loads, out)
            return
        matrix.sweep_forwards(loads, out)
        if not is_last:
            residuals = matrix.restricted_residual(out, self._interpolations[level])
            (corrections,) = panels_like(residuals, 1)
            self.precondition(residuals, corrections, level + 1)
            self._interpolations[level].add_product(corrections, out)
        matrix.sweep_backwards(loads, out)


class _DenseInverse:
    """This holds this rank's rows of the inverse of a small matrix, in double precision."""

    def __init__(self, comm: MPI.Comm, mat: PETSc.Mat) -> None:
        self._comm, (size, _), self._mine = comm, mat.getSize(), slice(*mat.getOwnershipRange())
        dense, (starts, columns, values) = np.zeros((size, size)), mat.getValuesCSR()
        dense[np.arange(size)[self._mine].repeat(np.diff(starts)), columns] = values
        comm.Allreduce(MPI.IN_PLACE, dense)
        unused = np.flatnonzero(~dense.any(axis=1))
        dense[unused, unused] = 1.0
        scale = 1 / np.sqrt(np.abs(dense).max(axis=1))
        self._rows = (scale[:, None] * np.linalg.inv(scale[:, None] * dense * scale) * scale)[self._mine]

    def solve(self, loads: Panel, out: Panel) -> None:
        whole, count = np.zeros((self._rows.shape[1], loads.shape[1])), len(self._rows)
        whole[self._mine] = loads[:count]
        self._comm.Allreduce(MPI.IN_PLACE, whole)
        out[:count] = self._rows @ whole
