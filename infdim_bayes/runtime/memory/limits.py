"""The memory that a job's ranks may take."""

import os
from contextlib import suppress
from pathlib import Path

from mpi4py import MPI


def memory_of(comm: MPI.Comm) -> float:
    """Return the bytes that these ranks may take, if each of their machines is like the least. Collective."""
    machines = len(set(comm.allgather(MPI.Get_processor_name())))
    return machines * comm.allreduce(_memory_here(), MPI.MIN)


def _memory_here() -> float:
    """Return this machine's memory, or the limit of a batch system or a container, which Linux's cgroups state."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controller, group = line.split(":", 2)
            name = "memory.limit_in_bytes" if controller else "memory.max"
            for folder in (Path(group), *Path(group).parents):
                with suppress(OSError, ValueError):  # no such controller, or no limit
                    limits.append(int(Path(f"/sys/fs/cgroup/{controller}{folder}", name).read_text()))
    return min(limits)
