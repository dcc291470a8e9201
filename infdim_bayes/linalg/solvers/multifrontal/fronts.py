"""The assembly tree of the multifrontal method, and the assembly of its frontal matrices.

The method is that of Duff and Reid (ACM TOMS 9, 1983); Liu (SIAM Review 34, 1992) gives an introduction.
A row's *step* is its place in the order of elimination. A *front* is a dense matrix on p consecutive steps,
its *pivots*, and on the r later steps that they touch, its *boundary*. It is held in two parts:

    [ A11  A12 ]     The *panel* is the first p columns. It becomes a part of the factor.
    [ A21  A22 ]     The *update matrix* is the r by r block, which is added to the parent's front.

Fronts are numbered in postorder, so children come before their parents. The last front, the *root*, has no
pivots: its boundary is the rows that are not eliminated. All dense matrices are stored by columns.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from infdim_bayes.linalg.solvers.multifrontal.dense import Extent, view
from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.compilation import subroutine
from infdim_bayes.runtime.simd import LANES, load, store

type Indices = NDArray[np.uint32]
"""Indices have no sign, so that Numba need not test each for counting from the end."""
type Integers = NDArray[np.int64]


class OrderedPattern(NamedTuple):
    """This is a symmetric sparsity pattern in compressed rows, with an order of elimination."""

    row_starts: Indices
    column_steps: Indices
    """The step of each entry's column."""
    rows: Indices
    """The row that is eliminated at each step."""


class AssemblyTree(NamedTuple):
    """These are the sizes of the fronts, their links, and the places of their numbers in flat arrays."""

    fronts: Integers
    """A row for each front and one after the last, with the columns that are named below."""
    boundaries: Indices
    """The steps of all fronts' boundaries, each in ascending order."""
    relative_indices: Indices
    """For each of those steps, its row in the parent's front."""


FIRST_STEP, BOUNDARY_START, PANEL_START, UPDATE_START, LAST_CHILD, PREVIOUS_SIBLING = range(6)
"""These are the columns of `AssemblyTree.fronts`. The last two hold -1 where there is no such front."""


class Front(NamedTuple):
    """This is what the assembly tree says of one front."""

    first: int
    """The step of its first pivot."""
    pivots: int
    boundary: Indices
    relative_indices: Indices
    panel: Extent
    """Its place in an array of all panels."""
    update: Extent
    """Its place in the stack of update matrices."""
    last_child: int
    previous_sibling: int


@subroutine(forceinline=True)
def front_at(tree: AssemblyTree, number: int) -> Front:
    """Return the front with this number."""
    table = tree.fronts
    first, start = table[number, FIRST_STEP], table[number, BOUNDARY_START]
    p, r = table[number + 1, FIRST_STEP] - first, table[number + 1, BOUNDARY_START] - start
    return Front(
        first,
        p,
        tree.boundaries[start : start + r],
        tree.relative_indices[start : start + r],
        (table[number, PANEL_START], p + r, p),
        (table[number, UPDATE_START], r, r),
        table[number, LAST_CHILD],
        table[number, PREVIOUS_SIBLING],
    )


@subroutine
def assemble_panel(
    pattern: OrderedPattern,
    tree: AssemblyTree,
    front: Front,
    values: Array,
    stack: Array,
    panel: Array,
    local_rows: Indices,
    symmetric: bool,
    transposed: bool,
) -> None:
    """Fill the panel from the matrix's entries and from the children's update matrices.

    Column j takes the `values` in pivot j's row of the pattern. If `symmetric`, the upper triangle is left zero.
    If `transposed`, the children give their rows in place of their columns. `local_rows` is workspace.
    """
    first, p, r = front.first, front.pivots, len(front.boundary)
    for i in range(p):
        local_rows[first + i] = i
    for i in range(r):
        local_rows[front.boundary[i]] = p + i
    for j in range(p):
        for i in range(p + r):
            panel[i, j] = 0.0
        row, lowest = pattern.rows[first + j], first + j if symmetric else first
        for entry in range(pattern.row_starts[row], pattern.row_starts[row + 1]):
            step = pattern.column_steps[entry]
            if step >= lowest:
                panel[local_rows[step], j] = values[entry]
    next_child = front.last_child
    while next_child >= 0:
        child = front_at(tree, next_child)
        update, places = view(stack, child.update), child.relative_indices
        for j in range(len(places)):
            column = places[j]
            if column >= p:
                break
            if transposed:
                for i in range(len(places)):
                    panel[places[i], column] += update[j, i]
            else:
                _add_column(update[:, j], places, j if symmetric else 0, panel[:, column], 0)
        next_child = child.previous_sibling


@subroutine
def extend_add(tree: AssemblyTree, front: Front, stack: Array, symmetric: bool) -> None:
    """Add to the front's update matrix the part of its children's that did not go into its panel.

    If `symmetric`, only the lower triangles are read and written. The root's update matrix starts from zero.
    """
    p, r = front.pivots, len(front.boundary)
    target = view(stack, front.update)
    for j in range(0 if p else r):
        for i in range(r):
            target[i, j] = 0.0
    next_child = front.last_child
    while next_child >= 0:
        child = front_at(tree, next_child)
        update, places = view(stack, child.update), child.relative_indices
        in_panel = 0
        for j in range(len(places)):
            if places[j] < p:
                in_panel += 1
                continue
            _add_column(update[:, j], places, j if symmetric else in_panel, target[:, places[j] - p], p)
        next_child = child.previous_sibling


@subroutine(forceinline=True)
def _add_column(source: Array, places: Indices, start: int, target: Array, offset: int) -> None:
    """Add the source's entries from `start` on to the target, at their ascending `places` less the `offset`."""
    i = start
    while i + LANES <= len(places):
        first = np.int64(places[np.uint64(i)]) - offset
        if places[np.uint64(i + LANES - 1)] - offset == first + LANES - 1:
            store(target, first, load(target, first) + load(source, i))
        else:
            for k in range(LANES):
                target[np.uint64(places[np.uint64(i + k)] - offset)] += source[np.uint64(i + k)]
        i += LANES
    for k in range(np.uint64(i), np.uint64(len(places))):
        target[np.uint64(places[k] - offset)] += source[k]


@subroutine
def copy_matrix(source: Array, target: Array) -> None:
    """Copy one matrix to another of the same shape."""
    for j in range(source.shape[1]):
        for i in range(source.shape[0]):
            target[i, j] = source[i, j]
