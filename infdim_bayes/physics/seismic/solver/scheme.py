"""The wave operator in one medium, and its coefficients for one time step and one precision."""

from typing import Any, NamedTuple

import numpy as np

from infdim_bayes.extend import Array
from infdim_bayes.physics.seismic.solver.kernels.cells import strain_entries
from infdim_bayes.physics.seismic.solver.kernels.filters import Filters, stretch_memories, trapezoidal_filter
from infdim_bayes.physics.seismic.solver.kernels.steps import Coefficients, Field, Links, Phase
from infdim_bayes.physics.seismic.solver.layer.cells import depths
from infdim_bayes.physics.seismic.solver.spectral_elements import PhaseElements, SpectralElements, grouped
from infdim_bayes.runtime.simd import aligned_zeros, lanes_of


class Material(NamedTuple):
    """These are the solid's values at its points in the mesh, a change of them, or a gradient in them.

    The stiffness, the mass and the damping are linear in them.
    """

    p_modulus: Any
    shear: Any
    density: Any
    p_impedance: Any
    s_impedance: Any


class Relaxation(NamedTuple):
    """Attenuation multiplies each modulus by unrelaxed - sum(weights * rates / (rates + i omega)).

    Attributes:
        rates: Those of the mechanisms.
        unrelaxed: By cell of the solid, point and modulus. If Q is uniform, the first two axes have one entry.
        weights: The same, with a further axis for the mechanisms.
    """

    rates: Array
    unrelaxed: Array
    weights: Array


ELASTIC = Relaxation(np.zeros(0), np.ones((1, 1, 2)), np.zeros((1, 1, 2, 0)))


class Surroundings(NamedTuple):
    """This is what is never inferred: the water's speed and density at its points, and the solid's attenuation."""

    water_speed: Array
    water_density: Array
    relaxation: Relaxation


class Matrices(NamedTuple):
    """These are one phase's moduli as the kernel takes them, and its diagonal mass and damping."""

    moduli: np.ndarray
    mass: Array
    damping: Array


def _matrices(
    phase: PhaseElements, moduli: list[Array], mass: Array, impedances: list[Array], dtype: Any
) -> Matrices:
    stacked = np.empty((*phase.volumes.shape, len(moduli)), dtype)
    for k, each in enumerate(moduli):
        stacked[..., k] = -phase.volumes * phase.extended(each)
    nodes, points, count = phase.nodes.ravel(), phase.damped_points, phase.components
    at_dashpots = np.stack([each.flat[points] for each in impedances], axis=1)
    dashpots = np.einsum("pk,pkij->pij", at_dashpots, phase.dashpots).reshape(-1, count * count)
    return Matrices(
        grouped(stacked, dtype),
        phase.assembled(nodes, (phase.mass_volumes() * phase.extended(mass)).reshape(-1, 1))[:, 0],
        phase.assembled(nodes[points], dashpots, phase.first_damped, phase.first_in_layer).reshape(
            -1, count, count
        ),
    )


class WaveOperator:
    """This holds the stiffness, the mass and the damping of both phases. Making it is collective.

    Args:
        dtype: The precision of the fields.
    """

    def __init__(
        self, elements: SpectralElements, material: Material, given: Surroundings, dtype: Any
    ) -> None:
        self.elements, self.relaxation, self.dtype = elements, given.relaxation, dtype
        self.solid = self.solid_matrices(material)
        buoyancy, slowness = 1 / given.water_density, 1 / given.water_speed
        self.water = _matrices(
            elements.water, [buoyancy], buoyancy * slowness**2, [buoyancy * slowness] * 2, dtype
        )

    def solid_matrices(self, material: Material) -> Matrices:
        """Return those of this material, or of a change of it, with the unrelaxed moduli. The call is collective."""
        moduli = [material[k] * self.relaxation.unrelaxed[..., k] for k in range(2)]
        return _matrices(self.elements.solid, moduli, material.density, list(material[3:]), self.dtype)


class Scheme:
    """These are the coefficients of the steps, and the layout of a wave's state.

    A state is one flat array. It starts with a field vector of u and one of q, and the rest is the memory of the
    layer, the dashpots, the attenuation and the sea floor.

    Args:
        is_lossless: Whether to leave out the layer's stretches, the dashpots and the relaxation. At the highest
            frequency of the steps these vanish anyway, so the limit of stability is the same.
    """

    def __init__(self, operator: WaveOperator, step: float, *, is_lossless: bool = False) -> None:
        self.operator, self.elements, self.dtype, self.step = (
            operator,
            operator.elements,
            operator.dtype,
            step,
        )
        elements, self._is_lossless = self.elements, is_lossless
        relaxations = ELASTIC if is_lossless else operator.relaxation, ELASTIC
        self.coefficients = list(
            map(self._coefficients, elements.phases, (operator.solid, operator.water), relaxations)
        )
        self._parts, end = [], 2 * elements.size
        for first, phase, own in zip(
            (0, elements.first_pressure), elements.phases, self.coefficients, strict=True
        ):
            parts = [
                slice(start, start + phase.width * phase.count) for start in (first, first + elements.size)
            ]
            for size in self._memory_sizes(phase, own):
                end += -end % lanes_of(self.dtype)
                parts.append(slice(end, end := end + size))
            self._parts.append(parts)
        self.links, self.size = self._links(end), end + len(elements.floor)
        self.buffer = elements.nodes.buffer(elements.dim + elements.has_water, self.dtype)
        self.work = aligned_zeros(
            len(elements.points.weights) * elements.dim**2 * lanes_of(self.dtype), dtype=self.dtype
        )

    def phases(self, state: np.ndarray) -> list[Phase]:
        """Return the solid and the water as the kernel takes them, with views of this state."""
        return [
            Phase(phase.arrays(self.dtype), own, Field(*(state[part] for part in parts)))
            for phase, own, parts in zip(self.elements.phases, self.coefficients, self._parts, strict=True)
        ]

    def _coefficients(self, phase: PhaseElements, matrices: Matrices, relaxation: Relaxation) -> Coefficients:
        step, dtype = self.step, self.dtype
        inverse_mass = np.where(phase.is_fixed, 0.0, step**2 / matrices.mass)
        scale = inverse_mass[phase.first_damped : phase.first_in_layer, None, None] / (2 * step)
        damping = np.linalg.inv(np.eye(phase.components) + (not self._is_lossless) * scale * matrices.damping)
        key = step, dtype, self._is_lossless
        if key not in phase.layer_filters:
            if len(phase.layer_filters) > 2:
                phase.layer_filters.clear()
            phase.layer_filters[key] = self._cell_stretches(phase), self._node_stretches(phase)
        (slots, stretches, decay), at_nodes = phase.layer_filters[key]
        shares = relaxation.weights / relaxation.unrelaxed[..., None]
        gains, decays = trapezoidal_filter(-shares * relaxation.rates, relaxation.rates, step)
        gains = gains.repeat(lanes_of(dtype), axis=0) if gains.shape[1] == 1 else phase.extended(gains)
        filters = Filters(slots, stretches, decay, grouped(gains.swapaxes(2, 3), dtype), decays.astype(dtype))
        return Coefficients(
            matrices.moduli, inverse_mass.astype(dtype), damping.astype(dtype), filters, *at_nodes
        )

    def _cell_stretches(self, phase: PhaseElements) -> tuple[np.ndarray, np.ndarray, float]:
        profiles, lanes, first = self.elements.profiles, lanes_of(self.dtype), len(phase.cells)
        cells, axes = np.nonzero(((phase.sides >= 0) | phase.bends.any(axis=1)) & (not self._is_lossless))
        groups, lane = np.divmod(first + cells, lanes)
        counts = np.zeros(-(-len(phase.nodes) // lanes), int)
        np.maximum.at(counts, groups, axes + 1)
        slots, sides = np.append(0, counts.cumsum()), phase.sides[cells, axes, None]
        across = profiles.stretch[sides, depths(phase.codes[cells], np.maximum(sides, 0))]
        rates = np.where(sides >= 0, across, phase.bends[cells, :, axes])
        gain, decay = trapezoidal_filter(rates, profiles.shift, self.step)
        stretches = aligned_zeros(slots[-1], phase.nodes.shape[1], 3, lanes, dtype=self.dtype)
        for k, each in enumerate([gain, *trapezoidal_filter(-rates, profiles.shift + rates, self.step)]):
            stretches[slots[groups] + axes, :, k, lane] = each
        return slots, stretches, float(decay)

    def _node_stretches(self, phase: PhaseElements) -> tuple[np.ndarray, np.ndarray]:
        profiles, codes = self.elements.profiles, self.elements.nodes.codes[phase.ids[phase.first_in_layer :]]
        sides = np.arange(len(profiles.stretch))
        depth = depths(codes[:, None], sides)
        strongest = -np.sort(-np.hstack([profiles.stretch[sides, depth], phase.node_bends]), axis=1)
        rates = [profiles.sponge[sides, depth].sum(axis=1)] if profiles.sponge.any() else []
        rates += [each[each > 0] for each in strongest.T[: self.elements.dim]]
        # Each stage is 1 + residue / (pole + i omega). The first two divide by the damping of the grid's waves.
        root = np.sqrt(1 - phase.mass_shares)
        stages = [
            (profiles.grid_rate * (1 - 1 / each), profiles.grid_rate / each) for each in (1 - root, 1 + root)
        ]
        stages += [(-each, profiles.shift + each) for each in rates]
        stages = [(0 * root, 0 * root)] if self._is_lossless else stages
        filters = np.hstack([trapezoidal_filter(*each, self.step) for each in stages])
        return np.array([len(each) for each, _ in stages]), filters.astype(self.dtype)

    def _memory_sizes(self, phase: PhaseElements, own: Coefficients) -> list[int]:
        """Return the lengths of a `Field`'s arrays after u and q."""
        dim, filters = self.elements.dim, own.filters
        return [
            phase.width * (phase.count - phase.first_in_layer),
            phase.width * (phase.first_in_layer - phase.first_damped),
            phase.width * own.node_filters.shape[1],
            filters.stretches.size // 3 * stretch_memories(dim, phase.components),
            own.moduli.size // 2 * len(filters.relaxation_decays) * strain_entries(dim),
        ]

    def _links(self, first_flow: int) -> Links:
        elements, floor, halo, in_buffer, copies = self.elements, [], [], [], []
        for phase, (u, q, y, *_) in zip(elements.phases, self._parts, strict=True):
            nodes, axis = phase.numbers[elements.floor].astype(int), np.arange(phase.components)
            beyond = nodes - phase.first_in_layer
            floor.append(np.where(beyond < 0, u.start + phase.width * nodes, y.start + phase.width * beyond))
            floor.append(q.start + phase.width * nodes)
            halo.append(q.start + phase.width * phase.shared[:, None].astype(int) + axis)
            rows = (elements.dim + elements.has_water) * phase.places[:, None]
            in_buffer.append(rows + axis + elements.dim * (phase is elements.water))
            copies.append(halo[-1][phase.is_copy])
        lists = (np.concatenate(each, axis=None).astype(np.uint64) for each in (halo, in_buffer, copies))
        return Links(np.column_stack(floor), elements.normals.astype(self.dtype), first_flow, *lists)
