"""The posterior measure, and its cost with derivatives in the prior's whitened coordinates."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np

from ..errors import Array, InputError, SolveError, positive_number
from ..linalg.blocks import Block
from ..parallel import require_same
from .gaussian import Prior
from .likelihood import Likelihood
from .model import Linearization, Model, Pullback


@dataclass(frozen=True, eq=False)
class Posterior:
    """The measure with density exp(-weight Phi) / Z against the prior. A weight of 1 is Bayes' theorem."""

    prior: Prior
    model: Model
    likelihood: Likelihood
    weight: float = field(default=1.0, kw_only=True)

    def __post_init__(self) -> None:
        for name, kind in (("prior", Prior), ("model", Model), ("likelihood", Likelihood)):
            if not isinstance(getattr(self, name), kind):
                raise InputError(
                    f"Posterior takes a prior, a model and a likelihood, in that order, "
                    f"but got a {type(getattr(self, name)).__name__} for the {name}"
                )
        object.__setattr__(self, "weight", positive_number("weight", self.weight))
        if self.prior.space != self.model.space:
            raise InputError(
                f"the prior is on {self.prior.space} and the model's parameter is on {self.model.space}; "
                "they must have the same mesh object and the same element"
            )
        if len(self.likelihood.values) != self.model.size:
            raise InputError(
                f"the model predicts {self.model.size} data, but the likelihood has {len(self.likelihood.values)}"
            )
        require_same(self.prior.space.comm, "the measured values", self.likelihood.values)
        require_same(self.prior.space.comm, "the noise", self.likelihood.residuals(np.ones(self.model.size)))

    def at(self, whitened: Block, near: "Evaluation | None" = None) -> "Evaluation":
        """Solve the model at the whitened coordinate z, or raise `SolveError`."""
        return Evaluation(self, whitened, near)


class Evaluation:
    """The cost w Phi + |z|^2 / 2 at one point. Derivatives are computed when asked for, until it is closed."""

    def __init__(self, posterior: Posterior, whitened: Block, near: "Evaluation | None") -> None:
        self.posterior = posterior
        self.whitened = whitened
        prior = posterior.prior
        self.parameter = prior.center + prior.shift(whitened)
        self.linearization: Linearization = posterior.model.at(
            self.parameter, near.linearization if near else None
        )
        with np.errstate(over="ignore", invalid="ignore"):
            self._phi = posterior.likelihood.at(self.linearization.value)
        self.misfit = posterior.weight * self._phi.value
        self.prior_cost = prior.norm(whitened) ** 2 / 2
        self.cost = self.misfit + self.prior_cost
        if not np.isfinite(self.cost):
            self.close()
            raise SolveError("the misfit of the model's prediction is not finite")

    @cached_property
    def _pullback(self) -> Pullback:
        return self.linearization.pull_back(self.posterior.weight * self._phi.gradient)

    @cached_property
    def gradient(self) -> Block:
        """The cost's gradient in the prior's metric: a primal whitened vector."""
        return self.whitened + self.posterior.prior.root_transpose(self._pullback.gradient)

    @cached_property
    def gradient_norm(self) -> float:
        norm = self.posterior.prior.norm(self.gradient)
        if not np.isfinite(norm):
            raise SolveError("the gradient of the cost is not finite")
        return norm

    def curvature(self, loads: Block, *, full: bool) -> Block:
        """K' H K on dual whitened vectors, with H the full or the Gauss-Newton Hessian of w Phi."""
        prior, weight, phi = self.posterior.prior, self.posterior.weight, self._phi
        directions = prior.root(loads)
        if full:
            images = self._pullback.hessian(directions, lambda data: weight * phi.hessian(data))
        else:
            changes = self.linearization.jacobian(directions)
            images = self.linearization.transpose(weight * phi.root(phi.root_transpose(changes)))
        return prior.root_transpose(images)

    def sensitivities(self, rows: slice) -> Block:
        """These columns of F, where the Gauss-Newton `curvature` is F F'. Each costs one adjoint solve."""
        units = np.eye(self.posterior.model.size, rows.stop - rows.start, -rows.start)
        weights = np.sqrt(self.posterior.weight) * self._phi.root(units)
        return self.posterior.prior.root_transpose(self.linearization.transpose(weights))

    @property
    def prediction(self) -> Array:
        return self.linearization.value

    def close(self) -> None:
        self.linearization.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self.close()
