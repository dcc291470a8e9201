"""Difference imaging: the posterior of a change from a reference measurement, with the instrument's drift."""

from collections.abc import Mapping

import numpy as np
import scipy.linalg
from numpy.typing import ArrayLike

from infdim_bayes.core.likelihoods.noise import GaussianNoise
from infdim_bayes.core.models.combined.model import Combined
from infdim_bayes.core.posterior import Posterior
from infdim_bayes.errors import InputError
from infdim_bayes.extend import Array, Prior
from infdim_bayes.physics.impedance.calibration import Tank, calibrate
from infdim_bayes.physics.impedance.forward import Survey
from infdim_bayes.physics.impedance.ktc import ElectrodeData
from infdim_bayes.physics.impedance.model import IMBALANCE, ElectrodeModel
from infdim_bayes.physics.impedance.noise import Errors, whiteners
from infdim_bayes.runtime.checks import positive_number, real_array
from infdim_bayes.runtime.collectives import require_same

DRIFTS = {"scale": 0.1, "trend": 2e-3, "contact": 0.1, "surroundings": 1e-2, "series": 4e-3, "gain": 7e-4}
"""The standard deviations of the drift of the tank's unknowns. Each is about the largest that restricted maximum
likelihood finds in KTC2023's four training targets, under their true shapes. So is the next."""
GAIN_ERROR = 2e-3
"""What the calibration leaves unknown of a channel's gain."""
MODEL_ERROR = 6e-5
"""That of each entry of the transfer matrix, in the tank's unit of resistance. It was chosen by judgement, as a floor
that keeps precise data from being fitted with the mesh's error."""
NOISE, CURRENT_NOISE, COMMON_NOISE = 1e-4, 1e-3, 0.05
"""First guesses of each injection's relative errors: in the potentials, the currents and the common-mode voltage."""
MAX_ENTRIES = 2**27
"""The limit for each matrix of the dense algebra, which is then a gigabyte."""


def difference_imaging(
    prior: Prior | Mapping[str, Prior],
    model: ElectrodeModel,
    data: ElectrodeData | ArrayLike,
    reference: ElectrodeData | ArrayLike,
    *,
    drift: float = 1.0,
    weight: float = 1.0,
) -> Posterior:
    """Make the posterior of a body's change from a uniform reference, allowing for the instrument and its drift.

    The reference calibrates the model: its conductivity, contact impedances, currents and channels' gains. The data
    are the differences from the reference. Their noise is estimated from their own redundancy, and the drift of all
    that was calibrated is marginalised as a Gaussian. All ranks call this together.

    Args:
        prior: That of the model's parameter, which is now zero for the reference. If it has no part "background", a
            drift of the whole conductivity is allowed for to first order.
        model: The body with the currents and the patterns that were asked for. Its conductivity is a first guess.
        data: The voltages, of the shape (injections, patterns), with NaN for those to leave out. Or the result of
            `read_ktc`, whose injections may be multiples of the model's.
        reference: Those of the uniform body, in the same way.
        drift: A factor on the standard deviations of the drift, which by default are those of KTC2023's tank.
        weight: That of the `Posterior`.

    Returns:
        The posterior. Its data are independent combinations of the differences, with unit noise.

    Raises:
        InputError: If the measurements are not the model's, share no reading or are too many, or if no uniform body
            explains the reference.
    """
    if not isinstance(model, ElectrodeModel):
        raise InputError(f"the second argument must be an ElectrodeModel, not a {type(model).__name__}")
    drift = positive_number("drift", drift)
    unknowns = max(len(model.currents) ** 2, int(np.count_nonzero(model.currents)))
    if unknowns * max(model.mask.size, unknowns) > MAX_ENTRIES:
        raise InputError(
            f"{model.mask.size} readings on {len(model.currents)} electrodes are too many for the calibration, "
            f"whose matrices may have {MAX_ENTRIES:,} entries"
        )
    before = _voltages("the reference", reference, model)
    change = _voltages("the data", data, model) - before
    if not (mask := np.isfinite(change)).any():
        raise InputError("the data and the reference have no reading in common")
    tank = calibrate(Tank.nominal(model.body, model.currents, model.patterns), before)
    survey, change = Survey.of(tank.currents, tank.patterns, mask), np.where(mask, change, 0.0)

    parts = prior if isinstance(prior, Mapping) else prior.space.parts if isinstance(prior, Prior) else ()
    inferred = [kind for kind, part in (("scale", "background"), ("contact", "contact")) if part in parts]
    shared = _shared_errors(tank, change, {k: drift * s for k, s in DRIFTS.items() if k not in inferred})
    entries = model.of_transfers(tank.conductances, survey)
    whitening = _whiteners(tank, survey, change)
    design, errors, values = (
        (whitening @ each)[mask] for each in (_design(survey, entries.mask), shared, change[..., None])
    )
    matrix, values = _sufficient(design, errors, values[:, 0], MODEL_ERROR * tank.unit)
    uniform = (survey.basis.T @ tank.resistances @ survey.basis)[np.nonzero(entries.mask)]
    names = [f"combination {row}" for row in range(len(matrix))]
    noise = GaussianNoise(values + matrix @ uniform, std=1.0)
    return Posterior(prior, Combined(entries, matrix, names=names), noise, weight=weight)  # type: ignore[arg-type]


def _voltages(name: str, given: ElectrodeData | ArrayLike, model: ElectrodeModel) -> Array:
    """Return the voltages for the model's currents, with NaN for those that it does not read."""
    voltages = real_array(name, given.voltages if isinstance(given, ElectrodeData) else given)
    if voltages.shape not in (model.mask.shape, (model.mask.size,)):
        raise InputError(
            f"the model has {model.mask.shape} injections and patterns, but {name} {voltages.shape}; "
            "keep a NaN for each reading that is left out"
        )
    voltages = np.where(model.mask, voltages.reshape(model.mask.shape), np.nan)
    require_same(model.body.network.comm, name, voltages)
    if np.isinf(voltages).any() or not np.nan_to_num(voltages).any():
        raise InputError(f"the voltages of {name} must be finite, and not all zero or NaN")
    if isinstance(given, ElectrodeData):
        voltages /= _multiples(name, "injection", given.currents, model.currents, voltages.T)[:, None]
        voltages /= _multiples(name, "pattern", given.patterns, model.patterns, voltages)
    return voltages


def _multiples(name: str, kind: str, given: Array, own: Array, voltages: Array) -> Array:
    """Return the factor by which each given column exceeds the model's own, or 1 where either is not used."""
    if given.shape != own.shape:
        raise InputError(f"the model has {len(own)} electrodes, but {name} {len(given)}")
    is_used = np.isfinite(voltages).any(axis=0) & own.any(axis=0)
    with np.errstate(invalid="ignore"):
        factors = np.sum(given * own, axis=0) / np.sum(own**2, axis=0)
        fits = np.abs(given - factors * own).max(axis=0) < IMBALANCE * np.abs(given).max(axis=0)
    if len(bad := np.flatnonzero(is_used & ~fits)):
        raise InputError(f"{kind} {bad[0]} of {name}, from 0, is not the model's or a multiple of it")
    return np.where(is_used, factors, 1.0)


def _whiteners(tank: Tank, survey: Survey, change: Array) -> Array:
    """Return the matrices that whiten the errors which each injection has of its own."""
    volts, responses = tank.volts[:, None, None], tank.resistances @ tank.patterns
    kinds = [
        Errors(NOISE * volts * tank.patterns, by_row=True, by_injection=True),
        Errors(NOISE / 10 * volts * np.eye(change.shape[1]), by_injection=True),
        Errors(NOISE * volts / tank.unit * responses, by_injection=True),  # stray currents at any electrode
        Errors(COMMON_NOISE * volts * tank.patterns.sum(axis=0)),
        Errors(CURRENT_NOISE * tank.nominal_currents.T[:, :, None] * responses),
        Errors(CURRENT_NOISE * change[:, None]),
    ]
    # The gains' drift turns the common-mode voltage into readings, as if that were one more current.
    spread = 0.1 * tank.unit
    common = DRIFTS["gain"] * tank.volts * tank.unknowns["common"] / spread
    return whiteners(change, survey._replace(currents=np.vstack([survey.currents, common])), spread, kinds)


def _shared_errors(tank: Tank, change: Array, drifts: Mapping[str, float]) -> Array:
    """Return the voltages' changes for one standard deviation of each error that the injections share, on axis 2."""
    of_body, of_change = tank.currents.T @ tank.resistances, change @ np.linalg.pinv(tank.nominal_patterns)
    errors = [spread * tank.changes(name) for name, spread in drifts.items()]
    errors += [drifts["gain"] * tank.gain_changes(of_body), GAIN_ERROR * tank.gain_changes(of_change)]
    return np.concatenate(errors).transpose(1, 2, 0)


def _design(survey: Survey, entries: np.ndarray) -> Array:
    """Return the readings' derivatives in these entries of the upper triangle of the symmetric transfer matrix."""
    rows, columns = np.nonzero(entries)
    currents = np.pad(survey.currents, [(0, len(survey.patterns) - len(survey.currents)), (0, 0)]).T[:, None]
    patterns = survey.patterns.T
    return (
        currents[..., rows] * patterns[:, columns]
        + (rows != columns) * currents[..., columns] * patterns[:, rows]
    )


def _sufficient(design: Array, errors: Array, values: Array, floor: float) -> tuple[Array, Array]:
    """Return M and y such that y = M x + white noise says as much of x as the values do.

    They are `design` (x + `floor` white noise) + `errors` white noise + white noise. M is the symmetric root.
    """
    both = np.column_stack([design, values])
    root = scipy.linalg.cholesky(errors.T @ errors + np.eye(errors.shape[1]), lower=True)
    explained = scipy.linalg.solve_triangular(root, errors.T @ both, lower=True)
    normal = both.T @ both - explained.T @ explained
    precisions, axes = np.linalg.eigh(normal[:-1, :-1])
    precisions = np.maximum(precisions, 1e-10 * precisions[-1])  # below which they are rounding
    roots = 1 / np.sqrt(1 / precisions + floor**2)
    return (axes * roots) @ axes.T, (axes * roots / precisions) @ (normal[-1, :-1] @ axes)
