"""The traces' error against closed forms, on the coarsest mesh that `ElasticWaves` accepts at each degree.

The slowest wave has about the speed 1 and the wavelets reach the frequency 1, so lengths are in shortest wavelengths.
"""

import argparse
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from dolfinx import mesh
from exact_waves import Sea, Solid, seismograms, unbounded
from mpi4py import MPI

import infdim_bayes as ib

RICKER = ib.ricker(0.4)
KNOTS = np.arange(0, 7, 0.1)
WAVELETS: dict[str, Callable] = {
    "ricker": RICKER,
    "gaussian": lambda t: np.exp(-(((t - 3) / 0.7) ** 2)),
    "burst": lambda t: np.sin(5 * t) * np.exp(-(((t - 7) / 2) ** 2)),
    "table": RICKER,
}
WATER = {"vp": 1.05, "density": 1.2}
QUANTITIES = ("displacement", "velocity", "acceleration")


@dataclass(frozen=True)
class Case:
    """One shot, and receivers out to the distance `reach`, in a box that is no larger than they need.

    Attributes:
        top: "open" for an unbounded solid, "free" for a half-space, or "water" for a sea over it.
        source: "force", "explosion" on a vertex of the mesh, or "pressure" in the water.
        shear: How far the cells lean, for each unit of height.
    """

    top: str = "open"
    solid: Solid = Solid(1.8, 1.0, 2.0)  # noqa: RUF009
    source: str = "force"
    wavelet: str = "ricker"
    quantity: str = "velocity"
    reach: float = 20.0
    dim: int = 2
    shear: float = 0.0

    @property
    def depth(self) -> float:
        return 2.5 if self.top == "water" else 0.0

    @property
    def times(self) -> np.ndarray:
        return np.arange(0, (14 if self.wavelet == "burst" else 6) + self.reach / 0.85, 0.2)

    def places(self) -> tuple[np.ndarray, np.ndarray]:
        """The source and the receivers."""
        x = self.reach * np.array([0.6, 0.73, 0.87, 1.0])
        if self.top == "open":
            angles = np.radians([35, 20, 10, 0])
            source, receivers = [0.0, -self.reach * 0.4], x * [np.cos(angles), np.sin(angles)]
            receivers[1] += source[1]
        else:
            source = [0.0, -0.37 if self.source == "pressure" else -self.depth - 0.21]
            receivers = np.array([x, 0 * x - (0.53 if self.quantity == "pressure" else self.depth)])
        both = np.vstack([source, receivers.T])
        both = both if self.dim == 2 else np.insert(both, 1, 0.1 * both[:, 0], axis=1)
        return both[0], both[1:]

    def exact(self) -> np.ndarray:
        """The traces, by receiver, component and time."""
        (source, receivers), axes = self.places(), np.eye(self.dim)

        def solution(s: np.ndarray) -> np.ndarray:
            if self.top != "open":
                force = None if self.source == "pressure" else axes[-1]
                waves = Sea(self.solid, self.depth, **WATER).waves(source, receivers, s, force)
                waves *= WATER["density"] if force is None else 1
                return waves[:, -1:] if self.quantity == "pressure" else waves[:, :-1]
            if self.source == "force":
                return unbounded(self.solid, receivers - source, axes[-1], s)
            pairs = np.vstack([axes, -axes])
            return sum(unbounded(self.solid, receivers - source - 1e-4 * e, e, s) for e in pairs) / 2e-4

        derivative = 0 if self.quantity == "pressure" else QUANTITIES.index(self.quantity)
        return seismograms(solution, WAVELETS[self.wavelet], self.times, 2.0, derivative)

    def model(self, comm: MPI.Comm, size: float, **options: Any) -> ib.ElasticWaves:
        """The model on cells whose longest edge is `size`."""
        source, receivers = self.places()
        height = size / np.hypot(1, self.shear)
        height = self.depth / np.ceil(self.depth / height) if self.depth else height
        steps = np.append(np.full(self.dim - 1, size), height)
        anchor = source - (0 if self.source == "explosion" else 0.3 * steps)
        anchor[-1] *= self.top == "open"
        places = np.vstack([source, receivers]) - anchor
        places[:, 0] -= self.shear * places[:, -1]
        places[:, -1] = np.minimum(places[:, -1], np.inf if self.top == "open" else -self.depth)
        lower, upper = (
            np.floor((places.min(axis=0) - 1.5) / steps),
            np.ceil((places.max(axis=0) + 1.5) / steps),
        )
        upper[-1] *= self.top == "open"
        corners, cells = [lower * steps, upper * steps], (upper - lower).astype(int)
        if self.dim == 2:
            box = mesh.create_rectangle(comm, corners, cells, mesh.CellType.quadrilateral)
        else:
            box = mesh.create_box(comm, corners, cells, mesh.CellType.hexahedron)
        box.geometry.x[:, 0] += self.shear * box.geometry.x[:, self.dim - 1]
        box.geometry.x[:, : self.dim] += anchor

        is_lossy = np.isfinite(self.solid.qs)
        medium = ib.Medium(**dict(list(vars(self.solid).items())[: None if is_lossy else 3]))
        wavelet = (KNOTS, RICKER(KNOTS)) if self.wavelet == "table" else WAVELETS[self.wavelet]
        kinds = {"force": ib.PointForce, "explosion": ib.MomentTensor, "pressure": ib.PressureSource}
        return ib.ElasticWaves(
            box,
            medium.under_water(-self.depth, **WATER) if self.depth else medium,
            kinds[self.source](source, np.eye(self.dim)[-1] if self.source == "force" else 1.0, wavelet),
            receivers,
            self.times,
            quantity=self.quantity,
            absorbing="all" if self.top == "open" else "sides",
            **options,
        )

    def coarsest(self, comm: MPI.Comm, degree: int) -> tuple[float, ib.ElasticWaves]:
        """The longest cell that is accepted, found by doing as the refusals say, and its model."""
        size = 0.4 * degree
        while True:
            try:
                return size, self.model(comm, size, degree=degree)
            except ib.InputError as refusal:
                if not (found := re.search(r"at most (\S+) long", str(refusal))):
                    raise
                size = 0.999 * min(size, float(found[1]))

    def errors(self, model: ib.ElasticWaves) -> np.ndarray:
        """The relative L2 error at each receiver."""
        exact = self.exact()
        misfit = model()[0].reshape(exact.shape) - exact
        return np.linalg.norm(misfit, axis=(1, 2)) / np.linalg.norm(exact, axis=(1, 2))


LOSSY = Solid(1.8, 1.0, 2.0, qp=40, qs=20, reference_frequency=0.4)
SEA = Case("water", Solid(2.6, 1.4, 2.0), "pressure", quantity="pressure", reach=15)
CASES = {
    "unbounded": Case(),
    "unbounded, long": Case(reach=60),
    "unbounded, vp/vs 3": Case(solid=Solid(3, 1, 2)),
    "unbounded, vp/vs 6": Case(solid=Solid(6, 1, 2), reach=12),
    "unbounded, Gaussian": Case(wavelet="gaussian", quantity="displacement"),
    "unbounded, burst": Case(wavelet="burst"),
    "unbounded, table": Case(wavelet="table", quantity="acceleration"),
    "unbounded, sheared": Case(shear=0.5),
    "explosion": Case(source="explosion"),
    "explosion, vp/vs 3": Case(solid=Solid(3, 1, 2), source="explosion", reach=12),
    "half-space": Case("free"),
    "half-space, long": Case("free", reach=60, quantity="displacement"),
    "half-space, vp/vs 1.5": Case("free", Solid(1.5, 1, 2)),
    "half-space, vp/vs 6": Case("free", Solid(6, 1, 2), reach=12),
    "Q 20": Case(solid=LOSSY),
    "Q 5": Case(solid=replace(LOSSY, qp=10, qs=5), reach=10),
    "Q 150, half-space": Case("free", replace(LOSSY, qp=300, qs=150, reference_frequency=1)),
    "sea, hydrophones": SEA,
    "sea, geophones": replace(SEA, quantity="velocity"),
    "sea, force below": replace(SEA, source="force"),
    "sea, soft floor": replace(SEA, solid=Solid(1.5, 0.6, 1.7), quantity="velocity", reach=10),
    "sea, Scholte wave": Case("water", Solid(1.8, 0.9, 1.7), reach=15),
    "sea, Scholte wave, mud": Case("water", Solid(1.2, 0.4, 1.7), reach=5),
    "sea, Scholte wave, sand": Case("water", Solid(2.2, 1.2, 1.7), reach=15),
    "sea, Q 20": replace(SEA, solid=LOSSY, quantity="velocity"),
    "3D, unbounded": Case(dim=3, reach=8),
    "3D, explosion": Case(dim=3, reach=6, source="explosion"),
    "3D, half-space": Case("free", dim=3, reach=8),
    "3D, Q 20": Case(solid=LOSSY, dim=3, reach=6),
    "3D, sea": replace(SEA, dim=3, reach=6),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--degrees", type=int, nargs="+", default=[4, 5, 8])
    parser.add_argument("--cases", default="", help="a regular expression for their names")
    args, world = parser.parse_args(), MPI.COMM_WORLD
    for name in filter(re.compile(args.cases).search, CASES):
        for degree in args.degrees:
            size, model = CASES[name].coarsest(world, degree)
            errors = CASES[name].errors(model)
            if world.rank == 0:
                print(
                    f"{name:24} degree {degree:2}  cells of {size:.3f}  error {np.sqrt(np.mean(errors**2)):.2%}, "
                    f"and {errors.max():.2%} at the worst receiver",
                    flush=True,
                )
