"""Which meshes and elements are taken, whether two meshes belong together, and the order of nodes."""

import basix.ufl
import numpy as np
import pytest
from dolfinx import fem, mesh
from mpi4py import MPI
from numpy.testing import assert_allclose

import infdim_bayes as ib
from infdim_bayes.fem.geometry import locate
from infdim_bayes.fem.geometry.boxes import require_overlap
from infdim_bayes.runtime.collectives import same_ranks


@pytest.mark.split
@pytest.mark.parametrize(("cell", "shape"), [("triangle", None), ("triangle", (2,)), ("tetrahedron", None)])
def test_a_bernstein_basis_is_refused_by_name(comm, cell, shape):
    domain = (
        mesh.create_unit_square(comm, 2, 2) if cell == "triangle" else mesh.create_unit_cube(comm, 2, 1, 1)
    )
    element = basix.ufl.element("Lagrange", cell, 2, basix.LagrangeVariant.bernstein, shape=shape)
    space = fem.functionspace(domain, element)
    with pytest.raises(ib.InputError, match=r"bernstein basis.*Lagrange\", 2"):
        ib.MaternPrior(space, std=1, length=0.3)
    with pytest.raises(ib.InputError, match="bernstein basis"):
        ib.EllipticPrior(space, gamma=1, delta=1)


@pytest.mark.split
def test_prisms_are_refused_by_name(comm):
    space = fem.functionspace(mesh.create_unit_cube(comm, 2, 2, 2, mesh.CellType.prism), ("DG", 0))
    field = fem.Function(space)
    field.x.array[:] = 1.0
    for call in (
        lambda: ib.CellPrior(space, std=1.0),
        lambda: ib.CellPrior(space, std=field),
        lambda: ib.evaluate(field, [[0.5, 0.5, 0.5]]),
        lambda: ib.observe_field(field, std=1.0),
    ):
        with pytest.raises(ib.InputError, match="prism cells are not supported"):
            call()


@pytest.mark.split
def test_meshes_overlap_or_lie_apart(comm):
    def check(low, side, **options):
        source = mesh.create_rectangle(comm, [low, np.add(low, side)], [2, 2])
        require_overlap(source, target, ("one", "the other"), **options)

    target = mesh.create_unit_square(comm, 2, 2)
    check([1.01, 0.0], 1.0)
    check([0.5, 0.5], 1e-3)
    check([0.5, 0.5], 0.02, min_overlap=0.01)
    for low, side, least in (([1.02, 0.0], 1.0, 0.0), ([0.0, -1.02], 1.0, 0.0), ([0.5, 0.5], 1e-3, 0.01)):
        with pytest.raises(ib.InputError, match="away from the other"):
            check(low, side, min_overlap=least)


@pytest.mark.split
def test_the_same_ranks_are_in_the_same_order(comm):
    copy, backwards = comm.Dup(), comm.Split(0, -comm.rank)
    assert same_ranks(comm, comm) and same_ranks(comm, copy)
    assert same_ranks(comm, backwards) == same_ranks(comm, MPI.COMM_SELF) == (comm.size == 1)
    copy.Free()
    backwards.Free()


@pytest.mark.split
def test_the_two_orders_of_nodes(comm):
    space = fem.functionspace(mesh.create_rectangle(comm, [[0, 0], [2, 1]], [2, 1]), ("Lagrange", 1))
    assert_allclose(ib.coordinates(space), [[x, y] for x in range(3) for y in range(2)], atol=1e-14)
    points = ib.observe_field(fem.Function(space), std=1.0).sensors.points
    assert_allclose(points, [[x, y] for y in range(2) for x in range(3)], atol=1e-14)


@pytest.mark.parametrize("dim", [1, 2, 3])
def test_few_points_get_the_places_that_the_whole_tree_gives(comm, dim, monkeypatch):
    make = [mesh.create_unit_interval, mesh.create_unit_square, mesh.create_unit_cube][dim - 1]
    domain = make(comm, *[round(900 ** (1 / dim))] * dim)
    domain.geometry.x[:] = domain.geometry.x**2 * [3.0, 1.0, 0.1]
    points = np.random.default_rng(0).uniform(-0.1, 1.1, (40, dim)) ** 3 * [3.0, 1.0, 0.1][:dim]
    points = np.vstack([points, domain.geometry.x[::97, :dim]])
    expected = locate.Locator(domain).locate(points)
    monkeypatch.setattr(locate, "MIN_SIFTED", 0)
    monkeypatch.setattr(locate, "FEW_POINTS", 1.0)
    sifting = locate.Locator(domain)
    assert (sifting.locate(points) == expected).all()
    assert sifting._whole_tree is None
