"""The OpenAPI document, from the table of routes and the types that they decode and encode."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec

from secateur_service import wire
from secateur_service.access import OPEN_PATHS
from secateur_service.catalogue import ModelDescription

API_VERSION = "1"

_ANY_ROUTE = {
    401: "The token is missing or wrong.",
    403: "There is no token, and the caller is not on the service's machine.",
    404: "No such model or version is being served.",
    503: "No model is loaded yet, too much is in flight, or the journal has no room.",
}
_WITH_BODY = {
    400: "The body is not JSON.",
    408: "The body took too long to arrive.",
    413: "Too many bytes or rows.",
    415: "The body is compressed.",
    422: "The body does not fit the model. The message says where.",
    500: "Neither the assigned version nor the incumbent could score the rows.",
}


class Operation(NamedTuple):
    method: str
    path: str
    summary: str
    takes: Any
    gives: Any
    """None for text."""


def document(operations: Sequence[Operation], model: ModelDescription | None = None) -> dict[str, Any]:
    """`model` supplies the examples."""
    types = [
        wire.Error,
        *(each for operation in operations for each in (operation.takes, operation.gives) if each),
    ]
    references, schemas = msgspec.json.schema_components(types, ref_template="#/components/schemas/{name}")
    content = {
        each: {"application/json": {"schema": reference}}
        for each, reference in zip(types, references, strict=True)
    }
    content[None] = {"text/plain": {"schema": {"type": "string"}}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Secateur", "version": API_VERSION},
        "paths": {each.path: {each.method.lower(): _describe(each, content, model)} for each in operations},
        "components": {
            "schemas": schemas,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _describe(
    operation: Operation, content: dict[Any, Any], model: ModelDescription | None
) -> dict[str, Any]:
    path = operation.path
    examples = {"model": model.name, "version": next(iter(model.shares))} if model else {}
    refusals = _ANY_ROUTE | (_WITH_BODY if operation.takes else {})
    described: dict[str, Any] = {
        "summary": operation.summary,
        "tags": [{"v1": "Ranking", "v2": "Open Inference Protocol"}.get(path.split("/")[1], "Operation")],
        "security": [] if path in OPEN_PATHS else [{}, {"token": []}],
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string", "minLength": 1}}
            | ({"example": examples[name]} if examples else {})
            for name in re.findall(r"{(\w+)}", path)
        ],
        "responses": {"200": {"description": "Done.", "content": content[operation.gives]}}
        | {
            str(status): {"description": why, "content": content[wire.Error]}
            for status, why in sorted(refusals.items())
        },
    }
    if operation.takes:
        media = dict(content[operation.takes]["application/json"])
        if model and (
            example := model.examples.get(path.replace("/versions/{version}", "").format(**examples))
        ):
            media["example"] = example
        described["requestBody"] = {"required": True, "content": {"application/json": media}}
    if path.endswith("/infer"):
        binary = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}
        described["responses"]["200"]["content"] = content[operation.gives] | binary
        described["description"] = (
            "Binary tensors may follow the JSON, as Inference-Header-Content-Length says."
        )
    return described
