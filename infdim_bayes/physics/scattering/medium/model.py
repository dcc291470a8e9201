"""Electromagnetic scattering by a medium, as a model of its permittivity, its conductivity and the calibration."""

from collections.abc import Collection, Mapping
from functools import cache

import basix
import numpy as np
import scipy.sparse
from dolfinx import fem
from numpy.typing import ArrayLike
from scipy.constants import speed_of_light

from infdim_bayes.core.distributions.base import ParameterLike
from infdim_bayes.core.models.grouped import shared_out
from infdim_bayes.core.sensors import Points
from infdim_bayes.errors import InputError
from infdim_bayes.extend import Array, FieldSpace, Forward, Prior, Space, compose
from infdim_bayes.fem.geometry.cell_maps import Cells
from infdim_bayes.physics.scattering.antennas import Antennas, Complex
from infdim_bayes.physics.scattering.medium.forward import FIELDS, NUMBERS, MediumMap, MediumSetting
from infdim_bayes.physics.scattering.medium.grid import Grid, Quadrature
from infdim_bayes.physics.scattering.medium.solution import Waves
from infdim_bayes.physics.scattering.model import AntennaModel
from infdim_bayes.runtime.checks import positive_number, require_spelling, whole_number

MAX_UNKNOWNS = 500_000
"""The most for one frequency. Its factors and fields then take some gigabytes."""
MAX_QUADRATURE_DEGREE = 30
"""The highest that Basix has for triangles with few points."""


class MediumScattering(AntennaModel):
    """The field Ez that a medium in free space scatters (TM), for the time factor exp(-i omega t).

    The total field solves -div grad u - k^2 eps u = 0, in spectral elements with a perfectly matched layer. Each
    frequency has a grid of its own, and one factorisation for all sources and receivers. The parameter is the relative
    permittivity, or a dict with these parts, of which the first is needed:

    - "permittivity": the relative one, a field of `space`. Outside that mesh it is 1.
    - "conductivity": a field of `space`, in S/m.
    - "loss": one number t, with which the permittivity has the imaginary part t (eps - 1) at all frequencies.
    - "gain": for each frequency, the logarithm of the amplitude and the phase of a factor on its data.
    - "axis": for a medium that is turned before one fixed source, how far its axis is from the centre of the antennas'
      circles: along the incident wave, and to the left of it. This changes the phases, as for distant line antennas.

    Args:
        space: That of the medium's fields: scalar Lagrange elements, continuous or not, on any mesh in the plane. The
            ranks of that mesh share out the frequencies, and so do groups of ranks.
        frequencies: In hertz, for lengths in metres.
        sources: `PlaneWaves`, `LineAntennas`, or the places of line sources.
        receivers: `FarField`, `LineAntennas`, or their places. `Points` give places with names.
        densest: The largest permittivity that is expected, which sets the shortest wavelength. A medium that leaves
            under half the `resolution` is rejected, as a failed solve.
        degree: The polynomial degree of the elements.
        resolution: The nodes for each shortest wavelength.
        speed: That of the waves in free space. With 1, frequencies are inverse wavelengths.

    Raises:
        InputError: If an argument is invalid, if an antenna is within the rectangle around the mesh, or if a grid
            would have over 500,000 unknowns.
    """

    def __init__(
        self,
        space: fem.FunctionSpace,
        frequencies: ArrayLike,
        sources: Antennas | Points | ArrayLike,
        receivers: Antennas | Points | ArrayLike,
        *,
        densest: float = 3.0,
        degree: int = 4,
        resolution: float = 8.0,
        speed: float = speed_of_light,
    ) -> None:
        fields = _plane_fields(space)
        super().__init__(frequencies, sources, receivers, speed, fields.comm)
        nodes = positive_number("resolution", resolution) * np.sqrt(
            max(positive_number("densest", densest), 1)
        )
        corners, degree = _corners(fields), whole_number("degree", degree, 2)
        grids = [Grid(corners, k, 2 * np.pi / k / nodes, degree) for k in self.wavenumbers.tolist()]
        if (size := max(each.size for each in grids)) > MAX_UNKNOWNS:
            raise InputError(
                f"the highest frequency needs {size:.3g} unknowns, and the limit is {MAX_UNKNOWNS}; "
                "are the frequencies in hertz, and the mesh in metres?"
            )
        for name, antennas in (("source", self.sources), ("receiver", self.receivers)):
            places = np.column_stack([antennas.places.real, antennas.places.imag])
            if len(bad := np.flatnonzero(((corners[0] <= places) & (places <= corners[1])).all(axis=1))):
                raise InputError(f"{name} {bad[0]} is within the rectangle around the medium's mesh")
        quadrature = _quadrature(fields, min(each.spacing for each in grids))
        antennas_of_both = self.sources, self.receivers
        waves = cache(lambda index: Waves(grids[index], quadrature, *antennas_of_both))
        self._has_places = all(len(each.places) for each in antennas_of_both)
        deflections = np.zeros(self.mask.shape[1:])
        if self._has_places:
            deflections = np.angle(-self.receivers.places * self.sources.places.conj()[:, None])
        self.setting = MediumSetting(
            fields, self.frequencies, deflections, grids, waves, resolution / 2, self.counts
        )

    @property
    def unknowns(self) -> list[int]:
        """The number of complex unknowns at each frequency."""
        return [each.size for each in self.setting.grids]

    @property
    def known_parts(self) -> frozenset[str]:
        return frozenset([*FIELDS, *NUMBERS])

    def own_spaces(self) -> list[Space]:
        return [self.setting.space, self._map(FIELDS).space]

    def refuse_mistaken_parts(self, unused: Collection[str]) -> None:
        aliases = dict.fromkeys(["eps", "eps_r", "epsilon"], "permittivity") | {"sigma": "conductivity"}
        require_spelling(unused, sorted(self.known_parts), aliases)

    def bind(self, prior: Prior) -> Forward:
        forward = self._map(prior.space.parts if prior.space.has_parts else None)
        forward.sensors = self.labels()
        return compose(forward, prior)

    def _map(self, given: Collection[str] | None) -> MediumMap:
        """Return the map of the permittivity and those other parts that are given; or, for None, of a plain field."""
        if given is not None and "permittivity" not in given:
            self.refuse_mistaken_parts(set(given) - self.known_parts)
            raise InputError(f"the parameter needs the part 'permittivity', but has {list(given)}")
        if "axis" in (given or ()) and not self._has_places:
            raise InputError("the part 'axis' needs sources and receivers that are LineAntennas")
        return MediumMap(self.setting, self.mask, self.known_parts.intersection(given or ()))

    def __call__(self, parameter: ParameterLike) -> Complex:
        """Solve for the scattered field at the receivers. All ranks call this together.

        Args:
            parameter: The permittivity, or a dict with it and any of the other parts.

        Returns:
            A complex array of the shape (frequencies, sources, receivers), or a flat one for a model from `only`.

        Raises:
            InputError: If a part is missing, misspelt or of the wrong size.
            SolveError: If the medium is too dense for the grids.
        """
        given = parameter.keys() if isinstance(parameter, Mapping) else None
        self.refuse_mistaken_parts(set(given or ()) - self.known_parts)
        forward = self._map(given)
        with shared_out(forward).at(forward.space.unwrap(parameter, "the parameter")) as here:
            return here.value.view(complex).reshape(self.data_shape)


def _plane_fields(space: fem.FunctionSpace) -> FieldSpace:
    fields = FieldSpace(space)
    element, domain = space.ufl_element(), space.mesh
    if (domain.topology.dim, domain.geometry.dim) != (2, 2):
        raise InputError("the medium's mesh must be one of triangles or quadrilaterals in the plane")
    if element.is_mixed or element.element_family != basix.ElementFamily.P or len(space.value_shape):
        raise InputError(f"the medium needs scalar Lagrange elements, continuous or not, and not {fields}")
    return fields


def _corners(fields: FieldSpace) -> Array:
    """Return the lower left and the upper right corner of the rectangle around the mesh. Collective."""
    x = fields.mesh.geometry.x[:, :2]
    low, high = zip(
        *fields.comm.allgather((x.min(0, initial=np.inf), x.max(0, initial=-np.inf))), strict=True
    )
    return np.array([np.min(low, axis=0), np.max(high, axis=0)])


def _quadrature(fields: FieldSpace, spacing: float) -> Quadrature:
    """Return a rule on the whole mesh, for functions that nodes with this spacing resolve. Collective."""
    cells, space, comm = Cells(fields.mesh), fields.functions, fields.comm
    nodes, element = cells.nodes()[..., :2], space.ufl_element().basix_element
    widest = max(comm.allgather(np.ptp(nodes, axis=1).max(initial=0)))
    degree = min(element.degree + 1 + int(np.ceil(2 * widest / spacing)), MAX_QUADRATURE_DEGREE)
    reference, weights = basix.make_quadrature(cells.type, degree)
    points, *tangents = np.einsum("dqn,cng->dcqg", cells.element.tabulate(1, reference)[..., 0], nodes)
    volumes = weights * np.abs(np.linalg.det(np.stack(tangents, axis=-1)))
    values = volumes[..., None] * element.tabulate(0, reference)[0, :, :, 0]
    dofs = space.dofmap.list[: cells.count]
    numbers = space.dofmap.index_map.local_to_global(dofs.ravel()).reshape(dofs.shape)
    columns, starts = numbers.repeat(len(weights), axis=0), np.arange(volumes.size + 1) * dofs.shape[1]
    own = scipy.sparse.csr_array((values.ravel(), columns.ravel(), starts), (volumes.size, fields.size))
    return Quadrature(
        np.concatenate(comm.allgather(points.reshape(-1, 2))), scipy.sparse.vstack(comm.allgather(own), "csr")
    )
