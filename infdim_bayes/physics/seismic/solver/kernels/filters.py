"""The filters in time by which the absorbing layer and attenuation act on the strains and duals of `fluxes`.

The absorbing layer stretches the first reference axes of its cells by factors s = 1 + d / (alpha + i omega). So the
derivative and the flux along such an axis are divided by its s, and the strain between them is multiplied by every s.
Attenuation multiplies the dual by 1 - sum of w r / (r + i omega). All these are filters in time, which the trapezoidal
rule realises with one `memory` each. Since filters commute, the discrete operator is symmetric.
"""

from typing import Any, NamedTuple

import numpy as np

from infdim_bayes.physics.seismic.solver.kernels.cells import strain_entries
from infdim_bayes.runtime.compilation import subroutine


class Filters(NamedTuple):
    """These are the coefficients of the cells' filters. The cell is the last axis of all that have one.

    Attributes:
        slots: The group g has a slot for each stretched axis: those from `slots[g]` up to `slots[g + 1]`.
        stretches: The gain of s, and the gain and the decay of 1 / s, by slot and point.
        stretch_decay: The decay of s, which is the same everywhere.
        relaxations: The gains of the mechanisms of attenuation, by group, point, mechanism and modulus. If Q is
            uniform, the first two axes have one entry.
        relaxation_decays: Their decays. There are none without attenuation.
    """

    slots: np.ndarray
    stretches: np.ndarray
    stretch_decay: float
    relaxations: np.ndarray
    relaxation_decays: np.ndarray


def stretch_memories(dim: int, components: int) -> int:
    """Return how many memories a point has for each stretched axis."""
    return 2 * components + (dim if components == 1 else strain_entries(dim) - 1)


def trapezoidal_filter(residue: Any, pole: Any, step: float) -> tuple[Any, Any]:
    """Return the gain and the decay with which `respond` realises residue / (pole + i omega)."""
    return residue * step / (2 + pole * step), (2 - pole * step) / (2 + pole * step)


@subroutine(forceinline=True, fastmath={"contract"})
def respond(value: Any, gain: Any, decay: Any, memory: np.ndarray, k: int) -> Any:
    """Return a filter's response to its next value, and advance its `memory[k]`."""
    scaled = gain * value
    response = scaled + memory[k]
    memory[k] = decay * response + scaled
    return response


def make_stretching(dim: int, components: int) -> tuple[Any, Any]:
    """Return the subroutines of the layer. Their `stretches` and `memory` go by stretched axis and point."""
    entries = stretch_memories(dim, components) - 2 * components

    @subroutine(forceinline=True)
    def divide(local: np.ndarray, stretches: np.ndarray, memory: np.ndarray, p: int, first: int) -> None:
        """Divide the derivatives or the fluxes along each stretched axis by its s, with the memories from `first`."""
        for a in range(dim):
            if a < len(stretches):
                gain, decay, own = stretches[a, p, 1], stretches[a, p, 2], memory[a, p]
                for i in range(components):
                    local[a * components + i] += respond(
                        local[a * components + i], gain, decay, own, first + i
                    )

    @subroutine(forceinline=True)
    def multiply(values: np.ndarray, stretches: np.ndarray, decay: float, memory: np.ndarray, p: int) -> None:
        """Multiply the last entries of a strain by every s."""
        for a in range(len(stretches)):
            gain, own = stretches[a, p, 0], memory[a, p]
            for k in range(entries):
                place = len(values) - entries + k
                values[place] += respond(values[place], gain, decay, own, 2 * components + k)

    return divide, multiply
