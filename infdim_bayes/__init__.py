"""Bayesian inverse problems governed by PDEs."""

from .errors import InputError, SolveError
from .fem.sensors import Points

__all__ = ["InputError", "Points", "SolveError"]
