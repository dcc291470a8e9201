"""White noise on a mesh: dual vectors whose covariance is exactly the mass matrix."""

from collections.abc import Iterable, Iterator

import basix
import numpy as np
from numpy.typing import NDArray

from infdim_bayes.fem.field_space import FieldSpace
from infdim_bayes.fem.geometry.cell_maps import Cells
from infdim_bayes.fem.geometry.interpolation import cell_dofs, global_dofs
from infdim_bayes.linalg.blocks import Block, slices
from infdim_bayes.linalg.random import Key, Labels, scramble
from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.compilation import kernel
from infdim_bayes.runtime.exchange.slabs import Lookup, Slabs
from infdim_bayes.runtime.simd import LANES, aligned_zeros, as_vectors, load, store, zero_vector

SIGN_WIDTH = 16
"""One hash of a label gives the signs of so many draws. Stored draws rest on this number."""
_PATTERNS = 2.0 * (np.arange(2**LANES)[:, None] >> np.arange(LANES) & 1) - 1.0
"""Each row has the signs that the bits of its number stand for."""
_LOW_BITS = np.uint64(2**LANES - 1)


class WhiteNoise:
    """This draws white noise cell by cell, as Croci, Giles, Rognes and Farrell do (SIAM/ASA JUQ 6, 2018).

    Each cell adds the square root of its own mass matrix times independent random numbers. The numbers are
    labelled by geometry and the roots are symmetric, so neither the partition nor the order of a cell's
    vertices changes a draw.

    Args:
        space: The space whose dual vectors are drawn.
        degree: The degree of the quadrature rule of the mass matrix.
        weights: The mass matrix's weight on each local cell, if it has one.
    """

    def __init__(self, space: FieldSpace, degree: int, weights: Array | None = None) -> None:
        self._space = space
        cells = Cells(space.mesh)
        element = space.functions.ufl_element().basix_element
        self._roots, self._scales = _mass_roots(cells, element, degree)
        if weights is not None:
            self._scales = self._scales * np.sqrt(weights[: cells.count, None, None])
        self._labels = cells.node_labels(element, space.functions.dofmap.bs)
        self._dofs = cell_dofs(space.functions, slice(cells.count)).ravel().astype(np.int32)
        self._rows = len(space.scratch.array)  # the owned unknowns, and then the ghosts
        ghosts = global_dofs(space.functions, np.arange(space.local_size, self._rows))
        self._ghosts = Lookup(Slabs(space.comm, space.local_size), ghosts)

    def __call__(self, key: Key, numbers: range) -> Block:
        """Return Gaussian noise, with a column from each numbered child stream of the key. Collective."""
        shares = (self._scales * (self._roots @ key.at(number).normal(self._labels)) for number in numbers)
        return self._assembled(
            (np.bincount(self._dofs, each.ravel(), self._rows)[:, None] for each in shares), len(numbers)
        )

    def signs(self, key: Key, numbers: range) -> Block:
        """Return noise with the same covariance from Rademacher signs, which are much cheaper to draw. Collective."""
        return self._assembled(self._sums_of_signs(key, numbers), len(numbers))

    def _assembled(self, tables: Iterable[Array], width: int) -> Block:
        """Return the block of these tables of sums over this rank's cells. All their ghosts travel together."""
        noise, owned = self._space.zeros(width, dual=True), self._space.local_size
        ghosts, columns = np.empty((self._rows - owned, width)), slice(0, 0)
        for sums in tables:
            columns = slice(columns.stop, columns.stop + sums.shape[1])
            for rows in slices(
                owned, 2**11
            ):  # the order of the entries changes, in pieces that fit in the cache
                noise.array[rows, columns] = sums[rows]
            ghosts[:, columns] = sums[owned:]
        self._ghosts.add(ghosts, noise.array)
        return noise

    def _sums_of_signs(self, key: Key, numbers: range) -> Iterator[Array]:
        cells, nodes, _ = self._labels.shape
        roots, dofs = self._roots.reshape(-1, nodes, nodes), self._dofs.reshape(self._labels.shape)
        scales, signs = (
            np.broadcast_to(self._scales.ravel(), cells).copy(),
            aligned_zeros(nodes, SIGN_WIDTH),
        )
        for batch in range(numbers.start // SIGN_WIDTH, -(-numbers.stop // SIGN_WIDTH)):
            sums = aligned_zeros(self._rows, SIGN_WIDTH)
            _add_signs(
                self._labels, key.at(batch).words()[0], roots, scales, dofs, sums, signs, _PATTERNS, -0.0
            )
            first = batch * SIGN_WIDTH
            yield sums[:, max(numbers.start - first, 0) : numbers.stop - first]


@kernel
def _add_signs(
    labels: Labels,
    word: np.uint64,
    roots: Array,
    scales: Array,
    dofs: NDArray[np.int32],
    sums: Array,
    signs: Array,
    patterns: Array,
    zero: float,
) -> None:
    """Add each cell's scaled root, times random signs, to `sums`, which has `SIGN_WIDTH` draws in each row.

    `labels` and `dofs` are indexed by cell, node and component. There is a root for each cell, or one for all.
    `signs` is workspace, with a row for each node. `zero` is -0, which the compiler does not know. Adding it keeps
    the only product that rounds from being fused with the sum after it, so that the processor does not change the bits.
    """
    cells, nodes, components = labels.shape
    vectors = as_vectors(signs, (nodes, SIGN_WIDTH // LANES))
    for cell in range(cells):
        root, scale = roots[cell if len(roots) > 1 else 0], scales[cell]
        for component in range(components):
            for j in range(nodes):
                bits = scramble(scramble(labels[cell, j, component] ^ word))
                for k in range(SIGN_WIDTH // LANES):
                    vectors[j, k] = load(patterns, LANES * np.int64(bits >> np.uint64(LANES * k) & _LOW_BITS))
            for i in range(nodes):
                row = SIGN_WIDTH * np.int64(dofs[cell, i, component])
                for k in range(SIGN_WIDTH // LANES):
                    total = zero_vector()
                    for j in range(nodes):
                        total += root[i, j] * vectors[j, k]
                    store(sums, row + LANES * k, load(sums, row + LANES * k) + (scale * total + zero))


def _mass_roots(
    cells: Cells, element: basix.finite_element.FiniteElement, degree: int
) -> tuple[Array, Array]:
    """Return the roots of the cells' mass matrices, as matrices times scales. Affine cells share one matrix."""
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
        masses = np.einsum("cq,qi,qj->cij", volumes * weights, basis, basis, optimize=True)
        scales = np.ones(1)
    values, vectors = np.linalg.eigh(masses)
    return vectors * np.sqrt(values.clip(0.0))[..., None, :] @ vectors.mT, scales


def _volumes(tangents: Array) -> Array:
    """Return the volume that 1, 2 or 3 vectors in space span."""
    if tangents.shape[-2] == 3:
        return np.abs(np.linalg.det(tangents))
    first, last = tangents[..., 0, :], tangents[..., -1, :]
    return np.linalg.norm(first if tangents.shape[-2] == 1 else np.cross(first, last), axis=-1)
