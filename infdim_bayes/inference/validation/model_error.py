"""The Bayesian approximation error (Kaipio and Somersalo 2007): a coarse model's own error, as a part of the noise."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from infdim_bayes.core.distributions.base import ParameterLike
from infdim_bayes.core.distributions.composite_priors import JointPrior
from infdim_bayes.core.distributions.prior import Prior
from infdim_bayes.core.likelihoods.model_error import FOLDS, NoiseWithModelError
from infdim_bayes.core.likelihoods.noise import GaussianNoise
from infdim_bayes.core.models.base import Forward, Model
from infdim_bayes.core.models.combined.model import Shifted
from infdim_bayes.core.models.transformed import bound
from infdim_bayes.core.posterior import Posterior, require_posterior
from infdim_bayes.errors import InputError, SolveError
from infdim_bayes.linalg.blocks import Block, Space, slices
from infdim_bayes.linalg.random import Stream
from infdim_bayes.linalg.spaces import widest
from infdim_bayes.runtime.checks import Array, whole_number
from infdim_bayes.runtime.collectives import on_root
from infdim_bayes.runtime.groups import SINGLE_GROUP
from infdim_bayes.runtime.progress import Progress

MIN_DRAWS = 2 * FOLDS
"""Each part of the sample that is held out needs a pair of errors."""
MAX_FAILURES = 0.25
"""The share of the draws that may fail. Beyond it, the others no longer stand for the prior. It is by judgement."""


def approximation_error(
    posterior: Posterior,
    fine_model: Model,
    draws: int = 200,
    *,
    seed: int,
    fine_prior: Prior | Mapping[str, Prior] | None = None,
    coarsen: Callable[[Any], ParameterLike] | None = None,
    progress: bool = True,
) -> Posterior:
    """Return the posterior that allows for its model's own error, by the approximation error of Kaipio and Somersalo.

    Both models are solved at draws of the prior. The mean of their differences is added to the posterior's model, and
    their covariance to its noise. The error is taken as Gaussian and as independent of the parameter.
    At detection limits, what the measured rows do not explain of it is widened until it may count as independent.

    Args:
        posterior: The problem with the coarse or simplified model. Its noise must be Gaussian, real or complex.
        fine_model: A more accurate model of the same data.
        draws: The number of draws, each of which costs one solve of each model.
        seed: That of the draws, which are the same on any number of ranks.
        fine_prior: The prior on the fine model's parameter, if that is on another mesh or has further parts. Its
            draws are interpolated for the coarse model, so that what this cannot resolve counts as error.
        coarsen: Gives the coarse model's parameter from the fine one's, where interpolation does not.
        progress: Whether to report the draws.

    Returns:
        A posterior with the same prior, measurements and weight. The weight tempers only the measurements' own noise.
        Its likelihood has `error_mean`, `error_std`, `draws` and `failures`; and `with_values(values)`, for other
        measurements by the same sensors.

    Raises:
        InputError: If the noise is not Gaussian, or the models, their data or their priors do not match.
        SolveError: If over a quarter of the draws fail. Fewer are left out.
    """
    require_posterior(posterior)
    noise, key = posterior.likelihood, Stream.MODEL_ERROR.key(seed)
    whole_number("draws", draws, MIN_DRAWS)
    if not isinstance(noise, GaussianNoise):
        raise InputError(
            f"approximation_error needs GaussianNoise or ComplexNoise, not {type(noise).__name__}. For relative "
            "errors, give the logarithms of the data, and Combined(model, np.log) for both models"
        )
    if not (coarsen is None or callable(coarsen)):
        raise InputError("coarsen must be a function of the fine model's parameter")
    prior, fine = _fine_problem(posterior, fine_model, fine_prior)
    to_coarse = _coarsening(prior.space, posterior.prior.space, coarsen)
    comm, failure = widest([fine.world, posterior.comm]), ""
    groups = fine.groups if fine.groups is posterior.forward.groups else SINGLE_GROUP

    def differences(points: Block) -> Array:
        nonlocal failure
        errors = np.full((fine.size, points.width), np.nan)
        for column, there in enumerate(fine.at_each(points)):
            try:
                if isinstance(there, SolveError):
                    raise there
                with there:
                    accurate = there.value
                errors[:, column] = accurate - posterior.model.predict(
                    to_coarse(prior.physical(points[column]))
                )
            except SolveError as error:
                failure = str(error)
        return errors

    errors = np.empty((fine.size, draws))
    with Progress(comm, "Model error", progress) as report:
        for part in slices(draws, 8 * groups.count * fine.workers):
            points = prior.center + prior.fluctuations(key, range(draws)[part])
            errors[:, part] = groups.share(differences, points)
            report.count(part.stop, draws, "draws")
    is_solved = np.isfinite(errors).all(axis=0)
    failures = draws - int(is_solved.sum())
    if failures > MAX_FAILURES * draws or draws - failures < MIN_DRAWS:
        raise SolveError(
            f"{failures} of {draws} draws of the prior failed, so too few are left to show the model's error. "
            f"One failure: {max(comm.allgather(failure)) or 'the data are not finite'}"
        )
    likelihood = on_root(
        comm, lambda: NoiseWithModelError(noise, errors[:, is_solved], posterior.weight, failures)
    )
    likelihood.values = noise.values
    model = Shifted(posterior.model, likelihood.error_mean)
    return Posterior(posterior.prior, model, likelihood, weight=posterior.weight)


def _fine_problem(posterior: Posterior, model: Model, given: Any) -> tuple[Prior, Forward]:
    """Return the prior of the draws, and the fine model as a function of its Gaussian coordinate."""
    prior = posterior.prior if given is None else JointPrior(given) if isinstance(given, Mapping) else given
    for name, value, kind in (("fine_model", model, Model), ("fine_prior", prior, Prior)):
        if not isinstance(value, kind):
            raise InputError(f"{name} must be a {kind.__name__.lower()}, not a {type(value).__name__}")
    prior.require_gaussian(
        "it has no direct draws at which to compare the models",
        "Give a Gaussian with fields of a plausible size as fine_prior",
    )
    try:
        forward = bound(model, prior)
    except InputError as error:
        hint = ". If the fine model has a parameter of its own, give its prior as fine_prior" * (
            given is None
        )
        raise InputError(f"the fine model does not fit: {error}{hint}") from error
    if forward.size != posterior.forward.size:
        raise InputError(
            f"the fine model predicts {forward.size} data, but the posterior's predicts {posterior.forward.size}"
        )
    return prior, forward


def _coarsening(fine: Space, coarse: Space, coarsen: Callable[[Any], Any] | None) -> Callable[[Block], Any]:
    """Return the map from a vector of the `fine` space to the parameter that the coarse model is called with."""
    if coarsen is not None:

        def convert(block: Block) -> Block:
            return coarse.unwrap(coarsen(fine.wrap(block.array[:, 0], "m")), "the result of coarsen")

    else:
        try:
            if not coarse.parts.keys() <= fine.parts.keys():
                raise InputError(f"a parameter in {fine} cannot be carried to {coarse}")
            maps = {name: part.transfer_from(fine.parts[name]) for name, part in coarse.parts.items()}
        except InputError as error:
            raise InputError(f"{error}; give coarsen, a function that does that") from error

        def convert(block: Block) -> Block:
            parts = block.by_part()
            return coarse.join({name: carry(parts[name]) for name, carry in maps.items()})

    return lambda block: coarse.wrap(convert(block).array[:, 0], "m")
