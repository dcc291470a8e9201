"""Black boxes that fail at random, and the calls that workers and groups of ranks make at once."""

import subprocess
import threading
import zlib

import numpy as np
import pytest
from dolfinx import fem, mesh
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import infdim_bayes as ib
from infdim_bayes.core.models.batches import predictions
from infdim_bayes.core.models.black_box.lockstep import Lockstep
from infdim_bayes.extend import Key

MATRIX = np.random.default_rng(0).standard_normal((9, 6))
PRIOR, NOISE = ib.Gaussian(np.zeros(6), 1.0), ib.GaussianNoise(MATRIX @ np.linspace(-1, 1, 6), std=0.1)
COVARIANCE = np.linalg.inv(np.eye(6) + MATRIX.T @ MATRIX / 0.01)
MEAN = COVARIANCE @ MATRIX.T @ MATRIX @ np.linspace(-1, 1, 6) / 0.01


def crashing(f, share, salt=0):
    def simulator(m):
        if zlib.crc32(m.tobytes(), salt) % 1000 < 1000 * share:
            raise subprocess.CalledProcessError(3, ["flow"], stderr=b"cell 7 is dry\n")
        return f(m)

    return simulator


class Recorded(ib.CallableModel):
    """Keeps the number of calls in each batch."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.batches = []

    def run_all(self, arguments, comm):
        self.batches.append(len(arguments))
        return super().run_all(arguments, comm)


@given(st.lists(st.lists(st.integers(1, 40), max_size=4), max_size=70), st.integers(1, 3))
def test_tasks_in_lockstep_give_what_they_give_in_turn(starts, width):
    def collatz(x):
        return ib.SolveError("no") if x[0] == 11 else np.where(x % 2, 3 * x + 1, x / 2)

    def length(start):
        x, steps = np.array([float(start)]), 0
        try:
            while x[0] > 1 and steps < 6:
                x, steps = function(x), steps + 1
        except ib.SolveError:
            return -steps
        return steps, x[0]

    function = Lockstep(lambda points: [collatz(x) for x in points], width)
    assert function.map(lambda some: function.map(length, some), starts) == [
        list(map(length, s)) for s in starts
    ]


def test_the_workers_are_in_f_at_the_same_time():
    meeting = threading.Barrier(4, timeout=20)

    def f(m):
        if m.any():
            meeting.wait()
        return MATRIX @ m

    points = PRIOR.fluctuations(Key(0), range(8))
    found = predictions(ib.Posterior(PRIOR, ib.CallableModel(f, workers=4), NOISE).forward, points)
    assert_allclose(found.values, MATRIX @ points.array, atol=1e-14)


@pytest.mark.split
@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize("is_grouped", [False, True])
def test_failed_members_are_marked_through_transforms_and_stacks(comm, workers, is_grouped):
    ranks = ib.groups(comm.size, comm) if is_grouped else comm
    space = fem.functionspace(mesh.create_unit_interval(ranks, 3), ("P", 1))
    prior = ib.Positive(ib.EllipticPrior(space, gamma=0.1, delta=1.0))
    box = Recorded(lambda m: np.where(m[0] > 1, np.nan, m), workers=workers)
    model = ib.Stack(
        [ib.Combined(box, np.square), ib.DirectModel(parameter=space, observe=ib.Points([[1.0]]))]
    )
    forward = ib.Posterior(prior, model, ib.GaussianNoise(np.ones(5), std=1)).forward
    points = prior.fluctuations(Key(1), range(9))
    m = np.column_stack(
        [ib.CallableModel(np.array)(points.space.wrap(points.array[:, i], "m")) for i in range(9)]
    )
    found, works = predictions(forward, points), m[0] <= 0
    assert 0 < works.sum() < 9
    assert_array_equal(found.solved, works)
    assert_allclose(found.values[:, works], np.exp(np.vstack([2 * m, m[-1:]]))[:, works])
    assert np.isnan(found.values[:, ~works]).all()
    assert set(found.failures.values()) == {"the model returned values that are not finite"}
    assert (box.batches[-1] > 1) == (workers > 1)
    assert predictions(forward, points[:1]).values.shape == (5, 1)


@pytest.mark.parametrize("digits", [16, 4])
def test_differences_come_in_batches_and_do_not_depend_on_the_workers(digits):
    models = [Recorded(lambda m: np.tanh(MATRIX @ m / 3).round(digits), workers=count) for count in (1, 8)]
    noise = ib.GaussianNoise(np.tanh(NOISE.values / 3), std=0.05)
    alone, many = (ib.find_map(ib.Posterior(PRIOR, model, noise)) for model in models)
    assert_array_equal(many.point, alone.point)
    assert sum(-(-size // 8) for size in models[1].batches) < len(models[0].batches) / 3


@pytest.mark.thorough
@pytest.mark.parametrize(
    "algorithm",
    [
        lambda posterior: ib.sample(
            posterior, 4, seed=0, method="pcn", start=posterior.prior, chains=8, warmup=4, searches=0
        ),
        lambda posterior: ib.sample(
            posterior, 4, seed=0, method="mala", start=posterior.prior, chains=8, warmup=4, searches=0
        ),
        lambda posterior: ib.smc(
            posterior, seed=0, particles=16, method="pcn", start=posterior.prior, sweeps=1, searches=0
        ),
        lambda posterior: ib.ensemble_smoother(posterior, 16, seed=0, max_runs=64),
    ],
    ids=["pcn", "mala", "smc", "smoother"],
)
def test_samplers_fill_the_workers_and_do_not_depend_on_them(algorithm):
    models = [Recorded(crashing(np.sin, 0.1, 1), workers=count) for count in (1, 8)]
    prior, noise = ib.Gaussian([0.0, 0.0], 1.0), ib.GaussianNoise([0.3, 0.1], std=1.0)
    alone, many = (algorithm(ib.Posterior(prior, model, noise)) for model in models)
    assert_array_equal(many.mean, alone.mean)
    assert many.failures == alone.failures > 0
    assert sum(-(-size // 8) for size in models[1].batches) < len(models[0].batches) / 4


@pytest.mark.split
def test_groups_divide_the_differences(comm):
    alone, shared = (
        ib.CallableModel(MATRIX.dot),
        ib.CallableModel(MATRIX.dot, comm=ib.groups(comm.size, comm)),
    )
    for model in (alone, shared):
        result = ib.laplace(ib.Posterior(PRIOR, model, NOISE), hessian="full")
        assert_allclose(result.mean, MEAN, atol=1e-6)
        assert_allclose(result.variance(), COVARIANCE.diagonal(), rtol=1e-3)
    if comm.size > 1 and comm.rank:
        assert shared.counts.evaluations < 0.6 * alone.counts.evaluations


def test_groups_that_have_kept_different_values_still_agree(comm):
    model = ib.CallableModel(MATRIX.dot, comm=ib.groups(comm.size, comm))
    forward = ib.Posterior(PRIOR, model, NOISE).forward
    point = forward.at(PRIOR.center)
    with forward.groups.independently():
        if comm.rank:
            point.prepare_jacobian()
    assert_allclose(point.transpose(np.eye(9)).array, MATRIX.T, atol=1e-8)


@pytest.mark.parametrize("digits", [16, 5])
@pytest.mark.parametrize("salt", range(1, 5))
def test_the_jacobian_survives_one_crash_in_ten(digits, salt):
    model = ib.CallableModel(crashing(lambda m: (MATRIX @ m).round(digits), 0.1, salt))
    points = ib.Posterior(PRIOR, model, NOISE).forward.at_each(PRIOR.fluctuations(Key(0), range(6)))
    solved = [point for point in points if not isinstance(point, ib.SolveError)]
    assert len(solved) > 2
    for point in solved:
        assert_allclose(point.transpose(np.eye(9)).array, MATRIX.T, atol=1e-3)


def test_a_crash_at_the_median_does_not_stop_the_search():
    def f(m):
        return MATRIX @ m if m.any() else subprocess.run(["false"], check=True)

    assert_allclose(ib.find_map(ib.Posterior(PRIOR, ib.CallableModel(f), NOISE)).point, MEAN, atol=1e-5)


def test_failing_everywhere_is_a_quick_error_with_the_log():
    model = ib.CallableModel(crashing(MATRIX.dot, 1.0))
    with pytest.raises(ib.SolveError, match=r"(?s)at all 7 points.*exit status 3.*cell 7 is dry"):
        ib.Posterior(PRIOR, model, NOISE)
    assert model.counts.evaluations == 8


def test_many_unknowns_are_refused_only_for_differences():
    prior, noise = ib.Gaussian(np.zeros(10_001), 1.0), ib.GaussianNoise([1.0], std=1)
    posterior = ib.Posterior(prior, ib.CallableModel(lambda m: m[:1]), noise)
    with pytest.raises(ib.InputError, match="needs a jacobian"):
        ib.find_map(posterior)


def test_sensors_name_the_data():
    wells = ib.Points(np.zeros((9, 2)), names=list("ABCDEFGHI"))
    assert ib.Posterior(PRIOR, ib.CallableModel(MATRIX.dot, sensors=wells), NOISE).sensors.name(2) == "C"
    with pytest.raises(ib.InputError, match="9 data, but there are 3 sensors"):
        ib.Posterior(PRIOR, ib.CallableModel(MATRIX.dot, sensors=wells[:3]), NOISE)
