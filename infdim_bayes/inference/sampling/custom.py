"""What a user's own sampler needs: the posterior as a potential on white noise, and a result for its draws."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import softmax

from infdim_bayes.core.distributions.base import Draws, Moments, ParameterLike
from infdim_bayes.core.distributions.gaussian import GaussianMeasure
from infdim_bayes.core.distributions.low_rank import LowRankGaussian
from infdim_bayes.core.posterior import Posterior, require_posterior
from infdim_bayes.errors import InputError, SolveError
from infdim_bayes.inference.gaussian.divergence import relative_to
from infdim_bayes.inference.monte_carlo import BatchMeans, MonteCarloResult
from infdim_bayes.inference.records import Record, Witness
from infdim_bayes.inference.results import diagnosis_of, sizes_of
from infdim_bayes.inference.sampling.ensemble import Ensemble, Evaluator
from infdim_bayes.inference.sampling.kernels.transitions import Target
from infdim_bayes.inference.sampling.mixture import Mixture
from infdim_bayes.inference.sampling.traces import MIN_ESS_PER_CHAIN, Diagnostics, Tracer
from infdim_bayes.linalg.blocks import Block, Space
from infdim_bayes.linalg.random import Key
from infdim_bayes.runtime.checks import Array, real_array, whole_number
from infdim_bayes.runtime.collectives import require_same


class StandardizedPosterior:
    """The posterior in the coordinates xi in which a Gaussian nu is white noise.

    There the posterior has the density exp(-U) / Z against white noise, with the potential
    U = w Phi + log(d nu / d prior). For the prior itself U is w Phi. A sampler that is written in these terms does
    not slow down as the mesh is refined. For a prior with `TotalVariation`, "the prior" is its Gaussian here, U has
    the term strength TV too, and Z lacks the prior's own normaliser.

    A `Block` of such vectors xi holds one state in each column. All ranks call the methods together, and get the same
    potentials.

    Args:
        posterior: The problem to sample.
        gaussian: The Gaussian nu, such as the Laplace approximation. By default it is the prior.

    Attributes:
        posterior: The problem to sample.

    Raises:
        InputError: If `gaussian` is not a prior or an approximation of the same parameter.
    """

    def __init__(self, posterior: Posterior, gaussian: GaussianMeasure | None = None) -> None:
        require_posterior(posterior)
        self.posterior, prior = posterior, posterior.prior
        is_default = gaussian is None or gaussian is prior
        self._gaussian = (
            LowRankGaussian.of_prior(prior) if is_default else relative_to(prior, gaussian, "gaussian")
        )
        self._target, self._evaluator = Target(Mixture.of(self._gaussian)), Evaluator(posterior)

    def white_noise(self, key: Key, count: int) -> Block:
        """Return independent draws of white noise, which are the same on any number of ranks.

        Args:
            key: The random stream. The same key gives the same draws, so take a new one for each step.
            count: The number of draws.

        Returns:
            Dual vectors xi, which stand for draws of nu.
        """
        return self.posterior.prior.white_noise(key, range(whole_number("count", count, 1)))

    def potential(self, states: Block) -> Array:
        """Return the potential U of each state, for one solve each. Groups of ranks divide the states among them.

        Args:
            states: The vectors xi.

        Returns:
            One number for each state. It is infinite where the model fails.
        """
        return self._target.potential(self._solved(states, gradients=False))

    def potential_and_gradient(self, states: Block) -> tuple[Array, Block]:
        """Return the potential U of each state and its gradient, for one solve and one adjoint solve each.

        Args:
            states: The vectors xi.

        Returns:
            The potentials, and the gradients g as primal vectors. `g.pair_columns(change)` is the derivative along
            a change of xi, and `posterior.prior.mass(g)` is the change along which U rises fastest. Where U is
            infinite, g means nothing.
        """
        ensemble = self._solved(states, gradients=True)
        return self._target.potential(ensemble), self._target.gradients(ensemble)

    def parameters(self, states: Block) -> Block:
        """Return the values of the parameter that the states stand for. It needs no solve of the model.

        Args:
            states: The vectors xi.

        Returns:
            The parameters m, as `Samples` takes them.
        """
        prior = self.posterior.prior
        return prior.physical(prior.center + prior.root(self._positions(states)))

    def _solved(self, states: Block, gradients: bool) -> Ensemble:
        return self._evaluator(self._positions(states), gradients=gradients)

    def _positions(self, states: Block) -> Block:
        states.expect(self.posterior.prior.space, dual=True)
        return self._gaussian.unstandardize(states)


class Samples(MonteCarloResult):
    """The draws of a user's own sampler, as a result that `save`, `load`, `plot`, `tabulate` and `predict` take.

    They are either Markov chains, or independent draws with optional importance weights. Making the result costs one
    solve of the model, by which `load` later recognises it.

    Args:
        posterior: The problem that was sampled.
        draws: Values of the parameter m: a `Block` with one in each column, or a list of such blocks, or a list of
            fields, arrays or dicts of those.
        chains: If the draws come from Markov chains, the number of those. The draws are then in the order of time,
            with the chains side by side, and without the warm-up.
        log_weights: For independent draws, the logarithms of their importance weights, up to a constant.
            Draws of weight zero, such as those at which the model fails, are dropped.
        settings: What should be stored with the draws, such as the method and the seed, as numbers and texts.

    Attributes:
        mean: The weighted mean. `variance()`, `std()` and `quantile(probability)` are weighted too.
        draws: The draws.
        weights: Their weights, which sum to 1.
        effective_size: The effective sample size: for chains the least of `ess`, and otherwise Kish's.
        traces: For chains, arrays (chains, draws, ...) of small array parts and of four random `averages` of fields.
        rhat: For each trace, the rank-normalised split R-hat.
        ess: For each trace, the bulk effective sample size.
        converged: Whether the effective sample size is at least 100, or 100 for each chain with R-hat below 1.01.
        diagnosis: The reason if it has not converged.

    Raises:
        InputError: If the draws are not finite values of the posterior's parameter, or do not fit the chains or
            the weights.
    """

    title = "Samples"
    kind = "samples"

    def __init__(
        self,
        posterior: Posterior,
        draws: Block | Sequence[Block | ParameterLike],
        *,
        chains: int | None = None,
        log_weights: ArrayLike | None = None,
        settings: Mapping[str, str | float | None] | None = None,
    ) -> None:
        require_posterior(posterior)
        block = _as_block(posterior.prior.space, draws)
        if chains is not None:
            chains = whole_number("chains", chains, 1)
            if log_weights is not None:
                raise InputError("log_weights are for independent draws, and cannot go with chains")
            if block.width % chains:
                raise InputError(f"{block.width} draws cannot come from {chains} chains of the same length")
        weights = _normalized_weights(log_weights, block.width)
        require_same(posterior.comm, "the chains and the weights", np.append(weights, chains or 0))
        block, weights = block[weights > 0], weights[weights > 0]
        witness = _witness_at(posterior, block[[int(weights.argmax())]])
        self._define(posterior, block, weights, chains, _plain_settings(settings), witness)

    def _define(
        self,
        posterior: Posterior,
        draws: Block,
        weights: Array,
        chains: int | None,
        settings: dict[str, Any],
        witness: Witness | None,
    ) -> None:
        """Set the attributes from values that have been checked, or loaded."""
        super().__init__(Moments.none(draws.space).added(draws, weights), draws, weights)
        self.posterior, self.settings, self.witness, self._chains = posterior, settings, witness, chains
        self.ess: dict[str, Array] = {}
        self._sizes: dict[str, float] = {"draws": draws.width}
        if chains is None:
            self.effective_size = float(1 / np.sum(self.weights**2))
            short = f"the effective sample size is {self.effective_size:.0f}, short of {MIN_ESS_PER_CHAIN}"
            faults = [short] if round(self.effective_size) < MIN_ESS_PER_CHAIN else []
        else:
            traced = Tracer(posterior, draws.space.zeros(0), None).of_draws(draws)
            self.traces = {
                name: rows.reshape(-1, chains, *rows.shape[1:]).swapaxes(0, 1)
                for name, rows in traced.items()
            }
            diagnostics = Diagnostics(self.traces)
            self.rhat, self.ess, self.effective_size = diagnostics.rhat, diagnostics.ess, diagnostics.min_ess
            self._sizes = {"chains": chains, "draws": draws.width // chains, "max_rhat": diagnostics.max_rhat}
            faults = diagnostics.faults()
        self.converged, self.diagnosis = not faults, diagnosis_of(faults)

    @property
    def batches(self) -> BatchMeans:
        if self._chains is None:
            return BatchMeans(len(self.draws))
        return BatchMeans.of_chains(self._chains, len(self.draws))

    def summary(self) -> dict[str, Any]:
        numbers = self._sizes | {"min_ess": self.effective_size}
        return sizes_of(self.posterior) | numbers | {"converged": self.converged, "diagnosis": self.diagnosis}

    def to_record(self) -> Record:
        return super().to_record() | Record({self.kind: {"chains": self._chains, "settings": self.settings}})

    @classmethod
    def from_record(cls, record: Record, posterior: Posterior) -> Self:
        own, draws, weights = record.numbers[cls.kind], record.vectors["draws"], record.arrays["weights"]
        samples = cls.__new__(cls)
        samples._define(posterior, draws, weights, own["chains"], own["settings"], record.witness)
        return samples


def _as_block(space: Space, draws: Block | Sequence[Block | ParameterLike]) -> Block:
    """Return a copy of the user's draws, side by side."""
    if isinstance(draws, Draws):
        draws = draws.block
    if not isinstance(draws, Block | Sequence | np.ndarray):
        raise InputError(f"draws must be a Block or a list of draws, not a {type(draws).__name__}")
    given = [draws] if isinstance(draws, Block) else draws
    blocks = [each if isinstance(each, Block) else space.unwrap(each, "a draw") for each in given]
    if any(each.dual or each.space != space for each in blocks):
        raise InputError(
            "draws must be values of the posterior's parameter; StandardizedPosterior.parameters gives those of states"
        )
    block = Block.join([space.zeros(0), *blocks])
    if not block.width or not block.is_finite():
        raise InputError("draws must hold at least one draw, and only finite values")
    return block


def _normalized_weights(log_weights: ArrayLike | None, count: int) -> Array:
    logs = np.zeros(count) if log_weights is None else real_array("log_weights", log_weights)
    if logs.shape != (count,):
        raise InputError(f"log_weights has shape {logs.shape}, but there are {count} draws")
    if not np.isfinite(logs.max()):
        raise InputError("log_weights must be finite or minus infinity, and at least one must be finite")
    return softmax(logs)


def _plain_settings(settings: Mapping[str, str | float | None] | None) -> dict[str, Any]:
    """Return the settings as a file will give them back, so that `save` cannot fail on them later."""
    plain = {
        name: each.item() if isinstance(each, np.generic) else each for name, each in (settings or {}).items()
    }
    for name, value in plain.items():
        if not (isinstance(name, str) and isinstance(value, str | int | float | None)):
            raise InputError(f"settings must map names to numbers or texts, but has {name!r}: {value!r}")
    return plain


def _witness_at(posterior: Posterior, draw: Block) -> Witness | None:
    """Return the model's solve at a draw, or None if the model or the prior's inverse transform fails there."""
    try:
        parameter = posterior.prior.coordinate(draw, "a draw")
        with posterior.misfit_at(parameter, derivatives=False) as misfit:
            return Witness(parameter, misfit.linearization.value, misfit.value / posterior.weight)
    except (InputError, SolveError):
        return None
