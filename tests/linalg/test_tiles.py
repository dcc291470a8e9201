"""The products and sweeps of multigrid, in tiles of either size, against dense linear algebra."""

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
from numpy.testing import assert_allclose

from infdim_bayes.linalg.solvers.multigrid.matrices import Coupling, SquareMatrix
from infdim_bayes.linalg.solvers.multigrid.tiling import node_size_of
from infdim_bayes.linalg.sparse import home_comm, mat_from_csr

ROWS, COARSE_ROWS = 18, 6
"""Each rank has so many."""


def shared_out(comm, dense):
    height, width = (each // comm.size for each in dense.shape)
    rows = scipy.sparse.csr_array(dense[comm.rank * height :][:height])
    return mat_from_csr(rows, ((height, None), (width, None)), home_comm(comm))


@pytest.mark.split
@pytest.mark.parametrize("node_size", [1, 3])
def test_products_and_sweeps(comm, node_size):
    """The pattern is random, so that tiles are only partly filled, and some are missing."""
    rng, size, home = np.random.default_rng(0), ROWS * comm.size, home_comm(comm)
    A, P = (
        rng.standard_normal((size, n)) * (rng.random((size, n)) < 0.15)
        for n in (size, COARSE_ROWS * comm.size)
    )
    A += 30 * np.eye(size)
    nodes, ranks = np.arange(size) // node_size, np.arange(size) // ROWS
    forwards, backwards = (
        A * (ranks[:, None] == ranks) * order(nodes[:, None], nodes)
        for order in (np.greater_equal, np.less_equal)
    )
    b, e = rng.standard_normal((size, 1)).astype("f4"), rng.standard_normal((P.shape[1], 1)).astype("f4")
    mine, coarse = (slice(comm.rank * n, (comm.rank + 1) * n) for n in (ROWS, COARSE_ROWS))
    matrix = SquareMatrix(home, shared_out(comm, A), np.float32, node_size)
    interpolation, out = Coupling(home, shared_out(comm, P), np.float32, node_size), np.zeros_like(b[mine])

    matrix.multiply(b[mine], out)
    assert_allclose(out, (A @ b)[mine], atol=1e-4)
    matrix.sweep_forwards(b[mine], out)
    x = np.linalg.solve(forwards, b)
    assert_allclose(out, x[mine], atol=1e-7)
    assert_allclose(matrix.restricted_residual(out, interpolation), (P.T @ (b - A @ x))[coarse], atol=1e-6)
    interpolation.add_product(e[coarse], out)
    x += P @ e
    assert_allclose(out, x[mine], atol=1e-5)
    matrix.sweep_backwards(b[mine], out)
    assert_allclose(out, (x + np.linalg.solve(backwards, b - A @ x))[mine], atol=1e-5)


def test_tiles_are_for_components_that_are_coupled(comm):
    chain = scipy.linalg.toeplitz([2.0, -1.0] + [0.0] * (6 * comm.size - 2))
    coupled, apart = (shared_out(comm, np.kron(chain, tile)) for tile in (np.ones((3, 3)), np.eye(3)))
    odd = shared_out(comm, np.eye(4 * comm.size))
    assert [node_size_of(comm, levels) for levels in ([coupled], [apart], [coupled, odd])] == [3, 1, 1]
