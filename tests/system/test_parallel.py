"""Runs the tests that take `comm` under mpirun, and tests what only a whole job can show."""

import os

import pytest
from launch import ROOT, python

pytestmark = pytest.mark.mpirun
CORE = ["tests/linalg", "tests/fem"]


@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        pytest.param(2, CORE, id="2 ranks, solvers and finite elements"),
        pytest.param(
            2, [f"--ignore={each}" for each in CORE], id="2 ranks, the rest", marks=pytest.mark.thorough
        ),
        pytest.param(2, ["-m", "thorough and not slow"], id="2 ranks, thorough", marks=pytest.mark.thorough),
        pytest.param(3, ["-m", "three_ranks"], id="3 ranks", marks=pytest.mark.thorough),
        pytest.param(3, ["--split", "-m", "split"], id="split", marks=pytest.mark.thorough),
    ],
)
@pytest.mark.timeout(1220)
def test_under_mpirun(ranks, options):
    job = python("-m", "pytest", "-q", "-p", "no:cacheprovider", *options, ranks=ranks, timeout=1200)
    assert job.stdout.count(" passed") == ranks


def test_an_exception_on_one_rank_ends_the_job():
    script = """
from mpi4py import MPI
import infdim_bayes
if MPI.COMM_WORLD.rank == 1:
    raise KeyError("only here")
MPI.COMM_WORLD.Barrier()
"""
    job = python("-c", script, ranks=2, timeout=60, check=False)
    assert job.returncode
    assert "Traceback" in job.stderr
    assert "KeyError: 'only here'" in job.stderr


def test_a_matrix_that_one_rank_collects_before_its_solver_does_not_hang_the_job():
    """That rank then frees the matrix with the solver, and is left with no PETSc object while the other has one."""
    script = """
import gc
import infdim_bayes as ib
from dolfinx import fem, mesh
from mpi4py import MPI
gc.disable()
V = fem.functionspace(mesh.create_unit_square(MPI.COMM_WORLD, 4, 4), ("Lagrange", 1))
for _ in range(2):
    prior = ib.EllipticPrior(V, gamma=1, delta=1, petsc_options={"ksp_type": "cg", "pc_type": "jacobi"})
    prior.sample(1, seed=0)
    cycle = [prior._stiffness]
    cycle.append(cycle)
    del cycle, prior
    if MPI.COMM_WORLD.rank == 0:
        gc.collect()
print("ended")
"""
    assert python("-c", script, ranks=2, timeout=60).stdout.count("ended") == 2


def test_one_group_works_while_the_other_waits(tmp_path):
    script = f"""
import infdim_bayes as ib
from mpi4py import MPI
from problems import darcy2d
group = MPI.COMM_WORLD.Split(MPI.COMM_WORLD.rank)
if MPI.COMM_WORLD.rank == 1:
    ib.read_mesh({str(ROOT / "meshes" / "aquifer.msh")!r}, group)
    posterior = darcy2d(group, 8, weight=0.01)
    prior = ib.MaternPrior(posterior.model.space.functions, std=lambda x: 1 + x[0], length=lambda x: 1 + x[0])
    result = ib.laplace(posterior, start=ib.find_map(darcy2d(group, 4, weight=0.01)), hessian="full")
    ib.check_derivatives(posterior)
    ib.save({str(tmp_path)!r}, result)
MPI.COMM_WORLD.Barrier()
"""
    python("-c", script, ranks=2, cwd=ROOT / "benchmarks", timeout=100)
    assert (tmp_path / "summary.json").exists()


@pytest.mark.thorough
def test_an_interrupted_compilation_does_not_spoil_the_next_run(tmp_path):
    script = """
import infdim_bayes as ib
from dolfinx import fem, mesh
from mpi4py import MPI
ib.EllipticPrior(fem.functionspace(mesh.create_unit_interval(MPI.COMM_WORLD, 4), ("P", 1)), gamma=1, delta=1)
"""
    cache = {"XDG_CACHE_HOME": str(tmp_path)}
    python("-c", script, env=cache)
    for ranks in (1, 2):
        ready = min(tmp_path.glob("fenics/*.c.cached"))
        ready.unlink()
        os.utime(ready.with_suffix(""), (0, 0))
        python("-c", script, env=cache, ranks=ranks, timeout=60)
        assert ready.exists()


def test_ctrl_c_on_one_rank_ends_the_job():
    """The other rank waits inside SNES, in a collective call, where Python sees no signal."""
    script = """
import signal, ufl
import infdim_bayes as ib
from dolfinx import fem, mesh
from mpi4py import MPI
from infdim_bayes.fem.equations.equation import Equation
V = fem.functionspace(mesh.create_unit_interval(MPI.COMM_WORLD, 5), ("Lagrange", 1))
model = ib.SteadyPDE(lambda u, m, v: (u + u**3 - m) * v * ufl.dx, state=V, parameter=V, observe=ib.Points([0.5]))
if MPI.COMM_WORLD.rank == 1:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    Equation.residual = lambda *_: signal.raise_signal(signal.SIGINT)
model(2.0)
"""
    job = python("-c", script, ranks=2, timeout=60, check=False)
    assert job.returncode
    assert "KeyboardInterrupt" in job.stderr
