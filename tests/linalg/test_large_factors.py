"""What only large matrices get: dissection by level sets, factors in single precision, and the search's Jacobian."""

import numpy as np
import problems
import pytest
import scipy.sparse
from helpers import at_vertices
from numpy.testing import assert_allclose
from test_solvers import Rows

import infdim_bayes as ib
from infdim_bayes.fem import cell_assembly
from infdim_bayes.fem.pde import steady
from infdim_bayes.linalg.blocks import Block
from infdim_bayes.linalg.solvers.multifrontal import numeric, symbolic
from infdim_bayes.linalg.solvers.multifrontal.dissection import level_set_order
from infdim_bayes.linalg.solvers.tolerance import solve_tolerance


def grid(*sizes):
    """The pattern of bilinear or trilinear elements on so many nodes."""
    pattern = scipy.sparse.eye_array(1)
    for size in sizes:
        line = scipy.sparse.diags_array([1.0] * 3, offsets=[-1, 0, 1], shape=(size, size))
        pattern = scipy.sparse.kron(pattern, line, "csr")
    return pattern


@pytest.fixture
def all_are_large(monkeypatch):
    monkeypatch.setattr(symbolic, "MIN_DISSECTED", 1)
    monkeypatch.setattr(symbolic, "FLAT_WORK", (0, np.inf))
    monkeypatch.setattr(numeric, "MIN_ROUNDED", 0)
    monkeypatch.setattr(cell_assembly, "MIN_CELLS", 0)
    monkeypatch.setattr(steady, "LARGE_STATE", 0)


def test_a_grid_takes_the_operations_of_georges_dissection():
    """He counted 829 n^3 / 84 multiplications for an n by n grid, and each comes with an addition."""
    pattern, everything = grid(127, 127), np.ones(127**2, bool)
    tree = symbolic._elimination_tree(pattern, everything, level_set_order(pattern))
    assert tree.operations < 2 * 829 / 84 * 127**3


def test_components_and_lone_rows_are_ordered_and_a_dense_row_is_declined():
    pieces = scipy.sparse.block_diag([grid(20, 9), scipy.sparse.eye_array(30), grid(5, 6, 7)], "csr")
    assert sorted(level_set_order(pieces)) == list(range(pieces.shape[0]))
    ones = np.ones((1600, 1))
    assert (
        level_set_order(scipy.sparse.block_array([[grid(40, 40), ones], [ones.T, None]], format="csr"))
        is None
    )


@pytest.mark.split
@pytest.mark.parametrize(("symmetric", "width"), [(True, 1), (False, 1), (True, 19), (False, 3)])
def test_rounded_factors_have_six_digits_and_are_read_only_on_request(comm, symmetric, width, all_are_large):
    pattern, rng = grid(7, 6, 8), np.random.default_rng(0)
    space = Rows(comm, pattern.shape[0])
    load = rng.standard_normal((space.size, width)) * np.logspace(-60, 60, width)
    solver = None
    for _ in range(2):  # the second matrix must not be solved with the first one's rounded factors
        dense = -pattern.toarray() * rng.uniform(0.5, 1, pattern.shape)
        dense = dense + dense.T if symmetric else dense
        dense += np.diag(0.1 - dense.sum(axis=1))
        if solver is None:
            solver = space.factored(dense, pattern)
        else:
            space.matrix(pattern, dense).mat.copy(solver.matrix.mat)
            solver.factor()
        assert solver.method == f"multifrontal {'Cholesky' if symmetric else 'LU'}"
        for transpose in (False, True):
            exact = np.linalg.solve(dense.T if transpose else dense, load)
            errors = []
            for may_round in (True, False):
                with solve_tolerance(1e-4, may_round=may_round):
                    found = solver.solve(Block(space, load[space.mine], dual=True), transpose=transpose)
                errors.append(np.max(np.abs(found.array - exact[space.mine]) / np.abs(exact).max(axis=0)))
            assert 1e-10 < errors[0] < 1e-6
            assert errors[1] < 1e-10


@pytest.mark.parametrize(("shift", "unit"), [(1e-9, 1.0), (1.0, 1e-60)])
def test_a_nearly_singular_matrix_and_one_out_of_range_are_not_rounded(comm, shift, unit, all_are_large):
    dense = -grid(9, 9).toarray()
    space, dense = Rows(comm, 81), unit * (dense + np.diag(shift - dense.sum(axis=1)))
    solver, loads = space.factored(dense), Block(space, np.eye(81, 4)[space.mine], dual=True)
    with solve_tolerance(1e-4, may_round=True) as demand:
        found = solver.solve(loads)
    assert not demand.was_used
    assert np.array_equal(found.array, solver.solve(loads).array)


@pytest.mark.thorough
def test_the_search_takes_the_jacobian_and_resumes_to_the_same_bits(comm, all_are_large, tmp_path):
    known = problems.expected("darcy3d")["meshes"]["8"]["w=1"]
    whole = ib.find_map(problems.darcy3d(comm, 8))
    assert_allclose(whole.cost, known["cost"], rtol=1e-7)
    assert sum(each.cg_iterations for each in whole.history) < 100  # 140 by conjugate gradients alone
    variance = ib.laplace(whole.posterior, start=whole, tolerance=0.005).variance()
    probes = problems.expected("darcy3d")["probes"]
    assert_allclose(at_vertices(variance, probes), known["gauss_newton"]["variance"], rtol=1e-3)
    folder = comm.bcast(tmp_path)
    with pytest.raises(ib.ConvergenceError):
        ib.find_map(problems.darcy3d(comm, 8), max_iterations=4, checkpoint=folder)
    resumed = ib.find_map(problems.darcy3d(comm, 8), checkpoint=folder)
    assert resumed.history == whole.history
