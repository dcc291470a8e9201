"""The folder in which runs are made and kept.

    working/        runs under way, and a lock for each
    finished/KEY/   output/, log.txt, job.json and status.json
    failed/KEY/     the same, and files/, which is the folder as the program left it

A run is filed by one rename, so it is there whole or not at all.
"""

import fcntl
import json
import os
import shutil
import signal
import subprocess
import sys
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from infdim_bayes.errors import InputError
from infdim_bayes.runtime.files import is_abandoned, owned

SUPERVISOR = Path(__file__).with_name("supervisor.py")
OUTAGE = 5
"""So many failures with no success after them are put down to the machine, such as to a full disk or a lost licence.
By judgement: with one run in ten crashing, that is wrong once in 100,000 restarts, and then costs five runs."""
STOPS = (-signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP)
"""A program that ended so was asked to stop, as by a scheduler, which says nothing about its input."""
LOG_LINES, LOG_BYTES = 12, 2000


class Lifeline:
    """A pipe on which supervisors wait. When it is cut, or this process dies, they end their programs."""

    def __init__(self) -> None:
        self.end, self._held = os.pipe()
        self.is_cut = False

    def cut(self) -> None:
        if not self.is_cut:
            self.is_cut = True
            os.close(self._held)

    def require_whole(self) -> None:
        """Raise `CancelledError` if no more runs are wanted."""
        if self.is_cut:
            raise CancelledError

    def close(self) -> None:
        self.cut()
        os.close(self.end)


@dataclass(frozen=True)
class Run:
    """A run that has ended.

    Attributes:
        code: The exit code; minus the number of a signal; or None after a time-out.
        missing: The output files that it did not write.
        sizes: Those of the output files, if it ended well and wrote all.
    """

    place: Path
    code: int | None
    timeout: float | None
    missing: list[str]
    sizes: list[int] | None

    @staticmethod
    def at(place: Path, output: list[str]) -> "Run | None":
        """Return the run that is filed there, unless there is none or its files have been damaged."""
        with suppress(OSError, ValueError, TypeError):
            run = Run(place, **json.loads((place / "status.json").read_bytes()))
            if run.sizes is None or run.sizes == [
                (place / "output" / name).stat().st_size for name in output
            ]:
                return run
        return None

    @property
    def fault(self) -> str | None:
        """What went wrong before the output was read, if anything did."""
        if self.code is None:
            return f"it was stopped at the time-out of {self.timeout:g} s"
        if self.code < 0:
            return f"it was ended by signal {-self.code} ({signal.strsignal(-self.code)})"
        if self.code:
            return f"it exited with code {self.code}"
        return f"it did not write {', '.join(self.missing)}" if self.missing else None

    def would_fail_again(self, timeout: float | None) -> bool:
        """Return whether this failure is likely to be due to the input, under the present time-out."""
        has_more_time = self.code is None and (timeout is None or timeout > (self.timeout or 0))
        return not (
            has_more_time or self.code in (*STOPS, -signal.SIGKILL) or (self.place / "again").exists()
        )


def log_of(place: Path) -> str:
    """Return the words by which a message shows the end of a run's log."""
    path, text = place / "log.txt", ""
    with suppress(OSError), path.open("rb") as stream:
        stream.seek(max(path.stat().st_size - LOG_BYTES, 0))
        text = stream.read(LOG_BYTES).decode(errors="replace")
    lines = text.strip().splitlines()[-LOG_LINES:]
    return "\n    ".join([f"Its log, {path}, {'ends:' if lines else 'is empty'}", *lines])


class RunFolder:
    """The runs in one folder, which several processes may share."""

    def __init__(self, folder: Path) -> None:
        self.working, self.finished, self.failed = (
            folder / name for name in ("working", "finished", "failed")
        )
        try:
            self._make()
        except OSError as error:
            raise InputError(f"the folder for the runs, {folder}, cannot be made: {error}") from None
        for lock in self.working.glob("run-*/lock"):
            with suppress(OSError):  # A young one may not have been locked yet.
                if time.time() - lock.stat().st_mtime > 60 and is_abandoned(lock):
                    shutil.rmtree(lock.parent)

    def _make(self) -> None:
        for each in (self.working, self.finished, self.failed):
            each.mkdir(parents=True, exist_ok=True)

    def excuse_outage(self) -> None:
        """Mark the latest failures to be run `again`, if there are many or no run has succeeded."""
        if starts := _times(self.failed, "lock"):
            success = max(_times(self.finished, "status.json").values(), default=0.0)
            latest = [place for place, start in starts.items() if start > success]
            for place in latest if len(latest) >= OUTAGE or not success else []:
                with suppress(OSError):
                    (place / "again").touch()

    @contextmanager
    def workplace(self) -> Iterator[Path]:
        """Give a new folder, which is removed afterwards unless it has been filed."""
        self._make()  # the user may have deleted old runs
        (place := self.working / f"run-{uuid.uuid4().hex[:16]}").mkdir()
        try:
            with owned(place / "lock"):
                yield place
        finally:
            shutil.rmtree(place, ignore_errors=True)

    @contextmanager
    def claimed(self, key: str, lifeline: Lifeline) -> Iterator[int]:
        """Wait until no other thread or process works on this run, and give the descriptor of its lock."""
        path = self.working / f"{key}.lock"
        while True:
            lifeline.require_whole()
            with path.open("ab") as stream:
                if _holds(stream.fileno(), path):
                    try:
                        yield stream.fileno()
                    finally:
                        path.unlink(missing_ok=True)
                    return
            time.sleep(0.02)

    def find(self, key: str, output: list[str]) -> Run | None:
        """Return the run with this key, if there is one."""
        return Run.at(self.finished / key, output) or Run.at(self.failed / key, output)

    def set_aside(self, key: str) -> str:
        """Give a run a key by which no later call will find it, and return that."""
        other = f"{key}-{uuid.uuid4().hex[:8]}"
        for home in (self.finished, self.failed):
            with suppress(FileNotFoundError):
                (home / key).rename(home / other)
        return other

    def execute(
        self, key: str, place: Path, job: dict[str, Any], env: dict[str, str], lock: int, lifeline: Lifeline
    ) -> None:
        """Have a supervisor run the job in this workplace, and file it in the place of any earlier run."""
        for home in (self.finished, self.failed):
            shutil.rmtree(home / key, ignore_errors=True)
        homes = {"finished": str(self.finished / key), "failed": str(self.failed / key)}
        (place / "job.json").write_text(json.dumps(job | homes, indent=1))
        with (place / "log.txt").open("ab") as log:
            words = [sys.executable, "-I", "-S", str(SUPERVISOR), str(place), str(lock)]
            streams: dict[str, Any] = {
                "stdin": lifeline.end,
                "stdout": log,
                "stderr": log,
                "pass_fds": [lock],
            }
            subprocess.run(words, env=env, start_new_session=True, check=False, **streams)

    def file(self, key: str, place: Path, *, is_good: bool) -> Path:
        """Move a run to where the reading of its output says that it belongs. A good one keeps only that output."""
        home = (self.finished if is_good else self.failed) / key
        if place != home:
            shutil.rmtree(home, ignore_errors=True)
            with suppress(FileNotFoundError):
                place.rename(home)
        if is_good:
            shutil.rmtree(home / "files", ignore_errors=True)
        return home


def _holds(handle: int, path: Path) -> bool:
    """Try to lock an open file, and return whether that worked before its last holder removed it."""
    try:
        fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return os.path.samestat(os.fstat(handle), path.stat())
    except (BlockingIOError, FileNotFoundError):
        return False
    except OSError:  # some cluster file systems have no locks
        return True


def _times(home: Path, name: str) -> dict[Path, float]:
    """Return when a file of this name was written, for each run."""
    times = {}
    for path in home.glob(f"*/{name}"):
        with suppress(OSError):
            times[path.parent] = path.stat().st_mtime
    return times
