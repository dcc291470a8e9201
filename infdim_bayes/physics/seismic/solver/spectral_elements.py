"""Spectral elements on a mesh and in its absorbing layer, in the order that the kernel takes.

The solid and the water are the two *phases*. A *group* is the cells of one phase that the kernel takes side by side,
one in each lane of a vector. So the arrays of the kernel depend on the precision.
"""

from collections.abc import Callable
from typing import Any

import basix.ufl
import numpy as np
import scipy.sparse
from dolfinx import fem

from infdim_bayes.core.sensors import Points
from infdim_bayes.errors import InputError
from infdim_bayes.extend import Array, collective_errors
from infdim_bayes.fem.communicators import shared_space
from infdim_bayes.fem.geometry.cell_maps import Indices
from infdim_bayes.fem.geometry.locate import Locator
from infdim_bayes.fem.point_operator import places_of
from infdim_bayes.physics.seismic.solver.absorption import (
    Absorption,
    CellSpeeds,
    dashpots,
    guided_depths,
    layer_cells,
    profiles,
    thicknesses,
)
from infdim_bayes.physics.seismic.solver.kernels.cells import padded_width
from infdim_bayes.physics.seismic.solver.kernels.steps import CellArrays, leapfrog_kernel
from infdim_bayes.physics.seismic.solver.layer.cells import (
    LayerCells,
    depths,
    extrude,
    joined_geometry,
)
from infdim_bayes.physics.seismic.solver.layer.sides import find_sides, nodes_on
from infdim_bayes.physics.seismic.solver.nodes import Nodes
from infdim_bayes.physics.seismic.solver.quadrature import Geometry, Quadrature
from infdim_bayes.runtime.collectives import own_share, require_communicators
from infdim_bayes.runtime.simd import aligned_zeros, lanes_of

NEAR_FLOOR = 1e-3
"""A source or a receiver that is within this fraction of a cell from the sea floor may be of either phase."""


def grouped(array: np.ndarray, dtype: Any, padding: Any = "constant") -> np.ndarray:
    """Return the array with its axis of cells split into groups, and the cells of a group along a last axis.

    The `dtype` is the precision of the fields. Integers keep their own type.
    """
    lanes = lanes_of(dtype)
    whole, rest = divmod(len(array), lanes)
    kind = array.dtype if array.dtype.kind in "iu" else dtype
    result = aligned_zeros(whole + bool(rest), *array.shape[1:], lanes, dtype=kind)
    by_cell = np.moveaxis(result, -1, 1)
    by_cell[:whole] = array[: whole * lanes].reshape(whole, lanes, *array.shape[1:])
    if rest:
        by_cell[whole] = np.pad(array[-rest:], [(0, lanes - rest)] + [(0, 0)] * (array.ndim - 1), padding)
    return result


def ungrouped(array: np.ndarray, count: int) -> np.ndarray:
    """Undo `grouped`, for so many cells."""
    return np.moveaxis(array, -1, 1).reshape(len(array) * array.shape[-1], *array.shape[1:-1])[:count]


class PhaseElements:
    """These are one rank's cells of one phase: first those of the mesh, and then those of the layer.

    Args:
        cells: Those of the mesh.
        layer: The layer's cells of both phases.

    Attributes:
        origins: For each point of the layer, the flat index among this phase's points of the mesh whose medium it has.
        nodes: The node of each point. They are numbered in the kernel's order once `number` has been called.
        ids: The number of each node among the `Nodes` of both phases.
        damped_points: The flat indices of the points with dashpots.
        dashpots: The two matrices that multiply the P and the S impedance at each of them.
        bends: The rates of the stretches along curved sides, as in `LayerCells`.
        node_bends: Those that each node of the layer has in its mass.
        mass_shares: At each node of the layer, the share of its mass that the highest frequencies feel.
        layer_filters: Those of the last few time steps, which `Scheme` keeps here.
    """

    def __init__(
        self, components: int, all_nodes: Nodes, geometry: Geometry, cells: Indices, layer: LayerCells
    ) -> None:
        self.components, self.width, self.cells = components, padded_width(components), cells
        self._all_nodes, self._size = all_nodes, geometry.volumes.shape[1]
        self._own_cell = np.full(len(geometry.volumes), -1)
        self._own_cell[cells] = np.arange(len(cells))
        in_layer = np.flatnonzero(self._own_cell[layer.origins[:, 0] // self._size] >= 0)
        layer = layer.take(in_layer)
        self.origins, self.codes, self.sides = self._own_points(layer.origins), layer.codes, layer.sides
        self.bends, self.node_bends = layer.bends, np.zeros((0, 0))
        self.geometry = joined_geometry([Geometry(*(each[cells] for each in geometry)), layer.geometry])
        self.volumes = self.geometry.volumes
        self.nodes = np.concatenate([all_nodes.in_mesh[cells], all_nodes.in_layer[in_layer]])
        self._arrays: dict[Any, CellArrays] = {}
        self.mass_shares = np.zeros(0)
        self.layer_filters: dict[Any, Any] = {}

    def _own_points(self, points: Indices) -> Indices:
        """Return the flat indices in this phase of points of the mesh. Those of the other phase are negative."""
        return self._own_cell[points // self._size] * self._size + points % self._size

    def damp(self, points: Indices, matrices: Array) -> None:
        """Take those of the mesh's dashpots that are in this phase. Water has the largest P damping on its pressure."""
        own = self._own_points(points)
        self.damped_points, self.dashpots = own[own >= 0], matrices[own >= 0]
        if self.components == 1:
            self.dashpots = (
                np.linalg.eigvalsh(self.dashpots)[..., -1:, None] * np.array([1, 0])[:, None, None]
            )

    def number(
        self, is_own: np.ndarray, is_on_floor: np.ndarray, is_fixed: np.ndarray, axes: Indices
    ) -> None:
        """Number the nodes in the kernel's order. `axes` counts the stretches of each. It is collective."""
        every, count = self._all_nodes, len(self.nodes)
        # A node's turn is its last cell. Later turns are for those that wait, the damped ones and the layer's.
        turns = np.full(every.count, count)
        turns[self.nodes.ravel()] = np.arange(count, dtype=np.int32).repeat(self._size)
        turns[every.shared] = turns[is_on_floor] = count
        turns[every.is_among(self.nodes.ravel()[self.damped_points])] = count + 1
        turns[axes > 0] = count + 5 - axes[axes > 0]
        self.ids = np.flatnonzero(is_own)[np.argsort(turns[is_own], kind="stable")]
        self._ends = np.searchsorted(turns[self.ids], np.arange(count + 3))
        self.count, self.first_damped, self.first_in_layer = len(self.ids), *map(int, self._ends[-2:])
        self.numbers = np.full(every.count, -1, np.int32)
        """This is the number in this phase of each of the `Nodes`, or -1."""
        self.numbers[self.ids] = np.arange(self.count)
        self.nodes, self.is_fixed = self.numbers[self.nodes], is_fixed[self.ids]
        is_held = is_own[every.shared]
        self.shared = self.numbers[every.shared[is_held]]
        self.places, self.is_copy = every.places[is_held], every.is_copy[is_held]

    def arrays(self, dtype: Any) -> CellArrays:
        """Return the cells as the kernel takes them in this precision."""
        if dtype not in self._arrays:
            lanes, count, inverses = lanes_of(dtype), len(self.nodes), self.geometry.inverses
            geometry = grouped(inverses.reshape(*inverses.shape[:2], inverses.shape[2] ** 2), dtype)
            sizes = np.abs(geometry).max(axis=(1, 3), initial=0)
            off_diagonal = np.delete(sizes, slice(None, None, inverses.shape[2] + 1), axis=1)
            self._arrays[dtype] = CellArrays(
                grouped(self.nodes.view(np.uint32), dtype, "edge"),
                geometry,
                off_diagonal.max(axis=1) < 1e-14 * sizes.max(axis=1),
                self._ends[np.minimum(np.arange(0, count + lanes, lanes), count)],
                self.first_damped,
                self.first_in_layer,
            )
        return self._arrays[dtype]

    def mass_volumes(self) -> Array:
        """Return the weights that multiply the density at the points, which the layer's `mass_shares` lessen."""
        return self.volumes * np.append(np.ones(self.first_in_layer), self.mass_shares)[self.nodes]

    def extended(self, values: Array) -> Array:
        """Return values at the points of the mesh, followed by those that they give the layer."""
        return np.concatenate(
            [values, values.reshape(len(values) * self._size, *values.shape[2:])[self.origins]]
        )

    def restricted(self, values: Array) -> Array:
        """Apply the transpose of `extended`."""
        own = values[: len(self.cells)]
        return own + np.bincount(self.origins.ravel(), values[len(own) :].ravel(), own.size).reshape(
            own.shape
        )

    def assembled(self, nodes: Indices, values: Array, first: int = 0, end: int | None = None) -> Array:
        """Sum the rows of `values` at their `nodes` over all ranks, and return the sums from `first` up to `end`."""
        count = (self.count if end is None else end) - first
        sums = np.column_stack([np.bincount(nodes - first, each, count) for each in values.T]).astype(float)
        is_held = (first <= self.shared) & (self.shared < first + count)
        return self._all_nodes.complete(sums, self.shared[is_held] - first, self.places[is_held])


class SpectralElements:
    """These are one rank's elements. Making them is collective.

    A *field vector* has the solid's displacement by node and padded component, and then the water's pressure.

    Args:
        is_water: Whether each cell of the mesh holds water.

    Attributes:
        profiles: The rates in the layer.
        layer: Its depth in cells.
        floor: The nodes of the sea floor, among the `nodes` of both phases.
        normals: At each of those, the normal out of the water times the quadrature weight and the share of the mass.
        size: The length of a field vector.
    """

    def __init__(
        self, points: Quadrature, is_water: np.ndarray, speeds: CellSpeeds, absorption: Absorption
    ) -> None:
        self.points, self.comm, self.dim = points, points.comm, points.dim
        require_communicators(self.comm)  # the halo takes some
        geometry, in_mesh = points.geometry(), points.nodes_in(points.space)
        absorbs, is_free = points.boundary(geometry, absorption.boundary)
        allowed = thicknesses(points, absorption, speeds)
        sides = find_sides(
            points, geometry, in_mesh, absorbs & (absorption.layer != 0), is_free, allowed, absorption.paths
        )
        guided = guided_depths(points, speeds, is_water, sides)
        self.layer = layer_cells(points, absorption, speeds, sides, guided)
        self.profiles = profiles(points, absorption, speeds, sides, guided, self.layer)
        layer = extrude(points, geometry, in_mesh, sides, self.profiles.stretch)
        self.nodes = nodes = Nodes(points, in_mesh, layer)
        self.phases = self.solid, self.water = [
            PhaseElements(components, nodes, geometry, np.flatnonzero(is_water == (components == 1)), layer)
            for components in (self.dim, 1)
        ]
        damped = dashpots(points, geometry, absorbs, self.layer > 0, absorption.sponge)
        in_solid, in_water = (nodes.is_among(phase.nodes) for phase in self.phases)
        self.floor = np.flatnonzero(is_on_floor := in_solid & in_water)

        axes, deepest = np.zeros((2, nodes.count), int)
        for side in range(len(sides)):
            axes += (depth := depths(nodes.codes, side)) > 0
            deepest = np.maximum(deepest, depth)
        is_far, shares = (deepest == self.layer * points.degree) & (axes > 0), 1 - self.profiles.grid_damping
        bends = nodes.bends_of(layer)
        axes += (bends > 0).sum(axis=1)
        self.normals = self._floor_normals(is_on_floor) * shares[deepest[self.floor], None]
        surface = nodes_on(in_mesh, points.faces_where(is_free & is_water[:, None]))
        held = is_far, is_far | nodes.is_among(surface)[nodes.bases]
        for phase, is_own, is_fixed in zip(self.phases, (in_solid, in_water), held, strict=True):
            phase.damp(*damped)
            phase.number(is_own, is_on_floor, is_fixed, axes)
            in_layer = phase.ids[phase.first_in_layer :]
            phase.mass_shares, phase.node_bends = shares[deepest[in_layer]], bends[in_layer]
        self.first_pressure = self.solid.count * self.solid.width
        self.size = self.first_pressure + self.water.count
        self.has_water = points.largest(is_water) > 0
        matrix = tuple(map(tuple, points.differentiation.tolist()))
        self.kernel = leapfrog_kernel(self.dim, matrix, self.has_water)

    def _floor_normals(self, is_on_floor: np.ndarray) -> Array:
        water, rows = self.water, np.cumsum(is_on_floor) - 1
        normals = np.zeros((len(self.floor), self.dim))
        for face in self.points.faces:
            cells = np.flatnonzero(is_on_floor[water.nodes[:, face.points]].all(axis=1))
            areas = water.geometry.areas(cells, face, self.points.end_weight)
            np.add.at(normals, rows[water.nodes[cells[:, None], face.points]], areas)
        is_held = is_on_floor[self.nodes.shared]
        return self.nodes.complete(normals, rows[self.nodes.shared[is_held]], self.nodes.places[is_held])

    def unknowns(self) -> int:
        """Return the number of unknowns in the mesh itself, on all ranks. The call is collective."""
        counts = (
            each.components * (each.first_in_layer - (each.shared[each.is_copy] < each.first_in_layer).sum())
            for each in self.phases
        )
        return int(self.comm.allreduce(sum(counts)))

    def viewer(self, number: int, name: str) -> tuple[fem.Function, Callable[[Array], None]]:
        """Return a function on the mesh, and what puts the u of the phase with this number into it. Collective."""
        phase, points = self.phases[number], self.points
        shape = None if phase is self.water else (self.dim,)
        element = basix.ufl.element("P", points.mesh.basix_cell(), points.degree, shape=shape)
        function = fem.Function(shared_space(points.mesh, element), name=name)
        nodes = phase.numbers[self.nodes.in_mesh]
        sources, targets = nodes[nodes >= 0], points.nodes_in(function.function_space)[nodes >= 0]

        def show(u: Array) -> None:
            values = u.reshape(-1, phase.width)[sources, : phase.components]
            function.x.array.reshape(-1, phase.components)[targets] = values
            function.x.scatter_forward()

        return function, show

    def probes(self, points: Points, vectors: Array, tensors: Array | None = None) -> scipy.sparse.csr_array:
        """Return a row on a field vector for each place. Only one rank fills it. The call is collective.

        Args:
            vectors: The weights of the displacement's components and, last, of the pressure. A row has only one kind.
            tensors: Those of the displacement's gradient.

        Raises:
            InputError: If a place is outside the mesh, in the wrong phase, or where the pressure is held at zero.
        """
        mesh, dim = self.points.mesh, self.dim
        share = own_share(self.comm, len(points))
        places = self.points.gathered(places_of(points, share, mesh, Locator(mesh)))
        rows = np.flatnonzero(places["rank"] == self.comm.rank)
        with collective_errors(self.comm):
            if not len(rows):
                return scipy.sparse.csr_array((len(points), self.size))
            cells, reference = places["cell"][rows], np.ascontiguousarray(places["reference"][rows, :dim])
            is_pressure = vectors[rows, dim] != 0
            is_across = (np.isin(cells, self.water.cells) != is_pressure)[:, None]
            reference = np.where(
                is_across & (abs(reference - 0.5) > 0.5 - NEAR_FLOOR), reference.round(), reference
            )
            table = self.points.basis(reference)
            weights = np.where(np.abs(table[0]) > 1e-12, table[0], 0.0)[..., None] * vectors[rows, None]
            if tensors is not None:
                inverses = np.linalg.inv(self.points.cells.jacobians(cells, reference)[:, :dim])
                weights[..., :dim] += np.einsum("arp,raj,rij->rpi", table[1:], inverses, tensors[rows])
            row, point, component = np.nonzero(weights)
            ids, in_water = self.nodes.in_mesh[cells[row], point], component == dim
            nodes = np.where(in_water, self.water.numbers[ids], self.solid.numbers[ids]).astype(np.int64)
            if len(wrong := row[nodes < 0]):
                raise InputError(
                    f"{points.name_row(int(rows[wrong[0]]))} {_MISPLACED[bool(is_pressure[wrong[0]])]}"
                )
            is_felt = np.zeros(len(rows), bool)
            is_felt[row[in_water][~self.water.is_fixed[nodes[in_water]]]] = True
            if len(silent := rows[is_pressure & ~is_felt]):
                raise InputError(
                    f"{points.name_row(int(silent[0]))} is on the water's free surface, where the pressure is always "
                    "zero; give its depth"
                )
            columns = np.where(in_water, self.first_pressure + nodes, self.solid.width * nodes + component)
            entries = weights[row, point, component], (rows[row], columns)
            return scipy.sparse.csr_array(entries, (len(points), self.size))


_MISPLACED = {
    True: "is in the solid, but a hydrophone or a PressureSource must be in water, where vs is 0, or on its floor",
    False: (
        "is in water, which takes only a PressureSource and hydrophones: quantity='pressure', or in Points the "
        "component after the last coordinate. Forces and geophones may lie on the sea floor, and moments under it"
    ),
}
