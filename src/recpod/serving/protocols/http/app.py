"""The HTTP routes."""

import base64
import functools
import re
import time
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, TypeVar

import msgspec

from recpod.errors import RecpodError, quote
from recpod.inference.refusal import RefusedError, explain
from recpod.inference.routes import JsonRoute
from recpod.inference.tensors import InferRequest, Result
from recpod.serving import model_config
from recpod.serving.control.calls import ControlCalls
from recpod.serving.protocols import metadata
from recpod.serving.protocols.access import ADMIN, INFERENCE, OPEN, USERS, authorize
from recpod.serving.protocols.http import bodies, live, openapi, plain
from recpod.serving.protocols.http.infer import (
    LENGTH_HEADER,
    decode_json,
    decode_request,
    encode_reply,
)
from recpod.serving.protocols.http.request import CallerGoneError, Request
from recpod.serving.runtime.brake import COST_PER_BYTE, HTTP_COST
from recpod.serving.runtime.intake import Intake
from recpod.serving.runtime.worker import Worker
from recpod.serving.settings import LARGE_BODY
from recpod.serving.telemetry import metrics

T = TypeVar("T")
_LENGTH = LENGTH_HEADER.encode()
_JSON = b"content-type: application/json\r\n"
_BINARY = b"content-type: application/octet-stream\r\n" + _LENGTH + b": %d\r\n"


class Call(NamedTuple):
    """A request whose body has come. `name`, `version` and `user` are from its path, or empty."""

    name: str
    version: str
    user: str
    headers: dict[bytes, bytes]
    body: bytes
    arrived: float | None


class Reply(NamedTuple):
    body: bytes
    headers: bytes = _JSON
    """Whole lines, which never hold a caller's text."""
    status: int = 200


class _Route(NamedTuple):
    handler: Callable[[Call], Awaitable[object]]
    """It returns a `Reply`, or a value to send as JSON."""
    level: int
    name: str
    version: str
    user: str
    is_scoring: bool


class _IndexRequest(msgspec.Struct):
    ready: bool = False


class _ControlRequest(msgspec.Struct):
    parameters: dict[str, str | bool | int] = {}


_NAME = "(?P<name>[^/]+)"
_MODEL = f"/models/{_NAME}(?:/versions/(?P<version>[^/]+))?"
_ROUTES = [
    (re.compile(f"{pattern}/?"), method, level, handler)
    for pattern, method, level, handler in (
        (f"/v2{_MODEL}/infer", "POST", INFERENCE, "infer"),
        *((f"/v1{_MODEL}/{route}", "POST", INFERENCE, "plain") for route in plain.ROUTES),
        (f"/v1/models/{_NAME}/events", "POST", USERS, "events"),
        (f"/v1/models/{_NAME}/users/(?P<user>.+?)", "GET", USERS, "read_user"),
        (f"/v1/models/{_NAME}/users/(?P<user>.+?)", "DELETE", USERS, "erase_user"),
        (f"/v1/models/{_NAME}/items", "POST", ADMIN, "items"),
        ("/v2/health/live", "GET", OPEN, "live"),
        ("/v2/health/ready", "GET", OPEN, "ready"),
        (f"/v2{_MODEL}/ready", "GET", OPEN, "model_ready"),
        ("/v2", "GET", INFERENCE, "server_metadata"),
        ("/v2/models/stats", "GET", INFERENCE, "statistics"),
        (f"/v2{_MODEL}/stats", "GET", INFERENCE, "statistics"),
        (f"/v2{_MODEL}/config", "GET", INFERENCE, "config"),
        (f"/v2{_MODEL}", "GET", INFERENCE, "model_metadata"),
        ("/v2/repository/index", "POST", INFERENCE, "index"),
        (f"/v2/repository/models/{_NAME}/load", "POST", ADMIN, "load"),
        (f"/v2/repository/models/{_NAME}/unload", "POST", ADMIN, "unload"),
        (f"/v2/repository/models/{_NAME}/rollback", "POST", ADMIN, "rollback"),
        (f"/v1/models/{_NAME}/withdraw", "POST", ADMIN, "withdraw"),
        (f"/v1/models/{_NAME}/restore", "POST", ADMIN, "restore"),
        (f"/v1/models/{_NAME}/withdrawn", "GET", INFERENCE, "withdrawn"),
        ("/metrics", "GET", INFERENCE, "metrics"),
        (r"/openapi\.json", "GET", OPEN, "openapi"),
    )
]
_SCORING = {"infer", "plain"}
_LACKING = re.compile(r"/v2/((system|cuda)sharedmemory/.*|logging|(models/[^/]+/)?trace/setting)")


class Application:
    """With `only`, it has just that handler's route, as the metrics port does."""

    def __init__(self, worker: Worker, control: ControlCalls, only: str | None = None) -> None:
        self._worker = worker
        self._control = control
        self._only = only
        self._route = functools.lru_cache(256)(self._match)

    def intake_for(self, request: Request) -> Intake | None:
        """The intake of the model, if this is an authorized request for scores from one."""
        try:
            _, level, name, version, _, is_scoring = self._route(request.method, request.path)
            if not is_scoring:
                return None
            if self._worker.settings.token:
                self._authorize(level, request.headers)
            return self._worker.find(name, version).intake
        except RecpodError:
            return None

    async def answer(self, request: Request) -> Reply:
        worker, headers, held = self._worker, request.headers, 0
        try:
            handler, level, name, version, user, _ = self._route(request.method, request.path)
            self._authorize(level, headers)
            bodies.check_size(int(headers.get(b"content-length", 0)))
            while request.method == "POST":
                added, held = request.size - held, request.size
                worker.hold(added)
                bodies.check_size(held)
                if request.is_whole:
                    break
                await request.more()
            body, request.chunks = b"".join(request.chunks if held else ()), []
            encoding = headers.get(b"content-encoding", b"identity").lower()
            if encoding != b"identity":
                deadline = time.monotonic() + worker.settings.deadline
                body = await worker.readers.read(deadline, bodies.decompress, body, encoding)
                held += len(body)
                worker.hold(len(body))
            reply = await handler(Call(name, version, user, headers, body, request.arrived))
            return reply if isinstance(reply, Reply) else Reply(msgspec.json.encode(reply))
        except CallerGoneError:
            raise
        except Exception as error:
            reply = error_reply(*explain(error))
        finally:
            worker.hold(-held)
        if reply.status == 503:
            body, request.chunks = b"", []  # they no longer count as held
            await worker.brake.wait(HTTP_COST + COST_PER_BYTE * min(held, LARGE_BODY))
        return reply

    def _match(self, method: str, path: str) -> _Route:
        methods = []
        for pattern, wanted, level, handler in _ROUTES:
            match = pattern.fullmatch(path)
            if match and self._only in (None, handler):
                if method.replace("HEAD", "GET") != wanted:
                    methods.append(wanted)
                    continue
                groups = match.groupdict("")
                name, version, user = (groups.get(part, "") for part in ("name", "version", "user"))
                answer = getattr(self, f"_{handler}")
                if handler == "plain":
                    route = plain.ROUTES[path.rstrip("/").rpartition("/")[2]]
                    answer = functools.partial(answer, route)
                return _Route(answer, level, name, version, user, handler in _SCORING)
        if methods:
            raise RefusedError(405, f"{quote(path)} takes {' or '.join(methods)}, not {method}.")
        if _LACKING.fullmatch(path):
            raise RecpodError(f"This is not supported: {metadata.LACKING}")
        raise RefusedError(404, f"There is no route {quote(path)}.")

    def _authorize(self, level: int, headers: dict[bytes, bytes]) -> None:
        settings = self._worker.settings
        authorize(settings, level, headers.get(b"authorization"))
        if level >= USERS and b"origin" in headers:
            is_guarded = level == ADMIN or not settings.is_on_loopback
            if not (settings.token or (is_guarded and settings.admin_token)):
                routes = "the admin routes" if level == ADMIN else "the routes for users"
                raise RefusedError(
                    403, f"A web page may use {routes} only where they have a token."
                )

    async def _read(self, decode: Callable[[bytes], T], body: bytes) -> T:
        if len(body) <= LARGE_BODY:
            return decode(body)
        deadline = time.monotonic() + self._worker.settings.deadline
        return await self._worker.readers.read(deadline, decode, body)

    async def _decoded(self, call: Call, kind: type[T]) -> T:
        return await self._read(lambda body: decode_json(body, kind), call.body or b"{}")

    async def _infer(self, call: Call) -> Reply:
        """Run a model on [its tensors](docs/serving.md#tritons-protocol), sent as JSON or binary.

        The request has `inputs`, and may have `outputs`, `parameters` and an `id`. The reply has
        `model_name`, `model_version`, `outputs` and any `parameters`.
        """
        served = self._worker.find(call.name, call.version)

        def encode(request: InferRequest, result: Result) -> Reply:
            body, length = encode_reply(served.name, served.version, request, result)
            headers = _BINARY % length if length else _JSON
            if accepted := call.headers.get(b"accept-encoding"):
                body, encoding = bodies.compress(body, accepted)
                if encoding:
                    return Reply(body, b"%bcontent-encoding: %b\r\n" % (headers, encoding))
            return Reply(body, headers)

        decode = functools.partial(
            decode_request, call.body, call.headers.get(_LENGTH), served.check
        )
        return await served.answer(decode, encode, len(call.body), arrived=call.arrived)

    async def _plain(self, route: JsonRoute, call: Call) -> Reply:
        served = self._worker.find(call.name, call.version)
        plain.check_route(served, route)
        authorize_user = functools.partial(self._authorize, USERS, call.headers)
        decode = functools.partial(plain.decode, route, served, call.body, authorize_user)
        encode = functools.partial(plain.encode, route, served)
        size = len(call.body)
        if size <= LARGE_BODY:  # padding and a context fill even an empty row
            rows = call.body.count(b"{")
            size += rows * (size if b'"context"' in call.body else 256)
        return Reply(await served.answer(decode, encode, size, arrived=call.arrived))

    async def _events(self, call: Call) -> object:
        follower = live.follower_of(self._worker.find(call.name))
        events = await self._read(functools.partial(live.decode_events, follower), call.body)
        added = await follower.service.add(events)
        return live.EventsStored(added, len(events) - added)

    async def _read_user(self, call: Call) -> object:
        return await live.read_user(live.follower_of(self._worker.find(call.name)), call.user)

    async def _erase_user(self, call: Call) -> object:
        return await live.erase_user(live.follower_of(self._worker.find(call.name)), call.user)

    async def _items(self, call: Call) -> object:
        follower = live.follower_of(self._worker.find(call.name))
        items = await follower.service.read_slowly(live.decode_items, follower, call.body)
        return await live.put_items(follower, items)

    async def _live(self, call: Call) -> object:
        """Answers `{"live": true}` as long as the server runs."""
        return {"live": True}

    async def _ready(self, call: Call) -> object:
        """Answers `{"ready": true}` if the server is ready, and otherwise 400."""
        if self._worker.unready:
            raise RecpodError(self._worker.unready)
        return {"ready": True}

    async def _model_ready(self, call: Call) -> object:
        """Answers with the model's `name` and `"ready": true` if it is ready, and otherwise 400."""
        try:
            return {"name": self._worker.find(call.name, call.version).name, "ready": True}
        except RefusedError as error:
            cause = error.message
        try:
            self._authorize(INFERENCE, call.headers)
        except RefusedError:
            cause = "The model is not ready."  # the cause names models and paths
        raise RecpodError(cause)

    async def _server_metadata(self, call: Call) -> object:
        """Returns the server's `name`, `version` and `extensions`."""
        return metadata.of_server()

    async def _model_metadata(self, call: Call) -> object:
        """Returns the model's `name`, `versions`, `platform`, `inputs` and `outputs`."""
        return metadata.of_model(self._worker, call.name, call.version)

    async def _config(self, call: Call) -> object:
        """Returns the model's `config.pbtxt` as JSON."""
        return model_config.to_json(self._worker.find(call.name, call.version).config)

    async def _statistics(self, call: Call) -> object:
        """Returns Triton's `model_stats`, summed over the workers.

        If the path names no model, the reply covers all models.
        """
        return await self._control.statistics(call.name, call.version)

    async def _metrics(self, call: Call) -> Reply:
        """Returns [the metrics](docs/operating.md#metrics) in Prometheus's text format."""
        text = await self._control.metrics()
        header = f"content-type: {metrics.CONTENT_TYPE}\r\n"
        return Reply(text.encode(errors="replace"), header.encode())

    async def _openapi(self, call: Call) -> object:
        """Returns the OpenAPI document of the plain JSON routes."""
        return openapi.document()

    async def _index(self, call: Call) -> object:
        """Lists the repository's models and their versions.

        Each entry has a `name`, and may have a `version`, a `state` and a `reason`. Send `{"ready":
        true}` to list only the versions that are ready.
        """
        return await self._control.index((await self._decoded(call, _IndexRequest)).ready)

    async def _load(self, call: Call) -> object:
        """Loads or reloads a model, and answers `{}`. It needs `--model-control-mode explicit`.

        The request's `parameters` may have a `config`, and files in base64 under `file:PATH`.
        """
        request = await self._decoded(call, _ControlRequest)
        parameters: dict[str, object] = dict(request.parameters)
        for name, value in request.parameters.items():
            if name.startswith("file:") and isinstance(value, str):
                try:
                    parameters[name] = base64.b64decode(value, validate=True)
                except ValueError:
                    raise RecpodError(f"The parameter {quote(name)} is not base64.") from None
        await self._control.load(call.name, parameters)
        return {}

    async def _unload(self, call: Call) -> object:
        """Unloads a model, and answers `{}`. It needs `--model-control-mode explicit`.

        The request may have Triton's `parameters`.
        """
        await self._control.unload(
            call.name, (await self._decoded(call, _ControlRequest)).parameters
        )
        return {}

    async def _rollback(self, call: Call) -> object:
        version = (await self._decoded(call, plain.Rollback)).version
        return await self._control.rollback(call.name, None if version is None else int(version))

    async def _withdraw(self, call: Call, restore: bool = False) -> Any:
        plain.check_has_items(self._worker.find(call.name))
        items = await self._read(plain.decode_items, call.body)
        unknown = await self._worker.count_unknown(call.name, items)
        return await self._control.withdraw(call.name, items, restore) | {"unknown": unknown}

    async def _restore(self, call: Call) -> object:
        return await self._withdraw(call, restore=True)

    async def _withdrawn(self, call: Call) -> object:
        return {"items": await self._control.withdrawn(call.name)}


def error_reply(status: int, cause: str) -> Reply:
    body = msgspec.json.encode({"error": cause.encode(errors="replace").decode()})
    return Reply(body, _JSON + (b"www-authenticate: Bearer\r\n" if status == 401 else b""), status)
