"""The number of a level set's materials, by forward selection and backward elimination."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from infdim_bayes.errors import InputError, SolveError
from infdim_bayes.inference.optimize.map_result import MapResult
from infdim_bayes.materials.result import Materials
from infdim_bayes.runtime.checks import positive_number, whole_number

LEAST_AREA = 0.01
"""A material with less than this share of the area outside the background is empty. By judgement."""
LEAST_DIFFERENCE = 0.1
"""Two materials whose values differ by less than this fraction are one. By judgement."""


def choose_materials(
    fit: Callable[[int, Any], tuple[MapResult, float]], start: Any, *, most: int = 4, gain: float = 0.2
) -> MapResult:
    """Find the fit with as many materials as the data need. All ranks call this together.

    Materials are added while each lowers the misfit by the `gain`. Then they are taken out again while one has under
    1 % of the area outside the background, or a value within 10 % of another's. A further fit that raises
    `SolveError` is passed over.

    Args:
        fit: Takes a number of materials besides the background, and a start. It gives a MAP point under one `LevelSet`
            with so many, and its positive misfit, which must be the same on all ranks.
        start: That of each fit which adds a material, such as a smooth image. One which takes a material out starts
            from the `point` of the fit before it.
        most: The largest number of materials besides the background.
        gain: The fraction of the misfit that a further material must explain.

    Returns:
        The chosen MAP point, which has at least one material besides the background.

    Raises:
        InputError: If `most` is not a positive whole number, or `gain` is not between 0 and 1.
        SolveError: If the fit with one material fails.
    """
    most = whole_number("most", most, 1)
    if positive_number("gain", gain) >= 1:
        raise InputError(f"gain is a fraction of the misfit, and must be below 1, not {gain!r}")
    count, (best, misfit) = 1, fit(1, start)
    with suppress(SolveError):
        while count < most and (trial := fit(count + 1, start))[1] < (1 - gain) * misfit:
            count, (best, misfit) = count + 1, trial
    with suppress(SolveError):
        while count > 1 and _has_needless_material(best.materials()):
            count, best = count - 1, fit(count - 1, best.point)[0]
    return best


def _has_needless_material(found: Materials) -> bool:
    areas, values = found.areas[0, 1:], np.sort(found.values[0])
    is_repeated = np.diff(values) < LEAST_DIFFERENCE * np.abs(values[:-1])
    return bool(areas.min() < LEAST_AREA * areas.sum() or is_repeated.any())
