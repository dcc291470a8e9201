"""The Laplace approximation: the Gaussian at the MAP point whose precision is the cost's Hessian."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal, Self

from infdim_bayes.core.distributions.combinations import Combinations
from infdim_bayes.core.distributions.level_sets import level_sets_in
from infdim_bayes.core.distributions.low_rank import LowRankGaussian
from infdim_bayes.core.posterior import Posterior, require_posterior
from infdim_bayes.errors import InputError
from infdim_bayes.inference.gaussian.partial_spectrum import spectrum_and_draws
from infdim_bayes.inference.gaussian.smoothness import require_smoothness
from infdim_bayes.inference.gaussian.solved_draws import (
    SolvedDraws,
    point_for_solves,
    sharpened,
    solved_draws,
    width_of_solves,
)
from infdim_bayes.inference.gaussian_results import GaussianResult, recorded_gaussian
from infdim_bayes.inference.optimize.find_map import Method, search
from infdim_bayes.inference.optimize.map_result import CentredOnMap, MapResult
from infdim_bayes.inference.records import Record
from infdim_bayes.inference.restart.checkpoint import Checkpointer, Destination
from infdim_bayes.inference.results import Start
from infdim_bayes.linalg.blocks import Block, slices
from infdim_bayes.linalg.eigen import Spectrum
from infdim_bayes.linalg.random import Key
from infdim_bayes.runtime.checks import Array, positive_number, whole_number
from infdim_bayes.runtime.progress import Progress

HESSIANS = ("gauss_newton", "full")


def laplace(
    posterior: Posterior,
    *,
    start: Start = None,
    hessian: Literal["gauss_newton", "full"] = "gauss_newton",
    rtol: float = 1e-6,
    tolerance: float = 0.01,
    max_rank: int | None = None,
    budget: int | None = None,
    method: Method = "auto",
    max_iterations: int | None = None,
    stop_after: int | None = None,
    checkpoint: Destination = None,
    progress: bool = True,
) -> "LaplaceApproximation":
    """Find the MAP point, as `find_map` does, and the Laplace approximation around it.

    The misfit's Hessian is held by its leading eigenpairs against the prior's precision (Bui-Thanh, Ghattas, Martin
    and Stadler 2013). Their number depends on the data, and not on the mesh.

    Args:
        posterior: The problem to approximate.
        start: An earlier result from any mesh, or a value of the parameter. By default it is the prior mean.
        hessian: "gauss_newton", or "full", which has negative eigenvalues too.
        rtol: The tolerance of the search for the MAP point, as for `find_map`.
        tolerance: A bound on the relative error that truncating the spectrum leaves in any variance.
        max_rank: Stop with an error if the tolerance needs more eigenpairs than this.
        budget: The most Hessian products for the spectrum. If they are too few, it is completed after all, or else the
            variances are estimated from draws, whichever costs less. That work comes on top.
        method: The method of the search, as for `find_map`.
        max_iterations: The most steps of the search before it fails, as for `find_map`.
        stop_after: The number of steps after which the search ends with no error, as for `find_map`.
        checkpoint: A folder, or a `Checkpoint`, in which the work is kept and from which it resumes.
        progress: Whether to show the progress.

    Returns:
        The Gaussian, with the MAP point and Laplace's value of the evidence.

    Raises:
        InputError: If an argument is invalid, the prior has a `TotalVariation`, or the checkpoint is from another
            problem.
        ConvergenceError: If the search for the MAP point does not converge.
        SolveError: If the model fails, if `max_rank` is too low, or if a kink or a jump makes the derivatives at the
            MAP point mislead.
    """
    if hessian not in HESSIANS:
        raise InputError(f"hessian must be one of {HESSIANS}, not {hessian!r}")
    if positive_number("tolerance", tolerance) >= 1:
        raise InputError(f"tolerance is a relative error, and must be below 1, not {tolerance!r}")
    if max_rank is not None:
        whole_number("max_rank", max_rank)
    settings: dict[str, Any] = {"tolerance": float(tolerance)}
    if budget is not None:
        settings["budget"] = budget = whole_number("budget", budget, 4)
        if hessian == "full" or max_rank is not None:
            raise InputError("a budget goes with the Gauss-Newton Hessian, and without max_rank")
    require_posterior(posterior)
    if hessian == "full" and any(each.separation for each in level_sets_in(posterior.prior).values()):
        raise InputError(
            "the search keeps a LevelSet's materials from mixing, so the posterior's own full Hessian is not "
            "positive where it ends; use hessian='gauss_newton', or give the LevelSet separation=0"
        )
    require_laplace(
        posterior, "Use find_map for the MAP point, and sample, smc or variational for its uncertainty"
    )
    steps = Checkpointer(checkpoint, "map", posterior)

    def checkpointer(stage: str) -> Checkpointer:
        return Checkpointer(checkpoint, stage, posterior, settings, steps)

    result, here = search(posterior, start, rtol, max_iterations, progress, steps, method, stop_after)
    recycling = posterior.prior.space.recycling_memory()
    with here, recycling, Progress(posterior.comm, "Laplace", progress) as report:
        spectrum, draws = spectrum_and_draws(here, hessian, tolerance, max_rank, budget, report, checkpointer)
        report.update(1.0, f"{len(spectrum.values)} eigenpairs")
        approximation = LaplaceApproximation(result, spectrum, hessian, float(tolerance), draws=draws)
        if approximation.is_complete:
            require_smoothness(here, approximation)
    return approximation


def require_laplace(posterior: Posterior, remedy: str) -> None:
    """Raise `InputError`, with this `remedy`, if the prior rules out a Laplace approximation."""
    posterior.prior.require_gaussian(
        "there is no Laplace approximation: the MAP point is flat in places, the cost has a kink there and no "
        "Hessian, and the variances of any smoothing of it would vanish with that smoothing",
        remedy,
    )


class LaplaceApproximation(CentredOnMap, GaussianResult):
    """The Gaussian that `laplace` gives. It has a prior's methods, such as `std()` and `sample()`.

    Its precision is the prior's plus the misfit's Hessian at the MAP point. Where a part of that is `left_out`, the
    variances are estimates with a `variance_error`, and each draw takes a solve with the whole Hessian.

    Attributes:
        mean: The mean of the parameter. Without a transform it is the MAP point.
        map: The result of the search for the MAP point.
        posterior: The problem that it approximates.
        converged: Whether that search converged.
        hessian: "gauss_newton" or "full".
        tolerance: The bound on the relative error of the variances that was asked for.
    """

    title = "Laplace approximation"
    kind = "laplace"

    def __init__(
        self,
        result: MapResult,
        spectrum: Spectrum,
        hessian: str,
        tolerance: float,
        variances: Array | None = None,
        *,
        draws: Block | None = None,
    ) -> None:
        self.map = result
        self.posterior = result.posterior
        self.converged = result.converged
        self.spectrum = spectrum
        self.hessian = hessian
        self.tolerance = tolerance
        self.settings = result.settings | {"hessian": hessian, "tolerance": tolerance}
        gaussian = LowRankGaussian(self.posterior.prior, result.whitened, spectrum.values, spectrum.vectors)
        self._draws = SolvedDraws(gaussian, draws) if draws else None
        variances, error = self._draws.marginal_variances() if self._draws else (variances, None)
        super().__init__(gaussian, variances)
        self.variance_error = error or self.variance_error

    def marginal_variances(self, combinations: Combinations | None = None) -> tuple[Array, float]:
        if self._draws:
            return self._draws.marginal_variances(combinations)
        return super().marginal_variances(combinations)

    def fluctuations(self, key: Key, numbers: range) -> Block:
        if not (self._draws and numbers):
            return super().fluctuations(key, numbers)
        with point_for_solves(self.posterior, self.map.whitened, self.left_out) as here:
            parts = slices(len(numbers), width_of_solves(here))
            draws = [solved_draws(here, self._draws.known, key, numbers[part]) for part in parts]
        return self.posterior.prior.shift(Block.join(draws))

    def _some_fluctuations(self) -> Block:
        return (
            self.posterior.prior.shift(self._draws.whitened) if self._draws else super()._some_fluctuations()
        )

    def example_draws(self, count: int) -> Block:
        if not self._draws:
            return super().example_draws(count)
        return self.physical(self.center + self._some_fluctuations()[:count])

    def gaussian_for(self, gradients: Callable[[], Block]) -> LowRankGaussian:
        if not self._draws:
            return self.gaussian
        with point_for_solves(self.posterior, self.map.whitened, self.left_out) as here:
            return replace(sharpened(here, self._draws.known, gradients()), prior=self.gaussian.prior)

    @property
    def left_out(self) -> float:
        """The estimated sum of the eigenvalues that a `budget` or the memory left out. It is usually 0."""
        return self.spectrum.left_out

    @property
    def is_complete(self) -> bool:
        """Whether the search for the MAP point converged, and nothing is `left_out` of the spectrum."""
        return self.converged and not self.left_out

    @property
    def kl(self) -> float:
        """The Kullback-Leibler divergence from the prior: the information gained, in nats."""
        return self.map.prior_cost + (self.spectrum.log_det - self.spectrum.effective_dimension) / 2

    @property
    def log_normalizer(self) -> float:
        """Laplace's value of log Z, where Z is the prior's expectation of exp(-weight Phi)."""
        return -self.map.cost - self.spectrum.log_det / 2

    @property
    def log_normalizer_error(self) -> float:
        """The standard error from estimating the spectrum's tail. It is zero where all eigenvalues were computed."""
        return self.spectrum.log_det_error / 2

    @property
    def log_evidence(self) -> float:
        """The `log_normalizer` with the likelihood's own constant, by which models and noises can be compared."""
        return self.log_normalizer + self.posterior.weight * self.posterior.likelihood.log_constant

    def summary(self) -> dict[str, Any]:
        numbers = self.map.summary() | {
            "hessian": self.hessian,
            "tolerance": self.tolerance,
            "variance_error": self.variance_error,
            "rank": self.rank,
        }
        if self.left_out:
            bounds = {"kl_at_least": self.kl, "log_evidence_at_most": self.log_evidence}
            # An earlier release stored the variances of the known part alone.
            variances = (
                {"variance_draws": self._draws.whitened.width}
                if self._draws
                else {"variances_are_upper_bounds": True}
            )
            return numbers | {"left_out": self.left_out} | variances | bounds
        return numbers | {
            "effective_dimension": self.spectrum.effective_dimension,
            "kl": self.kl,
            "log_normalizer": self.log_normalizer,
            "log_normalizer_error": self.log_normalizer_error,
            "log_evidence": self.log_evidence,
        }

    def to_record(self) -> Record:
        own = Record({self.kind: {"hessian": self.hessian, "tolerance": self.tolerance}})
        if self._draws:
            own.vectors["variance_draws"] = self._draws.whitened
        spectrum = Record.of_fields("spectrum", self.spectrum, "values", "vectors")
        return super().to_record() | self.map.to_record() | spectrum | own

    @classmethod
    def from_record(cls, record: Record, posterior: Posterior) -> Self:
        gaussian, variances = recorded_gaussian(record, posterior.prior)
        spectrum = record.instance_of(Spectrum, "spectrum", values=gaussian.values, vectors=gaussian.vectors)
        own, fit = record.numbers[cls.kind], MapResult.from_record(record, posterior)
        draws = record.vectors.get("variance_draws")
        return cls(fit, spectrum, own["hessian"], own["tolerance"], variances, draws=draws)._as_recorded(
            record
        )
