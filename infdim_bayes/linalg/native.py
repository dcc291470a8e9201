"""Kernels in C. They are compiled at their first use, as forms are, with the same compiler and cache."""

import ctypes
import hashlib
import importlib.util
import os
import re
import sysconfig
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import cffi
import numpy as np

from ..locks import locked

_C_TYPES = {np.dtype(float): "double[]"} | {
    np.dtype(name): f"{name}_t[]" for name in ("int32", "int64", "uint64")
}


class Library:
    """The functions that a C file declares between its two `interface` comments. They take NumPy arrays."""

    def __init__(self, source: Path) -> None:
        text = source.read_text()
        digest = hashlib.sha256((text + cffi.__version__).encode()).hexdigest()[:16]
        name = f"infdim_bayes_{source.stem}_{digest}"
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fenics"
        path = folder / (name + sysconfig.get_config_var("EXT_SUFFIX"))
        if not path.exists():
            folder.mkdir(parents=True, exist_ok=True)
            with locked(folder):
                if not path.exists():
                    _compile(name, text, path)
        spec: Any = importlib.util.spec_from_file_location(name, path)
        module = importlib.util.module_from_spec(spec)
        self.ffi, self._functions = module.ffi, module.lib

    def pointer(self, value: Any) -> Any:
        if not isinstance(value, np.ndarray):
            return self.ffi.NULL if value is None else value
        flat = value if value.flags.c_contiguous else value.T
        return self.ffi.from_buffer(_C_TYPES[value.dtype], flat)

    def __call__(self, function: str, *arguments: Any) -> Any:
        return getattr(self._functions, function)(*map(self.pointer, arguments))

    def address(self, capsule: Any) -> Any:
        """The function in a capsule of Cython's, such as one of SciPy's BLAS."""
        name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
        content = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        return self.ffi.cast(
            "void *", content(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name(capsule))
        )


def _compile(name: str, text: str, path: Path) -> None:
    """The result appears whole or not at all."""
    builder = cffi.FFI()
    builder.cdef(re.split(r"/\* (?:end of )?interface \*/", text)[1])
    builder.set_source(name, text, extra_compile_args=["-O3", "-g0", "-fno-strict-aliasing"])
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        Path(builder.compile(scratch)).replace(path)


library = cache(Library)
