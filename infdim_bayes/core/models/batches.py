"""A model's data at many parameters at once, on its workers and on all groups of ranks."""

from dataclasses import dataclass

import numpy as np

from infdim_bayes.core.models.base import Forward
from infdim_bayes.core.models.black_box.workers import wait_for
from infdim_bayes.errors import SolveError
from infdim_bayes.linalg.blocks import Block
from infdim_bayes.runtime.checks import Array


@dataclass(frozen=True, eq=False)
class Predictions:
    """The data at several parameters, which are the same on all ranks.

    Attributes:
        values: One column for each parameter. It is NaN where the model failed.
        failures: The message of each column at which it did.
    """

    values: Array
    failures: dict[int, str]

    @property
    def solved(self) -> np.ndarray:
        """Whether the model gave data, for each column."""
        return np.array([column not in self.failures for column in range(self.values.shape[1])], dtype=bool)


def predictions(forward: Forward, parameters: Block) -> Predictions:
    """Solve the model at each of these primal vectors. All ranks of all groups call this together."""
    groups, width = forward.groups, parameters.width
    is_shared = groups.are_synchronised
    mine = groups.portion(width) if is_shared else slice(0, width)
    values, failures = np.full((forward.size, mine.stop - mine.start), np.nan), {}
    with groups.independently(), np.errstate(all="ignore"):
        try:
            for index, point in enumerate(forward.at_each(parameters[mine])):
                if isinstance(point, SolveError):
                    failures[mine.start + index] = str(point)
                    continue
                point.close()
                if np.isfinite(point.value).all():
                    values[:, index] = point.value
                else:
                    failures[mine.start + index] = "the model returned values that are not finite"
        finally:
            if is_shared:
                wait_for(groups.across)
    if is_shared:
        values = groups.joined(values, width)
        failures = {
            column: text for each in groups.across.allgather(failures) for column, text in each.items()
        }
    return Predictions(values, failures)
