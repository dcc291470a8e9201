"""Laying a grid over a mesh: their coordinate systems, and whether they overlap."""

from typing import TYPE_CHECKING

import numpy as np
from mpi4py import MPI

from infdim_bayes.errors import InputError
from infdim_bayes.fem.geometry.crs import as_crs, converted, is_same_crs
from infdim_bayes.io.rasters.frames import Indices
from infdim_bayes.io.rasters.grid import Grid
from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.collectives import collective_errors

if TYPE_CHECKING:
    from pyproj import CRS

SPECK = 0.02
"""A grid that spans less than this share of the mesh, and would meet it in metres, is taken to be in kilometres, unless
its unit is known. That allows for a grid of 20 times the mesh's width, and was chosen by judgement."""
FARTHEST = (720.0, 91.0, np.inf)
"""A mesh that reaches beyond this x or y is not in degrees."""


def box_around(points: Array, comm: MPI.Comm) -> Array:
    """Return the least and the greatest of each column, over the finite rows of all ranks. Collective."""
    finite = points[np.isfinite(points).all(axis=1)]
    boxes = np.array(
        comm.allgather([finite.min(axis=0, initial=np.inf), finite.max(axis=0, initial=-np.inf)])
    )
    return np.array([boxes[:, 0].min(axis=0), boxes[:, 1].max(axis=0)])


def span_text(names: str, span: Array) -> str:
    """Return the ranges of coordinates as messages show them."""
    ranges = sorted(zip(names, span.T, strict=True), key=lambda each: each[0])
    return ", ".join(f"{name} from {low + 0.0:.10g} to {high + 0.0:.10g}" for name, (low, high) in ranges)


class Alignment:
    """This converts between a mesh's coordinates and a grid's. Unless both have a system, those are the same.

    Args:
        grid: The grid.
        mesh_crs: The mesh's system, if it has one.
        given: The system of whichever of the two has none.
    """

    def __init__(self, grid: Grid, mesh_crs: "CRS | None", given: "CRS | None") -> None:
        self.grid, self.mesh_crs, self.grid_crs = grid, mesh_crs or given, None
        self._scale, self._has_unit = np.ones(3), grid.metres == 1
        if self.mesh_crs is None or grid.names == "z":
            return
        own = _crs_of_grid(grid, mesh_crs, given)
        self.grid_crs = crs = own or self.mesh_crs
        self._has_unit = bool(own or grid.metres)
        if not (set("xy") <= set(grid.names) or is_same_crs(crs, self.mesh_crs)):
            raise InputError(f"a grid needs both x and y to be converted from {crs.name!r}")
        if grid.metres and not crs.is_geographic and (mesh_crs or not is_same_crs(crs, self.mesh_crs)):
            self._scale[:2] = grid.metres / crs.axis_info[0].unit_conversion_factor

    def to_grid(self, points: Array) -> Array:
        """Return points of the mesh in the grid's coordinates."""
        if self.grid_crs is None or self.mesh_crs is None:
            return points
        return converted(points, self.mesh_crs, self.grid_crs) / self._scale

    def centres(self, cells: Indices) -> Array:
        """Return the centres of cells in the mesh's coordinates."""
        points = self.grid.centres(cells)
        if self.grid_crs is None or self.mesh_crs is None:
            return points
        return converted(points * self._scale, self.grid_crs, self.mesh_crs)

    def overlapping(self, nodes: Array, comm: MPI.Comm, *, needs_node: bool = True) -> Array:
        """Return the indices of this rank's nodes, if the grid overlaps the mesh. Collective.

        Args:
            needs_node: Whether a node of some rank must lie on the grid, or it is enough that their box does.
        """
        grid = self.grid
        with collective_errors(comm):
            points = self.to_grid(nodes)
            indices = grid.indices(points)
        box, (low, high) = box_around(points[:, grid.columns], comm), box_around(indices, comm)
        # A neighbouring tile shares an edge with the mesh, and so holds some nodes.
        only_touches = ((low < high) & ((high <= -0.5) | (low >= np.array(grid.shape) - 0.5))).any()
        is_far = grid.in_degrees and (np.abs(box) > np.take(FARTHEST, grid.columns)).any()
        tried = indices if needs_node else np.maximum(low, np.minimum(high, 0))[None]
        if self._is_in_kilometres(box):
            advice = (
                "Is the grid in km and the mesh in m? If it is truly so small, state its system with crs=, or give it "
                'as a DataArray whose x has the attribute units="m"'
            )
        elif not comm.allreduce(grid.holds(tried).any(), MPI.LOR) or only_touches or is_far:
            advice = self._advice(box)
        else:
            return indices
        raise InputError(
            f"the grid does not overlap the mesh: it has {span_text(grid.names, grid.span)}, and the mesh has "
            f"{span_text(grid.names, box)}. {advice}"
        )

    def _meets(self, box: Array, factor: float) -> bool:
        """Return whether the grid would hold the middle of the mesh's box, with its x and y times `factor`."""
        flat = np.less(self.grid.columns, 2)
        (low, high), middle = factor * self.grid.span[:, flat], box[:, flat].sum(axis=0) / 2
        return bool(flat.any() and ((low <= middle) & (middle <= high)).all())

    def _is_in_kilometres(self, box: Array) -> bool:
        """Return whether the grid is a speck on the mesh, as one in km is if both have their origin in it."""
        flat = np.less(self.grid.columns, 2)
        (low, high), (mesh_low, mesh_high) = self.grid.span[:, flat], box[:, flat]
        is_speck = flat.any() and (high - low < SPECK * (mesh_high - mesh_low)).all()
        would_meet = ((1000 * low < mesh_high) & (mesh_low < 1000 * high)).all()
        return bool(is_speck and would_meet and not self._has_unit)

    def _advice(self, box: Array) -> str:
        if not np.isfinite(box).all():
            return "None of its nodes can be converted: check the mesh's coordinate system"
        if not self.grid.in_degrees and not self._meets(box, 1.0):
            for factor, units in ((1000.0, "km and the mesh in m"), (0.001, "m and the mesh in km")):
                if self._meets(box, factor):
                    return f"Is the grid in {units}?"
        if not self.grid.in_degrees and ((box[0] <= self.grid.span) & (self.grid.span <= box[1])).all():
            return "It holds none of the nodes: it lies between them, or in a hole of the mesh"
        if "z" in self.grid.names and self._meets(box, 1.0):
            return "A depth counts as a negative z; pass z= to replace the grid's own"
        if self.grid_crs is None:
            return "If they are in different coordinate systems, give the mesh its own with set_crs, or pass crs="
        return f"Both are given here in {self.grid_crs.name!r}; check their coordinate systems and units"


def _crs_of_grid(grid: Grid, mesh_crs: "CRS | None", given: "CRS | None") -> "CRS | None":
    """Return the grid's own system, or else the one given for it. Bare longitudes and latitudes are of WGS 84."""
    try:
        own = grid.read_crs()
    except InputError as error:
        if given is None or mesh_crs is None:
            raise InputError(
                f"{error}. Give the mesh its system with set_crs, and the grid's as crs="
            ) from None
        return given
    if own is None or (
        given and own.is_engineering
    ):  # a local system, which GDAL also makes of an unknown one
        if grid.in_degrees:
            return next((each for each in (given, mesh_crs) if each and each.is_geographic), as_crs(4326))
        return given
    if given and mesh_crs and not any(is_same_crs(given, each) for each in (own, mesh_crs)):
        raise InputError(
            f"crs is {given.name!r}, but the grid states {own.name!r} and the mesh {mesh_crs.name!r}; "
            "crs= is for one that states none"
        )
    return own
