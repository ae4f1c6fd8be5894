"""The OpenAPI document. Each service describes its own operations."""

from collections.abc import Mapping
from typing import Any

from nntrainer_cli.version import __version__

#: A JSON Schema, or any other object of the document.
type Schema = dict[str, Any]


def describe_object(properties: Mapping[str, Schema], *required: str) -> Schema:
    return {"type": "object", "properties": dict(properties), "required": list(required)}


def describe_array(items: Schema) -> Schema:
    return {"type": "array", "items": items}


def _describe_response(description: str, schema: Schema) -> Schema:
    return {"description": description, "content": {"application/json": {"schema": schema}}}


def describe_operation(summary: str, request_schema: Schema | None, response_schema: Schema) -> Schema:
    """Describe an operation that takes and gives JSON. It has no body if `request_schema` is None."""
    responses = {
        "200": _describe_response("The result.", response_schema),
        "default": _describe_response("An error.", {"$ref": "#/components/schemas/Error"}),
    }
    operation: Schema = {"summary": summary, "responses": responses}
    if request_schema is not None:
        operation["requestBody"] = {
            "required": True,
            "content": {"application/json": {"schema": request_schema}},
        }
    return operation


def create_document(name: str, operations: Mapping[str, Schema], requires_key: bool) -> Schema:
    """`operations` has the POST operation of each path."""
    text: Schema = {"type": "string"}
    optional_text: Schema = {"type": ["string", "null"]}
    error = describe_object(
        {"message": text, "type": text, "param": optional_text, "code": optional_text}, "message"
    )
    health = describe_object({"status": text, "weights_version": {"type": "integer"}}, "status")
    models = describe_object({"data": describe_array(describe_object({"id": text}, "id"))}, "data")
    document: Schema = {
        "openapi": "3.1.0",
        "info": {"title": name, "version": __version__},
        "paths": {
            **{path: {"post": operation} for path, operation in operations.items()},
            "/health": {"get": describe_operation("Check the server", None, health) | {"security": []}},
            "/v1/models": {"get": describe_operation("List the model", None, models)},
        },
        "components": {"schemas": {"Error": describe_object({"error": error}, "error")}},
    }
    if requires_key:
        document["components"]["securitySchemes"] = {"api_key": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"api_key": []}]
    return document
