"""The choice of the degree and of the time step, and the simulations that they make possible."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from dolfinx.mesh import Mesh
from scipy.spatial import KDTree

from infdim_bayes.core.sensors import Points
from infdim_bayes.errors import InputError, SolveError
from infdim_bayes.extend import Array, Counts, collective_errors, is_precision_full
from infdim_bayes.fem.geometry.boxes import bounding_boxes
from infdim_bayes.fem.geometry.locate import Locator
from infdim_bayes.physics.seismic.attenuation import relaxation
from infdim_bayes.physics.seismic.interpolation import MediumInterpolation, PointMedium
from infdim_bayes.physics.seismic.medium import Medium, fault_in, material_of
from infdim_bayes.physics.seismic.resolution import SCHOLTE_SLOWING, SOFT_FLOOR, Resolution, travel_time
from infdim_bayes.physics.seismic.solver.absorption import Absorption, CellSpeeds
from infdim_bayes.physics.seismic.solver.dispersion import edge_of, spectrum
from infdim_bayes.physics.seismic.solver.leapfrog import highest_frequency
from infdim_bayes.physics.seismic.solver.quadrature import Quadrature
from infdim_bayes.physics.seismic.solver.scheme import ELASTIC, Relaxation, Scheme, Surroundings, WaveOperator
from infdim_bayes.physics.seismic.solver.shots import Acquisition, Seismograms, Shot
from infdim_bayes.physics.seismic.solver.spectral_elements import SpectralElements
from infdim_bayes.physics.seismic.survey import Survey
from infdim_bayes.runtime.checks import positive_number

DEGREES = range(2, 11)
"""The default is the lowest of these that resolves the waves, since the cost grows with it."""
MIN_RESOLUTION_FRACTION = 0.5
"""A proposal is rejected if it leaves less than this fraction of the nodes that the waves need.

It balances the room that a search has against the dispersion there, and was chosen by judgement.
"""
STEP_SAFETY = 0.98
"""The fraction of the stability limit that a step may take. It allows, by judgement, for the error of its estimate."""
LANCZOS_STEPS = 40, 20
"""So many steps of Lanczos's method estimate the limit, for the model's own medium and for each other.

On a few hundred cells of degree 4, 10 steps fell short by up to 0.4 %, and 40 by under 1e-8.
"""
LANCZOS_GROWTH = 3
"""Each tenfold of the unknowns beyond 100,000 takes so many more, since a small fast spot has less of the start.

Among a million unknowns, 20 steps fell short of such a spot's frequency by up to 1.4 %, and 30 by 0.12 %.
"""
STEPS_IN_AN_OCTAVE = 12
"""A faster medium takes a shorter step from a ladder with so many rungs to each halving."""
MAX_SHORTENING = 16
"""A medium is rejected if it needs more than this many times the steps of the model's own."""
MAX_PATHS = 20_000
"""The depth of the layer is chosen for at most this many traces, of all offsets."""
MAX_STEPS = 200_000
"""A record with more steps is refused, since a tiny cell or a wrong unit is the likely cause."""


class Band(NamedTuple):
    """This is the spectrum of a survey's traces.

    Attributes:
        frequencies: In cycles for a unit of time.
        energy: At each of them, the largest share that it has in any wavelet.
        highest: The highest frequency that matters.
        advice: What to tell a user whose mesh cannot take it.
    """

    frequencies: Array
    energy: Array
    highest: float
    advice: str

    @staticmethod
    def of(survey: Survey, times: Array, derivative: int) -> "Band":
        """Return the band of a survey whose geophones read this derivative of the displacement.

        A moment and a hydrophone each count as one more derivative, and a pressure source as one fewer.
        """
        read = np.where(
            np.asarray(survey.receivers.components) == survey.receivers.points.shape[1], 1, derivative
        )
        orders = [
            max(read.max() + bool(each.tensor.any()) - bool(each.strength), 0) for each in survey.emitters
        ]
        distinct = {
            (id(each.signal), order): each for each, order in zip(survey.emitters, orders, strict=True)
        }
        energy, highest, advice = np.zeros(1), -1.0, ""
        for (_, order), each in distinct.items():
            frequencies, shares, own = spectrum(each.wavelet, times, order)
            energy = np.maximum(energy, shares)
            if own > highest:
                values = each.wavelet(np.linspace(min(times[0], 0.0), times[-1], 1000))
                highest = own
                advice = (
                    ", which the wavelets reach. If you fit only a band below that, pass highest_frequency="
                )
                if abs(values[0]) > 1e-4 * np.abs(values).max():
                    advice = (
                        ". A wavelet jumps from rest at the start: delay it, or let the times begin earlier"
                    )
        if not energy.any():
            raise InputError(
                "the wavelets are zero throughout the record; are they in the units of the times?"
            )
        count = np.flatnonzero(energy)[-1] + 2
        return Band(frequencies[:count], energy[:count], highest, advice)

    @property
    def centre(self) -> float:
        """The mean frequency of the energy."""
        return float(self.frequencies @ self.energy / self.energy.sum())

    @property
    def tape_rate(self) -> float:
        """The snapshots in a unit of time that give a gradient to about 1e-4."""
        return max(min(2.1 * edge_of(self.frequencies, self.energy, 1e-8), 5 * self.highest), 1e-300)

    def below(self, frequency: float) -> "Band":
        """Return the part up to a frequency."""
        count = max(int(np.searchsorted(self.frequencies, frequency, "right")), 2)
        return Band(self.frequencies[:count], self.energy[:count], min(frequency, self.highest), "")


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
    memory: float
    counts: Counts = field(default_factory=Counts)

    def __post_init__(self) -> None:
        with collective_errors(self.mesh.comm):
            self.band = Band.of(self.survey, self.times, self.derivative)
        self._made: dict[int, Discretization] = {}
        self._points = points = Quadrature(self.mesh, self.degree or 4)
        medium = PointMedium.of(points, self.medium)
        self._speeds, self._ratios = _speeds(medium), np.zeros(points.cells.count)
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

    def resolving(self, frequency: float | None = None) -> "Discretization":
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


def _speeds(medium: PointMedium) -> CellSpeeds:
    slowest, fastest = np.empty((2, len(medium.is_water)))
    (vs, ratio, _), (sound, _), is_water = medium.parts, medium.water, medium.is_water
    slowest[~is_water], fastest[~is_water] = vs.min(axis=1), (vs * ratio).max(axis=1)
    slowest[is_water], fastest[is_water] = sound.min(axis=1), sound.max(axis=1)
    return CellSpeeds(slowest, fastest)


class Discretization:
    """These are the elements of one degree, with the model's own medium and its time step. Making them is collective.

    Args:
        crossings: For each cell, the longest time in which the slowest wave may cross it.

    Attributes:
        reference: The `PARTS` of the model's own medium, at the solid's points.
        interpolation: From fields to those points.
        time_step: The longest that any medium takes.
    """

    def __init__(self, experiment: Experiment, degree: int, crossings: Array) -> None:
        self.experiment, self.degree, self._crossings = experiment, degree, crossings
        band, points = experiment.band, Quadrature(experiment.mesh, degree)
        self._medium = medium = PointMedium.of(points, experiment.medium)
        absorption = Absorption(
            experiment.absorbing,
            experiment.layer,
            experiment.sponge,
            band.centre,
            band.highest,
            experiment.paths,
        )
        self.elements = SpectralElements(points, medium.is_water, _speeds(medium), absorption)
        self.interpolation = MediumInterpolation(points, self.elements.solid.cells)
        self.reference, self.unknowns, self.time_step = medium.parts, self.elements.unknowns(), 0.0
        for _ in range(1 if medium.quality is None else 2):  # the fit of Q and the step depend on each other
            self._surroundings = self._surroundings_of(medium)
            operator = WaveOperator(
                self.elements, material_of(*self.reference), self._surroundings, self.dtype
            )
            self._limit = self._longest_step(operator, LANCZOS_STEPS[0])
            self.time_step = _rounded_down(self._limit / experiment.headroom)
        if experiment.times[-1] / self.time_step > MAX_STEPS:
            raise InputError(
                f"the record needs over {MAX_STEPS:,} steps of {self.time_step:g}; is a cell tiny, or a unit wrong?"
            )
        self.acquisition = self.acquire(experiment.survey, experiment.times, band.tape_rate)
        self.steps = self.acquisition.timing(self.time_step, 1).steps

    def acquire(self, survey: Survey, times: Array, tape_rate: float) -> Acquisition:
        """Put a survey on these elements. The call is collective."""
        given = self.experiment
        return Acquisition(
            self.elements, survey, times, given.derivative, tape_rate, given.memory, given.counts
        )

    @property
    def is_exact(self) -> bool:
        """Whether a simulation that starts now is in double precision, with derivatives from every step."""
        precision = self.experiment.precision
        return precision == "double" or (precision == "auto" and is_precision_full())

    @property
    def dtype(self) -> Any:
        """The precision of a simulation that starts now."""
        return np.float64 if self.is_exact else np.float32

    def _surroundings_of(self, medium: PointMedium) -> Surroundings:
        speed, density = medium.water
        if medium.quality is None:
            return Surroundings(speed, density, ELASTIC)
        band, lowest = self.experiment.band, -self.elements.points.largest(-medium.quality)
        given = medium.reference_frequency
        reference = band.centre if given is None else positive_number("reference_frequency", given)
        fit = relaxation(
            medium.quality,
            band.frequencies,
            band.energy,
            reference,
            self.experiment.travel_time,
            lowest,
            step=self.time_step,
        )
        return Surroundings(speed, density, Relaxation(*fit))

    @cached_property
    def _rough_field(self) -> Array:
        """A field vector with all wavelengths in it, which does not depend on the ranks."""
        elements, nodes, dim = self.elements, self.elements.nodes, self.elements.dim
        lower, upper = bounding_boxes(elements.points.mesh)[1][:, :dim]
        x = np.zeros((nodes.count, dim))
        x[nodes.in_mesh] = (elements.points.coordinates() - lower) / (upper - lower)
        irrationals = np.sqrt([[2, 3, 5, 29], [7, 11, 13, 31], [17, 19, 23, 37]])[:dim]
        parts = []
        for phase in elements.phases:
            keys = (
                x[nodes.bases[phase.ids]] @ irrationals[:, : phase.width]
                + nodes.codes[phase.ids, None] % 1009 / 997
            )
            parts.append(
                np.sin(1e5 * (keys + 1) ** 2).astype(np.float32) * (np.arange(phase.width) < phase.components)
            )
        return np.concatenate(parts, axis=None)

    def _longest_step(self, operator: WaveOperator, steps: int) -> float:
        """Return the longest stable step of the leapfrog method, which is 2 over the highest angular frequency."""
        steps += int(LANCZOS_GROWTH * max(np.log10(self.unknowns / 1e5), 0))
        return STEP_SAFETY * 2 / highest_frequency(operator, self._rough_field, steps)

    def scheme(self, parts: Sequence[Array], surroundings: Surroundings | None = None) -> Scheme:
        """Make the scheme for the `PARTS` at the solid's points, or raise `SolveError` if they cannot be stepped."""
        elements, experiment = self.elements, self.experiment
        longest = np.full(len(self._crossings), np.inf)
        longest[elements.solid.cells] = self._crossings[elements.solid.cells] * parts[0].min(axis=1)
        sound = (surroundings or self._surroundings).water_speed
        longest[elements.water.cells] = self._crossings[elements.water.cells] * sound.min(axis=1)
        if fault := fault_in(elements.comm, *parts) or experiment.too_coarse(
            self.degree, longest / MIN_RESOLUTION_FRACTION, experiment.band.highest
        ):
            raise SolveError(fault)
        with np.errstate(over="ignore"):
            operator = WaveOperator(
                elements, material_of(*parts), surroundings or self._surroundings, self.dtype
            )
        is_own = parts is self.reference and surroundings is None
        limit = self._limit if is_own else self._longest_step(operator, LANCZOS_STEPS[1])
        if not limit * MAX_SHORTENING > self.time_step:
            raise SolveError(
                f"the time step {self.time_step:g} is unstable in this medium, which needs {limit:.3g}; make the model "
                "for a faster medium"
            )
        rung = max(np.ceil(STEPS_IN_AN_OCTAVE * np.log2(self.time_step / limit) - 1e-6), 0)
        return Scheme(operator, float(self.time_step * 2 ** (-rung / STEPS_IN_AN_OCTAVE)))

    def evaluate(self, parameter: Any) -> tuple[list[Array], Surroundings | None]:
        """Return the arguments of `scheme` for a `Medium`, a dict of some parts, or None for the model's own medium."""
        if parameter is None:
            return self.reference, None
        if not isinstance(parameter, Medium):
            return self.interpolation.parts(parameter, self.reference), None
        medium = PointMedium.of(self.elements.points, parameter)
        if self.elements.points.largest(medium.is_water != self._medium.is_water) > 0:
            raise InputError(
                "this medium has its water in other cells than the model's own; make a model for it"
            )
        return medium.parts, self._surroundings_of(medium)

    def simulate(
        self,
        parts: Sequence[Array],
        shots: Sequence[Shot],
        *,
        keeps: bool,
        has_mass: bool = False,
        surroundings: Surroundings | None = None,
        acquisition: Acquisition | None = None,
    ) -> Seismograms:
        """Run these shots of the acquisition, by default the experiment's own. `Seismograms` has the options."""
        self.experiment.counts.evaluations += 1
        scheme, acquisition = self.scheme(parts, surroundings), acquisition or self.acquisition
        return Seismograms(
            acquisition, shots, parts, scheme, keeps=keeps, is_exact=self.is_exact, has_mass=has_mass
        )


def _rounded_down(step: float) -> float:
    """Return a time step with two significant digits, so that rounding errors do not change it."""
    unit = 10 ** np.floor(np.log10(step) - 1)
    return float(f"{unit * np.floor(step / unit):.2g}")
