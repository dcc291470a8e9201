"""What reports say of data that are made from other data."""

from functools import cached_property

import numpy as np
import pandas as pd
import scipy.sparse
from numpy.typing import ArrayLike

from infdim_bayes.core.models.base import Forward
from infdim_bayes.core.models.combined.data_maps import DataMap
from infdim_bayes.core.sensors import DataLabels, Sensors, SensorTable
from infdim_bayes.errors import InputError
from infdim_bayes.runtime.checks import Array, row_name

MAX_TERMS = 4
"""A name spells out so many data at most: those of a quadrupole."""
HALVES = ["real", "imaginary"]
"""The labels of the two rows of a complex datum."""


class CombinedLabels(DataLabels):
    """Each row has the labels that its data share, and a name made of theirs. They are found when asked for.

    Args:
        inner: The map that gives those data.
        outer: The map that combines them.
        function: The name of that map, or None if it is a matrix.
        names: The user's own names.
    """

    def __init__(self, inner: Forward, outer: DataMap, function: str | None, names: ArrayLike | None) -> None:
        Sensors.__init__(self, outer.size, None, None, None, self._describe)
        self._inner, self._stride = SensorTable(inner.sensors, inner.size), 1 + inner.is_complex
        self._outer, self._function, self._given = outer, function, {}
        if names is not None:
            count = outer.size // (1 + outer.is_complex)
            if np.size(names) != count:
                raise InputError(f"there are {np.size(names)} names, but {count} combined data")
            self._given = DataLabels(count, np.ravel(names)).columns()

    def numbers(self) -> Array:
        return self._inner.numbers()

    def places(self) -> Array:
        return self._inner.places()

    @cached_property
    def _columns(self) -> dict[str, np.ndarray]:  # type: ignore[override]
        table = self._inner.table()
        halves = [key for key in table if self._stride > 1 and table[key].iloc[:2].tolist() == HALVES]
        table = table[:: self._stride].drop(columns=[*halves, "unit"], errors="ignore")
        columns = {}
        if len(table.columns) and (matrix := self._outer.dependence()) is not None:
            if "name" in table:
                columns["name"] = self._names(matrix, table.pop("name").to_numpy(object))
            columns |= {key: _shared(matrix, column) for key, column in table.items()}
        columns = {key: column for key, column in columns.items() if not pd.isna(column).all()}
        columns = self._given | columns | self._given
        if not self._outer.is_complex:
            return columns
        half = {halves[0] if halves else "half": np.tile(np.array(HALVES, object), self._outer.size // 2)}
        return {key: column.repeat(2) for key, column in columns.items()} | half

    def _names(self, matrix: scipy.sparse.csr_array, names: np.ndarray) -> np.ndarray:
        def name(start: int, stop: int) -> str | None:
            terms, factors = names[matrix.indices[start:stop]], matrix.data[start:stop]
            if not len(terms) or pd.isna(terms).any():
                return None
            if self._function is not None:
                distinct = list(dict.fromkeys(terms))
                listed = distinct if len(distinct) <= MAX_TERMS else [distinct[0], "...", distinct[-1]]
                return f"{self._function}({', '.join(listed)})"
            if len(terms) > MAX_TERMS:
                return f"{terms[0]} to {terms[-1]}" if len(set(terms)) > 1 else str(terms[0])
            order = np.argsort(factors.real < 0, kind="stable")
            return " ".join(map(_term, factors[order], terms[order])).removeprefix("+ ")

        return np.array(list(map(name, matrix.indptr[:-1], matrix.indptr[1:])), object)

    def _describe(self, row: int) -> str:
        labels = {key: column[row] for key, column in self._columns.items() if not pd.isna(column[row])}
        if "name" in labels:
            return labels["name"]
        return row_name(row)


def _term(factor: complex, name: str) -> str:
    if factor.imag:
        return f"+ ({factor:.3g}) {name}"
    size = f"{abs(factor):.3g} " * int(abs(factor) != 1)
    return f"{'-' if factor.real < 0 else '+'} {size}{name}"


def _shared(matrix: scipy.sparse.csr_array, column: pd.Series) -> np.ndarray:
    """Return for each row of the matrix the label that all its entries have, and NaN if they differ."""
    codes, labels = pd.factorize(column)
    shared, is_used = np.full(matrix.shape[0], -1), np.diff(matrix.indptr) > 0
    if is_used.any():
        found, starts = codes[matrix.indices], matrix.indptr[:-1][is_used]
        least = np.minimum.reduceat(found, starts)
        shared[is_used] = np.where(least == np.maximum.reduceat(found, starts), least, -1)
    return pd.Series(labels).reindex(shared).to_numpy()
