"""Neither the ranks, nor their groups, nor the cuts between them change the waves."""

from dataclasses import replace

import numpy as np
import pytest
from dolfinx import fem, mesh
from mpi4py import MPI
from surveys import SEDIMENT, TIMES, WAVELET, assert_same, at_sea, land, on_land, posterior_of, results

import infdim_bayes as ib


@pytest.mark.three_ranks
@pytest.mark.parametrize(
    "problem", [lambda comm, **options: on_land(comm, 3, **options), at_sea], ids=["land", "sea"]
)
def test_ranks_and_groups_change_nothing(comm, problem):
    serial = problem(MPI.COMM_SELF, precision="double")
    exact = results(serial)
    for ranks in [comm, ib.groups(comm.size, comm)] if comm.size > 1 else []:
        posterior = problem(ranks, precision="double")
        assert (posterior.model.time_step, posterior.model.unknowns) == (
            serial.model.time_step,
            serial.model.unknowns,
        )
        before = posterior.model.counts.solves
        assert_same(results(posterior), exact, 1e-9)
    if comm.size > 1:
        assert posterior.model.counts.solves - before <= 2 * 2


def column(comm, floor, options):
    """The ranks cut it into layers. All properties are functions, which some ranks evaluate at no points."""
    domain = mesh.create_rectangle(comm, [[0, 0], [0.5, 3]], [1, 6], mesh.CellType.quadrilateral)
    solid = replace(SEDIMENT, vp=lambda x: 2.3 - 0.1 * x[1], qs=lambda x: 25 + x[1])
    medium = solid.under_water(floor, vp=lambda x: 1.2 + 0.01 * x[1], density=1)
    sources = [ib.PressureSource([0.2, 2.7], 1, WAVELET), ib.PointForce([0.3, floor], [0.3, 1], WAVELET)]
    receivers = ib.Points([[0.4, floor], [0.1, floor], [0.4, 0.2], [0.4, 2.6]], components=[2, 1, 0, 2])
    model = land(domain, medium, sources, receivers, TIMES, **options)
    return posterior_of(model, fem.functionspace(domain, ("P", 1)))


@pytest.mark.thorough
@pytest.mark.three_ranks
@pytest.mark.parametrize(
    ("floor", "options", "tolerance"),
    [(floor, {"precision": "double"}, 1e-9) for floor in (1.0, 1.5, 2.5)] + [(0.5, {"memory": 1e5}, 3e-4)],
    ids=["1", "1.5", "2.5", "0.5, with packed tapes and checkpoints"],
)
def test_a_rank_may_have_no_water_or_no_solid(comm, floor, options, tolerance):
    """With 2 and with 3 ranks, one of these floors is the cut between two."""
    serial, shared = column(MPI.COMM_SELF, floor, options), column(comm, floor, options)
    lacked = shared.model.discretization.elements.phases[floor > 1.5]
    assert comm.size == 1 or 0 in comm.allgather(len(lacked.cells))
    assert shared.model.time_step == serial.model.time_step
    assert_same(results(shared), results(serial), tolerance)
    faster = {"vs": lambda x: 1.5 + 0.2 * np.sin(5 * x[1])}
    assert_same([shared.model(faster)], [serial.model(faster)], tolerance)
