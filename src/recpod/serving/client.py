"""The small HTTP client that `verify` needs. It works with Triton too."""

import json
import ssl
import time
from collections.abc import Mapping
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import numpy as np

from recpod.errors import RecpodError, quote
from recpod.inference.refusal import RefusedError
from recpod.inference.tensors import Tensors
from recpod.serving.protocols.http.infer import LENGTH_HEADER

_TIMEOUT_SECONDS = 60
_TRIES = 6


class Client:
    def __init__(self, url: str, token: str | None, trusted: Path | None) -> None:
        self._url = url
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            if parts.scheme not in ("http", "https") or not parts.hostname:
                raise ValueError("it is not like http://HOST:PORT")
            self._prefix = parts.path.partition("/v2")[0].rstrip("/")
            host, port = parts.hostname, parts.port
            self._connection = HTTPConnection(host, port, timeout=_TIMEOUT_SECONDS)
            if parts.scheme == "https":
                context = ssl.create_default_context(cafile=trusted)
                self._connection = HTTPSConnection(
                    host, port, timeout=_TIMEOUT_SECONDS, context=context
                )
        except (ValueError, OSError, HTTPException) as error:
            raise RecpodError(f"Cannot use the URL {quote(url)}: {error}.") from None

    def call(self, path: str, body: bytes | None = None, **headers: str) -> Any:
        """The reply's JSON. A server that is overloaded is asked again, for three seconds."""
        for attempt in range(_TRIES):
            if attempt:
                time.sleep(0.05 * 2**attempt)
            try:
                method = "GET" if body is None else "POST"
                self._connection.request(method, self._prefix + path, body, self._headers | headers)
                response = self._connection.getresponse()
                status, raw = response.status, response.read()
            except (OSError, HTTPException, ValueError) as error:
                raise RecpodError(f"Cannot reach {self._url} over HTTP: {quote(error)}.") from None
            if status != 503:
                break
        try:
            reply = json.loads(raw)
            cause = None if status == 200 else reply["error"]
        except (ValueError, KeyError, TypeError):
            cause = f"{quote(raw)}, which is not the Open Inference Protocol."
        if cause is not None:
            raise RefusedError(status, f"{self._url} answers {path} with {status}: {cause}")
        return reply

    def infer(self, model: str, arrays: Mapping[str, np.ndarray]) -> dict[str, list[Any]]:
        """`model` is its route. Returns each output's values, flat."""
        tensors = Tensors.of(arrays)
        inputs = [
            {
                "name": name,
                "datatype": kind,
                "shape": shape,
                "parameters": {"binary_data_size": size},
            }
            for (name, kind, shape), size in zip(tensors.layout, tensors.sizes, strict=True)
        ]
        head = json.dumps({"inputs": inputs}).encode()
        reply = self.call(f"{model}/infer", head + tensors.data, **{LENGTH_HEADER: str(len(head))})
        return {output["name"]: output["data"] for output in reply["outputs"]}

    def close(self) -> None:
        self._connection.close()
