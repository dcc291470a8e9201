"""The compiled wave kernel, at another degree and on another processor than the other tests', and its cache."""

import json
import os
import sys

import elasticity
import numpy as np
from dolfinx import mesh
from infdim_bayes.physics.seismic.leapfrog import ElasticOperator, Material, Stiffness
from infdim_bayes.physics.seismic.spectral_elements import SpectralElements
from launch import python
from mpi4py import MPI

from infdim_bayes.runtime.simd import LANES


def stiffness_error(comm, dim, degree):
    """Return the relative difference from DOLFINx's product on bent cells that leave lanes idle, and the kernel."""
    if dim == 2:
        domain = mesh.create_unit_square(comm, 3, 3, mesh.CellType.quadrilateral)
    else:
        domain = mesh.create_unit_cube(comm, 3, 3, 1, mesh.CellType.hexahedron)
    x = domain.geometry.x
    x[:, :dim] += 0.05 * np.sin(3 * x[:, :dim] + 2 * np.roll(x[:, :dim], 1, axis=1))
    elements = SpectralElements(domain, degree, "all", 0.0)
    ones = np.ones_like(elements.volumes)
    ours = Stiffness(ElasticOperator(elements, Material(7 * ones, ones, ones, ones, ones)))
    theirs = elasticity.matrices(elements.space, vp=3.0, vs=1.0, density=1.0)[0]
    u = np.sin(40 * elements.space.tabulate_dof_coordinates() @ np.sqrt(np.arange(3 * dim).reshape(3, dim)))
    given, exact = theirs.createVecs()
    given.array[:] = u.ravel()[: given.getLocalSize()]
    theirs.mult(given, exact)
    is_owned = elements.dofs < given.getLocalSize() // dim
    errors = ours(u[elements.dofs])[is_owned] - exact.array.reshape(-1, dim)[elements.dofs[is_owned]]
    return elements.largest(np.abs(errors)) / elements.largest(np.abs(exact.array)), elements.kernel


def in_new_process(dim, degree, **environment):
    """Return the error, the lanes and whether the kernel came from the cache."""
    path = {"PYTHONPATH": os.pathsep.join(sys.path)}
    return json.loads(python(__file__, dim, degree, env=environment | path).stdout)


def test_the_stiffness_is_dolfinxs_in_3d(comm):
    assert stiffness_error(comm, 3, 4)[0] < 1e-12


def test_a_second_process_loads_the_kernel():
    stiffness_error(MPI.COMM_SELF, 2, 4)
    error, *rest = in_new_process(2, 4)
    assert error < 1e-12
    assert rest == [LANES, True]


def test_an_odd_degree_on_a_processor_with_narrow_vectors():
    error, lanes, _ = in_new_process(3, 3, NUMBA_CPU_NAME="generic")
    assert error < 1e-12
    assert lanes == 2


if __name__ == "__main__":
    error, kernel = stiffness_error(MPI.COMM_SELF, *map(int, sys.argv[1:]))
    print(json.dumps([error, LANES, not kernel.stats.cache_misses]))
