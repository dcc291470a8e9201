"""Gradients within a tight memory, from checkpoints, against those from whole tapes; and tapes in 16 bits."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mpi4py import MPI
from surveys import assert_same, at_sea, error, results

from infdim_bayes.extend import Key
from infdim_bayes.physics.seismic.solver import history
from infdim_bayes.physics.seismic.solver.history import MIN_CHECKPOINTS, Footprint


@pytest.fixture
def plans(monkeypatch):
    """The plans of all tapes that are made, each with its number of snapshots."""
    made, make = [], history.History.__init__

    def recorded(self, waves, change, visits, stop, has_mass, plan):
        made.append((plan, len(visits)))
        make(self, waves, change, visits, stop, has_mass, plan)

    monkeypatch.setattr(history.History, "__init__", recorded)
    return made


def tape_bytes(posterior, snapshots):
    own = posterior.model.discretization
    return snapshots * Footprint.of(own.scheme(own.reference), True).snapshot


@pytest.mark.three_ranks
@pytest.mark.parametrize("precision", ["single", pytest.param("double", marks=pytest.mark.thorough)])
def test_the_gradient_in_less_and_less_memory(comm, plans, precision):
    """The two sources' tapes take turns; then they need checkpoints, and binomial ones."""
    exact, kinds = results(roomy := at_sea(comm, precision=precision)), set()
    one_tape = tape_bytes(roomy, plans[0][1])
    assert not any(plan.length < snapshots for plan, snapshots in plans)
    for share in (1.1, 0.8, 0.15):
        plans.clear()
        found = results(at_sea(comm, precision=precision, memory=share * one_tape))
        plan, snapshots = plans[-1]
        kinds.add((plan.length < snapshots, plan.length * plan.slots < snapshots))
        assert error(found[0], exact[0]) < 1e-12
        assert_same(found, exact, 1e-12)
    assert kinds == {(False, False), (True, False), (True, True)}


@pytest.mark.thorough
def test_the_products_of_the_jacobian_and_the_hessian_from_checkpoints(comm, plans):
    def products(posterior):
        direction = posterior.prior.fluctuations(Key(0), range(1))
        with posterior.forward.at(posterior.prior.center) as here:
            phi = posterior.likelihood.at(here.value)
            image = here.pull_back(phi.gradient).hessian(direction, phi.hessian)
            return [here.jacobian(direction), np.concatenate(comm.allgather(image.array))]

    exact = products(roomy := at_sea(comm))
    memory = 0.8 * tape_bytes(roomy, plans[0][1])
    plans.clear()
    assert_same(products(at_sea(comm, memory=memory)), exact, 1e-4)
    assert all(plan.length < snapshots for plan, snapshots in plans)


@pytest.mark.thorough
def test_the_least_memory_still_gives_the_gradient():
    assert_same(results(at_sea(MPI.COMM_SELF, memory=1)), results(at_sea(MPI.COMM_SELF)), 1e-4)


@given(st.integers(1, 3000), st.floats(0.3, 5), st.floats(1, 5000))
def test_a_plan_keeps_within_its_memory(snapshots, state, memory):
    """The first checkpoint is the wave at rest, and the last is on the tape, so those two take no room."""
    plan = Footprint(state, 1.0).plan(memory, snapshots)
    used = plan.length + (plan.slots - 2) * state
    assert 1 <= plan.length <= snapshots
    assert used <= max(memory, memory / 2 + MIN_CHECKPOINTS * state + 1)
    assert (plan.length == snapshots) == (snapshots <= memory)


@given(st.integers(0, 100), st.integers(-25, 25))
def test_a_packed_block_keeps_its_values_to_16_bits(seed, power):
    values = (10.0**power * np.random.default_rng(seed).standard_cauchy((3, history.BLOCK))).astype(
        np.float32
    )
    values[1] = 0
    digits, units, found = np.empty(values.shape, np.int16), np.empty(3, np.float32), np.empty_like(values)
    history._pack(values, values.view(np.int32), digits, units)
    history._unpack(digits, units, found)
    assert (np.abs(found - values).max(axis=1) <= 2e-5 * np.abs(values).max(axis=1)).all()
