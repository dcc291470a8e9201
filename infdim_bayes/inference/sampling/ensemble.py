"""The states of many chains or particles at once, with the misfit at each.

The position of a state is the dual vector u = M z of its whitened coordinate z, so that x = center + K u. Under the
prior it is white noise.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from infdim_bayes.core.models.base import Linearization
from infdim_bayes.core.posterior import Posterior, WeightedMisfit
from infdim_bayes.errors import SolveError
from infdim_bayes.inference.records import Witness
from infdim_bayes.linalg.blocks import Block
from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.stored_names import stored_as

MAX_MISFIT = 1e100
"""A larger misfit counts as a failure of the model, so that the squares and sums of misfits cannot overflow."""


@stored_as("Cloud", "parameters", "misfits", positions="points", gradients="slopes")
@dataclass(frozen=True, eq=False)
class Ensemble:
    """The states of chains or particles, one in each column.

    Attributes:
        positions: The vectors u.
        parameters: The Gaussian coordinates x.
        misfits: The values of w Phi, which are infinite where the model failed. If the prior has a total
            variation, they include its penalty, so they are always minus the log density against its Gaussian.
        gradients: Those of the misfits in u, if they were asked for.
    """

    positions: Block
    parameters: Block
    misfits: Array
    gradients: Block | None

    @property
    def width(self) -> int:
        return len(self.misfits)

    def __getitem__(self, columns: slice | np.ndarray) -> "Ensemble":
        gradients = None if self.gradients is None else self.gradients[columns]
        return Ensemble(self.positions[columns], self.parameters[columns], self.misfits[columns], gradients)

    @staticmethod
    def join(ensembles: Sequence["Ensemble"]) -> "Ensemble":
        """Return all states side by side, with their gradients if all have them."""
        gradients = [each.gradients for each in ensembles if each.gradients is not None]
        return Ensemble(
            Block.join([each.positions for each in ensembles]),
            Block.join([each.parameters for each in ensembles]),
            np.concatenate([each.misfits for each in ensembles]),
            Block.join(gradients) if len(gradients) == len(ensembles) else None,
        )

    def data_misfits(self, posterior: Posterior) -> Array:
        """Return the values of w Phi alone. Collective."""
        return self.misfits - posterior.penalty(self.parameters)

    def witnesses(self, posterior: Posterior) -> list[Witness]:
        """Return the states at which the model worked, with their values of Phi. Collective."""
        misfits = self.data_misfits(posterior) / posterior.weight
        return [
            Witness(self.parameters[[i]], None, float(misfits[i]))
            for i in np.flatnonzero(np.isfinite(misfits))
        ]

    def replaced(self, columns: np.ndarray, new: "Ensemble") -> "Ensemble":
        """Return a copy with the `new` states in these columns."""
        order = np.arange(self.width)
        order[columns] = self.width + np.arange(new.width)
        return Ensemble.join([self, new])[order]


@stored_as("Evaluator", "posterior", "evaluations", "failures", "last_failure")
@dataclass
class Evaluator:
    """An evaluator solves the model at many positions, and counts the solves and their failures.

    Groups of ranks and workers divide the positions among them. Every solve starts as that of `model(m)` does, so
    the misfit does not depend on the way to a position. All samplers see the posterior through an evaluator, which
    adds any total variation of the prior, unsmoothed.
    """

    posterior: Posterior
    evaluations: int = 0
    failures: int = 0
    last_failure: str = ""
    has_bounded_weights = True  # exp(-misfit) has a bound, so the prior is as wide as the posterior

    def __post_init__(self) -> None:
        self._best: Witness | None = None
        self._least_misfit = np.inf

    def witness(self) -> Witness | None:
        """Return the solve with the least misfit, by which a saved result knows its model. Collective.

        Others may be wild proposals, at which no second solver gives the same prediction.
        """
        best, across = self._best, self.posterior.forward.groups.across
        solves = across.allgather(None if best is None else (best.misfit, best.prediction, best.point.array))
        if not any(solves):
            return None
        misfit, prediction, parameter = min(filter(None, solves), key=lambda solve: solve[0])
        return Witness(Block(self.posterior.prior.space, parameter), prediction, misfit)

    def __call__(self, positions: Block, *, gradients: bool) -> Ensemble:
        """Return the states at these positions. Each costs a solve, and an adjoint solve for its gradient."""
        groups, width = self.posterior.forward.groups, positions.width
        with groups.independently():
            ensemble, failure = self._evaluate(positions[groups.portion(width)], gradients)
        if groups.count > 1:
            ensemble = Ensemble(
                positions,
                groups.joined(ensemble.parameters, width),
                groups.joined(ensemble.misfits[None], width)[0],
                None if ensemble.gradients is None else groups.joined(ensemble.gradients, width),
            )
        self.evaluations += width
        if failures := int(np.sum(~np.isfinite(ensemble.misfits))):
            self.failures += failures
            self.last_failure = max(groups.across.allgather(failure))
        return ensemble

    def _evaluate(self, positions: Block, with_gradients: bool) -> tuple[Ensemble, str]:
        """Return this group's states, and the message of its last failure."""
        prior, forward, failure = self.posterior.prior, self.posterior.forward, ""
        parameters, misfits = prior.center + prior.root(positions), np.full(positions.width, np.inf)
        in_x = prior.space.zeros(positions.width if with_gradients else 0, dual=True)
        with np.errstate(all="ignore"):
            for column, point in enumerate(forward.at_each(parameters, derivatives=with_gradients)):
                try:
                    if isinstance(point, SolveError):
                        raise point
                    misfits[column], gradient = self._misfit(parameters[column], point, with_gradients)
                    if gradient is not None:
                        in_x.array[:, column] = gradient.array[:, 0]
                except SolveError as error:
                    failure = str(error)
        if penalty := self.posterior.penalty:
            misfits += penalty(parameters)
            in_x = in_x + penalty.gradients(parameters) if with_gradients else in_x
        gradients = prior.root_transpose(in_x) if with_gradients else None
        return Ensemble(positions, parameters, misfits, gradients), failure

    def _misfit(
        self, parameter: Block, point: Linearization, with_gradient: bool
    ) -> tuple[float, Block | None]:
        with WeightedMisfit(self.posterior, point, with_gradient, MAX_MISFIT) as misfit:
            if misfit.value < self._least_misfit:
                self._least_misfit = misfit.value
                copy, phi = parameter.like(parameter.array.copy()), misfit.value / self.posterior.weight
                self._best = Witness(copy, misfit.linearization.value, phi)
            gradient = misfit.pullback.gradient if with_gradient else None
        if gradient is not None and not (gradient * 1e200).is_finite():  # its squares will be summed
            raise SolveError("the gradient of the misfit is not finite")
        return misfit.value, gradient
