"""The likelihood as the smoother sees it: a scale for each datum on which its noise is about standard normal."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from scipy.special import kl_div, log_ndtr

from infdim_bayes.core.likelihoods.base import Likelihood
from infdim_bayes.core.likelihoods.noise import GaussianNoise, LogNormalNoise, PoissonNoise, StudentTNoise
from infdim_bayes.errors import InputError
from infdim_bayes.runtime.checks import Array

FLOOR = 1e-6
"""Under log-normal noise, a prediction below this share of its reading enters the regression as that share. So a
member that predicts zero still tells which way to go. It was chosen by judgement."""


def _unchanged(block: Array) -> Array:
    return block


@dataclass(frozen=True)
class Readings:
    """The data on a scale t on which each reading is at 0. All functions take arrays of the shape (data, columns).

    Attributes:
        standardized: Gives t for predictions.
        predictions: Its inverse.
        slopes: The derivative of that inverse.
        decorrelated: The linear map of t after which the errors are independent.
        others: The rows whose error is then not standard normal.
        terms: Gives those rows' terms of Phi, for an array with their rows alone.
        sides: If those rows are detection limits, -1 for each that the reading is below, and 1 for the others.
    """

    standardized: Callable[[Array], Array]
    predictions: Callable[[Array], Array]
    slopes: Callable[[Array], Array]
    decorrelated: Callable[[Array], Array] = _unchanged
    others: np.ndarray = field(default_factory=lambda: np.empty(0, dtype=int))
    terms: Callable[[Array], Array] = _unchanged
    sides: Array | None = None

    def misfits(self, standardized: Array) -> Array:
        """Return Phi for each column."""
        errors = self.decorrelated(standardized)
        terms = errors**2 / 2
        terms[self.others] = self.terms(errors[self.others])
        return terms.sum(axis=0)


def readings_of(likelihood: Likelihood) -> Readings:
    """Return the readings of a likelihood, or raise `InputError` if the smoother cannot treat it."""
    if isinstance(likelihood, GaussianNoise):
        numbers, std = likelihood.numbers[:, None], likelihood.std[:, None]
        return Readings(
            *_linear(numbers, std), lambda t: likelihood.whitened(numbers + std * t), *_limits(likelihood)
        )
    if isinstance(likelihood, LogNormalNoise):
        numbers, std = likelihood.numbers[:, None], likelihood.std[:, None]
        return Readings(
            lambda f: np.log(np.maximum(f / numbers, FLOOR)) / std,
            lambda t: numbers * np.exp(std * t),
            lambda t: std * numbers * np.exp(std * t),
            _unchanged,
            *_limits(likelihood),
        )
    if isinstance(likelihood, StudentTNoise):
        dof = likelihood.dof[:, None]
        return Readings(
            *_linear(likelihood.values[:, None], likelihood.scale[:, None]),
            others=np.arange(len(dof)),
            terms=lambda t: (dof + 1) / 2 * np.log1p(t**2 / dof),
        )
    if isinstance(likelihood, PoissonNoise):
        return _counts(likelihood.values[:, None])
    if (noise := likelihood.additive_gaussian_std) is not None and likelihood.values is not None:
        values, scales = np.asarray(likelihood.values), np.reshape(noise, (-1, 1))
        whiten = likelihood.at(values).fisher.root_transpose
        return Readings(*_linear(values[:, None], scales), lambda t: whiten(scales * t))
    raise InputError(
        f"ensemble_smoother cannot take a {type(likelihood).__name__}: it compares each prediction with its reading, "
        "in units of that datum's noise, and a misfit alone gives neither. It takes GaussianNoise, LogNormalNoise, "
        'StudentTNoise and PoissonNoise. sample(posterior, draws, method="pcn") takes any likelihood, and needs no '
        "derivatives"
    )


type _Scale = tuple[Callable[[Array], Array], Callable[[Array], Array], Callable[[Array], Array]]


def _linear(values: Array, scales: Array) -> _Scale:
    return lambda f: (f - values) / scales, lambda t: values + scales * t, lambda t: scales * np.ones_like(t)


def _limits(likelihood: GaussianNoise | LogNormalNoise) -> tuple[np.ndarray, Callable[[Array], Array], Array]:
    """Return the censored rows, their terms of Phi, and their sides."""
    sides = np.zeros(0) if likelihood.sides is None else likelihood.sides.astype(float)
    rows = np.flatnonzero(sides)
    return rows, lambda t: -log_ndtr(sides[rows, None] * t), sides[rows]


def _counts(counts: Array) -> Readings:
    """Return Poisson's counts on the scale of twice their roots, which stabilises the variance."""

    def roots(t: Array) -> Array:
        return t / 2 + np.sqrt(counts)

    return Readings(
        lambda f: 2 * (np.sqrt(np.maximum(f, 0.0)) - np.sqrt(counts)),
        lambda t: roots(t) ** 2,
        roots,
        others=np.arange(len(counts)),
        terms=lambda t: kl_div(counts, np.maximum(roots(t), 1e-100) ** 2),
    )
