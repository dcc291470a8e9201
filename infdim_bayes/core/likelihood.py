"""Likelihoods: functions of the predicted data, which every rank holds whole."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from ..errors import Array, InputError, finite_array, row_name
from .model import DataOperator


@dataclass(frozen=True)
class Misfit:
    """Phi and its derivatives at one prediction."""

    value: float
    gradient: Array
    hessian: DataOperator
    root: DataOperator  # R, where R R' is the positive form that Gauss-Newton uses for the Hessian
    root_transpose: DataOperator


class Likelihood(ABC):
    """The density exp(`log_constant` - Phi) of the measured `values`, given the predicted ones."""

    values: Array
    log_constant: float

    @abstractmethod
    def at(self, prediction: Array) -> Misfit: ...

    @abstractmethod
    def residuals(self, prediction: Array) -> Array:
        """Measured less predicted data, in standard deviations of the noise."""


class GaussianNoise(Likelihood):
    """Independent Gaussian errors. Phi is half the sum of the squared `residuals`.

    Args:
        values: The measured data, in the model's row order.
        std: The errors' standard deviation: one number, or one for each datum.
    """

    def __init__(self, values: ArrayLike, *, std: ArrayLike | None = None) -> None:
        self.values = finite_array("values", values)
        if self.values.ndim != 1 or not len(self.values):
            raise InputError(f"values must be a flat list of data, but has shape {self.values.shape}")
        if std is None:
            raise InputError("GaussianNoise needs the noise's std: pass std=, or give the table a std column")
        scale = finite_array("std", std)
        if scale.shape not in ((), self.values.shape):
            raise InputError(f"std has shape {scale.shape}, but there are {len(self.values)} values")
        self.std = np.broadcast_to(scale, self.values.shape)
        if len(bad := np.flatnonzero(self.std <= 0)):
            raise InputError(f"std must be positive, but is {self.std[bad[0]]:g} in {row_name(bad[0])}")
        self.log_constant = -float(np.sum(np.log(np.sqrt(2 * np.pi) * self.std)))

    def residuals(self, prediction: Array) -> Array:
        return (self.values - prediction) / self.std

    def at(self, prediction: Array) -> Misfit:
        def scale(block: Array) -> Array:
            return block / self.std[:, None]

        residuals = self.residuals(prediction)
        value = float(residuals @ residuals) / 2
        return Misfit(value, -residuals / self.std, lambda block: scale(scale(block)), scale, scale)
