"""Importing the packages that only some users need."""

from importlib import import_module
from types import ModuleType

from infdim_bayes.errors import InputError

EXTRAS = {"rasterio": "gis", "pyproj": "gis", "umbridge": "umbridge"}
"""Each optional package belongs to this extra of pyproject.toml."""


def import_extra(module: str, purpose: str) -> ModuleType:
    """Return an optional module, or raise an error that says what to install for this `purpose`."""
    package = module.partition(".")[0]
    try:
        return import_module(module)
    except ImportError as error:
        raise InputError(
            f"{purpose} needs the package {package}, which could not be imported ({error}). Install it with "
            f"'pip install {package}', or install this library with its extra, infdim_bayes[{EXTRAS[package]}]"
        ) from None
