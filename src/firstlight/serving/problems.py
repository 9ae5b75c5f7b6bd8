"""Errors as RFC 9457 problem documents, and request bodies read within their limit."""

from collections.abc import Mapping
from http import HTTPStatus
from typing import TypeVar

from fastapi.exceptions import RequestValidationError
from pydantic import TypeAdapter, ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse

from firstlight.serving.bodies import MAX_BODY_BYTES

T = TypeVar("T")
_FAULTS_SHOWN = 5


def problem(status: int, detail: str, headers: Mapping[str, str] | None = None) -> JSONResponse:
    body = {"type": "about:blank", "title": HTTPStatus(status).phrase, "status": status, "detail": detail}
    return JSONResponse(body, status, headers, "application/problem+json")


def on_error(_: Request, error: Exception) -> JSONResponse:
    if isinstance(error, HTTPException):
        return problem(error.status_code, error.detail, error.headers)
    if isinstance(error, RequestValidationError):
        return problem(422, "; ".join(f"{fault['loc'][-1]}: {fault['msg']}" for fault in error.errors()))
    return problem(500, "The request failed. The server's log has the cause.")


def refuse(field: str, rule: str) -> HTTPException:
    return HTTPException(422, f"{field}: {rule}. Nothing was stored.")


async def read_body(request: Request) -> bytes:
    too_large = HTTPException(413, f"The body is over the limit of {MAX_BODY_BYTES:,} bytes. Send smaller batches.")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    chunks, size = [], 0
    try:
        async for chunk in request.stream():
            chunks.append(chunk)
            if (size := size + len(chunk)) > MAX_BODY_BYTES:
                raise too_large
    except ClientDisconnect:
        raise HTTPException(400, "The body was cut short.") from None
    return b"".join(chunks)


def parse(body: bytes, shape: TypeAdapter[T]) -> T:
    try:
        return shape.validate_json(body)
    except ValidationError as error:
        faults = error.errors(include_url=False, include_input=False, include_context=False)
        lines = [f"{_path(fault['loc'])}: {fault['msg']}" for fault in faults[:_FAULTS_SHOWN]]
        more = f", and {len(faults) - len(lines):,} more" if len(faults) > len(lines) else ""
        raise HTTPException(400 if faults[0]["type"] == "json_invalid" else 422, f"{'; '.join(lines)}{more}.") from None


def _path(location: tuple[int | str, ...]) -> str:
    return "body" + "".join(f"[{part}]" if isinstance(part, int) else f".{part[:80]}" for part in location)
