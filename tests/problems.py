"""The reference problems (see reference/README.md), and helpers that gather fields for comparison."""

import json
from pathlib import Path

import numpy as np
import ufl
from dolfinx import fem, mesh

import infdim_bayes as ib

REFERENCE = Path(__file__).parent / "reference"
THETA = [[1.25, 0.75], [0.75, 1.25]]


def expected(name):
    return json.loads((REFERENCE / name / "expected.json").read_text())


def table(name):
    """The points, values and standard deviations."""
    rows = np.loadtxt(REFERENCE / name / "observations.csv", delimiter=",", skiprows=1)
    return rows[:, :-2], rows[:, -2], rows[:, -1]


def darcy_form(u, m, v):
    return ufl.exp(m) * ufl.inner(ufl.grad(u), ufl.grad(v)) * ufl.dx


def bottom_to_top(space):
    """u = 0 on y = 0, and u = 1 on y = 1."""
    height = fem.Function(space)
    height.interpolate(lambda x: x[1])
    ends = fem.locate_dofs_geometrical(space, lambda x: np.isclose(x[1], 0) | np.isclose(x[1], 1))
    return [fem.dirichletbc(height, ends)]


def darcy_model(domain, points, *, form=darcy_form, degree=2, **options):
    state, parameter = (fem.functionspace(domain, ("Lagrange", k)) for k in (degree, 1))
    options = {"quadrature_degree": 4, "bcs": bottom_to_top(state)} | options
    return ib.SteadyPDE(form, state=state, parameter=parameter, observe=ib.Points(points), **options)


def darcy2d(comm, n=16, *, weight=1.0, domain=None, rows=slice(None), **options):
    points, values, std = (column[rows] for column in table("darcy2d"))
    model = darcy_model(domain or mesh.create_unit_square(comm, n, n), points, **options)
    prior = ib.EllipticPrior(model.space.functions, gamma=0.1, delta=0.5, anisotropy=THETA)
    return ib.Posterior(prior, model, ib.GaussianNoise(values, std=std), weight=weight)


def darcy3d(comm, n, *, weight=1.0):
    points, values, std = table("darcy3d")
    model = darcy_model(mesh.create_unit_cube(comm, n, n, n), points, degree=1)
    prior = ib.EllipticPrior(model.space.functions, gamma=0.1, delta=1.0)
    return ib.Posterior(prior, model, ib.GaussianNoise(values, std=std), weight=weight)


def gather(space, owned):
    """Node coordinates and rows of owned values from all ranks, in an order that the ranks do not affect."""
    count = space.dofmap.index_map.size_local
    comm = space.mesh.comm
    x = np.concatenate(comm.allgather(space.tabulate_dof_coordinates()[:count]))
    values = np.concatenate(comm.allgather(owned.reshape(count, space.dofmap.bs, *owned.shape[1:])))
    order = np.lexsort(x.round(9).T)
    return x[order], values[order].reshape(-1, *owned.shape[1:])


def whole(field):
    """All values of a field, in the order of `gather`."""
    space = field.function_space
    return gather(space, field.x.array[: space.dofmap.index_map.size_local * space.dofmap.bs])[1]


def nodes(space):
    return gather(space, np.zeros(space.dofmap.index_map.size_local * space.dofmap.bs))[0]


def at_vertices(field, points):
    x, points = nodes(field.function_space), np.asarray(points)
    distances = np.abs(x[:, None, : points.shape[1]] - points).max(axis=2)
    assert distances.min(axis=0).max() < 1e-10
    return whole(field)[distances.argmin(axis=0)]
