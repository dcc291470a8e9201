"""The vector type of the kernels, against NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from infdim_bayes.runtime.compilation import kernel
from infdim_bayes.runtime.simd import aligned_zeros, as_vectors, gather, lanes_of, local_like, scatter_add

pytestmark = pytest.mark.parametrize("dtype", [np.float64, np.float32])


def test_vectors_are_the_last_axis_and_mix_with_numbers(dtype):
    @kernel
    def combine(numbers):
        x = as_vectors(numbers, (2, 3))
        for j in range(3):
            x[1, j] -= (1.0 - x[0, j]) * x[1, j] + x[0, 2] * 3.0

    numbers = np.arange(1 + 6 * lanes_of(dtype), dtype=dtype)[1:].reshape(2, 3, -1)  # they need no alignment
    first, second = numbers.copy()
    combine(numbers)
    assert_array_equal(numbers, [first, second - (1 - first) * second - 3 * first[2]])


@pytest.mark.parametrize("width", [1, 2, 3])
def test_rows_are_gathered_into_lanes_and_repeated_rows_add_up(width, dtype):
    @kernel
    def there_and_back(table, rows, lanes, sums):
        vectors = local_like(as_vectors(lanes, (width,)), width)
        gather(table, rows, vectors, width, width)
        for i in range(width):
            as_vectors(lanes, (width,))[i] = vectors[i]
        scatter_add(sums, rows, vectors, width, width)

    table = np.arange(7 * width, dtype=dtype).reshape(7, width)
    rows = np.array([6, 6, 0, 3, 1, 6, 5, 3, 2, 2, 4, 0, 6, 1, 3, 5], np.uint32)[: lanes_of(dtype)]
    lanes, sums = np.empty((width, len(rows)), dtype), np.ones_like(table)
    there_and_back(table, rows, lanes, sums)
    assert_array_equal(lanes, table[rows].T)
    assert_array_equal(sums, 1 + np.bincount(rows)[:, None] * table)


def test_aligned_zeros_start_on_a_cache_line(dtype):
    arrays = [aligned_zeros(size, 3, dtype=dtype) for size in range(1, 20)]
    assert {each.ctypes.data % 64 for each in arrays} == {0}
    assert_array_equal(arrays[4], np.zeros((5, 3), dtype), strict=True)
