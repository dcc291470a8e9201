"""A Gaussian's covariance, precision and standard deviations, dense and sparse, against dense linear algebra."""

import tracemalloc

import numpy as np
import pytest
import scipy.sparse as sp
import scipy.stats
from numpy.testing import assert_allclose

import infdim_bayes as ib
from infdim_bayes import extend


def lattice(side):
    """A sparse positive definite matrix whose rows have different units."""
    line = sp.diags_array([-1.0, 2.1, -1.0], offsets=[-1, 0, 1], shape=(side, side))
    units = sp.diags_array(10.0 ** np.cos(np.arange(side**2)))
    return units @ sp.kronsum(line, line) @ units


def test_every_spelling_gives_the_same_draws_and_misfit():
    std, matrix = np.array([[1.0, 2], [3, 4]]), lattice(2).toarray()
    inverse = np.linalg.inv(matrix)
    independent = [{"std": std}, {"covariance": std**2}, {"precision": std**-2}]
    independent += [{"covariance": sp.diags(std.ravel() ** 2)}, {"precision": np.diag(std.ravel() ** -2)}]
    correlated = [{"covariance": matrix}, {"covariance": sp.coo_matrix(matrix)}]
    correlated += [{"precision": inverse}, {"precision": sp.csc_array(inverse)}]
    for covariance, spellings in [(np.diag(std.ravel() ** 2), independent), (matrix, correlated)]:
        draws = ib.Gaussian(std, covariance).sample(3, seed=0).array
        density = scipy.stats.multivariate_normal(np.ones(4), covariance).logpdf(np.arange(4))
        for spelling in spellings:
            prior = ib.Gaussian(std, **spelling)
            assert_allclose(prior.sample(3, seed=0).array, draws)
            assert_allclose(prior.variance().ravel(), covariance.diagonal())
            flat = {name: each.ravel() if each.shape == (2, 2) else each for name, each in spelling.items()}
            noise = ib.GaussianNoise(np.arange(4), **flat)
            assert_allclose(noise.log_constant - noise.misfit(np.ones(4)), density)
            assert_allclose(noise.std**2, covariance.diagonal())


@pytest.mark.parametrize("name", ["covariance", "precision"])
@pytest.mark.parametrize(
    "matrix",
    [lattice(24), pytest.param(sp.block_diag([lattice(8)] * 9), marks=pytest.mark.thorough)],
    ids=["connected", "groups"],
)
def test_a_large_sparse_matrix_as_prior_and_as_noise(comm, folder, name, matrix):
    size, random = matrix.shape[0], np.random.default_rng(0)
    covariance = matrix.toarray() if name == "covariance" else np.linalg.inv(matrix.toarray())
    rows, values = random.standard_normal((3, size)), random.standard_normal(size)
    prior, model = (
        ib.Gaussian(np.zeros(size), **{name: matrix}),
        ib.CallableModel(rows.dot, jacobian=lambda m: rows),
    )
    extend.check_prior(prior)
    fit = ib.laplace(ib.Posterior(prior, model, ib.GaussianNoise(values[:3], std=1)))
    gain = covariance @ rows.T @ np.linalg.inv(rows @ covariance @ rows.T + np.eye(3))
    assert_allclose(fit.mean, gain @ values[:3], atol=1e-7)
    assert_allclose(fit.variance(), (covariance - gain @ rows @ covariance).diagonal(), 1e-7)
    ib.save(folder / str(comm.rank), fit)
    assert_allclose(ib.load(folder / str(comm.rank), fit.posterior).mean, fit.mean)

    noise = ib.GaussianNoise(values, **{name: matrix})
    phi, weighted = noise.at(np.zeros(size)), np.linalg.solve(covariance, values)
    assert_allclose([phi.gradient, phi.hessian(-values[:, None])[:, 0]], [-weighted] * 2, atol=1e-8)
    assert_allclose(-2 * noise.log_constant, np.linalg.slogdet(2 * np.pi * covariance)[1])
    assert_allclose(noise.std**2, covariance.diagonal())


def test_a_large_sparse_matrix_stays_sparse():
    size, share = 20_000, 0.9
    diagonal = np.r_[1, np.full(size - 2, 1 + share**2), 1]
    precision = sp.diags_array([-share, diagonal, -share], offsets=[-1, 0, 1], shape=(size, size)) / (
        1 - share**2
    )
    tracemalloc.start()
    prior = ib.Gaussian(np.zeros(size), precision=precision)  # an autoregression with a variance of 1
    draw, noise = prior.sample(1, seed=0)[0], ib.GaussianNoise(np.zeros(size), covariance=precision)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2000 * size and np.isfinite(noise.misfit(draw))
    assert_allclose(prior.variance(), 1.0)
    assert_allclose(draw @ precision @ draw, size, atol=4 * np.sqrt(2 * size))


@pytest.mark.parametrize(
    ("spelling", "message"),
    [
        ({}, "needs a std, a covariance or a precision"),
        ({"std": 1, "precision": 1}, "not both"),
        ({"std": -1}, "std must be positive"),
        ({"std": sp.eye(576)}, r"shape \(576, 576\)"),
        ({"precision": sp.eye(3)}, r"shape \(3, 3\)"),
        ({"precision": sp.eye(576) * np.nan}, "finite"),
        ({"precision": sp.eye(576) * 1j}, "complex"),
        ({"precision": sp.triu(lattice(24))}, "symmetric"),
        ({"precision": np.ones((576, 576))}, "positive definite"),
        ({"precision": sp.kron(sp.eye_array(288), np.ones((2, 2)))}, "positive definite"),
        ({"covariance": sp.diags([1, 1, 1], [-1, 0, 1], (576, 576), dtype=float)}, "positive definite"),
        ({"precision": sp.csgraph.laplacian(sp.eye(576, k=1) + sp.eye(576, k=-1))}, "positive definite"),
    ],
)
def test_bad_spreads(spelling, message):
    for kind in (ib.Gaussian, ib.GaussianNoise):
        with pytest.raises(ib.InputError, match=message):
            kind(np.zeros(576), **spelling)
