"""Bayesian inverse problems governed by PDEs, on DOLFINx, PETSc and MPI."""

from pathlib import Path

from infdim_bayes import extend as extend
from infdim_bayes.core.distributions.array_priors import Gaussian, Independent
from infdim_bayes.core.distributions.base import Draws
from infdim_bayes.core.distributions.composite_priors import Bounded, JointPrior, Positive
from infdim_bayes.core.distributions.level_sets import LevelSet
from infdim_bayes.core.likelihoods.censored import Censored
from infdim_bayes.core.likelihoods.custom import CustomLikelihood
from infdim_bayes.core.likelihoods.noise import (
    ComplexNoise,
    GaussianNoise,
    LogNormalNoise,
    PoissonNoise,
    StudentTNoise,
)
from infdim_bayes.core.models.callable import CallableModel
from infdim_bayes.core.models.combined.model import Combined
from infdim_bayes.core.models.external.bridge_client import UMBridgeModel
from infdim_bayes.core.models.external.bridge_server import serve
from infdim_bayes.core.models.external.program import ExternalModel
from infdim_bayes.core.models.stack import Stack
from infdim_bayes.core.posterior import Posterior
from infdim_bayes.core.sensors import Functionals, Points
from infdim_bayes.errors import ConvergenceError, InputError, SolveError
from infdim_bayes.fem.direct_model import DirectModel
from infdim_bayes.fem.domain import Domain
from infdim_bayes.fem.equations.dirichlet import Dirichlet
from infdim_bayes.fem.evaluate import coordinates, evaluate, transfer
from infdim_bayes.fem.geometry.crs import set_crs
from infdim_bayes.fem.pde.parameter import Regions, Scalars
from infdim_bayes.fem.pde.sources import Load
from infdim_bayes.fem.pde.steady import SteadyPDE
from infdim_bayes.fem.pde.transient import TransientPDE
from infdim_bayes.fem.periodic.domain import periodic
from infdim_bayes.fem.priors.cellwise import CellPrior
from infdim_bayes.fem.priors.elliptic import EllipticPrior, MaternPrior
from infdim_bayes.fem.priors.total_variation import TotalVariation
from infdim_bayes.inference.decisions.prediction import Prediction, predict
from infdim_bayes.inference.decisions.sensor_design import Design, design_sensors
from infdim_bayes.inference.gaussian.discrete import DiscretePosterior, discrete_update, maximum_entropy
from infdim_bayes.inference.gaussian.divergence import entropy, kl_divergence
from infdim_bayes.inference.gaussian.laplace import LaplaceApproximation, laplace
from infdim_bayes.inference.optimize.find_map import find_map
from infdim_bayes.inference.optimize.map_result import MapResult
from infdim_bayes.inference.optimize.taylor_test import DerivativeCheck, check_derivatives
from infdim_bayes.inference.restart.checkpoint import Checkpoint
from infdim_bayes.inference.results import Result
from infdim_bayes.inference.sampling.mcmc import Chains, sample
from infdim_bayes.inference.sampling.smc import Particles, smc
from infdim_bayes.inference.sampling.smoother.result import EnsembleDraws
from infdim_bayes.inference.sampling.smoother.smoother import ensemble_smoother
from infdim_bayes.inference.sampling.variational import VariationalApproximation, variational
from infdim_bayes.inference.stored_fields import StoredFields
from infdim_bayes.inference.transport.transport import TransportedDraws, transport
from infdim_bayes.inference.validation.assessment import Assessment, Objective, assess, objective
from infdim_bayes.inference.validation.evidence import Learned, compare, learn
from infdim_bayes.inference.validation.fit_check import FitCheck, check_fit
from infdim_bayes.inference.validation.model_error import approximation_error
from infdim_bayes.inference.validation.weight import WeightChoice, WeightPath, choose_weight, weight_path
from infdim_bayes.io.meshes.read import read_mesh
from infdim_bayes.io.observations.from_arrays import drop_missing, observe_field
from infdim_bayes.io.observations.read import Observations, read_observations
from infdim_bayes.io.plotting.plot import plot
from infdim_bayes.io.rasters.read import from_grid
from infdim_bayes.io.results.export import export, tabulate
from infdim_bayes.io.results.load import load
from infdim_bayes.io.results.save import save
from infdim_bayes.materials.result import Materials
from infdim_bayes.materials.selection import choose_materials
from infdim_bayes.physics.impedance.difference import difference_imaging
from infdim_bayes.physics.impedance.ktc import ElectrodeData, read_ktc, read_ktc_mesh
from infdim_bayes.physics.impedance.model import ElectrodeModel
from infdim_bayes.physics.impedance.tank import circular_tank
from infdim_bayes.physics.scattering.antennas import FarField, LineAntennas, PlaneWaves
from infdim_bayes.physics.scattering.fresnel import ScatteringData, read_fresnel
from infdim_bayes.physics.scattering.medium.model import MediumScattering
from infdim_bayes.physics.scattering.model import Scattering
from infdim_bayes.physics.scattering.plot import plot_scattering
from infdim_bayes.physics.scattering.shape import StarShape
from infdim_bayes.physics.seismic.medium import Medium
from infdim_bayes.physics.seismic.model import ElasticWaves
from infdim_bayes.physics.seismic.segy import Traces, read_segy, write_segy
from infdim_bayes.physics.seismic.survey import MomentTensor, PointForce, PressureSource, ricker
from infdim_bayes.runtime import collectives
from infdim_bayes.runtime.groups import groups
from infdim_bayes.version import __version__

EXAMPLES = Path(__file__).parent / "examples"
"""The folder of example meshes and tables."""

__all__ = [
    "EXAMPLES",
    "Assessment",
    "Bounded",
    "CallableModel",
    "CellPrior",
    "Censored",
    "Chains",
    "Checkpoint",
    "Combined",
    "ComplexNoise",
    "ConvergenceError",
    "CustomLikelihood",
    "DerivativeCheck",
    "Design",
    "DirectModel",
    "Dirichlet",
    "DiscretePosterior",
    "Domain",
    "Draws",
    "ElasticWaves",
    "ElectrodeData",
    "ElectrodeModel",
    "EllipticPrior",
    "EnsembleDraws",
    "ExternalModel",
    "FarField",
    "FitCheck",
    "Functionals",
    "Gaussian",
    "GaussianNoise",
    "Independent",
    "InputError",
    "JointPrior",
    "LaplaceApproximation",
    "Learned",
    "LevelSet",
    "LineAntennas",
    "Load",
    "LogNormalNoise",
    "MapResult",
    "Materials",
    "MaternPrior",
    "Medium",
    "MediumScattering",
    "MomentTensor",
    "Objective",
    "Observations",
    "Particles",
    "PlaneWaves",
    "PointForce",
    "Points",
    "PoissonNoise",
    "Positive",
    "Posterior",
    "Prediction",
    "PressureSource",
    "Regions",
    "Result",
    "Scalars",
    "Scattering",
    "ScatteringData",
    "SolveError",
    "Stack",
    "StarShape",
    "SteadyPDE",
    "StoredFields",
    "StudentTNoise",
    "TotalVariation",
    "Traces",
    "TransientPDE",
    "TransportedDraws",
    "UMBridgeModel",
    "VariationalApproximation",
    "WeightChoice",
    "WeightPath",
    "__version__",
    "approximation_error",
    "assess",
    "check_derivatives",
    "check_fit",
    "choose_materials",
    "choose_weight",
    "circular_tank",
    "compare",
    "coordinates",
    "design_sensors",
    "difference_imaging",
    "discrete_update",
    "drop_missing",
    "ensemble_smoother",
    "entropy",
    "evaluate",
    "export",
    "find_map",
    "from_grid",
    "groups",
    "kl_divergence",
    "laplace",
    "learn",
    "load",
    "maximum_entropy",
    "objective",
    "observe_field",
    "periodic",
    "plot",
    "plot_scattering",
    "predict",
    "read_fresnel",
    "read_ktc",
    "read_ktc_mesh",
    "read_mesh",
    "read_observations",
    "read_segy",
    "ricker",
    "sample",
    "save",
    "serve",
    "set_crs",
    "smc",
    "tabulate",
    "transfer",
    "transport",
    "variational",
    "weight_path",
    "write_segy",
]

collectives.prepare_job()
