"""The Jacobian's rows by reciprocity, against tangent simulations; and the Hessian and the variances that they give."""

import numpy as np
import pytest
from dolfinx import fem, mesh
from helpers import whole
from hypothesis import given, settings
from hypothesis import strategies as st
from mpi4py import MPI

import infdim_bayes as ib
from infdim_bayes.extend import Block, Key
from infdim_bayes.inference.optimize import hessian_spectrum
from infdim_bayes.inference.optimize.whole_hessian.sums import owned_block, whole_columns
from infdim_bayes.linalg.solvers.tolerance import full_precision
from infdim_bayes.physics.seismic.reciprocity.convolution import Convolution
from infdim_bayes.physics.seismic.reciprocity.schedule import Schedule

ROCK = ib.Medium(vp=2.0, vs=1.0, density=1.5)
WAVELET, TIMES = ib.ricker(0.5), np.arange(0, 8, 0.15)
PLACES = [[0.2, 2.0], [1.4, 2.0], [2.8, 1.9]]


def error(found, exact):
    return np.linalg.norm(found - exact) / np.linalg.norm(exact)


def ground(comm):
    domain = mesh.create_rectangle(comm, [[0, 0], [3, 2]], (6, 4), mesh.CellType.quadrilateral)
    x = domain.geometry.x
    x[:, 0] += 0.03 * np.sin(np.pi * x[:, 0] / 3) * np.sin(2 * x[:, 1])
    return domain


def fields(comm, cells=(3, 2)):
    return fem.functionspace(mesh.create_rectangle(comm, [[0, 0], [3, 2]], cells), ("Lagrange", 1))


def with_noise(prior, model, traces, share=0.05):
    std = share * np.sqrt(np.mean(traces**2, axis=-1, keepdims=True))
    return ib.Posterior(prior, model, model.noise(traces, std=std))


def land(comm, count=3, cells=(3, 2), **options):
    """Return a posterior with every kind of source in the solid."""
    sources = [
        ib.PointForce([0.6, 1.5], [0.3, 1], WAVELET),
        ib.MomentTensor([1.7, 1.1], [[1, 0.5], [0.5, 0]], WAVELET),
        [ib.MomentTensor([2.3, 0.7], 1, WAVELET), ib.PointForce([1, 1], [1, 0], ib.ricker(0.4))],
    ]
    model = ib.ElasticWaves(ground(comm), ROCK, sources[:count], PLACES, TIMES, degree=5, **options)
    return with_noise(ROCK.prior(fields(comm, cells), length=1, density_std=0.05), model, model())


def marine(comm, process=lambda model, std: model.band(1.2, 0.1), *, each=False, cells=(3, 2)):
    """Return a posterior with water, attenuation, the layer, the density, a wavelet, windows and weights."""
    solid = ib.Medium(vp=2.0, vs=1.0, density=1.5, qp=40, qs=25, reference_frequency=0.5)
    sources = [ib.PressureSource([0.7, 1.8], 1, WAVELET), ib.PointForce([2.3, 0.6], [0.3, 1], WAVELET)]
    receivers = ib.Points([[0.2, 1.7], [1.4, 1.2], [2.8, 1.3], [2.6, 1.8]], components=[2, 0, 1, 2])
    medium = solid.under_water(1.5, vp=1.2, density=1)
    model = ib.ElasticWaves(ground(comm), medium, sources, receivers, TIMES, degree=5)
    traces = model()
    std = 0.05 * np.sqrt(np.mean(traces**2, axis=-1, keepdims=True))
    model = model.window(lambda offset: offset / 2, 7.5, taper=1)
    model = model.weighted(lambda offset: offset * (offset > 0.4))
    prior = solid.prior(fields(comm, cells), length=1, density_std=0.05)
    prior["wavelet"] = model.wavelet_prior(traces, std=std, each=each)
    return with_noise(prior, process(model, std), traces)


def by_reciprocity(posterior, here, stride=1):
    """Return the whole Jacobian in the prior's coordinate, how often each row came, and the count of simulations."""
    forward, counts = posterior.forward, posterior.model.counts
    (offer,), before = here.jacobian_rows(), counts.solves
    matrix, hits = np.zeros((forward.size, offer.space.local_size)), np.zeros((forward.size, 1))
    for block in offer.blocks(forward.groups, stride, 2**30):
        rows = block.entries if block.mixing is None else block.mixing @ block.entries
        matrix[block.rows[block.rows >= 0]] = rows[block.rows >= 0]
        hits[block.rows[block.rows >= 0]] += 1
    matrix, hits, simulations = map(forward.groups.summed, (matrix, hits, np.array([counts.solves - before])))
    return whole_columns(offer.pull(Block(offer.space, matrix.T, dual=True))).T, hits[:, 0], simulations[0]


def compare(posterior):
    """Test the Gauss-Newton product of each part in a rough medium, and return the count of simulations."""
    prior, weights = posterior.prior, posterior.likelihood.std[:, None] ** -2.0
    draws = prior.fluctuations(Key(1), range(2))
    directions = prior.space.zeros(len(prior.space.rows))
    for column, rows in enumerate(prior.space.rows.values()):
        directions.array[rows, column] = draws.array[rows, 1]
    with posterior.forward.at(prior.center + 0.3 * draws[0]) as here:
        jacobian, hits, simulations = by_reciprocity(posterior, here)
    with full_precision(), posterior.forward.at(prior.center + 0.3 * draws[0]) as here:
        changes = here.jacobian(directions)
        exact = whole_columns(here.transpose(weights * changes))
    assert (hits == 1).all()
    found = jacobian @ whole_columns(directions)
    for column in range(directions.width):
        assert (
            error(weights[:, 0] ** 0.5 * found[:, column], weights[:, 0] ** 0.5 * changes[:, column]) < 0.01
        )
        for part in whole_columns(directions).T != 0:  # which takes the cross terms one by one
            assert error((jacobian.T @ (weights * found))[part, column], exact[part, column]) < 0.01
    return simulations


def test_the_convolution_of_fields_that_do_not_die_away():
    convolution, generator = Convolution(120, 9), np.random.default_rng(0)
    steps, half = 9 * convolution.snapshots, convolution.terms // 2
    first, second = generator.standard_normal((2, steps))
    source = np.convolve(ib.ricker(1 / (2.5 * 27))(np.arange(steps)), first)[:steps]
    receiver = np.convolve(convolution.pulse(steps), second)[:steps]
    spectra = np.array([source, receiver])[:, ::9] @ convolution.analysis()
    product = (spectra[:, :half] + 1j * spectra[:, half:]).prod(axis=0)
    found = convolution.synthesis() @ np.append(product.real, product.imag)
    assert error(found, np.convolve(source, second)[: 9 * 120 : 9]) < 0.003


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.sets(st.tuples(st.integers(0, 8), st.integers(0, 11))), st.integers(2, 14), st.integers(1, 3))
def test_a_schedule_meets_each_trace_once_within_its_slots(pairs, slots, groups):
    traces, owned = np.array(sorted(pairs), int).reshape(-1, 2), np.array_split(np.arange(9), groups)
    schedule = Schedule.within(slots, owned, traces)
    met = [
        (source, receiver)
        for i, j in schedule.visits
        for batches in schedule.sources
        for source in batches[i]
        for receiver in schedule.receivers[j]
    ]
    assert sorted(each for each in met if each in pairs) == sorted(pairs)
    assert sum(schedule.slots) <= slots
    counts = [len(set(each)) for each in traces.T]
    if groups == 1 and min(counts) < slots:
        assert schedule.simulations == sum(counts)


@pytest.mark.split
def test_the_rows_with_everything_on(comm):
    assert compare(marine(comm)) == 2 + 4


@pytest.mark.thorough
@pytest.mark.parametrize(
    "process",
    [lambda model, std: model, lambda model, std: model.band(1.0).envelope(std)],
    ids=["samples", "envelopes"],
)
def test_groups_with_a_wavelet_for_each_source(comm, process):
    assert compare(marine(ib.groups(comm.size, comm), process, each=True)) == 2 + 4


@pytest.mark.thorough
@pytest.mark.parametrize(
    "options",
    [
        {"layer": 0, "sponge": 0.4, "quantity": "velocity", "nodes_per_wavelength": 4},
        {"absorbing": "none", "precision": "double"},
    ],
    ids=["dashpots", "closed"],
)
def test_other_boundaries(comm, options):
    assert compare(land(comm, **options)) == 3 + 6


@pytest.mark.thorough
def test_more_groups_than_sources_divide_the_receivers(comm):
    assert compare(land(ib.groups(comm.size, comm), 1)) == comm.size + 6


@pytest.mark.thorough
@pytest.mark.parametrize("grouped", [pytest.param(False, marks=pytest.mark.three_ranks), True])
def test_a_tight_memory_takes_more_simulations_and_says_so(comm, grouped):
    """Three groups would have one source each, and so no memory to give up."""

    def offered(**options):
        posterior = land(ib.groups(comm.size, comm) if grouped else comm, **options)
        with posterior.forward.at(posterior.prior.center) as here:
            return [(each.costs, *by_reciprocity(posterior, here)) for each in here.jacobian_rows()]

    ((roomy, exact, _, fewest),) = offered()
    memory = roomy.memory
    while (tight := offered(memory=(memory := 0.85 * memory))[0])[-1] == fewest:
        pass
    costs, found, hits, simulations = tight
    assert costs.memory <= memory
    assert (hits == 1).all()
    assert error(found, exact) < 1e-5
    assert fewest == 3 + 6 < simulations
    if not grouped:
        assert costs.setup / roomy.setup == pytest.approx(simulations / fewest)
    assert not offered(memory=roomy.memory / 5)


def test_a_stride_takes_an_even_share_of_the_traces(comm):
    posterior = land(ib.groups(comm.size, comm))
    with posterior.forward.at(posterior.prior.center) as here:
        (exact, *_), (found, hits, _) = (by_reciprocity(posterior, here, stride) for stride in (1, 3))
    taken = hits.reshape(3, 6, -1).mean(axis=2)
    assert (taken.sum(axis=0) == 1).all()
    assert (taken.sum(axis=1) == 2).all()
    assert error(found, hits[:, None] * exact) < 1e-5


@pytest.mark.thorough
def test_a_solid_with_one_number_for_a_part(comm):
    box = mesh.create_box(comm, [[0] * 3, [1.5, 1, 1]], (3, 2, 2), mesh.CellType.hexahedron)
    source = ib.PointForce([0.3, 0.4, 0.5], [0.3, 0.2, 1], ib.ricker(0.5))
    receivers = ib.Points([[1.2, 0.7, 1.0], [1.0, 0.2, 0.6]], components=[2, 1])
    model = ib.ElasticWaves(box, ROCK, source, receivers, np.arange(0, 5, 0.2), degree=4, layer=1)
    prior = {"vs": ROCK.prior(fem.functionspace(box, ("Lagrange", 1)), length=1)["vs"]}
    prior["density"] = ib.Gaussian(1.5, 0.01)
    assert compare(with_noise(prior, model, model())) == 1 + 2


@pytest.mark.thorough
def test_the_variances_are_the_dense_ones(comm, monkeypatch):
    """The data shrink most variances many times over. The dense Hessian takes a tangent simulation for each unknown."""
    monkeypatch.setattr(hessian_spectrum, "MAX_DATA", 10)
    posterior = marine(ib.groups(comm.size, comm), cells=(5, 3))
    prior, counts = posterior.prior, posterior.model.counts
    before = counts.solves
    result = ib.laplace(posterior, stop_after=0, progress=False)
    assert counts.solves - before < 40
    units = np.eye(prior.space.size)
    with full_precision(), posterior.forward.at(prior.center) as here:
        jacobian = here.jacobian(owned_block(prior.space, units)) / posterior.likelihood.std[:, None]
    covariance = whole_columns(prior.shift(prior.root_transpose(owned_block(prior.space, units, dual=True))))
    exact = np.linalg.solve(units + covariance @ jacobian.T @ jacobian, covariance).diagonal()
    found = whole_columns(prior.space.unwrap(result.untransformed().variance(), "variance"))[:, 0]
    assert np.median(exact / covariance.diagonal()) < 0.5
    assert np.abs(found / exact - 1).max() < 0.02


@pytest.mark.thorough
def test_ranks_that_share_a_mesh_find_the_serial_variances(comm, monkeypatch):
    if comm.size == 1:
        pytest.skip("it needs several ranks")
    monkeypatch.setattr(hessian_spectrum, "MAX_DATA", 10)
    shared, serial = (
        ib.laplace(marine(each, cells=(5, 3)), stop_after=0, progress=False).untransformed().variance()
        for each in (comm, MPI.COMM_SELF)
    )
    for name in ("vs", "vp_over_vs", "density"):
        assert np.abs(whole(shared[name]) / whole(serial[name]) - 1).max() < 0.002
