"""What is refused before a body is read, and how every error is put."""

import json
import secrets
from dataclasses import dataclass
from typing import NamedTuple

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from .request_queue import RequestFailedError
from .responses import error_body


class Limits(NamedTuple):
    key: str | None
    body: int  # bytes
    requests: int  # in hand at a time


def refusal(
    status: int, message: str, param: str | None = None, code: str | None = None
) -> Response:
    body = json.dumps(error_body(status, message, param, code))
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(status)
    return Response(body, status, headers, "application/json")


@dataclass
class Gate:
    app: ASGIApp
    limits: Limits

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_guarded = scope["type"] == "http" and scope["path"] != "/health"
        refused = self._refused(Headers(scope=scope)) if is_guarded else None
        await (refused or self.app)(scope, receive, send)

    def _refused(self, headers: Headers) -> Response | None:
        key, most, _ = self.limits
        given = headers.get("authorization", "").partition(" ")[2].encode("latin-1")
        if key is not None and not secrets.compare_digest(given, key.encode()):
            return refusal(401, "the API key is missing or wrong", code="invalid_api_key")
        if int(headers.get("content-length", 0)) > most:
            return refusal(413, f"a body may have {most} bytes at most")
        return None


async def as_refusal(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        return _invalid(error)
    if isinstance(error, HTTPException):
        response = refusal(error.status_code, error.detail)
        response.headers.update(error.headers or {})
        return response
    return refusal(500, str(RequestFailedError()))


def _invalid(error: RequestValidationError) -> Response:
    """Of a value that fits none of several forms, the nearest form says most."""
    found = max(error.errors(), key=lambda e: len(e["loc"]))
    if found["type"] == "json_invalid" or len(found["loc"]) < 2:
        return refusal(400, "the body must be a JSON object, sent as application/json")
    _, field, *inner = found["loc"]
    names = (
        part for part in inner if "[" not in str(part) and part not in ("str", "constrained-str")
    )
    param = str(field) + "".join(f"[{x}]" if isinstance(x, int) else f".{x}" for x in names)
    if found["type"] == "extra_forbidden":
        return refusal(400, f"{param} is not supported", param, "unsupported_parameter")
    return refusal(400, f"{param}: {found['msg']}", param)
