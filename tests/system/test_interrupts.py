"""Ctrl-C stops a call wherever it comes, and the model then gives the right values. It ends a parallel job."""

import gc
import logging
import os
import sys
from pathlib import Path

import ffcx.compiler
import numpy as np
import pytest
import ufl
from dolfinx import fem, jit, mesh
from mpi4py import MPI
from numpy.testing import assert_allclose
from petsc4py import PETSc

import infdim_bayes as ib
from infdim_bayes.fem.equations.equation import Equation
from infdim_bayes.linalg.random import Key

PACKAGE = str(Path(ib.__file__).parent)
STATEFUL = [
    "tolerance",
    "solver",
    "petsc",
    "petsc_options",
    "sparse",
    "equation",
    "forward",
    "overrides",
    "forms",
    "nonlinear",
    "communicators",
    "backend",
    "systems",
    "cycle",
    "refinement",
]


def traced(call, stop=None):
    """Return the lines of the package that `call` runs. At the line `stop`, raise as Python does for Ctrl-C."""
    lines = {}

    def on_line(frame, event, _):
        if event == "line":
            lines[place := (frame.f_code.co_filename, frame.f_lineno)] = None
            if place == stop:
                raise KeyboardInterrupt
        return on_line

    earlier = sys.gettrace()
    sys.settrace(lambda frame, *_: on_line if frame.f_code.co_filename.startswith(PACKAGE) else None)
    try:
        call()
    finally:
        sys.settrace(earlier)
    return list(lines)


def assert_survives(posterior, is_chosen):
    """Interrupt a cost and its derivatives at each chosen line, and then repeat them at an earlier point."""
    points = posterior.prior.whiten(0.3 * posterior.prior.root(posterior.prior.white_noise(Key(0), range(2))))

    def numbers(index):
        with posterior.at(points[[index]]) as here:
            image = here.curvature(posterior.prior.mass(points[[0]]), "gauss_newton")
            return np.concatenate([here.prediction, here.gradient.array[:, 0], image.array[:, 0]])

    right, kept = numbers(0), []
    chosen = list(filter(is_chosen, traced(lambda: numbers(1))))
    numbers(0)
    for place in chosen:
        try:
            reached = traced(lambda: numbers(1), place)
        except KeyboardInterrupt as interrupt:
            kept.append(interrupt)  # a notebook keeps the traceback too, and with it unfinished generators
        else:
            assert place not in reached, f"the interrupt at {place} was lost"
        assert_allclose(numbers(0), right, atol=1e-9 * np.abs(right).max(), rtol=0, err_msg=str(place))
    assert len(kept) > 0.8 * len(chosen) > 0
    assert not [name for name in PETSc.Options().getAll() if name.startswith("infdim_bayes")]


def pde_posterior(kind):
    V = fem.functionspace(mesh.create_unit_interval(MPI.COMM_SELF, 5), ("Lagrange", 1))
    rate, left = fem.Constant(V.mesh, 1.0), mesh.locate_entities_boundary(V.mesh, 0, lambda x: x[0] < 0.1)

    def form(u, m, v):
        return (
            ufl.exp(m) * u.dx(0) * v.dx(0) + (rate * u ** (3 if "nonlinear" in kind else 1) - 1) * v
        ) * ufl.dx

    sources = [{rate: 2.0}, []]  # the second has the Constant's own value
    common = {"state": V, "parameter": V, "sources": sources}
    common["petsc_options"] = {"pc_type": "lu"} if "MUMPS" in kind else None
    common["solver"] = "iterative" if "multigrid" in kind else "auto"
    if "steady" in kind:
        sensors, bcs = ib.Points([0.5, 0.9], sources=[0, 1]), [ib.Dirichlet(lambda m: m, left)]
        model = ib.SteadyPDE(form, observe=sensors, bcs=bcs, **common)
    else:
        model = ib.TransientPDE(
            lambda u, old, m, v, t, dt: (u - old) * v * ufl.dx + dt * form(u, m, v),
            times=[0, 0.1, 0.3],
            initial=lambda m: m,
            observe=ib.Points([0.5, 0.9], times=[0.2, 0.3], sources=[0, 1]),
            **common,
        )
    return ib.Posterior(ib.MaternPrior(V, std=1, length=0.5), model, ib.GaussianNoise([0.1, 0.2], std=0.1))


@pytest.mark.parametrize(
    "kind",
    [
        "steady MUMPS",
        pytest.param("steady nonlinear", marks=pytest.mark.slow),
        pytest.param("steady multigrid", marks=pytest.mark.slow),
        pytest.param("transient", marks=pytest.mark.slow),
        pytest.param("transient nonlinear MUMPS", marks=pytest.mark.slow),
    ],
)
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # see the next test
def test_at_each_line_that_keeps_state(kind):
    assert set(STATEFUL) <= {path.stem for path in Path(PACKAGE).rglob("*.py")}
    assert_survives(pde_posterior(kind), lambda place: Path(place[0]).stem in STATEFUL)


@pytest.mark.parametrize("kind", [KeyboardInterrupt, ib.SolveError, MemoryError])
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_exception_passes_through_snes_as_it_is(comm, kind, monkeypatch):
    """It does so also if garbage is collected while PETSc unwinds, which the thresholds here bring about."""
    V = fem.functionspace(mesh.create_unit_interval(comm, 5), ("Lagrange", 1))
    model = ib.SteadyPDE(
        lambda u, m, v: (u + u**3 - m) * v * ufl.dx, state=V, parameter=V, observe=ib.Points([0.5])
    )

    def fail(*_):
        gc.collect(0)
        cycle = []
        cycle.append(cycle)
        gc.set_threshold(next(delays))
        raise kind

    delays, thresholds = iter(range(1, 100)), gc.get_threshold()
    for callback in ("residual", "factor") * 15:
        with monkeypatch.context() as patch:
            patch.setattr(Equation, callback, fail)
            try:
                with pytest.raises(kind):
                    model(2.0)
            finally:
                gc.set_threshold(*thresholds)
    assert_allclose(model(10.0), 2.0)


def test_dropping_a_model_runs_no_callback_that_would_swallow_the_interrupt():
    posterior = pde_posterior("steady MUMPS")
    ib.find_map(posterior)
    called, earlier = [], sys.getprofile()
    gc.collect()
    sys.setprofile(lambda frame, event, _: event == "call" and called.append(frame.f_code.co_filename))
    try:
        del posterior
        gc.collect()
    finally:
        sys.setprofile(earlier)
    assert not [name for name in called if "weakref" in name or name.startswith(PACKAGE)]


def test_an_interrupted_compilation_is_not_waited_for(tmp_path, monkeypatch):
    V = fem.functionspace(mesh.create_unit_interval(MPI.COMM_SELF, 2), ("Lagrange", 1))
    model = ib.SteadyPDE(lambda u, m, v: (u - m) * v * ufl.dx, state=V, parameter=V, observe=ib.Points([0.5]))
    options, handlers = jit.get_options, list(logging.root.handlers)

    def interrupt(*_, **__):
        assert [Path(name).suffix for name in os.listdir(tmp_path)] == [".c"]
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(jit, "get_options", lambda *given: options(*given) | {"cache_dir": tmp_path})
        patch.setattr(ffcx.compiler, "compile_ufl_objects", interrupt)
        with pytest.raises(KeyboardInterrupt):
            model(1.0)
    assert not os.listdir(tmp_path)
    assert logging.root.handlers == handlers
    assert_allclose(model(3.0), 3.0)
