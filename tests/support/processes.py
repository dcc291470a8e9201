"""Finding the processes that a test's simulators have left, by the folder in which they work."""

import time
from contextlib import suppress
from pathlib import Path


def working_in(folder):
    """Return the numbers of the living processes whose current folder is within this one."""
    found = []
    for link in Path("/proc").glob("[0-9]*/cwd"):
        with suppress(OSError):
            if link.readlink().is_relative_to(folder.resolve()):
                found.append(int(link.parent.name))
    return found


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
