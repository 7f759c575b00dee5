"""The OpenAPI document of the plain JSON routes, made from the types that read and write them."""

from typing import Annotated, Any, NamedTuple

import msgspec

from recpod.inference.routes import about
from recpod.serving.protocols import metadata
from recpod.serving.protocols.http import live, plain
from recpod.serving.protocols.http.plain import Items


class Error(msgspec.Struct):
    error: Annotated[str, about("The cause of the failure.")]


class Withdrawn(msgspec.Struct):
    name: Annotated[str, about("The model's name.")]
    withdrawn: Annotated[int, about("The number of items that are now withdrawn.")]
    unknown: Annotated[int, about("The number of given ids that no served version knows.")]
    saved: Annotated[bool, about("True, because a change that cannot be saved gets 503.")]


class RolledBack(msgspec.Struct):
    name: Annotated[str, about("The model's name.")]
    versions: Annotated[list[str], about("The versions that are now served.")]
    saved: Annotated[bool, about("True, because a change that cannot be saved gets 503.")]


_MODEL, _VERSION = "/v1/models/{name}", "/v1/models/{name}/versions/{version}"
_USER = f"{_MODEL}/users/{{user}}"


class _Operation(NamedTuple):
    path: str
    summary: str
    request: type | None
    reply: type
    method: str = "post"
    name: str = ""
    """If the end of its path will not do."""


_OPERATIONS = [
    *(
        _Operation(f"{prefix}/{route.name}", route.summary, route.request, route.reply)
        for route in plain.ROUTES.values()
        for prefix in (_MODEL, _VERSION)
    ),
    _Operation(
        f"{_MODEL}/events", "Add events to users' histories.", live.Events, live.EventsStored
    ),
    _Operation(_USER, "Read a user's history.", None, live.UserEvents, "get", "read_user"),
    _Operation(_USER, "Erase a user's history.", None, live.Erased, "delete", "erase_user"),
    _Operation(
        f"{_MODEL}/items",
        "Add new items, or change items' attributes. It is an admin route.",
        live.NewItems,
        live.ItemsStored,
    ),
    _Operation(f"{_MODEL}/withdrawn", "List the withdrawn items.", None, Items, "get"),
    _Operation(
        f"{_MODEL}/withdraw",
        "Withdraw items from all replies. It is an admin route.",
        Items,
        Withdrawn,
    ),
    _Operation(
        f"{_MODEL}/restore", "Bring withdrawn items back. It is an admin route.", Items, Withdrawn
    ),
    _Operation(
        "/v2/repository/models/{name}/rollback",
        "Roll back to an earlier version. It is an admin route.",
        plain.Rollback,
        RolledBack,
    ),
]


def document() -> dict[str, Any]:
    bodies = (body for operation in _OPERATIONS for body in (operation.request, operation.reply))
    kinds: list[Any] = [Error, *dict.fromkeys(filter(None, bodies))]
    references, schemas = msgspec.json.schema_components(
        kinds, ref_template="#/components/schemas/{name}"
    )
    content = {
        kind: {"content": {"application/json": {"schema": reference}}}
        for kind, reference in zip(kinds, references, strict=True)
    }
    paths: dict[str, dict[str, Any]] = {}
    for path, summary, request, reply, method, label in _OPERATIONS:
        names = [name for name in ("name", "version", "user") if f"{{{name}}}" in path]
        label = label or path.rpartition("/")[2] + ("_version" if "version" in names else "")
        text = {"in": "path", "required": True, "schema": {"type": "string"}}
        operation = {
            "summary": summary,
            "operationId": label,
            "parameters": [{"name": name, **text} for name in names],
            "responses": {
                "200": {"description": "Done.", **content[reply]},
                "4XX": {"description": "A mistake in the request.", **content[Error]},
                "503": {"description": "Overloaded or starting. Try again.", **content[Error]},
            },
        }
        if request:
            operation["requestBody"] = {
                "required": request is not plain.Rollback,
                **content[request],
            }
        paths.setdefault(path, {})[method] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "recpod", "version": metadata.of_server()["version"]},
        "paths": paths,
        "security": [{}, {"token": []}],
        "components": {
            "schemas": schemas,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }
