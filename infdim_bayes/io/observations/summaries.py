"""Whether a row with a word such as "Max" sums up the rows above it, or belongs to a well of that name."""

import re
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from infdim_bayes.io.observations.cells import Cell, Grid, Mask, is_missing, is_number, parse_either, spelling
from infdim_bayes.runtime.checks import Array

type Statistic = Callable[[Array], float]

_WORDS: dict[str, Statistic] = {
    "total totals sum": np.sum,
    "mean average": np.mean,
    "median": np.median,
    "count": len,
    "std stdev stddev": lambda values: float(np.std(values, ddof=len(values) > 1)),
    "min minimum": np.min,
    "max maximum": np.max,
}
_STATISTICS = {word: statistic for words, statistic in _WORDS.items() for word in words.split()}


def statistic_named(cell: Cell) -> Statistic | None:
    """Return the statistic whose name a cell is, if there is one."""
    return _STATISTICS.get(re.sub("[ .:]", "", cell).lower()) if isinstance(cell, str) else None


def is_summary(grid: Grid, row: Sequence[Cell], position: int, above: Mask) -> bool:
    """Return whether a row that names a statistic at this position sums up the rows `above`.

    It does if it has no place, or if its numbers are that statistic. A well may have the greatest reading by chance,
    so the place of a minimum or a maximum must fit too. Other statistics are names only in a column of labels.
    """
    statistic, positions = statistic_named(row[position]), grid.positions
    axes = [positions[key] for key in "xyz" if key in positions]
    is_extreme = statistic in (np.min, np.max)
    if not axes and position == positions.get("name"):  # the table of the places decides
        return False
    if not (is_extreme or position in (0, positions.get("name"))) or not axes or statistic is None:
        return True
    if any(is_missing(row[axis]) for axis in axes):
        return True
    if position in grid.cells and np.all([grid.cells[i] == row[i] for i in (position, *axes)], 0).sum() > 1:
        return False  # a well that was read several times
    numbers = partial(_numbers, grid, above)
    has_place = all(_agrees(row[axis], statistic, numbers(axis)) for axis in axes)
    if (
        value := positions.get("value")
    ) is None:  # in a table of places, a row that no reading names does no harm
        return False
    has_value = _agrees(row[value], statistic, values := numbers(value))
    if not is_extreme:
        return has_place or has_value
    is_copy = [
        values == parse_either(row[value]),
        *(numbers(axis) == parse_either(row[axis]) for axis in axes),
    ]
    return has_value and (has_place or bool(np.all(is_copy, axis=0).any()))


def _numbers(grid: Grid, rows: Mask, position: int) -> Array:
    return np.array([parse_either(cell) for cell in grid.cells[position][rows]], float)


def _agrees(cell: Cell, statistic: Statistic, values: Array) -> bool:
    """Return whether a cell is the statistic of the values that are numbers, to the digits that it has."""
    if not is_number(cell) or not len(known := values[np.isfinite(values)]):
        return False
    decimals = re.search(r"[.,](\d+)$", spelling(cell))
    rounding = 0.0 if statistic in (np.min, np.max) else 0.51 * 10.0 ** -len(decimals[1] if decimals else "")
    return bool(np.isclose(parse_either(cell), statistic(known), rtol=1e-9, atol=rounding))
