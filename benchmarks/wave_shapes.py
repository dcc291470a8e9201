"""The error of the default layer on curved, rough and dented sides, against the waves of an unbounded solid.

Lengths are in shortest wavelengths. The source and the receivers lie in cells along the boundary, so that the waves
graze it and cut across its dents.
"""

import argparse
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import basix.ufl
import numpy as np
import ufl
from dolfinx import mesh
from exact_waves import Solid, seismograms, unbounded
from mpi4py import MPI
from wave_layer import RICKER, echoes, energies

import infdim_bayes as ib

FORCE = np.array([0.6, 0.5, 0.8])


def cube(*counts: int) -> np.ndarray:
    """The corners of so many cells that fill the cube from -1 to 1, by cell, corner and coordinate."""
    cells, corners = (np.indices(each).reshape(len(counts), -1).T for each in (counts, [2] * len(counts)))
    return (cells[:, None] + corners[:, ::-1]) / counts * 2 - 1


def ball(count: int, shells: int, dim: int = 2, slices: tuple[int, ...] = ()) -> np.ndarray:
    """The same for the unit ball, as a cube with shells around it. With `slices`, a disc becomes a cylinder."""
    blocks = [cube(*[count] * dim, *slices)]
    blocks[0][..., :dim] *= 0.45
    for axis in range(dim):
        for end in (-1, 1):
            block = cube(*[shells if each == axis else count for each in range(dim)], *slices)
            share, inner = (block[..., axis, None] + 1) / 2, block[..., :dim].copy()
            inner[..., axis] = end
            outer = np.tan(inner * np.pi / 4)
            outer /= np.linalg.norm(outer, axis=-1, keepdims=True)
            block[..., :dim] = (1 - share) * 0.45 * inner + share * outer
            blocks.append(block)
    return np.concatenate(blocks)


def where(cells: np.ndarray, is_kept: Callable) -> np.ndarray:
    """The cells whose centres pass a test."""
    return cells[is_kept(*cells.mean(axis=1).T)]


def rough(cells: np.ndarray, size: float) -> np.ndarray:
    """The cells with each vertex moved by up to this much along each axis, as if at random."""
    dim = cells.shape[-1]
    return cells + size * np.sin(
        cells.round(9) @ np.sqrt(np.arange(2, 2 + dim * dim).reshape(dim, dim) * 1e4)
    )


def wavy(height: float, wavenumber: float) -> np.ndarray:
    """A box whose top and bottom rise and fall."""
    cells = cube(24, 12) * [6, 3]
    return cells + height * np.cos(wavenumber * cells[..., :1]) * [0, 1]


def mesh_of(comm: MPI.Comm, cells: np.ndarray) -> mesh.Mesh:
    """The mesh of cells with these corners."""
    dim, mine = cells.shape[-1], slice(0 if comm.rank else None)
    vertices, numbers = np.unique(cells.reshape(-1, dim).round(9) + 0.0, return_inverse=True, axis=0)
    element = basix.ufl.element("P", "quadrilateral" if dim == 2 else "hexahedron", 1, shape=(dim,))
    return mesh.create_mesh(comm, numbers.reshape(len(cells), -1)[mine], ufl.Mesh(element), vertices[mine])


@dataclass(frozen=True)
class Shape:
    """A solid whose whole boundary absorbs, with a force in the boundary's cell that is nearest to `near`."""

    cells: np.ndarray
    near: tuple[float, ...]

    def places(self) -> np.ndarray:
        """The source, and then the receivers."""
        corners = self.cells.reshape(-1, self.cells.shape[-1]).round(9) + 0.0
        _, numbers, counts = np.unique(corners, return_inverse=True, return_counts=True, axis=0)
        is_outer = (counts[numbers] <= self.cells.shape[1] // 2).reshape(len(self.cells), -1).any(axis=1)
        centres = self.cells[is_outer].mean(axis=1)
        source = centres[np.linalg.norm(centres - self.near, axis=1).argmin()]
        receivers = centres[np.linalg.norm(centres - source, axis=1) > 1.2]
        return np.vstack([source, receivers[:: len(receivers) // 40 + 1]])

    def model(self, comm: MPI.Comm, duration: float | None = None, **options: Any) -> ib.ElasticWaves:
        source, *receivers = self.places()
        return ib.ElasticWaves(
            mesh_of(comm, self.cells),
            ib.Medium(vp=1.8, vs=1.0, density=2.0),
            ib.PointForce(source, FORCE[-len(source) :], RICKER),
            receivers,
            np.arange(0, duration or 8 + 3 * np.abs(self.cells).max(), 0.2),
            absorbing="all",
            quantity="velocity",
            **options,
        )

    def errors(self, model: ib.ElasticWaves) -> tuple[float, float]:
        """The relative error of all traces, and that at the worst receiver."""
        places, solid = self.places(), Solid(1.8, 1.0, 2.0)
        offsets, force = places[1:] - places[0], FORCE[-places.shape[1] :]
        exact = seismograms(lambda s: unbounded(solid, offsets, force, s), RICKER, model.times, 2.0, 1)
        return echoes(model()[0], exact)


BOX = cube(20, 10) * [6, 3]
SHAPES = {
    "small disc": Shape(ball(6, 2) * 1.5, (0.5, 1.5)),
    "large disc": Shape(ball(14, 5) * 6, (2, 6)),
    "polygon": Shape(ball(4, 2) * 1.5, (0.5, 1.5)),
    "ellipse": Shape(ball(14, 5) * [6, 3], (2, 3)),
    "rough disc": Shape(rough(ball(10, 4) * 3, 0.05), (1, 3)),
    "disc of squares": Shape(where(cube(16, 16) * 4, lambda x, y: x**2 + y**2 < 16), (1, 4)),
    "rough box": Shape(rough(cube(24, 12) * [6, 3], 0.08), (2, 3)),
    "short waves": Shape(wavy(0.4, 2), (0, 3.4)),
    "long waves": Shape(wavy(1, 0.5), (5.5, -4)),
    "step": Shape(where(BOX, lambda x, y: (x < 0) | (y < 2.4)), (-0.3, 3)),
    "L": Shape(where(cube(20, 20) * 6, lambda x, y: (x < 0) | (y < 0)), (0, 6)),
    "3D, ball": Shape(ball(6, 2, 3) * 2, (0.6, 2, 0.6)),
    "3D, coarse ball": Shape(ball(4, 2, 3) * 1.5, (0.5, 1.5, 0.5)),
    "3D, cylinder": Shape(ball(6, 2, slices=(5,)) * [2, 2, 1.5], (0.6, 2, 0.5)),
    "3D, rough box": Shape(rough(cube(8, 8, 6) * [2, 2, 1.5], 0.05), (0.6, 2, 0.5)),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", default="", help="a regular expression for their names")
    parser.add_argument("--steps", type=int, default=30_000, help="those of the long run")
    args, world = parser.parse_args(), MPI.COMM_WORLD
    for name in filter(re.compile(args.cases).search, SHAPES):
        model = SHAPES[name].model(world)
        overall, worst = SHAPES[name].errors(model)
        left = energies(model, args.steps).reshape(10, -1)[-1].max()
        if world.rank == 0:
            print(
                f"{name:16} degree {model.degree}  {model.discretization.elements.layer:2} cells  error {overall:.2%}, "
                f"and {worst:.2%} at the worst receiver; energy at most {left:.0e} in the last tenth",
                flush=True,
            )
