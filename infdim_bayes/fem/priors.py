"""Gaussian priors on meshes."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import basix
import numpy as np
import ufl
from dolfinx import fem, la, mesh
from mpi4py import MPI

from ..core.gaussian import Prior
from ..errors import Array, InputError
from ..linalg.blocks import Block
from ..linalg.options import collect_options
from ..linalg.random import Key
from ..linalg.selected_inversion import sandwich_diagonal
from ..linalg.solver import Solver
from .cells import Cells
from .coefficients import anisotropy_coefficient, scalar_coefficient
from .evaluation import cell_dofs
from .fields import FieldSpace
from .forms import MatrixForm
from .noise import WhiteNoise, node_labels

ROBIN_DIVISOR = 1.42
"""A Robin coefficient of sqrt(gamma delta) over this roughly stands for the space beyond a flat wall."""


class _SquaredInversePrior(Prior):
    """The covariance S A^-1 M A^-1 S, with S diagonal and A as for `EllipticPrior`."""

    def __init__(
        self,
        space: FieldSpace,
        *,
        diffusion: Any,
        reaction: Any,
        robin: Any,
        mean: Any,
        petsc_options: Mapping[str, Any] | None,
    ) -> None:
        super().__init__(space.unwrap(mean, "mean"))
        self._fields = space
        self._options = collect_options(petsc_options, "prior_")
        self._scale = np.ones((space.local_size, 1))

        cells = Cells(space.mesh)
        self._degree = 2 * space.functions.ufl_element().degree
        self._degree += 0 if cells.is_affine else cells.dim * cells.element.degree - 1
        u, v = ufl.TrialFunction(space.functions), ufl.TestFunction(space.functions)
        dx, ds = (measure(degree=self._degree + 2) for measure in (ufl.dx, _boundary(space.mesh)))
        volume = ufl.inner(ufl.dot(ufl.grad(u), diffusion), ufl.grad(v)) + reaction * ufl.inner(u, v)
        self._stiffness = MatrixForm(volume * dx + robin * ufl.inner(u, v) * ds, space, space).assemble()
        self._mass = MatrixForm(ufl.inner(u, v) * ufl.dx(degree=self._degree), space, space).assemble()

        hint = "Is the correlation length far larger than the mesh, or delta zero?"
        self._solver = Solver(self._stiffness, "the prior's operator", self._options, hint=hint)
        self._solver.factor()
        self._solver.require_regular()

    def mass(self, whitened: Block) -> Block:
        return self._mass @ whitened

    def root(self, loads: Block) -> Block:
        shifts = self._solver.solve(loads)
        shifts.array *= self._scale
        return shifts

    def root_transpose(self, gradients: Block) -> Block:
        return self._solver.solve(gradients.like(self._scale * gradients.array))

    def whiten(self, parameter: Block) -> Block:
        solver = Solver(self._mass, "the mass matrix", {"ksp_type": "cg", "pc_type": "jacobi"})
        solver.factor()
        return solver.solve(self._stiffness @ parameter.like((parameter - self.center).array / self._scale))

    def white_noise(self, key: Key, numbers: range) -> Block:
        return self._noise(key, numbers)

    @cached_property
    def _noise(self) -> WhiteNoise:
        return WhiteNoise(self._fields, self._degree)

    def _compute_variances(self) -> Array:
        return sandwich_diagonal(self._stiffness, self._mass)


class EllipticPrior(_SquaredInversePrior):
    """The Gaussian with covariance A^-1 M A^-1, where M is the mass matrix and A is the matrix of

        gamma (anisotropy grad m, grad v) + delta (m, v) + robin <m, v>,

    the last term over the boundary. Every coefficient, and the mean, may be a number, a function of x, a
    `Function` or a UFL expression.

    Args:
        space: A continuous Lagrange space. The components of a vector are independent.
        robin: By default sqrt(gamma delta) / 1.42. Zero gives the natural boundary condition.
        petsc_options: For the solves with A, without a prefix.
    """

    def __init__(
        self,
        space: fem.FunctionSpace,
        *,
        gamma: Any,
        delta: Any,
        anisotropy: Any = None,
        robin: Any = None,
        mean: Any = 0.0,
        petsc_options: Mapping[str, Any] | None = None,
    ) -> None:
        fields = _lagrange(space)
        gamma = scalar_coefficient(fields, "gamma", gamma)
        delta = scalar_coefficient(fields, "delta", delta, may_vanish=True)
        if robin is None:
            robin = ufl.sqrt(gamma * delta) / ROBIN_DIVISOR
        else:
            robin = scalar_coefficient(fields, "robin", robin, may_vanish=True)
        diffusion = gamma * anisotropy_coefficient(fields, anisotropy)
        super().__init__(
            fields, diffusion=diffusion, reaction=delta, robin=robin, mean=mean, petsc_options=petsc_options
        )


class MaternPrior(_SquaredInversePrior):
    """A Matern field of smoothness nu = 2 - d / 2 on a d-dimensional mesh, with the given `std` at every node.

    The elliptic prior with that correlation is divided by its own exact standard deviation, which removes
    the effect of walls, corners, curvature and cell size on the variance. Every coefficient, and the mean,
    may be a number, a function of x, a `Function` or a UFL expression.

    Args:
        space: A continuous Lagrange space. The components of a vector are independent.
        length: sqrt(8 nu) / kappa, the distance at which the correlation has fallen to about 0.13.
        anisotropy: A matrix. Along an eigenvector with eigenvalue s, the length is sqrt(s) times `length`.
        petsc_options: For the solves with the elliptic operator, without a prefix.
    """

    def __init__(
        self,
        space: fem.FunctionSpace,
        *,
        std: Any,
        length: Any,
        anisotropy: Any = None,
        mean: Any = 0.0,
        petsc_options: Mapping[str, Any] | None = None,
    ) -> None:
        fields = _lagrange(space)
        self._std = _positive_std(fields, std)
        dim = space.mesh.topology.dim
        kappa = np.sqrt(8 * (2 - dim / 2)) / scalar_coefficient(fields, "length", length)
        theta, normal = anisotropy_coefficient(fields, anisotropy), ufl.FacetNormal(space.mesh)
        delta = kappa ** (dim / 2)  # keeps the variance level where the length changes
        super().__init__(
            fields,
            diffusion=delta / kappa**2 * theta,
            reaction=delta,
            robin=delta / kappa * ufl.sqrt(ufl.dot(normal, theta * normal)) / ROBIN_DIVISOR,
            mean=mean,
            petsc_options=petsc_options,
        )
        self._scale = (self._std / np.sqrt(super()._compute_variances()))[:, None]

    def _compute_variances(self) -> Array:
        return self._std**2


class CellPrior(Prior):
    """Independent values on the cells of a mesh. Refining the mesh changes this prior: it has no limit.

    Args:
        space: The space ("DG", 0), scalar or not.
    """

    def __init__(self, space: fem.FunctionSpace, *, std: Any, mean: Any = 0.0) -> None:
        fields = FieldSpace(space, "the prior's space")
        if (
            space.ufl_element().is_mixed
            or space.ufl_element().degree
            or space.ufl_element().family_name != "P"
        ):
            raise InputError(f'CellPrior needs the space ("DG", 0), not {fields}')
        super().__init__(fields.unwrap(mean, "mean"))
        self._std = _positive_std(fields, std)[:, None]
        cells = Cells(space.mesh)
        self._labels = np.empty(fields.local_size, dtype=np.uint64)
        labels = node_labels(cells, space.ufl_element().basix_element, space.dofmap.bs)
        self._labels[cell_dofs(space, slice(cells.count)).ravel()] = labels.ravel()

    def mass(self, whitened: Block) -> Block:
        return Block(self.space, whitened.expect(self.space, dual=False), dual=True)

    def root(self, loads: Block) -> Block:
        return Block(self.space, self._std * loads.expect(self.space, dual=True))

    def root_transpose(self, gradients: Block) -> Block:
        return self.root(gradients)

    def whiten(self, parameter: Block) -> Block:
        return (parameter - self.center) * (1 / self._std)

    def white_noise(self, key: Key, numbers: range) -> Block:
        return key.normal_block(self.space, self._labels, numbers)

    def _compute_variances(self) -> Array:
        return self._std[:, 0] ** 2


def _boundary(domain: mesh.Mesh) -> ufl.Measure:
    """ds on the facets that have one cell. On a 1D submesh, DOLFINx also counts those between two ranks."""
    dim = domain.topology.dim
    domain.topology.create_connectivity(dim - 1, dim)
    facets = domain.topology.index_map(dim - 1)
    of_cells = domain.topology.connectivity(dim, dim - 1)
    owned = of_cells.array[: of_cells.offsets[domain.topology.index_map(dim).size_local]]
    cells = la.vector(facets)
    cells.array[:] = np.bincount(owned, minlength=len(cells.array))
    cells.scatter_reverse(la.InsertMode.add)
    outer = np.flatnonzero(cells.array[: facets.size_local] == 1).astype(np.int32)
    return ufl.Measure("ds", domain, 1, subdomain_data=mesh.meshtags(domain, dim - 1, outer, 1))


def _positive_std(space: FieldSpace, std: Any) -> Array:
    values = space.unwrap(std, "std").array[:, 0]
    if (least := space.comm.allreduce(values.min(initial=np.inf), MPI.MIN)) <= 0:
        raise InputError(f"std must be positive, but reaches {least:g}")
    return values


def _lagrange(space: fem.FunctionSpace) -> FieldSpace:
    fields, element = FieldSpace(space, "the prior's space"), space.ufl_element()
    if element.is_mixed or element.element_family != basix.ElementFamily.P or element.discontinuous:
        raise InputError(f"this prior needs a continuous Lagrange space, not {fields}")
    if element.is_symmetric:
        raise InputError("this prior takes no symmetric tensors; use a vector of their components")
    return fields
