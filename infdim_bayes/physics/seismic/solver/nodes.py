"""The nodes of a rank's cells, in the mesh and in the layer, and the sums over the ranks that share them."""

from typing import Any

import numpy as np
from dolfinx import common, la

from infdim_bayes.extend import Array
from infdim_bayes.fem.geometry.cell_maps import Indices
from infdim_bayes.physics.seismic.solver.layer.cells import LayerCells
from infdim_bayes.physics.seismic.solver.quadrature import Quadrature
from infdim_bayes.runtime.collectives import all_ranks, global_numbers
from infdim_bayes.runtime.exchange.routes import Route


class Nodes:
    """The nodes of the mesh keep the numbers that DOLFINx gave them, and those of the layer follow.

    A node is known to all ranks by its *base*, which is the node of the mesh from which it came, and by its code.

    Args:
        in_mesh: The node of each point of the mesh.

    Attributes:
        in_layer: The node of each point of the layer.
        bases: The base of each node.
        codes: The code of each node, which is 0 in the mesh.
        shared: The nodes that other ranks have too.
        places: Their rows in a `buffer`.
        is_copy: For each of them, whether a lower rank has it.
    """

    def __init__(self, points: Quadrature, in_mesh: Indices, layer: LayerCells) -> None:
        self.comm, self.in_mesh, index_map = points.comm, in_mesh, points.space.dofmap.index_map
        known = index_map.size_local + index_map.num_ghosts
        self.in_layer, is_new = in_mesh.ravel()[layer.origins], layer.codes != 0
        codes, kinds = np.unique(layer.codes[is_new], return_inverse=True)
        keys, numbers = np.unique(self.in_layer[is_new] * np.int64(len(codes)) + kinds, return_inverse=True)
        self.in_layer[is_new] = known + numbers
        self.bases = np.append(np.arange(known), keys // max(len(codes), 1))
        self.codes = np.append(np.zeros(known, np.int64), codes[keys % max(len(codes), 1)])
        self.count = len(self.bases)
        self._buffers: dict[tuple[int, Any], la.Vector] = {}
        self._find_shared(points)

    def _find_shared(self, points: Quadrature) -> None:
        """Let the owner of each shared base number the nodes over it that several ranks have."""
        comm, index_map = self.comm, points.space.dofmap.index_map
        is_used = np.zeros(self.count, bool)
        is_used[self.in_mesh] = is_used[self.in_layer] = True
        used = np.flatnonzero(is_used & (self.codes == 0))
        holders = points.summed(used, np.ones((len(used), 1)))[:, 0]
        asking = np.flatnonzero(is_used & (holders[self.bases] > 1))
        bases = self.bases[asking].astype(np.int32)
        owners = np.append(np.full(index_map.size_local, comm.rank), index_map.owners)[bases]
        route = Route(comm, owners)
        keys = route.send(np.column_stack([index_map.local_to_global(bases), self.codes[asking]]))
        _, firsts, kinds, counts = np.unique(keys, True, True, True, axis=0)
        numbers, owned = np.full(len(counts), -1), int((counts > 1).sum())
        numbers[counts > 1] = own_numbers = global_numbers(comm, owned)
        answers = route.reply(np.column_stack([numbers[kinds], firsts[kinds] != np.arange(len(keys))]))
        is_shared = answers[:, 0] >= 0
        self.shared, owners, (numbers, is_copy) = asking[is_shared], owners[is_shared], answers[is_shared].T
        is_ghost, self.is_copy = owners != comm.rank, is_copy.astype(bool)
        self.places = np.where(is_ghost, owned + is_ghost.cumsum() - 1, np.searchsorted(own_numbers, numbers))
        self._map = common.IndexMap(comm, owned, numbers[is_ghost], owners[is_ghost].astype(np.int32), 0)

    def buffer(self, width: int, dtype: Any = np.float64) -> la.Vector:
        """Return the ghosted vector with a row of so many numbers for each shared node. The call is collective."""
        if (width, dtype) not in self._buffers:
            self._buffers[width, dtype] = la.vector(self._map, width, dtype=dtype)
        return self._buffers[width, dtype]

    def exchange(self, buffer: la.Vector) -> None:
        """Give every copy of a row of the buffer the sum over the ranks."""
        buffer.scatter_reverse(la.InsertMode.add)
        buffer.scatter_forward()

    def complete(self, values: Array, rows: Indices, places: Indices) -> Array:
        """Replace these `rows` of the values, which have these `places` in a buffer, by their sums over the ranks."""
        if self.comm.size > 1:
            buffer = self.buffer(values.shape[1])
            table = buffer.array.reshape(-1, values.shape[1])
            table[:], table[places] = 0.0, values[rows]
            self.exchange(buffer)
            values[rows] = table[places]
        return values

    def bends_of(self, layer: LayerCells) -> Array:
        """Return the layer's `bends` at each node, in descending order, as means over its cells. It is collective."""
        if all_ranks(self.comm, not layer.bends.any()):
            return np.zeros((self.count, 0))
        volumes, bends = layer.geometry.volumes, -np.sort(-layer.bends)
        weighted = [volumes * each for each in np.moveaxis(bends, -1, 0)[:-1]] + [volumes]
        sums = np.column_stack(
            [np.bincount(self.in_layer.ravel(), each.ravel(), self.count) for each in weighted]
        )
        sums = self.complete(sums.astype(float), self.shared, self.places)
        return sums[:, :-1] / np.maximum(sums[:, -1:], 1e-300)

    def is_among(self, nodes: Indices) -> np.ndarray:
        """Return for each node whether it is one of these on any rank."""
        marks = np.zeros((self.count, 1))
        marks[nodes] = 1.0
        return self.complete(marks, self.shared, self.places)[:, 0] > 0
