"""Serving a model by version 1.0 of the UM-Bridge protocol.

The package umbridge has a server too. It listens on every address of the machine, and solves in other threads than
the one that may call MPI.
"""

import json
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import Any

from infdim_bayes.core.distributions.prior import Prior
from infdim_bayes.core.models.base import Model
from infdim_bayes.core.models.black_box.workers import wait_for
from infdim_bayes.core.models.external.served_model import Refusal, ServedModel
from infdim_bayes.errors import InputError
from infdim_bayes.runtime.checks import whole_number
from infdim_bayes.runtime.collectives import collective_errors

BYTES_PER_NUMBER, OTHER_BYTES = 64, 2**20
"""A request may have this much for each number that it could need, and this much besides."""
PATIENCE = 10.0
"""The seconds for which a client may stall within a request, while the others wait."""


def serve(
    model: Model,
    prior: Prior | Mapping[str, Prior] | None = None,
    *,
    name: str = "forward",
    port: int = 4242,
    host: str = "127.0.0.1",
) -> None:
    """Answer the calls of UM-Bridge clients for a model and its derivatives, one at a time, until Ctrl-C.

    There is one input vector for each part of the parameter, in physical units, and a field is its values at the nodes
    that `coordinates` lists. The one output vector has the data as `predict` gives them. All ranks call this together.

    Args:
        model: Any model.
        prior: That of the parameter, for a model that does not know its space, such as a `CallableModel` or a `Stack`.
        name: The name by which clients ask for the model.
        port: The port. With 0 the system chooses a free one. The address is printed once the server listens.
        host: The address to listen on. By default only this machine can connect; the protocol has no passwords.

    Raises:
        InputError: If the model needs a prior, or the port cannot be opened.
    """
    served = ServedModel(model, prior, str(name))
    comm, port = served.comm, whole_number("port", port)

    def answer(path: str, request: Any) -> tuple[int, Any]:
        wait_for(comm)
        return served.answer(*comm.bcast((path, request)))

    with collective_errors(comm):
        server = _listen(host, port, served.most_numbers, answer) if comm.rank == 0 else None
    with closing(served), suppress(KeyboardInterrupt):
        while server is None:
            answer("", None)
        with server:
            print(f"Serving {name!r} at http://{host}:{server.server_port}", flush=True)
            server.serve_forever()


def _listen(host: str, port: int, numbers: int, answer: Callable[[str, Any], tuple[int, Any]]) -> HTTPServer:
    limit = BYTES_PER_NUMBER * numbers + OTHER_BYTES

    class Handler(BaseHTTPRequestHandler):
        timeout = PATIENCE

        def do_GET(self) -> None:
            self._reply(*answer(self.path, {}))

        def do_POST(self) -> None:
            try:
                if not 0 <= (length := int(self.headers.get("Content-Length", 0))) <= limit:
                    raise ValueError(f"it has {length} bytes, and the limit is {limit}")
                request = json.loads(self.rfile.read(length))
            except (ValueError, RecursionError) as error:
                self._reply(*Refusal("InvalidInput", f"the request cannot be read: {error}").reply())
            else:
                self._reply(*answer(self.path, request))

        def _reply(self, status: int, content: Any) -> None:
            body = json.dumps(content).encode()
            with suppress(ConnectionError):  # the client has given up
                self.send_response(status)
                self.send_header("Content-Type", "application/json")
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

        def log_message(self, format: str, *args: Any) -> None:
            """Print nothing for a call, of which there may be millions."""

    class Server(HTTPServer):
        request_queue_size = 1024  # for clients with many workers

    try:
        return Server((host, port), Handler)
    except (OSError, OverflowError, TypeError) as error:
        raise InputError(f"the server cannot listen on {host}, port {port}: {error}") from None
