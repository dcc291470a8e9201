"""The compiled loop that multiplies the spectra of two fields, and projects the products onto the parameter's basis."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy import uint64
from scipy.sparse import csr_array

from infdim_bayes.runtime.compilation import kernel
from infdim_bayes.runtime.simd import LANES, in_lanes, local_like, opaque, zero_of

WIDTH = 2 * LANES
"""The frequencies in a vector of single precision."""
MAX_VECTORS = 5
"""The real and imaginary parts of so many vectors fit in the 16 registers that every processor has."""
CHUNK = 64
"""So many sites are done for all traces before the next. Their spectra then stay in the second-level cache."""


class Sums(NamedTuple):
    """These are weighted sums in compressed rows, as the kernel takes them."""

    starts: np.ndarray
    indices: np.ndarray
    weights: np.ndarray

    @staticmethod
    def of(matrix: csr_array) -> "Sums":
        """Return the rows of a matrix."""
        return Sums(
            matrix.indptr.astype(np.uint64), matrix.indices.astype(np.uint32), matrix.data.astype("f4")
        )


def add_products(
    sources: np.ndarray,
    receivers: np.ndarray,
    pairs: np.ndarray,
    kernels: Sums,
    basis: Sums,
    sums: np.ndarray,
) -> None:
    """Add the spectra of some traces' sensitivities to the `sums`, which have the axes trace, column and term.

    A *site* is one part of the medium at one quadrature point.

    Args:
        sources: Spectra by field, taped value and term. The terms are the real parts, and then the imaginary ones.
        receivers: The same for the Green's functions.
        pairs: For each trace, the indices of its two fields.
        kernels: For each site, the taped values whose products add up to its sensitivity.
        basis: For each site, the columns whose basis functions do not vanish there.
    """
    vectors = sums.shape[2] // (2 * WIDTH)
    together = max(count for count in range(1, MAX_VECTORS + 1) if vectors % count == 0)
    _product_kernel(together)(sources, receivers, pairs, kernels, basis, sums)


@cache
def _product_kernel(together: int) -> Any:
    """Return the loop of `add_products` that keeps so many vectors of frequencies in registers."""

    @kernel
    def products(sources: Any, receivers: Any, pairs: Any, kernels: Any, basis: Any, sums: Any) -> None:
        left, right, out = in_lanes(sources, WIDTH), in_lanes(receivers, WIDTH), in_lanes(sums, WIDTH)
        real, imaginary = local_like(out, together), local_like(out, together)
        length, sites = sums.shape[2] // WIDTH, len(kernels.starts) - 1
        half = length // 2
        for first in range(0, sites, CHUNK):
            for trace in range(len(pairs)):
                source = pairs[trace, 0] * sources.shape[1] * length
                receiver = pairs[trace, 1] * sources.shape[1] * length
                row = trace * sums.shape[1] * length
                for lowest in range(0, half, together):
                    for site in range(first, min(first + CHUNK, sites)):
                        for v in range(together):
                            real[v], imaginary[v] = zero_of(out), zero_of(out)
                        entry, end = kernels.starts[uint64(site)], kernels.starts[uint64(site + 1)]
                        while entry < end:
                            place, weight = kernels.indices[entry] * length + lowest, kernels.weights[entry]
                            for v in range(together):
                                i, j = source + place + v, receiver + place + v
                                a, b = weight * left[uint64(i)], weight * left[uint64(i + half)]
                                c, d = right[uint64(j)], right[uint64(j + half)]
                                real[v], imaginary[v] = real[v] + a * c - b * d, imaginary[v] + a * d + b * c
                            entry = opaque(entry + uint64(1))
                        entry, end = basis.starts[uint64(site)], basis.starts[uint64(site + 1)]
                        while entry < end:
                            place, weight = row + basis.indices[entry] * length + lowest, basis.weights[entry]
                            for v in range(together):
                                out[uint64(place + v)] += weight * real[v]
                                out[uint64(place + v + half)] += weight * imaginary[v]
                            entry = opaque(entry + uint64(1))

    return products
