"""The echoes of the perfectly matched layer, and the energy that is left after long runs.

The slowest wave has about the speed 1 and the wavelet reaches the frequency 1, so lengths are in shortest wavelengths.
An echo is the relative L2 difference from the traces on a mesh of the same cells that no echo can cross in time.
"""

import argparse
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from dolfinx import mesh
from mpi4py import MPI

import infdim_bayes as ib
from infdim_bayes.physics.seismic.solver.leapfrog import Wave, scale_for
from infdim_bayes.physics.seismic.solver.shots import loads_of

RICKER = ib.ricker(0.4)


def gaussian(t: np.ndarray) -> np.ndarray:
    return np.exp(-(((t - 3) / 0.7) ** 2))


def soft_layer(contrast: float, depth: float) -> Callable:
    return lambda x: np.where(x[-1] > -depth, 1.0, contrast)


def slope(*rises: float) -> Callable:
    """The warp that tilts the top and the bottom of a box, and leaves its sides upright."""
    return lambda x: np.vstack([x[:-1], x[-1] + np.array(rises) @ x[:-1]])


def rough(std: float, seed: int = 0) -> Callable:
    """A log-normal field with the median 1.5 and wavelengths of 1 and more."""
    random = np.random.default_rng(seed)
    k, phases = 2.5 * random.normal(size=(60, 3)), random.uniform(0, 2 * np.pi, (60, 1))
    return lambda x: 1.5 * np.exp(std * np.cos(k[:, -len(x) :] @ x + phases).sum(axis=0) / np.sqrt(30))


@dataclass(frozen=True)
class Case:
    """One oblique force, or one source in the water, in a box whose top is at the height 0.

    Attributes:
        extent: The lengths of the box.
        size: That of its cells.
        source: Its place. The receivers lie on a line from there to `last`, and on one across the box.
        free: The number of free surfaces: the top, and then the bottom.
        ratio: vp / vs.
        water: The depth of a sea.
        warp: Moves the vertices, whose coordinates are its rows.
        duration: That of the record. By default the slowest waves cross the box.
    """

    extent: tuple[float, ...] = (24, 8)
    size: float = 2 / 3
    source: tuple[float, ...] = (2.1, -4.1)
    last: tuple[float, ...] = (22, -4)
    free: int = 0
    vs: Any = 1.0
    ratio: Any = 1.8
    water: float = 0.0
    quality: float | None = None
    wavelet: Callable = RICKER
    warp: Callable | None = None
    duration: float | None = None
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def corners(self) -> np.ndarray:
        return (
            np.array([0 * np.array(self.extent), self.extent])
            - np.eye(len(self.extent))[-1] * self.extent[-1]
        )

    @property
    def times(self) -> np.ndarray:
        return np.arange(0, self.duration or 8 + self.extent[0] / 0.9, 0.2)

    @property
    def is_wet(self) -> bool:
        return self.water > 0 and self.source[-1] > -self.water

    def places(self) -> np.ndarray:
        """The source, and then the receivers that are in the same phase."""
        line = self.source + np.linspace(0.25, 1, 6)[:, None] * np.subtract(self.last, self.source)
        across = self.corners[0] + np.linspace(0.03, 0.97, 4)[:, None] * self.extent
        places = np.vstack([self.source, line, across])
        return places[(places[:, -1] > -self.water) == self.is_wet] if self.water else places

    def model(self, comm: MPI.Comm, margin: int = 0, **options: Any) -> ib.ElasticWaves:
        """The model, with so many more cells beyond each absorbing side. They continue the medium at that side."""
        corners, dim = self.corners, len(self.extent)
        added = np.full((2, dim), margin)
        added[2 - self.free :, -1] = 0
        counts = np.ceil(np.array(self.extent) / self.size - 1e-9).astype(int)
        outer = corners + added * [[-1], [1]] * self.extent / counts
        make = mesh.create_rectangle if dim == 2 else mesh.create_box
        kind = mesh.CellType.quadrilateral if dim == 2 else mesh.CellType.hexahedron
        box = make(comm, outer, counts + added.sum(axis=0), kind)
        absorbing: Any = "sides" if self.free else "all"
        if self.free == 2:
            absorbing = mesh.locate_entities_boundary(
                box, dim - 1, lambda x: np.isclose(x[: dim - 1, None], outer.T[:-1, :, None]).any(axis=(0, 1))
            )
        places, is_wet = self.places(), self.is_wet
        if self.warp:
            box.geometry.x[:, :dim], places = self.warp(box.geometry.x[:, :dim].T).T, self.warp(places.T).T

        def value(given: Any, x: np.ndarray) -> np.ndarray:
            inside = np.clip(x[:dim], *corners[..., None]) if margin else x[:dim]
            return given(inside) if callable(given) else np.full(x.shape[1], float(given))

        medium = ib.Medium(
            vs=lambda x: value(self.vs, x),
            vp=lambda x: value(self.vs, x) * value(self.ratio, x),
            density=2.0,
            qs=self.quality,
        )
        return ib.ElasticWaves(
            box,
            medium.under_water(-self.water, vp=1.05, density=1.1) if self.water else medium,
            ib.PressureSource(places[0], 1.0, self.wavelet)
            if is_wet
            else ib.PointForce(places[0], [0.6, 0.5, 0.8][-dim:], self.wavelet),
            places[1:],
            self.times,
            absorbing=absorbing,
            **{"quantity": "pressure" if is_wet else "velocity", **self.options, **options},
        )

    def reference(self, comm: MPI.Comm, degree: int) -> np.ndarray:
        """The traces without echoes. In 3D, a smaller mesh with a deep layer stands for the large one."""
        if len(self.extent) == 3:
            return self.model(comm, 3, degree=degree, layer=6)()[0]
        x = np.linspace(*self.corners, 50).T
        fastest = np.max(
            np.multiply(*(each(x) if callable(each) else each for each in (self.vs, self.ratio)))
        )
        margin = int(fastest * self.times[-1] / (2 * self.size))
        return self.model(comm, margin, degree=degree, layer=0)()[0]


def echoes(traces: np.ndarray, reference: np.ndarray) -> tuple[float, float]:
    """The relative difference of all traces, and that at the worst receiver."""
    misfits, norms = (
        np.linalg.norm(each.reshape(len(each), -1), axis=1) for each in (traces - reference, reference)
    )
    return float(np.linalg.norm(misfits) / np.linalg.norm(norms)), float((misfits / norms).max())


def energies(model: ib.ElasticWaves, steps: int) -> np.ndarray:
    """The kinetic energy in the mesh and in the layer, at each tenth step, over its peak.

    That of the water is the one of its compression. The potential energy of a solid's waves is about as large.
    """
    own, acquisition = model.simulation(False)
    scheme, elements = own.scheme(own.reference), own.elements
    loads = loads_of(acquisition.shots(slice(1))[0], acquisition.timing(scheme.step, 1))
    loads = loads[0], np.pad(loads[1], ((0, steps), (0, 0)))
    wave, history = Wave(scheme, loads, None, scale_for(scheme, loads)), []
    u, p = (each.field.u for each in wave.phases)
    masses = scheme.operator.solid.mass.repeat(elements.solid.width) / scheme.step**2
    for step in range(10, steps + 1, 10):
        wave.advance(step - 1)
        before = u.astype(float)
        wave.advance(step)
        history.append(masses @ (u - before) ** 2 + scheme.operator.water.mass @ p.astype(float) ** 2)
    total = elements.comm.allreduce(np.array(history))
    return total / total[: own.steps // 10].max()


SURFACE = Case(free=1, source=(2.1, -0.2), last=(23, 0))
SEA = Case(free=1, water=2, vs=1.4, source=(2.1, -0.4), last=(23, -0.5))
SMALL = replace(SURFACE, extent=(6, 4), source=(1.1, -0.2), last=(5.8, 0))
CUBE = Case((8, 4, 3), 0.5, (1.1, 1.1, -0.2), (7.5, 1, 0), free=1, options={"degree": 4})
ECHOES = {
    "open": Case(),
    "grazing": Case(source=(2.1, -0.5), last=(23, -0.5)),
    "receivers on a side": replace(SMALL, size=0.4, free=0),
    "thin slab": Case((40, 2), source=(2.1, -1.1), last=(39, -0.8), size=0.6),
    "Rayleigh waves": SURFACE,
    "shallow half-space": replace(SURFACE, extent=(24, 2)),
    "vp/vs 5": replace(SURFACE, extent=(12, 4), last=(11.5, 0), ratio=5, size=0.5),
    "speed triples with depth": replace(SURFACE, extent=(16, 6), last=(15.5, 0), vs=lambda x: 1 - x[-1] / 3),
    "soft layer": replace(SURFACE, extent=(16, 6), last=(15.5, 0), vs=soft_layer(2, 2)),
    "sea": SEA,
    "Scholte waves": replace(SEA, vs=0.9, ratio=2.5, source=(2.1, -2.1), last=(23, -2), size=0.5),
    "Q 20": replace(SURFACE, quality=20),
    "fine mesh": replace(SMALL, size=0.125, options={"degree": 4}),
    "displacement of a Gaussian": replace(SURFACE, wavelet=gaussian, options={"quantity": "displacement"}),
    "plate": replace(SURFACE, free=2, extent=(16, 2), last=(15.5, 0)),
    "soft layer, 1 : 5": replace(SMALL, vs=soft_layer(5, 4 / 3), size=4 / 9, options={"degree": 4}),
    "graded cells": replace(SMALL, size=0.5, warp=lambda x: x - 0.6 * np.clip(x, -1, 1)),
    "sheared cells": replace(SMALL, size=0.4, free=0, warp=lambda x: x + np.outer([0.4, 0], x[1])),
    "sides that lean by 6 degrees": replace(SMALL, size=0.5, warp=lambda x: x + np.outer([0.1, 0], x[1])),
    "a slope of 10 degrees": replace(SMALL, size=0.5, warp=slope(0.18)),
    "a slope of 35 degrees": replace(SMALL, size=0.4, warp=slope(0.7)),
    "a slope of 54 degrees": replace(SMALL, size=0.2, warp=slope(1.4), options={"degree": 4}),
    "degree 2": replace(SMALL, size=0.125, options={"degree": 2}),
    "degree 3": replace(SMALL, size=0.3, options={"degree": 3}),
    "degree 6": replace(SURFACE, size=1, options={"degree": 6}),
    "3D": CUBE,
    "3D, with a slope": replace(CUBE, warp=slope(0.2, -0.15)),
}


def disc(x: np.ndarray) -> np.ndarray:
    """Round the box of `SMALL` off to a disc."""
    a, b = x[0] / 3 - 1, x[1] / 2 + 1
    return 2 * np.array([a * np.sqrt(1 - b**2 / 2), b * np.sqrt(1 - a**2 / 2)])


def hills(x: np.ndarray) -> np.ndarray:
    """Bend a box, so that its top meets each side at a slope that varies along the side."""
    return x + np.outer([0, 0, 1], 0.3 * x[0] + 0.15 * np.sin(1.5 * x[0] + 2 * x[1]))


LONG_RUNS = {
    "open": replace(SMALL, free=0),
    "free surface": SMALL,
    "vp/vs 5": replace(SMALL, ratio=5),
    "speed triples with depth": replace(SMALL, vs=lambda x: 1 - x[-1] / 2),
    "soft layer, 1 : 2": replace(SMALL, vs=soft_layer(2, 4 / 3)),
    "soft layer, 1 : 5": replace(
        SMALL, vs=soft_layer(5, 4 / 3), ratio=lambda x: np.where(x[-1] > -4 / 3, 3, 1.8)
    ),
    "soft layer, 1 : 8": replace(SMALL, vs=soft_layer(8, 4 / 3)),
    "buried channel": replace(SMALL, vs=lambda x: np.where(abs(x[-1] + 2) < 2 / 3, 1, 2.0)),
    "rough, 15 %": replace(SMALL, vs=rough(0.15)),
    "rough, 30 %": replace(SMALL, vs=rough(0.3, 1), size=0.5),
    "sea": replace(SMALL, water=4 / 3, vs=1.4, last=(5.8, -0.3)),
    "Scholte waves": replace(SMALL, water=4 / 3, vs=0.8, ratio=3, source=(1.1, -1.4), last=(5.8, -1.4)),
    "Q 20": replace(SMALL, quality=20),
    "plate": replace(SMALL, free=2, extent=(6, 2)),
    "topography": replace(SMALL, warp=lambda x: x + np.outer([0, 0.5], np.sin(x[0]) * (1 + x[1] / 4))),
    "sheared cells": replace(SMALL, free=0, warp=lambda x: x + np.outer([0.4, 0], x[1])),
    "sides that lean by 6 degrees": replace(SMALL, warp=lambda x: x + np.outer([0.1, 0], x[1])),
    "a slope of 35 degrees": replace(SMALL, warp=slope(0.7)),
    "a slope of 54 degrees": replace(SMALL, size=0.4, warp=slope(1.4)),
    "a slope over a level bottom": Case(
        free=1, warp=lambda x: x + np.outer([0, 0.73], np.minimum(x[0], 4) * (1 + x[1] / 8))
    ),
    "a steep hill in the bottom": Case(
        size=0.4, free=1, warp=lambda x: x + np.outer([0, 4], np.exp(-((x[0] / 2 - 6) ** 2)))
    ),
    "a soft layer on a slope": replace(
        SMALL, vs=lambda x: soft_layer(2, 4 / 3)(slope(-0.4)(x[:2])), warp=slope(0.4)
    ),
    "graded cells": replace(SMALL, warp=lambda x: np.array([x[0], x[1] * (0.2 - x[1] / 5)])),
    "disc": replace(SMALL, free=0, warp=disc, source=(2.1, -1.2), last=(5, -1)),
    "fine mesh": replace(SMALL, extent=(1, 0.6), size=0.1, source=(0.3, -0.1), last=(0.9, 0)),
    "3D": replace(CUBE, extent=(2, 2, 4 / 3), last=(1.9, 1, 0)),
    "3D, with hills": replace(CUBE, extent=(2, 2, 4 / 3), last=(1.9, 1, -0.1), warp=hills),
}

COARSE = {"degree": 4, "highest_frequency": 0.3}
"""The long runs take these options, which let the wavelet excite waves that the mesh does not resolve."""

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["echoes", "energies"])
    parser.add_argument("--cases", default="", help="a regular expression for their names")
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--precision", default="single", choices=["single", "double"])
    args, world = parser.parse_args(), MPI.COMM_WORLD
    cases = ECHOES if args.what == "echoes" else LONG_RUNS
    for name in filter(re.compile(args.cases).search, cases):
        model = cases[name].model(world, precision=args.precision, **({} if cases is ECHOES else COARSE))
        if args.what == "echoes":
            found = "echo {:.2%}, and {:.2%} at the worst receiver".format(
                *echoes(model()[0], cases[name].reference(world, model.degree))
            )
        else:
            tenths = energies(model, args.steps).reshape(10, -1).max(axis=1)
            found = f"energy at most {tenths[1:].max():.0e} after the first tenth, and {tenths[-1]:.0e} in the last"
        if world.rank == 0:
            print(
                f"{name:27} degree {model.degree}  {model.discretization.elements.layer} cells  {found}",
                flush=True,
            )
