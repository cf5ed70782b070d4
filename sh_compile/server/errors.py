"""Errors in OpenAI's shape. Every response that is not a 200 is made here."""

import json
from typing import Any

from fastapi import Request, Response
from starlette.exceptions import HTTPException

HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
LONGEST_QUOTE = 100  # characters of a client's own text in a message


class ApiError(Exception):
    """A request gets this status and message. ``param`` names the field that is at fault."""

    def __init__(
        self, status: int, message: str, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }

    def response(self) -> Response:
        content = json.dumps(self.body())
        return Response(content, self.status, HEADERS.get(self.status), "application/json")


class RequestFailedError(ApiError):
    """The server has failed. The client is told no more, since others' text might be involved."""

    def __init__(self) -> None:
        super().__init__(500, "the model failed on this request; the server's log says where")


def shortened(text: str) -> str:
    """Cut a client's text, which may have megabytes, to a length that a message can quote."""
    return text if len(text) <= LONGEST_QUOTE else f"{text[:LONGEST_QUOTE]}..."


async def handle_error(request: Request, error: Exception) -> Response:
    """Turn any exception that a route raises into a response."""
    if isinstance(error, ApiError):
        return error.response()
    if isinstance(error, HTTPException):
        response = ApiError(error.status_code, error.detail).response()
        response.headers.update(error.headers or {})
        return response
    return RequestFailedError().response()
