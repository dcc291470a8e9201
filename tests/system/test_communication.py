"""What the ranks say to each other does not grow with the columns or the data, and none is sent a whole mesh."""

import numpy as np
import problems
import pytest
from dolfinx import fem, mesh
from traffic import counted

import infdim_bayes as ib
from infdim_bayes.fem.evaluate import block_of
from infdim_bayes.fem.geometry.locate import Locator
from infdim_bayes.io.plotting import pixels
from infdim_bayes.io.plotting.slicing import patches
from infdim_bayes.io.results import report
from infdim_bayes.runtime.exchange.routes import Route
from infdim_bayes.runtime.exchange.slabs import Lookup, Slabs


@pytest.fixture
def several_ranks(comm, monkeypatch):
    if comm.size == 1:
        pytest.skip("one rank does not communicate")
    monkeypatch.setattr(report, "write_report", lambda *_: None)


def counts_of_a_job(comm, folder, n, count):
    """Return the counts of each call, for so many data, eigenvectors and draws."""
    space, found = fem.functionspace(mesh.create_unit_square(comm, n, n), ("Lagrange", 1)), {}
    sensors = ib.Points(np.random.default_rng(0).random((count, 2)))

    def run(call, *arguments, **options):
        with counted() as found[call.__name__]:
            return call(*arguments, **options)

    model = run(problems.darcy_model, space.mesh, sensors, degree=1)
    prior = run(ib.EllipticPrior, model.space.functions, gamma=0.1, delta=0.5)
    # The prior's mean fits these data, so the search takes no steps, whose number would vary.
    posterior = ib.Posterior(prior, model, ib.GaussianNoise(model(0.0), std=0.02))
    result = run(ib.laplace, posterior, start=ib.find_map(posterior), checkpoint=folder / "state")
    run(result.sample, count, seed=0)
    run(ib.save, folder / "result", result)
    run(ib.load, folder / "result", posterior)
    return found


def test_collectives_do_not_grow_with_the_columns_or_the_data(comm, folder, several_ranks):
    few, many = (counts_of_a_job(comm, folder / str(count), 8, count) for count in (8, 32))
    for call, counts in many.items():
        assert few[call]["collectives"] > 0
        for name in ("collectives", "messages"):
            assert counts[name] - few[call][name] < 12, (call, name, few[call], counts)


def test_multigrid_communicates_once_for_all_columns(comm, several_ranks):
    space = fem.functionspace(mesh.create_unit_square(comm, 8, 8), ("Lagrange", 1))
    prior, found = ib.EllipticPrior(space, gamma=0.1, delta=0.5, solver="iterative"), {}
    for count in (4, 16):
        with counted() as found[count]:
            prior.sample(count, seed=0)
    for name in ("collectives", "messages"):
        assert 0 < found[16][name] < 1.5 * found[4][name]


def test_a_point_outside_is_not_sent_to_ranks_that_are_further_away(comm, several_ranks):
    line = mesh.create_unit_interval(comm, 12)
    locator, has_end = Locator(line), line.geometry.x[:, 0].max() == 1
    with counted() as counts:
        places = locator.locate(np.full((1000 * has_end, 1), 1.25))
    assert np.allclose(places["distance"], 0.25) and counts["bytes"] == 0


@pytest.mark.parametrize("dim", [2, 3])
def test_rank_0_draws_a_fine_mesh_from_its_pixels(comm, monkeypatch, dim):
    monkeypatch.setattr(pixels, "PIXELS", 5)
    monkeypatch.setattr(pixels, "MAX_PAIRS", 7)
    grid = mesh.create_unit_square(comm, 13, 9) if dim == 2 else mesh.create_unit_cube(comm, 7, 6, 3)
    field = fem.Function(fem.functionspace(grid, ("Lagrange", 1)))
    field.interpolate(lambda x: x[0] + 3 * x[1])
    block = block_of(field)
    found = patches(block, block.space, [("z", None)])
    assert len(found) == (comm.rank == 0)
    for points, values, *_ in found:
        assert np.allclose(np.abs(np.linalg.det(points[:, 1:] - points[:, :1])), [1 / 25] * 50)
        assert np.allclose(values[:, :, 0, 0].T, (points.min(axis=1) + 0.1) @ [1, 3])


@pytest.mark.split
@pytest.mark.three_ranks
def test_rows_are_looked_up_and_added_across_slabs(comm):
    whole, slabs = (
        np.arange(60.0).reshape(20, 3),
        Slabs(comm, 0 if comm.rank == 1 else 20 // max(comm.size - 1, 1)),
    )
    wanted = [np.random.default_rng(rank).integers(20, size=7 * rank) for rank in range(comm.size)]
    mine, sums = wanted[comm.rank], np.zeros((len(slabs.numbers), 3))
    assert np.array_equal(slabs.fetch(whole[slabs.own], mine), whole[mine])
    Lookup(slabs, mine).add(whole[mine], sums)
    uses = np.bincount(np.concatenate(wanted), minlength=20)
    assert np.array_equal(sums, (uses[:, None] * whole)[slabs.own])
    assert np.array_equal(slabs.marks(mine), uses[slabs.own] > 0)
    gathered = Route(comm, np.zeros_like(mine)).send(mine)
    assert np.array_equal(gathered, np.concatenate(wanted)[: None if comm.rank == 0 else 0])
