"""Timing the stages of a job. Both libraries' drivers use this, each in its own environment."""

import gc
import json
import os
import resource
import subprocess
import time
import timeit
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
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

    @staticmethod
    def megabytes() -> float:
        """This process's peak so far."""
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

    def report(self, **results: Any) -> None:
        """Print one line of JSON."""
        print(json.dumps({"seconds": self.seconds, "megabytes": self.megabytes(), **results}))


def best_time(task: Callable[[], object], repeats: int = 7) -> float:
    """In seconds."""
    return min(timeit.repeat(task, "gc.enable()", number=1, repeat=repeats, globals={"gc": gc}))


def run_job(python: list[str], script: str, *arguments: Any) -> dict[str, Any]:
    """The report of a script in this folder, with one thread for each process."""
    command = [*python, str(Path(__file__).with_name(script)), *map(str, arguments)]
    output = subprocess.check_output(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, text=True)
    return json.loads(output.splitlines()[-1])


def print_table(title: str, columns: dict[str, dict[str, Any]]) -> None:
    print(f"\n| {title} | {' | '.join(columns)} |\n|---|{'---:|' * len(columns)}")
    for row in next(iter(columns.values())):
        print(f"| {row} | {' | '.join(str(column[row]) for column in columns.values())} |", flush=True)


def at_probes(coordinates: np.ndarray, values: np.ndarray, probes: list[list[float]]) -> list[float]:
    """The values at the nodes nearest to the probes."""
    return [float(values[np.abs(coordinates[:, : len(x)] - x).max(axis=1).argmin()]) for x in probes]
