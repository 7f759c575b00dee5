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
_RECOMMEND = "The best items after a history.", plain.RecommendRequest, plain.RecommendReply
_RANK = "Each row's probability.", plain.RankRequest, plain.RankReply
_CANDIDATES = "Each candidate's actions.", plain.CandidatesRequest, plain.CandidatesReply
_ROUTES: dict[str, tuple[str, Any, Any]] = {
    f"{_MODEL}/recommend": _RECOMMEND,
    f"{_VERSION}/recommend": _RECOMMEND,
    f"{_MODEL}/rank": _RANK,
    f"{_VERSION}/rank": _RANK,
    f"{_MODEL}/candidates": _CANDIDATES,
    f"{_VERSION}/candidates": _CANDIDATES,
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
    kinds = [Error, *dict.fromkeys(kind for _, *own in _ROUTES.values() for kind in own if kind)]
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
            "operationId": path.rpartition("/")[2] + "_version" * ("version" in names),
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
