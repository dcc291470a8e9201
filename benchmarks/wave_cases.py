"""The shots on which the wave model is timed beside Deepwave. Both codes' jobs use this, each in its own environment.

Each has one vertical force with Ricker's wavelet, and receivers of the vertical velocity. The unit of length is the
shortest wavelength: the least vs over 2.5 times the peak frequency. The last coordinate points up.
"""

import json
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from clock import Clock
from exact_waves import Solid, seismograms, unbounded

PEAK, DELAY, SAMPLING = 0.4, 3.0, 0.2
ROCK = Solid(vp=1.8, vs=1.0, density=1.0)
FIELDS = ("vs", "vp_over_vs", "density")


def ricker(t: np.ndarray) -> np.ndarray:
    square = (np.pi * PEAK * (t - DELAY)) ** 2
    return (1 - 2 * square) * np.exp(-square)


def uniform(x: np.ndarray) -> list[np.ndarray]:
    return [np.full(x[0].shape, each) for each in (ROCK.vs, ROCK.vp / ROCK.vs, ROCK.density)]


def basin(x: np.ndarray) -> list[np.ndarray]:
    """Slow sediments, 1.5 to 3 wavelengths deep, that pass smoothly into rock with 1.5 times their vs."""
    floor = 4.5 - 1.5 * np.exp(-(((x[0] - 10) / 3.5) ** 2))
    rock = (1 + np.tanh(floor - x[1])) / 2
    return [1 + 0.5 * rock, 1.9 - 0.2 * rock, 1 + 0.25 * rock]


@dataclass(frozen=True)
class Case:
    """A box from the origin to `size`, whose `medium` gives the `FIELDS` at x. All sides absorb, or all but the top."""

    size: tuple[int, ...]
    duration: float
    source: np.ndarray
    receivers: np.ndarray
    medium: Callable[[np.ndarray], list[np.ndarray]] = uniform
    has_surface: bool = False

    @property
    def times(self) -> np.ndarray:
        return np.arange(0, self.duration, SAMPLING)

    def exact(self) -> np.ndarray:
        """The traces, if the medium is uniform and has no surface."""
        offsets, up = self.receivers - self.source, np.eye(len(self.size))[-1]
        return seismograms(lambda s: unbounded(ROCK, offsets, up, s), ricker, self.times, 5 * PEAK, 1)[:, -1]

    def bump(self, x: np.ndarray) -> np.ndarray:
        """A smooth change between the source and the receivers, along which the codes' gradients are compared."""
        centre = (self.source + self.receivers[0]) / 2
        return np.exp(-sum((x[k] - each) ** 2 for k, each in enumerate(centre)) / 2)


def lattice(*axes: Any) -> np.ndarray:
    return np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).reshape(-1, len(axes))


# The places lie off the elements' nodes. They are multiples of 4 apart, so that a grid can have its nodes on them.
CASES = {
    "unbounded": Case((40, 20), 40, np.array([4.13, 12.07]), lattice(np.arange(12.13, 40, 4), [8.07, 12.07])),
    "surface": Case((20, 6), 24, np.array([2.13, 5.5]), lattice(np.arange(6.13, 20, 4), [5.5]), basin, True),
    "3D": Case(
        (12, 8, 8), 16, np.array([2.13, 2.11, 2.07]), lattice([6.13, 10.13], [2.11, 6.11], [2.07, 6.07])
    ),
}


def error(values: Any, reference: Any) -> float:
    """The relative L2 error."""
    return float(np.linalg.norm(np.subtract(values, reference)) / np.linalg.norm(reference))


def report(job_type: Callable[..., Any]) -> None:
    """Run the job that the command line gives, and print a line of JSON. Call this just after the imports.

    The arguments are the case, the CPU seconds for which each task is repeated, and the job's settings in JSON. A job
    has the tasks `predict` and `gradient`, of which the least time counts, and `results` and a `description`.
    """
    imported, (case, patience, settings) = Clock.megabytes(), sys.argv[1:]
    job = job_type(CASES[case], **json.loads(settings))
    found = job.results() | job.description
    for task in (job.predict, job.gradient):
        seconds: list[float] = []
        while sum(seconds) < float(patience):
            began = time.process_time()
            task()
            seconds.append(time.process_time() - began)
        found[task.__name__] = min(seconds, default=None)
    print(
        json.dumps(found | {"megabytes": Clock.megabytes(), "imported": imported}, default=np.ndarray.tolist)
    )
