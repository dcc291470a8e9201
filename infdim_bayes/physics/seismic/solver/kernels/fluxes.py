"""What happens at each point of a group of cells: from the derivatives of a field to the fluxes of its stress.

In a solid the *strain* is a list: div u, the normal strains, and the engineering shear strains. Its *dual* is div u,
twice each normal strain less twice div u, and the same shear strains. The elastic energy of two fields is then the P
modulus times the product of the first entries of one's strain and the other's dual, plus the shear modulus times the
sum of the other products. In water the strain is the gradient of the pressure, and the modulus is 1 / density.
The absorbing layer and attenuation act on these through `filters`.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from infdim_bayes.physics.seismic.solver.kernels.cells import padded_width, strain_entries
from infdim_bayes.physics.seismic.solver.kernels.filters import (
    Filters,
    make_stretching,
    respond,
    stretch_memories,
)
from infdim_bayes.runtime.compilation import subroutine
from infdim_bayes.runtime.simd import as_vectors, local_like, prefetch, zero_of

_POINTS_AHEAD = 8
"""The Jacobians of bent cells are fetched this many points early, which saved a tenth of a step in 3D."""
_SHEAR_AXES = np.array([[0, 1], [0, 2], [1, 2]])


class Visit(NamedTuple):
    """This says what one step does in a solid beside advancing the field. What it does not need is empty.

    All arrays are flat, and go by group, point, entry and cell.

    Attributes:
        duals: Where to record the field's filtered duals.
        strains: Where to record its strains.
        partner: The duals of another field, whose products with the strains add to the `images`.
        images: The sums that give the gradient in the two moduli.
        incident: The duals of another field, which the `changes` scatter into this one.
        changes: A change of the moduli.
        omitted: 1 if all these duals lack their first entry, and otherwise 0.
    """

    duals: np.ndarray
    strains: np.ndarray
    partner: np.ndarray
    images: np.ndarray
    incident: np.ndarray
    changes: np.ndarray
    omitted: int


class Upcoming(NamedTuple):
    """These are the displacement and the momentum of a solid, and the nodes of the next group, by point and cell."""

    u: np.ndarray
    q: np.ndarray
    nodes: np.ndarray


def _make_maps(dim: int, components: int) -> tuple[Any, Any, Any]:
    """Return the subroutines that lie between the reference axes and the coordinates.

    Their small matrices are flat lists: `inverse` by reference axis and coordinate, `local` by reference axis and
    component, and `spatial` by coordinate and component.
    """

    @subroutine(forceinline=True)
    def fetch(
        tensor: np.ndarray, inverses: np.ndarray, p: int, local: np.ndarray, inverse: np.ndarray
    ) -> None:
        """Load a point's derivatives and inverse Jacobian. Affine cells keep that of their first point."""
        for a in range(dim):
            for i in range(components):
                local[a * components + i] = tensor[a, p, i]
        if p < len(inverses):
            for k in range(dim * dim):
                inverse[k] = inverses[p, k]
                prefetch(inverses, (p + _POINTS_AHEAD) * dim * dim + k)

    @subroutine(forceinline=True)
    def to_gradient(local: np.ndarray, inverse: np.ndarray, spatial: np.ndarray) -> None:
        for j in range(dim):
            for i in range(components):
                total = zero_of(local)
                for a in range(dim):
                    total += local[a * components + i] * inverse[a * dim + j]
                spatial[j * components + i] = total

    @subroutine(forceinline=True)
    def to_fluxes(spatial: np.ndarray, inverse: np.ndarray, local: np.ndarray) -> None:
        for a in range(dim):
            for i in range(components):
                total = zero_of(local)
                for j in range(dim):
                    total += spatial[j * components + i] * inverse[a * dim + j]
                local[a * components + i] = total

    return fetch, to_gradient, to_fluxes


def _make_look_ahead(dim: int) -> Any:
    width = padded_width(dim)

    @subroutine(forceinline=True)
    def look_ahead(upcoming: Upcoming, moduli: np.ndarray, p: int) -> None:
        """Fetch the next group's data for this point into the cache, which saved a tenth of a step in 3D."""
        u, q, nodes = upcoming
        points, lanes = nodes.shape
        for lane in range(lanes):
            prefetch(u, width * np.intp(nodes[p, lane]))
            prefetch(q, width * np.intp(nodes[p, lane]))
        prefetch(nodes, (points + p) * lanes)
        for k in range(2):
            prefetch(moduli, 2 * (points + p) + k)

    return look_ahead


def _make_hookes_law(dim: int) -> tuple[Any, Any, Any]:
    entries, shears = strain_entries(dim), dim * (dim - 1) // 2

    @subroutine(forceinline=True)
    def to_strain(gradient: np.ndarray, strain: np.ndarray) -> None:
        strain[0] = zero_of(strain)
        for i in range(dim):
            strain[1 + i] = gradient[i * dim + i]
            strain[0] += strain[1 + i]
        for k in range(shears):
            i, j = _SHEAR_AXES[k, 0], _SHEAR_AXES[k, 1]
            strain[1 + dim + k] = gradient[i * dim + j] + gradient[j * dim + i]

    @subroutine(forceinline=True)
    def to_dual(strain: np.ndarray) -> None:
        """Turn a strain into its dual. Its first entry is not read."""
        strain[0] = zero_of(strain)
        for i in range(dim):
            strain[0] += strain[1 + i]
        for i in range(dim):
            strain[1 + i] = 2.0 * (strain[1 + i] - strain[0])

    @subroutine(forceinline=True)
    def add_stress(dual: np.ndarray, moduli: np.ndarray, stress: np.ndarray) -> None:
        for i in range(dim):
            stress[i * dim + i] += moduli[0] * dual[0] + moduli[1] * dual[1 + i]
        for k in range(entries - 1 - dim):
            i, j = _SHEAR_AXES[k, 0], _SHEAR_AXES[k, 1]
            stress[i * dim + j] += moduli[1] * dual[1 + dim + k]
            stress[j * dim + i] = stress[i * dim + j]

    return to_strain, to_dual, add_stress


@cache
def make_elastic_fluxes(dim: int) -> Any:
    """Return the subroutine for a solid with no filter, in a step that is no visit. Most of the time is spent in it."""
    entries, square = strain_entries(dim), dim * dim
    fetch, to_gradient, to_fluxes = _make_maps(dim, dim)
    to_strain, to_dual, add_stress = _make_hookes_law(dim)
    look_ahead = _make_look_ahead(dim)

    @subroutine(forceinline=True)
    def scale(source: np.ndarray, inverse: np.ndarray, target: np.ndarray) -> None:
        for a in range(dim):
            for i in range(dim):
                target[a * dim + i] = source[a * dim + i] * inverse[a * dim + a]

    @subroutine
    def elastic_fluxes(
        work: np.ndarray,
        geometry: np.ndarray,
        is_aligned: bool,
        moduli: np.ndarray,
        upcoming: Upcoming,
    ) -> None:
        """Replace the derivatives in `work` by the fluxes: the stress times the inverse Jacobian's transpose.

        Args:
            geometry: The inverse Jacobians, by point, entry and cell. Affine cells have one point.
            is_aligned: Whether they are diagonal.
            moduli: The P and the shear modulus times minus the quadrature weight, by point, modulus and cell.
        """
        points = len(moduli)
        tensor, modulus = as_vectors(work, (dim, points, dim)), as_vectors(moduli, (points, 2))
        inverses = as_vectors(geometry, (len(geometry), square))
        local, inverse = local_like(tensor, square), local_like(tensor, square)
        spatial, strain = local_like(tensor, square), local_like(tensor, entries)
        for p in range(points):
            look_ahead(upcoming, modulus, p)
            fetch(tensor, inverses, p, local, inverse)
            if is_aligned:
                scale(local, inverse, spatial)
            else:
                to_gradient(local, inverse, spatial)
            to_strain(spatial, strain)
            to_dual(strain)
            for k in range(square):
                spatial[k] = zero_of(spatial)
            add_stress(strain, modulus[p], spatial)
            if is_aligned:
                scale(spatial, inverse, local)
            else:
                to_fluxes(spatial, inverse, local)
            for a in range(dim):
                for i in range(dim):
                    tensor[a, p, i] = local[a * dim + i]

    return elastic_fluxes


@cache
def make_solid_fluxes(dim: int) -> Any:
    """Return the subroutine for any group of a solid."""
    entries, square, memories = strain_entries(dim), dim * dim, stretch_memories(dim, dim)
    fetch, to_gradient, to_fluxes = _make_maps(dim, dim)
    divide, multiply = make_stretching(dim, dim)
    to_strain, to_dual, add_stress = _make_hookes_law(dim)
    look_ahead = _make_look_ahead(dim)

    @subroutine(forceinline=True)
    def attenuate(dual: np.ndarray, gains: np.ndarray, decays: np.ndarray, memory: np.ndarray) -> None:
        """Add the responses of one point's mechanisms to its dual."""
        given = local_like(dual, entries)
        for k in range(entries):
            given[k] = dual[k]
        for m in range(len(decays)):
            own = memory[m]
            for k in range(entries):
                dual[k] += respond(given[k], gains[m, min(k, 1)], decays[m], own, k)

    @subroutine(forceinline=True)
    def recall(taped: np.ndarray, dual: np.ndarray) -> None:
        """Load one point's dual from a tape. If that lacks the first entry, the normal entries give it."""
        omitted = entries - len(taped)
        for k in range(entries):
            dual[k] = taped[max(k - omitted, 0)]
        if omitted:
            trace = zero_of(dual)
            for i in range(dim):
                trace += dual[1 + i]
            dual[0] = (0.5 / (1 - dim)) * trace

    @subroutine
    def solid_fluxes(
        work: np.ndarray,
        geometry: np.ndarray,
        moduli: np.ndarray,
        upcoming: Upcoming,
        group: int,
        filters: Filters,
        stretch_memory: np.ndarray,
        relaxation_memory: np.ndarray,
        visit: Visit,
        is_visit: bool,
    ) -> None:
        """Do as `elastic_fluxes` does, with the group's filters, and with the `visit` if this step is one."""
        points, groups, decays = len(moduli), group + 1, filters.relaxation_decays
        tensor, modulus = as_vectors(work, (dim, points, dim)), as_vectors(moduli, (points, 2))
        inverses = as_vectors(geometry, (len(geometry), square))
        first, end = filters.slots[group], filters.slots[group + 1]
        stretches = as_vectors(filters.stretches, (end, points, 3))[first:]
        memory = as_vectors(stretch_memory, (end, points, memories))[first:]
        is_uniform = filters.relaxations.shape[1] == 1
        gains = as_vectors(filters.relaxations, (groups, points, len(decays), 2))[0 if is_uniform else group]
        relaxed = as_vectors(relaxation_memory, (groups, points, len(decays), entries))[group]
        of_duals, of_moduli = (groups, points, entries - visit.omitted), (groups, points, 2)
        duals = as_vectors(visit.duals, of_duals)[group]
        strains = as_vectors(visit.strains, (groups, points, entries))[group]
        partner = as_vectors(visit.partner, of_duals)[group]
        images = as_vectors(visit.images, of_moduli)[group]
        incident = as_vectors(visit.incident, of_duals)[group]
        changes = as_vectors(visit.changes, of_moduli)[group]
        local, inverse = local_like(tensor, square), local_like(tensor, square)
        spatial, strain = local_like(tensor, square), local_like(tensor, entries)
        other = local_like(tensor, entries)
        for p in range(points):
            look_ahead(upcoming, modulus, p)
            fetch(tensor, inverses, p, local, inverse)
            divide(local, stretches, memory, p, 0)
            to_gradient(local, inverse, spatial)
            to_strain(spatial, strain)
            if is_visit and len(visit.strains):
                for k in range(entries):
                    strains[p, k] = strain[k]
            if is_visit and len(visit.partner):
                recall(partner[p], other)
                shear = images[p, 1]
                for k in range(1, entries):
                    shear += strain[k] * other[k]
                images[p, 0], images[p, 1] = images[p, 0] + strain[0] * other[0], shear
            multiply(strain, stretches, filters.stretch_decay, memory, p)
            to_dual(strain)
            attenuate(strain, gains[0 if is_uniform else p], decays, relaxed[p])
            if is_visit and len(visit.duals):
                for k in range(entries):  # an omitted entry is overwritten by the next
                    duals[p, max(k - visit.omitted, 0)] = strain[k]
            for k in range(square):
                spatial[k] = zero_of(spatial)
            add_stress(strain, modulus[p], spatial)
            if is_visit and len(visit.incident):
                recall(incident[p], other)
                add_stress(other, changes[p], spatial)
            to_fluxes(spatial, inverse, local)
            divide(local, stretches, memory, p, dim)
            for a in range(dim):
                for i in range(dim):
                    tensor[a, p, i] = local[a * dim + i]

    return solid_fluxes


@cache
def make_water_fluxes(dim: int) -> Any:
    """Return the subroutine for any group of water."""
    square, memories = dim * dim, stretch_memories(dim, 1)
    fetch, to_gradient, to_fluxes = _make_maps(dim, 1)
    divide, multiply = make_stretching(dim, 1)

    @subroutine
    def water_fluxes(
        work: np.ndarray,
        geometry: np.ndarray,
        moduli: np.ndarray,
        group: int,
        filters: Filters,
        stretch_memory: np.ndarray,
    ) -> None:
        """Replace the derivatives of the pressure in `work` by the fluxes."""
        points, first, end = len(moduli), filters.slots[group], filters.slots[group + 1]
        tensor, modulus = as_vectors(work, (dim, points, 1)), as_vectors(moduli, (points,))
        inverses = as_vectors(geometry, (len(geometry), square))
        stretches = as_vectors(filters.stretches, (end, points, 3))[first:]
        memory = as_vectors(stretch_memory, (end, points, memories))[first:]
        local, spatial, inverse = local_like(tensor, dim), local_like(tensor, dim), local_like(tensor, square)
        for p in range(points):
            fetch(tensor, inverses, p, local, inverse)
            divide(local, stretches, memory, p, 0)
            to_gradient(local, inverse, spatial)
            multiply(spatial, stretches, filters.stretch_decay, memory, p)
            for j in range(dim):
                spatial[j] *= modulus[p]
            to_fluxes(spatial, inverse, local)
            divide(local, stretches, memory, p, 1)
            for a in range(dim):
                tensor[a, p, 0] = local[a]

    return water_fluxes
