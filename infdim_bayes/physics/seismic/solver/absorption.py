"""How strongly the boundaries absorb: the profiles of the perfectly matched layer, and dashpots and sponges.

The stretch grows almost without bound towards the layer's far end. The first nodes then take the waves that come head
on, and the last ones those that graze the side.

A perfectly matched layer amplifies any wave whose phase runs against its energy, and there are two kinds of those.

- The grid has some, at about two nodes for a wavelength. So the layer's mass is multiplied by 1 - b (p / (1 + p))^2,
  where p is i omega over that frequency. This damps them, and hardly touches the band.
- A plate has some within the band, and so have a soft layer on rock and a layer that leaves its side at a steep slant.
  Such a side gets a sponge, which reflects waves that graze it.

The constants were chosen with benchmarks/wave_layer.py, whose cases the figures below refer to.
"""

from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from infdim_bayes.errors import InputError
from infdim_bayes.extend import Array
from infdim_bayes.fem.geometry.cell_maps import Indices
from infdim_bayes.physics.seismic.solver.layer.cells import DEPTH_BITS
from infdim_bayes.physics.seismic.solver.layer.sides import Side, misshapen
from infdim_bayes.physics.seismic.solver.quadrature import Geometry, Quadrature

LAYER_NODES = 8, 12, 40
"""By default the layer has the first depth in nodes, or from the second to the third if the waves graze it.

Each is rounded up to whole cells, and to at least two of them. They grow with a side's `slant`, without which a
slope of 45 degrees left echoes of 3 %.
"""
GRAZING = 3.0
"""Waves graze a side if an echo's path runs more than this many times as far along it as across it, in the mesh.

The layer then makes up the difference. One of 8 nodes serves only a path that is too long by less than the layer's
depth. With twice that, it left echoes of 1.2 % on the side itself, where 12 nodes left 0.1 %.
"""
DENT = 2.0
"""The layer is deeper by this many times the depth at which the survey's paths cut across a dent of a side.

Such a wave fades on its way into the layer, and must grow again on its way out. With a layer just as deep as the
dent, the traces were 3 % off.
"""
QUADRATIC_NODES = 5.0
"""Up to degree 2, the layer has so many nodes times the largest vp / vs along the sides, within the same upper limit.

Such cells follow the stretch poorly. With 8 nodes, they left errors of 1.4 % at vp / vs = 2.5, and of 3.7 % at 6.
"""
THICKNESS = 0.19
"""On a fine mesh, the layer's cells are this many shortest wavelengths thick, times the degree less 1.3.

With 0.25, the change in the cells' size alone reflected 0.2 to 0.35 % at the degrees 3 and 4.
"""
STRETCH = 1.9, 0.12
"""With these a and e, the rate d at the relative depth x is a sqrt(x) / (1 + e - x)^2 times a speed over the depth.

The speed lies between the slowest and the fastest along the side. This is a fit to the profile that a simplex search
found for two cells of degree 4 in seven cases. With e = 0.3 and the same first rates, "thin slab" was 7 times worse.
"""
SHIFT = 0.15
"""The shift alpha of the stretches is this times the waves' central angular frequency.

With 0.25, a band at a quarter of that frequency had echoes of 1.8 %, and with 0.12 of 0.2 %. A smaller shift takes
less of the evanescent waves: with 0.08, the echo of "grazing" in two cells was twice that with 0.17.
"""
GRID_DAMPING = 0.12
"""The factor b is this times x^1.5. With half of it, waves grew in a uniform solid at degree 4."""
GUIDE_SPONGE = 0.15
"""The sponge on a side that cuts a guide has the rate of the stretch times this and x^4.

With 0.02, waves grew in a plate and in a layer with an eighth of the speed below it. On every side, a sponge like this
left echoes of 11 % in "grazing" with two cells.
"""
STEEP, STEEP_SPONGE = 1.25, 0.6
"""A side whose `steepest` slant exceeds the first has such a sponge, of the second times the excess.

That is from a slope of 27 degrees. Without it, waves grew where a slope of 33 degrees fell towards a side over a level
bottom. Its echoes ask for the depth of a grazed side. A layer that fans out needs none, and would echo by 5 %.
"""
PLATE_NODES, SOFT_LAYER_NODES = 48, 24
"""By default the layer is this deep if it cuts a guide, whose waves are long near their cut-off frequencies.

Two cells left echoes of 11 % in a plate, and of 1 to 3 % in the soft layer of 1 : 5.
"""
GUIDE_CONTRAST = 4.0, 1.8
"""A side cuts a guide if vs varies by over the first factor along it, and by over the second between neighbours.

Without the sponge, no wave grew with jumps of 4, or with a steady rise to 6 times the speed. Some did with a jump of 5.
"""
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
        highest: The highest frequency that matters.
        paths: The places of the source and of the receiver, each for the same traces.
    """

    boundary: object
    layer: int | None
    sponge: float
    frequency: float
    highest: float
    paths: tuple[Array, Array]


class CellSpeeds(NamedTuple):
    """These are the slowest and the fastest speed of the waves in each cell of the mesh. In water both are of sound."""

    slowest: Array
    fastest: Array


class Profiles(NamedTuple):
    """These describe the layer. Its rates are in radians for a unit of time.

    Attributes:
        stretch: The rate d of s = 1 + d / (alpha + i omega), by side and depth in nodes.
        sponge: The rate of a further such factor, on the mass alone.
        shift: The rate alpha, at which the layer forgets.
        grid_damping: The factor b, by depth in nodes.
        grid_rate: The angular frequency at which the slowest wave has two nodes for a wavelength.
    """

    stretch: Array
    sponge: Array
    shift: float
    grid_damping: Array
    grid_rate: float


def thicknesses(points: Quadrature, absorption: Absorption, speeds: CellSpeeds) -> Array:
    """Return how thick the layer's cells may be beyond each cell of the mesh, and still resolve the waves."""
    return THICKNESS * max(points.degree - 1.3, 0.1) * speeds.slowest / absorption.highest


def guided_depths(points: Quadrature, speeds: CellSpeeds, is_water: np.ndarray, sides: list[Side]) -> Indices:
    """Return the depth in nodes that each side needs for the guide that it cuts, or 0. The call is collective."""
    # If no side faces in some direction, the waves are shut in across it.
    if sides and np.linalg.eigvalsh(np.sum([side.facing for side in sides], axis=0))[0] < 0.1:
        return np.full(len(sides), PLATE_NODES)
    is_soft = [_has_soft_layer(points, speeds, side.cells[~is_water[side.cells]]) for side in sides]
    return SOFT_LAYER_NODES * np.array(is_soft, int)


def layer_cells(
    points: Quadrature, absorption: Absorption, speeds: CellSpeeds, sides: list[Side], guided: Indices
) -> int:
    """Return the depth of the layer in cells, given the `guided_depths`. The call is collective."""
    limit = (2**DEPTH_BITS - 1) // points.degree
    cut, place = max((side.cut for side in sides), default=(0.0, ""))
    filling, count = round(DENT * cut), absorption.layer
    if count is not None and count > limit:
        raise InputError(f"the layer may be {limit} cells deep at most")
    if count is not None and count >= filling:
        return count
    needed = _cells_for_inner_paths(points, absorption, speeds, sides, guided) + filling
    if needed > limit:
        raise misshapen(place, "has a deep dent, across which the waves' paths run,")
    if count is not None:
        raise InputError(
            f"the waves' paths run across a dent in the absorbing boundary near {place}, deeper than a layer of "
            f"{count} cells can carry them; leave `layer` out"
        )
    return needed


def _cells_for_inner_paths(
    points: Quadrature, absorption: Absorption, speeds: CellSpeeds, sides: list[Side], guided: Indices
) -> int:
    """Return the depth of the layer that serves paths which stay within the mesh."""
    needed = [*guided, *(int(LAYER_NODES[1 if side.steepest > STEEP else 0] * side.slant) for side in sides)]
    if points.degree <= 2:
        ratios = speeds.fastest / speeds.slowest
        needed += [
            min(round(QUADRATIC_NODES * points.largest(ratios[side.cells])), LAYER_NODES[-1])
            for side in sides
        ]
    least, grazed, most = (max(-(-max([each, *needed]) // points.degree), 2) for each in LAYER_NODES)
    if not sides:
        return least
    on = [
        points.coordinates(cells)[:, face.points].mean(axis=1) for side in sides for cells, face in side.faces
    ]
    walls, thickness = points.gathered(np.concatenate(on)), min(side.thickness for side in sides)
    sources, receivers = absorption.paths
    # An echo turns near the middle of its path, and beyond the wall.
    halves = np.linalg.norm(receivers - sources, axis=1) / 2
    is_long = halves > least * thickness
    distances = KDTree(walls).query((sources + receivers)[is_long] / 2)[0]
    excess = (halves[is_long] - GRAZING * distances).max(initial=0) / thickness
    return least if excess <= least else int(np.clip(np.ceil(excess / GRAZING), grazed, most))


def profiles(
    points: Quadrature,
    absorption: Absorption,
    speeds: CellSpeeds,
    sides: list[Side],
    guided: Indices,
    count: int,
) -> Profiles:
    """Return those of a layer that is `count` cells deep. The call is collective."""
    x = points.line_through(count) / max(count, 1)
    thickness = np.array([side.thickness for side in sides])
    slowest = np.array([-points.largest(-speeds.slowest[side.cells]) for side in sides])
    fastest = np.array([points.largest(speeds.fastest[side.cells]) for side in sides])
    scale, margin = STRETCH
    stretch = np.outer(
        slowest**0.6 * fastest**0.4 / (count * thickness), scale * np.sqrt(x) / (1 + margin - x) ** 2
    )
    slants = np.array([side.steepest for side in sides])
    sponges = np.maximum(GUIDE_SPONGE * (guided > 0), STEEP_SPONGE * (slants - STEEP))
    grid_rate = np.pi * points.degree * min(slowest / thickness, default=1.0)
    centre = min(2 * np.pi * absorption.frequency, grid_rate / 5)  # a coarse mesh serves only a lower band
    return Profiles(
        stretch,
        stretch * np.outer(sponges, x**4),
        SHIFT * centre,
        GRID_DAMPING * x**1.5,
        grid_rate,
    )


def _has_soft_layer(points: Quadrature, speeds: CellSpeeds, cells: Indices) -> bool:
    """Return whether vs varies so much and so suddenly among these cells of the solid that they guide waves."""
    vs, (overall, sudden) = points.gathered(speeds.slowest[cells]), GUIDE_CONTRAST
    if not len(vs) or vs.max() <= overall * vs.min():
        return False
    centres, sizes = (
        points.gathered(each) for each in (points.coordinates(cells).mean(axis=1), points.sizes[cells])
    )
    near = KDTree(centres).query_ball_point(centres, 1.01 * sizes)
    return any(vs[others].max() > sudden * own for own, others in zip(vs, near, strict=True))


def dashpots(
    points: Quadrature, geometry: Geometry, absorbs: np.ndarray, has_layer: bool, sponge: float
) -> tuple[Indices, Array]:
    """Return the flat indices of the damped points, and the two matrices that multiply each one's impedances.

    On a boundary without a layer these are the dashpots of Lysmer and Kuhlemeyer, with the P impedance on the normal
    velocity and the S impedance on the tangential one. The call is collective.
    """
    dim, size = points.dim, len(points.weights)
    chosen = points.faces_where(absorbs)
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
        if not len(walls := points.gathered(x[on])):
            raise InputError("a sponge lies along absorbing boundaries, and there are none")
        depths = 1 - KDTree(walls).query(x, distance_upper_bound=sponge)[0] / sponge
        damped.append(inside := np.flatnonzero(depths > 1e-6))
        rates = SPONGE_STRENGTH / sponge * depths[inside] ** 2 * geometry.volumes.ravel()[inside]
        matrices.append(np.multiply.outer(rates, [np.eye(dim), np.zeros((dim, dim))]))
    return np.concatenate(damped), np.concatenate(matrices)
