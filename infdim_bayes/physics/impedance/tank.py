"""Meshes of tanks, whose electrodes are the groups of facets 1, 2, and so on."""

from collections.abc import Callable, Sequence

import numpy as np
import scipy.spatial
from mpi4py import MPI

from infdim_bayes.errors import InputError
from infdim_bayes.extend import Array, collective_errors
from infdim_bayes.fem.domain import Domain
from infdim_bayes.io.meshes.mesh_file import EntityBlock, MeshFile
from infdim_bayes.io.meshes.read import distribute_domain
from infdim_bayes.io.meshes.to_dolfinx import MeshArrays, to_mesh_arrays
from infdim_bayes.runtime.checks import positive_number, whole_number


def circular_tank(
    comm: MPI.Comm = MPI.COMM_WORLD, *, radius: float = 0.115, electrodes: int = 32, edges: int = 2
) -> Domain:
    """Mesh a disc whose electrodes are as wide as the gaps between them. The defaults are the tank of KTC2023.

    Args:
        comm: The ranks over which the mesh is distributed.
        radius: That of the disc, whose centre is the origin.
        electrodes: Their number. The first is centred on the positive y axis, and they follow anticlockwise.
        edges: How many edges each electrode has. All triangles are about as large as those.

    Returns:
        The mesh, with a group of facets for each electrode, from the tag 1 on.

    Raises:
        InputError: If there are fewer than two electrodes, or the radius is not positive.
    """
    around = 2 * whole_number("electrodes", electrodes, 2) * whole_number("edges", edges, 1)
    rings, size = round(around / (np.pi * np.sqrt(3))), positive_number("radius", radius)

    def make() -> MeshArrays:
        circles = []
        for ring in range(rings, 0, -1):
            count = round(around * ring / rings)
            turns = (np.arange(count) - (edges + rings - ring) / 2) / count
            circles.append(1j * size * ring / rings * np.exp(2j * np.pi * turns))
        points = np.concatenate([*circles, [0]]).view(float).reshape(-1, 2)
        starts = np.arange(around).reshape(electrodes, -1)[:, :edges, None]
        return tank_arrays(points, scipy.spatial.Delaunay(points).simplices, list(starts + np.arange(2)))

    return tank_from_root(comm, make)


def tank_arrays(points: Array, triangles: np.ndarray, electrodes: Sequence[np.ndarray]) -> MeshArrays:
    """Check a mesh of triangles, with the pairs of nodes that are each electrode's edges."""
    tags = np.arange(1, len(electrodes) + 1).repeat([len(each) for each in electrodes])
    edges = EntityBlock("interval", np.concatenate(electrodes).astype(np.int64), tags)
    cells = EntityBlock("triangle", triangles.astype(np.int64))
    content = MeshFile(points, [cells, edges], {"electrodes": [edges]})
    sides = np.sort(cells.nodes[:, [0, 1, 1, 2, 2, 0]].reshape(-1, 2)) @ [len(points), 1]
    sides, counts = np.unique_counts(sides)
    if len(bad := tags[~np.isin(np.sort(edges.nodes) @ [len(points), 1], sides[counts == 1])]):
        raise InputError(f"electrode {bad[0]} has an edge that is not on the boundary of the triangles")
    return to_mesh_arrays(content, [])


def tank_from_root(comm: MPI.Comm, make: Callable[[], MeshArrays]) -> Domain:
    """Distribute the mesh that rank 0 makes, or raise its error on every rank."""
    if not isinstance(comm, MPI.Comm):
        raise InputError(f"comm must be a communicator, not a {type(comm).__name__}")
    with collective_errors(comm):
        whole = make() if comm.rank == 0 else None
    outline = comm.bcast(whole and whole.without_rows())
    return distribute_domain(comm, whole or outline)
