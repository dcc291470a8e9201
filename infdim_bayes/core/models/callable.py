"""Black boxes: a function on NumPy arrays, with whatever derivatives it has. Differences give the rest."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

import numpy as np
from mpi4py import MPI
from numpy.typing import ArrayLike

from infdim_bayes.core.distributions.base import ParameterLike
from infdim_bayes.core.distributions.prior import Prior
from infdim_bayes.core.models.base import Forward, Model, attempt
from infdim_bayes.core.models.black_box.forward import BlackBox, finite
from infdim_bayes.core.models.black_box.layout import gathered
from infdim_bayes.core.models.black_box.lockstep import Outcome
from infdim_bayes.core.models.black_box.workers import concurrently
from infdim_bayes.core.models.matrices import Matrix, result_of
from infdim_bayes.core.models.transformed import compose, stand_in
from infdim_bayes.core.sensors import Sensors
from infdim_bayes.errors import InputError, SolveError
from infdim_bayes.linalg.blocks import Space
from infdim_bayes.linalg.counts import Counts
from infdim_bayes.linalg.spaces import has_latent_rows, space_of
from infdim_bayes.runtime.checks import positive_number, whole_number

type Values = Any
"""What f gets: an array, or a dict of arrays. The prior decides which, so a type checker cannot know."""


class CallableModel(Model):
    """The model whose predicted data are f(m). Every rank calls f, with the whole of m.

    m is an array, or a dict of arrays if the parameter has parts. A field arrives as its values at the nodes that
    `coordinates` lists. A result that is not finite counts as a failed solve. So does a `SolveError` from f, and the
    `CalledProcessError` or `TimeoutExpired` of a program that it runs.

    Args:
        f: Gives the predicted data for m, as an array of any shape, real or complex.
        jacobian: Gives at m the derivatives of the data (rows) in the flattened unknowns (columns): a dense
            or sparse matrix, or a SciPy `LinearOperator` with `matvec` and `rmatvec`. For named parts, a dict
            with one for each part that matters. It is complex if the data are. Without it, differences cost
            2 calls an unknown, or 4 to 12 if f rounds or is noisy.
        precision: A lower bound on the relative error of f. It is seldom needed, as the noise of f is measured.
        order: "dolfinx" passes fields in DOLFINx's global order instead, which depends on the number of ranks.
        comm: The ranks that call f together, if it is parallel itself; or one of several `groups`.
        workers: How many threads call f at once. They help an f that waits, or that releases Python's global lock.
        sensors: The place, time and name of each datum, for reports and plots, as `read_observations` gives them.

    Raises:
        InputError: If an argument is of the wrong kind, or if a parallel f is given several workers.
    """

    trial_runs = 1  # how many results must agree in length, before that is taken for the number of data

    def __init__(
        self,
        f: Callable[[Values], ArrayLike],
        *,
        jacobian: Callable[[Values], Matrix | Mapping[str, Matrix]] | None = None,
        precision: float = 1e-15,
        order: Literal["coordinates", "dolfinx"] = "coordinates",
        comm: MPI.Comm = MPI.COMM_SELF,
        workers: int = 1,
        sensors: Sensors | None = None,
    ) -> None:
        if not callable(f) or not (jacobian is None or callable(jacobian)):
            raise InputError("f and jacobian must be functions of the parameter; for a matrix G, lambda m: G")
        if not isinstance(comm, MPI.Comm):
            raise InputError(f"comm must be an MPI communicator, not {comm!r}")
        if order not in ("coordinates", "dolfinx"):
            raise InputError(f"order must be 'coordinates' or 'dolfinx', not {order!r}")
        self.f, self.jacobian, self.order, self.comm = f, jacobian, order, comm
        self.precision = positive_number("precision", precision)
        self.workers, self.counts = whole_number("workers", workers, 1), Counts()
        if self.workers > 1 and comm.size > 1:
            raise InputError(
                "threads cannot share the ranks of a parallel f; give comm=groups(count), not workers"
            )
        if not (sensors is None or isinstance(sensors, Sensors)):
            raise InputError(f"sensors must be such as Points, not a {type(sensors).__name__}")
        self.sensors = sensors

    def __call__(self, parameter: ParameterLike) -> np.ndarray:
        """Return f(m) as a flat array, real or complex. A field is given to f as its values at the nodes."""
        is_named, comms, arrays = isinstance(parameter, Mapping), [self.comm], {}
        for name, value in (
            parameter.items() if isinstance(parameter, Mapping) else [("the parameter", parameter)]
        ):
            space = space_of(value, name)
            arrays[name] = gathered(space.unwrap(value, name))[self.rows_of(space), 0].reshape(space.shape)
            comms.append(space.comm)
        comm = max(comms, key=lambda each: each.size)
        (data,) = self.run_all([arrays if is_named else arrays["the parameter"]], comm)
        if isinstance(data, SolveError):
            raise data
        return finite(data.astype(complex) if self.is_complex else data)

    def rows_of(self, space: Space) -> np.ndarray:
        """Return the global numbers of the space's rows, in the order in which f takes them."""
        return space.sorted_rows if self.order == "coordinates" else np.arange(space.size)

    def run_all(self, arguments: list[Values], comm: MPI.Comm) -> list[Outcome]:
        """Return for each argument the flattened result of f, finite or not, or its failure. `comm` calls this."""
        self.counts.evaluations += len(arguments)
        outcomes = self._outcomes(arguments, comm)
        self.is_complex |= any(isinstance(each, np.ndarray) and each.dtype.kind == "c" for each in outcomes)
        return outcomes

    def _outcomes(self, arguments: list[Values], comm: MPI.Comm) -> list[Outcome]:
        def call(argument: Values) -> np.ndarray:
            return result_of("the model", self.f, argument)

        return concurrently(lambda argument: attempt(call, argument), arguments, self.workers)

    def jacobian_at(self, argument: Values, comm: MPI.Comm) -> Any:
        """Return what `jacobian` gives. The ranks of `comm` call this, and use the result, together."""
        assert self.jacobian is not None
        return self.jacobian(argument)

    def expect(self, count: int) -> None:
        """Take note of the number of data that the trial runs gave."""

    def bind(self, prior: Prior) -> Forward:
        if self.order == "coordinates" and any(part.is_field for part in prior.space.parts.values()):
            self.earlier_default = 'order="dolfinx"'
        if has_latent_rows(prior.space):  # differences in the parameter take fewer runs than in all of those
            return compose(BlackBox(self, stand_in(prior)), prior)
        return BlackBox(self, prior)
