"""The exact field that a circular cylinder scatters, as a series of Bessel functions; and the model's error."""

from typing import Any

import numpy as np
from scipy.special import h1vp, hankel1, jv, jvp

import infdim_bayes as ib

SOURCES = 6 * np.exp(1j * np.arange(3))
RECEIVERS = np.outer([2.5, 40], np.exp(1j * np.arange(7))).ravel()
"""Within the mesh, and far beyond it."""


def responses(orders: np.ndarray, size: float, material: str | complex, polarization: str) -> np.ndarray:
    """The outgoing wave's amplitude for a regular one of each order. `size` is the wavenumber times the radius."""
    if material == "conductor":
        value, slope = (0.0, 1.0) if polarization == "TM" else (1.0, 0.0)
    else:
        index = np.sqrt(complex(material))
        value = jv(orders, index * size)
        slope = jvp(orders, index * size) * (index if polarization == "TM" else 1 / index)
    return (slope * jv(orders, size) - value * jvp(orders, size)) / (
        value * h1vp(orders, size) - slope * hankel1(orders, size)
    )


def scattered(
    k: float,
    radius: float,
    centre: complex,
    material: str | complex,
    polarization: str,
    sources: np.ndarray,
    receivers: np.ndarray,
) -> np.ndarray:
    """By source and receiver. Antennas are complex places, or real angles of plane waves and of the far field."""
    n = np.arange(-(most := int(k * radius + 6 * (k * radius) ** (1 / 3)) + 15), most + 1)
    sources, receivers = sources[:, None], receivers[:, None]
    if np.iscomplexobj(sources):
        incoming = (
            0.25j * hankel1(n, k * np.abs(sources - centre)) * np.exp(-1j * n * np.angle(sources - centre))
        )
    else:
        incoming = 1j**n * np.exp(1j * (k * (centre * np.exp(-1j * sources)).real - n * sources))
    if np.iscomplexobj(receivers):
        outgoing = hankel1(n, k * np.abs(receivers - centre)) * np.exp(1j * n * np.angle(receivers - centre))
    else:
        phases = n * (receivers - np.pi / 2) - np.pi / 4 - k * (centre * np.exp(-1j * receivers)).real
        outgoing = np.sqrt(2 / (np.pi * k)) * np.exp(1j * phases)
    return incoming * responses(n, k * radius, material, polarization) @ outgoing.T


def error(size: float, material: str | complex, polarization: str, is_mapped: bool, **options: Any) -> float:
    """The largest, over the largest field. A mapped circle is 1.4 times the reference circle, and is moved."""
    radius, centre = (1.4, 0.3 - 0.2j) if is_mapped else (1.0, 0j)
    shape, k = ib.StarShape(1.0, modes=2), size / radius
    antennas = (each.view(float).reshape(-1, 2) for each in (SOURCES, RECEIVERS))
    model = ib.Scattering(
        shape, k / (2 * np.pi), *antennas, material=material, polarization=polarization, speed=1, **options
    )
    exact = scattered(k, radius, centre, material, polarization, SOURCES, RECEIVERS)
    found = model({"shape": [np.log(radius), 0, 0], "centre": [centre.real, centre.imag]})
    return float(np.abs(found - exact).max() / np.abs(exact).max())


def order(degree: int, material: str | complex, polarization: str, **options: Any) -> float:
    """Of the convergence on the mapped mesh, at ka = 3, from 20 to 40 nodes for each wavelength."""
    coarse, fine = (
        error(3, material, polarization, True, degree=degree, resolution=n, **options) for n in (20, 40)
    )
    return float(np.log(coarse / fine) / np.log(2))
