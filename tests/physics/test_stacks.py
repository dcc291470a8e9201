"""The ready-made models in a `Stack` beside readings of a field, and the labels of their data."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from dolfinx import fem, mesh
from helpers import assert_taylor_orders
from mpi4py import MPI
from numpy.testing import assert_allclose, assert_array_equal

import infdim_bayes as ib

ROCK, TIMES = ib.Medium(vp=2.0, vs=1.0, density=1.5), np.linspace(1, 5, 5)
STATIONS = ib.Points([[0.4, 2.0], [1.7, 1.9]], names=["north", "south"])
WELLS = ib.Points([[0.5, 0.5], [2.0, 1.2]], names=["well A", "well B"])


def fields(comm):
    return fem.functionspace(mesh.create_rectangle(comm, [[0, 0], [3, 2]], [2, 1]), ("Lagrange", 1))


def waves(comm, receivers=STATIONS, times=TIMES, count=2):
    ground = mesh.create_rectangle(comm, [[0, 0], [3, 2]], [4, 3], mesh.CellType.quadrilateral)
    sources = [ib.PointForce([x, 1.2], [0.3, 1], ib.ricker(0.4)) for x in np.linspace(1, 2, count)]
    return ib.ElasticWaves(ground, ROCK, sources, receivers, times, degree=5, precision="double")


def scatterer(comm, receivers=None):
    receivers = receivers or ib.FarField([0.3, 2, 4], names=["east", "north", "south"])
    options = {"material": "conductor", "speed": 1, "degree": 2, "resolution": 5, "comm": comm}
    return ib.Scattering(ib.StarShape(1.0, modes=2), [0.15, 0.2], ib.PlaneWaves([0, 2]), receivers, **options)


def seismic_problem(comm):
    """The logs read a part that both models have, and one whose name the waves alone would refuse."""
    space = fields(comm)
    prior = ROCK.prior(space, length=3, std=0.02, ratio_std=0.01) | {
        "vp": ib.MaternPrior(space, std=1, length=3)
    }
    logs = [ib.DirectModel(parameter={name: space}, observe=WELLS) for name in ("vs", "vp")]
    return prior, [waves(comm), *logs], {"vs": 1.0, "vp_over_vs": 2.0, "vp": lambda x: 0.1 * x[0]}


def scattering_problem(comm):
    """Alone, the scatterer would take "grain" for a misspelling of its "gain"."""
    space, model = fields(comm), scatterer(comm)
    prior = model.shape.prior(std=0.05, roughness=0.05, centre_std=0.1)
    prior["grain"] = ib.MaternPrior(space, std=1, length=3)
    models = [model, ib.DirectModel(parameter={"grain": space}, observe=WELLS)]
    return prior, models, {"shape": [0.02, 0.03, 0], "centre": [0.05, 0], "grain": lambda x: 0.1 * x[0]}


@pytest.mark.split
@pytest.mark.parametrize(
    ("problem", "row", "labels"),
    [
        (seismic_problem, 33, {"name": "south", "source": 1, "receiver": 1, "component": 0, "t": 4.0}),
        (
            scattering_problem,
            15,
            {"name": "north", "source": 0, "receiver": 1, "frequency": 0.2, "part": "imaginary"},
        ),
    ],
)
def test_a_stack_from_the_call_to_the_saved_fit(comm, folder, problem, row, labels):
    prior, models, truth = problem(comm)
    stack = ib.Stack(models)
    data = stack(truth)
    alone = models[0]({name: value for name, value in truth.items() if name not in ("vp", "grain")})
    assert_array_equal(data[: alone.view(float).size], alone.view(float).ravel())
    assert_allclose(data[-2:], [0.05, 0.2])

    data[row] += 0.5
    posterior = ib.Posterior(prior, stack, ib.GaussianNoise(data, std=0.05))
    assert_taylor_orders(posterior)
    result = ib.laplace(posterior)
    check = ib.check_fit(result)
    assert (check.suspects, check.suspect_names) == ([row], [labels["name"]])

    ib.save(folder / "result", result)
    fit = pd.read_csv(folder / "result" / "fit.csv")
    assert fit.loc[row, list(labels)].to_dict() == labels
    assert list(fit["name"][-2:]) == ["well A", "well B"]
    assert_allclose(fit["measured"], data, atol=1e-9)
    assert ib.load(folder / "result", posterior).map.cost == result.map.cost


@pytest.mark.parametrize("problem", [seismic_problem, scattering_problem])
def test_groups_of_ranks_give_the_serial_prediction_and_gradient(comm, problem):
    found = []
    for each in (MPI.COMM_SELF, ib.groups(comm.size, comm)):
        prior, models, truth = problem(each)
        data = (stack := ib.Stack(models))(truth)
        posterior = ib.Posterior(prior, stack, ib.GaussianNoise(data, std=0.05))
        with posterior.at(posterior.prior.space.zeros()) as here:
            found.append([*data, here.cost, here.gradient_norm])
    assert_allclose(*found, rtol=1e-8, atol=1e-12)


def sensors_of(model, prior):
    size = model.bind(ib.JointPrior(prior)).size
    return ib.Posterior(prior, model, ib.GaussianNoise(np.zeros(size), std=1)).sensors


def test_the_labels_of_a_band_of_chosen_traces():
    traces = ib.Points([[1, 2], [2, 2], [1, 2]], sources=[1, 0, 0], components=[1, 0, 1])
    sensors = sensors_of(waves(MPI.COMM_SELF, traces).band(0.25, 0.05), {"vs": ib.Gaussian(1.0, 0.01)})
    expected = {"source": [1, 1, 0, 0, 0, 0], "receiver": [0, 0, 1, 1, 2, 2], "component": [1, 1, 0, 0, 1, 1]}
    assert sensors.table().to_dict("list") == expected | {"frequency": [0.1, 0.2] * 3}
    assert sensors.name(3) == "source 0, receiver 1, component 0, frequency 0.2"


def test_the_labels_of_some_scattering_data():
    model, rows = (
        scatterer(MPI.COMM_SELF, ib.Points([[5, 0], [0, 5]], names=[7, 9])),
        np.zeros((2, 2, 2), bool),
    )
    rows[0, 1, 1] = rows[1, 0, 0] = True
    table = sensors_of(model.only(rows), model.shape.prior()).table()
    assert table[::2].to_numpy().tolist() == [["9", 1, 1, 0.15, "real"], ["7", 0, 0, 0.2, "real"]]
    with pytest.raises(ib.InputError, match="only places and names"):
        scatterer(MPI.COMM_SELF, ib.Points([[5, 0]], times=1))
    with pytest.raises(ib.InputError, match="there are 2 antennas"):
        ib.FarField([0, 1], names=["one"])


def test_the_labels_of_millions_of_data_take_no_memory():
    places = np.column_stack([np.linspace(0, 3, 200), np.full(200, 2.0)])
    receivers = ib.Points(places, names=[f"station {number}" for number in range(200)])
    model = waves(MPI.COMM_SELF, receivers, times=np.linspace(0, 5, 2000), count=10)
    tracemalloc.start()
    labels = model.labels
    name = labels.name_row(len(labels) - 1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (len(labels), name) == (8_000_000, "station 199")
    assert peak < 2e6


def test_a_part_of_no_model_is_still_a_mistake():
    prior, models, truth = scattering_problem(MPI.COMM_SELF)
    stack = ib.Stack(models)
    with pytest.raises(ib.InputError, match="'gains'; do you mean 'gain'"):
        stack(truth | {"gains": 0})
    with pytest.raises(ib.InputError, match="a conductor has no permittivity"):
        ib.Posterior(prior | {"permittivity": ib.Gaussian(2.0, 1.0)}, stack, ib.GaussianNoise([0], std=1))


def test_two_bands_of_one_survey_count_their_solves_once():
    model = waves(MPI.COMM_SELF)
    stack = ib.Stack([model.band(0.15), model.band(0.4, 0.15)])
    assert_allclose(np.linalg.norm(stack(ROCK)), np.linalg.norm(model()))  # the transform is orthonormal
    assert stack.counts.solves == 6
