"""The problems of every_call.py. In each, one thing grows: the mesh, the data or the sources."""

from collections.abc import Callable
from typing import Any, NamedTuple

import basix.ufl
import numpy as np
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI

import infdim_bayes as ib

type Build = Callable[..., Any]
"""This makes a model from a mesh, its sensors and any sources."""


def truth(x: np.ndarray) -> np.ndarray:
    return 0.6 * np.sin(5 * x[0]) * np.cos(4 * x[1] + 2 * x[2])


class Setup:
    """A model on a square or a cube with about so many vertices. Its data come from a finer mesh."""

    def __init__(
        self, build: Build, vertices: float, sensors: ib.Points, sources: ib.Points | None = None
    ) -> None:
        self._build, self._sensors, self._sources = build, sensors, sources
        self._dim = sensors.points.shape[1]
        self._cells = max(round(vertices ** (1 / self._dim)) - 1, 2)
        self.field = self._field(self._cells)

    def _field(self, cells: int) -> fem.FunctionSpace:
        create = mesh.create_unit_square if self._dim == 2 else mesh.create_unit_cube
        return fem.functionspace(create(MPI.COMM_SELF, *[cells] * self._dim), ("Lagrange", 1))

    def model(self, functional: Callable[..., ufl.Form] | None = None) -> Any:
        """The model of the sensors, or of a functional at the last time for the first source."""
        if functional is None:
            return self._build(self.field, observe=self._sensors, sources=self._sources)
        last = ib.Functionals([functional], times=None if self._sensors.times is None else [1.0])
        return self._build(self.field, observe=last, sources=self._sources and self._sources[0])

    def data(self) -> np.ndarray:
        finer = self._field(self._cells + max(self._cells // 4, 1))
        return self._build(finer, observe=self._sensors, sources=self._sources)(truth)


def scattered(count: float, dim: int = 2, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).uniform(0.05, 0.95, (round(count), dim))


def on_floor(space: Any, dim: int) -> Any:
    return fem.locate_dofs_geometrical(space, lambda x: np.isclose(x[dim - 1], 0))


def strain(u: Any) -> Any:
    return ufl.sym(ufl.grad(u))


def elastic(vertices: float) -> Setup:
    """The stiffness of a cube under its own weight, from displacements of its top. The mesh grows."""

    def form(u: Any, m: Any, v: Any) -> ufl.Form:
        energy = 2 * ufl.inner(strain(u), strain(v)) + 2 * ufl.div(u) * ufl.div(v)
        return (ufl.exp(m) * energy + v[2] + 0.3 * v[0]) * ufl.dx(degree=2)

    def build(field: fem.FunctionSpace, **options: Any) -> ib.SteadyPDE:
        state = fem.functionspace(field.mesh, ("Lagrange", 1, (3,)))
        floor = fem.dirichletbc(np.zeros(3), on_floor(state, 3), state)
        return ib.SteadyPDE(form, state=state, parameter=field, bcs=[floor], **options)

    top = np.column_stack([scattered(20), np.ones(20)]).repeat(3, axis=0)
    return Setup(build, vertices, ib.Points(top, components=np.tile([0, 1, 2], 20)))


def stokes(vertices: float) -> Setup:
    """The viscosity of a Stokes flow, from its velocity at points. The mesh grows."""

    def form(w: Any, m: Any, z: Any) -> ufl.Form:
        (u, p), (v, q) = ufl.split(w), ufl.split(z)
        viscous = 2 * ufl.exp(m) * ufl.inner(strain(u), strain(v))
        return (viscous - p * ufl.div(v) - q * ufl.div(u) - v[0]) * ufl.dx(degree=4)

    def build(field: fem.FunctionSpace, **options: Any) -> ib.SteadyPDE:
        elements = [basix.ufl.element("P", "triangle", 2, shape=(2,)), basix.ufl.element("P", "triangle", 1)]
        state = fem.functionspace(field.mesh, basix.ufl.mixed_element(elements))
        velocity = state.sub(0).collapse()[0]
        floor = fem.dirichletbc(fem.Function(velocity), on_floor((state.sub(0), velocity), 2), state.sub(0))
        return ib.SteadyPDE(form, state=state, parameter=field, bcs=[floor], **options)

    return Setup(build, vertices, ib.Points(scattered(40), components=np.zeros(40, int)))


def fisher(vertices: float) -> Setup:
    """The diffusivity in Fisher's nonlinear equation of growth, from readings at five times. The mesh grows."""

    def step(u: Any, old: Any, m: Any, v: Any, t: Any, dt: Any) -> ufl.Form:
        diffusion = 0.05 * ufl.exp(m) * ufl.inner(ufl.grad(u), ufl.grad(v))
        return (((u - old) / dt - 2 * u * (1 - u)) * v + diffusion) * ufl.dx(degree=3)

    def build(field: fem.FunctionSpace, **options: Any) -> ib.TransientPDE:
        x, y = ufl.SpatialCoordinate(field.mesh)
        seed = ufl.exp(-20 * ((x - 0.5) ** 2 + (y - 0.5) ** 2))
        return ib.TransientPDE(step, state=field, parameter=field, times=times, initial=seed, **options)

    times = np.linspace(0, 1, 6)
    return Setup(build, vertices, ib.Points(np.tile(scattered(8), (5, 1)), times=times[1:].repeat(8)))


def plume(data: float) -> Setup:
    """The rate of decay in a steady plume, from an image of it. The data grow."""

    def form(u: Any, m: Any, v: Any) -> ufl.Form:
        transport = 0.1 * ufl.inner(ufl.grad(u), ufl.grad(v)) + (u.dx(1) + 0.3 * u.dx(0)) * v
        return (transport + (ufl.exp(m) * u - 1) * v) * ufl.dx(degree=3)

    def build(field: fem.FunctionSpace, **options: Any) -> ib.SteadyPDE:
        inflow = fem.dirichletbc(0.0, on_floor(field, 2), field)
        return ib.SteadyPDE(form, state=field, parameter=field, bcs=[inflow], **options)

    return Setup(build, 1700, ib.Points(scattered(data)))


def _survey(sources: float, **options: Any) -> tuple[ib.Points, ib.Points]:
    """Sensors of which each source has three of its own, and the sources."""
    count = round(sources)
    points = scattered(3 * count, seed=1)
    return ib.Points(points, sources=np.arange(3 * count) // 3, **options), ib.Points(scattered(count))


def optical(sources: float) -> Setup:
    """The absorption in diffuse optical tomography, with three detectors for each source. The sources grow."""

    def form(u: Any, m: Any, v: Any) -> ufl.Form:
        return (ufl.inner(ufl.grad(u), ufl.grad(v)) + 5 * ufl.exp(m) * u * v) * ufl.dx(
            degree=3
        ) + u * v * ufl.ds

    def build(field: fem.FunctionSpace, **options: Any) -> ib.SteadyPDE:
        return ib.SteadyPDE(form, state=field, parameter=field, **options)

    return Setup(build, 400, *_survey(sources))


def heating(sources: float) -> Setup:
    """The heat capacity, from three thermometers for each heater, at times of their own. The sources grow."""

    def step(u: Any, old: Any, m: Any, v: Any, t: Any, dt: Any) -> ufl.Form:
        return (ufl.exp(m) * (u - old) / dt * v + 0.2 * ufl.inner(ufl.grad(u), ufl.grad(v))) * ufl.dx(
            degree=3
        )

    def build(field: fem.FunctionSpace, **options: Any) -> ib.TransientPDE:
        times = np.linspace(0, 1, 4)
        return ib.TransientPDE(step, state=field, parameter=field, times=times, initial=0.0, **options)

    return Setup(build, 170, *_survey(sources, times=np.resize([0.5, 0.8, 1.0], 3 * round(sources))))


class Problem(NamedTuple):
    """A setup for each size, the smaller of the two sizes, and the relative noise if there were 100 data."""

    make: Callable[[float], Setup]
    size: float
    noise: float


PROBLEMS = {
    "elastic": Problem(elastic, 125, 0.05),
    "stokes": Problem(stokes, 64, 0.05),
    "fisher": Problem(fisher, 100, 0.05),
    "plume": Problem(plume, 400, 0.01),
    "optical": Problem(optical, 10, 0.05),
    "heating": Problem(heating, 3, 0.05),
}
