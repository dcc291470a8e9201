"""A matrix, scaled and split by its fields, with the preconditioner that suits those."""

from collections.abc import Callable
from copy import copy
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike
from petsc4py import PETSc

from infdim_bayes.linalg.discretization import Discretization, Field
from infdim_bayes.linalg.solvers.backend import random_probe
from infdim_bayes.linalg.solvers.multigrid.coarsening import Levels, algebraic_levels, levels_of_fields
from infdim_bayes.linalg.solvers.multigrid.cycle import Cycle
from infdim_bayes.linalg.solvers.multigrid.krylov import System
from infdim_bayes.linalg.solvers.multigrid.saddle_point import SaddlePoint, schur_terms
from infdim_bayes.linalg.solvers.petsc_options import Options
from infdim_bayes.linalg.sparse import SparseMatrix, diagonal_of, scale_mat, submatrix
from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.collectives import all_ranks, allreduce_sum

MAX_CONTRAST = 1e7
"""Single precision is not tried on a component whose diagonal departs from its typical size by more than this."""
MAX_CHANGE = 1.6
"""The coarse matrices serve on until an entry of the diagonal has changed by this factor. Computing them takes as long
as several solves. The value is by judgement."""


class Split(NamedTuple):
    """These are the fields that multigrid takes `first`, and those that are left to a Schur complement."""

    first: list[Field]
    second: list[Field]


def split_of(elements: Discretization | None) -> Split | None:
    """Return the split of the fields, or None if there is no iterative method for them.

    Beside a velocity, a displacement or a flux, the scalar fields come second: they are pressures, or the like.
    """
    fields = elements.fields if elements else []
    vectors = [field for field in fields if field.is_vector]
    second = [each for each in fields if each.kind in ("continuous", "discontinuous") and not each.is_vector]
    kinds = {field.kind for field in fields}
    if vectors and second and "other" not in kinds:
        return Split([field for field in fields if field not in second], second)
    return Split(fields, []) if kinds - {"uniform"} == {"continuous"} else None


class ScaledSystem(NamedTuple):
    """This `system` has the matrix's rows and columns in this `order`, each times its scale.

    The matrix's `fixed` rows are those of the identity, as Dirichlet conditions make them.
    """

    system: System
    order: np.ndarray
    row_scale: Array
    column_scale: Array
    dtype: DTypeLike
    fixed: np.ndarray


class _Coarsened(NamedTuple):
    """This is a `cycle`, with the `diagonal` of the matrix from which its coarse matrices were computed."""

    cycle: Cycle
    diagonal: Array
    dtype: DTypeLike


class SystemBuilder:
    """This makes the systems for matrices of one pattern. All but the first take the first one's interpolations.

    Each component is scaled so that its diagonal is about 1. Its units then matter neither to the range of single
    precision nor to the norm of the error.
    """

    def __init__(self, elements: Discretization, split: Split, given: Options) -> None:
        self._elements, self._split, self._given = elements, split, given
        is_second = np.isin(
            elements.components, [each for field in split.second for each in field.components]
        )
        self._first, self._second = np.flatnonzero(~is_second), np.flatnonzero(is_second)
        self._interpolations: dict[str, list[PETSc.Mat]] = {}
        self._earlier: dict[str, _Coarsened] = {}

    def with_same_interpolations(self) -> "SystemBuilder":
        """Return a builder for the transposed matrix, which computes coarse matrices of its own."""
        other = copy(self)
        other._earlier = {}
        return other

    def build(self, matrix: SparseMatrix, dtype: DTypeLike) -> ScaledSystem:
        """Return the system, in this precision or a higher one. Collective.

        Raises:
            LinAlgError: If a sweep would divide by zero, or a coarsest matrix is singular.
        """
        self._comm, first, second = matrix.rows.comm, self._first, self._second
        diagonal, probe = matrix.diagonal(), random_probe(matrix.rows)
        is_free = (diagonal != 1) | (matrix.multiply(probe[:, None])[:, 0] != probe)
        (left, right), fixed = np.ones((2, len(diagonal))), np.flatnonzero(~is_free)
        left[first], right[first], contrast = self._scales(diagonal[first], first, is_free)
        dtype = dtype if contrast <= MAX_CONTRAST else np.float64

        def block(rows: np.ndarray, columns: np.ndarray) -> PETSc.Mat:
            mat = submatrix(matrix.mat, rows, columns) if self._split.second else matrix.mat.copy()
            return scale_mat(mat, left[rows], right[columns])

        def coarsen(mat: PETSc.Mat) -> Levels:
            if not (continuous := [field for field in self._split.first if field.kind == "continuous"]):
                return Levels([mat], [])
            vertices = self._elements.vertex_space(continuous)
            return levels_of_fields(mat, vertices, first, right, is_free, self._given)

        cycle = self._cycle("first", block(first, first), coarsen, dtype)
        if not self._split.second:
            return ScaledSystem(cycle, first.astype(np.uint32), left, right, dtype, fixed)

        couplings = block(first, second), block(second, first), block(second, second)
        is_viscous = any(field.kind == "continuous" for field in self._split.first)
        terms = schur_terms(
            cycle, left[first] * diagonal[first] * right[first], *couplings, is_viscous, dtype
        )
        left[second], right[second], _ = self._scales(diagonal_of(terms[0]), second, is_free)
        scale_mat(couplings[0], 1.0, right[second])
        scale_mat(couplings[1], left[second], 1.0)
        for mat in (couplings[2], *terms):
            scale_mat(mat, left[second], right[second])
        cycles = [
            self._cycle(f"term {k}", term, self._coarsen_pressures, dtype) for k, term in enumerate(terms)
        ]
        order = np.concatenate([first, second]).astype(np.uint32)
        return ScaledSystem(
            SaddlePoint(cycle, cycles, *couplings, dtype), order, left[order], right[order], dtype, fixed
        )

    def _coarsen_pressures(self, mat: PETSc.Mat) -> Levels:
        return algebraic_levels(Levels([mat], []), self._given)

    def _scales(self, diagonal: Array, rows: np.ndarray, is_free: np.ndarray) -> tuple[Array, Array, float]:
        """Return the scales of these rows and of their columns, and the largest contrast that they leave.

        A component whose diagonal is mostly negative has its rows' sign changed. Dirichlet rows stay as they are.
        """
        if not all_ranks(self._comm, diagonal.all()):
            raise np.linalg.LinAlgError(
                "an unknown is neither in its own equation nor held by a vector field"
            )
        components, is_free = self._elements.components[rows], is_free[rows]
        count, logs = self._elements.fields[-1].components.stop, np.log(np.abs(diagonal))
        sums = [np.bincount(components, is_free * each, count) for each in (1.0, logs, np.sign(diagonal))]
        sizes, means, signs = allreduce_sum(self._comm, sums)[:, components]
        means = np.where(is_free, means / np.maximum(sizes, 1), logs)
        spread = self._comm.allreduce(np.abs(logs - means).max(initial=0.0), max)
        scale = np.exp(-means / 2)
        return np.where(is_free & (signs < 0), -scale, scale), scale, float(np.exp(spread))

    def _cycle(
        self, name: str, mat: PETSc.Mat, coarsen: Callable[[PETSc.Mat], Levels], dtype: DTypeLike
    ) -> Cycle:
        """Return the cycle of this name, with as much of the earlier one's coarse levels as still serves."""
        earlier, diagonal = self._earlier.get(name), diagonal_of(mat)
        levels, known = Levels([mat], []), self._interpolations.get(name)
        try:
            if known and earlier and earlier.dtype == dtype:
                ratios = diagonal / earlier.diagonal
                is_near = (ratios >= 1 / MAX_CHANGE) & (ratios <= MAX_CHANGE)
                if all_ranks(self._comm, is_near.all()):
                    return earlier.cycle.with_finest(mat, dtype)
            levels = coarsen(mat) if known is None else levels.extended(known)
            cycle = Cycle(self._comm, levels, dtype)
            if known is None:
                self._interpolations[name] = levels.interpolations
            self._earlier[name] = _Coarsened(cycle, diagonal, dtype)
            return cycle
        finally:
            for operator in levels.operators:
                operator.destroy()
