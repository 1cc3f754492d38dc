"""The OpenAPI document. FastAPI cannot write it alone, as the routes that take a body are plain ASGI."""

from collections.abc import Mapping
from importlib.metadata import version

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from compiled_llm.chat.conversation import Json


def describe(
    app: FastAPI, posts: Mapping[str, tuple[type[BaseModel], str]], root_path: str, has_keys: bool
) -> Json:
    """`posts` has the body and the summary of each such route."""
    servers = [{"url": root_path or "/"}]
    document = get_openapi(
        title="compiled-llm", version=version("compiled-llm"), routes=app.routes, servers=servers
    )
    references, schemas = models_json_schema(
        [(body, "validation") for body, _ in posts.values()], ref_template="#/components/schemas/{model}"
    )
    for path, (body, summary) in posts.items():
        request = {"content": {"application/json": {"schema": references[body, "validation"]}}}
        replies = {
            "200": {"description": "The reply"},
            "default": {"description": "An error, in this API's shape"},
        }
        document["paths"][path] = {"post": {"summary": summary, "requestBody": request, "responses": replies}}
    components = document.setdefault("components", {})
    components.setdefault("schemas", {}).update(schemas["$defs"])
    if has_keys:
        components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"key": []}]
    return document
