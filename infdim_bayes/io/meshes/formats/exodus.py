"""Exodus II. Blocks tag the cells. Side sets, and then node sets, tag the facets."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from infdim_bayes.errors import InputError
from infdim_bayes.io.meshes.matching import entity_numbers
from infdim_bayes.io.meshes.mesh_file import (
    EDGES,
    EntityBlock,
    Indices,
    MeshFile,
    NodeSet,
    require_within_limit,
    shape_named,
    sides,
)

SIDES = EDGES | {
    "tetrahedron": [[1, 2, 4], [2, 3, 4], [1, 4, 3], [1, 3, 2]],
    "hexahedron": [[1, 2, 6, 5], [2, 3, 7, 6], [3, 4, 8, 7], [1, 5, 8, 4], [1, 4, 3, 2], [5, 6, 7, 8]],
}


class _Sides(NamedTuple):
    """The part of a side set that lies in one block."""

    tag: int
    name: str
    kind: str  # the type of the elements
    block: EntityBlock
    rows: Indices
    numbers: Indices


def read_exodus(file: Path) -> MeshFile:
    """Read the mesh of an Exodus II file, in any of netCDF's formats."""
    import netCDF4

    with netCDF4.Dataset(file.absolute()) as store:
        store.set_auto_mask(False)
        store.set_auto_chartostring(False)
        if "num_nodes" not in store.dimensions:
            raise InputError("the file is truncated, or is netCDF that holds no Exodus mesh")
        for name, what in (("num_nodes", "nodes"), ("num_elem", "cells")):
            require_within_limit(len(store.dimensions.get(name, ())), what)
        stated = sum(
            variable.size * np.dtype(variable.dtype).itemsize for variable in store.variables.values()
        )
        if store.data_model.startswith("NETCDF3") and (
            stated > file.stat().st_size or _ends_early(file, store)
        ):
            raise InputError("the file is truncated")
        return _content(store.variables)


def _ends_early(file: Path, store: Any) -> bool:
    """Return whether a classic file is cut short. netCDF reads zeros beyond its end, but fails in a copy in memory."""
    try:
        with type(store)("mesh", memory=file.read_bytes()) as copy:
            for name, variable in copy.variables.items():
                if name.startswith(("coord", "connect", "elem_ss", "side_ss", "node_ns")):
                    variable[:]
    except (OSError, RuntimeError, IndexError):
        return True
    return False


def _content(variables: Any) -> MeshFile:
    if "coord" in variables:
        axes = variables["coord"][:]
    else:
        axes = [variables[f"coord{axis}"][:] for axis in "xyz" if f"coord{axis}" in variables]
    blocks, kinds, parts, names = [], [], [], {}
    for number, tag, name in _groups(variables, "eb", "connect"):
        table = variables[f"connect{number}"]
        nodes, kind = table[:].astype(np.int64) - 1, table.elem_type.upper()
        shape = shape_named(kind)
        if kind.startswith("SHELL"):
            shape = {2: "interval", 3: "triangle", 6: "triangle"}.get(nodes.shape[1], shape)
        blocks.append(EntityBlock(shape, nodes, np.full(len(nodes), tag)))
        kinds.append(kind)
        names[blocks[-1].dim, tag] = name
    firsts = np.cumsum([0, *(len(block.nodes) for block in blocks)])
    for number, tag, name in _groups(variables, "ss", "elem_ss"):
        elements, numbers = (variables[f"{key}_ss{number}"][:].astype(np.int64) for key in ("elem", "side"))
        if elements.min() < 1 or elements.max() > firsts[-1]:
            raise InputError(f"the file is damaged: side set {tag} has elements that are not defined")
        for block, first, kind in zip(blocks, firsts, kinds, strict=False):
            mine = (elements > first) & (elements <= first + len(block.nodes))
            if mine.any() and block.shape in SIDES:
                parts.append(_Sides(tag, name, kind, block, elements[mine] - 1 - first, numbers[mine]))
    dim = max((block.dim for block in blocks), default=0)
    triangles = [part for part in parts if part.block.shape == "triangle" and "SHELL" not in part.kind]
    triangles_are_shells = len(axes) == 3 and (dim == 3 or _are_shells(triangles, blocks))
    tagged = []
    for part in parts:
        is_shell = "SHELL" in part.kind or (part.block.shape == "triangle" and triangles_are_shells)
        tagged.append(_facets(part, is_shell, dim))
        if len(tagged[-1].nodes):
            names[tagged[-1].dim, part.tag] = part.name
    node_sets = [
        NodeSet(tag, name or f"nodeset {tag}", variables[f"node_ns{number}"][:].astype(np.int64) - 1)
        for number, tag, name in _groups(variables, "ns", "node_ns")
    ]
    names = {group: name for group, name in names.items() if name}
    return MeshFile(np.transpose(axes), blocks, {"sets": blocks + tagged}, names, node_sets)


def _facets(part: _Sides, is_shell: bool, dim: int) -> EntityBlock:
    """Return the sides in a mesh of dimension `dim`. Sides 1 and 2 of a shell are its faces, and its edges follow."""
    block, rows, numbers = part.block, part.rows, part.numbers
    if block.dim < dim:  # a face of a shell among solids, or of a beam among plane cells, is a facet itself
        rows = rows[numbers <= 2]
        return EntityBlock(block.shape, block.nodes[rows], np.full(len(rows), part.tag))
    if is_shell:
        rows, numbers = rows[numbers > 2], numbers[numbers > 2] - 2
    return sides(block, rows, SIDES[block.shape], numbers, part.tag)


def _are_shells(parts: list[_Sides], blocks: list[EntityBlock]) -> bool:
    """Return whether the TRI elements of a file with three coordinates have the sides of shells.

    By the standard they have, and their edges are sides 3 to 5. But libMesh and others number the edges from 1. A
    file has one numbering for all its sets. Where no side is above 3, the sets must show which: edges lie on the
    boundary, and a face is one side of a whole block.
    """
    if not parts or any(part.numbers.max() > 3 for part in parts):
        return True
    table = np.array(EDGES["triangle"]) - 1
    edges = np.concatenate(
        [each.corners[:, table].reshape(-1, 2) for each in blocks if each.shape == "triangle"]
    )

    def is_outer(part: _Sides, first: int) -> bool:
        chosen = sides(part.block, part.rows, EDGES["triangle"], part.numbers - first + 1, part.tag).nodes
        numbers = entity_numbers(np.concatenate([edges, chosen]))
        return bool((np.bincount(numbers[: len(edges)])[numbers[len(edges) :]] == 1).all())

    if low := [part for part in parts if part.numbers.min() < 3]:
        may_be_edges = [part.numbers.max() == 3 or is_outer(part, 1) for part in low]
        may_be_faces = [not np.ptp(part.numbers) and len(part.rows) == len(part.block.nodes) for part in low]
        if all(may_be_faces) and not all(may_be_edges):
            return True
        if any(may_be_edges) and not all(may_be_faces):
            return False
    else:
        as_shells, as_plane = (all(is_outer(part, first) for part in parts) for first in (3, 1))
        if as_shells != as_plane:
            return as_shells
    raise InputError(
        "the edges of TRI elements with three coordinates are numbered from 1 or from 3, and the side sets do not "
        "show which; save the mesh with two coordinates, or with the type TRISHELL"
    )


def _groups(variables: Any, kind: str, table: str) -> Iterator[tuple[int, int, str]]:
    """Yield the number in the file, the tag and the name of each block or set that is not empty."""
    count = sum(name.startswith(table) and name[len(table) :].isdigit() for name in variables)
    tags = variables[f"{kind}_prop1"][:].reshape(-1) if f"{kind}_prop1" in variables else range(1, count + 1)
    for index, tag in enumerate(tags):
        if f"{table}{index + 1}" in variables:
            letters = variables[f"{kind}_names"][index].tobytes() if f"{kind}_names" in variables else b""
            yield index + 1, int(tag), letters.partition(b"\0")[0].decode(errors="replace").strip()
