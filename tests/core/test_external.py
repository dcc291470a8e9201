"""A separate program as a model: its failures, the runs that are kept, and the processes that it leaves."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from dolfinx import fem, mesh
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from processes import wait_until, working_in

import infdim_bayes as ib
from infdim_bayes.core.models.batches import predictions
from infdim_bayes.core.models.external.number_files import read_numbers, write_numbers
from infdim_bayes.extend import Block
from infdim_bayes.runtime.collectives import on_root

DOUBLE = "awk '{ printf \"%.17g\\n\", 2 * $1 }' in.txt > out.txt"
DAEMONS = "trap '' TERM; setsid sleep 500 & (sleep 500 &); touch started; sleep 500"
PRIOR, NOISE = ib.Gaussian([0.0, 0.0], 1.0), ib.GaussianNoise([1.0, 2.0], std=1.0)


def script(folder, body=DOUBLE):
    """Write a template whose program adds a line to `calls`, and then does this."""
    (folder / "template").mkdir(exist_ok=True)
    (program := folder / "template" / "flow").write_text(f"#!/bin/sh\necho >> '{folder}/calls'\n{body}\n")
    program.chmod(0o755)


def model_in(folder, /, command="flow", **options):
    files = {
        "write": "in.txt",
        "output": "out.txt",
        "template": folder / "template",
        "folder": folder / "runs",
    }
    return ib.ExternalModel(command, **files | {"timeout": 100} | options)


def calls(folder):
    return len((folder / "calls").read_text())


def at_rows(model, rows):
    forward = ib.Posterior(PRIOR, model, NOISE).forward
    return predictions(forward, Block(PRIOR.space, np.array(rows, dtype=float).T))


def test_every_kind_of_failure_is_counted_with_its_log(tmp_path):
    faults = {
        "exit 3": "exited with code 3",
        "kill -SEGV $$": "signal 11",
        "exit 0": "did not write out.txt",
        "echo 1 > out.txt": "has 1 numbers, and not 2",
        "echo 1 2 3 > out.txt": "has 3 numbers",
        ": > out.txt": "has 0 numbers",
        "echo '1 ******' > out.txt": "line 1 of out.txt has '******'",
        "printf '1.5E+03\\n2.5E+0' > out.txt": "out.txt seems to be cut off",
        "echo 1 1e999 > out.txt": "not finite",
        "echo 1 2 > out.txt; exit 1": "exited with code 1",
    }
    cases = "".join(f"{10 + i}.0) echo trouble {i} >&2; {fault};;\n" for i, fault in enumerate(faults))
    script(tmp_path, f"case $(head -1 in.txt) in\n{cases}*) {DOUBLE};; esac")
    (tmp_path / "template" / "out.txt").write_text("7 7\n")  # from an earlier run by hand
    rows = [[10 + i, 0] for i in range(len(faults))] + [[0.1, 3]]
    model = model_in(tmp_path, workers=4)
    found = at_rows(model, rows)
    assert_array_equal(found.values[:, -1], [0.2, 6])
    for index, cause in enumerate(faults.values()):
        assert cause in found.failures[index]
        assert found.failures[index].endswith(f"trouble {index}")
    logs = list((model.folder / "failed").glob("*/log.txt"))
    assert model.failures == len(logs) == len(faults)
    assert all((log.parent / "files" / "in.txt").exists() for log in logs)
    assert not list((model.folder / "working").iterdir())


def test_a_short_output_at_the_median_is_a_failure_too(tmp_path):
    script(tmp_path, f"{DOUBLE}; if [ $(head -1 in.txt) = 0.0 ]; then echo 0 > out.txt; fi")
    model = model_in(tmp_path)
    assert ib.Posterior(PRIOR, model, NOISE).forward.size == 2
    assert (model.failures, calls(tmp_path)) == (1, 3)


def test_failing_everywhere_shows_the_log_and_is_not_remembered(tmp_path):
    script(tmp_path, f"test -e '{tmp_path}/licence' || {{ echo no licence; exit 1; }}; {DOUBLE}")
    model = model_in(tmp_path, workers=8)
    with pytest.raises(ib.SolveError, match=r"(?s)all 7 points.*code 1.*log.txt.*no licence"):
        ib.Posterior(PRIOR, model, NOISE)
    (tmp_path / "licence").touch()
    assert at_rows(model, [[0, 0]]).solved.all()


def test_hanging_everywhere_costs_three_time_outs(tmp_path):
    script(tmp_path, "sleep 500")
    with pytest.raises(ib.SolveError, match=r"at all 2 points.*time-out"):
        ib.Posterior(PRIOR, model_in(tmp_path, timeout=0.05), NOISE)


@pytest.mark.parametrize("targets", ["$$", "$PPID; sleep 500"])
def test_a_run_that_a_scheduler_stops_is_no_failure(tmp_path, targets):
    script(tmp_path, f"if mkdir '{tmp_path}/once'; then kill -TERM {targets}; fi; {DOUBLE}")
    assert (model := model_in(tmp_path))(1.0) == 2
    assert (model.failures, calls(tmp_path)) == (0, 2)


def test_a_restart_repeats_neither_a_finished_run_nor_a_crash(tmp_path):
    script(tmp_path, f"grep -q 5.0 in.txt && exit 1; {DOUBLE}")
    rows = [[1, 2], [1, 2], [3, 4], [5, 5]]
    first = at_rows(model_in(tmp_path, workers=4, size=2), rows)
    assert calls(tmp_path) == 4  # with the median
    second = at_rows(model := model_in(tmp_path, size=2), rows)
    assert (calls(tmp_path), model.reused, model.failures) == (4, 5, 1)
    assert_array_equal(second.values, first.values)
    shutil.rmtree(model.folder / "failed")
    at_rows(model, rows)
    assert calls(tmp_path) == 5


def test_no_change_gives_an_old_answer(tmp_path):
    def answer(m=1.0, factor=1, **options):
        def write(m, folder):
            (folder / "in.txt").write_text(f"{float(factor * m)!r}\n")

        command = ["sh", outer, options.pop("word", 0)]
        return model_in(tmp_path, command, write=write, depends=tmp_path / "lib", **options)(m).tolist()

    (tmp_path / "template" / "data").mkdir(parents=True)
    (tmp_path / "lib").mkdir()
    (inner := tmp_path / "template" / "data" / "a").write_text("2\n")
    (library := tmp_path / "lib" / "b").write_text("3\n")
    (outer := tmp_path / "outer").write_text(
        f"(cat in.txt data/a '{library}'; echo $1 ${{LEVEL-0}} 4) > out.txt"
    )
    assert answer() == [1, 2, 3, 0, 0, 4]
    assert answer(np.nextafter(1, 2))[0] > 1
    assert answer(factor=5, word=0)[0] == 5
    assert answer(word=6)[3] == 6
    assert answer(env={"LEVEL": 7})[4] == 7
    assert answer(read=lambda path: read_numbers(path)[:2]) == [1, 2]
    for path, old, new, place in [(inner, "2", "8", 1), (library, "3", "9", 2), (outer, " 4)", " 5)", 5)]:
        times = path.stat()
        path.write_text(path.read_text().replace(old, new))
        os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
        assert answer()[place] == int(new.strip(" )"))


def test_a_new_build_behind_a_launcher_gives_new_runs(tmp_path):
    options = {"template": None, "env": {"PATH": f"{tmp_path}/template:{os.defpath}"}}
    for build in (1, 2):
        script(tmp_path, f"printf {build} > out.txt")
        assert model_in(tmp_path, ["nice", "-n", 1, "flow"], **options)(0.0) == build


def test_a_program_is_found_as_users_name_it(tmp_path, monkeypatch):
    (home := tmp_path / "my models").mkdir()
    script(home)
    monkeypatch.chdir(home / "template")
    monkeypatch.setenv("HOME", str(home))
    for command in (Path("flow"), "./flow", "~/template/flow", str(home / "template" / "flow")):
        assert model_in(home, command, template=None)(1.0) == 2
    with pytest.raises(ib.InputError, match=r"write './flow'"):
        model_in(home, template=None)
    Path("flow").chmod(0o644)
    with pytest.raises(ib.InputError, match="not executable"):
        model_in(home, str(home / "template" / "flow"), template=None)


@pytest.mark.parametrize(("start", "hint"), [("", "needs a first line"), ("#!/bin/sh\r\n", "on Windows")])
def test_the_log_says_why_a_script_cannot_start(tmp_path, start, hint):
    script(tmp_path)
    (tmp_path / "template" / "flow").write_text(start + DOUBLE)
    with pytest.raises(ib.SolveError, match=hint):
        model_in(tmp_path)(1.0)


def test_the_variable_pwd_names_the_folder_of_the_run(tmp_path):
    command = ["awk", 'BEGIN { getline m < (ENVIRON["PWD"] "/in.txt"); print m + 0 }']
    assert model_in(tmp_path, command, template=None, stdout="out.txt")(3.0) == 3


def test_a_damaged_run_is_made_again_and_a_wrong_reader_loses_none(tmp_path):
    script(tmp_path)
    assert model_in(tmp_path)(1.125) == 2.25
    next((tmp_path / "runs").glob("finished/*/output/out.txt")).write_text("2.2")
    assert model_in(tmp_path)(1.125) == 2.25
    with pytest.raises(ib.SolveError, match="KeyError: 'head'"):
        model_in(tmp_path, read=lambda path: {}["head"])(1.125)
    before = calls(tmp_path)
    assert model_in(tmp_path)(1.125) == 2.25
    assert calls(tmp_path) == before


def test_arguments_pass_through_no_shell(tmp_path):
    script(tmp_path, 'printf "%s\\n" "$@"; cat >&2')
    words = ["a b", "$(touch made); *", "> made", "'", ""]
    model = model_in(
        tmp_path,
        ["./flow", *words],
        stdin="in.txt",
        stdout="out.txt",
        read=lambda p: [p.read_text().split("\n")[:-1] == words and 1.0],
    )
    assert model(0.5) == 1
    assert not list(tmp_path.rglob("made"))
    assert next(model.folder.glob("finished/*/log.txt")).read_text() == "0.5\n"


def test_a_template_may_be_read_only_and_hold_links_and_the_runs(tmp_path):
    script(tmp_path, "cat in.txt > sub/out.txt; echo 9 > link; ln -s link other")
    template = tmp_path / "template"
    (template / "sub").mkdir()
    (template / "in.txt").touch(0o444)
    (tmp_path / "shared").write_text("1")
    (template / "link").symlink_to(tmp_path / "shared")
    model = model_in(tmp_path, output=["sub/out.txt", "other"], folder=template / "runs")
    assert model({"a": 2.0, "b": [3.0]}).tolist() == model({"a": 2.0, "b": [3.0]}).tolist() == [2, 3, 9]
    assert (calls(tmp_path), (tmp_path / "shared").read_text()) == (1, "1")


def test_a_time_out_ends_all_descendants_and_a_longer_one_is_tried(tmp_path):
    script(
        tmp_path,
        f"if grep -q 5.0 in.txt && [ ! -e '{tmp_path}/well' ]; then {DAEMONS}; fi; sleep 500 & {DOUBLE}",
    )
    ib.Posterior(PRIOR, model_in(tmp_path, size=2), NOISE)
    assert "time-out of 0.5 s" in at_rows(model_in(tmp_path, timeout=0.5, size=2), [[5, 5]]).failures[0]
    assert not working_in(tmp_path)
    (tmp_path / "well").touch()
    assert not at_rows(model_in(tmp_path, timeout=0.5, size=2), [[5, 5]]).solved.any()
    assert at_rows(model_in(tmp_path, size=2), [[5, 5]]).solved.all()


@pytest.mark.thorough
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_process_outlives_the_library(tmp_path, number):
    script(tmp_path, f"if ! grep -qx 0.0 in.txt; then {DAEMONS}; fi; {DOUBLE}")
    program = f"""
import signal, infdim_bayes as ib
from infdim_bayes.core.models.batches import predictions
signal.signal(signal.SIGINT, signal.default_int_handler)
model = ib.ExternalModel("flow", write="in.txt", output="out.txt", timeout=None, workers=3, size=1,
                         template={str(tmp_path / "template")!r}, folder={str(tmp_path / "runs")!r})
prior = ib.Gaussian(0.0, 1.0)
predictions(model.bind(prior), prior.fluctuations(ib.extend.Key(0), range(20)))
"""
    with subprocess.Popen([sys.executable, "-c", program], start_new_session=True) as job:
        try:
            wait_until(lambda: len(list(tmp_path.glob("runs/working/*/files/started"))) == 3)
            assert len(working_in(tmp_path)) >= 12
        finally:
            os.killpg(job.pid, number)
    wait_until(lambda: not working_in(tmp_path), 20)
    assert calls(tmp_path) == 4
    assert not list(tmp_path.glob("runs/failed/*"))


@pytest.mark.split
@pytest.mark.parametrize("is_grouped", [False, True])
def test_ranks_make_each_run_once_and_hide_their_launcher(comm, folder, is_grouped):
    leaks = "env | grep -E '^(PMI|HYDRA)' && exit 1; ls -l /proc/$$/fd | grep -E 'socket|lock' && exit 1"
    on_root(comm, lambda: script(folder, f"{leaks}; head -1 in.txt | grep -q '^2' && exit 1; {DOUBLE}"))
    space = fem.functionspace(
        mesh.create_unit_interval(ib.groups(comm.size, comm) if is_grouped else comm, 3), ("P", 1)
    )
    prior = ib.EllipticPrior(space, gamma=1, delta=1)
    model = model_in(folder, workers=2, size=4)
    forward = ib.Posterior(prior, model, ib.GaussianNoise(np.ones(4), std=1)).forward
    x = space.tabulate_dof_coordinates()[: prior.space.local_size, :1]
    found = predictions(forward, Block(prior.space, x + np.array([1, 2, 3])))
    assert_array_equal(found.solved, [True, False, True])
    assert_allclose(found.values[:, 2], 2 * np.linspace(3, 4, 4))
    assert calls(folder) == 4


@pytest.mark.thorough
def test_a_simulator_may_use_mpi_itself(comm, folder):
    code = "from mpi4py.MPI import COMM_WORLD as world; world.rank or print(world.size)"
    for launcher, size in [([], 1), (["mpirun", "-n", 2], 2)]:
        options = {"template": None, "stdout": "out.txt", "comm": comm}
        assert model_in(folder, [*launcher, sys.executable, "-c", code], **options)(0.0)[0] == size


@pytest.mark.thorough
def test_laplace_with_a_program_is_exact_and_can_be_loaded(comm, folder):
    on_root(comm, lambda: script(folder))
    posterior = ib.Posterior(PRIOR, model_in(folder, workers=4, comm=comm), NOISE)
    ib.save(folder / "result", ib.laplace(posterior))
    result = ib.load(folder / "result", ib.Posterior(PRIOR, model_in(folder, comm=comm), NOISE))
    assert_allclose(result.mean, [0.4, 0.8], atol=1e-6)
    assert_allclose(result.variance(), 0.2, rtol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"command": "flow --fast"}, "No shell is used"),
        ({"command": []}, "command must be"),
        ({"command": "notes"}, "not executable"),
        ({"output": "../out.txt"}, "within the run's folder"),
        ({"output": "/out.txt"}, "within the run's folder"),
        ({"output": "in.txt"}, "both input and output"),
        ({"template": "nowhere"}, "path that exists"),
        ({"timeout": 0}, "timeout"),
        ({"workers": 0}, "workers"),
        ({"read": "out.txt"}, "read must be a function"),
    ],
)
def test_bad_arguments(tmp_path, options, message):
    script(tmp_path)
    (tmp_path / "template" / "notes").touch()
    with pytest.raises(ib.InputError, match=message):
        model_in(tmp_path, **options)


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False)))
def test_numbers_are_read_as_they_were_written(tmp_path_factory, numbers):
    write_numbers(np.array(numbers), path := tmp_path_factory.getbasetemp() / "numbers.txt")
    assert read_numbers(path).tolist() == numbers


def test_numbers_as_programs_print_them(tmp_path):
    (path := tmp_path / "out").write_bytes(b"\xef\xbb\xbf# h\xf6he\r\n 1.5D+02, -.5;3.\t0.25-100,\r\n\r\n")
    assert read_numbers(path).tolist() == [150, -0.5, 3, 0.25e-100]
    path.write_text("-.1250E+01-.2500-100 12.500-100.250\n 2*0.5, 1.-2.")
    assert read_numbers(path).tolist() == [-1.25, -0.25e-100, 12.5, -100.25, 0.5, 0.5, 1, -2]
    for text in (
        "1,5\n2,5",
        "1.0,,2.0",
        "12-345",
        "2021-03-01",
        "0*1.0",
        "head\n1.0",
        "1.0e",
        "1_000",
        "1.#INF",
        "1.234,5;2,5",
    ):
        path.write_text(text)
        with pytest.raises(ValueError, match="line 1 of out"):
            read_numbers(path)
