"""The public door: the manual's examples, and that the checks pass on what is right and name what is wrong."""

import ast
import re

import numpy as np
import pytest
import ufl
from dolfinx import fem, mesh
from helpers import whole
from launch import ROOT
from numpy.testing import assert_allclose

import infdim_bayes as ib
from infdim_bayes import extend

BLOCKS = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "extending.md").read_text(), re.DOTALL)


@pytest.fixture(scope="module")
def page(comm):
    """The names that the page's model, prior and likelihood leave on these ranks. test_docs.py runs all of it."""
    names = {"RANKS": comm}
    for block in BLOCKS[:3]:
        exec(block.replace("MPI.COMM_WORLD", "RANKS"), names)
    return names


def test_the_examples_use_public_names_only():
    for node in ast.walk(ast.parse("\n".join(BLOCKS))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("infdim_bayes"):
            assert (node.module, [alias.name for alias in node.names]) == ("infdim_bayes", ["extend"])
        if isinstance(node, ast.Attribute):
            assert not re.match("_[a-z]", node.attr)
            if isinstance(node.value, ast.Name) and node.value.id in ("ib", "extend"):
                assert node.attr in {"ib": ib, "extend": extend}[node.value.id].__all__


@pytest.mark.split
@pytest.mark.parametrize("hessian", ["gauss_newton", "full"])
def test_a_solver_with_its_own_adjoint_agrees_with_the_weak_form(comm, page, folder, hessian):
    space, lumped = page["Q"], ufl.dx(metadata={"quadrature_rule": "vertex", "quadrature_degree": 1})
    x = ufl.SpatialCoordinate(space.mesh)[0]
    windows = [lambda u, m, at=at: ufl.exp(-50 * (x - at) ** 2) * u * lumped for at in (0.2, 0.4, 0.6, 0.8)]
    weak = ib.SteadyPDE(
        lambda u, m, v: u.dx(0) * v.dx(0) * ufl.dx + 9 * u * v * ufl.ds + (ufl.exp(m) * u - 10) * v * lumped,
        state=space,
        parameter=space,
        observe=ib.Functionals(windows),
    )
    own, exact = (
        ib.laplace(ib.Posterior(page["prior"], model, page["noise"]), hessian=hessian, tolerance=1e-4)
        for model in (page["model"], weak)
    )
    assert_allclose(whole(own.mean), whole(exact.mean), atol=2e-3)
    assert_allclose(whole(own.variance()), whole(exact.variance()), rtol=2e-3)
    if hessian == "full":
        ib.save(folder, own)
        assert ib.load(folder, own.posterior).kl == own.kl
        assert "\nC," in (folder / "fit.csv").read_text()


def shifted(comm, value):
    return value + 1e-9 * comm.rank if comm.size > 1 else value[:-1]


MODEL_FAULTS = {
    "not the adjoint": ("transpose", lambda own, self, weights: 1.001 * own(self, weights)),
    "dual=True": ("transpose", lambda own, self, w: extend.Block(self.model.space, own(self, w).array)),
    "otherwise than its columns|not the adjoint": (
        "jacobian",
        lambda own, self, block: own(self, block)[:, ::-1],
    ),
    "on every rank|in the shape": (
        "jacobian",
        lambda own, self, block: shifted(self.model.comm, own(self, block)),
    ),
}


@pytest.mark.parametrize("message", MODEL_FAULTS)
def test_check_model_names_the_method_at_fault(comm, page, monkeypatch, message):
    name, spoilt = MODEL_FAULTS[message]
    own = getattr(page["Solution"], name)
    monkeypatch.setattr(page["Solution"], name, lambda self, argument: spoilt(own, self, argument))
    with pytest.raises(ib.SolveError, match=message):
        extend.check_model(page["model"], page["prior"])


class Squares(extend.ModelWithSpace):
    """Squares of an array, in units that are 1e12 apart, which each rank solves in part."""

    UNITS = np.array([1e6, 1.0, 1e-6])

    def __init__(self, comm, error=1.0, adjoint_error=1.0, shares_state=False):
        super().__init__(extend.ArraySpace((3,)), 3, comm=comm)
        self.errors, self.shares_state = ([1, 1, error], [1, 1, error * adjoint_error]), shares_state

    def at(self, parameter, near=None):
        model, self.last = self, parameter.array[:, 0]
        own = self.last

        def diagonal(side):
            mine = np.arange(3) % self.comm.size == self.comm.rank
            state = self.last if self.shares_state else own
            return self.comm.allreduce(2 * self.UNITS * state * mine * self.errors[side])[:, None]

        class Point(extend.Linearization):
            value = model.UNITS * own**2

            def jacobian(self, directions):
                return diagonal(0) * directions.array

            def transpose(self, weights):
                return extend.Block(model.space, diagonal(1) * weights, dual=True)

        return Point()


@pytest.mark.split
def test_faults_in_small_units_and_in_second_derivatives_are_found(comm):
    prior = ib.Positive(ib.Gaussian(np.zeros(3), 0.3))
    assert extend.check_model(Squares(comm), prior).hessian_order == pytest.approx(3, abs=0.2)
    claims_linearity = Squares(comm)
    claims_linearity.has_hessian = True
    for model, message in (
        (Squares(comm, adjoint_error=1.01), "not the adjoint"),
        (Squares(comm, error=1.05), "the gradient is wrong"),
        (Squares(comm, shares_state=True), "changes an earlier Linearization"),
        (claims_linearity, "the Hessian is wrong"),
    ):
        with pytest.raises(ib.SolveError, match=message):
            extend.check_model(model, prior)


def shipped_model(comm, name, folder):
    space = fem.functionspace(mesh.create_unit_square(comm, 3, 3), ("Lagrange", 1))
    prior, places = ib.MaternPrior(space, std=0.5, length=0.5), [[0.3, 0.4], [0.8, 0.6]]
    if name == "SteadyPDE":
        return ib.SteadyPDE(
            lambda u, m, v: (u + u**3 - m) * v * ufl.dx,
            state=space,
            parameter=space,
            observe=ib.Points(places),
        ), prior
    if name == "TransientPDE":
        return ib.TransientPDE(
            lambda u, old, m, v, t, dt: (u - old + dt * (ufl.exp(m) * u - 1)) * v * ufl.dx,
            state=space,
            parameter=space,
            times=[0, 0.5, 1],
            initial=0.0,
            observe=ib.Points(places, times=[0.5, 1]),
        ), prior
    if name == "Scattering":
        shape = ib.StarShape(0.02, modes=2)
        survey = [2e9], ib.PlaneWaves([0.0]), ib.LineAntennas.on_a_circle(0.5, [0.0, 2.0])
        return ib.Scattering(shape, *survey, material=2.0, degree=3, resolution=7, comm=comm), shape.prior()
    if name == "MediumScattering":
        survey = [1e8], ib.PlaneWaves([0.0]), ib.LineAntennas.on_a_circle(5, [0.0, 2.0])
        return ib.MediumScattering(space, *survey), ib.Positive(prior)
    if name == "ElectrodeModel":
        tank = ib.circular_tank(comm, radius=1, electrodes=4, edges=1)
        space = fem.functionspace(tank.mesh, ("Lagrange", 1))
        return ib.ElectrodeModel(tank, space, [1, 0, -1, 0]), ib.MaternPrior(space, std=0.5, length=1)
    if name == "ElasticWaves":
        ground = mesh.create_rectangle(comm, [[0, -400], [800, 0]], [4, 2], mesh.CellType.quadrilateral)
        medium, shot = (
            ib.Medium(vp=1800, vs=1000, density=2000),
            ib.PointForce([300, -20], [0, -1], ib.ricker(1.5)),
        )
        model = ib.ElasticWaves(ground, medium, [shot], [[600, 0]], np.arange(0, 1.5, 0.05), degree=5)
        return model, medium.prior(fem.functionspace(ground, ("Lagrange", 1)), length=400)
    if name == "ExternalModel":
        cubes = ["awk", '{ printf "%.17g\\n", $1 ^ 3 }', "m.in"]
        files = {"write": "m.in", "stdout": "d.out", "output": "d.out", "folder": folder}
        return ib.ExternalModel(cubes, **files, timeout=60, comm=comm), ib.Gaussian([1.0, 2.0], 0.1)
    direct, box = (
        ib.DirectModel(parameter=space, observe=ib.Points(places)),
        ib.CallableModel(lambda m: m[:2] ** 3),
    )
    models = {"DirectModel": direct, "CallableModel": box, "Stack": ib.Stack([direct, box])}
    return (models | {"Combined": ib.Combined(direct, np.log)})[name], ib.Positive(prior)


SHIPPED = [
    name
    for name in ib.__all__
    if isinstance(kind := getattr(ib, name), type) and issubclass(kind, extend.Model)
]
SHIPPED.remove("UMBridgeModel")  # which is checked beside its server, in test_umbridge.py


@pytest.mark.parametrize("name", SHIPPED)
def test_check_model_passes_on_every_shipped_model(comm, name, folder):
    check = extend.check_model(*shipped_model(comm, name, folder))
    assert check.gradient_order == pytest.approx(2, abs=0.3)


def test_check_prior_passes_on_every_shipped_prior(comm):
    square = mesh.create_unit_square(comm, 3, 3)
    space, cells = (fem.functionspace(square, element) for element in (("Lagrange", 1), ("DG", 0)))
    matern = ib.MaternPrior(space, std=2.0, length=0.5)
    priors = {
        "matern": ib.LevelSet(matern, [1, 2]),
        "smooth": ib.MaternPrior(space, std=1e-9, length=0.5, smoothness=1.5),
        "elliptic": ib.EllipticPrior(space, gamma=0.1, delta=1.0),
        "cells": ib.CellPrior(cells, std=1.0),
        "singular": ib.Gaussian([0, 0], [[1e12, 1e12], [1e12, 1e12]]),
    }
    for prior in (*priors.values(), priors):
        assert extend.check_prior(prior) is None


PRIOR_FAULTS = {
    "root_transpose": lambda own: lambda self, block: self.root(block),
    "whiten": lambda own: lambda self, block: 1.01 * own(self, block),
    "white_noise": lambda own: lambda self, key, numbers: 1.3 * own(self, key, numbers),
    "compute_variances": lambda own: lambda self: 1.05 * own(self),
}


@pytest.mark.parametrize("method", PRIOR_FAULTS)
def test_check_prior_names_the_method_at_fault(comm, page, method):
    walk = page["RandomWalk"]
    spoilt = type("Spoilt", (walk,), {method: PRIOR_FAULTS[method](getattr(walk, method))})
    with pytest.raises(ib.SolveError, match=f"Prior.{method} "):
        extend.check_prior(spoilt(6, 1e-5))


class Independent(extend.Prior):
    def root(self, loads):
        return extend.Block(self.space, 3 * loads.array)

    root_transpose = root

    def whiten(self, shifts):
        return shifts * (1 / 3)


@pytest.mark.split
def test_a_users_prior_on_a_field_has_variances_between_its_nodes(comm):
    prior = Independent(
        extend.FieldSpace(fem.functionspace(mesh.create_unit_interval(comm, 4), ("P", 1))).zeros()
    )
    extend.check_prior(prior)
    places = np.linspace(0, 1, 301)
    weights = 4 * places % 1
    assert_allclose(ib.tabulate(prior, places)["std"], 3 * np.hypot(weights, 1 - weights), rtol=1e-9)


def test_a_users_likelihood_has_residuals_and_a_check_of_its_fit(comm, page, folder):
    result = ib.laplace(page["trend"])
    chance, successes = 1 / (1 + np.exp(-result.mean)), page["trend"].likelihood.values
    pearson = (successes - 40 * chance) / np.sqrt(40 * chance * (1 - chance))
    assert result.summary()["rms_residual"] == pytest.approx(np.sqrt(np.mean(pearson**2)))
    assert not ib.check_fit(result).suspects
    ib.save(folder / str(comm.rank), result)
    assert ib.load(folder / str(comm.rank), page["trend"]).log_evidence == result.log_evidence


class Scaled(extend.Prior):
    """Independent unknowns with these standard deviations."""

    def __init__(self, space, std):
        self.std = np.reshape(std, (-1, 1))
        super().__init__(space.zeros())

    def root(self, loads):
        return extend.Block(self.space, self.std * loads.array)

    root_transpose = root

    def whiten(self, shifts):
        return extend.Block(self.space, shifts.array / np.where(self.std > 0, self.std, np.inf))


def test_a_users_prior_on_a_mesh_weighs_its_nodes_by_their_cells(comm):
    line = mesh.create_unit_interval(comm, 4)
    line.geometry.x[:, 0] **= 2
    space = fem.functionspace(line, ("Lagrange", 1))
    volumes = np.concatenate(comm.allgather(Scaled(extend.FieldSpace(space), 1.0).volumes()))
    assert np.sort(volumes) == pytest.approx(np.array([1, 4, 7, 8, 12]) / 32)


def test_a_singular_prior_must_state_its_rank():
    with pytest.raises(ib.SolveError, match="support_dimension"):
        extend.check_prior(Scaled(extend.ArraySpace((3,)), [1.0, 0.0, 2.0]))


def test_a_parameter_that_the_ranks_share_outside_a_mesh_is_not_saved(comm, folder):
    class Shared(extend.Space):
        def wrap(self, column, name):
            return np.concatenate(comm.allgather(column))

        def unwrap(self, value, name):
            return extend.Block(self, np.array(value)[comm.rank, None])

    prior = Scaled(Shared(comm, 1, comm.size), 1.0)
    if comm.size == 1:
        extend.check_prior(prior)
        return
    with pytest.raises(ib.SolveError, match="labels"):
        extend.check_prior(prior)
    with pytest.raises(ib.InputError, match="share out this parameter in a Shared"):
        ib.save(folder, prior)


def test_check_fit_refuses_correlated_noise_of_an_unknown_kind():
    class Correlated(extend.Likelihood):
        values = np.array([1.0, 2.0])

        def at(self, prediction):
            return builtin.at(prediction)

    builtin, own = ib.GaussianNoise([1.0, 2.0], covariance=[[1, 0.7], [0.7, 1]]), Correlated()
    prior, model = ib.Gaussian(np.zeros(2), 1.0), ib.CallableModel(np.ravel)
    with pytest.raises(ib.InputError, match="additive_gaussian_std"):
        ib.check_fit(ib.laplace(ib.Posterior(prior, model, own)))
    own.additive_gaussian_std = np.ones(2)
    assert ib.check_fit(ib.laplace(ib.Posterior(prior, model, own))).held_out_mean == pytest.approx(
        [0.7, 0.35]
    )


def test_the_report_reads_no_meaning_into_the_names_of_a_users_result(tmp_path):
    class Own(extend.Result):
        def summary(self):
            return {"effective_dimension": 3.0, "left_out": 2}

    ib.save(tmp_path, Own())
    assert "budget ended" not in (tmp_path / "report.html").read_text()
