"""The kernels of the multifrontal Cholesky and LU factorisations, which do not pivot between fronts.

Each panel is stored with its pivot block inverted, so that a solve is one matrix product for each front. This is
the partitioned inverse of Alvarado and Schreiber (SIAM J. Sci. Comput. 14, 1993), with a front for each part.
For the front [D, A12; A21, A22], and with W = -A21 D^-1, the panels are

    Cholesky, D = L L'     lower = upper = [L^-1; W]
    LU                     lower = [D^-1; W],   upper = [I; -(D^-1 A12)']

and the update matrix is the Schur complement A22 + W A12. `fronts.py` defines the words.
"""

import numpy as np
from numpy.typing import NDArray

from infdim_bayes.linalg.solvers.multifrontal.dense import (
    LOWER,
    NON_UNIT,
    PLAIN,
    RIGHT,
    TRANSPOSED,
    gemm,
    getrf,
    getri,
    potrf,
    syrk,
    trmm,
    trtri,
    view,
)
from infdim_bayes.linalg.solvers.multifrontal.fronts import (
    AssemblyTree,
    Indices,
    OrderedPattern,
    assemble_panel,
    copy_matrix,
    extend_add,
    front_at,
)
from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.compilation import kernel, subroutine
from infdim_bayes.runtime.simd import LANES, load, local_vectors, store, zero_vector

NARROW = 32
"""A front with so many pivots at most is eliminated without BLAS, whose calls would cost more than their arithmetic.
Most fronts are that narrow. The limit was chosen by judgement."""


@kernel
def factor_cholesky(
    pattern: OrderedPattern,
    tree: AssemblyTree,
    values: Array,
    panels: Array,
    stack: Array,
    local_rows: Indices,
    scratch: Array,
) -> bool:
    """Fill the panels, and return whether all pivots were positive.

    The root's update matrix, at the start of the stack, ends as what the elimination adds to the rows that are not
    eliminated. Only its lower triangle is written. `local_rows` is workspace, with a place for each step, and so is
    `scratch`, with `NARROW` columns of the tallest front's height, three times.
    """
    root = len(tree.fronts) - 2
    for number in range(root):
        front = front_at(tree, number)
        p, r, panel = front.pivots, len(front.boundary), view(panels, front.panel)
        assemble_panel(pattern, tree, front, values, stack, panel, local_rows, True, False)
        update = view(stack, front.update)
        if not (
            _eliminate_narrow(panel, update, scratch)
            if p <= NARROW and r >= LANES
            else _eliminate(panel, update)
        ):
            return False
        extend_add(tree, front, stack, True)
    extend_add(tree, front_at(tree, root), stack, True)
    return True


@subroutine
def _eliminate(panel: Array, update: Array) -> bool:
    """Turn an assembled panel into that of the factor, set the update matrix, and return whether D is definite."""
    p, r = panel.shape[1], len(update)
    if potrf(LOWER, p, panel):
        return False
    trtri(LOWER, NON_UNIT, p, panel)
    if r:
        below = panel[p:]
        trmm(RIGHT, LOWER, TRANSPOSED, NON_UNIT, r, p, 1.0, panel, below)  # L21 = A21 L^-T
        syrk(LOWER, PLAIN, r, p, -1.0, below, 0.0, update)
        trmm(RIGHT, LOWER, PLAIN, NON_UNIT, r, p, -1.0, panel, below)  # W = -L21 L^-1
    return True


@subroutine
def _eliminate_narrow(panel: Array, update: Array, scratch: Array) -> bool:
    """Do as `_eliminate` does, for a boundary of one vector or more.

    The column operations that take D to L take the identity, which is set below it, to L^-T.
    """
    p, r = panel.shape[1], len(update)
    height = (2 * p + LANES - 1) // LANES * LANES
    both = view(scratch, (0, height, p))
    for j in range(p):
        for row in range(0, height, LANES):
            store(both, j * height + row, load(panel, j * (p + r) + row) if row < p else zero_vector())
        for i in range(p, p + LANES):
            both[min(i, height - 1), j] = 0.0
        both[p + j, j] = 1.0
    for j in range(p):
        if not both[j, j] > 0.0:
            return False
        scale, top = 1.0 / np.sqrt(both[j, j]), j // LANES * LANES
        for row in range(top, p + j + 1, LANES):
            store(both, j * height + row, scale * load(both, j * height + row))
        for row in range(top, p + j + 1, LANES):
            column = load(both, j * height + row)
            for k in range(j + 1, p):
                store(both, k * height + row, load(both, k * height + row) - both[k, j] * column)
    for j in range(p):
        for i in range(p):
            panel[i, j] = both[p + j, i]
    below = view(scratch, (height * p, r, p))
    _multiply(1.0, panel, panel[:p].T, below, False)  # L21 = A21 L^-T
    _multiply(-1.0, below, below.T, update, True)
    _multiply(-1.0, below, panel[:p], panel, False)  # W = -L21 L^-1
    return True


@subroutine(forceinline=True)
def _multiply(sign: float, left: Array, right: Array, product: Array, only_lower: bool) -> None:
    """Set the last rows of `product` to `sign` times those of `left`, times `right`: as many rows as both have.

    Eight columns are summed in registers at a time. The last vector of rows overlaps the one before it, and the last
    column stands in for any that are missing.
    """
    rows, last, sums = min(len(left), len(product)), right.shape[1] - 1, local_vectors(8)
    for start in range(0, last + 1, 8):
        for first in range(start if only_lower else 0, rows, LANES):
            from_end = max(rows - first, LANES)
            for k in range(8):
                sums[k] = zero_vector()
            for j in range(len(right)):
                term = load(left, (j + 1) * len(left) - from_end)
                for k in range(8):
                    sums[k] += right[j, np.uint64(min(start + k, last))] * term
            for k in range(8):
                store(product, (min(start + k, last) + 1) * len(product) - from_end, sign * sums[k])


@kernel
def factor_lu(
    pattern: OrderedPattern,
    tree: AssemblyTree,
    values: Array,
    transposed_values: Array,
    lower_panels: Array,
    upper_panels: Array,
    stack: Array,
    local_rows: Indices,
    swaps: NDArray[np.int32],
    scratch: Array,
) -> bool:
    """Fill both sets of panels, and return whether all pivot blocks were regular. Rows are exchanged within those.

    The stack ends as in `factor_cholesky`, but with both triangles. The last three arguments are workspace:
    `swaps` has a place for each pivot of a front, and `scratch` has the size of the largest panel.
    """
    root = len(tree.fronts) - 2
    for number in range(root):
        front = front_at(tree, number)
        p, r = front.pivots, len(front.boundary)
        lower, upper = view(lower_panels, front.panel), view(upper_panels, front.panel)
        assemble_panel(pattern, tree, front, transposed_values, stack, lower, local_rows, False, False)
        assemble_panel(pattern, tree, front, values, stack, upper, local_rows, False, True)
        if getrf(p, p, lower, swaps):
            return False
        getri(p, lower, swaps, scratch, p * min(p, 64))  # LAPACK's blocks have 64 columns
        if r:
            w, beside, copy = lower[p:], upper[p:], view(scratch, (0, r, p))
            copy_matrix(w, copy)
            gemm(PLAIN, PLAIN, r, p, p, -1.0, copy, lower, 0.0, w)
            gemm(PLAIN, TRANSPOSED, r, r, p, 1.0, w, beside, 0.0, view(stack, front.update))
            copy_matrix(beside, copy)
            gemm(PLAIN, TRANSPOSED, r, p, p, -1.0, copy, lower, 0.0, beside)
        for j in range(p):
            for i in range(p):
                upper[i, j] = i == j
        extend_add(tree, front, stack, False)
    extend_add(tree, front_at(tree, root), stack, False)
    return True
