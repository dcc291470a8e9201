"""The cells of the absorbing layer, which are extruded from the absorbing faces of the mesh.

The sides are extruded one after another, each together with the flanks that the earlier ones turn towards it, which
fills the edges and the corners. Each point of the layer takes the medium of the point of the mesh from which it came.

Beyond a side with the curvature k, a length along the side grows by 1 + k r at the depth r. The stretch makes that
depth complex, so it stretches those lengths too, at the rate k / (1 + k r) times the integral of its own rate up to r.
These rates are the `bends`.
"""

from typing import NamedTuple

import numpy as np

from infdim_bayes.extend import Array
from infdim_bayes.fem.geometry.cell_maps import Indices
from infdim_bayes.physics.seismic.solver.layer.directions import curvatures
from infdim_bayes.physics.seismic.solver.layer.sides import Side, nodes_on
from infdim_bayes.physics.seismic.solver.quadrature import Face, Geometry, Quadrature

DEPTH_BITS = 7
"""A point's `code` holds its depth in nodes beyond each side, in so many bits."""


class LayerCells(NamedTuple):
    """These are cells of the layer. Their first reference axes point out of the sides.

    Attributes:
        geometry: Their inverse Jacobians and quadrature weights.
        origins: The flat index of the point of the mesh from which each point came.
        codes: The depths of each point.
        sides: For each cell and reference axis, the side out of which it points, or -1.
        bends: The rates of the stretches along the sides, by cell, point and reference axis. Where no side is curved,
            they have one point.
    """

    geometry: Geometry
    origins: Indices
    codes: Indices
    sides: Indices
    bends: Array

    def take(self, cells: Indices) -> "LayerCells":
        """Return some of the cells."""
        arrays: list[np.ndarray] = [each[cells] for each in self[1:]]
        return LayerCells(Geometry(*(each[cells] for each in self.geometry)), *arrays)


def depths(codes: Indices, side: Indices | int) -> Indices:
    """Return how many nodes deep the points with these codes lie beyond a side."""
    return (codes >> (DEPTH_BITS * side)) & (2**DEPTH_BITS - 1)


def extrude(
    points: Quadrature, geometry: Geometry, nodes: Indices, sides: list[Side], rates: Array
) -> LayerCells:
    """Return this rank's part of the layer beyond these sides. The call is collective.

    Args:
        rates: Those of the stretch, by side and depth in nodes.
    """
    shape, dim = nodes.shape, points.dim
    own = LayerCells(
        geometry,
        np.arange(nodes.size, dtype=np.int32).reshape(shape),
        np.broadcast_to(np.int64(0), shape),
        np.full((len(nodes), dim), -1),
        np.zeros((len(nodes), 1, dim)),
    )
    blocks: list[LayerCells] = []
    for number, side in enumerate(sides):
        directions = _at_nodes(points, nodes, side)
        bases = [(own, *each) for each in side.faces]
        bases += [
            (block, _flanks(block, face, nodes, directions), face)
            for block in blocks
            for face in points.faces
        ]
        for block, cells, face in bases:
            if len(cells):
                steps = side.thickness * directions[_base_nodes(block, cells, face, nodes)]
                blocks.append(_extruded(points, block, cells, face, steps, number, rates[number]))
    return _joined(blocks or [own.take(np.zeros(0, int))])


def _base_nodes(block: LayerCells, cells: Indices, face: Face, nodes: Indices) -> Indices:
    return nodes.ravel()[block.origins[cells[:, None], face.points]]


def _at_nodes(points: Quadrature, nodes: Indices, side: Side) -> Array:
    """Return the direction at each node of a side, and zero off it. The call is collective."""
    hats = np.column_stack([1 - points.line, points.line])
    values = (hats if points.dim == 2 else np.kron(hats, hats)) @ side.directions
    values = values.reshape(-1, points.dim)
    sums = points.summed(nodes_on(nodes, side.faces).ravel(), np.column_stack([values, np.ones(len(values))]))
    return sums[:, :-1] / np.maximum(sums[:, -1:], 1)


def _flanks(block: LayerCells, face: Face, nodes: Indices, directions: Array) -> Indices:
    """Return the cells whose face stands on a convex edge of the side that is extruded in these directions."""
    cells = np.flatnonzero(block.sides[:, face.axis] < 0)
    outward = block.geometry.areas(cells, face, 1.0)
    alignment = (outward * directions[_base_nodes(block, cells, face, nodes)]).sum(axis=-1)
    return cells[(alignment > 0.1 * np.linalg.norm(outward, axis=-1)).all(axis=1)]


def _extruded(
    points: Quadrature, block: LayerCells, cells: Indices, face: Face, steps: Array, side: int, rates: Array
) -> LayerCells:
    """Return the cells beyond the face of each of these cells, where `steps` crosses one at each point."""
    count = (len(rates) - 1) // points.degree

    def spread(on_face: np.ndarray) -> np.ndarray:
        return on_face.repeat(count, axis=0).repeat(points.degree + 1, axis=1)

    tangents = np.delete(np.linalg.inv(block.geometry.inverses_on(cells, face)), face.axis, axis=-1)
    jacobians = np.concatenate([steps[..., None], tangents], axis=-1)
    inverses, volumes = np.linalg.inv(jacobians), spread(np.abs(np.linalg.det(jacobians))) * points.weights
    depth = np.tile(np.arange(count), len(cells))[:, None] * points.degree + points.indices[0]
    bends = _new_axes(block.bends[cells[:, None], face.points * (block.bends.shape[1] > 1)], face, 0.0)
    curvature = np.insert(curvatures(_along_face(points, steps), tangents.swapaxes(2, 3)), 0, 0.0, axis=-1)
    curvature[curvature < 1e-9] = 0.0
    if curvature.any() or bends.any():
        growth = 1 + spread(curvature) * points.line_through(count)[depth, None]
        inverses, volumes = spread(inverses) / growth[..., None], volumes * growth.prod(axis=-1)
        bends = (spread(bends) + spread(curvature) * _integrals(points, rates)[depth, None]) / growth
    else:
        is_affine = np.abs(inverses - inverses[:, :1]).max() < 1e-11 * np.abs(inverses).max()
        inverses = inverses[:, :1].repeat(count, axis=0) if is_affine else spread(inverses)
        bends = np.zeros((len(volumes), 1, points.dim))
    origins, codes = (spread(each[cells[:, None], face.points]) for each in (block.origins, block.codes))
    sides = _new_axes(block.sides[cells], face, side).repeat(count, axis=0)
    return LayerCells(
        Geometry(inverses, volumes), origins, codes + (depth << (DEPTH_BITS * side)), sides, bends
    )


def _new_axes(by_axis: np.ndarray, face: Face, first: float) -> np.ndarray:
    """Return values for the reference axes of the cells beyond a face, given those of the cells that have it."""
    return np.insert(np.delete(by_axis, face.axis, axis=-1), 0, first, axis=-1)


def _along_face(points: Quadrature, vectors: Array) -> Array:
    """Return the derivatives of vectors at the points of faces, by face, point, axis of the face and component."""
    matrix, same = points.differentiation, np.eye(points.degree + 1)
    matrices = [matrix] if points.dim == 2 else [np.kron(same, matrix), np.kron(matrix, same)]
    return np.stack([each @ vectors for each in matrices], axis=2)


def _integrals(points: Quadrature, rates: Array) -> Array:
    """Return the integrals up to each depth of the rates' interpolant, with a cell as the unit of length."""
    legendre, x = np.polynomial.legendre, 2 * points.line - 1
    by_cell = np.lib.stride_tricks.sliding_window_view(rates, len(x))[:: points.degree]
    within = legendre.legval(
        x, legendre.legint(legendre.legfit(x, by_cell.T, points.degree), lbnd=-1, scl=0.5)
    )
    return np.append(0, np.diff(within).cumsum())


def _stacked(parts: list[Array]) -> Array:
    """Join arrays by cell and point, of which some may have one point for all."""
    count = max(each.shape[1] for each in parts)
    return np.concatenate([np.broadcast_to(each, (len(each), count, *each.shape[2:])) for each in parts])


def joined_geometry(parts: list[Geometry]) -> Geometry:
    """Return the geometry of all these cells."""
    return Geometry(
        _stacked([each.inverses for each in parts]), np.concatenate([each.volumes for each in parts])
    )


def _joined(blocks: list[LayerCells]) -> LayerCells:
    """Return all cells, with those first that lie beyond the fewest sides."""
    ordered = sorted(blocks, key=lambda block: (block.sides[:1] >= 0).sum())
    geometries, *arrays, bends = map(list, zip(*ordered, strict=True))
    origins, codes, sides = map(np.concatenate, arrays)
    return LayerCells(joined_geometry(geometries), origins, codes, sides, _stacked(bends))
