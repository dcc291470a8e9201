"""Conjugate gradients for I + compact operators, with a preconditioner that learns from each solve."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from mpi4py import MPI
from scipy.linalg import cholesky
from scipy.linalg.lapack import dtrtri

from infdim_bayes.errors import SolveError
from infdim_bayes.linalg.blocks import Block, Operator
from infdim_bayes.linalg.eigen import STIFF, factored_spectrum, gram, principal_axes, shared_eigh
from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.collectives import arrays_from_root
from infdim_bayes.runtime.stored_names import stored_as

MAX_DIRECTIONS = 300
"""The most search directions that a preconditioner remembers. Each takes two vectors, so this bounds its memory."""
ENERGY_FRACTION = 0.1
"""The fraction of the attainable decrease of the quadratic that a solve may leave, by the preconditioner's estimate."""
WIDE = 1024
"""A factor with more columns is inverted by Cholesky's factorisation, which is ten times faster than by eigenpairs."""


def inverse_root(comm: MPI.Comm, gram: Array, shift: float) -> Array:
    """Return C such that C C' is the inverse of `shift` I plus a Gram matrix, of which the lower triangle is read."""

    def inverted() -> tuple[Array]:
        shifted = np.array(gram, order="F")
        shifted[np.diag_indices(len(gram))] += shift + 1e-15 * len(gram) * gram.diagonal()  # against rounding
        root = cholesky(shifted, lower=True, overwrite_a=True, check_finite=False)
        return (dtrtri(root, lower=True, overwrite_c=True)[0] if len(root) else root,)

    return arrays_from_root(comm, inverted)[0].T


@stored_as("Preconditioner", "mass", "factor", "core", "updates")
@dataclass(frozen=True)
class Preconditioner:
    """An approximate inverse, positive definite in the inner product `mass`.

    It is (I + F F*)^-1 for a low-rank F, followed by one block BFGS update for each earlier solve.
    """

    mass: Operator
    factor: Block
    core: Array  # C, with C C' = (I + F* F)^-1; its columns are eigenvectors if F is very large
    updates: tuple[tuple[Block, Block], ...] = ()  # conjugate directions of unit curvature, and their images

    @staticmethod
    def of(factor: Block, mass: Operator) -> "Preconditioner":
        """Return (I + F F*)^-1, which is applied by the Woodbury identity."""
        matrix = gram(factor, mass)
        if factor.width > WIDE and np.trace(matrix) < 1e3 * STIFF:
            return Preconditioner(mass, factor, inverse_root(factor.space.comm, matrix, 1.0))
        values, vectors = shared_eigh(factor.space.comm, matrix)
        if values.max(initial=0.0) > 1e3 * STIFF:
            spectrum = factored_spectrum(factor, mass, 1e-3, None)
            factor, values = spectrum.vectors * np.sqrt(spectrum.values), spectrum.values
            vectors = np.eye(len(values))
        return Preconditioner(mass, factor, vectors / np.sqrt(1 + np.maximum(values, 0.0)))

    @cached_property
    def largest(self) -> float:
        """The largest eigenvalue of I + F F*, or a rough one where the `core` is triangular."""
        return float(np.linalg.norm(self.core, axis=0).min(initial=1.0) ** -2)

    def __call__(self, residual: Block) -> Block:
        coefficients = []
        for directions, images in reversed(self.updates):
            coefficients.append(directions.pair(self.mass(residual)))
            residual = residual - images @ coefficients[-1]
        result = self._woodbury(residual) if self.factor.width else residual
        for (directions, images), coefficient in zip(self.updates, reversed(coefficients), strict=True):
            result = result + directions @ (coefficient - images.pair(self.mass(result)))
        return result

    def _woodbury(self, block: Block) -> Block:
        """Apply (I + F F*)^-1. Where the subtraction would leave no digits, apply its square root twice."""
        is_stiff = self.largest > 1e3 * STIFF
        for gains in [1 / (1 + np.linalg.norm(self.core, axis=0)[:, None])] * 2 if is_stiff else [1.0]:
            block = block - self.factor @ (
                self.core @ (gains * (self.core.T @ self.factor.pair(self.mass(block))))
            )
        return block

    def scaled(self, ratio: float) -> "Preconditioner":
        """Return the preconditioner for I + `ratio` H, where this one is for I + H."""
        updates = []
        for directions, images in self.updates:
            images = directions + ratio * (images - directions)
            values, axes = shared_eigh(images.space.comm, images.pair(self.mass(directions)))
            conjugate = axes[:, values > 1e-12 * values[0]] / np.sqrt(values[values > 1e-12 * values[0]])
            if conjugate.size:  # where H is indefinite, no direction may be left with positive curvature
                updates.append((directions @ conjugate, images @ conjugate))
        return replace(Preconditioner.of(np.sqrt(ratio) * self.factor, self.mass), updates=tuple(updates))

    def updated(self, directions: Block, images: Block) -> "Preconditioner":
        """Return the preconditioner that has also learned these conjugate directions and their images."""
        updates = (*self.updates, (directions, images))
        while sum(block.width for block, _ in updates) > MAX_DIRECTIONS:
            updates = updates[1:]
        return replace(self, updates=updates)


@dataclass(frozen=True)
class CGResult:
    """The outcome of one solve by conjugate gradients."""

    solution: Block
    iterations: int
    residual_norm: float
    negative_curvature: Block | None  # a direction whose curvature is not positive, if one was met
    preconditioner: Preconditioner  # having learned from this solve


def conjugate_gradients(
    operator: Operator,
    load: Block,
    preconditioner: Preconditioner,
    *,
    goal: float,
    floor: float,
    limit: int,
    energy_floor: float = np.inf,
) -> CGResult:
    """Solve until the curvature is not positive, `limit` iterations are spent, or the residual is small.

    The residual alone shows little but the few largest eigenvalues. So a norm of `floor` is enough once the
    error's energy norm is at most `energy_floor`, and one of `goal` once its energy is small beside the solution's.

    Each direction is made conjugate to all earlier ones. With eigenvalues spread over many decades, plain
    CG loses conjugacy and finds the same large ones again and again.
    """
    mass, space = preconditioner.mass, load.space
    directions, images = space.zeros(limit), space.zeros(limit)
    solution, residual = space.zeros(), load
    size = float(np.sqrt(residual.pair(mass(residual)).item()))
    count, energy, negative_curvature = 0, 0.0, None
    while size > min(floor, energy_floor) and count < limit:
        direction = preconditioner(residual)
        if size <= max(goal, floor):
            error = direction.pair(mass(residual)).item()
            if (size <= goal and error <= ENERGY_FRACTION * energy) or (
                size <= floor and error <= energy_floor**2
            ):
                break
        for _ in range(2):
            direction = direction - directions[:count] @ images[:count].pair(mass(direction))
        image, dual = operator(direction), mass(direction)
        curvature = image.pair(dual).item()
        if not curvature > 1e-8 * direction.pair(dual).item():
            negative_curvature = direction
            break
        length = residual.pair(dual).item() / curvature
        energy += length**2 * curvature
        solution, residual = solution + length * direction, residual - length * image
        size = float(np.sqrt(residual.pair(mass(residual)).item()))
        directions.array[:, [count]] = direction.array / np.sqrt(curvature)
        images.array[:, [count]] = image.array / np.sqrt(curvature)
        count += 1
    if count and negative_curvature is None:
        preconditioner = preconditioner.updated(directions[np.arange(count)], images[np.arange(count)])
    return CGResult(solution, count, size, negative_curvature, preconditioner)


def block_conjugate_gradients(
    operator: Operator,
    loads: Block,
    preconditioner: Operator,
    mass: Operator,
    limit: float,
    room: float,
    watch: Callable[[Block, float], None],
) -> Block:
    """Solve for several loads in one Krylov space (O'Leary 1980), for a positive definite operator.

    Directions that depend on the others are dropped, so loads may converge at different times.

    Args:
        limit: The solve ends when the residuals' Frobenius norm, in the preconditioner's metric, is at most this; or
            when rounding leaves no new direction.
        room: So many of the first directions are kept, and all later ones are made conjugate to them. They hold the
            largest eigenvalues, which rounding would otherwise bring back again and again.
        watch: Is shown the solutions so far and that norm, before each product.
    """
    solutions, residuals = loads.space.zeros(loads.width), loads
    earlier: list[tuple[Block, Block]] = []  # directions of unit curvature, and their images
    while True:
        guesses = preconditioner(residuals)
        if (size := float(np.sqrt(abs(guesses.pair_columns(mass(residuals)).sum())))) <= limit:
            return solutions
        if not np.isfinite(size):
            raise SolveError("a product with the Hessian is not finite")
        watch(solutions, size)
        for least in (0.0, 0.25):  # the second pass removes what rounding left of the first
            for directions, images in earlier:
                guesses = guesses - directions @ images.pair(mass(guesses))
            guesses = principal_axes(guesses, mass, least)[0]
        if not guesses.width:
            return solutions
        if sum(directions.width for directions, _ in earlier) > room:
            earlier.pop()
        images = operator(guesses)
        curvatures, axes = shared_eigh(loads.space.comm, images.pair(mass(guesses)))
        conjugate = axes / np.sqrt(np.maximum(curvatures, 1e-15 * curvatures[0]))
        earlier.append((guesses @ conjugate, images @ conjugate))
        for directions, images in earlier:
            lengths = directions.pair(mass(residuals))
            solutions, residuals = solutions + directions @ lengths, residuals - images @ lengths
