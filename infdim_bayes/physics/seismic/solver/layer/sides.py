"""The sides of the absorbing boundary, which meet at sharp convex edges."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from infdim_bayes.errors import InputError
from infdim_bayes.extend import Array
from infdim_bayes.fem.geometry.cell_maps import Indices
from infdim_bayes.fem.geometry.locate import point_text
from infdim_bayes.physics.seismic.solver.layer.directions import (
    EDGES,
    Corners,
    directions_of,
    leans,
    means_over,
    unit,
)
from infdim_bayes.physics.seismic.solver.quadrature import Face, Geometry, Quadrature
from infdim_bayes.runtime.collectives import global_numbers

SHARP = np.cos(np.radians(20))
"""An edge is sharp if the layers on its two sides part, at an angle whose cosine is below this.

Blunter edges would be filled with thin wedges, which shorten the step.
"""
MAX_SLANT = np.radians(60)
"""A boundary is refused if the layer would leave it at a greater angle to its normal, where waves grew."""
PATH_POINTS = 33
"""A path is tried at so many points for whether it leaves the mesh."""
MAX_SIDES = 9
"""The codes of the layer's points hold this many sides. Where there are more, some that do not touch count as one."""


class Side(NamedTuple):
    """This is one side of the absorbing boundary.

    Attributes:
        faces: For each face of the reference cell, this rank's cells in which it lies on the side.
        directions: Those of the layer, at the corners of these faces in their order.
        thickness: That of the layer's cells beyond it.
        cut: How many of those cells deep the survey's straight paths run where they cut across a dent, and the place.
        slant: The mean of 1 / cos^2 of the angles between the directions and the normals.
        steepest: Its greatest value on the faces beyond which the layer does not fan out.
        facing: The mean over its faces of the normal's outer product with itself.
    """

    faces: Sequence[tuple[Indices, Face]]
    directions: Array
    thickness: float
    cut: tuple[float, str]
    slant: float
    steepest: float
    facing: Array

    @property
    def cells(self) -> Indices:
        """This rank's cells of the mesh that lie along it."""
        return np.concatenate([cells for cells, _ in self.faces])


class Edges(NamedTuple):
    """These are the edges at which two absorbing faces meet. In 2D they are vertices.

    Attributes:
        faces: The two faces of each, as two rows.
        ends: For each of those, its corners that lie on the edge.
    """

    faces: Indices
    ends: Indices


def misshapen(place: str, fault: str) -> InputError:
    """Return the error for an absorbing boundary that no layer can be matched to."""
    return InputError(
        f"the absorbing boundary {fault} near {place}, where a layer cannot be matched to it. Make it flatter, as with "
        "a level bottom under hills, or leave that part out of `absorbing` if it is a free surface. Dashpots, with "
        "layer=0, take any shape but echo"
    )


def find_sides(
    points: Quadrature,
    geometry: Geometry,
    nodes: Indices,
    absorbs: np.ndarray,
    is_free: np.ndarray,
    allowed: Array,
    paths: tuple[Array, Array],
) -> list[Side]:
    """Return the sides of the absorbing boundary. The call is collective, and every rank finds them all.

    Args:
        nodes: The node of each point of the mesh.
        absorbs: Whether each face of each cell absorbs.
        is_free: Whether it lies on a free surface.
        allowed: The thickness that the waves allow beyond each cell. A side's cells take the least of these, unless
            the mesh's own are typically thicker.
        paths: The places of the source and of the receiver, each for the same traces.
    """
    if not points.largest(absorbs) > 0:
        return []
    corners = _corners(points, geometry, nodes, absorbs, is_free)
    edges = _shared_edges(corners)
    patches, directions = _patches(corners, edges)
    if (angles := leans(directions, corners)).max() > MAX_SLANT:
        raise misshapen(_greatest(angles, corners)[1], "is notched, or bends too steeply,")
    cuts, slants = _cuts(corners, edges, directions, paths), np.cos(angles) ** -2
    is_parallel = np.ptp(directions, axis=1).max(axis=1) < 1e-9
    numbers, own = _numbers(corners, edges.faces, patches), global_numbers(points.comm, absorbs.sum())
    labels, sides = np.full(absorbs.shape, -1), []
    labels.T[absorbs.T] = numbers[own]
    for side in range(numbers.max() + 1):
        faces = points.faces_where(labels == side)
        across = np.concatenate([geometry.inverses_on(*each)[:, 0, each[1].axis] for each in faces])
        across = points.gathered(across)
        extents = 1 / np.linalg.norm(across, axis=1)
        thickness = max(float(np.median(extents)), -points.largest(-allowed[(labels == side).any(axis=1)]))
        facing = (across.T * extents**2) @ across / len(across)
        is_on = numbers == side
        depth, place = _greatest(cuts[is_on], corners.take(is_on))
        slant, steepest = slants[is_on].mean(), slants[is_on & is_parallel].max(initial=1.0)
        mine = directions[own][is_on[own]]
        sides.append(Side(faces, mine, thickness, (depth / thickness, place), slant, steepest, facing))
    return sides


def _cuts(corners: Corners, edges: Edges, directions: Array, paths: tuple[Array, Array]) -> Array:
    """Return for each corner the greatest depth in the layer of the paths' points that are nearest to its face."""
    centres, normals = corners.places.mean(axis=1), corners.normals.mean(axis=1)
    cuts, (first, second) = np.zeros(len(centres)), edges.faces
    is_concave = np.vecdot(normals[first] - normals[second], unit(centres[first] - centres[second])) < -1e-6
    if is_concave.any():
        sources, receivers = paths
        x = np.concatenate(sources + np.linspace(0, 1, PATH_POINTS)[:, None, None] * (receivers - sources))
        faces, rates = KDTree(centres).query(x)[1], np.vecdot(directions.mean(axis=1), normals)
        np.maximum.at(cuts, faces, np.vecdot(x - centres[faces], normals[faces]) / rates[faces])
    return np.broadcast_to(cuts[:, None], corners.vertices.shape)


def _greatest(values: Array, corners: Corners) -> tuple[float, str]:
    """Return the greatest of these values at the corners, and its place as a message gives it."""
    place = corners.places[np.unravel_index(values.argmax(), values.shape)]
    place = np.where(np.abs(place) > 1e-9 * np.abs(corners.places).max(), place, 0.0)
    return float(values.max()), point_text(place)


def _corners(
    points: Quadrature, geometry: Geometry, nodes: Indices, absorbs: np.ndarray, is_free: np.ndarray
) -> Corners:
    """Return those of the absorbing faces of all ranks."""
    free = points.faces_where(is_free)
    areas = np.concatenate([geometry.areas(*each, 1.0) for each in free])
    surface = points.summed(nodes_on(nodes, free).ravel(), areas.reshape(-1, points.dim))
    is_corner, rows = (points.indices % points.degree == 0).all(axis=0), []
    for cells, face in points.faces_where(absorbs):
        ends = face._replace(points=face.points[is_corner[face.points]])
        local = nodes[cells[:, None], ends.points]
        vertices = points.space.dofmap.index_map.local_to_global(local.ravel()).reshape(local.shape)
        places, normals = points.coordinates(cells)[:, ends.points], unit(geometry.areas(cells, ends, 1.0))
        rows.append((vertices, places, normals, unit(surface[local])))
    return Corners(*(points.gathered(np.concatenate(each)) for each in zip(*rows, strict=True)))


def nodes_on(nodes: Indices, faces: Sequence[tuple[Indices, Face]]) -> Indices:
    """Return the nodes of each of these faces, given that of each point of the mesh."""
    return np.concatenate([nodes[cells[:, None], face.points] for cells, face in faces])


def _shared_edges(corners: Corners) -> Edges:
    """Return the edges that two of these faces share."""
    dim = corners.places.shape[-1]
    ends = EDGES[dim] if dim == 3 else EDGES[dim].T
    keys = np.sort(corners.vertices[:, ends]).reshape(-1, dim - 1)
    order = np.lexsort(keys.T)
    twins = np.flatnonzero((np.diff(keys[order], axis=0) == 0).all(axis=1))
    faces, which = np.divmod(order[[twins, twins + 1]], len(ends))
    return Edges(faces, ends[which])


def _patches(corners: Corners, edges: Edges) -> tuple[Indices, Array]:
    """Number the connected parts of the boundary between sharp edges, and return the layer's directions too.

    Whether an edge is sharp depends on the directions, and those depend on the patches: the ridges of a rough side
    are sharp only until the valleys between them have each been given one direction. So patches are joined until none
    is left to join.
    """
    count, is_joined = len(corners.vertices), ~_is_sharp(corners, edges, corners.normals)
    while True:
        graph = coo_array((np.ones(is_joined.sum()), tuple(edges.faces[:, is_joined])), (count, count))
        patches = connected_components(graph, directed=False)[1]
        directions = _by_patch(patches, lambda faces: directions_of(corners.take(faces)))
        is_blunt = ~_is_sharp(corners, edges, directions) | _is_crowded(corners, edges, patches)
        if not (is_blunt & np.not_equal(*patches[edges.faces])).any():
            return patches, directions
        is_joined |= is_blunt


def _by_patch(patches: Indices, function: Callable[[Indices], Array]) -> Array:
    """Return a row for each face, from a function that gives those of the faces of one patch."""
    order = np.argsort(patches, kind="stable")
    rows = map(function, np.split(order, np.bincount(patches).cumsum()[:-1]))
    return np.concatenate(list(rows))[np.argsort(order)]


def _is_sharp(corners: Corners, edges: Edges, directions: Array) -> np.ndarray:
    """Return for each edge whether it is sharp at both ends, as seen along it."""
    ends = corners.places[edges.faces[0, :, None], edges.ends[0]]
    along = unit(ends[:, -1:] - ends[:, :1])
    order = np.argsort(corners.vertices[edges.faces[..., None], edges.ends])

    def across(vectors: Array) -> Array:
        return unit(vectors - np.vecdot(vectors, along)[..., None] * along)

    first, second = across(directions[edges.faces[..., None], np.take_along_axis(edges.ends, order, -1)])
    inward = across(corners.places[edges.faces].mean(axis=2, keepdims=True) - ends[:, :1])
    do_part = np.vecdot(first - second, inward[0] - inward[1]) > 0
    return (do_part & (np.vecdot(first, second) < SHARP)).all(axis=1)


def _is_crowded(corners: Corners, edges: Edges, patches: Indices) -> np.ndarray:
    """Return for each edge whether more patches meet at an end of it than a cell has axes to point out of them."""
    meetings = np.unique(corners.vertices * len(patches) + patches[:, None])
    vertices, counts = np.unique(meetings // len(patches), return_counts=True)
    ends = corners.vertices[edges.faces[0, :, None], edges.ends[0]]
    return np.isin(ends, vertices[counts > corners.places.shape[-1]]).any(axis=1)


def _numbers(corners: Corners, pairs: Indices, patches: Indices) -> Indices:
    """Return the side of each face. The numbers do not depend on the order of the faces."""
    links = patches[np.hstack([pairs, pairs[::-1]])]
    touching = coo_array((np.ones(links.shape[1]), tuple(links)), (patches.max() + 1,) * 2).tocsr()
    normals, centres = unit(corners.normals.mean(axis=1)), corners.places.mean(axis=1)
    keys = np.hstack([normals, (centres - centres.min(axis=0)) / (np.ptp(centres) or 1.0)])
    sides = np.full(patches.max() + 1, -1)
    for turn, patch in enumerate(np.lexsort(means_over(patches, keys).round(7).T[::-1])):
        taken = sides[touching.indices[touching.indptr[patch] : touching.indptr[patch + 1]]]
        choices = (turn + np.arange(MAX_SIDES)) % MAX_SIDES
        sides[patch] = choices[np.isin(choices, taken).argmin()]
    return np.unique(sides, return_inverse=True)[1][patches]
