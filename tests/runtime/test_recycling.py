"""The reuse of freed memory."""

import os
import platform
import resource
from pathlib import Path

import numpy as np
import pytest

from infdim_bayes.runtime.memory.recycling import recycling_memory

BYTES = 2**26


def resident():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def page_faults():
    np.ones(BYTES // 8)
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    for _ in range(4):
        np.ones(BYTES // 8)
    return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before


@pytest.mark.skipif(platform.libc_ver() < ("glibc", "2.35"), reason="older C libraries refuse the setting")
def test_a_loop_takes_no_new_pages_and_gives_its_own_back():
    with recycling_memory(BYTES):
        with recycling_memory(BYTES):
            pass
        assert page_faults() < 16
        held = resident()
    assert resident() < held - BYTES / 2
