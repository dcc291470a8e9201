"""Leapfrog steps in one medium, and their way back within a memory budget. `kernels` describes the scheme."""

import weakref
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
from scipy.sparse import csr_array

from infdim_bayes.core.models.revolve import Trajectory
from infdim_bayes.extend import Array
from infdim_bayes.linalg.blocks import slices
from infdim_bayes.physics.seismic.kernels import Coefficients, ImageArrays, ProbeArrays, Q, U
from infdim_bayes.physics.seismic.spectral_elements import SpectralElements
from infdim_bayes.runtime.collectives import allreduce_sum
from infdim_bayes.runtime.simd import LANES, aligned_zeros

LANCZOS_STEPS = 40
"""This many steps of Lanczos's method estimate the highest frequency.

On a few hundred cells of degree 4, 10 steps fell short by up to 0.4 %, and 40 by under 1e-8. The time step allows 2 %.
"""


class Material(NamedTuple):
    """These are the material's values at the quadrature points, a change of them, or a gradient in them.

    The stiffness, the mass and the damping are linear in them.
    """

    lame: Any
    shear: Any
    density: Any
    p_impedance: Any
    s_impedance: Any


class ElasticOperator:
    """This holds the stiffness K, the diagonal mass M and the damping C of M u'' + C u' + K u = f in a material."""

    def __init__(self, elements: SpectralElements, material: Material) -> None:
        self.elements, dim, points = elements, elements.dim, elements.damped_points
        self.moduli = elements.grouped(np.stack([-elements.volumes * each for each in material[:2]], axis=-1))
        nodes = elements.nodes.ravel()
        self.mass = elements.assembled(nodes, (elements.volumes * material.density).reshape(-1, 1))[:, 0]
        impedances = np.stack([each.ravel()[points] for each in material[3:]], axis=1)
        dashpots = np.einsum("pk,pkij->pij", impedances, elements.dashpots).reshape(-1, dim * dim)
        damping = elements.assembled(nodes[points], dashpots, elements.first_damped)
        self.damping = damping.reshape(-1, dim, dim)

    def coefficients(self, step: float, change: "ElasticOperator | None" = None) -> list[Coefficients]:
        """Return the scheme's coefficients for this time step, followed by their derivatives along any `change`."""
        inverse_mass, damped = step**2 / self.mass, slice(self.elements.first_damped, None)
        scale = inverse_mass[damped, None, None] / (2 * step)
        damping = np.linalg.inv(np.eye(self.elements.dim) + scale * self.damping)
        both = [Coefficients(self.moduli, inverse_mass, damping)]
        if change:
            growth = change.mass / self.mass
            rate = scale * (change.damping - growth[damped, None, None] * self.damping)
            both.append(Coefficients(change.moduli, -growth * inverse_mass, -damping @ rate @ damping))
        return both

    def highest_frequency(self, start: Array) -> float:
        """Estimate the largest angular eigenfrequency from below, by Lanczos's method from this displacement."""
        elements, product = self.elements, Stiffness(self)
        roots = np.sqrt(self.mass)[:, None].repeat(elements.dim, axis=1)  # broadcasting a short axis is slow
        is_owned = np.ones_like(roots)
        is_owned[elements.halo[elements.first_ghost :]] = 0.0

        def dot(a: Array, b: Array) -> float:
            return float(allreduce_sum(elements.comm, np.vdot(a * is_owned, b)))

        now, before, diagonal, off_diagonal = start / np.sqrt(dot(start, start)), 0 * start, [], [0.0]
        for _ in range(LANCZOS_STEPS):
            residual = product(now / roots) / roots - off_diagonal[-1] * before
            diagonal.append(dot(residual, now))
            residual -= diagonal[-1] * now
            off_diagonal.append(np.sqrt(dot(residual, residual)))
            if not off_diagonal[-1] > 1e-10 * diagonal[0]:
                break
            now, before = residual / off_diagonal[-1], now
        return float(np.sqrt(scipy.linalg.eigvalsh_tridiagonal(diagonal, off_diagonal[1:-1])[-1]))


type Probes = tuple[csr_array, Array]
"""A matrix has a row on the displacement for each source or receiver. An array has their values, by step and row."""


def at_rest(elements: SpectralElements, fields: int = 1) -> Array:
    """Return the states of fields at rest, by field, displacement or momentum, node and component."""
    return aligned_zeros(fields, 2, elements.count, elements.dim)


def _new_tapes(elements: SpectralElements, rows: int, fields: int) -> Array:
    return aligned_zeros(rows, fields, elements.count - elements.first_damped, elements.dim)


class Images:
    """These are the zero-lag correlations of the forward and the adjoint field, which give the gradient.

    Args:
        has_mass: Whether the gradient in the density is wanted.
    """

    def __init__(self, elements: SpectralElements, has_mass: bool) -> None:
        self._elements, self._has_mass = elements, has_mass
        self.arrays = ImageArrays(
            moduli=aligned_zeros(elements.groups, elements.nodes.shape[1], 2, LANES),
            mass=aligned_zeros(elements.count if has_mass else 0),
            damping=aligned_zeros(elements.count - elements.first_damped, elements.dim, elements.dim),
        )

    def gradient(self, step: float) -> Material:
        """Return the gradient in the material, for sweeps with this time step."""
        elements, points, sums = self._elements, self._elements.damped_points, self.arrays
        moduli, volumes = elements.ungrouped(sums.moduli), elements.volumes
        density = sums.mass[elements.nodes] * volumes / step**2 if self._has_mass else 0 * volumes
        damping = sums.damping[elements.nodes.ravel()[points] - elements.first_damped] / (2 * step)
        impedances = (
            np.bincount(points, each, volumes.size).reshape(volumes.shape)
            for each in np.einsum("pij,pkij->kp", damping, elements.dashpots)
        )
        return Material(-volumes * moduli[..., 0], -volumes * moduli[..., 1], density, *impedances)


_NO_IMAGES = ImageArrays(np.zeros((0, 0, 0, 0)), np.zeros(0), np.zeros((0, 0, 0)))
_NO_TAPES = np.zeros((0, 0, 0, 0))


def _on_states(probes: Mapping[int, Probes], part: int, size: int) -> ProbeArrays:
    """Stack the probes of the numbered fields into one matrix, on that part of their flattened states."""
    starts, columns, weights = [np.zeros(1, int)], [np.zeros(0, int)], [np.zeros(0)]
    for field, (rows, _) in probes.items():
        starts.append(sum(map(len, columns)) + rows.indptr[1:])
        columns.append((2 * field + part) * size + rows.indices.astype(int))
        weights.append(rows.data)
    # One array of values is not copied, since the steps fill in that of the receivers.
    values = [each for _, each in probes.values()] or [np.zeros((0, 0))]
    return ProbeArrays(
        np.concatenate(starts).astype(np.uint64),
        np.concatenate(columns).astype(np.uint64),
        np.concatenate(weights),
        np.hstack(values) if len(values) > 1 else values[0],
    )


class Sweep:
    """A sweep steps several fields together: the bases, and then their tangents in the same order.

    Args:
        coefficients: Those of the medium and, if the fields have tangents, their derivatives.
        loads: The forces, by the number of the field that they act on.
        reads: The receivers of the last field, whose values the steps fill in.
        images: Where to add the fields' products. The bases are then the reversed forward field and the adjoint.
    """

    def __init__(
        self,
        elements: SpectralElements,
        coefficients: Sequence[Coefficients],
        loads: Mapping[int, Probes],
        reads: Probes | None = None,
        images: Images | None = None,
    ) -> None:
        bases = 2 if images else 1
        count, size = bases * len(coefficients), elements.count * elements.dim
        self._elements, self._buffer = elements, elements.buffer(count * elements.dim)
        self._arguments = (
            elements.arrays,
            coefficients[0],
            coefficients[-1],
            bases,
            _on_states(loads, Q, size),
            _on_states({count - 1: reads} if reads else {}, U, size),
            images.arrays if images else _NO_IMAGES,
            elements.workspace,
            self._buffer.array.reshape(-1, count, elements.dim),
            _new_tapes(elements, 1, count)[0],
        )

    def run(self, states: Array, steps: range, tapes: Array = _NO_TAPES, first_row: int = 0) -> None:
        """Advance the states in place. The rows of the tapes start at `first_row`, and go the way that the steps do."""
        assert states.flags.c_contiguous, "the views below must not be copies"
        views = states.reshape(len(states), 2, -1), states.ravel()
        limits = steps.start, steps.stop, steps.step
        for _ in self._elements.kernel(*self._arguments, *views, tapes, limits, first_row - steps.start):
            self._elements.exchange(self._buffer)


class Stiffness:
    """This is the product with the stiffness matrix, taken as one step from rest in which nothing moves."""

    def __init__(self, operator: ElasticOperator) -> None:
        elements = operator.elements
        no_damping = np.eye(elements.dim) + 0 * operator.damping
        coefficients = Coefficients(operator.moduli, np.zeros(elements.count), no_damping)
        self._states, self._sweep = at_rest(elements), Sweep(elements, [coefficients], {})

    def __call__(self, displacement: Array) -> Array:
        self._states[0, U], self._states[0, Q] = displacement, 0.0
        self._sweep.run(self._states, range(1))
        return -self._states[0, Q]


class TapePlan(NamedTuple):
    """This says how many steps one tape holds, and how many checkpoints are kept to make the other tapes from."""

    length: int
    slots: int

    @staticmethod
    def within(memory: float, steps: int, state: float, row: float) -> "TapePlan":
        """Return the plan that fits the `memory`, given the bytes of one `state` and of one `row` of a tape.

        If one tape cannot hold all steps, the tapes and the checkpoints each get half of the memory.
        """
        if (steps + 1) * row + 2 * state <= memory:
            return TapePlan(steps, 2)
        # The last tape stays, beside the one in use.
        length = max(int(memory / 4 / row) - 1, 1) if row else steps
        return TapePlan(length, int(memory / 2 / (state + row)))


type Snapshot = tuple[Array, Array]
"""A checkpoint holds the states of the fields, and the last moves of their damped nodes."""


class ForwardHistory:
    """The forward field of one source is run once here, and can then be run backwards any number of times.

    Args:
        coefficients: Those of the medium and, if the field is to have a tangent, their derivatives.
        loads: The forces of the source.
        reads: The receivers, which record the first run only.
    """

    def __init__(
        self,
        elements: SpectralElements,
        coefficients: Sequence[Coefficients],
        loads: Probes,
        reads: Probes | None,
        steps: int,
        plan: TapePlan,
    ) -> None:
        self._elements, self._coefficients, self._loads = elements, coefficients, loads
        self._spans = [range(part.start, part.stop) for part in slices(steps, plan.length)]
        self._sweep = Sweep(elements, coefficients, {0: loads}, reads)
        first = at_rest(elements, len(coefficients)), _new_tapes(elements, 1, len(coefficients))[0]
        # A cycle would keep the tapes until a collection.
        advance = partial(ForwardHistory._advance, weakref.proxy(self))
        self._checkpoints = Trajectory(first, len(self._spans), advance, plan.slots)
        for _ in self._checkpoints.fill():
            pass
        self._sweep = Sweep(elements, coefficients, {0: loads})

    def _run(self, number: int, before: Snapshot) -> tuple[Array, Array]:
        """Run the span with this number, which counts from 1, and return the states at its end and its tapes."""
        span, fields = self._spans[number - 1], len(self._coefficients)
        states, tapes = at_rest(self._elements, fields), _new_tapes(self._elements, len(span) + 1, fields)
        states[:], tapes[0] = before
        self._sweep.run(states, span, tapes, 1)
        return states, tapes

    def _advance(self, number: int, before: Snapshot) -> Snapshot:
        states, tapes = self._run(number, before)
        if number == len(self._spans):
            self._last = states, tapes
        return states, tapes[-1].copy()

    def _turn(self, states: Array, last_moves: Array) -> None:
        """Negate the momenta and take back the last move, after which the steps run backwards in time."""
        first = self._elements.first_damped
        states[:, Q] *= -1
        for order, each in enumerate(self._coefficients):  # a tangent moves by w q + dw q_base
            states[order:, U, :first] += (
                each.inverse_mass[:first, None] * states[: len(states) - order, Q, :first]
            )
        states[:, U, first:] -= last_moves

    def reverse(self, loads: Sequence[Probes], images: Images) -> None:
        """Solve the adjoint equation for these loads on the adjoint and on its tangent, and add to the images."""
        all_loads = {0: self._loads} | {2 * order + 1: each for order, each in enumerate(loads)}
        sweep = Sweep(self._elements, self._coefficients, all_loads, images=images)
        states = at_rest(self._elements, 2 * len(loads))
        for number, before, _ in self._checkpoints.backwards(len(self._spans)):
            span = self._spans[number - 1]
            states[::2], tapes = self._last if number == len(self._spans) else self._run(number, before)
            self._turn(states[::2], tapes[-1])
            sweep.run(states, span[::-1], tapes, len(span) - 1)
            del tapes  # the next span's take their place
