"""Numbers that tell one posterior from another, and are the same on any number of ranks."""

import hashlib
from contextlib import suppress
from typing import Any

import numpy as np

from ..core.posterior import Posterior
from ..errors import Array, SolveError
from ..linalg.accuracy import TIGHTEST, accuracy
from ..linalg.blocks import Block
from ..linalg.random import Key

type Fingerprint = dict[str, Any]
"""Each entry must agree exactly; or it is a dict of `values` and the `slack` that rounding may take."""


def fingerprint(posterior: Posterior) -> Fingerprint:
    """It costs one forward solve, near the prior mean."""
    prior, likelihood, size = posterior.prior, posterior.likelihood, posterior.forward.size
    values, probe = likelihood.values, prior.white_noise(Key(0, (6,)), range(1))
    mixers = (
        np.array([Key(0, (7, row)).normal(np.arange(size, dtype=np.uint64)) for row in range(4)]) / size**0.5
    )
    with accuracy(TIGHTEST):
        shift = prior.root(probe)
        prediction = _predict(posterior, shift)
        spread = prior.norm(prior.root_transpose(probe))
    off = (
        prediction
        if values is None
        else values + (np.abs(values).mean() or 1.0) * (2 + np.tanh(mixers[0] * size**0.5))
    )
    noise = model = None
    with suppress(SolveError):
        noise = None if off is None else _roughly(likelihood.misfit(off), 1e-6)
    if prediction is not None:
        slack = 1e-7 * np.ptp(prediction) + 1e-9 * np.abs(prediction).max()
        model = {"values": (mixers @ prediction).tolist(), "slack": float(slack)}
    return {
        "mesh": [prior.space.size, prior.space.comm.allreduce(int(prior.space.labels.sum())) % 2**64],
        "data": [
            size,
            None if values is None else hashlib.sha256((values + 0.0).astype("<f8").tobytes()).hexdigest(),
        ],
        "prior covariance": {"values": [spread, probe.pair(shift).item()], "slack": 1e-7 * spread},
        "prior mean": _roughly(probe.pair(prior.center).item(), 1e-9),
        "model": model,
        "noise": noise,
    }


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

    return next((name for name, value in ours.items() if not agree(stored[name], value)), None)
