"""The OpenAPI document of the plain JSON routes, made from the types that read and write them."""

from typing import Any

import msgspec

from recpod.serving.protocols import metadata
from recpod.serving.protocols.http import plain


class Error(msgspec.Struct):
    error: str


class Withdrawn(msgspec.Struct):
    name: str
    withdrawn: int
    unknown: int
    saved: bool


class RolledBack(msgspec.Struct):
    name: str
    versions: list[str]
    saved: bool


_MODEL, _VERSION = "/v1/models/{name}", "/v1/models/{name}/versions/{version}"
_ROUTES: dict[str, tuple[str, type | None, type]] = {
    **{
        f"{prefix}/{route.name}": (route.summary, route.request, route.reply)
        for route in plain.ROUTES.values()
        for prefix in (_MODEL, _VERSION)
    },
    f"{_MODEL}/withdrawn": ("The items that no request is given.", None, plain.Items),
    f"{_MODEL}/withdraw": ("Give no request these items. Admin.", plain.Items, Withdrawn),
    f"{_MODEL}/restore": ("Undo withdrawing these items. Admin.", plain.Items, Withdrawn),
    "/v2/repository/models/{name}/rollback": (
        "Serve an earlier version. Admin.",
        plain.Rollback,
        RolledBack,
    ),
}


def document() -> dict[str, Any]:
    bodies = (body for _, request, reply in _ROUTES.values() for body in (request, reply))
    kinds: list[Any] = [Error, *dict.fromkeys(filter(None, bodies))]
    references, schemas = msgspec.json.schema_components(
        kinds, ref_template="#/components/schemas/{name}"
    )
    content = {
        kind: {"content": {"application/json": {"schema": reference}}}
        for kind, reference in zip(kinds, references, strict=True)
    }
    paths = {}
    for path, (summary, request, reply) in _ROUTES.items():
        names = [name for name in ("name", "version") if f"{{{name}}}" in path]
        text = {"in": "path", "required": True, "schema": {"type": "string"}}
        operation = {
            "summary": summary,
            "operationId": path.rpartition("/")[2] + ("_version" if "version" in names else ""),
            "parameters": [{"name": name, **text} for name in names],
            "responses": {
                "200": {"description": "Done.", **content[reply]},
                "4XX": {"description": "A mistake in the request.", **content[Error]},
                "503": {"description": "Overloaded or starting. Try again.", **content[Error]},
            },
        }
        body = {"required": request is not plain.Rollback, **content.get(request, {})}
        paths[path] = (
            {"post": {**operation, "requestBody": body}} if request else {"get": operation}
        )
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
