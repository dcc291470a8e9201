"""From what a file holds to the arrays that DOLFINx takes, on the ranks that have read it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from mpi4py import MPI

from infdim_bayes.errors import InputError
from infdim_bayes.io.meshes.formats.pieces import first_at_each_place
from infdim_bayes.io.meshes.matching import Entities, bounds, entity_numbers, first_rows, meeting_of
from infdim_bayes.io.meshes.mesh_file import SHAPES, EntityBlock, Indices, MeshFile
from infdim_bayes.io.meshes.topology import cells_at_a_facet, entities, in_dolfinx_order, require_conforming
from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.exchange.routes import Route
from infdim_bayes.runtime.exchange.slabs import Slabs

FLATNESS = 1e-10
"""A coordinate is rounding error if it stays below this fraction of the mesh's extent.

It lies well above double precision's errors and well below any real thickness, and was chosen by judgement.
"""
USUAL_TAG_ARRAYS = [
    "gmsh:physical",
    "materialids",
    "cellentityids",
    "name_to_read",
    "subdomains",
    "boundaries",
]
USUAL_TAG_ARRAYS += ["cell_tags", "facet_tags", "medit:ref"]


class Tagged(NamedTuple):
    """Entities, as rows of vertices, with one tag each. No entity appears twice."""

    vertices: Indices
    tags: Indices


@dataclass(frozen=True)
class MeshArrays:
    """This rank's slabs of a mesh in DOLFINx's node order. Overlapping groups take several layers of tags."""

    shape: str
    degree: int
    points: Array
    cells: Indices
    max_cells_per_facet: int  # among the facets of these cells
    layers: dict[int, list[Tagged]] = field(default_factory=dict)  # for each dimension
    names: dict[tuple[int, int], str] = field(default_factory=dict)
    # (dimension, tag) -> entities in the file.
    counts: Counter[tuple[int, int]] = field(default_factory=Counter)
    warnings: list[str] = field(default_factory=list)

    def without_rows(self) -> "MeshArrays":
        """Return the same arrays with no rows, as a rank has them that has read nothing."""
        layers = {
            dim: [Tagged(rows[:0], tags[:0]) for rows, tags in each] for dim, each in self.layers.items()
        }
        return replace(
            self, points=self.points[:0], cells=self.cells[:0], max_cells_per_facet=0, layers=layers
        )


def to_mesh_arrays(content: MeshFile, wanted: Sequence[str]) -> MeshArrays:
    """Check a mesh, and keep each cell once and only the nodes that cells use, both in the file's order. Collective.

    Args:
        content: What the file holds.
        wanted: The names of arrays that the user chose as tags.
    """
    if unknown := [name for name in wanted if name not in content.tag_arrays]:
        raise InputError(
            f"there is no array of tags named {unknown[0]!r}; there are {list(content.tag_arrays)}"
        )
    shape, cells = _cells(content)
    comm, (dim, corners) = content.comm, SHAPES[shape]
    renumber, points = _nodes_in_use(content, cells)
    cells = content.nodes.fetch(renumber, cells)
    degree, cells, points = in_dolfinx_order(
        comm, shape, cells[Entities(comm, cells[:, :corners]).is_first], points
    )
    lower, upper = bounds(comm, points)
    matters = np.maximum(-lower, upper) > FLATNESS * (upper - lower).max()
    points = points[:, : max([dim, *(np.flatnonzero(matters) + 1)])]
    require_conforming(comm, shape, degree, cells, points)
    max_cells_per_facet = cells_at_a_facet(comm, shape, cells)
    if (most := comm.allreduce(max_cells_per_facet, MPI.MAX)) > 2 and points.shape[1] == dim:
        raise InputError(f"cells overlap: {most} of them share one facet")

    arrays = MeshArrays(
        shape,
        degree,
        points,
        cells,
        max_cells_per_facet,
        names=dict(content.names),
        warnings=content.warnings,
    )

    def renumbered(nodes: Indices) -> Indices:
        return np.where(nodes >= 0, content.nodes.fetch(renumber, nodes.clip(min=0)), -1)

    for entity_dim, width in ((dim, corners), (dim - 1, entities(shape, cells[:0], dim - 1).shape[1])):
        blocks = [block for block in _chosen(content, entity_dim, wanted) if block.corners.shape[1] == width]
        pieces = [Tagged(renumbered(block.corners), block.tags.astype(np.int64)) for block in blocks]
        if entity_dim < dim and content.node_sets:
            taken = {int(tag) for block in blocks for tag in np.unique(block.tags)}
            pieces += _node_sets(content, renumber, arrays, taken)
        _add_layers(comm, arrays, entity_dim, pieces)
    return arrays


def _cells(content: MeshFile) -> tuple[str, Indices]:
    """Return the shape and the nodes of the cells, or raise `InputError` unless they are of one supported type."""
    if not (dim := content.dim):
        raise InputError("there are no cells")
    blocks = [block for block in content.elements if block.dim == dim]
    (shape, _), *others = kinds = sorted({(block.shape, block.nodes.shape[1]) for block in blocks})
    if others:
        listed = ", ".join(f"{shape} with {nodes} nodes" for shape, nodes in kinds)
        raise InputError(f"mixed cell types are not supported, and the mesh has: {listed}")
    if shape in ("prism", "pyramid"):
        raise InputError(f"{shape} cells are not supported; use tetrahedra or hexahedra")
    return shape, np.concatenate([block.nodes for block in blocks])


def _nodes_in_use(content: MeshFile, cells: Indices) -> tuple[Indices, Array]:
    """Return the new row of each node, or -1 for one that is not used, and the points in those rows.

    Where every cell has its own nodes, as in the output of a discontinuous field, rank 0 joins those that coincide.
    """
    comm, used = content.comm, np.flatnonzero(content.nodes.marks(cells))
    points, rows, renumber = content.points[used], Slabs(comm, len(used)), np.full(len(content.points), -1)
    if rows.total == comm.allreduce(cells.size):
        route = Route(comm, np.zeros_like(used))
        whole = route.send(points)
        firsts = numbers = np.arange(len(whole))
        if comm.rank == 0:
            firsts = first_at_each_place(whole, numbers)
        renumber[used] = route.reply(np.unique(firsts, return_inverse=True)[1])
        return renumber, points[route.reply(firsts == numbers)]
    # Nodes coincide if they round to one point of a fine grid. The signs keep the columns apart when they are sorted.
    lower, upper = bounds(comm, points)
    grid = np.rint((points - lower) / ((upper - lower).max() or 1.0) * 2**31).astype(np.int64)
    grid = meeting_of(comm, grid).send(grid)
    places = entity_numbers(np.column_stack([grid[:, 0], -1 - grid[:, 1]]))
    places = entity_numbers(np.column_stack([places, -1 - grid[:, 2]]))
    if twins := comm.allreduce(len(places) - places.max(initial=-1) - 1):
        content.warnings.append(
            f"{twins} nodes lie on others, so the mesh is cut there. If that is not meant, merge them"
        )
    renumber[used] = rows.numbers
    return renumber, points


def _chosen(content: MeshFile, dim: int, wanted: Sequence[str]) -> list[EntityBlock]:
    """Return the entities of one dimension with the tags of one array: the user's, a usual one, or the only one."""
    found = {
        name: [block for block in blocks if block.dim == dim] for name, blocks in content.tag_arrays.items()
    }
    names = [name for name, blocks in found.items() if blocks]
    usual = [name for each in USUAL_TAG_ARRAYS for name in names if name.lower().replace(" ", "_") == each]
    integers = [name for name in names if found[name][0].tags.dtype.kind != "f"]
    for choice in ([name for name in wanted if name in names], usual):
        if choice:
            return found[choice[0]]
    if len(likely := integers or names) == 1:
        return found[likely[0]]
    if names:
        content.warnings.append(
            f"any of the arrays {names} may be the tags, so none is read; choose with tag_array="
        )
    return []


def _node_sets(content: MeshFile, renumber: Indices, arrays: MeshArrays, taken: set[int]) -> list[Tagged]:
    """Return each node set that is a piece of the boundary, or else of an inner surface, as a group of facets.

    Only formats that one rank reads have node sets.
    """
    dim, corners = SHAPES[arrays.shape]
    facets = entities(arrays.shape, arrays.cells, dim - 1)
    numbers, groups = entity_numbers(facets), []
    facets, is_outer = facets[first_rows(numbers)], np.bincount(numbers) == 1
    for tag, name, nodes in content.node_sets:
        is_in = np.isin(np.arange(len(arrays.points)), renumber[nodes])
        vertices = np.count_nonzero(is_in[np.unique(facets)])
        held = is_in[facets].all(axis=1)
        has_whole_cell = is_in[arrays.cells[:, :corners]].all(axis=1).any()
        candidates = [held & is_outer] if has_whole_cell else [held & is_outer, held]
        chosen = next((each for each in candidates if 0 < len(np.unique(facets[each])) == vertices), None)
        if chosen is not None and name not in (old for (each, _), old in arrays.names.items() if each < dim):
            if tag in taken:  # the new tag must not be that of a later set
                tag = max(taken | {each.tag for each in content.node_sets}) + 1
            taken.add(tag)
            arrays.names[dim - 1, int(tag)] = name
            groups.append(Tagged(facets[chosen], np.full(chosen.sum(), tag)))
    return groups


def _add_layers(comm: MPI.Comm, arrays: MeshArrays, dim: int, pieces: list[Tagged]) -> None:
    """Add the tags in layers: the lowest of each entity, then the second of those that have two, and so on."""
    layers = arrays.layers[dim] = []
    if not pieces:
        return
    vertices, tags = (np.concatenate(each) for each in zip(*pieces, strict=True))
    if (largest := comm.allreduce(tags.max(initial=0), MPI.MAX)) >= 2**31:
        raise InputError(f"the tag {largest} is too large")
    vertices, tags = map(meeting_of(comm, vertices).send, (vertices, tags))
    numbers, left = entity_numbers(vertices), np.flatnonzero(tags >= 0)
    left = left[np.unique(numbers[left] << 31 | tags[left], return_index=True)[1]]
    found = zip(*np.unique_counts(tags[left]), strict=True)
    counts = comm.allreduce(Counter({(dim, int(tag)): int(count) for tag, count in found}))
    arrays.counts.update(dict(sorted(counts.items())))
    left = left[(vertices[left] >= 0).all(axis=1)]
    while comm.allreduce(len(left)):
        is_first = np.diff(numbers[left], prepend=-1) > 0
        layers.append(Tagged(vertices[left[is_first]], tags[left[is_first]]))
        left = left[~is_first]
