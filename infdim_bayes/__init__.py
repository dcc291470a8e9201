"""Bayesian inverse problems governed by PDEs, on DOLFINx, PETSc and MPI."""

from pathlib import Path

from . import parallel
from .core.likelihood import GaussianNoise
from .core.posterior import Posterior
from .errors import ConvergenceError, InputError, SolveError
from .fem.fields import transfer
from .fem.priors import EllipticPrior, MaternPrior
from .fem.sensors import Points
from .fem.steady import SteadyPDE
from .inference.derivatives import check_derivatives
from .inference.laplace import LaplaceApproximation, laplace
from .inference.newton import find_map
from .inference.results import MapResult
from .io.meshes import Domain, read_mesh
from .io.observations import Observations, read_observations
from .io.results import save
from .version import __version__

EXAMPLES = Path(__file__).parent / "examples"
"""The folder of example meshes and tables."""

__all__ = [
    "EXAMPLES",
    "ConvergenceError",
    "Domain",
    "EllipticPrior",
    "GaussianNoise",
    "InputError",
    "LaplaceApproximation",
    "MapResult",
    "MaternPrior",
    "Observations",
    "Points",
    "Posterior",
    "SolveError",
    "SteadyPDE",
    "__version__",
    "check_derivatives",
    "find_map",
    "laplace",
    "read_mesh",
    "read_observations",
    "save",
    "transfer",
]

parallel.prepare_job()
