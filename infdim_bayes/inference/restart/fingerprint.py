"""Checksums of a posterior, which are the same on any number of ranks.

They recognise a mesh and a set of sensors. A sum can hide a change in its small terms, so for the rest they are
compared only where stored work has none of the finer marks of `problem_marks.py`.
"""

from contextlib import suppress
from typing import Any

import numpy as np

from infdim_bayes.core.distributions.composite_priors import JointPrior
from infdim_bayes.core.distributions.prior import Prior
from infdim_bayes.core.posterior import Posterior
from infdim_bayes.errors import SolveError
from infdim_bayes.inference.records import Witness
from infdim_bayes.inference.restart.witness import holds_within_scatter, noise_scale, reproduces, rounding
from infdim_bayes.linalg.blocks import Block, Space
from infdim_bayes.linalg.random import Stream
from infdim_bayes.linalg.solvers.tolerance import TIGHTEST, solve_tolerance
from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.collectives import allreduce_sum

type Fingerprint = dict[str, Any]
"""Checksums by name. Each must agree exactly, or is a dict of `values` and the `slack` that rounding may take."""


def prior_fingerprint(prior: Prior) -> Fingerprint:
    """Return checksums of a prior, part by part, so that neither the parts' order nor their units matter."""
    checksums: Fingerprint = {}
    for name, part in sorted(prior.parts.items() if isinstance(prior, JointPrior) else [("", prior)]):
        probe = part.white_noise(Stream.PRIOR_FINGERPRINT.key(), range(1))
        place = f" of the part {name!r}" if name else ""
        with solve_tolerance(TIGHTEST):
            shift = part.root(probe)
            own = _gaussian_checksums(part, probe, shift) | {"prior transform": None}
        if part.transform:
            size = allreduce_sum(part.space.comm, np.abs(part.physical(part.center + shift).array).sum())
            own["prior transform"] = _roughly(float(size), 1e-6)
        checksums |= {key + place: value for key, value in own.items()}
    return checksums


def strengths_of(prior: Prior) -> Array:
    """Return the strength of each part's total variation, or zero, in the order of the parts' names."""
    penalties = prior.penalties
    return np.array(
        [penalties[name].strength if name in penalties else 0.0 for name in sorted(prior.space.parts)]
    )


def data_fingerprint(posterior: Posterior) -> Fingerprint:
    """Return checksums of the data and the noise model. It needs no solve."""
    values, size = posterior.likelihood.numbers, posterior.forward.size
    if values is None:
        return {"data": [size, None], "noise": None}
    probe = Stream.DATA_FINGERPRINT.key().at(0).normal(np.arange(size, dtype=np.uint64))
    return {
        "data": array_checksum(values),
        "noise": _misfit_checksum(posterior, values + (np.abs(values).mean() or 1.0) * (2 + np.tanh(probe))),
    }


def array_checksum(values: Array) -> dict[str, Any]:
    """Return the checksum of an array of numbers.

    It allows for the last digits, in which machines differ, and small entries count in it beside large ones.
    """
    sizes = np.abs(values[values != 0])
    scale = np.quantile(sizes, 0.1) if len(sizes) else 1.0
    sums = _projections(np.arcsinh(values.ravel() / scale)) * values.size**0.5
    return {"values": [values.size, float(np.log(scale)), *sums.tolist()], "slack": 1e-10 * values.size**0.5}


def _projections(values: Array) -> Array:
    """Return four fixed random combinations of the values."""
    labels = np.arange(len(values), dtype=np.uint64)
    key = Stream.DATA_FINGERPRINT.key()
    return np.array([key.at(row).normal(labels) @ values for row in range(4)]) / len(values) ** 0.5


def fingerprint(posterior: Posterior, witness: Witness | None) -> Fingerprint:
    """Return a checkpoint's checksums, given the model's `probe`."""
    prior = posterior.prior
    probe = prior.white_noise(Stream.PRIOR_FINGERPRINT.key(), range(1))
    with solve_tolerance(TIGHTEST):
        checksums = _gaussian_checksums(prior, probe, prior.root(probe))
    data, model = data_fingerprint(posterior), None
    if witness is not None and (prediction := witness.prediction) is not None:
        slack = 1e-7 * np.ptp(prediction) + 1e-9 * np.abs(prediction).max()
        model = {"values": _projections(prediction).tolist(), "slack": float(slack)}
        if posterior.likelihood.values is None:
            data["noise"] = _misfit_checksum(posterior, prediction)
    mesh = [prior.space.size, checksum(prior.space)]
    return {"mesh": mesh, "data": data["data"], **checksums, "model": model, "noise": data["noise"]}


def fingerprint_difference(
    stored: Fingerprint, ours: Fingerprint, posterior: Posterior, witness: Witness | None
) -> str | None:
    """Name an entry that differs between checkpoints. Those that hold a prediction allow for the model's scatter."""
    name = first_difference(stored, ours)
    if witness is None or name not in ("model", "noise") or not stored["model"]:
        return name

    def agrees(prediction: Array, scatter: Array) -> bool:
        errors = scatter + rounding(prediction, noise_scale(posterior.likelihood, prediction))
        slack = stored["model"]["slack"] + 4 * np.sqrt(np.mean(errors**2))
        return np.allclose(_projections(prediction), stored["model"]["values"], 0.0, slack)

    if name == "model" and not holds_within_scatter(posterior, witness.point, agrees):
        return "model"
    if posterior.likelihood.values is None and stored["noise"]:
        stored_misfit = Witness(witness.point, None, *stored["noise"]["values"])
        return None if reproduces(posterior, stored_misfit) else "noise"
    return first_difference(stored, {"noise": ours["noise"]})


def checksum(space: Space) -> int:
    """Return a checksum of the places of a space's unknowns, which does not depend on their order."""
    return space.comm.allreduce(int(space.labels.sum())) % 2**64


def _gaussian_checksums(prior: Prior, probe: Block, shift: Block) -> Fingerprint:
    """Return checksums of a Gaussian's covariance and mean, from white noise and the draw that it gives."""
    spread = prior.norm(prior.root_transpose(probe))
    return {
        "prior covariance": {"values": [spread, probe.pair(shift).item()], "slack": 1e-7 * spread},
        "prior mean": _roughly(probe.pair(prior.center).item(), 1e-9),
    } | ({"strength of the total variation": strengths_of(prior).tolist()} if prior.penalties else {})


def _misfit_checksum(posterior: Posterior, prediction: Array) -> dict[str, Any] | None:
    """Return Phi of this prediction as a checksum, or None if the likelihood rules the prediction out."""
    with suppress(SolveError):
        return _roughly(posterior.likelihood.misfit(prediction), 1e-6)
    return None


def _roughly(value: float, rtol: float) -> dict[str, Any]:
    return {"values": [value], "slack": rtol * abs(value)}


def first_difference(stored: Fingerprint, ours: Fingerprint) -> str | None:
    """Return the name of the first of our entries that differs from the stored one, or None."""

    def agree(old: Any, new: Any) -> bool:
        if isinstance(old, dict) and isinstance(new, dict):
            return np.allclose(old["values"], new["values"], 0.0, new["slack"])
        return bool(old == new)

    return next((name for name, value in ours.items() if not agree(stored.get(name), value)), None)
