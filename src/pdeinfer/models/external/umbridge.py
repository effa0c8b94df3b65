"""A client of the UM-Bridge protocol, version 1. Unlike the reference client, it can give up on a run."""

import http.client
import json
import selectors
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any
from urllib.parse import urlsplit

import numpy as np

from pdeinfer.errors import InferenceError, InputError
from pdeinfer.interrupts import Waiter, noting
from pdeinfer.problem.messages import listing, no_such, shorten

_GREETING_SECONDS = 10
_TRANSFER_SECONDS = 30  # to connect, or to send the question
_MOST_BYTES = 200_000_000


@dataclass(eq=False)
class Client:
    """Called like a user's function. The inputs, joined, are the unknowns; the outputs, joined, are the rows."""

    url: str
    name: str | None
    config: Mapping[str, Any]
    timeout: float
    inputs: Callable[[Mapping[str, Any]], np.ndarray]  # joins the unknowns' values
    size: int
    waiter: Waiter = field(default_factory=Waiter, init=False)

    def __post_init__(self) -> None:
        try:
            parts = urlsplit(self.url)
            valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
            valid = valid and not (parts.query or parts.fragment or parts.username)
        except ValueError:
            valid = False
        if not valid or not self.url.isprintable() or " " in self.url:
            raise InputError(f'model.url: {shorten(self.url)} is not an address like "http://localhost:4242"')

    @noting()
    def _exchange(self, endpoint: str, body: Mapping[str, Any] | None, timeout: float) -> Any:
        parts = urlsplit(self.url)
        kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        connection = kind(parts.netloc, timeout=min(timeout, _TRANSFER_SECONDS))
        try:
            method, content = ("GET", None) if body is None else ("POST", json.dumps(body).encode())
            connection.request(
                method, f"{parts.path.rstrip('/')}/{endpoint}", content, {"Content-Type": "application/json"}
            )
            connection.sock.settimeout(timeout)
            with selectors.DefaultSelector() as selector:
                selector.register(connection.sock, selectors.EVENT_READ)
                self.waiter.wait(selector.select, timeout)
            response = connection.getresponse()
            text = response.read(_MOST_BYTES)
        except TimeoutError:
            raise TimeoutError(f"no answer in {timeout:g} s, the `timeout` under [model]") from None
        except (OSError, http.client.HTTPException) as error:
            raise ConnectionError(str(error)) from None
        finally:
            connection.close()
        if response.status != 200:
            raise OSError(f"status {response.status}: {' '.join(text[:300].decode(errors='replace').split())}")
        try:
            return json.loads(text)
        except ValueError:
            raise ConnectionError("the answer was cut short, or is not JSON") from None

    @cached_property
    def info(self) -> dict[str, Any]:
        try:
            names = self._exchange("Info", None, _GREETING_SECONDS)["models"]
            if self.name is None and len(names) != 1:
                raise InputError(f"model.name: say which of the server's models is meant: {listing(names)}")
            if self.name is not None and self.name not in names:
                raise InputError(f"model.name: {no_such('model', self.name, names)}")
            who = {"name": self.name or names[0], "config": self.config}
            support = dict(self._exchange("ModelInfo", {"name": who["name"]}, _GREETING_SECONDS)["support"])
            inputs = list(map(int, self._exchange("InputSizes", who, self.timeout)["inputSizes"]))
            outputs = list(map(int, self._exchange("OutputSizes", who, self.timeout)["outputSizes"]))
        except InputError:
            raise
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise InferenceError(f"no UM-Bridge server answers at {self.url}: {shorten(error, 200)}") from None
        if sum(inputs) != self.size:
            raise InputError(f"the server's model takes {sum(inputs)} values, but there are {self.size} unknowns")
        return {"who": who, "support": support, "inputs": inputs, "outputs": outputs}

    def supports(self, endpoint: str) -> bool:
        """Return whether the server offers this endpoint."""
        return bool(self.info["support"].get(endpoint))

    @property
    def has_derivatives(self) -> bool:
        return self.supports("Gradient") or self.supports("ApplyJacobian")

    def _ask(self, endpoint: str, values: np.ndarray, length: int | None = None, **keys: Any) -> np.ndarray:
        """The output, joined, with NaN for null. A derivative must have `length` values."""
        body = self.info["who"] | {"input": _blocks(values, self.info["inputs"])} | keys
        answer = self._exchange(endpoint, body, self.timeout)
        try:
            output = np.hstack([np.array(block, float) for block in answer["output"]])
        except (TypeError, ValueError, LookupError):
            raise OSError(f"{endpoint} gave no numbers: {shorten(answer, 200)}") from None
        if length not in (None, len(output)):
            raise InputError(f"the server's {endpoint} must give {length} values, not {len(output)}")
        return output

    def __call__(self, parameters: Mapping[str, Any]) -> np.ndarray:
        return self._ask("Evaluate", self.inputs(parameters))

    def jvp(self, values: np.ndarray, change: np.ndarray) -> np.ndarray:
        """Return the Jacobian-vector product J v."""
        ask, parts = partial(self._ask, "ApplyJacobian", values), _blocks(change, self.info["inputs"])
        outputs = enumerate(self.info["outputs"])
        return np.hstack([sum(ask(n, outWrt=o, inWrt=i, vec=v) for i, v in enumerate(parts)) for o, n in outputs])

    def vjp(self, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return the vector-Jacobian product J' w."""
        ask, parts = partial(self._ask, "Gradient", values), _blocks(weights, self.info["outputs"])
        inputs = enumerate(self.info["inputs"])
        return np.hstack([sum(ask(n, outWrt=o, inWrt=i, sens=w) for o, w in enumerate(parts)) for i, n in inputs])


def _blocks(values: np.ndarray, sizes: Sequence[int]) -> list[list[float]]:
    return [block.tolist() for block in np.split(values, np.cumsum(sizes)[:-1])]
