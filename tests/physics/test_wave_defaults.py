"""What the wave model chooses by itself: the degree for a mesh, and the step for a medium."""

import re

import numpy as np
import pytest
from dolfinx import fem
from mpi4py import MPI
from surveys import PLACES, ROCK, SEA, TIMES, error, ground, land, sea

import infdim_bayes as ib


def test_the_degree_is_the_lowest_that_the_check_accepts_and_gives_one_percent(comm):
    domain = ground(comm)
    force = ib.PointForce([0.6, 0.7], [0.3, 1], ib.ricker(0.6))
    model = ib.ElasticWaves(domain, ROCK, force, PLACES, TIMES)
    assert model.degree == 5
    with pytest.raises(ib.InputError, match=r"degree 4 \(without degree=, one is chosen"):
        land(domain, sources=force, degree=4)
    fine = ground(MPI.COMM_SELF, (18, 12))
    exact = land(fine, sources=force, layer=12)()
    assert 1e-5 < error(model(), exact) < 0.01
    assert error(land(fine, sources=force)(), exact) < 0.005  # small cells must not make the layer too thin


def test_the_cells_that_a_refusal_asks_for_are_accepted():
    def model(cells):
        force = ib.PointForce([0.6, 0.7], [0.3, 1], ib.ricker(1.5))
        return land(ground(MPI.COMM_SELF, (3 * cells, 2 * cells), is_bent=False), sources=force)

    with pytest.raises(ib.InputError) as refusal:
        model(1)
    cells = int(np.ceil(1 / float(re.search(r"at most (\S+) long", str(refusal.value))[1])))
    model(cells)
    with pytest.raises(ib.InputError, match="too few nodes"):
        model(cells - 1)


def test_stated_nodes_for_a_wavelength_take_the_place_of_the_check(comm):
    """Cells of 0.5 and the degree 5 give 10 nodes for a unit of length, and the waves reach 2.5 times the peak."""
    domain, force = ground(comm, is_bent=False), ib.PointForce([0.6, 0.7], [0.3, 1], ib.ricker(0.95))
    assert land(domain, sources=force, degree=None, nodes_per_wavelength=4).degree == 5
    for options in ({}, {"nodes_per_wavelength": 4.5}):
        with pytest.raises(ib.InputError, match="too few nodes"):
            land(domain, sources=force, **options)


@pytest.mark.parametrize("has_sea", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_draws_from_the_default_prior_are_simulated_and_right(comm, has_sea):
    """They are compared with a model whose one step is short enough for all of them."""
    domain, make = ground(comm), sea if has_sea else land
    model, cautious = make(domain), make(domain, headroom=3)
    prior = ib.JointPrior(
        (SEA if has_sea else ROCK).prior(fem.functionspace(domain, ("P", 2)), length=0.7, density_std=0.1)
    )
    draws, steps = prior.sample(12, seed=0), set()
    for draw in draws:
        assert error(model(draw), cautious(draw)) < 1e-3
        steps.add(next(model.wavefield(draw))[0])
    assert len(steps) > 2
    assert model.time_step / 2 < min(steps) < max(steps) <= model.time_step
