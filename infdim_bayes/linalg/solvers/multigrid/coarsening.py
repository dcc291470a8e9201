"""The coarse levels of multigrid: the elements of degree 1, and below them PETSc's algebraic levels."""

from typing import NamedTuple

import numpy as np
from petsc4py import PETSc

from infdim_bayes.linalg.discretization import VertexSpace
from infdim_bayes.linalg.solvers.petsc_options import Options, installed
from infdim_bayes.linalg.sparse import diagonal_of, scale_mat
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


class Levels(NamedTuple):
    """These are the matrices from fine to coarse, and the interpolation to each from the next."""

    operators: list[PETSc.Mat]
    interpolations: list[PETSc.Mat]

    def extended(self, interpolations: list[PETSc.Mat]) -> "Levels":
        """Return these levels, followed by the Galerkin products with further interpolations."""
        operators = list(self.operators)
        for interpolation in interpolations:
            operators.append(_with_whole_diagonal(operators[-1].ptap(interpolation)))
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
        own = vertices.interpolation[rows].sorted_indices()
        csr = own.indptr.astype(PETSc.IntType), own.indices.astype(PETSc.IntType), own.data
        sizes = (len(rows), None), (len(at_vertices), None)
        interpolation = PETSc.Mat().createAIJ(sizes, (1, width), csr=csr, comm=mat.comm)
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
    if smooth_modes is None and not given and PETSc.Sys.hasExternalPackage("hypre"):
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
    return Levels(levels.operators + operators, levels.interpolations + interpolations)
