"""The small process that runs a simulator once, files the run, and leaves nothing of it running.

It is started as a script, in a session of its own, with the run's folder as its argument. Its standard input is a pipe
from the library. That pipe ends when the library gives up the run or dies, even by SIGKILL. The library is not
imported here, because that would take seconds and start MPI.
"""

import ctypes
import errno
import json
import os
import select
import signal
import sys
import time

GRACE = 1.0
"""The seconds between SIGTERM and SIGKILL, in which a launcher such as srun can end its processes on other hosts."""
SET_PARENT_DEATH_SIGNAL, SET_CHILD_SUBREAPER = 1, 36  # the options of Linux's prctl
ENDINGS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
HINTS: dict[int | None, str] = {
    errno.ENOEXEC: "A script needs a first line such as #!/bin/sh, and a binary must be built for this system",
    errno.ENOENT: "If it is there, its interpreter is missing, or its first line ends as on Windows (use dos2unix)",
}


def _set_option(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def _start(job: dict) -> int:
    """Start the program as the leader of a process group, and return its number."""
    if pid := os.fork():
        return pid
    try:
        os.setpgid(0, 0)
        _set_option(SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # which Python ignores
            signal.signal(number, signal.SIG_DFL)
        os.chdir("files")
        os.environ["PWD"] = (
            os.getcwd()
        )  # or a program that trusts it would read the files beside the user's script
        os.dup2(os.open(job["stdin"] or os.devnull, os.O_RDONLY), 0)
        if job["stdout"]:
            os.dup2(os.open(job["stdout"], os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666), 1)
        os.execv(job["program"], job["command"])
    except OSError as error:
        hint = HINTS.get(error.errno, "") if error.filename in (None, job["program"]) else ""
        print(f"{job['program']} could not be started: {error}. {hint}", file=sys.stderr, flush=True)
    finally:
        os._exit(127)


class _Run:
    """A started program. Its `code` is None while it runs, and minus the signal's number if one ended it."""

    def __init__(self, job: dict) -> None:
        self._signals, sender = os.pipe()
        os.set_blocking(sender, False)
        signal.set_wakeup_fd(sender, warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, *ENDINGS):
            signal.signal(number, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        _set_option(SET_CHILD_SUBREAPER, 1)  # so that even a daemon stays a descendant
        self.code: int | None = None
        self._parent, self._pid = os.getppid(), _start(job)

    def _reap(self) -> bool:
        """Collect the children that have ended, and return whether any are left."""
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self._pid:
                    self.code = os.waitstatus_to_exitcode(ended[1])
        except ChildProcessError:
            return False
        return True

    def wait(self, timeout: float) -> bool:
        """Wait until the program ends or the time is out. False means that the run was given up before."""
        deadline = time.monotonic() + timeout
        while self.code is None and (left := deadline - time.monotonic()) > 0:
            ready = select.select([0, self._signals], [], [], min(left, 1.0))[0]
            received = os.read(self._signals, 512) if self._signals in ready else b""
            self._reap()
            # A fork of the library's process may hold the pipe open, so the parent is watched too.
            if 0 in ready or set(received) & set(ENDINGS) or os.getppid() != self._parent:
                return self.code == 0
        return True

    def end(self) -> None:
        """End the program and all its descendants."""
        self._send(signal.SIGTERM)
        deadline = time.monotonic() + GRACE
        while self._reap():
            time.sleep(0.01)
            if time.monotonic() > deadline:
                self._send(signal.SIGKILL)
        self._send(
            signal.SIGKILL
        )  # for the group's orphans, where the system does not hand them to this process

    def _send(self, number: int) -> None:
        for target in [-self._pid, *(_children() if self._reap() else [])]:
            try:  # noqa: SIM105, to save importing contextlib
                os.kill(target, number)
            except OSError:
                pass


def _children() -> list[int]:
    found = []
    for name in filter(str.isdigit, os.listdir("/proc") if sys.platform == "linux" else []):
        try:
            with open(f"/proc/{name}/stat", "rb") as stream:
                if int(stream.read().rpartition(b")")[2].split()[1]) == os.getpid():
                    found.append(int(name))
        except (OSError, IndexError):
            continue
    return found


def _flush(path: str) -> None:
    handle = os.open(path, os.O_RDONLY)
    os.fsync(handle)
    os.close(handle)


def _collect(names: list[str]) -> list[int]:
    """Move the output files to the folder `output`, put them on the disk, and return their sizes."""
    for name in names:
        source, target = f"files/{name}", f"output/{name}"
        os.makedirs(os.path.dirname(target), exist_ok=True)
        if os.path.islink(source):
            import shutil

            shutil.copyfile(source, target)
        else:
            os.rename(source, target)
        _flush(target)
    return [os.path.getsize(f"output/{name}") for name in names]


def main(place: str, lock: int) -> None:
    """Run the job in this folder, and rename the folder to where the job says that its outcome belongs.

    Args:
        lock: A descriptor by which others see that the run is under way.
    """
    os.set_inheritable(lock, False)
    os.chdir(place)
    with open("job.json") as stream:
        job = json.load(stream)
    run = _Run(job)
    is_wanted, code = run.wait(job["timeout"] or float("inf")), run.code
    run.end()
    if not is_wanted:
        import shutil

        shutil.rmtree(place, ignore_errors=True)
        return
    missing = [name for name in job["output"] if not os.path.isfile(f"files/{name}")]
    is_finished = code == 0 and not missing
    sizes = _collect(job["output"]) if is_finished else None
    with open("status.json", "w") as stream:
        json.dump({"code": code, "timeout": job["timeout"], "missing": missing, "sizes": sizes}, stream)
    _flush("status.json")
    os.rename(place, job["finished" if is_finished else "failed"])


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
