"""The wave model's derivatives in double precision: the adjoint's dot test, and Taylor tests."""

import numpy as np
import pytest
from dolfinx import fem, mesh
from helpers import assert_taylor_orders
from surveys import SEDIMENT, TIMES, WAVELET, fields, ground, on_land, posterior_of, sea

import infdim_bayes as ib
from infdim_bayes.extend import Key


def assert_exact_derivatives(posterior):
    """Make the Taylor tests; and the dot test for each part alone, so that no part hides behind a larger one."""
    assert_taylor_orders(posterior, asymmetry=1e-10)
    prior, weights = posterior.prior, np.cos(np.arange(posterior.forward.size) ** 2)[:, None]
    draws, directions = prior.fluctuations(Key(1), range(2)), prior.space.zeros(len(prior.space.rows))
    for column, rows in enumerate(prior.space.rows.values()):
        directions.array[rows, column] = draws.array[rows, 1]
    with posterior.forward.at(prior.center + 0.5 * draws[0]) as here:
        changes, backward = here.jacobian(directions), here.transpose(weights).pair(directions)
    assert (np.abs(weights.T @ changes - backward) < 1e-10 * np.linalg.norm(changes, axis=0)).all()


@pytest.mark.split
@pytest.mark.thorough
def test_with_the_layer_water_attenuation_hydrophones_and_a_wavelet(comm):
    assert_exact_derivatives(
        posterior_of(sea(ground(comm), precision="double"), fields(comm), has_wavelet=True)
    )


@pytest.mark.thorough
def test_with_the_sea_floor_on_a_curved_side(comm):
    domain = ground(comm, (6, 8), is_bent=False)
    x = domain.geometry.x
    x[:, 0] += 0.3 * (x[:, 0] - 1.5) * (1 - (x[:, 1] - 1) ** 2)
    model = sea(domain, precision="double", absorbing="all", nodes_per_wavelength=2)
    assert comm.allreduce(model.discretization.elements.water.bends.any())
    assert_exact_derivatives(posterior_of(model, fem.functionspace(domain, ("P", 1))))


@pytest.mark.thorough
def test_on_a_coast_where_both_the_solid_and_the_water_have_a_free_surface(comm):
    medium = ib.Medium(
        vp=2.0, vs=lambda x: 1.0 * ((x[1] < 1.5) | (abs(x[0] - 1.5) < 0.5)), density=1.5, qs=25
    )
    model = sea(ground(comm, is_bent=False), medium, quantity="velocity", precision="double")
    assert_exact_derivatives(posterior_of(model, fields(comm), has_wavelet=True))


@pytest.mark.split
@pytest.mark.parametrize(
    "options",
    [pytest.param({}, marks=pytest.mark.thorough), {"layer": 0, "sponge": 0.5, "memory": 4e6}],
    ids=["layer and tapes", "dashpots and checkpoints"],
)
def test_on_land(comm, options):
    assert_exact_derivatives(on_land(comm, 1 if options else 3, precision="double", **options))


@pytest.mark.thorough
@pytest.mark.split
def test_in_3d_with_everything_on(comm):
    box = mesh.create_box(comm, [[0] * 3, [1] * 3], [2, 1, 2], mesh.CellType.hexahedron)
    box.geometry.x[:, 0] *= 1 + 0.1 * box.geometry.x[:, 2]
    sources = [[ib.MomentTensor([0.3, 0.4, 0.2], 1, WAVELET), ib.PressureSource([0.7, 0.5, 0.8], 1, WAVELET)]]
    receivers = ib.Points([[0.8, 0.3, 0.7], [0.2, 0.6, 0.5], [0.6, 0.8, 0.3]], components=[3, 2, 1])
    options = {"degree": 3, "nodes_per_wavelength": 2, "layer": 1, "precision": "double"}
    medium = SEDIMENT.under_water(0.5, vp=1.2, density=1)
    model = ib.ElasticWaves(box, medium, sources, receivers, TIMES, **options)
    posterior = posterior_of(model, fem.functionspace(box, ("P", 1)), has_wavelet=True)
    prior = dict(posterior.prior.parts) | {"density": ib.Gaussian(1.5, 0.01)}
    assert_exact_derivatives(ib.Posterior(prior, model, posterior.likelihood))
