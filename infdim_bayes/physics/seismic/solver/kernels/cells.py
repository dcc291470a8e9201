"""The derivatives in a group of spectral elements, by sum factorisation and without a matrix.

The forces are B' C B u, where `differentiate` applies B, a routine of `fluxes` applies C at each point, and
`integrate` applies B'. Each `make_` function returns a subroutine for Numba, in which the sizes and the
differentiation matrix are constants, so that the short loops are unrolled. The arithmetic is on SIMD vectors, with one
cell of the group in each lane. The `work` array holds the derivatives and later the fluxes, by reference axis, point
and component.
"""

from typing import Any

import numpy as np

from infdim_bayes.runtime.compilation import subroutine
from infdim_bayes.runtime.simd import as_vectors, gather, local_like, scatter_add, zero_of


def padded_width(components: int) -> int:
    """Return how many numbers a node takes in a field. Three components take four, which one instruction moves."""
    return components + (components == 3)


def strain_entries(dim: int) -> int:
    """Return the length of a solid's strain."""
    return 1 + dim * (dim + 1) // 2


def _make_along_axis(matrix: np.ndarray, dim: int, components: int, axis: int, adds: bool) -> Any:
    """Return the subroutine `along_axis`, for arrays by point and component. In 2D, that for z is never compiled.

    The matrix changes sign when both its axes are reversed. So it maps the even part of a line of values to the odd
    part of the result and the odd part to the even, which halves the products (Solomonoff, 1992).
    """
    n = len(matrix)
    half, middle = n // 2, n % 2
    outer, inner = n ** max(dim - 1 - axis, 0), n**axis * components
    of_sums, of_differences = (matrix + matrix[:, ::-1]) / 2, (matrix - matrix[:, ::-1]) / 2

    @subroutine(forceinline=True)
    def along_axis(source: np.ndarray, target: np.ndarray) -> None:
        """Multiply each line of points along the axis by the matrix, and store or add the result, perhaps in place."""
        x, y = as_vectors(source, (outer, n, inner)), as_vectors(target, (outer, n, inner))
        sums, differences = local_like(x, n), local_like(x, n)
        for a in range(outer):
            for b in range(inner):
                for j in range(half):
                    sums[j], differences[j] = x[a, j, b] + x[a, n - 1 - j, b], x[a, j, b] - x[a, n - 1 - j, b]
                if middle:
                    sums[half] = x[a, half, b]
                for i in range(half + middle):
                    even, odd = zero_of(x), zero_of(x)
                    for j in range(half):
                        even += of_differences[i, j] * differences[j]
                    for j in range(half + middle):
                        odd += of_sums[i, j] * sums[j]
                    if i == half:
                        y[a, i, b] = y[a, i, b] + even if adds else even
                    elif adds:
                        y[a, i, b] += even + odd
                        y[a, n - 1 - i, b] += even - odd
                    else:
                        y[a, i, b], y[a, n - 1 - i, b] = even + odd, even - odd

    return along_axis


def make_differentiate(dim: int, components: int, matrix: np.ndarray) -> Any:
    """Return the subroutine `differentiate`, for this differentiation matrix of the unit interval."""
    points, width = len(matrix) ** dim, padded_width(components)
    along_x, along_y, along_z = (_make_along_axis(matrix, dim, components, axis, False) for axis in range(3))

    @subroutine
    def differentiate(u: np.ndarray, nodes: np.ndarray, work: np.ndarray) -> None:
        """Gather u from the group's nodes, and put its derivatives along the reference axes in `work`."""
        tensor = as_vectors(work, (dim, points, components))
        values = tensor[0]  # their derivatives along x take their place
        for p in range(points):
            gather(u, nodes[p], values[p], width, components)
        if dim == 3:
            along_z(values, tensor[2])
        along_y(values, tensor[1])
        along_x(values, values)

    return differentiate


def make_integrate(dim: int, components: int, matrix: np.ndarray) -> Any:
    """Return the subroutine `integrate`, which is the transpose of `differentiate`."""
    points, width, transpose = len(matrix) ** dim, padded_width(components), matrix.T.copy()
    along_x, along_y, along_z = (
        _make_along_axis(transpose, dim, components, axis, axis > 0) for axis in range(3)
    )

    @subroutine
    def integrate(q: np.ndarray, nodes: np.ndarray, work: np.ndarray) -> None:
        """Test the fluxes in `work` with the gradients of the basis, and add these forces to q."""
        tensor = as_vectors(work, (dim, points, components))
        forces = tensor[0]  # they take the place of the fluxes along x
        along_x(forces, forces)
        along_y(tensor[1], forces)
        if dim == 3:
            along_z(tensor[2], forces)
        for p in range(points):
            scatter_add(q, nodes[p], forces[p], width, components)

    return integrate
