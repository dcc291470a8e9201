"""The public names for writing a model, a prior, a likelihood or a sampler.

docs/extending.md has an example of each.
"""

from infdim_bayes.core.distributions.prior import Prior
from infdim_bayes.core.distributions.transforms import Transform
from infdim_bayes.core.likelihoods.base import FactoredPSD, Likelihood, Misfit
from infdim_bayes.core.models.base import Costs, DataOperator, Forward, Linearization, Model, Pullback
from infdim_bayes.core.models.jacobian_rows import JacobianRows, RowBlock, RowCosts
from infdim_bayes.core.models.transformed import ModelWithSpace, compose
from infdim_bayes.core.sensors import DataLabels
from infdim_bayes.fem.field_space import FieldSpace
from infdim_bayes.inference.records import Record
from infdim_bayes.inference.results import Result
from infdim_bayes.inference.sampling.custom import Samples, StandardizedPosterior
from infdim_bayes.inference.validation.conformance import check_model, check_prior
from infdim_bayes.linalg.blocks import Block, Space
from infdim_bayes.linalg.counts import Counts
from infdim_bayes.linalg.random import Key
from infdim_bayes.linalg.solvers.tolerance import full_precision, is_precision_full
from infdim_bayes.linalg.spaces import ArraySpace, ProductSpace
from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.collectives import collective_errors
from infdim_bayes.runtime.groups import Groups, groups_of
from infdim_bayes.runtime.stored_names import stored_as

__all__ = [
    "Array",
    "ArraySpace",
    "Block",
    "Costs",
    "Counts",
    "DataLabels",
    "DataOperator",
    "FactoredPSD",
    "FieldSpace",
    "Forward",
    "Groups",
    "JacobianRows",
    "Key",
    "Likelihood",
    "Linearization",
    "Misfit",
    "Model",
    "ModelWithSpace",
    "Prior",
    "ProductSpace",
    "Pullback",
    "Record",
    "Result",
    "RowBlock",
    "RowCosts",
    "Samples",
    "Space",
    "StandardizedPosterior",
    "Transform",
    "check_model",
    "check_prior",
    "collective_errors",
    "compose",
    "full_precision",
    "groups_of",
    "is_precision_full",
    "stored_as",
]
