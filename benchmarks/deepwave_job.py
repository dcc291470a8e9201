"""One shot and its gradient with Deepwave: deepwave_job.py CASE SECONDS SETTINGS, the last in JSON, for `Job`."""

import warnings
from functools import reduce
from typing import Any

import deepwave
import numpy as np
import torch
from wave_cases import PEAK, Case, lattice, report, ricker

STEP_SAFETY = 0.998
"""The time step is this fraction of the longest that Deepwave accepts."""
INTERVAL = 0.5
"""The time between the terms of the gradient's sum. It changes the gradient by under 1 %, and 0.6 by over 10 %."""
LAYER_FREQUENCY = 0.1
"""A thin layer echoes less if it is made for this frequency than for the wavelet's peak."""
STENCIL = 6
"""A place between the nodes of an axis is interpolated from so many of them."""


def lagrange(place: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the nodes from 0 on, and their weights, that interpolate at this fractional index."""
    if abs(place - round(place)) < 1e-6:
        return np.array([round(place)]), np.ones(1)
    nodes = max(int(place) + 1 - STENCIL // 2, 0) + np.arange(STENCIL)
    return nodes, np.linalg.solve(np.vander(nodes - place, increasing=True).T, np.eye(STENCIL)[0])


def transforms(times: np.ndarray, step: float, steps: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the load at each step, and the matrix from the steps to the times, both free of leapfrog's dispersion.

    Deepwave applies a load at the time n dt, and records a velocity at (n - 1/2) dt.
    """
    omega = np.linspace(0, min(8 * np.pi * PEAK, 1.99 / step), 400)
    weights = np.append(0.5, np.ones(len(omega) - 1)) * omega[1] / np.pi
    waves = np.exp(1j * np.outer(times, omega))
    spectrum = ricker(times) @ waves.conj() * times[1]
    warped = np.exp(2j * np.outer(np.arange(steps), np.arcsin(omega * step / 2)))
    load = (warped @ (weights * spectrum / np.sqrt(1 - (omega * step / 2) ** 2))).real
    reading = waves * weights * np.exp(1j * np.arcsin(omega * step / 2))
    # Cutting the record off sharply would ring.
    fading = np.sin(np.pi / 2 * np.clip(np.arange(steps)[::-1] * step / 0.5, 0, 1)) ** 2
    return load, (reading @ warped.conj().T).real * step * fading


def speed_bound(vs: np.ndarray, ratio: np.ndarray, density: np.ndarray) -> float:
    """Return the least `max_vel` that Deepwave accepts at the stability limit. In a varying medium it exceeds vp."""
    if not any(map(np.ptp, (vs, ratio, density))):
        return float((vs * ratio).max())
    return float(np.sqrt((density * vs**2 * (vs.ndim * (ratio**2 - 2) + 2)).max() / density.min()))


class Job:
    """A case on a staggered grid, in single precision. Its arrays' axes go from the top down, and have x last.

    A free surface is a row of vacuum with modified parameters below, which is the more accurate of Deepwave's methods.

    Args:
        order: That of the differences.
        points: The nodes in a unit of length, along each of the case's axes.
        layer: The cells of the matched layer.
    """

    def __init__(self, case: Case, order: int, points: list[float], layer: int) -> None:
        dim, spacing = len(case.size), 1 / np.array(points)
        self.case, self.vacuum = case, int(case.has_surface)
        # The vertical velocity lies half a cell below a node. The surface is on the first row of solid nodes.
        # Along the other axes, the grid is shifted so that the source needs no interpolation.
        strides = spacing * np.append(np.ones(dim - 1), -1)
        corner = np.append(np.zeros(dim - 1), case.size[-1])
        first = corner + (case.source - corner) % strides
        if case.has_surface:
            first[-1] = corner[-1] + strides[-1] / 2
        axes = [first[k] + strides[k] * np.arange(round(case.size[k] * points[k]) + 1) for k in range(dim)]
        axes[-1] -= strides[-1] / 2
        self.x = np.array(np.meshgrid(*axes[::-1], indexing="ij")[::-1])
        self.fields = [torch.tensor(each, dtype=torch.float32) for each in case.medium(self.x)]

        fastest = 1.0001 * speed_bound(*case.medium(self.x))
        courant = STEP_SAFETY * deepwave.discretisation.critical_courant_number(order, propagator="elastic")
        step = courant / fastest / np.linalg.norm(points)
        every = round(INTERVAL / step)
        steps = -int(-(case.duration + 0.5) / step // every) * every
        load, sampler = transforms(case.times, step, steps)
        self.sampler = torch.tensor(sampler.T, dtype=torch.float32)

        def stencil(place: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            nodes, weights = zip(*map(lagrange, ((place - first) / strides)[::-1]), strict=True)
            return lattice(nodes[0] + self.vacuum, *nodes[1:]), reduce(np.kron, weights)

        cells, weights = stencil(case.source)
        forces = torch.tensor(np.outer(weights, load) / spacing.prod(), dtype=torch.float32)
        read, weights = map(np.array, zip(*map(stencil, case.receivers), strict=True))
        self.weights, self.vertical = torch.tensor(weights, dtype=torch.float32)[..., None], "xyz"[dim - 1]
        self.options = {
            "grid_spacing": spacing[::-1].tolist(),
            "dt": float(step),
            "sources": {self.vertical: (forces[None], torch.tensor(cells)[None])},
            "receivers": {self.vertical: torch.tensor(read.reshape(1, -1, dim))},
            "accuracy": order,
            "pml_width": [0 if case.has_surface else layer] + [layer] * (2 * dim - 1),
            "pml_freq": LAYER_FREQUENCY,
            "surface_method": "pm" if case.has_surface else "ivm",
            "max_vel": fastest,
            "courant_number": courant * 1.0001,
            "model_gradient_sampling_interval": every,
            "check_output_finite": False,
        }
        self.description = {"unknowns": dim * self.x[0].size, "steps": steps, "order": order}

    def traces(self, vs: torch.Tensor, ratio: torch.Tensor, density: torch.Tensor) -> torch.Tensor:
        shear = density * vs**2
        material = [shear * (ratio**2 - 2), shear, 1 / density]
        if self.vacuum:
            material = [torch.cat([torch.zeros_like(each[:1]), each]) for each in material]
        output = deepwave.elastic(*material, **self.options)
        records = getattr(output, f"receiver_amplitudes_{self.vertical}")[0]
        return (records.reshape(*self.weights.shape[:2], -1) * self.weights).sum(1) @ self.sampler

    def predict(self) -> np.ndarray:
        with torch.no_grad():
            return self.traces(*self.fields).numpy()

    def gradient(self) -> np.ndarray:
        """Predict, and return the gradient of half the traces' sum of squares in the three fields."""
        fields = [each.clone().requires_grad_() for each in self.fields]
        (self.traces(*fields).square().sum() / 2).backward()
        return np.array([each.grad.numpy() for each in fields])

    def results(self) -> dict[str, Any]:
        slopes = self.gradient() * np.array([each.numpy() for each in self.fields]) * self.case.bump(self.x)
        return {"traces": self.predict(), "slopes": slopes.reshape(3, -1).sum(axis=1)}


warnings.filterwarnings("ignore", ".*zero-width PML face")  # a free surface has its vacuum there
torch.set_num_threads(1)
torch.set_flush_denormal(True)
if __name__ == "__main__":
    report(Job)
