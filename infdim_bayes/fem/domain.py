"""A mesh with its tagged parts, and conditions and measures on those by name."""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import ufl
from dolfinx import fem
from dolfinx.io.gmsh import PhysicalGroup
from dolfinx.mesh import Mesh, MeshTags, exterior_facet_indices
from numpy.typing import NDArray

from infdim_bayes.core.distributions.base import FieldLike
from infdim_bayes.errors import InputError
from infdim_bayes.fem.field_space import FieldSpace
from infdim_bayes.fem.geometry.boxes import bounding_boxes
from infdim_bayes.fem.geometry.crs import crs_of
from infdim_bayes.fem.systems.complex_values import field_of
from infdim_bayes.runtime.collectives import all_ranks

if TYPE_CHECKING:
    from pyproj import CRS

type Group = str | int
"""A group is given by its name or by its tag."""


def _normalized(name: str) -> str:
    return name.casefold().replace(" ", "")


class Domain:
    """A domain is a mesh with its groups of cells and of facets. `read_mesh` returns one.

    Args:
        mesh: The mesh, with a layer of ghost cells and with facets connected to cells.
        cell_tags: The cells' groups. A cell in several groups is listed once for each.
        facet_tags: The facets' groups, likewise.
        names: The name of each (dimension, tag) that has one.
        stated: How many entities the file gives each (dimension, tag). A group with fewer in the mesh is refused.

    Attributes:
        mesh: The mesh.
        cell_tags: The cells' groups.
        facet_tags: The facets' groups.
        physical_groups: The dimension and tag of each named group.
        counts: How many entities each (dimension, tag) has, on all ranks together.
        diameter: The diagonal of the box around the mesh.
    """

    def __init__(
        self,
        mesh: Mesh,
        cell_tags: MeshTags,
        facet_tags: MeshTags,
        names: dict[tuple[int, int], str],
        stated: Counter[tuple[int, int]] | None = None,
    ) -> None:
        self.mesh, self.cell_tags, self.facet_tags, self._names = mesh, cell_tags, facet_tags, names
        self.physical_groups = {name: PhysicalGroup(*group) for group, name in sorted(names.items())}
        lower, upper = bounding_boxes(mesh)[1]
        self.diameter = float(np.linalg.norm(upper - lower))
        self.counts: Counter[tuple[int, int]] = Counter()
        for tags in (cell_tags, facet_tags):
            self.counts += self._count(tags, tags.indices < mesh.topology.index_map(tags.dim).size_local)
        self._missing = (stated or Counter()) - self.counts
        self._exterior_counts = self._count(
            facet_tags, np.isin(facet_tags.indices, exterior_facet_indices(mesh.topology))
        )

    @property
    def crs(self) -> "CRS | None":
        """Return the coordinate system that `set_crs` or `read_mesh` gave the mesh, if any."""
        return crs_of(self.mesh)

    def _count(self, tags: MeshTags, chosen: NDArray[np.bool_]) -> Counter[tuple[int, int]]:
        found = zip(*np.unique_counts(tags.values[chosen]), strict=True)
        return self.mesh.comm.allreduce(Counter({(tags.dim, int(tag)): int(count) for tag, count in found}))

    def _on(self, mesh: Mesh, cell_tags: MeshTags, facet_tags: MeshTags) -> "Domain":
        """Return the domain whose groups have these names, on another mesh of the same cells. Collective."""
        domain = Domain(mesh, cell_tags, facet_tags, self._names)
        domain._missing = self._missing
        return domain

    def __repr__(self) -> str:
        topology = self.mesh.topology
        cells = f"{topology.index_map(topology.dim).size_global} cells ({topology.cell_name()})"
        return (
            f"Domain of {cells} in {self.mesh.geometry.dim}D\n"
            f"  groups of cells: {self._listed(topology.dim)}\n  groups of facets: {self._listed(topology.dim - 1)}"
        )

    def _listed(self, dim: int) -> str:
        groups = [group for group in sorted(self.counts) if group[0] == dim]
        words = [
            f"{group[1]} {self._names[group]!r}" if group in self._names else str(group[1])
            for group in groups
        ]
        return ", ".join([*words[:100], "..."] if len(words) > 100 else words) or "none"

    def _tags(self, tags: MeshTags, groups: Sequence[Group | Sequence[Group]]) -> tuple[int, ...]:
        """Return the groups' tags. A name is matched exactly if it can be, and otherwise without case and blanks."""
        present = [tag for dim, tag in sorted(self.counts) if dim == tags.dim]
        names = [(self._names[tags.dim, tag], tag) for tag in present if (tags.dim, tag) in self._names]
        found = []
        for group in (one for each in groups for one in (each if isinstance(each, list | tuple) else [each])):
            text = str(group)
            matches = (
                [tag for name, tag in names if name == group]
                or [tag for tag in present if str(tag) == text]
                or [tag for name, tag in names if _normalized(name) == _normalized(text)]
            )
            if not matches:
                entity = "cells" if tags is self.cell_tags else "facets"
                raise InputError(
                    f"no {entity} are in the group {group!r}; the groups are: {self._listed(tags.dim)}"
                )
            if missing := sum(self._missing[tags.dim, tag] for tag in matches):
                raise InputError(
                    f"the group {group!r} is incomplete: {missing} of its elements in the file are not in the mesh. "
                    "Embed them in it, or take the others with facet_tags.find or cell_tags.find"
                )
            found += matches
        return tuple(dict.fromkeys(found))

    def _entities(self, tags: MeshTags, groups: Sequence[Group | Sequence[Group]]) -> NDArray[np.int32]:
        if not (chosen := self._tags(tags, groups)):
            raise InputError(f"name at least one of the groups: {self._listed(tags.dim)}")
        return np.unique(tags.indices[np.isin(tags.values, chosen)])

    def cells(self, *groups: Group) -> NDArray[np.int32]:
        """Find the cells in some groups.

        Args:
            *groups: Names or tags of groups of cells; one at least.

        Returns:
            This rank's cells in any of them, ghosts included, as sorted local indices.

        Raises:
            InputError: If a group does not exist, or the file gives it elements that are not in the mesh.
        """
        return self._entities(self.cell_tags, groups)

    def facets(self, *groups: Group) -> NDArray[np.int32]:
        """Find the facets in some groups.

        Args:
            *groups: Names or tags of groups of facets; one at least.

        Returns:
            This rank's facets in any of them, ghosts included, as sorted local indices.

        Raises:
            InputError: If a group does not exist, or the file gives it elements that are not in the mesh.
        """
        return self._entities(self.facet_tags, groups)

    def dx(self, *groups: Group) -> ufl.Measure:
        """Make the measure for integrals over cells.

        Args:
            *groups: Names or tags of groups of cells. By default, the whole mesh.

        Returns:
            The UFL measure on those cells.

        Raises:
            InputError: If a group does not exist, or two of them overlap.
        """
        return self._measure("dx", self.cell_tags, groups)

    def ds(self, *groups: Group) -> ufl.Measure:
        """Make the measure for integrals over the boundary.

        Args:
            *groups: Names or tags of groups of facets. By default, the whole boundary.

        Returns:
            The UFL measure on those facets.

        Raises:
            InputError: If a group does not exist or lies inside the mesh, or two of them overlap.
        """
        return self._measure("ds", self.facet_tags, groups)

    def dS(self, *groups: Group) -> ufl.Measure:
        """Make the measure for integrals over inner facets.

        Args:
            *groups: Names or tags of groups of facets. By default, all inner facets.

        Returns:
            The UFL measure on those facets.

        Raises:
            InputError: If a group does not exist or lies on the boundary, or two of them overlap.
        """
        return self._measure("dS", self.facet_tags, groups)

    def _measure(self, kind: str, tags: MeshTags, groups: Sequence[Group | Sequence[Group]]) -> ufl.Measure:
        chosen = self._tags(tags, groups)
        for tag in chosen if kind != "dx" else ():
            if self._exterior_counts[tags.dim, tag] == (0 if kind == "ds" else self.counts[tags.dim, tag]):
                place, other = ("inside the mesh", "dS") if kind == "ds" else ("on the boundary", "ds")
                name = self._names.get((tags.dim, tag), tag)
                raise InputError(f"the group {name!r} lies {place}, where {kind} is zero; use {other}")
        if len(chosen) > 1:
            members = tags.indices[np.isin(tags.values, chosen)]
            if not all_ranks(self.mesh.comm, len(np.unique(members)) == len(members)):
                raise InputError(f"the groups {groups} overlap, and {kind} would count the overlap twice")
        ids = chosen[0] if len(chosen) == 1 else (chosen or "everywhere")
        return ufl.Measure(kind, self.mesh, ids, subdomain_data=tags)

    def dirichlet(
        self,
        space: fem.FunctionSpace,
        value: FieldLike,
        on: Group | Sequence[Group] | None = None,
        *,
        part: str | None = None,
    ) -> fem.DirichletBC:
        """Make a Dirichlet condition with a fixed value.

        Args:
            space: A function space on this mesh, or a subspace such as `V.sub(0)`.
            value: A number, a vector, a function of x, a UFL expression, a `Constant` or a `Function`. It may be
                complex.
            on: A group of facets, or a list of them. By default, the whole boundary.
            part: For a state of which several named parts have this space, the one that the condition sets.

        Returns:
            DOLFINx's condition that a function in `space` equals `value` there, for a model's `bcs`.

        Raises:
            InputError: If the space is on another mesh or has no unknowns on those facets, a group does not exist,
                or the value does not fit the space.
        """
        if not isinstance(space, fem.FunctionSpace) or space.mesh is not self.mesh:
            raise InputError("dirichlet takes a function space on this mesh, then a value, then a group")
        dim, is_view = self.facet_tags.dim, len(space.component()) > 0
        facets = (
            exterior_facet_indices(self.mesh.topology)
            if on is None
            else self._entities(self.facet_tags, [on])
        )
        whole = space.collapse()[0] if is_view else space
        is_constant = isinstance(value, fem.Constant)
        dofs = fem.locate_dofs_topological(
            (space, whole) if is_view and not is_constant else space, dim, facets
        )
        if all_ranks(self.mesh.comm, not np.size(dofs)):
            raise InputError(
                "the space has no unknowns on those facets; impose the condition in the weak form"
            )
        if not (is_constant or (isinstance(value, fem.Function) and value.function_space is whole)):
            value = field_of(FieldSpace(whole), value, "the Dirichlet value")
        condition = fem.dirichletbc(value, dofs, space if is_view or is_constant else None)
        condition.part = part
        return condition
