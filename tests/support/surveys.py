"""Small seismic surveys on land and at sea. All have the degree 5, since each other one compiles more kernels."""

import numpy as np
from dolfinx import fem, mesh
from helpers import whole

import infdim_bayes as ib

ROCK = ib.Medium(vp=2.0, vs=1.0, density=1.5)
SEDIMENT = ib.Medium(vp=2.0, vs=1.0, density=1.5, qp=40, qs=25)
SEA = SEDIMENT.under_water(1.5, vp=1.2, density=1.0)
WAVELET, TIMES = ib.ricker(0.5), np.linspace(0.1, 5, 25)
PLACES = [[0.4, 2.0], [1.7, 1.9], [2.5, 0.3]]


def error(found, exact):
    return np.linalg.norm(found - exact) / np.linalg.norm(exact)


def ground(comm, cells=(6, 4), is_bent=True):
    """Return 3 by 2 units of ground, whose rows of cells are level."""
    domain = mesh.create_rectangle(comm, [[0, 0], [3, 2]], cells, mesh.CellType.quadrilateral)
    x = domain.geometry.x
    x[:, 0] += is_bent * 0.03 * np.sin(2 * x[:, 1] + x[:, 0])
    return domain


def fields(comm, unit=1.0):
    """Return a coarse space that covers the `ground`."""
    return fem.functionspace(mesh.create_rectangle(comm, [[0, 0], [3 * unit, 2 * unit]], [3, 2]), ("P", 1))


def shots(count):
    """Return every kind of source in a solid, by turns."""
    kinds = [
        lambda x: ib.PointForce([x, 1.5], [0.3, 1], WAVELET),
        lambda x: ib.MomentTensor([x, 1.1], [[1, 0.5], [0.5, 0]], WAVELET),
        lambda x: [ib.MomentTensor([x, 0.7], 1, WAVELET), ib.PointForce([1, 1], [1, 0], ib.ricker(0.4))],
    ]
    return [kinds[index % 3](x) for index, x in enumerate(np.linspace(0.5, 2.5, count))]


def land(domain, medium=ROCK, sources=None, receivers=PLACES, times=TIMES, **options):
    return ib.ElasticWaves(domain, medium, sources or shots(1), receivers, times, **{"degree": 5} | options)


def sea(domain, medium=SEA, **options):
    """Return a model with an air gun and a buried force, two hydrophones, and geophones on and under the floor."""
    sources = [ib.PressureSource([0.7, 1.8], 1, WAVELET), ib.PointForce([2.3, 0.6], [0.3, 1], WAVELET)]
    receivers = ib.Points([[0.2, 1.7], [1.4, 1.2], [2.8, 1.5], [2.6, 1.8]], components=[2, 0, 1, 2])
    return land(domain, medium, sources, receivers, **options)


def posterior_of(model, space, *, has_wavelet=False):
    """Return one of all three parts, with data that are far enough off for second derivatives to matter."""
    traces = np.roll(model(), 1, axis=-1)
    std = np.abs(traces).max(axis=-1, keepdims=True)
    prior = ROCK.prior(space, length=2, std=0.05, density_std=0.05)
    if has_wavelet:
        prior["wavelet"] = model.wavelet_prior(traces, std=0.1 * std)
    return ib.Posterior(prior, model, model.noise(traces, std=std))


def on_land(comm, count, **options):
    return posterior_of(land(ground(comm), sources=shots(count), **options), fields(comm))


def at_sea(comm, **options):
    return posterior_of(sea(ground(comm), **options), fields(comm))


def results(posterior):
    """Return the prediction and each field's gradient at the prior's centre, in the same order on any ranks."""
    with posterior.at(posterior.prior.space.zeros()) as here:
        gradient = here.whitened.space.wrap(here.gradient.array[:, 0], "gradient")
    return [here.prediction, *map(whole, gradient.values())]


def assert_same(found, exact, tolerance):
    """Compare two lists of `results`, each entry on its own scale."""
    errors = [error(*pair) for pair in zip(found, exact, strict=True)]
    assert np.max(errors) < tolerance, errors
