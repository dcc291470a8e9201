"""XDMF, as FEniCS, DOLFINx and meshio write it: the first grid is the mesh, and later ones may tag it."""

import xml.etree.ElementTree as ET
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import InputError
from .content import MAX_BYTES, SHAPES, Block, MeshFile, labels_among, shape_named


def read_xdmf(file: Path) -> MeshFile:
    root = ET.parse(file).getroot()
    grids = [grid for grid in root.findall("Domain/Grid") if grid.find("Topology") is not None]
    grids = grids or root.findall("Domain/Grid[@CollectionType='Temporal']/Grid[Topology]")[:1]
    if not grids or grids[0].find("Geometry/DataItem") is None:
        raise InputError("there is no grid with a Topology and a Geometry")
    content = _grid(file, grids[0], None)
    for grid in grids[1:]:
        other = _grid(file, grid, content)
        for name, blocks in content.labels_from(other).items():
            content.labels.setdefault(name, []).extend(blocks)
        content.names |= other.names
        if other.dim >= content.dim and not other.labels:
            content.doubts.append(f"only the first mesh is read, and not the grid {grid.get('Name')!r}")
    return content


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
