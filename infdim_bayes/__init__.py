"""Bayesian inverse problems governed by PDEs, on DOLFINx, PETSc and MPI."""

from pathlib import Path

from . import parallel
from .core.callable_model import CallableModel
from .core.composition import Stack
from .core.custom_likelihood import CustomLikelihood
from .core.likelihood import GaussianNoise, LogNormalNoise, PoissonNoise, StudentTNoise
from .core.posterior import Posterior
from .core.priors import Bounded, Gaussian, Independent, JointPrior, Positive
from .errors import ConvergenceError, InputError, SolveError
from .fem.direct import DirectModel
from .fem.fields import transfer
from .fem.nodal import Dirichlet
from .fem.parts import Regions, Scalars
from .fem.priors import CellPrior, EllipticPrior, MaternPrior
from .fem.sensors import Functionals, Points
from .fem.sources import Load
from .fem.steady import SteadyPDE
from .fem.transient import TransientPDE
from .inference.derivatives import check_derivatives
from .inference.laplace import LaplaceApproximation, laplace
from .inference.newton import find_map
from .inference.results import MapResult
from .io.gathering import drop_missing, observe_field
from .io.meshes import Domain, read_mesh
from .io.observations import Observations, read_observations
from .io.results import save
from .version import __version__

EXAMPLES = Path(__file__).parent / "examples"
"""The folder of example meshes and tables."""

__all__ = [
    "EXAMPLES",
    "Bounded",
    "CallableModel",
    "CellPrior",
    "ConvergenceError",
    "CustomLikelihood",
    "DirectModel",
    "Dirichlet",
    "Domain",
    "EllipticPrior",
    "Functionals",
    "Gaussian",
    "GaussianNoise",
    "Independent",
    "InputError",
    "JointPrior",
    "LaplaceApproximation",
    "Load",
    "LogNormalNoise",
    "MapResult",
    "MaternPrior",
    "Observations",
    "Points",
    "PoissonNoise",
    "Positive",
    "Posterior",
    "Regions",
    "Scalars",
    "SolveError",
    "Stack",
    "SteadyPDE",
    "StudentTNoise",
    "TransientPDE",
    "__version__",
    "check_derivatives",
    "drop_missing",
    "find_map",
    "laplace",
    "observe_field",
    "read_mesh",
    "read_observations",
    "save",
    "transfer",
]

parallel.prepare_job()
