"""The field that several circular cylinders scatter, side by side or one inside another; and Fresnel files of it.

Each circle has a series of regular waves within it and one of outgoing waves around it, as in Mie's solution. The
series are matched at points on the circles. Nothing here comes from the library.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.constants import speed_of_light
from scipy.special import hankel1, jv

SERIES = {1: (0.72, 0.76, 72), 2: (1.67, 1.67, 360)}
"""The radii of the sources and the receivers in metres, and the number of the receivers' places."""


class Cylinder(NamedTuple):
    centre: complex
    radius: float
    permittivity: complex


def holders_of(cylinders: list[Cylinder]) -> list[int]:
    """The number of the cylinder that holds each, and which must come before it; or -1 for the air."""
    return [
        max(
            (j for j, other in enumerate(cylinders[:i]) if abs(each.centre - other.centre) < other.radius),
            default=-1,
        )
        for i, each in enumerate(cylinders)
    ]


def _waves(
    kind: np.ufunc,
    k: complex,
    cylinder: Cylinder,
    orders: np.ndarray,
    places: np.ndarray,
    normals: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """The waves of these orders about a cylinder, at most 1 on its circle, and their derivatives along the normals."""
    offsets, wider = (places - cylinder.centre)[:, None], np.arange(orders[0] - 1, orders[-1] + 2)
    waves = kind(wider, k * np.abs(offsets)) * np.exp(1j * wider * np.angle(offsets))
    slopes = k / 2 * (waves[:, :-2] * normals[:, None] - waves[:, 2:] * normals.conj()[:, None])
    sizes = np.abs(kind(orders, k * cylinder.radius))
    if kind is jv:  # which has zeros
        sizes += np.abs(jv(np.abs(orders) + 1, k * cylinder.radius))
    return waves[:, 1:-1] / sizes, slopes / sizes


def scattered(
    k: float, cylinders: list[Cylinder], sources: np.ndarray, receivers: np.ndarray, polarization: str = "TM"
) -> np.ndarray:
    """By line source and receiver, which are at complex places."""
    holders = holders_of(cylinders)
    media = np.array([*(each.permittivity for each in cylinders), 1], complex)  # the last is the air
    wavenumbers, fluxes = k * np.sqrt(media), media ** (0 if polarization == "TM" else -1) / k
    most = int(1.5 * k * max(each.radius for each in cylinders)) + 25
    orders, count = np.arange(-most, most + 1), len(cylinders)
    normals = np.exp(2j * np.pi * orders / len(orders))
    # Rows: circle, value or flux, point. Columns: circle, regular or outgoing, order.
    matrix = np.zeros((count, 2, len(orders), count, 2, len(orders)), complex)
    loads = np.zeros((count, 2, len(orders), len(sources)), complex)
    for i, circle in enumerate(cylinders):
        places = circle.centre + circle.radius * normals
        for medium, sign in ((i, 1), (holders[i], -1)):
            series = [(j, 1, hankel1) for j in range(count) if holders[j] == medium]
            for j, column, kind in series + [(medium, 0, jv)] * (medium >= 0):
                values, slopes = _waves(kind, wavenumbers[medium], cylinders[j], orders, places, normals)
                matrix[i, :, :, j, column] += sign * np.array([values, fluxes[medium] * slopes])
        if holders[i] < 0:
            offsets = places[:, None] - sources
            cosines = (offsets * normals.conj()[:, None]).real / np.abs(offsets)
            loads[i] = 0.25j * np.array(
                [hankel1(0, k * np.abs(offsets)), -hankel1(1, k * np.abs(offsets)) * cosines]
            )
    size = 2 * count * len(orders)
    amplitudes = np.linalg.solve(matrix.reshape(size, size), loads.reshape(size, -1)).reshape(loads.shape)
    return sum(
        _waves(hankel1, k, each, orders, receivers, receivers)[0] @ amplitudes[i, 1]
        for i, each in enumerate(cylinders)
        if holders[i] < 0
    ).T


def write_fresnel(
    path: Path,
    cylinders: list[Cylinder],
    gigahertz: Iterable[float],
    *,
    series: int,
    sources: int,
    noise: float = 0.0,
    polarization: str = "TM",
    seed: int = 0,
) -> Path:
    """Write what the Institut Fresnel would measure, with its time factor and an arbitrary gain for each frequency.

    The errors have the size `noise` relative to the scattered field, in each of three kinds: white; a factor that
    varies smoothly with the angle between the antennas, for all sources alike; and one factor for each frequency.
    """
    rng, (source_radius, receiver_radius, count) = np.random.default_rng(seed), SERIES[series]
    senders = source_radius * np.exp(2j * np.pi * np.arange(sources) / sources)
    readers = receiver_radius * np.exp(2j * np.pi * np.arange(count) / count)
    angles = np.angle(readers / senders[:, None])
    pairs, rows = np.nonzero(np.abs(angles) > np.radians(59.9)), []

    def normal(*shape: int) -> np.ndarray:
        return rng.standard_normal((*shape, 2)) @ [1, 1j] / np.sqrt(2)

    for frequency in gigahertz:
        k = 2e9 * np.pi * frequency / speed_of_light
        field = scattered(k, cylinders, senders, readers, polarization)[pairs]
        beam = np.exp(1j * np.outer(angles[pairs], np.arange(-4, 5))) @ normal(9) / 3
        field *= 1 + noise * (beam + normal())
        field += noise * np.sqrt(np.mean(np.abs(field) ** 2)) * normal(len(field))
        incident = 0.25j * hankel1(0, k * np.abs(readers - senders[:, None]))[pairs]
        measured = (normal() * np.array([field + incident, incident]).T).conj().copy().view(float)
        rows.append(np.column_stack([pairs[0] + 1, pairs[1] + 1, np.full(len(field), frequency), measured]))
    table = np.stack(rows, axis=1).reshape(-1, 7)
    np.savetxt(path, table, "%3d %4d %6.1f" + " %14.6E" * 4, newline="\r\n")
    return path
