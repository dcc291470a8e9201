"""The compiled wave kernel, against DOLFINx's matrix and on another processor; and its cache."""

import json
import os
import sys

import elasticity
import numpy as np
import pytest
from dolfinx import mesh
from launch import python
from mpi4py import MPI

import infdim_bayes as ib
from infdim_bayes.physics.seismic.solver.leapfrog import Wave
from infdim_bayes.runtime.simd import LANES


def stiffness_error(comm, dim, degree, precision="double"):
    """Return the relative difference from DOLFINx's product on bent cells that leave lanes idle, and the kernel."""
    if dim == 2:
        domain = mesh.create_unit_square(comm, 3, 3, mesh.CellType.quadrilateral)
    else:
        domain = mesh.create_unit_cube(comm, 3, 3, 1, mesh.CellType.hexahedron)
    x = domain.geometry.x
    x[:, :dim] += 0.05 * np.sin(3 * x[:, :dim] + 2 * np.roll(x[:, :dim], 1, axis=1))
    medium, force = (
        ib.Medium(vp=3.0, vs=1.0, density=2.0),
        ib.PointForce([0.5] * dim, [1] * dim, ib.ricker(0.05)),
    )
    options = {"degree": degree, "absorbing": "none", "precision": precision}
    own = ib.ElasticWaves(domain, medium, force, [0.5] * dim, [40.0], **options).discretization
    elements, wave = own.elements, Wave(own.scheme(own.reference))
    (field, show), state = elements.viewer(0, "field"), wave.phases[0].field
    rough = np.sin(40 * elements.points.coordinates() @ np.sqrt(np.arange(dim * dim).reshape(dim, dim)) + 1)
    state.u.reshape(-1, elements.solid.width)[elements.solid.nodes, :dim] = rough
    show(state.u)
    exact = field.x.petsc_vec.copy()
    elasticity.matrices(field.function_space, vp=3.0, vs=1.0, density=2.0)[0].mult(field.x.petsc_vec, exact)
    wave.advance(1)  # from rest, one step leaves the forces in the momentum
    show(-state.q)
    return (field.x.petsc_vec - exact).norm() / exact.norm(), elements.kernel


def in_new_process(dim, degree, **environment):
    """Return the error, the lanes and whether the kernel came from the cache."""
    path = {"PYTHONPATH": os.pathsep.join(sys.path)}
    return json.loads(python(__file__, dim, degree, env=environment | path).stdout)


@pytest.mark.parametrize(("dim", "degree"), [(2, 5), pytest.param(3, 4, marks=pytest.mark.thorough)])
@pytest.mark.parametrize(("precision", "error"), [("double", 1e-12), ("single", 1e-6)])
def test_the_stiffness_is_dolfinxs(comm, dim, degree, precision, error):
    assert stiffness_error(comm, dim, degree, precision)[0] < error


def test_a_second_process_loads_the_kernel():
    stiffness_error(MPI.COMM_SELF, 2, 5)
    error, *rest = in_new_process(2, 5)
    assert error < 1e-12
    assert rest == [LANES, True]


@pytest.mark.thorough
def test_an_odd_degree_on_a_processor_with_narrow_vectors():
    error, lanes, _ = in_new_process(3, 3, NUMBA_CPU_NAME="generic")
    assert error < 1e-12
    assert lanes == 2


if __name__ == "__main__":
    error, kernel = stiffness_error(MPI.COMM_SELF, *map(int, sys.argv[1:]))
    print(json.dumps([error, LANES, not kernel.stats.cache_misses]))
