"""The reference problems' exact values."""

import numpy as np
import problems
import pytest
from helpers import at_vertices, whole
from mpi4py import MPI
from numpy.testing import assert_allclose

import infdim_bayes as ib

CASES = [("darcy2d", 16), ("darcy2d", 32), ("darcy3d", 8), ("darcy3d", 12), ("heat2d", 16), ("heat2d", 32)]


def case(name, n, weight, hessian):
    is_slow = n in (12, 32) and (weight != 1 or hessian == "full")
    return pytest.param(name, n, weight, hessian, marks=[pytest.mark.slow] * is_slow)


@pytest.mark.parametrize(
    ("name", "n", "weight", "hessian"),
    [
        case(*mesh, weight, hessian)
        for mesh in CASES
        for weight in (1, 0.25)
        for hessian in ("gauss_newton", "full")
    ],
)
def test_tight_and_default_settings(comm, name, n, weight, hessian):
    known = problems.expected(name)
    probes, on_mesh = known["probes"], known["meshes"][str(n)]
    at_map = on_mesh[f"w={weight}"]
    exact = at_map[hessian]
    posterior = getattr(problems, name)(comm, n, weight=weight)

    default = ib.laplace(posterior, hessian=hessian)
    tight = ib.laplace(posterior, start=default, hessian=hessian, rtol=1e-11, tolerance=1e-5)

    for key in ("cost", "misfit", "prior_cost"):
        assert_allclose(getattr(tight.map, key), at_map[key], rtol=1e-8)
    assert_allclose(at_vertices(tight.mean, probes), at_map["map"], atol=1e-7)
    assert_allclose(tight.eigenvalues[:20], exact["eigenvalues"], rtol=1e-7)
    assert_allclose(at_vertices(tight.variance(), probes), exact["variance"], rtol=1e-5)
    assert_allclose([tight.kl, -tight.log_normalizer], [exact["kl"], exact["neg_log_z"]], rtol=0, atol=1e-4)
    if name == "heat2d":
        assert posterior.model.counts.factorizations == 1
    elif hessian == "full":
        assert_allclose(tight.eigenvalues[-1], exact["smallest_eigenvalue"], rtol=1e-6)

    assert_allclose(whole(default.variance()), whole(tight.variance()), rtol=0.01)
    assert abs(default.log_normalizer + exact["neg_log_z"]) < 4 * default.log_normalizer_error + 1e-3
    assert abs(default.kl - exact["kl"]) < 5e-3
    assert default.rank < tight.rank
    assert_allclose(at_vertices(posterior.prior.variance(), probes), on_mesh["prior_variance"], rtol=1e-9)
    assert_allclose(default.map.history[0].misfit, weight * on_mesh["misfit_at_prior_mean"], rtol=1e-9)


def test_work_does_not_grow_with_the_mesh():
    posteriors = [problems.darcy2d(MPI.COMM_SELF, n) for n in (32, 64, 128)]
    work = np.array([(ib.find_map(p).iterations, p.model.counts.solves) for p in posteriors])
    assert (work.max(axis=0) <= 1.25 * work.min(axis=0)).all()


@pytest.mark.parametrize(
    ("name", "meshes", "factorizations", "map_solves", "solves"),
    [
        ("darcy2d", (16, 64, 256), 2, 10, 312),
        ("darcy2d", (256,), 9, 212, 514),
        ("darcy3d", (8, 16, 32), 5, 266, 468),
        ("darcy3d", (32,), 8, 722, 924),
        ("heat2d", (128,), 1, 2200, 3880),
    ],
)
@pytest.mark.thorough
def test_the_counts_behind_the_speed_figures(name, meshes, factorizations, map_solves, solves):
    """They are those of docs/performance.md, on the finest mesh. Rounding on another processor may add a tenth."""
    result = None
    for n in meshes:
        posterior = getattr(problems, name)(MPI.COMM_SELF, n)
        result = ib.find_map(posterior, start=result)
    counts = posterior.model.counts
    assert counts.factorizations <= factorizations
    assert counts.solves <= 1.1 * map_solves
    ib.laplace(posterior, start=result)
    assert counts.solves <= 1.1 * solves
    if name != "heat2d":  # whose reference values end at a coarser mesh
        exact = problems.expected(name)["meshes"][str(meshes[-1])]["w=1"]["cost"]
        assert_allclose(result.cost, exact, rtol=1e-6)
