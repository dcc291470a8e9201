"""States as trees that JSON can hold, with their blocks and numeric arrays set aside.

Unpacking a tree makes only plain values and the classes that `stored_as` has declared, so it runs no stored code.
"""

from collections.abc import Callable, Iterator, Mapping
from datetime import date, datetime, timezone
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from infdim_bayes.core.posterior import Posterior
from infdim_bayes.inference.records import Record
from infdim_bayes.linalg.blocks import Block
from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.stored_names import SCHEMAS, from_stored, schema_of, to_stored


def _known_objects(posterior: Posterior | None) -> dict[str, Any]:
    """Return the objects that states refer to by name, and do not hold."""
    if posterior is None:
        return {}
    return {"prior": posterior.prior, "mass": posterior.prior.mass, "posterior": posterior}


class Packer:
    """A packer of states that belong to one posterior, or to none.

    Attributes:
        blocks: The blocks that the packed trees refer to, by their columns when all stand side by side.
        arrays: The numeric arrays that they refer to, by the names that `numpy.savez` gives them.
    """

    def __init__(self, posterior: Posterior | None = None) -> None:
        self._known = _known_objects(posterior)
        self.blocks: list[Block] = []
        self.arrays: list[np.ndarray] = []
        self._columns = 0

    def pack(self, value: Any) -> Any:
        """Return the tree of a value. Plain values and lists stay, and all else becomes a dict with its `kind`."""
        match value:
            case np.generic():
                return value.item()
            case None | bool() | int() | float() | str():
                return value
            case list():
                return [self.pack(item) for item in value]
            case tuple():
                return {"kind": "tuple", "items": self.pack(list(value))}
            case range():
                return {"kind": "range", "items": [value.start, value.stop]}
            case date():
                return {"kind": "time" if isinstance(value, datetime) else "date", "text": value.isoformat()}
            case dict():
                return {"kind": "dict", "items": self._pack_items(value)}
            case np.ndarray():
                return self._pack_array(value)
            case pd.DatetimeIndex() if value.tz is not None:
                offset = value.tz.utcoffset(None)
                zone = getattr(value.tz, "key", None) or str(timezone(offset) if offset else "UTC")
                return {
                    "kind": "zoned dates",
                    "zone": zone,
                    "items": self.pack(value.tz_convert(None).to_numpy()),
                }
            case pd.DataFrame():
                columns = {
                    str(name): pd.DatetimeIndex(column) if hasattr(column.dtype, "tz") else column.to_numpy()
                    for name, column in value.items()
                }
                return {"kind": "table", "rows": len(value), "items": self._pack_items(columns)}
            case Block():
                self.blocks.append(value)
                first, self._columns = self._columns, self._columns + value.width
                return {"kind": "block", "first": first, "width": value.width, "dual": value.dual}
        for name, known in self._known.items():
            if known == value:
                return {"kind": "known", "name": name}
        return {"kind": schema_of(type(value)).name, "items": self._pack_items(to_stored(value))}

    def _pack_items(self, items: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self.pack(item) for name, item in items.items()}

    def _pack_array(self, array: np.ndarray) -> dict[str, Any]:
        """Set a numeric array aside. Labels, such as names and dates, stay in the tree."""
        if array.dtype.kind in "biufc":
            self.arrays.append(array)
            return {"kind": "array", "name": f"arr_{len(self.arrays) - 1}"}
        labels = array.astype({"m": np.int64, "M": np.int64, "S": str}.get(array.dtype.kind, object)).tolist()
        labels = [each if isinstance(each, date | Real | None) else str(each) for each in labels]
        return {"kind": "labels", "dtype": array.dtype.str, "items": self.pack(labels)}


def block_columns(tree: Any) -> Iterator[tuple[int, int]]:
    """Yield the first column and the width of each block in a packed tree."""
    if isinstance(tree, list):
        for item in tree:
            yield from block_columns(item)
    elif isinstance(tree, dict):
        if tree["kind"] == "block":
            yield int(tree["first"]), int(tree["width"])
        items = tree.get("items")
        yield from block_columns(list(items.values()) if isinstance(items, dict) else items)


def unpack(
    tree: Any,
    posterior: Posterior | None,
    arrays: Mapping[str, Any],
    read_columns: Callable[[int, int], Array] | None = None,
) -> Any:
    """Return the value that `Packer.pack` turned into this tree.

    Args:
        tree: What `pack` returned.
        posterior: That of the packer.
        arrays: The packer's arrays, by their names.
        read_columns: Gives this rank's rows of the packer's blocks, from the first column and the width.
    """
    known = _known_objects(posterior)

    def build_items(node: dict[str, Any]) -> dict[str, Any]:
        return {name: build(item) for name, item in node["items"].items()}

    def build(node: Any) -> Any:
        if isinstance(node, list):
            return [build(item) for item in node]
        if not isinstance(node, dict):
            return node
        match node["kind"]:
            case "tuple":
                return tuple(build(node["items"]))
            case "range":
                return range(*node["items"])
            case "date":
                return date.fromisoformat(node["text"])
            case "time":
                return pd.Timestamp(node["text"])
            case "dict":
                return build_items(node)
            case "array":
                return arrays[node["name"]]
            case "labels":
                return np.array(build(node["items"]), dtype=node["dtype"])
            case "zoned dates":
                return pd.DatetimeIndex(build(node["items"]), tz="UTC").tz_convert(node["zone"])
            case "table":
                return pd.DataFrame(build_items(node), index=range(node["rows"]))
            case "block" if posterior is not None and read_columns is not None:
                rows = read_columns(node["first"], node["width"])
                return Block(posterior.prior.space, rows, dual=node["dual"])
            case "known":
                return known[node["name"]]
            case kind:
                return from_stored(SCHEMAS[kind].cls, build_items(node))

    return build(tree)


def record_of_state(section: str, state: Any, posterior: Posterior | None = None) -> Record:
    """Return the record of anything that a `Packer` takes. Its tree is the entry "state" of the `section`."""
    packer = Packer(posterior)
    record = Record({section: {"state": packer.pack(state)}})
    record.arrays = {f"state/arr_{index}": array for index, array in enumerate(packer.arrays)}
    if packer.blocks:
        columns = np.hstack([block.array for block in packer.blocks])
        record.vectors["state"] = Block(packer.blocks[0].space, columns)
    return record


def state_in(record: Record, section: str, posterior: Posterior | None = None) -> Any:
    """Return the state that `record_of_state` stored."""

    def read_columns(first: int, width: int) -> Array:
        return record.vectors["state"].array[:, first : first + width]

    return unpack(record.numbers[section]["state"], posterior, record.arrays_in("state"), read_columns)
