"""The traces of a survey in one medium, with their derivatives in the medium at the elements' points.

The discrete operator is symmetric and does not change in time, so an adjoint wave is a wave like any other, with the
receivers as its sources and time reversed. Its step N - 1 - n meets the wave's step n.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from infdim_bayes.core.sensors import Points
from infdim_bayes.errors import SolveError
from infdim_bayes.extend import Array, Counts
from infdim_bayes.physics.dual_numbers import Dual
from infdim_bayes.physics.seismic.medium import chained, material_of
from infdim_bayes.physics.seismic.solver.dispersion import TimeSteps
from infdim_bayes.physics.seismic.solver.history import Footprint, History
from infdim_bayes.physics.seismic.solver.leapfrog import Images, Probes, Snapshot, Wave, scale_for
from infdim_bayes.physics.seismic.solver.scheme import Material, Matrices, Scheme
from infdim_bayes.physics.seismic.solver.spectral_elements import SpectralElements
from infdim_bayes.physics.seismic.survey import Survey
from infdim_bayes.runtime.collectives import allreduce_sum


class Shot(NamedTuple):
    """A shot is one source with its traces.

    Attributes:
        source: The number of the source.
        emits: A row on a field vector for each of its `emitters`.
        emitters: The numbers of those that lie on this rank.
        reads: A row for each of the `traces`.
        traces: The numbers of its traces that this rank records.
        all_traces: The numbers of its traces on all ranks.
    """

    source: int
    emits: csr_array
    emitters: np.ndarray
    reads: csr_array
    traces: np.ndarray
    all_traces: np.ndarray


class Acquisition:
    """This is the survey on the elements, which all media share. Making it is collective.

    Args:
        times: Those of the samples.
        derivative: How often the geophones differentiate the displacement in time.
        tape_rate: The fewest snapshots in a unit of time from which to sum a gradient.
        has_lowpass: Whether the samples leave out what lies above the band that those snapshots hold.
        memory: The bytes on each rank for the snapshots and their checkpoints.

    Attributes:
        read: A row on a field vector for each of the survey's `receivers`. Only one rank fills each.
        is_hydrophone: Whether each of those reads the pressure.
        timing: Gives the `TimeSteps` for a step and a stride, and remembers the last few.
    """

    def __init__(
        self,
        elements: SpectralElements,
        survey: Survey,
        times: Array,
        derivative: int,
        tape_rate: float,
        has_lowpass: bool,
        memory: float,
        counts: Counts,
    ) -> None:
        self.elements, self.survey, self.times, self.derivative = elements, survey, times, derivative
        self.tape_rate, self.memory, self.counts, emitters = tape_rate, memory, counts, survey.emitters
        places = Points(
            [each.place for each in emitters],
            snap=survey.receivers.snap,
            name_row=lambda row: f"the place of source {survey.emitter_sources[row]} (counting from 0)",
        )
        vectors = np.array([[*each.force, each.strength] for each in emitters])
        self._emit = elements.probes(places, vectors, np.array([each.tensor for each in emitters]))
        self.read = elements.probes(survey.receivers, np.eye(elements.dim + 1)[survey.receivers.components])
        self.is_hydrophone = np.asarray(survey.receivers.components) == elements.dim
        passed = tape_rate / 2 if has_lowpass else np.inf
        self.timing = lru_cache(3)(partial(TimeSteps, times, [each.wavelet for each in emitters], passed))

    def stride(self, step: float) -> int:
        """Return how many of these steps may lie between two snapshots."""
        stride = int(1 / (self.tape_rate * step))
        return stride if stride > 2 else 1

    def shots(self, sources: slice) -> list[Shot]:
        """Return the shots of these sources."""
        survey, shots = self.survey, []
        is_emitted, is_read = _is_held(self._emit), _is_held(self.read)[survey.trace_receivers]
        for source in range(survey.count)[sources]:
            emitters = np.flatnonzero(is_emitted & (survey.emitter_sources == source))
            traces = np.flatnonzero(survey.trace_sources == source)
            held = traces[is_read[traces]]
            reads = self.read[survey.trace_receivers[held]]
            shots.append(Shot(source, self._emit[emitters], emitters, reads, held, traces))
        return shots


def _is_held(matrix: csr_array) -> np.ndarray:
    """Return for each row whether this rank has its entries."""
    return np.diff(matrix.indptr) > 0


def loads_of(shot: Shot, timing: TimeSteps) -> Probes:
    """Return the forces of a shot."""
    return shot.emits, np.ascontiguousarray(timing.loads[:, shot.emitters])


def as_adjoint_loads(values: Array, is_hydrophone: np.ndarray, step: float) -> Array:
    """Return the loads at receivers, by step, that are reciprocal to their readings. The first values must be 0.

    The water's equation is the symmetric one times minus the second difference in time, and so is a hydrophone's load.
    """
    loads = np.array(values, order="C")
    loads[:, is_hydrophone] = -np.diff(loads[:, is_hydrophone], 2, axis=0, prepend=0, append=0) / step**2
    return loads


class Seismograms:
    """These are the traces of some shots in one medium, with their derivatives by the adjoint-state method.

    `data` has a row of samples for each trace of the survey, which is zero if the trace is of another shot.

    Args:
        medium: The values of vs, vp / vs and the density at the solid's points.
        keeps: Whether to keep the waves' snapshots, as far as they fit, which saves a sweep in a gradient.
        is_exact: Whether derivatives take every step. Otherwise they take the acquisition's stride.
        has_mass: Whether derivatives in the density will be asked for.
    """

    def __init__(
        self,
        acquisition: Acquisition,
        shots: Sequence[Shot],
        medium: Sequence[Array],
        scheme: Scheme,
        *,
        keeps: bool,
        is_exact: bool,
        has_mass: bool,
    ) -> None:
        self.acquisition, self.shots, self.medium, self.scheme = acquisition, shots, medium, scheme
        self.elements, self.has_mass = acquisition.elements, has_mass
        self.timing = timing = acquisition.timing(
            scheme.step, 1 if is_exact else acquisition.stride(scheme.step)
        )
        self._is_hydrophone = acquisition.is_hydrophone[acquisition.survey.trace_receivers]
        self._footprint = Footprint.of(scheme, has_mass)
        # If not all tapes fit, the room of one is left for the others in turn.
        fitting = int(acquisition.memory / (len(timing.visits) * self._footprint.snapshot))
        kept = keeps * (len(shots) if len(shots) <= max(fitting, 1) else max(fitting - 1, 0))
        self._share = acquisition.memory / max(kept + (kept < len(shots)), 1)
        self._histories: dict[int, History] = {}
        self.data = np.zeros((len(self._is_hydrophone), len(acquisition.times)))
        for number, shot in enumerate(shots):
            wave = self._wave(shot, timing, records := np.zeros((timing.steps, len(shot.traces))))
            if number < kept:
                self._histories[shot.source] = self._history([wave], None, timing)
            wave.advance(timing.recorded if number >= kept else 0)
            self.data[shot.traces] = self._sampled(shot, records, timing, is_smooth=False)
        self.data = allreduce_sum(self.elements.comm, self.data)
        if not np.isfinite(self.data).all():
            raise SolveError("the time steps are unstable in this medium")

    def _wave(self, shot: Shot, timing: TimeSteps, records: Array | None = None) -> Wave:
        self.acquisition.counts.solves += 1
        loads = loads_of(shot, timing)
        reads = None if records is None else (shot.reads, records)
        return Wave(self.scheme, loads, reads, scale_for(self.scheme, loads))

    def _history(self, waves: list[Wave], change: Matrices | None, timing: TimeSteps) -> History:
        memory = self._share if change is None else self.acquisition.memory / len(waves)
        plan = self._footprint.plan(memory, len(timing.visits))
        return History(waves, change, timing.visits, timing.recorded, self.has_mass, plan)

    def _kinds(self, shot: Shot) -> Iterator[tuple[np.ndarray, int]]:
        """Yield which of the shot's traces on this rank are of each kind, with the kind's derivative in time."""
        is_hydrophone = self._is_hydrophone[shot.traces]
        kinds = (~is_hydrophone, self.acquisition.derivative), (is_hydrophone, 0)
        return (each for each in kinds if each[0].any())

    def _sampled(self, shot: Shot, records: Array, timing: TimeSteps, *, is_smooth: bool) -> Array:
        samples = np.empty((len(shot.traces), len(self.acquisition.times)))
        for chosen, derivative in self._kinds(shot):
            samples[chosen] = (timing.sampler(derivative, is_smooth) @ records[:, chosen]).T
        return samples

    def _adjoint_loads(self, shot: Shot, weights: Array, timing: TimeSteps) -> Probes:
        values = np.empty((timing.steps, len(shot.traces)))
        for chosen, derivative in self._kinds(shot):
            values[:, chosen] = timing.sampler(derivative, True).T @ weights[shot.traces[chosen]].T
        return shot.reads, as_adjoint_loads(values[::-1], self._is_hydrophone[shot.traces], timing.step)

    def snapshots(self, shot: Shot) -> tuple[float, Iterator[tuple[int, Snapshot]]]:
        """Return the scale of a shot's wave, and its steps with their snapshots, each of which lasts until the next."""
        if (history := self._histories.get(shot.source)) and history.is_whole:
            return history.scale, history.forwards()
        wave, snapshot = self._wave(shot, self.timing), Snapshot.tape(self.scheme, self.has_mass, 1).row(0)

        def run() -> Iterator[tuple[int, Snapshot]]:
            for step in self.timing.visits:
                wave.visit(step, record=snapshot)
                yield step, snapshot

        return wave.scale, run()

    def _changed(self, change: Sequence[Array]) -> tuple[list[Dual], Matrices, float]:
        """Return the medium with its change; the matrices of a multiple of that of order 1; and the factor."""
        medium = list(map(Dual, self.medium, change))
        largest = max(self.elements.points.largest(abs(each.tangent / each.value)) for each in medium)
        factor = 1 / largest if largest > 1e-300 else 1.0
        material = Material(*(factor * each.tangent for each in material_of(*medium)))
        return medium, self.scheme.operator.solid_matrices(material), factor

    def jacobian(self, change: Sequence[Array]) -> Array:
        """Return the derivative of `data` along this change of the medium, which is the Born approximation."""
        (_, matrices, factor), timing, data = self._changed(change), self.timing, np.zeros_like(self.data)
        for shot in self.shots:
            self.acquisition.counts.solves += 1
            (scale, snapshots), records = self.snapshots(shot), np.zeros((timing.steps, len(shot.traces)))
            scattered = Wave(self.scheme, None, (shot.reads, records), scale * factor / timing.stride)
            for step, snapshot in snapshots:
                scattered.visit(step, scatter=(snapshot, matrices))
            scattered.advance(timing.steps)
            data[shot.traces] = self._sampled(shot, records, timing, is_smooth=True)
        return allreduce_sum(self.elements.comm, data)

    def _images(
        self, weights: Sequence[Array], timing: TimeSteps, change: Matrices | None = None
    ) -> Material:
        """Return the gradient in the material or, given the derivatives of the weights and a change, its derivative."""
        images, product = Images(self.scheme, self.has_mass), 0.0
        passed = Snapshot.tape(self.scheme, self.has_mass, 1).row(0) if change else None
        for shot in self.shots:
            if not any(each[shot.all_traces].any() for each in weights):
                continue
            self.acquisition.counts.solves += 2 * len(weights) - 1
            if change or not (history := self._histories.get(shot.source)):
                wave = self._wave(shot, timing)
                history = self._history([wave, *[Wave(self.scheme) for _ in weights[1:]]], change, timing)
            loads = [self._adjoint_loads(shot, each, timing) for each in weights]
            # All shots add to the same images, so their two scales have the same product.
            pairs = zip(loads, weights, strict=True)
            product = product or history.scale * min(
                scale_for(self.scheme, a) for a, b in pairs if b[shot.all_traces].any()
            )
            adjoint, *tangents = (Wave(self.scheme, each, None, product / history.scale) for each in loads)
            for step, snapshots in history.backwards():
                adjoint.visit(timing.steps - 1 - step, record=passed, image=(snapshots[-1], images))
                for each in tangents:
                    assert passed and change
                    each.visit(
                        timing.steps - 1 - step, image=(snapshots[0], images), scatter=(passed, change)
                    )
            del history, snapshots  # the next shot's take their place
        return images.gradient(timing.stride / (product or 1.0))

    def pull_back(self, weights: Array) -> Material:
        """Return the gradient of sum(weights * data) in the material."""
        return self._images([weights], self.timing)

    def chained(self, gradient: Material) -> list[Array]:
        """Turn a gradient in the material into one in vs, vp / vs and the density, by the chain rule."""
        return chained(gradient, *self.medium)

    def hessian(self, weights: Sequence[Array], gradient: Material, change: Sequence[Array]) -> list[Array]:
        """Return the derivative of the chained `gradient` along the `change`, by the second-order adjoint method.

        The `weights` are those of the gradient, and then their own derivative along the change. Every step is taken,
        since a wave that is scattered at a stride has images of its band, which snapshots at that stride would alias.
        """
        medium, matrices, factor = self._changed(change)
        timing = self.acquisition.timing(self.scheme.step, 1)
        rates = self._images([weights[0], factor * weights[1]], timing, matrices)
        both = Material(*(Dual(value, rate / factor) for value, rate in zip(gradient, rates, strict=True)))
        return [each.tangent for each in chained(both, *medium)]
