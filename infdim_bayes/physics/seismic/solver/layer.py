"""The cells of the absorbing layer, which are extruded from the absorbing faces of the mesh.

The absorbing boundary falls into *sides*, which meet at sharp edges. The sides are extruded one after another, each
together with the flanks that the earlier ones turn towards it, which fills the edges and the corners. Each point of
the layer takes the medium of the point of the mesh from which it came. A side is extruded along its normal, or along
the free surface that it meets, since a kink in that surface would reflect. Along a plane side the layer is then the
mesh's exact continuation. Along a curved one it ignores the curvature, and so reflects.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from infdim_bayes.extend import Array
from infdim_bayes.fem.geometry.cell_maps import Indices
from infdim_bayes.physics.seismic.solver.quadrature import Face, Geometry, Quadrature

SHARP_CONVEX, SHARP_CONCAVE = np.cos(np.radians([20, 50]))
"""Two faces meet at a sharp edge if the product of their normals is below these, for each kind of edge.

A convex edge of 45 degrees that was taken for part of a curved side left errors of 30 %. Much blunter ones would be
filled with thin wedges, which shorten the step. At a concave edge the sides' layers part, which reflects more than a
bend of under 50 degrees does.
"""
MAX_LEAN = np.radians(55)
"""The layer follows a free surface that leaves a side within this angle of its normal. From 60 degrees, waves grew."""
DEPTH_BITS = 7
"""A point's `code` holds its depth in nodes beyond each side, in so many bits."""
MAX_SIDES = 9
"""The codes hold this many sides. Where the boundary has more, some that do not touch are treated as one."""


class LayerCells(NamedTuple):
    """These are cells of the layer. Their first reference axes point out of the sides.

    Attributes:
        geometry: Their inverse Jacobians and quadrature weights.
        origins: The flat index of the point of the mesh from which each point came.
        codes: The depths of each point.
        sides: For each cell and reference axis, the side out of which it points, or -1.
    """

    geometry: Geometry
    origins: Indices
    codes: Indices
    sides: Indices

    def take(self, cells: Indices) -> "LayerCells":
        """Return some of the cells."""
        return LayerCells(
            Geometry(*(each[cells] for each in self.geometry)), *(each[cells] for each in self[1:])
        )


class Side(NamedTuple):
    """This is one side of the absorbing boundary.

    Attributes:
        faces: For each face of the reference cell, this rank's cells in which it lies on the side.
        thickness: That of the layer's cells beyond it.
        facing: The mean over its faces of the normal's outer product with itself.
    """

    faces: Sequence[tuple[Indices, Face]]
    thickness: float
    facing: Array

    @property
    def cells(self) -> Indices:
        """This rank's cells of the mesh that lie along it."""
        return np.concatenate([cells for cells, _ in self.faces])


def depths(codes: Indices, side: Indices | int) -> Indices:
    """Return how many nodes deep the points with these codes lie beyond a side."""
    return (codes >> (DEPTH_BITS * side)) & (2**DEPTH_BITS - 1)


def find_sides(
    points: Quadrature, geometry: Geometry, nodes: Indices, absorbs: np.ndarray, allowed: Array
) -> list[Side]:
    """Return the sides of the absorbing boundary. The call is collective.

    Args:
        nodes: The node of each point of the mesh.
        absorbs: Whether each face of each cell absorbs.
        allowed: The thickness that the waves allow beyond each cell. A side's cells take the least of these, unless
            the mesh's own are typically thicker.
    """
    labels, total = _sides_of_faces(points, geometry, nodes, absorbs)
    sides = []
    for side in range(total):
        faces = points.faces_where(labels == side)
        across = np.concatenate([geometry.inverses_on(*each)[:, 0, each[1].axis] for each in faces])
        across = points.gathered(across)
        extents = 1 / np.linalg.norm(across, axis=1)
        thickness = max(float(np.median(extents)), -points.largest(-allowed[(labels == side).any(axis=1)]))
        sides.append(Side(faces, thickness, (across.T * extents**2) @ across / len(across)))
    return sides


def extrude(
    points: Quadrature, geometry: Geometry, nodes: Indices, sides: list[Side], is_free: np.ndarray, count: int
) -> LayerCells:
    """Return this rank's part of a layer that is `count` cells deep beyond these sides. The call is collective.

    Args:
        is_free: Whether each face of each cell lies on a free surface.
    """
    shape, dim = nodes.shape, points.dim
    own = LayerCells(
        geometry,
        np.arange(nodes.size, dtype=np.int32).reshape(shape),
        np.broadcast_to(np.int64(0), shape),
        np.full((len(nodes), dim), -1),
    )
    blocks: list[LayerCells] = []
    surface = _normals(points, geometry, nodes, points.faces_where(is_free))
    for side, (chosen, thickness, _) in enumerate(sides):
        directions = _directions(points, _normals(points, geometry, nodes, chosen), surface)
        bases = [(own, *each) for each in chosen]
        bases += [
            (block, _flanks(block, face, nodes, directions), face)
            for block in blocks
            for face in points.faces
        ]
        blocks += [
            _extruded(
                points,
                block,
                cells,
                face,
                thickness * directions[_base_nodes(block, cells, face, nodes)],
                side,
                count,
            )
            for block, cells, face in bases
            if len(cells)
        ]
    return _joined(blocks or [own.take(np.zeros(0, int))])


def _base_nodes(block: LayerCells, cells: Indices, face: Face, nodes: Indices) -> Indices:
    return nodes.ravel()[block.origins[cells[:, None], face.points]]


def _normals(
    points: Quadrature, geometry: Geometry, nodes: Indices, chosen: Sequence[tuple[Indices, Face]]
) -> Array:
    """Return the unit normal of the chosen faces at each node, which is zero off them. The call is collective."""
    on = np.concatenate([nodes[cells[:, None], face.points] for cells, face in chosen])
    areas = np.concatenate([geometry.areas(*each, points.end_weight) for each in chosen])
    sums = points.summed(on.ravel(), areas.reshape(-1, points.dim))
    return sums / np.maximum(np.linalg.norm(sums, axis=1, keepdims=True), 1e-300)


def _directions(points: Quadrature, normals: Array, surface: Array) -> Array:
    """Return the direction of the layer at each node of a side, given its normals and those of the free surface.

    It is the normal plus the tangential part of one vector, so that it is constant along a plane side. That vector is
    fitted by least squares to make the direction lie in the free surface where the two meet. The call is collective.
    """
    owned = slice(points.space.dofmap.index_map.size_local)
    meets = normals[owned].any(axis=1) & surface[owned].any(axis=1)
    side, free = (points.gathered(each[owned][meets]) for each in (normals, surface))
    sines = (side * free).sum(axis=1)
    is_followed = np.abs(sines) < np.sin(MAX_LEAN)
    if np.abs(sines[is_followed]).max(initial=0) < 1e-9:
        return normals
    # A component that the edge hardly determines is left at zero.
    lean = np.linalg.lstsq((free - sines[:, None] * side)[is_followed], -sines[is_followed], rcond=0.5)[0]
    tangents = normals.any(axis=1, keepdims=True) * lean - (normals @ lean)[:, None] * normals
    lengths = np.linalg.norm(tangents, axis=1, keepdims=True)
    return normals + tangents / np.maximum(lengths / np.tan(MAX_LEAN), 1)


def _flanks(block: LayerCells, face: Face, nodes: Indices, directions: Array) -> Indices:
    """Return the cells whose face stands on a convex edge of the side that is extruded in these directions."""
    cells = np.flatnonzero(block.sides[:, face.axis] < 0)
    outward = block.geometry.areas(cells, face, 1.0)
    alignment = (outward * directions[_base_nodes(block, cells, face, nodes)]).sum(axis=-1)
    return cells[(alignment > 0.1 * np.linalg.norm(outward, axis=-1)).all(axis=1)]


def _extruded(
    points: Quadrature, block: LayerCells, cells: Indices, face: Face, steps: Array, side: int, count: int
) -> LayerCells:
    """Return `count` cells beyond the face of each of these cells, where `steps` crosses one at each point."""
    tangents = np.delete(np.linalg.inv(block.geometry.inverses_on(cells, face)), face.axis, axis=-1)
    jacobians = np.concatenate([steps[..., None], tangents], axis=-1)

    def spread(on_face: np.ndarray) -> np.ndarray:
        return on_face.repeat(count, axis=0).repeat(points.degree + 1, axis=1)

    inverses, volumes = np.linalg.inv(jacobians), spread(np.abs(np.linalg.det(jacobians))) * points.weights
    is_affine = np.abs(inverses - inverses[:, :1]).max() < 1e-11 * np.abs(inverses).max()
    inverses = inverses[:, :1].repeat(count, axis=0) if is_affine else spread(inverses)
    origins, codes = (spread(each[cells[:, None], face.points]) for each in (block.origins, block.codes))
    depth = np.tile(np.arange(count), len(cells))[:, None] * points.degree + points.indices[0]
    sides = np.insert(np.delete(block.sides[cells], face.axis, axis=1), 0, side, axis=1).repeat(count, axis=0)
    return LayerCells(Geometry(inverses, volumes), origins, codes + (depth << (DEPTH_BITS * side)), sides)


def joined_geometry(parts: list[Geometry]) -> Geometry:
    """Return the geometry of all these cells."""
    count = max(each.inverses.shape[1] for each in parts)
    inverses = [np.broadcast_to(each, (len(each), count, *each.shape[2:])) for each, _ in parts]
    return Geometry(np.concatenate(inverses), np.concatenate([each.volumes for each in parts]))


def _joined(blocks: list[LayerCells]) -> LayerCells:
    """Return all cells, with those first that have the fewest stretched axes."""
    geometries, *arrays = zip(*sorted(blocks, key=lambda block: (block.sides[:1] >= 0).sum()), strict=True)
    return LayerCells(joined_geometry(list(geometries)), *map(np.concatenate, arrays))


def _sides_of_faces(
    points: Quadrature, geometry: Geometry, nodes: Indices, absorbs: np.ndarray
) -> tuple[Indices, int]:
    """Return the side of each face of each cell, or -1, and the number of sides. Every rank finds them all."""
    is_corner = (points.indices % points.degree == 0).all(axis=0)
    rows = []
    for cells, face in points.faces_where(absorbs):
        corners = face.points[is_corner[face.points]]
        local = nodes[cells[:, None], corners]
        vertices = points.space.dofmap.index_map.local_to_global(local.ravel()).reshape(local.shape)
        centres = points.coordinates(cells)[:, face.points].mean(axis=1)
        rows.append((vertices, geometry.areas(cells, face, 1.0).sum(axis=1), centres))
    gathered = points.comm.allgather([np.concatenate(each) for each in zip(*rows, strict=True)])
    sides = _sides(*map(np.concatenate, zip(*gathered, strict=True)))
    first = sum(len(each[0]) for each in gathered[: points.comm.rank])
    labels = np.full(absorbs.shape, -1)
    labels.T[absorbs.T] = sides[first : first + absorbs.sum()]
    return labels, int(sides.max(initial=-1)) + 1


def _sides(vertices: Indices, areas: Array, centres: Array) -> Indices:
    """Return the side of each face. The numbers do not depend on the order of the faces."""
    if not len(vertices):
        return np.zeros(0, int)
    normals = areas / np.linalg.norm(areas, axis=1, keepdims=True)
    faces, columns = (
        np.arange(len(vertices)).repeat(vertices.shape[1]),
        np.unique(vertices, return_inverse=True)[1],
    )
    incidence = coo_array((np.ones(len(faces)), (faces, columns.ravel()))).tocsr()
    first, second = (incidence @ incidence.T).tocoo().coords
    is_convex = ((normals[first] - normals[second]) * (centres[first] - centres[second])).sum(axis=1) > 0
    cosines = (normals[first] * normals[second]).sum(axis=1)
    is_smooth = cosines > np.where(is_convex, SHARP_CONVEX, SHARP_CONCAVE)
    graph = coo_array((np.ones(is_smooth.sum()), (first[is_smooth], second[is_smooth])), (len(vertices),) * 2)
    count, patches = connected_components(graph, directed=False)
    touching = coo_array((np.ones(len(first)), (patches[first], patches[second]))).tocsr()
    places = np.hstack([normals, (centres - centres.min(axis=0)) / (np.ptp(centres) or 1.0)])
    keys = [(np.bincount(patches, each) / np.bincount(patches)).round(7) for each in places.T]
    sides = np.full(count, -1)
    for turn, patch in enumerate(np.lexsort(keys[::-1])):
        taken = sides[touching.indices[touching.indptr[patch] : touching.indptr[patch + 1]]]
        choices = (turn + np.arange(MAX_SIDES)) % MAX_SIDES
        sides[patch] = choices[np.isin(choices, taken).argmin()]
    return np.unique(sides, return_inverse=True)[1][patches]
