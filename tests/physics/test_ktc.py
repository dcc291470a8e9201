"""The files of KTC2023 as MATLAB may save them, whole and damaged; the challenge's score; and the demo."""

import numpy as np
import pytest
import scipy.io
import scipy.ndimage
import scipy.sparse
from dolfinx import fem
from hypothesis import given, settings
from hypothesis import strategies as st
from launch import python, summary
from numpy.testing import assert_allclose, assert_array_equal
from tank_targets import GRID, at_level, score

import infdim_bayes as ib

CURRENTS, PATTERNS = np.array([[1.0, 0], [-1, 2], [0, -2]]), np.eye(3)
VOLTAGES = np.array([[1, 2, np.nan], [4, 5, 6]])
DATA = {"Inj": CURRENTS, "Mpat": PATTERNS, "Uel": VOLTAGES.reshape(-1, 1)}
SQUARE = {
    "g": [[0, 0], [2.0, 0], [2, 1], [0, 1]],
    "H": [[0, 1, 2], [0, 2, 3]],
    "elfaces": [[[3, 0]], [[1, 2]]],
}


def saved(comm, path, variables, **options):
    if comm.rank == 0:
        scipy.io.savemat(path, variables, **options)
    comm.barrier()
    return path


@pytest.mark.parametrize(
    "variables",
    [
        DATA,
        {"Injref": CURRENTS, "Mpat": PATTERNS.astype(np.int16), "Uelref": VOLTAGES.ravel(), "note": "water"},
        DATA | {"Uel": VOLTAGES.astype(np.float32), "Mpat": scipy.sparse.csc_array(PATTERNS)},
        DATA | {"Uel": VOLTAGES.T},
        {
            "Inj": CURRENTS.astype(np.int8),
            "Mpat": PATTERNS.astype(bool),
            "Uelref": VOLTAGES.reshape(1, 1, -1),
        },
        DATA | {"Injref": 2 * CURRENTS, "Uelref": np.ones(6)},
    ],
)
def test_measurements_are_read_in_any_layout(tmp_path, variables):
    scipy.io.savemat(tmp_path / "data.mat", variables)
    for found, expected in zip(
        ib.read_ktc(tmp_path / "data.mat"), (CURRENTS, PATTERNS, VOLTAGES), strict=True
    ):
        assert_array_equal(found, expected)


def test_a_file_with_both_sets_gives_the_one_that_is_asked_for(tmp_path):
    scipy.io.savemat(tmp_path / "all.mat", DATA | {"Injref": 2 * CURRENTS, "Uelref": np.ones(6)}, format="4")
    assert_array_equal(ib.read_ktc(tmp_path / "all.mat", reference=True).currents, 2 * CURRENTS)


@pytest.mark.parametrize(
    "lost", [np.s_[0, 0], np.s_[:, 0], np.s_[0]], ids=["entry", "injection", "electrode"]
)
@pytest.mark.parametrize("first", [1, np.nan])
def test_nan_among_the_currents_leaves_out_the_injections_that_need_them(tmp_path, lost, first):
    currents = CURRENTS.copy()
    currents[lost] = np.nan
    scipy.io.savemat(tmp_path / "data.mat", DATA | {"Inj": currents, "Uel": VOLTAGES * [[first], [1]]})
    data = ib.read_ktc(tmp_path / "data.mat")
    assert_array_equal(data.currents, CURRENTS * [0, 1])
    assert_array_equal(data.voltages, VOLTAGES * [[np.nan], [1]])


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"truth": np.eye(2)}, "lacks Inj, Mpat, Uel, and has truth"),
        (DATA | {"Uel": np.ones(5)}, "Keep a NaN"),
        (DATA | {"Uel": np.full(6, np.nan)}, "no voltage"),
        (DATA | {"Uel": np.full(6, np.inf)}, "infinite"),
        (DATA | {"Uel": np.full(6, 1j)}, "complex"),
        (DATA | {"Uel": "words"}, "Uel"),
        (DATA | {"Inj": CURRENTS.T}, "a row for each electrode"),
        (DATA | {"Inj": CURRENTS * np.nan}, "no voltage"),
        (DATA | {"Inj": CURRENTS + np.inf}, "Inj must be finite"),
        (DATA | {"Inj": scipy.sparse.csc_array((10**6, 100))}, "too large"),
    ],
)
def test_wrong_measurements_are_refused(tmp_path, variables, message):
    scipy.io.savemat(tmp_path / "data.mat", variables)
    with pytest.raises(ib.InputError, match=f"data.mat: .*{message}"):
        ib.read_ktc(tmp_path / "data.mat")


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.floats(0, 0.98), st.booleans())
def test_a_truncated_file_is_refused(tmp_path_factory, share, is_compressed):
    path = tmp_path_factory.mktemp("cut") / "data.mat"
    scipy.io.savemat(path, DATA, do_compression=is_compressed)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(ib.InputError):
        ib.read_ktc(path)


@pytest.mark.parametrize("first", [0, 1.0])
def test_a_mesh_is_read_with_its_nodes_counted_from_0_or_1(comm, folder, first):
    faces = np.empty((1, 2), object)
    faces[0, 0], faces[0, 1] = np.add(SQUARE["elfaces"], first)
    variables = SQUARE | {"H": np.add(SQUARE["H"], first), "elfaces": faces}
    tank = ib.read_ktc_mesh(saved(comm, folder / "mesh.mat", variables), comm)
    model = ib.ElectrodeModel(tank, fem.functionspace(tank.mesh, ("DG", 0)), [1, -1], [1, -1], contact=0.25)
    assert_allclose(model(0.0), 2.5)


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        (DATA, "lacks g, H, elfaces"),
        (SQUARE | {"H": [[0, 1, 2], [0, 9, 3]]}, "node 9"),
        (SQUARE | {"H": [[0, 1, 2.5]]}, "numbers of 3 nodes"),
        (SQUARE | {"g": np.ones((4, 5))}, "two coordinates"),
        (SQUARE | {"elfaces": [[[3, 0]], [[0, 2]]]}, "electrode 2 has an edge"),
    ],
)
def test_a_wrong_mesh_is_refused_on_every_rank(comm, folder, variables, message):
    with pytest.raises(ib.InputError, match=f"mesh.mat: .*{message}"):
        ib.read_ktc_mesh(saved(comm, folder / "mesh.mat", variables), comm)


def test_the_score_is_that_of_scipys_filter():
    def mean(image):
        blurred = scipy.ndimage.gaussian_filter(
            np.array([image, 1 + 0 * image]), (0, 80, 80), mode="constant", truncate=2
        )
        return blurred[0] / blurred[1]

    truth = (np.linalg.norm(GRID - 0.02, axis=-1) < 0.03) * 1.0
    found = np.roll(truth, 20, 0)
    a, b = mean(truth), mean(found)
    structure = (2 * (mean(truth * found) - a * b) + 9e-4) / (
        mean(truth**2) - a**2 + mean(found**2) - b**2 + 9e-4
    )
    expected = np.mean((2 * a * b + 1e-4) / (a**2 + b**2 + 1e-4) * structure)
    assert score(truth, found) == pytest.approx((expected + 1) / 2)  # neither has metal


def test_the_levels_have_the_challenges_numbers_of_readings(public_data):
    water = ib.read_ktc(public_data / "ktc2023" / "ref.mat")
    counts = [np.isfinite(at_level(level, *water)).sum() for level in range(1, 8)]
    assert counts == [2356, 1624, 1404, 1200, 1012, 630, 513]


@pytest.mark.mpirun
@pytest.mark.slow
def test_the_demo_gives_a_measured_target_the_same_classes_on_1_and_2_ranks(public_data, tmp_path):
    tank = public_data / "ktc2023"
    data = ib.read_ktc(tank / "data1.mat")
    scipy.io.savemat(
        tmp_path / "data.mat", {"Inj": data.currents, "Mpat": data.patterns, "Uel": at_level(5, *data)}
    )
    files = [
        "--data",
        tmp_path / "data.mat",
        "--reference",
        tank / "ref.mat",
        "--mesh",
        tank / "Mesh_sparse.mat",
    ]
    for ranks in (1, 2):
        python(
            "demos/impedance_tomography.py",
            *files,
            "--draws",
            64,
            "--output",
            tmp_path / str(ranks),
            ranks=ranks,
        )
    classes = np.load(tmp_path / "1" / "classes.npy")
    assert_array_equal(classes, np.load(tmp_path / "2" / "classes.npy"))
    assert score(scipy.io.loadmat(tank / "true1.mat")["truth"], classes) > 0.85
    assert summary(tmp_path / "2")["readings"] == 1012
