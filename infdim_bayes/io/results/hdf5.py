"""The HDF5 file of a result. docs/formats.md has its layout.

Rank 0 writes what all ranks hold. Each rank writes its own rows of the rest, and reads a slab of them, which the ranks
then exchange by their labels.
"""

import io
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import date, timedelta
from pathlib import Path
from typing import Any

import basix
import basix.ufl
import numpy as np
from dolfinx import fem
from mpi4py import MPI

from infdim_bayes.errors import InputError
from infdim_bayes.fem.field_space import FieldSpace
from infdim_bayes.fem.geometry.crs import restore_crs, stored_crs
from infdim_bayes.fem.geometry.interpolation import value_size
from infdim_bayes.fem.geometry.seams import is_periodic
from infdim_bayes.fem.periodic.joining import joined_mesh, vertices_of_cells
from infdim_bayes.inference.records import Record
from infdim_bayes.inference.restart.fingerprint import checksum
from infdim_bayes.inference.restart.row_files import OwnRows
from infdim_bayes.inference.stored_fields import STATISTICS
from infdim_bayes.io.meshes.read import distribute_mesh
from infdim_bayes.io.meshes.to_dolfinx import MeshArrays
from infdim_bayes.io.meshes.topology import cells_at_a_facet
from infdim_bayes.io.presentation import by_part
from infdim_bayes.io.results import datasets
from infdim_bayes.io.results.format_1 import upgrade
from infdim_bayes.linalg.blocks import Block, Space
from infdim_bayes.linalg.spaces import ArraySpace, ExtendedSpace
from infdim_bayes.runtime.collectives import collective_errors, on_root, own_share
from infdim_bayes.runtime.exchange.slabs import Slabs

FORMAT = 2
"""The format that is written. It names the result's `kind`, so that no release takes a later kind for another."""
RESULT = "result.h5"
OWNER = "infdim_bayes_result"
"""The attribute that shows a file to be a result. Its value is the format."""
ONE_AXIS = ("labels", *STATISTICS, "whitened", "gaussian_variance")
"""The vectors that are stored with one axis, and not as a table of one column."""


def to_json(value: Any) -> str:
    """Return a value as JSON, with NumPy's arrays and numbers as lists and plain numbers."""

    def plain(other: Any) -> Any:
        if isinstance(other, date | timedelta):  # such as the label of a chosen candidate
            return str(other)
        if not isinstance(other, np.ndarray | np.generic):
            raise InputError(f"numbers must hold numbers, text, lists or dicts, not a {type(other).__name__}")
        return other.tolist()

    return json.dumps(value, default=plain)


def write(path: Path, comm: MPI.Comm, record: Record, about: dict[str, Any]) -> None:
    """Write a record, with the entries of `about` as the file's attributes. Collective."""
    outlines, tables = {}, {}
    for group, about_group, vectors, own in _groups_of(record.vectors):
        outlines[group] = about_group
        space = next(iter(vectors.values())).space
        for key, rows in (own | {key: block.array for key, block in vectors.items()}).items():
            # The first ranks hold one copy of the space.
            tables[f"{group}/{key}"] = rows if comm.rank < space.comm.size else rows[:0]
    slabs = {name: Slabs(comm, len(rows)) for name, rows in tables.items()}
    sums = {
        name: comm.allreduce(datasets.checksum(rows, slabs[name].own.start)) for name, rows in tables.items()
    }

    def begin() -> dict[str, int]:
        with _new_file(path) as file:
            file.attrs[OWNER] = FORMAT
            for name, value in (about | {"numbers": record.numbers}).items():
                file.attrs[name] = np.bytes_(to_json(value))
            for name, array in record.arrays.items():
                file.create_dataset(f"arrays/{name}", data=array, fletcher32=bool(array.size and array.ndim))
            for name, value in outlines.items():
                file.create_group(name).attrs["about"] = np.bytes_(to_json(value))
            offsets = {}
            for name, rows in tables.items():
                shape = (slabs[name].total, rows.shape[1])[: 1 if name.split("/")[-1] in ONE_AXIS else 2]
                offsets[name] = datasets.reserve(file, name, shape, rows.dtype, sums[name])
        return offsets

    offsets = on_root(comm, begin)
    with collective_errors(comm):
        for name, rows in tables.items():
            if rows.size:
                if not path.exists():
                    raise InputError("not all ranks see the folder; save on a shared file system")
                datasets.write_slab(path, offsets[name], slabs[name].own.start, rows)


def _groups_of(
    vectors: dict[str, Block],
) -> Iterator[tuple[str, dict[str, Any], dict[str, Block], dict[str, np.ndarray]]]:
    """Yield the path, the outline, the vectors and the space's own tables of each part, and of its latent rows."""
    for index, (name, shown) in enumerate(by_part(vectors).items()):
        space = next(iter(shown.values())).space
        yield f"parts/{index}", {"name": name} | outline(space), shown, _tables_of(space)
        if isinstance(factor := next(iter(vectors.values())).space.factors[name], ExtendedSpace):
            latent = {key: factor.latent_blocks(block.by_factor()[name]) for key, block in vectors.items()}
            for number, (title, own) in enumerate(factor.latent.items()):
                about = {"name": title} | ({} if own == space else outline(own))
                blocks = {key: each[title] for key, each in latent.items()}
                yield f"parts/{index}/latent/{number}", about, blocks, {"labels": own.labels[:, None]}


def _tables_of(space: Space) -> dict[str, np.ndarray]:
    """Return this rank's rows of the labels of a part and, for a field, of its coordinates and mesh. Collective."""
    tables: dict[str, np.ndarray] = {"labels": space.labels[:, None]}
    if isinstance(space, FieldSpace):
        geometry, size = space.mesh.geometry, value_size(space.functions)
        nodes = geometry.index_map()
        cells = space.mesh.topology.index_map(space.mesh.topology.dim).size_local
        corners = geometry.dofmaps[0][:cells]
        tables["coordinates"] = space.owned_nodes().repeat(size, axis=0)
        tables["mesh/points"] = geometry.x[: nodes.size_local, : geometry.dim]
        tables["mesh/cells"] = nodes.local_to_global(corners.ravel()).reshape(corners.shape)
        if is_periodic(space.mesh):
            tables["mesh/vertices"] = vertices_of_cells(space.mesh)
    return tables


@contextmanager
def _new_file(path: Path) -> Iterator[Any]:
    """Give a new HDF5 file, which is closed and on the disk once the body has ended."""
    import h5py

    with _DeferredErrorFile(path, "w+") as stream:
        file = h5py.File(stream, "w", libver=("v110", "v110"))
        try:
            yield file
            file.close()
        finally:
            with suppress(OSError):  # which would hide the error that led here
                file.close()
        stream.finish()


class _DeferredErrorFile(io.FileIO):
    """A file that puts off the error of a failed write until `finish`, since HDF5 does not recover from one."""

    _failure: OSError | None = None

    def write(self, data: Any) -> int:
        rest = memoryview(data).cast("B")
        size = len(rest)
        with self._deferring():
            while len(rest) and not self._failure:
                rest = rest[super().write(rest) :]
        return size

    def truncate(self, size: int | None = None) -> int:
        with self._deferring():
            super().truncate(size)
        return size or 0

    @contextmanager
    def _deferring(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._failure = error

    def finish(self) -> None:
        if self._failure:
            raise self._failure
        os.fsync(self.fileno())


def outline(space: Any) -> dict[str, Any]:
    """Return what tells one part's space from another's, and lets it be built again. Collective."""
    if not isinstance(space, FieldSpace):
        return {"size": space.size, "shape": list(space.shape)}
    element = space.functions.ufl_element()
    return {
        "size": space.size,
        "shape": list(map(int, space.functions.value_shape)),
        "checksum": checksum(space),
        "cell": space.mesh.basix_cell().name,
        "geometry_degree": space.mesh.geometry.cmaps[0].degree,
        "degree": element.degree,
        "variant": element.basix_element.lagrange_variant.name,
        "discontinuous": bool(element.discontinuous),
    } | ({"crs": text} if (text := stored_crs(space.mesh)) else {})


def _latent_groups(part: Any) -> dict[str, tuple[dict[str, Any], Any]]:
    """Return the outline and the group of each latent piece of a part. The outline is empty if it is the part's."""
    groups = [part[f"latent/{index}"] for index in range(len(part.get("latent", ())))]
    outlines = [json.loads(group.attrs["about"]) for group in groups]
    return {about.pop("name"): (about, group) for about, group in zip(outlines, groups, strict=True)}


class Reader:
    """An open result file of any format so far. Its methods are collective.

    Attributes:
        path: The file.
        about: Its attributes, as the present format has them.
        numbers: The sections of its record.
        outlines: The `outline` of each part of the parameter, by the part's name.
        has_fields: Whether it holds a value of the parameter.
    """

    def __init__(self, path: Path, comm: MPI.Comm) -> None:
        import h5py

        self.path, self._comm = path, comm
        with self._reading():
            file = self._file = h5py.File(path, "r", locking=False)
            if OWNER not in file.attrs:
                raise InputError(f"{path} is not a result of infdim_bayes")
            if file.attrs[OWNER] not in (1, FORMAT):
                raise InputError(
                    f"{path} has the format {file.attrs[OWNER]}, which needs a later infdim_bayes"
                )
            self.about = {name: json.loads(text) for name, text in file.attrs.items() if name != OWNER}
            self.numbers = self.about.pop("numbers")
            if file.attrs[OWNER] == 1:
                upgrade(self.about, self.numbers)
            groups = [file[f"parts/{index}"] for index in range(len(file.get("parts", ())))]
            outlines = [json.loads(group.attrs["about"]) for group in groups]
            self._groups = {each.pop("name"): group for each, group in zip(outlines, groups, strict=True)}
            self.outlines = dict(zip(self._groups, outlines, strict=True))
            self._latent = {name: _latent_groups(group) for name, group in self._groups.items()}
            self.has_fields = any(name in group for group in groups for name in STATISTICS)

    def close(self) -> None:
        self._file.close()

    @contextmanager
    def _reading(self) -> Iterator[None]:
        """Report any error of the body, except a lack of memory, as a damaged file, on every rank."""
        with collective_errors(self._comm):
            try:
                yield
            except (InputError, MemoryError):
                raise
            except Exception as error:
                raise InputError(f"{self.path} is damaged or truncated, or cannot be read: {error}") from None

    def arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays of the record."""
        import h5py

        found: dict[str, np.ndarray] = {}

        def note(name: str, item: Any) -> None:
            if isinstance(item, h5py.Dataset):
                found[name] = item[...]

        with self._reading():
            if "arrays" in self._file:
                self._file["arrays"].visititems(note)
        return found

    def space(self, name: str, comm: MPI.Comm) -> Space:
        """Return the space of a part, on its stored mesh, with its latent rows."""
        return self.with_latent_rows(name, self._shown_space(name, comm))

    def with_latent_rows(self, name: str, shown: Space) -> Space:
        """Return a space that has a part's `outline`, extended by the latent rows that are stored with that part."""
        latent = {
            title: ArraySpace(tuple(about["shape"])) if about else shown
            for title, (about, _) in self._latent[name].items()
        }
        return ExtendedSpace(shown, latent) if latent else shown

    def _shown_space(self, name: str, comm: MPI.Comm) -> Space:
        about, group = self.outlines[name], self._groups[name]
        if "cell" not in about:
            return ArraySpace(tuple(about["shape"]))
        cell, (points, cells) = (
            about["cell"],
            (self._slab(group, f"mesh/{key}", comm) for key in ("points", "cells")),
        )
        arrays = MeshArrays(
            cell, about["geometry_degree"], points, cells, cells_at_a_facet(comm, cell, cells)
        )
        mesh = distribute_mesh(comm, arrays)
        if "mesh/vertices" in group:
            owned = mesh.topology.original_cell_index[: mesh.topology.index_map(mesh.topology.dim).size_local]
            mesh = joined_mesh(
                mesh, Slabs(comm, len(cells)).fetch(self._slab(group, "mesh/vertices", comm), owned)
            )
        restore_crs(mesh, about.get("crs"))
        variant, shape = basix.LagrangeVariant[about["variant"]], tuple(about["shape"]) or None
        element = basix.ufl.element(
            "Lagrange", cell, about["degree"], variant, discontinuous=about["discontinuous"], shape=shape
        )
        return FieldSpace(fem.functionspace(mesh, element))

    def vectors(self, name: str, space: Space) -> dict[str, Block]:
        """Return the vectors of a part, in a space that has the part's `outline` and its latent rows."""
        if not isinstance(space, ExtendedSpace):
            return self._vectors_in(self._groups[name], space)
        pieces = {"": self._vectors_in(self._groups[name], space.shown)} | {
            title: self._vectors_in(self._latent[name][title][1], own) for title, own in space.latent.items()
        }
        return {key: space.join({title: each[key] for title, each in pieces.items()}) for key in pieces[""]}

    def _vectors_in(self, group: Any, space: Space) -> dict[str, Block]:
        comm = space.comm
        with self._reading():
            names, size = (
                sorted(group.keys() - {"labels", "coordinates", "mesh", "latent"}),
                len(group["labels"]),
            )
        own = Slabs(comm, space.local_size).own
        if (
            size != space.size
            or (rows := OwnRows(space, self._slab(group, "labels", comm, own)[:, 0])).missing
        ):
            raise InputError(f"{self.path} does not hold the unknowns of {space}")
        return {key: Block(space, rows.arranged(self._slab(group, key, comm, own))) for key in names}

    def _slab(self, group: Any, key: str, comm: MPI.Comm, own: slice | None = None) -> np.ndarray:
        """Return the `own` rows of a dataset that the ranks of `comm` read together; by default, an equal share."""
        with self._reading():
            dataset = group[key]
            own = own or own_share(comm, len(dataset))
            rows, stored = datasets.read_slab(dataset, own), dataset.attrs.get(datasets.CHECKSUM)
            ours = 0 if stored is None else datasets.checksum(rows, own.start)
        total = comm.allreduce(ours) % 2**64
        with self._reading():
            if stored is not None and total != int(stored):
                raise ValueError(f"the checksum of {dataset.name} is wrong")
        return rows
