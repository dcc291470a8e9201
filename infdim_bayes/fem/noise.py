"""White noise on a mesh: dual vectors whose covariance is exactly the mass matrix."""

import basix
import numpy as np

from ..errors import Array
from ..linalg.blocks import Block, slices
from ..linalg.random import Key, Labels, scramble
from .cells import Cells
from .evaluation import cell_dofs
from .fields import FieldSpace


class WhiteNoise:
    """Each cell adds the square root of its own mass matrix times independent normal numbers.

    The numbers are labelled by geometry and the roots are symmetric, so neither the partition nor the
    order of a cell's vertices changes a draw.

    Args:
        degree: That of the quadrature rule of the mass matrix.
    """

    def __init__(self, space: FieldSpace, degree: int) -> None:
        self._space = space
        cells = Cells(space.mesh)
        element = space.functions.ufl_element().basix_element
        self._roots, self._scales = _mass_roots(cells, element, degree)
        self._labels = node_labels(cells, element, space.functions.dofmap.bs)
        self._dofs = cell_dofs(space.functions, slice(cells.count)).ravel()
        self._vector = space.scratch

    def __call__(self, key: Key, numbers: range) -> Block:
        noise, sums = self._space.zeros(len(numbers), dual=True), self._vector.array
        for column, number in enumerate(numbers):
            shares = self._scales * (self._roots @ key.at(number).normal(self._labels))
            sums[:] = np.bincount(self._dofs, shares.ravel(), minlength=len(sums))
            noise.array[:, column] = self._space.owned_sums(self._vector)
        return noise


def _mass_roots(
    cells: Cells, element: basix.finite_element.FiniteElement, degree: int
) -> tuple[Array, Array]:
    """The roots of the cells' mass matrices, as matrices times scales. Affine cells share one matrix."""
    points, weights = basix.make_quadrature(cells.type, degree)
    basis = element.tabulate(0, points)[0, :, :, 0]
    slopes = cells.element.tabulate(1, points[:1] if cells.is_affine else points)[1:, :, :, 0]
    volumes = np.empty((cells.count, slopes.shape[1]))
    for part in slices(cells.count, 10_000):
        nodes = cells.nodes(part)
        tangents = np.einsum("dqn,cng->cqdg", slopes, nodes - nodes[:, :1], optimize=True)
        volumes[part] = _volumes(tangents)
    if cells.is_affine:
        masses, scales = basis.T * weights @ basis, np.sqrt(volumes)[:, :, None]
    else:
        masses, scales = (
            np.einsum("cq,qi,qj->cij", volumes * weights, basis, basis, optimize=True),
            np.ones(1),
        )
    values, vectors = np.linalg.eigh(masses)
    return vectors * np.sqrt(values.clip(0.0))[..., None, :] @ vectors.mT, scales


def _volumes(tangents: Array) -> Array:
    """The volume that 1, 2 or 3 vectors in space span."""
    if tangents.shape[-2] == 3:
        return np.abs(np.linalg.det(tangents))
    first, last = tangents[..., 0, :], tangents[..., -1, :]
    return np.linalg.norm(first if tangents.shape[-2] == 1 else np.cross(first, last), axis=-1)


def node_labels(cells: Cells, element: basix.finite_element.FiniteElement, components: int) -> Labels:
    """A label for each cell, node and component: from the cell's vertices, and the node's share of each."""
    shares = np.rint(cells.corner_weights(element.points) * 2**20).astype(np.uint64)
    vertices = cells.vertex_labels()
    nodes = np.stack(
        [scramble(vertices ^ scramble(share)).sum(axis=1, dtype=np.uint64) for share in shares], axis=1
    )
    return scramble(nodes[:, :, None] ^ scramble(np.arange(components, dtype=np.uint64)))
