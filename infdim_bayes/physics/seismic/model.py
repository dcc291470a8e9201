"""Seismograms as a model of the wave speeds and the density."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Literal, Self

import numpy as np
from dolfinx import fem
from dolfinx.mesh import Mesh
from numpy.typing import ArrayLike
from scipy import fft

from infdim_bayes.core.distributions.base import FieldLike
from infdim_bayes.core.likelihoods.noise import GaussianNoise
from infdim_bayes.core.sensors import Points
from infdim_bayes.errors import InputError
from infdim_bayes.extend import Array, Forward, Model, Prior, compose, groups_of
from infdim_bayes.physics.seismic.discretization import Discretization, Experiment
from infdim_bayes.physics.seismic.forward import SeismicMap
from infdim_bayes.physics.seismic.medium import PARTS, Medium
from infdim_bayes.physics.seismic.solver.leapfrog import Wave, scale_for
from infdim_bayes.physics.seismic.solver.shots import loads_of
from infdim_bayes.physics.seismic.survey import Emitter, Survey
from infdim_bayes.runtime.checks import finite_array, positive_number, whole_number
from infdim_bayes.runtime.collectives import require_same

QUANTITIES = {"displacement": 0, "velocity": 1, "acceleration": 2, "pressure": 0}
"""What receivers may read, with its derivative in time."""
PRECISIONS = ("auto", "single", "double")
EARLIER_DEFAULTS = {"degree": 4, "layer": 0, "headroom": 1.5, "precision": "double"}
"""These arguments give the map that earlier releases built by default."""
DEFAULT_MEMORY = 2**31
"""The bytes on each rank for the forward field: 2 GiB, chosen by judgement as one core's part of a node."""


class ElasticWaves(Model):
    """Isotropic elastic waves, as a model of the seismograms for full-waveform inversion.

    The method is that of spectral elements (Komatitsch and Vilotte, 1998), with leapfrog steps. The parameter is a
    dict with any of the parts "vs", "vp_over_vs" and "density", each a field on any mesh or one number.

    Args:
        mesh: Quadrilaterals in the plane, or hexahedra. Its last coordinate points up.
        medium: It gives what the parameter does not. Its cells with vs = 0 hold water, whose free boundaries have no
            pressure.
        sources: Each is a `PointForce`, a `MomentTensor` or a `PressureSource`, or a list of those that fire together.
        receivers: Their places; or `Points`, whose `sources` and `components` take the place of those axes of the
            data, and whose `names` appear in reports. The component after the last coordinate is the pressure.
        times: The rising times of the samples.
        quantity: What the receivers read: "displacement", "velocity", "acceleration", or the "pressure" in water.
        degree: The polynomial degree of the elements, from 1 to 10. By default, the lowest that gives the traces to 1 %.
        absorbing: The boundaries that let waves out: "sides" for all that do not face up, "all", "none", or facets.
        layer: The depth in cells of the perfectly matched layer that is added outside those. With 0 they are dashpots.
        sponge: The width of a strip along them, within the mesh, that damps what dashpots would reflect.
        highest_frequency: What the mesh must resolve, if you fit only bands below the wavelets' own highest.
        headroom: The step is stable for speeds this many times the medium's. Faster media take shorter steps.
        precision: "single" also sums gradients at the rate that the band needs, to about 1e-4, and "double" at every
            step. "auto" is single, except where an algorithm needs exact derivatives.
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
        absorbing: Literal["sides", "all", "none"] | ArrayLike = "sides",
        layer: int | None = None,
        sponge: float = 0.0,
        highest_frequency: float | None = None,
        headroom: float = 1.0,
        precision: Literal["auto", "single", "double"] = "auto",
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
            mesh.comm, "the sources", np.array([[*each.place, *each.force] for each in survey.emitters])
        )
        self.experiment = experiment = Experiment(
            mesh,
            medium,
            survey,
            self.times,
            QUANTITIES[quantity],
            degree,
            absorbing,
            None if layer is None else whole_number("layer", layer),
            sponge and positive_number("sponge", sponge),
            headroom,
            precision,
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
        if differing := [f"{k}={v!r}" for k, v in EARLIER_DEFAULTS.items() if getattr(experiment, k) != v]:
            self.earlier_default = ", ".join(differing).replace("'", '"')
        self._band: np.ndarray | None = None
        self._highest = np.inf
        self.labels = survey.labels(t=self.times)

    @property
    def discretization(self) -> Discretization:
        """That on which this model's data are simulated. The first use is collective."""
        is_within_limit = self._limit is not None and (self._highest <= self._limit or not self._is_resolved)
        return self._resolving(self._limit if is_within_limit else None)

    def _resolving(self, frequency: float | None) -> Discretization:
        """Return the cheapest discretisation for the traces up to a frequency, or for the whole. It is collective."""
        return self.experiment.resolving(frequency)

    def to_data(self, samples: Array) -> Array:
        """Return the data of each trace from its samples."""
        return samples if self._band is None else fft.dct(samples, norm="ortho")[..., self._band]

    def from_data(self, data: Array) -> Array:
        """Apply the transpose of `to_data`."""
        if self._band is None:
            return data
        (coefficients := np.zeros((len(data), len(self.times))))[:, self._band] = data
        return fft.idct(coefficients, norm="ortho")

    def __call__(self, parameter: Medium | Mapping[str, FieldLike] | None = None) -> Array:
        """Simulate the seismograms. All ranks call this together.

        Args:
            parameter: A dict with some of the parts, or a whole `Medium`. By default, the model's own medium.

        Returns:
            An array of the shape (sources, receivers, components, times), without the axes that `Points` give for
                each row. For a model from `band`, a flat one.

        Raises:
            InputError: If a part is misspelt, or is not a field or a number.
            SolveError: If the medium is invalid, too slow for the mesh, or 16 times too fast for the time step.
        """
        own, groups = self.discretization, self.groups
        parts, surroundings = own.evaluate(parameter)
        shots = own.acquisition.shots(
            groups.portion(self.survey.count) if groups.are_synchronised else slice(None)
        )
        with groups.independently():
            data = self.to_data(own.simulate(parts, shots, keeps=False, surroundings=surroundings).data)
        data = groups.summed(data) if groups.are_synchronised else data
        return data.reshape(self.data_shape)

    def band(self, highest: float, lowest: float = 0.0) -> Self:
        """Make the model of a band of frequencies, for continuation from low to high (Bunks and others, 1995).

        Args:
            highest: The band's highest frequency.
            lowest: Its lowest.

        Returns:
            A model whose data are the traces' coefficients in the orthonormal cosine transform (DCT-II), within the
                band. White noise stays white in them.

        Raises:
            InputError: If the times are not equally spaced, or the band has no frequency of the record.
        """
        gaps = np.diff(self.times)
        if not len(gaps) or np.ptp(gaps) > 1e-6 * gaps.mean():
            raise InputError("a band needs equally spaced times")
        frequencies = np.arange(len(self.times)) / (2 * len(self.times) * gaps.mean())
        other = copy.copy(self)
        is_above = finite_array("lowest", lowest) <= frequencies
        other._band = is_above & (frequencies <= positive_number("highest", highest))
        if not other._band.any():
            raise InputError(f"no frequency of the record lies between {lowest:g} and {highest:g}")
        other.labels = self.survey.labels(frequency=frequencies[other._band])
        other._highest = highest
        return other

    def noise(self, traces: ArrayLike, *, std: ArrayLike) -> GaussianNoise:
        """Make the likelihood of measured traces with white noise, for this model or band.

        Args:
            traces: The measured samples, in the shape of the data of the model without a band.
            std: The standard deviation of one sample: a number, or an array that broadcasts to one for each trace,
                with a last axis of 1.

        Returns:
            The likelihood, in the order of the model's data.

        Raises:
            InputError: If a shape does not fit, or a number is not finite.
        """
        values = finite_array("traces", traces)
        sizes = finite_array("std", std)
        shape = self.survey.shape
        if values.shape != (*shape, len(self.times)):
            raise InputError(
                f"the traces must have the shape {(*shape, len(self.times))}, not {values.shape}"
            )
        if self._band is not None:
            values = fft.dct(values, norm="ortho")[..., self._band]
        try:
            sizes = np.broadcast_to(np.broadcast_to(sizes, (*shape, 1)), values.shape)
        except ValueError:
            raise InputError(
                f"std must broadcast to the shape {(*shape, 1)}, but has {sizes.shape}"
            ) from None
        return GaussianNoise(values.ravel(), std=sizes.ravel())

    def wavefield(
        self,
        parameter: Medium | Mapping[str, FieldLike] | None = None,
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
            InputError: If there is no such source.
            SolveError: As for `model(m)`.
        """
        if whole_number("source", source) >= self.survey.count:
            raise InputError(f"there are {self.survey.count} sources, counted from 0")
        if field not in ("displacement", "pressure"):
            raise InputError(f"field must be 'displacement' or 'pressure', not {field!r}")
        own, every = self.discretization, whole_number("every", every, 1)
        scheme, elements = own.scheme(*own.evaluate(parameter)), own.elements
        timing = own.acquisition.timing(scheme.step, 1)
        loads = loads_of(own.acquisition.shots(slice(source, source + 1))[0], timing)
        wave = Wave(scheme, loads, None, scale_for(scheme, loads))
        function, show = elements.viewer(int(field == "pressure"), field)
        for step in range(every, timing.steps + 1, every):
            wave.advance(step)
            show(wave.phases[field == "pressure"].field.u / np.float64(wave.scale))
            yield timing.start + step * scheme.step, function

    @property
    def data_shape(self) -> tuple[int, ...]:  # type: ignore[override]
        """The shape of the array that a call gives."""
        return (*self.survey.shape, -1) if self._band is None else (-1,)

    @property
    def known_parts(self) -> frozenset[str]:
        return frozenset(PARTS)

    def bind(self, prior: Prior) -> Forward:
        parts = {name: space for name, space in prior.space.parts.items() if name in PARTS}
        if not parts:
            raise InputError(
                f"the prior must be a dict with some of the parts {PARTS}, as Medium.prior gives"
            )
        return compose(SeismicMap(self, parts), prior)
