"""Weighted draws from the maps of all modes, by multiple importance sampling with the balance heuristic (Veach 1997).

A weight is the posterior's density, without its constant, over that of the mixture of all maps. So the mean weight
estimates the part of Z that the maps reach.

Where a map folds, a draw's equations have other roots, and every point that is missed is such a root. A search from
a random start finds one with some chance, and the number of searches until it is found again is an unbiased estimate
of the inverse of that chance (Booth 2007; Zeltner, Georgiev and Jakob 2020). That gives the root its weight.
"""

from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from infdim_bayes.core.posterior import Posterior
from infdim_bayes.inference.records import Witness
from infdim_bayes.inference.transport.maps import Images, TransportMap
from infdim_bayes.linalg.blocks import Block
from infdim_bayes.linalg.random import Key
from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.stored_names import stored_as

PROBE_PERIODS = (2, 64)
"""One draw in twice the rank is probed for another root, within these limits. At a high rank few are found."""
PROBE_CHANCE = 0.1
"""The chance that a probe is taken to have of finding a root that is there. It is low, to err on the safe side."""
MAX_SEARCHES = 100
"""The most searches to find a root again. A root that is rarer has too little weight by this limit, but so much
weight that the draws count as uneven if it matters."""
NEGLIGIBLE_LOG_WEIGHT = 12.0
"""A root whose weight is below that of the draw's own by this logarithm is not looked for again."""


class OtherRoots(Enum):
    """What is done about the other roots of a draw's equations."""

    IGNORED = auto()
    PROBED = auto()  # some draws get one search, to show whether the maps miss anything
    SAMPLED = auto()  # all get one, and the draw is its own root or the other, by their weights


class Tally(NamedTuple):
    """The numbers of draws, with an entry for each. As an array, its rows are stored in this order."""

    log_weights: Array  # of the map's own root; minus infinity where there is none
    misfits: Array  # as in `Images`
    outcomes: Array
    solves: Array
    missed_log_weights: Array  # of another root that no map reaches


@stored_as(
    "Transports", "maps", "shares", "has_all_modes", "has_far_mass", "pilot_solves", "witness", "last_failure"
)
@dataclass
class Transports:
    """The `maps` of all modes, with the `shares` of the draws that they get.

    Attributes:
        has_far_mass: Whether the posterior has mass far out in its tails, which the draws would miss.
    """

    maps: list[TransportMap]
    shares: Array
    has_all_modes: bool
    has_far_mass: bool
    pilot_solves: int
    witness: Witness | None
    last_failure: str = ""

    @property
    def posterior(self) -> Posterior:
        return self.maps[0].posterior

    @property
    def witnesses(self) -> list[Witness]:
        return [self.witness] if self.witness else []

    def weigh(self, white: Block, key: Key, first: int, others: OtherRoots) -> tuple[Block, Tally]:
        """Return the draws of x that white noise leads to. Groups of ranks divide the columns among them.

        Args:
            white: The noise, as dual vectors.
            key: It decides which map a draw takes, and where searches for other roots start.
            first: The number of the first draw. The numbers pick the streams of the `key`.
            others: What to do about other roots.
        """
        groups, width = self.posterior.forward.groups, white.width
        mine = np.arange(width)[groups.portion(width)]
        parameters, tally = white.space.zeros(len(mine)), np.zeros((len(Tally._fields), len(mine)))
        labels = self._labels(key.at(0), first + mine)
        for each in self.maps:
            each.prepare()
        with groups.independently():
            for label in np.unique(labels):
                columns = mine[labels == label]
                draws, numbers = self._weigh_by(label, white[columns], key.at(1), first + columns, others)
                parameters.array[:, labels == label], tally[:, labels == label] = draws.array, numbers
        if groups.count > 1:
            self.last_failure = max(groups.across.allgather(self.last_failure))
            parameters, tally = groups.joined(parameters, width), groups.joined(tally, width)
        return parameters, Tally(*tally)

    def _labels(self, key: Key, numbers: np.ndarray) -> np.ndarray:
        if len(self.maps) == 1:
            return np.zeros(len(numbers), dtype=int)
        return np.searchsorted(np.cumsum(self.shares)[:-1], _uniforms(key, numbers))

    def _weigh_by(
        self, label: int, white: Block, key: Key, numbers: np.ndarray, others: OtherRoots
    ) -> tuple[Block, Tally]:
        """Return the draws of one map."""
        bent = self.maps[label]
        own = bent.push(white)
        log_densities, solves = self._log_densities(label, own)
        log_weights = -own.misfits - np.logaddexp.reduce(log_densities + np.log(self.shares)[:, None])
        tally = Tally(
            log_weights, own.misfits, own.outcomes, solves + own.solves, np.full(white.width, -np.inf)
        )
        self.last_failure = own.failure or self.last_failure
        period = 1 if others is OtherRoots.SAMPLED else int(np.clip(2 * bent.rank, *PROBE_PERIODS))
        probed = np.flatnonzero(numbers % period == 0)
        if others is OtherRoots.IGNORED or not (bent.rank and len(probed)):
            return own.parameters, tally

        known = bent.roots_of(own) if others is OtherRoots.SAMPLED else None
        found = bent.push(white[probed], _restarts(bent, key.at(0), numbers[probed]), known)
        is_new = bent.differ(found.positions, own.positions[probed]) | np.isinf(own.misfits[probed])
        found = found._replace(misfits=np.where(is_new, found.misfits, np.inf))
        log_densities, solves = self._log_densities(label, found)
        is_missed = np.isfinite(log_densities).sum(axis=0) == 1
        chance = 1.0 if others is OtherRoots.SAMPLED else PROBE_CHANCE / period
        missed = np.where(is_missed, -np.log(chance) - found.misfits - found.log_densities, -np.inf)
        if known is not None:
            matters = missed > log_weights - NEGLIGIBLE_LOG_WEIGHT
            searches, spent = _searches_to_find(
                bent, white, known, found.positions, matters, key.at(1), numbers
            )
            missed, solves = missed + np.log(searches), solves + spent
            with np.errstate(invalid="ignore"):
                is_taken = np.log(_uniforms(key.at(2), numbers)) < missed - np.logaddexp(missed, log_weights)
            own.parameters.array[:, is_taken] = found.parameters.array[:, is_taken]
            tally.misfits[is_taken] = found.misfits[is_taken]
        tally.missed_log_weights[probed] = missed
        tally.solves[probed] += solves + found.solves
        return own.parameters, tally

    def _log_densities(self, label: int, images: Images) -> tuple[Array, np.ndarray]:
        """Return the log density of every map at one map's images, and the solves that each image took."""
        own = images.log_densities, np.zeros_like(images.solves)
        pairs = [
            own if index == label else each.log_densities_at(images) for index, each in enumerate(self.maps)
        ]
        return np.array([pair[0] for pair in pairs]), np.sum([pair[1] for pair in pairs], axis=0)


def _uniforms(key: Key, numbers: np.ndarray) -> Array:
    return np.array([key.at(int(number)).generator().random() for number in numbers])


def _restarts(bent: TransportMap, key: Key, numbers: np.ndarray) -> Block:
    """Return the white noise from which the draws with these numbers look for another root."""
    return Block.join(
        [bent.posterior.prior.white_noise(key, range(each, each + 1)) for each in numbers.tolist()]
    )


def _searches_to_find(
    bent: TransportMap,
    white: Block,
    known: Array,
    roots: Block,
    is_wanted: np.ndarray,
    key: Key,
    numbers: np.ndarray,
) -> tuple[Array, np.ndarray]:
    """Return for each draw how many random searches it takes to find its root again, and their solves."""
    searches, solves = np.ones(white.width), np.zeros(white.width, dtype=int)
    left = np.flatnonzero(is_wanted)
    for attempt in range(MAX_SEARCHES - 1):
        if not len(left):
            break
        again = bent.push(white[left], _restarts(bent, key.at(attempt), numbers[left]), known[:, left])
        solves[left] += again.solves
        left = left[np.isinf(again.misfits) | bent.differ(again.positions, roots[left])]
        searches[left] += 1
    return searches, solves
