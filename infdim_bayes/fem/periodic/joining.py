"""Building a mesh with another's geometry and a joined topology, and carrying tags over to it.

Each rank keeps its own cells, and gets a layer of ghost cells that reaches across the seams.
"""

from typing import Any

import basix.ufl
import dolfinx
import numpy as np
import ufl
from dolfinx.common import IndexMap
from dolfinx.mesh import Geometry, GhostMode, Mesh, MeshTags
from mpi4py import MPI

from infdim_bayes.fem.geometry.cell_maps import Indices
from infdim_bayes.fem.geometry.ownership import entities_of_cells, global_indices, owners_of, send_rows
from infdim_bayes.runtime.exchange.slabs import Lookup, Slabs


def vertices_of_cells(mesh: Mesh) -> Indices:
    """Return the global numbers of the vertices, with a row for each owned cell. Collective."""
    return global_indices(mesh.topology.index_map(0))[entities_of_cells(mesh, 0)]


def joined_mesh(mesh: Mesh, vertices: Indices) -> Mesh:
    """Return the mesh with the same geometry, in which the owned cells have these `vertices`. Collective.

    Their numbers may have gaps, but must be below the mesh's count of vertices.
    """
    comm, dim = mesh.comm, mesh.topology.dim
    # Only the topology of this mesh is used, so its points need no places.
    element = basix.ufl.element("Lagrange", mesh.basix_cell(), 1, shape=(dim,))
    points = np.zeros((mesh.topology.index_map(0).size_local, dim))
    links = 2 if dim == mesh.geometry.dim else _most_cells_at_a_facet(mesh)
    partitioner = dolfinx.mesh.create_cell_partitioner(_keep_owners, GhostMode.shared_facet, links)
    topology = dolfinx.mesh.create_mesh(
        comm, vertices, element, points, partitioner if comm.size > 1 else None, links
    ).topology
    geometry = _geometry_of_cells(mesh, topology.original_cell_index)
    joined = Mesh(
        dolfinx.cpp.mesh.Mesh_float64(comm, topology._cpp_object, geometry._cpp_object),
        ufl.Mesh(mesh.ufl_domain().ufl_coordinate_element()),
    )
    joined.name = mesh.name
    joined.topology.create_connectivity(dim - 1, dim)
    return joined


def _most_cells_at_a_facet(mesh: Mesh) -> int:
    """Return a bound on the cells that meet in a facet, which is above 2 where a curve or a surface branches."""
    facets = entities_of_cells(mesh, mesh.topology.dim - 1)
    return max(2, mesh.comm.allreduce(int(np.bincount(facets.ravel()).max(initial=0))))


def _keep_owners(comm: MPI.Comm, parts: int, graph: Any, ghosting: bool) -> Any:
    """Act as a graph partitioner that leaves each cell where it is, and copies it to its neighbours' ranks."""
    count = graph.num_nodes
    ranks = Slabs(comm, count).owners(graph.array)
    # A cell's owner must come first, so the ranks are counted from this one.
    copies = np.repeat(np.arange(count), np.diff(graph.offsets)) * parts + (ranks - comm.rank) % parts
    cells, steps = np.divmod(np.union1d(np.arange(count) * parts, copies), parts)
    offsets = np.searchsorted(cells, np.arange(count + 1))
    return dolfinx.cpp.graph.AdjacencyList_int32(
        ((steps + comm.rank) % parts).astype(np.int32), offsets.astype(np.int32)
    )


def _geometry_of_cells(mesh: Mesh, cells: Indices) -> Geometry:
    """Return the mesh's geometry for the cells with these global numbers. Each point keeps its owner."""
    comm, old, points = mesh.comm, mesh.geometry, mesh.geometry.index_map()
    (start, stop), numbering = points.local_range, mesh.topology.index_map(mesh.topology.dim)
    (nodes,) = _fetch(comm, numbering, cells, global_indices(points)[old.dofmaps[0]])
    is_ghost = (nodes < start) | (nodes >= stop)
    ghosts = np.unique(nodes[is_ghost])
    local = np.where(is_ghost, stop - start + np.searchsorted(ghosts, nodes), nodes - start)
    renumbered = IndexMap(comm, stop - start, ghosts, owners_of(comm, points, ghosts).astype(np.int32), 0)
    x, inputs = _fetch(
        comm, points, global_indices(renumbered), old.x[:, : old.dim], old.input_global_indices
    )
    return dolfinx.mesh.create_geometry(renumbered, local.astype(np.int32), old.cmaps[0], x, inputs)


def _fetch(comm: MPI.Comm, numbering: IndexMap, indices: Indices, *tables: np.ndarray) -> list[np.ndarray]:
    """Return the rows with these global indices, of tables of which each rank has the rows that it owns."""
    return list(map(Lookup(Slabs(comm, numbering.size_local), indices), tables))


def carried_entities(tags: MeshTags, mesh: Mesh, joined: Mesh) -> tuple[Indices, Indices]:
    """Return the joined mesh's tagged entities, ghosts included, and their tags. Collective.

    They are sorted, and an entity is listed once for each of its tags.
    """
    comm, old, new = mesh.comm, entities_of_cells(mesh, tags.dim), entities_of_cells(joined, tags.dim)
    first = mesh.topology.index_map(mesh.topology.dim).local_range[0]
    numbering, before = joined.topology.index_map(tags.dim), mesh.topology.index_map(tags.dim)
    numbers, images = global_indices(numbering), np.full(before.size_local + before.num_ghosts, -1)
    images[old[joined.topology.original_cell_index[: len(new)] - first]] = numbers[new]
    pairs = np.column_stack([images[tags.indices], tags.values])[images[tags.indices] >= 0]
    (pairs,) = send_rows(comm, owners_of(comm, numbering, pairs[:, 0]), pairs)
    asked = comm.alltoall([numbering.ghosts[numbering.owners == rank] for rank in range(comm.size)])
    pairs = np.concatenate([pairs, *comm.alltoall([pairs[np.isin(pairs[:, 0], each)] for each in asked])])
    order = np.argsort(numbers)
    pairs[:, 0] = order[np.searchsorted(numbers, pairs[:, 0], sorter=order)]
    indices, values = np.unique(pairs, axis=0).T
    return indices, values
