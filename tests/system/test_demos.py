"""The demos and the benchmarks run, in small sizes, and give sensible numbers."""

import json
import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
import rasterio
from cylinders import Cylinder, write_fresnel
from launch import ROOT, patched, python, run, summary
from processes import wait_until, working_in
from tank_targets import GRID, score

FAILURES = """
find_map = ib.find_map
def stall(*given, **options):
    raise ib.ConvergenceError("it stalls", find_map(*given, **options))
def fail(*given, **options):
    raise ib.SolveError("it fails")
ib.find_map, ib.LaplaceApproximation.materials = stall, fail
"""
SOUND_OR_FAILING = pytest.mark.parametrize("faults", ["", FAILURES], ids=["sound", "failing"])


@pytest.mark.mpirun
def test_the_demo_finds_the_heads(tmp_path):
    run(ROOT / "run", "demo", "--draws", 16, cwd=tmp_path)
    numbers = summary(tmp_path / "results")
    assert numbers["converged"]
    assert numbers["observations"] == 90
    assert numbers["effective_size"] > 12
    assert 0.3 < numbers["rms_residual"] < 1
    assert 0 < numbers["discharge"]["std"] < 0.1 * numbers["discharge"]["mean"]
    assert len(list((tmp_path / "results").glob("*.vtu"))) == 2


@pytest.mark.thorough
def test_the_demo_takes_the_users_files(tmp_path):
    (tmp_path / "wells.csv").write_text("X;Y;Value\n0,3;0,4;0,21\n1,3;0,6;0,3\n")
    files = ["--mesh", shutil.copy(ROOT / "meshes" / "aquifer.msh", tmp_path), "--observations", "wells.csv"]
    demo = [ROOT / "demos" / "groundwater.py", *files, "--noise", 0.01, "--draws", 8, "--output", "mine"]
    python(*demo, cwd=tmp_path)
    assert summary(tmp_path / "mine")["observations"] == 2
    assert (
        "no facets are in the group 'lake'"
        in python(*demo, "--river", "lake", cwd=tmp_path, check=False).stderr
    )


@pytest.mark.mpirun
@pytest.mark.thorough
def test_wolfcamp_beats_the_plane(public_data, tmp_path):
    data = public_data / "wolfcamp" / "wolfcamp.csv"
    job = python(
        "demos/wolfcamp.py", "--data", data, "--output", tmp_path, "--cells", 8, "--folds", 2, ranks=2
    )
    numbers = summary(tmp_path)
    assert numbers["plane_rms_error"] * (85 / 82) ** 0.5 == pytest.approx(62.3, abs=0.05)
    assert numbers["rms_error"] < numbers["cross_validated_error"] < numbers["plane_cross_validated_error"]
    assert numbers["held_out_coverage"] >= 0.85
    assert "cross-validated" in job.stdout


@pytest.mark.parametrize(
    "command",
    [
        ["contaminant.py", "--steps", 15],
        ["boundary_coefficient.py", "--cells", 12],
        ["geothermal_3d.py", "--cells", 14],
    ],
    ids=lambda c: c[0],
)
def test_synthetic_demos_fit_their_data(tmp_path, command):
    python(ROOT / "demos" / command[0], *command[1:], "--output", tmp_path)
    assert 0.5 < summary(tmp_path)["rms_residual"] < 1.5


@pytest.mark.thorough
def test_pumping_tests_beat_a_homogeneous_aquifer(public_data, tmp_path):
    small = ["--grading", 2, "--steps", 1, "--samples", 3]
    python("demos/pumping_tests.py", "--data", public_data / "lauswiesen", "--output", tmp_path, *small)
    numbers = summary(tmp_path)
    assert 0.08 < numbers["relative_residual"] < 0.143
    assert sorted(numbers["held_out_residual"]) == ["B2", "B3", "B4", "B5"]


def test_the_posterior_has_the_least_objective(tmp_path):
    python("demos/bayes_is_optimal.py", "--cells", 4, "--draws", 100, "--output", tmp_path)
    values = [value for value, _ in summary(tmp_path)["J"].values()]
    assert values == sorted(values, reverse=True)
    assert (tmp_path / "objective.png").exists()


def test_the_seismic_demo_improves_on_its_start_and_knows_its_error(tmp_path):
    python("demos/seismic.py", "--frequency", 2, "--steps", 2, "--budget", 4, "--output", tmp_path)
    numbers = summary(tmp_path)
    spread, error = (np.array(numbers[f"{name}_of_log_vs_by_depth"]) for name in ("std", "error"))
    assert numbers["misfit_reduction"] > 0.9
    assert numbers["vs_error_reduction"] > 0.3
    assert numbers["coverage"] > 0.9
    assert spread[0] < spread[-1]
    assert spread.max() < 0.1  # the prior's is 0.15
    assert np.all((spread / 5 < error) & (error < spread))  # this ground is milder than the prior's draws


@pytest.mark.thorough
@SOUND_OR_FAILING
def test_the_tank_demo_finds_its_own_objects(tmp_path, faults):
    patched(faults, "demos/impedance_tomography.py", "--draws", 64, "--output", tmp_path)
    x, y = np.moveaxis(GRID, -1, 0)
    truth = (abs(x + 0.04) < 0.015) * (abs(y - 0.01) < 0.045) + 2 * (np.hypot(x - 0.04, y + 0.03) < 0.025)
    assert score(truth, np.load(tmp_path / "classes.npy")) > 0.88
    assert (tmp_path / "probabilities.png").exists()
    assert ("it fails" in summary(tmp_path).get("warning", "")) == bool(faults)


@pytest.mark.thorough
@SOUND_OR_FAILING
def test_the_microwave_demo_takes_one_frequency_in_a_file_of_any_name(tmp_path, faults):
    path = write_fresnel(
        tmp_path / "TEST_1.txt", [Cylinder(0.01j, 0.015, 3)], [4], series=2, sources=18, noise=0.05
    )
    small = ["--cell", 0.004, "--reach", 0.06, "--draws", 64]
    patched(faults, "demos/microwave_imaging.py", "--data", path, "--output", tmp_path, *small)
    (material,) = (numbers := summary(tmp_path))["materials"]
    assert (material["permittivity"], material["area"]) == pytest.approx((3, np.pi * 0.015**2), rel=0.25)
    assert numbers["polarization"].startswith("TM, assumed")
    assert (tmp_path / "probabilities.png").exists()
    low, high = material["permittivity_interval"]
    assert "it fails" in numbers["intervals"] if faults else 2 < low < 3 < high < 4


def test_the_design_beats_other_layouts(tmp_path):
    python("demos/sensor_design.py", "--cells", 10, "--draws", 1, "--output", tmp_path)
    numbers = summary(tmp_path)
    assert numbers["information_gain"] > max(
        numbers[f"{each}_information_gain"] for each in ("best_random", "grid")
    )


@pytest.mark.thorough
def test_the_plume_demo_survives_crashes_hangs_and_a_kill(tmp_path):
    def finished():
        return {path: path.stat().st_mtime_ns for path in tmp_path.glob("runs/finished/*/status.json")}

    options = ["--members", 16, "--max-runs", 64, "--workers", 2, "--timeout", 4]
    options += ["--crash", 0.1, "--hang", 0.06]  # so that some of so few runs hang
    demo = [str(word) for word in (ROOT / "demos" / "plume.py", *options)]
    with subprocess.Popen([sys.executable, *demo], cwd=tmp_path, start_new_session=True) as job:
        try:
            wait_until(lambda: len(finished()) >= 30 or job.poll() is not None)
        finally:
            os.killpg(job.pid, signal.SIGKILL)
    wait_until(lambda: not working_in(tmp_path), 20)
    before = finished()
    python(*demo, cwd=tmp_path)
    assert not working_in(tmp_path)

    runs, after = summary(tmp_path / "results")["simulator"], finished()
    assert before.items() < after.items()
    assert runs["reused"] >= len(before) >= 30
    assert len(after) <= runs["calls"] - runs["failed"] + 1  # one is for the fingerprint that is saved
    codes = [json.loads(path.read_text())["code"] for path in tmp_path.glob("runs/failed/*/status.json")]
    assert set(codes) == {1, None}  # crashes and time-outs
    assert len(codes) <= runs["failed"] + 1
    with rasterio.open(tmp_path / "results" / "log_conductivity.tif") as raster:
        assert raster.crs.to_epsg() == 32632
        assert raster.bounds == pytest.approx((500e3, 5370e3, 501e3, 5370.6e3), abs=10)
        clay, gravel = raster.sample([(500_350, 5_370_220), (500_550, 5_370_430)])
    assert clay[0] < gravel[0]  # the prior has it the other way round


def test_the_loaded_die(tmp_path):
    numbers = json.loads(python("demos/loaded_die.py", "--weight", 0.5, "--output", tmp_path).stdout)
    assert numbers["largest_difference"] < 1e-5
    assert numbers["numerical_minimum"] == pytest.approx(numbers["minimum"], abs=1e-5)
    assert numbers["rate"] == pytest.approx(numbers["kl"], rel=1e-3)


@pytest.mark.thorough
def test_the_cases_of_aristoff_and_bangerth(public_data, tmp_path):
    small = ["--draws", 2, "--warmup", 0, "--searches", 0, "--output", tmp_path]
    python("benchmarks/aristoff_bangerth.py", "--data", public_data / "aristoff_bangerth", *small)
    numbers = summary(tmp_path)
    assert max(numbers[f"{name}_error"] for name in ("output", "likelihood", "prior")) < 1e-9
    assert (numbers["well_determined"], numbers["converged"]) == (26, False)


def test_the_benchmarks_job():
    report = json.loads(python("benchmarks/our_job.py", "darcy2d", 8, 16).stdout)
    assert report["cost"] == pytest.approx(168.3477986923, rel=1e-6)
