"""The posterior measure, and its cost with derivatives in the prior's whitened coordinates."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
from mpi4py import MPI

from infdim_bayes.core.distributions.composite_priors import JointPrior
from infdim_bayes.core.distributions.prior import Prior
from infdim_bayes.core.distributions.variation.functional import LEAST_SMOOTHING, Penalty
from infdim_bayes.core.likelihoods.base import FactoredPSD, Likelihood, Misfit
from infdim_bayes.core.models.base import Forward, Linearization, Model, Pullback
from infdim_bayes.core.models.transformed import bound
from infdim_bayes.core.sensors import SensorTable
from infdim_bayes.errors import InputError, SolveError
from infdim_bayes.linalg.blocks import Block
from infdim_bayes.runtime.checks import Array, positive_number
from infdim_bayes.runtime.collectives import require_same

type Curvature = Literal["full", "gauss_newton", "search"]
"""The last is Gauss-Newton with the form that the likelihood offers for finding the minimum."""


@dataclass(frozen=True, eq=False, repr=False)
class Posterior:
    """The measure with the density exp(-weight Phi) / Z against the prior. A weight of 1 is Bayes' theorem.

    Attributes:
        prior: The prior of the parameter. A dict of priors, for named parts, becomes a `JointPrior`.
        model: The map from the parameter to the predicted data.
        likelihood: The measured data with their noise, which give the misfit Phi.
        weight: The factor w on the misfit.
        forward: The model as a function of the prior's Gaussian coordinate.

    Raises:
        InputError: If the prior is not on the model's parameter, if the numbers of data differ, or if the ranks have
            different data.
    """

    prior: Prior  # or a dict of priors, for a parameter in named parts
    model: Model
    likelihood: Likelihood
    weight: float = field(default=1.0, kw_only=True)
    forward: Forward = field(init=False)
    _made_at: float = field(init=False, default_factory=time.monotonic)

    def __post_init__(self) -> None:
        if isinstance(self.prior, Mapping):
            object.__setattr__(self, "prior", JointPrior(self.prior))
        for name, kind in (("prior", Prior), ("model", Model), ("likelihood", Likelihood)):
            if not isinstance(getattr(self, name), kind):
                raise InputError(
                    f"Posterior takes a prior, a model and a likelihood, in that order, "
                    f"but got a {type(getattr(self, name)).__name__} for the {name}"
                )
        object.__setattr__(self, "weight", positive_number("weight", self.weight))
        object.__setattr__(self, "forward", bound(self.model, self.prior))
        space, size = self.prior.space, self.forward.size
        if space.has_parts and (unused := space.parts.keys() - self.forward.parts):
            self.model.refuse_mistaken_parts(unused)
            raise InputError(f"the prior has parts that the model does not: {sorted(unused)}")
        require_same(self.comm, "the weight", np.array(self.weight))
        if (values := self.likelihood.values) is not None:
            if len(values) != size:
                message = f"the model predicts {size} data, but the likelihood has {len(values)}"
                if len(values) == 2 * size and not self.forward.is_complex:
                    message += (
                        ". A complex datum counts as two, and the model's data are real at the prior's centre. "
                        "If they are complex elsewhere, return a complex array everywhere, as by .astype(complex)"
                    )
                raise InputError(message)
            require_same(self.comm, "the measured values", values)
            require_same(self.comm, "the noise", self.likelihood.residuals(np.ones(size)))

    def __repr__(self) -> str:
        model, likelihood = type(self.model).__name__, type(self.likelihood).__name__
        return f"Posterior({self.prior}, {model}, {likelihood} of {self.forward.size} data, weight={self.weight:g})"

    @property
    def comm(self) -> MPI.Comm:
        """The ranks that work on this posterior together, in all groups."""
        return self.forward.world

    @property
    def age(self) -> float:
        """The seconds since it was made, which bound the time that any of its results has taken."""
        return time.monotonic() - self._made_at

    @property
    def sensors(self) -> SensorTable:
        """The sensors of all data, in the order of the rows."""
        return SensorTable(self.forward.sensors, self.forward.size)

    @property
    def penalty(self) -> Penalty:
        """The prior's total variations. They add to w Phi in the density against its Gaussian, and have no weight."""
        return Penalty(self.prior.penalties)

    def at(self, whitened: Block, near: "Evaluation | None" = None) -> "Evaluation":
        """Solve the model at the whitened coordinate z, or raise `SolveError`."""
        return Evaluation(self, whitened, near)

    def misfit_at(
        self,
        parameter: Block,
        near: Linearization | None = None,
        *,
        derivatives: bool = True,
        limit: float = np.inf,
    ) -> "WeightedMisfit":
        """Solve the model, and return the weighted misfit w Phi. Close the result, or use it in a `with` block.

        Args:
            parameter: One value of the prior's Gaussian coordinate x.
            near: A solve nearby, from which a nonlinear solver may start.
            derivatives: False says that only the value will be needed, which some likelihoods give for less.
            limit: A misfit of this size or more counts as infinite.

        Returns:
            The value, with its gradient on demand.

        Raises:
            SolveError: If the model fails, or if the misfit is not finite.
        """
        return WeightedMisfit(self, self.forward.at(parameter, near), derivatives, limit)


def require_posterior(given: Any) -> None:
    if not isinstance(given, Posterior):
        raise InputError(f"posterior must be a Posterior, not a {type(given).__name__}")


class WeightedMisfit:
    """The weighted misfit w Phi at one solve of the model, which it owns until it is closed.

    Attributes:
        value: The number w Phi, which is finite.
        linearization: The solve of the model.
    """

    def __init__(
        self, posterior: Posterior, linearization: Linearization, derivatives: bool, limit: float
    ) -> None:
        self._likelihood, self._weight = posterior.likelihood, posterior.weight
        self.linearization: Linearization = linearization
        try:
            with np.errstate(over="ignore", invalid="ignore"):
                phi = self.phi.value if derivatives else self._likelihood.misfit(linearization.value)
                self.value = self._weight * phi
            if not abs(self.value) < limit:
                raise SolveError("the misfit of the model's prediction is not finite")
        except BaseException:
            linearization.close()
            raise

    @cached_property
    def phi(self) -> Misfit:
        """The misfit Phi and its derivatives in the prediction, without the weight."""
        return self._likelihood.at(self.linearization.value)

    @cached_property
    def pullback(self) -> Pullback:
        """The adjoint solve, which has the gradient of w Phi in x as a dual vector."""
        return self.linearization.pull_back(self._weight * self.phi.gradient)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.linearization.close()


class Evaluation:
    """The cost w Phi + |z|^2 / 2 + penalty at one point. Derivatives are computed when asked for, until it is closed.

    Attributes:
        prior_cost: The last two terms.
        smoothing: That of the penalty in the gradient. An evaluation takes it over from the one that it is `near`.
        smoothing_cost: What the smoothing would add to the cost, which itself is exact.
    """

    def __init__(self, posterior: Posterior, whitened: Block, near: "Evaluation | None") -> None:
        self.posterior = posterior
        self.whitened = whitened
        prior = posterior.prior
        self.parameter = prior.center + prior.shift(whitened)
        self._misfit = posterior.misfit_at(self.parameter, near.linearization if near else None)
        self.linearization: Linearization = self._misfit.linearization
        self._phi, self.misfit = self._misfit.phi, self._misfit.value
        self._penalty = posterior.penalty(self.parameter).item()
        self.prior_cost = prior.norm(whitened) ** 2 / 2 + self._penalty
        self.cost = self.misfit + self.prior_cost
        self.smoothing = self.smoothing_cost = 0.0
        self.smooth(near.smoothing if near else LEAST_SMOOTHING)

    def smooth(self, smoothing: float) -> None:
        """Change the smoothing of the penalty. It needs no solve of the model."""
        if smoothing != self.smoothing:
            self.smoothing = smoothing
            self.smoothing_cost = self.posterior.penalty(self.parameter, smoothing).item() - self._penalty
            for name in ("prior_gradient", "gradient", "gradient_norm"):
                vars(self).pop(name, None)

    @property
    def misfit_gradient(self) -> Block:
        """The gradient of w Phi in the Gaussian coordinate: a dual vector."""
        return self._misfit.pullback.gradient

    @cached_property
    def prior_gradient(self) -> Block:
        """The part of the `gradient` that is due to the prior."""
        if not (penalty := self.posterior.penalty):
            return self.whitened
        return self.whitened + self.posterior.prior.root_transpose(
            penalty.gradients(self.parameter, self.smoothing)
        )

    @cached_property
    def gradient(self) -> Block:
        """The cost's gradient in the prior's metric: a primal whitened vector."""
        return self.prior_gradient + self.posterior.prior.root_transpose(self._misfit.pullback.gradient)

    @cached_property
    def gradient_norm(self) -> float:
        norm = self.posterior.prior.norm(self.gradient)
        if not np.isfinite(norm):
            raise SolveError("the gradient of the cost is not finite")
        return norm

    def curvature(self, loads: Block, kind: Curvature) -> Block:
        """Apply K' H K to dual whitened vectors, where H is that kind of Hessian of w Phi."""
        prior = self.posterior.prior
        return prior.root_transpose(self.misfit_hessian(prior.root(loads), kind))

    def misfit_hessian(self, directions: Block, kind: Curvature) -> Block:
        """Apply that kind of Hessian of w Phi to changes of the Gaussian coordinate, and return dual vectors."""
        weight, phi = self.posterior.weight, self._phi
        if kind == "full":
            return self._misfit.pullback.hessian(directions, lambda data: weight * phi.hessian(data))
        changes = self.linearization.jacobian(directions)
        return self.linearization.transpose(weight * self.gauss_newton_form(kind)(changes))

    def residual_curvature(self, loads: Block) -> Block:
        """Apply the part of the full `curvature` that Gauss-Newton lacks, which is all that can make it negative."""
        prior, weight, phi = self.posterior.prior, self.posterior.weight, self._phi

        def outer(data: Array) -> Array:
            return weight * (phi.hessian(data) - self.gauss_newton_form("search")(data))

        return prior.root_transpose(self._misfit.pullback.hessian(prior.root(loads), outer))

    def in_noise_units(self, changes: Array) -> Array:
        """Whiten changes of the prediction, of shape (data, columns), by the Gauss-Newton form of w Phi."""
        return np.sqrt(self.posterior.weight) * self._phi.fisher.root_transpose(changes)

    def nonlinearity_gradient(self, other: "Evaluation") -> Block:
        """Return the whitened gradient due to the part of `other`'s prediction that is not linear from here."""
        linear = self.linearization.jacobian(other.parameter - self.parameter)
        weights = self.gauss_newton_form("search")((other.prediction - self.prediction)[:, None] - linear)
        return self.posterior.prior.root_transpose(
            self.linearization.transpose(self.posterior.weight * weights)
        )

    def sensitivities(self, rows: np.ndarray, kind: Curvature = "gauss_newton") -> Block:
        """Return these columns of F, where that kind of `curvature` is F F'. Each costs one adjoint solve."""
        units = np.zeros((self.posterior.forward.size, len(rows)))
        units[rows, np.arange(len(rows))] = 1.0
        return self.factor_times(units, kind)

    def factor_times(self, data: Array, kind: Curvature = "gauss_newton") -> Block:
        """Apply F to an array of shape (data, columns), where that kind of `curvature` is F F'."""
        weights = np.sqrt(self.posterior.weight) * self.gauss_newton_form(kind).root(data)
        return self.posterior.prior.root_transpose(self.linearization.transpose(weights))

    def gauss_newton_form(self, kind: Curvature) -> FactoredPSD:
        """Return the matrix on the data that stands for the Hessian of Phi, without the weight."""
        if kind == "search" and self._phi.majorizer is not None:
            return self._phi.majorizer
        return self._phi.fisher

    @property
    def sensitivity_to_rounding(self) -> float:
        """The standard deviation of the misfit under independent relative errors of 1 in the predicted data."""
        return self.posterior.weight * float(np.linalg.norm(self._phi.gradient * self.prediction))

    @property
    def prediction(self) -> Array:
        return self.linearization.value

    def close(self) -> None:
        self.linearization.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self.close()
