"""The MATLAB files of the Kuopio Tomography Challenge 2023 (Räsänen and others, doi:10.3934/ammc.2024009)."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.io
import scipy.sparse
from mpi4py import MPI

from infdim_bayes.errors import InputError
from infdim_bayes.extend import Array
from infdim_bayes.fem.domain import Domain
from infdim_bayes.io.files import FilePath, parsing, reading
from infdim_bayes.io.meshes.to_dolfinx import MeshArrays
from infdim_bayes.physics.impedance.model import IMBALANCE
from infdim_bayes.physics.impedance.tank import tank_arrays, tank_from_root
from infdim_bayes.runtime.checks import finite_array, real_array

MAX_BYTES = 2**26
"""The limit for a file, and for each array in it once that is unpacked."""


class ElectrodeData(NamedTuple):
    """The measurements of a tank.

    Attributes:
        currents: The current into each electrode (rows), for each injection (columns).
        patterns: The factor on each electrode's potential (rows), for each reading of an injection (columns).
        voltages: An array of the shape (injections, patterns), with NaN where nothing was measured.
    """

    currents: Array
    patterns: Array
    voltages: Array


def read_ktc(path: FilePath, *, reference: bool = False) -> ElectrodeData:
    """Read measurements of KTC2023: of a target, or the reference of water alone. It does not communicate.

    Args:
        path: A MATLAB file of up to 64 MiB, with `Inj`, `Mpat` and `Uel`; or with `Injref`, `Mpat` and `Uelref`.
            The voltages are a list, injection by injection, or a table. NaN marks what was not measured. An injection
            or a pattern with NaN is left out too, unless that is on electrodes which are NaN throughout and which it
            does not need for a sum of zero.
        reference: Whether a file that has both sets gives the second.

    Returns:
        The currents and the voltages, in the file's units.

    Raises:
        InputError: If the file is damaged, lacks one of these, or their sizes do not fit.
    """
    with _opened(path) as file:
        suffixes = ("ref", "") if reference or "Uel" not in file.sizes else ("", "ref")
        inj, uel = (
            next((each + end for end in suffixes if each + end in file.sizes), each)
            for each in ("Inj", "Uel")
        )
        names = inj, "Mpat", uel
        given = file.load(*names)
        currents, patterns, voltages = (real_array(name, given[name]) for name in names)
        if currents.ndim != 2 or patterns.ndim != 2 or len(currents) != len(patterns):
            raise InputError(
                f"{names[0]} and Mpat must each have a row for each electrode, but have the shapes "
                f"{currents.shape} and {patterns.shape}"
            )
        shape = currents.shape[1], patterns.shape[1]
        if voltages.shape == shape[::-1]:  # as MATLAB's reshape makes it of the list
            voltages = voltages.T
        if voltages.shape != shape and voltages.squeeze().shape != (shape[0] * shape[1],):
            raise InputError(
                f"{names[2]} has the shape {voltages.shape}, but {shape[0]} injections of {shape[1]} readings make "
                f"{shape[0] * shape[1]} numbers. Keep a NaN for each that was not measured"
            )
        voltages = voltages.reshape(shape)
        voltages[_clear_unknown(currents)] = voltages[:, _clear_unknown(patterns)] = np.nan
        if np.isinf(voltages).any():
            raise InputError(f"{uel} has an infinite voltage")
        if np.isnan(voltages).all():
            raise InputError(f"there is no voltage for which {inj}, Mpat and {uel} are all numbers")
        return ElectrodeData(finite_array(inj, currents), finite_array("Mpat", patterns), voltages)


def _clear_unknown(columns: Array) -> np.ndarray:
    """Put zeros for NaN, and in the whole of each column that it leaves unknown. Return which those are."""
    is_missing = np.isnan(columns)
    columns[is_missing] = 0.0
    is_whole = np.abs(columns.sum(axis=0)) < IMBALANCE * np.abs(columns).max(axis=0, initial=0)
    is_unknown = is_missing[~is_missing.all(axis=1)].any(axis=0) | (is_missing.any(axis=0) & ~is_whole)
    columns[:, is_unknown] = 0.0
    return is_unknown


def read_ktc_mesh(path: FilePath, comm: MPI.Comm = MPI.COMM_WORLD) -> Domain:
    """Read a mesh of KTC2023's tank. Every rank of `comm` must call this.

    Args:
        path: A MATLAB file of up to 64 MiB, with the nodes `g`, the triangles `H`, and each electrode's edges in
            `elfaces`. The nodes are counted from 0 or from 1.
        comm: The ranks over which the mesh is distributed.

    Returns:
        The mesh, with a group of facets for each electrode, from the tag 1 on.

    Raises:
        InputError: On every rank, if the file is damaged or has no such mesh.
    """

    def read() -> MeshArrays:
        with _opened(path) as file:
            given = file.load("g", "H", "elfaces")
            points, triangles = finite_array("g", given["g"]), _nodes("H", given["H"], 3)
            if points.shape[1:] != (2,):
                raise InputError(f"g must have two coordinates in each row, but has the shape {points.shape}")
            faces = given["elfaces"].ravel() if given["elfaces"].dtype == object else given["elfaces"]
            electrodes = [_nodes("each of elfaces", each, 2) for each in faces]
            if not electrodes:
                raise InputError("elfaces has no electrode")
            first = int(triangles.max() == len(points) and triangles.min() > 0)
            return tank_arrays(points, triangles - first, [each - first for each in electrodes])

    return tank_from_root(comm, read)


def _nodes(name: str, values: Any, width: int) -> np.ndarray:
    """Return a table of the numbers of nodes, which MATLAB may have kept as floats."""
    table = finite_array(name, values)
    if table.shape[1:] != (width,) or not len(table) or (table % 1).any() or np.abs(table).max() > 2**31:
        raise InputError(f"{name} must have the numbers of {width} nodes in each row")
    return table.astype(np.int64)


class _MatFile:
    """A MATLAB file, with the number of entries of each of its variables in `sizes`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with parsing("a MATLAB file"), path.open("rb") as stream:
            if scipy.io.matlab.matfile_version(stream)[0] == 2:
                raise InputError("MATLAB's format 7.3 is not read; save the file with -v7")
            self.sizes = {name: np.prod(shape, dtype=float) for name, shape, _ in scipy.io.whosmat(stream)}

    def load(self, *names: str) -> dict[str, Any]:
        """Return these variables, as dense arrays."""
        if missing := [name for name in names if name not in self.sizes]:
            raise InputError(
                f"it lacks {', '.join(missing)}, and has {', '.join(list(self.sizes)[:12]) or 'no variable'}; "
                "is it the right file, and whole?"
            )
        if large := [name for name in names if 8 * self.sizes[name] > MAX_BYTES]:
            raise InputError(f"{large[0]} is too large: over the limit of {MAX_BYTES >> 20} MiB")
        with parsing("a MATLAB file"), self._path.open("rb") as stream:
            found = scipy.io.loadmat(stream, variable_names=names, spmatrix=False)
            return {
                key: found[key].toarray() if scipy.sparse.issparse(found[key]) else found[key]
                for key in names
            }


@contextmanager
def _opened(path: FilePath) -> Iterator[_MatFile]:
    with reading(path, MAX_BYTES) as file:
        yield _MatFile(file)
