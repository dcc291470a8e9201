"""A model on a UM-Bridge server (Seelinger and others, 2023), with the derivatives that the server offers."""

import json
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import CancelledError, Future, wait
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import product
from typing import Any

import numpy as np
from mpi4py import MPI

from infdim_bayes.core.models.base import TimedOut, attempt
from infdim_bayes.core.models.black_box.lockstep import Outcome
from infdim_bayes.core.models.black_box.workers import concurrently, while_others_sleep
from infdim_bayes.core.models.callable import Values
from infdim_bayes.core.models.external.delegated import DelegatedModel
from infdim_bayes.core.models.external.number_files import flattened
from infdim_bayes.core.models.matrices import Derivatives
from infdim_bayes.core.sensors import Sensors
from infdim_bayes.errors import InputError, SolveError
from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.extras import import_extra

GREETING = 30.0
"""The most seconds that a server may take to describe its models."""
RESTART = 5.0
"""The seconds for which a server that has dropped a call may refuse connections, before it counts as gone."""

type Request = tuple[Callable[[], Any], int]
"""A call of the server, and the number of values that it must give."""


class UMBridgeModel(DelegatedModel):
    """The model that a UM-Bridge server evaluates. This needs the package umbridge.

    The parameter's numbers fill the server's input vectors in order, part after part, and the data are its output
    vectors one after the other. Its gradient, Jacobian and Hessian are used where it has them; otherwise derivatives
    come from differences. An error from the server, or a time-out, counts as a failed solve.

    Args:
        url: That of the server, such as "http://localhost:4242".
        name: That of the model. It may be left out if the server has only one.
        config: The options that go with every call.
        timeout: The seconds after which a call is given up, or None for no limit.
        workers: How many calls are made at once, by each group of ranks.
        sensors: The place, time and name of each datum, for reports and plots.
        precision: A lower bound on the relative error of the data. It is seldom needed, as their noise is measured.
        comm: The ranks that share the model, of which the first makes the calls; or one of several `groups`.

    Attributes:
        input_sizes: The lengths of the server's input vectors.
        output_sizes: Those of its output vectors.
        failures: The number of this group's evaluations that failed.

    Raises:
        InputError: If the server does not answer, or has no such model. Later calls raise it if the server is gone.
    """

    def __init__(
        self,
        url: str,
        name: str | None = None,
        *,
        config: Mapping[str, Any] | None = None,
        timeout: float | None = 3600.0,
        workers: int = 1,
        sensors: Sensors | None = None,
        precision: float = 1e-15,
        comm: MPI.Comm = MPI.COMM_SELF,
    ) -> None:
        super().__init__(timeout=timeout, workers=workers, comm=comm, precision=precision, sensors=sensors)
        self._package = import_extra("umbridge", "a UM-Bridge model")
        if not isinstance(url, str) or not url.startswith(("http://", "https://")):
            raise InputError(f"url must start with http:// or https://, but is {url!r}")
        try:
            self.url, self.config = url.rstrip("/"), json.loads(json.dumps(dict(config or {})))
        except (TypeError, ValueError) as error:
            raise InputError(f"config must be a dict that JSON can hold: {error}") from None
        self.client, self.input_sizes, self.output_sizes = while_others_sleep(
            comm, lambda: self._connect(name)
        )
        if self.client.supports_gradient() or self.client.supports_apply_jacobian():
            self.jacobian = lambda m: self.jacobian_at(m, self.comm) @ np.eye(sum(self.input_sizes))

    def _connect(self, name: str | None) -> tuple[Any, list[int], list[int]]:
        def describe() -> tuple[Any, list[int], list[int]]:
            names = self._package.supported_models(self.url)
            if name not in names and not (name is None and len(names) == 1):
                raise InputError(
                    f"name must be that of a model at {self.url}, one of {names}, but is {name!r}"
                )
            client = self._package.HTTPModel(self.url, name or names[0])
            if not client.supports_evaluate():
                raise InputError(f"the model {client.name!r} at {self.url} cannot be evaluated")
            return client, client.get_input_sizes(self.config), client.get_output_sizes(self.config)

        try:
            return _within(min(self.timeout or GREETING, GREETING), describe, threading.Event())
        except InputError:
            raise
        except Exception as error:
            raise InputError(
                f"no UM-Bridge server answers at {self.url}: {type(error).__name__}: {error}"
            ) from None

    def inputs(self, argument: Values) -> list[list[float]]:
        """Return the parameter as the server's input vectors."""
        parts = self._in_order(argument) if isinstance(argument, Mapping) else {"": argument}
        sizes = [np.size(part) for part in parts.values()]
        is_matched = len(sizes) == len(self.input_sizes)
        if sum(sizes) != sum(self.input_sizes) or (is_matched and sizes != self.input_sizes):
            raise InputError(
                f"the server takes inputs of the sizes {self.input_sizes}, but the parameter has {sizes}"
            )
        return _pieces(flattened(parts), self.input_sizes)

    def _delegate(self, arguments: list[Values]) -> list[Outcome]:
        def request(inputs: list[list[float]]) -> Request:
            return lambda: np.concatenate(self.client(inputs, self.config)), sum(self.output_sizes)

        return self.ask([request(self.inputs(each)) for each in arguments])

    def jacobian_at(self, argument: Values, comm: MPI.Comm) -> Derivatives:
        return _Served(self, self.inputs(argument), comm)

    def ask(self, requests: Sequence[Request]) -> list[Outcome]:
        """Make these calls on the workers, and return their values or their failures."""
        stop = threading.Event()

        def answer(request: Request) -> Array:
            try:
                values = np.array(_within(self.timeout, request[0], stop), dtype=float)
            except TimeoutError as error:
                raise TimedOut(f"the call of {self.url} failed: {error}") from None
            except Exception as error:  # umbridge raises plain Exceptions
                self._require_server(stop)
                raise SolveError(f"the call of {self.url} failed: {type(error).__name__}: {error}") from None
            if values.shape != (request[1],) or not np.isfinite(values).all():
                raise SolveError(f"{self.url} did not give {request[1]} finite numbers, but {values!r:.80}")
            return values

        return concurrently(lambda request: attempt(answer, request), requests, self.workers, stop.set)

    def _require_server(self, stop: threading.Event) -> None:
        """Raise `InputError` if the server is gone, since every further call would count as a failure of the model."""
        deadline = time.monotonic() + RESTART
        while not stop.is_set():
            try:
                _within(RESTART, lambda: self._package.supported_models(self.url), stop)
                return
            except (TimeoutError, CancelledError):  # it is busy with other calls
                return
            except Exception as error:
                if time.monotonic() > deadline:
                    raise InputError(
                        f"the UM-Bridge server at {self.url} no longer answers: {error}"
                    ) from None
                stop.wait(0.2)


def _within[T](timeout: float | None, call: Callable[[], T], stop: threading.Event) -> T:
    """Return the result of a call that has no time-out of its own. One that is given up ends with the process."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    deadline = time.monotonic() + (timeout or np.inf)
    while not wait([future], 0.05).done:
        if stop.is_set():
            raise CancelledError
        if time.monotonic() > deadline:
            raise TimeoutError(f"there was no answer in {timeout:g} s")
    return future.result()


def _pieces(vector: Array, sizes: list[int]) -> list[list[float]]:
    return [piece.tolist() for piece in np.split(vector, np.cumsum(sizes[:-1], dtype=int))]


class _Served(Derivatives):
    """The server's derivatives at one point. If it has only J or only J', the other comes from the whole matrix."""

    def __init__(self, model: UMBridgeModel, inputs: list[list[float]], comm: MPI.Comm) -> None:
        self._model, self._inputs, self._comm = model, inputs, comm
        self._client, self._ins, self._outs = model.client, model.input_sizes, model.output_sizes
        self.has_hessian = self._client.supports_apply_hessian()
        self._products = 0

    def _sums(
        self, terms: Sequence[tuple[int, int, Callable[[], Any]]], sizes: list[int], width: int
    ) -> Array:
        """Return the block to which each term, a column and a piece of it with a call, adds its answer."""

        def add() -> Array:
            block, starts = np.zeros((sum(sizes), width)), np.cumsum([0, *sizes])
            answers = self._model.ask([(call, sizes[piece]) for _, piece, call in terms])
            for (column, piece, _), answer in zip(terms, answers, strict=True):
                if isinstance(answer, SolveError):
                    raise answer
                block[starts[piece] : starts[piece + 1], column] += answer
            return block

        self._model.counts.solves += len(terms)
        return while_others_sleep(self._comm, add)

    def _product(self, block: Array, *, is_transposed: bool) -> Array:
        given, made = (self._outs, self._ins) if is_transposed else (self._ins, self._outs)
        terms, config = [], self._model.config
        for column, vector in enumerate(block.T):
            for (source, piece), target in product(enumerate(_pieces(vector, given)), range(len(made))):
                if any(piece) and is_transposed:
                    terms.append(
                        (
                            column,
                            target,
                            partial(self._client.gradient, source, target, self._inputs, piece, config),
                        )
                    )
                elif any(piece):
                    terms.append(
                        (
                            column,
                            target,
                            partial(self._client.apply_jacobian, target, source, self._inputs, piece, config),
                        )
                    )
        return self._sums(terms, made, block.shape[1])

    @cached_property
    def _cheapest(self) -> tuple[int, bool]:
        """The number of products that give the whole Jacobian, and whether they are those with its transpose."""
        ways = [(sum(self._ins), False)] * self._client.supports_apply_jacobian()
        return min(ways + [(sum(self._outs), True)] * self._client.supports_gradient())

    @cached_property
    def _matrix(self) -> Array:
        count, is_transposed = self._cheapest
        found = self._product(np.eye(count), is_transposed=is_transposed)
        return found.T if is_transposed else found

    def apply(self, block: Array, *, is_transposed: bool) -> Array:
        """Apply J or J': by the server, until that has cost as much as the whole matrix."""
        is_offered = (
            self._client.supports_gradient() if is_transposed else self._client.supports_apply_jacobian()
        )
        self._products += block.shape[1]
        if is_offered and self._products < self._cheapest[0] and "_matrix" not in vars(self):
            return self._product(block, is_transposed=is_transposed)
        return (self._matrix.T if is_transposed else self._matrix) @ block

    def __matmul__(self, block: Array) -> Array:
        return self.apply(block, is_transposed=False)

    @property
    def T(self) -> "_Transposed":
        return _Transposed(self)

    def hessian(self, weights: Array, direction: Array) -> Array:
        sensitivities, changes = (
            enumerate(_pieces(weights, self._outs)),
            enumerate(_pieces(direction, self._ins)),
        )
        call, config = self._client.apply_hessian, self._model.config
        terms = [
            (0, first, partial(call, out, first, second, self._inputs, sens, change, config))
            for (out, sens), first, (second, change) in product(sensitivities, range(len(self._ins)), changes)
            if any(sens) and any(change)
        ]
        return self._sums(terms, self._ins, 1)[:, 0]


@dataclass(frozen=True)
class _Transposed:
    served: _Served

    def __matmul__(self, block: Array) -> Array:
        return self.served.apply(block, is_transposed=True)
