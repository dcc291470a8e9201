"""The numbers that are traced at every draw of a chain, and ArviZ's diagnostics of them."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from infdim_bayes.core.posterior import Posterior
from infdim_bayes.errors import InputError
from infdim_bayes.inference.restart.witness import GROSS, VISIBLE
from infdim_bayes.inference.sampling.ensemble import Ensemble
from infdim_bayes.linalg.blocks import Block
from infdim_bayes.linalg.random import Stream
from infdim_bayes.linalg.spaces import ArraySpace
from infdim_bayes.runtime.checks import Array, finite_array
from infdim_bayes.runtime.collectives import all_ranks, require_same

type Recorded = Mapping[str, Callable[[Any], ArrayLike]]
"""Named functions of the parameter, whose values are traced."""

MAX_TRACED_ARRAY = 256
"""A part of the parameter with more entries is traced as a field is, by a few projections."""
PROJECTIONS = 4
"""The number of random projections of a field that are traced, and of the directions that the data inform most."""
MAX_RHAT, MIN_ESS_PER_CHAIN = 1.01, 100
"""Converged chains meet these limits, which Vehtari, Gelman, Simpson, Carpenter and Bürkner (2021) recommend."""
MIN_DRAWS = 8
"""Shorter chains are not diagnosed: ArviZ needs four draws in each half."""


def require_record(record: Recorded | None) -> Recorded:
    """Return the user's `record` as a dict, or raise `InputError`."""
    if not isinstance(record, Mapping | None) or not all(
        isinstance(name, str) and callable(function) for name, function in (record or {}).items()
    ):
        raise InputError("record must be a dict from names to functions of the parameter, such as models")
    return dict(record or {})


class Tracer:
    """A tracer gives the numbers that stand for a draw: its misfit, small arrays, projections, and the user's `record`.

    Random projections of a field are ruled by the directions that the data leave uncertain. So the `informed`
    directions are traced too.
    """

    def __init__(self, posterior: Posterior, informed: Block, record: Recorded | None) -> None:
        self._prior, self._comm, space = posterior.prior, posterior.comm, posterior.prior.space
        self._posterior = posterior
        parts = {name or "m": part for name, part in space.parts.items()}
        self._arrays = [
            name
            for name, part in parts.items()
            if isinstance(part, ArraySpace) and part.size <= MAX_TRACED_ARRAY
        ]
        self._has_fields = len(self._arrays) < len(parts)
        self._probes = self._prior.white_noise(Stream.TRACES.key(), range(PROJECTIONS))
        self._informed, self._record = informed, require_record(record)
        reserved = {"chain", "draw", "misfit", "averages", "informed", *self._arrays}
        reserved |= {"total_variation"} if posterior.penalty else set()
        if taken := sorted(self._record.keys() & reserved):
            raise InputError(f"record has the names {taken}, which are in use; choose others")
        self._shapes: dict[str, tuple[int, ...]] = {}

    def __call__(self, ensemble: Ensemble, physical: Block) -> dict[str, Array]:
        """Return the traced numbers, with a row for each state. `physical` has the states' parameters m."""
        traced = {"misfit": ensemble.data_misfits(self._posterior)}
        if self._posterior.penalty:
            traced["total_variation"] = self._posterior.penalty(ensemble.parameters)
        if self._has_fields:
            traced["averages"] = (ensemble.parameters - self._prior.center).pair(self._probes)
            if self._informed.width:
                traced["informed"] = ensemble.positions.pair(self._informed)
        return self._with_values(traced, physical)

    def of_draws(self, physical: Block) -> dict[str, Array]:
        """Return the traced numbers that need nothing but the parameters m, with a row for each draw."""
        traced = {"averages": physical.pair(self._probes)} if self._has_fields else {}
        return self._with_values(traced, physical)

    def _with_values(self, traced: dict[str, Array], physical: Block) -> dict[str, Array]:
        """Add the small arrays and the user's functions."""
        blocks = {name or "m": part for name, part in physical.by_part().items()}
        for name in self._arrays:
            label = f"m_{name}" if name in (*traced, "chain", "draw") else name
            traced[label] = np.array([blocks[name].space.wrap(row, name) for row in blocks[name].array.T])
        return traced | {name: self._recorded_at(name, physical) for name in self._record}

    def require_same_record(self, earlier: dict[str, Array], ours: dict[str, Array], physical: Block) -> None:
        """Refuse to continue a trace with another function of the same name.

        A function may be random, or give only rounding errors. So a difference counts only beyond the function's
        own scatter, which is measured at nearby parameters.

        Args:
            earlier: Traces whose last draw is `physical`.
            ours: What this tracer gives there.
        """
        for name in self._record:
            trace, values = earlier[name], ours[name]
            if trace[:, -1].shape == values.shape:
                slack = VISIBLE * trace.std(axis=(0, 1)) + GROSS * np.abs(values)
                excess = np.abs(values - trace[:, -1]) - slack
                if all_ranks(self._comm, (excess <= 0).all()):
                    continue
                nearby = [self._recorded_at(name, physical * (1 - k * 1e-12)) for k in range(1, 9)]
                scatter = np.abs(nearby - values).max(axis=(0, 1))
                if all_ranks(self._comm, (excess <= 100 * scatter).all()):
                    continue
            raise InputError(
                f"these chains were drawn with another record[{name!r}]: this one does not give their last "
                "values. Pass the function that they were drawn with, or start afresh"
            )

    def _recorded_at(self, name: str, physical: Block) -> Array:
        function, space = self._record[name], physical.space
        values = np.array([self._recorded(name, function(space.wrap(row, "m"))) for row in physical.array.T])
        require_same(self._comm, f"what record[{name!r}] gives", values)
        return values

    def _recorded(self, name: str, value: ArrayLike) -> Array:
        array = finite_array(f"what record[{name!r}] gives", value)
        if self._shapes.setdefault(name, array.shape) != array.shape:
            raise InputError(f"record[{name!r}] gave the shapes {self._shapes[name]} and {array.shape}")
        return array


class Diagnostics:
    """The convergence diagnostics of traces, each of which has the shape (chains, draws, ...).

    Attributes:
        rhat: For each trace, the rank-normalised split R-hat.
        ess: For each trace, the bulk effective sample size.
        max_rhat: The worst over all traced numbers, as is `min_ess`. It is NaN if none could be judged.
    """

    def __init__(self, traces: Mapping[str, Array]) -> None:
        self._chains, self._draws = next(iter(traces.values())).shape[:2]
        pairs = {name: _diagnose(trace) for name, trace in traces.items()}
        self.rhat = {name: rhat for name, (rhat, _) in pairs.items()}
        self.ess = {name: ess for name, (_, ess) in pairs.items()}
        self.max_rhat, self.min_ess = _extreme(np.nanmax, self.rhat), _extreme(np.nanmin, self.ess)

    @property
    def can_judge(self) -> bool:
        return not np.isnan(self.max_rhat)

    def faults(self) -> list[str]:
        """Return the reasons why the chains have not converged."""
        if not self.can_judge:
            return [
                "the chains are too short to judge" if self._draws < MIN_DRAWS else "the chains never moved"
            ]
        faults = []
        if not self.max_rhat < MAX_RHAT:
            faults.append(f"R-hat reaches {self.max_rhat:.3f}, and should be below {MAX_RHAT}")
        if not self.min_ess >= (needed := MIN_ESS_PER_CHAIN * self._chains):
            faults.append(f"the effective sample size is {self.min_ess:.0f}, short of {needed}")
        return faults


def _extreme(choose: Callable[[Array], float], diagnostics: dict[str, Array]) -> float:
    values = np.concatenate([np.ravel(each) for each in diagnostics.values()])
    return np.nan if np.isnan(values).all() else float(choose(values))


def _diagnose(trace: Array) -> tuple[Array, Array]:
    """Return R-hat and the effective sample size. They are NaN for too few draws, and for a constant."""
    from arviz_stats.base import array_stats  # slower to import than all the rest

    chains, draws, *shape = trace.shape
    if draws < MIN_DRAWS:
        return np.full(shape, np.nan), np.full(shape, np.nan)
    halves = trace if chains > 1 else np.concatenate([trace[:, : draws // 2], trace[:, -(draws // 2) :]])
    with np.errstate(all="ignore"):
        rhat = array_stats.rhat(halves, chain_axis=0, draw_axis=1)
        ess = array_stats.ess(trace, chain_axis=0, draw_axis=1)
    is_constant = np.ptp(trace, axis=(0, 1)) == 0
    return np.where(is_constant, np.nan, rhat), np.where(is_constant, np.nan, ess)
