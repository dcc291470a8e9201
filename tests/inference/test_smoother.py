"""The ensemble smoother, against closed forms and quadrature."""

import shutil
import threading
import zlib
from pathlib import Path

import linear
import numpy as np
import pandas as pd
import pytest
import resumable
import scipy.stats
from helpers import whole
from mpi4py import MPI
from numpy.testing import assert_allclose, assert_array_equal
from test_restart import Interruption, interrupt_after

import infdim_bayes as ib
from infdim_bayes.inference.sampling.smoother import regression, ridge


def errors(result, mean, covariance):
    """The root mean squares of the errors of the mean and of the std, in exact standard deviations."""
    std = np.sqrt(np.diag(covariance))
    found = linear.values_of(result.mean), linear.values_of(result.std())
    return np.sqrt(np.mean(((found[0] - mean) / std) ** 2)), np.sqrt(np.mean((found[1] / std - 1) ** 2))


def problem_with(matrix, covariance, std, f=None):
    rng, size = np.random.default_rng(1), len(covariance)
    prior = ib.Gaussian(np.zeros(size), covariance if np.triu(covariance, 1).any() else np.diag(covariance))
    values = matrix @ prior.sample(1, seed=9)[0] + std * rng.normal(size=len(matrix))
    model = ib.CallableModel(f or (lambda m: matrix @ m))
    return linear.Linear(prior, model, np.zeros(size), covariance, matrix, values, std)


def blurred(size, data=20):
    x = np.linspace(0, 1, size)
    matrix = np.exp(-(((x - np.linspace(0.05, 0.6, data)[:, None]) / 0.03) ** 2))
    covariance = np.exp(-np.abs(x[:, None] - x) / 0.2)
    return problem_with(matrix / matrix.sum(axis=1, keepdims=True), covariance, 0.05)


def one_number(f, likelihood, **options):
    return ib.Posterior(ib.Gaussian([0.0], 1.0), ib.CallableModel(f), likelihood, **options)


def crashes(m, share):
    return zlib.crc32(np.asarray(m).tobytes()) < share * 2**32


@pytest.mark.parametrize("weight", [1.0, 0.2])
def test_a_small_linear_problem_is_solved_exactly_in_two_iterations(weight):
    problem = linear.on_arrays()
    result = ib.ensemble_smoother(problem.posterior(weight), 400, seed=0)
    mean, covariance = problem.exact(weight)
    assert max(errors(result, mean, covariance)) < 1e-6
    assert result.converged and result.evaluations == 800
    white = np.linalg.solve(np.linalg.cholesky(covariance), (result.draws.array - mean).T)
    assert np.abs(np.cov(white) - np.eye(5)).max() < 4 * np.sqrt(2 / 400)
    assert_allclose(result.predictions, result.draws.array @ problem.matrix.T, atol=1e-12)


def test_the_errors_vanish_as_members_are_added():
    problem = blurred(300)
    found = [
        errors(
            ib.ensemble_smoother(problem.posterior(), members, seed=0, max_runs=4 * members), *problem.exact()
        )
        for members in (10, 40, 160)
    ]
    assert (np.diff(found, axis=0) < 0).all()
    assert max(found[1]) < 0.2 and max(found[2]) < 1e-3


@pytest.mark.thorough
def test_localisation_finds_local_sensitivities_among_many_more_unknowns_than_runs():
    matrix = np.zeros((30, 1500))
    for row in range(30):
        matrix[row, 40 * row : 40 * row + 3] = [1.0, -0.6, 0.3]
    problem = problem_with(matrix, np.eye(1500), 0.1)
    (mean, covariance), seen = problem.exact(), matrix.any(axis=0)
    localized, plain = (
        ib.ensemble_smoother(problem.posterior(), 60, seed=0, max_runs=300, localize=choice)
        for choice in (True, False)
    )
    assert max(errors(localized, mean, covariance)) < 1e-3 and localized.summary()["localized"] == 90
    assert np.abs(plain.mean - mean)[seen].max() > 0.5 and not plain.converged
    assert abs(plain.std()[~seen].mean() - 1) < 0.03  # even so, nothing collapses


def test_held_out_errors_keep_their_digits_under_the_smallest_penalty(monkeypatch):
    monkeypatch.setattr(ridge, "PENALTIES", ridge.PENALTIES[:1])
    runs = np.random.default_rng(0).normal(size=(43, 12))
    x, data = np.split(runs - runs.mean(axis=1, keepdims=True), [40])
    found = ridge.Ridge(ridge.Design.of(x.T @ x, 11), data).held_out_errors(np.full(12, 1 / 12))
    slopes = np.linalg.lstsq((x[:, 2:] - x[:, [1]]).T, (data[:, 2:] - data[:, [1]]).T)[0]
    assert_allclose(found[:, 0], data[:, 0] - data[:, 1] - (x[:, 0] - x[:, 1]) @ slopes, rtol=1e-9)


def test_many_data_are_fitted_by_their_leading_combinations(monkeypatch):
    monkeypatch.setattr(regression, "MAX_RANK", 10)
    problem = blurred(40, data=150)
    assert max(errors(ib.ensemble_smoother(problem.posterior(), 50, seed=0), *problem.exact())) < 1e-2


def test_correlated_noise_and_very_precise_data():
    problem = linear.on_arrays()
    matrix, prior = problem.matrix, problem.covariance
    noise = np.array([[1, 0.8, 0], [0.8, 1, 0], [0, 0, 1e-10]])
    likelihood = ib.GaussianNoise(problem.values, covariance=noise)
    result = ib.ensemble_smoother(ib.Posterior(problem.prior, problem.model, likelihood), 40, seed=0)
    gain = prior @ matrix.T @ np.linalg.inv(matrix @ prior @ matrix.T + noise)
    mean = problem.mean + gain @ (problem.values - matrix @ problem.mean)
    assert max(errors(result, mean, prior - gain @ matrix @ prior)) < 1e-3
    assert np.abs(result.predictions[:, 2] - problem.values[2]).max() < 5e-5


@pytest.mark.parametrize(
    ("f", "likelihood", "weight", "tolerance"),
    [
        (np.exp, ib.LogNormalNoise([2.0], std=0.3), 1.0, 1e-4),
        (np.array, ib.GaussianNoise([">30"], std=1.0), 1.0, 0.005),
        (np.exp, ib.LogNormalNoise(["<0.5"], std=0.8), 0.3, 0.005),
        (lambda m: [m[0], 2 * m[0], -m[0]], ib.GaussianNoise([0.5, "<1", "<0"], std=0.4), 1.0, 0.02),
        (lambda m: m.repeat(4), ib.StudentTNoise([0.5, 0.6, 0.4, 9.0], scale=0.1), 1.0, 0.05),
        (lambda m: np.exp(m) * [20, 0.3], ib.PoissonNoise([31, 0]), 1.0, 0.1),
    ],
)
def test_other_likelihoods_agree_with_quadrature(f, likelihood, weight, tolerance):
    result = ib.ensemble_smoother(one_number(f, likelihood, weight=weight), 60, seed=0)
    grid = result.mean + result.std() * np.linspace(-10, 10, 1001)
    logs = -(grid**2) / 2 - weight * np.array([likelihood.misfit(np.array(f(m))) for m in grid[:, None]])
    masses = scipy.special.softmax(logs)
    mean = masses @ grid
    assert max(errors(result, mean, [[masses @ (grid - mean) ** 2]])) < tolerance
    assert result.converged


def test_members_respect_many_sharp_limits_whose_gaussian_sites_would_be_too_narrow():
    likelihood = ib.GaussianNoise(["<0"] * 10, std=1e-3)
    result = ib.ensemble_smoother(one_number(lambda m: m.repeat(10), likelihood), 400, seed=0)
    assert result.converged and result.predictions.max() < 3e-3
    assert scipy.stats.kstest(-result.draws.array[:, 0], "halfnorm").pvalue > 0.01
    assert max(errors(result, -np.sqrt(2 / np.pi), [[1 - 2 / np.pi]])) < 3 / np.sqrt(400)


def test_a_custom_likelihood_and_bad_sizes_are_refused():
    with pytest.raises(ib.InputError, match=r"cannot take a CustomLikelihood.*pcn"):
        ib.ensemble_smoother(one_number(np.array, ib.CustomLikelihood(np.square, scale=1.0)), seed=0)
    posterior = linear.on_arrays().posterior()
    with pytest.raises(ib.InputError, match="members must be a whole number"):
        ib.ensemble_smoother(posterior, 1, seed=0)
    with pytest.raises(ib.InputError, match="max_runs=150 is too few for 100 members"):
        ib.ensemble_smoother(posterior, seed=0, max_runs=150)


def test_parts_of_very_different_sizes_with_a_transform():
    prior = {"rate": ib.Positive(ib.Gaussian(-20.0, 1.0)), "heads": ib.Gaussian(np.zeros(2), 1e12)}
    model = ib.CallableModel(lambda m: [np.log(m["rate"]) + 20, m["heads"][0] / 1e6])
    result = ib.ensemble_smoother(ib.Posterior(prior, model, ib.GaussianNoise([1, 1], std=1)), 200, seed=0)
    exact = scipy.stats.lognorm(np.sqrt(0.5), scale=np.exp(-19.5))
    assert abs(result.mean["rate"] - exact.mean()) < 3 * exact.std() / np.sqrt(200)
    assert_allclose(result.std()["rate"], exact.std(), rtol=1e-4)
    assert_allclose(
        [result.mean["heads"], result.std()["heads"]], [[5e5, 0], [1e6 / np.sqrt(2), 1e6]], atol=10
    )


def test_a_nonlinear_posterior_far_narrower_than_the_prior_despite_crashes_and_nonsense():
    radii, days = np.array([10, 10, 30, 30, 100.0]), np.array([0.01, 1, 0.01, 1, 1])

    def drawdown(m):
        transmissivity, storage = np.exp(m)
        return 40 / transmissivity * scipy.special.exp1(radii**2 * storage / (4 * transmissivity * days))

    def simulator(m):
        return drawdown(m) * (np.nan if crashes(m, 0.12) else 1) + 1e9 * crashes(-m, 0.02)

    prior, noise = (
        ib.Gaussian(np.log([100, 1e-3]), 1.0),
        ib.GaussianNoise(drawdown(np.log([250, 3e-4])), std=0.005),
    )
    exact = ib.laplace(ib.Posterior(prior, ib.CallableModel(drawdown), noise))
    result = ib.ensemble_smoother(ib.Posterior(prior, ib.CallableModel(simulator), noise), seed=0)
    assert max(errors(result, exact.mean, np.diag(exact.variance()))) < 0.2
    assert result.converged and len(result.draws) >= 95 and result.evaluations <= 1000
    assert abs(result.failures - 0.12 * result.evaluations) < 4 * np.sqrt(0.12 * result.evaluations)
    assert result.predictions.max() < 10


def test_failures_that_depend_on_the_parameter_are_reported():
    posterior = one_number(lambda m: m if m[0] < 0.5 else [np.nan], ib.GaussianNoise([0.0], std=1.0))
    result = ib.ensemble_smoother(posterior, 200, seed=0)
    assert "not at random" in result.diagnosis and result.draws.array.max() < 0.5
    exact = scipy.stats.truncnorm(-np.inf, 0.5 / np.sqrt(0.5), scale=np.sqrt(0.5))
    assert max(errors(result, exact.mean(), [[exact.var()]])) < 3 / np.sqrt(200)


def test_failing_everywhere_is_an_error_after_one_batch():
    def f(m):
        if m[0]:
            raise ib.SolveError("no licence")
        return m

    posterior = one_number(f, ib.GaussianNoise([0.0], std=1.0))
    with pytest.raises(ib.SolveError, match=r"failed at 20 of 20.*no licence"):
        ib.ensemble_smoother(posterior, 20, seed=0)


@pytest.mark.parametrize(
    ("f", "value", "options", "words"),
    [
        (np.square, 1.0, {}, "too nonlinear"),
        (np.array, 1.0, {"members": 10}, "10 members are too few"),
        (np.exp, 60.0, {"max_runs": 200}, "raise max_runs"),
    ],
)
def test_the_diagnosis_says_how_the_result_is_wrong(f, value, options, words):
    result = ib.ensemble_smoother(one_number(f, ib.GaussianNoise([value], std=0.05)), seed=0, **options)
    assert not result.converged and words in result.diagnosis and words in repr(result)
    assert result.evaluations <= options.get("max_runs", 1000)


def test_data_far_in_the_tail_of_a_steep_model_are_reached_by_shorter_steps():
    result = ib.ensemble_smoother(
        one_number(np.exp, ib.GaussianNoise([60.0], std=0.5)), 50, seed=0, max_runs=1000
    )
    assert result.converged and max(errors(result, np.log(60), [[1 / 120**2]])) < 0.1


def darcy(comm, checkpoint=None):
    posterior = resumable.problem(comm, n=7, std=0.03)
    return ib.ensemble_smoother(posterior, 20, seed=0, max_runs=100, checkpoint=checkpoint)


def numbers_of(result):
    return np.concatenate([whole(result.mean), whole(result.std()), whole(result.draws[3])])


@pytest.mark.split
def test_the_draws_are_the_same_on_any_ranks_and_groups(comm):
    """Sensors at the nodes make local sensitivities, which lie on different ranks."""

    def run(comm):
        space = linear.square(comm, 10)
        model = ib.DirectModel(parameter=space, observe=ib.Points([[0.1, 0.2], [0.9, 0.8], [0.55, 0.42]]))
        prior = ib.Positive(ib.MaternPrior(space, std=0.2, length=0.3))
        posterior = ib.Posterior(prior, model, ib.GaussianNoise([1.2, "<0.9", 1.0], std=0.05))
        return ib.ensemble_smoother(posterior, 40, seed=0, max_runs=200)

    alone = run(MPI.COMM_SELF)
    assert alone.summary()["localized"]
    for each in (comm, ib.groups(comm.size, comm)):
        assert_allclose(numbers_of(run(each)), numbers_of(alone), atol=1e-6)


@pytest.mark.thorough
def test_resuming_again_and_again_gives_the_same_bits(comm, folder, monkeypatch):
    expected, result = darcy(comm), None
    interrupt_after(monkeypatch, 3)
    for cuts in range(9):  # noqa: B007
        try:
            result = darcy(comm, ib.Checkpoint(folder, every=0))
            break
        except Interruption:
            pass
    assert cuts >= 3 and result.summary() == expected.summary()
    assert_array_equal(numbers_of(result), numbers_of(expected))
    assert_allclose(numbers_of(darcy(MPI.COMM_SELF)), numbers_of(expected), atol=1e-6)


@pytest.mark.thorough
def test_the_result_serves_as_any_other_draws_do(comm, folder):
    problem = linear.on_a_mesh(comm)
    posterior, (mean, covariance) = problem.posterior(), problem.exact()
    result = ib.ensemble_smoother(posterior, 60, seed=0)
    assert max(errors(result, mean, covariance)) < 1e-5
    predicted = ib.predict(result, problem.model)
    assert_allclose(predicted.mean, problem.matrix @ mean, atol=1e-5)
    assert ib.find_map(posterior, start=result).converged
    check, exact = ib.check_fit(result), ib.check_fit(ib.laplace(posterior))
    assert_allclose(check.residuals, exact.residuals, atol=1e-3)
    assert check.sensors.equals(exact.sensors)
    ib.save(folder / "saved", result)
    again = ib.load(folder / "saved", posterior)
    assert again.summary() == result.summary() and again.history == result.history
    assert_array_equal(numbers_of(again), numbers_of(result))
    assert result.diagnosis in (folder / "saved" / "report.html").read_text()
    ib.export(folder / "nodes.csv", result)
    assert_allclose(
        np.sort(pd.read_csv(folder / "nodes.csv")["std"]), np.sort(whole(result.std())), rtol=1e-5
    )
    nodes = ib.tabulate(result)
    beside = nodes[["x", "y"]].to_numpy() * (1 - 1e-7) + 5e-8
    assert_allclose(ib.tabulate(result, beside)["std"], nodes["std"], rtol=1e-4)
    assert repr(result).endswith("\n".join(["", *result.caveats]))


@pytest.mark.thorough
def test_a_stored_result_opens_and_a_stored_checkpoint_goes_on(tmp_path):
    """They were written by tests/stored/make_smoother.py."""
    shutil.unpack_archive(Path(__file__).parents[1] / "stored" / "smoother-1.tar.xz", tmp_path, filter="data")
    stored, comm = np.load(tmp_path / "numbers.npy"), MPI.COMM_SELF
    resumed = darcy(comm, tmp_path / "checkpoint")
    assert_allclose(numbers_of(resumed), stored, atol=1e-5)
    assert_allclose(numbers_of(ib.load(tmp_path / "result", resumed.posterior)), stored, atol=1e-12)


def test_chains_and_members_are_run_on_the_workers_and_do_not_depend_on_them():
    def run(workers):
        threads = set()

        def f(m):
            threads.add(threading.get_ident())
            return np.exp(m) * (np.nan if crashes(m, 0.1) else 1)

        model = ib.CallableModel(f, workers=workers)
        posterior = ib.Posterior(ib.Gaussian([0.1], 1.0), model, ib.GaussianNoise([2.0], std=0.5))
        chains, used = ib.sample(posterior, 8, seed=0, method="pcn", warmup=4), len(threads)
        return used, chains.draws.array, ib.ensemble_smoother(posterior, 20, seed=0, max_runs=60).draws.array

    alone, shared = run(1), run(3)
    assert alone[0] == 1 < shared[0]
    assert_array_equal(np.vstack(alone[1:]), np.vstack(shared[1:]))
