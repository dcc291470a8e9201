"""Standard linear solids whose quality factor is constant over the band of the traces.

The target is the complex modulus of Kjartansson (1979), with its dispersion. The fit is by least squares, weighted by
the error that each frequency leaves in the traces.
"""

import numpy as np
from scipy.optimize import least_squares, nnls

from infdim_bayes.errors import InputError
from infdim_bayes.extend import Array
from infdim_bayes.physics.seismic.resolution import binned

TOLERANCE = 0.003
"""Mechanisms are added until the predicted relative L2 error of a trace is below this."""
MAX_MECHANISMS = 10
"""No more are tried. Each decade of the band takes about two."""
FAINTEST = 0.03
"""A wave that has decayed to under this fraction of its amplitude has its error measured against that fraction."""


def constant_q(q: float, omega: Array, reference_frequency: float) -> Array:
    """Return Kjartansson's modulus, over the density times the square of the phase speed at the reference."""
    angle = np.arctan(1 / q)
    return np.cos(angle / 2) ** 2 * (1j * omega / (2 * np.pi * reference_frequency)) ** (2 * angle / np.pi)


class _Fit:
    """This fits one quality factor, for the angular frequencies `omega`, which the mechanisms see as `seen`."""

    def __init__(
        self, q: float, omega: Array, seen: Array, shares: Array, reference_frequency: float, duration: float
    ) -> None:
        self._seen, self._target = seen[:, None], constant_q(q, omega, reference_frequency)
        phases = np.outer(duration * 0.5 ** np.arange(10), omega)
        left = shares * np.exp(-phases / q)
        # By travel time and frequency: the squared error of a trace, for a unit relative error of the modulus.
        self._harm = left * (1 + phases**2 / 4) / np.maximum(left.sum(axis=1), FAINTEST**2)[:, None]
        self._scales = np.sqrt(self._harm.max(axis=0))

    def __call__(self, rates: Array) -> tuple[Array, Array]:
        """Return the relaxed modulus followed by the weights, and the modulus's relative error at each frequency."""
        terms = 1j * self._seen / (np.append(0, rates) + 1j * self._seen) / self._target[:, None]
        rows = self._scales[:, None] * terms
        moduli = nnls(np.vstack([rows.real, rows.imag]), np.append(self._scales, 0 * self._scales))[0]
        return moduli, terms @ moduli - 1

    def residuals(self, rates: Array) -> Array:
        """Return what the least squares leave."""
        return (self._scales * self(rates)[1]).view(float)

    def error(self, rates: Array) -> float:
        """Return the largest relative L2 error of a trace."""
        return float(np.sqrt((self._harm @ np.abs(self(rates)[1]) ** 2).max()))


def _rates(fits: list[_Fit], lowest: float, highest: float) -> Array:
    """Return the fewest rates that serve all these fits, for a band between these angular frequencies."""
    bounds = np.log([lowest / 30, 10 * highest])
    for count in range(1, MAX_MECHANISMS + 1):
        best = least_squares(
            lambda logs: np.concatenate([fit.residuals(np.exp(logs)) for fit in fits]) / TOLERANCE,
            np.log(np.geomspace(lowest / 2, 2 * highest, 2 * count + 1)[1::2]),
            bounds=bounds,
            ftol=1e-3,
            max_nfev=30,
        )
        rates = np.sort(np.exp(best.x))
        if max(fit.error(rates) for fit in fits) <= TOLERANCE:
            return rates
    raise InputError(
        f"{MAX_MECHANISMS} relaxation mechanisms cannot keep Q constant over the wavelets' band; narrow the band"
    )


def relaxation(
    q: Array,
    frequencies: Array,
    energy: Array,
    reference_frequency: float,
    duration: float,
    lowest_q: float,
    *,
    step: float = 0.0,
) -> tuple[Array, Array, Array]:
    """Fit the fewest relaxation mechanisms that keep the traces within `TOLERANCE` of those for a constant Q.

    At the angular frequency w, the modulus is `unrelaxed - sum(weights * rates / (rates + i w))`, times the density
    and the square of the phase speed at the reference frequency.

    Args:
        q: The quality factors, in any shape. Infinity means no loss.
        frequencies: Those of the spectrum, in cycles per unit of time.
        energy: The energy of the traces' wavelet at each.
        reference_frequency: The one at which the medium's speeds hold.
        duration: The longest time for which a recorded wave travels.
        lowest_q: The least quality factor on all ranks. The rates depend on it, and not on `q`.
        step: That of the trapezoidal rule which advances the mechanisms. The fit makes up for its error.

    Returns:
        The rates, in radians per unit of time; the unrelaxed moduli, in the shape of `q`; and the weights, which are
            not negative and have a further axis for the mechanisms.

    Raises:
        InputError: If the band is too wide for `MAX_MECHANISMS`.
    """
    if np.isinf(lowest_q):
        return np.zeros(0), np.ones(np.shape(q)), np.zeros((*np.shape(q), 0))
    # Faint tails cannot matter, and the steps do not carry what is near their own limit.
    is_kept = (energy[::-1].cumsum()[::-1] >= 1e-7 * energy.sum()) & (np.pi * frequencies * step < 0.9)
    omega, shares = binned(frequencies[is_kept], energy[is_kept], duration, 6)
    seen = omega / np.sqrt(1 - np.minimum(omega * step / 2, 0.9) ** 2)

    def fit(loss: float) -> _Fit:
        return _Fit(1 / loss, omega, seen, shares, reference_frequency, duration)

    rates = _rates([fit(part / lowest_q) for part in (1, 1 / 3, 1 / 10)], omega[0], omega[-1])
    losses = np.linspace(0, 1, 49) ** 2 / lowest_q
    table = np.array([np.eye(len(rates) + 1)[0], *(fit(loss)(rates)[0] for loss in losses[1:])])
    asked, weights = 1 / np.asarray(q, float), np.empty((*np.shape(q), len(rates)))
    for index, column in enumerate(table.T[1:]):
        weights[..., index] = np.interp(asked, losses, column)
    return rates, np.interp(asked, losses, table.sum(axis=1)), weights
