"""Seismograms as a model of the wave speeds and the density."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np
from dolfinx import fem
from dolfinx.mesh import Mesh
from numpy.typing import ArrayLike

from infdim_bayes.core.distributions.base import FieldLike
from infdim_bayes.core.sensors import Points
from infdim_bayes.errors import InputError
from infdim_bayes.extend import Array, Forward, Prior, compose, full_precision, groups_of
from infdim_bayes.physics.seismic.discretization import Discretization
from infdim_bayes.physics.seismic.experiment import Experiment
from infdim_bayes.physics.seismic.forward import SeismicMap
from infdim_bayes.physics.seismic.medium import PARTS, Medium
from infdim_bayes.physics.seismic.records.model import TraceModel
from infdim_bayes.physics.seismic.records.wavelet import WAVELET
from infdim_bayes.physics.seismic.solver.leapfrog import Wave, scale_for
from infdim_bayes.physics.seismic.solver.shots import Acquisition, loads_of
from infdim_bayes.physics.seismic.survey import Emitter, Survey
from infdim_bayes.runtime.checks import finite_array, positive_number, require_spelling, whole_number
from infdim_bayes.runtime.collectives import require_same

QUANTITIES = {"displacement": 0, "velocity": 1, "acceleration": 2, "pressure": 0}
"""What receivers may read, with its derivative in time."""
PRECISIONS = ("auto", "single", "double")
EARLIER_DEFAULTS = {
    "degree": (None, 4),
    "nodes_per_wavelength": (None, 4),
    "layer": (None, 0),
    "headroom": (1, 1.5),
    "precision": ("auto", "double"),
    "lowpass": (True, False),
}
"""These arguments have a default, and a value that gives the map which earlier releases built by default."""
DEFAULT_MEMORY = 2**31
"""The bytes on each rank for the forward field: 2 GiB, chosen by judgement as one core's part of a node."""
PULSE_TAPE_RATE = 3.4
"""With an inferred wavelet, so many snapshots are kept in its shortest period.

The pulse reaches twice the wavelet's highest frequency, and the adjoint wave 1.2 times, so they alias below 3.2.
"""


class ElasticWaves(TraceModel):
    """Isotropic elastic waves, as a model of the seismograms for full-waveform inversion.

    The method is that of spectral elements (Komatitsch and Vilotte, 1998), with leapfrog steps. The parameter is a
    dict with any of the parts "vs", "vp_over_vs" and "density", each a field on any mesh or one number; and
    "wavelet", for which see `wavelet_prior`.

    Args:
        mesh: Quadrilaterals in the plane, or hexahedra. Its last coordinate points up.
        medium: It gives what the parameter does not. Its cells with vs = 0 hold water, whose free boundaries have no
            pressure.
        sources: Each is a `PointForce`, a `MomentTensor` or a `PressureSource`, or a list of those that fire together.
        receivers: Their places; or `Points`, whose `sources` and `components` take the place of those axes of the
            data, and whose `names` appear in reports. The component after the last coordinate is the pressure.
        times: The rising times of the samples.
        quantity: What the receivers read: "displacement", "velocity", "acceleration", or the "pressure" in water.
        degree: The polynomial degree of the elements, from 1 to 10. By default, the lowest that gives 1 %.
        nodes_per_wavelength: Asks for so many nodes in the shortest S wavelength, in the place of the check that the
            traces are good to 1 %. With 4, as earlier releases asked, they may be 6 % off or more.
        absorbing: The boundaries that let waves out: "sides" for all that do not face up, "all", "none", or facets.
        layer: The depth in cells of the perfectly matched layer that is added outside those. With 0 they are dashpots.
        sponge: The width of a strip along them, within the mesh, that damps what dashpots would reflect.
        highest_frequency: What the mesh must resolve, if you fit only bands below the wavelets' own highest. A band
            that reaches higher is checked for itself.
        wavelet_span: The times between which an inferred wavelet may sound. By default, from 0 until twice the length
            of the sources' own wavelets has passed.
        headroom: The step is stable for speeds this many times the medium's. Faster media take shorter steps.
        precision: "single" also sums gradients at the rate that the band needs, to about 1e-4, and "double" at every
            step. "auto" is single, except where an algorithm needs exact derivatives.
        lowpass: Whether the traces leave out the grid's own ringing, which lies above the wavelets' band.
        memory: The bytes on each rank for what a gradient keeps of the forward field.

    Attributes:
        time_step: The length of a step, in any medium that is not too fast for it.
        steps: The number of those in one simulation.
        degree: That of the elements. With `highest_frequency`, these four describe the bands below it.
        unknowns: Their number in the mesh, on all ranks.

    Raises:
        InputError: If an argument is invalid, or the mesh is too coarse for the waves; the message says what it
            needs.
    """

    def __init__(
        self,
        mesh: Mesh,
        medium: Medium,
        sources: Emitter | Iterable[Emitter | Sequence[Emitter]],
        receivers: Points | ArrayLike,
        times: ArrayLike,
        *,
        quantity: Literal["displacement", "velocity", "acceleration", "pressure"] = "displacement",
        degree: int | None = None,
        nodes_per_wavelength: float | None = None,
        absorbing: Literal["sides", "all", "none"] | ArrayLike = "sides",
        layer: int | None = None,
        sponge: float = 0.0,
        highest_frequency: float | None = None,
        wavelet_span: tuple[float, float] | None = None,
        headroom: float = 1.0,
        precision: Literal["auto", "single", "double"] = "auto",
        lowpass: bool = True,
        memory: float = DEFAULT_MEMORY,
    ) -> None:
        kind = mesh.topology.cell_type.name if isinstance(mesh, Mesh) else type(mesh).__name__
        if kind not in ("quadrilateral", "hexahedron") or mesh.geometry.dim != mesh.topology.dim:
            raise InputError(f"spectral elements need quadrilaterals in the plane or hexahedra, not a {kind}")
        self.times, self.medium, self.groups = finite_array("times", times), medium, groups_of(mesh.comm)
        is_rising = self.times.ndim == 1 and len(self.times) > 0 and (np.diff(self.times) > 0).all()
        if not is_rising or self.times[-1] <= 0:
            raise InputError("times must be a rising list, whose last is positive")
        for name, given, choices in (
            ("quantity", quantity, tuple(QUANTITIES)),
            ("precision", precision, PRECISIONS),
            ("lowpass", lowpass, (True, False)),
        ):
            if given not in choices:
                raise InputError(f"{name} must be one of {choices}, not {given!r}")
        if (degree is not None and whole_number("degree", degree, 1) > 10) or positive_number(
            "headroom", headroom
        ) < 1:
            raise InputError("the degree must be at most 10, and the headroom at least 1")
        self.survey = survey = Survey.of(sources, receivers, mesh.geometry.dim, quantity == "pressure")
        for name, array in (("times", self.times), ("receivers", survey.receivers.points)):
            require_same(mesh.comm, f"the {name}", array)
        require_same(
            mesh.comm,
            "the sources",
            np.array(
                [[*each.place, *each.force, *each.tensor.flat, each.strength] for each in survey.emitters]
            ),
        )
        self.experiment = experiment = Experiment(
            mesh,
            medium,
            survey,
            self.times,
            QUANTITIES[quantity],
            degree,
            None
            if nodes_per_wavelength is None
            else positive_number("nodes_per_wavelength", nodes_per_wavelength),
            absorbing,
            None if layer is None else whole_number("layer", layer),
            sponge and positive_number("sponge", sponge),
            headroom,
            precision,
            lowpass,
            positive_number("memory", memory),
        )
        self._limit = (
            None if highest_frequency is None else positive_number("highest_frequency", highest_frequency)
        )
        self._is_resolved = self._limit is None or experiment.can_resolve()
        if self._limit and not self._is_resolved and not degree:
            experiment.require_wavelength(self._limit)
        own = experiment.resolving(self._limit)
        self.degree, self.time_step, self.steps, self.unknowns = (
            own.degree,
            own.time_step,
            own.steps,
            own.unknowns,
        )
        self.frequency, self.counts = self._limit or experiment.band.highest, experiment.counts
        unstated = [
            f"{k}={old!r}" for k, (new, old) in EARLIER_DEFAULTS.items() if getattr(experiment, k) == new
        ]
        self.earlier_default = ", ".join(unstated).replace("'", '"') or None
        super().__init__(survey, self.times, self.frequency, QUANTITIES[quantity], wavelet_span)
        self._pulsed: dict[int, Acquisition] = {}

    @property
    def discretization(self) -> Discretization:
        """That on which this model's data are simulated, for the sources' own wavelets. The first use is collective."""
        return self.simulation(False)[0]

    def simulation(self, is_pulsed: bool) -> tuple[Discretization, Acquisition]:
        """Return the cheapest elements that give this model's data, and the survey on them. Collective.

        Args:
            is_pulsed: Whether the wavelet is inferred, so that the sources fire a pulse.
        """
        band, limit = self.processing.band, self._limit
        if limit is not None and self._is_resolved and (band is None or band[1] > limit):
            limit = None
        elif limit is not None and band is not None:
            limit = max(limit, band[1])
        reach = self.reach(is_pulsed)
        own = self.experiment.resolving(reach if reach < self.frequency else limit)
        if is_pulsed and own.degree not in self._pulsed:
            survey, lags = self.survey.firing([self.convolution.pulse]), self.convolution.lags
            self._pulsed[own.degree] = own.acquire(survey, lags, PULSE_TAPE_RATE * self.frequency)
        return own, self._pulsed[own.degree] if is_pulsed else own.acquisition

    def _samples(self, medium: Any, is_pulsed: bool) -> Array:
        """Simulate all sources, which the groups share."""
        (own, acquisition), groups = self.simulation(is_pulsed), self.groups
        parts, surroundings = own.evaluate(medium)
        shots = acquisition.shots(
            groups.portion(self.survey.count) if groups.are_synchronised else slice(None)
        )
        with groups.independently():
            samples = own.simulate(
                parts, shots, keeps=False, surroundings=surroundings, acquisition=acquisition
            ).data
        return groups.summed(samples) if groups.are_synchronised else samples

    def _pulse_traces(self) -> Array:
        with full_precision():
            return self._samples(None, True)

    def _split(self, parameter: Any) -> tuple[Any, Array | None]:
        """Return what a parameter says of the medium, and a row for each of its wavelets if it has that part."""
        if not isinstance(parameter, Mapping):
            return parameter, None
        require_spelling(parameter, (*PARTS, WAVELET), {})
        if WAVELET not in parameter:
            return parameter, None
        medium = {name: part for name, part in parameter.items() if name != WAVELET}
        return medium or None, self.wavelet_rows(parameter[WAVELET])

    def __call__(self, parameter: Medium | Mapping[str, FieldLike | ArrayLike] | None = None) -> Array:
        """Simulate the seismograms. All ranks call this together.

        Args:
            parameter: A dict with some of the parts, or a whole `Medium`. By default, the model's own medium.

        Returns:
            An array of the shape (sources, receivers, components, times), without the axes that `Points` give for
                each row. For a band, a window or an envelope, a flat one.

        Raises:
            InputError: If a part is misspelt, or is not a field or a number.
            SolveError: If the medium is invalid, too slow for the mesh, or 16 times too fast for the time step.
        """
        medium, wavelets = self._split(parameter)
        samples = self._samples(medium, wavelets is not None)
        return self.chain(wavelets is not None).at(samples, wavelets).value.reshape(self.data_shape)

    def wavefield(
        self,
        parameter: Medium | Mapping[str, FieldLike | ArrayLike] | None = None,
        *,
        source: int = 0,
        every: int = 1,
        field: Literal["displacement", "pressure"] = "displacement",
    ) -> Iterator[tuple[float, fem.Function]]:
        """Step the wave of one source through time. All ranks iterate together.

        Args:
            parameter: As for `model(m)`.
            source: The index of the source.
            every: The number of steps between snapshots.
            field: The solid's displacement, which is shown as zero in water; or the water's pressure.

        Yields:
            The time and the field, which is the same `Function` each time.

        Raises:
            InputError: If there is no such source or field.
            SolveError: As for `model(m)`.
        """
        if whole_number("source", source) >= self.survey.count:
            raise InputError(f"there are {self.survey.count} sources, counted from 0")
        if field not in ("displacement", "pressure"):
            raise InputError(f"field must be 'displacement' or 'pressure', not {field!r}")
        (medium, wavelets), every = self._split(parameter), whole_number("every", every, 1)
        own, acquisition = self._whole().simulation(False)
        if field == "pressure" and not own.elements.has_water:
            raise InputError("the medium has no water, so there is no pressure to show")
        if wavelets is not None:
            survey = self.survey.firing([self.convolution.signal(each) for each in wavelets])
            acquisition = own.acquire(survey, self.times, acquisition.tape_rate)
        scheme, elements = own.scheme(*own.evaluate(medium)), own.elements
        timing = acquisition.timing(scheme.step, 1)
        loads = loads_of(acquisition.shots(slice(source, source + 1))[0], timing)
        wave = Wave(scheme, loads, None, scale_for(scheme, loads))
        function, show = elements.viewer(int(field == "pressure"), field)
        for step in range(every, timing.steps + 1, every):
            wave.advance(step)
            show(wave.phases[field == "pressure"].field.u / np.float64(wave.scale))
            yield timing.start + step * scheme.step, function

    @property
    def known_parts(self) -> frozenset[str]:
        return frozenset((*PARTS, WAVELET))

    def bind(self, prior: Prior) -> Forward:
        parts = {name: space for name, space in prior.space.parts.items() if name in self.known_parts}
        if not parts:
            raise InputError(
                f"the prior must be a dict with some of the parts {PARTS}, as Medium.prior gives"
            )
        self.require_wavelet_times(prior)
        return compose(SeismicMap(self, parts), prior)
