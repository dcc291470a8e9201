"""The multifrontal solver against dense linear algebra."""

import tracemalloc

import numpy as np
import pytest
import scipy.sparse
from dolfinx import mesh
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from petsc4py import PETSc
from problems import darcy2d, darcy_model

import infdim_bayes as ib
from infdim_bayes.linalg.blocks import Block, Space
from infdim_bayes.linalg.solvers.multifrontal import numeric
from infdim_bayes.linalg.solvers.multifrontal.selected_inverse import covariance_diagonal
from infdim_bayes.linalg.solvers.selection import SolverPolicy
from infdim_bayes.linalg.solvers.solver import Solver
from infdim_bayes.linalg.sparse import SparseMatrix, home_comm


class Rows(Space):
    wrap = unwrap = None

    def __init__(self, comm, size):
        self.mine = slice(size * comm.rank // comm.size, size * (comm.rank + 1) // comm.size)
        super().__init__(home_comm(comm), self.mine.stop - self.mine.start, size)

    def matrix(self, pattern, dense):
        own = pattern[self.mine]
        values = dense[self.mine][own.tocoo().coords]
        csr = (own.indptr.astype(PETSc.IntType), own.indices.astype(PETSc.IntType), values)
        return SparseMatrix(
            PETSc.Mat().createAIJ([(self.local_size, self.size)] * 2, csr=csr, comm=self.comm), self, self
        )

    def factored(self, dense, pattern=None):
        result = Solver(
            self.matrix(scipy.sparse.csr_array(dense) if pattern is None else pattern, dense),
            SolverPolicy("A", {}),
        )
        result.factor()
        return result

    def assert_solves(self, factored, dense, width):
        loads = np.random.default_rng(0).standard_normal((self.size, width))
        loads[: self.size // 2] = 0.0
        for transpose in (False, True):
            solutions = factored.solve(Block(self, loads[self.mine], dual=True), transpose=transpose)
            assert_allclose(
                solutions.array,
                np.linalg.solve(dense.T if transpose else dense, loads)[self.mine],
                atol=1e-10,
            )


@pytest.mark.three_ranks
@settings(max_examples=12)
@given(st.integers(0, 2**32), st.integers(1, 200), st.floats(0.2, 4), st.sampled_from([1, 3, 40]))
def test_any_pattern(comm, seed, size, entries, width):
    rng, space = np.random.default_rng(seed), Rows(comm, size)
    sparse = scipy.sparse.random_array((size, size), density=min(1, entries / size), rng=rng)
    pattern = (sparse @ sparse.T + scipy.sparse.eye_array(size)).tocsr().sorted_indices()
    definite = pattern.toarray()
    noise = (definite != 0) * rng.standard_normal((size, size))
    factored = space.factored(definite, pattern)
    assert factored.method == "multifrontal Cholesky"
    space.assert_solves(factored, definite, width)
    inverse, mass = np.linalg.inv(definite), noise + noise.T
    diagonal = covariance_diagonal(factored, space.matrix(pattern, mass))
    assert_allclose(diagonal, (inverse @ mass @ inverse).diagonal()[space.mine], atol=1e-11)
    factored = space.factored(definite + (noise - noise.T) / 4, pattern)
    assert factored.method.startswith("multifrontal")
    space.assert_solves(factored, definite + (noise - noise.T) / 4, width)


@pytest.mark.split
@pytest.mark.parametrize("width", [1, 9])
def test_fronts_of_every_width(comm, width):
    """A dense block, too wide for one front, lies beside the narrow fronts of a chain."""
    size, rng = 460, np.random.default_rng(1)
    mask = abs(np.subtract.outer(range(size), range(size))) <= 1
    mask[:400, :400] = True
    space, pattern = Rows(comm, size), scipy.sparse.csr_array(mask)
    general = mask * rng.uniform(-1, 1, mask.shape) + 40 * np.eye(size)
    for dense, method in ((general, "LU"), (general + general.T, "Cholesky")):
        factored = space.factored(dense, pattern)
        assert factored.method == f"multifrontal {method}"
        space.assert_solves(factored, dense, width)
    assert_allclose(
        covariance_diagonal(factored, factored.matrix), np.linalg.inv(dense).diagonal()[space.mine]
    )


@pytest.mark.parametrize("kind", ["indefinite", "needs pivoting", "one-sided", "wide separator"])
def test_what_it_cannot_do_goes_to_mumps(comm, kind, monkeypatch):
    size = 60
    above, below = np.eye(size, k=1), np.eye(size, k=-1)
    dense = {
        "indefinite": 0.3 * np.eye(size) + above + below,
        "needs pivoting": 1e-13 * np.eye(size) + above - below + (np.eye(size, k=9) - np.eye(size, k=-9)) / 3,
        "one-sided": 3 * np.eye(size) + above,
        "wide separator": 3 * np.eye(size) + above + below,
    }[kind]
    monkeypatch.setattr(numeric, "MAX_SEPARATOR", 0 if kind == "wide separator" else 100)
    space = Rows(comm, size)
    factored = space.factored(dense)
    assert factored.method.startswith("mumps") or (kind == "wide separator" and comm.size == 1)
    space.assert_solves(factored, dense, 2)
    if kind == "wide separator":
        assert_allclose(
            covariance_diagonal(factored, factored.matrix), np.linalg.inv(dense).diagonal()[space.mine]
        )


def test_an_unknown_solver(comm):
    with pytest.raises(ib.InputError, match="solver must be"):
        darcy2d(comm, 2, solver="amg")


@pytest.mark.parametrize(("n", "count"), [(6, 5000), pytest.param(64, 20_000, marks=pytest.mark.slow)])
def test_many_sensors_need_the_memory_of_the_rank(comm, n, count):
    sensors, rng = (
        ib.Points(np.random.default_rng(0).uniform(0.05, 0.95, (count, 2))),
        np.random.default_rng(1),
    )
    fine, model = (darcy_model(mesh.create_unit_square(comm, k, k), sensors) for k in (2 * n, n))
    values = fine(lambda x: np.sin(3 * x[0] + x[1])) + 0.005 * rng.standard_normal(count)
    posterior = ib.Posterior(darcy2d(comm, n).prior, model, ib.GaussianNoise(values, std=0.005))
    tracemalloc.start()
    result = ib.laplace(posterior)
    result.variance()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    slices = 8 * 32 * (model.state_space.size + count)
    print(f"rank {result.rank}, {model.counts.solves} solves, peak {peak / 2**20:.0f} MB")
    assert peak < 12 * 8 * result.rank * model.space.size + 8 * slices < 8 * count**2 / 5
    assert model.counts.solves < count / 2
