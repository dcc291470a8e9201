"""The symbolic factorisation on one rank: a fill-reducing order, and the assembly tree that it gives.

`fronts.py` defines the words. The ordering is the best of up to three: PETSc's approximate minimum degree, the
nested dissection of `dissection.py`, and METIS's.
"""

import hashlib
from typing import NamedTuple

import numpy as np
import scipy.sparse
from petsc4py import PETSc
from scipy.sparse.csgraph import depth_first_order

from infdim_bayes.linalg.solvers.multifrontal.dissection import level_set_order
from infdim_bayes.linalg.solvers.multifrontal.fronts import (
    BOUNDARY_START,
    FIRST_STEP,
    LAST_CHILD,
    PANEL_START,
    PREVIOUS_SIBLING,
    UPDATE_START,
    AssemblyTree,
    Indices,
    Integers,
    OrderedPattern,
)
from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.compilation import kernel
from infdim_bayes.runtime.weak_tables import WeakTable

MIN_DISSECTED = 5000
"""On fewer rows, dissection by level sets saves too little to repay compiling it."""
FLAT_WORK = 10, 30
"""Level sets leave so many times n^1.5 operations on a compact mesh in 2D, which minimum degree did not better on any
of those tried. It may do so on a thin domain, which has fewer, and on a graph that is no mesh, which has more."""
METIS_SAVING = 45_000
"""METIS is tried where it may save more operations than this for each row, since it takes up to ten times as long
as the others. On solids it left a quarter of minimum degree's operations at best."""
MAX_PIVOTS = 320
"""No front has more pivots, since each pivot block is inverted. From 80 to 1280, the time to factor Darcy
problems of 16,000 and 66,000 unknowns changed by 6 %."""


class _EliminationTree(NamedTuple):
    """This is what one order of elimination gives."""

    operations: float
    pattern: OrderedPattern
    parents: Integers
    """The first later step that each step touches in the factor, or the number of steps if there is none."""
    column_counts: Integers
    """The entries below the diagonal in each column of the factor."""


class SymbolicFactor:
    """This is the structure of the factor that eliminates the rows marked in `is_pivot` of a symmetric pattern.

    The other rows take the last steps, in their own order.

    Attributes:
        size: The number of rows.
        pivots: The number of rows that are eliminated.
        operations: The sum of the squared column counts, which is about the cost of Cholesky's factorisation.
        steps: The step of each row.
        entries: The size of all panels together.
        largest_panel: The size of the largest panel.
        tallest: The most rows that a front has.
        stack_size: The room that the update matrices need.
    """

    def __init__(self, matrix: scipy.sparse.csr_array, is_pivot: np.ndarray) -> None:
        self.size, self.pivots = len(is_pivot), int(is_pivot.sum())
        best = _best_tree(matrix, is_pivot)
        self.operations = best.operations

        front_of_step, parents, boundary_sizes = _supernodes(best, self.pivots)
        order = np.argsort(front_of_step, kind="stable")
        self.pattern, self.steps = _ordered(matrix, best.pattern.rows[order])
        widths = np.bincount(front_of_step[: self.pivots], minlength=len(parents))
        heights = widths + boundary_sizes
        self.entries, self.largest_panel = int(widths @ heights), int(np.max(widths * heights))
        self.tallest = int(heights.max())

        fronts = np.zeros((len(parents) + 1, 6), np.int64)
        fronts[:, [LAST_CHILD, PREVIOUS_SIBLING]] = -1
        sizes = np.column_stack([widths, boundary_sizes, widths * heights])
        fronts[1:, [FIRST_STEP, BOUNDARY_START, PANEL_START]] = sizes.cumsum(axis=0)
        self.tree = AssemblyTree(fronts, *np.empty((2, boundary_sizes.sum()), np.uint32))
        found = np.zeros(len(parents), np.int64)
        _find_boundaries(self.pattern, self.tree, parents, front_of_step[order], found)
        self.stack_size = _link_fronts(
            fronts, parents, *(np.zeros(n, np.int64) for n in (len(parents), 2, 2))
        )


_known: "WeakTable[SymbolicFactor]" = WeakTable()


def symbolic_factor(matrix: scipy.sparse.csr_array, is_pivot: np.ndarray) -> SymbolicFactor:
    """Return the symbolic factor. Matrices with one pattern share it, as a PDE's often does with the prior's."""
    digest = hashlib.sha256(is_pivot)
    digest.update(matrix.indptr)
    digest.update(matrix.indices)
    factor = _known.get(digest.digest()) or SymbolicFactor(matrix, is_pivot)
    _known.put(digest.digest(), factor)
    return factor


def _fill_reducing_order(matrix: scipy.sparse.csr_array, method: str) -> np.ndarray:
    """Order the rows by that method of PETSc's, or by its built-in dissection if it was built without the method."""
    if matrix.shape[0] < 3:
        return np.arange(matrix.shape[0])
    csr = (matrix.indptr.astype(PETSc.IntType), matrix.indices.astype(PETSc.IntType), np.ones(matrix.nnz))
    graph = PETSc.Mat().createAIJWithArrays(matrix.shape, csr, comm=PETSc.COMM_SELF)
    try:
        return graph.getOrdering(method)[0].getIndices().copy()
    except PETSc.Error:
        return graph.getOrdering("nd")[0].getIndices().copy()


def _ordered(matrix: scipy.sparse.csr_array, rows: np.ndarray) -> tuple[OrderedPattern, Indices]:
    """Return the matrix's pattern with its rows eliminated in this order, and the step of each row."""
    steps = np.empty(len(rows), np.uint32)
    steps[rows] = np.arange(len(rows))
    return OrderedPattern(
        matrix.indptr.astype(np.uint32), steps[matrix.indices], rows.astype(np.uint32)
    ), steps


def _best_tree(matrix: scipy.sparse.csr_array, is_pivot: np.ndarray) -> _EliminationTree:
    """Return the tree with the fewest operations, among the orders that are worth finding."""
    inner = matrix if is_pivot.all() else matrix[is_pivot][:, is_pivot]
    size, trees = inner.shape[0], []
    if size >= MIN_DISSECTED and (order := level_set_order(inner)) is not None:
        trees.append(_elimination_tree(matrix, is_pivot, order))
        if FLAT_WORK[0] <= trees[0].operations / size**1.5 <= FLAT_WORK[1]:
            return trees[0]
    trees.append(_elimination_tree(matrix, is_pivot, _fill_reducing_order(inner, "amd")))
    if min(tree.operations for tree in trees) - trees[-1].operations / 4 > METIS_SAVING * len(is_pivot):
        trees.append(_elimination_tree(matrix, is_pivot, _fill_reducing_order(inner, "metisnd")))
    return min(trees, key=lambda tree: tree.operations)


def _elimination_tree(
    matrix: scipy.sparse.csr_array, is_pivot: np.ndarray, order: np.ndarray
) -> _EliminationTree:
    """Find what the elimination of the pivots costs, in this order."""
    pivots = np.flatnonzero(is_pivot)[order]
    pattern, _ = _ordered(matrix, np.concatenate([pivots, np.flatnonzero(~is_pivot)]))
    parents, counts = np.full(len(is_pivot), len(is_pivot)), np.zeros(len(is_pivot), np.int64)
    _count_columns(pattern, parents, counts, np.arange(len(is_pivot)))
    return _EliminationTree(float(np.sum(counts[: len(pivots)] ** 2.0)), pattern, parents, counts)


@kernel
def _count_columns(pattern: OrderedPattern, parents: Integers, counts: Integers, last_seen: Integers) -> None:
    """Find the elimination tree and the column counts, by the row subtrees of Liu (SIAM J. Matrix Anal. 11, 1990).

    A row of the factor has its entries on the paths in the tree that lead from the matrix's entries to the
    diagonal. A path that ends sooner has found a parent. `last_seen` starts as each step's own number.
    """
    for step in range(len(pattern.rows)):
        row = pattern.rows[step]
        for entry in range(pattern.row_starts[row], pattern.row_starts[row + 1]):
            node = pattern.column_steps[entry]
            while last_seen[node] < step:
                last_seen[node] = step
                counts[node] += 1
                if parents[node] > step:
                    parents[node] = step
                node = np.uint32(parents[node])


def _supernodes(tree: _EliminationTree, pivots: int) -> tuple[Integers, Integers, Integers]:
    """Merge the pivots into fronts, and number those in postorder.

    Returns:
        The front of each step, and the parent and the size of the boundary of each front. The root has the
        steps that are not eliminated, and is its own parent.
    """
    last_pivots, others = np.arange(pivots), len(tree.parents) - pivots
    _amalgamate(tree.parents, tree.column_counts, last_pivots, np.ones(pivots), np.zeros(pivots))
    is_last = last_pivots == np.arange(pivots)
    ends = np.flatnonzero(is_last)
    root = len(ends)
    front_of_step = np.append((np.cumsum(is_last) - 1)[last_pivots], np.full(others + 1, root))
    parents = front_of_step[tree.parents[ends]]
    links = scipy.sparse.csr_array((np.ones(root), (parents, np.arange(root))), shape=(root + 1, root + 1))
    postorder = depth_first_order(links, root, return_predecessors=False)[::-1]
    numbers, boundary_sizes = np.argsort(postorder), np.append(tree.column_counts[ends], others)
    return (
        numbers[front_of_step[:-1]],
        numbers[np.append(parents, root)[postorder]],
        boundary_sizes[postorder],
    )


@kernel
def _amalgamate(
    parents: Integers, counts: Integers, last_pivots: Integers, widths: Array, zeros: Array
) -> None:
    """Give each pivot the last pivot of its front: the relaxed supernodes of Ashcraft and Grimes (ACM TOMS 15, 1989).

    A front joins its parent if few of the joint panel's entries are then zeros. A narrow front may hold more of
    them, since its cost is mostly overhead. `widths` and `zeros` count each front's pivots and zeros.
    """
    pivots = len(last_pivots)
    for child in range(pivots):
        parent = parents[child]
        if parent >= pivots or widths[child] + widths[parent] > MAX_PIVOTS:
            continue
        width = widths[child] + widths[parent]
        added = widths[child] * (widths[parent] + counts[parent] - counts[child])
        joint_zeros = zeros[child] + zeros[parent] + added
        allowed = 0.6 if width <= 8 else 0.35 if width <= 16 else 0.1 if width <= 48 else 0.02
        if added == 0 or joint_zeros / (width * ((width + 1) / 2 + counts[parent])) < allowed:
            last_pivots[child], widths[parent], zeros[parent] = parent, width, joint_zeros
    for pivot in range(pivots - 1, -1, -1):
        last_pivots[pivot] = last_pivots[last_pivots[pivot]]


@kernel
def _find_boundaries(
    pattern: OrderedPattern, tree: AssemblyTree, parents: Integers, front_of_step: Integers, found: Integers
) -> None:
    """Fill the tree's boundaries and relative indices, by the row subtrees again, now on the fronts.

    The steps come in order, so each boundary ends up sorted. `found` counts the steps that each has so far.
    """
    fronts, root = tree.fronts, len(parents) - 1
    for step in range(len(pattern.rows)):
        row, home = pattern.rows[step], front_of_step[step]
        own_row = step - fronts[home, FIRST_STEP]
        if home == root:
            tree.boundaries[fronts[root, BOUNDARY_START] + own_row] = step
        for entry in range(pattern.row_starts[row], pattern.row_starts[row + 1]):
            front, from_child = front_of_step[pattern.column_steps[entry]], -1
            while front < home:
                end = fronts[front, BOUNDARY_START] + found[front]
                is_new = found[front] == 0 or tree.boundaries[end - 1] != step
                found[front] += is_new
                if from_child >= 0:
                    pivots = fronts[front + 1, FIRST_STEP] - fronts[front, FIRST_STEP]
                    tree.relative_indices[from_child] = pivots + found[front] - 1
                if not is_new:
                    break
                tree.boundaries[end], tree.relative_indices[end] = step, own_row  # if the parent is its home
                front, from_child = parents[front], end


@kernel
def _link_fronts(
    fronts: Integers, parents: Integers, sides: Integers, tops: Integers, peaks: Integers
) -> int:
    """Link each front to its children, place its update matrix, and return the room that all of those need.

    An update matrix lives until its parent is done. Even and odd depths of the tree have a stack each, so that
    none is ever moved. The last three arguments are zeros: each front's stack, and each stack's top and peak.
    """
    root = len(parents) - 1
    for front in range(root - 1, -1, -1):
        sides[front] = 1 - sides[parents[front]]
    for front in range(root + 1):
        side, r = sides[front], fronts[front + 1, BOUNDARY_START] - fronts[front, BOUNDARY_START]
        fronts[front, UPDATE_START] = tops[side]
        tops[side] += r * r
        if tops[side] > peaks[side]:
            peaks[side] = tops[side]
        child = fronts[front, LAST_CHILD]
        while child >= 0:
            tops[1 - side] = fronts[child, UPDATE_START]
            child = fronts[child, PREVIOUS_SIBLING]
        if front < root:
            fronts[front, PREVIOUS_SIBLING] = fronts[parents[front], LAST_CHILD]
            fronts[parents[front], LAST_CHILD] = front
    for front in range(root):
        fronts[front, UPDATE_START] += sides[front] * peaks[0]
    return peaks[0] + peaks[1]
