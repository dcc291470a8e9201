"""The traces of a survey in one medium, with their exact derivatives in the medium at the elements' points."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from infdim_bayes.core.sensors import Points
from infdim_bayes.errors import InputError, SolveError
from infdim_bayes.extend import Array, Counts
from infdim_bayes.physics.dual_numbers import Dual
from infdim_bayes.physics.seismic.dispersion import TimeSteps
from infdim_bayes.physics.seismic.kernels import Coefficients
from infdim_bayes.physics.seismic.leapfrog import (
    ElasticOperator,
    ForwardHistory,
    Images,
    Material,
    Probes,
    Sweep,
    TapePlan,
    at_rest,
)
from infdim_bayes.physics.seismic.medium import chained, material_of
from infdim_bayes.physics.seismic.spectral_elements import SpectralElements
from infdim_bayes.physics.seismic.survey import Survey
from infdim_bayes.runtime.collectives import allreduce_sum

MIN_CHECKPOINTS = 4
"""A budget of memory is refused if it needs checkpoints and holds fewer than this many."""


class Shot(NamedTuple):
    """A shot is one source with its traces.

    Attributes:
        source: The number of the source.
        loads: Its forces on this rank.
        reads: A row on the displacement for each of the `traces`.
        traces: The numbers of its traces that this rank records.
        all_traces: The numbers of its traces on all ranks.
    """

    source: int
    loads: Probes
    reads: csr_array
    traces: np.ndarray
    all_traces: np.ndarray


class Acquisition:
    """This is the survey on the mesh and the time steps, which all media share. The `memory` is in bytes."""

    def __init__(self, elements: SpectralElements, survey: Survey, timing: TimeSteps, memory: float) -> None:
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
        node = 8 * elements.dim
        self._bytes = [
            elements.largest(node * n) for n in (2 * elements.count, elements.count - elements.first_damped)
        ]
        if (plan := self.plan(memory)).length < timing.steps and plan.slots < MIN_CHECKPOINTS:
            raise InputError(
                f"memory must be at least {2 * MIN_CHECKPOINTS * sum(self._bytes):.3g} bytes for this mesh"
            )

    def plan(self, memory: float) -> TapePlan:
        """Return the tapes and checkpoints of one field that fit in this many bytes."""
        return TapePlan.within(memory, self.timing.steps, *self._bytes)

    def shots(self, sources: slice) -> list[Shot]:
        """Return the shots of these sources."""
        survey, shots = self.survey, []
        is_emitted, is_read = _is_held(self._emit), _is_held(self._read)[survey.trace_receivers]
        for source in range(survey.count)[sources]:
            emitters = np.flatnonzero(is_emitted & (survey.emitter_sources == source))
            traces = np.flatnonzero(survey.trace_sources == source)
            loads = (self._emit[emitters], self._wavelets[:, emitters].copy("C"))
            held = traces[is_read[traces]]
            shots.append(Shot(source, loads, self._read[survey.trace_receivers[held]], held, traces))
        return shots


def _is_held(matrix: csr_array) -> np.ndarray:
    """Return for each row whether this rank has its entries."""
    return np.diff(matrix.indptr) > 0


class Seismograms:
    """These are the traces of some shots in one medium, with their derivatives by the adjoint-state method.

    `data` has a row for each trace of the survey, which is zero if the trace is of another shot.

    Args:
        sampler: The matrix from the steps of a trace to its data.
        medium: The values of vs, vp / vs and the density at the quadrature points.
        keeps: Whether to keep the forward fields' tapes, if they fit, which saves a sweep in a gradient.
    """

    def __init__(
        self,
        acquisition: Acquisition,
        shots: Sequence[Shot],
        sampler: Array,
        medium: Sequence[Array],
        operator: ElasticOperator,
        keeps: bool,
    ) -> None:
        self._acquisition, self._shots, self._sampler = acquisition, shots, sampler
        self._medium, self._operator, self._elements = medium, operator, acquisition.elements
        self._steps, self._step = acquisition.timing.steps, acquisition.timing.step
        self._coefficients = operator.coefficients(self._step)
        plan = acquisition.plan(acquisition.memory / max(len(shots), 1))
        keeps &= len(shots) == 1 or -(-self._steps // plan.length) < plan.slots
        self._histories: dict[int, ForwardHistory] = {}
        self.data = self._record(self._coefficients, plan if keeps else None)
        if not np.isfinite(self.data).all():
            raise SolveError("the time steps are unstable in this medium")

    def _record(self, coefficients: Sequence[Coefficients], plan: TapePlan | None = None) -> Array:
        """Run all shots and return the traces of the last field. With a `plan`, keep their histories."""
        elements = self._elements
        data = np.zeros((len(self._acquisition.survey.trace_sources), len(self._sampler)))
        for shot in self._shots:
            self._acquisition.counts.solves += len(coefficients)
            records = np.empty((self._steps, len(shot.traces)))
            reads = shot.reads, records
            if plan:
                self._histories[shot.source] = ForwardHistory(
                    elements, coefficients, shot.loads, reads, self._steps, plan
                )
            else:
                sweep = Sweep(elements, coefficients, {0: shot.loads}, reads)
                sweep.run(at_rest(elements, len(coefficients)), range(self._steps))
            data[shot.traces] = records.T @ self._sampler.T
        return allreduce_sum(elements.comm, data)

    def _changed(self, change: Sequence[Array]) -> tuple[list[Dual], list[Coefficients]]:
        """Return the medium and the scheme's coefficients, each with its derivative along the change."""
        medium = list(map(Dual, self._medium, change))
        tangent = ElasticOperator(self._elements, Material(*(each.tangent for each in material_of(*medium))))
        return medium, self._operator.coefficients(self._step, tangent)

    def jacobian(self, change: Sequence[Array]) -> Array:
        """Return the derivative of `data` along this change of the medium, which is the Born approximation."""
        return self._record(self._changed(change)[1])

    def _images(
        self, coefficients: Sequence[Coefficients], weights: Sequence[Array], has_mass: bool
    ) -> Material:
        """Return the gradient in the material or, given the derivatives of both arguments, its derivative."""
        acquisition, images, count = self._acquisition, Images(self._elements, has_mass), len(coefficients)
        for shot in self._shots:
            if not any(each[shot.all_traces].any() for each in weights):
                continue
            history = self._histories.get(shot.source) if count == 1 else None
            if history is None:
                acquisition.counts.solves += count
                plan = acquisition.plan(acquisition.memory / count)
                history = ForwardHistory(self._elements, coefficients, shot.loads, None, self._steps, plan)
            acquisition.counts.solves += count
            history.reverse([(shot.reads, self._sampler.T @ each[shot.traces].T) for each in weights], images)
        return images.gradient(self._step)

    def pull_back(self, weights: Array, has_mass: bool) -> Material:
        """Return the gradient of sum(weights * data) in the material. Its part for the density needs `has_mass`."""
        return self._images(self._coefficients, [weights], has_mass)

    def chained(self, gradient: Material) -> list[Array]:
        """Turn a gradient in the material into one in vs, vp / vs and the density, by the chain rule."""
        return chained(gradient, *self._medium)

    def hessian(
        self, weights: Sequence[Array], gradient: Material, change: Sequence[Array], has_mass: bool
    ) -> list[Array]:
        """Return the derivative of the chained `gradient` along the `change`, by the second-order adjoint method.

        The `weights` are those of the gradient, and then their own derivative along the change.
        """
        medium, coefficients = self._changed(change)
        both = Material(*map(Dual, gradient, self._images(coefficients, weights, has_mass)))
        return [each.tangent for each in chained(both, *medium)]
