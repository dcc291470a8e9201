import json
import signal
from contextlib import contextmanager

import gmsh
import numpy as np
import pytest
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI

from infdim_bayes.errors import InputError
from infdim_bayes.io.meshes import MAX_BYTES, read_mesh
from infdim_bayes.parallel import on_root

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

FORMATS = [(2.2, 0), (2.2, 1), (4.1, 0), (4.1, 1)]
SIDES = [2.0, 3.0, 5.0]


@contextmanager
def gmsh_session():
    gmsh.initialize(readConfigFiles=False, interruptible=False)
    gmsh.option.setNumber("General.Terminal", 0)
    try:
        yield
    finally:
        gmsh.finalize()


@pytest.fixture
def saved(comm, folder):
    """Gives the file that Gmsh saves of the model that `build` makes."""

    def save(build, version=4.1, binary=0, **options):
        with gmsh_session():
            for name, value in {"MshFileVersion": version, "Binary": binary, **options}.items():
                gmsh.option.setNumber(f"Mesh.{name}", value)
            build()
            gmsh.write(str(folder / "model.msh"))
        return folder / "model.msh"

    return lambda *arguments, **options: on_root(comm, lambda: save(*arguments, **options))


@pytest.fixture
def written(comm, folder):
    def write(content, name="model.msh"):
        data = content if isinstance(content, bytes) else content.encode()
        on_root(comm, lambda: (folder / name).write_bytes(data))
        return folder / name

    return write


def box(dim, *, order=1, tensor=False, groups=("cells", "facets")):
    """A box of `SIDES` with overlapping groups: 1 is the side x = 0, 2 all sides, 3 and 4 all cells."""
    occ, model = gmsh.model.occ, gmsh.model
    if dim == 1:
        occ.addLine(occ.addPoint(0, 0, 0), occ.addPoint(SIDES[0], 0, 0))
    else:
        (occ.addRectangle if dim == 2 else occ.addBox)(0, 0, 0, *SIDES[:dim])
    occ.synchronize()
    if "facets" in groups:
        left = model.getEntitiesInBoundingBox(-0.1, -0.1, -0.1, 0.1, 9, 9, dim - 1)
        model.addPhysicalGroup(dim - 1, [left[0][1]], 1, "left side")
        model.addPhysicalGroup(dim - 1, [tag for _, tag in model.getEntities(dim - 1)], 2, "sides")
    if "cells" in groups:
        model.addPhysicalGroup(dim, [1], 3, "rock")
        model.addPhysicalGroup(dim, [1], 4)
    for _, curve in model.getEntities(1):
        model.mesh.setTransfiniteCurve(curve, 3)
    for _, surface in model.getEntities(2):
        model.mesh.setTransfiniteSurface(surface)
        if tensor:
            model.mesh.setRecombine(2, surface)
    if dim == 3:
        model.mesh.setTransfiniteVolume(1)
    model.mesh.generate(dim)
    model.mesh.setOrder(order)


def typed(nodes, elements):
    """A file of format 2.2, from its lines of nodes and its lines of elements without their numbers."""
    numbered = [f"{i} {element}" for i, element in enumerate(elements, 1)]
    lines = ["$MeshFormat", "2.2 0 8", "$EndMeshFormat", "$Nodes", len(nodes), *nodes, "$EndNodes"]
    return "\n".join(map(str, [*lines, "$Elements", len(elements), *numbered, "$EndElements", ""]))


NODES = ["70 0 0 0", "5 1 0 0", "9 9 9 9", "1000000000000 1 1 0", "2 0 1 0"]  # node 9 is unused
CELLS = ["2 2 1 0 70 5 1000000000000", "2 2 2 0 70 1000000000000 2"]  # one entity, two groups
SQUARE = typed(NODES, ["1 2 7 0 1000000000000 70", *CELLS])


def count(domain, dim):
    return domain.mesh.topology.index_map(dim).size_global


def integral(domain, kind, tag="everywhere"):
    tags = domain.cell_tags if kind == "dx" else domain.facet_tags
    measure = ufl.Measure(kind, domain.mesh, subdomain_id=tag, subdomain_data=tags)
    return domain.mesh.comm.allreduce(fem.assemble_scalar(fem.form(1 * measure(degree=6))))


def owned(domain, dim, tag):
    tags = domain.cell_tags if dim == domain.cell_tags.dim else domain.facet_tags
    entities = tags.find(tag)
    return entities[entities < domain.mesh.topology.index_map(dim).size_local]


def assert_is_box(domain, dim):
    """Compare the tags with what the coordinates say, on ghosts too."""
    grid, sides = domain.mesh, np.array(SIDES[:dim])
    assert (grid.topology.dim, grid.geometry.dim) == (dim, dim)
    assert domain.physical_groups == {"left side": (dim - 1, 1), "sides": (dim - 1, 2), "rock": (dim, 3)}
    cells = np.arange(len(grid.geometry.dofmaps[0]))
    assert np.array_equal(domain.cell_tags.find(3), cells) and np.array_equal(domain.cell_tags.find(4), cells)
    facets = np.arange(grid.topology.connectivity(dim - 1, dim).num_nodes, dtype=np.int32)
    middle = mesh.compute_midpoints(grid, dim - 1, facets)[:, :dim]
    assert np.array_equal(domain.facet_tags.find(1), facets[np.isclose(middle[:, 0], 0)])
    on_sides = (np.isclose(middle, 0) | np.isclose(middle, sides)).any(axis=1)
    assert np.array_equal(domain.facet_tags.find(2), facets[on_sides])


@pytest.mark.parametrize(("version", "binary"), FORMATS)
@pytest.mark.parametrize(("dim", "cells"), [(1, 2), (2, 8), (3, 48)])
def test_formats_with_overlapping_groups(comm, saved, capfd, version, binary, dim, cells):
    path = saved(lambda: box(dim), version, binary)
    capfd.readouterr()
    domain = read_mesh(path, comm)
    assert capfd.readouterr().out == ""
    assert count(domain, dim) == cells
    assert_is_box(domain, dim)


def test_measures_and_dofs_see_overlapping_groups(comm, saved):
    domain = read_mesh(saved(lambda: box(2), 2.2), comm)
    space = fem.functionspace(domain.mesh, ("Lagrange", 1))
    dofs = fem.locate_dofs_topological(space, 1, domain.facet_tags.find(1))
    assert comm.allreduce(np.sum(dofs < space.dofmap.index_map.size_local)) == 3
    found = [integral(domain, *measure) for measure in [("ds", 1), ("ds", 2), ("dx", 3), ("dx",), ("dS",)]]
    assert found == pytest.approx([3, 10, 6, 6, 5 + 2 * np.sqrt(13)])


@pytest.mark.parametrize("order", [1, 2, 3])
@pytest.mark.parametrize(("dim", "tensor"), [(1, False), (2, False), (2, True), (3, False), (3, True)])
def test_nodes_of_every_cell_type_are_in_order(comm, saved, dim, tensor, order):
    path = saved(lambda: box(dim, order=order, tensor=tensor))
    if (dim, tensor, order) == (3, True, 3):
        with pytest.raises(InputError, match="hexahedra of order 3"):
            read_mesh(path, comm)
        return
    domain = read_mesh(path, comm)
    assert_is_box(domain, dim)
    reference = domain.mesh.ufl_domain().ufl_coordinate_element().basix_element.points
    affine = np.column_stack([reference, np.ones(len(reference))])
    for nodes in domain.mesh.geometry.x[domain.mesh.geometry.dofmaps[0]]:
        assert affine @ np.linalg.lstsq(affine, nodes)[0] == pytest.approx(nodes, abs=1e-8)


@pytest.mark.parametrize("binary", [0, 1])
@pytest.mark.parametrize("options", [{"SaveAll": 1}, {"SaveParametric": 1}, {"PartitionCreateGhostCells": 1}])
def test_gmsh_options(comm, saved, binary, options):
    def build():
        box(2)
        if "PartitionCreateGhostCells" in options:
            gmsh.model.mesh.partition(2)

    domain = read_mesh(saved(build, 4.1, binary, **options), comm)
    assert count(domain, 2) == 8
    assert_is_box(domain, 2)


def test_groups_that_gmsh_lost_are_reported(comm, saved):
    with pytest.warns(UserWarning, match="Mesh.SaveAll"):
        assert count(read_mesh(saved(lambda: box(2), 2.2, SaveAll=1), comm), 2) == 8


@pytest.mark.parametrize("version", [2.2, 4.1])
def test_no_groups(comm, saved, version):
    domain = read_mesh(saved(lambda: box(2, groups=()), version), comm)
    assert (count(domain, 2), domain.physical_groups) == (8, {})
    assert (domain.cell_tags.dim, domain.facet_tags.dim) == (2, 1)
    assert domain.cell_tags.values.size == domain.facet_tags.find(0).size == 0


@pytest.mark.split
@pytest.mark.parametrize("content", [SQUARE, "\ufeff" + SQUARE.replace("\n", " \r\n").rstrip()])
def test_typed_file(comm, written, content):
    domain = read_mesh(written(content), comm)
    assert (count(domain, 0), count(domain, 2), domain.mesh.geometry.dim) == (4, 2, 2)
    for dim, tag, middle in [(2, 1, [2 / 3, 1 / 3, 0]), (2, 2, [1 / 3, 2 / 3, 0]), (1, 7, [0.5, 0.5, 0])]:
        found = comm.allreduce(mesh.compute_midpoints(domain.mesh, dim, owned(domain, dim, tag)).tolist())
        assert found == [pytest.approx(middle)]


@pytest.mark.split
@pytest.mark.three_ranks
def test_ranks_without_cells(comm, written):
    domain = read_mesh(written(typed(NODES, ["1 2 7 0 5 70", CELLS[0]])), comm)
    assert (count(domain, 2), comm.allreduce(len(owned(domain, 1, 7)))) == (1, 1)


@pytest.mark.parametrize(
    ("size", "z", "dim"), [(1, 1e-16, 2), (1e6, 1e-9, 2), (1e-12, 1e-13, 3), (1, 1e-6, 3)]
)
def test_flatness_is_relative_to_size(comm, written, size, z, dim):
    path = written(typed(["1 0 0 0", f"2 {size} 0 0", f"3 0 {size} {z}"], ["2 0 1 2 3"]))
    assert read_mesh(path, comm).mesh.geometry.dim == dim


def test_branching_curve(comm, written):
    nodes = ["1 0 0 0", "2 1 0 0", "3 0 1 0", "4 -1 0 0", "5 0 -1 0"]
    domain = read_mesh(written(typed(nodes, [f"1 0 1 {end}" for end in range(2, 6)])), comm)
    assert (count(domain, 0), count(domain, 1), domain.mesh.geometry.dim) == (5, 4, 2)


def test_curved_surface_stays_in_space(comm, saved):
    def sphere():
        gmsh.model.occ.addSphere(0, 0, 0, 1)
        gmsh.model.occ.synchronize()
        gmsh.model.addPhysicalGroup(2, [1], 1)
        gmsh.model.mesh.generate(2)

    with pytest.warns(UserWarning, match="the surface is the domain"):
        domain = read_mesh(saved(sphere), comm)
    assert (domain.mesh.topology.dim, domain.mesh.geometry.dim) == (2, 3)
    assert np.linalg.norm(domain.mesh.geometry.x, axis=1) == pytest.approx(1)


def test_tagged_elements_that_are_no_facets_are_reported(comm, written):
    path = written(typed(NODES, ["1 2 7 0 5 2", "1 2 7 0 5 9", "1 2 7 0 5 70", *CELLS]))
    with pytest.warns(UserWarning, match="2 of the 3 elements of physical group 7"):
        domain = read_mesh(path, comm)
    assert comm.allreduce(len(owned(domain, 1, 7))) == 1


@pytest.mark.parametrize(("dim", "entity"), [(2, "Surface"), (3, "Volume")])
def test_only_boundary_elements(comm, saved, dim, entity):
    with pytest.raises(InputError, match=f"only boundary elements.*Physical {entity}"):
        read_mesh(saved(lambda: box(dim, groups=["facets"])), comm)


BAD = {
    "is empty": "",
    "not a Gmsh mesh": bytes(range(256)) * 9,
    "format 4.0 is not supported": SQUARE.replace("2.2 0", "4.0 0"),
    "no cells": typed(NODES, []),
    "mixed cell types.*quadrilateral.*triangle": typed(NODES, [*CELLS, "3 0 70 5 9 2"]),
    "pyramid cells": typed(NODES, ["7 0 70 5 1000000000000 2 9"]),
    "SecondOrderIncomplete": typed(NODES, ["16 0 1 2 3 4 5 6 7 8"]),
    "node 3, which is not defined": typed(NODES, ["2 0 70 5 3"]),
    "node 5 is defined twice": typed([*NODES, "5 0 0 0"], CELLS),
    "degenerate": typed(NODES, ["2 0 70 5 5"]),
    "cells overlap": typed([*NODES, "3 2 1 0"], [*CELLS, "2 0 70 1000000000000 3"]),
    "not conforming": typed([f"{i} {i} 0 0" for i in range(4)], ["8 0 0 2 1", "8 0 1 3 2"]),
    "not finite": SQUARE.replace("5 1 0 0", "5 nan 0 0"),
    "text where a number": SQUARE.replace("5 1 0 0", "5 1,0 0 0"),
    "shorter than its counts": SQUARE.replace("$Nodes\n5", "$Nodes\n999999999999"),
    "longer than its counts": SQUARE.replace("$Nodes\n5", "$Nodes\n4"),
    "several": SQUARE + typed(NODES, CELLS),
}


@pytest.mark.split
@pytest.mark.parametrize("cause", BAD)
def test_bad_content(comm, written, cause):
    with pytest.raises(InputError, match=f"model.msh: .*{cause}"):
        read_mesh(written(BAD[cause]), comm)


def test_bad_paths(comm, folder, written):
    huge = written("", "huge.msh")
    if comm.rank == 0:
        with open(huge, "wb") as file:
            file.truncate(MAX_BYTES + 1)
    causes = {
        folder / "no.msh": "no such",
        folder: "folder",
        huge: "limit",
        written("<", "a.xdmf"): "only Gmsh",
    }
    for path, cause in causes.items():
        with pytest.raises(InputError, match=f"{path.name}: .*{cause}"):
            read_mesh(path, comm)


@pytest.mark.parametrize(("version", "binary"), FORMATS)
def test_truncated_files(comm, saved, written, version, binary):
    content = saved(lambda: box(2), version, binary).read_bytes()
    for length in range(40, len(content) - 1, 53):
        with pytest.raises(InputError, match="truncated"):
            read_mesh(written(content[:length], "cut.msh"), comm)


def test_scripts_are_not_run(comm, folder, written):
    script = f'Printf("ran") > "{folder / "ran.txt"}";\n'
    with pytest.raises(InputError, match="not a Gmsh mesh"):
        read_mesh(written(script), comm)
    written(script, "model.msh.opt")
    read_mesh(written(SQUARE), comm)
    assert not (folder / "ran.txt").exists()


def test_callers_session_and_signals_are_left_alone(tmp_path):
    (tmp_path / "square.msh").write_text(SQUARE)
    handler = signal.getsignal(signal.SIGINT)
    with gmsh_session():
        gmsh.model.add("mine")
        box(1)
        before = gmsh.model.list(), gmsh.model.getCurrent(), gmsh.model.getEntities()
        assert count(read_mesh(tmp_path / "square.msh", MPI.COMM_SELF), 2) == 2
        assert (gmsh.model.list(), gmsh.model.getCurrent(), gmsh.model.getEntities()) == before
    assert signal.getsignal(signal.SIGINT) is handler


def straight_measure(domain, dim, entities):
    """The total measure of flat edges, triangles or tetrahedra."""
    domain.mesh.topology.create_connectivity(dim, domain.mesh.topology.dim)
    corners = domain.mesh.geometry.x[mesh.entities_to_geometry(domain.mesh, dim, entities)]
    edges = corners[:, 1:] - corners[:, :1]
    return domain.mesh.comm.allreduce(np.sqrt(np.linalg.det(edges @ edges.mT)).sum()) / [1, 1, 2, 6][dim]


def test_public_meshes(comm, public_data):
    expectations = json.loads((public_data / "meshes" / "expected.json").read_text())
    for path in sorted((public_data / "meshes").glob("*.msh")):
        expected = expectations[path.name]
        if len(expected["cells"]) > 1:
            with pytest.raises(InputError, match="mixed cell types"):
                read_mesh(path, comm)
            continue
        domain, dim = read_mesh(path, comm), expected["dim"]
        assert (domain.mesh.geometry.dim, count(domain, dim)) == (dim, *expected["cells"].values())
        assert count(domain, 0) == expected["vertices"]
        assert domain.mesh.geometry.index_map().size_global == expected["nodes"]
        assert integral(domain, "dx") == pytest.approx(expected["measure"], rel=1e-8)
        for group in expected["tags"]:
            if group["name"]:
                assert domain.physical_groups[group["name"]] == (group["dim"], group["tag"])
            if group["dim"] >= dim - 1:
                entities = owned(domain, group["dim"], group["tag"])
                assert comm.allreduce(len(entities)) == group["count"]
                if group["dim"] == 1 or "quad" not in expected["cells"]:
                    assert straight_measure(domain, group["dim"], entities) == pytest.approx(group["measure"])
