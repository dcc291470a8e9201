"""Inference with `TotalVariation`: the MAP point against ADMM, the samplers against quadrature, and what is refused."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import scipy.linalg
from dolfinx import fem, mesh
from helpers import whole
from mpi4py import MPI
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import erfcx, logsumexp, softmax

import infdim_bayes as ib
from infdim_bayes import extend
from infdim_bayes.inference.restart.checkpoint import Checkpointer
from infdim_bayes.inference.sampling.penalized import tempering
from infdim_bayes.inference.transport.weights import Weights

PLACES = np.random.default_rng(0).uniform(0.02, 0.98, (60, 2))
VALUES = 1.0 + (PLACES @ [1.0, 0.4] > 0.7) + np.random.default_rng(1).normal(0, 0.1, 60)
GAUSSIANS = {
    "matern": lambda space: ib.MaternPrior(space, std=2.0, length=0.4, mean=lambda x: 0.3 * x[1]),
    "fractional": lambda space: ib.MaternPrior(space, std=2.0, length=0.4, smoothness=0.5),
    "cells": lambda space: ib.CellPrior(space, std=2.0, mean=0.5),
}


@cache
def gaussian_on(ranks, name, cells=6):
    domain = mesh.create_unit_square(MPI.Comm.f2py(ranks), cells, cells)
    return GAUSSIANS[name](fem.functionspace(domain, ("DG", 0) if name == "cells" else ("Lagrange", 1)))


def image(comm, name="matern", strength=40.0, around=lambda prior: prior, cells=6, weight=0.7):
    gaussian = gaussian_on(comm.py2f(), name, cells)
    model = ib.DirectModel(parameter=gaussian.space.functions, observe=ib.Points(PLACES))
    prior = around(ib.TotalVariation(gaussian, strength=strength))
    return ib.Posterior(prior, model, ib.GaussianNoise(VALUES, std=0.1), weight=weight)


def dense_terms(space):
    """Return the matrices whose images' lengths sum to the total variation, from the triangles' corners alone."""
    corners = space.mesh.geometry.dofmaps[0]
    x, dofs, terms = space.mesh.geometry.x[:, :2], space.dofmap.list, []
    units = np.eye(dofs.max() + 1)
    for cell, own in enumerate(corners):
        if dofs.shape[1] == 3:
            edges = x[own[1:]] - x[own[0]]
            gradient = np.linalg.solve(edges, units[dofs[cell, 1:]] - units[dofs[cell, 0]])
            terms.append(abs(np.linalg.det(edges)) / 2 * gradient)
            continue
        for other in range(cell):
            if len(edge := np.intersect1d(own, corners[other])) == 2:
                terms.append(
                    np.linalg.norm(x[edge[0]] - x[edge[1]]) * (units[dofs[cell]] - units[dofs[other]])
                )
    return np.array(terms)


def admm(hessian, load, terms, penalty):
    """Return the minimum of x'Hx / 2 - load'x + sum |terms x|, by the alternating direction method of multipliers."""
    matrix = terms.reshape(-1, len(load))
    inverse = np.linalg.inv(hessian + penalty * matrix.T @ matrix)
    split, dual = np.zeros((2, *terms.shape[:2]))
    for _ in range(20_000):
        x = inverse @ (load + penalty * (split - dual).ravel() @ matrix)
        target, old = (matrix @ x).reshape(dual.shape) + dual, split
        lengths = np.linalg.norm(target, axis=1, keepdims=True)
        split = target * (1 - 1 / np.maximum(penalty * lengths, 1.0))
        if max(np.abs(target - split - dual).max(), np.abs(split - old).max()) < 1e-8:
            return x
        dual = target - split
    raise AssertionError("ADMM did not converge")


def dense_problem(name):
    """Return the precision, the mean, the readings' matrix, the terms and the nodes of `image`, on one rank."""
    gaussian = gaussian_on(MPI.COMM_SELF.py2f(), name)
    space, units = gaussian.space, np.eye(gaussian.space.size)
    covariance = gaussian.shift(gaussian.root_transpose(extend.Block(space, units, dual=True))).array
    model = ib.DirectModel(parameter=space.functions, observe=ib.Points(PLACES))
    readings = np.transpose([model(unit) for unit in units])
    precision, mean = np.linalg.inv(covariance), gaussian.center.array[:, 0]
    return precision, mean, readings, dense_terms(space.functions), space.owned_nodes()


@pytest.mark.parametrize("name", [pytest.param("matern", marks=pytest.mark.split), "cells", "fractional"])
def test_the_map_point_is_that_of_an_independent_convex_solver(comm, name):
    """The weight is on the data alone."""
    precision, mean, readings, terms, nodes = dense_problem(name)
    hessian, load = precision + 70 * readings.T @ readings, precision @ mean + 70 * VALUES @ readings
    x = admm(hessian, load, 40 * terms, 30.0)
    lengths = np.linalg.norm(terms @ x, axis=1)
    assert 0.2 < np.mean(lengths < 1e-7) < 0.95  # so the minimum is at many kinks
    result = ib.find_map(image(comm, name))
    assert_allclose(ib.evaluate(result.point, nodes), x, atol=1e-4)
    assert_allclose(
        result.prior_cost, (x - mean) @ precision @ (x - mean) / 2 + 40 * lengths.sum(), rtol=1e-4
    )
    assert_allclose(result.misfit, 35 * np.sum((readings @ x - VALUES) ** 2), rtol=1e-4)
    assert result.converged
    assert result.relative_gradient <= 1e-6


def test_in_a_part_and_under_a_transform_the_map_point_solves_its_own_linearisation(comm):
    precision, mean, readings, terms, nodes = dense_problem("matern")
    plain = image(comm, around=ib.Positive)
    model = ib.DirectModel(parameter={"k": plain.prior.space.functions}, observe=ib.Points(PLACES))
    offset = ib.CallableModel(lambda m: np.atleast_1d(m["offset"]))
    total = ib.Combined(ib.Stack([model, offset]), np.hstack([np.eye(60), np.ones((60, 1))]))
    priors = {"offset": ib.Gaussian(0.0, std=0.2), "k": plain.prior}
    point = ib.find_map(ib.Posterior(priors, total, plain.likelihood)).point
    k = ib.evaluate(point["k"], nodes)
    found, jacobian = np.append(np.log(k), point["offset"]), np.column_stack([readings * k, np.ones(60)])
    data = VALUES - readings @ k - point["offset"] + jacobian @ found
    hessian = scipy.linalg.block_diag(precision, 25.0) + 100 * jacobian.T @ jacobian
    load = np.append(precision @ mean, 0.0) + 100 * data @ jacobian
    assert_allclose(found, admm(hessian, load, 40 * np.pad(terms, [(0, 0), (0, 0), (0, 1)]), 30.0), atol=1e-4)


@pytest.mark.parametrize("spread", [{"std": 1.0}, {"covariance": 0.8 * np.eye(12) + 0.2}])
def test_the_map_point_of_an_array(spread):
    values = np.repeat([0.0, 2.0, 1.0], 4) + np.random.default_rng(0).normal(0, 0.3, 12)
    prior = ib.TotalVariation(ib.Gaussian(np.zeros(12), **spread), strength=5.0)
    result = ib.find_map(ib.Posterior(prior, ib.CallableModel(np.array), ib.GaussianNoise(values, std=0.25)))
    hessian = np.linalg.inv(spread.get("covariance", np.eye(12))) + 16 * np.eye(12)
    assert_allclose(
        result.point, admm(hessian, 16 * values, 5 * np.diff(np.eye(12), axis=0)[:, None], 1.0), atol=1e-4
    )


@pytest.mark.thorough
def test_beside_a_level_set_the_map_point_is_the_same(comm):
    """The two parts have their own data, so neither changes the other's minimum."""
    alone = image(comm, weight=1.0)
    space, gaussian = alone.prior.space.functions, alone.prior.base
    priors = {"zones": ib.LevelSet(gaussian, {"low": 1.0, "high": 2.0}), "m": alone.prior}
    models = [ib.DirectModel(parameter={name: space}, observe=ib.Points(PLACES)) for name in priors]
    both = ib.find_map(ib.Posterior(priors, ib.Stack(models), ib.GaussianNoise(np.tile(VALUES, 2), std=0.1)))
    assert_allclose(whole(both.point["m"]), whole(ib.find_map(alone).point), atol=2e-4)


def test_a_tolerance_near_rounding_is_met(comm):
    posterior = image(comm, cells=16)
    usual, tight = ib.find_map(posterior), ib.find_map(posterior, rtol=1e-12)
    assert 0 < usual.cost - tight.cost < 1e-6 * usual.prior_cost


def test_a_huge_strength_leaves_the_best_constant(comm):
    precision, mean, _, _, _ = dense_problem("matern")
    best = (precision @ mean).sum() + 70 * VALUES.sum(), precision.sum() + 70 * 60
    assert_allclose(whole(ib.find_map(image(comm, strength=1e6)).point), np.divide(*best), rtol=1e-6)


@pytest.mark.thorough
def test_steps_and_iterations_do_not_grow_with_the_mesh(comm):
    coarse, fine = (ib.find_map(image(comm, cells=cells)) for cells in (16, 64))
    assert fine.iterations <= 1.5 * coarse.iterations < 50
    counts = [sum(step.cg_iterations for step in each.history) for each in (coarse, fine)]
    assert counts[1] <= 1.5 * counts[0]
    warm = ib.find_map(image(comm, cells=64), start=coarse)
    assert_allclose(whole(warm.point), whole(fine.point), atol=1e-3)


def test_a_search_resumes_with_the_same_bits_and_knows_its_strength(comm, folder, monkeypatch):
    uninterrupted, write, written = ib.find_map(image(comm)), Checkpointer._write, []

    def cut(*arguments):
        write(*arguments)
        written.append(True)
        if len(written) == 9:
            raise KeyboardInterrupt

    monkeypatch.setattr(Checkpointer, "_write", cut)
    with pytest.raises(KeyboardInterrupt):
        ib.find_map(image(comm), checkpoint=ib.Checkpoint(folder, every=0))
    for _ in range(2):  # the second finds the finished search
        resumed = ib.find_map(image(comm), checkpoint=folder)
        assert resumed.summary() == uninterrupted.summary()
        assert_array_equal(whole(resumed.point), whole(uninterrupted.point))
    for other in (image(comm, strength=41.0), image(comm, around=lambda prior: prior.base)):
        with pytest.raises(ib.InputError, match="another strength"):
            ib.find_map(other, checkpoint=folder)


class ThreeUnknowns:
    """Two cells of an interval, with nonlinear data and a weight, and the answers by the midpoint rule."""

    def __init__(self, comm):
        space = fem.functionspace(mesh.create_unit_interval(comm, 2), ("Lagrange", 1))
        gaussian = ib.EllipticPrior(space, gamma=0.1, delta=1.0, robin=0.0)
        self.reader = ib.DirectModel(parameter=space, observe=ib.Points([[0.0], [0.5], [1.0]]))
        model = ib.DirectModel(parameter=space, observe=ib.Points([[0.0], [0.75]]))
        curved = ib.Combined(model, lambda u: u + 0.1 * u**3, jacobian=lambda u: np.diag(1 + 0.3 * u**2))
        self.prior = ib.TotalVariation(gaussian, strength=2.0)
        self.posterior = ib.Posterior(self.prior, curved, ib.GaussianNoise([-0.5, 1.5], std=0.4), weight=0.6)

        mass = np.array([[2, 1, 0], [1, 4, 1], [0, 1, 2]]) / 12
        operator = mass + 0.2 * np.array([[1, -1, 0], [-1, 2, -1], [0, -1, 1]])
        middle, steps = np.linspace(-5, 5, 51), np.arange(-4.975, 5, 0.05)  # the kinks lie between the points
        centre, left, right = (each.ravel() for each in np.meshgrid(middle, steps, steps))
        self.m = m = np.array([centre + left, centre, centre + right])
        precision = operator @ np.linalg.solve(mass, operator)
        self.prior_logs = -np.sum(m * (precision @ m), axis=0) / 2 - 2 * (np.abs(left) + np.abs(right))
        self.prior_logs -= logsumexp(self.prior_logs)
        u = np.array([m[0], (m[1] + m[2]) / 2])
        self.phi = np.sum((u + 0.1 * u**3 - [[-0.5], [1.5]]) ** 2, axis=0) / 0.32
        self.logs = self.prior_logs - 0.6 * self.phi
        self.log_z, self.expected_misfit = logsumexp(self.logs), softmax(self.logs) @ self.phi

    def assert_moments(self, result, logs=None):
        weights = softmax(self.logs if logs is None else logs)
        mean = self.m @ weights
        std, found = np.sqrt((self.m - mean[:, None]) ** 2 @ weights), ib.predict(result, self.reader)
        assert (np.abs(found.mean - mean) < 4 * found.mean_error).all()
        assert (np.abs(found.std - std) < 4 * found.std_error).all()
        assert (found.mean_error < 0.1 * std).all()

    def assert_normalizer(self, result):
        assert abs(result.log_normalizer - self.log_z) < 4 * result.log_normalizer_error < 0.7
        assert abs(result.expected_misfit / self.expected_misfit - 1) < 0.15
        assert result.converged


@pytest.fixture(scope="module")
def three(comm):
    return ThreeUnknowns(comm)


@pytest.mark.parametrize(
    ("method", "draws"),
    [
        ("hmc", 60),
        *(pytest.param(*each, marks=pytest.mark.thorough) for each in [("mala", 200), ("pcn", 600)]),
    ],
)
def test_chains_have_the_moments_of_quadrature(three, method, draws):
    chains = ib.sample(three.posterior, draws, seed=0, method=method, chains=8, warmup=60, searches=0)
    three.assert_moments(chains)
    assert abs(chains.traces["misfit"].mean() / (0.6 * three.expected_misfit) - 1) < 0.15
    assert chains.extend(1).traces["total_variation"].shape == (8, draws + 1)


@pytest.mark.thorough
def test_the_prior_is_sampled_by_chains(three):
    three.assert_moments(ib.sample(three.prior, 150, seed=0), three.prior_logs)


@pytest.mark.thorough
@pytest.mark.parametrize("method", ["hmc", "pcn"])
def test_smc_tempers_the_data_alone(three, method):
    particles = ib.smc(three.posterior, seed=0, particles=128, sweeps=2, searches=0, method=method)
    three.assert_moments(particles)
    three.assert_normalizer(particles)
    first = particles.levels[0]
    assert abs(first.log_normalizer - logsumexp(three.prior_logs - 0.6 * first.share * three.phi)) < 0.15


@pytest.mark.thorough
def test_transport_has_the_moments_and_the_evidence_of_quadrature(three, folder):
    draws = ib.transport(three.posterior, 500, seed=0, searches=1)
    three.assert_moments(draws)
    three.assert_normalizer(draws)
    ib.save(folder, draws)
    assert ib.load(folder, three.posterior).summary() == draws.summary()
    for prior in (three.prior.base, ib.TotalVariation(three.prior.base, strength=2.1)):
        with pytest.raises(ib.InputError, match="strength"):
            ib.load(folder, replace(three.posterior, prior=prior))


@pytest.mark.thorough
def test_uneven_transported_draws_are_annealed_from_the_mode(three, monkeypatch):
    monkeypatch.setattr(Weights, "faults", lambda _: ["uneven"])
    draws = ib.transport(three.posterior, 1000, seed=0, searches=0)
    assert draws.levels
    three.assert_moments(draws)
    three.assert_normalizer(draws)


@pytest.mark.thorough
def test_each_part_has_its_normaliser_annealed_once(three, monkeypatch):
    row = ib.TotalVariation(ib.Gaussian(np.zeros(2), std=1.0), strength=1.0)
    joint = ib.JointPrior({"m": ib.Positive(three.prior), "row": row, "offset": ib.Gaussian(0.0, std=1.0)})
    total = tempering.PriorNormalizer.of(joint)
    monkeypatch.delattr(tempering, "_annealed")
    first, second = map(tempering.PriorNormalizer.of, (three.prior, row))
    assert total.value == first.value + second.value
    assert abs(second.value - np.log(erfcx(1.0))) < 4 * second.error < 0.3


@pytest.mark.thorough
def test_groups_of_ranks_give_the_same_numbers(comm):
    found = []
    for each in (MPI.COMM_SELF, ib.groups(comm.size, comm)):
        posterior = image(each, strength=1.0, cells=2, weight=0.001)
        particles = ib.smc(posterior, seed=0, particles=16, sweeps=1, searches=0)
        draws = ib.transport(posterior, 64, seed=0, searches=0)
        found.append([ib.find_map(posterior).cost, particles.log_normalizer, draws.log_normalizer])
    assert_allclose(*found, rtol=1e-5)


@pytest.mark.thorough
def test_the_objective_of_a_gaussian_is_against_the_whole_prior(three):
    fit = ib.variational(three.posterior, seed=0, draws=300, searches=0)
    covariance = np.cov([three.reader(each) for each in fit.sample(1500, seed=0)], rowvar=False)
    offsets = three.m - three.reader(fit.mean)[:, None]
    logs = -np.sum(offsets * np.linalg.solve(covariance, offsets), axis=0) / 2
    logs -= logsumexp(logs)
    kl = np.exp(logs) @ (logs - three.prior_logs)
    objective = kl + 0.6 * np.exp(logs) @ three.phi
    judged = ib.assess(fit, three.posterior, seed=1, draws=400, searches=0)
    for each in (fit, judged):
        assert abs(each.objective - objective) < 4 * each.objective_error < 0.5
        assert abs(each.kl - kl) < 4 * judged.kl_error < 0.5
    assert abs(judged.minimum + three.log_z) < 4 * judged.minimum_error < 0.7
    three.assert_normalizer(ib.smc(three.posterior, seed=0, start=fit, particles=128, sweeps=2, searches=0))


def test_a_users_own_sampler_sees_the_total_variation(three):
    target = extend.StandardizedPosterior(three.posterior)
    states = target.white_noise(extend.Key(0), 3)
    m = np.array([three.reader(each) for each in ib.Draws(target.parameters(states))])
    u = np.array([m[:, 0], m[:, 1:].mean(axis=1)])
    misfits = 0.6 * np.sum((u + 0.1 * u**3 - [[-0.5], [1.5]]) ** 2, axis=0) / 0.32
    potentials, gradients = target.potential_and_gradient(states)
    assert_allclose(potentials, misfits + 2 * np.abs(np.diff(m)).sum(axis=1))
    change = 1e-6 * target.white_noise(extend.Key(1), 3)
    assert_allclose(target.potential(states + change) - potentials, gradients.pair_columns(change), rtol=1e-3)


def test_what_would_ignore_the_total_variation_is_refused(comm, folder):
    posterior = image(comm)
    prior, model = posterior.prior, posterior.model
    calls = [
        lambda: ib.laplace(posterior),
        lambda: ib.find_map(posterior, method="lbfgs"),
        lambda: ib.ensemble_smoother(posterior, seed=0),
        lambda: ib.learn(lambda strength: image(comm, strength=strength), {"strength": 1.0}),
        lambda: ib.choose_weight(posterior),
        lambda: ib.weight_path(posterior),
        lambda: ib.approximation_error(posterior, model, seed=0),
        lambda: ib.objective(prior, posterior, seed=0),
        lambda: ib.kl_divergence(prior.base, prior),
        lambda: ib.predict(prior, model),
        lambda: ib.design_sensors(prior, model, 1, std=0.1),
        lambda: ib.LevelSet(prior, [0, 1]),
        lambda: ib.LevelSet(prior.base, {"a": 0.0, "b": prior}),
        lambda: ib.save(folder, prior),
        lambda: ib.plot(prior),
    ]
    for each in (
        prior,
        ib.Positive(prior),
        ib.Bounded(prior, 0, 1).untransformed(),
        ib.JointPrior({"a": prior}),
    ):
        calls += [each.std, each.variance, lambda each=each: each.mean]
        calls += [lambda each=each: each.quantile(0.1), lambda each=each: each.sample(1, seed=0)]
    for call in calls:
        with pytest.raises(ib.InputError, match="TotalVariation is not Gaussian"):
            call()
    assert not list(folder.iterdir())
    assert_allclose(whole(image(comm, "cells").prior.mean), 0.5)  # by symmetry
    extend.check_prior(prior)
    extend.check_model(model, prior)
