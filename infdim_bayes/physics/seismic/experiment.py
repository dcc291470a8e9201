"""All that a wave model was given, and the choice of the degree that resolves its waves."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from dolfinx.mesh import Mesh
from scipy.spatial import KDTree

from infdim_bayes.core.sensors import Points
from infdim_bayes.errors import InputError
from infdim_bayes.extend import Array, Counts, collective_errors
from infdim_bayes.fem.geometry.locate import Locator
from infdim_bayes.physics.seismic.band import Band
from infdim_bayes.physics.seismic.discretization import Discretization
from infdim_bayes.physics.seismic.interpolation import PointMedium
from infdim_bayes.physics.seismic.medium import Medium
from infdim_bayes.physics.seismic.resolution import SCHOLTE_SLOWING, SOFT_FLOOR, Resolution, travel_time
from infdim_bayes.physics.seismic.solver.quadrature import Quadrature
from infdim_bayes.physics.seismic.survey import Survey

DEGREES = range(2, 11)
"""The default is the lowest of these that resolves the waves, since the cost grows with it."""
MAX_PATHS = 20_000
"""The depth of the layer is chosen for at most this many traces, of all offsets."""


@dataclass(eq=False)
class Experiment:
    """This is all that `ElasticWaves` was given. It makes the `Discretization` of each degree when it is needed.

    Attributes:
        derivative: How often the geophones differentiate the displacement in time.
    """

    mesh: Mesh
    medium: Medium
    survey: Survey
    times: Array
    derivative: int
    degree: int | None
    nodes_per_wavelength: float | None
    absorbing: Any
    layer: int | None
    sponge: float
    headroom: float
    precision: str
    lowpass: bool
    memory: float
    counts: Counts = field(default_factory=Counts)

    def __post_init__(self) -> None:
        with collective_errors(self.mesh.comm):
            self.band = Band.of(self.survey, self.times, self.derivative)
        self._made: dict[int, Discretization] = {}
        self._points = points = Quadrature(self.mesh, self.degree or 4)
        medium = PointMedium.of(points, self.medium)
        self._speeds, self._ratios = medium.speeds, np.zeros(points.cells.count)
        self._ratios[~medium.is_water] = medium.parts[1].max(axis=1)
        is_free = points.boundary(geometry := points.geometry(), self.absorbing)[1]
        self._has_surface = points.largest(medium.is_water | is_free.any(axis=1)) > 0
        axes = np.linalg.inv(geometry.inverses[:, geometry.inverses.shape[1] // 2])
        axes /= np.linalg.norm(axes, axis=1, keepdims=True)
        self._skews = np.abs(np.triu(axes.mT @ axes, 1)).max(axis=(1, 2))
        self._has_dipole = self._cells_of_moments()
        places = np.array([each.place for each in self.survey.emitters])
        self._slowing = self._scholte_slowing(medium.is_water, places)
        sources = places[np.searchsorted(self.survey.emitter_sources, self.survey.trace_sources)]
        receivers = self.survey.receivers.points[self.survey.trace_receivers]
        distances = np.linalg.norm(receivers - sources, axis=1)
        some = np.argsort(-distances, kind="stable")[:: len(distances) // MAX_PATHS + 1]
        self.paths = sources[some], receivers[some]
        duration, slowest = self.times[-1] - min(self.times[0], 0.0), -points.largest(-self._speeds.slowest)
        self.travel_time = travel_time(duration, distances, slowest)

    def _cells_of_moments(self) -> np.ndarray:
        comm, has_one = self.mesh.comm, np.zeros(self._points.cells.count, bool)
        if moments := [each.place for each in self.survey.emitters if each.tensor.any()]:
            places = Locator(self.mesh).locate(Points(moments).points)
            has_one[places["cell"][places["rank"] == comm.rank]] = True
        return has_one

    def _scholte_slowing(self, is_water: np.ndarray, sources: Array) -> Array:
        """Return the factor on each cell's speed that allows for Scholte waves. The call is collective.

        Only a source within a central S wavelength of the sea floor excites them strongly.
        """
        points, speeds = self._points, self._speeds.slowest
        if points.largest(is_water) <= 0:
            return np.ones(len(speeds))
        centres, gaps = points.cells.nodes().mean(axis=1)[:, : points.dim], np.zeros(len(sources))
        for cells in (is_water, ~is_water):
            distances, nearest = KDTree(centres[cells]).query(sources)
            own = distances - np.append(points.sizes[cells], 0)[nearest] / 2
            gaps = np.maximum(gaps, np.min(points.comm.allgather(own), axis=0))
        sound, shear = (-points.largest(-speeds[cells]) for cells in (is_water, ~is_water))
        is_excited = gaps.min() * self.band.centre < shear
        return np.where(is_excited & ~is_water & (speeds < SOFT_FLOOR * sound), SCHOLTE_SLOWING, 1.0)

    def _longest_cells(self, band: Band, degrees: Sequence[int]) -> tuple[int, Array]:
        """Return the first of the degrees that resolves the band, or else the last, with the longest cells for it."""
        resolution = Resolution(
            band.frequencies, band.energy, self.travel_time, self._points.dim, self._has_surface
        )
        for degree in degrees:
            if self.nodes_per_wavelength:
                longest = degree / self.nodes_per_wavelength * self._speeds.slowest / band.highest
            else:
                longest = self._slowing * resolution.longest_cell(
                    degree, self._speeds.slowest, self._ratios, has_dipole=self._has_dipole, skew=self._skews
                )
            if self._points.largest(self._points.sizes / longest) <= 1:
                break
        return degree, longest

    def resolving(self, frequency: float | None = None) -> Discretization:
        """Return the cheapest discretisation that gives the traces to 1 %, or their part up to a frequency.

        The call is collective. It raises `InputError` if the mesh is too coarse.
        """
        band = self.band if frequency is None else self.band.below(frequency)
        degree, longest = self._longest_cells(band, [self.degree] if self.degree else DEGREES)
        if fault := self.too_coarse(degree, longest, band.highest):
            raise InputError(fault + band.advice)
        if degree not in self._made:
            self._made[degree] = Discretization(self, degree, longest / self._speeds.slowest)
        return self._made[degree]

    def can_resolve(self) -> bool:
        """Return whether some degree gives the whole traces to 1 %. The call is collective."""
        longest = self._longest_cells(self.band, [self.degree or DEGREES[-1]])[1]
        return self._points.largest(self._points.sizes / longest) <= 1

    def require_wavelength(self, frequency: float) -> None:
        """Refuse cells that are longer than the wavelength at this frequency. The call is collective."""
        if fault := self.too_coarse(None, self._speeds.slowest / frequency, frequency):
            raise InputError(fault)

    def too_coarse(self, degree: int | None, longest: Array, frequency: float) -> str | None:
        """Say what mesh is needed, if a cell is longer than it may be. The call is collective."""
        points = self._points
        if not (worst := points.largest(excess := points.sizes / longest)) > 1 + 1e-9:
            return None
        cells = np.flatnonzero(excess == worst)[:1]
        found = [(points.cells.nodes(cells)[0].mean(axis=0), points.sizes[c]) for c in cells]
        centre, size = next(each for own in points.comm.allgather(found) for each in own)
        elements = f" with elements of degree {degree}" if degree else ""
        remedy = " (without degree=, one is chosen)" if degree and self.degree else ""
        return (
            f"the mesh has too few nodes for the shortest wavelength{elements}{remedy}: near "
            f"{centre[: points.dim].round(6).tolist()}, cells must be at most {size / worst:.4g} long and not "
            f"{size:.4g}, for the frequency {frequency:.3g}"
        )
