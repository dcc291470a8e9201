"""The rows of the Jacobian of seismic data, from the fields of the sources and the receivers' Green's functions."""

from collections.abc import Iterator, Mapping

import numpy as np

from infdim_bayes.extend import Array, Groups, JacobianRows, ProductSpace, RowBlock, RowCosts
from infdim_bayes.linalg.blocks import slices
from infdim_bayes.physics.seismic.interpolation import MediumInterpolation
from infdim_bayes.physics.seismic.medium import PARTS
from infdim_bayes.physics.seismic.reciprocity.fields import FLOPS, Wavefields
from infdim_bayes.physics.seismic.reciprocity.projection import Projection
from infdim_bayes.physics.seismic.reciprocity.schedule import STREAMED, Schedule
from infdim_bayes.physics.seismic.reciprocity.spectra import Spectra
from infdim_bayes.physics.seismic.records.chain import Chain, Processed
from infdim_bayes.physics.seismic.solver.shots import Seismograms
from infdim_bayes.runtime.groups import SINGLE_GROUP

TRACES_AT_ONCE = STREAMED**2
"""So many traces are multiplied together at most. More were no faster."""
BUFFER_SHARE = 0.25
"""Their rows take at most this share of the memory."""
PRODUCT_SECONDS = 2e-10
"""The time that one trace takes for each taped value and term, measured in 2D."""


class SeismicRows(JacobianRows):
    """The rows of J by reciprocity: a trace's sensitivity is its source's field convolved with its receiver's.

    Args:
        seismograms: Those of the medium at which J is taken.
        interpolation: That from the parts of the medium to the points.
        chain: The map from the traces to the data.
        processed: That map at the present traces.
        groups: Those of the model.
    """

    space: ProductSpace
    starts: np.ndarray

    def __init__(
        self,
        space: ProductSpace,
        seismograms: Seismograms,
        interpolation: MediumInterpolation,
        chain: Chain,
        processed: Processed,
        groups: Groups,
    ) -> None:
        fields = Wavefields(seismograms)
        self.space, self.data, self.starts = space, range(chain.size), np.unique(chain.starts[:-1])
        self._fields, self._interpolation = fields, interpolation
        self._processed, self._firsts = processed, chain.starts
        self._wavelet = None if chain.convolution is None else space.rows["wavelet"]
        self._wavelet_size = 0 if chain.convolution is None else len(chain.convolution.times)
        survey, convolution = fields.survey, fields.convolution
        self._pairs = np.column_stack([survey.trace_sources, survey.trace_receivers])
        self._is_portion = len(fields.shots) < survey.count
        self._terms = np.minimum(np.diff(chain.starts), convolution.samples + self._wavelet_size)
        self._trace_bytes = 4 * space.size * (convolution.terms + int(self._terms.max()))
        self._at_once = int(np.clip(BUFFER_SHARE * fields.memory // self._trace_bytes, 1, TRACES_AT_ONCE))
        self.costs = self._costs(groups)

    def _costs(self, groups: Groups) -> RowCosts:
        fields, terms, rows = self._fields, self._fields.convolution.terms, int(self._terms.sum())
        sharing = groups if self._is_portion else SINGLE_GROUP
        plans = [self._schedule(sharing, self._traces(groups, index, 1)) for index in self._kinds(groups)]
        return RowCosts(
            setup=groups.count * max(each.simulations for each in plans) * fields.seconds_of_a_field,
            rows=np.count_nonzero(self._terms) * fields.all_values * terms * PRODUCT_SECONDS
            + 2 * rows * terms * self.space.size / FLOPS,
            product=fields.survey.count * fields.seconds_of_a_product,
            terms=rows,
            memory=self._fixed_bytes + max(sum(each.slots) for each in plans) * fields.bytes_of_a_field,
        )

    def _kinds(self, groups: Groups) -> range:
        """Return the groups that have schedules of their own, of which the first stands for all that share one."""
        return range(1 if self._is_portion else groups.count)

    @property
    def _fixed_bytes(self) -> float:
        return self._at_once * self._trace_bytes + self._fields.bytes_of_a_field

    def _traces(self, groups: Groups, index: int, stride: int) -> np.ndarray:
        """Return the traces in the schedule of the group with this `index`, of which one in `stride` is taken.

        Groups that have all the sources divide the receivers. Otherwise they have one schedule for all traces.
        """
        traces = np.flatnonzero(self._terms)
        traces = traces[np.lexsort(self._pairs[traces].T[::-1])]
        sources, receivers = self._pairs[traces].T
        is_taken = (np.arange(len(traces)) - np.searchsorted(sources, sources) + sources) % stride == 0
        if not self._is_portion:
            used = np.unique(receivers[is_taken])
            is_taken &= np.isin(receivers, used[groups.portion(len(used), index)])
        elif groups.count == 1:
            is_taken &= np.isin(sources, list(self._fields.shots))
        return traces[is_taken]

    def _schedule(self, sharing: Groups, traces: np.ndarray) -> Schedule:
        fields = self._fields
        sources = np.arange(fields.survey.count)
        owned = [sources[sharing.portion(len(sources), index)] for index in range(sharing.count)]
        slots = int((fields.memory - self._fixed_bytes) // fields.bytes_of_a_field)
        return Schedule.within(slots, owned, self._pairs[traces])

    def blocks(self, groups: Groups, stride: int, memory: float) -> Iterator[RowBlock]:
        fields, sharing = self._fields, groups if self._is_portion else SINGLE_GROUP
        schedule = self._schedule(sharing, traces := self._traces(groups, groups.index, stride))
        kernels = fields.kernels([name for name in self.space.parts if name in PARTS])
        bases = {name: self._interpolation.basis(self.space.parts[name]) for name in kernels}
        projection = Projection(self.space, kernels, bases)
        projection.require_alike(sharing.across)
        sources = Spectra(fields.of_source, schedule.slots[0], fields.shape, SINGLE_GROUP)
        receivers = Spectra(fields.of_receiver, schedule.slots[1], fields.shape, sharing)
        for of_sources, of_receivers in schedule.visits:
            sources.hold(schedule.sources[sharing.index][of_sources])
            receivers.hold(schedule.receivers[of_receivers])
            pairs = np.column_stack(
                [sources.places(self._pairs[traces, 0]), receivers.places(self._pairs[traces, 1])]
            )
            met = np.flatnonzero((pairs >= 0).all(axis=1))
            met = met[np.lexsort((pairs[met] // STREAMED).T)]
            for part in slices(len(met), self._at_once):
                own = pairs[met[part]]
                scales = projection.scale * sources.scales[own[:, 0]] * receivers.scales[own[:, 1]]
                yield from self._rows(
                    traces[met[part]], projection(sources.array, receivers.array, own), scales
                )
        fields.release()

    def _rows(self, traces: np.ndarray, spectra: np.ndarray, scales: Array) -> Iterator[RowBlock]:
        """Yield the rows of some traces from the spectra of their sensitivities, which lack these factors."""
        synthesis, counts = self._fields.convolution.synthesis(), np.diff(self._firsts)[traces]
        is_mixed, matrices = counts > self._terms[traces], self._matrices(traces)
        for chosen in filter(len, (np.flatnonzero(is_mixed), np.flatnonzero(~is_mixed))):
            samples, terms = np.arange(counts[chosen].max()), self._terms[traces[chosen]].max()
            rows = np.where(samples < counts[chosen, None], self._firsts[traces[chosen], None] + samples, -1)
            entries = np.zeros((len(chosen), terms, self.space.local_size), np.float32)
            mixing = np.zeros((*rows.shape, terms)) if is_mixed[chosen[0]] else None
            for place, k in enumerate(chosen):
                of_medium, of_wavelet = matrices[traces[k]], self._wavelet_rows(traces[k])
                if mixing is not None:
                    mixing[place, : counts[k]], of_medium, of_wavelet = _factored(of_medium, of_wavelet)
                own = entries[place, : len(of_medium)]
                np.matmul((scales[k] * of_medium @ synthesis).astype(np.float32), spectra[k].T, out=own)
                if self._wavelet is not None and self._wavelet.stop > self._wavelet.start:
                    own[:, self._wavelet][:, self._processed.wavelet_columns(traces[k])] = of_wavelet
            yield RowBlock(rows, entries, mixing)

    def _matrices(self, traces: np.ndarray) -> Mapping[int, Array]:
        """Return for each trace the derivatives of its data in the samples of its convolution."""
        fields, receivers = self._fields, self._pairs[traces, 1]
        keys = 2 * self._processed.kinds[traces] + fields.is_hydrophone[receivers]
        _, firsts, kinds = np.unique(keys, return_index=True, return_inverse=True)
        distinct = [self._processed.matrix(traces[k]) @ fields.sampler(receivers[k]) for k in firsts]
        return {trace: distinct[kind] for trace, kind in zip(traces, kinds, strict=True)}

    def _wavelet_rows(self, trace: int) -> Array:
        if self._wavelet is None:
            return np.zeros((self._firsts[trace + 1] - self._firsts[trace], 0))
        return self._processed.wavelet_rows(trace)


def _factored(first: Array, second: Array) -> tuple[Array, Array, Array]:
    """Write two tall matrices as one mixing times a short matrix for each. In the mixing, they are of equal size."""
    sizes = [np.linalg.norm(each) or 1.0 for each in (first, second)]
    units = np.eye(first.shape[1] + second.shape[1])
    mixing = np.hstack([first / sizes[0], second / sizes[1]])
    return mixing, sizes[0] * units[:, : first.shape[1]], sizes[1] * units[:, first.shape[1] :]
