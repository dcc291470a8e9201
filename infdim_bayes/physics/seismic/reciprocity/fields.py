"""The spectra of a source's wave and of a receiver's Green's function, and the weights of their products."""

import copy
import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from scipy import sparse

from infdim_bayes.extend import Array
from infdim_bayes.physics.seismic.medium import PARTS, chained
from infdim_bayes.physics.seismic.reciprocity.convolution import Convolution
from infdim_bayes.physics.seismic.solver.kernels.cells import strain_entries
from infdim_bayes.physics.seismic.solver.leapfrog import Probes, Snapshot, Wave, scale_for
from infdim_bayes.physics.seismic.solver.scheme import Material, Scheme
from infdim_bayes.physics.seismic.solver.shots import Seismograms, as_adjoint_loads, loads_of
from infdim_bayes.physics.seismic.solver.spectral_elements import grouped, ungrouped
from infdim_bayes.runtime.collectives import allreduce_sum
from infdim_bayes.runtime.simd import lanes_of

STEP_SECONDS = 2e-9
"""The time of one step for each quadrature point and each dimension, measured in 2D with the layer."""
FLOPS = 1e11
"""The rate of matrix products that `RowCosts` assume."""


class Wavefields:
    """These are the fields in the medium of some seismograms, always in single precision. Making them is collective.

    A field's *taped values* are the strains of a `Snapshot`, its inertia, and its drag for each pair of components.

    Attributes:
        shots: Those of the seismograms, by their sources.
        memory: The bytes that a rank may take.
        all_values: The number of taped values on all ranks.
        bytes_of_a_field: Those of its spectra, on the rank where they are largest. Its tape takes no more.
        seconds_of_a_field: The nominal time of its simulation and its transform.
        seconds_of_a_product: That of the three simulations for each source in a product with J' J.
    """

    def __init__(self, seismograms: Seismograms) -> None:
        self._seismograms, self._acquisition = seismograms, seismograms.acquisition
        self.survey, self.memory = self._acquisition.survey, self._acquisition.memory
        self.shots, elements = {shot.source: shot for shot in seismograms.shots}, seismograms.elements
        self.is_hydrophone = self._acquisition.is_hydrophone
        step, solid, lanes = seismograms.scheme.step, elements.solid, lanes_of(np.float32)
        self._timing = timing = self._acquisition.timing(step, self._acquisition.stride(step))
        self.convolution = convolution = Convolution(len(timing.visits), timing.stride)
        self._shapes = [
            (-(-len(solid.nodes) // lanes), solid.nodes.shape[1], strain_entries(elements.dim), lanes),
            (solid.count * seismograms.has_mass, solid.width),
            (solid.first_in_layer - solid.first_damped, solid.width, solid.width),
        ]
        self._ends = np.cumsum([math.prod(each) for each in self._shapes])
        self.shape = int(self._ends[-1]), convolution.terms
        self.bytes_of_a_field = elements.points.largest(4 * math.prod(self.shape))
        points = sum(phase.nodes.size for phase in elements.phases)
        self.all_values, all_points = map(float, allreduce_sum(elements.comm, [self.shape[0], points]))
        stepping = STEP_SECONDS * elements.dim * all_points * convolution.snapshots * timing.stride
        transform = 2 * self.all_values * convolution.snapshots * convolution.terms / FLOPS
        self.seconds_of_a_field, self.seconds_of_a_product = stepping + transform, 3 * stepping

    @cached_property
    def _scheme(self) -> Scheme:
        """The seismograms' own in single precision, which is twice as fast as double."""
        scheme = self._seismograms.scheme
        if scheme.dtype == np.float32:
            return scheme
        operator = copy.copy(scheme.operator)
        operator.dtype = np.float32
        operator.solid, operator.water = (
            own._replace(moduli=grouped(ungrouped(own.moduli, len(phase.nodes)), np.float32))
            for own, phase in zip((operator.solid, operator.water), scheme.elements.phases, strict=True)
        )
        return Scheme(operator, scheme.step)

    @cached_property
    def _tape(self) -> Snapshot:
        return Snapshot.tape(
            self._scheme, self._seismograms.has_mass, self.convolution.snapshots, is_full=True
        )

    def release(self) -> None:
        """Free the tape."""
        vars(self).pop("_tape", None)

    def of_source(self, source: int, spectra: np.ndarray) -> float:
        """Write the spectra of a source's wave, and return the factor that they lack. The call is collective."""
        return self._simulate(loads_of(self.shots[source], self._timing), spectra, is_source=True)

    def of_receiver(self, receiver: int, spectra: np.ndarray) -> float:
        """Do the same for the pulse at a receiver."""
        own, timing = slice(receiver, receiver + 1), self._timing
        pulse = self.convolution.pulse(self.convolution.snapshots * timing.stride)[:, None]
        values = as_adjoint_loads(pulse, self.is_hydrophone[own], timing.step)
        return self._simulate((self._acquisition.read[own], values), spectra, is_source=False)

    def _simulate(self, loads: Probes, spectra: np.ndarray, *, is_source: bool) -> float:
        self._acquisition.counts.solves += 1
        scheme, tape, convolution = self._scheme, self._tape, self.convolution
        wave = Wave(scheme, loads, None, scale_for(scheme, loads))
        # Later snapshots of a source would meet only the receiver's pulse before its peak, after the record's end.
        count = convolution.samples if is_source else convolution.snapshots
        for row in range(count):
            if is_source:
                wave.visit(row * convolution.stride, record=tape.row(row))
            else:
                wave.visit(row * convolution.stride, record_as_adjoint=tape.row(row))
        flat = [each[:count].reshape(count, each[0].size) for each in tape]
        size = scheme.elements.points.largest([np.abs(each[::8]).max(initial=0) for each in flat]) or 1.0
        analysis = (convolution.analysis()[:count] / size).astype(np.float32)
        strains, inertia, drag = np.split(spectra, self._ends[:-1])
        np.matmul(flat[0].T, analysis, out=strains)
        np.matmul(flat[1].T, analysis, out=inertia)
        by_component = (flat[2].T @ analysis).reshape(*tape.drag.shape[1:], convolution.terms)
        drag.reshape(*self._shapes[2], convolution.terms)[:] = np.expand_dims(
            by_component, 1 if is_source else 2
        )
        return size / wave.scale

    def sampler(self, receiver: int) -> Array:
        """Return the matrix from the samples of a convolution to those of this receiver's traces."""
        timing, acquisition = self._timing, self._acquisition
        derivative = 0 if self.is_hydrophone[receiver] else acquisition.derivative
        return timing.stride * timing.sampler(derivative, True)[:, :: timing.stride]

    def kernels(self, names: Sequence[str]) -> dict[str, sparse.csr_array]:
        """Return for some `PARTS` the weights of the taped values' products in the sensitivity at each point."""
        medium, kernels = self._seismograms.medium, self._material_kernels()
        rates = [chained(Material(*unit), *medium) for unit in np.eye(len(kernels))]
        return {
            name: sum(
                sparse.diags_array(rate[PARTS.index(name)].ravel()) @ kernel
                for rate, kernel in zip(rates, kernels, strict=True)
            )
            for name in names
        }

    def _material_kernels(self) -> Material:
        """Return those weights for the material. They are the matrices of what `Images` does to a pair of snapshots."""
        solid, step = self._seismograms.elements.solid, self._timing.step
        own = np.arange(self._seismograms.medium[0].size).reshape(self._seismograms.medium[0].shape)
        origins = np.concatenate([own, solid.origins])[..., None]
        strains, inertia, drag = (
            np.arange(end - math.prod(shape), end).reshape(shape)
            for end, shape in zip(self._ends, self._shapes, strict=True)
        )

        def matrix(weights: Array, points: np.ndarray, values: np.ndarray) -> sparse.csr_array:
            weights, *places = map(np.ravel, np.broadcast_arrays(weights, points, values))
            return sparse.csr_array((-weights, places), (own.size, self.shape[0]))

        strains, volumes, dim = (
            ungrouped(strains, len(solid.nodes)),
            solid.volumes[..., None],
            solid.components,
        )
        unrelaxed = np.broadcast_to(self._seismograms.scheme.operator.relaxation.unrelaxed, (*own.shape, 2))
        moduli = volumes * unrelaxed.reshape(own.size, 2)[origins[..., 0]]
        at_nodes = inertia[solid.nodes, :dim] if len(inertia) else strains[..., :0]
        damped = drag[solid.nodes.ravel()[solid.damped_points] - solid.first_damped, :dim, :dim]
        return Material(
            matrix(moduli[..., :1], origins, strains[..., :1]),
            matrix(moduli[..., 1:], origins, strains[..., 1:]),
            matrix(solid.mass_volumes()[..., None] / step**2, origins, at_nodes),
            *(
                matrix(solid.dashpots[:, k] / (2 * step), solid.damped_points[:, None, None], damped)
                for k in (0, 1)
            ),
        )
