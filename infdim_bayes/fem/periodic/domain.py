"""Making a mesh or a domain periodic."""

from typing import overload

import numpy as np
from dolfinx.mesh import Mesh, MeshTags, meshtags
from numpy.typing import ArrayLike

from infdim_bayes.errors import InputError
from infdim_bayes.fem.domain import Domain
from infdim_bayes.fem.geometry.cell_maps import require_supported_cells
from infdim_bayes.fem.geometry.crs import restore_crs, stored_crs
from infdim_bayes.fem.geometry.ownership import has_one_cell
from infdim_bayes.fem.periodic.joining import carried_entities, joined_mesh
from infdim_bayes.fem.periodic.sides import joined_vertices
from infdim_bayes.runtime.checks import Array, finite_array
from infdim_bayes.runtime.collectives import collective_errors, require_communicators, require_same


@overload
def periodic(mesh_or_domain: Domain, shifts: ArrayLike) -> Domain: ...
@overload
def periodic(mesh_or_domain: Mesh, shifts: ArrayLike) -> Mesh: ...
def periodic(mesh_or_domain: Mesh | Domain, shifts: ArrayLike) -> Mesh | Domain:
    """Join the opposite sides of a mesh, so that every space, model and prior on it is periodic.

    The cells keep their places, and those on opposite sides become neighbours. The joined sides are inner facets, so
    `ds` leaves them out and `dS` has them. All ranks call this together.

    Args:
        mesh_or_domain: A mesh, or a `Domain`, whose opposite sides have matching nodes and at least 3 cells between
            them. It is not changed.
        shifts: One to three vectors, each from a side to the opposite one, such as `[[2.0, 0.0]]`. They need not lie
            along the axes.

    Returns:
        A new mesh; or a new `Domain` with the same groups. A group of facets that is partly on a joined side and
        partly on the remaining boundary loses the joined part.

    Raises:
        InputError: If the shifts are not independent vectors, the sides do not match, or there are too few cells.
    """
    mesh = mesh_or_domain.mesh if isinstance(mesh_or_domain, Domain) else mesh_or_domain
    if not isinstance(mesh, Mesh):
        raise InputError(f"periodic takes a DOLFINx mesh or a Domain, not a {type(mesh).__name__}")
    require_supported_cells(mesh)
    require_communicators(mesh.comm)
    if mesh.geometry.x.dtype != np.float64:
        raise InputError("the mesh must have its coordinates in double precision")
    with collective_errors(mesh.comm):
        vectors = _checked(shifts, mesh)
    require_same(mesh.comm, "shifts", vectors)
    joined = joined_mesh(mesh, joined_vertices(mesh, vectors))
    restore_crs(joined, stored_crs(mesh))
    if not isinstance(domain := mesh_or_domain, Domain):
        return joined
    return domain._on(
        joined, *(_carried(tags, mesh, joined) for tags in (domain.cell_tags, domain.facet_tags))
    )


def _checked(shifts: ArrayLike, mesh: Mesh) -> Array:
    """Return a row for each shift. A lone vector is one shift, and zeros may fill it to three coordinates."""
    given, dim = finite_array("shifts", shifts), mesh.geometry.dim
    vectors = np.atleast_2d(given)
    if vectors.ndim > 2 or not len(vectors) or not dim <= vectors.shape[1] <= 3 or vectors[:, dim:].any():
        raise InputError(
            f"shifts must be a list of vectors with {dim} coordinate(s) each, such as {np.eye(dim)[:1].tolist()}, "
            f"not {given.tolist()}"
        )
    if len(vectors) > mesh.topology.dim:
        raise InputError(
            f"a mesh of dimension {mesh.topology.dim} takes at most as many shifts, not {len(vectors)}"
        )
    lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
    if not lengths.all() or np.linalg.matrix_rank(vectors / lengths, tol=1e-8) < len(vectors):
        raise InputError(f"the shifts {vectors.tolist()} must be linearly independent, and none may be zero")
    return vectors[:, :dim]


def _carried(tags: MeshTags, mesh: Mesh, joined: Mesh) -> MeshTags:
    """Return the tags on the joined mesh. A condition on a group of walls must not hold on the seams as well."""
    indices, values = carried_entities(tags, mesh, joined)
    if tags.dim < mesh.topology.dim:
        outer = np.flatnonzero(has_one_cell(mesh)).astype(np.int32)
        was_outer = np.isin(indices, carried_entities(meshtags(mesh, tags.dim, outer, 1), mesh, joined)[0])
        is_outer = has_one_cell(joined)[indices]
        walls = np.concatenate(mesh.comm.allgather(np.unique(values[is_outer])))
        kept = is_outer | ~was_outer | ~np.isin(values, walls)
        indices, values = indices[kept], values[kept]
    result = meshtags(joined, tags.dim, indices.astype(np.int32), values.astype(tags.values.dtype))
    result.name = tags.name
    return result
