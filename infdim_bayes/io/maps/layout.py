"""The grid on which a map is written: that of another raster, or one that is laid over the mesh."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from dolfinx.mesh import Mesh
from mpi4py import MPI
from numpy.typing import ArrayLike

from infdim_bayes.errors import InputError
from infdim_bayes.fem.geometry.boxes import bounding_boxes
from infdim_bayes.fem.geometry.crs import converted
from infdim_bayes.io.rasters.alignment import Alignment, box_around
from infdim_bayes.io.rasters.frames import Axis, Frame, Indices, Lattice
from infdim_bayes.io.rasters.grid import Grid, Request
from infdim_bayes.io.rasters.sources import GridSource, open_grid
from infdim_bayes.runtime.checks import Array, finite_array
from infdim_bayes.runtime.collectives import all_ranks, allreduce_sum, collective_errors

if TYPE_CHECKING:
    from pyproj import CRS

USUAL_CELLS = 2**22
"""Without a stated resolution, a map has at most about so many cells: 2048 by 2048."""
MAX_SIDE = 2**20
"""A map has at most so many cells along an axis."""


class Level(Frame):
    """The one height at which a solid is cut."""

    names, shape, steps = "z", (1,), np.ones(1)

    def __init__(self, height: float) -> None:
        self.coordinates = np.array([height])

    def indices(self, points: Array) -> Array:
        return np.zeros_like(points)

    def centres(self, cells: Indices) -> Array:
        return self.coordinates[cells]


def layout_like(
    like: GridSource, meshes: Sequence[Mesh], mesh_crs: "CRS | None", crs: "CRS | None", z: ArrayLike | None
) -> Alignment:
    """Return the grid of another raster, in its own system. Collective."""
    mesh = meshes[0]
    dim, levels = mesh.geometry.dim, _levels(mesh, z)
    with collective_errors(mesh.comm), open_grid(like, Request(converts=bool(mesh_crs or crs))) as grid:
        frames = [frame for frame in grid.frames if frame.names != "z" or (dim == 3 and not levels)]
        grid = replace(grid, frames=[*frames, *levels], layers=())
        if grid.names != "xyz"[:dim]:
            remedy = "; give the heights as z=" if grid.names == "xy" and dim == 3 else ""
            raise InputError(f"like has the axes {grid.names}, and the mesh has {'xyz'[:dim]}{remedy}")
        # The map states the system of `like`, also where the mesh has none and so is taken to be in it.
        own = None if mesh_crs or crs else grid.read_crs()
        return Alignment(grid, mesh_crs, crs or own)


def layout_over(
    meshes: Sequence[Mesh],
    mesh_crs: "CRS | None",
    crs: "CRS | None",
    z: ArrayLike | None,
    resolution: ArrayLike | None,
    rotation: float,
) -> Alignment:
    """Return a grid in `crs` whose first centre is the north-west corner of the box around the meshes. Collective."""
    comm, dim, levels = meshes[0].comm, meshes[0].geometry.dim, _levels(meshes[0], z)
    count, angle = dim - len(levels), np.radians(float(finite_array("rotation", rotation)))
    if angle and dim == 1:
        raise InputError("a grid along a line has no rotation")
    axes = np.array([[np.cos(angle), np.sin(angle), 0], [-np.sin(angle), np.cos(angle), 0], [0, 0, 1]])
    nodes = [mesh.geometry.x for mesh in meshes]
    with collective_errors(comm):
        if mesh_crs and crs:
            nodes = [converted(each, mesh_crs, crs) for each in nodes]
            if not all(np.isfinite(each).all() for each in nodes):
                raise InputError(f"the mesh cannot be converted from {mesh_crs.name!r} to {crs.name!r}")
    nodes = [each @ axes[:count].T for each in nodes]
    low, high = box_around(np.vstack(nodes), comm)
    steps = _usual_steps(meshes[0], nodes[0], high - low) if resolution is None else _steps(resolution, count)
    lengths = np.maximum(np.ceil((high - low) / steps - 1e-6), 1) + 1
    if lengths.max() > MAX_SIDE:
        raise InputError(f"the map would be {lengths.max():.3g} cells wide, over the limit of {MAX_SIDE:,}")
    shape = tuple(map(int, lengths))
    frames: list[Frame] = [Axis("xyz"[i], low[i] + steps[i] * np.arange(shape[i])) for i in range(count)]
    if dim > 1:
        plane = axes[:2, :2]
        frames[:2] = [Lattice(shape[:2], [low[0], high[1]] @ plane, plane * [[steps[0]], [-steps[1]]] + 0.0)]
    system = crs or mesh_crs
    grid = Grid([*frames, *levels], read_crs=lambda: system, in_degrees=bool(system and system.is_geographic))
    return Alignment(grid, mesh_crs, crs)


def is_level(low: Array, high: Array) -> bool:
    """Return whether the box with these corners has no height."""
    return bool(high[2] - low[2] <= 1e-13 * np.linalg.norm(high - low))


def _levels(mesh: Mesh, z: ArrayLike | None) -> list[Frame]:
    """Return the frame of the stated heights, or of a flat surface's own; or none. Collective."""
    low, high = bounding_boxes(mesh)[1]
    if z is None:
        return [Level(low[2])] if mesh.geometry.dim == 3 and is_level(low, high) else []
    heights = finite_array("z", z).ravel()
    if mesh.geometry.dim < 3:
        raise InputError("z is the height at which a solid is cut, and this mesh has no z")
    return [Level(heights[0]) if len(heights) == 1 else Axis("z", heights)]


def _steps(resolution: ArrayLike, count: int) -> Array:
    steps = finite_array("resolution", resolution)
    if steps.shape not in ((), (count,)) or (steps <= 0).any():
        raise InputError(f"resolution must be a positive number, or {count} of them, not {resolution!r}")
    return np.broadcast_to(steps, count)


def _usual_steps(mesh: Mesh, nodes: Array, widths: Array) -> Array:
    """Return half the mean width of the cells. Pixels are square, unless all cells are alike. Collective."""
    comm, cells = mesh.comm, mesh.topology.index_map(mesh.topology.dim)
    sizes = np.ptp(nodes[mesh.geometry.dofmaps[0][: cells.size_local]], axis=1)
    steps = allreduce_sum(comm, sizes.sum(axis=0)) / cells.size_global / 2
    if not steps.all():
        raise InputError("the mesh has no width along an axis, so it covers no cell of a map")
    if all_ranks(comm, np.allclose(sizes, 2 * steps, rtol=1e-6, atol=0)):
        steps = widths / np.round(widths / steps)
    else:
        steps[:2] = steps[:2].min()
        steps = np.array([float(f"{step:.2g}") for step in steps])
    excess = np.prod(widths / steps) / USUAL_CELLS
    return steps * np.ceil(excess ** (1 / len(steps)))


def window_over(alignment: Alignment, nodes: Array, comm: MPI.Comm) -> Indices:
    """Return the first cell of the grid that the mesh may reach, and the one past the last. Collective."""
    shape = np.array(alignment.grid.shape)
    low, high = box_around(alignment.overlapping(nodes, comm, needs_node=False), comm)
    margin = 1 + 0.02 * (high - low)  # a straight edge is bent by a change of system
    window = np.array([np.floor(low - margin), np.ceil(high + margin) + 1]).clip(0, shape)
    return np.where(alignment.grid.is_cyclic, [0 * shape, shape], window).astype(np.int64)
