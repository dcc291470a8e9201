"""The elements of one degree, the choice of their time step, and the simulations that they make possible."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from infdim_bayes.errors import InputError, SolveError
from infdim_bayes.extend import Array, is_precision_full
from infdim_bayes.fem.geometry.boxes import bounding_boxes
from infdim_bayes.physics.seismic.attenuation import relaxation
from infdim_bayes.physics.seismic.interpolation import MediumInterpolation, PointMedium
from infdim_bayes.physics.seismic.medium import Medium, fault_in, material_of
from infdim_bayes.physics.seismic.solver.absorption import Absorption
from infdim_bayes.physics.seismic.solver.leapfrog import highest_frequency
from infdim_bayes.physics.seismic.solver.quadrature import Quadrature
from infdim_bayes.physics.seismic.solver.scheme import ELASTIC, Relaxation, Scheme, Surroundings, WaveOperator
from infdim_bayes.physics.seismic.solver.shots import Acquisition, Seismograms, Shot
from infdim_bayes.physics.seismic.solver.spectral_elements import SpectralElements
from infdim_bayes.physics.seismic.survey import Survey
from infdim_bayes.runtime.checks import positive_number

if TYPE_CHECKING:
    from infdim_bayes.physics.seismic.experiment import Experiment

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
MAX_STEPS = 200_000
"""A record with more steps is refused, since a tiny cell or a wrong unit is the likely cause."""


class Discretization:
    """These are the elements of one degree, with the model's own medium and its time step. Making them is collective.

    Args:
        crossings: For each cell, the longest time in which the slowest wave may cross it.

    Attributes:
        reference: The `PARTS` of the model's own medium, at the solid's points.
        interpolation: From fields to those points.
        time_step: The longest that any medium takes.
    """

    def __init__(self, experiment: "Experiment", degree: int, crossings: Array) -> None:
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
        self.elements = SpectralElements(points, medium.is_water, medium.speeds, absorption)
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
            self.elements,
            survey,
            times,
            given.derivative,
            tape_rate,
            given.lowpass,
            given.memory,
            given.counts,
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
