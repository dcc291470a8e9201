"""Sources: the experiments that one model solves for."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import ufl
from dolfinx import fem

from ..errors import InputError, finite_array
from ..linalg.blocks import Block
from .fields import FieldSpace
from .forms import VectorForm
from .locate import Locator
from .points import PointReadings
from .sensors import Points


class Load:
    """A right-hand side, which is subtracted from the weak form.

    Args:
        where: `Points`, for the sum of the test function's values there; or a function of v that gives a form.
        weights: Multiply the points' terms: one number for all, or one for each, as +1 and -1 for a dipole.
        history: For a transient model, gives the factor for each step from (t, dt).
    """

    def __init__(
        self,
        where: Points | Callable[[Any], ufl.Form],
        weights: Any = 1.0,
        *,
        history: Callable[[float, float], float] | None = None,
    ) -> None:
        if not isinstance(where, Points) and not callable(where):
            raise InputError(
                f"a source must be Points, a Load, a function of v, a dict, or a list of those, not {where!r}"
            )
        self.where, self.weights, self.history = where, finite_array("weights", weights), history
        if self.weights.shape not in ((), (len(where),) if isinstance(where, Points) else ()):
            raise InputError(
                f"weights has shape {self.weights.shape}; give one number, or one for each point"
            )

    def vector(self, space: FieldSpace, locator: Locator) -> Block:
        if isinstance(self.where, Points):
            weights = np.broadcast_to(self.weights, len(self.where))[:, None]
            return PointReadings(self.where, space, locator).transpose(weights)
        v = ufl.TestFunction(space.functions)
        form = self.where(v)
        if not isinstance(form, ufl.Form) or form.arguments() != (v,):
            raise InputError("a source that is a function of v must give a form that is linear in v")
        return VectorForm(form, space).assemble() * self.weights


class Source:
    """Loads, and values for constants and fields in the model's forms and conditions."""

    def __init__(self, given: Any, space: FieldSpace, locator: Locator, times: np.ndarray | None) -> None:
        self.settings: dict[Any, Any] = {}
        self._loads: list[tuple[Block, np.ndarray]] = []
        for item in given if isinstance(given, list | tuple) else [given]:
            if isinstance(item, Mapping):
                self.settings |= {target: _setting(target, value) for target, value in item.items()}
            else:
                load = item if isinstance(item, Load) else Load(item)
                self._loads.append((load.vector(space, locator), _factors(load, times)))

    def apply(self) -> None:
        for target, values in self.settings.items():
            (target.value if isinstance(target, fem.Constant) else target.x.array)[...] = values

    def load(self, step: int) -> Block | None:
        """The right-hand side in a step, counted from 1."""
        terms = [vector * factors[step - 1] for vector, factors in self._loads] if step else []
        return sum(terms[1:], terms[0]) if terms else None


def _setting(target: Any, value: Any) -> np.ndarray:
    if isinstance(target, fem.Function):
        space = FieldSpace(target.function_space)
        return space.wrap(space.unwrap(value, "a source's value").array[:, 0], "").x.array.copy()
    if not isinstance(target, fem.Constant):
        raise InputError(f"a source's dict has Constants or Functions as its keys, not {target!r}")
    values = finite_array("a source's value", value)
    if values.shape not in ((), target.ufl_shape):
        raise InputError(
            f"a source's value has shape {values.shape}, but its Constant has {target.ufl_shape}"
        )
    return values


def _factors(load: Load, times: np.ndarray | None) -> np.ndarray:
    if load.history is None:
        return np.ones(1 if times is None else len(times) - 1)
    if times is None:
        raise InputError("a Load's history needs a transient model")
    return finite_array("a Load's history", list(map(load.history, times[1:], np.diff(times))))


def make_sources(given: Any, space: FieldSpace, locator: Locator, times: np.ndarray | None) -> list[Source]:
    """One source for each entry of a list or each row of `Points`. None is one source that adds nothing."""
    if isinstance(given, Points):
        given = [given[row] for row in range(len(given))]
    if given is not None and not (isinstance(given, Sequence) and given):
        raise InputError("sources must be Points, or a list with one entry for each source")
    sources = [Source(entry, space, locator, times) for entry in given or [[]]]
    if any(source.settings.keys() != sources[0].settings.keys() for source in sources):
        raise InputError("every source must set the same Constants and Functions")
    return sources
