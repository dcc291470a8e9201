"""Multigrid against dense linear algebra and the direct solvers, and the choice between them."""

import logging
import weakref

import basix.ufl
import numpy as np
import pytest
import ufl
from dolfinx import fem, mesh
from helpers import whole
from numpy.testing import assert_allclose
from problems import darcy3d, darcy_model

import infdim_bayes as ib
from infdim_bayes.linalg.blocks import Block
from infdim_bayes.linalg.solvers import selection
from infdim_bayes.linalg.solvers.factor_cost import Outlook
from infdim_bayes.linalg.solvers.multigrid import krylov, refinement
from infdim_bayes.linalg.solvers.tolerance import solve_tolerance
from infdim_bayes.runtime.memory import limits


@pytest.fixture
def all_are_large(monkeypatch, caplog):
    monkeypatch.setattr(selection, "MAX_DIRECT_UNKNOWNS", {2: 0, 3: 0})
    monkeypatch.setattr(selection, "outlook_of", lambda *_, **__: Outlook(fit=True, faster=False))
    caplog.set_level(logging.INFO, "infdim_bayes")


@pytest.mark.parametrize("hessian", ["gauss_newton", pytest.param("full", marks=pytest.mark.slow)])
def test_multigrid_gives_the_direct_result(comm, hessian):
    def run(solver):
        sensors = ib.Points(np.random.default_rng(0).uniform(0.1, 0.9, (12, 3)))
        model = darcy_model(mesh.create_unit_cube(comm, 5, 5, 5), sensors, degree=1, solver=solver)
        prior = ib.EllipticPrior(model.space.functions, gamma=0.1, delta=1, solver=solver, variance_error=0.1)
        noise = ib.GaussianNoise(sensors.points[:, 1] ** 1.3, std=0.005)
        return ib.laplace(ib.Posterior(prior, model, noise), hessian=hessian), model

    (exact, _), (result, model) = run("direct"), run("iterative")
    assert result.map.cost == pytest.approx(exact.map.cost, rel=1e-9)
    assert ib.kl_divergence(result, exact) < 1e-4
    assert result.map.iterations <= exact.map.iterations + 1
    setups = sum(each.constrained.backend.setups for each in model.equation._idle.values())
    assert setups <= model.counts.factorizations / 2
    assert (exact.variance_error, result.variance_error) == (0, 0.1)
    errors = whole(result.variance()) / whole(exact.variance()) - 1
    assert 0.03 < np.sqrt(np.mean(errors**2)) < 0.13
    assert np.abs(errors).max() < 0.45


@pytest.mark.parametrize("cell", [mesh.CellType.triangle, mesh.CellType.quadrilateral])
def test_estimated_variances_are_unbiased_on_any_ranks(comm, cell):
    space = fem.functionspace(mesh.create_unit_square(comm, 3, 3, cell), ("Lagrange", 2, (2,)))
    exact, estimated = (
        whole(ib.EllipticPrior(space, gamma=0.01, delta=1, solver=solver, variance_error=0.04).variance())
        for solver in ("direct", "iterative")
    )
    assert_allclose(estimated, exact, rtol=4.5 * 0.04)
    assert abs(np.mean(estimated / exact) - 1) < 4 * 0.04 / np.sqrt(18)  # two components on nine cells


def test_estimated_variances_at_a_precise_sensor(comm):
    space, sensor = (
        fem.functionspace(mesh.create_unit_square(comm, 20, 20), ("Lagrange", 1)),
        ib.Points([[0.5, 0.5]]),
    )
    model = ib.DirectModel(parameter=space, observe=sensor)
    prior = ib.EllipticPrior(space, gamma=0.1, delta=1, solver="iterative", variance_error=0.1)
    result = ib.laplace(ib.Posterior(prior, model, ib.GaussianNoise([1.0], std=1e-5)))
    assert_allclose(model(result.variance()), 1e-10, rtol=0.4)


@pytest.mark.split
def test_large_problems_get_multigrid_and_say_so(comm, caplog, all_are_large):
    posterior = darcy3d(comm, 4)
    posterior.model(0.0)
    if comm.rank == 0:
        assert "the prior's operator, with 125 unknowns, is solved by multigrid" in caplog.text
        assert "the PDE's operator, with 125 unknowns, is solved by multigrid" in caplog.text


@pytest.mark.parametrize("kind", ["helmholtz", "advection", "mixed"])
def test_other_large_operators_are_solved_rightly(comm, caplog, all_are_large, kind):
    domain = mesh.create_unit_square(comm, 24, 24)
    Q = fem.functionspace(domain, ("Lagrange", 1))
    V = fem.functionspace(domain, ("N1curl", 1)) if kind == "mixed" else Q

    def form(u, m, v):
        if kind == "mixed":
            return (ufl.inner(ufl.curl(u), ufl.curl(v)) + ufl.exp(m) * ufl.inner(u, v) - v[0]) * ufl.dx
        lower = -2000 * u if kind == "helmholtz" else u + 5 * u.dx(0)
        return (
            ufl.exp(m) * ufl.inner(ufl.grad(u), ufl.grad(v)) + (lower - ufl.SpatialCoordinate(domain)[0]) * v
        ) * ufl.dx

    def gradient(solver):
        model = ib.SteadyPDE(
            form, state=V, parameter=Q, observe=ib.Points([[0.3, 0.4]], components=[0]), solver=solver
        )
        with model.at(model.space.unwrap(lambda x: x[1] / 3, "m")) as here:
            return np.append(here.value, here.transpose(np.ones((1, 1))).array)

    direct = gradient("direct")
    assert_allclose(gradient("auto"), direct, atol=1e-8 * np.abs(direct).max())
    assert comm.rank > 0 or ("multigrid" in caplog.text) == (kind == "advection")
    if kind != "advection":
        with pytest.raises((ib.InputError, ib.SolveError), match="solver='direct'"):
            gradient("iterative")


@pytest.mark.split
@pytest.mark.parametrize(("dim", "gamma", "most"), [(2, 0.1, 14), (2, 1e-8, 40), (3, 0.1, 16), (3, 1e-4, 40)])
def test_multigrid_solves_from_stiffness_to_mass(comm, dim, gamma, most):
    """With a tiny gamma there is no coarse level."""
    domain = mesh.create_unit_square(comm, 24, 24) if dim == 2 else mesh.create_unit_cube(comm, 7, 7, 7)
    space = fem.functionspace(domain, ("Lagrange", 1))
    direct, iterative = (
        ib.EllipticPrior(space, gamma=gamma, delta=1, solver=solver) for solver in ("direct", "iterative")
    )
    expected = whole(direct.sample(1, seed=0)[0])
    assert_allclose(whole(iterative.sample(1, seed=0)[0]), expected, atol=1e-9 * np.abs(expected).max())
    assert 3 < iterative._solver.backend.iterations <= most


def hundredfold(x):
    return np.log(10) * np.sin(5 * x[0]) * np.cos(4 * x[1] + 2 * x[2])


def strain(u):
    return ufl.sym(ufl.grad(u))


def flow(u, p, m, v, q, drag=0.0, sign=-1.0):
    stress = 2 * ufl.exp(m) * ufl.inner(strain(u), strain(v)) + drag * ufl.inner(u, v)
    return (stress - p * ufl.div(v) + sign * q * ufl.div(u) - v[0] * ufl.SpatialCoordinate(m)[1]) * ufl.dx


def model_of(kind, domain, solver="iterative"):
    """One model of each kind that multigrid takes. All but the cavity are held at y = 0."""
    dim, cell = domain.geometry.dim, domain.basix_cell()
    vectors, linear = basix.ufl.element("P", cell, 2, shape=(dim,)), basix.ufl.element("P", cell, 1)
    Q, numbers = fem.functionspace(domain, linear), fem.Constant(domain, np.array([0.0, -1.0]))
    options = {"parameter": Q, "solver": solver, "quadrature_degree": 4}
    sensors = ib.Points(np.full((1, dim), 0.01), components=[0])

    def is_held(x):
        return np.minimum(x, 1 - x)[:dim].min(axis=0) < 1e-9 if kind == "cavity" else np.isclose(x[1], 0)

    def clamped(V):
        return [fem.dirichletbc(fem.Function(V), fem.locate_dofs_geometrical(V, is_held))]

    if kind in ("cubic", "elastic", "quadratic elastic"):
        V = fem.functionspace(domain, ("P", 3) if kind == "cubic" else ("P", 1 + (kind != "elastic"), (dim,)))

        def form(u, m, v):
            if kind == "cubic":
                return (ufl.exp(m) * ufl.inner(ufl.grad(u), ufl.grad(v)) + (u.dx(0) - 1) * v) * ufl.dx
            return (
                1e9 * ufl.exp(m) * (ufl.inner(strain(u), strain(v)) + ufl.div(u) * ufl.div(v)) - v[0]
            ) * ufl.dx

        return ib.SteadyPDE(form, state=V, bcs=clamped(V), observe=sensors, **options)
    if kind == "darcy":
        pair = [basix.ufl.element("RT", cell, 1), basix.ufl.element("DG", cell, 0)]

        def form(w, m, z):
            (u, p), (v, q) = ufl.split(w), ufl.split(z)
            return (1e12 * ufl.exp(-m) * ufl.inner(u, v) - p * ufl.div(v) + q * (ufl.div(u) - 1)) * ufl.dx

        W = fem.functionspace(domain, basix.ufl.mixed_element(pair))
        return ib.SteadyPDE(form, state=W, observe=sensors, **options)
    if kind == "biot":
        V = fem.functionspace(domain, vectors)

        def form(w, m, z):
            seepage = 1e-4 * ufl.inner(ufl.grad(w["p"]), ufl.grad(z["p"])) + 1e-3 * w["p"] * z["p"]
            return flow(w["u"], w["p"], m, z["u"], z["p"], sign=1.0) + seepage * ufl.dx

        return ib.SteadyPDE(
            form, state={"p": Q, "u": V}, bcs={"u": clamped(V)}, observe=sensors.in_part("u"), **options
        )
    numbers.value[:] = {"brinkman": (1e5, -1.0), "unsymmetric": (0.0, 1.0)}.get(kind, (0.0, -1.0))
    W = fem.functionspace(domain, basix.ufl.mixed_element([vectors, linear]))
    V = W.sub(0).collapse()[0]
    held = fem.dirichletbc(fem.Function(V), fem.locate_dofs_geometrical((W.sub(0), V), is_held), W.sub(0))
    return ib.SteadyPDE(
        lambda w, m, z: flow(*ufl.split(w), m, *ufl.split(z), numbers[0], numbers[1]),
        state=W,
        bcs=[held],
        observe=sensors,
        nullspace="constant" if kind == "cavity" else None,
        **options,
    )


def solver_of(model, m=hundredfold):
    model(m)
    return next(iter(model.equation._idle.values())).constrained


def random_loads(solver, width):
    space = solver.matrix.rows
    values = np.random.default_rng(space.comm.rank).standard_normal((space.local_size, width))
    return solver.matrix @ Block(space, values * (solver.matrix.diagonal() != 1)[:, None])


@pytest.mark.three_ranks
@pytest.mark.split
def test_columns_of_any_size_reach_the_tolerance_in_panels_of_every_width(comm):
    model = darcy_model(
        mesh.create_unit_cube(comm, 7, 7, 7), ib.Points([[0.5] * 3]), degree=1, solver="iterative"
    )
    solver = solver_of(model)
    dense = np.vstack(comm.allgather(solver.matrix.owned_rows().toarray()))
    loads = random_loads(solver, 19) * np.r_[1e-200, 0.0, 1e200, np.ones(16)]
    exact = np.linalg.solve(dense, np.vstack(comm.allgather(loads.array)))
    sizes = np.abs(exact).max(axis=0) + 1e-300
    for rtol, columns in ((1e-12, slice(19)), (1e-3, slice(1)), (1e-7, slice(16))):
        with solve_tolerance(rtol):
            found = np.vstack(comm.allgather(solver.solve(loads[columns]).array))
        errors = np.abs(found - exact[:, columns]).max(axis=0) / sizes[columns]
        assert rtol / 1000 < errors.max() < 20 * rtol
    assert solver.backend.refinements[False].scaled.dtype == np.float32


KINDS = [
    "elastic",
    "stokes",
    "darcy",
    "cubic",
    "quadratic elastic",
    "cavity",
    "brinkman",
    "unsymmetric",
    "biot",
]


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=[pytest.mark.thorough] * (k > 1)) for k, kind in enumerate(KINDS)]
)
def test_each_kind_of_system_gives_the_direct_result_in_iterations_that_hardly_grow(comm, kind):
    def derivatives(model):
        with model.at(model.space.unwrap(hundredfold, "m")) as here:
            return here.value, np.concatenate(comm.allgather(here.transpose(np.ones((1, 1))).array))

    coarse, fine = (mesh.create_unit_square(comm, n, n) for n in (16, 48))
    models = [model_of(kind, domain) for domain in (coarse, fine)]
    for found, exact in zip(
        derivatives(models[0]), derivatives(model_of(kind, coarse, "direct")), strict=True
    ):
        assert_allclose(found, exact, atol=1e-7 * np.abs(exact).max())
    counts = []
    for solver in map(solver_of, models):
        with solve_tolerance(1e-8):
            solver.solve(random_loads(solver, 1))
        counts.append(solver.backend.iterations)
        assert solver.backend.refinements[False].scaled.dtype == np.float32
    assert 4 < counts[1] <= min(1.5 * counts[0], 70)


@pytest.mark.thorough
@pytest.mark.split
@pytest.mark.parametrize("cell", [mesh.CellType.tetrahedron, mesh.CellType.hexahedron])
def test_stokes_flow_in_a_solid(comm, cell):
    domain = mesh.create_unit_cube(comm, 4, 4, 4, cell)
    found, exact = (
        model_of("stokes", domain, way).solve(hundredfold).x.array for way in ("iterative", "direct")
    )
    assert_allclose(found, exact, atol=1e-8 * np.abs(exact).max())


@pytest.mark.thorough
@pytest.mark.split
def test_an_elastic_solid_is_solved_in_tiles(comm):
    domain = mesh.create_unit_cube(comm, 7, 7, 7)
    model, direct = model_of("elastic", domain), model_of("elastic", domain, "direct")
    found, exact = (each.solve(hundredfold).x.array for each in (model, direct))
    assert_allclose(found, exact, atol=1e-9 * np.abs(exact).max())
    backend = solver_of(model).backend
    assert backend.refinements[False].scaled.system._node_size == 3
    assert 8 < backend.iterations < 45


def test_the_coarse_levels_of_a_slender_beam_can_turn(comm):
    """With the translations alone, it takes hundreds of iterations."""
    domain = mesh.create_rectangle(comm, [[0, 0], [0.02, 1]], [4, 200])
    solver = solver_of(model_of("elastic", domain), 0.0)
    with solve_tolerance(1e-8):
        solver.solve(Block(solver.matrix.rows, 1.0 * (solver.matrix.diagonal() != 1), dual=True))
    assert 4 < solver.backend.iterations < 50


@pytest.mark.split
def test_a_matrix_on_which_multigrid_fails_later_is_factored(comm, all_are_large, monkeypatch):
    domain = mesh.create_unit_square(comm, 16, 16)
    model, exact = model_of("elastic", domain, "auto"), model_of("elastic", domain, "direct")(hundredfold)
    assert solver_of(model, 0.0).method == "multigrid"
    with monkeypatch.context() as patch:
        patch.setattr(refinement.Refinement, "solve", lambda *_: False)
        assert_allclose(model(hundredfold), exact, rtol=1e-9)
    assert solver_of(model).method == "multifrontal Cholesky"
    assert solver_of(model, 0.1).method == "multigrid"


@pytest.mark.thorough
def test_the_choice_follows_the_cost_and_the_memory(comm, monkeypatch):
    def method(cells):
        domain = mesh.create_box(comm, [[0, 0, 0], np.divide(cells, max(cells))], cells)
        solver = solver_of(darcy_model(domain, ib.Points([[0.0] * 3]), degree=1), 0.0)
        estimate = solver.matrix.rows.discretization.factor_size.entries
        if solver.is_direct and comm.size == 1:
            assert 0.4 < estimate / solver.backend.analysis.symbolic.entries < 2.5
        return solver.method

    assert method([22, 22, 22]) == method([130, 130, 3]) == "multifrontal Cholesky"
    assert method([41, 41, 41]) == "multigrid"
    assert 1e8 < limits.memory_of(comm) < 1e14
    monkeypatch.setattr(limits, "_memory_here", lambda: 3e7)
    assert method([22, 22, 22]) == "multigrid"


@pytest.mark.parametrize(
    ("options", "method"),
    [({"pc_gamg_threshold": 0.05}, "multigrid"), ({"pc_hypre_boomeramg_P_max": 2}, "hypre in PETSc's GMRES")],
)
def test_options_for_multigrid_are_followed(comm, options, method):
    domain = mesh.create_unit_square(comm, 12, 12)
    model = darcy_model(domain, ib.Points([[0.3, 0.4]]), solver="iterative", petsc_options=options)
    assert solver_of(model, 0.0).method == method
    assert_allclose(model(0.0), 0.4, rtol=1e-9)


def advection_model(domain, speed, solver):
    V = fem.functionspace(domain, ("P", 1))
    held = fem.dirichletbc(0.0, fem.locate_dofs_geometrical(V, lambda x: np.isclose(x[1], 0)), V)
    return ib.SteadyPDE(
        lambda u, m, v: (
            (ufl.exp(m) * ufl.inner(ufl.grad(u), ufl.grad(v)) + (speed * u.dx(0) - 1) * v) * ufl.dx
        ),
        state=V,
        parameter=V,
        bcs=[held],
        observe=ib.Points([[0.3, 0.4]]),
        solver=solver,
    )


@pytest.mark.split
def test_sweeps_that_diverge_on_a_later_matrix_give_neither_a_wrong_number_nor_a_singular_one(
    comm, all_are_large
):
    domain = mesh.create_unit_square(comm, 24, 24)
    speed = fem.Constant(domain, 0.0)
    model, exact = (advection_model(domain, speed, way) for way in ("auto", "direct"))
    for speed.value in (0.0, 150.0, -150.0, 1.0):
        assert_allclose(model(0.0), exact(0.0), rtol=1e-8)
    assert solver_of(model, 0.0).backend.refinements[False].method is krylov.gmres


def test_a_doubt_about_multigrid_on_a_later_matrix_is_settled_by_factors(comm, all_are_large, monkeypatch):
    domain = mesh.create_unit_square(comm, 8, 8)
    model, exact = (advection_model(domain, fem.Constant(domain, 1.0), way) for way in ("auto", "direct"))
    assert solver_of(model, 0.0).method == "multigrid"
    monkeypatch.setattr(refinement.Refinement, "solve", lambda _, solutions, *__: solutions.fill(0.0) or True)
    assert_allclose(model(0.5), exact(0.5), rtol=1e-9)


def test_multigrid_gives_way_where_it_is_slower_than_factors(comm, monkeypatch):
    """The limit is 16 iterations for 12 digits. Beyond this speed, their number depends on rounding errors."""
    outlook = Outlook(fit=True, faster=False, max_rate=16 / 12)
    monkeypatch.setattr(selection, "outlook_of", lambda *_, **__: outlook)
    domain = mesh.create_unit_square(comm, 24, 24)
    speed = fem.Constant(domain, 1.0)
    model = advection_model(domain, speed, "auto")
    assert solver_of(model, 0.0).method == "multigrid"
    speed.value = 40.0
    assert solver_of(model, 0.0).is_direct
    assert solver_of(advection_model(domain, speed, "iterative"), 0.0).backend.iterations > 16


def test_dirichlet_rows_stay_exact_in_any_units(comm):
    domain = mesh.create_unit_square(comm, 8, 8)
    solver = solver_of(advection_model(domain, fem.Constant(domain, 0.0), "iterative"), 140.0)
    is_free = solver.matrix.diagonal() != 1
    assert not solver.solve(Block(solver.matrix.rows, 1.0 * is_free, dual=True)).array[~is_free].any()


@pytest.mark.thorough
@pytest.mark.parametrize("kind", ["multiplier", "quadrature"])
def test_parts_that_multigrid_cannot_take_are_factored(comm, all_are_large, kind):
    """The other part takes up the load of 1, and u is zero or a half."""
    V = fem.functionspace(mesh.create_unit_square(comm, 4, 4), ("P", 1))
    points = fem.functionspace(V.mesh, basix.ufl.quadrature_element("triangle", degree=2))

    def form(u, m, v):
        own = 0 if kind == "multiplier" else u["s"]
        diffusion = ufl.exp(m) * ufl.inner(ufl.grad(u["u"]), ufl.grad(v["u"]))
        return (diffusion + (u["s"] - 1) * v["u"] + (2 * u["u"] - own) * v["s"]) * ufl.dx

    def value(solver):
        state = {"u": V, "s": ib.Scalars() if kind == "multiplier" else points}
        sensor = ib.Points([[0.3, 0.4]], part="u")
        return ib.SteadyPDE(
            form, state=state, parameter=V, observe=sensor, solver=solver, quadrature_degree=2
        )(0.0)

    assert_allclose(value("auto"), 0.5 * (kind == "quadrature"), atol=1e-10)
    with pytest.raises((ib.InputError, ib.SolveError), match=r"^multigrid .* solver='direct'"):
        value("iterative")


def test_a_rough_product_leaves_no_rough_greens_functions(comm):
    def product(solver):
        V = fem.functionspace(mesh.create_unit_square(comm, 12, 12), ("P", 1))
        model = ib.SteadyPDE(
            lambda u, m, v: (ufl.exp(m) * ufl.inner(ufl.grad(u), ufl.grad(v)) + u * v) * ufl.dx,
            state=V,
            parameter=V,
            sources=ib.Points([[0.2, 0.3], [0.7, 0.8]]),
            observe=ib.Points([[0.1, 0.5], [0.9, 0.5]] * 2, sources=[0, 0, 1, 1]),
            solver=solver,
        )
        direction = model.space.unwrap(hundredfold, "m")
        with model.at(model.space.zeros()) as here:
            with solve_tolerance(0.01):
                here.jacobian(direction)
            return here.jacobian(direction)

    assert_allclose(product("iterative"), product("direct"), rtol=1e-7)


@pytest.mark.split
def test_the_interpolations_of_earlier_matrices_are_freed(comm):
    domain = mesh.create_unit_square(comm, 16, 16)
    model = advection_model(domain, fem.Constant(domain, 0.0), "iterative")
    token = set()  # which PETSc holds until it frees the matrix
    solver_of(model, 0.0).backend._builder._interpolations["first"][0].setAttr("token", token)
    token = weakref.ref(token)
    assert token() is not None
    for m in (0.1, 0.2):
        model(m)
    assert token() is None
