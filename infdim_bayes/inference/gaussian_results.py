"""Gaussians as results: the approximations of a posterior, and priors, which `save` and `plot` take as well."""

from typing import Any, Self

from infdim_bayes.core.distributions.gaussian import GaussianMeasure
from infdim_bayes.core.distributions.low_rank import Approximation, LowRankGaussian
from infdim_bayes.core.distributions.prior import Prior
from infdim_bayes.core.posterior import Posterior
from infdim_bayes.errors import InputError
from infdim_bayes.inference.records import Record
from infdim_bayes.inference.results import RESULT_TYPES, Result, WarmStart
from infdim_bayes.linalg.blocks import Block
from infdim_bayes.runtime.checks import Array


class GaussianResult(Result, Approximation):
    """A Gaussian approximation of a posterior. It keeps the last `assessment` that was made of it.

    Attributes:
        material_draws: The last draws by which `materials` refined it, with their settings and numbers.
    """

    posterior: Posterior
    material_draws: Record | None = None

    def hessian_eigenvalues(self) -> Array:
        return self.eigenvalues

    def _mean_for_model(self, prior: Prior) -> Block | None:
        # The parameter of an untransformed() approximation is the Gaussian coordinate already.
        return super()._mean_for_model(prior) if self.transform else Block(self.space, self.local_mean())

    def as_start(self) -> WarmStart:
        gaussian, mean = self.gaussian, Block(self.space, self.local_mean())
        return WarmStart(
            mean, self.posterior, gaussian.mean, gaussian.values, gaussian.vectors, gaussian.prior
        )

    def to_record(self) -> Record:
        record = _record_of_approximation(self) | (self.material_draws or Record())
        if self.assessment is not None:
            record |= Record.of_fields("verdict", self.assessment, "approximation")
        return record

    def _as_recorded(self, record: Record) -> Self:
        """Return this approximation with its stored assessment, and without its transform if it was saved so."""
        if "verdict" in record.numbers:
            self.assessment = record.instance_of(RESULT_TYPES["assessment"], "verdict")
        if "material_draws" in record.vectors:
            sections = {name: record.numbers[name] for name in ("material_settings", "material_chains")}
            self.material_draws = Record(sections, {}, {"material_draws": record.vectors["material_draws"]})
        return self if _keeps_transform(self, record) else self.untransformed()


def recorded_gaussian(record: Record, prior: Prior) -> tuple[LowRankGaussian, Array]:
    """Return the Gaussian of a stored approximation, and this rank's rows of its variances."""
    vectors = record.vectors
    gaussian = LowRankGaussian(
        prior, vectors["whitened"], record.arrays["eigenvalues"], vectors["eigenvectors"]
    )
    return gaussian, vectors["gaussian_variance"].array[:, 0]


def _record_of_approximation(approximation: Approximation) -> Record:
    gaussian = approximation.gaussian
    vectors = {
        "whitened": gaussian.mean,
        "eigenvectors": gaussian.vectors,
        "gaussian_variance": Block(approximation.space, approximation.variances),
    }
    return _record_of_transform(approximation) | Record({}, {"eigenvalues": gaussian.values}, vectors)


def _record_of_transform(measure: GaussianMeasure) -> Record:
    return Record({BareGaussian.kind: {"is_transformed": measure.transform is not None}})


def _keeps_transform(measure: GaussianMeasure, record: Record) -> bool:
    return not measure.transform or record.numbers[BareGaussian.kind]["is_transformed"]


class BareGaussian(Result):
    """A Gaussian that belongs to no posterior, dressed as a result. `load` gives the Gaussian itself."""

    kind = "gaussian"

    def __init__(self, measure: GaussianMeasure) -> None:
        self._measure = measure

    @property
    def distribution(self) -> GaussianMeasure:
        return self._measure

    def summary(self) -> dict[str, Any]:
        return {"parameters": self._measure.space.size}

    @classmethod
    def from_record(cls, record: Record, posterior: Posterior) -> "BareGaussian":  # type: ignore[override]
        return cls.with_prior(record, posterior.prior)

    @staticmethod
    def with_prior(record: Record, prior: Prior) -> "BareGaussian":
        """Return the stored Gaussian, which needs only its prior."""
        if "whitened" not in record.vectors:
            return PriorResult(prior if _keeps_transform(prior, record) else prior.untransformed())
        stored = Approximation(*recorded_gaussian(record, prior))
        return BareApproximation(stored if _keeps_transform(stored, record) else stored.untransformed())


class PriorResult(BareGaussian):
    """A prior, dressed as a result."""

    title = "Prior"
    _measure: Prior

    @property
    def prior(self) -> Prior:
        return self._measure

    def to_record(self) -> Record:
        return _record_of_transform(self._measure)


class BareApproximation(BareGaussian):
    """A low-rank change of a prior, such as an approximation of another posterior, dressed as a result."""

    title = "Gaussian"
    _measure: Approximation

    @property
    def prior(self) -> Prior:
        return self._measure.gaussian.prior

    def hessian_eigenvalues(self) -> Array:
        return self._measure.eigenvalues

    def to_record(self) -> Record:
        return _record_of_approximation(self._measure)


def as_result(given: object, caller: str) -> Result:
    """Return what a user gave as a result. This is the one place that tells results from bare distributions.

    Raises:
        InputError: If it is neither a result nor a Gaussian. The message names the `caller`.
    """
    match given:
        case Result():
            return given
        case Prior():
            return PriorResult(given)
        case Approximation():
            return BareApproximation(given)
    raise InputError(f"{caller} takes a result or a prior, not a {type(given).__name__}")
