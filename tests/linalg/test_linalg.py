"""Blocks, spectra and CG against dense linear algebra."""

import numpy as np
import pytest
import scipy.sparse
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st
from mpi4py import MPI
from numpy.testing import assert_allclose

from infdim_bayes.linalg.blocks import Block, Space
from infdim_bayes.linalg.cg import Preconditioner, conjugate_gradients
from infdim_bayes.linalg.eigen import factored_spectrum, krylov_spectrum
from infdim_bayes.linalg.random import Key

seeds = st.integers(0, 2**32)


class Weighted(Space):
    """R^n with a diagonal inner product, and an operator on it with given eigenvalues."""

    wrap = unwrap = None

    def __init__(self, values, seed=0):
        super().__init__(MPI.COMM_SELF, len(values), len(values))
        self.random = np.random.default_rng(seed)
        self.root = self.random.uniform(0.1, 10, (len(values), 1))
        self.axes = np.linalg.qr(self.random.standard_normal((len(values),) * 2)).Q
        self.matrix = self.axes * values @ self.axes.T

    def mass(self, block):
        return Block(self, self.root**2 * block.array, dual=True)

    def apply(self, duals):
        return Block(self, self.matrix @ (duals.array / self.root) / self.root)

    def noise(self, numbers):
        return Block(self, self.root * self.random.standard_normal((self.size, len(numbers))), dual=True)

    def worst_error(self, spectrum):
        """The largest relative error of any variance."""
        vectors = self.root * spectrum.vectors.array
        kept = np.eye(self.size) + vectors * spectrum.values @ vectors.T
        return np.abs(np.linalg.eigvals(np.linalg.solve(kept, np.eye(self.size) + self.matrix)) - 1).max()


def test_primal_and_dual_vectors_do_not_mix():
    space, other = Weighted([1, 2]), Weighted([1, 2])
    primal = Block(space, np.ones(2))
    assert_allclose(primal.pair(space.mass(primal)), np.sum(space.root**2))
    for mistake in (primal.pair, space.mass(primal).__add__, Block(other, np.ones(2)).__sub__):
        with pytest.raises(TypeError):
            mistake(primal)


K = np.arange(1.0, 301)
SPECTRA = {
    "algebraic": 1e6 * K**-4,
    "slow": 30 / K**1.5,
    "indefinite": np.where(K % 3, 1e4 * K**-3, -0.9 * (3 / K) ** 1.5),
    "forty equal": np.where(K <= 40, 5.0, 1e-4),
    "all equal": np.full(70, 3.0),
    "low rank": np.where(K <= 3, 1e9 / K, 0.0),
    "one above a flat tail": np.where(K == 1, 0.02, 0.002),
    "zero": 0 * K,
}


@pytest.mark.parametrize("tolerance", [0.1, 0.01, 1e-5])
@pytest.mark.parametrize("name", SPECTRA)
def test_the_matrix_free_spectrum_meets_its_tolerance(name, tolerance):
    values = SPECTRA[name]
    space = Weighted(values)
    spectrum = krylov_spectrum(space.apply, space.mass, space.noise, tolerance, None, lambda *_: True)
    assert space.worst_error(spectrum) <= tolerance
    assert len(spectrum.values) <= np.sum(np.abs(values) > tolerance / 2.001)
    slack = 4 * spectrum.log_det_error + tolerance**2 + 1e-5 * (name == "low rank")
    assert abs(spectrum.log_det - np.log1p(values).sum()) <= slack + 1e-8
    assert abs(spectrum.effective_dimension - np.sum(values / (1 + values))) <= slack + 1e-8


@given(seeds, st.floats(0, 18))
def test_the_data_space_spectrum_keeps_small_eigenvalues_beside_huge_ones(seed, decades):
    values = np.logspace(decades, -3, 12)
    space = Weighted(np.ones(30), seed)
    mixing = np.linalg.qr(space.random.standard_normal((15, 12))).Q
    factor = Block(space, space.axes[:, :12] * np.sqrt(values) @ mixing.T / space.root)
    spectrum = factored_spectrum(factor, space.mass, 0.01, None)
    assert_allclose(spectrum.values, values[values > 0.005], rtol=1e-4)
    assert_allclose(spectrum.log_det, np.log1p(values).sum(), atol=1e-4)


@given(seeds, st.floats(1, 100))
def test_cg_solves_and_learns(seed, ratio):
    space = Weighted(1e6 * K[:60] ** -5, seed)
    load = Block(space, space.random.standard_normal(60))

    def solve(scale, preconditioner):
        def operator(block):
            return block + scale * space.apply(space.mass(block))

        outcome = conjugate_gradients(operator, load, preconditioner, goal=1e-7, floor=1e-7, limit=60)
        assert_allclose(operator(outcome.solution).array, load.array, atol=1e-5)
        return outcome

    first = solve(1.0, Preconditioner.of(space.zeros(0), space.mass))
    assert solve(1.0, first.preconditioner).iterations <= 2
    assert solve(ratio, first.preconditioner.scaled(ratio)).iterations < 30
    exact = Block(space, space.axes * np.sqrt(1e6 * K[:60] ** -5) / space.root)
    assert solve(ratio, Preconditioner.of(exact, space.mass).scaled(ratio)).iterations <= 3


def test_random_streams_are_normal_and_independent():
    labels = np.arange(50_000, dtype=np.uint64)
    streams = [key.normal(labels) for key in (Key(0), Key(1), Key(0).at(0), Key(0).at(1), Key(0).at(0).at(0))]
    assert min(scipy.stats.kstest(stream, "norm").pvalue for stream in streams) > 1e-3
    correlations = np.corrcoef([*streams, np.roll(streams[0], 1)]) - np.eye(6)
    assert np.abs(correlations).max() < 4 / np.sqrt(len(labels))


def test_a_preconditioner_forgets_directions_whose_scaled_curvature_is_negative():
    space = Weighted(np.zeros(3))
    load = Block(space, np.ones(3))
    plain = Preconditioner.of(space.zeros(0), space.mass)
    learned = conjugate_gradients(
        lambda z: 0.5 * z, load, plain, goal=0.0, floor=1e-9, limit=3
    ).preconditioner
    assert_allclose(learned(load).array, 2)
    assert_allclose(learned.scaled(10).scaled(10)(load).array, 1)  # H is -1/2
