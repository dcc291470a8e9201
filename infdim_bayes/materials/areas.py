"""The area that each material fills: an integral over the mesh, with the interfaces resolved within the cells."""

from collections.abc import Iterator

import basix
import numpy as np
import scipy

from infdim_bayes.core.distributions.prior import volumes_of
from infdim_bayes.fem.field_space import FieldSpace
from infdim_bayes.fem.geometry.cell_maps import Cells, Indices
from infdim_bayes.linalg.blocks import Space, slices
from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.collectives import allreduce_sum

SYMMETRIES = 48
"""The quadrature points in a cut cell are a multiple of this, which every cell's number of symmetries divides."""
WORK, MAX_MULTIPLE = 200, 16
"""The multiple is the first over the number of cells in a cross-section of the mesh, since the errors of many cells
cancel. By judgement, both leave an error of about 0.1 % of the mesh where that is coarse, and less where it is fine."""
MAX_VALUES = 2**18
"""About so many values of one material's score are held at once, which fit in the cache."""


def winners(scores: Array) -> np.ndarray:
    """Return the index of the largest score along the first axis. For few materials this beats `argmax` severalfold."""
    best, indices = scores[0], np.zeros(scores.shape[1:], np.min_scalar_type(-len(scores)))
    for index, score in enumerate(scores[1:], 1):
        indices[score > best] = index
        best = np.maximum(best, score)
    return indices


def tally(indices: np.ndarray, weights: Array, count: int) -> Array:
    """Return the sum of the weights of each of `count` materials over the last axis, along a new last axis."""
    return np.stack([np.einsum("...i,...i", indices == index, weights) for index in range(count)], axis=-1)


class Areas:
    """This measures the regions in which each material's score is the largest. In an array it counts the entries.

    A cell in which one material wins throughout counts whole. The others are integrated by quasi-Monte Carlo.
    """

    def __init__(self, space: Space) -> None:
        self._space = space
        if not isinstance(space, FieldSpace):
            return
        cells = self._cells = Cells(space.mesh)
        element = space.functions.ufl_element().basix_element
        across = space.mesh.topology.index_map(cells.dim).size_global ** (1 - 1 / cells.dim)
        self._points = _even_points(cells, SYMMETRIES * int(np.clip(round(WORK / across), 1, MAX_MULTIPLE)))
        self._dofs = space.functions.dofmap.list[: cells.count]
        # A function of degree 1 has its extremes at the vertices.
        lattice = basix.create_lattice(
            cells.type, max(2 * element.degree - 1, 1), basix.LatticeType.equispaced, True
        )
        self._probes, self._basis = (
            element.tabulate(0, each)[0, :, :, 0].T for each in (lattice, self._points)
        )
        degree = 0 if cells.is_affine else cells.dim * cells.element.degree
        points, weights = basix.make_quadrature(cells.type, degree)
        self._volumes = np.zeros(cells.count)
        for batch in slices(cells.count, MAX_VALUES // len(points)):
            self._volumes[batch] = self._stretches(batch, points) @ weights

    def __call__(self, scores: Array) -> Array:
        """Return the areas by draw and material, for scores by material, owned node and draw. Collective."""
        space, count = self._space, len(scores)
        if not isinstance(space, FieldSpace):
            return tally(winners(scores).T, volumes_of(space), count)
        areas = [self._of_draw(self._with_ghosts(space, draw)) for draw in scores.transpose(2, 0, 1)]
        return allreduce_sum(space.comm, np.array(areas))

    @staticmethod
    def _with_ghosts(space: FieldSpace, scores: Array) -> Array:
        ghosted = np.empty((len(scores), len(space.scratch.array)))
        for row, score in zip(ghosted, scores, strict=True):
            space.scratch.array[: space.local_size] = score
            space.scratch.scatter_forward()
            row[:] = space.scratch.array
        return ghosted

    def _of_draw(self, scores: Array) -> Array:
        """Return this rank's share of the areas in one draw."""
        count, nodal = len(scores), scores[:, self._dofs]
        probed = winners(nodal @ self._probes)
        is_whole = (probed == probed[:, :1]).all(axis=1)
        areas, cut = tally(probed[:, 0], self._volumes * is_whole, count), np.flatnonzero(~is_whole)
        for batch in slices(len(cut), MAX_VALUES // len(self._points)):
            cells = cut[batch]
            weights = (
                np.ones((len(cells), len(self._points)))
                if self._cells.is_affine
                else self._stretches(cells, self._points)
            )
            weights *= (self._volumes[cells] / weights.sum(axis=1))[:, None]
            areas += np.bincount(winners(nodal[:, cells] @ self._basis).ravel(), weights.ravel(), count)
        return areas

    def _stretches(self, cells: Indices | slice, points: Array) -> Array:
        """Return the Jacobian determinant of each cell at each reference point, on a curve or a surface too."""
        nodes = self._cells.nodes(cells)
        tangents = (
            self._cells.element.tabulate(1, points)[1:, :, :, 0].swapaxes(0, 1)
            @ (nodes - nodes[:, :1])[:, None]
        )
        return np.sqrt(np.abs(np.linalg.det(tangents @ tangents.mT)))


def _even_points(cells: Cells, total: int) -> Array:
    """Return evenly spread reference points, which are the same set however the cell's vertices are numbered.

    Each simplex of the cell's barycentric subdivision gets the same Hammersley points.
    """
    topology = [[set(vertices) for vertices in entities] for entities in basix.topology(cells.type)]

    def subdivided(entity: set[int], dim: int) -> Iterator[list[Array]]:
        centre = cells.corners[sorted(entity)].mean(axis=0)
        if not dim:
            yield [centre]
        for side in (side for side in topology[dim - 1] if dim and side <= entity):
            yield from ([*corners, centre] for corners in subdivided(side, dim - 1))

    simplices = np.array(list(subdivided(topology[-1][0], cells.dim)))
    count = total // len(simplices)
    others = scipy.stats.qmc.Halton(2, scramble=False).random(count).T
    uniforms = [(np.arange(count) + 0.5) / count, *(others + 0.5 - others.mean(axis=1, keepdims=True))]
    points = simplices[:, :1]
    for dim in range(1, cells.dim + 1):  # a simplex is a cone over its side, and this keeps the density even
        shares = uniforms[cells.dim - dim][:, None] ** (1 / dim)
        points = shares * points + (1 - shares) * simplices[:, dim : dim + 1]
    return points.reshape(-1, cells.dim)
