"""A multistart search for the modes of the posterior, with a Laplace approximation at each.

No local method sees a mode that it was not started in, and no diagnostic of it can tell that one is missing. The
constants were chosen by judgement. They weigh the cost of the search against the chance of missing a mode.
"""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from infdim_bayes.core.distributions.composite_priors import JointPrior
from infdim_bayes.core.distributions.level_sets import level_sets_in
from infdim_bayes.core.distributions.low_rank import LowRankGaussian
from infdim_bayes.core.distributions.prior import Prior
from infdim_bayes.core.posterior import Posterior
from infdim_bayes.errors import ConvergenceError, SolveError
from infdim_bayes.inference.gaussian.divergence import relative_to
from infdim_bayes.inference.gaussian.laplace import LaplaceApproximation
from infdim_bayes.inference.gaussian_results import GaussianResult
from infdim_bayes.inference.optimize.find_map import search
from infdim_bayes.inference.optimize.hessian_spectrum import misfit_spectrum
from infdim_bayes.inference.optimize.map_result import MapResult
from infdim_bayes.inference.results import Start
from infdim_bayes.inference.sampling.ensemble import Evaluator
from infdim_bayes.inference.sampling.mixture import Mixture
from infdim_bayes.inference.sampling.penalized.gaussian import with_penalty
from infdim_bayes.linalg.blocks import Block
from infdim_bayes.linalg.random import Key
from infdim_bayes.runtime.checks import whole_number
from infdim_bayes.runtime.collectives import allreduce_sum
from infdim_bayes.runtime.progress import Progress

SEARCHES = 8
"""By default the search ends once so many optimisations in a row have found no new mode."""
MAX_MODES = 32
"""The search also ends at so many significant modes. It was chosen by judgement: each needs its own spectrum."""
MAX_ITERATIONS = 100
"""The most Newton steps of one optimisation. That from the user's start may take twice as many."""
SCREENED_DRAWS = 32
"""Every other search starts from the best fitting of so many draws, half of them twice as wide as the prior."""
LOG_MASS_CUTOFF = 15.0
"""A mode is left out if its Laplace estimate of log Z is lower than the best by more than this: a factor of 3e6."""
MIN_OVERLAP = 0.7
"""Two minima under a level set are one mode if each material's regions share this much of their mean volume."""
UNSOLVED_COST = 1e100
"""The cost of the prior as a stand-in, where the model fails at the start. Any real mode outweighs it."""


@dataclass(eq=False)
class Mode:
    """A local minimum of the cost, with its Gaussian and the number of searches that came to it."""

    gaussian: LowRankGaussian
    cost: float = 0.0
    log_det: float = 0.0
    visits: int = 1

    @property
    def log_mass(self) -> float:
        """Laplace's estimate of this mode's contribution to Z, as a logarithm."""
        return -self.cost - self.log_det / 2

    def matches(self, result: MapResult) -> bool:
        """Return whether an optimisation ended at this mode.

        A flat mode is within a standard deviation of everything, so the costs must agree too. A level set has
        countless minima that differ in a few nodes, and those count as one.
        """
        if has_same_materials(result.posterior.prior, self.gaussian.mean, result.whitened):
            return True
        return abs(result.cost - self.cost) < 1 and self.gaussian.distance(result.whitened) < 1


@dataclass(frozen=True, eq=False)
class Modes:
    """The modes that a search found.

    Attributes:
        found: All of them, negligible ones too. The first is the one that the user's start leads to.
        has_settled: False if the search was cut short while it still found new ones.
    """

    found: list[Mode]
    has_settled: bool = True

    @property
    def is_complete(self) -> bool:
        """Whether no mode is known to be missing. Modes that are added later count towards the limit too."""
        return self.has_settled and self.count < MAX_MODES

    @property
    def count(self) -> int:
        """The number of significant modes."""
        return len(self._significant())

    @property
    def best(self) -> Mode:
        return max(self.found, key=lambda mode: mode.log_mass)

    def _significant(self) -> list[Mode]:
        return [mode for mode in self.found if mode.log_mass >= self.best.log_mass - LOG_MASS_CUTOFF]

    def with_first_gaussian(self, gaussian: LowRankGaussian) -> "Modes":
        """Return these modes with another Gaussian in place of the first one's."""
        return replace(self, found=[replace(self.found[0], gaussian=gaussian), *self.found[1:]])

    def mixture(self, even_share: float = 1 / 3) -> Mixture:
        """Return the mixture of the significant modes' Gaussians.

        Laplace's masses may be wrong by a large factor, so a share of the weight is spread evenly.
        """
        modes = self._significant()
        masses = np.array([mode.log_mass for mode in modes])
        weights = (1 - even_share) * np.exp(masses - np.logaddexp.reduce(masses)) + even_share / len(modes)
        return Mixture([mode.gaussian for mode in modes], weights / weights.sum())


def has_same_materials(prior: Prior, first: Block, second: Block) -> bool:
    """Return whether a prior has level sets, and two whitened points differ in little but their interfaces' details."""
    if not (level_sets := level_sets_in(prior)):
        return False
    points = Block.join([first, second])
    parameters = prior.physical(prior.center + prior.shift(points)).by_factor()
    for name, change in (points[0] - points[1]).by_factor().items():
        if level_set := level_sets.get(name):
            indices, count = level_set.material_indices(parameters[name]), len(level_set.names)
            table = np.bincount(indices @ [count, 1], level_set.patches, count**2).reshape(count, count)
            table = allreduce_sum(level_set.space.comm, table)
            if (2 * table.diagonal() < MIN_OVERLAP * (table.sum(axis=0) + table.sum(axis=1))).any():
                return False
        elif cast(JointPrior, prior).parts[name].norm(change) > 1:
            return False
    return True


def given_gaussian(posterior: Posterior, start: Start) -> LowRankGaussian | None:
    """Return `start` if it is a prior or an approximation of this very posterior, and otherwise None."""
    if isinstance(start, Prior) and start.penalties and start == posterior.prior:
        return with_penalty(LowRankGaussian.of_prior(posterior.prior))
    if isinstance(start, Prior) or (isinstance(start, GaussianResult) and start.posterior is posterior):
        return relative_to(posterior.prior, start, "start")
    return None


def modes_around(posterior: Posterior, start: Start, key: Key, searches: int, progress: bool) -> Modes:
    """Return the modes. If `start` is a `given_gaussian`, it stands for the mode that it leads to."""
    given = given_gaussian(posterior, start)
    if given and not whole_number("searches", searches):
        return Modes([Mode(given)])
    modes = find_modes(posterior, start, key, searches, progress)
    return modes.with_first_gaussian(given) if given else modes


def find_modes(posterior: Posterior, start: Start, key: Key, searches: int, progress: bool) -> Modes:
    """Search from `start`, and then from prior draws until so many `searches` in a row find nothing new.

    A rugged cost has no end of negligible minima. The search is then complete if it came to the best several times.
    """
    whole_number("searches", searches)
    modes, misses = Modes([_first_mode(posterior, start, progress)]), 0
    with Progress(posterior.comm, "Modes", progress and searches > 0) as report:
        for index in range(16 * searches):
            is_new = adds_mode(posterior, _starting_guess(posterior, key, index), modes.found)
            misses = 0 if is_new else misses + 1
            report.update(misses / searches, f"{modes.count} found in {index + 1} searches")
            if misses >= searches or modes.count >= MAX_MODES:
                break
    return replace(modes, has_settled=misses >= searches or modes.best.visits >= 3)


def _starting_guess(posterior: Posterior, key: Key, index: int) -> Block:
    """Return the whitened start of a search: by turns one of an antithetic pair, and the best of many draws."""
    prior = posterior.prior
    if index % 2:
        positions = prior.white_noise(key.at(index), range(SCREENED_DRAWS)) * np.resize(
            [1.0, 2.0], SCREENED_DRAWS
        )
        position = positions[int(np.argmin(Evaluator(posterior)(positions, gradients=False).misfits))]
    else:
        position = prior.white_noise(key.at(index // 4 * 4), range(1)) * (-1.0) ** (
            index // 2
        )  # mirrored pairs
    return prior.whiten(prior.root(position))


def _optimize(posterior: Posterior, start: Start | Block, steps: int, progress: bool) -> MapResult | None:
    """Return the last iterate of Newton's method, or None if the model fails at the start.

    A sampler needs no exact mode, and there is none where the model ends before the cost's minimum.
    """
    try:
        result, here = search(posterior, start, 1e-4 if posterior.penalty else 1e-6, steps, progress)
    except ConvergenceError as error:
        return error.result
    except SolveError:
        return None
    here.close()
    return result


def _first_mode(posterior: Posterior, start: Start, progress: bool) -> Mode:
    if isinstance(start, LaplaceApproximation) and start.posterior is posterior:
        return Mode(start.gaussian, start.map.cost, start.spectrum.log_det)
    result = _optimize(posterior, start, 2 * MAX_ITERATIONS, progress)
    return _mode_at(result) if result else Mode(LowRankGaussian.of_prior(posterior.prior), UNSOLVED_COST)


def adds_mode(posterior: Posterior, guess: Block, known: list[Mode]) -> bool:
    """Search from a guess, add what it finds to the `known` modes, and return whether that is new.

    A search that ran out of steps counts only if it beats all that are known. One that ended where the model fails
    counts unless it is negligible.
    """
    if not (result := _optimize(posterior, guess, MAX_ITERATIONS, False)):
        return False
    if old := next((mode for mode in known if mode.matches(result)), None):
        old.visits += 1
        return False
    least = min(mode.cost for mode in known)
    allowance = LOG_MASS_CUTOFF if result.iterations < MAX_ITERATIONS else 0.0
    if not result.converged and result.cost > least + allowance:
        return False
    is_negligible = -result.cost < max(mode.log_mass for mode in known) - LOG_MASS_CUTOFF
    known.append(_mode_with_prior_covariance(result) if is_negligible else _mode_at(result))
    return True


def _mode_at(result: MapResult) -> Mode:
    """Return the mode with its Gauss-Newton Laplace approximation, if the model's derivatives allow one."""
    with suppress(SolveError), result.posterior.at(result.whitened) as here:
        spectrum = misfit_spectrum(here, "gauss_newton", 0.01)
        gaussian = LowRankGaussian(result.posterior.prior, result.whitened, spectrum.values, spectrum.vectors)
        return Mode(with_penalty(gaussian), result.cost, spectrum.log_det)
    return _mode_with_prior_covariance(result)


def _mode_with_prior_covariance(result: MapResult) -> Mode:
    return Mode(replace(LowRankGaussian.of_prior(result.posterior.prior), mean=result.whitened), result.cost)
