"""The map from simulated samples and a wavelet to the data, with its tangent, its adjoint and its second derivative.

Each trace is convolved with the wavelet, if that is inferred; passed through its gate, which is its window and band;
and perhaps made an envelope.
"""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from infdim_bayes.extend import Array
from infdim_bayes.physics.seismic.records.envelope import EnvelopePoint
from infdim_bayes.physics.seismic.records.processing import Batch, Processing
from infdim_bayes.physics.seismic.records.wavelet import Convolution

type Gradients = tuple[Array, Array | None]
"""The gradient with respect to the simulated samples, and that with respect to the wavelets if they are inferred."""


class Chain:
    """The map from the simulated samples and the wavelets to the data.

    The samples have a row for each trace. The wavelets have one row for all sources, or one for each.

    Args:
        sources: The source of each trace.
        convolution: The convolution with an inferred wavelet. Without one, the record itself is simulated.
        highest: The frequency above which the data do not depend on the samples.
        own: The sources whose data are wanted. Those of the others are zero.

    Attributes:
        size: The number of data.
        starts: Where the data of each trace begin, and lastly their number.
    """

    def __init__(
        self,
        processing: Processing,
        sources: np.ndarray,
        convolution: Convolution | None,
        highest: float,
        own: range,
    ) -> None:
        self.processing, self.sources, self.convolution, self.highest = (
            processing,
            sources,
            convolution,
            highest,
        )
        self.starts, self.size = processing.starts, int(processing.starts[-1])
        is_own = (own.start <= sources) & (sources < own.stop)
        subsets = (batch.subset(is_own[batch.traces]) for batch in processing.batches)
        self.batches = [batch for batch in subsets if len(batch.traces)]

    @cached_property
    def places(self) -> np.ndarray:
        """For each trace, the number of its batch and its row there; or -1 if it has no data here."""
        places = np.full((len(self.sources), 2), -1)
        for number, batch in enumerate(self.batches):
            places[batch.traces, 0], places[batch.traces, 1] = number, range(len(batch.traces))
        return places

    def at(self, samples: Array, wavelets: Array | None = None) -> "Processed":
        """Return the data, with their derivatives there."""
        return Processed(self, samples, wavelets)


class Processed:
    """The data that a `Chain` gives for some samples and wavelets, and its linearisation there.

    Attributes:
        value: The data.
    """

    def __init__(self, chain: Chain, samples: Array, wavelets: Array | None) -> None:
        self._chain, self._processing, self._samples, self._wavelets = (
            chain,
            chain.processing,
            samples,
            wavelets,
        )
        self._rows = (
            chain.sources if wavelets is not None and len(wavelets) > 1 else np.zeros_like(chain.sources)
        )
        self._spectra, self.value = self._spectrum(wavelets), np.zeros(chain.size)
        self._points: list[EnvelopePoint | None] = []
        for batch in chain.batches:
            gated = self._gated(batch)
            self._points.append(point := self._envelopes(batch, gated))
            self._processing.put(self.value, batch, gated if point is None else point.value)

    def _spectrum(self, wavelets: Array | None) -> np.ndarray | None:
        convolution = self._chain.convolution
        return None if convolution is None or wavelets is None else convolution.spectrum(wavelets)

    def _convolved(self, batch: Batch, samples: Array, spectra: np.ndarray | None) -> Array:
        if self._chain.convolution is None or spectra is None:
            return samples[batch.traces]
        return self._chain.convolution.apply(samples[batch.traces], spectra[self._rows[batch.traces]])

    def _correlated(self, batch: Batch, weights: Array, spectra: np.ndarray | None) -> Array:
        """Apply the transpose of `_convolved` in the samples."""
        if self._chain.convolution is None or spectra is None:
            return weights
        return self._chain.convolution.to_responses(weights, spectra[self._rows[batch.traces]])

    def _add_to_wavelets(self, sums: Array | None, batch: Batch, weights: Array, samples: Array) -> None:
        """Apply the transpose of `_convolved` in the wavelets, and add the result to `sums`."""
        if self._chain.convolution is not None and sums is not None:
            terms = self._chain.convolution.to_wavelets(weights, samples[batch.traces])
            np.add.at(sums, self._rows[batch.traces], terms)

    def _gated(self, batch: Batch) -> Array:
        return batch.gated(self._convolved(batch, self._samples, self._spectra))

    def _envelopes(self, batch: Batch, gated: Array) -> EnvelopePoint | None:
        floors = self._processing.floors
        if batch.envelope is None or floors is None:
            return None
        return EnvelopePoint(batch.envelope, gated, floors[batch.traces, None])

    def _gated_changes(self, samples: Array, spectra: np.ndarray | None) -> list[Array]:
        """Return the change of each batch's gated traces, for changes of the samples and of the wavelets' spectra."""
        changes = []
        for batch in self._chain.batches:
            traces = self._convolved(batch, samples, self._spectra)
            if spectra is not None:
                traces = traces + self._convolved(batch, self._samples, spectra)
            changes.append(batch.gated(traces))
        return changes

    def _data_changes(self, gated: list[Array]) -> Array:
        changes = np.zeros(self._chain.size)
        for batch, point, each in zip(self._chain.batches, self._points, gated, strict=True):
            self._processing.put(changes, batch, each if point is None else point.tangent(each))
        return changes

    def _ungated(
        self, batch: Batch, point: EnvelopePoint | None, rows: Array, more: Array | float = 0.0
    ) -> Array:
        """Return the weights on the record for `rows` of weights on the data, and `more` on the gated traces."""
        return batch.ungated(
            (rows if point is None else point.adjoint(rows)) + more, len(self._processing.times)
        )

    def _zeros(self) -> Gradients:
        return np.zeros_like(self._samples), None if self._wavelets is None else np.zeros_like(self._wavelets)

    def tangent(self, samples: Array, wavelets: Array | None = None) -> Array:
        """Return the first-order change of the data, for these changes of the samples and of the wavelets."""
        return self._data_changes(self._gated_changes(samples, self._spectrum(wavelets)))

    def adjoint(self, weights: Array) -> Gradients:
        """Return the gradients of `weights` . data."""
        in_samples, in_wavelets = self._zeros()
        for batch, point in zip(self._chain.batches, self._points, strict=True):
            on_record = self._ungated(batch, point, self._processing.take(weights, batch))
            in_samples[batch.traces] = self._correlated(batch, on_record, self._spectra)
            self._add_to_wavelets(in_wavelets, batch, on_record, self._samples)
        return in_samples, in_wavelets

    def second_order(
        self, weights: Array, samples: Array, wavelets: Array | None
    ) -> tuple[Array, Callable[[Array], Gradients]]:
        """Return `tangent` of these changes; and the change of `adjoint`(weights), as a function of the weights'.

        That function keeps only arrays of about the size of the data, so that a block of them fits in memory.
        """
        spectra, take = self._spectrum(wavelets), self._processing.take
        gated, (_, mixed) = self._gated_changes(samples, spectra), self._zeros()
        pairs = list(zip(self._chain.batches, self._points, strict=True))
        for batch, point in pairs if mixed is not None else ():
            self._add_to_wavelets(mixed, batch, self._ungated(batch, point, take(weights, batch)), samples)

        def gradients(changes: Array) -> Gradients:
            in_samples, in_wavelets = self._zeros()[0], None if mixed is None else mixed.copy()
            for (batch, point), each in zip(pairs, gated, strict=True):
                bent = 0.0 if point is None else point.curvature(take(weights, batch), each)
                on_record = self._ungated(batch, point, take(changes, batch), bent)
                in_samples[batch.traces] = self._correlated(batch, on_record, self._spectra)
                self._add_to_wavelets(in_wavelets, batch, on_record, self._samples)
                if spectra is not None:
                    on_record = self._ungated(batch, point, take(weights, batch))
                    in_samples[batch.traces] += self._correlated(batch, on_record, spectra)
            return in_samples, in_wavelets

        return self._data_changes(gated), gradients

    def _record_rows(self, trace: int) -> tuple[Batch, Array]:
        """Return a batch of just this trace, and the Jacobian of its data with respect to its recorded samples."""
        number, row = self._chain.places[trace]
        batch = self._chain.batches[number].subset(slice(row, row + 1))
        point = None if batch.envelope is None else self._envelopes(batch, self._gated(batch))
        return batch, self._ungated(batch, point, np.eye(batch.width))

    def matrix(self, trace: int) -> Array:
        """Return the derivatives of one trace's data in its simulated samples."""
        if self._chain.places[trace, 0] < 0:
            return np.zeros((0, self._samples.shape[1]))
        return self._correlated(*self._record_rows(trace), self._spectra)

    def wavelet_rows(self, trace: int) -> Array:
        """Return the derivatives of one trace's data in the samples of its source's wavelet."""
        convolution = self._chain.convolution
        assert convolution is not None
        if self._chain.places[trace, 0] < 0:
            return np.zeros((0, len(convolution.times)))
        return self._record_rows(trace)[1] @ np.ascontiguousarray(convolution.copies(self._samples[trace])).T

    def wavelet_columns(self, trace: int) -> slice:
        """Return where the samples of this trace's wavelet lie in the flat array of all wavelets."""
        assert self._wavelets is not None
        row, count = int(self._rows[trace]), self._wavelets.shape[1]
        return slice(row * count, (row + 1) * count)

    @cached_property
    def kinds(self) -> np.ndarray:
        """A label for each trace. Traces with equal labels have equal `matrix`, which can then be computed once."""
        keys = np.full((len(self._rows), 5), -1)
        for batch in self._chain.batches:
            keys[batch.traces, :3] = batch.gate.count, batch.gate.left, batch.gate.right
            keys[batch.traces, 3] = batch.firsts
            keys[batch.traces, 4] = self._rows[batch.traces] if batch.envelope is None else batch.traces
        return np.unique(keys, axis=0, return_inverse=True)[1].ravel()
