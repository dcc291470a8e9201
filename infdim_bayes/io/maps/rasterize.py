"""The values of a field, or the statistics of a result, at the centres of a grid's cells."""

from collections.abc import Mapping
from math import prod

import numpy as np
from dolfinx.mesh import Mesh

from infdim_bayes.fem.field_space import FieldSpace
from infdim_bayes.fem.geometry.interpolation import evaluation_matrix, value_size
from infdim_bayes.fem.geometry.locate import Locator, Places, padded
from infdim_bayes.io.presentation import AtPoints
from infdim_bayes.io.rasters.alignment import Alignment
from infdim_bayes.io.rasters.frames import Indices, near_longitude
from infdim_bayes.linalg.blocks import Block, slices
from infdim_bayes.linalg.sparse import SparseMatrix
from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.collectives import allreduce_sum, own_share

BATCH = 2**19
"""So many cells are evaluated at once by each rank. They take about 300 MB, and a result's solves are repeated for
each batch."""


class _PixelLocator(Locator):
    """This also gives the points of a grid's cells, and those of places."""

    def __init__(self, mesh: Mesh, alignment: Alignment) -> None:
        super().__init__(mesh)
        self._alignment = alignment

    def centres(self, cells: Indices) -> Array:
        """Return the centres of the grid's cells, with longitudes as the mesh counts them."""
        points, crs = self._alignment.centres(cells), self._alignment.mesh_crs
        points[~np.isfinite(points).all(axis=1)] = np.nan
        if crs.is_geographic if crs else self._alignment.grid.in_degrees:
            points[:, 0] = near_longitude(points[:, 0], (self.lower[0] + self.upper[0]) / 2)
        return points

    def points_at(self, places: Places) -> Array:
        """Return the coordinates of this rank's places."""
        by_rank = self.comm.allgather(places)
        every = np.concatenate(by_rank)
        points, own = np.zeros((len(every), 3)), every[is_own := every["rank"] == self.comm.rank]
        if len(own):
            reference = np.ascontiguousarray(own["reference"][:, : self.cells.dim])
            weights = self.cells.element.tabulate(0, reference)[0, :, :, 0]
            points[is_own] = np.einsum("pn,png->pg", weights, self.cells.nodes(own["cell"]))
        start = sum(map(len, by_rank[: self.comm.rank]))
        return allreduce_sum(self.comm, points)[start : start + len(places)]


class Rasterizer:
    """This evaluates one part of a result on a grid. Its methods are collective.

    A cell has a value if its centre is in the mesh. So has one outside from which a node would be interpolated: else
    a node at a corner would lie in a gap of the map, and no node on the boundary would get its value back.

    Args:
        alignment: The grid.
        part: The part's statistics at the nodes, or the one plain field.
        evaluate: What gives them between the nodes. Without it, the nodal values are interpolated.
    """

    def __init__(self, alignment: Alignment, part: Mapping[str, Block], evaluate: AtPoints | None) -> None:
        self._alignment, self._part, self._evaluate = alignment, part, evaluate
        self._nodal = Block.join(list(part.values()))
        assert isinstance(self._nodal.space, FieldSpace)
        self._space, self._comm = self._nodal.space, self._nodal.space.comm
        self._size = value_size(self._space.functions)
        self._locator = _PixelLocator(self._space.mesh, alignment)

    def __call__(self, window: Indices) -> Array | None:
        """Return the values on rank 0, with the axes (statistic, component, *window), and NaN outside the mesh."""
        comm, shape = self._comm, tuple(window[1] - window[0])
        image = np.full((len(self._part), self._size, *shape), np.nan) if comm.rank == 0 else None
        needed = self._cells_of_nodes()
        for batch in slices(prod(shape), BATCH * comm.size):
            numbers = np.arange(*batch.indices(prod(shape)))
            numbers = numbers[own_share(comm, len(numbers))]
            cells = np.column_stack(np.unravel_index(numbers, shape)) + window[0]
            is_needed = np.isin(np.ravel_multi_index(tuple(cells.T), self._alignment.grid.shape), needed)
            rows, values = self._values(self._locator.centres(cells), is_needed)
            pieces = comm.gather((cells[rows] - window[0], values))
            for own, values in pieces or ():
                assert image is not None
                image[:, :, *own.T] = values.transpose(0, 2, 1)
        return image

    def _cells_of_nodes(self) -> Indices:
        """Return the flat numbers of the cells from which the nodes of all ranks would be interpolated."""
        grid, space = self._alignment.grid, self._space
        nodes = padded(space.owned_nodes()) if space.is_nodal else space.mesh.geometry.x
        indices = grid.indices(self._alignment.to_grid(nodes))
        is_on_a_cut = np.ones(len(nodes), bool)
        if (
            "z" in grid.names
        ):  # the cuts through a solid may be far apart, so the nodes between them do not count
            levels = np.round(indices[:, -1]).clip(0, grid.shape[-1] - 1).astype(int)
            is_on_a_cut = (
                np.abs(nodes[:, 2] - grid.frames[-1].centres(levels)) <= 1e-12 * self._locator.diameter
            )
        numbers = np.unique(grid.stencils(indices[grid.holds(indices) & is_on_a_cut], "linear")[0])
        return np.concatenate(self._comm.allgather(numbers))

    def _values(self, centres: Array, is_needed: np.ndarray) -> tuple[Indices, Array]:
        """Return which centres have values, and those, with the axes (statistic, centre, component)."""
        places = self._locator.locate_inside(centres)
        rim = np.flatnonzero(is_needed & np.isinf(places["distance"]) & np.isfinite(centres).all(axis=1))
        places[rim] = self._locator.locate(centres[rim])
        rows = np.flatnonzero(np.isfinite(places["distance"]))
        values = self._at(places[rows])
        if list(self._part) == [""] and self._space.nodal_dimension:
            on_rim = np.searchsorted(rows, rim)
            values[:, on_rim] = self._continued(values[:, on_rim], places[rim], centres[rim])
        return rows, values

    def _continued(self, nearest: Array, places: Places, centres: Array) -> Array:
        """Continue a field past the boundary by odd reflection, which is exact for a linear one.

        A component that is positive throughout, as a conductivity is, stays so by keeping the `nearest` value.
        """
        mirrored = self._locator.locate(2 * self._locator.points_at(places) - centres)
        values = 2 * nearest - self._at(mirrored)
        own = self._nodal.array.reshape(-1, self._size)
        is_positive = allreduce_sum(self._comm, (own <= 0).sum(axis=0)) == 0
        return np.where(is_positive & (values <= 0), nearest, values)

    def _at(self, places: Places) -> Array:
        space, size = self._space, self._size
        mat = evaluation_matrix(space.functions, places.repeat(size), np.tile(np.arange(size), len(places)))
        matrix = SparseMatrix(mat, space, space)  # only its bare products are used
        if self._evaluate is None:
            values = matrix.multiply(self._nodal.array).T
        else:
            values = np.array(list(self._evaluate(matrix.owned_rows()).values()))
        return np.array(values).reshape(len(self._part), len(places), size)
