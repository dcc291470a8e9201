"""Runs that are cut short, by an exception, a signal or a full disk, resume to the uninterrupted result."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time
from functools import cache

import numpy as np
import pytest
import resumable
from helpers import whole
from launch import ROOT, python
from mpi4py import MPI
from numpy.testing import assert_allclose, assert_array_equal
from problems import darcy3d

import infdim_bayes as ib
from infdim_bayes.inference.restart import checkpoint

ALGORITHMS = pytest.mark.parametrize("name", resumable.NAMES)
CUTS = {"map": 2, "laplace": 10, "krylov": 10, "chains": 18, "particles": 2, "transport": 2}
"""After so many checkpoints, each is in its last stage."""
PATHS = {"PYTHONPATH": f"{ROOT}:{ROOT / 'benchmarks'}"}


class Interruption(Exception):
    pass


@pytest.fixture(scope="session")
def uninterrupted(comm):
    return cache(lambda name: resumable.run(name, comm))


def interrupt_after(monkeypatch, count):
    write, written = checkpoint.Checkpointer._write, []

    def counted(*arguments):
        write(*arguments)
        written.append(True)
        if len(written) % count == 0:
            raise Interruption

    monkeypatch.setattr(checkpoint.Checkpointer, "_write", counted)


def interrupted(name, comm, folder):
    with pytest.raises(Interruption):
        resumable.run(name, comm, ib.Checkpoint(folder, every=0))


@ALGORITHMS
def test_resuming_again_and_again_gives_the_same_bits(comm, folder, monkeypatch, uninterrupted, name):
    """The chains are cut in a window of the warm-up, after its fit, and while they draw."""
    interrupt_after(monkeypatch, 7 if name == "chains" else 3)
    for cuts in range(20):  # noqa: B007
        try:
            result = resumable.run(name, comm, ib.Checkpoint(folder, every=0))
            break
        except Interruption:
            pass
    assert 1 <= cuts < 19
    assert_array_equal(result, uninterrupted(name))
    assert len(list(folder.glob("*.checkpoint-*"))) == len(list(folder.glob("*.json")))


@ALGORITHMS
def test_resuming_on_another_rank_count(comm, folder, monkeypatch, uninterrupted, name):
    with monkeypatch.context() as patch:
        interrupt_after(patch, CUTS[name])
        interrupted(name, comm, folder / "all")
        assert len(list(folder.glob("all/*.json"))) == 1 + (name in ("laplace", "krylov"))
        interrupted(name, MPI.COMM_SELF, folder / f"one{comm.rank}")
    comm.Barrier()
    shutil.copytree(folder / "all", folder / f"copy{comm.rank}")
    for result in (
        resumable.run(name, MPI.COMM_SELF, folder / f"copy{comm.rank}"),
        resumable.run(name, comm, folder / "one0"),
    ):
        assert_allclose(result, uninterrupted(name), rtol=1e-4, atol=1e-6)


@pytest.mark.split
def test_more_draws_extend_the_chains(comm, folder, uninterrupted):
    resumable.run("chains", comm, folder, draws=2)
    assert_array_equal(resumable.run("chains", comm, folder), uninterrupted("chains"))
    assert_array_equal(resumable.run("chains", comm, folder, draws=2), uninterrupted("chains"))


def test_a_finished_run_is_not_repeated(comm, folder):
    first, again = resumable.problem(comm), resumable.problem(comm)
    results = [ib.laplace(each, checkpoint=folder) for each in (first, again)]
    assert results[0].summary() == results[1].summary()
    assert again.model.counts.solves <= 4


def test_data_that_the_prior_mean_fits_still_tell_problems_apart(comm, folder):
    prior = resumable.problem(comm).prior

    def run(place, std):
        model = ib.DirectModel(parameter=prior.mean.function_space, observe=ib.Points([place]))
        ib.laplace(ib.Posterior(prior, model, ib.GaussianNoise([0.0], std=std)), checkpoint=folder)

    run([0.5, 0.5], 0.1)
    for message, arguments in (("noise", ([0.5, 0.5], 0.001)), ("model", ([0.5, 0.501], 0.1))):
        with pytest.raises(ib.InputError, match=f"another {message}"):
            run(*arguments)


def test_a_multigrid_search_resumes_from_its_limit_of_steps(comm, folder):
    posterior = darcy3d(comm, 4, weight=0.01, solver="iterative")
    with pytest.raises(ib.ConvergenceError) as failure:
        ib.find_map(posterior, max_iterations=2, checkpoint=folder)
    before = posterior.model.counts.evaluations
    result = ib.find_map(posterior, checkpoint=folder)
    assert result.history[:3] == failure.value.result.history
    assert posterior.model.counts.evaluations - before <= result.iterations


def test_parts_and_groups(comm, folder):
    def run(ranks, draws, checkpoint):
        posterior = resumable.problem(ranks)
        model = ib.CallableModel(lambda m: m["gain"] * m["field"].sum() / 16)
        prior = {"gain": ib.Gaussian(1.0, 0.1), "field": posterior.prior}
        posterior = ib.Posterior(prior, model, ib.GaussianNoise([1.0], std=0.5))
        return ib.sample(posterior, draws, seed=0, warmup=0, method="pcn", checkpoint=checkpoint).traces[
            "gain"
        ]

    run(comm, 3, folder)
    run(ib.groups(comm.size, comm), 6, folder)
    assert_allclose(run(comm, 9, folder), run(comm, 9, None))


def test_another_problem_is_refused(comm, folder):
    ib.find_map(resumable.problem(comm), checkpoint=folder)
    ib.sample(resumable.problem(comm), 1, seed=0, method="pcn", warmup=0, checkpoint=folder)
    changes = {
        "mesh": {"n": 4},
        "data": {"power": 1.4},
        "weight": {"weight": 2},
        "prior covariance": {"length": 0.71},
    }
    changes |= {"prior mean": {"mean": 0.01}, "noise": {"std": 0.051}, "model": {"degree": 2}}
    for message, change in changes.items():
        with pytest.raises(ib.InputError, match=f"another {message}"):
            ib.laplace(resumable.problem(comm, **change), checkpoint=folder)
    with pytest.raises(ib.InputError, match=r"another seed \(0, not 1\)"):
        ib.sample(resumable.problem(comm), 1, seed=1, method="pcn", warmup=0, checkpoint=folder)


@pytest.mark.parametrize(
    ("pattern", "content", "message"),
    [
        ("map.json", b'{"mine": 1}', "is not a checkpoint, so it is kept"),
        ("map.json", b'{"infdim_bayes_checkpoint": 99}', "needs a later"),
        ("*/rows-0.npy", None, "is damaged"),
        ("*/arrays.npz", None, "is damaged"),
        ("*/labels-0.npy", b"", "is damaged"),
    ],
)
def test_damaged_and_foreign_files(comm, folder, pattern, content, message):
    posterior = resumable.problem(comm)
    ib.find_map(posterior, checkpoint=folder)
    (path,) = folder.glob(pattern)
    comm.Barrier()
    if comm.rank == 0:
        path.write_bytes(path.read_bytes()[:-40] if content is None else content)
    with pytest.raises(ib.InputError, match=message):
        ib.find_map(posterior, checkpoint=folder)
    with pytest.raises(ib.InputError, match="cannot keep checkpoints"):
        ib.find_map(posterior, checkpoint=path / "inside")
    assert content is None or path.read_bytes() == content


@pytest.mark.parametrize(
    "name", ["map", *(pytest.param(name, marks=pytest.mark.slow) for name in resumable.NAMES[1:])]
)
def test_a_full_disk_costs_neither_the_run_nor_the_last_checkpoint(
    comm, folder, monkeypatch, caplog, uninterrupted, name
):
    with monkeypatch.context() as patch:
        interrupt_after(patch, 2)
        interrupted(name, comm, folder)
    before, limits = sorted(folder.rglob("*.npy")), resource.getrlimit(resource.RLIMIT_FSIZE)
    write = checkpoint.Checkpointer._write

    def without_room(*arguments):
        if comm.rank == comm.size - 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (200, limits[1]))
        try:
            write(*arguments)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    with monkeypatch.context() as patch:
        patch.setattr(checkpoint.Checkpointer, "_write", without_room)
        assert_array_equal(resumable.run(name, comm, ib.Checkpoint(folder, every=0)), uninterrupted(name))
    assert comm.rank > 0 or "no checkpoint was written" in caplog.text
    assert sorted(folder.rglob("*.npy")) == before
    assert_array_equal(resumable.run(name, comm, folder), uninterrupted(name))


@pytest.mark.parametrize("name", [name for name in resumable.NAMES if name != "transport"])
def test_checkpoints_of_format_1_open(tmp_path, name):
    """They were cut short on 2 ranks, by tests/stored/make_checkpoints.py."""
    shutil.unpack_archive(ROOT / "tests" / "stored" / "checkpoints-1.tar.xz", tmp_path, filter="data")
    result = resumable.run(name, MPI.COMM_SELF, tmp_path / name)
    stored = np.load(tmp_path / f"{name}.npy")
    assert_allclose(result, stored, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("name", resumable.STAGES)
def test_checkpoints_of_format_1_open_in_the_middle_of_each_stage(tmp_path, name):
    """They were cut short on 2 ranks, by tests/stored/make_stages.py."""
    shutil.unpack_archive(ROOT / "tests" / "stored" / "stages-1.tar.xz", tmp_path, filter="data")
    assert any(resumable.STAGES[name] in path.read_text() for path in (tmp_path / name).glob("*.json"))
    result = resumable.run(name, MPI.COMM_SELF, tmp_path / name)
    stored = np.load(
        tmp_path / f"{'jacobian' if name == 'budget' else name}.npy"
    )  # a budget then gave bounds
    assert_allclose(result[:128], stored[:128], rtol=1e-3, atol=1e-3)  # the mean and the variance


def test_stored_transported_draws_open_and_go_on(tmp_path):
    """They were written by tests/stored/make_transport.py."""
    shutil.unpack_archive(ROOT / "tests" / "stored" / "transport-1.tar.xz", tmp_path, filter="data")
    stored = np.load(tmp_path / "numbers.npy")
    assert_allclose(
        resumable.run("transport", MPI.COMM_SELF, tmp_path / "checkpoint"), stored, rtol=1e-4, atol=1e-6
    )
    longer = ib.load(tmp_path / "result", resumable.problem(MPI.COMM_SELF)).extend(20)
    assert_allclose(whole(longer.mean), stored[:16], rtol=1e-4, atol=1e-6)


@pytest.mark.mpirun
@pytest.mark.parametrize("ranks", [1, 2])
def test_sigterm_writes_a_checkpoint_and_ends_the_job(tmp_path, ranks):
    script = f"""
import itertools, os, signal, resumable, infdim_bayes as ib
from mpi4py import MPI
calls, comm = itertools.count(), MPI.COMM_WORLD
def record(m):
    if next(calls) == 5 and comm.rank == comm.size - 1:
        os.kill(os.getpid(), signal.SIGTERM)
    return 0
options = dict(method="pcn", warmup=0, chains=1, record=dict(x=record), checkpoint={str(tmp_path)!r})
ib.sample(resumable.problem(comm), 1000, seed=0, **options)
print("went on")
"""
    job = python(
        "-c", script, ranks=ranks, cwd=ROOT / "tests" / "support", env=PATHS, timeout=60, check=False
    )
    assert job.returncode
    assert "went on" not in job.stdout
    posterior, options = (
        resumable.problem(MPI.COMM_SELF),
        {"method": "pcn", "warmup": 0, "chains": 1, "record": {"x": lambda m: 0}},
    )
    result = ib.sample(posterior, 8, seed=0, checkpoint=tmp_path, **options)
    assert (
        posterior.model.counts.evaluations == 2 + 3
    )  # two to recognise the model, and the draws that are left
    assert_allclose(result.traces["misfit"], ib.sample(posterior, 8, seed=0, **options).traces["misfit"])


@pytest.mark.parametrize(
    ("name", "count"),
    [("map", 2), *(pytest.param(name, 20, marks=pytest.mark.slow) for name in resumable.NAMES)],
)
@pytest.mark.thorough
def test_sigkill_at_random_moments(tmp_path, name, count):
    """Writing takes little of the time, so every second kill waits until the next checkpoint is begun."""
    command = [sys.executable, ROOT / "tests" / "support" / "resumable.py", name]

    def kill(job, folder, is_aimed):
        before = set(folder.glob("*.checkpoint-*"))
        while is_aimed and job.poll() is None and set(folder.glob("*.checkpoint-*")) <= before:
            time.sleep(1e-4)
        job.kill()

    def launch(folder, lifetime, is_aimed=False):
        """The result if it came in time, and the seconds from the first line, which follows a run that warms up."""
        with subprocess.Popen(
            [*command, folder], env=os.environ | PATHS, stdout=subprocess.PIPE, text=True
        ) as job:
            job.stdout.readline()
            began, timer = time.monotonic(), threading.Timer(lifetime, kill, (job, folder, is_aimed))
            timer.start()
            line, seconds = job.stdout.readline(), time.monotonic() - began
            timer.cancel()
        assert job.returncode in (0, -signal.SIGKILL)
        return line and json.loads(line), seconds

    (expected, seconds), rng = launch(tmp_path / "whole", 100), np.random.default_rng(0)
    kills = finished = result = 0
    while kills < count or not result:
        lifetime = rng.uniform(0.05, 0.7) * seconds if kills < count else 100
        result, _ = launch(tmp_path / str(finished), lifetime, is_aimed=kills % 2 == 1)
        assert not result or result == expected
        kills, finished = kills + (not result), finished + bool(result)
