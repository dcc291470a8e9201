"""The Helmholtz equation of one frequency, in spectral elements on a rectangle with a perfectly matched layer.

The scattered field w of an incident one u0 solves -div grad w - k^2 w = k^2 chi (u0 + w), where the contrast chi is the
relative permittivity less 1. The elements have their nodes at the Gauss-Lobatto points. In the integral of chi u v,
the product u v is replaced by its interpolant, so the contrast only adds a diagonal to the matrix of free space. Its
entries are the integrals of k^2 chi against the basis functions, which see an interface wherever it cuts an element.
"""

from dataclasses import dataclass
from functools import cached_property

import basix
import numpy as np
import scipy.sparse
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI

from infdim_bayes.extend import Array
from infdim_bayes.fem.form_cache import compiled
from infdim_bayes.physics.scattering.antennas import Antennas, Complex

LAYER_CELLS, LAYER_STRETCH = 2, 2 + 5j
"""The absorbing layer's thickness in elements, and what it adds to the phase k x of a wave that crosses it. A wave
that comes back is damped by exp(-10), and the real part lets near fields decay."""
MIN_NODES = 32
"""The nodes along the rectangle's longer side, however long the waves: the field near a small object needs them."""
FIELD_RTOL = 1e-4
"""Combinations of the antennas' fields that are this much weaker in the medium than the strongest are left out."""


@dataclass(frozen=True)
class Quadrature:
    """A rule for the integral of a field of the medium times any smooth function.

    Attributes:
        points: Where that function is needed, of shape (points, 2).
        weights: The matrix that takes the field's unknowns to the weights of those points.
    """

    points: Array
    weights: scipy.sparse.csr_array


@dataclass(frozen=True)
class IncidentFields:
    """The fields of some antennas at the nodes in the medium, as `basis @ mixing.T`.

    Distant antennas have few independent fields there: about the number of wavelengths round the medium, twice over.
    """

    basis: Complex
    mixing: Complex

    @staticmethod
    def of(antennas: Antennas, wavenumber: float, places: Complex) -> "IncidentFields":
        fields = antennas.multipoles(wavenumber, places, 0)[0]
        squares, axes = np.linalg.eigh(fields.conj().T @ fields)
        axes = axes[:, squares > FIELD_RTOL**2 * squares[-1]]
        return IncidentFields(fields @ axes, axes.conj())


class Grid:
    """The elements of one frequency, over the rectangle between two corners. Its matrices are made at first use.

    Attributes:
        cells: The number of elements along x and y, without the layer.
        size: The number of complex unknowns.
        spacing: The mean distance between nodes, along the axis where it is larger.
    """

    def __init__(self, corners: Array, wavenumber: float, spacing: float, degree: int) -> None:
        self.corners, self.wavenumber, self.degree = corners, wavenumber, degree
        sides = corners[1] - corners[0]
        self.cells = np.ceil(sides / min(spacing, sides.max() / MIN_NODES) / degree - 1e-9).astype(int)
        self._steps = sides / self.cells
        self._shape = (self.cells + 2 * LAYER_CELLS) * degree + 1
        self.size, self.spacing = int(self._shape[0]) * int(self._shape[1]), self._steps.max() / degree

    @cached_property
    def _line(self) -> basix.finite_element.FiniteElement:
        """The element on an interval, whose products are the rectangle's."""
        return basix.create_element(
            basix.ElementFamily.P, basix.CellType.interval, self.degree, basix.LagrangeVariant.gll_warped
        )

    @cached_property
    def places(self) -> Complex:
        """The nodes, which are numbered along y first."""
        inner = np.sort(self._line.points[:, 0])[:-1]
        x, y = (
            start + step * (np.add.outer(np.arange(count), inner).ravel()[:count] - LAYER_CELLS)
            for start, step, count in zip(self.corners[0], self._steps, self._shape, strict=True)
        )
        return np.add.outer(x, 1j * y).ravel()

    def free_space(self) -> scipy.sparse.csc_array:
        """Assemble the matrix of free space, which is complex symmetric. Lengths in the form are in units of 1 / k."""
        half, layer = (self.wavenumber * self._steps * count for count in (self.cells / 2, LAYER_CELLS))
        counts = (self.cells + 2 * LAYER_CELLS).tolist()
        domain = mesh.create_rectangle(
            MPI.COMM_SELF, [-half - layer, half + layer], counts, mesh.CellType.quadrilateral
        )
        space = fem.functionspace(domain, ("Lagrange", self.degree))
        u, v, x = ufl.TrialFunction(space), ufl.TestFunction(space), ufl.SpatialCoordinate(domain)
        edge, thickness = (fem.Constant(domain, each.astype(complex)) for each in (half, layer))

        depths = [(abs(x[j]) - edge[j]) / thickness[j] for j in range(2)]
        sx, sy = (
            1 + LAYER_STRETCH / thickness[j] * 3 * ((d + abs(d)) / 2) ** 2 for j, d in enumerate(depths)
        )
        stretched = ufl.as_vector([sy / sx * u.dx(0), sx / sy * u.dx(1)])
        lobatto = ufl.dx(scheme="GLL", degree=2 * self.degree - 1)
        helmholtz = (ufl.inner(stretched, ufl.grad(v)) - ufl.inner(sx * sy * u, v)) * lobatto

        form = compiled(MPI.COMM_SELF, lambda **options: fem.form(helmholtz, dtype=np.complex128, **options))
        matrix = scipy.sparse.csr_array(fem.assemble_matrix(form).to_scipy(), copy=True)
        matrix.data[np.abs(matrix.data) < 1e-12 * np.abs(matrix.data).max()] = (
            0  # the rule decouples most pairs
        )
        matrix.eliminate_zeros()
        nodes = space.tabulate_dof_coordinates()
        by_x = np.argsort(nodes[:, 0]).reshape(self._shape)
        order = np.take_along_axis(by_x, np.argsort(nodes[by_x, 1], axis=1), axis=1).ravel()
        return matrix[order][:, order].tocsc()

    def moments(self, quadrature: Quadrature) -> scipy.sparse.csr_array:
        """Return the matrix that takes a field of the medium to its integrals against the basis functions."""
        scaled = (quadrature.points - self.corners[0]) / self._steps
        cells = np.clip(scaled.astype(int), 0, self.cells - 1)
        order = np.argsort(self._line.points[:, 0])
        along_x, along_y = (
            self._line.tabulate(0, (scaled - cells)[:, [j]].copy())[0][:, order, 0] for j in range(2)
        )
        firsts, offsets = (cells + LAYER_CELLS) * self.degree, np.arange(self.degree + 1)
        nodes = (firsts @ [self._shape[1], 1])[:, None] + np.add.outer(
            offsets * self._shape[1], offsets
        ).ravel()
        values = along_x[:, :, None] * along_y[:, None, :]
        starts = np.arange(len(nodes) + 1) * nodes.shape[1]
        basis = scipy.sparse.csr_array((values.ravel(), nodes.ravel(), starts), (len(nodes), self.size))
        return scipy.sparse.csr_array(basis.T @ quadrature.weights)
