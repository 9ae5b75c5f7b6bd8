"""The OpenAPI document, as JSON and as a page, behind the key."""

from typing import Any

from fastapi import FastAPI, Request
from fastapi.responses import HTMLResponse, JSONResponse
from pydantic import TypeAdapter

from firstlight.serving.console import page
from firstlight.serving.worker import Worker


def takes(shape: TypeAdapter[Any]) -> dict[str, Any]:
    """Document the body of a route that reads its own."""
    schema = shape.json_schema(ref_template="#/components/schemas/{model}")
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def document(app: FastAPI) -> dict[str, Any]:
    spec = app.openapi()
    components = spec.setdefault("components", {})
    for operation in (operation for path in spec["paths"].values() for operation in path.values()):
        for content in operation.get("requestBody", {}).get("content", {}).values():
            components["schemas"] |= content["schema"].pop("$defs", {})
            if name := content["schema"].get("title"):
                components["schemas"][name] = content["schema"]
                content["schema"] = {"$ref": f"#/components/schemas/{name}"}
        operation["responses"].pop("422", None)
        operation["responses"]["4XX"] = {
            "description": "An RFC 9457 problem.",
            "content": {"application/problem+json": {}},
        }
    components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    return spec | {"security": [{"key": []}]}


def add_docs(app: FastAPI, worker: Worker) -> None:
    @app.get("/openapi.json", include_in_schema=False)
    def openapi(request: Request) -> JSONResponse:
        worker.keys.require(request, "read", page=True)
        return JSONResponse(document(app))

    # FastAPI's own page loads its scripts from a CDN.
    @app.get("/docs", include_in_schema=False)
    def docs(request: Request) -> HTMLResponse:
        worker.keys.require(request, "read", page=True)
        return page(worker, "api", document(app))
