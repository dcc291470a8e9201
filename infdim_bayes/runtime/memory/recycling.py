"""Keeping freed memory for the next block of vectors.

The GNU C library gives a large array's pages back to the system as soon as it is freed. A loop over blocks then has
the system find and clear them again for every intermediate result, which can take a third of its time.
"""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

MIN_BYTES = 2**22
"""Smaller blocks are recycled anyway."""

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
"""These are `mallopt`'s names for the free memory that the heap may keep, and for the largest array in it."""
_RECYCLING = {_MMAP_THRESHOLD: 2**29, _TRIM_THRESHOLD: 2**31 - 1}
_USUAL = {_MMAP_THRESHOLD: 2**25, _TRIM_THRESHOLD: 2**26}
"""The C library comes to these values by itself, once arrays of that size have been freed."""

_is_recycling = ContextVar("is_recycling", default=False)


@contextmanager
def recycling_memory(nbytes: float) -> Iterator[None]:
    """Let a loop whose blocks have this size reuse their memory. What is free at its end goes back to the system."""
    if nbytes < MIN_BYTES or _is_recycling.get() or platform.libc_ver()[0] != "glibc":
        yield
        return
    library = ctypes.CDLL(None)
    try:
        _is_recycling.set(True)
        for setting in _RECYCLING.items():
            library.mallopt(*setting)
        yield
    finally:
        _is_recycling.set(False)
        for setting in _USUAL.items():
            library.mallopt(*setting)
        library.malloc_trim(0)
