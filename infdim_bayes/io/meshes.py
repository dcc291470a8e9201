"""Reading a mesh: rank 0 turns the file into arrays, and all ranks turn those into a DOLFINx mesh."""

import warnings
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import basix.ufl
import dolfinx
import numpy as np
import pandas as pd
from dolfinx.io.gmsh import PhysicalGroup, cell_perm_array
from dolfinx.mesh import GhostMode, Mesh, MeshTags
from mpi4py import MPI
from numpy.typing import NDArray

from ..errors import Array, InputError
from ..fem.locate import bounding_boxes
from ..parallel import together
from .files import FilePath, reading
from .msh import NO_TAG, Block, Indices, Kind, MeshFile, read_msh

MAX_BYTES = 2**31
FLAT = 1e-10  # a coordinate is rounding error if it stays below this fraction of the mesh's extent


@dataclass(frozen=True)
class Domain:
    """A mesh with its physical groups.

    Attributes:
        mesh: The mesh, with a layer of ghost cells and with facets connected to cells.
        cell_tags: The cells' groups. A cell in several groups is listed once for each.
        facet_tags: The facets' groups, likewise.
        physical_groups: The dimension and tag of each named group.
        diameter: The diagonal of the box around the mesh.
    """

    mesh: Mesh
    cell_tags: MeshTags
    facet_tags: MeshTags
    physical_groups: dict[str, PhysicalGroup]
    diameter: float

    def facets(self, group: str | int) -> NDArray[np.int32]:
        """This rank's facets in the physical group with this name or tag, which must exist. Collective."""
        tags = self.facet_tags
        present = sorted(set().union(*self.mesh.comm.allgather(np.unique(tags.values).tolist())))
        names = {name: tag for name, (dim, tag) in self.physical_groups.items() if dim == tags.dim}
        tag = ({str(tag): tag for tag in present} | names).get(str(group))
        if tag is None or tag not in present:
            raise InputError(
                f"no facets are in the group {group!r}; the tags are {present}, with names {names}"
            )
        return tags.find(tag)


class _Tagged(NamedTuple):
    """Entities, as rows of vertices, with one tag each. No entity appears twice."""

    vertices: Indices
    tags: Indices


@dataclass(frozen=True)
class _Arrays:
    """A mesh on one rank, in DOLFINx's node order. Overlapping groups take several layers of tags."""

    kind: Kind
    points: Array
    cells: Indices
    links: int  # the most cells that share a facet
    cell_layers: list[_Tagged]
    facet_layers: list[_Tagged]
    groups: dict[str, PhysicalGroup]
    facet_counts: Counter[int]  # tag -> how many facets the file gives it
    doubts: list[str]

    def outline(self) -> "_Arrays":
        """The same with no rows, which is what the other ranks contribute."""
        cells, facets = (
            [_Tagged(vertices[:0], tags[:0]) for vertices, tags in layers]
            for layers in (self.cell_layers, self.facet_layers)
        )
        return replace(
            self, points=self.points[:0], cells=self.cells[:0], cell_layers=cells, facet_layers=facets
        )


def read_mesh(path: FilePath, comm: MPI.Comm = MPI.COMM_WORLD) -> Domain:
    """Read a Gmsh .msh file (2.2 or 4.1, ASCII or binary, up to 2 GiB) onto the ranks of `comm`.

    Every rank of `comm` must call this. A mesh in the plane z = 0 gets two coordinates, and one
    along the x axis gets one.

    Raises:
        InputError: On every rank, if the file is not a mesh of one type of cell.
    """
    with together(comm):
        whole = _read_arrays(path) if comm.rank == 0 else None
    outline = comm.bcast(whole and whole.outline())
    arrays = whole or outline
    domain = _distribute(arrays, comm)
    for doubt in arrays.doubts + _lost_facets(domain, arrays.facet_counts):
        warnings.warn(f"{path}: {doubt}", stacklevel=2)
    return domain


def _read_arrays(path: FilePath) -> _Arrays:
    with reading(path, MAX_BYTES) as file:
        if file.suffix.lower() != ".msh":
            raise InputError("this format is not supported: only Gmsh meshes, named *.msh, are read")
        return _arrange(read_msh(file))


def _arrange(content: MeshFile) -> _Arrays:
    """Keep each cell once, and only the nodes that cells use, both in the file's order."""
    kind = _cell_kind(content)
    cell_type = dolfinx.mesh.to_type(kind.shape)
    facet_type = dolfinx.cpp.mesh.cell_entity_type(cell_type, kind.dim - 1, 0)
    corners, facet_corners = map(dolfinx.cpp.mesh.cell_num_vertices, (cell_type, facet_type))

    cells, cell_tags = _gather(content, kind.shape, kind.nodes)
    facets, facet_tags = _gather(content, facet_type.name, facet_corners)
    used = np.zeros(len(content.points), bool)
    used[cells] = True
    renumber = np.where(used, np.cumsum(used) - 1, -1)
    cells, facets = renumber[cells][:, cell_perm_array(cell_type, kind.nodes)], renumber[facets]

    cell_ids, facet_ids = _identities(cells[:, :corners]), _identities(facets)
    cell_layers = _layers(cells[:, :corners], cell_ids, cell_tags)
    facet_layers = _layers(facets, facet_ids, facet_tags)
    points, cells = _coordinates(content.points[used], kind.dim), cells[_firsts(cell_ids)]
    _check_nodes(kind, cells, len(points))
    return _Arrays(
        kind,
        points,
        cells,
        _cells_at_a_facet(kind, cells, may_branch=points.shape[1] > kind.dim),
        cell_layers,
        [_on_mesh(layer) for layer in facet_layers],
        {name: PhysicalGroup(*group) for group, name in sorted(content.names.items())},
        Counter(tag for layer in facet_layers for tag in layer.tags.tolist()),
        _doubts(content, kind.dim),
    )


def _cell_kind(content: MeshFile) -> Kind:
    dim = max((block.kind.dim for block in content.blocks), default=0)
    if not dim:
        raise InputError("there are no cells; mesh the geometry, and put its domain in a physical group")
    if (wanted := _intended_dim(content, dim)) > dim:
        entity = "Volume" if wanted == 3 else "Surface"
        raise InputError(
            f"there are only boundary elements: the model is {wanted}D, but no element is. Mesh it in "
            f"{wanted}D and add a Physical {entity}, since Gmsh saves only the elements of physical groups. "
            f"If the boundary is the domain, remove each {entity} from the model"
        )
    kinds = sorted({block.kind for block in content.blocks if block.kind.dim == dim})
    if len(kinds) > 1:
        listed = ", ".join(f"{kind.shape} of order {kind.degree}" for kind in kinds)
        raise InputError(f"mixed cell types are not supported, and the mesh has: {listed}")
    if kinds[0].shape in ("prism", "pyramid"):
        raise InputError(f"{kinds[0].shape} cells are not supported; use tetrahedra or hexahedra")
    if kinds[0].shape == "hexahedron" and kinds[0].degree > 2:
        raise InputError("hexahedra of order 3 are not supported; use order 1 or 2")
    return kinds[0]


def _intended_dim(content: MeshFile, dim: int) -> int:
    """The dimension that the mesh was meant to have, where its cells have dimension `dim`."""
    named = max((group_dim for group_dim, _ in content.names), default=0)
    has_groups = any((block.tags != NO_TAG).any() for block in content.blocks)
    # OpenCASCADE makes spheres and tori only as solids, so their volume does not show what was meant.
    may_be_shell = dim == 2 and (content.entities[2] == 1 or not has_groups)
    return named if may_be_shell else max([named, *content.entities])


def _doubts(content: MeshFile, dim: int) -> list[str]:
    """Describe what the file's author may have left out by mistake."""
    doubts = []
    if dim == 2 and content.entities[3]:
        doubts.append(
            "the model has a volume, but only its surface has elements, so the surface is the domain"
        )
    if content.names and all((block.tags == NO_TAG).all() for block in content.blocks):
        doubts.append("its physical groups are empty; format 2.2 loses them under Mesh.SaveAll, so use 4.1")
    return doubts


def _gather(content: MeshFile, shape: str, width: int) -> tuple[Indices, Indices]:
    """The first `width` nodes, as rows of `content.points`, and the tags of the elements of one shape."""
    blocks: list[Block] = [block for block in content.blocks if block.kind.shape == shape]
    nodes = np.concatenate([np.empty((0, width), np.int64), *(block.nodes[:, :width] for block in blocks)])
    tags = np.concatenate([np.empty(0, np.int64), *(block.tags for block in blocks)])
    if (tags >= 2**31).any():
        raise InputError(f"the physical tag {tags.max()} is too large")
    return _rows_of(nodes, content.numbers), tags


def _rows_of(nodes: Indices, numbers: Indices) -> Indices:
    index = pd.Index(numbers)
    if not index.is_unique:
        raise InputError(f"the file is damaged: node {numbers[index.duplicated()][0]} is defined twice")
    rows = index.get_indexer(nodes.ravel()).reshape(nodes.shape)
    if (rows < 0).any():
        raise InputError(
            f"the file is damaged: an element uses node {nodes[rows < 0][0]}, which is not defined"
        )
    return rows


def _coordinates(points: Array, dim: int) -> Array:
    """`points` without the trailing coordinates that are zero, down to `dim` of them."""
    if not np.isfinite(points).all():
        raise InputError("a node has a coordinate that is not finite")
    matters = np.abs(points).max(axis=0) > FLAT * np.ptp(points, axis=0).max()
    return points[:, : max([dim, *(np.flatnonzero(matters) + 1)])]


def _identities(vertices: Indices) -> Indices:
    """Number the rows in order of appearance; those with the same vertices in any order share a number."""
    numbers = np.zeros(len(vertices), np.int64)
    for column in np.sort(vertices).T:
        numbers = pd.factorize((numbers << 32) + column)[0]
    return numbers


def _firsts(identities: Indices) -> Indices:
    """The row in which each identity first appears."""
    return np.flatnonzero(np.diff(np.maximum.accumulate(identities), prepend=-1))


def _element(kind: Kind) -> Any:
    return basix.ufl.element("Lagrange", kind.shape, kind.degree, basix.LagrangeVariant.equispaced)


def _entity_nodes(cells: Indices, local: list[list[int]]) -> Indices:
    """One row for each cell and each of its `local` lists of nodes."""
    return cells[:, local].reshape(-1, len(local[0]))


def _check_nodes(kind: Kind, cells: Indices, count: int) -> None:
    """Refuse cells unless each node lies on one vertex, edge, face or cell: DOLFINx would corrupt memory."""
    if (np.diff(np.sort(cells)) == 0).any():
        raise InputError("a cell is degenerate: it has the same node twice")
    element, expected, agree = _element(kind).basix_element, 0, True
    for corners, inner in zip(basix.topology(element.cell_type), element.entity_dofs, strict=True):
        if inner[0]:
            entities = _identities(_entity_nodes(cells, corners))
            nodes, firsts = np.sort(_entity_nodes(cells, inner)), _firsts(entities)
            agree &= np.array_equal(nodes, nodes[firsts[entities]])
            expected += nodes[firsts].size
    if not agree or expected != count:
        raise InputError(
            "the mesh is not conforming: neighbouring cells disagree on their higher-order nodes"
        )


def _cells_at_a_facet(kind: Kind, cells: Indices, may_branch: bool) -> int:
    facets = _entity_nodes(cells, basix.topology(_element(kind).cell_type)[kind.dim - 1])
    most = int(np.bincount(_identities(facets)).max())
    if most > 2 and not may_branch:
        raise InputError(f"cells overlap: {most} of them share one facet")
    return most


def _layers(vertices: Indices, entities: Indices, tags: Indices) -> list[_Tagged]:
    """The lowest tag of each entity, then the second of those that have two, and so on."""
    left = np.flatnonzero(tags != NO_TAG)
    left = left[np.unique(entities[left] << 31 | tags[left], return_index=True)[1]]
    layers = []
    while len(left):
        is_first = np.diff(entities[left], prepend=-1) > 0
        layers.append(_Tagged(vertices[left[is_first]], tags[left[is_first]]))
        left = left[~is_first]
    return layers


def _on_mesh(layer: _Tagged) -> _Tagged:
    keep = (layer.vertices >= 0).all(axis=1)
    return _Tagged(layer.vertices[keep], layer.tags[keep])


def _distribute(arrays: _Arrays, comm: MPI.Comm) -> Domain:
    dim, links = arrays.kind.dim, max(arrays.links, 2)
    element = basix.ufl.blocked_element(_element(arrays.kind), arrays.points.shape[1:])
    if comm.size == 1:
        partitioner = None
    elif arrays.links == 1:  # no cell has a neighbour, which ParMETIS refuses
        partitioner = dolfinx.mesh.create_cell_partitioner(_all_on_root, GhostMode.none, links)
    else:
        partitioner = dolfinx.mesh.create_cell_partitioner(GhostMode.shared_facet, links)
    mesh = dolfinx.mesh.create_mesh(comm, arrays.cells, element, arrays.points, partitioner, links)
    mesh.topology.create_connectivity(dim - 1, dim)
    cell_tags = _mesh_tags(mesh, dim, arrays.cell_layers, "cell_tags")
    facet_tags = _mesh_tags(mesh, dim - 1, arrays.facet_layers, "facet_tags")
    lower, upper = bounding_boxes(mesh)[1]
    return Domain(mesh, cell_tags, facet_tags, arrays.groups, float(np.linalg.norm(upper - lower)))


def _all_on_root(comm: MPI.Comm, parts: int, graph: Any, ghosting: bool) -> Any:
    return dolfinx.cpp.graph.AdjacencyList_int32(np.zeros(graph.num_nodes, np.int32))


def _mesh_tags(mesh: Mesh, dim: int, layers: list[_Tagged], name: str) -> MeshTags:
    """Tags that list an entity once for each of its groups: `find` and UFL's measures then see them all."""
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


def _lost_facets(domain: Domain, counts: Counter[int]) -> list[str]:
    """Describe the groups that have fewer facets in the domain than `counts`."""
    tags = domain.facet_tags
    owned = tags.values[tags.indices < domain.mesh.topology.index_map(tags.dim).size_local]
    found = domain.mesh.comm.allreduce(Counter(owned.tolist()))
    return [
        f"{lost} of the {counts[tag]} elements of physical group {tag} are not facets of the cells, "
        "and are left out; in Gmsh, embed them in the domain"
        for tag, lost in (counts - found).items()
    ]
