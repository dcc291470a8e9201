"""The answers to UM-Bridge's requests, from a model whose vectors are distributed and in Gaussian coordinates."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from infdim_bayes.core.distributions.composite_priors import JointPrior
from infdim_bayes.core.distributions.prior import Prior
from infdim_bayes.core.models.base import Forward, Linearization, Model
from infdim_bayes.core.models.black_box.layout import WholeVectors
from infdim_bayes.core.models.grouped import shared_out
from infdim_bayes.core.models.transformed import bound, stand_in
from infdim_bayes.errors import InputError
from infdim_bayes.linalg.spaces import has_latent_rows
from infdim_bayes.runtime.checks import Array


class Refusal(Exception):
    """An error as the protocol reports it: with its type and its message."""

    def reply(self) -> tuple[int, Any]:
        kind, message = self.args
        return 500 if kind == "InvalidOutput" else 400, {"error": {"type": kind, "message": message}}


class ServedModel:
    """A model as a function of whole vectors in physical units. It keeps its last solve, for the derivatives there.

    Attributes:
        comm: The ranks that must `answer` together.
        most_numbers: How many numbers the largest request holds.
    """

    def __init__(self, model: Model, prior: Prior | Mapping[str, Prior] | None, name: str) -> None:
        prior = JointPrior(prior) if isinstance(prior, Mapping) else prior
        if not isinstance(model, Model) or not isinstance(prior, Prior | None):
            raise InputError("serve takes a model, and then a prior if the model needs one")
        if prior is not None and has_latent_rows(prior.space):
            prior = stand_in(prior)
        if prior is not None:
            self._forward = bound(model, prior)
        elif isinstance(model, Forward):
            self._forward = shared_out(model)
        else:
            raise InputError(
                f"a {type(model).__name__} does not know its parameter's space, so give the prior too"
            )
        self._name, self._transform = name, prior.transform if prior else None
        self._vectors = WholeVectors(self._forward.space, lambda space: space.sorted_rows)
        self._sizes = [len(rows) for rows in self._vectors.places.values()]
        self.comm, self.most_numbers = self._forward.world, 2 * sum(self._sizes) + self._forward.size
        self._last: tuple[Array, Linearization] | None = None

    def close(self) -> None:
        if self._last is not None:
            self._last[1].close()
        self._last = None

    def answer(self, path: str, request: Any) -> tuple[int, Any]:
        """Return the HTTP status and the content of the reply. An error of the model does not end the server."""
        try:
            return 200, self._content(path.strip("/"), request)
        except Refusal as refusal:
            return refusal.reply()
        except Exception as error:
            return Refusal("InvalidOutput", f"{type(error).__name__}: {error}").reply()

    def _content(self, action: str, request: Any) -> Any:
        if action == "Info":
            return {"protocolVersion": 1.0, "models": [self._name]}
        if not isinstance(request, dict) or request.get("name") != self._name:
            raise Refusal("ModelNotFound", f"the only model here has the name {self._name!r}")
        actions = {
            "Evaluate": self._evaluate,
            "Gradient": self._gradient,
            "ApplyJacobian": self._jacobian,
        } | ({"ApplyHessian": self._hessian} if self._forward.has_hessian else {})
        descriptions = {
            "ModelInfo": {"support": {"ApplyHessian": False} | dict.fromkeys(actions, True)},
            "InputSizes": {"inputSizes": self._sizes},
            "OutputSizes": {"outputSizes": [self._forward.size]},
        }
        if action in descriptions:
            return descriptions[action]
        if action not in actions:
            raise Refusal("UnsupportedFeature", f"this model has no {action[:40]}")
        if action != "Evaluate":
            _index(request, "outWrt", 1)
        if not np.isfinite(output := actions[action](request)).all():
            raise Refusal("InvalidOutput", "the model gave values that are not finite")
        return {"output": output.tolist()}

    def _at(self, request: dict[str, Any]) -> tuple[Linearization, Array, Array]:
        """Return the solve at the request's input, and the transform's first and second derivatives there."""
        inputs = request.get("input")
        if not isinstance(inputs, list) or len(inputs) != len(self._sizes):
            raise Refusal("InvalidInput", f"input must be a list of vectors of the sizes {self._sizes}")
        m = np.concatenate([_vector("input", *each) for each in zip(inputs, self._sizes, strict=True)])
        x = self._vectors.block(m)
        first, second = np.ones(len(m)), np.zeros(len(m))
        if self._transform:
            if not (x := x.like(self._transform.inverse(x.array))).is_finite():
                raise Refusal("InvalidInput", "the input is outside the range of the prior")
            first, second = (
                self._vectors.whole(x.like(each))[:, 0] for each in self._transform.derivatives(x.array)
            )
        if self._last is None or not np.array_equal(self._last[0], m):
            self.close()
            self._last = m, self._forward.at(x)
        return self._last[1], first, second

    def _rows(self, request: dict[str, Any], name: str) -> np.ndarray:
        return list(self._vectors.places.values())[_index(request, name, len(self._sizes))]

    def _direction(self, request: dict[str, Any], name: str) -> Array:
        rows, direction = self._rows(request, name), np.zeros(sum(self._sizes))
        direction[rows] = _vector("vec", request.get("vec"), len(rows))
        return direction

    def _weights(self, request: dict[str, Any]) -> Array:
        return _vector("sens", request.get("sens"), self._forward.size)

    def _evaluate(self, request: dict[str, Any]) -> Array:
        return self._at(request)[0].value[None]

    def _gradient(self, request: dict[str, Any]) -> Array:
        rows, weights, (point, first, _) = (
            self._rows(request, "inWrt"),
            self._weights(request),
            self._at(request),
        )
        return (self._vectors.whole(point.transpose(weights[:, None]))[:, 0] / first)[rows]

    def _jacobian(self, request: dict[str, Any]) -> Array:
        direction, (point, first, _) = self._direction(request, "inWrt"), self._at(request)
        return point.jacobian(self._vectors.block(direction / first))[:, 0]

    def _hessian(self, request: dict[str, Any]) -> Array:
        rows, direction = self._rows(request, "inWrt1"), self._direction(request, "inWrt2")
        weights, (point, first, second) = self._weights(request), self._at(request)
        pullback, change = point.pull_back(weights), direction / first
        in_x = self._vectors.whole(pullback.hessian(self._vectors.block(change), np.zeros_like))[:, 0]
        gradient = self._vectors.whole(pullback.gradient)[:, 0] / first
        return ((in_x - second * gradient * change) / first)[rows]


def _index(request: dict[str, Any], name: str, count: int) -> int:
    if type(index := request.get(name)) is not int or not 0 <= index < count:
        raise Refusal("InvalidInput", f"{name} must be a whole number from 0 to {count - 1}")
    return index


def _vector(name: str, given: Any, size: int) -> Array:
    is_list = (
        isinstance(given, list) and len(given) == size and all(type(each) in (int, float) for each in given)
    )
    if not (is_list and np.isfinite(vector := np.array(given, dtype=float)).all()):
        raise Refusal("InvalidInput", f"{name} must have {size} finite numbers")
    return vector
