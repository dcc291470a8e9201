"""What stands for a result, or for plain fields, in files, tables and pictures."""

from collections.abc import Callable, Mapping

import numpy as np
import pandas as pd
import scipy.sparse
from dolfinx import fem
from mpi4py import MPI

from infdim_bayes.core.distributions.base import Distribution, Parameter
from infdim_bayes.core.likelihoods.censored import Censored
from infdim_bayes.errors import InputError
from infdim_bayes.fem.evaluate import block_of, halves_of
from infdim_bayes.inference.decisions.pointwise import statistics_at
from infdim_bayes.inference.gaussian_results import as_result
from infdim_bayes.inference.results import Result
from infdim_bayes.inference.stored_fields import StoredFields
from infdim_bayes.linalg.blocks import Block
from infdim_bayes.materials.result import Materials
from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.groups import groups_of

type Parts = dict[str, dict[str, Block]]
"""For each part of the parameter, its statistics by name. A parameter without parts has the one part ""."""

type AtPoints = Callable[[scipy.sparse.csr_array], dict[str, Array]]
"""This gives a part's statistics at this rank's points, from the values of the basis functions there. Collective."""

type Showable = Result | Distribution | Parameter
"""What can be plotted and tabulated: a result, a prior, a field, or a dict of fields."""


class PlainFields(Result):
    """Fields that a user gave, dressed as a result. Each is a part with one statistic, whose name is empty.

    A complex field is two parts, whose names end in `_real` and `_imag`.
    """

    def __init__(self, fields: Mapping[str, fem.Function]) -> None:
        self.fields: dict[str, fem.Function] = {}
        for name, field in fields.items():
            halves = dict(zip((f"{name}_real", f"{name}_imag"), halves_of(field), strict=False))
            if taken := halves.keys() & fields.keys():
                raise InputError(
                    f"a half of the complex field {name!r} is called {min(taken)!r}, as another field is"
                )
            self.fields |= halves or {name: field}

    @property
    def comm(self) -> MPI.Comm:
        meshes = [field.function_space.mesh for field in self.fields.values()]
        worlds = [groups_of(mesh.comm).world_of(mesh.comm) for mesh in meshes]
        return max(worlds, key=lambda comm: comm.size, default=MPI.COMM_SELF)


def showable(given: Showable, caller: str) -> Result:
    """Return what a user gave to `plot` or `tabulate` as a result. Arrays in a dict of fields are left out.

    Raises:
        InputError: If it is none of the things that those take. The message names the `caller`.
    """
    if isinstance(given, fem.Function):
        return PlainFields({given.name: given})
    if isinstance(given, Mapping):
        return PlainFields(
            {str(name): each for name, each in given.items() if not isinstance(each, np.ndarray)}
        )
    return as_result(given, caller)


def parts_of(result: Result) -> Parts:
    """Return the statistics of each part of the parameter. Collective."""
    if isinstance(result, PlainFields):  # they may lie on different meshes, and so form no vector
        return {name: {"": block_of(field)} for name, field in result.fields.items()}
    if isinstance(result, Materials):
        return {"": result.fields()}
    return by_part(result.subject.statistics_of_parameter())


def evaluator_of(result: Result, name: str, part: dict[str, Block]) -> AtPoints | None:
    """Return what gives a part's statistics between the nodes, or None if they are just interpolated."""
    if isinstance(result, Materials):
        return result.columns
    if (distribution := result.distribution) is None:
        return None
    return lambda basis: statistics_at(distribution, name, basis, part)


def by_part(vectors: dict[str, Block]) -> Parts:
    """Return named vectors of the whole parameter, split into its parts.

    Raises:
        InputError: If the ranks share out a part that is no field.
    """
    parts: Parts = {}
    for key, vector in vectors.items():
        for name, block in vector.by_part().items():
            if block.space.comm.size > 1 and not block.space.is_field:
                raise InputError(
                    "files, tables and pictures take fields, and arrays that every rank holds whole, but the ranks "
                    f"share out this parameter in a {type(block.space).__name__}; use its mean and std() directly"
                )
            parts.setdefault(name, {})[key] = block
    return parts


def data_fit(result: Result) -> pd.DataFrame | None:
    """Return each datum's sensor, `measured`, `predicted`, and `residual` in units of the noise. Collective.

    The prediction is the MAP point's. Without one it is the mean's, which costs a solve. A censored reading has no
    `measured` value, but a `limit`, and "<" or ">" in the column `censored`.
    """
    posterior = result.subject.posterior
    if posterior is None or (prediction := result.subject.predicted_data()) is None:
        return None
    table, likelihood = posterior.sensors.table(), posterior.likelihood
    if isinstance(values := likelihood.values, Censored):
        table["measured"] = np.where(values.sides, np.nan, values.numbers)
        table["censored"], table["limit"] = values.marks, np.where(values.sides, values.numbers, np.nan)
    elif values is not None:
        table["measured"] = values
    return table.assign(predicted=prediction, residual=likelihood.residuals(prediction))


def length_units(result: Result) -> dict[str, str]:
    """Return the units of those coordinates for which a result's sensors state one."""
    if isinstance(result, StoredFields):
        return result.about.get("units", {})
    posterior = result.subject.posterior
    return {} if posterior is None else posterior.sensors.length_units()


def common_unit(table: pd.DataFrame, column: str = "unit") -> str:
    """Return the unit that all rows of a table have in one of its `UNIT_COLUMNS`, or else ""."""
    units = table[column].unique() if column in table else []
    return units[0] if len(units) == 1 and isinstance(units[0], str) else ""


def with_unit(label: str, unit: str | None) -> str:
    """Return the label of an axis or a column, with its unit if that is known."""
    return f"{label} ({unit})" if unit else label
