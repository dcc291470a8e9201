"""Likelihoods with detection limits in every algorithm, against quadrature and dense conditioning."""

from dataclasses import replace

import linear
import numpy as np
import pytest
import scipy.integrate
import scipy.optimize
import scipy.sparse
from helpers import assert_taylor_orders
from numpy.testing import assert_allclose
from scipy.special import logsumexp
from scipy.stats import lognorm, multivariate_normal, norm

import infdim_bayes as ib
from infdim_bayes.core.likelihoods.probit import normal_above, probit
from infdim_bayes.inference.validation.cross_validation import fold_rows, held_out_log_density
from infdim_bayes.inference.validation.limit_chances import log_chance_of_positive

KINDS = [ib.GaussianNoise, ib.LogNormalNoise]


def log_likelihood(kind, values, std, predictions):
    """By SciPy's distributions, for predictions with the data along the last axis."""
    law = norm(predictions, std) if kind is ib.GaussianNoise else lognorm(std, scale=predictions)
    choices = [law.logcdf(values.numbers), law.logpdf(values.numbers), law.logsf(values.numbers)]
    return np.choose(values.sides + 1, choices).sum(axis=-1)


@pytest.mark.parametrize("margin", [-1e8, -1e3, -30.0, -20.01, -19.99, -3.0, 0.0, 5.0, 30.0])
def test_the_terms_of_a_limit_are_the_moments_of_a_truncated_normal(margin):
    scale = 1 / max(-margin, 1.0)

    def moment(power):  # of the excess over the bound, without the factor pdf(margin)
        def integrand(u):
            return (scale * u) ** power * np.exp(margin * scale * u - (scale * u) ** 2 / 2) * scale

        return scipy.integrate.quad(integrand, 0, 80, points=[1, 10, 30], epsabs=0, epsrel=1e-13)[0]

    term, ratio, curvature = probit(np.array([margin]))
    assert_allclose(term, -norm.logpdf(margin) - np.log(moment(0)), 1e-12, 1e-12)
    assert_allclose([ratio[0], curvature[0]], [1 / moment(0), moment(1) / moment(0) / moment(0)], 1e-11)
    if abs(margin) < 100:
        draws = normal_above(np.array(-margin), (np.arange(1000) + 0.5) / 1000)
        assert_allclose((draws + margin).mean(), moment(1) / moment(0), 1e-3)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("depth", [-300.0, -30.0, -1.0, 2.0, 30.0, 300.0])
def test_values_and_derivatives_at_any_depth(kind, depth):
    values, std = ib.Censored([2.0, "<3", ">4"]), np.array([0.002, 0.003, 0.004])
    shifts = np.array([0.5, depth, -depth]) * std
    prediction = values.numbers + shifts if kind is ib.GaussianNoise else values.numbers * np.exp(shifts)
    noise, steps = kind(values, std=std), np.diag(1e-5 * std)
    phi = noise.at(prediction)
    assert_allclose(noise.log_constant - phi.value, log_likelihood(kind, values, std, prediction))
    for row, step in enumerate(steps):
        ahead, behind = (noise.at(prediction + sign * step) for sign in (1, -1))
        assert_allclose((ahead.value - behind.value) / 2, phi.gradient @ step, 1e-5, 1e-10)
        assert_allclose((ahead.gradient - behind.gradient) / 2, phi.hessian(step[:, None])[:, 0], 1e-5, 1e-40)
        assert phi.fisher(step[:, None])[row, 0] > 0
        changes = (noise.stabilized(prediction + step) - noise.stabilized(prediction - step))[:2, row] / 2
        assert_allclose(changes, noise.stabilized(prediction)[1:, row] * step[row], 1e-4, 1e-13)
    assert_allclose(noise.residuals(prediction)[1:], np.array([-1, 1]) * max(depth, 0), atol=0.4)


def test_a_prediction_of_zero_or_less_is_surely_below_a_log_normal_limit():
    noise = ib.LogNormalNoise(["<0.1", "<0.1", "<0.1", 2.0], std=3.0)
    phi = noise.at(np.array([0.0, -1e-3, 1e-300, 2.0]))
    assert phi.value == 0 and not phi.gradient.any() and not phi.hessian(np.eye(4))[:3].any()
    with pytest.raises(ib.SolveError, match="positive predictions"):
        ib.LogNormalNoise([">0.1"], std=1.0).at(np.zeros(1))


class Scalar:
    """One unknown with a standard normal prior, whose posterior is integrated on a grid."""

    def __init__(self, kind, values, std, weight=1.0):
        self.slopes, link = np.linspace(1, 2, len(values)), np.array if kind is ib.GaussianNoise else np.exp
        slope = np.ones_like if kind is ib.GaussianNoise else np.exp
        model = ib.CallableModel(
            lambda m: link(self.slopes * m),
            jacobian=lambda m: (self.slopes * slope(self.slopes * m))[:, None],
        )
        values = link(ib.Censored(values)) if link is np.exp else ib.Censored(values)
        self.posterior = ib.Posterior(ib.Gaussian(0.0, 1.0), model, kind(values, std=std), weight=weight)
        self.cost = lambda m: (
            m**2 / 2 - weight * log_likelihood(kind, values, std, link(np.multiply.outer(m, self.slopes)))
        )
        self.mode = scipy.optimize.minimize_scalar(self.cost, bounds=(-60, 60), options={"xatol": 1e-9}).x
        grid = self.mode + np.linspace(-8, 8, 4001)
        logs = -self.cost(grid)
        self.log_evidence = logsumexp(logs) + np.log((grid[1] - grid[0]) / np.sqrt(2 * np.pi))
        chances = np.exp(logs - logsumexp(logs))
        self.mean = chances @ grid
        self.std = np.sqrt(chances @ (grid - self.mean) ** 2)


CASES = {
    "mixed": (["<0.3", 0.4, ">0.2", "<1"], 0.5),
    "only limits": (["<0.5", ">-2"], 0.3),
    "30 std below": (["<-60"], 1.0),
    "30 std above": ([0.0, ">60"], [0.3, 1.5]),
    "30 std safe": (["<30", 0.5], 1.0),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("case", CASES)
def test_laplace_has_the_mode_and_the_curvature(kind, case):
    problem = Scalar(kind, *CASES[case], weight=0.7)
    fit, step = ib.laplace(problem.posterior, hessian="full", tolerance=1e-8), 1e-3
    curvature = problem.cost(problem.mode + step * np.array([-1, 0, 1])) @ [1, -2, 1] / step**2
    assert_allclose(fit.mean, problem.mode, atol=1e-4)
    assert_allclose(fit.variance(), 1 / curvature, 1e-3)
    assert_allclose(fit.log_evidence, -problem.cost(problem.mode) - np.log(curvature) / 2, atol=1e-3)
    if "30" in case:  # that deep in a tail, the posterior is Gaussian again
        assert_allclose(
            [fit.mean, fit.std(), fit.log_evidence], [problem.mean, problem.std, problem.log_evidence], 1e-3
        )


@pytest.mark.parametrize(
    ("method", "kind", "case"),
    [
        ("transport", ib.GaussianNoise, "30 std below"),
        *(
            pytest.param(*each, marks=pytest.mark.thorough)
            for each in [
                ("transport", ib.LogNormalNoise, "mixed"),
                ("transport", ib.GaussianNoise, "only limits"),
                ("transport", ib.LogNormalNoise, "only limits"),
                ("smc", ib.LogNormalNoise, "only limits"),
                ("smc", ib.GaussianNoise, "30 std above"),
                ("sample", ib.GaussianNoise, "only limits"),
                ("sample", ib.LogNormalNoise, "30 std below"),
            ]
        ),
    ],
)
def test_draws_agree_with_quadrature(method, kind, case):
    problem, effective = Scalar(kind, *CASES[case]), 150
    sizes = {"transport": {"draws": 300}, "smc": {"particles": 128, "sweeps": 4}, "sample": {"draws": 150}}
    result = getattr(ib, method)(problem.posterior, seed=0, searches=0, **sizes[method])
    assert_allclose(result.mean, problem.mean, atol=4 * problem.std / np.sqrt(effective))
    assert_allclose(result.std(), problem.std, 4 / np.sqrt(2 * effective))
    if method != "sample":
        assert abs(result.log_evidence - problem.log_evidence) < 4 * result.log_normalizer_error + 1e-3 < 0.8


@pytest.mark.thorough
@pytest.mark.parametrize("kind", KINDS)
def test_transport_bends_its_draws_to_the_limits(kind):
    """With the whitened difference for the limits too, 75 and 10 % of the draws are effective."""
    distances = np.abs(np.subtract.outer(range(40), range(40))) / 15.6
    prior = ib.Gaussian(np.zeros(40), (1 + distances) * np.exp(-distances))
    rows, link = np.eye(40)[::2], np.array if kind is ib.GaussianNoise else np.exp
    readings = rows @ prior.sample(1, seed=1)[0] + 0.3 * np.random.default_rng(1).standard_normal(20)
    limit = np.quantile(readings, 0.4)
    noise = kind(ib.Censored(link(np.maximum(readings, limit)), below=readings < limit), std=0.3)
    model = ib.Combined(ib.CallableModel(rows.dot, jacobian=lambda m: rows), link)
    result = ib.transport(ib.Posterior(prior, model, noise), 200, seed=0, searches=0, anneal=False)
    assert result.converged and result.effective_size > 170


@pytest.mark.thorough
def test_assess_finds_the_minimum():
    problem = Scalar(ib.GaussianNoise, *CASES["mixed"])
    found = ib.assess(ib.laplace(problem.posterior), problem.posterior, seed=0, searches=0, particles=64)
    exact = problem.posterior.likelihood.log_constant - problem.log_evidence
    assert abs(found.minimum - exact) < 4 * found.minimum_error + 1e-3 < 0.2


def test_learn_finds_the_noise_that_substituting_the_limit_misses():
    readings = 0.5 * np.random.default_rng(0).standard_normal(60)
    values = ib.Censored(np.maximum(readings, 0.0), below=readings < 0)
    model = ib.CallableModel(lambda m: np.full(60, m), jacobian=lambda m: np.ones((60, 1)))
    grid = np.linspace(-1, 1, 201)

    def build(std, values=values, weight=1.0):
        return ib.Posterior(ib.Gaussian(0.0, 1.0), model, ib.GaussianNoise(values, std=std), weight=weight)

    def loss(std):
        return -logsumexp(log_likelihood(ib.GaussianNoise, values, std, grid[:, None]) - grid**2 / 2)

    best = scipy.optimize.minimize_scalar(loss, bounds=(0.1, 2)).x
    assert_allclose(ib.learn(build, {"std": 1.0}).values["std"], best, 0.02)
    assert values.numbers.std() < 0.75 * best
    with pytest.raises(ib.InputError, match="weight of 1"):
        ib.learn(lambda std: build(std, ["<0"] * 60, 0.5), {"std": 1.0})


def censored(problem, sides, shifts=0.0, weight=1.0):
    values = ib.Censored(problem.values + shifts, below=np.less(sides, 0), above=np.greater(sides, 0))
    return replace(problem.posterior(weight), likelihood=ib.GaussianNoise(values, std=problem.std))


def conditioned(mean, covariance, values, known):
    """The Gaussian of all readings, given those that are `known`."""
    gain = np.linalg.solve(covariance[np.ix_(known, known)], covariance[known]).T
    return mean + gain @ (values - mean)[known], covariance - gain @ covariance[known]


@pytest.mark.split
@pytest.mark.parametrize(("side", "shift"), [(-1, 1.0), (1, 0.0), (-1, -30.0), (1, -30.0)])
def test_a_held_out_limit_has_its_exact_chance(comm, side, shift):
    problem, row = linear.on_a_mesh(comm), np.arange(6) == 2
    posterior = censored(problem, side * row, shift * row, 0.5)
    check = ib.check_fit(ib.laplace(posterior, tolerance=1e-8))
    numbers = posterior.likelihood.numbers
    mean, covariance = conditioned(problem.matrix @ problem.mean, problem._marginal(0.5), numbers, ~row)
    law = norm(mean[2], np.sqrt(covariance[2, 2]))
    log_chance = (law.logsf if side > 0 else law.logcdf)(numbers[2])
    assert_allclose([check.held_out_mean[2], check.held_out_std[2]], [law.mean(), law.std()], 1e-5)
    assert_allclose(norm.logsf(side * check.residuals[2]), log_chance - np.log(2), 1e-5)
    assert check.suspects[:1] == [2] * bool(log_chance < -50)


@pytest.mark.parametrize("noise", [1.0, 0.5], ids=["scaled", "stated"])
def test_a_fold_with_all_limits_has_its_exact_density(comm, noise):
    problem, labels = linear.on_a_mesh(comm), np.array([0, 0, 0, 0, 1, 1])
    posterior = censored(problem, [-1, 0, 1, -1, 0, 0], [0, 0, 0, 9, 0, 0], 0.5)
    fit = ib.laplace(posterior, tolerance=1e-8)
    found = held_out_log_density(fit, fold_rows(labels, 6, 0)[1:], noise == 1)
    numbers, signs, limits = posterior.likelihood.numbers, np.array([1, -1, 1]), [0, 2, 3]
    mean, covariance = conditioned(
        problem.matrix @ problem.mean, problem._marginal(0.5), numbers, labels == 1
    )
    covariance += (noise - 1) * problem.std**2 / 0.5 * np.eye(6)
    density = norm(mean[1], np.sqrt(covariance[1, 1])).logpdf(numbers[1])
    mean, covariance = conditioned(mean, covariance, numbers, [1])
    law = multivariate_normal(cov=covariance[np.ix_(limits, limits)] * np.outer(signs, signs), seed=0)
    assert_allclose(found, density + law.logcdf(signs * (numbers - mean)[limits]), atol=2e-3)


def test_the_joint_chance_of_limits_far_in_the_tail():
    mean, shared = np.array([-30.0, -29.0, 5.0]), np.linspace(-10, 50, 6001)
    exact = logsumexp(norm.logpdf(shared) + norm.logcdf(mean + shared[:, None]).sum(axis=1)) + np.log(0.01)
    assert_allclose(log_chance_of_positive(mean, np.linalg.cholesky(np.eye(3) + 1)), exact, atol=0.01)


def line(kind, seed, size=60, noise=0.2):
    """A line from the prior, whose lower readings are censored, and whose stated noise is 0.2."""
    random, x = np.random.default_rng(seed), np.linspace(-1, 1, size)
    matrix, link = np.column_stack([np.ones(size), x]), np.array if kind is ib.GaussianNoise else np.exp
    readings = matrix @ random.standard_normal(2) + noise * random.standard_normal(size)
    limit = np.quantile(readings, 0.4)
    values = ib.Censored(link(np.maximum(readings, limit)), below=readings < limit)
    model = ib.Combined(ib.CallableModel(matrix.dot, jacobian=lambda m: matrix), link)
    return ib.Posterior(ib.Gaussian([0, 0], 1.0), model, kind(values, std=0.2))


@pytest.mark.parametrize("kind", KINDS)
def test_check_fit_accepts_right_noise_and_finds_a_false_limit(kind):
    posterior = line(kind, 0, 700)  # with more limits than get a solve each
    check = ib.check_fit(ib.laplace(posterior))
    assert 0.02 < check.p_value < 0.98 and not check.suspects
    assert ib.check_fit(ib.laplace(line(kind, 0, noise=0.4))).p_value < 1e-3
    values = posterior.likelihood.values.copy()
    values[int(values.numbers.argmax())] = ib.Censored(
        values.numbers.min() / 9 - 9 * (kind is KINDS[0]), below=True
    )
    wrong = ib.check_fit(ib.laplace(replace(posterior, likelihood=kind(values, std=0.2))))
    assert wrong.suspects == [posterior.likelihood.numbers.argmax()]


def test_check_fit_takes_the_result_of_the_smoother():
    posterior = line(ib.GaussianNoise, 0, 20)
    found, exact = map(ib.check_fit, [ib.ensemble_smoother(posterior, 20, seed=0), ib.laplace(posterior)])
    assert_allclose(found.residuals, exact.residuals, atol=0.02)


@pytest.mark.thorough
@pytest.mark.parametrize("kind", KINDS)
def test_p_values_are_calibrated_and_the_weight_finds_the_noise(kind):
    p_values = [ib.check_fit(ib.laplace(line(kind, seed))).p_value for seed in range(30)]
    assert_allclose(np.mean(p_values), 0.5, atol=4 / np.sqrt(12 * 30))
    for folds in (None, 5):
        choice = ib.choose_weight(line(kind, 0, 300, noise=0.3), folds=folds)
        assert_allclose(0.2 / np.sqrt(choice.weight), 0.3, 4 / np.sqrt(2 * 180))


@pytest.mark.split
def test_stacks_designs_files_and_checkpoints(comm, folder):
    problem = linear.on_a_mesh(comm)
    sides = np.array([-1, 0, 1, 0, 0, -1])
    posterior = censored(problem, sides)
    twice = ib.GaussianNoise(np.concatenate([posterior.likelihood.values] * 2), std=problem.std * np.sqrt(2))
    assert_taylor_orders(ib.Posterior(problem.prior, ib.Stack([problem.model] * 2), twice), 1e-7)
    fit = ib.laplace(posterior, checkpoint=folder / "checkpoint", tolerance=1e-8)
    curvatures = posterior.likelihood.at(fit.map.prediction).hessian(np.eye(6))
    covariance = np.linalg.inv(
        np.linalg.inv(problem.matrix @ problem.covariance @ problem.matrix.T) + curvatures
    )
    assert ib.design_sensors(fit, problem.model, 1, std=0.1).chosen[0] == covariance.diagonal().argmax()
    ib.save(folder / "result", fit)
    assert ib.load(folder / "result", censored(problem, sides)).log_evidence == pytest.approx(
        fit.log_evidence
    )
    for other in (censored(problem, -sides), problem.posterior()):
        with pytest.raises(ib.InputError, match="data"):
            ib.load(folder / "result", other)
        with pytest.raises(ib.InputError, match=r"data|noise"):
            ib.laplace(other, checkpoint=folder / "checkpoint", tolerance=1e-8)
        with pytest.raises(ib.InputError, match="other data"):
            ib.compare({"ours": fit, "other": ib.laplace(other)})


def test_a_limit_may_stand_beside_correlated_rows_but_not_among_them():
    covariance = scipy.sparse.csr_array([[2.0, 1, 0], [1, 2, 0], [0, 0, 4]])
    exact = multivariate_normal(cov=covariance.toarray()[:2, :2]).logpdf([1, 2]) + norm(0, 2).logcdf(3)
    for spread in ({"covariance": covariance}, {"precision": np.linalg.inv(covariance.toarray())}):
        noise = ib.GaussianNoise([1, 2, "<3"], **spread)
        assert_allclose(noise.log_constant - noise.misfit(np.zeros(3)), exact)
        with pytest.raises(ib.InputError, match=r"limit in row 1 .* is correlated"):
            ib.GaussianNoise([1, "<2", 3], **spread)


def test_model_error_is_exact_for_one_limit_and_never_narrower_for_more():
    random = np.random.default_rng(0)
    coarse, left_out, numbers = random.normal(size=(6, 2)), random.normal(size=(6, 4)), random.normal(size=6)
    parts = {"m": ib.Gaussian(np.zeros(2), 1.0), "other": ib.Gaussian(np.zeros(4), 0.2)}
    fine = ib.CallableModel(lambda p: coarse @ p["m"] + left_out @ p["other"])
    values, rows = ib.Censored(numbers, below=np.arange(6) == 1), np.arange(6)
    plain = ib.Posterior(
        {"m": parts["m"]}, ib.CallableModel(lambda p: coarse @ p["m"]), ib.GaussianNoise(values, std=0.3)
    )
    widened = ib.approximation_error(plain, fine, 40, seed=0, fine_prior=parts)
    assert_taylor_orders(widened, 1e-5)
    noise, zero = widened.likelihood, np.zeros(6)
    covariance = np.linalg.inv(noise.with_values(numbers).at(zero).hessian(np.eye(6)))
    mean, rest = conditioned(zero, covariance, numbers, rows != 1)
    exact = multivariate_normal(cov=np.delete(np.delete(covariance, 1, 0), 1, 1)).logpdf(numbers[rows != 1])
    exact += norm(mean[1], np.sqrt(rest[1, 1])).logcdf(numbers[1])
    assert_allclose(noise.log_constant - noise.misfit(zero), exact)

    check = ib.check_fit(ib.laplace(widened, tolerance=1e-8))
    mean, rest = conditioned(noise.error_mean, covariance + coarse @ coarse.T, numbers, rows != 1)
    assert_allclose([check.held_out_mean[1], check.held_out_std[1] ** 2], [mean[1], rest[1, 1]], 1e-5)

    several = noise.with_values(ib.Censored(numbers, above=rows < 3))
    whitening = several.whitened(numbers[:, None] + np.eye(6))
    excess = np.linalg.inv(whitening.T @ whitening) - covariance
    assert np.linalg.eigvalsh(excess)[0] > -1e-10 and np.abs(excess[3:]).max() < 1e-10 < excess[0, 0]


def test_a_limit_that_holds_safely_is_no_threshold_in_the_model():
    problem = Scalar(ib.GaussianNoise, ["<0.3"], 0.01)
    fit = ib.laplace(problem.posterior)
    assert_allclose([fit.mean, fit.std()], [0, 1], atol=1e-9)
    assert_allclose(ib.check_fit(fit).p_values, 1 - np.exp(problem.log_evidence) / 2, 1e-3)
