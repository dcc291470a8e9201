"""One view of the variables of xarray and of netCDF4, and of a plain array. No values are read to make it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from infdim_bayes.errors import InputError
from infdim_bayes.io.files import parsing
from infdim_bayes.runtime.checks import Array

type Key = tuple[slice | int, ...]


@dataclass(frozen=True)
class Labelled:
    """An array with named dimensions.

    Attributes:
        name: Its name.
        sizes: The length of each dimension, in order.
        source: The object itself, which `real_array` decodes as a whole.
        read: Gives the stored numbers of a slice.
        attrs: Its attributes, or None for a plain array of values.
        encoding: The attributes that xarray has applied.
        chunks: The lengths of its stored pieces, if it has any.
    """

    name: str
    sizes: dict[str, int]
    source: Any
    read: Callable[[Key], np.ndarray]
    attrs: Mapping[str, Any] | None = None
    encoding: Mapping[str, Any] = field(default_factory=dict)
    chunks: Mapping[str, int] = field(default_factory=dict)

    @property
    def dims(self) -> tuple[str, ...]:
        """Return the dimensions that have more than one entry."""
        return tuple(dim for dim, length in self.sizes.items() if length != 1)

    def text(self, key: str) -> str:
        """Return an attribute as text, which is empty if there is none."""
        return str((self.attrs or {}).get(key, self.encoding.get(key, ""))).strip()


type Variables = dict[str, Labelled]
"""These are a dataset's variables by their names."""
type Coordinates = dict[str, Labelled]
"""These are a variable's coordinates by their axes, x, y and z."""

WHOLE = "/"
"""Under this name, a variable without values holds the attributes of the dataset itself."""


def plain_variable(array: Array) -> Labelled:
    sizes = {f"axis {axis}": length for axis, length in enumerate(array.shape)}
    return Labelled("values", sizes, array, array.__getitem__)


def variable_of(source: Any, name: object = None) -> Labelled | None:
    """Return the view of a variable of xarray or netCDF4, and None for anything else."""
    if hasattr(source, "ncattrs"):
        return _of_netcdf(source, str(name or source.name))
    if not hasattr(source, "isel"):  # known without the slow import of xarray
        return None
    variable, sizes = getattr(source, "variable", source), {str(dim): n for dim, n in source.sizes.items()}
    chunks = source.encoding.get("preferred_chunks", {})
    name = name or getattr(source, "name", None) or "values"
    return Labelled(
        str(name), sizes, source, lambda key: variable[key].values, source.attrs, source.encoding, chunks
    )


def variables_of(source: Any) -> tuple[Variables, Labelled | None] | None:
    """Return all variables that come with a dataset or a variable, and that variable; or None for anything else."""
    if hasattr(source, "ncattrs"):
        is_dataset = hasattr(source, "isopen")
        root = source if is_dataset else source.group()
        own = root
        while root.parent is not None:
            root = root.parent
        if not root.isopen():
            raise InputError("the netCDF4 dataset is closed; pass its path, or call this while it is open")
        sources = _visible_in(own) | (_below(own) if is_dataset else {})
        attrs = {key: root.getncattr(key) for key in root.ncattrs()}
    elif hasattr(source, "isel"):
        is_dataset = hasattr(source, "data_vars")
        sources = source.variables if is_dataset else getattr(source, "coords", {})
        attrs = source.attrs if is_dataset else {}
    else:
        return None
    variables = {str(name): view for name, each in sources.items() if (view := variable_of(each, name))}
    variables[WHOLE] = replace(plain_variable(np.zeros(())), name=WHOLE, attrs=attrs)
    return variables, None if is_dataset else variable_of(source)


def _visible_in(group: Any) -> dict[str, Any]:
    """Return the variables of a netCDF group, and those of the groups around it."""
    return {} if group is None else _visible_in(group.parent) | group.variables


def _below(group: Any) -> dict[str, Any]:
    """Return the variables of the groups in a group, by their paths."""
    return {
        f"{name}/{path}": variable
        for name, inner in group.groups.items()
        for path, variable in (inner.variables | _below(inner)).items()
    }


def _of_netcdf(variable: Any, name: str) -> Labelled:
    def read(key: Key) -> np.ndarray:
        masks, scales = variable.mask, variable.scale
        variable.set_auto_maskandscale(False)
        try:
            with parsing("NetCDF"):
                return np.asarray(variable[key])
        finally:
            variable.set_auto_mask(masks)
            variable.set_auto_scale(scales)

    attrs = {key: variable.getncattr(key) for key in variable.ncattrs()}
    if getattr(variable.dtype, "itemsize", 0) > 1:  # what was never written holds its type's default
        attrs = {"_FillValue": variable.get_fill_value()} | attrs
    lengths = variable.chunking()
    chunks = dict(zip(variable.dimensions, lengths, strict=True)) if isinstance(lengths, list) else {}
    sizes = dict(zip(variable.dimensions, variable.shape, strict=True))
    return Labelled(name, sizes, variable, read, attrs, {"dtype": variable.dtype}, chunks)
