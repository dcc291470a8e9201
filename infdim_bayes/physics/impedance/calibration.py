"""The fit of a tank and its instrument to the reference measurement, which is of a uniform body.

Injection k gives the readings

    (I_k' (R + diag(r)) + c_k) diag(1 + g) P,

where R is the model's matrix from currents to potentials, and P has the patterns. Unknown are the currents I_k that
really flow, of which any surplus leaks away evenly; the electrodes' series resistances r; the common-mode voltage
c_k; the gains g of the electrodes' channels; and R, through a few *modes* of the log conductances.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import scipy.linalg
import scipy.sparse

from infdim_bayes.errors import InputError
from infdim_bayes.extend import Array
from infdim_bayes.physics.impedance.forward import Body
from infdim_bayes.physics.impedance.network import Network
from infdim_bayes.runtime.collectives import allreduce_sum

SPREADS = {
    "scale": 1.0,
    "trend": 0.01,
    "contact": 1.0,
    "surroundings": 0.3,
    "series": 0.1,
    "gain": 0.02,
    "current": 0.03,
    "common": 2.0,
}
"""The prior standard deviations of the unknowns, by judgement. All are relative."""
MAX_STEPS, LAST_STEP = 40, 0.1
"""The fit ends once no unknown changes by more than this fraction of its prior standard deviation."""
LEAST_MISFIT = 1e-4
"""The reference's relative error is taken to be no less, so that data without noise do not make the fit singular."""
MOST_MISFIT = 0.01
"""A larger relative residual shows that the reference is not of a uniform body. That of KTC2023's water is 0.001, and
those of its training targets are 0.014 to 0.054."""


def modes_of(network: Network) -> dict[str, scipy.sparse.csc_array]:
    """Return the kinds of change of the branches' log conductances, with a column for each mode. Collective.

    "scale" is uniform, and "trend" has the polynomials of degree 1 and 2. "contact" is each electrode's own. Its
    "surroundings" are bumps of conductivity of its own size, which act as errors of its place and of the mesh do.
    """
    comm, inner, outer = network.comm, network.in_cells, network.on_electrodes
    places, is_inner = network.places, np.arange(len(network.weights)) < inner.stop

    def offsets(members: np.ndarray) -> Array:
        """Return the places, from the members' centre and in units of their root-mean-square distance from it."""
        weights = members * network.weights
        weights /= allreduce_sum(comm, weights.sum())
        shifted = places - allreduce_sum(comm, weights @ places)
        return shifted.T / np.sqrt(allreduce_sum(comm, weights @ (shifted**2).sum(axis=1)))

    contacts = np.zeros((network.count, len(places)))
    contacts[:, outer] = network.electrode_of == np.arange(network.count)[:, None]
    bumps = []
    for members in contacts:
        near = offsets(members) / 2
        squares = (near**2).sum(axis=0)
        bumps.append(
            scipy.sparse.csr_array(
                np.exp(-squares / 2) * (is_inner & (squares < 12)) * [squares**0, *near, squares - 1]
            )
        )
    x = offsets(is_inner)
    trends = np.array([*x, *(x[i] * x[j] for i in range(len(x)) for j in range(i + 1))]) * is_inner
    rows = {
        "scale": [is_inner * 1.0],
        "trend": trends,
        "contact": contacts,
        "surroundings": scipy.sparse.vstack(bumps),
    }
    return {name: scipy.sparse.csr_array(each).T for name, each in rows.items()}


@dataclass(frozen=True)
class Tank:
    """A uniform body and its instrument. All methods are collective.

    Attributes:
        network: The body with its electrodes.
        modes: What `modes_of` gives.
        background: The conductances where all unknowns are zero.
        nominal_currents: The currents that were asked for.
        nominal_patterns: The patterns that perfect channels would read.
        unit: The resistance in which the series resistances are counted.
        unknowns: The values of each kind in `SPREADS`.
    """

    network: Network
    modes: dict[str, scipy.sparse.csc_array]
    background: Array
    nominal_currents: Array
    nominal_patterns: Array
    unit: float
    unknowns: dict[str, Array]

    @staticmethod
    def nominal(body: Body, currents: Array, patterns: Array) -> "Tank":
        """Return the tank whose unknowns are all zero."""
        network, modes = body.network, modes_of(body.network)
        sizes = {name: each.shape[1] for name, each in modes.items()}
        sizes |= {"series": network.count, "gain": network.count}
        sizes |= {"current": np.count_nonzero(currents), "common": currents.shape[1]}
        zeros = {name: np.zeros(size) for name, size in sizes.items()}
        tank = Tank(network, modes, body.conductances, currents, patterns, 1.0, zeros)
        return replace(tank, unit=float(tank.resistances.diagonal().mean()))

    @cached_property
    def conductances(self) -> Array:
        return self.background * np.exp(sum(each @ self.unknowns[name] for name, each in self.modes.items()))

    @cached_property
    def currents(self) -> Array:
        """The currents that flow through the body."""
        currents = self.nominal_currents.copy()
        currents[currents != 0] *= 1 + self.unknowns["current"]
        return currents - currents.mean(axis=0)

    @cached_property
    def patterns(self) -> Array:
        """The patterns, with the channels' gains."""
        return (1 + self.unknowns["gain"][:, None]) * self.nominal_patterns

    @cached_property
    def _drops(self) -> Array:
        return self.network.drops(self.conductances, np.eye(self.network.count) - 1 / self.network.count)

    @cached_property
    def resistances(self) -> Array:
        """The matrix R."""
        return allreduce_sum(self.network.comm, (self._drops.T * self.conductances) @ self._drops)

    @property
    def volts(self) -> Array:
        """The size of each injection's potentials, in which its common-mode voltage is counted."""
        return self.unit * np.abs(self.nominal_currents).max(axis=0)

    @cached_property
    def _with_series(self) -> Array:
        return self.resistances + self.unit * np.diag(self.unknowns["series"])

    @cached_property
    def potentials(self) -> Array:
        """What each channel (columns) is given in each injection (rows)."""
        return self.currents.T @ self._with_series + (self.volts * self.unknowns["common"])[:, None]

    @property
    def voltages(self) -> Array:
        return self.potentials @ self.patterns

    def _resistance_changes(self, name: str) -> Array:
        """Return the derivative of R + diag(r) in each unknown of a kind: a mode, or "series"."""
        count = self.network.count
        if name == "series":
            return self.unit * np.eye(count)[:, None] * np.eye(count)
        modes, changes = self.modes[name], []
        for span in map(slice, modes.indptr[:-1], modes.indptr[1:]):
            rows = modes.indices[span]
            drops = self._drops[rows]
            changes.append((drops.T * -(self.conductances[rows] * modes.data[span])) @ drops)
        return allreduce_sum(self.network.comm, changes)

    def gain_changes(self, potentials: Array) -> Array:
        """Return the derivative of the readings of these potentials in each channel's gain."""
        return potentials.T[:, :, None] * self.nominal_patterns[:, None]

    def changes(self, name: str) -> Array:
        """Return the derivative of the voltages in each unknown of a kind."""
        each_injection = np.eye(len(self.volts))[:, :, None]
        if name == "gain":
            return self.gain_changes(self.potentials)
        if name == "common":
            return each_injection * np.outer(self.volts, self.patterns.sum(axis=0))
        if name == "current":
            electrodes, injections = np.nonzero(self.nominal_currents)
            responses = (self._with_series - self._with_series.mean(axis=0)) @ self.patterns
            own = self.nominal_currents[electrodes, injections, None] * responses[electrodes]
            return each_injection[injections] * own[:, None]
        return self.currents.T @ self._resistance_changes(name) @ self.patterns


def calibrate(tank: Tank, reference: Array) -> Tank:
    """Return the most probable tank, by Gauss-Newton steps. The noise is taken to be as large as the last residual.

    Raises:
        InputError: If that tank does not explain the reference.
    """
    known = np.isfinite(reference)
    measured, nominal = reference[known], tank.voltages[known]
    if not (ratio := float(measured @ nominal)) > 0:
        raise InputError("the reference's voltages have the wrong sign for the currents and the patterns")
    ratio /= float(nominal @ nominal)
    tank = replace(tank, background=tank.background / ratio, unit=tank.unit * ratio)
    ends = np.cumsum([0, *(len(tank.unknowns[name]) for name in SPREADS)])
    spreads, whitened = np.repeat(list(SPREADS.values()), np.diff(ends)), np.zeros(ends[-1])
    for _ in range(MAX_STEPS):
        residual = measured - tank.voltages[known]
        misfit = np.linalg.norm(residual) / np.linalg.norm(measured)
        noise = max(misfit, LEAST_MISFIT) * np.sqrt(np.mean(measured**2))
        rows = np.concatenate([tank.changes(name)[:, known] for name in SPREADS]) * (spreads / noise)[:, None]
        hessian = scipy.linalg.cho_factor(rows @ rows.T + np.eye(len(rows)))
        step = scipy.linalg.cho_solve(hessian, rows @ residual / noise - whitened)
        if (length := np.abs(step).max()) < LAST_STEP and misfit < MOST_MISFIT:
            break
        whitened += step / max(length / 2, 1)
        tank = replace(
            tank, unknowns=dict(zip(SPREADS, np.split(spreads * whitened, ends[1:-1]), strict=True))
        )
    if not misfit < MOST_MISFIT:
        raise InputError(
            f"a uniform body misses the reference by {misfit:.1%}. Is it a measurement without objects, and does the "
            "mesh have its electrodes in the same order?"
        )
    return tank
