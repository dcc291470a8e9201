"""Gathering patches on rank 0 at the resolution of a picture, so that its work does not grow with the mesh.

A table of patches is indexed by patch, corner and column. Its first columns are the coordinates.
"""

import numpy as np
from mpi4py import MPI

from infdim_bayes.runtime.checks import Array

PIXELS = 300
"""The cells along each axis of the grid to which patches are reduced: a little under a panel's pixels."""
MAX_PATCHES = 20_000
"""More patches than this, on a curve or on a surface in space, are thinned. By judgement, it balances detail
against time."""
MAX_PAIRS = 2**18
"""About so many pairs of a triangle and a pixel are tried at once, which bounds the memory."""
_HALVES = np.array([[[0, 0], [1, 0], [1, 1]], [[0, 0], [1, 1], [0, 1]]])


def gathered_patches(comm: MPI.Comm, corners: Array, lower: Array, upper: Array) -> Array | None:
    """Return on rank 0 the patches of all ranks, within a box, or fewer that look the same. Collective."""
    count, pixel = comm.allreduce(len(corners)), np.maximum(upper - lower, 1e-300) / PIXELS
    is_map = (corners.shape[1], len(lower)) == (3, 2)
    if is_map and count > 2 * PIXELS**2:
        if (found := comm.gather(_sampled(corners, lower, pixel))) is None:
            return None
        numbers, values = map(np.concatenate, zip(*found, strict=True))
        return _squares(numbers, values, lower, pixel)
    if not is_map and len(lower) > 1 and count > MAX_PATCHES:
        corners = _thinned(corners, lower, pixel)
    found = comm.gather(corners)
    return None if found is None else np.concatenate(found)


def _sampled(triangles: Array, lower: Array, pixel: Array) -> tuple[np.ndarray, Array]:
    """Return the numbers of the pixels whose centres the triangles cover, and the values there.

    A pixel that holds a triangle's centre is listed again, with PIXELS^2 added to its number and with that triangle's
    mean. That serves where no rank covers it, so that parts thinner than a pixel are seen.
    """
    places = (triangles[..., :2] - lower) / pixel - 0.5
    firsts = np.ceil(places.min(axis=1)).astype(int)
    sides = np.floor(places.max(axis=1)).astype(int) + 1 - firsts
    counts, pixels, values = sides.prod(axis=1), [], []
    for batch in np.split(np.arange(len(counts)), 1 + np.flatnonzero(np.diff(counts.cumsum() // MAX_PAIRS))):
        rows = batch.repeat(counts[batch])
        steps = np.arange(len(rows)) - np.searchsorted(rows, rows)
        centres = firsts[rows] + np.column_stack(np.divmod(steps, sides[rows, 1]))
        start, end = (np.roll(places[rows] - centres[:, None], shift, axis=1) for shift in (-1, -2))
        areas = start[..., 0] * end[..., 1] - start[..., 1] * end[..., 0]
        with np.errstate(divide="ignore", invalid="ignore"):
            weights = areas / areas.sum(axis=1, keepdims=True)
        is_inside = (np.abs(weights - 0.5) <= 0.5 + 1e-9).all(axis=1)
        pixels.append(_numbers(centres[is_inside]))
        values.append(np.einsum("pc,pcv->pv", weights[is_inside], triangles[rows[is_inside], :, 2:]))
    pixels.append(PIXELS**2 + _numbers(np.rint(places.mean(axis=1)).astype(int)))
    values.append(triangles[..., 2:].mean(axis=1))
    distinct, chosen = np.unique(np.concatenate(pixels), return_index=True)
    return distinct, np.concatenate(values)[chosen]


def _numbers(pixels: np.ndarray) -> np.ndarray:
    return pixels.clip(0, PIXELS - 1) @ [PIXELS, 1]


def _squares(numbers: np.ndarray, values: Array, lower: Array, pixel: Array) -> Array:
    """Return two triangles for each pixel that was `_sampled`, with its values at all their corners."""
    order = np.argsort(numbers, kind="stable")
    pixels, chosen = np.unique(numbers[order] % PIXELS**2, return_index=True)
    corners = (np.column_stack(np.divmod(pixels, PIXELS))[:, None, None] + _HALVES).reshape(-1, 3, 2)
    values = values[order[chosen]].repeat(6, axis=0).reshape(len(corners), 3, -1)
    return np.dstack([lower + corners * pixel, values])


def _thinned(corners: Array, lower: Array, pixel: Array) -> Array:
    """Keep one of the small patches in each pixel, and enlarge it so that it covers the pixel."""
    places = corners[..., : len(lower)]
    centres, sizes = places.mean(axis=1), (np.ptp(places, axis=1) / pixel).max(axis=1)
    small = np.flatnonzero(sizes < 1)
    chosen = small[np.unique(np.floor((centres[small] - lower) / pixel), axis=0, return_index=True)[1]]
    enlarged, centres = corners[chosen], centres[chosen, None]
    growth = 4 / np.maximum(sizes[chosen, None, None], 1e-300)
    enlarged[..., : len(lower)] = centres + (enlarged[..., : len(lower)] - centres) * growth
    return np.concatenate([enlarged, corners[sizes >= 1]])
