"""Finite dimensions, black boxes and likelihoods, against closed forms and SciPy."""

import dense
import numpy as np
import pytest
import scipy.optimize
import scipy.sparse
import scipy.stats
from dolfinx import fem, mesh
from helpers import assert_taylor_orders, nodes, whole
from hypothesis import given
from hypothesis import strategies as st
from mpi4py import MPI
from numpy.testing import assert_allclose
from problems import darcy_model
from scipy.sparse.linalg import LinearOperator

import infdim_bayes as ib

T = np.linspace(0.1, 2, 8)
COUNTS = np.array([9.0, 7, 8, 3, 4, 0, 2, 1])


def decay(m):
    return 8 * np.exp(m[0] - np.exp(m[1]) * T)


def decay_jacobian(m):
    return decay(m)[:, None] * np.column_stack([np.ones(8), -np.exp(m[1]) * T])


def actions(matrix):
    return LinearOperator(
        matrix.shape, lambda x: np.dot(matrix, x.ravel()), lambda y: np.dot(y, matrix), dtype=float
    )


JACOBIANS = {
    "dense": lambda matrix: matrix,
    "sparse": scipy.sparse.csr_array,
    "actions": actions,
    "none": None,
}


def spd(random, size):
    root = random.standard_normal((size, size + 2))
    return root @ root.T / size


@given(
    st.integers(0, 2**32), st.integers(1, 12), st.integers(1, 30), st.sampled_from([0.25, 1, 4]), st.data()
)
def test_linear_problems_with_correlated_noise(seed, size, count, weight, data):
    random = np.random.default_rng(seed)
    matrix, mean, values = random.standard_normal((count, size)), random.random(size), random.random(count)
    covariance, noise = spd(random, size), spd(random, count)
    wrap = JACOBIANS[data.draw(st.sampled_from(list(JACOBIANS)))]
    model = ib.CallableModel(lambda m: matrix @ m, jacobian=wrap and (lambda m: wrap(matrix)))
    likelihood = ib.GaussianNoise(values, covariance=noise)
    posterior = ib.Posterior(ib.Gaussian(mean, covariance), model, likelihood, weight=weight)
    result = ib.laplace(posterior, rtol=1e-8, tolerance=1e-8)

    marginal = matrix @ covariance @ matrix.T + noise / weight
    gain = covariance @ matrix.T @ np.linalg.inv(marginal)
    assert_allclose(result.mean, mean + gain @ (values - matrix @ mean), atol=1e-5)
    assert_allclose(result.variance(), np.diag(covariance - gain @ matrix @ covariance), rtol=1e-6)
    evidence = scipy.stats.multivariate_normal(matrix @ mean, marginal).logpdf(values)
    constant = scipy.stats.multivariate_normal(values, noise / weight).logpdf(values)
    assert_allclose(result.log_normalizer, evidence - constant, rtol=1e-7, atol=1e-7)
    if weight == 1:
        assert_allclose(result.log_evidence, evidence, rtol=1e-7, atol=1e-7)


@pytest.mark.parametrize("covariance", [[[4.0, 1.8], [1.8, 1]], [[1.0, 1], [1, 1]], [4.0, 1e-12], 2.0])
def test_draws_have_the_covariance(covariance):
    draws = ib.Gaussian([1, -2], covariance).sample(4000, seed=0)
    exact = covariance * np.eye(2) if np.ndim(covariance) < 2 else np.array(covariance)
    std = np.sqrt(exact.diagonal())
    centred = np.array(list(draws)) - [1, -2]
    assert (np.abs(centred.T @ centred / 4000 - exact) < 4.5 * np.sqrt(2 / 4000) * np.outer(std, std)).all()


def huber(prediction):
    return np.sqrt(1 + (prediction - COUNTS) ** 2)


PRECISION = np.linalg.inv(0.6 ** np.abs(np.subtract.outer(range(8), range(8))))
BLOCKS = scipy.sparse.csr_array(np.kron([[2.0, 1], [1, 3]], np.diag([1, 2, 3, 4])))  # four interleaved pairs
LIKELIHOODS = {
    "gaussian": (ib.GaussianNoise(COUNTS, std=1 + T), lambda f: scipy.stats.norm(f, 1 + T)),
    "sparse": (
        ib.GaussianNoise(COUNTS, covariance=BLOCKS),
        lambda f: scipy.stats.multivariate_normal(f, BLOCKS.toarray()),
    ),
    "student": (ib.StudentTNoise(COUNTS, scale=0.5, dof=3), lambda f: scipy.stats.t(3, f, 0.5)),
    "poisson": (ib.PoissonNoise(COUNTS), scipy.stats.poisson),
    "lognormal": (ib.LogNormalNoise(COUNTS + 0.5, std=0.4), lambda f: scipy.stats.lognorm(0.4, scale=f)),
    "custom terms": (ib.CustomLikelihood(huber, scale=1), None),
    "custom sum": (ib.CustomLikelihood(lambda f: huber(f).sum(), scale=1), None),
    "custom coupled": (
        ib.CustomLikelihood(lambda f: (f - COUNTS) @ PRECISION @ (f - COUNTS) / 2, scale=1),
        None,
    ),
    "custom derivatives": (
        ib.CustomLikelihood(
            huber, gradient=lambda f: (f - COUNTS) / huber(f), hessian=lambda f: huber(f) ** -3
        ),
        None,
    ),
}


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_likelihoods(name):
    likelihood, distribution = LIKELIHOODS[name]
    posterior = ib.Posterior(
        ib.Gaussian([0, 0], 0.5), ib.CallableModel(decay, jacobian=decay_jacobian), likelihood
    )
    assert_taylor_orders(posterior, asymmetry=1e-7)
    result = ib.laplace(posterior, rtol=1e-8)
    best = scipy.optimize.minimize(
        lambda m: likelihood.at(decay(m)).value + m @ m, [0, 0], method="Nelder-Mead", tol=1e-12
    )
    assert_allclose(result.mean, best.x, atol=1e-6)
    assert np.isfinite(result.summary()["rms_residual"])

    prediction = decay(result.mean)
    phi = likelihood.at(prediction)
    if distribution is None:
        assert_allclose(
            phi.fisher(np.eye(8)),
            PRECISION if "coupled" in name else np.diag(huber(prediction) ** -3),
            atol=1e-6,
        )
        return

    def log_density(values, f):
        law = distribution(f)
        return (law.logpmf if name == "poisson" else law.logpdf)(values).reshape(len(values), -1).sum(axis=1)

    assert_allclose(likelihood.log_constant - phi.value, log_density(likelihood.values[None], prediction))
    # Fisher's information is the variance of the score, here along one direction.
    draws = distribution(prediction).rvs(20000 if name == "sparse" else (20000, 8), random_state=0)
    direction = prediction * np.cos(np.arange(8))
    scores = (log_density(draws, prediction + 1e-6 * direction) - log_density(draws, prediction)) / 1e-6
    information = direction @ phi.fisher(direction[:, None])[:, 0]
    assert abs(np.mean(scores**2) - information) < 4 * np.std(scores**2) / np.sqrt(20000)


@pytest.mark.parametrize("kind", JACOBIANS)
def test_black_boxes_behind_a_transform(kind):
    wrap = JACOBIANS[kind]
    model = ib.CallableModel(
        lambda m: decay(np.log(m)), jacobian=wrap and (lambda m: wrap(decay_jacobian(np.log(m)) / m))
    )
    plain = ib.CallableModel(decay, jacobian=decay_jacobian)
    base, noise = ib.Gaussian([0, 0], [[0.5, 0.2], [0.2, 0.5]]), ib.PoissonNoise(COUNTS)
    posterior = ib.Posterior(ib.Positive(base), model, noise)
    assert_taylor_orders(posterior, asymmetry=1e-7 if wrap else 1e-4)
    result, expected = (
        ib.laplace(each, hessian="full") for each in (posterior, ib.Posterior(base, plain, noise))
    )
    assert_allclose(result.untransformed().variance(), expected.variance(), rtol=1e-5)
    assert_allclose(result.map.point, np.exp(expected.mean), rtol=1e-5)


def test_differences_follow_the_units():
    scale = np.array([1e-9, 1e6])
    noise = ib.GaussianNoise(COUNTS, std=1)
    scaled = ib.Posterior(
        ib.Gaussian(0 * scale, scale**2), ib.CallableModel(lambda m: decay(m / scale)), noise
    )
    plain = ib.Posterior(ib.Gaussian([0, 0], 1), ib.CallableModel(decay, jacobian=decay_jacobian), noise)
    assert_allclose(ib.laplace(scaled).std() / scale, ib.laplace(plain).std(), rtol=1e-6)


def test_differences_under_a_prior_that_is_far_too_vague():
    noise = ib.GaussianNoise(np.exp(-0.7 * T), std=0.01)
    models = [
        ib.CallableModel(lambda m: np.exp(-m * T), jacobian=j) for j in (None, lambda m: -T * np.exp(-m * T))
    ]
    assert_allclose(
        *(ib.laplace(ib.Posterior(ib.Gaussian(0, 1e12), model, noise)).std() for model in models), rtol=1e-5
    )


def test_a_black_box_that_fails_beyond_a_bound():
    model = ib.CallableModel(lambda m: np.where(m > 1, np.nan, m**3))
    result = ib.find_map(ib.Posterior(ib.Gaussian(0.2, 4), model, ib.GaussianNoise([0.9], std=0.01)))
    assert_allclose(result.point, 0.9 ** (1 / 3), rtol=1e-4)
    with pytest.raises(ib.SolveError, match="not finite"):
        model(2.0)


@pytest.mark.split
def test_a_black_box_of_a_field(comm, folder):
    space = fem.functionspace(mesh.create_unit_interval(comm, 6), ("Lagrange", 1))
    prior, noise = ib.MaternPrior(space, std=1, length=0.5), ib.GaussianNoise([2.0], std=0.1)
    points = ib.DirectModel(parameter=space, observe=ib.Points(nodes(space)[:, 0]))
    summed = ib.CustomLikelihood(lambda f: noise.at(f.sum(keepdims=True)).value, scale=0.1)
    box, expected = (
        ib.laplace(ib.Posterior(prior, *rest))
        for rest in ((ib.CallableModel(np.sum), noise), (points, summed))
    )
    assert_allclose(whole(box.mean), whole(expected.mean), rtol=1e-6)
    assert_allclose(whole(box.variance()), whole(expected.variance()), rtol=1e-5)

    ib.save(
        folder, ib.laplace(ib.Posterior(ib.Gaussian(0, 1), ib.CallableModel(np.sum), noise))
    )  # by every rank
    assert (folder / "overview.png").exists()


@pytest.mark.parametrize(
    "law",
    [
        scipy.stats.gamma(2.5),
        scipy.stats.beta([2, 0.7], 3),
        scipy.stats.uniform(-1, 3),
        scipy.stats.Uniform(a=1, b=2),
    ],
)
def test_independent_priors(law):
    prior = ib.Independent(law)
    assert_allclose(prior.mean, law.mean(), rtol=1e-6)
    assert_allclose(prior.variance(), law.variance() if hasattr(law, "variance") else law.var(), rtol=1e-5)
    uniform = law.cdf(np.array(list(prior.sample(2000, seed=0))))
    assert scipy.stats.kstest(uniform.ravel(), "uniform").pvalue > 1e-3
    posterior = ib.Posterior(prior, ib.CallableModel(np.sum), ib.GaussianNoise([1.2], std=1e-3))
    assert_allclose(ib.find_map(posterior, start=prior.quantile(0.3)).point.sum(), 1.2, atol=1e-4)


def test_a_transforms_second_derivative():
    prior = ib.Independent([scipy.stats.gamma(2.5), scipy.stats.t(3)])
    x = np.array([np.linspace(-6, 6, 13)] * 2)
    first, second = prior.transform.derivatives(x)
    above, below = prior.transform(x + 1e-3), prior.transform(x - 1e-3)
    assert_allclose(first, (above - below) / 2e-3, rtol=1e-5)
    assert_allclose(second, (above + below - 2 * prior.transform(x)) / 1e-6, rtol=1e-4, atol=1e-6)
    assert_allclose(prior.transform.inverse(prior.transform(x)), x, atol=1e-9)


def test_student_t_recovers_a_field_that_outliers_hide_from_gaussian_noise(comm):
    random = np.random.default_rng(0)
    sensors = ib.Points(random.uniform(0.05, 0.95, (200, 2)))

    def truth(x):
        return np.sin(2 * np.pi * x[1]) * (0.5 + 0.5 * x[0])

    clean = darcy_model(mesh.create_unit_square(comm, 36, 36), sensors)(
        truth
    ) + 0.002 * random.standard_normal(200)
    values = clean + np.where(np.arange(200) < 10, random.choice([-0.3, 0.3], 200), 0)
    model = darcy_model(mesh.create_unit_square(comm, 12, 12), sensors)
    space = model.space.functions
    prior, exact = ib.MaternPrior(space, std=0.7, length=0.6), truth(nodes(space).T)

    def error(likelihood):
        point = ib.find_map(ib.Posterior(prior, model, likelihood), rtol=1e-4).point
        return np.std(whole(point) - exact) / np.std(exact)  # the heads do not show the mean of m

    unspoilt = error(ib.GaussianNoise(clean, std=0.002))
    assert error(ib.StudentTNoise(values, scale=0.002)) < 1.2 * unspoilt < 0.4
    assert error(ib.GaussianNoise(values, std=0.002)) > 1


def test_correlated_noise_on_a_mesh_against_the_dense_posterior(comm):
    space, serial = (
        fem.functionspace(mesh.create_unit_square(c, 3, 3), ("P", 1)) for c in (comm, MPI.COMM_SELF)
    )
    covariance, noise = dense.elliptic_covariance(serial, 0.1, 2.0, 0.3), 0.1 * np.linalg.inv(PRECISION)
    model = ib.DirectModel(parameter=space, observe=ib.Points(nodes(space)[::2, :2]))
    prior = ib.EllipticPrior(space, gamma=0.1, delta=2.0, robin=0.3)
    result = ib.laplace(ib.Posterior(prior, model, ib.GaussianNoise(COUNTS, covariance=noise)), rtol=1e-10)
    marginal = covariance[::2, ::2] + noise
    gain = covariance[:, ::2] @ np.linalg.inv(marginal)
    assert_allclose(whole(result.mean), gain @ COUNTS)
    assert_allclose(whole(result.variance()), np.diag(covariance - gain @ covariance[::2]))
    assert_allclose(result.log_evidence, scipy.stats.multivariate_normal(cov=marginal).logpdf(COUNTS))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ib.Gaussian([0, 0], [[1, 2], [2, 1]]), "positive semidefinite"),
        (lambda: ib.Gaussian([0, 0], [[1, 0.5], [0, 1]]), "symmetric"),
        (lambda: ib.Gaussian([0, 0], np.eye(3)), r"shape \(3, 3\)"),
        (lambda: ib.Gaussian([0, 0], [1, 0]), "row 1"),
        (lambda: ib.GaussianNoise([0, 0], covariance=np.ones((2, 2))), "positive definite.*row 1"),
        (lambda: ib.GaussianNoise([0, 0], covariance=[1, 1, 1]), r"shape \(3,\)"),
        (lambda: ib.GaussianNoise([0], std=1, covariance=[[1]]), "not both"),
        (lambda: ib.PoissonNoise([1, 2.5]), "row 1"),
        (lambda: ib.LogNormalNoise([1, 0], std=1), "values must be positive"),
        (lambda: ib.StudentTNoise([1], scale=1, dof=0), "dof must be positive"),
        (lambda: ib.CustomLikelihood(np.sum), "needs scale"),
        (lambda: ib.Independent(scipy.stats.poisson(2)), "continuous"),
        (lambda: ib.Independent(scipy.stats.gamma(-1)), "valid parameters"),
        (lambda: ib.Bounded(ib.Gaussian(0, 1), 1, 1), "below upper"),
        (lambda: ib.Positive(ib.Positive(ib.Gaussian(0, 1))), "no transform"),
        (lambda: ib.CallableModel(decay, jacobian=np.eye(2)), "lambda m: G"),
        (lambda: ib.CallableModel(lambda m: None)([1]), "real numbers"),
        (lambda: fit(ib.CallableModel(lambda m: m)), "predicts 2 data"),
        (lambda: fit(ib.CallableModel(decay, jacobian=lambda m: decay_jacobian(m).T)), r"shape \(2, 8\)"),
        (lambda: fit(ib.CallableModel(decay, jacobian=lambda m: LinearOperator((8, 2), decay))), "rmatvec"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(ib.InputError, match=message):
        make()


def fit(model):
    return ib.find_map(ib.Posterior(ib.Gaussian([0, 0], 1), model, ib.GaussianNoise(COUNTS, std=1)))


def test_moments_that_do_not_exist_are_not_numbers(tmp_path):
    stats = scipy.stats
    prior = ib.Independent([stats.halfcauchy(), stats.cauchy(), stats.t(2), stats.t(3), stats.uniform()])
    assert_allclose(prior.mean, [np.inf, np.nan, 0, 0, 0.5], atol=1e-9)
    assert_allclose(prior.variance(), [np.inf, np.inf, np.inf, 3, 1 / 12], rtol=1e-6)
    posterior = ib.Posterior(prior, ib.CallableModel(lambda m: m[:1]), ib.GaussianNoise([2.0], std=0.01))
    ib.save(tmp_path, ib.laplace(posterior))
    assert_allclose(ib.load(tmp_path, posterior).std()[:2], [0.01, np.inf], rtol=0.01)
