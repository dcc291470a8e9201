"""The fields and arrays that stand for a result, in files and in pictures."""

from typing import Any

from dolfinx import fem
from mpi4py import MPI

from ..core.distribution import Distribution
from ..errors import InputError
from ..inference.results import MapResult
from .surfaces import patches

type Parts = dict[str, dict[str, Any]]
"""For each part of the parameter, its mean and the like. A parameter without parts has the one part ""."""


def parts_of(result: Any, caller: str) -> Parts:
    if isinstance(result, MapResult):
        values = {"map": result.point}
    elif isinstance(result, Distribution):
        values = {"mean": result.mean, "std": result.std(), "variance": result.variance()}
    else:
        raise InputError(
            f"{caller} takes a MAP result, an approximation, draws of a sampler or a prior, "
            f"not a {type(result).__name__}"
        )
    first = next(iter(values.values()))
    if not isinstance(first, dict):
        return {"": values}
    return {name: {key: value[name] for key, value in values.items()} for name in first}


def communicator(result: Any) -> MPI.Comm:
    return (
        result.posterior.comm
        if hasattr(result, "posterior")
        else result.space.groups.world_of(result.space.comm)
    )


def shown(parts: Parts) -> Parts:
    """What a picture shows, with each field as `Patches` on rank 0. Collective."""
    return {
        name: {
            key: patches(value) if isinstance(value, fem.Function) else value
            for key, value in part.items()
            if key != "variance"
        }
        for name, part in parts.items()
    }
