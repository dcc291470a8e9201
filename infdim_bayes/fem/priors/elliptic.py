"""Gaussian priors on meshes, from elliptic equations that are driven by white noise."""

from functools import cached_property, partial
from numbers import Real
from typing import Literal

import numpy as np
import scipy.sparse
import ufl
from dolfinx import fem
from ufl.core.expr import Expr

from infdim_bayes.core.distributions.base import FieldLike
from infdim_bayes.core.distributions.prior import Prior
from infdim_bayes.core.distributions.variation.precision import Precision, precision_of
from infdim_bayes.errors import InputError, RangeError
from infdim_bayes.fem.field_space import FieldSpace
from infdim_bayes.fem.forms import MatrixForm
from infdim_bayes.fem.geometry.cell_maps import Cells
from infdim_bayes.fem.priors.coefficients import anisotropy_coefficient, positive_std, scalar_coefficient
from infdim_bayes.fem.priors.slab import ROBIN_DIVISOR
from infdim_bayes.fem.priors.sparse_power import sparse_power
from infdim_bayes.fem.priors.walls import adapted_walls, boundary, is_thick_box
from infdim_bayes.fem.priors.white_noise import WhiteNoise
from infdim_bayes.linalg.blocks import Block
from infdim_bayes.linalg.random import Key
from infdim_bayes.linalg.solvers.fractional import NEAR_ONE, FractionalInverse
from infdim_bayes.linalg.solvers.multifrontal.selected_inverse import (
    covariance_diagonal,
    functional_variances,
)
from infdim_bayes.linalg.solvers.petsc_options import PetscOptions, collect_options
from infdim_bayes.linalg.solvers.selection import SolverChoice, SolverPolicy
from infdim_bayes.linalg.solvers.solver import Solver
from infdim_bayes.linalg.sparse import scale_mat
from infdim_bayes.runtime.checks import Array, positive_number
from infdim_bayes.runtime.collectives import all_ranks

HALF_SPACE = 'robin="half_space"'
"""This argument gives the `MaternPrior` that was the default before its walls were adapted to thin domains."""


class _SquaredInversePrior(Prior):
    """This prior has the covariance S K M K S, with S diagonal, K = (M^-1 A)^-power M^-1 and A as for
    `EllipticPrior`.

    On an interval, M may have `end_masses`, which stand for the line beyond its ends. In a thin domain, the
    integrals of both A and M may have a `weight`, which is constant on each cell.
    """

    def __init__(
        self,
        space: FieldSpace,
        *,
        diffusion: Expr,
        reaction: Expr | float,
        robin: Expr,
        mean: FieldLike,
        solver: SolverChoice,
        variance_error: float,
        petsc_options: PetscOptions | None,
        power: float = 1.0,
        end_masses: Expr | None = None,
        weight: fem.Function | None = None,
    ) -> None:
        super().__init__(space.unwrap(mean, "mean"))
        space.require_alike()
        self._fields, self._power = space, power
        policy = _policy(solver, petsc_options)
        wanted = positive_number("variance_error", variance_error)
        self._scale: Array | None = None

        cells = Cells(space.mesh)
        self._degree = 2 * space.functions.ufl_element().degree
        self._degree += 0 if cells.is_affine else cells.dim * cells.element.degree - 1
        u, v = ufl.TrialFunction(space.functions), ufl.TestFunction(space.functions)
        dx, ds = (measure(degree=self._degree + 2) for measure in (ufl.dx, boundary(space.mesh)))
        volume = ufl.inner(ufl.dot(ufl.grad(u), diffusion), ufl.grad(v)) + reaction * ufl.inner(u, v)
        self._cell_weights: Array | None = None if weight is None else weight.x.array
        w = 1 if weight is None else weight
        stiffness = w * volume * dx + w * robin * ufl.inner(u, v) * ds
        self._stiffness = MatrixForm(stiffness, space, space).assemble()
        mass, self._end_roots = w * ufl.inner(u, v) * ufl.dx(degree=self._degree), None
        if end_masses is not None:
            ends = end_masses * ufl.inner(u, v) * ds
            mass += ends
            self._end_roots = np.sqrt(MatrixForm(ends, space, space).assemble().diagonal())[:, None]
        self._mass = MatrixForm(mass, space, space).assemble()

        self._solver = Solver(self._stiffness, policy)
        self._solver.factor()
        self._solver.require_regular()
        self._fractional = (
            None if power == 1 else FractionalInverse(self._solver, self._mass, power, cells.dim)
        )
        self._solve = (self._fractional or self._solver).solve
        self.variance_error = wanted if policy.is_large(space) else 0.0

    def mass(self, whitened: Block) -> Block:
        return self._mass @ whitened

    def root(self, loads: Block) -> Block:
        shifts = self._fields.groups.share(self._solve, loads)
        if self._scale is not None:
            shifts.array *= self._scale
        return shifts

    def root_transpose(self, gradients: Block) -> Block:
        loads = gradients if self._scale is None else gradients * self._scale
        return self._fields.groups.share(self._solve, loads)

    def whiten(self, shifts: Block) -> Block:
        solver = Solver(self._mass, SolverPolicy("the mass matrix", {"ksp_type": "cg", "pc_type": "jacobi"}))
        solver.factor()
        shifts = shifts if self._scale is None else shifts * (1 / self._scale)
        return (
            self._fractional.undo(shifts, self._fractional.undo_steps(solver))
            if self._fractional
            else solver.solve(self._stiffness @ shifts)
        )

    def precision(self) -> Precision:
        """Return the precision S^-1 M (M^-1 A)^(2 power) S^-1. In its sparse form, M is lumped."""
        stiffness, mass, fractional = self._stiffness, self._mass, self._fractional
        (solver := Solver(mass, SolverPolicy("the mass matrix", {}))).factor()
        steps = list(fractional.undo_steps(solver)) if fractional else []
        scale = np.ones((self.space.local_size, 1)) if self._scale is None else 1 / self._scale

        def whiten(shifts: Block) -> Block:
            shifts = shifts * scale
            return fractional.undo(shifts, steps) if fractional else solver.solve(stiffness @ shifts)

        def load(whitened: Block) -> Block:
            return (mass @ fractional.undo(whitened, steps) if fractional else stiffness @ whitened) * scale

        matrix = sparse_power(stiffness, mass, 2 * self._power)
        return Precision(scale_mat(matrix, scale[:, 0], scale[:, 0]), whiten, load)

    def white_noise(self, key: Key, numbers: range) -> Block:
        noise = self._noise(key, numbers)
        if self._end_roots is not None:
            noise.array += self._end_roots * key.normal_block(self.space, ~self.space.labels, numbers).array
        return noise

    def cheap_noise(self, key: Key, numbers: range) -> Block:
        return self._noise.signs(key, numbers) if self._end_roots is None else self.white_noise(key, numbers)

    @cached_property
    def _noise(self) -> WhiteNoise:
        return WhiteNoise(self._fields, self._degree, self._cell_weights)

    def compute_variances(self) -> Array:
        if self.variance_error:
            return self.estimate_variances(lambda noise: noise, error=self.variance_error)
        return self.exact_variances

    @cached_property
    def _diagonal(self) -> Array:
        """Return the diagonal of K M K, by selected inversion."""
        if self._fractional:
            return self._fractional.variances(self._fractional.terms)
        return covariance_diagonal(self._solver, self._mass)

    @property
    def exact_variances(self) -> Array:
        return self._diagonal if self._scale is None else self._scale[:, 0] ** 2 * self._diagonal

    def variances_of(self, part: str, weights: scipy.sparse.csr_array) -> Array:
        if self._scale is not None:
            scale = np.concatenate(self.space.comm.allgather(self._scale[:, 0]))
            weights = weights @ scipy.sparse.diags_array(scale)
        terms = self._fractional.terms if self._fractional else [(1.0, 0.0)]
        return functional_variances(self._stiffness, self._mass, terms, weights)


precision_of.register(_SquaredInversePrior, _SquaredInversePrior.precision)


class EllipticPrior(_SquaredInversePrior):
    """This is the bi-Laplacian prior (Bui-Thanh, Ghattas, Martin and Stadler, 2013), with covariance A^-1 M A^-1.

    M is the mass matrix, and A is the matrix of

        gamma (anisotropy grad m, grad v) + delta (m, v) + robin <m, v>,

    with the last term over the boundary. Every coefficient, and the mean, may be a number, a function of x, a
    `Function` or a UFL expression.

    Args:
        space: A continuous Lagrange space. The components of a vector are independent.
        gamma: The positive diffusion coefficient.
        delta: The reaction coefficient, which is at least 0. The correlation length goes with sqrt(gamma / delta).
        anisotropy: A symmetric positive definite matrix. By default, the identity.
        robin: The Robin coefficient: by default sqrt(gamma delta) / 1.42. Zero gives the natural boundary
            condition.
        mean: The mean.
        solver: How to solve with the elliptic operator: "direct", "iterative", or "auto", which chooses by its
            size.
        variance_error: The relative standard error of variances, which are estimated where the operator is not
            factored.
        petsc_options: Options for those solves, without a prefix.

    Raises:
        InputError: If the space is not a continuous Lagrange one with values at nodes, or a coefficient is out of
            range.
        SolveError: If A is singular, as with `delta` and `robin` both zero.
    """

    def __init__(
        self,
        space: fem.FunctionSpace,
        *,
        gamma: FieldLike,
        delta: FieldLike,
        anisotropy: FieldLike | None = None,
        robin: FieldLike | None = None,
        mean: FieldLike = 0.0,
        solver: SolverChoice = "auto",
        variance_error: float = 0.05,
        petsc_options: PetscOptions | None = None,
    ) -> None:
        fields = _lagrange(space)
        self.arguments = {
            "gamma": gamma,
            "delta": delta,
            "anisotropy": anisotropy,
            "robin": robin,
            "mean": mean,
        }
        diffusivity = scalar_coefficient(fields, "gamma", gamma)
        reaction = scalar_coefficient(fields, "delta", delta, may_vanish=True)
        if robin is None:
            robin = ufl.sqrt(diffusivity * reaction) / ROBIN_DIVISOR
        else:
            robin = scalar_coefficient(fields, "robin", robin, may_vanish=True)
        diffusion = diffusivity * anisotropy_coefficient(fields, anisotropy)
        super().__init__(
            fields,
            diffusion=diffusion,
            reaction=reaction,
            robin=robin,
            mean=mean,
            solver=solver,
            variance_error=variance_error,
            petsc_options=petsc_options,
        )


class MaternPrior(_SquaredInversePrior):
    """This prior is a Matern field with the given `std` at every node.

    It takes the field's SPDE form (Lindgren, Rue and Lindstrom, 2011). The elliptic prior with that correlation is
    divided by its own exact standard deviation (Daon and Stadler, 2018), which removes the effect of walls,
    corners, curvature and cell size on the variance. Every coefficient, and the mean, may be a number, a function
    of x, a `Function` or a UFL expression.

    Args:
        space: A continuous Lagrange space. The components of a vector are independent.
        std: The standard deviation.
        length: The correlation length sqrt(8 nu) / kappa, at which the correlation has fallen to about 0.13.
        smoothness: nu, up to 4. The default, 2 - d / 2 on a d-dimensional mesh, is several times cheaper than
            others.
        anisotropy: A matrix. Along an eigenvector with eigenvalue s, the length is sqrt(s) times `length`.
        robin: "adaptive" suits the boundary condition to the domain's thickness, so that `length` holds along thin
            domains too. "half_space" takes that of a lone flat wall everywhere. They agree in thick domains.
        mean: The mean.
        solver: How to solve with the elliptic operator: "direct", "iterative", or "auto", which chooses by its
            size.
        variance_error: The relative standard error of variances, which are estimated where the operator is not
            factored.
        petsc_options: Options for those solves, without a prefix.

    Raises:
        InputError: If the space is not a continuous Lagrange one with values at nodes, or an argument is out of
            range.
        SolveError: If the length is so far beyond the mesh's size that the operator is singular to rounding.
    """

    def __init__(
        self,
        space: fem.FunctionSpace,
        *,
        std: FieldLike,
        length: FieldLike,
        smoothness: float | None = None,
        anisotropy: FieldLike | None = None,
        robin: Literal["adaptive", "half_space"] = "adaptive",
        mean: FieldLike = 0.0,
        solver: SolverChoice = "auto",
        variance_error: float = 0.05,
        petsc_options: PetscOptions | None = None,
    ) -> None:
        fields = _lagrange(space)
        self.arguments = {"std": std, "length": length, "anisotropy": anisotropy, "mean": mean}
        self._std = positive_std(fields, std)
        dim = space.mesh.topology.dim
        nu = 2 - dim / 2 if smoothness is None else positive_number("smoothness", smoothness)
        if nu > 4:
            raise RangeError(f"smoothness must be at most 4, not {nu:g}")
        if smoothness is not None:
            self.arguments["smoothness"] = smoothness
        if not isinstance(robin, str) or robin not in ("adaptive", "half_space"):
            raise InputError(f"robin must be 'adaptive' or 'half_space', not {robin!r}")
        uniform_length = float(length) if isinstance(length, Real) and anisotropy is None else None
        local_length = scalar_coefficient(fields, "length", length)
        kappa, power = np.sqrt(8 * nu) / local_length, nu / 2 + dim / 4
        theta, normal = anisotropy_coefficient(fields, anisotropy), ufl.FacetNormal(space.mesh)
        # This keeps the variance level where kappa varies. A fractional power needs the spectrum above 1 instead.
        delta = kappa ** (dim / 2) if power == 1 else 1.0
        stretch = ufl.sqrt(ufl.dot(normal, theta * normal))
        coefficient, end_masses, weight = delta / kappa * stretch / ROBIN_DIVISOR, None, None
        if robin == "half_space":
            self.arguments["robin"] = robin
        elif not (uniform_length and is_thick_box(space.mesh, uniform_length)) and (
            walls := adapted_walls(fields, nu, local_length, theta, partial(_policy, solver, petsc_options))
        ):
            self.earlier_default = HALF_SPACE
            coefficient, weight = coefficient * walls.robin_factor, walls.weight
            end_masses = None if walls.tail is None else walls.tail * stretch / (2 * kappa)
        super().__init__(
            fields,
            diffusion=delta / kappa**2 * theta,
            reaction=delta,
            robin=coefficient,
            end_masses=end_masses,
            weight=weight,
            mean=mean,
            solver=solver,
            variance_error=variance_error,
            petsc_options=petsc_options,
            power=power,
        )
        self._has_requested_std = True
        self._scale = (self._std / np.sqrt(self._unscaled_variances(robin == "half_space")))[:, None]

    def _unscaled_variances(self, is_half_space: bool) -> Array:
        """Return the variances by whose roots the field is divided. They define this prior, on any number of ranks.

        A fractional power takes the rough fit wherever that is good. With the half-space condition it takes it
        wherever it is positive, as stored results need, and then reports the variances that follow from it.
        """
        if self.variance_error:
            return self.estimate_variances(lambda noise: noise, 1e-9, error=self.variance_error)
        if not self._fractional:
            return self._diagonal
        rough, comm = self._fractional.variances(self._fractional.rough_terms), self.space.comm
        if self._fractional.lowest <= NEAR_ONE:
            return rough
        if all_ranks(comm, np.allclose(rough, self._diagonal, rtol=4e-3, atol=0)):
            return rough
        if is_half_space and all_ranks(comm, (rough > 0).all()):
            self._has_requested_std = False
            return rough
        self.earlier_default = None if is_half_space else HALF_SPACE
        return self._diagonal

    def compute_variances(self) -> Array:
        return self._std**2 if self._has_requested_std else self.exact_variances


def _policy(solver: SolverChoice, petsc_options: PetscOptions | None) -> SolverPolicy:
    hint = "Is the correlation length far larger than the mesh, or delta zero?"
    options = collect_options(petsc_options, "prior_")
    return SolverPolicy("the prior's operator", options, solver, hint)


def _lagrange(space: fem.FunctionSpace) -> FieldSpace:
    fields, element = FieldSpace(space, "the prior's space"), space.ufl_element()
    if not fields.nodal_dimension:
        raise InputError(f"this prior needs a continuous Lagrange space, not {fields}")
    if element.is_symmetric:
        raise InputError("this prior takes no symmetric tensors; use a vector of their components")
    if not fields.is_nodal:
        raise InputError(
            f"this prior needs unknowns that are values at nodes, which those of a {element.lagrange_variant.name} "
            f'basis are not; ("Lagrange", {element.degree}) holds the same functions'
        )
    return fields
