"""The real numbers that an argument stands for, with NaN where one is missing.

A cast to float turns a date into the ticks of its clock, drops a mask, and leaves the integers of a packed variable
as they are. Every argument that holds numbers is therefore converted here. These functions raise `TypeError` or
`ValueError`, to which `errors.real_array` adds the argument's name.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from infdim_bayes.runtime.missing_values import ROUNDING, is_conventional, stated_marks, unstated_marks

DATES_ADVICE = (
    "dates and durations are not numbers, and serve only as the times of sensors and of a TransientPDE. Elsewhere, "
    "divide them by their unit: (dates - start) / np.timedelta64(1, 'D'), or durations / np.timedelta64(1, 's')"
)


def is_date(value: object) -> bool:
    """Return whether this is a date, a time of day or a duration, of NumPy, pandas, cftime or Python."""
    return isinstance(value, np.datetime64 | np.timedelta64) or any(
        hasattr(value, method) for method in ("strftime", "total_seconds")
    )


def as_floats(values: Any) -> NDArray[np.float64]:
    """Return a new array of the numbers in `values`, which is unpacked and masked as its attributes say."""
    if isinstance(values, list | tuple):
        if set(map(type, values)) <= {float, int, np.float64}:
            return np.array(values, dtype=np.float64)
        # NumPy would find a common type first, and so turn nanoseconds beside floats into integers.
        return np.array([np.nan if each is None else as_floats(each) for each in values], dtype=np.float64)
    if hasattr(values, "ncattrs") or hasattr(values, "attrs"):
        return Variable(values).decoded()
    return _cast(values)


def _cast(values: Any) -> NDArray[np.float64]:
    if hasattr(values, "ufl_shape"):  # NumPy takes a UFL expression for a sequence without end
        raise TypeError("got a field or a UFL expression; for a matrix of those, use ufl.as_matrix")
    array = np.asarray(values)
    if array.dtype.kind in "mM" or (array.dtype == object and any(map(is_date, array.flat))):
        raise TypeError(DATES_ADVICE)
    if array.dtype.kind in "cV":
        raise TypeError(f"got {'complex numbers' if array.dtype.kind == 'c' else 'records'}")
    is_nested = array.dtype == object and array.ndim and array.size
    numbers = as_floats(array.tolist()) if is_nested else array.astype(np.float64)
    if np.ma.is_masked(values) and isinstance(values, np.ndarray):
        numbers[np.ma.getmaskarray(values)] = np.nan
    return numbers


class Variable:
    """An array with the attributes of the CF conventions (sections 2.5.1 and 8.1), if it has any.

    It may come from xarray, decoded or not, or from netCDF4 or h5py. Marks for missing values and the valid range
    refer to the stored numbers, so they are applied before `scale_factor` and `add_offset`.
    """

    def __init__(self, values: Any) -> None:
        self._attributes: Mapping[str, Any] = getattr(values, "attrs", {})
        self._encoding: Mapping[str, Any] = getattr(values, "encoding", {})  # what xarray has applied already
        if hasattr(values, "ncattrs"):
            values, self._attributes = _read_netcdf(values)
            self._encoding = {"dtype": values.dtype}
        # CF, section 4.4: a date is stored as the count of a unit "since" an epoch.
        if re.search(r"\w\s+since\s+-?\d", units := _text(self._attributes, "units")):
            raise TypeError(
                f"these are dates in {units}, which xarray decodes when it opens a file; {DATES_ADVICE}. "
                "If the model counts in the same unit from the same start, pass the plain array"
            )
        self._type = np.asarray(values).dtype if self._attributes else np.dtype(np.float64)
        stored = as_floats(values) if isinstance(values, list | tuple) else _cast(values)
        self._stored = self._with_sign(stored, self._attributes, self._type)
        self._is_packed = _packing({**self._encoding, **self._attributes}) != (1, 0)

    def decoded(self) -> NDArray[np.float64]:
        """Return the values, with NaN for those that the attributes call missing."""
        if self._is_packed:  # unpacking would disguise a mark that is not stated
            return self.measured(None)
        return self._unpacked(stated_marks(self._stored, self._marks()) | self._is_invalid())

    def measured(self, nodata: NDArray[np.float64] | None) -> NDArray[np.float64]:
        """Return the values, with NaN also for `nodata` and for the customary marks that nothing states.

        `nodata` replaces the attributes' marks, except for customary ones. An empty one means that there are none.
        """
        marks = self._marks()
        if nodata is not None:
            marks = np.append(nodata, marks[is_conventional(marks)]) if nodata.size else nodata
        is_gap = stated_marks(self._stored, marks) | self._is_invalid()
        rest = np.where(is_gap, np.nan, self._on_file())
        # Packing often spreads the data over all of its type, whose limits are then ordinary values.
        fills_type = self._is_packed and np.isin(rest, [2**15 - 2, 2**15 - 1, 2**31 - 2, 2**31 - 1]).any()
        if fills_type or (nodata is not None and not nodata.size):
            return self._unpacked(is_gap)
        is_mark, is_doubtful = unstated_marks(rest)
        if nodata is None and not self._is_packed and is_doubtful.any():
            value = f"{self._stored[is_doubtful][0]:.10g}"
            raise ValueError(
                f"{value} may be a mark for a missing value. Pass nodata={value} if it is, or nodata=[] if not"
            )
        return self._unpacked(is_gap | is_mark)

    def _on_file(self) -> NDArray[np.float64]:
        """Return the numbers as they were before xarray unpacked them, if it has."""
        scale, offset = _packing(self._encoding)
        if (scale, offset) == (1, 0):
            return self._stored
        numbers = (self._stored - offset) / scale
        return np.rint(numbers) if np.dtype(self._encoding.get("dtype")).kind in "iu" else numbers

    def _unpacked(self, is_gap: NDArray[np.bool_]) -> NDArray[np.float64]:
        scale, offset = _packing(self._attributes)
        return np.asarray(np.where(is_gap, np.nan, self._stored) * scale + offset)

    def _marks(self) -> NDArray[np.float64]:
        marks = [
            _numbers(self._attributes, key) for key in ("_FillValue", "missing_value", "nodata", "nodatavals")
        ]
        return self._with_sign(np.concatenate(marks), self._attributes, self._type)

    @staticmethod
    def _with_sign(
        numbers: NDArray[np.float64], attributes: Mapping[str, Any], stored: np.dtype
    ) -> NDArray[np.float64]:
        """Read integers as `_Unsigned` says. netCDF 3 has only signed types, and OPeNDAP only unsigned bytes."""
        flag, count = _text(attributes, "_Unsigned"), 256.0**stored.itemsize
        if stored.kind == "i" and flag == "true":
            return np.where(numbers < 0, numbers + count, numbers)
        if stored.kind == "u" and flag == "false":
            return np.where(numbers >= count / 2, numbers - count, numbers)
        return numbers

    def _is_invalid(self) -> NDArray[np.bool_]:
        """Return which values lie outside `valid_range`, or beyond `valid_min` or `valid_max`."""
        keys = [key for key in ("valid_range", "valid_min", "valid_max") if key in self._attributes]
        if not keys:
            return np.zeros(self._stored.shape, bool)
        limits = _numbers(self._attributes, "valid_range")
        if len(limits) != 2:
            limits = np.array(
                [
                    _number(self._attributes, "valid_min", -np.inf),
                    _number(self._attributes, "valid_max", np.inf),
                ]
            )
        file_type = np.dtype(self._encoding.get("dtype", self._type))
        is_whole = file_type.kind in "iu"
        values = self._on_file()
        is_invalid = _is_outside(
            values, self._with_sign(limits, {**self._encoding, **self._attributes}, file_type)
        )
        if self._is_packed and is_whole and np.asarray(self._attributes[keys[0]]).dtype.kind == "f":
            # CF wants limits of the stored type. Those of another are often in unpacked units, as in NCEP's files.
            if_unpacked = _is_outside(self._unpacked(np.zeros(values.shape, bool)), limits)
            readings = [
                each for each in (is_invalid, if_unpacked) if 2 * each.sum() <= np.isfinite(values).sum()
            ]
            if not readings or (readings[0] != readings[-1]).any():
                raise ValueError(
                    f"the attribute {keys[0]} may be in packed or in unpacked units; "
                    f"give it in packed units, as integers of the type {file_type}"
                )
            return readings[0]
        # xarray's arithmetic keeps the attributes and drops the encoding. Flags take a value or two; results, many.
        is_computed = not is_whole and "dtype" not in self._encoding
        if is_computed and is_invalid.any() and (is_invalid.all() or len(np.unique(values[is_invalid])) > 2):
            raise ValueError(
                f"{is_invalid.sum()} of them lie outside the attribute {keys[0]}, which may date from before a "
                "change of units. Remove it with .drop_attrs(), after masking any invalid values with .where()"
            )
        return is_invalid


def _is_outside(values: NDArray[np.float64], limits: NDArray[np.float64]) -> NDArray[np.bool_]:
    low, high = limits + ROUNDING * np.abs(limits) * [-1, 1]
    return (values < low) | (values > high)


def _text(attributes: Mapping[str, Any], key: str) -> str:
    """Return the text of an attribute in lower case. h5py gives it as bytes."""
    value = attributes.get(key, "")
    return (value.decode(errors="replace") if isinstance(value, bytes) else str(value)).lower()


def _numbers(attributes: Mapping[str, Any], key: str) -> NDArray[np.float64]:
    """Return the numbers in an attribute, which may be one number, several, or text such as "-9999" or "none"."""
    numbers = []
    for entry in np.ravel(attributes.get(key, [])):
        with suppress(TypeError, ValueError):
            numbers.append(float(entry))
    return np.array(numbers)


def _number(attributes: Mapping[str, Any], key: str, default: float) -> float:
    return float(next(iter(_numbers(attributes, key)), default))


def _packing(attributes: Mapping[str, Any]) -> tuple[float, float]:
    """Return the scale and the offset that unpack stored numbers."""
    return _number(attributes, "scale_factor", 1.0), _number(attributes, "add_offset", 0.0)


def _read_netcdf(variable: Any) -> tuple[np.ndarray, dict[str, Any]]:
    """Return the stored numbers and the attributes of a netCDF4 variable, whether or not it is set to decode."""
    masks, scales = variable.mask, variable.scale
    variable.set_auto_maskandscale(False)
    try:
        stored = np.asarray(variable[...])
    finally:
        variable.set_auto_mask(masks)
        variable.set_auto_scale(scales)
    # What was never written holds the type's default fill value. Bytes have none, by the netCDF User Guide.
    default = {"_FillValue": variable.get_fill_value()} if stored.itemsize > 1 else {}
    return stored, default | {name: variable.getncattr(name) for name in variable.ncattrs()}
