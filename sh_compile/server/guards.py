"""Checks a request's API key and declared size, before any of its body is read."""

import secrets
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from .errors import ApiError


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    """What a server is called, whom it answers, and how much it takes."""

    model_name: str
    api_keys: tuple[str, ...]  # with none, anyone is answered
    max_body: int  # bytes
    max_requests: int  # that are running or waiting

    @property
    def tenants(self) -> list[str]:
        """Name each key's holder. Caches, metrics and other ranks get this name, never the key."""
        return [str(number) for number in range(len(self.api_keys) or 1)]

    def check_body_size(self, size: int) -> None:
        if size > self.max_body:
            raise ApiError(413, f"a body may have {self.max_body} bytes at most")


@dataclass
class GuardMiddleware:
    """Refuses a request by its headers, or else sets ``request.state.tenant``."""

    app: ASGIApp
    settings: ServerSettings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and scope["path"] != "/health":
            headers = Headers(scope=scope)
            try:
                scope.setdefault("state", {})["tenant"] = self._authenticate(headers)
                self.settings.check_body_size(int(headers.get("content-length", 0)))
            except ApiError as error:
                await error.response()(scope, receive, send)
                return
        await self.app(scope, receive, send)

    def _authenticate(self, headers: Headers) -> str:
        if not self.settings.api_keys:
            return self.settings.tenants[0]
        given = headers.get("authorization", "").partition(" ")[2].encode("latin-1")
        matches = [secrets.compare_digest(given, key.encode()) for key in self.settings.api_keys]
        if not any(matches):
            raise ApiError(401, "the API key is missing or wrong", code="invalid_api_key")
        return self.settings.tenants[matches.index(True)]
