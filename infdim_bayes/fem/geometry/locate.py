"""Finding the cell of a point, on whichever rank it lies. Every tolerance is relative to the mesh."""

import numpy as np
from dolfinx import geometry
from dolfinx.mesh import Mesh
from mpi4py import MPI
from numpy.typing import NDArray
from scipy.spatial import KDTree

from infdim_bayes.fem.geometry.boxes import bounding_boxes, cells_near
from infdim_bayes.fem.geometry.cell_maps import Cells, Indices
from infdim_bayes.linalg.blocks import slices
from infdim_bayes.linalg.random import scramble
from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.exchange.routes import Route

type Places = NDArray[np.void]
"""A place says where a point is in a mesh: its rank, cell and reference coordinates. `PLACE` has the fields."""

MIN_SIFTED, FEW_POINTS = 20_000, 0.01
"""With so many cells, and at most so many points for each, only the cells near the points go in the tree. That takes
a tenth of the time. The values are by judgement."""

PLACE = np.dtype(
    [
        ("distance", np.float64),  # from the point to the mesh
        ("label", np.uint64),  # of the cell: breaks ties in the same way on any rank count
        ("rank", np.int32),
        ("cell", np.int32),
        ("reference", np.float64, 3),
        (
            "is_near_manifold",
            np.bool_,
        ),  # just off a curve or surface, as the true shape is off its flat cells
    ]
)
POINTS_PER_BATCH = 20_000
"""This bounds the memory for the candidate cells of a search. It was chosen by judgement."""
NEAREST_CELLS = 12
"""For a point outside the mesh, so many cells with the nearest centres are tried. It balances the cost against
missing the nearest cell among stretched ones, and was chosen by judgement."""


def padded(points: Array) -> Array:
    """Return the points with three coordinates."""
    return np.pad(points, ((0, 0), (0, 3 - points.shape[1])))


def point_text(point: Array) -> str:
    """Return a point as messages show it."""
    return f"({', '.join(f'{coordinate + 0.0:.10g}' for coordinate in point)})"


class Locator:
    """This locates points in one mesh, by DOLFINx's bounding-box tree. Making and using it are collective.

    DOLFINx's `determine_point_ownership` accepts points outside the mesh, and breaks ties by the partition.
    """

    def __init__(self, mesh: Mesh) -> None:
        self.comm: MPI.Comm = mesh.comm
        self.cells = Cells(mesh)
        self._is_manifold = mesh.topology.dim < mesh.geometry.dim
        self._boxes, (self.lower, self.upper) = bounding_boxes(mesh)
        self.diameter = float(np.linalg.norm(self.upper - self.lower))
        self._rounding = 1e-13 * self.diameter + 2e-15 * np.abs([self.lower, self.upper]).max()
        self._padding = self._rounding + self.comm.allreduce(self._bulge(), MPI.MAX)
        self._mesh = mesh
        self._whole_tree: geometry.BoundingBoxTree | None = None

    def _tree_for(self, points: Array) -> geometry.BoundingBoxTree:
        """Return a tree that has all cells whose box holds one of the points. That of all cells is kept."""
        mesh, count = self._mesh, self.cells.count
        if self._whole_tree is None:
            is_few = count >= MIN_SIFTED and len(points) <= FEW_POINTS * count
            # The first cell keeps the tree from being empty.
            near = (
                np.union1d(cells_near(mesh, count, points, self._padding), [0])
                if is_few
                else np.arange(count)
            )
            tree = geometry.bb_tree(
                mesh, self.cells.dim, padding=self._padding, entities=near.astype(np.int32)
            )
            if is_few:
                return tree
            self._whole_tree = tree
        return self._whole_tree

    def locate(self, points: Array) -> Places:
        """Return the place of each of this rank's points: in the cell that holds it, or else the nearest in the
        mesh.
        """
        points = padded(points)
        places = self.locate_inside(points)
        lost = np.flatnonzero(places["distance"] > 0)
        if self.comm.allreduce(len(lost)):
            places[lost] = self._nearest(points[lost])
        return places

    def locate_inside(self, points: Array) -> Places:
        """Return the place of each of this rank's points. One that no cell holds is at an infinite distance."""
        points = padded(points)
        rows, ranks = self._pairs(points, np.zeros(len(points)))
        return _best(rows, self._ask(points, rows, ranks, None), len(points))

    def _nearest(self, points: Array) -> Places:
        """Return the nearest places to points outside the mesh.

        The rank with the nearest box gives a first one. Only ranks whose boxes are no further away can do better.
        """
        centres = KDTree(self.cells.nodes().mean(axis=1)) if self.cells.count else None
        own, least, firsts = np.arange(len(points)), np.full(len(points), np.inf), np.zeros(len(points), int)
        for rank in range(self.comm.size if len(points) else 0):
            gaps = np.linalg.norm(self._beyond(rank, points), axis=1)
            firsts[gaps < least], least = rank, np.minimum(gaps, least)
        places = self._ask(points, own, firsts, centres)
        rows, ranks = self._pairs(points, places["distance"] * (1 + 1e-12))
        rows, ranks = (each[ranks != firsts[rows]] for each in (rows, ranks))
        others = self._ask(points, rows, ranks, centres)
        return _best(np.concatenate([own, rows]), np.concatenate([places, others]), len(points))

    def _beyond(self, rank: int, points: Array) -> Array:
        """Return how far each coordinate of the points lies outside a rank's box."""
        low, high = self._boxes[rank]
        return np.maximum(np.maximum(low - points, points - high) - self._padding, 0.0)

    def _pairs(self, points: Array, reaches: Array) -> tuple[Indices, Indices]:
        """Return the row and the rank of each pair of a point and a box that comes within the point's reach."""
        reach = reaches.max(initial=0.0) + 2 * self._padding
        lower, upper = points.min(axis=0, initial=np.inf), points.max(axis=0, initial=-np.inf)
        gaps = np.maximum(self._boxes[:, 0] - upper, lower - self._boxes[:, 1]).max(axis=1)
        near = np.flatnonzero(~(gaps > reach))
        rows = [np.flatnonzero(self._beyond(rank, points).max(axis=1) <= reaches) for rank in near.tolist()]
        return np.concatenate([np.empty(0, int), *rows]), near.repeat(list(map(len, rows)))

    def _bulge(self) -> float:
        """Return how far curved cells may reach beyond the box around their nodes."""
        cells = self.cells
        if cells.element.degree == 1:
            return 0.0
        nodes = cells.nodes()
        flat = cells.corner_weights(cells.element.points) @ nodes[:, : len(cells.corners)]
        return 2 * float(np.abs(nodes - flat).max(initial=0.0))

    def _ask(self, points: Array, rows: Indices, ranks: Indices, centres: KDTree | None) -> Places:
        """Return what `_search` finds on each of the `ranks`, for the point in the row that goes with it."""
        route = Route(self.comm, ranks)
        asked = route.send(points[rows])
        batches = slices(len(asked) or 1, POINTS_PER_BATCH)
        return route.reply(np.concatenate([self._search(asked[batch], centres) for batch in batches]))

    def _search(self, points: Array, centres: KDTree | None) -> Places:
        """Return each point's best place in this rank's cells whose box holds it or, given `centres`, that are near."""
        if not (len(points) and self.cells.count):
            return _best(np.empty(0, int), np.empty(0, PLACE), len(points))
        hits = geometry.compute_collisions_points(self._tree_for(points), np.ascontiguousarray(points))
        rows, cells = np.repeat(np.arange(len(points)), np.diff(hits.offsets)), hits.array
        if centres is not None:
            count = min(NEAREST_CELLS, self.cells.count)
            rows = np.concatenate([rows, np.repeat(np.arange(len(points)), count)])
            cells = np.concatenate([cells, centres.query(points, count)[1].ravel()])
        if not len(rows):
            return _best(rows, np.empty(0, PLACE), len(points))
        reference, gaps = self.cells.nearest(cells, points[rows], outside=centres is not None)
        distance = np.linalg.norm(gaps, axis=1)
        if centres is None:  # a point that no cell holds is asked about again
            rows, cells, reference, gaps, distance = (
                each[distance <= self._rounding] for each in (rows, cells, reference, gaps, distance)
            )
        found = np.zeros(len(rows), PLACE)
        found["distance"] = np.where(distance > self._rounding, distance, 0.0)
        found["label"] = scramble(self.cells.vertex_labels(cells).sum(axis=1, dtype=np.uint64))
        found["rank"], found["cell"], found["reference"] = self.comm.rank, cells, padded(reference)
        if self._is_manifold and centres is not None:
            found["is_near_manifold"] = self._is_near_manifold(cells, reference, gaps)
        return _best(rows, found, len(points))

    def _is_near_manifold(self, cells: Indices, reference: Array, gaps: Array) -> NDArray[np.bool_]:
        """Return whether each gap is mostly normal to its cell, and under a quarter of the cell's size."""
        tangents = np.linalg.qr(self.cells.jacobians(cells, reference)).Q
        along = np.linalg.norm(gaps[:, None] @ tangents, axis=(1, 2))
        distance = np.linalg.norm(gaps, axis=1)
        return (along <= distance / 2) & (distance <= np.ptp(self.cells.nodes(cells), axis=1).max(axis=1) / 4)


def _best(rows: Indices, candidates: Places, count: int) -> Places:
    """Return the nearest candidate for each of `count` rows. A row with none is at an infinite distance."""
    order = np.lexsort((candidates["label"], candidates["distance"], rows))
    present, first = np.unique(rows[order], return_index=True)
    places = np.zeros(count, PLACE)
    places["distance"] = np.inf
    places[present] = candidates[order[first]]
    return places
