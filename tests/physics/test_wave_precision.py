"""Single precision, with gradients at the rate of the band, against double precision; in any units."""

import numpy as np
import pytest
from mpi4py import MPI
from surveys import TIMES, assert_same, at_sea, error, fields, ground, land, on_land, results, sea

import infdim_bayes as ib
from infdim_bayes.extend import Key, full_precision


@pytest.mark.parametrize(
    "problem",
    [at_sea, lambda comm, **options: on_land(comm, 3, layer=0, **options)],
    ids=["sea", "dashpots"],
)
def test_traces_and_gradients_are_those_of_double_precision(comm, problem):
    single, double = (results(problem(comm, precision=each)) for each in ("single", "double"))
    assert 1e-8 < error(single[0], double[0]) < 2e-5
    assert_same(single, double, 3e-4)


@pytest.mark.thorough
def test_the_products_of_the_jacobian_and_the_hessian_are_those_of_double_precision():
    """A wave that is scattered at the rate of the band has one digit fewer than a gradient."""

    def products(precision):
        posterior = at_sea(MPI.COMM_SELF, precision=precision)
        draws = posterior.prior.fluctuations(Key(0), range(2))
        with posterior.forward.at(posterior.prior.center + draws[0]) as here:
            phi = posterior.likelihood.at(here.value)
            return [
                here.jacobian(draws[1]),
                here.pull_back(phi.gradient).hessian(draws[1], phi.hessian).array,
            ]

    (change, image), (exact_change, exact_image) = products("single"), products("double")
    assert error(change, exact_change) < 3e-3
    assert error(image, exact_image) < 3e-4


def test_only_the_default_follows_an_algorithm_that_needs_all_digits():
    default, single, double = (
        sea(ground(MPI.COMM_SELF), precision=each) for each in ("auto", "single", "double")
    )
    assert error(default(), single()) < 1e-5 > error(default(), double()) > 1e-8
    with full_precision():
        assert error(default(), double()) < 1e-12
        assert error(single(), double()) > 1e-8


def in_units(length, time, density, force):
    """Return the results of a survey at sea whose numbers have these sizes, scaled back to those of 1."""
    domain, speed, wavelet = ground(MPI.COMM_SELF), length / time, ib.ricker(0.5 / time)
    domain.geometry.x[:] *= length
    solid = ib.Medium(vp=2 * speed, vs=speed, density=1.5 * density, qp=40, qs=25)
    medium = solid.under_water(1.5 * length, vp=1.2 * speed, density=density)
    sources = [
        ib.PressureSource(length * np.array([0.7, 1.8]), force / (density * length), wavelet),
        ib.PointForce(length * np.array([2.3, 0.6]), [0.3 * force, force], wavelet),
    ]
    receivers = ib.Points(length * np.array([[0.2, 1.7], [1.4, 1.2]]), components=[2, 0])
    model = land(domain, medium, sources, receivers, time * TIMES, precision="single")
    sizes = force * np.array([1 / length, 1 / (density * speed**2)])[:, None]
    prior = solid.prior(fields(MPI.COMM_SELF, length), length=2 * length, density_std=0.05)
    posterior = ib.Posterior(prior, model, model.noise(np.zeros((2, 2, len(TIMES))), std=0.01 * sizes))
    with posterior.at(posterior.prior.space.zeros()) as here:
        return [*(model() / sizes).reshape(4, -1), here.gradient_norm]


@pytest.mark.parametrize(
    "sizes",
    [
        pytest.param((100, 0.1, 1000, 1), id="SI"),
        pytest.param((0.1, 0.1, 1, 1e-12), id="km and g/cm3", marks=pytest.mark.thorough),
        pytest.param((10, 1e-8, 1e-18, 1e-6), id="micrometres, seconds and GPa"),
        pytest.param((1e-5, 1e-8, 1000, 1e-3), id="ultrasound in SI", marks=pytest.mark.thorough),
        pytest.param((1e7, 100, 3, 1e20), id="an earthquake in CGS", marks=pytest.mark.thorough),
        pytest.param((1e5, 100, 1e12, 1e15), id="a heavy medium", marks=pytest.mark.thorough),
    ],
)
def test_single_precision_serves_in_any_units(sizes):
    assert_same(in_units(*sizes), in_units(1, 1, 1, 1), 1e-4)
