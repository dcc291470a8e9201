"""Numbers that tell one posterior from another, and are the same on any number of ranks."""

from contextlib import suppress
from typing import Any

import numpy as np

from ..core.gaussian import Prior
from ..core.posterior import Posterior
from ..core.priors import JointPrior
from ..errors import Array, SolveError
from ..linalg.accuracy import TIGHTEST, accuracy
from ..linalg.blocks import Block, Space
from ..linalg.random import Key
from ..parallel import total

type Fingerprint = dict[str, Any]
"""Each entry must agree exactly; or it is a dict of `values` and the `slack` that rounding may take."""


def prior_fingerprint(prior: Prior) -> Fingerprint:
    """Part by part, so that neither their order nor their units matter."""
    marks: Fingerprint = {}
    for name, part in sorted(prior.parts.items() if isinstance(prior, JointPrior) else [("", prior)]):
        probe, place = part.white_noise(Key(0, (6,)), range(1)), f" of the part {name!r}" if name else ""
        with accuracy(TIGHTEST):
            shift = part.root(probe)
            own = _gaussian_marks(part, probe, shift) | {"prior transform": None}
        if part.transform:
            size = total(part.space.comm, np.abs(part.physical(part.center + shift).array).sum())
            own["prior transform"] = _roughly(float(size), 1e-6)
        marks |= {key + place: mark for key, mark in own.items()}
    return marks


def data_fingerprint(posterior: Posterior) -> Fingerprint:
    """It costs no solve."""
    values, size = posterior.likelihood.values, posterior.forward.size
    if values is None:
        return {"data": [size, None], "noise": None}
    probe = Key(0, (7, 0)).normal(np.arange(size, dtype=np.uint64))
    return {
        "data": table_mark(values),
        "noise": _misfit(posterior, values + (np.abs(values).mean() or 1.0) * (2 + np.tanh(probe))),
    }


def table_mark(values: Array) -> dict[str, Any]:
    """It allows for the last digits, in which machines differ; and small entries count beside large ones."""
    sizes = np.abs(values[values != 0])
    scale = np.quantile(sizes, 0.1) if len(sizes) else 1.0
    sums = _mixed(np.arcsinh(values.ravel() / scale)) * values.size**0.5
    return {"values": [values.size, float(np.log(scale)), *sums.tolist()], "slack": 1e-10 * values.size**0.5}


def _mixed(values: Array) -> Array:
    """Four random combinations."""
    labels = np.arange(len(values), dtype=np.uint64)
    return np.array([Key(0, (7, row)).normal(labels) @ values for row in range(4)]) / len(values) ** 0.5


def fingerprint(posterior: Posterior) -> Fingerprint:
    """It costs one forward solve, near the prior mean."""
    prior = posterior.prior
    probe = prior.white_noise(Key(0, (6,)), range(1))
    with accuracy(TIGHTEST):
        shift = prior.root(probe)
        prediction = _predict(posterior, shift)
        marks = _gaussian_marks(prior, probe, shift)
    data, model = data_fingerprint(posterior), None
    if prediction is not None:
        slack = 1e-7 * np.ptp(prediction) + 1e-9 * np.abs(prediction).max()
        model = {"values": _mixed(prediction).tolist(), "slack": float(slack)}
        if posterior.likelihood.values is None:
            data["noise"] = _misfit(posterior, prediction)
    mesh = [prior.space.size, checksum(prior.space)]
    return {"mesh": mesh, "data": data["data"], **marks, "model": model, "noise": data["noise"]}


def checksum(space: Space) -> int:
    """Of the places of its unknowns."""
    return space.comm.allreduce(int(space.labels.sum())) % 2**64


def _gaussian_marks(prior: Prior, probe: Block, shift: Block) -> Fingerprint:
    spread = prior.norm(prior.root_transpose(probe))
    return {
        "prior covariance": {"values": [spread, probe.pair(shift).item()], "slack": 1e-7 * spread},
        "prior mean": _roughly(probe.pair(prior.center).item(), 1e-9),
    }


def _misfit(posterior: Posterior, prediction: Array) -> dict[str, Any] | None:
    with suppress(SolveError):
        return _roughly(posterior.likelihood.misfit(prediction), 1e-6)
    return None


def _predict(posterior: Posterior, shift: Block) -> Array | None:
    for scale in (0.3, 0.003):
        with suppress(SolveError), posterior.forward.at(posterior.prior.center + scale * shift) as here:
            return here.value
    return None


def _roughly(value: float, rtol: float) -> dict[str, Any]:
    return {"values": [value], "slack": rtol * abs(value)}


def first_difference(stored: Fingerprint, ours: Fingerprint) -> str | None:
    """The name of an entry that differs."""

    def agree(old: Any, new: Any) -> bool:
        if isinstance(old, dict) and isinstance(new, dict):
            return np.allclose(old["values"], new["values"], 0.0, new["slack"])
        return bool(old == new)

    return next((name for name, value in ours.items() if not agree(stored.get(name), value)), None)
