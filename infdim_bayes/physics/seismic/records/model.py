"""The methods by which users choose what to fit of the traces, and make the likelihood and the wavelet's prior."""

import copy
from abc import abstractmethod
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from infdim_bayes.core.distributions.array_priors import Gaussian
from infdim_bayes.core.distributions.composite_priors import JointPrior
from infdim_bayes.core.likelihoods.noise import GaussianNoise
from infdim_bayes.errors import InputError
from infdim_bayes.extend import Array, ArraySpace, DataLabels, Model, Prior, Space
from infdim_bayes.physics.seismic.records.chain import Chain
from infdim_bayes.physics.seismic.records.leakage import reach
from infdim_bayes.physics.seismic.records.processing import ByTrace, Processing
from infdim_bayes.physics.seismic.records.wavelet import FLAT_TO, WAVELET, Convolution, active_span
from infdim_bayes.physics.seismic.records.wavelet_prior import WaveletPrior, wavelet_prior
from infdim_bayes.physics.seismic.survey import Survey
from infdim_bayes.runtime.checks import finite_array


class TraceModel(Model):
    """A model of a survey's traces, whatever simulates them. Its methods give copies that fit other parts of them.

    Args:
        frequency: The highest frequency in the traces.
        derivative: How often the geophones differentiate the displacement in time.
        wavelet_span: The times between which an inferred wavelet sounds, or None for twice the length of the
            sources' own wavelets.
    """

    def __init__(
        self, survey: Survey, times: Array, frequency: float, derivative: int, wavelet_span: ArrayLike | None
    ) -> None:
        self.survey, self.processing = survey, Processing(times, survey.offsets(), frequency)
        self._derivative, (self._onset, last) = derivative, active_span(survey.wavelets, times)
        if wavelet_span is None:
            wavelet_span = [min(self._onset, 0.0), min(2 * last - self._onset, times[-1])]
        span = finite_array("wavelet_span", wavelet_span)
        if span.shape != (2,) or span[0] >= min(span[1], times[-1]):
            raise InputError(
                "wavelet_span must be two rising times, of which the first is before the record's end"
            )
        self._span = float(span[0]), float(span[1])
        self._reaches: dict[bool, float] = {}

    @abstractmethod
    def _pulse_traces(self) -> Array:
        """Return the traces of the `convolution`'s pulse in the model's own medium, the same on any ranks."""

    def _with(self, processing: Processing) -> Self:
        other = copy.copy(self)
        other.processing, other._reaches = processing, {}
        _ = processing.batches  # which refuses choices that leave no data
        return other

    def _whole(self) -> Self:
        """Return the model with the same windows and weights, but no band."""
        return self._with(self.processing.without_band())

    def reach(self, is_pulsed: bool) -> float:
        """Return the highest frequency that reaches the data, for an inferred wavelet or for the sources' own."""
        if is_pulsed not in self._reaches:
            onset = self._span[0] if is_pulsed else self._onset
            self._reaches[is_pulsed] = reach(self.processing, self.survey.wavelets, self._derivative, onset)
        return self._reaches[is_pulsed]

    def chain(self, is_pulsed: bool, sources: slice = slice(None)) -> Chain:
        """Return the map to the data of some sources, from the samples of a pulse or of their own wavelets."""
        survey, highest = self.survey, min(self.reach(is_pulsed), FLAT_TO * self.processing.frequency)
        convolution = self.convolution if is_pulsed else None
        return Chain(
            self.processing, survey.trace_sources, convolution, highest, range(survey.count)[sources]
        )

    def require_wavelets(self, space: Space) -> None:
        """Raise `InputError` unless the part "wavelet" can be on this space."""
        self.wavelet_rows(np.zeros(space.shape if isinstance(space, ArraySpace) else 0))

    def require_wavelet_times(self, prior: Prior) -> None:
        """Raise `InputError` if the prior has a `wavelet_prior` that another model made for other times."""
        part = prior.parts.get(WAVELET) if isinstance(prior, JointPrior) else None
        if not isinstance(part, WaveletPrior):
            return
        given, own = part.times, self.wavelet_times
        if given.shape != own.shape or np.abs(given - own).max() > 1e-3 * (own[1] - own[0]):
            raise InputError(
                f"the wavelet's prior has {len(given)} samples from {given[0]:g} to {given[-1]:g}, but this model's "
                f"wavelet_times are {len(own)} from {own[0]:g} to {own[-1]:g}. Models that share a wavelet need the "
                "same sampling interval, highest frequency and wavelet_span"
            )

    def wavelet_rows(self, given: ArrayLike) -> Array:
        """Return the part "wavelet" as a matrix: one row if the sources share it, or else a row for each source."""
        samples, size, count = finite_array("the wavelet", given), len(self.wavelet_times), self.survey.count
        if samples.shape not in ((size,), (1, size), (count, size), (count * size,)):
            raise InputError(
                f"the part 'wavelet' must have a value at each of the {size} wavelet_times, or such a row for each of "
                f"the {count} sources, but has the shape {samples.shape}; wavelet_prior makes its prior"
            )
        return samples.reshape(-1, size)

    @property
    def offsets(self) -> Array:
        """The horizontal distance from each trace's source to its receiver, in the traces' shape without time."""
        return self.processing.offsets

    @property
    def tapers(self) -> Array:
        """Each sample's window times its trace's weight, in the shape of the traces. It is 0 where they are muted."""
        return self.processing.tapers().reshape(*self.offsets.shape, -1)

    @property
    def labels(self) -> DataLabels:
        return self.survey.labels(self.processing.counts, **self.processing.axis())

    @property
    def data_shape(self) -> tuple[int, ...]:  # type: ignore[override]
        """The shape of the array that a call gives."""
        return (*self.offsets.shape, -1) if self.processing.is_plain else (-1,)

    @property
    def convolution(self) -> Convolution:
        """The convolution that turns the traces of a short pulse into those of an inferred wavelet."""
        processing, emitters, sources = self.processing, self.survey.emitters, self.survey.emitter_sources
        interval = processing.interval("an inferred wavelet")
        convolution = Convolution(processing.times, interval, self._span, processing.frequency)
        for index in np.flatnonzero(np.diff(sources) == 0):
            first, second = (each.wavelet(convolution.times) for each in emitters[index : index + 2])
            if not np.array_equal(first, second):
                raise InputError(
                    f"source {sources[index]} has points that fire together with different wavelets, but only one can "
                    "be inferred for it. Give them the same guess, and put their sizes in their forces or strengths"
                )
        return convolution

    @property
    def wavelet_times(self) -> Array:
        """The times of the samples that make up the part "wavelet"."""
        return self.convolution.times

    def window(
        self, start: ByTrace | None = None, end: ByTrace | None = None, *, taper: float | None = None
    ) -> Self:
        """Make the model of the samples in a window of time. The others are muted, and are no data.

        In a band, the data are coefficients in an orthonormal basis of cosines that fade with the tapers, so white
        noise stays white. Without one they are the samples, and `noise` divides their `std` by the taper.

        Args:
            start: The earliest time: a number, an array that broadcasts to `offsets`, or a function of those.
            end: The latest, in the same way. A trace is left out if this is before its start.
            taper: The time over which the window rises after its start, if it mutes any sample there, and falls
                before its end. By default two periods of the highest frequency of the band, or of the model.

        Returns:
            A model with flat data, trace after trace. It keeps any earlier window, weights and band.

        Raises:
            InputError: If a shape does not fit, or no sample is left.
        """
        return self._with(self.processing.with_window(start, end, taper))

    def weighted(self, weights: ByTrace) -> Self:
        """Make the model whose `noise` divides each trace's `std` by a weight.

        Args:
            weights: An array that broadcasts to `offsets`, or a function of those. A trace with the weight 0 is left
                out. If any exceeds 1, all are divided by the largest, so that none counts more than its noise allows.

        Returns:
            A model whose data are flat if any trace is left out. It multiplies any earlier weights.

        Raises:
            InputError: If the shape does not fit, a weight is negative, or all are 0.
        """
        return self._with(self.processing.with_weights(weights))

    def band(self, highest: float, lowest: float = 0.0) -> Self:
        """Make the model of a band of frequencies, for continuation from low to high (Bunks and others, 1995).

        With a `window`, whose tapers keep higher frequencies out, a low band is simulated at a lower degree.

        Args:
            highest: The band's highest frequency.
            lowest: The band's lowest frequency.

        Returns:
            A model whose data are the traces' coefficients in the orthonormal cosine transform (DCT-II), within the
                band. White noise stays white in them.

        Raises:
            InputError: If the times are not equally spaced, or the band has no frequency of the record.
        """
        return self._with(self.processing.with_band(highest, lowest))

    def envelope(self, floor: ArrayLike, *, spacing: float | None = None) -> Self:
        """Make the model of the band's envelopes, whose misfit skips no cycles from a poor start.

        Args:
            floor: The standard deviation of one sample's noise, as for `noise`. Weaker waves fade smoothly into it.
            spacing: The time between a trace's data. The wider, the further off a start may be, and the less the
                data say. By default 2 over the band's width.

        Returns:
            A model whose data are the roots of the energy in overlapping bins of time. It has a `window`, if only
                that of the whole record.

        Raises:
            InputError: If the times are not equally spaced, or the floor is not positive.
        """
        return self._with(self.processing.with_envelope(floor, spacing))

    def process(self, traces: ArrayLike) -> Array:
        """Turn traces into this model's data, by its window, band and envelope.

        Args:
            traces: Samples in the shape of the `tapers`. Those that are muted may be NaN.

        Returns:
            An array of the shape that a call gives.

        Raises:
            InputError: If the shape does not fit, or a sample that counts is not finite.
        """
        return self.processing.measured(self.processing.samples(traces)).reshape(self.data_shape)

    def noise(self, traces: ArrayLike, *, std: ArrayLike) -> GaussianNoise:
        """Make the likelihood of measured traces with white noise. They are processed as the model's own are.

        Args:
            traces: The measured samples, as for `process`.
            std: The standard deviation of one sample: a number, or an array that broadcasts to one for each trace,
                with a last axis of 1. For a trace that is left out, it may be 0 or NaN.

        Returns:
            The likelihood, in the order of the model's data.

        Raises:
            InputError: If a shape does not fit, a number is not finite, or a `std` is not positive.
        """
        processing = self.processing
        samples, deviations = processing.samples(traces), processing.deviations("std", std)
        return GaussianNoise(processing.measured(samples, deviations), std=processing.noise(deviations))

    def wavelet_prior(self, traces: ArrayLike, *, std: ArrayLike, each: bool = False) -> Gaussian:
        """Make the prior of the part "wavelet", which takes the place of the sources' wavelets. Collective.

        The sources' wavelets give only the highest frequency and the span of time. The prior's size and mean come from
        the traces and one simulation of each source in the model's own medium. The model's windows and weights apply
        to that estimate, but its band does not.

        Args:
            traces: The measured samples, as for `noise`.
            std: The standard deviation of their noise, as for `noise`.
            each: Whether each source has its own wavelet. By default they share one.

        Returns:
            A wide prior of the samples at `wavelet_times`. With `each`, they have a row for each source.

        Raises:
            InputError: As for `noise`; or if the times are not equally spaced, or no wave reaches a receiver.
        """
        model = self._whole()
        whole, convolution = model.processing, self.convolution
        samples, deviations = whole.samples(traces), whole.deviations("std", std)
        count, sources = self.survey.count if each else None, self.survey.trace_sources
        return wavelet_prior(
            convolution, model._pulse_traces(), samples, whole.tapers(), deviations, sources, count
        )
