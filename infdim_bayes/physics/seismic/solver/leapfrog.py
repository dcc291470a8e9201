"""One wave on its way through time, what it leaves on a tape, and the longest step that is stable.

`kernels` describes the scheme. A *visit* is a step at which a wave is recorded, imaged or scattered into.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy.linalg
from scipy.sparse import csr_array

from infdim_bayes.extend import Array
from infdim_bayes.physics.seismic.solver.growth import Watch
from infdim_bayes.physics.seismic.solver.kernels.cells import strain_entries
from infdim_bayes.physics.seismic.solver.kernels.fluxes import Visit
from infdim_bayes.physics.seismic.solver.kernels.steps import ProbeArrays
from infdim_bayes.physics.seismic.solver.scheme import Material, Matrices, Scheme, WaveOperator
from infdim_bayes.physics.seismic.solver.spectral_elements import ungrouped
from infdim_bayes.runtime.collectives import allreduce_sum
from infdim_bayes.runtime.simd import aligned_zeros

AMPLITUDE = 2.0**16
"""Loads are scaled to move their nodes by about this much, so that single precision has room in any units."""

type Probes = tuple[csr_array, Array]
"""A matrix has a row on a field vector for each source or receiver. An array has their values, by step and row."""


class Snapshot(NamedTuple):
    """This is the solid at one step: what the medium multiplies in a wave, or what tests that in an adjoint wave.

    The sums of products of the two kinds are the `Images`. Any axes before those named here count snapshots.

    Attributes:
        strains: The filtered duals of the strains, or the strains, by group, point, entry and lane. Without
            attenuation a dual's first entry follows from the others, so only a *full* snapshot has it.
        inertia: The second difference of y, or u, by node and padded component. It has no nodes unless the density
            is inferred.
        drag: The sum of the moves before and after, or u, by damped node and padded component.
    """

    strains: np.ndarray
    inertia: np.ndarray
    drag: np.ndarray

    @staticmethod
    def shapes(scheme: Scheme, has_mass: bool, *, is_full: bool = False) -> list[tuple[int, ...]]:
        """Return those of one snapshot's arrays."""
        solid, (groups, points, _, lanes) = scheme.elements.solid, scheme.operator.solid.moduli.shape
        omitted = not (is_full or len(scheme.operator.relaxation.rates))
        return [
            (groups, points, strain_entries(solid.components) - omitted, lanes),
            (solid.count * has_mass, solid.width),
            (solid.first_in_layer - solid.first_damped, solid.width),
        ]

    @staticmethod
    def tape(scheme: Scheme, has_mass: bool, count: int, *, is_full: bool = False) -> "Snapshot":
        """Return room for so many snapshots."""
        shapes = Snapshot.shapes(scheme, has_mass, is_full=is_full)
        return Snapshot(*(aligned_zeros(count, *each, dtype=scheme.dtype) for each in shapes))

    def row(self, index: int) -> "Snapshot":
        """Return one snapshot of a tape."""
        return Snapshot(self.strains[index], self.inertia[index], self.drag[index])


class Images:
    """These are the zero-lag correlations of a wave and its adjoint, which give the gradient.

    Attributes:
        moduli: Those of the strains' first entries, and of their others, by group, point, modulus and lane.
        mass: Those of the inertia, by node and padded component.
        damping: Those of the adjoint's and the wave's drag, by damped node and their two padded components.
    """

    def __init__(self, scheme: Scheme, has_mass: bool) -> None:
        self._scheme, (_, inertia, drag) = scheme, Snapshot.shapes(scheme, has_mass)
        self.moduli = aligned_zeros(*scheme.operator.solid.moduli.shape, dtype=scheme.dtype)
        self.mass, self.damping = np.zeros(inertia, scheme.dtype), np.zeros((*drag, drag[1]))

    def gradient(self, factor: float) -> Material:
        """Return the gradient in the material, for sums that lack this factor."""
        solid, step, dim = self._scheme.elements.solid, self._scheme.step, self._scheme.elements.dim
        sums, points, weights = (
            ungrouped(self.moduli, len(solid.nodes)),
            solid.damped_points,
            -factor * solid.volumes,
        )
        unrelaxed = self._scheme.operator.relaxation.unrelaxed
        moduli = [solid.restricted(weights * sums[..., k]) * unrelaxed[..., k] for k in range(2)]
        density = impedance = np.broadcast_to(0.0, shape := moduli[0].shape)
        if len(self.mass):
            inertia = self.mass.sum(axis=1, dtype=float)[solid.nodes]
            density = solid.restricted(solid.mass_volumes() * inertia) * (-factor / step**2)
        if not len(points):
            return Material(moduli[0], moduli[1], density, impedance, impedance)
        damping = self.damping[solid.nodes.ravel()[points] - solid.first_damped, :dim, :dim] * (
            -factor / (2 * step)
        )
        p_impedance, s_impedance = (
            np.bincount(points, each, moduli[0].size).reshape(shape)
            for each in np.einsum("pij,pkij->kp", damping, solid.dashpots)
        )
        return Material(moduli[0], moduli[1], density, p_impedance, s_impedance)


def scale_for(scheme: Scheme, loads: Probes) -> float:
    """Return the power of two by which a wave is to multiply these loads. The call is collective."""
    (rows, values), elements = loads, scheme.elements
    solid, water = (each.inverse_mass for each in scheme.coefficients)
    columns, in_water = rows.indices, rows.indices >= elements.first_pressure
    moves = np.abs(rows.data) * np.abs(values).max(axis=0, initial=0).repeat(np.diff(rows.indptr))
    moves[in_water] *= water[columns[in_water] - elements.first_pressure]
    moves[~in_water] *= solid[columns[~in_water] // elements.solid.width]
    largest = elements.points.largest(moves)
    return float(np.ldexp(AMPLITUDE, -np.frexp(largest)[1])) if 1e-290 < largest < np.inf else 1.0


def _on_state(probes: Probes | None, first: int, scale: float) -> ProbeArrays:
    rows, values = probes or (csr_array((0, 1)), np.zeros((0, 0)))
    columns = rows.indices.astype(np.uint64) + np.uint64(first)
    return ProbeArrays(rows.indptr.astype(np.uint64), columns, scale * rows.data, values)


class Wave:
    """A wave starts from rest. All ranks advance it together.

    It raises `SolveError` if it grows after its loads have ended.

    Args:
        loads: Its forces, whose values must be contiguous.
        reads: Its receivers, whose values the steps fill in.
        scale: The state and the snapshots are this many times the wave, but the readings are not.

    Attributes:
        state: As `Scheme` lays it out.
        step: The number of the next step.
    """

    def __init__(
        self, scheme: Scheme, loads: Probes | None = None, reads: Probes | None = None, scale: float = 1.0
    ) -> None:
        self.scheme, self.scale, self.step, elements = scheme, scale, 0, scheme.elements
        self.state = aligned_zeros(scheme.size, dtype=scheme.dtype)
        self.phases = scheme.phases(self.state)
        probes = _on_state(loads, elements.size, scale), _on_state(reads, 0, 1 / scale)
        rooms = scheme.work, np.zeros(len(elements.floor)), scheme.buffer.array
        self._arguments = self.state, *self.phases, scheme.links, scheme.step**2, *probes, *rooms
        self._nothing, field = self.state[:0], self.phases[0].field
        self._u, self._q, self._moves = (
            each.reshape(-1, elements.solid.width) for each in (field.u, field.q, field.moves)
        )
        self._damped = slice(elements.solid.first_damped, elements.solid.first_in_layer)
        self._watch = Watch(scheme, loads[1]) if loads and elements.layer else None

    @cached_property
    def _inverse_mass(self) -> np.ndarray:
        """By node and padded component, since NumPy is slow to broadcast along so short an axis."""
        return self.phases[0].coefficients.inverse_mass[:, None].repeat(self._u.shape[1], axis=1)

    def _run(self, stop: int, visit: Visit, visited: int) -> None:
        while self._watch and self.step < self._watch.due <= stop:
            self._take_steps(self._watch.due, visit, visited)
            self._watch.look(self.state)
        if stop > self.step:
            self._take_steps(stop, visit, visited)

    def _take_steps(self, stop: int, visit: Visit, visited: int) -> None:
        elements, start = self.scheme.elements, 2 * self.step
        if elements.comm.size > 1:
            for middle in range(start + 1, 2 * stop, 2):
                elements.kernel(*self._arguments, visit, visited, start, middle)
                elements.nodes.exchange(self.scheme.buffer)
                start = middle
        elements.kernel(*self._arguments, visit, visited, start, 2 * stop)
        self.step = stop

    def advance(self, stop: int) -> None:
        """Take the steps up to this one."""
        if stop > self.step:
            self._run(stop, Visit._make([self._nothing] * 6 + [0]), -1)

    def visit(
        self,
        step: int,
        *,
        record: Snapshot | None = None,
        record_as_adjoint: Snapshot | None = None,
        image: tuple[Snapshot, Images] | None = None,
        scatter: tuple[Snapshot, Matrices] | None = None,
    ) -> None:
        """Advance to this step, and take it.

        Args:
            record: Where to put this wave's snapshot.
            record_as_adjoint: Where to put the other kind, which must be full.
            image: Another wave's snapshot, and the images to which to add its products with this adjoint wave.
            scatter: Another wave's snapshot, and the change of the medium that scatters it into this one.
        """
        self.advance(step)
        u, q, damped, length = self._u, self._q, self._damped, self.scheme.step
        duals = strains = partner = sums = incident = changes = self._nothing
        if record:
            duals, record.inertia[:], record.drag[:] = record.strains, q[: len(record.inertia)], self._moves
        if record_as_adjoint:
            strains, inertia, drag = record_as_adjoint
            inertia[:], drag[:] = u[: len(inertia)], u[damped]
        if image:
            (partner, inertia, drag), images = image
            sums = images.moduli
            images.mass += u[: len(images.mass)] * inertia[: len(images.mass)]
            if len(drag):
                images.damping += u[damped, :, None] * drag[:, None, :]
        if scatter:
            (incident, inertia, drag), (changes, mass, damping) = scatter
            q[: len(inertia)] -= mass[: len(inertia), None] / length**2 * inertia
            if len(drag):
                dim = damping.shape[1]
                q[damped, :dim] -= np.einsum("nij,nj->ni", damping, drag[:, :dim]) / (2 * length)
        flat = (each.ravel() for each in (duals, strains, partner, sums, incident, changes))
        taped = [each.shape[2] for each in (duals, partner, incident) if each is not self._nothing]
        omitted = strain_entries(self.scheme.elements.dim) - taped[0] if taped else 0
        self._run(step + 1, Visit._make([*flat, omitted]), step)
        if record:
            _, inertia, drag = record
            if len(inertia):
                np.subtract(q, inertia, out=inertia)
                inertia *= self._inverse_mass
                inertia[damped] = self._moves - drag
            drag += self._moves


def highest_frequency(operator: WaveOperator, start: Array, steps: int) -> float:
    """Estimate the largest angular eigenfrequency from below, by so many steps of Lanczos's method.

    With water the operator is self-adjoint in the potential energy, u' K u + p' M p. One step from rest gives both
    the operator's product and that of this metric.

    Args:
        start: A field vector that is zero where the field is held.
    """
    elements, (solid, water), dtype = operator.elements, operator.elements.phases, operator.dtype
    # In this unit of time the numbers stay within the range of single precision.
    stiffest = elements.points.largest(-operator.solid.moduli[..., 0, :].min(initial=0))
    unit = np.sqrt(elements.points.largest(operator.solid.mass) / stiffest) * elements.points.largest(
        elements.points.sizes
    )
    wave = Wave(Scheme(operator, unit / elements.points.degree**2, is_lossless=True))
    size, first, weights = (
        elements.size,
        elements.first_pressure,
        [each.inverse_mass for each in wave.scheme.coefficients],
    )
    inverse_mass = np.append(weights[0].repeat(solid.width), weights[1])
    copies, u, q = wave.scheme.links.copies - np.uint64(size), wave.state[:size], wave.state[size : 2 * size]
    floor = solid.width * solid.numbers[elements.floor][:, None].astype(int) + np.arange(elements.dim)
    pressures = first + water.numbers[elements.floor].astype(int)

    def dot(a: np.ndarray, b: np.ndarray) -> float:
        return float(allreduce_sum(elements.comm, np.vdot(a, b)))

    def products(vector: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        wave.state[size:], u[:], wave.step = 0.0, vector, 0
        for phase, own in zip(elements.phases, wave.phases, strict=True):
            own.field.y[:] = own.field.u[phase.width * phase.first_in_layer :]
        wave.advance(1)
        metric = -q
        metric[floor] += elements.normals * vector[pressures, None]
        metric[first:], metric[copies] = operator.water.mass * vector[first:], 0.0
        return -inverse_mass * q, metric

    # The two phases start with about the same energy, which is about 1.
    now = (start * np.sqrt(inverse_mass)).astype(dtype)
    now[first:] /= wave.scheme.step
    diagonal: list[float] = []
    before, norms = np.zeros_like(now), []
    for _ in range(steps):
        image, metric = products(now)
        norms.append(norm := float(np.sqrt(max(dot(now, metric), 0.0))))
        if diagonal and not norm > 100 * np.finfo(dtype).eps * diagonal[0]:
            break
        diagonal.append(dot(image, metric) / norm**2)
        now /= norm
        image /= norm
        image -= diagonal[-1] * now
        image -= norm * before
        now, before = image, now
    largest = scipy.linalg.eigvalsh_tridiagonal(diagonal, norms[1 : len(diagonal)])[-1]
    return float(np.sqrt(largest) / wave.scheme.step)
