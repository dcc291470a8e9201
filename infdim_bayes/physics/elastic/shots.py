"""The traces of a survey in one medium, with their exact derivatives in the medium at the elements' points."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from ...errors import Array, InputError, SolveError
from ...fem.sensors import Points
from ...linalg.blocks import slices
from ...linalg.family import Counts
from ...parallel import total
from ..dual import Dual
from .elements import Elements
from .medium import chained, material_of
from .stepping import Field, History, Images, Material, Operator, Plan, Probes, Sweep, at_rest
from .survey import Survey
from .timing import Timing

FEWEST_SLOTS = 4


class Batch(NamedTuple):
    """Sources that are stepped side by side, and those of their traces that this rank records."""

    sources: range
    loads: tuple[Probes, Array]
    reads: Probes
    traces: np.ndarray
    all_traces: np.ndarray


class Acquisition:
    """What all media share. `memory` is in bytes."""

    def __init__(self, elements: Elements, survey: Survey, timing: Timing, memory: float) -> None:
        self.elements, self.survey, self.timing, self.memory = elements, survey, timing, memory
        self.counts = Counts()
        emitters = survey.emitters
        places = Points(
            [each.place for each in emitters],
            snap=survey.receivers.snap,
            name_row=lambda row: f"the place of source {survey.emitter_sources[row]} (counting from 0)",
        )
        forces, tensors = (
            np.array([getattr(each, name) for each in emitters]) for name in ("force", "tensor")
        )
        self._emit = elements.probes(places, forces, tensors)
        self._read = elements.probes(survey.receivers, np.eye(elements.dim)[survey.receivers.components])
        self._wavelets = timing.loads([each.wavelet for each in emitters])
        node = 8 * elements.dim * elements.lanes
        self._bytes = [
            elements.largest(node * n) for n in (2 * elements.count, elements.count - elements.first_damped)
        ]
        if (plan := self.plan(memory)).length < timing.steps and plan.slots < FEWEST_SLOTS:
            raise InputError(
                f"memory must be at least {2 * FEWEST_SLOTS * sum(self._bytes):.3g} bytes for this mesh"
            )

    def plan(self, memory: float) -> Plan:
        return Plan.within(memory, self.timing.steps, *self._bytes)

    def batches(self, sources: slice) -> list[Batch]:
        survey, lanes, batches = self.survey, self.elements.lanes, []
        for part in slices(len(mine := range(survey.count)[sources]), lanes):
            first = mine[part].start
            emitters, traces = (
                np.flatnonzero((first <= each) & (each < mine[part].stop))
                for each in (survey.emitter_sources, survey.trace_sources)
            )
            emitters = emitters[_is_held(self._emit)[emitters]]
            held = traces[_is_held(self._read)[survey.trace_receivers[traces]]]
            loads = Probes.of(self._emit[emitters], survey.emitter_sources[emitters] - first, lanes)
            reads = Probes.of(
                self._read[survey.trace_receivers[held]], survey.trace_sources[held] - first, lanes
            )
            wavelets = np.ascontiguousarray(self._wavelets[:, emitters])
            batches.append(Batch(mine[part], (loads, wavelets), reads, held, traces))
        return batches


def _is_held(matrix: csr_array) -> np.ndarray:
    return np.diff(matrix.indptr) > 0


class Shots:
    """`data` has a row for each trace, which is the `sampler` times its steps, or zero if it is in no batch.

    Args:
        medium: vs, vp / vs and the density.
        keeps: Whether to keep what saves work in a gradient.
    """

    def __init__(
        self,
        acquisition: Acquisition,
        batches: Sequence[Batch],
        sampler: Array,
        medium: Sequence[Array],
        operator: Operator,
        keeps: bool,
    ) -> None:
        self._acquisition, self._batches, self._sampler = acquisition, batches, sampler
        self._medium, self._operator, self._elements = medium, operator, acquisition.elements
        self._steps, self._step = acquisition.timing.steps, acquisition.timing.step
        self._coefficients = operator.coefficients(self._step)
        plan = acquisition.plan(acquisition.memory / max(len(batches), 1))
        keeps &= len(batches) == 1 or -(-self._steps // plan.length) < plan.slots
        self._histories: dict[range, History] = {}
        self.data = self._record(self._coefficients, plan if keeps else None)
        if not np.isfinite(self.data).all():
            raise SolveError("the time steps are unstable in this medium")

    def _fields(self, batch: Batch, count: int) -> list[Field]:
        self._acquisition.counts.solves += count * len(batch.sources)
        return [Field(at_rest(self._elements), None if tangent else batch.loads) for tangent in range(count)]

    def _record(self, coefficients: Sequence[dict[str, Array]], plan: Plan | None = None) -> Array:
        """The traces of the last field."""
        data = np.zeros((len(self._acquisition.survey.trace_sources), len(self._sampler)))
        for batch in self._batches:
            fields, records = (
                self._fields(batch, len(coefficients)),
                np.empty((self._steps, len(batch.traces))),
            )
            fields[-1].reads = batch.reads, records
            if plan:
                self._histories[batch.sources] = History(
                    self._elements, coefficients, fields, self._steps, plan
                )
            else:
                Sweep(self._elements, coefficients, fields).run(range(self._steps))
            data[batch.traces] = records.T @ self._sampler.T
        return total(self._elements.comm, data)

    def _changed(self, change: Sequence[Array]) -> tuple[list[Dual], list[dict[str, Array]]]:
        medium = list(map(Dual, self._medium, change))
        tangent = Operator(self._elements, Material(*(each.tangent for each in material_of(*medium))))
        return medium, self._operator.coefficients(self._step, tangent)

    def jacobian(self, change: Sequence[Array]) -> Array:
        return self._record(self._changed(change)[1])

    def _images(
        self, coefficients: Sequence[dict[str, Array]], weights: Sequence[Array], has_mass: bool
    ) -> Material:
        acquisition, images, count = self._acquisition, Images(self._elements, has_mass), len(coefficients)
        for batch in self._batches:
            if not any(each[batch.all_traces].any() for each in weights):
                continue
            history = self._histories.get(batch.sources) if count == 1 else None
            if history is None:
                plan, fields = acquisition.plan(acquisition.memory / count), self._fields(batch, count)
                history = History(self._elements, coefficients, fields, self._steps, plan)
            acquisition.counts.solves += count * len(batch.sources)
            history.reverse(
                [(batch.reads, self._sampler.T @ each[batch.traces].T) for each in weights], images
            )
        return images.gradient(self._step)

    def pull_back(self, weights: Array, has_mass: bool) -> Material:
        """The gradient of the sum of `weights` times `data`, in the material. That in the density needs `has_mass`."""
        return self._images(self._coefficients, [weights], has_mass)

    def chained(self, gradient: Material) -> list[Array]:
        return chained(gradient, *self._medium)

    def hessian(
        self, weights: Sequence[Array], gradient: Material, change: Sequence[Array], has_mass: bool
    ) -> list[Array]:
        """How the chained `gradient` changes with the medium, while the first `weights` change by the second."""
        medium, coefficients = self._changed(change)
        both = Material(*map(Dual, gradient, self._images(coefficients, weights, has_mass)))
        return [each.tangent for each in chained(both, *medium)]
