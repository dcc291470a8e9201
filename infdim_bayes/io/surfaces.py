"""A field as segments or triangles with values at their corners, gathered on rank 0 for drawing."""

from typing import NamedTuple

import basix
import numpy as np
from dolfinx import fem

from ..errors import Array
from ..fem.cells import Cells
from ..fem.evaluation import cell_dofs
from ..fem.locate import bounding_boxes

PIXELS = 300
MOST_PATCHES = 20_000
"""On one rank. With more, those smaller than a pixel are thinned out before they are gathered."""


class Patches(NamedTuple):
    points: Array  # patch, corner, coordinate
    values: Array  # patch, corner
    remark: str = ""  # what part of the field this is


def patches(field: fem.Function) -> Patches | None:
    """The field's first component. Of a solid, its slice halfway up. Collective."""
    space = field.function_space
    mesh, cells = space.mesh, Cells(space.mesh)
    basis = space.ufl_element().basix_element.tabulate(0, cells.corners)[0, :, :, 0]
    values = field.x.array[cell_dofs(space, slice(cells.count))[:, :: space.dofmap.bs]] @ basis.T
    corners = np.dstack([cells.nodes()[:, : len(cells.corners), : mesh.geometry.dim], values])
    remarks = ["component 0"] if space.dofmap.bs > 1 else []
    if cells.dim == 3:
        height = bounding_boxes(mesh)[1][:, 2].mean()
        corners = _slice(corners, np.array(basix.topology(cells.type)[1]), height)
        remarks.append(f"z = {height:.4g}")
    elif not cells.is_simplex:
        corners = corners[:, [[0, 1, 3], [0, 3, 2]]].reshape(-1, 3, corners.shape[2])
    pieces = mesh.comm.gather(_thinned(corners, *bounding_boxes(mesh)[1][:, : corners.shape[2] - 1]))
    if pieces is None:
        return None
    corners = np.concatenate(pieces)
    if (
        cells.dim < corners.shape[2] - 1
        and np.ptp(corners[..., -2]) <= 1e-10 * np.ptp(corners[..., :-1], axis=(0, 1)).max()
    ):
        corners = np.delete(corners, -2, axis=2)  # a level boundary is drawn flat
    return Patches(corners[..., :-1], corners[..., -1], ", ".join(remarks))


def _thinned(corners: Array, lower: Array, upper: Array) -> Array:
    """Of the small patches in each pixel, one, enlarged so that it covers the pixel."""
    if len(corners) <= MOST_PATCHES:
        return corners
    pixel, places = np.maximum(upper - lower, 1e-300) / PIXELS, corners[..., :-1]
    centres, sizes = places.mean(axis=1), (np.ptp(places, axis=1) / pixel).max(axis=1)
    small = np.flatnonzero(sizes < 1)
    chosen = small[np.unique(np.floor((centres[small] - lower) / pixel), axis=0, return_index=True)[1]]
    enlarged, centres = corners[chosen], centres[chosen, None]
    enlarged[..., :-1] = centres + (enlarged[..., :-1] - centres) * 4 / np.maximum(
        sizes[chosen, None, None], 1e-300
    )
    return np.concatenate([enlarged, corners[sizes >= 1]])


def _slice(corners: Array, edges: np.ndarray, height: float) -> Array:
    """Triangles of (x, y, value) that fan out over each cell's cut with the plane."""
    above = corners[..., 2] > height
    corners = corners[above.any(axis=1) & ~above.all(axis=1)]
    start, end = corners[:, edges[:, 0]], corners[:, edges[:, 1]]
    is_cut = (start[..., 2] > height) != (end[..., 2] > height)
    share = (height - start[..., 2]) / np.where(is_cut, end[..., 2] - start[..., 2], 1.0)
    cuts = (start + share[..., None] * (end - start))[..., [0, 1, 3]]
    count = is_cut.sum(axis=1, keepdims=True)
    centres = np.sum(cuts * is_cut[..., None], axis=1, keepdims=True) / count[..., None]
    angles = np.where(is_cut, np.arctan2((cuts - centres)[..., 1], (cuts - centres)[..., 0]), np.inf)
    cuts = np.take_along_axis(cuts, np.argsort(angles)[..., None], axis=1)
    place = np.arange(len(edges))
    following = np.take_along_axis(cuts, ((place + 1) % count)[..., None], axis=1)
    return np.stack(np.broadcast_arrays(centres, cuts, following), axis=2)[place < count]
