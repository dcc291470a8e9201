"""The total variation on every kind of space, against closed forms, and its derivatives."""

import basix.ufl
import numpy as np
import pytest
from dolfinx import fem, mesh
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from numpy.testing import assert_allclose

import infdim_bayes as ib
from infdim_bayes import extend
from infdim_bayes.core.distributions.variation.functional import Penalty
from meshes import sphere


class White(extend.Prior):
    """A prior on any space, which compiles no form."""

    def __init__(self, domain, element):
        super().__init__(extend.FieldSpace(fem.functionspace(domain, element)).zeros())

    def root(self, loads):
        return extend.Block(self.space, loads.array)

    root_transpose = whiten = root


def variation(domain, element, field):
    return ib.TotalVariation(White(domain, element), strength=3.0).variation(field)


def box(comm, cell):
    kind = getattr(mesh.CellType, cell)
    if cell == "interval":
        return mesh.create_unit_interval(comm, 4)
    if cell in ("triangle", "quadrilateral"):
        return mesh.create_unit_square(comm, 4, 3, kind, ghost_mode=mesh.GhostMode.none)
    return mesh.create_unit_cube(comm, 4, 2, 3, kind)


@pytest.mark.parametrize("cell", ["interval", "triangle", "quadrilateral", "tetrahedron", "hexahedron"])
def test_slopes_and_steps_in_a_box(comm, cell):
    domain = box(comm, cell)
    slope = np.array([3.0, -4.0, 12.0])
    length = np.linalg.norm(slope[: domain.topology.dim])
    for element in [("Lagrange", 1), ("Lagrange", 3), ("DG", 1), ("DG", 2)]:  # the last two must see no jump
        assert_allclose(variation(domain, element, lambda x: slope @ x), length)
    assert_allclose(variation(domain, ("Lagrange", 2), lambda x: (x[0] - 0.5) ** 2), 0.5)
    vector = variation(domain, ("Lagrange", 1, (2,)), lambda x: np.outer([0.6, 0.8], slope @ x))
    assert_allclose(vector, length)
    assert_allclose(variation(domain, ("DG", 0), lambda x: 2.0 * (x[0] > 0.5)), 2.0)
    assert_allclose(variation(domain, ("DG", 0, (2,)), lambda x: np.outer([3, 4], x[0] > 0.5)), 5.0)


def test_a_discontinuous_field_has_its_slopes_and_its_jumps(comm):
    domain = box(comm, "triangle")
    right = fem.Function(fem.functionspace(domain, ("DG", 0)))
    right.interpolate(lambda x: 1.0 * (x[0] > 0.5))
    prior = ib.TotalVariation(White(domain, ("DG", 1)), strength=1.0)
    field, step = fem.Function(prior.space.functions), fem.Function(prior.space.functions)
    field.interpolate(lambda x: 1 + 2 * x[1])
    step.interpolate(right)
    assert_allclose(prior.variation(field.x.array * step.x.array), 2 * 0.5 + 2.0)


@pytest.mark.split
def test_a_seam_is_an_edge_like_any_other(comm):
    torus = ib.periodic(box(comm, "triangle"), np.eye(2))
    assert_allclose(variation(torus, ("DG", 0), lambda x: 1.0 * (x[0] > 0.5)), 2.0)
    for element in [("Lagrange", 1), ("DG", 1)]:
        assert_allclose(variation(torus, element, lambda x: np.abs(x[0] - 0.5)), 1.0)


def test_on_a_surface_the_gradient_is_the_tangential_one(comm):
    """On the unit sphere the height has the slope sin(theta), whose integral is pi^2."""
    assert_allclose(variation(sphere(comm, 600), ("Lagrange", 1), lambda x: x[2]), np.pi**2, rtol=0.015)


@given(arrays(float, array_shapes(max_dims=3, min_side=2, max_side=4), elements=st.floats(-10, 10)))
def test_an_array_has_the_lengths_of_its_forward_differences(values):
    prior = ib.TotalVariation(ib.Gaussian(np.zeros(values.shape), std=1.0), strength=2.0)
    steps = [np.diff(values, axis=axis, append=values.take([-1], axis)) for axis in range(values.ndim)]
    assert_allclose(prior.variation(values), np.linalg.norm(steps, axis=0).sum(), atol=1e-12)


def test_the_smoothed_derivatives_have_taylors_orders(comm):
    prior = ib.TotalVariation(White(box(comm, "triangle"), ("DG", 1, (2,))), strength=2.0)
    penalty, (own,), smoothing = Penalty(prior.penalties), prior.penalties.values(), 5.0
    draws = prior.fluctuations(extend.Key(0), range(2))
    point, direction = draws[0], draws[1]
    slopes = own.slopes(point)
    lengths = own.lengths(slopes, smoothing)
    image = penalty.curvature({"": own.tensors(slopes, lengths, slopes / lengths)}, direction)
    slope, curvature = (each.pair(direction).item() for each in (penalty.gradients(point, smoothing), image))
    steps = np.array([2e-3, 1e-3])
    first = penalty(point + direction * steps, smoothing) - penalty(point, smoothing) - steps * slope
    second = first - steps**2 / 2 * curvature
    assert_allclose(np.log2([first[0] / first[1], second[0] / second[1]]), [2, 3], atol=0.1)


def test_bad_arguments_are_named(comm):
    domain = box(comm, "triangle")
    plain = White(domain, ("Lagrange", 1))
    for strength in (0, -1.0, np.nan, "strong", [1.0, 2.0]):
        with pytest.raises(ib.InputError, match="strength"):
            ib.TotalVariation(plain, strength=strength)
    edged = ib.TotalVariation(plain, strength=1.0)
    for prior in (ib.Positive(plain), edged, {"a": plain}, ib.JointPrior({"a": plain}), domain):
        with pytest.raises(ib.InputError, match=r"Positive\(TotalVariation"):
            ib.TotalVariation(prior, strength=1.0)
    with pytest.raises(ib.InputError, match="Lagrange or DG"):
        ib.TotalVariation(White(domain, basix.ufl.element("RT", "triangle", 1)), strength=1.0)
    with pytest.raises(ib.InputError, match="neighbours"):
        ib.TotalVariation(ib.Gaussian(0.0, std=1.0), strength=1.0)
