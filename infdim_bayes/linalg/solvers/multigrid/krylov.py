"""Conjugate gradients and GMRES on a panel. Each column has its own iteration, and all share the products."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
from mpi4py import MPI

from infdim_bayes.linalg.solvers.multigrid.panels import Panel, combine, inner_products, norms, panels_like
from infdim_bayes.runtime.checks import Array

MAX_CG_ITERATIONS = 120
BEST_RATE = 0.1
"""A step of CG is not expected to reduce the error by more than this. It bounds what an extrapolation can miss."""
RESTART = 40
"""GMRES returns after so many iterations, each of which keeps a panel. Stokes flow gains three digits or so in them."""


class System(Protocol):
    """This is a matrix with its preconditioner. Both write their result to `out`."""

    comm: MPI.Comm

    def multiply(self, panel: Panel, out: Panel) -> None:
        """Apply the matrix."""

    def precondition(self, loads: Panel, out: Panel) -> None:
        """Apply the approximate inverse."""


class Iterate(NamedTuple):
    """These are approximate `solutions`, with the norms of their preconditioned residuals by the recurrence."""

    solutions: Panel
    errors: Array
    iterations: int


type KrylovMethod = Callable[[System, Panel, Array], Iterate | None]
"""It takes a stack of the loads and their preconditioned images, which it overwrites, and the norms to which those
images are to fall. It gives None if it breaks down."""


def _ratio(numerators: Array | float, denominators: Array, where: np.ndarray) -> Array:
    return np.divide(numerators, denominators, out=np.zeros_like(denominators), where=where)


def conjugate_gradients(system: System, start: Panel, goals: Array) -> Iterate | None:
    """Run preconditioned CG (Hestenes and Stiefel, 1952), which breaks down at a curvature that is not positive.

    The last step's error is extrapolated from the two before it, since measuring it would cost one more cycle.
    """
    residuals, preconditioned = start
    solutions, directions, images = panels_like(residuals, 3)
    is_active, before, errors = (
        np.ones(len(goals), dtype=bool),
        np.full(len(goals), np.inf),
        np.zeros(len(goals)),
    )
    for iteration in range(1, MAX_CG_ITERATIONS + 1):
        energies, squares = inner_products(system.comm, start, preconditioned)
        now = np.sqrt(squares)
        is_active &= ~(now <= goals)
        if not is_active.any():
            return Iterate(solutions, np.minimum(now, goals), iteration - 1)
        combine(directions, _ratio(energies, before, is_active), preconditioned[None], 1.0 * is_active[None])
        system.multiply(directions, images)
        curvatures = inner_products(system.comm, images[None], directions)[0]
        if not ((curvatures > 0) & (energies > 0))[is_active].all():
            return None
        lengths, before = _ratio(energies, curvatures, is_active)[None], energies
        combine(solutions, 1.0, directions[None], lengths)
        expected, errors = now * np.clip(now / errors, BEST_RATE, 1.0), now
        is_active &= expected > goals
        if not is_active.any() or iteration == MAX_CG_ITERATIONS:
            break
        combine(residuals, 1.0, images[None], -lengths)
        system.precondition(residuals, preconditioned)
    return Iterate(solutions, np.where(is_active, expected, goals), iteration)


def gmres(system: System, start: Panel, goals: Array) -> Iterate | None:
    """Run one cycle of GMRES (Saad and Schultz, 1986), preconditioned from the left.

    Classical Gram-Schmidt takes one reduction for the whole basis. A column that has met its goal gets zeros in the
    rest of its basis.
    """
    images, width = start[0], len(goals)
    basis = panels_like(images, RESTART + 1)  # memory is taken only as it is written
    triangle, (cosines, sines) = np.zeros((RESTART, RESTART, width)), np.zeros((2, RESTART, width))
    projections, errors = np.zeros((RESTART, width)), norms(system.comm, start[1])
    is_active, count = errors > goals, 0
    combine(basis[0], 0.0, start[1:], _ratio(1.0, errors, is_active)[None])
    while is_active.any() and count < RESTART:
        known, fresh = basis[: count + 1], basis[count + 1]
        system.multiply(basis[count], images)
        system.precondition(images, fresh)
        column = inner_products(system.comm, known, fresh)
        combine(fresh, 1.0, known, -column)
        if not np.isfinite(length := norms(system.comm, fresh)).all():
            return None
        for k in range(count):
            upper, lower = column[k : k + 2]
            column[k : k + 2] = cosines[k] * upper + sines[k] * lower, cosines[k] * lower - sines[k] * upper
        pivot = np.hypot(column[count], length)
        if not pivot[is_active].all():
            return None
        cosines[count], sines[count] = (_ratio(each, pivot, is_active) for each in (column[count], length))
        column[count] = np.where(is_active, pivot, 1.0)
        triangle[: count + 1, count], projections[count] = column, cosines[count] * errors
        errors = np.where(is_active, -sines[count] * errors, errors)
        is_active = np.abs(errors) > goals
        combine(fresh, _ratio(1.0, length, is_active), known[:0], column[:0])
        count += 1
    coefficients = np.linalg.solve(
        triangle[:count, :count].transpose(2, 0, 1), projections[:count].T[..., None]
    )
    combine(images, 0.0, basis[:count], coefficients[..., 0].T)
    return Iterate(images, np.abs(errors), count)
