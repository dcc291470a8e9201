"""What the models that work outside this process share: one rank asks for the work, and all get its result."""

from abc import abstractmethod
from collections.abc import Mapping

from mpi4py import MPI

from infdim_bayes.core.distributions.prior import Prior
from infdim_bayes.core.models.base import Forward
from infdim_bayes.core.models.black_box.lockstep import Outcome
from infdim_bayes.core.models.black_box.workers import while_others_sleep
from infdim_bayes.core.models.callable import CallableModel, Values
from infdim_bayes.core.sensors import Sensors
from infdim_bayes.errors import InputError, SolveError
from infdim_bayes.runtime.checks import positive_number, whole_number
from infdim_bayes.runtime.groups import groups_of


class DelegatedModel(CallableModel):
    """A black box whose calls the first rank of each group makes for the others.

    Attributes:
        failures: The number of this group's calls that failed.
    """

    def __init__(
        self,
        *,
        timeout: float | None,
        workers: int,
        comm: MPI.Comm,
        precision: float,
        sensors: Sensors | None,
    ) -> None:
        super().__init__(self.__call__, precision=precision, comm=comm, sensors=sensors)
        self.workers, self.failures = whole_number("workers", workers, 1), 0
        self.timeout = None if timeout is None else positive_number("timeout", timeout)
        self._parts: list[str] = []

    @abstractmethod
    def _delegate(self, arguments: list[Values]) -> list[Outcome]:
        """Return the data or the failure for each argument. Only one rank calls this."""

    def _outcomes(self, arguments: list[Values], comm: MPI.Comm) -> list[Outcome]:
        outcomes = while_others_sleep(
            comm, lambda: self._delegate([self._in_order(each) for each in arguments])
        )
        self.failures += sum(isinstance(each, SolveError) for each in outcomes)
        return outcomes

    def _in_order(self, argument: Values) -> Values:
        """Return named parts in the prior's order, on which their places in a flat list depend."""
        if isinstance(argument, Mapping) and argument.keys() == set(self._parts):
            return {name: argument[name] for name in self._parts}
        return argument

    def bind(self, prior: Prior) -> Forward:
        if groups_of(self.comm).count > 1 and prior.space.comm.size > self.comm.size:
            raise InputError(
                "the model is on groups of ranks, so the prior's mesh must be made on those groups too"
            )
        self._parts = list(prior.space.parts)
        forward = super().bind(prior)
        self.earlier_default = None
        return forward
