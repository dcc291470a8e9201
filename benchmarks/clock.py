"""Timing the stages of a job. Both libraries' drivers use this, each in its own environment."""

import json
import resource
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

STAGES = ("setup", "map", "laplace", "variance", "draws")


class Clock:
    def __init__(self) -> None:
        self.seconds = dict.fromkeys(STAGES, 0.0)

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.seconds[name] += time.perf_counter() - began

    def report(self, **results: Any) -> None:
        """Print one line of JSON."""
        megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(json.dumps({"seconds": self.seconds, "megabytes": megabytes, **results}))


def at_probes(coordinates: np.ndarray, values: np.ndarray, probes: list[list[float]]) -> list[float]:
    """The values at the nodes nearest to the probes."""
    return [float(values[np.abs(coordinates[:, : len(x)] - x).max(axis=1).argmin()]) for x in probes]
