"""The kernels of forward and back substitution with the multifrontal factors, for one vector or a block.

On the way up the tree, a front's lower panel takes its pivots' loads to an intermediate result y, and to what its
boundary gains. On the way down, the transpose of its upper panel takes y and the boundary's solution to the
pivots' solution. With the two sets of panels exchanged, that solves with the transposed matrix.

The kernels work in place, on `work`, which has a row for each step. In a block, the right-hand sides lie side by
side in that row, which is padded to a multiple of `CACHE_LINE`. `scratch` has a row for each row of the tallest front.
`is_triangular` says that the panels' pivot blocks are lower triangular.
"""

import numpy as np

from infdim_bayes.linalg.solvers.multifrontal.dense import prefetch, view
from infdim_bayes.linalg.solvers.multifrontal.fronts import (
    AssemblyTree,
    Indices,
    front_at,
)
from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.compilation import kernel, subroutine
from infdim_bayes.runtime.simd import LANES, as_vectors, local_vectors, zero_vector

CACHE_LINE = 8
"""So many numbers fill a cache line, which is a whole number of SIMD vectors on any processor."""
LOOKAHEAD = 1024
"""One right-hand side is bound by memory, so the panels are asked for this many numbers ahead.

That halves the time against a `gemv` for each front. Distances from 512 to 4096 did about as well, on Darcy
problems in 2D and 3D with 15,000 to 260,000 unknowns.
"""


@kernel(fastmath={"contract"})
def forward_vector(tree: AssemblyTree, panels: Array, work: Array, scratch: Array) -> None:
    """Substitute forward for one right-hand side. A front without loads is passed over."""
    for number in range(len(tree.fronts) - 2):
        front = front_at(tree, number)
        p, panel, loads = front.pivots, view(panels, front.panel), work[front.first :]
        if is_zero(loads[:p]):
            continue
        for i in range(len(panel)):
            scratch[i] = 0.0
        for j in range(p):
            for i in range(0, len(panel), CACHE_LINE):
                prefetch(panel, j * len(panel) + i + LOOKAHEAD)
            load = loads[j]
            for i in range(len(panel)):
                scratch[i] += panel[i, j] * load
        for i in range(p):
            loads[i] = scratch[i]
        gains = scratch[p:]
        for i in range(len(front.boundary)):
            work[front.boundary[i]] += gains[i]


@kernel(fastmath={"contract", "reassoc"})
def back_vector(tree: AssemblyTree, panels: Array, work: Array, scratch: Array) -> None:
    """Substitute back for one right-hand side. The columns are taken from last to first, as the fronts are."""
    for number in range(len(tree.fronts) - 3, -1, -1):
        front = front_at(tree, number)
        p, panel, solution = front.pivots, view(panels, front.panel), work[front.first :]
        for i in range(p):
            scratch[i] = solution[i]
        known = scratch[p:]
        for i in range(len(front.boundary)):
            known[i] = work[front.boundary[i]]
        for j in range(p - 1, -1, -1):
            for i in range(0, len(panel), CACHE_LINE):
                prefetch(panel, j * len(panel) - i - LOOKAHEAD)
            total = 0.0
            for i in range(len(panel)):
                total += panel[i, j] * scratch[i]
            solution[j] = total


@kernel
def forward_block(
    tree: AssemblyTree, panels: Array, work: Array, scratch: Array, is_triangular: bool
) -> None:
    """Substitute forward for a block. A front without loads is passed over, as nearly all are for point sensors."""
    vectors = work.shape[1] // LANES
    rows, gains = as_vectors(work, (len(work), vectors)), as_vectors(scratch, (len(scratch), vectors))
    for number in range(len(tree.fronts) - 2):
        front = front_at(tree, number)
        first, p, r = front.first, front.pivots, len(front.boundary)
        panel, boundary = view(panels, front.panel), front.boundary
        loads = work[first : first + p]
        if is_zero(loads):
            continue
        for i in range(0, panel.size, CACHE_LINE):
            prefetch(panel, panel.size + i)  # the next front's
        _multiply(panel, as_vectors(loads, (p, vectors)), gains, is_triangular, False)
        for i in range(p):
            for k in range(vectors):
                rows[first + i, k] = gains[i, k]
        for i in range(r):
            for k in range(vectors):
                rows[boundary[i], k] += gains[p + i, k]


@kernel
def back_block(tree: AssemblyTree, panels: Array, work: Array, scratch: Array, is_triangular: bool) -> None:
    """Substitute back for a block."""
    vectors = work.shape[1] // LANES
    rows, gathered = as_vectors(work, (len(work), vectors)), as_vectors(scratch, (len(scratch), vectors))
    for number in range(len(tree.fronts) - 3, -1, -1):
        front = front_at(tree, number)
        first, p, r = front.first, front.pivots, len(front.boundary)
        panel, boundary = view(panels, front.panel), front.boundary
        for i in range(p + r):
            step = first + i if i < p else boundary[i - p]
            for k in range(vectors):
                gathered[i, k] = rows[step, k]
        solutions = work[first : first + p]
        for i in range(0, panel.size, CACHE_LINE):
            prefetch(panel, -i)  # the next front's
        _multiply(panel.T, gathered, as_vectors(solutions, (p, vectors)), False, is_triangular)


@subroutine(forceinline=True)
def is_zero(loads: Array) -> bool:
    """Return whether all entries are zero."""
    count = 0
    for load in loads.flat:  # without an early end, so that the loop is vectorised
        count += load != 0.0
    return count == 0


@subroutine(forceinline=True)
def _multiply(matrix: Array, block: Array, product: Array, is_lower: bool, is_upper: bool) -> None:
    """Multiply a matrix, which may be lower or upper trapezoidal, with the first rows of a block of vectors.

    Eight rows are summed in registers at a time; the last row stands in for any that are missing. BLAS's `gemm`
    would first pack so thin a block. It was no faster on fronts of any width, with AVX2 or AVX-512.
    """
    last = len(matrix) - 1
    sums = local_vectors(8)
    for start in range(0, len(matrix), 8):
        end = min(start + 8, matrix.shape[1]) if is_lower else matrix.shape[1]
        for k in range(block.shape[1]):
            for i in range(8):
                sums[i] = zero_vector()
            for j in range(np.uint64(start * is_upper), np.uint64(end)):
                term = block[j, k]
                for i in range(8):
                    sums[i] += matrix[np.uint64(min(start + i, last)), j] * term
            for i in range(8):
                product[np.uint64(min(start + i, last)), k] = sums[i]


@kernel
def permute(steps: Indices, vector: Array, work: Array, is_load: bool) -> None:
    """Copy one right-hand side to `work` at these steps, or else the solution back."""
    for i in range(len(steps)):
        if is_load:
            work[steps[i]] = vector[i]
        else:
            vector[i] = work[steps[i]]
