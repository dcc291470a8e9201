"""Exchanges with the ranks that own the entries of an index map."""

import numpy as np
from dolfinx import la
from dolfinx.common import IndexMap
from dolfinx.mesh import Mesh
from mpi4py import MPI
from numpy.typing import NDArray

from infdim_bayes.fem.geometry.cell_maps import Indices
from infdim_bayes.runtime.exchange.routes import Route
from infdim_bayes.runtime.exchange.slabs import Slabs


def global_indices(numbering: IndexMap) -> Indices:
    """Return the global index of each local entry, ghosts included."""
    return np.concatenate([np.arange(*numbering.local_range), numbering.ghosts])


def owners_of(comm: MPI.Comm, numbering: IndexMap, indices: Indices) -> Indices:
    """Return the rank that owns each of these global indices. Collective."""
    return Slabs(comm, numbering.size_local).owners(indices)


def send_rows(comm: MPI.Comm, ranks: Indices, *tables: np.ndarray) -> list[np.ndarray]:
    """Send each row of the tables to its rank, and return the rows that arrive, in the senders' order. Collective."""
    return list(map(Route(comm, ranks).send, tables))


def entities_of_cells(mesh: Mesh, dim: int) -> Indices:
    """Return the local indices of the entities of one dimension, with a row for each owned cell. Collective."""
    topology = mesh.topology
    count = topology.index_map(topology.dim).size_local
    if dim == topology.dim:
        return np.arange(count)[:, None]
    topology.create_connectivity(dim, topology.dim)
    topology.create_connectivity(topology.dim, dim)
    width = mesh.ufl_cell().num_sub_entities(dim)
    return topology.connectivity(topology.dim, dim).array[: count * width].reshape(count, width)


def has_one_cell(mesh: Mesh) -> NDArray[np.bool_]:
    """Return whether each local facet, ghosts included, is on the boundary. Collective.

    On a 1D submesh, DOLFINx's own list also has the facets between two ranks.
    """
    facets = entities_of_cells(mesh, mesh.topology.dim - 1)
    cells = la.vector(mesh.topology.index_map(mesh.topology.dim - 1))
    cells.array[:] = np.bincount(facets.ravel(), minlength=len(cells.array))
    cells.scatter_reverse(la.InsertMode.add)
    cells.scatter_forward()
    return cells.array == 1
