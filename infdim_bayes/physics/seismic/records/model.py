"""The methods by which users choose what to fit of the traces, and make the likelihood and the wavelet's prior."""

import copy
from abc import abstractmethod
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from infdim_bayes.core.distributions.array_priors import Gaussian
from infdim_bayes.core.likelihoods.noise import GaussianNoise
from infdim_bayes.errors import InputError
from infdim_bayes.extend import Array, DataLabels, Model
from infdim_bayes.physics.seismic.records.processing import ByTrace, Processing
from infdim_bayes.physics.seismic.records.wavelet import Convolution, active_span
from infdim_bayes.physics.seismic.records.wavelet_prior import wavelet_prior
from infdim_bayes.physics.seismic.survey import Survey
from infdim_bayes.runtime.checks import finite_array


class TraceModel(Model):
    """A model of a survey's traces, whatever simulates them. Its methods give copies that fit other parts of them.

    Args:
        frequency: The highest in the traces.
        wavelet_span: The times between which an inferred wavelet sounds, or None for twice as long as the sources'.
    """

    def __init__(self, survey: Survey, times: Array, frequency: float, wavelet_span: ArrayLike | None) -> None:
        self.survey, self.processing = survey, Processing(times, survey.offsets(), frequency)
        if wavelet_span is None:
            first, last = active_span([each.wavelet for each in survey.emitters], times)
            span = np.array([min(first, 0.0), min(2 * last - first, times[-1])])
        elif (span := finite_array("wavelet_span", wavelet_span)).shape != (2,) or span[0] >= min(span[1], times[-1]):
            raise InputError("wavelet_span must be two rising times, of which the first is before the record's end")
        self._span = float(span[0]), float(span[1])

    @abstractmethod
    def _pulse_traces(self) -> Array:
        """Return the traces of the `convolution`'s pulse in the model's own medium, the same on any ranks."""

    def _with(self, processing: Processing) -> Self:
        other = copy.copy(self)
        other.processing, _ = processing, processing.batches  # which refuses choices that leave no data
        return other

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
        """That with an inferred wavelet."""
        processing = self.processing
        interval = processing.interval("an inferred wavelet")
        return Convolution(processing.times, interval, self._span, processing.frequency)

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
            lowest: Its lowest.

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
                with a last axis of 1.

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

        Those give only its band and its span. Its size and its mean come from the traces and one simulation of each
        source in the model's own medium. Windows and weights count in that, and the band does not.

        Args:
            traces: The measured samples, as for `noise`.
            std: The standard deviation of their noise, as for `noise`.
            each: Whether each source has its own wavelet. By default they share one.

        Returns:
            A wide prior of the samples at `wavelet_times`. With `each`, they have a row for each source.

        Raises:
            InputError: As for `noise`; or if the times are not equally spaced, or no wave reaches a receiver.
        """
        whole = self.processing.without_band()
        samples, deviations = whole.samples(traces), whole.deviations("std", std)
        count, sources = self.survey.count if each else None, self.survey.trace_sources
        responses = self._pulse_traces()
        return wavelet_prior(self.convolution, responses, samples, whole.tapers(), deviations, sources, count)
