"""The coarse levels of multigrid: the elements of degree 1, and below them PETSc's algebraic levels."""

from typing import NamedTuple

import numpy as np
import scipy.sparse
from petsc4py import PETSc

from infdim_bayes.linalg.discretization import VertexSpace
from infdim_bayes.linalg.solvers.petsc_options import Options, installed
from infdim_bayes.linalg.sparse import csr_of, diagonal_of, mat_from_csr, moved_to, scale_mat
from infdim_bayes.runtime.checks import Array

PREFIX = "infdim_bayes_multigrid_"
MAX_COARSEST = 400
"""PETSc coarsens down to so many unknowns, or to a tenth of them if that is less. Every rank inverts that matrix."""

_NO_SOLVERS = {f"mg_{level}_{name}": kind for level in ("levels", "coarse")
               for name, kind in (("ksp_type", "preonly"), ("pc_type", "none"))}  # fmt: skip
"""Only the interpolations and the coarse matrices are used, so PETSc need set up no smoothers."""
_BOOMERAMG = {"coarsen_type": "HMIS", "interp_type": "ext+i", "P_max": 4, "strong_threshold": 0.25}
"""HMIS coarsening with truncated extended+i interpolation keeps the coarse matrices sparse."""
_AGGRESSIVE = {"agg_nl": 1, "agg_num_paths": 2}
"""In a solid, one level of aggressive coarsening halves the cost of a cycle, and adds up to half as many."""
TRUNCATION = 0.3
"""An improved interpolation keeps the weights above this share of their row's largest, and is then no denser."""


class Levels(NamedTuple):
    """These are the matrices from fine to coarse, and the interpolation to each from the next."""

    operators: list[PETSc.Mat]
    interpolations: list[PETSc.Mat]

    def extended(self, interpolations: list[PETSc.Mat]) -> "Levels":
        """Return these levels, followed by the Galerkin products with further interpolations."""
        operators = list(self.operators)
        for interpolation in interpolations:
            # Two products take a third less time than PETSc's `ptap`.
            restriction, product = interpolation.transpose(PETSc.Mat()), operators[-1].matMult(interpolation)
            operators.append(_with_whole_diagonal(restriction.matMult(product)))
            restriction.destroy()
            product.destroy()
        return Levels(operators, self.interpolations + interpolations)


def _with_whole_diagonal(mat: PETSc.Mat) -> PETSc.Mat:
    """Put 1 on the diagonal of each unknown that the interpolation does not use."""
    vector = mat.createVecLeft()
    vector.array_w[:] = diagonal_of(mat) == 0
    if vector.max()[1]:
        mat.setOption(PETSc.Mat.Option.NEW_NONZERO_ALLOCATION_ERR, False)
        mat.setDiagonal(vector, PETSc.InsertMode.ADD_VALUES)
    vector.destroy()
    return mat


def levels_of_fields(
    mat: PETSc.Mat, vertices: VertexSpace, rows: np.ndarray, scale: Array, is_free: np.ndarray, given: Options
) -> Levels:
    """Return the levels for continuous fields.

    Args:
        mat: Their matrix, scaled on both sides.
        vertices: Their subspace of degree 1.
        rows: The owned rows of the space that the matrix has.
        scale: For each owned row of the space, the factor from the matrix's unknown to the space's.
        is_free: For each owned row of the space, whether it has no Dirichlet condition.
        given: The user's options for GAMG.
    """
    levels, at_vertices, width = Levels([mat], []), vertices.rows.ravel(), vertices.rows.shape[1]
    if vertices.interpolation is not None:
        sizes = (len(rows), None), (len(at_vertices), None)
        interpolation = mat_from_csr(vertices.interpolation[rows], sizes, mat.comm, (1, width))
        scale_mat(interpolation, is_free[rows], is_free[at_vertices])
        levels = levels.extended([interpolation])
    if width == 1:
        return algebraic_levels(levels, given, is_solid=vertices.dimension == 3)
    levels.operators[-1].setBlockSize(width)
    return algebraic_levels(levels, given, vertices.smooth_modes / scale[at_vertices, None])


def algebraic_levels(
    levels: Levels, given: Options, smooth_modes: Array | None = None, *, is_solid: bool = False
) -> Levels:
    """Return the levels, followed by those that PETSc makes for the last of them.

    Several components take GAMG's smoothed aggregation (Vanek, Mandel and Brezina, 1996), whose coarse levels hold
    the `smooth_modes` exactly. One takes hypre's classical coarsening (Henson and Yang, 2002) if PETSc has it, since
    that needs far fewer iterations with flat cells and with jumps.
    """
    mat = levels.operators[-1]
    if mat.getSize()[0] <= MAX_COARSEST // 10:
        return levels
    limit = min(MAX_COARSEST, mat.getSize()[0] // 10)
    options: Options = {"pc_type": "gamg", "pc_gamg_coarse_eq_limit": limit, "pc_gamg_threshold": 0.01}
    if is_classical := smooth_modes is None and not given and PETSc.Sys.hasExternalPackage("hypre"):
        classical = _BOOMERAMG | {"max_coarse_size": limit} | (_AGGRESSIVE if is_solid else {})
        options = {"pc_type": "hmg", "hmg_inner_pc_type": "hypre"}
        options |= {f"hmg_inner_pc_hypre_boomeramg_{name}": value for name, value in classical.items()}
    if smooth_modes is not None:
        vectors = [mat.createVecLeft() for _ in smooth_modes.T]
        for vector, mode in zip(vectors, smooth_modes.T, strict=True):
            vector.array_w[:] = mode
            vector.normalize()
        mat.setNearNullSpace(PETSc.NullSpace().create(vectors=vectors, comm=mat.comm))
    preconditioner = PETSc.PC().create(mat.comm)
    try:
        with installed(options | _NO_SOLVERS | given, PREFIX):
            preconditioner.setOptionsPrefix(PREFIX)
            preconditioner.setOperators(mat)
            preconditioner.setFromOptions()
            preconditioner.setUp()
        finer = range(preconditioner.getMGLevels() - 1, 0, -1)
        operators = [preconditioner.getMGSmoother(level - 1).getOperators()[0] for level in finer]
        interpolations = [preconditioner.getMGInterpolation(level) for level in finer]
    finally:
        preconditioner.destroy()
    interpolations = [moved_to(each, mat.comm) for each in interpolations]
    if not (is_classical and is_solid and interpolations):
        return Levels(levels.operators + operators, levels.interpolations + interpolations)
    for operator in operators:
        operator.destroy()
    return levels.extended([_improved(interpolations[0], mat), *interpolations[1:]])


def _improved(interpolation: PETSc.Mat, mat: PETSc.Mat) -> PETSc.Mat:
    """Return the interpolation after one step of Jacobi's method at its fine points (Stueben, 2001), truncated.

    Aggressive coarsening leaves gaps where the ranks' coarse points meet, across which its own interpolation is poor.
    """
    product = mat.matMult(interpolation)
    weights, errors = csr_of(interpolation), csr_of(product)
    product.destroy()
    is_fine = (np.diff(weights.indptr) > 1) | (weights.sum(axis=1) != 1)
    weights = weights - scipy.sparse.diags_array(is_fine / diagonal_of(mat)) @ errors
    counts, sums, sizes = np.diff(weights.indptr), weights.sum(axis=1), abs(weights)
    weights.data[sizes.data < TRUNCATION * sizes.max(axis=1).toarray().ravel().repeat(counts)] = 0.0
    kept = weights.sum(axis=1)
    weights.data *= np.divide(sums, kept, out=np.ones_like(sums), where=sums * kept > 0).repeat(counts)
    weights.eliminate_zeros()
    return mat_from_csr(weights, interpolation.getSizes(), mat.comm)
