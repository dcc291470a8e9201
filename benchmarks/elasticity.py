"""What the wave kernel is compared with: DOLFINx's matrices for the same elements, and Stokes's solution."""

from collections.abc import Callable
from typing import Any

import numpy as np
import ufl
from dolfinx import fem
from dolfinx.fem.petsc import assemble_matrix
from scipy.integrate import quad_vec


def matrices(space: Any, vp: Any, vs: Any, density: Any) -> list[Any]:
    """The stiffness and the mass, by the quadrature at the nodes."""
    u, v, degree = ufl.TrialFunction(space), ufl.TestFunction(space), space.ufl_element().degree
    dx = ufl.dx(metadata={"quadrature_rule": "GLL", "quadrature_degree": 2 * degree - 1})
    strains = ufl.inner(ufl.sym(ufl.grad(u)), ufl.sym(ufl.grad(v)))
    stiffness = (vp**2 - 2 * vs**2) * ufl.div(u) * ufl.div(v) + 2 * vs**2 * strains
    both = [assemble_matrix(fem.form(density * each * dx)) for each in (stiffness, ufl.inner(u, v))]
    for each in both:
        each.assemble()
    return both


def stokes(
    offset: np.ndarray, force: np.ndarray, wavelet: Callable, times: np.ndarray, medium: Any
) -> np.ndarray:
    """The displacement at this offset from a point force in a whole space, by component and time."""
    vp, vs, distance = medium.vp, medium.vs, np.linalg.norm(offset)
    along = offset * (offset @ force) / distance**2
    near = quad_vec(lambda lag: lag * wavelet(times - lag), distance / vp, distance / vs)[0] / distance**2
    terms = [
        (3 * along - force, near),
        (along, wavelet(times - distance / vp) / vp**2),
        (force - along, wavelet(times - distance / vs) / vs**2),
    ]
    return sum(np.outer(*term) for term in terms) / (4 * np.pi * medium.density * distance)
