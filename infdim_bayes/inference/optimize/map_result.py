"""The result of the search for the MAP point."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self, cast

from infdim_bayes.core.distributions.base import Parameter
from infdim_bayes.core.posterior import Posterior
from infdim_bayes.inference.records import Record, Witness
from infdim_bayes.inference.results import Result, WarmStart, sizes_of
from infdim_bayes.linalg.blocks import Block
from infdim_bayes.linalg.solvers.tolerance import TIGHTEST, solve_tolerance
from infdim_bayes.linalg.spaces import has_latent_rows
from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.stored_names import from_stored, stored_as, to_stored


@stored_as(
    "Iterate", "cost", "misfit", "prior_cost", "gradient_norm", "step_length", "cg_iterations", "hessian"
)
@dataclass(frozen=True)
class Iterate:
    """One point on the way to the MAP point, and the step that led to it.

    Attributes:
        cost: The sum of `misfit` and `prior_cost`.
        misfit: The weighted misfit w Phi.
        prior_cost: Half the squared distance from the prior mean, in prior standard deviations.
        gradient_norm: The norm of the cost's gradient, in the prior's metric.
        step_length: The fraction of the proposed step that the line search took.
        cg_iterations: The conjugate gradient iterations that the step cost.
        hessian: The kind of Hessian that gave the step.
    """

    cost: float
    misfit: float
    prior_cost: float
    gradient_norm: float
    step_length: float = 0.0
    cg_iterations: int = 0
    hessian: str = ""


class CentredOnMap(Result):
    """A result that is a MAP point or is built around one, which is its `map`."""

    map: "MapResult"

    @cached_property
    def witness(self) -> Witness:  # type: ignore[override]
        """The solve at the MAP point. It needs no new solve of the model. Collective."""
        posterior = self.map.posterior
        with solve_tolerance(TIGHTEST):
            point = posterior.prior.center + posterior.prior.shift(self.map.whitened)
        return Witness(point, self.map.prediction, self.map.misfit / posterior.weight)

    def implied_witnesses(self) -> list[Witness]:
        return [self.witness]

    def predicted_data(self) -> Array:
        return self.map.prediction


def map_of(given: object) -> "MapResult | None":
    """Return the MAP result that `given` is or is built around, or None if it is anything else."""
    return given.map if isinstance(given, CentredOnMap) else None


@stored_as(
    "MapResult",
    "point",
    "cost",
    "misfit",
    "prior_cost",
    "relative_gradient",
    "converged",
    "history",
    "prediction",
    "posterior",
    "whitened",
    "reference_gradient",
    "settings",
)
@dataclass(frozen=True, eq=False, repr=False)
class MapResult(CentredOnMap):
    """The maximum a posteriori (MAP) point, which minimises `cost` = `misfit` + `prior_cost`.

    Attributes:
        point: The parameter there.
        cost: The Onsager-Machlup functional there.
        misfit: The weighted misfit w Phi.
        prior_cost: Half the squared distance from the prior mean, in prior standard deviations.
        relative_gradient: The norm of the cost's gradient, over `reference_gradient`.
        converged: Whether the search met its tolerance. If not, `point` is its last iterate.
        history: The first guess, and then the iterate after each step.
        prediction: The model's data at `point`.
        posterior: The problem that was solved.
        whitened: The point in the prior's whitened coordinate z.
        reference_gradient: The norm of the cost's gradient at the prior mean.
        settings: The options of the search.
        hessian_factor: What the search knew of the whole Hessian, for one that starts from here. It is not saved.
    """

    point: Parameter
    cost: float
    misfit: float
    prior_cost: float
    relative_gradient: float
    converged: bool
    history: tuple[Iterate, ...]
    prediction: Array
    posterior: Posterior
    whitened: Block
    reference_gradient: float
    settings: dict[str, Any]

    kind = "map"
    hessian_factor = cast(Block | None, None)  # not a field, since those are stored

    def handing_on(self, factor: Block | None) -> Self:
        """Set the `hessian_factor`, and return this result."""
        object.__setattr__(self, "hessian_factor", factor)
        return self

    @property
    def map(self) -> "MapResult":  # type: ignore[override]
        """This result itself."""
        return self

    @property
    def title(self) -> str:  # type: ignore[override]
        """The heading of its printed form and of its report."""
        return "MAP point" if self.converged else "Last iterate"

    @property
    def iterations(self) -> int:
        """The number of steps of the search."""
        return len(self.history) - 1

    def summary(self) -> dict[str, Any]:
        residuals = self.posterior.likelihood.residuals(self.prediction)
        return sizes_of(self.posterior) | {
            "converged": self.converged,
            "newton_steps": self.iterations,
            "relative_gradient": self.relative_gradient,
            "cost": self.cost,
            "misfit": self.misfit,
            "prior_cost": self.prior_cost,
            "rms_residual": float((residuals**2).mean() ** 0.5),
        }

    def statistics_of_parameter(self) -> dict[str, Block]:
        return {"map": self._point_as_block()}

    def as_start(self) -> WarmStart:
        return WarmStart(self._point_as_block(), self.posterior, self.whitened)

    def to_record(self) -> Record:
        record = Record.of_fields(self.kind, self, "point", "whitened")
        record.numbers[self.kind]["history"] = [to_stored(iterate) for iterate in self.history]
        record.vectors = {"whitened": self.whitened, "map": self._point_as_block()}
        return record

    @classmethod
    def from_record(cls, record: Record, posterior: Posterior) -> Self:
        point = record.vectors["map"]
        return record.instance_of(
            cls,
            cls.kind,
            point=point.space.wrap(point.array[:, 0], "map"),
            history=tuple(from_stored(Iterate, each) for each in record.numbers[cls.kind]["history"]),
            whitened=record.vectors["whitened"],
            posterior=posterior,
        )

    def _point_as_block(self) -> Block:
        if has_latent_rows(self.whitened.space):
            return self.posterior.prior.physical(self.witness.point)
        return self.whitened.space.unwrap(self.point, "the MAP point")
