"""All that is shown of a result, collected by all ranks so that rank 0 can draw it alone."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from mpi4py import MPI

from infdim_bayes.fem.field_space import FieldSpace
from infdim_bayes.inference.results import Result
from infdim_bayes.io.plotting.slicing import Cut, Patches, patches
from infdim_bayes.io.presentation import Parts, data_fit
from infdim_bayes.linalg.blocks import Block
from infdim_bayes.materials.result import Materials
from infdim_bayes.runtime.checks import Array

HALFWAY: list[Cut] = [("z", None), ("y", None), ("x", None)]
"""The slices of a solid that are drawn by default."""
SHOWN_DRAWS = 3
"""The draws that are shown with a field on a line. More would hide its band."""


class Drawn(NamedTuple):
    """A field, or one slice of it, as rank 0 draws it.

    Attributes:
        name: The name of the part.
        keys: The names of the first columns of the patches' values. Any further columns are draws.
        patches: The geometry and the values.
        is_first: Whether it is the first slice of its field, which the overview shows.
    """

    name: str
    keys: list[str]
    patches: Patches
    is_first: bool


@dataclass
class Scene:
    """All that is shown of one result.

    Attributes:
        result: The result itself.
        sensors: The places of the point sensors, each once, with three coordinates.
        fit: The table of `data_fit`, if there is one.
        table: The result's own table, if it has one.
        fields: The parts that are fields. Only rank 0 has them.
        ranges: For each of those parts, its "size", and the least and the greatest value of each statistic.
        arrays: The parts that are arrays.
        materials: Those of each part that has a level set.
        material_maps: Their probabilities, where the part is a field. Only rank 0 has them.
    """

    result: Result
    sensors: Array
    fit: pd.DataFrame | None
    table: pd.DataFrame | None
    fields: list[Drawn] = field(default_factory=list)
    ranges: dict[str, dict[str, Any]] = field(default_factory=dict)
    arrays: Parts = field(default_factory=dict)
    materials: dict[str, Materials] = field(default_factory=dict)
    material_maps: list[Drawn] = field(default_factory=list)


def scene_of(
    result: Result,
    parts: Parts,
    materials: dict[str, Materials],
    cuts: list[Cut] = HALFWAY,
    *,
    has_fit: bool = True,
) -> Scene:
    """Collect what is shown of a result. Collective.

    Args:
        result: What is shown.
        parts: Its statistics of the parameter, or none if no field is to be drawn.
        materials: Those of each part, or none if they are not to be drawn.
        cuts: Where solids are sliced.
        has_fit: Whether to find the fit to the data, which may cost a solve.
    """
    posterior, distribution = result.subject.posterior, result.distribution
    sensors = np.empty((0, 3)) if posterior is None else posterior.sensors.places()
    table = None if isinstance(result, Materials) else result.table()
    scene = Scene(result, sensors, data_fit(result) if has_fit else None, table, materials=materials)
    for name, found in materials.items():
        if isinstance(space := found.space, FieldSpace):
            for index, each in enumerate(patches(Block(space, found.nodal), space, cuts)):
                scene.material_maps.append(Drawn(name, list(found.names), each, is_first=index == 0))
    for name, part in parts.items():
        block = Block.join(list(part.values()))
        if not isinstance(space := block.space, FieldSpace):
            scene.arrays[name] = part
            continue
        scene.ranges[name] = {"size": space.size, **dict(zip(part, _extremes(block), strict=True))}
        is_line = space.mesh.topology.dim == 1
        if is_line and distribution is not None and (draws := distribution.example_draws(SHOWN_DRAWS)):
            block = Block.join([block, draws.by_part()[name]])
        for index, each in enumerate(patches(block, space, cuts)):
            scene.fields.append(Drawn(name, list(part), each, is_first=index == 0))
    return scene


def _extremes(block: Block) -> list[tuple[float, float]]:
    """Return the least and the greatest value of each column, over all ranks."""
    ends = np.array([sign * block.array for sign in (-1, 1)]).max(axis=1, initial=-np.inf).copy(order="C")
    block.space.comm.Allreduce(MPI.IN_PLACE, ends, MPI.MAX)
    return list(zip(-ends[0], ends[1], strict=True))
