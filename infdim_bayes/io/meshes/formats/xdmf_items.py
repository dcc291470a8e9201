"""The XML of an XDMF file, with its inclusions and references followed, and the arrays of its data items."""

import math
import re
import xml.etree.ElementTree as ET
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from infdim_bayes.errors import InputError
from infdim_bayes.io.files import reading
from infdim_bayes.io.meshes.mesh_file import MAX_BYTES
from infdim_bayes.runtime.collectives import own_share

type Values = NDArray[np.number]
type Slab = tuple[slice, ...]

MAX_DEPTH = 40
"""Elements that lie deeper than this, with inclusions and references counted, refer to themselves."""
_HDF5 = ("HDF", "HDF5", "H5")
_NUMBER_TYPES = {
    "float": "f",
    "int": "i",
    "uint": "u",
    "char": "i1",
    "uchar": "u1",
    "short": "i2",
    "ushort": "u2",
}


@dataclass(frozen=True)
class XmlElement:
    """An XML element, with the document and the file in which its paths and names of files are looked up."""

    element: ET.Element
    document: ET.Element  # its only child is the root
    file: Path
    depth: int = 0

    @classmethod
    def parse(cls, file: Path, depth: int = 0) -> "XmlElement":
        """Return the root of a file."""
        document = ET.Element("document")
        document.append(ET.parse(file).getroot())
        return cls(document[0], document, file, depth)

    def get(self, *names: str, default: str = "") -> str:
        """Return the first of these attributes that is given. XDMF has several names for many."""
        given = {name.lower(): value.strip() for name, value in self.element.attrib.items()}
        return next((given[name.lower()] for name in names if given.get(name.lower())), default)

    def children(self, tag: str) -> Iterator["XmlElement"]:
        """Yield the children with this tag, whether they are here, included, or referred to."""
        for element in self.element:
            for child in self._at(element)._included():
                if child.element.tag == tag:
                    yield child._referent()

    def child(self, tag: str) -> "XmlElement | None":
        return next(self.children(tag), None)

    @property
    def text(self) -> str:
        """The text within the element, with that of the text files which it includes."""
        parts = [self.element.text or ""]
        for child in map(self._at, self.element):
            if child.get("parse") == "text":
                with reading(self.file.parent / child.get("href"), MAX_BYTES) as file:
                    parts.append(file.read_text(encoding="utf-8-sig"))
            parts.append(child.element.tail or "")
        return " ".join(parts).strip()

    def _at(self, element: ET.Element) -> "XmlElement":
        if self.depth > MAX_DEPTH:
            raise InputError("its references or inclusions go round in a circle")
        return XmlElement(element, self.document, self.file, self.depth + 1)

    def _included(self) -> list["XmlElement"]:
        """Return what an XInclude element stands for. Any other element stands for itself."""
        if not self.element.tag.endswith("XInclude}include") or self.get("parse") == "text":
            return [self]
        source, pointer = self, self.get("xpointer", default="element(/1)")
        if name := self.get("href"):
            with reading(self.file.parent / name, MAX_BYTES) as file:
                source = XmlElement.parse(file, self.depth)
        if steps := re.fullmatch(r"element\(((?:/\d+)+)\)", pointer):
            found = [source.document]
            for step in map(int, steps[1].split("/")[1:]):
                found = [child for parent in found for child in parent[step - 1 : step]]
        else:
            found = source._find(re.sub(r"(?s)^xpointer\((.*)\)$", r"\1", pointer))
        # DOLFINx's files of tags alone point to the geometry of a mesh that they do not hold.
        if not found and (name or not pointer.endswith("/Geometry)")):
            raise InputError(f"it includes {pointer[:200]}, which is not in {source.file.name}")
        return [node for element in found for node in source._at(element)._included()]

    def _referent(self) -> "XmlElement":
        if not (reference := self.get("Reference")):
            return self
        path = self.text if reference.upper() == "XML" else reference
        if not (found := self._find(path)):
            raise InputError(f"it refers to {path[:200]}, which is not in {self.file.name}")
        return self._at(found[0])._referent()

    def _find(self, path: str) -> list[ET.Element]:
        """Evaluate an XPath. ElementTree lacks the last step `*[self::A or self::B]`, which FEniCS writes."""
        path, tags = path.strip(), []
        if choice := re.search(r"\[\s*self::\w+(\s+or\s+self::\w+)*\s*\]$", path):
            path, tags = path[: choice.start()], re.findall(r"self::(\w+)", choice[0])
        try:
            found = self.document.findall("." + path if path.startswith("/") else path)
        except SyntaxError:
            raise InputError(f"the XPath {path[:200]} is not supported") from None
        return [element for element in found if not tags or element.tag in tags]


def item_type(item: XmlElement) -> str:
    """Return a data item's ItemType, in lower case."""
    return item.get("ItemType", "Type", default="Uniform").lower()


@dataclass(frozen=True)
class ItemArray:
    """The array of a data item, from which `read` takes a range of the numbers, in the order of the rows."""

    shape: tuple[int, ...]
    read: Callable[[slice], Values]

    @staticmethod
    def holding(array: Values) -> "ItemArray":
        return ItemArray(array.shape, array.ravel().__getitem__)

    @staticmethod
    def of(item: XmlElement) -> "ItemArray":
        """Return an item's array. Of a dataset of HDF5, nothing is read until it is asked for."""
        if not is_dataset(item):
            return ItemArray.holding(values(item))
        with _dataset(item) as dataset:
            axes = [range(length) for length in dataset.shape]
        for axis, selected in enumerate(_selection(item)):
            axes[axis] = axes[axis][selected]
        stored = tuple(map(len, axes))
        long = next((axis for axis, length in enumerate(stored) if length > 1), 0)
        width = math.prod(stored[long + 1 :]) or 1

        def read(part: slice) -> Values:
            first, last = part.start // width, -(-part.stop // width)
            chosen = (each[first:last] if axis == long else each for axis, each in enumerate(axes))
            with _dataset(item) as dataset:
                rows = _read(item, dataset, tuple(slice(each.start, each.stop, each.step) for each in chosen))
            return rows.ravel()[part.start - first * width : part.stop - first * width]

        return ItemArray(_shaped(np.broadcast_to(0, stored), _stated_shape(item)).shape, read)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def own_rows(self, comm: MPI.Comm, width: int) -> Values:
        """Return this rank's slab of the array, as a table with so many columns."""
        own = own_share(comm, len(np.broadcast_to(0, self.size).reshape(-1, width)))
        return self.read(slice(width * own.start, width * own.stop)).reshape(-1, width)


def is_dataset(item: XmlElement) -> bool:
    """Return whether a data item names a dataset of HDF5, with or without a hyperslab after that name."""
    return item_type(item) == "uniform" and item.get("Format").upper() in _HDF5


def dataset_address(item: XmlElement) -> tuple[Path, str]:
    """Return the file of an item in HDF5, and the path of its dataset there."""
    name, _, path = item.text.partition("|")[0].rpartition(":")
    return _heavy_file(item, name), path.strip()


def _stated_shape(item: XmlElement) -> list[int]:
    return [int(length) for length in item.get("Dimensions").split()]


def values(item: XmlElement, slab: Slab = ()) -> Values:
    """Return the array of a data item, or a hyperslab of it."""
    kind, parts = item_type(item), list(item.children("DataItem"))
    shape = _stated_shape(item)
    if kind == "hyperslab":
        array = values(parts[1], _slab(values(parts[0])))
    elif kind in ("coordinates", "coordinate"):
        source = values(parts[1])
        array = source[*values(parts[0]).astype(np.int64).reshape(-1, source.ndim).T]
    elif kind == "function":
        array = _join(item.get("Function") or item.text, parts)
    elif kind != "uniform":
        raise InputError(f"data items of the type {kind[:40]!r} are not supported")
    elif (storage := item.get("Format", default="XML").upper()) in _HDF5:
        return _from_hdf5(item, shape, slab)
    elif storage == "BINARY":
        array = _from_binary(item, shape)
    elif storage == "XML":
        array = np.array(item.text.split(), _number_type(item).kind + "8")
    else:
        raise InputError(f"data in the format {storage[:40]!r} are not supported")
    return _shaped(array, shape)[slab]


def _shaped(array: Values, shape: list[int]) -> Values:
    if shape and array.size != math.prod(shape):
        raise InputError(
            f"the file is damaged or truncated, or its data belong to another mesh: a data item has "
            f"{array.size} numbers, but states the dimensions {shape}"
        )
    return array.reshape(shape or array.shape)


def _slab(numbers: Values) -> Slab:
    """Return the slices for the starts, strides and counts along each axis."""
    rows = numbers.astype(np.int64).reshape(3, -1).T.tolist()
    return tuple(slice(start, start + stride * count, stride) for start, stride, count in rows)


def _join(function: str, parts: list[XmlElement]) -> Values:
    """Evaluate `JOIN($0, $1)`, which interlaces arrays, or `JOIN($0; $1)`, which concatenates them."""
    plain = "".join(function.upper().split())
    if not re.fullmatch(r"JOIN\(\$\d+((,\$\d+)*|(;\$\d+)*)\)", plain):
        raise InputError(f"the function {function[:80]!r} is not supported; write its values")
    arrays = [values(parts[int(number)]).ravel() for number in re.findall(r"\d+", plain)]
    return np.concatenate(arrays) if ";" in plain else np.column_stack(arrays)


def _number_type(item: XmlElement) -> np.dtype[np.number]:
    code = _NUMBER_TYPES[item.get("NumberType", "DataType", default="Float").lower()]
    order = {"big": ">", "little": "<", "native": "="}[item.get("Endian", default="Native").lower()]
    return np.dtype(order + code + (item.get("Precision", default="4") if len(code) == 1 else ""))


def _heavy_file(item: XmlElement, name: str) -> Path:
    """Return the file of binary or HDF5 data that an item names. XDMF calls such data heavy."""
    if not (file := item.file.parent / name.strip()).is_file():
        raise InputError(f"its data are in {name}, which is not beside it")
    return file


def _require_small(name: str, size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(f"the mesh is too large: {name} is over the limit of {MAX_BYTES >> 20} MiB")


def _from_binary(item: XmlElement, shape: list[int]) -> Values:
    if (packing := item.get("Compression", default="Raw")).lower() != "raw":
        raise InputError(f"binary data with the compression {packing[:40]!r} are not supported")
    file, dtype = _heavy_file(item, item.text), _number_type(item)
    _require_small(file.name, math.prod(shape) * dtype.itemsize)
    return np.fromfile(file, dtype, math.prod(shape), offset=int(item.get("Seek", default="0")))


def _selection(item: XmlElement) -> Slab:
    """Return the hyperslab that XDMF 3 may append to `file:dataset`, as `|starts:strides:counts:dimensions`."""
    selection = item.text.partition("|")[2]
    return _slab(np.array([part.split() for part in selection.split(":")[:3]], np.int64)) if selection else ()


def _from_hdf5(item: XmlElement, shape: list[int], slab: Slab) -> Values:
    own = _selection(item)
    with _dataset(item) as dataset:
        if not own and list(dataset.shape) == shape:  # only the hyperslab need be read
            own, slab, shape = slab, (), []
        array = _read(item, dataset, own)
    return _shaped(array, shape)[slab]


@contextmanager
def _dataset(item: XmlElement) -> Iterator[Any]:
    """Give the open dataset of an item in HDF5."""
    import h5py

    file, path = dataset_address(item)
    try:
        with h5py.File(file, "r", locking=False) as store:
            yield store[path]
    except (OSError, KeyError) as error:
        name = item.text.partition("|")[0].rpartition(":")[0]
        raise InputError(f"{name} is damaged or truncated, or belongs to another mesh: {error}") from None


def _read(item: XmlElement, dataset: Any, slab: Slab) -> Values:
    size = np.broadcast_to(0, dataset.shape)[slab].size * dataset.dtype.itemsize
    _require_small(item.text.partition("|")[0], size)
    return dataset[slab]
