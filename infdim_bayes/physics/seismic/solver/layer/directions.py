"""The directions in which the layer leaves one patch of the absorbing boundary.

The layer holds the points x + r D(x), for x on the patch and a complex depth r. It is perfectly matched for any field
D, but the kernel can only stretch a cell along its own axes. So along each edge of a face, D must change by a multiple
of that edge, which is the *curvature* there. Three fields do so, and they still do once a constant vector is added.
That vector turns them along a free surface, where a kink would reflect.

- A constant one does on any patch, however rough.
- The normals do on a convex curve, and on a convex surface whose edges follow its lines of curvature, as a cylinder's.
- Rays from one point do on any patch that is seen whole from there, such as a ball's.
"""

from typing import NamedTuple

import numpy as np
from scipy.optimize import nnls

from infdim_bayes.extend import Array
from infdim_bayes.fem.geometry.cell_maps import Indices

FLAT = np.radians(25)
"""A patch whose normals all lie within this angle of one direction takes that, which costs the least."""
MAX_LEAN = np.radians(55)
"""The layer follows a free surface that leaves a side within this angle of its normal. From 60 degrees, waves grew."""
MAX_TWIST = 0.002
"""The normals serve if, beyond the curvature, they change by at most this share of their whole change.

A faint dent in an oval, for which that share was 0.02, left errors of 0.9 %.
"""
EDGES = {2: np.array([[0, 1]]), 3: np.array([[0, 1], [2, 3], [0, 2], [1, 3]])}
"""The corners at the ends of a face's edges, by the dimension of the mesh."""


class Corners(NamedTuple):
    """These arrays go by face and by corner, with the face's first reference coordinate fastest.

    Attributes:
        vertices: Their global numbers.
        places: Their coordinates.
        normals: The face's own unit normal.
        surface: The unit normal of the free surface, or zero away from it.
    """

    vertices: Indices
    places: Array
    normals: Array
    surface: Array

    def take(self, faces: np.ndarray) -> "Corners":
        """Return those of some faces."""
        return Corners(*(each[faces] for each in self))


def unit(vectors: Array) -> Array:
    """Return the vectors along the last axis with the length 1. Zero stays zero."""
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-300)


def means_over(labels: Indices, rows: Array) -> Array:
    """Return the mean of the rows with each label."""
    return np.column_stack([np.bincount(labels, each) for each in rows.T]) / np.bincount(labels)[:, None]


def curvatures(changes: Array, edges: Array) -> Array:
    """Return the multiples of the edges that best fit the direction's changes along them. None is below 0."""
    return np.maximum(np.vecdot(changes, edges) / np.vecdot(edges, edges), 0.0)


def directions_of(corners: Corners) -> Array:
    """Return the direction at each corner of a patch. Its component along the normal is at most about 1."""
    axis = _axis(corners.normals)
    constant = np.broadcast_to(axis, corners.normals.shape)
    if (spread := leans(constant, corners).max()) > FLAT:
        normals = _mitred(corners)
        is_twisted = _twist(normals, corners.places) > MAX_TWIST
        curved = _rays(corners) if is_twisted else normals
        if not is_twisted or leans(curved, corners).max() < spread:
            curved = _leant(curved, corners.surface, 0 * axis)
            return curved / max(np.vecdot(curved, corners.normals).max(), 1e-6)
    return _leant(constant, corners.surface, axis)


def leans(directions: Array, corners: Corners) -> Array:
    """Return the angle between the direction and the normal at each corner."""
    return np.arccos(np.clip(np.vecdot(unit(directions), corners.normals), -1, 1))


def _axis(normals: Array) -> Array:
    """Return that of the narrowest cone that holds the normals. It points to the nearest point of their convex hull."""
    columns = normals.reshape(-1, normals.shape[-1]).T
    if np.ptp(columns, axis=1).max() < 1e-9:
        return unit(columns.mean(axis=1))
    weights = nnls(np.vstack([columns, np.ones(columns.shape[1])]), np.append(0 * columns[:, 0], 1))[0]
    return unit(columns @ weights)


def _mitred(corners: Corners) -> Array:
    """Return the normals at the vertices, lengthened so that each face moves parallel to itself."""
    labels = np.unique(corners.vertices, return_inverse=True)[1].ravel()
    means = means_over(labels, corners.normals.reshape(len(labels), -1))[labels].reshape(corners.places.shape)
    return means / np.maximum(np.vecdot(means, means), 1e-12)[..., None]


def _twist(directions: Array, places: Array) -> float:
    """Return the share of the directions' change along the edges that no curvature explains."""
    starts, ends = EDGES[places.shape[-1]].T
    changes, edges = (each[:, ends] - each[:, starts] for each in (directions, places))
    rest = changes - curvatures(changes, edges)[..., None] * edges
    return float(np.linalg.norm(rest, axis=-1).sum() / max(np.linalg.norm(changes, axis=-1).sum(), 1e-300))


def _rays(corners: Corners) -> Array:
    """Return the field a + k x with k >= 0 that is nearest to the normals."""
    mean, offsets = corners.normals.mean(axis=(0, 1)), corners.places - corners.places.mean(axis=(0, 1))
    return mean + curvatures(corners.normals.ravel(), offsets.ravel()) * offsets


def _leant(directions: Array, surface: Array, fixed: Array) -> Array:
    """Add the one vector, at right angles to `fixed`, with which the directions best follow the free surface."""
    sines = np.vecdot(unit(directions), surface)
    is_followed = surface.any(axis=-1) & (np.abs(sines) < np.sin(MAX_LEAN))
    if np.abs(sines[is_followed]).max(initial=0) < 1e-9:
        return directions
    free = surface[is_followed]
    misses = np.vecdot(directions[is_followed], free)
    # A component that the edge hardly determines is left at zero.
    lean = np.linalg.lstsq(free - np.outer(free @ fixed, fixed), -misses, rcond=0.5)[0]
    return directions + lean / max(np.linalg.norm(lean) / np.tan(MAX_LEAN), 1)
