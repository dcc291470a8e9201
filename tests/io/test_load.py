import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import saved
from dolfinx import fem, mesh
from helpers import whole
from linear import on_a_mesh, on_arrays
from mpi4py import MPI
from numpy.testing import assert_allclose, assert_equal
from problems import darcy2d

import infdim_bayes as ib
import meshes
from infdim_bayes.fem.geometry.crs import crs_of
from infdim_bayes.inference.restart import row_files
from infdim_bayes.io.results import datasets, hdf5, report
from infdim_bayes.io.results.glossary import MEANINGS
from infdim_bayes.runtime.collectives import on_root


@pytest.fixture
def no_report(monkeypatch):
    monkeypatch.setattr(report, "write_report", lambda *_: None)


def assert_same(loaded, result):
    assert type(loaded) is type(result)
    assert_allclose(saved.numbers(loaded), saved.numbers(result), rtol=1e-9, atol=1e-12)
    assert (repr(loaded), getattr(loaded, "settings", None)) == (
        repr(result),
        getattr(result, "settings", None),
    )


def test_every_kind_of_result_comes_back(comm, folder, monkeypatch):
    posterior, again = saved.problem(comm), saved.problem(comm, reverse=True)
    write_report = report.write_report
    for name, result in saved.results(posterior):
        is_drawn = comm.size == 1 and name not in ("untransformed", "laplace", "map")
        monkeypatch.setattr(report, "write_report", write_report if is_drawn else lambda *_: None)
        ib.save(folder, result)
        before, loaded = again.model.counts, ib.load(folder, again)
        solves = (again.model.counts.evaluations - before.evaluations) / len(again.model.models)
        assert solves <= 2 or name == "choice"  # a black box is run for each new weight
        if name == "prior":
            assert loaded is again.prior
            continue
        assert_same(loaded, result)
        assert name in ("objective", "assessment") or result.summary().keys() <= MEANINGS.keys()
        assert getattr(loaded, "assessment", None) == getattr(result, "assessment", None)


@pytest.mark.split
@pytest.mark.parametrize(("version", "count"), [(1, 12), (2, 15)])
def test_results_of_each_format_that_several_ranks_saved(comm, folder, version, count):
    archive = Path(__file__).parents[1] / "stored" / f"results-{version}.tar.xz"
    on_root(comm, lambda: shutil.unpack_archive(archive, folder, filter="data"))
    posterior = saved.problem(comm)
    kept = sorted(folder.iterdir())
    assert len(kept) == count
    for path in kept:
        result, expected = ib.load(path, posterior), json.loads((path / "expected.json").read_text())
        assert_allclose(saved.numbers(result), expected["numbers"], rtol=1e-9, atol=1e-11)
        for name, value in expected["summary"].items():
            assert result.summary()[name] == pytest.approx(value, nan_ok=True), (path.name, name)
    assert len(ib.load(folder / "chains", posterior).extend(1).draws) == 18


@pytest.mark.three_ranks
def test_all_ranks_save_and_fewer_load(comm, folder, no_report, monkeypatch):
    monkeypatch.setattr(datasets, "MOVED", 32)
    monkeypatch.setattr(row_files, "MAX_NUMBERS_MOVED", 32)
    result = ib.laplace(on_a_mesh(comm).posterior())
    ib.save(folder, result)
    expected = saved.numbers(result)
    fewer = comm.Split(int(comm.rank == 0))
    assert_allclose(saved.numbers(ib.load(folder, on_a_mesh(fewer).posterior())), expected, atol=1e-12)


def test_groups_save_once_and_load(comm, folder, no_report):
    posterior = on_a_mesh(ib.groups(comm.size, comm)).posterior()
    ib.save(folder, result := ib.laplace(posterior))
    assert_same(ib.load(folder, posterior), result)
    assert_allclose(
        saved.numbers(ib.load(folder, on_a_mesh(comm).posterior())), saved.numbers(result), atol=1e-12
    )


def test_loaded_chains_go_on_as_the_saved_ones(folder, comm, no_report):
    problem, record = on_arrays(), {"sum/": np.sum}
    chains = ib.sample(problem.posterior(), 5, seed=0, warmup=5, searches=0, record=record)
    ib.save(folder / str(comm.rank), chains)
    loaded = ib.load(folder / str(comm.rank), problem.posterior())
    with pytest.raises(ib.InputError, match=r"recorded \['sum/'\]"):
        loaded.extend(3)
    assert_equal(loaded.extend(3, record=record).traces, chains.extend(3).traces)
    problem.model = ib.CallableModel(lambda m: m[:3])
    with pytest.raises(ib.InputError, match="another model"):
        ib.load(folder / str(comm.rank), problem.posterior()).extend(1, record=record)


@pytest.mark.split
def test_another_problem_is_refused(comm, folder, no_report):
    ib.save(folder, ib.laplace(saved.problem(comm)))
    for changes, cause in [
        ({"n": 3}, "another mesh or element of the part 'k/1'"),
        ({"std": 1.001}, "another prior covariance of the part 'k/1'"),
        ({"wrap": lambda prior: ib.Bounded(prior, 0, 2)}, "another prior transform of the part 'gain'"),
        ({"values": (0.5, -0.2, 1.1000001)}, "other data"),
        ({"points": saved.POINTS[::-1]}, "another set of sensors"),
        ({"noise": 0.31}, "another noise"),
        ({"weight": 0.5}, r"another weight \(1.0, not 0.5\)"),
    ]:
        with pytest.raises(ib.InputError, match=f"is for {cause}"):
            ib.load(folder, saved.problem(comm, **changes))
    with pytest.raises(ib.InputError, match=r"has the parts .* but this one has no parts"):
        ib.load(folder, on_a_mesh(comm).posterior(), transfer=True)


def test_a_mesh_of_the_same_size_is_not_scrambled(comm, folder, no_report):
    def prior(domain):
        return ib.MaternPrior(
            fem.functionspace(domain, ("Lagrange", 1)), std=1, length=1, mean=lambda x: x[0] - 3 * x[1]
        )

    ib.save(folder, prior(mesh.create_unit_square(comm, 3, 5)))
    other = prior(mesh.create_unit_square(comm, 5, 3))
    with pytest.raises(ib.InputError, match="another mesh"):
        ib.load(folder, other)
    assert_allclose(whole(ib.load(folder, other, transfer=True).mean), whole(other.mean), atol=1e-12)
    with pytest.raises(ib.InputError, match="away from this one"):
        ib.load(folder, prior(mesh.create_rectangle(comm, [[5, 5], [6, 6]], [2, 2])), transfer=True)


def test_a_transferred_result_is_a_good_start(comm, folder, no_report):
    coarse, fine = ib.laplace(darcy2d(comm, 8, weight=0.1)), darcy2d(comm, 16, weight=0.1)
    ib.save(folder, coarse)
    moved = ib.load(folder, fine, transfer=True)
    for ours, theirs in ((moved.mean, coarse.mean), (moved.std(), coarse.std())):
        assert_allclose(whole(ours), whole(ib.transfer(theirs, fine.model.space.functions)), atol=1e-12)
    assert moved.summary()["transferred"]
    assert {"mean", "interpolated std"} <= set(ib.tabulate(moved)) - {"std"}
    costs = [
        ib.find_map(fine, start=start).history[0].cost
        for start in (moved, ib.load(folder, comm=comm), coarse)
    ]
    assert_allclose(costs[:2], costs[2])


@pytest.mark.parametrize(
    ("make_mesh", "element"),
    [
        (meshes.disc, ("Lagrange", 3)),
        (lambda comm: meshes.hexahedra(comm, 2), ("DG", 0, (2,))),
        (
            lambda comm: meshes.boundary(mesh.create_unit_square(comm, 3, 3), lambda x: x[0] >= 0),
            ("Lagrange", 1),
        ),
    ],
)
def test_fields_open_without_their_problem(comm, folder, no_report, make_mesh, element):
    space = fem.functionspace(make_mesh(comm), element)
    options = {"std": lambda x: 2 + x[0], "mean": lambda x: x[0] * x[1]}
    prior = ib.MaternPrior(space, length=1, **options) if element[1] else ib.CellPrior(space, **options)
    ib.save(folder, prior)
    ib.save(folder, ib.load(folder, comm=comm))
    assert_allclose(ib.tabulate(ib.load(folder, comm=comm)), ib.tabulate(prior), atol=1e-12)


def test_the_layout_is_as_documented(tmp_path, no_report):
    result = ib.laplace(on_a_mesh(MPI.COMM_SELF).posterior(), rtol=1e-7)
    ib.save(tmp_path, result)
    with h5py.File(tmp_path / "result.h5") as file:
        part = file["parts/0"]
        assert_allclose(part["std"], ib.evaluate(result.std(), part["coordinates"][:]))
        assert (part["eigenvectors"].shape, part["mesh/cells"].shape) == ((25, result.rank), (32, 3))
        assert json.loads(file.attrs["settings"])["rtol"] == 1e-7
        assert json.loads(file.attrs["versions"])["infdim_bayes"] == ib.__version__


def test_bad_files(comm, folder, written, no_report):
    posterior = on_a_mesh(comm).posterior()
    with pytest.raises(ib.InputError, match=r"no result\.h5"):
        ib.load(folder, posterior)
    ib.save(folder, result := ib.laplace(posterior))
    content = (folder / "result.h5").read_bytes()
    place = content.index(result.eigenvalues.tobytes())
    comm.Barrier()
    for damaged in (b"", content[: len(content) // 2], content[:place] + b"1" + content[place + 1 :]):
        written(damaged, "result.h5")
        with pytest.raises(ib.InputError, match="damaged or truncated"):
            ib.load(folder, posterior)

    def later():
        with h5py.File(folder / "result.h5", "w") as file:
            file.attrs["infdim_bayes_result"] = hdf5.FORMAT + 1

    on_root(comm, later)
    with pytest.raises(ib.InputError, match="needs a later infdim_bayes"):
        ib.load(folder, posterior)


def test_data_may_differ_in_the_last_digit(tmp_path):
    result = ib.find_map(saved.problem(MPI.COMM_SELF))
    ib.save(tmp_path, result)
    again = saved.problem(MPI.COMM_SELF, values=np.nextafter([0.5, -0.2, 1.1], 2))
    assert ib.load(tmp_path, again).cost == result.cost


def test_a_changed_bit_in_any_ranks_rows_is_found(comm, folder, written, no_report):
    posterior = on_a_mesh(comm).posterior()
    ib.save(folder, ib.laplace(posterior))
    content = (folder / "result.h5").read_bytes()
    with h5py.File(folder / "result.h5", locking=False) as file:
        stored = [file[f"parts/0/{name}"] for name in ("eigenvectors", "labels", "mesh/points")]
        ends = [each.id.get_offset() + each.nbytes - 8 for each in stored]
    for place in ends:
        comm.Barrier()
        written(content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :], "result.h5")
        with pytest.raises(ib.InputError, match=r"damaged.*checksum"):
            ib.load(folder, comm=comm)


def test_a_mesh_keeps_its_coordinate_system(comm, folder, no_report):
    domain = ib.read_mesh(ib.EXAMPLES / "aquifer.msh", comm, crs="EPSG:32632")
    ib.save(folder, ib.CellPrior(fem.functionspace(domain.mesh, ("DG", 0)), std=1))
    assert crs_of(ib.load(folder, comm=comm).space.mesh).to_epsg() == 32632
