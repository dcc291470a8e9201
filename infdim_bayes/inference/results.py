"""The result of the search for the MAP point."""

from dataclasses import dataclass, field
from typing import Any

from ..core.posterior import Posterior
from ..errors import Array
from ..linalg.blocks import Block


@dataclass(frozen=True)
class Iterate:
    """One point on the way to the MAP point, and the step that led to it."""

    cost: float
    misfit: float
    prior_cost: float
    gradient_norm: float  # in the prior's metric
    step_length: float = 0.0
    cg_iterations: int = 0
    hessian: str = ""


@dataclass(frozen=True, eq=False)
class MapResult:
    """The minimiser of `cost` = `misfit` + `prior_cost`. The misfit includes the weight."""

    point: Any = field(repr=False)
    cost: float
    misfit: float
    prior_cost: float
    relative_gradient: float
    converged: bool
    history: tuple[Iterate, ...] = field(repr=False)
    prediction: Array = field(repr=False)
    posterior: Posterior = field(repr=False)
    whitened: Block = field(repr=False)
    reference_gradient: float = field(repr=False)  # its norm at the prior mean

    @property
    def iterations(self) -> int:
        """The number of Newton steps."""
        return len(self.history) - 1

    def summary(self) -> dict[str, Any]:
        """The numbers that describe this result."""
        residuals = self.posterior.likelihood.residuals(self.prediction)
        return {
            "parameters": self.whitened.space.size,
            "observations": len(residuals),
            "weight": self.posterior.weight,
            "converged": self.converged,
            "newton_steps": self.iterations,
            "relative_gradient": self.relative_gradient,
            "cost": self.cost,
            "misfit": self.misfit,
            "prior_cost": self.prior_cost,
            "rms_residual": float((residuals**2).mean() ** 0.5),
        }

    def __str__(self) -> str:
        return describe("MAP point" if self.converged else "Last iterate (not converged)", self.summary())


def describe(title: str, numbers: dict[str, Any]) -> str:
    """A summary as a table for people."""
    rows = (f"  {name:22}{value:.6g}" if isinstance(value, float) else f"  {name:22}{value}"
            for name, value in numbers.items())  # fmt: skip
    return "\n".join([title, *rows])
