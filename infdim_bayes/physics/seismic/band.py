"""The spectrum of a survey's traces, from which the mesh, the layer and the tape take their sizes."""

from typing import NamedTuple

import numpy as np

from infdim_bayes.errors import InputError
from infdim_bayes.extend import Array
from infdim_bayes.physics.seismic.solver.dispersion import edge_of, spectrum
from infdim_bayes.physics.seismic.survey import Survey


class Band(NamedTuple):
    """This is the spectrum of a survey's traces.

    Attributes:
        frequencies: In cycles for a unit of time.
        energy: At each of them, the largest share that it has in any wavelet.
        highest: The highest frequency that matters.
        advice: What to tell a user whose mesh cannot take it.
    """

    frequencies: Array
    energy: Array
    highest: float
    advice: str

    @staticmethod
    def of(survey: Survey, times: Array, derivative: int) -> "Band":
        """Return the band of a survey whose geophones read this derivative of the displacement.

        A moment and a hydrophone each count as one more derivative, and a pressure source as one fewer.
        """
        read = np.where(
            np.asarray(survey.receivers.components) == survey.receivers.points.shape[1], 1, derivative
        )
        orders = [
            max(read.max() + bool(each.tensor.any()) - bool(each.strength), 0) for each in survey.emitters
        ]
        distinct = {
            (id(each.signal), order): each for each, order in zip(survey.emitters, orders, strict=True)
        }
        energy, highest, advice = np.zeros(1), -1.0, ""
        for (_, order), each in distinct.items():
            frequencies, shares, own = spectrum(each.wavelet, times, order)
            energy = np.maximum(energy, shares)
            if own > highest:
                values = each.wavelet(np.linspace(min(times[0], 0.0), times[-1], 1000))
                highest = own
                advice = (
                    ", which the wavelets reach. If you fit only a band below that, pass highest_frequency="
                )
                if abs(values[0]) > 1e-4 * np.abs(values).max():
                    advice = (
                        ". A wavelet jumps from rest at the start: delay it, or let the times begin earlier"
                    )
        if not energy.any():
            raise InputError(
                "the wavelets are zero throughout the record; are they in the units of the times?"
            )
        count = np.flatnonzero(energy)[-1] + 2
        return Band(frequencies[:count], energy[:count], highest, advice)

    @property
    def centre(self) -> float:
        """The mean frequency of the energy."""
        return float(self.frequencies @ self.energy / self.energy.sum())

    @property
    def tape_rate(self) -> float:
        """The snapshots in a unit of time that give a gradient to about 1e-4."""
        return max(min(2.1 * edge_of(self.frequencies, self.energy, 1e-8), 5 * self.highest), 1e-300)

    def below(self, frequency: float) -> "Band":
        """Return the part up to a frequency."""
        count = max(int(np.searchsorted(self.frequencies, frequency, "right")), 2)
        return Band(self.frequencies[:count], self.energy[:count], min(frequency, self.highest), "")
