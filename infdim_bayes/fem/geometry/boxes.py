"""The axis-aligned bounding boxes of meshes."""

import numpy as np
from dolfinx.mesh import Mesh

from infdim_bayes.errors import InputError
from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.compilation import kernel

MAX_GAP = 0.01
"""Two boxes touch if the gap between them is at most this fraction of the target's diagonal. That allows for two
meshes of one curved boundary, and was chosen by judgement."""


def bounding_boxes(mesh: Mesh) -> tuple[Array, Array]:
    """Return the lower and upper corner of each rank's nodes, and those of the whole mesh. Collective."""
    x = mesh.geometry.x
    boxes = np.array(mesh.comm.allgather([x.min(axis=0, initial=np.inf), x.max(axis=0, initial=-np.inf)]))
    return boxes, np.array([boxes[:, 0].min(axis=0), boxes[:, 1].max(axis=0)])


def cells_near(mesh: Mesh, count: int, points: Array, padding: float) -> np.ndarray:
    """Return some of the first `count` cells, among which are all whose padded box holds one of the points.

    They are those whose nodes' box meets a voxel with such a point, on a grid of about as many voxels as cells.
    """
    x, side = mesh.geometry.x, int(count ** (1 / mesh.geometry.dim)) + 1
    low, high = np.array([(axis.min(), axis.max()) for axis in x.T]).T
    shape = np.where(high > low, side, 1)

    def voxels(places: Array) -> np.ndarray:
        return (
            ((places - low) * (shape / np.where(high > low, high - low, 1.0)))
            .clip(0, shape - 1)
            .astype(np.int32)
        )

    has_point, is_near = np.zeros(shape, bool), np.zeros(count, bool)
    for first, last in zip(voxels(points - 2 * padding), voxels(points + 2 * padding) + 1, strict=True):
        has_point[tuple(map(slice, first, last))] = True
    _mark_cells(mesh.geometry.dofmaps[0], voxels(x), has_point, is_near)
    return np.flatnonzero(is_near).astype(np.int32)


@kernel
def _mark_cells(nodes: np.ndarray, voxels: np.ndarray, has_point: np.ndarray, is_near: np.ndarray) -> None:
    for cell in range(len(is_near)):
        i0 = j0 = k0 = 2**30
        i1 = j1 = k1 = 0
        for node in nodes[cell]:
            i, j, k = voxels[node, 0], voxels[node, 1], voxels[node, 2]
            i0, j0, k0, i1, j1, k1 = min(i0, i), min(j0, j), min(k0, k), max(i1, i), max(j1, j), max(k1, k)
        for i in range(i0, i1 + 1):
            for j in range(j0, j1 + 1):
                for k in range(k0, k1 + 1):
                    is_near[cell] |= has_point[i, j, k]


def require_overlap(source: Mesh, target: Mesh, names: tuple[str, str], min_overlap: float = 0.0) -> None:
    """Refuse to carry a field between meshes that lie apart, as with another origin or other units. Collective.

    Args:
        source: The mesh that has the field.
        target: The mesh that is to get it.
        names: What the message calls the two.
        min_overlap: The least diagonal of the boxes' intersection, as a fraction of the target's. With zero, the
            source may be any small patch of the target or of its boundary.
    """
    (low, high), (lower, upper) = bounding_boxes(source)[1], bounding_boxes(target)[1]
    diagonal = np.linalg.norm(upper - lower)
    sides = np.minimum(high, upper) - np.maximum(low, lower)  # of the intersection; a negative one is a gap
    if -sides.min() > MAX_GAP * diagonal or np.linalg.norm(sides.clip(min=0.0)) < min_overlap * diagonal:
        raise InputError(f"{names[0]} spans {low} to {high}, away from {names[1]}: {lower} to {upper}")
