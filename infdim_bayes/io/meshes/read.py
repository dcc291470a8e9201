"""Reading a mesh: all ranks, or else rank 0, turn the file into arrays, and all make a DOLFINx mesh of those."""

import warnings
from collections.abc import Sequence
from typing import Any

import basix.ufl
import dolfinx
import numpy as np
from dolfinx.mesh import GhostMode, Mesh, MeshTags
from mpi4py import MPI

from infdim_bayes.errors import InputError
from infdim_bayes.fem.domain import Domain
from infdim_bayes.fem.geometry.crs import CRSLike, set_crs
from infdim_bayes.io.files import FilePath, reading
from infdim_bayes.io.meshes.formats import add_tags, companion, have_slabs, read_mesh_file
from infdim_bayes.io.meshes.mesh_file import MAX_BYTES
from infdim_bayes.io.meshes.to_dolfinx import MeshArrays, Tagged, to_mesh_arrays
from infdim_bayes.io.meshes.topology import geometry_element
from infdim_bayes.runtime.collectives import collective_errors
from infdim_bayes.runtime.exchange.routes import Route


def read_mesh(
    path: FilePath,
    comm: MPI.Comm = MPI.COMM_WORLD,
    *,
    cell_tags: FilePath | None = None,
    facet_tags: FilePath | None = None,
    tag_array: str | Sequence[str] = (),
    crs: CRSLike | None = None,
) -> Domain:
    """Read a mesh of Gmsh, XDMF, DOLFIN XML, VTU, Exodus or Abaqus onto the ranks of `comm`.

    Every rank of `comm` must call this. A mesh in the plane z = 0 gets two coordinates, and one along the x axis
    gets one. Of XDMF with its arrays in HDF5, each rank reads its own slab; rank 0 reads any other file.

    Args:
        path: The file, whose ending gives the format. One rank reads at most 2 GiB of a file or an array.
        comm: The ranks over which the mesh is distributed.
        cell_tags: A separate file of the cells' tags. By default, one such as `NAME_subdomains.xdmf` beside the
            mesh.
        facet_tags: Likewise for the facets, such as `NAME_boundaries.xdmf`.
        tag_array: Which array holds the tags, where a file has several. A list names one for cells and one for
            facets.
        crs: The coordinate system that the mesh is in, such as "EPSG:32632". See `set_crs`.

    Returns:
        The mesh with its tags and the names of its groups.

    Raises:
        InputError: On every rank, if the file is not a mesh of one type of cell.
    """
    if not isinstance(comm, MPI.Comm):
        raise InputError(
            "the second argument of read_mesh is a communicator; pass a file of tags as facet_tags="
        )

    def read(readers: MPI.Comm) -> MeshArrays:
        with reading(path, MAX_BYTES) as file:
            content = read_mesh_file(file, readers)
            for entity, given, dim in (
                ("cell", cell_tags, content.dim),
                ("facet", facet_tags, content.dim - 1),
            ):
                has_own = any(block.dim == dim for blocks in content.tag_arrays.values() for block in blocks)
                if given is not None:
                    add_tags(content, given, dim)
                elif not has_own and (beside := companion(file, entity)):
                    try:
                        add_tags(content, beside, dim)
                    except InputError as error:
                        content.warnings.append(f"the {entity} tags beside it are left out: {error}")
            return to_mesh_arrays(content, [tag_array] if isinstance(tag_array, str) else list(tag_array))

    if have_slabs(comm, path, {"cell": cell_tags, "facet": facet_tags}):
        arrays = read(comm)
    else:
        with collective_errors(comm):
            whole = read(MPI.COMM_SELF) if comm.rank == 0 else None
        outline = comm.bcast(whole and whole.without_rows())
        arrays = whole or outline
    domain = distribute_domain(comm, arrays)
    dim = domain.mesh.topology.dim
    lost = [
        f"{count} of the {arrays.counts[d, tag]} elements of physical group {tag} are not "
        f"{'cells' if d == dim else 'facets of the cells'}, and are left out"
        for (d, tag), count in (arrays.counts - domain.counts).items()
    ]
    for message in arrays.warnings + lost[:5]:
        warnings.warn(f"{path}: {message}", stacklevel=2)
    return domain if crs is None else set_crs(domain, crs)


def distribute_domain(comm: MPI.Comm, arrays: MeshArrays) -> Domain:
    """Return the mesh of which each rank has these slabs, with its tags. Collective."""
    mesh = distribute_mesh(comm, arrays)
    dim = mesh.topology.dim
    mesh.topology.create_connectivity(dim - 1, dim)
    tags = [
        _tags(mesh, d, arrays.layers[d], name) for d, name in ((dim, "cell_tags"), (dim - 1, "facet_tags"))
    ]
    return Domain(mesh, tags[0], tags[1], arrays.names, arrays.counts)


def distribute_mesh(comm: MPI.Comm, arrays: MeshArrays) -> Mesh:
    """Return the mesh of which each rank has these slabs, any of which may be empty. Collective."""
    cells, sharing = arrays.cells, comm.allgather(arrays.max_cells_per_facet)
    max_cells_per_facet = max(*sharing, 2)
    element = basix.ufl.blocked_element(
        geometry_element(arrays.shape, arrays.degree), arrays.points.shape[1:]
    )
    if 1 in sharing:  # ParMETIS refuses a rank whose cells have no neighbour
        cells = Route(comm, np.zeros(len(cells), int)).send(cells)
    if comm.size == 1:
        partitioner = None
    elif max(sharing) == 1:
        partitioner = dolfinx.mesh.create_cell_partitioner(_all_on_root, GhostMode.none, max_cells_per_facet)
    else:
        partitioner = dolfinx.mesh.create_cell_partitioner(GhostMode.shared_facet, max_cells_per_facet)
    cells, points = np.ascontiguousarray(cells), np.ascontiguousarray(arrays.points)
    return dolfinx.mesh.create_mesh(comm, cells, element, points, partitioner, max_cells_per_facet)


def _all_on_root(comm: MPI.Comm, parts: int, graph: Any, ghosting: bool) -> Any:
    """Act as a graph partitioner that leaves every cell on rank 0."""
    return dolfinx.cpp.graph.AdjacencyList_int32(np.zeros(graph.num_nodes, np.int32))


def _tags(mesh: Mesh, dim: int, layers: list[Tagged], name: str) -> MeshTags:
    """Return tags that list an entity once for each of its groups, so that `find` and UFL's measures see them all."""
    indices, values = np.empty(0, np.int32), np.empty(0, np.int32)
    for vertices, tags in layers:
        local, local_tags = dolfinx.io.distribute_entity_data(
            mesh, dim, np.ascontiguousarray(vertices), tags.astype(np.int32)
        )
        entities = dolfinx.graph.adjacencylist(local.astype(np.int32))
        layer = dolfinx.mesh.meshtags_from_entities(mesh, dim, entities, local_tags)
        indices, values = np.append(indices, layer.indices), np.append(values, layer.values)
    order = np.argsort(indices, kind="stable")
    result = dolfinx.mesh.meshtags(mesh, dim, indices[order], values[order])
    result.name = name
    return result
