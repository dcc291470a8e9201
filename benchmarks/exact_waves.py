"""Seismograms in closed form: in an unbounded solid with a constant Q, and under a layer of water.

Nothing here uses the library. Each solution is a function of the Laplace variable s = i omega, which `seismograms`
turns into traces. The last coordinate points up, and the problem has as many dimensions as the places have.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import fft, special


@dataclass(frozen=True)
class Solid:
    """A homogeneous solid, whose speeds are the phase speeds at the reference frequency."""

    vp: float
    vs: float
    density: float
    qp: float = np.inf
    qs: float = np.inf
    reference_frequency: float = 1.0

    def speeds(self, s: np.ndarray) -> list[np.ndarray]:
        """The complex speeds of P and S waves, by Kjartansson's law."""
        powers = np.arctan(1 / np.array([self.qp, self.qs])) / np.pi
        return [
            speed * np.cos(np.pi * power / 2) * (s / (2 * np.pi * self.reference_frequency)) ** power
            for speed, power in zip((self.vp, self.vs), powers, strict=True)
        ]


def seismograms(
    solution: Callable, wavelet: Callable, times: np.ndarray, highest: float, derivative: int = 0
) -> np.ndarray:
    """This derivative of the traces, with time as the last axis, for a wavelet with nothing above `highest`.

    The frequencies are complex, which keeps poles off the path and damps what wraps around to 1e-6.
    """
    period = 2.5 * times[-1]
    count, damping = int(highest * period) + 1, 14 / period
    fine = np.arange(16 * count) * period / (16 * count)
    spectrum = fft.rfft(wavelet(fine) * np.exp(-damping * fine))[:count] / len(fine)
    spectrum[1:] *= 2
    s = damping + 2j * np.pi * np.arange(count) / period
    # Cutting the band off sharply would ring, and undoing the damping would magnify that.
    spectrum *= s**derivative * special.erfc((s.imag / s[-1].imag - 0.9) / 0.03) / 2
    return (solution(s) * spectrum @ np.exp(np.outer(s, times))).real


def _scalar_wave(decay: np.ndarray, distance: np.ndarray, dim: int) -> tuple[np.ndarray, np.ndarray]:
    """The solution g of (decay^2 - laplacian) g = delta, and its derivative in the distance."""
    if dim == 2:
        return special.kv(0, decay * distance) / (2 * np.pi), -decay * special.kv(1, decay * distance) / (
            2 * np.pi
        )
    value = np.exp(-decay * distance) / (4 * np.pi * distance)
    return value, -(decay + 1 / distance) * value


def unbounded(solid: Solid, offsets: np.ndarray, force: np.ndarray, s: np.ndarray) -> np.ndarray:
    """The displacement at these offsets from a point force, by receiver, component and s."""
    dim, distance = len(force), np.linalg.norm(offsets, axis=1)[:, None, None]
    force = np.asarray(force, float)[:, None]
    along = (offsets * (offsets @ force))[:, :, None] / distance**2
    vp, vs = solid.speeds(s)
    (p, p_slope), (shear, shear_slope) = (_scalar_wave(s / speed, distance, dim) for speed in (vp, vs))
    near = (force - dim * along) * (p_slope - shear_slope) / (s**2 * distance)
    return (along * p / vp**2 + (force - along) * shear / vs**2 + near) / solid.density


@dataclass(frozen=True)
class Sea:
    """Water between a free surface at height 0 and a solid half-space. With no depth, this is Lamb's problem."""

    floor: Solid
    depth: float = 0.0
    vp: float = 1.0
    density: float = 1.0
    slowest: float | None = None
    """The least speed of a wave that matters. By default, that of the water or of the floor's S waves."""

    def waves(
        self, source: np.ndarray, receivers: np.ndarray, s: np.ndarray, force: np.ndarray | None = None
    ) -> np.ndarray:
        """The displacement and then the pressure, by receiver, component and s.

        The source is a force in the solid, which in 3D must be vertical. Without one it is in the water, where
        p_tt / vp^2 - laplacian p = delta. A receiver on the floor has the solid's displacement and the water's
        pressure; one below has no pressure.
        """
        source, receivers = np.asarray(source, float), np.asarray(receivers, float)
        dim, offsets, heights = len(source), receivers - source, receivers[:, -1]
        assert force is None or dim == 2 or not np.any(force[:2])
        ranges = np.linalg.norm(offsets[:, :-1], axis=1)
        detours = np.hypot(ranges, abs(source[-1] + self.depth) + abs(heights + self.depth))
        k, weights = self._wavenumbers(s, ranges.max(), detours.min(), dim)
        in_plane = None if force is None else np.array([force[0], force[-1]], float)
        field = self._from_floor(source[-1], in_plane, k, s[:, None])
        result = np.zeros((len(receivers), dim + 1, len(s)), complex)
        for height in np.unique(heights):
            parts, here = field(height) * weights, heights == height
            if dim == 2:
                result[here] = np.moveaxis(parts @ np.exp(1j * np.outer(k, offsets[here, 0])), -1, 0)
                continue
            phases = np.outer(k, ranges[here])
            result[here, 2:] = np.moveaxis(parts[1:] @ special.j0(phases), -1, 0)
            directions = offsets[here, :2] / np.maximum(ranges[here, None], 1e-300)
            result[here, :2] = directions[:, :, None] * (1j * parts[0] @ special.j1(phases)).T[:, None]
        is_solid = heights <= -self.depth
        if force is not None:
            result[is_solid, :dim] += unbounded(self.floor, offsets[is_solid], force, s)
            return result
        for sign in (1, -1):
            rays = receivers - np.append(source[:-1], sign * source[-1])
            distance = np.linalg.norm(rays, axis=1)[:, None]
            value, slope = _scalar_wave(s / self.vp, distance, dim)
            result[:, dim] += sign * value * (heights >= -self.depth)[:, None]
            moved = (rays / distance)[:, :, None] * (slope / (self.density * s**2))[:, None]
            result[~is_solid, :dim] -= sign * moved[~is_solid]
        return result

    def _wavenumbers(
        self, s: np.ndarray, farthest: float, nearest: float, dim: int
    ) -> tuple[np.ndarray, ...]:
        """The wavenumbers and weights of a box whose echoes come too late, tapered beyond the slowest wave's."""
        fastest = max(1 / (1 / self.floor.speeds(s)[0]).real.min(), self.vp if self.depth else 0)
        slowest = self.slowest or min(self.floor.vs, self.vp if self.depth else np.inf)
        radius, width = farthest + 5.5 * fastest / s.real.min(), 7 / nearest
        edge = 1.5 * np.abs(s).max() / slowest + 3 * width
        count = int((edge + 3.5 * width) * radius / np.pi) + 1
        if dim == 2:
            k, weights = np.pi * (np.arange(-count, count) + 0.5) / radius, 1 / (2 * radius)
        else:
            zeros = special.jn_zeros(0, count)
            k, weights = zeros / radius, 1 / (np.pi * (radius * special.j1(zeros)) ** 2)
        return k, weights * special.erfc((np.abs(k) - edge) / width) / 2

    def _from_floor(self, height: float, force: np.ndarray | None, k: np.ndarray, s: np.ndarray) -> Callable:
        """What the floor sends out for a source at this height: u_x, u_z and p by s and k, at any height."""
        (vp, vs), depth, density = self.floor.speeds(s), self.depth, self.floor.density
        water, p, shear = (np.sqrt(k**2 + (s / speed) ** 2) for speed in (self.vp, vp, vs))
        ik, inertia = 1j * k + 0 * s, self.density * s**2

        # What a wave adds to the jumps across the floor, in the two tractions and in the vertical displacement.
        def of_solid(x: np.ndarray, z: np.ndarray, rate: np.ndarray) -> np.ndarray:
            normal = (vp**2 - 2 * vs**2) * ik * x + vp**2 * rate * z
            return np.stack([density * vs**2 * (rate * x + ik * z), density * normal, z], axis=-1)

        def of_water(pressure: np.ndarray, slope: np.ndarray) -> np.ndarray:
            return np.stack([0 * pressure, pressure, slope / inertia], axis=-1)

        def standing(z: float) -> tuple[np.ndarray, np.ndarray]:
            up, down = np.exp(-water * (z + depth)), np.exp(water * (z - depth))
            return up - down, -water * (up + down)

        if force is None:
            arriving = standing(height)[0] / (2 * water)
            incident = of_water(arriving, water * arriving)
        else:
            incident = 0
            for rate, sign, whole in ((p, 1, 0), (shear, -1, (s / vs) ** 2)):
                size = np.exp(rate * (height + depth)) / (2 * rate * density * s**2)
                along = sign * (ik * force[0] - rate * force[1])
                x, z = whole * force[0] + ik * along, whole * force[1] - rate * along
                incident = incident + of_solid(size * x, size * z, -rate)
        leaving = np.stack(
            [of_solid(ik, p, p), of_solid(shear, -ik, shear), of_water(*standing(-depth))], axis=-1
        )
        sizes = np.moveaxis(np.linalg.solve(leaving, -incident[..., None])[..., 0], -1, 0)

        def field(z: float) -> np.ndarray:
            pressure, slope = sizes[2] * np.array(standing(z)) if z >= -depth else (0 * ik, 0 * ik)
            if z > -depth:
                return np.array([-ik * pressure / inertia, -slope / inertia, pressure])
            first, second = sizes[0] * np.exp(p * (z + depth)), sizes[1] * np.exp(shear * (z + depth))
            return np.array([ik * first + shear * second, p * first - ik * second, pressure])

        return field
