"""The Laplace approximation: the Gaussian at the MAP point whose precision is the cost's Hessian."""

from typing import Any, Literal

import numpy as np

from ..core.gaussian import GaussianMeasure
from ..core.posterior import Posterior
from ..errors import Array, InputError, positive_number, whole_number
from ..linalg.blocks import Block, slices
from ..linalg.random import Key
from ..linalg.spectrum import Spectrum
from ..parallel import global_numbers
from ..progress import Progress
from .curvature import misfit_spectrum
from .newton import search
from .results import MapResult, describe

HESSIANS = ("gauss_newton", "full")


def laplace(
    posterior: Posterior,
    *,
    start: Any = None,
    hessian: Literal["gauss_newton", "full"] = "gauss_newton",
    rtol: float = 1e-6,
    tolerance: float = 0.01,
    max_rank: int | None = None,
    max_iterations: int = 200,
    progress: bool = True,
) -> "LaplaceApproximation":
    """Find the MAP point, as `find_map` does, and the Gaussian around it.

    Args:
        hessian: "gauss_newton", or "full", which has negative eigenvalues too.
        tolerance: Bounds the relative error that truncating the spectrum leaves in any variance.
        max_rank: Stop with an error if the tolerance needs more eigenpairs than this.
    """
    if hessian not in HESSIANS:
        raise InputError(f"hessian must be one of {HESSIANS}, not {hessian!r}")
    if positive_number("tolerance", tolerance) >= 1:
        raise InputError(f"tolerance is a relative error, and must be below 1, not {tolerance!r}")
    if max_rank is not None:
        whole_number("max_rank", max_rank)
    result, here = search(posterior, start, rtol, max_iterations, progress)
    with here, Progress(posterior.comm, "Laplace", progress) as report:
        spectrum = misfit_spectrum(here, hessian, tolerance=tolerance, max_rank=max_rank, progress=report)
        report.update(1.0, f"{len(spectrum.values)} eigenpairs")
    return LaplaceApproximation(here.parameter, result, spectrum, hessian, float(tolerance))


class LaplaceApproximation(GaussianMeasure):
    """In whitened coordinates its precision is I + V diag(eigenvalues) V*, with V orthonormal."""

    def __init__(
        self, center: Block, result: MapResult, spectrum: Spectrum, hessian: str, tolerance: float
    ) -> None:
        self.map = result
        self.spectrum = spectrum
        self.hessian = hessian
        self.tolerance = tolerance
        self._prior = result.posterior.prior
        super().__init__(center, self._prior.transform)

    @property
    def eigenvalues(self) -> Array:
        """Those of the misfit's Hessian against the prior's precision that were kept, in descending order."""
        return self.spectrum.values.copy()

    @property
    def rank(self) -> int:
        return len(self.spectrum.values)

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
        """The standard error from estimating the spectrum's tail. It is zero on the data-space route."""
        return self.spectrum.log_det_error / 2

    @property
    def log_evidence(self) -> float:
        """`log_normalizer` with the likelihood's own constant, so that models and noises can be compared."""
        posterior = self.map.posterior
        return self.log_normalizer + posterior.weight * posterior.likelihood.log_constant

    def fluctuations(self, key: Key, numbers: range) -> Block:
        noise = self._prior.white_noise(key, numbers)
        return self._prior.root(noise - self._prior.mass(self._excess(noise)))

    def _excess(self, duals: Block) -> Block:
        """V (I - (I + eigenvalues)^-1/2) V': what the data take away from the prior's square root."""
        vectors, values = self.spectrum.vectors, self.spectrum.values
        return vectors @ ((1 - (1 + values) ** -0.5)[:, None] * vectors.pair(duals))

    def _compute_variances(self) -> Array:
        vectors, values = self.spectrum.vectors, self.spectrum.values
        variances = self._prior.variances.copy()
        for part in slices(self.rank):
            variances -= self._prior.shift(vectors[part]).array ** 2 @ (values[part] / (1 + values[part]))
        self._recompute(variances, np.flatnonzero(variances < 1e-6 * self._prior.variances))
        return variances

    def _recompute(self, variances: Array, rows: np.ndarray) -> None:
        """Where the subtraction cancelled, use the squared length of that row of the square root."""
        comm, prior = self.space.comm, self._prior
        numbers = global_numbers(comm, len(rows))
        for part in slices(comm.allreduce(len(rows))):
            mine = (part.start <= numbers) & (numbers < part.stop)
            units = self.space.zeros(part.stop - part.start, dual=True)
            units.array[rows[mine], numbers[mine] - part.start] = 1.0
            roots = prior.root_transpose(units)
            roots = roots - self._excess(prior.mass(roots))
            variances[rows[mine]] = roots.pair_columns(prior.mass(roots))[numbers[mine] - part.start]

    def summary(self) -> dict[str, Any]:
        """The numbers that describe this result."""
        return self.map.summary() | {
            "hessian": self.hessian,
            "tolerance": self.tolerance,
            "rank": self.rank,
            "effective_dimension": self.spectrum.effective_dimension,
            "kl": self.kl,
            "log_normalizer": self.log_normalizer,
            "log_normalizer_error": self.log_normalizer_error,
            "log_evidence": self.log_evidence,
        }

    def __str__(self) -> str:
        return describe("Laplace approximation", self.summary())
