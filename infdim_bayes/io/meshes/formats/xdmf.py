"""XDMF 2 and 3. The first grid of the highest dimension is the mesh, and other grids may tag it.

Several ranks can read a file together, each its own slab of every array, if `slab_sources` says so.
"""

import re
import xml.etree.ElementTree as ET
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from itertools import islice
from pathlib import Path

import numpy as np
from mpi4py import MPI
from scipy.sparse import csr_array

from infdim_bayes.errors import InputError
from infdim_bayes.io.files import parsing
from infdim_bayes.io.meshes.formats.pieces import CellType, as_block, as_one_mesh, sorted_into_blocks
from infdim_bayes.io.meshes.formats.xdmf_items import (
    ItemArray,
    Values,
    XmlElement,
    dataset_address,
    is_dataset,
    item_type,
)
from infdim_bayes.io.meshes.matching import entity_numbers, meeting_of
from infdim_bayes.io.meshes.mesh_file import (
    SHAPES,
    EntityBlock,
    Indices,
    MeshFile,
    require_within_limit,
    shape_named,
    tag_arrays_among,
)
from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.collectives import all_ranks, collective_errors, own_share
from infdim_bayes.runtime.exchange.routes import Route
from infdim_bayes.runtime.exchange.slabs import Slabs

_MIXED = {1: CellType("polyvertex"), 2: CellType("polyline"), 3: CellType("polygon")} | {
    number: CellType(shape, (width,))
    for shape, widths in {
        "interval": {34: 3},
        "triangle": {4: 3, 36: 6},
        "quadrilateral": {5: 4, 35: 9, 37: 8},
        "tetrahedron": {6: 4, 38: 10},
        "pyramid": {7: 5, 39: 13},
        "prism": {8: 6, 40: 15, 41: 18},
        "hexahedron": {9: 8, 48: 20, 49: 24, 50: 27, 51: 64},
    }.items()
    for number, width in widths.items()
}
"""The types in a mixed topology, by their numbers. The first three are followed by their count of nodes."""


def read_xdmf(file: Path, mesh: MeshFile | None = None, comm: MPI.Comm = MPI.COMM_SELF) -> MeshFile:
    """Read a mesh, or the first step of a series in time. A file of tags without points takes those of `mesh`."""
    grids = _grids(file)
    if not grids or (mesh is None and grids[0][0].child("Geometry") is None):
        raise InputError("there is no grid with a Topology and a Geometry")
    parts: list[MeshFile] = []
    for pieces in grids:
        parts.append(as_one_mesh([_grid(piece, parts[0] if parts else mesh, comm) for piece in pieces]))
        if mesh is not None and grids[0][0].child("Geometry") is None:
            _require_entities(parts[-1].elements, mesh)
    if mesh is not None:  # each grid of a file of tags may hold other entities
        return as_one_mesh(parts)
    content = max(parts, key=lambda part: part.dim)
    for pieces, other in zip(grids, parts, strict=True):
        if other is content:
            continue
        if other.dim == content.dim and not _has_cells(content, other):
            raise InputError(
                f"it holds several meshes: the grid {pieces[0].get('Name')!r} has cells that the first lacks. "
                "Write each mesh to its own file, or put the pieces of one mesh in a spatial collection"
            )
        for name, blocks in content.tag_arrays_from(other).items():
            content.tag_arrays.setdefault(name, []).extend(blocks)
        content.names |= other.names
    return content


def slab_sources(file: Path, *, has_tags_alone: bool) -> list[tuple[Path, str]]:
    """Return the datasets from which ranks can read a file in slabs, or none if one rank must read all of it.

    That takes grids of one piece, whose arrays are datasets of HDF5. The grids of a
    file of tags must also share their points.
    """
    items, geometries = [], set()
    for grid, *other_pieces in _grids(file):
        topology, geometry = next(grid.children("Topology")), grid.child("Geometry")
        points, cells = list(geometry.children("DataItem")) if geometry else [], topology.child("DataItem")
        if other_pieces or cells is None:
            return []
        items += [cells, *points, *(item for _, item in _cell_arrays(grid))]
        geometries.add(tuple(item.text for item in points))
    if not all(map(is_dataset, items)) or (has_tags_alone and len(geometries) > 1):
        return []
    return list(map(dataset_address, items))


def _grids(file: Path) -> list[list[XmlElement]]:
    """Return the pieces of each grid that is read."""
    tops = [grid for domain in XmlElement.parse(file).children("Domain") for grid in domain.children("Grid")]
    steady = [pieces for grid in tops if not _is_series(grid) and (pieces := list(_pieces(grid)))]
    return steady or [pieces for grid in tops if (pieces := list(_pieces(grid)))][:1]


def _is_series(grid: XmlElement) -> bool:
    return grid.get("CollectionType").lower() == "temporal"


def _pieces(grid: XmlElement) -> Iterator[XmlElement]:
    """Yield the uniform grids that make up a grid: all in a spatial collection, and the first in a temporal one."""
    if grid.get("GridType").lower() not in ("collection", "tree") and grid.child("Topology"):
        yield grid
    for member in islice(grid.children("Grid"), 1 if _is_series(grid) else None):
        yield from _pieces(member)


def _has_cells(mesh: MeshFile, other: MeshFile) -> bool:
    """Return whether each cell of `other` is a cell of `mesh`."""
    rows, comm = mesh.rows_at(other.points), mesh.comm
    for block in (each for each in other.elements if each.dim == mesh.dim):
        tables = [each.corners for each in mesh.elements if each.shape == block.shape]
        tables.append(other.nodes.fetch(rows, block.corners))
        *own, theirs = (meeting_of(comm, table).send(table) for table in tables)
        numbers, count = entity_numbers(np.concatenate([*own, theirs]) + 1), sum(map(len, own))
        if not all_ranks(comm, numbers[count:].max(initial=-1) <= numbers[:count].max(initial=-1)):
            return False
    return True


def _require_entities(blocks: list[EntityBlock], mesh: MeshFile) -> None:
    """Refuse tags unless each entity lies in a cell. Node numbers mean nothing in a mesh with another order.

    An entity meets the cells around its first corner on the rank that holds that node.
    """
    comm, nodes = mesh.comm, mesh.nodes
    for corners in (block.corners for block in blocks):
        entities, is_first = (
            Route(comm, nodes.owners(corners[:, 0])).send(corners),
            nodes.marks(corners[:, 0]),
        )
        is_found = np.zeros(len(entities), bool)
        for cells in (block.corners for block in mesh.elements):
            places = np.nonzero(nodes.fetch(is_first, cells))
            rows, ranks = np.divmod(np.unique(places[0] * comm.size + nodes.owners(cells[places])), comm.size)
            is_found[_lying_in(entities, Route(comm, ranks).send(cells[rows]))] = True
        if not all_ranks(comm, is_found.all()):
            raise _of_another_mesh()


def _lying_in(entities: Indices, cells: Indices) -> Indices:
    """Return the rows of those entities whose corners all belong to one of the cells."""
    vertices = np.union1d(entities, cells)

    def incidence(corners: Indices) -> csr_array:
        rows, columns = (
            np.arange(len(corners)).repeat(corners.shape[1]),
            np.searchsorted(vertices, corners.ravel()),
        )
        return csr_array((np.ones(len(rows), np.int8), (rows, columns)), (len(corners), len(vertices)))

    shared = (incidence(entities) @ incidence(cells).T).tocoo()
    return shared.row[shared.data == entities.shape[1]]


def _of_another_mesh() -> InputError:
    return InputError(
        "these tags have no points, and are for another mesh or another order of its nodes; "
        "call write_mesh before write_meshtags on their file"
    )


@contextmanager
def _reading_slabs(comm: MPI.Comm) -> Iterator[None]:
    """Raise on all ranks the error that any meets in its slabs. The body must not communicate."""
    with collective_errors(comm) if comm.size > 1 else nullcontext(), parsing("XDMF"):
        yield


def _grid(grid: XmlElement, first: MeshFile | None, comm: MPI.Comm) -> MeshFile:
    """Read a uniform grid. One without a geometry takes the points of `first`."""
    elements, rows, cells = _elements(next(grid.children("Topology")), comm)
    with _reading_slabs(comm):
        if geometry := grid.child("Geometry"):
            points = _points(geometry, comm)
        elif first is None or any(block.nodes.max(initial=0) >= first.nodes.total for block in elements):
            raise _of_another_mesh()
        else:
            points = first.points
        stored = ((name, ItemArray.of(item)) for name, item in _cell_arrays(grid))
        arrays = {name: array.read(cells.own)[rows] for name, array in stored if array.size == cells.total}
    names: dict[tuple[int, int], str] = {}
    for information in grid.children("Information"):
        if information.text.startswith("<main"):  # meshio's names of groups
            for each in ET.fromstring(information.text):
                names[int(each.attrib["dim"]), int(each.text or "")] = each.attrib["key"]
    return MeshFile(points, elements, tag_arrays_among(elements, arrays, comm), names, comm=comm)


def _cell_arrays(grid: XmlElement) -> Iterator[tuple[str, XmlElement]]:
    """Yield the name and the data item of each attribute of a grid's cells."""
    for attribute in grid.children("Attribute"):
        item = attribute.child("DataItem")
        if item and attribute.get("Center").lower() == "cell" and item_type(item) != "function":
            yield attribute.get("Name"), item


def _points(geometry: XmlElement, comm: MPI.Comm) -> Array:
    """Return this rank's points of a Geometry element, whose coordinates may be interlaced or apart."""
    kind = geometry.get("GeometryType", "Type", default="XYZ").upper()
    if kind not in ("XYZ", "XY", "X", "X_Y_Z", "X_Y"):
        raise InputError(f"a geometry of the type {kind[:40]!r} is not supported")
    arrays = [ItemArray.of(item) for item in geometry.children("DataItem")]
    if len(arrays) > 1:
        points = np.hstack([array.own_rows(comm, 1) for array in arrays], dtype=np.float64)
    elif "_" in kind:  # all x, then all y
        axes, count = np.broadcast_to(0, arrays[0].size).reshape(kind.count("_") + 1, -1).shape
        own, starts = own_share(comm, count), range(0, axes * count, count)
        columns = [arrays[0].read(slice(start + own.start, start + own.stop)) for start in starts]
        points = np.column_stack(columns).astype(np.float64)
    else:
        has_columns = len(shape := arrays[0].shape) > 1 and shape[-1] in (2, 3)
        points = arrays[0].own_rows(comm, shape[-1] if has_columns else len(kind)).astype(np.float64)
    origin = np.array(geometry.get("Origin").split(), np.float64)[: points.shape[1]]
    return points + origin if len(origin) else points


def _elements(topology: XmlElement, comm: MPI.Comm) -> tuple[list[EntityBlock], Indices, Slabs]:
    """Return this rank's blocks, the cell in its slab that each of their rows comes from, and the slabs."""
    name, item = topology.get("TopologyType", "Type").lower(), topology.child("DataItem")
    order = topology.get("Order").split()
    if "spectral" in name or order != sorted(order, key=int):
        raise InputError("spectral cells, and a topology with its own Order of nodes, are not supported")
    base = int(topology.get("BaseOffset", default="0"))
    if name == "mixed":
        return _mixed(next(topology.children("DataItem")), base, comm)
    shape = name if name in ("polyvertex", "polyline", "polygon") else shape_named(name)
    suffix = re.search(r"\d+$", name)
    width = int(topology.get("NodesPerElement", default=suffix[0] if suffix else "0"))
    if not width and shape in SHAPES:
        width = SHAPES[shape][1]
    count = int(topology.get("NumberOfElements", "Dimensions", default="0").split()[0])
    if item is None:  # the cells take the points in turn
        require_within_limit(count * width, "nodes")
    with _reading_slabs(comm):
        nodes = ItemArray.of(item) if item else ItemArray.holding(base + np.arange(count * width))
        width = width or (nodes.size // count if count else nodes.shape[-1])
        is_table = len(nodes.shape) == 2 and min(nodes.shape) > 1
        if nodes.size % width or (is_table and nodes.shape[1] != width):
            raise InputError(f"the file is damaged: its topology does not list {width} nodes for each {name}")
        cells = _whole(nodes.own_rows(comm, width)) - base
        block, rows = as_block(CellType(shape), cells)
    return [block], rows, Slabs(comm, len(cells))


def _whole(array: Values) -> Indices:
    """Return the array of a topology as integers."""
    if array.dtype.kind == "f" and (array != np.floor(array)).any():
        raise InputError("the file is damaged: its topology has a fraction where a whole number should be")
    return array.astype(np.int64)


def _mixed(item: XmlElement, base: int, comm: MPI.Comm) -> tuple[list[EntityBlock], Indices, Slabs]:
    """Read a list in which each cell is its type, its count of nodes if the type leaves that open, and its nodes.

    A rank takes the cells that start in its slab of the list. Only the rank before it can tell where the first does.
    """
    with _reading_slabs(comm):
        array = ItemArray.of(item)
        own = own_share(comm, array.size)
        stream = _whole(array.read(slice(own.start, min(own.stop + 1, array.size))))
    position = 0
    for rank in range(comm.size):
        with _reading_slabs(comm):
            if rank == comm.rank:
                runs, end = _runs(stream, position - own.start, own.stop - own.start)
                position = own.start + end
        position = comm.bcast(position, rank)
    with _reading_slabs(comm):
        rest = slice(own.start + len(stream), min(own.start + end, array.size))
        stream = np.append(stream, _whole(array.read(rest))) if rest.stop > rest.start else stream
    types, starts, widths = np.hstack([np.empty((3, 0), np.int64), *runs])
    blocks, rows = sorted_into_blocks(_MIXED, types, starts, widths, stream - base, comm)
    return blocks, rows, Slabs(comm, len(types))


def _runs(stream: Indices, position: int, stop: int) -> tuple[list[Indices], int]:
    """Follow the cells of a mixed topology that start before `stop`, many of one kind at a time.

    Returns:
        For each run, three rows: its cells' types, where their nodes start, and their counts of nodes. And where
        the last cell ends.
    """
    runs, count = [], 1
    while position < stop:
        if (kind := int(stream[position])) not in _MIXED:
            raise InputError(f"cells of the type {kind} in a mixed topology are not supported")
        widths = _MIXED[kind].widths
        width, head = (widths[0], 1) if widths else (int(stream[position + 1]), 2)
        step = head + max(width, 0)
        heads = np.arange(position, min(stop, position + step * (2 * count + 16)), step)
        is_alike = (
            stream.take(heads[:, None] + np.arange(head), mode="clip") == stream[position : position + head]
        ).all(axis=1)
        count = int(np.argmin(np.append(is_alike, False)))
        runs.append(np.array(np.broadcast_arrays(kind, heads[:count] + head, width)))
        position += count * step
    return runs, position
