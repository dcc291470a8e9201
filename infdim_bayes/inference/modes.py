"""A Gaussian at each mode of the posterior that a search from prior draws finds.

No local method sees a mode that it was not started in, and no diagnostic of it can tell that one is missing.
"""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..core.gaussian import Prior
from ..core.low_rank import Approximation, LowRank
from ..core.posterior import Posterior
from ..errors import ConvergenceError, SolveError, whole_number
from ..linalg.blocks import Block
from ..linalg.random import Key
from ..progress import Progress
from .curvature import misfit_spectrum
from .divergence import relative_to
from .laplace import LaplaceApproximation
from .newton import search
from .results import MapResult
from .sampling.mixture import Mixture

SEARCHES = 8
MOST_MODES = 32
FAINT = 15.0
"""A mode is left out if its Laplace estimate of log Z is lower than the best by more than this."""


@dataclass(frozen=True, eq=False)
class Mode:
    gaussian: LowRank
    log_mass: float  # Laplace's estimate


@dataclass(frozen=True, eq=False)
class Modes:
    """The first is the start's own."""

    found: list[Mode]
    is_complete: bool  # False if the search was cut short while it still found new ones

    @property
    def count(self) -> int:
        return len(self._weighty())

    def _weighty(self) -> list[Mode]:
        best = max(mode.log_mass for mode in self.found)
        return [mode for mode in self.found if mode.log_mass >= best - FAINT]

    def led_by(self, gaussian: LowRank) -> "Modes":
        return replace(self, found=[replace(self.found[0], gaussian=gaussian), *self.found[1:]])

    def mixture(self) -> Mixture:
        """Laplace's masses may be wrong by a large factor, so a third of the whole is shared out evenly."""
        modes = self._weighty()
        masses = np.array([mode.log_mass for mode in modes])
        shares = 2 * np.exp(masses - np.logaddexp.reduce(masses)) + 1 / len(modes)
        return Mixture([mode.gaussian for mode in modes], shares / shares.sum())


def given_gaussian(posterior: Posterior, start: Any) -> LowRank | None:
    """`start`, if it is a Gaussian that was meant for this posterior, and is not a result for another."""
    if isinstance(start, Prior) or (
        isinstance(start, Approximation) and getattr(start, "posterior", None) is posterior
    ):
        return relative_to(posterior.prior, start, "start")
    return None


def find_modes(posterior: Posterior, start: Any, key: Key, searches: int, progress: bool) -> Modes:
    """Search from `start`, and then from prior draws until so many `searches` in a row find nothing new."""
    whole_number("searches", searches)
    prior, found, misses = posterior.prior, [_first_mode(posterior, start, progress)], 0
    with Progress(posterior.comm, "Modes", progress and searches > 0) as report:
        for index in range(searches * MOST_MODES):
            noise = prior.white_noise(key, range(index // 2, index // 2 + 1)) * (-1.0) ** index
            mode = _new_mode(posterior, prior.whiten(prior.center + prior.root(noise)), found)
            found += [mode] if mode else []
            misses = (
                0 if mode and mode.log_mass > max(each.log_mass for each in found) - FAINT else misses + 1
            )
            count = Modes(found, True).count
            report.update(misses / searches, f"{count} found in {index + 1} searches")
            if misses >= searches or count >= MOST_MODES:
                break
    return Modes(found, misses >= searches)


def _first_mode(posterior: Posterior, start: Any, progress: bool) -> Mode:
    """A sampler needs no exact mode, and there is none where the model ends before the cost's minimum."""
    if isinstance(start, LaplaceApproximation) and start.posterior is posterior:
        return Mode(start.gaussian, start.log_normalizer)
    try:
        result, here = search(posterior, start, 1e-6, 200, progress)
        here.close()
    except ConvergenceError as error:
        result = error.result
    except SolveError:
        return Mode(LowRank.of_prior(posterior.prior), -1e100)
    return _mode_at(result)


def _new_mode(posterior: Posterior, guess: Block, known: list[Mode]) -> Mode | None:
    try:
        result, here = search(posterior, guess, 1e-6, 100, False)
    except SolveError:
        return None
    here.close()
    is_known = any(mode.gaussian.distance(result.whitened) < 1 for mode in known if mode.log_mass > -1e100)
    return None if is_known else _mode_at(result)


def _mode_at(result: MapResult) -> Mode:
    posterior = result.posterior
    with (
        suppress(SolveError),
        posterior.at(result.whitened) as here,
        Progress(posterior.comm, "", False) as quiet,
    ):
        spectrum = misfit_spectrum(here, "gauss_newton", tolerance=0.01, max_rank=None, progress=quiet)
        gaussian = LowRank(posterior.prior, result.whitened, spectrum.values, spectrum.vectors)
        return Mode(gaussian, -result.cost - spectrum.log_det / 2)
    return Mode(replace(LowRank.of_prior(posterior.prior), mean=result.whitened), -result.cost)


def modes_around(posterior: Posterior, start: Any, key: Key, searches: int, progress: bool) -> Modes:
    """The modes, with `start` itself for its own if it is a `given_gaussian`."""
    given = given_gaussian(posterior, start)
    if given and not whole_number("searches", searches):
        return Modes([Mode(given, 0.0)], True)
    modes = find_modes(posterior, start, key, searches, progress)
    return modes.led_by(given) if given else modes
