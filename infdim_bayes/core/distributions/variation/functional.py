"""The total variation as a weighted sum of the lengths of slopes, with its smoothing and its derivatives.

A *slope* is the gradient at one quadrature point, or the jump across a facet over the cells' thickness. Arrays of
slopes have the shape (points, components, columns). A *smoothing* replaces each length |g| by sqrt(|g|^2 + e^2). It is
stated in nats, as the most that this adds to the cost, so it has the same meaning on any mesh and in any units.
"""

from collections.abc import Callable, Mapping

import numpy as np

from infdim_bayes.linalg.blocks import Block
from infdim_bayes.linalg.sparse import SparseMatrix
from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.collectives import all_ranks, allreduce_sum

LEAST_SMOOTHING = 1e-9
"""The smoothing of a gradient that stands for the exact one. It keeps rounding from giving a flat field a direction."""


class Variation:
    """The functional `strength` TV(x) on one space. Its methods are collective.

    Args:
        differences: The matrix that gives the slopes of x, with the rows of each point next to each other.
        volumes: The quadrature weight of each of this rank's points.
        strength: The factor on the total variation.
        center: The mean of the Gaussian that it is set against.

    Attributes:
        weights: The products of the strength and the volumes.
        components: The number of entries in a slope.
        is_symmetric: Whether the centre is flat, so that the prior is symmetric about it.
    """

    def __init__(self, differences: SparseMatrix, volumes: Array, strength: float, center: Block) -> None:
        self.differences, self.space, self.strength = differences, differences.columns, strength
        self.weights = strength * volumes
        self._total, points = allreduce_sum(self.space.comm, [self.weights.sum(), len(volumes)])
        self.components = differences.rows.size // int(points)
        rounding = 1e-12 * differences.absolute().multiply(np.abs(center.array))
        self.is_symmetric = all_ranks(
            self.space.comm, (np.abs(differences.multiply(center.array)) <= rounding).all()
        )

    def slopes(self, fields: Block) -> Array:
        """Return the slopes of primal vectors at this rank's points."""
        rows = self.differences.multiply(fields.expect(self.space, dual=False))
        return rows.reshape(len(self.weights), self.components, fields.width)

    def loads(self, fluxes: Array) -> Block:
        """Apply the transpose of `slopes`."""
        rows = fluxes.reshape(len(self.weights) * self.components, fluxes.shape[2])
        return Block(self.space, self.differences.multiply(rows, transpose=True), dual=True)

    def lengths(self, slopes: Array, smoothing: float) -> Array:
        """Return the smoothed length of each slope, with an axis of one entry in place of the components."""
        squares = np.einsum("pck,pck->pk", slopes, slopes)
        return np.sqrt(squares + (smoothing / self._total) ** 2)[:, None]

    def values(self, fields: Block, smoothing: float) -> Array:
        """Return the functional at each column."""
        return allreduce_sum(
            self.space.comm, self.weights @ self.lengths(self.slopes(fields), smoothing)[:, 0]
        )

    def gradients(self, fields: Block, smoothing: float) -> Block:
        """Return its gradient at each column."""
        slopes = self.slopes(fields)
        return self.loads(slopes * (self.weights[:, None, None] / self.lengths(slopes, smoothing)))

    def tensors(self, slopes: Array, lengths: Array, duals: Array) -> Array:
        """Return the symmetric matrix at each point that linearises the flux, weight (I - dual normal') / length.

        The arguments have one column. With the normals, slope / length, as the `duals`, this is the exact Hessian.
        """
        products = duals * (slopes / lengths).mT
        return (np.eye(self.components) - (products + products.mT) / 2) * (
            self.weights[:, None, None] / lengths
        )


class Penalty:
    """The sum of the variations of a parameter's parts: minus the log density of a prior against its Gaussian.

    It lacks the normalising constant, and is false if there is no variation. Its methods take values of the Gaussian
    coordinate x, and are collective.
    """

    def __init__(self, variations: Mapping[str, Variation]) -> None:
        self.variations = variations

    def __bool__(self) -> bool:
        return bool(self.variations)

    def __call__(self, parameters: Block, smoothing: float = 0.0) -> Array:
        """Return its value at each column."""
        parts = self.parts_of(parameters)
        values = (each.values(parts[name], smoothing) for name, each in self.variations.items())
        return sum(values, np.zeros(parameters.width))

    def gradients(self, parameters: Block, smoothing: float = LEAST_SMOOTHING) -> Block:
        """Return its gradient at each column."""
        return self._joined(parameters, lambda name, part: self.variations[name].gradients(part, smoothing))

    def curvature(self, tensors: Mapping[str, Array], directions: Block) -> Block:
        """Apply the matrix that has these `Variation.tensors` for each part to changes of x."""

        def image(name: str, part: Block) -> Block:
            variation = self.variations[name]
            return variation.loads(np.einsum("pij,pjk->pik", tensors[name], variation.slopes(part)))

        return self._joined(directions, image)

    def parts_of(self, block: Block) -> dict[str, Block]:
        """Return the rows of each part that has a variation."""
        parts = block.by_factor() if self else {}
        return {name: parts[name] for name in self.variations}

    def _joined(self, block: Block, function: Callable[[str, Block], Block]) -> Block:
        return block.space.join({name: function(name, part) for name, part in self.parts_of(block).items()})
