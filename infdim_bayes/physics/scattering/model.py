"""Electromagnetic scattering by one cylinder, as a model of its shape, its material and the antennas' gains."""

import copy
from collections.abc import Collection
from contextlib import closing
from typing import Any, Literal, Self

import numpy as np
from mpi4py import MPI
from numpy.typing import ArrayLike
from scipy.constants import speed_of_light

from infdim_bayes.core.distributions.base import ParameterLike
from infdim_bayes.core.models.grouped import shared_out
from infdim_bayes.core.sensors import Points
from infdim_bayes.errors import InputError
from infdim_bayes.extend import (
    Block,
    Counts,
    DataLabels,
    Forward,
    Model,
    Prior,
    compose,
)
from infdim_bayes.physics.scattering.antennas import (
    Antennas,
    Complex,
    FarField,
    LineAntennas,
    PlaneWaves,
    as_antennas,
    in_the_plane,
)
from infdim_bayes.physics.scattering.forward import ScatteringMap
from infdim_bayes.physics.scattering.frequency import Frequency, Setting
from infdim_bayes.physics.scattering.near_field import total_field
from infdim_bayes.physics.scattering.shape import StarShape
from infdim_bayes.physics.scattering.solution import Solution
from infdim_bayes.runtime.checks import finite_array, positive_number, require_spelling, whole_number
from infdim_bayes.runtime.collectives import require_same


class AntennaModel(Model):
    """A model with a complex datum for each frequency, source and receiver.

    Attributes:
        frequencies: In hertz.
        wavenumbers: Those of the waves in free space.
        sources: The antennas that send.
        receivers: The antennas that read.
        mask: Which of the data the model gives, in the shape (frequencies, sources, receivers).
    """

    is_complex = True

    def __init__(
        self,
        frequencies: ArrayLike,
        sources: Antennas | Points | ArrayLike,
        receivers: Antennas | Points | ArrayLike,
        speed: float,
        comm: MPI.Comm,
    ) -> None:
        self.counts = Counts()
        self.frequencies = np.atleast_1d(finite_array("frequencies", frequencies))
        if self.frequencies.ndim != 1 or not len(self.frequencies) or self.frequencies.min() <= 0:
            raise InputError("frequencies must be a list of positive numbers")
        if isinstance(sources, FarField) or isinstance(receivers, PlaneWaves):
            raise InputError("PlaneWaves are sources and FarField are receivers, and they come in that order")
        self.sources, self.receivers = as_antennas(sources), as_antennas(receivers)
        self.wavenumbers = 2 * np.pi * self.frequencies / positive_number("speed", speed)
        require_same(comm, "the frequencies", self.wavenumbers)
        require_same(comm, "the antennas", np.concatenate([self.sources.places, self.receivers.places]))
        self.mask = np.ones((len(self.frequencies), len(self.sources), len(self.receivers)), bool)
        self.data_shape = self.mask.shape

    def only(self, rows: ArrayLike) -> Self:
        """Return the model of some of the data, as a flat list.

        Its parameter stays the same. Frequencies without data are not solved.

        Args:
            rows: A mask of the shape (frequencies, sources, receivers), which is true for the data to keep.

        Returns:
            A model that shares its meshes and its counts with this one.

        Raises:
            InputError: If the mask has another shape, or keeps nothing.
        """
        mask = np.asarray(rows)
        if mask.dtype != bool or mask.shape != self.mask.shape or not (mask & self.mask).any():
            raise InputError(f"rows must be a mask of the shape {self.mask.shape}, with some true entries")
        other = copy.copy(self)
        other.mask, other.data_shape = mask & self.mask, (-1,)
        return other

    def labels(self) -> DataLabels:
        """Return the source, the receiver and the frequency of each datum, whose two parts are rows by turns."""
        frequencies, sources, receivers = np.argwhere(self.mask).T[..., None]
        names = self.receivers.names
        return DataLabels(
            (len(sources), 2),
            None if names is None else names[receivers],
            source=sources,
            receiver=receivers,
            frequency=self.frequencies[frequencies],
            part=["real", "imaginary"],
        )

    def incident(self) -> Complex:
        """Compute what the receivers read without the obstacle.

        Returns:
            A complex array in the shape of `model(m)`.

        Raises:
            InputError: For `FarField` receivers.
        """
        if not isinstance(self.receivers, LineAntennas):
            raise InputError("the incident field has no far-field pattern")
        data = np.array([self.receivers.read(self.sources, wavenumber) for wavenumber in self.wavenumbers])
        return data[self.mask].reshape(self.data_shape)


class Scattering(AntennaModel):
    """The field that a cylinder scatters, for the time factor exp(-i omega t). It is Ez for TM, and Hz for TE.

    The Helmholtz equation is solved by a hybridisable discontinuous Galerkin method (Cockburn, Gopalakrishnan and
    Lazarov, 2009) with a perfectly matched layer. The parameter is a dict with the parts of `shape`, and with any of
    these:

    - "permittivity": a dielectric's relative one. It replaces the real part of `material`.
    - "gain": for each frequency, the logarithm of the amplitude and the phase of a factor on its data.

    Args:
        shape: The family of boundaries.
        frequencies: In hertz, for lengths in metres.
        sources: `PlaneWaves`, `LineAntennas`, or the places of line sources.
        receivers: `FarField`, `LineAntennas`, or their places. `Points` give places with names.
        material: "conductor", or a relative permittivity. If that is inferred, give a typical one.
        polarization: "TM" or "TE".
        degree: The polynomial degree of the elements.
        resolution: The nodes for each wavelength.
        speed: That of the waves outside the obstacle. With 1, frequencies are inverse wavelengths.
        comm: The ranks that solve together. Those of `groups` share out the frequencies.

    Raises:
        InputError: If an argument is invalid, or the mesh would be too large, or has too few sectors for the ranks.
    """

    stacks_as_real = True

    def __init__(
        self,
        shape: StarShape,
        frequencies: ArrayLike,
        sources: Antennas | Points | ArrayLike,
        receivers: Antennas | Points | ArrayLike,
        *,
        material: Literal["conductor"] | complex,
        polarization: Literal["TM", "TE"] = "TM",
        degree: int = 5,
        resolution: float = 10.0,
        speed: float = speed_of_light,
        comm: MPI.Comm = MPI.COMM_WORLD,
    ) -> None:
        self.shape = shape
        if not isinstance(shape, StarShape):
            raise InputError(f"the shape must be a StarShape, not a {type(shape).__name__}")
        if str(polarization).upper() not in ("TM", "TE"):
            raise InputError(f"polarization must be 'TM' or 'TE', not {polarization!r}")
        super().__init__(frequencies, sources, receivers, speed, comm)
        self.setting = Setting(
            shape,
            self.sources,
            self.receivers,
            polarization.upper() == "TM",
            _permittivity(material),
            whole_number("degree", degree, 1),
            positive_number("resolution", resolution),
            comm,
            self.counts,
        )
        self._problems = [Frequency(self.setting, float(wavenumber)) for wavenumber in self.wavenumbers]

    @property
    def unknowns(self) -> list[int]:
        """The number of complex unknowns at each frequency."""
        return [each.mesh.size for each in self._problems]

    @property
    def known_parts(self) -> frozenset[str]:
        material = [] if self.setting.permittivity is None else ["permittivity"]
        return frozenset([*self.shape.parts, *material, "gain"])

    def refuse_mistaken_parts(self, unused: Collection[str]) -> None:
        aliases = dict.fromkeys(["eps", "eps_r", "epsilon"], "permittivity")
        require_spelling(unused, ["shape", "centre", "permittivity", "gain"], aliases)
        if "permittivity" in unused:
            raise InputError("a conductor has no permittivity; pass a typical one as the material")

    def bind(self, prior: Prior) -> Forward:
        forward = self._map(prior.space.parts)
        forward.sensors, forward.is_complex = self.labels(), True
        return compose(forward, prior)

    def _map(self, given: Collection[str]) -> ScatteringMap:
        """Return the map of the shape's parts, and of those optional ones that are given."""
        return ScatteringMap(
            self._problems, self.mask, {*self.shape.parts, *self.known_parts.intersection(given)}
        )

    def _map_at(self, parameter: Any) -> tuple[ScatteringMap, Block]:
        self.shape.unpack(parameter)
        self.refuse_mistaken_parts(parameter.keys() - self.known_parts)
        forward = self._map(parameter)
        return forward, forward.space.unwrap(parameter, "the parameter")

    def __call__(self, parameter: ParameterLike) -> Complex:
        """Solve for the scattered field at the receivers. All ranks call this together.

        Args:
            parameter: A dict with the parts of the shape, and any of "permittivity" and "gain".

        Returns:
            A complex array of the shape (frequencies, sources, receivers), or a flat one for a model from `only`.

        Raises:
            InputError: If a part is missing, misspelt or of the wrong size.
            SolveError: If the obstacle passes the shape's reach, touches an antenna, or is not resolved.
        """
        forward, block = self._map_at(parameter)
        with shared_out(forward).at(block) as here:
            data = here.value.view(complex)
        return data.reshape(self.data_shape)

    def field(
        self, parameter: ParameterLike, points: ArrayLike, *, frequency: int = 0, source: int = 0
    ) -> Complex:
        """Solve for the total field at any points. All ranks call this together.

        Args:
            parameter: As for `model(m)`. Gains are not applied.
            points: Their coordinates, of shape (count, 2).
            frequency: The index of the frequency.
            source: The index of the source.

        Returns:
            The complex field at each point. It is 0 in a conductor.

        Raises:
            InputError: If an index is out of range, or the parameter is invalid.
            SolveError: As for `model(m)`.
        """
        forward, block = self._map_at(parameter)
        if not (
            -len(self._problems) <= frequency < len(self._problems)
            and -len(self.sources) <= source < len(self.sources)
        ):
            raise InputError(
                f"there are {len(self._problems)} frequencies and {len(self.sources)} sources, counted from 0"
            )
        places = in_the_plane("points", points)
        obstacle, _ = forward.unpack(block)
        with closing(Solution(self._problems[frequency], obstacle)) as solution:
            return total_field(solution, places, source)


def _permittivity(material: Any) -> complex | None:
    """Return the material's relative permittivity, which is real if it has no loss, or None for a conductor."""
    if isinstance(material, str) and material == "conductor":
        return None
    is_number = not isinstance(material, str) and not np.ndim(material)
    value = complex(material) if is_number and material else np.nan
    if not np.isfinite(value):
        raise InputError(f"material must be 'conductor' or a relative permittivity, not {material!r}")
    if value.imag < 0 or (value.real <= 0 and not value.imag):
        raise InputError("a permittivity must be positive, or have a positive imaginary part for its loss")
    return value if value.imag else value.real
