"""The bodies of control routes."""

from functools import cache
from typing import Any, TypeVar

import msgspec
from pydantic import BaseModel, ValidationError
from pydantic_core import from_json
from starlette.requests import Request

from gateway import limits
from gateway.errors import InvalidRequest
from gateway.options import explain
from gateway.server.uploads import read_bytes

Body = TypeVar("Body", bound=BaseModel)


async def body_of(http: Request, shape: type[Body]) -> Body:
    """The request's body as `shape`, or an error that names each field which doesn't fit."""
    try:
        # This parser takes NaN, which Python's json writes. Each field of the shape decides what that means.
        return shape.model_validate(from_json(await _read(http)))
    except ValidationError as error:
        raise InvalidRequest(explain(error.errors())) from None
    except ValueError as error:
        raise InvalidRequest(f"The body has to be a JSON object: {error}.") from None


async def json_object(http: Request) -> dict[str, Any]:
    """The request's body as a JSON object. It may be missing, and needs no Content-Type."""
    try:
        return msgspec.json.decode(await _read(http), type=dict[str, Any])
    except ValueError as error:
        raise InvalidRequest(f"The body has to be a JSON object, with finite numbers only: {error}.") from None


async def _read(http: Request) -> bytes:
    body = await read_bytes(http.app.state.body_budget, http, limits.CONTROL_BODY_BYTES)
    limits.check_shape(body)
    return body or b"{}"


@cache
def takes(body: type[BaseModel]) -> dict[str, Any]:
    """Describe for OpenAPI a body that the route reads itself. OpenAPI has no local definitions, so they go inline."""
    schema = body.model_json_schema()
    definitions = schema.pop("$defs", {})

    def inline(node: Any) -> Any:
        if isinstance(node, list):
            return [inline(item) for item in node]
        if not isinstance(node, dict):
            return node
        if "$ref" in node:
            node = definitions[node["$ref"].removeprefix("#/$defs/")]
        return {key: inline(value) for key, value in node.items()}

    return {"requestBody": {"content": {"application/json": {"schema": inline(schema)}}}}
