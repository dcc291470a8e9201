"""What a result says of the materials of its level-set prior."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pandas as pd
from mpi4py import MPI

from infdim_bayes.core.sensors import Points
from infdim_bayes.errors import InputError
from infdim_bayes.fem.evaluate import PointsLike, as_points
from infdim_bayes.fem.field_space import FieldSpace
from infdim_bayes.fem.point_operator import basis_inside
from infdim_bayes.inference.results import INTERVAL, Result, diagnosis_of, readable
from infdim_bayes.linalg.blocks import Block, Space
from infdim_bayes.materials.probabilities import Basis, DrawnMaterials, Probabilities
from infdim_bayes.runtime.checks import Array, finite_array

type Outside = Literal["missing", "nearest"]

PRESENT = 1e-3
"""A material counts as present if it fills more than this share of the mesh."""
MOST_PROBABLE = "most_probable"
"""The name, in tables and files, of the index of the most probable material."""


@dataclass(frozen=True)
class Description:
    """The part of `Materials` that is plain words and numbers, and is stored as such.

    Attributes:
        method: What the probabilities come from, as `Materials.method` lists.
        faults: The reasons not to rely on them.
        numbers: Those that describe the method's work.
    """

    names: list[str]
    method: str
    faults: list[str]
    numbers: dict[str, Any]


class Materials(Result):
    """The sharp materials of a `LevelSet`, as `result.materials()` gives them. All ranks call its methods together.

    `plot`, `tabulate` and `export` take it.

    Attributes:
        names: Those of the materials, in the prior's order. Indices count from 0 in that order.
        areas: Each material's area in each draw, of the shape (draws, materials). It is a length in one dimension, a
            volume in three, and the number of entries in an array.
        values: Each material's value in each draw, in the same shape. Of a field, it is the mean over the material.
        weights: Those of the draws, which sum to 1.
        method: "prior", "map", "draws" for those of a sampler, "linearized" for chains that refine a Gaussian
            approximation, or "gaussian" for such an approximation itself.
        converged: Whether the probabilities and intervals can be relied on.
        diagnosis: The reasons if not.
    """

    title = "Materials"
    default_plot = "materials"

    def __init__(
        self,
        space: Space,
        description: Description,
        probabilities: Probabilities,
        statistics: Array,
        drawn: DrawnMaterials | None = None,
    ) -> None:
        self.space, self.description, self.statistics = space, description, statistics
        self._probabilities, self._drawn = probabilities, drawn
        self.names, self.method = tuple(description.names), description.method
        self.weights, (self.areas, self.values) = statistics[:, 0], np.hsplit(statistics[:, 1:], 2)
        self.converged, self.diagnosis = not description.faults, diagnosis_of(description.faults)

    def described(self, description: Description) -> "Materials":
        """Return the same materials with another description."""
        return Materials(self.space, description, self._probabilities, self.statistics, self._drawn)

    @property
    def comm(self) -> MPI.Comm:
        return self.space.groups.world_of(self.space.comm)

    def probabilities(self, points: PointsLike | None = None, *, outside: Outside = "missing") -> Any:
        """Return each material's probability at points, or at the nodes.

        Args:
            points: As for `evaluate`, or any array whose last axis has the coordinates, such as a grid of pixels.
            outside: A point outside the mesh gets NaN if this is "missing", and the answer of the "nearest" place
                otherwise.

        Returns:
            On every rank, an array in the shape of the points, whose last axis has the materials. Without points, a
            field for each material, by its name.

        Raises:
            InputError: If the points are not as described.
        """
        if points is None:
            return {name: self.space.wrap(p, name) for name, p in zip(self.names, self.nodal.T, strict=True)}
        basis, is_inside = self._located(points, outside)
        return self._gathered(self._probabilities(basis), is_inside, np.nan)

    def most_probable(self, points: PointsLike | None = None, *, outside: Outside = "missing") -> Any:
        """Return the index of the most probable material at points, or at the nodes.

        Args:
            points: As for `probabilities`.
            outside: As for `probabilities`, with -1 in place of NaN.

        Returns:
            On every rank, whole numbers in the shape of the points. Without points, a field.

        Raises:
            InputError: If the points are not as described.
        """
        if points is None:
            return self.space.wrap(self.nodal.argmax(axis=1).astype(float), MOST_PROBABLE)
        basis, is_inside = self._located(points, outside)
        return self._gathered(self._probabilities(basis).argmax(axis=1), is_inside, -1)

    def classes(self, points: PointsLike, *, outside: Outside = "missing") -> np.ndarray:
        """Return the index of the material at points in each draw, for decisions that depend on several places.

        Args:
            points: As for `probabilities`.
            outside: As for `most_probable`.

        Returns:
            On every rank, small whole numbers with an axis for the draws, and then the shape of the points. The draws
            have the `weights`.

        Raises:
            InputError: If the points are not as described, or the result was loaded without its posterior.
        """
        if self._drawn is None:
            raise InputError(
                "stored fields hold no draws of the materials; load the result with its own posterior"
            )
        basis, is_inside = self._located(points, outside)
        own = np.hstack([indices for _, indices in self._drawn.indices(basis)])
        return np.moveaxis(self._gathered(own, is_inside, -1), -1, 0)

    def _located(self, points: PointsLike, outside: Outside) -> tuple[Basis, np.ndarray]:
        """Return the basis at this rank's share of the points that count as inside, and which of all points do."""
        if outside not in ("missing", "nearest"):
            raise InputError(f"outside must be 'missing' or 'nearest', not {outside!r}")
        if not isinstance(space := self.space, FieldSpace):
            raise InputError("these materials fill an array, which has no points; leave the points out")
        shape: tuple[int, ...] = (-1,)
        if (
            isinstance(points, np.ndarray | list | tuple)
            and (grid := finite_array("points", points)).ndim > 2
        ):
            points, shape = grid.reshape(-1, grid.shape[-1]), grid.shape[:-1]
        sensors: Points = as_points(points, space)
        basis, is_inside = basis_inside(sensors, space, np.inf if outside == "nearest" else sensors.snap)
        return basis, is_inside.reshape(shape)

    def _gathered(self, own: np.ndarray, is_inside: np.ndarray, missing: float) -> np.ndarray:
        values = np.full((*is_inside.shape, *own.shape[1:]), missing, own.dtype)
        values[is_inside] = np.concatenate(self.space.comm.allgather(own))
        return values

    @cached_property
    def nodal(self) -> Array:
        """The probabilities by owned node and material."""
        return self._probabilities(None)

    def columns(self, basis: Basis = None) -> dict[str, Array]:
        """Return the probabilities and the most probable material at this rank's places, by their names in files."""
        chances = self.nodal if basis is None else self._probabilities(basis)
        labels = [f"probability of {printable(name)}" for name in self.names]
        return dict(
            zip([*labels, MOST_PROBABLE], [*chances.T, chances.argmax(axis=1).astype(float)], strict=True)
        )

    def fields(self) -> dict[str, Block]:
        """Return the `columns` at the nodes, as vectors."""
        return {name: Block(self.space, column) for name, column in self.columns().items()}

    def table(self) -> pd.DataFrame:
        """Return a row for each material.

        Returns:
            Its `name`; the median `value` and `area`, each with the `_lower` and `_upper` end of its central 95 %
            interval; and its `presence`, the probability that it fills more than 0.1 % of the mesh. A MAP point has
            NaN for the intervals.
        """
        table = pd.DataFrame({"name": self.names})
        for name, draws in (("value", self.values), ("area", self.areas)):
            levels = [0.5, *INTERVAL.values()]
            middle, *ends = np.quantile(draws, levels, axis=0, weights=self.weights, method="inverted_cdf")
            table[name] = middle
            for side, end in zip(INTERVAL, ends, strict=True):
                table[f"{name}_{side}"] = np.nan if self.method == "map" else end
        is_present = self.areas > PRESENT * self.areas.sum(axis=1, keepdims=True)
        return table.assign(presence=np.average(is_present, axis=0, weights=self.weights))

    def summary(self) -> dict[str, Any]:
        """Return the numbers that describe the materials, in a form that JSON can hold.

        Returns:
            The rows of `table` as `materials`, with None for NaN, and how they were found.
        """
        table = self.table()
        rows = table.astype(object).where(table.notna(), None).to_dict("records")
        verdict = {"method": self.method, "converged": self.converged, "diagnosis": self.diagnosis}
        return {"materials": rows, **verdict, "draws": len(self.weights), **self.description.numbers}

    def _shown(self) -> tuple[str, dict[str, Any], str]:
        def estimate(row: dict[str, Any], name: str) -> str:
            middle, lower, upper = (row[name + side] for side in ("", "_lower", "_upper"))
            return f"{name} {middle:.4g}" + (f" ({lower:.4g} to {upper:.4g})" if lower != upper else "")

        heading, summary, _ = super()._shown()
        rows = {
            printable(row["name"]): f"{estimate(row, 'value')}, {estimate(row, 'area')}"
            for row in summary.pop("materials")
        }
        del summary["converged"]
        return heading, rows, ", ".join(f"{name} {readable(value)}" for name, value in summary.items())


def printable(name: str) -> str:
    """Return a name with the characters written out that XML, UTF-8 or a label of one line cannot hold."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]", lambda found: ascii(found[0])[1:-1], name)
