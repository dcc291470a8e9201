"""Exodus II. Blocks tag the cells. Side sets, and then node sets, tag the facets."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import InputError
from .content import EDGES, Block, Indices, MeshFile, NodeSet, require_few, shape_named, sides

SIDES = EDGES | {
    "tetrahedron": [[1, 2, 4], [2, 3, 4], [1, 4, 3], [1, 3, 2]],
    "hexahedron": [[1, 2, 6, 5], [2, 3, 7, 6], [3, 4, 8, 7], [1, 5, 8, 4], [1, 4, 3, 2], [5, 6, 7, 8]],
}


def read_exodus(file: Path) -> MeshFile:
    import netCDF4

    with netCDF4.Dataset(file.absolute()) as store:
        store.set_auto_mask(False)
        if "num_nodes" not in store.dimensions:
            raise InputError("the file is truncated, or is netCDF that holds no Exodus mesh")
        for name, what in (("num_nodes", "nodes"), ("num_elem", "cells")):
            require_few(len(store.dimensions.get(name, ())), what)
        stated = sum(
            variable.size * np.dtype(variable.dtype).itemsize for variable in store.variables.values()
        )
        if store.data_model.startswith("NETCDF3") and (
            stated > file.stat().st_size or _ends_early(file, store)
        ):
            raise InputError("the file is truncated")
        return _content(store.variables)


def _ends_early(file: Path, store: Any) -> bool:
    """From a classic file, netCDF reads zeros beyond the end. From memory, it fails."""
    try:
        with type(store)("mesh", memory=file.read_bytes()) as copy:
            for name, variable in copy.variables.items():
                if name.startswith(("coord", "connect", "elem_ss", "side_ss", "node_ns")):
                    variable[:]
    except (OSError, RuntimeError, IndexError):
        return True
    return False


def _content(variables: Any) -> MeshFile:
    axes = variables["coord"][:] if "coord" in variables else [variables[f"coord{axis}"][:] for axis in "xyz"
                                                               if f"coord{axis}" in variables]  # fmt: skip
    blocks, shells, labels, names = [], [], [], {}
    for number, tag, name in _groups(variables, "eb", "connect"):
        table = variables[f"connect{number}"]
        nodes, kind = table[:].astype(np.int64) - 1, table.elem_type.upper()
        shape = "triangle" if kind.startswith("SHELL") and nodes.shape[1] in (3, 6) else shape_named(kind)
        blocks.append(Block(shape, nodes, np.full(len(nodes), tag)))
        shells.append("SHELL" in kind or (shape == "triangle" and len(axes) == 3))
        names[blocks[-1].dim, tag] = name
    firsts = np.cumsum([0, *(len(block.nodes) for block in blocks)])
    for number, tag, name in _groups(variables, "ss", "elem_ss"):
        elements, numbers = (variables[f"{key}_ss{number}"][:].astype(np.int64) for key in ("elem", "side"))
        if elements.min() < 1 or elements.max() > firsts[-1]:
            raise InputError(f"the file is damaged: side set {tag} has elements that are not defined")
        for block, first, is_shell in zip(blocks, firsts, shells, strict=False):
            mine = (elements > first) & (elements <= first + len(block.nodes))
            if mine.any() and block.shape in SIDES:
                labels.append(_sides(block, elements[mine] - 1 - first, numbers[mine], tag, is_shell))
                names[labels[-1].dim, tag] = name
    node_sets = [
        NodeSet(tag, name or f"nodeset {tag}", variables[f"node_ns{number}"][:].astype(np.int64) - 1)
        for number, tag, name in _groups(variables, "ns", "node_ns")
    ]
    names = {group: name for group, name in names.items() if name}
    return MeshFile(np.transpose(axes), blocks, {"sets": blocks + labels}, names, node_sets)


def _sides(block: Block, rows: Indices, numbers: Indices, tag: int, is_shell: bool) -> Block:
    """A shell's sides 1 and 2 are its faces. Some writers number the edges of any triangle from 1 all the same."""
    if is_shell and (block.shape != "triangle" or numbers.max() > 3 or numbers.min() == 3):
        rows, numbers = rows[numbers > 2], numbers[numbers > 2] - 2
    return sides(block, rows, SIDES[block.shape], numbers, tag)


def _groups(variables: Any, kind: str, table: str) -> Iterator[tuple[int, int, str]]:
    """The number in the file, the tag and the name of each block or set that is not empty."""
    count = sum(name.startswith(table) and name[len(table) :].isdigit() for name in variables)
    tags = variables[f"{kind}_prop1"][:].reshape(-1) if f"{kind}_prop1" in variables else range(1, count + 1)
    for index, tag in enumerate(tags):
        if f"{table}{index + 1}" in variables:
            letters = variables[f"{kind}_names"][index].tobytes() if f"{kind}_names" in variables else b""
            yield index + 1, int(tag), letters.partition(b"\0")[0].decode(errors="replace").strip()
