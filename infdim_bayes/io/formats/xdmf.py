"""XDMF, as FEniCS, DOLFINx and meshio write it: the first grid is the mesh, and later ones may tag it."""

import xml.etree.ElementTree as ET
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from ...errors import InputError
from .content import MAX_BYTES, SHAPES, Block, Indices, MeshFile, labels_among, shape_named


def read_xdmf(file: Path, mesh: MeshFile | None = None) -> MeshFile:
    """A file of tags that has no points takes those of `mesh`."""
    root = ET.parse(file).getroot()
    grids = [grid for grid in root.findall("Domain/Grid") if grid.find("Topology") is not None]
    grids = grids or root.findall("Domain/Grid[@CollectionType='Temporal']/Grid[Topology]")[:1]
    if not grids or (mesh is None and grids[0].find("Geometry/DataItem") is None):
        raise InputError("there is no grid with a Topology and a Geometry")
    if mesh is not None and grids[0].find("Geometry/DataItem") is None:
        for grid in grids:
            _require_entities(_elements(file, grid.find("Topology")), mesh)
    content = _grid(file, grids[0], mesh)
    for grid in grids[1:]:
        other = _grid(file, grid, content)
        for name, blocks in content.labels_from(other).items():
            content.labels.setdefault(name, []).extend(blocks)
        content.names |= other.names
        if other.dim >= content.dim and not other.labels:
            content.doubts.append(f"only the first mesh is read, and not the grid {grid.get('Name')!r}")
    return content


def _require_entities(blocks: list[Block], mesh: MeshFile) -> None:
    """Numbers of nodes mean nothing in a mesh that has them in another order, so each entity must lie in a cell."""

    def incidence(corners: Indices) -> csr_array:
        rows = np.arange(len(corners)).repeat(corners.shape[1])
        return csr_array(
            (np.ones(len(rows), np.int8), (rows, corners.ravel())), (len(corners), len(mesh.points))
        )

    for block in blocks:
        if not len(corners := block.corners):
            continue
        if block.nodes.max() < len(mesh.points):
            shared = [
                (incidence(corners) @ incidence(cells.corners).T).max(axis=1) for cells in mesh.elements
            ]
            if (np.max([each.toarray() for each in shared], axis=0) == corners.shape[1]).all():
                continue
        raise InputError(
            "these tags have no points, and are for another mesh or another order of its nodes; "
            "call write_mesh before write_meshtags on their file"
        )


def _grid(file: Path, grid: Any, first: MeshFile | None) -> MeshFile:
    items = [_values(file, item) for item in grid.findall("Geometry/DataItem")]
    points = first.points if first and not items else items[0] if len(items) == 1 else np.column_stack(items)
    elements = _elements(file, grid.find("Topology"))
    arrays = {
        attribute.get("Name", ""): _values(file, attribute.find("DataItem"))
        for attribute in grid.findall("Attribute[@Center='Cell']")
    }
    names: dict[tuple[int, int], str] = {}
    for information in grid.findall("Information"):
        if (information.text or "").lstrip().startswith("<main"):  # meshio's names of groups
            names |= {(int(each.attrib["dim"]), int(each.text or "")): each.attrib["key"]
                      for each in ET.fromstring(information.text)}  # fmt: skip
    return MeshFile(points, elements, labels_among(elements, arrays), names)


def _elements(file: Path, topology: Any) -> list[Block]:
    kind = topology.get("TopologyType") or topology.get("Type")
    if kind.lower() != "mixed":
        shape, nodes = shape_named(kind), _values(file, topology.find("DataItem")).astype(np.int64)
        width = nodes.shape[1] if nodes.ndim == 2 else int(topology.get("NodesPerElement", SHAPES[shape][1]))
        return [Block(shape, nodes.reshape(-1, width))]
    from meshio.xdmf.common import translate_mixed_cells

    blocks = translate_mixed_cells(_values(file, topology.find("DataItem")).astype(np.int64).ravel())
    return [Block(shape_named(cells.type), cells.data) for cells in blocks]


def _values(file: Path, item: Any) -> NDArray[Any]:
    import h5py

    storage, text = item.get("Format", "XML"), (item.text or "").strip()
    if storage not in ("XML", "HDF") or item.get("Reference") or len(item):
        raise InputError("only data in the XML itself, or in a dataset of an HDF5 file, are supported")
    shape = [int(length) for length in item.attrib["Dimensions"].split()]
    if storage == "XML":
        kind = item.get("NumberType") or item.get("DataType") or "Float"
        values = np.array(text.split(), {"Int": np.int64, "UInt": np.uint64}.get(kind, np.float64))
        return values.reshape(shape)
    name, _, dataset = text.rpartition(":")
    if not (heavy := file.parent / name).is_file():
        raise InputError(f"its data are in {name}, which is not beside it")
    try:
        with h5py.File(heavy, "r", locking=False) as store:
            if store[dataset].nbytes > MAX_BYTES:
                raise InputError(f"the mesh is too large: {text} is over the limit of {MAX_BYTES >> 20} MiB")
            return store[dataset][()].reshape(shape)
    except (OSError, KeyError, ValueError) as error:
        if isinstance(error, InputError):
            raise
        raise InputError(f"{name} is damaged or truncated, or belongs to another mesh: {error}") from None
