"""Dividing the calls of a black box among groups of ranks."""

from collections.abc import Callable

from infdim_bayes.core.models.black_box.lockstep import Outcome, digest
from infdim_bayes.core.models.black_box.workers import wait_for
from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.collectives import collective_errors
from infdim_bayes.runtime.groups import Groups


class SharedCalls:
    """Batches of calls, of which each group makes its portion while all groups work `together`.

    A group may have kept values from work of its own, and then asks for other points than the rest. So the groups
    compare each request, and finish the task on their own from the first that differs.
    """

    def __init__(self, evaluate: Callable[[list[Array]], list[Outcome]], groups: Groups) -> None:
        self._evaluate, self._groups, self._are_in_step = evaluate, groups, False

    def __call__(self, points: list[Array]) -> list[Outcome]:
        groups = self._groups
        if not (self._are_in_step and self._all_ask(digest(points))):
            return self._evaluate(points)
        with collective_errors(groups.across):
            try:
                mine = self._evaluate(points[groups.portion(len(points))])
            finally:
                wait_for(groups.across)
        return [outcome for each in groups.across.allgather(mine) for outcome in each]

    def _all_ask(self, request: bytes | None) -> bool:
        self._are_in_step = len(set(self._groups.across.allgather(request))) == 1
        return self._are_in_step

    def together[T](self, task: Callable[[], T]) -> T:
        """Run a task that makes such calls. If all groups are here, they share them, and all get the first's result."""
        if not self._groups.are_synchronised:
            return task()
        with self._groups.independently():
            self._are_in_step = True
            try:
                result = task()
            finally:
                if self._are_in_step:
                    self._all_ask(None)
                self._are_in_step = False
        return self._groups.across.bcast(result)
