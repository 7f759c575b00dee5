"""docs/reference/routes.md, from the server's route table and its OpenAPI document."""

import inspect
import json
import re
from typing import Any

from recpod.serving.protocols.access import ADMIN, INFERENCE, OPEN, USERS
from recpod.serving.protocols.http import app, openapi
from reference_pages.page import Page, in_words

Schema = dict[str, Any]

_INTRODUCTION = """
This page lists every HTTP route of `recpod serve`. [Serving](../serving.md) has examples, the gRPC
calls, the status codes and the limits. A running server describes its plain JSON routes at
`GET /openapi.json`. A failed request gets the reply `{"error": "..."}`.

In a path, `{name}` is the model's name. The part `[/versions/{version}]` is optional, and without
it the newest version answers.

## Who may call a route

Each route has one of four access levels. Send a token as `Authorization: Bearer TOKEN`. The admin
token opens every route. [Operating a server](../operating.md#access) explains how to set tokens.

- **Open** routes need no token.
- **Inference** routes need the inference token, if the server has one.
- **User** routes need the inference token too. If the server has none and does not listen on a
  loopback address, they need the admin token. A `recommend` request that reads a user's stored
  history has this level too.
- **Admin** routes need the admin token. If the server has none, they need the inference token, if
  it has that.
"""
_LEVELS = {OPEN: "open", INFERENCE: "inference", USERS: "user", ADMIN: "admin"}
_VERSION = "[/versions/{version}]"
_TYPES = {"string": "text", "array": "list"}


def build() -> Page:
    page = Page("HTTP routes", _INTRODUCTION)
    document = openapi.document()
    schemas = document["components"]["schemas"]
    others = []
    page.add("## Plain JSON")
    for pattern, method, level, handler in app._ROUTES:
        path = _path(pattern.pattern)
        name, access = f"{method} {path}", f"Access level: {_LEVELS[level]}."
        operation = document["paths"].get(path.replace(_VERSION, ""), {}).get(method.lower())
        if operation is None:
            docstring = inspect.getdoc(getattr(app.Application, f"_{handler}"))
            others += [f"### `{name}`", page.describe(name, docstring), access]
            continue
        summary = operation["summary"].removesuffix(" It is an admin route.")
        page.add(f"### `{name}`", page.describe(name, summary), access)
        if "requestBody" in operation:
            _add_request(page, name, _body(operation["requestBody"], schemas))
        reply = _body(operation["responses"]["200"], schemas)
        page.add_table(["reply field", "type", "meaning"], _reply_rows(page, name, reply, schemas))
    page.add("## Triton's protocol and monitoring", *others)
    return page


def _path(pattern: str) -> str:
    path = re.sub(r"\(\?P<(\w+)>[^)]*\)", r"{\1}", pattern.removesuffix("/?"))
    return re.sub(r"\(\?:(.*)\)\?", r"[\1]", path).replace("\\", "")


def _body(message: Schema, schemas: Schema) -> Schema:
    return _resolve(message["content"]["application/json"]["schema"], schemas)


def _resolve(reference: Schema, schemas: Schema) -> Schema:
    return schemas[reference["$ref"].rpartition("/")[2]]


def _add_request(page: Page, route: str, request: Schema) -> None:
    rows = []
    for name, field in request["properties"].items():
        if name in request["required"]:
            default = "required"
        elif field.get("default") in (None, "", [], {}):
            default = "none"
        else:
            default = f"`{json.dumps(field['default'])}`"
        rows.append([f"`{name}`", _type(field), default, _meaning(page, f"{route} {name}", field)])
    page.add_table(["request field", "type", "default", "meaning"], rows)


def _reply_rows(
    page: Page, route: str, reply: Schema, schemas: Schema, prefix: str = ""
) -> list[list[str]]:
    rows = []
    for name, field in reply["properties"].items():
        kind = _type(field) + ("" if name in reply["required"] else ", optional")
        rows.append([f"`{prefix}{name}`", kind, _meaning(page, f"{route} {name}", field)])
        if "$ref" in field.get("items", {}):
            element = _resolve(field["items"], schemas)
            rows += _reply_rows(page, route, element, schemas, f"{name}[].")
    return rows


def _meaning(page: Page, name: str, field: Schema) -> str:
    descriptions = (part.get("description") for part in (field, *field.get("anyOf", ())))
    return page.describe_inline(name, next(filter(None, descriptions), None))


def _type(field: Schema) -> str:
    if "anyOf" in field:
        kinds = {_type(part) for part in field["anyOf"]} - {"null"}
        return in_words(sorted(kinds - {"integer"} if "number" in kinds else kinds), "or")
    kind = _TYPES.get(field["type"]) or str(field["type"])
    if field.get("maximum", 10**18) < 10**18:  # larger bounds only guard against overflow
        low = f"{field['minimum']:,} to" if "minimum" in field else "up to"
        kind += f", {low} {field['maximum']:,}"
    return kind
