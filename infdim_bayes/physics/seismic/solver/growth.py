"""A watch on a wave's energy, which refuses a wave that the matched layer amplifies.

`absorption` damps the waves that are known to grow in the layer. But it sees only the model's own medium, and a guide
may take other forms than those that it looks for.
"""

import numpy as np

from infdim_bayes.errors import SolveError
from infdim_bayes.extend import Array
from infdim_bayes.physics.seismic.solver.scheme import Scheme
from infdim_bayes.runtime.collectives import allreduce_sum

INTERVAL = 256
"""The energy is measured once in so many steps."""
MAX_VALUES = 2**17
"""It is measured on an even sample of about so many values of each phase, at most."""
GROWTH, FLOOR = 10.0, 1e-5
"""A wave is refused if its energy has risen by the first factor without loads, to over the second times its peak."""


class Watch:
    """This measures the energy in the mesh, which cannot rise once the loads have ended. Making it is collective.

    For three successive values a, b and c of an oscillation, b^2 - a c does not depend on its phase. The measure is
    that of the solid's velocity and of the water's pressure, summed with their masses.

    Args:
        loads: The values of this rank's loads, by step.

    Attributes:
        due: The step before which the watch must next `look`, or -1 if the loads last too long for it to judge.
    """

    def __init__(self, scheme: Scheme, loads: Array) -> None:
        elements, self._step, self.due = scheme.elements, scheme.step, INTERVAL
        solid, water, sizes = *elements.phases, np.abs(loads)
        self._comm = elements.comm
        self._quiet = elements.points.largest(np.nonzero(sizes > 1e-4 * sizes.max(axis=0, initial=0))[0])
        if self._quiet + 2 * INTERVAL > len(loads):
            self.due = -1
            return
        counts = solid.width * solid.first_in_layer, water.first_in_layer
        strides = [count // MAX_VALUES | 1 for count in counts]  # odd ones meet all components
        momenta, pressures = map(np.arange, (0, 0), counts, strides)
        self._places = np.append(elements.size + momenta, elements.first_pressure + pressures)
        self._weights = np.append(
            scheme.step**2 / scheme.operator.solid.mass[momenta // solid.width] * strides[0],
            scheme.operator.water.mass[pressures] * strides[1],
        )
        self._values: list[Array] = []
        self._last = self._peak = 0.0
        self._least = np.inf

    def look(self, state: np.ndarray) -> None:
        """Take the state that is `due`, and raise `SolveError` if the wave has grown. The call is collective."""
        self._values.append(state[self._places].astype(float))
        step, self.due = self.due, self.due + 1
        if len(self._values) < 3:
            return
        (a, b, c), self._values, self.due = self._values, [], step + INTERVAL - 2
        energy = float(allreduce_sum(self._comm, self._weights @ np.abs(b * b - a * c)))
        if energy > max(GROWTH * self._least, FLOOR * self._peak):
            raise SolveError(
                f"waves grow in the absorbing layer, within a time of {step * self._step:.3g} from the start. A guide "
                "that meets an absorbing side can cause that, such as a very soft layer or channel, and so can a high "
                "step in that side. Make the model for a medium that has the guide, level the side, shorten the "
                "record, or absorb with layer=0 and a sponge of some wavelengths"
            )
        if step - INTERVAL > self._quiet:
            self._least = min(self._least, max(energy, self._last))
        self._last, self._peak = energy, max(energy, self._peak)
