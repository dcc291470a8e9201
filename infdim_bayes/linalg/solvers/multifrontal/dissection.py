"""A quick nested dissection, whose separators are level sets of the distances from a few far-flung nodes.

George and Liu (SIAM J. Numer. Anal. 15, 1978) search each part anew for its level sets. Here the whole graph is
searched a few times, and the distances then serve as coordinates, so that no cut needs to look at an edge.

A node's *key* is twice its distance, plus one if it has a neighbour further out. No edge joins the keys below an odd
one to those above it, so the nodes with that key are a separator.
"""

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from infdim_bayes.linalg.solvers.multifrontal.fronts import Indices
from infdim_bayes.runtime.compilation import kernel, subroutine

LANDMARKS = 8
"""The number of nodes from which distances are taken: by judgement, as many as a cube has corners."""
LEAF = 8
"""A part with so many nodes is not cut, since its front would be merged with its neighbours anyway."""
MAX_CUBES = 100
"""The cubes of the separators' sizes add up to about 2 n^2 in a solid, for each unknown at a node. Beyond this many
times n^2, a few long rows have brought all nodes close together, as the unknown of a global constraint does."""


def level_set_order(matrix: scipy.sparse.csr_array) -> Indices | None:
    """Return the rows of a symmetric pattern in an order of elimination, or None if its level sets are too large."""
    size, graph = matrix.shape[0], (matrix.indptr.astype(np.uint32), matrix.indices.astype(np.uint32))
    keys, queue = np.full((LANDMARKS + 1, size), -1, np.int32), np.empty(size, np.uint32)
    _search(*graph, 0, keys[0], queue)
    nearest = keys[0]
    for number, row in enumerate(keys[1:]):
        _search(*graph, int(nearest.argmax()), row, queue)
        nearest = np.minimum(nearest, row) if number else row
    order, counts = np.arange(size, dtype=np.uint32), np.zeros((LANDMARKS, keys.max() + 2), np.uint32)
    cubes = _dissect(keys[1:].T.copy().view(np.uint32), order, queue, np.zeros(size, np.uint32), counts)
    return order if cubes <= MAX_CUBES * size**2 else None


@kernel
def _search(
    starts: Indices, columns: Indices, landmark: int, keys: NDArray[np.int32], queue: Indices
) -> None:
    """Replace the negative `keys`, breadth first. Each further component counts on from where the last one ended."""
    queue[0], keys[landmark] = landmark, 0
    found, unseen = 1, 0
    for place in range(len(queue)):
        if place == found:
            while keys[unseen] >= 0:
                unseen += 1
            queue[found], keys[unseen] = unseen, keys[queue[place - 1]] + 4
            found += 1
        node = queue[place]
        key, leads_on = keys[node], False
        for entry in range(starts[node], starts[node + 1]):
            other = columns[np.uint64(entry)]
            if keys[other] < 0:
                queue[np.uint64(found)], keys[other] = other, key + 2
                found += 1
            leads_on |= keys[other] > key + 1
        keys[node] += leads_on


@kernel
def _dissect(keys: Indices, order: Indices, spare: Indices, ends: Indices, counts: Indices) -> float:
    """Sort each part of `order` into its two halves and then their separator, from the whole down.

    `ends` has the end of the part that starts at each place, or zero within a separator. `counts` is zero.
    The result is the sum of the cubed sizes of the separators, and of the parts that were not cut.
    """
    start, ends[0], cubes = 0, len(order), 0.0
    while start < len(order):
        end = int(np.int64(ends[start]))
        landmark, cut, below, above = -1, 0, 0, 0
        if end - start > LEAF:
            landmark, cut, below, above = _best_cut(keys, order[start:end], counts)
        cubes += float(max(end - start - below - above, 0)) ** 3
        if landmark < 0:
            start = max(end, start + 1)
            continue
        first, second, third = start, start + below, start + below + above
        ends[first], ends[second] = second, third
        for node in order[start:end]:
            key = keys[node, landmark]
            spare[np.uint64(first if key < cut else second if key > cut else third)] = node
            first, second, third = first + (key < cut), second + (key > cut), third + (key == cut)
        for place in range(start, end):
            order[place] = spare[place]
    return cubes


@subroutine
def _best_cut(keys: Indices, nodes: Indices, counts: Indices) -> tuple[int, int, int, int]:
    """Return the landmark and the key of the smallest separator beside the product of its sides' sizes, and those.

    The landmark is -1 if nothing separates the nodes.
    """
    best, least = (-1, 0, 0, 0), np.inf
    for landmark in range(LANDMARKS):
        row, lowest, highest = counts[landmark], keys[nodes[0], landmark], keys[nodes[0], landmark]
        for node in nodes:
            key = keys[node, landmark]
            row[key] += 1
            lowest, highest = min(lowest, key), max(highest, key)
        below = 0
        for cut in range(np.int64(lowest), np.int64(highest) + 1):
            on, row[cut] = int(np.int64(row[cut])), 0
            above = len(nodes) - below - on
            if cut % 2 and on + 0.5 < least * below * above:
                best, least = (landmark, cut, below, above), (on + 0.5) / (below * above)
            below += on
    return best
