"""Fields as segments or triangles with values at their corners, gathered on rank 0 for drawing."""

from typing import NamedTuple

import basix
import numpy as np
from scipy.spatial import Delaunay

from infdim_bayes.errors import InputError
from infdim_bayes.fem.field_space import FieldSpace
from infdim_bayes.fem.geometry.boxes import bounding_boxes
from infdim_bayes.fem.geometry.cell_maps import Cells
from infdim_bayes.fem.geometry.interpolation import cell_dofs
from infdim_bayes.io.plotting.pixels import MAX_PATCHES, gathered_patches
from infdim_bayes.linalg.blocks import Block
from infdim_bayes.runtime.checks import Array

type Cut = tuple[str, float | None]
"""A plane: the coordinate that is constant on it, and its value. None is halfway."""


class Patches(NamedTuple):
    """Segments or triangles with values at their corners.

    Attributes:
        points: The corners, by patch, corner and coordinate.
        values: The values there, by patch, corner, column of the block and component.
        axes: The names of those coordinates, such as "xz".
        remark: For a slice, the value of the other coordinate, in words.
    """

    points: Array
    values: Array
    axes: str
    remark: str = ""


def patches(block: Block, space: FieldSpace, cuts: list[Cut]) -> list[Patches]:
    """Return the patches of a block's fields, or of each of their `cuts` in a solid, on rank 0. Collective."""
    mesh, cells, functions = space.mesh, Cells(space.mesh), space.functions
    if not space.is_nodal:
        raise InputError(f"fields are drawn in Lagrange spaces, not in {space}; interpolate it into one")
    element, dim, box = functions.ufl_element().basix_element, mesh.geometry.dim, bounding_boxes(mesh)[1]
    is_coarse = mesh.topology.index_map(cells.dim).size_global < MAX_PATCHES / 4
    degree = max(element.degree, cells.element.degree, 1)
    places, pieces = _lattice(cells, 2 * degree - 1 if is_coarse else 1)
    basis, mapping = (each.tabulate(0, places)[0, :, :, 0] for each in (element, cells.element))
    dofs, columns = cell_dofs(functions, slice(cells.count)), []
    nodes, chosen = cells.nodes()[..., :dim], np.arange(cells.count)
    if cells.dim == 3:
        planes = [(axis, _height(box, axis, height)) for axis, height in cuts]
        sides = [nodes[..., "xyz".index(axis)] > height for axis, height in planes]
        chosen = np.flatnonzero(np.any([side.any(axis=1) & ~side.all(axis=1) for side in sides], axis=0))
    for column in block.array.T:
        space.scratch.array[: space.local_size] = column
        space.scratch.scatter_forward()
        columns.append(
            basis @ space.scratch.array[dofs[chosen]].reshape(len(chosen), element.dim, functions.dofmap.bs)
        )
    x = nodes[chosen, : len(places)] if cells.dim == 3 else mapping @ nodes
    table = np.concatenate([x, *columns], axis=2)

    def gathered(corners: Array, axes: str, remark: str = "") -> list[Patches]:
        lower, upper = box[:, ["xyz".index(axis) for axis in axes]]
        if (found := gathered_patches(mesh.comm, corners, lower, upper)) is None:
            return []
        points, values = np.split(found, [len(axes)], axis=2)
        return [
            Patches(points, values.reshape(*points.shape[:2], block.width, functions.dofmap.bs), axes, remark)
        ]

    if cells.dim == 3:
        edges = np.array(basix.topology(cells.type)[1])
        slices = []
        for (axis, height), (_, asked) in zip(planes, cuts, strict=True):
            triangles = _slice(table, edges, "xyz".index(axis), height)
            remark = f"{axis} = {height if asked is None else asked:.7g}"
            slices += gathered(triangles, "xyz".replace(axis, ""), remark)
        return slices
    # A level boundary is drawn flat.
    is_level = np.ptp(box, axis=0)[:dim] <= 1e-10 * np.ptp(box, axis=0).max()
    corners = np.delete(
        table[:, pieces].reshape(-1, cells.dim + 1, table.shape[2]), np.flatnonzero(is_level), axis=2
    )
    return gathered(corners, "".join(np.array([*"xyz"])[:dim][~is_level]))


def _lattice(cells: Cells, divisions: int) -> tuple[Array, np.ndarray]:
    """Return points of the reference cell, and the segments or triangles between them; of a solid, its corners."""
    if cells.dim == 3:
        return cells.corners, np.empty(0, int)
    places = basix.create_lattice(cells.type, divisions, basix.LatticeType.equispaced, True)
    return places, Delaunay(places).simplices if cells.dim == 2 else np.arange(divisions)[:, None] + [0, 1]


def _height(box: Array, axis: str, height: float | None) -> float:
    """Return the place of a slice along an axis, moved just inside the mesh's bounding box."""
    lower, upper = box[:, "xyz".index(axis)]
    if height is not None and not lower <= height <= upper:
        raise InputError(
            f"the slice at {axis} = {height:.10g} misses the mesh, which spans {lower:.10g} to {upper:.10g}"
        )
    margin = 1e-9 * (upper - lower)
    return (lower + upper) / 2 if height is None else float(np.clip(height, lower + margin, upper - margin))


def _slice(corners: Array, edges: np.ndarray, axis: int, height: float) -> Array:
    """Return triangles that fan out over each cell's cut with the plane, without that coordinate.

    They start at its centre or, in a tetrahedron, where the values are linear, at one of its corners.
    """
    above = corners[..., axis] > height
    corners = corners[above.any(axis=1) & ~above.all(axis=1)]
    start, end = corners[:, edges[:, 0]], corners[:, edges[:, 1]]
    is_cut = (start[..., axis] > height) != (end[..., axis] > height)
    fraction = (height - start[..., axis]) / np.where(is_cut, end[..., axis] - start[..., axis], 1.0)
    cuts = np.delete(start + fraction[..., None] * (end - start), axis, axis=2)
    count = is_cut.sum(axis=1, keepdims=True)
    centres = np.sum(cuts * is_cut[..., None], axis=1, keepdims=True) / count[..., None]
    angles = np.where(is_cut, np.arctan2((cuts - centres)[..., 1], (cuts - centres)[..., 0]), np.inf)
    cuts = np.take_along_axis(cuts, np.argsort(angles)[..., None], axis=1)
    place = np.arange(len(edges))
    following = np.take_along_axis(cuts, ((place + 1) % count)[..., None], axis=1)
    is_kept = place < count
    if corners.shape[1] == 4:
        centres, is_kept = cuts[:, :1], (place > 0) & (place < count - 1)
    return np.stack(np.broadcast_arrays(centres, cuts, following), axis=2)[is_kept]
