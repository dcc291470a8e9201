"""Running programs from a test, with a time-out that ends all their ranks."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def run(*command, timeout=200, cwd=ROOT, env=None, check=True):
    """The finished process, with its `stdout` and `stderr`."""
    environment = os.environ | {"MPIR_CVAR_CH4_PROGRESS_THROTTLE": "1", "PYTEST_ADDOPTS": ""} | (env or {})
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL}
    words = list(map(str, command))
    with subprocess.Popen(
        words, cwd=cwd, env=environment, text=True, start_new_session=True, **pipes
    ) as process:
        try:
            out, err = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGTERM)
            out, err = process.communicate()
            raise AssertionError(
                f"{words} did not end in {timeout} s\n{out[-3000:]}\n{err[-3000:]}"
            ) from None
    assert not (check and process.returncode), f"{words} failed\n{out[-3000:]}\n{err[-6000:]}"
    return subprocess.CompletedProcess(words, process.returncode, out, err)


def python(*arguments, ranks=1, **options):
    return run(*(["mpirun", "-n", ranks] if ranks > 1 else []), sys.executable, *arguments, **options)


def patched(statements, script, *arguments, **options):
    """Run a script after some statements, which may replace names of `ib`."""
    program = (
        f"import runpy, infdim_bayes as ib\n{statements}\nrunpy.run_path({script!r}, run_name='__main__')"
    )
    return python("-c", program, *arguments, **options)


def code(markdown):
    """Return the Python blocks of a page as one program, in which `transport` makes few draws and no search."""
    program = "\n".join(re.findall(r"^```python\n(.*?)^```", markdown, re.DOTALL | re.MULTILINE))
    return re.sub(
        r"transport\(([\w.]+)(, \d+)?, seed=0(, searches=0)?", r"transport(\1, 8, seed=0, searches=0", program
    )


def summary(folder):
    """Return the numbers that a program saved in this folder."""
    return json.loads((folder / "summary.json").read_text())
