"""Point sensors bound to a space: the matrix from a state to the data, which every rank gets whole."""

import numpy as np
import scipy.sparse
from dolfinx.mesh import Mesh
from petsc4py import PETSc

from infdim_bayes.core.sensors import Points
from infdim_bayes.errors import InputError
from infdim_bayes.fem.field_space import FieldSpace
from infdim_bayes.fem.geometry.cell_maps import Indices
from infdim_bayes.fem.geometry.interpolation import evaluation_matrix, value_size
from infdim_bayes.fem.geometry.locate import Locator, Places, padded, point_text
from infdim_bayes.linalg.blocks import Block
from infdim_bayes.linalg.sparse import SparseMatrix
from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.collectives import allreduce_sum, collective_errors, own_share, require_same

MAX_DISTANCE_OUTSIDE = 1e-6
"""A sensor may lie outside by this fraction of the mesh's diameter, as coordinates typed to six digits do."""


class PointOperator:
    """This matrix evaluates a field at `Points`. Each rank owns an equal range of its rows."""

    def __init__(self, sensors: Points, space: FieldSpace, locator: Locator | None = None) -> None:
        self.space = space
        self.size = len(sensors)
        comm = space.comm
        require_same(comm, "the sensors' points", sensors.points)
        components = _components(sensors, space)
        self._rows = own_share(comm, self.size)
        places = places_of(sensors, self._rows, space.mesh, locator or Locator(space.mesh))
        directions = None if sensors.directions is None else padded(sensors.directions[self._rows])
        mat = evaluation_matrix(space.functions, places, components[self._rows], directions)
        self._matrix = SparseMatrix(mat, space, space)  # only its bare products are used

    def __call__(self, states: Block) -> Array:
        """Return the values at all points on every rank, with a column for each state. Collective."""
        return allreduce_sum(self.space.comm, self.local_values(states))

    def local_values(self, states: Block) -> Array:
        """Return the values in this rank's rows, and zero in the others. Collective."""
        data = np.zeros((self.size, states.width))
        data[self._rows] = self._matrix.multiply(states.expect(self.space, dual=False))
        return data

    def owned_rows(self) -> scipy.sparse.csr_array:
        """Return this rank's rows of the matrix, with a column for each unknown on all ranks."""
        return self._matrix.owned_rows()

    def owned_columns(self) -> scipy.sparse.csr_array:
        """Return all rows of the matrix, with a column for each unknown that this rank owns. Collective."""
        transposed = self._matrix.mat.transpose(PETSc.Mat())
        starts, rows, values = transposed.getValuesCSR()
        transposed.destroy()
        return scipy.sparse.csc_array((values, rows, starts), (self.size, self.space.local_size)).tocsr()

    def transpose(self, weights: Array) -> Block:
        """Return the dual vectors of point loads with these weights. Collective."""
        return Block(self.space, self._matrix.multiply(weights[self._rows], transpose=True), dual=True)


def basis_inside(
    sensors: Points, space: FieldSpace, reach: float
) -> tuple[scipy.sparse.csr_array, np.ndarray]:
    """Evaluate a scalar space's basis at the points that are in the mesh, or within `reach` of it. Collective.

    Returns:
        This rank's range of the rows of those points; and on every rank, whether each point is one of them.
    """
    comm, locator = space.comm, Locator(space.mesh)
    require_same(comm, "the points", sensors.points)
    _require_coordinates(sensors, space.mesh)
    places = locator.locate(sensors.points[own_share(comm, len(sensors))])
    is_inside = ~_is_outside(places, max(MAX_DISTANCE_OUTSIDE * locator.diameter, reach))
    mat = evaluation_matrix(space.functions, places[is_inside], np.zeros(is_inside.sum(), int))
    return SparseMatrix(mat, space, space).owned_rows(), np.concatenate(comm.allgather(is_inside))


def _is_outside(places: Places, allowed: float) -> np.ndarray:
    return (places["distance"] > allowed) & ~places["is_near_manifold"]


def _require_coordinates(sensors: Points, mesh: Mesh) -> None:
    if sensors.points.shape[1] < mesh.geometry.dim:
        raise InputError(
            f"the sensors have {sensors.points.shape[1]} coordinates, but the mesh has {mesh.geometry.dim}"
        )


def _components(sensors: Points, space: FieldSpace) -> Indices:
    size = value_size(space.functions)
    if sensors.components is None and size > 1:
        raise InputError(
            f"the state has {size} components, so each sensor must say which it reads: "
            "pass components= to Points, or give the table a component column"
        )
    components = np.zeros(len(sensors), dtype=int) if sensors.components is None else sensors.components
    require_same(space.comm, "the sensors' components", components)
    if len(bad := np.flatnonzero(components >= size)):
        raise InputError(
            f"the sensor in {sensors.name_row(bad[0])} reads component {components[bad[0]]}, "
            f"but the state has {size}, counted from 0"
        )
    return components


def places_of(sensors: Points, chosen: slice, mesh: Mesh, locator: Locator) -> Places:
    """Locate this rank's `chosen` sensors, or raise an error about the first that lies outside. Collective."""
    _require_coordinates(sensors, mesh)
    allowed = max(MAX_DISTANCE_OUTSIDE * locator.diameter, sensors.snap)
    rows = np.arange(len(sensors))[chosen]
    beyond = np.abs(padded(sensors.points) - (locator.lower + locator.upper) / 2).max(axis=1)
    if len(far := np.flatnonzero(beyond > 2 * locator.diameter + allowed)):
        rows = rows[rows <= far[0]]  # with the wrong units, do not look for every sensor's nearest cell
    places = locator.locate(sensors.points[rows])
    with collective_errors(mesh.comm):
        if len(outside := np.flatnonzero(_is_outside(places, allowed))):
            row, dim = rows[outside[0]], mesh.geometry.dim
            raise InputError(
                f"the sensor in {sensors.name_row(row)}, at {point_text(sensors.points[row])}, is outside the mesh "
                f"by a distance of {places['distance'][outside[0]]:.3g}. The mesh spans "
                f"{point_text(locator.lower[:dim])} to {point_text(locator.upper[:dim])}. For sensors on a curved "
                "boundary, Points(points, snap=distance) moves them onto the mesh"
            )
    return places
