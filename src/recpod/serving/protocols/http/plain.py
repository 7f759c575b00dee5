"""The plain JSON routes: one that each task brings, and those of an operator."""

from collections.abc import Callable
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from recpod.errors import RecpodError
from recpod.inference.routes import USER, Id, JsonRoute, about, check_lengths, id_text
from recpod.inference.tensors import InferRequest, Result
from recpod.serving.control.decisions import MOST_WITHDRAWN
from recpod.serving.protocols.http.infer import decode_json
from recpod.serving.runtime.served import ByUser, Served
from recpod.tasks.registry import TASKS

ROUTES = {route.name: route for task in TASKS.values() for route in task.routes}


class Items(msgspec.Struct, forbid_unknown_fields=True):
    items: Annotated[list[Id], about("Item ids.")]


class Rollback(msgspec.Struct, forbid_unknown_fields=True):
    version: Annotated[
        Annotated[int, Meta(ge=1, le=10**18)]
        | Annotated[str, Meta(pattern="^[0-9]{1,18}$")]
        | None,
        about("The newest version to serve. By default the one before the current one."),
    ] = None


def check_route(served: Served, route: JsonRoute) -> None:
    name, task = served.name, served.backend.task
    if task is None:
        raise RecpodError(f"{name} is another kind of model. Use /v2/models/{name}/infer.")
    if route not in task.routes:
        raise RecpodError(
            f"{name} is another kind of model. Use /v1/models/{name}/{task.routes[0].name}, which "
            f"{task.purpose}, as the command `{task.call}` does."
        )


def check_has_items(served: Served) -> None:
    if served.backend.has_items:
        return
    if served.backend.task is None:
        raise RecpodError(f"{served.name} is another kind of model, which has no items.")
    raise RecpodError(
        f"{served.name} does not know which of its columns is the item's id. Train it with "
        "--item-col."
    )


def decode(
    route: JsonRoute, served: Served, body: bytes, authorize_user: Callable[[], None]
) -> InferRequest | ByUser:
    most_rows = served.most_rows
    request: Any = decode_json(body, route.request, lambda members: route.check(members, most_rows))

    def as_tensors() -> InferRequest:
        tensors = route.to_tensors(request, served.backend.inputs, most_rows)
        return InferRequest(tensors, request.id, timeout=request.timeout, body=request)

    if (user := route.user_of(request)) is None:
        return as_tensors()
    authorize_user()

    async def with_history() -> InferRequest:
        follower, inputs = served.follower, served.backend.inputs
        assert follower
        user_id = follower.model.user_id(user)
        history = await follower.history(user_id)
        reads_user = any(spec.name == USER for spec in inputs)
        route.put_history(request, history, reads_user and not await follower.was_erased(user_id))
        return as_tensors()

    return with_history


def encode(route: JsonRoute, served: Served, request: InferRequest, result: Result) -> bytes:
    fields = route.reply_fields(request.body, result)
    reply = route.reply(model=served.name, version=served.version, id=request.id, **fields)
    return msgspec.json.encode(reply)


def decode_items(body: bytes) -> list[str]:
    longest = {"items": MOST_WITHDRAWN}
    listed = decode_json(body, Items, lambda members: check_lengths(members, longest)).items
    return list(filter(None, (id_text(id_).strip() for id_ in listed)))
