"""How strongly the boundaries absorb: the profiles of the perfectly matched layer, and dashpots and sponges."""

from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from infdim_bayes.errors import InputError
from infdim_bayes.extend import Array
from infdim_bayes.fem.geometry.cell_maps import Indices
from infdim_bayes.physics.seismic.solver.layer import Side
from infdim_bayes.physics.seismic.solver.quadrature import Geometry, Quadrature

LAYER_NODES = 10
"""By default the layer is at least this many nodes deep."""
REFLECTION = 1e-5
"""In the continuum, this much of the fastest wave would come back from the layer at normal incidence."""
SHIFT = 0.1
"""The shift alpha of the stretches is this times the waves' central angular frequency."""
LAYER_SPONGE = 0.1
"""At the far end of the layer, the mass is damped at this fraction of the rate of the stretch."""
SPONGE_STRENGTH = 4.0
"""A sponge's damping is this, times the P impedance and the square of the relative depth in it, over its width.

For sponges of 2 and 4 S wavelengths in 2D, the echoes differ by a quarter at most from 1 to 4, and double at 16.
"""


class Absorption(NamedTuple):
    """This says where and how waves leave the mesh.

    Attributes:
        boundary: The boundaries that absorb: "sides", "all", "none", or facets.
        layer: The depth of the layer in cells; 0 for dashpots; or None for the default.
        sponge: The width of a damping layer within the mesh, or 0.
        frequency: The waves' central frequency.
    """

    boundary: object
    layer: int | None
    sponge: float
    frequency: float


class CellSpeeds(NamedTuple):
    """These are the slowest and the fastest speed of the waves in each cell of the mesh."""

    slowest: Array
    fastest: Array


class Profiles(NamedTuple):
    """These are the rates in the layer, in radians for a unit of time.

    Attributes:
        stretch: The rate d of s = 1 + d / (alpha + i omega), by side and depth in nodes.
        sponge: The rate of a further such factor, on the mass alone. Guided waves whose phase runs against their
            energy grow in a perfectly matched layer, and this takes more from them than they gain.
        shift: The rate alpha, at which the layer forgets.
    """

    stretch: Array
    sponge: Array
    shift: float


def layer_cells(points: Quadrature, absorption: Absorption, speeds: CellSpeeds, absorbs: np.ndarray) -> int:
    """Return the depth of the layer in cells. The call is collective."""
    return -(-LAYER_NODES // points.degree) if absorption.layer is None else absorption.layer


def profiles(
    points: Quadrature, absorption: Absorption, speeds: CellSpeeds, sides: list[Side], count: int
) -> Profiles:
    """Return the rates of a layer that is `count` cells deep. The call is collective."""
    depth = np.append(0, np.add.outer(np.arange(count), points.line[1:])) / max(count, 1)
    crossings = np.array(
        [points.largest(speeds.fastest[side.cells]) / (count * side.thickness) for side in sides]
    )
    peaks = 1.5 * np.log(1 / REFLECTION) * crossings
    return Profiles(
        np.outer(peaks, depth**2),
        np.outer(LAYER_SPONGE * peaks, depth**6),
        SHIFT * 2 * np.pi * absorption.frequency,
    )


def dashpots(
    points: Quadrature, geometry: Geometry, absorbs: np.ndarray, has_layer: bool, sponge: float
) -> tuple[Indices, Array]:
    """Return the flat indices of the damped points, and the two matrices that multiply each one's impedances.

    On a boundary without a layer these are the dashpots of Lysmer and Kuhlemeyer, with the P impedance on the normal
    velocity and the S impedance on the tangential one. The call is collective.
    """
    dim, size = points.dim, len(points.weights)
    chosen = [(np.flatnonzero(each), face) for each, face in zip(absorbs.T, points.faces, strict=True)]
    on = np.concatenate([(cells[:, None] * size + face.points).ravel() for cells, face in chosen])
    damped, matrices = [on[:0]], [np.zeros((0, 2, dim, dim))]
    if not has_layer:
        vectors = np.concatenate([geometry.areas(*each, points.end_weight) for each in chosen]).reshape(
            -1, dim
        )
        areas = np.linalg.norm(vectors, axis=1)[:, None, None]
        across = vectors[:, :, None] * vectors[:, None, :] / areas
        damped.append(on)
        matrices.append(np.stack([across, areas * np.eye(dim) - across], axis=1))
    if sponge:
        x = points.coordinates().reshape(-1, dim)
        if not len(walls := np.concatenate(points.comm.allgather(x[on]))):
            raise InputError("a sponge lies along absorbing boundaries, and there are none")
        depths = 1 - KDTree(walls).query(x, distance_upper_bound=sponge)[0] / sponge
        damped.append(inside := np.flatnonzero(depths > 1e-6))
        rates = SPONGE_STRENGTH / sponge * depths[inside] ** 2 * geometry.volumes.ravel()[inside]
        matrices.append(np.multiply.outer(rates, [np.eye(dim), np.zeros((dim, dim))]))
    return np.concatenate(damped), np.concatenate(matrices)
