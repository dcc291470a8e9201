"""A medium at the points of the spectral elements: which cells hold water, and the fields' values in each phase."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from dolfinx import fem
from scipy.sparse import csr_array

from infdim_bayes.errors import InputError
from infdim_bayes.extend import Array, ArraySpace, Block, FieldSpace, Space, collective_errors
from infdim_bayes.fem.functions_of_x import values_of_function
from infdim_bayes.fem.geometry.cell_maps import Indices
from infdim_bayes.fem.geometry.interpolation import evaluation_matrix, value_size
from infdim_bayes.fem.geometry.locate import Locator
from infdim_bayes.linalg.sparse import SparseMatrix
from infdim_bayes.physics.seismic.medium import PARTS, Medium, fault_in
from infdim_bayes.physics.seismic.solver.absorption import CellSpeeds
from infdim_bayes.physics.seismic.solver.quadrature import Quadrature
from infdim_bayes.runtime.checks import finite_array, require_spelling
from infdim_bayes.runtime.collectives import all_ranks, allreduce_sum, same_ranks

FLOOR_TOLERANCE = 0.05
"""A cell may cross a sea floor that is given as a function by this fraction of its size, as straight faces do."""
LOWEST_Q = 3.0
"""A wave with a lower quality factor dies within a wavelength, so 1 / Q or a damping ratio is the likely mistake."""


class MediumInterpolation:
    """The interpolation of fields on any mesh to the nodes of the spectral elements.

    Each of the `cells` reads from just inside itself, so a jump between cells stays sharp.
    """

    def __init__(self, elements: Quadrature, cells: Indices) -> None:
        self._elements, self._cells, self._shape = elements, cells, (len(cells), len(elements.weights))
        self._matrices: dict[FieldSpace, SparseMatrix] = {}

    @property
    def _points(self) -> Array:
        return self._elements.coordinates(self._cells, 1e-7).reshape(-1, self._elements.dim)

    def _matrix(self, space: FieldSpace) -> SparseMatrix:
        """Return the interpolation matrix of a space. It is made at the first call, which is collective."""
        if space not in self._matrices:
            elements = self._elements
            if value_size(space.functions) != 1 or space.mesh.geometry.dim != elements.dim:
                raise InputError(f"the medium's fields must be scalar, on a mesh in {elements.dim}D")
            if not same_ranks(space.comm, elements.comm):
                raise InputError("the medium's mesh must be on the same ranks as that of the waves")
            locator = Locator(space.mesh)
            places = locator.locate(self._points)
            allowed = elements.largest(np.ptp(locator.cells.nodes(), axis=1)) / 2  # for a curved boundary
            if (distance := elements.largest(places["distance"])) > allowed:
                raise InputError(
                    f"the mesh of the waves reaches {distance:.3g} beyond the medium's; does z point up in both?"
                )
            mat = evaluation_matrix(space.functions, places, np.zeros(len(places), int))
            self._matrices[space] = SparseMatrix(mat, space, space)  # only its bare products are used
        return self._matrices[space]

    def require(self, space: Space, name: str) -> None:
        """Raise `InputError` unless this part is one number, or a scalar field that covers the mesh."""
        if isinstance(space, FieldSpace):
            self._matrix(space)
        elif space != ArraySpace(()):
            raise InputError(f"the part {name!r} must be a field or one number, but is {space}")

    def apply(self, block: Block) -> Array:
        """Return the values at the nodes, with the axes cell and node, of one vector of a space that passes
        `require`.
        """
        if isinstance(block.space, FieldSpace):
            return self._matrix(block.space).multiply(block.array).reshape(self._shape)
        return np.full(self._shape, block.array.item())

    def transpose(self, space: Space, values: Array) -> Block:
        """Apply the transpose of `apply`, and return a dual vector of the space."""
        if isinstance(space, FieldSpace):
            return Block(
                space, self._matrix(space).multiply(values.reshape(-1, 1), transpose=True), dual=True
            )
        return Block(space, allreduce_sum(self._elements.comm, [values.sum()]), dual=True)

    def basis(self, space: Space) -> csr_array:
        """Return the matrix of `apply`, with a row for each of this rank's nodes and a column for every unknown."""
        if isinstance(space, FieldSpace):
            return self._matrix(space).owned_rows()
        return csr_array(np.ones((self._shape[0] * self._shape[1], 1)))

    def values(self, given: Any, name: str) -> Array:
        """Return the values at the nodes of a number, a function of x or a `Function`."""
        if isinstance(given, fem.Function):
            return self.apply(FieldSpace(given.function_space, name).unwrap(given, name))
        with collective_errors(self._elements.comm):
            if callable(given):
                x = np.pad(self._points, ((0, 0), (0, 3 - self._elements.dim))).T
                try:
                    return finite_array(name, values_of_function(given, x, ())).reshape(self._shape)
                except InputError as error:
                    raise InputError(f"{name} must have one value for each point: {error}") from None
            values = finite_array(name, given)
            if values.shape not in ((), (1,)):
                raise InputError(
                    f"{name} must be a number, a function of x with one value for each point, or a Function"
                )
        return np.broadcast_to(values, self._shape)

    def parts(self, given: Any, known: list[Array] | None = None) -> list[Array]:
        """Return the `PARTS` at the nodes: those of a `Medium`, or those of a dict with the others as `known`."""
        if isinstance(given, Medium):
            vp, vs, density = (self.values(getattr(given, name), name) for name in ("vp", "vs", "density"))
            with np.errstate(divide="ignore", invalid="ignore"):
                return [vs, vp / vs, density]
        if known is None or not isinstance(given, Mapping) or "vp" in given or not given.keys() & set(PARTS):
            others = "" if known is None else f", or a dict with some of the keys {PARTS}"
            raise InputError(f"expected a Medium{others}")
        require_spelling(given, PARTS, {"rho": "density", "vpvs": "vp_over_vs", "ratio": "vp_over_vs"})
        pairs = zip(PARTS, known, strict=True)
        return [self.values(given[name], name) if name in given else old for name, old in pairs]


class PointMedium(NamedTuple):
    """This is a `Medium` at the points of one degree.

    Attributes:
        is_water: Whether each cell holds water.
        parts: The `PARTS` in the solid.
        water: The speed and the density in the water.
        quality: Qp and Qs in the solid, along a last axis; for one point if they are uniform; or None.
        reference_frequency: The one at which the speeds hold, if the medium states it.
    """

    is_water: np.ndarray
    parts: list[Array]
    water: list[Array]
    quality: Array | None
    reference_frequency: float | None

    @property
    def speeds(self) -> CellSpeeds:
        """The slowest and the fastest in each cell."""
        slowest, fastest = np.empty((2, len(self.is_water)))
        (vs, ratio, _), (sound, _), is_water = self.parts, self.water, self.is_water
        slowest[~is_water], fastest[~is_water] = vs.min(axis=1), (vs * ratio).max(axis=1)
        slowest[is_water], fastest[is_water] = sound.min(axis=1), sound.max(axis=1)
        return CellSpeeds(slowest, fastest)

    @staticmethod
    def of(points: Quadrature, medium: Any) -> "PointMedium":
        """Evaluate and check a medium. The call is collective."""
        if not isinstance(medium, Medium):
            raise InputError("expected a Medium")
        is_water = _water_cells(points, medium)
        solid, water = (MediumInterpolation(points, np.flatnonzero(each)) for each in (~is_water, is_water))
        if fault := fault_in(points.comm, *(parts := solid.parts(medium))):
            raise InputError(fault)
        sea = medium.sea[1] if medium.sea else medium
        values = [np.ones((0, len(points.weights)))] * 2
        if not all_ranks(points.comm, not is_water.any()):
            values = [water.values(getattr(sea, name), name) for name in ("vp", "density")]
        if not all_ranks(points.comm, all((each > 0).all() for each in values)):
            raise InputError("vp and the density must be positive in the water")
        return PointMedium(
            is_water, parts, values, _quality(points, solid, medium, parts[1]), medium.reference_frequency
        )


def _water_cells(points: Quadrature, medium: Medium) -> np.ndarray:
    """Return whether each cell holds water, or refuse a sea floor that cuts through cells."""
    everywhere = MediumInterpolation(points, np.arange(points.cells.count))
    if medium.sea:
        heights = points.coordinates(inset=1e-7)[..., -1] - everywhere.values(medium.sea[0], "floor")
        is_water = heights @ points.weights > 0
        crossings = np.where(is_water, -heights.min(axis=1), heights.max(axis=1))
        is_cut = crossings > (FLOOR_TOLERANCE if callable(medium.sea[0]) else 1e-4) * points.sizes
    else:
        is_zero = everywhere.values(medium.vs, "vs") == 0
        is_water = is_zero.all(axis=1)
        is_cut = is_zero.any(axis=1) & ~is_water
    with collective_errors(points.comm):
        if is_cut.any():
            centre = points.weights @ points.coordinates(np.flatnonzero(is_cut)[:1])[0]
            raise InputError(
                f"the cell at {centre.round(6).tolist()} is partly fluid, where vs is 0, and partly solid. Let faces "
                "of the cells follow the sea floor"
                + (
                    ""
                    if medium.sea
                    else ". If vs is a continuous field, say where the floor is by medium.under_water"
                )
            )
    if all_ranks(points.comm, is_water.all()):
        raise InputError(
            "the medium is fluid everywhere, but some of the mesh must be solid, with a positive vs"
        )
    if medium.sea and all_ranks(points.comm, not is_water.any()):
        raise InputError(
            "no cell lies above the sea floor. The floor is a height and not a depth, and the mesh must cover the water"
        )
    return is_water


def _quality(points: Quadrature, solid: MediumInterpolation, medium: Medium, ratio: Array) -> Array | None:
    if not (given := {name: value for name in ("qp", "qs") if (value := getattr(medium, name)) is not None}):
        return None
    values = [solid.values(value, name) for name, value in given.items()]
    qp, qs = values[0], values[-1]
    if not all_ranks(points.comm, (np.minimum(qp, qs) >= LOWEST_Q).all()):
        raise InputError(
            f"qp and qs must be at least {LOWEST_Q:g} in the solid; a damping ratio is 1 / (2 Q)"
        )
    # Otherwise the bulk modulus would supply energy.
    if not all_ranks(points.comm, (qp <= 1.001 * points.dim / (2 * points.dim - 2) * ratio**2 * qs).all()):
        limit = "(vp / vs)^2 qs" if points.dim == 2 else "0.75 (vp / vs)^2 qs"
        raise InputError(f"qp must be at most {limit}, since shear alone takes that much from a P wave")
    if all(np.isscalar(each) for each in given.values()):
        return np.resize(np.array(list(given.values()), float), (1, 1, 2))
    return np.stack([qp, qs], axis=-1)
