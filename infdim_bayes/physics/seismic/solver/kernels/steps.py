"""Leapfrog steps in Numba, of the displacement in a solid and of the pressure in water.

Each of the two *phases* has a field u and a scaled momentum q, by node and component. A step adds the forces to q, and
then moves u by d = w q, where w is dt^2 over the node's mass. The nodes come in three runs.

- *Plain* nodes are numbered in the order in which their last cells come, so each moves while it is in the cache. After
  those come the ones that ranks share, or that lie on the sea floor.
- At a *damped* node, with the matrix C, the centred scheme is z = (I + w C / (2 dt))^-1 q, d = w z, and q = 2 z - q.
- At a node of the *layer*, the mass is multiplied by the stretches. So y = S u moves as a plain field does, and u
  follows from it by the filters 1 / s.

On the sea floor, with B the normal out of the water times the area, the solid feels B p, and the water feels -B . u''.
In the layer both act on y. All derivatives in time are then second differences, so `dispersion` undoes their error.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from infdim_bayes.physics.seismic.solver.kernels.cells import make_differentiate, make_integrate, padded_width
from infdim_bayes.physics.seismic.solver.kernels.filters import Filters, respond
from infdim_bayes.physics.seismic.solver.kernels.fluxes import (
    Upcoming,
    Visit,
    make_elastic_fluxes,
    make_solid_fluxes,
    make_water_fluxes,
)
from infdim_bayes.runtime.compilation import kernel, subroutine
from infdim_bayes.runtime.simd import FLUSH_TO_ZERO, in_lanes, local_like, swap_control_word

MIN_BATCH = 256
"""Nodes are moved once this many are ready. A move after every group was 15 % slower at degree 2 in 2D."""
_FUSED = {"fastmath": {"contract"}}
"""A product and a sum may be fused into one instruction, but nothing is reordered."""


class CellArrays(NamedTuple):
    """This is what the kernel knows of a rank's cells and nodes in one phase.

    Attributes:
        nodes: The nodes, by group, point and cell.
        geometry: The inverse Jacobians, by group, point, entry and cell. Affine cells have one point.
        is_aligned: For each group, whether all its Jacobians are diagonal.
        ends: The nodes from `ends[g]` up to `ends[g + 1]` can move once the group g is done.
        first_damped: The first of the damped nodes.
        first_in_layer: The first of the layer's nodes.
    """

    nodes: np.ndarray
    geometry: np.ndarray
    is_aligned: np.ndarray
    ends: np.ndarray
    first_damped: int
    first_in_layer: int


class Coefficients(NamedTuple):
    """These are the coefficients of one phase, in one medium and for one time step.

    Attributes:
        moduli: The moduli times minus the quadrature weight, by group, point, modulus and cell.
        inverse_mass: The number w at each node. It is zero where the field is held at zero.
        damping: The matrix (I + w C / (2 dt))^-1 at each damped node.
        filters: Those of the cells.
        stages: The filters of the layer's nodes come in stages, each for so many of the first of those nodes.
        node_filters: Their gains and their decays, each with the stages one after another.
    """

    moduli: np.ndarray
    inverse_mass: np.ndarray
    damping: np.ndarray
    filters: Filters
    stages: np.ndarray
    node_filters: np.ndarray


class Field(NamedTuple):
    """These flat arrays are one phase's part of a state. The `moves` are the last ones of the damped nodes."""

    u: np.ndarray
    q: np.ndarray
    y: np.ndarray
    moves: np.ndarray
    node_memory: np.ndarray
    stretch_memory: np.ndarray
    relaxation_memory: np.ndarray


class Phase(NamedTuple):
    """This is all that the kernel needs of the solid, or of the water."""

    cells: CellArrays
    coefficients: Coefficients
    field: Field


class Links(NamedTuple):
    """These say where in a state the two phases meet each other, and where they meet the other ranks.

    Attributes:
        floor: For each node on the sea floor, the places of the solid's y and q and of the water's y and q.
        normals: The vector B at those nodes.
        first_flow: The place from which the state holds B . d at them, for the last move d.
        halo: The places of the momenta that ranks share.
        in_buffer: Their places in the buffer that is summed over the ranks.
        copies: The places of those shared momenta for which another rank's value is the one that counts.
    """

    floor: np.ndarray
    normals: np.ndarray
    first_flow: int
    halo: np.ndarray
    in_buffer: np.ndarray
    copies: np.ndarray


class ProbeArrays(NamedTuple):
    """This is a CSR matrix on a state, with a row for each source or receiver. Their `values` are by step and row."""

    starts: np.ndarray
    columns: np.ndarray
    weights: np.ndarray
    values: np.ndarray


@subroutine(fastmath=True)
def _read(state: np.ndarray, receivers: ProbeArrays, step: int) -> None:
    """Record the field at the receivers."""
    starts, columns, weights, values = receivers
    for row in range(len(starts) - 1):
        total = 0.0
        for k in range(starts[row], starts[row + 1]):
            total += weights[k] * state[columns[k]]
        values[step, row] = total


@subroutine(**_FUSED)
def _load(state: np.ndarray, sources: ProbeArrays, step: int) -> None:
    """Add the sources' forces to the momenta."""
    starts, columns, weights, values = sources
    for row in range(len(starts) - 1):
        value = values[step, row]
        for k in range(starts[row], starts[row + 1]):
            state[columns[k]] += weights[k] * value


@subroutine
def _flow(state: np.ndarray, links: Links, k: int) -> float:
    """Return B . y at this node of the sea floor."""
    total = 0.0
    for i in range(links.normals.shape[1]):
        total += np.float64(links.normals[k, i]) * state[links.floor[k, 0] + i]
    return total


@cache
def _make_moves(components: int) -> tuple[Any, Any]:
    """Return the subroutines that move a run of plain nodes, and all nodes from one of those on."""
    width = padded_width(components)

    @subroutine(**_FUSED)
    def add_move(u: np.ndarray, w: np.ndarray, q: np.ndarray) -> None:
        """Add w q to u. The compiler vectorises this loop only as a function of its own."""
        for node in range(len(w)):
            weight = w[node]
            for i in range(width):
                u[width * node + i] += weight * q[width * node + i]

    @subroutine(**_FUSED)
    def add_response(
        u: np.ndarray, given: np.ndarray, gains: np.ndarray, decays: np.ndarray, memory: np.ndarray
    ) -> None:
        """Set u to the given field plus the filters' response to it."""
        results, values, memories = in_lanes(u, width), in_lanes(given, width), in_lanes(memory, width)
        for node in range(len(gains)):
            results[node] = values[node] + respond(values[node], gains[node], decays[node], memories, node)

    @subroutine(**_FUSED)
    def move_damped(
        u: np.ndarray, w: np.ndarray, q: np.ndarray, damping: np.ndarray, moves: np.ndarray
    ) -> None:
        z = local_like(u, components)
        for k in range(len(damping)):
            for i in range(components):
                z[i] = 0.0
                for j in range(components):
                    z[i] += damping[k, i, j] * q[width * k + j]
            for i in range(components):
                moves[width * k + i] = w[k] * z[i]
                u[width * k + i] += moves[width * k + i]
                q[width * k + i] = z[i] + z[i] - q[width * k + i]

    @subroutine
    def move_rest(phase: Phase, first: int) -> None:
        cells, coefficients, (u, q, y, moves, memory, _, _) = phase
        w, damped, layer = coefficients.inverse_mass, cells.first_damped, cells.first_in_layer
        add_move(u[width * first :], w[first:damped], q[width * first :])
        move_damped(u[width * damped :], w[damped:], q[width * damped :], coefficients.damping, moves)
        gains, decays = coefficients.node_filters[0], coefficients.node_filters[1]
        for low in range(0, len(w) - layer, MIN_BATCH):  # a batch passes all stages while it is in the cache
            high, given, own, start = low + MIN_BATCH, y[width * low :], u[width * (layer + low) :], 0
            add_move(given, w[layer + low : layer + high], q[width * (layer + low) :])
            for count in coefficients.stages:
                part = slice(start + low, start + min(high, count))
                add_response(own, given, gains[part], decays[part], memory[width * part.start :])
                given, start = own, start + count

    return add_move, move_rest


def _make_solid_forces(dim: int, matrix: np.ndarray) -> Any:
    differentiate, integrate = make_differentiate(dim, dim, matrix), make_integrate(dim, dim, matrix)
    elastic_fluxes, solid_fluxes = make_elastic_fluxes(dim), make_solid_fluxes(dim)
    add_move, width = _make_moves(dim)[0], padded_width(dim)

    @subroutine
    def add_solid_forces(solid: Phase, work: np.ndarray, visit: Visit, is_visit: bool) -> None:
        """Add the solid's own forces to its momentum, and move the nodes that need no others."""
        (nodes, geometry, is_aligned, ends, _, _), coefficients, field = solid
        moduli, w, filters, u, q = coefficients[0], coefficients[1], coefficients.filters, field.u, field.q
        moved = 0
        for g in range(len(nodes)):
            differentiate(u, nodes[g], work)
            end, upcoming = ends[g + 1], Upcoming(u, q, nodes[min(g + 1, len(nodes) - 1)])
            if is_visit or len(filters.relaxation_decays) or filters.slots[g] < filters.slots[g + 1]:
                memories = field.stretch_memory, field.relaxation_memory
                solid_fluxes(work, geometry[g], moduli[g], upcoming, g, filters, *memories, visit, is_visit)
            else:
                elastic_fluxes(work, geometry[g], is_aligned[g], moduli[g], upcoming)
            integrate(q, nodes[g], work)
            if end - moved >= MIN_BATCH or g == len(nodes) - 1:
                add_move(u[width * moved :], w[moved:end], q[width * moved :])
                moved = end

    return add_solid_forces


def _make_water_forces(dim: int, matrix: np.ndarray) -> Any:
    differentiate, integrate = make_differentiate(dim, 1, matrix), make_integrate(dim, 1, matrix)
    water_fluxes = make_water_fluxes(dim)

    @subroutine
    def add_water_forces(water: Phase, work: np.ndarray) -> None:
        (nodes, geometry, _, _, _, _), coefficients, field = water
        for g in range(len(nodes)):
            differentiate(field.u, nodes[g], work)
            water_fluxes(
                work, geometry[g], coefficients.moduli[g], g, coefficients.filters, field.stretch_memory
            )
            integrate(field.q, nodes[g], work)

    return add_water_forces


@cache
def leapfrog_kernel(dim: int, differentiation: tuple[tuple[float, ...], ...], has_water: bool) -> Any:
    """Return the kernel `leapfrog` for this differentiation matrix. Its first call in each precision compiles it."""
    matrix = np.array(differentiation)
    add_solid_forces, add_water_forces = _make_solid_forces(dim, matrix), _make_water_forces(dim, matrix)
    move_solid, move_water = _make_moves(dim)[1], _make_moves(1)[1]

    @kernel
    def leapfrog(
        state: np.ndarray,
        solid: Phase,
        water: Phase,
        links: Links,
        step_squared: float,
        sources: ProbeArrays,
        receivers: ProbeArrays,
        work: np.ndarray,
        flows: np.ndarray,
        buffer: np.ndarray,
        visit: Visit,
        visited: int,
        start: int,
        stop: int,
    ) -> None:
        """Take the half-steps from `start` up to `stop`.

        The first half of a step finds the forces, and the second moves the nodes. On several ranks the caller sums
        the `buffer` between them.

        Args:
            state: All memory of the wave, of which the phases' fields are views.
            flows: Room for a double at each node of the sea floor.
            visited: The step at which to make the `visit`.
        """
        control_word = swap_control_word(FLUSH_TO_ZERO)
        floor, normals = links.floor, links.normals
        for half in range(start, stop):
            step = half // 2
            if half % 2 == 0:
                for place in links.copies:
                    state[place] = 0.0
                _read(state, receivers, step)
                _load(state, sources, step)
                add_solid_forces(solid, work, visit, step == visited)
                if has_water:
                    add_water_forces(water, work)
                for k in range(len(buffer)):
                    buffer[k] = 0.0
                for k in range(len(links.halo)):
                    buffer[links.in_buffer[k]] = state[links.halo[k]]
                continue
            for k in range(len(links.halo)):
                state[links.halo[k]] = buffer[links.in_buffer[k]]
            if has_water:
                for k in range(len(floor)):
                    flows[k] = _flow(state, links, k)
                    for i in range(dim):
                        state[floor[k, 1] + i] += normals[k, i] * state[floor[k, 2]]
            move_solid(solid, solid.cells.ends[-1])
            if has_water:
                for k in range(len(floor)):
                    before = state[links.first_flow + k]
                    state[links.first_flow + k] = _flow(state, links, k) - flows[k]
                    state[floor[k, 3]] -= (state[links.first_flow + k] - before) / step_squared
                move_water(water, 0)
        swap_control_word(control_word)

    return leapfrog
