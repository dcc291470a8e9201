"""Transported draws, against dense algebra, quadrature and closed forms."""

import linear
import numpy as np
import pytest
import scipy.stats
import small_problems
import ufl
from dolfinx import fem, mesh
from helpers import whole
from mpi4py import MPI
from numpy.testing import assert_allclose
from problems import aquifer, darcy2d, expected

import infdim_bayes as ib
from infdim_bayes.extend import Likelihood, Misfit
from infdim_bayes.inference.optimize.hessian_spectrum import misfit_spectrum
from infdim_bayes.inference.transport import fitting

ITSELF = ib.CallableModel(np.ravel)


def assert_agrees(result, minimum, mean, variance, sigmas=4):
    """log Z, and the mean and the std of each unknown, lie within their stated errors."""
    assert result.converged, result.diagnosis
    assert abs(result.log_normalizer + minimum) < sigmas * result.log_normalizer_error
    found = ib.predict(result, ITSELF)
    assert_allclose(found.mean, np.ravel(result.mean))
    assert (np.abs(found.mean - mean) < sigmas * found.mean_error).all()
    assert (np.abs(found.std - np.sqrt(variance)) < sigmas * found.std_error).all()


def assert_agrees_with_quadrature(result):
    exact = small_problems.Quadrature(result.posterior)
    assert_agrees(result, exact.minimum, exact.mean, exact.variance)


def on_a_line(posterior):
    """-log Z, the mean and the variance, for one standard normal unknown and a model that works on each entry."""
    m = np.linspace(-7, 7, 7001)
    predictions = np.reshape(posterior.model.f(m[:, None]), (len(m), -1))
    misfits = np.nan_to_num([posterior.likelihood.misfit(each) for each in predictions], nan=np.inf)
    logs = scipy.stats.norm.logpdf(m) + np.log(m[1] - m[0]) - posterior.weight * misfits
    weights = np.exp(logs - np.logaddexp.reduce(logs))
    return -np.logaddexp.reduce(logs), weights @ m, weights @ (m - weights @ m) ** 2


def rod(comm, cells=6, std=0.002, **options):
    """A small nonlinear problem with precise data."""
    V = fem.functionspace(mesh.create_unit_interval(comm, cells), ("Lagrange", 1))
    wall = fem.dirichletbc(0.0, fem.locate_dofs_geometrical(V, lambda x: np.isclose(x[0], 0)), V)
    model = ib.SteadyPDE(
        lambda u, m, v: (ufl.exp(m) * ufl.inner(ufl.grad(u), ufl.grad(v)) - v) * ufl.dx,
        state=V,
        parameter=V,
        bcs=[wall],
        observe=ib.Points([[0.4], [1.0]]),
    )
    noise = ib.GaussianNoise([0.3, 0.55], std=std)
    return ib.Posterior(ib.MaternPrior(V, std=0.6, length=0.6), model, noise, **options)


@pytest.mark.parametrize("kind", [linear.on_arrays, linear.on_a_mesh], ids=["arrays", "mesh"])
@pytest.mark.parametrize("weight", [1e-5, pytest.param(1.0, marks=pytest.mark.split), 1e4])
def test_a_linear_problem_has_equal_weights_and_an_exact_log_z(comm, kind, weight):
    problem = kind(comm)
    result = ib.transport(problem.posterior(weight), 100, seed=0, searches=1)
    assert_allclose(result.weights, 0.01, rtol=1e-8)
    assert result.log_normalizer == pytest.approx(-problem.minimum(weight), abs=1e-8)
    assert max(result.gap, result.gap_error, result.log_normalizer_error) < 1e-8
    assert result.effective_size == pytest.approx(100)
    assert result.evaluations < 100 + 300
    mean, covariance = problem.exact(weight)
    variance = covariance.diagonal()
    assert (np.abs(linear.values_of(result.mean) - mean) < 4 * np.sqrt(variance / 100)).all()
    assert_allclose(linear.values_of(result.variance()), variance, rtol=4 * np.sqrt(2 / 100))


def test_correlated_and_complex_noise_are_exact():
    rng = np.random.default_rng(0)
    matrix, values = rng.normal(size=(6, 4)), rng.normal(size=6)
    model = ib.CallableModel(lambda m: matrix @ m, jacobian=lambda m: matrix)
    correlated = 0.04 * 0.7 ** np.abs(np.arange(6) - np.arange(6)[:, None])
    for noise, covariance in [
        (ib.GaussianNoise(values, covariance=correlated), correlated),
        (ib.ComplexNoise(values.view(complex), std=0.2), 0.02 * np.eye(6)),
    ]:
        result = ib.transport(ib.Posterior(ib.Gaussian(np.zeros(4), 1.0), model, noise), 8, seed=0)
        evidence = scipy.stats.multivariate_normal(cov=matrix @ matrix.T + covariance).logpdf(values)
        assert result.log_evidence == pytest.approx(evidence, abs=1e-8)


@pytest.mark.parametrize("weight", [0.01, 1.0])
def test_a_thin_curved_ridge_takes_a_few_solves_a_draw(weight):
    ridge = small_problems.gentle_ridge()
    posterior = ib.Posterior(ridge.prior, ridge.model, ridge.likelihood, weight=weight)
    result = ib.transport(posterior, 800, seed=0)
    assert_agrees_with_quadrature(result)
    assert result.evaluations < 12 * result.effective_size
    assert not result.levels


def test_the_errors_match_the_spread_over_seeds():
    """The sum of the squared scores is chi-squared, so errors that are too large fail as well."""
    posterior, seeds, scores = small_problems.gentle_ridge(), 30, []
    exact, start = small_problems.Quadrature(posterior), ib.laplace(posterior)
    for seed in range(seeds):
        result = ib.transport(posterior, 60, seed=seed, start=start, searches=0)
        found = ib.predict(result, ITSELF)
        of_log_z = (result.log_normalizer + exact.minimum) / result.log_normalizer_error
        scores.append([of_log_z, *(found.mean - exact.mean) / found.mean_error])
    low, high = scipy.stats.chi2(seeds).interval(0.999)
    squares = np.square(scores).sum(axis=0)
    assert np.all((low < squares) & (squares < high)), squares


def test_the_gap_is_the_divergence_of_the_unweighted_draws():
    """The cube has no slope at its mode, so the draws are the prior's, whose mean of m^6 is 15."""
    model = ib.CallableModel(lambda m: m**3, jacobian=lambda m: 3 * m**2)
    posterior = ib.Posterior(ib.Gaussian(0.0, 1.0), model, ib.GaussianNoise([0.0], std=3.0))
    result = ib.transport(posterior, 3000, seed=0, searches=0)
    assert abs(result.gap - (15 / 18 - on_a_line(posterior)[0])) < 3 * result.gap_error < 0.7
    assert result.kl + result.expected_misfit == pytest.approx(-result.log_normalizer)


@pytest.mark.parametrize("noise", [0.03, 0.15])
def test_each_mode_has_its_map(noise):
    result = ib.transport(small_problems.two_modes(noise), 300, seed=0)
    assert (result.modes, result.levels) == (2, ())
    assert result.effective_size > 270
    assert_agrees_with_quadrature(result)


def test_maps_that_overlap_count_no_mass_twice():
    """The valley between the modes is shallow, so both maps reach both."""
    model = ib.CallableModel(lambda m: np.sin(2 * m) + 0.1 * m)
    posterior = ib.Posterior(ib.Gaussian(0.0, 1.0), model, ib.GaussianNoise([0.2], std=0.6))
    result = ib.transport(posterior, 300, seed=0)
    assert result.modes > 1
    assert_agrees(result, *on_a_line(posterior))


@pytest.mark.parametrize("name", ["ring", "curved_ridge"])
def test_the_other_roots_of_a_fold_are_sampled(name):
    result = ib.transport(getattr(small_problems, name)(), 300, seed=0)
    assert result.failures > 30
    assert_agrees_with_quadrature(result)


def test_a_mode_that_no_search_found_shows_as_another_root():
    """Here no draw fails, and no determinant is negative."""
    result = ib.transport(small_problems.two_modes(0.03), 200, seed=0, searches=0)
    assert (result.modes, result.failures, result.negative_determinants) == (1, 0, 0)
    assert_agrees_with_quadrature(result)


class Misjudged(Likelihood):
    """Gaussian noise of std 0.5 about 1, whose Gauss-Newton form is too large by these factors."""

    def __init__(self, factors):
        self.factors = np.array(factors, dtype=float)

    def at(self, prediction):
        errors, ones = prediction - 1, np.ones(len(prediction))
        return Misfit.independent(
            2 * errors**2, gradient=4 * errors, hessian=4 * ones, fisher=4 * self.factors
        )

    def posterior(self, comm=MPI.COMM_SELF):
        size = len(self.factors)
        model = ib.CallableModel(np.ravel, jacobian=lambda m: np.eye(size), comm=comm)
        return ib.Posterior(ib.Gaussian(np.zeros(size), 1.0), model, self)

    def exact(self):
        return len(self.factors) * (0.4 + np.log(5) / 2), 0.8, 0.2


@pytest.mark.parametrize("factors", [[25, 25], [25] + [1] * 9], ids=["in all directions", "in one"])
def test_a_map_that_is_too_narrow_is_not_trusted(factors):
    noise = Misjudged(factors)
    assert_agrees(ib.transport(noise.posterior(), 400, seed=3, searches=0), *noise.exact())


@pytest.mark.parametrize("others", [0, 3])
def test_mass_on_a_far_plateau_is_found(others):
    """The model is linear as far as 400 draws of the Laplace approximation are likely to go. Other data are linear."""
    line = ib.Posterior(
        ib.Gaussian(0.0, 1.0),
        ib.CallableModel(lambda m: m.clip(-0.1, 0.1)),
        ib.GaussianNoise([0.0], std=0.03),
    )
    minimum, _, variance = on_a_line(line)
    assert variance > 20 * 0.03**2
    limits, stds = np.append(0.1, np.full(others, np.inf)), np.append(0.03, np.full(others, 0.2))
    model = ib.CallableModel(
        lambda m: m.clip(-limits, limits), jacobian=lambda m: np.diag(1.0 * (abs(m) < limits))
    )
    posterior = ib.Posterior(ib.Gaussian(0 * stds, 1.0), model, ib.GaussianNoise(0 * stds, std=stds))
    assert not ib.transport(posterior, seed=0, searches=0, anneal=False).converged
    result = ib.transport(posterior, seed=0, searches=0)
    assert_agrees(
        result, minimum + others * np.log(26) / 2, 0.0, np.append(variance, np.full(others, 1 / 26))
    )


def test_a_root_is_reached_where_the_model_fails_at_the_gaussians_draw():
    """The noise needs positive predictions, which the Gaussian's draws lack for |b| > 1."""
    model = ib.CallableModel(lambda m: m[:1] - 0.05 * m[1:] ** 2, jacobian=lambda m: [[1, -0.1 * m[1]]])
    noise = ib.LogNormalNoise([0.05], std=0.01)
    result = ib.transport(ib.Posterior(ib.Gaussian([0.05, 0.0], 1.0), model, noise), 150, seed=0, searches=0)
    b = np.linspace(-7, 7, 1401)
    density = scipy.stats.norm.pdf(b) * scipy.stats.norm.pdf(0.05 * b**2)
    assert not result.failures
    assert abs(result.log_evidence - np.log(0.01 * density.sum())) < 4 * result.log_normalizer_error + 1e-3
    assert result.std()[1] == pytest.approx(np.sqrt(b**2 @ density / density.sum()), rel=4 / np.sqrt(300))


def test_a_light_mode_that_few_prior_draws_lead_to_is_found_as_a_root():
    model = ib.CallableModel(np.square, jacobian=lambda m: 2 * m)
    posterior = ib.Posterior(ib.Gaussian(2.0, 1.0), model, ib.GaussianNoise([1.0], std=0.02))
    minimum = small_problems.minimum_on_a_line(posterior)
    for seed in range(3):
        result = ib.transport(posterior, 100, seed=seed, searches=1)
        assert result.modes == 2
        assert abs(result.log_normalizer + minimum) < 4 * result.log_normalizer_error


def test_uneven_weights_are_annealed_or_refused(comm, folder):
    noise = Misjudged([0.1] * 12)
    posterior = noise.posterior(ib.groups(comm.size, comm))
    model = posterior.model
    refused = ib.transport(posterior, 200, seed=1, searches=0, anneal=False)
    assert not refused.converged
    assert "Pareto k" in refused.diagnosis or "are effective" in refused.diagnosis
    with pytest.raises(ib.InputError, match="converge"):
        ib.compare({"one": refused})
    result = ib.transport(posterior, 200, seed=1, searches=0, checkpoint=ib.Checkpoint(folder, every=1e3))
    assert result.levels
    assert_agrees(result, *noise.exact())
    before = model.counts.evaluations
    again = ib.transport(posterior, 200, seed=1, searches=0, checkpoint=folder)
    assert model.counts.evaluations - before < 5
    assert_allclose(again.draws.array, result.draws.array)


@pytest.mark.parametrize(
    "noise",
    [
        ib.StudentTNoise([1.5], scale=0.02, dof=6),
        ib.PoissonNoise([4]),
        ib.LogNormalNoise([1.5], std=0.3),
    ],
    ids=lambda noise: type(noise).__name__,
)
def test_other_likelihoods_have_a_gaussian_stand_in(noise):
    model = ib.CallableModel(lambda m: np.exp(m) + 0.1, jacobian=np.exp)
    posterior = ib.Posterior(ib.Gaussian(0.0, 1.0), model, noise)
    result = ib.transport(posterior, 300, seed=0, searches=0)
    assert_agrees(result, *on_a_line(posterior))
    assert result.effective_size > 270
    steps = 1.3 + 1e-4 * np.arange(-1, 2)
    rows = np.array([noise.stabilized(np.array([each]))[:, 0] for each in steps])
    assert_allclose((rows[2, :2] - rows[0, :2]) / 2e-4, rows[1, 1:], rtol=1e-5)


def test_the_posterior_has_no_mass_where_the_model_fails():
    model = ib.CallableModel(lambda m: np.where(m > 0.5, np.nan, np.exp(m)))
    posterior = ib.Posterior(ib.Gaussian(0.0, 1.0), model, ib.GaussianNoise([1.5], std=0.3))
    result = ib.transport(posterior, 200, seed=0, searches=0)
    assert len(result.draws) == 200 - result.failures < 170
    assert_agrees(result, *on_a_line(posterior))


def test_a_black_box_that_rounds():
    ridge = small_problems.gentle_ridge()
    model = ib.CallableModel(lambda m: ridge.model.f(m).round(4))
    result = ib.transport(ib.Posterior(ridge.prior, model, ridge.likelihood), 100, seed=0, searches=0)
    exact = small_problems.Quadrature(ridge)
    assert_agrees(result, exact.minimum, exact.mean, exact.variance)
    assert not result.failures


def test_parts_with_a_transform(folder):
    """The logarithm of the datum is linear in the Gaussian coordinates, so the evidence has a closed form."""
    prior = {"a": ib.Positive(ib.Gaussian(0.2, 0.25)), "b": ib.Positive(ib.Gaussian([0.0, 0.1], 0.5))}
    model = ib.CallableModel(lambda m: m["a"] * m["b"].prod())
    posterior = ib.Posterior(prior, model, ib.LogNormalNoise([2.0], std=0.01))
    result = ib.transport(posterior, 50, seed=0, searches=0)
    evidence = scipy.stats.lognorm(np.sqrt(1.25 + 1e-4), scale=np.exp(0.3)).logpdf(2.0)
    assert result.log_evidence == pytest.approx(evidence, abs=1e-6)
    assert_allclose([model(each) for each in result.draws], 2.0, rtol=0.04)
    ib.save(folder, result)
    longer = ib.load(folder, posterior).extend(10)
    assert_allclose(longer.draws.array, ib.transport(posterior, 60, seed=0, searches=0).draws.array)


def test_a_transient_model_with_two_sources(comm):
    """A uniform state decays at a uniform rate, so every datum has a closed form in that rate."""
    V = linear.square(comm, 1)
    inflow = fem.Constant(V.mesh, 1.0)
    model = ib.TransientPDE(
        lambda u, old, m, v, t, dt: ((u - old) / dt + ufl.exp(m) * u - inflow) * v * ufl.dx,
        state=V,
        parameter=ib.Scalars(),
        times=[0, 0.5, 1],
        initial=0.0,
        sources=[{inflow: 1.0}, {inflow: 2.0}],
        observe=ib.Points([[0.5, 0.5]] * 2, times=[0.5, 1], sources=[0, 1]),
    )

    def closed_form(m):
        decay = 1 / (1 + np.exp(m) / 2)
        return np.hstack([decay / 2, decay + decay**2])

    prior, noise = ib.Gaussian(0.0, 1.0), ib.GaussianNoise([0.3, 1.0], std=0.1)
    result = ib.transport(ib.Posterior(prior, model, noise), 40, seed=0, searches=0)
    assert_agrees(result, *on_a_line(ib.Posterior(prior, ib.CallableModel(closed_form), noise)))


@pytest.mark.split
@pytest.mark.three_ranks
def test_the_draws_are_the_same_on_any_ranks_and_groups(comm):
    posteriors = [rod(each) for each in (MPI.COMM_SELF, comm, ib.groups(comm.size, comm))]
    alone, *others = (ib.transport(each, 24, seed=3, searches=0) for each in posteriors)
    for other in others:
        assert_allclose(other.weights, alone.weights, rtol=1e-5)
        assert_allclose(whole(other.draws[17]), whole(alone.draws[17]), atol=1e-6)
    if comm.size > 1:
        assert posteriors[2].model.counts.evaluations < 0.75 * posteriors[0].model.counts.evaluations


def test_the_result_is_saved_extended_compared_and_shown(comm, folder):
    posterior = rod(comm)
    result = ib.transport(posterior, 20, seed=0, searches=0)
    ib.save(folder, result)
    page = (folder / "report.html").read_text()
    assert "Weights of the draws" in page
    assert "The samples follow the posterior itself" in page
    assert "Not within the noise" not in page
    loaded = ib.load(folder, posterior)
    assert loaded.summary() == result.summary()
    before = posterior.model.counts.evaluations
    longer = loaded.extend(12)
    assert posterior.model.counts.evaluations - before < 12 * 12
    direct = ib.transport(posterior, 32, seed=0, searches=0)
    assert_allclose(longer.draws.array, direct.draws.array, atol=1e-10)
    assert longer.summary() == pytest.approx(direct.summary())
    assert len(result.draws) == len(loaded.draws) == 20
    table = ib.compare({"draws": direct, "laplace": ib.laplace(posterior)})
    assert table["log_evidence"]["draws"] == direct.log_evidence
    places = ib.Points([[0.25], [0.9]])
    read = ib.predict(direct, ib.DirectModel(parameter=posterior.prior.space.functions, observe=places))
    assert_allclose(ib.tabulate(direct, places)[["mean", "std"]].T, [read.mean, read.std])


@pytest.mark.parametrize("options", [{}, {"hessian": "full"}])
def test_a_map_takes_the_eigenpairs_of_its_start_only_if_they_are_gauss_newtons(options, monkeypatch):
    posterior, spectra = rod(MPI.COMM_SELF, std=0.02), []
    start, exact = ib.laplace(posterior, **options), ib.laplace(posterior).eigenvalues
    monkeypatch.setattr(
        fitting, "misfit_spectrum", lambda *given: spectra.append(1) or misfit_spectrum(*given)
    )
    result = ib.transport(posterior, 8, seed=0, start=start, searches=0, anneal=False)
    assert len(spectra) == len(options)
    assert_allclose(result.hessian_eigenvalues(), exact)


def test_resampling_follows_the_weights():
    result = ib.transport(small_problems.gentle_ridge(), 50, seed=0, searches=0)
    chosen = result.resample(5000, seed=0)
    counts = (chosen.array[:, None, 0] == result.draws.array[:, 0]).sum(axis=0)
    assert np.abs(counts - 5000 * result.weights).max() <= 1
    assert chosen.weights is None
    assert_allclose(result.draws[10:20].weights, result.weights[10:20])


def test_assess_takes_the_minimum_from_transport_and_says_what_is_off(comm):
    posterior = rod(comm, std=0.001)
    approximation = ib.laplace(posterior)
    result = ib.assess(approximation, posterior, seed=0, particles=48, draws=100, searches=0)
    assert result.evaluations < 100 + 12 * 96
    assert result.expected_misfit > 20 > 2 > result.posterior_misfit
    assert "mean and spread are nearly right" in result.verdict
    assert "Its draws are poor" in result.verdict


def test_assess_measures_a_wrong_mean_and_a_wrong_spread():
    problem = linear.on_arrays()
    mean, covariance = problem.exact()
    wrong = ib.Gaussian(mean + 2 * np.sqrt(covariance.diagonal()), 4 * covariance)
    result = ib.assess(wrong, problem.posterior(), seed=0, particles=500, draws=100)
    assert_allclose([result.mean_offset, result.std_offset], [2, np.log(2)], rtol=0.1)
    assert "in its pointwise mean or spread too" in result.verdict


@pytest.mark.parametrize("options", [{}, {"order": 2}, {"order": 2, "draws": 150}, {"draws": 150}], ids=str)
def test_a_measured_quantity_is_predicted_as_precisely_as_it_was_measured(options):
    posterior = small_problems.gentle_ridge()
    exact, approximation = small_problems.Quadrature(posterior), ib.laplace(posterior)
    values = posterior.model.f(exact.nodes)[0]
    mean = exact.weights @ values
    std = np.sqrt(exact.weights @ (values - mean) ** 2)
    found = ib.predict(approximation, posterior.model, **options)
    assert found.std[0] == pytest.approx(std, rel=0.05)
    assert found.mean[0] == pytest.approx(mean, abs=0.1 * std)
    if options:
        assert ib.predict(approximation, posterior.model, skew=False, **options).std[0] > 10 * std


def test_bad_arguments_and_a_model_that_always_fails(comm):
    posterior = small_problems.gentle_ridge()
    for call, message in [
        (lambda: ib.transport(posterior.prior, seed=0), "must be a Posterior"),
        (lambda: ib.transport(posterior, 7, seed=0), "draws"),
        (lambda: ib.transport(posterior, seed=0.5), "seed"),
        (lambda: ib.transport(posterior, 8, seed=0, searches=0).extend(0), "draws"),
    ]:
        with pytest.raises(ib.InputError, match=message):
            call()
    model = ib.CallableModel(lambda m: m * np.nan, comm=ib.groups(comm.size, comm))
    with pytest.raises(ib.SolveError, match=r"8 of 8 draws failed.*not finite"):
        ib.transport(ib.Posterior(ib.Gaussian(0.0, 1.0), model, ib.GaussianNoise([1.0], std=1)), 8, seed=0)


def at_points(result, points):
    space = result.posterior.prior.space.functions
    return ib.predict(result, ib.DirectModel(parameter=space, observe=ib.Points(points)))


@pytest.mark.parametrize("draws", [150, pytest.param(1000, marks=pytest.mark.slow)])
def test_darcy_has_the_reference_values(draws):
    result = ib.transport(darcy2d(MPI.COMM_SELF), draws, seed=0, searches=0)
    assert result.effective_size > 0.85 * draws
    assert result.evaluations < 6 * draws
    assert abs(result.log_normalizer + 259.0) < 3 * np.hypot(result.log_normalizer_error, 0.05)
    found = at_points(result, expected("darcy2d")["probes"])
    means, stds = [0.259, -0.204, -1.559, -0.917, -0.489], np.sqrt([0.595, 0.647, 0.685, 0.606, 0.664])
    assert (np.abs(found.mean - means) < 3.5 * np.hypot(found.mean_error, 0.007)).all()
    assert (np.abs(found.std - stds) < 3.5 * np.hypot(found.std_error, 0.0075 * stds)).all()


@pytest.mark.slow
def test_the_aquifer_has_the_reference_values(comm):
    posterior = aquifer(comm)
    result = ib.transport(posterior, 1000, seed=0)
    assert result.gap < 0.1
    assert posterior.model.counts.evaluations < 7 * result.effective_size
    assert abs(result.log_normalizer + 151.40) < 3 * np.hypot(result.log_normalizer_error, 0.02)
    found = at_points(result, [[0.45, 0.85], [0.6, 0.4], [1.27, 0.28], [1.4, 0.75], [0.15, 0.4]])
    means, stds = [1.50, 1.35, -1.90, -0.37, -0.21], np.array([0.410, 0.296, 0.263, 0.628, 0.402])
    assert (np.abs(found.mean - means) < 3 * np.hypot(found.mean_error, 0.02)).all()
    assert (np.abs(found.std - stds) < 3 * np.hypot(found.std_error, 0.02 * stds)).all()
