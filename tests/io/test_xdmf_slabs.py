"""XDMF that the ranks read in slabs gives what one rank gives: the same mesh, tags, labels, warnings and errors."""

import warnings

import h5py
import numpy as np
import pytest
from dolfinx import fem, io, mesh
from mesh_files import box
from mpi4py import MPI
from numpy.testing import assert_array_equal

import infdim_bayes as ib
from infdim_bayes.fem.field_space import FieldSpace
from infdim_bayes.io.meshes.formats import xdmf_items
from infdim_bayes.runtime.collectives import on_root

POINTS = np.array([(i, j) for j in range(5) for i in range(5)], float)
CELLS = np.array([(a, a + step, a + 6) for a in range(20) if a % 5 < 4 for step in (1, 5)])
EDGES = np.array([(a, a + 5) for a in range(0, 20, 5)] + [(a, a + 1) for a in range(4)])
ROCK, WALL = np.arange(len(CELLS)) % 3, np.arange(len(EDGES)) // 4 + 5


def changed(array, place, value):
    array = np.array(array, type(value))
    array[place] = value
    return array


def grid(cells=CELLS, points=POINTS, tags=ROCK, kind="Triangle"):
    return kind, cells, points, tags


def facets(edges=EDGES, points=POINTS):
    return 'Polyline" NodesPerElement="2', edges, points, WALL


def write(path, grids):
    """Write grids with their arrays in HDF5. An array that several grids have is stored once."""
    with h5py.File(path.with_suffix(".h5"), "w") as file:

        def item(array):
            file.require_dataset(name := str(id(array)), array.shape, array.dtype, data=array)
            shape = " ".join(map(str, array.shape))
            return f'<DataItem Format="HDF" Dimensions="{shape}">{path.stem}.h5:/{name}</DataItem>'

        text = "".join(
            f'<Grid><Topology Type="{kind}">{item(cells)}</Topology>'
            + ("" if points is None else f'<Geometry Type="XY">{item(points)}</Geometry>')
            + f'<Attribute Name="marks" Center="Cell">{item(tags)}</Attribute></Grid>'
            for kind, cells, points, tags in grids
        )
    path.write_text(f"<Xdmf><Domain>{text}</Domain></Xdmf>")


def mixed(*parts):
    return np.concatenate([np.insert(rows, [0] * len(head), head, axis=1).ravel() for head, rows in parts])


ORDER = np.random.default_rng(0).permutation(len(POINTS))
SHUFFLED = np.argsort(ORDER), (POINTS[ORDER] + 1e-7).astype(np.float32)
STREAM = mixed(([4], CELLS[:9]), ([2, 2], EDGES), ([4], CELLS[9:]))
STREAM_TAGS = np.concatenate([ROCK[:9], WALL, ROCK[9:]])
FILES = {
    "": ([grid(), facets()], None),
    "shuffled facets": ([grid()], [facets(SHUFFLED[0][EDGES], SHUFFLED[1])]),
    "shuffled cells": ([grid(), grid(SHUFFLED[0][CELLS], SHUFFLED[1], ROCK + 10)], None),
    "facets alone": ([grid()], [facets(points=None)]),
    "two grids of tags": ([grid()], [grid(), facets()]),
    "flat lists": ([grid(CELLS.ravel(), POINTS.ravel(), ROCK[:, None])], None),
    "one step": ([grid(CELLS[None].astype(np.uint32), POINTS[None], 1.0 * ROCK[None])], None),
    "mixed": ([grid(STREAM, tags=STREAM_TAGS, kind="Mixed")], None),
    "unused nodes": ([grid(CELLS[8:], tags=ROCK[8:]), facets()], None),
    "cells twice": ([grid(np.vstack([CELLS, CELLS[::-3, ::-1]]), tags=np.arange(43))], None),
    "nodes of their own": ([grid(np.arange(96).reshape(-1, 3), POINTS[CELLS.ravel()])], None),
    "cut": ([grid(changed(CELLS, (0, 0), 25), POINTS[[*range(25), 0]])], None),
    "fractions are no tags": ([grid(tags=changed(ROCK, -1, 0.5))], None),
    "one cell": ([grid(CELLS[:1], tags=ROCK[:1])], None),
    "a lone cell": ([grid(CELLS[[0, 1, 31]], tags=ROCK[:3])], None),
}
FAULTS = {
    "not finite": ([grid(points=changed(POINTS, (-1, 0), np.nan))], None),
    "node 99, which is not defined": ([grid(changed(changed(CELLS, (-1, 0), 77), (20, 1), 99))], None),
    "a fraction": ([grid(changed(CELLS, (-1, 0), 0.5))], None),
    "same node twice": ([grid(changed(CELLS, (-1, 0), 24))], None),
    r"\(4, 4\) is degenerate": ([grid(changed(CELLS, (-1, 1), 0))], None),
    "3 of them share": ([grid(np.vstack([CELLS, [0, 6, 23]]))], None),
    "tag 4000000000 is too large": ([grid(tags=changed(ROCK, -1, 4_000_000_000))], None),
    "several meshes": ([grid(), grid(changed(CELLS, (-1, 0), 0))], None),
    "have no points": ([grid()], [facets(changed(EDGES, (-1, 0), 20), None)]),
    "are for another mesh": ([grid()], [facets(points=POINTS + 0.5)]),
    "type 17": ([grid(changed(STREAM, -4, 17), tags=STREAM_TAGS, kind="Mixed")], None),
    "do not fit": ([grid(STREAM[:-1], tags=STREAM_TAGS, kind="Mixed")], None),
}


def described(path, comm, **options):
    """Return all that a user sees of a mesh, in an order that does not depend on the ranks, or else the error."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            domain = ib.read_mesh(path, comm, **options)
        except ib.InputError as error:
            return {"error": str(error)}
    grid = domain.mesh
    dim, geometry = grid.topology.dim, grid.geometry
    count = grid.topology.index_map(dim).size_local
    nodes = np.asarray(geometry.input_global_indices)[geometry.dofmaps[0][:count]]
    places = geometry.x[geometry.dofmaps[0][:count]].reshape(count, 3 * nodes.shape[1])
    tables = {
        "cells": np.column_stack([grid.topology.original_cell_index[:count], nodes, places]),
        "labels": FieldSpace(fem.functionspace(grid, ("Lagrange", 1))).labels[:, None],
    }
    for tags in (domain.cell_tags, domain.facet_tags):
        is_owned = tags.indices < grid.topology.index_map(tags.dim).size_local
        grid.topology.create_connectivity(tags.dim, dim)
        middles = mesh.compute_midpoints(grid, tags.dim, tags.indices[is_owned]).round(9)
        tables[tags.name] = np.column_stack([middles, tags.values[is_owned]])
    found = {name: sorted(comm.allreduce(table.tolist())) for name, table in tables.items()}
    return found | {"groups": repr(domain), "warnings": [str(each.message) for each in caught]}


@pytest.fixture
def in_slabs(comm, monkeypatch):
    """Gives `described` on all ranks, after checking it against one rank, and that each rank read its share."""
    sizes, read = [], xdmf_items._read

    def counted(*arguments):
        sizes.append((array := read(*arguments)).size)
        return array

    def compare(path, **options):
        sizes.clear()
        alone = described(path, MPI.COMM_SELF, **options)
        whole = sum(sizes)
        sizes.clear()
        assert described(path, comm, **options) == alone
        assert "error" in alone or sum(sizes) <= whole / comm.size + 15
        return alone

    monkeypatch.setattr(xdmf_items, "_read", counted)
    return compare


def written_case(comm, folder, grids, tags):
    on_root(comm, lambda: [write(folder / "a.xdmf", grids), tags and write(folder / "b.xdmf", tags)])
    return {"path": folder / "a.xdmf", "facet_tags": tags and folder / "b.xdmf"}


@pytest.mark.three_ranks
@pytest.mark.parametrize("name", [pytest.param("", marks=pytest.mark.split), *list(FILES)[1:]])
def test_sound_files(comm, folder, in_slabs, name):
    found = in_slabs(**written_case(comm, folder, *FILES[name]))
    assert bool(found["warnings"]) == (name in ("unused nodes", "cut"))
    if name in ("", "shuffled facets", "facets alone", "two grids of tags", "mixed"):
        assert_array_equal(np.array(found["cells"])[:, 1:4], CELLS)
        assert found["facet_tags"] == sorted(np.c_[POINTS[EDGES].mean(axis=1), 0 * WALL, WALL].tolist())


@pytest.mark.three_ranks
@pytest.mark.parametrize("cause", FAULTS)
def test_a_fault_in_one_slab_is_reported_on_all_ranks(comm, folder, in_slabs, cause):
    with pytest.raises(ib.InputError, match=cause):
        raise ib.InputError(in_slabs(**written_case(comm, folder, *FAULTS[cause]))["error"])


@pytest.mark.parametrize(("dim", "tensor", "is_incomplete"), [(3, False, 0), (2, True, 1), (3, True, 1)])
def test_curved_cells_and_names_from_meshio(comm, folder, saved, in_slabs, dim, tensor, is_incomplete):
    def convert():
        import meshio

        source = meshio.read(path, "gmsh")
        cells, tags = source.cells[-1:], {"gmsh:physical": source.cell_data["gmsh:physical"][-1:]}
        meshio.write(folder / "a.xdmf", meshio.Mesh(source.points, cells, cell_data=tags))
        names = f'<main><map key="rock" dim="{dim}">3</map></main>'
        text = (folder / "a.xdmf").read_text()
        (folder / "a.xdmf").write_text(
            text.replace("</Grid>", f"<Information><![CDATA[{names}]]></Information></Grid>")
        )

    path = saved(lambda: box(dim, order=2, tensor=tensor), SecondOrderIncomplete=is_incomplete)
    on_root(comm, convert)
    assert "3 'rock'" in in_slabs(folder / "a.xdmf")["groups"]


def test_a_mesh_of_dolfinx_may_be_larger_than_one_rank_reads(comm, folder, in_slabs, monkeypatch):
    cube = mesh.create_unit_cube(comm, 3, 3, 3)
    cube.topology.create_connectivity(2, 3)
    with io.XDMFFile(comm, folder / "a.xdmf", "w") as file:
        file.write_mesh(cube)
        file.write_meshtags(
            mesh.meshtags(cube, 2, mesh.exterior_facet_indices(cube.topology), 5), cube.geometry
        )
    comm.Barrier()
    assert len(in_slabs(folder / "a.xdmf")["facet_tags"]) == 108
    monkeypatch.setattr(xdmf_items, "MAX_BYTES", 162 * 4 * 8 - 1)
    assert ("too large" in described(folder / "a.xdmf", comm).get("error", "")) == (comm.size == 1)


def test_a_file_that_only_rank_0_sees(comm, folder, tmp_path):
    path = written_case(comm, folder, *FILES[""])["path"]
    assert described(tmp_path / "a.xdmf" if comm.rank else path, comm) == described(path, MPI.COMM_SELF)
